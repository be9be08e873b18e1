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

Copy it with the other `memory_*.py` files. This one holds the public class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from memory_engine import check_function, check_integer, check_text, checked_count, estimate_tokens
from memory_messages_tools import declared
from memory_store import MemoryStore, database_of
from memory_text import clip
from memory_user_account import Account
from memory_user_prompt import flat, label_of
from memory_user_reading import (
    MESSAGE_LIMIT,
    QUERY_LIMIT,
    Turn,
    as_one,
    check_size,
    records_of,
    turns_of,
)
from memory_user_records import PINNED, Record, fingerprint
from memory_user_tables import Shelf, prepare
from memory_user_times import Time, in_utc, read_time
from memory_user_tools import REMEMBER_TOOL, SEARCH_TOOL, TOOLS, arguments_of

__all__ = ["Memory", "UserMemory"]

_NAME_LIMIT = 256  # characters
_TOOL_CHARS = 1000  # of a text that a model has remembered, or is given as a result


@dataclass(frozen=True)
class Memory:
    """A sentence of the user's, a paragraph of a reply, or a text that was given as one."""

    mem_id: str
    text: str
    speaker: str  # the name on its message, or else "user" or "assistant"
    time: datetime
    pinned: bool = False
    expires: datetime | None = None


class _Terms(NamedTuple):
    """What a caller said of the texts that they add."""

    time: str
    slot: int | None
    pinned: bool
    expires: str | None

    def records(self, turn: Turn, is_one: bool) -> list[Record]:
        time = self.time
        found = [as_one(turn.text, "person", "", time)] if is_one else records_of(turn, time)
        for record in found:
            record.slot, record.expires = self.slot, self.expires
            record.standing = PINNED if self.pinned and record.wording else record.standing
        return found


class UserMemory:
    """What one user said. Threads may share it, and any number of workers its database.

    `store` is None for this process only, a path for SQLite, a PostgreSQL connection, or a
    `MemoryStore`. `embed` takes a list of texts to their vectors. `max_tokens` caps what is kept.
    """

    def __init__(
        self,
        user_id: str,
        store: Any = None,
        *,
        embed: Callable[[list[str]], Any] | None = None,
        count_tokens: Callable[[str], int] = estimate_tokens,
        max_tokens: int | None = None,
    ) -> None:
        _check_name("user_id", user_id)
        check_function("embed", embed)
        count = partial(
            checked_count, check_function("count_tokens", count_tokens) or estimate_tokens
        )
        cap = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        self._close: Callable[[], object] | None = None
        if not isinstance(store, MemoryStore):
            store = MemoryStore(":memory:" if store is None else store)
            self._close = weakref.finalize(self, store.close)
        self._account = Account(database_of(store), user_id, embed, count, cap)
        prepare(self._account.db)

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
        terms, turns = _terms(time, key, pinned, expires), _turns(said)
        if key is not None and not (isinstance(said, str) and turns):
            raise ValueError("key names one statement, so said must be a text that is not empty")
        is_one = isinstance(said, str) and bool(turns) and (pinned or key is not None)
        records = partial(terms.records, is_one=is_one)
        if conversation is None and is_one:
            return _memories([self._account.store_one(records(turns[0])[0])])
        if conversation is None:
            return _memories(self._account.store([records(turn) for turn in turns]))
        _check_name("conversation", conversation)
        return _memories(self._account.store_unseen(conversation, turns, records))

    def prompt(self, request: str = "", max_tokens: int = 1000, *, time: Time = None) -> str:
        """Text for the system prompt, within the budget. Empty if nothing is known or fits."""
        check_size("request", request, QUERY_LIMIT)
        max_tokens = check_integer("max_tokens", max_tokens, 0)
        return self._account.prompt(request, max_tokens, read_time("time", time))

    def search(self, query: str, limit: int = 10, *, time: Time = None) -> list[Memory]:
        """Only what matches, best first. The query is plain text."""
        check_size("query", query, QUERY_LIMIT)
        limit = check_integer("limit", limit, 0)
        return _memories(self._account.matches(query, limit, read_time("time", time)))

    def all(self) -> list[Memory]:
        """Oldest first, with those that have expired, and without the lower layers."""
        with self._account.reading() as shelf:
            return _memories(shelf.tops())

    def history(self, mem_id: str) -> list[Memory]:
        """A memory's layers, oldest first. Empty if there is no such memory."""
        check_text("mem_id", mem_id)
        with self._account.reading() as shelf:
            return _memories(shelf.layers_of(mem_id))

    def replace(self, mem_id: str, text: str) -> Memory:
        """Cover a memory with a text of today, which keeps its speaker, key, pin and expiry."""
        check_text("mem_id", mem_id)
        check_size("text", text, MESSAGE_LIMIT)
        if not text.strip():
            raise ValueError("text is empty; to remove a memory, forget it")
        new = as_one(text, "person", "", read_time("time", None).isoformat())

        def cover(shelf: Shelf) -> None:
            if not (layers := shelf.layers_of(mem_id)):
                raise KeyError(f"this user has no memory {mem_id!r:.40}")
            old = layers[-1]
            new.slot = old.slot = old.slot or old.own_slot
            new.voice = "note" if old.voice in ("note", "reply") else "person"
            new.name, new.expires = old.name, old.expires
            new.time = max(new.time, old.time, key=datetime.fromisoformat)
            new.standing = PINNED if old.standing == PINNED else new.standing
            shelf.relayer([old])

        return _memories([self._account.store_one(new, cover)])[0]

    def forget(self, mem_id: str) -> bool:
        """Erase a memory with all its layers. Return whether there was one."""
        if not self.history(mem_id):
            return False
        with self._account.writing() as shelf:
            shelf.remove(layers := shelf.layers_of(mem_id))
            shelf.drop_prompts()
        self._account.db.rebuild()
        return bool(layers)

    def erase(self) -> None:
        """Erase all that is stored of this user."""
        with self._account.writing() as shelf:
            shelf.erase()
        self._account.db.rebuild()

    def tools(self, format: str, *, strict: bool = False) -> list[dict[str, Any]]:
        """The declarations of the tools to remember, search and forget, for a provider's list."""
        return [
            declared(format, name, t.description, t.schema, strict) for name, t in TOOLS.items()
        ]

    def answer(self, name: str, arguments: Any) -> str:
        """Run a call of one of those tools. A model's bad arguments get an answer that says so."""
        try:
            given = arguments_of(name, arguments)
            if name == REMEMBER_TOOL:
                return self._note(*given)
            if name == SEARCH_TOOL:
                return self._results(*given)
        except ValueError as error:
            return f"Error: {error}"
        return "Forgotten." if self.forget(given[0].strip()) else "Error: no memory has that id."

    def _note(self, text: str, key: str) -> str:
        check_size("text", text, _TOOL_CHARS)
        record = as_one(text, "note", "", read_time("time", None).isoformat())
        record.slot = _slot_of(key or None)
        return f"Remembered as {self._account.store_one(record).mem_id}: {flat(record.text)}"

    def _results(self, query: str) -> str:
        check_size("query", query, QUERY_LIMIT)
        found = self._account.matches(query, 10, read_time("time", None))
        lines = (
            f"{r.mem_id} {r.day} {label_of(r)}: {clip(flat(r.text), _TOOL_CHARS)}" for r in found
        )
        return "\n".join(lines) or "Nothing matches. Try other words."


