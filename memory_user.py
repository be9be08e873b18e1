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

This file holds the public class, the model's tools, and the transactions behind them.
"""

from __future__ import annotations

import json
import os
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from memory_engine import check_function, check_integer, check_text, checked_count, estimate_tokens
from memory_messages import declared
from memory_store import Database, MemoryStore, database_of
from memory_text import clip
from memory_user_asking import (
    QUERY_LIMIT,
    CachedIndex,
    Filter,
    draft_prompt,
    flat,
    label_of,
    records_passing,
    relevance_of,
    text_around,
)
from memory_user_storing import (
    FORGET_TOOL,
    Source,
    Turn,
    as_one,
    evict,
    export_of,
    insert_messages,
    label_unlabelled,
    mute_forgetting,
    not_forgotten,
    quoted_in,
    read_export,
    records_of,
    restore_export,
    secrets_of,
    slot_of,
    standing_of,
    still_held,
    turns_of,
    unseen,
)
from memory_user_tables import (
    PINNED,
    Address,
    Embed,
    NewVectors,
    Progress,
    Record,
    Time,
    UserTables,
    Vector,
    check_name,
    check_user,
    fingerprint,
    in_utc,
    lacking_vectors,
    prepare_tables,
    read_time,
    read_transaction,
    store_vectors,
    users_in,
    vectors_of,
    write_transaction,
)

__all__ = ["Memory", "UserMemory", "users"]

MESSAGE_LIMIT = 1_000_000  # characters
STATEMENT_CHARS = 1000  # of a text that a model has remembered, or is given as a result
_MOST_LISTED = 100  # memories in a tool's result


@dataclass(frozen=True)
class Memory:
    """A sentence of the user's, a paragraph of a reply, or a text that was given as one."""

    mem_id: str
    text: str
    speaker: str  # the name on its message, or else "user" or "assistant"
    time: datetime
    pinned: bool = False
    expires: datetime | None = None
    conversation: str | None = None
    project: str | None = None


