"""LangChain's messages, which are read as OpenAI Chat's and written back as LangChain's."""

from __future__ import annotations

from typing import Any

from memory_messages_copies import dump

__all__: list[str] = []  # for the library's own use


def is_langchain(raw: Any) -> bool:
    return type(raw) is not dict and isinstance(getattr(raw, "additional_kwargs", None), dict)


def from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = [
        {
            "id": call.get("id"),
            "function": {"name": call.get("name") or "", "arguments": call.get("args")},
        }
        for call in (
            *getattr(message, "tool_calls", ()),
            *getattr(message, "invalid_tool_calls", ()),
        )
    ]
    raw = {"role": role, "content": message.content, "tool_calls": calls}
    raw["reasoning_content"] = getattr(message, "additional_kwargs", {}).get("reasoning_content")
    return raw | {key: getattr(message, key, None) for key in ("name", "tool_call_id", "status")}


def to_langchain(original: Any, raw: dict[str, Any]) -> Any:
    """Write the edits back, to every place where LangChain keeps a call's arguments."""
    update, calls = {"content": raw["content"]}, iter(raw["tool_calls"])
    for name in ("tool_calls", "invalid_tool_calls"):
        if listed := getattr(original, name, None):
            update[name] = [old | {"args": next(calls)["function"]["arguments"]} for old in listed]
    if reasoning := raw.get("reasoning_content"):
        update["additional_kwargs"] = original.additional_kwargs | {"reasoning_content": reasoning}
    arguments = {call["id"]: call["function"]["arguments"] for call in raw["tool_calls"]}
    for block in (b for b in raw["content"] if isinstance(b, dict)):
        if (given := arguments.get(block.get("call_id") or block.get("id"))) is not None:
            for key in block.keys() & {"input", "args", "arguments"}:
                block[key] = (
                    dump(given) if key == "arguments" and isinstance(given, dict) else given
                )
    return original.model_copy(update=update)
