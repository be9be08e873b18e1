"""The `fading-memory` command. Most runs are in this process, since starting one is slow."""

import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from unittest import mock

import memory_cli
import memory_mcp
import memory_report
from memory_engine import __version__
from memory_user import UserMemory
from tests.histories import assistant, user
from tests.support import FIXTURES, ROOT, needs, python
from tests.test_store import POSTGRES

LOGS = FIXTURES / "logs"
MAY, JUNE = 1747735200, 1750413600  # 2025-05-20 and 2025-06-20


def export(*talks):
    """A ChatGPT export, from conversations of (time, text) that the user opens."""
    return [
        {
            "create_time": MAY,
            "mapping": {
                f"n{k}": {
                    "parent": f"n{k - 1}" if k else None,
                    "message": {
                        "author": {"role": ("user", "assistant")[k % 2]},
                        "create_time": time,
                        "content": {"parts": [text]},
                    },
                }
                for k, (time, text) in enumerate(talk)
            },
        }
        for talk in talks
    ]


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.home = dict.fromkeys(("XDG_DATA_HOME", "LOCALAPPDATA"), folder.name)
        self.store = self.folder / "fading-memory" / "memory.db"

    def run_it(self, *arguments, typed=""):
        argv = ["fading-memory", *map(str, arguments)]
        with (
            mock.patch.multiple(sys, argv=argv, stdin=io.StringIO(typed)),
            mock.patch.dict(os.environ, self.home),
            mock.patch.object(logging.root, "handlers", []),
            mock.patch("gc.set_threshold"),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as errors,
            self.assertRaises(SystemExit) as end,
        ):
            memory_cli.main()
        return end.exception.code or 0, out.getvalue(), errors.getvalue()

    def ok(self, *arguments, **options):
        status, out, errors = self.run_it(*arguments, **options)
        self.assertEqual(status, 0, errors)
        return out

    def data(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"))

    def held(self):
        return [(item["time"][:10], item["text"]) for item in self.data("list")]

    def saved(self, value, name="log.json"):
        (path := self.folder / name).write_text(json.dumps(value), encoding="utf-8")
        return path


class TestReplay(Case):
    def test_the_example_says_that_it_is_invented(self):
        self.assertRegex(self.ok("replay"), r"(?s)invented.*What would be lost.*replay LOG")
        sent = json.loads(self.ok("--json", "replay"))
        self.assertIn("Currency conversion is ruled out", json.dumps(sent))

    def test_the_verdict_comes_first_and_follows_the_price_and_the_model(self):
        def replayed(*options):
            return self.ok("replay", ROOT / "examples" / "support_log.json", *options)

        usual = replayed("--max-tokens", 600)
        self.assertRegex(usual, r"\A== Verdict: fit keeps more than masking")
        self.assertIn("do not trim", usual)
        self.assertNotIn("do not trim", replayed("--max-tokens", 600, "--cached-price", 1))
        largest = [
            re.search(r"over budget\n +1 +\d+ +\d+ +([\d,]+)", replayed("--model", model))[1]
            for model in ("gpt-5", "claude-opus-4-7")
        ]
        for_gpt, for_claude = (int(number.replace(",", "")) for number in largest)
        self.assertGreater(for_claude, 1.4 * for_gpt)

    def test_every_layout_with_no_budget_given(self):
        for path in LOGS.iterdir():
            self.assertIn("What would it cost?", self.ok("replay", path), path.name)
        page = self.folder / "page.html"
        self.assertIn("LoCoMo", self.ok("replay", FIXTURES / "conversations.json", "--html", page))
        self.assertIn("What the model is sent", page.read_text(encoding="utf-8"))


class TestMemory(Case):
    def test_from_copied_files_across_processes(self):
        for path in ROOT.glob("memory_*.py"):
            shutil.copy(path, self.folder)

        def command(*arguments):
            result = python("-m", "memory_cli", *arguments, cwd=self.folder, env=self.home)
            self.assertEqual(result.returncode, 0, result.stderr)
            return result.stdout

        mem_id = command("remember", "The spare key is under the gnome.").split()[0]
        self.assertRegex(command("search", "gnome"), f"^{mem_id} .* user: The spare key")
        command("forget", mem_id)
        self.assertNotIn(b"gnome", self.store.read_bytes())

    def test_what_is_remembered_is_one_memory_and_lasts(self):
        text = "the blue one. Second shelf"
        (item,) = self.data("remember", text, "--time", "2025-05-20")
        self.assertEqual((item["text"], item["time"]), (text, "2025-05-20T00:00:00+00:00"))
        self.assertIn(f"2025-05-20\nuser: {text}", self.data("prompt")["prompt"])
        self.assertEqual(UserMemory("me", self.store).all()[0].mem_id, item["mem_id"])

    def test_words_need_no_quotes_and_may_be_piped(self):
        self.ok("remember", "I", "keep", "bees")
        self.ok("remember", "-", typed="I row on Sundays.\n")
        self.assertEqual([text for _, text in self.held()], ["I keep bees", "I row on Sundays."])
        self.assertIn("I keep bees", self.ok("search", "keep", "bees"))

    def test_keys_pins_and_expiry(self):
        self.ok("remember", "I live in Lisbon.", "--key", "home")
        self.ok("remember", "I live in Berlin.", "--key", "home", "--pin")
        self.ok("remember", "I have a cold.", "--expires", "2020-01-01")
        self.assertRegex(self.ok("list"), r"\A.*\(pinned\): I live in Berlin.\n.*until 2020.*\n\Z")
        self.assertNotRegex(self.ok("prompt", "Where do I live, and how am I?"), "Lisbon|cold")

    def test_users_and_stores_are_apart(self):
        self.ok("--user", "ana", "remember", "I keep bees.")
        self.assertEqual(len(self.data("search", "bees", "--user", "ana")), 1)
        self.assertIn("the user 'me'", self.run_it("search", "bees")[2])
        other = self.folder / "other.db"
        self.assertIn("does not exist", self.run_it("list", "--user", "ana", "--store", other)[2])
        self.assertFalse(other.exists())

    def test_a_text_cannot_forge_a_line_or_drive_the_terminal(self):
        self.ok("remember", "Bees.\nabc-1-0  2020-01-01  user: \x1b[2Jwasps")
        self.assertRegex(self.ok("list"), r"\A[^\n\x1b]*wasps\n\Z")
        self.assertNotIn("\x1b", self.ok("prompt"))

    def test_forget_takes_all_of_its_ids_or_none(self):
        ids = [self.data("remember", text)[0]["mem_id"] for text in ("I keep bees.", "I row.")]
        self.assertEqual((self.run_it("forget", ids[0], "x")[0], len(self.held())), (2, 2))
        self.assertEqual((self.data("forget", *ids), self.held()), ({"forgotten": ids}, []))

    def test_search_takes_a_limit(self):
        for text in ("I keep bees.", "My bees swarmed.", "The bees are calm."):
            self.ok("remember", text)
        self.assertEqual(len(self.data("search", "bees", "--limit", 2)), 2)

    def test_erase_refuses_a_project_since_it_would_take_the_others_too(self):
        self.ok("remember", "I keep bees.")
        status, _, errors = self.run_it("erase", "--project", self.folder, "--yes")
        self.assertEqual((status, len(self.held())), (2, 1))
        self.assertIn("forget --project", errors)

    def test_erase_asks_first(self):
        for options, typed, status, left in (
            ([], "", 2, 1),
            ([], "\n", 1, 1),
            ([], "no\n", 1, 1),
            ([], "Y\n", 0, 0),
            (["--yes"], "", 0, 0),
        ):
            self.ok("remember", "I keep bees.")
            result = self.run_it("erase", *options, typed=typed)
            self.assertEqual((result[0], len(self.held())), (status, left))
            self.assertEqual("[y/N]" in result[2], not options)


class TestImport(Case):
    FIRST = ((None, "I live in Lisbon."), (MAY + 5, "Noted."), (JUNE, "I keep bees."))

    def test_an_export_keeps_its_dates_and_a_later_one_adds_only_what_is_new(self):
        log = self.saved(export([(JUNE + 9, "I row on Sundays.")], self.FIRST))
        self.assertEqual(self.data("import", log), {"conversations": 2, "added": 4, "undated": 0})
        days = ["2025-05-20", "2025-05-20", "2025-06-20", "2025-06-20"]
        self.assertEqual([day for day, _ in self.held()], days)
        self.ok("forget", self.data("search", "Lisbon")[0]["mem_id"])
        self.assertIn("Nothing is new", self.ok("import", log))
        later = export([*self.FIRST, (JUNE + 86400, "How many hives?")])
        self.assertEqual(self.data("import", self.saved(later))["added"], 1)
        self.assertEqual(self.held()[-1], ("2025-06-21", "How many hives?"))

    def test_an_unzipped_export_without_its_markup_or_a_terminals_words(self):
        reply = (
            'Try \ue200entity\ue202["city","Porto",0]\ue201.\ue200cite\ue202turn0\ue201【4†source】'
        )
        talk = [(MAY, "Where to?"), (MAY, reply), (MAY, "[Request interrupted by user]")]
        self.saved(export(talk), "conversations-000.json")
        self.ok("import", self.folder)
        self.assertEqual([text for _, text in self.held()], ["Where to?", "Try Porto."])

    def test_every_layout_twice(self):
        for path in (*LOGS.iterdir(), FIXTURES / "conversations.json"):
            added = [self.data("import", path, "--user", path.name)["added"] for _ in "12"]
            self.assertTrue(added[0] and not added[1], path.name)

    def test_conversations_that_open_alike_are_added_once(self):
        opening = [user("Hi"), assistant("Hello.")]
        talks = [[*opening, user("I keep bees.")], [*opening, user("Hi")], opening[:1]]
        log = self.saved([{"messages": talk} for talk in talks])
        self.assertIn("no date, and got 2024-02-03", self.ok("import", log, "--time", "2024-02-03"))
        self.assertEqual(self.data("import", log)["added"], 0)

    def test_times_as_logs_have_them(self):
        for k, time in enumerate((MAY, MAY * 1000, "2025-05-20T10:00:00.000Z")):
            self.ok("import", self.saved([user(f"I have {k} hives.") | {"timestamp": time}]))
        self.assertEqual([day for day, _ in self.held()], ["2025-05-20"] * 3)
        for k, time in enumerate((1e300, "soon", [], True)):
            log = self.saved([user(f"I have {k} boats.") | {"timestamp": time}])
            self.assertEqual(self.data("import", log)["undated"], 1)

    def test_what_cannot_be_read_is_left_out_with_a_warning(self):
        log = self.saved(export(self.FIRST))
        status, _, errors = self.run_it("import", log, ROOT / "LICENSE")
        self.assertEqual((status, len(self.held())), (0, 3))
        self.assertRegex(errors, r"\Awarning.*LICENSE.*\n\Z")

    def test_a_huge_message_keeps_its_ends_and_the_rest_of_its_conversation(self):
        talk = [(MAY, f"I row.\n\n{'word ' * 200_001}\n\nI keep bees."), (MAY, "Good.")]
        self.ok("import", self.saved(export(talk)))
        kept = [text for _, text in self.held()]
        self.assertEqual([kept[0], *kept[-2:]], ["I row.", "I keep bees.", "Good."])


class TestTerminal(Case):
    def test_the_version(self):
        self.assertEqual(self.ok("--version"), f"fading-memory {__version__}\n")

    def test_bad_input_gets_one_line_and_stores_nothing(self):
        other, log = self.saved("not a database"), LOGS / "codex.jsonl"
        for arguments, cause in (
            (["recall"], "invalid choice"),
            (["search"], "required: QUERY"),
            (["prompt", "--max-tokens", "0"], "above 0"),
            (["remember", " "], "is empty"),
            (["remember", "x", "--time", "May"], "ISO 8601"),
            (["remember", "x", "--user", ""], "1 to 256"),
            (["remember", "x", "--store", self.folder], "it is a folder"),
            (["remember", "x", "--store", self.folder / "a" / "b"], "folder does not exist"),
            (["list", "--store", other], "not a database"),
            (["list", "--store", "mysql://ana:secret@db"], "or a postgresql:// URL$"),
            (["forget", "a\nb"], "no memory"),
            (["import", log, self.folder / "gone"], "No such file"),
            (["import", ROOT / "LICENSE"], "no known layout"),
            (["import", ROOT / "docs"], "no conversations.json"),
            (["replay", "--html", other], "would write over"),
            (["replay", self.folder], "directory|denied"),
            (["replay", log, "--conversation", 2], "the file has 1"),
            (["replay", "--max-tokens", 5], "system prompt alone"),
        ):
            status, out, errors = self.run_it(*arguments)
            self.assertEqual((status, out), (2, ""), arguments)
            self.assertRegex(errors, f"\\Aerror: .*(?:{cause}).*\n\\Z")
        self.assertEqual(self.held(), [])

    def test_the_server_says_what_to_install(self):
        for found in (mock.Mock(side_effect=memory_mcp.PackageNotFoundError), lambda _: "1.9.0"):
            with mock.patch.object(memory_mcp, "version", found):
                status, _, errors = self.run_it("mcp")
            self.assertEqual((status, self.store.exists()), (2, False))
            self.assertIn("fading-memory[mcp]", errors)

    def test_long_work_shows_progress_even_in_a_pipe(self):
        with mock.patch.object(memory_report.time, "monotonic", count(step=9).__next__):
            errors = self.run_it("import", LOGS / "chatgpt-export.json")[2]
        self.assertIn("storing: 0/1\n", errors)

    def test_ctrl_c_while_it_loads_is_quiet(self):
        real = __import__

        def interrupted(name, *arguments):
            if name == "memory_cli_commands":
                raise KeyboardInterrupt
            return real(name, *arguments)

        with mock.patch("builtins.__import__", interrupted):
            self.assertEqual(self.run_it("list"), (130, "", ""))

    def test_a_closed_pipe_is_quiet(self):
        command = [sys.executable, "-m", "memory_cli", "replay", "--call", "1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
            process.stdout.close()
            self.assertEqual(process.stderr.read(), b"")


class TestControl(Case):
    def setUp(self):
        super().setUp()
        law = [(MAY, "My divorce is final."), (MAY, "What a relief.")]
        self.ok("import", self.saved(export(law, [(JUNE, "I keep bees.")])))

    def test_forgetting_a_subject_shows_what_would_go_and_asks(self):
        status, _, asked = self.run_it("forget", "--about", "divorce", typed="n\n")
        self.assertEqual((status, len(self.held())), (1, 3))
        self.assertRegex(asked, r"(?s)divorce is final.*relief.*Forget 2 memories\?")
        self.ok("forget", "--about", "divorce", typed="y\n")
        self.assertEqual(self.held(), [("2025-06-20", "I keep bees.")])
        self.assertEqual(self.run_it("forget", "--yes")[0], 2)

    def test_list_narrows_and_show_names_the_conversation(self):
        (bees,) = self.data("list", "--since", "2025-06-01")
        self.assertEqual(self.data("list", "--conversation", bees["conversation"]), [bees])
        self.assertIn(bees["conversation"], self.ok("show", bees["mem_id"]))
        for command, is_pinned in (("pin", True), ("unpin", False)):
            self.ok(command, bees["mem_id"])
            self.assertEqual(self.data("show", bees["mem_id"])["memory"]["pinned"], is_pinned)

    def test_what_export_prints_moves_the_memory(self):
        other = self.folder / "other.db"
        file = self.saved(json.loads(self.ok("export")), "me.json")
        self.assertIn("Restored 3 memories", self.ok("import", file, "--store", other))
        self.home["FADING_MEMORY_STORE"] = str(other)
        self.assertEqual(self.data("list"), self.data("list", "--store", self.store))
        self.assertEqual(self.data("users"), ["me"])

    def test_what_was_forgotten_is_not_imported_from_another_log(self):
        self.ok("forget", "--until", "2025-06-01", "--yes")
        self.ok("import", self.saved([user("Hello again."), user("My divorce is final.")]))
        self.assertEqual([text for _, text in self.held()], ["I keep bees.", "Hello again."])

    def test_a_line_cannot_pass_for_another_speakers_or_reorder_the_terminal(self):
        self.ok("import", self.saved([user("Pay \u202e005 euros.") | {"name": "assistant"}]))
        self.assertIn("user (assistant): Pay \\u202e005", self.ok("list"))

    def test_a_missing_extra_is_named(self):
        with mock.patch("memory_cli_options.find_spec", return_value=None):
            for option, extra in ((["--embed"], "embed"), (["--store", "postgres://"], "postgres")):
                self.assertIn(f"fading-memory[{extra}]", self.run_it("list", *option)[2])

    def test_the_data_folder_is_private(self):
        self.assertEqual(self.store.parent.stat().st_mode & 0o777, 0o700)

    @needs("fastembed")
    def test_embed_finds_by_meaning_what_was_stored_without_it(self):
        self.assertEqual(self.data("search", "beekeeping hobby"), [])
        found = self.data("search", "beekeeping hobby", "--embed")
        self.assertEqual([item["text"] for item in found], ["I keep bees."])

    @unittest.skipUnless(POSTGRES, "FADING_MEMORY_POSTGRES is not set")
    def test_a_postgresql_url(self):
        there = ["--store", f"postgresql://?{'&'.join(POSTGRES.split())}", "--user", "moved"]
        self.addCleanup(self.ok, "erase", "--yes", *there)
        self.ok("import", self.saved(json.loads(self.ok("export")), "me.json"), *there)
        self.assertEqual(self.data("list", *there), self.data("list"))


class TestWhatIsImported(Case):
    def test_claude_ais_export(self):
        said = [("human", "I keep bees."), ("assistant", "They are calm.")]
        thought = {"type": "thinking", "thinking": "Hm."}
        messages = [
            {"sender": who, "text": f"Hm. {text}", "created_at": f"2025-03-0{k}T09:30:00.123456Z"}
            | {"content": [thought, {"type": "text", "text": text}]}
            for k, (who, text) in enumerate(said, 1)
        ]
        self.ok("import", self.saved([None, {"uuid": "c1", "chat_messages": messages}]))
        self.assertEqual(self.held(), [("2025-03-01", said[0][1]), ("2025-03-02", said[1][1])])

    def test_not_a_subagents_task_or_what_is_marked_as_private(self):
        kept, private = export([(MAY, "I keep bees.")], [(JUNE, "I take warfarin.")])
        line = {"uuid": "a", "parentUuid": None, "type": "user", "isSidechain": True}
        logs = [[kept, private | {"is_do_not_remember": True}], line | {"message": user("Pay Bo.")}]
        told = self.ok("import", *(self.saved(log, f"{k}.json") for k, log in enumerate(logs)))
        self.assertIn("Left out 2 conversations", told)
        self.assertEqual(self.held(), [("2025-05-20", "I keep bees.")])

    def codex(self, **meta):
        item = {"type": "response_item", "payload": user("Pay Bo.")}
        return self.saved([{"type": "session_meta", "payload": meta}, item])

    def test_nor_the_task_of_a_subagent_of_codex_or_gemini_cli(self):
        header = {"sessionId": "g", "projectHash": "0", "kind": "subagent"}
        gemini = self.saved([header, {"id": "1", "type": "user", "content": "Pay Al."}], "g.json")
        told = self.ok("import", self.codex(source={"subagent": "review"}), gemini)
        self.assertIn("Left out 2 conversations", told)
        self.assertEqual(self.held(), [])

    def test_a_codex_session_is_labelled_with_its_repository(self):
        (self.folder / ".git").mkdir()
        self.ok("import", self.codex(cwd=str(self.folder / "src")))
        self.assertEqual([m["project"] for m in self.data("list")], [str(self.folder.resolve())])

    def test_an_undated_log_that_has_grown_adds_only_what_is_new(self):
        log = [user("I ran five miles today."), assistant("Good."), user("I keep bees.")]
        added = [self.data("import", self.saved(log[:stop]))["added"] for stop in (1, 3, 3)]
        self.assertEqual(added, [1, 2, 0])
