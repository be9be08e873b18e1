"""What a call sets out to do, and to what: its kind, its target and its files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from memory_fit_json import Number
from memory_fit_shell import command_kind, files_in
from memory_fit_values import is_short, plain_fields
from memory_secrets import masked, one_line
from memory_text import SCAN_LIMIT, clip

__all__: list[str] = []  # for the library's own use

Kind = Literal[
    "read",  # it can be repeated
    "check",  # it runs tests or a build
    "change",
    "chore",  # it keeps a list of tasks up to date
    "latest",  # it gives a whole plan, which voids the last one
    "keep",  # its result cannot be fetched again: a skill, an answer, a subagent's report
    "speech",  # its arguments are the model's own thoughts or report
]
TOOL_KINDS = ("read", "change", "latest", "keep")  # those that a caller may give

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
_CHORES = frozenset("task tasks todo todos".split())
_PLANS = frozenset("todo todos plan checklist".split())
_DELEGATES = frozenset("task agent subagent delegate".split())
_SPEECH = frozenset("think finish attempt_completion final_answer".split())
_OPERATIONS = ("command", "action", "operation")
_FILE_KEY = re.compile(r"(?:^|_)(?:path|file|filename)$|(?:Path|File)$|^filepath$").search
_ID_KEY = re.compile(r"(?:^|_)(?:id|url|name|number|account|target|to)$|[a-z]I[dD]$").search
_QUERY_KEY = re.compile(r"pattern|query|regex|search", re.IGNORECASE).search
_RANGE_KEY = re.compile(r"offset|limit|line", re.IGNORECASE).search
_PATCHED_FILE = re.compile(r"(?:\*\*\* \w+ File: |(?m:^)\+\+\+ (?:b/)?)([^\s\\\"']+)").findall
_MOST_TARGETS = 5
_TEXT_CHARS, _COMMAND_CHARS = 70, 150


@dataclass
class Intent:
    """A call, without its result."""

    tool: str
    kind: Kind
    head: str  # the tool and its targets, as its line gives them
    arguments: Mapping[str, Any] = field(default_factory=dict)
    named: Sequence[str] = ()  # the arguments that `head` shows
    subjects: Sequence[str] = ()  # those of them that say what the call is about
    files: Sequence[str] = ()
    command: str = ""  # if it is a shell's

    @property
    def topic(self) -> str:
        """A later call with the same topic takes its place."""
        if self.kind == "chore":
            return f"{self.tool} {self.subjects}"
        return self.tool if self.kind == "latest" else self.head


def intent_of(tool: str, arguments: Mapping[str, Any], kind: Kind | None = None) -> Intent:
    """`kind` is the caller's word on this tool, if they gave one."""
    tool = re.sub(r"[^\w.:/-]", "_", tool[:80])
    if command := _command_of(tool, arguments):
        return _shell_intent(tool, command, kind)
    texts = [given[:SCAN_LIMIT] for given in arguments.values() if isinstance(given, str)]
    kind = kind or _kind_of(tool, arguments, texts)
    targets = _targets(arguments, kind)
    files = [value for key, value in targets.items() if _FILE_KEY(key)]
    if kind == "change" and not files and (patched := _PATCHED_FILE("\n".join(texts))):
        files = list(dict.fromkeys(patched))
        head = f"{tool}({', '.join(files[: 2 * _MOST_TARGETS])})"
        return Intent(tool, kind, head, arguments, files, files, files)
    head = f"{tool}({masked(_listed(targets))})"
    named = [value for value in targets.values() if value in head]
    about = [value for key, value in targets.items() if _is_target(key) and value in head]
    subjects = about if about and kind != "read" else named
    return Intent(tool, kind, head, arguments, named, subjects, _relative(files))


def _shell_intent(tool: str, command: str, kind: Kind | None) -> Intent:
    kind = kind or command_kind(command)
    shown = re.sub(r"^cd /\S{20,}(?: &&|\n)\s*", "… ", command.strip())
    if kind != "change" or "$(" not in shown:  # a commit's message is worth its room, a script not
        first, _, more = shown.partition("\n")
        shown = f"{first} …" if more else first
    shown = re.sub(r"\$\(cat <<\S+", "", shown[:1000])
    head = f"{tool}({clip(one_line(shown), _COMMAND_CHARS)})"
    files = _relative(files_in(command)) if kind != "check" else []
    return Intent(tool, kind, head, {"command": command}, files=files, command=command)


