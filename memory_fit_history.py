"""How the groups before one point hang together. A group is known by its number, `k`."""

from __future__ import annotations

import heapq
import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, islice

import memory_fit_tuning as tuning
from memory_engine import asks
from memory_fit_calls import Kind, is_same_file
from memory_fit_digest import Digest
from memory_fit_ghosts import Action, Ghost
from memory_fit_notes import stored_count, stored_root
from memory_fit_prose import has_list
from memory_fit_words import Words
from memory_search import rarity, terms_of

__all__: list[str] = []  # for the library's own use

Line = tuple[int, Ghost]  # a ghost, and the number of its group


class History:
    """Each property is worked out when it is first wanted."""

    def __init__(self, digests: list[Digest]) -> None:
        self.digests = digests
        self.groups = [digest.group for digest in digests]
        self.requests = [k for k, group in enumerate(self.groups) if group.words]
        self.openers: list[int] = []  # for each group, the user's message that opened its turn
        opener = -1
        for k, group in enumerate(self.groups):
            if group.role == "user" or (opener < 0 and group.role == "tool"):
                opener = k
            self.openers.append(opener)
        self.last = self.spoken_before(len(digests))

    def spoken_before(self, k: int) -> int:
        """The last group before `k` that is not a system message, or -1."""
        return next((j for j in range(k - 1, -1, -1) if self.groups[j].role != "system"), -1)

    def words(self, k: int) -> Words:
        return self.digests[k].words

    # What was asked, and what came of it.

    @cached_property
    def distinct_requests(self) -> list[int]:
        """The user's messages, newest first, without those that were sent again later."""
        sent: Counter[str] = Counter(self.words(k).shape for k in self.requests)
        newest = {}
        for k in self.requests:
            words = self.words(k)
            is_scheduled = sent[words.shape] >= tuning.HEARTBEAT_REPEATS
            newest[words.shape if is_scheduled else words.text] = k
        return sorted(newest.values(), reverse=True)

    def ending(self, request: int, chars: float) -> list[Line]:
        """What shows how a request ended: its reply's opening if short, or else its last change."""
        later = range(request + 1, len(self.groups))
        stop = next((k for k in later if self.groups[k].role == "user"), len(self.groups))
        steps = [k for k in range(stop - 1, request, -1) if self.groups[k].role == "model"]
        spoken = (k for k in steps[:2] if self.groups[k].is_reply)
        stored = (k for k in steps[:1] if self.groups[k].stored)
        said = ((k, quote) for k in chain(spoken, stored) for quote in self.digests[k].quotes)
        opening: list[Line] = list(islice(said, 1))
        if opening and len(opening[0][1].line()) <= chars:
            return opening
        done = ((k, action) for k in steps for action in reversed(self.digests[k].actions))
        return list(islice((line for line in done if line[1].kind == "change"), 1)) or opening

    def question_before(self, request: int) -> list[Line]:
        """What a message answers, if it says little without that: a question, and any options."""
        k, words = self.spoken_before(request), self.words(request)
        is_short = len(words.text) < 2 * tuning.ANSWER_CHARS
        if k < 0 or self.openers[k] < 0 or not (is_short or words.picks):
            return []
        quotes = self.digests[k].quotes
        questions = [quote for quote in quotes[-3:] if asks(quote.line())]
        options = [quote for quote in quotes if has_list(quote)] if words.picks else []
        is_bare = bool(questions) and len(words.text) < tuning.ANSWER_CHARS
        if not (is_bare or options or (is_short and words.agrees_or_not)):
            return []
        return [(k, quote) for quote in (*options, *(questions or quotes)[-1:])]

    def corrections(self, request: int) -> list[int]:
        """The user's next two messages, where they are worded as corrections."""
        place = bisect(self.requests, request)
        return [k for k in self.requests[place : place + 2] if self.words(k).corrects]

    def revisers(self, request: int) -> list[int]:
        """The later statements that are most about the same thing, by the rare words they share."""
        words = self.words(request)
        terms = frozenset(terms_of(words.rules)) or words.terms
        shared: defaultdict[int, list[str]] = defaultdict(list)
        for term in terms:
            holders = self._holders.get(term, [])
            if len(later := holders[bisect(holders, request) :]) <= tuning.MOST_HOLDERS:
                for k in later:
                    shared[k].append(term)
        least = 1 if len(terms) <= tuning.BARE_TERMS else 2  # one word of many is chance
        weights = [
            (self._weight(common), k) for k, common in shared.items() if len(common) >= least
        ]
        own, likeness = self._weight(terms), {}
        enough = tuning.RULE_LIKENESS if words.rules else tuning.REVISION_LIKENESS
        for weight, k in sorted(weights)[-tuning.MOST_COMPARED :]:
            share = weight / min(own, self._weight(self.words(k).terms))
            if share >= enough and self.words(k).states:
                likeness[k] = round(share, 1)
        return heapq.nlargest(tuning.MOST_REVISERS, likeness, key=lambda k: (likeness[k], k))

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for k in reversed(self.distinct_requests):
            for term in self.words(k).terms:
                holders[term].append(k)
        return holders

    def _weight(self, terms: Iterable[str]) -> float:
        holders, among = self._holders, len(self.requests)
        return math.fsum([rarity(len(holders.get(term, ())), among) for term in terms])

    # What was done.

    @cached_property
    def actions(self) -> list[tuple[int, Action]]:
        """Every call, newest first."""
        steps = (k for k in range(len(self.groups) - 1, -1, -1) if self._may_call(k))
        return [(k, action) for k in steps for action in reversed(self.digests[k].actions)]

    def _may_call(self, k: int) -> bool:
        group = self.groups[k]
        return group.role == "model" and (bool(group.answers) or not group.is_reply)

    def newest(self, *kinds: Kind) -> Iterator[tuple[int, Action]]:
        """The last call of these kinds on each topic, newest first.

        A change that failed does not hide the last one that worked.
        """
        seen, failed = set[str](), set[str]()
        for k, action in self.actions:
            topic, is_attempt = (
                action.intent.topic,
                action.kind == "change" and action.outcome.failed,
            )
            if action.kind in kinds and topic not in seen and not (is_attempt and topic in failed):
                (failed if is_attempt else seen).add(topic)
                yield k, action

    def can_repeat(self, k: int) -> bool:
        """Whether a group may be shown out of its place. A change would seem to be made twice."""
        is_change = any(action.has_changed for action in self.digests[k].actions)
        is_bound = self.groups[k].running or self.groups[k].needs is not None
        return self.openers[k] >= 0 and not (is_change or is_bound)

    @cached_property
    def _files_by_name(self) -> dict[str, set[str]]:
        files = defaultdict(set)
        for _, action in self.actions:
            for path in action.intent.files:
                files[path.rpartition("/")[2]].add(path)
        return files

    def aliases(self, action: Action) -> set[str]:
        """Every path in the history that may name one of a call's files."""
        found = set[str]()
        for path in action.intent.files:
            namesakes = self._files_by_name[path.rpartition("/")[2]]
            found.update(other for other in namesakes if is_same_file(path, other))
        return found

    @cached_property
    def root(self) -> str:
        """A long directory that most paths start with, which a note gives just once."""
        stored = (stored_root(group.stored) for group in self.groups if group.stored)
        if root := next(filter(None, stored), ""):
            return root
        paths = [p for paths in self._files_by_name.values() for p in paths if p.startswith("/")]
        folders = Counter(path[: at + 1] for path in paths for at in _slashes(path))
        least = max(2, tuning.ROOT_SHARE * len(paths))
        root = max((folder for folder, n in folders.items() if n >= least), key=len, default="")
        return root if len(root) >= tuning.LONG_ROOT_CHARS else ""

    def changed_since(self, k: int, action: Action) -> bool:
        """Whether a later change names what a call was about."""
        names = (*action.intent.subjects, *self.aliases(action))
        return any(self._last_touched.get(name, -1) > k for name in names)

    def is_outdated(self, k: int) -> bool:
        """Whether a later call has repeated or changed what a group read or wrote."""
        return any(
            self.changed_since(k, action) or self._last_touched.get(action.intent.topic, -1) > k
            for action in self.digests[k].actions
            if action.kind != "keep"
        )

    @cached_property
    def _last_touched(self) -> dict[str, int]:
        touched: dict[str, int] = {}
        for k, action in reversed(self.actions):
            intent = action.intent
            if not action.outcome.failed:
                changed = (*intent.subjects, *intent.files) if action.has_changed else ()
                touched |= dict.fromkeys((intent.topic, *changed), k)
        return touched

    # What a note counts.

    @cached_property
    def changes_before(self) -> list[int]:
        """How many changes were made before each group."""
        counts = Counter(k for k, action in self.actions if action.has_changed)
        counts.update(self._stored_counts("unlisted change"))
        return [0, *accumulate(counts[k] for k in range(len(self.groups)))]

    @cached_property
    def requests_before(self) -> list[int]:
        stored = self._stored_counts("user message")
        return [0, *accumulate(stored.get(k, bool(g.words)) for k, g in enumerate(self.groups))]

    def _stored_counts(self, what: str) -> dict[int, int]:
        return {k: stored_count(g.stored, what) for k, g in enumerate(self.groups) if g.stored}


def _slashes(path: str) -> Iterator[int]:
    return (at for at, char in enumerate(path) if char == "/")
