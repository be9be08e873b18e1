"""When to compact, and what to send between compactions.

Between compactions the view only grows, so prompt caches hit. The points of compaction follow from
the sizes of the messages, so a cold call plans only the last one.
"""

from __future__ import annotations

import hashlib
import logging
import math
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, islice
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from memory_fit_choice import Draft, Finder, History, NoRoom, Repetition, arrival_tokens, compact
from memory_fit_notes import SUMMARY, Form, Settings, water_level
from memory_fit_pieces import Piece, Step
from memory_messages import Entry, common_length, dump, size
from memory_messages_groups import Group
from memory_secrets import masked
from memory_text import clip

__all__: list[str] = []  # for the library's own use

HEADROOM = 0.6  # of a large room, beside the newest step, that a compaction leaves free
CACHED_ROOM = 14000  # a room of about this size or less leaves less: short prompts gain little
REPEATED_SHARE = 0.25  # of the room, for what a question asks about. Of no more than CACHED_ROOM
SUMMARY_SHARE, _MOST_SUMMARY, _LEAST_SUMMARY = 0.12, 2000, 10

_MOST_KEPT = 4  # compactions, and searches
FIT_LOG = logging.getLogger("memory_context")

SummaryStatus = Literal["none", "new", "reused", "cut", "failed"]


class Plan(NamedTuple):
    """What to send, and what became of the history's messages."""

    entries: list[Entry]
    reasons: Mapping[int, str]  # by index, for the messages that a compaction chose to show
    ghosted: frozenset[int] = frozenset()  # indexes of those that a line stands for
    compacted_at: int = 0  # the length of the history at its last compaction
    summary: SummaryStatus = "none"  # what came of summarising then
    repeated: frozenset[int] = frozenset()  # indexes of those that are repeated for a question


@dataclass(eq=False)
class _Point:
    """The history up to one group. It is made anew whenever that group or an earlier one changes.

    So whatever is worked out from the history can be cached under a point, and never goes stale.
    """

    step: Step
    stop: int  # how many groups it covers
    request: int  # the newest of them that is the user's, or -1
    fixed_tokens: int  # a total
    anthropic_steps: int  # how many show that the model is Claude


def _next_point(step: Step, before: _Point | None) -> _Point:
    before = before or _Point(step, 0, -1, 0, 0)
    group = step.group
    return _Point(
        step,
        before.stop + 1,
        before.stop if group.role == "user" else before.request,
        before.fixed_tokens + step.fixed_tokens,
        before.anthropic_steps + any(entry.message.is_anthropic for entry in group.given),
    )


class _Due(NamedTuple):
    """A compaction that is called for."""

    point: _Point
    max_tokens: int
    limit: int  # how large it may be


def _due_at(point: _Point, max_tokens: int) -> _Due:
    room, step = max(1, max_tokens - point.fixed_tokens), point.step
    beside = max(0, room - (0 if step.group.is_fixed else arrival_tokens(step, room)))
    share = HEADROOM * math.tanh(room / CACHED_ROOM)
    return _Due(point, max_tokens, max_tokens - int(beside * share))


def _standing_for(forms: Sequence[Form]) -> frozenset[int]:
    """The indexes of the messages that a line stands for."""
    listed = [form for form in forms if form.rows]
    return frozenset([*(f.group.start for f in listed), *(r.ref for f in listed for r in f.rows)])


