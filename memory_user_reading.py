"""Turn a text or messages into records: who said what, and how lasting it is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from memory_engine import MemoryAdmissionScorer, TypePriorExtractor, asks, check_text, rule_strength
from memory_messages import Message, MessageError
from memory_messages_formats import read, snapshot
from memory_messages_harness import judged
from memory_messages_notes import split_thinking, stored_in
from memory_messages_parts import unknown_format
from memory_secrets import masked
from memory_text import Span, is_code, paragraphs, sentences, stretches
from memory_user_records import TELLS_OF_CHANGE, Kind, Record, Voice, fingerprint

__all__: list[str] = []  # for the library's own use

MESSAGE_LIMIT, QUERY_LIMIT = 1_000_000, 100_000  # characters
FORGET_TOOL = "forget_memory"

_SENTENCE_CHARS, _PARAGRAPH_CHARS = 600, 1600
_CHANGE_CHARS = 80  # a short statement of a change may revise anything
_PASTED_CHARS, _ESSAY_CHARS = 200, 2000
_PERSONAL_PRIOR = 0.9  # admission's type prior of a rule, a preference or a fact about the speaker
_SCORER, _TYPE_PRIOR = MemoryAdmissionScorer(), TypePriorExtractor()

_HAS_CONTENT = re.compile(r"(?!\W*\d{1,2}[.)]\W*$).*\w", re.DOTALL).match  # no bare list number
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
_IS_TERMINALS = re.compile(  # what Claude Code sends in the user's name
    r"\s*(?:<command-(?:name|message)>|\[Request interrupted by user|Base directory for this skill:"
    r"|This session is being continued from a previous conversation)"
).match
_INTRODUCES = re.compile(  # where a pasted document starts
    r"\b(?:following|below|e-?mail|text|article|letter|message|document|post|page|review|passage"
    r"|essay|transcript|wrote|said|says|sent|summari[sz]e|translate|rewrite|proofread)\b"
    r"(?![^\n:]*\babout me\b)[^\n.:?]{0,80}(?::[ \t]*[\n\"“]|(?P<weak>:|[.?]?\n))",
    re.IGNORECASE,
).search


@dataclass
class Turn:
    """The words of one message."""

    text: str
    voice: Voice
    name: str = ""
    index: int = 0  # of the message

    @cached_property
    def mark(self) -> str:
        """By which it is known again. It is too short to tell much of a text that was forgotten."""
        return f"{fingerprint(f'{self.voice} {self.name} {self.text}'):016x}"[-8:]


def check_size(name: str, text: str, limit: int) -> None:
    check_text(name, text)
    if len(text) > limit:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")


def turns_of(messages: Sequence[Any]) -> list[Turn]:
    """What the user and the model said. An exchange about forgetting would bring it all back."""
    turns: list[Turn] = []
    opened, forgets, last = 0, False, None
    for index, message in enumerate(read_all(messages)):
        text = _words_of(message)
        check_size(f"message {index}", text, MESSAGE_LIMIT)
        if text and message.role == "user":
            opened, forgets = len(turns), False
        if any(call.name == FORGET_TOOL for call in message.calls):
            forgets = True
            del turns[opened:]
        if not text or forgets:
            continue
        if message.format.has_chunks and last == (index - 1, message.role) == (index - 1, "model"):
            turns[-1].text += text
        else:
            voice: Voice = "person" if message.role == "user" else "reply"
            turns.append(Turn(text, voice, message.speaker or "", index))
        last = (index, message.role)
    return turns


def read_all(messages: Sequence[Any]) -> list[Message]:
    found = []
    for index, raw in enumerate(messages):
        try:
            found.append(read(snapshot(raw)))
        except ValueError as error:
            raise MessageError(index, str(error)) from None
    if found and all(message.is_unknown for message in found):
        cause = unknown_format(f"no provider has items of the type {found[0].label!r:.40}")
        raise MessageError(0, str(cause))
    return found


def _words_of(message: Message) -> str:
    """Without what a harness, a tool or `fit` wrote, and without reasoning or remarks on a call."""
    if message.role == "user":
        parts = [p for p in judged(message, amid_output=False).parts if not _IS_TERMINALS(p.text)]
        return replace(message, parts=parts).text("said").strip()
    if message.role != "model" or not all(call.is_hosted for call in message.calls):
        return ""
    rest = stored_in(message).rest
    texts = [rest.get(part.path, part.text) for part in message.parts if part.kind == "said"]
    text = split_thinking(("" if message.format.has_chunks else "\n\n").join(texts))[1]
    return re.sub(r"(?s)\A\s*<thinking>.*?</thinking>", "", text)


def unseen(turns: list[Turn], seen: list[str], is_whole: bool = False) -> list[Turn]:
    """The new turns of a conversation: of its whole history, perhaps edited, or of its end."""
    left, new = Counter(seen if is_whole else seen[_start_of(turns, seen) :]), []
    for turn in turns:
        left[turn.mark] -= 1
        if left[turn.mark] < 0:
            new.append(turn)
    return new


def _start_of(turns: list[Turn], seen: list[str]) -> int:
    """Where these turns start among those that were seen."""
    if len(turns) == 1:  # said again later, it is new
        return max(0, len(seen) - 1)
    marks = [turn.mark for turn in turns]
    starts = (k for k, mark in enumerate(seen) if marks[:1] == [mark])
    return next((k for k in starts if seen[k:] == marks[: len(seen) - k]), 0)


def records_of(turn: Turn, time: str) -> list[Record]:
    text = masked(turn.text)
    pieces = _of_reply(text) if turn.voice == "reply" else _of_person(text)
    said = ((text[slice(*span)].strip(), voice) for span, voice in pieces)
    records = (Record(words, voice, turn.name, time) for words, voice in said)
    return [_weighed(r) for r in records if _HAS_CONTENT(r.text) or (r.text == text and r.text)]


def as_one(text: str, voice: Voice, name: str, time: str) -> Record:
    """A text that somebody chose to have remembered, so that it is lasting."""
    record = _weighed(Record(masked(text).strip(), voice, name, time))
    record.kind = "taste" if record.kind == "taste" else "fact"
    record.worth = max(record.worth, _SCORER.threshold * 2)
    return record


def _of_reply(text: str) -> Iterator[tuple[Span, Voice]]:
    """Paragraphs. A closing question stands apart, so that an answer can be shown with just it."""
    spans = paragraphs(text, len(text))
    if spans and asks(text) == 2 and len(last := sentences(text, *spans[-1])) > 1:
        spans[-1:] = [(last[0][0], last[-2][1]), last[-1]]
    for span in spans:
        yield from ((piece, "reply") for piece in stretches(text, span, _PARAGRAPH_CHARS))


def _of_person(text: str) -> Iterator[tuple[Span, Voice]]:
    start, end = _pasted(text)
    for block in paragraphs(text, len(text)):
        fence = text.find("```", *block)
        for span in [block] if is_code(text, block) else sentences(text, *block):
            is_quoted = text.startswith(
                ">", text.rfind("\n", block[0], span[0] + 1) + 1 or block[0]
            )
            is_pasted = start < span[1] <= end or 0 <= fence < span[1] or is_quoted
            for piece in stretches(text, span, _SENTENCE_CHARS):
                yield piece, "pasted" if is_pasted else "person"


def _pasted(text: str) -> Span:
    """What follows a lead-in, or the body of a very long message, but for a closing question."""
    lead = _INTRODUCES(text, 0, _PASTED_CHARS * 2)
    if lead and (len(text) - lead.end() > _PASTED_CHARS or not lead["weak"]):
        start = lead.end()
    elif len(text) > _ESSAY_CHARS and "\n" in text:
        start = text.find("\n")
    else:
        return 0, 0
    closing = text.rstrip().rfind("\n")
    return start, closing if closing > start and asks(text[closing:]) == 2 else len(text)


def _weighed(record: Record) -> Record:
    """Admission says what is lasting."""
    if record.voice in ("person", "note"):
        record.worth = round(_SCORER.score(record.text), 3)
        record.standing = round(rule_strength(record.text), 2)
        record.kind = _kind_of(record.text.replace("’", "'"), record.worth)
    return record


def _kind_of(text: str, worth: float) -> Kind:
    if asks(text) == 2:
        return "question"
    if _IS_TASTE(text.lower()):
        return "taste"
    if TELLS_OF_CHANGE(text) and len(text) < _CHANGE_CHARS:
        return "fact"
    if worth < _SCORER.threshold or _WANTS_FOR_NOW(text):
        return ""
    is_personal = _SPEAKS_OF_SELF(text) or _TYPE_PRIOR.score(text) >= _PERSONAL_PRIOR
    return "fact" if is_personal or worth > 2 * _SCORER.threshold or not text.isascii() else ""
