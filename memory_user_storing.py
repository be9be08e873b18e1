"""Store what a user said: read the messages, judge each sentence, and put it in its place.

It also writes a memory out, and reads it back in.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, Literal, get_args

from memory_engine import (
    MemoryAdmissionScorer,
    TypePriorExtractor,
    has_question,
    is_foreign_rule,
    is_question,
    rule_strength,
    sentence_texts,
    sentences,
    tells_of_change,
)
from memory_messages import Message, MessageError, check_known
from memory_messages_formats import read, snapshot
from memory_messages_groups import judged, split_thinking, stored_in
from memory_secrets import MASK, is_secret_name, masked, secrets_in
from memory_text import Span, is_code, is_command, own_words, paragraphs, stretches
from memory_user_asking import CachedIndex, revisions_of
from memory_user_tables import (
    PINNED,
    SESSION_PLACES,
    Address,
    Forgotten,
    LayerName,
    Progress,
    Record,
    RecordKind,
    UserTables,
    Voice,
    fingerprint,
    in_utc,
    read_time,
    refers_back,
)

__all__: list[str] = []  # for the library's own use

FORGET_TOOL = "forget_memory"

# ---- Who said what -----------------------------------------------------------------------------

_ASKS_TO_FORGET = re.compile(  # of one sentence. "Forget that, make it two" only corrects
    r"(?:^\W*(?:(?!i\b|we\b|not|never|don)\w+,? )?|[,;:] |\b(?:please|pls|just|and|you|u|you to) )"
    r"(?:forget (?:(?:that|about|all|what|everything|i|the fact)\b(?![,.!]|$)|my [^,]*$)"
    r"|stop remembering|(?:delete|erase|remove|wipe|clear) (?:.{0,60}(?:your memory|from memory"
    r"|you (?:know|have stored|remember)|what i (?:told|said))|(?:everything|the memor\w+) about))"
    r"|\b(?:don['’]?t|do not) want you to remember",
    re.IGNORECASE,
).search
_IS_OFF_RECORD = re.compile(
    r"\b(?:don['’]?t|do not) remember (?:this|any of this)\b", re.IGNORECASE
).search
_AGREES = re.compile(r"\W*(?:yes|yeah|yep|ok|okay|sure|please|do|go ahead)\b.{0,30}$", re.I).match
_IS_ONE_CODE = re.compile(r"(?=.*\d)\S{4,80}").fullmatch
_IS_BARE = re.compile(  # it may say little without the question before it
    r"\W*(?:yes|yeah|yep|no|nope|sure)\b|(?:\S{1,40}\s+){0,5}\S{1,40}$", re.IGNORECASE
).match


@dataclass(eq=False)
class Turn:
    """The words of one message."""

    text: str
    voice: Voice
    name: str = ""
    index: int = 0  # of the message
    time: str = ""
    own: str | None = None  # the text without what a harness added, if it added something
    is_remark: bool = False  # it stands beside a call
    is_muted: bool = False  # it is part of a request to forget, which would bring it all back
    is_retracted: bool = False  # the model then forgot, so it goes even if it has been stored

    @property
    def words(self) -> str:
        return self.text if self.own is None else self.own

    @cached_property
    def mark(self) -> str:
        """By which it is known again. It is too short to tell much of a text that was forgotten.

        Marks are stored, so a message's `text` must stay what it has been. Change `own` instead.
        """
        return f"{fingerprint(f'{self.voice} {self.name} {self.text}'):016x}"[-8:]


def read_all(messages: Sequence[Any]) -> list[Message]:
    found = []
    for index, raw in enumerate(messages):
        try:
            found.append(read(snapshot(raw)))
        except ValueError as error:
            raise MessageError(index, str(error)) from None
    check_known(found)
    return found


def turns_of(messages: Sequence[Any], remarks: bool = False) -> list[Turn]:
    """What the user and the model said. In a project, its `remarks` beside a call hold findings."""
    turns: list[Turn] = []
    forgetting, last = [], None
    for index, message in enumerate(read_all(messages)):
        if any(call.name.endswith(FORGET_TOOL) for call in message.calls):
            forgetting.append(len(turns) - 1)
        if (turn := _turn_of(message, index)) is None or (turn.is_remark and not remarks):
            continue
        if message.format.has_chunks and last == (index - 1, message.role) == (index - 1, "model"):
            turns[-1].text += turn.text
        else:
            turns.append(turn)
        last = (index, message.role)
    mute_forgetting(turns, forgetting)
    return turns


def _turn_of(message: Message, index: int) -> Turn | None:
    """Without what a harness, a tool or `fit` wrote, and without reasoning."""
    if message.role == "user":
        parts = [p for p in judged(message, amid_output=False).parts if not is_command(p.text)]
        text = replace(message, parts=parts).text("said").strip()
        own = "\n".join(filter(None, (own_words(p.text) for p in parts if p.kind == "said")))
        return Turn(text, "person", message.speaker or "", index, own=own) if text else None
    if message.role != "model":
        return None
    rest = stored_in(message).rest
    texts = [rest.get(part.path, part.text) for part in message.parts if part.kind == "said"]
    text = split_thinking(("" if message.format.has_chunks else "\n\n").join(texts))[1]
    text = re.sub(r"(?s)\A\s*<thinking>.*?</thinking>", "", text)
    is_remark = not all(call.is_hosted for call in message.calls)
    return Turn(text, "reply", message.speaker or "", index, is_remark=is_remark) if text else None


def mute_forgetting(turns: list[Turn], called_after: Collection[int]) -> None:
    """Mute each exchange that asks to forget, or in which the model forgot after these turns.

    A "yes", as to "Shall I erase it?", belongs to the exchange before it.
    """
    exchanges: list[list[int]] = [[]]
    for k, turn in enumerate(turns):
        if turn.voice == "person" and turn.words:
            requests = sum(turns[j].voice == "person" for j in exchanges[-1])
            if not (requests == 1 and has_question(turns[k - 1].text) and _AGREES(turn.words)):
                exchanges.append([])
        exchanges[-1].append(k)
    for exchange in filter(None, exchanges):
        has_forgotten, first = any(k in called_after for k in exchange), turns[exchange[0]]
        rest = _besides_forgetting(first.words) if first.voice == "person" else None
        for turn in (turns[k] for k in exchange if has_forgotten or rest is not None):
            turn.is_muted, turn.is_retracted = True, has_forgotten
        if rest:
            first.own, first.is_muted, first.is_retracted = rest, False, False


def _besides_forgetting(text: str) -> str | None:
    """What else a request to forget says, without what may refer to it. None if it is none."""
    if len(text) > _ESSAY_CHARS or not re.search(
        r"(?i)forget|rem[eo]|delete|erase|wipe|clear", text
    ):
        return None
    said = [text[slice(*span)] for span in sentences(text)]
    rest = [each for each in said if not _ASKS_TO_FORGET(each)]
    if _IS_OFF_RECORD(text) or not rest:
        return ""
    return " ".join(each for each in rest if not refers_back(each)) if rest != said else None


def secrets_of(turns: Sequence[Turn]) -> set[str]:
    """Those that the user gave, also as the whole answer to a question about one."""
    found = {secret for turn in turns if turn.voice == "person" for secret in secrets_in(turn.text)}
    for asked, turn in pairwise(turns):
        if (
            has_question(asked.text)
            and is_secret_name(asked.text[-80:])
            and _IS_ONE_CODE(turn.text)
        ):
            found.add(turn.text)
    return found


def unseen(turns: list[Turn], seen: list[str], source: Source) -> list[Turn]:
    """The new turns of a conversation, given its history, perhaps edited, or only its end.

    A turn is known by its words and a neighbour's, so a second "Yes." is not the first one.
    """
    if source == "run":
        return turns
    places, is_whole = defaultdict[tuple[str, ...], deque[int]](deque), source.endswith("log")
    for k, keys in enumerate(_keys(seen, is_whole)):
        for key in keys:
            places[key].append(k)
    taken, new = set[int](), list[Turn]()
    for turn, keys in zip(turns, _keys([turn.mark for turn in turns], is_whole)):
        keys = [key for key in keys if key[-1] != "end" and (key[0], source) != ("start", "text")]
        keys += [] if new else [(turn.mark, "end")]  # it may go on from the last one that was seen
        for known in map(places.__getitem__, keys):
            while known and known[0] in taken:
                known.popleft()
            if known:
                taken.add(known.popleft())
                break
        else:
            new.append(turn)
    return new


def _keys(marks: list[str], is_whole: bool) -> Iterator[list[tuple[str, ...]]]:
    """For each turn: its mark with the one before it, and with the one after it."""
    for before, mark, after in zip(["start", *marks], marks, [*marks[1:], "end"]):
        yield [(mark,)] if is_whole else [(before, mark), (mark, after)]


# ---- Its sentences, and how lasting each is ----------------------------------------------------

_SENTENCE_CHARS, _PARAGRAPH_CHARS = 600, 1600
PASSAGE_CHARS, _LEAST_REMARK_CHARS = 600, 60  # in a project. A shorter remark announces its call
_CHANGE_CHARS = 80  # a short statement of a change may revise anything
_PASTED_CHARS, _ESSAY_CHARS = 200, 2000
_PERSONAL_PRIOR = 0.9  # admission's type prior of a rule, a preference or a fact about the speaker
_SCORER, _TYPE_PRIOR = MemoryAdmissionScorer(), TypePriorExtractor()

_HAS_CONTENT = re.compile(r"(?!\W*\d{1,2}[.)]\W*$).*\w", re.DOTALL).match  # no bare list number
_IS_PROSE = re.compile(  # it opens with words, and not with a time, a path or a symbol
    r"[-*\d.) ]{0,5}(?:[^\W\d_]|['’,])+[.!?:]?(?:$|[ \t]+\S+(?:$| (?! )))|[^\x00-\u2e7f]"
).match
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
_WANTS_FOR_NOW = re.compile(
    r"I(?:'m| am|'d| would)?(?: also)? (?:looking for|(?:like|love) (?:to|some)|need (?:some|help)"
    r"|wondering|curious)|.{0,20}\b(?:[Tt]hank|I'll (?:\w+ly|try|check|make sure))"
).match
_IS_FOR_ONE_CHAT = re.compile(  # an instruction for now, or a part to play
    r"\b(?:for|in) (?:now|today|this (?:one|chat|conversation|session|task|answer|reply))\b"
    r"|\bthis (?:once|time)\b|\b(?:you(?: are|'re)|as(?: if| though)?|like) (?:an?|you were) "
    r"|\b(?:pretend|role.?play)",
    re.IGNORECASE,
).search
_SAYS_FOR_GOOD = re.compile(
    r"(?:^\W*|[.,:;] |\b(?:we|you|please|and|but|must) )(?:always|never)\b"
    r"|\b(?:from now on|going forward|in (?:the )?future|(?:every|each|any) ?time|whenever"
    r"|by default|remember|as a rule|in this (?:repo\w*|project|codebase)"
    r"|we (?:only|don't|do not|should (?:always|never)))\b",
    re.IGNORECASE | re.MULTILINE,
).search
_INTRODUCES = re.compile(  # where a pasted document starts
    r"\b(?:following|below|e-?mail|text|article|letter|message|document|post|page|review|passage"
    r"|essay|transcript|wrote|said|says|sent|summari[sz]e|translate|rewrite|proofread)\b"
    r"[^\n.:?]{0,80}(?::[ \t]*[\n\"“]|(?P<weak>:|[.?]?\n))",
    re.IGNORECASE,
).search
_QUOTATION = re.compile(r'(?<=: )["“][^"“”]+["”]|(?<!\S)["“][^"“”]{0,400}?[.!?] [^"“”]+["”]').search
_IS_ABOUT_SELF = re.compile(r"\b(?:remember|note|keep in mind|about me)\b", re.IGNORECASE).search
_OPENS_LETTER = re.compile(  # by its headers, or by a greeting to somebody
    r"^(?:From|To|Subject|Sent): \S|^-+ ?(?i:forwarded|original) message|^On .{6,80} wrote:$"
    r"|(?:(?<=\n)|(?<=: )|^(?=Dear))(?i:hi|hello|hey|dear|good \w+)(?: [\w.'-]+){1,3}[,!:]\s",
    re.MULTILINE,
).search


def records_of(
    turn: Turn, secrets: Collection[str] = (), project: str | None = None
) -> list[Record]:
    """`secrets` are those that the user gave elsewhere in the conversation."""
    text = masked(turn.words, secrets)
    is_lead_in = text.rstrip().endswith(":") and len(sentences(text)) == 1
    if turn.is_remark and (is_lead_in or len(text) < _LEAST_REMARK_CHARS):
        return []
    pieces = _of_reply(text) if turn.voice == "reply" else _of_person(text)
    pieces = _joined(text, pieces) if project else pieces
    said = ((text[slice(*span)].strip(), voice) for span, voice in pieces)
    records = (Record(words, voice, turn.name, turn.time, project=project) for words, voice in said)
    return [_weighed(r) for r in records if _HAS_CONTENT(r.text) or (r.text == text and r.text)]


def _joined(text: str, pieces: Iterable[tuple[Span, Voice]]) -> Iterator[tuple[Span, Voice]]:
    """A finding makes sense only with the lines around it. What may be a rule stands alone."""
    runs: list[tuple[Span, Voice]] = []
    for (start, end), voice in pieces:
        if voice == "person" and not _IS_PROSE(text[start:end]) and "\n" in text:
            voice = "pasted"
        first = runs[-1][0][0] if runs and voice == runs[-1][1] else start
        is_short = first < start and end - first <= PASSAGE_CHARS
        if is_short and not (voice == "person" and _is_for_good(text[first:end])):
            start = runs.pop()[0][0]
        runs.append(((start, end), voice))
    return iter(runs)


def as_one(text: str, voice: Voice, time: str) -> Record:
    """A text that somebody chose to have remembered, so that it is lasting."""
    record = _weighed(Record(masked(text).strip(), voice, "", time))
    record.kind = "taste" if record.kind == "taste" else "fact"
    record.worth = max(record.worth, _SCORER.threshold * 2)
    return record


def _of_reply(text: str) -> Iterator[tuple[Span, Voice]]:
    """Paragraphs. A closing question stands apart, so that an answer can be shown with just it."""
    spans = paragraphs(text, len(text))
    if spans and is_question(text) and len(last := sentences(text, *spans[-1])) > 1:
        spans[-1:] = [(last[0][0], last[-2][1]), last[-1]]
    for span in spans:
        yield from ((piece, "reply") for piece in stretches(text, span, _PARAGRAPH_CHARS))


def _of_person(text: str) -> Iterator[tuple[Span, Voice]]:
    start, end = _pasted(text)
    for block in paragraphs(text, len(text)):
        fence = text.find("```", *block)
        for span in [block] if is_code(text, block) else sentences(text, *block):
            line = text.rfind("\n", block[0], span[0] + 1) + 1 or block[0]
            is_quoted = text.startswith(">", line)
            is_pasted = start < span[1] <= end or 0 <= fence < span[1] or is_quoted
            for piece in stretches(text, span, _SENTENCE_CHARS):
                yield piece, "pasted" if is_pasted else "person"


def _pasted(text: str) -> Span:
    """A letter, what follows a lead-in, or the body of a very long message.

    A question at its very end may be the user's, and tells nothing of them if it is not.
    """
    opening = text[: 2 * _PASTED_CHARS]
    lead = _INTRODUCES(opening)
    if lead and _IS_ABOUT_SELF(opening, 0, lead.end()):
        return 0, 0
    quote = _QUOTATION(text, 0, _ESSAY_CHARS)
    if (
        quote
        and not _OPENS_LETTER(opening, 0, quote.start())
        and quote.start() < (lead or quote).end()
    ):
        return quote.span()
    if lead and (len(text) - lead.end() > _PASTED_CHARS or not lead["weak"]):
        start = lead.end()
    elif letter := _OPENS_LETTER(opening):
        start = letter.start()
    elif len(text) > _ESSAY_CHARS and "\n" in text:
        start = text.find("\n")
    else:
        return 0, 0
    closing = sentences(text, max(start, len(text) - _SENTENCE_CHARS), len(text))[-2:]
    is_asked = (
        len(closing) == 2 and is_question(text) and "\n" in text[closing[0][1] : closing[1][0]]
    )
    return start, closing[0][1] if is_asked else len(text)


def _is_for_good(text: str) -> bool:
    return bool(_SAYS_FOR_GOOD(text)) or any(map(is_foreign_rule, sentence_texts(text)))


def standing_of(record: Record) -> float:
    """How surely it is a rule of the user's that outlasts its conversation."""
    strength = rule_strength(record.text) if record.voice in ("person", "note") else 0.0
    is_passing = 0 < strength < 1 and _IS_FOR_ONE_CHAT(record.text)
    if record.project and record.voice == "person" and not _is_for_good(record.text):
        return 0.0  # "don't commit yet": in work, most orders are for the task in hand
    return 0.0 if is_passing else round(strength, 2)


