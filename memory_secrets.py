"""Find and mask passwords, keys and card numbers.

A secret is recognised by its own format, by its position in a command or a phrase, or by the name
before it. The weaker the name, the more the value must look like a secret.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

__all__: list[str] = []  # for the library's own use

MASK = "***"
_SecretSpan = tuple[int, int]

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
# The other languages whose rules the engine detects. These are stems, so any ending may follow.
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
_MAY_NAME_SECRET = re.compile(  # a prefilter, at a tenth of the cost of the full patterns
    r"pass|pw|pin(?![a-z])|pinc|cv[vc]|ssn|otp|secret|security.code|token|cred|cookie|key|phrase"
    r"|authorization|card.?n|bearer|://|curl|mysql|log.?in|sign.?in"
).search
_MAY_NAME_FOREIGN = re.compile(
    r"contrase|senha|passe\b|wort|woord|senord|parol|hasł|hesl|ifre|geheim|pin.?k|code secret"
    r"|confidentiel|segreto|clave|nip\b|[^\x00-\u03ff\u1e00-\u2fff]"
).search


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile on first use, since a hook must start quickly."""
    return re.compile(pattern, re.IGNORECASE)


@lru_cache(1024)
def is_secret_name(text: str) -> bool:
    return bool(_compiled(f"{_SECRET_NAME}|{_FOREIGN_PASSWORD}").search(text))


def is_secret_field(key: str, record: Mapping[str, Any]) -> bool:
    """Judge a field by its key, or by a sibling field: {"name": "DB_PASSWORD", "value": ...}."""
    if key not in ("value", "text"):
        return is_secret_name(key)
    names = (name for name in record.values() if isinstance(name, str) and len(name) < 60)
    return any(" " not in name and is_secret_name(name) for name in names)


# ---- Values -------------------------------------------------------------------------------------

_VALUE = r"""(?P<value>"[^"\n]{1,200}"|'[^'\n]{1,200}'|`[^`\n]{1,200}`|\S{1,400})"""
_IS_WORD = re.compile(r"[^\W\d_]{1,15}(?:-[^\W\d_]{1,15})?").fullmatch
_IS_SOURCE_CODE = re.compile(  # a placeholder or an expression, in a program or a template
    r"(?i:none|null|nil|true|false|undefined|str|string|await|new|password|token|secret)"
    r"|\$\{.*|\$\(.*|\$[A-Z_]+|\{.*|<.*>|\**|[A-Za-z_]+(?:\.[A-Za-z_]+)+|[A-Za-z_.]+[(\[]\D*"
).fullmatch
_DESCRIBES = re.compile(  # words that describe a password, as in "the password is wrong"
    r"\w+ed|wrong|(?:in)?correct|(?:in)?valid|weak|strong|missing|empty|fine|ok|safe|what|this|that"
    r"|long|short|optional|hidden|unknown|same|different"
).fullmatch
_IS_FUNCTION_WORD = re.compile(  # common in a sentence, and rare in a passphrase
    r"the|an?|in|on|at|to|of|for|from|by|with|not|never|always|too|very|so|my|your|it|i|is|but|and"
    r"|only|still|now|being|just|\w+ly"
).fullmatch
_ENDS_CLAUSE = re.compile(r"[ \t]*(?:[\n,;)]|$| and | but )").match
_WORDS_TO_THE_END = re.compile(r"(?:[^\s.,;!?]+[ \t]+){1,30}[^\s.,;!?]+").match


def is_hard_to_guess(value: str) -> bool:
    """Return whether a value is long, mixes letters and digits, and is not source code."""
    is_mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return is_mixed and len(value) >= 8 and not _IS_SOURCE_CODE(value)


def _trimmed(value: str) -> str:
    """Strip the punctuation that belongs to the sentence or the code around a value."""
    if value[0] in "\"'`" and value[-1] == value[0]:
        return value
    value = value.rstrip(".,;\"'`")
    for opening, closing in ("()", "[]", "{}"):
        if value.endswith(closing) and opening not in value:
            return value.rstrip(closing).rstrip("\"'`")
    return value


# ---- By its format, or by its position ----------------------------------------------------------

