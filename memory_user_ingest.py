"""Read messages as turns, split turns into records, classify them, and insert them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

from memory_engine import has_question, is_question, reports_change, rule_strength, sentences
from memory_messages import Message, MessageError, check_known
from memory_messages_formats import read, snapshot
from memory_messages_groups import extract_notes, mark_tool_output, split_thinking
from memory_secrets import is_hard_to_guess, is_secret_name, masked, secrets_in
from memory_text import (
    SCAN_LIMIT,
    Span,
    is_code,
    is_command,
    is_output,
    opens_as_rule,
    own_words,
    paragraphs,
    private_in,
    split_pastes,
    split_span,
    without_private,
)
from memory_user_records import (
    MESSAGE_LIMIT,
    PINNED,
    SESSION_PASSAGES,
    Record,
    RecordKind,
    Voice,
    fingerprint,
)
from memory_user_tables import UserTables

__all__: list[str] = []  # for the library's own use

# ---- Reading messages as turns ------------------------------------------------------------------

FORGET_TOOL = "forget_memory"

_ANSWER_WORDS = 6
_IS_ONE_CODE = re.compile(r"(?=.*\d)\S{4,80}").fullmatch


@dataclass(eq=False)
class Turn:
    """The text of one message, or a call of the forget tool."""

    text: str
    voice: Voice
    name: str = ""
    index: int = 0  # of the message
    time: str = ""
    own: str | None = None  # what to store, if not `text`: without what a harness added
    is_remark: bool = False  # its message also calls a tool
    is_answer: bool = False  # typed into a dialog, in answer to the turn before it
    forgets: bool = False  # it is a call of the forget tool
    is_added: bool = False  # conversations stored under schemas 1 and 2 have no digest of it
    log_id: str = ""  # its message's id in a log
    log_hash: int | None = None  # of that id, its time and its text
    branch: str | None = None

    @property
    def words(self) -> str:
        """The text to store."""
        return self.text if self.own is None else self.own

    @property
    def is_request(self) -> bool:
        """Whether it opens an exchange."""
        return self.voice != "reply" and bool(self.words)

    @cached_property
    def digest(self) -> str:
        """A 32-bit hash, too short to reveal much of a text that is later forgotten.

        Digests are stored, so the `text` read from a message must never change. Change `own`.
        """
        voice = "reply" if self.voice == "reply" else "person"
        hashed = fingerprint(f"{voice} {self.name} {self.text}")
        return f"{hashed:016x}"[-8:]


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
    """What the user and the model said.

    `remarks` keeps the model's text beside a tool call, which in a project often holds a finding.
    """
    turns: list[Turn] = []
    last_reply = None  # its index, since the next message may be a further chunk of it
    for index, message in enumerate(messages):
        turn = _request(message, index) if message.role == "user" else _reply(message, index)
        if turn and (remarks or not turn.is_remark):
            if message.format.has_chunks and turn.voice == "reply" and last_reply == index - 1:
                turns[-1].text += turn.text
            else:
                turns.append(turn)
            last_reply = index if turn.voice == "reply" else None
        for call in message.calls:
            if call.name.endswith(FORGET_TOOL):
                turns.append(forget_call(index, call.id))
                last_reply = None
    return turns


def _request(message: Message, index: int) -> Turn | None:
    """The user's turn, without a harness's additions or a tool's output."""
    if message.observed:
        return None
    said = [part for part in message.parts if part.kind == "said" and not is_command(part.text)]
    own = "\n".join(filter(None, (own_words(part.text) for part in said)))
    text = mark_tool_output(replace(message, parts=said), amid_output=False).text("said").strip()
    if not (text or own):
        return None
    return Turn(text or own, "person", message.speaker or "", index, own=own, is_added=not text)


