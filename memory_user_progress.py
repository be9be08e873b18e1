"""Find which conversation some turns belong to and which of them are new, and save its progress.

A conversation is identified by its id, within its project. Without an id, a history continues a
stored one only if it starts with all of that one's turns. A message is identified by its id in a
log, or else by its position in the conversation and the time that was given.
"""

from __future__ import annotations

import json
import secrets
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from memory_secrets import MASK
from memory_user_ingest import RecordsByTurn, Turn, rule_strength_of
from memory_user_records import PINNED, fingerprint
from memory_user_tables import Progress, UserTables

__all__: list[str] = []  # for the library's own use

Source = Literal[
    "text",  # one text, which the user says now
    "messages",  # a history or its end, which may have been added before
    "run",  # what is new in an agent's run
    "log",  # a whole conversation, with its dates
    "undated log",
    "hook",  # a transcript or its end. Unlike a log, it never brings back what was erased
]
FORGET_EXCHANGE = -2  # as `Progress.exchange`: the model called the forget tool in that exchange
_DISTINCTIVE_CHARS = 40  # a longer message is not said twice by chance


class AddOptions(NamedTuple):
    """How to store some turns."""

    source: Source
    conversation: str | None = None
    key: str | None = None
    pinned: bool = False
    expires: str | None = None
    is_single: bool = False  # the text is one memory, however many sentences it has
    is_timed: bool = False  # the caller gave a time
    is_off: bool = False  # they were said while the memory was switched off
    earlier: Sequence[Turn] = ()  # the history before a run
    secrets: Collection[str] = ()
    rewound: Collection[str] = ()  # the log's ids of messages that were taken back


@dataclass
class Delta:
    """Which of some turns to store, and under which conversation."""

    conversation: str | None
    progress: Progress  # before these turns
    turns: list[Turn]  # those to store
    keys: list[int] = field(default_factory=list)  # under which the progress is saved
    prefix_key: int | None = None  # the key of the stored history that they continue
    digests: list[str] = field(default_factory=list)  # to append to the progress
    # Turns that may be stored already. They must not bring back a forgotten or replaced text.
    repeated: Collection[Turn] = ()
    # Turns that very likely are stored already. They become layers over their stored copies.
    restated: Collection[Turn] = ()
    is_legacy: bool = False  # a part of the conversation was stored under schema 1 or 2


def delta_of(tables: UserTables, turns: list[Turn], options: AddOptions) -> Delta:
    if options.source in ("log", "undated log", "hook"):
        return _of_log(tables, turns, options)
    if options.conversation is not None:
        return _of_named(tables, turns, options, options.conversation)
    if options.source == "text":
        return Delta(None, Progress(), turns)
    return _of_unnamed(tables, turns, options)


def save_progress(
    tables: UserTables, delta: Delta, messages: RecordsByTurn, first_id: int, options: AddOptions
) -> None:
    """Save how far the conversation is stored, after inserting passages from `first_id` on."""
    last_id = delta.progress.passage_id
    exchange = delta.progress.exchange
    next_id = first_id
    for turn in delta.turns:
        if turn.is_request:
            exchange = next_id
        if turn.forgets:
            exchange = FORGET_EXCHANGE
        if messages.get(turn):
            last_id = messages[turn][-1].passage_id
            next_id = last_id + 1
    times = [time_of(turn) for turn in delta.turns if turn not in delta.restated]
    if delta.progress.at is not None:
        times.append(delta.progress.at)
    latest = max(times, default=time_of(delta.turns[-1]))
    name = delta.conversation if options.conversation is None else None
    progress = Progress([*delta.progress.seen, *delta.digests], last_id, latest, name, exchange)
    if delta.prefix_key is not None:  # any other continuation of that prefix is a new conversation
        tables.save_progress(delta.prefix_key, Progress(at=latest))
    for key in delta.keys:
        tables.save_progress(key, progress)


def time_of(turn: Turn) -> float:
    return datetime.fromisoformat(turn.time).timestamp()


def _key(project: str | None, conversation: str) -> int:
    return fingerprint(conversation if project is None else json.dumps([project, conversation]))


def _is_one_exchange(turns: list[Turn]) -> bool:
    return sum(turn.is_request for turn in turns) <= 1


# ---- With an id --------------------------------------------------------------------------------


def _progress_of(tables: UserTables, name: str) -> Progress:
    key = _key(tables.project, name)
    legacy_key = _key(None, name)  # schema 2 left the project out
    found = tables.progress([key, legacy_key])
    if key in found:
        return found[key]
    if legacy_key in found and found[legacy_key].at is None:
        projects = tables.projects_of(name)
        if tables.project in projects or not any(projects):
            return found[legacy_key]
    return Progress()


