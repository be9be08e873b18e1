"""Cut a turn into records, weigh each, and insert them over what they replace."""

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

from memory_engine import has_question, is_question, rule_strength, sentences, tells_of_change
from memory_messages import Message, MessageError, check_known
from memory_messages_formats import read, snapshot
from memory_messages_groups import judged, split_thinking, stored_in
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
    pastes_apart,
    private_in,
    stretches,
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

# ---- Turns: who said what in some messages ------------------------------------------------------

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
    log_hash: int | None = None  # a hash of that id, its time and its words
    branch: str | None = None

    @property
    def words(self) -> str:
        return self.text if self.own is None else self.own

    @property
    def is_request(self) -> bool:
        """Whether it opens an exchange."""
        return self.voice != "reply" and bool(self.words)

    @cached_property
    def digest(self) -> str:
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


def clip_long_turns(turns: list[Turn]) -> list[Turn]:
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


def turns_that_forget(turns: Iterable[Turn]) -> set[Turn]:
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
    """`secrets` are those that are known from elsewhere in the conversation."""
    text = masked(without_private(turn.words), secrets)
    if turn.is_remark and text.rstrip().endswith(":") and len(sentences(text)) == 1:
        return []  # it only introduces its call, which is not stored
    records = []
    for part, is_pasted in pastes_apart(text):
        voice = "pasted" if is_pasted else turn.voice
        pieces = _of_reply(part) if turn.voice == "reply" else _of_request(part, voice)
        for span, voice in _joined(part, pieces) if project else pieces:
            words = part[slice(*span)].strip()
            if _HAS_CONTENT(words) or (words and words == text):
                records.append(Record(words, voice, turn.name, turn.time, project=project))
    message = fingerprint(turn.log_id or turn.digest)
    may_be_output = is_output(text)
    for record in records:
        record.message, record.branch = message, turn.branch
        if not may_be_output:
            _weigh(record)
    if turn.is_answer and records:
        records[0].answers = _PREVIOUS_PASSAGE
    return records


def _of_reply(text: str) -> Iterator[_Piece]:
    """Paragraphs. A closing question stands apart, so that an answer can be shown with just it."""
    spans = paragraphs(text, len(text))
    if spans and is_question(text) and len(last := sentences(text, *spans[-1])) > 1:
        spans[-1:] = [(last[0][0], last[-2][1]), last[-1]]
    for span in spans:
        yield from ((piece, "reply") for piece in stretches(text, span, _PARAGRAPH_CHARS))


def _of_request(text: str, voice: Voice) -> Iterator[_Piece]:
    for block in paragraphs(text, len(text)):
        fence = text.find("```", *block)
        spans = [block] if is_code(text, block) else sentences(text, *block)
        for span in spans:
            line = text.rfind("\n", block[0], span[0] + 1) + 1 or block[0]
            is_quoted = 0 <= fence < span[1] or text.startswith(">", line)
            for piece in stretches(text, span, _SENTENCE_CHARS):
                yield piece, "pasted" if is_quoted and voice == "person" else voice


def _joined(text: str, pieces: Iterable[_Piece]) -> list[_Piece]:
    """A finding makes sense only with the lines around it. A rule stands alone."""
    runs: list[_Piece] = []
    after_rule = False
    for (start, end), voice in pieces:
        is_rule = voice == "person" and opens_as_rule(text[start:end])
        goes_on = runs and runs[-1][1] == voice and not (is_rule or after_rule)
        if goes_on and end - runs[-1][0][0] <= _SENTENCE_CHARS:
            start = runs.pop()[0][0]
        runs.append(((start, end), voice))
        after_rule = is_rule
    return runs


def single_record(text: str, voice: Voice, time: str, secrets: Collection[str] = ()) -> Record:
    """A text that somebody chose to have remembered, so that it is lasting."""
    record = Record(masked(without_private(text), secrets).strip(), voice, "", time)
    if not record.text:
        raise ValueError("the text is all private, so there is nothing to store")
    _weigh(record)
    record.kind = "taste" if record.kind == "taste" else "fact"
    return record


# ---- Weighing: guesses, which only change the order ---------------------------------------------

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
    """How surely it is a rule of the user's. In work, most orders are for the task in hand."""
    is_work = record.project and record.voice == "person"
    if not record.is_statement or (is_work and not opens_as_rule(record.text)):
        return 0.0
    return round(rule_strength(record.text), 2)


def _weigh(record: Record) -> None:
    if record.is_statement:
        record.rule_strength = rule_strength_of(record)
        record.kind = _kind_of(record.text.replace("’", "'"))


def _kind_of(text: str) -> RecordKind:
    if is_question(text):
        return "question"
    if _IS_TASTE(text.lower()):
        return "taste"
    if tells_of_change(text, plainly=True) and len(text) < _CHANGE_CHARS:
        return "fact"
    return "fact" if _SPEAKS_OF_SELF(text) or not text.isascii() else ""


def _is_one_off(request: Record) -> bool:
    """As an opening, "my zip is stuck" only has the form of a fact. "I live in Oslo" is one."""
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
    same_text = tables.with_text_ids((record.text_id for record in new if record.text_id), "top")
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
    """The same words may tell of another event, or answer another question. Then both stay."""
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
    if record.slot and twin.slot and record.slot != twin.slot:  # it has been given a key
        tables.move_layers(record.slot, twin.slot)
    record.slot = record.slot or twin.slot or twin.default_slot
    record.key = record.key or twin.key
    record.rule_strength = twin.rule_strength = max(record.rule_strength, twin.rule_strength)
    record.kind = twin.kind if twin.is_lasting else record.kind


def _order_layers(tables: UserTables, record: Record, layers: list[Record]) -> None:
    top = max([record, *layers], key=attrgetter("order"))
    for layer in (record, *layers):
        layer.slot = record.slot
        if layer is not top:
            layer.layer = "repeated" if layer.text_id == top.text_id else "replaced"
    if record.slot and any(layer.layer == "replaced" for layer in layers):
        tables.move_layers(record.slot, record.slot, but=top.text_id)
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
    stored = tables.with_text_ids({record.text_id or 0 for record in said}, "top")
    set_pins(tables, [r for r in stored if r.conversation in (None, conversation)], True)
