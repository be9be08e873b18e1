"""Store the conversations of logs, each message under its own date: `fading-memory import`."""

from __future__ import annotations

import logging
import os
from argparse import Namespace
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from memory_cli_commands import answer, counted, counted_memories, opened
from memory_cli_options import store_name
from memory_hooks_store import Conversation, conversation_of
from memory_logs import OWN_EXPORT, latest, read_to_import
from memory_logs_files import name_of
from memory_report import progress
from memory_repository import checkout_at, is_switched_off, register
from memory_user import UserMemory, project_view, store_turns, write_tables
from memory_user_export import read_export
from memory_user_progress import AddOptions
from memory_user_records import fingerprint, read_time, utc_now

__all__: list[str] = []  # the command is the interface

_IMPORT_LOG = logging.getLogger(__name__)


@dataclass
class _Found:
    """What has been read from the files so far."""

    folder: str | None  # for the conversations that name none
    time: datetime | None  # for those that have no date
    conversations: list[Conversation] = field(default_factory=list)
    exports: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    private: int = 0  # conversations that are left out


def sessions_in(folder: Path) -> list[str]:
    """The transcripts that a coding agent keeps there, without those of its subagents."""
    files = [*folder.rglob("*.jsonl"), *folder.rglob("session-*.json")]
    return sorted(str(file) for file in files if file.parent.name != "subagents")


def _files(path: str) -> list[str]:
    """Expand a folder to the conversation files of an export, or else to its transcripts."""
    if not os.path.isdir(path):
        return [path]
    found = sorted(map(str, Path(path).glob("conversations*.json"))) or sessions_in(Path(path))
    if not found:
        raise ValueError(f"{path}: is a folder with no conversations.json and no transcript")
    return found


def _last_written(path: str) -> datetime:
    """The file's modification time, which is the default for its undated conversations."""
    now = utc_now()
    if not os.path.isfile(path):
        return now
    return min(now, datetime.fromtimestamp(os.path.getmtime(path), timezone.utc))


def _read_file(path: str, found: _Found) -> None:
    try:
        log = read_to_import(path, partial(progress, label="checking"))
    except ValueError as error:
        found.errors.append(str(error))
        return
    if log.layout == OWN_EXPORT:
        found.exports += [export for _, export in log.samples]
    fallback = found.time or _last_written(path)
    for number, chat in enumerate(progress(latest(log.chats), "reading"), 1):
        folders = [*dict.fromkeys(said.folder for said in chat if said.folder)]
        if not folders and found.folder is not None:
            folders = [found.folder]
        if chat[0].is_private or any(map(is_switched_off, folders)):
            found.private += 1
            continue
        try:
            conversation = conversation_of(chat, fallback, next(iter(folders), None))
        except ValueError as error:
            found.errors.append(f"{name_of(path)}, conversation {number}: {error}")
            continue
        if conversation.turns:
            found.conversations.append(conversation._replace(rewound=log.rewound))


def _read_files(args: Namespace) -> _Found:
    """Read all conversations, oldest first. One that cannot be read is skipped with a warning."""
    found = _Found(args.project, args.time and read_time("--time", args.time))
    for path in progress([file for log in args.logs for file in _files(log)], "files"):
        _read_file(path, found)
    if not (found.conversations or found.exports or found.private):
        raise ValueError([*found.errors, "the log has no words of a user or a model"][0])
    for error in found.errors:
        _IMPORT_LOG.warning("warning: left out %s", error)
    found.conversations.sort(key=lambda conversation: conversation.start)
    return found


def _restore(args: Namespace, found: _Found) -> None:
    if found.conversations or len(found.exports) > 1:
        raise ValueError("an export of a memory is imported alone, before any log")
    read_export(found.exports[0])  # so that a damaged one leaves no new file behind
    with opened(Namespace(**vars(args) | {"project": None}), creates=True) as memory:
        before = len(memory.all())
        memory.restore(found.exports[0])
        added = len(memory.all()) - before
    text = f"Restored {counted_memories(added)} to {store_name(args)}."
    answer(args, {"conversations": 0, "added": added, "undated": 0}, text)


def store_conversation(memory: UserMemory, conversation: Conversation) -> int:
    """Store one conversation under its repository, and return how many memories are new."""
    if conversation.folder is not None:
        with write_tables(memory) as tables:
            # Prefer the project that the hook saw: the folder may hold another repository by now.
            session = tables.session(fingerprint(conversation.name)) if conversation.name else None
            project = (session and session.project) or register(
                tables, checkout_at(conversation.folder)
            )
        memory = project_view(memory, project)
    source: Any = "log" if conversation.is_dated else "undated log"
    options = AddOptions(
        source, conversation.name, secrets=conversation.secrets, rewound=conversation.rewound
    )
    return len(store_turns(memory, conversation.turns, options))


def import_logs(args: Namespace) -> None:
    """Each conversation is stored whole or not at all, so a stopped import can be run again."""
    path = store_name(args)
    found = _read_files(args)
    if found.exports:
        _restore(args, found)
        return
    conversations = found.conversations
    with opened(args, creates=True) as memory:
        added = [store_conversation(memory, each) for each in progress(conversations, "storing")]
    changed = [conversation for conversation, count in zip(conversations, added) if count]
    undated = [conversation for conversation in changed if not conversation.is_dated]
    lines = [f"Nothing is new in {counted(len(conversations), 'conversation')}."]
    if changed:
        among = f"{len(changed):,} of {counted(len(conversations), 'conversation')}"
        lines = [f"Added {counted_memories(sum(added))} from {among} to {path}."]
    if undated:
        days = ", ".join(sorted({str(conversation.start.date()) for conversation in undated}))
        why = "" if found.time else ", when the log was last written"
        lines.append(f"{counted(len(undated), 'conversation')} had no date, and got {days}{why}.")
    if found.private:
        left = counted(found.private, "conversation")
        lines.append(f"Left out {left}: a subagent's, not to be remembered, or switched off.")
    data = {"conversations": len(conversations), "added": sum(added), "undated": len(undated)}
    answer(args, data, "\n".join(lines))
