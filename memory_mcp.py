"""Serve a user's memory to an MCP client over stdio. The SDK is imported only when called."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from typing import TYPE_CHECKING, Any

from memory_engine import __version__
from memory_hooks_recall import laid_down, recap_of, sessions
from memory_repository import OFF_SWITCH, checkout_at, is_switched_off, project_of, register
from memory_store import StoreError
from memory_user import UserMemory, account_of
from memory_user_account import Account
from memory_user_ingest import FORGET_TOOL
from memory_user_records import QUERY_LIMIT, check_size, read_time
from memory_user_tools import REMEMBER_TOOL, SEARCH_TOOL, TOOLS, Tool

if TYPE_CHECKING:
    from mcp.server import Server

__all__: list[str] = []  # the command is the interface

_PROMPT = "memory"
_INSTRUCTIONS = (
    f"The user's memory across conversations. Call {SEARCH_TOOL} when a request may depend on what "
    f"was said, found or decided before. Call {REMEMBER_TOOL} when the user states a lasting fact "
    "or preference, or corrects you in a way that should hold in later sessions too."
)
_OPENING_TOKENS, _MCP_PROMPT_TOKENS = 400, 1000  # clients cut long instructions
_RECENT_TOOL, _MOST_RECENT = "recent_sessions", 20


def _remember_for(account: Account, text: str, key: str, scope: str) -> str:
    if scope not in ("", "project", "person"):
        raise ValueError('scope must be "project" or "person"')
    whose = replace(account, project=None) if scope == "person" else account
    return TOOLS[REMEMBER_TOOL].run(whose, text, key)


def _recent_sessions(account: Account, count: str) -> str:
    with account.reading() as tables:
        most = min(_MOST_RECENT, int(count) if count.isdecimal() else 5)
        found = [
            recap_of(said, account.branch, "A session") for said in islice(sessions(tables), most)
        ]
    return (
        "\n".join(told.text for told in reversed(found)) or "No session of this project is stored."
    )


_PROJECT_TOOLS = {
    REMEMBER_TOOL: Tool(
        _remember_for,
        "Keep a finding, a decision or a rule for later sessions. Never store a password or a key.",
        TOOLS[REMEMBER_TOOL].arguments
        | {"scope": '"project", the default, for this repository, or "person" for all of theirs.'},
    ),
    _RECENT_TOOL: Tool(
        _recent_sessions,
        "List the last sessions in this repository: when, what was asked and how each ended. Give "
        f"an id to {SEARCH_TOOL} to read on.",
        {"count": "How many, in digits; 5 if not given."},
        required=0,
    ),
}


class _Served:
    """A memory as seen from a folder. Only with a `project` does what is stored get its label."""

    def __init__(self, memory: UserMemory, project: str | None) -> None:
        self._account, self._labels = account_of(memory), project is not None
        self._folder = project or "."
        self.tools = TOOLS | (_PROJECT_TOOLS if self._labels else {})

    def _here(self, is_storing: bool = False) -> Account:
        """The switch, the branch and the repository's id may all change while the server runs."""
        if is_switched_off(self._folder):
            raise ValueError(f"the memory is switched off for this repository, by {OFF_SWITCH}")
        if is_storing and not self._labels:
            return self._account
        checkout = checkout_at(self._folder)
        with self._account.writing() if is_storing else self._account.reading() as tables:
            project = register(tables, checkout) if is_storing else project_of(tables, checkout)
        return replace(self._account, project=project, branch=checkout.branch)

    def answer(self, name: str, arguments: Any) -> str:
        try:
            return self.tools[name].answer(name, self._here(name == REMEMBER_TOOL), arguments)
        except (ValueError, StoreError) as error:
            return f"Error: {error}"

    def prompt(self, request: str) -> str:
        check_size("request", request, QUERY_LIMIT)
        return self._here().prompt(request, _MCP_PROMPT_TOKENS, read_time("time", None))

    def instructions(self) -> str:
        """What was said in a repository's sessions is for the model to fetch."""
        if is_switched_off(self._folder):
            return _INSTRUCTIONS
        now = read_time("time", None)
        if self._labels:
            here = self._here()
            with here.reading() as tables:
                known = laid_down(tables, now, here.branch).text
        else:
            known = replace(self._account, project="").prompt("", _OPENING_TOKENS, now)
        return f"{_INSTRUCTIONS}\n\n{known}".strip()


def serve(
    open_memory: Callable[[], AbstractContextManager[UserMemory]], project: str | None
) -> None:
    """Until the client closes standard input."""
    _check_sdk()
    with open_memory() as memory:
        account_of(memory).project = None
        asyncio.run(_run(_server(_Served(memory, project))))


def sdk_version() -> str:
    try:
        return version("mcp")
    except PackageNotFoundError:
        return ""


def _check_sdk() -> None:
    if not (found := sdk_version()).startswith("2."):
        raise ValueError(
            f"the server needs version 2 of the MCP SDK{found and f', not {found}'}; install the "
            "extra fading-memory[mcp], as a tool of its own with pipx or uv"
        )


async def _run(server: Server[Any]) -> None:
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _server(memory: _Served) -> Server[Any]:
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
                    read_only_hint=name in (SEARCH_TOOL, _RECENT_TOOL),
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
