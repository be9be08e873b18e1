"""Each policy against its formula."""

import json
import math
import pickle
import unittest
from unittest import mock

from memory_engine import (
    EbbinghausMemoryEngine,
    MemoryAdmissionScorer,
    MemoryEngine,
    PalimpsestMemoryEngine,
    RecencyOnlyBaseline,
    WeightedAdmissionEngine,
    estimate_tokens,
    is_rule,
    recommended_engine,
)
from scenarios import RULES
from tests.support import FIXTURES, POLICIES, Thrifty, fact, play, random_calls


class FullScan:
    """The formulas, with no deadlines: every step looks at every item."""

    def __init__(self, gone, stability=1.0):
        self.gone, self.stability, self.items, self.writes = gone, stability, {}, 0

    def register(self, mem_id, _content, turn):
        self.writes += 1
        new = {"S": self.stability, "count": 1, "recalled": None, "pinned": False}
        self.items.setdefault(mem_id, new).update(last=turn, write=self.writes)
        return True

    def recall(self, mem_id, turn):
        if item := self.items.get(mem_id):
            if item["recalled"] != turn:
                item["count"] += 1
                item["S"] *= 1 + math.log(1 + item["count"])
            item.update(last=turn, recalled=turn, write=self.writes)
        return bool(item)

    def step(self, turn):
        free = {key: item for key, item in self.items.items() if not item["pinned"]}
        due = [
            k
            for k, i in free.items()
            if self.gone(turn - i["last"], i["S"], self.writes - i["write"])
        ]
        return [key for key in due if self.forget(key)]

    def pin(self, mem_id, pinned=True):
        self.items.get(mem_id, {})["pinned"] = pinned
        return mem_id in self.items

    def unpin(self, mem_id):
        return self.pin(mem_id, False)

    def forget(self, mem_id):
        return bool(self.items.pop(mem_id, None))


class TestAgainstAFullScan(unittest.TestCase):
    def compare(self, make, gone, stability=1.0):
        for seed in range(8):
            calls = random_calls(seed, 400)
            engine = make(token_budget=10**6 if seed % 2 else None)
            runs = (play(engine, calls), play(FullScan(gone, stability), calls))
            ours, naive = ([sorted(r) if isinstance(r, list) else r for r in run] for run in runs)
            self.assertEqual(ours, naive)
            self.assertTrue(any(isinstance(result, list) and result for result in ours))

    def test_ebbinghaus(self):
        rounds = [(cut, n / -math.log(cut)) for cut in (0.5, 0.25, 0.1) for n in (3, 7, 15)]
        for cut, stability in [(0.2, 8), (0.9, 30), (0.5, 15 / math.log(2)), *rounds]:
            self.compare(
                lambda c=cut, s=stability, **shared: EbbinghausMemoryEngine(c, s, **shared),
                lambda t, s, _, c=cut: math.exp(-t / s) < c,
                stability,
            )

    def test_window(self):
        for size in (0, 1, 15):
            self.compare(
                lambda n=size, **shared: RecencyOnlyBaseline(n, **shared),
                lambda t, *_, n=size: t > n,
            )

    def test_palimpsest(self):
        for factor, floor in ((0.85, 0.01), (0.5, 0.125), (0.1, 0.001), (0.9, 0.9**5)):
            self.compare(
                lambda f=factor, m=floor, **shared: PalimpsestMemoryEngine(f, m, **shared),
                lambda _t, _s, writes, f=factor, m=floor: f**writes < m,
            )


