"""Embeddings. Each distinct statement's vector is stored once, and searched without numpy."""

from __future__ import annotations

import heapq
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from memory_engine import ScoringError, unit_vectors
from memory_user_records import Record
from memory_user_tables import UserTables, listed

__all__: list[str] = []  # for the library's own use

Embed = Callable[[list[str]], Any]
Vector = Sequence[float]

_BATCH = 256  # texts in one call of the hook
_EMBEDDED_CHARS = 2000
_SHORTLIST = 250  # by their signs, for an exact cosine


class NewVectors(NamedTuple):
    """New vectors by text id, which complete those of one owner up to a place."""

    vectors: dict[int, Vector]
    owner: int
    stop: int


def vectors_of(embed: Embed, texts: Sequence[str]) -> list[Vector]:
    batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
    cut = ([text[:_EMBEDDED_CHARS] for text in batch] for batch in batches)
    return [vector for batch in cut for vector in unit_vectors(embed, batch)]


def lacking_vectors(tables: UserTables, new: Iterable[Record]) -> dict[int, str]:
    """By text id, the texts with no vector: new ones, and any that were added without the hook."""
    earlier = tables.statements_from(tables.user.embedded, tables.user.next_place)
    texts = {record.text_id: record.text for record in (*earlier, *new) if record.text_id}
    for text_id, _ in _stored(tables, "signs", texts):
        del texts[text_id]
    return texts


def store_vectors(tables: UserTables, made: NewVectors) -> None:
    user, rows = tables.user, []
    still_there = {record.text_id or 0 for record in tables.whole.with_text_ids(made.vectors)}
    for text_id in still_there:
        vector = made.vectors[text_id]
        user.dimensions = user.dimensions or len(vector)
        _check_size(tables, vector)
        rows.append((user.owner, text_id, _signs(vector), struct.pack(f"<{len(vector)}e", *vector)))
    if made.owner == user.owner:
        user.embedded = made.stop
    tables.db.run_many(
        "INSERT INTO fading_user_vectors VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows
    )


def similarities(tables: UserTables, query: Vector) -> dict[int, float]:
    """By text id, the cosines of the nearest texts."""
    _check_size(tables, query)
    ours = int.from_bytes(_signs(query), "big")
    rows = tables.db.run(
        "SELECT wording, signs FROM fading_user_vectors WHERE owner = ?", (tables.user.owner,)
    )
    distances = (((ours ^ int.from_bytes(signs, "big")).bit_count(), key) for key, signs in rows)
    nearest = (text_id for _, text_id in heapq.nsmallest(_SHORTLIST, distances))
    unpack = struct.Struct(f"<{len(query)}e").unpack
    return {
        text_id: sum(map(operator.mul, query, unpack(vector)))
        for text_id, vector in _stored(tables, "vector", nearest)
    }


def _stored(tables: UserTables, column: str, text_ids: Iterable[int]) -> list[Any]:
    where = f"owner = ? AND wording IN {listed(text_ids)}"
    query = f"SELECT wording, {column} FROM fading_user_vectors WHERE {where}"
    return tables.db.run(query, (tables.user.owner,))


def _signs(vector: Vector) -> bytes:
    """A bit for each dimension. The more of them differ, the wider the angle tends to be."""
    mean = sum(vector) / len(vector)  # some models give no negative numbers
    bits = int("".join("01"[x > mean] for x in vector), 2)
    return bits.to_bytes(len(vector) // 8 + 1, "big")


def _check_size(tables: UserTables, vector: Vector) -> None:
    if tables.user.dimensions not in (0, len(vector)):
        raise ScoringError(
            f"the embed hook gave a vector of {len(vector)} numbers, and this user's have "
            f"{tables.user.dimensions}; use the model that made them, or no embed"
        )
