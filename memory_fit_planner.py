"""When to compact, and what to send between compactions."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from memory_fit_digest import Digest, Settings
from memory_fit_ghosts import SUMMARY
from memory_fit_history import READ_CHARS, Story, Turn
from memory_fit_layout import Draft, NoRoom, Plan
from memory_fit_ranking import Value
from memory_fit_tiers import Ask, Compaction, arrival_tokens, show_asked
from memory_fit_tuning import (
    HEADROOM,
    LEAST_HEADROOM,
    MENTIONED,
    MOST_ASKED_TOKENS,
    MOST_REPEATED,
    RESERVE_SHARE,
    REUSE_GROUPS,
    SPARE_SHARE,
    TASK_ALLOWANCE,
    WORDS_ALLOWANCE,
    WORDS_GROUPS,
    WORDS_SHARE,
    asked_tokens,
    by_scale,
    summary_tokens,
)
from memory_messages import Entry, common_length, size
from memory_messages_groups import Group
from memory_search import SearchIndex, coverage, terms_of
from memory_text import clip

_all__: list[str] = []  # for the library's own use

# From the groups before a compaction, how many of them have left, and the tokens to spend,
# to a summary and a word on how it came about.
Summarize = Callable[[Sequence[Digest], int, int], tuple[str, str]]


@dataclass
class _Compacted:
    """A compaction, and what later calls have worked out from it."""

    stop: int  # it covers the groups before this one
    draft: Draft
    plan: Plan
    tokens: int
    for_summary: int  # of those tokens
    room: int  # what the system and pinned messages left
    detours: dict[Turn, list[Entry]] = field(default_factory=dict)  # for each later request


class Planner:
    """Plans the view of a history. Whatever it keeps between calls is a cache."""

    def __init__(self, settings: Settings, summarize: Summarize | None = None) -> None:
        self.settings, self._meter, self._summarize = settings, settings.meter, summarize
        self._groups: list[Group] = []
        self._turns: list[Turn] = []
        self._index, self._indexed = SearchIndex(), list[Turn | None]()
        self._compactions: dict[tuple[int, int, int], _Compacted] = {}
        self._settled: dict[int, tuple[int, int, int]] = {}  # budget -> a past compaction's sizes
        self._unchanged = 0  # how many of the indexed groups are surely as they were
        self._planned = 0  # how many groups these may depend on
        self._guesses: dict[int, int] = {}  # by group, the tokens of what stands and is encrypted

    def update(self, groups: Sequence[Group]) -> None:
        """Take the history's groups, and keep what was worked out for those that are the same."""
        same, self._groups = common_length(self._groups, groups), list(groups)
        known = {turn.group.start: turn for turn in self._turns[same:]}
        del self._turns[same:]
        self._guesses = {k: tokens for k, tokens in self._guesses.items() if k < same}
        for group in groups[same:]:
            if group.stays:
                self._guesses[len(self._turns)] = sum(part.hidden_tokens for part in group.standing)
            turn = known.get(group.start)
            if turn is None or turn.group != group:
                turn = Turn(group, self.settings)
                self._forget(len(self._turns))
            turn.group = group
            self._turns.append(turn)
        self._forget(len(self._turns))

    def _forget(self, k: int) -> None:
        """Drop what depends on group `k` or a later one."""
        self._unchanged = min(self._unchanged, k)
        if k < self._planned:
            self._compactions = {key: c for key, c in self._compactions.items() if c.stop <= k}
            self._settled = {key: sizes for key, sizes in self._settled.items() if sizes[0] < k}
            kept = set(self._turns[:k])
            for compacted in self._compactions.values():
                for turn in compacted.detours.keys() - kept:
                    del compacted.detours[turn]
            self._planned = k

    def plan(self, max_tokens: int) -> Plan:
        """The last compaction, then all that has come since."""
        turns, self._planned = self._turns, len(self._turns)
        guessed = sum(self._guesses.values())
        max_tokens += max(0, guessed - max_tokens // 2)  # a guess is no ground to refuse
        stop, limit = self._last_compaction(max_tokens)
        if not stop:
            return Plan([entry for turn in turns for entry in turn.fresh], {})
        try:
            base, appended = self._follow(self._compacted(stop, max_tokens, limit), max_tokens)
        except NoRoom:  # what had to stay at an earlier point may not have to now
            limit = self._limit_at(len(turns) - 1, max_tokens, self._fixed_tokens(len(turns)))
            base, appended = self._compacted(len(turns), max_tokens, limit), []
        if self._summarize and base.plan.summary == "none":
            self._add_summary(base, self._summarize)
        return base.plan._replace(entries=base.plan.entries + appended)

    def _add_summary(self, base: _Compacted, summarize: Summarize) -> None:
        """Only the compaction that is sent gets one, so a cold call asks for at most one."""
        draft, tokens = base.draft, base.for_summary - self._meter.count(f"#1000 {SUMMARY}\n]")
        if not (draft.left and draft.marks_gaps) or tokens < 10:
            return
        text, status = summarize(draft.story.turns, draft.left, tokens)
        chars, draft.summary = len(text), text
        while (excess := draft.measure() - base.tokens) > 0 and draft.summary:
            chars = max(0, min(chars - 1, chars * tokens // (tokens + excess)))
            draft.summary = clip(text, chars) if chars > 10 else ""
            status = "failed" if status == "failed" else "cut"
        base.plan = draft.plan()._replace(summary=status)

    def _follow(self, base: _Compacted, max_tokens: int) -> tuple[_Compacted, list[Entry]]:
        """Append the later groups. Compact again if a detour, or what cannot be cut, overflows."""
        request, fixed = self._newest_request(len(self._turns)), max_tokens - base.room
        appended: list[Entry] = []
        tokens, opener, free, detour_tokens = base.tokens, -1, 0, 0
        for k, turn in enumerate(self._turns[base.stop :], base.stop):
            fixed += turn.fixed_tokens
            arrival = arrival_tokens(turn, max_tokens - fixed)
            entries = turn.within(arrival, fresh=True)
            tokens += size(entries) + turn.group.passing_tokens
            if turn.group.role == "user":
                opener, free = k, max_tokens - tokens
            if k == request:
                detour = self._detour(k, base, free)
                entries, detour_tokens = detour + entries, size(detour)
            elif turn.has_thinking and 0 <= opener < request:
                had_detour = self._detour(opener, base, free)
                entries = turn.within(arrival) if had_detour else entries  # which has gone again
            appended += entries
            if tokens + detour_tokens > max_tokens and self._is_point(k):
                limit = self._limit_at(k, max_tokens, fixed, wants_room=k == request)
                base = self._compacted(k + 1, max_tokens, limit)
                appended, tokens, opener, detour_tokens = [], base.tokens, -1, 0
        return base, appended

    def _fixed_tokens(self, stop: int) -> int:
        return sum([turn.fixed_tokens for turn in self._turns[:stop]])

    # When to compact.

    def _is_point(self, k: int) -> bool:
        """Whether a model call follows group `k`."""
        if k + 1 == len(self._turns):
            return True
        group = self._turns[k].group
        return self._turns[k + 1].group.role == "model" and not (group.is_reply or group.stored)

    def _last_compaction(self, max_tokens: int) -> tuple[int, int]:
        """How many groups it covers, and how large it may be. No search and no plan decides."""
        stop, limit, fixed = self._settled.get(max_tokens, (0, 0, 0))
        used, spare, is_due = limit, 0, False
        for_questions = int(min(by_scale(max_tokens, SPARE_SHARE) * max_tokens, MOST_ASKED_TOKENS))
        for k, turn in enumerate(self._turns[stop:], stop):
            group = turn.group
            fixed += turn.fixed_tokens
            used += group.passing_tokens
            if not stop:
                used += turn.tokens
            else:
                used += arrival_tokens(turn, max_tokens - fixed)
                is_due = is_due or (group.needs is not None and group.needs < stop)  # out of view
                if group.role == "user":  # a question needs room for what it asks about
                    spare = for_questions if turn.is_question else 0
            if (used + spare > max_tokens or is_due) and self._is_point(k):
                stop, limit = k + 1, self._limit_at(k, max_tokens, fixed)
                used, spare, is_due = limit, 0, False
                if stop < len(self._turns):
                    self._settled = {max_tokens: (stop, limit, fixed)}
        return stop, limit

    def _limit_at(self, k: int, max_tokens: int, fixed: int, wants_room: bool = False) -> int:
        """How large a compaction after group `k` may be. The user's words earn it more room."""
        room, turn = max(1, max_tokens - fixed), self._turns[k]
        requests = (t for t in self._turns[max(0, k - WORDS_GROUPS) : k] if t.group.role == "user")
        first, *later = {t.group.words: t.tokens - t.fixed_tokens for t in requests}.values() or [0]
        words = min(WORDS_SHARE * room, TASK_ALLOWANCE * first + sum(later))
        wanted = RESERVE_SHARE * room + 2 * words
        wanted += 0 if turn.group.is_fixed else arrival_tokens(turn, room)
        if turn.group.role == "user" and (wants_room or turn.is_question):
            wanted += asked_tokens(room)
        free = room * by_scale(room, HEADROOM) - words * by_scale(room, WORDS_ALLOWANCE)
        free = max(free, room * by_scale(room, LEAST_HEADROOM))
        return min(max_tokens, fixed + int(max(wanted, room - free)))

    def _compacted(self, stop: int, max_tokens: int, limit: int) -> _Compacted:
        key = (stop, max_tokens, limit)
        if key not in self._compactions:
            story = Story(self._turns[:stop])
            ask = self._asked(self._newest_request(stop), stop)
            hits = [k for k in ask.hits if not story.outdates(story.turns[k])]
            room = max_tokens - self._fixed_tokens(stop)
            reserved = summary_tokens(room) if self._summarize else 0
            most = max_tokens - sum(group.passing_tokens for group in story.groups[story.last :])
            compaction = Compaction(story, self._meter, most, min(limit, most) - reserved)
            draft = compaction.choose(ask._replace(hits=hits), self._reused(story))
            drafted = size(draft.entries)
            tokens = max(drafted, min(most, drafted + reserved))
            if len(self._compactions) > 3:
                del self._compactions[next(iter(self._compactions))]
            self._compactions[key] = _Compacted(
                stop, draft, draft.plan(), tokens, tokens - drafted, room
            )
        return self._compactions[key]

    # What the user asks about.

    def _newest_request(self, stop: int) -> int:
        return next((k for k in range(stop - 1, -1, -1) if self._turns[k].group.role == "user"), -1)

    def _index_to(self, stop: int) -> SearchIndex:
        """An index of exactly the groups before `stop`, so that no later one sways a score."""
        if stop == len(self._indexed) <= self._unchanged:
            return self._index
        turns = [turn if turn.text else None for turn in self._turns[:stop]]
        same = common_length(self._indexed, turns)
        for k in range(len(self._indexed) - 1, same - 1, -1):
            self._index.remove(str(k))
        self._indexed, self._unchanged = turns, stop
        for k, turn in enumerate(turns[same:], same):
            if turn:
                self._index.add(str(k), turn.text, turn.group.entries[0].message.speaker)
        return self._index

    def _asked(self, request: int, stop: int) -> Ask:
        """What a request asks about, among the groups before `stop`.

        A long message shares some words with almost anything, and a false alarm can cost a cache
        miss. So the longer it is, the more of it an earlier message has to match.
        """
        if request <= 0 or stop < 2:
            return Ask()
        turn = self._turns[request]
        said, questions = turn.group.words[-2000:], " ".join(turn.questions)
        if not questions and len(turn.terms) < 2 and not any(map(str.isdigit, said)):
            return Ask()  # "continue"
        length = sum(1 if term.isascii() else 0.3 for term in turn.terms)
        tries = [(said, (0.0 if questions else 0.45) + length / 50)]
        if len(questions) < len(said) and 1 < len(terms_of(questions)) < 20:
            tries.append((questions, 0.65))
        for query, needed in (attempt for attempt in tries if attempt[1] <= 0.9):
            index = self._index_to(stop - 1)
            hits = [(int(k), score) for k, score in index.search(query, 40) if int(k) < request]
            if not questions and any(self._turns[k].group.words == said for k, _ in hits):
                break  # "run the tests", once more
            if any(coverage(index, query, str(k)) >= needed for k, _ in hits[:3]):
                best = [k for k, score in hits if score >= 0.2 * hits[0][1]]
                return Ask(query, best, 3 if questions else 1)
        return Ask()

    def _detour(self, request: int, base: _Compacted, free: int) -> list[Entry]:
        """Earlier exchanges that a request asks about, to stand just before it.

        They are there only while it is the newest request, so no later call depends on them.
        """
        turn = self._turns[request]
        if turn not in base.detours:
            ask = self._asked(request, base.stop)
            is_met = all(k in base.draft.shown for k in ask.hits[: ask.urgent])
            base.detours[turn] = [] if is_met else self._repeated(ask, base, request, free)
        return base.detours[turn]

    def _repeated(self, ask: Ask, base: _Compacted, request: int, free: int) -> list[Entry]:
        story, since = base.draft.story, Story(self._turns[base.stop : request])
        hits = [k for k in ask.hits if k not in base.draft.shown and story.can_repeat(k)]
        hits = [k for k in hits if not any(s.outdates(story.turns[k]) for s in (story, since))]
        draft = Draft(story, self._meter, base.room)
        tokens = max(0.7 * free, asked_tokens(base.room) / 2)  # the marks come on top
        show_asked(draft, ask._replace(hits=hits[:MOST_REPEATED]), base.room, tokens)
        return draft.layout_again(since.changes_before[-1])

    def _reused(self, story: Story) -> list[int]:
        """The groups that the model has lately fetched or taken rare words from, by deadline."""
        stop, starts = len(story.turns), [group.start for group in story.groups]
        index, recalls = self._index_to(stop - 1), dict[int, list[int]]()
        for k in range(stop - 1, max(-1, stop - 1 - REUSE_GROUPS), -1):
            text = story.groups[k].text("said", "arguments", role="model")[:READ_CHARS]
            used = islice((j for j in map(int, index.used_by(text)) if j < k - 1), 3)
            refs = (ref for ghost in story.turns[k].ghosts for ref in ghost.fetched()[:3])
            fetched = [bisect(starts, ref) - 1 for ref in refs if ref < starts[k]]
            for j in [*fetched, *fetched, *used]:  # a fetch is the surer sign
                recalls.setdefault(j, []).append(k)
        values = {j: Value(at[0], MENTIONED, len(at)) for j, at in recalls.items()}
        return sorted(values, key=lambda j: -values[j].deadline())