def _weighed(record: Record) -> Record:
    """Admission says what is lasting."""
    if record.voice in ("person", "note"):
        record.worth = round(_SCORER.score(record.text), 3)
        record.standing = standing_of(record)
        record.kind = _kind_of(record.text.replace("’", "'"), record.worth)
    return record


def _kind_of(text: str, worth: float) -> RecordKind:
    if is_question(text):
        return "question"
    if _IS_TASTE(text.lower()):
        return "taste"
    if tells_of_change(text, plainly=True) and len(text) < _CHANGE_CHARS:
        return "fact"
    if worth < _SCORER.threshold or _WANTS_FOR_NOW(text):
        return ""
    is_personal = _SPEAKS_OF_SELF(text) or _TYPE_PRIOR.score(text) >= _PERSONAL_PRIOR
    return "fact" if is_personal or worth > 2 * _SCORER.threshold or not text.isascii() else ""


# ---- Its place, and what it covers -------------------------------------------------------------

Source = Literal[
    "text",  # one text, which the user says now
    "messages",  # a history or its end, which may have been added before
    "run",  # what is new in an agent's run
    "log",  # a whole conversation, with its dates
    "undated log",
]

_PASSAGE_RECORDS = 24
_LEAST_REPEAT_TERMS = 2  # "Yes." said again is no repeat
RARE_HOLDERS, SUBJECT_CHARS, _RECENT_PLACES = 4, 5, 1000  # which make a word a subject
_EVICTED_AT_ONCE, _GUARDED_RULES = 200, 30
_IS_DATED = re.compile(  # said on another day, such a sentence tells of another event
    r"\b(?:today|tonight|yesterday|tomorrow|just|ago|(?:this|last|next) \w+)\b", re.IGNORECASE
).search


