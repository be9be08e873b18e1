"""Cut a text to its own lines or records, around marks that say how much is missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from memory_fit_failures import json_error
from memory_fit_json import Number, parsed, written
from memory_fit_shell import FENCE
from memory_fit_values import VALUE, Fact, Walk, scan, values_text
from memory_secrets import masked
from memory_text import SCAN_LIMIT, Span, end_before, start_after

__all__: list[str] = []  # for the library's own use

Focus = Callable[[str], Sequence[Span]]  # the passages of a text to keep first, best first

MARK_CHARS = 36
_VALUES_SHARE, _MOST_VALUES_CHARS = 0.25, 200  # of an excerpt, for values from what it leaves out
_FIELD_CHARS, _FIELD_CHARS_PER_RECORD = 200, 60  # what a text inside JSON may take
_WHOLE_FIELDS, _WHOLE_ITEMS = 12, 3  # an object or an inner list of no more is never thinned


def _mark(text: str, start: int, end: int, ref: int) -> str:
    is_lines = text[start : start + 1] == "\n" or start == 0
    if is_lines and (lines := text.count("\n", start + 1, end)) > 1:
        return f"\n[… {lines:,} lines of #{ref} omitted …]\n"
    edge = "\n" if text[start : start + 1] == "\n" else " "
    return f"{edge}[… {end - start:,} characters of #{ref} omitted …]{edge}"


def _excerpt_text(text: str, chars: int, ref: int, wanted: Sequence[Span]) -> str:
    """The wanted passages in up to two thirds of the room, then the start and the end."""
    spans: list[Span] = []
    left = chars - MARK_CHARS
    for start, end in wanted:
        if left - (cost := end - start + MARK_CHARS) >= chars // (3 if spans else 20):
            spans.append((start, end))
            left -= cost
    left = max(0, left)
    head = end_before(text, 0, min(len(text), left * 2 // 3))
    tail = start_after(text, max(head, len(text) - (left - head)), len(text))
    if text.rfind("[… ", 0, head) > text.rfind(" …]", 0, head):  # an earlier excerpt's mark
        head = text.rfind("[… ", 0, head)
    if (closing := text.find("…]", tail)) >= 0 and text.find("[… ", tail, closing) < 0:
        tail = closing + 2
    pieces, at = [], 0
    for start, end in sorted([(0, head), *spans, (tail, len(text))]):
        if start - at > MARK_CHARS or (start > at and not text[at:start].isspace()):
            pieces.append(_mark(text, at, start, ref))
            at = start
        pieces.append(text[at:end])
        at = max(at, end)
    return "".join(pieces).strip()


class _Pruner:
    """Thins JSON to at most so many records in each list, and cuts its long texts to match."""

    def __init__(self, ref: int, focus: Focus) -> None:
        self._ref, self._focus = ref, focus
        self._orders: dict[int, list[Any]] = {}  # by the id of a list or an object

    def pruned(self, data: Any, width: int, depth: int = 0) -> Any:
        chars = _FIELD_CHARS + _FIELD_CHARS_PER_RECORD * width
        if isinstance(data, str) and len(data) > chars:
            return _excerpt_text(data, chars, self._ref, self._focus(data))
        if not isinstance(data, (dict, list)):
            return data
        is_object = isinstance(data, dict)
        keys: Iterable[Any] = data if is_object else range(len(data))
        limit = max(width, _WHOLE_FIELDS if is_object else _WHOLE_ITEMS if depth > 1 else 0)
        if len(data) > limit + 1:
            kept = set(self._order(data)[:limit])
            keys = [key for key in keys if key in kept]
        shown = {key: self.pruned(data[key], width, depth + 1) for key in keys}
        if missing := len(data) - len(shown):
            shown["…"] = f"[… {missing:,} of {len(data):,} entries of #{self._ref} omitted …]"
        return shown if is_object else list(shown.values())

    def _order(self, data: Any) -> list[Any]:
        """Its keys or places, with those that should stay first."""
        if id(data) not in self._orders:
            keys = data if isinstance(data, dict) else range(len(data))
            self._orders[id(data)] = sorted(keys, key=lambda key: self._rank(key, data[key]))
        return self._orders[id(data)]

    def _rank(self, key: Any, value: Any) -> int:
        """Failures and what is asked for, then an object's plain fields, such as a total."""
        is_in_focus = not isinstance(value, Number) and self._focus(written(value))
        if is_in_focus or json_error(value, is_read=False) is not None:
            return 0
        return 1 if isinstance(key, str) and not isinstance(value, (dict, list)) else 2


