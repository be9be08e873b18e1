"""Classify a tool call, work out its outcome, and render it as one line of a note.

The line looks like this:

    book_reservation(mia_3668, cabin=economy) -> returned: "Error: not enough seats"

A result with structured data also yields records, which a note can show under that line.
"""

from __future__ import annotations

import math
import re
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from memory_messages import Number, Part, Result, arguments_parts, parse_json
from memory_messages_groups import Group
from memory_secrets import is_secret_field, is_secret_name, one_line
from memory_text import SCAN_LIMIT, Span, clip, line_at

__all__: list[str] = []  # for the library's own use


Kind = Literal[
    "read",  # can be repeated
    "check",  # runs tests or a build
    "change",
    "chore",  # updates a task list
    "latest",  # gives a whole list, which supersedes the previous one
    "keep",  # its result cannot be fetched again: a user's answer, a subagent's report
    "instructions",  # its result applies to the rest of the work: a skill, an AGENTS.md
    "speech",  # its arguments are the model's own thoughts, plan or report
]
TOOL_KINDS = ("read", "change", "latest", "keep")  # the kinds that a caller may declare

_ARGUMENT_CHARS = 60  # the most that a line shows of one string argument
_QUOTE_CHARS = 140  # the most that a line shows of a command or an error
_OPERATION_CHARS = 30  # a longer "action" argument is content, not the name of an operation


# ---- Tool calls --------------------------------------------------------------------------------

_FILE_KEY = re.compile(r"(?:^|_)(?:path|file|filename)$|(?:Path|File)$|^filepath$").search
_ID_KEY = re.compile(r"(?:^|_)(?:id|url|name|number|account|target|to)$|[a-z]I[dD]$").search
_PATCHED_FILE = re.compile(r"(?:\*\*\* \w+ File: |(?m:^)\+\+\+ (?:b/)?)([^\s\\\"']+)").findall
_INSTRUCTION_FILE = re.compile(r"(?:^|/)(?:AGENTS|CLAUDE|GEMINI|SKILL|CONTRIBUTING)\.md$").search
_OPERATIONS = ("command", "action", "operation")
_DESTINATIONS = ("destination", "dest", "target", "to")
_WHOLE_TEXT_KEYS = frozenset(("content", "contents", "file_text"))