def slot_of(key: str, project: str | None) -> int:
    return fingerprint(key if project is None else json.dumps([project, key]))


def still_held(tables: UserTables, conversation: str, records: list[Record]) -> list[Record]:
    """Of a message that its conversation has had before, what is not forgotten or replaced."""
    held = tables.with_text_ids((record.text_id or 0 for record in records), "top repeated")
    if any(record.text_id is None for record in records):
        held += tables.of_thread(conversation)
    texts = {old.text for old in held if old.layer != "replaced"}
    return [record for record in records if record.text in texts]


def not_forgotten(
    tables: UserTables, messages: list[list[Record]], source: Source
) -> list[list[Record]]:
    """Without what was forgotten, and comes again by another route. It may be said anew."""
    marks = {record.mark for records in messages for record in records}
    until: dict[int, float] = {}
    for gone in tables.forgotten(marks) if source != "run" else ():
        last = {"log": max(gone.said, gone.forgotten), "undated log": math.inf}.get(
            source, gone.said
        )
        until[gone.mark] = max(last, until.get(gone.mark, last))

    def is_back(record: Record) -> bool:
        return _is_telling(record) and record.at <= until.get(record.mark, -math.inf)

    return [[r for r in records if not is_back(r)] for records in messages] if until else messages


def turns_with_forgotten(tables: UserTables, turns: list[Turn]) -> list[Turn]:
    """Those of which something was stored, and then forgotten."""
    marks, secrets = {gone.mark for gone in tables.forgotten()}, secrets_of(turns)
    said = ((turn, records_of(turn, secrets, tables.project)) for turn in turns if marks)
    return [turn for turn, records in said if any(r.mark in marks for r in records)]


