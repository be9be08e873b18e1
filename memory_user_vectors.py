"""The embeddings of a user's statements: each is stored once, and searched without numpy."""

from __future__ import annotations

import heapq
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from memory_engine import ScoringError, unit_vectors
from memory_user_records import Record
from memory_user_tables import Shelf, listed

__all__: list[str] = []  # for the library's own use

Embed = Callable[[list[str]], Any]
Vector = Sequence[float]

_BATCH = 256  # texts in one call of the hook
_EMBEDDED_CHARS = 2000
_SHORTLIST = 250  # by their signs, for an exact cosine


class Made(NamedTuple):
    """New vectors by wording, which complete those of one owner up to a place."""

    vectors: dict[int, Vector]
    owner: int
    stop: int


def embedded(embed: Embed, texts: Sequence[str]) -> list[Vector]:
    batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
    cut = ([text[:_EMBEDDED_CHARS] for text in batch] for batch in batches)
    return [vector for batch in cut for vector in unit_vectors(embed, batch)]


def lacking(shelf: Shelf, new: Iterable[Record]) -> dict[int, str]:
    """By wording, the texts with no vector: new ones, and any that were added without the hook."""
    earlier = shelf.statements_from(shelf.head.embedded, shelf.head.next_place)
    texts = {record.wording: record.text for record in (*earlier, *new) if record.wording}
    for wording, _ in _stored(shelf, "signs", texts):
        del texts[wording]
    return texts


def store(shelf: Shelf, made: Made) -> None:
    head, rows = shelf.head, []
    for wording in {record.wording or 0 for record in shelf.worded(made.vectors)}:  # if still there
        vector = made.vectors[wording]
        head.dimensions = head.dimensions or len(vector)
        _check_size(shelf, vector)
        rows.append((head.owner, wording, _signs(vector), struct.pack(f"<{len(vector)}e", *vector)))
    if made.owner == head.owner:
        head.embedded = made.stop
    shelf.db.run_many(
        "INSERT INTO fading_user_vectors VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows
    )


def similarities(shelf: Shelf, query: Vector) -> dict[int, float]:
    """By wording, the cosines of the nearest texts."""
    _check_size(shelf, query)
    ours = int.from_bytes(_signs(query), "big")
    rows = shelf.db.run(
        "SELECT wording, signs FROM fading_user_vectors WHERE owner = ?", (shelf.head.owner,)
    )
    distances = (((ours ^ int.from_bytes(signs, "big")).bit_count(), key) for key, signs in rows)
    nearest = (wording for _, wording in heapq.nsmallest(_SHORTLIST, distances))
    unpack = struct.Struct(f"<{len(query)}e").unpack
    return {
        wording: sum(map(operator.mul, query, unpack(vector)))
        for wording, vector in _stored(shelf, "vector", nearest)
    }


def _stored(shelf: Shelf, column: str, wordings: Iterable[int]) -> list[Any]:
    where = f"owner = ? AND wording IN {listed(wordings)}"
    query = f"SELECT wording, {column} FROM fading_user_vectors WHERE {where}"
    return shelf.db.run(query, (shelf.head.owner,))


def _signs(vector: Vector) -> bytes:
    """A bit for each dimension. The more of them differ, the wider the angle tends to be."""
    mean = sum(vector) / len(vector)  # some models give no negative numbers
    bits = int("".join("01"[x > mean] for x in vector), 2)
    return bits.to_bytes(len(vector) // 8 + 1, "big")


def _check_size(shelf: Shelf, vector: Vector) -> None:
    if shelf.head.dimensions not in (0, len(vector)):
        raise ScoringError(
            f"the embed hook gave a vector of {len(vector)} numbers, and this user's have "
            f"{shelf.head.dimensions}; use the model that made them, or no embed"
        )
