"""Claude caches only when it is asked to. This shows where to ask, in each SDK and framework.

Needs: pip install anthropic boto3 langchain langchain-anthropic openai-agents pydantic-ai-slim
strands-agents

The clients are real. They call a server on this machine, which checks that the marker arrives.
"""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

os.environ.update(
    LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1", OTEL_SDK_DISABLED="true"
)

from fading_memory import (
    MemoryContext,
    for_langchain,
    for_openai_agents,
    for_pydantic_ai,
    for_strands,
)

MODEL, TASK, BUDGET = "claude-sonnet-4-6", "Count the crates.", 8000
CACHE: Any = {"type": "ephemeral"}


def with_anthropic(url: str) -> None:
    from anthropic import Anthropic

    # The second breakpoint keeps the system prompt cached across a compaction.
    system: Any = [{"type": "text", "text": "You count crates.", "cache_control": CACHE}]
    history = [{"role": "user", "content": TASK}]
    messages = MemoryContext(BUDGET, model=MODEL).fit(history, system=system)
    client = Anthropic(base_url=url, api_key="none")
    client.messages.create(
        model=MODEL, max_tokens=100, system=system, messages=messages, cache_control=CACHE
    )


def with_bedrock(url: str) -> None:
    import boto3

    history = [{"role": "user", "content": [{"text": TASK}]}]
    *earlier, last = MemoryContext(BUDGET, model=MODEL).fit(history)
    marked = last | {"content": [*last["content"], {"cachePoint": {"type": "default"}}]}  # a copy
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    client.converse(modelId=MODEL, messages=[*earlier, marked])


def with_langchain(url: str) -> None:
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    options: dict[str, Any] = {"model": MODEL, "base_url": url, "api_key": "none"}
    middleware = [for_langchain(BUDGET), AnthropicPromptCachingMiddleware()]  # in this order
    agent = create_agent(ChatAnthropic(**options), middleware=middleware)
    agent.invoke({"messages": [{"role": "user", "content": TASK}]})


def with_openai_agents(url: str) -> None:
    """Through a gateway that speaks Chat Completions, and passes the field on."""
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="none"))
    settings = ModelSettings(extra_body={"cache_control": CACHE})
    agent = Agent(name="clerk", model=model, model_settings=settings)
    Runner.run_sync(agent, TASK, run_config=for_openai_agents(agent, BUDGET))


def with_pydantic_ai(url: str) -> None:
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key="none"))
    settings = AnthropicModelSettings(anthropic_cache=True, max_tokens=100)
    Agent(model, model_settings=settings, capabilities=[for_pydantic_ai(BUDGET)]).run_sync(TASK)


def with_strands(url: str) -> None:
    from boto3 import Session
    from strands import Agent
    from strands.models import BedrockModel, CacheConfig

    model = BedrockModel(
        boto_session=Session("none", "none", region_name="us-east-1"),
        endpoint_url=url,
        model_id=f"anthropic.{MODEL}",
        streaming=False,
        cache_config=CacheConfig(strategy="auto"),
    )
    Agent(model, plugins=[for_strands(BUDGET)], callback_handler=None)(TASK)


# ---- The stand-in ------------------------------------------------------------------------------

requests: list[str] = []
USAGE = dict.fromkeys("input_tokens output_tokens inputTokens outputTokens totalTokens".split(), 1)
REPLY = {  # in the three providers' forms at once
    "id": "reply",
    "type": "message",
    "model": MODEL,
    "role": "assistant",
    "content": [{"type": "text", "text": "Twelve."}],
    "stop_reason": "end_turn",
    "usage": USAGE | {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    "choices": [{"message": {"role": "assistant", "content": "Twelve."}, "finish_reason": "stop"}],
    "output": {"message": {"role": "assistant", "content": [{"text": "Twelve."}]}},
    "stopReason": "end_turn",
    "metrics": {"latencyMs": 1},
}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        requests.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(REPLY).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


CLIENTS = [with_anthropic, with_bedrock, with_langchain]
CLIENTS += [with_openai_agents, with_pydantic_ai, with_strands]
with HTTPServer(("127.0.0.1", 0), StandIn) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for client in CLIENTS:
        requests.clear()
        client(f"http://127.0.0.1:{server.server_port}")
        markers = [name for name in ("cache_control", "cachePoint") if name in requests[-1]]
        print(f"{client.__name__}: {markers}")
        assert markers and TASK in requests[-1]
    server.shutdown()