def account_of(memory: UserMemory) -> Account:
    """For the adapters and the command."""
    return memory._account  # noqa: SLF001


def add_statement(
    memory: UserMemory, text: str, time: Time, key: str | None, pinned: bool, expires: Time
) -> list[Memory]:
    """For the command. What somebody asks to have remembered is one lasting memory, unless long."""
    if len(text) > _TOOL_CHARS:
        return memory.add(text, time=time, key=key, pinned=pinned, expires=expires)
    (record,) = _terms(time, key, pinned, expires).records(Turn(text, "person"), is_one=True)
    return _memories([account_of(memory).store_one(record)])


def _terms(time: Time, key: str | None, pinned: bool, expires: Time) -> _Terms:
    if not isinstance(pinned, bool):
        raise TypeError(f"pinned must be True or False, not {pinned!r}")
    until = None if expires is None else in_utc(read_time("expires", expires))
    return _Terms(read_time("time", time).isoformat(), _slot_of(key), pinned, until)


def _check_name(what: str, name: str) -> None:
    check_text(what, name)
    if not 0 < len(name) <= _NAME_LIMIT:
        raise ValueError(f"{what} must have 1 to {_NAME_LIMIT} characters")


def _slot_of(key: str | None) -> int | None:
    if key is None:
        return None
    _check_name("key", key)
    return fingerprint(key)


def _turns(said: str | Sequence[Any]) -> list[Turn]:
    if isinstance(said, str):
        check_size("the text", said, MESSAGE_LIMIT)
        return [Turn(said.strip(), "person")] if said.strip() else []
    if isinstance(said, (bytes, bytearray)) or not isinstance(said, Sequence):
        raise TypeError(f"said must be a text or a list of messages, not {type(said).__name__}")
    return turns_of(said)


def _memories(records: list[Record]) -> list[Memory]:
    return [
        Memory(
            record.mem_id,
            record.text,
            record.name or record.role,
            datetime.fromisoformat(record.time),
            record.standing == PINNED,
            datetime.fromisoformat(record.expires) if record.expires else None,
        )
        for record in records
    ]
