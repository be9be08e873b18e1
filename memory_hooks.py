"""Remember a repository for a coding agent: `fading-memory hook`.

Claude Code, Codex and Gemini CLI run the hook at their events, with one JSON object on its standard
input. It must be quick, so what only some events need is imported by those.
"""

from __future__ import annotations

import json
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from memory_cli_options import memory_options, search_command, store_of
from memory_hooks_recall import Injection, at_prompt, at_start, concatenate
from memory_repository import checkout_at, is_switched_off, project_of, register
from memory_store import MemoryStore, database_of
from memory_text import clip, own_words
from memory_user_records import (
    QUERY_LIMIT,
    Record,
    check_user,
    fingerprint,
    on_one_line,
    utc_now,
)
from memory_user_tables import Session, prepare_tables, read_transaction, write_transaction

__all__: list[str] = []  # the command is the interface

_WAIT = 2.0  # seconds, for another process's lock
_STOP_SECONDS = 6.0  # at a stop, no batch of the transcript is begun after this long
_OTHER_SECONDS = 1.0  # the same, at any other event
_OTHER_SESSIONS = 20  # this many of the newest are checked for lines that were never stored
_OPENING_BYTES = 2**16  # of a transcript, searched for the session's first folder
_SHOWN_CHARS = 60

_PROMPTS = ("UserPromptSubmit", "BeforeAgent")
_STOPS = ("Stop", "AfterAgent", "SessionEnd", "PreCompact")


class _Event(NamedTuple):
    name: str
    session: str
    folder: str
    transcript: str  # which may not exist yet
    fields: Mapping[str, Any]


def hook(arguments: list[str]) -> None:
    """Handle one event. It never raises, since some exit codes block the user's prompt."""
    with _reporting():
        parser = memory_options(ArgumentParser(add_help=False, exit_on_error=False), is_main=True)
        args, _ = parser.parse_known_args(arguments)
        event = _event(sys.stdin.buffer.read())
        injection = _handle(args, event)
        if injection.text:
            output = {"hookEventName": event.name, "additionalContext": injection.text}
            notice = f"fading-memory added {injection.about}. To see it: fading-memory shown"
            notices = {"systemMessage": notice} if injection.about else {}
            print(json.dumps({"hookSpecificOutput": output} | notices), flush=True)


@contextmanager
def _reporting() -> Iterator[None]:
    """Print any error on standard error, and carry on."""
    try:
        yield
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        print(f"fading-memory: {on_one_line(str(error)) or type(error).__name__}", file=sys.stderr)


def _event(given: bytes) -> _Event:
    try:
        fields = json.loads(given)
    except ValueError:
        fields = None
    keys = ("hook_event_name", "session_id", "cwd")
    if not (isinstance(fields, dict) and all(isinstance(fields.get(key), str) for key in keys)):
        raise ValueError(f"a hook takes a JSON object with {', '.join(keys)} on standard input")
    name, session, folder = (fields[key] for key in keys)
    path = fields.get("transcript_path")
    transcript = os.path.abspath(path) if path and isinstance(path, str) else ""
    return _Event(name, session, os.path.abspath(folder), transcript, fields)


def _handle(args: Namespace, event: _Event) -> Injection:
    is_stop = event.name in _STOPS
    if is_stop and not os.path.isfile(event.transcript):
        return Injection()
    if not is_stop and event.name not in ("SessionStart", *_PROMPTS):
        return Injection()
    check_user(args.user, None)
    # Until there is something to store, or to mark as not to be stored, no file is made.
    creates = is_stop or (event.name in _PROMPTS and is_switched_off(event.folder))
    with store_of(args, creates) as where, MemoryStore(where or ":memory:", timeout=_WAIT) as store:
        prepare_tables(database_of(store))
        handler = _Handler(store, args, event, is_persistent=where is not None)
        if is_stop:
            handler.store(_STOP_SECONDS)
            return Injection()
        return handler.recall()


