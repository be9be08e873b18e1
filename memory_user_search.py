"""Rank a user's records for a request, find a statement's revisions, and filter by subject or date.

A record's score is its speaker's prior times the sum of its word, semantic and date scores. The
word score is BM25 over the record, its passage, the neighbouring passages and its session, and
reads only the rows that the index points to. A record's strength does not depend on the request,
and follows the forgetting curve.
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

from memory_engine import has_revision_cue, reports_change, retention
from memory_ranking import SENTENCE_TERMS, asks_about_reply, sentence_score
from memory_search import add_bm25_scores, bm25, rarity
from memory_user_records import (
    NO_PASSAGE,
    Record,
    Thread,
    is_prefix_term,
    prefix_term,
    terms_in,
    without_prefix_terms,
)
from memory_user_tables import Posting, PostingList, UserTables, Vector, similarities

__all__: list[str] = []  # for the library's own use


# These were tuned on the benchmarks of docs/results.md.
NEIGHBOUR_WEIGHT = 0.3  # of the scores of the passages before and after a record's own
PROJECT_SESSION_WEIGHT = 2  # of a project session's score, against a passage's
PROJECT_RECORD_TERMS = 30  # the usual length of a project's record
SAME_MESSAGE_DISCOUNT = 0.8  # in a project, a factor for each better hit in the same message
STATEMENT_PRIOR = 1.5  # outside a project
REPLY_PRIOR = 0.35  # outside a project, unless the request asks about a reply
FILLER_PRIOR = REPLY_PRIOR  # of the user's question or single word that only stands near a match
REQUEST_DAYS = 30  # the stability of a one-off request or a question
STATEMENT_DAYS = 365  # the stability of everything else
INFORMATIVE_TERMS = 10  # a statement with fewer terms has less strength
LOW_WEIGHT = 0.3  # of a vague word in a query, and of a question's or a reply's strength
RARE_POSTINGS = 4  # a term in no more passages than this is taken for a name

# What a search result must reach.
LEAST_COSINE = 0.5
LEAST_COVERAGE = 0.4  # its share of the query's weight
NEAR_BEST = 0.7  # its share of the best result's cosine or coverage

# Bounds on the work.
MOST_TERMS = 40
MOST_POSTINGS = 400
MOST_PASSAGES = 70
FEW = 6  # of top hits, replies, sessions, rare terms and possible revisions

_SHORT_WORD = 4  # characters
_VAGUE_TERMS = frozenset(
    terms_in("take get go make like use want need call name thing give put time")
)
_ASKING = frozenset(  # words that say how a request is put, and nothing of its subject
    terms_in("tell say mention remind remember know recommend suggest please many much")
    + terms_in("whats im ive dont cant thats theres shall")  # as people type them
)


class CachedIndex:
    """Reads each posting list, passage and thread at most once."""

    def __init__(self, tables: UserTables) -> None:
        self.tables = tables
        self._postings: dict[str, PostingList] = {}
        self._passages: dict[int, list[Record]] = {}
        self._threads: dict[Thread, list[Record]] = {}

    @cached_property
    def _hidden(self) -> set[int]:
        return self.tables.other_sessions()

    def newest(self, postings: PostingList, most: int | None) -> list[Posting]:
        """The newest postings, without those of other projects."""
        if not self._hidden:
            return postings.newest(most)
        visible = [posting for posting in postings.newest() if posting.session not in self._hidden]
        return visible[-most:] if most else visible

    def postings(self, terms: Collection[str]) -> dict[str, PostingList]:
        missing = [term for term in terms if term not in self._postings]
        if missing:
            found = self.tables.index.postings(missing, self.tables.user.next_passage_id)
            self._postings |= {term: found.get(term) or PostingList() for term in missing}
        return {term: self._postings[term] for term in terms}

    def weights(self, terms: Collection[str]) -> dict[str, float]:
        """The IDF of each term."""
        among = self.tables.user.passages
        return {term: rarity(found.total, among) for term, found in self.postings(terms).items()}

    def records(self, passage_ids: Iterable[int]) -> list[Record]:
        passage_ids = list(dict.fromkeys(passage_ids))
        missing = [each for each in passage_ids if each not in self._passages]
        if missing:
            self._passages |= {each: [] for each in missing}
            for record in self.tables.in_passages(missing):
                self._passages[record.passage_id].append(record)
        return [record for each in passage_ids for record in self._passages[each]]

    def of_thread(self, thread: Thread) -> list[Record]:
        if thread not in self._threads:
            self._threads[thread] = self.tables.of_thread(thread)
        return self._threads[thread]

    def known_form(self, term: str) -> str:
        """The stems of "allergy" and "allergic" differ. If only the other is indexed, use that."""
        if not term.endswith(("i", "ic")):
            return term
        other = term[:-1] if term[-1] == "c" else f"{term}c"
        own, others = self.postings([term, other]).values()
        return other if others.total and not own.total and len(term) > _SHORT_WORD else term


# ---- Strength ----------------------------------------------------------------------------------


def retained(record: Record, now: datetime) -> float:
    """The forgetting curve, in calendar days."""
    days = max(0, now.toordinal() - datetime.fromisoformat(record.time).toordinal())
    is_one_off = record.kind in ("request", "question") and not record.rule_strength
    return retention(days, REQUEST_DAYS if is_one_off else STATEMENT_DAYS)


def strength(record: Record, now: datetime) -> float:
    """A record's value whatever the request: how informative it is, times its retention."""
    information = min(1, len(record.terms) / INFORMATIVE_TERMS)
    if record.opens_session:
        information /= 2
    if record.is_lasting and reports_change(record.text, plainly=True):
        information = 1  # it may revise a statement with which it shares no word
    if record.kind == "question" or not record.is_statement:
        information *= LOW_WEIGHT
    return information * retained(record, now)


