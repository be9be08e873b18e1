"""JSON with its numbers as they were written."""

from __future__ import annotations

import json
from typing import Any

from memory_messages_copies import dump

__all__: list[str] = []  # for the library's own use

PARSE_LIMIT = 300_000  # a longer text is not read as JSON, which takes ten times its size


class Number(str):
    """So that 19.90 does not become 19.9."""


_decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number).decode


def parsed(text: str, limit: float = PARSE_LIMIT) -> Any:
    """The object or list that a text holds, or None."""
    if len(text) > limit or text[:40].lstrip()[:1] not in ("{", "["):
        return None
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return None


def written(data: Any) -> str:
    if isinstance(data, dict):
        return (
            "{" + ", ".join(f"{dump(key)}: {written(inner)}" for key, inner in data.items()) + "}"
        )
    if isinstance(data, list):
        return "[" + ", ".join(map(written, data)) + "]"
    return data if isinstance(data, Number) else dump(data)
