"""Choose what the hook adds to a coding agent's context, at a session's start and at a prompt."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from memory_engine import estimate_tokens, has_question
from memory_search import rarity
from memory_text import clip, opens_as_rule, start_after
from memory_user_prompt import PromptDraft, joined, labeller, rules_of
from memory_user_records import SHORT_MESSAGE, Record, on_one_line, terms_in, without_prefix_terms
from memory_user_search import (
    MOST_PASSAGES,
    CachedIndex,
    Relevance,
    Scored,
    best_first,
    exchanges_in,
    revisions_of,
)
from memory_user_tables import UserTables

__all__: list[str] = []  # for the library's own use

START_TOKENS = 300  # beside the pins
RULE_TOKENS = 120  # of those
PROMPT_TOKENS = 250
PIN_BYTES = 6000  # the agents truncate a hook's whole output at 10,000
_ASKED_CHARS = 160  # of a request, in a recap
_ENDED_CHARS = 360  # of the last reply
_MOST_IDS = 30  # of sessions to read, or of pins that did not fit

_RULES_HEADING = "What the user has laid down, word for word and oldest first. Today is {}."
_PASSAGE_HEADING = "From earlier sessions, word for word. It may be out of date. Today is {}."

Wanted = Callable[[Record], bool]


class Injection(NamedTuple):
    """Text that the hook adds to the agent's context."""

    text: str = ""
    records: Sequence[Record] = ()  # those that it shows, whole or in part
    about: str = ""  # a few words for the notice to the person
    ids: Sequence[str] = ()  # of the records that are not to be offered again


def concatenate(first: Injection, second: Injection, between: str = "\n\n") -> Injection:
    parts = [part for part in (first, second) if part.text]
    return Injection(
        between.join(part.text for part in parts),
        [record for part in parts for record in part.records],
        " and ".join(part.about for part in parts if part.about),
        [mem_id for part in parts for mem_id in part.ids],
    )


def _injection_of(draft: PromptDraft, about: str) -> Injection:
    text = draft.text()
    return Injection(text, draft.records, about, [record.mem_id for record in draft.records])


# ---- At a start --------------------------------------------------------------------------------


def at_start(
    tables: UserTables, is_unseen: Wanted, branch: str | None, now: datetime, search_command: str
) -> Injection:
    """The pins and rules, a recap of the last session if it fits, and how to search for more."""
    injection = pins_and_rules(tables, now, branch)
    if not tables.has_own_records():
        return injection
    hint = f"Earlier sessions can be searched with the tool search_memory, or: {search_command}"
    spent = estimate_tokens(f"{injection.text}\n\n{hint}") - estimate_tokens(
        pinned(tables, now).text
    )
    last = _last_session(tables, is_unseen, branch)
    for divisor in (1, 2, 4):
        recap = recap_of(last, branch, "The last session here", divisor) if last else Injection()
        if spent + estimate_tokens(recap.text) <= START_TOKENS:
            injection = concatenate(injection, recap)
            break
    return concatenate(injection, Injection(hint))


def pinned(tables: UserTables, now: datetime) -> Injection:
    """The pins, with a note that lists any that did not fit."""
    draft = PromptDraft(CachedIndex(tables), PIN_BYTES, _size_in_bytes, now, _RULES_HEADING)
    pins = [record for record in tables.pinned() if record.is_current(now)]
    draft.fill(pins, PIN_BYTES)
    injection = _injection_of(draft, "your pins")
    left = [record.mem_id for record in pins if record.mem_id not in injection.ids]
    if not left:
        return injection
    note = f"The user's pins {' '.join(left[:_MOST_IDS])} did not fit here."
    note += " Read each with search_memory, or with: fading-memory show ID"
    return concatenate(injection, Injection(note, (), "a note that some pins did not fit"), "\n")


def _size_in_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def pins_and_rules(tables: UserTables, now: datetime, branch: str | None) -> Injection:
    """The pins, and the rules with what may have revised them."""
    pins = pinned(tables, now)
    index = CachedIndex(tables)
    rules = [rule for rule in rules_of(tables, len(pins.records)) if _is_rule(index, rule)]
    rules = [_as_answer(index, rule) for rule in rules]
    heading = "Their rules:" if pins.records else _RULES_HEADING
    draft = PromptDraft(
        index, RULE_TOKENS, estimate_tokens, now, heading, branch, adds_context=False
    )
    draft.fill(rules, RULE_TOKENS, revisions_of(index, rules))
    return concatenate(pins, _injection_of(draft, "your rules"), "\n")


