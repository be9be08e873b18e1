"""A model's summary of what has left."""

import re
import unittest
from unittest import mock

from memory_context import MemoryContext
from memory_replay import size
from tests.histories import (
    LONG,
    TASK,
    broken_rules,
    chatter,
    kept_order,
    shown,
    step,
    user,
)


class TestSummaries(unittest.TestCase):
    HISTORY = (TASK, *step("cancel", {"id": "B-7"}, "Error: too late"), *chatter(120, berths=999))

    def hook(self):
        hook = mock.Mock()
        hook.side_effect = lambda text, previous: f"Digest {hook.call_count}.\nAll is calm."
        return hook

    def test_one_call_a_compaction_with_what_has_newly_left(self):
        hook, compactions = self.hook(), 0
        context = MemoryContext(1500, summarize=hook)
        for stop in range(3, len(self.HISTORY) + 1, 2):
            view = context.fit(self.HISTORY[:stop])
            compactions += context.stats["compacted"]
            self.assertEqual(hook.call_count, compactions)
            self.assertLessEqual(size(view), 1500)
        self.assertRegex(shown(view), rf"(?s)too late.*Digest {compactions}\.\n +All is")
        berths = [
            int(n) for c in hook.call_args_list for n in re.findall(r"Berth (\d+)", c.args[0])
        ]
        self.assertEqual(berths, list(range(len(berths))))
        self.assertIn(f"Berth {len(berths)} ", shown(view))
        self.assertEqual([c.args[1][:9] for c in hook.call_args_list[:2]], ["", "Digest 1."])

    def test_a_cold_worker_makes_at_most_one_call_and_workers_share(self):
        hook, shared = self.hook(), {}
        views = [
            MemoryContext(1500, summarize=hook, summaries=shared).fit(self.HISTORY) for _ in "ab"
        ]
        self.assertEqual((views[0], hook.call_count), (views[1], 1))
        MemoryContext(1500, summarize=hook, summaries=shared).fit(
            [*self.HISTORY, *chatter(50, 120)]
        )
        self.assertEqual((hook.call_count, hook.call_args.args[1][:9]), (2, "Digest 1."))
        self.assertNotIn("Berth 5 ", hook.call_args.args[0])
        other = [user("Count the gulls."), *self.HISTORY[1:]]
        MemoryContext(1500, summarize=hook, summaries=shared).fit(other)
        self.assertEqual(hook.call_args.args[1], "")

    def test_a_hook_that_fails_or_runs_long(self):
        for outcome, status in ((OSError("down"), "failed"), ([None], "failed"), ([LONG], "cut")):
            context = MemoryContext(1500, summarize=mock.Mock(side_effect=outcome))
            with self.assertLogs("memory_context", "WARNING"):
                view = context.fit(self.HISTORY)
            self.assertEqual((context.stats["summary"], broken_rules("chat", view)), (status, []))
            self.assertLessEqual(size(view), 1500)
            self.assertLessEqual(kept_order(self.HISTORY), kept_order(view))

    def test_the_previous_summary_outlasts_a_failure(self):
        context = MemoryContext(1500, summarize=mock.Mock(side_effect=["So far so good.", OSError]))
        context.fit(self.HISTORY)
        with self.assertLogs("memory_context", "WARNING"):
            self.assertIn("So far so good.", shown(context.fit([*self.HISTORY, *chatter(30)])))

    def test_a_stored_summary_is_the_next_ones_previous(self):
        hook = self.hook()
        context, view = MemoryContext(1500, summarize=hook), [TASK]
        for n in range(90):
            view = context.fit(view + chatter(1, n))
        self.assertEqual(shown(view).count("Digest"), 1)
        self.assertEqual(hook.call_args.args[1], f"Digest {hook.call_count - 1}.\nAll is calm.")
