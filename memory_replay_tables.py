"""What trimming a log would cost and lose, as tables."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from functools import partial
from operator import itemgetter

from memory_replay_calls import Replay, sample
from memory_replay_measures import CACHED_PRICE, FRESH_PRICE
from memory_replay_prompt import Prompt
from memory_replay_rivals import TRIMMERS
from memory_report import Block, Cell, Table
from memory_terminal import progress

__all__: list[str] = []  # for the library's own use

_LABELS = {
    "fit": "fit",
    "masking": "masking",
    "stepped": "stepped window",
    "window": "plain window",
}
_LOSSES = {
    "said": "Said: the user's newest messages, word for word",
    "told": "Told: the model's paragraphs, from the whole log",
    "acted": "Acted: the newest changes, with their outcome",
    "quoted": "Quoted: the text that the next edit replaces",
    "kept": "Kept: earlier values that the next call uses",
}
Counts = dict[str, Counter[str]]  # by trimmer


def _replayed(replays: list[Replay], chosen: list[set[int]], shown: Prompt) -> Counts:
    counts: Counts = {name: Counter() for name in _LABELS}
    max_tokens = shown.context.max_tokens
    for name, total in counts.items():
        with closing(progress(range(sum(map(len, chosen))), f"{_LABELS[name]}, calls")) as ticks:
            for replay, points in filter(itemgetter(1), zip(replays, chosen)):
                is_shown = name == "fit" and replay is shown.replay  # so that it is read only once
                fit = shown.context.fit if is_shown else TRIMMERS[name](max_tokens)
                total.update(replay.counts(max_tokens, fit, points, partial(next, ticks)))
    return counts


def _verdict(counts: Counts) -> str:
    bill, everything = counts["fit"]["bill"], counts["fit"]["all bill"]
    masking, stepped = (bill / max(1, counts[name]["bill"]) for name in ("masking", "stepped"))
    rival = f"It costs {masking:.2f} times masking, and {stepped:.2f} times the stepped window."
    if bill <= everything:
        return f"fit saves {1 - bill / everything:.0%} of the cost of sending everything. {rival}"
    return (
        f"Trimming costs more than it saves here: {bill / everything - 1:.0%} more than sending "
        "everything, because each cut loses the cache. If the model has the room, raise "
        f"--max-tokens or do not trim. {rival}"
    )


def _cost_table(counts: Counts) -> Table:
    whole = counts["fit"]
    totals = {"send everything": (whole["all saved"], whole["all cached"], whole["all bill"])}
    for name, n in counts.items():
        totals[_LABELS[name]] = (n["all saved"] - n["saved"], n["cached"], n["bill"])
    rows: list[list[Cell]] = [
        [
            name,
            round(sent / whole["calls"]),
            f"{cached / max(1, sent):.0%}",
            f"{bill / whole['all bill']:.2f}",
        ]
        for name, (sent, cached, bill) in totals.items()
    ]
    note = (
        f"{_verdict(counts)}\nThe bill is for input, with a cached token at {CACHED_PRICE} and any "
        f"other at {FRESH_PRICE}, and a cache that never expires. When the budget is full, "
        "masking blanks the oldest tool results, and the stepped window drops the oldest messages "
        "but the first request. Both go down to 60%."
    )
    return Table("What would it cost?", ["", "tokens a call", "cached", "bill"], rows, note)


def _loss_table(counts: Counts) -> Table:
    def share(n: Counter[str], key: str) -> str:
        shown, wanted = n[key], n[f"all {key}"]
        percent = 100 if shown == wanted else min(99, round(100 * shown / wanted))
        return f"{shown:,} of {wanted:,} ({percent}%)"

    measured = [key for key in _LOSSES if counts["fit"][f"all {key}"]]
    rows: list[list[Cell]] = [
        [_LOSSES[key], *(share(n, key) for n in counts.values())] for key in measured
    ]
    rows.append(
        ["Calls that are invalid, or have no request", *(str(n["faults"]) for n in counts.values())]
    )
    note = "Each is counted at every call. This is what the prompt holds, not how the agent fares."
    if absent := [key for key in _LOSSES if key not in measured]:
        note += f" These calls have nothing to measure for: {', '.join(absent)}."
    return Table("What would be lost?", ["Still shown", *_LABELS.values()], rows, note)


def summary(layout: str, replays: list[Replay], shown: Prompt, is_exact: bool) -> list[Block]:
    max_tokens = shown.context.max_tokens
    sizes = [tokens for replay in replays for tokens in replay.points.values()]
    chosen, over = sample(replays, max_tokens, is_exact), sum(n > max_tokens for n in sizes)
    note = "The figures below are for the calls over the budget. The others are sent whole."
    if not over:
        note = f"No model call's history exceeds {max_tokens:,} tokens. Try a smaller --max-tokens."
    elif (taken := sum(map(len, chosen))) < over:
        note = (
            f"The figures below are estimates, from {taken:,} of the calls over the budget, in "
            "stretches spread over the log. Add --exact to replay them all."
        )
    columns = ["conversations", "messages", "model calls", "largest prompt", "calls over budget"]
    messages = sum(len(replay.log) for replay in replays)
    row = [len(replays), messages, len(sizes), max(sizes, default=0), over]
    opening = Table(
        f"Read as {layout}, with a budget of {max_tokens:,} tokens", columns, [row], note
    )
    if not over:
        return [opening]
    counts = _replayed(replays, chosen, shown)
    return [opening, _cost_table(counts), _loss_table(counts)]