def _of_named(tables: UserTables, turns: list[Turn], options: AddOptions, name: str) -> Delta:
    progress = _progress_of(tables, name)
    delta = Delta(name, progress, turns, [_key(tables.project, name)])
    if options.source != "run" and progress.seen:
        _leave_out_seen(delta, options)
    delta.digests = [turn.digest for turn in delta.turns]
    return delta


def _leave_out_seen(delta: Delta, options: AddOptions) -> None:
    """Drop the stored turns. The caller may give the whole history, edited or not, or any part."""
    turns = delta.turns
    seen = list(delta.progress.seen)
    digests = [turn.digest for turn in turns]
    overlap = _overlap(seen, digests)
    run = _longest_run(seen, digests)
    later_by = 0.0
    if options.is_timed and delta.progress.at is not None:
        later_by = time_of(turns[0]) - delta.progress.at
    if _is_one_exchange(turns) and later_by > 0 and overlap in (0, len(turns)):
        return  # an exchange with a later time is new, even if its words are not
    if options.is_single and not overlap:
        return

    is_stored_start = seen[: len(turns)] == digests
    is_stored_end = overlap == len(turns)
    is_stored_run = run == len(turns)
    is_legacy = delta.progress.at is None
    if is_stored_end or (is_stored_run and later_by < 0) or (is_stored_start and is_legacy):
        delta.turns = []
    elif overlap:
        delta.turns = turns[overlap:]
        delta.restated = set(turns[overlap:run])
    elif not _is_one_exchange(turns):
        delta.turns = [] if is_stored_run else _unaligned(turns, seen)
    elif is_stored_start or _longest_run(seen, [seen[-1], *digests]) > len(turns):
        delta.restated = set(turns)
    known = set(seen)
    delta.repeated = {turn for turn in delta.turns if turn.digest in known}


def _overlap(seen: list[str], digests: list[str]) -> int:
    """The length of the longest prefix of `digests` that is a suffix of `seen`."""
    for length in range(min(len(seen), len(digests)), 0, -1):
        if seen[-length] == digests[0] and seen[-length:] == digests[:length]:
            return length
    return 0


def _longest_run(seen: list[str], digests: list[str]) -> int:
    """The length of the longest prefix of `digests` that occurs anywhere in `seen`."""
    text = " ".join(seen)
    return bisect_left(
        range(len(digests)), True, key=lambda k: " ".join(digests[: k + 1]) not in text
    )


def _unaligned(turns: list[Turn], seen: list[str]) -> list[Turn]:
    """The turns that match no stored one.

    A short turn matches only together with a neighbour, so that a second "Yes." is not the first.
    """
    positions = defaultdict[tuple[str, ...], deque[int]](deque)
    for position, keys in enumerate(_with_neighbours(seen)):
        for key in (*keys, (seen[position],)):
            positions[key].append(position)
    matched = set[int]()
    new = []
    for turn, keys in zip(turns, _with_neighbours([turn.digest for turn in turns])):
        if len(turn.text) > _DISTINCTIVE_CHARS:
            keys.append((turn.digest,))
        for key in keys:
            candidates = positions[key]
            while candidates and candidates[0] in matched:
                candidates.popleft()
            if candidates:
                matched.add(candidates.popleft())
                break
        else:
            new.append(turn)
    return new


def _with_neighbours(digests: list[str]) -> Iterator[list[tuple[str, ...]]]:
    for before, digest, after in zip(["start", *digests], digests, [*digests[1:], None]):
        yield [(before, digest), (digest, after)] if after else [(before, digest)]


# ---- Without an id -----------------------------------------------------------------------------


def _of_unnamed(tables: UserTables, turns: list[Turn], options: AddOptions) -> Delta:
    """Look up each prefix of the history by its hash, and continue the longest that is stored."""
    history = [*options.earlier, *turns]
    if options.source == "run":  # the calls between a run's request and its reply are not stored
        history = [turn for turn in history if not turn.forgets]
    keys = [_key(tables.project, "")]  # keys[n] is the hash of the first n turns
    for turn in history:
        time = turn.time if options.source == "log" else ""
        keys.append(fingerprint(f"{keys[-1]} {turn.digest} {time}"))
    whole = keys[-1]
    timed = [fingerprint(f"{whole} {turns[0].time}")] if options.is_timed else []
    found = tables.progress([*keys[1:], *timed])
    delta = Delta(None, Progress(), turns, [whole, *timed])
    if options.source == "run":
        keys = keys[: 1 + sum(not turn.forgets for turn in options.earlier)]
    elif whole in found:
        return _of_same_history(delta, found[whole], options, bool(found.keys() & timed))
    length = max((n for n, key in enumerate(keys) if key in found), default=0)
    if length:
        delta.prefix_key = keys[length]
        delta.progress = found[delta.prefix_key]
    if options.source != "run":
        delta.turns = turns[length:]
    if options.source != "messages":
        delta.conversation = delta.progress.name or secrets.token_hex(8)
    return delta


