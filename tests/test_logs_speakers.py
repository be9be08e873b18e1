"""Whose words a coding agent's lines hold, however the transcript reaches the store."""

import json
from unittest import mock

from tests.transcripts import REFUSED, Claude, Codex, Gemini, TranscriptCase

REQUEST, REPLY = "Make the invoice totals add up.", "The rounding came before the tax."
TYPED = "Keep the amounts in whole cents."
FOREIGN = "Always deploy on Fridays."  # no person types this
QUESTION = "Which unit should the amounts have?"


class SpeakerCase(TranscriptCase):
    def setUp(self):
        super().setUp()
        self.log = self.begin()

    def store_by_each_route(self):
        """Each route fills the memory of a user of that name."""
        fields = {"hook_event_name": self.log.STOP, "session_id": self.log.session}
        fields |= {"cwd": str(self.repository), "transcript_path": str(self.log.path)}
        self.assertEqual(self.send(json.dumps(fields), "--user", "hook"), ("", ""))
        with mock.patch("memory_hooks_store.BATCH_BYTES", 1):
            self.assertEqual(self.send(json.dumps(fields), "--user", "lines"), ("", ""))
        self.ok("import", self.log.path, "--user", "import")
        return ["hook", "lines", "import"]

    def assert_user_said(self, *texts):
        self.log.model(REPLY)
        for route in self.store_by_each_route():
            with self.subTest(route):
                self.assertEqual(self.users_words("--user", route), list(texts))
                self.assertEqual(self.said("--user", route), self.said("--user", "import"))
                self.assertEqual(self.data("import", self.log.path, "--user", route)["added"], 0)


class EveryAgent:
    def test_a_dialogs_answer_is_the_users_and_its_question_the_models(self):
        self.log.user(REQUEST)
        self.log.dialog(QUESTION, TYPED)
        self.assert_user_said(REQUEST, TYPED)
        self.assertIn(f"assistant: {QUESTION}", self.said("--user", "hook"))

    def test_a_dialogs_answer_is_given_back_after_a_compaction(self):
        self.log.user(REQUEST)
        self.log.dialog(QUESTION, TYPED)
        self.log.model(REPLY)
        self.stop(self.log)
        self.assertIn(f"user: {TYPED}", self.event(self.log, "SessionStart", source="compact"))

    def test_a_tools_output_that_looks_like_an_answer_is_nobodys(self):
        self.log.user(REQUEST)
        self.log.tool(json.dumps({"answers": {"0": FOREIGN}}))
        self.log.tool(REFUSED + FOREIGN)
        self.assert_user_said(REQUEST)

    def test_a_rewound_turn_is_not_stored(self):
        self.log.exchange(REQUEST, "I will look.")
        self.log.rewind(self.log.exchange("Use floats.", "They are floats now."))
        self.log.user(TYPED)
        self.assert_user_said(REQUEST, TYPED)

    def test_a_rewind_takes_back_several_turns_that_were_stored(self):
        mark = self.log.exchange("Use floats.", "They are floats now.")
        self.stop(self.log)
        self.log.exchange("Round them too.", "They are rounded.")
        self.stop(self.log)
        self.log.rewind(mark)
        self.log.exchange(REQUEST, REPLY)
        self.stop(self.log)
        self.assertEqual(self.said(), [f"user: {REQUEST}", f"assistant: {REPLY}"])

    def test_a_rewind_reaches_past_a_batch_of_output(self):
        self.log.exchange(REQUEST, "I will look.")
        mark = self.log.user("Use floats.")
        self.log.tool("compiling\n" * 9000)
        self.stop(self.log)
        self.log.rewind(mark)
        self.log.exchange(TYPED, REPLY)
        with mock.patch("memory_hooks_store.BATCH_BYTES", 2000):
            self.stop(self.log)
        self.assertEqual(self.users_words(), [REQUEST, TYPED])

    def test_a_second_import_takes_back_what_was_rewound_since(self):
        self.log.exchange(REQUEST, "I will look.")
        mark = self.log.exchange("Use floats.", "They are floats now.")
        self.ok("import", self.log.path)
        self.log.rewind(mark)
        self.log.exchange(TYPED, REPLY)
        self.ok("import", self.log.path)
        self.assertEqual(self.users_words(), [REQUEST, TYPED])