class TestDecay(unittest.TestCase):
    def test_recalls_hold_an_item_that_the_window_loses(self):
        for engine, gone in ((EbbinghausMemoryEngine(), []), (RecencyOnlyBaseline(), ["a"])):
            engine.register("a", "text", 1)
            for turn in (5, 10, 20):
                engine.recall("a", turn)
            self.assertEqual(engine.step(39), gone)

    def test_explain_says_when_an_item_would_leave(self):
        for stability, turn in ((2, 4), (4, 7), (6, 10), (8, 13)):
            engine = EbbinghausMemoryEngine(0.2, stability)
            engine.register("a", "text", 0)
            engine.step(2)
            self.assertEqual(engine.explain("a")["leaves_at"], turn)
            self.assertAlmostEqual(engine.explain("a")["strength"], math.exp(-2 / stability))

    def test_max_stability(self):
        engine = EbbinghausMemoryEngine(max_stability=20)
        engine.register("a", "text", 0)
        play(engine, [("recall", "a", turn) for turn in range(9)])
        self.assertEqual(engine.get("a").stability, 20)

    def test_tokens_are_counted_only_when_needed(self):
        count = mock.Mock(return_value=3)
        engine = EbbinghausMemoryEngine(count_tokens=count)
        play(engine, random_calls(0))
        count.assert_not_called()
        self.assertEqual(engine.token_count(), 3 * engine.working_set_size())

    def test_bad_settings_are_named(self):
        for make, name, values in (
            (EbbinghausMemoryEngine, "eviction_threshold", (0, 1, math.nan, "0.2", True)),
            (EbbinghausMemoryEngine, "baseline_stability", (0, math.inf)),
            (EbbinghausMemoryEngine, "max_stability", (7, math.inf)),
            (RecencyOnlyBaseline, "window_size", (-1, 2.0, True)),
            (PalimpsestMemoryEngine, "decay_factor", (0, 1.1)),
            (PalimpsestMemoryEngine, "min_opacity", (-0.1, math.nan)),
            (WeightedAdmissionEngine, "scorer", ("paper",)),
            (recommended_engine, "token_budget", (None, 0)),
        ):
            for value in values:
                self.assertRaisesRegex((TypeError, ValueError), name, make, **{name: value})

    def test_other_settings_refuse_a_state(self):
        for saved, other in (
            (RecencyOnlyBaseline(3), RecencyOnlyBaseline(4)),
            (Thrifty(3), Thrifty(4)),
        ):
            self.assertRaisesRegex(ValueError, "=3, not .*=4", other.load_dict, saved.to_dict())


class TestPalimpsest(unittest.TestCase):
    def test_reading_through_the_layers(self):
        page = PalimpsestMemoryEngine(0.5, 0.05)
        self.assertEqual((page.top(), page.read_top(), page.composite()), (None, None, ""))
        for i, text in enumerate(["a1", "b", "a2", "c", "d", "e"]):
            page.write(text, timestamp=f"day {i}")
        self.assertEqual(
            (page.layer_count(), page.read_top(), page.top().timestamp), (6, "e", "day 5")
        )
        self.assertEqual((page.layer(3).content, page.layer(3).opacity), ("c", 0.25))
        self.assertEqual(page.drill_down(0.25), ["c", "d", "e"])
        self.assertEqual((page.search("a"), page.search("z")), ((2, "a2"), None))
        ghosts = [(ghost.layer_index, ghost.render()) for ghost in page.ghost_traces()]
        self.assertEqual(ghosts[1:], [(1, "[too faded to read]"), (2, "~a2~"), (3, "~c~")])
        self.assertEqual((page.prune(), page.prune()), (1, 0))
        self.assertEqual(page.composite(), "[ghost: b] / [ghost: a2] / [ghost: c] / d / e")
        self.assertRaisesRegex(IndexError, "no layer 5", page.layer, 5)

    def test_on_evict_hears_of_what_is_pruned(self):
        heard = []
        page = PalimpsestMemoryEngine(
            0.5, 0.3, on_evict=lambda i, why: heard.append((i.content, why))
        )
        for text in "abc":
            page.write(text)
        self.assertEqual((page.prune(), heard), (1, [("a", "faded")]))

    def test_a_generated_id_never_takes_a_held_one(self):
        page = PalimpsestMemoryEngine()
        page.register("layer-2", "mine", 0)
        page.write("other")
        self.assertEqual(page.render(), "mine\nother")


