"""Copy a caller's messages, which may be an SDK's objects, and edit the copies by path.

It also reads the JSON within them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

from memory_messages import Edits, Insert, Path

__all__: list[str] = []  # for the library's own use

MAX_DEPTH = 100

_CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def is_gemini_object(value: Any) -> bool:
    return type(value).__module__.startswith("google.genai")


def is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _fields_of(value: Any, is_data: bool = False) -> Any:
    """An SDK's object as a dict, with the keys that its client would send. Data keeps them all."""
    if is_record(value):
        found = {f.name: getattr(value, f.name, None) for f in fields(value)}
        if type(value).__module__.startswith("pydantic_ai."):
            found.pop("metadata", None)  # it is the application's own, and may hold anything
        return found
    if not hasattr(value, "model_dump"):
        return value
    by_alias, exclude = not is_gemini_object(value), getattr(value, "__api_exclude__", None)
    try:
        return value.model_dump(exclude_none=not is_data, by_alias=by_alias, exclude=exclude)
    except TypeError:  # not pydantic's method
        return value.model_dump(exclude_none=True)


def plain(value: Any, depth: int = 0, is_data: bool = False) -> Any:
    """Copy a value deeply, turning an SDK's objects into dicts."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    if type(value) not in (dict, list):  # a model within a dataclass is what a tool returned
        value, is_data = _fields_of(value, is_data), is_data or is_record(value)
    if isinstance(value, (dict, Mapping)):
        return {key: plain(inner, depth + 1, is_data) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner, depth + 1, is_data) for inner in value]
    return value


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def dump(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # a key that JSON cannot have, in what a tool returned
        return str(value)


def _with_edit(holder: Any, path: Path, value: Any) -> Any:
    """A copy with one edit made. Whatever is off the path is shared."""
    key = path[0]
    if is_record(holder) or is_gemini_object(holder):
        holder = copy(holder)
        inner = _with_edit(getattr(holder, key), path[1:], value) if path[1:] else value
        object.__setattr__(holder, key, inner)
        return holder
    holder = list(holder) if isinstance(holder, (list, tuple)) else dict(_fields_of(holder))
    if path[1:]:
        holder[key] = _with_edit(holder[key], path[1:], value)
    elif value is None:
        del holder[key]
    elif isinstance(value, Insert):
        place = math.ceil(min(key, len(holder)))
        holder[place:place] = value.blocks
    elif isinstance(key, int) and isinstance(holder[key], dict) and isinstance(value, dict):
        holder[key] = value | {k: v for k, v in holder[key].items() if k in _CACHE_MARKERS}
    else:
        holder[key] = value
    return holder


def edited(raw: Any, edits: Edits, make_block: Callable[[Any], Any] = plain) -> Any:
    """A copy of a message with the edits made. Later paths go first, so earlier ones hold."""
    for path in sorted(edits, key=lambda path: [(type(k) is str, k) for k in path], reverse=True):
        value = edits[path]
        if isinstance(value, Insert):
            value = Insert([make_block(block) for block in value.blocks])
        else:
            value = make_block(value) if len(path) == 2 and type(value) is dict else plain(value)
        raw = _with_edit(raw, path, value)
    return raw


# ---- JSON, with its numbers as they were written -----------------------------------------------

_MOST_JSON_CHARS = 300_000  # parsing takes ten times a text's size


class Number(str):
    """So that 19.90 does not become 19.9."""


_decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number).decode


def parsed(text: str, limit: float = _MOST_JSON_CHARS) -> Any:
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
