"""Rank a memory for a request. One ranking serves a user and a project.

A record's match is BM25 over itself, its passage, the passages beside it and its session. Its
strength counts whatever the request, and follows the forgetting curve. Only the rows that the index
names are read.
"""

from __future__ import annotations

import heapq
import re
from calendar import monthrange
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from memory_engine import is_correction, retention, tells_of_change
from memory_ranking import SENTENCE_TERMS, asks_about_reply, sentence_score
from memory_search import bm25, rarity
from memory_user_records import Record, Thread, prefix_term, terms_in
from memory_user_tables import Posting, PostingList, UserTables, Vector, similarities

__all__: list[str] = []  # for the library's own use


# These were set on the benchmarks of docs/results.md.
NEIGHBOUR_WEIGHT = 0.3  # of the score of each passage beside a record's own
PROJECT_SESSION_WEIGHT = 2  # the weight of a project's session, against a passage's
PROJECT_RECORD_TERMS = 30  # the usual length of a project's record
SAME_MESSAGE_DISCOUNT = 0.8  # for each better record of the same message in a project
STATEMENT_PRIOR = 1.5  # unless it is a project's
REPLY_PRIOR = 0.35  # unless it is a project's, or the request asks about a reply
LEAST_COSINE = 0.5  # of a match
REQUEST_DAYS, STATEMENT_DAYS = 30, 365  # the stability of a one-off request, and of all else
INFORMATIVE_TERMS = 10  # a statement with fewer tells less
LEAST_COVERAGE, NEAR_BEST = 0.4, 0.7  # a match has so much of a query, and of the best match's
LIGHT_WORD = 0.3
RARE_POSTINGS = 4  # a word with no more holders names something

# Bounds on the work.
MOST_TERMS, MOST_POSTINGS, MOST_PASSAGES, FEW = 40, 400, 70, 6

_LIGHT = frozenset(terms_in("take get go make like use want need call name thing give put time"))
_ASKING = frozenset(  # words that say how a request is put, and nothing of its subject
    terms_in("tell say mention remind remember know recommend suggest please many much")
    + terms_in("whats im ive dont cant thats theres shall")  # as people type them
)


class CachedIndex:
    """Reads each term's holders and each passage once."""

    def __init__(self, tables: UserTables) -> None:
        self.tables = tables
        self._postings: dict[str, PostingList] = {}
        self._passages: dict[int, list[Record]] = {}

    @cached_property
    def _hidden(self) -> set[int]:
        return self.tables.other_sessions()

    def newest(self, postings: PostingList, most: int | None) -> list[Posting]:
        """Without those of other projects."""
        if not self._hidden:
            return postings.newest(most)
        shown = [p for p in postings.newest() if p.passage_id - p.offset not in self._hidden]
        return shown[-(most or 0) :]

    def postings(self, terms: Collection[str]) -> dict[str, PostingList]:
        if missing := [term for term in terms if term not in self._postings]:
            found = self.tables.index.postings(missing, self.tables.user.next_passage_id)
            self._postings |= {term: found.get(term) or PostingList() for term in missing}
        return {term: self._postings[term] for term in terms}

    def weights(self, terms: Collection[str]) -> dict[str, float]:
        among = self.tables.user.passages
        return {term: rarity(found.total, among) for term, found in self.postings(terms).items()}

    def records(self, passage_ids: Iterable[int]) -> list[Record]:
        passage_ids = list(dict.fromkeys(passage_ids))
        if missing := [
            passage_id for passage_id in passage_ids if passage_id not in self._passages
        ]:
            self._passages |= {passage_id: [] for passage_id in missing}
            for record in self.tables.in_passages(missing):
                self._passages[record.passage_id].append(record)
        return [record for passage_id in passage_ids for record in self._passages[passage_id]]

    def known_form(self, term: str) -> str:
        """The stems of "allergy" and "allergic" differ, so one that no memory has gives way."""
        if not term.endswith(("i", "ic")):
            return term
        other = term[:-1] if term[-1] == "c" else f"{term}c"
        own, others = self.postings([term, other]).values()
        return other if others.total and not own.total and len(term) > RARE_POSTINGS else term