class TestRecommended(unittest.TestCase):
    def test_junk_leaves_by_itself_and_a_rule_does_not(self):
        engine = recommended_engine(1000)
        engine.register("rule", "Never deploy on Fridays.", 1)
        self.assertTrue(engine.register("log", "DEBUG pool size 18", 1))
        self.assertFalse(engine.register("again", "Never deploy on Fridays.", 1))
        self.assertEqual((engine.step(3), engine.step(5000)), ([], ["log"]))

    def test_a_contradiction_is_no_repeat(self):
        engine = recommended_engine(1000)
        for text in (
            "The alarm is off.",
            "The alarm is on.",
            "Balance: 500",
            "Balance: -500",
            "Fly to Oslo",
            "Fly from Oslo",
        ):
            self.assertTrue(engine.register(text, text, 1), text)

    def test_a_correction_does_not_expire_with_the_junk_it_replaced(self):
        engine = recommended_engine(1000)
        play(
            engine,
            [("register", "k", "ok", 1), ("register", "k", "I am allergic to penicillin.", 2)],
        )
        self.assertEqual(engine.step(99), [])

    def test_a_newcomer_gets_time_to_earn_a_recall_in_a_full_engine(self):
        engine = recommended_engine(200)
        for turn in range(60):
            engine.register(f"m{turn}", fact(turn), turn)
            if turn == 40:
                engine.register("new", "The pallet went out through gate four.", turn)
            if turn == 45:
                self.assertTrue(engine.recall("new", turn))
            engine.step(turn)
        self.assertTrue(engine.is_present("new"))

    def test_a_flood_of_newcomers_cannot_take_the_room_of_what_is_in_use(self):
        engine = recommended_engine(200)
        play(engine, [("register", "used", "so then " * 25, 1), ("recall", "used", 2)])
        for turn in range(3, 15):
            play(
                engine, [("register", f"m{turn}-{n}", fact(20 * turn + n), turn) for n in range(20)]
            )
            engine.step(turn)
        self.assertTrue(engine.is_present("used"))

    def test_an_idle_item_gives_way_in_time_to_a_newer_one_of_less_worth(self):
        for later, is_held in ((100, True), (50_000, False)):
            engine = recommended_engine(100)
            play(
                engine,
                [("register", "old", fact(0), 1), ("recall", "old", 2), ("recall", "old", 3)],
            )
            for n in range(1, 40):
                play(
                    engine,
                    [("register", f"m{n}", fact(n), later + 20 * n), ("step", later + 20 * n)],
                )
            self.assertEqual(engine.is_present("old"), is_held)


