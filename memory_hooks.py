"""Remember a repository for a coding agent: `fading-memory hook`.

Claude Code, Codex and Gemini CLI run the hook at their events, with one JSON object on its standard
input. It must be quick, so what only some events need is imported by those.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from memory_cli_store import is_switched_off, memory_options, project_of, store_of
from memory_engine import estimate_tokens
from memory_secrets import masked
from memory_store import MemoryStore, database_of
from memory_text import own_words
from memory_user_asking import QUERY_LIMIT, bearing_on, flat, recap
from memory_user_tables import (
    Record,
    Session,
    UserTables,
    check_user,
    fingerprint,
    prepare_tables,
    read_time,
    read_transaction,
    write_transaction,
)

if TYPE_CHECKING:
    from memory_fit_writing import Form

__all__: list[str] = []  # the command is the interface

_START_TOKENS, _PROMPT_TOKENS, _COMPACTED_BYTES = 800, 600, 9500
_WAIT = 4.0  # seconds, for another process's lock
_TAIL_CHECK = 200  # bytes before the place that a transcript was read to, by which it is known

_PROMPTS = ("UserPromptSubmit", "BeforeAgent")
_STOPS = ("Stop", "AfterAgent", "SessionEnd", "PreCompact")


class _Event(NamedTuple):
    name: str
    session: str
    project: str
    is_off: bool
    transcript: Path | None
    fields: Mapping[str, Any]


def hook(arguments: list[str]) -> None:
    """It never fails, since at some exit codes an agent blocks the user's prompt."""
    try:
        parser = memory_options(ArgumentParser(add_help=False, exit_on_error=False), is_main=True)
        args, _ = parser.parse_known_args(arguments)
        if (event := _event(sys.stdin.buffer.read())) and (text := _handle(args, event)):
            output = {"hookEventName": event.name, "additionalContext": text}
            print(json.dumps({"hookSpecificOutput": output}), flush=True)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        print(f"fading-memory: {flat(str(error)) or type(error).__name__}", file=sys.stderr)


def _event(given: bytes) -> _Event | None:
    try:
        fields = json.loads(given)
    except ValueError:
        fields = None
    keys = ("hook_event_name", "session_id", "cwd")
    if not (isinstance(fields, dict) and all(isinstance(fields.get(key), str) for key in keys)):
        raise ValueError(f"a hook takes a JSON object with {', '.join(keys)} on standard input")
    name, session, folder = map(fields.get, keys)
    project, path = project_of(str(folder)), fields.get("transcript_path")
    if name not in ("SessionStart", *_PROMPTS, *_STOPS):
        return None
    transcript = Path(path) if isinstance(path, str) and os.path.isfile(path) else None
    return _Event(name, str(session), project, is_switched_off(str(folder)), transcript, fields)


def _handle(args: Namespace, event: _Event) -> str:
    is_stop, key = event.name in _STOPS, fingerprint(event.session)
    if not event.transcript if is_stop else event.is_off:
        return ""
    check_user(args.user, event.project)
    # Until a session has been stored there is nothing to add, and no file is made.
    with (
        store_of(args, creates=is_stop and not event.is_off) as where,
        MemoryStore(where or ":memory:", timeout=_WAIT) as store,
    ):
        prepare_tables(db := database_of(store))
        reading = partial(read_transaction, db, args.user, event.project)
        with reading() as tables:
            known = tables.session(key)
        session, text = known or Session(), ""
        if event.transcript and is_stop:
            session = _store(store, args.user, event, event.transcript, session)
        elif event.transcript and event.fields.get("source") == "compact":
            text, session = _after_compaction(reading, event.transcript), session._replace(given=[])
        else:
            with reading() as tables:
                text, session = _recall(tables, event, session, is_first=known is None)
        if text or session != known:
            with write_transaction(db, args.user, event.project) as tables:
                tables.save_session(key, session, text)
    return text


def _recall(
    tables: UserTables, event: _Event, session: Session, is_first: bool
) -> tuple[str, Session]:
    """Gemini CLI can lose what is added at a start, so it gets that with the first prompt."""
    given, texts, now = {*session.given}, [], read_time("time", None)

    def is_news(record: Record) -> bool:
        is_own = session.conversation and record.conversation == session.conversation
        return not is_own and record.mem_id not in given

    is_start = event.name == "SessionStart" and event.fields.get("source") != "resume"
    if is_start or (event.name == "BeforeAgent" and is_first):
        text, records = recap(tables, is_news, _START_TOKENS, estimate_tokens, now)
        texts.append(text)
        given.update(record.mem_id for record in records)
    if event.name in _PROMPTS and isinstance(prompt := event.fields.get("prompt"), str):
        request = own_words(prompt)[-QUERY_LIMIT:]
        draft = bearing_on(tables, request, is_news, _PROMPT_TOKENS, estimate_tokens, now)
        texts.append(draft.text())
        given.update(record.mem_id for record in draft.records)
    return "\n\n".join(filter(None, texts)), session._replace(given=sorted(given))


