"""Keep engines in a database, so that memory survives a restart, a crash and a second worker.

    >>> from memory_engine import RecencyOnlyBaseline
    >>> store = MemoryStore(":memory:")
    >>> engine = RecencyOnlyBaseline(window_size=2)
    >>> store.load("chat-7", engine)  # nothing saved yet; from here on its evictions are logged
    False
    >>> engine.register("seat", "I prefer aisle seats.", 1), engine.step(9)
    (True, ['seat'])
    >>> store.save("chat-7", engine)
    >>> [(old.content, old.turn, old.reason) for old in store.archived("chat-7")]
    [('I prefer aisle seats.', 9, 'faded')]
    >>> store.close()

Give a path for SQLite, or an open PostgreSQL connection. Needs `memory_engine.py`, and no driver.
"""

from __future__ import annotations

import json
import os
import re
import sqlite3
import threading
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from memory_engine import (
    MemoryEngine,
    MemoryItem,
    _items_from,
    _number,
    _row_of,
    _text,
    check_integer,
)

__all__ = ["ArchivedItem", "ConflictError", "MemoryStore", "StoreError"]

_SCHEMA_VERSION = 1
_SCHEMA = (
    "CREATE TABLE fading_memory (version INTEGER NOT NULL, store TEXT NOT NULL)",
    """CREATE TABLE fading_memory_sessions (
        session TEXT PRIMARY KEY, revision TEXT NOT NULL, engine TEXT NOT NULL,
        archived BIGINT NOT NULL)""",
    """CREATE TABLE fading_memory_items (
        session TEXT NOT NULL, position BIGINT NOT NULL, mem_id TEXT NOT NULL,
        content TEXT NOT NULL, fields TEXT NOT NULL, PRIMARY KEY (session, position))""",
    """CREATE TABLE fading_memory_archive (
        session TEXT NOT NULL, position BIGINT NOT NULL, id_hash BIGINT NOT NULL,
        mem_id TEXT NOT NULL, content TEXT NOT NULL, fields TEXT NOT NULL,
        PRIMARY KEY (session, position))""",
    # On a hash, since PostgreSQL cannot index a long id.
    "CREATE INDEX fading_memory_archive_ids ON fading_memory_archive (session, id_hash)",
)
_SETUP_LOCK = zlib.crc32(b"fading_memory")
_MAX_SESSION_ID = 256


class StoreError(Exception):
    """The database could not be used. Nothing was changed, and a later save makes up for it."""


class ConflictError(StoreError):
    """Another worker saved or deleted the session first. Load it, redo the change, and save."""


@dataclass(frozen=True)
class ArchivedItem:
    mem_id: str
    content: str
    metadata: dict[str, Any] | None
    turn: int  # when it left
    reason: str  # "faded", "budget" or "corrected"


def _escape(text: str) -> str:
    """No database takes NUL or a lone surrogate as text, so write them, and the mark, as ␛XXXX."""
    return re.sub("[\0\ud800-\udfff␛]", lambda match: f"␛{ord(match[0]):04x}", text)


def _unescape(text: str) -> str:
    return re.sub("␛(.{4})", lambda match: chr(int(match[1], 16)), text) if "␛" in text else text


