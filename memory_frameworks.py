"""Adapters that add `fit` to each agent framework, and to a LiteLLM gateway, in one line.

    create_agent(model, tools, middleware=[for_langchain(8000)])
    Runner.run(agent, task, run_config=for_openai_agents(agent, 8000))
    pydantic_ai.Agent(model, capabilities=[for_pydantic_ai(8000)])
    strands.Agent(model, plugins=[for_strands(8000)])

Each fits every model call into the budget, system prompt and tools included, and gives the model
the recall tool. The stored history stays whole. Further arguments are those of `MemoryContext`.
With `memory=`, a `UserMemory` or a function from the run's context to one, it also remembers the
user. The object returned has the `stats` and `explain()` of its newest model call. A framework is
imported only when its function is called.

`for_litellm(8000)` is a gateway's callback. It only fits, since the client runs the tools.
"""

from __future__ import annotations

import asyncio
import json
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Annotated, Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from memory_context import MemoryContext
from memory_frameworks_gateway import Gateway
from memory_messages_formats import with_own_reasoning
from memory_user_ingest import (
    FORGET_TOOL,
)
from memory_user_runs import Exchange, MemoryAdapter, MemorySource

__all__ = ["for_langchain", "for_litellm", "for_openai_agents", "for_pydantic_ai", "for_strands"]

T = TypeVar("T")

_MAX_CONVERSATIONS = 32
_MAX_RUNS = 5000  # in progress at once

# ---- What every adapter does -------------------------------------------------------------------


class _Contexts:
    """An LRU cache of one `MemoryContext` for each conversation.

    A context's answers depend only on the history given. So a key that two conversations share, or
    one that has been evicted, costs only time.
    """

    def __init__(self, max_tokens: int, options: dict[str, Any]) -> None:
        self._max_tokens = max_tokens
        self._options = options
        self._cache: dict[Hashable, MemoryContext] = {}
        self._lock = threading.Lock()
        self.newest = MemoryContext(max_tokens, **options)  # which checks the options
        self.name, self.description, self.schema = self.newest.recall_tool("anthropic").values()

    def _context(self, key: Hashable, model: str | None) -> MemoryContext:
        """The conversation's context, for the `model` option, else `model`, else its last model."""
        with self._lock:
            context = self._cache.pop(key, None)
            model = self._options.get("model") or model
            if context is None or (model and model != context.model):
                options: dict[str, Any] = self._options | {"model": model}
                context = MemoryContext(self._max_tokens, **options)
            self._cache[key] = context
            if len(self._cache) > _MAX_CONVERSATIONS:
                del self._cache[next(iter(self._cache))]
            return context

    def fit(
        self, key: Hashable, history: Sequence[Any], system: Any, tools: Any, model: str | None
    ) -> list[Any]:
        context = self._context(key, model)
        sent = context.fit(history, system=system, tools=tools)
        self.newest = context
        return sent

    def recall(self, key: Hashable, history: Sequence[Any], arguments: Any) -> str:
        given = arguments if isinstance(arguments, dict) else {"query": arguments}
        valid = {name: given[name] for name in self.schema["properties"] if name in given}
        return self._context(key, None).recall(history, **valid)


def _tool_declarations(contexts: _Contexts, user: MemoryAdapter) -> list[tuple[str, str, Any]]:
    """The name, description and schema of the recall tool, and of the user memory's tools."""
    memory_tools = [(name, tool.description, tool.schema) for name, tool in user.tools.items()]
    return [(contexts.name, contexts.description, contexts.schema), *memory_tools]


def _name_of(model: Any) -> str | None:
    """The name of a framework's model, which may be an object or the name itself."""
    names = (getattr(model, key, None) for key in ("model_name", "model_id", "model"))
    return next((name for name in (model, *names) if isinstance(name, str) and name), None)


class _WithStats:
    """Gives an adapter the `stats` and `explain()` of its newest call, in any conversation."""

    _contexts: _Contexts | Gateway

    @property
    def stats(self) -> dict[str, Any]:
        return self._contexts.newest.stats

    def explain(self) -> list[dict[str, Any]]:
        return self._contexts.newest.explain()


