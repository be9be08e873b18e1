"""The real coding agents, headless, against a mock model on the loopback address.

Each test is skipped where its agent is not on the PATH.
"""

import json
import sys
from importlib.util import find_spec

from tests.agents import AgentCase, needs
from tests.mock_model import Call
from tests.support import ROOT

FINDING = "The tide table prints twice because refreshGauge adds its listener on every reconnect."
QUERY = {"query": "tide table listener"}


class TestAgents(AgentCase):
    def ours(self, *arguments):
        return self.run_it(sys.executable, ROOT / "memory_cli.py", *arguments)

    def session(self, command, prompt, reply, calls=()):
        """The requests that the model got, as JSON. It makes these calls, and then replies."""
        answers = iter(calls)
        self.model.requests = []
        self.model.answer = lambda request: next(answers, reply)
        self.assertIn(reply, self.run_it(*command, prompt))
        return [json.dumps(request) for request in self.model.requests]

    def check(self, command, *search):
        self.ours("setup", command[0])
        sent = self.session(command, "Find out why the tide table prints twice.", FINDING)
        self.assertNotIn("refreshGauge", sent[-1])
        self.assertIn(FINDING, self.session(command, "What is next?", "The moon chart.")[-1])
        self.assertNotIn(FINDING, self.session(command, "Add a licence.", "It is added.")[-1])
        asked = "Why did the tide table print twice on a reconnect?"
        self.assertIn(FINDING, self.session(command, asked, "I have it on record.")[-1])
        self.assertIn(FINDING, self.ours("shown"))
        stored = [memory["text"] for memory in json.loads(self.ours("list", "--json"))]
        self.assertEqual((len(stored), stored[1], stored[-2]), (8, FINDING, asked), stored)
        if not find_spec("mcp"):
            self.skipTest("the search needs the package mcp")
        first, *_, last = self.session(command, "Look it up.", "Found.", search)
        self.assertIn(search[-1].name, first)
        self.assertNotIn(FINDING, first)
        self.assertIn(FINDING, last)

    @needs("claude")
    def test_claude_code(self):
        name = "mcp__fading-memory__search_memory"
        load = Call("ToolSearch", {"query": f"select:{name}", "max_results": 1})
        self.check(self.claude(self.model.url), load, Call(name, QUERY))

    @needs("codex")
    def test_codex(self):
        self.check(self.codex(self.model.url), Call("search_memory", QUERY, "mcp__fading_memory"))

    @needs("gemini")
    def test_gemini_cli(self):
        self.check(self.gemini(self.model.url), Call("mcp_fading-memory_search_memory", QUERY))
