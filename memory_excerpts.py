"""Say a message in fewer tokens, truthfully.

An excerpt is the source's own lines or records, around marks that say how much is missing. A ghost
is one line in our words: a call with its outcome, a reply's first and last words, or values under
the name of their record. Everything here depends on one group alone, so it can be cached.
"""

from __future__ import annotations

import json
import math
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import chain, groupby, islice
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from memory_messages import MESSAGE_TOKENS, Entry, Part, Path, arguments_parts, size
from memory_messages_copies import MAX_DEPTH, dump
from memory_messages_groups import Group, Place
from memory_messages_meter import Meter
from memory_messages_order import repaired

__all__: list[str] = []  # for the library's own use

RECALL_TOOL = "recall_history"
RECALLED = "[recalled"  # how each of its answers opens
SUMMARY = "summary of earlier messages:"
CHANGED_SINCE = " (may have changed since)"
SCAN_LIMIT = 60_000  # characters of one text that are searched for values, or indexed
_PARSE_LIMIT = 300_000  # a longer text is not read as JSON, which takes ten times its size

# ---- JSON, with its numbers as they were written -----------------------------------------------


class _Number(str):
    """So that 19.90 does not become 19.9."""


_decode = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number).decode


def parsed(text: str, limit: float = _PARSE_LIMIT) -> Any:
    """The object or list that a text holds, or None."""
    if len(text) > limit or text[:40].lstrip()[:1] not in ("{", "["):
        return None
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return None


