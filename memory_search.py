"""Find the memories that a text asks for, or that it used. One file, standard library only.

    >>> index = SearchIndex()
    >>> index.add("trip", "My reservation is ZFA04Y, for the flight to Lisbon.", speaker="Ana")
    >>> index.add("pet", "We adopted a greyhound in May.", speaker="Ben")
    >>> index.search("When did Ben adopt his dog?")[0][0]
    'pet'
    >>> index.used_by("I have cancelled ZFA04Y.")
    ['trip']

Ranking is BM25 over stemmed words. Add memories in conversation order: an answer often shares no
word with a later query about it, so each good match adds part of its score to its neighbours'.
To infer recalls for an engine, call `engine.recall(mem_id, turn)` for each of `used_by(reply)`.
"""

from __future__ import annotations

import heapq
import math
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any

__all__ = ["SearchIndex"]

_K1 = 1.2  # BM25's term frequency saturation
_B = 0.5  # BM25's length normalisation
# The share of a match's score that is added to the memories one and two positions away.
_NEIGHBOUR_SHARES = {"after": (0.5, 0.25), "before": (0.3, 0.2)}
SPEAKER_BOOST = 2.0  # for the turns of a speaker whom the query names
_MAX_POSTINGS = 500  # postings read per term, newest first; it bounds a query's cost
_MAX_CACHED_CHARS = 80  # longer chunks would make the cache large, and seldom recur

# ---- Tokenising. A chunk is a word, an identifier, or a run of a script without spaces ----------

_PAIRED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # indexed as character bigrams
_LETTER = rf"(?:[^\W{_PAIRED}]|[\u0900-\u0dff])"
_CHUNK = rf"[{_PAIRED}]+|{_LETTER}+(?:[-./@]{_LETTER}+)*"  # slow to compile, so done on first use
_ASCII_CHUNK = re.compile(r"\w+(?:[-./@]\w+)*", re.ASCII)  # `_CHUNK` for ASCII, and much faster
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_IDENTIFIER = re.compile(r"[_./@]|\d\D|\D\d|\d{4}").search
_STOP = frozenset(
    """a about after all also am an and any are as at be been being but by can could d did do does
    doing for from had has have he her here him his how i if in into is it its just ll m me my no
    not of on or our re s she should so some t than that the their them then there these they this
    those to too up us ve very was we were what when where which who whom why will with would you
    your""".split()
)
_IRREGULAR = dict(
    pair.split(":")
    for pair in """went:go gone:go got:get made:make took:take taken:take saw:see seen:see met:meet
    bought:buy found:find began:begin won:win lost:lose gave:give given:give came:come ran:run
    wrote:write written:write said:say told:tell felt:feel built:build chose:choose chosen:choose
    ate:eat kept:keep left:leave paid:pay sent:send spent:spend taught:teach thought:think flew:fly
    drove:drive broke:break broken:break children:child people:person""".split()
)
_SUFFIX = re.compile(r"(?<=...)(?:ation|ating|ated|ate|ion|ment|ness|ful|ing|ed|ly|er|al)$")


def _stem(word: str) -> str:
    """Return an English word's stem, which need not be a word itself."""
    word = _IRREGULAR.get(word, word)
    if len(word) > 3 and word[-1] == "s" and word[-2] not in "su":
        word = word[:-1]
    word = _SUFFIX.sub("", word)
    if len(word) > 3 and (word[-1] == "e" or word[-1] == word[-2]):
        word = word[:-1]
    return word[:-1] + "i" if len(word) > 2 and word[-1] == "y" else word


def _chunk_terms(chunk: str) -> tuple[str, ...]:
    if not chunk.isascii():
        if re.match(f"[{_PAIRED}]", chunk):
            bigrams = (chunk[i : i + 2] for i in range(len(chunk) - 1))
            return (*bigrams, *chunk)
        # Strip accents, so that "cafe" finds "café".
        chunk = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", chunk))
    parts = _PART.findall(chunk) if chunk.isascii() else re.split("[-./@_]", chunk)
    terms = []
    if len(parts) > 1:  # an identifier is indexed whole, as well as by its parts
        prefix = "_" if chunk.isalpha() else ""  # so that it cannot collide with a stem
        terms.append(prefix + chunk.casefold())
    for part in map(str.casefold, parts):
        if part and part not in _STOP:
            terms.append(_stem(part) if part.isalpha() else part)
    return tuple(terms)


