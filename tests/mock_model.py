"""A model on the loopback address that answers what a test tells it to, in four APIs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit
from uuid import uuid4


class Call(NamedTuple):
    name: str
    arguments: dict
    namespace: str | None = None  # of a tool in the Responses API


def anthropic_events(answer):
    usage = {"input_tokens": 9, "output_tokens": 9}
    message = {"id": uuid4().hex, "role": "assistant", "content": [], "usage": usage}
    if isinstance(answer, Call):
        block = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": answer.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}
        reason = "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": answer}
        reason = "end_turn"
    return [
        {"type": "message_start", "message": message | {"type": "message", "model": "mock"}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses_events(answer):
    if isinstance(answer, Call):
        item = {"type": "function_call", "call_id": f"call_{uuid4().hex}", "name": answer.name}
        item["arguments"] = json.dumps(answer.arguments)
        if answer.namespace:
            item["namespace"] = answer.namespace
    else:
        content = [{"type": "output_text", "text": answer}]
        item = {"type": "message", "role": "assistant", "content": content}
    usage = {"input_tokens": 900, "output_tokens": 9, "total_tokens": 909}
    response = {"id": "resp_1", "object": "response", "created_at": 0, "output": []}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]


def gemini_events(answer):
    if isinstance(answer, Call):
        part = {"functionCall": {"name": answer.name, "args": answer.arguments}}
    else:
        part = {"text": answer}
    content = {"role": "model", "parts": [part]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


def chat_events(text):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return [{"id": "c1", "object": "chat.completion.chunk", "choices": [choice]}]


def whole_reply(api, text):
    """When it is not streamed."""
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "mock"}
    if api == "completions":
        choice = {"index": 0, "message": message | {"content": text}, "finish_reason": "stop"}
        return {"id": "c1", "object": "chat.completion", "choices": [choice]}
    if api == "messages":
        usage = {"input_tokens": 9, "output_tokens": 9}
        content = [{"type": "text", "text": text}]
        return message | {"content": content, "stop_reason": "end_turn", "usage": usage}
    output = [message | {"content": [{"type": "output_text", "text": text, "annotations": []}]}]
    return {"id": "r1", "object": "response", "created_at": 0, "output": output}


EVENTS = {"messages": anthropic_events, "responses": responses_events, "completions": chat_events}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = urlsplit(self.path).path.rpartition("/")[2]
        if api == "count_tokens":
            self.send("application/json", json.dumps({"input_tokens": 9}))
            return
        self.server.requests.append(request)
        answer = self.server.answer(request)
        if api in EVENTS and not request.get("stream"):
            self.send("application/json", json.dumps(whole_reply(api, answer)))
            return
        lines = []
        for event in EVENTS.get(api, gemini_events)(answer):
            name = f"event: {event['type']}\n" if "type" in event else ""
            lines.append(f"{name}data: {json.dumps(event)}\n\n")
        self.send("text/event-stream", "".join(lines))

    def send(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


class MockModel(ThreadingHTTPServer):
    """`answer` is given each request, and returns a text or a `Call`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answer = lambda request: "Noted."
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
