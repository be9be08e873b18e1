"""Rank values by how likely they are to be needed."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from memory_engine import decay_lifetime, reinforced
from memory_fit_ghosts import Ghost
from memory_fit_history import Home, Story
from memory_fit_tuning import (
    FADES_AT,
    GIVEN,
    IDENTIFIER,
    MENTIONED,
    MOST_STABLE,
    PATIENCE,
    RETURNED,
    SLIGHTNESS,
    values_tokens,
)
from memory_fit_values import Fact

_all__: list[str] = []  # for the library's own use

IS_SLIGHT = re.compile(r"^.{0,2}$|\d:\d\d").search  # tiny values and clock times are seldom needed
_IS_PLAIN_WORDS = re.compile(r"[a-z ]+").fullmatch
_HAS_LETTER_AND_DIGIT = re.compile(r"[A-Za-z].*\d|\d.*[A-Za-z]").search


def _is_replaced(fact: Fact, is_change: bool, later: list[Ghost]) -> bool:
    """Whether later calls about the same thing gave its field only other values."""
    texts = [ghost.fields[fact.key] for ghost in later if fact.key in ghost.fields]
    if not texts or any(fact.text in given for given in texts):
        return False
    return not (is_change and _HAS_LETTER_AND_DIGIT(fact.value))  # two changes may make two ids


@dataclass(slots=True)
class Value:
    """A value's record of use, and the places where it can be shown."""

    last_seen: float
    stability: float = 0.0
    uses: int = 0
    homes: list[Home] = field(default_factory=list)  # where it stood, newest first

    def deadline(self) -> float:
        """Each call that reused it is a recall."""
        stability = self.stability
        for recalls in range(1, min(self.uses, 3) + 1):
            stability = min(MOST_STABLE, reinforced(stability, recalls))
        return self.last_seen + decay_lifetime(stability, FADES_AT)


class ValueRanking:
    """Goes through the history newest first, until nothing older could matter."""

    def __init__(self, story: Story, room: int) -> None:
        self._story = story
        self._values: dict[object, Value] = {}
        self._later: dict[str, list[Ghost]] = {}  # the later calls about each subject
        self._stale: set[str] = set()
        self._reread: set[str] = set()  # heads of later reads
        self._changed: set[str] = set()  # files
        self._chars = 0
        self._seen_at = 0.0  # when the ghost in hand counts as last seen
        horizon, tokens, enough = -1, 0, 8 * values_tokens(room)  # twice what can be shown
        for k in range(len(story.turns) - 1, -1, -1):
            tokens += story.turns[k].tokens
            if tokens < room / 2 or k == story.last:  # these may be shown whole
                self._chars, horizon = 0, k - decay_lifetime(MOST_STABLE, FADES_AT)
            elif k < horizon and self._chars * max(1, tokens / room) > enough:
                break  # the further back, the fewer values it takes to call it enough
            for ghost in reversed(story.turns[k].ghosts):
                self._see_ghost(k, ghost)

    def ranked(self) -> list[list[Home]]:
        """For each value, strongest first, the places where it could be shown."""
        ranked = []
        for value in sorted(self._values.values(), key=Value.deadline, reverse=True):
            owned = [home for home in value.homes if home.ghost.kind != "mention"]
            if owned or (value.homes and value.homes[0].fact.value not in self._stale):
                ranked.append(owned or value.homes)
        return ranked

    def _see_ghost(self, k: int, ghost: Ghost) -> None:
        if not ghost.is_call and not ghost.found:
            return
        self._seen_at = self._story.last_seen(k, ghost) if ghost.files else k
        if ghost.kind == "mention":
            is_user = bool(self._story.groups[k].words)
            shows = not (is_user and self._story.corrections(k))
            self._see_found(k, ghost, GIVEN if is_user else MENTIONED, shows)
            return
        if ghost.is_recall:  # what was fetched is recalled, and keeps its first owner
            for fact in ghost.found:
                self._see(k, ghost, fact, RETURNED, shows=False).uses += 1
            return
        shows = ghost.kind != "latest"  # the newest plan is whole, and the others are void
        self._see_found(k, ghost, RETURNED, shows)
        for fact in ghost.given:
            is_plain = ghost.kind == "read" and _IS_PLAIN_WORDS(fact.value)  # such as a search
            value = self._see(k, ghost, fact, MENTIONED if is_plain else GIVEN, shows)
            if not (is_plain or ghost.is_stored):
                value.uses += 1
        if ghost.has_changed:
            self._changed.update(ghost.files)

    def _see_found(self, k: int, ghost: Ghost, stability: float, shows: bool) -> None:
        """Rank what a message gave. A value that a later one replaced is never shown."""
        is_change = ghost.kind == "change"
        is_old = not is_change and not self._changed.isdisjoint(self._story.aliases(ghost))
        if ghost.kind in ("read", "command") and not ghost.failed:
            call = f"{ghost.head} {ghost.arguments}"
            is_old = is_old or call in self._reread
            self._reread.add(call)
        subject = " ".join(ghost.subjects) or ghost.head
        later = self._later.get(subject, [])
        for fact in ghost.found:
            is_stale = fact.key and (is_old or (later and _is_replaced(fact, is_change, later)))
            if is_stale:
                self._stale.add(fact.value)
            self._see(k, ghost, fact, stability, shows and not is_stale)
        if not ghost.failed:
            for name in {subject, *ghost.subjects} if is_change else {subject}:
                self._later[name] = [*self._later.get(name, [])[-PATIENCE:], ghost]

    def _see(self, k: int, ghost: Ghost, fact: Fact, stability: float, shows: bool) -> Value:
        name: object = fact.value
        if IS_SLIGHT(fact.value):  # such a value tells something only of its own record
            name, stability = (ghost.head, fact.record, fact.key), stability / SLIGHTNESS
        value = self._values.get(name)
        if value is None:
            value = self._values[name] = Value(k)
            if stability == RETURNED and fact.is_identifier:
                stability = IDENTIFIER
            self._chars += len(fact.value) + 1
        if stability > value.stability:
            value.stability = stability
        if shows and len(value.homes) < 6:
            value.homes.append(Home(k, ghost, fact))
        if self._seen_at > value.last_seen:
            value.last_seen = self._seen_at
        return value
