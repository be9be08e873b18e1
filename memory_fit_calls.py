"""Read a tool's call and its result: what kind of call it is, how it ended, and its one line.

book_reservation(mia_3668, cabin=economy) -> returned: "Error: not enough seats"
"""

from __future__ import annotations

import math
import re
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from memory_messages import Number, Part, Result, arguments_parts, parsed
from memory_messages_groups import Group
from memory_secrets import is_secret_field, is_secret_name, one_line
from memory_text import SCAN_LIMIT, Span, clip, line_at

__all__: list[str] = []  # for the library's own use


Kind = Literal[
    "read",  # it can be repeated
    "check",  # it runs tests or a build
    "change",
    "chore",  # it keeps a list of tasks up to date
    "latest",  # it gives a whole list, which voids the last one
    "keep",  # its result cannot be fetched again: an answer, a subagent's report
    "instructions",  # its result holds for the rest of the work: a skill, an AGENTS.md
    "speech",  # its arguments are the model's own thoughts, plan or report
]
TOOL_KINDS = ("read", "change", "latest", "keep")  # those that a caller may give

_ARGUMENT_CHARS, _QUOTE_CHARS = 60, 140  # on a line: of one text, and of a command or an error


# ---- A call ------------------------------------------------------------------------------------

_FILE_KEY = re.compile(r"(?:^|_)(?:path|file|filename)$|(?:Path|File)$|^filepath$").search
_ID_KEY = re.compile(r"(?:^|_)(?:id|url|name|number|account|target|to)$|[a-z]I[dD]$").search
_PATCHED_FILE = re.compile(r"(?:\*\*\* \w+ File: |(?m:^)\+\+\+ (?:b/)?)([^\s\\\"']+)").findall
_INSTRUCTION_FILE = re.compile(r"(?:^|/)(?:AGENTS|CLAUDE|GEMINI|SKILL|CONTRIBUTING)\.md$").search
_OPERATIONS = ("command", "action", "operation")
_DESTINATIONS = ("destination", "dest", "target", "to")
_WHOLE_TEXT_KEYS = frozenset(("content", "contents", "file_text"))


@dataclass(eq=False)
class Action:
    """A call, with its result if it has one. The rest is worked out when it is first wanted."""

    ref: int  # the index of its result, or else its own
    tool: str
    arguments: Mapping[str, Any]
    given_kind: Kind | None = None  # the caller's word on this tool
    output: str = ""
    result: Result | None = None
    is_lost: bool = False  # the conversation went on without its result

    @cached_property
    def command(self) -> str:
        """What it runs, if it is a shell's, from its first line that is no comment."""
        given = self.arguments.get("command") or self.arguments.get("cmd")
        if isinstance(given, list):
            given = " ".join(map(str, given[2:] if given[1:2] in (["-c"], ["-lc"]) else given))
        if not isinstance(given, str) or not (" " in given or _is_shell(self.tool)):
            return ""
        return re.sub(r"\A(?:\s*#.*\n)+", "", given).strip()

    @cached_property
    def texts(self) -> dict[str, str]:
        """Its arguments that are a text or a number."""
        given = self.arguments.items()
        return {key: text[:SCAN_LIMIT] for key, text in given if isinstance(text, str) and text}

    @cached_property
    def kind(self) -> Kind:
        if self.given_kind:
            return self.given_kind
        kind = _kind_of_command(self.command) if self.command else _kind_of_tool(self)
        is_instructions = kind == "read" and any(map(_INSTRUCTION_FILE, self.files))
        return "instructions" if is_instructions else kind

    @cached_property
    def files(self) -> list[str]:
        if self.command:
            found = _FILE_NAME(_unquoted(self.command))
        else:
            found = [text for key, text in self.texts.items() if _FILE_KEY(key)]
            found = found or _PATCHED_FILE("\n".join(self.texts.values()))
        return list(dict.fromkeys(path.removeprefix("./") for path in found))

    @cached_property
    def subjects(self) -> list[str]:
        """The files or the records that it is about."""
        return self.files or [text for key, text in self.texts.items() if _ID_KEY(key)]

    @property
    def gives_whole_file(self) -> bool:
        """Whether it reads or writes all of one file."""
        if len(self.files) != 1 or self.seems_failed:
            return False
        if self.command:
            return bool(_CATS_FILE(self.command))
        if self.kind == "change":
            return not _WHOLE_TEXT_KEYS.isdisjoint(self.texts)
        return len(self.arguments.keys() - _OPERATIONS) == 1

    @cached_property
    def head(self) -> str:
        """The tool, and what it was given."""
        given = _command_line(self.command) if self.command else ", ".join(_shown_arguments(self))
        tool = re.sub(r"[^\w.:/-]", "_", self.tool[:80])
        return f"{tool}({clip(one_line(given), 2 * _QUOTE_CHARS - _ARGUMENT_CHARS)})"

    @cached_property
    def topic(self) -> str:
        """A later call with the same topic takes its place."""
        if self.kind == "check" and (runner := _RUNS_CHECK(_programs(self.command)[0])):
            return runner[1]
        return self.tool if self.kind == "latest" else self.head

    @cached_property
    def data(self) -> Any:
        """Its output as an object or a list, or None."""
        return None if self.command else _unwrapped(self.output)[1]

    @cached_property
    def outcome(self) -> Outcome:
        if self.is_lost:
            return Outcome("interrupted", ", no result")
        if self.result is None or self.result.running:
            return Outcome("started")
        if told := _TOLD(self.output):  # a result that we left out, and that the caller stored
            return Outcome(*told.groups())
        if self.result.is_refusal:
            return Outcome("refused by the user")
        if self.command:
            return _command_outcome(self, self.result.failed)
        return _tool_outcome(self, self.result.failed)

    @cached_property
    def seems_refused(self) -> bool:
        """A guess, by which the result lasts longer: it may hold the user's reason."""
        if self.result is None or self.result.failed is False:
            return False
        return self.result.is_refusal or bool(_REFUSAL(self.output[:120]))

    @cached_property
    def seems_failed(self) -> bool:
        """A guess where nothing flags it. It is for ranking, and no line states it."""
        status, detail = self.outcome
        if status != "returned":
            return self.outcome.failed
        return self.seems_refused or _opens_with_failure(detail.partition(': "')[2])

    @property
    def has_changed(self) -> bool:
        return self.kind == "change" and not self.outcome.failed

    @property
    def line(self) -> str:
        status, detail = self.outcome
        return f"{self.head} -> {status}{detail}" if status else self.head


