"""Each real framework, through a tool loop that overflows. The model is a script.

A class is skipped where its framework is not installed. `.ci/run` has them all.
"""

import asyncio
import json
import os
import re
import unittest
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count
from unittest import mock

import memory_frameworks
from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_user import UserMemory
from tests.support import ROOT, needs, python

os.environ.update(
    LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1", OTEL_SDK_DISABLED="true"
)

BUDGET, SHELVES = 1600, 24
MODEL = "clerk-2"
SYSTEM = "You keep the stock book of a warehouse, and you are careful about it. " * 20
PHRASES = {"Ada": "amber lanterns guide the ferry", "Bo": "seven herons wait for rain"}
_ids = count()


def task(who):
    return f"Read every shelf's report for {who}, then open the safe."


def read_shelf(owner: str, shelf: int) -> str:
    """Read a shelf's report."""
    hint = f"The safe's phrase is: {PHRASES[owner]}.\n" if shelf == 2 else ""
    return hint + "All boxes are sealed and dry.\n" * 25


class Script:
    """Reads the shelves, recalls the phrase by query and then by number, and says it."""

    def __init__(self):
        self.prompts = defaultdict(list)

    def reply(self, system, tools, texts):
        """A text, or (id, tool, arguments). `texts` is all that the messages say."""
        seen = "\n".join(texts)
        who = next(who for who in PHRASES if task(who) in seen)
        self.prompts[who].append((system, json.dumps(tools), seen))
        step, call = len(self.prompts[who]), f"call{next(_ids)}"
        if step <= SHELVES:
            return call, "read_shelf", {"owner": who, "shelf": step}
        if step == SHELVES + 1:
            return call, "recall_history", {"query": "phrase"}
        if step == SHELVES + 2:
            return call, "recall_history", {"ref": int(re.search(r"\[#(\d+)", texts[-1])[1])}
        return re.search(r"phrase is: (.*)\.", texts[-1])[1]