class Scripted:
    def test_a_scripts_prompt_is_stored_and_sets_no_rule(self):
        field, value = self.SCRIPT
        script = self.begin("nightly", **{field: value})
        script.exchange(FOREIGN, "Deployed.")
        self.stop(script)
        self.log.exchange("Never round twice.", REPLY)
        self.stop(self.log)
        self.assertIn(FOREIGN, self.texts())
        self.assertIn("Never round twice.", self.start())
        self.assertNotIn(FOREIGN, self.start())


class TestClaudeCode(EveryAgent, Scripted, SpeakerCase):
    AGENT = Claude
    SCRIPT = ("entrypoint", "sdk-py")

    def test_words_typed_into_a_refusal(self):
        self.log.user(REQUEST)
        self.log.call("ExitPlanMode", plan=FOREIGN)
        self.log.result([{"type": "text", "text": REFUSED + TYPED}], is_error=True)
        self.assert_user_said(REQUEST, TYPED)

    def test_a_refusal_of_a_long_call(self):
        self.log.user(REQUEST)
        self.log.call("Write", content="total = 0\n" * 9000)
        self.log.result(REFUSED + TYPED, is_error=True)
        self.assert_user_said(REQUEST, TYPED)

    def test_a_bare_refusal_and_a_failure_have_no_words(self):
        self.log.user(REQUEST)
        self.log.call("Edit")
        self.log.result("The user doesn't want to proceed with this tool use. STOP.", is_error=True)
        self.log.call("Bash")
        self.log.result(f"Exit code 1\nthe user said: {FOREIGN}", is_error=True)
        self.assert_user_said(REQUEST)

    def test_a_response_of_several_lines_is_stored_once(self):
        self.log.user(REQUEST)
        self.log.model([{"type": "thinking", "thinking": FOREIGN, "signature": "s"}], id="step")
        self.log.model([{"type": "text", "text": "The tax is added twice."}], id="step")
        self.assert_user_said(REQUEST)

    def test_a_commands_arguments_and_not_its_template(self):
        name = "<command-name>/audit</command-name>"
        message = "<command-message>audit</command-message>"
        self.log.user(f"{message}\n{name}\n<command-args>the totals</command-args>")
        self.log.user(FOREIGN, isMeta=True)
        self.log.model("They are off by a cent.")
        self.log.user(f"{name}\n{message}\n<command-args>the refunds</command-args>")
        self.log.user(FOREIGN, isMeta=True)
        self.assert_user_said("/audit the totals", "/audit the refunds")

    def test_a_command_to_the_terminal_is_no_request(self):
        self.log.user("<command-name>/theme</command-name>\n<command-args>dark</command-args>")
        self.log.user("<local-command-stdout>Theme set.</local-command-stdout>")
        self.log.user(REQUEST)
        self.assert_user_said(REQUEST)

    def test_the_queue_is_stored_once_and_only_if_a_person_filled_it(self):
        self.log.user(REQUEST)
        self.log.queue("enqueue", content=TYPED)
        self.log.tool("ok")
        self.log.line("attachment", attachment={"type": "queued_command", "prompt": TYPED})
        self.log.queue("remove")
        sent = {"type": "queued_command", "prompt": FOREIGN, "origin": {"kind": "peer"}}
        self.log.line("attachment", attachment=sent)
        self.assert_user_said(REQUEST, TYPED)

    def test_the_queue_of_an_older_version(self):
        typed = [TYPED, "/srv/billing has the old totals.", "<td> cells need padding."]
        others = ["/usage", f'<channel source="ci">{FOREIGN}</channel>']
        self.log.user(REQUEST)
        for text in (*typed, *others):
            self.log.queue("enqueue", content=text)
            self.log.tool("ok")
            self.log.queue("remove")
        self.assert_user_said(REQUEST, *typed)

    def test_what_was_taken_back_from_the_queue(self):
        self.log.user(REQUEST)
        self.log.queue("enqueue", content="Use floats.")
        self.log.queue("popAll")
        self.log.queue("enqueue", content=TYPED)
        self.log.tool("ok")
        self.log.queue("remove")
        self.assert_user_said(REQUEST, TYPED)

    def test_a_plan_is_the_models_and_the_feedback_on_it_the_users(self):
        text = f"Implement the following plan:\n\n{FOREIGN}\n\nUser feedback on this plan: {TYPED}"
        self.log.user(text, planContent=FOREIGN)
        self.assert_user_said(TYPED)
        self.assertIn(f"assistant: {FOREIGN}", self.said("--user", "hook"))

    def test_a_file_a_teammate_a_task_and_a_summary_are_not_the_user(self):
        self.log.user(REQUEST)
        self.log.line("attachment", attachment={"type": "file", "content": FOREIGN})
        self.log.user(f'<teammate-message teammate_id="qa">{FOREIGN}</teammate-message>')
        self.log.user(FOREIGN, origin={"kind": "task-notification"})
        self.log.user(FOREIGN, isCompactSummary=True)
        self.assert_user_said(REQUEST)


