"""The simple rivals that a result must beat, and the references that frame it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

from memory_engine import (
    EbbinghausMemoryEngine,
    MemoryAdmissionScorer,
    MemoryEngine,
    MemoryItem,
    PalimpsestMemoryEngine,
    RecencyOnlyBaseline,
    WeightedAdmissionEngine,
    recommended_engine,
)
from simulate import count_once

__all__ = [
    "LFU",
    "LRU",
    "POLICIES",
    "RIVALS",
    "Clairvoyant",
    "Factory",
    "KeepOnceRecalled",
    "RandomEviction",
    "contenders",
]


class LRU(MemoryEngine):
    """Drop what was touched longest ago: a sliding window of tokens that recalls refresh."""

    def priority(self, item: MemoryItem) -> float:
        return item.last_turn


class LFU(MemoryEngine):
    """Drop what was recalled least often, and among equals what was touched longest ago."""

    def priority(self, item: MemoryItem) -> float:
        return item.recalls


class KeepOnceRecalled(MemoryEngine):
    """Drop whatever was never recalled before anything that was."""

    def priority(self, item: MemoryItem) -> float:
        return min(item.recalls, 1)


class RandomEviction(MemoryEngine):
    """Keep a random sample of all that was offered, chosen by a hash of the id."""

    def priority(self, item: MemoryItem) -> float:
        return zlib.crc32(item.mem_id.encode("utf-8", "surrogatepass"))


class Clairvoyant(MemoryEngine):
    """The ceiling: it is told what each item will be worth."""

    def __init__(self, worth: Mapping[str, float], **shared: Any) -> None:
        super().__init__(**shared)
        self._worth = worth

    def priority(self, item: MemoryItem) -> float:
        return self._worth.get(item.mem_id, 0.0)


Factory = Callable[..., MemoryEngine]
POLICIES: dict[str, Factory] = {
    "ebbinghaus": EbbinghausMemoryEngine,
    "window": RecencyOnlyBaseline,
    "palimpsest": PalimpsestMemoryEngine,
    "admission": WeightedAdmissionEngine,
}
RIVALS: dict[str, Factory] = {
    "lru": LRU,
    "lfu": LFU,
    "once-recalled": KeepOnceRecalled,
    "random": RandomEviction,
}


def contenders(
    budget: int, worth: Mapping[str, float], scorer: MemoryAdmissionScorer | None = None
) -> dict[str, MemoryEngine]:
    """A fresh engine of every kind at one budget, then the two references."""
    shared: dict[str, Any] = {"token_budget": budget, "count_tokens": count_once}
    factories: dict[str, Factory] = {"recommended": recommended_engine, **POLICIES, **RIVALS}
    engines = {
        name: make(**shared, **({"scorer": scorer} if name in ("recommended", "admission") else {}))
        for name, make in factories.items()
    }
    unbounded = MemoryEngine(count_tokens=count_once)
    return engines | {"clairvoyant": Clairvoyant(worth, **shared), "unbounded": unbounded}
