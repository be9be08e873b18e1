"""What kind of thing a person's message says."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from functools import cached_property

import memory_fit_tuning as tuning
from memory_engine import CORRECTS, MemoryAdmissionScorer, TypePriorExtractor, asks, is_rule
from memory_ranking import Passage, passages
from memory_text import LONG_LINE, Span, sentences

__all__: list[str] = []  # for the library's own use

_READ_CHARS = 4000  # of a long message, at each end
_SEEKS = re.compile(
    r"^\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search
_ASKS_TO_ACT = re.compile(
    r"\b(?:(?:can|could|would|will) (?:you|we)|please)\b", re.IGNORECASE
).search
_AGREES = re.compile(
    r"\W*(?:yes|yeah|yep|ok|okay|sure|do it|(?:looks|sounds) good|ja|oui|s[ií]|sim|да)\b"
    r"|.{0,40}\b(?<!not )(?<!n't )(?:go ahead|proceed|approved)\b",
    re.IGNORECASE,
).match
_DECLINES = re.compile(r"\W*(?:no|nope|nein|non|нет)\b", re.IGNORECASE).match
_PICKS = re.compile(
    r"(?<![\w.:/-])\d(?![\w:/%-]|\.\d)|^\W*[a-dA-D]\W*$|\b(?i:option|approach) \w\b"
    r"|\b(?i:the (?:first|second|third|last|former|latter))\b"
).search
_SCORER, _TYPE_PRIOR = MemoryAdmissionScorer(), TypePriorExtractor()


def _is_question(sentence: str) -> bool:
    return bool(asks(sentence) or _SEEKS(sentence))


def shape_of(text: str) -> str:
    """A text without its numbers: scheduled messages differ in little else."""
    return re.sub(r"\d\w*", "", text[:_READ_CHARS])


def rule_spans(text: str) -> list[Span]:
    """What an excerpt of a person's message keeps first."""
    said = ((span, text[slice(*span)]) for span in sentences(text))
    return [span for span, sentence in said if is_rule(sentence) or CORRECTS(sentence)]


class Words:
    """One message. Each property is worked out when it is first wanted."""

    def __init__(self, text: str, speaker: str | None = None) -> None:
        self.text, self._speaker = text, speaker

    @cached_property
    def passages(self) -> list[Passage]:
        return list(passages(self.text, "person", self._speaker))

    @cached_property
    def sentences(self) -> list[str]:
        text = self.text
        if len(text) > 2 * _READ_CHARS:
            text = f"{text[:_READ_CHARS]}\n{text[-_READ_CHARS:]}"
        return [text[start:end] for start, end in sentences(text)]

    @cached_property
    def terms(self) -> Collection[str]:
        """Those of its start and its end."""
        if len(self.passages) == 1:
            return self.passages[0].terms
        return {term for end in (*self.passages[:1], *self.passages[-1:]) for term in end.terms}

    @cached_property
    def shape(self) -> str:
        return shape_of(self.text)

    @cached_property
    def questions(self) -> list[str]:
        return list(filter(_is_question, self.sentences))

    @cached_property
    def rules(self) -> str:
        return " ".join(filter(is_rule, self.sentences))

    @cached_property
    def corrects(self) -> bool:
        return bool(CORRECTS(self.text[:_READ_CHARS]))

    @cached_property
    def states(self) -> bool:
        """Whether it does more than seek an answer."""
        if len(self.questions) < len(self.sentences) or self.corrects:
            return True
        return any(map(_ASKS_TO_ACT, self.questions))

    @property
    def orders(self) -> bool:
        """Whether it might be carried out again, if nothing showed that it had been."""
        return not self.questions or any(map(_ASKS_TO_ACT, self.questions))

    @cached_property
    def is_personal(self) -> bool:
        """Whether it gives a preference, a decision or a fact about the speaker."""
        return _TYPE_PRIOR.score(self.text) >= tuning.PERSONAL_PRIOR

    @cached_property
    def worth(self) -> float:
        """Admission's score, against the room that it takes."""
        text = self.rules or self.text
        return _SCORER.score(text) / math.sqrt(min(len(text), LONG_LINE) + 20)

    @property
    def agrees(self) -> bool:
        return bool(_AGREES(self.text))

    @property
    def agrees_or_not(self) -> bool:
        return self.agrees or bool(_DECLINES(self.text))

    @property
    def picks(self) -> bool:
        """Whether it may choose from a list, by number or by place."""
        return len(self.text) < LONG_LINE and bool(_PICKS(self.text))
