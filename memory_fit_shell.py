"""What a shell command does, judged by what it runs."""

from __future__ import annotations

import re
from typing import Literal

from memory_messages_groups import Group

__all__: list[str] = []  # for the library's own use

FENCE = re.compile(r"^```(\w*)[ \t]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)
_READ_CHARS = 4000
_IS_SHELL_FENCE = re.compile(r"bash|sh|shell|\w*_command").fullmatch
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./~-]*\w\.[a-z]{1,5}(?![\w/(.-])").findall
_QUOTED = re.compile(r"<<-? ?['\"]?(\w+)[^\n]*\n.*?\n\1|'[^']*'|\"(?:[^\"\\]|\\.)*\"", re.DOTALL)
_ALTERS = re.compile(
    r"(?<![\d&])>>? ?(?!/dev/|&)\S|\bsed\b[^|;&]* -\w*i|\b--(?:write|fix)\b| -delete\b"
).search
_ONLY_LOOKS = re.compile(
    r"(?:cd|ls|cat|head|tail|[er]?grep|rg|find|wc|nl|sed|awk|sort|uniq|cut|tr|echo|pwd|which|diff"
    r"|tree|stat|file|jq|true|sleep|xargs (?:grep|wc)|\w+sum"
    r"|(?:git|gh) \w+ (?:view|list|diff|status|checks|--list|--show-current)"
    r"|git (?:diff|log|status|show|grep|blame|ls-\w+|rev-\w+|merge-base|cat-file))(?:[\s-]|$)|$"
).match
_ONLY_CHECKS = re.compile(
    r"(?:\w+=\S* |timeout \S+ |npx |\w+ (?:run|exec) |python[\d.]* -m )*"
    r"(?:(?:\S*/)?(?:pytest|unittest|tsc|mypy|ruff|eslint|jest|vitest|tox|rspec|phpunit|ctest)\b"
    r"|(?:[\w./]+ (?:-\S+ )*)?(?:\S*/)?(?:run_?)?(?:tests?|check|build|lint|typecheck|vet)\b"
    r"|(?:python[\d.]*|node) \S*(?:test|repro|debug|check))"
).match
_HANDLES_FILES = re.compile(r"(?:rm|mv|cp|mkdir|rmdir|touch|chmod|chown|kill)\b").match
_REWRITES_FILE = re.compile(r"\bcat\b[^|;&]*(?<!>)>(?!>)").search


def _unquoted(command: str) -> str:
    """A command without its quoted text, but for the rest of a line that opens a here-document."""
    first = command[:_READ_CHARS].partition("\n")[0]
    bare = _QUOTED.sub("''", command[:_READ_CHARS])
    return f"{bare} {first.rpartition('<<')[2]}" if "<<" in first else bare


def command_kind(command: str) -> Literal["read", "check", "change"]:
    """A read only looks, a check runs tests or a build, and all else is a change."""
    bare = _unquoted(command)
    steps = [step.strip() for step in re.split(r"&&|[|;\n]", bare)]
    others = [step for step in steps if not _ONLY_LOOKS(step)]
    if _ALTERS(bare) or any(map(_HANDLES_FILES, others)):
        return "change"
    if not others:
        return "read"
    return "check" if all(map(_ONLY_CHECKS, others)) else "change"


def files_in(command: str) -> list[str]:
    return list(dict.fromkeys(_FILE_NAME(_unquoted(command))))


def rewrites_file(command: str) -> bool:
    return bool(_REWRITES_FILE(command[:200]))


def command_in(group: Group, place: int) -> str:
    """The one command in a message's text, if the next message is its output."""
    entries = group.entries[place : place + 2]
    if len(entries) < 2 or not entries[1].message.observed or entries[0].message.calls:
        return ""
    fenced = FENCE.findall(entries[0].message.text("said"))
    commands = [code for language, code in fenced if _IS_SHELL_FENCE(language)]
    commands = commands or [code for language, code in fenced if not language]
    return commands[0] if len(commands) == 1 else ""


def without_command(text: str, command: str) -> str:
    return FENCE.sub(lambda fenced: "" if fenced[2] == command else fenced[0], text)
