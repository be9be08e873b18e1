"""What a call does, and to what: its kind, its target and its files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from memory_fit_values import is_short, plain_fields
from memory_secrets import one_line
from memory_text import clip

__all__: list[str] = []  # for the library's own use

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
SHELLS = frozenset("bash shell sh terminal command cmd exec powershell".split())
FILE_KEY = re.compile(r"(?:^|_)(?:path|file|filename)$|(?:Path|File)$|^filepath$").search
_ID_KEY = re.compile(r"(?:^|_)(?:id|url|name|number|account|target|to)$|[a-z]I[dD]$").search
FILE_NAME = re.compile(r"(?<![\w./-])[\w./~-]*\w\.[a-z]{1,5}(?![\w/(.-])").findall
PATCHED_FILE = re.compile(r"^(?:\*\*\* \w+ File: |\+\+\+ (?:b/)?)(\S+)", re.MULTILINE).findall
FENCE = re.compile(r"^```(\w*)[ \t]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)
IS_SHELL_FENCE = re.compile(r"bash|sh|shell|\w*_command").fullmatch
QUOTED = re.compile(r"<<-? ?['\"]?(\w+)[^\n]*\n.*?\n\1|'[^']*'|\"(?:[^\"\\]|\\.)*\"", re.DOTALL)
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


def command_kind(command: str) -> str:
    """A "read" only looks, a "command" runs code or checks, and all else is a "change"."""
    bare = QUOTED.sub("''", command[:4000])
    steps = [step.strip() for step in re.split(r"&&|[|;\n]", bare)]
    others = [step for step in steps if not _ONLY_LOOKS(step)]
    writes_heredoc = "<<" in command[:200] and _ALTERS(command.partition("\n")[0])
    if _ALTERS(bare) or writes_heredoc:
        return "change"
    if not others:
        return "read"
    return "command" if all(map(_ONLY_CHECKS, others)) else "change"


@lru_cache(1024)
def name_words(name: str) -> tuple[str, ...]:
    """The words of a tool's name, without the server's or the namespace's before it."""
    own = re.split(r"__|[.:/]", name)[-1]
    return tuple(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", own))) or ("",)


@lru_cache(1024)
def _is_named_as_read(name: str) -> bool:
    words = name_words(name)
    if words[0] in _READS:  # what follows names a thing, as in get_refund
        return not {"and", "or", "replace"} & set(words)
    if words[0] in _READS_IF_FIRST:
        return not {"and", "in", "out"} & set(words)
    opens_page = words[0] == "open" and words[-1] in ("page", "file", "url")
    is_read = opens_page or words[-1] in _READS_IF_LAST or not _READS.isdisjoint(words)
    return is_read and _CHANGES.isdisjoint(words)


def command_of(name: str, arguments: Mapping[str, Any]) -> str | None:
    """The command line, if this call is a shell's."""
    given = arguments.get("command") or arguments.get("cmd")
    if isinstance(given, list):
        given = " ".join(map(str, given[2:] if given[1:2] in (["-c"], ["-lc"]) else given))
    is_shell = isinstance(given, str) and (" " in given or not SHELLS.isdisjoint(name_words(name)))
    return given if is_shell else None


def kind_of(name: str, arguments: Mapping[str, Any]) -> str:
    """Judge a tool by its name and the shape of its call. In doubt, it is a change."""
    words = set(name_words(name))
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


def is_old_text(key: str) -> bool:
    return key.startswith("old")


def is_target(key: str) -> bool:
    return bool(FILE_KEY(key) or _ID_KEY(key))


def targets_of(arguments: Mapping[str, Any], kind: str) -> dict[str, str]:
    """The arguments that say what a call is about: its files and ids, and a few more."""
    texts = {key: v.strip() for key, v in plain_fields(arguments) if isinstance(v, str)}
    short = {
        key: text
        for key, text in texts.items()
        if is_short(text) or (FILE_KEY(key) and text.isprintable() and len(text) < 200)
    }
    if not short:
        first = next(iter(texts.values()), "")
        return {"": f'"{clip(one_line(first), 70)}"'} if first else {}
    if kind == "read":
        return dict(islice(short.items(), 5))
    named = [key for key in short if is_target(key) or key in ("command", "action", "operation")]
    others = [] if any(map(FILE_KEY, named)) else [key for key in short if key not in named]
    return {key: short[key] for key in named[:4] + others[: max(0, 3 - len(named))]}


def is_same_file(one: str, other: str) -> bool:
    """Whether two paths may name one file: one can be relative, and the other absolute."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")