class UserMemory:
    """What one user said. Threads may share it, and any number of workers its database.

    `store` is None for this process only, a path for SQLite, a PostgreSQL connection, or a
    `MemoryStore`. `embed` takes a list of texts to their vectors. `max_tokens` caps what is kept.
    `project` labels what is added, and reading then leaves out the memories of other projects.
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
        cap = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        self._close: Callable[[], object] | None = None
        if not isinstance(store, MemoryStore):
            store = MemoryStore(":memory:" if store is None else store)
            self._close = weakref.finalize(self, store.close)
        count = partial(checked_count, counter)
        self._account = Account(database_of(store), user_id, project, embed, count, cap)
        prepare_tables(self._account.db)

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

        Under a `conversation` id, only new messages are stored. A text with a `key` covers the
        last one with that key. What is `pinned` is in every prompt, until it `expires`.
        """
        turns = turns_in(said, read_time("time", time), bool(self._account.project))
        is_text = isinstance(said, str)
        if key is not None and not (is_text and turns):
            raise ValueError("key names one statement, so said must be a text that is not empty")
        options = add_options("text" if is_text else "messages", conversation, key, pinned, expires)
        is_one = is_text and (pinned or key is not None)
        return memories(self._account.store(turns, options._replace(is_one=is_one)))

    def prompt(self, request: str = "", max_tokens: int = 1000, *, time: Time = None) -> str:
        """Text for the system prompt, within the budget. Empty if nothing is known or fits."""
        check_size("request", request, QUERY_LIMIT)
        max_tokens = check_integer("max_tokens", max_tokens, 0)
        return self._account.prompt(request, max_tokens, read_time("time", time))

    def search(self, query: str, limit: int = 10, *, time: Time = None) -> list[Memory]:
        """Only what matches, best first. The query is plain text."""
        limit = check_integer("limit", limit, 0)
        return memories(self._account.matches(query, limit, read_time("time", time)))

    def all(
        self,
        *,
        conversation: str | None = None,
        about: str | None = None,
        since: Time = None,
        until: Time = None,
    ) -> list[Memory]:
        """Oldest first, with those that have expired, and without the lower layers.

        `about` gives the whole of each exchange that speaks of it, replies too. The times run from
        `since` up to `until`.
        """
        return memories(self._account.chosen(conversation, about, since, until))

    def history(self, mem_id: str) -> list[Memory]:
        """A memory's layers, oldest first. Empty if there is no such memory."""
        check_text("mem_id", mem_id)
        with self._account.reading() as tables:
            return memories(tables.layers_of(mem_id))

    def around(self, mem_id: str, max_tokens: int = 1000) -> str:
        """A memory with what was said before and after it. Empty if there is none, or no room."""
        check_text("mem_id", mem_id)
        max_tokens = check_integer("max_tokens", max_tokens, 0)
        with self._account.reading() as tables:
            return text_around(tables, mem_id, max_tokens, self._account.count)

    def replace(self, mem_id: str, text: str, *, time: Time = None) -> Memory:
        """Cover a memory with a text, which keeps its speaker, key, pin, expiry and project.

        Its `time` is now if not given, and never earlier than that of the text that it covers.
        """
        check_text("mem_id", mem_id)
        check_size("text", text, MESSAGE_LIMIT)
        if not text.strip():
            raise ValueError("text is empty; to remove a memory, forget it")
        new = as_one(text, "person", read_time("time", time).isoformat())

        def cover(tables: UserTables) -> None:
            if not (layers := tables.layers_of(mem_id)):
                raise KeyError(f"this user has no memory {mem_id!r:.40}")
            old = layers[-1]
            new.slot = old.slot = old.slot or old.own_slot
            new.voice = "note" if old.voice in ("note", "reply") else "person"
            new.name, new.expires = old.name, old.expires
            new.key, new.project = old.key, old.project
            new.time = max(new.time, old.time, key=datetime.fromisoformat)
            new.standing = PINNED if old.standing == PINNED else new.standing
            tables.update([old])

        return memories([self._account.store_one(new, cover)])[0]

    def pin(self, mem_id: str) -> bool:
        """Put a memory in every prompt. Return whether there is one."""
        return self._account.set_pin(mem_id, True)

    def unpin(self, mem_id: str) -> bool:
        """Have it rank as any other again. Return whether there is one."""
        return self._account.set_pin(mem_id, False)

    def forget(self, mem_id: str, *more: str) -> bool:
        """Erase memories with all their layers, all at once. Return whether there was any."""
        return bool(self._account.forget([mem_id, *more]))

    def erase(self) -> None:
        """Erase all that is stored of this user, in every project."""
        with self._account.writing() as tables:
            tables.erase()
        self._account.db.rebuild()

    def export(self) -> dict[str, Any]:
        """All that is stored of this user but the vectors, as JSON, for `restore`."""
        with self._account.reading() as tables:
            return export_of(tables, self._account.user_id)

    def restore(self, exported: dict[str, Any]) -> None:
        """Fill an empty memory from an export. One that came from this export stays as it is."""
        export, account = read_export(exported), self._account
        made = account.embedded([export.records])
        with account.writing() as tables:
            restore_export(tables, export, account.count)
            account.finish(tables, made)

    def tools(self, format: str, *, strict: bool = False) -> list[dict[str, Any]]:
        """The declarations of the tools to remember, search and forget, for a provider's list."""
        return [
            declared(format, name, t.description, t.schema, strict) for name, t in TOOLS.items()
        ]

    def answer(self, name: str, arguments: Any) -> str:
        """Run a call of one of those tools. A model's bad arguments get an answer that says so."""
        if name not in TOOLS:
            return f"Error: the tools are {', '.join(TOOLS)}, not {name!r:.40}"
        return TOOLS[name].answer(name, self._account, arguments)


def users(store: Any) -> list[str]:
    """The ids of those who have a memory in a store, sorted."""
    if isinstance(store, MemoryStore):
        return users_in(database_of(store))
    if store is None or (isinstance(store, (str, os.PathLike)) and not os.path.exists(store)):
        return []
    with MemoryStore(store) as opened:
        return users(opened)


