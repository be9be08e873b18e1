"""Write records as a prompt within a budget, each with what a reader needs to read it right."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain, groupby, pairwise, zip_longest

from memory_engine import has_question
from memory_text import clip
from memory_user_records import PINNED, SHORT_MESSAGE, Address, Record, on_one_line
from memory_user_search import (
    MOST_PASSAGES,
    CachedIndex,
    Relevance,
    Scored,
    best_first,
    retained,
    revisions_of,
    strength,
)
from memory_user_tables import UserTables, Vector

__all__: list[str] = []  # for the library's own use

# Each of these four is a share of a match that has all of the request's words.
STRENGTH_WEIGHT = 0.2  # what a statement is worth unasked
TASTE_WEIGHT = 0.6  # and a taste, to a request for advice
FADED_MATCH = 0.3  # what is left of a match that has faded
WEAK_REPLY = 0.15  # a reply that matches less is left out
RULE_SHARES = ((0.85, 0.3), (0.65, 0.15))  # rules of at least this strength may fill this much
MOST_RULES, MOST_REVISED = 20, 10
SENTENCE_TOKENS = 40  # a longer statement's strength is spread over the room that it takes
LEAST_TOKENS = 4  # that a statement takes, so a budget bounds how many are read
PATIENCE = 20  # so many records in a row that do not fit end a part of the prompt

_HEADING = "From earlier conversations, oldest first; the later word holds. Today is {}."
_NAME_CHARS = 40
_HOW = {"pasted": "pasted text", "note": "noted", "script": "a script"}
_REFERS_BACK = re.compile(  # a pronoun that may stand for something said just before
    r"(?:(?!my |our )[^\s,]+,? ){0,3}?(?:his|they|them|their|it|its|that|this|these|those)\b"
    r"|(?:(?!my |our )[^\s,]+,? )*?(?:he|she|him|her)\b",
    re.IGNORECASE,
).match
_SEEKS_ADVICE = re.compile(
    r"\b(?:recommend|suggest|advi[cs]e|ideas?\b|tips?\b|options?\b|best\b|should i|looking for"
    r"|help me|what are some|good\b)",
    re.IGNORECASE,
).search

Labeller = Callable[[Record], str]

# ---- Lines -------------------------------------------------------------------------------------


def label_of(record: Record, *more: str | None) -> str:
    """Who said it. A name comes after the role, so that it cannot pass for another role."""
    name = " ".join(re.findall(r"[\w.'@-]+", record.name[:_NAME_CHARS]))
    about = ", ".join(on_one_line(each) for each in (name, _HOW.get(record.voice), *more) if each)
    return f"{record.role} ({about})" if about else record.role


def labeller(project: str | None, branch: str | None = None) -> Labeller:
    """For a reader there, who must be told of any other project or branch."""

    def label(record: Record) -> str:
        elsewhere = record.project not in (None, project) and f"in {record.project}"
        aside = record.branch not in (None, branch) and f"on branch {record.branch}"
        return label_of(record, elsewhere or None, aside or None)

    return label


def lines_of(records: Collection[Record], label: Labeller) -> Iterator[str]:
    """An answer stands under its question, whatever another conversation said between them."""
    asked = {record.passage_id: record for record in records}

    def order(record: Record) -> tuple[float, ...]:
        question = asked.get(-1 if record.answers is None else record.answers)
        if question and question.day == record.day:
            return *question.order, *record.order
        return record.order

    last = None
    for day, of_day in groupby(sorted(records, key=order), lambda record: record.day):
        yield day
        for (_, speaker), run in groupby(of_day, lambda r: (r.first_passage_id, label(r))):
            message = list(run)
            if last and last.day == day and _needs_gap(last, message[0]):
                yield "…"
            yield f"{speaker}: {joined(message)}"
            last = message[-1]


def _needs_gap(before: Record, record: Record) -> bool:
    """Whether two lines would wrongly read as one dialogue, or as a question and its answer."""
    is_next = record.passage_id - before.passage_id in (0, 1) or record.answers == before.passage_id
    if before.role == "assistant" and record.is_short_answer and has_question(before.text):
        return record.answers != before.passage_id
    return bool(record.project) and not is_next


def joined(message: Sequence[Record]) -> str:
    """Records of one message, with a mark where some are left out between them."""
    text = on_one_line(message[0].text)
    for before, record in pairwise(message):
        is_next = record.address in (
            (before.passage_id, before.part + 1),
            (before.passage_id + 1, 0),
        )
        text += " " if is_next or text.endswith("…") else " … "
        text += on_one_line(record.text)
    return text


def with_context(index: CachedIndex, record: Record) -> list[Record]:
    """A short message whole, or a sentence with its message's opening, which may be cut short.

    So a reader sees "Summarise this email:", in any language, before what the email says.
    """
    if record.role == "assistant":
        return [record]
    passage = index.records([record.passage_id])
    is_short = sum(len(each.text) for each in passage) <= SHORT_MESSAGE
    if is_short and record.passage_id == record.first_passage_id:
        return passage
    found = [record]
    by_part = {each.part: each for each in passage}
    while found[0].part - 1 in by_part and _REFERS_BACK(found[0].text) and len(found) <= 2:
        found.insert(0, by_part[found[0].part - 1])
    opening = index.records([record.first_passage_id])[:1]
    if opening and opening[0].address < found[0].address:
        found.insert(
            0, replace(opening[0], text=clip(on_one_line(opening[0].text), SHORT_MESSAGE // 2))
        )
    return found


# ---- Filling a budget --------------------------------------------------------------------------


class PromptDraft:
    def __init__(
        self,
        index: CachedIndex,
        max_tokens: int,
        count: Callable[[str], int],
        now: datetime,
        heading: str = _HEADING,
        branch: str | None = None,
        adds_context: bool = True,
    ) -> None:
        self._adds_context = adds_context
        self._index, self._max_tokens, self._count, self._now = index, max_tokens, count, now
        self._heading = heading.format(now.date())
        self._label = labeller(index.tables.project, branch)
        self._additions: list[list[Record]] = []
        self._shown: dict[Address, int] = {}  # how many characters of each
        self._opened: set[object] = set()  # the days and the messages that have their line
        self.used = count(self._heading)

    def fill(
        self,
        records: Iterable[Record],
        ceiling: float,
        revisions: Mapping[Record, Sequence[Record]] | None = None,
    ) -> None:
        misses = 0
        for record in records:
            if self.used + record.tokens <= ceiling and record.is_current(self._now):
                later = (revisions or {}).get(record, ())
                misses = 0 if self._add([record, *later], ceiling) else misses + 1
            if misses > PATIENCE:
                return

    def _add(self, records: list[Record], ceiling: float) -> bool:
        new: dict[Address, Record] = {}
        for record in (each for one in records for each in self._in_context(one)):
            rival = new.get(record.address)
            if len(record.text) > (
                len(rival.text) if rival else self._shown.get(record.address, 0)
            ):
                new[record.address] = record
        labels = {record.first_passage_id: f"{self._label(record)}:" for record in new.values()}
        days = {record.day for record in new.values()} - self._opened
        texts = [
            *days,
            *(text for passage_id, text in labels.items() if passage_id not in self._opened),
        ]
        cost = self._count(
            "\n".join([*sorted(texts), *(on_one_line(r.text) for r in new.values())])
        )
        if new and self.used + cost > ceiling:
            return False
        if new:
            self.used += cost
            self._additions.append(list(new.values()))
            self._shown |= {address: len(record.text) for address, record in new.items()}
            self._opened.update(days, labels)
        return True

    def _in_context(self, record: Record) -> list[Record]:
        """With its frame, and the question that it answers."""
        if not record.is_current(self._now):
            return []
        found = with_context(self._index, record) if self._adds_context else [record]
        if found[0].answers is not None and len(found) <= record.part + 1:
            found = [*self._index.records([found[0].answers])[-1:], *found]
        return [r for r in found if r.layer != "replaced" and not r.has_expired(self._now)]

    @property
    def records(self) -> list[Record]:
        return list({r.address: r for addition in self._additions for r in addition}.values())

    def text(self) -> str:
        """The costs were estimates, so the last additions may have to go again."""
        while self._additions:
            text = "\n".join([self._heading, *lines_of(self.records, self._label)])
            excess = self._count(text) - self._max_tokens
            if excess <= 0:
                return text
            while excess > 0 and self._additions:
                excess -= 1 + sum(record.tokens for record in self._additions.pop())
        return ""


def draft_prompt(
    tables: UserTables,
    request: str,
    vector: Vector | None,
    max_tokens: int,
    count: Callable[[str], int],
    now: datetime,
    branch: str | None = None,
) -> PromptDraft:
    """The pins and the rules. Then the rest, by its match with the request plus its strength."""
    index = CachedIndex(tables)
    draft = PromptDraft(index, max_tokens, count, now, branch=branch)
    most = max(MOST_PASSAGES, max_tokens // LEAST_TOKENS)
    ranked = _by_value(index, request, vector, now, most)
    pinned = tables.pinned()
    rules = rules_of(tables, len(pinned))
    revised = [record for record in ranked if record.is_statement and not _is_project(record)]
    revisions = revisions_of(index, [*rules, *revised[:MOST_REVISED]])
    index.records(
        record.passage_id for record in (*pinned, *rules, *ranked[: most // LEAST_TOKENS])
    )

    draft.fill(pinned, max_tokens)
    start = draft.used
    for least, of_budget in RULE_SHARES:
        sure = [rule for rule in rules if rule.rule_strength >= least]
        draft.fill(sure[:1], max_tokens, revisions)  # a small budget's share may hold none
        draft.fill(sure, min(max_tokens, start + of_budget * max_tokens), revisions)
    draft.fill(ranked, max_tokens, revisions)
    draft.fill(rules, max_tokens, revisions)
    return draft


def rules_of(tables: UserTables, pins: int) -> list[Record]:
    """Surest first. Of one that was said several times, the newest."""
    rules: dict[int | None, Record] = {}
    for rule in tables.rules(2 * MOST_RULES + pins):
        if rule.rule_strength < PINNED:
            rules.setdefault(rule.text_id, rule)
    return list(rules.values())[:MOST_RULES]


def _is_project(record: Record) -> bool:
    """What is said in a project's sessions is about the task in hand, and not about the user."""
    return bool(record.project and record.conversation)


