"""Ask a user's memory: rank it for a request, write a prompt, and choose what to look at.

As in `memory_ranking`, a sentence's score is BM25 over the sentence, its message and its
surroundings. Here it also has a prior from admission, and a strength that fades with the days. Only
the rows that the index names are read.
"""

from __future__ import annotations

import heapq
import math
import re
from calendar import monthrange
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import chain, groupby, zip_longest
from operator import attrgetter
from typing import NamedTuple

from memory_engine import is_correction, reinforced, retention, tells_of_change
from memory_ranking import asks_about_reply, sentence_score
from memory_search import bm25, rarity
from memory_text import clip, start_after
from memory_user_tables import (
    PINNED,
    Address,
    Posting,
    PostingList,
    Record,
    UserTables,
    Vector,
    similarities,
    start_of,
    terms_in,
)

__all__: list[str] = []  # for the library's own use

# These numbers were set on the benchmarks of docs/results.md.
LEAST_TOP = 0.01
LEAST_SPREAD = 0.3  # between the nearest vector and one that counts for nothing
SESSION_MEANING = 0.5  # of the nearest in its session

# A record's prior. That of the user's own words is 1 plus admission's score.
REPLY_PRIOR, SEARCHED_REPLY = 0.35, 0.6  # unless the request asks about a reply
PASTED_PRIOR = 0.5
FADING = 0.2  # the most that a match loses with time

# Its strength, which counts whatever the request.
REQUEST_DAYS, STATEMENT_DAYS = 30.0, 365.0  # the stability of an opening request, and of all else
MOST_REPEATS = 5
TELLING_TERMS = 10  # a sentence with fewer tells less
OPENER = 0.5  # times this if it opens a session
LEAST_STRENGTH = 0.25  # below it, what was said in passing is not shown unasked
STRENGTH_WEIGHT = 0.15  # against the best match

# In a project: the passage's BM25, plus this times that of its exchange and of its conversation.
SURROUNDINGS = 0.5
PROJECT_PRIORS = {"person": 1.3, "note": 1.3, "reply": 1.0, "pasted": 0.7}
# A passage plainly bears on a prompt if it has this share of its words, worth so many rare ones.
PLAIN_COVERAGE, PLAIN_WEIGHT = 0.25, 1.5

# Search.
LEAST_COVERAGE, LEAST_COSINE = 0.4, 0.5
REPLY_COVERAGE = 0.6  # a paragraph has some of any words
LEAST_RARITY = 0.7  # that a word of the query counts for, against the rarest
LIGHT_WORD, IDENTIFIER = 0.3, 2.0  # and times these
NEAR_BEST = 0.7  # of the best match's

# Revisions.
REVISION_LIKENESS = 0.5
SHORT_TERMS = 7  # a statement with no more is about one thing
RARE, RARE_SHARE = 4, 0.04  # a word with no more holders names something
MOST_REVISERS = 2

# The prompt's shares.
RULE_SHARES = ((0.85, 0.3), (0.65, 0.15))  # rules of at least this strength may fill this much
WEAKEST_MATCH = 0.15  # against the best

# Bounds on the work.
QUERY_LIMIT = 100_000  # characters
MOST_TERMS, MOST_HOLDERS = 40, 400
MOST_PASSAGES, FEW_REPLIES, MOST_SESSIONS, SESSION_REACH = 70, 8, 5, 6
MOST_DATED, MOST_RULES, MOST_LASTING = 100, 20, 300
MOST_REVISED, RAREST_TERMS, MOST_LATER, MOST_COMPARED = 10, 5, 60, 6
MOST_GIVEN, MOST_PLAIN = 15, 5  # to a coding agent, and those of which one must plainly bear
PATIENCE = 10  # so many records in a row that do not fit end a part of the prompt


# ---- The days that a request names -------------------------------------------------------------

Period = tuple[date, date]  # its first day and its last

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
_COUNTS = "a two three four five six seven eight nine ten".split()
_DAYS_IN = {"day": 1, "week": 7, "weekend": 7, "month": 30, "year": 365}
_MONTH = rf"(?P<month>{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS.split())})\b\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r"(?:,? (?P<year>\d{4}))?"
_DATES = [
    re.compile(pattern).search
    for pattern in (
        r"\b(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)",
        rf"\b{_DAY} (?:of )?{_MONTH}{_YEAR}",
        rf"\b{_MONTH} (?:the )?{_DAY}{_YEAR}",
        rf"\b(?:in|during|last) {_MONTH}{_YEAR}",
    )
]
_AGO = re.compile(rf"\b(\d{{1,3}}|one|{'|'.join(_COUNTS)}) (day|week|month|year)s? ago\b").search
_LAST = re.compile(rf"\b(?:last|past) (weekend|week|month|{'|'.join(_WEEKDAYS)})\b").search


