"""Sessions, measures, loaders, replays and reports."""

import json
import random
import tempfile
import unittest
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import benchmark
import memory_logs_files
import metrics
from baselines import RIVALS
from data_loader import load_labelled, load_locomo, load_locomo_dataset, load_log
from memory_engine import RecencyOnlyBaseline, recommended_engine
from memory_replay import TRIMMERS, Replay, measure, sample, size, text_of
from memory_report import (
    Chart,
    MessageView,
    Series,
    SideBySide,
    Table,
    Timeline,
    as_html,
    as_svg,
    as_text,
    one_line,
)
from scenarios import SCENARIOS
from session_generator import Event, Session, SessionConfig, generate_session
from simulate import run_simulation
from tests.histories import FORMATS, TASK, assistant, chatter, exchange, random_history, user
from tests.support import FIXTURES, fewer, model_calls, play, some

LOCOMO = FIXTURES / "conversations.json"


class TestSessions(unittest.TestCase):
    def test_recalls_rise_strictly_and_stay_within_the_session(self):
        for length in (7, 30, 300):
            config = SessionConfig(
                session_length=length, recalls_per_foundational=6, noise_per_turn=2
            )
            session = generate_session(config)
            turns = [
                t for t, events in enumerate(session.turns, 1) for e in events if e.content is None
            ]
            self.assertEqual((len(set(turns)), len(session.turns)), (6, length))
            self.assertEqual(session, generate_session(config))
            self.assertNotEqual(session, generate_session(replace(config, seed=1)))

    def test_bad_configs(self):
        for name, value in (
            ("session_length", 0),
            ("noise_per_turn", 1.5),
            ("recalls_per_foundational", 7),
            ("recall_jitter_range", (2, 1)),
        ):
            self.assertRaisesRegex((TypeError, ValueError), name, SessionConfig, **{name: value})

    def test_the_published_result(self):
        rows = {row[0]: row for row in benchmark.headline(4).rows}
        self.assertEqual([rows[name][1:3] for name in ("ebbinghaus", "window")], [[1, 0], [0, 3]])
        self.assertEqual(
            [round(rows[name][6], 3) for name in ("ebbinghaus", "window")], [0.911, 0.898]
        )

    def test_the_recommended_engine_holds_the_facts_of_every_scenario_with_telling_text(self):
        for name, scenario in some(SCENARIOS.items()):
            self.assertGreaterEqual(
                metrics.frr(run_simulation(recommended_engine(600), scenario(0, False))), 0.9, name
            )

    def test_each_rival_evicts_by_its_own_rule(self):
        calls = [("register", key, "word", 0) for key in "abcd"]
        calls += [("recall", key, turn) for turn, key in enumerate("aabc", 1)] + [
            ("register", "d", "word", 5),
            ("step", 5),
        ]
        gone = {name: play(make(token_budget=1), calls)[-1] for name, make in RIVALS.items()}
        self.assertEqual(len(gone.pop("random")), 3)
        self.assertEqual(
            gone, {"lru": list("abc"), "lfu": list("dbc"), "once-recalled": list("dab")}
        )


class TestMetrics(unittest.TestCase):
    def test_on_a_session_small_enough_to_follow(self):
        turns = [
            [Event("a", "x"), Event("b", "x"), Event("big", "x " * 9)],
            [Event("a")],
            [Event("c", "x")],
        ]
        session = Session(turns, {"a": range(1, 4), "b": range(1, 4)})
        trace = run_simulation(RecencyOnlyBaseline(1, token_budget=5), session)
        self.assertEqual([metrics.frr(trace, turn) for turn in (1, 2, 3)], [1, 1, 0.5])
        self.assertEqual((metrics.survival_times(trace), trace.rejected), ({"b": 2}, {"big": 1}))
        self.assertAlmostEqual(metrics.terminal_survival_rate(trace), 2 / 3)
        self.assertAlmostEqual(metrics.footprint_reduction(trace), 1 - 2 / 4)
        self.assertAlmostEqual(metrics.footprint_reduction(trace, by_tokens=True), 1 - 2 / 12)
        self.assertEqual(metrics.noise_resistance({3: [trace]}), {3: 0.5})

    def test_f1_and_intervals(self):
        figures = metrics.classification([True, True, False], [True, False, False])
        self.assertEqual(figures, {"precision": 0.5, "recall": 1, "f1": 2 / 3})
        self.assertAlmostEqual(metrics.interval([1, 2, 3, 4, 5])[1], 2.776 * 0.5**0.5, places=2)