def _matches(relevance: Relevance, now: datetime) -> dict[Address, Scored]:
    """Where even the ten best bear little on the request, all count for less."""
    ranked = relevance.ranked()
    if not ranked:
        return {}
    best = max(1, ranked[0].score)
    coverage = max(relevance.confidence(record) for _, record in ranked[:10])
    values = {}
    for score, record in ranked:
        if record.voice != "reply" or score >= WEAK_REPLY * best:
            left = FADED_MATCH + (1 - FADED_MATCH) * retained(record, now)
            values[record.address] = Scored(score / best * math.sqrt(coverage) * left, record)
    return values


def _by_value(
    index: CachedIndex, request: str, vector: Vector | None, now: datetime, most: int
) -> list[Record]:
    values = _matches(Relevance(index, request, vector, now), now)
    recent = index.tables.said_between(-math.inf, math.inf, most)
    said = {record.address: record for record in (*index.tables.newest_lasting(most), *recent)}
    seeks_advice = _SEEKS_ADVICE(request)
    for address, record in said.items():
        own = STRENGTH_WEIGHT * strength(record, now) / (2 if _is_project(record) else 1)
        if record.kind == "taste" and seeks_advice:
            own = TASTE_WEIGHT
        own /= max(1, record.tokens / SENTENCE_TOKENS)
        values[address] = Scored(own + (values[address].score if address in values else 0), record)
    copies, spread = Counter[str](), []
    for score, record in sorted(values.values(), key=lambda hit: hit.record.order, reverse=True):
        copies[record.text] += 1
        spread.append(Scored(score / copies[record.text], record))
    return [record for _, record in best_first(spread)]


