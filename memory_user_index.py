"""The inverted index of one user's passages.

A row lists one term's holders within one block of places. So a write touches only the newest block,
however much came before, and a read takes one row for each term and block.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from memory_store import Database, StoreError
from memory_user_records import Record

__all__: list[str] = []  # for the library's own use

_BLOCK_PLACES = 256  # places
_MOST_PARAMETERS = 500


class Posting(NamedTuple):
    place: int
    times: int  # that the passage has the term
    length: int  # of the passage, in terms; negative for a reply
    offset: int  # of its place from its session's


class PostingList:
    """One term's postings, of which only the newest are parsed."""

    def __init__(self, postings: str = "") -> None:
        self._postings = postings
        self.total = postings.count(";")

    def newest(self, most: int | None = None) -> list[Posting]:
        entries = self._postings.split(";")[:-1][-(most or 0) :]
        try:
            numbers = iter(json.loads(f"[{','.join(entries)}]"))
        except ValueError:
            raise StoreError("this user's index is damaged") from None
        return list(map(Posting, numbers, numbers, numbers, numbers))


def _passage_terms(passage: Sequence[Record]) -> Counter[str]:
    """Its sender's name counts too, so that a request can ask what somebody said."""
    terms = Counter(passage[0].name_terms)
    for record in passage:
        terms.update(record.terms)
    return terms


def _posting_text(posting: Iterable[int]) -> str:
    return "{},{},{},{};".format(*posting)


class StoredIndex:
    def __init__(self, db: Database, owner: int) -> None:
        self._db, self._owner = db, owner

    def add(self, passages: Iterable[Sequence[Record]]) -> int:
        """Return how many terms they have."""
        rows, total = defaultdict[tuple[int, str], str](str), 0
        for passage in passages:
            first, terms = passage[0], _passage_terms(passage)
            place, length = first.place, terms.total()
            rest = (-length if first.voice == "reply" else length, place - first.session)
            for term, times in terms.items():
                rows[place // _BLOCK_PLACES, term] += _posting_text((place, times, *rest))
            total += length
        self._append(rows)
        return total

    def _append(self, rows: dict[tuple[int, str], str]) -> None:
        self._db.run_many(
            "INSERT INTO fading_user_index VALUES (?, ?, ?, ?) ON CONFLICT (owner, block, term) "
            "DO UPDATE SET postings = fading_user_index.postings || excluded.postings",
            [(self._owner, *key, postings) for key, postings in sorted(rows.items())],
        )

    def remove(self, passages: Iterable[Sequence[Record]]) -> int:
        """Return how many terms they had."""
        blocks, places = defaultdict[int, Counter[str]](Counter), set()
        for passage in passages:
            blocks[passage[0].place // _BLOCK_PLACES].update(_passage_terms(passage))
            places.add(passage[0].place)
        for block, terms in blocks.items():
            rests = {
                (block, term): "".join(
                    _posting_text(p) for p in found.newest() if p.place not in places
                )
                for term, found in self._read(terms, [block]).items()
            }
            self._db.run_many(
                "DELETE FROM fading_user_index WHERE owner = ? AND block = ? AND term = ?",
                [(self._owner, *key) for key in rests],
            )
            self._append({key: rest for key, rest in rests.items() if rest})
        return sum(terms.total() for terms in blocks.values())

    def holders(self, terms: Collection[str], stop: int) -> dict[str, PostingList]:
        """For each term that is known. `stop` is the next place."""
        return self._read(terms, range(stop // _BLOCK_PLACES + 1))

    def _read(self, terms: Collection[str], blocks: Iterable[int]) -> dict[str, PostingList]:
        found, wanted = defaultdict[str, str](str), list(terms)
        where = f"owner = ? AND block IN ({', '.join(map(str, blocks))})"
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = (
                f"SELECT term, postings FROM fading_user_index WHERE {where} "
                f"AND term IN ({', '.join('?' * len(some))}) ORDER BY block"
            )
            for term, postings in self._db.run(query, (self._owner, *some)):
                found[term] += postings
        return {term: PostingList(postings) for term, postings in found.items()}
