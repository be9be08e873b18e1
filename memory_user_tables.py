"""The SQL behind `UserMemory`: the inverted index, the queries, the schema and the vectors.

Some columns are named differently from their fields: `place` is a passage id, `standing` a rule
strength, `wording` a text id and `mark` a hash.
"""

from __future__ import annotations

import heapq
import json
import operator
import re
import secrets
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any, Literal, NamedTuple

from memory_engine import ScoringError, unit_vectors
from memory_store import Database, StoreError, escape, unescape
from memory_user_records import (
    ID_PREFIXES,
    NO_PASSAGE,
    PINNED,
    SESSION_PASSAGES,
    Record,
    Thread,
    fingerprint,
    in_utc,
    stored_name,
    tombstone_hash,
    utc_now,
)

__all__: list[str] = []  # for the library's own use


# ---- The inverted index -------------------------------------------------------------------------
#
# A row holds one term's postings for one block of passage ids. So a write touches only the newest
# block, however much came before, and a read takes one row for each term and block.

_BLOCK_PASSAGES = 256
_MOST_PARAMETERS = 500


class Posting(NamedTuple):
    passage_id: int
    frequency: int  # of the term in the passage
    length: int  # of the passage, in terms; negative for a reply
    offset: int  # of the passage from the start of its session

    @property
    def is_reply(self) -> bool:
        return self.length < 0

    @property
    def session(self) -> int:
        return self.passage_id - self.offset


class PostingList:
    """One term's postings, kept as text so that only the newest need be parsed."""

    def __init__(self, postings: str = "") -> None:
        self._postings = postings
        self.total = postings.count(";")

    def newest(self, most: int | None = None) -> list[Posting]:
        entries = self._postings.split(";")[:-1][-(most or 0) :]
        try:
            numbers = iter(json.loads(f"[{','.join(entries)}]"))
        except ValueError:
            raise StoreError("this user's index is damaged") from None
        return list(map(Posting, numbers, numbers, numbers, numbers))


def _passage_terms(passage: Sequence[Record]) -> Counter[str]:
    """The sender's name is indexed too, so that a query can ask what somebody said."""
    terms = Counter(passage[0].name_terms)
    for record in passage:
        terms.update(record.terms)
    return terms


def _posting_text(posting: Iterable[int]) -> str:
    return "{},{},{},{};".format(*posting)


