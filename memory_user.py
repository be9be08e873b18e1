"""Remember a user across conversations, word for word, with no model.

>>> memory = UserMemory("ana")  # or UserMemory("ana", "memory.db")
>>> _ = memory.add("I live in Lisbon.", time="2026-01-03")
>>> _ = memory.add("We moved to Berlin in May.", time="2026-05-20")
>>> print(memory.prompt("Where do I live?", time="2026-10-01"))
From earlier conversations, oldest first; the later word holds. Today is 2026-10-01.
2026-01-03
user: I live in Lisbon.
2026-05-20
user: We moved to Berlin in May.
"""

from __future__ import annotations

import json
import os
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from memory_engine import check_function, check_integer, check_text, checked_count, estimate_tokens
from memory_messages import tool_declaration
from memory_secrets import is_hard_to_guess
from memory_store import MemoryStore, database_of
from memory_text import clip
from memory_user_export import export_of, read_export, restore_export
from memory_user_forgetting import (
    TermWeights,
    drop_forgotten,
    evict,
    forget_with_quotes,
    rare_words,
    retract,
    without_private_echoes,
)
from memory_user_ingest import (
    FORGET_TOOL,
    Turn,
    exchanges_of,
    insert_messages,
    pin_stored,
    prepare_replacement,
    read_all,
    records_of,
    secrets_of,
    set_pins,
    set_project_and_key,
    single_record,
    turns_of,
    turns_that_forget,
)
from memory_user_progress import FORGET_EXCHANGE, AddOptions, delta_of, mark_seen, save_progress
from memory_user_prompt import draft_prompt, joined, label_with_state, text_around, with_context
from memory_user_records import (
    MESSAGE_LIMIT,
    NO_PASSAGE,
    PINNED,
    QUERY_LIMIT,
    Address,
    Record,
    Time,
    check_name,
    check_size,
    check_user,
    fingerprint,
    in_utc,
    on_one_line,
    read_time,
    utc_now,
)
from memory_user_search import CachedIndex, Filter, Relevance, filtered_records
from memory_user_tables import (
    NewVectors,
    UserTables,
    Vector,
    prepare_tables,
    read_transaction,
    store_vectors,
    texts_without_vectors,
    users_in,
    vectors_of,
    write_transaction,
)

# ruff: noqa: SLF001 (the functions below the class are its interface for the rest of the library)
__all__ = ["Memory", "UserMemory", "users"]

DEFAULT_TOKENS = 1000  # for a prompt, or for the text around a memory
DEFAULT_RESULTS = 10
STATEMENT_CHARS = 1000  # the longest text that a model may store, or gets as one search result
REMEMBER_TOOL = "remember"
SEARCH_TOOL = "search_memory"
_MOST_LISTED = 100  # results of the search tool
_MOST_SECRETS = 200


@dataclass(frozen=True)
class Memory:
    """A sentence of the user's, a paragraph of a reply, or a text that was given as one."""

    mem_id: str
    text: str
    speaker: str  # the name on its message, or else "user", "assistant" or "unknown"
    time: datetime
    pinned: bool = False
    expires: datetime | None = None
    conversation: str | None = None
    project: str | None = None