# ---- Strength ----------------------------------------------------------------------------------


def retained(record: Record, now: datetime) -> float:
    """The forgetting curve, in calendar days."""
    days = max(0, now.toordinal() - datetime.fromisoformat(record.time).toordinal())
    is_one_off = record.kind in ("request", "question") and not record.rule_strength
    return retention(days, REQUEST_DAYS if is_one_off else STATEMENT_DAYS)


def strength(record: Record, now: datetime) -> float:
    """What a statement is worth to any request: how much it tells, and how much of that is left."""
    tells = min(1, len(record.terms) / INFORMATIVE_TERMS) / (2 if record.opens_session else 1)
    if record.is_lasting and tells_of_change(record.text, plainly=True):
        tells = 1  # it may revise anything, in any words
    if record.kind == "question" or not record.is_statement:
        tells *= LIGHT_WORD
    return tells * retained(record, now)


# ---- The match with a request ------------------------------------------------------------------


class Scored(NamedTuple):
    score: float
    record: Record


def best_first(scored: Iterable[Scored]) -> list[Scored]:
    return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)


class Relevance:
    """How each record bears on one request."""

    def __init__(
        self, index: CachedIndex, request: str, vector: Vector | None, now: datetime
    ) -> None:
        self._index, self._tables, self._now = index, index.tables, now
        self._request = request
        terms = list(terms_in(request))
        if len(terms) > 2 * MOST_TERMS:  # the question stands before a paste, or after it
            terms = terms[:MOST_TERMS] + terms[-MOST_TERMS:]
        index.postings(terms)  # in one query
        terms = list(map(index.known_form, terms))
        self._postings = index.postings([term for term in terms if term not in _ASKING] or terms)
        # Most pairs of unspaced characters are no words, and a word's start is only a fallback.
        self.weights = index.weights(
            [
                t
                for t, found in self._postings.items()
                if found.total or (t.isascii() and t[-1] != "*")
            ]
        )
        self._cosines = {} if vector is None else similarities(self._tables, vector)
        self._period = period_in(request, now.date())
        self._is_about_reply = bool(asks_about_reply(request))
        self._is_project = self._tables.has_own_records()
        self._reply_prior = 1.0 if self._is_project or self._is_about_reply else REPLY_PRIOR

    def ranked(self, reach: int = MOST_PASSAGES) -> list[Scored]:
        """Best first, with what only stands near a match. So many passages are read."""
        own, sessions, passage_ids = self._passage_scores(reach)
        found = (*self._by_meaning_or_date(), *self._index.records(passage_ids))
        lexical, usual = {}, PROJECT_RECORD_TERMS if self._is_project else SENTENCE_TERMS
        for record in {record.address: record for record in found}.values():
            if record.is_current(self._now):
                around = _around(own, record.passage_id, record.session) + sessions[record.session]
                asked = own.get(self._question_of(record), 0)
                lexical[record] = sentence_score(self.weights, record.terms, usual) + around + asked
        top = max(lexical.values(), default=0) or 1
        near = defaultdict[int, float](float)  # for each session, its nearest meaning
        for record in lexical:
            near[record.session] = max(near[record.session], self._semantic_score(record))
        scored = []
        for record, score in lexical.items():
            meaning = self._semantic_score(record) + near[record.session] / 2
            total = self._prior(record) * (score / top + meaning + self._date_match(record))
            if total:
                scored.append(Scored(total, record))
        return _diversified(scored) if self._is_project else best_first(scored)

    def _passage_scores(self, reach: int) -> tuple[dict[int, float], dict[int, float], list[int]]:
        """Those of the passages and of the sessions, and the places that are worth reading."""
        user = self._tables.user
        mean_length = max(1, user.terms) / max(1, user.passages)
        own, sessions = defaultdict[int, float](float), defaultdict[int, float](float)
        about: dict[int, Posting] = {}
        for term, weight in self.weights.items():
            counts = Counter[int]()
            for posting in self._index.newest(self._postings[term], MOST_POSTINGS + reach):
                passage_id, times, length, offset = about[posting.passage_id] = posting
                own[passage_id] += weight * bm25(times, abs(length) / mean_length)
                counts[passage_id - offset] += times if self._is_project else 1
            for session, score in self._session_scores(counts, weight):
                sessions[session] += score

        def promise(passage_id: int) -> tuple[float, int]:
            session = passage_id - about[passage_id].offset
            prior = self._reply_prior if about[passage_id].length < 0 else 1
            return prior * (_around(own, passage_id, session) + sessions[session]), passage_id

        ranked = sorted(about, key=promise, reverse=True)
        replies = [passage_id for passage_id in ranked if about[passage_id].length < 0]
        spare = set() if self._reply_prior == 1 else set(replies[max(FEW, reach - MOST_PASSAGES) :])
        best = [passage_id for passage_id in ranked if passage_id not in spare][:reach]
        answers = [passage_id + 1 for passage_id in (*best[:FEW], *replies[:FEW])]
        for session in heapq.nlargest(FEW, sessions, key=lambda each: (sessions[each], each)):
            last = max(
                passage_id
                for passage_id, found in about.items()
                if passage_id - found.offset == session
            )
            best += (
                passage_id for passage_id in range(session, last + FEW) if passage_id not in spare
            )
        return own, sessions, best + answers

    def _session_scores(self, counts: Counter[int], weight: float) -> Iterator[tuple[int, float]]:
        """For one term. Chats are alike in length, but a long working session has every word."""
        lengths = self._session_lengths
        if lengths:
            weight = PROJECT_SESSION_WEIGHT * rarity(
                len(counts), len(lengths.keys() | counts.keys())
            )
        for session, count in counts.items():
            yield session, weight * bm25(count, lengths.get(session, 1))

    @cached_property
    def _session_lengths(self) -> dict[int, float]:
        """Those of this project, each against their mean."""
        sizes = self._tables.session_sizes() if self._is_project else {}
        mean = max(1, sum(sizes.values())) / max(1, len(sizes))
        return {session: size / mean for session, size in sizes.items()}

    def _question_of(self, record: Record) -> int:
        """The place that lends it its score: that of the question which it answers."""
        if record.voice == "reply" and self._is_about_reply and record.passage_id > record.session:
            return record.passage_id - 1
        return -1 if record.answers is None else record.answers

    def _by_meaning_or_date(self) -> list[Record]:
        """Those that may bear on the request and share no word with it."""
        found = self._tables.with_text_ids(self._cosines, "top") if self._cosines else []
        if self._period:  # a day more at each end, for other zones
            first, last = (datetime.combine(day, time(), self._now.tzinfo) for day in self._period)
            day = timedelta(1).total_seconds()
            start, end = first.timestamp() - day, last.timestamp() + 2 * day
            found += self._tables.said_between(start, end, MOST_POSTINGS)
        return found

    @cached_property
    def _cosine_range(self) -> tuple[float, float]:
        """Models differ in what they call near, so the shortlist sets the scale."""
        cosines = self._cosines.values()
        return min(*cosines, max(cosines) - LEAST_COSINE / 2), max(cosines)

    def _semantic_score(self, record: Record) -> float:
        if record.text_id not in self._cosines:
            return 0.0
        least, most = self._cosine_range
        return (self._cosines[record.text_id] - least) / (most - least)

    def _date_match(self, record: Record) -> float:
        if not self._period or record.voice == "reply":
            return 0.0
        first, last = self._period
        is_within = first.isoformat() <= record.day <= last.isoformat()
        return 1 / (1 + (last - first).days / 7) if is_within else 0.0

    def _prior(self, record: Record) -> float:
        if record.voice == "reply":
            return self._reply_prior
        if not record.is_statement:
            return self._reply_prior / 2
        has_words = not self.weights.keys().isdisjoint(record.terms)
        is_filler = record.kind == "question" or len(record.terms) < 2
        if is_filler and not has_words and record.answers is None:
            return REPLY_PRIOR
        return 1 if self._is_project else STATEMENT_PRIOR

    def confidence(self, record: Record) -> float:
        """From 0 to 1: how much of the request it has, in its words, its meaning or its date."""
        cosine = self._cosines.get(record.text_id or 0, 0)
        return max(self.coverage(record), cosine, self._date_match(record))

    # A search gives only what itself has the query's words, or its meaning.

    def matches(self, limit: int) -> list[Record]:
        """A finding seldom has most of a question's words, so in a project any will do."""
        ranked = [record for _, record in self.ranked(MOST_PASSAGES + limit)]
        coverages = {record: self.coverage(record) for record in ranked}
        least = max([LEAST_COVERAGE, *(NEAR_BEST * share for share in coverages.values())])
        nearest = max([LEAST_COSINE, *(NEAR_BEST * cosine for cosine in self._cosines.values())])

        def is_match(record: Record) -> bool:
            if self._cosines.get(record.text_id or 0, 0) >= nearest:
                return True
            return coverages[record] > 0 if self._is_project else coverages[record] >= least

        return list(filter(is_match, ranked))[:limit]

    def coverage(self, record: Record) -> float:
        """The share of the request's words that it has."""
        terms, words = record.terms.keys() | record.name_terms, self._words
        shared = sum(n for word, n in words.items() if word in terms or prefix_term(word) in terms)
        return shared / sum(words.values()) if shared else 0.0

    @cached_property
    def _words(self) -> dict[str, float]:
        """How much each word of the request matters. In a small memory, rarity says little."""
        least, words = NEAR_BEST * max(self.weights.values(), default=0), {}
        for word in self._postings:
            weight = self.weights.get(word) or self.weights.get(prefix_term(word))
            if weight and word[-1] != "*":
                words[word] = self._importance(word) * max(weight, least)
        return words

    def _importance(self, word: str) -> float:
        """We know no stop words outside English, so there a short or unknown word may be one."""
        if not word.isalnum():
            return 2  # an identifier
        is_foreign = len(self._request.split()) > 2 and any(t[-1] == "*" for t in self._postings)
        is_known = any(h.total for h in self._index.postings([word, prefix_term(word)]).values())
        may_be_stop = is_foreign and (len(word) < RARE_POSTINGS or not is_known)
        return LIGHT_WORD if may_be_stop or word in _LIGHT else 1.0


