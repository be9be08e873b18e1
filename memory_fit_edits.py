"""What an edit did to a file's text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any

from memory_fit_calls import Intent
from memory_fit_shell import rewrites_file
from memory_fit_values import unescaped
from memory_secrets import one_line
from memory_text import SCAN_LIMIT, clip

__all__: list[str] = []  # for the library's own use

_WHOLE_TEXT_KEYS = ("content", "contents", "file_text")
_LINE_CHARS = 90
_TELLING_CHARS = 15  # a shorter line, such as a closing brace, stands in many places
_HAS_WORD = re.compile(r"\w\w").search
_PATCH_LINE = re.compile(r"^([-+])(?!-- |\+\+ )(.*)", re.MULTILINE).findall


def is_old_text(key: str) -> bool:
    return key.startswith("old")


def _lines(texts: Iterable[str]) -> list[str]:
    lines = (line.strip() for text in texts for line in text[:SCAN_LIMIT].splitlines())
    return [line for line in lines if line]


def _texts(arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The texts in a call, also where it makes a list of edits."""
    for key, given in arguments.items():
        if isinstance(given, str):
            yield key, given
        elif isinstance(given, list):
            edits = (edit for edit in given if isinstance(edit, dict))
            yield from ((k, v) for edit in edits for k, v in edit.items() if isinstance(v, str))


def _quoted(line: str) -> str:
    return f"`{clip(one_line(line), _LINE_CHARS)}`"


def _from_difference(old: str, new: str) -> tuple[str, str]:
    """Two long lines from just before they differ, or both might be clipped to the same words."""
    same = sum(takewhile(bool, map(str.__eq__, old, new)))
    start = old.rfind(" ", 0, max(0, same - _TELLING_CHARS))
    if max(len(old), len(new)) <= _LINE_CHARS or start < 0:
        return old, new
    return f"…{old[start:]}", f"…{new[start:]}"


class Edit:
    """The lines that a call took out of a file, and those that it put in."""

    def __init__(self, intent: Intent) -> None:
        texts = list(_texts(intent.arguments))
        self.old_texts = [text for key, text in texts if is_old_text(key)]
        self._old = _lines(self.old_texts)
        self._new = _lines(text for key, text in texts if key.startswith(("new", "insert")))
        self._whole = _lines(text for key, text in texts if key in _WHOLE_TEXT_KEYS)
        self.replaces_file = bool(self._whole) and not (self._old or self._new)
        if intent.command or not intent.files:
            self._old = self._new = self._whole = []
            self.replaces_file = rewrites_file(intent.command)
        elif not (self._old or self._new or self._whole):
            patch = _PATCH_LINE("\n".join(unescaped(text[:SCAN_LIMIT]) for _, text in texts))
            self._old = _lines(line for sign, line in patch if sign == "-")
            self._new = _lines(line for sign, line in patch if sign == "+")

    def alters(self, text: str) -> bool:
        """Whether it may have touched a text from that file."""
        lines = [line for line in self._old if len(line) > _TELLING_CHARS] or self._old
        return not lines or any(line in text for line in lines)

    @cached_property
    def summary(self) -> str:
        """The first line that it added, or else the first that it removed."""
        if self._whole:
            return f"wrote {len(self._whole)} lines" if len(self._whole) > 1 else ""
        old, new = set(self._old), set(self._new)
        removed = [line for line in self._old if line not in new and _HAS_WORD(line)]
        added = [line for line in self._new if line not in old and _HAS_WORD(line)]
        if len(removed) == len(added) == 1:
            return " became ".join(map(_quoted, _from_difference(removed[0], added[0])))
        if not (lines := added or removed):
            return ""
        more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
        if not added:
            return f"removed {_quoted(lines[0])}{more}"
        replaced = f", in place of {len(removed)}" if removed else ""
        return f"added {_quoted(lines[0])}{more}{replaced}"
