"""Store what is new in a coding agent's transcript, in batches, each of which is kept."""

from __future__ import annotations

import json
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from memory_logs_agents import Stretch, read_stretch
from memory_logs_files import Chat, Dated, Lines, bytes_at, history_of
from memory_repository import checkout_at, is_switched_off, register
from memory_store import MemoryStore
from memory_user import UserMemory, project_view, store_turns, write_tables
from memory_user_ingest import Turn, clip_long_turns, exchanges_of, read_all, secrets_of, turns_of
from memory_user_progress import AddOptions, hash_log_turns
from memory_user_records import Voice, read_time, utc_now
from memory_user_tables import Session

__all__: list[str] = []  # for the library's own use

# ---- A log's messages as turns ------------------------------------------------------------------

_LEAST_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


class Conversation(NamedTuple):
    turns: list[Turn]
    secrets: set[str]
    name: str | None  # a coding agent's id for the session
    folder: str | None  # in which it started
    is_dated: bool
    length: int  # in messages
    rewound: Collection[str] = ()  # the ids of its log's messages that were taken back

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.turns[0].time)


def conversation_of(
    chat: Chat, fallback: datetime, folder: str | None = None, previous: Sequence[Dated] = ()
) -> Conversation:
    """A message with no time has that of the one before it, or else the first that there is.

    The `previous` messages are not stored, but may ask for a secret that the first one gives.
    """
    messages = read_all(history_of(chat))
    found = defaultdict[int, list[Turn]](list)
    for turn in turns_of(messages, remarks=folder is not None):
        found[turn.index].append(turn)
    turns = [turn for k, said in enumerate(chat) for turn in _as_marked(said, k, found[k])]
    times = [_time_in_log(said.time) for said in chat]
    for turn in turns:
        said, time = chat[turn.index], times[turn.index]
        turn.log_id, turn.branch = said.id, said.branch or None
        turn.time = time.isoformat() if time else ""
    if any(times) or chat[0].session or chat[0].id:
        hash_log_turns(turns)
    last = next(filter(None, times), fallback)
    for k, time in enumerate(times):
        times[k] = last = time or last
    for turn in turns:
        turn.time = (times[turn.index] or fallback).isoformat()
    earlier = turns_of(read_all(history_of(list(previous))))
    asked = [turn for turn in earlier if turn.voice == "reply"]
    secrets = secrets_of(
        [*asked, *(turn for turn in clip_long_turns(turns) if turn.words)], messages
    )
    is_dated = any(_time_in_log(said.time) for said in chat)
    name = chat[0].session[:200] or None
    return Conversation(turns, secrets, name, folder, is_dated, len(chat))


def _as_marked(said: Dated, index: int, turns: list[Turn]) -> list[Turn]:
    """A message's turns, with the words and the speakers that its log gives."""
    if said.words is None:
        return turns
    # What earlier releases took for its words stays as a silent turn, by which they knew it.
    marked = [replace(turn, own="", is_added=turn.is_added or said.is_added) for turn in turns]
    for speaker, text, is_answer in said.words:
        voice: Voice = "script" if said.is_scripted and not is_answer else "person"
        voice = "reply" if speaker == "model" else voice
        marked.append(Turn(text, voice, index=index, is_answer=is_answer, is_added=True))
    return marked


