"""The layouts that people have on disk. Each fixture holds the same invented conversation."""

import json
import random
import tempfile
import tracemalloc
import unittest
from pathlib import Path
from unittest import mock

from data_loader import load_log
from tests import formats
from tests.histories import TASK, assistant, chatter, passages, shown, user
from tests.support import FIXTURES, ROOT, damage, fewer, model_calls, python

LOGS = FIXTURES / "logs"


def records(name):
    text = (LOGS / name).read_text(encoding="utf-8")
    return [*map(json.loads, text.splitlines())] if name.endswith("l") else json.loads(text)


def load(lines):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        text = lines if isinstance(lines, (str, bytes)) else "\n".join(map(json.dumps, lines))
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_log(path)


def gist(history):
    """Who said what, in order. Some layouts cannot say that two calls were made together."""
    read = [(who, text) for who, text in passages(history) if text]
    return [[p for p in read if p[0] != left_out] for left_out in ("call", "result")]


REFERENCE = gist(records("reference.json"))


class TestLayouts(unittest.TestCase):
    def test_each_gives_the_same_conversation(self):
        paths = list(LOGS.iterdir())
        self.assertEqual(len(paths), 6)
        for path in paths:
            self.assertEqual([*map(gist, load_log(path))], [REFERENCE], path.name)

    def test_claude_code_across_a_compaction_and_in_a_subagents_file(self):
        lines = records("claude-code.jsonl")
        at = next(k for k, line in enumerate(lines) if line.get("uuid") == "u21")
        summary = {"type": "user", "message": user("A summary."), "isCompactSummary": True}
        lines[at]["parentUuid"] = "meta"
        lines[at:at] = [
            {"type": "system", "uuid": "cut", "parentUuid": None, "logicalParentUuid": "u20"},
            summary | {"uuid": "sum", "parentUuid": "cut"},
            {
                "type": "user",
                "message": user("Hush."),
                "isMeta": True,
                "uuid": "meta",
                "parentUuid": "sum",
            },
        ]
        self.assertEqual(gist(load(lines)[0]), REFERENCE)
        self.assertEqual(load(lines[at:])[0][:2], [user("A summary."), user("Now run the tests.")])
        aside = [line | {"isSidechain": True} for line in lines]
        self.assertEqual(gist(load(aside)[0]), REFERENCE)

    def test_claude_codes_commands_queued_words_joined_files_and_cut_off_end(self):
        lines = records("claude-code.jsonl")
        queued = {"type": "queued_command", "prompt": "Stop there."}
        lines += [
            {"type": "attachment", "attachment": queued, "uuid": "q", "parentUuid": "u26"},
            {
                "type": "user",
                "message": user("<command-name>/exit</command-name>"),
                "uuid": "e",
                "parentUuid": "q",
            },
        ]
        other = {"type": "user", "message": TASK, "uuid": "o", "parentUuid": None, "sessionId": "2"}
        with self.assertLogs("memory_logs", "WARNING"):
            first, second = load("\n".join(map(json.dumps, [*lines, other, other]))[:-9])
        self.assertEqual((gist(first[:-1]), first[-1]), (REFERENCE, user("Stop there.")))
        self.assertEqual(second, [TASK])

    def test_the_measures_want_the_same_of_each_layout(self):
        wanted = set()
        for name in ("reference.json", "claude-code.jsonl", "codex.jsonl"):
            (log,) = load_log(LOGS / name)
            edit = next(k for k, message in enumerate(log) if "old_string" in str(message))
            calls = model_calls([*log[:edit], assistant("I will edit it."), *log[edit:]])
            wanted.add(str([(call.needed, call.quoted) for call in calls]))
        self.assertEqual(len(wanted), 1)
        self.assertIn("deftide_7(height)", wanted.pop())

    def test_codex_with_a_rollback_and_a_compaction(self):
        def item(message):
            return {"type": "response_item", "payload": {"type": "message", **message}}

        lines = records("codex.jsonl")
        lines[0]["payload"]["base_instructions"] = {"text": "Be brief."}
        compacted = {"type": "compacted", "payload": {"message": "A summary."}}
        lines += [
            item(user("<div> is crooked.")),
            item(user("<environment_context>a</environment_context>")),
            item(assistant("And this.")),
            {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
            compacted,
        ]
        system, *history = load(lines)[0]
        self.assertEqual((system["content"], gist(history)), ("Be brief.", REFERENCE))
        self.assertEqual(shown(load([compacted, item(TASK)])[0]), f"A summary.\n{TASK['content']}")

    def test_chatgpts_images_reasoning_code_and_empty_conversations(self):
        (talk,) = records("chatgpt-export.json")
        messages = {key: node["message"] for key, node in talk["mapping"].items()}
        messages["n2"]["content"]["parts"].append({"asset_pointer": "file-service://1"})
        messages["n10"]["content"] = {"content_type": "thoughts", "thoughts": [{"content": "Hm."}]}
        messages["n17"]["content"] = {"content_type": "code", "text": "print(14)"}
        with self.assertLogs("memory_logs", "WARNING"):
            empty, damaged = {"mapping": {"root": {}}}, {"mapping": {}, "current_node": "gone"}
            (history,) = load([talk, empty, damaged])
        self.assertEqual([block["type"] for block in history[0]["content"]], ["text", "image_url"])
        self.assertNotIn("Hm.", json.dumps(history))
        self.assertIn('Bash{"input": "print(14)"}', shown(history, "call"))

    def test_chatgpts_hidden_messages_are_left_out(self):
        (talk,) = records("chatgpt-export.json")
        talk["mapping"]["n2"]["message"]["metadata"] = {
            "is_visually_hidden_from_conversation": True
        }
        (whole,) = load_log(LOGS / "chatgpt-export.json")
        self.assertEqual(load([talk]), [whole[1:]])

    def test_sharegpts_system_prompt_and_parallel_calls(self):
        calls = json.dumps([{"name": "look", "arguments": {"n": n}} for n in (1, 2)])
        turns = [("human", "Go."), ("function_call", calls), ("observation", '["a", "b"]')]
        talk = {"system": "Be brief.", "conversations": [{"from": a, "value": b} for a, b in turns]}
        self.assertEqual(shown(load([talk])[0]), 'Be brief.\nGo.\nlook{"n": 1}\nlook{"n": 2}\na\nb')

    def test_langchains_other_dumps(self):
        fields = [message["data"] for message in records("langchain.json")]
        classes = {"human": "HumanMessage", "ai": "AIMessageChunk", "tool": "ToolMessage"}
        made = [
            {"lc": 1, "type": "constructor", "id": ["langchain", classes[f["type"]]], "kwargs": f}
            for f in fields
        ]
        for lines in (fields, made, [{"messages": made}]):
            self.assertEqual(gist(load(lines)[0]), REFERENCE)

    def test_the_other_providers_requests(self):
        talk, prompt = [TASK, *chatter(2)], [{"text": "Be brief."}]
        gemini, bedrock = formats.to_gemini(talk), formats.to_bedrock(talk)
        system = {"role": "system", "content": prompt}
        body = {"systemInstruction": {"parts": prompt}, "contents": gemini}
        self.assertEqual(load([body]), [[system, *gemini]])
        self.assertEqual(load([{"system": prompt, "messages": bedrock}]), [[system, *bedrock]])
        self.assertEqual(load(dumped := formats.to_pydantic_ai(talk)), [dumped])

    def test_no_known_layout(self):
        for lines in ("Dear diary", "[1, 2]", [{"name": "x"}], [{"type": "click", "x": 1}] * 3):
            self.assertRaisesRegex(ValueError, "^[^\n]*no known layout.*Codex.*$", load, lines)
        meta = records("codex.jsonl")[:2]
        self.assertRaisesRegex(ValueError, "layout of Codex, but holds no messages", load, meta)

    def test_a_file_of_empty_lists_is_refused_before_it_is_parsed(self):
        text = '{"messages": [' + "[]," * 2_000_000 + "[]]}"
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.assertRaisesRegex(ValueError, "hardly any text", load, text)
        self.assertLess(tracemalloc.get_traced_memory()[1], 4 * len(text))

    @mock.patch("memory_logs._LOG", mock.Mock())
    def test_damage_is_never_a_crash(self):
        rng, refused = random.Random(0), 0
        for name in (names := sorted(path.name for path in LOGS.iterdir()) * fewer(60)):
            damage(lines := records(name), rng, 0.85)
            try:
                self.assertTrue(load(lines))
            except ValueError as error:
                self.assertIn("file", str(error))
                refused += 1
        self.assertGreater(refused, 0.28 * len(names))


def chained(*lines):
    """Claude Code's lines, from (type, parent's number, text, other fields)."""
    return [
        {"type": kind, "uuid": f"u{k}", "parentUuid": None if parent is None else f"u{parent}"}
        | {"message": {"content": text}, **dict(others)}
        for k, (kind, parent, text, *others) in enumerate(lines)
    ]


class TestAsPeopleHaveThem(unittest.TestCase):
    def texts(self, lines):
        return shown(load(lines)[0]).splitlines()

    @mock.patch("memory_logs._LOG", mock.Mock())
    def test_a_session_may_stop_at_any_byte(self):
        lines = chained(("user", None, "Hi"), ("assistant", 0, "Oui, ça va 🌊", ("cost", -2e-9)))
        for escapes in (False, True):
            first, last = (json.dumps(line | {"x": None}, ensure_ascii=escapes) for line in lines)
            for stop in range(len(last.encode())):
                self.assertEqual(self.texts(f"{first}\n".encode() + last.encode()[:stop]), ["Hi"])

    def test_the_steps_after_a_retried_error_are_read_in_any_letter_case(self):
        lines = chained(
            ("user", None, "Go"),
            ("ASSISTANT", 0, "Gone"),
            ("system", 0, "", ("subtype", "api_error")),
            ("User", 2, "Again"),
        )
        self.assertEqual(self.texts(lines), ["Go", "Gone", "Again"])

    def test_a_chatgpt_role_may_be_in_capitals(self):
        message = {"author": {"role": "USER"}, "content": {"parts": ["Hi"]}}
        self.assertEqual(load([{"mapping": {"a": {"message": message}}}]), [[user("Hi")]])

    def test_codexs_list_of_plugins_is_no_request(self):
        texts = ("<recommended_plugins>\n- Tides\n</recommended_plugins>", "Go")
        (history,) = load([{"type": "response_item", "payload": user(text)} for text in texts])
        self.assertEqual([message["role"] for message in history], ["developer", "user"])

    def test_a_refusal_names_its_cause(self):
        qwen = chained(("user", None, "", ("message", {"parts": [{"text": "Hi"}]})))
        self.assertRaisesRegex(ValueError, "Qwen Code.*known ones", load, qwen)
        self.assertRaisesRegex(ValueError, "is compressed", load, b"\x28\xb5\x2f\xfd\x00")

    def test_the_demo_names_a_budget_beyond_a_long_system_prompt(self):
        log = ROOT / "examples" / "support_log.json"
        refused = python("demo.py", str(log), "--max-tokens", "20")
        self.assertRegex(refused.stderr, r"system prompt alone.*give --max-tokens \d+\n\Z")