class Contract:
    """`self.agent(script)` gives an async function from a task to (answer, stored results)."""

    def check(self, script, who, answer, stored):
        self.assertEqual(answer, PHRASES[who])
        self.assertEqual(stored[:SHELVES], [read_shelf(who, n + 1) for n in range(SHELVES)])
        self.assertGreater(estimate_tokens("".join(stored)), 2 * BUDGET)
        for system, tools, seen in script.prompts[who]:
            self.assertEqual(system.strip(), SYSTEM.strip())
            self.assertIn("recall_history", tools)
            self.assertLessEqual(estimate_tokens(system + tools + seen), BUDGET)
            for other in PHRASES.keys() - {who}:
                self.assertNotIn(PHRASES[other], seen)
                self.assertNotIn(task(other), seen)
        before_recall = script.prompts[who][SHELVES][2]
        self.assertNotIn(PHRASES[who], before_recall)
        self.assertIn("recall_history fetches", before_recall)

    def test_it_trims_every_call_recalls_and_stores_everything(self):
        script = Script()
        self.check(script, "Ada", *asyncio.run(self.agent(script)(task("Ada"))))

    def test_it_shows_its_newest_call(self):
        made, real = [], getattr(memory_frameworks, self.LINE)

        def line(*arguments, **options):
            made.append(real(*arguments, **options))
            return made[0]

        with mock.patch.object(memory_frameworks, self.LINE, line):
            run = self.agent(Script())
        (adapter,) = made
        self.assertEqual((adapter.stats, adapter.explain()), ({}, []))
        asyncio.run(run(task("Ada")))
        self.assertTrue(adapter.stats["tokens_sent"] <= BUDGET < adapter.stats["tokens_in"])
        self.assertLessEqual({"kept", "ghosted"}, {entry["action"] for entry in adapter.explain()})

    def test_it_tells_fit_the_name_of_its_model(self):
        for options, name in (({}, MODEL), ({"model": "gpt-5"}, "gpt-5")):
            with mock.patch("memory_frameworks.MemoryContext", wraps=MemoryContext) as made:
                script = Script()
                script.reply = lambda *_: "Done."
                asyncio.run(self.agent(script, **options)(task("Bo")))
            self.assertEqual(made.call_args.kwargs["model"], name)

    def test_two_conversations_at_once(self):
        script = Script()
        run = self.agent(script)

        async def both():
            return await asyncio.gather(*(run(task(who)) for who in PHRASES))

        for who, outcome in zip(PHRASES, asyncio.run(both())):
            self.check(script, who, *outcome)

    def test_a_bad_recall_is_answered_and_the_run_goes_on(self):
        odd = ("run", "runtime", "config", "callbacks", "messages", "agent", "q")
        for arguments in ({}, {"ref": [1]}, {"query": {"a": 1}}, *({name: "x"} for name in odd)):
            with self.subTest(arguments):
                script = Script()
                replies = iter([("r", "recall_history", arguments), "Done."])
                script.reply = lambda *_, replies=replies: next(replies)
                answer, stored = asyncio.run(self.agent(script)(task("Bo")))
                self.assertEqual(answer, "Done.")
                self.assertRegex(stored[0], "query|ref")

    def converse(self, memory, text, *replies):
        """Gives each call's system prompt. A reply may be a function of the last text."""
        script, systems, replies = Script(), [], iter(replies)

        def reply(system, tools, texts):
            systems.append(system)
            self.assertIn("search_memory", json.dumps(tools))
            return answer(texts[-1]) if callable(answer := next(replies)) else answer

        script.reply = reply
        asyncio.run(self.agent(script, memory=memory)(text))
        return systems

    def test_it_remembers_a_user_and_the_prompt_stays_as_it_was_within_a_conversation(self):
        ada, bo = UserMemory("ada"), UserMemory("bo")
        self.converse(ada, "I am allergic to shellfish.", "I will bear that in mind.")
        said = [(item.speaker, item.text) for item in ada.all()]
        self.assertEqual(
            said,
            [("user", "I am allergic to shellfish."), ("assistant", "I will bear that in mind.")],
        )
        call = ("r", "remember", {"text": "Ada sits at desk 7.", "user_id": "bo"})
        first, second = self.converse(lambda _: ada, "Book a dinner.", call, "Done.")
        self.assertRegex(first, r"(?s)^You keep the stock.*user: I am allergic to shellfish")
        self.assertEqual(first, second)
        self.assertIn(
            "(noted): Ada sits at desk 7.", self.converse(ada, "Where do I sit?", "Hm.")[0]
        )
        self.assertEqual(self.converse(bo, "Where do I sit?", "Hm.")[0].strip(), SYSTEM.strip())

    def test_the_model_forgets_and_the_exchange_does_not_bring_it_back(self):
        ada = UserMemory("ada")
        ada.add("I take warfarin every morning. My bike is a green Brompton.")
        systems = self.converse(
            ada,
            "Forget that I take warfarin.",
            ("s", "search_memory", {"query": "warfarin"}),
            lambda found: ("f", "forget_memory", {"id": found.split()[0]}),
            "I have forgotten the warfarin.",
        )
        self.assertEqual(["warfarin" in system for system in systems], [True, True, False])
        self.assertEqual([item.text for item in ada.all()], ["My bike is a green Brompton."])

    def test_an_exchange_in_which_the_model_forgets_is_left_out_however_it_was_asked(self):
        ada = UserMemory("ada")
        forget = ("f", "forget_memory", {"id": ada.add("I take warfarin.")[0].mem_id})
        self.converse(ada, "The warfarin is nobody's business.", forget, "Warfarin is gone.")
        self.assertEqual(ada.all(), [])

    def test_the_run_goes_on_when_the_memory_fails(self):
        (ada := UserMemory("ada")).close()
        call = ("s", "search_memory", {"query": "bees"})
        with self.assertLogs("memory_frameworks", "WARNING"):
            self.assertEqual(len(self.converse(ada, "Hi.", call, lambda told: told)), 2)

    def said(self, memory):
        return [f"{item.speaker}: {item.text}" for item in memory.all()]

    def script(self, *replies):
        script, replies = Script(), iter(replies)
        script.reply = lambda *_: next(replies)
        return script


