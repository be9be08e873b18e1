"""One thing that was said, as `UserMemory` stores it, with its hashes, terms and times."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import cached_property
from typing import Literal

from memory_engine import check_text, moment
from memory_search import terms_of

__all__: list[str] = []  # for the library's own use

Time = str | date | datetime | None
Voice = Literal[
    "person",  # the user's message
    "pasted",  # what it marks as quoted: code, a line after ">", or a log's tag for a paste
    "script",  # a prompt that a program gave in the user's place
    "unknown",  # it has the user's role, and the framework cannot say who wrote it
    "note",  # what the model chose to remember
    "reply",
]
RecordKind = Literal[  # a guess, so it only changes the order
    "",
    "question",
    "request",  # it opened a conversation, and was for the moment
    "fact",  # these two are lasting
    "taste",
]
LayerName = Literal["top", "repeated", "replaced"]  # a lower layer was said again, or gave way
Address = tuple[int, int]  # a record's place and part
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
    name: str  # its sender's, if the message had one
    time: str  # ISO 8601, in the zone that it was given in
    kind: RecordKind = ""
    admission_score: float = 0.0  # unused. Version 2 stored admission's score
    rule_strength: float = 0.0  # how surely it is a rule, or `PINNED`
    expires: str | None = None
    passage_id: int = 0  # the number of its passage: a message, or a stretch of a long one
    part: int = 0  # its number within that
    session: int = 0  # the first place of the exchanges that it belongs to
    answers: int | None = None  # the place of the question, if it says little without that
    slot: int | None = None  # shared by the layers of one statement; positive if named by a key
    layer: LayerName = "top"
    repeats: int = 0
    tokens: int = 0
    owner: int = 0
    returns: int = 0  # unused. Version 2 counted the returns to its subject
    conversation: str | None = None  # these three as the caller gave them
    project: str | None = None
    key: str | None = None
    branch: str | None = None  # that a coding agent worked on
    message: int | None = None  # a hash of its message's id in a log, or else of the message
    opening: int | None = None  # the first place of its message

    @property
    def mem_id(self) -> str:
        """It starts with a piece of the owner, so that another user's id names nothing here."""
        return f"{self.owner % ID_PREFIXES:06x}-{self.passage_id}-{self.part}"

    @property
    def day(self) -> str:
        return self.time[:10]

    @property
    def address(self) -> Address:
        return self.passage_id, self.part

    @cached_property
    def at(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def order(self) -> tuple[float, int, int]:
        return self.at, self.passage_id, self.part

    @cached_property
    def text_id(self) -> int | None:
        """The same for the same words, and none for a reply. Its column is named wording."""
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
        return self.passage_id if self.opening is None else self.opening

    @property
    def default_slot(self) -> int:
        """For the layers that come to lie on it, if it has no key."""
        return -1 - (self.passage_id << 8 | self.part)

    @property
    def opens_session(self) -> bool:
        """Whether it is the first sentence of a session."""
        return self.address == (self.session, 0)

    @property
    def opens_message(self) -> bool:
        return self.address == (self.first_passage_id, 0) and self.role != "assistant"

    @property
    def thread(self) -> Thread:
        return self.project, self.conversation or self.session

    @property
    def is_statement(self) -> bool:
        return self.voice in ("person", "note")

    @property
    def is_short_answer(self) -> bool:
        """Whether it may say little without a question before it."""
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
    """A positive number that fits in a BIGINT."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def terms_in(text: str) -> Counter[str]:
    """Outside English, a word is also known by its start, since its ending may change.

    The stored index is made of these, so a change here needs a migration that rebuilds it. That is
    why it has a test for English of its own.
    """
    terms = terms_of(text)
    for term in [term for term in terms if len(term) > _LONGEST_TERM or term.endswith("er")]:
        times = terms.pop(term)
        if len(term) <= _LONGEST_TERM:  # the stem of "answering" is "answer", which has its own
            terms[next(iter(terms_of(term)), term)] += times
    terms.update({word.lower() for word in _INITIALS(text)} - terms.keys())  # IT is not "it"
    if not _IS_ENGLISH(text):
        terms.update([prefix_term(term) for term in terms if len(term) > 3 and term.isalpha()])
    return terms


def prefix_term(word: str) -> str:
    start = word.rstrip("aeiouy")[:6] if word.isascii() else word[:5].rstrip("аеиоуыьэюяіαεηιουως")
    return f"{start}*"


def utc_now() -> datetime:
    return datetime.now(timezone.utc)


def read_time(name: str, value: Time) -> datetime:
    """Parse a time argument. None is now, a date is its midnight, and the default zone is UTC."""
    if isinstance(value, date) and not isinstance(value, datetime):
        value = value.isoformat()
    return moment(name, value) or utc_now()


def in_utc(time: datetime) -> str:
    """Such texts sort as their times do."""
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
    """On one line, so that it cannot start a line with a date or a speaker."""
    return " ".join(text.split())


def tombstone_hash(text: str) -> int:
    """It is too short to tell much of the text."""
    return fingerprint(on_one_line(text.lower())) % 2**32
