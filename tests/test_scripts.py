"""The scripts, run as a user runs them."""

import html
import io
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import memory_engine
import memory_report
import sanity_check
from data_loader import load_log
from memory_context import MemoryContext
from memory_engine import EbbinghausMemoryEngine, MemoryEngine, RecencyOnlyBaseline
from tests.histories import assistant, exchange, user
from tests.support import FIXTURES, ROOT, model_calls, python

LOG, LOCOMO = ROOT / "examples" / "support_log.json", FIXTURES / "conversations.json"
_clock = iter(range(10**9))
BREAKAGES = {
    "same_seed": (EbbinghausMemoryEngine, "lifetime", lambda *_: next(_clock) % 997),
    "recall_prolongs": (EbbinghausMemoryEngine, "reinforce", lambda *_: None),
    "window_is_exact": (RecencyOnlyBaseline, "lifetime", lambda _, item: 15 + item.recalls),
    "constant_recall_keeps": (MemoryEngine, "recall", lambda *_: True),
    "frr_is_a_share": (RecencyOnlyBaseline, "admit", lambda *_: False),
    "survivors_have_no_time": (MemoryEngine, "step", lambda self, _: list(self._items)),
    "writes_fade_layers": (memory_engine.PalimpsestMemoryEngine, "strength", lambda *_: 1.0),
    "recall_lifts_a_layer": (
        memory_engine.PalimpsestMemoryEngine,
        "_in_order",
        MemoryEngine._in_order,
    ),
    "admission_chooses": (memory_engine.WeightedAdmissionEngine, "admit", lambda *_: True),
    "said_once_stays": (memory_engine.WeightedAdmissionEngine, "lifetime", lambda *_: 50),
    "budget_holds": (MemoryEngine, "step", lambda *_: []),
    "noise_yields_to_use": (MemoryEngine, "priority", lambda _, item: item.last_turn),
}


class TestSanityCheck(unittest.TestCase):
    def test_it_passes_with_a_line_for_each_check(self):
        result = python("sanity_check.py")
        self.assertEqual((result.returncode, result.stdout.count("ok  ")), (0, len(BREAKAGES)))

    def test_each_check_fails_on_a_broken_engine(self):
        for check in sanity_check.CHECKS:
            with self.subTest(check.__name__), mock.patch.object(*BREAKAGES[check.__name__]):
                self.assertFalse(check())

    def test_a_failure_exits_non_zero_even_when_optimised(self):
        broken = "import memory_engine as m, sanity_check as s\n"
        broken += "m.MemoryEngine.recall = None; s.run(s.main)"
        result = python("-O", "-c", broken)
        self.assertEqual(result.returncode, 1)
        self.assertIn("FAIL", result.stdout)


