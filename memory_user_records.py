"""The record that `UserMemory` stores, with its hashes, index terms and times.

The words that the memory_user modules share:

record   one stored text: a sentence of the user's, or a paragraph of a reply. In a project,
         short ones are joined
passage  the records of one message, or of one stretch of a long message. It is the unit of the
         inverted index, and passage ids count up in the order of storing
session  a run of consecutive passages of one conversation, known by its first passage id
slot     the id that the versions of one memory share. Each version is a layer, and the top layer
         is the current one
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import cached_property
from typing import Literal

from memory_engine import check_text, moment
from memory_search import terms_of

__all__: list[str] = []  # for the library's own use

Time = str | date | datetime | None
Voice = Literal[
    "person",  # typed by the user
    "pasted",  # quoted in the user's message: code, a line after ">", or a log's tag for a paste
    "script",  # a prompt that a program gave in the user's place
    "unknown",  # in the user's role, but the framework cannot say who wrote it
    "note",  # what the model chose to remember
    "reply",  # the model's reply
]
RecordKind = Literal[  # guessed from the wording, so it only affects the ranking
    "",
    "question",
    "request",  # a one-off request that opened a conversation
    "fact",
    "taste",
]
LayerName = Literal["top", "repeated", "replaced"]  # a lower layer was said again, or superseded
Address = tuple[int, int]  # a record's passage id and part
Thread = tuple[str | None, str | int]  # a project, and a conversation's id or else its session

PINNED = 2.0  # the rule strength of a pinned record, above that of any rule
NO_PASSAGE = -1
SESSION_PASSAGES = 40  # a longer conversation is split into sessions, since its subject drifts
SHORT_MESSAGE = 200  # characters, as are the limits below
MESSAGE_LIMIT = 1_000_000
QUERY_LIMIT = 100_000
_NAME_LIMIT = 256
_PROJECT_LIMIT = 600
_LONGEST_TERM = 60
ID_PREFIXES = 16**6  # a memory's id starts with its owner modulo this

_STORED_NAMES = {  # the fields that have another name in the tables and in an export
    "passage_id": "place",
    "next_passage_id": "next_place",
    "rule_strength": "standing",
    "admission_score": "worth",
    "digest": "mark",
}
_IS_SHORT_ANSWER = re.compile(
    r"\W*(?:yes|yeah|yep|no|nope|sure)\b|(?:\S{1,40}\s+){0,5}\S{1,40}$", re.IGNORECASE
).match
_INITIALS = re.compile(r"\b[A-Z]{2,3}\b").findall
_IS_ENGLISH = re.compile(
    r"\b(?:the|and|you|that|with|this|my|to|of|is|it|for|what|have|are|always|never|please|can|when"
    r"|where|which|who|how|at|from)\b|\bI\b",
    re.IGNORECASE,
).search


@dataclass(eq=False)
class Record:
    """A sentence of the user's, a paragraph of a reply, or a text that the caller gave as one."""

    text: str
    voice: Voice
    name: str  # the sender's, if the message had one
    time: str  # ISO 8601, in the zone that it was given in
    kind: RecordKind = ""
    admission_score: float = 0.0  # unused; schema 2 stored it
    rule_strength: float = 0.0  # from 0 to 1, how surely it is a standing rule; or `PINNED`
    expires: str | None = None
    passage_id: int = 0
    part: int = 0  # its position within the passage
    session: int = 0  # the id of its session's first passage
    answers: int | None = None  # the passage id of the question, if it needs that to make sense
    slot: int | None = None  # positive if made from a key; None while it has no other layer
    layer: LayerName = "top"
    repeats: int = 0  # how often the same speaker has said the same text before
    tokens: int = 0
    owner: int = 0  # see `UserRow.owner`
    returns: int = 0  # unused; schema 2 stored it
    conversation: str | None = None
    project: str | None = None
    key: str | None = None
    branch: str | None = None  # the git branch that a coding agent worked on
    message: int | None = None  # a hash of its message's id in a log, or else of the message
    opening: int | None = None  # the id of its message's first passage; None before schema 3

    @property
    def mem_id(self) -> str:
        """The prefix comes from the owner, so that another user's id finds nothing here."""
        return f"{self.owner % ID_PREFIXES:06x}-{self.passage_id}-{self.part}"

    @property
    def day(self) -> str:
        return self.time[:10]

    @property
    def address(self) -> Address:
        return self.passage_id, self.part

    @cached_property
    def at(self) -> float:
        """Its time, in Unix seconds."""
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def order(self) -> tuple[float, int, int]:
        """The key for sorting oldest first."""
        return self.at, self.passage_id, self.part

    @cached_property
    def text_id(self) -> int | None:
        """A hash of the normalised text, or None for a reply. Its column is `wording`."""
        return None if self.voice == "reply" else fingerprint(on_one_line(self.text.lower()))

    @cached_property
    def terms(self) -> Counter[str]:
        return terms_in(self.text)

    @property
    def name_terms(self) -> Collection[str]:
        return terms_in(self.name) if self.name else ()

    @property
    def role(self) -> str:
        if self.voice in ("note", "reply"):
            return "assistant"
        return "unknown" if self.voice == "unknown" else "user"

    @property
    def first_passage_id(self) -> int:
        """It identifies the record's message."""
        return self.passage_id if self.opening is None else self.opening

    @property
    def default_slot(self) -> int:
        """The slot that it gets with its second layer, if it has no key."""
        return -1 - (self.passage_id << 8 | self.part)

    @property
    def opens_session(self) -> bool:
        """Whether it is the first sentence of a session."""
        return self.address == (self.session, 0)

    @property
    def opens_message(self) -> bool:
        """Whether it is the first sentence of a message in the user's role."""
        return self.address == (self.first_passage_id, 0) and self.role != "assistant"

    @property
    def thread(self) -> Thread:
        return self.project, self.conversation or self.session

    @property
    def is_statement(self) -> bool:
        return self.voice in ("person", "note")

    @property
    def is_short_answer(self) -> bool:
        """Whether it may make no sense without the question before it, as "Yes." does."""
        return (
            self.voice == "person" and self.kind != "question" and bool(_IS_SHORT_ANSWER(self.text))
        )

    @property
    def is_lasting(self) -> bool:
        return self.kind in ("fact", "taste") or self.rule_strength > 0

    def rewrite(self, text: str) -> None:
        self.text = text
        for cached in ("text_id", "terms"):
            vars(self).pop(cached, None)

    def redate(self, at: float) -> None:
        zone = datetime.fromisoformat(self.time).tzinfo
        self.time = datetime.fromtimestamp(at, zone).isoformat()
        vars(self).pop("at", None)

    def has_expired(self, now: datetime) -> bool:
        return self.expires is not None and datetime.fromisoformat(self.expires) <= now

    def is_current(self, now: datetime) -> bool:
        return self.layer == "top" and not self.has_expired(now)


