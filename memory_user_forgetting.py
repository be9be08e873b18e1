"""Erase records with their quotes, keep them from coming back, and hold a memory within its cap."""

from __future__ import annotations

import math
import re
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
)
from memory_user_search import CachedIndex, revisions_of
from memory_user_tables import UserTables

__all__: list[str] = []  # for the library's own use

TermWeights = dict[str, float]  # for one erased or private text, how much each term reveals of it

ERASED = "[…]"
_LEAST_QUOTE_CHARS = 12
_FEW_TERMS = 4
_IN_QUOTES = re.compile(r"""["“«「][^"“”«»「」\n]{8,}["”»」]""")

# ---- Forgetting --------------------------------------------------------------------------------


def forget_with_quotes(tables: UserTables, records: Collection[Record]) -> None:
    """What quotes one of them word for word loses the quote, and keeps its other words."""
    index, gone = CachedIndex(tables), {record.address for record in records}
    quoted = [record for record in records if len(record.text) >= _LEAST_QUOTE_CHARS]
    index.postings({term for record in quoted for term in record.terms})  # in one query
    texts: dict[Record, str] = {}
    for record in quoted:
        quote = _pattern_of(record.text)
        for other in index.records(_places_with_all(index, record)):
            if other.address not in gone and record.project in (None, other.project):
                text, times = re.subn(quote, ERASED, texts.get(other, other.text))
                if times:
                    texts[other] = text
    rests = [replace(old, text=text) for old, text in texts.items() if re.search(r"\w", text)]
    tables.forget([*records, *texts], rests)


def _pattern_of(text: str) -> str:
    words = map(re.escape, text.rstrip(".!?。").split())
    return r"(?i)(?<![a-z\d])" + r"\s+".join(words) + r"(?![a-z\d])"


def _places_with_all(index: CachedIndex, record: Record) -> set[int]:
    """A word's start is indexed only outside English, so a quote need not have it."""
    postings = index.postings([term for term in record.terms if not term.endswith("*")]).values()
    rarest = sorted(postings, key=lambda found: found.total)[:2]
    passage_ids = [{posting.passage_id for posting in found.newest()} for found in rarest]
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
    if options.source != "text" and just_forgotten:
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
    """Those that were forgotten, and come again by another route. They may still be said anew.

    With no `source`, it is not known when they were said.
    """
    until: dict[int, float] = {}
    digests = {record: tombstone_hash(record.text) for record in records if is_distinctive(record)}
    for gone in tables.tombstones(digests.values()):
        last = gone.said
        if source in (None, "undated log"):
            last = math.inf
        elif source == "log":
            last = max(gone.said, gone.forgotten)
        until[gone.digest] = max(last, until.get(gone.digest, last))
    return {
        record for record, digest in digests.items() if record.at <= until.get(digest, -math.inf)
    }


def erase_quotes(tables: UserTables, records: Iterable[Record]) -> None:
    """Take what was forgotten out of new records that have it between quotation marks."""
    quotes = [
        (record, quote, {tombstone_hash(quote[1:-1].rstrip(".") + end) for end in ("", ".")})
        for record in records
        for quote in _IN_QUOTES.findall(record.text)
    ]
    gone = {each.digest for each in tables.tombstones(m for *_, digests in quotes for m in digests)}
    for record, quote, digests in quotes:
        if digests & gone:
            record.rewrite(record.text.replace(quote, f"{quote[0]}{ERASED}{quote[-1]}"))


def rare_words(tables: UserTables, records: Iterable[Record]) -> list[dict[str, float]]:
    """For each record that was just forgotten, how much each of its words gives away.

    Among a few passages no word is rare, so its length counts too.
    """
    index, found = CachedIndex(tables), []
    for record in records:
        weights = index.weights([term for term in record.terms if not term.endswith("*")])
        found.append({term: weight * len(term) ** 2 for term, weight in weights.items()})
    return list(filter(None, found))


