"""What the model concluded stays, in its own words."""

import unittest

from memory_context import MemoryContext
from tests.fading import PADDING, WORDS, faded, notes, remarks, statements
from tests.histories import LONG, TASK, assistant, said, shown, step, user

FINDING = "The pump stalls because the filter is clogged, so a new motor would not help."


def remark(text, tool="read_file", path="pump.py"):
    """A call with some words of the model's beside it."""
    call, result = step(tool, {"path": path}, PADDING)
    return [call | {"content": text}, result]


class TestConclusions(unittest.TestCase):
    def test_a_finding_beside_a_call_outlasts_a_short_announcement(self):
        finding, aside = f"{FINDING} Now let me run the tests:", "Perfect! Let me check the logs."
        history = [TASK, *remark(finding), *remark(aside), *remarks(40)]
        texts = [shown(MemoryContext(budget).fit(history)) for budget in range(1000, 2600, 50)]
        self.assertGreater(sum(finding in t for t in texts), sum(aside in t for t in texts))

    def test_paragraphs_stay_whole_and_a_gap_between_them_is_marked(self):
        code = "```python\n" + "pump.start()\n" * 900 + "```"
        closing = "Only the filter has to be replaced, and the spare is in shed 4."
        told = notes([assistant(f"{FINDING}\n\n{code}\n\n{closing}"), user("Go on.")])
        self.assertIn(f"#1 I said: {FINDING}\n  […]\n  {closing}\n", told)

    def test_a_lead_in_never_stands_without_what_it_introduces(self):
        code = "```python\n" + "pump.start()\n" * 60 + "```"
        changes = "\n".join(f"- The {word} was oiled, and then tried twice." for word in WORDS * 3)
        for introduced, trace in ((code, "pump.start()"), (changes, "- The anchor")):
            reply = assistant(f"{FINDING} The changes are:\n\n{introduced}")
            history = [TASK, assistant("Yes."), user("Mend the pump."), reply, user("Go on.")]
            for budget in range(300, 2400, 300):
                text = shown(MemoryContext(budget).fit([*history, *remarks(30)]))
                self.assertEqual("The changes are:" in text, trace in text, budget)
            self.assertIn(FINDING, text)

    def test_paragraphs_that_differ_in_a_number_are_two_findings(self):
        history, findings = [TASK], [f"Gauge {n} reads {n * 7} cm too low." for n in range(30)]
        for n, finding in enumerate(findings):
            history += [*step("read", {"path": f"{n}.py"}, LONG[:900]), assistant(finding)]
        text = shown(MemoryContext(2000).fit([*history, user("Go on.")]))
        self.assertEqual([finding for finding in findings if finding not in text], [])

    def test_a_report_that_comes_as_a_notification_lasts(self):
        notice = user(f"<task-notification>\n{FINDING}\n\n{LONG}\n</task-notification>")
        self.assertIn(FINDING, shown(faded([assistant("I will wait for it."), notice])))

    def test_a_finding_outlasts_later_output_and_later_small_talk(self):
        reads = [step("read_file", {"path": f"{n}.py"}, LONG[:2000]) for n in range(30)]
        history = [TASK, *remark(FINDING), assistant("Hm."), user("Go on."), *remarks(12)]
        view = MemoryContext(2000).fit(history + [message for read in reads for message in read])
        self.assertIn(FINDING, shown(view))

    def test_no_reply_is_dropped_while_there_is_room_for_it(self):
        history = [TASK]
        for n in range(40):
            history += step("read_file", {"path": f"{n}.py"}, LONG) + remarks(1, seed=n)
        view = MemoryContext(8000).fit(history)
        replies = [message["content"] for message in history[3::4]]
        self.assertEqual([text for text in replies if text not in said(view, "assistant")], [])

    def test_an_approved_plan_outlasts_later_conclusions(self):
        plan = "1. Drain the dock.\n2. Replace the sill.\n3. Flood it again."
        offer = assistant(f"{FINDING}\n\n{LONG[:900]}\n\n{plan}\n\n{LONG[:900]}\n\nShall I?")
        view = MemoryContext(2500).fit([TASK, offer, user("Yes, go ahead."), *remarks(300)])
        self.assertIn("Replace the sill.", shown(view))

    def test_a_rejected_plan_does_not_take_the_place_of_the_approved_one(self):
        plans = [assistant(f"1. {verb} the sill.\n2. {verb} the gate.") for verb in ("Oil", "Drop")]
        history = [TASK, plans[0], user("yes"), plans[1], user("no"), *remarks(200)]
        self.assertIn("Oil the sill.", shown(MemoryContext(600).fit(history + statements(30))))

    def test_in_plain_chat_the_users_old_words_come_before_old_replies(self):
        history = [TASK]
        for n in range(150):
            reply = " ".join(message["content"] for message in remarks(12, seed=n)[::2])
            story = " ".join(message["content"] for message in statements(7, seed=n)[1::2])
            history += [assistant(reply), user(story)]
        text = shown(MemoryContext(32_000).fit(history))
        stories, replies = (sum(m["content"] in text for m in history[k::2]) for k in (2, 1))
        self.assertGreater(stories, 4 * replies)

    def test_a_subagents_report_stays_as_its_result(self):
        view = faded(step("Task", {"prompt": "Find the fault."}, f"{FINDING}\n{PADDING}"))
        self.assertIn(FINDING, shown(view, "result"))
        self.assertNotIn(FINDING, said(view, "assistant"))

    def test_a_quote_leaves_out_a_secret(self):
        told = notes(remark("The login fails because the password is hunter2024 now."))
        self.assertIn("I said: The login fails", told)
        self.assertNotIn("hunter2024", told)