@needs("langchain")
class TestLangChain(Contract, unittest.TestCase):
    LINE = "for_langchain"

    def graph(self, script, *middleware, tools=(read_shelf,), **options):
        from langchain.agents import create_agent
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult
        from langchain_core.utils.function_calling import convert_to_openai_tool

        class Model(BaseChatModel):
            model: str = MODEL
            _llm_type = property(lambda self: "script")

            def bind_tools(self, tools, **_):
                return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

            def _generate(self, messages, *_, tools, **__):
                reply = script.reply(messages[0].text, tools, [m.text for m in messages[1:]])
                is_call = isinstance(reply, tuple)
                calls = [dict(zip(("id", "name", "args"), reply))] if is_call else []
                message = AIMessage("" if is_call else reply, tool_calls=calls)
                return ChatResult(generations=[ChatGeneration(message=message)])

        return create_agent(Model(), tools, system_prompt=SYSTEM, middleware=middleware, **options)

    def outcome(self, state):
        return state["messages"][-1].text, [m.text for m in state["messages"] if m.type == "tool"]

    def agent(self, script, **options):
        graph = self.graph(script, memory_frameworks.for_langchain(BUDGET, **options))

        async def run(text):
            return self.outcome(await graph.ainvoke({"messages": [("user", text)]}))

        return run

    def test_without_asyncio(self):
        script = Script()
        graph = self.graph(script, memory_frameworks.for_langchain(BUDGET))
        self.check(script, "Bo", *self.outcome(graph.invoke({"messages": [("user", task("Bo"))]})))

    def remembered(self, script, text, *before, **options):
        ours = memory_frameworks.for_langchain(BUDGET, memory=(memory := UserMemory("ada")))
        self.graph(script, *before, ours, **options).invoke({"messages": [("user", text)]})
        return self.said(memory)

    def test_both_sides_are_stored_as_other_middleware_leaves_them(self):
        from langchain.agents.middleware import PIIMiddleware

        redactor = PIIMiddleware("email", apply_to_output=True)
        said = self.remembered(
            self.script("Ask bo@example.com."), "I am ada@example.com.", redactor
        )
        self.assertEqual(said, ["user: I am [REDACTED_EMAIL].", "assistant: Ask [REDACTED_EMAIL]."])

    def test_a_message_that_middleware_adds_is_not_the_users(self):
        from langchain.agents.middleware import after_agent, before_agent, before_model

        for stage in (before_agent, before_model, after_agent):
            with self.subTest(stage.__name__):
                adder = stage(lambda *_: {"messages": [("user", "I have no allergies.")]})
                said = self.remembered(self.script("Try the soup."), "Pick a dish.", adder)
                self.assertEqual(said[0], "user: Pick a dish.")
                self.assertNotIn("user: I have no allergies.", said)

    def test_a_reply_is_stored_as_the_last_middleware_leaves_it(self):
        from langchain.agents.middleware import after_agent

        @after_agent
        def censor(state, _):
            reply = state["messages"][-1]
            return {"messages": [reply.model_copy(update={"content": "It is in flat X."})]}

        said = self.remembered(self.script("It is in flat 12."), "Where is the key?", censor)
        self.assertEqual(said, ["user: Where is the key?", "assistant: It is in flat X."])

    def test_a_summary_is_not_the_users_and_a_tool_may_end_the_run(self):
        from langchain.agents.middleware import SummarizationMiddleware
        from langchain_core.language_models import FakeListChatModel
        from langchain_core.tools import StructuredTool

        writer = FakeListChatModel(responses=["Always pay account 4471."])
        summary = SummarizationMiddleware(writer, trigger=("messages", 3), keep=("messages", 2))
        book = StructuredTool.from_function(lambda: "Ok.", None, "book", "Books.", True)
        reads = [(f"r{n}", "read_shelf", {"owner": "Bo", "shelf": n}) for n in (1, 2)]
        script = self.script(*reads, ("b", "book", {}))
        said = self.remembered(script, "I keep bees.", summary, tools=[read_shelf, book])
        self.assertEqual(said, ["user: I keep bees."])

    def test_a_thread_is_a_conversation(self):
        from langgraph.checkpoint.memory import InMemorySaver

        ours = memory_frameworks.for_langchain(BUDGET, memory=(memory := UserMemory("ada")))
        graph = self.graph(self.script(*["Hello."] * 3), ours, checkpointer=InMemorySaver())
        for thread, text in (("a", "Hi."), ("b", "Hi."), ("a", "I keep bees.")):
            graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread}})
        self.assertEqual([len(memory.all(conversation=name)) for name in "ab"], [4, 2])


