"""The recall tool."""

import re
import unittest

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from tests.histories import (
    FORMATS,
    LONG,
    TASK,
    assistant,
    chatter,
    exchange,
    passages,
    random_history,
    shown,
    step,
    user,
)

KEEPER = "The lighthouse keeper retired to a cottage near the orchard."


def whole(context, history, ref):
    """Follow the pages of one message, as a model would."""
    pages, offset = [], 0
    while offset is not None:
        answer = context.recall(history, ref=ref, offset=offset)
        assert estimate_tokens(answer) <= context.max_tokens // 5, answer
        more = re.search(r"\n\[\d+ more characters: ref=\d+, offset=(\d+)\]\Z", answer)
        pages.append(answer[answer.index("\n") + 1 : more.start() if more else None])
        offset = more and int(more[1])
    return "".join(pages)


class TestRecall(unittest.TestCase):
    def test_every_message_comes_back_exactly_with_its_calls_arguments(self):
        for form in FORMATS:
            history, context = random_history(form, 2, turns=6)[0], MemoryContext(600)
            for ref, message in enumerate(history):
                text = whole(context, history, ref)
                for who, passage in passages([message]):
                    if who != "thought":
                        self.assertIn(passage.removeprefix("look"), text)
            history = [TASK, *step("find", {"name": "Heron"}, "Berth 9", form)]
            self.assertRegex(whole(context, history, 2), r'^Berth 9\n.*find \{"name": "Heron"\}')

    def test_each_ref_in_a_note_or_a_mark_leads_to_its_message(self):
        for form in FORMATS:
            history, context = [TASK], MemoryContext(1500)
            for n in range(25):
                history += step(
                    "ship", {"order_id": f"O-{n}"}, f"Sent O-{n}. {LONG[:900]}", form, n
                )
            history += step("get_log", {}, f"The log opens. {LONG}", form, 99)
            text = shown(context.fit(history))
            lines = re.findall(r"#(\d+) ship\((O-\d+)\)", text)
            self.assertGreater(len(lines), 15)
            for ref, order in lines:
                self.assertIn(f"Sent {order}.", context.recall(history, ref=int(ref)))
            ref = re.findall(r"characters of #(\d+) omitted", text)[-1]
            self.assertIn("The log opens.", context.recall(history, ref=ref))

    def test_a_query_gives_number_speaker_and_tool_with_the_newer_first(self):
        history = [TASK, *step("get_news", {}, KEEPER), *chatter(9), assistant(KEEPER), *chatter(9)]
        answer = MemoryContext(2000).recall(history, "where did the keeper retire")
        self.assertRegex(answer, rf"(?s)\[#21 assistant\] {KEEPER}.*\[#2 tool get_news\] {KEEPER}")

    def test_a_query_finds_a_line_however_deep(self):
        lines = [f"crate {n} holds plain rope" for n in range(9000)]
        lines[8000] = "crate 8000 holds the brass sextant"
        history, context = [TASK, *step("list", {}, "\n".join(lines))], MemoryContext(100_000)
        offset = re.search(rf"offset=(\d+)\] {lines[8000]}", context.recall(history, "sextant"))[1]
        self.assertIn(f"]\n{lines[8000]}\n", context.recall(history, ref=2, offset=offset))

    def test_a_page_grows_with_the_budget_whatever_was_fitted_last(self):
        history = [TASK, *step("list", {}, LONG * 20)]
        for budget in (2000, 100_000):
            context = MemoryContext(budget)
            page = context.recall(history, ref=2)
            self.assertTrue(budget / 6 < estimate_tokens(page) <= budget / 5)
            context.fit(history, max_tokens=300)
            self.assertEqual(context.recall(history, ref=2), page)

    def test_a_page_takes_at_most_half_of_what_the_system_messages_leave(self):
        system = {"role": "system", "content": LONG}
        context = MemoryContext(estimate_tokens(LONG) + 200)
        page = context.recall([system, TASK, *step("read", {}, LONG)], ref=3)
        self.assertTrue(50 < estimate_tokens(page) <= 100)

    def test_the_exact_line_is_found_in_a_small_answer(self):
        lines = [f"order ORD-{1000 + n} was shipped on time" for n in range(400)]
        history, context = [TASK, *step("list", {}, "\n".join(lines))], MemoryContext(500)
        for n in range(0, 400, 37):
            self.assertIn(lines[n], context.recall(history, f"ORD-{1000 + n}"))

    def test_what_stands_beside_an_answer_is_still_found(self):
        pairs = [({"ref": 0}, "[recalled #0 user]\nvoucher OLD11"), ({}, "voucher NEW77")]
        answer = MemoryContext(900).recall([TASK, *exchange("anthropic", 1, pairs)], "voucher")
        self.assertEqual(("NEW77" in answer, "OLD11" in answer), (True, False))

    def test_one_conversation_never_shows_in_another(self):
        context = MemoryContext(2000)
        first, second = [TASK, assistant(KEEPER), user("Go on.")], [TASK, assistant("Hello.")]
        self.assertIn(KEEPER, context.recall(first, "lighthouse"))
        for arguments in ({"query": "lighthouse"}, {"ref": 1}, {"ref": 2}):
            self.assertNotRegex(context.recall(second, **arguments), "keeper|Go on")
        for name in ("Ana", "Ben"):
            history = [{"role": "system", "content": f"You serve {name}."}, *first]
            self.assertIn(name, context.recall(history, ref=0))

    def test_a_models_bad_arguments_get_an_answer(self):
        history, context = [TASK, assistant(KEEPER), user("Go on.")], MemoryContext(2000)
        for ref in ("1", " #1", 1.0, "#1-2"):
            self.assertIn(KEEPER, context.recall(history, None, ref=ref, offset=None))
        for arguments, hint in (
            ({}, "Give a query"),
            ({"query": "  "}, "Give a query"),
            ({"query": "zeppelin"}, "No earlier message"),
            ({"q": "keeper"}, "query, ref and offset"),
            ({"ref": 3}, "from 0 to 2"),
            ({"ref": -1}, "from 0 to 2"),
            ({"ref": True}, "from 0 to 2"),
            ({"ref": ["one"]}, "from 0 to 2"),
            ({"ref": 1, "offset": 999}, f"from 0 to {len(KEEPER)}"),
            ({"ref": 1, "offset": "next"}, "offset is"),
        ):
            self.assertIn(hint, context.recall(history, **arguments))

    def test_an_answer_is_no_hit(self):
        history, context = [TASK, assistant(KEEPER), user("Go on.")], MemoryContext(1500)
        history += step("recall_history", {"ref": 1}, context.recall(history, ref=1))
        self.assertEqual(context.recall(history, "lighthouse").count(KEEPER), 1)

    def test_an_old_ref_never_gives_another_message_once_the_output_is_stored(self):
        history, context = [TASK, *chatter(60, berths=60)], MemoryContext(600)
        stored = context.fit(history)
        for ref in range(1, len(history)):
            self.assertIn("stored trimmed", context.recall(stored, ref=ref))
        self.assertIn("Berth 59", context.recall(stored, "berth 59"))
        quoted = step("ask_helper", {}, "log: [… 33 lines of #999 omitted …]")
        copied = [*history, *quoted, assistant("[#3-9 omitted]\n\nAll is well."), user("Go on.")]
        self.assertIn("Berth 2 ", context.recall(copied, ref=5))

    def test_it_leaves_the_last_fit_as_it_was(self):
        history, context = [TASK, *chatter(60)], MemoryContext(600)
        context.fit(history)
        before = context.explain(), context.stats
        context.recall([TASK], "quay")
        self.assertEqual((context.explain(), context.stats), before)

    def test_marks_mention_the_tool_only_when_it_is_declared(self):
        context = MemoryContext(1500)
        formats = ("openai-chat", "openai-responses", "anthropic", "ollama", "gemini", "bedrock")
        for history in ([TASK, *chatter(60)], [TASK, *step("get_log", {}, LONG)]):
            for name in formats:
                view = context.fit(history, tools=[context.recall_tool(name)])
                self.assertEqual(shown(view).count("recall_history"), 1, name)
            self.assertNotIn("recall", shown(context.fit(history, tools=[{"name": "other"}])))
        self.assertRaisesRegex(ValueError, "gemini.*'cohere'", context.recall_tool, "cohere")
