"""One user's rows in a database. docs/storage.md describes the tables."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from operator import attrgetter
from typing import Any

from memory_store import Database, escape, unescape
from memory_user_index import Index
from memory_user_records import PINNED, Record

__all__: list[str] = []  # for the library's own use

_TABLES = {
    "fading_user": """(
        name TEXT PRIMARY KEY, owner BIGINT NOT NULL, next_place BIGINT NOT NULL,
        passages BIGINT NOT NULL, terms BIGINT NOT NULL, tokens BIGINT NOT NULL,
        dimensions BIGINT NOT NULL, embedded BIGINT NOT NULL)""",
    "fading_user_records": """(
        at DOUBLE PRECISION NOT NULL, wording BIGINT, text TEXT NOT NULL,
        voice TEXT NOT NULL, name TEXT NOT NULL, time TEXT NOT NULL, kind TEXT NOT NULL,
        worth DOUBLE PRECISION NOT NULL, standing DOUBLE PRECISION NOT NULL, expires TEXT,
        place BIGINT NOT NULL, part BIGINT NOT NULL, session BIGINT NOT NULL, answers BIGINT,
        slot BIGINT, layer TEXT NOT NULL, repeats BIGINT NOT NULL, tokens BIGINT NOT NULL,
        owner BIGINT NOT NULL, PRIMARY KEY (owner, place, part))""",
    "fading_user_index": """(
        owner BIGINT NOT NULL, block BIGINT NOT NULL, term TEXT NOT NULL, postings TEXT NOT NULL,
        PRIMARY KEY (owner, block, term)){clustered}""",
    "fading_user_vectors": """(
        owner BIGINT NOT NULL, wording BIGINT NOT NULL, signs BYTEA NOT NULL, vector BYTEA NOT NULL,
        PRIMARY KEY (owner, wording))""",
    "fading_user_conversations": """(
        owner BIGINT NOT NULL, conversation BIGINT NOT NULL, seen TEXT NOT NULL,
        place BIGINT NOT NULL, PRIMARY KEY (owner, conversation))""",
    "fading_user_prompts": """(
        owner BIGINT NOT NULL, conversation BIGINT NOT NULL, day TEXT NOT NULL, text TEXT NOT NULL,
        since BIGINT NOT NULL, PRIMARY KEY (owner, conversation))""",
}
_LASTING = "kind IN ('fact', 'taste')"
_INDEXES = {  # of the records: a column, and which of them it covers
    "times": ("at", "voice <> 'reply'"),
    "lasting": ("at", _LASTING),
    "rules": ("standing", "standing > 0"),
    "wordings": ("wording", "wording IS NOT NULL"),
    "slots": ("slot", "slot IS NOT NULL"),
}
_COLUMNS = [field.name for field in fields(Record)]
_values_of = attrgetter("at", "wording", *_COLUMNS)
_NEWEST_FIRST = "at DESC, place DESC, part DESC"


def prepare(db: Database) -> None:
    """Add our tables, unless they are there. Those of the engines are left as they are."""
    with db.transaction(write=False):
        if db.has_table("fading_user"):
            return
    with db.transaction(write=True):
        db.lock_setup()
        if db.has_table("fading_user"):
            return
        for name, columns in _TABLES.items():
            db.run(f"CREATE TABLE {name} {columns.format(clustered=db.clustered)}")
        for name, (column, covers) in _INDEXES.items():
            columns = f"fading_user_records (owner, {column})"
            db.run(f"CREATE INDEX fading_user_{name} ON {columns} WHERE {covers}")


def listed(numbers: Iterable[int]) -> str:
    """For `IN`. They are our own numbers, and may be more than a driver takes as parameters."""
    return f"({', '.join(f'{number:d}' for number in numbers) or 'NULL'})"


@dataclass
class Head:
    """A user's own row."""

    owner: int = 0  # stands for them in the other tables, and is new after an erasure
    next_place: int = 0
    passages: int = 0  # these three are totals
    terms: int = 0
    tokens: int = 0
    dimensions: int = 0  # of their vectors
    embedded: int = 0  # every record before this place has its vector


