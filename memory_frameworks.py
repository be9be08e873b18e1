"""One line for each agent framework. Copy it with the other `memory_*.py` files.

    create_agent(model, tools, middleware=[for_langchain(8000)])
    Runner.run(agent, task, run_config=for_openai_agents(agent, 8000))
    pydantic_ai.Agent(model, capabilities=[for_pydantic_ai(8000)])
    strands.Agent(model, plugins=[for_strands(8000)])

Each fits every model call into the budget, system prompt and tools included, and gives the model
the recall tool. The stored history stays whole. Further arguments are those of `MemoryContext`.
With `memory=`, a `UserMemory` or a function from the run's context to one, it also remembers the
user. What each returns has the `stats` and `explain()` of its newest model call. A framework is
imported only when its function is called.
"""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from typing import Any

from memory_context import MemoryContext
from memory_frameworks_user import Remembering, Source
from memory_messages_chat import with_own_reasoning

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
        self.newest = MemoryContext(max_tokens, **options)  # which checks the options
        self.name, self.description, self.schema = self.newest.recall_tool("anthropic").values()

    def __getitem__(self, key: Hashable) -> MemoryContext:
        with self._lock:
            context = self._held.pop(key, None) or MemoryContext(self._max_tokens, **self._options)
            self._held[key] = context
            if len(self._held) > _MOST_CONVERSATIONS:
                del self._held[next(iter(self._held))]
            return context

    def fit(self, key: Hashable, history: Sequence[Any], system: Any, tools: Any) -> list[Any]:
        context = self[key]
        sent, self.newest = context.fit(history, system=system, tools=tools), context
        return sent

    def recall(self, key: Hashable, history: Sequence[Any], arguments: Any) -> str:
        given = arguments if isinstance(arguments, dict) else {"query": arguments}
        known = {name: given[name] for name in self.schema["properties"] if name in given}
        return self[key].recall(history, **known)


class _Visible:
    """What an adapter shows of its newest model call, in whichever conversation that was."""

    _contexts: _Contexts

    @property
    def stats(self) -> dict[str, Any]:
        return self._contexts.newest.stats

    def explain(self) -> list[dict[str, Any]]:
        return self._contexts.newest.explain()


def _with_text(system: Any, text: str, block: dict[str, str]) -> Any:
    """A system prompt with the memory's text at its end, after any cache marker."""
    if not text:
        return system
    if isinstance(system, list):
        return [*system, block | {"text": text}]
    return f"{system}\n\n{text}" if system else text


def for_langchain(max_tokens: int, *, memory: Source = None, **options: Any) -> Any:
    """Middleware for `create_agent`. List it after any that adds to the prompt or the tools."""
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import SystemMessage
    from langchain_core.tools import StructuredTool

    contexts, user = _Contexts(max_tokens, options), Remembering(memory, max_tokens, options)

    def recall(runtime: Any, **arguments: Any) -> str:
        history = runtime.state["messages"]
        return contexts.recall(history[0].id, history, arguments)

    def fitted(request: Any) -> Any:
        if not request.messages:
            return request
        known, history = user.prepared(request.runtime.context, request.messages)
        given = request.system_message or SystemMessage("")
        system = _with_text(given.content, known, {"type": "text"})
        if known:
            request = request.override(system_message=given.model_copy(update={"content": system}))
        tools = _langchain_tools(request)
        return request.override(messages=contexts.fit(history[0].id, history, system, tools))

    def store(request: Any, response: Any) -> Any:
        if not response.result[0].tool_calls or response.structured_response is not None:
            user.store(request.runtime.context, [*request.messages, *response.result])
        return response

    declared = [(contexts.name, contexts.description, contexts.schema, recall)]
    declared += [(n, t.description, t.schema, _answerer(user, n)) for n, t in user.tools.items()]

    class FadingMemory(_Visible, AgentMiddleware):
        _contexts = contexts
        tools = tuple(
            StructuredTool(name=name, description=about, args_schema=schema, func=function)
            for name, about, schema, function in declared
        )

        def wrap_model_call(self, request: Any, handler: Any) -> Any:
            return store(request, handler(fitted(request)))

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            response = await handler(await asyncio.to_thread(fitted, request))
            return await asyncio.to_thread(store, request, response)

    return FadingMemory()