def _reply(message: Message, index: int) -> Turn | None:
    """The model's turn, without its reasoning or the notes that `fit` wrote."""
    if message.role != "model":
        return None
    rest = extract_notes(message).rest
    texts = [rest.get(part.path, part.text) for part in message.parts if part.kind == "said"]
    text = split_thinking(("" if message.format.has_chunks else "\n\n").join(texts))[1]
    text = re.sub(r"(?s)\A\s*<thinking>.*?</thinking>", "", text)
    is_remark = not all(call.is_hosted for call in message.calls)
    return Turn(text, "reply", message.speaker or "", index, is_remark=is_remark) if text else None


def clip_long_turns(turns: list[Turn]) -> list[Turn]:
    """Keep both ends of a turn that is too long, where there is no caller to raise an error to."""
    for turn in turns:
        if len(turn.words) > MESSAGE_LIMIT:
            turn.own = f"{turn.words[:SCAN_LIMIT]}\n\n[…]\n\n{turn.words[-SCAN_LIMIT:]}"
    return turns


def exchanges_of(turns: Iterable[Turn]) -> list[list[Turn]]:
    """Group each request with its replies. The first group is the replies before any request."""
    exchanges: list[list[Turn]] = [[]]
    for turn in turns:
        if turn.is_request:
            exchanges.append([])
        exchanges[-1].append(turn)
    return exchanges


def turns_that_forget(turns: Iterable[Turn]) -> set[Turn]:
    """The turns of each exchange that calls the forget tool. They repeat what was forgotten."""
    found = set[Turn]()
    for exchange in exchanges_of(turns):
        if any(turn.forgets for turn in exchange):
            found.update(exchange)
    return found


def secrets_of(turns: Sequence[Turn], messages: Iterable[Message] = ()) -> set[str]:
    """The secrets that the user typed or gave when asked, and those in tool calls or results."""
    found = set()
    for turn in turns:
        if turn.voice != "reply":
            found |= secrets_in(turn.words) | private_in(turn.words)
    for asked, turn in pairwise(turns):
        if turn.voice != "reply" and is_secret_name(asked.text[-80:]):
            found.update(_codes_in_answer(turn.words, has_question(asked.text)))
    for message in messages:
        for part in message.parts:
            if part.kind in ("result", "arguments"):
                found.update(filter(is_hard_to_guess, secrets_in(part.text[:SCAN_LIMIT])))
    return found


def _codes_in_answer(text: str, is_asked: bool) -> list[str]:
    """After a message that ends on a secret's name: a bare code, or one in a short answer."""
    if _IS_ONE_CODE(text):
        return [text]
    if not is_asked:
        return []
    first = next((text[slice(*span)] for span in sentences(text)), "")
    words = [word.strip(".,\"'`") for word in first.split()]
    return list(filter(_IS_ONE_CODE, words)) if len(words) <= _ANSWER_WORDS else []


# ---- Splitting a turn into records --------------------------------------------------------------

RecordsByTurn = dict[Turn, list[Record]]
_Piece = tuple[Span, Voice]

_SENTENCE_CHARS = 600  # also the most that a project's sentences are merged up to
_PARAGRAPH_CHARS = 1600
_PREVIOUS_PASSAGE = -1  # stands in `Record.answers` until passage ids are assigned
_HAS_CONTENT = re.compile(r"(?!\W*\d{1,2}[.)]\W*$).*\w", re.DOTALL).match  # no bare list number


def records_of(
    turn: Turn, secrets: Collection[str] = (), project: str | None = None
) -> list[Record]:
    """Mask a turn and split it into records. `secrets` are those known from other turns."""
    text = masked(without_private(turn.words), secrets)
    if turn.is_remark and text.rstrip().endswith(":") and len(sentences(text)) == 1:
        return []  # it only introduces its call, which is not stored
    records = []
    for part, is_pasted in split_pastes(text):
        voice = "pasted" if is_pasted else turn.voice
        pieces = _of_reply(part) if turn.voice == "reply" else _of_request(part, voice)
        if project:
            pieces = iter(_merged(part, pieces))
        for span, voice in pieces:
            words = part[slice(*span)].strip()
            if _HAS_CONTENT(words) or (words and words == text):
                records.append(Record(words, voice, turn.name, turn.time, project=project))
    message = fingerprint(turn.log_id or turn.digest)
    may_be_output = is_output(text)
    for record in records:
        record.message = message
        record.branch = turn.branch
        if not may_be_output:
            _classify(record)
    if turn.is_answer and records:
        records[0].answers = _PREVIOUS_PASSAGE
    return records


