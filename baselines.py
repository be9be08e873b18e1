"""The simple rivals that a result must beat, and the references that frame it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from importlib import import_module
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
    "load_policy",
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


def load_policy(name: str) -> type[MemoryEngine]:
    """Import `module:Class`, and check that the benchmark can build it."""
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py"):
        raise ValueError(f"a policy is named as module:Class, not {name!r}")
    try:
        policy = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    if not (isinstance(policy, type) and issubclass(policy, MemoryEngine)):
        raise ValueError(f"{name} is not a subclass of MemoryEngine")
    try:
        policy(token_budget=1, count_tokens=count_once)
    except TypeError as error:
        raise ValueError(f"{name} must take **shared, and need no other: {error}") from None
    return policy


def contenders(
    budget: int,
    worth: Mapping[str, float],
    scorer: MemoryAdmissionScorer | None = None,
    policies: Mapping[str, Factory] = POLICIES,
) -> dict[str, MemoryEngine]:
    """A fresh engine of every kind at one budget, then the two references."""
    shared: dict[str, Any] = {"token_budget": budget, "count_tokens": count_once}
    factories: dict[str, Factory] = {"recommended": recommended_engine, **policies, **RIVALS}
    engines = {
        name: make(**shared, **({"scorer": scorer} if name in ("recommended", "admission") else {}))
        for name, make in factories.items()
    }
    unbounded = MemoryEngine(count_tokens=count_once)
    return engines | {"clairvoyant": Clairvoyant(worth, **shared), "unbounded": unbounded}
