"""Erase records and their quotes, keep them from being stored again, and evict down to a cap."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain

from memory_engine import sentences
from memory_user_ingest import RecordsByTurn, exchanges_of, share_slot
from memory_user_progress import AddOptions, Delta, Source
from memory_user_records import (
    PINNED,
    Address,
    Record,
    fingerprint,
    in_utc,
    terms_in,
    tombstone_hash,
    utc_now,
    without_prefix_terms,
)
from memory_user_search import CachedIndex, revisions_of
from memory_user_tables import UserTables

__all__: list[str] = []  # for the library's own use

TermWeights = dict[str, float]  # for one erased or private text, how much each term reveals of it

ERASED = "[…]"
_LEAST_QUOTE_CHARS = 12
_NAMES_AND_NUMBERS = re.compile(r"\b(?:[A-Z][a-z]{2,}|\d[\d,.]{2,}\d)\b").findall
_NEARLY_ALL = 0.65  # of a forgotten text's weight
_FEW_TERMS = 4
_IN_QUOTES = re.compile(r"""["“«「][^"“”«»「」\n]{8,}["”»」]""")

# ---- Forgetting --------------------------------------------------------------------------------


def forget_with_quotes(tables: UserTables, records: Collection[Record]) -> None:
    """Erase records, and cut their word-for-word quotes out of other records."""
    index = CachedIndex(tables)
    erased = {record.address for record in records}
    quotable = [record for record in records if len(record.text) >= _LEAST_QUOTE_CHARS]
    index.postings({term for record in quotable for term in record.terms})  # in one query
    texts: dict[Record, str] = {}
    for record in quotable:
        quote = _pattern_of(record.text)
        for other in index.records(_passages_that_may_quote(index, record)):
            if other.address not in erased and record.project in (None, other.project):
                text, count = re.subn(quote, ERASED, texts.get(other, other.text))
                if count:
                    texts[other] = text
    redacted = [replace(old, text=text) for old, text in texts.items() if re.search(r"\w", text)]
    tables.forget([*records, *texts], redacted)


def _pattern_of(text: str) -> str:
    words = map(re.escape, text.rstrip(".!?。").split())
    return r"(?i)(?<![a-z\d])" + r"\s+".join(words) + r"(?![a-z\d])"


def _passages_that_may_quote(index: CachedIndex, record: Record) -> set[int]:
    """Those with its two rarest words. Prefix terms are no guide, since English text has none."""
    lists = index.postings(without_prefix_terms(record.terms)).values()
    rarest = sorted(lists, key=lambda postings: postings.total)[:2]
    passage_ids = [{posting.passage_id for posting in postings.newest()} for postings in rarest]
    return set.intersection(*passage_ids) if passage_ids else set()


def retract(tables: UserTables, delta: Delta, options: AddOptions) -> bool:
    """Remove rewound turns, and the stored start of an exchange in which the model now forgets.

    Return whether there was such a start.
    """
    if options.rewound:
        rewound = set(map(fingerprint, options.rewound))
        stored = _conversation_so_far(tables, delta)
        tables.remove([r for r in stored if r.message in rewound and r.rule_strength < PINNED])
    start = delta.progress.exchange
    if start < 0 or not any(turn.forgets for turn in exchanges_of(delta.turns)[0]):
        return False
    stored = _conversation_so_far(tables, delta)
    begun = [r for r in stored if r.passage_id >= start and r.rule_strength < PINNED]
    tables.forget([record for record in begun if record.slot is None])
    return bool(begun)


def _conversation_so_far(tables: UserTables, delta: Delta) -> list[Record]:
    """Schema 1 stored no conversation ids, so the fallback is the session of the last record."""
    found = tables.of_thread((tables.project, delta.conversation)) if delta.conversation else []
    if found:
        return found
    last = tables.in_passages([delta.progress.passage_id])
    return tables.of_thread(last[0].thread) if last else []


# ---- Keeping forgotten text out of new records -------------------------------------------------