def reveals(record: Record, forgotten: Iterable[dict[str, float]]) -> bool:
    def share(weights: dict[str, float]) -> float:
        return sum(n for term, n in weights.items() if term in record.terms) / sum(weights.values())

    return any(2 * share(weights) >= 1 for weights in forgotten)


def without_forgotten(record: Record, forgotten: Collection[dict[str, float]]) -> str:
    """What may be stored of it. A long sentence that shares one word loses only that word."""
    repeated = [weights for weights in forgotten if reveals(record, [weights])]
    if not repeated:
        return record.text
    shared = {term for weights in repeated for term in weights if term in record.terms}
    if len(shared) > 1 or len(record.terms) <= _FEW_TERMS:
        return ""
    return re.sub(r"\w+", lambda w: ERASED if shared & set(terms_in(w[0])) else w[0], record.text)


def without_private_echoes(records: list[Record], secrets: Iterable[str]) -> list[Record]:
    """A reply may repeat a private text in its own words, where no mask would find it."""
    if not any(record.voice == "reply" for record in records):
        return records
    texts = [secret[slice(*span)] for secret in secrets for span in sentences(secret)]
    private = [
        {term: float(len(term) ** 2) for term in terms_in(text) if not term.endswith("*")}
        for text in texts
        if " " in text
    ]
    private = [weights for weights in private if len(weights) > 1]
    return [r for r in records if not reveals(r, private)]


# ---- The cap -----------------------------------------------------------------------------------

_EVICTED_AT_ONCE, _GUARDED_RULES = 200, 30


def evict(tables: UserTables, max_tokens: int) -> set[Address]:
    """Remove the weakest records in view until the rest fit, and give their addresses."""
    gone = set[Address]()
    if tables.user.tokens <= max_tokens:
        return gone
    now, reach = utc_now(), _EVICTED_AT_ONCE
    revisions = revisions_of(CachedIndex(tables), tables.rules(_GUARDED_RULES))
    revised = {later.address: rule for rule, found in revisions.items() for later in found}

    def rank(record: Record) -> float:
        """What may revise a rule leaves only after it."""
        rule = revised.get(record.address)
        if rule and rule.address not in gone:
            return math.nextafter(max(rule.rule_strength, record.rule_strength), math.inf)
        return record.rule_strength

    while (excess := tables.tokens_in_view() - max_tokens) > 0:
        weakest = tables.weakest(reach + len(revised), in_utc(now))
        weakest.sort(key=lambda record: rank(record) * record.is_current(now))
        may_go = [
            record
            for record in weakest
            if record.rule_strength < PINNED or not record.is_current(now)
        ]
        chosen = _first_to_go(tables, may_go[:reach], excess)
        if not chosen and len(weakest) < reach:
            need = f"the pinned memories need {tables.tokens_in_view()} tokens"
            raise ValueError(f"{need}, and max_tokens is {max_tokens}")
        reach *= 1 if chosen else 2
        tables.remove(chosen)
        gone.update(record.address for record in chosen)
    return gone


def _first_to_go(tables: UserTables, weakest: list[Record], excess: int) -> list[Record]:
    """A message's opening tells whose words the rest are, so it goes last."""
    rests = {record.passage_id: set[Address]() for record in weakest if record.opens_message}
    for record in tables.in_passages(rests):
        if record.part and record.is_statement and record.rule_strength < PINNED:
            rests[record.passage_id].add(record.address)
    chosen, waiting = [], {}
    for record in weakest:
        if excess <= 0:
            break
        rest = rests.get(record.passage_id, set())
        rest.discard(record.address)
        if record.opens_message and rest:
            waiting[record.passage_id] = record
            continue
        leaving = [record]
        if not rest and record.passage_id in waiting:
            leaving.append(waiting.pop(record.passage_id))
        chosen += leaving
        excess -= sum(each.tokens for each in leaving)
    return chosen
