"""Turn a log's conversation into turns to store, in one way for the hook and for `import`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from memory_logs_files import Chat, Dated, history_of
from memory_user_progress import mark_log_turns
from memory_user_records import Voice, read_time
from memory_user_turns import Turn, read_all, secrets_of, turns_of, within_limit

__all__: list[str] = []  # for the library's own use

_LEAST_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


class Conversation(NamedTuple):
    turns: list[Turn]
    secrets: set[str]
    name: str | None  # a coding agent's id for the session
    folder: str | None  # in which it started
    is_dated: bool
    length: int  # in messages
    rewound: Collection[str] = ()  # the ids of its log's messages that were taken back

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.turns[0].time)


def conversation_of(
    chat: Chat, fallback: datetime, folder: str | None = None, previous: Sequence[Dated] = ()
) -> Conversation:
    """A message with no time has that of the one before it, or else the first that there is.

    The `previous` messages are not stored, but may ask for a secret that the first one gives.
    """
    messages = read_all(history_of(chat))
    found = defaultdict[int, list[Turn]](list)
    for turn in turns_of(messages, remarks=folder is not None):
        found[turn.index].append(turn)
    turns = [turn for k, said in enumerate(chat) for turn in _as_marked(said, k, found[k])]
    times = [_time_in_log(said.time) for said in chat]
    for turn in turns:
        said, time = chat[turn.index], times[turn.index]
        turn.log_id, turn.branch = said.id, said.branch or None
        turn.time = time.isoformat() if time else ""
    if any(times) or chat[0].session or chat[0].id:
        mark_log_turns(turns)
    last = next(filter(None, times), fallback)
    for k, time in enumerate(times):
        times[k] = last = time or last
    for turn in turns:
        turn.time = (times[turn.index] or fallback).isoformat()
    earlier = turns_of(read_all(history_of(list(previous))))
    asked = [turn for turn in earlier if turn.voice == "reply"]
    secrets = secrets_of([*asked, *(turn for turn in within_limit(turns) if turn.words)], messages)
    is_dated = any(_time_in_log(said.time) for said in chat)
    name = chat[0].session[:200] or None
    return Conversation(turns, secrets, name, folder, is_dated, len(chat))


def _as_marked(said: Dated, index: int, turns: list[Turn]) -> list[Turn]:
    """A message's turns, with the words and the speakers that its log gives."""
    if said.words is None:
        return turns
    # What earlier releases took for its words stays as a silent turn, by which they knew it.
    marked = [replace(turn, own="", is_added=turn.is_added or said.is_added) for turn in turns]
    for speaker, text, is_answer in said.words:
        voice: Voice = "script" if said.is_scripted and not is_answer else "person"
        voice = "reply" if speaker == "model" else voice
        marked.append(Turn(text, voice, index=index, is_answer=is_answer, is_added=True))
    return marked


def _time_in_log(value: Any) -> datetime | None:
    """ISO 8601, or Unix time in seconds or milliseconds."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return read_time("time", value)
        if isinstance(value, (int, float)) and value > 1:
            seconds = value / 1000 if value > _LEAST_MILLISECONDS else value
            return datetime.fromtimestamp(seconds, timezone.utc)
    return None
