"""Read a tool's call and its result: what kind of call it is, how it ended, and its one line.

book_reservation(mia_3668, cabin=economy) -> error: not enough seats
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

from memory_messages import Part, Result, arguments_parts, parsed
from memory_messages_groups import Group
from memory_text import SCAN_LIMIT, Span, clip, is_secret_field, is_secret_name, line_at, one_line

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
        if len(self.files) != 1 or self.outcome.failed:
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
        return _outcome_of(self, self.result.failed)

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


# ---- What a failure looks like, in a line or in a record -----------------------------------------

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
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w|[\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))|失败|失敗",
    re.IGNORECASE,
)
_IS_SOURCE = re.compile(  # a line of a diff, a comment or a listing shows code, and no event
    r"[-+](?![-+])|\s*(?://|/\*|\* |# |\d+(?:→|\t))|[\w./-]+:\d+:\s*(?://|#|\t)"
).match
_REASON_KEYS = ("message", "reason", "detail", "body", "stderr", "code", "status")
_MOST_MATCHES, _MOST_SHAPES, _MOST_ALIKE = 100_000, 2000, 20


def _opens_with_failure(text: str) -> bool:
    return bool(_REPORT.match(text[:200].strip()))


def _failure_word(text: str) -> str:
    """The first word in a line that may speak of a failure, or nothing."""
    found = _FAILURE_WORD.search(text)
    return found[0] if found else ""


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


def json_error(data: Any, is_read: bool) -> str | None:
    """The error that an answer reports. A record that was read may have a status of its own."""
    if not isinstance(data, dict) or (is_read and len(data) > 4):
        return None
    fields = _plain_keys(data)
    error = fields.get("error") or fields.get("errors")
    error = None if str(error).lower() in ("none", "null", "0", "false") else error
    if not (error or _has_failed_status(fields, is_read)):
        return None
    error = error[0] if isinstance(error, list) else error
    holder = _plain_keys(error) if isinstance(error, dict) else fields
    reasons = (error, *map(holder.get, _REASON_KEYS))
    return next((reason for reason in reasons if isinstance(reason, str) and reason), "")


def _plain_keys(data: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).lower().replace("_", ""): value for key, value in data.items()}


def _has_failed_status(fields: Mapping[str, Any], is_read: bool) -> bool:
    if any(fields.get(key) is False for key in ("success", "ok")) or fields.get("iserror") is True:
        return True
    if str(fields.get("exitcode", fields.get("returncode")) or 0) != "0":
        return True
    for key in ("status", "statuscode", "result", "code"):
        status = str(fields.get(key))[:20].lower()
        is_http = re.fullmatch(r"[45]\d\d", status) and (key.startswith("status") or not is_read)
        if (
            is_http
            or status == "error"
            or (not is_read and _failure_word(status.replace("_", " ")))
        ):
            return True
    return False


# ---- How a call ended: by its flag or status where there is one, or else by its words ------------


class Outcome(NamedTuple):
    """The status is empty for a read that worked. With "ran" or "returned", nothing says so."""

    status: str
    detail: str = ""  # what follows the status on its line

    @property
    def failed(self) -> bool:
        return self.status in ("error", "no change", "refused by the user", "interrupted")


_EXIT_CODE = re.compile(
    r"(?:<returncode>|^\W{0,3}(?:\w+ ){0,4}exit(?:ed with)?[ _]?(?:code|status):? ?)(-?\d+)",
    re.IGNORECASE | re.MULTILINE,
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
    r"\W*(?:\w+[:>] ?)?(?:(?:the )?(?:user|human|operator) (?:has )?(?:rejected|refused|denied"
    r"|declined|doesn't want|did not (?:approve|allow)|said no)|tool \w+ was not approved"
    r"|(?:\S+ ){0,6}(?:rejected|refused|denied|declined) by (?:the )?(?:user|human|operator))",
    re.IGNORECASE,
).match
_WAS_STOPPED = re.compile(
    r"^\W{0,3}(?:(?:the )?(?:command|process|request|run|execution|operation) (?:was )?)?"
    r"(?:aborted|interrupted|killed|terminated|timed out)\b[^\n]{0,60}\s*\Z",
    re.IGNORECASE | re.MULTILINE,
).search
_HANDLE = re.compile(
    r"\b(?:running|started|launched|queued)\b[^\n]{0,60}?(?:\b|_)(?:id|pid|job|session)\W{1,3}"
    r"([\w-]{0,40}\d[\w-]{0,40})",
    re.IGNORECASE,
).search
_TALLY = re.compile(r"\b\d+ (?:tests? )?(?:pass(?:ed|ing)|fail(?:ed|ing|ures?)|errors?)\b").findall
_GIVES_HANDLE = re.compile(r"https?://|\b(?=[a-f]*\d)[\da-f]{7,40}\b").search  # a link, a hash
_TOLD = re.compile(r"\[… #\d+ omitted …\]\n.*?\) -> ([a-z ]+)([^\[\]\n]{0,200})").match
_IS_ID = re.compile(r"(?a)(?:\w{1,30}(?:_id|Id|ID)|id)=(?:[^\W_]{1,36}(?:[_-]|$)){1,5}").fullmatch
_COMPLAINS = re.compile(r"[a-z]+: .{0,200}(?:No such|denied|not found|cannot).{0,200}\s*").fullmatch
_IS_WRAPPING = re.compile(r"\s*(?:<.*>|\[[^\]]*\])\s*").fullmatch
_EDGE_CHARS = 300  # a result's verdict stands at its start or its end
_BRACKETS = str.maketrans("[]", "()")


def _outcome_of(action: Action, flag: bool | None) -> Outcome:
    """`flag` is the result's own word on whether it failed."""
    text, is_read = action.output, action.kind in ("read", "instructions")
    if flag is not False and len(text) < 2000 and _REFUSAL(text[:120]):
        return Outcome("refused by the user")
    if not (flag or is_read) and (handle := _HANDLE(text[:_EDGE_CHARS])):
        return Outcome("started", f", id {handle[1]}")
    if action.command:
        is_secret = len(text.split(maxsplit=1)) == 1 and is_secret_name(action.head)
        return _of_command("" if is_secret else text, is_read, flag)
    data = action.data
    text = text if data else _unwrapped(text)[0]
    reported = json_error(data, is_read)
    if flag or (flag is None and reported is not None):
        return _error(reported or _telling_line(text))
    if is_read or action.kind == "keep":
        is_content = flag is False or data is not None or len(text) > 600 or text.count("\n") > 2
        has_failed = not is_content and _opens_with_failure(text)
        return _error(_telling_line(text)) if has_failed else Outcome("")
    outcome = _of_change(action.tool, text, data, flag)
    return Outcome("ok", _new_id(action)) if outcome == ("ok", "") else outcome


