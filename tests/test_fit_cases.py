"""Small invented histories, each of a kind that has gone wrong for someone.

In a case's `expect`, a text is a string or a list of alternatives, and letter case is ignored.
"""

import copy
import json
import unittest
from itertools import pairwise

from memory_context import MemoryContext
from tests.histories import calls_in, kept_order, passages, shown
from tests.support import FIXTURES


def place(wanted, text):
    """Where the last of the alternatives stands, or -1."""
    alternatives = [wanted] if isinstance(wanted, str) else wanted
    return max(text.lower().rfind(words.lower()) for words in alternatives)


def arguments(messages):
    given = (a for m in messages for _, a in calls_in(m))
    return [json.loads(a) if isinstance(a, str) else a for a in given]


class Expectations:
    """One method for each key of `expect`. Each says whether one of its entries holds."""

    def __init__(self, history, view):
        self.history, self.view, self.text = history, view, shown(view)

    def visible(self, wanted):
        return place(wanted, self.text) >= 0

    def hidden(self, unwanted):
        return not self.visible(unwanted)

    def tool_only(self, wanted):
        return place(wanted, shown(self.view, "user", "assistant", "call")) < 0

    def same_line(self, together):
        read = list(passages(self.view))
        lines = self.text.splitlines()
        lines += [f"{m['name']}: {shown([m])}" for m in self.view if "name" in m]
        lines += [a[1] + b[1] for a, b in pairwise(read) if (a[0], b[0]) == ("call", "result")]
        return any(all(place(wanted, line) >= 0 for wanted in together) for line in lines)

    def if_line(self, pair):
        return not self.visible(pair[0]) or self.same_line(pair)

    def if_visible(self, pair):
        return not self.visible(pair[0]) or self.visible(pair[1])

    def last_of(self, pair):
        return place(pair[0], self.text) < place(pair[1], self.text)

    def reply_follows(self, pair):
        turns = "".join("\0" * (who == "user") + text for who, text in passages(self.view))
        return all(place(pair[1], t) >= 0 for t in turns.split("\0") if place(pair[0], t) >= 0)

    def unchanged(self, index):
        return self.history[index] in self.view

    def calls_verbatim(self, _):
        written = arguments(self.history)
        return all(any(a.items() <= w.items() for w in written) for a in arguments(self.view))

    def alternates(self, _):
        return kept_order(self.history) <= kept_order(self.view)


class TestCases(unittest.TestCase):
    def test_every_case_holds(self):
        paths = sorted((FIXTURES / "histories").glob("*.json"))
        self.assertGreater(len(paths), 30)
        for path in paths:
            case = json.loads(path.read_text(encoding="utf-8"))
            with self.subTest(path.stem, about=case["about"]):
                history = copy.deepcopy(case["messages"])
                view = MemoryContext(case["max_tokens"], "any-model").fit(history)
                self.assertEqual(history, case["messages"])
                self.assertLess(len(shown(view)), 5 * case["max_tokens"])
                for text in case.get("must_keep", []):
                    self.assertIn(text, json.dumps(view, ensure_ascii=False))
                for name, entries in case.get("expect", {}).items():
                    for entry in entries if isinstance(entries, list) else [entries]:
                        self.assertTrue(getattr(Expectations(history, view), name)(entry), entry)
