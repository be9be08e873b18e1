"""What is plainly a password, a key or a card number. Our own lines never repeat one."""

from __future__ import annotations

import re
from functools import lru_cache

__all__: list[str] = []  # for the library's own use

_SECRET_NAME = (
    r"pass(?:word|wort|wd|phrase|code)|(?<![a-z])(?:pwd|pin|cvv|cvc|ssn|otp)(?![a-z])|secret"
    r"|(?<![\w ])pass(?=[\"']?(?:=|$))|(?-i:[A-Z]_(?:KEY|PASS)\b)"
    r"|(?<!page_)(?<!page)(?<!next_)(?<!next)token(?![a-z])|credential|authorization|cookie"
    r"|(?:api|access|private|license|auth)[ _-]?key|card[ _-]?(?:number|no\b)|security[ _]code"
    r"|contraseña|mot de passe|пароль|密码"
)
is_secret_name = lru_cache(1024)(re.compile(_SECRET_NAME, re.IGNORECASE).search)
_NAMED_SECRET = re.compile(
    rf"((?:{_SECRET_NAME})\w{{0,20}}(?:(?: [\w'-]+){{0,4}} (?:is|ist|es|to)\b:?|[\"'*]*\s?[:=：是])"
    r"\s*(?:bearer |basic )?|bearer |--password |://[^\s/:@]{1,60}:(?=\S{1,80}@)"
    rf"|(?:{_SECRET_NAME}) (?=\S{{0,20}}\d)|curl [^\n]{{0,200}}?-u \S{{1,60}}?:"
    r"|mysql [^\n]{0,200}?-p(?=\S)|sshpass -p ?)"
    r"(?:\"[^\"\n]{1,200}\"|'[^'\n]{1,200}'|(?<=:)[^\s@\"']+(?=@)|[^\s\"',;&()]+(?![^\s\"',;&)]))",
    re.IGNORECASE,
)
_MAY_NAME_SECRET = re.compile(
    r"pass(?:[wpc]|\b)|pwd|pin(?![a-z])|cv[vc]|ssn|otp|secret|security.code|token|credential|cookie"
    r"|authorization|_key|(?:api|access|private|license|auth).?key|card.?n|contras|пароль|密码"
    r"|bearer|://|curl|mysql"
).search
_NAMES_PASSWORD = re.compile("pass|pwd|://|contras|пароль|密码", re.IGNORECASE).search
SECRET_SHAPE = re.compile(
    r"\b(?:[spr]k[-_][\w-]{16,}|(?:gh[opsu]|github_pat|glpat|hf|xox[abp])[-_][\w-]{16,}"
    r"|A[KS]IA[A-Z\d]{12,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,}|[2-6]\d{3}(?:[ -]?\d){9,15}\b)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[^.]*"
)


def _masked_shape(match: re.Match[str]) -> str:
    """A long number is a card's only if it passes the Luhn check."""
    if match[0][0].isdigit():
        digits = [int(char) for char in reversed(match[0]) if char.isdigit()]
        if (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10:
            return match[0]
    return "***"


def masked(text: str) -> str:
    """The text without what is plainly a password, a key or a card number."""
    if _MAY_NAME_SECRET(text.lower()):  # a tenth of the cost of the whole pattern
        text = _NAMED_SECRET.sub(r"\1***", text)
    return SECRET_SHAPE.sub(_masked_shape, text)


def without_credentials(text: str) -> str:
    """As `masked`, for everyday talk: "my favourite cookie is oatmeal" stays as it is."""
    if _MAY_NAME_SECRET(text.lower()):
        text = _NAMED_SECRET.sub(_masked_if_plain, text)
    return SECRET_SHAPE.sub(_masked_shape, text)


def _masked_if_plain(match: re.Match[str]) -> str:
    is_word = re.fullmatch(r"[^\W\d_]{1,15}\W*|\W*", match[0][len(match[1]) :])
    return match[0] if is_word and not _NAMES_PASSWORD(match[1]) else f"{match[1]}***"


def one_line(text: str) -> str:
    """The start of a text, on one line and without its secrets."""
    words = masked(text[:1000]).split()
    return " ".join(word if word.isprintable() else ascii(word)[1:-1] for word in words)