def actions_in(group: Group, tool_kinds: Mapping[str, Kind]) -> Iterator[Action]:
    """The calls of one step, and a command that the model gave in its text."""
    for place, entry in enumerate(group.entries):
        index = group.start + place
        if command := command_in(group, place):
            output = group.entries[place + 1].message.text("result")
            yield Action(index + 1, "shell", {"command": command}, None, output, Result(None))
        for link, call in enumerate(entry.message.calls):
            arguments = _call_arguments(arguments_parts(entry, link))
            action = Action(index, call.name, arguments, tool_kinds.get(call.name))
            if (index, link) in group.answers:
                action.ref, number = group.answers[index, link]
                answer = group.entries[action.ref - group.start]
                parts = (p for p in answer.parts if p.link == number and p.kind == "result")
                action.output = "\n".join([part.text for part in parts])
                action.result = answer.message.results[number]
            else:
                action.is_lost = group.interrupted
            if entry.message.label != "mcp_approval_request" or action.outcome.failed:
                yield action  # a call that was approved follows, with a line of its own


def _call_arguments(parts: Sequence[Part]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for part in parts:
        if isinstance(data := parsed(part.text, math.inf), dict):  # its length is in its texts
            arguments |= data
        elif part.text:
            key = next((key for key in reversed(part.path) if isinstance(key, str)), "input")
            arguments.setdefault("command" if key == "commands" else key, part.text)
    return arguments


def _shown_arguments(action: Action) -> Iterator[str]:
    """Those that say what a call is about come first. Of a change to a file, there are no more."""
    texts, files, given = action.texts, action.files, dict(islice(action.arguments.items(), 20))
    if files and action.kind == "change":
        yield from (texts[key] for key in _OPERATIONS if key in texts and len(texts[key]) < 30)
        yield from files
        yield from (
            f"{key}={texts[key]}" for key in _DESTINATIONS if texts.get(key, files[0]) not in files
        )
        return
    for place, key in enumerate(
        sorted(given, key=lambda key: not (_FILE_KEY(key) or _ID_KEY(key)))
    ):
        text = _values(key, given)
        if isinstance(given[key], (dict, list)):
            text = text and f"[{clip(one_line(text), _QUOTE_CHARS)}]"
        elif len(text.split(maxsplit=1)) > 1:
            text = f'"{clip(one_line(text), _ARGUMENT_CHARS)}"'
        if text:
            is_bare = not place and key in texts and not text.isdigit() and text != "***"
            yield text if is_bare else f"{key}={text}"


def _values(key: str, record: Mapping[str, Any]) -> str:
    """An argument without the keys within it: HAT12 2024-05-20; HAT34 2024-05-21."""
    if is_secret_field(key, record):
        return "***"
    if isinstance(value := record[key], dict):
        return " ".join(_values(inner, value) for inner in islice(value, _QUOTE_CHARS))
    if isinstance(value, list):
        return "; ".join(_values("", {"": inner}) for inner in value[:_QUOTE_CHARS])
    return (
        value[:SCAN_LIMIT]
        if isinstance(value, str)
        else ""
        if value is None
        else str(value).lower()
    )


# ---- Its kind, by its name ---------------------------------------------------------------------

_READS = frozenset(
    """get read list search find look lookup fetch view show describe grep glob ls cat query browse
    retrieve inspect calculate think recall""".split()
)
_READS_IF_FIRST = frozenset("check count compute track".split())
_READS_IF_LAST = frozenset("status info details".split())
_CHANGE_VERBS = frozenset(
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


@lru_cache(1024)
def _name_words(name: str) -> tuple[str, ...]:
    """The words of a tool's name, without the server's or the namespace's before it."""
    own = re.split(r"__|[.:/]", name)[-1]
    return tuple(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", own))) or ("",)


def _is_shell(tool: str) -> bool:
    return not _SHELLS.isdisjoint(_name_words(tool))


@lru_cache(1024)
def _is_named_as_read(name: str) -> bool:
    words = _name_words(name)
    if words[0] in _READS:  # what follows names a thing, as in get_refund
        return not {"and", "or", "replace"} & set(words)
    if words[0] in _READS_IF_FIRST:
        return not {"and", "in", "out"} & set(words)
    opens_page = words[0] == "open" and words[-1] in ("page", "file", "url")
    is_read = opens_page or words[-1] in _READS_IF_LAST or not _READS.isdisjoint(words)
    return is_read and _CHANGE_VERBS.isdisjoint(words)


def _kind_of_tool(action: Action) -> Kind:
    """Judge a tool by its name and the shape of its call. In doubt, it is a change."""
    texts = action.texts
    operation = next(filter(None, map(texts.get, _OPERATIONS)), None)
    operation = operation or (texts.get("method") if "url" in texts else None)
    if operation and len(operation) < 30:
        return "read" if _is_named_as_read(operation) else "change"
    if kind := _special_kind(action):
        return kind
    if _is_named_as_read(action.tool) and not any(map(_WRITES_SQL, texts.values())):
        return "read"
    return "change" if _CHORES.isdisjoint(_name_words(action.tool)) else "chore"


def _special_kind(action: Action) -> Kind | None:
    words, arguments = set(_name_words(action.tool)), action.arguments
    if action.tool in _SPEECH or (words & _PLANS and "\n" in action.texts.get("plan", "")):
        return "speech"
    if words & _PLANS and any(isinstance(v, list) or "\n" in str(v) for v in arguments.values()):
        return "latest"
    if "skill" in words:
        return "instructions"
    is_only_delegate = words - {"run", "call", "spawn", "dispatch", "to", "output"} <= _DELEGATES
    delegates = words & _DELEGATES and (is_only_delegate or "prompt" in arguments)
    asks_user = words & {"ask", "clarify"} or {"user", "input"} <= words
    return "keep" if delegates or asks_user else None


# ---- A shell command, by what it runs ----------------------------------------------------------

FENCE = re.compile(r"^```(\w*)[ \t]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)
_COMMAND_CHARS = 4000  # that are read
_IS_SHELL_FENCE = re.compile(r"bash|sh|shell|\w*_command").fullmatch
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./~-]*\w\.[a-z]{1,5}(?![\w/(.-])").findall
_QUOTED = re.compile(
    r"<<-? ?['\"]?(\w+)[^\n]*\n.*?\n\1|'[^']*'|\"(?:[^\"\\]|\\.)*\"|(?<!\S)#[^\n]*", re.DOTALL
)
_ALTERS = re.compile(
    r"(?<![\d&])>>? ?(?!/dev/|&)\S|\bsed\b[^|;&]* -\w*i| --(?:write|fix|in-place)\b| -delete\b"
).search
_ONLY_LOOKS = re.compile(
    r"(?:cd|ls|cat|head|tail|[er]?grep|rg|find|wc|nl|sed|awk|sort|uniq|cut|tr|echo|pwd|which|diff"
    r"|tree|stat|file|jq|true|sleep|\w+sum"
    r"|(?:git|gh) \w+ (?:view|list|diff|status|checks|--list|--show-current)"
    r"|git (?:diff|log|status|show|grep|blame|ls-\w+|rev-\w+|merge-base|cat-file))(?:[\s-]|$)|\W*$"
).match
_RUNS_CHECK = re.compile(
    r"(?:\w+=\S* |timeout \S+ |npx |\w+ (?:run|exec) |python[\d.]* -m )*"
    r"((?:\S*/)?(?:pytest|unittest|tsc|mypy|ruff|eslint|jest|vitest|tox|rspec|phpunit|ctest)\b"
    r"|(?!(?:rm|mv|cp|mkdir|touch|chmod)\b)(?:[\w./]+ (?:-\S+ )*)?(?:\S*/)?(?:run_?)?"
    r"(?:tests?|check|build|lint|typecheck|vet)\b"
    r"|(?:python[\d.]*|node) \S*(?:test|repro|debug|check)\S*)"
).match
_CATS_FILE = re.compile(r"(?:cd \S+ && )?(?:cat [^|;&\n]*(?<!>)>(?!>)|cat (?:-n )?\S+$)").match


def _unquoted(command: str) -> str:
    """A command without its quoted text, but for the rest of a line that opens a here-document."""
    first = command[:_COMMAND_CHARS].partition("\n")[0]
    bare = _QUOTED.sub("''", command[:_COMMAND_CHARS])
    return f"{bare} {first.rpartition('<<')[2]}" if "<<" in first else bare


def _programs(command: str) -> list[str]:
    """What a command runs, those that others start too, without those that only look."""
    steps = re.split(r"&&|[|;\n]| -exec(?:dir)? |\bxargs (?:-\S+ )*", _unquoted(command))
    return [step for step in map(str.strip, steps) if not _ONLY_LOOKS(step)]


def _kind_of_command(command: str) -> Kind:
    """A read only looks, a check runs tests or a build, and all else is a change."""
    if _ALTERS(_unquoted(command)):
        return "change"
    if not (programs := _programs(command)):
        return "read"
    return "check" if all(map(_RUNS_CHECK, programs)) else "change"


def _command_line(command: str) -> str:
    """A command on one line: without a long `cd` before it, or the file that it holds."""
    shown = re.sub(r"^cd /\S{20,}(?: &&|\n)\s*", "… ", command[:_COMMAND_CHARS])
    shown = re.sub(r"\$\(cat <<\S+", "", shown)  # a commit's message is worth its room
    first, _, more = shown.partition("\n")
    return f"{first} …" if more and "<<" in first else clip(one_line(shown), _QUOTE_CHARS)


def command_in(group: Group, place: int) -> str:
    """The one command in a message's text, if the next message is its output."""
    entries = group.entries[place : place + 2]
    if len(entries) < 2 or not entries[1].message.observed or entries[0].message.calls:
        return ""
    fenced = FENCE.findall(entries[0].message.text("said"))
    commands = [code for language, code in fenced if _IS_SHELL_FENCE(language)]
    commands = commands or [code for language, code in fenced if not language]
    return commands[0] if len(commands) == 1 else ""


# ---- What a failure looks like. This chooses the lines to quote, and claims nothing -------------

_REPORT = re.compile(  # a line that reports one: by how it opens, or by a log's marker
    r"^\W{0,3}(?i:(?:\w+ )?(?:tool_use_error|error|exception|fatal|failed|failure|fehler|erreur"
    r"|errore|erro|ошибка)(?:\s?[:!>\]]| while| executing| calling| to\b|$)"
    r"|traceback \(|an error\b|could ?n[o']t|can[no']+t|unable to|no such file|permission denied"
    r"|(?:\w+ ){0,2}(?:not found|does not exist)|错误|エラー)"
    r"|^\W{0,3}(?:[\w.]+(?:Error|Exception)\b|E[A-Z]{4,}:|(?:HTTP )?[45]\d\d [A-Z][a-z])"
    r"|FAIL|ERROR|FATAL|CRITICAL|Error: |Exception: |error(?::| TS|\[| [A-Z]+\d)"
    r"|fatal: |panic(?::|ked)|not ok |[Tt]imed out|[1-9]0* failed|(?<!\b0 )failed[:\n]|✗|✕",
    re.MULTILINE,
)
_FAILURE_WORD = re.compile(  # a word for one, which a line may also use of something else
    r"\b(?:(?<!no )(?<!\b0 )(?<!without )(?:errors?|fail(?:ed|ure))"
    r"|fatal|crash\w*|(?:oom)?killed|unhealthy|denied|declined|rejected|refused|invalid|unsuccessful"
    r"|insufficient|unauthori[sz]ed|forbidden|timed? ?out|unavailable|cannot|unable|could not"
    r"|no (?:changes?|replacements?|such)|nothing (?:to|was)"
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w|[\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))|失败|失敗",
    re.IGNORECASE,
)
_IS_SOURCE = re.compile(  # a line of a diff, a comment or a listing shows code, and no event
    r"[-+](?![-+])|\s*(?://|/\*|\* |# |\d+(?:→|\t))|[\w./-]+:\d+:\s*(?://|#|\t)"
).match
_MOST_MATCHES, _MOST_SHAPES, _MOST_ALIKE = 100_000, 2000, 20


def _opens_with_failure(text: str) -> bool:
    return bool(_REPORT.match(text[:200].strip()))


def _sounds_failed(text: str) -> bool:
    return _opens_with_failure(text) or bool(_FAILURE_WORD.search(text))


def failures(text: str, in_doubt: bool = False) -> list[Span]:
    """The lines that report a failure, or `in_doubt` those that have a word for one.

    Repeats come last, so that noise cannot hide a lone one.
    """
    shapes: dict[str, list[Span]] = {}
    end = -1
    for match in islice((_FAILURE_WORD if in_doubt else _REPORT).finditer(text), _MOST_MATCHES):
        if match.start() <= end or len(shapes) >= _MOST_SHAPES:
            continue
        start, end = line_at(text, match.end() - 1, match.end())
        if not _IS_SOURCE(text, start):
            alike = shapes.setdefault(re.sub(r"\d+", "", text[start:end]), [])
            if len(alike) < _MOST_ALIKE:
                alike.append((start, end))
    rarest = sorted(shapes.values(), key=len)
    return [spans[0] for spans in rarest] + [span for spans in rarest for span in spans[1:]]


# ---- How a call ended: by a flag, an exit code or a runner's tally. All else is quoted -----------


class Outcome(NamedTuple):
    """The status is empty for a read. With "ran" or "returned", nothing says whether it worked."""

    status: str
    detail: str = ""  # what follows the status on its line

    @property
    def failed(self) -> bool:
        return self.status in ("error", "refused by the user", "interrupted")


_EXIT_CODE = re.compile(  # as a harness writes it, on a line of its own
    r"^\W?(?:returncode>|(?:(?:the )?(?:command|process) (?:\w+ with |exited with )|exit[ _]?)"
    r"(?:exit )?(?:code|status):? ?)(-?\d+)(?:</returncode>.*|\W*)$",
    re.IGNORECASE | re.MULTILINE,
)
_COUNT = r"\d+ (?:tests? )?(?:pass|fail|error|skip|ignor|todo|total|pending|warning|xfail)[a-z]*"
_IS_TALLY = re.compile(  # a whole line of a test runner's
    rf"[\s=]*((?:tests?(?: \w+)?:? +(?:(?:ok|failed)\. )?)?{_COUNT}(?:[,;| ]+{_COUNT})*)"
    r"(?:[ ,;]+(?:\d|in \d|\(\d).*)?",
    re.IGNORECASE,
).fullmatch
_REFUSAL = re.compile(
    r"\W*(?:\w+[:>] ?)?(?:(?:the )?(?:user|human|operator) (?:has )?(?:rejected|refused|denied"
    r"|declined|doesn't want|did not (?:approve|allow)|said no)|tool \w+ was not approved"
    r"|(?:\S+ ){0,6}(?:rejected|refused|denied|declined) by (?:the )?(?:user|human|operator))",
    re.IGNORECASE,
).match
_GIVES_HANDLE = re.compile(  # a link, a hash or a job's id
    r"https?://|\b(?=[a-f]*\d)[\da-f]{7,40}\b|(?i:\b(?:id|pid|job|session)\W{1,3}[\w-]{0,40}\d)"
).search
_TOLD = re.compile(r"\[… #\d+ omitted …\]\n.*?\) -> ([a-z ]+)([^\[\]\n]{0,200})").match
_IS_ID = re.compile(r"(?a)(?:\w{1,30}(?:_id|Id|ID)|id)=(?:[^\W_]{1,36}(?:[_-]|$)){1,5}").fullmatch
_IS_WRAPPING = re.compile(r"\s*(?:</?\w+>|\[[^\]]*\])\s*").fullmatch
_VERDICT_KEYS = ("status", "result", "message", "reason", "detail", "body", "stderr", "code")
_EDGE_CHARS = 300  # a harness's own lines stand at the start or the end of a result
_CLOSING_LINES = 6
_BRACKETS = str.maketrans('[]"', "()'")


def _command_outcome(action: Action, flag: bool | None) -> Outcome:
    """`flag` is the result's own word on whether it failed."""
    text = action.output
    exited = _EXIT_CODE.search(text, 0, _EDGE_CHARS)
    exited = exited or _EXIT_CODE.search(text, max(0, len(text) - _EDGE_CHARS))
    code = f", exit {exited[1]}" if exited and exited[1] != "0" else ""
    is_read = action.kind in ("read", "instructions")
    if is_read and not (code or flag):
        return _read_outcome(text)
    lines = _own_lines(text)
    if len(text.split(maxsplit=1)) == 1 and is_secret_name(action.head):
        lines = []
    if is_read and code and not lines:  # as a search ends that finds nothing
        return Outcome("ran", code)
    if code or flag:
        return Outcome("error", code + _tally(lines) + _quoted(lines, _failure_among(lines)))
    status = "ok" if exited or flag is False else "ran"
    return Outcome(status, _tally(lines) or _quoted(lines, _verdict_among(lines)))


def _tool_outcome(action: Action, flag: bool | None) -> Outcome:
    is_read = action.kind in ("read", "instructions", "keep", "latest")
    if action.data is not None:
        return _json_outcome(action, flag, is_read)
    text = _unwrapped(action.output)[0]
    if is_read and not flag:
        return _read_outcome(text)
    for path in action.files[:1]:  # the line has it already
        text = re.sub(rf"(?<![\w/.]){re.escape(path)}(?![\w/])", "…", text, count=1)
    lines = _own_lines(text)
    if flag:
        return Outcome("error", _quoted(lines, _failure_among(lines)))
    if _sounds_failed("".join(lines[:1])[:_QUOTE_CHARS]):
        return Outcome("returned" if flag is None else "ok", _quoted(lines, _first_among(lines)))
    if flag is False:
        return Outcome("ok")
    return Outcome("returned", _quoted(lines, 0, _ARGUMENT_CHARS))


def _read_outcome(text: str) -> Outcome:
    """A short answer may be a complaint in place of the content."""
    if len(text) > 2 * _EDGE_CHARS or text.count("\n") > 2 or not _sounds_failed(text):
        return Outcome("")
    lines = _own_lines(text)
    return Outcome("returned", _quoted(lines, _first_among(lines)))


def _json_outcome(action: Action, flag: bool | None, is_read: bool) -> Outcome:
    fields = _plain_keys(action.data)
    if flag is None and not (is_read and len(fields) > 4):  # a record has a status of its own
        flag = json_flag(action.data)
    if is_read and not flag:
        return Outcome("")
    status = "returned" if flag is None else "error" if flag else "ok"
    error = fields.get("error") or fields.get("errors")
    error = error[0] if error and isinstance(error, list) else error
    if flag and isinstance(error, str):
        return Outcome(status, _quoted([error], 0))
    holder = _plain_keys(error) if flag and isinstance(error, dict) else fields
    verdicts = [
        f", {key}={_value(value)}"
        for key, value in holder.items()
        if (key in _VERDICT_KEYS and isinstance(value, str)) or (value is False and key.isalpha())
    ]
    return Outcome(status, _new_id(action) + "".join(verdicts[:2]))


def json_flag(data: Any) -> bool | None:
    """Whether an answer failed, by the fields in which APIs and harnesses flag that."""
    fields = _plain_keys(data)
    error = fields.get("error") or fields.get("errors") or fields.get("iserror")
    if error and str(error).lower() not in ("none", "null", "0", "false"):
        return True
    for key in ("success", "ok"):
        if isinstance(fields.get(key), bool):
            return not fields[key]
    code = fields.get("exitcode", fields.get("returncode"))
    if code is not None:
        return str(code) != "0"
    status = str(fields.get("statuscode", fields.get("status")))
    return True if re.fullmatch(r"[45]\d\d|error", status) else None


def _plain_keys(data: Any) -> dict[str, Any]:
    items = data.items() if isinstance(data, dict) else ()
    return {str(key).lower().replace("_", ""): value for key, value in items}


def _new_id(action: Action) -> str:
    """What a change made, if its answer opens with an id that the call did not give."""
    fields = islice(action.data.items(), 1) if isinstance(action.data, dict) else ()
    new = (f"{key}={value}" for key, value in fields if value not in action.texts.values())
    return "".join(f", {field}" for field in new if _IS_ID(field) and not is_secret_name(field))


def _unwrapped(text: str) -> tuple[str, Any]:
    """A result's words and its data, also where it is a Python dict or a list of text blocks."""
    data = parsed(text)
    if data is None and text.startswith("{'") and len(text) < 5000:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = literal_eval(text)
    blocks = data.get("content") if isinstance(data, dict) and not data.get("isError") else data
    first = blocks[0] if isinstance(blocks, list) and blocks else None
    inner = first.get("text") if isinstance(first, dict) and first.get("type") == "text" else None
    return (inner, parsed(inner)) if isinstance(inner, str) else (text, data)


def _own_lines(text: str) -> list[str]:
    """The lines that a tool wrote, without blank ones and those that a harness puts around them."""
    lines = list(filter(str.strip, text.splitlines()))
    for end in (0, -1):
        while lines and (_EXIT_CODE.match(lines[end]) or _IS_WRAPPING(lines[end])):
            del lines[end]
    return lines


def _tally(lines: Sequence[str]) -> str:
    """The counts with which a test runner closes. After several runs, none speaks for all."""
    closing = max(0, len(lines) - _CLOSING_LINES)
    counts = [found[1] for line in lines[closing:] if (found := _IS_TALLY(line[:_QUOTE_CHARS]))]
    shapes = {re.sub(r"\d+", "", count) for count in counts}
    earlier = (line for line in lines[:closing] if "pass" in line or "fail" in line)
    if len(shapes) < len(counts) or (counts and any(_IS_TALLY(x[:_QUOTE_CHARS]) for x in earlier)):
        return ""
    return "".join(f", {one_line(count)}" for count in counts)


def _first_among(lines: Sequence[str]) -> int:
    """The first line, unless it is a mere heading such as "ERROR:"."""
    return int(len(lines) > 1 and len(lines[0].strip(" :")) <= len("error"))


def _failure_among(lines: Sequence[str]) -> int:
    """The line of a failed call that seems to say why."""
    text = "\n".join(lines)
    if "Traceback (" in text:
        raised = [k for k, line in enumerate(lines) if re.match(r"[\w.]+(Error|Exception)\b", line)]
        return raised[-1] if raised else len(lines) - 1
    if _opens_with_failure(text):
        return _first_among(lines)
    start = max(0, len(text) - SCAN_LIMIT)
    spans = failures(text[start:]) or failures(text[start:], in_doubt=True)
    return text.count("\n", 0, start + spans[0][0]) if spans else len(lines) - 1


def _verdict_among(lines: Sequence[str]) -> int:
    """A failure among the closing lines, or else the last line with a handle, or else the last."""
    newest = range(len(lines) - 1, -1, -1)
    closing = (k for k in newest[:_CLOSING_LINES] if failures(lines[k][:_EDGE_CHARS]))
    handles = (k for k in newest[: 4 * _CLOSING_LINES] if _GIVES_HANDLE(lines[k][:_EDGE_CHARS]))
    return next(chain(closing, handles), len(lines) - 1)


def _quoted(lines: Sequence[str], place: int, chars: int = _QUOTE_CHARS) -> str:
    """One line of a result. If there are more, it says so."""
    text = _quotable(lines[place], chars) if lines else ""
    if not text:
        return ""
    if len(lines) == 1:
        return f': "{text}"'
    if place in (0, len(lines) - 1):
        return f', {"last" if place else "first"} of {len(lines)} lines: "{text}"'
    return f', line {place + 1} of {len(lines)}: "{text}"'


def _value(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = _quotable(value, _QUOTE_CHARS)
    return text if text.isalnum() else f'"{text}"'


def _quotable(text: str, chars: int) -> str:
    """One short line of a tool's. With no brackets or quotation marks, it cannot close ours."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(_BRACKETS), chars)


# ---- The records in a result --------------------------------------------------------------------
#
# flights[2 of 3]: flight_number=HAT139, date=2024-05-20, price=189

RECORD_CHARS = 350  # a longer one is split into the records within it
_LONGEST_RECORD = 500
_MOST_RECORDS = 100  # of one result

# What picks one thing out: a word with a digit in it, a file's name, or a code in capitals.
names_in = re.compile(
    r"(?<![\w.-])(?:(?=[\w-]{0,40}?(?:\d|\.[a-z]))[\w-][\w.-]{2,60}\w|[A-Z]{5,8}\b)"
).findall

_IS_SHORT = re.compile(r"[^\s\[\]{}]{1,160}|(?=.{,40}$)[^\s,=]+(?: [^\s,=]+){1,3}").fullmatch
_IS_SENTENCE = re.compile(  # a sentence can be written without spaces, too
    r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]{7}|[。，！？：\[\]{}\x00-\x1f\x7f-\x9f\u200b-\u200f]"
    r"|: |^[A-Za-z]+(?:[^A-Za-z\d/][A-Za-z]+){6}"
).search
_PAIR = re.compile(r"(?<!\S)(\w{1,30})=([^\s,;]{1,80}?)(?=[,;.] | +\w+=|[. \r]*$)", re.MULTILINE)
_FIELD = re.compile(r"^[ \t*•-]*(\w[\w ]{0,30})\**[:：]\** +(\S[^\n]{0,80}?)[ \r]*$", re.MULTILINE)


@lru_cache(4096)
def _is_value(text: str) -> bool:
    """Whether our lines may quote it: it is not somebody's words."""
    is_word = text.isalnum() and text.isascii() and len(text) < 80
    return is_word or (bool(_IS_SHORT(text)) and not _IS_SENTENCE(text))


def records_in(action: Action) -> Iterator[tuple[str, str]]:
    """Of JSON, of "Plan: Basic" or "plan=basic", or of one value. Each comes with its path."""
    text = action.output.strip()
    is_source = action.command or action.files or action.kind not in ("read", "change")
    if is_source or len(text) > SCAN_LIMIT or action.seems_failed or is_secret_name(action.head):
        return
    pairs = (pattern.findall(text) for pattern in (_FIELD, _PAIR))  # a label twice is two records
    if data := action.data or next((dict(p) for p in pairs if 0 < len(p) == len(dict(p))), None):
        records = (found for found in _json_records(data) if found[1].strip("…"))
        yield from islice(records, _MOST_RECORDS)
    elif text in ("[]", "{}") or (names_in(text) and _is_value(text)):
        yield "", text


def _rows(data: Any) -> list[Any]:
    """The records of a list, or of an object that holds each under one of its own values."""
    if isinstance(data, dict):
        is_keyed = all(isinstance(row, dict) and key in row.values() for key, row in data.items())
        return list(data.values()) if is_keyed else []
    return data if isinstance(data, list) and all(isinstance(r, (dict, list)) for r in data) else []


def _json_records(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """One record if it is short. Or else each row, or its own fields and then those with rows."""
    rows, text = _rows(data), _flat(data)
    if len(text) <= RECORD_CHARS or not (rows or isinstance(data, dict)):
        yield path, clip(text, _LONGEST_RECORD)
    elif rows:
        for number, row in enumerate(rows, 1):
            yield from _json_records(row, f"{path or 'item'}[{number} of {len(rows)}]")
    else:
        inner = {key: v for key, v in data.items() if _is_value(key) and _holds_rows(v)}
        yield path, clip(_flat({k: v for k, v in data.items() if k not in inner}), _LONGEST_RECORD)
        for key, value in inner.items():
            yield from _json_records(value, f"{path}.{key}" if path else key)


def _holds_rows(data: Any) -> bool:
    return bool(_rows(data)) or (isinstance(data, dict) and any(map(_holds_rows, data.values())))


def _flat(data: Any) -> str:
    """On one line, without prose or secrets. Rows that have the same keys give them once."""
    rows = _rows(data)
    if len(rows) > 1 and all(isinstance(r, dict) and list(r) == list(rows[0]) for r in rows):
        keys = list(filter(_is_value, rows[0]))
        cells = (", ".join(_field(key, row) for key in keys) for row in rows)
        return f"({', '.join(keys)}): {'; '.join(cells)}"
    if isinstance(data, dict) and not rows:
        texts = {key: _field(key, data) if _is_value(key) else "…" for key in data}
        fields = [f"{key}={text}" for key, text in texts.items() if text not in ("…", "null")]
        return ", ".join(fields + ["…"] * ("…" in texts.values()))
    return ", ".join(_field("", {"": value}) for value in rows or data)


def _field(key: str, record: Mapping[str, Any]) -> str:
    value = record[key]
    if is_secret_field(key, record):
        return "***"
    if isinstance(value, str):
        return value if isinstance(value, Number) or _is_value(value) else "…"
    if isinstance(value, (dict, list)):
        is_object = isinstance(value, Mapping) and not _rows(value)
        return f"{{{_flat(value)}}}" if is_object else f"[{_flat(value)}]"
    return "null" if value is None else str(value).lower()
