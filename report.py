"""What the scripts share: pictures of a run, and work on every core."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

from memory_report import Chart, Series, Timeline, progress
from simulate import RunTrace

__all__ = ["forgetting_curves", "item_timeline", "parallel"]

T = TypeVar("T")
R = TypeVar("R")


def forgetting_curves(traces: dict[str, RunTrace], mem_id: str, title: str) -> Chart:
    series = []
    for name, trace in traces.items():
        curve = trace.strengths.get(mem_id, {})
        recalls = [
            (turn, curve[turn]) for turn, key, _ in trace.recalls if key == mem_id and turn in curve
        ]
        end = (
            [(trace.evicted[mem_id], curve[max(curve)])]
            if curve and mem_id in trace.evicted
            else []
        )
        series.append(Series(name, [*curve.items(), *end], dots=recalls, crosses=end))
    note = "A dot is a recall and a cross an eviction. Admission's strength is the item's score."
    if "recommended" in traces:
        note += " The recommended engine keeps a faded item for as long as there is room."
    return Chart(title, "turn", "strength", series, note)


def item_timeline(trace: RunTrace, title: str, most: int = 30) -> Timeline:
    """Some facts and an even sample of the rest, in order of arrival."""
    texts = trace.session.texts()
    facts = [key for key in texts if key in trace.session.facts]
    others = [key for key in texts if key not in trace.session.facts]
    chosen = {key for keys in (facts, others) for key in keys[:: 2 * len(keys) // most + 1]}
    rows = [
        (("* " if key in trace.session.facts else "") + text, trace.strengths.get(key, {}))
        for key, text in texts.items()
        if key in chosen
    ]
    return Timeline(
        title, "turn", rows, "* marks what is needed later. A bar pales as its item fades."
    )


def parallel(work: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """Map over the items on every core. Ctrl-C reaches this process alone, which ends the rest."""
    workers = max(1, min(len(items), os.cpu_count() or 1))
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask and mask(signal.SIG_BLOCK, [signal.SIGINT])  # until the workers ignore it
    try:
        pool = multiprocessing.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)
    with pool:
        results = pool.imap(work, items)
        return [next(results) for _ in progress(items, label)]
