"""Find and mask what is plainly a password, a key or a card number.

A secret is known by its own shape, by its place in a command, or by the name before it. The weaker
the name, the more the value must look like a secret.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

__all__: list[str] = []  # for the library's own use

MASK = "***"
_Where = tuple[int, int]

# ---- Names --------------------------------------------------------------------------------------

_PHRASE_NAME = r"pass ?phrase|(?:seed|recovery|secret) phrase"
_PASSWORD_NAME = r"pass(?:word|wd|code)|(?<![a-z])pwd?|(?<=_)pass"
_CODE_NAME = r"(?<![a-z])(?:pin(?:[ _-]?(?:code|number))?|cv[vc]|ssn|otp)|security[ _]code"
_KEY_NAME = r"secret|(?:api|access|private|secret|license|auth)[ _-]?key|(?-i:[A-Z]_KEY)"
_WEAK_NAME = (
    r"(?<!page_)(?<!page)(?<!next_)(?<!next)token|credentials?|authorization|cookie|(?<![a-z])pass"
    r"|card[ _-]?(?:number|no)"
)
_SECRET_NAME = (
    rf"(?:(?P<phrase>{_PHRASE_NAME})|(?P<password>{_PASSWORD_NAME})|(?P<code>{_CODE_NAME})"
    rf"|(?P<key>{_KEY_NAME})|{_WEAK_NAME})(?![a-z]|_(?:count|limit|type))"
)
# In the other languages whose rules the engine knows. These are stems, so any ending may follow.
_FOREIGN_PASSWORD = (
    r"contrase[ñn]a|senha|palavra.passe|mot de passe|passwort|kennwort|wachtwoord|lösenord"
    r"|parola d.(?:ordine|accesso)|парол|hasł[oae]|\bhesl[oae]|[şs]ifre|\bparola(?:m|sı|mız)\b"
    r"|密[码碼]|口令|パスワード|暗証番号|비밀 ?번호|비번|암호|패스워드|पासवर्ड|รหัสผ่าน"
    r"|كلم[ةه] (?:ال)?(?:مرور|سر)|رمز عبور|گذرواژه|پسورد|סיסמ"
)
_FOREIGN_CODE = (
    r"geheim(?:zahl|nummer)|pin.?(?:kod|kód)|code (?:secret|confidentiel)|codice segreto|\bclave\b"
    r"|\bnip\b|\bп[иі]н\b|暗証|핀 ?번호|पिन|รหัส|الرقم السري|رمز|קוד ה?סודי"
)
_MAY_NAME_SECRET = re.compile(  # a tenth of the cost of the patterns that it guards
    r"pass|pw|pin(?![a-z])|pinc|cv[vc]|ssn|otp|secret|security.code|token|cred|cookie|key|phrase"
    r"|authorization|card.?n|bearer|://|curl|mysql|log.?in|sign.?in"
).search
_MAY_NAME_FOREIGN = re.compile(
    r"contrase|senha|passe\b|wort|woord|senord|parol|hasł|hesl|ifre|geheim|pin.?k|code secret"
    r"|confidentiel|segreto|clave|nip\b|[^\x00-\u03ff\u1e00-\u2fff]"
).search


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """When first needed, since a hook's start must be quick."""
    return re.compile(pattern, re.IGNORECASE)


@lru_cache(1024)
def is_secret_name(text: str) -> bool:
    return bool(_compiled(f"{_SECRET_NAME}|{_FOREIGN_PASSWORD}").search(text))


def is_secret_field(key: str, record: Mapping[str, Any]) -> bool:
    """By its own name, or by the name beside it: {"name": "DB_PASSWORD", "value": ...}."""
    if key not in ("value", "text"):
        return is_secret_name(key)
    names = (name for name in record.values() if isinstance(name, str) and len(name) < 60)
    return any(" " not in name and is_secret_name(name) for name in names)


# ---- Values -------------------------------------------------------------------------------------

