"""What the newest request asks about, among all that came before it."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import memory_fit_tuning as tuning
from memory_fit_digest import Digest
from memory_fit_ghosts import Quote
from memory_fit_words import Words
from memory_messages import common_length
from memory_ranking import Hit, Index, Passage, Ranking
from memory_text import Span

__all__: list[str] = []  # for the library's own use


class Match(NamedTuple):
    group: int
    passage: Passage
    span: Span


@dataclass
class Asked:
    query: str = ""
    ranking: Ranking | None = None  # None if it asks about nothing
    urgency: int = 0  # so many of the best passages must be in view
    starts: Sequence[int] = ()  # for each group, the place of its first passage

    def _matches(self, hits: Sequence[Hit]) -> list[Match]:
        strong = (hit for hit in hits if hit.score >= tuning.WEAKEST_MATCH * hits[0].score)
        return [Match(bisect(self.starts, h.place) - 1, h.passage, h.span) for h in strong]

    @cached_property
    def urgent(self) -> list[Match]:
        """The best sentence of each of the best passages."""
        best: dict[int, Hit] = {}
        for hit in self.ranking.hits(self.urgency) if self.ranking else []:
            best.setdefault(hit.place, hit)
        return self._matches(list(best.values()))

    @cached_property
    def matches(self) -> list[Match]:
        """Best first."""
        return self._matches(self.ranking.hits() if self.ranking else [])


class Finder:
    """Searches a history, with an index that follows it from one call to the next."""

    def __init__(self) -> None:
        self._index = Index()
        self._digests: list[Digest] = []
        self._starts = [0]

    def _follow(self, digests: list[Digest]) -> None:
        same, self._digests = common_length(self._digests, digests), digests
        del self._starts[same + 1 :]
        self._index.truncate(self._starts[-1])
        for digest in digests[same:]:
            for passage in digest.passages:
                self._index.append(passage)
            self._starts.append(len(self._index.passages))

    def asked_by(self, words: Words, earlier: list[Digest]) -> Asked:
        """Nothing, unless some earlier message matches enough of the request.

        A long message shares some words with almost anything, and a false alarm costs tokens.
        """
        said, terms = words.text[-tuning.QUERY_CHARS :], len(words.terms)
        if words.questions:
            needed = min(tuning.QUESTION_COVERAGE, tuning.COVERAGE_PER_TERM * terms)
        else:
            needed = tuning.STATEMENT_COVERAGE + tuning.COVERAGE_PER_TERM * terms
            if needed > 1 or (terms < 2 and not any(map(str.isdigit, said))):  # "continue"
                return Asked()
        self._follow(earlier)
        ranking = Ranking(said, self._index)
        best = [candidate.passage for candidate in ranking.candidates[: tuning.PATIENCE]]
        is_routine = not words.questions and any(passage.text == said for passage in best)
        if is_routine or not any(ranking.coverage(passage) >= needed for passage in best):
            return Asked()
        urgency = tuning.URGENT_MATCHES if words.questions else 1
        return Asked(said, ranking, urgency, list(self._starts))


def quotes_for(match: Match, digest: Digest) -> list[tuple[int, Quote]]:
    """The model's paragraph that holds a match."""
    start, end = match.span
    quotes = (quote for quote in digest.quotes if quote.source == match.passage.text)
    return [(match.group, q) for q in quotes if q.span[0] < end and start < q.span[1]]