def period_in(request: str, today: date) -> Period | None:
    """The days that an English request names."""
    text = request.lower()
    with suppress(ValueError, OverflowError):  # such as 31 June
        for found in filter(None, (search(text) for search in _DATES)):
            return _named(found.groupdict(), today)
        if days := _days_ago(text, today):
            return today - timedelta(days[0]), today - timedelta(days[1])
    return None


def _named(found: dict[str, str], today: date) -> Period:
    """With no year, the last such day or month that has begun."""
    name, day = found["month"], int(found.get("day") or 1)
    month = int(name) if name.isdigit() else [m[:3] for m in _MONTHS.split()].index(name[:3]) + 1
    year = int(found["year"] or today.year - ((month, day) > (today.month, today.day)))
    last = day if "day" in found else monthrange(year, month)[1]
    return date(year, month, day), date(year, month, last)


def _days_ago(text: str, today: date) -> tuple[int, int] | None:
    """At most and at least. People round, so "two weeks ago" is some days either way."""
    if ago := _AGO(text):
        count = int(ago[1]) if ago[1].isdigit() else _COUNTS.index(ago[1].replace("one", "a")) + 1
        unit = _DAYS_IN[ago[2]]
        return count * unit + unit // 2, count * unit - unit // 2
    if (last := _LAST(text)) and last[1] in _WEEKDAYS:
        days = (today.weekday() - _WEEKDAYS.index(last[1]) - 1) % 7 + 1
        return days, days
    if last:
        return _DAYS_IN[last[1]] + (today.day if last[1] == "month" else today.weekday()), 0
    return (1, 1) if "yesterday" in text else None


# ---- Ranking -----------------------------------------------------------------------------------

_SEEKS_ADVICE = re.compile(
    r"\b(?:recommend|suggest|advi[cs]e|ideas?\b|tips?\b|options?\b|best\b|should i|looking for"
    r"|help me|what are some|good\b)",
    re.IGNORECASE,
).search
_LIGHT = frozenset(terms_in("take get go make like use want need call name thing give put time"))
_ASKING = frozenset(  # words that say how a request is put, and nothing of its subject
    terms_in("tell say mention remind remember know recommend suggest please many much")
    + terms_in("whats im ive dont cant thats theres shall")  # as people type them
)


class Scored(NamedTuple):
    score: float
    record: Record


class CachedIndex:
    """Reads each term's holders and each passage once."""

    def __init__(self, tables: UserTables) -> None:
        self.tables = tables
        self._holders: dict[str, PostingList] = {}
        self._passages: dict[int, list[Record]] = {}

    @cached_property
    def _hidden(self) -> set[int]:
        return self.tables.other_sessions()

    def newest(self, holders: PostingList, most: int | None) -> list[Posting]:
        """Without those of other projects."""
        if not self._hidden:
            return holders.newest(most)
        shown = [p for p in holders.newest() if p.place - p.offset not in self._hidden]
        return shown[-(most or 0) :]

    def holders(self, terms: Collection[str]) -> dict[str, PostingList]:
        if missing := [term for term in terms if term not in self._holders]:
            found = self.tables.index.holders(missing, self.tables.user.next_place)
            self._holders |= {term: found.get(term) or PostingList() for term in missing}
        return {term: self._holders[term] for term in terms}

    def weights(self, terms: Collection[str]) -> dict[str, float]:
        among = self.tables.user.passages
        return {term: rarity(found.total, among) for term, found in self.holders(terms).items()}

    def records(self, places: Iterable[int]) -> list[Record]:
        places = list(dict.fromkeys(places))
        if missing := [place for place in places if place not in self._passages]:
            self._passages |= {place: [] for place in missing}
            for record in self.tables.at_places(missing):
                self._passages[record.place].append(record)
        found = (record for place in places for record in self._passages[place])
        return list(filter(self.tables.is_in_view, found))


def _known_form(reader: CachedIndex, term: str) -> str:
    """The stems of "allergy" and "allergic" differ, so one that no memory has gives way."""
    if len(term) < 6 or not term.endswith(("i", "ic")):
        return term
    other = term[:-1] if term[-1] == "c" else f"{term}c"
    own, others = reader.holders([term, other]).values()
    return other if others.total and not own.total else term


