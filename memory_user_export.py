"""Write a user's memory out as JSON, and read it back in. docs/storage.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import attrgetter
from typing import Any, get_args

from memory_user_ingest import rule_strength_of
from memory_user_records import (
    ID_PREFIXES,
    PINNED,
    LayerName,
    Record,
    RecordKind,
    Voice,
    fingerprint,
    in_utc,
    read_time,
    stored_name,
)
from memory_user_tables import Progress, Repository, SeenState, Tombstone, UserTables

__all__: list[str] = []  # for the library's own use

EXPORT_FORMAT = "fading-memory user"
_EXPORT_VERSION = 2


def _is_label(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 10**15


def _is_strength(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= PINNED


_VALIDATORS: dict[str, Callable[[Any], object]] = {  # for each field of a record but the hashes
    "text": lambda value: isinstance(value, str) and value,
    "voice": get_args(Voice).__contains__,
    "kind": get_args(RecordKind).__contains__,
    "layer": get_args(LayerName).__contains__,
    "name": lambda value: isinstance(value, str),
    "time": lambda value: isinstance(value, str) and datetime.fromisoformat(value).tzinfo,
    "expires": lambda value: value is None or in_utc(read_time("expires", str(value))) == value,
    **dict.fromkeys(("admission_score", "rule_strength"), _is_strength),
    **dict.fromkeys(("passage_id", "part", "session", "repeats", "returns"), _is_count),
    **dict.fromkeys(("answers", "opening"), lambda value: value is None or _is_count(value)),
    **dict.fromkeys(("conversation", "project", "key", "branch"), _is_label),
}
_HASHES = ("slot", "message")
_MISSING_IN_VERSION_1 = dict.fromkeys(("opening", "branch", "message"))


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def export_of(tables: UserTables) -> dict[str, Any]:
    """64-bit hashes are written as strings, since JSON readers may round large numbers."""
    return {
        "format": EXPORT_FORMAT,
        "version": _EXPORT_VERSION,
        "user": tables.user_id,
        "ids": f"{tables.user.owner % ID_PREFIXES:06x}",
        "places": tables.user.next_passage_id,
        "memories": list(map(_exported_record, tables.unfiltered.everything())),
        "conversations": [
            _stored_fields(progress) | {"hash": str(key), "seen": " ".join(progress.seen)}
            for key, progress in tables.progress().items()
        ],
        "seen": {str(digest): state for digest, state in sorted(tables.seen().items())},
        "repositories": [repository._asdict() for repository in tables.repositories()],
        "forgotten": [
            _stored_fields(each) | {"said": _iso(each.said), "forgotten": _iso(each.forgotten)}
            for each in tables.tombstones()
        ],
    }


def _exported_record(record: Record) -> dict[str, Any]:
    data = {stored_name(field): getattr(record, field) for field in _VALIDATORS}
    for field in _HASHES:
        value = getattr(record, field)
        data[field] = value and str(value)
    return data | {"pinned": record.rule_strength == PINNED}


def _stored_fields(row: Progress | Tombstone) -> dict[str, Any]:
    return dict(zip(map(stored_name, row._fields), row))


@dataclass
class Export:
    """An export that has been parsed and validated."""

    origin: int
    ids: int
    next_passage_id: int
    records: list[Record]
    conversations: dict[int, Progress]
    forgotten: list[Tombstone]
    seen: dict[int, SeenState]
    repositories: list[Repository]


def read_export(data: Any) -> Export:
    if not isinstance(data, Mapping):
        raise TypeError(f"exported must be the dict that export gave, not {type(data).__name__}")
    if data.get("format") != EXPORT_FORMAT:
        raise ValueError(f"this is no export of a user: its format is not {EXPORT_FORMAT!r}")
    if data.get("version") not in (1, _EXPORT_VERSION):
        raise ValueError(
            f"the export has version {data.get('version')!r:.20}, and this release reads "
            f"up to {_EXPORT_VERSION}; upgrade fading-memory"
        )
    try:
        return _read_export(data)
    except KeyError as error:
        raise ValueError(f"the export is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError, OSError, RecursionError) as error:
        raise ValueError(f"the export is damaged: {error}") from None


def _read_export(data: Mapping[str, Any]) -> Export:
    records = [_read_record(k, given) for k, given in enumerate(data["memories"])]
    records.sort(key=attrgetter("address"))
    forgotten = list(map(_read_forgotten, data["forgotten"]))
    if not _is_count(data["places"]):
        raise ValueError("places is no count")
    passage_ids = [each.passage_id for each in records] + [each.passage_id for each in forgotten]
    is_past_the_end = any(passage_id >= data["places"] for passage_id in passage_ids)
    if is_past_the_end or len({record.address for record in records}) < len(records):
        raise ValueError("two memories have one place, or one stands past the last")
    seen = {_read_hash(digest): state for digest, state in data.get("seen", {}).items()}
    repositories = [Repository(**given) for given in data.get("repositories", ())]
    if not all(state in get_args(SeenState) for state in seen.values()):
        raise ValueError("seen has an unknown state")
    if not all(isinstance(value, str) for repository in repositories for value in repository):
        raise ValueError("a repository has a field that is no text")
    return Export(
        origin=fingerprint(json.dumps(data, sort_keys=True)),
        ids=int(data["ids"], 16) % ID_PREFIXES,
        next_passage_id=data["places"],
        records=records,
        conversations={_read_hash(c["hash"]): _read_progress(c) for c in data["conversations"]},
        forgotten=forgotten,
        seen=seen,
        repositories=repositories,
    )


def _read_progress(given: Mapping[str, Any]) -> Progress:
    at = given.get("at")
    if at is not None:
        _iso(at)  # raises unless it is a time
    name = given.get("name")
    if not (name is None or (name.isascii() and name.isprintable())):
        raise ValueError(f"a conversation has the name {name!r:.40}")
    passage_id = _read_hash(given["place"])
    exchange = _read_hash(given.get("exchange", -1))
    return Progress(given["seen"].split(), passage_id, at, name, exchange)


def _read_hash(text: Any) -> int:
    number = int(text)
    if abs(number) >= 2**63:
        raise ValueError(f"{text!r:.40} is too large")
    return number


def _read_forgotten(given: Mapping[str, Any]) -> Tombstone:
    digest, passage_id, part = (_read_hash(given[name]) for name in ("mark", "place", "part"))
    said, when = (read_time(name, str(given[name])).timestamp() for name in ("said", "forgotten"))
    return Tombstone(digest, passage_id, part, said, when)


def _read_record(number: int, given: Mapping[str, Any]) -> Record:
    given = {**_MISSING_IN_VERSION_1, **given}
    values = {}
    for field, is_valid in _VALIDATORS.items():
        name = stored_name(field)
        if not is_valid(given[name]):
            raise ValueError(f"memory {number} has the {name} {given[name]!r:.40}")
        values[field] = given[name]
    for field in _HASHES:
        values[field] = None if given[field] is None else _read_hash(given[field])
    record = Record(**values)
    if given["pinned"]:
        record.rule_strength = PINNED
    elif record.rule_strength == PINNED:  # it was unpinned by editing the export
        record.rule_strength = rule_strength_of(record)
    return record


def restore_export(tables: UserTables, export: Export, count: Callable[[str], int]) -> None:
    """Fill an empty memory. One that was restored from this export before is left unchanged."""
    if tables.user.origin == export.origin:
        return
    if tables.user.next_passage_id:
        raise ValueError(
            "this memory is not empty, and did not come from this export; erase it first, or "
            "restore under another user's id"
        )
    tables.set_id_prefix(export.ids)
    tables.user.origin = export.origin
    tables.user.next_passage_id = export.next_passage_id
    for record in export.records:
        record.owner = tables.user.owner
        record.tokens = count(record.text)
    tables.insert(export.records)
    for conversation, progress in export.conversations.items():
        tables.save_progress(conversation, progress)
    tables.add_tombstones(export.forgotten)
    tables.save_seen(export.seen)
    for repository in export.repositories:
        tables.save_repository(repository)
