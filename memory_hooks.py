"""Remember a repository for a coding agent: `fading-memory hook`, `shown` and `setup`.

Claude Code, Codex and Gemini CLI run the hook at their events, with one JSON object on its standard
input. It must be quick, so what only some events need is imported by those.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import memory_user_asking as asking
from memory_cli_user import OFF_SWITCH, agrees, answer, memory_options, project_of, store_of
from memory_engine import estimate_tokens
from memory_messages_harness import own_words
from memory_store import MemoryStore
from memory_user import QUERY_LIMIT, Account, UserMemory, account_of
from memory_user_tables import Record, Session, fingerprint, read_time

__all__: list[str] = []  # the command is the interface

_START_TOKENS, _PROMPT_TOKENS, _COMPACTED_BYTES = 800, 600, 9500
_WAIT = 4.0  # seconds, for another process's lock
_TAIL_CHECK = 200  # bytes before the place that a transcript was read to, by which it is known

_PROMPTS = ("UserPromptSubmit", "BeforeAgent")
_STOPS = ("Stop", "AfterAgent", "SessionEnd", "PreCompact")

# ---- The hook ----------------------------------------------------------------------------------


class _Event(NamedTuple):
    name: str
    session: str
    project: str
    transcript: Path | None
    fields: Mapping[str, Any]


def hook(arguments: list[str]) -> None:
    """It never fails, since an agent takes some exit codes as an order to block the user's prompt."""
    try:
        parser = memory_options(ArgumentParser(add_help=False, exit_on_error=False), is_main=True)
        args, _ = parser.parse_known_args(arguments)
        if (event := _event(sys.stdin.buffer.read())) and (text := _handle(args, event)):
            output = {"hookEventName": event.name, "additionalContext": text}
            print(json.dumps({"hookSpecificOutput": output}), flush=True)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        print(f"fading-memory: {asking.flat(str(error)) or type(error).__name__}", file=sys.stderr)


def _event(given: bytes) -> _Event | None:
    try:
        fields = json.loads(given)
    except ValueError:
        fields = None
    keys = ("hook_event_name", "session_id", "cwd")
    if not (isinstance(fields, dict) and all(isinstance(fields.get(key), str) for key in keys)):
        raise ValueError(f"a hook takes a JSON object with {', '.join(keys)} on standard input")
    name, session, folder = map(fields.get, keys)
    project, path = project_of(str(folder)), fields.get("transcript_path")
    if name not in ("SessionStart", *_PROMPTS, *_STOPS) or Path(project, OFF_SWITCH).exists():
        return None
    return _Event(name, str(session), project, Path(path) if path else None, fields)


@contextmanager
def _opened(args: Namespace, project: str | None, creates: bool) -> Iterator[Account]:
    with store_of(args, creates) as where, MemoryStore(where or ":memory:", timeout=_WAIT) as store:
        yield account_of(UserMemory(args.user, store, project=project))


def _handle(args: Namespace, event: _Event) -> str:
    has_transcript = bool(event.transcript and event.transcript.is_file())
    if event.name in _STOPS and not has_transcript:
        return ""
    with _opened(args, event.project, creates=has_transcript) as account:
        with account.reading() as shelf:
            known = shelf.session(key := fingerprint(event.session))
        session, text = known or Session(), ""
        if event.name in _STOPS:
            session = _store(account, event, session)
        elif event.fields.get("source") == "compact" and event.transcript and has_transcript:
            text, session = _after_compaction(event.transcript), session._replace(given=[])
        else:
            text, session = _recall(account, event, session, is_first=known is None)
        if (
            text
            or session != (known or Session())
            or (known is None and event.name == "BeforeAgent")
        ):
            with account.writing() as shelf:
                shelf.save_session(key, session, text)
    return text


