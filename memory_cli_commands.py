"""The commands that read, change and fill one user's memory, and give it to a coding agent."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from memory_cli_store import (
    DEFAULT,
    OFF_SWITCH,
    check_extra,
    data_folder,
    is_switched_off,
    is_url,
    project_of,
    store_name,
    store_of,
    store_path,
)
from memory_logs import OWN_EXPORT, latest, read_log
from memory_logs_files import Chat, history_of, name_of
from memory_report import printable, progress
from memory_user import (
    MESSAGE_LIMIT,
    STATEMENT_CHARS,
    Account,
    AddOptions,
    UserMemory,
    account_of,
    add_options,
    check_size,
    memories,
    turns_in,
    users,
)
from memory_user_asking import flat, label_of
from memory_user_storing import Turn, read_export, turns_of
from memory_user_tables import PINNED, Record, read_time

__all__: list[str] = []  # for the library's own use

FILTERS = ("conversation", "about", "since", "until")
_MODEL = "Xenova/all-MiniLM-L6-v2"

# ---- Opening the memory ------------------------------------------------------------------------


@cache
def _model() -> Any:
    data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # before fastembed makes it
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, file = ModelSource(hf=_MODEL), "onnx/model.onnx"
    TextEmbedding.add_custom_model(_MODEL, PoolingType.MEAN, True, source, 384, model_file=file)
    return TextEmbedding(_MODEL, cache_dir=str(data_folder() / "models"))


def _embed(texts: list[str]) -> list[list[float]]:
    return [vector.tolist() for vector in _model().embed(texts)]


@contextmanager
def opened(args: Namespace, creates: bool = False, searches: bool = False) -> Iterator[UserMemory]:
    """With `--embed`, a search first embeds what was stored without it."""
    if args.embed:
        check_extra("fastembed", "embed", "--embed")
    embed = _embed if args.embed else None
    project = None if args.project is None else project_of(args.project)
    with (
        store_of(args, creates) as store,
        UserMemory(args.user, store, project=project, embed=embed) as memory,
    ):
        if embed and searches:
            account_of(memory).embed_the_rest()
        yield memory


# ---- What is printed ---------------------------------------------------------------------------


def _nothing(args: Namespace, what: str) -> str:
    if is_url(args) or store_path(args).exists():
        return f"{what} for the user {args.user!r} in {store_name(args)}"
    return f"{what} and {store_name(args)} does not exist"


def answer(args: Namespace, data: object, text: str) -> None:
    if args.json:
        print(json.dumps(data, indent=1, default=datetime.isoformat))
    elif text:
        print(printable(text))


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _line(record: Record) -> str:
    marks = ["pinned"] if record.standing == PINNED else []
    marks += [f"until {record.expires[:10]}"] if record.expires else []
    speaker = " ".join([label_of(record), *(f"({mark})" for mark in marks)])
    return f"{record.mem_id}  {record.day}  {speaker}: {flat(record.text)}"


def _show(args: Namespace, records: list[Record], if_none: str = "") -> None:
    answer(args, list(map(asdict, memories(records))), "\n".join(map(_line, records)))
    if if_none and not records:
        _remark(args, if_none)


def _remark(args: Namespace, what: str) -> None:
    """Silence would hide a wrong `--user` or `--store`."""
    if not args.json:
        print(printable(_nothing(args, what)), file=sys.stderr)


def agrees(question: str) -> bool:
    print(printable(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    if not (reply := sys.stdin.readline()):
        raise ValueError("no answer; give --yes to erase without being asked")
    return reply.strip().lower() in ("y", "yes")


# ---- The commands ------------------------------------------------------------------------------


def remember(args: Namespace) -> None:
    """What somebody asks to have remembered is one lasting memory, unless it is long."""
    text = sys.stdin.read() if args.text == ["-"] else " ".join(args.text)
    if not text.strip():
        raise ValueError("the text is empty")
    turns = turns_in(text, read_time("time", args.time))
    options = add_options("text", None, args.key, args.pin, args.expires)
    is_one = len(text) <= STATEMENT_CHARS or args.pin or args.key is not None
    with opened(args, creates=True) as memory:
        _show(args, account_of(memory).store(turns, options._replace(is_one=is_one)))


def search(args: Namespace) -> None:
    with opened(args, searches=True) as memory:
        found = account_of(memory).matches(" ".join(args.query), args.limit, read_time("", None))
    _show(args, found, "nothing matches")


def _filters(args: Namespace) -> list[str | None]:
    return [getattr(args, name) for name in FILTERS]


def _is_filtered(args: Namespace) -> bool:
    return any(given is not None for given in _filters(args))


def list_all(args: Namespace) -> None:
    with opened(args, searches=args.about is not None) as memory:
        found = account_of(memory).chosen(*_filters(args))
    _show(args, found, "nothing matches" if _is_filtered(args) else "nothing is stored")


def prompt(args: Namespace) -> None:
    with opened(args, searches=True) as memory:
        text = memory.prompt(" ".join(args.request), args.max_tokens)
    answer(args, {"prompt": text}, text)
    if not text:
        _remark(args, f"nothing to show in {args.max_tokens:,} tokens")


def _check_ids(args: Namespace, memory: UserMemory, ids: list[str]) -> None:
    if unknown := [mem_id for mem_id in ids if not memory.history(mem_id)]:
        raise ValueError(_nothing(args, f"there is no memory {unknown[0]!r:.40}"))


def show(args: Namespace) -> None:
    with opened(args) as memory:
        _check_ids(args, memory, [args.id])
        layers, text = memory.history(args.id), memory.around(args.id, args.max_tokens)
    (own,) = (layer for layer in layers if layer.mem_id == args.id)
    lines = [f"In the conversation {own.conversation!r}:"] if own.conversation else []
    lines.append(text or f"It does not fit in {args.max_tokens:,} tokens.")
    if len(layers) > 1:
        lines += ["", "Its layers, oldest first:"]
        lines += [f"{layer.mem_id}  {layer.time.date()}  {flat(layer.text)}" for layer in layers]
    data = {"memory": asdict(own), "around": text, "layers": list(map(asdict, layers))}
    answer(args, data, "\n".join(lines))


def set_pin(args: Namespace, is_pinned: bool) -> None:
    with opened(args) as memory:
        _check_ids(args, memory, [args.id])
        account_of(memory).set_pin(args.id, is_pinned)
    done = "pinned" if is_pinned else "unpinned"
    answer(args, {done: args.id}, f"{done.capitalize()} {args.id}.")


def forget(args: Namespace) -> int:
    ids = list(dict.fromkeys(args.ids))
    if bool(ids) == _is_filtered(args) and (ids or args.project is None):
        raise ValueError(
            "give either ids, or --conversation, --about, --since, --until or --project"
        )
    with opened(args, searches=args.about is not None) as memory:
        _check_ids(args, memory, ids)
        if not ids:
            found = account_of(memory).chosen(*_filters(args))
            found = [record for record in found if record.project or args.project is None]
            ids = [record.mem_id for record in found]
            question = "\n".join([*map(_line, found), f"Forget {_memories(len(ids))}?"])
            if ids and not args.yes and not agrees(question):
                answer(args, {"forgotten": []}, "Nothing was forgotten.")
                return 1
        account_of(memory).forget(ids)
    answer(args, {"forgotten": ids}, f"Forgot {_memories(len(ids))}.")
    return 0


def _memories(number: int) -> str:
    return counted(number, "memory", "memories")


def erase(args: Namespace) -> int:
    if args.project is not None:
        raise ValueError("erase takes the whole user; for one project, use forget --project")
    with opened(args) as memory:
        held = len(memory.all())
        what = f"{_memories(held)} of the user {args.user!r}"
        if held and not args.yes and not agrees(f"Erase {what} in {store_name(args)}?"):
            answer(args, {"erased": 0}, "Nothing was erased.")
            return 1
        memory.erase()
    answer(args, {"erased": held}, f"Erased {what}.")
    return 0


def export(args: Namespace) -> None:
    with opened(args) as memory:
        data = memory.export()
    print(json.dumps(data, indent=1, allow_nan=False))
    if not data["memories"]:
        _remark(args, "nothing is stored")


def list_users(args: Namespace) -> None:
    with store_of(args, creates=False) as store:
        found = users(store)
    answer(args, found, "\n".join(map(flat, found)))
    if not (found or args.json):
        print(printable(f"nobody has a memory in {store_name(args)}"), file=sys.stderr)


# ---- Importing logs, each message under its own date --------------------------------------------

_LOG = logging.getLogger(__name__)
_LEAST_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


@dataclass
class _Conversation:
    turns: list[Turn]
    is_dated: bool
    project: str | None

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.turns[0].time)

    @property
    def options(self) -> AddOptions:
        """It is named by its opening, so that a later export, which may continue it, finds it."""
        first = f"import {self.turns[0].mark}"
        if self.is_dated:
            return AddOptions("log", f"{first} {self.start.timestamp():.0f}")
        name = " ".join([first, *(turn.mark for turn in self.turns[1:2])])
        return AddOptions("undated log", name, earlier=[first])


@dataclass
class _Read:
    """What some files hold."""

    project: str | None  # for the conversations that name no folder
    talks: list[_Conversation] = field(default_factory=list)
    exports: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    private: int = 0  # conversations that are left out


def _time_of(value: Any) -> datetime | None:
    """ISO 8601, or Unix time in seconds or milliseconds."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return read_time("time", value)
        if isinstance(value, (int, float)) and value > 1:
            seconds = value / 1000 if value > _LEAST_MILLISECONDS else value
            return datetime.fromtimestamp(seconds, timezone.utc)
    return None