def _encode(value: Any) -> str:
    return _escape(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")))


def _id_columns(mem_id: str) -> tuple[int, str]:
    escaped = _escape(mem_id)
    return zlib.crc32(escaped.encode()), escaped


class _Journal:
    """What an engine owes the session that it was last loaded from or saved to."""

    def __init__(
        self, home: tuple[str, str], revision: str | None, earlier: _Journal | None
    ) -> None:
        self.home = home  # the store and the session
        # For each session, the revisions that are this engine's own. A failed save adds one,
        # because a commit can go through and its answer still be lost.
        self.revisions: dict[tuple[str, str], set[str | None]] = (
            dict(earlier.revisions) if earlier else {}
        )
        self.revisions[home] = {revision}
        self.archived = 0  # archive rows ever written, and so the position of the next
        self.rewrite = False
        self.items: dict[int, MemoryItem | None] = {}  # by position; None for one that has gone
        self.departures: list[ArchivedItem] = []
        # Ids to erase from each session's archive, so that saving a copy does not cancel that.
        self.forgotten: dict[tuple[str, str], set[str]] = earlier.forgotten if earlier else {}
        self.forgotten[home] = set()
        self.barred: set[tuple[str, str]] = set()  # sessions that `load` did not find

    def changed(self, item: MemoryItem) -> None:
        self.items[item._born] = item

    def left(self, item: MemoryItem, turn: int, reason: str) -> None:
        if reason != "corrected":
            self.items[item._born] = None
        self.departures.append(ArchivedItem(item.mem_id, item.content, item.metadata, turn, reason))

    def forgot(self, mem_id: str, item: MemoryItem | None) -> None:
        if item is not None:
            self.items[item._born] = None
        self.departures = [old for old in self.departures if old.mem_id != mem_id]
        for owed in self.forgotten.values():
            owed.add(mem_id)

    def replaced(self) -> None:
        self.rewrite = True


class MemoryStore:
    """Sessions of engines in SQLite or PostgreSQL. Threads may share a store.

    `archive_limit` is the most departed items kept for a session: None for all, 0 for none.
    `timeout` is how many seconds to wait for another worker's lock. A connection that you pass
    stays yours to close, and must not be inside a transaction when the store uses it.
    """

    def __init__(
        self, database: Any, *, archive_limit: int | None = None, timeout: float = 30.0
    ) -> None:
        self._limit = (
            None if archive_limit is None else check_integer("archive_limit", archive_limit, 0)
        )
        self._timeout = _number("timeout", timeout, "(0, 1e6]")
        self._lock = threading.RLock()
        self._closed = False
        self._sqlite = isinstance(database, (str, os.PathLike))
        self._name = os.fspath(database) if self._sqlite else "PostgreSQL"
        if not self._name:
            raise ValueError("database is an empty path")
        if self._sqlite:
            self._failures: Any = sqlite3.Error
            with self._errors():
                self._db: Any = sqlite3.connect(
                    database, timeout=self._timeout, isolation_level=None, check_same_thread=False
                )
        elif hasattr(database, "cursor") and not isinstance(database, sqlite3.Connection):
            self._db, self._failures = database, getattr(database, "Error", Exception)
        else:
            raise TypeError(
                f"database must be a path or a PostgreSQL connection, not {type(database).__name__}"
            )
        try:
            self._id = self._open()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> MemoryStore:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._sqlite:
                self._db.close()

    def load(self, session_id: str, engine: MemoryEngine) -> bool:
        """Replace the engine's contents with the session's. If there is none, return False.

        Either way a new engine logs its changes from now on, for the next `save`.
        """
        session = _session_key(session_id)
        with _lock_of(engine):
            with self._transaction(write=False):
                head = self._head(session)
                rows = self._rows("fading_memory_items", session)
            home, earlier = (self._id, session), _journal_of(engine)
            if head is None:
                if earlier and any(map(any, earlier.revisions.values())):
                    earlier.barred.add(home)
                else:
                    engine._journal = _Journal(home, None, earlier)
                    engine._journal.replaced()
                return False
            with self._decoding(session_id):
                header, items = dict(json.loads(_unescape(head[1]))), _items_from(_decode(rows))
            engine._check_header(header)
            engine._restore(header, items)
            engine._journal = journal = _Journal(home, head[0], earlier)
            journal.archived = head[2]
            return True

    def save(self, session_id: str, engine: MemoryEngine) -> None:
        """Write what has changed, in one transaction, unless another worker got there first."""
        session = _session_key(session_id)
        home, revision = (self._id, session), uuid.uuid4().hex
        with _lock_of(engine):
            header = _encode(engine._header())
            if (journal := _journal_of(engine)) is None:
                engine._journal = journal = _Journal(home, None, None)
                journal.replaced()
            if home in journal.barred:  # or one user's memory would become the next one's
                raise ValueError(
                    f"load found no session {session_id!r}, and this engine still holds another "
                    "or a deleted one; start a new session with a new engine"
                )
            ours = journal.revisions.setdefault(home, {None})
            with self._transaction(write=True):
                stored, _, archived = self._head(session, lock=True) or (None, "", 0)
                if stored not in ours or (stored is None and not self._claim(session)):
                    raise ConflictError(
                        f"session {session_id!r} was saved or deleted by another engine; "
                        "load it, redo the change and save again"
                    )
                moved = journal.home != home
                self._write_items(session, engine, None if moved or journal.rewrite else journal)
                archived = self._write_archive(
                    session, journal, archived if moved else journal.archived
                )
                self._run(
                    "UPDATE fading_memory_sessions SET revision = ?, engine = ?, archived = ? "
                    "WHERE session = ?",
                    (revision, header, archived, session),
                )
                ours.add(revision)
            engine._journal = fresh = _Journal(home, revision, journal)
            fresh.archived = archived

    def archived(self, session_id: str) -> list[ArchivedItem]:
        """Return the items that were evicted or corrected, as of the last save, oldest first."""
        session = _session_key(session_id)
        with self._transaction(write=False):
            rows = self._rows("fading_memory_archive", session)
        with self._decoding(session_id):
            return [ArchivedItem(*row) for row in _decode(rows)]

    def sessions(self) -> list[str]:
        with self._transaction(write=False):
            return sorted(
                _unescape(row[0]) for row in self._run("SELECT session FROM fading_memory_sessions")
            )

    def delete(self, session_id: str) -> bool:
        """Erase a session and its archive. Return whether there was one."""
        session = _session_key(session_id)
        with self._transaction(write=True):
            found = self._head(session, lock=True) is not None
            for table in ("sessions", "items", "archive") if found else ():
                self._run(f"DELETE FROM fading_memory_{table} WHERE session = ?", (session,))
            return found

    # Writing. Each step can be repeated, in case a save that seemed to fail did go through.

    def _claim(self, session: str) -> bool:
        """Create the session's row. Of two workers that both saw none, only one succeeds."""
        token = uuid.uuid4().hex
        self._run(
            "INSERT INTO fading_memory_sessions VALUES (?, ?, '', 0) ON CONFLICT DO NOTHING",
            (session, token),
        )
        return token in (self._head(session) or ())

    def _write_items(self, session: str, engine: MemoryEngine, journal: _Journal | None) -> None:
        """Write the journal's changes, or with none, every item."""
        items: Iterable[MemoryItem] = engine._items.values()
        if journal is None:
            self._run("DELETE FROM fading_memory_items WHERE session = ?", (session,))
        else:
            items = filter(None, journal.items.values())
            self._run_many(
                "DELETE FROM fading_memory_items WHERE session = ? AND position = ?",
                [(session, position) for position, item in journal.items.items() if item is None],
            )
        self._run_many(
            "INSERT INTO fading_memory_items VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (session, position) "
            "DO UPDATE SET content = excluded.content, fields = excluded.fields",
            [
                (
                    session,
                    item._born,
                    _escape(item.mem_id),
                    _escape(item.content),
                    _encode(_row_of(item)[2:]),
                )
                for item in items
            ],
        )

    def _write_archive(self, session: str, journal: _Journal, start: int) -> int:
        """Append the departures at position `start`, and return the next position."""
        remove = "DELETE FROM fading_memory_archive WHERE session = ? AND "
        if len(journal.revisions[self._id, session]) > 1:
            self._run(remove + "position >= ?", (session, start))
        self._run_many(
            remove + "id_hash = ? AND mem_id = ?",
            [
                (session, *_id_columns(mem_id))
                for mem_id in journal.forgotten.get((self._id, session), ())
            ],
        )
        if self._limit == 0:  # turned off, which is no reason to erase what is already there
            return start
        self._run_many(
            "INSERT INTO fading_memory_archive VALUES (?, ?, ?, ?, ?, ?)",
            [
                (
                    session,
                    at,
                    *_id_columns(old.mem_id),
                    _escape(old.content),
                    _encode([old.metadata, old.turn, old.reason]),
                )
                for at, old in enumerate(journal.departures, start)
            ],
        )
        end = start + len(journal.departures)
        if self._limit is not None:
            self._run(remove + "position < ?", (session, end - self._limit))
        return end

    # The database.

    def _open(self) -> str:
        """Check that the database is ours, or make it so if it is empty. Return its id."""
        if self._sqlite:
            # SQLite takes a one-byte file for an empty database, and would write over it.
            if os.path.isfile(self._name) and os.path.getsize(self._name) == 1:
                raise StoreError(f"{self._name} is not a fading-memory database")
            with self._errors():
                self._run("PRAGMA secure_delete = ON")  # or erased text stays in free pages
        with self._transaction(write=False):
            marks = self._marks()
        if marks is None:
            with self._transaction(write=True):
                if not self._sqlite:  # workers that start together take turns
                    self._run("SELECT pg_advisory_xact_lock(?)", (_SETUP_LOCK,))
                if (marks := self._marks()) is None:
                    marks = [(_SCHEMA_VERSION, uuid.uuid4().hex)]
                    for statement in _SCHEMA:
                        self._run(statement)
                    self._run("INSERT INTO fading_memory VALUES (?, ?)", marks[0])
        if len(marks) != 1:
            raise StoreError(f"{self._name} is not a fading-memory database")
        if marks[0][0] != _SCHEMA_VERSION:
            raise StoreError(
                f"{self._name} has schema version {marks[0][0]!r}, and this release reads version "
                f"{_SCHEMA_VERSION}; upgrade fading-memory"
            )
        return str(marks[0][1])

    def _marks(self) -> list[Any] | None:
        """The rows of our version table, or None if nothing stands in the way of creating it."""
        query = "SELECT name FROM sqlite_master"
        if not self._sqlite:  # a PostgreSQL schema may hold the user's own tables too
            query = (
                "SELECT tablename FROM pg_tables WHERE schemaname = ANY(current_schemas(false)) "
                "AND starts_with(tablename, 'fading_memory')"
            )
        tables = [name for (name,) in self._run(query)]
        if "fading_memory" in tables:
            return self._run("SELECT * FROM fading_memory")
        return [] if tables else None

    def _head(self, session: str, lock: bool = False) -> tuple[str, str, int] | None:
        query = "SELECT revision, engine, archived FROM fading_memory_sessions WHERE session = ?"
        rows = self._run(query + " FOR UPDATE" * (lock and not self._sqlite), (session,))
        return rows[0] if rows else None

    def _rows(self, table: str, session: str) -> list[Any]:
        query = f"SELECT mem_id, content, fields FROM {table} WHERE session = ? ORDER BY position"
        return self._run(query, (session,))

    def _run(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        with closing(self._db.cursor()) as cursor:
            cursor.execute(sql if self._sqlite else sql.replace("?", "%s"), values)
            rows = list(cursor.fetchall()) if cursor.description else []
        return [tuple(row.values()) for row in rows] if rows and isinstance(rows[0], dict) else rows

    def _run_many(self, sql: str, rows: list[Any]) -> None:
        if rows:
            with closing(self._db.cursor()) as cursor:
                cursor.executemany(sql if self._sqlite else sql.replace("?", "%s"), rows)

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[None]:
        with self._lock, self._errors():
            if self._closed:
                raise StoreError("the store is closed")
            # psycopg's states 2 and 3: the caller has work under way, and it is not ours to end.
            if getattr(getattr(self._db, "info", None), "transaction_status", 0) in (2, 3):
                raise StoreError(
                    "the connection is inside a transaction; commit or roll back first"
                )
            explicit = self._sqlite or getattr(self._db, "autocommit", False) is True
            try:
                if explicit:
                    self._run("BEGIN IMMEDIATE" if write and self._sqlite else "BEGIN")
                if not self._sqlite:
                    level = "READ COMMITTED" if write else "REPEATABLE READ"
                    wait = f"SET LOCAL lock_timeout = {max(1, round(self._timeout * 1000))}"
                    self._run(f"SET TRANSACTION ISOLATION LEVEL {level}; {wait}")
                yield
                self._run("COMMIT") if explicit else self._db.commit()
            except BaseException:
                with suppress(Exception):  # the first failure is the one to report
                    self._run("ROLLBACK") if explicit else self._db.rollback()
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except self._failures as error:
            raise StoreError(f"{self._name}: {error}") from error

    @contextmanager
    def _decoding(self, session_id: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise StoreError(f"{self._name}: session {session_id!r} is corrupt: {error}") from error


def _decode(rows: list[Any]) -> list[list[Any]]:
    """Rows of id, content and JSON fields, made flat. One parse of them all is much the fastest."""
    fields = json.loads(_unescape("[" + ",".join(row[2] for row in rows) + "]"))
    pairs = zip(rows, fields, strict=True)
    return [[_unescape(mem_id), _unescape(content), *rest] for (mem_id, content, _), rest in pairs]


def _session_key(session_id: str) -> str:
    _text("session_id", session_id)
    if not 0 < len(session_id) <= _MAX_SESSION_ID:
        raise ValueError(f"session_id must have 1 to {_MAX_SESSION_ID} characters")
    return _escape(session_id)


def _journal_of(engine: MemoryEngine) -> _Journal | None:
    return engine._journal if isinstance(engine._journal, _Journal) else None


def _lock_of(engine: MemoryEngine) -> threading.RLock:
    if not isinstance(engine, MemoryEngine):
        raise TypeError(f"engine must be a MemoryEngine, not {type(engine).__name__}")
    return engine._lock
