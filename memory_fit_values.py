"""Find the values in a text or a record, each with its owner."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from memory_fit_json import Number, parsed
from memory_messages_copies import dump
from memory_secrets import is_secret_name
from memory_text import SCAN_LIMIT

__all__: list[str] = []  # for the library's own use

_MAX_FACTS = 500  # from one text


class Member(NamedTuple):
    """A record's place in a list."""

    path: str  # of the list
    name: str
    among: int  # how many records the list has


class Fact(NamedTuple):
    """A value, and how to show it: `record{key=text}`, or with no key, as a bare name."""

    value: str
    key: str = ""
    text: str = ""  # the value with its unit, or all of a short list; empty if its line shows it
    record: str = ""
    lists: tuple[Member, ...] = ()  # those that its record stands in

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
VALUE = re.compile(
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
_ESCAPE = re.compile(r"(\b[A-Z]:\\\S*)|\\{1,4}[nrt]").sub  # but not in a Windows path
_CARRIERS = frozenset(("value", "Value", "text", "data"))
_NAMES_A_RECORD = re.compile(r"(?:^|[_-])(?:id|number|name|sku|code|key|path)$|[a-z]I[dD]$").search


_IS_NAME = re.compile(
    r"(?=.{6})(?:[A-Za-z_/~][\w./@-]*|https?://\S+|(?=.*[a-f])[\da-f]{7,40})"
).fullmatch


def names_in(facts: Iterable[Fact]) -> list[Fact]:
    """Of what code holds, the names, paths, addresses and commits."""
    return [Fact(f.value, "", f.value) for f in facts if _IS_NAME(f.value)]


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


def unescaped(text: str) -> str:
    """Code and JSON spell a line's end as two characters, and the second starts no name."""
    return _ESCAPE(lambda found: found[1] or "\n", text) if "\\" in text else text


class _Scan:
    """Collects the identifiers, paths and quantities in prose or code.

    A quantity means nothing without its label, and belongs to an identifier just before it.
    With no such owner, it is left out if the sentence or the text may be about several things.
    """

    def __init__(self, text: str, labels: bool) -> None:
        self._text, self._labels = unescaped(text[:SCAN_LIMIT]), labels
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
        for match in VALUE.finditer(self._text, start, stop):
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
            if len(set(texts)) == len(items) and not is_secret_name(key):
                return [f"{key}={n}" if isinstance(n, Number) else n for n in texts]
    return [str(i) for i in range(len(items))]


class Walk:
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
        for name, inner in plain_fields(data):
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
        path = _joined(record, key)
        for name, item in zip(_record_names(items[:_MAX_FACTS]), items):
            known = len(self.facts)
            if isinstance(item, (dict, list)):
                self._visit(item, f"{path}[{name}]", "", depth)
            else:
                self._visit(item, record, f"{key}[{name}]", depth)
            member = Member(path, name, len(items))
            self.facts[known:] = [Fact(*f[:-1], (*f.lists, member)) for f in self.facts[known:]]


def plain_fields(data: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """An object's fields, without secrets. One field may name another: {"name": "TOKEN", ...}."""
    fields = [(key, value) for key, value in data.items() if _is_plain_key(key)]
    if not _CARRIERS.isdisjoint(data):
        names = (value for key, value in fields if isinstance(value, str) and key not in _CARRIERS)
        if any(len(name) < 80 and is_secret_name(name) for name in names):
            return [(key, value) for key, value in fields if key not in _CARRIERS]
    return fields


@lru_cache(1024)
def _is_plain_key(name: str) -> bool:
    return bool(_IS_KEY(name)) and not (_IS_PROSE(name) or is_secret_name(name))


def _joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def facts_in(text: str) -> list[Fact]:
    data = parsed(text)
    return scan(text) if data is None else Walk(data).facts


def fields_text(facts: Sequence[Fact]) -> str:
    """`total=40, items[BK-2]{copies=8, kind=atlas}, items[+3 more]`"""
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
    members = dict.fromkeys(member for fact in facts for member in fact.lists)
    shown = Counter((member.path, member.among) for member in members)
    pieces += [f"{path}[+{among - n} more]" for (path, among), n in shown.items() if n < among]
    return ", ".join(pieces)


def values_text(facts: Sequence[Fact]) -> str:
    listed = fields_text([fact for fact in facts if not fact.is_bare])
    return ", ".join(filter(None, [listed, *(fact.text for fact in facts if fact.is_bare)]))
