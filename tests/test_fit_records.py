"""A value is shown in its record, and secrets are left out."""

import unittest

from memory_context import MemoryContext
from tests.fading import PADDING, faded, lines, notes
from tests.histories import (
    LONG,
    TASK,
    assistant,
    shown,
    step,
    user,
)


class TestRecords(unittest.TestCase):
    def test_labelled_lines_are_a_record_and_prose_is_not(self):
        for text, listed in (
            ("Plan: Basic\nDebt: -$1,299.00", ": Plan=Basic, Debt=-$1,299.00"),
            ("Phone: +1 (555) 123-4567", ": Phone=+1 (555) 123-4567"),
            ("Aisle: 1\nAisle: 2\nFound stock_id=STK-30976", ": stock_id=STK-30976"),
            ("name=Ann Lee status=not active id=7", ": id=7"),
            ("Order ORD-11 replaces ORD-07 and its total is $95.20.", ""),
            ("Name: Ann\nFee: $300\n\nName: Bo\nDebt: $900", ""),
        ):
            self.assertIn(f"#2 get_file(F1){listed}\n", lines(step("get_file", {"id": "F1"}, text)))

    def test_rows_that_have_the_same_keys_give_them_once(self):
        variants = {n: {"item_id": n, "price": p} for n, p in (("96124", 50.88), ("81249", 49.67))}
        told = notes(step("get_product", {"id": "P1"}, {"variants": variants, "x": PADDING}))
        self.assertIn("(P1): variants=[(item_id, price): 96124, 50.88; 81249, 49.67], …\n", told)

    def test_a_row_of_a_long_list_says_how_many_there_are(self):
        rows = [{"id": f"R{n}00", "berth": n} for n in range(90)]
        history = [TASK, *step("list_boats", {}, rows), assistant("R4200 leaks."), user("Go on.")]
        text = shown(MemoryContext(300).fit(history))
        self.assertIn("item[43 of 90]: id=R4200, berth=42", text)
        self.assertLess(text.count(" of 90]: "), 30)

    def test_a_record_comes_with_the_later_changes_to_it(self):
        record = {"email": "old@x.test", "remark": PADDING}
        update = step("update", {"id": "A1", "email": "new@x.test"}, f"ok{PADDING}")
        told = notes(step("get_account", {"id": "A1"}, record), update)
        self.assertIn("email=old@x.test, …\n#4 update(A1, email=new@x.test) -> returned", told)

    def test_a_change_that_failed_keeps_the_lists_that_it_was_given(self):
        given = {"id": "B7", "legs": [{"flight": "HA12", "date": "05-20"}]}
        told = lines(step("rebook", given, "Error: no seats"))
        self.assertIn('rebook(B7, legs=[HA12 05-20]) -> returned: "Error: no seats"', told)

    def test_a_change_shows_the_id_of_what_it_made(self):
        for answer, ending in (({"booking_id": "QX71"}, ", booking_id=QX71"), ({"id": "U7"}, "")):
            told = lines(step("book", {"user_id": "U7"}, answer))
            self.assertIn(f"book(U7) -> returned{ending}\n", told)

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
        record["remark"] = "The password is tulip99. Use sk-abcdefghijklmnop123456."
        command = "curl -H 'Authorization: Bearer abc123def' https://u:pw123@x.test/a1"
        told = lines(
            step("login", {"user": "bob7", "password": "hunter2x"}, "ok"),
            step("get_user", {"id": "bob7"}, record),
            step("bash", {"command": command}, "build=B77 DB_PASSWORD=s3cr3tX"),
            step("set_env", {"name": "DB_PASSWORD", "value": "Xy9envpw"}, "ok"),
            step("get_config", {}, [{"name": "DB_PASSWORD", "value": "Xy9envpw"}]),
            step("set_all", {"vars": [{"name": "DB_PASSWORD", "value": "Xy9envpw"}]}, "ok"),
            step("fill", {"selector": "#password", "text": "Xy9envpw"}, "ok"),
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
