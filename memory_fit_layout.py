"""A draft: a level for each group, laid out with a note wherever messages are missing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from memory_fit_ghosts import CHANGED_SINCE, RECALL_TOOL, SUMMARY, Ghost
from memory_fit_history import ANSWERS, Home, Line, Story
from memory_fit_notes import note
from memory_fit_tuning import FADED_SHARE, PATIENCE, SHORT_REPLY_TOKENS, quote_chars
from memory_fit_values import Fact
from memory_messages import MESSAGE_TOKENS, Entry, last_spoken, size
from memory_messages_meter import Meter
from memory_messages_order import reseated

_all__: list[str] = []  # for the library's own use


class NoRoom(ValueError):
    """What has to stay does not fit."""


class Plan(NamedTuple):
    """What to send, and what became of the history's messages."""

    entries: list[Entry]
    reasons: Mapping[int, str]  # by index, for the messages that a compaction chose to show
    ghosted: frozenset[int] = frozenset()  # indexes of those that a line stands for
    compacted_at: int = 0  # the length of the history at its last compaction
    summary: str = "none"  # what came of summarising then


@dataclass
class _Bundle:
    """Groups and lines that are shown together or not at all."""

    shown: dict[int, list[Entry]] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)


class _Step(NamedTuple):
    """One addition to a draft, with what it takes to undo it."""

    tokens: float
    replaced: dict[int, list[Entry] | None]
    lines: list[Line]
    home: Home | None = None


def _added_text(fact: Fact, is_new_record: bool) -> str:
    """About what a value adds to its line."""
    if not fact.text:
        return fact.record if is_new_record else ""
    text = f"{fact.key}={fact.text}, " if fact.key else f"{fact.text}, "
    if not is_new_record:
        return text
    return text + ("mentions" if fact.is_bare else fact.record)