def _diversified(scored: list[Scored]) -> list[Scored]:
    """Best first, but so that one long report does not take every place."""
    taken, spread = Counter[int](), []
    for score, record in best_first(scored):
        spread.append(
            Scored(score * SAME_MESSAGE_DISCOUNT ** taken[record.first_passage_id], record)
        )
        taken[record.first_passage_id] += 1
    return best_first(spread)


def _around(scores: dict[int, float], passage_id: int, session: int) -> float:
    before = scores.get(passage_id - 1, 0) if passage_id > session else 0
    return scores.get(passage_id, 0) + NEIGHBOUR_WEIGHT * (before + scores.get(passage_id + 1, 0))


# ---- The later statements that may revise one --------------------------------------------------


def revisions_of(index: CachedIndex, statements: Collection[Record]) -> dict[Record, list[Record]]:
    index.postings({term for record in statements for term in _topic(record)})  # in one query
    passage_ids = {record: _likely_places(index, record) for record in statements}
    index.records(passage_id for found in passage_ids.values() for passage_id in found)
    return {record: _revising(index, record, found) for record, found in passage_ids.items()}


def _topic(record: Record) -> list[str]:
    return list(record.terms)[:MOST_TERMS]


def _likely_places(index: CachedIndex, record: Record) -> list[int]:
    """Short messages first: a long one shares some words with anything."""
    postings = index.postings(_topic(record))
    weights = index.weights([term for term, found in postings.items() if found.total > 1])
    scores = defaultdict[int, float](float)
    for term in heapq.nlargest(FEW, weights, key=weights.__getitem__):
        for passage_id, _, length, _ in index.newest(postings[term], MOST_PASSAGES):
            if length > 0 and passage_id != record.passage_id:
                scores[passage_id] += weights[term] / length ** (1 / 2)
    return heapq.nlargest(FEW, scores, key=lambda passage_id: (scores[passage_id], passage_id))


