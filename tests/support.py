"""What several test modules share."""

import os
import random
import subprocess
import sys
import unittest
from importlib.util import find_spec
from pathlib import Path

from memory_engine import (
    EbbinghausMemoryEngine,
    MemoryEngine,
    PalimpsestMemoryEngine,
    RecencyOnlyBaseline,
    WeightedAdmissionEngine,
    recommended_engine,
)
from memory_replay import Replay
from session_generator import SessionConfig, generate_session

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"


def some(cases, step=3):
    """A sample of a property's seeded cases, or all of them with FADING_MEMORY_THOROUGH."""
    return list(cases)[:: 1 if os.environ.get("FADING_MEMORY_THOROUGH") else step]


def fewer(count, step=3):
    """A count of rounds or turns, reduced as `some` reduces cases."""
    return len(some(range(count), step))


def needs(package):
    """Skip without this package, unless FADING_MEMORY_SDKS says that they are all there."""
    is_there = find_spec(package.partition(".")[0]) and find_spec(package)
    return unittest.skipUnless(is_there or os.environ.get("FADING_MEMORY_SDKS"), f"needs {package}")


def damage(holder, rng, descent):
    """Put a wrong value somewhere in a JSON list, a level deeper with the chance `descent`."""
    key = rng.randrange(len(holder))
    while isinstance(holder[key], (dict, list)) and holder[key] and rng.random() < descent:
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[key] = rng.choice([None, 7, "", "x", [], {}, [None], [{}], True, {"type": []}])


class Thrifty(MemoryEngine):
    """A user's policy, with a setting, a state of its own, and ranks that depend on that state."""

    def __init__(self, patience=5, **shared):
        super().__init__(**shared)
        self.patience = patience

    def admit(self, item):
        self.state["seen"] = self.state.get("seen", 0) + 1
        item.stability = self.patience + self.state["seen"] % 3
        return True

    def reinforce(self, item):
        item.stability *= 2

    def lifetime(self, item):
        return item.stability

    def priority(self, item):
        return self.state["seen"] % 7


def recommended(token_budget=None, **shared):
    return recommended_engine(10**6 if token_budget is None else token_budget, **shared)


POLICIES = {
    "ebbinghaus": EbbinghausMemoryEngine,
    "window": RecencyOnlyBaseline,
    "palimpsest": PalimpsestMemoryEngine,
    "admission": WeightedAdmissionEngine,
    "recommended": recommended,
    "subclass": Thrifty,
}
_SESSION = generate_session(SessionConfig(session_length=60, num_foundational=60))
TEXTS = [event.content for turn in _SESSION.turns for event in turn if event.content]
TEXTS += ["What is your address?", "Which plan did you pick?"] * 5


def fact(n):
    """A text that every policy admits, and that repeats no other."""
    return f"My locker number is {1000 + n}."


def random_calls(seed, count=200):
    """Seeded calls of every kind, as (method, arguments...)."""
    rng, turn, calls = random.Random(seed), 0, []
    for _ in range(count):
        mem_id, roll = f"m{rng.randrange(25)}", rng.random()
        if roll < 0.4:
            calls.append(("register", mem_id, rng.choice(TEXTS), turn))
        elif roll < 0.65:
            calls.append(("recall", mem_id, turn))
        elif roll < 0.9:
            turn += rng.choice([1, 1, 2, 5])
            calls.append(("step", turn))
        else:
            calls.append((rng.choice(["pin", "unpin", "unpin", "forget"]), mem_id))
    return calls


def play(engine, calls):
    results = []
    for name, *arguments in calls:
        try:
            results.append(getattr(engine, name)(*arguments))
        except ValueError as error:  # a pin that does not fit
            results.append(str(error))
    return results


def python(*arguments, cwd=ROOT, env=None, **options):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=clean | (env or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def model_calls(log):
    replay = Replay(log)
    return list(replay.calls(replay.points))
