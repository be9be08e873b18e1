"""Read a file of JSON records, validate their fields, and extract their messages.

It may be UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends and with blank lines.
A path of "-" is standard input. A bad file raises ValueError with the cause and the location.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from memory_messages import MAX_DEPTH, is_deeper_than, json_text
from memory_messages_formats import from_langchain, read

__all__: list[str] = []  # for the library's own use

# ---- The file -----------------------------------------------------------------------------------

MAX_BYTES = 256 * 2**20
# No real log is denser. Each list or object takes 60 bytes or more of memory once it is parsed.
_BYTES_PER_BRACKET = 12

FilePath = str | os.PathLike[str]
History = list[dict[str, Any]]
Records = list[tuple[str, Any]]  # (location in the file, JSON value)


class Words(NamedTuple):
    """A span of a message's text, with its author."""

    speaker: Literal["person", "model"]
    text: str
    is_answer: bool = False  # it answers the question before it, in a dialog


class LoggedMessage(NamedTuple):
    """A message, with what the log records about it."""

    message: dict[str, Any]
    time: Any = None  # as the file has it
    is_private: bool = False  # it is from a subagent, or a chat marked as not to be remembered
    # Only a coding agent's session has the rest.
    folder: str = ""  # the working directory
    branch: str = ""
    is_first_branch: bool = False  # the log records only the branch on which the session began
    session: str = ""
    id: str = ""
    words: Sequence[Words] | None = None  # a user-role message's text, by author
    is_scripted: bool = False  # a program gave the prompts
    is_added: bool = False  # absent from stores that releases up to 0.4.0 wrote


LoggedChat = list[LoggedMessage]


def history_of(chat: LoggedChat) -> History:
    return [dated.message for dated in chat]