def stored_name(field: str) -> str:
    return _STORED_NAMES.get(field, field)


def fingerprint(text: str) -> int:
    """A hash that fits in a BIGINT, and is never negative."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def terms_in(text: str) -> Counter[str]:
    """The index terms of a text. Outside English, a word's prefix is one too, as a crude stem.

    The stored index is made of these, so a change here needs a migration that rebuilds it. That is
    why this module has its own test for English.
    """
    terms = terms_of(text)
    for term in list(terms):
        if len(term) > _LONGEST_TERM:
            del terms[term]
        elif term.endswith("er"):  # stem again, so that "answering" and "answer" get one term
            count = terms.pop(term)
            terms[next(iter(terms_of(term)), term)] += count
    terms.update({word.lower() for word in _INITIALS(text)} - terms.keys())  # "IT" is no stop word
    if not _IS_ENGLISH(text):
        terms.update([prefix_term(term) for term in terms if len(term) > 3 and term.isalpha()])
    return terms


def prefix_term(word: str) -> str:
    start = word.rstrip("aeiouy")[:6] if word.isascii() else word[:5].rstrip("аеиоуыьэюяіαεηιουως")
    return f"{start}*"


def is_prefix_term(term: str) -> bool:
    return term.endswith("*")


def without_prefix_terms(terms: Iterable[str]) -> list[str]:
    return [term for term in terms if not is_prefix_term(term)]


def utc_now() -> datetime:
    return datetime.now(timezone.utc)


def read_time(name: str, value: Time) -> datetime:
    """Parse a time argument. None is now, a date is its midnight, and the default zone is UTC."""
    if isinstance(value, date) and not isinstance(value, datetime):
        value = value.isoformat()
    return moment(name, value) or utc_now()


def in_utc(time: datetime) -> str:
    """ISO 8601 in UTC with a fixed width, so that the strings sort as the times do."""
    try:
        return time.astimezone(timezone.utc).isoformat(timespec="microseconds")
    except OverflowError:
        raise ValueError(f"{time} is beyond the years 1 to 9999 in UTC") from None


def check_name(what: str, name: str, limit: int = _NAME_LIMIT) -> None:
    check_text(what, name)
    if not 0 < len(name) <= limit:
        raise ValueError(f"{what} must have 1 to {limit} characters")


def check_user(user_id: str, project: str | None) -> None:
    check_name("user_id", user_id)
    if project is not None:
        check_name("project", project, _PROJECT_LIMIT)


def check_size(name: str, text: str, limit: int) -> None:
    check_text(name, text)
    if len(text) > limit:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")


def on_one_line(text: str) -> str:
    """Collapse white space, so that a stored text cannot forge a line with a date or a speaker."""
    return " ".join(text.split())


def tombstone_hash(text: str) -> int:
    """Only 32 bits, so that it reveals little of the forgotten text."""
    return fingerprint(on_one_line(text.lower())) % 2**32
