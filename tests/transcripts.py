"""Transcripts as the three coding agents write them, a line at a time."""

import json
from itertools import count

from tests import test_hooks

REFUSED = (
    "The user doesn't want to proceed with this tool use. The tool use was rejected. "
    "To tell you how to proceed, the user said:\n"
)
_seconds = count()


def next_time():
    second = next(_seconds)
    return f"2026-03-09T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}Z"


class Transcript:
    STOP = "Stop"

    def __init__(self, path, folder):
        self.path = path
        self.folder = folder
        self.session = path.stem

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def write(self, record):
        self.append(f"{json.dumps(record)}\n".encode())

    def exchange(self, request, reply):
        """Return what `rewind` takes."""
        mark = self.user(request)
        self.model(reply)
        return mark


class Claude(Transcript):
    def __init__(self, path, folder, **shared):
        super().__init__(path, folder)
        self.shared = shared
        self.parent = None

    def line(self, kind, **fields):
        time = next_time()
        parent, self.parent = self.parent, f"line at {time}"
        record = {"type": kind, "uuid": self.parent, "parentUuid": parent, "timestamp": time}
        where = {"sessionId": self.session, "cwd": str(self.folder)}
        self.write(record | where | self.shared | fields)
        return parent

    def user(self, content, **fields):
        return self.line("user", message={"role": "user", "content": content}, **fields)

    def model(self, content, **fields):
        self.line("assistant", message={"role": "assistant", "content": content, **fields})

    def call(self, name, **arguments):
        self.call_id = f"call at {next_time()}"
        self.model([{"type": "tool_use", "id": self.call_id, "name": name, "input": arguments}])

    def result(self, text, is_error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": self.call_id, "content": text}
        self.user([block | {"is_error": is_error}], **fields)

    def tool(self, output):
        self.call("Bash", command="make")
        self.result(output)

    def queue(self, operation, **fields):
        record = {"type": "queue-operation", "operation": operation, "timestamp": next_time()}
        self.write(record | fields)

    def dialog(self, question, answer):
        questions = [{"question": question}]
        self.call("AskUserQuestion", questions=questions)
        details = {"questions": questions, "answers": {question: answer}}
        self.result("Answered.", toolUseResult=details)

    def rewind(self, mark):
        self.parent = mark


class Codex(Transcript):
    def __init__(self, path, folder, **meta):
        super().__init__(path, folder)
        self.turns = 0
        self.line("session_meta", {"id": self.session, "cwd": str(folder), "source": "cli"} | meta)

    def line(self, kind, payload):
        self.write({"timestamp": next_time(), "type": kind, "payload": payload})

    def item(self, kind, **fields):
        self.line("response_item", {"type": kind, **fields})

    def user(self, *texts, **fields):
        content = [{"type": "input_text", "text": text} for text in texts]
        self.item("message", role="user", content=content, **fields)
        self.turns += 1
        return self.turns - 1

    def model(self, text):
        self.item("message", role="assistant", content=[{"type": "output_text", "text": text}])

    def tool(self, output, name="shell", **arguments):
        call_id = f"call at {next_time()}"
        self.item("function_call", call_id=call_id, name=name, arguments=json.dumps(arguments))
        self.item("function_call_output", call_id=call_id, output=output)

    def dialog(self, question, answer):
        output = json.dumps({"answers": {"q": {"answers": [f"user_note: {answer}"]}}})
        self.tool(output, "request_user_input", questions=[{"id": "q", "question": question}])

    def rewind(self, mark):
        self.line("event_msg", {"type": "thread_rolled_back", "num_turns": self.turns - mark})
        self.turns = mark


class Gemini(Transcript):
    STOP = "AfterAgent"

    def __init__(self, path, folder, **header):
        super().__init__(path, folder)
        (path.parent.parent / ".project_root").write_text(str(folder), encoding="utf-8")
        self.write({"sessionId": self.session, "projectHash": "77", "kind": "main"} | header)

    def line(self, kind, content, **fields):
        time = next_time()
        self.write({"id": time, "timestamp": time, "type": kind, "content": content} | fields)
        return time

    def user(self, *texts, **fields):
        return self.line("user", [{"text": text} for text in texts], **fields)

    def model(self, text):
        self.line("gemini", text)

    def tool(self, output, name="run_shell_command", **arguments):
        result = [{"functionResponse": {"name": name, "response": {"output": output}}}]
        self.line("gemini", "", toolCalls=[{"name": name, "args": arguments, "result": result}])

    def dialog(self, question, answer):
        output = json.dumps({"answers": {"0": answer}})
        self.tool(output, "ask_user", questions=[{"question": question}])

    def rewind(self, mark):
        self.write({"$rewindTo": mark})


class TranscriptCase(test_hooks.HookCase):
    AGENT = Claude

    def setUp(self):
        super().setUp()
        self.home["HOME"] = str(self.folder)

    def begin(self, session="first", folder=None, agent=None, **options):
        path = self.folder / session / "chats" / f"{session}.jsonl"
        path.parent.mkdir(parents=True)
        return (agent or self.AGENT)(path, folder or self.repository, **options)

    def event(self, log, name, **fields):
        return self.hook(name, log.session, log.folder, transcript_path=str(log.path), **fields)

    def stop(self, log):
        self.event(log, log.STOP)

    def said(self, *options):
        return [f"{item['speaker']}: {item['text']}" for item in self.data("list", *options)]

    def users_words(self, *options):
        return [item["text"] for item in self.data("list", *options) if item["speaker"] == "user"]

    def start(self, folder=None):
        """What a new session is given."""
        return self.hook("SessionStart", f"at {next_time()}", folder, source="startup")
