"""Floors for what `fit` shows, on invented logs in which things compete for room."""

import random
import unittest

from log_replay import TRIMMERS, measure
from memory_context import MemoryContext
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
        self.check(support_log, 1000, {"said": 0.95, "acted": 0.95, "kept": 0.95})

    def test_coding(self):
        ours = self.check(coding_log, 3000, {"said": 0.95, "acted": 0.95, "quoted": 0.95})
        self.assertLess(ours["bill"], 0.7)


class TestRanking(unittest.TestCase):
    def test_a_value_that_was_used_outlasts_newer_ones_that_were_not(self):
        history = [TASK, *step("list_keys", {}, {"a": "KEY-111", "b": "KEY-222", "x": LONG[:900]})]
        for n in range(60):
            given = {"filter": {"key": "KEY-111"}} if n < 2 else {"page": n}
            history += step("list_keys", given, {f"k{n}": f"NEW-{n}{n}", "x": LONG[:900]})
        text = shown(MemoryContext(700).fit(history))
        self.assertEqual(
            [v in text for v in ("KEY-111", "NEW-5555", "KEY-222")], [True, True, False]
        )

    def test_when_rules_compete_admission_chooses(self):
        telling = [
            "Never ship to Lisbon before March 12.",
            "We only use Python 3.11 on Debian.",
            "My invoices must go to Marta in Porto.",
        ]
        vague = [f"Oh wow, {a}, thanks! Never, haha, {b}!" for a, b in zip(PARTS, PARTS[::-1])]
        history = [TASK]
        for rule in [*vague[:6], *telling, *vague[6:]]:
            history += [assistant("Noted."), user(rule), *chatter(2)]
        text = shown(MemoryContext(1400).fit(history + statements(90)))
        self.assertEqual([rule for rule in telling if rule in text], telling)
        self.assertLess(sum(rule in text for rule in vague), 6)