def label_unlabelled(tables: UserTables, turns: list[Turn], conversation: str) -> None:
    """Give the project's label to what an import without projects stored of these turns."""
    said = defaultdict[str, str](str)
    for turn in turns:
        said[turn.time] += turn.text
    found = tables.unlabelled(datetime.fromisoformat(time).timestamp() for time in said)
    found = [r for r in found if r.conversation in (None, conversation) and r.time in said]
    found = [r for r in found if all(part in said[r.time] for part in r.text.split(MASK))]
    for record in found:
        record.project, record.conversation = tables.project, conversation
        record.standing = PINNED if record.standing == PINNED else standing_of(record)
    tables.save_labels(found)


def quoted_in(turns: list[Turn], stored: list[Record], project: str | None) -> list[Record]:
    """What was stored of some turns, before they proved to be part of a request to forget."""
    texts = {r.text for turn in turns for r in records_of(turn, (), project)}
    return [r for r in stored if _is_telling(r) and r.text in texts and r.slot is None]


def _is_telling(record: Record) -> bool:
    """One "Yes." is not the same as another."""
    return " " in record.text or len(record.text) > 8


def insert_messages(tables: UserTables, messages: Sequence[Sequence[Record]], after: int) -> None:
    """Store the records of some messages, which follow the place `after` in their conversation."""
    before: Sequence[Record] = tables.at_places([after])
    passages = []
    for records in messages:
        for start in range(0, len(records), _PASSAGE_RECORDS):
            passages.append(records[start : start + _PASSAGE_RECORDS])
            _place(passages[-1], tables.user.next_place, before)
            tables.user.next_place += 1
            before = passages[-1]
    for (first, *_), following in pairwise(passages):
        if first.opens and following[0].voice == "reply" and _is_for_the_moment(first):
            first.kind = "request"
    statements = [record for passage in passages for record in passage if record.text_id]
    _cover(tables, statements)
    _strengthen(tables, [record for record in statements if record.voice == "person"])
    tables.insert(passages)


