"""Tell the formats apart, read a raw message, and write an entry back in the caller's format."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from memory_messages import Entry, Format, Message
from memory_messages_chat import BEDROCK, CHAT, LASTING_ITEMS, RESPONSES
from memory_messages_copies import edited, plain
from memory_messages_gemini import GEMINI
from memory_messages_langchain import from_langchain, is_langchain, to_langchain
from memory_messages_parts import unknown_format
from memory_messages_pydantic import PYDANTIC_AI

__all__: list[str] = []  # for the library's own use


def _format_of(raw: Any) -> Format:
    if GEMINI.is_bare(raw):
        return GEMINI
    if not isinstance(raw, dict):
        raise unknown_format(f"it must be a dict, not {type(raw).__name__}")
    if "content" not in raw and ("parts" in raw or raw.get("role") == "model"):
        return PYDANTIC_AI if raw.get("kind") in ("request", "response") else GEMINI
    if "role" in raw and raw.get("type") not in ("message", *LASTING_ITEMS):
        content = raw.get("content")
        blocks = content if isinstance(content, list) and "tool_calls" not in raw else None
        is_untyped = blocks and all(isinstance(b, dict) and "type" not in b for b in blocks)
        return BEDROCK if is_untyped else CHAT
    if raw.get("type") or ("id" in raw and raw.keys() <= {"id", "type"}):
        return RESPONSES
    raise unknown_format("'role' is missing")


def snapshot(raw: Any) -> Any:
    """A plain copy of a message, for `read`."""
    return plain(from_langchain(raw) if is_langchain(raw) else raw)


def read(raw: Any) -> Message:
    """Read a snapshot of a message. Each is judged alone, so formats may be mixed."""
    message = _format_of(raw).read(raw)
    if message.calls and message.role != "model":
        raise ValueError(f"makes a tool call, but its role is {message.label!r}")
    if message.results and message.role == "system":
        raise ValueError(f"holds a tool result, but its role is {message.label!r}")
    return message


def write(entry: Entry, history: Sequence[Any]) -> Any:
    """The raw message for an entry. One that is shown as it was is the caller's own object."""
    if entry.source is None:
        if is_langchain(history[0]):
            return sys.modules["langchain_core.messages"].convert_to_messages([plain(entry.raw)])[0]
        return entry.message.format.like(history[0], plain(entry.raw))
    raw = history[entry.source]
    if not entry.edits:
        return raw
    if is_langchain(raw):
        return to_langchain(raw, edited(snapshot(raw), entry.edits))
    return entry.message.format.edited(raw, entry.edits)


def without_thinking(raw: Any) -> Any:
    """A message without Claude's thinking. None if it has nothing else."""
    message = read(snapshot(raw))
    edits = {part.path: None for part in message.parts if part.kind == "thinking"}
    if edits and len(edits) == len(message.parts):
        return None
    return write(Entry(0, message, message.parts, 0, edits), [raw])