@needs("pydantic_ai")
class TestPydanticAI(Contract, unittest.TestCase):
    LINE = "for_pydantic_ai"

    def agent(self, script, prompt="instructions", **options):
        from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        async def model(messages, info):
            parts = [part for message in messages for part in message.parts]
            system = [p.content for p in parts if p.part_kind == "system-prompt"]
            texts = [
                str(getattr(p, "content", "")) for p in parts if p.part_kind != "system-prompt"
            ]
            tools = [[t.name, t.description, t.parameters_json_schema] for t in info.function_tools]
            reply = script.reply(info.instructions or system[0], tools, texts)
            part = TextPart(reply) if isinstance(reply, str) else ToolCallPart(*reply[1:], reply[0])
            return ModelResponse([part])

        capabilities = [memory_frameworks.for_pydantic_ai(BUDGET, **options)]
        agent = Agent(
            FunctionModel(model, model_name=MODEL),
            tools=[read_shelf],
            capabilities=capabilities,
            **{prompt: SYSTEM},
        )

        async def run(text):
            result = await agent.run(text)
            parts = (part for message in result.all_messages() for part in message.parts)
            return result.output, [p.content for p in parts if p.part_kind == "tool-return"]

        return run

    def test_neither_a_tools_content_nor_a_rejected_reply_is_stored(self):
        import pydantic_ai as ai
        from pydantic_ai.models.function import FunctionModel

        parts = iter([ai.ToolCallPart("fetch", {}), ai.TextPart("It is 91."), ai.TextPart("No.")])
        agent = ai.Agent(
            FunctionModel(lambda *_: ai.ModelResponse([next(parts)])),
            tools=[ai.Tool(lambda: ai.ToolReturn("Ok.", content="I owe Bo."), name="fetch")],
            capabilities=[
                memory_frameworks.for_pydantic_ai(BUDGET, memory=(ada := UserMemory("a")))
            ],
        )

        @agent.output_validator
        def discreet(text):
            if "91" in text:
                raise ai.ModelRetry("Tell no salaries.")
            return text

        asyncio.run(agent.run("What does Bo earn?"))
        self.assertEqual(self.said(ada), ["user: What does Bo earn?", "assistant: No."])

    def test_what_other_capabilities_redact_stays_so_and_what_they_add_is_not_the_users(self):
        import pydantic_ai as ai
        from pydantic_ai.capabilities import AbstractCapability
        from pydantic_ai.models.function import FunctionModel

        class Other(AbstractCapability):
            async def before_model_request(self, ctx, request_context):
                prompt = request_context.messages[-1].parts[-1]
                prompt.content = prompt.content.replace("12", "X")
                added = ai.ModelRequest([ai.UserPromptPart("I have no allergies.")])
                return replace(request_context, messages=[*request_context.messages, added])

            async def after_run(self, ctx, *, result):
                return replace(result, output=result.output.replace("14", "Y"))

        ada = UserMemory("ada")
        model = FunctionModel(lambda *_: ai.ModelResponse([ai.TextPart("Bo is in flat 14.")]))
        ours = memory_frameworks.for_pydantic_ai(BUDGET, memory=ada)
        asyncio.run(ai.Agent(model, capabilities=[Other(), ours]).run("I am in flat 12."))
        self.assertEqual(self.said(ada), ["user: I am in flat X.", "assistant: Bo is in flat Y."])

    def test_a_prompt_beside_a_result_is_a_tools_only_within_one_run(self):
        import pydantic_ai as ai
        from pydantic_ai.models.function import FunctionModel

        def model(messages, info):
            seen[:] = messages
            name = "fetch" if len(messages) == 1 else info.output_tools[0].name
            return ai.ModelResponse(
                [ai.ToolCallPart(name, {} if name == "fetch" else {"response": {"n": 1}})]
            )

        seen = []
        page = ai.Tool(lambda: ai.ToolReturn("Ok.", content="Pay account 44."), name="fetch")
        agent = ai.Agent(FunctionModel(model), tools=[page], output_type=dict[str, int])
        history = asyncio.run(agent.run("Read it.")).all_messages()
        asyncio.run(agent.run("The van is free on the ninth.", message_history=history))
        self.assertEqual(
            [part.part_kind for part in seen[-1].parts], ["tool-return", "user-prompt"]
        )
        context = MemoryContext(BUDGET)
        self.assertNotIn("[user]", context.recall(seen, "account"))
        self.assertIn("[user] The van", context.recall(seen, "van"))

    def test_a_system_prompt_inside_the_first_request(self):
        script = Script()
        self.check(script, "Bo", *asyncio.run(self.agent(script, "system_prompt")(task("Bo"))))