class TestLoaders(unittest.TestCase):
    def load(self, data, loader=load_log):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "file")
            path.write_bytes(data.encode() if isinstance(data, str) else data)
            return loader(path)

    def test_locomo_labels_dates_and_splits(self):
        talk = load_locomo(LOCOMO)[0]
        self.assertEqual(list(talk.turns)[-1], "D10:2")
        evidence = [sorted(question.evidence) for question in talk.questions]
        self.assertEqual(evidence, [["D1:2", "D2:1"], ["D10:2"], ["D1:2"], ["D2:1", "D2:2"]])
        times = [talk.turns[key].timestamp for key in ("D1:1", "D2:1", "D10:1")]
        self.assertEqual(
            times, ["2023-05-08T13:56:00", "2023-06-01T00:05:00", "2023-07-09T12:30:00"]
        )
        train, test = (
            {r.conversation for r in load_locomo_dataset(LOCOMO, s)} for s in ("train", "test")
        )
        self.assertEqual((train, test), ({"invented-1"}, {"invented-2"}))

    def test_every_layout_and_encoding_gives_the_same_log(self):
        for form in FORMATS:
            log = random_history(form, 0, turns=2)[0]
            lines = [json.dumps(m, ensure_ascii=False) for m in log]
            for text in (
                json.dumps(log, indent=1),
                json.dumps({"messages": log}),
                "\n\n".join(lines) + "\n",
            ):
                text = text.replace('"role": "user"', '"role": "USER"').replace("\n", "\r\n")
                for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
                    self.assertEqual(self.load(text.encode(encoding)), [log])
            self.assertEqual(
                self.load(f"{json.dumps({'messages': log})}\n{json.dumps(log)}"), [log, log]
            )
        body = {"system": "Be brief.", "messages": [user("hi")]}
        self.assertEqual(
            self.load(json.dumps(body))[0][0], {"role": "system", "content": "Be brief."}
        )

    def test_a_bad_file_names_the_cause_and_the_place(self):
        good = json.dumps(user("hi"))
        for data, message in (
            (" \n", "file: is empty"),
            ("[]", "file: is empty"),
            (f"{good}\n{good[:-3]}", "line 2, column .*cut off"),
            ("role,content\n", "line 1, column 1: not valid JSON"),
            (f'{good}\n\n{{"role": "robot"}}', "line 3: is in an unknown format"),
            ('{"messages": [5]}', "line 1, message 0: expected an object"),
            ('{"messages": []}', "expected a list of messages"),
            (b'["caf\xe9"]', "line 1: not utf-8"),
            ("[" * 101 + "]" * 101, "nested deeper"),
            ("[" * 10**6, "nested deeper"),
        ):
            self.assertRaisesRegex(ValueError, message, self.load, data)
        with mock.patch.object(memory_logs_files, "MAX_BYTES", 9):
            self.assertRaisesRegex(ValueError, "larger than the limit", self.load, good)

    def test_labelled_turns(self):
        rows = self.load(
            '{"Conversation": 1, "text": "a", "label": "TRUE"}\n'
            '{"conversation": "1", "text": "b", "label": 0}',
            load_labelled,
        )
        self.assertEqual(
            [(row.conversation, row.label) for row in rows], [("1", True), ("1", False)]
        )
        self.assertRaisesRegex(
            ValueError, "line 1: 'label'", self.load, '{"text": "a", "label": 2}', load_labelled
        )

    def test_damage_is_never_a_crash(self):
        rng, refused = random.Random(0), 0
        for text in (
            LOCOMO.read_text(encoding="utf-8"),
            json.dumps(random_history("anthropic", 5, turns=1)[0]),
        ):
            for _ in range(150):
                pieces = text.split('"')
                at = rng.randrange(1, len(pieces) - 1, 2)
                damaged = (
                    '"'.join(pieces[:at])
                    + rng.choice(["null", "7", "[]", "{}", '""', '"x"', "[[1]]"])
                    + '"'.join(pieces[at + 1 :])
                )
                try:
                    self.assertTrue(self.load(damaged))
                except ValueError as error:
                    self.assertIn("file", str(error))
                    refused += 1
        self.assertGreater(refused, 100)


