"""Rank a user's records for a request, reading only the rows that it needs.

As in `memory_ranking`, a sentence's score is BM25 over the sentence, its message and its
surroundings. Here it also has a prior from admission, and fades with the days unless it is lasting.
"""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import NamedTuple

import memory_user_tuning as tuning
from memory_engine import reinforced, retention
from memory_ranking import asks_about_reply, bm25, sentence_score
from memory_search import rarity
from memory_user_index import Posting
from memory_user_records import Record, terms_in
from memory_user_tables import Shelf
from memory_user_times import period_in
from memory_user_vectors import Vector, similarities

__all__: list[str] = []  # for the library's own use

Weights = Mapping[str, float]

_SEEKS_ADVICE = re.compile(
    r"\b(?:recommend|suggest|advi[cs]e|ideas?\b|tips?\b|options?\b|best\b|should i|looking for"
    r"|help me|what are some|good\b)",
    re.IGNORECASE,
).search
_ASKING = frozenset(  # words that say how a request is put, and nothing of its subject
    terms_in("tell say mention remind remember know recommend suggest please many much")
)


class Scored(NamedTuple):
    score: float
    record: Record


class Reader:
    """Reads each term's holders and each passage once."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self._holders: dict[str, list[Posting]] = {}
        self._passages: dict[int, list[Record]] = {}

    def holders(self, terms: Collection[str]) -> dict[str, list[Posting]]:
        if missing := [term for term in terms if term not in self._holders]:
            found = self.shelf.index.holders(missing, self.shelf.head.next_place)
            self._holders |= {term: found.get(term, []) for term in missing}
        return {term: self._holders[term] for term in terms}

    def weights(self, terms: Collection[str]) -> dict[str, float]:
        among = self.shelf.head.passages
        return {term: rarity(len(found), among) for term, found in self.holders(terms).items()}

    def records(self, places: Iterable[int]) -> list[Record]:
        places = list(dict.fromkeys(places))
        if missing := [place for place in places if place not in self._passages]:
            self._passages |= {place: [] for place in missing}
            for record in self.shelf.at_places(missing):
                self._passages[record.place].append(record)
        return [record for place in places for record in self._passages[place]]


class Revisions(Reader):
    """Finds the later statements that are most about the same thing, by their rare words."""

    def of(self, statements: Collection[Record]) -> dict[Record, list[Record]]:
        self.holders({term for record in statements for term in self._topic(record)})
        places = {record: self._likely_places(record) for record in statements}
        self.records(place for found in places.values() for place in found)
        return {record: self._revising(record, found) for record, found in places.items()}

    @staticmethod
    def _topic(record: Record) -> list[str]:
        return list(record.terms)[: tuning.MOST_TERMS]

    def _likely_places(self, record: Record) -> list[int]:
        weights, shared = self.weights(self._topic(record)), defaultdict[int, float](float)
        for term, found in self.holders(weights).items():
            for posting in found[-tuning.MOST_HOLDERS :]:
                if posting.length > 0 and posting.place != record.place:
                    shared[posting.place] += weights[term]
        least = tuning.REVISION_LIKENESS * sum(weights.values())
        likely = [(weight, place) for place, weight in shared.items() if weight >= least]
        return [place for _, place in heapq.nlargest(tuning.MOST_COMPARED, likely)]

    def _revising(self, record: Record, places: list[int]) -> list[Record]:
        weights, found = self.weights(self._topic(record)), []
        for later in self.records(places):
            is_statement = later.voice in ("person", "note") and later.kind != "question"
            if is_statement and later.layer == "top" and later.order > record.order:
                shared = sum(weight for term, weight in weights.items() if term in later.terms)
                if (likeness := shared / sum(weights.values())) >= tuning.REVISION_LIKENESS:
                    found.append((round(likeness, 1), later.order, later))
        return [later for *_, later in heapq.nlargest(tuning.MOST_REVISERS, found)]


class Relevance:
    """How each record bears on one request."""

    def __init__(self, reader: Reader, request: str, vector: Vector | None, now: datetime) -> None:
        self._reader, self._shelf, self._now = reader, reader.shelf, now
        terms = list(terms_in(request))[-tuning.MOST_TERMS :]
        holders = reader.holders([term for term in terms if term not in _ASKING] or terms)
        # Most pairs of unspaced characters are no words, and a word's start is only a fallback.
        kept = [t for t, found in holders.items() if found or (t.isascii() and t[-1] != "*")]
        self._weights = reader.weights(kept)
        self._cosines = {} if vector is None else similarities(self._shelf, vector)
        self._period = period_in(request, now.date())
        self._is_about_reply = bool(asks_about_reply(request))
        self.seeks_advice = bool(_SEEKS_ADVICE(request))

    def ranked(self) -> list[Scored]:
        """Best first, with what only stands near a match. The best hits' words widen the query."""
        first = self._ranked(self._weights)
        counts = Counter[str]()
        for _, record in first[: tuning.WIDENING_HITS]:
            counts.update(record.terms.keys() - self._weights.keys() if record.wording else ())
        shared = sorted(term for term, count in counts.items() if count > 1)[: tuning.MOST_TERMS]
        if not shared:
            return first
        weights = self._reader.weights(shared)
        best = heapq.nlargest(tuning.WIDENING_TERMS, shared, key=lambda t: counts[t] * weights[t])
        return self._ranked(
            {term: tuning.WIDENING * weights[term] for term in best} | self._weights
        )

    def matches(self) -> list[Record]:
        """Only those that themselves have much of the request's words, or its meaning."""
        total = sum(self._weights.values())
        found = []
        for score, record in self._ranked(self._weights, prior_of_reply=tuning.SEARCHED_REPLY):
            terms = record.terms.keys() | record.name_terms
            shared = sum(weight for term, weight in self._weights.items() if term in terms)
            found.append((shared / total if shared else 0.0, score, record))
        least = max(tuning.LEAST_COVERAGE, tuning.NEAR_BEST * max((f[0] for f in found), default=0))
        nearest = max(
            tuning.LEAST_COSINE, tuning.NEAR_BEST * max(self._cosines.values(), default=0)
        )
        return [
            record
            for coverage, _, record in found
            if coverage >= least or self._cosines.get(record.wording or 0, 0) >= nearest
        ]

    def _ranked(self, weights: Weights, prior_of_reply: float | None = None) -> list[Scored]:
        prior_of_reply = 1.0 if self._is_about_reply else prior_of_reply or tuning.REPLY_PRIOR
        own, sessions, places = self._passage_scores(weights, prior_of_reply)
        records = {r.address: r for r in (*self._unworded, *self._reader.records(places))}
        lexical = {
            record: tuning.SENTENCE_WEIGHT * sentence_score(weights, record.terms)
            + own.get(record.place, 0)
            + tuning.SESSION_WEIGHT * sessions.get(record.session, 0)
            + (0 if record.answers is None else tuning.LENT * own.get(record.answers, 0))
            for record in records.values()
            if record.holds(self._now)
        }
        top = max(tuning.LEAST_TOP, max(lexical.values(), default=0))
        scored = []
        for record, score in lexical.items():
            prior = prior_of_reply if record.voice == "reply" else self._prior(record)
            if total := prior * (score / top + self._meaning(record) + self._timeliness(record)):
                scored.append(Scored(total, record))
        return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)

    def _passage_scores(
        self, weights: Weights, prior_of_reply: float
    ) -> tuple[dict[int, float], dict[int, float], list[int]]:
        """Those of the passages and of the sessions, and the places that are worth reading."""
        head = self._shelf.head
        mean_length = max(1, head.terms) / max(1, head.passages)
        own, sessions = defaultdict[int, float](float), defaultdict[int, float](float)
        about: dict[int, Posting] = {}
        for term, found in self._reader.holders(weights).items():
            weight, counts = weights[term], Counter[int]()
            for posting in found[-tuning.MOST_HOLDERS :]:
                place, times, length, offset = about[posting[0]] = posting
                own[place] += weight * bm25(times, abs(length) / mean_length)
                counts[place - offset] += 1
            for session, count in counts.items():
                sessions[session] += weight * bm25(count, 1)

        def promise(place: int) -> tuple[float, int]:
            _, _, length, offset = about[place]
            score = own[place] + tuning.SESSION_WEIGHT * sessions[place - offset]
            return score * (1 if length > 0 else prior_of_reply), place

        best = heapq.nlargest(tuning.MOST_PASSAGES, own, key=promise)
        asking = heapq.nlargest(tuning.MOST_ASKING, own, key=lambda place: (own[place], place))
        for session in heapq.nlargest(
            tuning.MOST_SESSIONS, sessions, key=lambda s: (sessions[s], s)
        ):
            stop = max(place for place, p in about.items() if place - p.offset == session)
            best += range(session, stop + tuning.SESSION_REACH)
        return own, sessions, best + [place + 1 for place in asking]

    @cached_property
    def _unworded(self) -> list[Record]:
        """Those that may bear on the request and share no word with it."""
        found = self._shelf.worded(self._cosines) if self._cosines else []
        if self._period:  # a day more at each end, for other zones
            first, last = (datetime.combine(day, time(), self._now.tzinfo) for day in self._period)
            day = timedelta(1).total_seconds()
            start, end = first.timestamp() - day, last.timestamp() + 2 * day
            found += self._shelf.said_between(start, end, tuning.MOST_DATED)
        return found

    @cached_property
    def _cosine_range(self) -> tuple[float, float]:
        """Models differ in what they call near, so the shortlist sets the scale."""
        cosines = self._cosines.values()
        return min(cosines), max(cosines)

    def _meaning(self, record: Record) -> float:
        if (cosine := self._cosines.get(record.wording or 0)) is None:
            return 0.0
        least, most = self._cosine_range
        return tuning.MEANING_WEIGHT * (cosine - least) / max(most - least, tuning.LEAST_SPREAD)

    def _timeliness(self, record: Record) -> float:
        if not self._period or record.voice == "reply":
            return 0.0
        first, last = self._period
        is_within = first.isoformat() <= record.day <= last.isoformat()
        return tuning.DATE_WEIGHT / (1 + (last - first).days / 7) if is_within else 0.0

    def _prior(self, record: Record) -> float:
        if record.voice == "pasted":
            return tuning.PASTED_PRIOR
        prior = tuning.BASE_PRIOR + record.worth
        if record.kind == "question":
            prior *= tuning.QUESTION_PRIOR
        if record.kind == "taste" and self.seeks_advice:
            prior *= tuning.TASTE_PRIOR
        if record.is_lasting:
            return prior
        days = max(
            0, self._now.date().toordinal() - datetime.fromisoformat(record.time).toordinal()
        )
        stability = tuning.STABILITY_DAYS
        for repeats in range(min(record.repeats, tuning.MOST_REPEATS)):
            stability = reinforced(stability, repeats + 1)
        return prior * (1 - tuning.FADING * (1 - retention(days, stability)))
