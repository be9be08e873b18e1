"""Give a coding agent our hooks and our server, in its own settings: `fading-memory setup`."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from memory_cli_commands import agrees, answer, opened
from memory_cli_import import import_logs, sessions_in
from memory_cli_store import is_url, own_command, store_option
from memory_repository import OFF_SWITCH
from memory_setup_server import add_server, remove_server, with_permissions, write_file

__all__: list[str] = []  # the command is the interface

AGENTS = ("claude", "codex", "gemini")


class _Agent(NamedTuple):
    home: Path
    settings: str
    logs: str  # the folder of its transcripts
    events: Mapping[str, int]  # each with its timeout, in the agent's own unit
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
    return _Agent(home("CODEX_HOME", "~/.codex"), "hooks.json", "sessions", events, todo)


_IS_OURS = re.compile(r"""(?:fading-memory(?:\.exe)?|memory_cli(?:\.py)?)['"]? hook\b""").search


def _shell_line(command: list[str], agent: str) -> str:
    """Were the program gone, a shell's 127 would block every prompt in Gemini CLI."""
    if os.name != "nt":
        return f"{shlex.join(command)} || true"
    if agent == "claude":  # it uses Git Bash. The others use PowerShell
        return shlex.join(command)
    words = (word if word.isalpha() else "'{}'".format(word.replace("'", "''")) for word in command)
    return f"& {' '.join(words)}"


def agents_set_up() -> list[str]:
    """Those whose settings have our hooks."""
    found = []
    for name in AGENTS:
        agent = _agent(name)
        with suppress(ValueError, OSError):
            settings = _read_settings(agent.home / agent.settings)
            if _without_ours(settings) != settings:
                found.append(name)
    return found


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


def _offer_import(args: Namespace, agent: _Agent) -> None:
    if not (number := len(sessions_in(folder := agent.home / agent.logs))):
        return
    if sys.stdin.isatty() and agrees(f"Import the {number:,} earlier session file(s) in {folder}?"):
        import_logs(Namespace(**vars(args), logs=[str(folder)], time=None))
    else:
        command = shlex.join(own_command(args, "import", str(folder)))
        print(f"To bring in your earlier sessions, run: {command}")


def setup(args: Namespace) -> None:
    if args.project:
        raise ValueError(f"setup is for all repositories; {OFF_SWITCH} switches it off in one")
    agent = _agent(args.agent)
    before = _read_settings(file := agent.home / agent.settings)
    if is_url(args) and not store_option(args):
        raise ValueError("the URL would be written to a settings file; put its password in .pgpass")
    command = _shell_line(own_command(args, "hook"), args.agent)
    after = _without_ours(before) if args.remove else _with_ours(before, agent, command, file)
    if args.agent == "claude":
        after = with_permissions(after, are_given=not args.remove)
    if not args.remove:  # a store that cannot be used is refused now, and not in every session
        with opened(args, creates=True):
            pass
    if is_changed := after != before:
        write_file(file, (json.dumps(after, indent=2, ensure_ascii=False) + "\n").encode())
    if args.remove:
        lines = [
            f"Removed our hooks from {file}." if is_changed else f"{file} has no hook of ours.",
            remove_server(args.agent, agent.home),
            "What is stored stays, until you forget or erase it.",
        ]
    else:
        hooks = f"hooks for {', '.join(agent.events)}"
        lines = [
            f"Added {hooks} to {file}." if is_changed else f"{file} already has our {hooks}.",
            add_server(args, agent.home),
            agent.todo,
            f"To see what a repository holds, run: {shlex.join(own_command(args, 'status'))}",
            f"To switch them off in a repository, put a file named {OFF_SWITCH} there.",
        ]
    answer(args, {"file": str(file), "changed": is_changed, "told": lines}, "\n".join(lines))
    if not (args.remove or args.json):
        _offer_import(args, agent)
