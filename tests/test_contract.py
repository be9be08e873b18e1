"""The rules that every policy keeps. One suite, run against each."""

import copy
import gc
import json
import math
import pickle
import shutil
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

from memory_engine import MemoryEngine, estimate_tokens
from tests.support import POLICIES, ROOT, fact, play, python, random_calls


def reachable(root):
    """How many objects, and container slots, hang off an engine."""
    seen, stack, total = set(), [vars(root)], 0
    while stack:
        thing = stack.pop()
        if id(thing) not in seen and not callable(thing):
            seen.add(id(thing))
            inner = gc.get_referents(thing)
            total += 1 + len(inner)
            stack += inner
    return total


class Contract:
    def filled(self, count=3, **shared):
        engine = self.make(**shared)
        for n in range(count):
            self.assertTrue(engine.register(f"m{n}", fact(n), 5))
        return engine

    def assertRefused(self, engine, error, word, call, *args, **kwargs):
        before = engine.to_dict()
        with self.assertRaisesRegex(error, word):
            call(*args, **kwargs)
        self.assertEqual(engine.to_dict(), before)

    def test_reading_gives_what_is_held_and_never_reinforces(self):
        engine = self.filled()
        before = engine.to_dict()
        self.assertEqual(engine.render().splitlines(), [fact(0), fact(1), fact(2)])
        self.assertEqual([item.mem_id for item in engine.items()], ["m0", "m1", "m2"])
        self.assertEqual(engine.token_count(), 3 * estimate_tokens(fact(0)))
        self.assertEqual((engine.working_set_size(), engine.explain("m0")["recalls"]), (3, 0))
        self.assertEqual(
            (engine.get("no"), engine.explain("no"), engine.is_present("no")), (None, None, False)
        )
        self.assertFalse(engine.recall("no", 9))
        engine.get("m0").content = "changed by the caller"
        self.assertEqual(engine.to_dict(), before)

    def test_the_budget_holds_after_every_step(self):
        engine = self.make(token_budget=70)
        for call in random_calls(1, 400):
            play(engine, [call])
            if call[0] == "step":
                tokens = sum(estimate_tokens(item.content) for item in engine.items())
                self.assertEqual(engine.token_count(), tokens)
                self.assertLessEqual(tokens, 70)

    def test_items_leave_only_in_step_and_on_evict_sees_a_consistent_engine(self):
        seen = []

        def on_evict(item, reason):
            seen.append(
                (item.mem_id, reason, engine.is_present(item.mem_id), engine.token_count() <= 20)
            )

        engine = self.filled(6, token_budget=20, on_evict=on_evict)
        self.assertEqual(engine.working_set_size(), 6)
        gone = engine.step(5)
        self.assertEqual(len(gone), 4)
        self.assertEqual(seen, [(mem_id, "budget", False, True) for mem_id in gone])

    def test_a_failing_on_evict_still_hears_of_every_item(self):
        heard = []
        engine = self.filled(
            6, token_budget=20, on_evict=lambda item, _: heard.append(item) or 1 / 0
        )
        self.assertRaises(ZeroDivisionError, engine.step, 5)
        self.assertEqual((len(heard), engine.working_set_size()), (4, 2))

    def test_an_item_larger_than_the_budget_is_refused(self):
        engine = self.filled(1, token_budget=20)
        before = engine.to_dict()
        self.assertFalse(engine.register("big", fact(7) * 9, 8))
        self.assertFalse(engine.register("m0", fact(7) * 9, 8))
        self.assertEqual(engine.to_dict(), before)

    def test_pins_outlast_time_and_pressure(self):
        engine = self.filled(1, token_budget=30)
        engine.register("pin", "ok", 5, pinned=True)
        self.assertTrue(engine.pin("m0"))
        for n in range(1, 60):
            engine.register(f"m{n}", fact(n), 100 * n)
            engine.step(100 * n)
        self.assertTrue(engine.is_present("pin") and engine.is_present("m0"))
        self.assertTrue(engine.unpin("m0"))
        engine.register("wide", "word " * 28, 6000, pinned=True)
        self.assertIn("m0", engine.step(6000))

    def test_pins_that_cannot_fit_raise(self):
        engine = self.filled(2, token_budget=12)
        engine.pin("m0")
        self.assertRefused(engine, ValueError, "token_budget is 12", engine.pin, "m1")
        self.assertRefused(
            engine, ValueError, "pinned", engine.register, "x", fact(5), 6, pinned=True
        )
        self.assertRefused(engine, ValueError, "pinned", engine.register, "m0", fact(5) * 2, 6)

    def test_a_state_loads_whole_when_its_pins_now_count_for_more(self):
        saved = self.make(token_budget=30, count_tokens=lambda text: 10)
        for n in range(3):
            saved.register(f"m{n}", fact(n), 1, pinned=True)
        saved.unpin("m2")
        engine = self.make(token_budget=30, count_tokens=lambda text: 31)
        engine.load_dict(saved.to_dict())
        self.assertEqual(engine.to_dict(), saved.to_dict())
        self.assertEqual(engine.step(1), ["m2"])
        self.assertTrue(engine.register("m0", fact(9), 2))
        self.assertRefused(engine, ValueError, "pinned", engine.register, "x", "y", 3, pinned=True)
        self.assertEqual({item.mem_id for item in engine.items() if item.pinned}, {"m0", "m1"})

    def test_a_correction_skips_admission_and_keeps_pin_strength_and_metadata(self):
        engine = self.make()
        engine.register("a", fact(1), 1, metadata={"from": ["user"]})
        engine.recall("a", 2)
        engine.pin("a")
        old = engine.get("a")
        self.assertTrue(engine.register("a", "ok", 3))
        new = engine.get("a")
        self.assertEqual((new.content, new.last_turn, engine.token_count()), ("ok", 3, 1))
        for name in ("pinned", "recalls", "stability", "score", "metadata"):
            self.assertEqual(getattr(new, name), getattr(old, name))

    def test_recalls_count_once_a_turn_and_strength_stays_finite(self):
        engine = self.filled(1)
        for turn in range(5, 2005):
            engine.recall("m0", turn)
            engine.recall("m0", turn)
        self.assertEqual(engine.explain("m0")["recalls"], 2000)
        self.assertTrue(math.isfinite(engine.explain("m0")["stability"]))

    def test_time_only_goes_forward(self):
        engine = self.filled(token_budget=10)
        self.assertRefused(engine, ValueError, "earlier", engine.register, "x", fact(9), 4)
        self.assertRefused(engine, ValueError, "earlier", engine.recall, "m0", 4)
        self.assertEqual(
            (engine.step(4), engine.current_turn, engine.working_set_size()), ([], 5, 3)
        )

    def test_bad_arguments_are_named(self):
        engine = self.filled()
        for turn in (True, 6.0, math.nan, math.inf, "6", None):
            self.assertRefused(engine, TypeError, "current_turn", engine.register, "x", "y", turn)
            self.assertRefused(engine, TypeError, "current_turn", engine.recall, "m0", turn)
            self.assertRefused(engine, TypeError, "current_turn", engine.step, turn)
        self.assertRefused(engine, TypeError, "mem_id", engine.register, 1, "y", 6)
        self.assertRefused(engine, TypeError, "content", engine.register, "x", b"y", 6)
        self.assertRefused(engine, TypeError, "pinned", engine.register, "x", "y", 6, pinned=1)
        for call in (engine.get, engine.forget, engine.pin, engine.is_present, engine.explain):
            self.assertRefused(engine, TypeError, "mem_id", call, [])
        for bad in ([], {"a": math.nan}, {"a": object()}, {1: 2}):
            self.assertRefused(
                engine,
                (TypeError, ValueError),
                "metadata",
                engine.register,
                "x",
                "y",
                6,
                metadata=bad,
            )
        for name, bad in (
            ("token_budget", 0),
            ("token_budget", 1.5),
            ("count_tokens", 4),
            ("on_evict", 4),
        ):
            self.assertRaisesRegex((TypeError, ValueError), name, self.make, **{name: bad})
        engine = self.make(token_budget=9, count_tokens=lambda text: -1)
        self.assertRefused(engine, ValueError, "count_tokens", engine.register, "x", "y", 6)

    def test_forget_leaves_no_trace(self):
        engine = self.filled(token_budget=99)
        self.assertEqual((engine.forget("m1"), engine.forget("m1")), (True, False))
        self.assertNotIn(b"1001", pickle.dumps(engine))
        self.assertNotIn("m1", engine.step(10**6))

    def test_copies_and_saved_states_decide_like_the_original(self):
        def through_json(engine):
            twin = self.make(token_budget=engine.token_budget)
            twin.load_dict(json.loads(json.dumps(engine.to_dict(), allow_nan=False)))
            return twin

        for seed, clone in enumerate(
            [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e)), through_json] * 2
        ):
            calls, engine = random_calls(seed), self.make(token_budget=None if seed % 2 else 90)
            play(engine, calls[:100])
            twin = clone(engine)
            self.assertEqual(play(twin, calls[100:]), play(engine, calls[100:]))
            self.assertEqual(twin.to_dict(), engine.to_dict())

    def test_a_bad_state_changes_nothing(self):
        engine, good = self.filled(1), self.filled().to_dict()
        item = good["items"][0]
        for word, bad in (
            ("version", good | {"version": 2}),
            ("policy", MemoryEngine().to_dict()),
            ("damaged", good | {"turn": "5"}),
            ("damaged", good | {"items": [{}]}),
            ("damaged", good | {"items": [item, item]}),
            ("content", good | {"items": [item | {"content": 5}]}),
            ("finite", good | {"items": [item | {"stability": math.inf}]}),
        ):
            self.assertRefused(engine, ValueError, word, engine.load_dict, bad)

    def test_a_smaller_budget_applies_at_the_next_step(self):
        engine = self.make(token_budget=20)
        engine.load_dict(self.filled(6).to_dict())
        self.assertEqual((engine.working_set_size(), len(engine.step(5))), (6, 4))

    def test_threads(self):
        gone = []
        engine = self.make(token_budget=100, on_evict=lambda item, _: gone.append(item.mem_id))

        def work(k):
            taken = 0
            for n in range(100 * k, 100 * k + 60):
                taken += engine.register(f"m{n}", fact(n), 1)
                engine.recall(f"m{n - 1}", 1)
                engine.step(1)
                engine.to_dict()
            return taken

        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool:
            taken = sum(pool.map(work, range(4)))
        self.assertEqual(taken, len(set(gone)) + engine.working_set_size())
        self.assertEqual(
            engine.token_count(), sum(estimate_tokens(i.content) for i in engine.items())
        )

    def test_memory_follows_what_is_held(self):
        engine, sizes = self.filled(1, token_budget=60), []
        for turn in range(5, 1205):
            engine.register(f"m{turn}", fact(turn), turn)
            engine.recall("m0", turn)
            engine.step(turn)
            if turn % 10 == 0:
                sizes.append(reachable(engine))
        self.assertLess(max(sizes[-40:]), 1.2 * max(sizes[:40]))


for _name, _make in POLICIES.items():
    _title = f"Test{_name.title()}"
    globals()[_title] = type(_title, (Contract, unittest.TestCase), {"make": staticmethod(_make)})


class TestCopiedFiles(unittest.TestCase):
    def test_each_library_file_works_with_only_what_it_says_it_needs(self):
        context = [
            "context",
            *(path.stem.removeprefix("memory_") for path in ROOT.glob("memory_*.py")),
        ]
        for names in (["engine"], ["search"], ["store", "engine"], context):
            with self.subTest(names[0]), tempfile.TemporaryDirectory() as folder:
                for name in names:
                    shutil.copy(ROOT / f"memory_{name}.py", folder)
                result = python("-S", "-m", "doctest", "-v", f"memory_{names[0]}.py", cwd=folder)
                self.assertRegex(result.stdout, r"[1-9]\d* passed.*\nTest passed", result.stderr)
