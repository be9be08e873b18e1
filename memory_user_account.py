"""One user's place in a database, and the transactions behind `UserMemory`'s methods."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from memory_engine import check_text
from memory_secrets import MASK, is_hard_to_guess
from memory_store import Database
from memory_user_forgetting import (
    come_back,
    erase_quotes,
    evict,
    forget_with_quotes,
    is_telling,
    rare_words,
    without_forgotten,
    without_private_echoes,
)
from memory_user_ingest import (
    Messages,
    Turn,
    as_one,
    exchanges_of,
    in_forgetting,
    insert_messages,
    records_of,
    slot_of,
    standing_of,
)
from memory_user_progress import AddOptions, News, news_of, save_progress, time_of
from memory_user_prompt import draft_prompt
from memory_user_records import (
    PINNED,
    QUERY_LIMIT,
    Address,
    Record,
    Time,
    check_name,
    check_size,
    fingerprint,
    read_time,
)
from memory_user_search import CachedIndex, Filter, Relevance, records_passing
from memory_user_tables import (
    Embed,
    NewVectors,
    Progress,
    UserTables,
    Vector,
    lacking_vectors,
    read_transaction,
    store_vectors,
    vectors_of,
    write_transaction,
)

__all__: list[str] = []  # for the library's own use

_FORGETTING = -2  # in place of the start of an exchange in which the model forgot
_MOST_SECRETS = 200


@dataclass
class Account:
    """The `embed` hook may be slow, so it is called with no lock held."""

    db: Database
    user_id: str
    project: str | None
    embed: Embed | None
    count: Callable[[str], int]
    cap: int | None
    branch: str | None = None  # that the reader is on
    # These two are never stored.
    _secrets: dict[str, str | None] = field(default_factory=dict)  # with their conversations
    _just_forgotten: list[dict[str, float]] = field(default_factory=list)  # their rare words

    def reading(self) -> AbstractContextManager[UserTables]:
        return read_transaction(self.db, self.user_id, self.project)

    def writing(self) -> AbstractContextManager[UserTables]:
        return write_transaction(self.db, self.user_id, self.project)

    # ---- Storing

    def store(self, turns: list[Turn], options: AddOptions) -> list[Record]:
        """Return the records that are new, and that the cap lets stay."""
        secrets = self.secrets(options.conversation, options.secrets)
        if not (turns or options.rewound):
            return []
        with self.reading() as tables:
            news = news_of(tables, turns, options)
        if not (news.turns or news.is_legacy or options.pinned or options.rewound):
            return []
        muted = set(turns) if options.is_off else in_forgetting(turns)
        known = {t: self._records(t, options, secrets) for t in news.turns if t not in muted}
        made = self.embedded(known.values())
        with self.writing() as tables:
            news = news_of(tables, turns, options)  # another worker may have added some meanwhile
            _mark_seen(tables, turns, news, options)
            has_erased = _take_back(tables, news, options)
            if news.progress.exchange == _FORGETTING:  # its reply may come in an add of its own
                muted.update(exchanges_of(news.turns)[0])
            messages = {
                turn: known.get(turn) or self._records(turn, options, secrets)
                for turn in news.turns
                if turn not in muted
            }
            self._sift(tables, messages, news, options)
            start = tables.user.next_place
            kept = self._insert(
                tables, list(messages.values()), made, news.progress.place, options.is_one
            )
            if options.is_one and messages and not kept:
                raise ValueError(f"there is no room for this text in max_tokens={self.cap}")
            if options.pinned:
                _pin_stored(tables, turns, options.conversation)
            if news.turns:
                save_progress(tables, news, _progress_after(news, messages, start, options))
        if options.source != "text" and any(turn.voice == "reply" for turn in news.turns):
            self._just_forgotten.clear()
        if has_erased:
            self.db.rebuild()
        return kept

    def secrets(self, conversation: str | None, new: Iterable[str] = ()) -> set[str]:
        """Those that this object has seen. A plain word is one only in its own conversation."""
        new = set(new)
        self._secrets.update(dict.fromkeys(new, conversation))
        for secret in list(self._secrets)[:-_MOST_SECRETS]:
            self._secrets.pop(secret, None)
        seen = self._secrets.copy().items()
        return new | {
            each for each, where in seen if where == conversation or is_hard_to_guess(each)
        }

    def _records(self, turn: Turn, options: AddOptions, secrets: set[str]) -> list[Record]:
        if options.is_one:
            found = [as_one(turn.text, "person", turn.time, secrets)]
        else:
            found = without_private_echoes(records_of(turn, secrets, self.project), secrets)
        for record in found:
            self.label(record, options.key)
            record.expires = options.expires
            if options.pinned and record.text_id:
                record.standing = PINNED
        return found

    def label(self, record: Record, key: str | None) -> None:
        record.project, record.key = self.project, key
        record.slot = None if key is None else slot_of(key, self.project)

    def _sift(
        self,
        tables: UserTables,
        messages: dict[Turn, list[Record]],
        news: News,
        options: AddOptions,
    ) -> None:
        """Leave out what would bring back a forgotten text."""
        records = [record for found in messages.values() for record in found]
        for record in records:
            record.conversation = news.conversation
        if options.is_one or (options.source == "text" and news.conversation is None):
            return
        gone = set() if options.source == "run" else come_back(tables, records, options.source)
        if options.source == "messages" and not (news.conversation or options.is_timed):
            history = (turn for each in exchanges_of(news.turns)[:-1] for turn in each)
            gone |= come_back(tables, [r for turn in history for r in messages.get(turn, ())], None)
        if options.source != "text" and self._just_forgotten:
            last = (r for turn in exchanges_of(news.turns)[-1] for r in messages.get(turn, ()))
            for record in last:
                record.rewrite(without_forgotten(record, self._just_forgotten))
                if not record.text:
                    gone.add(record)
        gone |= _not_held(tables, messages, news)
        for turn, found in messages.items():
            messages[turn] = [record for record in found if record not in gone]
        erase_quotes(tables, records)

    def store_one(
        self, record: Record, first: Callable[[UserTables], None] | None = None
    ) -> Record:
        """`first` runs in the same transaction."""
        made = self.embedded([[record]])
        with self.writing() as tables:
            if first:
                first(tables)
            if not self._insert(tables, [[record]], made, -1, is_one=True):
                raise ValueError(f"there is no room for this text in max_tokens={self.cap}")
        return record

    def _insert(
        self,
        tables: UserTables,
        messages: Messages,
        made: NewVectors | None,
        after: int,
        is_one: bool,
    ) -> list[Record]:
        records = [record for found in messages for record in found]
        for record in records:
            record.owner, record.tokens = tables.user.owner, self.count(record.text)
        pins = {record.text_id for record in records if record.standing == PINNED}
        if pins and not pins <= {record.text_id for record in tables.pinned()}:
            tables.drop_prompts()
        insert_messages(tables, messages, after, is_one)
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

    # ---- Changing

    def set_pin(self, mem_id: str, is_pinned: bool) -> bool:
        if not self._existing([mem_id]):
            return False
        with self.writing() as tables:
            tops = tables.layers_of(mem_id)[-1:]
            _set_pins(tables, tops, is_pinned)
        return bool(tops)

    def _existing(self, ids: Sequence[str]) -> list[str]:
        """So that an unknown id takes no lock, and makes no row for its user."""
        for mem_id in ids:
            check_text("mem_id", mem_id)
        with self.reading() as tables:
            return [mem_id for mem_id in dict.fromkeys(ids) if tables.named(mem_id)]

    def forget(self, ids: Sequence[str]) -> list[str]:
        """Return those that there were."""
        ids = self._existing(ids)
        if ids:
            with self.writing() as tables:
                records = {r.address: r for each in ids for r in tables.layers_of(each)}.values()
                forget_with_quotes(tables, records)
                stated = [record for record in records if record.text_id] or records
                self._just_forgotten += rare_words(tables, stated)
            self.db.rebuild()
        return ids

    # ---- Reading

    def _vector_of(self, text: str) -> Vector | None:
        return vectors_of(self.embed, [text])[0] if self.embed and text.strip() else None

    def matches(self, query: str, limit: int, now: datetime) -> list[Record]:
        check_size("query", query, QUERY_LIMIT)
        vector = self._vector_of(query)
        with self.reading() as tables:
            return Relevance(CachedIndex(tables), query, vector, now).matches(limit)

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
            draft = draft_prompt(tables, request, vector, max_tokens, self.count, now, self.branch)
            return draft.text()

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
        vector = self._vector_of(request)
        tomorrow = read_time("time", now.date() + timedelta(1))
        with self.writing() as tables:  # so that nothing which is forgotten meanwhile gets held
            draft = draft_prompt(tables, request, vector, max_tokens, self.count, now)
            text = draft.text()
            ends = filter(None, (record.expires for record in draft.records))
            until = min([tomorrow, *map(datetime.fromisoformat, ends)])
            for key in keys:
                tables.hold_prompt(key, until, text, length)
        return text, length


def _mark_seen(tables: UserTables, turns: list[Turn], news: News, options: AddOptions) -> None:
    marks = {turn.log_mark for turn in turns if turn.log_mark}
    if marks:
        new = {turn.log_mark for turn in news.turns if turn.log_mark}
        tables.save_seen(dict.fromkeys(marks - new - tables.seen(marks).keys(), "stored"))
        tables.save_seen(dict.fromkeys(new, "off" if options.is_off else "stored"))
    if news.is_legacy and tables.project and news.conversation:
        _label_unlabelled(tables, turns, news.conversation)


def _label_unlabelled(tables: UserTables, turns: list[Turn], conversation: str) -> None:
    """Give the project's label to what an import without projects stored of these turns."""
    said: dict[str, str] = {}
    for turn in turns:
        said[turn.time] = said.get(turn.time, "") + turn.text
    found = tables.unlabelled(map(time_of, turns))
    found = [r for r in found if r.conversation in (None, conversation) and r.time in said]
    found = [r for r in found if all(part in said[r.time] for part in r.text.split(MASK))]
    for record in found:
        record.project, record.conversation = tables.project, conversation
        record.standing = PINNED if record.standing == PINNED else standing_of(record)
    tables.save_labels(found)