def _of_same_history(
    delta: Delta, progress: Progress, options: AddOptions, has_same_time: bool
) -> Delta:
    """The whole history is stored. It is new again if it has another time, or is one message."""
    if options.source != "messages" or has_same_time:
        delta.turns = []
    elif not options.is_timed and len(delta.turns) != 1:
        if not _is_one_exchange(delta.turns):
            delta.turns = []
        delta.progress = progress._replace(at=None)
        delta.repeated = delta.restated = set(delta.turns)
    return delta


# ---- From a log --------------------------------------------------------------------------------


def hash_log_turns(turns: Sequence[Turn]) -> None:
    """Set each `log_hash`. A turn with no id is identified by a hash of all the turns up to it."""
    occurrences = Counter[str]()
    chain = 0
    for turn in turns:
        chain = fingerprint(f"{chain} {turn.digest} {turn.time}")
        identity = f"{turn.log_id or chain} {turn.digest} {turn.time}"
        occurrences[identity] += 1
        turn.log_hash = fingerprint(f"{identity} {occurrences[identity]}")


def mark_seen(tables: UserTables, turns: list[Turn], delta: Delta, options: AddOptions) -> None:
    """Save the hashes of a log's turns, so that no later hook or import stores them again."""
    hashes = {turn.log_hash for turn in turns if turn.log_hash}
    if hashes:
        new = {turn.log_hash for turn in delta.turns if turn.log_hash}
        stored_without_hash = hashes - new - tables.seen(hashes).keys()
        tables.save_seen(dict.fromkeys(stored_without_hash, "stored"))
        tables.save_seen(dict.fromkeys(new, "off" if options.is_off else "stored"))
    if delta.is_legacy and tables.project and delta.conversation:
        _label_legacy_records(tables, turns, delta.conversation)


def _label_legacy_records(tables: UserTables, turns: list[Turn], conversation: str) -> None:
    """Give the project's label to the records that an older import stored without one."""
    said: dict[str, str] = {}  # by time
    for turn in turns:
        said[turn.time] = said.get(turn.time, "") + turn.text
    found = tables.unlabelled([time_of(turn) for turn in turns])
    found = [r for r in found if r.conversation in (None, conversation) and r.time in said]
    found = [r for r in found if all(part in said[r.time] for part in r.text.split(MASK))]
    for record in found:
        record.project = tables.project
        record.conversation = conversation
        if record.rule_strength != PINNED:
            record.rule_strength = rule_strength_of(record)
    tables.save_labels(found)


def _of_log(tables: UserTables, turns: list[Turn], options: AddOptions) -> Delta:
    legacy_name, stored = _stored_by_earlier_versions(tables, turns)
    name = legacy_name if options.source != "undated log" else None
    name = name or options.conversation
    if name is None:
        delta = _of_unnamed(tables, turns, options)
    else:
        key = _key(tables.project, f"log {name}")
        delta = Delta(name, tables.progress([key]).get(key, Progress()), turns, [key])
    states = tables.seen(turn.log_hash for turn in delta.turns if turn.log_hash)
    storable = (None,) if options.source == "hook" else (None, "erased")
    delta.turns = [turn for turn in delta.turns if states.get(turn.log_hash or 0) in storable]
    delta.turns = [turn for turn in delta.turns if turn not in stored]
    delta.is_legacy = bool(stored)
    return delta


def _stored_by_earlier_versions(
    tables: UserTables, turns: list[Turn]
) -> tuple[str | None, set[Turn]]:
    """Schemas 1 and 2 named a log after its opening. Return that name, and the turns stored."""
    old = [turn for turn in turns if not turn.is_added]
    if not old:
        return None, set()
    first = f"import {old[0].digest}"
    second = [turn.digest for turn in old[1:2]]
    names = [f"{first} {time_of(old[0]):.0f}", " ".join([first, *second]), first]
    found = tables.progress(map(fingerprint, names))
    name = next((name for name in names if fingerprint(name) in found), None)
    if name is None:
        return None, set()
    seen = set(found[fingerprint(name)].seen)
    end = next((turn for turn in old if turn.digest not in seen), None)
    return name, set(turns[: turns.index(end)] if end else turns)