class Excerpts:
    """A text's own records, lines or sentences, at any length."""

    def __init__(self, text: str, ref: int, holds_command: bool = False) -> None:
        self._source = self._text = text
        self._ref, self._data = ref, parsed(text)
        if holds_command:  # it goes whole, since a mark inside it would get copied
            self._text = FENCE.sub(f"[… code of #{ref} omitted …]", text)

    def within(self, chars: int, focus: Focus) -> str:
        """In about `chars` characters. Some of them go to values from what is left out."""
        if len(self._source) <= max(chars, MARK_CHARS):
            return self._source
        if chars < MARK_CHARS:
            return f"[… #{self._ref} omitted …]"
        for_values = int(chars * _VALUES_SHARE)
        values = self.values(self._cut(chars - for_values, focus), for_values)
        return self._cut(chars - len(values), focus) + values

    def _cut(self, chars: int, focus: Focus) -> str:
        if len(self._text) <= chars:
            return self._text
        if self._data is None:
            return _excerpt_text(self._text, chars, self._ref, focus(self._text))
        best, low, high, pruner = "", 1, chars // 8, _Pruner(self._ref, focus)
        while low <= high:  # the most records that fit
            width = (low + high) // 2
            if len(shown := written(pruner.pruned(self._data, width))) <= chars:
                best, low = shown, width + 1
            else:
                high = width - 1
        return best or self._fields(chars)

    def _fields(self, chars: int) -> str:
        """If no record fits, values with their paths. A piece of the text would lose those."""
        opening, facts = f"[… #{self._ref} omitted, but for these values: ", list[Fact]()
        ranked = sorted(self._facts, key=lambda fact: (not fact.is_identifier, bool(fact.record)))
        for fact in ranked[: chars // 8]:
            if len(opening) + len(values_text([*facts, fact])) + 3 <= chars:
                facts.append(fact)
        return f"{opening}{values_text(facts)} …]" if facts else f"[… #{self._ref} omitted …]"

    @cached_property
    def _facts(self) -> list[Fact]:
        """The values of a JSON text, without its secrets."""
        text = masked(self._source[:SCAN_LIMIT])
        return [fact for fact in Walk(self._data).facts if fact.value in text]

    def values(self, shown: str, chars: int) -> str:
        """A line that names the commonest values that are not in `shown`, or nothing."""
        opening = f"\n[… the rest of #{self._ref} mentions "
        facts, left = [], min(chars, _MOST_VALUES_CHARS) - len(opening) - 3
        for fact in self._commonest if left > 0 else ():
            cost = len(fact.record) + len(fact.key) + len(fact.text) + (2 if fact.is_bare else 4)
            if cost <= left and fact.value not in shown:
                facts.append(fact)
                left -= cost
        return f"{opening}{values_text(facts)} …]" if facts else ""

    @cached_property
    def _commonest(self) -> list[Fact]:
        if self._data is not None:  # only names: the fields of its records could be mixed up
            names = dict.fromkeys(f.value for f in self._facts if f.is_bare or f.is_identifier)
            return [Fact(name, "", name) for name in names]
        text = masked(self._source[:SCAN_LIMIT])
        counts = Counter(VALUE.findall(text))
        return sorted(scan(text), key=lambda fact: -min(counts[fact.value], 4))
