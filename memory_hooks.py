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
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from memory_cli_commands import (
    DEFAULT,
    OFF_SWITCH,
    agrees,
    answer,
    conversation_of,
    import_logs,
    is_switched_off,
    memory_options,
    project_of,
    sessions_in,
    store_name,
    store_of,
)
from memory_engine import estimate_tokens
from memory_logs import read_sessions
from memory_logs_files import history_of
from memory_messages import edited
from memory_messages_formats import read
from memory_messages_groups import Group, Meter, regroup
from memory_secrets import masked
from memory_store import MemoryStore
from memory_text import own_words
from memory_user import QUERY_LIMIT, Account, AddOptions, UserMemory, account_of
from memory_user_asking import bearing_on, flat, recap
from memory_user_storing import read_all, secrets_of, turns_of, turns_with_forgotten
from memory_user_tables import Record, Session, fingerprint, read_time

if TYPE_CHECKING:
    from memory_fit_writing import Form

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
    is_off: bool
    transcript: Path | None
    fields: Mapping[str, Any]


def hook(arguments: list[str]) -> None:
    """It never fails, since at some exit codes an agent blocks the user's prompt."""
    try:
        parser = memory_options(ArgumentParser(add_help=False, exit_on_error=False), is_main=True)
        args, _ = parser.parse_known_args(arguments)
        if (event := _event(sys.stdin.buffer.read())) and (text := _handle(args, event)):
            output = {"hookEventName": event.name, "additionalContext": text}
            print(json.dumps({"hookSpecificOutput": output}), flush=True)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        print(f"fading-memory: {flat(str(error)) or type(error).__name__}", file=sys.stderr)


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
    if name not in ("SessionStart", *_PROMPTS, *_STOPS):
        return None
    transcript = Path(path) if isinstance(path, str) and os.path.isfile(path) else None
    return _Event(name, str(session), project, is_switched_off(str(folder)), transcript, fields)


@contextmanager
def _opened(args: Namespace, project: str | None, creates: bool) -> Iterator[Account]:
    with store_of(args, creates) as where, MemoryStore(where or ":memory:", timeout=_WAIT) as store:
        yield account_of(UserMemory(args.user, store, project=project))


def _handle(args: Namespace, event: _Event) -> str:
    is_stop = event.name in _STOPS
    if not event.transcript if is_stop else event.is_off:
        return ""
    # Until a session has been stored there is nothing to add, and no file is made.
    with _opened(args, event.project, creates=is_stop and not event.is_off) as account:
        with account.reading() as tables:
            known = tables.session(key := fingerprint(event.session))
        session, text = known or Session(), ""
        if event.transcript and is_stop:
            session = _store(account, event.transcript, session, event.is_off)
        elif event.transcript and event.fields.get("source") == "compact":
            text, session = _after_compaction(account, event.transcript), session._replace(given=[])
        else:
            text, session = _recall(account, event, session, is_first=known is None)
        if text or session != known:
            with account.writing() as tables:
                tables.save_session(key, session, text)
    return text


def _recall(
    account: Account, event: _Event, session: Session, is_first: bool
) -> tuple[str, Session]:
    """Gemini CLI can lose what is added at a start, so it gets that with the first prompt."""
    given, texts, now = {*session.given}, [], read_time("time", None)

    def is_news(record: Record) -> bool:
        is_own = session.conversation and record.conversation == session.conversation
        return not is_own and record.mem_id not in given

    is_start = event.name == "SessionStart" and event.fields.get("source") != "resume"
    with account.reading() as tables:
        if is_start or (event.name == "BeforeAgent" and is_first):
            text, records = recap(tables, is_news, _START_TOKENS, estimate_tokens, now)
            texts.append(text)
            given.update(record.mem_id for record in records)
        if event.name in _PROMPTS and isinstance(prompt := event.fields.get("prompt"), str):
            request = own_words(prompt)[-QUERY_LIMIT:]
            draft = bearing_on(tables, request, is_news, _PROMPT_TOKENS, estimate_tokens, now)
            texts.append(draft.text())
            given.update(record.mem_id for record in draft.records)
    return "\n\n".join(filter(None, texts)), session._replace(given=sorted(given))


def _store(account: Account, transcript: Path, session: Session, is_off: bool) -> Session:
    """Only the lines that have been written since the last stop are read.

    While it is switched off they are marked as seen, or a later stop or import would store them.
    """
    goes_on = session.conversation and _check_at(transcript, session.offset) == session.check
    chats, offset = read_sessions(transcript, session.offset if goes_on else 0)
    name = session.conversation if goes_on else None
    for chat in (chat for chat in chats if not chat[0].is_private):
        if (talk := conversation_of(chat, read_time("time", None), account.project)).turns:
            options = AddOptions("messages", name) if goes_on else talk.options
            account.store([replace(t, is_muted=t.is_muted or is_off) for t in talk.turns], options)
            name = options.conversation
    return session._replace(conversation=name, offset=offset, check=_check_at(transcript, offset))