_cached_chunk_terms = lru_cache(maxsize=1 << 14)(_chunk_terms)


def terms_of(text: str) -> Counter[str]:
    """Return the text's term frequencies."""
    if text.isascii():
        chunks = _ASCII_CHUNK.findall(text)
    else:
        chunks = re.findall(_CHUNK, unicodedata.normalize("NFKC", text))
    terms = [
        _cached_chunk_terms(chunk) if len(chunk) < _MAX_CACHED_CHARS else _chunk_terms(chunk)
        for chunk in chunks
    ]
    return Counter(chain.from_iterable(terms))


# ---- BM25, for every module that ranks by a query -----------------------------------------------


def bm25(count: int, relative_length: float) -> float:
    """Return BM25's term frequency factor, from 0 to 1. The length is relative to the mean."""
    return count / (count + _K1 * (1 - _B + _B * relative_length))


def rarity(holders: int, among: int) -> float:
    """Return BM25's inverse document frequency for a term in `holders` of `among` documents."""
    return math.log(1 + (among - holders + 0.5) / (holders + 0.5))


def add_bm25_scores(
    scores: defaultdict[Any, float],
    idf: float,
    postings: Iterable[tuple[Any, int, int]],
    mean_length: float,
) -> None:
    """Add one term's scores. A posting is (document, term frequency, document length)."""
    for document, count, length in postings:
        scores[document] += idf * bm25(count, length / mean_length)


# ---- The index ----------------------------------------------------------------------------------


def _without_ghosts(text: str) -> str:
    """Remove the palimpsest's renderings of faded memories: `[ghost: ...]` and `~...~`."""
    text = re.sub(r"\[ghost:(?:[^\[\]]|\[[^\[\]]*\])*\]?", " ", text)
    return re.sub(r"(?<!\S)~[^~\n]*[^~\s]~(?!\S)", " ", text)


def _checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


@dataclass
class _Entry:
    """An indexed memory. Entries form a doubly linked list, in the order of addition."""

    terms: tuple[str, ...]
    length: int
    speaker: frozenset[str]  # the terms of the speaker's name
    order: int
    before: str | None = None
    after: str | None = None