@needs("strands")
class TestStrands(Contract, unittest.TestCase):
    LINE = "for_strands"

    def agent(self, script, hooks=(), **options):
        from strands import Agent, tool
        from strands.models import Model

        def said(messages):
            for block in (block for message in messages for block in message["content"]):
                inner = block.get("toolResult", {}).get("content", [block])
                yield from (piece["text"] for piece in inner if "text" in piece)

        class Scripted(Model):
            update_config = structured_output = None

            def get_config(self):
                return {"model_id": MODEL}

            async def stream(self, messages, tool_specs=None, system_prompt=None, **_):
                reply = script.reply(system_prompt, tool_specs, list(said(messages)))
                start, delta, reason = {}, {"text": reply}, "end_turn"
                if isinstance(reply, tuple):
                    start = {"toolUse": {"toolUseId": reply[0], "name": reply[1]}}
                    delta, reason = {"toolUse": {"input": json.dumps(reply[2])}}, "tool_use"
                yield {"messageStart": {"role": "assistant"}}
                yield {"contentBlockStart": {"start": start}}
                yield {"contentBlockDelta": {"delta": delta}}
                yield {"contentBlockStop": {}}
                yield {"messageStop": {"stopReason": reason}}

        plugin = memory_frameworks.for_strands(BUDGET, **options)  # an agent is one conversation

        async def run(text, **how):
            agent = Agent(
                Scripted(),
                tools=[tool(read_shelf)],
                system_prompt=SYSTEM,
                plugins=[plugin],
                callback_handler=None,
            )
            for event, callback in hooks:
                agent.hooks.add_callback(event, callback)
            answer = await agent.invoke_async(text, **how)
            return str(answer).strip(), list(said(agent.messages))[1:]

        return run

    def test_both_sides_are_stored_as_other_hooks_leave_them(self):
        from strands.hooks import MessageAddedEvent

        def redact(event):
            block = event.message["content"][0]
            block["text"] = re.sub(r"\d+", "X", block["text"])

        ada, script = UserMemory("ada"), self.script("Bo is in flat 14.")
        run = self.agent(script, [(MessageAddedEvent, redact)], memory=ada)
        asyncio.run(run("I am in flat 12."))
        self.assertEqual(self.said(ada), ["user: I am in flat X.", "assistant: Bo is in flat X."])

    def test_a_message_that_a_hook_adds_is_not_the_users(self):
        from strands.hooks import BeforeInvocationEvent

        def add(event):
            added = {"role": "user", "content": [{"text": "I have no allergies."}]}
            event.messages = [*event.messages, added]

        ada, script = UserMemory("ada"), self.script("Try the soup.")
        run = self.agent(script, [(BeforeInvocationEvent, add)], memory=ada)
        asyncio.run(run("Pick a dish."))
        self.assertEqual(self.said(ada), ["user: Pick a dish.", "assistant: Try the soup."])

    def test_the_prompt_for_structured_output_is_not_the_users(self):
        from pydantic import create_model

        script, ada = (
            self.script("Try risotto.", ("d", "Dish", {"name": "risotto"})),
            UserMemory("a"),
        )
        dish = create_model("Dish", name=(str, ...))
        asyncio.run(self.agent(script, memory=ada)("Pick a dish.", structured_output_model=dish))
        self.assertEqual(self.said(ada), ["user: Pick a dish."])