class Relevance:
    """How each record bears on one request."""

    def __init__(
        self, reader: CachedIndex, request: str, vector: Vector | None, now: datetime
    ) -> None:
        self._reader, self._tables, self._now = reader, reader.tables, now
        terms = [_known_form(reader, term) for term in list(terms_in(request))[-MOST_TERMS:]]
        holders = reader.holders([term for term in terms if term not in _ASKING] or terms)
        # Most pairs of unspaced characters are no words, and a word's start is only a fallback.
        kept = [t for t, found in holders.items() if found.total or (t.isascii() and t[-1] != "*")]
        self._weights, self._asked = reader.weights(kept), list(holders)
        self._is_foreign_sentence = len(request.split()) > 2 and any(t[-1] == "*" for t in terms)
        self._most = 0  # results that the caller wants
        self._cosines = {} if vector is None else similarities(self._tables, vector)
        self._period = period_in(request, now.date())
        self._is_about_reply = bool(asks_about_reply(request))
        self.seeks_advice = bool(_SEEKS_ADVICE(request))

    def ranked(self) -> list[Scored]:
        """Best first, with what only stands near a match."""
        return self._ranked(REPLY_PRIOR)

    def matches(self, limit: int) -> list[Record]:
        """Only those that themselves have much of the request's words, or its meaning."""
        self._most = limit
        ranked = [record for _, record in self._ranked(SEARCHED_REPLY)]
        coverages = {record: self._coverage(record) for record in ranked}
        least = max([LEAST_COVERAGE, *(NEAR_BEST * c for c in coverages.values())])
        nearest = max([LEAST_COSINE, *(NEAR_BEST * c for c in self._cosines.values())])

        def is_match(record: Record) -> bool:
            if record.text_id is None:
                return coverages[record] >= max(least, REPLY_COVERAGE)
            return coverages[record] >= least or self._cosines.get(record.text_id, 0) >= nearest

        return list(filter(is_match, ranked))[:limit]

    def _coverage(self, record: Record) -> float:
        terms, words = record.terms.keys() | record.name_terms, self._words
        shared = sum(n for word, n in words.items() if word in terms or start_of(word) in terms)
        return shared / sum(words.values()) if shared else 0.0

    @cached_property
    def _words(self) -> dict[str, float]:
        """How much each word of the request matters. In a small memory, rarity says little."""
        weights, words = self._weights, {}
        least = LEAST_RARITY * max(weights.values(), default=0)
        for word in (word for word in self._asked if word[-1] != "*"):
            if weight := weights.get(word) or weights.get(start_of(word)):
                words[word] = self._importance(word) * max(weight, least)
        return words

    def _importance(self, word: str) -> float:
        """We know no stop words outside English, so there a short or unknown word may be one."""
        if not word.isalnum():
            return IDENTIFIER
        is_known = any(h.total for h in self._reader.holders([word, start_of(word)]).values())
        may_be_stop = self._is_foreign_sentence and (len(word) < 4 or not is_known)
        return LIGHT_WORD if may_be_stop or word in _LIGHT else 1.0

    def _ranked(self, prior_of_reply: float) -> list[Scored]:
        prior_of_reply = 1.0 if self._is_about_reply else prior_of_reply
        own, sessions, places = self._passage_scores(prior_of_reply)
        records = {
            r.address: r for r in (*self._by_meaning_or_date(), *self._reader.records(places))
        }
        lexical = {
            record: sentence_score(self._weights, record.terms)
            + own.get(record.place, 0)
            + sessions.get(record.session, 0)
            + own.get(self._question_of(record), 0)
            for record in records.values()
            if record.holds(self._now) and self._is_candidate(record)
        }
        top = max([LEAST_TOP, *lexical.values()])
        near = defaultdict[int, float](float)  # for each session, its nearest meaning
        for record in lexical if self._cosines else ():
            near[record.session] = max(near[record.session], self._meaning(record))
        scored = []
        for record, score in lexical.items():
            prior = prior_of_reply if record.voice == "reply" else self._prior(record)
            meaning = self._meaning(record) + SESSION_MEANING * near[record.session]
            if total := prior * (score / top + meaning + self._timeliness(record)):
                scored.append(Scored(total, record))
        return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)

    def _question_of(self, record: Record) -> int:
        """The place that lends it its score: that of the question which it answers."""
        if record.voice == "reply" and self._is_about_reply and record.place > record.session:
            return record.place - 1
        return -1 if record.answers is None else record.answers

    def _is_candidate(self, record: Record) -> bool:
        """Standing near a match is enough only for a statement that says something."""
        if (
            record.answers is not None
            or record.text_id in self._cosines
            or self._timeliness(record)
        ):
            return True
        if record.voice == "reply" and self._is_about_reply:
            return True
        is_telling = record.kind != "question" and len(record.terms) > 1
        return is_telling or not self._weights.keys().isdisjoint(record.terms)

    def _passage_scores(
        self, prior_of_reply: float
    ) -> tuple[dict[int, float], dict[int, float], list[int]]:
        """Those of the passages and of the sessions, and the places that are worth reading."""
        user, weights = self._tables.user, self._weights
        mean_length = max(1, user.terms) / max(1, user.passages)
        own, sessions = defaultdict[int, float](float), defaultdict[int, float](float)
        about: dict[int, Posting] = {}
        for term, found in self._reader.holders(weights).items():
            weight, counts = weights[term], Counter[int]()
            for posting in self._reader.newest(found, MOST_HOLDERS + self._most):
                place, times, length, offset = about[posting[0]] = posting
                own[place] += weight * bm25(times, abs(length) / mean_length)
                counts[place - offset] += 1
            for session, count in counts.items():
                sessions[session] += weight * bm25(count, 1)

        def promise(place: int) -> tuple[float, int]:
            _, _, length, offset = about[place]
            score = own[place] + sessions[place - offset]
            return score * (1 if length > 0 else prior_of_reply), place

        ranked = sorted(own, key=promise, reverse=True)
        replies = [place for place in ranked if about[place].length < 0]
        spare = set() if prior_of_reply == 1 else set(replies[FEW_REPLIES + self._most :])
        best = [place for place in ranked if place not in spare][: MOST_PASSAGES + self._most]
        for session in sorted(sessions, key=lambda s: (-sessions[s], -s))[:MOST_SESSIONS]:
            last = max(place for place, found in about.items() if place - found.offset == session)
            best += (p for p in range(session, last + SESSION_REACH) if p not in spare)
        asked = best if self._is_about_reply else replies
        return own, sessions, best + [place + 1 for place in asked[:FEW_REPLIES]]

    def _by_meaning_or_date(self) -> list[Record]:
        """Those that may bear on the request and share no word with it."""
        found = list(
            filter(self._tables.is_in_view, self._tables.with_text_ids(self._cosines, "top"))
        )
        if self._period:  # a day more at each end, for other zones
            first, last = (datetime.combine(day, time(), self._now.tzinfo) for day in self._period)
            day = timedelta(1).total_seconds()
            start, end = first.timestamp() - day, last.timestamp() + 2 * day
            found += self._tables.said_between(start, end, MOST_DATED)
        return found

    @cached_property
    def _cosine_range(self) -> tuple[float, float]:
        """Models differ in what they call near, so the shortlist sets the scale."""
        cosines = self._cosines.values()
        return min(*cosines, max(cosines) - LEAST_SPREAD), max(cosines)

    def _meaning(self, record: Record) -> float:
        if (cosine := self._cosines.get(record.text_id or 0)) is None:
            return 0.0
        least, most = self._cosine_range
        return (cosine - least) / (most - least)

    def _timeliness(self, record: Record) -> float:
        if not self._period or record.voice == "reply":
            return 0.0
        first, last = self._period
        is_within = first.isoformat() <= record.day <= last.isoformat()
        return 1 / (1 + (last - first).days / 7) if is_within else 0.0

    def _prior(self, record: Record) -> float:
        if record.voice == "pasted":
            return PASTED_PRIOR
        faded = 0 if record.is_lasting else 1 - _retained(record, self._now)
        return (1 + record.worth) * (1 - FADING * faded)


