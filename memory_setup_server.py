"""Register our MCP server with a coding agent, so that a search reaches its model unasked."""

from __future__ import annotations

import json
import shlex
import shutil
import subprocess
from argparse import Namespace
from pathlib import Path
from typing import Any

from memory_cli_store import own_command, store_name

__all__: list[str] = []  # the command is the interface

_SERVER = "fading-memory"
_READING_TOOLS = ("search_memory", "recent_sessions")  # those that change the memory still ask

_CODEX_KEY = (
    b"mcp_optional_startup_grace_ms"  # by default it starts without a server as slow as ours
)
_CODEX_LINE = _CODEX_KEY + b" = 10000  # added by fading-memory setup\n"
_GEMINI_RULE = """[[rule]]
mcpName = {}
toolName = {}
decision = "allow"
priority = 1
"""


def write_file(file: Path, data: bytes) -> None:
    """All of it or nothing, and through any link to it."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f"{file.name}.fading-memory")
    new.touch(0o600)
    new.write_bytes(data)
    new.chmod(file.stat().st_mode if file.exists() else 0o600)
    new.replace(file)


def with_permissions(settings: dict[str, Any], are_given: bool) -> dict[str, Any]:
    """Claude Code's settings. Without these it refuses a search whenever it cannot ask."""
    ours = [f"mcp__{_SERVER}__{tool}" for tool in _READING_TOOLS]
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
    if value:
        return settings | {key: value}
    return {name: old for name, old in settings.items() if name != key}


def _let_codex_wait(config: Path, is_wanted: bool) -> None:
    """A key outside any table is valid on a TOML file's first line. The user's own value stays."""
    before = config.read_bytes() if config.exists() else b""
    after = before.replace(_CODEX_LINE, b"")
    if is_wanted and _CODEX_KEY not in after:
        after = _CODEX_LINE + after.removeprefix(b"\xef\xbb\xbf")
    if after != before:
        write_file(config, after)


def _let_gemini_search(policy: Path, is_wanted: bool) -> None:
    """Headless, it hides from the model each tool that it would have to ask about."""
    if is_wanted:
        rules = (_GEMINI_RULE.format(json.dumps(_SERVER), json.dumps(t)) for t in _READING_TOOLS)
        write_file(policy, "\n".join(rules).encode())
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


def remove_server(agent: str, home: Path) -> str:
    _let_through(agent, home, is_wanted=False)
    command = _mcp_command(agent, "remove")
    if _succeeds(command):
        return f"The MCP server {_SERVER} is no longer registered."
    return f"If the MCP server was registered, remove it with: {shlex.join(command)}"


def add_server(args: Namespace, home: Path) -> str:
    """The agent's own command registers it, since each keeps its servers in another way."""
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
