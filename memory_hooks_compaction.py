"""What a coding agent gets back after it has summarised its history: what `fit` would keep."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from memory_fit_choice import Draft, StepGraph
from memory_fit_notes import Form, Settings, indented
from memory_fit_pieces import CHANGES, Step
from memory_hooks_recall import Injection, concatenate, pinned
from memory_hooks_store import Conversation, conversation_of, secrets_at
from memory_logs_agents import read_stretch
from memory_logs_files import LoggedChat
from memory_messages import edited
from memory_messages_formats import read
from memory_messages_groups import Group, Meter, regroup
from memory_secrets import masked
from memory_store import Database
from memory_text import without_private
from memory_user_ingest import Turn, exchanges_of, read_all, records_of, turns_that_forget
from memory_user_records import tombstone_hash, utc_now
from memory_user_tables import Session, UserTables, read_transaction

__all__: list[str] = []  # for the library's own use

_COMPACTED_BYTES = 9500  # Claude Code and Codex cut what is longer than 10,000
_NEWEST_BYTES = 16 * 2**20  # of the transcript
_GAP = "[…]"
_COMPACTED_HEADING = (
    "A record of this session before it was summarised, word for word and oldest first. "
    f"{_GAP} stands for what is left out."
)


def after_compaction(db: Database, user: str, project: str, session: Session) -> Injection:
    """The pins, the user's words, the model's findings and the changes."""
    now = utc_now()
    chat = _newest_chat(session.transcript)
    conversation = conversation_of(chat, now, session.folder) if chat else None
    with read_transaction(db, user, project) as tables:  # kept short, since it blocks writers
        pins = pinned(tables, now)
        hidden, skipped = _not_to_repeat(tables, conversation) if conversation else (set(), set())
    if not conversation:
        return pins
    history = _history(chat, conversation.turns, hidden, skipped)
    room = _COMPACTED_BYTES - len(f"{pins.text}\n\n{_COMPACTED_HEADING}\n".encode(errors="replace"))
    text = (
        _words_and_changes(history, conversation.secrets | secrets_at(session), room)
        if history
        else ""
    )
    return concatenate(
        pins, Injection(text and f"{_COMPACTED_HEADING}\n{text}", [], "this session's record")
    )


def _newest_chat(transcript: str) -> LoggedChat:
    if not os.path.isfile(transcript):
        return []
    start = max(0, os.path.getsize(transcript) - _NEWEST_BYTES)
    chats = read_stretch(transcript, start, _NEWEST_BYTES).chats
    return chats[-1] if chats else []


def _not_to_repeat(tables: UserTables, conversation: Conversation) -> tuple[set[Turn], set[int]]:
    """The forgotten turns, and the indexes of the messages in exchanges that were off or erased."""
    gone = {each.digest for each in tables.tombstones()}
    hidden = turns_that_forget(conversation.turns)
    for turn in conversation.turns:
        records = records_of(turn, conversation.secrets, tables.project) if gone else []
        if any(tombstone_hash(record.text) in gone for record in records):
            hidden.add(turn)
    states = tables.seen(turn.log_hash for turn in conversation.turns if turn.log_hash)
    exchanges = list(filter(None, exchanges_of(conversation.turns)))
    skipped = set[int]()
    for exchange, following in zip(exchanges, [*exchanges[1:], None]):
        if any(states.get(turn.log_hash or 0) in ("off", "erased") for turn in exchange):
            stop = following[0].index if following else conversation.length
            skipped.update(range(exchange[0].index, stop))
    return hidden, skipped


def _history(
    chat: LoggedChat, turns: list[Turn], hidden: set[Turn], skipped: set[int]
) -> list[Any]:
    """The chat as messages, in which the user's have only what the person or their script said."""
    history = []
    of_message = defaultdict[int, list[Turn]](list)
    for turn in turns:
        of_message[turn.index].append(turn)
    for index, said in enumerate(chat):
        message = read(said.message)
        if index in skipped or message.role == "system":
            continue
        paths = [part.path for part in message.parts if part.kind == "said" and part.path]
        is_hidden = not hidden.isdisjoint(of_message[index])
        if message.role == "model" or not paths:
            history.append(edited(said.message, dict.fromkeys(paths if is_hidden else (), _GAP)))
        for turn in of_message[index]:
            if said.words is not None and turn.words:
                role = "assistant" if turn.voice == "reply" else "user"
                text = _GAP if turn in hidden else without_private(turn.words).strip() or _GAP
                history.append({"role": role, "content": text})
    return history


def _words_and_changes(history: list[Any], secrets: set[str], most_bytes: int) -> str:
    """Write what `fit` would keep, but for tool output, which the agent can fetch again."""
    meter = Meter(lambda text: len(text.encode(errors="replace")), 0)
    messages = read_all(history)
    groups: list[Group] = []
    for message in messages:
        message.tokens = meter.weigh(message)
    regroup(groups, messages, 0, meter)
    past = StepGraph([Step(group, Settings(meter)) for group in groups])
    faded = past.faded(most_bytes)
    said = {p for step in past.steps for p in step.runs if p.shape == "line" or step.group.words}
    wanted = [piece for piece in faded if piece in said or piece.kind in (*CHANGES, "command")]
    ranked = [(piece, "") for piece in sorted(wanted, key=faded.__getitem__)]
    limit = most_bytes
    while limit > 0:  # the speakers' names are not in the draft's count
        draft = Draft(past)
        draft.fill(ranked, limit)
        lines = (masked(line, secrets) for form in draft.forms for line in _form_lines(form))
        text = "\n".join(map(indented, lines))
        excess = meter.count(text) - most_bytes
        if excess <= 0:
            return text
        limit -= min(2 * excess, limit // 2 + 1)
    return ""


def _form_lines(form: Form) -> Iterator[str]:
    parts = (part for entry in form.entries for part in entry.parts)
    words = "\n".join(part.text for part in parts if part.kind == "said")
    if words.strip():
        yield f"{'user' if form.group.words else 'assistant'}: {words}"
    for row in form.rows:
        yield f"call: {row.text}" if row.call else row.text.replace("I said:", "assistant:", 1)