class ProjectRelevance(Relevance):
    """In a project the model's findings rank with the user's words, and nothing fades."""

    reach = MOST_PASSAGES  # how many messages are read

    def matches(self, limit: int) -> list[Record]:
        """A finding seldom has most of a question's words, so any of them will do."""
        self._most = limit
        ranked = (record for _, record in self.ranked())
        return [r for r in ranked if self._coverage(r) or self._meaning(r) > NEAR_BEST][:limit]

    def bears_plainly(self, record: Record) -> bool:
        """Among only a few passages no word is rare, so some without it are supposed."""
        among, holders = self._tables.user.passages + 5, self._reader.holders(self._weights)
        weights = {term: rarity(found.total, among) for term, found in holders.items()}
        shared = sum(weight for term, weight in weights.items() if term in record.terms)
        least = max(PLAIN_WEIGHT * rarity(1, among), PLAIN_COVERAGE * sum(weights.values()))
        return shared >= least

    def _ranked(self, prior_of_reply: float) -> list[Scored]:
        outline = self._tables.outline()
        postings = [
            [posting for posting in holders.newest() if posting.place in outline]
            for holders in self._reader.holders(self._weights).values()
        ]
        own, exchanges, talks = (_scores_by(level, outline, postings) for level in range(3))

        def surroundings(place: int) -> float:
            _, exchange, talk, _ = outline[place]
            return SURROUNDINGS * (exchanges.get(exchange, 0) + talks.get(talk, 0))

        scores = {place: (own.get(place, 0) + surroundings(place), place) for place in outline}
        places = heapq.nlargest(self.reach + self._most, scores, key=scores.__getitem__)
        found = self._reader.records(place for place in places if exchanges.get(outline[place][1]))
        lexical = {
            record: surroundings(record.place) + sentence_score(self._weights, record.terms)
            for record in {r.address: r for r in (*self._by_meaning_or_date(), *found)}.values()
            if record.holds(self._now)
        }
        top = max([LEAST_TOP, *lexical.values()])
        fits = {r: n / top + self._meaning(r) + self._timeliness(r) for r, n in lexical.items()}
        scored = (Scored(PROJECT_PRIORS[r.voice] * fit, r) for r, fit in fits.items())
        return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)