class TestScripts(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.out = Path(folder.name, "out")

    def ok(self, *arguments, **options):
        result = python(*arguments, **options)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout

    def test_help(self):
        for script in ("sanity_check.py", "demo.py", "benchmark.py", "weight_optimizer.py"):
            self.assertIn("usage:", self.ok(script, "--help"))

    def test_the_demo_narrates_and_draws(self):
        text = self.ok("demo.py", "--html", self.out)
        self.assertRegex(text, r"ebbinghaus .* held +held +held.*\nwindow .* lost at \d+")
        self.assertRegex(text, r"(?s)trims a conversation.*#2-5 omitted.*remembers a user")
        prompt = text.partition("added to the system prompt")[2]
        shown = [word for word in ("peanuts", "Berlin", "wax", "percent") if word in prompt]
        self.assertEqual(shown, ["peanuts", "Berlin"])
        self.assertEqual(self.out.read_text(encoding="utf-8").count("<svg"), 3)
        self.assertIn(
            "evidence held", self.ok("demo.py", LOCOMO, "--max-tokens", 30, "--html", self.out)
        )

    def test_the_demo_on_a_log_from_a_pipe_to_an_ascii_console(self):
        log = LOG.read_text(encoding="utf-8").replace("My new wheel", "\\u8f66\\ud800<b>")
        text = self.ok(
            "demo.py",
            "-",
            "--max-tokens",
            600,
            "--html",
            self.out,
            input=log,
            env={"PYTHONIOENCODING": "ascii"},
        )
        self.assertRegex(text, r"Kept: .* 8 of 8(?: .* [0-7] of 8){3}")
        self.assertIn("If the model has the room, do not trim.", text)
        self.assertIn("&lt;b&gt;", self.out.read_text(encoding="utf-8"))

    def test_the_demo_prints_the_real_prompt_of_a_call(self):
        (log,) = load_log(LOG)
        sent = MemoryContext(600).fit(log[: model_calls(log)[8].at])
        options = [LOG, "--max-tokens", 600, "--call", 9]
        self.assertEqual(json.loads(self.ok("demo.py", *options, "--json")), sent)
        text = self.ok("demo.py", *options, "--html", self.out)
        page = html.unescape(re.sub("<.*?>", "", self.out.read_text(encoding="utf-8")))
        for message in sent:
            self.assertIn(message["content"] or "", text)
            self.assertIn(message["content"] or "", page)
        self.assertIn(log[9]["content"], page)
        self.assertNotIn(log[9]["content"], text)

    def test_a_log_of_each_request_is_one_conversation(self):
        (log,) = load_log(LOG)
        bodies = (json.dumps({"messages": log[: call.at]}) for call in model_calls(log))
        self.out.write_text("\n".join(bodies), encoding="utf-8")
        self.assertRegex(self.ok("demo.py", self.out), r"\n +1 +28 +14 ")

    def test_the_converters(self):
        use = {"id": "c", "name": "look", "arguments": {"n": 1}}
        expected = [user("Go."), *exchange("chat", 0, [({"n": 1}, "ok")]), assistant("Done.")]
        expected[1]["tool_calls"][0]["id"] = expected[2]["tool_call_id"] = "c"
        tau2 = [
            user("Go."),
            user(None) | {"tool_calls": [use | {"id": "own"}]},
            {"role": "tool", "id": "own", "content": "seen by the user", "requestor": "user"},
            assistant(None) | {"tool_calls": [use]},
            {"role": "tool", "id": "c", "content": "ok", "requestor": "assistant"},
            assistant("Done."),
        ]
        pi = [
            user([{"type": "text", "text": "Go."}]),
            assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "toolCall", **use}]),
            {"role": "toolResult", "toolCallId": "c", "content": [{"type": "text", "text": "ok"}]},
            assistant([{"type": "toolCall", **use, "id": "aborted"}]),
            assistant([{"type": "text", "text": "Done."}]),
        ]
        made = {"tool_call_id": "c", "model_response": {"choices": [{"message": expected[1]}]}}
        events = [
            {"source": "user", "action": "message", "args": {"content": "Go."}},
            {"source": "agent", "action": "run", "tool_call_metadata": made},
            {"observation": "run", "content": "ok", "tool_call_metadata": made},
            {"source": "agent", "action": "message", "args": {"content": "Done."}},
        ]
        for source, records in (
            ("tau-bench", [[{"traj": expected}]]),
            ("tau2-bench", [{"simulations": [{"messages": tau2}]}]),
            ("pi", [{"type": "session"}, *({"type": "message", "message": m} for m in pi)]),
            ("openhands", [{"history": events}]),
            ("mini-swe-agent", [{"messages": expected}]),
            ("mini-swe-agent", expected),
        ):
            self.out.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
            converted = self.ok("tools/convert_logs.py", source, self.out)
            self.assertEqual(json.loads(converted), {"messages": expected}, source)
        self.assertIn("not in the layout", python("tools/convert_logs.py", "tau-bench", LOG).stderr)

    def test_a_slip_gets_one_line(self):
        for arguments, cause in (
            (["demo.py", self.out], "No such file"),
            (["demo.py", "LICENSE"], "line 1"),
            (["demo.py", FIXTURES / "token_counts.json"], "no known layout"),
            (["demo.py", LOG, "--call", 99], "has 14 model calls"),
            (["demo.py", self.out, "--html", self.out], "it is the input"),
            (["demo.py", LOG, "--max-tokens", 5], "system prompt alone"),
            (["benchmark.py", "--locomo", LOG], "'conversation' is missing"),
            (["benchmark.py", "--html", self.out / "x"], "folder does not exist"),
            (["benchmark.py", "--policy", "mine.py"], "module:Class"),
            (["benchmark.py", "--policy", "nowhere:Mine"], "No module named"),
            (["benchmark.py", "--policy", "json:JSONDecoder"], "not a subclass"),
            (["benchmark.py", "--policy", "baselines:Clairvoyant"], "need no other"),
            (["weight_optimizer.py", LOCOMO], "5 folds"),
        ):
            result = python(*arguments)
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertRegex(result.stderr, f"\\Aerror: .*{cause}.*\n\\Z")

    def test_the_benchmark_on_files(self):
        options = [
            "--no-sessions",
            "--locomo",
            LOCOMO,
            "--held-out",
            "--logs",
            LOG,
            "--budget",
            600,
        ]
        tables = json.loads(self.ok("benchmark.py", *options, "--json", "--svg", self.out))
        self.assertEqual(tables["Agent logs: 1 conversation(s)"]["rows"][0]["kept"], 1)
        self.assertEqual(tables["Evidence held, with no question seen"]["rows"][-1]["25%"], 1)
        self.assertIn("ceiling", self.out.read_text(encoding="utf-8"))

    def test_the_benchmark_takes_a_policy_from_the_working_folder(self):
        source = "from fading_memory import MemoryEngine\n"
        source += "class Closed(MemoryEngine):\n    def admit(self, item):\n        return False\n"
        self.out.with_name("mine.py").write_text(source, encoding="utf-8")
        options = ["--policy", "mine:Closed", "--seeds", 1, "--json"]
        tables = json.loads(self.ok(ROOT / "benchmark.py", *options, cwd=self.out.parent))
        lacking = [title for title, table in tables.items() if "mine:Closed" not in str(table)]
        self.assertEqual(lacking, ["Sentences taken for rules"])
        scenarios = tables["Terminal FRR in 600 tokens"]["rows"]
        self.assertEqual({row["mine:Closed"] for row in scenarios}, {0})

    def test_the_benchmark_draws_the_bill(self):
        self.ok(
            "benchmark.py", "--no-sessions", "--logs", LOG, "--budget", 500, 700, "--svg", self.out
        )
        self.assertRegex(self.out.read_text(encoding="utf-8"), "(?s)against the bill.*masking")

    def test_the_optimizer(self):
        self.assertIn(
            "held-out F1",
            self.ok("weight_optimizer.py", "data/agent_lines.jsonl", "--output", self.out),
        )
        self.assertTrue(
            memory_engine.MemoryAdmissionScorer.load(self.out).should_admit(sanity_check.RULE)
        )

    def test_the_llm_example_against_a_local_stand_in(self):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                rating = "0" if "Thanks, bye" in body["messages"][0]["content"] else "10/10"
                self.send_response(200)
                self.end_headers()
                self.wfile.write(
                    json.dumps({"choices": [{"message": {"content": rating}}]}).encode()
                )

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.addCleanup(server.shutdown)
            url = f"http://127.0.0.1:{server.server_port}/v1"
            text = self.ok("examples/llm_utility.py", url, "model", env={"no_proxy": "*"})
        self.assertRegex(text, r"0\.90  We only(.|\n)*0\.10  Thanks")

    @unittest.skipUnless(os.name == "posix", "needs a pseudo-terminal and process groups")
    def test_progress_on_a_terminal_then_ctrl_c(self):
        ours, theirs = os.openpty()
        self.addCleanup(os.close, ours)
        # A background job starts with Ctrl-C ignored, and its children would inherit that.
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        command = [sys.executable, "benchmark.py"]
        with subprocess.Popen(command, cwd=ROOT, stderr=theirs, start_new_session=True) as process:
            shown = b""
            while b"sessions: 3/" not in shown:
                self.assertTrue(select.select([ours], [], [], 60)[0], shown)
                shown += os.read(ours, 999)
            os.killpg(process.pid, signal.SIGINT)
        os.write(theirs, b"end")
        os.close(theirs)
        self.assertEqual(process.returncode, 130)
        self.assertNotIn(b"Traceback", os.read(ours, 9999))

    def test_a_closed_pipe_is_quiet(self):
        with subprocess.Popen(
            [sys.executable, "demo.py"], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            process.stdout.close()
            self.assertEqual(process.stderr.read(), b"")

    def test_progress_stays_out_of_a_pipe(self):
        with redirect_stderr(io.StringIO()) as errors, redirect_stdout(errors):
            self.assertEqual(list(memory_report.progress("ab", "work")), ["a", "b"])
        self.assertEqual(errors.getvalue(), "")
