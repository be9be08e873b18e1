"""Seeded synthetic sessions: a few facts that matter, in a stream of noise.

Ids are opaque and dealt in shuffled order, so an engine cannot tell a fact by its id or place.
"""

from __future__ import annotations

import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

__all__ = ["Event", "Session", "SessionBuilder", "SessionConfig", "generate_session"]


@dataclass(frozen=True)
class Event:
    """A registration, or a recall if there is no content."""

    mem_id: str
    content: str | None = None


@dataclass(frozen=True)
class Session:
    turns: list[list[Event]]  # turn 1 comes first
    facts: dict[str, range]  # each foundational fact, and the turns on which it should be held

    def texts(self) -> dict[str, str]:
        """Each item's latest content, in order of arrival."""
        events = (event for turn in self.turns for event in turn)
        return {event.mem_id: event.content for event in events if event.content is not None}


@dataclass(frozen=True)
class SessionConfig:
    seed: int = 0
    session_length: int = 100
    num_foundational: int = 1
    recalls_per_foundational: int = 3
    noise_per_turn: int = 1
    recall_base_offsets: tuple[int, ...] = (3, 8, 20, 45, 90, 150)
    recall_jitter_range: tuple[float, float] = (0.7, 1.3)

    def __post_init__(self) -> None:
        floors = {"seed": -math.inf, "session_length": 1, "num_foundational": 1}
        for name, least in (floors | {"recalls_per_foundational": 0, "noise_per_turn": 0}).items():
            value = getattr(self, name)
            if type(value) is not int:
                raise TypeError(f"{name} must be an integer, not {value!r}")
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        if not all(0 < offset < math.inf for offset in self.recall_base_offsets):
            raise ValueError("recall_base_offsets must be positive and finite")
        low, high = self.recall_jitter_range
        if not 0 < low <= high < math.inf:
            raise ValueError("recall_jitter_range must be (low, high) with 0 < low <= high")
        most = min(len(self.recall_base_offsets), self.session_length - 1)
        if self.recalls_per_foundational > most:
            raise ValueError(
                f"recalls_per_foundational can be at most {most} "
                "with these recall_base_offsets and this session_length"
            )


_SLOTS = {
    "service": "billing checkout search inventory gateway mailer ledger scheduler catalog reports",
    "tool": "Redis Kafka SQLite Terraform Ansible Nginx Grafana Bazel Vault Celery",
    "person": "Amara Jonas Mei Tariq Ines Oskar Lucia Devi Kofi Hana",
    "city": "Porto Osaka Leeds Quito Accra Graz Perth Tartu Cork Pune",
    "day": "Monday Tuesday Wednesday Thursday Friday",
    "month": "January March April June July September November",
    "thing": "invoice parcel licence router badge contract laptop voucher sensor pallet",
}
_TEXTS = {
    "fact": (
        "Never restart the {service} service during business hours in {city}.",
        "We decided to run {service} on {tool} {d}.{d}.",
        "Changes to {service} must be reviewed by {person}.",
        "My customer number is {n}-{nn}.",
        "I prefer to get the {service} summary on {day} mornings.",
        "The {service} migration has to be finished by {nn} {month}.",
        "{person} is the only contact for the {city} office.",
        "Keep {tool} pinned at version {d}.{nn} until the {service} rewrite is out.",
        "Our {thing} budget for {city} is {n} euros a year.",
        "Do not send any {thing} to {city} without asking {person}.",
    ),
    "noise": (
        "DEBUG {service} pool stats: idle={d} busy={nn} waited={n}ms",
        "{nn}:{nn}:{nn} INFO {service} handled request {n}",
        "WARN {tool} client reconnecting, attempt {d}",
        "GET /{service}/{n} 200 {nn}ms",
        "Fetching page {d} of {nn} from {service}...",
        "{nn} passed, {d} skipped in {d}.{nn}s",
        "Let me open the {service} settings and have a look.",
        "Thanks {person}, talk on {day}!",
        "Haha, good one. How is the weather in {city}?",
        "Sorry, I was getting a coffee with {person}.",
        "The {service} dashboard looks a little slow right now.",
        "{person} mentioned something about a {thing} over lunch.",
    ),
    "record": (
        "The {thing} for {person} was sent to {city} under reference {n}.",
        "{person} moved the {service} review to {day} in room {nn}.",
        "Ticket {n} says that {service} needs {tool} {d}.{d}.",
        "The {city} office ordered {nn} more of the {thing} in {month}.",
        "{person} from {city} holds {thing} number {n}.",
        "Node {nn} of {service} runs {tool} on port {n}.",
        "A {thing} worth {n} euros is waiting for {person}'s signature.",
        "The {service} contract with the {city} supplier ends on {nn} {month}.",
    ),
}
_RANGES = {"d": (1, 9), "nn": (10, 28), "n": (1000, 9999)}


