"""One line for each agent framework. Copy it with the other `memory_*.py` files.

    create_agent(model, tools, middleware=[for_langchain(8000)])
    Runner.run(agent, task, run_config=for_openai_agents(agent, 8000))
    pydantic_ai.Agent(model, capabilities=[for_pydantic_ai(8000)])
    strands.Agent(model, plugins=[for_strands(8000)])

Each fits every model call into the budget, system prompt and tools included, and gives the model
the recall tool. The stored history stays whole. Further arguments are those of `MemoryContext`.
A framework is imported only when its function is called.
"""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from memory_context import MemoryContext

__all__ = ["for_langchain", "for_openai_agents", "for_pydantic_ai", "for_strands"]

_MOST_CONVERSATIONS = 32


class _Contexts:
    """A context for each recent conversation.

    A context is only a cache, and every answer comes from the history given. So a key that two
    conversations share, or one that has been forgotten, costs time and nothing else.
    """

    def __init__(self, max_tokens: int, options: dict[str, Any]) -> None:
        self._max_tokens, self._options = max_tokens, options
        self._held: dict[Hashable, MemoryContext] = {}
        self._lock = threading.Lock()
        tool = MemoryContext(max_tokens, **options).recall_tool("anthropic")  # checks the options
        self.name, self.description, self.schema = tool.values()

    def __getitem__(self, key: Hashable) -> MemoryContext:
        with self._lock:
            context = self._held.pop(key, None) or MemoryContext(self._max_tokens, **self._options)
            self._held[key] = context
            if len(self._held) > _MOST_CONVERSATIONS:
                del self._held[next(iter(self._held))]
            return context

    def recall(self, key: Hashable, history: Sequence[Any], arguments: Any) -> str:
        given = arguments if isinstance(arguments, dict) else {"query": arguments}
        known = {name: given[name] for name in self.schema["properties"] if name in given}
        return self[key].recall(history, **known)


def for_langchain(max_tokens: int, **options: Any) -> Any:
    """Middleware for `create_agent`. List it after any that adds to the prompt or the tools."""
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.tools import StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool

    contexts = _Contexts(max_tokens, options)

    def recall(runtime: Any, **arguments: Any) -> str:
        history = runtime.state["messages"]
        return contexts.recall(history[0].id, history, arguments)

    def fitted(request: Any) -> Any:
        if not (history := request.messages):
            return request
        system = request.system_message and request.system_message.content
        tools = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
        if shape := request.response_format:
            specs = getattr(shape, "schema_specs", None) or [getattr(shape, "schema_spec", None)]
            tools += [s.json_schema if s else convert_to_openai_tool(shape.schema) for s in specs]
        messages = contexts[history[0].id].fit(history, system=system, tools=tools)
        return request.override(messages=messages)

    class FadingMemory(AgentMiddleware):
        tools = (
            StructuredTool(
                name=contexts.name,
                description=contexts.description,
                args_schema=contexts.schema,
                func=recall,
            ),
        )

        def wrap_model_call(self, request: Any, handler: Any) -> Any:
            return handler(fitted(request))

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            return await handler(await asyncio.to_thread(fitted, request))

    return FadingMemory()


def for_pydantic_ai(max_tokens: int, **options: Any) -> Any:
    """A capability, for an agent or for one run."""
    from pydantic_ai import FunctionToolset, Tool
    from pydantic_ai.capabilities import AbstractCapability

    contexts = _Contexts(max_tokens, options)

    def recall(run: Any, /, **arguments: Any) -> str:
        return contexts.recall(run.conversation_id, run.messages, arguments)

    def fitted(run: Any, request: Any) -> list[Any]:
        given = request.model_request_parameters
        system = [part.content for part in given.instruction_parts or ()]
        tools = [t for t in (*given.function_tools, *given.output_tools) if not t.defer_loading]
        return contexts[run.conversation_id].fit(request.messages, system=system, tools=tools)

    class FadingMemory(AbstractCapability[Any]):
        def get_toolset(self) -> Any:
            tool = Tool.from_schema(
                recall, contexts.name, contexts.description, contexts.schema, takes_ctx=True
            )
            return FunctionToolset([tool])

        async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
            # This hook changes one request. `process_history` would overwrite the run's history.
            messages = await asyncio.to_thread(fitted, ctx, request_context)
            return replace(request_context, messages=messages)

    return FadingMemory()


