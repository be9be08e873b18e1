"""Cut a tool's structured result into records, each on one line and without prose or secrets.

flights[2 of 3]: flight_number=HAT139, date=2024-05-20, price=189
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from memory_fit_calls import Action
from memory_messages import Number
from memory_secrets import is_secret_field, is_secret_name
from memory_text import SCAN_LIMIT, clip

__all__: list[str] = []  # for the library's own use

RECORD_CHARS = 350  # a longer one is split into the records within it
_LONGEST_RECORD = 500
_MOST_RECORDS = 100  # of one result

# What picks one thing out: a word with a digit in it, a file's name, or a code in capitals.
names_in = re.compile(
    r"(?<![\w.-])(?:(?=[\w-]{0,40}?(?:\d|\.[a-z]))[\w-][\w.-]{2,60}\w|[A-Z]{5,8}\b)"
).findall

_IS_SHORT = re.compile(r"[^\s\[\]{}]{1,160}|(?=.{,40}$)[^\s,=]+(?: [^\s,=]+){1,3}").fullmatch
_IS_SENTENCE = re.compile(  # a sentence can be written without spaces, too
    r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]{7}|[。，！？：\[\]{}\x00-\x1f\x7f-\x9f\u200b-\u200f]"
    r"|: |^[A-Za-z]+(?:[^A-Za-z\d/][A-Za-z]+){6}"
).search
_PAIR = re.compile(r"(?<!\S)(\w{1,30})=([^\s,;]{1,80}?)(?=[,;.] | +\w+=|[. \r]*$)", re.MULTILINE)
_FIELD = re.compile(r"^[ \t*•-]*(\w[\w ]{0,30})\**[:：]\** +(\S[^\n]{0,80}?)[ \r]*$", re.MULTILINE)


@lru_cache(4096)
def _is_value(text: str) -> bool:
    """Whether our lines may quote it: it is not somebody's words."""
    is_word = text.isalnum() and text.isascii() and len(text) < 80
    return is_word or (bool(_IS_SHORT(text)) and not _IS_SENTENCE(text))


def records_in(action: Action) -> Iterator[tuple[str, str]]:
    """Of JSON, of "Plan: Basic" or "plan=basic", or of one value. Each comes with its path."""
    text = action.output.strip()
    is_source = action.command or action.files or action.kind not in ("read", "change")
    if is_source or len(text) > SCAN_LIMIT or action.seems_failed or is_secret_name(action.head):
        return
    pairs = (pattern.findall(text) for pattern in (_FIELD, _PAIR))  # a label twice is two records
    if data := action.data or next((dict(p) for p in pairs if 0 < len(p) == len(dict(p))), None):
        records = (found for found in _json_records(data) if found[1].strip("…"))
        yield from islice(records, _MOST_RECORDS)
    elif text in ("[]", "{}") or (names_in(text) and _is_value(text)):
        yield "", text


def _rows(data: Any) -> list[Any]:
    """The records of a list, or of an object that holds each under one of its own values."""
    if isinstance(data, dict):
        is_keyed = all(isinstance(row, dict) and key in row.values() for key, row in data.items())
        return list(data.values()) if is_keyed else []
    return data if isinstance(data, list) and all(isinstance(r, (dict, list)) for r in data) else []


def _json_records(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """One record if it is short. Or else each row, or its own fields and then those with rows."""
    rows, text = _rows(data), _flat(data)
    if len(text) <= RECORD_CHARS or not (rows or isinstance(data, dict)):
        yield path, clip(text, _LONGEST_RECORD)
    elif rows:
        for number, row in enumerate(rows, 1):
            yield from _json_records(row, f"{path or 'item'}[{number} of {len(rows)}]")
    else:
        inner = {key: v for key, v in data.items() if _is_value(key) and _holds_rows(v)}
        yield path, clip(_flat({k: v for k, v in data.items() if k not in inner}), _LONGEST_RECORD)
        for key, value in inner.items():
            yield from _json_records(value, f"{path}.{key}" if path else key)


def _holds_rows(data: Any) -> bool:
    return bool(_rows(data)) or (isinstance(data, dict) and any(map(_holds_rows, data.values())))


def _flat(data: Any) -> str:
    """On one line, without prose or secrets. Rows that have the same keys give them once."""
    rows = _rows(data)
    if len(rows) > 1 and all(isinstance(r, dict) and list(r) == list(rows[0]) for r in rows):
        keys = list(filter(_is_value, rows[0]))
        cells = (", ".join(_field(key, row) for key in keys) for row in rows)
        return f"({', '.join(keys)}): {'; '.join(cells)}"
    if isinstance(data, dict) and not rows:
        texts = {key: _field(key, data) if _is_value(key) else "…" for key in data}
        fields = [f"{key}={text}" for key, text in texts.items() if text not in ("…", "null")]
        return ", ".join(fields + ["…"] * ("…" in texts.values()))
    return ", ".join(_field("", {"": value}) for value in rows or data)


def _field(key: str, record: Mapping[str, Any]) -> str:
    value = record[key]
    if is_secret_field(key, record):
        return "***"
    if isinstance(value, str):
        return value if isinstance(value, Number) or _is_value(value) else "…"
    if isinstance(value, (dict, list)):
        is_object = isinstance(value, Mapping) and not _rows(value)
        return f"{{{_flat(value)}}}" if is_object else f"[{_flat(value)}]"
    return "null" if value is None else str(value).lower()