_VALUE = r"""(?P<value>"[^"\n]{1,200}"|'[^'\n]{1,200}'|`[^`\n]{1,200}`|\S{1,400})"""
_IS_WORD = re.compile(r"[^\W\d_]{1,15}(?:-[^\W\d_]{1,15})?").fullmatch
_IS_SOURCE_CODE = re.compile(  # what stands where a secret would, in a program or a template
    r"(?i:none|null|nil|true|false|undefined|str|string|await|new|password|token|secret)"
    r"|\$\{.*|\$\(.*|\$[A-Z_]+|\{.*|<.*>|\**|[A-Za-z_]+(?:\.[A-Za-z_]+)+|[A-Za-z_.]+[(\[]\D*"
).fullmatch
_DESCRIBES = re.compile(  # what one says of a password, and does not choose as one
    r"\w+ed|wrong|(?:in)?correct|(?:in)?valid|weak|strong|missing|empty|fine|ok|safe|what|this|that"
    r"|long|short|optional|hidden|unknown|same|different"
).fullmatch
_JOINS_WORDS = re.compile(  # a sentence has such words, and a passphrase seldom does
    r"the|an?|in|on|at|to|of|for|from|by|with|not|never|always|too|very|so|my|your|it|i|is|but|and"
    r"|only|still|now|being|just|\w+ly"
).fullmatch
_ENDS_CLAUSE = re.compile(r"[ \t]*(?:[\n,;)]|$| and | but )").match
_WORDS_TO_THE_END = re.compile(r"(?:[^\s.,;!?]+[ \t]+){1,30}[^\s.,;!?]+").match


def is_hard_to_guess(value: str) -> bool:
    """Whether it could not be a word, a number or a name in a program."""
    is_mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return is_mixed and len(value) >= 8 and not _IS_SOURCE_CODE(value)


def _trimmed(value: str) -> str:
    """Without the punctuation of the sentence or the code around it."""
    if value[0] in "\"'`" and value[-1] == value[0]:
        return value
    value = value.rstrip(".,;\"'`")
    for opening, closing in ("()", "[]", "{}"):
        if value.endswith(closing) and opening not in value:
            return value.rstrip(closing).rstrip("\"'`")
    return value


# ---- By its shape, or its place in a command ----------------------------------------------------

_SHAPED = (
    r"(?-i:(?<![\w-])(?:[spr]k[-_][\w-]{16,}|(?:gh[opsu]|github_pat|glpat|hf|xox[abp])[-_][\w-]{16,}"
    r"|A[KS]IA[A-Z\d]{12,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})"
    r"|(?<![A-Za-z\d_-])[2-6]\d{3}(?:[ -]?\d){9,18}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-*(?:[\s\\]+[\w+/=:,-]{12,})*"
    r"(?:[^-]{0,40}-----END [A-Z ]*-*)?)"
)
_IS_CARD = re.compile(  # each issuer's first digits, and its length
    r"4\d{15}|(?:5[1-5]|2[2-7]|35)\d{14}|3[47]\d{13}|3[068]\d{12}|6\d{15}(?:\d{3})?"
).fullmatch
_PLACED = (
    r"(?:bearer (?=\S*\d|\S{16})|--password |sshpass -p ?|curl [^\n]{0,200}?-u \S{1,60}?:"
    rf"|mysql [^\n]{{0,200}}?-p(?=\S)|login [^\n]{{0,200}}?-p ){_VALUE}"
    r"|://[^\s/:@]{0,60}:(?!\d{1,5}/)(?P<inner>\S{1,80})@(?=[\w\[])"
    r"|(?<!\S)(?P<before>\S{4,80}) (?:as|is) (?:my|the|our) (?:\w+ )?"
    r"pass(?:word|code|phrase)\b(?! \w)"
    r"|\b(?:log(?:ged)?.?in|sign(?:ed)?.?in|creds|credentials|password)\b"
    r"(?: (?:to|for|on) \S{1,40})?(?::| with| as| is| are| using)+"
    r" [\w.@+-]{2,60}(?: / |[:/](?!/))(?P<paired>[^\s/]{4,80})(?!\S)"
)


