"""A compaction in the making: what has been chosen so far, and what it costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import memory_fit_tuning as tuning
from memory_fit_asked import Asked
from memory_fit_ghosts import Ghost, Quote
from memory_fit_history import History, Line
from memory_fit_layout import Layout
from memory_fit_tuning import Amount
from memory_fit_values import Fact
from memory_messages import MESSAGE_TOKENS, Entry, size

__all__: list[str] = []  # for the library's own use

COMPANION = "goes with a message that stays"


class _Addition(NamedTuple):
    """What was added to a draft in one go, so that it can be taken back."""

    tokens: float
    replaced: dict[int, list[Entry] | None]
    lines: list[Line]
    valued: Line | None = None  # the line that got one more value


class Draft(Layout):
    """Adds things while they fit under `ceiling`. `used` is an estimate, until it is measured."""

    def __init__(self, history: History, room: int, asked: Asked) -> None:
        super().__init__(history)
        self.room, self.asked = room, asked
        self.used, self.ceiling = 0.0, math.inf
        self.reason = ""  # why groups are being shown now
        self.reasons: dict[int, str] = {}
        self.entries: list[Entry] = []  # as last measured
        self.additions: list[_Addition] = []
        self._line_tokens: Counter[int] = Counter()  # by group
        self._ending_chars = self.tokens(tuning.ENDING) * tuning.CHARS_PER_TOKEN
        self._gap_tokens = MESSAGE_TOKENS + self.meter.count("[#100-200 omitted:\n]")

    @property
    def free(self) -> float:
        return self.ceiling - self.used

    def tokens(self, amount: Amount) -> float:
        return amount.of(self.room)

    def measure(self) -> int:
        self.entries = self.in_place()
        self.used = tokens = size(self.entries)
        return tokens

    def show(self, k: int, entries: list[Entry]) -> bool:
        """Show a group at this level at least. Say whether it now is."""
        return not self.history.groups[k].stored and self.add({k: entries})

    def add_line(self, k: int, ghost: Ghost) -> bool:
        return self.has(k, ghost) or self.add({}, [(k, ghost)])

    def add(self, shown: Mapping[int, list[Entry]], lines: Iterable[Line] = ()) -> bool:
        """Add all of these or none, with what a reader needs so as not to misread them."""
        shown = {k: e for k, e in shown.items() if size(e) > size(self.shown.get(k, ()))}
        lines, chosen = list(lines), set(shown)
        self._accompany(shown, lines)
        lines = [(k, g) for k, g in dict.fromkeys(lines) if k not in shown and not self.has(k, g)]
        costs = [self.meter.count(f"#100 {self.text_of(ghost)}\n") for _, ghost in lines]
        tokens = sum(costs) + self._gap_tokens * self._more_gaps(shown)
        for k, entries in shown.items():
            before = size(self.shown[k]) if k in self.shown else self._line_tokens[k]
            tokens += size(entries) - before
        if tokens > max(0, self.free):
            return False
        self.additions.append(_Addition(tokens, {k: self.shown.get(k) for k in shown}, lines))
        self.used += tokens
        self.shown.update(shown)
        for k in shown:
            self.reasons.setdefault(k, self.reason if k in chosen or not chosen else COMPANION)
        for (k, ghost), cost in zip(lines, costs):
            self.lines.setdefault(k, {})[ghost] = []
            self._line_tokens[k] += cost
        return True

    def add_value(self, k: int, ghost: Ghost, fact: Fact) -> bool:
        facts = self.lines.get(k, {}).get(ghost, [])
        tokens = max(0, self.meter.count(_added_text(fact, facts)) - 0.5)  # counts round up
        self.ceiling -= tokens  # so that the line is added only if the value fits too
        has_line = self.free >= 0 and self.add_line(k, ghost)
        self.ceiling += tokens
        if has_line and tokens:
            self.lines[k][ghost].append(fact)
            self.additions.append(_Addition(tokens, {}, [], (k, ghost)))
            self.used += tokens
            self._line_tokens[k] += int(tokens)
        return has_line

    def undo(self) -> None:
        addition = self.additions.pop()
        self.used -= addition.tokens
        for k, entries in addition.replaced.items():
            if entries is None:
                del self.shown[k], self.reasons[k]
            else:
                self.shown[k] = entries
        for k, ghost in addition.lines:
            del self.lines[k][ghost]
            if not self.lines[k]:
                del self.lines[k], self._line_tokens[k]
        if addition.valued:
            k, ghost = addition.valued
            self.lines[k][ghost].pop()

    def _accompany(self, shown: dict[int, list[Entry]], lines: list[Line]) -> None:
        """A step comes with its request. A request comes with its question, end and corrections."""
        history = self.history
        waiting = [*shown, *self._whole_replies(lines, shown)]
        for k in waiting:
            group = history.groups[k]
            if k in self.shown or group.role == "system":
                continue
            others = [history.openers[k], group.needs]
            if group.role == "user":
                ending = history.ending(k, self._ending_chars) if history.words(k).orders else []
                lines += ending + history.question_before(k)
                waiting += self._whole_replies(ending, shown)
                others += history.corrections(k) if len(waiting) < tuning.MOST_COMPANIONS else []
            for j in others:
                if j is not None and j >= 0 and j not in self.shown and j not in shown:
                    shown[j] = history.digests[j].within(self.tokens(tuning.STATEMENT))
                    waiting.append(j)

    def _whole_replies(self, lines: list[Line], shown: dict[int, list[Entry]]) -> list[int]:
        """Show as itself each reply that these lines would quote in full, and say which."""
        found = []
        for k in {k for k, ghost in lines if isinstance(ghost, Quote)} - shown.keys():
            digest = self.history.digests[k]
            is_quoted = all(self.has(k, quote) or (k, quote) in lines for quote in digest.quotes)
            if is_quoted and digest.is_plain_reply and k not in self.shown:
                shown[k] = digest.whole
                found.append(k)
        return sorted(found)

    def _more_gaps(self, shown: Iterable[int]) -> int:
        """How the number of gaps changes if these groups are shown too."""
        added, change = set[int](), 0
        for k in (k for k in shown if k not in self.shown):
            beside = [j for j in (k - 1, k + 1) if 0 <= j < len(self.history.groups)]
            change += sum(j not in self.shown and j not in added for j in beside) - 1
            added.add(k)
        return change


def _added_text(fact: Fact, beside: Sequence[Fact]) -> str:
    """About what a value adds to its line."""
    text = f"{fact.key}={fact.text}, " if fact.key else fact.text and f"{fact.text}, "
    if all(fact.record != other.record for other in beside):
        text += "mentions" if fact.is_bare and fact.text else fact.record
    known = {member.path for other in beside for member in other.lists}
    return text + "".join(f"{m.path}[+1 more]" for m in fact.lists if m.path not in known)
