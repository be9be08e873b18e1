"""Lay out a level for each group as messages, with a note wherever some are missing."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

from memory_fit_ghosts import Action, Detail, Ghost, Quote
from memory_fit_history import History
from memory_fit_notes import (
    CHANGED_SINCE,
    SHORT_ROOT,
    SUMMARY,
    Row,
    indented,
    note,
    quoted,
    stored_root,
)
from memory_fit_recall import RECALL_TOOL
from memory_fit_values import Fact
from memory_messages import Entry
from memory_messages_order import Page, between_turns, reseated

__all__: list[str] = []  # for the library's own use


class Layout:
    """The groups that are shown, and the lines that stand for some of the others."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.meter = history.digests[0].settings.meter
        self.shown: dict[int, list[Entry]] = {}
        self.lines: dict[int, dict[Ghost, list[Fact]]] = {}  # each with the values that it shows
        self.marks_gaps = True
        self.summary = ""

    def has(self, k: int, ghost: Ghost) -> bool:
        """Whether a ghost has its line, or needs none."""
        return k in self.shown or ghost in self.lines.get(k, ())

    def text_of(self, ghost: Ghost, facts: Sequence[Fact] = ()) -> str:
        text = ghost.line(facts)
        root = isinstance(ghost, Action) and "/" in text and self.history.root
        return text.replace(root, SHORT_ROOT) if root else text

    @property
    def tail(self) -> int:
        """Where the unbroken end starts."""
        missing = (k for k in range(self.history.last, -1, -1) if k not in self.shown)
        return next(missing, -1) + 1

    @cached_property
    def _movable(self) -> set[int]:
        groups = self.history.groups
        is_amid = any(group.role == "system" for group in groups[1:])
        return between_turns(groups) if is_amid else set()

    def ghosted(self) -> frozenset[int]:
        """The indexes of the messages that a line stands for."""
        found = set[int]()
        for k in self.lines.keys() - self.shown.keys():
            found.update(ghost.ref for ghost in self.lines[k])
            if any(isinstance(ghost, Action) for ghost in self.lines[k]):
                found.add(self.history.groups[k].start)
        return frozenset(found)

    def in_place(self) -> list[Entry]:
        """The shown groups in order, with a note for each gap between them."""
        groups, page = self.history.groups, Page(self.meter)
        listed = sorted(self.lines.keys() - self.shown.keys())
        start, notes = 0, list[str]()
        for stop in [*sorted(self.shown), len(groups)]:
            if start < stop < len(groups) and groups[stop].role == "system":
                page.entries += self.shown[stop]  # one note covers both sides of it
                continue
            hidden = listed[bisect_left(listed, start) : bisect_left(listed, stop)]
            if start < stop and self.marks_gaps and (hidden or page.has_begun or self.summary):
                notes.append(self._note(start, stop, hidden, notes))
                page.add_note(notes[-1])
            page.add(self.shown.get(stop, []))
            start = stop + 1
        return reseated(page.entries, self._movable)

    def repeated(self) -> list[Entry]:
        """The shown groups out of their place, each exchange marked as an earlier one."""
        history, page = self.history, Page(self.meter)
        chosen = (k for k in sorted({*self.shown, *self.lines}) if history.openers[k] in self.shown)
        for opener, members in groupby(chosen, history.openers.__getitem__):
            group, changes = history.groups[opener], history.changes_before
            caveat = "; things have been changed since" if changes[-1] > changes[opener] else ""
            words = "\n".join(part.text for entry in self.shown[opener] for part in entry.parts)
            text = f"[#{group.start}, from earlier, repeated here{caveat}]\n{words}"
            message = group.entries[0].message
            page.add([self.meter.own(message.format.say("user", text, message.speaker))])
            for is_shown, run in groupby(list(members)[1:], self.shown.__contains__):
                if is_shown:
                    page.add([entry for k in run for entry in self.shown[k]])
                elif rows := [row for k in run for row in self._rows(k)]:
                    page.add_note(self._with_root(rows[0][0], rows[-1][0], "", rows, []))
            if page.awaits_reply:
                page.add_note(note(group.stop, group.stop, "", []))
        if page.entries:
            page.add_note("[end of what is repeated from earlier]")
            page.settle_notes()
        return page.entries

    def _note(self, start: int, stop: int, hidden: list[int], earlier: list[str]) -> str:
        history = self.history
        rows = [row for k in hidden for row in self._rows(k)]
        ghosts = (ghost for k in hidden for ghost in self.lines[k])
        listed = sum(isinstance(ghost, Action) and ghost.has_changed for ghost in ghosts)
        changes, requests = history.changes_before, history.requests_before
        counts = {
            "user message": requests[stop] - requests[start],
            "unlisted change": changes[stop] - changes[start] - listed,
        }
        missing = [f"{n} {what}{'s' if n > 1 else ''}" for what, n in counts.items() if n]
        unlisted = f", with {' and '.join(missing)}" if missing else ""
        if not earlier and history.digests[start].settings.can_recall:
            unlisted += f", but {RECALL_TOOL} fetches any omitted message by number or by query"
        last = history.groups[history.spoken_before(stop)].stop - 1
        if self.summary and stop >= self.tail:
            rows.append((last, indented(f"{SUMMARY}\n{self.summary}")))
        return self._with_root(history.groups[start].start, last, unlisted, rows, earlier)

    def _with_root(
        self, first: int, last: int, unlisted: str, rows: list[Row], earlier: list[str]
    ) -> str:
        """A note. The first to shorten a path says what is missing from it."""
        shortens = any(SHORT_ROOT in text for _, text in rows)
        is_first = shortens and not any(map(stored_root, earlier))
        return note(first, last, unlisted, rows, self.history.root if is_first else "")

    def _rows(self, k: int) -> Iterator[Row]:
        """A group's lines. The quotes of one message share one, and a detail joins its call's."""
        chosen = self.lines[k]
        for source, run in groupby(self.history.digests[k].ghosts, _quoted_text):
            ghosts = list(run)
            if source is None:
                lines = (g for g in ghosts if g in chosen and not isinstance(g, Detail))
                yield from ((ghost.ref, self._line(k, ghost)) for ghost in lines)
            elif not chosen.keys().isdisjoint(ghosts):
                yield ghosts[0].ref, quoted([g for g in ghosts if isinstance(g, Quote)], chosen)

    def _line(self, k: int, ghost: Ghost) -> str:
        facts = self.lines[k][ghost]
        text = self.text_of(ghost, facts)
        if not isinstance(ghost, Action):
            return text
        if ghost.detail in self.lines[k]:
            call, *values = map(str.strip, text.splitlines())
            return indented("\n".join([call, ghost.detail.line(), *values]))
        has_fields = "=" in ghost.stored or not all(fact.is_bare for fact in facts)
        if ghost.kind == "read" and has_fields and self.history.changed_since(k, ghost):
            return text.removesuffix(CHANGED_SINCE) + CHANGED_SINCE
        return text


def _quoted_text(ghost: Ghost) -> str | None:
    return ghost.source if isinstance(ghost, Quote) else None
