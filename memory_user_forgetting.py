"""Erase records with their quotes, keep them from coming back, and hold a memory within its cap."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from memory_engine import sentences
from memory_user_progress import Source
from memory_user_records import PINNED, Address, Record, in_utc, read_time, terms_in, tombstone_of
from memory_user_search import CachedIndex, revisions_of
from memory_user_tables import UserTables

__all__: list[str] = []  # for the library's own use

ERASED = "[…]"
_LEAST_QUOTE_CHARS, _FEW_TERMS = 12, 4
_IN_QUOTES = re.compile(r"""["“«「][^"“”«»「」\n]{8,}["”»」]""")

# ---- Forgetting --------------------------------------------------------------------------------


def forget_with_quotes(tables: UserTables, records: Collection[Record]) -> None:
    """What quotes one of them word for word loses the quote, and keeps its other words."""
    reader, gone = CachedIndex(tables), {record.address for record in records}
    quoted = [record for record in records if len(record.text) >= _LEAST_QUOTE_CHARS]
    reader.holders({term for record in quoted for term in record.terms})  # in one query
    texts: dict[Record, str] = {}
    for record in quoted:
        quote = _pattern_of(record.text)
        for other in reader.records(_places_with_all(reader, record)):
            if other.address not in gone and record.project in (None, other.project):
                text, times = re.subn(quote, ERASED, texts.get(other, other.text))
                if times:
                    texts[other] = text
    rests = [replace(old, text=text) for old, text in texts.items() if re.search(r"\w", text)]
    tables.forget([*records, *texts], rests)


def _pattern_of(text: str) -> str:
    words = map(re.escape, text.rstrip(".!?。").split())
    return r"(?i)(?<![a-z\d])" + r"\s+".join(words) + r"(?![a-z\d])"


def _places_with_all(reader: CachedIndex, record: Record) -> set[int]:
    """A word's start is indexed only outside English, so a quote need not have it."""
    holders = reader.holders([term for term in record.terms if not term.endswith("*")]).values()
    rarest = sorted(holders, key=lambda found: found.total)[:2]
    places = [{posting.place for posting in found.newest()} for found in rarest]
    return set.intersection(*places) if places else set()


def is_telling(record: Record) -> bool:
    """One "Yes." is not the same as another."""
    return " " in record.text or len(record.text) > 8


def come_back(
    tables: UserTables, records: Collection[Record], source: Source | None
) -> set[Record]:
    """Those that were forgotten, and come again by another route. They may still be said anew.

    With no `source`, it is not known when they were said.
    """
    until: dict[int, float] = {}
    marks = {record: tombstone_of(record.text) for record in records if is_telling(record)}
    for gone in tables.forgotten(marks.values()):
        last = gone.said
        if source in (None, "undated log"):
            last = math.inf
        elif source == "log":
            last = max(gone.said, gone.forgotten)
        until[gone.mark] = max(last, until.get(gone.mark, last))
    return {record for record, mark in marks.items() if record.at <= until.get(mark, -math.inf)}


def erase_quotes(tables: UserTables, records: Iterable[Record]) -> None:
    """Take what was forgotten out of new records that have it between quotation marks."""
    quotes = [
        (record, quote, {tombstone_of(quote[1:-1].rstrip(".") + end) for end in ("", ".")})
        for record in records
        for quote in _IN_QUOTES.findall(record.text)
    ]
    gone = {each.mark for each in tables.forgotten(m for *_, marks in quotes for m in marks)}
    for record, quote, marks in quotes:
        if marks & gone:
            record.rewrite(record.text.replace(quote, f"{quote[0]}{ERASED}{quote[-1]}"))


def rare_words(tables: UserTables, records: Iterable[Record]) -> list[dict[str, float]]:
    """For each record that was just forgotten, how much each of its words gives away.

    Among a few passages no word is rare, so its length counts too.
    """
    reader, found = CachedIndex(tables), []
    for record in records:
        weights = reader.weights([term for term in record.terms if not term.endswith("*")])
        found.append({term: weight * len(term) ** 2 for term, weight in weights.items()})
    return list(filter(None, found))


def gives_away(record: Record, forgotten: Iterable[dict[str, float]]) -> bool:
    def share(weights: dict[str, float]) -> float:
        return sum(n for term, n in weights.items() if term in record.terms) / sum(weights.values())

    return any(2 * share(weights) >= 1 for weights in forgotten)


def without_forgotten(record: Record, forgotten: Collection[dict[str, float]]) -> str:
    """What may be stored of it. A long sentence that shares one word loses only that word."""
    repeated = [weights for weights in forgotten if gives_away(record, [weights])]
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
    return [r for r in records if not gives_away(r, private)]


# ---- The cap -----------------------------------------------------------------------------------

_EVICTED_AT_ONCE, _GUARDED_RULES = 200, 30


def evict(tables: UserTables, max_tokens: int) -> set[Address]:
    """Remove the weakest records in view until the rest fit, and give their addresses."""
    gone = set[Address]()
    if tables.user.tokens <= max_tokens:
        return gone
    now, reach = read_time("time", None), _EVICTED_AT_ONCE
    revisions = revisions_of(CachedIndex(tables), tables.rules(_GUARDED_RULES))
    revised = {later.address: rule for rule, found in revisions.items() for later in found}

    def rank(record: Record) -> float:
        """What may revise a rule leaves only after it."""
        rule = revised.get(record.address)
        if rule and rule.address not in gone:
            return math.nextafter(max(rule.standing, record.standing), math.inf)
        return record.standing

    while (excess := tables.tokens_in_view() - max_tokens) > 0:
        weakest = tables.weakest(reach + len(revised), in_utc(now))
        weakest.sort(key=lambda record: rank(record) * record.holds(now))
        may_go = [record for record in weakest if record.standing < PINNED or not record.holds(now)]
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
    rests = {record.place: set[Address]() for record in weakest if record.opens_message}
    for record in tables.at_places(rests):
        if record.part and record.is_statement and record.standing < PINNED:
            rests[record.place].add(record.address)
    chosen, waiting = [], {}
    for record in weakest:
        if excess <= 0:
            break
        rest = rests.get(record.place, set())
        rest.discard(record.address)
        if record.opens_message and rest:
            waiting[record.place] = record
            continue
        leaving = [record]
        if not rest and record.place in waiting:
            leaving.append(waiting.pop(record.place))
        chosen += leaving
        excess -= sum(each.tokens for each in leaving)
    return chosen