@dataclass(eq=False)
class ToolCall:
    """A tool call, with its result if it has one. The derived properties are computed lazily."""

    ref: int  # the message index of the result, or of the call if there is no result
    tool: str
    arguments: Mapping[str, Any]
    declared_kind: Kind | None = None  # from the caller's `tool_kinds`
    output: str = ""
    result: Result | None = None
    is_interrupted: bool = False  # the conversation went on without its result

    @cached_property
    def command(self) -> str:
        """The shell command that it runs, without leading comments. Empty for other tools."""
        command = self.arguments.get("command") or self.arguments.get("cmd")
        if isinstance(command, list):
            if command[1:2] in (["-c"], ["-lc"]):  # as in ["bash", "-c", "ls"]
                command = command[2:]
            command = " ".join(map(str, command))
        if not isinstance(command, str):
            return ""
        if " " not in command and _SHELLS.isdisjoint(_name_words(self.tool)):
            return ""  # the name of an operation, such as an editor's "view"
        return re.sub(r"\A(?:\s*#.*\n)+", "", command).strip()

    @cached_property
    def strings(self) -> dict[str, str]:
        """The non-empty string arguments. JSON numbers count, since they are parsed as strings."""
        items = self.arguments.items()
        return {key: text[:SCAN_LIMIT] for key, text in items if isinstance(text, str) and text}

    @cached_property
    def kind(self) -> Kind:
        if self.declared_kind:
            return self.declared_kind
        kind = _kind_of_command(self.command) if self.command else _kind_of_tool(self)
        if kind == "read" and any(map(_INSTRUCTION_FILE, self.files)):
            return "instructions"
        return kind

    @cached_property
    def files(self) -> list[str]:
        if self.command:
            paths = _FILE_NAME(_unquoted(self.command))
        else:
            paths = [text for key, text in self.strings.items() if _FILE_KEY(key)]
            paths = paths or _PATCHED_FILE("\n".join(self.strings.values()))
        return list(dict.fromkeys(path.removeprefix("./") for path in paths))

    @cached_property
    def targets(self) -> list[str]:
        """The files that it acts on, or else the ids of the records."""
        return self.files or [text for key, text in self.strings.items() if _ID_KEY(key)]

    @property
    def has_whole_file(self) -> bool:
        """Whether it reads or writes the whole of one file."""
        if len(self.files) != 1 or self.seems_failed:
            return False
        if self.command:
            return bool(_CATS_FILE(self.command))
        if self.kind == "change":
            return not _WHOLE_TEXT_KEYS.isdisjoint(self.strings)
        return len(self.arguments.keys() - _OPERATIONS) == 1  # only a path, so no line range

    @cached_property
    def signature(self) -> str:
        """The call as `tool(arguments)`, on one line."""
        if self.command:
            arguments = _command_line(self.command)
        elif self.files and self.kind == "change":
            arguments = ", ".join(_edit_arguments(self))
        else:
            arguments = ", ".join(_shown_arguments(self))
        tool = re.sub(r"[^\w.:/-]", "_", self.tool[:80])
        return f"{tool}({clip(one_line(arguments), 2 * _QUOTE_CHARS - _ARGUMENT_CHARS)})"

    @cached_property
    def key(self) -> str:
        """A later call with the same key supersedes this one."""
        if self.kind == "check":
            runner = _RUNS_CHECK(_programs(self.command)[0])
            if runner:
                return runner[1]
        return self.tool if self.kind == "latest" else self.signature

    @cached_property
    def data(self) -> Any:
        """The output parsed as a dict or a list, or None."""
        return None if self.command else _unwrapped(self.output)[1]

    @cached_property
    def outcome(self) -> Outcome:
        if self.is_interrupted:
            return Outcome("interrupted", ", no result")
        if self.result is None or self.result.running:
            return Outcome("started")
        stored = _STORED_OUTCOME(self.output)
        if stored:  # an earlier `fit` replaced the result by its line, and the caller stored that
            return Outcome(*stored.groups())
        if self.result.is_refusal:
            return Outcome("refused by the user")
        if self.command:
            return _command_outcome(self, self.result.failed)
        return _tool_outcome(self, self.result.failed)

    @cached_property
    def seems_refused(self) -> bool:
        """A guess that the user refused it. The result may give their reason, so it lasts."""
        if self.result is None or self.result.failed is False:
            return False
        return self.result.is_refusal or bool(_REFUSAL(self.output[:120]))

    @cached_property
    def seems_failed(self) -> bool:
        """Whether it failed, guessed from wording if nothing flags it. Used only for ranking."""
        status, detail = self.outcome
        if status != "returned":
            return self.outcome.failed
        return self.seems_refused or _opens_with_failure(detail.partition(': "')[2])

    @property
    def made_change(self) -> bool:
        return self.kind == "change" and not self.outcome.failed

    @property
    def line(self) -> str:
        status, detail = self.outcome
        return f"{self.signature} -> {status}{detail}" if status else self.signature


def tool_calls_in(group: Group, tool_kinds: Mapping[str, Kind]) -> Iterator[ToolCall]:
    """The tool calls of a group, including a shell command that the model wrote in its text."""
    for position, entry in enumerate(group.entries):
        index = group.start + position
        command = command_in(group, position)
        if command:
            output = group.entries[position + 1].message.text("result")
            yield ToolCall(index + 1, "shell", {"command": command}, None, output, Result(None))
        for link, call in enumerate(entry.message.calls):
            arguments = _call_arguments(arguments_parts(entry, link))
            action = ToolCall(index, call.name, arguments, tool_kinds.get(call.name))
            if (index, link) in group.answers:
                action.ref, number = group.answers[index, link]
                answer = group.entries[action.ref - group.start]
                texts = [p.text for p in answer.parts if p.link == number and p.kind == "result"]
                action.output = "\n".join(texts)
                action.result = answer.message.results[number]
            else:
                action.is_interrupted = group.interrupted
            # An approved request is followed by the call itself, which gets the line.
            if entry.message.label != "mcp_approval_request" or action.outcome.failed:
                yield action


