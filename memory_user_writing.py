"""Put new records on a shelf: give them places, cover what they replace, and hold the cap."""

from __future__ import annotations

import re
from collections.abc import Sequence
from operator import attrgetter

from memory_engine import asks
from memory_user_ranking import Reader
from memory_user_records import PINNED, Record
from memory_user_revisions import revisions_of
from memory_user_tables import Shelf
from memory_user_times import IS_DATED, in_utc, read_time

__all__: list[str] = []  # for the library's own use

_PASSAGE_RECORDS = 24
_SESSION_PLACES = 40  # a longer conversation moves on to other things
_IS_BARE = re.compile(  # it may say little without the question before it
    r"\W*(?:yes|yeah|yep|no|nope|sure)\b|(?:\S{1,40}\s+){0,5}\S{1,40}$", re.IGNORECASE
).match
_LEAST_REPEAT_TERMS = 2  # "Yes." said again is no repeat
_EVICTED_AT_ONCE, _GUARDED_RULES = 200, 30


def shelve(shelf: Shelf, messages: Sequence[Sequence[Record]], after: int) -> None:
    """Store the records of some messages, which follow the place `after` in their conversation."""
    before: Sequence[Record] = shelf.at_places([after])
    passages = []
    for records in messages:
        for start in range(0, len(records), _PASSAGE_RECORDS):
            passages.append(records[start : start + _PASSAGE_RECORDS])
            _place(passages[-1], shelf.head.next_place, before)
            shelf.head.next_place += 1
            before = passages[-1]
    _cover(shelf, [record for passage in passages for record in passage if record.wording])
    shelf.insert(passages)


def _place(passage: Sequence[Record], place: int, before: Sequence[Record]) -> None:
    last = before[-1] if before else None
    goes_on = last and last.place == place - 1 and place - last.session < _SESSION_PLACES
    for part, record in enumerate(passage):
        record.place, record.part = place, part
        record.session = last.session if last and goes_on else place
    first = passage[0]
    is_asked = last and (last.voice, last.name) != (first.voice, first.name) and asks(last.text)
    is_bare = bool(_IS_BARE(first.text)) and first.kind != "question"
    if last and is_asked and is_bare and first.voice == "person":
        first.answers = last.place


def _cover(shelf: Shelf, new: list[Record]) -> None:
    """A palimpsest: the later statement is the top layer, whichever of the two was added first."""
    alike = shelf.worded((record.wording or 0 for record in new), only_tops=True)
    twins = {
        _identity(old): old for old in sorted(alike, key=attrgetter("order")) if _can_repeat(old)
    }
    changed = []
    for record in new:
        layers = [] if record.slot is None else shelf.uncovered(record.slot)
        twin = twins.get(_identity(record)) if _can_repeat(record) else None
        if twin and not (record.slot and twin.slot and twin.slot > 0):  # one text, two keys
            if record.slot and twin.slot:
                layers += [old for old in shelf.layers(twin.slot) if old.layer != "top"]
            record.slot = record.slot or twin.slot or twin.own_slot
            record.repeats = twin.repeats + 1
            record.standing = twin.standing = max(record.standing, twin.standing)
            record.worth, record.kind = max(record.worth, twin.worth), twin.kind or record.kind
            layers.append(twin)
        changed += layers
        top = _stack(record, layers)
        if _can_repeat(top):
            twins[_identity(top)] = top
    shelf.relayer(changed)
    if any(old.layer == "replaced" for old in changed):
        shelf.drop_prompts()


def _stack(record: Record, layers: list[Record]) -> Record:
    top = max([record, *layers], key=attrgetter("order"))
    for layer in (record, *layers):
        layer.slot = record.slot
        if layer is not top:
            layer.layer = "repeated" if layer.wording == top.wording else "replaced"
    return top


def _identity(record: Record) -> tuple[object, ...]:
    return record.wording, record.voice, record.name


def _can_repeat(record: Record) -> bool:
    """Whether the same words, said again, mean the same."""
    if record.answers is not None or record.expires or record.leans_back or IS_DATED(record.text):
        return False
    return len(record.terms) >= _LEAST_REPEAT_TERMS


def evict(shelf: Shelf, max_tokens: int) -> set[tuple[int, int]]:
    """Remove the weakest records until the rest fit, and give their addresses."""
    gone = set[tuple[int, int]]()
    if shelf.head.tokens <= max_tokens:
        return gone
    now = read_time("time", None)
    revisions = revisions_of(Reader(shelf), shelf.rules(_GUARDED_RULES))
    revised = {later.address: rule for rule, found in revisions.items() for later in found}
    while (excess := shelf.head.tokens - max_tokens) > 0:
        weakest = shelf.weakest(_EVICTED_AT_ONCE + len(revised), in_utc(now))
        chosen = []
        for record in sorted(weakest, key=lambda r: _guard(r, revised, gone) * r.holds(now)):
            if excess > 0 and (record.standing < PINNED or not record.holds(now)):
                chosen.append(record)
                excess -= record.tokens
        if not chosen:
            need = f"the pinned memories need {shelf.head.tokens} tokens"
            raise ValueError(f"{need}, and max_tokens is {max_tokens}")
        shelf.remove(chosen[:_EVICTED_AT_ONCE])
        gone.update(record.address for record in chosen[:_EVICTED_AT_ONCE])
    return gone


def _guard(
    record: Record, revised: dict[tuple[int, int], Record], gone: set[tuple[int, int]]
) -> float:
    """What may revise a rule leaves only after it."""
    rule = revised.get(record.address)
    if rule and rule.address not in gone:
        return max(rule.standing, record.standing) + 0.01
    return record.standing