def _store(
    store: MemoryStore, user: str, event: _Event, transcript: Path, session: Session
) -> Session:
    """Only the lines that have been written since the last stop are read.

    While it is switched off they are marked as seen, or a later stop or import would store them.
    """
    from memory_cli_commands import conversation_of
    from memory_logs import read_sessions
    from memory_user import AddOptions, UserMemory, account_of

    account = account_of(UserMemory(user, store, project=event.project))
    goes_on = session.conversation and _check_at(transcript, session.offset) == session.check
    chats, offset = read_sessions(transcript, session.offset if goes_on else 0)
    name = session.conversation if goes_on else None
    for chat in (chat for chat in chats if not chat[0].is_private):
        if (talk := conversation_of(chat, read_time("time", None), account.project)).turns:
            options = AddOptions("messages", name) if goes_on else talk.options
            turns = [replace(turn, is_muted=turn.is_muted or event.is_off) for turn in talk.turns]
            account.store(turns, options)
            name = options.conversation
    return session._replace(conversation=name, offset=offset, check=_check_at(transcript, offset))


def _check_at(transcript: Path, offset: int) -> int:
    with transcript.open("rb") as file:
        return zlib.crc32(file.read(offset - file.seek(max(0, offset - _TAIL_CHECK))))


def _after_compaction(
    reading: Callable[[], AbstractContextManager[UserTables]], transcript: Path
) -> str:
    """The user's words, the model's findings and the changes, as `fit` would choose them."""
    from memory_logs import read_sessions
    from memory_logs_files import history_of
    from memory_messages import edited
    from memory_messages_formats import read
    from memory_user_storing import secrets_of, turns_of, turns_with_forgotten

    heading = (
        "A record of this session before it was summarised, word for word and oldest first. "
        "[…] stands for what is left out."
    )
    chats, _ = read_sessions(transcript, 0)
    history = history_of(chats[-1]) if chats else []
    turns = turns_of(history, remarks=True)
    with reading() as tables:  # no longer than this, since it keeps other sessions from writing
        hidden = [*turns_with_forgotten(tables, turns), *(t for t in turns if t.is_muted)]
    for turn in hidden:
        said = [p.path for p in read(history[turn.index]).parts if p.kind == "said" and p.path]
        history[turn.index] = edited(history[turn.index], dict.fromkeys(said, "[…]"))
    text = _words_and_changes(history, secrets_of(turns), _COMPACTED_BYTES - len(heading))
    return text and f"{heading}\n{text}"


def _words_and_changes(history: list[Any], secrets: set[str], most_bytes: int) -> str:
    """It takes no tool output, since the agent can fetch that again."""
    from memory_fit_choice import Draft, History
    from memory_fit_pieces import CHANGES, Step
    from memory_fit_writing import Settings, indented
    from memory_messages_groups import Group, Meter, regroup
    from memory_user_storing import read_all

    meter = Meter(lambda text: len(text.encode(errors="replace")), 0)
    messages, groups = read_all(history), list[Group]()
    for message in messages:
        message.tokens = meter.weigh(message)
    regroup(groups, messages, 0, meter)
    steps = [Step(group, Settings(meter)) for group in groups]
    faded = (past := History(steps)).faded(most_bytes)
    said = {p for s in steps for p in s.runs if p.shape == "line" or own_words(s.group.words)}
    wanted = [piece for piece in faded if piece in said or piece.kind in (*CHANGES, "command")]
    ranked, limit = [(piece, "") for piece in sorted(wanted, key=faded.__getitem__)], most_bytes
    while limit > 0:  # the speakers' names are not in the draft's count
        (draft := Draft(past)).fill(ranked, limit)
        lines = (masked(line, secrets) for form in draft.forms for line in _lines(form))
        text = "\n".join(map(indented, lines))
        if (excess := meter.count(text) - most_bytes) <= 0:
            return text
        limit -= 2 * excess
    return ""


def _lines(form: Form) -> Iterator[str]:
    parts = (part for entry in form.entries for part in entry.parts)
    words = "\n".join(part.text for part in parts if part.kind == "said")
    role, words = ("user", own_words(words)) if form.group.words else ("assistant", words)
    if words.strip():
        yield f"{role}: {words}"
    for row in form.rows:
        yield f"call: {row.text}" if row.call else row.text.replace("I said:", "assistant:", 1)
