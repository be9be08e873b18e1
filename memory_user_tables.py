"""What `UserMemory` stores: the record, the index, the vectors, and one user's rows of each.

docs/storage.md describes the tables.
"""

from __future__ import annotations

import hashlib
import heapq
import json
import operator
import re
import secrets
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from datetime import date, datetime, timezone
from functools import cached_property
from typing import Any, Literal, NamedTuple

from memory_engine import ScoringError, check_text, moment, unit_vectors
from memory_search import terms_of
from memory_store import Database, StoreError, escape, unescape

__all__: list[str] = []  # for the library's own use

# ---- One thing that was said -------------------------------------------------------------------

Time = str | date | datetime | None
Voice = Literal[
    "person",  # the user's own words
    "pasted",  # a document in a message of theirs
    "note",  # what the model chose to remember
    "reply",
]
RecordKind = Literal[
    "",
    "question",
    "request",  # it opened a conversation, and was for the moment
    "fact",  # these two are lasting
    "taste",
]
LayerName = Literal["top", "repeated", "replaced"]  # a lower layer was said again, or gave way
Address = tuple[int, int]  # a record's place and part

PINNED = 2.0  # above the strength of any rule
SESSION_PLACES = 40  # a longer conversation moves on to other things
_LONGEST_TERM = 60
refers_back = re.compile(
    r"(?:(?!my |our )[^\s,]+,? ){0,3}?(?:he|she|him|her|his|they|them|their|it|its)\b"
    r"|(?:(?!my |our )[^\s,]+,? )*?(?:he|she|him|her|(?:that|those) (?:kind|sort|type)s?)\b"
    r"|(?:(?:and|but|so),? )?(?:that|this|these|those)(?:'s| is| was| are| were| one)\b",
    re.IGNORECASE,
).match
_INITIALS = re.compile(r"\b[A-Z]{2,3}\b").findall
_IS_ENGLISH = re.compile(
    r"\b(?:the|and|you|that|with|this|my|to|of|is|it|for|what|have|are|always|never|please|can|when"
    r"|where|which|who|how|at|from)\b|\bI\b",
    re.IGNORECASE,
).search