class Shelf:
    """What is stored of one user, within one transaction."""

    def __init__(self, db: Database, head: Head) -> None:
        self.db, self.head = db, head
        self.index = Index(db, head.owner)

    def _select(self, where: str, *values: Any) -> list[Record]:
        query = f"SELECT {', '.join(_COLUMNS)} FROM fading_user_records WHERE owner = ? AND {where}"
        rows = self.db.run(query, (self.head.owner, *values))
        return [
            Record(unescape(text), voice, unescape(name), *rest)
            for text, voice, name, *rest in rows
        ]

    def at_places(self, places: Iterable[int]) -> list[Record]:
        return self._select(f"place IN {listed(places)} ORDER BY place, part")

    def statements_from(self, first: int, stop: int) -> list[Record]:
        where = "place >= ? AND place < ? AND wording IS NOT NULL ORDER BY place, part"
        return self._select(where, first, stop)

    def worded(self, wordings: Iterable[int], only_tops: bool = False) -> list[Record]:
        layers = " AND layer = 'top'" if only_tops else ""
        return self._select(f"wording IS NOT NULL AND wording IN {listed(wordings)}{layers}")

    def layers(self, slot: int) -> list[Record]:
        """Oldest first."""
        return sorted(self._select("slot = ?", slot), key=attrgetter("order"))

    def uncovered(self, slot: int) -> list[Record]:
        """The top layer, and the times that it was said before."""
        return self._select("slot = ? AND layer <> 'replaced'", slot)

    def layers_of(self, mem_id: str) -> list[Record]:
        parsed = re.fullmatch(r"\w+-([0-9]{1,15})-\d+", mem_id)
        for record in self.at_places([int(parsed[1])]) if parsed else ():
            if record.mem_id == mem_id:
                return [record] if record.slot is None else self.layers(record.slot)
        return []

    def tops(self) -> list[Record]:
        return self._select("layer = 'top' ORDER BY at, place, part")

    def pinned(self) -> list[Record]:
        where = f"standing > 0 AND standing = ? AND layer = 'top' ORDER BY {_NEWEST_FIRST}"
        return self._select(where, PINNED)

    def rules(self, most: int) -> list[Record]:
        """Surest first, and the newest among equals."""
        where = f"standing > 0 AND layer = 'top' ORDER BY standing DESC, {_NEWEST_FIRST} LIMIT ?"
        return self._select(where, most)

    def newest_lasting(self, most: int) -> list[Record]:
        return self._select(f"{_LASTING} AND layer = 'top' ORDER BY {_NEWEST_FIRST} LIMIT ?", most)

    def said_between(self, start: float, end: float, most: int) -> list[Record]:
        where = f"voice <> 'reply' AND at >= ? AND at < ? ORDER BY worth DESC, {_NEWEST_FIRST}"
        return self._select(f"{where} LIMIT ?", start, end, most)

    def weakest(self, most: int, now: str) -> list[Record]:
        """What a cap takes first: what no longer holds, then by admission, then the oldest."""
        holds = "layer = 'top' AND (expires IS NULL OR expires > ?)"
        order = f"{holds}, standing, {_LASTING}, worth * (1 + repeats), at, place, part"
        return self._select(f"TRUE ORDER BY {order} LIMIT ?", now, most)

    def insert(self, passages: Sequence[Sequence[Record]]) -> None:
        rows = []
        for record in (record for passage in passages for record in passage):
            at, wording, text, voice, name, *rest = _values_of(record)
            rows.append((at, wording, escape(text), voice, escape(name), *rest))
            self.head.tokens += record.tokens
        marks = ", ".join("?" * (len(_COLUMNS) + 2))
        self.db.run_many(f"INSERT INTO fading_user_records VALUES ({marks})", rows)
        self._post(passages)

    def relayer(self, records: Iterable[Record]) -> None:
        self.db.run_many(
            "UPDATE fading_user_records SET slot = ?, layer = ?, standing = ? "
            "WHERE owner = ? AND place = ? AND part = ?",
            [(r.slot, r.layer, r.standing, self.head.owner, *r.address) for r in records],
        )

    def remove(self, records: Collection[Record]) -> None:
        """Take them out of every table."""
        owner, gone = self.head.owner, {record.address for record in records}
        passages: dict[int, list[Record]] = {}
        for record in self.at_places({place for place, _ in gone}):
            passages.setdefault(record.place, []).append(record)
        self.head.terms -= self.index.remove(passages.values())
        self.head.passages -= len(passages)
        self.head.tokens -= sum(record.tokens for record in records)
        self.db.run_many(
            "DELETE FROM fading_user_records WHERE owner = ? AND place = ? AND part = ?",
            [(owner, *address) for address in gone],
        )
        questions = listed(place for place, found in passages.items() if found[-1].address in gone)
        self.db.run(
            "UPDATE fading_user_records SET answers = NULL "
            f"WHERE owner = ? AND answers IN {questions}",
            (owner,),
        )
        rests = ([r for r in passage if r.address not in gone] for passage in passages.values())
        self._post(list(filter(None, rests)))
        wordings = {record.wording for record in records if record.wording}
        unused = listed(wordings - {record.wording for record in self.worded(wordings)})
        self.db.run(
            f"DELETE FROM fading_user_vectors WHERE owner = ? AND wording IN {unused}", (owner,)
        )

    def _post(self, passages: Sequence[Sequence[Record]]) -> None:
        self.head.terms += self.index.add(passages)
        self.head.passages += len(passages)

    # Conversations are known by a fingerprint.

    def progress(self, conversation: int) -> tuple[list[str], int]:
        """The marks of a conversation's turns so far, and the place of its last, or -1."""
        rows = self.db.run(
            "SELECT seen, place FROM fading_user_conversations "
            "WHERE owner = ? AND conversation = ?",
            (self.head.owner, conversation),
        )
        return (rows[0][0].split(), rows[0][1]) if rows else ([], -1)

    def save_progress(self, conversation: int, seen: list[str], place: int) -> None:
        self.db.run(
            "INSERT INTO fading_user_conversations VALUES (?, ?, ?, ?) ON CONFLICT "
            "(owner, conversation) DO UPDATE SET seen = excluded.seen, place = excluded.place",
            (self.head.owner, conversation, " ".join(seen), place),
        )

    def held_prompt(self, conversation: int, day: str) -> tuple[str, int] | None:
        rows = self.db.run(
            "SELECT text, since FROM fading_user_prompts "
            "WHERE owner = ? AND conversation = ? AND day = ?",
            (self.head.owner, conversation, day),
        )
        return (unescape(rows[0][0]), rows[0][1]) if rows else None

    def hold_prompt(self, conversation: int, day: str, text: str, since: int) -> None:
        self.db.run(
            "DELETE FROM fading_user_prompts WHERE owner = ? AND (conversation = ? OR day < ?)",
            (self.head.owner, conversation, day),
        )
        row = (self.head.owner, conversation, day, escape(text), since)
        self.db.run("INSERT INTO fading_user_prompts VALUES (?, ?, ?, ?, ?)", row)

    def drop_prompts(self) -> None:
        self.db.run("DELETE FROM fading_user_prompts WHERE owner = ?", (self.head.owner,))

    def erase(self) -> None:
        for table in _TABLES:
            self.db.run(f"DELETE FROM {table} WHERE owner = ?", (self.head.owner,))


@contextmanager
def reading(db: Database, user_id: str) -> Iterator[Shelf]:
    with db.transaction(write=False):
        yield Shelf(db, _head(db, user_id, "") or Head())


@contextmanager
def writing(db: Database, user_id: str) -> Iterator[Shelf]:
    """All of the changes or none. Workers on one user take turns."""
    with db.transaction(write=True):
        while (head := _head(db, user_id, db.row_lock)) is None:
            row = (escape(user_id), *astuple(Head(owner=1 + secrets.randbits(62))))
            db.run(
                "INSERT INTO fading_user VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                row,
            )
        before = astuple(head)
        yield Shelf(db, head)
        if astuple(head) != before:
            settings = ", ".join(f"{field.name} = ?" for field in fields(Head))
            db.run(
                f"UPDATE fading_user SET {settings} WHERE name = ?",
                (*astuple(head), escape(user_id)),
            )


def _head(db: Database, user_id: str, lock: str) -> Head | None:
    rows = db.run(f"SELECT * FROM fading_user WHERE name = ?{lock}", (escape(user_id),))
    return Head(*rows[0][1:]) if rows else None
