"""Find the memories that a text asks for, or that it used. One file, standard library only.

    >>> index = SearchIndex()
    >>> index.add("trip", "My reservation is ZFA04Y, for the flight to Lisbon.", speaker="Ana")
    >>> index.add("pet", "We adopted a greyhound in May.", speaker="Ben")
    >>> index.search("When did Ben adopt his dog?")[0][0]
    'pet'
    >>> index.used_by("I have cancelled ZFA04Y.")
    ['trip']

Ranking is BM25 over stemmed words. Add memories in conversation order: an answer often shares no
word with a later query about it, so each good match lends part of its score to its neighbours.
To infer recalls for an engine, call `engine.recall(mem_id, turn)` for each of `used_by(reply)`.
"""

from __future__ import annotations

import heapq
import math
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any

__all__ = ["SearchIndex"]

_K1, _B = 1.2, 0.5  # BM25's saturation and length normalisation
_LENT_FORWARD, _LENT_BACK = (0.5, 0.25), (0.3, 0.2)  # to the turns one and two away
SPEAKER_BOOST = 2.0  # for the turns of a speaker whom the query names
_MAX_POSTINGS = 500  # holders of one word that are read, newest first; it bounds a query's cost

_PAIRED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # indexed as character pairs
_LETTER = rf"(?:[^\W{_PAIRED}]|[\u0900-\u0dff])"
_CHUNK = rf"[{_PAIRED}]+|{_LETTER}+(?:[-./@]{_LETTER}+)*"  # slow to compile, so that waits
_ASCII_CHUNK = re.compile(r"\w+(?:[-./@]\w+)*", re.ASCII)  # the same, and much faster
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
    """Bring the forms of an English word together. The result need not be a word."""
    word = _IRREGULAR.get(word, word)
    if len(word) > 3 and word[-1] == "s" and word[-2] not in "su":
        word = word[:-1]
    word = _SUFFIX.sub("", word)
    if len(word) > 3 and (word[-1] == "e" or word[-1] == word[-2]):
        word = word[:-1]
    return word[:-1] + "i" if len(word) > 2 and word[-1] == "y" else word


def _split(chunk: str) -> Iterator[str]:
    if not chunk.isascii() and re.match(f"[{_PAIRED}]", chunk):
        yield from (chunk[i : i + 2] for i in range(len(chunk) - 1))
        yield from chunk
        return
    if not chunk.isascii():  # so that "cafe" finds "café"
        chunk = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", chunk))
    parts = _PART.findall(chunk) if chunk.isascii() else re.split("[-./@_]", chunk)
    if len(parts) > 1:  # an identifier is found whole, and by its parts
        yield f"_{chunk.casefold()}" if chunk.isalpha() else chunk.casefold()  # never a stem
    for part in map(str.casefold, parts):
        if part and part not in _STOP:
            yield _stem(part) if part.isalpha() else part


@lru_cache(maxsize=1 << 14)
def _split_short(chunk: str) -> tuple[str, ...]:
    return tuple(_split(chunk))


def _split_any(chunk: str) -> tuple[str, ...]:
    return _split_short(chunk) if len(chunk) < 80 else tuple(_split(chunk))


def terms_of(text: str) -> Counter[str]:
    if text.isascii():
        chunks = _ASCII_CHUNK.findall(text)
    else:
        chunks = re.findall(_CHUNK, unicodedata.normalize("NFKC", text))
    split = _split_short if max(map(len, chunks), default=0) < 80 else _split_any
    return Counter(chain.from_iterable(map(split, chunks)))


def bm25(count: int, relative_length: float) -> float:
    """What a term that stands so often in a text counts for, from 0 to 1."""
    return count / (count + _K1 * (1 - _B + _B * relative_length))


def rarity(holders: int, among: int) -> float:
    """BM25's weight for a term that so many texts hold."""
    return math.log(1 + (among - holders + 0.5) / (holders + 0.5))


