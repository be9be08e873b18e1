"""Read a log's messages as turns, and store what is new in a coding agent's transcript.

A transcript is stored in batches, each in its own transaction, so a hook that runs out of time
loses nothing.
"""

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
from memory_logs_files import Lines, LoggedChat, LoggedMessage, bytes_at, history_of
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
    chat: LoggedChat,
    fallback: datetime,
    folder: str | None = None,
    previous: Sequence[LoggedMessage] = (),
) -> Conversation:
    """Read a chat as turns. An undated message gets the time before it, or else the first one.

    The `previous` messages are not stored, but may ask for a secret that the first one gives.
    """
    messages = read_all(history_of(chat))
    by_message = defaultdict[int, list[Turn]](list)
    for turn in turns_of(messages, remarks=folder is not None):
        by_message[turn.index].append(turn)
    turns = []
    for index, said in enumerate(chat):
        turns += _with_log_speakers(said, index, by_message[index])

    times = [_time_in_log(said.time) for said in chat]
    is_dated = any(times)
    for turn in turns:
        time = times[turn.index]
        turn.time = time.isoformat() if time else ""
        turn.log_id = chat[turn.index].id
        turn.branch = chat[turn.index].branch or None
    if is_dated or chat[0].session or chat[0].id:
        hash_log_turns(turns)  # before the missing times are filled in, since `fallback` varies
    last = next(filter(None, times), fallback)
    filled = []
    for time in times:
        last = time or last
        filled.append(last.isoformat())
    for turn in turns:
        turn.time = filled[turn.index]

    earlier = turns_of(read_all(history_of(list(previous))))
    questions = [turn for turn in earlier if turn.voice == "reply"]
    spoken = [turn for turn in clip_long_turns(turns) if turn.words]
    secrets = secrets_of(questions + spoken, messages)
    name = chat[0].session[:200] or None
    return Conversation(turns, secrets, name, folder, is_dated, len(chat))


def _with_log_speakers(said: LoggedMessage, index: int, turns: list[Turn]) -> list[Turn]:
    """A message's turns, with the words and the speakers that the log's own markers give."""
    if said.words is None:
        return turns
    # The original turns stay, with nothing to store, since schemas 1 and 2 hold their digests.
    found = [replace(turn, own="", is_added=turn.is_added or said.is_added) for turn in turns]
    for speaker, text, is_answer in said.words:
        voice: Voice = "person"
        if speaker == "model":
            voice = "reply"
        elif said.is_scripted and not is_answer:
            voice = "script"
        found.append(Turn(text, voice, index=index, is_answer=is_answer, is_added=True))
    return found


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
_CHECKED_BYTES = 200  # before the read offset; their checksum shows whether the file was replaced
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
    """How many of the unread bytes were already stored under schema 2."""
    end, checksum = session.stored_to
    is_ahead = session.offset < end and _checksum(session.transcript, end) == checksum
    return end - session.offset if is_ahead else 0


def _next_stretch(session: Session) -> Stretch:
    most = min(BATCH_BYTES, _stored_by_version_2(session) or BATCH_BYTES)
    return read_stretch(session.transcript, session.offset, most, session.last_id)


def _store_stretch(
    memory: UserMemory, session: Session, stretch: Stretch, is_off: bool, is_newest: bool
) -> Session:
    known = secrets_at(session)
    now = utc_now()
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
        if stored:  # under schema 1 or 2 it may have got another name
            session = session._replace(conversation=stored[0].conversation)
    spans = [*session.secrets, *_spans_of(found - known, stretch.lines)]
    return session._replace(
        offset=stretch.lines.end,
        check=_checksum(session.transcript, stretch.lines.end),
        last_id=stretch.last_id,
        secrets=spans[-_MOST_KNOWN_SECRETS:],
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


def _spans_of(secrets: Collection[str], lines: Lines) -> Iterator[tuple[int, int]]:
    """The offset and length of each secret in the transcript, which is all that is stored of it."""
    for secret in secrets:
        for is_escaped in (False, True):
            written = json.dumps(secret, ensure_ascii=is_escaped)[1:-1].encode(errors="replace")
            at = lines.data.find(written)
            if at >= 0:
                yield lines.start + at, len(written)
                break


def secrets_at(session: Session) -> set[str]:
    """The secrets of the lines already read, fetched again from the transcript."""
    found = set()
    for start, length in session.secrets:
        with suppress(ValueError):
            found.add(json.loads(b'"%s"' % bytes_at(session.transcript, start, length)))
    return found


def _checksum(transcript: str, offset: int) -> int:
    start = max(0, offset - _CHECKED_BYTES)
    return zlib.crc32(bytes_at(transcript, start, offset - start))
