"""The five features, the scorer, its hooks and its fitting."""

import json
import math
import random
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import memory_engine
from data_loader import LabelledTurn, load_labelled
from memory_engine import (
    ConfidenceExtractor,
    ConversationTurn,
    MemoryAdmissionScorer,
    MemoryCandidate,
    NoveltyExtractor,
    RecencyExtractor,
    ScoringError,
    TypePriorExtractor,
    UtilityExtractor,
    WeightedAdmissionEngine,
)
from tests.support import FIXTURES, ROOT, fact
from weight_optimizer import AGENT_LINES, WeightOptimizerCV, fit_model, refit

WANTED = (
    "We only use Python 3.11",
    "My birthday is on March 15th.",
    "Never email the client before noon.",
    "We decided to keep the old invoice format.",
    "I prefer tabs.",
    "The migration has to be finished by June.",
    "Siempre responde en español, por favor.",
    "请不要在周五发布新版本。",
)
UNWANTED = (
    "DEBUG message 123456 from 10.0.0.17",
    "2026-01-05 10:11:12 INFO must retry request 99812 in 250 ms",
    "3 files changed, 14 insertions(+), 5 deletions(-)",
    "Downloading 17/240...",
    "Let me check the logs.",
    "Thanks, that's great!",
    "That looks beautiful.",
    "Pretty high tech",
    "Nostalgic too.",
    "",
)


class TestDefaultScorer(unittest.TestCase):
    def test_what_gets_in(self):
        for held in (0, 300):
            engine = WeightedAdmissionEngine()
            for n in range(held):
                engine.register(f"m{n}", fact(n), 0)
            for text in WANTED + UNWANTED:
                self.assertEqual(engine.register(text, text, 1), text in WANTED, text)

    def test_a_repeat_stays_out_and_a_change_gets_in(self):
        engine = WeightedAdmissionEngine()
        for text, admitted in (
            ("We only use Python 3.11", True),
            ("Reminder: we only use python 3.11.", False),
            ("We only use Python 3.12", True),
            ("Do not use the staging database for load tests.", True),
            ("Use the staging database for load tests.", True),
            ("My blood type is A+.", True),
            ("My blood type is A-.", True),
        ):
            self.assertEqual(engine.register(text, text, 1), admitted, text)
        engine.forget("We only use Python 3.11")
        self.assertTrue(engine.register("again", "We only use Python 3.11", 1))
        self.assertFalse(engine.scorer.should_admit(MemoryCandidate(fact(1), [], [fact(1)])))

    def test_the_least_value_per_token_leaves_first(self):
        engine = WeightedAdmissionEngine(token_budget=25)
        engine.register("short", fact(1), 1)
        engine.register(
            "long",
            "My desk is the one by the window on the third floor of the east wing in Leeds.",
            1,
        )
        self.assertEqual(engine.step(10**6), ["long"])

    def test_the_score_is_the_weighted_sum(self):
        turn = ConversationTurn("User", "I prefer aisle seats.", "2026-01-01T10:00:00")
        candidate = MemoryCandidate(
            turn, ["Aisle or window?"], ["Seats are free."], "2026-01-01T20:00:00Z"
        )
        scorer = MemoryAdmissionScorer.paper()
        features = list(scorer.explain(candidate)["features"].values())
        self.assertEqual(features[3:], [math.exp(-0.1), 0.9])
        self.assertAlmostEqual(scorer.score(candidate), 0.1 * sum(features[:4]) + 0.6 * 0.9)

    def test_a_feature_can_be_replaced_and_is_checked(self):
        scorer = MemoryAdmissionScorer(
            [0, 0, 0, 0, 1], 0.5, type_prior=mock.Mock(score=lambda turn: len(turn.text))
        )
        self.assertEqual((scorer.should_admit("x"), scorer.should_admit("")), (True, False))
        self.assertRaisesRegex(ValueError, "type_prior", scorer.score, "xx")

    def test_bad_arguments(self):
        for weights in ([1, 0], [0.5] * 5, [math.nan] * 5, [2, -1, 0, 0, 0], 5):
            self.assertRaisesRegex(
                (TypeError, ValueError), "weights", MemoryAdmissionScorer, weights
            )
        self.assertRaisesRegex(ValueError, "timestamp", ConversationTurn, "a", "b", "yesterday")
        self.assertRaisesRegex(
            ValueError, "never be called", MemoryAdmissionScorer, [1, 0, 0, 0, 0], embed=len
        )


class TestFeatures(unittest.TestCase):
    def test_confidence_is_rouge_l(self):
        rng = random.Random(0)
        for _ in range(100):
            a, b = (rng.choices("wxyz", k=rng.randint(1, 9)) for _ in range(2))
            table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
            for i, x in enumerate(a):
                for j, y in enumerate(b):
                    table[i + 1][j + 1] = (
                        table[i][j] + 1 if x == y else max(table[i][j + 1], table[i + 1][j])
                    )
            score = ConfidenceExtractor().score(" ".join(a), ["other", " ".join(b)])
            self.assertAlmostEqual(score, 2 * table[-1][-1] / (len(a) + len(b)))

    def test_novelty(self):
        scores = [
            NoveltyExtractor().score("red van", held) for held in ([], ["red bus"], ["Red van!"])
        ]
        self.assertEqual(scores, [1, 0.5, 0])

    def test_recency_is_1_without_times(self):
        self.assertEqual(RecencyExtractor().score("text", "2026-01-01"), 1)
        self.assertEqual(RecencyExtractor().score(ConversationTurn("a", "b", "2020-01-01")), 1)

    def test_type_rules_match_whole_words(self):
        priors = {"My name is Ada.": 0.9, "Never push to main.": 0.9, "The van is red.": 0.7}
        priors |= {
            "I will call on Monday.": 0.5,
            "It's cold right now.": 0.2,
            "DEBUG message": 0.2,
            "mustard": 0.2,
        }
        self.assertEqual({text: TypePriorExtractor().score(text) for text in priors}, priors)