def _is_for_the_moment(request: Record) -> bool:
    """As an opening, "my zip is stuck" only has the form of a fact. "I live in Oslo" is one."""
    is_own = re.match(r"(?i)(?:i|we)\b", request.text)
    return request.kind == "" or (request.kind == "fact" and not is_own)


def _place(passage: Sequence[Record], place: int, before: Sequence[Record]) -> None:
    first, last = passage[0], before[-1] if before else None
    reach = SESSION_PLACES * (2 if first.voice == "reply" else 1)  # a reply stays with its request
    is_next = last and last.place == place - 1 and last.project == first.project
    for part, record in enumerate(passage):
        record.place, record.part = place, part
        record.session = (
            last.session if last and is_next and place - last.session < reach else place
        )
    is_asked = (
        last and (last.voice, last.name) != (first.voice, first.name) and has_question(last.text)
    )
    is_bare = bool(_IS_BARE(first.text)) and first.kind != "question"
    if last and is_asked and is_bare and first.voice == "person":
        first.answers = last.place


def _cover(tables: UserTables, new: list[Record]) -> None:
    """A palimpsest: the later statement is the top layer, whichever of the two was added first."""
    alike = tables.with_text_ids((record.text_id or 0 for record in new), "top")
    twins = {
        _identity(old): old for old in sorted(alike, key=attrgetter("order")) if _can_repeat(old)
    }
    changed = []
    for record in new:
        layers = [] if record.slot is None else tables.top_of(record.slot)
        twin = twins.get(_identity(record)) if _can_repeat(record) else None
        if twin and not (record.slot and twin.slot and twin.slot > 0 and twin.slot != record.slot):
            layers = [*(old for old in layers if old.address != twin.address), twin]
            _repeat(tables, record, twin)
        changed += layers
        top = _stack(tables, record, layers)
        if _can_repeat(top):
            twins[_identity(top)] = top
    tables.update(changed)