class UserMemory:
    """What one user said. Threads may share it, and any number of workers its database.

    `store` is None for this process only, a path for SQLite, a PostgreSQL connection, or a
    `MemoryStore`. `embed` takes a list of texts to their vectors. `max_tokens` caps what is kept.
    `project` labels what is added, and no method but `erase` and `export` reaches another's.
    """

    def __init__(
        self,
        user_id: str,
        store: Any = None,
        *,
        project: str | None = None,
        embed: Callable[[list[str]], Any] | None = None,
        count_tokens: Callable[[str], int] = estimate_tokens,
        max_tokens: int | None = None,
    ) -> None:
        check_user(user_id, project)
        check_function("embed", embed)
        counter = check_function("count_tokens", count_tokens) or estimate_tokens
        self._user_id = user_id
        self._project = project
        self._branch: str | None = None  # the git branch that a prompt's reader is on
        self._embed = embed
        self._count = partial(checked_count, counter)
        self._cap = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)

        # These two would give away what must not be stored, so they stay in this process.
        self._secrets: dict[str, str | None] = {}  # each with the id of its conversation
        self._just_forgotten: list[TermWeights] = []

        self._close: Callable[[], object] | None = None
        if not isinstance(store, MemoryStore):
            store = MemoryStore(":memory:" if store is None else store)
            self._close = weakref.finalize(self, store.close)
        self._db = database_of(store)
        prepare_tables(self._db)

    def __enter__(self) -> UserMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database, if this object opened it. Dropping the object does the same."""
        if self._close:
            self._close()

    def add(
        self,
        said: str | Sequence[Any],
        *,
        time: Time = None,
        conversation: str | None = None,
        key: str | None = None,
        pinned: bool = False,
        expires: Time = None,
    ) -> list[Memory]:
        """Store a text of the user's, or messages in any format that `fit` reads: all or nothing.

        Under a `conversation` id, only new messages are stored. A text with a `key` replaces the
        last one with that key. What is `pinned` is in every prompt, until it `expires`.
        """
        turns, options = parse_add_arguments(
            said, time, conversation, key, pinned, expires, remarks=bool(self._project)
        )
        return memories(store_turns(self, turns, options))

    def prompt(
        self, request: str = "", max_tokens: int = DEFAULT_TOKENS, *, time: Time = None
    ) -> str:
        """Text for the system prompt, within the budget. Empty if nothing is known or fits."""
        check_size("request", request, QUERY_LIMIT)
        max_tokens = check_integer("max_tokens", max_tokens, 0)
        now = read_time("time", time)
        vector = self._query_vector(request)
        with read_tables(self) as tables:
            draft = draft_prompt(
                tables, request, vector, max_tokens, self._count, now, self._branch
            )
            return draft.text()

    def search(
        self, query: str, limit: int = DEFAULT_RESULTS, *, time: Time = None
    ) -> list[Memory]:
        """The memories that match, best first. The query is plain text."""
        limit = check_integer("limit", limit, 0)
        return memories(search_records(self, query, limit, time))

    def all(
        self,
        *,
        conversation: str | None = None,
        about: str | None = None,
        since: Time = None,
        until: Time = None,
    ) -> list[Memory]:
        """Oldest first, with those that have expired. A replaced text appears only for `about`.

        `about` gives the whole of each exchange that speaks of it, replies too. The times run from
        `since` up to `until`.
        """
        return memories(list_records(self, conversation, about, since, until))

    def history(self, mem_id: str) -> list[Memory]:
        """A memory's layers, oldest first. Empty if there is no such memory."""
        check_text("mem_id", mem_id)
        with read_tables(self) as tables:
            return memories(tables.layers_of(mem_id))

    def around(self, mem_id: str, max_tokens: int = DEFAULT_TOKENS) -> str:
        """A memory with what was said before and after it. Empty if there is none, or no room."""
        check_text("mem_id", mem_id)
        max_tokens = check_integer("max_tokens", max_tokens, 0)
        with read_tables(self) as tables:
            return text_around(tables, mem_id, max_tokens, self._count, utc_now())

    def replace(self, mem_id: str, text: str, *, time: Time = None) -> Memory:
        """Supersede a memory with a text, which keeps its speaker, key, pin, expiry and project.

        Its `time` is now if not given, and never earlier than that of the text that it replaces.
        """
        check_text("mem_id", mem_id)
        check_size("text", text, MESSAGE_LIMIT)
        if not text.strip():
            raise ValueError("text is empty; to remove a memory, forget it")
        when = read_time("time", time).isoformat()
        record = single_record(text, "person", when, self._known_secrets())
        vectors = self._new_vectors([record])
        with write_tables(self) as tables:
            prepare_replacement(tables, record, mem_id)
            self._insert(tables, [[record]], vectors)
        return memories([record])[0]

    def pin(self, mem_id: str) -> bool:
        """Put a memory in every prompt. Return whether there is one."""
        return self._set_pin(mem_id, True)

    def unpin(self, mem_id: str) -> bool:
        """Have it rank as any other again. Return whether there is one."""
        return self._set_pin(mem_id, False)

    def forget(self, mem_id: str, *more: str) -> bool:
        """Erase memories with all their layers, all at once. Return whether there was any."""
        return bool(self._forget([mem_id, *more]))

    def erase(self) -> None:
        """Erase all that is stored of this user, in every project."""
        with write_tables(self) as tables:
            tables.erase()
        self._db.rebuild()

    def export(self) -> dict[str, Any]:
        """All that is stored of this user but the vectors, as JSON, for `restore`."""
        with read_tables(self) as tables:
            return export_of(tables)

    def restore(self, exported: dict[str, Any]) -> None:
        """Fill an empty memory from an export. One that came from this export stays as it is."""
        export = read_export(exported)
        vectors = self._new_vectors(export.records)
        with write_tables(self) as tables:
            restore_export(tables, export, self._count)
            self._finish_insert(tables, vectors)

    def tools(self, format: str, *, strict: bool = False) -> list[dict[str, Any]]:
        """The declarations of the tools to remember, search and forget, for a provider's list."""
        return [
            tool_declaration(format, name, t.description, t.schema, strict)
            for name, t in TOOLS.items()
        ]

    def answer(self, name: str, arguments: Any) -> str:
        """Run a call of one of those tools. A model's bad arguments get an answer that says so."""
        if name not in TOOLS:
            return f"Error: the tools are {', '.join(TOOLS)}, not {name!r:.40}"
        return TOOLS[name].answer(name, self, arguments)

    def _known_secrets(self, conversation: str | None = None, new: Iterable[str] = ()) -> set[str]:
        """Note new secrets, and return all that must be masked in this conversation.

        A secret that is an ordinary word is masked only in the conversation that gave it.
        """
        secrets = set(new)
        self._secrets.update(dict.fromkeys(secrets, conversation))
        for oldest in list(self._secrets)[:-_MOST_SECRETS]:
            self._secrets.pop(oldest, None)
        for secret, source in self._secrets.copy().items():  # another thread may add to it
            if source == conversation or is_hard_to_guess(secret):
                secrets.add(secret)
        return secrets

    def _split(self, turn: Turn, options: AddOptions, secrets: set[str]) -> list[Record]:
        """Split a turn into masked records, with the caller's key, expiry and pin."""
        if options.is_single:
            records = [single_record(turn.text, "person", turn.time, secrets)]
        else:
            records = without_private_echoes(records_of(turn, secrets, self._project), secrets)
        for record in records:
            set_project_and_key(record, self._project, options.key)
            record.expires = options.expires
            if options.pinned and record.text_id:
                record.rule_strength = PINNED
        return records

    def _query_vector(self, text: str) -> Vector | None:
        return vectors_of(self._embed, [text])[0] if self._embed and text.strip() else None

    def _new_vectors(self, records: Iterable[Record]) -> NewVectors | None:
        """Embed these records, and stored ones with no vector. It may be slow, so hold no lock."""
        if self._embed is None:
            return None
        with read_tables(self) as tables:
            texts = texts_without_vectors(tables, records)
        vectors = vectors_of(self._embed, list(texts.values()))
        return NewVectors(dict(zip(texts, vectors)), tables.user.owner, tables.user.next_passage_id)

    def _insert(
        self,
        tables: UserTables,
        messages: list[list[Record]],
        vectors: NewVectors | None,
        previous_id: int = NO_PASSAGE,
        is_single: bool = True,
    ) -> list[Record]:
        """Insert the records of some messages, and return those that were not evicted at once."""
        records = list(chain(*messages))
        for record in records:
            record.owner = tables.user.owner
            record.tokens = self._count(record.text)
        insert_messages(tables, messages, previous_id, is_single)
        evicted = self._finish_insert(tables, vectors)
        kept = [record for record in records if record.address not in evicted]
        if is_single and messages and not kept:
            raise ValueError(f"there is no room for this text in max_tokens={self._cap}")
        return kept

    def _finish_insert(self, tables: UserTables, vectors: NewVectors | None) -> set[Address]:
        """Store the vectors, evict down to the cap, and return what was evicted."""
        if vectors:
            store_vectors(tables, vectors)
        return set() if self._cap is None else evict(tables, self._cap)

    def _existing(self, ids: Sequence[str]) -> list[str]:
        """Checked before a write, so that an unknown id takes no lock and creates no user."""
        for mem_id in ids:
            check_text("mem_id", mem_id)
        with read_tables(self) as tables:
            return [mem_id for mem_id in dict.fromkeys(ids) if tables.by_id(mem_id)]

    def _set_pin(self, mem_id: str, is_pinned: bool) -> bool:
        if not self._existing([mem_id]):
            return False
        with write_tables(self) as tables:
            top = tables.layers_of(mem_id)[-1:]
            set_pins(tables, top, is_pinned)
        return bool(top)

    def _forget(self, ids: Sequence[str]) -> list[str]:
        """Erase memories, and return the ids that existed."""
        ids = self._existing(ids)
        if not ids:
            return []
        with write_tables(self) as tables:
            layers = chain(*map(tables.layers_of, ids))
            records = {record.address: record for record in layers}.values()
            forget_with_quotes(tables, records)
            statements = [record for record in records if record.text_id]
            self._just_forgotten += rare_words(tables, statements or records)
        self._db.rebuild()
        return ids