class Draft:
    """A level for each group. `used` is an estimate, until `measure` makes it exact."""

    def __init__(self, story: Story, meter: Meter, room: int) -> None:
        self.story, self._meter, self._room = story, meter, room
        self.shown: dict[int, list[Entry]] = {}
        self.reasons: dict[int, str] = {}
        self.lines: dict[int, dict[Ghost, list[Fact]]] = {}
        self.long_quotes: set[Ghost] = set()
        self.used = 0.0
        self.entries: list[Entry] = []  # as last measured
        self.marks_gaps = True
        self.summary = ""
        self.steps: list[_Step] = []
        self._line_tokens: Counter[int] = Counter()  # by group
        self._gap_tokens = MESSAGE_TOKENS + meter.count("[#100-200 omitted:\n]")

    def bundle(self, shown: Mapping[int, list[Entry]]) -> _Bundle:
        """These groups, with all that a reader needs so as not to misread them."""
        bundle, story = _Bundle(dict(shown)), self.story
        waiting = list(shown)
        for k in waiting:
            if k in self.shown or story.groups[k].role == "system":
                continue
            beside = [story.openers[k], story.groups[k].needs]
            if story.groups[k].role == "user":
                ending = story.ending(k)
                lead_in = story.lead_in(k)
                bundle.lines += ending + lead_in
                if ANSWERS(story.groups[k].words) and len(story.groups[k].words) < 30:
                    self.long_quotes.update(ghost for _, ghost in lead_in)  # it says nothing itself
                beside += [j for j, _ in ending if self._is_short_reply(j, k)]
                beside += story.corrections(k) if len(waiting) < PATIENCE else []
            for j in beside:
                if j is not None and j >= 0 and j not in self.shown and j not in bundle.shown:
                    bundle.shown[j] = story.turns[j].within(max(60, FADED_SHARE * self._room / 2))
                    waiting.append(j)
        return bundle

    def _is_short_reply(self, k: int, request: int) -> bool:
        """Whether a reply takes hardly more room than a note that quotes it."""
        turn = self.story.turns[k]
        return k == request + 1 and turn.group.is_reply and turn.tokens <= SHORT_REPLY_TOKENS

    def shows(self, k: int, entries: list[Entry]) -> bool:
        """Whether a group is shown at this level at least."""
        return k in self.shown and size(self.shown[k]) >= size(entries)

    def show(self, k: int, entries: list[Entry], reason: str, ceiling: float) -> bool:
        """Show a group at this level at least. Say whether it now is."""
        if self.shows(k, entries):
            return True
        if self.story.groups[k].stored:
            return False
        return self.add(self.bundle({k: entries}), reason, ceiling)

    def add(self, bundle: _Bundle, reason: str, ceiling: float) -> bool:
        lines = [line for line in dict.fromkeys(bundle.lines) if self._lacks(line, bundle)]
        line_tokens = [self._meter.count(f"#100 {self._text(ghost)}\n") for _, ghost in lines]
        tokens = sum(line_tokens) + self._gap_tokens * self._more_gaps(bundle.shown)
        for k, entries in bundle.shown.items():
            before = size(self.shown[k]) if k in self.shown else self._line_tokens[k]
            tokens += size(entries) - before
        if self.used + tokens > ceiling and tokens > 0:
            return False
        self.steps.append(_Step(tokens, {k: self.shown.get(k) for k in bundle.shown}, lines))
        self.used += tokens
        self.shown.update(bundle.shown)
        for k in bundle.shown:
            self.reasons.setdefault(k, reason)
        for (k, ghost), cost in zip(lines, line_tokens):
            self.lines.setdefault(k, {})[ghost] = []
            self._line_tokens[k] += cost
        return True

    def add_line(self, line: Line, ceiling: float) -> bool:
        return not self._lacks(line) or self.add(_Bundle(lines=[line]), "", ceiling)

    def add_fact(self, k: int, ghost: Ghost, fact: Fact, ceiling: float) -> bool:
        facts = self.lines.get(k, {}).get(ghost, [])
        is_new_record = all(fact.record != other.record for other in facts)
        tokens = max(0, self._meter.count(_added_text(fact, is_new_record)) - 0.5)
        if self.used + tokens > ceiling or not self.add_line((k, ghost), ceiling - tokens):
            return False
        if tokens:
            self.lines[k][ghost].append(fact)
            self.steps.append(_Step(tokens, {}, [], Home(k, ghost, fact)))
            self.used += tokens
            self._line_tokens[k] += int(tokens)
        return True

    def undo(self) -> None:
        step = self.steps.pop()
        self.used -= step.tokens
        for k, entries in step.replaced.items():
            if entries is None:
                del self.shown[k], self.reasons[k]
            else:
                self.shown[k] = entries
        for k, ghost in step.lines:
            del self.lines[k][ghost]
            if not self.lines[k]:
                del self.lines[k], self._line_tokens[k]
        if step.home:
            self.lines[step.home.group][step.home.ghost].pop()

    def is_listed(self, line: Line) -> bool:
        return line[0] not in self.shown and line[1] in self.lines.get(line[0], ())

    def _lacks(self, line: Line, bundle: _Bundle | None = None) -> bool:
        k, ghost = line
        is_shown = k in self.shown or (bundle is not None and k in bundle.shown)
        return not is_shown and ghost not in self.lines.get(k, ())

    def _more_gaps(self, shown: Iterable[int]) -> int:
        """How the number of gaps changes if these groups are shown too."""
        added, change = set[int](), 0
        for k in (k for k in shown if k not in self.shown):
            beside = [j for j in (k - 1, k + 1) if 0 <= j < len(self.story.groups)]
            change += sum(j not in self.shown and j not in added for j in beside) - 1
            added.add(k)
        return change

    def _text(self, ghost: Ghost, facts: Sequence[Fact] = ()) -> str:
        return ghost.line(facts, quote_chars(self._room) if ghost in self.long_quotes else 0)

    def lengthen(self, ghost: Ghost, ceiling: float) -> bool:
        """Give a quote its opening sentences."""
        before = self._meter.count(self._text(ghost))
        self.long_quotes.add(ghost)
        if self.used + (tokens := self._meter.count(self._text(ghost)) - before) > ceiling:
            self.long_quotes.remove(ghost)
            return False
        self.used += tokens
        return True

    @property
    def left(self) -> int:
        """How many groups stand before the unbroken end."""
        return next((k + 1 for k in range(self.story.last, -1, -1) if k not in self.shown), 0)

    def measure(self) -> int:
        self.entries = self.layout()
        self.used = tokens = size(self.entries)
        return tokens

    def layout(self) -> list[Entry]:
        """The shown groups in order, with a note for each gap between them."""
        page, start = _Page(self._meter), 0
        listed = iter(sorted(k for k in self.lines if k not in self.shown))
        k = next(listed, math.inf)
        hidden: list[int] = []
        is_first = True
        for stop in [*sorted(self.shown), len(self.story.groups)]:
            while k < stop:
                hidden.append(int(k))
                k = next(listed, math.inf)
            is_system = stop in self.shown and self.story.groups[stop].role == "system"
            if is_system and start < stop:  # one note covers both sides of it
                page.entries += self.shown[stop]
                continue
            if start < stop and self.marks_gaps and (hidden or page.has_begun or self.summary):
                page.add_note(self._note(start, stop, hidden, is_first))
                is_first = False
            page.add(self.shown.get(stop, []))
            start, hidden = stop + 1, []
        return reseated(page.entries, self.story.between_turns)

    def layout_again(self, later_changes: int) -> list[Entry]:
        """The shown groups out of their place, each exchange marked as an earlier one."""
        page, story = _Page(self._meter), self.story
        for opener, members in groupby(sorted(self.shown), story.openers.__getitem__):
            first, *steps = members
            message = story.groups[first].entries[0].message
            words = "\n".join(part.text for entry in self.shown[first] for part in entry.parts)
            changes = later_changes + story.changes_before[-1] - story.changes_before[opener]
            caveat = "; things have been changed since" if changes else ""
            text = f"[#{story.groups[opener].start}, from earlier, repeated here{caveat}]\n{words}"
            page.add([self._meter.own(message.format.say("user", text, message.speaker))])
            for k in steps:
                page.add(self.shown[k])
            for k, ghost in story.ending(opener):
                if k not in self.shown:
                    page.add_note(note(ghost.ref, ghost.ref, "", [(ghost.ref, self._text(ghost))]))
        if page.entries:
            page.add_note("[end of what is repeated from earlier]")
            page.add_before_user()
        return page.entries

    def _note(self, start: int, stop: int, hidden: list[int], is_first: bool) -> str:
        story = self.story
        lines = []
        ghosts = [(k, g) for k in hidden for g in story.turns[k].ghosts if g in self.lines[k]]
        for k, ghost in ghosts:
            text, facts = self._text(ghost, self.lines[k][ghost]), self.lines[k][ghost]
            has_fields = ghost.kind == "read" and not all(fact.is_bare for fact in facts)
            if has_fields and (ghost.was_changed or story.changed_since(k, ghost)):
                text += CHANGED_SINCE
            lines.append((ghost.ref, text))
        listed = sum(ghost.has_changed for _, ghost in ghosts)
        counts = {
            "user message": story.told_before[stop] - story.told_before[start],
            "unlisted change": story.changes_before[stop] - story.changes_before[start] - listed,
        }
        missing = [f"{n} {what}{'s' if n > 1 else ''}" for what, n in counts.items() if n]
        unlisted = f", with {' and '.join(missing)}" if missing else ""
        if is_first and story.turns[start].settings.can_recall:
            unlisted += f", but {RECALL_TOOL} fetches any omitted message by number or by query"
        last = story.groups[story.spoken_before(stop)]
        if self.summary and stop >= self.left:
            lines.append((last.stop - 1, "\n  ".join([SUMMARY, *self.summary.splitlines()])))
        return note(story.groups[start].start, last.stop - 1, unlisted, lines)

    def plan(self) -> Plan:
        groups = self.story.groups
        reasons = {
            index: reason
            for k, reason in self.reasons.items()
            for index in range(groups[k].start, groups[k].stop)
        }
        ghosted: set[int] = set()
        for k, ghosts in self.lines.items():
            for ghost in ghosts if k not in self.shown and self.marks_gaps else ():
                ghosted.update((groups[k].start, ghost.ref) if ghost.is_call else (ghost.ref,))
        return Plan(self.entries, reasons, frozenset(ghosted), groups[-1].stop)