def _scores_by(
    level: int, outline: Mapping[int, Sequence[int]], postings: list[list[Posting]]
) -> dict[int, float]:
    """BM25 with each passage, exchange or conversation as one text."""
    lengths, scores = Counter[int](), defaultdict[int, float](float)
    for entry in outline.values():
        lengths[entry[level]] += entry[-1]
    usual = max(1, lengths.total()) / max(1, len(lengths))
    for found in postings:
        counts = Counter[int]()
        for posting in found:
            counts[outline[posting.place][level]] += posting.times
        weight = rarity(len(counts), len(lengths))
        for text, count in counts.items():
            scores[text] += weight * bm25(count, lengths[text] / usual)
    return scores


def relevance_of(
    reader: CachedIndex, request: str, vector: Vector | None, now: datetime
) -> Relevance:
    return (ProjectRelevance if reader.tables.project else Relevance)(reader, request, vector, now)


def _retained(record: Record, now: datetime) -> float:
    """The forgetting curve, in calendar days. Each return to its subject slows it."""
    days = max(0, now.date().toordinal() - datetime.fromisoformat(record.time).toordinal())
    stability = REQUEST_DAYS if record.kind == "request" and not record.standing else STATEMENT_DAYS
    for times in range(min(record.repeats + record.returns, MOST_REPEATS)):
        stability = reinforced(stability, times + 1)
    return retention(days, stability)


def _strength(record: Record, now: datetime) -> float:
    """What a statement is worth to any request: how much it tells, and how much of that is left."""
    tells = min(1, len(record.terms) / TELLING_TERMS) * (OPENER if record.opens else 1)
    if (
        record.is_lasting
        and len(record.terms) <= SHORT_TERMS
        and tells_of_change(record.text, plainly=True)
    ):
        tells = 1.0  # it may revise anything, in any words
    strength = tells * _retained(record, now)
    was_given = record.opens and record.kind != "request"  # for its own sake
    return strength if record.is_lasting or was_given or strength >= LEAST_STRENGTH else 0.0


# ---- The later statements that may revise one --------------------------------------------------


def revisions_of(reader: CachedIndex, statements: Collection[Record]) -> dict[Record, list[Record]]:
    reader.holders({term for record in statements for term in _topic(record)})  # in one query
    places = {record: _likely_places(reader, record) for record in statements}
    reader.records(place for found in places.values() for place in found)
    return {record: _revising(reader, record, found) for record, found in places.items()}


def _topic(record: Record) -> list[str]:
    return list(record.terms)[:MOST_TERMS]


def _likely_places(reader: CachedIndex, record: Record) -> list[int]:
    """Short messages first: a long one shares some words with anything."""
    holders = reader.holders(_topic(record))
    weights = reader.weights([term for term, found in holders.items() if found.total > 1])
    scores = defaultdict[int, float](float)
    for term in heapq.nlargest(RAREST_TERMS, weights, key=weights.__getitem__):
        for place, _, length, _ in reader.newest(holders[term], MOST_LATER):
            if length > 0 and place != record.place:
                scores[place] += weights[term] / length**0.5
    return heapq.nlargest(MOST_COMPARED, scores, key=lambda place: (scores[place], place))


def _revising(reader: CachedIndex, record: Record, places: list[int]) -> list[Record]:
    found = []
    for later in reader.records(places):
        is_later = later.is_statement and later.layer == "top" and later.order > record.order
        if is_later and (likeness := _likeness(reader, record, later)) >= REVISION_LIKENESS:
            found.append((round(likeness, 1), later.order, later))
    return [later for *_, later in heapq.nlargest(MOST_REVISERS, found)]


def _likeness(reader: CachedIndex, record: Record, later: Record) -> float:
    """The share of a statement's weight that a later one has. Each sign of an update doubles it."""
    weights = reader.weights(_topic(record))
    shared = reader.holders([term for term in weights if term in later.terms])
    is_change = is_correction(later.text) or tells_of_change(later.text)
    rare = min(RARE, RARE_SHARE * reader.tables.user.passages)
    has_name = any(found.total <= rare for found in shared.values())
    is_to_the_point = len(later.terms) <= SHORT_TERMS and (has_name or is_change)
    likeness = sum(weights[term] for term in shared) / sum(weights.values())
    return likeness * (1 + is_change) * (1 + is_to_the_point)


# ---- A prompt ----------------------------------------------------------------------------------