def account_of(memory: UserMemory) -> Account:
    """For the adapters and the command."""
    return memory._account  # noqa: SLF001


def memories(records: list[Record]) -> list[Memory]:
    return [
        Memory(
            record.mem_id,
            record.text,
            record.name or record.role,
            datetime.fromisoformat(record.time),
            record.standing == PINNED,
            datetime.fromisoformat(record.expires) if record.expires else None,
            record.conversation,
            record.project,
        )
        for record in records
    ]


# ---- What a caller gives -----------------------------------------------------------------------


class AddOptions(NamedTuple):
    """What a caller said of the turns that they add."""

    source: Source
    conversation: str | None = None
    key: str | None = None
    pinned: bool = False
    expires: str | None = None
    is_one: bool = False  # the text is one memory, however many sentences it has
    context: Sequence[Turn] = ()  # what was said before them, which may hold a secret
    earlier: Sequence[str] = ()  # other ids that the conversation may have been stored under


def add_options(
    source: Source, conversation: str | None, key: str | None, pinned: bool, expires: Time
) -> AddOptions:
    if not isinstance(pinned, bool):
        raise TypeError(f"pinned must be True or False, not {pinned!r}")
    for what, name in (("conversation", conversation), ("key", key)):
        if name is not None:
            check_name(what, name)
    until = None if expires is None else in_utc(read_time("expires", expires))
    return AddOptions(source, conversation, key, pinned, until)


def check_size(name: str, text: str, limit: int) -> None:
    check_text(name, text)
    if len(text) > limit:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")


def turns_in(said: str | Sequence[Any], time: datetime, remarks: bool = False) -> list[Turn]:
    if isinstance(said, str):
        check_size("the text", said, MESSAGE_LIMIT)
        turns = [Turn(said.strip(), "person")] if said.strip() else []
        mute_forgetting(turns, ())
    elif isinstance(said, (bytes, bytearray)) or not isinstance(said, Sequence):
        raise TypeError(f"said must be a text or a list of messages, not {type(said).__name__}")
    else:
        turns = turns_of(said, remarks)
    for turn in turns:
        check_size(f"message {turn.index}", turn.text, MESSAGE_LIMIT)
        turn.time = time.isoformat()
    return turns


# ---- The transactions --------------------------------------------------------------------------

_AFTER_FORGETTING = -2  # as a conversation's last place
Messages = list[list[Record]]  # the records of each