def _is_rule(index: CachedIndex, record: Record) -> bool:
    """Whether it was stored on purpose, or opens as a rule in a short message.

    Within a long message, such a sentence is a part of one task, or of something pasted.
    """
    if record.conversation is None and (record.project or record.voice == "note"):
        return True
    passage = index.records([record.first_passage_id])
    is_short = sum(len(each.text) for each in passage) <= 2 * SHORT_MESSAGE
    return opens_as_rule(record.text) and is_short


def _as_answer(index: CachedIndex, rule: Record) -> Record:
    """Link a rule to the question before it, since its "always" may be about that alone."""
    if rule.opens_message and rule.conversation is not None:
        earlier = [
            each for each in index.of_thread(rule.thread) if each.passage_id < rule.passage_id
        ]
        if earlier and earlier[-1].voice == "reply" and has_question(earlier[-1].text):
            return replace(rule, answers=earlier[-1].passage_id)
    return rule


def sessions(tables: UserTables) -> Iterator[list[Record]]:
    """The records of each of this repository's sessions, newest session first."""
    for name in tables.newest_conversations(_MOST_IDS):
        said = [r for r in tables.of_thread((tables.project, name)) if r.layer != "replaced"]
        if said:
            yield said


def _last_session(tables: UserTables, is_unseen: Wanted, branch: str | None) -> list[Record]:
    """The last session on this branch. A script's counts only if there is no person's."""
    scripted: list[Record] = []
    for said in sessions(tables):
        if any(is_unseen(record) and record.branch in (None, branch) for record in said):
            if any(record.voice == "person" for record in said):
                return said
            if any(record.voice == "script" for record in said):
                scripted = scripted or said
    return scripted


