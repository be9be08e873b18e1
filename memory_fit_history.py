"""How the groups before one point hang together."""

from __future__ import annotations

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import NamedTuple

from memory_engine import (
    CORRECTS,
    SENTENCE_END,
    MemoryAdmissionScorer,
    TypePriorExtractor,
    asks,
    is_rule,
)
from memory_fit_calls import is_same_file
from memory_fit_digest import Digest
from memory_fit_ghosts import Ghost
from memory_fit_notes import stored_count
from memory_fit_tuning import FILE_RECALL
from memory_fit_values import Fact
from memory_messages_groups import Group
from memory_search import terms_of
from memory_text import SCAN_LIMIT, Span, line_at

_all__: list[str] = []  # for the library's own use

_SEEKS = re.compile(
    r"^\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search
_ASKS_TO_ACT = re.compile(
    r"\b(?:(?:can|could|would|will) (?:you|we)|please)\b", re.IGNORECASE
).search
ANSWERS = re.compile(
    r"\W*(?:yes|yeah|yep|no|nope|ok|okay|sure|go ahead|do it|ja|nein|oui|non|s[ií]|sim|да|нет)\b",
    re.IGNORECASE,
).match
_TYPE_PRIOR, _SCORER = TypePriorExtractor(), MemoryAdmissionScorer()
READ_CHARS = 4000  # of a long message, at each end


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


class Turn(Digest):
    """A group's digest, with what the engines make of a person's words in it."""

    @cached_property
    def sentences(self) -> list[str]:
        words = self.group.words
        if len(words) > 2 * READ_CHARS:
            words = f"{words[:READ_CHARS]}\n{words[-READ_CHARS:]}"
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
        return bool(CORRECTS(self.group.words[:READ_CHARS]))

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

Line = tuple[int, Ghost]  # a ghost, and the number of its group


class Home(NamedTuple):
    """A line on which a value can be shown."""

    group: int
    ghost: Ghost
    fact: Fact


class Story:
    """How the groups before a point hang together."""

    def __init__(self, turns: list[Turn]) -> None:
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
    def calls(self) -> list[Line]:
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

    def ending(self, request: int) -> list[Line]:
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

    def lead_in(self, request: int) -> list[Line]:
        """The model's last words before a request, if the request may be an answer to them."""
        k, turn = self.spoken_before(request), self.turns[request]
        quotes = (
            [ghost for ghost in self.turns[k].ghosts if ghost.kind == "quote"] if k >= 0 else []
        )
        if not quotes or self.openers[k] < 0:
            return []
        words, is_asked = turn.group.words, asks(quotes[-1].source or quotes[-1].head)
        is_bare = len(words) < (100 if is_asked else 60) and (is_asked or not turn.questions)
        return [(k, quotes[-1])] if is_bare or ANSWERS(words) else []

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
        return k + FILE_RECALL * (self.touched(ghost) - k)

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

    def outdates(self, turn: Turn) -> bool:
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
