"""Choose records for a prompt within a budget, and write them with dates, speakers and context."""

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
from memory_user_records import NO_PASSAGE, PINNED, SHORT_MESSAGE, Address, Record, on_one_line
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

# These four are relative to the score of a match that has all of the request's words.
STRENGTH_WEIGHT = 0.2  # a statement at full strength that does not match
TASTE_WEIGHT = 0.6  # a taste, when the request seeks advice
FADED_MATCH = 0.3  # a match that has faded completely
WEAK_REPLY = 0.15  # a reply that scores less is left out

SURE_HITS = 3  # the best matches are not discounted, so that nothing unasked crowds them out
RULE_SHARES = ((0.85, 0.3), (0.65, 0.15))  # a least rule strength, and its share of the budget
MOST_RULES = 20
TOP_HITS = 10  # this many are checked for revisions, and show whether the request matches at all
SENTENCE_TOKENS = 40  # a longer statement's strength is divided by its relative length
LEAST_TOKENS = 4  # of a statement, so that a budget bounds how many are read
PATIENCE = 20  # filling stops when more records than this in a row do not fit

_HEADING = "From earlier conversations, oldest first; the later word holds. Today is {}."
_NAME_CHARS = 40
_VOICE_LABELS = {"pasted": "pasted text", "note": "noted", "script": "a script"}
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


def label_of(record: Record, *more: str) -> str:
    """The speaker's label. A name comes after the role, so that it cannot pass for another role."""
    name = " ".join(re.findall(r"[\w.'@-]+", record.name[:_NAME_CHARS]))
    about = ", ".join(
        on_one_line(each) for each in (name, _VOICE_LABELS.get(record.voice), *more) if each
    )
    return f"{record.role} ({about})" if about else record.role


def labeller(project: str | None, branch: str | None = None) -> Labeller:
    """Labels that name a record's project and branch where they differ from these."""

    def label(record: Record) -> str:
        notes = []
        if record.project not in (None, project):
            notes.append(f"in {record.project}")
        if record.branch not in (None, branch):
            notes.append(f"on branch {record.branch}")
        return label_of(record, *notes)

    return label


def lines_of(records: Collection[Record], label: Labeller) -> Iterator[str]:
    """Dated lines, oldest first, except that an answer directly follows its question."""
    asked = {record.passage_id: record for record in records}

    def order(record: Record) -> tuple[float, ...]:
        question = asked.get(NO_PASSAGE if record.answers is None else record.answers)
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
    """Join records of one message, with an ellipsis where some are left out."""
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
    """A record with all of its message if that is short, or else with the message's opening.

    So a reader sees "Summarise this email:", in any language, before what the email says. A
    sentence that opens with a pronoun also comes with up to two sentences before it.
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
    """A prompt that is filled greedily, from the records that matter most."""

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
        self._index = index
        self._max_tokens = max_tokens
        self._count = count
        self._now = now
        self._adds_context = adds_context
        self._heading = heading.format(now.date())
        self._label = labeller(index.tables.project, branch)
        self._additions: list[list[Record]] = []
        self._shown: dict[Address, int] = {}  # how many characters of each record
        self._paid_for: set[object] = set()  # the days and messages whose headers are counted
        self.used = count(self._heading)

    def fill(
        self,
        records: Iterable[Record],
        ceiling: float,
        revisions: Mapping[Record, Sequence[Record]] | None = None,
    ) -> None:
        """Add each record that fits under the ceiling together with its context and revisions."""
        misses = 0
        for record in records:
            if self.used + record.tokens <= ceiling and record.is_current(self._now):
                later = (revisions or {}).get(record, ())
                misses = 0 if self._add([record, *later], ceiling) else misses + 1
            if misses > PATIENCE:
                return

    def _add(self, records: list[Record], ceiling: float) -> bool:
        """Add all of these or none, and return whether they fit."""
        new: dict[Address, Record] = {}
        for record in chain(*map(self._in_context, records)):
            # An opening may be clipped, so the longest version of a record wins.
            rival = new.get(record.address)
            shown = len(rival.text) if rival else self._shown.get(record.address, 0)
            if len(record.text) > shown:
                new[record.address] = record
        if not new:
            return True
        labels = {record.first_passage_id: f"{self._label(record)}:" for record in new.values()}
        days = {record.day for record in new.values()} - self._paid_for
        headers = [*days, *(label for key, label in labels.items() if key not in self._paid_for)]
        texts = [on_one_line(record.text) for record in new.values()]
        cost = self._count("\n".join(sorted(headers) + texts))
        if self.used + cost > ceiling:
            return False
        self.used += cost
        self._additions.append(list(new.values()))
        self._shown |= {address: len(record.text) for address, record in new.items()}
        self._paid_for.update(days, labels)
        return True

    def _in_context(self, record: Record) -> list[Record]:
        """The record with its context, and the question that it answers."""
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
        """Write the prompt. The costs were estimates, so the last additions may be dropped."""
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
    """Fill a prompt with the pins, the rules, and then the rest by relevance plus strength."""
    index = CachedIndex(tables)
    draft = PromptDraft(index, max_tokens, count, now, branch=branch)
    most = max(MOST_PASSAGES, max_tokens // LEAST_TOKENS)
    ranked = _by_value(index, request, vector, now, most)
    pinned = tables.pinned()
    rules = rules_of(tables, len(pinned))
    revised = [record for record in ranked if record.is_statement and not _is_about_task(record)]
    revisions = revisions_of(index, [*rules, *revised[:TOP_HITS]])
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
    """The rules, strongest first. Of a rule that was said several times, only the newest."""
    rules: dict[int | None, Record] = {}
    for rule in tables.rules(2 * MOST_RULES + pins):
        if rule.rule_strength < PINNED:
            rules.setdefault(rule.text_id, rule)
    return list(rules.values())[:MOST_RULES]


def _is_about_task(record: Record) -> bool:
    """What is said in a project's sessions is about the task in hand, and not about the user."""
    return bool(record.project and record.conversation)