def _revising(index: CachedIndex, record: Record, passage_ids: list[int]) -> list[Record]:
    found = []
    for later in index.records(passage_ids):
        is_later = later.is_statement and later.layer == "top" and later.order > record.order
        if is_later and later.text_id != record.text_id:
            likeness = _likeness(index, record, later)
            if 2 * likeness >= 1:
                found.append((round(likeness, 1), later.order, later))
    return [later for *_, later in heapq.nlargest(2, found)]


def _likeness(index: CachedIndex, record: Record, later: Record) -> float:
    """The share of a statement's weight that a later one has. Each sign of an update doubles it."""
    weights = index.weights(_topic(record))
    shared = index.postings([term for term in weights if term in later.terms])
    is_change = is_correction(later.text) or tells_of_change(later.text)
    has_name = any(found.total <= RARE_POSTINGS for found in shared.values())
    is_to_the_point = len(later.terms) < INFORMATIVE_TERMS and (has_name or is_change)
    likeness = sum(weights[term] for term in shared) / sum(weights.values())
    return likeness * (1 + is_change) * (1 + is_to_the_point)


# ---- Choosing by conversation, time or subject -------------------------------------------------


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


def filtered_records(tables: UserTables, wanted: Filter) -> list[Record]:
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
    index: CachedIndex, records: list[Record], about: str, vector: Vector | None
) -> list[Record]:
    """Those that have each of these words, or a statement that is near in meaning."""
    words = [index.known_form(term) for term in terms_in(about) if term[-1] != "*"]
    name = re.compile(rf"\b{re.escape(about.strip())}\b")  # "Will" is a stop word too
    if not (words or (about.istitle() and len(about.strip()) > 2)):
        raise ValueError(f"about must have a word that names a subject, not {about!r:.40}")
    forms = [index.postings([word, prefix_term(word)]).values() for word in words[:MOST_TERMS]]
    postings = [
        {posting.passage_id for each in found for posting in each.newest()} for found in forms
    ]
    postings = postings or [{record.passage_id for record in records if name.search(record.text)}]
    cosines = {} if vector is None else similarities(index.tables, vector)

    def speaks_of_it(exchange: list[Record]) -> bool:
        is_near = any(cosines.get(record.text_id or 0, 0) >= LEAST_COSINE for record in exchange)
        return is_near or all(
            any(r.passage_id in passage_ids for r in exchange) for passage_ids in postings
        )

    return [
        record for exchange in filter(speaks_of_it, exchanges_in(records)) for record in exchange
    ]


def exchanges_in(records: list[Record]) -> list[list[Record]]:
    """Each is a message of the user's with the replies to it, and with a bare answer to those."""
    found: list[list[Record]] = []
    latest: dict[Thread, list[Record]] = {}
    for record in records:
        exchange = latest.get(record.thread)
        goes_on = record.role == "assistant" or record.answers is not None
        if not (exchange and (goes_on or exchange[-1].first_passage_id == record.first_passage_id)):
            exchange = latest[record.thread] = []
            found.append(exchange)
        exchange.append(record)
    return found


# ---- The period that a request names ------------------------------------------------------------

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
