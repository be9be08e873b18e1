"""Bring the conversations of logs into a user's memory, each message under its own date."""

from __future__ import annotations

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import memory_replay
from memory_cli_user import answer, counted, opened, store_path
from memory_logs import latest
from memory_logs_files import Chat, history_of, name_of
from memory_terminal import progress
from memory_user import account_of
from memory_user_reading import Turn, records_of, turns_of
from memory_user_records import Record
from memory_user_times import read_time

__all__: list[str] = []  # for the library's own use

_LOG = logging.getLogger(__name__)
_LEAST_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


@dataclass
class _Conversation:
    turns: list[Turn]
    times: list[datetime]  # by the index of a message
    is_dated: bool

    @property
    def start(self) -> datetime:
        return self.times[self.turns[0].index]

    @property
    def name(self) -> str:
        """From its opening, so that it is known again in a later export, which may continue it."""
        if self.is_dated:
            return f"import {self.turns[0].mark} {self.start.timestamp():.0f}"
        return " ".join(["import", *(turn.mark for turn in self.turns[:2])])

    def records(self, turn: Turn) -> list[Record]:
        return records_of(turn, self.times[turn.index].isoformat())


def _time_of(value: Any) -> datetime | None:
    """ISO 8601, or Unix time in seconds or milliseconds."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return read_time("time", value)
        if isinstance(value, (int, float)) and value > 1:
            seconds = value / 1000 if value > _LEAST_MILLISECONDS else value
            return datetime.fromtimestamp(seconds, timezone.utc)
    return None


def _conversation(chat: Chat, fallback: datetime) -> _Conversation:
    """A message with no time has that of the one before it, or else the first that there is."""
    given = [_time_of(time) for _, time in chat]
    times = [next(filter(None, given), fallback)]
    for time in given:
        times.append(time or times[-1])
    return _Conversation(turns_of(history_of(chat)), times[1:], any(given))


def _files(path: str) -> list[str]:
    """A folder stands for the conversations of the ChatGPT export in it."""
    if not os.path.isdir(path):
        return [path]
    if not (found := sorted(map(str, Path(path).glob("conversations*.json")))):
        raise ValueError(f"{path}: is a folder with no conversations.json; name the logs in it")
    return found


def _read(path: str, fallback: datetime, errors: list[str]) -> Iterator[_Conversation]:
    try:
        chats = memory_replay.opened(path).chats
    except ValueError as error:
        errors.append(str(error))
        return
    for number, chat in enumerate(progress(latest(chats), "reading"), 1):
        try:
            yield _conversation(chat, fallback)
        except ValueError as error:
            errors.append(f"{name_of(path)}, conversation {number}: {error}")


def _read_all(paths: list[str], fallback: datetime) -> list[_Conversation]:
    """Oldest first. What cannot be read does not keep the rest from being stored."""
    errors: list[str] = []
    read = (talk for path in progress(paths, "files") for talk in _read(path, fallback, errors))
    talks = sorted((talk for talk in read if talk.turns), key=lambda talk: talk.start)
    if not talks:
        raise ValueError(errors[0] if errors else "the log has no words of a user or a model")
    for error in errors:
        _LOG.warning("warning: left out %s", error)
    return talks


def import_logs(args: Namespace) -> None:
    """Each conversation is stored whole or not at all, so a stopped import can be run again."""
    path, fallback = store_path(args), read_time("--time", args.time)
    talks = _read_all([file for log in args.logs for file in _files(log)], fallback)
    with opened(args) as memory:
        store = account_of(memory).store_unseen
        added = [
            len(store(talk.name, talk.turns, talk.records, is_whole=True))
            for talk in progress(talks, "storing")
        ]
    changed = [talk for talk, count in zip(talks, added) if count]
    undated = sum(not talk.is_dated for talk in changed)
    lines = [f"Nothing is new in {counted(len(talks), 'conversation')}."]
    if changed:
        lines = [
            f"Added {counted(sum(added), 'memory', 'memories')} from {len(changed):,} of "
            f"{counted(len(talks), 'conversation')} to {path}."
        ]
    if undated:
        lines.append(f"{counted(undated, 'conversation')} had no date, and got {fallback.date()}.")
    data = {"conversations": len(talks), "added": sum(added), "undated": undated}
    answer(args, data, "\n".join(lines))