class StoredIndex:
    def __init__(self, db: Database, owner: int) -> None:
        self._db = db
        self._owner = owner

    def add(self, passages: Iterable[Sequence[Record]]) -> int:
        """Index passages, and return their total length in terms."""
        rows = defaultdict[tuple[int, str], str](str)
        total = 0
        for passage in passages:
            first = passage[0]
            terms = _passage_terms(passage)
            length = terms.total()
            total += length
            if first.voice == "reply":
                length = -length
            block = first.passage_id // _BLOCK_PASSAGES
            offset = first.passage_id - first.session
            for term, frequency in terms.items():
                rows[block, term] += _posting_text((first.passage_id, frequency, length, offset))
        self._append(rows)
        return total

    def _append(self, rows: dict[tuple[int, str], str]) -> None:
        self._db.run_many(
            "INSERT INTO fading_user_index VALUES (?, ?, ?, ?) ON CONFLICT (owner, block, term) "
            "DO UPDATE SET postings = fading_user_index.postings || excluded.postings",
            [(self._owner, *key, postings) for key, postings in sorted(rows.items())],
        )

    def remove(self, passages: Iterable[Sequence[Record]]) -> int:
        """Remove passages from the index, and return their total length in terms."""
        blocks = defaultdict[int, Counter[str]](Counter)
        removed = set()
        for passage in passages:
            blocks[passage[0].passage_id // _BLOCK_PASSAGES].update(_passage_terms(passage))
            removed.add(passage[0].passage_id)
        for block, terms in blocks.items():
            rows = {}
            for term, postings in self._read(terms, [block]).items():
                kept = [each for each in postings.newest() if each.passage_id not in removed]
                rows[block, term] = "".join(map(_posting_text, kept))
            self._db.run_many(
                "DELETE FROM fading_user_index WHERE owner = ? AND block = ? AND term = ?",
                [(self._owner, *key) for key in rows],
            )
            self._append({key: text for key, text in rows.items() if text})
        return sum(terms.total() for terms in blocks.values())

    def postings(self, terms: Collection[str], stop: int) -> dict[str, PostingList]:
        """The posting lists of those terms that are indexed. `stop` is the next passage id."""
        return self._read(terms, range(stop // _BLOCK_PASSAGES + 1))

    def _read(self, terms: Collection[str], blocks: Iterable[int]) -> dict[str, PostingList]:
        found = defaultdict[str, str](str)
        wanted = list(terms)
        where = f"owner = ? AND block IN ({', '.join(map(str, blocks))})"
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = (
                f"SELECT term, postings FROM fading_user_index WHERE {where} "
                f"AND term IN ({_placeholders(len(some))}) ORDER BY block"
            )
            for term, postings in self._db.run(query, (self._owner, *some)):
                found[term] += postings
        return {term: PostingList(postings) for term, postings in found.items()}


# ---- Queries ------------------------------------------------------------------------------------

_RECORD_FIELDS = [field.name for field in fields(Record)]
_COLUMNS = list(map(stored_name, _RECORD_FIELDS))
_values_of = operator.attrgetter("at", "text_id", *_RECORD_FIELDS)
_LABELS = ("conversation", "project", "key", "branch")
_SESSION_SECONDS = timedelta(days=30).total_seconds()  # for which a hook's state is kept
_NEWEST_FIRST = "at DESC, place DESC, part DESC"


def users_in(db: Database) -> list[str]:
    with db.transaction(write=False):
        query = "SELECT name FROM fading_user WHERE passages > 0"
        rows = db.run(query) if db.has_table("fading_user") else []
    return sorted(unescape(name) for (name,) in rows)


def sql_list(numbers: Iterable[int]) -> str:
    """A literal list for `IN`, since there may be more integers than a driver takes parameters."""
    return f"({', '.join(f'{number:d}' for number in numbers) or 'NULL'})"


def _placeholders(count: int) -> str:
    return ", ".join("?" * count)


@dataclass
class UserRow:
    """A row of `fading_user`."""

    owner: int = 0  # the user's key in the other tables: random, and new after an erasure
    next_passage_id: int = 0
    passages: int = 0  # these three are totals
    terms: int = 0
    tokens: int = 0
    dimensions: int = 0  # of the user's vectors
    embedded: int = 0  # every record before this passage id has its vector
    origin: int = 0  # the fingerprint of the export that it was restored from


class Tombstone(NamedTuple):
    """What remains of a forgotten record. The times are Unix seconds."""

    digest: int
    passage_id: int
    part: int
    said: float
    forgotten: float


class Progress(NamedTuple):
    """How much of a conversation has been stored."""

    seen: Sequence[str] = ()  # the digests of its turns
    passage_id: int = NO_PASSAGE  # of its last record
    at: float | None = None  # the time of its latest turn; None before schema 3
    name: str | None = None  # the id that we generated, if it came with none
    exchange: int = NO_PASSAGE  # the passage id at which its last exchange starts


_PROGRESS_COLUMNS = list(map(stored_name, Progress._fields))
_USER_COLUMNS = [stored_name(field.name) for field in fields(UserRow)]


# What became of a log's message. These rows hold only a hash, and outlast an erasure.
SeenState = Literal["stored", "off", "erased"]


class Repository(NamedTuple):
    id: str  # from the id file in its .git
    project: str  # the label of its memories
    origin: str
    folder: str  # where it was last seen


class Session(NamedTuple):
    """What the hook knows of a coding agent's session."""

    # These names are stored, as the keys of a JSON object.
    conversation: str | None = None  # the id that it is stored under
    project: str = ""
    folder: str = ""  # that it started in
    transcript: str = ""  # a path
    offset: int = 0  # how many bytes of the transcript have been read
    check: int = 0  # a checksum of the bytes just before that offset
    last_id: str = ""  # of the last line read
    stored_to: Sequence[int] = (0, 0)  # the offset and checksum reached under schema 2
    secrets: Sequence[Sequence[int]] = ()  # the offset and length of each, in the transcript
    was_off: bool = False  # whether the memory was switched off at its last prompt
    given: Sequence[str] = ()  # the ids of the memories already added to its context


def _session_from(state: str) -> Session:
    stored = json.loads(unescape(state))
    if isinstance(stored, list):  # schema 2. The transcript is read again, to hash what is stored
        conversation, offset, checksum, given = stored
        return Session(conversation, stored_to=[offset, checksum], given=given)
    return Session(**stored)


def _escaped(value: Any) -> Any:
    return escape(value) if isinstance(value, str) else value


def _record_from(row: Sequence[Any]) -> Record:
    record = Record(*row)
    try:
        record.text = unescape(record.text)
        record.name = unescape(record.name)
        for name in _LABELS:
            if getattr(record, name):
                setattr(record, name, unescape(getattr(record, name)))
        for time in (record.time, record.expires or record.time):
            datetime.fromisoformat(time)
    except (TypeError, ValueError):
        raise StoreError(f"the stored memory at place {record.passage_id} is damaged") from None
    return record


class UserTables:
    """One user's rows, within one transaction.

    With a `project`, queries return its records and those with no project. With "", they return
    only those with no project, and with None, all.
    """

    def __init__(self, db: Database, user_id: str, user: UserRow, project: str | None) -> None:
        self.db = db
        self.user_id = user_id
        self.user = user
        self.project = project
        self.index = StoredIndex(db, user.owner)

    @property
    def unfiltered(self) -> UserTables:
        """The same tables with every project in view, for the index, the vectors and an export."""
        return UserTables(self.db, self.user_id, self.user, None)

    def _run(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        """Run a statement whose first parameter is the owner, which this supplies."""
        return self.db.run(sql, (self.user.owner, *map(_escaped, values)))

    def _select(self, where: str, *values: Any) -> list[Record]:
        if self.project is not None:
            where = f"COALESCE(project, ?) = ? AND {where}"
            values = (self.project, self.project, *values)
        query = f"SELECT {', '.join(_COLUMNS)} FROM {RECORDS} WHERE owner = ? AND {where}"
        return list(map(_record_from, self._run(query, *values)))

    def other_sessions(self) -> set[int]:
        """The sessions that belong to other projects."""
        query = f"SELECT DISTINCT session FROM {RECORDS} WHERE owner = ? AND project IS NOT NULL"
        if self.project is None:
            return set()
        return {session for (session,) in self._run(f"{query} AND project <> ?", self.project)}

    def session_sizes(self) -> dict[int, int]:
        """The tokens of each of this project's sessions."""
        query = (
            f"SELECT session, SUM(tokens) FROM {RECORDS} WHERE owner = ? AND project IS NOT NULL"
        )
        rows = self._run(f"{query} AND project = ? GROUP BY session", self.project or "")
        return {session: int(tokens) for session, tokens in rows}

    def has_own_records(self) -> bool:
        """Whether any record has this project's label."""
        query = f"SELECT 1 FROM {RECORDS} WHERE owner = ? AND project IS NOT NULL AND project = ?"
        return bool(self.project and self._run(f"{query} LIMIT 1", self.project))

    def in_passages(self, passage_ids: Iterable[int]) -> list[Record]:
        return self._select(f"place IN {sql_list(passage_ids)} ORDER BY place, part")

    def not_yet_embedded(self) -> list[Record]:
        """The records of every project that may lack a vector. Replies never get one."""
        where = "place >= ? AND place < ? AND wording IS NOT NULL ORDER BY place, part"
        return self.unfiltered._select(where, self.user.embedded, self.user.next_passage_id)  # noqa: SLF001

    def with_text_ids(self, text_ids: Iterable[int], top_only: bool = False) -> list[Record]:
        where = f"wording IS NOT NULL AND wording IN {sql_list(text_ids)}"
        return self._select(f"{where} AND layer = 'top'" if top_only else where)

    def of_thread(self, thread: Thread) -> list[Record]:
        """Every layer, in the order in which they were stored."""
        project, name = thread
        if isinstance(name, str):
            found = self._select("conversation = ? ORDER BY place, part", name)
        else:
            where = "place >= ? AND place < ? AND session = ? ORDER BY place, part"
            found = self._select(where, name, name + 2 * SESSION_PASSAGES, name)
        return [record for record in found if record.project == project]

    def passage_ids_of(self, conversation: str | None) -> set[int]:
        query = f"SELECT DISTINCT place FROM {RECORDS} WHERE owner = ? AND conversation = ?"
        return {passage_id for (passage_id,) in self._run(query, conversation)}

    def projects_of(self, conversation: str) -> set[str | None]:
        query = f"SELECT DISTINCT project FROM {RECORDS} WHERE owner = ? AND conversation = ?"
        return {project and unescape(project) for (project,) in self._run(query, conversation)}

    def top_of(self, slot: int) -> list[Record]:
        return self._select("slot = ? AND layer = 'top'", slot)

    def by_id(self, mem_id: str) -> Record | None:
        parsed = re.fullmatch(r"\w+-([0-9]{1,15})-\d+", mem_id)
        records = self.in_passages([int(parsed[1])]) if parsed else ()
        return next((record for record in records if record.mem_id == mem_id), None)

    def layers_of(self, mem_id: str) -> list[Record]:
        """A memory's layers, oldest first."""
        record = self.by_id(mem_id)
        if record is None:
            return []
        if record.slot is None:
            return [record]
        return sorted(self._select("slot = ?", record.slot), key=operator.attrgetter("order"))

    def everything(self) -> list[Record]:
        """Every layer, in the order in which they were stored."""
        return self._select("TRUE ORDER BY place, part")

    def totals(self) -> dict[str | None, tuple[int, int]]:
        """For each project, the number of its memories and of its conversations."""
        rows = self._run(
            f"SELECT project, COUNT(*) AS a, COUNT(DISTINCT conversation) AS b FROM {RECORDS} "
            "WHERE owner = ? AND layer = 'top' GROUP BY project"
        )
        return {project and unescape(project): (a, b) for project, a, b in rows}

    def newest_conversations(self, most: int) -> list[str]:
        """The ids of this project's conversations, newest first."""
        query = (
            f"SELECT conversation FROM {RECORDS} "
            "WHERE owner = ? AND project = ? AND conversation IS NOT NULL"
        )
        rows = self._run(
            f"{query} GROUP BY conversation ORDER BY MAX(at) DESC, MAX(place) DESC LIMIT ?",
            self.project,
            most,
        )
        return [unescape(name) for (name,) in rows]

    def unlabelled(self, times: Collection[float]) -> list[Record]:
        """The records with no project, from the earliest of these times to the latest."""
        return self._select("project IS NULL AND at >= ? AND at <= ?", min(times), max(times))

    def save_labels(self, records: Iterable[Record]) -> None:
        self.db.run_many(
            f"UPDATE {RECORDS} SET project = ?, conversation = ?, standing = ? "
            "WHERE owner = ? AND place = ? AND part = ?",
            [
                (
                    _escaped(r.project),
                    _escaped(r.conversation),
                    r.rule_strength,
                    r.owner,
                    *r.address,
                )
                for r in records
            ],
        )

    def pinned(self) -> list[Record]:
        where = f"standing > 0 AND standing = ? AND layer = 'top' ORDER BY {_NEWEST_FIRST}"
        return self._select(where, PINNED)

    def rules(self, most: int) -> list[Record]:
        """The pins and rules, strongest first, and newest first among equals."""
        where = f"standing > 0 AND layer = 'top' ORDER BY standing DESC, {_NEWEST_FIRST} LIMIT ?"
        return self._select(where, most)

    def newest_lasting(self, most: int) -> list[Record]:
        return self._select(f"{LASTING} AND layer = 'top' ORDER BY {_NEWEST_FIRST} LIMIT ?", most)

    def said_between(self, start: float, end: float, most: int) -> list[Record]:
        where = f"voice <> 'reply' AND at >= ? AND at < ? ORDER BY {_NEWEST_FIRST}"
        return self._select(f"{where} LIMIT ?", start, end, most)

    def weakest(self, most: int, now: str) -> list[Record]:
        """In eviction order: superseded or expired, then by rule strength, kind, repeats, age."""
        is_current = "layer = 'top' AND (expires IS NULL OR expires > ?)"
        order = f"{is_current}, standing, {LASTING}, repeats, at, place, part"
        return self._select(f"TRUE ORDER BY {order} LIMIT ?", now, most)

    def tokens_in_view(self) -> int:
        if self.project is None:
            return self.user.tokens
        query = f"SELECT COALESCE(SUM(tokens), 0) FROM {RECORDS} WHERE owner = ? AND project <> ?"
        return self.user.tokens - int(self._run(query, self.project)[0][0])

    def insert(self, records: Collection[Record]) -> None:
        """Insert and index whole passages, whose ids must be unused."""
        self.user.tokens += sum(record.tokens for record in records)
        self.db.run_many(
            f"INSERT INTO {RECORDS} VALUES ({_placeholders(len(_COLUMNS) + 2)})",
            [tuple(map(_escaped, _values_of(record))) for record in records],
        )
        passages = _passages(records)
        self.user.terms += self.index.add(passages)
        self.user.passages += len(passages)

    def update(self, records: Iterable[Record]) -> None:
        """Save the slot, layer and rule strength of stored records."""
        self.db.run_many(
            f"UPDATE {RECORDS} SET slot = ?, layer = ?, standing = ? "
            "WHERE owner = ? AND place = ? AND part = ?",
            [(r.slot, r.layer, r.rule_strength, r.owner, *r.address) for r in records],
        )

    def move_layers(self, old_slot: int, new_slot: int) -> None:
        """Move a memory's lower layers to another slot."""
        where = "owner = ? AND slot = ? AND layer <> 'top'"
        self.db.run(
            f"UPDATE {RECORDS} SET slot = ? WHERE {where}", (new_slot, self.user.owner, old_slot)
        )

    def replace_repeats(self, slot: int, top_text_id: int) -> None:
        """Mark a slot's repeated layers as replaced, unless they have the top layer's text."""
        repeats = "owner = ? AND slot = ? AND layer = 'repeated'"
        query = (
            f"UPDATE {RECORDS} SET layer = 'replaced' WHERE {repeats} AND COALESCE(wording, 0) <> ?"
        )
        self._run(query, slot, top_text_id)

    def forget(self, records: Collection[Record], redacted: Collection[Record] = ()) -> None:
        """As `remove`, but leave a tombstone for each, and clear what may still quote them."""
        now = utc_now().timestamp()
        self.remove(records, redacted)
        self.add_tombstones(
            Tombstone(tombstone_hash(r.text), *r.address, r.at, now) for r in records
        )
        self.clear_prompt_cache()
        self._run("UPDATE fading_user_sessions SET shown = '' WHERE owner = ?")

    def add_tombstones(self, tombstones: Iterable[Tombstone]) -> None:
        self.db.run_many(
            "INSERT INTO fading_user_forgotten VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            [(self.user.owner, *each) for each in tombstones],
        )

    def tombstones(self, digests: Iterable[int] | None = None) -> list[Tombstone]:
        query = (
            "SELECT mark, place, part, said, forgotten FROM fading_user_forgotten WHERE owner = ?"
        )
        query += " ORDER BY place, part" if digests is None else f" AND mark IN {sql_list(digests)}"
        return [Tombstone(*row) for row in self._run(query)]

    def remove(self, records: Collection[Record], redacted: Collection[Record] = ()) -> None:
        """Delete records from every table. `redacted` copies of some stay at their addresses."""
        if not records:
            return
        # The index is by passage, so delete whole passages, and insert what is left of them.
        removed = {record.address for record in records}
        passage_ids = {record.passage_id for record in records}
        before = self.unfiltered.in_passages(passage_ids)
        self.user.terms -= self.index.remove(_passages(before))
        self.user.passages -= len(passage_ids)
        self.user.tokens -= sum(record.tokens for record in before)
        self._run(f"DELETE FROM {RECORDS} WHERE owner = ? AND place IN {sql_list(passage_ids)}")
        self.insert([*redacted, *(record for record in before if record.address not in removed)])

        # Unlink the answers to questions that are gone. A question is its passage's last record.
        removed -= {record.address for record in redacted}
        last_records = [passage[-1] for passage in _passages(before)]
        questions = sql_list(last.passage_id for last in last_records if last.address in removed)
        self._run(f"UPDATE {RECORDS} SET answers = NULL WHERE owner = ? AND answers IN {questions}")

        text_ids = {record.text_id for record in records if record.text_id}
        used = {record.text_id for record in self.unfiltered.with_text_ids(text_ids)}
        unused = sql_list(text_ids - used)
        self._run(f"DELETE FROM fading_user_vectors WHERE owner = ? AND wording IN {unused}")

    def progress(self, keys: Iterable[int] | None = None) -> dict[int, Progress]:
        """The progress of conversations, by the hashes that are their keys."""
        query = (
            f"SELECT conversation, {', '.join(_PROGRESS_COLUMNS)} FROM fading_user_conversations"
        )
        wanted = "TRUE" if keys is None else f"conversation IN {sql_list(keys)}"
        rows = self._run(f"{query} WHERE owner = ? AND {wanted} ORDER BY conversation")
        return {key: Progress(seen.split(), *rest) for key, seen, *rest in rows}

    def save_progress(self, key: int, progress: Progress) -> None:
        changes = ", ".join(f"{name} = excluded.{name}" for name in _PROGRESS_COLUMNS)
        self._run(
            "INSERT INTO fading_user_conversations VALUES (?, ?, ?, ?, ?, ?, ?) "
            f"ON CONFLICT (owner, conversation) DO UPDATE SET {changes}",
            *(key, " ".join(progress.seen), *progress[1:]),
        )

    def seen(self, digests: Iterable[int] | None = None) -> dict[int, SeenState]:
        """The state of each of these messages of a log, by hash."""
        wanted = "TRUE" if digests is None else f"mark IN {sql_list(digests)}"
        query = f"SELECT mark, state FROM fading_user_seen WHERE person = ? AND {wanted}"
        return dict(self.db.run(query, (fingerprint(self.user_id),)))

    def save_seen(self, states: Mapping[int, SeenState]) -> None:
        person = fingerprint(self.user_id)
        self.db.run_many(
            "INSERT INTO fading_user_seen VALUES (?, ?, ?) "
            "ON CONFLICT (person, mark) DO UPDATE SET state = excluded.state",
            [(person, *pair) for pair in states.items()],
        )

    def repositories(self) -> list[Repository]:
        query = f"SELECT {', '.join(Repository._fields)} FROM fading_user_repositories"
        rows = self._run(f"{query} WHERE owner = ? ORDER BY id")
        return [Repository(*map(unescape, row)) for row in rows]

    def save_repository(self, repository: Repository) -> None:
        self._run(
            "INSERT INTO fading_user_repositories VALUES (?, ?, ?, ?, ?) ON CONFLICT (owner, id) "
            "DO UPDATE SET origin = excluded.origin, folder = excluded.folder",
            *repository,
        )

    def cached_prompt(self, conversation: int, now: datetime) -> tuple[str, int] | None:
        """The prompt, and the length that the history had when it was made."""
        query = "SELECT text, since FROM fading_user_prompts WHERE owner = ? AND conversation = ?"
        rows = self._run(f"{query} AND until > ?", conversation, in_utc(now))
        return (unescape(rows[0][0]), rows[0][1]) if rows else None

    def cache_prompt(self, conversation: int, until: datetime, text: str, since: int) -> None:
        query = (
            "DELETE FROM fading_user_prompts WHERE owner = ? AND (conversation = ? OR until < ?)"
        )
        self._run(query, conversation, in_utc(utc_now()))
        query = "INSERT INTO fading_user_prompts VALUES (?, ?, ?, ?, ?)"
        self._run(query, conversation, in_utc(until), text, since)

    def clear_prompt_cache(self) -> None:
        self._run("DELETE FROM fading_user_prompts WHERE owner = ?")

    def session(self, key: int) -> Session | None:
        rows = self._run(
            "SELECT state FROM fading_user_sessions WHERE owner = ? AND session = ?", key
        )
        return _session_from(rows[0][0]) if rows else None

    def newest_sessions(self, most: int) -> dict[int, Session]:
        query = "SELECT session, state FROM fading_user_sessions WHERE owner = ?"
        rows = self._run(f"{query} ORDER BY at DESC LIMIT ?", most)
        return {key: _session_from(state) for key, state in rows}

    def save_session(self, key: int, session: Session, shown: str) -> None:
        """Save a session's state, append to the text it has been `shown`, and drop old sessions."""
        now = utc_now().timestamp()
        self._run(
            "DELETE FROM fading_user_sessions WHERE owner = ? AND at < ?", now - _SESSION_SECONDS
        )
        self._run(
            "INSERT INTO fading_user_sessions VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (owner, session) "
            "DO UPDATE SET project = excluded.project, at = excluded.at, state = excluded.state, "
            "shown = fading_user_sessions.shown || excluded.shown",
            *(key, session.project, now, json.dumps(session._asdict()), shown and f"{shown}\n\n"),
        )

    def save_read_position(self, key: int, session: Session) -> None:
        """Save how far another session has been read, and keep what its own hooks have changed."""
        known = self.session(key)
        if known:
            state = json.dumps(session._replace(was_off=known.was_off, given=known.given)._asdict())
            query = "UPDATE fading_user_sessions SET state = ? WHERE owner = ? AND session = ?"
            self.db.run(query, (escape(state), self.user.owner, key))

    def last_shown(self) -> str:
        """The text that the hook added in the latest session."""
        query = (
            "SELECT shown FROM fading_user_sessions "
            "WHERE owner = ? AND COALESCE(?, project) = project"
        )
        rows = self._run(f"{query} ORDER BY at DESC LIMIT 1", self.project)
        return unescape(rows[0][0]).strip() if rows else ""

    def set_id_prefix(self, prefix: int) -> None:
        """Change the owner of an empty memory, so that its ids start with this prefix."""
        old = self.user.owner
        self.user.owner = old - old % ID_PREFIXES + prefix
        for table in OWNED_TABLES[1:]:
            self.db.run(f"DELETE FROM {table} WHERE owner = ?", (old,))
        self.index = StoredIndex(self.db, self.user.owner)

    def erase(self) -> None:
        """Delete the user, but for the hashes that keep a hook from storing a transcript again."""
        query = "SELECT session, state FROM fading_user_sessions WHERE owner = ?"
        for key, state in self._run(query):
            # Schema 2 kept no hash for each message, so such a session is marked as a whole.
            session = _session_from(state)
            if session.offset < session.stored_to[0]:
                self.save_seen({key: "erased"})
        for table in OWNED_TABLES:
            self._run(f"DELETE FROM {table} WHERE owner = ?")
        self.db.run(
            "UPDATE fading_user_seen SET state = 'erased' WHERE person = ? AND state = 'stored'",
            (fingerprint(self.user_id),),
        )


def _passages(records: Iterable[Record]) -> list[list[Record]]:
    in_order = sorted(records, key=operator.attrgetter("address"))
    return [list(passage) for _, passage in groupby(in_order, operator.attrgetter("passage_id"))]


@contextmanager
def read_transaction(db: Database, user_id: str, project: str | None) -> Iterator[UserTables]:
    with db.transaction(write=False):
        yield UserTables(db, user_id, _user_row(db, user_id, "") or UserRow(), project)


@contextmanager
def write_transaction(db: Database, user_id: str, project: str | None) -> Iterator[UserTables]:
    """Lock the user's row, creating it if needed, so that writers for one user take turns."""
    with db.transaction(write=True):
        while (user := _user_row(db, user_id, db.row_lock)) is None:
            new = UserRow(owner=ID_PREFIXES + secrets.randbits(62))
            row = (escape(user_id), *astuple(new))
            query = f"INSERT INTO fading_user VALUES ({_placeholders(len(row))})"
            db.run(f"{query} ON CONFLICT DO NOTHING", row)
        before = astuple(user)
        yield UserTables(db, user_id, user, project)
        if astuple(user) != before:
            settings = ", ".join(f"{name} = ?" for name in _USER_COLUMNS)
            query = f"UPDATE fading_user SET {settings} WHERE name = ?"
            db.run(query, (*astuple(user), escape(user_id)))


def _user_row(db: Database, user_id: str, lock: str) -> UserRow | None:
    columns = ", ".join(_USER_COLUMNS)
    rows = db.run(f"SELECT {columns} FROM fading_user WHERE name = ?{lock}", (escape(user_id),))
    return UserRow(*rows[0]) if rows else None


# ---- The schema and its migrations --------------------------------------------------------------

_FIRST_TABLES = {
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
RECORDS = "fading_user_records"
LASTING = "kind IN ('fact', 'taste')"
_FIRST_INDEXES = {  # partial indexes on the records: a column, and a condition
    "times": ("at", "voice <> 'reply'"),
    "lasting": ("at", LASTING),
    "rules": ("standing", "standing > 0"),
    "wordings": ("wording", "wording IS NOT NULL"),
    "slots": ("slot", "slot IS NOT NULL"),
}
_MIGRATIONS = (  # each list makes the next version
    [
        *(f"CREATE TABLE {name} {columns}" for name, columns in _FIRST_TABLES.items()),
        *(
            f"CREATE INDEX fading_user_{name} ON {RECORDS} (owner, {column}) WHERE {covers}"
            for name, (column, covers) in _FIRST_INDEXES.items()
        ),
    ],
    [
        f"ALTER TABLE {RECORDS} ADD COLUMN returns BIGINT NOT NULL DEFAULT 0",
        *(
            f"ALTER TABLE {RECORDS} ADD COLUMN {name} TEXT"
            for name in ("conversation", "project", "key")
        ),
        "ALTER TABLE fading_user ADD COLUMN origin BIGINT NOT NULL DEFAULT 0",
        f"""CREATE INDEX fading_user_threads ON {RECORDS} (owner, conversation, place)
            WHERE conversation IS NOT NULL""",
        f"""CREATE INDEX fading_user_projects ON {RECORDS} (owner, project, session)
            WHERE project IS NOT NULL""",
        """CREATE TABLE fading_user_forgotten (
            owner BIGINT NOT NULL, mark BIGINT NOT NULL, place BIGINT NOT NULL,
            part BIGINT NOT NULL, said DOUBLE PRECISION NOT NULL,
            forgotten DOUBLE PRECISION NOT NULL, PRIMARY KEY (owner, mark, place, part))""",
        """CREATE TABLE fading_user_sessions (
            owner BIGINT NOT NULL, session BIGINT NOT NULL, project TEXT,
            at DOUBLE PRECISION NOT NULL,
            state TEXT NOT NULL, shown TEXT NOT NULL, PRIMARY KEY (owner, session))""",
        "DELETE FROM fading_user_prompts",
        "ALTER TABLE fading_user_prompts RENAME COLUMN day TO until",
        "CREATE TABLE fading_user_version (version INTEGER NOT NULL)",
        "INSERT INTO fading_user_version VALUES (2)",
    ],
    [
        f"ALTER TABLE {RECORDS} ADD COLUMN branch TEXT",
        f"ALTER TABLE {RECORDS} ADD COLUMN message BIGINT",
        f"ALTER TABLE {RECORDS} ADD COLUMN opening BIGINT",
        "ALTER TABLE fading_user_conversations ADD COLUMN at DOUBLE PRECISION",
        "ALTER TABLE fading_user_conversations ADD COLUMN name TEXT",
        "ALTER TABLE fading_user_conversations ADD COLUMN exchange BIGINT NOT NULL DEFAULT -1",
        """CREATE TABLE fading_user_seen (
            person BIGINT NOT NULL, mark BIGINT NOT NULL, state TEXT NOT NULL,
            PRIMARY KEY (person, mark)){clustered}""",
        """CREATE TABLE fading_user_repositories (
            owner BIGINT NOT NULL, id TEXT NOT NULL, project TEXT NOT NULL, origin TEXT NOT NULL,
            folder TEXT NOT NULL, PRIMARY KEY (owner, id))""",
        "UPDATE fading_user_version SET version = 3",
    ],
)
OWNED_TABLES = (  # each has a column `owner`
    *_FIRST_TABLES,
    "fading_user_forgotten",
    "fading_user_sessions",
    "fading_user_repositories",
)


def prepare_tables(db: Database) -> None:
    """Make our tables, or bring them up to date in one transaction."""
    with db.transaction(write=False):
        if _version(db) == len(_MIGRATIONS):
            return
    try:
        _migrate(db)
    except StoreError as error:
        step = "its users' tables must be made or upgraded first, by a process that may write"
        raise StoreError(f"{error}; {step}") from error


def _migrate(db: Database) -> None:
    with db.transaction(write=True):
        db.lock_setup()
        for statements in _MIGRATIONS[_version(db) :]:  # another worker may have been first
            for statement in statements:
                db.run(statement.format(clustered=db.clustered))


def _version(db: Database) -> int:
    if not db.has_table("fading_user_version"):
        return int(db.has_table("fading_user"))
    versions = [version for (version,) in db.run("SELECT version FROM fading_user_version")]
    if len(versions) != 1 or versions[0] not in range(2, len(_MIGRATIONS) + 1):
        raise StoreError(
            f"{db.name}: its users' tables have version {versions[0] if versions else 'none'}, and "
            f"this release reads up to {len(_MIGRATIONS)}; upgrade fading-memory"
        )
    return int(versions[0])


# ---- Vectors ------------------------------------------------------------------------------------

Embed = Callable[[list[str]], Any]
Vector = Sequence[float]

_BATCH = 256  # texts in one call of the hook
_EMBEDDED_CHARS = 2000
_SHORTLIST = 250  # the nearest texts by Hamming distance, whose exact cosines are then computed


class NewVectors(NamedTuple):
    """New vectors by text id. With them, `owner` has a vector for every text before `stop`."""

    vectors: dict[int, Vector]
    owner: int
    stop: int


def vectors_of(embed: Embed, texts: Sequence[str]) -> list[Vector]:
    vectors: list[Vector] = []
    for start in range(0, len(texts), _BATCH):
        batch = [text[:_EMBEDDED_CHARS] for text in texts[start : start + _BATCH]]
        vectors += unit_vectors(embed, batch)
    return vectors


def texts_without_vectors(tables: UserTables, new: Iterable[Record]) -> dict[int, str]:
    """By text id, the texts with no vector: new ones, and any that were added without the hook."""
    earlier = tables.not_yet_embedded()
    texts = {record.text_id: record.text for record in (*earlier, *new) if record.text_id}
    for text_id, _ in _stored(tables, "signs", texts):
        del texts[text_id]
    return texts


def store_vectors(tables: UserTables, new: NewVectors) -> None:
    """Store the vectors of those texts that have not been removed since they were embedded."""
    user = tables.user
    rows = []
    for text_id in {record.text_id or 0 for record in tables.unfiltered.with_text_ids(new.vectors)}:
        vector = new.vectors[text_id]
        user.dimensions = user.dimensions or len(vector)
        _check_size(tables, vector)
        rows.append((user.owner, text_id, _signs(vector), struct.pack(f"<{len(vector)}e", *vector)))
    if new.owner == user.owner:
        user.embedded = new.stop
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
    where = f"owner = ? AND wording IN {sql_list(text_ids)}"
    query = f"SELECT wording, {column} FROM fading_user_vectors WHERE {where}"
    return tables.db.run(query, (tables.user.owner,))


def _signs(vector: Vector) -> bytes:
    """Binary quantisation: one bit for each dimension, so Hamming distance tracks the angle."""
    mean = sum(vector) / len(vector)  # some models give no negative numbers
    bits = int("".join("1" if x > mean else "0" for x in vector), 2)
    return bits.to_bytes(len(vector) // 8 + 1, "big")


def _check_size(tables: UserTables, vector: Vector) -> None:
    if tables.user.dimensions not in (0, len(vector)):
        raise ScoringError(
            f"the embed hook gave a vector of {len(vector)} numbers, and this user's have "
            f"{tables.user.dimensions}; use the model that made them, or no embed"
        )
