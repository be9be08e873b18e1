"""Read who said what from messages, and find the secrets in them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from memory_engine import has_question
from memory_messages import Message, MessageError, check_known
from memory_messages_formats import read, snapshot
from memory_messages_groups import judged, split_thinking, stored_in
from memory_secrets import is_hard_to_guess, is_secret_name, secrets_in
from memory_text import SCAN_LIMIT, is_command, own_words, private_in
from memory_user_records import MESSAGE_LIMIT, Voice, fingerprint

__all__: list[str] = []  # for the library's own use

FORGET_TOOL = "forget_memory"

_IS_ONE_CODE = re.compile(r"(?=.*\d)\S{4,80}").fullmatch


@dataclass(eq=False)
class Turn:
    """The words of one message, or a call of the tool that forgets."""

    text: str
    voice: Voice
    name: str = ""
    index: int = 0  # of the message
    time: str = ""
    own: str | None = None  # the text without what a harness added, if it added something
    is_remark: bool = False  # it stands beside a call
    is_answer: bool = False  # to the turn before it, in a dialog
    forgets: bool = False  # it is that call
    is_added: bool = False  # releases up to 0.4.0 made no turn of it
    log_id: str = ""  # of its message
    log_mark: int | None = None  # a hash of that id, its time and its words
    branch: str | None = None

    @property
    def words(self) -> str:
        return self.text if self.own is None else self.own

    @property
    def is_request(self) -> bool:
        """Whether it opens an exchange."""
        return self.voice != "reply" and bool(self.words)

    @cached_property
    def mark(self) -> str:
        """A hash that is too short to tell much of a text that was forgotten.

        Marks are stored, so a message's `text` must stay what it has been. Change `own` instead.
        """
        voice = "reply" if self.voice == "reply" else "person"
        return f"{fingerprint(f'{voice} {self.name} {self.text}'):016x}"[-8:]


def forget_call(index: int = 0, call_id: object = "") -> Turn:
    return Turn(f"{FORGET_TOOL} {call_id}", "reply", "", index, own="", forgets=True, is_added=True)


def read_all(messages: Sequence[Any]) -> list[Message]:
    found = []
    for index, raw in enumerate(messages):
        try:
            found.append(read(snapshot(raw)))
        except ValueError as error:
            raise MessageError(index, str(error)) from None
    check_known(found)
    return found


def turns_of(messages: Sequence[Message], remarks: bool = False) -> list[Turn]:
    """What the user and the model said. In a project, its `remarks` beside a call hold findings."""
    turns: list[Turn] = []
    last = None  # the index of the last reply, which a next chunk goes on from
    for index, message in enumerate(messages):
        turn = _request(message, index) if message.role == "user" else _reply(message, index)
        if turn and (remarks or not turn.is_remark):
            if message.format.has_chunks and turn.voice == "reply" and last == index - 1:
                turns[-1].text += turn.text
            else:
                turns.append(turn)
            last = index if turn.voice == "reply" else None
        for call in message.calls:
            if call.name.endswith(FORGET_TOOL):
                turns.append(forget_call(index, call.id))
                last = None
    return turns


def _request(message: Message, index: int) -> Turn | None:
    """Without what a harness marks as its own, and what the format says is a tool's."""
    if message.observed:
        return None
    said = [part for part in message.parts if part.kind == "said" and not is_command(part.text)]
    own = "\n".join(filter(None, (own_words(part.text) for part in said)))
    text = judged(replace(message, parts=said), amid_output=False).text("said").strip()
    if not (text or own):
        return None
    return Turn(text or own, "person", message.speaker or "", index, own=own, is_added=not text)


def _reply(message: Message, index: int) -> Turn | None:
    """Without reasoning, and without the notes that `fit` wrote."""
    if message.role != "model":
        return None
    rest = stored_in(message).rest
    texts = [rest.get(part.path, part.text) for part in message.parts if part.kind == "said"]
    text = split_thinking(("" if message.format.has_chunks else "\n\n").join(texts))[1]
    text = re.sub(r"(?s)\A\s*<thinking>.*?</thinking>", "", text)
    is_remark = not all(call.is_hosted for call in message.calls)
    return Turn(text, "reply", message.speaker or "", index, is_remark=is_remark) if text else None


def within_limit(turns: list[Turn]) -> list[Turn]:
    """Where no caller can be told that a message is too long, both of its ends are kept."""
    for turn in turns:
        if len(turn.words) > MESSAGE_LIMIT:
            turn.own = f"{turn.words[:SCAN_LIMIT]}\n\n[…]\n\n{turn.words[-SCAN_LIMIT:]}"
    return turns


def exchanges_of(turns: Iterable[Turn]) -> list[list[Turn]]:
    """Each is a request with its replies. The first has only the replies before any request."""
    exchanges: list[list[Turn]] = [[]]
    for turn in turns:
        if turn.is_request:
            exchanges.append([])
        exchanges[-1].append(turn)
    return exchanges


def in_forgetting(turns: Iterable[Turn]) -> set[Turn]:
    """Those of each exchange in which the model forgot. Storing them would bring it all back."""
    exchanges = exchanges_of(turns)
    return {turn for each in exchanges if any(turn.forgets for turn in each) for turn in each}


def secrets_of(turns: Sequence[Turn], messages: Iterable[Message] = ()) -> set[str]:
    """Those that the user gave, also as the answer to a question, and those that a tool showed."""
    found = set()
    for turn in turns:
        if turn.voice != "reply":
            found |= secrets_in(turn.words) | private_in(turn.words)
    for asked, turn in pairwise(turns):
        is_asked_for = has_question(asked.text) and is_secret_name(asked.text[-80:])
        if is_asked_for and _IS_ONE_CODE(turn.words):
            found.add(turn.words)
    for message in messages:
        for part in message.parts:
            if part.kind in ("result", "arguments"):
                found.update(filter(is_hard_to_guess, secrets_in(part.text[:SCAN_LIMIT])))
    return found