def _stored_of(tables: UserTables, news: News) -> list[Record]:
    """The records of their conversation so far. Version 1 did not label them."""
    found = tables.of_thread((tables.project, news.conversation)) if news.conversation else []
    last = tables.at_places([news.progress.place])
    return found or (tables.of_thread(last[0].thread) if last else [])


def _take_back(tables: UserTables, news: News, options: AddOptions) -> bool:
    """Remove turns that were rewound, and the start of an exchange in which the model now forgets.

    Return whether there was such a start.
    """
    if options.rewound:
        rewound = set(map(fingerprint, options.rewound))
        stored = _stored_of(tables, news)
        tables.remove([r for r in stored if r.message in rewound and r.standing < PINNED])
    start = news.progress.exchange
    if start < 0 or not any(turn.forgets for turn in exchanges_of(news.turns)[0]):
        return False
    begun = [r for r in _stored_of(tables, news) if r.place >= start and r.standing < PINNED]
    tables.forget([record for record in begun if record.slot is None])
    return bool(begun)


def _not_held(tables: UserTables, messages: dict[Turn, list[Record]], news: News) -> set[Record]:
    """Of the turns that may be a history added again, what has been forgotten or replaced since.

    What is restated is put in the slot of its earlier copy, and dated no later than the
    conversation's last turn.
    """
    again = [record for turn in news.repeated for record in messages.get(turn, ())]
    if not again:
        return set()
    stored = _stored_of(tables, news)
    alike = tables.with_text_ids(record.text_id for record in again if record.text_id)
    held = {record.text for record in (*stored, *alike) if record.layer != "replaced"}
    copies = [record for record in stored if record.layer == "top"]
    for turn, records in messages.items():
        for record in records if turn in news.restated else []:
            copy = next((old for old in copies if old.text == record.text), None)
            if copy:
                copies.remove(copy)
                record.slot = copy.slot = copy.slot or copy.own_slot
                tables.update([copy])
            if news.progress.at is not None:
                record.redate(min(record.at, news.progress.at))
    return {record for record in again if record.text not in held and is_telling(record)}


