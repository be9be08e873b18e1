"""Store what is new in a coding agent's transcript, in batches, each of which is kept."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress

from memory_cli_turns import Conversation, conversation_of
from memory_engine import estimate_tokens
from memory_logs_agents import Stretch, read_stretch
from memory_logs_files import Lines, bytes_at
from memory_repository import checkout_at, is_switched_off, register
from memory_store import Database
from memory_user_account import Account
from memory_user_progress import AddOptions
from memory_user_records import read_time
from memory_user_tables import Session
from memory_user_turns import exchanges_of

__all__: list[str] = []  # for the library's own use

BATCH_BYTES = 2 * 2**20
_OPENING_BYTES = 2**16
_CHECKED_BYTES = 200  # before the place that a transcript was read to, by which it is known
_MOST_KNOWN_SECRETS = 200


def first_folder(transcript: str) -> str:
    chats = read_stretch(transcript, 0, _OPENING_BYTES).chats
    return next((said.folder for chat in chats for said in chat if said.folder), "")


def store_session(
    db: Database, user: str, key: int, session: Session, deadline: float, is_own: bool = True
) -> Session:
    """Up to the transcript's end, or the deadline. `is_own` says that the event is this session's.

    What was said while it was off is marked, or a later stop or import would store it.
    """
    account = Account(db, user, None, None, estimate_tokens, None)
    if _checksum(session.transcript, session.offset) != session.check:  # the file was replaced
        session = session._replace(offset=0, last_id="", secrets=())
    while True:
        stretch = _next_stretch(session)
        folders = {session.folder, *(said.folder for chat in stretch.chats for said in chat)}
        is_off = session.was_off or any(map(is_switched_off, filter(None, folders)))
        if not is_off and (is_own or not session.project):
            with account.writing() as tables:  # each time: it may have got a .git or an origin
                project = register(tables, checkout_at(session.folder))
            session = session._replace(project=session.project or project)
        account.project = session.project or None
        is_done = not (stretch.lines.data and bytes_at(session.transcript, stretch.lines.end, 1))
        session = _store_stretch(account, session, stretch, is_off, is_newest=is_done and is_own)
        if is_done and is_own:
            session = session._replace(was_off=False)
        with account.writing() as tables:
            if is_own:
                tables.save_session(key, session, "")
            else:
                tables.save_reading(key, session)
        if is_done or time.monotonic() > deadline:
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
    account: Account, session: Session, stretch: Stretch, is_off: bool, is_newest: bool
) -> Session:
    known, now = secrets_at(session), read_time("time", None)
    chats = [chat for chat in stretch.chats if not chat[0].is_private]
    talks = [conversation_of(chat, now, session.folder, stretch.previous) for chat in chats]
    found = {secret for talk in talks for secret in talk.secrets}
    options = AddOptions(
        "hook", session.conversation, is_off=is_off, secrets=known | found, rewound=stretch.rewound
    )
    if _stored_by_version_2(session):
        _mark_as_stored(account, talks)
    else:
        branch = checkout_at(session.folder).branch
        turns = [turn for talk in talks for turn in talk.turns]
        for turn in turns:
            turn.branch = turn.branch or branch
        if is_newest and chats and chats[-1][-1].is_first_branch:
            for turn in exchanges_of(turns)[-1]:
                turn.branch = branch or turn.branch
        stored = account.store(turns, options)
        if stored:  # an earlier release may have given it another name
            session = session._replace(conversation=stored[0].conversation)
    places = [*session.secrets, *_places_of(found - known, stretch.lines)]
    return session._replace(
        offset=stretch.lines.end,
        check=_checksum(session.transcript, stretch.lines.end),
        last_id=stretch.last_id,
        secrets=places[-_MOST_KNOWN_SECRETS:],
    )


def _mark_as_stored(account: Account, talks: list[Conversation]) -> None:
    marks = [turn.log_mark for talk in talks for turn in talk.turns if turn.log_mark]
    with account.writing() as tables:
        tables.save_seen(dict.fromkeys(marks, "stored"))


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
