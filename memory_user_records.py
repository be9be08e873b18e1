"""One thing that was said, as it is stored, and its terms."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal

from memory_search import terms_of

__all__: list[str] = []  # for the library's own use

Voice = Literal[
    "person",  # the user's own words
    "pasted",  # a document in a message of theirs
    "note",  # what the model chose to remember
    "reply",
]
Kind = Literal["", "question", "fact", "taste"]  # the last two are lasting
Layer = Literal["top", "repeated", "replaced"]  # a lower layer was said again, or gave way
Address = tuple[int, int]  # a record's place and part

PINNED = 2.0  # above the strength of any rule
_LONGEST_TERM = 60
_LEANS_BACK = re.compile(
    r"(?:(?!my |our )[^\s,]+,? ){0,3}?(?:he|she|him|her|his|they|them|their|it|its)\b"
    r"|(?:(?!my |our )[^\s,]+,? )*?(?:he|she|him|her|(?:that|those) (?:kind|sort|type)s?)\b"
    r"|(?:(?:and|but|so),? )?(?:that|this|these|those)(?:'s| is| was| are| were| one)\b",
    re.IGNORECASE,
).match
TELLS_OF_CHANGE = re.compile(
    r"\b(?:stop(?:ped)?|quit|started|left|moved|switch(?:ed)?|changed|sold|used to|gave up"
    r"|(?:is|are) (?:fine|ok|okay)|these days|back to|no longer|any ?more)\b",
    re.IGNORECASE,
).search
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
    kind: Kind = ""
    worth: float = 0.0  # admission's score
    standing: float = 0.0  # how surely it is a rule, or `PINNED`
    expires: str | None = None
    place: int = 0  # the number of its passage: a message, or a stretch of a long one
    part: int = 0  # its number within that
    session: int = 0  # the first place of the exchanges that it belongs to
    answers: int | None = None  # the place of the question, if it says little without that
    slot: int | None = None  # shared by the layers of one statement; positive if named by a key
    layer: Layer = "top"
    repeats: int = 0
    tokens: int = 0
    owner: int = 0

    @property
    def mem_id(self) -> str:
        """It starts with a piece of the owner, so that another user's id names nothing here."""
        return f"{self.owner % 16**6:06x}-{self.place}-{self.part}"

    @property
    def day(self) -> str:
        return self.time[:10]

    @property
    def address(self) -> Address:
        return self.place, self.part

    @cached_property
    def at(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def order(self) -> tuple[float, int, int]:
        return self.at, self.place, self.part

    @cached_property
    def wording(self) -> int | None:
        """The same for the same words. Replies have none: they are not compared or embedded."""
        return None if self.voice == "reply" else fingerprint(" ".join(self.text.lower().split()))

    @cached_property
    def terms(self) -> Counter[str]:
        return terms_in(self.text)

    @property
    def name_terms(self) -> Collection[str]:
        return terms_in(self.name) if self.name else ()

    @property
    def role(self) -> str:
        return "user" if self.voice in ("person", "pasted") else "assistant"

    @property
    def own_slot(self) -> int:
        """For the layers that come to lie on it, if it has no key."""
        return -1 - (self.place << 8 | self.part)

    @property
    def leans_back(self) -> bool:
        """Whether it has a pronoun that may stand for something said just before."""
        return self.voice != "reply" and bool(_LEANS_BACK(self.text, 0, 600))

    @property
    def is_statement(self) -> bool:
        return self.voice in ("person", "note") and self.kind != "question"

    @property
    def is_lasting(self) -> bool:
        return self.kind in ("fact", "taste") or self.standing > 0

    def has_expired(self, now: datetime) -> bool:
        return self.expires is not None and datetime.fromisoformat(self.expires) <= now

    def holds(self, now: datetime) -> bool:
        return self.layer == "top" and not self.has_expired(now)


def fingerprint(text: str) -> int:
    """A positive number that fits in a BIGINT."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def terms_in(text: str) -> Counter[str]:
    """Outside English, a word is also known by its start, since its ending may change.

    The stored index is made of these, so a change here needs a migration that rebuilds it.
    """
    terms = terms_of(text)
    for term in [term for term in terms if len(term) > _LONGEST_TERM or term.endswith("er")]:
        times = terms.pop(term)
        if len(term) <= _LONGEST_TERM:  # the stem of "answering" is "answer", which has its own
            terms[next(iter(terms_of(term)), term)] += times
    terms.update({word.lower() for word in _INITIALS(text)} - terms.keys())  # IT is not "it"
    if not _IS_ENGLISH(text):
        terms.update([start_of(term) for term in terms if len(term) > 3 and term.isalpha()])
    return terms


def start_of(word: str) -> str:
    start = word.rstrip("aeiouy")[:6] if word.isascii() else word[:5].rstrip("аеиоуыьэюяіαεηιουως")
    return f"{start}*"