class _Handler:
    """Handles one event of one session."""

    def __init__(
        self, store: MemoryStore, args: Namespace, event: _Event, is_persistent: bool
    ) -> None:
        self._store = store
        self._db = database_of(store)
        self._args = args
        self._event = event
        self._is_persistent = is_persistent
        self._key = fingerprint(event.session)
        self._begun = time.monotonic()
        with read_transaction(self._db, args.user, None) as tables:
            self._known = tables.session(self._key)
            was_erased = self._known is None and bool(tables.seen([self._key]))
        # An erased session counts as switched off so far, so that none of it is stored again.
        known = self._known or Session(was_off=was_erased)
        self._session = known._replace(
            conversation=known.conversation or event.session[:200] or None,
            folder=known.folder or self._first_folder(),
            transcript=event.transcript or known.transcript,
        )
        self._is_off = any(map(is_switched_off, {self._session.folder, event.folder}))

    def _first_folder(self) -> str:
        """The folder that the session started in. The event's folder follows the agent's shell."""
        if not os.path.isfile(self._event.transcript):
            return self._event.folder
        from memory_logs_agents import read_stretch

        chats = read_stretch(self._event.transcript, 0, _OPENING_BYTES).chats
        folder = next((said.folder for chat in chats for said in chat if said.folder), "")
        return folder if os.path.isdir(folder) else self._event.folder

    def store(self, seconds: float) -> None:
        """Store what is new in this session. Then catch up on others, whose stop failed."""
        deadline = self._begun + seconds
        may_be_on_again = self._session.was_off and os.path.isfile(self._session.transcript)
        if _has_unread(self._session) or may_be_on_again:
            from memory_hooks_store import store_session

            was_off = self._session.was_off or self._is_off
            session = self._session._replace(was_off=was_off)
            self._session = store_session(
                self._store, self._args.user, self._key, session, deadline
            )
        if self._event.name in _PROMPTS or self._is_off:
            return
        with read_transaction(self._db, self._args.user, None) as tables:
            others = tables.newest_sessions(_OTHER_SESSIONS)
        for key, other in others.items():
            if key != self._key and _has_unread(other) and time.monotonic() < deadline:
                from memory_hooks_store import store_session

                with _reporting():
                    store_session(self._store, self._args.user, key, other, deadline, is_own=False)

    def recall(self) -> Injection:
        """Return what to add to the context, even if the store cannot be written."""
        is_prompt = self._event.name in _PROMPTS
        if self._is_persistent and (self._session.was_off or not is_prompt):
            with _reporting():
                self.store(_OTHER_SECONDS)
        if self._is_off:
            injection = Injection()
            self._session = self._session._replace(was_off=self._session.was_off or is_prompt)
        else:
            injection = self._injection()
        if self._is_persistent and (injection.text or self._session != self._known):
            with _reporting():
                self._save(injection)
        return injection

    def _injection(self) -> Injection:
        name = self._event.name
        fields = self._event.fields
        session = self._session
        start = checkout_at(session.folder)
        here = checkout_at(self._event.folder)
        branch = here.branch if here.git == start.git else start.branch
        with read_transaction(self._db, self._args.user, None) as tables:
            project = session.project or project_of(tables, start)
        if fields.get("source") == "compact":
            from memory_hooks_compaction import after_compaction

            self._session = session._replace(given=[])
            return after_compaction(self._db, self._args.user, project, session)
        injection = Injection()

        def is_unseen(record: Record) -> bool:
            is_given = record.mem_id in session.given or record.mem_id in injection.ids
            return record.conversation != session.conversation and not is_given

        now = utc_now()
        is_start = name == "SessionStart" and fields.get("source") != "resume"
        # Gemini CLI can lose what is added at a start, so it gets that with the first prompt.
        is_first_gemini_prompt = name == "BeforeAgent" and self._known is None
        with read_transaction(self._db, self._args.user, project) as tables:
            if is_start or is_first_gemini_prompt:
                injection = at_start(tables, is_unseen, branch, now, search_command(self._args))
            if name in _PROMPTS and _is_typed(fields):
                request = own_words(fields["prompt"])[-QUERY_LIMIT:]
                passages = at_prompt(tables, request, session.conversation, is_unseen, branch, now)
                injection = concatenate(injection, passages)
        return injection

    def _save(self, injection: Injection) -> None:
        ids = [f"{r.mem_id}  {clip(on_one_line(r.text), _SHOWN_CHARS)}" for r in injection.records]
        shown = (
            "\n".join([injection.text, "", "The ids of these memories:", *ids])
            if ids
            else injection.text
        )
        with write_transaction(self._db, self._args.user, None) as tables:
            session = self._session._replace(given=sorted({*self._session.given, *injection.ids}))
            if not (session.project or self._is_off):
                session = session._replace(project=register(tables, checkout_at(session.folder)))
            tables.save_session(self._key, session, shown)


def _is_typed(fields: Mapping[str, Any]) -> bool:
    """Claude Code also sends a prompt of its own when a timer or a task wakes it."""
    return isinstance(fields.get("prompt"), str) and fields.get("source") in (None, "user", "sdk")


def _has_unread(session: Session) -> bool:
    path = session.transcript
    return os.path.isfile(path) and os.path.getsize(path) != session.offset