# ---- Relevance to a request --------------------------------------------------------------------


class Scored(NamedTuple):
    score: float
    record: Record


def best_first(scored: Iterable[Scored]) -> list[Scored]:
    return sorted(scored, key=lambda hit: (hit.score, hit.record.order), reverse=True)


class Relevance:
    """Scores records for one request."""

    def __init__(
        self, index: CachedIndex, request: str, vector: Vector | None, now: datetime
    ) -> None:
        self._index = index
        self._tables = index.tables
        self._now = now
        self._request = request
        terms = list(terms_in(request))
        if len(terms) > 2 * MOST_TERMS:  # the question stands before a paste, or after it
            terms = terms[:MOST_TERMS] + terms[-MOST_TERMS:]
        index.postings(terms)  # in one query
        terms = list(map(index.known_form, terms))
        self._postings = index.postings([term for term in terms if term not in _ASKING] or terms)
        # A term that no record has still counts, unless it may be no word: a prefix, or a pair of
        # characters from a script without spaces.
        words = without_prefix_terms(filter(str.isascii, self._postings))
        self.weights = index.weights(
            [term for term, postings in self._postings.items() if postings.total or term in words]
        )
        self._cosines = {} if vector is None else similarities(self._tables, vector)
        self._period = period_in(request, now.date())
        self._is_about_reply = bool(asks_about_reply(request))
        self._is_project = self._tables.has_own_records()
        self._reply_prior = 1.0 if self._is_project or self._is_about_reply else REPLY_PRIOR

    def ranked(self, depth: int = MOST_PASSAGES) -> list[Scored]:
        """Best first, including records that are only near a match. `depth` is in passages."""
        passages, sessions, candidates = self._passage_scores(depth)
        found = (*self._by_meaning_or_date(), *self._index.records(candidates))
        usual_length = PROJECT_RECORD_TERMS if self._is_project else SENTENCE_TERMS
        lexical = {}
        for record in {record.address: record for record in found}.values():
            if record.is_current(self._now):
                own = sentence_score(self.weights, record.terms, usual_length)
                context = _with_neighbour_scores(passages, record.passage_id, record.session)
                context += sessions[record.session]
                lexical[record] = own + context + passages.get(self._question_of(record), 0)
        top = max(lexical.values(), default=0) or 1
        nearest = defaultdict[int, float](float)  # each session's best semantic score
        for record in lexical:
            nearest[record.session] = max(nearest[record.session], self._semantic_score(record))
        scored = []
        for record, score in lexical.items():
            semantic = self._semantic_score(record) + nearest[record.session] / 2
            total = self._prior(record) * (score / top + semantic + self._date_match(record))
            if total:
                scored.append(Scored(total, record))
        return _diversified(scored) if self._is_project else best_first(scored)

    def _passage_scores(self, depth: int) -> tuple[dict[int, float], dict[int, float], list[int]]:
        """BM25 by passage, BM25 by session, and the ids of the passages to read."""
        user = self._tables.user
        mean_length = max(1, user.terms) / max(1, user.passages)
        passages = defaultdict[int, float](float)
        sessions = defaultdict[int, float](float)
        hits: dict[int, Posting] = {}  # any one posting of each passage
        for term, weight in self.weights.items():
            counts = Counter[int]()
            postings = self._index.newest(self._postings[term], MOST_POSTINGS + depth)
            documents = ((each.passage_id, each.frequency, abs(each.length)) for each in postings)
            add_bm25_scores(passages, weight, documents, mean_length)
            for posting in postings:
                hits[posting.passage_id] = posting
                counts[posting.session] += posting.frequency if self._is_project else 1
            for session, score in self._session_scores(counts, weight):
                sessions[session] += score

        def estimate(passage_id: int) -> tuple[float, int]:
            hit = hits[passage_id]
            prior = self._reply_prior if hit.is_reply else 1
            score = (
                _with_neighbour_scores(passages, passage_id, hit.session) + sessions[hit.session]
            )
            return prior * score, passage_id

        ranked = sorted(hits, key=estimate, reverse=True)
        replies = [each for each in ranked if hits[each].is_reply]
        skipped = set[int]()
        if self._reply_prior < 1:  # few replies can rank high, so read only the best
            skipped.update(replies[max(FEW, depth - MOST_PASSAGES) :])
        best = [each for each in ranked if each not in skipped][:depth]
        # Also read the passage after each top hit, and the best sessions to just past their hits.
        answers = [each + 1 for each in (*best[:FEW], *replies[:FEW])]
        for session in heapq.nlargest(FEW, sessions, key=lambda each: (sessions[each], each)):
            last = max(hit.passage_id for hit in hits.values() if hit.session == session)
            best += (each for each in range(session, last + FEW) if each not in skipped)
        return passages, sessions, best + answers

    def _session_scores(self, counts: Counter[int], weight: float) -> Iterator[tuple[int, float]]:
        """BM25 for one term. Only a project's sessions vary enough to be normalised by length."""
        lengths = self._session_lengths
        if lengths:
            weight = PROJECT_SESSION_WEIGHT * rarity(
                len(counts), len(lengths.keys() | counts.keys())
            )
        for session, count in counts.items():
            yield session, weight * bm25(count, lengths.get(session, 1))

    @cached_property
    def _session_lengths(self) -> dict[int, float]:
        """The length of each of this project's sessions, relative to their mean."""
        sizes = self._tables.session_sizes() if self._is_project else {}
        mean = max(1, sum(sizes.values())) / max(1, len(sizes))
        return {session: size / mean for session, size in sizes.items()}

    def _question_of(self, record: Record) -> int:
        """The id of the passage that this record answers, whose score is added to its own."""
        if record.voice == "reply" and self._is_about_reply and record.passage_id > record.session:
            return record.passage_id - 1
        return NO_PASSAGE if record.answers is None else record.answers

    def _by_meaning_or_date(self) -> list[Record]:
        """Candidates that need share no word with the request."""
        found = self._tables.with_text_ids(self._cosines, top_only=True) if self._cosines else []
        if self._period:  # a day more at each end, for other zones
            first, last = (datetime.combine(day, time(), self._now.tzinfo) for day in self._period)
            day = timedelta(1).total_seconds()
            start = first.timestamp() - day
            end = last.timestamp() + 2 * day
            found += self._tables.said_between(start, end, MOST_POSTINGS)
        return found

    @cached_property
    def _cosine_range(self) -> tuple[float, float]:
        """Cosines are scaled to the shortlist's range, since models differ in what is near."""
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
        return 1 / (1 + (last - first).days / _WEEK_DAYS) if is_within else 0.0

    def _prior(self, record: Record) -> float:
        if record.voice == "reply":
            return self._reply_prior
        if not record.is_statement:
            return self._reply_prior / 2
        has_words = not self.weights.keys().isdisjoint(record.terms)
        is_filler = record.kind == "question" or len(record.terms) < 2
        if is_filler and not has_words and record.answers is None:
            return FILLER_PRIOR
        return 1 if self._is_project else STATEMENT_PRIOR

    def confidence(self, record: Record) -> float:
        """From 0 to 1: how well the record itself matches, by words, meaning or date."""
        cosine = self._cosines.get(record.text_id or 0, 0)
        return max(self.coverage(record), cosine, self._date_match(record))

    def matches(self, limit: int) -> list[Record]:
        """Search results: the records that have the query's words or meaning themselves.

        A finding seldom has most of a question's words, so in a project one word is enough.
        """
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
        """The weighted share of the request's words that the record has."""
        terms = record.terms.keys() | record.name_terms
        shared = sum(
            weight
            for word, weight in self._words.items()
            if word in terms or prefix_term(word) in terms
        )
        return shared / sum(self._words.values()) if shared else 0.0

    @cached_property
    def _words(self) -> dict[str, float]:
        """The weight of each word of the request. IDF has a floor, for small memories."""
        floor = NEAR_BEST * max(self.weights.values(), default=0)
        words = {}
        for word in without_prefix_terms(self._postings):
            weight = self.weights.get(word) or self.weights.get(prefix_term(word))
            if weight:
                words[word] = self._importance(word) * max(weight, floor)
        return words

    def _importance(self, word: str) -> float:
        """We know no stop words outside English, so there a short or unknown word may be one."""
        if not word.isalnum():
            return 2  # an identifier
        is_foreign = len(self._request.split()) > 2 and any(map(is_prefix_term, self._postings))
        is_known = any(
            each.total for each in self._index.postings([word, prefix_term(word)]).values()
        )
        may_be_stop_word = is_foreign and (len(word) < _SHORT_WORD or not is_known)
        return LOW_WEIGHT if may_be_stop_word or word in _VAGUE_TERMS else 1.0


