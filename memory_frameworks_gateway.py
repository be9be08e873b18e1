"""Fit the requests that pass through a LiteLLM gateway. On any error, forward them unchanged.

No text of a request is logged, and neither is an error's message, which may quote it.
"""

from __future__ import annotations

import asyncio
import json
import logging
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import is_
from typing import Any, NamedTuple

from memory_context import MemoryContext
from memory_engine import check_integer, check_text, estimate_tokens
from memory_fit_choice import NoRoom
from memory_fit_recall import RECALL_TOOL
from memory_messages import MessageError, traits_of
from memory_messages_formats import read

__all__: list[str] = []  # for the library's own use

_GATEWAY_LOG = logging.getLogger("memory_frameworks.gateway")
_MAX_CONTEXTS = 64  # cached by each worker
_OPENING_SHARE = 0.25  # of the budget. A longer opening is not pinned


class _Route(NamedTuple):
    history: str  # the name of the request's field
    system: str | None


_ROUTES = {  # by LiteLLM's call type
    "acompletion": _Route("messages", None),
    "anthropic_messages": _Route("messages", "system"),
    "aresponses": _Route("input", "instructions"),
}


class _Conversation:
    """A context that pins the opening user messages, where agents put a project's instructions."""

    def __init__(self, budget: int, options: dict[str, Any]) -> None:
        self._own_pin = options.get("pin")
        self._pinned: set[int] = set()  # the ids of messages of the current request
        settings: dict[str, Any] = options | {"pin": self._is_pinned}
        self.context = MemoryContext(budget, **settings)

    def _is_pinned(self, message: Any) -> bool:
        return id(message) in self._pinned or bool(self._own_pin and self._own_pin(message))

    def fit(self, history: list[Any], system: Any, tools: Any) -> list[Any]:
        opening = [item for item in _opening_of(history) if item["role"] == "user"]
        tokens = estimate_tokens(json.dumps(opening, ensure_ascii=False))
        is_small = tokens <= _OPENING_SHARE * self.context.max_tokens
        self._pinned = set(map(id, opening)) if is_small else set()
        return self.context.fit(history, system=system, tools=tools)


