"""Rank a user's records for a request, reading only the rows that it needs.

As in `memory_ranking`, a sentence's score is BM25 over the sentence, its message and its
surroundings. Here it also has a prior from admission, and fades with the days unless it is lasting.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import NamedTuple

import memory_user_tuning as tuning
from memory_engine import reinforced, retention
from memory_ranking import asks_about_reply, bm25, sentence_score
from memory_search import rarity
from memory_user_index import Holders, Posting
from memory_user_records import Record, start_of, terms_in
from memory_user_tables import Shelf
from memory_user_times import period_in
from memory_user_vectors import Vector, similarities

__all__: list[str] = []  # for the library's own use

_SEEKS_ADVICE = re.compile(
    r"\b(?:recommend|suggest|advi[cs]e|ideas?\b|tips?\b|options?\b|best\b|should i|looking for"
    r"|help me|what are some|good\b)",
    re.IGNORECASE,
).search
_LIGHT = frozenset(terms_in("take get go make like use want need call name thing give put time"))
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
        self._holders: dict[str, Holders] = {}
        self._passages: dict[int, list[Record]] = {}

    def holders(self, terms: Collection[str]) -> dict[str, Holders]:
        if missing := [term for term in terms if term not in self._holders]:
            found = self.shelf.index.holders(missing, self.shelf.head.next_place)
            self._holders |= {term: found.get(term) or Holders() for term in missing}
        return {term: self._holders[term] for term in terms}

    def weights(self, terms: Collection[str]) -> dict[str, float]:
        among = self.shelf.head.passages
        return {term: rarity(found.total, among) for term, found in self.holders(terms).items()}

    def records(self, places: Iterable[int]) -> list[Record]:
        places = list(dict.fromkeys(places))
        if missing := [place for place in places if place not in self._passages]:
            self._passages |= {place: [] for place in missing}
            for record in self.shelf.at_places(missing):
                self._passages[record.place].append(record)
        return [record for place in places for record in self._passages[place]]


class Relevance:
    """How each record bears on one request."""

    def __init__(self, reader: Reader, request: str, vector: Vector | None, now: datetime) -> None:
        self._reader, self._shelf, self._now = reader, reader.shelf, now
        terms = list(terms_in(request))[-tuning.MOST_TERMS :]
        holders = reader.holders([term for term in terms if term not in _ASKING] or terms)
        # Most pairs of unspaced characters are no words, and a word's start is only a fallback.
        kept = [t for t, found in holders.items() if found.total or (t.isascii() and t[-1] != "*")]
        self._weights, self._asked = reader.weights(kept), list(holders)
        self._is_foreign_sentence = len(request.split()) > 2 and any(t[-1] == "*" for t in terms)
        self._most = 0  # results that the caller wants
        self._cosines = {} if vector is None else similarities(self._shelf, vector)
        self._period = period_in(request, now.date())
        self._is_about_reply = bool(asks_about_reply(request))
        self.seeks_advice = bool(_SEEKS_ADVICE(request))

    def ranked(self) -> list[Scored]:
        """Best first, with what only stands near a match."""
        return self._ranked(tuning.REPLY_PRIOR)

    def matches(self, limit: int) -> list[Record]:
        """Only those that themselves have much of the request's words, or its meaning."""
        self._most = limit
        ranked = [record for _, record in self._ranked(tuning.SEARCHED_REPLY)]
        coverages = {record: self._coverage(record) for record in ranked}
        least = max([tuning.LEAST_COVERAGE, *(tuning.NEAR_BEST * c for c in coverages.values())])
        nearest = max(
            [tuning.LEAST_COSINE, *(tuning.NEAR_BEST * c for c in self._cosines.values())]
        )

        def is_match(record: Record) -> bool:
            if record.wording is None:
                return coverages[record] >= max(least, tuning.REPLY_COVERAGE)
            return coverages[record] >= least or self._cosines.get(record.wording, 0) >= nearest

        return list(filter(is_match, ranked))[:limit]

    def _coverage(self, record: Record) -> float:
        terms, words = record.terms.keys() | record.name_terms, self._words
        shared = sum(n for word, n in words.items() if word in terms or start_of(word) in terms)
        return shared / sum(words.values()) if shared else 0.0

    @cached_property
    def _words(self) -> dict[str, float]:
        """How much each word of the request matters. In a small memory, rarity says little."""
        weights, words = self._weights, {}
        least = tuning.LEAST_RARITY * max(weights.values(), default=0)
        for word in (word for word in self._asked if word[-1] != "*"):
            if weight := weights.get(word) or weights.get(start_of(word)):
                words[word] = self._heft(word) * max(weight, least)
        return words

    def _heft(self, word: str) -> float:
        """We know no stop words outside English, so there a short or unknown word may be one."""
        if not word.isalnum():
            return tuning.IDENTIFIER
        is_known = any(h.total for h in self._reader.holders([word, start_of(word)]).values())
        may_be_stop = self._is_foreign_sentence and (len(word) < 4 or not is_known)
        return tuning.LIGHT_WORD if may_be_stop or word in _LIGHT else 1.0

    def _ranked(self, prior_of_reply: float) -> list[Scored]:
        prior_of_reply = 1.0 if self._is_about_reply else prior_of_reply
        own, sessions, places = self._passage_scores(prior_of_reply)
        records = {r.address: r for r in (*self._unworded(), *self._reader.records(places))}
        lexical = {
            record: tuning.SENTENCE_WEIGHT * sentence_score(self._weights, record.terms)
            + own.get(record.place, 0)
            + tuning.SESSION_WEIGHT * sessions.get(record.session, 0)
            + (0 if record.answers is None else tuning.LENT * own.get(record.answers, 0))
            for record in records.values()
            if record.holds(self._now) and self._may_bear(record)
        }
        top = max(tuning.LEAST_TOP, max(lexical.values(), default=0))
        near = defaultdict[int, float](float)  # for each session, its nearest meaning
        for record in lexical if self._cosines else ():
            near[record.session] = max(near[record.session], self._meaning(record))
        scored = []
        for record, score in lexical.items():
            prior = prior_of_reply if record.voice == "reply" else self._prior(record)
            meaning = self._meaning(record) + tuning.SESSION_MEANING * near[record.session]
            if total := prior * (score / top + meaning + self._timeliness(record)):
                scored.append(Scored(total, record))
        return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)

    def _may_bear(self, record: Record) -> bool:
        """Standing near a match is enough only for a statement that says something."""
        if (
            record.answers is not None
            or record.wording in self._cosines
            or self._timeliness(record)
        ):
            return True
        if record.voice == "reply" and self._is_about_reply:
            return True
        is_telling = record.kind != "question" and record.worth >= tuning.LEAST_WORTH
        return is_telling or not self._weights.keys().isdisjoint(record.terms)

    def _passage_scores(
        self, prior_of_reply: float
    ) -> tuple[dict[int, float], dict[int, float], list[int]]:
        """Those of the passages and of the sessions, and the places that are worth reading."""
        head, weights = self._shelf.head, self._weights
        mean_length = max(1, head.terms) / max(1, head.passages)
        own, sessions = defaultdict[int, float](float), defaultdict[int, float](float)
        about: dict[int, Posting] = {}
        for term, found in self._reader.holders(weights).items():
            weight, counts = weights[term], Counter[int]()
            for posting in found.newest(tuning.MOST_HOLDERS + self._most):
                place, times, length, offset = about[posting[0]] = posting
                own[place] += weight * bm25(times, abs(length) / mean_length)
                counts[place - offset] += 1
            for session, count in counts.items():
                sessions[session] += weight * bm25(count, 1)

        def promise(place: int) -> tuple[float, int]:
            _, _, length, offset = about[place]
            score = own[place] + tuning.SESSION_WEIGHT * sessions[place - offset]
            return score * (1 if length > 0 else prior_of_reply), place

        ranked = sorted(own, key=promise, reverse=True)
        replies = [place for place in ranked if about[place].length < 0]
        spare = set() if prior_of_reply == 1 else set(replies[tuning.FEW_REPLIES + self._most :])
        best = [place for place in ranked if place not in spare][
            : tuning.MOST_PASSAGES + self._most
        ]
        for session in sorted(sessions, key=lambda s: (-sessions[s], -s))[: tuning.MOST_SESSIONS]:
            last = max(place for place, found in about.items() if place - found.offset == session)
            best += (p for p in range(session, last + tuning.SESSION_REACH) if p not in spare)
        return own, sessions, best + [place + 1 for place in replies[: tuning.FEW_REPLIES]]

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