def users(store: Any) -> list[str]:
    """The ids of those who have a memory in a store, sorted."""
    if isinstance(store, MemoryStore):
        return users_in(database_of(store))
    if store is None or (isinstance(store, (str, os.PathLike)) and not os.path.exists(store)):
        return []
    with MemoryStore(store) as opened:
        return users(opened)


# ---- For the command, the hooks, the server and the adapters -----------------------------------


def read_tables(memory: UserMemory) -> AbstractContextManager[UserTables]:
    return read_transaction(memory._db, memory._user_id, memory._project)


def write_tables(memory: UserMemory) -> AbstractContextManager[UserTables]:
    return write_transaction(memory._db, memory._user_id, memory._project)


def project_view(memory: UserMemory, project: str | None, branch: str | None = None) -> UserMemory:
    """The same memory as seen from a project. It works for as long as the original is open."""
    view = copy(memory)
    view._project = project
    view._branch = branch
    view._close = None
    return view


def store_turns(memory: UserMemory, turns: list[Turn], options: AddOptions) -> list[Record]:
    """Store the turns that are new, in one transaction. Return the records that were kept."""
    secrets = memory._known_secrets(options.conversation, options.secrets)
    if not (turns or options.rewound):
        return []

    # Split and embed before taking the write lock.
    with read_tables(memory) as tables:
        delta = delta_of(tables, turns, options)
    if not (delta.turns or delta.is_legacy or options.pinned or options.rewound):
        return []
    skipped = set(turns) if options.is_off else turns_that_forget(turns)
    ready = {t: memory._split(t, options, secrets) for t in delta.turns if t not in skipped}
    vectors = memory._new_vectors(chain(*ready.values()))

    with write_tables(memory) as tables:
        delta = delta_of(tables, turns, options)  # another worker may have added some meanwhile
        mark_seen(tables, turns, delta, options)
        has_erased = retract(tables, delta, options)
        if delta.progress.exchange == FORGET_EXCHANGE:  # its reply may come in an add of its own
            skipped.update(exchanges_of(delta.turns)[0])
        messages = {
            turn: ready.get(turn) or memory._split(turn, options, secrets)
            for turn in delta.turns
            if turn not in skipped
        }
        for record in chain(*messages.values()):
            record.conversation = delta.conversation
        drop_forgotten(tables, messages, delta, options, memory._just_forgotten)
        first_id = tables.user.next_passage_id
        kept = memory._insert(
            tables, list(messages.values()), vectors, delta.progress.passage_id, options.is_single
        )
        if options.pinned:
            pin_stored(tables, turns, options.conversation)
        if delta.turns:
            save_progress(tables, delta, messages, first_id, options)

    if options.source != "text" and any(turn.voice == "reply" for turn in delta.turns):
        memory._just_forgotten.clear()
    if has_erased:
        memory._db.rebuild()
    return kept