@dataclass
class Account:
    """One user's place in a database. The `embed` hook may be slow, so it holds no lock."""

    db: Database
    user_id: str
    project: str | None
    embed: Embed | None
    count: Callable[[str], int]
    cap: int | None

    def reading(self) -> AbstractContextManager[UserTables]:
        return read_transaction(self.db, self.user_id, self.project)

    def writing(self) -> AbstractContextManager[UserTables]:
        return write_transaction(self.db, self.user_id, self.project)

    def store(self, turns: list[Turn], options: AddOptions) -> list[Record]:
        """Return the records that are new, and that the cap lets stay."""
        new = turns
        if options.conversation is not None and options.source != "run":
            with self.reading() as tables:
                new = unseen(turns, _progress(tables, options).seen, options.source)
            if not (new or options.pinned or any(turn.is_retracted for turn in turns)):
                return []
        secrets = secrets_of([*options.context, *turns])
        read = partial(self._records, options=options, secrets=secrets)
        known = {turn: read(turn) for turn in new}
        made = self.embedded(known.values())
        with self.writing() as tables:
            seen, last = _progress(tables, options)  # another worker may have added some meanwhile
            new = unseen(turns, seen, options.source)
            messages = [known[turn] if turn in known else read(turn) for turn in new]
            if last == _AFTER_FORGETTING:  # the reply to it may come in an add of its own
                for k, _ in enumerate(takewhile(lambda turn: turn.voice == "reply", new)):
                    messages[k] = []
            quoted = self._revisit(tables, turns, options, read) if options.conversation else []
            kept = self._inserted(
                tables, _fresh(tables, new, messages, seen, options, len(turns)), made, last
            )
            if options.is_one and new and not kept and not seen:
                raise ValueError(f"there is no room for this text in max_tokens={self.cap}")
            if options.conversation is not None and new:
                progress = Progress(seen + [t.mark for t in new], _last_place(new, kept))
                tables.save_progress(fingerprint(options.conversation), progress)
        if quoted:
            self.db.rebuild()
        return kept

    def label_earlier(self, turns: list[Turn], options: AddOptions) -> None:
        with self.reading() as tables:
            is_stored = _progress(tables, options).seen
            is_due = is_stored and not any(
                r.project for r in tables.of_thread(str(options.conversation))
            )
        if is_due and self.project:
            with self.writing() as tables:
                label_unlabelled(tables, turns, str(options.conversation))

    def _records(self, turn: Turn, options: AddOptions, secrets: set[str]) -> list[Record]:
        if turn.is_muted and not options.is_one:
            return []
        found = (
            [as_one(turn.text, "person", turn.time)]
            if options.is_one
            else records_of(turn, secrets, self.project)
        )
        for record in found:
            self.label(record, options.key)
            record.conversation, record.expires = options.conversation, options.expires
            record.standing = PINNED if options.pinned and record.text_id else record.standing
        return found

    def label(self, record: Record, key: str | None) -> None:
        record.project, record.key = self.project, key
        record.slot = None if key is None else slot_of(key, self.project)

    def _revisit(
        self,
        tables: UserTables,
        turns: list[Turn],
        options: AddOptions,
        read: Callable[[Turn], list[Record]],
    ) -> list[Record]:
        """Pin what the conversation has stored already, and erase what a request to forget left."""
        if options.pinned:
            said = (r for turn in turns for r in (*read(turn), *records_of(turn)))
            stored = tables.with_text_ids({record.text_id or 0 for record in said}, "top")
            _set_pins(
                tables, [r for r in stored if r.conversation in (None, options.conversation)], True
            )
        muted = [turn for turn in turns if turn.is_retracted]
        quoted = (
            quoted_in(muted, tables.of_thread(options.conversation or ""), self.project)
            if muted
            else []
        )
        if quoted:
            tables.forget(quoted)
        return quoted

    def store_one(self, record: Record, first: Callable[[UserTables], None]) -> Record:
        """`first` runs in the same transaction."""
        made = self.embedded([[record]])
        with self.writing() as tables:
            first(tables)
            if not self._inserted(tables, [[record]], made):
                raise ValueError(f"there is no room for this text in max_tokens={self.cap}")
        return record

    def _inserted(
        self, tables: UserTables, messages: Messages, made: NewVectors | None, after: int = -1
    ) -> list[Record]:
        records = [record for found in messages for record in found]
        for record in records:
            record.owner, record.tokens = tables.user.owner, self.count(record.text)
        insert_messages(tables, messages, after)
        if any(record.standing == PINNED and not record.repeats for record in records):
            tables.drop_prompts()
        gone = self.finish(tables, made)
        return [record for record in records if record.address not in gone]

    def finish(self, tables: UserTables, made: NewVectors | None) -> set[Address]:
        """Store the vectors, and hold the cap. Return what that removed."""
        if made:
            store_vectors(tables, made)
        return set() if self.cap is None else evict(tables, self.cap)

    def embedded(self, messages: Iterable[list[Record]]) -> NewVectors | None:
        if self.embed is None:
            return None
        with self.reading() as tables:
            texts = lacking_vectors(tables, (r for found in messages for r in found))
        made = vectors_of(self.embed, list(texts.values()))
        return NewVectors(dict(zip(texts, made)), tables.user.owner, tables.user.next_place)

    def embed_the_rest(self) -> None:
        """What was stored without the hook."""
        if (made := self.embedded([])) and made.vectors:
            with self.writing() as tables:
                store_vectors(tables, made)

    def set_pin(self, mem_id: str, is_pinned: bool) -> bool:
        if not self._existing([mem_id]):
            return False
        with self.writing() as tables:
            _set_pins(tables, tops := tables.layers_of(mem_id)[-1:], is_pinned)
        return bool(tops)

    def _existing(self, ids: Sequence[str]) -> list[str]:
        """So that an unknown id takes no lock, and makes no row for its user."""
        for mem_id in ids:
            check_text("mem_id", mem_id)
        with self.reading() as tables:
            return [mem_id for mem_id in dict.fromkeys(ids) if tables.named(mem_id)]

    def forget(self, ids: Sequence[str]) -> list[str]:
        """Return those that there were."""
        if ids := self._existing(ids):
            with self.writing() as tables:
                tables.forget(
                    {r.address: r for each in ids for r in tables.layers_of(each)}.values()
                )
            self.db.rebuild()
        return list(ids)

    def _vector_of(self, text: str) -> Vector | None:
        return vectors_of(self.embed, [text])[0] if self.embed and text.strip() else None

    def matches(self, query: str, limit: int, now: datetime) -> list[Record]:
        check_size("query", query, QUERY_LIMIT)
        vector = self._vector_of(query)
        with self.reading() as tables:
            return relevance_of(CachedIndex(tables), query, vector, now).matches(limit)

    def chosen(
        self,
        conversation: str | None = None,
        about: str | None = None,
        since: Time = None,
        until: Time = None,
    ) -> list[Record]:
        if conversation is not None:
            check_name("conversation", conversation)
        if about is not None:
            check_size("about", about, QUERY_LIMIT)
        times = (("since", since), ("until", until))
        start, end = (None if time is None else read_time(name, time) for name, time in times)
        vector = self._vector_of(about or "")
        with self.reading() as tables:
            return records_passing(tables, Filter(conversation, about, vector, start, end))

    def prompt(self, request: str, max_tokens: int, now: datetime) -> str:
        vector = self._vector_of(request)
        with self.reading() as tables:
            return draft_prompt(tables, request, vector, max_tokens, self.count, now).text()

    def steady_prompt(
        self, names: Sequence[str], request: str, max_tokens: int, length: int, renew: bool
    ) -> tuple[str, int]:
        """One prompt for a conversation and a day, so that a provider's cache keeps hitting.

        The surest of its names comes first. The prompt comes with the length that the history had
        when it was made.
        """
        keys = [fingerprint(json.dumps([max_tokens, self.project, name])) for name in names]
        now = read_time("time", None)
        with self.reading() as tables:
            found = (tables.held_prompt(key, now) for key in keys if not renew)
            if held := next(filter(None, found), None):
                return held
        vector, tomorrow = self._vector_of(request), read_time("time", now.date() + timedelta(1))
        with self.writing() as tables:  # so that nothing which is forgotten meanwhile gets held
            draft = draft_prompt(tables, request, vector, max_tokens, self.count, now)
            text, ends = draft.text(), (record.expires for record in draft.records)
            until = min([tomorrow, *map(datetime.fromisoformat, filter(None, ends))])
            for key in keys:
                tables.hold_prompt(key, until, text, length)
        return text, length


