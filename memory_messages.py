"""The neutral form of a message, whichever provider's it was, and what a format must offer.

A `Message` is made of `Part`s that know where they came from. An `Entry` is one message of a plan:
a message of the history with edits by path, or one of ours.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

__all__: list[str] = []  # for the library's own use

MESSAGE_TOKENS = 4

Role = Literal["system", "user", "model", "tool"]
PartKind = Literal[
    "said", "result", "arguments", "reasoning", "sealed", "thinking", "media", "lasting", "fixed"
]
Path = tuple[Any, ...]
Edits = Mapping[Path, Any]  # what to put at each path of a message; None removes what is there


class MessageError(ValueError):
    """A message cannot be read."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"message {self.index}: {self.cause}"


class Part(NamedTuple):
    """Something in a message that costs tokens.

    said        the words of whoever sent the message
    result      a tool's output, a document, or a harness's text in a user's message
    arguments   of a call, as text
    reasoning   free text, which may be cut
    sealed      reasoning that goes back whole or not at all
    thinking    the same, and valid only while nothing before it changes
    media       an image, a sound or a file
    lasting     what holds for the rest of the conversation, so that its message must stay
    fixed       anything else: it is charged for and never changed
    """

    kind: PartKind
    text: str
    path: Path = ()
    link: int = -1  # which of the message's calls or results it belongs to
    stand_in: Any = None  # empty arguments, or a block whose last field takes a text in its place
    hidden_tokens: int = 0  # an estimate for what is encrypted or encoded
    pages: int = 0  # how many times it costs `media_tokens`
    is_signed: bool = False  # it has a signature or citations, so our words stay out of it


class Call(NamedTuple):
    id: Any
    name: str
    type: str = ""  # how the format spells it, where it has several ways
    waits: bool = True  # false if the conversation may go on before its result
    is_hosted: bool = False  # the provider runs it, and its result is in the model's message


class Result(NamedTuple):
    id: Any
    failed: bool | None = None  # None if the format has no flag, or the sender set none
    running: bool = False  # more results follow
    name: str | None = None
    is_hosted: bool = False
    is_refusal: bool = False  # the user would not have the call made


@dataclass
class Message:
    """All that matters about a message. It leaves out cache markers, which callers move."""

    format: Format
    label: str  # its role or type, as the caller wrote it
    role: Role = "tool"
    speaker: str | None = None
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    has_reasoning: bool = False  # the model's next items depend on this one
    has_blocks: bool = False  # its content is a list
    pinned: bool = False  # all of its parts last, or the caller says so
    observed: bool | None = None  # a user-role message that no person wrote; None if unjudged
    is_aside: bool = False  # a reminder, which goes with the message before it
    is_unknown: bool = False  # an item of a type that we do not know
    passing: str | None = None  # its text, if the model sees that only until the user's next turn
    has_reasoning_content: bool = False  # DeepSeek then wants some on every message of the model's
    instructions: str | None = field(default=None, compare=False)  # only the newest are sent
    tokens: int = field(default=0, compare=False)

    def text(self, *kinds: PartKind) -> str:
        return "\n".join([part.text for part in self.parts if part.kind in kinds])

    @property
    def lasting(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "lasting"]

    @property
    def is_output(self) -> bool:
        return bool(self.results) and self.role != "model"

    @property
    def who(self) -> str:
        """Its sender, in the same words for every format."""
        return "tool" if self.is_output else "assistant" if self.role == "model" else self.role


class Entry(NamedTuple):
    """One message of a plan: a message of the history, perhaps edited, or one of ours."""

    source: int | None  # its index in the history; None if we wrote it
    message: Message
    parts: Sequence[Part]  # as shown
    tokens: int
    edits: Edits = MappingProxyType({})
    raw: Any = None  # if we wrote it
    cut: bool = False


def arguments_parts(entry: Entry, link: int) -> list[Part]:
    """The parts that hold the arguments of one of its calls."""
    return [p for p in entry.parts if p.link == link and p.path and p.kind != "result"]


class Insert(NamedTuple):
    """An edit that adds blocks to a list. Its path ends between two places, as 1.5 does."""

    blocks: list[Any]


def inserted(edits: Edits, key: str, place: float, blocks: list[Any]) -> Edits:
    """The edits, and one that puts blocks before this place of a message's list."""
    path = (key, place - 0.5)
    return {**edits, path: Insert([*edits.get(path, Insert([])).blocks, *blocks])}


def holding(stand_in: Any, text: str) -> Any:
    return {**stand_in, next(reversed(stand_in)): text} if isinstance(stand_in, dict) else text


_tokens_of = attrgetter("tokens")


def size(entries: Iterable[Entry | Message]) -> int:
    return sum(map(_tokens_of, entries))


def last_spoken(entries: Sequence[Entry]) -> int:
    """The place of the last message from the user, the model or a tool, or -1."""
    for k in range(len(entries) - 1, -1, -1):
        message = entries[k].message
        if not (message.role == "system" or message.is_aside or message.is_unknown):
            return k
    return -1


class Format(ABC):
    """One provider's messages. Its rules stay in its subclass."""

    key = "content"  # where a message has its text or its blocks
    has_chunks = False  # whether one reply may be split anywhere, over parts and messages
    has_result_blocks = False  # whether the results of one step are blocks of one message
    notes_go_in_results = False  # whether a template may hide the text beside a call
    holds_notes = True  # whether our text can be added to a message of the model's

    @abstractmethod
    def read(self, raw: Any) -> Message:
        """The neutral form of a plain copy. A `ValueError` says what is wrong with it."""

    @abstractmethod
    def may_lack_call(self, result: Result) -> bool:
        """Whether the provider takes this result with no call before it."""

    @abstractmethod
    def edited(self, raw: Any, edits: Edits) -> Any:
        """A copy of the caller's message, with the edits made."""

    @abstractmethod
    def text_block(self, text: str) -> Any:
        """A block of a message's list that holds this text."""

    @abstractmethod
    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        """A message of ours, for the role "user" or "model"."""

    @abstractmethod
    def no_results(self, calls: list[Call]) -> list[Any]:
        """Messages of ours, which say that these calls were interrupted."""

    def like(self, sample: Any, raw: Any) -> Any:
        """A message of ours as an SDK's object, if the format wants that and the sample is one."""
        return raw


def common_length(old: Sequence[object], new: Sequence[object]) -> int:
    """How many of their first items are the same objects."""
    differences = compress(count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))
