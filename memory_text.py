"""Lines, sentences and cuts of a text."""

from __future__ import annotations

import re

__all__: list[str] = []  # for the library's own use

SCAN_LIMIT = 60_000  # characters of one text that are searched for values, or indexed
Span = tuple[int, int]

LONG_LINE = 300


def line_at(text: str, start: int, end: int) -> Span:
    """The line that holds a match, or if that is long, the sentence or the words around it."""
    low, high = max(0, start - LONG_LINE // 2), min(len(text), end + LONG_LINE // 2)
    first = text.rfind("\n", low, start) + 1 or (low and min(start, start_after(text, low, start)))
    last = text.find("\n", end - 1, high)
    if last < 0:
        last = high if high == len(text) else max(end, end_before(text, end, high))
    return first, last


_BREAKS = ("\n", "}, ", "},", ". ", "。", "? ", "! ", ", ", " ")  # best first


def end_before(text: str, low: int, high: int) -> int:
    """Where to stop a passage that starts at `low` and may run to `high`."""
    for mark in _BREAKS:
        at = text.rfind(mark, low + (high - low) // (2 if mark != "\n" else 4), high)
        if at >= 0 and not (mark == " " and text[at - 1].isdigit()):
            return at + len(mark.rstrip())
    return low + len(re.sub(r"[!-~]+$", "", text[low:high])) if high - low < 200 else high


def start_after(text: str, low: int, high: int) -> int:
    for mark in _BREAKS:
        at = text.find(mark, low, high - (high - low) // (2 if mark != "\n" else 4))
        if at >= 0 and not (mark == " " and text[at - 1 : at].isdigit()):
            return at + len(mark)
    return high - len(re.sub(r"^[!-~]+", "", text[low:high])) if high - low < 200 else low


def clip(text: str, chars: int) -> str:
    """The first words of a line. Half a value would read as a whole, wrong one."""
    if len(text) <= chars:
        return text
    kept = re.sub(r"(?:\s+\S*\d)*\s+\S*$|[!-~]+$", "", text[: chars + 1])
    return f"{kept} …"
