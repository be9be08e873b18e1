"""Tell which conversation some turns belong to, and which of them are new.

A conversation is known by its id, within its project. Without one, only a longer history that opens
with all of a stored one goes on from it. A message is known by its id in a log, or else by its
place in the conversation and the time that was given.
"""

from __future__ import annotations

import json
import secrets
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import Literal, NamedTuple

from memory_user_ingest import Turn
from memory_user_records import fingerprint
from memory_user_tables import Progress, UserTables

__all__: list[str] = []  # for the library's own use

Source = Literal[
    "text",  # one text, which the user says now
    "messages",  # a history or its end, which may have been added before
    "run",  # what is new in an agent's run
    "log",  # a whole conversation, with its dates
    "undated log",
    "hook",  # a transcript or its end. What was erased stays so
]
_DISTINCTIVE_CHARS = 40  # a longer message is not said twice by chance


class AddOptions(NamedTuple):
    """What a caller said of the turns that they add."""

    source: Source
    conversation: str | None = None
    key: str | None = None
    pinned: bool = False
    expires: str | None = None
    is_one: bool = False  # the text is one memory, however many sentences it has
    is_timed: bool = False  # the caller said when
    is_off: bool = False  # they were said while the memory was switched off
    earlier: Sequence[Turn] = ()  # the history before a run
    secrets: Collection[str] = ()
    rewound: Collection[str] = ()  # the log's ids of messages that were taken back


@dataclass
class News:
    """What to store of some turns."""

    conversation: str | None
    progress: Progress  # before them
    turns: list[Turn]
    keys: list[int] = field(default_factory=list)  # under which the progress is saved
    ends: int | None = None  # the key of the shorter history that they go on from
    marks: list[str] = field(default_factory=list)  # to save, if they are known by their places
    # These may be a history that is added again, so they bring back nothing that is gone.
    repeated: Collection[Turn] = ()
    # These very likely are. They take the place of their earlier copies.
    restated: Collection[Turn] = ()
    is_legacy: bool = False  # version 1 or 2 stored a part of it


def news_of(tables: UserTables, turns: list[Turn], options: AddOptions) -> News:
    if options.source in ("log", "undated log", "hook"):
        return _of_log(tables, turns, options)
    if options.conversation is not None:
        return _of_named(tables, turns, options, options.conversation)
    if options.source == "text":
        return News(None, Progress(), turns)
    return _of_unnamed(tables, turns, options)


def save_progress(tables: UserTables, news: News, progress: Progress) -> None:
    if news.ends is not None:  # another history that goes on from there is another conversation
        tables.save_progress(news.ends, Progress(at=progress.at))
    for key in news.keys:
        tables.save_progress(key, progress._replace(seen=[*news.progress.seen, *news.marks]))


def time_of(turn: Turn) -> float:
    return datetime.fromisoformat(turn.time).timestamp()


def _key(project: str | None, conversation: str) -> int:
    return fingerprint(conversation if project is None else json.dumps([project, conversation]))


def _is_one_exchange(turns: list[Turn]) -> bool:
    return sum(turn.is_request for turn in turns) <= 1


# ---- With an id --------------------------------------------------------------------------------


def _progress_of(tables: UserTables, name: str) -> Progress:
    """Version 2 left the project out of the key."""
    key, bare = _key(tables.project, name), _key(None, name)
    found = tables.progress([key, bare])
    if key in found:
        return found[key]
    if bare in found and found[bare].at is None:
        projects = tables.projects_of(name)
        if tables.project in projects or not any(projects):
            return found[bare]
    return Progress()


def _of_named(tables: UserTables, turns: list[Turn], options: AddOptions, name: str) -> News:
    progress = _progress_of(tables, name)
    news = News(name, progress, turns, [_key(tables.project, name)])
    if options.source != "run" and progress.seen:
        _leave_out_seen(news, options)
    news.marks = [turn.mark for turn in news.turns]
    return news


def _leave_out_seen(news: News, options: AddOptions) -> None:
    """The turns may be the whole history, perhaps edited, or a window of it, or only its end."""
    turns, seen = news.turns, list(news.progress.seen)
    marks = [turn.mark for turn in turns]
    overlap, run = _overlap(seen, marks), _longest_run(seen, marks)
    later_by = 0.0
    if options.is_timed and news.progress.at is not None:
        later_by = time_of(turns[0]) - news.progress.at
    if _is_one_exchange(turns) and later_by > 0 and overlap in (0, len(marks)):
        return  # said again later, it is said again
    if options.is_one and not overlap:
        return
    opens_legacy = news.progress.at is None and seen[: len(marks)] == marks
    if overlap == len(marks) or (run == len(marks) and later_by < 0) or opens_legacy:
        news.turns = []
    elif overlap:
        news.turns, news.restated = turns[overlap:], set(turns[overlap:run])
    elif not _is_one_exchange(turns):
        news.turns = [] if run == len(marks) else _unaligned(turns, seen)
    elif seen[: len(marks)] == marks or _longest_run(seen, [seen[-1], *marks]) > len(marks):
        news.restated = set(turns)
    known = set(seen)
    news.repeated = {turn for turn in news.turns if turn.mark in known}


def _overlap(seen: list[str], marks: list[str]) -> int:
    """How many of the first marks are the last that were seen."""
    starts = (k for k in range(max(0, len(seen) - len(marks)), len(seen)) if seen[k] == marks[0])
    return next((len(seen) - k for k in starts if seen[k:] == marks[: len(seen) - k]), 0)