def _check_at(transcript: Path, offset: int) -> int:
    with transcript.open("rb") as file:
        return zlib.crc32(file.read(offset - file.seek(max(0, offset - _TAIL_CHECK))))


def _after_compaction(account: Account, transcript: Path) -> str:
    """The user's words, the model's findings and the changes, as `fit` would choose them."""
    heading = (
        "A record of this session before it was summarised, word for word and oldest first. "
        "[…] stands for what is left out."
    )
    chats, _ = read_sessions(transcript, 0)
    history = history_of(chats[-1]) if chats else []
    with account.reading() as tables:
        turns = turns_of(history, remarks=True)
        for turn in (*turns_with_forgotten(tables, turns), *(t for t in turns if t.is_muted)):
            said = [p.path for p in read(history[turn.index]).parts if p.kind == "said" and p.path]
            history[turn.index] = edited(history[turn.index], dict.fromkeys(said, "[…]"))
    text = _words_and_changes(history, secrets_of(turns), _COMPACTED_BYTES - len(heading))
    return text and f"{heading}\n{text}"


def _words_and_changes(history: list[Any], secrets: set[str], most_bytes: int) -> str:
    """It takes no tool output, since the agent can fetch that again."""
    from memory_fit_choice import Draft, History
    from memory_fit_pieces import Step
    from memory_fit_writing import Settings, indented

    meter = Meter(lambda text: len(text.encode(errors="replace")), 0)
    messages, groups = read_all(history), list[Group]()
    for message in messages:
        message.tokens = meter.weigh(message)
    regroup(groups, messages, 0, meter)
    steps = [Step(group, Settings(meter)) for group in groups]
    faded = (past := History(steps)).faded()
    said = {p for s in steps for p in s.runs if p.shape == "line" or own_words(s.group.words)}
    wanted = [piece for piece in faded if piece in said or piece.kind in ("change", "command")]
    ranked, limit = [(piece, "") for piece in sorted(wanted, key=faded.__getitem__)], most_bytes
    while limit > 0:  # the speakers' names are not in the draft's count
        (draft := Draft(past)).fill(ranked, limit)
        lines = (masked(line, secrets) for form in draft.forms for line in _lines(form))
        text = "\n".join(map(indented, lines))
        if (excess := meter.count(text) - most_bytes) <= 0:
            return text
        limit -= 2 * excess
    return ""


def _lines(form: Form) -> Iterator[str]:
    parts = (part for entry in form.entries for part in entry.parts)
    words = "\n".join(part.text for part in parts if part.kind == "said")
    role, words = ("user", own_words(words)) if form.group.words else ("assistant", words)
    if words.strip():
        yield f"{role}: {words}"
    for row in form.rows:
        yield f"call: {row.text}" if row.call else row.text.replace("I said:", "assistant:", 1)


def shown(args: Namespace) -> None:
    project = args.project and project_of(args.project)
    with _opened(args, project, creates=False) as account, account.reading() as tables:
        text = tables.last_shown()
    why = "The hook has added nothing in the latest session."
    if is_switched_off(args.project or "."):
        why = f"The hook is switched off here, by a file named {OFF_SWITCH}."
    answer(args, {"shown": text}, text or why)


# ---- Setting it up -----------------------------------------------------------------------------


class _Agent(NamedTuple):
    home: Path
    settings: str
    logs: str  # the folder of its transcripts
    events: Mapping[str, int]  # each with its timeout, in the agent's own unit
    scope: tuple[str, ...] = ("--scope", "user")  # of `mcp add`
    todo: str = "Hooks run in a folder once you have told the agent to trust it."


def _agent(name: str) -> _Agent:
    def home(variable: str, usual: str) -> Path:
        return Path(os.environ.get(variable) or os.path.expanduser(usual))

    if name == "gemini":
        folder = home("GEMINI_CLI_HOME", "~") / ".gemini"
        return _Agent(folder, "settings.json", "tmp", {"BeforeAgent": 20_000, "AfterAgent": 20_000})
    events = dict.fromkeys(("SessionStart", "UserPromptSubmit", "Stop", "PreCompact"), 20)
    events["SessionEnd"] = 3  # the most that Codex allows
    if name == "claude":
        return _Agent(home("CLAUDE_CONFIG_DIR", "~/.claude"), "settings.json", "projects", events)
    todo = "Codex runs no hook until you trust it: start codex, open /hooks, and trust each one."
    return _Agent(home("CODEX_HOME", "~/.codex"), "hooks.json", "sessions", events, (), todo)