def _repeat(tables: UserTables, record: Record, twin: Record) -> None:
    if record.slot and twin.slot and record.slot != twin.slot:  # it has been given a key
        tables.restack(record.slot, twin.slot)
    record.slot = record.slot or twin.slot or twin.own_slot
    if record.standing == PINNED != twin.standing:
        tables.drop_prompts()
    record.key = record.key or twin.key
    record.repeats, record.returns = twin.repeats + 1, twin.returns
    record.standing = twin.standing = max(record.standing, twin.standing)
    record.worth, record.kind = max(record.worth, twin.worth), twin.kind or record.kind


def _stack(tables: UserTables, record: Record, layers: list[Record]) -> Record:
    top = max([record, *layers], key=attrgetter("order"))
    for layer in (record, *layers):
        layer.slot = record.slot
        if layer is not top:
            layer.layer = "repeated" if layer.text_id == top.text_id else "replaced"
    if record.slot and any(layer.layer == "replaced" for layer in layers):
        tables.restack(record.slot, record.slot, but=top.text_id)
        tables.drop_prompts()
    return top


def _identity(record: Record) -> tuple[object, ...]:
    return record.text_id, record.voice, record.name, record.project


def _can_repeat(record: Record) -> bool:
    """Whether the same words, said again, mean the same."""
    if record.answers is not None or record.expires or record.refers_back or _IS_DATED(record.text):
        return False
    return len(record.terms) >= _LEAST_REPEAT_TERMS


