"""A model on the loopback address that streams what a test tells it to, in three APIs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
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


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if "contents" in request:
            events = gemini_events
        else:
            events = responses_events if "input" in request else anthropic_events
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events(self.server.answer(request)):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass


class MockModel(ThreadingHTTPServer):
    """`answer` is given each request, and returns a text or a `Call`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answer = lambda request: "Noted."
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