class TestHooks(unittest.TestCase):
    def test_replies_are_read_tolerantly(self):
        for reply in (
            "7",
            " 7/10\n",
            "Score: **7**",
            '```json\n{"score": 7, "reason": "2 dates"}\n```',
            "7 out of 10",
            "<think>Maybe 3, or 9?</think>\n7",
            "On a scale of 0 to 10, I'd say 7.",
        ):
            self.assertAlmostEqual(
                UtilityExtractor(lambda _, r=reply: r).score("text"), 0.7, msg=reply
            )

    def test_a_failure_or_an_unreadable_reply_is_reported_and_changes_nothing(self):
        for reply in (
            "",
            "no idea",
            "3 or 8",
            "42",
            "-2",
            "<think>7",
            "0.8",
            None,
            OSError("down"),
        ):
            engine = WeightedAdmissionEngine(
                MemoryAdmissionScorer(llm=mock.Mock(side_effect=[reply]))
            )
            before = engine.to_dict()
            self.assertRaises(ScoringError, engine.register, "a", "Is it on?", 1)
            self.assertEqual(engine.to_dict(), before)

    def test_the_cache_is_bounded(self):
        llm = mock.Mock(return_value="5")
        extractor = UtilityExtractor(llm, cache_size=2)
        for text in "aabca":
            extractor.score(text)
        self.assertEqual(llm.call_count, 4)

    def test_embeddings(self):
        vectors = {"car": [3, 4], "auto": [6, 8], "fish": [4, -3], "zero": [0, 0], "odd": [1]}
        extractor = NoveltyExtractor(lambda texts: [vectors[text] for text in texts])
        self.assertAlmostEqual(extractor.score("auto", ["fish", "car"]), 0)
        self.assertAlmostEqual(extractor.score("fish", ["car"]), 1)
        for text in ("zero", "odd", "unknown"):
            self.assertRaises(ScoringError, extractor.score, text, ["car"])


def rows(conversation, wanted):
    texts = ["I prefer tea.", "Never call late.", "It is cold right now.", "Hold on."]
    return [
        LabelledTurn(conversation, ConversationTurn("", t), (i < 2) == wanted)
        for i, t in enumerate(texts)
    ]


class TestFitting(unittest.TestCase):
    def test_it_saves_weights_that_the_scorer_loads(self):
        optimizer = WeightOptimizerCV(n_folds=2)
        weights, threshold = optimizer.optimize(rows("a", True) + rows("b", True))
        self.assertEqual((optimizer.cv_f1, optimizer.fold_f1), (1, [1, 1]))
        with tempfile.TemporaryDirectory() as folder:
            optimizer.save(path := Path(folder, "weights.json"))
            scorer = MemoryAdmissionScorer.load(path)
            path.write_text(json.dumps({"version": 1}))
            self.assertRaisesRegex(ValueError, "weights", MemoryAdmissionScorer.load, path)
        self.assertEqual((scorer.weights, scorer.threshold), (weights, threshold))
        self.assertEqual(
            [scorer.should_admit(r.turn) for r in rows("c", True)], [True, True, False, False]
        )

    def test_a_fold_is_scored_by_what_was_fitted_without_it(self):
        optimizer = WeightOptimizerCV(n_folds=2)
        optimizer.optimize(rows("a", True) + rows("b", False))
        self.assertEqual(min(optimizer.fold_f1), 0)

    def test_too_little_data(self):
        self.assertRaisesRegex(ValueError, "5 folds", WeightOptimizerCV().optimize, rows("a", True))
        one_sided = rows("a", True)[:2] + rows("b", True)[:2]
        self.assertRaisesRegex(ValueError, "both", WeightOptimizerCV(2).optimize, one_sided)

    def test_refit_rewrites_the_constants_and_nothing_else(self):
        chat = load_labelled(FIXTURES / "conversations.json")
        model = fit_model(chat, load_labelled(AGENT_LINES))
        self.assertEqual(model.cue_weights.keys(), memory_engine.CUE_WEIGHTS.keys())
        self.assertLess(model.cue_weights["repeat"], -1)
        with tempfile.TemporaryDirectory() as folder:
            target = Path(shutil.copy(ROOT / "memory_engine.py", folder))
            old, block = target.read_text(encoding="utf-8"), refit(chat, target)
            before, after = target.read_text(encoding="utf-8").split(block)
        self.assertTrue(old.startswith(before) and old.endswith(after))
        self.assertIn(f'"repeat": {model.cue_weights["repeat"]},', block)
