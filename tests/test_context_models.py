"""What depends on the model: its count of tokens, its thinking, and its own compaction."""

import pickle
import unittest

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_messages import traits_of
from tests.histories import LONG, TASK, assistant, blocks, chatter, exchange, user

SENTENCE = [user(LONG[:4000])]


def factor(history=SENTENCE, tools=None, **options):
    """What the text costs in this history, over its estimate."""
    context = MemoryContext(10**6, **options)
    context.fit(history, tools=tools)
    return round(context.explain()[0]["tokens"] / estimate_tokens(LONG[:4000]), 1)


def tool_turn(steps, thinks=lambda n: n == 0):
    pairs = [({"berth": 1}, LONG[:900])]
    return [m for n in range(steps) for m in exchange("anthropic", n, pairs, thinks(n))]


def signatures(view):
    return [b["signature"] for m in view for b in blocks(m) if b["type"] == "thinking"]


class TestModels(unittest.TestCase):
    def test_names(self):
        for name, traits in {
            "claude-3-5-sonnet-20241022": (1.3, True),
            "claude-sonnet-4-20250514": (1.3, True),
            "us.anthropic.claude-opus-4-6-v1:0": (1.3, True),
            "claude-haiku-4-5@20251001": (1.3, True),
            "openrouter/anthropic/claude-opus-4.7": (1.6, True),
            "claude-sonnet-5": (1.6, True),
            "claude-fable-5-1": (1.6, False),
            "claude-opus-6": (1.6, False),
            "sonnet": (1.6, False),
            "gpt-4.1": (1.0, False),
        }.items():
            self.assertEqual(traits_of(name), traits, name)

    def test_the_name_decides_then_the_history_then_its_form(self):
        claudes = [*SENTENCE, *tool_turn(1)]
        named = [*SENTENCE, assistant("Yes.") | {"model": "claude-opus-4-5"}, user("Go on.")]
        self.assertEqual([factor(), factor(claudes), factor(named)], [1.0, 1.6, 1.3])
        self.assertEqual(factor(model="claude-opus-5"), 1.6)
        self.assertEqual([factor(h, model="glm-5") for h in (claudes, named)], [1.0, 1.0])
        self.assertEqual(factor(claudes, model="arn:aws:bedrock:x:1:profile/a1"), 1.6)
        self.assertEqual(factor(tools=[MemoryContext(9).recall_tool("anthropic")]), 1.6)

    def test_a_callers_counter_is_taken_as_it_is(self):
        self.assertEqual(factor(model="sonnet", count_tokens=lambda t: estimate_tokens(t)), 1.0)

    def test_the_name_is_checked_and_pickled(self):
        self.assertRaisesRegex(TypeError, "model must be a string", MemoryContext, 9, model=5)
        self.assertEqual(pickle.loads(pickle.dumps(MemoryContext(9, "sonnet"))).model, "sonnet")

    def test_an_earlier_claude_keeps_the_block_that_opens_its_turn(self):
        for options, kept in (
            ({"model": "claude-sonnet-4-5"}, ["sig0"]),
            ({"model": "claude-sonnet-4-5", "thinking": "strip"}, []),
            ({"model": "claude-sonnet-5-5"}, []),
            ({"model": "claude-sonnet-5-5", "thinking": "keep"}, ["sig0"]),
        ):
            view = MemoryContext(2000, **options).fit([TASK, *tool_turn(30)])
            self.assertEqual(signatures(view), kept, options)

    def test_no_thinking_outlives_its_prompt_when_a_history_turns_out_to_be_claudes(self):
        for turns in range(10, 60, 3):
            context, history = MemoryContext(1500), [TASK, *chatter(turns)]
            before = context.fit(history)
            history += exchange("anthropic", 0, [({}, "ok")], think=True)
            view = context.fit(history)
            self.assertEqual(view, MemoryContext(1500).fit(history))
            self.assertTrue(view[:-2] == before or not signatures(view), turns)


class TestCompactionBlock(unittest.TestCase):
    def history(self, content, steps):
        system = {"role": "system", "content": LONG[:400]}
        block = assistant([{"type": "compaction", "content": content}])
        return [system, TASK, *tool_turn(30, lambda n: True), block, user("On."), *tool_turn(steps)]

    def test_what_stands_before_it_is_free_but_for_system_messages(self):
        context, history = MemoryContext(2000), self.history("Half are done.", 3)
        context.fit(history[:50])
        self.assertEqual(context.fit(history), history)
        tokens = [entry["tokens_sent"] for entry in context.explain()]
        self.assertEqual([tokens[0] > 100, sum(tokens[1:62])], [True, 0])

    def test_what_follows_it_is_trimmed(self):
        context, history = MemoryContext(2000), self.history("Half are done.", 30)
        view = context.fit(history)
        self.assertEqual(view[:64], history[:64])
        self.assertEqual(view[-1], history[-1])
        self.assertLessEqual(context.stats["tokens_sent"], 2000)
        self.assertIn("The water is calm", context.recall(history, ref=3))

    def test_one_that_failed_frees_nothing(self):
        self.assertLess(len(MemoryContext(2000).fit(self.history(None, 3))), 30)
