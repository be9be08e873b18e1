"""Cut a turn into records, weigh each, and insert them over what they replace."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter

from memory_engine import (
    has_question,
    is_question,
    rule_strength,
    sentences,
    tells_of_change,
)
from memory_secrets import masked
from memory_text import (
    Span,
    is_code,
    is_output,
    opens_as_rule,
    paragraphs,
    pastes_apart,
    stretches,
    without_private,
)
from memory_user_records import (
    PINNED,
    SESSION_PLACES,
    Record,
    RecordKind,
    Voice,
    fingerprint,
)
from memory_user_tables import UserTables
from memory_user_turns import Turn

__all__: list[str] = []  # for the library's own use

Messages = list[list[Record]]  # the records of each
_Piece = tuple[Span, Voice]

# ---- Cutting -----------------------------------------------------------------------------------

_SENTENCE_CHARS, _PARAGRAPH_CHARS = 600, 1600  # in a project, a passage is as long as the first

_UNPLACED = -1  # in place of a question's place, until the answer has its own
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
    message = fingerprint(turn.log_id or turn.mark)
    may_be_output = is_output(text)
    for record in records:
        record.message, record.branch = message, turn.branch
        if not may_be_output:
            _weigh(record)
    if turn.is_answer and records:
        records[0].answers = _UNPLACED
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


def as_one(text: str, voice: Voice, time: str, secrets: Collection[str] = ()) -> Record:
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


def standing_of(record: Record) -> float:
    """How surely it is a rule of the user's. In work, most orders are for the task in hand."""
    is_work = record.project and record.voice == "person"
    if not record.is_statement or (is_work and not opens_as_rule(record.text)):
        return 0.0
    return round(rule_strength(record.text), 2)


def _weigh(record: Record) -> None:
    if record.is_statement:
        record.standing = standing_of(record)
        record.kind = _kind_of(record.text.replace("’", "'"))


def _kind_of(text: str) -> RecordKind:
    if is_question(text):
        return "question"
    if _IS_TASTE(text.lower()):
        return "taste"
    if tells_of_change(text, plainly=True) and len(text) < _CHANGE_CHARS:
        return "fact"
    return "fact" if _SPEAKS_OF_SELF(text) or not text.isascii() else ""


def _is_for_the_moment(request: Record) -> bool:
    """As an opening, "my zip is stuck" only has the form of a fact. "I live in Oslo" is one."""
    is_own = re.match(r"(?i)(?:i|we)\b", request.text)
    return request.kind == "" or (request.kind == "fact" and not is_own)


# ---- Inserting ---------------------------------------------------------------------------------

_PASSAGE_RECORDS = 24


def slot_of(key: str, project: str | None) -> int:
    return fingerprint(key if project is None else json.dumps([project, key]))


def insert_messages(tables: UserTables, messages: Messages, after: int, is_one: bool) -> None:
    """Store the records of some messages, which follow the place `after` in their conversation."""
    before: Sequence[Record] = tables.at_places([after])
    for records in messages:
        opening = tables.user.next_place
        for start in range(0, len(records), _PASSAGE_RECORDS):
            passage = records[start : start + _PASSAGE_RECORDS]
            _place(passage, tables.user.next_place, opening, before)
            tables.user.next_place += 1
            before = passage
    for (first, *_), (following, *_) in pairwise(filter(None, messages)):
        is_request = first.opens and first.is_statement and following.voice == "reply"
        if is_request and _is_for_the_moment(first):
            first.kind = "request"
    new = [record for records in messages for record in records]
    _cover(tables, new, is_one)
    tables.insert(new)


def _place(passage: Sequence[Record], place: int, opening: int, before: Sequence[Record]) -> None:
    first = passage[0]
    last = before[-1] if before else None
    reach = SESSION_PLACES * (2 if first.voice == "reply" else 1)  # a reply stays with its request
    session = place
    if last and (last.place, last.project) == (place - 1, first.project):
        session = last.session if place - last.session < reach else place
    for part, record in enumerate(passage):
        record.place, record.part = place, part
        record.session, record.opening = session, opening
    if first.answers == _UNPLACED:
        first.answers = last.place if last and last.voice == "reply" else None
    elif last and first.is_bare and has_question(last.text):
        is_another = (last.voice, last.name) != (first.voice, first.name)
        first.answers = last.place if is_another else None


def _cover(tables: UserTables, new: list[Record], is_one: bool) -> None:
    """A palimpsest: the later statement is the top layer, whichever of the two was added first."""
    alike = tables.with_text_ids((record.text_id for record in new if record.text_id), "top")
    twins = {_identity(old): old for old in sorted(alike, key=attrgetter("order"))}
    changed = []
    for record in new:
        layers = [] if record.slot is None else tables.top_of(record.slot)
        if twin := twins.pop(_identity(record), None):
            record.repeats = twin.repeats + 1
            if _is_same(record, twin, is_one):
                layers = [*(old for old in layers if old.address != twin.address), twin]
                _repeat(tables, record, twin)
        if any(old.standing == PINNED for old in layers):
            record.standing = PINNED
        changed += layers
        _stack(tables, record, layers)
    tables.update(changed)


def _identity(record: Record) -> tuple[object, ...]:
    return record.text_id, record.voice, record.name, record.project


def _is_same(record: Record, twin: Record, is_one: bool) -> bool:
    """The same words may tell of another event, or answer another question. Then both stay."""
    has_another_key = record.slot and twin.slot and twin.slot > 0 and twin.slot != record.slot
    if has_another_key or record.expires != twin.expires or twin.answers is not None:
        return False
    if is_one:
        return True
    is_unnamed = record.conversation is None and twin.conversation is None
    if not is_unnamed or record.answers is not None:
        return False
    if twin.message is None:
        return twin.at == record.at
    return (twin.message, twin.day) == (record.message, record.day)


def _repeat(tables: UserTables, record: Record, twin: Record) -> None:
    if record.slot and twin.slot and record.slot != twin.slot:  # it has been given a key
        tables.restack(record.slot, twin.slot)
    record.slot = record.slot or twin.slot or twin.own_slot
    record.key = record.key or twin.key
    record.standing = twin.standing = max(record.standing, twin.standing)
    record.kind = twin.kind if twin.is_lasting else record.kind


def _stack(tables: UserTables, record: Record, layers: list[Record]) -> None:
    top = max([record, *layers], key=attrgetter("order"))
    for layer in (record, *layers):
        layer.slot = record.slot
        if layer is not top:
            layer.layer = "repeated" if layer.text_id == top.text_id else "replaced"
    if record.slot and any(layer.layer == "replaced" for layer in layers):
        tables.restack(record.slot, record.slot, but=top.text_id)
        tables.drop_prompts()