_IS_OURS = re.compile(r"""(?:fading-memory(?:\.exe)?|memory_cli(?:\.py)?)['"]? hook\b""").search
_SERVER = "fading-memory"


def _own_command(args: Namespace, *words: str) -> list[str]:
    """With its full path, since an agent's PATH may differ, and with the memory that was chosen."""
    if (program := Path(sys.argv[0]).absolute()).stem == "fading-memory" and program.exists():
        start = [str(program)]
    elif (script := Path(__file__).absolute().with_name("memory_cli.py")).exists():
        start = [sys.executable, str(script)]
    else:
        start = [sys.executable, "-m", "memory_cli"]
    store = args.store if "://" in str(args.store) else store_name(args)
    if "://" in store and (urlsplit(store).password or "password=" in store):
        raise ValueError("the URL would be written to a settings file; put its password in .pgpass")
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
    new.touch(0o600)
    new.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    new.chmod(file.stat().st_mode if file.exists() else 0o600)
    new.replace(file)


def _succeeds(command: list[str]) -> bool:
    import shutil
    import subprocess

    if not (program := shutil.which(command[0])):
        return False
    done = subprocess.run([program, *command[1:]], input=b"", capture_output=True, check=False)
    return done.returncode == 0


def _remove_server(args: Namespace, agent: _Agent) -> str:
    if _succeeds(command := [args.agent, "mcp", "remove", *agent.scope, _SERVER]):
        return f"The MCP server {_SERVER} is no longer registered."
    return f"If the MCP server was registered, remove it with: {shlex.join(command)}"


def _add_server(args: Namespace, agent: _Agent) -> str:
    """The agent's own command registers it, since each keeps its servers in another way."""
    from memory_mcp import sdk_version

    why = "To let the model search the memory itself"
    if not sdk_version().startswith("2."):
        return f"{why}, install the extra fading-memory[mcp], and run this again."
    serve = _own_command(args, "mcp", "--project", ".", *["--embed"] * args.embed)
    serve.insert(1 if args.agent == "gemini" else 0, "--")
    _remove_server(args, agent)
    if _succeeds(command := [args.agent, "mcp", "add", *agent.scope, _SERVER, *serve]):
        return f"Registered the MCP server {_SERVER}."
    return f"{why}, run: {shlex.join(command)}"


def _offer_import(args: Namespace, agent: _Agent) -> None:
    if not (number := len(sessions_in(folder := agent.home / agent.logs))):
        return
    if sys.stdin.isatty() and agrees(f"Import the {number:,} earlier session file(s) in {folder}?"):
        import_logs(Namespace(**vars(args), logs=[str(folder)], time=None))
    else:
        command = shlex.join(_own_command(args, "import", str(folder)))
        print(f"To bring in your earlier sessions, run: {command}")


def setup(args: Namespace) -> None:
    if args.project:
        raise ValueError(f"setup is for all repositories; {OFF_SWITCH} switches it off in one")
    agent = _agent(args.agent)
    before = _read_settings(file := agent.home / agent.settings)
    # Were the program gone, the shell's 127 would block every prompt in Gemini CLI.
    command = shlex.join(_own_command(args, "hook")) + ("" if os.name == "nt" else " || true")
    after = _without_ours(before) if args.remove else _with_ours(before, agent, command, file)
    if not args.remove:  # a store that cannot be used is refused now, and not in every session
        with _opened(args, None, creates=True):
            pass
    if is_changed := after != before:
        _write_settings(file, after)
    if args.remove:
        lines = [
            f"Removed our hooks from {file}." if is_changed else f"{file} has no hook of ours.",
            _remove_server(args, agent),
            "What is stored stays, until you forget or erase it.",
        ]
    else:
        hooks = f"hooks for {', '.join(agent.events)}"
        lines = [
            f"Added {hooks} to {file}." if is_changed else f"{file} already has our {hooks}.",
            _add_server(args, agent),
            agent.todo,
            f"To see what they add to a session, run: {shlex.join(_own_command(args, 'shown'))}",
            f"To switch them off in a repository, put a file named {OFF_SWITCH} there.",
        ]
    answer(args, {"file": str(file), "changed": is_changed, "told": lines}, "\n".join(lines))
    if not (args.remove or args.json):
        _offer_import(args, agent)
