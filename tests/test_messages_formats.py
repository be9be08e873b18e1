"""One contract for every format: what a provider accepts comes back as something that it accepts.

The first classes need no package. The later ones run the same tests on each SDK's objects, and
have the SDK's own types judge every result.
"""

import copy
import json
import random
import unittest
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from memory_context import MemoryContext
from tests import formats
from tests.histories import (
    LONG,
    TASK,
    assistant,
    blocks,
    broken_rules,
    characters,
    chatter,
    exchange,
    kept_order,
    random_history,
    said,
    shown,
    step,
    user,
)
from tests.support import damage, fewer, needs, some


def size(messages):
    context = MemoryContext(10**9)
    context.fit(messages)
    return context.stats["tokens_in"]


class Contract:
    """Histories are made in `form`, sent through `there`, and judged after `back`."""

    form = "anthropic"
    there = back = staticmethod(list)

    def accepts(self, view):
        """Fail if the provider would refuse it, for a reason that `broken_rules` does not know."""

    def fit(self, history, budget, **options):
        view = MemoryContext(budget, **options).fit(self.there(history))
        self.accepts(view)
        self.assertEqual(broken_rules(self.form, self.back(view)), [])
        return self.back(view)

    def cases(self):
        for seed, budget in some(enumerate((150, 400, 1500, 4000)), 2):
            messages, stops = random_history(self.form, seed, turns=fewer(9, 2))
            yield budget, self.there(messages), stops

    def check(self, budget, history, view):
        self.accepts(view)
        self.assertLessEqual(size(view), budget)
        history, view = self.back(history), self.back(view)
        self.assertEqual(broken_rules(self.form, view), [])
        self.assertEqual(said(view, "system"), said(history, "system"))
        self.assertNotIn("SECRET", said(view, "system", "user"))
        self.assertEqual(view[-1].get("role"), history[-1].get("role"))
        if self.form != "responses":
            self.assertLessEqual(kept_order(history), kept_order(view))

    def test_a_history_that_fits_comes_back_as_it_is(self):
        history = self.there(random_history(self.form, 0)[0])
        self.accepts(history)
        self.assertEqual([*map(id, MemoryContext(10**6).fit(history))], [*map(id, history)])

    def test_the_budget_holds_by_a_count_that_is_not_the_products(self):
        history = [TASK]
        for n in range(40):
            pairs = [({"berth": f"B{n}"}, LONG[: 50 * (n % 7) + 1])]
            history += exchange(self.form, n, pairs, n % 2, tool="inspect_the_mooring_" * 3)
            history += [assistant(f"Berth {n} is sound."), user("Next, please.")] * (n % 3 == 0)
            used = characters(self.fit(history, 1500, count_tokens=len))
            self.assertLessEqual(used, 1500)
        self.assertGreater(used, 1000)

    def test_every_call_is_valid_and_a_fresh_object_agrees_with_a_warm_one(self):
        for budget, messages, stops in self.cases():
            warm, before = MemoryContext(budget), copy.deepcopy(messages)
            for k, stop in enumerate([*stops, len(messages)]):
                view = warm.fit(messages[:stop])
                self.check(budget, messages[:stop], view)
                if k % 9 == 8:
                    cold = MemoryContext(budget).fit(copy.deepcopy(messages[:stop]))
                    self.assertEqual(self.back(view), self.back(cold))
            self.assertEqual(messages, before)

    def test_its_own_output_fed_back(self):
        for budget, messages, stops in self.cases():
            context, view = MemoryContext(budget), []
            for start, stop in pairwise([0, *stops]):
                view = context.fit(view + messages[start:stop])
                self.check(budget, messages[:stop], view)
                self.assertEqual(context.fit(view), view)

    def test_edits_and_branches(self):
        rng, warm = random.Random(1), MemoryContext(500)
        messages, _ = random_history(self.form, 9, turns=7)
        for _ in some(range(12)):
            history = messages[: rng.randrange(2, len(messages) + 1)]
            texts = [m for m in history if m.get("role") == "user" and type(m["content"]) is str]
            rng.choice(texts or [{}])["content"] = f"Edit {rng.random()}"
            given = self.there(history)
            self.assertEqual(self.back(warm.fit(given)), self.back(MemoryContext(500).fit(given)))

    def test_what_was_asked_done_and_found_is_told_and_the_rest_can_be_recalled(self):
        rule = user("Never move the red barge.")
        history = [
            TASK,
            *step("get_berth", {"id": "N-4"}, {"boat_id": "HRN77", "log": LONG}, self.form, 1),
        ]
        history += step("book_berth", {"id": "N-4"}, f"Error: taken\n{LONG}", self.form, 2)
        history += [assistant("It is taken."), rule, *chatter(60)]
        text = shown(self.fit(history, 500))
        for wanted in (
            TASK["content"],
            rule["content"],
            'book_berth(N-4) -> returned, first of 2 lines: "Error: taken"',
            "HRN77",
        ):
            self.assertIn(wanted, text)
        answer = MemoryContext(500).recall(self.there(history), ref=4)
        self.assertIn("#4 tool book_berth]\nError: taken\nThe water", answer)

    def test_an_interrupted_call_is_repaired_even_when_the_history_fits(self):
        both = exchange(self.form, 1, [({"n": 1}, "first"), ({"n": 2}, "second")], think=True)
        if self.form == "anthropic":
            del both[-1]["content"][1]
        none = exchange(self.form, 2, [({"n": 3}, "third")])[:-1]
        for cut in ([*both, assistant("Hm.")] if self.form == "anthropic" else both[:-1], none):
            history = [TASK, *cut, user("Stop that."), assistant("Stopped."), user("Go on.")]
            for messages in (history, history + chatter(40)):
                view = self.fit(messages, 500)
                self.assertLessEqual(kept_order(messages), kept_order(view))
            self.assertIn("interrupted", shown(self.fit(history, 500)))
            self.assertIn("Stop that.", said(view, "user"))