class Gateway:
    def __init__(
        self, max_tokens: int | Mapping[str, int], watch: bool, options: dict[str, Any]
    ) -> None:
        self._budgets = _checked_budgets(max_tokens)
        self._watch = watch
        self._options = options
        self._idle: dict[Hashable, _Conversation] = {}
        self._lock = threading.Lock()
        self.newest = MemoryContext(1, **options)  # which checks the options
        if watch:  # the gateway sets up no handler for other libraries
            _GATEWAY_LOG.setLevel(logging.INFO)
            if not _GATEWAY_LOG.hasHandlers():
                _GATEWAY_LOG.addHandler(logging.StreamHandler())

    async def before_call(
        self, client: Any, request: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        route = _ROUTES.get(call_type)
        if route is None or not _has_whole_history(request, route):
            return request
        try:
            models = _models_behind(request["model"], client.team_id)
            budget = self._budget_of(request["model"], models)
            if budget is not None:
                arguments = (client.api_key, request, route, models, budget)
                request[route.history] = await asyncio.to_thread(self._to_send, *arguments)
        except Exception as error:
            _GATEWAY_LOG.warning("fading-memory left a request as it came: %s", _cause_of(error))
        return request

    def _budget_of(self, alias: str, models: Sequence[str]) -> int | None:
        """The alias's budget, else the smallest of its models' budgets, else the one for "*"."""
        names = [*models, *(model.partition("/")[2] for model in models)]
        named = [self._budgets[name] for name in names if name in self._budgets]
        return self._budgets.get(alias) or min(named, default=self._budgets.get("*"))

    def _to_send(
        self, client: str, request: dict[str, Any], route: _Route, models: list[str], budget: int
    ) -> Any:
        history = request[route.history]
        system = request.get(route.system) if route.system else None
        tools = _without_recall(request.get("tools") or request.get("functions"))
        # Any of the models may get the request, so count for the one with the highest token factor.
        model = self._options.get("model") or max(sorted(models), key=traits_of)
        with self._conversation_for(client, model, budget, history) as conversation:
            sent = conversation.fit(history, system, tools)
            context = conversation.context
            if self._watch:
                _log_cost(model, history, context)
                return history
            is_same = len(sent) == len(history) and all(map(is_, sent, history))
            return history if is_same or context.stats["tokens_in"] <= budget else sent

    @contextmanager
    def _conversation_for(
        self, client: str, model: str, budget: int, history: list[Any]
    ) -> Iterator[_Conversation]:
        """Check a conversation out of the LRU cache, for one request of one client."""
        start = history[: len(_opening_of(history)) + 1]  # many conversations open alike
        key = (client, model, budget, hash(repr(start)))
        with self._lock:
            conversation = self._idle.pop(key, None)
        conversation = conversation or _Conversation(budget, self._options | {"model": model})
        yield conversation
        with self._lock:
            self._idle[key] = conversation
            self.newest = conversation.context
            if len(self._idle) > _MAX_CONTEXTS:
                del self._idle[next(iter(self._idle))]


def _checked_budgets(max_tokens: int | Mapping[str, int]) -> dict[str, int]:
    if not isinstance(max_tokens, Mapping):
        return {"*": check_integer("max_tokens", max_tokens, 1)}
    if not max_tokens:
        raise ValueError("max_tokens names no model")
    for name in max_tokens:
        check_text("a key of max_tokens", name)
    return {name: check_integer(f"max_tokens[{name!r}]", n, 1) for name, n in max_tokens.items()}


def _has_whole_history(request: Mapping[str, Any], route: _Route) -> bool:
    """False if there is no history, or an id shows that the provider holds part of it."""
    history = request.get(route.history)
    is_held = request.get("previous_response_id") or request.get("conversation")
    return isinstance(history, list) and bool(history) and not is_held


def _models_behind(alias: str, team: str | None) -> list[str]:
    """The models that an alias routes to. An Azure deployment names its own in `base_model`."""
    from litellm.proxy.proxy_server import llm_router  # type: ignore[import-not-found, unused-ignore]

    deployments = llm_router.get_model_list(alias, team) if llm_router else None
    models = [
        (each.get("model_info") or {}).get("base_model") or each["litellm_params"]["model"]
        for each in deployments or ()
    ]
    return models or [alias]


def _without_recall(tools: Any) -> Any:
    """The tools, for counting, with any that is named like the recall tool renamed.

    Otherwise the notes would promise a recall that the client's own tool cannot perform.
    """
    return json.loads(json.dumps(tools).replace(f'"{RECALL_TOOL}"', f'"{RECALL_TOOL}s"'))


def _opening_of(history: Sequence[Any]) -> list[Any]:
    """The messages before the model's first turn."""
    roles = ("system", "developer", "user")
    return list(takewhile(lambda item: item.get("role") in roles, history))


def _cause_of(error: Exception) -> str:
    if isinstance(error, NoRoom):  # it has only numbers
        return str(error)
    if isinstance(error, MessageError):
        return f"message {error.index} cannot be read"
    return f"fit raised {type(error).__name__}"


def _log_cost(model: str, history: Sequence[Any], context: MemoryContext) -> None:
    """Log the tokens before and after fitting. Before it, all up to the last reply is cached."""
    stats = context.stats
    new_tokens = 0
    is_in_turn = False
    for item, entry in zip(reversed(history), reversed(context.explain())):
        is_model = read(item).role == "model"
        if is_in_turn and not is_model:
            break
        is_in_turn = is_model
        new_tokens += entry["tokens"]
    _GATEWAY_LOG.info(
        "fading-memory model=%.80r tokens_in=%d cached_in=%d tokens_sent=%d cached_sent=%d",
        model,
        stats["tokens_in"],
        stats["tokens_in"] - new_tokens if is_in_turn else 0,
        stats["tokens_sent"],
        stats["tokens_cached"],
    )