def _trailing_user_messages(messages: Sequence[T], is_user: Callable[[T], object]) -> list[T]:
    """The user's messages at the end of a run's input, which may hold the whole history."""
    return list(takewhile(is_user, reversed(messages)))[::-1]


def _as_reply(output: Any) -> list[Any]:
    return [{"role": "assistant", "content": output}] if isinstance(output, str) else []


def _with_text(system: Any, text: str, block: dict[str, str]) -> Any:
    """A system prompt with the memory's text at its end, after any cache marker."""
    if not text:
        return system
    if isinstance(system, list):
        return [*system, block | {"text": text}]
    return f"{system}\n\n{text}" if system else text


# ---- LangChain ---------------------------------------------------------------------------------


_ASKED = "fading_memory_asked"  # a state key: [the input's message ids, whether a user wrote it]


def for_langchain(max_tokens: int, *, memory: MemorySource = None, **options: Any) -> Any:
    """Middleware for `create_agent`. List it after any that adds to the prompt or the tools."""
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import SystemMessage
    from langchain_core.tools import StructuredTool

    contexts = _Contexts(max_tokens, options)
    user = MemoryAdapter(memory, max_tokens, options)

    def make_tool(name: str, description: str, schema: Any) -> Any:
        def answer(runtime: Any, **arguments: Any) -> str:  # LangChain requires the annotation
            if name != contexts.name:
                return user.answer(name, runtime.context, arguments)
            history = runtime.state["messages"]
            return contexts.recall(history[0].id, history, arguments)

        return StructuredTool(name=name, description=description, args_schema=schema, func=answer)

    def fitted(request: Any) -> Any:
        if not request.messages:
            return request
        runtime = request.runtime
        model = _name_of(request.model)
        remembered, history = user.prepared(
            runtime.context, request.messages, _thread_of(runtime), request.messages[0].id, model
        )
        given = request.system_message or SystemMessage("")
        system = _with_text(given.content, remembered, {"type": "text"})
        if remembered:
            request = request.override(system_message=given.model_copy(update={"content": system}))
        tools = _langchain_tools(request)
        return request.override(messages=contexts.fit(history[0].id, history, system, tools, model))

    without_memory = (AgentMiddleware, lambda *_: None)
    base, record_call = without_memory if memory is None else _storing_middleware(user)

    class FadingMemory(_WithStats, base):  # type: ignore[misc, valid-type]
        _contexts = contexts
        tools = tuple(make_tool(*tool) for tool in _tool_declarations(contexts, user))

        def wrap_model_call(self, request: Any, handler: Any) -> Any:
            response = handler(fitted(request))
            record_call(request.state, response)
            return response

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            response = await handler(await asyncio.to_thread(fitted, request))
            record_call(request.state, response)
            return response

    return FadingMemory()


def _thread_of(runtime: Any) -> str | None:
    thread = runtime.execution_info and runtime.execution_info.thread_id
    return None if thread is None else str(thread)


@dataclass
class _Chain:
    """A LangChain run in progress: a graph, one of its nodes, or a tool."""

    parent: Any
    is_in_tool: bool
    given: list[Any] | None = None  # the user's messages at the end of its first node's state
    finish: Callable[[Any], None] | None = None  # called with the final state


_CHAINS: dict[Any, _Chain] = {}  # by the run's id


def _is_human(message: Any) -> bool:
    is_human = getattr(message, "type", None) == "human"
    return is_human and "lc_source" not in message.additional_kwargs  # the mark of a summary