_KNOWN_FORMATS = (
    r"(?-i:(?<![\w-])(?:[spr]k[-_][\w-]{16,}|(?:gh[opsu]|github_pat|glpat|hf|xox[abp])[-_][\w-]{16,}"
    r"|A[KS]IA[A-Z\d]{12,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})"
    r"|(?<![A-Za-z\d_-])[2-6]\d{3}(?:[ -]?\d){9,18}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-*(?:[\s\\]+[\w+/=:,-]{12,})*"
    r"(?:[^-]{0,40}-----END [A-Z ]*-*)?)"
)
_IS_CARD = re.compile(  # each issuer's first digits, and its length
    r"4\d{15}|(?:5[1-5]|2[2-7]|35)\d{14}|3[47]\d{13}|3[068]\d{12}|6\d{15}(?:\d{3})?"
).fullmatch
_KNOWN_POSITIONS = (
    r"(?:bearer (?=\S*\d|\S{16})|--password |sshpass -p ?|curl [^\n]{0,200}?-u \S{1,60}?:"
    rf"|mysql [^\n]{{0,200}}?-p(?=\S)|login [^\n]{{0,200}}?-p ){_VALUE}"
    r"|://[^\s/:@]{0,60}:(?!\d{1,5}/)(?P<in_url>\S{1,80})@(?=[\w\[])"
    r"|(?<!\S)(?P<before>\S{4,80}) (?:as|is) (?:my|the|our) (?:\w+ )?"
    r"pass(?:word|code|phrase)\b(?! \w)"
    r"|\b(?:log(?:ged)?.?in|sign(?:ed)?.?in|creds|credentials|password)\b"
    r"(?: (?:to|for|on) \S{1,40})?(?::| with| as| is| are| using)+"
    r" [\w.@+-]{2,60}(?: / |[:/](?!/))(?P<paired>[^\s/]{4,80})(?!\S)"
)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number)]
    doubled = [sum(divmod(2 * digit, 10)) for digit in digits[1::2]]
    return sum(digits[::2] + doubled) % 10 == 0


def _card_end(text: str, start: int, end: int) -> int | None:
    """Return the end of the longest valid card number at `start`. An expiry date may follow it."""
    for stop in range(end, start, -1):
        number = re.sub(r"\D", "", text[start:stop])
        is_whole = text[stop - 1].isdigit() and not re.match(r"[A-Za-z\d_/]", text[stop : stop + 1])
        if is_whole and _IS_CARD(number) and _passes_luhn(number):
            return stop
    return None


def _by_format(text: str) -> Iterator[_SecretSpan]:
    for match in _compiled(_KNOWN_FORMATS).finditer(text):
        end = _card_end(text, *match.span()) if match[0][0].isdigit() else match.end()
        if end:
            yield match.start(), end


def _by_position(text: str) -> Iterator[_SecretSpan]:
    for match in _compiled(_KNOWN_POSITIONS).finditer(text):
        group = str(match.lastgroup)
        value = match[group] if group == "in_url" else _trimmed(match[group])
        if group == "before":  # "hunter2 is my password"
            is_secret = not _IS_WORD(value)
        elif group == "paired":  # "log in with ana / hunter2"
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
_FOREIGN_IS = (
    r"[:=：是为為はが]|[는은]|\b(?:ist?|lautet|est?|[éè]|är|to|je|это|هي|היא|คือ)\b| [—–-] "
)
_ASCII_RUN = re.compile(r"[!-~]+")


