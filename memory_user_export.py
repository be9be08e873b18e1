"""Write a user's memory out as JSON, and read it back in. docs/storage.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import attrgetter
from typing import Any, get_args

from memory_user_ingest import standing_of
from memory_user_records import (
    PINNED,
    LayerName,
    Record,
    RecordKind,
    Voice,
    fingerprint,
    in_utc,
    read_time,
)
from memory_user_tables import Forgotten, Progress, Repository, SeenState, UserTables

__all__: list[str] = []  # for the library's own use

EXPORT_FORMAT, _EXPORT_VERSION = "fading-memory user", 2
_FIELDS: dict[str, Callable[[Any], object]] = {  # of a record, each with what it may be
    "text": lambda value: isinstance(value, str) and value,
    "voice": get_args(Voice).__contains__,
    "kind": get_args(RecordKind).__contains__,
    "layer": get_args(LayerName).__contains__,
    "name": lambda value: isinstance(value, str),
    "time": lambda value: isinstance(value, str) and datetime.fromisoformat(value).tzinfo,
    "expires": lambda value: value is None or in_utc(read_time("expires", str(value))) == value,
    **dict.fromkeys(("worth", "standing"), lambda v: type(v) in (int, float) and 0 <= v <= PINNED),
    **dict.fromkeys(("place", "part", "session", "repeats", "returns"), lambda v: _is_count(v)),
    **dict.fromkeys(("answers", "opening"), lambda value: value is None or _is_count(value)),
    **dict.fromkeys(("conversation", "project", "key", "branch"), lambda v: _is_label(v)),
}
_HASHES = ("slot", "message")
_SINCE_VERSION_2 = dict.fromkeys(("opening", "branch", "message"))


def _is_label(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 10**15


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def export_of(tables: UserTables) -> dict[str, Any]:
    """Hashes are texts, since readers of JSON may round numbers."""
    return {
        "format": EXPORT_FORMAT,
        "version": _EXPORT_VERSION,
        "user": tables.user_id,
        "ids": f"{tables.user.owner % 16**6:06x}",
        "places": tables.user.next_place,
        "memories": [
            {name: getattr(record, name) for name in _FIELDS}
            | {name: getattr(record, name) and str(getattr(record, name)) for name in _HASHES}
            | {"pinned": record.standing == PINNED}
            for record in tables.whole.everything()
        ],
        "conversations": [
            progress._asdict() | {"hash": str(key), "seen": " ".join(progress.seen)}
            for key, progress in tables.progress().items()
        ],
        "seen": {str(mark): state for mark, state in sorted(tables.seen().items())},
        "repositories": [repository._asdict() for repository in tables.repositories()],
        "forgotten": [
            gone._asdict() | {"said": _iso(gone.said), "forgotten": _iso(gone.forgotten)}
            for gone in tables.forgotten()
        ],
    }


@dataclass
class Export:
    """One that has been read and checked."""

    origin: int
    ids: int
    places: int
    records: list[Record]
    conversations: dict[int, Progress]
    forgotten: list[Forgotten]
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
    is_past_the_end = any(each.place >= data["places"] for each in records) or any(
        each.place >= data["places"] for each in forgotten
    )
    if is_past_the_end or len({record.address for record in records}) < len(records):
        raise ValueError("two memories have one place, or one stands past the last")
    seen = {_read_hash(mark): state for mark, state in data.get("seen", {}).items()}
    repositories = [Repository(**given) for given in data.get("repositories", ())]
    if not all(state in get_args(SeenState) for state in seen.values()):
        raise ValueError("seen has an unknown state")
    if not all(isinstance(value, str) for repository in repositories for value in repository):
        raise ValueError("a repository has a field that is no text")
    return Export(
        origin=fingerprint(json.dumps(data, sort_keys=True)),
        ids=int(data["ids"], 16) % 16**6,
        places=data["places"],
        records=records,
        conversations={_read_hash(c["hash"]): _read_progress(c) for c in data["conversations"]},
        forgotten=forgotten,
        seen=seen,
        repositories=repositories,
    )


def _read_progress(given: Mapping[str, Any]) -> Progress:
    at, name = given.get("at"), given.get("name")
    if at is not None:
        _iso(at)  # it must be a time
    if not (name is None or (name.isascii() and name.isprintable())):
        raise ValueError(f"a conversation has the name {name!r:.40}")
    place, exchange = _read_hash(given["place"]), _read_hash(given.get("exchange", -1))
    return Progress(given["seen"].split(), place, at, name, exchange)


def _read_hash(text: Any) -> int:
    if abs(number := int(text)) >= 2**63:
        raise ValueError(f"{text!r:.40} is too large")
    return number


def _read_forgotten(given: Mapping[str, Any]) -> Forgotten:
    mark, place, part = (_read_hash(given[name]) for name in ("mark", "place", "part"))
    said, when = (read_time(name, str(given[name])).timestamp() for name in ("said", "forgotten"))
    return Forgotten(mark, place, part, said, when)


def _read_record(number: int, given: Mapping[str, Any]) -> Record:
    given = {**_SINCE_VERSION_2, **given}
    for name, is_valid in _FIELDS.items():
        if not is_valid(given[name]):
            raise ValueError(f"memory {number} has the {name} {given[name]!r:.40}")
    record = Record(**{name: given[name] for name in _FIELDS})
    for name in _HASHES:
        setattr(record, name, None if given[name] is None else _read_hash(given[name]))
    if given["pinned"] or record.standing == PINNED:
        record.standing = PINNED if given["pinned"] else standing_of(record)
    return record


def restore_export(tables: UserTables, export: Export, count: Callable[[str], int]) -> None:
    """Into an empty memory. One that came from this export is left as it is now."""
    if tables.user.origin == export.origin:
        return
    if tables.user.next_place:
        raise ValueError(
            "this memory is not empty, and did not come from this export; erase it first, or "
            "restore under another user's id"
        )
    tables.take_ids(export.ids)
    tables.user.origin, tables.user.next_place = export.origin, export.places
    for record in export.records:
        record.owner, record.tokens = tables.user.owner, count(record.text)
    tables.insert(export.records)
    for conversation, progress in export.conversations.items():
        tables.save_progress(conversation, progress)
    tables.add_forgotten(export.forgotten)
    tables.save_seen(export.seen)
    for repository in export.repositories:
        tables.save_repository(repository)
