"""Anthropic histories rewritten, message for message, in the formats that have its shape.

The way back lets the checks of `histories.py` judge them all. It knows only the keys that a
provider does, so it fails on a block of another format.
"""

import base64
import json
from itertools import count

from tests.histories import PICTURE, blocks


def _signature(text):
    return base64.urlsafe_b64encode(text.encode()).decode()


def _text_block(text):
    return {"type": "text", "text": text}


def _result(call_id, texts):
    return {"type": "tool_result", "tool_use_id": call_id, "content": [*map(_text_block, texts)]}


def _use(call_id, name, arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _data(text):
    return json.loads(text) if text.startswith("{") else None


def _names(messages):
    return {b["id"]: b["name"] for m in messages for b in blocks(m) if b["type"] == "tool_use"}


IMAGE = {"type": "image", "source": {}}


def to_bedrock(messages):
    def block(b):
        if b["type"] == "tool_use":
            return {"toolUse": {"toolUseId": b["id"], "name": b["name"], "input": b["input"]}}
        if b["type"] == "tool_result":
            data = _data(b["content"])
            content = [{"json": data} if data else {"text": b["content"]}]
            return {"toolResult": {"toolUseId": b["tool_use_id"], "content": content}}
        if b["type"] == "thinking":
            signed = {"text": b["thinking"], "signature": b["signature"]}
            return {"reasoningContent": {"reasoningText": signed}}
        image = {"image": {"format": "png", "source": {"bytes": PICTURE.encode()}}}
        return {"text": b["text"]} if "text" in b else image

    return [{"role": m["role"], "content": [*map(block, blocks(m))]} for m in messages]


def from_bedrock(messages):
    def block(b):
        ((key, value),) = b.items()
        if key == "toolUse":
            return _use(value["toolUseId"], value["name"], value["input"])
        if key == "toolResult":
            texts = (
                c.get("text") or json.dumps(c["json"], ensure_ascii=False) for c in value["content"]
            )
            return _result(value["toolUseId"], texts)
        if key == "reasoningContent":
            signed = value["reasoningText"]
            return {
                "type": "thinking",
                "thinking": signed["text"],
                "signature": signed["signature"],
            }
        return {"text": _text_block(value), "image": IMAGE}[key]

    return [{"role": m["role"], "content": [*map(block, m["content"])]} for m in messages]


def to_gemini(messages):
    """With no ids, and with a signature on the first call of each step."""
    names = _names(messages)

    def part(b, is_first_call):
        if b["type"] == "tool_use":
            signed = {"thought_signature": _signature(b["id"])} if is_first_call else {}
            return {"function_call": {"name": b["name"], "args": b["input"]}, **signed}
        if b["type"] == "tool_result":
            response = _data(b["content"]) or {"output": b["content"]}
            return {"function_response": {"name": names[b["tool_use_id"]], "response": response}}
        if b["type"] == "thinking":
            return {"text": b["thinking"], "thought": True}
        image = {"inline_data": {"mime_type": "image/png", "data": PICTURE}}
        return {"text": b["text"]} if "text" in b else image

    def turn(m):
        first = next((b for b in blocks(m) if b["type"] == "tool_use"), None)
        role = "model" if m["role"] == "assistant" else "user"
        return {"role": role, "parts": [part(b, b is first) for b in blocks(m)]}

    return [*map(turn, messages)]


def from_gemini(messages):
    calls, results = count(), count()

    def block(p):
        if call := p.get("function_call"):
            return _use(str(next(calls)), call["name"], call["args"])
        if found := p.get("function_response"):
            response = found["response"]
            text = response.get("output") or json.dumps({**response}, ensure_ascii=False)
            return _result(str(next(results)), [text])
        if p.get("thought"):
            return {"type": "thinking", "thinking": p["text"]}
        return IMAGE if "inline_data" in p else _text_block(p["text"])

    roles = {"model": "assistant", "user": "user"}
    return [{"role": roles[m["role"]], "content": [*map(block, m["parts"])]} for m in messages]


def to_pydantic_ai(messages):
    names = _names(messages)

    def part(b, role):
        if b["type"] == "tool_use":
            call = {"tool_name": b["name"], "args": b["input"], "tool_call_id": b["id"]}
            return {"part_kind": "tool-call", **call}
        if b["type"] == "tool_result":
            call = {"tool_name": names[b["tool_use_id"]], "tool_call_id": b["tool_use_id"]}
            return {
                "part_kind": "tool-return",
                "content": _data(b["content"]) or b["content"],
                **call,
            }
        if b["type"] == "thinking":
            signed = {"signature": b["signature"], "provider_name": "anthropic"}
            return {"part_kind": "thinking", "content": b["thinking"], **signed}
        image = [{"kind": "image-url", "url": "https://example.com/rope.png"}]
        return {
            "part_kind": "user-prompt" if role == "user" else "text",
            "content": b.get("text", image),
        }

    kinds = {"user": "request", "assistant": "response"}
    return [
        {"kind": kinds[m["role"]], "parts": [part(b, m["role"]) for b in blocks(m)]}
        for m in messages
    ]


def from_pydantic_ai(messages):
    def block(p):
        kind, content = p["part_kind"], p.get("content")
        if kind == "tool-call":
            return _use(p["tool_call_id"], p["tool_name"], p["args"])
        if kind == "tool-return":
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            return _result(p["tool_call_id"], [text])
        if kind == "thinking":
            return {"type": "thinking", "thinking": content, "signature": p["signature"]}
        content = content[0] if isinstance(content, list) else content
        return _text_block(content) if isinstance(content, str) else IMAGE

    roles = {"request": "user", "response": "assistant"}
    return [{"role": roles[m["kind"]], "content": [*map(block, m["parts"])]} for m in messages]


def to_interactions(messages):
    """Of a history in the form of OpenAI's Responses, which is flat too."""

    def block(b):
        image = {"type": "image", "mime_type": "image/png", "data": PICTURE}
        return _text_block(b["text"]) if "text" in b else image

    def step(m):
        if m.get("type") == "reasoning":
            return {"type": "thought", "signature": _signature(m["id"])}
        if m.get("type") == "function_call":
            call = {"id": m["call_id"], "name": m["name"], "arguments": json.loads(m["arguments"])}
            return {"type": "function_call", **call}
        if m.get("type") == "function_call_output":
            result = _data(m["output"]) or m["output"]
            return {"type": "function_result", "call_id": m["call_id"], "result": result}
        return {"type": _STEPS[m["role"]], "content": [*map(block, blocks(m))]}

    return [*map(step, messages)]


_STEPS = {"system": "system_input", "user": "user_input", "assistant": "model_output"}


def from_interactions(steps):
    roles, messages, thought = {name: role for role, name in _STEPS.items()}, [], {}
    for step in steps:
        if step["type"] == "thought":
            name = base64.urlsafe_b64decode(step["signature"]).decode()
            thought = {"id": f"{name}-call"}
            messages.append({"type": "reasoning", "id": name})
        elif step["type"] == "function_call":
            call = {"call_id": step["id"], "arguments": json.dumps(step["arguments"])}
            messages.append({"type": "function_call", "name": step["name"], **call, **thought})
        elif step["type"] == "function_result":
            result, thought = step["result"], {}
            output = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            answer = {"call_id": step["call_id"], "output": output}
            messages.append({"type": "function_call_output", **answer})
        else:
            content = [b if b["type"] == "text" else IMAGE for b in step["content"]]
            messages.append({"role": roles[step["type"]], "content": content})
    return messages
