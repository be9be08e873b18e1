"""The tier that lists values: those most likely to be needed, and never one that was replaced."""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import memory_fit_tuning as tuning
from memory_fit_draft import Draft
from memory_fit_ghosts import Action, Detail, Ghost, Mention, Quote
from memory_fit_spine import add_each
from memory_fit_values import Fact

__all__: list[str] = []  # for the library's own use

_IS_SLIGHT = re.compile(r"^.{0,2}$|\d:\d\d").search  # tiny values and clock times are seldom needed
_IS_PLAIN_WORDS = re.compile(r"[a-z ]+").fullmatch
_HAS_LETTER_AND_DIGIT = re.compile(r"[A-Za-z].*\d|\d.*[A-Za-z]").search
_IS_PLACE = re.compile(r"/.*\.[a-z]{1,5}$|://").search  # a file or an address
_MOST_SIGHTINGS = 6


class _Sighting(NamedTuple):
    """A line on which a value can be shown."""

    group: int
    ghost: Action | Mention
    fact: Fact


@dataclass(slots=True)
class _Value:
    last_seen: int
    life: int = 0
    sightings: list[_Sighting] = field(default_factory=list)  # newest first


def _is_replaced(fact: Fact, is_change: bool, later: Iterable[Action]) -> bool:
    """Whether later calls about the same thing gave its field only other values."""
    texts = [action.fields[fact.key] for action in later if fact.key in action.fields]
    if not texts or any(fact.text in given for given in texts):
        return False
    return not (is_change and _HAS_LETTER_AND_DIGIT(fact.value))  # two changes may make two ids


def _is_passing_name(sightings: list[_Sighting]) -> bool:
    """Whether it is a name in code that came up too seldom to matter to the work."""
    _, ghost, fact = sightings[0]
    is_name = (
        isinstance(ghost, Action) and ghost.is_code and fact.is_bare and not _IS_PLACE(fact.value)
    )
    return is_name and len({seen.group for seen in sightings}) < tuning.NAME_SIGHTINGS


class _Ranking:
    """Goes through a history newest first, until it has seen more values than can be shown."""

    def __init__(self, draft: Draft) -> None:
        self._history = history = draft.history
        self._values: dict[object, _Value] = {}
        self._later: defaultdict[str, deque[Action]] = defaultdict(  # the calls about each subject
            lambda: deque(maxlen=tuning.PATIENCE)
        )
        self._stale: set[str] = set()
        self._reads: set[str] = set()
        self._changed: set[str] = set()  # files
        horizon, enough = -1, math.inf
        for k in range(history.last, -1, -1):
            if k not in draft.shown and horizon < 0:
                horizon = max(0, k - tuning.GIVEN_LIFE)
                enough = len(self._values) + draft.free / tuning.VALUE_TOKENS
            if k < horizon and (len(self._values) > enough or k < horizon - draft.free):
                break
            for action in reversed(history.digests[k].actions):
                self._see_action(k, action)
            for mention in history.digests[k].mentions:
                self._see_mention(k, mention)

    def ranked(self) -> Iterator[list[_Sighting]]:
        """For each value, strongest first, the places where it could be shown."""
        for value in sorted(self._values.values(), key=lambda v: -v.last_seen - v.life):
            if value.sightings and _is_passing_name(value.sightings):
                continue
            owned = [seen for seen in value.sightings if isinstance(seen.ghost, Action)]
            if owned or (value.sightings and value.sightings[0].fact.value not in self._stale):
                yield owned or value.sightings

    def _see_mention(self, k: int, mention: Mention) -> None:
        is_user = bool(self._history.groups[k].words)
        shows = bool(mention.found) and not (is_user and self._history.corrections(k))
        for fact in mention.found:
            life = tuning.GIVEN_LIFE if is_user else tuning.NAME_LIFE
            self._see(_Sighting(k, mention, fact), life, shows)

    def _see_action(self, k: int, action: Action) -> None:
        if action.is_recall:  # what was fetched is in use, and keeps its first owner
            for fact in action.found:
                self._see(_Sighting(k, action, fact), tuning.GIVEN_LIFE, shows=False)
        elif action.kind not in ("latest", "chore", "speech"):
            self._see_result(k, action)
            for fact in action.given:
                is_search = action.kind == "read" and _IS_PLAIN_WORDS(fact.value)
                life = tuning.NAME_LIFE if is_search else tuning.GIVEN_LIFE
                self._see(_Sighting(k, action, fact), life, shows=True)
        if action.has_changed:
            self._changed.update(action.intent.files)

    def _see_result(self, k: int, action: Action) -> None:
        intent, is_change = action.intent, action.kind == "change"
        is_old = not is_change and not self._changed.isdisjoint(self._history.aliases(action))
        if action.kind in ("read", "check") and not action.outcome.failed:
            call = f"{intent.head} {intent.arguments}"
            is_old = is_old or call in self._reads
            self._reads.add(call)
        subject = " ".join(intent.subjects) or intent.head
        later = self._later[subject]
        for fact in action.found:
            is_stale = fact.key and (is_old or (later and _is_replaced(fact, is_change, later)))
            if is_stale:
                self._stale.add(fact.value)
            life = tuning.IDENTIFIER_LIFE if fact.is_identifier else tuning.RETURNED_LIFE
            self._see(_Sighting(k, action, fact), life, shows=not is_stale)
        if not action.outcome.failed:
            for name in {subject, *intent.subjects} if is_change else {subject}:
                self._later[name].append(action)

    def _see(self, sighting: _Sighting, life: int, shows: bool) -> None:
        k, ghost, fact = sighting
        name: object = fact.value
        if _IS_SLIGHT(fact.value):  # such a value tells something only of its own record
            name, life = (ghost, fact.record, fact.key), tuning.SLIGHT_LIFE
        value = self._values.get(name) or self._values.setdefault(name, _Value(k))
        value.life = max(value.life, life)
        if shows and len(value.sightings) < _MOST_SIGHTINGS:
            value.sightings.append(sighting)


