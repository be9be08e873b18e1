"""The model's own words: which paragraphs say something, and how much each is worth."""

from __future__ import annotations

import re
from collections.abc import Sequence

import memory_fit_tuning as tuning
from memory_engine import asks
from memory_fit_ghosts import Quote
from memory_secrets import one_line
from memory_text import Span, is_code, paragraphs, sentences

__all__: list[str] = []  # for the library's own use

_ANNOUNCES = re.compile(
    r"(?:[A-Z]+: )?(?:(?:ok(?:ay)?|good|great|so|and|but|now|next|first|then|finally),? )*"
    r"(?:let me|let's|i'll|i will|i(?:'m| am) going to|(?:i|we) (?:also )?(?:need|want) to"
    r"|i should|now\b|next\b"
    r"|\w+ing\b(?!(?: \S+){0,6} (?:is|are|was|has|does|did|fixe[sd]|show(?:s|ed)|gives|gave)\b))",
    re.IGNORECASE,
).match
_LOOKS = re.compile(
    r"\b(?:check|look|read|see|run|verify|search|find|examine|understand|view|test)\b"
).search
_IS_CHEER = re.compile(
    r"(?:perfect|great|excellent|good(?: \w+)?|sure|aha|i see|ok(?:ay)?|you're (?:\w+ )?right)\W*",
    re.IGNORECASE,
).fullmatch
_REASONS = (
    r"because|since|but|however|instead|rather|so|therefore|means|causes?|caused|reason|found"
    r"|(?:issue|problem|bug|fix) (?:is|was)|turns out|decided?"
)
_STATES = r"not|never|no longer|only|already|still|actually|remaining|fail\w*|pass\w*"
_GIVES_REASON = re.compile(rf"\b(?:{_REASONS})\b", re.IGNORECASE).search
_CONCLUDES = re.compile(rf"\b(?:{_REASONS}|{_STATES})\b|n't\b", re.IGNORECASE).search
_LIST_ITEM = re.compile(r"^\s{0,8}(?:[-*•]|\W{0,4}(?:[Oo]ption )?\w[.):]) ", re.MULTILINE)


def quotes_of(ref: int, text: str, is_reply: bool, speaker: str | None = None) -> list[Quote]:
    """A reply's paragraphs, or those of a remark beside a call that do more than announce it."""
    spans = paragraphs(text)
    if not is_reply:
        spans = [said for span in spans if (said := _without_announcements(text, span))]
    elif spans:
        spans[-1:] = _with_question_apart(text, spans[-1])
    who = f"I ({one_line(speaker)})" if speaker else "I"
    worth = tuning.REPLY_WORTH if is_reply else 1.0
    return [Quote(ref, text, span, worth * _worth(text, span), who) for span in spans]


def runs_of(quotes: Sequence[Quote]) -> list[list[Quote]]:
    """Paragraphs in runs that stay or go together: a short one means little alone."""
    runs: list[list[Quote]] = []
    for quote in quotes:
        first = runs[-1][0] if runs else None
        is_near = first and 0 < quote.span[1] - first.span[0] <= tuning.RUN_CHARS
        if first and is_near and first.source is quote.source:
            runs[-1].append(quote)
        else:
            runs.append([quote])
    return runs


def has_list(quote: Quote) -> bool:
    return len(_LIST_ITEM.findall(quote.line())) > 1


def _announces(sentence: str) -> bool:
    """Whether it only says what the call beside it is about to do."""
    if _IS_CHEER(sentence):
        return True
    if opening := _ANNOUNCES(sentence):
        if _GIVES_REASON(sentence, opening.end()):
            return False
    elif not sentence.endswith((":", "：")) or _CONCLUDES(sentence):
        return False
    return len(sentence) < tuning.ANNOUNCEMENT_CHARS or bool(_LOOKS(sentence))


def _without_announcements(text: str, span: Span) -> Span | None:
    """A paragraph up to its last sentence that says something."""
    for start, end in reversed(sentences(text, *span)):
        if not _announces(text[start:end]):
            return span[0], end
    return None


def _with_question_apart(text: str, span: Span) -> list[Span]:
    """A long closing paragraph in two, so that an answer can be shown with just its question."""
    if span[1] - span[0] < tuning.SHORT_QUESTION_CHARS or not asks(text[slice(*span)]):
        return [span]
    parts = sentences(text, *span)
    asked = [k for k, part in enumerate(parts) if asks(text[slice(*part)]) == 2]
    if not asked or not asked[0]:
        return [span]
    return [(span[0], parts[asked[0] - 1][1]), (parts[asked[0]][0], span[1])]


def _worth(text: str, span: Span) -> float:
    """What a paragraph is likely to tell a successor, for the room that it takes."""
    if is_code(text, span):
        return tuning.CODE_WORTH
    if _ANNOUNCES(text, *span) and not _GIVES_REASON(text, *span):
        return tuning.NEXT_STEP_WORTH
    return tuning.CONCLUSION_WORTH if _CONCLUDES(text, *span) else 1.0