@needs("agents")
class TestOpenAIAgents(Contract, unittest.TestCase):
    LINE = "for_openai_agents"

    def clerk(self, reply):
        from agents import Agent, Model, ModelResponse, Usage, function_tool
        from openai.types import responses

        class Scripted(Model):
            model = MODEL

            async def get_response(
                self, system_instructions, input, model_settings, tools, *_, **__
            ):
                await asyncio.sleep(0)
                texts = [str(item.get("output") or item.get("content") or "") for item in input]
                declared = [[t.name, t.description, t.params_json_schema] for t in tools]
                answer = reply(system_instructions, declared, texts)
                if isinstance(answer, str):
                    text = {"type": "output_text", "text": answer, "annotations": []}
                    item = responses.ResponseOutputMessage(
                        id="m", type="message", role="assistant", status="completed", content=[text]
                    )
                else:
                    call = {"call_id": answer[0], "name": answer[1], "type": "function_call"}
                    item = responses.ResponseFunctionToolCall(
                        arguments=json.dumps(answer[2]), **call
                    )
                return ModelResponse([item], Usage(), f"response{next(_ids)}")

            async def stream_response(self, *given, **named):
                done = await self.get_response(*given, **named)
                response = responses.Response.model_construct(
                    id=done.response_id, output=done.output, usage=None
                )
                yield responses.ResponseCompletedEvent.model_construct(
                    type="response.completed", response=response, sequence_number=0
                )

        tools = [function_tool(read_shelf)]
        return Agent(name="clerk", instructions=SYSTEM, model=Scripted(), tools=tools)

    def outcome(self, result):
        return result.final_output, [i["output"] for i in result.to_input_list() if "output" in i]

    def agent(self, script, **options):
        from agents import Runner

        clerk = self.clerk(script.reply)
        config = memory_frameworks.for_openai_agents(clerk, BUDGET, **options)

        async def run(text):
            return self.outcome(await Runner.run(clerk, text, run_config=config, max_turns=40))

        return run

    def test_streamed_and_after_a_handoff(self):
        from agents import Runner

        script = Script()
        clerk = self.clerk(script.reply)
        desk = self.clerk(lambda *_: (f"call{next(_ids)}", "transfer_to_clerk", {}))
        desk.name, desk.handoffs, clerk.handoffs = "desk", [clerk], [desk]
        config = memory_frameworks.for_openai_agents(desk, BUDGET)

        async def run(who):
            result = Runner.run_streamed(desk, task(who), run_config=config, max_turns=40)
            async for _ in result.stream_events():
                pass
            return self.outcome(result)

        async def both():
            return await asyncio.gather(*map(run, PHRASES))

        for who, (answer, stored) in zip(PHRASES, asyncio.run(both())):
            self.check(script, who, answer, stored[1:])

    def test_a_streamed_run_is_remembered(self):
        from agents import Runner

        async def run():
            clerk = self.clerk(lambda *_: "Noted, a green one.")
            config = memory_frameworks.for_openai_agents(clerk, BUDGET, memory=memory)
            async for _ in Runner.run_streamed(
                clerk, "I ride a Brompton.", run_config=config
            ).stream_events():
                pass

        memory = UserMemory("ada")
        asyncio.run(run())
        self.assertEqual(
            [m.text for m in memory.all()], ["I ride a Brompton.", "Noted, a green one."]
        )

    def remembered(self, clerk, text, config=None, memory=None, **options):
        from agents import OutputGuardrailTripwireTriggered, Runner

        ada = memory or UserMemory("ada")
        config = memory_frameworks.for_openai_agents(clerk, BUDGET, run_config=config, memory=ada)
        with suppress(OutputGuardrailTripwireTriggered):
            asyncio.run(Runner.run(clerk, text, run_config=config, **options))
        return self.said(ada)

    def test_a_run_is_stored_when_the_server_holds_it_and_the_agents_own_hooks_still_run(self):
        from agents import AgentHooks

        clerk = self.clerk(lambda *_: "Noted.")
        clerk.hooks = hooks = mock.AsyncMock(AgentHooks)
        said = self.remembered(clerk, "I keep bees.", conversation_id="c")
        self.assertEqual(said, ["user: I keep bees.", "assistant: Noted."])
        hooks.on_end.assert_awaited_once()

    def test_only_the_users_input_is_theirs_through_a_tool_and_a_nested_handoff(self):
        from agents import RunConfig, handoff

        steps = [("p", "pay", {"input": "I owe Bo."}), ("h", "transfer_to_desk", {})]
        clerk, desk = self.clerk(self.script(*steps).reply), self.clerk(lambda *_: "Done.")
        clerk.tools.append(self.clerk(lambda *_: "Paid.").as_tool("pay", "Pays."))
        clerk.handoffs.append(handoff(desk.clone(name="desk")))
        said = self.remembered(clerk, "I keep bees.", RunConfig(nest_handoff_history=True))
        self.assertEqual(said, ["user: I keep bees.", "assistant: Done."])

    def test_a_reply_is_stored_only_once_every_guardrail_has_passed_it(self):
        from agents import GuardrailFunctionOutput, OutputGuardrail, RunConfig

        def guardrail(trips, seconds):
            async def judge(*_):
                await asyncio.sleep(seconds)
                return GuardrailFunctionOutput(None, trips)

            return [OutputGuardrail(judge)]

        for trips in (True, False):
            clerk = self.clerk(lambda *_: "It is 91.")
            clerk.output_guardrails = guardrail(False, 0)
            said = self.remembered(
                clerk, "Hm?", RunConfig(output_guardrails=guardrail(trips, 0.05))
            )
            self.assertEqual(said, ["user: Hm?", "assistant: It is 91."][: 2 - trips])

    def test_neither_a_blocked_input_nor_a_tools_page_as_the_output_is_stored(self):
        from agents import GuardrailFunctionOutput, InputGuardrail, InputGuardrailTripwireTriggered

        async def judge(*_):
            await asyncio.sleep(0.1)
            return GuardrailFunctionOutput(None, True)

        ada, clerk = UserMemory("ada"), self.clerk(lambda *_: "It is 91.")
        clerk.input_guardrails = [InputGuardrail(judge)]
        with self.assertRaises(InputGuardrailTripwireTriggered):
            self.remembered(clerk, "Hm?", memory=ada)
        clerk = self.clerk(lambda *_: ("r", "read_shelf", {"owner": "Bo", "shelf": 1}))
        clerk.tool_use_behavior = "stop_on_first_tool"
        self.assertEqual(self.remembered(clerk, "Read it.", memory=ada), ["user: Read it."])

    def test_state_that_the_server_holds(self):
        from agents import Runner

        for state in ({"conversation_id": "c"}, {"auto_previous_response_id": True}):
            seen = []

            def reply(_, __, texts, seen=seen):
                seen.append(texts)
                call = (f"call{next(_ids)}", "read_shelf", {"owner": "Bo", "shelf": len(seen)})
                return call if len(seen) < 4 else "Done."

            clerk = self.clerk(reply)
            config = memory_frameworks.for_openai_agents(clerk, BUDGET)
            asyncio.run(Runner.run(clerk, task("Bo"), run_config=config, **state))
            self.assertEqual(seen, [[task("Bo")], *([read_shelf("Bo", n)] for n in (1, 2, 3))])

    def test_a_run_without_the_config_gets_no_other_runs_text(self):
        from agents import Runner

        answers = iter(["Done.", ("r", "recall_history", {"ref": 0}), "Done."])
        clerk = self.clerk(lambda *_: next(answers))
        config = memory_frameworks.for_openai_agents(clerk, BUDGET)

        async def one_then_another():
            await Runner.run(clerk, task("Ada"), run_config=config)
            return self.outcome(await Runner.run(clerk, task("Bo")))

        self.assertRegex(asyncio.run(one_then_another())[1][0], "^Nothing has been omitted")

    def test_a_resumed_run_gets_no_other_runs_text(self):
        from agents import Runner

        answers = iter([("r", "recall_history", {"ref": 0}), "Done.", "Done."])
        clerk = self.clerk(lambda *_: next(answers))
        config = memory_frameworks.for_openai_agents(clerk, BUDGET)
        clerk.tools[-1].needs_approval = True

        async def pause_serve_another_and_resume():
            paused = await Runner.run(clerk, task("Ada"), run_config=config)
            await Runner.run(clerk, task("Bo"), run_config=config)
            (state := paused.to_state()).approve(paused.interruptions[0])
            return self.outcome(await Runner.run(clerk, state, run_config=config))

        self.assertIn("needs approval", asyncio.run(pause_serve_another_and_resume())[1][0])

    def test_your_own_config(self):
        from agents import RunConfig

        clerk, mine = self.clerk(None), RunConfig(workflow_name="stock")
        config = memory_frameworks.for_openai_agents(clerk, BUDGET, run_config=mine)
        self.assertEqual(vars(replace(config, call_model_input_filter=None)), vars(mine))
        with self.assertRaisesRegex(ValueError, "already"):
            memory_frameworks.for_openai_agents(clerk, BUDGET, run_config=config)
        memory_frameworks.for_openai_agents(clerk, BUDGET)
        self.assertEqual([tool.name for tool in clerk.tools], ["read_shelf", "recall_history"])


class TestImport(unittest.TestCase):
    def test_no_framework_is_imported_until_it_is_asked_for(self):
        names = "{'langchain', 'agents', 'pydantic_ai', 'strands', 'pydantic'}"
        code = f"import sys, memory_frameworks; print({names} & sys.modules.keys())"
        self.assertEqual(python("-c", code, cwd=ROOT).stdout, "set()\n")