def _card_end(text: str, start: int, end: int) -> int | None:
    """Where a card's number ends, if its digits pass the Luhn check. An expiry date may follow."""
    for stop in range(end, start, -1):
        number = re.sub(r"\D", "", text[start:stop])
        is_whole = text[stop - 1].isdigit() and not re.match(r"[A-Za-z\d_/]", text[stop : stop + 1])
        if is_whole and _IS_CARD(number):
            digits = [int(digit) for digit in reversed(number)]
            total = sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])
            if total % 10 == 0:
                return stop
    return None


def _by_shape(text: str) -> Iterator[_Where]:
    for match in _compiled(_SHAPED).finditer(text):
        end = _card_end(text, *match.span()) if match[0][0].isdigit() else match.end()
        if end:
            yield match.start(), end


def _by_place(text: str) -> Iterator[_Where]:
    for match in _compiled(_PLACED).finditer(text):
        group = str(match.lastgroup)
        value = match[group] if group == "inner" else _trimmed(match[group])
        if group == "before":
            is_secret = not _IS_WORD(value)
        elif group == "paired":
            is_secret = " / " in match[0] or is_hard_to_guess(value) or "creds" in match[0].lower()
        else:
            is_secret = not _IS_SOURCE_CODE(value)
        if is_secret:
            yield match.start(group), match.start(group) + len(value)


# ---- By the name before it ----------------------------------------------------------------------

_NAMED = (
    rf"""{_SECRET_NAME}(?:_\w{{1,20}})?(?:(?P<assigned>["'*]*\s?[:=：是]\**(?!=))|(?P<said>"""
    r"(?: (?:for|to|on|of)(?: [\w'.-]+){1,3}?)?"
    r"(?: (?:is|was|to|ist|lautet|es|est|[éè]|är|je|-)|'s):?(?: now| still)?)?"
    rf"(?=\s))\s*(?:bearer |basic )?(?={_VALUE})"
)
_SAYS = r"[:=：是为為はが]|[는은]|\b(?:ist?|lautet|est?|[éè]|är|to|je|это|هي|היא|คือ)\b| [—–-] "
_ASCII_RUN = re.compile(r"[!-~]+").finditer


def _is_secret(name: re.Match[str], value: str) -> bool:
    """Whether the value after an English name is one."""
    bare = value.strip("\"'`")
    if not re.search(r"\w", bare) or value.endswith("?") or _IS_SOURCE_CODE(bare):
        return False
    is_linked = bool(name["assigned"] or name["said"])
    before = name.string[max(0, name.start() - 40) : name.start()].lower()
    if name["code"]:  # one also pins a version, and wires a board's pin
        is_named = is_linked or name["code"] != "pin" or before.endswith("my ")
        least = 4 if name["code"].lower() == "pin" else 3
        is_pinned_to = (name["said"] or "").endswith(" to") and not before.endswith(("my ", "the "))
        is_number = bool(re.fullmatch(rf"[\d-]{{{least},11}}!?", bare))
        return is_number and is_named and not is_pinned_to
    is_setting = bool(name["assigned"]) and (name[0][0].isupper() and before[-1:] == "_")
    if not (name["password"] or name["phrase"] or name["key"]):
        is_login = name[0].lower().startswith("pass") and ("user" in before or "login" in before)
        if name[0].lower().startswith("pass") and not (name["assigned"] or is_login):
            return False  # one passes an exam, and has a bus pass
        if is_login and not _IS_WORD(bare):
            return True
        if name["assigned"] and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{5,}", bare):
            return True
        is_long = len(bare) >= 16 and is_linked and not re.fullmatch(r"[A-Za-z_./-]+", bare)
        return is_setting or is_long or is_hard_to_guess(bare)
    if is_setting or "=" in (name["assigned"] or "") or (is_linked and bare != value):
        return True
    if not _IS_WORD(bare.rstrip("!:")):
        is_count = bare.isdigit() and bool(name["key"])
        return not is_count and (is_linked or (any(map(str.isdigit, bare)) and len(bare) > 3))
    end = name.start("value") + len(value)
    is_last = name["assigned"] or name.string[end : end + 1] == "." or value[-1] == "!"
    is_given = not name["key"] and is_linked and not (name["said"] or "").endswith("-")
    is_alone = is_last or _ENDS_CLAUSE(name.string, end)
    return bool(is_given and is_alone and not _DESCRIBES(bare.lower()))