@cache
def _watch_chains() -> None:
    """Track runs in `_CHAINS`. Only a callback sees a run before and after all middleware."""
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.tracers.context import register_configure_hook

    def begin(ids: dict[str, Any], state: Any = None, is_tool: bool = False) -> None:
        parent = _CHAINS.get(ids.get("parent_run_id"))
        is_in_tool = is_tool or bool(parent and parent.is_in_tool)
        _CHAINS[ids["run_id"]] = _Chain(ids.get("parent_run_id"), is_in_tool)
        messages = state.get("messages") if isinstance(state, dict) else None
        if parent and parent.given is None and isinstance(messages, list):
            parent.given = list(map(copy, _trailing_user_messages(messages, _is_human)))
        if len(_CHAINS) > 2 * _MAX_RUNS:  # evict runs that were abandoned without an end event
            for run_id in list(_CHAINS)[:-_MAX_RUNS]:
                _CHAINS.pop(run_id, None)

    class Watcher(BaseCallbackHandler):
        ignore_llm = ignore_chat_model = ignore_retriever = ignore_custom_event = True

        def on_chain_start(self, serialized: Any, inputs: Any, **ids: Any) -> None:
            begin(ids, inputs)

        def on_tool_start(self, serialized: Any, input_str: str, **ids: Any) -> None:
            begin(ids, is_tool=True)

        def on_chain_end(self, outputs: Any, **ids: Any) -> None:
            chain = _CHAINS.pop(ids["run_id"], None)
            if chain and chain.finish:
                chain.finish(outputs)

        def on_chain_error(self, error: Any, **ids: Any) -> None:
            _CHAINS.pop(ids["run_id"], None)

        on_tool_end = on_tool_error = on_chain_error  # type: ignore[assignment]

    watcher: Any = Watcher()
    register_configure_hook(ContextVar("fading_memory_watcher", default=watcher), inheritable=True)


def _graph_of(config: Any) -> _Chain | None:
    """The run of the graph, from the configuration of one of its nodes."""
    node = _CHAINS.get(getattr(config.get("callbacks"), "parent_run_id", None))
    return _CHAINS.get(node.parent) if node else None


def _storing_middleware(user: MemoryAdapter) -> tuple[Any, Callable[[Any, Any], object]]:
    """A middleware base class that stores each run's exchange, and a hook for each model call."""
    from langchain.agents.middleware import AgentMiddleware, AgentState
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.runnables import RunnableConfig

    _watch_chains()
    # By message id. Other middleware may edit the input, summarise it away, or add its own reply.
    as_given: dict[str, Any] = {}  # the input, before any middleware
    last_seen: dict[str, Any] = {}  # the input at the last model call, and the model's replies

    def store(state: Any, runtime: Any, final: Any) -> None:
        history = final.get("messages") if isinstance(final, dict) else None
        history = history or state["messages"]
        ids, is_from_user = state.get(_ASKED) or ([], False)
        messages = {key: last_seen.pop(key) for key in ids if key in last_seen}
        messages |= {message.id: message for message in history}
        asked = [messages[key] for key in ids if key in messages]
        given = [as_given.pop(message.id, message) for message in asked] if is_from_user else None
        reply = []
        if history and history[-1].type == "ai" and last_seen.pop(history[-1].id, None):
            reply = [history[-1]]
        user.store(runtime.context, Exchange(given, asked, reply, history, _thread_of(runtime)))

    def record_call(state: Any, response: Any) -> None:
        ids, _ = state.get(_ASKED) or ([], False)
        last_seen.update({m.id: m for m in state["messages"] if m.id in ids})
        last_seen.update({m.id: m for m in response.result if m.type == "ai" and not m.tool_calls})
        for held in (as_given, last_seen):
            for key in list(held)[:-_MAX_RUNS]:  # left by runs that failed
                held.pop(key, None)

    fields = {"__annotations__": {_ASKED: Annotated[list[Any], PrivateStateAttr]}}

    class Storing(AgentMiddleware):
        state_schema = type(AgentState)("State", (AgentState,), fields, total=False)  # type: ignore[misc]

        def before_agent(self, state: Any, runtime: Any, config: RunnableConfig) -> Any:  # type: ignore[override]
            graph = _graph_of(config)
            is_from_user = bool(graph and graph.given is not None and not graph.is_in_tool)
            given = (
                graph.given
                if graph and is_from_user
                else _trailing_user_messages(state["messages"], _is_human)
            )
            as_given.update({message.id: message for message in given or ()})
            return {_ASKED: [[message.id for message in given or ()], is_from_user]}

        def after_agent(self, state: Any, runtime: Any, config: RunnableConfig) -> Any:  # type: ignore[override]
            graph = _graph_of(config)
            if graph:
                graph.finish = partial(store, state, runtime)
            else:
                store(state, runtime, state)
            return {_ASKED: []}

    return Storing, record_call


