"""JSON with its numbers as they were written."""

from __future__ import annotations

import json
from itertools import chain
from typing import Any

from memory_messages_copies import MAX_DEPTH, dump

__all__: list[str] = []  # for the library's own use

PARSE_LIMIT = 300_000  # a longer text is not read as JSON, which takes ten times its size


class Number(str):
    """So that 19.90 does not become 19.9."""


_decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number).decode


def parsed(text: str, limit: float = PARSE_LIMIT) -> Any:
    """The object or list that a text holds. None if it is too long or too deep to walk."""
    if len(text) > limit or text[:40].lstrip()[:1] not in ("{", "["):
        return None
    try:
        data = _decode(text)
    except (ValueError, RecursionError):
        return None
    may_be_deep = text.count("{") + text.count("[") > MAX_DEPTH
    return None if may_be_deep and _is_too_deep(data) else data


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_DEPTH):
        inner = chain.from_iterable(x.values() if isinstance(x, dict) else x for x in level)
        level = [value for value in inner if isinstance(value, (dict, list))]
    return bool(level)


def written(data: Any) -> str:
    if isinstance(data, dict):
        return (
            "{" + ", ".join(f"{dump(key)}: {written(inner)}" for key, inner in data.items()) + "}"
        )
    if isinstance(data, list):
        return "[" + ", ".join(map(written, data)) + "]"
    return data if isinstance(data, Number) else dump(data)
