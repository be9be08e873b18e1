"""A long message in the user's role: the user's own words, material, and what was pasted."""

import random
import unittest

from memory_context import MemoryContext
from tests.fading import WORDS, remarks
from tests.histories import TASK, assistant, shown, step, user

TRACE = "\n".join(f"    at render{n % 7} (chunk-a1.js:{n * 37}:{n})" for n in range(200))
FINDINGS = [f"Gauge {n} reports in feet, since its cable is part HB-{n}." for n in range(12)]


def prose(paragraphs, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aeioulmnrst", k=6)) for _ in range(60 * paragraphs)]
    return [" ".join(words[k : k + 60]) + "." for k in range(0, len(words), 60)]


def after(*long_messages, budget=2500):
    """What is shown once each finding has been followed by one of these, or by a short request."""
    history = [TASK]
    for n, finding in enumerate(FINDINGS):
        request = long_messages[n // 4 % len(long_messages)] if n % 4 == 1 else f"Now {WORDS[n]}."
        history += [*step("read", {"path": f"{n}.js"}, TRACE[:2000]), assistant(finding)]
        history.append(user(request))
    for n in range(5):
        history += step("read", {"path": f"later{n}.js"}, TRACE[:1000])
    return shown(MemoryContext(budget).fit(history))


class TestMaterial(unittest.TestCase):
    def assertAllShown(self, wanted, text):
        self.assertEqual([part for part in wanted if part not in text], [])

    def test_findings_and_the_lines_around_a_paste_outlast_it(self):
        text = after(f"It crashes again:\n{TRACE}\nIs it the cable?")
        self.assertAllShown([*FINDINGS, "It crashes again:", "Is it the cable?"], text)
        self.assertLess(text.count("at render"), 150)

    def test_findings_outlast_a_template_that_is_full_of_rules(self):
        rules = [f"Always check the {a} first. Never skip the {b}." for a in WORDS for b in WORDS]
        self.assertAllShown(FINDINGS, after("\n\n".join(["# Progress check", *rules])))

    def test_the_opening_and_the_closing_outlast_the_prose_between(self):
        opening, *middle, closing = prose(30)
        text = after("\n\n".join([opening, *middle, closing]), budget=1500)
        self.assertAllShown([opening, closing, *FINDINGS], text)
        self.assertNotIn(middle[-1], text)

    def test_a_message_of_a_few_paragraphs_is_all_the_users(self):
        typed = "\n\n".join(prose(4))
        view = MemoryContext(2000).fit([TASK, assistant("Yes."), user(typed), *remarks(90)])
        self.assertIn(user(typed), view)

    def test_a_lone_rule_is_found_however_deep_in_a_paste(self):
        pasted = user(f"{TRACE * 9}\nNever restart the primary.\n{TRACE}")
        view = MemoryContext(1500).fit([TASK, assistant("Yes."), pasted, *remarks(90)])
        self.assertIn("Never restart the primary.", shown(view))

    def test_the_first_requests_material_outlasts_that_of_later_ones(self):
        plan, later = prose(8), prose(8, seed=1)
        history = [user("\n\n".join(plan)), assistant("Yes."), user("\n\n".join(later))]
        text = shown(MemoryContext(3000).fit([*history, *remarks(40)]))
        self.assertGreater(*(sum(p in text for p in each) for each in (plan, later)))