def _recall(
    account: Account, event: _Event, session: Session, is_first: bool
) -> tuple[str, Session]:
    """Gemini CLI loses what is added at a session's start, so it gets that with the first prompt."""
    given, texts, now = {*session.given}, [], read_time("time", None)

    def is_news(record: Record) -> bool:
        is_own = session.conversation and record.conversation == session.conversation
        return not is_own and record.mem_id not in given

    is_start = event.name == "SessionStart" and event.fields.get("source") != "resume"
    with account.reading() as shelf:
        if is_start or (event.name == "BeforeAgent" and is_first):
            text, records = asking.recap(shelf, is_news, _START_TOKENS, estimate_tokens, now)
            texts.append(text)
            given.update(record.mem_id for record in records)
        if event.name in _PROMPTS and isinstance(prompt := event.fields.get("prompt"), str):
            request = own_words(prompt[-QUERY_LIMIT:])
            page = asking.bearing_on(shelf, request, is_news, _PROMPT_TOKENS, estimate_tokens, now)
            texts.append(page.text())
            given.update(record.mem_id for record in page.records)
    return "\n\n".join(filter(None, texts)), session._replace(given=sorted(given))


def _store(account: Account, event: _Event, session: Session) -> Session:
    """Only the lines that have been written since the last stop are read."""
    from memory_cli_import import conversation_of
    from memory_logs import read_sessions
    from memory_user import Terms

    assert event.transcript
    with event.transcript.open("rb") as file:
        file.seek(max(0, session.offset - _TAIL_CHECK))
        is_known = (
            session.conversation
            and zlib.crc32(file.read(min(session.offset, _TAIL_CHECK))) == session.check
        )
        chats, offset = read_sessions(event.transcript, session.offset if is_known else 0)
        file.seek(max(0, offset - _TAIL_CHECK))
        check = zlib.crc32(file.read(min(offset, _TAIL_CHECK)))
    name = session.conversation if is_known else None
    for chat in (chat for chat in chats if not chat[0].is_private):
        if (talk := conversation_of(chat, read_time("time", None), event.project)).turns:
            terms = Terms("messages", name) if is_known else talk.terms
            account.store(talk.turns, terms)
            name = terms.conversation
    return session._replace(conversation=name, offset=offset, check=check)


def _after_compaction(transcript: Path) -> str:
    """The user's words, the model's findings and the changes, as `fit` would choose them."""
    from memory_logs import read_sessions
    from memory_logs_files import history_of

    heading = (
        "A record of this session before it was summarised, word for word and oldest first. "
        "[…] stands for what is left out."
    )
    chats, _ = read_sessions(transcript, 0)
    room = _COMPACTED_BYTES - len(heading)
    text = _words_and_changes(history_of(chats[-1]), room) if chats else ""
    return text and f"{heading}\n{text}"


def _words_and_changes(history: list[Any], most_bytes: int) -> str:
    """It counts in bytes, and takes no tool output: the agent can fetch that again."""
    from memory_fit_choice import Draft, History
    from memory_fit_pieces import Step
    from memory_fit_writing import Settings, indented
    from memory_messages_groups import Group, regroup
    from memory_messages_meter import Meter
    from memory_secrets import masked
    from memory_user_storing import read_all

    meter, messages, groups = (
        Meter(lambda text: len(text.encode(errors="replace")), 0),
        read_all(history),
        list[Group](),
    )
    for message in messages:
        message.tokens = meter.weigh(message)
    regroup(groups, messages, 0, meter)
    steps = [Step(group, Settings(meter)) for group in groups]
    past = History(steps)
    faded, draft = past.faded(), Draft(past)
    said = {
        piece
        for step in steps
        for piece in step.runs
        if piece.shape == "line" or own_words(step.group.words)
    }
    wanted = [piece for piece in faded if piece in said or piece.kind in ("change", "command")]
    wanted.sort(key=faded.__getitem__)
    text, limit = "", most_bytes
    while limit > 0:
        draft = Draft(past)
        draft.fill([(piece, "") for piece in wanted], limit)
        lines = []
        for form in draft.forms:
            role = "user" if form.group.words else "assistant"
            words = "\n".join(
                part.text for entry in form.entries for part in entry.parts if part.kind == "said"
            )
            words = own_words(words) if role == "user" else words
            lines += [f"{role}: {masked(words)}"] * bool(words.strip())
            lines += [
                row.text.replace("I said:", "assistant:", 1)
                if row.call is None
                else f"call: {row.text}"
                for row in form.rows
            ]
        text = "\n".join(map(indented, lines))
        if (excess := meter.count(text) - most_bytes) <= 0:
            return text
        limit -= excess + 100
    return ""


