"""The real coding agents, headless, against a mock model on the loopback address.

Each test is skipped where its agent is not on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

from tests.support import ROOT

FINDING = "The tide table prints twice because refreshGauge adds its listener on every reconnect."


def anthropic_events(text):
    usage = {"input_tokens": 9, "output_tokens": 9}
    message = {"id": uuid4().hex, "role": "assistant", "content": [], "usage": usage}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    return [
        {"type": "message_start", "message": message | {"type": "message", "model": "mock"}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai_events(text):
    content = [{"type": "output_text", "text": text}]
    usage = {"input_tokens": 900, "output_tokens": 9, "total_tokens": 909}
    item = {"type": "message", "role": "assistant", "content": content}
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
    ]


def gemini_events(text):
    content = {"role": "model", "parts": [{"text": text}]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in self.server.events(self.server.reply):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass


class TestAgents(unittest.TestCase):
    def setUp(self):
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.home, ignore_errors=True)
        self.folder = self.home / "tides"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1"}
        self.model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
        threading.Thread(target=self.model.serve_forever, daemon=True).start()
        self.addCleanup(self.model.server_close)
        self.addCleanup(self.model.shutdown)
        self.url = f"http://127.0.0.1:{self.model.server_port}"
        self.run_it("git", "init", "-q", self.folder, cwd=self.home)

    def run_it(self, *command, cwd=None):
        options = {"env": self.env, "input": "", "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=cwd or self.folder, timeout=120, check=False, **options)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def ours(self, *arguments):
        return self.run_it(sys.executable, ROOT / "memory_cli.py", *arguments)

    def settings(self, name, text):
        (file := self.home / name).parent.mkdir()
        file.write_text(text, encoding="utf-8")

    def session(self, command, prompt, reply):
        """What the model was sent."""
        self.model.requests, self.model.reply = [], reply
        self.assertIn(reply, self.run_it(*command, prompt))
        return "\n".join(self.model.requests)

    def check(self, events, *command):
        self.model.events = events
        self.ours("setup", command[0])
        sent = self.session(command, "Find out why the tide table prints twice.", FINDING)
        self.assertNotIn("refreshGauge", sent)
        self.assertIn(FINDING, self.session(command, "What is next?", "The moon chart is next."))
        for n in range(3):  # after these, the finding is no longer among the last sessions
            self.session(command, f"Rename gauge {n}.", f"Gauge {n} has its new name.")
        self.assertNotIn(FINDING, self.session(command, "Add a licence.", "It is added."))
        asked = "Why did the tide table print twice on a reconnect?"
        self.assertIn(FINDING, self.session(command, asked, "I have it on record."))
        self.assertIn(FINDING, self.ours("shown"))
        stored = [memory["text"] for memory in json.loads(self.ours("list", "--json"))]
        self.assertEqual((len(stored), stored[1], stored[-2]), (14, FINDING, asked), stored)

    @unittest.skipUnless(shutil.which("claude"), "needs Claude Code")
    def test_claude_code(self):
        self.env |= {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": "mock"}
        self.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        self.check(anthropic_events, "claude", "-p")

    @unittest.skipUnless(shutil.which("codex"), "needs Codex")
    def test_codex(self):
        self.settings(
            ".codex/config.toml",
            f"""model = "mock"
            model_provider = "mock"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            model_providers.mock = {{ name = "mock", base_url = "{self.url}" }}
            """,
        )
        self.check(openai_events, "codex", "exec", "--dangerously-bypass-hook-trust")

    @unittest.skipUnless(shutil.which("gemini"), "needs Gemini CLI")
    def test_gemini_cli(self):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        self.settings(".gemini/settings.json", json.dumps(settings))
        self.env |= {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": "mock"}
        self.env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
        self.check(gemini_events, "gemini", "-m", "gemini-2.5-flash", "-p")
