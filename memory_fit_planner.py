"""When to compact, and what to send between compactions.

Between compactions the view only grows, so prompt caches hit. The points of compaction follow from
the sizes of the messages, so a cold call plans only the last one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import memory_fit_tuning as tuning
from memory_engine import asks
from memory_fit_asked import Asked, Finder, Match, quotes_for
from memory_fit_cutter import Settings
from memory_fit_digest import Digest
from memory_fit_draft import Draft
from memory_fit_essentials import NoRoom, arrival_tokens
from memory_fit_history import History
from memory_fit_notes import SUMMARY
from memory_fit_spine import repeat_matches
from memory_fit_summaries import SummaryStatus
from memory_fit_tiers import compact
from memory_messages import Entry, common_length, size
from memory_messages_groups import Group
from memory_text import clip

__all__: list[str] = []  # for the library's own use

# From the groups before a compaction, how many of them have left, and the tokens to spend,
# to a summary and a word on how it came about.
Summarize = Callable[[Sequence[Digest], int, int], tuple[str, SummaryStatus]]

_MOST_KEPT = 4  # compactions, and searches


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

    digest: Digest
    stop: int  # how many groups it covers
    request: int  # the newest of them that is the user's, or -1
    fixed_tokens: int  # these three are totals
    spine_tokens: int
    guessed_tokens: int  # of encrypted parts that must stay, whose size we can only guess


def _next_point(digest: Digest, before: _Point | None) -> _Point:
    before = before or _Point(digest, 0, -1, 0, 0, 0)
    group = digest.group
    guessed = sum(part.hidden_tokens for part in group.lasting) if group.stays else 0
    return _Point(
        digest,
        before.stop + 1,
        before.stop if group.role == "user" else before.request,
        before.fixed_tokens + digest.fixed_tokens,
        before.spine_tokens + digest.spine_tokens,
        before.guessed_tokens + guessed,
    )


class _Due(NamedTuple):
    """A compaction that is called for."""

    point: _Point
    max_tokens: int
    limit: int  # how large it may be


def _due_at(recent: Sequence[_Point], max_tokens: int, asks_about: bool = False) -> _Due:
    """A compaction leaves headroom, but less of it before it drops something that was said."""
    point = recent[-1]
    room, digest = max(1, max_tokens - point.fixed_tokens), point.digest
    least = max(tuning.LEAST_HEADROOM.of(room), room * tuning.EARLY_HEADROOM / point.stop)
    beside_said = room - point.spine_tokens - tuning.WORK.of(room)
    free = min(tuning.HEADROOM.of(room), max(least, beside_said))
    wanted = tuning.BESIDE_NEWEST.of(room)
    wanted += 0 if digest.group.is_fixed else arrival_tokens(digest, room)
    files = (p.digest for p in recent[:-1] if p.digest.tokens > tuning.LARGE_FILE.of(room))
    wanted = max(wanted, min(room - least, wanted + sum(d.tokens for d in files if d.holds_file)))
    if asks_about or (digest.group.role == "user" and asks(digest.group.words)):
        wanted += tuning.ASKED.of(room)
    limit = point.fixed_tokens + int(max(wanted, room - free))
    return _Due(point, max_tokens, min(max_tokens, limit))


@dataclass(eq=False)
class _Compaction:
    due: _Due
    draft: Draft
    tokens: int  # with those that are held back for a summary
    summarize: Summarize | None
    detours: WeakKeyDictionary[_Point, _Detour] = field(default_factory=WeakKeyDictionary)

    @cached_property
    def plan(self) -> Plan:
        """Only a compaction that is sent gets a summary, so a cold call asks for at most one."""
        draft, groups = self.draft, self.draft.history.groups
        status = self._add_summary(self.summarize) if self.summarize else "none"
        reasons = {
            index: reason
            for k, reason in draft.reasons.items()
            for index in range(groups[k].start, groups[k].stop)
        }
        ghosted = draft.ghosted() if draft.marks_gaps else frozenset()
        return Plan(draft.entries, reasons, ghosted, groups[-1].stop, status)

    def _add_summary(self, summarize: Summarize) -> SummaryStatus:
        draft = self.draft
        tokens = self.tokens - size(draft.entries) - draft.meter.count(f"#1000 {SUMMARY}\n]")
        if not (draft.tail and draft.marks_gaps) or tokens < tuning.LEAST_SUMMARY:
            return "none"
        text, status = summarize(draft.history.digests, draft.tail, tokens)
        chars, draft.summary = len(text), text
        while (excess := draft.measure() - self.tokens) > 0 and draft.summary:
            chars = max(0, min(chars - 1, chars * tokens // (tokens + excess)))
            draft.summary = clip(text, chars) if chars > tuning.LEAST_SUMMARY else ""
            status = "failed" if status == "failed" else "cut"
        return status


class _Detour(NamedTuple):
    """Earlier exchanges that stand just before a request, for as long as it is the newest."""

    entries: list[Entry]
    indexes: frozenset[int] = frozenset()


def _digests(points: list[_Point], stop: int) -> list[Digest]:
    return [point.digest for point in points[:stop]]


def _asked_at(points: list[_Point], finder: Finder, request: _Point) -> Asked:
    return finder.asked_by(request.digest.words, _digests(points, request.stop - 1))


def _compact(
    points: list[_Point], asked: Callable[[_Point], Asked], summarize: Summarize | None, due: _Due
) -> _Compaction:
    history = History(_digests(points, due.point.stop))
    room = due.max_tokens - due.point.fixed_tokens
    reserved = int(tuning.SUMMARY_ROOM.of(room)) if summarize else 0
    most = due.max_tokens - sum(group.passing_tokens for group in history.groups[history.last :])
    request = points[max(0, due.point.request)]
    draft = compact(history, most, min(due.limit, most) - reserved, asked(request))
    drafted = size(draft.entries)
    return _Compaction(due, draft, max(drafted, min(most, drafted + reserved)), summarize)


class Planner:
    """Plans the view of a history. Whatever it keeps between calls is a cache."""

    def __init__(self, settings: Settings, summarize: Summarize | None = None) -> None:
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
            if self._points[same].digest.group != groups[same]:
                break
            same += 1
        known = {point.digest.group.start: point.digest for point in self._points[same:]}
        del self._points[same:]
        for group in groups[same:]:
            digest = known.get(group.start)
            if digest is None or digest.group != group:
                digest = Digest(group, self.settings)
            self._points.append(_next_point(digest, self._points[-1] if self._points else None))

    def plan(self, max_tokens: int) -> Plan:
        """The last compaction, then all that has come since."""
        newest = self._points[-1]
        # A guessed size may be too high, so it never takes more than half of the budget.
        max_tokens += max(0, newest.guessed_tokens - max_tokens // 2)
        if (due := self._last_due(max_tokens)) is None:
            return Plan([entry for point in self._points for entry in point.digest.fresh], {})
        try:
            return self._followed(self._compaction(due))
        except NoRoom:  # what had to stay at an earlier point may not have to now
            return self._compaction(_due_at(self._recent(newest), max_tokens)).plan

    def previous_call(self) -> int:
        """The length of the history at the model call before this one, or 0."""
        earlier = islice(reversed(self._points), 1, None)
        return next((p.digest.group.stop for p in earlier if self._precedes_call(p)), 0)

    def sent_at(self, length: int, max_tokens: int) -> list[Entry]:
        """What an earlier call would have sent. It asks for no summary, and changes no plan."""
        if not length:
            return []
        earlier = copy(self)
        earlier._points = [p for p in self._points if p.digest.group.stop <= length]  # noqa: SLF001
        earlier._compaction = self._unsummarized  # noqa: SLF001
        try:
            return earlier.plan(max_tokens).entries
        except NoRoom:
            return []

    def _unsummarized(self, due: _Due) -> _Compaction:
        return replace(self._compaction(due), summarize=None)

    def _recent(self, point: _Point) -> list[_Point]:
        return self._points[max(0, point.stop - tuning.HOT_GROUPS) : point.stop]

    def _precedes_call(self, point: _Point) -> bool:
        """Whether a model call follows it."""
        if point.stop == len(self._points):
            return True
        group, following = point.digest.group, self._points[point.stop].digest.group
        return following.role == "model" and not (group.is_reply or group.stored)

    def _last_due(self, max_tokens: int) -> _Due | None:
        """The last compaction, by the sizes of the groups. No search and no plan decides."""
        due = self._passed
        if due and not (due.max_tokens == max_tokens and self._is_past(due.point)):
            due = None
        stop, used = (due.point.stop, due.limit) if due else (0, 0)
        for_questions, spare, is_stranded = tuning.FOR_QUESTIONS.of(max_tokens), 0.0, False
        for point in self._points[stop:]:
            digest, group = point.digest, point.digest.group
            used += group.passing_tokens
            used += (
                arrival_tokens(digest, max_tokens - point.fixed_tokens) if due else digest.tokens
            )
            if due and group.role == "user":
                spare = for_questions if asks(group.words) else 0
            if due and group.needs is not None and group.needs < due.point.stop:
                is_stranded = True  # its call may be out of view
            if (used + spare > max_tokens or is_stranded) and self._precedes_call(point):
                due = _due_at(self._recent(point), max_tokens)
                used, spare, is_stranded = due.limit, 0, False
                self._passed = due if self._is_past(point) else self._passed
        return due

    def _is_past(self, point: _Point) -> bool:
        """Whether this history goes through a point, and on to a message of the model's."""
        is_here = point.stop < len(self._points) and self._points[point.stop - 1] is point
        return is_here and self._precedes_call(point)

    def _followed(self, base: _Compaction) -> Plan:
        """Append the later groups. Compact again if a detour, or what cannot be cut, overflows."""
        max_tokens, request = base.due.max_tokens, self._points[-1].request
        appended, detour, tokens = list[Entry](), _Detour([]), base.tokens
        opener: tuple[_Point, int] | None = None  # with the room that was free after it
        for point in self._points[base.due.point.stop :]:
            digest = point.digest
            arrival = arrival_tokens(digest, max_tokens - point.fixed_tokens)
            entries = digest.within(arrival, fresh=True)
            tokens += size(entries) + digest.group.passing_tokens
            if digest.group.role == "user":
                opener = (point, max_tokens - tokens)
            if opener and point.stop - 1 == request:
                detour = self._detour(base, *opener)
                appended += detour.entries
            elif opener and digest.has_thinking and point.request < request:
                # If an earlier request had a detour, its thinking is invalid without that.
                had_detour = self._detour(base, *opener).entries
                entries = digest.within(arrival) if had_detour else entries
            appended += entries
            if tokens + size(detour.entries) > max_tokens and self._precedes_call(point):
                base = self._compaction(
                    _due_at(self._recent(point), max_tokens, point.stop - 1 == request)
                )
                appended, detour, tokens, opener = [], _Detour([]), base.tokens, None
        return base.plan._replace(entries=base.plan.entries + appended, repeated=detour.indexes)

    def _detour(self, base: _Compaction, request: _Point, free: int) -> _Detour:
        if request not in base.detours:
            base.detours[request] = self._find_detour(base, request, free)
        return base.detours[request]

    def _find_detour(self, base: _Compaction, request: _Point, free: int) -> _Detour:
        asked, draft = self._asked(request), base.draft

        def is_out_of_sight(match: Match) -> bool:
            if match.group >= base.due.point.stop or match.group in draft.shown:
                return False
            quotes = quotes_for(match, self._points[match.group].digest)
            return not quotes or not all(draft.has(*line) for line in quotes)

        if not any(map(is_out_of_sight, asked.urgent)):
            return _Detour([])
        digests = _digests(self._points, request.stop - 1)
        again = Draft(History(digests), draft.room, asked)
        wanted = again.tokens(tuning.ASKED)
        again.ceiling = min(wanted, max(tuning.DETOUR_SHARE * free, wanted / 2))
        repeat_matches(again, list(filter(is_out_of_sight, asked.matches)))
        groups = [digests[k].group for k in again.shown]
        return _Detour(again.repeated(), frozenset(group.start for group in groups))