def shown(args: Namespace) -> None:
    with (
        _opened(args, args.project and project_of(args.project), creates=False) as account,
        account.reading() as shelf,
    ):
        text = shelf.last_shown()
    answer(
        args,
        {"shown": text},
        text or "The hook has added nothing since the last forgetting, in the latest session.",
    )


# ---- Setting it up -----------------------------------------------------------------------------


class _Agent(NamedTuple):
    title: str
    home: Path
    settings: str
    events: Mapping[str, int]  # each with its timeout, in the agent's own unit
    logs: str  # the folder of its transcripts
    scope: tuple[str, ...]  # of `mcp add`
    todo: str


def _agent(name: str) -> _Agent:
    def home(variable: str, usual: str) -> Path:
        return Path(os.environ.get(variable) or os.path.expanduser(usual))

    events = dict.fromkeys(("SessionStart", "UserPromptSubmit", "Stop", "PreCompact"), 20)
    if name == "claude":
        todo = "Hooks run in a folder once you have trusted it."
        folder = home("CLAUDE_CONFIG_DIR", "~/.claude")
        return _Agent(
            "Claude Code",
            folder,
            "settings.json",
            events | {"SessionEnd": 5},
            "projects",
            ("--scope", "user"),
            todo,
        )
    if name == "codex":
        todo = (
            "Codex runs no hook until you trust it: start codex, open /hooks, and trust each one."
        )
        folder = home("CODEX_HOME", "~/.codex")
        return _Agent(
            "Codex", folder, "hooks.json", events | {"SessionEnd": 3}, "sessions", (), todo
        )
    events = dict.fromkeys(("BeforeAgent", "AfterAgent"), 20_000)
    folder, todo = (
        home("GEMINI_CLI_HOME", "~") / ".gemini",
        "Hooks run in a folder once you have trusted it.",
    )
    return _Agent("Gemini CLI", folder, "settings.json", events, "tmp", ("--scope", "user"), todo)


_IS_OURS = re.compile(r"""(?:fading-memory(?:\.exe)?|memory_cli(?:\.py)?)['"]? hook\b""").search
_SERVER = "fading-memory"


def _own_command(args: Namespace, *words: str) -> list[str]:
    """With its full path, since an agent's PATH may differ, and with the memory that was chosen."""
    from memory_cli_user import DEFAULT, store_name

    program = Path(sys.argv[0]).absolute()
    start = [sys.executable, str(Path(__file__).with_name("memory_cli.py").absolute())]
    if Path(__file__).name == "__init__.py":  # it is installed
        start = [sys.executable, "-m", "memory_cli"]
    start = [str(program)] if program.stem == "fading-memory" and program.exists() else start
    store = args.store if "://" in str(args.store) else store_name(args)
    chosen = ["--user", args.user] * (args.user != DEFAULT) + ["--store", store] * bool(args.store)
    return [*start, *words, *chosen]


def _read_settings(file: Path) -> dict[str, Any]:
    data = file.read_bytes() if file.exists() else b""
    try:
        settings = json.loads(data) if data.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not plain JSON ({error}), so nothing was changed") from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    if not isinstance(hooks, dict):
        raise ValueError(f"{file} is not an object with hooks by event, so nothing was changed")
    return dict(settings)


def _without_ours(settings: dict[str, Any]) -> dict[str, Any]:
    """An event, a group or the hooks themselves go only if ours were all that they held."""

    def rest(item: Any, key: str | None = None) -> Any:
        if isinstance(item, dict) and _IS_OURS(str(item.get("command"))):
            return None
        if isinstance(item, list):
            kept = [pruned for each in item if (pruned := rest(each)) is not None or each is None]
            return kept if kept or not item else None
        if isinstance(item, dict) and isinstance(item.get("hooks"), list):
            handlers = rest(item["hooks"])
            return None if handlers is None else item | {"hooks": handlers}
        return item

    given = settings.get("hooks", {})
    hooks = {
        event: kept
        for event, groups in given.items()
        if (kept := rest(groups)) is not None or groups is None
    }
    return {
        k: hooks if k == "hooks" else v
        for k, v in settings.items()
        if k != "hooks" or hooks or not given
    }