def conversation_of(chat: Chat, fallback: datetime, project: str | None = None) -> _Conversation:
    """A message with no time has that of the one before it, or else the first that there is."""
    given = [_time_of(said.time) for said in chat]
    times = [next(filter(None, given), fallback)]
    for time in given:
        times.append(time or times[-1])
    turns = turns_of(history_of(chat), remarks=project is not None)
    for turn in turns:
        check_size(f"message {turn.index}", turn.text, MESSAGE_LIMIT)
        turn.time = times[1 + turn.index].isoformat()
    return _Conversation(turns, any(given), project)


def sessions_in(folder: Path) -> list[str]:
    """The transcripts that a coding agent keeps there, without those of its subagents."""
    files = [*folder.rglob("*.jsonl"), *folder.rglob("session-*.json")]
    return sorted(str(file) for file in files if file.parent.name != "subagents")


def _files(path: str) -> list[str]:
    """A folder stands for the conversations of the export in it, or else for its transcripts."""
    if not os.path.isdir(path):
        return [path]
    if not (
        found := sorted(map(str, Path(path).glob("conversations*.json"))) or sessions_in(Path(path))
    ):
        raise ValueError(f"{path}: is a folder with no conversations.json and no transcript")
    return found


def _read(path: str, fallback: datetime, found: _Read) -> None:
    try:
        log = read_log(path, partial(progress, label="checking"), keeps_exports=True)
    except ValueError as error:
        found.errors.append(str(error))
        return
    if log.layout == OWN_EXPORT:
        found.exports += [export for _, export in log.samples]
    for number, chat in enumerate(progress(latest(log.chats), "reading"), 1):
        try:
            project = project_of(chat[0].folder) if chat[0].folder else found.project
            if chat[0].is_private or (project and is_switched_off(chat[0].folder or project)):
                found.private += 1
            elif (talk := conversation_of(chat, fallback, project)).turns:
                found.talks.append(talk)
        except ValueError as error:
            found.errors.append(f"{name_of(path)}, conversation {number}: {error}")