def _call_arguments(parts: Sequence[Part]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for part in parts:
        data = parse_json(part.text, math.inf)  # long arguments are long strings, which parse fast
        if isinstance(data, dict):
            arguments |= data
        elif part.text:
            key = next((key for key in reversed(part.path) if isinstance(key, str)), "input")
            arguments.setdefault("command" if key == "commands" else key, part.text)
    return arguments


def _edit_arguments(action: ToolCall) -> Iterator[str]:
    """What a line shows of a change to files: the operation, the files and any destination."""
    strings = action.strings
    for key in _OPERATIONS:
        if key in strings and len(strings[key]) < _OPERATION_CHARS:
            yield strings[key]
    yield from action.files
    for key in _DESTINATIONS:
        if key in strings and strings[key] not in action.files:
            yield f"{key}={strings[key]}"


def _shown_arguments(action: ToolCall) -> Iterator[str]:
    """What a line shows of any other call. Paths and ids come first."""
    arguments = dict(islice(action.arguments.items(), 20))
    keys = sorted(arguments, key=lambda key: not (_FILE_KEY(key) or _ID_KEY(key)))
    for key in keys:
        text = _argument_text(key, arguments)
        if not text:
            continue
        if isinstance(arguments[key], (dict, list)):
            text = f"[{clip(one_line(text), _QUOTE_CHARS)}]"
        elif len(text.split(maxsplit=1)) > 1:
            text = f'"{clip(one_line(text), _ARGUMENT_CHARS)}"'
        is_self_explanatory = key in action.strings and not text.isdigit() and text != "***"
        yield text if key == keys[0] and is_self_explanatory else f"{key}={text}"


def _argument_text(key: str, arguments: Mapping[str, Any]) -> str:
    """An argument's values without its nested keys: HAT12 2024-05-20; HAT34 2024-05-21."""
    value = arguments[key]
    if is_secret_field(key, arguments):
        return "***"
    if isinstance(value, dict):
        return " ".join(_argument_text(inner, value) for inner in islice(value, _QUOTE_CHARS))
    if isinstance(value, list):
        return "; ".join(_argument_text("", {"": item}) for item in value[:_QUOTE_CHARS])
    if isinstance(value, str):
        return value[:SCAN_LIMIT]
    return "" if value is None else str(value).lower()


# ---- Classifying a tool by its name ------------------------------------------------------------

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
    """The words of a tool's name, without any server or namespace prefix."""
    name = re.split(r"__|[.:/]", name)[-1]
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return tuple(map(str.lower, words)) or ("",)


@lru_cache(1024)
def _is_named_as_read(name: str) -> bool:
    words = _name_words(name)
    if words[0] in _READS:  # a later verb is then a noun, as in get_refund
        return not {"and", "or", "replace"} & set(words)
    if words[0] in _READS_IF_FIRST:
        return not {"and", "in", "out"} & set(words)
    opens_page = words[0] == "open" and words[-1] in ("page", "file", "url")
    is_read = opens_page or words[-1] in _READS_IF_LAST or not _READS.isdisjoint(words)
    return is_read and _CHANGE_VERBS.isdisjoint(words)


def _kind_of_tool(action: ToolCall) -> Kind:
    """Classify by the tool's name and arguments. When in doubt, it is a change."""
    strings = action.strings
    operation = next((strings[key] for key in _OPERATIONS if key in strings), None)
    if not operation and "url" in strings:
        operation = strings.get("method")
    if operation and len(operation) < _OPERATION_CHARS:
        return "read" if _is_named_as_read(operation) else "change"
    kind = _agent_tool_kind(action)
    if kind:
        return kind
    if _is_named_as_read(action.tool) and not any(map(_WRITES_SQL, strings.values())):
        return "read"
    return "change" if _CHORES.isdisjoint(_name_words(action.tool)) else "chore"


def _agent_tool_kind(action: ToolCall) -> Kind | None:
    """The kind of an agent's own tools: thoughts, plans, skills, subagents and questions."""
    words = set(_name_words(action.tool))
    if action.tool in _SPEECH:
        return "speech"
    if words & _PLANS:
        if "\n" in action.strings.get("plan", ""):
            return "speech"
        if any(isinstance(v, list) or "\n" in str(v) for v in action.arguments.values()):
            return "latest"
    if "skill" in words:
        return "instructions"
    only_delegates = words - {"run", "call", "spawn", "dispatch", "to", "output"} <= _DELEGATES
    delegates = words & _DELEGATES and (only_delegates or "prompt" in action.arguments)
    asks_user = words & {"ask", "clarify"} or {"user", "input"} <= words
    return "keep" if delegates or asks_user else None


# ---- Classifying a shell command by the programs that it runs ----------------------------------

FENCE = re.compile(r"^```(\w*)[ \t]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)
_COMMAND_CHARS = 4000  # the rest of a longer command is ignored
_IS_SHELL_FENCE = re.compile(r"bash|sh|shell|\w*_command").fullmatch
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./~-]*\w\.[a-z]{1,5}(?![\w/(.-])").findall
_QUOTED = re.compile(  # a here-document, a quoted string or a comment
    r"<<-? ?['\"]?(\w+)[^\n]*\n.*?\n\1|'[^']*'|\"(?:[^\"\\]|\\.)*\"|(?<!\S)#[^\n]*", re.DOTALL
)
_WRITES_FILE = re.compile(  # a redirection, or an option that edits in place
    r"(?<![\d&])>>? ?(?!/dev/|&)\S|\bsed\b[^|;&]* -\w*i| --(?:write|fix|in-place)\b| -delete\b"
).search
_IS_READ_ONLY = re.compile(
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
    """A command without its quoted text. The line that opens a here-document is kept whole."""
    command = command[:_COMMAND_CHARS]
    first_line = command.partition("\n")[0]
    unquoted = _QUOTED.sub("''", command)
    return f"{unquoted} {first_line.rpartition('<<')[2]}" if "<<" in first_line else unquoted


def _programs(command: str) -> list[str]:
    """The subcommands that are not read-only, including those run by `-exec` and `xargs`."""
    steps = re.split(r"&&|[|;\n]| -exec(?:dir)? |\bxargs (?:-\S+ )*", _unquoted(command))
    return [step for step in map(str.strip, steps) if not _IS_READ_ONLY(step)]


def _kind_of_command(command: str) -> Kind:
    if _WRITES_FILE(_unquoted(command)):
        return "change"
    programs = _programs(command)
    if not programs:
        return "read"
    return "check" if all(map(_RUNS_CHECK, programs)) else "change"


def _command_line(command: str) -> str:
    """A command on one line, without a long leading `cd` or the body of a here-document."""
    shown = re.sub(r"^cd /\S{20,}(?: &&|\n)\s*", "… ", command[:_COMMAND_CHARS])
    shown = re.sub(r"\$\(cat <<\S+", "", shown)  # so that a commit message is shown
    first_line, _, rest = shown.partition("\n")
    if rest and "<<" in first_line:
        return f"{first_line} …"
    return clip(one_line(shown), _QUOTE_CHARS)


def command_in(group: Group, position: int) -> str:
    """The one fenced command in a message's text, if the next message is its output."""
    entries = group.entries[position : position + 2]
    if len(entries) < 2 or not entries[1].message.observed or entries[0].message.calls:
        return ""
    fenced = FENCE.findall(entries[0].message.text("said"))
    commands = [code for language, code in fenced if _IS_SHELL_FENCE(language)]
    commands = commands or [code for language, code in fenced if not language]
    return commands[0] if len(commands) == 1 else ""


# ---- Failure wording, which selects the lines to quote and never decides an outcome ------------

_FAILURE_LINE = re.compile(  # a line that opens as an error does, or has a log's error marker
    r"^\W{0,3}(?i:(?:\w+ )?(?:tool_use_error|error|exception|fatal|failed|failure|fehler|erreur"
    r"|errore|erro|ошибка)(?:\s?[:!>\]]| while| executing| calling| to\b|$)"
    r"|traceback \(|an error\b|could ?n[o']t|can[no']+t|unable to|no such file|permission denied"
    r"|(?:\w+ ){0,2}(?:not found|does not exist)|错误|エラー)"
    r"|^\W{0,3}(?:[\w.]+(?:Error|Exception)\b|E[A-Z]{4,}:|(?:HTTP )?[45]\d\d [A-Z][a-z])"
    r"|FAIL|ERROR|FATAL|CRITICAL|Error: |Exception: |error(?::| TS|\[| [A-Z]+\d)"
    r"|fatal: |panic(?::|ked)|not ok |[Tt]imed out|[1-9]0* failed|(?<!\b0 )failed[:\n]|✗|✕",
    re.MULTILINE,
)
_FAILURE_WORD = re.compile(  # weaker evidence: the line may only mention a failure
    r"\b(?:(?<!no )(?<!\b0 )(?<!without )(?:errors?|fail(?:ed|ure))"
    r"|fatal|crash\w*|(?:oom)?killed|unhealthy|denied|declined|rejected|refused|invalid|unsuccessful"
    r"|insufficient|unauthori[sz]ed|forbidden|timed? ?out|unavailable|cannot|unable|could not"
    r"|no (?:changes?|replacements?|such)|nothing (?:to|was)"
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w|[\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))|失败|失敗",
    re.IGNORECASE,
)
_IS_SOURCE = re.compile(  # a line of a diff, a comment or a numbered listing
    r"[-+](?![-+])|\s*(?://|/\*|\* |# |\d+(?:→|\t))|[\w./-]+:\d+:\s*(?://|#|\t)"
).match
_MAX_FAILURE_MATCHES = 100_000
_MAX_TEMPLATES = 2000
_MAX_LINES_PER_TEMPLATE = 20


def without_digits(text: str) -> str:
    """A line's template: lines that differ only in their numbers have the same one."""
    return re.sub(r"\d+", "", text)


def _opens_with_failure(text: str) -> bool:
    return bool(_FAILURE_LINE.match(text[:200].strip()))


def _mentions_failure(text: str) -> bool:
    return _opens_with_failure(text) or bool(_FAILURE_WORD.search(text))


def failure_lines(text: str, loose: bool = False) -> list[Span]:
    """The lines that report a failure, or with `loose` those that have a word for one.

    The rarest come first and repeats last, so that noise cannot hide a lone failure.
    """
    pattern = _FAILURE_WORD if loose else _FAILURE_LINE
    by_template: dict[str, list[Span]] = {}
    end = -1
    for match in islice(pattern.finditer(text), _MAX_FAILURE_MATCHES):
        if match.start() <= end or len(by_template) >= _MAX_TEMPLATES:
            continue
        start, end = line_at(text, match.end() - 1, match.end())
        if not _IS_SOURCE(text, start):
            spans = by_template.setdefault(without_digits(text[start:end]), [])
            if len(spans) < _MAX_LINES_PER_TEMPLATE:
                spans.append((start, end))
    rarest = sorted(by_template.values(), key=len)
    return [spans[0] for spans in rarest] + [span for spans in rarest for span in spans[1:]]


# ---- Outcomes: stated only from a flag, an exit code or a test tally. All else is quoted -------


class Outcome(NamedTuple):
    """How a call ended. "ran" and "returned" mean that nothing says whether it worked."""

    status: str  # empty for an ordinary read
    detail: str = ""  # what follows the status on the call's line

    @property
    def failed(self) -> bool:
        return self.status in ("error", "refused by the user", "interrupted")


_EXIT_CODE = re.compile(  # as a harness writes it, on a line of its own
    r"^\W?(?:returncode>|(?:(?:the )?(?:command|process) (?:\w+ with |exited with )|exit[ _]?)"
    r"(?:exit )?(?:code|status):? ?)(-?\d+)(?:</returncode>.*|\W*)$",
    re.IGNORECASE | re.MULTILINE,
)
_COUNT = r"\d+ (?:tests? )?(?:pass|fail|error|skip|ignor|todo|total|pending|warning|xfail)[a-z]*"
_IS_TALLY = re.compile(  # a test runner's summary line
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
_HAS_HANDLE = re.compile(  # a link, a hash or a job's id
    r"https?://|\b(?=[a-f]*\d)[\da-f]{7,40}\b|(?i:\b(?:id|pid|job|session)\W{1,3}[\w-]{0,40}\d)"
).search
_STORED_OUTCOME = re.compile(r"\[… #\d+ omitted …\]\n.*?\) -> ([a-z ]+)([^\[\]\n]{0,200})").match
_IS_ID = re.compile(r"(?a)(?:\w{1,30}(?:_id|Id|ID)|id)=(?:[^\W_]{1,36}(?:[_-]|$)){1,5}").fullmatch
_IS_WRAPPING = re.compile(r"\s*(?:</?\w+>|\[[^\]]*\])\s*").fullmatch
_STATUS_KEYS = ("status", "result", "message", "reason", "detail", "body", "stderr", "code")
_EDGE_CHARS = 300  # a harness adds its own lines within this distance of a result's ends
_CLOSING_LINES = 6
_BRACKETS = str.maketrans('[]"', "()'")


def _command_outcome(action: ToolCall, failed: bool | None) -> Outcome:
    """`failed` is the result's error flag, or None if it has none."""
    text = action.output
    exited = _EXIT_CODE.search(text, 0, _EDGE_CHARS)
    exited = exited or _EXIT_CODE.search(text, max(0, len(text) - _EDGE_CHARS))
    error_code = f", exit {exited[1]}" if exited and exited[1] != "0" else ""
    is_read = action.kind in ("read", "instructions")
    if is_read and not (error_code or failed):
        return _read_outcome(text)
    lines = _output_lines(text)
    if len(text.split(maxsplit=1)) == 1 and is_secret_name(action.signature):
        lines = []  # the one word is probably the secret
    if is_read and error_code and not lines:  # grep exits with 1 when it finds nothing
        return Outcome("ran", error_code)
    if error_code or failed:
        return Outcome("error", error_code + _tally(lines) + _quoted(lines, _error_line(lines)))
    status = "ok" if exited or failed is False else "ran"
    return Outcome(status, _tally(lines) or _quoted(lines, _closing_line(lines)))


def _tool_outcome(action: ToolCall, failed: bool | None) -> Outcome:
    is_read = action.kind in ("read", "instructions", "keep", "latest")
    if action.data is not None:
        return _json_outcome(action, failed, is_read)
    text = _unwrapped(action.output)[0]
    if is_read and not failed:
        return _read_outcome(text)
    if action.files:  # the signature shows the path already
        text = re.sub(rf"(?<![\w/.]){re.escape(action.files[0])}(?![\w/])", "…", text, count=1)
    lines = _output_lines(text)
    if failed:
        return Outcome("error", _quoted(lines, _error_line(lines)))
    if lines and _mentions_failure(lines[0][:_QUOTE_CHARS]):
        return Outcome("returned" if failed is None else "ok", _quoted(lines, _opening_line(lines)))
    if failed is False:
        return Outcome("ok")
    return Outcome("returned", _quoted(lines, 0, _ARGUMENT_CHARS))


def _read_outcome(text: str) -> Outcome:
    """A read has no status, unless its result is short and may be an error message."""
    if len(text) > 2 * _EDGE_CHARS or text.count("\n") > 2 or not _mentions_failure(text):
        return Outcome("")
    lines = _output_lines(text)
    return Outcome("returned", _quoted(lines, _opening_line(lines)))


def _json_outcome(action: ToolCall, failed: bool | None, is_read: bool) -> Outcome:
    fields = _normalized_fields(action.data)
    is_record = is_read and len(fields) > 4  # its "status" is the record's, not the call's
    if failed is None and not is_record:
        failed = json_failed(action.data)
    if is_read and not failed:
        return Outcome("")
    status = "returned" if failed is None else "ok"
    if failed:
        status = "error"
        error = fields.get("error") or fields.get("errors")
        if error and isinstance(error, list):
            error = error[0]
        if isinstance(error, str):
            return Outcome(status, _quoted([error], 0))
        if isinstance(error, dict):
            fields = _normalized_fields(error)
    details = []
    for key, value in fields.items():
        if value is False and key.isalpha():
            details.append(f", {key}=false")
        elif key in _STATUS_KEYS and isinstance(value, str):
            text = _quotable(value, _QUOTE_CHARS)
            details.append(f", {key}={text}" if text.isalnum() else f', {key}="{text}"')
    return Outcome(status, _new_id(action) + "".join(details[:2]))


def json_failed(data: Any) -> bool | None:
    """Whether the usual error fields of a JSON result flag a failure. None if they do not say."""
    fields = _normalized_fields(data)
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


def _normalized_fields(data: Any) -> dict[str, Any]:
    """An object's fields, keyed so that `exit_code` and `exitCode` are the same."""
    if not isinstance(data, dict):
        return {}
    return {str(key).lower().replace("_", ""): value for key, value in data.items()}


def _new_id(action: ToolCall) -> str:
    """The id of what a change created: the result's first field, if the call did not pass it."""
    if not (action.data and isinstance(action.data, dict)):
        return ""
    key, value = next(iter(action.data.items()))
    field = f"{key}={value}"
    is_new = value not in action.strings.values()
    return f", {field}" if is_new and _IS_ID(field) and not is_secret_name(field) else ""


def _unwrapped(text: str) -> tuple[str, Any]:
    """A result's text and parsed data. It also reads Python dicts and MCP's text blocks."""
    data = parse_json(text)
    if data is None and text.startswith("{'") and len(text) < 5000:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = literal_eval(text)
    blocks = data.get("content") if isinstance(data, dict) and not data.get("isError") else data
    if isinstance(blocks, list):
        match blocks:
            case [{"type": "text", "text": str(inner)}, *_]:
                return inner, parse_json(inner)
    return text, data


def _output_lines(text: str) -> list[str]:
    """The non-blank lines that a tool wrote, without those that a harness wraps around them."""
    lines = list(filter(str.strip, text.splitlines()))
    for end in (0, -1):
        while lines and (_EXIT_CODE.match(lines[end]) or _IS_WRAPPING(lines[end])):
            del lines[end]
    return lines


def _tally(lines: Sequence[str]) -> str:
    """A test runner's closing counts. Empty after several runs, since none speaks for all."""
    matches = (_IS_TALLY(line[:_QUOTE_CHARS]) for line in lines[-_CLOSING_LINES:])
    counts = [match[1] for match in matches if match]
    if not counts or len(set(map(without_digits, counts))) < len(counts):
        return ""
    for line in lines[:-_CLOSING_LINES]:
        if ("pass" in line or "fail" in line) and _IS_TALLY(line[:_QUOTE_CHARS]):
            return ""
    return "".join(f", {one_line(count)}" for count in counts)


def _opening_line(lines: Sequence[str]) -> int:
    """The index of the first line, or of the second after a bare heading such as "ERROR:"."""
    has_heading = len(lines) > 1 and len(lines[0].strip(" :")) <= len("error")
    return 1 if has_heading else 0


def _error_line(lines: Sequence[str]) -> int:
    """The index of the line that seems to say why a call failed."""
    text = "\n".join(lines)
    if "Traceback (" in text:
        raised = [i for i, line in enumerate(lines) if re.match(r"[\w.]+(Error|Exception)\b", line)]
        return raised[-1] if raised else len(lines) - 1
    if _opens_with_failure(text):
        return _opening_line(lines)
    start = max(0, len(text) - SCAN_LIMIT)
    spans = failure_lines(text[start:]) or failure_lines(text[start:], loose=True)
    return text.count("\n", 0, start + spans[0][0]) if spans else len(lines) - 1


def _closing_line(lines: Sequence[str]) -> int:
    """The index of a failure near the end, or else of a line with a handle, or else the last."""
    backwards = range(len(lines))[::-1]
    for i in backwards[:_CLOSING_LINES]:
        if failure_lines(lines[i][:_EDGE_CHARS]):
            return i
    for i in backwards[: 4 * _CLOSING_LINES]:
        if _HAS_HANDLE(lines[i][:_EDGE_CHARS]):
            return i
    return len(lines) - 1


def _quoted(lines: Sequence[str], index: int, chars: int = _QUOTE_CHARS) -> str:
    """Quote one line of a result, and say which it is if there are several."""
    text = _quotable(lines[index], chars) if lines else ""
    if not text:
        return ""
    if len(lines) == 1:
        return f': "{text}"'
    if index in (0, len(lines) - 1):
        return f', {"last" if index else "first"} of {len(lines)} lines: "{text}"'
    return f', line {index + 1} of {len(lines)}: "{text}"'


def _quotable(text: str, chars: int) -> str:
    """A short line without square brackets or double quotes, so that it cannot close ours."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(_BRACKETS), chars)


# ---- Records: the structured values in a result ------------------------------------------------
#
# flights[2 of 3]: flight_number=HAT139, date=2024-05-20, price=189

RECORD_CHARS = 350  # a longer record is split into its nested records
_MAX_RECORD_CHARS = 500  # for one that cannot be split
_MAX_RECORDS = 100  # per result

# An identifier is a word with a digit in it, a file name, or a code in capitals.
identifiers_in = re.compile(
    r"(?<![\w.-])(?:(?=[\w-]{0,40}?(?:\d|\.[a-z]))[\w-][\w.-]{2,60}\w|[A-Z]{5,8}\b)"
).findall

_IS_SHORT = re.compile(r"[^\s\[\]{}]{1,160}|(?=.{,40}$)[^\s,=]+(?: [^\s,=]+){1,3}").fullmatch
_IS_SENTENCE = re.compile(  # including scripts that are written without spaces
    r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]{7}|[。，！？：\[\]{}\x00-\x1f\x7f-\x9f\u200b-\u200f]"
    r"|: |^[A-Za-z]+(?:[^A-Za-z\d/][A-Za-z]+){6}"
).search
_PAIR = re.compile(r"(?<!\S)(\w{1,30})=([^\s,;]{1,80}?)(?=[,;.] | +\w+=|[. \r]*$)", re.MULTILINE)
_FIELD = re.compile(r"^[ \t*•-]*(\w[\w ]{0,30})\**[:：]\** +(\S[^\n]{0,80}?)[ \r]*$", re.MULTILINE)


@lru_cache(4096)
def _is_value(text: str) -> bool:
    """Whether it is a data value, which a note may quote, and not prose."""
    is_word = text.isalnum() and text.isascii() and len(text) < 80
    return is_word or (bool(_IS_SHORT(text)) and not _IS_SENTENCE(text))


def records_in(action: ToolCall) -> Iterator[tuple[str, str]]:
    """(path, text) for each record in JSON, in "Plan: Basic" or "plan=basic", or in one value."""
    text = action.output.strip()
    if action.command or action.files or action.kind not in ("read", "change"):
        return
    if len(text) > SCAN_LIMIT or action.seems_failed or is_secret_name(action.signature):
        return
    data = action.data or _labelled_values(text)
    if data:
        records = (record for record in _json_records(data) if record[1].strip("…"))
        yield from islice(records, _MAX_RECORDS)
    elif text in ("[]", "{}") or (identifiers_in(text) and _is_value(text)):
        yield "", text


def _labelled_values(text: str) -> dict[str, str]:
    """Empty if a label repeats: the text then holds several records, which must not be merged."""
    for pattern in (_FIELD, _PAIR):
        pairs = pattern.findall(text)
        if pairs and len(pairs) == len(dict(pairs)):
            return dict(pairs)
    return {}


def _rows(data: Any) -> list[Any]:
    """The rows of a table: a list of containers, or an object of objects keyed by their own ids."""
    if isinstance(data, dict):
        is_keyed = all(isinstance(row, dict) and key in row.values() for key, row in data.items())
        return list(data.values()) if is_keyed else []
    if isinstance(data, list) and all(isinstance(row, (dict, list)) for row in data):
        return data
    return []


def _json_records(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """One record if the data is short. Otherwise a table's rows, or an object's nested tables."""
    rows = _rows(data)
    text = _flattened(data)
    if len(text) <= RECORD_CHARS or not (rows or isinstance(data, dict)):
        yield path, clip(text, _MAX_RECORD_CHARS)
    elif rows:
        for number, row in enumerate(rows, 1):
            yield from _json_records(row, f"{path or 'item'}[{number} of {len(rows)}]")
    else:
        tables = {k: v for k, v in data.items() if _is_value(k) and _holds_rows(v)}
        fields = {key: data[key] for key in data if key not in tables}
        yield path, clip(_flattened(fields), _MAX_RECORD_CHARS)
        for key, table in tables.items():
            yield from _json_records(table, f"{path}.{key}" if path else key)


def _holds_rows(data: Any) -> bool:
    return bool(_rows(data)) or (isinstance(data, dict) and any(map(_holds_rows, data.values())))


def _flattened(data: Any) -> str:
    """Data on one line, without prose or secrets. Rows with the same keys share one header."""
    rows = _rows(data)
    if len(rows) > 1 and all(isinstance(r, dict) and list(r) == list(rows[0]) for r in rows):
        keys = list(filter(_is_value, rows[0]))
        cells = (", ".join(_field_text(key, row) for key in keys) for row in rows)
        return f"({', '.join(keys)}): {'; '.join(cells)}"
    if isinstance(data, dict) and not rows:
        texts = {key: _field_text(key, data) if _is_value(key) else "…" for key in data}
        fields = [f"{key}={text}" for key, text in texts.items() if text not in ("…", "null")]
        if "…" in texts.values():
            fields.append("…")
        return ", ".join(fields)
    return ", ".join(_field_text("", {"": value}) for value in rows or data)


def _field_text(key: str, record: Mapping[str, Any]) -> str:
    value = record[key]
    if is_secret_field(key, record):
        return "***"
    if isinstance(value, str):
        return value if isinstance(value, Number) or _is_value(value) else "…"
    if isinstance(value, (dict, list)):
        is_object = isinstance(value, Mapping) and not _rows(value)
        return f"{{{_flattened(value)}}}" if is_object else f"[{_flattened(value)}]"
    return "null" if value is None else str(value).lower()
