"""Serve a user's memory to an MCP client over stdio. The SDK is imported only when called."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from memory_engine import __version__
from memory_store import StoreError
from memory_user import REMEMBER_TOOL, SEARCH_TOOL, TOOLS, Account, Tool, UserMemory, account_of
from memory_user_asking import latest_conversations
from memory_user_storing import FORGET_TOOL

if TYPE_CHECKING:
    from mcp.server import Server

__all__: list[str] = []  # the command is the interface

_PROMPT = "memory"
_INSTRUCTIONS = (
    f"The user's memory across conversations. Call {SEARCH_TOOL} when a request may depend on "
    f"what they told you before, and {REMEMBER_TOOL} when they state a lasting fact or preference."
)
_OPENING_TOKENS = 400  # clients cut long instructions


_RECENT_TOOL, _MOST_RECENT = "recent_sessions", 20


def _remember_for(account: Account, text: str, key: str, scope: str) -> str:
    if scope not in ("", "project", "person"):
        raise ValueError('scope must be "project" or "person"')
    whose = replace(account, project=None) if scope == "person" else account
    return TOOLS[REMEMBER_TOOL].run(whose, text, key)


def _recent_sessions(account: Account, count: str) -> str:
    with account.reading() as tables:
        most = min(_MOST_RECENT, int(count) if count.isdecimal() else 5)
        found = latest_conversations(tables, lambda _: True, most)
    return "\n".join(told for told, _ in found) or "No session of this project is stored."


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


def serve(open_memory: Callable[[], AbstractContextManager[UserMemory]]) -> None:
    """Until the client closes standard input."""
    _check_sdk()
    with open_memory() as memory:
        asyncio.run(_run(_server(memory)))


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


def _server(memory: UserMemory) -> Server[Any]:
    from mcp import MCPError, types
    from mcp.server import Server

    account = account_of(memory)
    served = TOOLS | (_PROJECT_TOOLS if account.project else {})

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
        try:
            text = await asyncio.to_thread(
                served[call.name].answer, call.name, account, call.arguments
            )
        except StoreError as error:
            text = f"Error: {error}"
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
        instructions=_sendable(f"{_INSTRUCTIONS}\n\n{memory.prompt('', _OPENING_TOKENS)}".strip()),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


def _sendable(text: str) -> str:
    """An export may hold half of a surrogate pair, which the SDK cannot write."""
    return text.encode(errors="replace").decode()