def _time_in_log(value: Any) -> datetime | None:
    """ISO 8601, or Unix time in seconds or milliseconds."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return read_time("time", value)
        if isinstance(value, (int, float)) and value > 1:
            seconds = value / 1000 if value > _LEAST_MILLISECONDS else value
            return datetime.fromtimestamp(seconds, timezone.utc)
    return None


# ---- Storing a transcript -----------------------------------------------------------------------

BATCH_BYTES = 2 * 2**20
_CHECKED_BYTES = 200  # before the place that a transcript was read to, by which it is known
_MOST_KNOWN_SECRETS = 200


def store_session(
    store: MemoryStore, user: str, key: int, session: Session, deadline: float, is_own: bool = True
) -> Session:
    """Store a transcript up to its end or the deadline, and return the session's new state.

    `is_own` says that the hook's event belongs to this session. Turns said while the memory was
    off are marked as such, or a later stop or import would store them.
    """
    memory = UserMemory(user, store)
    if _checksum(session.transcript, session.offset) != session.check:  # the file was replaced
        session = session._replace(offset=0, last_id="", secrets=())
    while True:
        stretch = _next_stretch(session)
        folders = {session.folder, *(said.folder for chat in stretch.chats for said in chat)}
        is_off = session.was_off or any(map(is_switched_off, filter(None, folders)))
        if not is_off and (is_own or not session.project):
            with write_tables(memory) as tables:  # each time: it may have got a .git or an origin
                project = register(tables, checkout_at(session.folder))
            session = session._replace(project=session.project or project)
        has_more = stretch.lines.data and bytes_at(session.transcript, stretch.lines.end, 1)
        is_newest = is_own and not has_more
        view = project_view(memory, session.project or None)
        session = _store_stretch(view, session, stretch, is_off, is_newest)
        if is_newest:
            session = session._replace(was_off=False)
        with write_tables(memory) as tables:
            if is_own:
                tables.save_session(key, session, "")
            else:
                tables.save_read_position(key, session)
        if not has_more or time.monotonic() > deadline:
            return session


def _stored_by_version_2(session: Session) -> int:
    """How many of the unread bytes it had stored."""
    end, checksum = session.stored_to
    is_ahead = session.offset < end and _checksum(session.transcript, end) == checksum
    return end - session.offset if is_ahead else 0


def _next_stretch(session: Session) -> Stretch:
    most = min(BATCH_BYTES, _stored_by_version_2(session) or BATCH_BYTES)
    return read_stretch(session.transcript, session.offset, most, session.last_id)


def _store_stretch(
    memory: UserMemory, session: Session, stretch: Stretch, is_off: bool, is_newest: bool
) -> Session:
    known, now = secrets_at(session), utc_now()
    chats = [chat for chat in stretch.chats if not chat[0].is_private]
    conversations = [conversation_of(chat, now, session.folder, stretch.previous) for chat in chats]
    found = {secret for conversation in conversations for secret in conversation.secrets}
    options = AddOptions(
        "hook", session.conversation, is_off=is_off, secrets=known | found, rewound=stretch.rewound
    )
    if _stored_by_version_2(session):
        _mark_as_stored(memory, conversations)
    else:
        branch = checkout_at(session.folder).branch
        turns = [turn for conversation in conversations for turn in conversation.turns]
        for turn in turns:
            turn.branch = turn.branch or branch
        if is_newest and chats and chats[-1][-1].is_first_branch:
            for turn in exchanges_of(turns)[-1]:
                turn.branch = branch or turn.branch
        stored = store_turns(memory, turns, options)
        if stored:  # an earlier release may have given it another name
            session = session._replace(conversation=stored[0].conversation)
    places = [*session.secrets, *_places_of(found - known, stretch.lines)]
    return session._replace(
        offset=stretch.lines.end,
        check=_checksum(session.transcript, stretch.lines.end),
        last_id=stretch.last_id,
        secrets=places[-_MOST_KNOWN_SECRETS:],
    )


def _mark_as_stored(memory: UserMemory, conversations: list[Conversation]) -> None:
    digests = [
        turn.log_hash
        for conversation in conversations
        for turn in conversation.turns
        if turn.log_hash
    ]
    with write_tables(memory) as tables:
        tables.save_seen(dict.fromkeys(digests, "stored"))


def _places_of(secrets: Collection[str], lines: Lines) -> Iterator[tuple[int, int]]:
    """Nothing of a secret is stored, but where it stands in the transcript."""
    for secret in secrets:
        for is_escaped in (False, True):
            written = json.dumps(secret, ensure_ascii=is_escaped)[1:-1].encode(errors="replace")
            at = lines.data.find(written)
            if at >= 0:
                yield lines.start + at, len(written)
                break


def secrets_at(session: Session) -> set[str]:
    """Those of the lines that have been read."""
    found = set()
    for start, length in session.secrets:
        with suppress(ValueError):
            found.add(json.loads(b'"%s"' % bytes_at(session.transcript, start, length)))
    return found


def _checksum(transcript: str, offset: int) -> int:
    start = max(0, offset - _CHECKED_BYTES)
    return zlib.crc32(bytes_at(transcript, start, offset - start))
