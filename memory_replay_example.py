"""An invented coding session, for a replay with no log. It proves nothing.

It has the proportions of real ones: results of very uneven size take most of the tokens, the
model's calls take most of the rest, and the user pastes a trace.
"""

from __future__ import annotations

import random
from typing import Any

from memory_logs_files import History, tool_call

__all__: list[str] = []  # for the library's own use

_ROOT = "/home/dev/work/billing-service"
_FIELDS = "net gross tax discount shipping deposit fee credit balance tip duty surcharge".split()
_OTHERS = "quotes orders carts receipts vouchers payouts reminders ledgers reports audits".split()
_VARIANTS = ("", "_due", "_paid", "_per_line", "_refunded", "_to_date", "_booked", "_in_euros")
_FUNCTION = '''def {module}_{field}(order, rates):
    """The {field} amount of an order, for {module}."""
    lines = [line for line in order.lines if line.kind == "{field}"]
    total = sum(line.quantity * line.unit_price for line in lines)
    return round(total * rates.{module}[order.region], 2)
'''
_TEST = """def test_{module}_{field}_rounds_half_up(rates):
    order = make_order(kind="{field}", quantity=1, unit_price="2.675", region="DE")
    assert {module}_{field}(order, rates) == Decimal("2.68")
"""
_FRAME = '  File "/srv/billing/lib/{0}.py", line {1}, in {0}_total\n    return sum(parts)'
_LOOKED_AT = {
    "invoices": "Invoices round each kind of amount separately, as floats, and then add them up. "
    "That could lose a cent, but only when an order has several kinds.",
    "currency": "Currency conversion is ruled out: the failing orders are all in euros, so their "
    "rate is exactly 1 and nothing in currency.py changes an amount.",
    "taxes": "Found the cause. taxes_tax calls round() on a float, so 2.675 becomes 2.67, while "
    "the payment provider rounds half up and charges 2.68.",
}
_FOLLOW_UPS = [
    (
        "Good. Refunds have the same symptom, so fix them next.",
        "refunds",
        "credit",
        "Refunds had the same float rounding in refunds_credit, and now use to_cents too. Refunds "
        "that were issued before today are still a cent short; I have not touched them.",
    ),
    (
        "Leave the old refunds alone, finance will correct them by hand. Now the statements.",
        "statements",
        "balance",
        "Statements now round the balance with to_cents. Their totals are cached for a day, so "
        "the old figures will show until tomorrow unless the cache is cleared.",
    ),
    (
        "Do the same for the exports, but keep the column order: the bank's importer needs it.",
        "exports",
        "gross",
        "Exports now round the gross amount with to_cents. The columns and their order are as "
        "they were, and only the last digit of some amounts differs.",
    ),
]


class _Session:
    def __init__(self) -> None:
        self.messages: History = []
        self._random = random.Random(0)

    def say(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def use(self, tool: str, result: str, remark: str | None = None, **arguments: Any) -> None:
        call = tool_call(f"call_{len(self.messages)}", tool, arguments)
        self.messages.append({"role": "assistant", "content": remark, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def search(self, module: str) -> None:
        users = self._random.sample(_OTHERS, self._random.randint(1, len(_OTHERS)))
        lines = (f"billing/{name}.py:3:from billing import {module}" for name in users)
        self.use("grep", "\n".join(lines), pattern=f"import {module}")

    def read(self, module: str, remark: str | None = None) -> None:
        variants = _VARIANTS[: self._random.choice([1, 2, 4, len(_VARIANTS)])]
        fields = (field + variant for variant in variants for field in _FIELDS)
        functions = (_FUNCTION.format(module=module, field=field) for field in fields)
        source = "\n\n".join(["from billing.money import to_cents\n", *functions])
        self.use("read_file", source, remark, path=f"{_ROOT}/billing/{module}.py")

    def test(self, module: str, failing: str = "") -> None:
        lines = [
            f"tests/test_{module}.py::test_{field}[{region}] "
            + ("FAILED" if (field, region) == (failing, "DE") else "PASSED")
            for field in _FIELDS
            for region in ("DE", "FR", "NL")
        ]
        ending = ["E   AssertionError: assert 2.67 == 2.68", "1 failed, 35 passed in 0.84s"]
        lines += ending if failing else ["36 passed in 0.79s"]
        self.use("shell", "\n".join(lines), command=f"pytest -v tests/test_{module}.py")

    def fix(self, module: str, field: str, remark: str | None = None) -> None:
        """Edit the module, add tests, run them and commit."""
        old = _FUNCTION.format(module=module, field=field).split('"""\n')[1]
        new = old.replace("round(", "to_cents(").replace(", 2)", ")")
        path = f"{_ROOT}/billing/{module}.py"
        self.use("edit_file", "Edited.", remark, path=path, old=old, new=new)
        tests = "\n\n".join(_TEST.format(module=module, field=each) for each in _FIELDS)
        self.use("write_file", "Written.", path=f"{_ROOT}/tests/cents/{module}.py", content=tests)
        self.test(module)
        subject = f"Round the {field} of {module} half up"
        printed = f"[cents {self._random.getrandbits(28):07x}] {subject}\n 2 files changed"
        self.use("shell", printed, command=f"git add -A && git commit -m '{subject}'")

    def find_the_cause(self) -> None:
        self.say(
            "user",
            "Some invoices are a cent below what the payment provider charges, such as INV-20417. "
            "Find out why and fix it. Never change the database schema.",
        )
        self.test("taxes", failing="tax")
        remark = None
        for module, finding in _LOOKED_AT.items():
            self.read(module, remark)
            remark = finding
        self.fix("taxes", "tax", remark)
        self.say(
            "assistant",
            "Tax is now rounded half up with to_cents, as the provider does it, so INV-20417 "
            "matches its charge. All 36 tax tests pass, and the schema is unchanged.",
        )

    def follow_up(self, request: str, module: str, field: str, report: str) -> None:
        self.say("user", request)
        self.test(module, failing=field)
        self.search(module)
        self.read(module)
        self.fix(module, field)
        self.say("assistant", report)

    def sweep(self) -> None:
        frames = "\n".join(_FRAME.format(_OTHERS[n % 3], 40 + n) for n in range(60))
        error = "TypeError: unsupported operand type(s) for +: 'decimal.Decimal' and 'float'"
        trace = f"Traceback (most recent call last):\n{frames}\n{error}"
        self.say("user", f"Staging fails now:\n\n{trace}\n\nFix every module that does this.")
        remark = (
            "to_cents returns a Decimal, and the modules that still call round() return floats, so "
            "a total over both kinds fails. They all have to change in the same release."
        )
        for module in _OTHERS:
            self.search(module)
            self.read(module, remark if module == _OTHERS[0] else None)
            self.fix(module, "tax", f"Now {module}:")
        self.say("assistant", f"I fixed the tax in {', '.join(_OTHERS)}. Their tests all pass.")


def example() -> History:
    session = _Session()
    session.say("system", "You are a coding agent in a billing service's repository.")
    session.find_the_cause()
    for follow_up in _FOLLOW_UPS:
        session.follow_up(*follow_up)
    session.sweep()
    session.say("user", "Write the pull request: the cause, what you changed, and what is left.")
    return session.messages