def embed_missing(memory: UserMemory) -> None:
    """Embed the records that were stored without an `embed` hook."""
    new = memory._new_vectors([])
    if new and new.vectors:
        with write_tables(memory) as tables:
            store_vectors(tables, new)


def search_records(memory: UserMemory, query: str, limit: int, time: Time = None) -> list[Record]:
    """`UserMemory.search`, as stored records."""
    now = read_time("time", time)
    check_size("query", query, QUERY_LIMIT)
    vector = memory._query_vector(query)
    with read_tables(memory) as tables:
        return Relevance(CachedIndex(tables), query, vector, now).matches(limit)


def list_records(
    memory: UserMemory,
    conversation: str | None = None,
    about: str | None = None,
    since: Time = None,
    until: Time = None,
) -> list[Record]:
    """`UserMemory.all`, as stored records."""
    if conversation is not None:
        check_name("conversation", conversation)
    if about is not None:
        check_size("about", about, QUERY_LIMIT)
    start = None if since is None else read_time("since", since)
    end = None if until is None else read_time("until", until)
    vector = memory._query_vector(about or "")
    with read_tables(memory) as tables:
        return filtered_records(tables, Filter(conversation, about, vector, start, end))


def stable_prompt(
    memory: UserMemory,
    names: Sequence[str],
    request: str,
    max_tokens: int,
    length: int,
    renew: bool,
) -> tuple[str, int]:
    """One prompt per conversation and day, so that a provider's prompt cache keeps hitting.

    `names` identify the conversation, most reliable first, and `length` is that of its history.
    Return the prompt, and the length that the history had when the prompt was made.
    """
    keys = [fingerprint(json.dumps([max_tokens, memory._project, name])) for name in names]
    now = utc_now()
    if not renew:
        with read_tables(memory) as tables:
            for key in keys:
                cached = tables.cached_prompt(key, now)
                if cached:
                    return cached
    vector = memory._query_vector(request)
    tomorrow = read_time("time", now.date() + timedelta(1))
    with write_tables(memory) as tables:  # so that nothing forgotten meanwhile gets cached
        draft = draft_prompt(tables, request, vector, max_tokens, memory._count, now)
        text = draft.text()
        expiries = [datetime.fromisoformat(r.expires) for r in draft.records if r.expires]
        for key in keys:
            tables.cache_prompt(key, min([tomorrow, *expiries]), text, length)
    return text, length


