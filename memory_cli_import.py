"""Bring the conversations of logs into a user's memory, each message under its own date."""

from __future__ import annotations

import gc
import logging
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from memory_cli_user import OFF_SWITCH, answer, counted, opened, project_of, store_name
from memory_logs import OWN_EXPORT, latest, read_log
from memory_logs_files import Chat, history_of, name_of
from memory_terminal import progress
from memory_user import MESSAGE_LIMIT, Account, Terms, account_of, check_size
from memory_user_storing import Turn, read_export, turns_of
from memory_user_tables import read_time

__all__: list[str] = []  # for the library's own use

_LOG = logging.getLogger(__name__)
_LEAST_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


@dataclass
class _Conversation:
    turns: list[Turn]
    is_dated: bool
    project: str | None

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.turns[0].time)

    @property
    def terms(self) -> Terms:
        """It is named by its opening, so that a later export, which may continue it, finds it."""
        first = f"import {self.turns[0].mark}"
        if self.is_dated:
            return Terms("log", f"{first} {self.start.timestamp():.0f}")
        name = " ".join([first, *(turn.mark for turn in self.turns[1:2])])
        return Terms("undated log", name, earlier=[first])


@dataclass
class _Read:
    """What some files hold."""

    project: str | None  # for the conversations that name no folder
    talks: list[_Conversation] = field(default_factory=list)
    exports: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    private: int = 0  # conversations that are left out


def _time_of(value: Any) -> datetime | None:
    """ISO 8601, or Unix time in seconds or milliseconds."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return read_time("time", value)
        if isinstance(value, (int, float)) and value > 1:
            seconds = value / 1000 if value > _LEAST_MILLISECONDS else value
            return datetime.fromtimestamp(seconds, timezone.utc)
    return None


def conversation_of(chat: Chat, fallback: datetime, project: str | None = None) -> _Conversation:
    """A message with no time has that of the one before it, or else the first that there is."""
    given = [_time_of(said.time) for said in chat]
    times = [next(filter(None, given), fallback)]
    for time in given:
        times.append(time or times[-1])
    turns = turns_of(history_of(chat), remarks=project is not None)
    for turn in turns:
        check_size(f"message {turn.index}", turn.text, MESSAGE_LIMIT)
        turn.time = times[1 + turn.index].isoformat()
    return _Conversation(turns, any(given), project)


def sessions_in(folder: Path) -> list[str]:
    """The transcripts that a coding agent keeps there, without those of its subagents."""
    files = [*folder.rglob("*.jsonl"), *folder.rglob("session-*.json")]
    return sorted(str(file) for file in files if file.parent.name != "subagents")


def _files(path: str) -> list[str]:
    """A folder stands for the conversations of the export in it, or else for its transcripts."""
    if not os.path.isdir(path):
        return [path]
    if not (
        found := sorted(map(str, Path(path).glob("conversations*.json"))) or sessions_in(Path(path))
    ):
        raise ValueError(f"{path}: is a folder with no conversations.json and no transcript")
    return found


def _read(path: str, fallback: datetime, found: _Read) -> None:
    try:
        log = read_log(path, partial(progress, label="checking"), keeps_exports=True)
    except ValueError as error:
        found.errors.append(str(error))
        return
    if log.layout == OWN_EXPORT:
        found.exports += [export for _, export in log.samples]
    for number, chat in enumerate(progress(latest(log.chats), "reading"), 1):
        try:
            project = project_of(chat[0].folder) if chat[0].folder else found.project
            if chat[0].is_private or (project and Path(project, OFF_SWITCH).exists()):
                found.private += 1
            elif (talk := conversation_of(chat, fallback, project)).turns:
                found.talks.append(talk)
        except ValueError as error:
            found.errors.append(f"{name_of(path)}, conversation {number}: {error}")


def _read_all(paths: list[str], fallback: datetime, project: str | None) -> _Read:
    """Oldest first. What cannot be read does not keep the rest from being stored."""
    gc.set_threshold(100_000)  # a log is many objects and little garbage
    found = _Read(project)
    for path in progress(paths, "files"):
        _read(path, fallback, found)
    if not (found.talks or found.exports or found.private):
        raise ValueError([*found.errors, "the log has no words of a user or a model"][0])
    for error in found.errors:
        _LOG.warning("warning: left out %s", error)
    found.talks.sort(key=lambda talk: talk.start)
    return found


def _restore(args: Namespace, found: _Read) -> None:
    if found.talks or len(found.exports) > 1:
        raise ValueError("an export of a memory is imported alone, before any log")
    read_export(found.exports[0])  # so that a damaged one leaves no new file behind
    with opened(args, creates=True) as memory:
        before = len(memory.all())
        memory.restore(found.exports[0])
        added = len(memory.all()) - before
    text = f"Restored {counted(added, 'memory', 'memories')} to {store_name(args)}."
    answer(args, {"conversations": 0, "added": added, "undated": 0}, text)


def _store(account: Account, talk: _Conversation) -> int:
    account = replace(account, project=talk.project)
    if talk.project:
        account.label_earlier(talk.turns, talk.terms)
    return len(account.store(talk.turns, talk.terms))


def import_logs(args: Namespace) -> None:
    """Each conversation is stored whole or not at all, so a stopped import can be run again."""
    path, fallback = store_name(args), read_time("--time", args.time)
    found = _read_all(
        [file for log in args.logs for file in _files(log)],
        fallback,
        args.project and project_of(args.project),
    )
    if found.exports:
        _restore(args, found)
        return
    talks = found.talks
    with opened(args, creates=True) as memory:
        added = [_store(account_of(memory), talk) for talk in progress(talks, "storing")]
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
    if found.private:
        left = counted(found.private, "conversation")
        lines.append(f"Left out {left}: a subagent's, not to be remembered, or switched off.")
    data = {"conversations": len(talks), "added": sum(added), "undated": undated}
    answer(args, data, "\n".join(lines))
