"""Remember a user across an agent's runs: the prompt before each, and what is stored after it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from memory_messages import traits_of
from memory_messages_formats import without_thinking
from memory_user import TOOLS, UserMemory, stable_prompt, store_turns
from memory_user_ingest import Turn, clip_long_turns, forget_call, read_all, secrets_of, turns_of
from memory_user_progress import AddOptions
from memory_user_records import QUERY_LIMIT, utc_now

__all__: list[str] = []  # for the library's own use

MemorySource = UserMemory | Callable[[Any], UserMemory] | None
ADAPTER_LOG = logging.getLogger("memory_frameworks")

_PROMPT_SHARE = 1 / 8  # of the history's budget
_MOST_PROMPT_TOKENS = 2000
_EDGE_MESSAGES = 20  # this many at each end of a history are searched for a request


@dataclass
class Exchange:
    """The input and output of one run, as the framework reports them."""

    given: Sequence[Any] | None = None  # the user's messages among its input, if that is known
    asked: Sequence[Any] = ()  # those messages after other middleware has changed or added some
    reply: Sequence[Any] = ()  # its final output, as a message
    history: Sequence[Any] = ()  # it shows which conversation this is, and what the model did
    thread: str | None = None  # the framework's id for the conversation
    has_forgotten: bool = False


@contextmanager
def _logging_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        ADAPTER_LOG.warning("the memory could not %s, and the run goes on", what, exc_info=True)


class MemoryAdapter:
    """The adapters' access to a user's memory. A failure is logged, and never stops the run.

    `run` is always the application's own object, so the user's id never comes from the model.
    """

    def __init__(self, memory: MemorySource, max_tokens: int, options: dict[str, Any]) -> None:
        if not (memory is None or isinstance(memory, UserMemory) or callable(memory)):
            kind = type(memory).__name__
            raise TypeError(f"memory must be a UserMemory or a function that gives one, not {kind}")
        self._source = memory
        self._tokens = min(_MOST_PROMPT_TOKENS, int(_PROMPT_SHARE * max_tokens))
        self._options = options
        self.tools = TOOLS if memory is not None else {}

    def _memory(self, run: Any) -> UserMemory:
        memory = self._source(run) if callable(self._source) else self._source
        if not isinstance(memory, UserMemory):
            raise TypeError(f"memory must give a UserMemory, not {type(memory).__name__}")
        return memory

    def prepared(
        self,
        run: Any,
        history: Sequence[Any],
        thread: str | None = None,
        hint: str | None = None,
        model: str | None = None,
    ) -> tuple[str, Sequence[Any]]:
        """The text for the system prompt, and the history without the thinking that it invalidates.

        With no `thread`, a conversation is identified by a `hint` that may change, or by its first
        request.
        """
        if self._source is None:
            return "", history
        text = ""
        since = 0  # the thinking in earlier messages was signed under another system prompt
        with _logging_errors("give its prompt"):
            opening = read_all(history[:_EDGE_MESSAGES])
            ending = read_all(history[-_EDGE_MESSAGES:])
            first = next((turn.words for turn in turns_of(opening) if turn.is_request), "")
            requests = [turn.words for turn in turns_of(ending) if turn.is_request]
            request = (requests[-1] if requests else first)[-QUERY_LIMIT:]
            is_new = all(message.role != "model" for message in opening)
            names = [thread] if thread else [*filter(None, [hint]), first]
            memory = self._memory(run)
            text, since = stable_prompt(memory, names, request, self._tokens, len(history), is_new)
        traits = traits_of(self._options.get("model") or model or "")
        if traits.keeps_thinking_with(self._options.get("thinking")):
            return text, history
        bare = (raw for raw in map(without_thinking, history[:since]) if raw is not None)
        return text, [*bare, *history[since:]]

    def store(self, run: Any, exchange: Exchange) -> None:
        if self._source is not None:
            with _logging_errors("store an exchange"):
                turns, options = _to_store(exchange)
                store_turns(self._memory(run), turns, options)

    def answer(self, name: str, run: Any, arguments: Any) -> str:
        with _logging_errors("answer a tool"):
            return self._memory(run).answer(name, arguments)
        return "Error: the memory cannot be reached now, and nothing was changed."


def _to_store(exchange: Exchange) -> tuple[list[Turn], AddOptions]:
    messages = read_all(exchange.history)
    history = turns_of(messages)
    asked = turns_of(read_all(exchange.asked))
    digests = [turn.digest for turn in history]
    start = len(history)
    if asked and asked[0].digest in digests:
        start -= 1 + digests[::-1].index(asked[0].digest)
    earlier = history[:start]
    turns = _own_input(exchange.given, asked)
    if not turns:
        return [], AddOptions("run")
    if exchange.has_forgotten or any(turn.forgets for turn in history[start:]):
        turns.append(forget_call())
    turns += turns_of(read_all(exchange.reply))
    if [turn.voice for turn in earlier] == [
        "reply"
    ]:  # the model's greeting is stored with its answer
        turns.insert(0, earlier.pop())
    for turn in clip_long_turns(turns):
        turn.time = utc_now().isoformat()
    secrets = secrets_of([*earlier, *turns], messages)
    return turns, AddOptions("run", exchange.thread, earlier=earlier, secrets=secrets)


def _own_input(given: Sequence[Any] | None, asked: list[Turn]) -> list[Turn]:
    """The user's own turns: without what middleware added, but with its redactions."""
    if given is None:
        return [replace(turn, voice="unknown") for turn in asked]
    unmatched = turns_of(read_all(given))
    found = []
    changed = []
    for turn in asked:
        own = next((each for each in unmatched if each.text in turn.text), None)
        if own:
            unmatched.remove(own)
        else:
            changed.append(turn)
        found.append(own or turn)
    if not unmatched:  # all of the user's turns are there, so any other was added
        return [turn for turn in found if turn not in changed]
    if len(changed) > len(unmatched):  # some were redacted and some added, and we cannot tell which
        for turn in changed:
            turn.voice = "unknown"
    return found
