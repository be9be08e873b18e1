"""`for_litellm`: alone, in a real gateway, and under the real coding agents."""

import asyncio
import copy
import json
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

from memory_context import MemoryContext
from memory_frameworks_gateway import Gateway
from tests.agents import AgentCase, needs
from tests.gateway import KEY, ROUTES, history_in, items_of, prefix_of, request_of, running_gateway
from tests.histories import TASK, broken_rules, characters, chatter, user
from tests.mock_model import Call, MockModel

BUDGET = 5000
LOG = "memory_frameworks.gateway"
CALL_TYPES = {"chat": "acompletion", "anthropic": "anthropic_messages", "responses": "aresponses"}
MODELS = {"big": ["anthropic/claude-opus-4-7"], "small": ["openai/gpt-4o"]}
MODELS["both"] = MODELS["small"] + MODELS["big"]


def tokens_of(request, model=None):
    context = MemoryContext(10**7, model or MODELS[request["model"]][0])
    system = request.get("system") or request.get("instructions")
    context.fit(history_in(request), system=system, tools=request.get("tools"))
    return context.stats["tokens_in"]


def fitted_alone(request, budget):
    history = request["messages"]
    first = next(message for message in history if message["role"] == "user")
    context = MemoryContext(budget, "claude-opus-4-7", pin=lambda message: message is first)
    return context.fit(history, system=request.get("system"))