def drop_forgotten(
    tables: UserTables,
    messages: RecordsByTurn,
    delta: Delta,
    options: AddOptions,
    just_forgotten: Collection[TermWeights],
) -> None:
    """Remove from `messages` whatever would bring back a forgotten or replaced text."""
    if options.is_single or (options.source == "text" and delta.conversation is None):
        return
    records = list(chain(*messages.values()))
    *earlier, newest = exchanges_of(delta.turns)
    dropped = set[Record]()
    if options.source != "run":
        dropped |= tombstoned(tables, records, options.source)
    if options.source == "messages" and not (delta.conversation or options.is_timed):
        undated = [record for turn in chain(*earlier) for record in messages.get(turn, ())]
        dropped |= tombstoned(tables, undated, None)
    if options.source != "text" and just_forgotten and not options.pinned:
        for turn in newest:
            for record in messages.get(turn, ()):
                record.rewrite(without_forgotten(record, just_forgotten))
                if not record.text:
                    dropped.add(record)
    dropped |= _reconcile_repeats(tables, messages, delta)
    for turn, of_turn in messages.items():
        messages[turn] = [record for record in of_turn if record not in dropped]
    erase_quotes(tables, records)


def _reconcile_repeats(tables: UserTables, messages: RecordsByTurn, delta: Delta) -> set[Record]:
    """For a history that may be added again, return the records forgotten or replaced since.

    A restated record joins the slot of its stored copy, and is dated no later than the
    conversation's last turn.
    """
    repeated = [record for turn in delta.repeated for record in messages.get(turn, ())]
    if not repeated:
        return set()
    stored = _conversation_so_far(tables, delta)
    same_text = tables.with_text_ids(record.text_id for record in repeated if record.text_id)
    current = {record.text for record in (*stored, *same_text) if record.layer != "replaced"}
    copies = [record for record in stored if record.layer == "top"]
    restated = [records for turn, records in messages.items() if turn in delta.restated]
    for record in chain(*restated):
        copy = next((old for old in copies if old.text == record.text), None)
        if copy:
            copies.remove(copy)
            share_slot(tables, record, copy)
        if delta.progress.at is not None:
            record.redate(min(record.at, delta.progress.at))
    return {record for record in repeated if record.text not in current and is_distinctive(record)}


def is_distinctive(record: Record) -> bool:
    """Whether its text identifies it. One "Yes." is not the same as another."""
    return " " in record.text or len(record.text) > 8


def tombstoned(
    tables: UserTables, records: Collection[Record], source: Source | None
) -> set[Record]:
    """The records that are copies of forgotten ones. The same words said later are no copy.

    With no `source`, the records' times are unknown.
    """
    hashes = {record: tombstone_hash(record.text) for record in records if is_distinctive(record)}
    blocked_until = defaultdict[int, float](lambda: -math.inf)
    for tombstone in tables.tombstones(hashes.values()):
        until = tombstone.said
        if source in (None, "undated log"):
            until = math.inf
        elif source == "log":
            until = max(tombstone.said, tombstone.forgotten)
        blocked_until[tombstone.digest] = max(until, blocked_until[tombstone.digest])
    return {record for record, digest in hashes.items() if record.at <= blocked_until[digest]}


def erase_quotes(tables: UserTables, records: Iterable[Record]) -> None:
    """Cut forgotten texts out of new records that have them between quotation marks."""
    quotes = []
    for record in records:
        for quote in _IN_QUOTES.findall(record.text):
            text = quote[1:-1].rstrip(".")
            quotes.append((record, quote, {tombstone_hash(text), tombstone_hash(f"{text}.")}))
    tombstones = tables.tombstones(digest for *_, hashes in quotes for digest in hashes)
    forgotten = {tombstone.digest for tombstone in tombstones}
    for record, quote, hashes in quotes:
        if hashes & forgotten:
            record.rewrite(record.text.replace(quote, f"{quote[0]}{ERASED}{quote[-1]}"))


def rare_words(tables: UserTables, records: Iterable[Record]) -> list[TermWeights]:
    """Weigh each record's terms by IDF, and by length, since IDF says little in a small memory."""
    index = CachedIndex(tables)
    found = []
    for record in records:
        weights = index.weights(without_prefix_terms(record.terms))
        if weights:
            found.append({term: weight * len(term) ** 2 for term, weight in weights.items()})
    return found


def _shared_weight(record: Record, weights: TermWeights) -> float:
    """The share of a text's weight that the record has."""
    shared = sum(weight for term, weight in weights.items() if term in record.terms)
    return shared / sum(weights.values())


def reveals(record: Record, weights: TermWeights) -> bool:
    return 2 * _shared_weight(record, weights) >= 1


