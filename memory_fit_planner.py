"""Decide when to compact, and what to send between compactions.

Between compactions the prompt only grows at its end, so the provider's prompt cache hits. The
schedule of compactions follows from the messages' sizes alone, so a call with a cold cache computes
only the last compaction, and returns what a warm one would.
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

from memory_fit_choice import (
    Draft,
    NoRoom,
    RepeatDraft,
    Retriever,
    StepGraph,
    arrival_tokens,
    compact,
)
from memory_fit_notes import SUMMARY, Settings, water_level
from memory_fit_pieces import Piece, Step
from memory_messages import Entry, common_length, dump, size
from memory_messages_groups import Group
from memory_secrets import masked
from memory_text import clip

__all__: list[str] = []  # for the library's own use

# The "room" is the budget less the tokens that no compaction can free, such as the system prompt.
HEADROOM = 0.6  # the share of a large room, apart from the newest step, that a compaction frees
CACHED_ROOM = 14000  # the share tapers off below about this room, where caching saves little
REPEATED_SHARE = 0.25  # of the room, up to CACHED_ROOM, for turns that are repeated for a question
SUMMARY_SHARE = 0.12  # of the room, for the summary
_MAX_SUMMARY_TOKENS = 2000
_MIN_SUMMARY = 10  # tokens or characters, below which a summary is not worth showing

_CACHE_SIZE = 4  # compactions, and searches
FIT_LOG = logging.getLogger("memory_context")

SummaryStatus = Literal["none", "new", "reused", "cut", "failed"]


class Plan(NamedTuple):
    """What to send, and what became of each message. Messages are given by their indexes."""

    entries: list[Entry]
    reasons: Mapping[int, str]  # why the last compaction chose to show a message
    ghosted: frozenset[int] = frozenset()  # messages that have a row in a note
    compacted_at: int = 0  # the length of the history at the last compaction
    summary: SummaryStatus = "none"  # the result of summarising at that compaction
    repeated: frozenset[int] = frozenset()  # messages that are repeated for a question


@dataclass(eq=False)
class _Prefix:
    """The history up to and including one step.

    A change to any of its steps makes a new object, so its identity is a safe cache key.
    """

    step: Step  # the last one
    length: int  # in steps
    request: int  # the index of the newest user step, or -1
    fixed_tokens: int  # summed over its steps
    is_anthropic: bool  # whether any of its messages shows that the model is Claude


def _extended(prefix: _Prefix | None, step: Step) -> _Prefix:
    prefix = prefix or _Prefix(step, 0, -1, 0, False)
    return _Prefix(
        step,
        prefix.length + 1,
        prefix.length if step.group.role == "user" else prefix.request,
        prefix.fixed_tokens + step.fixed_tokens,
        prefix.is_anthropic or any(entry.message.is_anthropic for entry in step.group.given),
    )


class _Due(NamedTuple):
    """A compaction that is due: of which prefix, under which budget, and down to which size."""

    prefix: _Prefix
    max_tokens: int
    limit: int


def _due_at(prefix: _Prefix, max_tokens: int) -> _Due:
    room = max(1, max_tokens - prefix.fixed_tokens)
    newest = 0 if prefix.step.group.is_fixed else arrival_tokens(prefix.step, room)
    share = HEADROOM * math.tanh(room / CACHED_ROOM)
    headroom = int(max(0, room - newest) * share)
    return _Due(prefix, max_tokens, max_tokens - headroom)


class _Repeats(NamedTuple):
    """Earlier turns that are inserted before a request, for as long as it is the newest."""

    entries: list[Entry]
    indexes: frozenset[int] = frozenset()


@dataclass(eq=False)
class _Compaction:
    due: _Due
    draft: Draft
    tokens: int  # including those reserved for a summary
    summarize: Summarizer | None
    repeats: WeakKeyDictionary[_Prefix, _Repeats] = field(default_factory=WeakKeyDictionary)

    @cached_property
    def plan(self) -> Plan:
        """Lazy, so that only a compaction that is sent asks for a summary."""
        draft = self.draft
        steps = draft.history.steps
        status = self._add_summary(self.summarize) if self.summarize else "none"
        reasons = {
            index: reason
            for k, reason in draft.reasons.items()
            for index in range(steps[k].group.start, steps[k].group.stop)
        }
        ghosted = {form.group.start for form in draft.forms if form.rows}
        ghosted |= {row.ref for form in draft.forms for row in form.rows}
        return Plan(draft.entries, reasons, frozenset(ghosted), steps[-1].group.stop, status)

    def _add_summary(self, summarize: Summarizer) -> SummaryStatus:
        """Summarise up to the last omitted step, and clip the summary until the draft fits."""
        draft = self.draft
        label_tokens = draft.settings.meter.count(f"#1000 {SUMMARY}\n]")
        tokens = self.tokens - size(draft.entries) - label_tokens
        stop = max((k + 1 for k, form in enumerate(draft.forms) if not form.entries), default=0)
        if not (stop and draft.has_notes) or tokens < _MIN_SUMMARY:
            return "none"
        text, status = summarize(draft.history.steps, stop, tokens)
        draft.summary = text
        chars = len(text)
        while True:
            excess = draft.measure() - self.tokens
            if excess <= 0 or not draft.summary:
                return status
            chars = min(chars - 1, chars * tokens // (tokens + excess))
            draft.summary = clip(text, chars) if chars > _MIN_SUMMARY else ""
            if status != "failed":
                status = "cut"


# The planner caches these as functions. A cache of its own methods would be a reference cycle.


def _steps(prefixes: list[_Prefix], stop: int) -> list[Step]:
    return [prefix.step for prefix in prefixes[:stop]]


def _asked_about(prefixes: list[_Prefix], retriever: Retriever, request: _Prefix) -> list[Piece]:
    return retriever.search(request.step, _steps(prefixes, request.length - 1))


def _compact(
    prefixes: list[_Prefix],
    asked_about: Callable[[_Prefix], list[Piece]],
    summarize: Summarizer | None,
    due: _Due,
) -> _Compaction:
    history = StepGraph(_steps(prefixes, due.prefix.length))
    room = due.max_tokens - due.prefix.fixed_tokens
    reserved = min(int(SUMMARY_SHARE * room), _MAX_SUMMARY_TOKENS) if summarize else 0
    reminders = sum(step.group.reminder_tokens for step in history.steps[history.last :])
    budget = due.max_tokens - reminders
    asked = asked_about(prefixes[max(0, due.prefix.request)])
    draft = compact(history, budget, min(due.limit, budget) - reserved, asked)
    tokens = size(draft.entries)
    return _Compaction(due, draft, max(tokens, min(budget, tokens + reserved)), summarize)


class Planner:
    """Plans the prompt for a history. All of its state between calls is a cache."""

    def __init__(self, settings: Settings, summarize: Summarizer | None) -> None:
        self.settings = settings
        self._groups: list[Group] = []
        self._prefixes: list[_Prefix] = []  # one for each group
        self._checkpoint: _Due | None = None  # a past compaction, from which the schedule resumes
        self._asked_about = lru_cache(_CACHE_SIZE)(
            partial(_asked_about, self._prefixes, Retriever())
        )
        self._compaction: Callable[[_Due], _Compaction] = lru_cache(_CACHE_SIZE)(
            partial(_compact, self._prefixes, self._asked_about, summarize)
        )

    def update(self, groups: Sequence[Group]) -> None:
        """Set the history's groups, and reuse the steps of those that have not changed."""
        prefixes = self._prefixes
        same = common_length(self._groups, groups)  # by identity, which is fast
        self._groups = list(groups)
        while same < min(len(groups), len(prefixes)) and prefixes[same].step.group == groups[same]:
            same += 1
        old_steps = {prefix.step.group.start: prefix.step for prefix in prefixes[same:]}
        del prefixes[same:]
        for group in groups[same:]:
            step = old_steps.get(group.start)
            if step is None or step.group != group:
                step = Step(group, self.settings)
            prefixes.append(_extended(prefixes[-1] if prefixes else None, step))

    def plan(self, max_tokens: int) -> Plan:
        """The last compaction, followed by all the steps since."""
        due = self._last_due(max_tokens)
        if due is None:
            return Plan([entry for prefix in self._prefixes for entry in prefix.step.fresh], {})
        try:
            return self._with_later_steps(self._compaction(due))
        except NoRoom:  # what had to stay at that compaction may not have to now
            return self._compaction(_due_at(self._prefixes[-1], max_tokens)).plan

    def previous_call(self) -> int:
        """The length of the history at the previous model call, or 0."""
        earlier = islice(reversed(self._prefixes), 1, None)
        return next((p.step.group.stop for p in earlier if self._precedes_call(p)), 0)

    def sent_at(self, length: int, max_tokens: int) -> list[Entry]:
        """What a call with the first `length` messages would have sent, without any summary."""
        if not length:
            return []
        earlier = copy(self)
        earlier._prefixes = [p for p in self._prefixes if p.step.group.stop <= length]  # noqa: SLF001
        earlier._compaction = lambda due: replace(self._compaction(due), summarize=None)  # noqa: SLF001
        try:
            return earlier.plan(max_tokens).entries
        except NoRoom:
            return []

    def _precedes_call(self, prefix: _Prefix) -> bool:
        """Whether the model was, or is about to be, called with this prefix."""
        if prefix.length == len(self._prefixes):
            return True
        group = prefix.step.group
        following = self._prefixes[prefix.length].step.group
        return following.role == "model" and not (group.is_reply or group.stored)

    def _is_past_call(self, prefix: _Prefix) -> bool:
        """Whether it is a proper prefix of this history, with which the model was called."""
        if prefix.length >= len(self._prefixes):
            return False
        return self._prefixes[prefix.length - 1] is prefix and self._precedes_call(prefix)

    def _last_due(self, max_tokens: int) -> _Due | None:
        """Replay the schedule of compactions from the steps' sizes, and return the last one."""
        due = self._checkpoint
        if due and not (due.max_tokens == max_tokens and self._is_past_call(due.prefix)):
            due = None
        start = due.prefix.length if due else 0
        used = due.limit if due else 0
        is_forced = False
        for prefix in self._prefixes[start:]:
            step = prefix.step
            used += step.group.reminder_tokens
            used += arrival_tokens(step, max_tokens - prefix.fixed_tokens) if due else step.tokens
            if due and self._forces_compaction(prefix, due):
                is_forced = True
            if (used > max_tokens or is_forced) and self._precedes_call(prefix):
                due = _due_at(prefix, max_tokens)
                used = due.limit
                is_forced = False
                if self._is_past_call(prefix):
                    self._checkpoint = due
        return due

    def _forces_compaction(self, prefix: _Prefix, due: _Due) -> bool:
        """Whether its last step cannot simply be appended to the compaction `due`."""
        previous = self._prefixes[prefix.length - 2]
        call = prefix.step.group.needs
        if call is not None and call < due.prefix.length:  # that compaction may omit its call
            return True
        tokens = arrival_tokens(previous.step, due.max_tokens - previous.fixed_tokens)
        if tokens < previous.step.tokens and previous.step.cutter.cuts_arguments(tokens):
            return True  # only the newest call may lack an argument
        # The first sign of Claude changes the token counts, and so the prompt before this step.
        # Its thinking is valid only after the prompt that was really sent.
        return prefix.is_anthropic and not previous.is_anthropic and prefix.step.has_thinking

    def _with_later_steps(self, base: _Compaction) -> Plan:
        """Append the later steps. Compact again if repeats or uncuttable parts overflow."""
        max_tokens = base.due.max_tokens
        newest_request = self._prefixes[-1].request
        appended: list[Entry] = []
        repeats = _Repeats([])
        tokens = base.tokens
        request: _Prefix | None = None  # the latest since `base`
        for prefix in self._prefixes[base.due.prefix.length :]:
            step = prefix.step
            allowed = arrival_tokens(step, max_tokens - prefix.fixed_tokens)
            entries = step.within(allowed, fresh=True)
            tokens += size(entries) + step.group.reminder_tokens
            if step.group.role == "user":
                request = prefix
            if request and prefix.length - 1 == newest_request:
                repeats = self._repeats(base, request)
                appended += repeats.entries
            elif request and step.has_thinking and prefix.request < newest_request:
                # The repeats for an earlier request are gone, which invalidates later thinking.
                had_repeats = self._repeats(base, request).entries
                entries = step.within(allowed) if had_repeats else entries
            appended += entries
            if tokens + size(repeats.entries) > max_tokens and self._precedes_call(prefix):
                base = self._compaction(_due_at(prefix, max_tokens))
                appended = []
                repeats = _Repeats([])
                tokens = base.tokens
                request = None
        return base.plan._replace(entries=base.plan.entries + appended, repeated=repeats.indexes)

    def _repeats(self, base: _Compaction, request: _Prefix) -> _Repeats:
        if request not in base.repeats:
            base.repeats[request] = self._find_repeats(base, request)
        return base.repeats[request]

    def _find_repeats(self, base: _Compaction, request: _Prefix) -> _Repeats:
        """The omitted turns that a request asks about. Empty if its best match is visible."""
        asked = self._asked_about(request)
        if not (asked and base.draft.omits(asked[0])):
            return _Repeats([])
        draft = RepeatDraft(StepGraph(_steps(self._prefixes, request.length - 1)))
        room = min(CACHED_ROOM, base.due.max_tokens - request.fixed_tokens)
        draft.fill([(p, "") for p in asked if base.draft.omits(p)], REPEATED_SHARE * room)
        return _Repeats(draft.entries, frozenset(form.group.start for form in draft.forms))


