"""Measure `for_litellm` in a real gateway, against a mock model on the loopback address.

python3 tools/time_gateway.py

It needs `litellm` on the PATH. For Claude Code and Codex, where they are on it too, it also gives
the share of each request that repeats the one before.
"""

from __future__ import annotations

import importlib
import json
import shutil
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

harness, cases = (importlib.import_module(f"tests.{name}") for name in ("gateway", "test_gateway"))
BUDGET, STEPS, ROUNDS = 32_000, 100, 15


def seconds(gateway: Any, steps: int, berth: str) -> float:
    request = harness.request_of("anthropic", steps, berth)
    start = time.perf_counter()
    gateway.send("anthropic", request)
    return time.perf_counter() - start


def delays(arguments: str) -> tuple[float, float]:
    """A request is cold if the worker has not seen its conversation."""
    model = cases.MockModel()
    with harness.running_gateway(model.url, arguments) as gateway:
        warm = [seconds(gateway, STEPS + n, "north") for n in range(-3, ROUNDS)][3:]
        cold = [seconds(gateway, STEPS + n, f"quay{n:x}") for n in range(ROUNDS)]
    model.stop()
    return median(warm), median(cold)


def print_delays() -> None:
    tokens = cases.tokens_of(harness.request_of("anthropic", STEPS))
    own = fmean(delays(""))
    print(f"A request of {tokens:,} tokens takes the gateway alone {1000 * own:.0f} ms.")
    for arguments in (f"{BUDGET}", f"{BUDGET}, watch=True"):
        warm, cold = (delay / own - 1 for delay in delays(arguments))
        print(f"for_litellm({arguments}) adds {warm:.2f} times that warm, and {cold:.2f} cold.")


def print_repeats(test: str) -> None:
    case = cases.TestUnderAnAgent(test)
    case.debug()
    case.doCleanups()
    pairs = list(pairwise(case.model.requests))
    repeated = sum(len(json.dumps(harness.prefix_of(*pair))) for pair in pairs)
    sent = sum(len(json.dumps(harness.items_of(after))) for _, after in pairs)
    breaks = sum(harness.prefix_of(*pair) != harness.items_of(pair[0]) for pair in pairs)
    print(
        f"{test}: {repeated / sent:.2f} repeats, with {breaks} compactions in {len(pairs)} calls."
    )


if __name__ == "__main__":
    print_delays()
    for program, name in (("claude", "test_claude_code"), ("codex", "test_codex")):
        if shutil.which(program):
            print_repeats(name)