class _Page:
    """Puts notes among messages so that the roles stay in the order that they had.

    A note opens the model's next message. If the user speaks next, it closes the model's last
    reply, or stands as the reply. Where it can do none of these, it waits for the next place.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.entries: list[Entry] = []
        self._notes: list[str] = []
        self._last = -1  # the place of the last message that is not a system message

    @property
    def has_begun(self) -> bool:
        return self._last >= 0

    def add_note(self, text: str) -> None:
        self._notes.append(text)

    def add(self, entries: list[Entry]) -> None:
        if not entries:
            return
        first = entries[0].message
        if self._notes and first.role == "model" and first.format.holds_notes:
            if not first.pinned:
                entries = [self._meter.with_text(entries[0], self._take(), True), *entries[1:]]
        elif first.role != "system":
            self.add_before_user()
        if (spoken := last_spoken(entries)) >= 0:
            self._last = len(self.entries) + spoken
        self.entries += entries

    def add_before_user(self) -> None:
        if not (self._notes and self.has_begun):
            return
        last = self.entries[self._last]
        if last.message.role != "model" or not last.message.format.holds_notes:
            self.entries.append(self._meter.own(last.message.format.say("model", self._take())))
        elif not last.message.pinned:
            self.entries[self._last] = self._meter.with_text(last, self._take(), False)

    def _take(self) -> str:
        text, self._notes = "\n\n".join(self._notes), []
        return text
