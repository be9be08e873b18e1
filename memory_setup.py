"""Add our hooks and MCP server to a coding agent's settings, or remove them."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from memory_cli_commands import agrees, answer, opened
from memory_cli_import import import_logs, sessions_in
from memory_cli_options import is_url, own_command, store_name, store_option
from memory_repository import OFF_SWITCH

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


_REMOVED = object()  # not None, which a settings file may hold
_IS_OURS = re.compile(r"""(?:fading-memory(?:\.exe)?|memory_cli(?:\.py)?)['"]? hook\b""").search


def _shell_line(command: list[str], agent: str) -> str:
    """The hook's command line. If the program were gone, 127 would block Gemini's prompts."""
    if os.name != "nt":
        return f"{shlex.join(command)} || true"
    if agent == "claude":  # it uses Git Bash. The others use PowerShell
        return shlex.join(command)
    words = (word if word.isalpha() else "'{}'".format(word.replace("'", "''")) for word in command)
    return f"& {' '.join(words)}"


def agents_set_up() -> list[str]:
    """The agents whose settings have our hooks."""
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
    """Remove our hooks, and any group, event or "hooks" key that held nothing else."""
    if not settings.get("hooks"):
        return settings
    hooks = {}
    for event, groups in settings["hooks"].items():
        kept = _pruned(groups)
        if kept is not _REMOVED:
            hooks[event] = kept
    return _with_value(settings, "hooks", hooks)


def _pruned(item: Any) -> Any:
    """A handler, a group or a list of them without our handlers, or `_REMOVED` if that is all."""
    if isinstance(item, dict) and _IS_OURS(str(item.get("command"))):
        return _REMOVED
    if isinstance(item, list) and item:
        return [each for each in map(_pruned, item) if each is not _REMOVED] or _REMOVED
    if isinstance(item, dict) and isinstance(item.get("hooks"), list):
        handlers = _pruned(item["hooks"])
        return _REMOVED if handlers is _REMOVED else item | {"hooks": handlers}
    return item


def _with_ours(settings: dict[str, Any], agent: _Agent, command: str, file: Path) -> dict[str, Any]:
    hooks = dict(_without_ours(settings).get("hooks", {}))
    for event, timeout in agent.events.items():
        groups = hooks.get(event, [])
        if not isinstance(groups, list):
            raise ValueError(f"{file}: the hooks of {event} are no list, so nothing was changed")
        hooks[event] = [
            *groups,
            {"hooks": [{"type": "command", "command": command, "timeout": timeout}]},
        ]
    return settings | {"hooks": hooks}


def _offer_import(args: Namespace, agent: _Agent) -> None:
    folder = agent.home / agent.logs
    number = len(sessions_in(folder))
    if not number:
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
    file = agent.home / agent.settings
    before = _read_settings(file)
    if is_url(args) and not store_option(args):
        raise ValueError("the URL would be written to a settings file; put its password in .pgpass")
    command = _shell_line(own_command(args, "hook"), args.agent)
    after = _without_ours(before) if args.remove else _with_ours(before, agent, command, file)
    if args.agent == "claude":
        after = _with_permissions(after, are_given=not args.remove)
    if not args.remove:  # a store that cannot be used is refused now, and not in every session
        with opened(args, creates=True):
            pass
    is_changed = after != before
    if is_changed:
        _write_file(file, (json.dumps(after, indent=2, ensure_ascii=False) + "\n").encode())
    if args.remove:
        lines = [
            f"Removed our hooks from {file}." if is_changed else f"{file} has no hook of ours.",
            _remove_server(args.agent, agent.home),
            "What is stored stays, until you forget or erase it.",
        ]
    else:
        hooks = f"hooks for {', '.join(agent.events)}"
        lines = [
            f"Added {hooks} to {file}." if is_changed else f"{file} already has our {hooks}.",
            _add_server(args, agent.home),
            agent.todo,
            f"To see what a repository holds, run: {shlex.join(own_command(args, 'status'))}",
            f"To switch them off in a repository, put a file named {OFF_SWITCH} there.",
        ]
    answer(args, {"file": str(file), "changed": is_changed, "told": lines}, "\n".join(lines))
    if not (args.remove or args.json):
        _offer_import(args, agent)


# ---- Registering the MCP server, and permitting its searches ------------------------------------

_SERVER = "fading-memory"

# By default, Codex starts without a server that is as slow to start as ours.
_CODEX_KEY = b"mcp_optional_startup_grace_ms"
_CODEX_LINE = _CODEX_KEY + b" = 10000  # added by fading-memory setup\n"
_GEMINI_RULE = """[[rule]]
mcpName = {}
toolName = {}
decision = "allow"
priority = 1
"""


def _write_file(file: Path, data: bytes) -> None:
    """Replace a file atomically, keeping its mode and any symbolic link to it."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f"{file.name}.fading-memory")
    new.touch(0o600)
    new.write_bytes(data)
    new.chmod(file.stat().st_mode if file.exists() else 0o600)
    new.replace(file)


def _with_permissions(settings: dict[str, Any], are_given: bool) -> dict[str, Any]:
    """Allow or disallow our reading tools. Claude Code refuses them otherwise, if it cannot ask."""
    from memory_mcp import READING_TOOLS

    ours = [f"mcp__{_SERVER}__{tool}" for tool in READING_TOOLS]
    permissions = settings.get("permissions", {})
    allowed = permissions.get("allow", []) if isinstance(permissions, dict) else None
    if not isinstance(allowed, list):
        return settings
    if are_given:
        wanted = allowed + [name for name in ours if name not in allowed]
    else:
        wanted = [name for name in allowed if name not in ours]
    if wanted == allowed:
        return settings
    return _with_value(settings, "permissions", _with_value(permissions, "allow", wanted))


def _with_value(settings: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """Set a key, or remove it if the value is empty."""
    if value:
        return settings | {key: value}
    return {name: old for name, old in settings.items() if name != key}


def _let_codex_wait(config: Path, is_wanted: bool) -> None:
    """Add or remove our key on the first line, outside any table. The user's own value stays."""
    before = config.read_bytes() if config.exists() else b""
    after = before.replace(_CODEX_LINE, b"")
    if is_wanted and _CODEX_KEY not in after:
        after = _CODEX_LINE + after.removeprefix(b"\xef\xbb\xbf")
    if after != before:
        _write_file(config, after)


def _let_gemini_search(policy: Path, is_wanted: bool) -> None:
    """When headless, Gemini CLI hides from the model each tool that it would have to ask about."""
    from memory_mcp import READING_TOOLS

    if is_wanted:
        rules = (_GEMINI_RULE.format(json.dumps(_SERVER), json.dumps(t)) for t in READING_TOOLS)
        _write_file(policy, "\n".join(rules).encode())
    else:
        policy.unlink(missing_ok=True)


def _let_through(agent: str, home: Path, is_wanted: bool) -> None:
    if agent == "codex":
        _let_codex_wait(home / "config.toml", is_wanted)
    elif agent == "gemini":
        _let_gemini_search(home / "policies" / f"{_SERVER}.toml", is_wanted)


def _mcp_command(agent: str, verb: str) -> list[str]:
    scope = [] if agent == "codex" else ["--scope", "user"]
    return [agent, "mcp", verb, *scope, _SERVER]


def _succeeds(command: list[str]) -> bool:
    program = shutil.which(command[0])
    if not program:
        return False
    done = subprocess.run([program, *command[1:]], input=b"", capture_output=True, check=False)
    return done.returncode == 0


def _remove_server(agent: str, home: Path) -> str:
    _let_through(agent, home, is_wanted=False)
    command = _mcp_command(agent, "remove")
    if _succeeds(command):
        return f"The MCP server {_SERVER} is no longer registered."
    return f"If the MCP server was registered, remove it with: {shlex.join(command)}"


def _add_server(args: Namespace, home: Path) -> str:
    """Register the server through the agent's own command, and return a line for the person."""
    from memory_mcp import sdk_version

    why = "To let the model search the memory itself"
    if not sdk_version().startswith("2."):
        return f"{why}, install the extra fading-memory[mcp], and run this again."
    # An agent starts its servers with few of our variables, so the store is always named.
    named = Namespace(**vars(args) | {"store": args.store or store_name(args)})
    serve = own_command(named, "mcp", "--project", ".", *(["--embed"] if args.embed else []))
    serve.insert(1 if args.agent == "gemini" else 0, "--")
    _succeeds(_mcp_command(args.agent, "remove"))
    _let_through(args.agent, home, is_wanted=True)
    command = [*_mcp_command(args.agent, "add"), *serve]
    if _succeeds(command):
        return f"Registered the MCP server {_SERVER}. The model may search it without asking."
    return f"{why}, run: {shlex.join(command)}"