class SessionBuilder:
    """Collects a session's events. With `alike`, facts and noise come from one pool of texts."""

    def __init__(self, seed: int, length: int, *, alike: bool = False) -> None:
        self.random = random.Random(seed)
        self.length = length
        self._alike = alike
        self._events: dict[int, list[Event]] = defaultdict(list)
        self._facts: dict[str, range] = {}
        self._said: set[str] = set()

    def fact(self, turn: int, recalls: Iterable[int] = (), until: int | None = None) -> str:
        """Add a fact that should be held from `turn` to `until`, or to the end."""
        mem_id = self._add("fact", turn, recalls)
        self._facts[mem_id] = range(turn, (until or self.length) + 1)
        return mem_id

    def noise(self, turn: int, recalls: Iterable[int] = ()) -> None:
        self._add("noise", turn, recalls)

    def steady_noise(self, per_turn: int) -> None:
        for turn in range(1, self.length + 1):
            for _ in range(per_turn):
                self.noise(turn)

    def correct(self, mem_id: str, turn: int) -> None:
        self._events[turn].append(Event(mem_id, self._text("fact")))

    def spaced(self, config: SessionConfig) -> list[int]:
        """Recall turns at the jittered offsets, strictly increasing, within the session."""
        count, turns = config.recalls_per_foundational, [1]
        for i, offset in enumerate(config.recall_base_offsets[:count]):
            turn = 1 + round(offset * self.random.uniform(*config.recall_jitter_range))
            turns.append(min(max(turn, turns[-1] + 1), self.length - (count - 1 - i)))
        return turns[1:]

    def build(self) -> Session:
        turns = [self._events[turn] for turn in range(1, self.length + 1)]
        for events in turns:
            self.random.shuffle(events)
        return Session(turns, self._facts)

    def _add(self, kind: str, turn: int, recalls: Iterable[int]) -> str:
        mem_id = f"{self.random.getrandbits(48):012x}"
        self._events[turn].append(Event(mem_id, self._text(kind)))
        for later in recalls:
            self._events[later].append(Event(mem_id))
        return mem_id

    def _text(self, kind: str) -> str:
        for _ in range(20):  # avoid saying the same thing twice, while the pool allows
            pattern = self.random.choice(_TEXTS["record" if self._alike else kind])
            text = re.sub(r"\{(\w+)\}", self._fill, pattern)
            if text not in self._said:
                break
        self._said.add(text)
        return text

    def _fill(self, slot: re.Match[str]) -> str:
        if slot[1] in _RANGES:
            return str(self.random.randint(*_RANGES[slot[1]]))
        return self.random.choice(_SLOTS[slot[1]].split())


def generate_session(config: SessionConfig, *, alike: bool = False) -> Session:
    """Facts arrive on turn 1 and are recalled at growing intervals. Noise arrives every turn."""
    builder = SessionBuilder(config.seed, config.session_length, alike=alike)
    for _ in range(config.num_foundational):
        builder.fact(1, builder.spaced(config))
    builder.steady_noise(config.noise_per_turn)
    return builder.build()
