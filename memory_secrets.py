"""What is plainly a password, a key or a card number. Our own lines never repeat one.

A secret is known by its own shape, by its place in a command, or by the name before it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

__all__: list[str] = []  # for the library's own use

MASK = "***"

_PASSWORD = (  # even a plain word is a secret under these names
    r"pass(?:word|wort|wd|phrase|code)|(?<![a-z])pwd?|(?<=_)pass"
    r"|contraseña|mot de passe|пароль|密码"
)
_CODE = r"(?<![a-z])(?:pin|cv[vc]|ssn|otp)|card[ _-]?(?:number|no)|security[ _]code"
_KEY = (
    r"secret|(?<!page_)(?<!page)(?<!next_)(?<!next)token|credentials?|authorization|cookie"
    r"|(?:api|access|private|secret|license|auth)[ _-]?key|(?-i:[A-Z]_KEY)|(?<![a-z])(?P<pass>pass)"
)
_SECRET_NAME = (
    rf"(?:(?P<password>{_PASSWORD})|(?P<code>{_CODE})|{_KEY})(?![a-z]|_(?:count|limit|type))"
)
is_secret_name = lru_cache(1024)(re.compile(_SECRET_NAME, re.IGNORECASE).search)

_VALUE = (
    r"""(?P<value>"[^"\n]{1,200}"|'[^'\n]{1,200}'"""
    r"""|[^\s"',;&()]{1,400}(?:\(\d+\))?(?![^\s"',;&)!]))"""
)
_NAMED = (
    rf"""{_SECRET_NAME}(?:_\w{{1,20}})?(?:(?P<assigned>["'*]*\s?[:=：是]\**)|(?P<said>"""
    r"(?: (?:for|to|on|of)(?: [\w'.-]+){1,3}?)?(?: is| was| ist| es|'s| to| -):?(?: now| still)?)?"
    rf"(?=\s))\s*(?:bearer |basic )?(?={_VALUE})"
)
_PLACED = (
    r"(?:bearer (?=\S*\d|\S{16})|--password |sshpass -p ?|(?:curl [^\n]{0,200}?-u \S{1,60}?:)"
    rf"|mysql [^\n]{{0,200}}?-p(?=\S)|login [^\n]{{0,200}}?-p ){_VALUE}"
    r"|://[^\s/:@]{0,60}:(?P<inner>[^\s@]{1,80})@"
    r"|(?<!\S)(?P<before>\S{4,80}) (?:as|is) (?:my|the|our) (?:\w+ )?"
    r"pass(?:word|code|phrase)\b(?! \w)"
)
_SHAPED = re.compile(
    r"(?<![\w-])(?:[spr]k[-_][\w-]{16,}|(?:gh[opsu]|github_pat|glpat|hf|xox[abp])[-_][\w-]{16,}"
    r"|A[KS]IA[A-Z\d]{12,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,}|[2-6]\d{3}(?:[ -]?\d){9,18})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-*(?:[\s\\]+[\w+/=:,-]{12,})*"
    r"(?:[^-]{0,40}-----END [A-Z ]*-*)?"
).finditer
_MAY_NAME_SECRET = re.compile(  # a tenth of the cost of the patterns above
    r"pass|pw|pin(?![a-z])|cv[vc]|ssn|otp|secret|security.code|token|credential|cookie|key"
    r"|authorization|card.?n|contras|пароль|密码|bearer|://|curl|mysql|login"
).search
_IS_WORD = re.compile(r"[^\W\d_]{1,15}(?:-[^\W\d_]{1,15})?").fullmatch
_DESCRIBES = re.compile(  # what one says of a password, and does not choose as one
    r"\w+ed|wrong|(?:in)?correct|(?:in)?valid|weak|strong|missing|empty|fine|ok|safe|what|this|that"
).fullmatch
_ENDS_CLAUSE = re.compile(r"[ \t]*(?:[\n,;)]|$| and | but )").match


def _is_secret(name: re.Match[str], value: str) -> bool:
    """A plain word is one only under a password's name, where it cannot be part of a sentence."""
    if not re.search(r"\w", value) or value.endswith("?"):
        return False
    word, before = (
        value.rstrip(".!:"),
        name.string[max(0, name.start() - 40) : name.start()].lower(),
    )
    if name["pass"] and not (name["assigned"] or "user" in before or "login" in before):
        return False  # one passes an exam, and has a bus pass
    if name["assigned"] and (
        "=" in name["assigned"] or '"' in name["assigned"] or before[-1:] == "_"
    ):
        return True
    if not _IS_WORD(word):
        has_digit = any(map(str.isdigit, word))
        is_count = word.isdigit() and not (name["password"] or name["code"])
        return not is_count and (has_digit or bool(name["assigned"] or name["said"]))
    is_last = name["assigned"] or word != value or _ENDS_CLAUSE(name.string, name.end("value"))
    is_given = name["password"] and (name["assigned"] or (name["said"] or "-")[-1] != "-")
    return bool(is_given and is_last and not _DESCRIBES(word.lower()))


def _card_end(text: str, start: int, end: int) -> int | None:
    """Where a card's number ends, if its digits pass the Luhn check. An expiry date may follow."""
    for stop in range(end, start, -1):
        digits = [int(char) for char in reversed(text[start:stop]) if char.isdigit()]
        is_whole = text[stop - 1].isdigit() and not text[stop : stop + 1].isalnum()
        total = sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])
        if is_whole and 13 <= len(digits) <= 19 and total % 10 == 0:
            is_date = len(digits) > 16 and text[stop : stop + 1] == "/"
            if not is_date:
                return stop
    return None


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _SHAPED(text):
        if end := _card_end(text, *match.span()) if match[0][0].isdigit() else match.end():
            yield match.start(), end
    if not _MAY_NAME_SECRET(text.lower()):
        return
    for match in re.finditer(_PLACED, text, re.IGNORECASE):
        if not (match["before"] and _IS_WORD(match["before"])):
            yield match.span(match.lastgroup or 0)
    for match in re.finditer(_NAMED, text, re.IGNORECASE):
        if _is_secret(match, value := match["value"]):
            if (
                match["password"] and match["said"] and value[0] not in "\"'"
            ):  # any sign may be in it
                value = (
                    text[match.start("value") : match.start("value") + 400].split()[0].rstrip(",;")
                )
            yield match.start("value"), match.start("value") + len(value.rstrip(".") or value)


def secrets_in(text: str) -> set[str]:
    return {text[start:end].strip("\"'") for start, end in _spans(text)}


def masked(text: str, known: Iterable[str] = ()) -> str:
    """The text without its secrets, and without those that are known from elsewhere."""
    pieces, at = [], 0
    for start, end in sorted(_spans(text)):
        pieces += [text[at:start], MASK] if start >= at else []
        at = max(at, end)
    text = "".join([*pieces, text[at:]])
    for secret in (secret for secret in known if len(secret) > 3 and secret in text):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text


def is_secret_field(key: str, record: Mapping[str, Any]) -> bool:
    """By its own name, or by the name beside it: {"name": "DB_PASSWORD", "value": ...}."""
    names = (name for name in record.values() if isinstance(name, str) and len(name) < 60)
    return bool(is_secret_name(key) or (key in ("value", "text") and any(map(_is_name, names))))


def _is_name(text: str) -> bool:
    return " " not in text and bool(is_secret_name(text))


def one_line(text: str) -> str:
    """The start of a text, on one line and without its secrets."""
    words = masked(text[:1000]).split()
    return " ".join(word if word.isprintable() else ascii(word)[1:-1] for word in words)