class TestRules(unittest.TestCase):
    def after_noise(self, texts, budget=300, engine=None):
        """What is held of these (id, text) once facts of greater worth have come for long."""
        engine = engine or recommended_engine(budget)
        for turn, (mem_id, text) in enumerate(texts):
            self.assertTrue(engine.register(mem_id, text, 10 * turn))
            engine.register(f"log{turn}", f"DEBUG pool size {turn}", 10 * turn)
            engine.step(10 * turn)
        restarted = recommended_engine(budget)
        restarted.load_dict(json.loads(json.dumps(engine.to_dict())))
        for n in range(1, 80):
            calls = [("register", f"m{n}", fact(n), 1000 * n), ("step", 1000 * n)]
            self.assertEqual(play(restarted, calls), play(engine, calls))
        return [item.mem_id for item in engine.items() if item.mem_id in dict(texts)]

    def test_rules_outlast_any_noise(self):
        for rules in RULES.values():
            self.assertEqual(self.after_noise([*zip("abcde", rules)]), list("abcde"))
        self.assertEqual(self.after_noise([("a", "The barge is red.")]), [])

    def test_what_is_a_rule(self):
        for text in (
            "Use tabs, not spaces.",
            "Don't touch the legacy folder.",
            "Run the linter before each commit.",
            "My son has a nut allergy.",
            "Responda sempre em português.",
            "Non usare mai dati reali.",
            "Gebruik nooit de productiedatabase.",
            "Asla cuma günü yayın yapma.",
            "必ず日本語で答えてください。",
            "항상 존댓말을 사용하세요.",
            "हमेशा हिंदी में जवाब दें।",
            "لا ترسل أي بريد إلى العملاء.",
        ):
            self.assertTrue(is_rule(text), text)
        for text in (
            "Don't forget to have fun!",
            "Don't worry.",
            "Never mind.",
            "Run the tests.",
            "Hiking there must be awesome!",
            "Should we never deploy on Fridays?",
            "ERROR value must not be null",
            "Ich bin immer müde.",
            "Yo nunca he estado en Lima.",
        ):
            self.assertFalse(is_rule(text), text)

    def test_rules_take_no_more_than_their_share_and_the_newest_stay(self):
        rules = [(f"r{n}", f"Never moor at berth {chr(97 + n) * 4}.") for n in range(20)]
        held = self.after_noise(rules)
        self.assertEqual(held, [mem_id for mem_id, _ in rules[-len(held) :]])
        self.assertTrue(70 < sum(estimate_tokens(dict(rules)[key]) for key in held) <= 90)

    def test_chat_that_shares_a_rules_words_does_not_push_it_out(self):
        chat = (
            "Your kind words mean a lot to me, and I shall keep sharing my long story from now on."
        )
        texts = [(f"c{n}", f"Hello there, visitor {n}! {chat}") for n in range(9)]
        self.assertIn("a", self.after_noise([("a", RULES["English"][3]), *texts]))

    def test_a_rule_can_be_restored(self):
        texts = ["Always use tabs.", "Actually, never use tabs.", "Always use tabs."]
        self.assertEqual(self.after_noise([*zip("abc", texts)])[-1], "c")

    def test_a_programs_complaints_do_not_crowd_out_a_persons_rule(self):
        complaints = [(f"c{n}", f"The field user_{n} must be unique.") for n in range(20)]
        self.assertIn("a", self.after_noise([("a", "Never share my address."), *complaints]))

    def test_casual_chat_that_is_mistaken_for_rules_leaves_before_real_ones(self):
        casual = (
            "Don't judge me for song {} haha",
            "Never tried that at stall {}.",
            "Make sure to rest on day {}!",
            "Avoid it if you can, lane {} is so slow",
            "The view from floor {} must be unreal.",
        )
        chat = [(f"c{n}", casual[n % 5].format(n)) for n in range(60)]
        self.assertGreater(sum(is_rule(text) for _, text in chat), 30)
        rules = [(f"r{n}", text) for n, text in enumerate(RULES["English"])]
        self.assertLessEqual(dict(rules).keys(), set(self.after_noise(rules + chat)))

    def test_a_rule_gives_way_to_its_correction(self):
        python, friday = RULES["English"][:2]
        for old, new, held in (
            (python, "We only use Python 3.12.", ["new"]),
            (python, "We have moved to Python 3.12.", ["old", "new"]),
            (python, "Sorry, Python 3.11 crashed.", ["old", "new"]),
            (python, "Python 3.11 came out in autumn.", ["old"]),
            (friday, "Friday deploys are fine now.", ["new"]),
            (friday, "Scratch that.", ["old", "new"]),
            (friday, "You can deploy on Fridays.", ["old", "new"]),
            ("Never use sudo.", "The installer no longer needs sudo.", ["old", "new"]),
            ("I am allergic to peanuts.", "Sorry, I meant cashews.", ["old", "new"]),
            ("不要在周五部署。", "不对，周五可以部署了。", ["old", "new"]),
            (friday, "Never deploy on Mondays.", ["old", "new"]),
            (friday, "Actually, never deploy on Fridays or Mondays either.", ["old", "new"]),
        ):
            self.assertEqual(self.after_noise([("old", old), ("new", new)]), held, new)
        engine = recommended_engine(300)
        self.assertEqual(
            self.after_noise([("a", python), ("a", "3.12 it is.")], 300, engine), ["a"]
        )
        engine.forget("a")
        self.assertNotIn('"a"', json.dumps(engine.to_dict()))


