"""Codex's sessions: Responses items among events, with rollbacks and compactions."""

from __future__ import annotations

import re
from typing import Any

from memory_logs_files import (
    Chat,
    Dated,
    Records,
    optional,
)
from memory_logs_requests import message_of, system_of
from memory_messages_formats import read

__all__: list[str] = []  # for the library's own use

_IS_CONTEXT = re.compile(  # which it sends with the user's role
    r"\s*(?:<(?:environment_context|user_instructions|turn_aborted|user_shell_command|skill"
    r"|subagent_notification|recommended_plugins)>|# AGENTS\.md)"
).match


def _is_turn(item: Dated) -> bool:
    message = item.message
    return message.get("role") == "user" and not _IS_CONTEXT(read(message).text("said"))


def _as_context(item: Dated) -> Dated:
    is_users = item.message.get("role") == "user"
    return Dated(item.message | {"role": "developer"}) if is_users else item


def codex_sessions(records: Records) -> list[Chat]:
    """Each session in the file. Its opening context stands, as its instructions do."""
    sessions: list[Records] = [[]]
    for place, record in records:
        if optional(place, record, "type", str).lower() == "session_meta":
            sessions.append([])
        sessions[-1].append((place, record))
    chats = []
    for session in sessions:
        system, items = _session(session)
        first = next((k for k, item in enumerate(items) if _is_turn(item)), 0)
        context = [_as_context(item) for item in items[:first]]
        chats.append(system + context + items[first:] if items else [])
    return chats


def _session(records: Records) -> tuple[Chat, Chat]:
    """Its events repeat the items. A compaction counts only if what it replaced is missing."""
    system, chat = Chat(), Chat()
    for place, record in records:
        kind: str | None = optional(place, record, "type", str).lower()
        payload = optional(place, record, "payload", dict)
        if "payload" not in record:  # an early file: a header, then bare items
            kind, payload = "response_item" if kind else None, record
        if kind == "session_meta":
            system = system_of(payload.get("base_instructions"))
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            chat.append(Dated(_readable(place, payload), record.get("timestamp")))
        elif kind == "compacted" and not chat:
            summary = [{"role": "user", "content": optional(place, payload, "message", str)}]
            items = optional(place, payload, "replacement_history", list) or summary
            chat = [Dated(_readable(place, item), record.get("timestamp")) for item in items]
        elif payload.get("type") == "thread_rolled_back":
            turns = [k for k, item in enumerate(chat) if _is_turn(item)]
            if turns and (undone := optional(place, payload, "num_turns", int)) > 0:
                del chat[turns[-undone:][0] :]
    return system, chat


def _readable(place: str, item: Any) -> dict[str, Any]:
    message = message_of(place, item)
    if isinstance(message.get("type"), str):
        message["type"] = message["type"].strip().lower()
    try:
        read(message)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return message