def _of_reply(text: str) -> Iterator[_Piece]:
    """Split into paragraphs. A closing question is split off, to be shown with its answer."""
    spans = paragraphs(text, len(text))
    if spans and is_question(text):
        *before, question = sentences(text, *spans[-1]) or [spans[-1]]
        if before:
            spans[-1:] = [(before[0][0], before[-1][1]), question]
    for span in spans:
        yield from ((piece, "reply") for piece in split_span(text, span, _PARAGRAPH_CHARS))


def _of_request(text: str, voice: Voice) -> Iterator[_Piece]:
    """Split into sentences and blocks of code. Code and quoted lines count as pasted."""
    for block in paragraphs(text, len(text)):
        fence = text.find("```", *block)
        spans = [block] if is_code(text, block) else sentences(text, *block)
        for span in spans:
            line = text.rfind("\n", block[0], span[0] + 1) + 1 or block[0]
            is_quoted = 0 <= fence < span[1] or text.startswith(">", line)
            for piece in split_span(text, span, _SENTENCE_CHARS):
                yield piece, "pasted" if is_quoted and voice == "person" else voice


def _merged(text: str, pieces: Iterable[_Piece]) -> list[_Piece]:
    """Merge a project's short pieces, since a finding needs its context. A rule stays apart."""
    merged: list[_Piece] = []
    after_rule = False
    for (start, end), voice in pieces:
        is_rule = voice == "person" and opens_as_rule(text[start:end])
        if merged and not (is_rule or after_rule):
            (last_start, _), last_voice = merged[-1]
            if last_voice == voice and end - last_start <= _SENTENCE_CHARS:
                merged.pop()
                start = last_start
        merged.append(((start, end), voice))
        after_rule = is_rule
    return merged


def single_record(text: str, voice: Voice, time: str, secrets: Collection[str] = ()) -> Record:
    """One record for a whole text. Somebody chose to store it, so it is a fact or a taste."""
    record = Record(masked(without_private(text), secrets).strip(), voice, "", time)
    if not record.text:
        raise ValueError("the text is all private, so there is nothing to store")
    _classify(record)
    record.kind = "taste" if record.kind == "taste" else "fact"
    return record


# ---- Classifying: guesses from the wording, which only affect the ranking ----------------------

_CHANGE_CHARS = 80  # a short statement of a change may revise anything

_SPEAKS_OF_SELF = re.compile(r"\b(?:I|[Mm]y|[Ww]e|[Oo]ur|me)\b|^i\b").search
_IS_TASTE = re.compile(
    r"\b(?:i|we)(?:'m|'ve|'d(?=(?: \w+)? (?:prefer|rather))| am| have)?"
    r"(?: (?:\w+ly|just|also|much|still|always|never|often|not|do"
    r"|don't|been|tend to|used to|try to|a|an|big|huge|strong|no|so))*"
    r" (?:prefer\w*|(?:like|love)[sd]?|loving|enjoy\w*|adore|hate|dislike\w*|detest|avoid"
    r"|refuse|rather|can(?:no|')t stand|into|fan|fond|keen on|aversion|interest in)\b"
    r"(?! (?:it|that|this|how|your?|the (?:idea|sound|way)|to (?:know|hear|learn))\b)"
    r"|\b(?:i|we) (?:only|never|always|won't|can't|cannot|don't|do not)"
    r" (?:eat|drink|buy|use|wear|watch|read|play|listen|travel|fly|drive|want|shop|stay)\b"
    r"|\bmy (?:\w+ )?(?:favou?rite|preference)|\b(?:and|but) (?:prefer|avoid|dislike)\b"
).search