def _langchain_tools(request: Any) -> list[Any]:
    from langchain_core.utils.function_calling import convert_to_openai_tool

    tools = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    shape = request.response_format
    if shape:
        specs = getattr(shape, "schema_specs", None) or [getattr(shape, "schema_spec", None)]
        tools += [s.json_schema if s else convert_to_openai_tool(shape.schema) for s in specs]
    return tools


# ---- pydantic-ai -------------------------------------------------------------------------------


def for_pydantic_ai(max_tokens: int, *, memory: MemorySource = None, **options: Any) -> Any:
    """A capability, for an agent or for one run."""
    from pydantic_ai import FunctionToolset, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CombinedCapability
    from pydantic_ai.messages import InstructionPart

    contexts = _Contexts(max_tokens, options)
    user = MemoryAdapter(memory, max_tokens, options)

    def make_tool(name: str, description: str, schema: Any) -> Any:
        def answer(run: Any, /, **arguments: Any) -> str:
            if name != contexts.name:
                return user.answer(name, run.deps, arguments)
            return contexts.recall(run.conversation_id, run.messages, arguments)

        return Tool.from_schema(answer, name, description, schema, takes_ctx=True)

    def fitted(run: Any, request: Any) -> Any:
        given = request.model_request_parameters
        model = _name_of(request.model)
        remembered, history = user.prepared(
            run.deps, request.messages, None, run.conversation_id, model
        )
        if remembered:
            parts = [*(given.instruction_parts or ()), InstructionPart(remembered, dynamic=True)]
            given = replace(given, instruction_parts=parts)
        system = [part.content for part in given.instruction_parts or ()]
        tools = [t for t in (*given.function_tools, *given.output_tools) if not t.defer_loading]
        messages = contexts.fit(run.conversation_id, history, system, tools, model)
        return replace(request, messages=messages, model_request_parameters=given)

    class FadingMemory(_WithStats, AbstractCapability[Any]):
        _contexts = contexts

        def get_toolset(self) -> Any:
            return FunctionToolset([make_tool(*t) for t in _tool_declarations(contexts, user)])

        async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
            # This hook changes one request. `process_history` would overwrite the run's history.
            return await asyncio.to_thread(fitted, ctx, request_context)

    class Storing(AbstractCapability[Any]):
        def get_ordering(self) -> Any:
            return CapabilityOrdering(position="outermost")  # so it sees what the others redact

        async def after_run(self, ctx: Any, *, result: Any) -> Any:
            await asyncio.to_thread(user.store, ctx.deps, _pydantic_exchange(ctx, result))
            return result

    class Both(_WithStats, CombinedCapability[Any]):
        _contexts = contexts

    return FadingMemory() if memory is None else Both([Storing(), FadingMemory()])


def _pydantic_exchange(run: Any, result: Any) -> Exchange:
    """A run's input and output. A prompt beside a tool's result is the tool's, and is skipped."""
    from pydantic_ai.messages import ModelRequest, UserPromptPart

    history = result.all_messages()
    prompts = {"user-prompt", "system-prompt"}
    start = len(history) - len(result.new_messages())  # the request may end the history given
    opening = history[max(0, start - 1) : start + 1]
    given = asked = [m for m in opening if all(part.part_kind in prompts for part in m.parts)]
    if run.prompt is not None:
        given = [ModelRequest([UserPromptPart(run.prompt)])]
        asked = [m for m in asked if m.run_id == run.run_id] or given
    return Exchange(given, asked, _as_reply(result.output), history, run.conversation_id)