# ---- The optional running summary of omitted messages ------------------------------------------

_MAX_LOOKUPS = 2000  # when searching for an earlier summary
_MAX_LOCAL_SUMMARIES = 8
_MIN_TRANSCRIPT_TOKENS = 4000


class Summarizer:
    """Calls the caller's `summarize`, and stores each summary under a hash of what it covers."""

    def __init__(
        self, summarize: Callable[[str, str], str], shared: MutableMapping[str, str] | None
    ) -> None:
        self._summarize = summarize
        self._is_shared = shared is not None
        self._summaries = {} if shared is None else shared

    def __call__(self, steps: Sequence[Step], stop: int, tokens: int) -> tuple[str, SummaryStatus]:
        """A summary of at least `steps[:stop]`, for a room of `tokens`."""
        keys = list(accumulate(steps, _chained_hash, initial=""))  # keys[n] is for steps[:n]
        summary = ""
        try:
            covered, summary = self._lookup(keys, stop, steps)
            if covered >= stop:
                return _cleaned(summary), "reused"
            text = _transcript(steps[covered:stop], max(_MIN_TRANSCRIPT_TOKENS, 8 * tokens))
            answer = self._summarize(text, summary)
            if not isinstance(answer, str) or not answer.strip():
                raise ValueError(f"summarize returned {answer!r:.40}, not a summary")
            summary = answer
            if not self._is_shared and len(self._summaries) > _MAX_LOCAL_SUMMARIES:
                del self._summaries[next(iter(self._summaries))]
            self._summaries[keys[stop]] = summary
        except Exception:
            FIT_LOG.warning("a summary could not be made or stored", exc_info=True)
            return _cleaned(summary), "failed"
        return _cleaned(summary), "new"

    def _lookup(self, keys: list[str], stop: int, steps: Sequence[Step]) -> tuple[int, str]:
        """(steps covered, summary): for exactly `stop`, or the latest, or from a stored note."""
        newest_first = range(len(steps), max(0, len(keys) - _MAX_LOOKUPS), -1)
        for covered in (stop, *newest_first):
            summary = self._summaries.get(keys[covered])
            if summary is not None:
                return covered, summary
        for step in reversed(steps):
            stored = re.search(rf"{SUMMARY}((?:\n .*)+)", step.group.stored)
            if stored:
                return 0, _cleaned(stored[1])
        return 0, ""