def _strengthen(tables: UserTables, new: list[Record]) -> None:
    """A subject that comes up in another conversation makes what was said of it last, then and now.

    A subject is a long word that only a few of the user's recent messages have.
    """
    words = {term for record in new for term in record.terms if len(term) >= SUBJECT_CHARS}
    stop = tables.user.next_place
    subjects = {}
    for term, holders in tables.index.holders(words, stop, stop - _RECENT_PLACES).items():
        if holders.total <= 3 * RARE_HOLDERS:  # replies have it too
            places = [posting.place for posting in holders.newest() if posting.length > 0]
            subjects[term] = places if len(places) <= RARE_HOLDERS else []
    earlier = tables.at_places({place for places in subjects.values() for place in places})
    returning = {term for record in new for term in record.terms if subjects.get(term)}
    threads = {record.thread for record in new}
    found = [r for r in earlier if r.voice == "person" and r.thread not in threads]
    found = [record for record in found if not returning.isdisjoint(record.terms)]
    shared = {term for record in found for term in record.terms} & returning
    for record in (*found, *(record for record in new if not shared.isdisjoint(record.terms))):
        record.returns += 1
    tables.update(found)


def evict(tables: UserTables, max_tokens: int) -> set[Address]:
    """Remove the weakest records until the rest fit, and give their addresses."""
    gone = set[Address]()
    if tables.user.tokens <= max_tokens:
        return gone
    now, whole = read_time("time", None), UserTables(tables.db, tables.user, None)
    revisions = revisions_of(CachedIndex(whole), whole.rules(_GUARDED_RULES))
    revised = {later.address: rule for rule, found in revisions.items() for later in found}
    while (excess := tables.user.tokens - max_tokens) > 0:
        weakest = tables.weakest(_EVICTED_AT_ONCE + len(revised), in_utc(now))
        chosen = []
        for record in sorted(weakest, key=lambda r: _guard(r, revised, gone) * r.holds(now)):
            if excess > 0 and (record.standing < PINNED or not record.holds(now)):
                chosen.append(record)
                excess -= record.tokens
        if not chosen:
            need = f"the pinned memories need {tables.user.tokens} tokens"
            raise ValueError(f"{need}, and max_tokens is {max_tokens}")
        tables.remove(chosen[:_EVICTED_AT_ONCE])
        gone.update(record.address for record in chosen[:_EVICTED_AT_ONCE])
    return gone


def _guard(record: Record, revised: dict[Address, Record], gone: set[Address]) -> float:
    """What may revise a rule leaves only after it."""
    rule = revised.get(record.address)
    if rule and rule.address not in gone:
        return max(rule.standing, record.standing) + 0.01
    return record.standing


# ---- An export ---------------------------------------------------------------------------------

EXPORT_FORMAT, _EXPORT_VERSION = "fading-memory user", 1
_FIELDS: dict[str, Callable[[Any], object]] = {  # of a record, each with what it may be
    "text": lambda value: isinstance(value, str) and value,
    "voice": get_args(Voice).__contains__,
    "kind": get_args(RecordKind).__contains__,
    "layer": get_args(LayerName).__contains__,
    "name": lambda value: isinstance(value, str),
    "time": lambda value: isinstance(value, str) and datetime.fromisoformat(value).tzinfo,
    "expires": lambda value: value is None or in_utc(read_time("expires", str(value))) == value,
    **dict.fromkeys(("worth", "standing"), lambda v: type(v) in (int, float) and 0 <= v <= PINNED),
    **dict.fromkeys(("place", "part", "session", "repeats", "returns"), lambda v: _is_count(v)),
    "answers": lambda value: value is None or _is_count(value),
    **dict.fromkeys(("conversation", "project", "key"), lambda v: v is None or isinstance(v, str)),
}


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 10**15


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def export_of(tables: UserTables, user_id: str) -> dict[str, Any]:
    """docs/storage.md describes it. Hashes are texts, since readers of JSON may round numbers."""
    records = UserTables(tables.db, tables.user, None).everything()
    return {
        "format": EXPORT_FORMAT,
        "version": _EXPORT_VERSION,
        "user": user_id,
        "ids": f"{tables.user.owner % 16**6:06x}",
        "places": tables.user.next_place,
        "memories": [
            {name: getattr(record, name) for name in _FIELDS}
            | {"pinned": record.standing == PINNED, "slot": record.slot and str(record.slot)}
            for record in records
        ],
        "conversations": [
            {"hash": str(key), "seen": " ".join(seen), "place": place}
            for key, (seen, place) in tables.all_progress().items()
        ],
        "forgotten": [
            gone._asdict() | {"said": _iso(gone.said), "forgotten": _iso(gone.forgotten)}
            for gone in tables.forgotten()
        ],
    }