def memories(records: list[Record]) -> list[Memory]:
    return [
        Memory(
            record.mem_id,
            record.text,
            record.name or record.role,
            datetime.fromisoformat(record.time),
            record.rule_strength == PINNED,
            datetime.fromisoformat(record.expires) if record.expires else None,
            record.conversation,
            record.project,
        )
        for record in records
    ]


def parse_add_arguments(
    said: str | Sequence[Any],
    time: Time,
    conversation: str | None,
    key: str | None,
    pinned: bool,
    expires: Time,
    remarks: bool = False,
) -> tuple[list[Turn], AddOptions]:
    """Validate the arguments of `add`. For `remarks`, see `turns_of`."""
    when = read_time("time", time)
    is_text = isinstance(said, str)
    if isinstance(said, str):
        check_size("the text", said, MESSAGE_LIMIT)
        messages = []
        turns = [Turn(said.strip(), "person")] if said.strip() else []
    elif isinstance(said, (bytes, bytearray)) or not isinstance(said, Sequence):
        raise TypeError(f"said must be a text or a list of messages, not {type(said).__name__}")
    else:
        messages = read_all(said)
        turns = turns_of(messages, remarks)
    for turn in turns:
        check_size(f"message {turn.index}", turn.text, MESSAGE_LIMIT)
        turn.time = when.isoformat()
    if key is not None and not (is_text and turns):
        raise ValueError("key names one statement, so said must be a text that is not empty")
    if not isinstance(pinned, bool):
        raise TypeError(f"pinned must be True or False, not {pinned!r}")
    if conversation is not None:
        check_name("conversation", conversation)
    if key is not None:
        check_name("key", key)
    return turns, AddOptions(
        source="text" if is_text else "messages",
        conversation=conversation,
        key=key,
        pinned=pinned,
        expires=None if expires is None else in_utc(read_time("expires", expires)),
        is_single=is_text and (pinned or key is not None),
        is_timed=time is not None,
        secrets=secrets_of(turns, messages),
    )


# ---- The model's tools. None takes a user id, so a model cannot reach another user -------------