class DictContract(Contract):
    def test_a_damaged_message_gets_an_error_with_an_index_or_is_fitted(self):
        rng, refused = random.Random(0), 0
        for _ in (rounds := some(range(60))):
            messages = copy.deepcopy(self.there(random_history(self.form, 3, turns=3)[0]))
            damage(messages, rng, 0.8)
            try:
                self.assertLessEqual(size(MemoryContext(300).fit(messages)), 300)
            except ValueError as error:
                self.assertRegex(str(error), r"^message \d+: ")
                refused += 1
        self.assertGreater(refused, len(rounds) / 6)


class TestChat(DictContract, unittest.TestCase):
    form = "chat"


class TestOllama(DictContract, unittest.TestCase):
    form = "ollama"


class TestResponses(DictContract, unittest.TestCase):
    form = "responses"


class TestAnthropic(DictContract, unittest.TestCase):
    pass


class TestBedrock(DictContract, unittest.TestCase):
    there, back = staticmethod(formats.to_bedrock), staticmethod(formats.from_bedrock)


class TestGemini(DictContract, unittest.TestCase):
    there, back = staticmethod(formats.to_gemini), staticmethod(formats.from_gemini)

    def accepts(self, view):
        for before, turn in pairwise(view):
            if calls := [part for part in turn["parts"] if "function_call" in part]:
                self.assertEqual(before["role"], "user")
                self.assertIn("thought_signature", calls[0])


class TestInteractions(DictContract, unittest.TestCase):
    form = "responses"
    there, back = staticmethod(formats.to_interactions), staticmethod(formats.from_interactions)

    def test_a_search_stays_with_its_result_and_its_reply(self):
        history = []
        for n in range(20):
            asked, reply = self.there([user(f"How is berth {n}?"), assistant(f"{n} {LONG[:600]}")])
            call = {"type": "file_search_call", "id": f"s{n}", "signature": "c2ln"}
            history += [asked, call, {"type": "file_search_result", "call_id": f"s{n}"}, reply]
        for budget in (400, 1200, 2400):
            view = MemoryContext(budget).fit(history)
            kinds = "".join(step["type"].rpartition("_")[2][0] for step in view)
            self.assertRegex(kinds, "^(io*(cro+)?)+$")


class TestPydanticAI(DictContract, unittest.TestCase):
    there, back = staticmethod(formats.to_pydantic_ai), staticmethod(formats.from_pydantic_ai)


# ---- With the SDKs -----------------------------------------------------------------------------


@cache
def adapter(kind):
    import pydantic

    return pydantic.TypeAdapter(kind)


def validate(kind, value):
    """Check a value against an SDK's TypedDict, whose iterables pydantic checks only when read."""

    def read(checked):
        if isinstance(checked, (dict, list, Iterator)):
            for inner in checked.values() if isinstance(checked, dict) else checked:
                read(inner)

    read(adapter(kind).validate_python(value, extra="forbid"))


def dumped(value):
    return json.loads(
        json.dumps(value, default=lambda o: o.model_dump(mode="json", exclude_none=True))
    )


@needs("openai")
class TestChatObjects(Contract, unittest.TestCase):
    form, back = "chat", staticmethod(dumped)

    def there(self, messages):
        from openai.types.chat import ChatCompletionMessage

        return [ChatCompletionMessage(**m) if m["role"] == "assistant" else m for m in messages]

    def accepts(self, view):
        from openai.types.chat import ChatCompletionMessageParam

        validate(list[ChatCompletionMessageParam], dumped(view))