def _new_id(action: Action) -> str:
    """What a change made, if its answer opens with an id that the call did not give."""
    fields = islice(action.data.items(), 1) if isinstance(action.data, dict) else ()
    new = (f"{key}={value}" for key, value in fields if value not in action.texts.values())
    return "".join(f", {field}" for field in new if _IS_ID(field) and not is_secret_name(field))


def _of_command(text: str, is_read: bool, flag: bool | None) -> Outcome:
    exited = _EXIT_CODE(text[:_EDGE_CHARS]) or _EXIT_CODE(text[-_EDGE_CHARS:])
    tally = "" if is_read else _tally(text)
    if exited and exited[1] != "0":
        line = _telling_line(text)
        if is_read and not line:  # as a search ends that finds nothing
            return Outcome("ran", f", exit {exited[1]}")
        return _error(line, f", exit {exited[1]}{tally}")
    if stopped := not exited and _WAS_STOPPED(text[-_EDGE_CHARS:]):
        return Outcome("interrupted", f": {_quotable(stopped[0])}")
    if flag:
        return _error(_telling_line(text), tally)
    if is_read:
        return _error(text) if flag is None and not exited and _COMPLAINS(text) else Outcome("")
    status = "ok" if exited or flag is False else "ran"
    if failures(text[-_COMMAND_CHARS:]):
        return Outcome(status, tally + _printed(_telling_line(text)))
    lines = _own_lines(text[-_COMMAND_CHARS:])
    verdict = next(filter(_GIVES_HANDLE, lines), lines[-1] if lines else "")
    return Outcome(status, tally or _printed(verdict))


