"""What every adapter does with `memory=`: add the prompt, store the exchange, answer the tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memory_messages_formats import without_thinking
from memory_user import UserMemory, account_of
from memory_user_reading import QUERY_LIMIT, read_all, records_of, turns_of
from memory_user_times import read_time
from memory_user_tools import TOOLS

__all__: list[str] = []  # for the library's own use

Source = UserMemory | Callable[[Any], UserMemory] | None

_PROMPT_SHARE, _MOST_PROMPT_TOKENS = 1 / 8, 2000  # of the budget
_EDGE_MESSAGES = 20  # a conversation's first and newest request are looked for among so many


class Remembering:
    """`run` is always the application's own object, so the user's id never comes from the model."""

    def __init__(self, memory: Source, max_tokens: int, options: dict[str, Any]) -> None:
        if not (memory is None or isinstance(memory, UserMemory) or callable(memory)):
            kind = type(memory).__name__
            raise TypeError(f"memory must be a UserMemory or a function that gives one, not {kind}")
        self._source = memory
        self._tokens = min(_MOST_PROMPT_TOKENS, int(_PROMPT_SHARE * max_tokens))
        self._keeps_thinking = options.get("thinking") == "keep"
        self.tools = TOOLS if memory is not None else {}

    def _memory(self, run: Any) -> UserMemory:
        memory = self._source(run) if callable(self._source) else self._source
        if not isinstance(memory, UserMemory):
            raise TypeError(f"memory must give a UserMemory, not {type(memory).__name__}")
        return memory

    def prepared(self, run: Any, history: Sequence[Any]) -> tuple[str, Sequence[Any]]:
        """The text for the system prompt, and the history without the thinking that it voids."""
        if self._source is None:
            return "", history
        opening, ending = history[:_EDGE_MESSAGES], history[-_EDGE_MESSAGES:]
        first, newest = (
            [turn.text for turn in turns_of(edge) if turn.voice == "person"]
            for edge in (opening, ending)
        )
        request = "".join(newest[-1:] or first[:1])[-QUERY_LIMIT:]
        is_new = all(message.role != "model" for message in read_all(opening))
        text, since = account_of(self._memory(run)).steady_prompt(
            "".join(first[:1]), request, self._tokens, len(history), renew=is_new
        )
        if self._keeps_thinking:
            return text, history
        bare = (raw for raw in map(without_thinking, history[:since]) if raw is not None)
        return text, [*bare, *history[since:]]

    def store(self, run: Any, history: Sequence[Any]) -> None:
        """The newest exchange. It starts with the reply before it, which it may answer."""
        turns = turns_of(history) if self._source is not None else []
        if not (asked := [k for k, turn in enumerate(turns) if turn.voice == "person"]):
            return
        start = max((k for k in range(asked[-1]) if turns[k].voice == "reply"), default=0)
        conversation = " ".join(turn.mark for turn in turns[:2])
        records = partial(records_of, time=read_time("time", None).isoformat())
        account_of(self._memory(run)).store_unseen(conversation, turns[start:], records)

    def answer(self, name: str, run: Any, arguments: Any) -> str:
        return self._memory(run).answer(name, arguments)