class _NamedValue:
    """A match of `_NAMED`: an English name for a secret, and the value after it."""

    def __init__(self, match: re.Match[str]) -> None:
        self.match = match
        self.text = match.string
        self.start = match.start("value")
        self.before = self.text[max(0, match.start() - 40) : match.start()].lower()
        self.value = _trimmed(match["value"])
        if self.before.endswith(("?", "&")):  # in a URL's query
            self.value = self.value.partition("&")[0]
        self.bare = self.value.strip("\"'`")
        self.operator = match["assigned"] or ""  # such as ":" or "="
        self.verb = match["said"] or ""  # such as " is" or " for the router was"
        self.is_linked = bool(self.operator or self.verb)
        self.is_env_variable = bool(
            self.operator and match[0][0].isupper() and self.before.endswith("_")
        )

    def secret(self) -> str:
        """Return the secret at `start`, or "" if there is none."""
        return self._passphrase() or (self.value if self._is_secret() else "")

    def _passphrase(self) -> str:
        """Return the words up to the end of the clause, unless they read as a sentence."""
        phrase = _WORDS_TO_THE_END(self.text, self.start)
        if not phrase or not self.is_linked or phrase[0][0] in "\"'`":
            return ""
        words = phrase[0].lower().split()
        has_function_word = any(map(_IS_FUNCTION_WORD, words))
        if self.match["phrase"]:
            is_sentence = _IS_FUNCTION_WORD(words[0]) or (
                _DESCRIBES(words[0]) and has_function_word
            )
            return "" if is_sentence else phrase[0]
        is_plain = all(map(_IS_WORD, words)) and not has_function_word
        return phrase[0] if self.match["password"] and len(words) > 2 and is_plain else ""

    def _is_secret(self) -> bool:
        if (
            not re.search(r"\w", self.bare)
            or self.value.endswith("?")
            or _IS_SOURCE_CODE(self.bare)
        ):
            return False
        if self.match["code"]:
            return self._is_numeric_code(self.match["code"])
        if self.match["password"] or self.match["phrase"] or self.match["key"]:
            return self._is_secret_after_strong_name()
        return self._is_secret_after_weak_name()

    def _is_numeric_code(self, name: str) -> bool:
        if name == "pin" and not self.is_linked and not self.before.endswith("my "):
            return False  # a pin on a circuit board
        if self.verb.endswith(" to") and not self.before.endswith(("my ", "the ")):
            return False  # pinning a version
        min_digits = 4 if name.lower() == "pin" else 3
        return bool(re.fullmatch(rf"[\d-]{{{min_digits},11}}!?", self.bare))

    def _is_secret_after_weak_name(self) -> bool:
        bare = self.bare
        if self.match[0].lower().startswith("pass"):
            is_login = "user" in self.before or "login" in self.before
            if not self.operator and not is_login:
                return False  # passing an exam, or a bus pass
            if is_login and not _IS_WORD(bare):
                return True
        if self.operator and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{5,}", bare):
            return True
        is_long = len(bare) >= 16 and self.is_linked and not re.fullmatch(r"[A-Za-z_./-]+", bare)
        return self.is_env_variable or is_long or is_hard_to_guess(bare)

    def _is_secret_after_strong_name(self) -> bool:
        bare = self.bare
        is_quoted = bare != self.value
        if self.is_env_variable or "=" in self.operator or (self.is_linked and is_quoted):
            return True
        if not _IS_WORD(bare.rstrip("!:")):
            if self.match["key"] and bare.isdigit():
                return False  # a count
            return self.is_linked or (any(map(str.isdigit, bare)) and len(bare) > 3)
        # An ordinary word counts only as a password that is stated and that ends its clause.
        if self.match["key"] or not self.is_linked or self.verb.endswith("-"):
            return False
        end = self.start + len(self.value)
        ends_sentence = self.text.startswith(".", end) or self.value.endswith("!")
        is_last = self.operator or ends_sentence or _ENDS_CLAUSE(self.text, end)
        return bool(is_last) and not _DESCRIBES(bare.lower())


def _by_name(text: str) -> Iterator[_SecretSpan]:
    for named in map(_NamedValue, _compiled(_NAMED).finditer(text)):
        secret = named.secret()
        if secret:
            yield named.start, named.start + len(secret)


def _by_foreign_name(text: str) -> Iterator[_SecretSpan]:
    """Mask the first ASCII run soon after the name that has digits, or that follows "is"."""
    names = rf"(?P<password>{_FOREIGN_PASSWORD})|{_FOREIGN_CODE}|(?-i:PIN)"
    for name in _compiled(names).finditer(text):
        sentence = re.split(r"[.!?]\s|[\n。？]", text[name.end() : name.end() + 200])[0]
        for run in _ASCII_RUN.finditer(sentence):
            untrimmed = run[0].lstrip(":=")
            value = _trimmed(untrimmed or ".")
            offset = run.end() - len(untrimmed)
            between = sentence[:offset]
            if offset > 40 or len(between.split()) > 5:
                break
            is_number = re.fullmatch(r"\d{4,8}", value)
            is_mixed = len(value) > 5 and any(map(str.isdigit, value)) and value[0] != "("
            follows_is = _compiled(rf"(?:{_FOREIGN_IS})\s*$").search(between)
            is_last = not re.search(r"[A-Za-z]", sentence[offset + len(value) :])
            is_stated_word = follows_is and is_last and len(value) > 3
            if is_number or (name["password"] and (is_mixed or is_stated_word)):
                start = name.end() + offset
                whole = _ASCII_RUN.match(text, start)  # the split at a "!" may have shortened it
                yield start, start + len(_trimmed(whole[0] if whole else value))
                break


# ---- Masking ------------------------------------------------------------------------------------


def _secret_spans(text: str) -> Iterator[_SecretSpan]:
    yield from _by_format(text)
    lower = text.lower()
    if "PIN" in text or _MAY_NAME_FOREIGN(lower):
        yield from _by_foreign_name(text)
    if _MAY_NAME_SECRET(lower):
        yield from _by_position(text)
        yield from _by_name(text)


def secrets_in(text: str) -> set[str]:
    return {text[start:end].strip("\"'`") for start, end in _secret_spans(text)}


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Replace each secret with `MASK`, along with any `known` secret that the text repeats."""
    pieces = []
    at = 0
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
    """Return the start of a text on one line, with secrets masked and control codes escaped."""
    words = masked(text[:1000]).split()
    return " ".join(word if word.isprintable() else ascii(word)[1:-1] for word in words)
