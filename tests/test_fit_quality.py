"""Floors for what `fit` shows, on invented logs in which things compete for room."""

import random
import unittest

from memory_context import MemoryContext
from memory_replay import TRIMMERS, measure
from tests.fading import statements
from tests.histories import LONG, TASK, assistant, chatter, shown, step, user

PARTS = "anchor buoy cleat davit ensign fender galley halyard jetty keel lanyard mast".split()


def support_log(seed):
    """Many records are read. The ids that are used later were read a while ago, or used before."""
    rng, log, read = random.Random(seed), [user("Settle the open orders of customer C-1041.")], []
    for n in range(45):
        read.append(f"ORD-{rng.randrange(10**5, 10**6)}")
        record = {"order_id": read[-1], "weights": {p: rng.randrange(100, 999) for p in PARTS}}
        log += step("get_next_order", {"page": n}, record | {"remark": LONG[:300]})
        if n % 3 == 2:
            arguments = {"customer_id": "C-1041", "order_id": rng.choice(read[-8:])}
            log += step("settle", arguments, rng.choice(["Done.", "Error: no funds"]))
        if n % 9 == 8:
            log += [assistant(LONG[:400]), user(f"Mind the {rng.choice(PARTS)} in lot {n}, too.")]
    return log


def coding_log(seed):
    """Files are read, then edited several times between long test runs."""
    rng, log = random.Random(seed), []
    for n in range(14):
        path = f"src/{rng.choice(PARTS)}_{n}.py"
        lines = [f"def {part}_{n}(boat): return boat.{part} * {rng.random():.4f}" for part in PARTS]
        log += [user(f"Tidy {path}, and leave the {rng.choice(PARTS)} as it is.")]
        log += step("read", {"path": path}, "\n".join(lines))
        for line in rng.sample(lines, 3):
            for _ in range(2):
                log += step("bash", {"command": "pytest"}, LONG[: rng.randrange(900, 2500)])
            log += step("edit", {"path": path, "old_text": line, "new_text": f"{line}  # ok"}, "ok")
        log += [assistant(f"It is tidy. {LONG[:300]}")]
    return log


class TestFloors(unittest.TestCase):
    def check(self, make, budget, floors):
        runs = [(make(seed), budget) for seed in range(2)]
        ours, rival = (measure(runs, TRIMMERS[name]) for name in ("fit", "stepped"))
        self.assertEqual(ours["faults"], 0)
        for name, floor in floors.items():
            self.assertGreaterEqual(ours[name], floor, name)
            self.assertLess(rival[name], floor, f"{name} needs no choosing on this log")
        return ours

    def test_support(self):
        self.check(support_log, 1000, {"said": 0.85, "acted": 0.9, "kept": 0.8})

    def test_coding(self):
        ours = self.check(coding_log, 3000, {"said": 0.95, "acted": 0.95, "quoted": 0.8})
        window = measure([(coding_log(seed), 3000) for seed in range(2)], TRIMMERS["window"])
        self.assertLess(ours["bill"], 0.7 * window["bill"])


class TestRanking(unittest.TestCase):
    def test_a_record_that_was_used_outlasts_newer_ones_that_were_not(self):
        history = [TASK]
        for n in range(60):
            record = {"key": f"KEY-{n}0{n}", "x": LONG[:900]}
            history += step("get_key", {"page": n}, record)
        history += [assistant("KEY-505 opens the gate."), user("Go on.")]
        text = shown(MemoryContext(700).fit(history))
        self.assertEqual([f"key=KEY-{n}0{n}" in text for n in (5, 6, 55)], [True, False, True])

    def test_rules_outlast_hundreds_of_later_statements(self):
        rules = ["Never ship to Lisbon before March 12.", "We only use Python 3.11 on Debian."]
        history = [TASK]
        for rule in rules:
            history += [assistant("Noted."), user(rule), *chatter(2)]
        text = shown(MemoryContext(1400).fit(history + statements(400)))
        self.assertEqual([rule for rule in rules if rule in text], rules)