def recap_of(said: list[Record], branch: str | None, title: str, divisor: int = 1) -> Injection:
    """What a session was asked, and how it ended. The `divisor` shortens the quotes."""
    asked = [record for record in said if record.role == "user" and record.answers is None]
    replies = [record for record in said if record.voice == "reply"]
    quoted = {}  # a record of each message to quote
    if asked:
        quoted["first asked"] = asked[0]
        if asked[-1].first_passage_id != asked[0].first_passage_id:
            quoted["last asked"] = asked[-1]
    if replies and not (asked and replies[-1].passage_id < asked[-1].passage_id):
        quoted["ended"] = replies[-1]

    label = labeller(said[0].project, branch)
    lines = [f"{title}, on {said[-1].day} (id {said[0].mem_id}):"]
    records = []
    ids = []
    for what, chosen in quoted.items():
        message = [record for record in said if record.first_passage_id == chosen.first_passage_id]
        if what == "ended":
            text = _both_ends(joined(message), _ENDED_CHARS // divisor)
        else:
            text = clip(joined(message), _ASKED_CHARS // divisor)
        lines.append(f"{what}, {label(message[0])}: {text}")
        records.append(message[0])
        ids += [record.mem_id for record in message if on_one_line(record.text) in text]
    return Injection("\n".join(lines), records, "the last session", ids)


def _both_ends(text: str, chars: int) -> str:
    """Clip a report's middle, since it opens with what was done and ends with what is left."""
    if len(text) <= chars:
        return text
    start = start_after(text, len(text) - chars // 2, len(text))
    return f"{clip(text, chars // 2)} {text[start:]}"


# ---- At a prompt -------------------------------------------------------------------------------

# These were tuned on two of the three repositories of docs/results.md.
RARE_SESSIONS = 3  # an identifier that occurs in more sessions points to none of them
PASSAGE_COVERAGE = 0.5  # the share of the prompt's weight that a passage must have
REPORT_COVERAGE = 0.3  # the same for a turn's closing reply, at a session's first prompt
LEAST_SHARED = 3.0  # the least shared weight, in units of a word that only one passage has
USED_WORD = 0.5  # the weight of a word that this session has used, which is about its own work
RECURRING = 2  # a prompt that this many conversations have had gets nothing

_PSEUDO_PASSAGES = 20  # added to the count for IDF, since among only a few no word is rare
_TYPED_CHARS = 600  # of a prompt. What comes later is mostly pasted
_PASSAGE_CHARS = 600
_CANDIDATES = 30
_IDENTIFIER_NAME = re.compile(  # not a file's name, since the agent will read the file itself
    r"(?<![\w./:@-])(?:[A-Za-z]\w+_\w+|[a-z]+[A-Z]\w+)(?![\w/:-]|\.\w)"
)


def at_prompt(
    tables: UserTables,
    request: str,
    session: str | None,
    is_unseen: Wanted,
    branch: str | None,
    now: datetime,
) -> Injection:
    """One earlier exchange, if it shares a rare name or enough IDF weight with the prompt."""
    index = CachedIndex(tables)
    request = re.sub(r"\A/\S+", "", request).strip()  # a command's name says nothing of its subject
    found = _by_name(index, request, session, now) or _by_match(index, request, session, now)
    if found is None or _recurs(tables, request):
        return Injection()
    passages = list(filter(is_unseen, _passages_for(index, found)))
    if not any(record.address == found.address or record.voice == "reply" for record in passages):
        return Injection()
    draft = PromptDraft(index, PROMPT_TOKENS, estimate_tokens, now, _PASSAGE_HEADING, branch, False)
    draft.fill(passages, PROMPT_TOKENS)
    return _injection_of(draft, "a passage of an earlier session")


def _recurs(tables: UserTables, request: str) -> bool:
    text_id = Record(clip(request, _PASSAGE_CHARS), "person", "", "").text_id or 0
    return len({record.thread for record in tables.with_text_ids([text_id])}) >= RECURRING


def _by_name(index: CachedIndex, request: str, session: str | None, now: datetime) -> Record | None:
    """The newest mention of the prompt's rarest identifier that is new to this session."""
    best: list[tuple[int, int, Record]] = []
    for name in dict.fromkeys(_IDENTIFIER_NAME.findall(request[:_TYPED_CHARS])):
        postings = index.postings([term for term in terms_in(name) if term.isalnum()]).values()
        passage_ids = [
            {posting.passage_id for posting in index.newest(each, None)} for each in postings
        ]
        newest = sorted(set.intersection(*passage_ids) if passage_ids else ())[-MOST_PASSAGES:]
        naming = [r for r in index.records(newest) if name in r.text and r.is_current(now)]
        threads = {record.conversation for record in naming}
        if naming and session not in threads and len(threads) <= RARE_SESSIONS:
            best.append((len(threads), -len(name), max(naming, key=attrgetter("order"))))
    return min(best, key=lambda entry: entry[:2])[2] if best else None


def _by_match(
    index: CachedIndex, request: str, session: str | None, now: datetime
) -> Record | None:
    """The finding or the instruction that has most of the prompt's weight, if that is enough."""
    ranking = Relevance(index, re.sub(r"\S*/\S*", "", request), None, now)
    postings = index.postings(without_prefix_terms(ranking.weights))
    among = index.tables.user.passages + _PSEUDO_PASSAGES
    weights = {term: rarity(found.total, among) for term, found in postings.items() if found.total}
    # A word that no passage has counts as much as the rarest one that some passage has.
    unknown_weight = (len(postings) - len(weights)) * max(weights.values(), default=0)
    total_weight = sum(weights.values()) + unknown_weight
    current = index.tables.passage_ids_of(session)
    for term in weights:
        if any(posting.passage_id in current for posting in postings[term].newest(MOST_PASSAGES)):
            weights[term] *= USED_WORD
    is_first_prompt = not current
    coverage = REPORT_COVERAGE if is_first_prompt else PASSAGE_COVERAGE
    least = max(LEAST_SHARED * rarity(1, among), coverage * total_weight)
    if sum(weights.values()) < least:
        return None
    candidates = [
        Scored(sum(weight for term, weight in weights.items() if term in record.terms), record)
        for _, record in ranking.ranked(_CANDIDATES)[: 2 * _CANDIDATES]
        if record.passage_id not in current and not _is_mere_request(record)
    ]
    for shared, record in best_first(candidates):
        if shared < least:
            break
        if shared >= PASSAGE_COVERAGE * total_weight or _is_in_report(index, record):
            return record
    return None


def _is_mere_request(record: Record) -> bool:
    """Whether it is only an earlier request, which tells the agent nothing."""
    is_asked = record.role == "user" and record.conversation is not None
    return is_asked and record.answers is None and not record.rule_strength


def _exchange_of(index: CachedIndex, record: Record) -> list[Record]:
    exchanges = exchanges_in(index.of_thread(record.thread))
    return next(each for each in exchanges if any(r.address == record.address for r in each))


def _report_of(exchange: list[Record]) -> list[Record]:
    """The reply that closed the turn."""
    replies = [record for record in exchange if record.voice == "reply"]
    return [record for record in replies if record.first_passage_id == replies[-1].first_passage_id]


def _is_in_report(index: CachedIndex, record: Record) -> bool:
    return any(each.address == record.address for each in _report_of(_exchange_of(index, record)))


def _passages_for(index: CachedIndex, found: Record) -> list[Record]:
    """What was asked, the passage itself, and the report."""
    exchange = _exchange_of(index, found)
    rest = [_clipped(record, _PASSAGE_CHARS) for record in (found, *_report_of(exchange))]
    return [_clipped(exchange[0], _ASKED_CHARS), *rest]


def _clipped(record: Record, chars: int) -> Record:
    text = clip(on_one_line(record.text), chars)
    return replace(record, text=text, tokens=estimate_tokens(text))