def _with_ours(settings: dict[str, Any], agent: _Agent, command: str, file: Path) -> dict[str, Any]:
    hooks = dict(_without_ours(settings).get("hooks", {}))
    for event, timeout in agent.events.items():
        if not isinstance(groups := hooks.get(event, []), list):
            raise ValueError(f"{file}: the hooks of {event} are no list, so nothing was changed")
        hooks[event] = [
            *groups,
            {"hooks": [{"type": "command", "command": command, "timeout": timeout}]},
        ]
    return settings | {"hooks": hooks}


def _write_settings(file: Path, settings: dict[str, Any]) -> None:
    """All of it or nothing, and through any link to it."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f"{file.name}.fading-memory")
    new.touch(file.stat().st_mode if file.exists() else 0o600)
    new.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    new.replace(file)


def _server(args: Namespace, agent: _Agent) -> str:
    """The agent's own command registers it, since each keeps its servers in another way."""
    import shutil
    import subprocess

    from memory_mcp import sdk_version

    serve = _own_command(args, "mcp", "--project", ".")
    separator = [] if args.agent == "gemini" else ["--"]
    remove = [args.agent, "mcp", "remove", *agent.scope, _SERVER]
    add = [
        args.agent,
        "mcp",
        "add",
        *agent.scope,
        _SERVER,
        *separator,
        *serve[:1],
        *["--"] * (not separator),
        *serve[1:],
    ]
    if not args.remove and not sdk_version().startswith("2."):
        return "For the model to search the memory itself, install the extra fading-memory[mcp], and run this again."
    if program := shutil.which(args.agent):
        for command in (remove, add)[: 2 - args.remove]:
            done = subprocess.run(
                [program, *command[1:]], capture_output=True, stdin=subprocess.DEVNULL, check=False
            )
        if not done.returncode:
            return f"{'Removed' if args.remove else 'Registered'} the MCP server {_SERVER}."
    if args.remove:
        return f"If the MCP server was registered, remove it with: {shlex.join(remove)}"
    return f"To let the model search the memory itself, run: {shlex.join(add)}"


def _offer_import(args: Namespace, agent: _Agent) -> None:
    from memory_cli_import import import_logs, sessions_in

    folder = agent.home / agent.logs
    if not (number := len(sessions_in(folder))) or args.json:
        return
    if sys.stdin.isatty() and agrees(f"Import the {number:,} earlier session file(s) in {folder}?"):
        import_logs(Namespace(**vars(args), logs=[str(folder)], time=None))
    else:
        print(
            f"To bring in your earlier sessions, run: fading-memory import {shlex.quote(str(folder))}"
        )


def setup(args: Namespace) -> None:
    agent = _agent(args.agent)
    file = agent.home / agent.settings
    before = _read_settings(file)
    # Were the program gone, the shell's 127 would block every prompt in Gemini CLI.
    command = shlex.join(_own_command(args, "hook")) + ("" if os.name == "nt" else " || true")
    after = _without_ours(before) if args.remove else _with_ours(before, agent, command, file)
    if after != before:
        _write_settings(file, after)
    if args.remove:
        lines = [
            f"{'Removed our hooks from' if after != before else 'There was no hook of ours in'} {file}."
        ]
        lines += [_server(args, agent), "What is stored stays, until you forget or erase it."]
    else:
        lines = [
            f"{'Added' if after != before else 'There are already'} hooks for {', '.join(agent.events)} in {file}."
        ]
        lines += [_server(args, agent), agent.todo]
        lines.append(
            f"To see what they add: fading-memory shown. To switch them off in a repository, put a file {OFF_SWITCH} there."
        )
    answer(args, {"file": str(file), "changed": after != before, "told": lines}, "\n".join(lines))
    if not args.remove:
        _offer_import(args, agent)