# ---- Strands -----------------------------------------------------------------------------------


def for_strands(max_tokens: int, *, memory: MemorySource = None, **options: Any) -> Any:
    """A plugin. It turns off the agent's sliding window, which would cut the stored history."""
    from strands.hooks import AfterInvocationEvent, BeforeInvocationEvent
    from strands.middleware import InvokeModelStage
    from strands.plugins import Plugin
    from strands.tools.tools import PythonAgentTool

    contexts = _Contexts(max_tokens, options)
    user = MemoryAdapter(memory, max_tokens, options)
    runs = _StrandsRuns(user)

    def answer(use: Any, /, **state: Any) -> Any:
        agent = state["agent"]
        if use["name"] == contexts.name:
            text = contexts.recall(id(agent), agent.messages, use["input"])
        else:
            text = user.answer(use["name"], agent, use["input"])
        return {"toolUseId": use["toolUseId"], "status": "success", "content": [{"text": text}]}

    def fitted(call: Any) -> Any:
        remembered, history = runs.prepared(call)
        system = _with_text(call.system_prompt, remembered, {})
        if not call.model.stateful and history:  # a stateful model's server holds the history
            history = contexts.fit(
                id(call.agent), history, system, call.tool_specs, _model_of(call)
            )
        return call.replace(messages=history, system_prompt=system)

    async def before_call(call: Any) -> Any:
        return await asyncio.to_thread(fitted, call)

    class FadingMemory(_WithStats, Plugin):
        _contexts = contexts
        name = "fading-memory"

        def init_agent(self, agent: Any) -> None:
            for name, about, schema in _tool_declarations(contexts, user):
                spec: Any = {"name": name, "description": about, "inputSchema": {"json": schema}}
                agent.tool_registry.process_tools([PythonAgentTool(name, deepcopy(spec), answer)])
            agent.add_middleware(InvokeModelStage.Input, before_call)
            agent.hooks.add_callback(BeforeInvocationEvent, runs.begin, order=-math.inf)
            agent.hooks.add_callback(AfterInvocationEvent, runs.store, order=math.inf)
            # Another kind of manager would refuse the state in sessions that this one saved.
            if hasattr(agent.conversation_manager, "window_size"):
                agent.conversation_manager.reduce_context = _keep_everything

    return FadingMemory()


class _StrandsRuns:
    """Tracks each agent's exchange. Other hooks may change the input until the first model call."""

    def __init__(self, user: MemoryAdapter) -> None:
        self._user = user
        self._exchanges = WeakKeyDictionary[Any, Exchange]()  # by agent
        self._resumed = WeakSet[Any]()  # the agents whose next input comes from a hook

    def begin(self, event: Any) -> None:
        given = _trailing_user_messages(
            [*event.agent.messages, *(event.messages or ())], _is_strands_user
        )
        is_from_hook = event.agent in self._resumed
        self._resumed.discard(event.agent)
        self._exchanges[event.agent] = Exchange(None if is_from_hook else deepcopy(given))

    def prepared(self, call: Any) -> tuple[str, Sequence[Any]]:
        agent = call.agent
        exchange = self._exchanges.get(agent)
        if exchange and not exchange.history:
            exchange.history = agent.messages
            exchange.asked = _trailing_user_messages(agent.messages, _is_strands_user)
        thread = _session_of(agent)
        return self._user.prepared(agent, call.messages, thread, agent.session_id, _model_of(call))

    async def store(self, event: Any) -> None:
        agent = event.agent
        result = event.result
        exchange = self._exchanges.pop(agent, None) or Exchange()
        if result and result.stop_reason not in ("guardrail_intervened", "content_filtered"):
            exchange.reply = [result.message]
        exchange.history = list(agent.messages)
        exchange.thread = _session_of(agent)
        if event.resume is not None:
            self._resumed.add(agent)
        await asyncio.to_thread(self._user.store, agent, exchange)


