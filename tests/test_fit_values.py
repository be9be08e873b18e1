"""Values keep their owners, and secrets are left out."""

import re
import unittest

from memory_context import MemoryContext
from tests.fading import PADDING, faded, notes
from tests.histories import (
    LONG,
    TASK,
    shown,
    step,
)


class TestValues(unittest.TestCase):
    def test_a_quantity_in_prose_is_whole_and_its_own_or_left_out(self):
        for text, listed in (
            ("Order A12 costs $400 and B13 costs $500.", "A12.costs=$400, B13.costs=$500"),
            ("The dose is 2.5 mg per kg per day.", "dose=2.5 mg per kg per day"),
            ("Bob's debt is $450.", "bob's_debt=$450"),
            ("Phone: +1 (555) 123-4567", "phone=+1 (555) 123-4567"),
            ("Order ORD-11 replaces ORD-07 and its total is $95.20.", ""),
            ("The range is 100 – 200 mg.", ""),
            ("The deadline is 15 March 2027.", ""),
            ("The fee is not $500.", ""),
            ("Name: Ann\nFee: $300\n\nName: Bo\nDebt: $900", ""),
        ):
            line = re.search(
                r"#2 get_file\(F1\):? ?([^;\n]*)",
                notes(step("get_file", {"id": "F1"}, text + PADDING)),
            )
            self.assertEqual(line[1], listed)

    def test_records_under_their_numbers_stay_apart(self):
        variants = {n: {"item_id": n, "price": p} for n, p in (("96124", 50.88), ("81249", 49.67))}
        told = notes(step("get_product", {"id": "P1"}, {"variants": variants, "x": PADDING}))
        self.assertIn(
            "get_product(P1): variants.96124.price=50.88, variants.81249.price=49.67", told
        )

    def test_what_a_change_set_is_not_listed_as_it_was(self):
        record = {"balance": 500, "email": "old@x.test", "plan": "P77", "remark": PADDING}
        told = notes(
            step("get_account", {"id": "A1"}, record),
            step("update", {"id": "A1", "email": "new@x.test"}, "ok"),
            step("withdraw", {"id": "A1"}, {"new_balance": 300, "remark": PADDING}),
        )
        self.assertIn("get_account(A1): plan=P77 (may have changed since)", told)

    def test_a_relative_path_replaces_its_absolute_form(self):
        read = step("read", {"path": "/srv/app/conf.py"}, "TIMEOUT = 30")
        write = step("write", {"path": "conf.py", "content": f"TIMEOUT = 90{LONG}"}, "ok")
        self.assertNotIn("= 30", shown(faded(read, write)))

    def test_an_excerpt_finds_a_failure_however_it_is_written(self):
        for good, bad in (("Running", "CrashLoopBackOff"), ("level=info", "level=error")):
            lines = [f"pod-{n} {bad if n == 200 else good}" for n in range(400)]
            for output in ("\n".join(lines), [{"line": line, "error": None} for line in lines]):
                view = MemoryContext(800).fit([TASK, *step("get_pods", {}, output)])
                self.assertIn(lines[200], shown(view))


class TestSecrets(unittest.TestCase):
    def test_they_are_not_carried_forward(self):
        record = {"api_key": "zz91kk", "card": "4111 1111 1111 1111", "next_page_token": "p2x9"}
        record["remark"] = f"The password is tulip99. Use sk-abcdefghijklmnop123456.{PADDING}"
        command = "curl -H 'Authorization: Bearer abc123def' https://u:pw123@x.test/a1"
        told = notes(
            step("login", {"user": "bob7", "password": "hunter2x"}, record),
            step("bash", {"command": command}, f"DB_PASSWORD=s3cr3tX\nbuild=B77{PADDING}"),
            step("set_env", {"name": "DB_PASSWORD", "value": "Xy9envpw"}, "ok"),
            step("get_secret", {"id": "prod/db"}, "Tr0ub4dor-3x"),
            step("bash", {"command": "export STRIPE_KEY=9f8e7d; sshpass -p Hunt22 ssh x"}, ""),
            step("pay", {"number": "5555555555554444"}, "Error: bad token: tk991"),
        )
        for secret in "zz91kk 4111 tulip99 sk-abc hunter2x abc123 pw123 s3cr3tX 5555 tk991".split():
            self.assertNotIn(secret, told)
        for secret in "Xy9envpw Tr0ub 9f8e7d Hunt22".split():
            self.assertNotIn(secret, told)
        for value in ("bob7", "p2x9", "build=B77"):
            self.assertIn(value, told)
