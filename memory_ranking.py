"""Rank the sentences of a conversation for a request.

A sentence's score is the sum of BM25 at three levels: the sentence, its passage, and the passages
around it. A sentence alone has too few words to rank well, and an answer often shares no word with
a later question about it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from memory_engine import sentences
from memory_search import SPEAKER_BOOST, add_bm25_scores, bm25, rarity, terms_of
from memory_text import SCAN_LIMIT, Span, line_at, split_span

__all__: list[str] = []  # for the library's own use

Speaker = Literal["person", "reply", "output"]

# Tuned on LoCoMo and on 60 questions of LongMemEval.
SENTENCE_TERMS = 10  # a sentence's mean length
# The share of a passage's score that is added to its neighbours', by their offset from it.
_CONTEXT_SHARES = {1: 0.7, 2: 0.4, 3: 0.2, 4: 0.2, -1: 0.4, -2: 0.3, -3: 0.2, -4: 0.2}
_SENTENCE_WEIGHT = 0.4
_PRIORS: dict[Speaker, float] = {"person": 1.0, "reply": 0.5, "output": 0.5}
_MAX_CANDIDATES = 120  # passages whose sentences are scored
_MAX_TERM_MATCHES = 300  # postings, or matches in one text, that are read per term
_MAX_QUERY_TERMS = 60
_PASSAGE_CHARS = 3000

asks_about_reply = re.compile(
    r"\byou(?:'d|'ve| had| have)? (?:\w+ly )?(?:\w+[^e]ed|said|told|gave|wrote|made|found)\b"
    r"|\b(?:did|were) you\b|\byour (?:\w+ )?(?:answer|reply|list|plan|advice|suggestion)"
    r"|\bwe (?:discussed|talked|decided)|\bour (?:\w+ )?(?:chat|conversation|discussion)",
    re.IGNORECASE,
).search


def sentence_score(
    weights: Mapping[str, float], terms: Counter[str], usual: int = SENTENCE_TERMS
) -> float:
    """Return a sentence's BM25 score, given each query term's IDF and the `usual` length."""
    length = terms.total() / usual
    return sum(weights[term] * bm25(n, length) for term, n in terms.items() if term in weights)


class Passage:
    """The document that is indexed: a message, or a span of a long one."""

    def __init__(self, text: str, span: Span, voice: Speaker, speaker: str | None = None) -> None:
        self.text = text
        self.span = span
        self.voice = voice
        self.speaker = frozenset(terms_of(speaker)) if speaker else frozenset()
        self.terms = terms_of(text[slice(*span)])
        self.length = self.terms.total()

    @cached_property
    def sentences(self) -> list[tuple[Span, Counter[str]]]:
        spans = sentences(self.text, *self.span)
        return [(span, terms_of(self.text[slice(*span)])) for span in spans]


def passages(
    text: str, voice: Speaker, speaker: str | None = None, span: Span | None = None
) -> Iterator[Passage]:
    """Split a text, or a span of it, into passages."""
    spans = split_span(text, span or (0, min(len(text), SCAN_LIMIT)), _PASSAGE_CHARS)
    return (Passage(text, each, voice, speaker) for each in spans)


class Index:
    """An inverted index of passages. A passage's id is its position in the conversation."""

    def __init__(self) -> None:
        self.passages: list[Passage] = []
        self.postings: defaultdict[str, list[int]] = defaultdict(list)  # passage ids, ascending
        self.speakers: Counter[str] = Counter()  # the terms of the speakers' names
        self.length = 0  # of all passages together, in terms

    def append(self, passage: Passage) -> None:
        passage_id = len(self.passages)
        for term in passage.terms:
            self.postings[term].append(passage_id)
        self.passages.append(passage)
        self.length += passage.length
        if passage.speaker:
            self.speakers.update(passage.speaker)

    def truncate(self, stop: int) -> None:
        """Remove the passages whose id is `stop` or higher."""
        while len(self.passages) > stop:
            passage = self.passages.pop()
            for term in passage.terms:
                self.postings[term].pop()
            self.length -= passage.length
            self.speakers.subtract(passage.speaker)


class Candidate(NamedTuple):
    score: float
    place: int  # the passage's id
    passage: Passage


class Hit(NamedTuple):
    score: float
    place: int  # the passage's id
    passage: Passage
    span: Span  # the sentence