def _diversified(scored: list[Scored]) -> list[Scored]:
    """Best first, but discounted so that one long message does not fill the results."""
    taken = Counter[int]()
    discounted = []
    for score, record in best_first(scored):
        discount = SAME_MESSAGE_DISCOUNT ** taken[record.first_passage_id]
        discounted.append(Scored(score * discount, record))
        taken[record.first_passage_id] += 1
    return best_first(discounted)


def _with_neighbour_scores(scores: dict[int, float], passage_id: int, session: int) -> float:
    """A session's start is known and its end is not, so the next passage always counts."""
    before = scores.get(passage_id - 1, 0) if passage_id > session else 0
    return scores.get(passage_id, 0) + NEIGHBOUR_WEIGHT * (before + scores.get(passage_id + 1, 0))


# ---- The later statements that may revise one --------------------------------------------------


def revisions_of(index: CachedIndex, statements: Collection[Record]) -> dict[Record, list[Record]]:
    """For each statement, up to two later ones that may revise it."""
    index.postings({term for record in statements for term in _topic(record)})  # in one query
    candidates = {record: _similar_passages(index, record) for record in statements}
    index.records(each for found in candidates.values() for each in found)  # in one query
    return {record: _revising(index, record, found) for record, found in candidates.items()}


def _topic(record: Record) -> list[str]:
    return list(record.terms)[:MOST_TERMS]