def _longest_run(seen: list[str], marks: list[str]) -> int:
    """How many of the first marks were seen in a row."""
    text = " ".join(seen)
    return bisect_left(range(len(marks)), True, key=lambda k: " ".join(marks[: k + 1]) not in text)


def _unaligned(turns: list[Turn], seen: list[str]) -> list[Turn]:
    """A short turn is known by its words and a neighbour's, so a second "Yes." is not the first."""
    places = defaultdict[tuple[str, ...], deque[int]](deque)
    for k, keys in enumerate(_with_neighbours(seen)):
        for key in (*keys, (seen[k],)):
            places[key].append(k)
    taken, new = set[int](), []
    for turn, keys in zip(turns, _with_neighbours([turn.mark for turn in turns])):
        if len(turn.text) > _DISTINCTIVE_CHARS:
            keys.append((turn.mark,))
        for known in map(places.__getitem__, keys):
            while known and known[0] in taken:
                known.popleft()
            if known:
                taken.add(known.popleft())
                break
        else:
            new.append(turn)
    return new


def _with_neighbours(marks: list[str]) -> Iterator[list[tuple[str, ...]]]:
    for before, mark, after in zip(["start", *marks], marks, [*marks[1:], None]):
        yield [(before, mark), (mark, after)] if after else [(before, mark)]


# ---- Without an id -----------------------------------------------------------------------------


def _of_unnamed(tables: UserTables, turns: list[Turn], options: AddOptions) -> News:
    """A stored history is found by a hash of all of its turns."""
    is_dated_log = options.source == "log"
    history = [*options.earlier, *turns]
    if options.source == "run":  # what stands between its request and its reply is not stored
        history = [turn for turn in history if not turn.forgets]
    links = (f"{turn.mark} {turn.time if is_dated_log else ''}" for turn in history)
    first = _key(tables.project, "")
    keys = list(accumulate(links, lambda key, link: fingerprint(f"{key} {link}"), initial=first))
    whole = keys[-1]
    timed = [fingerprint(f"{whole} {turns[0].time}")] if options.is_timed else []
    found = tables.progress([*keys[1:], *timed])
    news = News(None, Progress(), turns, [whole, *timed])
    if options.source == "run":
        keys = keys[: 1 + sum(not turn.forgets for turn in options.earlier)]
    elif whole in found:
        return _of_same_history(news, found[whole], options, bool(found.keys() & timed))
    length = max((k for k, key in enumerate(keys) if key in found and k), default=0)
    if length:
        news.progress, news.ends = found[keys[length]], keys[length]
    if options.source != "run":
        news.turns = turns[length:]
    if options.source != "messages":
        news.conversation = news.progress.name or secrets.token_hex(8)
    return news


def _of_same_history(news: News, progress: Progress, options: AddOptions, is_seen: bool) -> News:
    """At another time it is said again, and so is a lone request."""
    is_lone = len(news.turns) == 1 and not options.is_timed
    if options.source != "messages" or is_seen:
        news.turns = []
    elif not (options.is_timed or is_lone):
        news.turns = news.turns if _is_one_exchange(news.turns) else []
        news.progress = progress._replace(at=None)
        news.repeated = news.restated = set(news.turns)
    return news


# ---- From a log --------------------------------------------------------------------------------


def mark_log_turns(turns: Sequence[Turn]) -> None:
    """A turn with no id of its own is known by all the dated turns up to it."""
    times_said, chain = Counter[str](), 0
    for turn in turns:
        chain = fingerprint(f"{chain} {turn.mark} {turn.time}")
        said = f"{turn.log_id or chain} {turn.mark} {turn.time}"
        times_said[said] += 1
        turn.log_mark = fingerprint(f"{said} {times_said[said]}")


def _of_log(tables: UserTables, turns: list[Turn], options: AddOptions) -> News:
    legacy_name, stored = _stored_by_earlier_versions(tables, turns)
    name = legacy_name if options.source != "undated log" else None
    name = name or options.conversation
    if name is None:
        news = _of_unnamed(tables, turns, options)
    else:
        key = _key(tables.project, f"log {name}")
        news = News(name, tables.progress([key]).get(key, Progress()), turns, [key])
    states = tables.seen(turn.log_mark for turn in news.turns if turn.log_mark)
    again = ("erased", None) if options.source != "hook" else (None,)
    news.turns = [turn for turn in news.turns if states.get(turn.log_mark or 0) in again]
    news.turns = [turn for turn in news.turns if turn not in stored]
    news.is_legacy = bool(stored)
    return news


def _stored_by_earlier_versions(
    tables: UserTables, turns: list[Turn]
) -> tuple[str | None, set[Turn]]:
    """They named a log by its opening. Give that name, and the first turns that it has."""
    old = [turn for turn in turns if not turn.is_added]
    if not old:
        return None, set()
    first = f"import {old[0].mark}"
    second = [turn.mark for turn in old[1:2]]
    names = [f"{first} {time_of(old[0]):.0f}", " ".join([first, *second]), first]
    found = tables.progress(map(fingerprint, names))
    name = next((name for name in names if fingerprint(name) in found), None)
    if name is None:
        return None, set()
    seen = set(found[fingerprint(name)].seen)
    end = next((turn for turn in old if turn.mark not in seen), None)
    return name, set(turns[: turns.index(end)] if end else turns)