@dataclass(eq=False)
class _Compaction:
    due: _Due
    draft: Draft
    tokens: int  # with those that are held back for a summary
    summarize: Summarizer | None
    repeats: WeakKeyDictionary[_Point, _Repeated] = field(default_factory=WeakKeyDictionary)

    @cached_property
    def plan(self) -> Plan:
        """Only a compaction that is sent gets a summary, so a cold call asks for at most one."""
        draft, steps = self.draft, self.draft.history.steps
        status = self._add_summary(self.summarize) if self.summarize else "none"
        reasons = {
            index: reason
            for k, reason in draft.reasons.items()
            for index in range(steps[k].group.start, steps[k].group.stop)
        }
        ghosted = _standing_for(draft.forms)
        return Plan(draft.entries, reasons, ghosted, steps[-1].group.stop, status)

    def _add_summary(self, summarize: Summarizer) -> SummaryStatus:
        draft = self.draft
        label = draft.settings.meter.count(f"#1000 {SUMMARY}\n]")
        tokens = self.tokens - size(draft.entries) - label
        left = max((k + 1 for k, form in enumerate(draft.forms) if not form.entries), default=0)
        if not (left and draft.marks_gaps) or tokens < _LEAST_SUMMARY:
            return "none"
        text, status = summarize(draft.history.steps, left, tokens)
        chars, draft.summary = len(text), text
        while (excess := draft.measure() - self.tokens) > 0 and draft.summary:
            chars = max(0, min(chars - 1, chars * tokens // (tokens + excess)))
            draft.summary = clip(text, chars) if chars > _LEAST_SUMMARY else ""
            status = "failed" if status == "failed" else "cut"
        return status


class _Repeated(NamedTuple):
    """Earlier exchanges that stand just before a request, for as long as it is the newest."""

    entries: list[Entry]
    indexes: frozenset[int] = frozenset()


_Asked = Callable[[_Point], list[Piece]]  # by a request


def _steps(points: list[_Point], stop: int) -> list[Step]:
    return [point.step for point in points[:stop]]


def _asked_at(points: list[_Point], finder: Finder, request: _Point) -> list[Piece]:
    return finder.asked_by(request.step, _steps(points, request.stop - 1))


def _compact(
    points: list[_Point], asked: _Asked, summarize: Summarizer | None, due: _Due
) -> _Compaction:
    history = History(_steps(points, due.point.stop))
    room = due.max_tokens - due.point.fixed_tokens
    reserved = min(int(SUMMARY_SHARE * room), _MOST_SUMMARY) if summarize else 0
    most = due.max_tokens - sum(step.group.passing_tokens for step in history.steps[history.last :])
    request = points[max(0, due.point.request)]
    draft = compact(history, most, min(due.limit, most) - reserved, asked(request))
    drafted = size(draft.entries)
    return _Compaction(due, draft, max(drafted, min(most, drafted + reserved)), summarize)


class Planner:
    """Plans the view of a history. Whatever it keeps between calls is a cache."""

    def __init__(self, settings: Settings, summarize: Summarizer | None = None) -> None:
        self.settings = settings
        self._groups: list[Group] = []
        self._points: list[_Point] = []
        self._passed: _Due | None = None  # a past compaction, to go on from
        self._asked = lru_cache(_MOST_KEPT)(partial(_asked_at, self._points, Finder()))
        self._compaction: Callable[[_Due], _Compaction] = lru_cache(_MOST_KEPT)(
            partial(_compact, self._points, self._asked, summarize)
        )

    def update(self, groups: Sequence[Group]) -> None:
        """Take the history's groups, and keep what was worked out for those that are the same."""
        same, self._groups = common_length(self._groups, groups), list(groups)
        while same < min(len(groups), len(self._points)):
            if self._points[same].step.group != groups[same]:
                break
            same += 1
        known = {point.step.group.start: point.step for point in self._points[same:]}
        del self._points[same:]
        for group in groups[same:]:
            step = known.get(group.start)
            if step is None or step.group != group:
                step = Step(group, self.settings)
            self._points.append(_next_point(step, self._points[-1] if self._points else None))

    def plan(self, max_tokens: int) -> Plan:
        """The last compaction, then all that has come since."""
        newest = self._points[-1]
        if (due := self._last_due(max_tokens)) is None:
            return Plan([entry for point in self._points for entry in point.step.fresh], {})
        try:
            return self._followed(self._compaction(due))
        except NoRoom:  # what had to stay at an earlier point may not have to now
            return self._compaction(_due_at(newest, max_tokens)).plan

    def previous_call(self) -> int:
        """The length of the history at the model call before this one, or 0."""
        earlier = islice(reversed(self._points), 1, None)
        return next((p.step.group.stop for p in earlier if self._precedes_call(p)), 0)

    def sent_at(self, length: int, max_tokens: int) -> list[Entry]:
        """What an earlier call would have sent. It asks for no summary, and changes no plan."""
        if not length:
            return []
        earlier = copy(self)
        earlier._points = [p for p in self._points if p.step.group.stop <= length]  # noqa: SLF001
        earlier._compaction = self._unsummarized  # noqa: SLF001
        try:
            return earlier.plan(max_tokens).entries
        except NoRoom:
            return []

    def _unsummarized(self, due: _Due) -> _Compaction:
        return replace(self._compaction(due), summarize=None)

    def _precedes_call(self, point: _Point) -> bool:
        """Whether a model call follows it."""
        if point.stop == len(self._points):
            return True
        group, following = point.step.group, self._points[point.stop].step.group
        return following.role == "model" and not (group.is_reply or group.stored)

    def _last_due(self, max_tokens: int) -> _Due | None:
        """The last compaction, by the sizes of the groups. No search and no plan decides."""
        due = self._passed
        if due and not (due.max_tokens == max_tokens and self._is_past(due.point)):
            due = None
        stop, used = (due.point.stop, due.limit) if due else (0, 0)
        is_forced = False
        for point in self._points[stop:]:
            step, group = point.step, point.step.group
            used += group.passing_tokens
            used += arrival_tokens(step, max_tokens - point.fixed_tokens) if due else step.tokens
            if due and self._calls_for_compaction(point, due):
                is_forced = True
            if (used > max_tokens or is_forced) and self._precedes_call(point):
                due = _due_at(point, max_tokens)
                used, is_forced = due.limit, False
                self._passed = due if self._is_past(point) else self._passed
        return due

    def _calls_for_compaction(self, point: _Point, due: _Due) -> bool:
        """Whether a step cannot simply be appended."""
        before = self._points[point.stop - 2]
        needs = point.step.group.needs
        lacks_its_call = needs is not None and needs < due.point.stop
        tokens = arrival_tokens(before.step, due.max_tokens - before.fixed_tokens)
        follows_cut_call = tokens < before.step.tokens and before.step.cutter.cuts_arguments(tokens)
        # The prompt that led to it may have been counted for another model, and so was another.
        reveals_claude = point.anthropic_steps > 0 and before.anthropic_steps == 0
        return lacks_its_call or follows_cut_call or (reveals_claude and point.step.has_thinking)

    def _is_past(self, point: _Point) -> bool:
        """Whether this history goes through a point, and on to a message of the model's."""
        is_here = point.stop < len(self._points) and self._points[point.stop - 1] is point
        return is_here and self._precedes_call(point)

    def _followed(self, base: _Compaction) -> Plan:
        """Append the later groups. Compact again if repeats, or what cannot be cut, overflow."""
        max_tokens, request = base.due.max_tokens, self._points[-1].request
        appended, again, tokens = list[Entry](), _Repeated([]), base.tokens
        opener: _Point | None = None
        for point in self._points[base.due.point.stop :]:
            step = point.step
            arrival = arrival_tokens(step, max_tokens - point.fixed_tokens)
            entries = step.within(arrival, fresh=True)
            tokens += size(entries) + step.group.passing_tokens
            if step.group.role == "user":
                opener = point
            if opener and point.stop - 1 == request:
                again = self._repeated(base, opener)
                appended += again.entries
            elif opener and step.has_thinking and point.request < request:
                # If turns were repeated for an earlier request, thinking is invalid without them.
                had_repeats = self._repeated(base, opener).entries
                entries = step.within(arrival) if had_repeats else entries
            appended += entries
            if tokens + size(again.entries) > max_tokens and self._precedes_call(point):
                base = self._compaction(_due_at(point, max_tokens))
                appended, again, tokens, opener = [], _Repeated([]), base.tokens, None
        return base.plan._replace(entries=base.plan.entries + appended, repeated=again.indexes)

    def _repeated(self, base: _Compaction, request: _Point) -> _Repeated:
        if request not in base.repeats:
            base.repeats[request] = self._find_repeated(base, request)
        return base.repeats[request]

    def _find_repeated(self, base: _Compaction, request: _Point) -> _Repeated:
        """Nothing, unless the best match is out of sight."""
        asked = self._asked(request)
        missing = [piece for piece in asked if base.draft.lacks(piece)]
        if not (missing and missing[0] is asked[0]):
            return _Repeated([])
        again = Repetition(History(_steps(self._points, request.stop - 1)))
        room = min(CACHED_ROOM, base.due.max_tokens - request.fixed_tokens)
        again.fill([(piece, "") for piece in missing], REPEATED_SHARE * room)
        return _Repeated(again.entries, frozenset(form.group.start for form in again.forms))


# ---- A model's running summary of what has left, if the caller wants one -------------------------

_MOST_LOOKUPS = 2000  # for an earlier summary
_LEAST_SUMMARIZED_TOKENS = 4000


class Summarizer:
    """Keeps a running summary of what has left, under a hash of the messages that it covers."""

    def __init__(
        self, summarize: Callable[[str, str], str], shared: MutableMapping[str, str] | None
    ) -> None:
        self._summarize, self._is_shared = summarize, shared is not None
        self._summaries = {} if shared is None else shared

    def __call__(self, steps: Sequence[Step], left: int, tokens: int) -> tuple[str, SummaryStatus]:
        keys, summary = [*accumulate(steps, _chained, initial="")], ""
        try:
            covered, summary = self._newest(keys, left, steps)
            if covered >= left:
                return _tidy(summary), "reused"
            text = _transcript(steps[covered:left], max(_LEAST_SUMMARIZED_TOKENS, 8 * tokens))
            answer = self._summarize(text, summary)
            if not isinstance(answer, str) or not answer.strip():
                raise ValueError(f"summarize returned {answer!r:.40}, not a summary")
            summary = answer
            if not self._is_shared and len(self._summaries) > 8:
                del self._summaries[next(iter(self._summaries))]
            self._summaries[keys[left]] = summary
        except Exception:
            FIT_LOG.warning("a summary could not be made or stored", exc_info=True)
            return _tidy(summary), "failed"
        return _tidy(summary), "new"

    def _newest(self, keys: list[str], left: int, steps: Sequence[Step]) -> tuple[int, str]:
        """The summary of just what has left, or else the latest, and how many groups it covers."""
        for covered in (left, *range(len(keys) - 1, max(0, len(keys) - _MOST_LOOKUPS), -1)):
            if (summary := self._summaries.get(keys[covered])) is not None:
                return covered, summary
        stored = (re.search(rf"{SUMMARY}((?:\n .*)+)", d.group.stored) for d in reversed(steps))
        return 0, next((_tidy(found[1]) for found in stored if found), "")


def _chained(key: str, step: Step) -> str:
    """A system prompt is left out, since it may hold the time."""
    entries = step.group.given if step.group.role != "system" else []
    content = dump([[e.message.label, *(part.text for part in e.parts)] for e in entries])
    return hashlib.sha256(f"{key}{content}".encode("utf-8", "surrogatepass")).hexdigest()


def _tidy(summary: str) -> str:
    return "\n".join(line.strip() for line in masked(summary).splitlines() if line.strip())


def _transcript(steps: Sequence[Step], tokens: int) -> str:
    """Messages as text for a model, the longest of them cut so that they take about `tokens`."""
    spoken = [step for step in steps if step.group.role != "system"]
    most = max(100, water_level([step.tokens for step in spoken], tokens))
    spent = accumulate(min(most, step.tokens) for step in reversed(spoken[1:]))
    newest = spoken[len(spoken) - sum(total <= tokens for total in spent) :]
    skipped = len(spoken) - len(newest) - 1  # after the first, which is usually the task
    lines = [_as_text(step, most) for step in spoken[:1] + newest]
    if skipped > 0:
        lines.insert(1, f"[{skipped} steps omitted]")
    return "\n".join(lines)


def _as_text(step: Step, tokens: int) -> str:
    lines = [step.group.stored.partition(SUMMARY)[0]] if step.group.stored else []
    for entry in step.within(tokens):
        parts = (p for p in entry.parts if p.kind in ("said", "result", "fixed", "arguments"))
        lines.append(f"{entry.message.who}: {' '.join(part.text for part in parts)}")
    return "\n".join(lines)