def _answerer(user: Remembering, name: str) -> Any:
    def answer(runtime: Any, **arguments: Any) -> str:  # LangChain wants the annotation
        return user.answer(name, runtime.context, arguments)

    return answer


def _langchain_tools(request: Any) -> list[Any]:
    from langchain_core.utils.function_calling import convert_to_openai_tool

    tools = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    if shape := request.response_format:
        specs = getattr(shape, "schema_specs", None) or [getattr(shape, "schema_spec", None)]
        tools += [s.json_schema if s else convert_to_openai_tool(shape.schema) for s in specs]
    return tools


def for_pydantic_ai(max_tokens: int, *, memory: Source = None, **options: Any) -> Any:
    """A capability, for an agent or for one run."""
    from pydantic_ai import FunctionToolset, Tool
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import InstructionPart

    contexts, user = _Contexts(max_tokens, options), Remembering(memory, max_tokens, options)

    def recall(run: Any, /, **arguments: Any) -> str:
        return contexts.recall(run.conversation_id, run.messages, arguments)

    def answerer(name: str) -> Any:
        return lambda run, /, **arguments: user.answer(name, run.deps, arguments)

    def fitted(run: Any, request: Any) -> Any:
        given = request.model_request_parameters
        known, history = user.prepared(run.deps, request.messages)
        if known:
            parts = [*(given.instruction_parts or ()), InstructionPart(known, dynamic=True)]
            given = replace(given, instruction_parts=parts)
        system = [part.content for part in given.instruction_parts or ()]
        tools = [t for t in (*given.function_tools, *given.output_tools) if not t.defer_loading]
        messages = contexts.fit(run.conversation_id, history, system, tools)
        return replace(request, messages=messages, model_request_parameters=given)

    declared = [(recall, contexts.name, contexts.description, contexts.schema)]
    declared += [(answerer(n), n, t.description, t.schema) for n, t in user.tools.items()]

    class FadingMemory(_Visible, AbstractCapability[Any]):
        _contexts = contexts

        def get_toolset(self) -> Any:
            return FunctionToolset([Tool.from_schema(*tool, takes_ctx=True) for tool in declared])

        async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
            # This hook changes one request. `process_history` would overwrite the run's history.
            return await asyncio.to_thread(fitted, ctx, request_context)

        async def after_run(self, ctx: Any, *, result: Any) -> Any:
            await asyncio.to_thread(user.store, ctx.deps, result.all_messages())
            return result

    return FadingMemory()


def for_strands(max_tokens: int, *, memory: Source = None, **options: Any) -> Any:
    """A plugin. It turns off the agent's sliding window, which would cut the stored history."""
    from strands.hooks import AfterInvocationEvent
    from strands.middleware import InvokeModelStage
    from strands.plugins import Plugin
    from strands.tools.tools import PythonAgentTool

    contexts, user = _Contexts(max_tokens, options), Remembering(memory, max_tokens, options)

    def answer(use: Any, /, **state: Any) -> Any:
        agent = state["agent"]
        if use["name"] == contexts.name:
            text = contexts.recall(id(agent), agent.messages, use["input"])
        else:
            text = user.answer(use["name"], agent, use["input"])
        return {"toolUseId": use["toolUseId"], "status": "success", "content": [{"text": text}]}

    def fitted(call: Any) -> Any:
        known, history = user.prepared(call.agent, call.messages)
        system = _with_text(call.system_prompt, known, {})
        if not call.model.stateful and history:  # or else the server holds the history
            history = contexts.fit(id(call.agent), history, system, call.tool_specs)
        return call.replace(messages=history, system_prompt=system)

    async def before_call(call: Any) -> Any:
        return await asyncio.to_thread(fitted, call)

    async def store(event: Any) -> None:
        await asyncio.to_thread(user.store, event.agent, list(event.agent.messages))

    declared = [(contexts.name, contexts.description, contexts.schema)]
    declared += [(name, tool.description, tool.schema) for name, tool in user.tools.items()]

    class FadingMemory(_Visible, Plugin):
        _contexts = contexts
        name = "fading-memory"

        def init_agent(self, agent: Any) -> None:
            for name, about, schema in declared:
                spec: Any = {"name": name, "description": about, "inputSchema": {"json": schema}}
                agent.tool_registry.process_tools([PythonAgentTool(name, deepcopy(spec), answer)])
            agent.add_middleware(InvokeModelStage.Input, before_call)
            agent.hooks.add_callback(AfterInvocationEvent, store)
            # Another kind of manager would refuse the state in sessions that this one saved.
            if hasattr(agent.conversation_manager, "window_size"):
                agent.conversation_manager.reduce_context = _keep_everything

    return FadingMemory()


