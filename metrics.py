"""The measures.

FRR   foundational recall rate: the share of the facts needed on a turn that are present.
ST    survival time: turns from registration to eviction, over evicted items only. Survivors
      count in the terminal survival rate instead, and rejected items are reported apart.
NR    noise resistance: terminal FRR at each noise level, as a table, with no fitted slope.
Footprint reduction   1 minus the mean working set over all that was ever offered.
Evidence held         over questions, the mean share of a question's evidence that is present.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev

from simulate import RunTrace

__all__ = [
    "classification",
    "evidence_held",
    "footprint_reduction",
    "frr",
    "interval",
    "noise_resistance",
    "survival_times",
    "terminal_survival_rate",
]


def frr(trace: RunTrace, turn: int | None = None) -> float:
    """FRR after a turn, by default the last. It is 1 while no fact is needed."""
    turn = len(trace.sizes) if turn is None else turn
    if not 1 <= turn <= len(trace.sizes):
        raise ValueError(f"turn must be from 1 to {len(trace.sizes)}, not {turn}")
    needed = [mem_id for mem_id, span in trace.session.facts.items() if turn in span]
    return fmean(mem_id in trace.facts_held[turn - 1] for mem_id in needed) if needed else 1.0


def survival_times(trace: RunTrace) -> dict[str, int]:
    return {mem_id: turn - trace.registered[mem_id] for mem_id, turn in trace.evicted.items()}


def terminal_survival_rate(trace: RunTrace) -> float:
    """The share of admitted items that are still held at the end."""
    return 1 - len(trace.evicted) / len(trace.registered) if trace.registered else 0.0


def noise_resistance(traces: Mapping[int, Iterable[RunTrace]]) -> dict[int, float]:
    return {noise: fmean(map(frr, runs)) for noise, runs in traces.items()}


def footprint_reduction(trace: RunTrace, *, by_tokens: bool = False) -> float:
    if by_tokens:
        return 1 - fmean(trace.tokens) / trace.offered_tokens
    return 1 - fmean(trace.sizes) / len(trace.registered | trace.rejected)


def evidence_held(evidence: Collection[str], present: Collection[str]) -> float:
    """One question's share. Average it over the questions."""
    return fmean(turn_id in present for turn_id in evidence)


def classification(predicted: Sequence[bool], labels: Sequence[bool]) -> dict[str, float]:
    """Precision, recall and F1, each 0 where it is undefined."""
    hits = sum(guess and label for guess, label in zip(predicted, labels, strict=True))
    return {
        "precision": hits / max(1, sum(predicted)),
        "recall": hits / max(1, sum(labels)),
        "f1": 2 * hits / max(1, sum(predicted) + sum(labels)),
    }


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean of two or more values, and the half-width of its 95% interval by Student's t."""
    freedom = len(values) - 1
    t = {1: 12.71, 2: 4.30, 3: 3.18}.get(freedom) or 1.96 + 2.37 / freedom + 3.5 / freedom**2
    return fmean(values), t * stdev(values) / math.sqrt(len(values))
