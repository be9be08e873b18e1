"""Serve a user's memory to an MCP client over stdio. The SDK is imported only when called."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from typing import TYPE_CHECKING, Any

from memory_engine import __version__
from memory_hooks_recall import pins_and_rules, recap_of, sessions
from memory_repository import OFF_SWITCH, checkout_at, is_switched_off, project_of, register
from memory_store import StoreError
from memory_user import (
    REMEMBER_TOOL,
    SEARCH_TOOL,
    TOOLS,
    Tool,
    UserMemory,
    project_view,
    read_tables,
    write_tables,
)
from memory_user_ingest import FORGET_TOOL
from memory_user_records import utc_now

if TYPE_CHECKING:
    from mcp.server import Server

__all__: list[str] = []  # the command is the interface

_PROMPT = "memory"
_INSTRUCTIONS = (
    f"The user's memory across conversations. Call {SEARCH_TOOL} when a request may depend on what "
    f"was said, found or decided before. Call {REMEMBER_TOOL} when the user states a lasting fact "
    "or preference, or corrects you in a way that should hold in later sessions too."
)
_INSTRUCTION_TOKENS = 400  # clients truncate long instructions
_RECENT_TOOL = "recent_sessions"
READING_TOOLS = (SEARCH_TOOL, _RECENT_TOOL)  # they change nothing, so setup allows them unasked
_MOST_RECENT = 20


def _remember_for(memory: UserMemory, text: str, key: str, scope: str) -> str:
    if scope not in ("", "project", "person"):
        raise ValueError('scope must be "project" or "person"')
    if scope == "person":
        memory = project_view(memory, None)
    return TOOLS[REMEMBER_TOOL].run(memory, text, key)


def _recent_sessions(folder: str, memory: UserMemory, count: str) -> str:
    most = min(_MOST_RECENT, int(count)) if count.isdecimal() else 5
    branch = checkout_at(folder).branch
    with read_tables(memory) as tables:
        newest = list(islice(sessions(tables), most))
    recaps = [recap_of(records, branch, "A session").text for records in reversed(newest)]
    return "\n".join(recaps) or "No session of this project is stored."


def _project_tools(folder: str) -> dict[str, Tool]:
    scope = '"project", the default, for this repository, or "person" for all of theirs.'
    return {
        REMEMBER_TOOL: Tool(
            _remember_for,
            "Keep a finding, a decision or a rule for later sessions. Never store a password or "
            "a key.",
            TOOLS[REMEMBER_TOOL].arguments | {"scope": scope},
        ),
        _RECENT_TOOL: Tool(
            partial(_recent_sessions, folder),
            "List the last sessions in this repository: when, what was asked and how each ended. "
            f"Give an id to {SEARCH_TOOL} to read on.",
            {"count": "How many, in digits; 5 if not given."},
            required=0,
        ),
    }


class _ServedMemory:
    """A memory as seen from a folder. What it stores gets a label only if a `project` is given."""

    def __init__(self, memory: UserMemory, project: str | None) -> None:
        self._memory = project_view(memory, None)
        self._has_project = project is not None
        self._folder = project or "."
        self.tools = TOOLS | (_project_tools(self._folder) if self._has_project else {})

    def _view(self, is_storing: bool = False) -> UserMemory:
        """Made for each call: the off switch, the branch and the repository's id may all change."""
        if is_switched_off(self._folder):
            raise ValueError(f"the memory is switched off for this repository, by {OFF_SWITCH}")
        if is_storing and not self._has_project:
            return self._memory
        checkout = checkout_at(self._folder)
        if is_storing:
            with write_tables(self._memory) as tables:
                project = register(tables, checkout)
        else:
            with read_tables(self._memory) as tables:
                project = project_of(tables, checkout)
        return project_view(self._memory, project, checkout.branch)

    def answer(self, name: str, arguments: Any) -> str:
        try:
            view = self._view(is_storing=name == REMEMBER_TOOL)
            return self.tools[name].answer(name, view, arguments)
        except (ValueError, StoreError) as error:
            return f"Error: {error}"

    def prompt(self, request: str) -> str:
        return self._view().prompt(request)

    def instructions(self) -> str:
        """They leave out a repository's sessions, which the model searches when it needs to."""
        if is_switched_off(self._folder):
            return _INSTRUCTIONS
        if self._has_project:
            with read_tables(self._view()) as tables:
                known = pins_and_rules(tables, utc_now(), checkout_at(self._folder).branch).text
        else:
            known = project_view(self._memory, "").prompt("", _INSTRUCTION_TOKENS)
        return f"{_INSTRUCTIONS}\n\n{known}".strip()


def serve(
    open_memory: Callable[[], AbstractContextManager[UserMemory]], project: str | None
) -> None:
    """Serve until the client closes standard input."""
    _check_sdk()
    with open_memory() as memory:
        asyncio.run(_run(_server(_ServedMemory(memory, project))))


def sdk_version() -> str:
    try:
        return version("mcp")
    except PackageNotFoundError:
        return ""


def _check_sdk() -> None:
    found = sdk_version()
    if not found.startswith("2."):
        instead = f", not {found}" if found else ""
        raise ValueError(
            f"the server needs version 2 of the MCP SDK{instead}; install the "
            "extra fading-memory[mcp], as a tool of its own with pipx or uv"
        )


async def _run(server: Server[Any]) -> None:
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _server(memory: _ServedMemory) -> Server[Any]:
    from mcp import MCPError, types
    from mcp.server import Server

    served = memory.tools

    async def list_tools(*_: Any) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=tool.description,
                input_schema=tool.schema,
                annotations=types.ToolAnnotations(
                    read_only_hint=name in READING_TOOLS,
                    destructive_hint=name == FORGET_TOOL,
                    open_world_hint=False,
                ),
            )
            for name, tool in served.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in served:
            raise MCPError(types.INVALID_PARAMS, f"the tools are {', '.join(served)}")
        text = await asyncio.to_thread(memory.answer, call.name, call.arguments)
        content = types.TextContent(text=_sendable(text))
        return types.CallToolResult(content=[content], is_error=text.startswith("Error:"))

    async def list_prompts(*_: Any) -> types.ListPromptsResult:
        request = types.PromptArgument(name="request", description="What you are about to ask.")
        about = "What is known about you, in your own words and with dates."
        prompt = types.Prompt(name=_PROMPT, description=about, arguments=[request])
        return types.ListPromptsResult(prompts=[prompt])

    async def get_prompt(_: Any, asked: types.GetPromptRequestParams) -> types.GetPromptResult:
        if asked.name != _PROMPT:
            raise MCPError(types.INVALID_PARAMS, f"the only prompt is {_PROMPT!r}")
        try:
            text = await asyncio.to_thread(
                memory.prompt, (asked.arguments or {}).get("request", "")
            )
        except (ValueError, StoreError) as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        content = types.TextContent(text=_sendable(text) or "Nothing is remembered yet.")
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=content)])

    return Server(
        "fading-memory",
        version=__version__,
        instructions=_sendable(memory.instructions()),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


def _sendable(text: str) -> str:
    """An export may hold half of a surrogate pair, which the SDK cannot write."""
    return text.encode(errors="replace").decode()
