"""Choose what a model is shown of a history, and at what level.

Between compactions the view only grows, so prompt caches hit. The points of compaction follow from
the sizes of the messages, so a cold call plans only the last one. A compaction fills a `_Draft`
tier by tier, and the draft lays itself out with a note wherever messages are missing.
"""

from __future__ import annotations

import math
import operator
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, compress, count, groupby, islice, takewhile
from typing import NamedTuple

from memory_engine import (
    CORRECTS,
    SENTENCE_END,
    MemoryAdmissionScorer,
    TypePriorExtractor,
    asks,
    decay_lifetime,
    is_rule,
    reinforced,
)
from memory_excerpts import (
    CHANGED_SINCE,
    RECALL_TOOL,
    SCAN_LIMIT,
    SUMMARY,
    Digest,
    Fact,
    Focus,
    Ghost,
    Settings,
    Span,
    clip,
    is_same_file,
    line_at,
    note,
    stored_count,
)
from memory_messages import MESSAGE_TOKENS, Entry, last_spoken, size
from memory_messages_groups import Group
from memory_messages_meter import Meter
from memory_messages_order import reseated
from memory_search import SearchIndex, coverage, terms_of

__all__: list[str] = []  # for the library's own use

# ---- The tuned numbers -------------------------------------------------------------------------

# They were set by replaying the public logs of docs/results.md with one or a few of them changed,
# which `python3 tools/tune_fit.py` does. A share is of the room that the system and pinned messages
# leave. A pair moves from its first number to its second as the room grows: see `_by_scale`.

# When to compact, and how far.
_HEADROOM = (0.2, 0.45)  # the share left free. Providers do not cache short prompts
_LEAST_HEADROOM = (0.05, 0.29)
_WORDS_ALLOWANCE = (2.0, 0.3)  # taken from the headroom for each token of the user's words
_TASK_ALLOWANCE = 0.2  # the first request counts for so much among those
_WORDS_GROUPS = 500  # how far back they are counted
_RESERVE_SHARE = 0.25  # what a compaction wants beside the newest message and the user's words
_SPARE_SHARE = (0.0, 0.025)  # kept free for what a question asks about

# Large results.
_WHOLE_SHARE = 0.7  # up to this size, one is shown whole when it arrives
_FILE_SHARE, _OUTPUT_SHARE = 0.35, 0.25  # what a larger one gets: a file's text, or anything else
_OVERSIZED_SHARE, _FADED_SHARE = 0.45, 0.06  # in the tail, one over the first shrinks to the second
_NEVER_OVERSIZED_TOKENS = 1500

# The tiers, in their order.
_REQUEST_SHARE = 0.4  # the current request, once the work on it is under way
_TASK_SHARE = 0.25
_KEEP_SHARE = 0.25  # skills, plans and the user's answers
_RULES_SHARE = 0.05
_WORDS_SHARE = 0.155  # the user's newest words, not counting how each request ended
_CHANGES_SHARE, _SHELL_CHANGES_SHARE = 0.3, 0.05
_REPEATS_SHARE = (-0.05, 0.06)  # earlier changes to the same things; none while it is negative
_ASKED_SHARE, _MOST_ASKED_TOKENS = 0.7, 1500
_STATEMENTS_SHARE = 0.02
_EXCHANGE_SHARE = 0.2  # what the newest request answers
_TAIL_SHARE = 0.12
_VALUES_SHARE = (0.35, 0.33)  # in 1,000 tokens; then their room grows with the square root
_VALUES_BEFORE_TAIL = (0.7, 0.5)  # how much of that room the tail and the hot files must leave
_LEAST_VALUES_TOKENS = 60  # and how much the changes must
_LESSER_SHARE = (0.0, 0.02)  # what the other files must leave for the lesser tiers
_EXTRA_SHARE = 0.05  # for each of those
_SUMMARY_SHARE, _MOST_SUMMARY_TOKENS = 0.12, 2000

# Times, in groups. A value's stability is greatest if the user or a call gave it.
_GIVEN, _IDENTIFIER, _RETURNED, _MENTIONED, _MOST_STABLE = 30.0, 25.0, 11.0, 8.0, 110.0
_SLIGHTNESS = 5  # a tiny value or a clock time fades so many times faster
_FADES_AT = 0.2  # the retention at a deadline
_FILE_RECALL = 0.3  # touching a file brings its earlier texts and values so much nearer
_WRITTEN = 20.0  # an edit of 150 tokens outlasts a read by so much, and a shorter one by more
_HOT_GROUPS, _HOT_TEXT_GROUPS = 4, 12  # a text is hot if its file's last touch, and it, are so new
_HAND_GROUPS, _READ_GROUPS = 240, 80  # how long it is in hand if edited, and if only read
_REUSE_GROUPS = 30  # how many of the model's newest steps can recall a message

# Bounds on the work.
_SHORT_REPLY_TOKENS = 45  # a note that quoted such a reply would take as much room
_MOST_REVISERS = 6  # a message with more is not worth them
_MOST_REPEATED = 12  # groups that a question brings back out of their place
_MOST_RANKED = 200  # statements with no rule in them that admission scores
_PATIENCE = 20  # a tier stops after so many candidates that did not fit


def _by_scale(room: int, ends: tuple[float, float]) -> float:
    """The first number in up to 1,000 tokens, moving with the logarithm to the second at 32,000."""
    small, large = ends
    return small + (large - small) * min(1.0, math.log(max(1.0, room / 1000), 32))


def _values_tokens(room: int) -> float:
    return _by_scale(room, _VALUES_SHARE) * min(room, math.sqrt(1000 * room))


def _asked_tokens(room: int) -> float:
    return min(_ASKED_SHARE * room, _MOST_ASKED_TOKENS)


def _summary_tokens(room: int) -> int:
    return int(min(_SUMMARY_SHARE * room, _MOST_SUMMARY_TOKENS))