class Ranking:
    """The passages that match one request, best first, and the newer first among equals.

    It reads the index only in its constructor. Of duplicate passages, it returns the latest.
    """

    def __init__(self, request: str, index: Index) -> None:
        terms = list(terms_of(request))[-_MAX_QUERY_TERMS:]
        self._names = {term for term in terms if index.speakers[term]}
        # A speaker's name in a text is mostly someone being addressed, so it is a fallback.
        terms = [term for term in terms if term not in self._names] or terms
        self._idf = {}
        for term in terms:
            frequency = len(index.postings.get(term, ()))
            if frequency or term.isascii():  # most bigrams of an unspaced script are not words
                self._idf[term] = rarity(frequency, len(index.passages))
        self._priors = dict.fromkeys(_PRIORS, 1.0) if asks_about_reply(request) else _PRIORS
        self.candidates = self._top_candidates(self._passage_scores(index), index.passages)

    def _passage_scores(self, index: Index) -> dict[int, float]:
        """Return each passage's BM25 score plus its shares of its neighbours' scores."""
        indexed = index.passages
        mean_length = max(1, index.length) / max(1, len(indexed))
        matches = defaultdict[int, float](float)
        for term, idf in self._idf.items():
            newest = index.postings.get(term, [])[-_MAX_TERM_MATCHES:]
            postings = [(i, indexed[i].terms[term], indexed[i].length) for i in newest]
            add_bm25_scores(matches, idf, postings, mean_length)
        scores = matches.copy()
        for score, passage_id in sorted(zip(matches.values(), matches))[-_MAX_CANDIDATES:]:
            for offset, share in _CONTEXT_SHARES.items():
                scores[passage_id + offset] += share * score
        return scores

    def _top_candidates(
        self, scores: dict[int, float], indexed: Sequence[Passage]
    ) -> list[Candidate]:
        """Apply the priors, and merge duplicates: the latest copy takes the best score."""
        weighted = []
        for score, passage_id in sorted(zip(scores.values(), scores))[-4 * _MAX_CANDIDATES :]:
            if 0 <= passage_id < len(indexed):  # a neighbour's id may lie past either end
                weighted.append((score * self._prior(indexed[passage_id]), passage_id))
        best: dict[tuple[str, Span], Candidate] = {}
        for score, passage_id in sorted(weighted, reverse=True):
            passage = indexed[passage_id]
            key = (passage.text, passage.span)
            if key in best and passage_id > best[key].place:
                best[key] = Candidate(best[key].score, passage_id, passage)
            elif key not in best and len(best) < _MAX_CANDIDATES:
                best[key] = Candidate(score, passage_id, passage)
        return list(best.values())

    def _prior(self, passage: Passage) -> float:
        if passage.speaker:  # named speakers rank equally, whatever their role
            return 1.0 if self._names.isdisjoint(passage.speaker) else SPEAKER_BOOST
        return self._priors[passage.voice]

    def coverage(self, passage: Passage) -> float:
        """Return the share of the request's total IDF that a passage matches."""
        matched = sum(idf for term, idf in self._idf.items() if term in passage.terms)
        return matched / sum(self._idf.values())

    def hits(self) -> list[Hit]:
        """Return the candidates' matching sentences. A message with none gives its first."""
        hits = []
        for passage_score, passage_id, passage in self.candidates:
            weight = _SENTENCE_WEIGHT * self._prior(passage)
            scored = [(sentence_score(self._idf, terms), span) for span, terms in passage.sentences]
            matching = [(score, span) for score, span in scored if score]
            if not matching and passage.span[0] == 0:
                matching = scored[:1]
            for score, span in matching:
                hits.append(Hit(passage_score + weight * score, passage_id, passage, span))
        return sorted(hits, key=lambda hit: (-hit.score, -hit.place))


def matching_spans(request: str, text: str) -> list[Span]:
    """Return the lines of a text that contain the request's words, rarest words first."""
    # Undo the stemmer's "_" prefix and its final "i" for "y", so that a stem is a substring.
    stems = {term.strip("_").rstrip("i") or term for term in terms_of(request)}
    scores: defaultdict[Span, float] = defaultdict(float)
    for stem in sorted(stems)[:_MAX_QUERY_TERMS]:
        matches = islice(re.finditer(re.escape(stem), text, re.IGNORECASE), _MAX_TERM_MATCHES)
        lines = {line_at(text, *match.span()) for match in matches}
        for span in lines:
            scores[span] += 1 / len(lines)
    cutoff = max(scores.values(), default=0) / 10
    spans = [span for span, score in scores.items() if score >= cutoff]
    return sorted(spans, key=lambda span: (-scores[span], span))
