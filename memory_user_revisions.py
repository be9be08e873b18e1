"""Find the later statements that may revise one, by the rare words that they share."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection

import memory_user_tuning as tuning
from memory_engine import CORRECTS
from memory_user_ranking import Reader
from memory_user_records import TELLS_OF_CHANGE, Record

__all__: list[str] = []  # for the library's own use


def revisions_of(reader: Reader, statements: Collection[Record]) -> dict[Record, list[Record]]:
    reader.holders({term for record in statements for term in _topic(record)})  # in one query
    places = {record: _likely_places(reader, record) for record in statements}
    reader.records(place for found in places.values() for place in found)
    return {record: _revising(reader, record, found) for record, found in places.items()}


def _topic(record: Record) -> list[str]:
    return list(record.terms)[: tuning.MOST_TERMS]


def _likely_places(reader: Reader, record: Record) -> list[int]:
    """Short messages first: a long one shares some words with anything."""
    holders = reader.holders(_topic(record))
    weights = reader.weights([term for term, found in holders.items() if found.total > 1])
    scores = defaultdict[int, float](float)
    for term in heapq.nlargest(tuning.RAREST_TERMS, weights, key=weights.__getitem__):
        for place, _, length, _ in holders[term].newest(tuning.MOST_LATER):
            if length > 0 and place != record.place:
                scores[place] += weights[term] / length**0.5
    return heapq.nlargest(tuning.MOST_COMPARED, scores, key=lambda place: (scores[place], place))


def _revising(reader: Reader, record: Record, places: list[int]) -> list[Record]:
    found = []
    for later in reader.records(places):
        is_later = later.is_statement and later.layer == "top" and later.order > record.order
        if is_later and (likeness := _likeness(reader, record, later)) >= tuning.REVISION_LIKENESS:
            found.append((round(likeness, 1), later.order, later))
    return [later for *_, later in heapq.nlargest(tuning.MOST_REVISERS, found)]


def _likeness(reader: Reader, record: Record, later: Record) -> float:
    """The share of a statement's weight that a later one has. Each sign of an update doubles it."""
    weights = reader.weights(_topic(record))
    shared = reader.holders([term for term in weights if term in later.terms])
    is_change = bool(CORRECTS(later.text) or TELLS_OF_CHANGE(later.text) or "now" in later.terms)
    rare = min(tuning.RARE, tuning.RARE_SHARE * reader.shelf.head.passages)
    has_name = any(found.total <= rare for found in shared.values())
    is_to_the_point = len(later.terms) <= tuning.SHORT_TERMS and (has_name or is_change)
    likeness = sum(weights[term] for term in shared) / sum(weights.values())
    return likeness * (1 + is_change) * (1 + is_to_the_point)