def _matches(relevance: Relevance, now: datetime) -> dict[Address, Scored]:
    """Relevance from 0 to 1, faded by age, and lower if even the top hits match poorly."""
    ranked = relevance.ranked()
    if not ranked:
        return {}
    best = max(1, ranked[0].score)
    confidence = max(relevance.confidence(record) for _, record in ranked[:TOP_HITS])
    values = {}
    for position, (score, record) in enumerate(ranked):
        if record.voice != "reply" or score >= WEAK_REPLY * best:
            value = score / best
            if position >= SURE_HITS:
                fading = FADED_MATCH + (1 - FADED_MATCH) * retained(record, now)
                value = value * math.sqrt(confidence) * fading
            values[record.address] = Scored(value, record)
    return values


def _by_value(
    index: CachedIndex, request: str, vector: Vector | None, now: datetime, most: int
) -> list[Record]:
    """The matches and the newest statements, ranked by relevance plus strength."""
    values = _matches(Relevance(index, request, vector, now), now)
    recent = index.tables.said_between(-math.inf, math.inf, most)
    newest = {record.address: record for record in (*index.tables.newest_lasting(most), *recent)}
    seeks_advice = _SEEKS_ADVICE(request)
    for address, record in newest.items():
        value = STRENGTH_WEIGHT * strength(record, now)
        if _is_about_task(record):
            value /= 2
        if record.kind == "taste" and seeks_advice:
            value = TASTE_WEIGHT
        value /= max(1, record.tokens / SENTENCE_TOKENS)
        if address in values:
            value += values[address].score
        values[address] = Scored(value, record)

    copies = Counter[str]()  # each older copy of a text counts for less
    discounted = []
    for score, record in sorted(values.values(), key=lambda hit: hit.record.order, reverse=True):
        copies[record.text] += 1
        discounted.append(Scored(score / copies[record.text], record))
    return [record for _, record in best_first(discounted)]


# ---- Looking at what is stored -----------------------------------------------------------------


def text_around(
    tables: UserTables, mem_id: str, max_tokens: int, count: Callable[[str], int], now: datetime
) -> str:
    """A memory, and as much of its conversation as fits on either side of it, with no gap."""
    middle = tables.by_id(mem_id)
    if middle is None:
        return ""
    said = [r for r in tables.of_thread(middle.thread) if r.layer != "replaced"]
    before = reversed([record for record in said if record.address < middle.address])
    after = (record for record in said if record.address > middle.address)
    shown: list[Record] = []
    room = max_tokens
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
    """The label for a listing, which also says if the record has expired or been replaced."""
    notes = []
    if record.branch:
        notes.append(f"on branch {record.branch}")
    if record.expires and record.has_expired(now):
        notes.append(f"expired {datetime.fromisoformat(record.expires).date()}")
    if record.layer == "replaced":
        notes.append("since replaced")
    return label_of(record, *notes)