def _quote_chars(room: int) -> int:
    return max(160, min(300, room // 120))


class NoRoom(ValueError):
    """What has to stay does not fit."""


class Plan(NamedTuple):
    """What to send, and what became of the history's messages."""

    entries: list[Entry]
    reasons: Mapping[int, str]  # by index, for the messages that a compaction chose to show
    ghosted: frozenset[int] = frozenset()  # indexes of those that a line stands for
    compacted_at: int = 0  # the length of the history at its last compaction
    summary: str = "none"  # what came of summarising then


# From the groups before a compaction, how many of them have left, and the tokens to spend,
# to a summary and a word on how it came about.
Summarize = Callable[[Sequence[Digest], int, int], tuple[str, str]]


# ---- Reading the user's words ------------------------------------------------------------------

_SEEKS = re.compile(
    r"^\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search
_ASKS_TO_ACT = re.compile(
    r"\b(?:(?:can|could|would|will) (?:you|we)|please)\b", re.IGNORECASE
).search
_ANSWERS = re.compile(
    r"\W*(?:yes|yeah|yep|no|nope|ok|okay|sure|go ahead|do it|ja|nein|oui|non|s[ií]|sim|да|нет)\b",
    re.IGNORECASE,
).match
_TYPE_PRIOR, _SCORER = TypePriorExtractor(), MemoryAdmissionScorer()
_READ_CHARS = 4000  # of a long message, at each end


def _rule_spans(text: str) -> list[Span]:
    """What an excerpt of a user's message keeps first."""
    spans, at = [], 0
    for sentence in SENTENCE_END.split(text[:SCAN_LIMIT]):
        at = text.index(sentence, at)
        if is_rule(sentence) or CORRECTS(sentence) or _TYPE_PRIOR.score(sentence) >= 0.9:
            spans.append((at, at + len(sentence.rstrip())))
        at += len(sentence)
    return spans


def matching_spans(query: str, text: str) -> list[Span]:
    """The lines of a text that hold a query's words, those with the rarest first."""
    stems = {term.strip("_").rstrip("i") or term for term in terms_of(query)}
    scores: dict[Span, float] = {}
    for stem in sorted(stems)[:30]:
        matches = islice(re.finditer(re.escape(stem), text, re.IGNORECASE), 200)
        lines = dict.fromkeys(line_at(text, *match.span()) for match in matches)
        for span in lines:
            scores[span] = scores.get(span, 0.0) + 1 / len(lines)
    least = 0.1 * max(scores.values(), default=0)
    return sorted((s for s in scores if scores[s] >= least), key=lambda s: (-scores[s], s))


class _Turn(Digest):
    """A group's digest, with what the engines make of a person's words in it."""

    @cached_property
    def sentences(self) -> list[str]:
        words = self.group.words
        if len(words) > 2 * _READ_CHARS:
            words = f"{words[:_READ_CHARS]}\n{words[-_READ_CHARS:]}"
        return [sentence for sentence in SENTENCE_END.split(words) if sentence.strip()]

    @cached_property
    def questions(self) -> list[str]:
        return [s for s in self.sentences if asks(s) or _SEEKS(s)]

    @cached_property
    def is_question(self) -> bool:
        return bool(asks(self.group.words))

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset(terms_of(" ".join(self.sentences)))

    @cached_property
    def corrects(self) -> bool:
        return bool(CORRECTS(self.group.words[:_READ_CHARS]))

    @cached_property
    def states(self) -> bool:
        """Whether it does more than seek an answer."""
        is_all_questions = len(self.questions) == len(self.sentences)
        return not is_all_questions or self.corrects or any(map(_ASKS_TO_ACT, self.questions))

    @cached_property
    def rules(self) -> str:
        return " ".join(filter(is_rule, self.sentences))

    @cached_property
    def stands(self) -> bool:
        """Whether it holds a rule, a preference or a fact about the speaker."""
        return bool(self.rules) or _TYPE_PRIOR.score(self.group.words) >= 0.9

    @cached_property
    def worth(self) -> float:
        """Admission's score, against the room that it takes."""
        return _SCORER.score(self.rules or self.group.words) / math.sqrt(min(self.tokens, 100))

    def focus(self, text: str) -> Sequence[Span]:
        return _rule_spans(text) if text in self.group.words else super().focus(text)


# ---- The history up to one point ---------------------------------------------------------------

_Line = tuple[int, Ghost]  # a ghost, and the number of its group


class _Home(NamedTuple):
    """A line on which a value can be shown."""

    group: int
    ghost: Ghost
    fact: Fact


class _Story:
    """How the groups before a point hang together."""

    def __init__(self, turns: list[_Turn]) -> None:
        self.turns = turns
        self.groups = [turn.group for turn in turns]
        self.requests = [k for k, group in enumerate(self.groups) if group.words]
        self.openers: list[int] = []  # for each group, the user's message that opened its turn
        opener = -1
        for k, group in enumerate(self.groups):
            if group.role == "user" or (opener < 0 and group.role == "tool"):
                opener = k
            self.openers.append(opener)
        self.last = self.spoken_before(len(turns))

    def spoken_before(self, k: int) -> int:
        """The last group before `k` that is not a system message, or -1."""
        return next((j for j in range(k - 1, -1, -1) if self.groups[j].role != "system"), -1)

    @cached_property
    def calls(self) -> list[_Line]:
        """Every call's ghost, newest first."""
        steps = (k for k in range(len(self.turns) - 1, -1, -1) if self._may_call(k))
        lines = ((k, ghost) for k in steps for ghost in reversed(self.turns[k].ghosts))
        return [line for line in lines if line[1].is_call]

    def _may_call(self, k: int) -> bool:
        group = self.groups[k]
        return group.role == "model" and (bool(group.answers) or not group.is_reply)

    @cached_property
    def between_turns(self) -> set[int]:
        """The system messages that follow the user's turn and lead to the model's, by index."""
        found, run = set[int](), list[int]()
        for k, group in enumerate(self.groups):
            if group.role != "system":
                found.update(run if group.role == "model" else ())
                run = []
            elif group.last.label == "system" and (run or self._follows_user(k)):
                run.append(group.start)
        return found.union(run)

    def _follows_user(self, k: int) -> bool:
        return k > 0 and bool(self.groups[k - 1].entries) and self.groups[k - 1].last.role == "user"

    @cached_property
    def changes_before(self) -> list[int]:
        counts = Counter(k for k, ghost in self.calls if ghost.has_changed)
        counts.update(self._stored_counts("unlisted change"))
        return [0, *accumulate(counts[k] for k in range(len(self.turns)))]

    @cached_property
    def told_before(self) -> list[int]:
        """How many messages the user has sent before each group."""
        stored = self._stored_counts("user message")
        return [0, *accumulate(stored.get(k, bool(g.words)) for k, g in enumerate(self.groups))]

    def _stored_counts(self, what: str) -> dict[int, int]:
        return {k: stored_count(g.stored, what) for k, g in enumerate(self.groups) if g.stored}

    def ending(self, request: int) -> list[_Line]:
        """The line that shows how a request ended: its reply, or else its last call."""
        k = request + 1
        while k < len(self.groups) and self.groups[k].role != "model":
            k += 1
        stop = k
        while stop < len(self.groups) and self.groups[stop].role != "user":
            stop += 1
        lines = ((j, ghost) for j in range(stop - 1, k - 1, -1) for ghost in self._ends(j))
        return list(islice(lines, 1))

    def _ends(self, k: int) -> list[Ghost]:
        ghosts = [ghost for ghost in self.turns[k].ghosts if ghost.kind != "mention"]
        if not self.groups[k].stored:
            return ghosts[-1:]
        follows_reply = k > 0 and self.groups[k - 1].is_reply  # so it tells of later requests
        return [] if follows_reply else [g for g in ghosts if g.kind == "quote"][:1] or ghosts[-1:]

    def lead_in(self, request: int) -> list[_Line]:
        """The model's last words before a request, if the request may be an answer to them."""
        k, turn = self.spoken_before(request), self.turns[request]
        quotes = (
            [ghost for ghost in self.turns[k].ghosts if ghost.kind == "quote"] if k >= 0 else []
        )
        if not quotes or self.openers[k] < 0:
            return []
        words, is_asked = turn.group.words, asks(quotes[-1].source or quotes[-1].head)
        is_bare = len(words) < (100 if is_asked else 60) and (is_asked or not turn.questions)
        return [(k, quotes[-1])] if is_bare or _ANSWERS(words) else []

    def next_requests(self, request: int, most: int) -> list[int]:
        place = bisect(self.requests, request)
        return self.requests[place : place + most]

    def corrections(self, request: int) -> list[int]:
        """The user's next messages, where they are worded as corrections."""
        return [k for k in self.next_requests(request, 2) if self.turns[k].corrects]

    def revisers(self, request: int) -> list[int]:
        """The later statements that share a message's rare words, or half of its words."""
        turn = self.turns[request]
        terms = frozenset(terms_of(turn.rules)) or turn.terms
        shared = Counter(k for term in terms for k in self._holders[term] if k > request)
        rare = {k for term in terms if len(self._holders[term]) <= 3 for k in self._holders[term]}
        found = sorted(k for k, n in shared.items() if k in rare or 2 * n >= len(terms))
        return list({self.groups[k].words: k for k in found if self.turns[k].states}.values())

    @cached_property
    def _holders(self) -> defaultdict[str, list[int]]:
        holders = defaultdict(list)
        for k in self.requests:
            for term in self.turns[k].terms:
                holders[term].append(k)
        return holders

    def last_seen(self, k: int, ghost: Ghost) -> float:
        """When a call counts as last seen. Touching its file again is a partial recall."""
        return k + _FILE_RECALL * (self.touched(ghost) - k)

    def touched(self, ghost: Ghost) -> int:
        """The last group that touched a call's file."""
        return self._file_touches[ghost.files[0]]

    @cached_property
    def _file_touches(self) -> dict[str, int]:
        return {name: k for k, ghost in reversed(self.calls) for name in ghost.files}

    def can_repeat(self, k: int) -> bool:
        """Whether a group may be shown out of its place. A change would seem to be made twice."""
        is_change = self.changes_before[k + 1] > self.changes_before[k]
        is_bound = self.groups[k].running or self.groups[k].needs is not None
        return self.openers[k] >= 0 and not (is_change or is_bound)

    @cached_property
    def _files_by_name(self) -> dict[str, set[str]]:
        files = defaultdict(set)
        for _, ghost in self.calls:
            for path in ghost.files:
                files[path.rpartition("/")[2]].add(path)
        return files

    def aliases(self, ghost: Ghost) -> set[str]:
        """Every path in the history that may name one of a call's files."""
        namesakes = ((a, self._files_by_name.get(a.rpartition("/")[2], ())) for a in ghost.files)
        return {
            other for path, others in namesakes for other in others if is_same_file(path, other)
        }

    def changed_since(self, k: int, ghost: Ghost) -> bool:
        """Whether a later change names what a call was about."""
        return self._touched_after(self.groups[k], (*ghost.subjects, *self.aliases(ghost)))

    def outdates(self, turn: _Turn) -> bool:
        """Whether a later call here has repeated or changed what a group read or wrote."""
        ghosts = (ghost for ghost in turn.ghosts if ghost.is_call and ghost.kind != "keep")
        names = (
            name
            for ghost in ghosts
            for name in (ghost.topic, *ghost.subjects, *self.aliases(ghost))
        )
        return self._touched_after(turn.group, names)

    def _touched_after(self, group: Group, names: Iterable[str]) -> bool:
        return any(self._last_touched.get(name, -1) > group.start for name in names)

    @cached_property
    def _last_touched(self) -> dict[str, int]:
        touched: dict[str, int] = {}
        for k, ghost in reversed(self.calls):
            if not ghost.failed:
                changed = (*ghost.subjects, *ghost.files) if ghost.has_changed else ()
                touched |= dict.fromkeys((ghost.topic, *changed), self.groups[k].start)
        return touched


# ---- Ranking values ----------------------------------------------------------------------------

_IS_SLIGHT = re.compile(r"^.{0,2}$|\d:\d\d").search  # tiny values and clock times are seldom needed
_IS_PLAIN_WORDS = re.compile(r"[a-z ]+").fullmatch
_HAS_LETTER_AND_DIGIT = re.compile(r"[A-Za-z].*\d|\d.*[A-Za-z]").search


def _is_replaced(fact: Fact, is_change: bool, later: list[Ghost]) -> bool:
    """Whether later calls about the same thing gave its field only other values."""
    texts = [ghost.fields[fact.key] for ghost in later if fact.key in ghost.fields]
    if not texts or any(fact.text in given for given in texts):
        return False
    return not (is_change and _HAS_LETTER_AND_DIGIT(fact.value))  # two changes may make two ids


@dataclass(slots=True)
class _Value:
    """A value's record of use, and the places where it can be shown."""

    last_seen: float
    stability: float = 0.0
    uses: int = 0
    homes: list[_Home] = field(default_factory=list)  # where it stood, newest first

    def deadline(self) -> float:
        """Each call that reused it is a recall."""
        stability = self.stability
        for recalls in range(1, min(self.uses, 3) + 1):
            stability = min(_MOST_STABLE, reinforced(stability, recalls))
        return self.last_seen + decay_lifetime(stability, _FADES_AT)


class _Values:
    """Goes through the history newest first, until nothing older could matter."""

    def __init__(self, story: _Story, room: int) -> None:
        self._story = story
        self._values: dict[object, _Value] = {}
        self._later: dict[str, list[Ghost]] = {}  # the later calls about each subject
        self._stale: set[str] = set()
        self._reread: set[str] = set()  # heads of later reads
        self._changed: set[str] = set()  # files
        self._chars = 0
        self._seen_at = 0.0  # when the ghost in hand counts as last seen
        horizon, tokens, enough = -1, 0, 8 * _values_tokens(room)  # twice what can be shown
        for k in range(len(story.turns) - 1, -1, -1):
            tokens += story.turns[k].tokens
            if tokens < room / 2 or k == story.last:  # these may be shown whole
                self._chars, horizon = 0, k - decay_lifetime(_MOST_STABLE, _FADES_AT)
            elif k < horizon and self._chars * max(1, tokens / room) > enough:
                break  # the further back, the fewer values it takes to call it enough
            for ghost in reversed(story.turns[k].ghosts):
                self._see_ghost(k, ghost)

    def ranked(self) -> list[list[_Home]]:
        """For each value, strongest first, the places where it could be shown."""
        ranked = []
        for value in sorted(self._values.values(), key=_Value.deadline, reverse=True):
            owned = [home for home in value.homes if home.ghost.kind != "mention"]
            if owned or (value.homes and value.homes[0].fact.value not in self._stale):
                ranked.append(owned or value.homes)
        return ranked

    def _see_ghost(self, k: int, ghost: Ghost) -> None:
        if not ghost.is_call and not ghost.found:
            return
        self._seen_at = self._story.last_seen(k, ghost) if ghost.files else k
        if ghost.kind == "mention":
            is_user = bool(self._story.groups[k].words)
            shows = not (is_user and self._story.corrections(k))
            self._see_found(k, ghost, _GIVEN if is_user else _MENTIONED, shows)
            return
        if ghost.is_recall:  # what was fetched is recalled, and keeps its first owner
            for fact in ghost.found:
                self._see(k, ghost, fact, _RETURNED, shows=False).uses += 1
            return
        shows = ghost.kind != "latest"  # the newest plan is whole, and the others are void
        self._see_found(k, ghost, _RETURNED, shows)
        for fact in ghost.given:
            is_plain = ghost.kind == "read" and _IS_PLAIN_WORDS(fact.value)  # such as a search
            value = self._see(k, ghost, fact, _MENTIONED if is_plain else _GIVEN, shows)
            if not (is_plain or ghost.is_stored):
                value.uses += 1
        if ghost.has_changed:
            self._changed.update(ghost.files)

    def _see_found(self, k: int, ghost: Ghost, stability: float, shows: bool) -> None:
        """Rank what a message gave. A value that a later one replaced is never shown."""
        is_change = ghost.kind == "change"
        is_old = not is_change and not self._changed.isdisjoint(self._story.aliases(ghost))
        if ghost.kind in ("read", "command") and not ghost.failed:
            call = f"{ghost.head} {ghost.arguments}"
            is_old = is_old or call in self._reread
            self._reread.add(call)
        subject = " ".join(ghost.subjects) or ghost.head
        later = self._later.get(subject, [])
        for fact in ghost.found:
            is_stale = fact.key and (is_old or (later and _is_replaced(fact, is_change, later)))
            if is_stale:
                self._stale.add(fact.value)
            self._see(k, ghost, fact, stability, shows and not is_stale)
        if not ghost.failed:
            for name in {subject, *ghost.subjects} if is_change else {subject}:
                self._later[name] = [*self._later.get(name, [])[-_PATIENCE:], ghost]

    def _see(self, k: int, ghost: Ghost, fact: Fact, stability: float, shows: bool) -> _Value:
        name: object = fact.value
        if _IS_SLIGHT(fact.value):  # such a value tells something only of its own record
            name, stability = (ghost.head, fact.record, fact.key), stability / _SLIGHTNESS
        value = self._values.get(name)
        if value is None:
            value = self._values[name] = _Value(k)
            if stability == _RETURNED and fact.is_identifier:
                stability = _IDENTIFIER
            self._chars += len(fact.value) + 1
        if stability > value.stability:
            value.stability = stability
        if shows and len(value.homes) < 6:
            value.homes.append(_Home(k, ghost, fact))
        if self._seen_at > value.last_seen:
            value.last_seen = self._seen_at
        return value


# ---- A draft, and its layout -------------------------------------------------------------------


@dataclass
class _Bundle:
    """Groups and lines that are shown together or not at all."""

    shown: dict[int, list[Entry]] = field(default_factory=dict)
    lines: list[_Line] = field(default_factory=list)


class _Step(NamedTuple):
    """One addition to a draft, with what it takes to undo it."""

    tokens: float
    replaced: dict[int, list[Entry] | None]
    lines: list[_Line]
    home: _Home | None = None


def _added_text(fact: Fact, is_new_record: bool) -> str:
    """About what a value adds to its line."""
    if not fact.text:
        return fact.record if is_new_record else ""
    text = f"{fact.key}={fact.text}, " if fact.key else f"{fact.text}, "
    if not is_new_record:
        return text
    return text + ("mentions" if fact.is_bare else fact.record)


class _Draft:
    """A level for each group. `used` is an estimate, until `measure` makes it exact."""

    def __init__(self, story: _Story, meter: Meter, room: int) -> None:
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
                if _ANSWERS(story.groups[k].words) and len(story.groups[k].words) < 30:
                    self.long_quotes.update(ghost for _, ghost in lead_in)  # it says nothing itself
                beside += [j for j, _ in ending if self._is_short_reply(j, k)]
                beside += story.corrections(k) if len(waiting) < _PATIENCE else []
            for j in beside:
                if j is not None and j >= 0 and j not in self.shown and j not in bundle.shown:
                    bundle.shown[j] = story.turns[j].within(max(60, _FADED_SHARE * self._room / 2))
                    waiting.append(j)
        return bundle

    def _is_short_reply(self, k: int, request: int) -> bool:
        """Whether a reply takes hardly more room than a note that quotes it."""
        turn = self.story.turns[k]
        return k == request + 1 and turn.group.is_reply and turn.tokens <= _SHORT_REPLY_TOKENS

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

    def add_line(self, line: _Line, ceiling: float) -> bool:
        return not self._lacks(line) or self.add(_Bundle(lines=[line]), "", ceiling)

    def add_fact(self, k: int, ghost: Ghost, fact: Fact, ceiling: float) -> bool:
        facts = self.lines.get(k, {}).get(ghost, [])
        is_new_record = all(fact.record != other.record for other in facts)
        tokens = max(0, self._meter.count(_added_text(fact, is_new_record)) - 0.5)
        if self.used + tokens > ceiling or not self.add_line((k, ghost), ceiling - tokens):
            return False
        if tokens:
            self.lines[k][ghost].append(fact)
            self.steps.append(_Step(tokens, {}, [], _Home(k, ghost, fact)))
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

    def is_listed(self, line: _Line) -> bool:
        return line[0] not in self.shown and line[1] in self.lines.get(line[0], ())

    def _lacks(self, line: _Line, bundle: _Bundle | None = None) -> bool:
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
        return ghost.line(facts, _quote_chars(self._room) if ghost in self.long_quotes else 0)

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


# ---- One compaction ----------------------------------------------------------------------------


class _FileText(NamedTuple):
    group: int
    changes: list[int]  # the later groups that altered it
    is_hot: bool  # whether the model is at work on it now


class _Ask(NamedTuple):
    """What the newest request asks about."""

    query: str = ""
    hits: Sequence[int] = ()  # groups, best first
    urgent: int = 0  # so many of the best must be in view


def _arrival_tokens(turn: _Turn, room: int) -> int:
    """The most that a group may take when it is the newest. Only a tool's step is capped."""
    if turn.tokens <= _WHOLE_SHARE * room:
        return turn.tokens
    if turn.group.role == "user" or turn.group.is_fixed or turn.group.is_reply:
        return turn.tokens
    share = _FILE_SHARE if turn.holds_file else _OUTPUT_SHARE
    tokens = max(share * room, min(_OVERSIZED_SHARE * room, _NEVER_OVERSIZED_TOKENS))
    if turn.tokens <= room and turn.holds_file:
        tokens = _WHOLE_SHARE * room
    return min(turn.tokens, max(100, int(tokens)) + turn.uncut_tokens)


def _written_lifetime(turn: _Turn) -> float:
    """The model quotes its own edits more often than what it read, and a short one costs little."""
    return _WRITTEN * math.sqrt(200 / (turn.tokens + 50))


def _show_asked(draft: _Draft, ask: _Ask, room: int, ceiling: float) -> None:
    story, wanted = draft.story, _asked_tokens(room)
    ceiling = min(ceiling, draft.used + wanted)
    focus: Focus = partial(matching_spans, ask.query)
    for rank, k in enumerate(ask.hits):
        if draft.show(k, story.turns[k].whole, "asked about", ceiling):
            continue
        if rank < ask.urgent and story.turns[k].tokens > wanted / 3:
            draft.show(k, story.turns[k].within(int(wanted / 3), focus), "asked about", ceiling)


class _Compaction:
    """Fills a draft in the order of what matters most. Each tier is one method."""

    def __init__(self, story: _Story, meter: Meter, max_tokens: int, limit: int) -> None:
        self._story, self._turns, self._meter = story, story.turns, meter
        self._max_tokens, self._limit = max_tokens, limit
        self._fixed = [k for k, group in enumerate(story.groups) if group.is_fixed]
        self._staying = [k for k, g in enumerate(story.groups) if g.stays and not g.is_fixed]
        taken = sum(size(self._turns[k].whole) for k in self._fixed)
        taken += sum(self._turns[k].fixed_tokens for k in self._staying)
        self._room = max(1, max_tokens - taken)
        self._draft = _Draft(story, meter, self._room)
        self._tail = story.last  # where the unbroken tail starts

    def choose(self, ask: _Ask, reused: Sequence[int]) -> _Draft:
        self._keep_essentials()
        draft, limit = self._draft, self._limit
        if not draft.marks_gaps:  # with no room for a note, anything more could be misread
            return draft
        essential_steps = len(draft.steps)
        self._keep_task()
        self._keep_standing_results()
        self._keep_rules()
        older = self._keep_newest_words()

        values = _Values(self._story, self._room).ranked()
        for_values = min(_values_tokens(self._room), _rough_tokens(values))
        with self._leaving(min(for_values, _LEAST_VALUES_TOKENS)):
            more_changes = self._list_changes()
        files = self._file_texts()
        with self._leaving(_by_scale(self._room, _VALUES_BEFORE_TAIL) * for_values):
            if self._story.groups[self._story.last].role == "user":
                _show_asked(draft, ask, self._room, self._limit)
            self._keep_statements(older)
            self._keep_exchange()
            self._extend_tail(self._ceiling(_TAIL_SHARE))
            self._keep_files([text for text in files if text.is_hot])
        with self._leaving(for_values + _by_scale(self._room, _LESSER_SHARE) * self._room):
            _show_asked(draft, ask._replace(hits=ask.hits[: ask.urgent]), self._room, self._extra())
            self._excerpt_file(self._keep_files(files))
        self._list_values(values, min(limit, draft.measure() + for_values))

        self._list(more_changes, self._ceiling(_CHANGES_SHARE))
        self._lengthen_quotes(self._extra())
        self._list(self._reads(), self._extra())
        self._list(self._remarks(), self._extra())
        self._keep_reused(reused)
        self._keep_older_words(older, self._ceiling(_WORDS_SHARE))
        self._extend_tail(limit)
        draft.measure()
        self._list_values(values, limit)
        self._list(self._reads(), limit)
        self._trim(essential_steps)
        return draft

    @contextmanager
    def _leaving(self, tokens: float) -> Iterator[None]:
        """Hold some room back for a later tier."""
        self._limit -= int(tokens)
        yield
        self._limit += int(tokens)

    def _extra(self) -> float:
        return self._ceiling(_EXTRA_SHARE, 60)

    def _ceiling(self, share: float, least: int = 0) -> float:
        return min(self._limit, self._draft.used + max(least, share * self._room))

    def _trim(self, essential_steps: int) -> None:
        """Take back the last additions, if the estimates were low."""
        draft = self._draft
        while draft.measure() > self._limit and len(draft.steps) > essential_steps:
            while draft.used > self._limit and len(draft.steps) > essential_steps:
                draft.undo()
        if draft.used > self._limit:
            draft.long_quotes.clear()
            draft.measure()

    # What has to stay.

    def _keep_essentials(self) -> None:
        """System and pinned messages, the newest request and the newest message."""
        self._check_fixed()
        required = self._required()
        parts = (p for k in required for entry in self._turns[k].whole for p in entry.parts)
        encrypted = sum(p.hidden_tokens for p in parts if p.kind not in ("media", "standing"))
        if encrypted > self._room / 2:
            self._max_tokens += encrypted  # it cannot be cut, and a guess is no ground to refuse
            self._limit += encrypted
        sizes = {k: self._first_offer(k) for k in required}
        for marks_gaps in (True, False):
            has_past = marks_gaps and len(required) < self._story.last
            spare = _RESERVE_SHARE * self._room if has_past else 0
            if self._try_essentials(required, dict(sizes), marks_gaps, spare):
                self._limit = max(self._limit, int(self._draft.used))
                return
        raise NoRoom(
            f"the messages that must stay need {int(self._draft.used)} tokens even when "
            f"shortened, and max_tokens is {self._max_tokens}"
        )

    def _check_fixed(self) -> None:
        system = [k for k in self._fixed if self._story.groups[k].role == "system"]
        for what, chosen in (
            ("system messages", system),
            ("system and pinned messages", self._fixed),
        ):
            if (need := sum(size(self._turns[k].whole) for k in chosen)) > self._max_tokens:
                raise NoRoom(f"the {what} need {need} tokens, and max_tokens is {self._max_tokens}")

    def _required(self) -> dict[int, str]:
        story = self._story
        opener = story.openers[story.last]
        required = dict.fromkeys(self._staying, "the provider needs it back")
        required[story.last] = "newest message"
        required |= dict.fromkeys([opener, *story.requests[-1:]], "newest request")
        if story.turns[story.last].settings.keeps_thinking:
            turn = (k for k in range(opener + 1, story.last) if story.groups[k].reasons)
            required.setdefault(next(turn, -1), "opens the tool turn with its thinking")
        return {k: why for k, why in required.items() if k >= 0 and k not in self._fixed}

    def _first_offer(self, k: int) -> int:
        turn = self._turns[k]
        if k == self._story.last:
            return _arrival_tokens(turn, self._room)
        if turn.group.stays and k != self._story.openers[self._story.last]:
            share = _FADED_SHARE if turn.group.answers else _TASK_SHARE / len(self._staying)
            return int(min(turn.tokens, max(share * self._room, 60)))
        if turn.group.role == "user":
            beside = self._room - _arrival_tokens(self._turns[self._story.last], self._room)
            return int(min(turn.tokens, max(_REQUEST_SHARE * self._room, beside / 2, 40)))
        return int(min(turn.tokens, max(_FADED_SHARE * self._room, turn.uncut_tokens + 100)))

    def _try_essentials(
        self, required: dict[int, str], sizes: dict[int, int], marks_gaps: bool, spare: float
    ) -> bool:
        """Shorten the largest of them until they fit. Say whether they do."""
        step = 1
        while True:
            draft = self._draft = _Draft(self._story, self._meter, self._room)
            draft.marks_gaps = marks_gaps
            shown = {k: self._turns[k].whole for k in self._fixed}
            for k, tokens in sizes.items():
                shown[k] = self._turns[k].within(tokens + self._turns[k].fixed_tokens)
            draft.add(draft.bundle(shown), "goes with a message that stays", math.inf)
            for k in self._fixed:
                draft.reasons[k] = (
                    "system message" if draft.story.groups[k].role == "system" else "pinned"
                )
            draft.reasons |= required
            excess = draft.measure() - self._max_tokens
            if excess <= 0 or not any(sizes.values()):
                return excess <= 0
            largest = max(sizes, key=sizes.__getitem__)
            if step == 1 and sizes[largest] - excess > 2 * spare:
                excess += int(spare / 2)  # it is cut anyway, so it may as well leave some room
            sizes[largest] -= min(sizes[largest], max(min(excess, sizes[largest] * 3 // 4), step))
            step *= 2

    # What was asked.

    def _keep_task(self) -> None:
        """The first request, past any greeting, and the newest that is more than a "go on"."""
        story, draft = self._story, self._draft
        requests = [k for k in story.requests if story.groups[k].role == "user"]
        if not requests:
            return
        first = next((k for k in requests[:3] if len(self._turns[k].terms) > 3), requests[0])
        latest = next((k for k in reversed(requests) if len(self._turns[k].terms) > 3), first)
        for k, reason in ((latest, "latest task"), (first, "original task")):
            draft.long_quotes.update(ghost for _, ghost in story.ending(k))
            for tokens in (_TASK_SHARE * self._room, _FADED_SHARE * self._room):
                draft.show(k, self._turns[k].within(max(40, tokens)), reason, self._limit)
            if k in draft.shown:
                done = [
                    (j, g) for j, g in story.calls if story.openers[j] == k and g.kind == "change"
                ]
                self._list(done[-3:], self._extra())
        if first in draft.shown:
            draft.reasons[first] = "original task"

    def _keep_standing_results(self) -> None:
        """Skills, the user's answers and refusals, and each tool's newest plan."""
        ceiling, seen = self._ceiling(_KEEP_SHARE, 150), set()
        for k, ghost in self._story.calls:
            key = (ghost.topic, ghost.source if ghost.kind == "keep" else "")
            if ghost.kind not in ("keep", "latest") or key in seen:
                continue
            if ghost.kind == "keep" or not ghost.failed:
                seen.add(key)
                reason = "latest plan" if ghost.kind == "latest" else "cannot be fetched again"
                tokens = max(60, int(ceiling - self._draft.used) - 40)
                if ghost.failed:  # of a refused call, what matters is the reason
                    tokens = min(tokens, 200)
                if not self._draft.show(k, self._turns[k].within(tokens), reason, ceiling):
                    self._draft.add_line((k, ghost), self._limit)

    def _words(self, k: int, tokens: float) -> list[Entry]:
        """A user's message in about `tokens`, or their words with the results beside them cut."""
        turn = self._turns[k]
        if turn.group.role != "user":
            tokens = min(tokens, self._meter.count(turn.group.words)) + 80
        return turn.within(max(40, tokens))

    def _keep_newest_words(self) -> list[int]:
        """The user's messages, newest first and each wording once. Return those not shown whole."""
        left, seen, older = max(60, _WORDS_SHARE * self._room), set(), []
        ceiling, is_unbroken = self._ceiling(3.5 * _WORDS_SHARE, 200), True
        for k in reversed(self._story.requests):
            turn, words = self._turns[k], self._story.groups[k].words
            tokens = turn.tokens if turn.group.role == "user" else self._meter.count(words)
            if words in seen or (not is_unbroken and len(words) < 20):  # "ok" says nothing alone
                older.append(k)
            elif tokens <= left and self._keep_words(k, left, ceiling, is_unbroken):
                left -= tokens
            else:
                older.append(k)
                if is_unbroken and left > _FADED_SHARE * self._room:
                    self._keep_words(k, left / 3, ceiling, is_unbroken)
                is_unbroken = is_unbroken and (k in self._draft.shown or not turn.states)
            seen.add(words)
        return older

    def _keep_words(self, k: int, tokens: float, ceiling: float, is_unbroken: bool) -> bool:
        """Show a user's message. If later ones are missing, bring those that may revise it."""
        draft, shown = self._draft, {k: self._words(k, tokens)}
        if draft.shows(k, shown[k]):
            return True
        if not is_unbroken and k not in draft.shown and self._turns[k].states:
            later = [j for j in self._story.revisers(k) if j not in draft.shown]
            if len(later) > _MOST_REVISERS:
                return False
            shown |= {j: self._words(j, self._statement_tokens()) for j in later}
        return draft.add(draft.bundle(shown), "the user's words", ceiling)

    def _statement_tokens(self) -> float:
        return max(100, _FADED_SHARE * self._room / 2)

    def _statements(self, older: list[int]) -> list[int]:
        """Of these, the messages that state something, and that were not said again later."""
        newest = {self._story.groups[k].words: k for k in self._story.requests}
        return [
            k for k in older if newest[self._story.groups[k].words] == k and self._turns[k].states
        ]

    def _keep_rules(self) -> None:
        """The user's next statement after the task, and rules older than their newest words."""
        story, turns = self._story, self._turns
        spoken = accumulate(turns[k].tokens for k in reversed(story.requests))
        newest = sum(tokens <= _WORDS_SHARE * self._room for tokens in spoken)
        stated = self._statements(list(reversed(story.requests))[newest:])
        ceiling = self._ceiling(_RULES_SHARE, min(200, self._room // 6))
        tasks = [k for k, reason in self._draft.reasons.items() if reason == "original task"]
        for k in (j for task in tasks for j in story.next_requests(task, 1) if j in stated):
            self._keep_words(k, 60, ceiling, is_unbroken=False)
        self._keep_by_worth([k for k in stated if turns[k].rules], ceiling)

    def _keep_statements(self, older: list[int]) -> None:
        """Preferences and facts about the user, then their newest other statements."""
        ceiling, stated = self._ceiling(_STATEMENTS_SHARE, 200), self._statements(older)
        self._keep_by_worth([k for k in stated[:_MOST_RANKED] if self._turns[k].stands], ceiling)
        self._keep_unbroken(stated, self._statement_tokens(), ceiling)

    def _keep_by_worth(self, requests: list[int], ceiling: float) -> None:
        """Show the messages that admission ranks highest. A long one is cut down to its rules."""
        misses = 0
        for k in sorted(requests, key=lambda k: -self._turns[k].worth):
            tokens = min(self._statement_tokens(), 3 * self._meter.count(self._turns[k].rules) + 60)
            if not self._keep_words(k, tokens, ceiling, is_unbroken=False):
                misses += 1
            if misses > _PATIENCE:
                return

    def _keep_unbroken(self, requests: list[int], tokens: float, ceiling: float) -> bool:
        """Show these messages in turn, until one does not fit. Say whether all did."""
        fits = (
            self._keep_words(k, tokens, ceiling, True) or k in self._draft.shown for k in requests
        )
        return all(fits)

    def _keep_older_words(self, older: list[int], ceiling: float) -> None:
        """The user's other statements, then their questions and repeats."""
        if self._keep_unbroken(self._statements(older), self._statement_tokens(), ceiling):
            self._keep_unbroken(older, _TASK_SHARE * self._room, ceiling)

    # What was done.

    def _list_changes(self) -> list[_Line]:
        """Each tool's last change to each thing, and the newest failures. Return the rest."""
        seen, last, earlier = set(), list[_Line](), list[_Line]()
        for k, ghost in self._story.calls:
            if ghost.kind == "change":
                (earlier if ghost.head in seen else last).append((k, ghost))
                seen.add(ghost.head)
        by_shell = [line for line in last if line[1].is_shell]  # less sure to have changed anything
        self._list((line for line in last if not line[1].is_shell), self._ceiling(_CHANGES_SHARE))
        self._list(by_shell, self._ceiling(_SHELL_CHANGES_SHARE, 100))
        recent = takewhile(lambda line: line[0] > self._story.last - _REUSE_GROUPS, self._reads())
        self._list(islice((line for line in recent if line[1].shows_trouble), 2), self._extra())
        rest = sorted(earlier + by_shell, key=lambda line: -line[0])
        self._list(rest, self._ceiling(_by_scale(self._room, _REPEATS_SHARE)))
        return rest

    def _list(self, lines: Iterable[_Line], ceiling: float) -> None:
        for line in lines:
            if not self._draft.add_line(line, ceiling):
                return

    def _reads(self) -> Iterator[_Line]:
        """The calls that changed nothing, newest first and each once."""
        seen = set()
        for k, ghost in self._story.calls:
            if ghost.kind != "change" and ghost.topic not in seen:
                seen.add(ghost.topic)
                yield k, ghost

    def _lengthen_quotes(self, ceiling: float) -> None:
        draft = self._draft
        for k in sorted(draft.lines.keys() - draft.shown.keys(), reverse=True):
            for ghost in draft.lines[k]:
                if ghost.kind == "quote" and not draft.lengthen(ghost, ceiling):
                    return

    def _remarks(self) -> Iterator[_Line]:
        """What the model said as it worked, newest first: it is where it says what it found."""
        for k in range(self._tail - 1, -1, -1):
            if self._story.groups[k].role == "model" and not self._story.groups[k].is_reply:
                ghosts = self._turns[k].ghosts
                yield from ((k, g) for g in ghosts if g.kind == "quote" and len(g.source) > 120)

    # The work in hand.

    def _keep_exchange(self) -> None:
        """What the user's newest message answers."""
        k = self._story.spoken_before(self._story.last)
        if k >= 0 and self._story.groups[self._story.last].role == "user":
            tokens = min(_EXCHANGE_SHARE * self._room, self._limit - self._draft.used - 20)
            if tokens > 40:
                self._draft.show(k, self._turns[k].within(int(tokens)), "recent", self._limit)

    def _extend_tail(self, ceiling: float) -> None:
        """The newest messages, with none left out. An oversized result fades before the rest."""
        draft, faded = self._draft, int(max(150, _FADED_SHARE * self._room))
        for k in range(self._tail - 1, -1, -1):
            turn = self._turns[k]
            is_output = not (turn.group.is_reply or turn.group.role == "user" or turn.holds_file)
            most = self._room * (_OUTPUT_SHARE if is_output else _OVERSIZED_SHARE)
            is_oversized = turn.tokens > max(most, _NEVER_OVERSIZED_TOKENS)
            if turn.group.stored:
                return
            if not draft.show(
                k, turn.within(faded) if is_oversized else turn.whole, "recent", ceiling
            ):
                left = int(ceiling - draft.used) - MESSAGE_TOKENS
                if ceiling == self._limit and left > max(150, faded / 2):
                    draft.show(k, turn.within(left), "recent", ceiling)
                return
            self._tail = k

    def _keep_files(self, texts: list[_FileText]) -> list[int]:
        """Show each text with the changes made to it. Return those too long even alone."""
        draft, too_long = self._draft, []
        for k, changes, _ in texts:
            shown = {j: self._turns[j].current for j in changes if j not in draft.shown}
            if not draft.shows(k, self._turns[k].current):
                shown[k] = self._turns[k].current
            is_shown = not shown or draft.add(draft.bundle(shown), "file in hand", self._limit)
            if not is_shown and shown.keys() == {k}:
                too_long.append(k)
        return too_long

    def _excerpt_file(self, too_long: list[int]) -> None:
        if too_long and (left := self._limit - self._draft.used - 30) > 300:
            k = too_long[0]
            self._draft.show(k, self._turns[k].within(left), "file in hand", self._limit)

    def _file_texts(self) -> list[_FileText]:
        """The groups that hold a file's text, by deadline, each with the changes made to it."""
        changes: dict[str, list[_Line]] = {}
        found, reads, oldest = [], set(), self._story.last - _HAND_GROUPS
        for k, ghost in takewhile(lambda line: line[0] > oldest, self._story.calls):
            if ghost.failed or not ghost.files:
                continue
            later = [
                line
                for name in sorted(self._story.aliases(ghost))
                for line in changes.get(name, ())
            ]
            if ghost.head not in reads and not any(change.replaces_file for _, change in later):
                needed = [j for j, change in later if change.alters(ghost.file_text)]
                seen = self._story.last_seen(k, ghost)
                if later or ghost.has_changed or seen > self._story.last - _READ_GROUPS:
                    seen += _written_lifetime(self._turns[k]) if ghost.has_changed else 0
                    found.append((seen, _FileText(k, needed, self._is_hot(k, ghost))))
            if ghost.has_changed:
                for name in ghost.files:
                    changes.setdefault(name, []).append((k, ghost))
            else:
                reads.add(ghost.head)
        return [text for _, text in sorted(found, reverse=True)]

    def _is_hot(self, k: int, ghost: Ghost) -> bool:
        last = self._story.last
        return last - self._story.touched(ghost) < _HOT_GROUPS and last - k < _HOT_TEXT_GROUPS

    def _keep_reused(self, reused: Sequence[int]) -> None:
        ceiling = self._extra()
        for k in reused:
            if not (self._story.outdates(self._turns[k]) or self._story.groups[k].words):
                self._draft.show(k, self._turns[k].whole, "reused lately", ceiling)

    # What was found.

    def _list_values(self, values: Sequence[list[_Home]], ceiling: float) -> None:
        draft, visible, misses = self._draft, self._visible_values(), 0
        listed = (line for line in reversed(self._story.calls) if draft.is_listed(line))
        by_file = {ghost.one_file: (k, ghost) for k, ghost in listed}
        for homes in values:
            value = homes[0].fact.value
            if value in visible and not _IS_SLIGHT(value):
                continue
            home = self._cheapest(homes, by_file)
            if home is None:
                continue
            k, ghost, fact = home
            if draft.add_fact(k, ghost, fact, ceiling):
                visible.update(ghost.in_head, _values_shown_with(fact))
                by_file.setdefault(ghost.one_file, (k, ghost))
            elif (misses := misses + 1) > _PATIENCE:
                return

    def _cheapest(self, homes: list[_Home], by_file: Mapping[str, _Line]) -> _Home | None:
        """A place for a value, on a line that is there already if it can be.

        The names seen in one file share one line, whichever call showed them.
        """
        draft = self._draft
        if not homes[0].ghost.may_show(homes[0].fact):
            return None
        for k, ghost, fact in homes:
            if draft.is_listed((k, ghost)):
                return None if fact in draft.lines[k][ghost] else _Home(k, ghost, fact)
            is_in_file = fact.text and not (ghost.is_shell and fact not in ghost.found)
            if fact.is_bare and is_in_file and ghost.one_file and ghost.one_file in by_file:
                return _Home(*by_file[ghost.one_file], Fact(fact.value, "", fact.value))
        return next((home for home in homes if home.group not in draft.shown), None)

    def _visible_values(self) -> set[str]:
        visible: set[str] = set()
        for k, entries in self._draft.shown.items():
            values = self._turns[k].values
            if any(entry.cut for entry in entries):
                text = "\n".join(part.text for entry in entries for part in entry.parts)
                values = {value for value in values if value in text}
            visible |= values
        for k, ghosts in self._draft.lines.items():
            for ghost, facts in ghosts.items() if k not in self._draft.shown else ():
                visible.update(ghost.in_head, *map(_values_shown_with, facts))
        return visible


def _rough_tokens(values: Sequence[list[_Home]]) -> int:
    """About what listing these would take. Values that were merely mentioned claim little."""
    tokens = sum(2 if homes[0].ghost.kind == "mention" else 10 for homes in values)
    return tokens + 30 if tokens else 0


def _values_shown_with(fact: Fact) -> list[str]:
    return [fact.value, *re.split(r", |[\[\]]", f"{fact.text}, {fact.record}")]


# ---- From one call to the next -----------------------------------------------------------------


def common_length(old: Sequence[object], new: Sequence[object]) -> int:
    """How many of their first items are the same objects."""
    differences = compress(count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))


@dataclass
class _Compacted:
    """A compaction, and what later calls have worked out from it."""

    stop: int  # it covers the groups before this one
    draft: _Draft
    plan: Plan
    tokens: int
    for_summary: int  # of those tokens
    room: int  # what the system and pinned messages left
    detours: dict[_Turn, list[Entry]] = field(default_factory=dict)  # for each later request


class Planner:
    """Plans the view of a history. Whatever it keeps between calls is a cache."""

    def __init__(self, settings: Settings, summarize: Summarize | None = None) -> None:
        self.settings, self._meter, self._summarize = settings, settings.meter, summarize
        self._groups: list[Group] = []
        self._turns: list[_Turn] = []
        self._index, self._indexed = SearchIndex(), list[_Turn | None]()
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
                turn = _Turn(group, self.settings)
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
            arrival = _arrival_tokens(turn, max_tokens - fixed)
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
        for_questions = int(
            min(_by_scale(max_tokens, _SPARE_SHARE) * max_tokens, _MOST_ASKED_TOKENS)
        )
        for k, turn in enumerate(self._turns[stop:], stop):
            group = turn.group
            fixed += turn.fixed_tokens
            used += group.passing_tokens
            if not stop:
                used += turn.tokens
            else:
                used += _arrival_tokens(turn, max_tokens - fixed)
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
        requests = (t for t in self._turns[max(0, k - _WORDS_GROUPS) : k] if t.group.role == "user")
        first, *later = {t.group.words: t.tokens - t.fixed_tokens for t in requests}.values() or [0]
        words = min(_WORDS_SHARE * room, _TASK_ALLOWANCE * first + sum(later))
        wanted = _RESERVE_SHARE * room + 2 * words
        wanted += 0 if turn.group.is_fixed else _arrival_tokens(turn, room)
        if turn.group.role == "user" and (wants_room or turn.is_question):
            wanted += _asked_tokens(room)
        free = room * _by_scale(room, _HEADROOM) - words * _by_scale(room, _WORDS_ALLOWANCE)
        free = max(free, room * _by_scale(room, _LEAST_HEADROOM))
        return min(max_tokens, fixed + int(max(wanted, room - free)))

    def _compacted(self, stop: int, max_tokens: int, limit: int) -> _Compacted:
        key = (stop, max_tokens, limit)
        if key not in self._compactions:
            story = _Story(self._turns[:stop])
            ask = self._asked(self._newest_request(stop), stop)
            hits = [k for k in ask.hits if not story.outdates(story.turns[k])]
            room = max_tokens - self._fixed_tokens(stop)
            reserved = _summary_tokens(room) if self._summarize else 0
            most = max_tokens - sum(group.passing_tokens for group in story.groups[story.last :])
            compaction = _Compaction(story, self._meter, most, min(limit, most) - reserved)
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

    def _asked(self, request: int, stop: int) -> _Ask:
        """What a request asks about, among the groups before `stop`.

        A long message shares some words with almost anything, and a false alarm can cost a cache
        miss. So the longer it is, the more of it an earlier message has to match.
        """
        if request <= 0 or stop < 2:
            return _Ask()
        turn = self._turns[request]
        said, questions = turn.group.words[-2000:], " ".join(turn.questions)
        if not questions and len(turn.terms) < 2 and not any(map(str.isdigit, said)):
            return _Ask()  # "continue"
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
                return _Ask(query, best, 3 if questions else 1)
        return _Ask()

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

    def _repeated(self, ask: _Ask, base: _Compacted, request: int, free: int) -> list[Entry]:
        story, since = base.draft.story, _Story(self._turns[base.stop : request])
        hits = [k for k in ask.hits if k not in base.draft.shown and story.can_repeat(k)]
        hits = [k for k in hits if not any(s.outdates(story.turns[k]) for s in (story, since))]
        draft = _Draft(story, self._meter, base.room)
        tokens = max(0.7 * free, _asked_tokens(base.room) / 2)  # the marks come on top
        _show_asked(draft, ask._replace(hits=hits[:_MOST_REPEATED]), base.room, tokens)
        return draft.layout_again(since.changes_before[-1])

    def _reused(self, story: _Story) -> list[int]:
        """The groups that the model has lately fetched or taken rare words from, by deadline."""
        stop, starts = len(story.turns), [group.start for group in story.groups]
        index, recalls = self._index_to(stop - 1), dict[int, list[int]]()
        for k in range(stop - 1, max(-1, stop - 1 - _REUSE_GROUPS), -1):
            text = story.groups[k].text("said", "arguments", role="model")[:_READ_CHARS]
            used = islice((j for j in map(int, index.used_by(text)) if j < k - 1), 3)
            refs = (ref for ghost in story.turns[k].ghosts for ref in ghost.fetched()[:3])
            fetched = [bisect(starts, ref) - 1 for ref in refs if ref < starts[k]]
            for j in [*fetched, *fetched, *used]:  # a fetch is the surer sign
                recalls.setdefault(j, []).append(k)
        values = {j: _Value(at[0], _MENTIONED, len(at)) for j, at in recalls.items()}
        return sorted(values, key=lambda j: -values[j].deadline())