def _read_all(paths: list[str], fallback: datetime, project: str | None) -> _Read:
    """Oldest first. What cannot be read does not keep the rest from being stored."""
    found = _Read(project)
    for path in progress(paths, "files"):
        _read(path, fallback, found)
    if not (found.talks or found.exports or found.private):
        raise ValueError([*found.errors, "the log has no words of a user or a model"][0])
    for error in found.errors:
        _LOG.warning("warning: left out %s", error)
    found.talks.sort(key=lambda talk: talk.start)
    return found


def _restore(args: Namespace, found: _Read) -> None:
    if found.talks or len(found.exports) > 1:
        raise ValueError("an export of a memory is imported alone, before any log")
    read_export(found.exports[0])  # so that a damaged one leaves no new file behind
    with opened(args, creates=True) as memory:
        before = len(memory.all())
        memory.restore(found.exports[0])
        added = len(memory.all()) - before
    text = f"Restored {counted(added, 'memory', 'memories')} to {store_name(args)}."
    answer(args, {"conversations": 0, "added": added, "undated": 0}, text)


def _store(account: Account, talk: _Conversation) -> int:
    account = replace(account, project=talk.project)
    if talk.project:
        account.label_earlier(talk.turns, talk.options)
    return len(account.store(talk.turns, talk.options))


def import_logs(args: Namespace) -> None:
    """Each conversation is stored whole or not at all, so a stopped import can be run again."""
    path, fallback = store_name(args), read_time("--time", args.time)
    found = _read_all(
        [file for log in args.logs for file in _files(log)],
        fallback,
        args.project and project_of(args.project),
    )
    if found.exports:
        _restore(args, found)
        return
    talks = found.talks
    with opened(args, creates=True) as memory:
        added = [_store(account_of(memory), talk) for talk in progress(talks, "storing")]
    changed = [talk for talk, count in zip(talks, added) if count]
    undated = sum(not talk.is_dated for talk in changed)
    lines = [f"Nothing is new in {counted(len(talks), 'conversation')}."]
    if changed:
        lines = [
            f"Added {counted(sum(added), 'memory', 'memories')} from {len(changed):,} of "
            f"{counted(len(talks), 'conversation')} to {path}."
        ]
    if undated:
        lines.append(f"{counted(undated, 'conversation')} had no date, and got {fallback.date()}.")
    if found.private:
        left = counted(found.private, "conversation")
        lines.append(f"Left out {left}: a subagent's, not to be remembered, or switched off.")
    data = {"conversations": len(talks), "added": sum(added), "undated": undated}
    answer(args, data, "\n".join(lines))


# ---- Setting up a coding agent -----------------------------------------------------------------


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
    import shutil  # here, since the hook loads this module at every stop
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
        with opened(args, creates=True):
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


def shown(args: Namespace) -> None:
    with opened(args) as memory, account_of(memory).reading() as tables:
        text = tables.last_shown()
    why = "The hook has added nothing in the latest session."
    if is_switched_off(args.project or "."):
        why = f"The hook is switched off here, by a file named {OFF_SWITCH}."
    answer(args, {"shown": text}, text or why)