def _progress(tables: UserTables, options: AddOptions) -> Progress:
    names = [] if options.conversation is None else [options.conversation, *options.earlier]
    return next(filter(None, map(tables.progress, map(fingerprint, names))), Progress([]))


def _last_place(new: list[Turn], kept: list[Record]) -> int:
    if new[-1].is_muted and new[-1].voice == "person":
        return _AFTER_FORGETTING
    return kept[-1].place if kept else -1


def _fresh(
    tables: UserTables,
    new: list[Turn],
    messages: Messages,
    seen: list[str],
    options: AddOptions,
    given: int,
) -> Messages:
    """What may be stored of some new turns, out of so many that were given."""
    marks = set(seen) if options.source != "run" else set()
    for k in (k for k, turn in enumerate(new) if turn.mark in marks):
        is_echo = given == 1 and new[k].voice == "reply"  # as when a history is added again singly
        messages[k] = [] if is_echo else still_held(tables, options.conversation or "", messages[k])
    is_said_now = options.source == "text" and options.conversation is None
    return messages if is_said_now else not_forgotten(tables, messages, options.source)


def _set_pins(tables: UserTables, records: list[Record], is_pinned: bool) -> None:
    if changed := [record for record in records if (record.standing == PINNED) != is_pinned]:
        for record in changed:
            record.standing = PINNED if is_pinned else standing_of(record)
        tables.update(changed)
        tables.drop_prompts()