def _relative(paths: list[str]) -> list[str]:
    return [path.removeprefix("./") for path in paths]


def is_same_file(one: str, other: str) -> bool:
    """Whether two paths may name one file: one can be relative, and the other absolute."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


# ---- Its kind ----------------------------------------------------------------------------------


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


def is_shell(tool: str) -> bool:
    return not _SHELLS.isdisjoint(_name_words(tool))


def _command_of(tool: str, arguments: Mapping[str, Any]) -> str:
    given = arguments.get("command") or arguments.get("cmd")
    if isinstance(given, list):
        given = " ".join(map(str, given[2:] if given[1:2] in (["-c"], ["-lc"]) else given))
    return given if isinstance(given, str) and (" " in given or is_shell(tool)) else ""


def _kind_of(tool: str, arguments: Mapping[str, Any], texts: list[str]) -> Kind:
    """Judge a tool by its name and the shape of its call. In doubt, it is a change."""
    operation = next(filter(None, map(arguments.get, _OPERATIONS)), None)
    operation = operation or (arguments.get("method") if "url" in arguments else None)
    if isinstance(operation, str) and len(operation) < 30:
        return "read" if _is_named_as_read(operation) else "change"
    if kind := _special_kind(tool, arguments):
        return kind
    if _is_named_as_read(tool) and not any(map(_WRITES_SQL, texts)):
        return "read"
    return "change" if _CHORES.isdisjoint(_name_words(tool)) else "chore"


def _special_kind(tool: str, arguments: Mapping[str, Any]) -> Kind | None:
    words = set(_name_words(tool))
    if tool in _SPEECH:
        return "speech"
    if words & {"skill", "ask", "clarify"} or {"user", "input"} <= words:
        return "keep"
    is_only_delegate = words - {"run", "call", "spawn", "dispatch", "to"} <= _DELEGATES
    if words & _DELEGATES and (is_only_delegate or "prompt" in arguments):
        return "keep"
    if words & _PLANS and any(isinstance(v, list) or "\n" in str(v) for v in arguments.values()):
        return "latest"
    return None


# ---- Its targets -------------------------------------------------------------------------------


def _is_target(key: str) -> bool:
    return bool(_FILE_KEY(key) or _ID_KEY(key))


def _quoted(text: str) -> str:
    return f'"{clip(one_line(text), _TEXT_CHARS)}"'


def _targets(arguments: Mapping[str, Any], kind: Kind) -> dict[str, str]:
    """The arguments that say what a call is about: its query, files and ids, and a few more."""
    texts = {key: v.strip() for key, v in plain_fields(arguments) if isinstance(v, str)}
    values = {}
    for key, text in texts.items():
        if is_short(text) or (_FILE_KEY(key) and text.isprintable() and 0 < len(text) < 200):
            values[key] = text
        elif kind == "read" and _QUERY_KEY(key) and text:
            values[key] = _quoted(text)
    if not values:
        first = next(filter(None, texts.values()), "")
        return {"": _quoted(first)} if first else {}
    if any(map(_FILE_KEY, values)):
        chosen = [key for key in values if _tells_of_file(key, kind)]
    elif kind == "read":
        chosen = list(values)
    else:
        chosen = [key for key in values if _is_target(key) or key in _OPERATIONS]
        chosen += [key for key in values if key not in chosen][: max(0, 3 - len(chosen))]
    return {key: values[key] for key in chosen[:_MOST_TARGETS]}


def _tells_of_file(key: str, kind: Kind) -> bool:
    if _is_target(key) or key in _OPERATIONS:
        return True
    return kind == "read" and bool(_QUERY_KEY(key) or _RANGE_KEY(key))


def _listed(targets: Mapping[str, str]) -> str:
    """The first needs no name, unless it is a number."""
    shown = [f"{key}={value}" for key, value in targets.items()]
    first = next(iter(targets.values()), "")
    if first and not (isinstance(first, Number) or first.isdigit()):
        shown[0] = first
    return ", ".join(shown)
