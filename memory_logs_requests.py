"""Logs of messages as they are sent: a provider's messages or requests, and LangChain's dumps."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from memory_logs_files import (
    Chat,
    Dated,
    lower_keys,
    optional,
    required,
)
from memory_messages_copies import dump
from memory_messages_formats import read
from memory_messages_langchain import from_langchain

__all__: list[str] = []  # for the library's own use

_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_BODY_KEYS = ("input", "messages", "contents")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systeminstruction")
_TIME_KEYS = ("timestamp", "created_at", "create_time", "time", "date")


def tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else dump(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _langchain_fields(place: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """A message's fields, if it comes from `dumpd`, `messages_to_dict` or `model_dump`."""
    if "lc" in record:
        named = str((required(place, record, "id", list) or [""])[-1]).removesuffix("Chunk")
        return {**required(place, record, "kwargs", dict), "type": named.removesuffix("Message")}
    kind = str(record.get("type")).removesuffix("MessageChunk").lower()
    if kind not in _LANGCHAIN_TYPES or ("role" in record and kind != "chat"):
        return None
    fields = record["data"] if isinstance(record.get("data"), dict) else record
    return fields | {"type": kind} if "content" in fields else None


def _langchain_message(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    kinds = {"tool_calls": list, "invalid_tool_calls": list, "additional_kwargs": dict}
    checked = {key: optional(place, fields, key, kind) for key, kind in kinds.items()}
    for call in checked["tool_calls"] + checked["invalid_tool_calls"]:
        optional(place, call, "name", str)
    raw = from_langchain(SimpleNamespace(**{"content": "", **fields, **checked}))
    calls = [tool_call(call["id"], *call["function"].values()) for call in raw.pop("tool_calls")]
    message = {key: value for key, value in raw.items() if value is not None}
    return message | {"tool_calls": calls} if calls else message


def message_of(place: str, record: Any) -> dict[str, Any]:
    message = lower_keys(record)
    if isinstance(message, dict):
        if fields := _langchain_fields(place, message):
            return _langchain_message(place, fields)
        if "role" not in message and not message.keys().isdisjoint(("type", "parts")):
            return message
    role = required(place, message, "role", str)
    return {**message, "role": role.strip().lower()}


def dated(message: dict[str, Any]) -> Dated:
    return Dated(message, next(filter(None, map(message.get, _TIME_KEYS)), None))


def system_of(prompt: Any) -> Chat:
    """A prompt that was sent apart, as the message that opens a history."""
    if isinstance(prompt, dict):  # as Gemini and Codex have it
        prompt = prompt.get("parts") or prompt.get("text")
    return [Dated({"role": "system", "content": prompt})] if prompt else []


def _request(record: Any) -> Any:
    """A request's fields, out of a batch's envelope and with those of Gemini's config."""
    fields = lower_keys(record)
    for key in ("body", "request", "config"):
        if isinstance(fields, dict) and isinstance(fields.get(key), dict):
            fields = lower_keys(fields[key]) | fields
    return fields


def _messages_in(request: Any) -> Any:
    if isinstance(request, list):
        return request
    return next((request[key] for key in _BODY_KEYS if isinstance(request.get(key), list)), None)


def request_in(place: str, record: Any) -> Chat:
    """A list of messages, or a request that holds one."""
    request = _request(record)
    if not (entries := _messages_in(request)):
        raise ValueError(f"{place}: expected a list of messages, found {record!r:.40}")
    system = isinstance(request, dict) and next(filter(None, map(request.get, _SYSTEM_KEYS)), None)
    messages = (message_of(f"{place}, message {i}", entry) for i, entry in enumerate(entries))
    return [*system_of(system), *map(dated, messages)]


def is_request(record: Any) -> bool:
    if isinstance(request := _request(record), list):
        return isinstance(request[0], dict)
    return _messages_in(request) is not None and request.keys().isdisjoint(("role", "call_id"))


def is_message(record: Any) -> bool:
    try:
        return not read(message_of("", record)).is_unknown
    except ValueError:
        return isinstance(record, dict) and record.get("role") in ("user", "assistant")
