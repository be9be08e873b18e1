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

import inspect
import json
import logging
import os
import re
import sqlite3
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from memory_engine import (
    DamagedState,
    MemoryEngine,
    MemoryItem,
    Records,
    check_integer,
    check_number,
    check_text,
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
# The JSON list in the `fields` of an item. That of an archived one has metadata, turn and reason.
_ITEM_FIELDS = tuple(
    """registered_turn last_turn born written touch pinned metadata recalls stability score
    recalled_turn deadline priority faded""".split()
)
_STORE_LOG = logging.getLogger("memory_store")
_SETUP_LOCK = zlib.crc32(b"fading_memory")
_MAX_SESSION_ID = 256
_LARGEST = 2**63 - 1  # of a BIGINT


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


def escape(text: str) -> str:
    """No database takes NUL or a lone surrogate as text, so write them, and the mark, as ␛XXXX."""
    return re.sub("[\0\ud800-\udfff␛]", lambda match: f"␛{ord(match[0]):04x}", text)


def unescape(text: str) -> str:
    return re.sub("␛(.{4})", lambda match: chr(int(match[1], 16)), text) if "␛" in text else text


def _as_json(value: Any) -> str:
    return escape(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")))


def _id_columns(mem_id: str) -> tuple[int, str]:
    escaped = escape(mem_id)
    return zlib.crc32(escaped.encode()), escaped


class _Journal:
    """What an engine owes the session that it was last loaded from or saved to."""

    is_used = False  # whether the engine has been written to since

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
        # The sessions that `load` did not find, whatever was loaded or saved since.
        self.barred: set[tuple[str, str]] = earlier.barred - {home} if earlier else set()

    def holds_another(self, home: tuple[str, str]) -> bool:
        """Whether the engine's contents belong to some session, and cannot start this one."""
        was_stored = any(revision for known in self.revisions.values() for revision in known)
        return was_stored or (self.is_used and home != self.home)

    def changed(self, position: int, item: MemoryItem) -> None:
        self.items[position], self.is_used = item, True

    def left(self, position: int, item: MemoryItem, turn: int, reason: str) -> None:
        if reason != "corrected":
            self.items[position] = None
        self.departures.append(ArchivedItem(item.mem_id, item.content, item.metadata, turn, reason))

    def forgot(self, position: int | None, mem_id: str) -> None:
        if position is not None:
            self.items[position] = None
        self.departures = [old for old in self.departures if old.mem_id != mem_id]
        for owed in self.forgotten.values():
            owed.add(mem_id)

    def replaced(self) -> None:
        self.rewrite = self.is_used = True


# ---- The databases -----------------------------------------------------------------------------


class Database:
    """Runs statements in transactions, and turns the driver's errors into ours."""

    row_lock = ""
    clustered = " WITHOUT ROWID"  # for a table that is only read by its primary key
    failures: Any = Exception

    def __init__(self, name: str, connection: Any) -> None:
        self.name, self.connection = name, connection
        self._lock, self._process, self._is_closed = threading.RLock(), os.getpid(), False

    def run(self, sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with closing(self._cursor()) as cursor:
            cursor.execute(self._spelled(sql), values)
            rows = cursor.fetchall() if sql.startswith(("SELECT", "PRAGMA")) else []
        if rows and type(rows[0]) is not tuple:  # from one of psycopg2's dict cursors
            return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]
        return list(rows)

    def run_many(self, sql: str, rows: list[Any]) -> None:
        if rows:
            with closing(self._cursor()) as cursor:
                cursor.executemany(self._spelled(sql), rows)

    def check_process(self) -> None:
        """Do this before taking a lock: a fork copies those that other threads held."""
        if os.getpid() != self._process:
            raise StoreError(
                "this store was opened in another process; after a fork, open a new one"
            )

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        self.check_process()
        with self._lock, self.errors():
            if self._is_closed:
                raise StoreError("the store is closed")
            self._check_free()
            try:
                self._begin(write)
                yield
                self._end("commit")
            except BaseException:
                with suppress(Exception):  # the first failure is the one to report
                    self._end("rollback")
                raise

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (self.failures, UnicodeError) as error:
            raise StoreError(f"{self.name}: {error}") from error

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._is_closed = True
                self._release()

    def _cursor(self) -> Any:
        return self.connection.cursor()

    def _spelled(self, sql: str) -> str:
        return sql

    def _check_free(self) -> None:
        """Refuse a connection that its owner is using."""

    def _begin(self, write: bool) -> None:
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")

    def _end(self, how: str) -> None:
        self.run(how.upper())

    def _release(self) -> None:
        """Let go of what the store itself opened."""

    def tables(self) -> list[str]:
        """The tables that are ours, or that stand in the way of ours."""
        return [name for (name,) in self.run("SELECT name FROM sqlite_master")]

    def has_table(self, name: str) -> bool:
        return name in self.tables()

    def create(self) -> None:
        for statement in _SCHEMA:
            self.run(statement)

    def lock_setup(self) -> None:
        """Have workers that start together take turns."""

    def scrub(self, has_erased: bool) -> None:
        """After a commit, clear away any copy of erased text that is in our reach."""

    def rebuild(self) -> None:
        """The same, and also any copy that moving a row left behind. It costs a whole rewrite."""


_IS_CONNECTION_STRING = re.compile(
    r"^\s*(?:[\w+]{2,}://|file:)|(?:^|\s)(?:host|hostaddr|dbname|user|password|port|service)\s*="
).search


class _SQLite(Database):
    failures = sqlite3.Error

    def __init__(self, path: str, timeout: float) -> None:
        if not path:
            raise ValueError("database is an empty path")
        if isinstance(path, str) and _IS_CONNECTION_STRING(path) and not os.path.isfile(path):
            raise ValueError(  # it may hold a password, so it is not repeated
                "database looks like a connection string; pass a file's path for SQLite, "
                "or psycopg.connect(...) for PostgreSQL"
            )
        # SQLite takes a one-byte file for an empty database, and would write over it.
        if os.path.isfile(path) and os.path.getsize(path) == 1:
            raise StoreError(f"{path} is not a fading-memory database")
        super().__init__(path, None)
        self._owes_scrub, self._wait = False, round(timeout * 1000)
        with self.errors():
            self.connection = sqlite3.connect(
                path, timeout=timeout, isolation_level=None, check_same_thread=False
            )
            self.run("PRAGMA secure_delete = ON")  # or erased text stays in free pages

    def scrub(self, has_erased: bool) -> None:
        """In WAL mode the old pages stay in the -wal file, until it is emptied."""
        with self._lock:
            self._owes_scrub |= has_erased
            if self._owes_scrub:
                with suppress(sqlite3.Error):  # the erasure itself has been committed
                    self._owes_scrub = not self._empty_wal(self._wait if has_erased else 0)
            if self._owes_scrub and has_erased:
                _STORE_LOG.warning("%s-wal is in use, and keeps erased text for now", self.name)

    def rebuild(self) -> None:
        with self._lock:
            try:
                self.run("VACUUM")
            except sqlite3.Error as error:  # the erasure itself has been committed
                _STORE_LOG.warning("%s may keep erased text until a VACUUM: %s", self.name, error)
            self.scrub(has_erased=True)

    def _empty_wal(self, wait: int) -> bool:
        self.run(f"PRAGMA busy_timeout = {wait}")
        try:
            ((is_busy, _, _),) = self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.run(f"PRAGMA busy_timeout = {self._wait}")
        return not is_busy

    def _release(self) -> None:
        self.scrub(has_erased=False)
        self.connection.close()


_ONE_SCHEMA = "fading-memory: for this schema alone"  # release 0.1 set no such comment


def _first_schema(search_path: str) -> str:
    """As PostgreSQL spells it: in lower case unless it is quoted, and in at most 63 characters."""
    quoted = re.match(r'\s*"((?:[^"]|"")*)"', search_path)
    name = quoted[1].replace('""', '"') if quoted else search_path.split(",")[0].strip().lower()
    return name[:63]


class _PostgreSQL(Database):
    row_lock, clustered = " FOR UPDATE", ""

    def __init__(self, connection: Any, timeout: float) -> None:
        is_async = inspect.iscoroutinefunction(getattr(connection, "close", None))
        if is_async or inspect.isawaitable(connection) or getattr(connection, "async_", False):
            raise TypeError(
                "database is an async connection; pass a blocking one, and call the store "
                "through asyncio.to_thread"
            )
        if not hasattr(connection, "cursor") or isinstance(connection, sqlite3.Connection):
            kind = type(connection).__name__
            raise TypeError(f"database must be a path or a PostgreSQL connection, not {kind}")
        super().__init__("PostgreSQL", connection)
        self.failures = getattr(connection, "Error", Exception)
        self._wait = str(max(1, round(timeout * 1000)))
        self._is_psycopg3 = hasattr(connection, "row_factory")
        self._opened_in: str | None = None  # the current schema at the time
        self._schemas: list[str] = []  # on the connection's own search path

    def _cursor(self) -> Any:
        if not self._is_psycopg3:
            return self.connection.cursor()
        cursor = self.connection.cursor(row_factory=lambda _: tuple)
        if type(cursor).__name__ == "RawCursor":  # it takes other placeholders
            return sys.modules["psycopg"].Cursor(self.connection, row_factory=lambda _: tuple)
        return cursor

    def _spelled(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def _autocommits(self) -> bool:
        return getattr(self.connection, "autocommit", False) is True

    def _synced(self) -> Any:
        """In psycopg's pipeline mode, a context that waits for every answer at both of its ends."""
        is_piped = self._is_psycopg3 and self.connection.pgconn.pipeline_status
        return self.connection.pipeline() if is_piped else nullcontext()

    def _check_free(self) -> None:
        with self._synced():
            # psycopg's states 2 and 3: the caller has work under way, and it is not ours to end.
            if getattr(getattr(self.connection, "info", None), "transaction_status", 0) in (2, 3):
                raise StoreError(
                    "the connection is inside a transaction; commit or roll back first"
                )

    def _begin(self, write: bool) -> None:
        opening = "BEGIN" if self._autocommits() else "SET TRANSACTION"
        self.run(f"{opening} ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}")
        # For this transaction the path is one schema, so that no name reaches another's table.
        ((path, schemas, table, _, _),) = self.run(
            "SELECT current_setting('search_path') AS a, current_schemas(false)::text[] AS b, "
            "to_regclass(quote_ident(current_schema()) || '.fading_memory') AS c, "
            "set_config('search_path', COALESCE(quote_ident(current_schema()), ''), true) AS d, "
            "set_config('lock_timeout', ?, true) AS e",
            (self._wait,),
        )
        if isinstance(path, bytes):  # psycopg decodes nothing in SQL_ASCII, which setup refuses
            return
        self._schemas = schemas
        schema, first = next(iter(schemas), None), _first_schema(path)
        if first not in ("$user", schema):
            raise StoreError(
                f"the schema {first!r} is missing or closed to this role, so the tables would be "
                "shared with others; run CREATE SCHEMA, or take it off the search_path"
            )
        self._opened_in = self._opened_in or schema
        if schema != self._opened_in and table is None:
            raise StoreError(f"the current schema is now {schema!r}; open a new store for it")

    def _end(self, how: str) -> None:
        if how == "rollback":
            with suppress(self.failures), self._synced():  # a failed pipeline skips what follows
                pass
        with self._synced():
            if self._autocommits():
                super()._end(how)
            else:
                getattr(self.connection, how)()

    def tables(self) -> list[str]:
        """Those in the current schema. Release 0.1 took any on the path, and may have left data."""
        found = self.run(
            "SELECT nspname, relname, obj_description(c.oid, 'pg_class') AS comment "
            "FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE nspname = ANY(?) AND relkind = 'r' AND starts_with(relname, 'fading_memory')",
            (self._schemas,),
        )
        own = [table for schema, table, _ in found if schema == self._opened_in]
        for schema, table, comment in found:
            if not own and table == "fading_memory" and comment != _ONE_SCHEMA:
                raise StoreError(
                    f"an earlier release left tables in the schema {schema!r}, which others may "
                    f"share; to go on with them, put {schema} first on the search_path, or for "
                    f"tables of its own, open a store once with only {self._opened_in} on it"
                )
        return own

    def has_table(self, name: str) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
        return bool(self.run(query, (name,)))

    def lock_setup(self) -> None:
        ((server, client),) = self.run(
            "SELECT current_setting('server_encoding') AS a, "
            "current_setting('client_encoding') AS b"
        )
        if client != "UTF8" or server not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"the database's encoding is {server!r} and the connection's is {client!r}; "
                "both must be UTF8, or some texts could not be stored"
            )
        self.run("SELECT pg_advisory_xact_lock(?)", (_SETUP_LOCK,))

    def create(self) -> None:
        super().create()
        self.run(f"COMMENT ON TABLE fading_memory IS '{_ONE_SCHEMA}'")


# ---- The store ---------------------------------------------------------------------------------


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
        timeout = check_number("timeout", timeout, "(0, 1e6]")
        self._db: Database
        if isinstance(database, (str, os.PathLike)):
            self._db = _SQLite(os.fspath(database), timeout)
        else:
            self._db = _PostgreSQL(database, timeout)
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
        self._db.close()

    def load(self, session_id: str, engine: MemoryEngine) -> bool:
        """Replace the engine's contents with the session's. If there is none, return False.

        Either way a new engine logs its changes from now on, for the next `save`.
        """
        session = _session_key(session_id)
        self._db.check_process()
        with Records(engine) as records:
            with self._db.transaction(write=False):
                head = self._head(session)
                rows = self._rows("items", session)
            home, earlier = (self._id, session), _journal_of(records)
            if head is None:
                if earlier and earlier.holds_another(home):
                    earlier.barred.add(home)
                elif not (earlier and earlier.home == home):
                    records.journal = _new_journal(home, earlier)
                return False
            with self._decoding(session_id, ValueError, TypeError):
                header, rows = dict(json.loads(unescape(head[1]))), _flat_rows(rows)
            with self._decoding(session_id, DamagedState):
                records.restore(header, ("mem_id", "content", *_ITEM_FIELDS), rows)
            records.journal = journal = _Journal(home, head[0], earlier)
            journal.archived = head[2]
            return True

    def save(self, session_id: str, engine: MemoryEngine) -> None:
        """Write what has changed, in one transaction, unless another worker got there first."""
        session = _session_key(session_id)
        home, revision = (self._id, session), os.urandom(16).hex()
        self._db.check_process()
        with Records(engine) as records:
            header = _as_json(records.header())
            records.journal = journal = _journal_of(records) or _new_journal(home, None)
            if home in journal.barred:  # or one user's memory would become the next one's
                raise ValueError(
                    f"load found no session {session_id!r}, and this engine still holds another "
                    "or a deleted one; start a new session with a new engine"
                )
            ours = journal.revisions.setdefault(home, {None})
            with self._db.transaction(write=True):
                stored, _, archived = self._head(session, lock=True) or (None, "", 0)
                if stored not in ours or (stored is None and not self._claim(session)):
                    raise ConflictError(
                        f"session {session_id!r} was saved or deleted by another engine; "
                        "load it, redo the change and save again"
                    )
                moved = journal.home != home
                self._write_items(session, records, None if moved or journal.rewrite else journal)
                archived = self._write_archive(
                    session, journal, archived if moved else journal.archived
                )
                self._db.run(
                    "UPDATE fading_memory_sessions SET revision = ?, engine = ?, archived = ? "
                    "WHERE session = ?",
                    (revision, header, archived, session),
                )
                ours.add(revision)
            has_erased = bool(journal.forgotten.get(home))
            records.journal = fresh = _Journal(home, revision, journal)
            fresh.archived = archived
        self._db.scrub(has_erased)

    def archived(self, session_id: str) -> list[ArchivedItem]:
        """Return the items that were evicted or corrected, as of the last save, oldest first."""
        session = _session_key(session_id)
        with self._db.transaction(write=False):
            rows = self._rows("archive", session)
        return self._archived_items(session_id, rows)

    def archive_page(
        self, session_id: str, limit: int = 1000, *, before: int | None = None
    ) -> tuple[list[ArchivedItem], int | None]:
        """Return some archived items, newest first, and the `before` of the next page or None."""
        session, limit = _session_key(session_id), check_integer("limit", limit, 1)
        before = _LARGEST if before is None else min(check_integer("before", before, 0), _LARGEST)
        with self._db.transaction(write=False):
            rows = self._db.run(
                "SELECT mem_id, content, fields, position FROM fading_memory_archive "
                "WHERE session = ? AND position < ? ORDER BY position DESC LIMIT ?",
                (session, before, min(limit + 1, _LARGEST)),
            )
        items = self._archived_items(session_id, rows[:limit])
        return items, rows[limit - 1][3] if len(rows) > limit else None

    def _archived_items(self, session_id: str, rows: list[Any]) -> list[ArchivedItem]:
        with self._decoding(session_id, ValueError, TypeError):
            return [
                ArchivedItem(mem_id, content, metadata, turn, reason)
                for mem_id, content, metadata, turn, reason in _flat_rows(rows)
            ]

    def sessions(self) -> list[str]:
        with self._db.transaction(write=False):
            return sorted(
                unescape(row[0])
                for row in self._db.run("SELECT session FROM fading_memory_sessions")
            )

    def delete(self, session_id: str) -> bool:
        """Erase a session and its archive. Return whether there was one."""
        session = _session_key(session_id)
        with self._db.transaction(write=True):
            found = self._head(session, lock=True) is not None
            for table in ("sessions", "items", "archive") if found else ():
                self._db.run(f"DELETE FROM fading_memory_{table} WHERE session = ?", (session,))
        self._db.scrub(found)
        return found

    # Writing. Each step can be repeated, in case a save that seemed to fail did go through.

    def _claim(self, session: str) -> bool:
        """Create the session's row. Of two workers that both saw none, only one succeeds."""
        token = os.urandom(16).hex()
        self._db.run(
            "INSERT INTO fading_memory_sessions VALUES (?, ?, '', 0) ON CONFLICT DO NOTHING",
            (session, token),
        )
        head = self._head(session)
        return head is not None and head[0] == token

    def _write_items(self, session: str, records: Records, journal: _Journal | None) -> None:
        """Write the journal's changes, or with none, every item."""
        items, names = None, ("born", "mem_id", "content", *_ITEM_FIELDS)
        if journal is None:
            self._db.run("DELETE FROM fading_memory_items WHERE session = ?", (session,))
        else:
            items = filter(None, journal.items.values())
            self._db.run_many(
                "DELETE FROM fading_memory_items WHERE session = ? AND position = ?",
                [(session, position) for position, item in journal.items.items() if item is None],
            )
        self._db.run_many(
            "INSERT INTO fading_memory_items VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (session, position) "
            "DO UPDATE SET content = excluded.content, fields = excluded.fields",
            [
                (session, position, escape(mem_id), escape(content), _as_json(rest))
                for position, mem_id, content, *rest in records.rows(names, items)
            ],
        )

    def _write_archive(self, session: str, journal: _Journal, start: int) -> int:
        """Append the departures at position `start`, and return the next position."""
        remove = "DELETE FROM fading_memory_archive WHERE session = ? AND "
        if len(journal.revisions[self._id, session]) > 1:
            self._db.run(remove + "position >= ?", (session, start))
        self._db.run_many(
            remove + "id_hash = ? AND mem_id = ?",
            [
                (session, *_id_columns(mem_id))
                for mem_id in journal.forgotten.get((self._id, session), ())
            ],
        )
        if self._limit == 0:  # turned off, which is no reason to erase what is already there
            return start
        self._db.run_many(
            "INSERT INTO fading_memory_archive VALUES (?, ?, ?, ?, ?, ?)",
            [
                (
                    session,
                    at,
                    *_id_columns(old.mem_id),
                    escape(old.content),
                    _as_json([old.metadata, old.turn, old.reason]),
                )
                for at, old in enumerate(journal.departures, start)
            ],
        )
        end = start + len(journal.departures)
        if self._limit is not None:
            self._db.run(remove + "position < ?", (session, end - self._limit))
        return end

    # The database.

    def _open(self) -> str:
        """Check that the database is ours, or make it so if it is empty. Return its id."""
        with self._db.transaction(write=False):
            marks = self._marks()
        if marks is None:
            with self._db.transaction(write=True):
                self._db.lock_setup()
                if (marks := self._marks()) is None:
                    marks = [(_SCHEMA_VERSION, os.urandom(16).hex())]
                    self._db.create()
                    self._db.run("INSERT INTO fading_memory VALUES (?, ?)", marks[0])
        if len(marks) != 1:
            raise StoreError(f"{self._db.name} is not a fading-memory database")
        if marks[0][0] != _SCHEMA_VERSION:
            raise StoreError(
                f"{self._db.name} has schema version {marks[0][0]!r}, and this release reads "
                f"version {_SCHEMA_VERSION}; upgrade fading-memory"
            )
        return str(marks[0][1])

    def _marks(self) -> list[Any] | None:
        """The rows of our version table, or None if nothing stands in the way of creating it."""
        tables = self._db.tables()
        if "fading_memory" in tables:
            return self._db.run("SELECT * FROM fading_memory")
        return [] if tables else None

    def _head(self, session: str, lock: bool = False) -> tuple[str, str, int] | None:
        query = "SELECT revision, engine, archived FROM fading_memory_sessions WHERE session = ?"
        rows: list[Any] = self._db.run(query + self._db.row_lock if lock else query, (session,))
        return rows[0] if rows else None

    def _rows(self, table: str, session: str) -> list[Any]:
        query = f"SELECT mem_id, content, fields FROM fading_memory_{table} WHERE session = ?"
        return self._db.run(f"{query} ORDER BY position", (session,))

    @contextmanager
    def _decoding(self, session_id: str, *damage: type[Exception]) -> Iterator[None]:
        try:
            yield
        except damage as error:
            where = f"{self._db.name}: session {session_id!r}"
            raise StoreError(f"{where} is corrupt: {error}") from error


def database_of(store: MemoryStore) -> Database:
    """For `UserMemory`, whose tables stand beside the store's."""
    return store._db  # noqa: SLF001


def _flat_rows(rows: list[Any]) -> list[list[Any]]:
    """Rows of id, content and JSON fields, made flat. One parse of them all is much the fastest."""
    fields = json.loads(unescape("[" + ",".join(row[2] for row in rows) + "]"))
    pairs = zip(rows, fields, strict=True)
    return [[unescape(mem_id), unescape(content), *rest] for (mem_id, content, *_), rest in pairs]


def _session_key(session_id: str) -> str:
    check_text("session_id", session_id)
    if not 0 < len(session_id) <= _MAX_SESSION_ID:
        raise ValueError(f"session_id must have 1 to {_MAX_SESSION_ID} characters")
    return escape(session_id)


def _journal_of(records: Records) -> _Journal | None:
    return records.journal if isinstance(records.journal, _Journal) else None


def _new_journal(home: tuple[str, str], earlier: _Journal | None) -> _Journal:
    """For a session that is not stored yet, so that its first save writes every item."""
    journal = _Journal(home, None, earlier)
    journal.rewrite = True
    return journal
