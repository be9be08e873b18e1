"""The whole request's size, and `stats`."""

import json
import pickle
import unittest
from unittest import mock

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_replay import example, size
from tests.histories import (
    LONG,
    TASK,
    chatter,
)
from tests.support import model_calls


class TestTheWholeRequest(unittest.TestCase):
    HISTORY = (TASK, *chatter(80))

    def test_system_and_tools_are_counted_and_not_returned(self):
        def look(name: str):
            """Look at one thing."""

        tools, context = [{"name": "look", "description": LONG[:1500]}], MemoryContext(1500)
        apart = estimate_tokens(LONG[:2000]) + estimate_tokens(json.dumps(tools))
        for system in (LONG[:2000], [{"type": "text", "text": LONG[:2000]}]):
            view = context.fit(self.HISTORY, system=system, tools=tools)
            self.assertTrue(1100 < size(view) + apart <= context.stats["tokens_sent"] <= 1500)
            self.assertEqual(view[0], TASK)
        context.fit([TASK], tools=[look])
        self.assertGreater(context.stats["tokens_in"], size([TASK]) + 20)
        with self.assertRaisesRegex(ValueError, r"system and tools take \d+ of the 1500"):
            context.fit(self.HISTORY, system=LONG)
        self.assertRaisesRegex(TypeError, "system", context.fit, [TASK], system=5)
        self.assertRaisesRegex(TypeError, "tools", context.fit, [TASK], tools="look")

    def test_the_budget_of_one_call_and_of_all_later_ones(self):
        context, expected = MemoryContext(1500), MemoryContext(500).fit(self.HISTORY)
        self.assertEqual(context.fit(self.HISTORY, max_tokens=500), expected)
        self.assertGreater(size(context.fit(self.HISTORY)), 1000)
        context.max_tokens = 500
        self.assertEqual(pickle.loads(pickle.dumps(context)).fit(self.HISTORY), expected)
        self.assertRaisesRegex(ValueError, "max_tokens", setattr, context, "max_tokens", 0)
        self.assertRaisesRegex(TypeError, "max_tokens", context.fit, [TASK], max_tokens="9")

    def test_stats_and_the_log(self):
        context, previous, compactions = MemoryContext(1500), [], 0
        self.assertEqual(context.stats, {})
        with self.assertLogs("memory_context", "INFO") as logs:
            for stop in range(1, len(self.HISTORY), 2):
                view, stats = context.fit(self.HISTORY[:stop]), context.stats
                same = next((i for i, m in enumerate(previous) if m != view[i]), len(previous))
                figures = [stats[f"tokens_{name}"] for name in ("in", "sent", "cached")]
                self.assertEqual(
                    figures, [size(self.HISTORY[:stop]), size(view), size(view[:same])]
                )
                self.assertEqual(stats["compacted"], same < len(previous))
                previous, compactions = view, compactions + stats["compacted"]
        self.assertEqual(len(logs.output), compactions)

    def test_any_worker_reports_what_one_context_would(self):
        for history in (self.HISTORY, example()):
            warm, workers = MemoryContext(1000), [MemoryContext(1000) for _ in range(3)]
            compactions = set()
            for k, call in enumerate(model_calls(list(history))[:30]):
                contexts = (warm, workers[k % 3], MemoryContext(1000))
                views = [context.fit(history[: call.at]) for context in contexts]
                self.assertEqual([context.stats for context in contexts], [warm.stats] * 3, k)
                self.assertEqual(views, [views[0]] * 3)
                compactions.add(warm.stats["compacted"])
            self.assertEqual(compactions, {False, True})

    def test_a_cold_calls_stats_ask_for_no_summary(self):
        for call in model_calls(list(self.HISTORY))[20:40]:
            summarize = mock.Mock(return_value="All is well.")
            context = MemoryContext(1500, summarize=summarize)
            view, asked = context.fit(self.HISTORY[: call.at]), summarize.call_count
            self.assertGreater(context.stats["tokens_cached"], 0)
            self.assertEqual(context.fit(self.HISTORY[: call.at]), view)
            self.assertEqual(summarize.call_count, asked)
        self.assertGreater(asked, 0)

    def test_a_changed_system_prompt_is_not_cached(self):
        context = MemoryContext(1500)
        for minute, cached in ((1, True), (2, False), (2, True)):
            context.fit([{"role": "system", "content": f"It is 09:0{minute}."}, *self.HISTORY])
            self.assertEqual(context.stats["tokens_cached"] > 0, cached)