def _without_ghosts(text: str) -> str:
    """Remove what this library writes about faded memories: `[ghost: ...]` and `~...~`."""
    text = re.sub(r"\[ghost:(?:[^\[\]]|\[[^\[\]]*\])*\]?", " ", text)
    return re.sub(r"(?<!\S)~[^~\n]*[^~\s]~(?!\S)", " ", text)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


@dataclass
class _Entry:
    terms: tuple[str, ...]
    length: int
    speaker: frozenset[str]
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
        terms = terms_of(_text("text", text))
        name = frozenset(() if speaker is None else terms_of(_text("speaker", speaker)))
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
        """Drop a memory. Return whether it was there."""
        with self._lock:
            entry = self._entries.pop(_text("mem_id", mem_id), None)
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
        terms = terms_of(_text("query", query))
        with self._lock:
            named = self._speakers.keys() & terms.keys()
            # A name in the text is mostly someone being addressed, so it is the last resort.
            own = self._bm25([term for term in terms if term not in named]) or self._by_name(named)
            scores = dict(own)
            for mem_id, score in heapq.nlargest(max(limit, 100), own.items(), itemgetter(1)):
                for other, share in self._neighbours(mem_id):
                    scores[other] = scores.get(other, 0.0) + share * score
            ranked, best = [], heapq.nlargest(limit, scores.values())
            least = min(best, default=0.0) / (SPEAKER_BOOST if named else 1.0)
            for mem_id, score in [pair for pair in scores.items() if pair[1] >= least]:
                entry = self._entries[mem_id]
                boost = 1.0 if named.isdisjoint(entry.speaker) else SPEAKER_BOOST
                ranked.append((score * boost, entry.order, mem_id))
            return [(mem_id, score) for score, _, mem_id in heapq.nlargest(limit, ranked)]

    def used_by(self, text: str) -> list[str]:
        """Return the memories whose rare words or identifiers a reply reuses, surest first.

        One rare identifier is enough. Plain words count when there are two or more and they make
        up a fair share of the memory. Pass the model's reply, never the prompt.
        """
        terms = terms_of(_without_ghosts(_text("text", text)))
        with self._lock:
            rare = min(20, 2 + len(self._entries) // 50)
            evidence: dict[str, list[str]] = {}
            for term in terms:
                if len(term) > 1 and len(holders := self._postings.get(term, ())) <= rare:
                    for mem_id in holders:
                        evidence.setdefault(mem_id, []).append(term)
            used = [
                (len(shared), self._entries[mem_id].order, mem_id)
                for mem_id, shared in evidence.items()
                if any(len(term) > 3 and _IDENTIFIER(term) for term in shared)
                or len(shared) >= min(6, max(2, len(self._entries[mem_id].terms) / 6))
            ]
            return [mem_id for *_, mem_id in sorted(used, reverse=True)]

    def _bm25(self, terms: list[str]) -> dict[str, float]:
        scores: dict[str, float] = {}
        entries, so_far = self._entries, scores.get
        for term in filter(self._postings.__contains__, terms):
            weight = rarity(len(self._postings[term]), len(entries)) * (_K1 + 1)
            usual = self._length / len(entries)
            for mem_id, count in islice(reversed(self._postings[term].items()), _MAX_POSTINGS):
                score = weight * bm25(count, entries[mem_id].length / usual)
                scores[mem_id] = so_far(mem_id, 0.0) + score
        return scores

    def _by_name(self, named: set[str]) -> dict[str, float]:
        if not named:
            return {}
        newest = islice(reversed(self._entries.items()), _MAX_POSTINGS)
        spoken = {mem_id: 0.1 for mem_id, entry in newest if named & entry.speaker}
        return spoken | self._bm25(sorted(named))

    def _neighbours(self, mem_id: str) -> Iterator[tuple[str, float]]:
        for side, shares in (("after", _LENT_FORWARD), ("before", _LENT_BACK)):
            at = mem_id
            for share in shares:
                if (at := getattr(self._entries[at], side)) is None:
                    break
                yield at, share
