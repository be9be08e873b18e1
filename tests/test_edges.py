"""Providers' finer rules, and input of an awkward size or shape."""

import base64
import json
import re
import unittest
import zlib

from memory_context import MemoryContext
from memory_messages_formats import with_own_reasoning
from tests.fading import remarks
from tests.histories import LONG, TASK, assistant, shown, step, user

PAGE = LONG[:500]


def size_of(messages, **apart):
    context = MemoryContext(10**7)
    context.fit(messages, **apart)
    return context.stats["tokens_in"]


def agents_steps(model, **provided):
    """As OpenAI Agents records the steps of a model that it calls through Chat Completions."""
    history = [TASK]
    for n in range(20):
        summary = [{"type": "summary_text", "text": "On to the next."}]
        history.append(
            {
                "type": "reasoning",
                "id": "x",
                "summary": summary,
                "provider_data": {"model": model, **provided},
            }
        )
        history += step("get_page", {"page": n}, PAGE, "responses", n)
    return history


class TestReasoning(unittest.TestCase):
    def test_claudes_goes_at_a_compaction_and_others_stays(self):
        def routed(maker):
            details = {"reasoning_details": [{"format": f"{maker}-v1", "signature": "SIGNED"}]}
            steps = (step("get_page", {"page": n}, PAGE) for n in range(20))
            return [TASK, *(m for call, result in steps for m in (call | details, result))]

        signed = [{"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}]
        for history, stays in (
            (routed("anthropic-claude"), False),
            (routed("google-gemini"), True),
            (agents_steps("litellm/sonnet", thinking_blocks=signed), False),
            (agents_steps("other", signature="SIGNED"), True),
        ):
            context = MemoryContext(800)
            self.assertEqual("SIGNED" in str(context.fit(history)), stays)
            self.assertEqual("SIGNED" in str(bare := context.strip_thinking(history)), stays)
            self.assertEqual(shown(bare, "call", "result"), shown(history, "call", "result"))

    def test_strip_thinking_leaves_it_when_it_is_to_be_kept(self):
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
        history = [TASK, assistant([thought, {"type": "text", "text": "Done."}])]
        self.assertEqual(MemoryContext(800, thinking="keep").strip_thinking(history), history)

    def test_deepseek_gets_reasoning_before_a_note(self):
        history = agents_steps("deepseek-reasoner")
        sent = with_own_reasoning(MemoryContext(800).fit(history), history)
        self.assertEqual([item.get("type") for item in sent[:3]], [None, "reasoning", "message"])
        self.assertIn("omitted", sent[2]["content"][0]["text"])


class TestTools(unittest.TestCase):
    def test_the_recall_tool_can_be_strict(self):
        context = MemoryContext(100)
        tool = context.recall_tool("openai-chat", strict=True)["function"]
        schema = tool["parameters"]
        self.assertEqual((tool["strict"], schema["additionalProperties"]), (True, False))
        self.assertEqual(schema["required"], ["query", "ref", "offset"])
        self.assertEqual(schema["properties"]["ref"]["type"], ["integer", "null"])
        self.assertRaisesRegex(ValueError, "strict", context.recall_tool, "gemini", strict=True)

    def test_a_filler_beside_a_query_is_ignored(self):
        history, context = [TASK, assistant("The permit is PX-7.")], MemoryContext(2000)
        self.assertIn("PX-7", context.recall(history, "permit", ref=0, offset=0))
        self.assertIn(TASK["content"], context.recall(history, None, ref=0, offset=None))

    def test_a_deferred_tool_is_charged_once_it_is_used(self):
        tools = [{"name": "dredge", "description": LONG, "defer_loading": True}]
        for history, is_charged in (([TASK], False), ([TASK, *step("dredge", {}, "ok")], True)):
            self.assertEqual(size_of(history, tools=tools) - size_of(history) > 1000, is_charged)

    def test_the_offset_after_parallel_recalls_skips_nothing(self):
        text = "\n".join(f"line {n} of the manifest" for n in range(3000))
        history, context = [TASK, *step("read", {}, text)], MemoryContext(2000)
        call, result = step("recall_history", {"ref": 2}, context.recall(history, ref=2))
        history += [call | {"tool_calls": call["tool_calls"] * 6}, *[result] * 6]
        page = context.fit(history)[-1]["content"]
        self.assertLess(len(page), len(result["content"]))
        self.assertIn(text[: int(re.search(r"offset=(\d+)", page)[1])], page)


class TestSizes(unittest.TestCase):
    def test_the_pages_of_a_compressed_pdf_are_counted(self):
        def cost(stream):
            pdf = b"%PDF-1.5\n1 0 obj << /Type /ObjStm /Filter /FlateDecode >>\nstream\n" + stream
            source = {"type": "base64", "data": base64.b64encode(pdf).decode()}
            return size_of([user([{"type": "document", "source": source}])]) // 1000

        self.assertEqual(
            [cost(zlib.compress(b"<< /Type /Page >>" * 12)), cost(b"damaged")], [12, 1]
        )

    def test_a_spoken_reply_is_charged_as_a_sound(self):
        reply = assistant("Done.")
        spoken = reply | {"audio": {"id": "audio_1"}}
        self.assertEqual(size_of([TASK, spoken]) - size_of([TASK, reply]), 1000)

    def test_deep_json_is_treated_as_text(self):
        deep = "[" * 600 + '"keel"' + "]" * 600
        call, result = step("save", {}, deep * 3)
        call["tool_calls"][0]["function"]["arguments"] = json.dumps({"x": 1}).replace("1", deep)
        self.assertIn("save(", shown(MemoryContext(500).fit([TASK, call, result, *remarks(30)])))

    def test_explain_knows_what_is_repeated_for_a_question(self):
        old = assistant("The lighthouse keeper retired to the orchard, long ago.")
        history = [TASK, *remarks(4), old, user("Go on."), *remarks(300, 1)]
        context = MemoryContext(4000)
        sent = context.fit([*history, assistant("Yes."), user("Where did the keeper retire?")])
        self.assertRegex(shown(sent), r"(?s)repeated here.*keeper retired")
        self.assertEqual(context.explain()[9]["action"], "kept")
