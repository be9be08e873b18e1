"""What the hook stores when a line is bad, the store is busy, or something must stay out."""

import json
import random
import sqlite3
from contextlib import closing, contextmanager
from unittest import mock

from memory_repository import OFF_SWITCH
from memory_user_records import MESSAGE_LIMIT
from tests.support import damage, fewer
from tests.transcripts import REFUSED, Claude, Codex, Gemini, TranscriptCase

FIRST = ("Never skip the migrations.", "The schema is at version nine.")
SECOND = ("Add an index on the orders.", "The query now takes a millisecond.")
THIRD = ("Drop the old view.", "The view is gone.")
BAD_LINES = [
    b'{"type": "user", "message": {"cont\n',
    b"\x00\x00\x00\n",
    b'{"text": "\xff\xfe"}\n',
    b"[1, 2]\n",
    b"[" * 5000 + b"\n",
    b'{"uuid": "x", "id": 7, "type": "user", "message": 7, "payload": 7}\n',
]


class StoreCase(TranscriptCase):
    def setUp(self):
        super().setUp()
        self.log = self.begin()

    def turn(self, request, reply):
        self.event(self.log, "UserPromptSubmit", prompt=request)
        self.log.exchange(request, reply)
        self.stop(self.log)

    def failing(self, name, **fields):
        """Return what the hook printed. It must say what went wrong."""
        given = {"hook_event_name": name, "session_id": self.log.session}
        given |= {"cwd": str(self.repository), "transcript_path": str(self.log.path)}
        out, errors = self.send(json.dumps(given | fields))
        self.assertIn("fading-memory: ", errors)
        return out

    def assert_nowhere(self, word):
        for file in self.store.parent.iterdir():
            self.assertFalse(word.encode() in file.read_bytes(), f"{word} is in {file.name}")


class EveryAgent:
    def write_around_bad_lines(self):
        self.log.exchange(*FIRST)
        self.log.append(b"".join(BAD_LINES))
        self.log.exchange(*SECOND)

    def test_bad_lines_lose_nothing_else(self):
        self.write_around_bad_lines()
        self.stop(self.log)
        self.assertEqual(self.texts(), [*FIRST, *SECOND])

    def test_bad_lines_lose_nothing_else_of_an_import_which_warns(self):
        self.write_around_bad_lines()
        _, _, errors = self.run_it("import", self.log.path)
        self.assertEqual(self.texts(), [*FIRST, *SECOND])
        self.assertIn("left out", errors)

    def test_no_damaged_field_stops_a_session(self):
        rng = random.Random(3)
        for number in range(fewer(45)):
            log = self.begin(f"damaged{number}")
            log.user(FIRST[0])
            log.dialog("Which table?", "The orders.")
            log.model(FIRST[1])
            header, *lines = map(json.loads, log.path.read_text().splitlines())
            damage(lines, rng, 0.9)
            log.path.write_text("".join(f"{json.dumps(line)}\n" for line in (header, *lines)))
            log.exchange(f"Go on to step {number}.", "Done.")
            self.stop(log)
            self.assertIn(f"Go on to step {number}.", self.texts())

    def test_what_was_said_while_off_stays_out(self):
        self.turn(*FIRST)
        (self.repository / OFF_SWITCH).touch()
        self.turn(*SECOND)
        (self.repository / OFF_SWITCH).unlink()
        self.turn(*THIRD)
        self.ok("import", self.log.path)
        self.assertEqual(self.texts(), [*FIRST, *THIRD])

    def test_what_was_erased_comes_back_only_by_an_import(self):
        self.turn(*FIRST)
        self.turn(*SECOND)
        self.ok("erase", "--yes")
        self.turn(*THIRD)
        self.assertEqual(self.texts(), [*THIRD])
        self.ok("import", self.log.path)
        self.assertEqual(self.texts(), [*FIRST, *SECOND, *THIRD])

    def test_a_secret_is_masked_where_a_later_turn_repeats_it(self):
        self.turn("The staging password is Kx7vQ2mPz9.", "I have logged in.")
        self.turn(*SECOND)
        self.turn("What did you type?", "I typed Kx7vQ2mPz9 at the login.")
        self.assertIn("I typed *** at the login.", self.texts())
        self.assert_nowhere("Kx7vQ2mPz9")

    def test_a_secret_that_is_the_whole_answer_to_the_last_turns_question(self):
        self.turn(FIRST[0], "What is the database password?")
        self.turn("otter77", "I am in with otter77.")
        self.ok("import", self.log.path, "--user", "imported")
        self.assertIn("I am in with ***.", self.texts())
        self.assert_nowhere("otter77")


class TestClaudeCode(EveryAgent, StoreCase):
    AGENT = Claude

    def test_a_line_with_a_folder_or_a_time_that_cannot_be(self):
        self.log.user(FIRST[0])
        self.log.user(SECOND[0], cwd="/srv/\0", timestamp="0001-01-01T00:00:00+14:00")
        self.log.user(THIRD[0], cwd="/" + "long" * 200, timestamp=1e300)
        self.stop(self.log)
        self.assertCountEqual(self.texts(), [FIRST[0], SECOND[0], THIRD[0]])


class TestCodex(EveryAgent, StoreCase):
    AGENT = Codex


class TestGemini(EveryAgent, StoreCase):
    AGENT = Gemini