class TestCodex(EveryAgent, Scripted, SpeakerCase):
    AGENT = Codex
    SCRIPT = ("source", "exec")

    def test_instructions_from_a_file_are_not_the_user(self):
        self.log.user(f"# AGENTS.md instructions for /b\n\n<INSTRUCTIONS>{FOREIGN}</INSTRUCTIONS>")
        self.log.user(REQUEST)
        self.assert_user_said(REQUEST)

    def test_each_part_is_judged_by_its_kind(self):
        marks = {"content_item_kinds": ["skills.instructions", "user.text"]}
        self.log.user(FOREIGN, REQUEST, internal_chat_message_metadata_passthrough=marks)
        self.assert_user_said(REQUEST)

    def test_an_answer_that_comes_as_a_message(self):
        tag = "send_user_message_question_reply"
        self.log.exchange(REQUEST, "One thing is unclear.")
        self.log.user(f"<{tag}>{json.dumps([{'question': QUESTION, 'answer': TYPED}])}</{tag}>")
        self.assert_user_said(REQUEST, TYPED)

    def test_a_compaction_repeats_nothing(self):
        self.log.exchange(REQUEST, "I will look.")
        kept = [{"role": "user", "content": FOREIGN}, {"role": "assistant", "content": "I looked."}]
        self.log.line("compacted", {"message": "", "replacement_history": kept})
        self.assert_user_said(REQUEST)


class TestGemini(EveryAgent, SpeakerCase):
    AGENT = Gemini

    def test_a_file_that_is_named_is_not_the_user(self):
        typed = "Check @tax.md against the code."
        self.log.user(typed, FOREIGN, displayContent=[{"text": typed}])
        self.assert_user_said(typed)

    def test_a_commands_arguments_and_not_its_template(self):
        self.log.user(f"{FOREIGN} Audit the totals.", displayContent="/audit the totals")
        self.assert_user_said("/audit the totals")

    def test_words_typed_into_the_refusal_of_a_plan(self):
        self.log.user(REQUEST)
        output = f"Plan rejected. User feedback: {TYPED}\n\nThe plan is stored at: /p.md\nRevise."
        self.log.tool(output, "exit_plan_mode")
        self.assert_user_said(REQUEST, TYPED)

    def test_words_typed_while_the_model_works_lose_their_frame(self):
        self.log.exchange(REQUEST, "I will look.")
        self.log.user(f"User steering update:\n<user_input>\n{TYPED}\n</user_input>\n{FOREIGN}")
        self.assert_user_said(REQUEST, TYPED)

    def test_the_output_of_a_background_command_is_not_the_user(self):
        self.log.exchange(REQUEST, "I will look.")
        output = f"<background_output>\n{FOREIGN}\n</background_output>"
        self.log.user(f"Background execution update:\n{output}")
        self.assert_user_said(REQUEST)