def rule_strength_of(record: Record) -> float:
    """How surely it is a standing rule. In a project, most orders are only for the task in hand."""
    if not record.is_statement:
        return 0.0
    if record.project and record.voice == "person" and not opens_as_rule(record.text):
        return 0.0
    return round(rule_strength(record.text), 2)


def _classify(record: Record) -> None:
    if record.is_statement:
        record.rule_strength = rule_strength_of(record)
        record.kind = _kind_of(record.text.replace("’", "'"))


def _kind_of(text: str) -> RecordKind:
    if is_question(text):
        return "question"
    if _IS_TASTE(text.lower()):
        return "taste"
    if reports_change(text, plainly=True) and len(text) < _CHANGE_CHARS:
        return "fact"
    return "fact" if _SPEAKS_OF_SELF(text) or not text.isascii() else ""


def _is_one_off(request: Record) -> bool:
    """As an opening, "my zip is stuck" only looks like a fact, while "I live in Oslo" is one."""
    is_own = re.match(r"(?i)(?:i|we)\b", request.text)
    return request.kind == "" or (request.kind == "fact" and not is_own)


# ---- Inserting ---------------------------------------------------------------------------------

_PASSAGE_RECORDS = 24


def set_project_and_key(record: Record, project: str | None, key: str | None) -> None:
    """Records with the same key in one project share a slot, so the newest replaces the others."""
    record.project = project
    record.key = key
    if key is not None:
        record.slot = fingerprint(key if project is None else json.dumps([project, key]))


def prepare_replacement(tables: UserTables, new: Record, mem_id: str) -> None:
    """Put a new record in a memory's slot, with the attributes of that memory's top layer."""
    layers = tables.layers_of(mem_id)
    if not layers:
        raise KeyError(f"this user has no memory {mem_id!r:.40}")
    old = layers[-1]
    share_slot(tables, new, old)
    new.voice = "note" if old.role == "assistant" else "person"
    new.name = old.name
    new.expires = old.expires
    new.key = old.key
    new.project = old.project
    new.time = max(new.time, old.time, key=datetime.fromisoformat)


def share_slot(tables: UserTables, new: Record, old: Record) -> None:
    """Make a new record a layer of the same memory as a stored one."""
    new.slot = old.slot = old.slot or old.default_slot
    tables.update([old])


def insert_messages(
    tables: UserTables, messages: list[list[Record]], previous_id: int, is_single: bool
) -> None:
    """Insert records, and supersede duplicates. `previous_id` is the passage that they follow."""
    new = list(chain(*messages))
    pins = {record.text_id for record in new if record.rule_strength == PINNED}
    if pins and not pins <= {record.text_id for record in tables.pinned()}:
        tables.clear_prompt_cache()
    previous: Sequence[Record] = tables.in_passages([previous_id])
    for records in messages:
        opening = tables.user.next_passage_id
        for start in range(0, len(records), _PASSAGE_RECORDS):
            passage = records[start : start + _PASSAGE_RECORDS]
            _assign_ids(passage, tables.user.next_passage_id, opening, previous)
            tables.user.next_passage_id += 1
            previous = passage
    first_records = [records[0] for records in messages if records]
    for first, following in pairwise(first_records):
        is_request = first.opens_session and first.is_statement and following.voice == "reply"
        if is_request and _is_one_off(first):
            first.kind = "request"
    _supersede(tables, new, is_single)
    tables.insert(new)


def _assign_ids(
    passage: Sequence[Record], passage_id: int, opening: int, previous: Sequence[Record]
) -> None:
    """Give a passage's records their addresses and session, and link an answer to its question."""
    first = passage[0]
    last = previous[-1] if previous else None
    longest = SESSION_PASSAGES * (2 if first.voice == "reply" else 1)  # a reply joins its request
    session = passage_id
    if (
        last
        and last.passage_id == passage_id - 1
        and last.project == first.project
        and passage_id - last.session < longest
    ):
        session = last.session
    for part, record in enumerate(passage):
        record.passage_id = passage_id
        record.part = part
        record.session = session
        record.opening = opening
    if first.answers == _PREVIOUS_PASSAGE:
        first.answers = last.passage_id if last and last.voice == "reply" else None
    elif last and first.is_short_answer and has_question(last.text):
        is_other_speaker = (last.voice, last.name) != (first.voice, first.name)
        first.answers = last.passage_id if is_other_speaker else None