def _is_strands_user(message: Any) -> bool:
    return message["role"] == "user" and all("toolResult" not in b for b in message["content"])


def _model_of(call: Any) -> str | None:
    config = call.model.get_config()
    return _name_of(config.get("model_id") if isinstance(config, dict) else config)


def _session_of(agent: Any) -> str | None:
    """The session's id. None without a session manager, since each `Agent` then has a new one."""
    return agent.session_id if getattr(agent, "_session_manager", None) else None


def _keep_everything(agent: Any, e: Exception | None = None, **_: Any) -> None:
    if e is not None:  # the provider found a request too long
        raise e


# ---- OpenAI Agents -----------------------------------------------------------------------------

# The SDK tells a filter nothing of its run, and a tool nothing of the history. But it calls the
# filter in the run's own task, and starts that turn's tools from there.
_RUN_HISTORY: ContextVar[list[Any]] = ContextVar("fading_memory_history")
# Passes the filter to `_on_llm_start`, which pops it.
_CALLING: ContextVar[list[_InputFilter]] = ContextVar("fading_memory_filter")


class _InputFilter:
    def __init__(self, contexts: _Contexts, user: MemoryAdapter, config: Any) -> None:
        self._contexts = contexts
        self.user = user
        self.config = config

    async def __call__(self, data: Any) -> Any:
        given = data.model_data
        model = _name_of(self.config.model or data.agent.model)
        remembered, items = await asyncio.to_thread(
            self.user.prepared, data.context, given.input, None, self.config.group_id, model
        )
        if self.user.tools:
            _watch(data.agent, self.config)
            _CALLING.set([self])
        _RUN_HISTORY.set(list(items))  # the numbers in the notes are indexes into this list
        system = _with_text(given.instructions, remembered, {})
        if items and not _is_held_by_server(items):
            tools = await _declared_tools(data)
            sent = await asyncio.to_thread(
                self._contexts.fit, _conversation_key(items), items, system, tools, model
            )
            items = with_own_reasoning(sent, items)
        return replace(given, input=items, instructions=system)

    def recall(self, arguments: str) -> str:
        history = _RUN_HISTORY.get(None)
        if not history or _is_held_by_server(history):
            return "Earlier messages cannot be fetched: the server holds this conversation."
        try:
            given = json.loads(arguments)
        except ValueError:
            given = arguments
        return self._contexts.recall(_conversation_key(history), history, given)


@dataclass
class _Run:
    """A run that the application started. It is stored once every output guardrail has run."""

    input_filter: _InputFilter
    exchange: Exchange
    has_called: bool = False  # its last step called a tool, whose result is then the output
    guardrails: int = 0  # how many have yet to run

    async def finish(self, context: Any) -> None:
        if _RUNS.pop(context, None):
            await asyncio.to_thread(self.input_filter.user.store, context.context, self.exchange)


_RUNS = WeakKeyDictionary[Any, _Run]()  # by the SDK's wrapper of the run's context
_INPUT_TRIPS = WeakKeyDictionary[Any, list[asyncio.Future[bool]]]()  # for each input guardrail


def _watch_input_guardrails(holder: Any) -> None:
    """Record whether each input guardrail trips, which may be after the last model call."""
    from agents import InputGuardrail

    def watched(inner: Any) -> Any:
        async def run(agent: Any, input: Any, context: Any) -> Any:
            trips = asyncio.get_running_loop().create_future()
            _INPUT_TRIPS.setdefault(context, []).append(trips)
            result = None
            try:
                result = await inner.run(agent, input, context)
                return result
            finally:
                trips.set_result(result is None or result.output.tripwire_triggered)

        outer: Any = InputGuardrail(inner.guardrail_function, inner.name, inner.run_in_parallel)
        outer.run = run
        return outer

    given = holder.input_guardrails
    if given:
        holder.input_guardrails = [g if "run" in vars(g) else watched(g) for g in given]


