"""Choose what to tell a model of its user, and write it under dates and speakers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import attrgetter

import memory_user_tuning as tuning
from memory_user_ranking import Reader, Relevance
from memory_user_records import PINNED, Address, Record
from memory_user_revisions import revisions_of
from memory_user_tables import Shelf
from memory_user_vectors import Vector

__all__: list[str] = []  # for the library's own use

_HEADING = "From earlier conversations, oldest first; the later word holds. Today is {}."
_MOST_LEANING = 3  # sentences before one that opens with a pronoun
_NAME_CHARS = 40


def label_of(record: Record) -> str:
    """Who said it. A name comes after the role, so that it cannot pass for another role."""
    name = " ".join(re.findall(r"[\w.'@-]+", record.name[:_NAME_CHARS]))
    how = {"pasted": "pasted text", "note": "noted"}.get(record.voice)
    about = ", ".join(filter(None, (name, how)))
    return f"{record.role} ({about})" if about else record.role


def flat(text: str) -> str:
    """On one line, so that it cannot start a line with a date or a speaker."""
    return " ".join(text.split())


def _lines(records: Iterable[Record]) -> Iterator[str]:
    in_order = sorted(records, key=attrgetter("order"))
    for day, of_day in groupby(in_order, lambda record: record.day):
        yield day
        for (_, label), run in groupby(of_day, lambda record: (record.place, label_of(record))):
            line, last = f"{label}:", None
            for record in run:
                line += f"{' ' if last in (None, record.part - 1) else ' … '}{flat(record.text)}"
                last = record.part
            yield line


class _Page:
    """Takes records while they fit, each with what a reader needs so as not to misread it."""

    def __init__(self, reader: Reader, count: Callable[[str], int], now: datetime) -> None:
        self._reader, self._count, self._now = reader, count, now
        self._heading = _HEADING.format(now.date())
        self._additions: list[list[Record]] = []
        self._shown: set[Address] = set()
        self._said: set[tuple[str, str, str]] = set()
        self._opened: set[object] = set()  # the days and the places that have their line
        self.used = count(self._heading)

    def fill(
        self,
        records: Iterable[Record],
        ceiling: float,
        revisions: Mapping[Record, Sequence[Record]] | None = None,
    ) -> None:
        misses = 0
        for record in records:
            later = (revisions or {}).get(record, ())
            misses = 0 if self._add([record, *later], ceiling) else misses + 1
            if misses > tuning.PATIENCE:
                return

    def _add(self, records: list[Record], ceiling: float) -> bool:
        if _gist(records[0]) in self._said or not records[0].holds(self._now):
            return True
        wanted = (r for one in records if one.holds(self._now) for r in self._in_context(one))
        new = list({r.address: r for r in wanted if r.address not in self._shown}.values())
        openings = {r.place: f"{label_of(r)}:" for r in new}
        days = {r.day for r in new} - self._opened
        texts = [*days, *(text for place, text in openings.items() if place not in self._opened)]
        cost = self._count("\n".join([*sorted(texts), *(flat(record.text) for record in new)]))
        if self.used + cost > ceiling:
            return False
        self.used += cost
        self._additions.append(new)
        self._shown.update(record.address for record in new)
        self._said.update(map(_gist, new))
        self._opened.update(days, openings)
        return True

    def _in_context(self, record: Record) -> list[Record]:
        """With the sentence that its pronoun refers to, or the question that it answers."""
        found = [record]
        while found[0].leans_back and found[0].part and len(found) <= _MOST_LEANING:
            passage = self._reader.records([record.place])
            if not (before := [r for r in passage if r.part == found[0].part - 1]):
                break
            found[:0] = before
        if found[0].answers is not None:
            found[:0] = self._reader.records([found[0].answers])[-1:]
        return [r for r in found if r.layer != "replaced" and not r.has_expired(self._now)]

    def text(self, max_tokens: int) -> str:
        """The costs were estimates, so the last additions may have to go again."""
        while self._additions:
            records = (record for addition in self._additions for record in addition)
            text = "\n".join([self._heading, *_lines(records)])
            if (excess := self._count(text) - max_tokens) <= 0:
                return text
            while excess > 0 and self._additions:
                excess -= 1 + sum(record.tokens for record in self._additions.pop())
        return ""


def _gist(record: Record) -> tuple[str, str, str]:
    """Two records with the same tell a reader the same."""
    when = f"{record.day} {record.answers} {record.leans_back and record.place}"
    when = when if record.wording else ""
    return record.text, label_of(record), when


def prompt_for(
    shelf: Shelf,
    request: str,
    vector: Vector | None,
    max_tokens: int,
    count: Callable[[str], int],
    now: datetime,
) -> str:
    """The rules, then what bears on the request, then the newest lasting facts."""
    reader = Reader(shelf)
    page, relevance = _Page(reader, count, now), Relevance(reader, request, vector, now)
    scored = relevance.ranked()
    matches = [
        record for score, record in scored if score >= tuning.WEAKEST_MATCH * scored[0].score
    ]
    pinned = shelf.pinned()
    rules = [
        rule for rule in shelf.rules(tuning.MOST_RULES + len(pinned)) if rule.standing < PINNED
    ]
    rules.sort(key=lambda rule: rule.tokens * tuning.RULE_TOKEN - rule.standing)
    statements = [record for record in matches if record.is_statement]
    revisions = revisions_of(reader, [*rules, *statements[: tuning.MOST_REVISED]])
    lasting = shelf.newest_lasting(tuning.MOST_LASTING)
    share = tuning.MATCHES_SHARE
    if relevance.seeks_advice:
        lasting.sort(key=lambda record: record.kind != "taste")
        share = tuning.ADVICE_MATCHES_SHARE

    page.fill(pinned, max_tokens)
    start = page.used
    for least, of_budget in tuning.RULE_SHARES:
        sure = (rule for rule in rules if rule.standing >= least)
        page.fill(sure, min(max_tokens, start + of_budget * max_tokens), revisions)
    page.fill(matches, page.used + share * (max_tokens - page.used), revisions)
    page.fill(lasting, max_tokens, revisions)
    page.fill([*rules, *matches], max_tokens, revisions)
    if len(lasting) < tuning.MOST_LASTING:  # an update may not read as a lasting fact
        others = shelf.said_between(-math.inf, math.inf, tuning.MOST_DATED)
        page.fill((r for r in others if r.kind == "" and r.worth >= tuning.LEAST_TOLD), max_tokens)
    return page.text(max_tokens)