@needs("openai")
class TestResponsesObjects(Contract, unittest.TestCase):
    form, back = "responses", staticmethod(dumped)

    def there(self, messages):
        from openai.types.responses import ResponseOutputItem

        is_output = ("function_call", "reasoning").__contains__
        made = adapter(ResponseOutputItem).validate_python
        return [made(m) if is_output(m.get("type")) else m for m in messages]

    def accepts(self, view):
        from openai.types.responses import ResponseInputItemParam

        validate(list[ResponseInputItemParam], dumped(view))

    def test_an_edited_object_has_its_wire_keys(self):
        from openai.types.responses import ParsedResponseFunctionToolCall

        call = {"type": "function_call", "call_id": "c", "name": "write", "async": True}
        made = ParsedResponseFunctionToolCall.construct(
            **call, arguments=json.dumps({"text": LONG}), parsed_arguments={"text": LONG}
        )
        self.assertEqual(MemoryContext(99).fit([TASK, made])[1], call | {"arguments": "{}"})


@needs("anthropic")
class TestAnthropicObjects(Contract, unittest.TestCase):
    back = staticmethod(dumped)

    def there(self, messages):
        from anthropic.types import ContentBlock

        made = adapter(list[ContentBlock]).validate_python
        return [assistant(made(blocks(m))) if m["role"] == "assistant" else m for m in messages]

    def accepts(self, view):
        from anthropic.types import MessageParam

        validate(list[MessageParam], dumped(view))


@needs("ollama")
class TestOllamaObjects(Contract, unittest.TestCase):
    form, back = "ollama", staticmethod(dumped)

    def there(self, messages):
        from ollama import Message

        return [m if "images" in m else Message(**m) for m in messages]

    def accepts(self, view):
        self.there(dumped(view))


@needs("botocore")
class TestBedrockRequests(Contract, unittest.TestCase):
    there, back = staticmethod(formats.to_bedrock), staticmethod(formats.from_bedrock)

    @classmethod
    def setUpClass(cls):
        import botocore.session

        service = botocore.session.get_session().get_service_model("bedrock-runtime")
        cls.shape = service.operation_model("Converse").input_shape

    def accepts(self, view):
        from botocore.validate import validate_parameters

        tools = {"tools": [MemoryContext(9).recall_tool("bedrock")]}
        validate_parameters({"modelId": "m", "messages": view, "toolConfig": tools}, self.shape)


@needs("google.genai")
class TestGeminiObjects(Contract, unittest.TestCase):
    def there(self, messages):
        from google.genai.types import Content

        return [*map(Content.model_validate, formats.to_gemini(messages))]

    def back(self, view):
        return formats.from_gemini(dumped(view))

    def accepts(self, view):
        from google.genai.types import Content, Part, Tool

        self.assertEqual({type(turn) for turn in view}, {Content})
        self.assertEqual({type(part) for turn in view for part in turn.parts}, {Part})
        TestGemini.accepts(self, dumped([*map(Content.model_validate, dumped(view))]))
        Tool.model_validate(MemoryContext(9).recall_tool("gemini"))


@needs("google.genai")
class TestInteractionsObjects(Contract, unittest.TestCase):
    form = "responses"

    def there(self, messages):
        from google.genai.interactions import Step

        steps = formats.to_interactions(messages)
        made = adapter(Step).validate_python
        return [step if step["type"] == "user_input" else made(step) for step in steps]

    def back(self, view):
        return formats.from_interactions(dumped(view))

    def accepts(self, view):
        from google.genai.interactions import Function, Step

        steps = adapter(list[Step]).validate_python(dumped(view))
        self.assertEqual(dumped(steps), dumped(view))
        self.assertNotIn("UNKNOWN", [step.type for step in steps])
        Function.model_validate(MemoryContext(9).recall_tool("gemini-interactions"))


@needs("pydantic_ai")
class TestPydanticAIObjects(Contract, unittest.TestCase):
    def there(self, messages):
        from pydantic_ai import ModelMessagesTypeAdapter

        return ModelMessagesTypeAdapter.validate_python(formats.to_pydantic_ai(messages))

    def back(self, view):
        from pydantic_ai import ModelMessagesTypeAdapter

        text = ModelMessagesTypeAdapter.dump_json(view, warnings="error")
        ModelMessagesTypeAdapter.validate_json(text)
        return formats.from_pydantic_ai(json.loads(text))

    def accepts(self, view):
        for thing in (*view, *(part for message in view for part in message.parts)):
            self.assertEqual(type(thing).__module__, "pydantic_ai.messages")


@needs("langchain_core")
class TestLangChainObjects(Contract, unittest.TestCase):
    form = "chat"

    def there(self, messages):
        from langchain_core.messages import convert_to_messages

        return convert_to_messages(messages)

    def back(self, view):
        from langchain_core.messages import convert_to_openai_messages

        return convert_to_openai_messages(view)

    def accepts(self, view):
        from langchain_core.messages import BaseMessage

        self.assertTrue(all(isinstance(message, BaseMessage) for message in view))