def _progress_after(
    news: News, messages: dict[Turn, list[Record]], start: int, options: AddOptions
) -> Progress:
    """The new records stand from the place `start` on."""
    place, exchange = news.progress.place, news.progress.exchange
    for turn in news.turns:
        if turn.is_request:
            exchange = start
        if turn.forgets:
            exchange = _FORGETTING
        if messages.get(turn):
            place = messages[turn][-1].place
            start = place + 1
    times = [time_of(turn) for turn in news.turns if turn not in news.restated]
    if news.progress.at is not None:
        times.append(news.progress.at)
    name = news.conversation if options.conversation is None else None
    return Progress((), place, max(times, default=time_of(news.turns[-1])), name, exchange)


def _pin_stored(tables: UserTables, turns: list[Turn], conversation: str | None) -> None:
    """Pin what the conversation had stored of these turns already."""
    if conversation is not None:
        said = [as_one(turn.text, "person", turn.time) for turn in turns if turn.is_request]
        said += [record for turn in turns for record in records_of(turn, (), tables.project)]
        stored = tables.with_text_ids({record.text_id or 0 for record in said}, "top")
        _set_pins(tables, [r for r in stored if r.conversation in (None, conversation)], True)


def _set_pins(tables: UserTables, records: list[Record], is_pinned: bool) -> None:
    changed = [record for record in records if (record.standing == PINNED) != is_pinned]
    for record in changed:
        record.standing = PINNED if is_pinned else standing_of(record)
    if changed:
        tables.update(changed)
        tables.drop_prompts()