def list_values(draft: Draft) -> None:
    """Values that are out of sight, by how lately they were seen and how they were used."""
    if draft.free > tuning.LINE_TOKENS:
        visible = _visible_values(draft)
        add_each(_list(draft, sightings, visible) for sightings in _Ranking(draft).ranked())


def _list(draft: Draft, sightings: list[_Sighting], visible: set[str]) -> bool:
    """Put a value on a line that is there already, if it can be. False if there is no room."""
    value = sightings[0].fact.value
    if value in visible and not _IS_SLIGHT(value):
        return True
    hidden = [seen for seen in sightings if seen.group not in draft.shown]
    for k, ghost, fact in sorted(hidden, key=lambda seen: not draft.has(seen.group, seen.ghost)):
        listed = draft.lines.get(k, {}).get(ghost, [])
        if fact in listed or not sightings[0].ghost.may_show(sightings[0].fact):
            return True
        if fact.is_bare and sum(other.is_bare for other in listed) >= tuning.MOST_NAMES:
            continue
        if not draft.add_value(k, ghost, fact):
            return False
        visible.update(_shown_on(ghost, [fact]))
        break
    return True


def _shown_on(ghost: Ghost, facts: Iterable[Fact]) -> Iterator[str]:
    """The values that a line shows."""
    if isinstance(ghost, Action):
        yield from ghost.in_head
    elif isinstance(ghost, (Quote, Detail)):
        yield from re.findall(r"[\w/][\w./@-]*\w", ghost.line())
    for fact in facts:
        yield fact.value
        yield from re.split(r", |[\[\]]", f"{fact.text}, {fact.record}")


def _visible_values(draft: Draft) -> set[str]:
    visible: set[str] = set()
    for k, entries in draft.shown.items():
        values = draft.history.digests[k].values
        if any(entry.cut for entry in entries):
            text = "\n".join(part.text for entry in entries for part in entry.parts)
            values = {value for value in values if value in text}
        visible |= values
    for k in draft.lines.keys() - draft.shown.keys():
        for ghost, facts in draft.lines[k].items():
            visible.update(_shown_on(ghost, facts))
    return visible