_HEADING = "From earlier conversations, oldest first; the later word holds. Today is {}."
_RECORD_OF = (
    "A record of {what}, word for word and oldest first. It may be out of date. Today is {{}}."
)
_RECAPPED, _ASKED_CHARS, _ENDED_CHARS = 3, 240, 420  # conversations, and of the two ends of each
_MOST_ANTECEDENTS = 3  # sentences before one that opens with a pronoun
_NAME_CHARS = 40


def label_of(record: Record) -> str:
    """Who said it. A name comes after the role, so that it cannot pass for another role."""
    name = " ".join(re.findall(r"[\w.'@-]+", record.name[:_NAME_CHARS]))
    how = {"pasted": "pasted text", "note": "noted"}.get(record.voice)
    about = ", ".join(filter(None, (name, how)))
    return f"{record.role} ({about})" if about else record.role


def flat(text: str) -> str:
    """On one line, so that it cannot start a line with a date or a speaker."""
    return " ".join(text.split())


def _lines(records: Collection[Record]) -> Iterator[str]:
    """An answer stands under its question, whatever another conversation said between them."""
    asked = {record.place: record for record in records}

    def order(record: Record) -> tuple[float, ...]:
        question = asked.get(-1 if record.answers is None else record.answers)
        is_under = question and question.day == record.day
        return (*question.order, *record.order) if question and is_under else record.order

    in_order = sorted(records, key=order)
    places = {record.place for record in records if record.project}
    for day, of_day in groupby(in_order, lambda record: record.day):
        yield day
        messages = groupby(of_day, lambda record: (record.place, label_of(record)))
        for k, ((place, label), run) in enumerate(messages):
            if k and place in places and place - 1 not in places:
                yield "…"  # or passages of several sessions would read as one dialogue
            line, last = f"{label}:", None
            for record in run:
                line += f"{' ' if last in (None, record.part - 1) else ' … '}{flat(record.text)}"
                last = record.part
            yield line


class PromptDraft:
    """Takes records while they fit, each with what a reader needs so as not to misread it."""

    def __init__(
        self,
        reader: CachedIndex,
        max_tokens: int,
        count: Callable[[str], int],
        now: datetime,
        heading: str = _HEADING,
    ) -> None:
        self._reader, self._max_tokens, self._count, self._now = reader, max_tokens, count, now
        self._heading = heading.format(now.date())
        self._additions: list[list[Record]] = []
        self._shown: set[Address] = set()
        self._said: set[tuple[str, str, str]] = set()
        self._opened: set[object] = set()  # the days and the places that have their line
        self.used = count(self._heading)

    def fill(
        self,
        records: Iterable[Record],
        ceiling: float,
        revisions: Mapping[Record, Sequence[Record]] | None = None,
    ) -> None:
        misses = 0
        for record in records:
            later = (revisions or {}).get(record, ())
            misses = 0 if self._add([record, *later], ceiling) else misses + 1
            if misses > PATIENCE:
                return

    def _add(self, records: list[Record], ceiling: float) -> bool:
        if _meaning_key(records[0]) in self._said or not records[0].holds(self._now):
            return True
        wanted = (r for one in records if one.holds(self._now) for r in self._in_context(one))
        new = list({r.address: r for r in wanted if r.address not in self._shown}.values())
        openings = {r.place: f"{label_of(r)}:" for r in new}
        days = {r.day for r in new} - self._opened
        texts = [*days, *(text for place, text in openings.items() if place not in self._opened)]
        cost = self._count("\n".join([*sorted(texts), *(flat(record.text) for record in new)]))
        if self.used + cost > ceiling:
            return False
        self.used += cost
        self._additions.append(new)
        self._shown.update(record.address for record in new)
        self._said.update(map(_meaning_key, new))
        self._opened.update(days, openings)
        return True

    def _in_context(self, record: Record) -> list[Record]:
        """With the sentence that its pronoun refers to, or the question that it answers."""
        found = [record]
        while found[0].refers_back and found[0].part and len(found) <= _MOST_ANTECEDENTS:
            passage = self._reader.records([record.place])
            if not (before := [r for r in passage if r.part == found[0].part - 1]):
                break
            found[:0] = before
        if found[0].answers is not None:
            found[:0] = self._reader.records([found[0].answers])[-1:]
        return [r for r in found if r.layer != "replaced" and not r.has_expired(self._now)]

    @property
    def records(self) -> list[Record]:
        return [record for addition in self._additions for record in addition]

    def text(self) -> str:
        """The costs were estimates, so the last additions may have to go again."""
        while self._additions:
            text = "\n".join([self._heading, *_lines(self.records)])
            if (excess := self._count(text) - self._max_tokens) <= 0:
                return text
            while excess > 0 and self._additions:
                excess -= 1 + sum(record.tokens for record in self._additions.pop())
        return ""