def _supersede(tables: UserTables, new: list[Record], is_single: bool) -> None:
    """Layer new records with stored ones that have the same key or are duplicates.

    As in a palimpsest, the one said last is the top layer, whichever was added first.
    """
    same_text = tables.with_text_ids(
        (record.text_id for record in new if record.text_id), top_only=True
    )
    newest = {_duplicate_key(old): old for old in sorted(same_text, key=attrgetter("order"))}
    changed = []
    for record in new:
        layers = [] if record.slot is None else tables.top_of(record.slot)
        twin = newest.pop(_duplicate_key(record), None)
        if twin:
            record.repeats = twin.repeats + 1
            if _is_duplicate(record, twin, is_single):
                layers = [old for old in layers if old.address != twin.address]
                layers.append(twin)
                _merge_duplicate(tables, record, twin)
        if any(old.rule_strength == PINNED for old in layers):
            record.rule_strength = PINNED
        changed += layers
        _order_layers(tables, record, layers)
    tables.update(changed)


def _duplicate_key(record: Record) -> tuple[object, ...]:
    return record.text_id, record.voice, record.name, record.project


def _is_duplicate(record: Record, twin: Record, is_single: bool) -> bool:
    """The same words may describe another event, or answer another question. Then both stay."""
    has_another_key = record.slot and twin.slot and twin.slot > 0 and twin.slot != record.slot
    if has_another_key or record.expires != twin.expires or twin.answers is not None:
        return False
    if is_single:
        return True
    is_unnamed = record.conversation is None and twin.conversation is None
    if not is_unnamed or record.answers is not None:
        return False
    if twin.message is None:
        return twin.at == record.at
    return (twin.message, twin.day) == (record.message, record.day)


def _merge_duplicate(tables: UserTables, record: Record, twin: Record) -> None:
    """Give a new record the slot, key, rule strength and kind of its stored duplicate."""
    if record.slot and twin.slot and record.slot != twin.slot:  # the text now comes with a key
        tables.move_layers(twin.slot, record.slot)
    record.slot = record.slot or twin.slot or twin.default_slot
    record.key = record.key or twin.key
    record.rule_strength = twin.rule_strength = max(record.rule_strength, twin.rule_strength)
    if twin.is_lasting:
        record.kind = twin.kind


def _order_layers(tables: UserTables, record: Record, layers: list[Record]) -> None:
    top = max([record, *layers], key=attrgetter("order"))
    for layer in (record, *layers):
        layer.slot = record.slot
        if layer is not top:
            layer.layer = "repeated" if layer.text_id == top.text_id else "replaced"
    if record.slot and any(layer.layer == "replaced" for layer in layers):
        if top.text_id is not None:
            tables.replace_repeats(record.slot, top.text_id)
        tables.clear_prompt_cache()


# ---- Pinning -----------------------------------------------------------------------------------


def set_pins(tables: UserTables, records: list[Record], is_pinned: bool) -> None:
    changed = [record for record in records if (record.rule_strength == PINNED) != is_pinned]
    for record in changed:
        record.rule_strength = PINNED if is_pinned else rule_strength_of(record)
    if changed:
        tables.update(changed)
        tables.clear_prompt_cache()


def pin_stored(tables: UserTables, turns: list[Turn], conversation: str | None) -> None:
    """Pin the records that the conversation had already stored for these turns."""
    if conversation is None:
        return
    said = [single_record(turn.text, "person", turn.time) for turn in turns if turn.is_request]
    said += [record for turn in turns for record in records_of(turn, (), tables.project)]
    stored = tables.with_text_ids({record.text_id or 0 for record in said}, top_only=True)
    set_pins(tables, [r for r in stored if r.conversation in (None, conversation)], True)