def _chained_hash(previous: str, step: Step) -> str:
    """A system prompt's text is not hashed, since it may contain the current time."""
    entries = step.group.given if step.group.role != "system" else []
    content = dump([[e.message.label, *(part.text for part in e.parts)] for e in entries])
    return hashlib.sha256(f"{previous}{content}".encode("utf-8", "surrogatepass")).hexdigest()


def _cleaned(summary: str) -> str:
    return "\n".join(line.strip() for line in masked(summary).splitlines() if line.strip())


def _transcript(steps: Sequence[Step], tokens: int) -> str:
    """Steps as text of about `tokens`: the first, which is usually the task, and the newest."""
    steps = [step for step in steps if step.group.role != "system"]
    cap = max(100, water_level([step.tokens for step in steps], tokens))
    totals = accumulate(min(cap, step.tokens) for step in reversed(steps[1:]))
    skipped = sum(total > tokens for total in totals)
    lines = [_step_text(step, cap) for step in steps[:1] + steps[1 + skipped :]]
    if skipped:
        lines.insert(1, f"[{skipped} steps omitted]")
    return "\n".join(lines)


def _step_text(step: Step, tokens: int) -> str:
    lines = [step.group.stored.partition(SUMMARY)[0]] if step.group.stored else []
    for entry in step.within(tokens):
        parts = (p for p in entry.parts if p.kind in ("said", "result", "fixed", "arguments"))
        lines.append(f"{entry.message.who}: {' '.join(part.text for part in parts)}")
    return "\n".join(lines)