def _json(data: Any) -> str:
    if isinstance(data, dict):
        return "{" + ", ".join(f"{dump(key)}: {_json(inner)}" for key, inner in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(map(_json, data)) + "]"
    return data if isinstance(data, _Number) else dump(data)


# ---- Secrets, which our own lines never repeat -------------------------------------------------

_SECRET_NAME = (
    r"pass(?:word|wort|wd|phrase|code)|(?<![a-z])(?:pwd|pin|cvv|cvc|ssn|otp)(?![a-z])|secret"
    r"|(?<![\w ])pass(?=[\"']?(?:=|$))|(?-i:[A-Z]_(?:KEY|PASS)\b)"
    r"|(?<!page_)(?<!page)(?<!next_)(?<!next)token(?![a-z])|credential|authorization|cookie"
    r"|(?:api|access|private|license|auth)[ _-]?key|card[ _-]?(?:number|no\b)|security[ _]code"
    r"|contraseña|mot de passe|пароль|密码"
)
_is_secret_name = lru_cache(1024)(re.compile(_SECRET_NAME, re.IGNORECASE).search)
_NAMED_SECRET = re.compile(
    rf"((?:{_SECRET_NAME})\w{{0,20}}(?:(?: [\w'-]+){{0,4}} (?:is|ist|es|to)\b:?|[\"'*]*\s?[:=：是])"
    r"\s*(?:bearer |basic )?|bearer |--password |://[^\s/:@]{1,60}:(?=\S{1,80}@)"
    rf"|(?:{_SECRET_NAME}) (?=\S{{0,20}}\d)|curl [^\n]{{0,200}}?-u \S{{1,60}}?:"
    r"|mysql [^\n]{0,200}?-p(?=\S)|sshpass -p ?)"
    r"(?:\"[^\"\n]{1,200}\"|'[^'\n]{1,200}'|(?<=:)[^\s@\"']+(?=@)|[^\s\"',;&()]+(?![^\s\"',;&)]))",
    re.IGNORECASE,
)
_MAY_NAME_SECRET = re.compile(
    "pass|pwd|pin|cv[vc]|ssn|otp|sec|token|cred|auth|cookie|key|card|contras|пароль|密码"
    "|bearer|://|curl|mysql"
).search
_SECRET_SHAPE = re.compile(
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
    return _SECRET_SHAPE.sub(_masked_shape, text)


# ---- Values, each with its owner ---------------------------------------------------------------

_MAX_FACTS = 500  # from one text


class Fact(NamedTuple):
    """A value, and how to show it: `record{key=text}`, or with no key, as a bare mention."""

    value: str
    key: str = ""
    text: str = ""  # the value with its unit, or all of a short list; empty if `record` shows it
    record: str = ""

    @property
    def is_bare(self) -> bool:
        return not (self.key or self.record)

    @property
    def is_identifier(self) -> bool:
        names_record = bool(self.record) and not self.text
        return names_record or bool(_IS_ID(self.value) or (self.key and _ID_FIELD(self.key)))


_ID_FIELD = re.compile(r"(?:^|[_.])ids?$|[a-z]I[dD]s?$").search
_LETTER = "0-9A-Za-z_À-ɏ"
_CURRENCY = "$€£¥₹"
_VALUE = re.compile(
    rf"(?<![{_LETTER}])(?<![A-Za-z]')(?![A-Z]?[a-z]+(?![./@:+'-]{{0,3}}[{_LETTER}])|[A-Za-z]+'[a-z])(?:"
    rf"(?<![.,/-])(?:\((?=[{_CURRENCY}]?[\d.,]+\))|[-+−]?(?:[{_CURRENCY}] ?-?)?)"  # a quantity
    rf"\d+(?:[.,:/'-]\d+|[ \xa0\u202f]\d{{3,4}}(?!\d))*(?![{_LETTER}]|[./@:-][{_LETTER}])"
    rf"|(?:[~.$@#/]{{1,9}}|[A-Z]:\\)?[{_LETTER}](?:[{_LETTER}]|[./@:+%\\~-]+(?=[{_LETTER}]))+)"
)
_MAY_HOLD_VALUE = re.compile(r"[\d_/@\\]|\.\w|[A-Za-z][A-Z]").search  # most chat does not
_IS_TELLING = re.compile(r"[\d_/.@\\]|[a-z][A-Z]|^[A-Z]{3,6}$").search
_IS_FURNITURE = re.compile(
    r"\d\d:\d\d:\d\d\S*|TRACE|DEBUG|INFO|WARN|ERROR|e\.g|i\.e|[\w+/]{40,}=*(?<![/a-z]{4})"
).fullmatch
_IS_QUANTITY = re.compile(rf"[-+−({_CURRENCY} ]*\d[\d.,:/'\s-]*").fullmatch
_IS_ID = re.compile(
    r"(?![\d.]+[a-zA-Z]{1,3}$)(?=.*\d)(?=.*[A-Za-z])[\w.-]{3,60}|[A-Z]{6}"
).fullmatch
_LABEL = re.compile(
    r"(?:([^\W\d]\w*(?:'s)?) )?([^\W\d]\w*)([*\"'`]*(?: is\b| was\b| of\b| ?[:=：])[ *\"'`#]*| )$"
).search
_UNIT = re.compile(
    rf"\)|(?: ?[%{_CURRENCY}°][CF]?| (?:thousand|[mb]illion|trillion)\b)*"
    r"(?: (?!(?:and|or|but|to|in|on|at|for|with|from|of|is|was|are|if|as|by|the|an?|so|that|per)\b)"
    r"[^\W\d_]{1,12}(?:/[^\W\d_]{1,8})?(?![\w=:]))?(?: per [^\W\d_]{1,12})*"
).match
_FIELD = re.compile(  # a line of the form "Label: value"
    r"^[ \t*•-]*([^\W\d]\w*(?: [^\W\d]\w*){0,2})\**[:：]\** *(\S[^\n]{0,60}?)[ ,.\r]*$",
    re.MULTILINE,
)
_IS_FIELD_VALUE = re.compile(r"(?=.*\d)(?!.*(?:[:,] |[;={}\"'`]|\w\(|(?:\b[^\W\d]+\b.*){3}))").match
_RUNS_ON = re.compile(r" \(?\d| ?(?:[-–—]|to) ?\W?\d").match
_ENDS_A_DATE = re.compile(r"\b\d\d?(?:st|nd|rd|th|\.)? [^\W\d]+ $").search
_IS_JUST_AFTER = re.compile(r"[\w.-]+\W*?(?: (?!and\b|or\b)[^\W\d]+){0,3}[^\w,]*").fullmatch
_DENIES = re.compile(r"\b(?:not|never|no|instead|than|if|unless)\b|n['’]t\b", re.IGNORECASE).search
_SENTENCE_START = re.compile(r".*(?:[.!?;] |\n)", re.DOTALL).match
_NO_LABEL = frozenset("a an and the my your our is it s to of on in for with at or from be".split())
_IS_SHORT = re.compile(
    r"[^\s\[\]{}]{1,160}|(?=.{,40}$)(?:\d\S* )?[^\s,=]+(?: [^\s,=]+){1,2}"
).fullmatch
_IS_PROSE = re.compile(  # a sentence can be written without spaces, too
    r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]{7}|[。，！？：\[\]{}\x00-\x1f\x7f-\x9f\u200b-\u200f]"
    r"|: |^[A-Za-z]+(?:[^A-Za-z\d/][A-Za-z]+){6}"
).search
_IS_KEY = re.compile(r"[\w.$@/#-]{1,60}(?: [\w.-]{1,20}){0,2}").fullmatch
_CARRIERS = frozenset(("value", "Value", "text", "data"))
_NAMES_A_RECORD = re.compile(r"(?:^|[_-])(?:id|number|name|sku|code|key|path)$|[a-z]I[dD]$").search


def is_short(text: str) -> bool:
    """Whether a text is a value that our lines may quote, and not somebody's words."""
    return bool(_IS_SHORT(text)) and not _IS_PROSE(text)


def _label(lead: str) -> tuple[str, bool]:
    """The key that the words before a value give it, and whether a sign joins the two."""
    label = _LABEL(lead)
    if not label or _DENIES(lead):
        return "", False
    words = [
        word.lower() for word in label.groups("")[:2] if word.isalpha() or set("_'") & set(word)
    ]
    key = label[2] if "=" in label[3] else "_".join(w for w in words if w not in _NO_LABEL)
    return (key if len(key) <= 40 and not _IS_PROSE(key) else ""), label[3] != " "


class _Scan:
    """Collects the identifiers, paths and quantities in prose or code.

    A quantity means nothing without its label, and belongs to an identifier just before it.
    With no such owner, it is left out if the sentence or the text may be about several things.
    """

    def __init__(self, text: str, labels: bool) -> None:
        self._text, self._labels = text[:SCAN_LIMIT], labels
        self._found: dict[str, Fact | None] = {}
        self._owner = (-1, "")  # the last identifier, and where it stands
        self._is_about_several = False
        at = 0
        for line in self._fields() if labels else ():
            self._read(at, line.start())
            key, value = line[1].lower().replace(" ", "_"), line[2]
            self._found.setdefault(value, Fact(value.lstrip(_CURRENCY), key, value))
            at = line.end()
        self._read(at, len(self._text))

    def facts(self) -> list[Fact]:
        facts = [fact for fact in self._found.values() if fact][:_MAX_FACTS]
        meanings = Counter([(fact.record, fact.key) for fact in facts if fact.key])
        if self._is_about_several:
            meanings.update([("", key) for record, key in meanings if not record])
        unsure = {place for place, count in meanings.items() if count > 1}
        checked = (_unlabelled(f) if (f.record, f.key) in unsure else f for f in facts)
        return [fact for fact in checked if fact]

    def _fields(self) -> list[re.Match[str]]:
        """The lines that hold one value whole, such as a phone number with its spaces."""
        lines = list(_FIELD.finditer(self._text)) if ":" in self._text else []
        self._is_about_several = len({line[1] for line in lines}) < len(lines)
        valued = (line for line in lines if _IS_FIELD_VALUE(line[2]) and line[2].isprintable())
        return [line for line in valued if not _IS_PROSE(line[0].replace(": ", "="))]

    def _read(self, start: int, stop: int) -> None:
        found = self._found
        for match in _VALUE.finditer(self._text, start, stop):
            value = match[0]
            if value not in found:
                if len(found) > 3 * _MAX_FACTS or match.end() == SCAN_LIMIT:
                    return
                found[value] = self._fact(value, *match.span())
            if self._labels and found[value] and _IS_ID(value):
                self._owner = (match.start(), value)

    def _fact(self, value: str, start: int, end: int) -> Fact | None:
        text = self._text
        if not 2 < len(value) <= 160 or not _IS_TELLING(value) or _IS_FURNITURE(value):
            return None
        if _IS_PROSE(value) or ("://" in value and text[end : end + 1] in ("?", "&", "#")):
            return None
        if _IS_QUANTITY(value):
            return self._quantity(value, start, end) if self._labels else None
        if self._labels and (_IS_ID(value) or "@" in value or text[start - 1 : start] == "="):
            key, is_joined = _label(self._lead(start))
            return Fact(value, key if is_joined and not _RUNS_ON(text, end) else "", value)
        return Fact(value, "", value)

    def _quantity(self, value: str, start: int, end: int) -> Fact | None:
        lead, unit = self._lead(start), _UNIT(self._text, end)
        key, is_joined = _label(lead)
        if not (key and unit) or _RUNS_ON(self._text, end) or _ENDS_A_DATE(lead):
            return None
        if unit[0] and (_RUNS_ON(self._text, unit.end()) or unit[0] == f" {key}"):
            return None
        if not (is_joined or unit[0] or len(value) > 3):  # "secure 9-5" is no field
            return None
        place, owner = self._owner
        record = owner if place >= start - len(lead) else ""
        if record and not _IS_JUST_AFTER(self._text[place:start]):
            return None
        return Fact(value.lstrip(f"{_CURRENCY}("), key, value + unit[0], record)

    def _lead(self, start: int) -> str:
        """The last words before a place, within its sentence."""
        lead = self._text[max(0, start - 60) : start]
        sentence = _SENTENCE_START(lead)
        return lead[sentence.end() :] if sentence else lead


def _unlabelled(fact: Fact) -> Fact | None:
    """An identifier stands for itself, and a quantity does not."""
    is_name = " " not in fact.text and not _IS_QUANTITY(fact.text)
    return Fact(fact.value, "", fact.text) if is_name else None


def scan(text: str, labels: bool = True) -> list[Fact]:
    return _Scan(text, labels).facts() if _MAY_HOLD_VALUE(text, 0, SCAN_LIMIT) else []


def _record_names(items: list[Any]) -> list[str]:
    """Name the records of a list by a field that tells them apart, or else by their places."""
    first = items[0] if isinstance(items[0], dict) else {}
    for key, value in first.items():
        if isinstance(value, str) and (_NAMES_A_RECORD(key) or _IS_ID(value)):
            names = [item.get(key) if isinstance(item, dict) else None for item in items]
            texts = [name for name in names if isinstance(name, str) and is_short(name)]
            if len(set(texts)) == len(items) and not _is_secret_name(key):
                return [f"{key}={n}" if isinstance(n, _Number) else n for n in texts]
    return [str(i) for i in range(len(items))]


class _Walk:
    """Collects the values of a JSON text, each under its path."""

    def __init__(self, data: Any, labels: bool = True) -> None:
        self.facts: list[Fact] = []
        self._labels = labels
        self._visit(data, "", "", 0)

    def _visit(self, data: Any, record: str, key: str, depth: int) -> None:
        if isinstance(data, str):
            self._visit_text(data.strip(), record, key)
        elif isinstance(data, bool):
            self.facts.append(Fact("", key, dump(data), record))
        elif data and depth < 12 and len(self.facts) < _MAX_FACTS:
            visit = self._visit_object if isinstance(data, dict) else self._visit_list
            visit(data, record, key, depth + 1)

    def _visit_text(self, text: str, record: str, key: str) -> None:
        if record.endswith((f"[{text}]", f".{text}", f"={text}]")) and text:
            self.facts.append(Fact(text, record=record))
        elif is_short(text):
            self.facts.append(Fact(text, key, text, record))
        else:
            inside = _joined(record, key)
            for fact in scan(text, self._labels):
                place = f"{inside}[{fact.record}]" if fact.record else inside
                self.facts.append(fact._replace(record=place) if fact.key else fact)

    def _visit_object(self, data: dict[str, Any], record: str, key: str, depth: int) -> None:
        for name, inner in _plain_fields(data):
            if isinstance(inner, dict) and (name.isdigit() or _IS_ID(name)):
                place = _joined(record, _joined(key, name))
                self.facts.append(Fact(name, record=place))
                self._visit(inner, place, "", depth)
            else:
                self._visit(inner, record, f"{key}.{name}" if key else name, depth)

    def _visit_list(self, items: list[Any], record: str, key: str, depth: int) -> None:
        if len(items) <= 12 and all(isinstance(item, str) and is_short(item) for item in items):
            text = f"[{', '.join(items)}]"  # part of a list would pass for all of it
            self.facts += [Fact(item, key or "items", text, record) for item in items]
            return
        items = items[:_MAX_FACTS]
        for name, item in zip(_record_names(items), items):
            if isinstance(item, (dict, list)):
                self._visit(item, f"{_joined(record, key)}[{name}]", "", depth)
            else:
                self._visit(item, record, f"{key}[{name}]", depth)


def _plain_fields(data: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """An object's fields, without secrets. One field may name another: {"name": "TOKEN", ...}."""
    fields = [(key, value) for key, value in data.items() if _is_plain_key(key)]
    if not _CARRIERS.isdisjoint(data):
        names = (value for key, value in fields if isinstance(value, str) and key not in _CARRIERS)
        if any(len(name) < 80 and _is_secret_name(name) for name in names):
            return [(key, value) for key, value in fields if key not in _CARRIERS]
    return fields


@lru_cache(1024)
def _is_plain_key(name: str) -> bool:
    return bool(_IS_KEY(name)) and not (_IS_PROSE(name) or _is_secret_name(name))


def _joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def facts_in(text: str) -> list[Fact]:
    data = parsed(text)
    return scan(text) if data is None else _Walk(data).facts


def _listed(facts: Iterable[Fact]) -> str:
    """`total=40, items[BK-2]{copies=8, kind=atlas}`"""
    records: dict[str, dict[str, None]] = {}
    for fact in facts:
        fields = records.setdefault(fact.record, {})
        if fact.text:
            fields[f"{fact.key}={fact.text}"] = None
    pieces: list[str] = []
    for record, fields in records.items():
        if record and len(fields) > 1:
            pieces.append(f"{record}{{{', '.join(fields)}}}")
        else:
            pieces += [_joined(record, text) for text in fields] or [record]
    return ", ".join(pieces)


def _mentioned(facts: Sequence[Fact]) -> str:
    listed = _listed(fact for fact in facts if not fact.is_bare)
    return ", ".join(filter(None, [listed, *(fact.text for fact in facts if fact.is_bare)]))


# ---- What a call does --------------------------------------------------------------------------

TOOL_KINDS = ("read", "change", "latest", "keep")
_READS = frozenset(
    """get read list search find look lookup fetch view show describe grep glob ls cat query browse
    retrieve inspect calculate think recall""".split()
)
_READS_IF_FIRST = frozenset("check count compute track".split())
_READS_IF_LAST = frozenset("status info details".split())
_CHANGES = frozenset(
    """write edit create update delete remove replace set send post put add insert cancel move
    submit save apply mark clear run execute transfer pay book charge refund deploy drop reset merge
    close approve import upload publish restart enable disable assign change rename""".split()
)
_WRITES_SQL = re.compile(
    r"(?:^|;)\s*(?:INSERT INTO|UPDATE \S+ SET|DELETE FROM|(?:DROP|ALTER|CREATE|TRUNCATE) TABLE)",
    re.IGNORECASE | re.MULTILINE,
).search
_SHELLS = frozenset("bash shell sh terminal command cmd exec powershell".split())
_FILE_KEY = re.compile(r"(?:^|_)(?:path|file|filename)$|(?:Path|File)$|^filepath$").search
_ID_KEY = re.compile(r"(?:^|_)(?:id|url|name|number|account|target|to)$|[a-z]I[dD]$").search
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./~-]*\w\.[a-z]{1,5}(?![\w/(.-])").findall
_PATCHED_FILE = re.compile(r"^(?:\*\*\* \w+ File: |\+\+\+ (?:b/)?)(\S+)", re.MULTILINE).findall
_FENCE = re.compile(r"^```(\w*)[ \t]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)
_IS_SHELL_FENCE = re.compile(r"bash|sh|shell|\w*_command").fullmatch
_QUOTED = re.compile(r"<<-? ?['\"]?(\w+)[^\n]*\n.*?\n\1|'[^']*'|\"(?:[^\"\\]|\\.)*\"", re.DOTALL)
_ALTERS = re.compile(
    r"(?<![\d&])>>? ?(?!/dev/|&)\S|\bsed\b[^|;&]* -\w*i|\b--(?:write|fix)\b| -delete\b"
).search
_ONLY_LOOKS = re.compile(
    r"(?:cd|ls|cat|head|tail|[er]?grep|rg|find|wc|nl|sed|awk|sort|uniq|cut|tr|echo|pwd|which|diff"
    r"|tree|stat|file|jq|true|sleep|git (?:diff|log|status|show|grep|blame|ls-files))(?:\s|$)|$"
).match
_ONLY_CHECKS = re.compile(
    r"(?:npx |(?:python[\d.]*|uv run|poetry run) (?:-m )?)?"
    r"(?:pytest|unittest|tsc|mypy|ruff|eslint|jest|vitest|tox)\b"
    r"|(?:npm|pnpm|yarn|bun|cargo|go|make|mvn|gradle|dotnet)(?: run| -\S+)*"
    r" (?:test|check|build|lint)"
    r"|(?:python[\d.]*|node) \S*(?:test|repro|debug|check)"
).match


def _command_kind(command: str) -> str:
    """A "read" only looks, a "command" runs code or checks, and all else is a "change"."""
    bare = _QUOTED.sub("''", command[:4000])
    steps = [step.strip() for step in re.split(r"&&|[|;\n]", bare)]
    others = [step for step in steps if not _ONLY_LOOKS(step)]
    writes_heredoc = "<<" in command[:200] and _ALTERS(command.partition("\n")[0])
    if _ALTERS(bare) or writes_heredoc:
        return "change"
    if not others:
        return "read"
    return "command" if all(map(_ONLY_CHECKS, others)) else "change"


@lru_cache(1024)
def _name_words(name: str) -> tuple[str, ...]:
    """The words of a tool's name, without the server's or the namespace's before it."""
    own = re.split(r"__|[.:/]", name)[-1]
    return tuple(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", own))) or ("",)


@lru_cache(1024)
def _is_named_as_read(name: str) -> bool:
    words = _name_words(name)
    if words[0] in _READS:  # what follows names a thing, as in get_refund
        return not {"and", "or", "replace"} & set(words)
    if words[0] in _READS_IF_FIRST:
        return not {"and", "in", "out"} & set(words)
    opens_page = words[0] == "open" and words[-1] in ("page", "file", "url")
    is_read = opens_page or words[-1] in _READS_IF_LAST or not _READS.isdisjoint(words)
    return is_read and _CHANGES.isdisjoint(words)


def _command_of(name: str, arguments: Mapping[str, Any]) -> str | None:
    """The command line, if this call is a shell's."""
    given = arguments.get("command") or arguments.get("cmd")
    if isinstance(given, list):
        given = " ".join(map(str, given[2:] if given[1:2] in (["-c"], ["-lc"]) else given))
    is_shell = isinstance(given, str) and (
        " " in given or not _SHELLS.isdisjoint(_name_words(name))
    )
    return given if is_shell else None


def _kind_of(name: str, arguments: Mapping[str, Any]) -> str:
    """Judge a tool by its name and the shape of its call. In doubt, it is a change."""
    words = set(_name_words(name))
    operation = arguments.get("command") or arguments.get("action") or arguments.get("operation")
    operation = operation or (arguments.get("method") if "url" in arguments else None)
    if isinstance(operation, str) and len(operation) < 30:
        return "read" if _is_named_as_read(operation) else "change"
    if "skill" in words or words & {"ask", "clarify"} or {"user", "input"} <= words:
        return "keep"
    is_list = any(isinstance(given, list) or "\n" in str(given) for given in arguments.values())
    if words & {"todo", "todos", "plan", "checklist"} and is_list:
        return "latest"
    texts = (given[:4000] for given in arguments.values() if isinstance(given, str))
    return "read" if _is_named_as_read(name) and not any(map(_WRITES_SQL, texts)) else "change"


def _is_old_text(key: str) -> bool:
    return key.startswith("old")


def _is_target(key: str) -> bool:
    return bool(_FILE_KEY(key) or _ID_KEY(key))


def _targets(arguments: Mapping[str, Any], kind: str) -> dict[str, str]:
    """The arguments that say what a call is about: its files and ids, and a few more."""
    texts = {key: v.strip() for key, v in _plain_fields(arguments) if isinstance(v, str)}
    short = {
        key: text
        for key, text in texts.items()
        if is_short(text) or (_FILE_KEY(key) and text.isprintable() and len(text) < 200)
    }
    if not short:
        first = next(iter(texts.values()), "")
        return {"": f'"{clip(one_line(first), 70)}"'} if first else {}
    if kind == "read":
        return dict(islice(short.items(), 5))
    named = [key for key in short if _is_target(key) or key in ("command", "action", "operation")]
    others = [] if any(map(_FILE_KEY, named)) else [key for key in short if key not in named]
    return {key: short[key] for key in named[:4] + others[: max(0, 3 - len(named))]}


def one_line(text: str) -> str:
    """The start of a text, on one line and without its secrets."""
    words = masked(text[:1000]).split()
    return " ".join(word if word.isprintable() else ascii(word)[1:-1] for word in words)


def clip(text: str, chars: int) -> str:
    """The first words of a line. Half a value would read as a whole, wrong one."""
    if len(text) <= chars:
        return text
    kept = re.sub(r"(?:\s+\S*\d)*\s+\S*$|[!-~]+$", "", text[: chars + 1])
    return f"{kept} …"


# ---- How a call ended --------------------------------------------------------------------------

_EXIT_CODE = re.compile(
    r"(?:<returncode>|^\W{0,3}(?:\w+ ){0,4}exit(?:ed with)?[ _]?(?:code|status):? ?)(-?\d+)",
    re.IGNORECASE | re.MULTILINE,
).search
_OPENS_WITH_ERROR = re.compile(
    r"\W{0,3}(?:(?:\w+ )?(?:tool_use_error|error|exception|fatal|failed|failure|fehler|erreur"
    r"|errore|erro|ошибка)(?:\s?[:!>\]]| while| executing| calling| to\b|$)"
    r"|(?-i:[\w.]+(?:Error|Exception)\b|E[A-Z]{4,}:|(?:HTTP )?[45]\d\d [A-Z][a-z])"
    r"|traceback \(|an error\b|could ?n[o']t|can[no']+t|unable to|no such file|permission denied"
    r"|(?:\w+ ){0,2}(?:not found|does not exist)|错误|エラー)",
    re.IGNORECASE,
).match
_SPEAKS_OF_FAILURE = re.compile(
    r"\b(?:(?<!no )(?<!0 )(?<!without )(?:errors?|fail(?:ed|ure))(?![:=] ?0)"
    r"|denied|declined|rejected|refused"
    r"|invalid|insufficient|unauthori[sz]ed|forbidden|timed out|unavailable|cannot|unable|could not"
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)"
    r"|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w)|失败|失敗",
    re.IGNORECASE,
).search
_SPEAKS_OF_SUCCESS = re.compile(
    r"\b(?:success\w*|ok|done|wrote|written|sent|saved|created|updated|edited|added|deleted|removed"
    r"|applied|completed|cancell?ed|booked|confirmed|imported)\b",
    re.IGNORECASE,
).search
_UNDOES = re.compile(
    r"\b(?:not|never|no|nothing|already|only|be|been unable|cannot|unable|if)\b|n't\b",
    re.IGNORECASE,
).search
_NO_CHANGE = re.compile(
    r"no (?:changes?|replacements?)\b|nothing (?:to|was)\b", re.IGNORECASE
).match
_REFUSAL = re.compile(
    r"\b(?:user|human|operator)\b[^.\n]{0,20}\b(?:rejected|refused|denied|declined|doesn't want"
    r"|did not (?:approve|allow)|said no)|(?:rejected|refused|denied|declined) by (?:the )?(?:user"
    r"|human|operator)|^tool (?:call|execution) was not approved",
    re.IGNORECASE,
).search
_FAILURE = re.compile(  # in a line of a log
    r"FAIL|ERROR|FATAL|CRITICAL|Traceback \(|Error: |Exception: |error(?::| TS|\[| [A-Z]+\d)"
    r"|fatal: |panic(?::|ked)|not ok |[Tt]imed out|[1-9] failed|failed[:\n]|✗|✕"
)
_TROUBLE = re.compile(  # a weaker sign, which only chooses lines for an excerpt
    r"(?<!\b0 )\b(?:error|fail(?:ed|ure)|fatal|crash\w*|(?:oom)?killed|denied|refused|unhealthy)\b"
    r"(?![\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))",
    re.IGNORECASE,
)
_FAILED_STATUS = ("error", "failed", "failure", "denied", "rejected", "declined", "timeout")
_ERROR_CHARS = 100
_REFUSED = "refused by the user"


def _quotable(text: str) -> str:
    """One short line of a tool's. It has no brackets, so it cannot close our note."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(str.maketrans("[]", "()")), _ERROR_CHARS)


def _error(text: str, word: str = "error") -> str:
    line = re.sub(r"^\W*error\b[\s:!-]*", "", _quotable(text), flags=re.IGNORECASE)
    return f"{word}: {line}" if line else word


def _telling_line(text: str) -> str:
    """The line of a failed call's output that best says why."""
    lines = [line for line in text[:2000].splitlines() if len(line.strip(" :")) > 5]
    if "Traceback (" in text[-SCAN_LIMIT:]:
        raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", text[-SCAN_LIMIT:], re.MULTILINE)
        return raised[-1] if raised else ""
    if lines and _OPENS_WITH_ERROR(text):
        return lines[0]
    if spans := failures(text):
        return text[slice(*spans[0])]
    plain = [line for line in lines if not (_EXIT_CODE(line) or re.fullmatch(r"\s*<.*>\s*", line))]
    return next(filter(_SPEAKS_OF_FAILURE, plain), plain[-1] if len(plain) in (1, 2) else "")


def _json_error(data: Any, is_read: bool) -> str | None:
    """The error that an answer reports. A record that was read may have a status of its own."""
    if not isinstance(data, dict) or (is_read and len(data) > 4):
        return None
    fields = {str(key).lower().replace("_", ""): value for key, value in data.items()}
    error = fields.get("error") or fields.get("errors")
    error = None if str(error).lower() in ("none", "null", "0", "false") else error
    if not (error or _has_failed_status(fields, is_read)):
        return None
    error = error[0] if isinstance(error, list) else error
    holder = (
        {str(key).lower(): value for key, value in error.items()}
        if isinstance(error, dict)
        else fields
    )
    reasons = (
        error,
        *map(holder.get, ("message", "reason", "detail", "body", "stderr", "code", "status")),
    )
    return next((reason for reason in reasons if isinstance(reason, str) and reason), "")


def _has_failed_status(fields: Mapping[str, Any], is_read: bool) -> bool:
    if any(fields.get(key) is False for key in ("success", "ok")) or fields.get("iserror") is True:
        return True
    if str(fields.get("exitcode", fields.get("returncode")) or 0) != "0":
        return True
    for key in ("status", "statuscode", "result", "code"):
        status = str(fields.get(key))[:20].lower()
        is_http = re.fullmatch(r"[45]\d\d", status) and key.startswith("status")
        if is_http or status in (("error",) if is_read else _FAILED_STATUS):
            return True
    return False


def _unwrapped(text: str) -> tuple[str, Any]:
    """A result's words and its data, also where it is a Python dict or a list of text blocks."""
    data = parsed(text)
    if data is None and text.startswith("{'") and len(text) < 5000:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = literal_eval(text)
    blocks = data.get("content") if isinstance(data, dict) and not data.get("isError") else data
    first = blocks[0] if isinstance(blocks, list) and blocks else None
    if (
        isinstance(first, dict)
        and first.get("type") == "text"
        and isinstance(first.get("text"), str)
    ):
        return first["text"], parsed(first["text"])
    return text, data


def _command_outcome(text: str, flag: bool | None, kind: str) -> str:
    exited = _EXIT_CODE(text[:200]) or _EXIT_CODE(text[-200:])
    if exited and exited[1] != "0":
        if (line := _telling_line(text)) or kind != "read":
            return _error(line, f"error, exit {exited[1]}")
        return f"exit {exited[1]}"  # as a search does that finds nothing
    if flag:
        return _error(_telling_line(text))
    if kind == "read":
        return ""
    ended = "ok" if exited or flag is False else "ran"
    if _FAILURE.search(text) and (line := _telling_line(text)):
        return _printed(ended, line)
    return ended


def _tool_outcome(result: str, flag: bool | None, kind: str) -> str:
    """A read that worked has no outcome to state. A change is "ok" only on some evidence."""
    (text, data), is_read = _unwrapped(result), kind == "read"
    reported, opening = _json_error(data, is_read), text[:200].strip().partition("\n")[0]
    if flag or (flag is None and reported is not None):
        return _error(reported or _telling_line(text))
    opens_with_error = data is None and _OPENS_WITH_ERROR(opening)
    if is_read:
        is_content = flag is False or text.count("\n", 0, 600) > 2 or len(text) > 600
        return _error(_telling_line(text) or opening) if opens_with_error and not is_content else ""
    if opens_with_error:
        line = _telling_line(text) or opening
        return _error(line) if flag is None else _printed("ok", line)
    if _NO_CHANGE(opening):
        return "no change"
    if flag is False:
        return "ok"
    if data is None:
        return _worded_outcome(opening, text)
    fields = data if isinstance(data, dict) else {}
    words = str(fields.get("message") or fields.get("detail") or "")[:200]
    return _error(words) if _worded_outcome(words, words).startswith("error") else "ok"


def _worded_outcome(opening: str, text: str) -> str:
    """What a line of prose says of a change. If it says both or neither, we say neither."""
    own = re.sub(r"(?<!\w)([\"'`]).*?\1(?!\w)", "", opening)  # what it quotes is not its verdict
    worked, failed = _SPEAKS_OF_SUCCESS(own) and not _UNDOES(own), _SPEAKS_OF_FAILURE(own)
    if bool(worked) != bool(failed):
        return "ok" if worked else _error(_telling_line(text) or opening)
    return f'returned "{masked(opening)}"' if _is_one_value(text) else "returned"


def _printed(ended: str, line: str) -> str:
    return f'{ended}, printed "{_quotable(line)}"'


def _is_one_value(text: str) -> bool:
    return len(text) < 100 and is_short(text.strip()) and '"' not in text


# ---- Ghosts ------------------------------------------------------------------------------------

_LINE_CHARS = 280  # a change's line stays short; values that would lengthen it go below it


@dataclass(eq=False)
class Ghost:
    """One line that may stand for a message, or for a call with its result."""

    ref: int
    kind: str  # one of TOOL_KINDS, or "command", "quote" (of the model) or "mention" (of values)
    head: str
    source: str = ""  # the text that it quotes, or takes its values from
    outcome: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    subjects: Sequence[str] = ()  # the values that name what the call is about
    named: Sequence[str] = ()  # all the arguments that `head` shows
    files: Sequence[str] = ()
    is_shell: bool = False
    is_stored: bool = False  # it comes from a stored note; a quote's `head` is then its whole line
    was_changed: bool = False  # that note said that what it read may have changed
    _quotes: dict[int, str] = field(default_factory=dict)  # a cache
    _showable: dict[Fact, bool] = field(default_factory=dict)  # another

    @property
    def failed(self) -> bool:
        return self.outcome.startswith(("error", "refused", "interrupted", "no change"))

    @property
    def is_call(self) -> bool:
        return self.kind not in ("quote", "mention")

    @property
    def is_recall(self) -> bool:
        """Whether it fetched earlier messages, under whatever name the tool was declared."""
        return self.head.startswith(f"{RECALL_TOOL}(") or self.source.startswith(RECALLED)

    def fetched(self) -> list[int]:
        """The messages that a recall brought back, best first."""
        found = re.findall(r"^\[(?:recalled )?#(\d+) ", self.source, re.M) if self.is_recall else []
        return [int(ref) for ref in found]

    @property
    def one_file(self) -> str:
        """The file that it reads or edits, if there is plainly one."""
        is_plain = len(self.files) == 1 and not (self.is_shell and self.kind == "change")
        return self.files[0] if is_plain and not self.failed else ""

    @property
    def tool(self) -> str:
        return self.head.partition("(")[0]

    @property
    def topic(self) -> str:
        """A later call with the same topic takes its place."""
        return self.tool if self.kind == "latest" else self.head

    @property
    def shows_trouble(self) -> bool:
        return self.outcome.startswith("error") or ", printed" in self.outcome

    @property
    def has_changed(self) -> bool:
        return self.kind == "change" and not self.failed

    @property
    def replaces_file(self) -> bool:
        """Whether it gives a file's whole new text."""
        if self.is_shell:
            return self.kind == "change" and bool(
                re.search(r"\bcat\b[^|;&]*(?<!>)>(?!>)", self.head)
            )
        edits = any(key.startswith(("old", "insert")) for key in self.arguments)
        return not edits and not {"content", "contents", "file_text"}.isdisjoint(self.arguments)

    def alters(self, text: str) -> bool:
        """Whether this change to a file may have touched a text from that file."""
        return not self._old_lines or any(line in text for line in self._old_lines)

    @property
    def old_texts(self) -> list[str]:
        """What an edit replaces."""
        return [str(given) for key, given in self.arguments.items() if _is_old_text(key)]

    @cached_property
    def _old_lines(self) -> list[str]:
        lines = [line.strip() for line in "\n".join(self.old_texts).splitlines() if line.strip()]
        return [line for line in lines if len(line) > 15] or lines

    @cached_property
    def file_text(self) -> str:
        """What it shows of a file as the file then stood."""
        new = (str(given) for key, given in self.arguments.items() if not _is_old_text(key))
        return "\n".join([*new, self.source])

    @cached_property
    def in_head(self) -> frozenset[str]:
        if not self.is_call:
            return frozenset()
        return frozenset([*self.named, *(fact.value for fact in scan(self.head, labels=False))])

    @cached_property
    def given(self) -> list[Fact]:
        """The values in its arguments. Those in long text are mentions: it may be old code."""
        named = [Fact(value) for value in sorted(self.in_head)]
        if self.is_shell:
            found = scan(self.arguments.get("command", ""), labels=False)
        else:
            found = _Walk(self.arguments, labels=False).facts
        return named + [fact for fact in found if fact.value not in self.in_head]

    @cached_property
    def found(self) -> list[Fact]:
        """The values in its result, or in its words."""
        if self.is_call and _is_secret_name(self.tool):  # such as get_secret
            return []
        if self.kind == "read" and _is_one_value(self.source) and not self.failed:
            value = self.source.strip()
            return [] if _is_secret_name(self.head) else [Fact(value, "result", value)]
        facts = [] if self.kind == "quote" else facts_in(self.source)
        said = {*self.named, *self.outcome.split()}
        return [f for f in facts if f.text not in said and f.key not in ("exit_code", "returncode")]

    @cached_property
    def fields(self) -> dict[str, set[str]]:
        """What it found each field to be, or set it to."""
        pairs = [(fact.key, fact.text) for fact in self.found if fact.key]
        if self.has_changed:
            pairs += [(key, text) for key, text in self.arguments.items() if isinstance(text, str)]
        fields: dict[str, set[str]] = {}
        for key, text in pairs:
            fields.setdefault(key, set()).add(text)
            fields.setdefault(key.removeprefix("new_"), set()).add(text)
        return fields

    def may_show(self, fact: Fact) -> bool:
        """Whether a value is no secret, by its shape or by the words before it."""
        if fact not in self._showable:
            self._showable[fact] = self._is_public(fact)
        return self._showable[fact]

    def _is_public(self, fact: Fact) -> bool:
        shown = fact.text + fact.record
        if _SECRET_SHAPE.search(shown) and "***" in masked(shown):
            return False
        for text in (self.source, *(v for v in self.arguments.values() if isinstance(v, str))):
            if fact.text and (at := text.find(fact.value, 0, SCAN_LIMIT)) >= 0:
                start, key = max(0, at - 80), text.rfind("PRIVATE KEY", max(0, at - 4000), at)
                if key >= 0 and "BEGIN" in text[max(0, key - 20) : key]:
                    return False
                return fact.value in masked(text[start : at + len(fact.value) + 40])
        return True

    def line(self, facts: Sequence[Fact] = (), quote_chars: int = 0) -> str:
        """Its text, with these of its values."""
        if self.kind == "quote" and not self.is_stored:
            if quote_chars not in self._quotes:
                self._quotes[quote_chars] = f'{self.head} "{quote(self.source, quote_chars)}"'
            return self._quotes[quote_chars]
        ending = f" -> {self.outcome}" if self.outcome else ""
        if not (chosen := set(facts)):
            return self.head + ending
        given = [fact for fact in self.given if fact in chosen]
        found = [fact for fact in self.found if fact in chosen]
        if self.kind == "mention":
            return f"{self.head} {_mentioned(found)}"
        line = self._call_line(given, found, ending)
        if bare := [fact.text for fact in facts if fact.is_bare and fact.text]:
            lead = "\n " if self.outcome else ";"
            verb = "seen in this file:" if self.one_file else "mentions"
            line += f"{lead} {verb} {', '.join(bare)}"
        return line

    def _call_line(self, given: list[Fact], found: list[Fact], ending: str) -> str:
        arguments, result = (_listed(f for f in side if not f.is_bare) for side in (given, found))
        head = self.head
        if arguments:
            head = f"{head[:-1]}{'' if head.endswith('()') else ', '}{arguments})"
        line = head + ending + (f"{'; ' if ':' in ending else ': '}{result}" if result else "")
        if self.kind == "change" and len(line) > _LINE_CHARS:
            below = (("arguments", arguments), ("result", result))
            line = (
                self.head + ending + "".join(f"\n  {name}: {text}" for name, text in below if text)
            )
        return line


_ABBREVIATIONS = "".join(
    rf"(?<!\b{word}\.)" for word in r"\w [A-Z][a-z] Mrs Prof vs etc bzw ca approx incl".split()
)
_SENTENCES = re.compile(
    rf"(?<=[^\d\s][.!?]){_ABBREVIATIONS}[*\"')]*\s+(?![a-z])|(?<=\d[.!?]) (?=[A-Z])|(?<=[。！？])"
).split
_SENTENCE_CHARS = 110  # a longer one is cut, even in the shortest quote
_IS_LISTED = re.compile(r"\s*(?:[-*•|#✅]|\d+[.)] )").match
_IS_CHEER = re.compile(r"(?:perfect|great|excellent|good|sure|aha|ok(?:ay)?)\W*", re.I).fullmatch


def quote(text: str, chars: int) -> str:
    """A reply's closing sentence, after as many of its opening ones as fit.

    A reply opens with what was done, and may close on a question. Only a long sentence is cut,
    since a piece of one can say the opposite.
    """
    text = re.sub(r"(?s)\s*```.*?(?:```|\Z)", " …", text[:SCAN_LIMIT]).replace("**", "").strip()
    if len(text) <= chars or not text:
        return one_line(text)
    lines = [line for line in text.splitlines() if line.strip()]
    proposes = "?" in lines[-1]  # a list before a question is what the user will agree to
    prose = [line for line in lines if proposes or not _IS_LISTED(line) or "?" in line] or lines
    pieces = (piece.strip() for line in prose for piece in _SENTENCES(line))
    sentences = [piece for piece in pieces if piece and not _IS_CHEER(piece)] or [text]
    ends = range(max(0, len(sentences) - 3), len(sentences))
    asked = [k for k in ends if sentences[k].endswith(("?", "？"))]
    last = (asked or [k for k in ends if not sentences[k].endswith(":")] or ends)[-1]
    kept: list[str] = []
    left = max(12, chars - len(sentences[last]))
    for sentence in sentences[:last]:
        if len(sentence) > (left if kept or asked else max(left, chars * 3 // 4)):
            break
        kept.append(sentence)
        left -= len(sentence) + 1
    longest = max(chars, _SENTENCE_CHARS)
    return _quoted([*kept, sentences[last]], text, 2 * longest if asked else longest)


def _quoted(sentences: list[str], text: str, chars: int) -> str:
    """Sentences of a text, with a mark wherever something is left out."""
    pieces, at = [], 0
    for sentence in sentences:
        start = text.index(sentence, at)
        if (skipped := text[at:start].strip()) and not _IS_CHEER(skipped):
            pieces.append("…")
        if len(sentence) > chars:
            tail = re.sub(r"^[!-~]*\s+(?:\d\S*\s+)*|^[!-~]+", "", masked(sentence)[-chars // 2 :])
            pieces += [clip(one_line(sentence), chars // 2), one_line(tail)]
        else:
            pieces.append(one_line(sentence))
        at = start + len(sentence)
    return " ".join([*pieces, "…"] if text[at:].strip() else pieces)


def _shell_ghost(ref: int, name: str, command: str, kind: str | None) -> Ghost:
    kind = kind or _command_kind(command)
    shown = re.sub(r"^cd \S{20,} && ", "… ", command.strip())
    first, _, more = shown.partition("\n")
    head = clip(masked(first[:1000]) if first.isprintable() else one_line(first), 100)
    bare = _QUOTED.sub("''", command[:4000])
    if more:
        head, bare = f"{head.removesuffix(' …')} …", f"{bare} {first}"
    files = _FILE_NAME(bare) if kind != "command" else []
    ghost = Ghost(ref, kind, f"{name}({head})", arguments={"command": command}, is_shell=True)
    ghost.files = [name.removeprefix("./") for name in dict.fromkeys(files)]
    return ghost


def is_same_file(one: str, other: str) -> bool:
    """Whether two paths may name one file: one can be relative, and the other absolute."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


def _arguments_of(parts: Sequence[Part]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for part in parts:
        if isinstance(data := parsed(part.text, math.inf), dict):  # its length is in its texts
            arguments |= data
        elif part.text:
            key = next((key for key in reversed(part.path) if isinstance(key, str)), "input")
            arguments.setdefault("command" if key == "commands" else key, part.text)
    return arguments


def _call_ghost(ref: int, name: str, arguments: dict[str, Any], kind: str | None) -> Ghost:
    name = re.sub(r"[^\w.:/-]", "_", name[:80])
    if (command := _command_of(name, arguments)) is not None:
        return _shell_ghost(ref, name, command, kind)
    kind = kind or _kind_of(name, arguments)
    targets = _targets(arguments, kind)
    texts = (given for given in arguments.values() if isinstance(given, str))
    patched = [] if any(map(_FILE_KEY, targets)) else _PATCHED_FILE("\n".join(texts))
    if patched and kind == "change":
        targets = {f"path{i + 1}": path for i, path in enumerate(patched[:4])}
    shown = [
        value
        if not i and not isinstance(value, _Number) and not value.isdigit()
        else f"{key}={value}"
        for i, (key, value) in enumerate(targets.items())
    ]
    ghost = Ghost(ref, kind, f"{name}({masked(', '.join(shown))})", arguments=arguments)
    about = [key for key in targets if _is_target(key) and kind != "read"] or list(targets)
    ghost.subjects = [targets[key] for key in about if targets[key] in ghost.head]
    ghost.named = [value for value in targets.values() if value in ghost.head]
    ghost.files = [v.removeprefix("./") for k, v in targets.items() if _FILE_KEY(k) or v in patched]
    return ghost


def _answered(ghost: Ghost, text: str, flag: bool | None) -> Ghost:
    ghost.source = text
    if flag is not False and len(text) < 2000 and _REFUSAL(text[:120]):
        ghost.kind, ghost.outcome = "keep", _REFUSED
    elif ghost.is_shell:
        ghost.outcome = _command_outcome(text, flag, ghost.kind)
    elif flag is None and ghost.kind != "read" and _echoes(ghost.tool, text):
        ghost.outcome = "returned"
    else:
        ghost.outcome = _tool_outcome(text, flag, ghost.kind)
    return ghost


def _echoes(tool: str, text: str) -> bool:
    """Whether a result's bad word is the tool's own, as when decline_invite says "declined"."""
    words = _SPEAKS_OF_FAILURE(text) if len(text) < 100 and not _OPENS_WITH_ERROR(text) else None
    return words is not None and words[0].lower()[:5] in tool and parsed(text) is None


def _stored_ghosts(ref: int, note: str) -> Iterator[Ghost]:
    """The lines of a note that a caller stored. They now stand in message `ref`."""
    if note.startswith("[ghost:"):  # as release 0.1 wrote it; its sources had no sure meaning
        for line in reversed(note.splitlines()[1:-1]):
            source, _, trace = line.partition(": ")
            for pair in trace.split(", "):
                key, _, values = pair.partition("=")
                text = "\n".join(f"{key}={value}" for value in values.split("|"))
                ghost = Ghost(ref, "mention", f"{source} mentioned", text)
                ghost.found = [Fact(value, key, value) for value in values.split("|") if value]
                yield ghost
        return
    lines = re.findall(r"^((?:#\d+ )+)(.*(?:\n .*)*)", note, re.MULTILINE)
    for refs, line in lines or re.findall(r'(; )(I said ".*")\]', note):
        if not line.startswith(SUMMARY):  # the next summary takes its place
            yield from (_stored_line(ref, line) for _ in refs.split())


_STORED_LINE = re.compile(
    r"(?P<head>(?:the \w+|\S+) mentioned"
    r"|(?P<tool>[\w.:/-]+)\((?P<given>.*?(?=\) -> )|.*?(?=\)(?:[:;] |\n|$)))\))"
    r"(?: -> (?P<outcome>(?:ok|ran|returned)(?=: )|.*?(?=; \S+=|\n|$)))?[:;]? ?(?P<values>(?s:.*))"
).fullmatch
_BEFORE_NAMES = re.compile(r"(?:^|[;\n] +)(?:mentions|seen in this file:) ").split
_STORED_FIELD = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|,(?! )|[^,\n])+").findall


def _stored_line(ref: int, line: str) -> Ghost:
    """A ghost that writes the same line again, and whose values can fade one by one."""
    if not (found := _STORED_LINE(line.removesuffix(CHANGED_SINCE))):
        return Ghost(ref, "quote" if line.startswith("I said") else "read", line, is_stored=True)
    kind, outcome = "read" if found["tool"] else "mention", found["outcome"] or ""
    is_shell = kind == "read" and not _SHELLS.isdisjoint(_name_words(found["tool"]))
    if outcome:
        command = found["given"].removeprefix("… ")
        is_change = (
            _command_kind(command) if is_shell else _kind_of(found["tool"], {})
        ) == "change"
        kind = "change" if is_change else "read"
    ghost = Ghost(ref, kind, found["head"], outcome=outcome, is_stored=True, is_shell=is_shell)
    ghost.was_changed = line.endswith(CHANGED_SINCE)
    ghost.subjects = [] if is_shell else (found["given"] or "").split(", ")[:1]
    fields, *names = _BEFORE_NAMES(re.sub(r"\n +(?:arguments|result): ", ", ", found["values"]))
    ghost.found = [Fact(name, "", name) for listed in names for name in listed.split(", ")]
    for text in filter(None, map(str.strip, _STORED_FIELD(fields))):
        values = re.findall(r"(?:[=\[]|, (?![^=,]*=)|^(?!.*[=\[]))([^,\[\]{}=]+)", text)
        ghost.found += [Fact(value, record=text) for value in values]
    return ghost


def stored_count(note: str, what: str) -> int:
    """How many user messages, or unlisted changes, a stored note says that it stands for."""
    found = re.match(rf"[^\n;:]*?(\d+) {what}", note)
    return int(found[1]) if found else 0


def note(first: int, last: int, unlisted: str, lines: Iterable[tuple[int, str]]) -> str:
    """What stands for the messages from `first` to `last`. A line said twice running is merged."""
    merged = [([ref for ref, _ in run], text) for text, run in groupby(lines, itemgetter(1))]
    opening = f"[#{first}{f'-{last}' if last > first else ''} omitted{unlisted}"
    if len(merged) == 1:
        ((refs, text),) = merged
        if refs == [last] and text.startswith("I said"):
            return f"{opening}; {text}]"
    body = "".join(f"\n{' '.join(f'#{ref}' for ref in refs)} {text}" for refs, text in merged)
    return f"{opening}:{body}\n]" if body else f"{opening}]"


# ---- Excerpts ----------------------------------------------------------------------------------

Span = tuple[int, int]
Focus = Callable[[str], Sequence[Span]]  # the passages of a text to keep first, best first
_MARK_CHARS = 36
_LONG_LINE = 300
_VALUES_SHARE = 0.25


def line_at(text: str, start: int, end: int) -> Span:
    """The line that holds a match, or if that is long, the sentence or the words around it."""
    low, high = max(0, start - _LONG_LINE // 2), min(len(text), end + _LONG_LINE // 2)
    first = text.rfind("\n", low, start) + 1 or (low and min(start, _start_after(text, low, start)))
    last = text.find("\n", end - 1, high)
    if last < 0:
        last = high if high == len(text) else max(end, end_before(text, end, high))
    return first, last


def failures(text: str, sign: re.Pattern[str] = _FAILURE) -> list[Span]:
    """The lines that report a failure. Repeats come last, so that noise cannot hide a lone one."""
    shapes: dict[str, list[Span]] = {}
    end = -1
    for match in islice(sign.finditer(text), 100_000):
        if match.start() > end and len(shapes) < 2000:
            start, end = line_at(text, *match.span())
            alike = shapes.setdefault(re.sub(r"\d+", "", text[start:end]), [])
            if len(alike) < 20:
                alike.append((start, end))
    rarest = sorted(shapes.values(), key=len)
    return [spans[0] for spans in rarest] + [span for spans in rarest for span in spans[1:]]


_BREAKS = ("\n", "}, ", "},", ". ", "。", "? ", "! ", ", ", " ")  # best first


def end_before(text: str, low: int, high: int) -> int:
    """Where to stop a passage that starts at `low` and may run to `high`."""
    for mark in _BREAKS:
        at = text.rfind(mark, low + (high - low) // (2 if mark != "\n" else 4), high)
        if at >= 0 and not (mark == " " and text[at - 1].isdigit()):
            return at + len(mark.rstrip())
    return low + len(re.sub(r"[!-~]+$", "", text[low:high])) if high - low < 200 else high


def _start_after(text: str, low: int, high: int) -> int:
    for mark in _BREAKS:
        at = text.find(mark, low, high - (high - low) // (2 if mark != "\n" else 4))
        if at >= 0 and not (mark == " " and text[at - 1 : at].isdigit()):
            return at + len(mark)
    return high - len(re.sub(r"^[!-~]+", "", text[low:high])) if high - low < 200 else low


def _mark(text: str, start: int, end: int, ref: int) -> str:
    is_lines = text[start : start + 1] == "\n" or start == 0
    if is_lines and (lines := text.count("\n", start + 1, end)) > 1:
        return f"\n[… {lines:,} lines of #{ref} omitted …]\n"
    edge = "\n" if text[start : start + 1] == "\n" else " "
    return f"{edge}[… {end - start:,} characters of #{ref} omitted …]{edge}"


def _excerpt_text(text: str, chars: int, ref: int, wanted: Sequence[Span]) -> str:
    """The wanted passages in up to two thirds of the room, then the start and the end."""
    spans: list[Span] = []
    left = chars - _MARK_CHARS
    for start, end in wanted:
        if left - (cost := end - start + _MARK_CHARS) >= chars // (3 if spans else 20):
            spans.append((start, end))
            left -= cost
    left = max(0, left)
    head = end_before(text, 0, min(len(text), left * 2 // 3))
    tail = _start_after(text, max(head, len(text) - (left - head)), len(text))
    if text.rfind("[… ", 0, head) > text.rfind(" …]", 0, head):  # an earlier excerpt's mark
        head = text.rfind("[… ", 0, head)
    if (closing := text.find("…]", tail)) >= 0 and text.find("[… ", tail, closing) < 0:
        tail = closing + 2
    pieces, at = [], 0
    for start, end in sorted([(0, head), *spans, (tail, len(text))]):
        if start - at > _MARK_CHARS or (start > at and not text[at:start].isspace()):
            pieces.append(_mark(text, at, start, ref))
            at = start
        pieces.append(text[at:end])
        at = max(at, end)
    return "".join(pieces).strip()


def _pruned(data: Any, width: int, ref: int, focus: Focus, depth: int = 0) -> Any:
    """JSON with at most `width` records in each list, and its long texts cut to match."""
    if isinstance(data, str) and len(data) > (chars := 200 + 60 * width):
        return _excerpt_text(data, chars, ref, focus(data))
    if not isinstance(data, (dict, list)):
        return data
    if depth > MAX_DEPTH:
        return f"[… part of #{ref} omitted …]"
    items = list(data.items() if isinstance(data, dict) else enumerate(data))
    least = 12 if isinstance(data, dict) else 3 if depth > 1 else 0  # so that a record stays whole
    limit = max(width, least)
    if len(items) > limit + 1:
        ranked = sorted(items, key=lambda item: _dispensable(item, focus))
        kept = {key for key, _ in ranked[:limit]}
        items = [item for item in items if item[0] in kept]
    shown = {key: _pruned(inner, width, ref, focus, depth + 1) for key, inner in items}
    if len(shown) < len(data):
        shown["…"] = f"[… {len(data) - len(shown):,} of {len(data):,} entries of #{ref} omitted …]"
    return shown if isinstance(data, dict) else list(shown.values())


def _dispensable(item: tuple[Any, Any], focus: Focus) -> int:
    """Failures and what is asked for stay first, then an object's plain fields, such as a total."""
    key, value = item
    fields = value if isinstance(value, dict) else {}
    if _json_error(fields, is_read=False) is not None or focus(_json(value)):
        return 0
    return 1 if isinstance(key, str) and not isinstance(value, (dict, list)) else 2


class Excerpts:
    """A text's own records, lines or sentences, at any length."""

    def __init__(self, text: str, ref: int, kind: str = "") -> None:
        self._source = self._text = text
        self._ref, self._is_code = ref, bool(kind)
        self._data = parsed(text)
        if kind == "command":  # it goes whole, since a mark inside it would get copied
            self._text = _FENCE.sub(f"[… code of #{ref} omitted …]", text)

    def within(self, chars: int, focus: Focus) -> str:
        """In about `chars` characters. Some of them go to values from what is left out."""
        if len(self._source) <= max(chars, _MARK_CHARS):
            return self._source
        if chars < _MARK_CHARS:
            return f"[… #{self._ref} omitted …]"
        for_values = int(chars * _VALUES_SHARE)
        if not self._is_code:  # the names in code are what the next edit uses
            for_values = min(for_values, _LONG_LINE)
        values = self.values(self._cut(chars - for_values, focus), for_values)
        return self._cut(chars - len(values), focus) + values

    def _cut(self, chars: int, focus: Focus) -> str:
        if len(self._text) <= chars:
            return self._text
        if self._data is None:
            return _excerpt_text(self._text, chars, self._ref, focus(self._text))
        best, low, high = "", 1, chars // 8
        while low <= high:  # the most records that fit
            width = (low + high) // 2
            if len(shown := _json(_pruned(self._data, width, self._ref, focus))) <= chars:
                best, low = shown, width + 1
            else:
                high = width - 1
        return best or self._fields(chars)

    def _fields(self, chars: int) -> str:
        """If no record fits, values with their paths. A piece of the text would lose those."""
        opening, facts = f"[… #{self._ref} omitted, but for these values: ", list[Fact]()
        ranked = sorted(self._facts, key=lambda fact: (not fact.is_identifier, bool(fact.record)))
        for fact in ranked[: chars // 8]:
            if len(opening) + len(_mentioned([*facts, fact])) + 3 <= chars:
                facts.append(fact)
        return f"{opening}{_mentioned(facts)} …]" if facts else f"[… #{self._ref} omitted …]"

    @cached_property
    def _facts(self) -> list[Fact]:
        """The values of a JSON text, without its secrets."""
        text = masked(self._source[:SCAN_LIMIT])
        return [fact for fact in _Walk(self._data).facts if fact.value in text]

    def values(self, shown: str, chars: int) -> str:
        """A line that names the commonest values that are not in `shown`, or nothing."""
        opening = f"\n[… the rest of #{self._ref} mentions "
        facts, left = [], chars - len(opening) - 3
        for fact in self._commonest if left > 0 else ():
            cost = len(fact.record) + len(fact.key) + len(fact.text) + (2 if fact.is_bare else 4)
            if cost <= left and fact.value not in shown:
                facts.append(fact)
                left -= cost
        return f"{opening}{_mentioned(facts)} …]" if facts else ""

    @cached_property
    def _commonest(self) -> list[Fact]:
        if self._data is not None:  # only names: the fields of its records could be mixed up
            names = dict.fromkeys(f.value for f in self._facts if f.is_bare or f.is_identifier)
            return [Fact(name, "", name) for name in names]
        text = masked(self._source[:SCAN_LIMIT])
        counts = Counter(_VALUE.findall(text))
        return sorted(scan(text), key=lambda fact: -min(counts[fact.value], 4))


def _object_in(part: Part) -> dict[str, Any] | None:
    try:
        data = json.loads(part.text)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def _longest_arguments(part: Part, chars: int) -> list[str]:
    """The arguments to leave out of a call, so that it has about this length."""
    if (data := _object_in(part)) is None:
        return ["input"]
    lengths = {key: len(key) + len(dump(value)) + 6 for key, value in data.items()}
    dropped = []
    while lengths and sum(lengths.values()) > chars:
        key = max(lengths, key=lengths.__getitem__)
        if lengths.pop(key) > 2 * _MARK_CHARS or not chars:  # a short one saves nothing
            dropped.append(key)
    return dropped


def _without(part: Part, names: Sequence[str]) -> tuple[str, Any]:
    """A call's text and raw value, with the other arguments exactly as they were."""
    if (data := _object_in(part)) is None:
        return part.stand_in, part.stand_in
    if not names:
        return part.text, part.text
    kept = {key: value for key, value in data.items() if key not in names}
    if isinstance(part.stand_in, dict):
        return dump(kept), kept
    exact = parsed(part.text) or data
    text = _json({key: exact[key] for key in kept})
    return text, text


def water_level(sizes: Sequence[int], total: int) -> int:
    """The highest cap under which the sizes sum to at most `total`."""
    for i, tokens in enumerate(sorted(sizes)):
        if tokens * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= tokens
    return max(sizes, default=0)


# ---- One group, at each level ------------------------------------------------------------------

_CUTTABLE = ("said", "result", "arguments", "reasoning", "sealed")
_LEAST_TOKENS = 20  # of a part, before media and the user's words give way
_Cuts = dict[int, dict[Path, tuple[str, Any]]]  # by an entry's place in its group


class Settings(NamedTuple):
    meter: Meter
    tool_kinds: Mapping[str, str] = MappingProxyType({})
    keeps_thinking: bool = False
    can_recall: bool = False  # whether the model has the recall tool


class Digest:
    """A group whole, as an excerpt, and as ghosts. Each is worked out when it is first wanted."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.group, self.settings, self._meter = group, settings, settings.meter
        self.fresh = repaired(group, group.given, self._meter)  # as it was first sent
        self.tokens = size(self.fresh)
        self.fixed_tokens = self._fixed_tokens()  # what it takes from the room for good
        self._excerpts: dict[tuple[int, bool], list[Entry]] = {}
        self._sources: dict[tuple[int, Path], Excerpts] = {}

    def _fixed_tokens(self) -> int:
        if self.group.is_fixed:
            return self.tokens
        return self._meter.price(self.group.standing) if self.group.stays else 0

    @cached_property
    def has_thinking(self) -> bool:
        """Whether it has thinking that a change before it would make invalid."""
        parts = (part for entry in self.group.entries for part in entry.parts)
        return not self.settings.keeps_thinking and any(part.kind == "thinking" for part in parts)

    @cached_property
    def whole(self) -> list[Entry]:
        """As it is shown once something before it has changed."""
        return self._finished(self.group.entries, fresh=False)

    @cached_property
    def uncut_tokens(self) -> int:
        """What its media and its thinking take, which an excerpt does not shorten."""
        parts = [part for entry in self.group.entries for part in entry.parts]
        uncut = [p for p in parts if p.kind in ("media", "thinking", "standing") or p.hidden_tokens]
        return self._meter.price(uncut)

    @cached_property
    def holds_file(self) -> bool:
        return any(ghost.files and not ghost.failed for ghost in self.ghosts)

    @cached_property
    def values(self) -> set[str]:
        return {fact.value for ghost in self.ghosts for fact in (*ghost.given, *ghost.found)}

    @cached_property
    def text(self) -> str:
        """What a search should find it by."""
        if self.group.role == "system" or (self.group.answers and self._is_recall()):
            return ""
        parts = (part for entry in self.group.entries for part in entry.parts)
        texts = [p.text[:SCAN_LIMIT] for p in parts if p.kind in ("said", "arguments", "result")]
        return "\n".join(texts)

    def _is_recall(self) -> bool:
        return all(ghost.is_recall for ghost in self.ghosts if ghost.is_call)

    def _finished(self, entries: list[Entry], fresh: bool) -> list[Entry]:
        if self.has_thinking and not fresh:
            entries = [bare for bare in map(self._without_thinking, entries) if bare]
        return repaired(self.group, entries, self._meter)

    def _without_thinking(self, entry: Entry) -> Entry | None:
        thoughts = {part.path: ("", None) for part in entry.parts if part.kind == "thinking"}
        if not thoughts:
            return entry
        bare = self._meter.changed(entry, thoughts)
        if bare.parts:
            return bare
        if sum(other.message.role == "model" for other in self.group.entries) > 1:
            return None
        # With no mark, two of the user's turns would meet.
        return self._meter.with_text(bare, f"[… reasoning of #{entry.source} omitted …]", True)

    # Ghosts.

    @cached_property
    def ghosts(self) -> list[Ghost]:
        if self.group.stored:
            return list(_stored_ghosts(self.group.start, self.group.stored))
        if self.group.role == "system":
            return []
        return list(chain.from_iterable(map(self._ghosts_of, range(len(self.group.entries)))))

    def _ghosts_of(self, place: int) -> Iterator[Ghost]:
        entry, index = self.group.entries[place], self.group.start + place
        said = self._said(place)
        if entry.message.role == "model":
            calls = [
                self._ghost_of_call(entry, (index, k)) for k in range(len(entry.message.calls))
            ]
            hosted = [ghost for ghost, call in zip(calls, entry.message.calls) if call.is_hosted]
            yield from hosted  # they ran before it spoke
            action = self._action(place, said)
            if said := (_FENCE.sub("", said).strip() if action else said):
                yield Ghost(index, "quote", "I said", said)
                yield Ghost(index, "mention", "I mentioned", said)
            if action:
                yield action
            is_request = entry.message.label == "mcp_approval_request"  # the call has its own line
            yield from (g for g in calls if g not in hosted and (g.failed or not is_request))
        elif said:
            yield Ghost(index, "mention", "the user mentioned", said)
        loose = [
            p.text for p in entry.parts if p.kind == "result" and not self._is_claimed(place, p)
        ]
        if loose:
            yield Ghost(index, "mention", "the output mentioned", "\n".join(loose))

    def _said(self, place: int) -> str:
        """A message's words. Those of a reply that came in chunks stand with the last."""
        if self._continues(place + 1):
            return ""
        first = place
        while self._continues(first):
            first -= 1
        entries = self.group.entries[first : place + 1]
        parts = [part for entry in entries for part in entry.parts if part.kind == "said"]
        message = entries[0].message
        is_split = message.format.has_chunks or any(part.is_signed for part in parts)
        return (
            ("" if is_split and message.role == "model" else "\n")
            .join([p.text for p in parts])
            .strip()
        )

    def _continues(self, place: int) -> bool:
        if not 0 < place < len(self.group.entries):
            return False
        before, message = (entry.message for entry in self.group.entries[place - 1 : place + 1])
        is_spoken = before.role == message.role == "model" and not before.calls
        return is_spoken and message.format.has_chunks

    def _is_claimed(self, place: int, part: Part) -> bool:
        """Whether a result belongs to the ghost of a call."""
        if (self.group.start + place, part.link) in self.group.answers.values():
            return True
        return bool(place and self._command_in(place - 1))

    def _command_in(self, place: int) -> str:
        """The command in a message's text, if the next message is its output."""
        entries = self.group.entries[place : place + 2]
        if len(entries) < 2 or not entries[1].message.observed or entries[0].message.calls:
            return ""
        fenced = _FENCE.findall("\n".join(p.text for p in entries[0].parts if p.kind == "said"))
        commands = [code for language, code in fenced if _IS_SHELL_FENCE(language)]
        commands = commands or [code for language, code in fenced if not language]
        return commands[0] if len(commands) == 1 else ""

    def _action(self, place: int, said: str) -> Ghost | None:
        if "```" not in said or not (command := self._command_in(place)):
            return None
        ghost = _shell_ghost(self.group.start + place + 1, "shell", command, None)
        return _answered(ghost, self.group.entries[place + 1].message.text("result"), None)

    def _ghost_of_call(self, entry: Entry, place: Place) -> Ghost:
        name = entry.message.calls[place[1]].name
        arguments = _arguments_of(arguments_parts(entry, place[1]))
        index, link = self.group.answers.get(place, place)
        ghost = _call_ghost(index, name, arguments, self.settings.tool_kinds.get(name))
        if place not in self.group.answers:
            ghost.outcome = "interrupted, no result" if self.group.interrupted else "started"
            return ghost
        answer = self.group.entries[index - self.group.start].message
        texts = [part.text for part in answer.parts if part.link == link and part.kind == "result"]
        _answered(ghost, "\n".join(texts), answer.results[link].failed)
        if answer.results[link].running:
            ghost.outcome = "started"
        elif answer.results[link].is_refusal:
            ghost.kind, ghost.outcome = "keep", _REFUSED
        return ghost

    # Excerpts.

    def focus(self, text: str) -> Sequence[Span]:
        """What an excerpt keeps first."""
        is_code = self.holds_file or self.group.is_reply or len(text) > 20 * _PARSE_LIMIT
        return list(dict.fromkeys(failures(text) + ([] if is_code else failures(text, _TROUBLE))))

    def within(
        self, allowed: float, focus: Focus | None = None, fresh: bool = False
    ) -> list[Entry]:
        """The group in at most so many tokens, or cut as far as it can be."""
        tokens = int(allowed)
        if size(whole := self.fresh if fresh else self.whole) <= tokens:
            return whole
        if focus is not None:
            return self._shortened(tokens, focus, fresh)
        if (tokens, fresh) not in self._excerpts:
            if len(self._excerpts) > 8:
                self._excerpts.clear()
            self._excerpts[tokens, fresh] = self._shortened(tokens, self.focus, fresh)
        return self._excerpts[tokens, fresh]

    @cached_property
    def current(self) -> list[Entry]:
        """Whole, but for any long text that an edit replaced: it is no longer in the file."""
        cuts: _Cuts = {}
        remarks = []
        for place, part, _ in self._sized_parts:
            if part.kind == "arguments" and isinstance(data := parsed(part.text), dict):
                old = [k for k, v in data.items() if _is_old_text(k) and len(str(v)) > 200]
                if old:
                    cuts.setdefault(place, {})[part.path] = _without(part, old)
                    remarks += [
                        f"the {name} argument of #{self.group.start + place}" for name in old
                    ]
        return self._finished(self._edited(cuts, remarks), fresh=False)

    @cached_property
    def _sized_parts(self) -> list[tuple[int, Part, int]]:
        return [
            (place, part, self._tokens_of(part, entry))
            for place, entry in enumerate(self.group.entries)
            for part in entry.parts
            if part.path and part.kind in _CUTTABLE
        ]

    def _tokens_of(self, part: Part, entry: Entry) -> int:
        if len(entry.parts) == 1:
            return entry.tokens - MESSAGE_TOKENS
        return self._meter.count(part.text) + part.hidden_tokens

    def _shortened(self, tokens: int, focus: Focus, fresh: bool) -> list[Entry]:
        """Cut the longest parts first. Media and a person's words give way only when they must."""
        parts, focus = self._sized_parts, cache(focus)
        allowance = (
            tokens - size(self._finished(self.group.entries, fresh)) + sum(p[2] for p in parts)
        )
        least = sum(min(count, _LEAST_TOKENS) for *_, count in parts)
        media, allowance = self._drop_media(allowance, least)
        words = [p for p in parts if p[1].kind == "said" and self._role(p[0]) == "user"]
        if allowance - (spoken := sum(count for *_, count in words)) >= least:
            parts, allowance = [p for p in parts if p not in words], allowance - spoken
        step = 1
        while True:
            cap = water_level([count for *_, count in parts], allowance)
            entries = self._finished(self._cut(parts, cap, focus, media), fresh)
            if (excess := size(entries) - tokens) <= 0 or cap == 0:
                return entries
            allowance -= max(min(excess, allowance // 2), step)
            step *= 2

    def _role(self, place: int) -> str:
        return self.group.entries[place].message.role

    def _drop_media(self, allowance: int, least: int) -> tuple[_Cuts, int]:
        cuts: _Cuts = {}
        for place, entry in enumerate(self.group.entries):
            for part in entry.parts:
                if part.kind == "media" and part.path and allowance < least:
                    mark = f"[… media of #{entry.source} omitted …]"
                    change = ("", None) if part.stand_in is None else (mark, mark)
                    cuts.setdefault(place, {})[part.path] = change
                    freed = self._meter.price([part]) - self._meter.price([])
                    allowance += freed - self._meter.count(mark)
        return cuts, allowance

    def _cut(
        self,
        parts: Sequence[tuple[int, Part, int]],
        cap: int,
        focus: Focus,
        media: _Cuts,
    ) -> list[Entry]:
        cuts = {place: dict(changes) for place, changes in media.items()}
        remarks, values = [], ""
        for place, part, count in parts:
            if count <= cap:
                continue
            ref, chars = self.group.start + place, len(part.text) * cap // count
            if part.kind == "arguments":
                names = _longest_arguments(part, chars)
                text, value = _without(part, names)
                remarks += [f"the {one_line(name)[:40]} argument of #{ref}" for name in names]
                values += self._source(place, part).values(text, chars // 3)
            elif part.kind == "sealed":
                text, value = "", None
            else:
                hint = f"\n[{RECALL_TOOL} gives all of #{ref}]"
                if not self.settings.can_recall or chars <= 3 * len(hint):
                    hint = ""
                text = value = self._source(place, part).within(chars - len(hint), focus) + hint
            if text != part.text or value is None:
                cuts.setdefault(place, {})[part.path] = (text, value)
        removed = (k for k, changes in media.items() if ("", None) in changes.values())
        unmarked = [f"media of #{self.group.start + k}" for k in removed]
        return self._edited(cuts, unmarked + remarks if cap else unmarked, values)

    def _edited(self, cuts: _Cuts, remarks: list[str], values: str = "") -> list[Entry]:
        entries = list(self.group.entries)
        for place, changes in cuts.items():
            entries[place] = self._meter.changed(entries[place], changes)._replace(cut=True)
        remark = f"[… {' and '.join(remarks)} omitted …]{values}"
        return self._remarked(entries, remark) if remarks else entries

    def _source(self, place: int, part: Part) -> Excerpts:
        if (place, part.path) not in self._sources:
            is_command = part.kind == "said" and bool(self._command_in(place))
            kind = "command" if is_command else "file" if self.holds_file else ""
            self._sources[place, part.path] = Excerpts(part.text, self.group.start + place, kind)
        return self._sources[place, part.path]

    def _remarked(self, entries: list[Entry], remark: str) -> list[Entry]:
        """Say what was left out, in the result or the user's words: a call would get copied."""
        for kind, roles in (("result", ("user", "tool", "model")), ("said", ("user",))):
            for place in reversed(range(len(entries))):
                entry = entries[place]
                parts = [part for part in entry.parts if part.kind == kind]
                if parts and entry.message.role in roles:
                    text = f"{parts[-1].text}\n{remark}".strip()
                    entries[place] = self._meter.changed(entry, {parts[-1].path: (text, text)})
                    return entries
        return entries