def _is_replacement(record: Record, weights: TermWeights) -> bool:
    """Whether the user says another value, as "allergic to penicillin" for "allergic to nuts".

    It lacks a part of the forgotten text, and its clause goes on in new words. A request to forget
    quotes nearly all of the text, after words of its own.
    """
    if not record.is_statement or weights.keys() <= record.terms.keys():
        return False
    clauses = [without_prefix_terms(terms_in(each)) for each in re.split(", |; ", record.text)]
    sharing = [terms for terms in clauses if not weights.keys().isdisjoint(terms)]
    if not sharing or sharing[-1][-1] in weights:
        return False
    return sharing[0][0] in weights or _shared_weight(record, weights) < _NEARLY_ALL


def without_forgotten(record: Record, forgotten: Collection[TermWeights]) -> str:
    """The text to store: none if it reveals a forgotten one, unless one word can be cut instead."""
    revealed = [weights for weights in forgotten if reveals(record, weights)]
    revealed = [weights for weights in revealed if not _is_replacement(record, weights)]
    if not revealed:
        return record.text
    shared = {term for weights in revealed for term in weights if term in record.terms}
    if len(shared) > 1 or len(record.terms) <= _FEW_TERMS:
        return ""
    return re.sub(r"\w+", lambda w: ERASED if shared & set(terms_in(w[0])) else w[0], record.text)


def without_private_echoes(records: list[Record], secrets: Iterable[str]) -> list[Record]:
    """Drop the parts of a reply that paraphrase a private text, or have its names or numbers."""
    if not any(record.voice == "reply" for record in records):
        return records
    texts = [secret[slice(*span)] for secret in secrets for span in sentences(secret)]
    for text in texts:
        terms = without_prefix_terms(terms_in(text))
        if " " in text and len(terms) > 1:
            weights = {term: float(len(term) ** 2) for term in terms}
            names = set(filter(terms_in, _NAMES_AND_NUMBERS(text)))  # "The" has no term
            records = [record for record in records if not reveals(record, weights)]
            records = [r for r in records if names.isdisjoint(_NAMES_AND_NUMBERS(r.text))]
    return records


# ---- Eviction ----------------------------------------------------------------------------------

_EVICTED_AT_ONCE = 200
_GUARDED_RULES = 30  # this many of the strongest rules are never left without their revisions


def evict(tables: UserTables, max_tokens: int) -> set[Address]:
    """Remove the weakest records in view until the rest fit, and return their addresses."""
    evicted = set[Address]()
    if tables.user.tokens <= max_tokens:
        return evicted
    now = utc_now()
    revisions = revisions_of(CachedIndex(tables), tables.rules(_GUARDED_RULES))
    revised_rule = {later.address: rule for rule, found in revisions.items() for later in found}

    def rank(record: Record) -> float:
        if not record.is_current(now):
            return 0
        rule = revised_rule.get(record.address)
        if rule and rule.address not in evicted:  # a revision must outlast the rule that it revises
            return math.nextafter(max(rule.rule_strength, record.rule_strength), math.inf)
        return record.rule_strength

    batch = _EVICTED_AT_ONCE
    while (excess := tables.tokens_in_view() - max_tokens) > 0:
        weakest = sorted(tables.weakest(batch + len(revised_rule), in_utc(now)), key=rank)
        evictable = [r for r in weakest if r.rule_strength < PINNED or not r.is_current(now)]
        victims = _victims(tables, evictable[:batch], excess)
        if not victims:
            if len(weakest) < batch:
                need = f"the pinned memories need {tables.tokens_in_view()} tokens"
                raise ValueError(f"{need}, and max_tokens is {max_tokens}")
            batch *= 2
        tables.remove(victims)
        evicted.update(record.address for record in victims)
    return evicted


def _victims(tables: UserTables, weakest: list[Record], excess: int) -> list[Record]:
    """Choose records that free `excess` tokens.

    A message's opening shows whose words the rest are, so it is evicted only after them.
    """
    followers = {record.passage_id: set[Address]() for record in weakest if record.opens_message}
    for record in tables.in_passages(followers):
        if record.part and record.is_statement and record.rule_strength < PINNED:
            followers[record.passage_id].add(record.address)
    victims = []
    deferred = {}  # openings, by passage id
    for record in weakest:
        if excess <= 0:
            break
        remaining = followers.get(record.passage_id, set())
        remaining.discard(record.address)
        if record.opens_message and remaining:
            deferred[record.passage_id] = record
            continue
        leaving = [record]
        if not remaining and record.passage_id in deferred:
            leaving.append(deferred.pop(record.passage_id))
        victims += leaving
        excess -= sum(each.tokens for each in leaving)
    return victims