class SearchIndex:
    """A lexical index with incremental add and remove. Thread-safe; it pickles."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._postings: dict[str, dict[str, int]] = {}
        self._speakers: Counter[str] = Counter()
        self._last: str | None = None
        self._length = self._added = 0
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, mem_id: str, text: str, speaker: str | None = None) -> None:
        """Index a memory as the newest one, replacing any that has this id."""
        terms = terms_of(_checked_text("text", text))
        name = frozenset(() if speaker is None else terms_of(_checked_text("speaker", speaker)))
        with self._lock:
            self.remove(mem_id)
            self._added += 1
            length = terms.total()
            self._entries[mem_id] = _Entry(tuple(terms), length, name, self._added, self._last)
            if self._last is not None:
                self._entries[self._last].after = mem_id
            self._last = mem_id
            self._length += length
            if name:
                self._speakers.update(name)
            for term, count in terms.items():
                self._postings.setdefault(term, {})[mem_id] = count

    def remove(self, mem_id: str) -> bool:
        """Remove a memory. Return whether it was indexed."""
        with self._lock:
            entry = self._entries.pop(_checked_text("mem_id", mem_id), None)
            if entry is None:
                return False
            if entry.before is not None:
                self._entries[entry.before].after = entry.after
            if entry.after is None:
                self._last = entry.before
            else:
                self._entries[entry.after].before = entry.before
            self._length -= entry.length
            if entry.speaker:
                self._speakers -= Counter(entry.speaker)
            for term in entry.terms:
                del self._postings[term][mem_id]
                if not self._postings[term]:
                    del self._postings[term]
            return True

    def search(self, query: str, limit: int = 10) -> list[tuple[str, float]]:
        """Return the best matches as (id, score), best first. The query is plain text."""
        if type(limit) is not int:
            raise TypeError(f"limit must be an integer, not {limit!r}")
        if limit < 0:
            raise ValueError(f"limit must be at least 0, not {limit}")
        terms = terms_of(_checked_text("query", query))
        with self._lock:
            names = self._speakers.keys() & terms.keys()
            matches = self._bm25([term for term in terms if term not in names])
            # A speaker's name in a text is mostly someone being addressed, so it is a fallback.
            if names and not matches:
                matches = self._match_names(names)
            scores = matches.copy()
            for mem_id, score in heapq.nlargest(max(limit, 100), matches.items(), itemgetter(1)):
                for neighbour, share in self._neighbours(mem_id):
                    scores[neighbour] = scores.get(neighbour, 0.0) + share * score
            # Below the cutoff, not even the boost can lift a memory into the results.
            cutoff = min(heapq.nlargest(limit, scores.values()), default=0.0)
            if names:
                cutoff /= SPEAKER_BOOST
            ranked = []
            for mem_id, score in scores.items():
                if score >= cutoff:
                    entry = self._entries[mem_id]
                    boost = 1.0 if names.isdisjoint(entry.speaker) else SPEAKER_BOOST
                    ranked.append((score * boost, entry.order, mem_id))
            return [(mem_id, score) for score, _, mem_id in heapq.nlargest(limit, ranked)]

    def used_by(self, text: str) -> list[str]:
        """Return the memories whose rare words or identifiers a reply reuses, surest first.

        One rare identifier is enough. Plain words count when there are two or more and they make
        up a fair share of the memory. Pass the model's reply, never the prompt.
        """
        terms = terms_of(_without_ghosts(_checked_text("text", text)))
        with self._lock:
            max_frequency = min(20, 2 + len(self._entries) // 50)
            shared_terms = defaultdict(list)
            for term in terms:
                postings = self._postings.get(term, ())
                if len(term) > 1 and len(postings) <= max_frequency:
                    for mem_id in postings:
                        shared_terms[mem_id].append(term)
            used = []
            for mem_id, shared in shared_terms.items():
                entry = self._entries[mem_id]
                has_identifier = any(len(term) > 3 and _IDENTIFIER(term) for term in shared)
                if has_identifier or len(shared) >= min(6, max(2, len(entry.terms) / 6)):
                    used.append((len(shared), entry.order, mem_id))
            return [mem_id for *_, mem_id in sorted(used, reverse=True)]

    def _bm25(self, terms: list[str]) -> dict[str, float]:
        scores = defaultdict[str, float](float)
        entries = self._entries
        for term in terms:
            if term in self._postings:
                idf = rarity(len(self._postings[term]), len(entries)) * (_K1 + 1)
                newest = islice(reversed(self._postings[term].items()), _MAX_POSTINGS)
                postings = [(mem_id, count, entries[mem_id].length) for mem_id, count in newest]
                add_bm25_scores(scores, idf, postings, self._length / len(entries))
        return scores

    def _match_names(self, names: set[str]) -> dict[str, float]:
        """Score the memories that mention these speakers, and give their own a small score."""
        newest = islice(reversed(self._entries.items()), _MAX_POSTINGS)
        spoken = {mem_id: 0.1 for mem_id, entry in newest if names & entry.speaker}
        return {**spoken, **self._bm25(sorted(names))}

    def _neighbours(self, mem_id: str) -> Iterator[tuple[str, float]]:
        for link, shares in _NEIGHBOUR_SHARES.items():
            neighbour = mem_id
            for share in shares:
                neighbour = getattr(self._entries[neighbour], link)
                if neighbour is None:
                    break
                yield neighbour, share