def _similar_passages(index: CachedIndex, record: Record) -> list[int]:
    """Those that share its rarest terms, short ones first: a long one shares some by chance."""
    postings = index.postings(_topic(record))
    weights = index.weights([term for term, found in postings.items() if found.total > 1])
    scores = defaultdict[int, float](float)
    for term in heapq.nlargest(FEW, weights, key=weights.__getitem__):
        for passage_id, _, length, _ in index.newest(postings[term], MOST_PASSAGES):
            if length > 0 and passage_id != record.passage_id:
                scores[passage_id] += weights[term] / length ** (1 / 2)
    return heapq.nlargest(FEW, scores, key=lambda each: (scores[each], each))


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
    is_change = has_revision_cue(later.text)
    has_name = any(found.total <= RARE_POSTINGS for found in shared.values())
    is_to_the_point = len(later.terms) < INFORMATIVE_TERMS and (has_name or is_change)
    likeness = sum(weights[term] for term in shared) / sum(weights.values())
    if is_change:
        likeness *= 2
    if is_to_the_point:
        likeness *= 2
    return likeness


# ---- Filtering by conversation, time or subject ------------------------------------------------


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
    """Oldest first. A memory appears as its newest layer that passes, so none is missed."""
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
    """The exchanges that have every word of `about`, or a statement that is near it in meaning."""
    words = [index.known_form(term) for term in without_prefix_terms(terms_in(about))]
    required = []  # for each word, the ids of the passages that have it
    for word in words[:MOST_TERMS]:
        forms = index.postings([word, prefix_term(word)]).values()
        required.append({posting.passage_id for each in forms for posting in each.newest()})
    if not words:  # a name such as "Will" is a stop word, and is not indexed
        if not (about.istitle() and len(about.strip()) > 2):
            raise ValueError(f"about must have a word that names a subject, not {about!r:.40}")
        name = re.compile(rf"\b{re.escape(about.strip())}\b")
        required.append({record.passage_id for record in records if name.search(record.text)})
    cosines = {} if vector is None else similarities(index.tables, vector)

    found = []
    for exchange in exchanges_in(records):
        passage_ids = {record.passage_id for record in exchange}
        is_near = any(cosines.get(record.text_id or 0, 0) >= LEAST_COSINE for record in exchange)
        if is_near or all(passage_ids & with_word for with_word in required):
            found += exchange
    return found


