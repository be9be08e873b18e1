"""Write the note that stands for a gap, and read one that a caller stored."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import get_args

from memory_fit_calls import Intent, intent_of, is_shell
from memory_fit_ghosts import Action, Ghost, Quote
from memory_fit_outcomes import Outcome, Status

__all__: list[str] = []  # for the library's own use

SUMMARY = "summary of earlier messages:"
CHANGED_SINCE = " (may have changed since)"
LEFT_OUT = "[…]"
SHORT_ROOT = "…/"
_ROOT = f"# {SHORT_ROOT} stands for "
_INDENT = "\n  "  # every further line is indented, so that no text can close a note or forge a line

Row = tuple[int, str]  # a message's index, and the line for it


def indented(text: str) -> str:
    return _INDENT.join(line.rstrip() for line in text.splitlines() if line.strip())


def quoted(quotes: Sequence[Quote], chosen: Container[Ghost]) -> str:
    """The line for the chosen paragraphs of one message, with a mark for each run of the others."""
    pieces = []
    for is_chosen, run in groupby(quotes, chosen.__contains__):
        if not is_chosen:
            pieces.append(LEFT_OUT)
            continue
        first, *rest = run
        text = first.without_secrets
        for before, quote in pairwise([first, *rest]):
            between = quote.source[before.span[1] : quote.span[0]]
            text += (f"\n{LEFT_OUT}\n" if between.strip() else between) + quote.without_secrets
        pieces.append(text)
    return f"{quotes[0].speaker} said: " + indented("\n".join(pieces))


def note(first: int, last: int, unlisted: str, rows: Iterable[Row], root: str = "") -> str:
    """What stands for the messages from `first` to `last`. A line said twice running is merged."""
    lines = [_ROOT + root] if root else []
    for text, run in groupby(rows, itemgetter(1)):
        refs = [ref for ref, _ in run]
        times = f"{len(refs)} times " if len(refs) > 1 else ""
        lines.append(f"{_numbers(refs[0], refs[-1])} {times}{text}")
    opening = f"[{_numbers(first, last)} omitted{unlisted}"
    return "\n".join([f"{opening}:", *lines, "]"]) if lines else f"{opening}]"


def _numbers(first: int, last: int) -> str:
    return f"#{first}-{last}" if last > first else f"#{first}"


# ---- Stored notes, of this release or an earlier one -------------------------------------------

_LINE = re.compile(r"^((?:#\d+(?:-\d+)? )+)(?:(\d{1,4}) times )?(.*(?:\n .*)*)", re.MULTILINE)
_QUOTE = re.compile(r'(I(?: \(.*?\))?) said(?:: (.*)| "(.*)")', re.DOTALL).fullmatch
_CALL = re.compile(r"([\w.:/-]+)\((.*?(?=\) -> )|.*?(?=\)(?:[:;] |\n|$)))\)(?: -> (.*))?").match


def stored_ghosts(ref: int, note: str) -> Iterator[Ghost]:
    """The lines of a note that a caller stored. They now stand in message `ref`."""
    for line in _stored_lines(note):
        if said := _QUOTE(line):
            text = (said[2] or said[3] or "").replace(_INDENT, "\n")
            for piece in re.finditer(rf"(?s)\S.*?(?=\n{re.escape(LEFT_OUT)}|\Z)", text):
                start = piece.start() + (len(LEFT_OUT) + 1) * piece[0].startswith(LEFT_OUT)
                if start < piece.end():
                    yield Quote(ref, text, (start, piece.end()), speaker=said[1])
        elif not line.startswith(SUMMARY):  # the next summary takes its place
            yield _stored_action(ref, line)


def _stored_lines(note: str) -> Iterator[str]:
    if note.startswith("[ghost:"):  # the first release's, whose sources had no sure meaning
        for line in reversed(note.splitlines()[1:-1]):
            source, _, trace = line.partition(": ")
            pairs = (pair.partition("=") for pair in trace.split(", "))
            fields = (f"{key}={value}" for key, _, values in pairs for value in values.split("|"))
            yield f"{source} mentioned {', '.join(fields)}"
    for refs, times, line in _LINE.findall(note):
        yield from [line] * int(times or len(refs.split()))
    yield from re.findall(r'^\[#[^\n;]*; (I said ".*")\]', note, re.MULTILINE)


def _stored_action(ref: int, line: str) -> Action:
    if not (call := _CALL(line)):
        return Action(ref, Intent("", "read", line), Outcome(""), stored=line)
    tool, given, ending = call.groups("")
    status: Status = next((s for s in get_args(Status) if s and ending.startswith(s)), "")
    intent = intent_of(tool, {"command": given.removeprefix("… ")} if is_shell(tool) else {})
    kind = intent.kind if ending and intent.kind in ("change", "check", "chore") else "read"
    subjects = [] if intent.command else given.split(", ")[:1]
    intent = Intent(tool, kind, f"{tool}({given})", subjects=subjects, command=intent.command)
    return Action(ref, intent, Outcome(status), stored=line)


def stored_count(note: str, what: str) -> int:
    """How many user messages, or unlisted changes, a stored note says that it stands for."""
    return sum(map(int, re.findall(rf"^\[#[^\n;:]*?(\d+) {what}", note, re.MULTILINE)))


def stored_root(note: str) -> str:
    found = re.search(rf"^{_ROOT}(.*)", note, re.MULTILINE)
    return found[1] if found else ""