# ---- Looking at what is stored -----------------------------------------------------------------


def text_around(
    tables: UserTables, mem_id: str, max_tokens: int, count: Callable[[str], int], now: datetime
) -> str:
    """A memory, and as much of its conversation as fits on either side of it, with no gap."""
    if (middle := tables.by_id(mem_id)) is None:
        return ""
    said = [r for r in tables.of_thread(middle.thread) if r.layer != "replaced"]
    before = reversed([record for record in said if record.address < middle.address])
    after = (record for record in said if record.address > middle.address)
    shown, room = list[Record](), max_tokens
    for record in filter(None, chain([middle], *zip_longest(after, before))):
        room -= record.tokens
        if room < 0 and shown:
            break
        shown.append(record)
    while shown:
        text = "\n".join(lines_of(shown, lambda record: label_with_state(record, now)))
        if count(text) <= max_tokens:
            return text
        del shown[-1 - len(shown) // PATIENCE :]
    return ""


def label_with_state(record: Record, now: datetime) -> str:
    """For a list that also has what no longer holds."""
    expired = (
        record.has_expired(now) and f"expired {datetime.fromisoformat(record.expires or '').date()}"
    )
    replaced = record.layer == "replaced" and "since replaced"
    branch = record.branch and f"on branch {record.branch}"
    return label_of(record, branch, expired or None, replaced or None)