def _tally(text: str) -> str:
    """How many tests passed and failed, by the last line that counts any."""
    lines = map(_TALLY, reversed(text[-_COMMAND_CHARS:].splitlines()))
    counts = (counts for counts in lines if any(count[0] != "0" for count in counts))
    return "".join(f", {count}" for count in next(counts, ())[:4])


def _own_lines(text: str) -> list[str]:
    """The lines that a program printed, without those that a harness puts around them."""
    lines = (line for line in text.splitlines() if re.search(r"\w\w", line))
    return [line for line in lines if not (_EXIT_CODE(line) or _IS_WRAPPING(line))]


def _of_change(tool: str, text: str, data: Any, flag: bool | None) -> Outcome:
    """A change is "ok" only on some evidence."""
    opening = text[:200].strip().partition("\n")[0]
    if data is None and _opens_with_failure(opening):
        line = _telling_line(text)
        return _error(line) if flag is None else Outcome("ok", _printed(line))
    if _NO_CHANGE(opening):
        return Outcome("no change")
    if flag is False:
        return Outcome("ok")
    if data is None:
        return _worded(tool, opening, text)
    fields = data if isinstance(data, dict) else {}
    words = str(fields.get("message") or fields.get("detail") or "")[:200]
    if _worded(tool, words, words).failed:
        return _error(words)
    return Outcome("returned" if next(iter(fields.values()), None) is False else "ok")


def _worded(tool: str, opening: str, text: str) -> Outcome:
    """What a line of prose says of a change. If it says both or neither, we say neither."""
    own = re.sub(r"(?<!\w)([\"'`]).*?\1(?!\w)", "", opening)  # what it quotes is not its verdict
    worked = bool(_SPEAKS_OF_SUCCESS(own)) and not _UNDOES(own)
    word = _failure_word(own).lower()
    failed = bool(word) and word[:5] not in tool  # decline_invite may well say "declined"
    if worked != failed:
        return Outcome("ok") if worked else _error(_telling_line(text) or opening)
    return Outcome("returned")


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


def _telling_line(text: str) -> str:
    """The line of a failed call's output that best says why."""
    ending = text[-SCAN_LIMIT:]
    if "Traceback (" in ending:
        raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", ending, re.MULTILINE)
        return raised[-1] if raised else ""
    lines = [line for line in text[:2000].splitlines() if len(line.strip(" :")) > 5]
    if lines and _opens_with_failure(text):
        return lines[0]
    if spans := failures(ending):
        return ending[slice(*spans[0])]
    plain = _own_lines(text[:2000])
    return next(filter(_failure_word, plain), plain[-1] if len(plain) in (1, 2) else "")


def _quotable(text: str) -> str:
    """One short line of a tool's. It has no brackets, so it cannot close our note."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(_BRACKETS), _QUOTE_CHARS)


def _error(text: str, detail: str = "") -> Outcome:
    line = re.sub(r"^\W*error\b[\s:!-]*", "", _quotable(text), flags=re.IGNORECASE)
    return Outcome("error", f"{detail}: {line}" if line else detail)


def _printed(line: str) -> str:
    return f', printed "{_quotable(line)}"' if line else ""
