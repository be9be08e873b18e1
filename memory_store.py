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
    EngineAccess,
    MemoryEngine,
    MemoryItem,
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
# An item's `fields` column is a JSON list of these. In the archive it is [metadata, turn, reason].
_ITEM_FIELDS = tuple(
    """registered_turn last_turn born written touch pinned metadata recalls stability score
    recalled_turn deadline priority faded""".split()
)
_STORE_LOG = logging.getLogger("memory_store")
_SETUP_LOCK = zlib.crc32(b"fading_memory")
_MAX_SESSION_ID = 256
_MAX_BIGINT = 2**63 - 1

_Location = tuple[str, str]  # a store's id, and a session's key in it


class StoreError(Exception):
    """The database could not be used. Nothing was changed, and a later save writes it all."""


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
    """Write NUL and lone surrogates, which databases reject in text, and ␛ itself as ␛XXXX."""
    return re.sub("[\0\ud800-\udfff␛]", lambda match: f"␛{ord(match[0]):04x}", text)


def unescape(text: str) -> str:
    return re.sub("␛(.{4})", lambda match: chr(int(match[1], 16)), text) if "␛" in text else text


def _as_json(value: Any) -> str:
    return escape(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")))


def _id_columns(mem_id: str) -> tuple[int, str]:
    escaped = escape(mem_id)
    return zlib.crc32(escaped.encode()), escaped


class _Journal:
    """An engine's unsaved changes since its last load or save. It is pickled with the engine."""

    is_used = False  # whether the engine has been written to since then

    def __init__(
        self, home: _Location, revision: str | None, earlier: _Journal | None, archived: int = 0
    ) -> None:
        self.home = home  # the session of that load or save
        self.archived = archived  # archive rows ever written, and so the position of the next
        self.rewrite = revision is None  # whether the next save must write every item
        self.items: dict[int, MemoryItem | None] = {}  # changed rows by position; None if deleted
        self.departures: list[ArchivedItem] = []  # rows to append to the archive
        # For optimistic locking: the revisions of each session that this engine may overwrite.
        # A failed save adds one, because a commit can succeed and its reply still be lost.
        self.revisions: dict[_Location, set[str | None]] = {}
        # Ids to erase from each session's archive. Saving to another session does not clear them.
        self.forgotten: dict[_Location, set[str]] = {}
        # Sessions that `load` did not find while the engine held another one. `save` refuses them.
        self.barred: set[_Location] = set()
        if earlier:
            self.revisions = dict(earlier.revisions)
            self.forgotten = earlier.forgotten
            self.barred = earlier.barred - {home}
        self.revisions[home] = {revision}
        self.forgotten[home] = set()

    def holds_another(self, home: _Location) -> bool:
        """Return whether the engine's contents belong to some other or deleted session."""
        was_stored = any(revision for known in self.revisions.values() for revision in known)
        return was_stored or (self.is_used and home != self.home)

    def changed(self, position: int, item: MemoryItem) -> None:
        self.items[position] = item
        self.is_used = True

    def left(self, position: int, item: MemoryItem, turn: int, reason: str) -> None:
        if reason != "corrected":
            self.items[position] = None
        self.departures.append(ArchivedItem(item.mem_id, item.content, item.metadata, turn, reason))

    def forgot(self, position: int | None, mem_id: str) -> None:
        if position is not None:
            self.items[position] = None
        self.departures = [old for old in self.departures if old.mem_id != mem_id]
        for ids in self.forgotten.values():
            ids.add(mem_id)

    def replaced(self) -> None:
        self.rewrite = self.is_used = True


# ---- The databases -----------------------------------------------------------------------------


class Database:
    """Runs statements in transactions, and turns the driver's errors into `StoreError`."""

    row_lock = ""  # the suffix of a SELECT that locks its rows
    clustered = " WITHOUT ROWID"  # the suffix for a table that is only read by its primary key
    failures: Any = Exception  # the driver's base exception

    def __init__(self, name: str, connection: Any) -> None:
        self.name = name
        self.connection = connection
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_closed = False

    def run(self, sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with closing(self._cursor()) as cursor:
            cursor.execute(self._in_dialect(sql), values)
            rows = cursor.fetchall() if sql.startswith(("SELECT", "PRAGMA")) else []
        if rows and type(rows[0]) is not tuple:  # from one of psycopg2's dict cursors
            return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]
        return list(rows)

    def run_many(self, sql: str, rows: list[Any]) -> None:
        if rows:
            with closing(self._cursor()) as cursor:
                cursor.executemany(self._in_dialect(sql), rows)

    def check_process(self) -> None:
        """Refuse use after a fork. Call it before locking: a fork copies locks that are held."""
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
            self._check_idle()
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

    def _in_dialect(self, sql: str) -> str:
        return sql

    def _check_idle(self) -> None:
        """Refuse a connection on which its owner has a transaction open."""

    def _begin(self, write: bool) -> None:
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")

    def _end(self, how: str) -> None:
        self.run(how.upper())

    def _release(self) -> None:
        """Close what the store itself opened."""

    def tables(self) -> list[str]:
        """Return our tables, and any others that show the database belongs to something else."""
        return [name for (name,) in self.run("SELECT name FROM sqlite_master")]

    def has_table(self, name: str) -> bool:
        return name in self.tables()

    def create(self) -> None:
        for statement in _SCHEMA:
            self.run(statement)

    def lock_setup(self) -> None:
        """Take a lock, so that workers that start together create the tables only once."""

    def scrub(self, has_erased: bool) -> None:
        """After a commit, remove copies of erased text from the write-ahead log, if possible."""

    def rebuild(self) -> None:
        """Scrub, and also remove stale copies of moved rows. It rewrites the whole database."""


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
        self._needs_scrub = False
        self._timeout_ms = round(timeout * 1000)
        with self.errors():
            self.connection = sqlite3.connect(
                path, timeout=timeout, isolation_level=None, check_same_thread=False
            )
            self.run("PRAGMA secure_delete = ON")  # or erased text stays in free pages

    def scrub(self, has_erased: bool) -> None:
        """In WAL mode, old pages stay in the -wal file until a checkpoint truncates it."""
        with self._lock:
            self._needs_scrub |= has_erased
            if self._needs_scrub:
                wait_ms = self._timeout_ms if has_erased else 0  # a retry must not block
                with suppress(sqlite3.Error):  # the erasure itself has been committed
                    self._needs_scrub = not self._truncate_wal(wait_ms)
            if self._needs_scrub and has_erased:
                _STORE_LOG.warning("%s-wal is in use, and keeps erased text for now", self.name)

    def rebuild(self) -> None:
        with self._lock:
            try:
                self.run("VACUUM")
            except sqlite3.Error as error:  # the erasure itself has been committed
                _STORE_LOG.warning("%s may keep erased text until a VACUUM: %s", self.name, error)
            self.scrub(has_erased=True)

    def _truncate_wal(self, wait_ms: int) -> bool:
        self.run(f"PRAGMA busy_timeout = {wait_ms}")
        try:
            ((is_busy, _, _),) = self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.run(f"PRAGMA busy_timeout = {self._timeout_ms}")
        return not is_busy

    def _release(self) -> None:
        self.scrub(has_erased=False)
        self.connection.close()


_ONE_SCHEMA = "fading-memory: for this schema alone"  # a table comment; tables from 0.1 lack it


def _first_schema(search_path: str) -> str:
    """Return the path's first schema: in lower case unless quoted, and cut to 63 characters."""
    quoted = re.match(r'\s*"((?:[^"]|"")*)"', search_path)
    name = quoted[1].replace('""', '"') if quoted else search_path.split(",")[0].strip().lower()
    return name[:63]


class _PostgreSQL(Database):
    row_lock = " FOR UPDATE"
    clustered = ""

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
        self._timeout_ms = str(max(1, round(timeout * 1000)))
        self._is_psycopg3 = hasattr(connection, "row_factory")
        self._opened_in: str | None = None  # the current schema when the store was opened
        self._schemas: list[str] = []  # on the connection's own search path

    def _cursor(self) -> Any:
        if not self._is_psycopg3:
            return self.connection.cursor()
        cursor = self.connection.cursor(row_factory=lambda _: tuple)
        if type(cursor).__name__ == "RawCursor":  # it takes other placeholders
            return sys.modules["psycopg"].Cursor(self.connection, row_factory=lambda _: tuple)
        return cursor

    def _in_dialect(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def _autocommits(self) -> bool:
        return getattr(self.connection, "autocommit", False) is True

    def _synced(self) -> Any:
        """Return a context that, in psycopg's pipeline mode, syncs on entry and on exit."""
        is_piped = self._is_psycopg3 and self.connection.pgconn.pipeline_status
        return self.connection.pipeline() if is_piped else nullcontext()

    def _check_idle(self) -> None:
        with self._synced():
            info = getattr(self.connection, "info", None)
            if getattr(info, "transaction_status", 0) in (2, 3):  # psycopg's INTRANS and INERROR
                raise StoreError(
                    "the connection is inside a transaction; commit or roll back first"
                )

    def _begin(self, write: bool) -> None:
        statement = "BEGIN" if self._autocommits() else "SET TRANSACTION"
        isolation = "READ COMMITTED" if write else "REPEATABLE READ"
        self.run(f"{statement} ISOLATION LEVEL {isolation}")
        # Narrow the search path to the current schema, so that no name resolves to another's table.
        ((path, schemas, table, _, _),) = self.run(
            "SELECT current_setting('search_path') AS a, current_schemas(false)::text[] AS b, "
            "to_regclass(quote_ident(current_schema()) || '.fading_memory') AS c, "
            "set_config('search_path', COALESCE(quote_ident(current_schema()), ''), true) AS d, "
            "set_config('lock_timeout', ?, true) AS e",
            (self._timeout_ms,),
        )
        if isinstance(path, bytes):  # psycopg decodes nothing in SQL_ASCII, which setup refuses
            return
        self._schemas = schemas
        schema = schemas[0] if schemas else None
        first = _first_schema(path)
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
            # A failed pipeline skips every statement, including a rollback, until it is synced.
            with suppress(self.failures), self._synced():
                pass
        with self._synced():
            if self._autocommits():
                super()._end(how)
            else:
                getattr(self.connection, how)()

    def tables(self) -> list[str]:
        """Return those in the current schema. Raise if 0.1 left tables elsewhere on the path."""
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

    `archive_limit` is the most archived items kept per session: None for all, 0 for none.
    `timeout` is how many seconds to wait for another worker's lock. A connection that you pass
    stays yours to close, and must not be inside a transaction when the store uses it.
    """

    def __init__(
        self, database: Any, *, archive_limit: int | None = None, timeout: float = 30.0
    ) -> None:
        if archive_limit is not None:
            archive_limit = check_integer("archive_limit", archive_limit, 0)
        self._limit = archive_limit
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
        with EngineAccess(engine) as access:
            with self._db.transaction(write=False):
                head = self._head(session)
                rows = self._rows("items", session)
            home = (self._id, session)
            earlier = _journal_of(access)
            if head is None:
                if earlier and earlier.holds_another(home):
                    earlier.barred.add(home)
                elif not earlier or earlier.home != home:
                    access.journal = _Journal(home, None, earlier)
                return False
            revision, header_json, archived = head
            with self._decoding(session_id, ValueError, TypeError):
                header = dict(json.loads(unescape(header_json)))
                rows = _flat_rows(rows)
            with self._decoding(session_id, DamagedState):
                access.restore(header, ("mem_id", "content", *_ITEM_FIELDS), rows)
            access.journal = _Journal(home, revision, earlier, archived)
            return True

    def save(self, session_id: str, engine: MemoryEngine) -> None:
        """Write the changes in one transaction. Raise `ConflictError` if another worker saved."""
        session = _session_key(session_id)
        home = (self._id, session)
        revision = os.urandom(16).hex()
        self._db.check_process()
        with EngineAccess(engine) as access:
            header = _as_json(access.header())
            access.journal = journal = _journal_of(access) or _Journal(home, None, None)
            if home in journal.barred:  # or one user's memory would become the next one's
                raise ValueError(
                    f"load found no session {session_id!r}, and this engine still holds another "
                    "or a deleted one; start a new session with a new engine"
                )
            expected = journal.revisions.setdefault(home, {None})
            with self._db.transaction(write=True):
                stored, _, archived = self._head(session, lock=True) or (None, "", 0)
                if stored not in expected or (stored is None and not self._claim(session)):
                    raise ConflictError(
                        f"session {session_id!r} was saved or deleted by another engine; "
                        "load it, redo the change and save again"
                    )
                is_same_session = journal.home == home
                is_incremental = is_same_session and not journal.rewrite
                self._write_items(session, access, journal if is_incremental else None)
                start = journal.archived if is_same_session else archived
                archived = self._write_archive(session, journal, start)
                self._db.run(
                    "UPDATE fading_memory_sessions SET revision = ?, engine = ?, archived = ? "
                    "WHERE session = ?",
                    (revision, header, archived, session),
                )
                expected.add(revision)
            has_erased = bool(journal.forgotten.get(home))
            access.journal = _Journal(home, revision, journal, archived)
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
        session = _session_key(session_id)
        limit = check_integer("limit", limit, 1)
        before = _MAX_BIGINT if before is None else check_integer("before", before, 0)
        with self._db.transaction(write=False):
            rows = self._db.run(
                "SELECT mem_id, content, fields, position FROM fading_memory_archive "
                "WHERE session = ? AND position < ? ORDER BY position DESC LIMIT ?",
                (session, min(before, _MAX_BIGINT), min(limit + 1, _MAX_BIGINT)),
            )
        items = self._archived_items(session_id, rows[:limit])
        next_before = rows[limit - 1][3] if len(rows) > limit else None
        return items, next_before

    def _archived_items(self, session_id: str, rows: list[Any]) -> list[ArchivedItem]:
        with self._decoding(session_id, ValueError, TypeError):
            return [ArchivedItem(*row) for row in _flat_rows(rows)]

    def sessions(self) -> list[str]:
        with self._db.transaction(write=False):
            rows = self._db.run("SELECT session FROM fading_memory_sessions")
        return sorted(unescape(session) for (session,) in rows)

    def delete(self, session_id: str) -> bool:
        """Erase a session and its archive. Return whether there was one."""
        session = _session_key(session_id)
        with self._db.transaction(write=True):
            found = self._head(session, lock=True) is not None
            if found:
                for table in ("sessions", "items", "archive"):
                    self._db.run(f"DELETE FROM fading_memory_{table} WHERE session = ?", (session,))
        self._db.scrub(found)
        return found

    # Writing. Each step is idempotent, in case a save that seemed to fail was in fact committed.

    def _claim(self, session: str) -> bool:
        """Create the session's row. Of two workers that both saw none, only one succeeds."""
        token = os.urandom(16).hex()
        self._db.run(
            "INSERT INTO fading_memory_sessions VALUES (?, ?, '', 0) ON CONFLICT DO NOTHING",
            (session, token),
        )
        head = self._head(session)
        return head is not None and head[0] == token

    def _write_items(self, session: str, access: EngineAccess, journal: _Journal | None) -> None:
        """Write the journal's changes, or every item if there is no journal."""
        names = ("born", "mem_id", "content", *_ITEM_FIELDS)
        items = None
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
                for position, mem_id, content, *rest in access.rows(names, items)
            ],
        )

    def _write_archive(self, session: str, journal: _Journal, start: int) -> int:
        """Erase forgotten ids, append new rows at `start`, and return the next position."""
        home = (self._id, session)
        delete = "DELETE FROM fading_memory_archive WHERE session = ? AND "
        if len(journal.revisions[home]) > 1:  # a failed save may have written these rows already
            self._db.run(delete + "position >= ?", (session, start))
        forgotten = [(session, *_id_columns(mem_id)) for mem_id in journal.forgotten.get(home, ())]
        self._db.run_many(delete + "id_hash = ? AND mem_id = ?", forgotten)
        if self._limit == 0:  # archiving is off, but existing rows stay
            return start
        rows = []
        for position, old in enumerate(journal.departures, start):
            fields = _as_json([old.metadata, old.turn, old.reason])
            rows.append((session, position, *_id_columns(old.mem_id), escape(old.content), fields))
        self._db.run_many("INSERT INTO fading_memory_archive VALUES (?, ?, ?, ?, ?, ?)", rows)
        end = start + len(rows)
        if self._limit is not None:
            self._db.run(delete + "position < ?", (session, end - self._limit))
        return end

    # The database.

    def _open(self) -> str:
        """Check the schema, or create it in an empty database. Return the store's id."""
        with self._db.transaction(write=False):
            rows = self._version_rows()
        if rows is None:
            with self._db.transaction(write=True):
                self._db.lock_setup()
                rows = self._version_rows()  # another worker may have created it meanwhile
                if rows is None:
                    rows = [(_SCHEMA_VERSION, os.urandom(16).hex())]
                    self._db.create()
                    self._db.run("INSERT INTO fading_memory VALUES (?, ?)", rows[0])
        if len(rows) != 1:
            raise StoreError(f"{self._db.name} is not a fading-memory database")
        if rows[0][0] != _SCHEMA_VERSION:
            raise StoreError(
                f"{self._db.name} has schema version {rows[0][0]!r}, and this release reads "
                f"version {_SCHEMA_VERSION}; upgrade fading-memory"
            )
        return str(rows[0][1])

    def _version_rows(self) -> list[Any] | None:
        """Return the version table's rows: [] in a foreign database, and None in an empty one."""
        tables = self._db.tables()
        if "fading_memory" in tables:
            return self._db.run("SELECT * FROM fading_memory")
        return [] if tables else None

    def _head(self, session: str, lock: bool = False) -> tuple[str, str, int] | None:
        """Return the session's revision, the engine's header as JSON, and the archive's end."""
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
    """Return the store's database, in which `UserMemory` keeps its own tables."""
    return store._db  # noqa: SLF001


def _flat_rows(rows: list[Any]) -> list[list[Any]]:
    """Decode (id, content, JSON fields) into flat rows, with one JSON parse for speed."""
    fields = json.loads(unescape("[" + ",".join(row[2] for row in rows) + "]"))
    pairs = zip(rows, fields, strict=True)
    return [[unescape(mem_id), unescape(content), *rest] for (mem_id, content, *_), rest in pairs]


def _session_key(session_id: str) -> str:
    check_text("session_id", session_id)
    if not 0 < len(session_id) <= _MAX_SESSION_ID:
        raise ValueError(f"session_id must have 1 to {_MAX_SESSION_ID} characters")
    return escape(session_id)


def _journal_of(access: EngineAccess) -> _Journal | None:
    return access.journal if isinstance(access.journal, _Journal) else None