class TestSize(StoreCase):
    @contextmanager
    def one_line_a_call(self):
        with (
            mock.patch("memory_hooks_store.BATCH_BYTES", 1),
            mock.patch("memory_hooks._STOP_SECONDS", -1),
        ):
            yield

    def test_a_huge_paste_keeps_both_its_ends_and_the_turns_around_it(self):
        paste = "0123456789" * (MESSAGE_LIMIT // 10)
        self.log.exchange(*FIRST)
        self.log.exchange(f"Here is the dump.\n\n{paste}\n\nWhy is it so large?", "It has blobs.")
        self.stop(self.log)
        stored = "\n".join(self.texts())
        for text in (*FIRST, "Here is the dump.", "Why is it so large?", "It has blobs."):
            self.assertIn(text, stored)
        self.assertLess(len(stored), MESSAGE_LIMIT / 4)

    def test_a_call_that_is_out_of_time_keeps_its_batch_and_the_next_goes_on(self):
        self.log.exchange(*FIRST)
        self.log.exchange(*SECOND)
        for calls in range(1, 5):
            with self.one_line_a_call():
                self.stop(self.log)
            self.assertEqual(self.texts(), [*FIRST, *SECOND][:calls])

    def test_another_session_catches_up_in_the_first_ones_repository(self):
        self.log.exchange(*FIRST)
        with self.one_line_a_call():
            self.stop(self.log)
        self.start(self.new_repository("other"))
        self.assertEqual(len(self.said("--project", self.repository)), 2)

    def test_another_session_catches_up_while_the_user_types_a_refusal(self):
        self.turn(*FIRST)
        self.log.user(SECOND[0])
        self.log.call("Bash", command="make reset")
        self.start()
        self.log.result(f"{REFUSED}Use the replica.", is_error=True)
        self.stop(self.log)
        self.assertEqual(self.users_words(), [FIRST[0], SECOND[0], "Use the replica."])

    def test_a_transcript_that_was_written_anew_is_read_from_its_start(self):
        self.turn(*FIRST)
        old = self.log.path.read_bytes()
        self.log.path.write_bytes(b'{"type": "summary", "summary": "Migrations"}\n' + old)
        self.turn(*SECOND)
        self.assertEqual(self.texts(), [*FIRST, *SECOND])


class TestBusyStore(StoreCase):
    def setUp(self):
        super().setUp()
        self.turn(*FIRST)
        self.log.exchange(*SECOND)

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self.store)) as other, mock.patch("memory_hooks._WAIT", 0.01):
            other.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def read_only(self):
        """Root may write a file of any mode."""
        real = sqlite3.connect

        def connect(*arguments, **options):
            connection = real(*arguments, **options)
            connection.execute("PRAGMA query_only = ON")
            return connection

        with mock.patch("sqlite3.connect", connect):
            yield

    def test_a_turn_that_met_a_lock_is_stored_at_the_next_stop(self):
        with self.locked():
            self.failing("Stop")
        self.assertEqual(self.texts(), [*FIRST])
        self.turn(*THIRD)
        self.assertEqual(self.texts(), [*FIRST, *SECOND, *THIRD])

    def test_a_last_turn_that_met_a_lock_opens_the_next_session(self):
        with self.locked():
            self.failing("SessionEnd")
        self.assertIn(SECOND[1], self.start())

    def test_a_store_that_cannot_be_written_is_read_and_later_filled(self):
        with self.read_only():
            self.failing("Stop")
            told = self.failing("SessionStart", session_id="next", transcript_path=None)
        self.assertIn(FIRST[0], told)
        self.stop(self.log)
        self.assertEqual(self.texts(), [*FIRST, *SECOND])


class TestWhatStaysOut(StoreCase):
    def test_an_interrupted_turn_that_was_off_is_not_caught_up_on(self):
        self.turn(*FIRST)
        (self.repository / OFF_SWITCH).touch()
        self.event(self.log, "UserPromptSubmit", prompt=SECOND[0])
        self.log.user(SECOND[0])
        (self.repository / OFF_SWITCH).unlink()
        self.start()
        self.ok("import", self.log.path)
        self.assertEqual(self.texts(), [*FIRST])

    def test_a_fork_of_an_erased_session_brings_nothing_back(self):
        self.turn(*FIRST)
        self.ok("erase", "--yes")
        fork = self.begin("fork")
        fork.append(self.log.path.read_bytes())
        fork.parent = self.log.parent
        fork.exchange(*SECOND)
        self.stop(fork)
        self.assertEqual(self.texts(), [*SECOND])

    def test_a_secret_that_a_tool_showed_in_an_earlier_turn(self):
        self.log.user(FIRST[0])
        self.log.tool("DB_PASSWORD=Vb4nT8rLw2Qe")
        self.stop(self.log)
        self.turn("How do I log in?", "Type Vb4nT8rLw2Qe when it asks.")
        self.assertIn("Type *** when it asks.", self.texts())

    def test_a_secret_that_was_given_while_off(self):
        (self.repository / OFF_SWITCH).touch()
        self.turn("The staging password is Kx7vQ2mPz9.", "I have logged in.")
        (self.repository / OFF_SWITCH).unlink()
        self.turn("What did you type?", "I typed Kx7vQ2mPz9 at the login.")
        self.assertIn("I typed *** at the login.", self.texts())