def _watch(agent: Any, config: Any) -> None:
    """Wrap the agent's hooks and the output guardrails: a `RunConfig` has no end-of-run hook."""
    hooks = _hooks_wrapper_class()
    wrapper = _guardrail_wrapper_class()
    if not isinstance(agent.hooks, hooks):
        agent.hooks = hooks(agent.hooks)
    for holder in (agent, config):
        given = holder.output_guardrails
        if given:
            holder.output_guardrails = [g if isinstance(g, wrapper) else wrapper(g) for g in given]


async def _on_llm_start(context: Any, agent: Any, system: Any, items: Any) -> None:
    """Start tracking a run, unless it is behind `as_tool`, where a model wrote the input."""
    from agents.tool_context import ToolContext

    calling = _CALLING.get([])
    if not calling:
        return
    input_filter = calling.pop()
    if context in _RUNS or isinstance(context, ToolContext):
        return
    given = list(context.turn_input)
    asked = _trailing_user_messages(given, lambda item: item.get("role") == "user")
    exchange = Exchange(asked, asked, (), given, input_filter.config.group_id)
    _RUNS[context] = _Run(input_filter, exchange)


async def _on_llm_end(context: Any, agent: Any, response: Any) -> None:
    names = [item.name for item in response.output if item.type == "function_call"]
    run = _RUNS.get(context)
    if run:
        run.exchange.has_forgotten |= FORGET_TOOL in names
        run.has_called = bool(names)


async def _on_end(ending: Any, agent: Any, output: Any) -> None:
    """Record the output. This hook gets a separate context, so the run is found by its input."""
    for context, run in list(_RUNS.items()):
        if context.turn_input is ending.turn_input:
            trips = await asyncio.gather(*map(asyncio.shield, _INPUT_TRIPS.get(context, ())))
            if any(trips):
                return
            run.exchange.reply = () if run.has_called else _as_reply(output)
            configured = run.input_filter.config.output_guardrails or ()
            run.guardrails = len(agent.output_guardrails) + len(configured)
            if not run.guardrails:
                await run.finish(context)


@cache
def _hooks_wrapper_class() -> Any:
    from agents import AgentHooks

    ours: dict[str, Any] = {
        "on_llm_start": _on_llm_start,
        "on_llm_end": _on_llm_end,
        "on_end": _on_end,
    }

    def hook(name: str) -> Any:
        async def both(self: Any, *arguments: Any, **named: Any) -> None:
            if self.inner:
                await getattr(self.inner, name)(*arguments, **named)
            if name in ours:
                await ours[name](*arguments, **named)

        return both

    class Hooks(AgentHooks[Any]):
        def __init__(self, inner: Any) -> None:
            self.inner = inner

    for name in dir(AgentHooks):
        if name.startswith("on_"):
            setattr(Hooks, name, hook(name))
    return Hooks


@cache
def _guardrail_wrapper_class() -> Any:
    from agents import OutputGuardrail

    class Guardrail(OutputGuardrail[Any]):
        def __init__(self, inner: Any) -> None:
            super().__init__(inner.guardrail_function, inner.name)
            self.inner = inner

        async def run(self, context: Any, agent: Any, agent_output: Any) -> Any:
            result = await self.inner.run(context, agent, agent_output)
            run = _RUNS.get(context)
            if run:
                run.guardrails -= 1
                if result.output.tripwire_triggered:
                    run.exchange.reply = ()
                    run.guardrails = 0
                if not run.guardrails:
                    await run.finish(context)
            return result

    return Guardrail


def _conversation_key(items: Sequence[Any]) -> int:
    return hash(str(items[0]))


def _is_held_by_server(items: Sequence[Any]) -> bool:
    """Whether a result lacks its call, which shows that the server holds the earlier items."""
    ids = [(item.get("call_id"), str(item.get("type")).endswith("_output")) for item in items]
    answered = {call_id for call_id, is_output in ids if is_output and call_id}
    return bool(answered - {call_id for call_id, is_output in ids if not is_output})


