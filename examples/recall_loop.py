"""An agent loses a detail to the budget, recalls it and uses it.

Needs: pip install openai anthropic

The clients are real. The model is a script behind a server on this machine, which sees only what
goes on the wire, so this runs with no key and no network.
"""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

import anthropic
import openai

from fading_memory import MemoryContext, estimate_tokens

BUDGET, SHELVES = 1500, 12
SYSTEM = "You keep the warehouse's stock book."
TASK = "Read every shelf's report, then open the safe."
PHRASE = "amber lanterns guide the ferry"
DESCRIPTIONS = {"read_shelf": "Read a shelf's report.", "open_safe": "Open the safe by its phrase."}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def run_tool(context: MemoryContext, history: list[Any], name: str, arguments: Any) -> str:
    if name == "recall_history":
        return context.recall(history, **arguments)
    if name == "open_safe":
        return "The safe is open." if arguments["text"] == PHRASE else "Error: wrong phrase"
    hint = f"The safe's phrase is: {PHRASE}.\n" if arguments["text"] == "2" else ""
    return hint + "All boxes are sealed and dry.\n" * 40


def with_openai(url: str) -> str:
    client, context = openai.OpenAI(base_url=url, api_key="none"), MemoryContext(BUDGET)
    tools: list[Any] = [
        {"type": "function", "function": {"name": name, "description": text, "parameters": SCHEMA}}
        for name, text in DESCRIPTIONS.items()
    ]
    tools.append(context.recall_tool("openai-chat"))
    history: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for _ in range(2 * SHELVES):
        messages = context.fit(history, tools=tools)
        response = client.chat.completions.create(model="script", messages=messages, tools=tools)
        history.append(reply := response.choices[0].message)
        if not reply.tool_calls:
            return reply.content or ""
        for call in (call for call in reply.tool_calls if call.type == "function"):
            arguments = json.loads(call.function.arguments)
            output = run_tool(context, history, call.function.name, arguments)
            history.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return "Gave up."


def with_anthropic(url: str) -> str:
    client, context = anthropic.Anthropic(base_url=url, api_key="none"), MemoryContext(BUDGET)
    tools: list[Any] = [
        {"name": name, "description": text, "input_schema": SCHEMA}
        for name, text in DESCRIPTIONS.items()
    ]
    tools.append(context.recall_tool("anthropic"))
    history: list[Any] = [{"role": "user", "content": TASK}]
    for _ in range(2 * SHELVES):
        messages = context.fit(history, system=SYSTEM, tools=tools)
        reply = client.messages.create(
            model="script", max_tokens=100, system=SYSTEM, messages=messages, tools=tools
        )
        history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        outputs = {call.id: run_tool(context, history, call.name, call.input) for call in calls}
        results = [
            {"type": "tool_result", "tool_use_id": k, "content": v} for k, v in outputs.items()
        ]
        history.append({"role": "user", "content": results})
    return "Gave up."


# ---- The stand-in ------------------------------------------------------------------------------

requests: list[tuple[int, str]] = []  # the tokens in each, and the tool that the model then called


def texts_in(value: Any) -> list[str]:
    """What a model reads of some messages: all but their roles, types and ids."""
    if isinstance(value, dict):
        kept = (v for k, v in value.items() if k not in ("role", "type") and not k.endswith("id"))
        return [text for inner in kept for text in texts_in(inner)]
    return (
        [t for inner in value for t in texts_in(inner)]
        if isinstance(value, list)
        else [str(value or "")]
    )


def next_call(seen: str) -> tuple[str, dict[str, str]]:
    if len(requests) < SHELVES:
        return "read_shelf", {"text": str(len(requests) + 1)}
    if "The safe is open." in seen:
        return "", {}
    if phrase := re.search(r"phrase is: (.*)\.", seen):
        return "open_safe", {"text": phrase[1]}
    return "recall_history", {"query": "safe phrase"}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen = "\n".join(texts_in([body.get("system"), body["messages"]]))
        tokens = estimate_tokens(seen + json.dumps(body["tools"])) + 4 * len(body["messages"])
        (name, arguments), call_id = next_call(seen), f"call{len(requests)}"
        requests.append((tokens, name))
        function = {"name": name, "arguments": json.dumps(arguments)}
        message: dict[str, Any] = {"role": "assistant", "content": "It is open."}
        block: dict[str, Any] = {"type": "text", "text": "It is open."}
        if name:
            call = {"id": call_id, "type": "function", "function": function}
            message = {"role": "assistant", "tool_calls": [call]}
            block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        is_openai = "completions" in self.path
        reply = {"choices": [{"message": message}]} if is_openai else {"content": [block]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


with HTTPServer(("127.0.0.1", 0), StandIn) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for agent in (with_openai, with_anthropic):
        requests.clear()
        answer = agent(f"http://127.0.0.1:{server.server_port}")
        largest, last_calls = max(requests)[0], [name for _, name in requests[SHELVES:-1]]
        print(f"{agent.__name__}: {answer} Last calls: {last_calls}. Largest request: {largest}.")
        assert last_calls == ["recall_history", "open_safe"] and largest <= BUDGET
    server.shutdown()