def _read_text(path: FilePath, name: str) -> str:
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        data = b"" if size > MAX_BYTES else file.read(-1 if size else MAX_BYTES + 1)
    if max(size, len(data)) > MAX_BYTES:
        raise ValueError(f"{name}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    if data.startswith((b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"PK\x03\x04")):
        raise ValueError(f"{name}: is compressed; unpack it first, with zstd -d, gunzip or unzip")
    encoding = json.detect_encoding(data)
    try:
        # A file that is being written may end inside a character, which is then left out.
        text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not {encoding} text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


_GAP = re.compile(r"[\s\ufeff]*")  # files joined with cat have a BOM in the middle
_IS_LAST_TOKEN = re.compile(r"[\w.+\\-]{0,12}\s*").fullmatch  # such as the start of `null`


class NotRecords(ValueError):
    """The file is something other than JSON objects."""


class CutOff(ValueError):
    """The file ends in the middle of a value, after these records."""

    records: Records


def _decode_value(text: str, start: int, name: str, place: str) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"{place}: nested deeper than the limit of {MAX_DEPTH}") from None
    except json.JSONDecodeError as error:
        where = f"{name}, line {error.lineno}, column {error.colno}"
        is_at_end = error.pos > start and _IS_LAST_TOKEN(text, error.pos)
        if is_at_end or error.msg.startswith("Unterminated"):
            raise CutOff(f"{where}: the JSON is cut off") from None
        kind = ValueError if text[: error.pos].strip() else NotRecords
        raise kind(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
    except ValueError:
        raise ValueError(f"{place}: holds a number with too many digits") from None


_EXPORT_KEYS = ("mapping", "chat_messages")  # of a conversation from ChatGPT or Claude.ai


def _values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """One JSON value, or several in a row as in JSON Lines. A lone list yields its elements."""
    start = end = 0
    line = 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        is_first = end == 0
        line += text.count("\n", start, gap.end())
        start = gap.end()
        place = f"{name}, line {line}"
        value, end = _decode_value(text, start, name, place)
        if is_first and isinstance(value, list) and _GAP.fullmatch(text, end):
            is_export = any(isinstance(x, dict) and x.keys() & _EXPORT_KEYS for x in value)
            for i, entry in enumerate(value):
                if entry is not None or not is_export:  # an export has null for a deleted chat
                    yield f"{name}, entry {i}", entry
        else:
            yield place, value


def name_of(path: FilePath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def _checked_record(place: str, value: Any) -> Any:
    if not (value and isinstance(value, (dict, list))):
        raise NotRecords(f"{place}: expected an object with fields, found {value!r:.40}")
    if is_deeper_than(value, MAX_DEPTH - 2):  # it may be an element of the file's own list
        raise ValueError(f"{place}: nested deeper than the limit of {MAX_DEPTH}")
    return value


class Lines(NamedTuple):
    """A range of complete lines from a file that may still be growing."""

    records: Records  # without the lines that are damaged
    data: bytes
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def bytes_at(path: FilePath, start: int, length: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def lines_from(path: FilePath, start: int, most_bytes: int) -> Lines:
    """Read `most_bytes` from the offset `start`, and on to the end of that line."""
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(most_bytes)
        if not data.endswith(b"\n"):
            data += file.readline(MAX_BYTES)
    records: Records = []
    size = 0
    for line in data.splitlines(keepends=True):
        try:
            records.append((f"{path}, byte {start + size}", _checked_record("", json.loads(line))))
        except (ValueError, RecursionError):
            if not line.endswith(b"\n") and len(line) < MAX_BYTES:  # it is being written
                break
        size += len(line)
    return Lines(records, data[:size], start)


def read_records(path: FilePath) -> Records:
    name = name_of(path)
    records: Records = []
    text = _read_text(path, name)
    brackets = text.count("[") + text.count("{")
    if brackets > max(2**20, len(text) / _BYTES_PER_BRACKET):
        raise NotRecords(f"{name}: has {brackets:,} lists and objects, and hardly any text")
    try:
        for place, value in _values(text, name):
            records.append((place, _checked_record(place, value)))
    except CutOff as error:
        error.records = records
        raise
    if not records:
        raise ValueError(f"{name}: is empty")
    return records


_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object", int: "a number"}


def required(place: str, record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"{place}: expected an object with {key!r}, found {record!r:.40}")
    if not isinstance(record.get(key), kind):
        problem = f"must be {_TYPE_NAMES[kind]}" if key in record else "is missing"
        raise ValueError(f"{place}: {key!r} {problem}")
    return record[key]


def optional(place: str, record: Any, key: str, kind: type) -> Any:
    """A field that may be absent or null, and is then empty."""
    is_absent = isinstance(record, dict) and record.get(key) is None
    return kind() if is_absent else required(place, record, key, kind)


def has_keys(records: Records, *keys: str) -> bool:
    """Whether any record has all of these keys."""
    return any(isinstance(record, dict) and record.keys() >= {*keys} for _, record in records)


def lower_keys(record: Any) -> Any:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else record


# ---- Messages as they are sent: a provider's, its requests, and LangChain's dumps ---------------

_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_BODY_KEYS = ("input", "messages", "contents")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systeminstruction")
_TIME_KEYS = ("timestamp", "created_at", "create_time", "time", "date")


def tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": json_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def _langchain_fields(place: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """A message's fields, if it comes from `dumpd`, `messages_to_dict` or `model_dump`."""
    if "lc" in record:
        class_path = required(place, record, "id", list) or [""]
        kind = str(class_path[-1]).removesuffix("Chunk").removesuffix("Message")
        return {**required(place, record, "kwargs", dict), "type": kind}
    kind = str(record.get("type")).removesuffix("MessageChunk").lower()
    if kind not in _LANGCHAIN_TYPES or ("role" in record and kind != "chat"):
        return None
    fields = record["data"] if isinstance(record.get("data"), dict) else record
    return fields | {"type": kind} if "content" in fields else None


def _langchain_message(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    kinds = {"tool_calls": list, "invalid_tool_calls": list, "additional_kwargs": dict}
    checked = {key: optional(place, fields, key, kind) for key, kind in kinds.items()}
    for call in checked["tool_calls"] + checked["invalid_tool_calls"]:
        optional(place, call, "name", str)
    raw = from_langchain(SimpleNamespace(**{"content": "", **fields, **checked}))
    calls = [tool_call(call["id"], *call["function"].values()) for call in raw.pop("tool_calls")]
    message = {key: value for key, value in raw.items() if value is not None}
    return message | {"tool_calls": calls} if calls else message


def message_of(place: str, record: Any) -> dict[str, Any]:
    """A record as a message, with its keys and its role in lower case."""
    message = lower_keys(record)
    if isinstance(message, dict):
        fields = _langchain_fields(place, message)
        if fields:
            return _langchain_message(place, fields)
        if "role" not in message and not message.keys().isdisjoint(("type", "parts")):
            return message
    role = required(place, message, "role", str)
    return {**message, "role": role.strip().lower()}


def dated(message: dict[str, Any]) -> LoggedMessage:
    return LoggedMessage(message, next(filter(None, map(message.get, _TIME_KEYS)), None))


def system_of(prompt: Any) -> LoggedChat:
    """A separate system prompt, as a chat of one system message."""
    if isinstance(prompt, dict):  # as Gemini and Codex have it
        prompt = prompt.get("parts") or prompt.get("text")
    return [LoggedMessage({"role": "system", "content": prompt})] if prompt else []


class ChatBuilder:
    """Builds OpenAI Chat messages from a layout whose calls have no ids."""

    def __init__(self, system: Any = None) -> None:
        self.chat = system_of(system)
        self.waiting: list[str] = []  # the ids of calls with no result yet
        self.time: Any = None  # the timestamp for the next message
        self._ids = count()

    def call(self, calls: Sequence[tuple[str, Any]]) -> None:
        made = [tool_call(f"call_{next(self._ids)}", *call) for call in calls]
        if self.waiting and self.chat[-1].message["role"] == "assistant":  # parallel calls
            self.chat[-1].message["tool_calls"] += made
        else:
            self.chat.append(
                LoggedMessage({"role": "assistant", "content": None, "tool_calls": made})
            )
            self.waiting = []
        self.waiting += [call["id"] for call in made]

    def say(self, role: str, content: Any) -> None:
        message = {"role": role, "content": content}
        if role != "tool":
            self.waiting = []
        elif self.waiting:
            message["tool_call_id"] = self.waiting.pop(0)
        self.chat.append(LoggedMessage(message, self.time))


def _request(record: Any) -> Any:
    """A request's fields, unwrapped from a batch envelope and merged with Gemini's config."""
    fields = lower_keys(record)
    for key in ("body", "request", "config"):
        if isinstance(fields, dict) and isinstance(fields.get(key), dict):
            fields = lower_keys(fields[key]) | fields
    return fields


def _messages_in(request: Any) -> Any:
    if isinstance(request, list):
        return request
    return next((request[key] for key in _BODY_KEYS if isinstance(request.get(key), list)), None)


def request_in(place: str, record: Any) -> LoggedChat:
    """A list of messages, or a request that holds one."""
    request = _request(record)
    entries = _messages_in(request)
    if not entries:
        raise ValueError(f"{place}: expected a list of messages, found {record!r:.40}")
    system = isinstance(request, dict) and next(filter(None, map(request.get, _SYSTEM_KEYS)), None)
    messages = (message_of(f"{place}, message {i}", entry) for i, entry in enumerate(entries))
    return [*system_of(system), *map(dated, messages)]


def is_request(record: Any) -> bool:
    request = _request(record)
    if isinstance(request, list):
        return isinstance(request[0], dict)
    return _messages_in(request) is not None and request.keys().isdisjoint(("role", "call_id"))


def is_message(record: Any) -> bool:
    try:
        return not read(message_of("", record)).is_unknown
    except ValueError:
        return isinstance(record, dict) and record.get("role") in ("user", "assistant")
