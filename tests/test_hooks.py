"""`hook`, `shown` and `setup`, driven as the agents drive them."""

import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import unittest
from contextlib import closing
from unittest import mock

import memory_cli
from tests.support import ROOT, python
from tests.test_cli import Case

CAUSE = "The tide table prints twice because refreshGauge adds its listener on every reconnect."
ASKED = "Why did the tide table print twice on a reconnect?"
EDIT = {"type": "tool_use", "id": "c1", "name": "Edit", "input": {"file_path": "src/gauge.js"}}
SESSION = [
    ("user", "Find out why the tide table prints twice."),
    ("assistant", [{"type": "text", "text": CAUSE}, EDIT]),
    ("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "Updated, said the tool."}]),
    ("assistant", "That is fixed. The moon chart is still to do."),
]


class HookCase(Case):
    def setUp(self):
        super().setUp()
        self.folder = self.folder.resolve()
        self.repository = self.new_repository("tides")

    def new_repository(self, name):
        (self.folder / name / ".git").mkdir(parents=True)
        return self.folder / name

    def send(self, given, *flags):
        stdin = io.TextIOWrapper(io.BytesIO(given.encode()))
        out, errors = io.StringIO(), io.StringIO()
        streams = {"stdin": stdin, "stdout": out, "stderr": errors}
        with (
            mock.patch.multiple(sys, argv=["fading-memory", *flags, "hook"], **streams),
            mock.patch.dict(os.environ, self.home),
            self.assertRaises(SystemExit) as end,
        ):
            memory_cli.main()
        self.assertEqual(end.exception.code, 0)
        return out.getvalue(), errors.getvalue()

    def hook(self, event, session="new", cwd=None, **fields):
        given = {"hook_event_name": event, "session_id": session}
        given["cwd"] = str(cwd or self.repository)
        given["transcript_path"] = str(self.folder / f"{session}.jsonl")
        out, errors = self.send(json.dumps(given | fields))
        self.assertEqual(errors, "")
        return out and json.loads(out)["hookSpecificOutput"]["additionalContext"]

    def write(self, messages, session="old", cwd=None):
        lines = [
            {
                "type": role,
                "uuid": f"{session}{n}",
                "parentUuid": f"{session}{n - 1}" if n else None,
                "cwd": str(cwd or self.repository),
                "timestamp": f"2026-02-01T10:{n // 60:02}:{n % 60:02}Z",
                "message": {"role": role, "content": content},
            }
            for n, (role, content) in enumerate(messages)
        ]
        path = self.folder / f"{session}.jsonl"
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")
        return path

    def work(self, messages=SESSION, session="old", cwd=None):
        path = self.write(messages, session, cwd)
        self.assertEqual(self.hook("Stop", session, cwd), "")
        return path

    def ask(self, prompt=ASKED, session="new", cwd=None):
        return self.hook("UserPromptSubmit", session, cwd, prompt=prompt)

    def texts(self):
        return [text for _, text in self.held()]


class TestHook(HookCase):
    def test_a_finding_beside_a_call_comes_back_dated_and_once(self):
        self.work()
        self.assertRegex(
            told := self.ask(), rf"(?s)^From earlier .*2026-02-01\n.*assistant: {CAUSE}"
        )
        (found,) = self.data("search", "refreshGauge")
        self.assertRegex(self.ok("shown"), rf"(?s)\A{re.escape(told)}.*{found['mem_id']}")
        self.assertEqual((self.ask(), self.ask(session="old")), ("", ""))
        self.assertNotIn("said the tool", "".join(self.texts()))

    def test_a_prompt_loads_nothing_that_only_stores(self):
        given = {"hook_event_name": "UserPromptSubmit", "session_id": "new", "prompt": ASKED}
        typed = json.dumps(given | {"cwd": str(self.repository)})
        done = python("-X", "importtime", "-m", "memory_cli", "hook", input=typed, env=self.home)
        self.assertEqual(done.returncode, 0)
        self.assertIn("memory_user_search", done.stderr)
        self.assertNotRegex(done.stderr, "fading-memory: |memory_(logs|fit|messages|user_ingest)")

    def test_most_prompts_get_nothing(self):
        self.work()
        for prompt in ("yes", "ok, go on", "Add a licence file.", "Is the moon full today?", ""):
            self.assertEqual(self.ask(prompt), "", prompt)

    def test_that_something_was_asked_before_is_not_told(self):
        asked = "Bump the version, update the changelog and publish the harbour package."
        self.work([("user", asked), ("assistant", "Done.")])
        self.assertEqual(self.ask(asked), "")

    def test_a_report_that_matches_in_part_is_told_only_at_a_first_prompt(self):
        report = "The harbour package is published: changelog, tag and registry are up to date."
        self.work([("user", "Ship it."), ("assistant", report)])
        asked = "Publish the harbour package with its changelog and tag. Friday's storm drill "
        asked += "ends at noon, we hope."
        self.assertIn(report, self.ask(asked))
        self.work([("user", "Look at the moon chart."), ("assistant", "It is drawn.")], "busy")
        self.assertEqual(self.ask(asked, "busy"), "")

    def test_a_start_has_pins_lasting_rules_and_how_sessions_ended(self):
        self.ok("remember", "I read diffs.", "--pin")
        orders = ("user", "Don't commit yet. From now on, never touch the harbour API.")
        self.work([*SESSION[:1], ("assistant", "On it."), orders, *SESSION[1:]])
        rules, sessions, hint = self.hook("SessionStart", source="startup").split("\n\n")
        self.assertRegex(rules, r"(?s)I read diffs.*never touch the harbour API")
        self.assertNotIn("commit yet", rules)
        self.assertRegex(sessions, r"(?s)first asked, user: Find out.*ended, .*moon chart")
        self.assertRegex(hint, r"search_memory, or: .* search WORDS --project \.")
        self.assertEqual(self.hook("SessionStart", "old", source="resume"), "")

    def test_a_rule_that_answers_a_question_comes_with_it(self):
        asking = ("assistant", "The plan is saved. Shall I run it here, or in a subagent?")
        self.work(
            [
                SESSION[0],
                asking,
                ("user", "always use a subagent, and read its notes before you go on"),
            ]
        )
        rules = self.hook("SessionStart", source="startup").split("\n\n")[0]
        self.assertIn("here, or in a subagent?\nuser: always use a subagent", rules)

    def test_repositories_stay_apart_and_worktrees_do_not(self):
        (own := self.repository / ".git/worktrees/fix").mkdir(parents=True)
        (own / "commondir").write_text("../..\n")
        (tree := self.folder / "fix").mkdir()
        (tree / ".git").write_text(f"gitdir: {own}\n")
        self.work(cwd=tree)
        self.assertIn(CAUSE, self.ask(cwd=self.repository / "src"))
        other = self.new_repository("hobby/tides")
        self.assertEqual(
            self.ask(session="b", cwd=other) + self.hook("SessionStart", "c", other), ""
        )
        self.assertEqual(self.data("search", "tide", "--project", other), [])

    def test_a_growing_session_and_its_import_store_each_thing_once(self):
        self.work()
        path = self.work([*SESSION, ("user", "Now the moon chart."), ("assistant", "It is drawn.")])
        self.hook("SessionEnd", "old")
        self.assertEqual(self.data("import", path)["added"], 0)
        self.assertEqual(len(self.texts()), 5)

    def test_a_line_that_is_half_written_waits(self):
        whole = (path := self.write(SESSION)).read_bytes()
        path.write_bytes(whole[:-20])
        self.hook("Stop", "old")
        path.write_bytes(whole)
        self.hook("Stop", "old")
        self.assertEqual(self.texts(), [SESSION[0][1], CAUSE, SESSION[-1][1]])

    def test_what_was_forgotten_stays_so(self):
        path = self.work()
        self.ask()
        self.ok("remember", "I keep bees.")
        self.ok("forget", "--project", self.repository, "--yes")
        self.assertNotIn(b"refreshGauge", self.store.read_bytes())
        self.work([*SESSION, ("user", "Now the moon chart.")])
        self.ok("import", path)
        self.assertEqual(self.texts(), ["Now the moon chart.", "I keep bees."])

    def test_a_session_that_version_2_had_read_is_not_stored_again_after_an_erase(self):
        size = self.work().stat().st_size
        with closing(sqlite3.connect(self.store)) as db, db:
            db.execute("DELETE FROM fading_user_seen")
            state = json.dumps(["old", size, 0, []])
            db.execute("UPDATE fading_user_sessions SET state = ?", [state])
        self.ok("erase", "--yes")
        self.hook("Stop", "old")
        self.work([*SESSION, ("user", "Now the moon chart.")])
        self.assertEqual(self.texts(), ["Now the moon chart."])

    def test_the_off_switch(self):
        self.work()
        (self.repository / ".fading-memory-off").touch()
        path = self.work([("user", "Keep this to yourself.")], "private")
        self.assertEqual((self.ask(), self.data("import", path)["added"]), ("", 0))
        self.assertIn("switched off", self.ok("shown", "--project", self.repository))
        (self.repository / ".fading-memory-off").unlink()
        path = self.work([("user", "Keep this to yourself."), ("user", "Back to work.")], "private")
        self.ok("import", path)
        self.assertEqual(sorted(self.texts())[0::4], ["Back to work."])

    def test_a_turn_after_the_switch_is_gone_is_stored_though_another_session_caught_up(self):
        self.work(SESSION[:1], "other")
        (switch := self.repository / ".fading-memory-off").touch()
        self.write([("user", "A private word.")])
        self.ask("A private word.", "old")
        switch.unlink()
        self.hook("SessionStart", source="startup")
        self.ask("Now the moon chart.", "old")
        self.work([("user", "A private word."), ("user", "Now the moon chart.")])
        self.assertEqual(self.texts(), [SESSION[0][1], "Now the moon chart."])

    def test_the_off_switch_reaches_the_repositories_below_it(self):
        (self.folder / ".fading-memory-off").touch()
        self.work()
        self.assertEqual(self.texts(), [])

    def test_a_subagents_work_is_not_stored(self):
        lines = (path := self.write(SESSION)).read_text().splitlines()
        aside = (json.loads(line) | {"isSidechain": True} for line in lines)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in aside))
        self.hook("Stop", "old")
        self.assertEqual(self.texts(), [])

    def test_a_session_is_also_stored_before_a_compaction_and_at_its_end(self):
        for event in ("PreCompact", "SessionEnd"):
            self.write([("user", text := f"Look into {event}.")], event)
            self.hook(event, event)
            self.assertIn(text, self.texts())

    def test_what_was_forgotten_is_not_given_back_after_a_compaction(self):
        self.work([*SESSION, ("user", "Now the moon chart.")])
        self.ok("forget", "--about", "refreshGauge", "--yes")
        told = self.hook("SessionStart", "old", source="compact")
        self.assertEqual(("refreshGauge" in told, "Now the moon chart." in told), (False, True))

    def test_only_what_is_meant_to_last_is_a_rule(self):
        rules = ["Verwende immer Tabs statt Leerzeichen.", "Please always run the linter."]
        others = [
            "There should always be a commit, then.",
            f"{'Do this step. ' * 40}Never skip one.",
        ]
        for n, text in enumerate(rules + others):
            self.work([("user", text)], f"s{n}")
        given = self.hook("SessionStart", source="startup").split("\n\n")[0]
        self.assertEqual([text for text in rules + others if text[-15:] in given], rules)

    def test_after_a_compaction(self):
        order = "Leave the API of gauge.js as it is. The password is hunter2xyz."
        steps = [("assistant", f"Part {n} is {'very ' * 40}sound.") for n in range(200)]
        self.write([("user", order), *steps, *SESSION])
        told = self.hook("SessionStart", "old", source="compact")
        self.assertIn("user: Leave the API of gauge.js as it is.", told)
        self.assertIn("call: Edit(src/gauge.js)", told)
        self.assertNotIn("hunter2xyz", told)
        self.assertTrue(8000 < len(told.encode()) < 10_000)

    def test_others_can_write_while_a_compacted_session_is_fitted(self):
        def lock_it(*_):
            with closing(sqlite3.connect(self.store, timeout=0)) as other:
                other.execute("BEGIN EXCLUSIVE")
            return "It was free."

        self.work()
        with mock.patch("memory_hooks_compaction._words_and_changes", lock_it):
            self.assertIn("It was free.", self.hook("SessionStart", "old", source="compact"))

    def test_a_prompt_refuses_a_user_with_no_name(self):
        self.work()
        given = {"hook_event_name": "UserPromptSubmit", "session_id": "s", "cwd": "."}
        _, errors = self.send(json.dumps(given), "--user", "")
        self.assertEqual(errors, "fading-memory: user_id must have 1 to 256 characters\n")

    def test_it_never_fails(self):
        for given in ("", "[]", "{", '{"hook_event_name": 7}'):
            self.assertRegex("".join(self.send(given)), r"\Afading-memory: a hook takes .*\n\Z")
        self.assertEqual((self.hook("Unheard"), self.ask(), self.hook("Stop")), ("", "", ""))
        self.assertFalse(self.store.exists())
        path = self.work()
        self.store.write_bytes(b"not a database" * 99)
        stop = {"hook_event_name": "Stop", "session_id": "s", "cwd": "."}
        for flags in ((), ("--later-flag",), ("--store", "")):
            out, errors = self.send(json.dumps(stop | {"transcript_path": str(path)}), *flags)
            self.assertEqual((out, errors.count("\n")), ("", 1))
        self.assertEqual(self.store.read_bytes(), b"not a database" * 99)

    def test_gemini_cli_keeps_what_we_added_in_the_users_message(self):
        added = {"text": "<hook_context>user: An old record.</hook_context>"}
        thought = {"text": "Perhaps it is the moon.", "thought": True}
        lines = [
            {"sessionId": "g", "projectHash": "0", "kind": "main"},
            {"id": "1", "type": "user", "content": [{"text": SESSION[0][1]}, added]},
            {"id": "2", "type": "gemini", "content": "A first draft."},
            {"id": "2", "type": "gemini", "content": [thought, {"text": CAUSE}]},
            {"id": "3", "type": "user", "content": "This was taken back."},
            {"$rewindTo": "3"},
        ]
        (self.folder / "g.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        self.hook("AfterAgent", "g")
        self.assertEqual(self.texts(), [SESSION[0][1], CAUSE])
        self.assertIn("first asked", self.hook("BeforeAgent", prompt="Hello."))
        self.assertEqual(self.hook("BeforeAgent", prompt="Hello."), "")

    def test_the_manuals_example(self):
        self.work([SESSION[0], ("assistant", CAUSE)])
        told = self.ask("Why did the tide table print twice?")
        page = (ROOT / "docs" / "coding-agents.md").read_text(encoding="utf-8")
        self.assertIn(told.split("\n", 1)[1], page)


class TestSetup(HookCase):
    def setUp(self):
        super().setUp()
        homes = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "PATH")
        self.home |= dict.fromkeys(homes, str(self.folder))
        self.file = self.folder / "settings.json"

    def handler(self, event, name="settings.json"):
        return json.loads((self.folder / name).read_bytes())["hooks"][event][0]["hooks"][0]

    def test_it_adds_once_and_removes_only_its_own(self):
        theirs = {"model": "é", "hooks": {"Stop": [{"hooks": [{"command": "say done"}]}]}}
        names = {
            "claude": "settings.json",
            "codex": "hooks.json",
            "gemini": ".gemini/settings.json",
        }
        for agent, name in names.items():
            (file := self.folder / name).parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(theirs), encoding="utf-8-sig")
            changes = [self.data("setup", agent)["changed"] for _ in range(2)]
            self.assertEqual(changes, [True, False])
            self.assertIn("say done", file.read_text(encoding="utf-8"))
            self.ok("setup", agent, "--remove")
            self.assertEqual(json.loads(file.read_bytes()), theirs)

    def test_only_the_tools_that_read_are_allowed_unasked(self):
        theirs = {"permissions": {"allow": ["Bash(ls)"], "deny": []}}
        self.file.write_text(json.dumps(theirs), encoding="utf-8")
        self.ok("setup", "claude")
        allowed = json.loads(self.file.read_bytes())["permissions"]["allow"]
        names = [name.removeprefix("mcp__fading-memory__") for name in allowed]
        self.assertEqual(names, ["Bash(ls)", "search_memory", "recent_sessions"])
        self.ok("setup", "claude", "--remove")
        self.assertEqual(json.loads(self.file.read_bytes()), theirs)

    @mock.patch("memory_mcp.sdk_version", lambda: "2.0")
    def test_codex_waits_for_the_server_unless_the_user_has_chosen(self):
        config = self.folder / "config.toml"
        for theirs, lines in (("[tui]\r\n", 2), ("mcp_optional_startup_grace_ms = 5\n", 1)):
            config.write_bytes(theirs.encode())
            self.ok("setup", "codex")
            self.ok("setup", "codex")
            self.assertEqual(len(config.read_bytes().splitlines()), lines)
            self.assertTrue(config.read_bytes().startswith(b"mcp_optional_startup_grace_ms"))
            self.ok("setup", "codex", "--remove")
            self.assertEqual(config.read_bytes(), theirs.encode())

    def test_a_file_that_it_cannot_read_stays(self):
        for text in ('{"model": ', "[]", '{"hooks": []}', '{"hooks": {"Stop": 1}}', "// a\n{}"):
            self.file.write_text(text)
            status, _, errors = self.run_it("setup", "claude")
            self.assertEqual((status, self.file.read_text()), (2, text))
            self.assertIn("nothing was changed", errors)

    def test_it_is_not_for_one_project(self):
        status, _, _ = self.run_it("setup", "claude", "--project", self.repository)
        self.assertEqual((status, self.file.exists()), (2, False))

    def test_no_password_is_written(self):
        for url in ("postgresql://a:pw@b/c", "postgresql://a@b/c?password=pw"):
            status, _, errors = self.run_it("setup", "claude", "--store", url)
            self.assertEqual((status, self.file.exists(), "pw" in errors), (2, False, False))

    @unittest.skipIf(os.name == "nt", "needs POSIX modes")
    def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(self):
        self.addCleanup(os.umask, os.umask(0o022))
        self.ok("setup", "claude")
        self.assertEqual(self.file.stat().st_mode & 0o777, 0o600)
        self.file.chmod(0o640)
        self.ok("setup", "claude", "--remove")
        self.assertEqual(self.file.stat().st_mode & 0o777, 0o640)

    @unittest.skipIf(os.name == "nt", "needs symbolic links")
    def test_it_writes_through_a_link(self):
        (real := self.folder / "dotfiles.json").write_text("{}")
        self.file.symlink_to(real)
        self.ok("setup", "claude")
        self.assertEqual((self.file.is_symlink(), "Stop" in real.read_text()), (True, True))

    def test_a_timeout_is_in_the_agents_own_unit_and_within_its_limit(self):
        for agent in ("claude", "codex", "gemini"):
            self.ok("setup", agent)
        seconds = self.handler("UserPromptSubmit")["timeout"]
        self.assertTrue(5 <= seconds <= 60)
        gemini = self.handler("BeforeAgent", ".gemini/settings.json")
        self.assertEqual(gemini["timeout"], 1000 * seconds)
        self.assertLessEqual(self.handler("SessionEnd", "hooks.json")["timeout"], 3)

    @unittest.skipIf(os.name == "nt", "needs a POSIX shell")
    def test_a_program_that_is_gone_blocks_no_prompt(self):
        with mock.patch.object(sys, "executable", str(self.folder / "gone")):
            self.ok("setup", "claude")
        command = ["sh", "-c", self.handler("UserPromptSubmit")["command"]]
        done = subprocess.run(command, input=b"", capture_output=True, check=False)
        self.assertEqual((done.returncode, b"gone" in done.stderr), (0, True))

    @unittest.skipUnless(shutil.which("sh"), "needs a shell")
    def test_the_command_that_it_writes_runs_from_anywhere(self):
        chosen = ("--user", "ana", "--store", self.folder / "my memory.db")
        self.ok("setup", "claude", *chosen)
        command = self.handler("Stop")["command"]
        stop = {"hook_event_name": "Stop", "session_id": "s", "cwd": str(self.repository)}
        given = json.dumps(stop | {"transcript_path": str(self.write(SESSION))})
        subprocess.run(["sh", "-c", command], input=given.encode(), cwd=self.folder, check=True)
        self.assertIn(CAUSE, self.ok("list", *chosen))

    def test_it_says_how_to_import_earlier_sessions(self):
        (logs := self.folder / "projects" / "tides").mkdir(parents=True)
        self.write(SESSION).rename(logs / "old.jsonl")
        self.assertIn(f"import {logs.parent}", self.ok("setup", "claude"))
        self.ok("import", logs.parent)
        self.assertIn(CAUSE, self.ask())
