"""Replay agent logs through any trimmer, for the benchmark. `memory_replay_measures` says how."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from memory_context import MemoryContext
from memory_logs_files import History
from memory_replay_calls import Replay, sample
from memory_replay_measures import Call
from memory_replay_reading import (
    Fit,
    prompt_text,
    size,
    system_size,
    text_of,
)
from memory_replay_rivals import TRIMMERS as _SHARED
from memory_replay_rivals import Trimmer

__all__ = [
    "TRIMMERS",
    "Call",
    "Fit",
    "History",
    "Replay",
    "Trimmer",
    "measure",
    "model_calls",
    "prompt_text",
    "sample",
    "size",
    "system_size",
    "text_of",
]


def _fed_back(max_tokens: int) -> Fit:
    """`messages = context.fit(messages)`: only the last result is carried forward."""
    context, view, seen = MemoryContext(max_tokens), History(), 0

    def fit(history: History) -> History:
        nonlocal view, seen
        view, seen = context.fit(view + history[seen:]), len(history)
        return view

    return fit


TRIMMERS: dict[str, Trimmer] = {
    "fit": _SHARED["fit"],
    "fit, fed back": _fed_back,
    "window": _SHARED["window"],
    "stepped": _SHARED["stepped"],
    "masking": _SHARED["masking"],
}


def model_calls(log: History) -> list[Call]:
    replay = Replay(log)
    return list(replay.calls(replay.points))


def measure(runs: Iterable[tuple[History, int]], trimmer: Trimmer) -> dict[str, float | None]:
    """Replay every call of each (log, max_tokens). A share with nothing to count is None."""
    n: Counter[str] = Counter()
    for log, max_tokens in runs:
        replay = Replay(log)
        n.update(replay.counts(max_tokens, trimmer(max_tokens), replay.points))
    names = ("said", "told", "acted", "quoted", "kept", "intact", "bill", "prefix", "saved")
    found = {name: n[name] / n[f"all {name}"] if n[f"all {name}"] else None for name in names}
    counts = {"needed": n["all kept"], "faults": n["faults"], "calls": n["calls"]}
    return {**found, **counts, "ms": n["ns"] / n["calls"] / 1e6 if n["calls"] else None}