def for_strands(max_tokens: int, **options: Any) -> Any:
    """A plugin. It turns off the agent's sliding window, which would cut the stored history."""
    from strands.middleware import InvokeModelStage
    from strands.plugins import Plugin
    from strands.tools.tools import PythonAgentTool

    contexts = _Contexts(max_tokens, options)

    def recall(use: Any, /, **state: Any) -> Any:
        text = contexts.recall(id(state["agent"]), state["agent"].messages, use["input"])
        return {"toolUseId": use["toolUseId"], "status": "success", "content": [{"text": text}]}

    async def fitted(call: Any) -> Any:
        if call.model.stateful or not call.messages:  # the server holds the history
            return call
        fit, system = contexts[id(call.agent)].fit, call.system_prompt
        messages = await asyncio.to_thread(fit, call.messages, system=system, tools=call.tool_specs)
        return call.replace(messages=messages)

    def keep_everything(agent: Any, e: Exception | None = None, **_: Any) -> None:
        if e is not None:  # the provider found a request too long
            raise e

    class FadingMemory(Plugin):
        name = "fading-memory"

        def init_agent(self, agent: Any) -> None:
            spec: Any = contexts[None].recall_tool("bedrock")["toolSpec"]
            agent.tool_registry.process_tools([PythonAgentTool(contexts.name, spec, recall)])
            agent.add_middleware(InvokeModelStage.Input, fitted)
            # Another kind of manager would refuse the state in sessions that this one saved.
            if hasattr(agent.conversation_manager, "window_size"):
                agent.conversation_manager.reduce_context = keep_everything

    return FadingMemory()


# ---- OpenAI Agents -----------------------------------------------------------------------------

# The SDK tells a filter nothing of its run, and a tool nothing of the history. But it calls the
# filter in the run's own task, and starts that turn's tools from there.
_RUN_HISTORY: ContextVar[list[Any]] = ContextVar("fading_memory_history")


class _InputFilter:
    def __init__(self, contexts: _Contexts) -> None:
        self._contexts = contexts

    async def __call__(self, data: Any) -> Any:
        given = data.model_data
        _RUN_HISTORY.set(given.input)
        if not given.input or _is_held_by_server(given.input):
            return given
        fit, tools = self._contexts[_opening(given.input)].fit, await _declared_tools(data)
        items = await asyncio.to_thread(fit, given.input, system=given.instructions, tools=tools)
        return replace(given, input=items)

    def recall(self, arguments: str) -> str:
        history = _RUN_HISTORY.get(None)
        if not history or _is_held_by_server(history):
            return "Earlier messages cannot be fetched: the server holds this conversation."
        try:
            given = json.loads(arguments)
        except ValueError:
            given = arguments
        return self._contexts.recall(_opening(history), history, given)


def _opening(items: Sequence[Any]) -> int:
    return hash(str(items[0]))


def _is_held_by_server(items: Sequence[Any]) -> bool:
    """Whether these are only the newest items, as with `conversation_id`: one answers no call."""
    ids = [(item.get("call_id"), str(item.get("type")).endswith("_output")) for item in items]
    answered = {call_id for call_id, is_output in ids if is_output and call_id}
    return bool(answered - {call_id for call_id, is_output in ids if not is_output})


async def _declared_tools(data: Any) -> list[Any]:
    from agents import Agent, RunContextWrapper, handoff

    agent = data.agent
    tools = await agent.get_all_tools(RunContextWrapper(data.context))
    tools = [tool for tool in tools if not getattr(tool, "defer_loading", False)]
    declared = [t if hasattr(t, "params_json_schema") else {"name": t.name} for t in tools]
    for way in (handoff(to) if isinstance(to, Agent) else to for to in agent.handoffs):
        named = {"name": way.tool_name, "description": way.tool_description}
        declared.append(named | {"parameters": way.input_json_schema})
    return declared


async def _recall_in_run(call: Any, arguments: str) -> str:
    own = getattr(call.run_config, "call_model_input_filter", None)
    if not isinstance(own, _InputFilter):  # the agent is being run without us
        return "Nothing has been omitted from this conversation."
    if call.is_tool_approved(call.tool_name, call.tool_call_id):
        # A resumed run starts with this tool, so the task's history may be another run's.
        return "Earlier messages cannot be fetched while this tool needs approval."
    return await asyncio.to_thread(own.recall, arguments)


def for_openai_agents(
    agent: Any, max_tokens: int, *, run_config: Any = None, **options: Any
) -> Any:
    """A `RunConfig`, or a copy of yours, for any number of runs.

    The recall tool is added to the agent, and to the agents that its `handoffs` list.
    """
    from agents import Agent, FunctionTool, RunConfig

    contexts = _Contexts(max_tokens, options)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent, not {type(agent).__name__}")
    if run_config is not None and not isinstance(run_config, RunConfig):
        raise TypeError(f"run_config must be a RunConfig, not {type(run_config).__name__}")
    if run_config and run_config.call_model_input_filter:
        raise ValueError("run_config has a call_model_input_filter already")
    tool = FunctionTool(
        contexts.name,
        contexts.description,
        contexts.schema,
        _recall_in_run,
        strict_json_schema=False,
    )
    team = [agent]
    for member in team:
        if all(other.name != tool.name for other in member.tools):
            member.tools = [*member.tools, tool]
        known = set(map(id, team))
        team += [to for to in member.handoffs if isinstance(to, Agent) and id(to) not in known]
    return replace(run_config or RunConfig(), call_model_input_filter=_InputFilter(contexts))