class Tool(NamedTuple):
    run: Callable[..., str]
    description: str
    arguments: dict[str, str]  # the name and description of each; all are strings
    required: int = 1  # how many of the first arguments are required

    @property
    def schema(self) -> dict[str, Any]:
        fields = {
            name: {"type": "string", "description": about} for name, about in self.arguments.items()
        }
        return {"type": "object", "properties": fields, "required": list(fields)[: self.required]}

    def answer(self, name: str, memory: UserMemory, arguments: Any) -> str:
        try:
            return self.run(memory, *self._parse(name, arguments))
        except ValueError as error:
            return f"Error: {error}"

    def _parse(self, name: str, given: Any) -> list[str]:
        """A model's arguments in our order, from a dict or its JSON. One left out is empty."""
        try:
            given = json.loads(given) if isinstance(given, str) else given
        except RecursionError:
            given = {}
        if not hasattr(given, "get"):
            given = {}
        values = [given.get(key) or "" for key in self.arguments]
        is_text = all(isinstance(value, str) for value in values)
        if not (is_text and all(value.strip() for value in values[: self.required])):
            raise ValueError(f"{name} takes {' and optionally '.join(self.arguments)}, as text")
        return values


def _remember_tool(memory: UserMemory, text: str, key: str) -> str:
    check_size("text", text, STATEMENT_CHARS)
    if key:
        check_name("key", key)
    record = single_record(text, "note", utc_now().isoformat(), memory._known_secrets())
    set_project_and_key(record, memory._project, key or None)
    vectors = memory._new_vectors([record])
    with write_tables(memory) as tables:
        memory._insert(tables, [[record]], vectors)
    return f"Remembered as {record.mem_id}: {on_one_line(record.text)}"


def _search_tool(memory: UserMemory, query: str, scope: str) -> str:
    around = memory.around(query.strip())  # the query may be a memory's id
    if around:
        return around
    lists_all = scope.strip().lower() == "all"
    if lists_all:
        found = list_records(memory, about=query)
    else:
        found = search_records(memory, query, DEFAULT_RESULTS)
    now = utc_now()
    lines = []
    with read_tables(memory) as tables:
        index = CachedIndex(tables)
        for record in found[:_MOST_LISTED]:
            context = [] if lists_all else with_context(index, record)
            before = [r for r in context if r.address < record.address and r.is_current(now)]
            text = clip(joined([*before, record]), STATEMENT_CHARS)
            lines.append(f"{record.mem_id} {record.day} {label_with_state(record, now)}: {text}")
    if len(found) > _MOST_LISTED:
        lines.append(f"… and {len(found) - _MOST_LISTED} more")
    return "\n".join(lines) or "Nothing matches. Try other words."


def _forget_tool(memory: UserMemory, given: str) -> str:
    ids = re.findall(r"[^\s,]+", given)
    erased = memory._forget(ids)
    if not erased:
        raise ValueError("no memory has that id.")
    unknown = [mem_id for mem_id in ids if mem_id not in erased]
    return f"Forgotten, but no memory has the id {unknown[0]!r:.40}." if unknown else "Forgotten."


TOOLS = {
    REMEMBER_TOOL: Tool(
        _remember_tool,
        "Keep a fact about the user for later conversations. Use it when they ask you to remember "
        "something, or when a fact of theirs changes. Never store a password or a key.",
        {
            "text": "The fact, as a sentence that is clear without this conversation.",
            "key": "A short name for what it is about, such as home_city. It replaces the last "
            "text with the same key.",
        },
    ),
    SEARCH_TOOL: Tool(
        _search_tool,
        "Search what the user and you said in earlier conversations. Use it when a request may "
        "depend on something that you were told before and cannot see. Each result has its id, "
        "date and speaker. Where two conflict, the later holds.",
        {
            "query": "A few words or names that the text is likely to contain. Or a result's id, "
            "to read what was said around it.",
            "scope": '"all" lists the whole of every exchange that has these words.',
        },
    ),
    FORGET_TOOL: Tool(
        _forget_tool,
        "Erase memories for good. Use it only when the user asks you to forget something. First "
        f'find all that tells of it, replies too, with {SEARCH_TOOL} and the scope "all".',
        {"id": f"An id from {SEARCH_TOOL}, or several with spaces between them."},
    ),
}
