"""Cut a text to its own lines or records, around marks that say how much is missing."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from memory_fit_calls import FENCE
from memory_fit_json import parsed, written
from memory_fit_outcomes import json_error
from memory_fit_values import VALUE, Fact, Walk, scan, values_text
from memory_messages import Part
from memory_messages_copies import MAX_DEPTH, dump
from memory_secrets import masked
from memory_text import LONG_LINE, SCAN_LIMIT, Span, end_before, start_after

__all__: list[str] = []  # for the library's own use

Focus = Callable[[str], Sequence[Span]]  # the passages of a text to keep first, best first

_MARK_CHARS = 36

_VALUES_SHARE = 0.25


def _mark(text: str, start: int, end: int, ref: int) -> str:
    is_lines = text[start : start + 1] == "\n" or start == 0
    if is_lines and (lines := text.count("\n", start + 1, end)) > 1:
        return f"\n[… {lines:,} lines of #{ref} omitted …]\n"
    edge = "\n" if text[start : start + 1] == "\n" else " "
    return f"{edge}[… {end - start:,} characters of #{ref} omitted …]{edge}"


def _excerpt_text(text: str, chars: int, ref: int, wanted: Sequence[Span]) -> str:
    """The wanted passages in up to two thirds of the room, then the start and the end."""
    spans: list[Span] = []
    left = chars - _MARK_CHARS
    for start, end in wanted:
        if left - (cost := end - start + _MARK_CHARS) >= chars // (3 if spans else 20):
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
        if start - at > _MARK_CHARS or (start > at and not text[at:start].isspace()):
            pieces.append(_mark(text, at, start, ref))
            at = start
        pieces.append(text[at:end])
        at = max(at, end)
    return "".join(pieces).strip()


def _pruned(data: Any, width: int, ref: int, focus: Focus, depth: int = 0) -> Any:
    """JSON with at most `width` records in each list, and its long texts cut to match."""
    if isinstance(data, str) and len(data) > (chars := 200 + 60 * width):
        return _excerpt_text(data, chars, ref, focus(data))
    if not isinstance(data, (dict, list)):
        return data
    if depth > MAX_DEPTH:
        return f"[… part of #{ref} omitted …]"
    items = list(data.items() if isinstance(data, dict) else enumerate(data))
    least = 12 if isinstance(data, dict) else 3 if depth > 1 else 0  # so that a record stays whole
    limit = max(width, least)
    if len(items) > limit + 1:
        ranked = sorted(items, key=lambda item: _dispensable(item, focus))
        kept = {key for key, _ in ranked[:limit]}
        items = [item for item in items if item[0] in kept]
    shown = {key: _pruned(inner, width, ref, focus, depth + 1) for key, inner in items}
    if len(shown) < len(data):
        shown["…"] = f"[… {len(data) - len(shown):,} of {len(data):,} entries of #{ref} omitted …]"
    return shown if isinstance(data, dict) else list(shown.values())


def _dispensable(item: tuple[Any, Any], focus: Focus) -> int:
    """Failures and what is asked for stay first, then an object's plain fields, such as a total."""
    key, value = item
    fields = value if isinstance(value, dict) else {}
    if json_error(fields, is_read=False) is not None or focus(written(value)):
        return 0
    return 1 if isinstance(key, str) and not isinstance(value, (dict, list)) else 2


class Excerpts:
    """A text's own records, lines or sentences, at any length."""

    def __init__(self, text: str, ref: int, kind: str = "") -> None:
        self._source = self._text = text
        self._ref, self._is_code = ref, bool(kind)
        self._data = parsed(text)
        if kind == "command":  # it goes whole, since a mark inside it would get copied
            self._text = FENCE.sub(f"[… code of #{ref} omitted …]", text)

    def within(self, chars: int, focus: Focus) -> str:
        """In about `chars` characters. Some of them go to values from what is left out."""
        if len(self._source) <= max(chars, _MARK_CHARS):
            return self._source
        if chars < _MARK_CHARS:
            return f"[… #{self._ref} omitted …]"
        for_values = int(chars * _VALUES_SHARE)
        if not self._is_code:  # the names in code are what the next edit uses
            for_values = min(for_values, LONG_LINE)
        values = self.values(self._cut(chars - for_values, focus), for_values)
        return self._cut(chars - len(values), focus) + values

    def _cut(self, chars: int, focus: Focus) -> str:
        if len(self._text) <= chars:
            return self._text
        if self._data is None:
            return _excerpt_text(self._text, chars, self._ref, focus(self._text))
        best, low, high = "", 1, chars // 8
        while low <= high:  # the most records that fit
            width = (low + high) // 2
            if len(shown := written(_pruned(self._data, width, self._ref, focus))) <= chars:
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
        facts, left = [], chars - len(opening) - 3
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


def _object_in(part: Part) -> dict[str, Any] | None:
    try:
        data = json.loads(part.text)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def longest_arguments(part: Part, chars: int) -> list[str]:
    """The arguments to leave out of a call, so that it has about this length."""
    if (data := _object_in(part)) is None:
        return ["input"]
    lengths = {key: len(key) + len(dump(value)) + 6 for key, value in data.items()}
    dropped = []
    while lengths and sum(lengths.values()) > chars:
        key = max(lengths, key=lengths.__getitem__)
        if lengths.pop(key) > 2 * _MARK_CHARS or not chars:  # a short one saves nothing
            dropped.append(key)
    return dropped


def without_arguments(part: Part, names: Sequence[str]) -> tuple[str, Any]:
    """A call's text and raw value, with the other arguments exactly as they were."""
    if (data := _object_in(part)) is None:
        return part.stand_in, part.stand_in
    if not names:
        return part.text, part.text
    kept = {key: value for key, value in data.items() if key not in names}
    if isinstance(part.stand_in, dict):
        return dump(kept), kept
    exact = parsed(part.text) or data
    text = written({key: exact[key] for key in kept})
    return text, text


def water_level(sizes: Sequence[int], total: int) -> int:
    """The highest cap under which the sizes sum to at most `total`."""
    for i, tokens in enumerate(sorted(sizes)):
        if tokens * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= tokens
    return max(sizes, default=0)
