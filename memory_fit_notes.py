"""Write the note that stands for a gap, and read one that a caller stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from memory_fit_calls import SHELLS, command_kind, kind_of, name_words
from memory_fit_ghosts import CHANGED_SINCE, SUMMARY, Ghost
from memory_fit_values import Fact

__all__: list[str] = []  # for the library's own use


def stored_ghosts(ref: int, note: str) -> Iterator[Ghost]:
    """The lines of a note that a caller stored. They now stand in message `ref`."""
    if note.startswith("[ghost:"):  # as release 0.1 wrote it; its sources had no sure meaning
        for line in reversed(note.splitlines()[1:-1]):
            source, _, trace = line.partition(": ")
            for pair in trace.split(", "):
                key, _, values = pair.partition("=")
                text = "\n".join(f"{key}={value}" for value in values.split("|"))
                ghost = Ghost(ref, "mention", f"{source} mentioned", text)
                ghost.found = [Fact(value, key, value) for value in values.split("|") if value]
                yield ghost
        return
    lines = re.findall(r"^((?:#\d+ )+)(.*(?:\n .*)*)", note, re.MULTILINE)
    for refs, line in lines or re.findall(r'(; )(I said ".*")\]', note):
        if not line.startswith(SUMMARY):  # the next summary takes its place
            yield from (_stored_line(ref, line) for _ in refs.split())


_STORED_LINE = re.compile(
    r"(?P<head>(?:the \w+|\S+) mentioned"
    r"|(?P<tool>[\w.:/-]+)\((?P<given>.*?(?=\) -> )|.*?(?=\)(?:[:;] |\n|$)))\))"
    r"(?: -> (?P<outcome>(?:ok|ran|returned)(?=: )|.*?(?=; \S+=|\n|$)))?[:;]? ?(?P<values>(?s:.*))"
).fullmatch
_BEFORE_NAMES = re.compile(r"(?:^|[;\n] +)(?:mentions|seen in this file:) ").split
_STORED_FIELD = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|,(?! )|[^,\n])+").findall


def _stored_line(ref: int, line: str) -> Ghost:
    """A ghost that writes the same line again, and whose values can fade one by one."""
    if not (found := _STORED_LINE(line.removesuffix(CHANGED_SINCE))):
        return Ghost(ref, "quote" if line.startswith("I said") else "read", line, is_stored=True)
    kind, outcome = "read" if found["tool"] else "mention", found["outcome"] or ""
    is_shell = kind == "read" and not SHELLS.isdisjoint(name_words(found["tool"]))
    if outcome:
        command = found["given"].removeprefix("… ")
        is_change = (command_kind(command) if is_shell else kind_of(found["tool"], {})) == "change"
        kind = "change" if is_change else "read"
    ghost = Ghost(ref, kind, found["head"], outcome=outcome, is_stored=True, is_shell=is_shell)
    ghost.was_changed = line.endswith(CHANGED_SINCE)
    ghost.subjects = [] if is_shell else (found["given"] or "").split(", ")[:1]
    fields, *names = _BEFORE_NAMES(re.sub(r"\n +(?:arguments|result): ", ", ", found["values"]))
    ghost.found = [Fact(name, "", name) for listed in names for name in listed.split(", ")]
    for text in filter(None, map(str.strip, _STORED_FIELD(fields))):
        values = re.findall(r"(?:[=\[]|, (?![^=,]*=)|^(?!.*[=\[]))([^,\[\]{}=]+)", text)
        ghost.found += [Fact(value, record=text) for value in values]
    return ghost


def stored_count(note: str, what: str) -> int:
    """How many user messages, or unlisted changes, a stored note says that it stands for."""
    found = re.match(rf"[^\n;:]*?(\d+) {what}", note)
    return int(found[1]) if found else 0


def note(first: int, last: int, unlisted: str, lines: Iterable[tuple[int, str]]) -> str:
    """What stands for the messages from `first` to `last`. A line said twice running is merged."""
    merged = [([ref for ref, _ in run], text) for text, run in groupby(lines, itemgetter(1))]
    opening = f"[#{first}{f'-{last}' if last > first else ''} omitted{unlisted}"
    if len(merged) == 1:
        ((refs, text),) = merged
        if refs == [last] and text.startswith("I said"):
            return f"{opening}; {text}]"
    body = "".join(f"\n{' '.join(f'#{ref}' for ref in refs)} {text}" for refs, text in merged)
    return f"{opening}:{body}\n]" if body else f"{opening}]"
