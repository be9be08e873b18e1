"""Read a log from disk, in whichever layout it has."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from memory_context import MemoryContext
from memory_logs_claude import claude_code_sessions
from memory_logs_codex import codex_sessions
from memory_logs_exports import chatgpt_chat, sharegpt_chat
from memory_logs_files import (
    Chat,
    CutOff,
    FilePath,
    History,
    NotRecords,
    Records,
    history_of,
    lower_keys,
    name_of,
    read_records,
)
from memory_logs_locomo import is_locomo, locomo_chat
from memory_logs_requests import dated, is_message, is_request, message_of, request_in
from memory_messages import MessageError

__all__: list[str] = []  # for the library's own use

LOCOMO = "LoCoMo"
_KNOWN_LAYOUTS = (
    "The known ones are Claude Code, Codex, a ChatGPT export, ShareGPT, LangChain's dumps, "
    "and a provider's messages or requests"
)
_SAMPLE = 20  # records that decide the layout

_LOG = logging.getLogger(__name__)

T = TypeVar("T")
Watch = Callable[[Records], Iterable[tuple[str, Any]]]  # passes them on, and may show progress


class Log(NamedTuple):
    layout: str
    chats: list[Chat]
    samples: Records  # LoCoMo's, which also hold its questions

    def histories(self) -> list[History]:
        return [history_of(chat) for chat in self.chats]


def read_log(path: FilePath, watch: Watch = iter) -> Log:
    """Conversations with no message are left out."""
    try:
        records = _whole_records(path)
        layout, chats = _chats(name_of(path), records, watch)
    except NotRecords as error:
        raise ValueError(f"{error}, so it is in no known layout. {_KNOWN_LAYOUTS}") from None
    if not any(chats):
        raise ValueError(f"{name_of(path)}: has the layout of {layout}, but holds no messages")
    return Log(layout, [chat for chat in chats if chat], records if layout == LOCOMO else [])


def latest(logs: list[list[T]]) -> list[list[T]]:
    """Without the histories that a later one continues, as in a log of each request."""

    def is_continued(k: int) -> bool:
        later = (log for log in logs[k + 1 : k + 20] if len(log) > len(logs[k]))
        return any(log[: len(logs[k])] == logs[k] for log in later)

    return [log for k, log in enumerate(logs) if not is_continued(k)]


def _whole_records(path: FilePath) -> Records:
    """A session that is still running, or was killed, may end in the middle of a line."""
    try:
        return read_records(path)
    except CutOff as error:
        if not _session_layout(error.records):
            raise
        _LOG.warning("warning: %s; that last line is left out", error)
        return error.records


def _chats(name: str, records: Records, watch: Watch) -> tuple[str, list[Chat]]:
    if is_locomo(lower_keys(records[0][1])):
        return LOCOMO, [locomo_chat(*record) for record in records]
    if layout := _session_layout(records):
        sessions = codex_sessions(records) if layout == "Codex" else claude_code_sessions(records)
        return layout, [_checked(name, chat) for chat in sessions]
    if _has(records, "mapping"):
        return "ChatGPT export", _export(watch(records), chatgpt_chat)
    if _has(records, "conversations") and not _has(records, "messages"):
        return "ShareGPT", _export(watch(records), sharegpt_chat)
    if is_request(records[0][1]):
        return "lists of messages", [_checked(at, request_in(at, r)) for at, r in watch(records)]
    if 2 * sum(is_message(record) for _, record in records[:_SAMPLE]) < len(records[:_SAMPLE]):
        raise NotRecords(f"{name}: holds no list of messages")
    chat = [dated(message_of(*record)) for record in records]
    return "messages", [_checked(name, chat, [place for place, _ in records])]


def _has(records: Records, *keys: str) -> bool:
    return any(isinstance(record, dict) and record.keys() >= {*keys} for _, record in records)


def _session_layout(records: Records) -> str:
    """The name of the coding agent that wrote these, or nothing."""
    if _has(records, "uuid", "parentUuid") or _has(records, "uuid", "session_id", "message"):
        return "Claude Code"
    is_early = _has(records, "record_type") or _has(records[:1], "id", "timestamp", "instructions")
    has_items = _has(records, "payload", "type") or is_early
    return "Codex" if has_items and not _has(records[:1], "role") else ""


def _export(records: Iterable[tuple[str, Any]], convert: Callable[[str, Any], Chat]) -> list[Chat]:
    """An export's conversations. One that is damaged does not keep the others from being read."""
    chats, errors = [], []
    for place, record in records:
        try:
            chats.append(_checked(place, convert(place, record)))
        except ValueError as error:
            errors.append(error)
    if errors and not any(chats):
        raise errors[0]
    if errors:
        _LOG.warning("warning: left out %d conversation(s); the first: %s", len(errors), errors[0])
    return chats


def _checked(place: str, chat: Chat, places: Sequence[str] = ()) -> Chat:
    """Have `fit` read the chat, and say where in the file any message that it refuses stands."""
    try:
        if chat:
            MemoryContext(sys.maxsize, count_tokens=len).fit(history_of(chat))
    except MessageError as error:
        where = places[error.index] if places else f"{place}, message {error.index}"
        raise ValueError(f"{where}: {error.cause}") from None
    return chat
