"""Paragraphs, sentences, lines and cuts of a text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

__all__: list[str] = []  # for the library's own use

Span = tuple[int, int]

SCAN_LIMIT = 60_000  # characters of one text that are read for its words and values
LONG_LINE = 300
LONG_PARAGRAPH, _SHORT_PARAGRAPH = 800, 25

_ABBREVIATIONS = r"\w [A-Z][a-z] Mrs Prof vs etc bzw ca approx incl".split()
_FULL_STOP = r"\.(?<!^\d\d\.)" + "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(rf"(?:{_FULL_STOP}|[!?])[*\"')]* |[。！？\n]", re.MULTILINE)
_BLOCK = re.compile(  # fenced code, or the lines up to a blank one
    r"^[ \t]*```.*?(?:\n[ \t]*```[^\n]*|\Z)|\S.*?(?=\n[ \t\r]*(?:\n|```)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_IS_HEADING = re.compile(r"#+ [^\n]*|\*\*[^\n*]*\*\*:?").fullmatch


def _stripped(text: str, start: int, end: int) -> Span:
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())


def sentences(text: str, start: int = 0, end: int = SCAN_LIMIT) -> list[Span]:
    """The sentences in a stretch of text. A line's end is a sentence's end too."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, end)]
    bounds = pairwise([start, *ends, min(end, len(text))])
    spans = (_stripped(text, low, high) for low, high in bounds)
    return [(low, high) for low, high in spans if low < high]


def is_code(text: str, span: Span) -> bool:
    return text.startswith("```", span[0])


def paragraphs(text: str, end: int = SCAN_LIMIT) -> list[Span]:
    """Passages that can be read alone. A heading or a lead-in stays with what it introduces."""
    found: list[Span] = []
    for block in _BLOCK.finditer(text, 0, end):
        first, *rest = _pieces(text, _stripped(text, *block.span()))
        if found and _introduces(text, found[-1], first):
            first = (found.pop()[0], first[1])
        found += [first, *rest]
    return found


def _introduces(text: str, lead: Span, following: Span) -> bool:
    if following[1] - lead[0] > 2 * LONG_PARAGRAPH:
        return False
    if is_code(text, following) and following[1] - following[0] > LONG_LINE:
        return False
    if lead[1] - lead[0] < _SHORT_PARAGRAPH:  # "Done!"
        return True
    last_line = text[slice(*lead)].rpartition("\n")[2]
    return last_line.rstrip("*").endswith((":", "：")) or bool(_IS_HEADING(last_line))


def _pieces(text: str, block: Span) -> list[Span]:
    """A long block in runs of whole lines, or of whole sentences where one line is too long."""
    start, end = block
    pieces = []
    while end - start > LONG_PARAGRAPH and not is_code(text, block):
        stop = text.rfind("\n", start, start + LONG_PARAGRAPH)
        if stop < 0:
            whole = sentences(text, start, start + LONG_PARAGRAPH)[:-1]
            stop = whole[-1][1] if whole else end
        if stop == end:
            break
        pieces.append(_stripped(text, start, stop))
        start = _stripped(text, stop, end)[0]
    return [*pieces, (start, end)]


def stretches(text: str, span: Span, chars: int) -> Iterator[Span]:
    """A span in pieces of at most so many characters, which end at the best breaks there are."""
    start, end = span
    while start < end:
        stop = (
            end if end - start <= chars else max(start + 1, end_before(text, start, start + chars))
        )
        yield start, stop
        start = stop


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