class TestOwnPolicy(unittest.TestCase):
    def test_a_hook_that_raises_changes_nothing(self):
        for base in (MemoryEngine, EbbinghausMemoryEngine):

            class Fragile(base):
                def lifetime(self, item):
                    return 1 // (item.recalls == 0)

            engine = Fragile()
            engine.register("a", "text", 1)
            before = engine.to_dict()
            self.assertRaises(ZeroDivisionError, engine.recall, "a", 2)
            self.assertEqual(engine.to_dict(), before)
            self.assertEqual(engine.step(3), ["a"])

    def test_what_could_not_be_stored_is_refused_at_once(self):
        for error, word, slip in (
            (ValueError, "item.stability", lambda _, item: setattr(item, "stability", math.inf)),
            (
                RuntimeError,
                "admit",
                lambda engine, item: item.mem_id == "a" and engine.register("b", "", 1),
            ),
        ):
            engine = type("Slip", (MemoryEngine,), {"admit": lambda *a, f=slip: f(*a) or True})()
            self.assertRaisesRegex(error, word, engine.register, "a", "text", 1)
            self.assertFalse(engine.is_present("a"))


class TestVersion1States(unittest.TestCase):
    def test_they_load_whole(self):
        states = json.loads((FIXTURES / "states_v1.json").read_text(encoding="utf-8"))
        self.assertEqual(states.keys(), POLICIES.keys())
        for name, state in states.items():
            engine = POLICIES[name](token_budget=90)
            engine.load_dict(state)
            self.assertEqual(engine.to_dict(), state)
            self.assertGreater(engine.working_set_size(), 0)

    def test_a_scorer_that_took_one_of_that_releases_defaults(self):
        weights, other = [0.8, 0.1, 0.1, 0.0, 0.0], [1.0, 0.0, 0.0, 0.0, 0.0]
        state = WeightedAdmissionEngine().to_dict()
        for options, saved in (
            ({"threshold": 0.2}, {"weights": weights, "threshold": 0.2}),
            ({"weights": other}, {"weights": other, "threshold": 0.36}),
            ({"weights": weights, "threshold": 0.36}, "default"),
        ):
            state["settings"]["scorer"] = saved
            WeightedAdmissionEngine(MemoryAdmissionScorer(**options)).load_dict(state)
            unlike = WeightedAdmissionEngine(MemoryAdmissionScorer(threshold=0.9))
            self.assertRaisesRegex(ValueError, "scorer", unlike.load_dict, state)

    def test_a_pickled_engine(self):
        engine = pickle.loads((FIXTURES / "engine_v1.pickle").read_bytes())
        states = json.loads((FIXTURES / "states_v1.json").read_text(encoding="utf-8"))
        self.assertEqual(engine.to_dict()["items"], states["recommended"]["items"])
        self.assertTrue(engine.register("new", fact(77), engine.current_turn))


class TestEstimateTokens(unittest.TestCase):
    def test_it_is_near_o200k_base(self):
        samples = json.loads((FIXTURES / "token_counts.json").read_text(encoding="utf-8"))
        for text, exact in samples:  # a few lines stray further than a whole history does
            self.assertTrue(0.85 <= estimate_tokens(text) / exact <= 1.25, text)
        ratio = sum(estimate_tokens(text) for text, _ in samples) / sum(n for _, n in samples)
        self.assertTrue(0.95 <= ratio <= 1.15, ratio)

    def test_odd_text(self):
        self.assertEqual(estimate_tokens(""), 0)
        for text in ("\ud800", "\0", " " * 99, "😀"):
            self.assertGreater(estimate_tokens(text), 0)
