"""One user's place in a database, with the caller's hooks: the transactions of `UserMemory`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime

import memory_user_vectors as vectors
from memory_store import Database
from memory_user_prompt import prompt_for
from memory_user_ranking import Reader, Relevance
from memory_user_reading import Turn, unseen
from memory_user_records import Record, fingerprint
from memory_user_tables import Shelf, reading, writing
from memory_user_times import read_time
from memory_user_writing import evict, shelve

__all__: list[str] = []  # for the library's own use

Messages = list[list[Record]]  # the records of each


@dataclass
class Account:
    """The `embed` hook may be slow, so it always runs while no lock is held."""

    db: Database
    user_id: str
    embed: vectors.Embed | None
    count: Callable[[str], int]
    cap: int | None

    def reading(self) -> AbstractContextManager[Shelf]:
        return reading(self.db, self.user_id)

    def writing(self) -> AbstractContextManager[Shelf]:
        return writing(self.db, self.user_id)

    def store(self, messages: Messages) -> list[Record]:
        """Return those that the cap lets stay."""
        made = self._embedded(messages)
        with self.writing() as shelf:
            return self._shelved(shelf, messages, made)

    def store_one(self, record: Record, first: Callable[[Shelf], None] | None = None) -> Record:
        """`first` runs in the same transaction."""
        made = self._embedded([[record]])
        with self.writing() as shelf:
            if first:
                first(shelf)
            if not self._shelved(shelf, [[record]], made):
                raise ValueError(f"there is no room for this text in max_tokens={self.cap}")
        return record

    def store_unseen(
        self,
        conversation: str,
        turns: list[Turn],
        records_of: Callable[[Turn], list[Record]],
        is_whole: bool = False,
    ) -> list[Record]:
        """`is_whole` says that these are all of its turns, and not just its newest."""
        thread = fingerprint(conversation)
        with self.reading() as shelf:
            new = unseen(turns, shelf.progress(thread)[0], is_whole)
        if not new:
            return []
        known = {id(turn): records_of(turn) for turn in new}
        made = self._embedded(known.values())
        with self.writing() as shelf:
            seen, last = shelf.progress(thread)  # another worker may have added some meanwhile
            new = unseen(turns, seen, is_whole)
            messages = [known.get(id(turn)) or records_of(turn) for turn in new]
            kept = self._shelved(shelf, messages, made, last)
            last = max((found[-1].place for found in messages if found), default=last)
            shelf.save_progress(thread, seen + [turn.mark for turn in new], last)
        return kept

    def _shelved(
        self, shelf: Shelf, messages: Messages, made: vectors.Made | None, after: int = -1
    ) -> list[Record]:
        records = [record for found in messages for record in found]
        for record in records:
            record.owner, record.tokens = shelf.head.owner, self.count(record.text)
        shelve(shelf, messages, after)
        if made:
            vectors.store(shelf, made)
        gone = set() if self.cap is None else evict(shelf, self.cap)
        return [record for record in records if record.address not in gone]

    def _embedded(self, messages: Iterable[list[Record]]) -> vectors.Made | None:
        if self.embed is None:
            return None
        with self.reading() as shelf:
            texts = vectors.lacking(shelf, (record for found in messages for record in found))
        made = vectors.embedded(self.embed, list(texts.values()))
        return vectors.Made(dict(zip(texts, made)), shelf.head.owner, shelf.head.next_place)

    def _vector_of(self, text: str) -> vectors.Vector | None:
        return vectors.embedded(self.embed, [text])[0] if self.embed and text.strip() else None

    def matches(self, query: str, limit: int, now: datetime) -> list[Record]:
        vector = self._vector_of(query)
        with self.reading() as shelf:
            return Relevance(Reader(shelf), query, vector, now).matches(limit)

    def prompt(self, request: str, max_tokens: int, now: datetime) -> str:
        vector = self._vector_of(request)
        with self.reading() as shelf:
            return prompt_for(shelf, request, vector, max_tokens, self.count, now)

    def steady_prompt(
        self, conversation: str, request: str, max_tokens: int, length: int, renew: bool
    ) -> tuple[str, int]:
        """One prompt for a conversation and a day, so that a provider's cache keeps hitting.

        It comes with the length that the history had when it was made.
        """
        thread, now = fingerprint(f"{max_tokens} {conversation}"), read_time("time", None)
        with self.reading() as shelf:
            if not renew and (held := shelf.held_prompt(thread, now.date().isoformat())):
                return held
        vector = self._vector_of(request)
        with self.writing() as shelf:  # so that nothing which is forgotten meanwhile gets held
            text = prompt_for(shelf, request, vector, max_tokens, self.count, now)
            shelf.hold_prompt(thread, now.date().isoformat(), text, length)
        return text, length