@dataclass(eq=False)
class Record:
    """A sentence of the user's, a paragraph of a reply, or a text that the caller gave as one."""

    text: str
    voice: Voice
    name: str  # its sender's, if the message had one
    time: str  # ISO 8601, in the zone that it was given in
    kind: RecordKind = ""
    worth: float = 0.0  # admission's score
    standing: float = 0.0  # how surely it is a rule, or `PINNED`
    expires: str | None = None
    place: int = 0  # the number of its passage: a message, or a stretch of a long one
    part: int = 0  # its number within that
    session: int = 0  # the first place of the exchanges that it belongs to
    answers: int | None = None  # the place of the question, if it says little without that
    slot: int | None = None  # shared by the layers of one statement; positive if named by a key
    layer: LayerName = "top"
    repeats: int = 0
    tokens: int = 0
    owner: int = 0
    returns: int = 0  # how many other conversations have spoken of its subject
    conversation: str | None = None  # these three as the caller gave them
    project: str | None = None
    key: str | None = None

    @property
    def mem_id(self) -> str:
        """It starts with a piece of the owner, so that another user's id names nothing here."""
        return f"{self.owner % 16**6:06x}-{self.place}-{self.part}"

    @property
    def day(self) -> str:
        return self.time[:10]

    @property
    def address(self) -> Address:
        return self.place, self.part

    @cached_property
    def at(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def order(self) -> tuple[float, int, int]:
        return self.at, self.place, self.part

    @cached_property
    def text_id(self) -> int | None:
        """The same for the same words, and none for a reply. Its column is named wording."""
        return None if self.voice == "reply" else fingerprint(" ".join(self.text.lower().split()))

    @cached_property
    def terms(self) -> Counter[str]:
        return terms_in(self.text)

    @property
    def name_terms(self) -> Collection[str]:
        return terms_in(self.name) if self.name else ()

    @property
    def role(self) -> str:
        return "user" if self.voice in ("person", "pasted") else "assistant"

    @property
    def own_slot(self) -> int:
        """For the layers that come to lie on it, if it has no key."""
        return -1 - (self.place << 8 | self.part)

    @property
    def mark(self) -> int:
        """By which it is known once it is forgotten. It is too short to tell much of the text."""
        return fingerprint(" ".join(self.text.lower().split())) % 2**32

    @property
    def opens(self) -> bool:
        """Whether it is the first sentence of a session."""
        return self.address == (self.session, 0)

    @property
    def thread(self) -> str | int:
        """The same for all of one conversation."""
        return self.conversation or self.session

    @property
    def refers_back(self) -> bool:
        """Whether it has a pronoun that may stand for something said just before."""
        return self.voice != "reply" and bool(refers_back(self.text, 0, 600))

    @property
    def is_statement(self) -> bool:
        return self.voice in ("person", "note") and self.kind != "question"

    @property
    def is_lasting(self) -> bool:
        return self.kind in ("fact", "taste") or self.standing > 0

    def has_expired(self, now: datetime) -> bool:
        return self.expires is not None and datetime.fromisoformat(self.expires) <= now

    def holds(self, now: datetime) -> bool:
        return self.layer == "top" and not self.has_expired(now)


def fingerprint(text: str) -> int:
    """A positive number that fits in a BIGINT."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def terms_in(text: str) -> Counter[str]:
    """Outside English, a word is also known by its start, since its ending may change.

    The stored index is made of these, so a change here needs a migration that rebuilds it. That is
    why it has a test for English of its own.
    """
    terms = terms_of(text)
    for term in [term for term in terms if len(term) > _LONGEST_TERM or term.endswith("er")]:
        times = terms.pop(term)
        if len(term) <= _LONGEST_TERM:  # the stem of "answering" is "answer", which has its own
            terms[next(iter(terms_of(term)), term)] += times
    terms.update({word.lower() for word in _INITIALS(text)} - terms.keys())  # IT is not "it"
    if not _IS_ENGLISH(text):
        terms.update([start_of(term) for term in terms if len(term) > 3 and term.isalpha()])
    return terms


def start_of(word: str) -> str:
    start = word.rstrip("aeiouy")[:6] if word.isascii() else word[:5].rstrip("аеиоуыьэюяіαεηιουως")
    return f"{start}*"


def read_time(name: str, value: Time) -> datetime:
    """Now, if there is none. A date is its first moment, and a time with no zone is in UTC."""
    if isinstance(value, date) and not isinstance(value, datetime):
        value = value.isoformat()
    return moment(name, value) or datetime.now(timezone.utc)


def in_utc(time: datetime) -> str:
    """Such texts sort as their times do."""
    try:
        return time.astimezone(timezone.utc).isoformat(timespec="microseconds")
    except OverflowError:
        raise ValueError(f"{time} is beyond the years 1 to 9999 in UTC") from None


# ---- The index ---------------------------------------------------------------------------------
# A row lists one term's holders within one block of places. So a write touches only the newest
# block, however much came before, and a read takes one row for each term and block.

_BLOCK_PLACES = 256  # places
_MOST_PARAMETERS = 500


class Posting(NamedTuple):
    place: int
    times: int  # that the passage has the term
    length: int  # of the passage, in terms; negative for a reply
    offset: int  # of its place from its session's


class PostingList:
    """One term's postings, of which only the newest are parsed."""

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
    """Its sender's name counts too, so that a request can ask what somebody said."""
    terms = Counter(passage[0].name_terms)
    for record in passage:
        terms.update(record.terms)
    return terms


def _posting_text(posting: Iterable[int]) -> str:
    return "{},{},{},{};".format(*posting)


class StoredIndex:
    def __init__(self, db: Database, owner: int) -> None:
        self._db, self._owner = db, owner

    def add(self, passages: Iterable[Sequence[Record]]) -> int:
        """Return how many terms they have."""
        rows, total = defaultdict[tuple[int, str], str](str), 0
        for passage in passages:
            first, terms = passage[0], _passage_terms(passage)
            place, length = first.place, terms.total()
            rest = (-length if first.voice == "reply" else length, place - first.session)
            for term, times in terms.items():
                rows[place // _BLOCK_PLACES, term] += _posting_text((place, times, *rest))
            total += length
        self._append(rows)
        return total

    def _append(self, rows: dict[tuple[int, str], str]) -> None:
        self._db.run_many(
            "INSERT INTO fading_user_index VALUES (?, ?, ?, ?) ON CONFLICT (owner, block, term) "
            "DO UPDATE SET postings = fading_user_index.postings || excluded.postings",
            [(self._owner, *key, postings) for key, postings in sorted(rows.items())],
        )

    def remove(self, passages: Iterable[Sequence[Record]]) -> int:
        """Return how many terms they had."""
        blocks, places = defaultdict[int, Counter[str]](Counter), set()
        for passage in passages:
            blocks[passage[0].place // _BLOCK_PLACES].update(_passage_terms(passage))
            places.add(passage[0].place)
        for block, terms in blocks.items():
            rests = {
                (block, term): "".join(
                    _posting_text(p) for p in found.newest() if p.place not in places
                )
                for term, found in self._read(terms, [block]).items()
            }
            self._db.run_many(
                "DELETE FROM fading_user_index WHERE owner = ? AND block = ? AND term = ?",
                [(self._owner, *key) for key in rests],
            )
            self._append({key: rest for key, rest in rests.items() if rest})
        return sum(terms.total() for terms in blocks.values())

    def holders(self, terms: Collection[str], stop: int, start: int = 0) -> dict[str, PostingList]:
        """For each term that is known, from about the place `start`. `stop` is the next place."""
        return self._read(terms, range(max(0, start) // _BLOCK_PLACES, stop // _BLOCK_PLACES + 1))

    def _read(self, terms: Collection[str], blocks: Iterable[int]) -> dict[str, PostingList]:
        found, wanted = defaultdict[str, str](str), list(terms)
        where = f"owner = ? AND block IN ({', '.join(map(str, blocks))})"
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = (
                f"SELECT term, postings FROM fading_user_index WHERE {where} "
                f"AND term IN ({', '.join('?' * len(some))}) ORDER BY block"
            )
            for term, postings in self._db.run(query, (self._owner, *some)):
                found[term] += postings
        return {term: PostingList(postings) for term, postings in found.items()}


# ---- The tables --------------------------------------------------------------------------------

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
_RECORDS, _LABELS = "fading_user_records", ("conversation", "project", "key")
_LASTING = "kind IN ('fact', 'taste')"
_FIRST_INDEXES = {  # of the records: a column, and which of them it covers
    "times": ("at", "voice <> 'reply'"),
    "lasting": ("at", _LASTING),
    "rules": ("standing", "standing > 0"),
    "wordings": ("wording", "wording IS NOT NULL"),
    "slots": ("slot", "slot IS NOT NULL"),
}
_MIGRATIONS = (  # each list makes the next version
    [
        *(f"CREATE TABLE {name} {columns}" for name, columns in _FIRST_TABLES.items()),
        *(
            f"CREATE INDEX fading_user_{name} ON {_RECORDS} (owner, {column}) WHERE {covers}"
            for name, (column, covers) in _FIRST_INDEXES.items()
        ),
    ],
    [
        f"ALTER TABLE {_RECORDS} ADD COLUMN returns BIGINT NOT NULL DEFAULT 0",
        *(f"ALTER TABLE {_RECORDS} ADD COLUMN {name} TEXT" for name in _LABELS),
        "ALTER TABLE fading_user ADD COLUMN origin BIGINT NOT NULL DEFAULT 0",
        f"""CREATE INDEX fading_user_threads ON {_RECORDS} (owner, conversation, place)
            WHERE conversation IS NOT NULL""",
        f"""CREATE INDEX fading_user_projects ON {_RECORDS} (owner, project, session)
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
)
_COLUMNS = [field.name for field in fields(Record)]
_values_of = operator.attrgetter("at", "text_id", *_COLUMNS)
_SESSION_SECONDS = 30 * 24 * 3600
_NEWEST_FIRST = "at DESC, place DESC, part DESC"


def prepare_tables(db: Database) -> None:
    """Make our tables, or bring them up to date in one transaction."""
    with db.transaction(write=False):
        if _version(db) == len(_MIGRATIONS):
            return
    with db.transaction(write=True):
        db.lock_setup()
        for statements in _MIGRATIONS[_version(db) :]:  # another worker may have been first
            for statement in statements:
                db.run(statement.format(clustered=db.clustered))


def _version(db: Database) -> int:
    if not db.has_table("fading_user_version"):
        return int(db.has_table("fading_user"))
    versions = [version for (version,) in db.run("SELECT version FROM fading_user_version")]
    if versions != [len(_MIGRATIONS)]:
        raise StoreError(
            f"{db.name}: its users' tables have version {versions[0] if versions else 'none'}, and "
            f"this release reads up to {len(_MIGRATIONS)}; upgrade fading-memory"
        )
    return len(_MIGRATIONS)


def users_in(db: Database) -> list[str]:
    with db.transaction(write=False):
        query = "SELECT name FROM fading_user WHERE passages > 0"
        rows = db.run(query) if db.has_table("fading_user") else []
    return sorted(unescape(name) for (name,) in rows)


def listed(numbers: Iterable[int]) -> str:
    """For `IN`. They are our own numbers, and may be more than a driver takes as parameters."""
    return f"({', '.join(f'{number:d}' for number in numbers) or 'NULL'})"


@dataclass
class UserRow:
    """A user's own row."""

    owner: int = 0  # stands for them in the other tables, and is new after an erasure
    next_place: int = 0
    passages: int = 0  # these three are totals
    terms: int = 0
    tokens: int = 0
    dimensions: int = 0  # of their vectors
    embedded: int = 0  # every record before this place has its vector
    origin: int = 0  # the fingerprint of the export that it was restored from


class Forgotten(NamedTuple):
    """What stays of a record that was forgotten. The times are in seconds."""

    mark: int
    place: int
    part: int
    said: float
    forgotten: float


class Progress(NamedTuple):
    """How much of a conversation has been stored."""

    seen: list[str]  # the marks of its turns
    place: int = -1  # of its last


class Session(NamedTuple):
    """What the hook knows of a coding agent's session."""

    conversation: str | None = None  # that it is stored as
    offset: int = 0  # how far its transcript has been read, and a hash of the bytes before that
    check: int = 0
    given: Sequence[str] = ()  # the ids of the memories that it has been given


def _escaped(value: Any) -> Any:
    return escape(value) if isinstance(value, str) else value


def _record_from(row: Sequence[Any]) -> Record:
    record = Record(*row)
    try:
        record.text, record.name = unescape(record.text), unescape(record.name)
        for name in _LABELS if row[-3:] != (None, None, None) else ():
            setattr(record, name, getattr(record, name) and unescape(getattr(record, name)))
        for time in (record.time, record.expires or record.time):
            datetime.fromisoformat(time)
    except (TypeError, ValueError):
        raise StoreError(f"the stored memory at place {record.place} is damaged") from None
    return record


class UserTables:
    """What is stored of one user, within one transaction.

    With a project, the queries that choose among all records leave out those of other projects.
    """

    def __init__(self, db: Database, user: UserRow, project: str | None) -> None:
        self.db, self.user, self.project = db, user, project
        self.index = StoredIndex(db, user.owner)

    def _run(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        """Its first parameter is the owner."""
        return self.db.run(sql, (self.user.owner, *map(_escaped, values)))

    def _select(self, where: str, *values: Any) -> list[Record]:
        query = f"SELECT {', '.join(_COLUMNS)} FROM {_RECORDS} WHERE owner = ? AND {where}"
        return list(map(_record_from, self._run(query, *values)))

    def _choose(self, where: str, *values: Any) -> list[Record]:
        if self.project is None:
            return self._select(where, *values)
        return self._select(f"(project IS NULL OR project = ?) AND {where}", self.project, *values)

    def is_in_view(self, record: Record) -> bool:
        return self.project is None or record.project in (None, self.project)

    def other_sessions(self) -> set[int]:
        """Those of other projects."""
        query = f"SELECT DISTINCT session FROM {_RECORDS} WHERE owner = ? AND project IS NOT NULL"
        rows = self._run(f"{query} AND project <> ?", self.project) if self.project else []
        return {session for (session,) in rows}

    def at_places(self, places: Iterable[int]) -> list[Record]:
        return self._select(f"place IN {listed(places)} ORDER BY place, part")

    def statements_from(self, first: int, stop: int) -> list[Record]:
        where = "place >= ? AND place < ? AND wording IS NOT NULL ORDER BY place, part"
        return self._select(where, first, stop)

    def with_text_ids(
        self, text_ids: Iterable[int], layers: str = "top repeated replaced"
    ) -> list[Record]:
        where = f"wording IS NOT NULL AND wording IN {listed(text_ids)}"
        return self._select(f"{where} AND layer IN ({str(layers.split())[1:-1]})")

    def of_thread(self, thread: str | int) -> list[Record]:
        """Every layer, in the order in which they were stored."""
        if isinstance(thread, str):
            return self._select("conversation = ? ORDER BY place, part", thread)
        where = "place >= ? AND place < ? AND session = ? ORDER BY place, part"
        return self._select(where, thread, thread + 2 * SESSION_PLACES, thread)

    def layers(self, slot: int) -> list[Record]:
        """Oldest first."""
        return sorted(self._select("slot = ?", slot), key=operator.attrgetter("order"))

    def top_of(self, slot: int) -> list[Record]:
        return self._select("slot = ? AND layer = 'top'", slot)

    def named(self, mem_id: str) -> Record | None:
        parsed = re.fullmatch(r"\w+-([0-9]{1,15})-\d+", mem_id)
        records = self.at_places([int(parsed[1])]) if parsed else ()
        return next((record for record in records if record.mem_id == mem_id), None)

    def layers_of(self, mem_id: str) -> list[Record]:
        if (record := self.named(mem_id)) is None:
            return []
        return [record] if record.slot is None else self.layers(record.slot)

    def everything(self) -> list[Record]:
        """Every layer, in the order in which they were stored."""
        return self._choose("TRUE ORDER BY place, part")

    def outline(self) -> dict[int, tuple[int, int, int, int]]:
        """For each place in view: itself, its exchange, its conversation, and its tokens."""
        rows = self._run(
            "SELECT place, MIN(conversation), MIN(session), MIN(voice), SUM(tokens) "
            f"FROM {_RECORDS} WHERE owner = ? AND (project IS NULL OR project = ?) "
            "GROUP BY place ORDER BY place",
            self.project,
        )
        found, firsts, exchanges = {}, dict[object, int](), dict[int, int]()
        for place, conversation, session, voice, tokens in rows:
            first = firsts.setdefault(conversation or session, place)
            exchanges[first] = exchanges.get(first, place) if voice == "reply" else place
            found[place] = (place, exchanges[first], first, int(tokens))
        return found

    def newest_conversations(self, most: int) -> list[str]:
        """Of the project."""
        query = (
            f"SELECT conversation FROM {_RECORDS} "
            "WHERE owner = ? AND project = ? AND conversation IS NOT NULL"
        )
        rows = self._run(
            f"{query} GROUP BY conversation ORDER BY MAX(at) DESC, MAX(place) DESC LIMIT ?",
            self.project,
            most,
        )
        return [unescape(name) for (name,) in rows]

    def unlabelled(self, times: Iterable[float]) -> list[Record]:
        """Those with no project that were said between the first of these times and the last."""
        return self._select(
            "project IS NULL AND at >= ? AND at <= ?", min(times := list(times)), max(times)
        )

    def save_labels(self, records: Iterable[Record]) -> None:
        self.db.run_many(
            f"UPDATE {_RECORDS} SET project = ?, conversation = ?, standing = ? "
            "WHERE owner = ? AND place = ? AND part = ?",
            [
                (*map(_escaped, (r.project, r.conversation)), r.standing, r.owner, *r.address)
                for r in records
            ],
        )

    def pinned(self) -> list[Record]:
        where = f"standing > 0 AND standing = ? AND layer = 'top' ORDER BY {_NEWEST_FIRST}"
        return self._choose(where, PINNED)

    def rules(self, most: int) -> list[Record]:
        """Surest first, and the newest among equals."""
        where = f"standing > 0 AND layer = 'top' ORDER BY standing DESC, {_NEWEST_FIRST} LIMIT ?"
        return self._choose(where, most)

    def newest_lasting(self, most: int) -> list[Record]:
        return self._choose(f"{_LASTING} AND layer = 'top' ORDER BY {_NEWEST_FIRST} LIMIT ?", most)

    def said_between(self, start: float, end: float, most: int) -> list[Record]:
        where = f"voice <> 'reply' AND at >= ? AND at < ? ORDER BY worth DESC, {_NEWEST_FIRST}"
        return self._choose(f"{where} LIMIT ?", start, end, most)

    def weakest(self, most: int, now: str) -> list[Record]:
        """What a cap takes first: what no longer holds, then by admission, then the oldest."""
        holds = "layer = 'top' AND (expires IS NULL OR expires > ?)"
        order = f"{holds}, standing, {_LASTING}, worth * (1 + repeats + returns), at, place, part"
        return self._select(f"TRUE ORDER BY {order} LIMIT ?", now, most)

    def insert(self, passages: Sequence[Sequence[Record]]) -> None:
        records = [record for passage in passages for record in passage]
        self.user.tokens += sum(record.tokens for record in records)
        self.db.run_many(
            f"INSERT INTO {_RECORDS} VALUES ({', '.join('?' * (len(_COLUMNS) + 2))})",
            [tuple(map(_escaped, _values_of(record))) for record in records],
        )
        self._post(passages)

    def update(self, records: Iterable[Record]) -> None:
        """Save what can change of them."""
        self.db.run_many(
            f"UPDATE {_RECORDS} SET slot = ?, layer = ?, standing = ?, kind = ?, returns = ? "
            "WHERE owner = ? AND place = ? AND part = ?",
            [
                (r.slot, r.layer, r.standing, r.kind, r.returns, r.owner, *r.address)
                for r in records
            ],
        )

    def restack(self, slot: int, old_slot: int, but: int | None = None) -> None:
        """Move a statement's lower layers to a slot. With `but`, other wordings are replaced."""
        layer = (
            "layer" if but is None else f"CASE wording WHEN {but:d} THEN layer ELSE 'replaced' END"
        )
        moved = "layer = 'repeated'" if slot == old_slot else "layer <> 'top'"
        self.db.run(
            f"UPDATE {_RECORDS} SET slot = ?, layer = {layer} "
            f"WHERE owner = ? AND slot = ? AND {moved}",
            (slot, self.user.owner, old_slot),
        )

    def forget(self, records: Collection[Record]) -> None:
        now = read_time("time", None).timestamp()
        self.remove(records)
        self.add_forgotten(Forgotten(r.mark, *r.address, r.at, now) for r in records)
        self.drop_prompts()
        self._run("UPDATE fading_user_sessions SET shown = '' WHERE owner = ?")

    def add_forgotten(self, forgotten: Iterable[Forgotten]) -> None:
        rows = [(self.user.owner, *each) for each in forgotten]
        self.db.run_many("INSERT INTO fading_user_forgotten VALUES (?, ?, ?, ?, ?, ?)", rows)

    def forgotten(self, marks: Iterable[int] | None = None) -> list[Forgotten]:
        query = f"SELECT {', '.join(Forgotten._fields)} FROM fading_user_forgotten WHERE owner = ?"
        query += " ORDER BY place, part" if marks is None else f" AND mark IN {listed(marks)}"
        return [Forgotten(*row) for row in self._run(query)]

    def remove(self, records: Collection[Record]) -> None:
        """Take them out of every table."""
        owner, gone = self.user.owner, {record.address for record in records}
        passages: dict[int, list[Record]] = {}
        for record in self.at_places({place for place, _ in gone}):
            passages.setdefault(record.place, []).append(record)
        self.user.terms -= self.index.remove(passages.values())
        self.user.passages -= len(passages)
        self.user.tokens -= sum(record.tokens for record in records)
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
        text_ids = {record.text_id for record in records if record.text_id}
        unused = listed(text_ids - {record.text_id for record in self.with_text_ids(text_ids)})
        self.db.run(
            f"DELETE FROM fading_user_vectors WHERE owner = ? AND wording IN {unused}", (owner,)
        )

    def _post(self, passages: Sequence[Sequence[Record]]) -> None:
        self.user.terms += self.index.add(passages)
        self.user.passages += len(passages)

    # Conversations are known by a fingerprint.

    def progress(self, conversation: int) -> Progress | None:
        query = "SELECT seen, place FROM fading_user_conversations WHERE owner = ?"
        rows = self._run(f"{query} AND conversation = ?", conversation)
        return Progress(rows[0][0].split(), rows[0][1]) if rows else None

    def all_progress(self) -> dict[int, Progress]:
        query = "SELECT conversation, seen, place FROM fading_user_conversations WHERE owner = ?"
        return {key: Progress(seen.split(), place) for key, seen, place in sorted(self._run(query))}

    def save_progress(self, conversation: int, progress: Progress) -> None:
        self._run(
            "INSERT INTO fading_user_conversations VALUES (?, ?, ?, ?) ON CONFLICT "
            "(owner, conversation) DO UPDATE SET seen = excluded.seen, place = excluded.place",
            *(conversation, " ".join(progress.seen), progress.place),
        )

    def held_prompt(self, conversation: int, now: datetime) -> tuple[str, int] | None:
        query = "SELECT text, since FROM fading_user_prompts WHERE owner = ? AND conversation = ?"
        rows = self._run(f"{query} AND until > ?", conversation, in_utc(now))
        return (unescape(rows[0][0]), rows[0][1]) if rows else None

    def hold_prompt(self, conversation: int, until: datetime, text: str, since: int) -> None:
        query = (
            "DELETE FROM fading_user_prompts WHERE owner = ? AND (conversation = ? OR until < ?)"
        )
        self._run(query, conversation, in_utc(read_time("time", None)))
        query = "INSERT INTO fading_user_prompts VALUES (?, ?, ?, ?, ?)"
        self._run(query, conversation, in_utc(until), text, since)

    def drop_prompts(self) -> None:
        self._run("DELETE FROM fading_user_prompts WHERE owner = ?")

    def session(self, key: int) -> Session | None:
        rows = self._run(
            "SELECT state FROM fading_user_sessions WHERE owner = ? AND session = ?", key
        )
        return Session(*json.loads(rows[0][0])) if rows else None

    def save_session(self, key: int, session: Session, shown: str) -> None:
        """`shown` is added to what it has been shown. Old sessions go."""
        now = read_time("time", None).timestamp()
        self._run(
            "DELETE FROM fading_user_sessions WHERE owner = ? AND at < ?", now - _SESSION_SECONDS
        )
        self._run(
            "INSERT INTO fading_user_sessions VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (owner, session) "
            "DO UPDATE SET at = excluded.at, state = excluded.state, "
            "shown = fading_user_sessions.shown || excluded.shown",
            *(key, self.project, now, json.dumps(session), shown and f"{shown}\n\n"),
        )

    def last_shown(self) -> str:
        query = (
            "SELECT shown FROM fading_user_sessions "
            "WHERE owner = ? AND COALESCE(?, project) = project"
        )
        rows = self._run(f"{query} ORDER BY at DESC LIMIT 1", self.project)
        return unescape(rows[0][0]).strip() if rows else ""

    def take_ids(self, prefix: int) -> None:
        """Have the ids of an empty memory start with this number."""
        old, self.user.owner = self.user.owner, self.user.owner - self.user.owner % 16**6 + prefix
        for table in ("fading_user_conversations", "fading_user_prompts", "fading_user_sessions"):
            self.db.run(f"DELETE FROM {table} WHERE owner = ?", (old,))
        self.index = StoredIndex(self.db, self.user.owner)

    def erase(self) -> None:
        for table in (*_FIRST_TABLES, "fading_user_forgotten", "fading_user_sessions"):
            self._run(f"DELETE FROM {table} WHERE owner = ?")


_NAME_LIMIT, _PROJECT_LIMIT = 256, 600  # characters


def check_name(what: str, name: str, limit: int = _NAME_LIMIT) -> None:
    check_text(what, name)
    if not 0 < len(name) <= limit:
        raise ValueError(f"{what} must have 1 to {limit} characters")


def check_user(user_id: str, project: str | None) -> None:
    check_name("user_id", user_id)
    if project is not None:
        check_name("project", project, _PROJECT_LIMIT)


@contextmanager
def read_transaction(db: Database, user_id: str, project: str | None) -> Iterator[UserTables]:
    with db.transaction(write=False):
        yield UserTables(db, _user_row(db, user_id, "") or UserRow(), project)


@contextmanager
def write_transaction(db: Database, user_id: str, project: str | None) -> Iterator[UserTables]:
    """All of the changes or none. Workers on one user take turns."""
    with db.transaction(write=True):
        while (user := _user_row(db, user_id, db.row_lock)) is None:
            row = (escape(user_id), *astuple(UserRow(owner=16**6 + secrets.randbits(62))))
            marks = ", ".join("?" * len(row))
            db.run(f"INSERT INTO fading_user VALUES ({marks}) ON CONFLICT DO NOTHING", row)
        before = astuple(user)
        yield UserTables(db, user, project)
        if astuple(user) != before:
            settings = ", ".join(f"{field.name} = ?" for field in fields(UserRow))
            query = f"UPDATE fading_user SET {settings} WHERE name = ?"
            db.run(query, (*astuple(user), escape(user_id)))


def _user_row(db: Database, user_id: str, lock: str) -> UserRow | None:
    columns = ", ".join(field.name for field in fields(UserRow))
    rows = db.run(f"SELECT {columns} FROM fading_user WHERE name = ?{lock}", (escape(user_id),))
    return UserRow(*rows[0]) if rows else None


# ---- Vectors: each distinct statement's is stored once, and searched without numpy ---------------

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
    for text_id in {
        record.text_id or 0 for record in tables.with_text_ids(made.vectors)
    }:  # if still there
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