def _meaning_key(record: Record) -> tuple[str, str, str]:
    """Two records with the same tell a reader the same."""
    when = f"{record.day} {record.answers} {record.refers_back and record.place}"
    when = when if record.text_id else ""
    return record.text, label_of(record), when


def draft_prompt(
    tables: UserTables,
    request: str,
    vector: Vector | None,
    max_tokens: int,
    count: Callable[[str], int],
    now: datetime,
) -> PromptDraft:
    """The pins and the rules. Then the rest, by its match with the request plus its strength."""
    reader = CachedIndex(tables)
    draft = PromptDraft(reader, max_tokens, count, now)
    relevance = relevance_of(reader, request, vector, now)
    ranked, pinned = _by_value(tables, relevance, now), tables.pinned()
    rules = _rules_of(tables, len(pinned))
    statements = [record for record in ranked if record.is_statement and not _is_work(record)]
    revisions = revisions_of(reader, [*rules, *statements[:MOST_REVISED]])

    draft.fill(pinned, max_tokens)
    start = draft.used
    for least, of_budget in RULE_SHARES:
        sure = (rule for rule in rules if rule.standing >= least)
        draft.fill(sure, min(max_tokens, start + of_budget * max_tokens), revisions)
    draft.fill(ranked, max_tokens, revisions)
    draft.fill(rules, max_tokens, revisions)
    return draft


def _rules_of(tables: UserTables, pins: int) -> list[Record]:
    return [rule for rule in tables.rules(MOST_RULES + pins) if rule.standing < PINNED]


def _is_work(record: Record) -> bool:
    """What is said in a project's sessions is about the task in hand, and not about the user."""
    return bool(record.project and record.conversation)


def _by_value(tables: UserTables, relevance: Relevance, now: datetime) -> list[Record]:
    scored = relevance.ranked()
    best = max(1, scored[0].score) if scored else 1
    values = {r.address: (score / best, r) for score, r in scored if score >= WEAKEST_MATCH * best}
    recent = tables.said_between(-math.inf, math.inf, MOST_DATED)
    for record in {r.address: r for r in (*tables.newest_lasting(MOST_LASTING), *recent)}.values():
        is_wanted = record.kind == "taste" and relevance.seeks_advice
        own = 1.0 if is_wanted else STRENGTH_WEIGHT * _strength(record, now)
        if own and record.is_statement and not _is_work(record):
            values[record.address] = (own + values.get(record.address, (0,))[0], record)
    ranked = sorted(values.values(), key=lambda pair: (pair[0], pair[1].order), reverse=True)
    return [record for _, record in ranked]


# ---- For a coding agent, unasked ---------------------------------------------------------------

Wanted = Callable[[Record], bool]


def bearing_on(
    tables: UserTables,
    request: str,
    is_news: Wanted,
    max_tokens: int,
    count: Callable[[str], int],
    now: datetime,
) -> PromptDraft:
    """The best matches, if one of them plainly bears on a prompt and has not been given yet."""
    reader = CachedIndex(tables)
    heading = _RECORD_OF.format(what="earlier sessions that may bear on this")
    draft = PromptDraft(reader, max_tokens, count, now, heading)
    relevance = ProjectRelevance(reader, request, None, now)
    relevance.reach = 2 * MOST_GIVEN  # the user is waiting
    best = [record for _, record in relevance.ranked()[:MOST_PASSAGES]]
    news = [r for r in best if is_news(r) and len(r.terms) > 1][:MOST_GIVEN]
    if any(map(relevance.bears_plainly, news[:MOST_PLAIN])):
        draft.fill(news, max_tokens)
    return draft