def _phrase_after(name: re.Match[str]) -> str:
    """The words up to the end of the sentence, if they are no sentence's own."""
    found = _WORDS_TO_THE_END(name.string, name.start("value"))
    if not (found and (name["assigned"] or name["said"])) or found[0][0] in "\"'`":
        return ""
    words = found[0].lower().split()
    if name["phrase"]:
        is_sentence = _DESCRIBES(words[0]) and any(map(_JOINS_WORDS, words))
        return "" if is_sentence or _JOINS_WORDS(words[0]) else found[0]
    is_plain = all(map(_IS_WORD, words)) and not any(map(_JOINS_WORDS, words))
    return found[0] if name["password"] and len(words) > 2 and is_plain else ""


def _by_name(text: str) -> Iterator[_Where]:
    for name in _compiled(_NAMED).finditer(text):
        value = _trimmed(name["value"])
        if text[name.start() - 1 : name.start()] in ("?", "&"):  # in a URL's query
            value = value.partition("&")[0]
        secret = _phrase_after(name) or (value if _is_secret(name, value) else "")
        if secret:
            yield name.start("value"), name.start("value") + len(secret)


def _by_foreign_name(text: str) -> Iterator[_Where]:
    """We know no grammar there: it is the first run nearby that is no word, or a last word."""
    names = rf"(?P<password>{_FOREIGN_PASSWORD})|{_FOREIGN_CODE}|(?-i:PIN)"
    for name in _compiled(names).finditer(text):
        near = re.split(r"[.!?]\s|[\n。？]", text[name.end() : name.end() + 200])[0]
        for run in _ASCII_RUN(near):
            value = _trimmed(run[0].lstrip(":=") or ".")
            start = run.end() - len(run[0].lstrip(":="))
            if start > 40 or len(near[:start].split()) > 5:
                break
            is_number = bool(re.fullmatch(r"\d{4,8}", value))
            is_mixed = len(value) > 5 and any(map(str.isdigit, value)) and value[0] != "("
            is_said = _compiled(rf"(?:{_SAYS})\s*$").search(near[:start])
            is_last = not re.search(r"[A-Za-z]", near[start + len(value) :])
            is_word = is_said and is_last and len(value) > 3
            if is_number or (name["password"] and (is_mixed or is_word)):
                start += name.end()
                whole = re.match(r"[!-~]+", text[start:])  # the cut at a "!" may have shortened it
                yield start, start + len(_trimmed(whole[0] if whole else value))
                break


# ---- Masking ------------------------------------------------------------------------------------


def _secret_spans(text: str) -> Iterator[_Where]:
    yield from _by_shape(text)
    lower = text.lower()
    if "PIN" in text or _MAY_NAME_FOREIGN(lower):
        yield from _by_foreign_name(text)
    if _MAY_NAME_SECRET(lower):
        yield from _by_place(text)
        yield from _by_name(text)


def secrets_in(text: str) -> set[str]:
    return {text[start:end].strip("\"'`") for start, end in _secret_spans(text)}


def masked(text: str, known: Iterable[str] = ()) -> str:
    """The text without its secrets, and without those that are known from elsewhere."""
    pieces, at = [], 0
    for start, end in sorted(_secret_spans(text)):
        if start >= at:
            pieces += [text[at:start], MASK]
        at = max(at, end)
    text = "".join([*pieces, text[at:]])
    repeated = (secret for secret in known if len(secret) > 3 and secret in text)
    for secret in sorted(repeated, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z\d]){re.escape(secret)}(?![A-Za-z\d])", MASK, text)
    return text


def one_line(text: str) -> str:
    """The start of a text, on one line and without its secrets."""
    words = masked(text[:1000]).split()
    return " ".join(word if word.isprintable() else ascii(word)[1:-1] for word in words)