async def _declared_tools(data: Any) -> list[Any]:
    from agents import Agent, RunContextWrapper, handoff

    agent = data.agent
    tools = await agent.get_all_tools(RunContextWrapper(data.context))
    tools = [tool for tool in tools if not getattr(tool, "defer_loading", False)]
    declared = [t if hasattr(t, "params_json_schema") else {"name": t.name} for t in tools]
    for target in agent.handoffs:
        tool = handoff(target) if isinstance(target, Agent) else target
        named = {"name": tool.tool_name, "description": tool.tool_description}
        declared.append(named | {"parameters": tool.input_json_schema})
    return declared


async def _recall_in_run(call: Any, arguments: str) -> str:
    input_filter = getattr(call.run_config, "call_model_input_filter", None)
    if not isinstance(input_filter, _InputFilter):  # the agent is run with another config
        return "Nothing has been omitted from this conversation."
    if call.is_tool_approved(call.tool_name, call.tool_call_id):
        # A resumed run starts with this tool, so the task's history may be another run's.
        return "Earlier messages cannot be fetched while this tool needs approval."
    return await asyncio.to_thread(input_filter.recall, arguments)


async def _answer_in_run(call: Any, arguments: str) -> str:
    input_filter = getattr(call.run_config, "call_model_input_filter", None)
    if not isinstance(input_filter, _InputFilter) or not input_filter.user.tools:
        return "This conversation has no memory."
    return await asyncio.to_thread(
        input_filter.user.answer, call.tool_name, call.context, arguments
    )


def for_openai_agents(
    agent: Any,
    max_tokens: int,
    *,
    run_config: Any = None,
    memory: MemorySource = None,
    **options: Any,
) -> Any:
    """A `RunConfig`, or a copy of yours, for any number of runs.

    The tools are added to the agent, and to the agents that its `handoffs` list.
    """
    from agents import Agent, FunctionTool, RunConfig

    contexts = _Contexts(max_tokens, options)
    user = MemoryAdapter(memory, max_tokens, options)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent, not {type(agent).__name__}")
    if run_config is not None and not isinstance(run_config, RunConfig):
        raise TypeError(f"run_config must be a RunConfig, not {type(run_config).__name__}")
    if run_config and run_config.call_model_input_filter:
        raise ValueError("run_config has a call_model_input_filter already")
    tools = []
    for name, description, schema in _tool_declarations(contexts, user):
        answer = _recall_in_run if name == contexts.name else _answer_in_run
        tools.append(FunctionTool(name, description, schema, answer, strict_json_schema=False))
    team = [agent]
    for member in team:
        names = {tool.name for tool in member.tools}
        visited = set(map(id, team))
        member.tools = [*member.tools, *(tool for tool in tools if tool.name not in names)]
        team += [to for to in member.handoffs if isinstance(to, Agent) and id(to) not in visited]
    config = replace(run_config or RunConfig())
    config.call_model_input_filter = _InputFilter(contexts, user, config)
    if memory is not None:
        _watch_input_guardrails(agent)
        _watch_input_guardrails(config)
    config.__class__ = type("RunConfig", (_WithStats, type(config)), {"_contexts": contexts})
    return config


# ---- A LiteLLM gateway -------------------------------------------------------------------------


def for_litellm(max_tokens: int | Mapping[str, int], *, watch: bool = False, **options: Any) -> Any:
    """A callback for LiteLLM's gateway. A mapping gives a budget for each model that it names.

    With `watch`, it changes no request, and logs what each would have cost.
    """
    from litellm.integrations.custom_logger import CustomLogger  # type: ignore[import-not-found, unused-ignore]

    gateway = Gateway(max_tokens, watch, options)

    class FadingMemory(_WithStats, CustomLogger):  # type: ignore[misc, unused-ignore]
        _contexts = gateway

        async def async_pre_call_hook(
            self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
        ) -> dict[str, Any]:
            return await gateway.before_call(user_api_key_dict, data, call_type)

    return FadingMemory()
