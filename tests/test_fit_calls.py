"""The line for a call: its kind, its target and its outcome."""

import re
import unittest

from memory_context import MemoryContext
from tests.fading import PADDING, WORDS, faded, lines, notes
from tests.histories import (
    FORMATS,
    LONG,
    TASK,
    assistant,
    chatter,
    shown,
    step,
    user,
)


class TestWhatWasDone(unittest.TestCase):
    def test_an_old_request_shows_what_was_done_and_how_it_ended(self):
        reply = assistant(f"The file is gone for good.\n\n{LONG}")
        turn = [
            assistant("Yes."),
            user("delete the file"),
            *step("remove", {"id": "b7"}, f"ok{PADDING}"),
        ]
        self.assertRegex(
            shown(faded(turn, [reply, user("Go on.")])),
            r"delete the file\n.*\n#4 remove\(b7\) -> .*ok.\n"
            r"#5 I said: The file is gone for good\.\n",
        )

    def test_words_are_quoted_and_never_taken_for_an_outcome(self):
        for output in (
            "Error: not enough seats",
            "The payment was not made.",
            "Payment unsuccessful, order saved as a draft",
            "Successfully paid, with 0 errors.",
            "No changes made to the order.",
            "The room is already booked by someone else.",
            "Płatność została odrzucona.",
            "The user rejected this call.",
        ):
            told = lines(step("pay", {"order_id": "O-1"}, output))
            self.assertIn(f'\n#2 pay(O-1) -> returned: "{output}"\n', told)

    def test_an_answers_own_flag_gives_its_outcome(self):
        for output, outcome in (
            ({"error": {"message": "card expired"}}, 'error, message="card expired"'),
            ({"error": "no seats"}, 'error: "no seats"'),
            ({"success": False}, "error, success=false"),
            ("{'success': True}", "ok"),
            ({"statusCode": 402, "body": "Pay first"}, 'error, body="Pay first"'),
            ({"Error": {"Code": "AccessDenied"}}, "error, code=AccessDenied"),
            ({"status": "declined", "reason": "limit"}, "returned, status=declined, reason=limit"),
            ({"refunded": False, "reason": "late"}, "returned, refunded=false, reason=late"),
            ({"error": None, "receipt": "R-77"}, "returned"),
            ({"error": "none", "status": "paid"}, "returned, status=paid"),
            ([{"type": "text", "text": "Error: declined"}], 'returned: "Error: declined"'),
            ("ERROR:\nNo such order", 'returned, last of 2 lines: "No such order"'),
        ):
            told = lines(step("pay", {"order_id": "O-1"}, output))
            self.assertIn(f"\n#2 pay(O-1) -> {outcome}\n", told)

    def test_the_flag_decides_where_there_is_one(self):
        for flag, output, outcome in (
            (True, "All saved.", "error"),
            (False, "Error: 3 fixed", "ok"),
        ):
            call, result = step("save", {"id": "a1"}, output, "anthropic")
            result["content"][0]["is_error"] = flag
            self.assertIn(f"save(a1) -> {outcome}", lines([call, result]))

    def test_a_file_with_errors_in_it_was_still_read(self):
        told = lines(step("read_file", {"path": "app.log"}, "ERROR: disk full\n" * 300))
        self.assertRegex(told, r"#2 read_file\(app.log\)\n")

    def check_commands(self, *cases):
        for command, output, ending in cases:
            told = lines(step("bash", {"command": command}, output))
            self.assertIn(f"#2 bash({command}) -> {ending}\n", told)

    def test_an_exit_code_counts_only_as_a_harness_writes_it(self):
        self.check_commands(
            ("pytest -q", "FAILED test_a\nexit code: 1", 'error, exit 1: "FAILED test_a"'),
            ("make", "Exit code 2\ncc x.c\nstopped", 'error, exit 2, last of 2 lines: "stopped"'),
            ("make", "Process exited with code 0", "ok"),
            ("make", "[The command completed with exit code 3.]", "error, exit 3"),
            ("grep anchor x.py", "Command exited with code 1", "ran, exit 1"),
            ("docker compose up", "db exited with code 1", 'ran: "db exited with code 1"'),
            ("rm -r build", "", "ran"),
            ("printenv DB_PASSWORD", "hunter6xyz", "ran"),
        )

    def test_one_line_of_many_says_so(self):
        pods = "\n".join(f"web-{n} {'Running' if n > 59 else 'Crashing'}" for n in range(80))
        self.check_commands(
            ("kubectl get pods", pods, 'ran, last of 80 lines: "web-79 Running"'),
            ("npm test", "> jest\n\nCommand aborted", 'ran, last of 2 lines: "Command aborted"'),
            ("git commit", "[m 3f2a91c] Go\n 1 file", 'ran, first of 2 lines: "(m 3f2a91c) Go"'),
            ("tsc", "tsc\na.ts: error TS1\nEnd", 'ran, line 2 of 3: "a.ts: error TS1"'),
            ("git apply x", "+  // error: again\nApplied.", 'ran, last of 2 lines: "Applied."'),
            ("npm run dev", "Running with ID: b7f2", 'ran: "Running with ID: b7f2"'),
            ("cat a.py", "cat: a.py: No such file", 'returned: "cat: a.py: No such file"'),
        )

    def test_a_tally_is_the_runners_own_closing_one(self):
        logged = "[queue] Task 2 failed, retrying\n" + "(pass) gauge\n" * 80
        twice = "test result: ok. 40 passed; 0 failed\ntest result: ok. 0 passed; 0 failed"
        self.check_commands(
            ("pytest", f"{PADDING}\n== 12 passed, 2 errors in 3s ==", "ran, 12 passed, 2 errors"),
            ("bun test", f"{logged} 80 pass\n 0 fail\nRan 80 tests.", "ran, 80 pass, 0 fail"),
            ("jest", "Tests:  1 failed, 4 total\nTime: 1 s", "ran, Tests: 1 failed, 4 total"),
            ("vitest", "  Tests  1 failed | 7 passed (8)", "ran, Tests 1 failed | 7 passed"),
            ("make test", "Task 2 failed\nBye", 'ran, first of 2 lines: "Task 2 failed"'),
            ("cargo test", twice, f'ran, last of 2 lines: "{twice.splitlines()[1]}"'),
        )

    def test_a_folder_that_the_paths_share_is_written_once(self):
        folder = "/home/ana/work/harbour-office/tide-tables/"
        edits = [step("edit", {"path": f"{folder}{name}.py"}, "ok") for name in WORDS]
        turns = [*edits[:6], [assistant("Half are done."), user("Do the rest.")], *edits[6:]]
        view = faded(*turns, budget=700)
        self.assertEqual(shown(view).count(folder), 1)
        self.assertIn(f"\n# …/ stands for {folder}\n#2 edit(…/anchor.py)", shown(view))
        other = [step("edit", {"path": f"/srv/{'deep/' * 30}{n}.py"}, "ok") for n in range(9)]
        stored = [*view, *(message for messages in other for message in messages), *chatter(60)]
        self.assertIn(f"edit({folder}mast.py)", shown(MemoryContext(1200).fit(stored)))

    def test_every_change_has_a_line_in_order_or_is_counted(self):
        changes = [step("refund", {"order_id": f"O-{n}"}, {"note": LONG[:900]}) for n in range(40)]
        listed = re.findall(r"refund\(O-(\d+)\) -> returned", notes(*changes, budget=2500))
        self.assertEqual(listed, [str(n) for n in range(40)])
        told = notes(*changes, budget=500)
        unlisted = sum(map(int, re.findall(r"(\d+) unlisted change", told)))
        self.assertEqual(unlisted + told.count("refund("), 40)
        self.assertIn("refund(O-39)", told)

    def test_a_command_in_the_models_text_gets_its_line(self):
        reply = assistant("It is\n```python\nx = 1\n```\nSo:\n```bash\nrm -r old\n```")
        told = notes(
            [reply, user(f"<returncode>1</returncode>\n<output>Error: busy{PADDING}</output>")]
        )
        self.assertIn('#2 shell(rm -r old) -> error, exit 1, first of 2 lines: "Error: busy"', told)

    def test_edits_that_read_alike_share_a_line_and_are_not_counted_as_one_call(self):
        edits = [step("Edit", {"file_path": "a.py", "old_string": old}, "ok") for old in "xy"]
        self.assertIn('\n#2 #4 Edit(a.py) -> returned: "ok"\n', lines(*edits))

    def test_a_switch_and_a_destination_are_shown(self):
        dry = step("delete_rows", {"table": "t", "dry_run": True}, "ok")
        move = step("move_file", {"source_path": "a.py", "destination": "b.py"}, "ok")
        told = lines(dry, move)
        self.assertIn("delete_rows(t, dry_run=true) -> returned", told)
        self.assertIn("move_file(a.py, destination=b.py) -> returned", told)

    def test_when_the_output_is_fed_back_the_oldest_lines_go_first(self):
        view = [TASK]
        for n in range(40):
            sent = step("send_email", {"to": f"p{n}@x.test"}, f"Sent.{PADDING[:400]}")
            view = MemoryContext(400).fit([*view, *sent, assistant("Done."), user("Next.")])
        self.assertEqual([f"p{n}@" in shown(view) for n in (1, 33, 39)], [False, True, True])

    def test_a_comment_does_not_stand_for_its_command(self):
        told = lines(step("bash", {"command": "# Tidy up first\nrm -r build"}, ""))
        self.assertIn("#2 bash(rm -r build) -> ran", told)

    def test_a_search_shows_its_pattern(self):
        search = {"pattern": "def (start|stop) the pump", "path": "src", "output_mode": "content"}
        told = lines(step("Grep", search, PADDING))
        self.assertIn('#2 Grep(src, pattern="def (start|stop) the pump"', told)

    def test_a_line_that_repeats_is_given_once_with_its_count(self):
        told = lines(*[step("restart", {"id": "web1"}, "ok")] * 3)
        self.assertIn('\n#2-6 3 times restart(web1) -> returned: "ok"\n]', told)

    def test_in_doubt_it_is_a_change(self):
        reads = [step("get_item", {"id": f"I{n}"}, LONG[:300]) for n in range(60)]
        for tool, arguments in (
            ("bash", {"command": "kubectl delete namespace test"}),
            ("bash", {"command": "python -m app flush"}),
            ("query", {"sql": "-- tidy\nDELETE FROM users"}),
            ("pay_check", {"id": "C1"}),
            ("get_or_create_user", {"id": "C1"}),
        ):
            for_later = [step("set", {"id": f"S{n}"}, "ok") for n in range(4)]
            told = notes(*for_later, step(tool, arguments, ""), *reads, budget=800)
            self.assertRegex(told, rf"#10 {tool}\(.*\) -> ")

    def test_failed_retries_do_not_hide_the_change_that_worked(self):
        retries = [step("write_file", {"path": "a.py"}, f"Error: locked by {n}") for n in range(80)]
        told = notes(step("write_file", {"path": "a.py"}, f"ok{PADDING}"), *retries, budget=500)
        self.assertIn('#2 write_file(a.py) -> returned, first of 2 lines: "ok"', told)

    def test_changes_to_one_account_stay_apart(self):
        sent = [step("send", {"account_id": "A1", "payee": name}, "ok") for name in ("Ann", "Bo")]
        self.assertRegex(lines(*sent), r"send\(A1, payee=Ann\) -> .*\n#4 send\(A1, payee=Bo\)")

    def test_a_stored_note_is_written_again_as_it_was(self):
        stored = [
            "get_user(U7): name.first=Mia, cards[C44]{brand=visa, last=7447}, trips=[T11, T22]",
            "get_seat(S1): row=14A (may have changed since)",
            "book(U7, cabin=economy) -> error: no seats: try later; code=E42",
            "pay(U7) -> ok: receipt=R77\n  mentions lib/pay.py, retryLater",
            "bash(f(); rm -r old) -> ran",
            "the user mentioned zip=78750, X9Y9",
        ]
        note = (
            "[#1-9 omitted:" + "".join(f"\n#{n} {line}" for n, line in enumerate(stored, 1)) + "\n]"
        )
        told = notes([assistant(note), user("Go on.")])
        self.assertIn("".join(f"\n#1 {line}" for line in stored), told)

    def test_the_counts_carry_over_when_the_output_is_fed_back(self):
        view = []
        for n in range(30):
            view += [
                user(f"Pay invoice {n}."),
                *step("pay", {"id": f"INV-{n}"}, f"ok{PADDING[:300]}"),
            ]
            view = [*MemoryContext(800).fit(view), assistant("Paid.")]
        for what, visible in (("unlisted change", "INV-"), ("user message", "Pay invoice")):
            missing = sum(map(int, re.findall(rf"(\d+) {what}", shown(view))))
            self.assertEqual(missing + shown(view).count(visible), 30, what)

    def test_a_quote_does_not_start_inside_a_sentence(self):
        for closing in ("I could not reach Dr. Lee to book it.", "Never add e.g. Aspirin to it."):
            self.assertIn(closing, notes([assistant(LONG[:860] + closing), user("Go on.")]))

    def test_a_refusal_keeps_its_result(self):
        refusal = "The user rejected this call. They said: the auditors still need it."
        self.assertIn(refusal, shown(faded(step("purge", {"path": "old"}, refusal)), "result"))

    def test_tool_kinds(self):
        steps = [
            step("consult", {"topic": t}, f"{LONG[:400]} Advice on the {t}.") for t in WORDS[:2]
        ]
        reads = [step("read", {"path": f"{n}.py"}, LONG[:300]) for n in range(40)]
        for kind, results, changes in (
            ("keep", 2, 0),
            ("latest", 1, 0),
            ("change", 0, 2),
            ("read", 0, 0),
        ):
            history = [TASK, *(message for messages in steps + reads for message in messages)]
            text = shown(MemoryContext(1500, tool_kinds={"consult": kind}).fit(history))
            self.assertEqual(
                (text.count("Advice on"), text.count(") -> ")), (results, changes), kind
            )

    def test_lines_carry_over_when_the_output_is_fed_back(self):
        failure = f"Error: not enough seats{PADDING}"
        for form in FORMATS:
            view = [TASK, *step("book", {"flight_id": "HAT139"}, failure, form)]
            for n in range(40):
                view = MemoryContext(500).fit(view + chatter(1, n))
            line = 'book(HAT139) -> returned, first of 2 lines: "Error: not enough seats"'
            self.assertEqual(shown(view).count(line), 1)