# ---- The model's tools. None of them takes a user's id -----------------------------------------

REMEMBER_TOOL, SEARCH_TOOL = "remember", "search_memory"


class Tool(NamedTuple):
    run: Callable[..., str]
    description: str
    arguments: dict[str, str]  # all are texts
    required: int = 1  # how many of the first

    @property
    def schema(self) -> dict[str, Any]:
        fields = {
            name: {"type": "string", "description": about} for name, about in self.arguments.items()
        }
        return {"type": "object", "properties": fields, "required": list(fields)[: self.required]}

    def answer(self, name: str, account: Account, arguments: Any) -> str:
        try:
            return self.run(account, *self._read(name, arguments))
        except ValueError as error:
            return f"Error: {error}"

    def _read(self, name: str, given: Any) -> list[str]:
        """A model's arguments in our order, from a dict or its JSON. One left out is empty."""
        try:
            given = json.loads(given) if isinstance(given, str) else given
        except RecursionError:
            given = None
        values = [given.get(key) or "" if hasattr(given, "get") else "" for key in self.arguments]
        is_text = all(isinstance(value, str) for value in values)
        if not (is_text and all(value.strip() for value in values[: self.required])):
            raise ValueError(f"{name} takes {' and optionally '.join(self.arguments)}, as text")
        return values


def _remember(account: Account, text: str, key: str) -> str:
    check_size("text", text, STATEMENT_CHARS)
    record = as_one(text, "note", read_time("time", None).isoformat())
    account.label(record, add_options("text", None, key or None, False, None).key)

    def keep_pin(tables: UserTables) -> None:
        if record.slot and any(old.standing == PINNED for old in tables.top_of(record.slot)):
            record.standing = PINNED

    return f"Remembered as {account.store_one(record, keep_pin).mem_id}: {flat(record.text)}"


def _search(account: Account, query: str, scope: str) -> str:
    with account.reading() as tables:
        if text := text_around(tables, query.strip(), 1000, account.count):
            return text
    if scope.strip().lower() == "all":
        found = account.chosen(about=query)
    else:
        found = account.matches(query, 10, read_time("time", None))
    lines = [
        f"{r.mem_id} {r.day} {label_of(r)}: {clip(flat(r.text), STATEMENT_CHARS)}" for r in found
    ]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"… and {len(lines) - _MOST_LISTED} more"]
    return "\n".join(lines) or "Nothing matches. Try other words."


def _forget(account: Account, given: str) -> str:
    ids = re.findall(r"[^\s,]+", given)
    gone = account.forget(ids)
    if not gone:
        raise ValueError("no memory has that id.")
    unknown = [mem_id for mem_id in ids if mem_id not in gone]
    return f"Forgotten, but no memory has the id {unknown[0]!r:.40}." if unknown else "Forgotten."


TOOLS = {
    REMEMBER_TOOL: Tool(
        _remember,
        "Keep a fact about the user for later conversations. Use it when they ask you to remember "
        "something, or when a fact of theirs changes. Never store a password or a key.",
        {
            "text": "The fact, as a sentence that is clear without this conversation.",
            "key": "A short name for what it is about, such as home_city. It replaces the last "
            "text with the same key.",
        },
    ),
    SEARCH_TOOL: Tool(
        _search,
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
        _forget,
        "Erase memories for good. Use it only when the user asks you to forget something. First "
        f'find all that tells of it, replies too, with {SEARCH_TOOL} and the scope "all".',
        {"id": f"An id from {SEARCH_TOOL}, or several with spaces between them."},
    ),
}