def _keep_everything(agent: Any, e: Exception | None = None, **_: Any) -> None:
    if e is not None:  # the provider found a request too long
        raise e


# ---- OpenAI Agents -----------------------------------------------------------------------------

# The SDK tells a filter nothing of its run, and a tool nothing of the history. But it calls the
# filter in the run's own task, and starts that turn's tools from there.
_RUN_HISTORY: ContextVar[list[Any]] = ContextVar("fading_memory_history")


class _InputFilter:
    def __init__(self, contexts: _Contexts, user: Remembering) -> None:
        self._contexts, self.user = contexts, user

    async def __call__(self, data: Any) -> Any:
        given = data.model_data
        known, items = await asyncio.to_thread(self.user.prepared, data.context, given.input)
        _RUN_HISTORY.set(list(items))  # the numbers in the notes are places in this list
        system = _with_text(given.instructions, known, {})
        if items and not _is_held_by_server(items):
            tools = await _declared_tools(data)
            sent = await asyncio.to_thread(
                self._contexts.fit, _opening(items), items, system, tools
            )
            items = with_own_reasoning(sent, items)
        return replace(given, input=items, instructions=system)

    async def store(self, run: Any, agent: Any, output: Any) -> Any:
        """An output guardrail that never trips: a `RunConfig` has no other hook at a run's end."""
        from agents import GuardrailFunctionOutput

        # A run's first turn has a task of its own, so the history here may be an earlier run's.
        given, seen = (
            [item for item in items if item.get("type") != "reasoning"]
            for items in (run.turn_input, _RUN_HISTORY.get([]))
        )
        steps = seen[len(given) :] if seen[: len(given)] == given else []
        calls = [item for item in steps if item.get("type") == "function_call"]
        reply = [{"role": "assistant", "content": output}] if isinstance(output, str) else []
        await asyncio.to_thread(self.user.store, run.context, [*given, *calls, *reply])
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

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


async def _answer_in_run(call: Any, arguments: str) -> str:
    own = getattr(call.run_config, "call_model_input_filter", None)
    if not isinstance(own, _InputFilter) or not own.user.tools:  # the memory is the run's own
        return "This conversation has no memory."
    return await asyncio.to_thread(own.user.answer, call.tool_name, call.context, arguments)


def for_openai_agents(
    agent: Any, max_tokens: int, *, run_config: Any = None, memory: Source = None, **options: Any
) -> Any:
    """A `RunConfig`, or a copy of yours, for any number of runs.

    The tools are added to the agent, and to the agents that its `handoffs` list.
    """
    from agents import Agent, FunctionTool, OutputGuardrail, RunConfig

    contexts, user = _Contexts(max_tokens, options), Remembering(memory, max_tokens, options)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent, not {type(agent).__name__}")
    if run_config is not None and not isinstance(run_config, RunConfig):
        raise TypeError(f"run_config must be a RunConfig, not {type(run_config).__name__}")
    if run_config and run_config.call_model_input_filter:
        raise ValueError("run_config has a call_model_input_filter already")
    declared = [(contexts.name, contexts.description, contexts.schema, _recall_in_run)]
    declared += [(n, t.description, t.schema, _answer_in_run) for n, t in user.tools.items()]
    tools = [FunctionTool(*tool, strict_json_schema=False) for tool in declared]
    team = [agent]
    for member in team:
        names, known = {tool.name for tool in member.tools}, set(map(id, team))
        member.tools = [*member.tools, *(tool for tool in tools if tool.name not in names)]
        team += [to for to in member.handoffs if isinstance(to, Agent) and id(to) not in known]
    own = _InputFilter(contexts, user)
    config = replace(run_config or RunConfig(), call_model_input_filter=own)
    config.__class__ = type("RunConfig", (_Visible, type(config)), {"_contexts": contexts})
    if memory is not None:
        config.output_guardrails = [*(config.output_guardrails or ()), OutputGuardrail(own.store)]
    return config