def exchanges_in(records: list[Record]) -> list[list[Record]]:
    """Group records as a user's message, the replies to it, and any short answer to those."""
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
_WEEK_DAYS = 7
_DAYS_IN = {"day": 1, "week": _WEEK_DAYS, "weekend": _WEEK_DAYS, "month": 30, "year": 365}
_MONTH_NAMES = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS.split())
_MONTH = rf"(?P<month>{_MONTH_NAMES})\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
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
    """A generous window for the time that an English request names. "Last week" runs to today."""
    text = request.lower()
    with suppress(ValueError, OverflowError):  # such as 31 June
        for search in _DATES:
            found = search(text)
            if found:
                return _calendar_period(found.groupdict(), today)
        days = _days_ago(text, today)
        if days:
            return today - timedelta(days[0]), today - timedelta(days[1])
    return None


def _calendar_period(found: dict[str, str], today: date) -> Period:
    """A day or a month. With no year, it is the latest such one that has begun."""
    name = found["month"]
    if name.isdigit():
        month = int(name)
    else:
        month = next(n for n, full in enumerate(_MONTHS.split(), 1) if full.startswith(name))
    day = int(found.get("day") or 1)
    has_begun = (month, day) <= (today.month, today.day)
    year = int(found["year"] or (today.year if has_begun else today.year - 1))
    last = day if "day" in found else monthrange(year, month)[1]
    return date(year, month, day), date(year, month, last)


def _days_ago(text: str, today: date) -> tuple[int, int] | None:
    """The most and the fewest days. People round, so "two weeks ago" is some days either way."""
    ago = _AGO(text)
    if ago:
        count = int(ago[1]) if ago[1].isdigit() else _COUNTS.index(ago[1].replace("one", "a")) + 1
        unit = _DAYS_IN[ago[2]]
        return count * unit + unit // 2, count * unit - unit // 2
    last = _LAST(text)
    if not last:
        return (1, 1) if "yesterday" in text else None
    if last[1] in _WEEKDAYS:
        days = (today.weekday() - _WEEKDAYS.index(last[1]) - 1) % _WEEK_DAYS + 1
        return days, days
    elapsed = today.day if last[1] == "month" else today.weekday()
    return _DAYS_IN[last[1]] + elapsed, 0