@dataclass
class Export:
    """One that has been read and checked."""

    origin: int
    ids: int
    places: int
    records: list[Record]
    conversations: dict[int, Progress]
    forgotten: list[Forgotten]


def read_export(data: Any) -> Export:
    if not isinstance(data, Mapping):
        raise TypeError(f"exported must be the dict that export gave, not {type(data).__name__}")
    if data.get("format") != EXPORT_FORMAT:
        raise ValueError(f"this is no export of a user: its format is not {EXPORT_FORMAT!r}")
    if data.get("version") != _EXPORT_VERSION:
        raise ValueError(
            f"the export has version {data.get('version')!r:.20}, and this release reads "
            f"{_EXPORT_VERSION}; upgrade fading-memory"
        )
    try:
        return _read_export(data)
    except KeyError as error:
        raise ValueError(f"the export is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the export is damaged: {error}") from None


def _read_export(data: Mapping[str, Any]) -> Export:
    records = [_read_record(k, given) for k, given in enumerate(data["memories"])]
    records.sort(key=attrgetter("address"))
    conversations = {
        _read_hash(talk["hash"]): Progress(talk["seen"].split(), int(talk["place"]))
        for talk in data["conversations"]
    }
    forgotten = list(map(_read_forgotten, data["forgotten"]))
    addresses = Counter([*(r.address for r in records), *((g.place, g.part) for g in forgotten)])
    if not _is_count(data["places"]):
        raise ValueError("places is no count")
    if any(n > 1 or place >= data["places"] for (place, _), n in addresses.items()):
        raise ValueError("two memories have one place, or one stands past the last")
    origin = fingerprint(json.dumps(data, sort_keys=True))
    return Export(
        origin, int(data["ids"], 16) % 16**6, data["places"], records, conversations, forgotten
    )


def _read_hash(text: Any) -> int:
    if abs(number := int(text)) >= 2**63:
        raise ValueError(f"{text!r:.40} is too large")
    return number


def _read_forgotten(given: Mapping[str, Any]) -> Forgotten:
    mark, place, part = (_read_hash(given[name]) for name in ("mark", "place", "part"))
    said, when = (read_time(name, str(given[name])).timestamp() for name in ("said", "forgotten"))
    return Forgotten(mark, place, part, said, when)


def _read_record(number: int, given: Mapping[str, Any]) -> Record:
    for name, is_valid in _FIELDS.items():
        if not is_valid(given[name]):
            raise ValueError(f"memory {number} has the {name} {given[name]!r:.40}")
    record = Record(**{name: given[name] for name in _FIELDS})
    record.slot = None if given["slot"] is None else _read_hash(given["slot"])
    if given["pinned"] or record.standing == PINNED:
        record.standing = PINNED if given["pinned"] else standing_of(record)
    return record


def restore_export(tables: UserTables, export: Export, count: Callable[[str], int]) -> None:
    """Into an empty memory. One that came from this export is left as it is now."""
    if tables.user.origin == export.origin:
        return
    if tables.user.next_place:
        raise ValueError(
            "this memory is not empty, and did not come from this export; erase it first, or "
            "restore under another user's id"
        )
    tables.take_ids(export.ids)
    tables.user.origin, tables.user.next_place = export.origin, export.places
    for record in export.records:
        record.owner, record.tokens = tables.user.owner, count(record.text)
    tables.insert([list(passage) for _, passage in groupby(export.records, attrgetter("place"))])
    for conversation, progress in export.conversations.items():
        tables.save_progress(conversation, progress)
    tables.add_forgotten(export.forgotten)