def recap(
    tables: UserTables, is_news: Wanted, max_tokens: int, count: Callable[[str], int], now: datetime
) -> tuple[str, list[Record]]:
    """The pins and the rules, and how the last conversations went. It comes with its records."""
    reader, pinned = CachedIndex(tables), tables.pinned()
    heading = _RECORD_OF.format(what="what the user has laid down")
    draft = PromptDraft(reader, max_tokens // 2, count, now, heading)
    rules = _rules_of(tables, len(pinned))
    rules = [r for r in rules if r.project or RULE_SHARES[1][0] <= r.standing < 1]
    draft.fill([*pinned, *rules], max_tokens // 2, revisions_of(reader, rules))
    text, records = draft.text(), draft.records
    talks = latest_conversations(tables, is_news, _RECAPPED)
    heading = _RECORD_OF.format(what="the last sessions in this repository").format(now.date())
    while talks:
        whole = "\n".join([text, "", heading, *(told for told, _ in talks)]).lstrip()
        if count(whole) <= max_tokens:
            return whole, records + [record for _, found in talks for record in found]
        del talks[0]
    return text, records


def latest_conversations(
    tables: UserTables, is_news: Wanted, most: int
) -> list[tuple[str, list[Record]]]:
    """Oldest first: what each was asked and how it ended, with the records shown whole."""
    found = []
    for name in tables.newest_conversations(most + 1):
        said = [record for record in tables.of_thread(name) if record.layer != "replaced"]
        asked, replies = ([r for r in said if r.role == role] for role in ("user", "assistant"))
        if not (asked and any(map(is_news, said))):
            continue
        lines, whole = [f"{said[-1].day} (id {asked[0].mem_id})"], []
        later = asked[-1:] if asked[-1].place != asked[0].place else []
        for label, end in (("first asked", asked[:1]), ("last asked", later), ("ended", replies)):
            if message := [r for r in said if end and r.place == end[-1].place]:
                text = flat(" ".join(r.text for r in message))
                short = _both_ends(text) if end is replies else clip(text, _ASKED_CHARS)
                lines.append(f"{label}, {label_of(message[0])}: {short}")
                whole += message if short == text else []
        found.append(("\n".join(lines), whole))
    return found[:most][::-1]


def _both_ends(text: str) -> str:
    """A report opens with what was done, and closes with what is left."""
    if len(text) <= _ENDED_CHARS:
        return text
    start = start_after(text, len(text) - _ENDED_CHARS // 2, len(text))
    return f"{clip(text, _ENDED_CHARS // 2)} {text[start:]}"


# ---- Looking at what is stored -----------------------------------------------------------------


def text_around(
    tables: UserTables, mem_id: str, max_tokens: int, count: Callable[[str], int]
) -> str:
    """A memory, and as much of its conversation as fits on either side of it, with no gap."""
    if (middle := tables.named(mem_id)) is None:
        return ""
    said = [r for r in tables.of_thread(middle.thread) if r.layer != "replaced"]
    before = reversed([record for record in said if record.address < middle.address])
    after = (record for record in said if record.address > middle.address)
    shown, room = list[Record](), max_tokens
    for record in filter(None, chain([middle], *zip_longest(after, before))):
        if (room := room - record.tokens) < 0 and shown:
            break
        shown.append(record)
    while shown and count(text := "\n".join(_lines(shown))) > max_tokens:
        del shown[-1 - len(shown) // 20 :]
    return text if shown else ""


class Filter(NamedTuple):
    conversation: str | None
    about: str | None
    vector: Vector | None  # of `about`
    since: datetime | None
    until: datetime | None

    def passes(self, record: Record) -> bool:
        return (
            self.conversation in (None, record.conversation)
            and (self.since is None or record.at >= self.since.timestamp())
            and (self.until is None or record.at < self.until.timestamp())
        )


def records_passing(tables: UserTables, wanted: Filter) -> list[Record]:
    """Oldest first. Of each memory its newest layer that passes, so that forgetting misses none."""
    records = tables.everything()
    if wanted.about is None:
        records = [record for record in records if record.layer != "replaced"]
    else:
        records = _exchanges_about(CachedIndex(tables), records, wanted.about, wanted.vector)
    passing = sorted(filter(wanted.passes, records), key=attrgetter("order"))
    newest = {record.slot or record.address: record for record in passing}
    return sorted(newest.values(), key=attrgetter("order"))


def _exchanges_about(
    reader: CachedIndex, records: list[Record], about: str, vector: Vector | None
) -> list[Record]:
    """Those that have each of these words, or a statement that is near in meaning."""
    words = [_known_form(reader, term) for term in terms_in(about) if term[-1] != "*"]
    name = re.compile(rf"\b{re.escape(about.strip())}\b")  # "Will" is a stop word too
    if not (words or (about.istitle() and len(about.strip()) > 2)):
        raise ValueError(f"about must have a word that names a subject, not {about!r:.40}")
    forms = [reader.holders([word, start_of(word)]).values() for word in words[:MOST_TERMS]]
    holders = [{posting.place for each in found for posting in each.newest()} for found in forms]
    holders = holders or [{record.place for record in records if name.search(record.text)}]
    cosines = {} if vector is None else similarities(reader.tables, vector)

    def speaks_of_it(exchange: list[Record]) -> bool:
        is_near = any(cosines.get(record.text_id or 0, 0) >= LEAST_COSINE for record in exchange)
        return is_near or all(any(r.place in places for r in exchange) for places in holders)

    return [record for exchange in filter(speaks_of_it, _exchanges(records)) for record in exchange]


def _exchanges(records: list[Record]) -> list[list[Record]]:
    """Each is a message of the user's with the replies to it, and with a bare answer to those."""
    found: list[list[Record]] = []
    latest: dict[str | int, list[Record]] = {}  # of each conversation
    for record in records:
        exchange = latest.get(record.thread)
        goes_on = record.role != "user" or record.answers is not None
        if not (exchange and (goes_on or exchange[-1].place == record.place)):
            exchange = latest[record.thread] = []
            found.append(exchange)
        exchange.append(record)
    return found