@mock.patch("memory_frameworks_gateway._models_behind", lambda alias, team: MODELS[alias])
class TestCallback(unittest.TestCase):
    def passed(self, request, form="chat", gateway=None, key="ana"):
        gateway = gateway or Gateway(BUDGET, False, {})
        client = SimpleNamespace(api_key=key, team_id=None)
        call_type = CALL_TYPES.get(form, form)
        return asyncio.run(gateway.before_call(client, copy.deepcopy(request), call_type))

    def test_it_counts_the_system_prompt_and_the_tools(self):
        tools = [{"name": "read", "description": "Read a file of the harbour. " * 150}]
        for form in ROUTES:
            sent = self.passed(request_of(form, 30) | {"tools": tools}, form)
            self.assertLessEqual(tokens_of(sent), BUDGET, form)
            self.assertIn("rope_north_29_49", json.dumps(sent))

    def test_what_is_not_its_to_fit_passes_untouched(self):
        long = request_of("responses", 30)
        orphan = {"role": "tool", "tool_call_id": "gone", "content": "A result."}
        for form, request in (
            ("chat", request_of("chat", 2)),
            ("chat", {"model": "small", "messages": [TASK, orphan, user("Go on.")]}),
            ("aembedding", long),
            ("responses", long | {"previous_response_id": "resp_1"}),
            ("responses", long | {"input": "Rope. " * 9000}),
        ):
            self.assertEqual(self.passed(request, form), request)

    def test_a_budget_is_found_by_the_alias_or_by_its_models(self):
        request = request_of("chat", 30) | {"model": "both"}
        for budgets, expected in (
            ({"both": 9000, "gpt-4o": 3000}, 9000),
            ({"openai/gpt-4o": 9000, "claude-opus-4-7": 3000, "*": 5000}, 3000),
            ({"other": 3000, "*": 5000}, 5000),
        ):
            sent = self.passed(request, gateway=Gateway(budgets, False, {}))
            self.assertEqual(sent["messages"], fitted_alone(request, expected))
        self.assertEqual(self.passed(request, gateway=Gateway({"other": 9}, False, {})), request)

    def test_bad_arguments_are_refused_at_the_start(self):
        for budgets, options in ((0, {}), ({}, {}), ({"a": "9"}, {}), ({1: 9}, {}), (9, {"a": 1})):
            self.assertRaises((TypeError, ValueError), Gateway, budgets, False, options)

    def test_a_failure_is_named_and_no_text_is_logged(self):
        def pin(message):
            raise KeyError(message["content"])

        request = request_of("chat", 30)
        unreadable = request | {"messages": [TASK, {"role": "harbourmaster", "content": "Hm."}]}
        for gateway, given, cause in (
            (Gateway(300, False, {}), request, "system messages need"),
            (Gateway(BUDGET, False, {"pin": pin}), request, "KeyError"),
            (Gateway(BUDGET, False, {}), unreadable, "message 1 cannot be read"),
        ):
            with self.assertLogs(level="DEBUG") as logs:
                self.assertEqual(self.passed(given, gateway=gateway), given)
            self.assertIn(cause, "".join(logs.output))
            self.assertNotIn("harbour", "".join(logs.output))

    def test_the_opening_stays_whole_unless_it_would_crowd_out_the_work(self):
        for notes, is_whole in ((40, True), (900, False)):
            text = "".join(f"Pier {n} is wired to cabinet {7 * n}.\n\n" for n in range(notes))
            opening = user(f"<system-reminder>{text}</system-reminder>")
            history = [opening, *history_in(request_of("anthropic", 30)), *chatter(300)]
            request = {"model": "big", "messages": history}
            sent = self.passed(request, "anthropic")
            self.assertEqual(opening in sent["messages"], is_whole)
            self.assertLessEqual(tokens_of(sent), BUDGET)

    def test_fit_runs_off_the_event_loop(self):
        threads = set()
        options = {"pin": lambda message: threads.add(threading.current_thread())}
        self.passed(request_of("chat", 3), gateway=Gateway(BUDGET, False, options))
        self.assertEqual((len(threads), threading.current_thread() in threads), (1, False))

    def test_no_note_promises_a_recall_tool(self):
        tools = [MemoryContext(9).recall_tool("anthropic")]
        sent = self.passed(request_of("anthropic", 30) | {"tools": tools}, "anthropic")
        self.assertEqual(sent["tools"], tools)
        self.assertNotIn("recall", json.dumps(sent["messages"]))

    def test_a_cache_mark_that_moves_stays_on_the_last_block_and_changes_nothing_else(self):
        gateway = Gateway(BUDGET, False, {})
        for steps in range(1, 25):
            plain = request_of("anthropic", steps)
            marked = copy.deepcopy(plain)
            marked["messages"][-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
            sent = self.passed(marked, "anthropic", gateway)
            del sent["messages"][-1]["content"][-1]["cache_control"]
            self.assertEqual(sent, self.passed(plain, "anthropic"))

    def test_a_cache_mark_stays_on_a_result_that_is_cut(self):
        request = request_of("anthropic", 1)
        result = request["messages"][-1]["content"][-1]
        result |= {"content": "A long rope.\n" * 9000, "cache_control": {"type": "ephemeral"}}
        sent = self.passed(request, "anthropic")["messages"]
        self.assertLess(characters(sent), 5 * BUDGET)
        self.assertIn("cache_control", sent[-1]["content"][-1])

    def test_watching_changes_nothing_and_logs_both_costs(self):
        gateway, request = Gateway(BUDGET, True, {}), request_of("chat", 30)
        with self.assertLogs(LOG) as logs:
            self.assertEqual(self.passed(request, gateway=gateway), request)
        logged = dict(pair.split("=") for pair in logs.output[0].split()[1:])
        expected = {
            "model": "'openai/gpt-4o'",
            "tokens_in": tokens_of(request),
            "cached_in": tokens_of(request_of("chat", 29)),
            "tokens_sent": tokens_of(self.passed(request)),
            "cached_sent": gateway.newest.stats["tokens_cached"],
        }
        self.assertEqual(logged, {name: str(value) for name, value in expected.items()})

    def test_contexts_are_bounded_and_no_two_clients_share_one(self):
        gateway, request = Gateway(BUDGET, False, {}), request_of("chat", 1)
        contexts = []
        for key in ("ana", "ana", *range(100)):
            self.passed(request, gateway=gateway, key=key)
            contexts.append(gateway.newest)
        self.assertIs(contexts[0], contexts[1])
        self.assertEqual((len(set(contexts)), len(gateway._idle)), (101, 64))


@needs("litellm")
class TestInAGateway(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        stack, cls.model = ExitStack(), MockModel()
        cls.addClassCleanup(cls.model.stop)
        cls.addClassCleanup(stack.close)
        cls.gateway = stack.enter_context(running_gateway(cls.model.url, str(BUDGET), workers=2))

    def test_each_api_streamed_or_not(self):
        for form in ROUTES:
            for stream in (False, True):
                with self.subTest(form, stream=stream):
                    request = request_of(form, 30) | {"stream": stream}
                    self.assertIn("Noted.", self.gateway.send(form, request))
                    got = self.model.requests[-1]
                    self.assertEqual(broken_rules(form, history_in(got)), [])
                    self.assertLessEqual(tokens_of(got, got["model"]), BUDGET)
                    self.assertRegex(json.dumps(got), "north quay.*rope_north_29_49")

    def test_a_request_that_cannot_fit_goes_on_with_a_warning(self):
        request = request_of("anthropic", 2) | {"system": "Mind the tide. " * 3000}
        self.gateway.send("anthropic", request)
        self.assertEqual(self.model.requests[-1]["messages"], request["messages"])
        printed = self.gateway.log.read_text(encoding="utf-8")
        self.assertIn("left a request as it came: system and tools take", printed)
        self.assertNotIn("tide", printed)

    def test_twenty_conversations_at_once_get_what_each_gets_alone(self):
        def talk(berth):
            requests = [request_of("anthropic", steps, berth) for steps in range(2, 20, 3)]
            for request in requests:
                self.gateway.send("anthropic", request)
            return requests

        self.model.requests.clear()
        with ThreadPoolExecutor(20) as pool:
            talks = list(pool.map(talk, (f"b{n}" for n in range(20))))
        at_once = [got["messages"] for got in self.model.requests]
        alone = [fitted_alone(request, BUDGET) for requests in talks for request in requests]
        self.assertCountEqual(at_once, alone)


@needs("litellm")
class TestUnderAnAgent(AgentCase):
    BUDGET, FILES = 50_000, 60
    ASKED = "Read every gauge. Leave the harbour ledger alone."
    NOTES = tuple(f"The gauges of pier {n} are wired to cabinet {7 * n}." for n in range(80))

    def check(self, form, agent, read):
        for n in range(self.FILES):
            lines = (f"depth_{n}_{k} = sounding({k * n}, 'fathoms')\n" for k in range(200))
            (self.folder / f"gauge{n}.py").write_text("".join(lines), encoding="utf-8")
        for name in ("AGENTS.md", "CLAUDE.md"):
            (self.folder / name).write_text("\n\n".join(self.NOTES), encoding="utf-8")
        calls = (read(str(self.folder / f"gauge{n}.py")) for n in range(self.FILES))
        self.model.answer = lambda request: next(calls, "All are read.")
        with running_gateway(self.model.url, str(self.BUDGET)) as gateway:
            self.assertIn("All are read.", self.run_it(*agent(gateway.url), self.ASKED))
        requests = self.model.requests
        for request in requests:
            items = [item for item in history_in(request) if item.get("role") != "developer"]
            items = [{key: item[key] for key in item if key != "id"} for item in items]
            self.assertEqual(broken_rules(form, items), [])
            self.assertLessEqual(tokens_of(request, request["model"]), self.BUDGET)
            sent = json.dumps(request)
            self.assertEqual([text for text in (self.ASKED, *self.NOTES) if text not in sent], [])
        self.assertIn(f"depth_{self.FILES - 1}_199", json.dumps(requests[-1]))
        compactions = sum(prefix_of(*pair) != items_of(pair[0]) for pair in pairwise(requests))
        self.assertIn(compactions, range(3, self.FILES // 3))

    @needs("claude")
    def test_claude_code(self):
        def agent(url):
            return self.claude(url, KEY)

        self.check("anthropic", agent, lambda path: Call("Read", {"file_path": path}))
        for request in self.model.requests:
            self.assertIn("cache_control", json.dumps(request["messages"][-2:]))

    @needs("codex")
    def test_codex(self):
        def agent(url):
            return [*self.codex(f"{url}/v1", KEY), "--sandbox", "danger-full-access"]

        self.check("responses", agent, lambda path: Call("exec_command", {"cmd": f"cat {path}"}))
