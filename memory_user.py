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

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from memory_engine import check_function, check_integer, check_text, checked_count, estimate_tokens
from memory_messages import declared
from memory_store import MemoryStore, database_of
from memory_user_account import Account
from memory_user_export import export_of, read_export, restore_export
from memory_user_ingest import Turn, as_one, read_all, secrets_of, turns_of
from memory_user_progress import AddOptions
from memory_user_prompt import text_around
from memory_user_records import (
    MESSAGE_LIMIT,
    PINNED,
    QUERY_LIMIT,
    Record,
    Time,
    check_name,
    check_size,
    check_user,
    in_utc,
    read_time,
)
from memory_user_tables import UserTables, prepare_tables, users_in
from memory_user_tools import TOOLS

__all__ = ["Memory", "UserMemory", "users"]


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
        turns, options = given_to_add(
            said, time, conversation, key, pinned, expires, bool(self._account.project)
        )
        return memories(self._account.store(turns, options))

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
            now = read_time("time", None)
            return text_around(tables, mem_id, max_tokens, self._account.count, now)

    def replace(self, mem_id: str, text: str, *, time: Time = None) -> Memory:
        """Cover a memory with a text, which keeps its speaker, key, pin, expiry and project.

        Its `time` is now if not given, and never earlier than that of the text that it covers.
        """
        check_text("mem_id", mem_id)
        check_size("text", text, MESSAGE_LIMIT)
        if not text.strip():
            raise ValueError("text is empty; to remove a memory, forget it")
        new = as_one(
            text, "person", read_time("time", time).isoformat(), self._account.secrets(None)
        )

        def cover(tables: UserTables) -> None:
            if not (layers := tables.layers_of(mem_id)):
                raise KeyError(f"this user has no memory {mem_id!r:.40}")
            old = layers[-1]
            new.slot = old.slot = old.slot or old.own_slot
            new.voice = "note" if old.voice in ("note", "reply") else "person"
            new.name, new.expires = old.name, old.expires
            new.key, new.project = old.key, old.project
            new.time = max(new.time, old.time, key=datetime.fromisoformat)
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
            return export_of(tables)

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


def given_to_add(
    said: str | Sequence[Any],
    time: Time,
    conversation: str | None,
    key: str | None,
    pinned: bool,
    expires: Time,
    remarks: bool = False,
) -> tuple[list[Turn], AddOptions]:
    """Check and read the arguments of `add`."""
    when = read_time("time", time)
    is_text = isinstance(said, str)
    if isinstance(said, str):
        check_size("the text", said, MESSAGE_LIMIT)
        messages, turns = [], [Turn(said.strip(), "person")] if said.strip() else []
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
    for what, name in (("conversation", conversation), ("key", key)):
        if name is not None:
            check_name(what, name)
    return turns, AddOptions(
        source="text" if is_text else "messages",
        conversation=conversation,
        key=key,
        pinned=pinned,
        expires=None if expires is None else in_utc(read_time("expires", expires)),
        is_one=is_text and (pinned or key is not None),
        is_timed=time is not None,
        secrets=secrets_of(turns, messages),
    )