class TestLogReplay(unittest.TestCase):
    def test_fit_keeps_a_value_that_the_rivals_lose(self):
        for form in FORMATS:
            log = [user("Cancel my trip."), *exchange(form, 0, [({}, '{"booking": "ZFA04Y"}')])]
            log += [assistant("One moment. " * 40), user("Fine.")] * 4
            log += exchange(form, 1, [({"booking": "ZFA04Y", "why": "never seen before"}, "ok")])
            self.assertEqual(
                [call.needed for call in model_calls(log) if call.needed], [["ZFA04Y"]]
            )
            kept = {
                name: measure([(log, 250)], trimmer)["kept"] for name, trimmer in TRIMMERS.items()
            }
            self.assertEqual(
                kept, {"fit": 1, "fit, fed back": 1, "window": 0, "stepped": 0, "masking": 0}
            )

    def test_masking_blanks_old_results_for_good_and_keeps_the_words(self):
        for form in FORMATS:
            log, trim, views = [TASK], TRIMMERS["masking"](3000), []
            for n in range(30):
                log = log + exchange(form, n, [({"page": n}, f"Page {n}. " + "word " * 200)])
                views.append(trim(log))
            self.assertEqual((len(views[-1]), views[-1][-2:]), (len(log), log[-2:]))
            self.assertIn("[output omitted]", text_of(views[-1][2]))
            self.assertLessEqual(max(map(size, views)), 3000)
            self.assertLess(sum(new[: len(old)] != old for old, new in pairwise(views)), 5)

    def test_a_sample_gives_each_of_its_calls_what_a_whole_replay_does(self):
        replay = Replay(random_history("chat", 2, turns=fewer(30))[0])
        for trimmer in (TRIMMERS[name] for name in ("fit", "masking", "stepped", "window")):
            halves = [{at for at in replay.points if at // 20 % 2 == odd} for odd in (0, 1)]
            counts = [replay.counts(900, trimmer(900), only) for only in (*halves, replay.points)]
            for n in counts:
                del n["ns"]
            self.assertEqual(counts[0] + counts[1], +counts[2])

    def test_a_long_log_is_sampled_from_end_to_end(self):
        replay = Replay([TASK, *chatter(3000)])
        over = [at for at, tokens in replay.points.items() if tokens > 500]
        self.assertEqual(sample([replay], 500, is_whole=True), [set(over)])
        (chosen,) = sample([replay], 500, is_whole=False)
        self.assertLess(len(chosen), len(over) / 4)
        self.assertEqual({5 * at // len(replay.log) for at in chosen}, set(range(5)))

    def test_faults_are_noticed(self):
        log = [
            {"role": "system", "content": "Hi."},
            user("Go."),
            *exchange("chat", 0, [({}, "word " * 50)]),
        ]
        for trim in (
            list,
            lambda h: h[:1],
            lambda h: h[1:2],
            lambda h: h[:2] + [h[-1] | {"content": ""}] * (len(h) > 2),
        ):
            self.assertEqual(measure([(log, 40)], lambda _, trim=trim: trim)["faults"], 1)


class TestReport(unittest.TestCase):
    def test_users_text_stays_text(self):
        evil = '<script>alert("x")</script>&'
        chart = Chart(
            evil,
            evil,
            evil,
            [Series(evil, [(0, 0), (5, 1)], dots=[(1, 1)], crosses=[(2, 0)])],
            evil,
        )
        page = as_html(
            evil,
            [
                Table(evil, [evil], [[evil]], evil),
                chart,
                SideBySide(
                    evil,
                    [([MessageView(evil, evil)], None, MessageView(evil, evil, [(0, 9)]))],
                    evil,
                ),
                Timeline(evil, evil, [(evil, {1: 1})], evil),
            ],
        )
        self.assertNotIn("<script", page)
        self.assertIn(evil, ElementTree.fromstring(as_svg(chart)).itertext())
        self.assertEqual(one_line("a\x1b[2J\nb" + "c" * 20, 12), "a [2J bcc...")

    def test_a_text_table(self):
        table = Table("T", ["name", "x"], [["a", 0.5], ["bb", None], ["c", (0.25, 0.1)]], "Note.")
        self.assertEqual(
            as_text([table]),
            "== T\nname          x\na         0.500\nbb            -\nc     0.25+-.10\nNote.",
        )
