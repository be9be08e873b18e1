"""Rank the sentences of a conversation for a request.

A sentence's score is the sum of BM25 over three things: the sentence, its message, and the messages
around it. A sentence alone has too few words to be told apart, and an answer often shares no word
with a later question about it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from memory_engine import sentences
from memory_search import SPEAKER_BOOST, bm25, rarity, terms_of
from memory_text import SCAN_LIMIT, Span, line_at, stretches

__all__: list[str] = []  # for the library's own use

Speaker = Literal["person", "reply", "output"]

# Set on LoCoMo and on 60 questions of LongMemEval.
SENTENCE_TERMS = 10  # a sentence's usual length
_LENT = {1: 0.7, 2: 0.4, 3: 0.2, 4: 0.2, -1: 0.4, -2: 0.3, -3: 0.2, -4: 0.2}  # by distance
_SENTENCE_WEIGHT = 0.4
_PRIORS: dict[Speaker, float] = {"person": 1.0, "reply": 0.5, "output": 0.5}
_MOST_PASSAGES = 120  # whose sentences are scored
_MOST_HOLDERS = 300  # of one word, newest first
_MOST_TERMS = 60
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
    length = terms.total() / usual
    return sum(weights[term] * bm25(n, length) for term, n in terms.items() if term in weights)


class Passage:
    """A message, or a stretch of a long one."""

    def __init__(self, text: str, span: Span, voice: Speaker, speaker: str | None = None) -> None:
        self.text, self.span, self.voice = text, span, voice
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
    """The passages of a text, or of a stretch of it."""
    pieces = stretches(text, span or (0, min(len(text), SCAN_LIMIT)), _PASSAGE_CHARS)
    return (Passage(text, piece, voice, speaker) for piece in pieces)


class Index:
    """Passages in the order in which they were said, each known by its place, and by its terms."""

    def __init__(self) -> None:
        self.passages: list[Passage] = []
        self.holders: defaultdict[str, list[int]] = defaultdict(list)
        self.speakers: Counter[str] = Counter()  # the terms of their names
        self.length = 0

    def append(self, passage: Passage) -> None:
        place, holders = len(self.passages), self.holders
        for term in passage.terms:
            holders[term].append(place)
        self.passages.append(passage)
        self.length += passage.length
        if passage.speaker:
            self.speakers.update(passage.speaker)

    def truncate(self, stop: int) -> None:
        """Forget the passages from this place on."""
        while len(self.passages) > stop:
            passage = self.passages.pop()
            for term in passage.terms:
                self.holders[term].pop()
            self.length -= passage.length
            self.speakers.subtract(passage.speaker)


class Candidate(NamedTuple):
    score: float
    place: int
    passage: Passage


class Hit(NamedTuple):
    score: float
    place: int
    passage: Passage
    span: Span  # the sentence


class Ranking:
    """What bears on one request, best first, and the newer first among equals.

    It reads the index once, as it is made. Of a text that was said twice, the later counts.
    """

    def __init__(self, request: str, index: Index) -> None:
        terms = list(terms_of(request))[-_MOST_TERMS:]
        self._named = {term for term in terms if index.speakers[term]}
        # A name in a text is mostly someone being addressed, so it is the last resort.
        terms = [term for term in terms if term not in self._named] or terms
        self._weights = {
            term: rarity(len(index.holders.get(term, ())), len(index.passages))
            for term in terms
            if term.isascii() or index.holders.get(term)  # most unspaced pairs are no words
        }
        self._priors = dict.fromkeys(_PRIORS, 1.0) if asks_about_reply(request) else _PRIORS
        self.candidates = self._best(self._passage_scores(index), index.passages)

    def _passage_scores(self, index: Index) -> dict[int, float]:
        """Each passage's own score, and what its neighbours lend it."""
        said, own = index.passages, defaultdict[int, float](float)
        mean_length = max(1, index.length) / max(1, len(said))
        for term, weight in self._weights.items():
            for place in index.holders.get(term, [])[-_MOST_HOLDERS:]:
                passage = said[place]
                own[place] += weight * bm25(passage.terms[term], passage.length / mean_length)
        scores = own.copy()
        for score, place in sorted(zip(own.values(), own))[-_MOST_PASSAGES:]:
            for distance, share in _LENT.items():
                scores[place + distance] += share * score
        return scores

    def _best(self, scores: dict[int, float], said: Sequence[Passage]) -> list[Candidate]:
        likely = sorted(zip(scores.values(), scores))[-4 * _MOST_PASSAGES :]
        known = ((score, place) for score, place in likely if 0 <= place < len(said))
        weighed = sorted((score * self._prior(said[place]), place) for score, place in known)
        best: dict[tuple[str, Span], Candidate] = {}
        for score, place in reversed(weighed):
            key = (said[place].text, said[place].span)
            if key in best and place > best[key].place:
                best[key] = Candidate(best[key].score, place, said[place])
            elif key not in best and len(best) < _MOST_PASSAGES:
                best[key] = Candidate(score, place, said[place])
        return list(best.values())

    def _prior(self, passage: Passage) -> float:
        if passage.speaker:  # those with names are equals
            return 1.0 if self._named.isdisjoint(passage.speaker) else SPEAKER_BOOST
        return self._priors[passage.voice]

    def coverage(self, passage: Passage) -> float:
        """The share of the request's weight that a passage matches."""
        matched = sum(weight for term, weight in self._weights.items() if term in passage.terms)
        return matched / sum(self._weights.values())

    def hits(self, most: int = _MOST_PASSAGES) -> list[Hit]:
        """The sentences of the best passages. Of a message that is only near a match, the first."""
        hits = []
        for score, place, passage in self.candidates[:most]:
            weight = _SENTENCE_WEIGHT * self._prior(passage)
            scored = [
                (sentence_score(self._weights, terms), span) for span, terms in passage.sentences
            ]
            opening = scored[:1] if passage.span[0] == 0 else []
            for own, span in [pair for pair in scored if pair[0]] or opening:
                hits.append(Hit(score + weight * own, place, passage, span))
        return sorted(hits, key=lambda hit: (-hit.score, -hit.place))


def matching_spans(request: str, text: str) -> list[Span]:
    """The lines of one text that hold a request's words, those with the rarest first."""
    stems = {term.strip("_").rstrip("i") or term for term in terms_of(request)}
    scores: defaultdict[Span, float] = defaultdict(float)
    for stem in sorted(stems)[:_MOST_TERMS]:
        matches = islice(re.finditer(re.escape(stem), text, re.IGNORECASE), _MOST_HOLDERS)
        lines = dict.fromkeys(line_at(text, *match.span()) for match in matches)
        for span in lines:
            scores[span] += 1 / len(lines)
    least = max(scores.values(), default=0) / 10
    return sorted((s for s in scores if scores[s] >= least), key=lambda s: (-scores[s], s))
