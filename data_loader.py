"""Read real conversations, labelled turns and chat logs, as people save them.

Any file may be UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends and with blank
lines. A path of "-" is standard input. A bad file raises ValueError with the cause and the place.
"""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

from memory_context import MemoryContext
from memory_engine import ConversationTurn
from memory_messages import MessageError
from memory_messages_copies import dump
from memory_messages_formats import read
from memory_messages_langchain import from_langchain
from session_generator import Event, Session

__all__ = [
    "Conversation",
    "LabelledTurn",
    "Log",
    "Question",
    "load_histories",
    "load_labelled",
    "load_locomo",
    "load_locomo_dataset",
    "load_log",
    "read_log",
]

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100
_BYTES_PER_BRACKET = 12  # no log has fewer, and each list or object takes 60 bytes or more to hold

_LOG = logging.getLogger(__name__)

FilePath = str | os.PathLike[str]
History = list[dict[str, Any]]
Records = list[tuple[str, Any]]  # each JSON value, after the place where it stands


@dataclass(frozen=True)
class LabelledTurn:
    conversation: str
    turn: ConversationTurn
    label: bool  # whether it was needed later


@dataclass(frozen=True)
class Question:
    text: str
    evidence: frozenset[str]  # ids of the turns that answer it


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: dict[str, ConversationTurn]
    questions: list[Question]

    def cited(self) -> set[str]:
        return {turn_id for question in self.questions for turn_id in question.evidence}

    def labelled(self) -> list[LabelledTurn]:
        cited = self.cited()
        return [LabelledTurn(self.name, turn, key in cited) for key, turn in self.turns.items()]

    def session(self) -> Session:
        """A turn for each utterance and no recalls: the questions are never shown."""
        cited, end = self.cited(), len(self.turns) + 1
        return Session(
            [[Event(key, turn.text)] for key, turn in self.turns.items()],
            {key: range(at, end) for at, key in enumerate(self.turns, 1) if key in cited},
        )


# ---- Files -------------------------------------------------------------------------------------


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


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH - 1):  # a record may be an element of the file's own list
        boxes = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, (dict, list))
        )
        if not (level := [inner for box in boxes for inner in box]):
            return False
    return True


_GAP = re.compile(r"[\s\ufeff]*")  # files joined with cat have a BOM in the middle


_IS_LAST_TOKEN = re.compile(r"[\w.+\\-]{0,12}\s*").fullmatch  # such as the start of `null`


class _NotRecords(ValueError):
    """The file is something other than JSON objects."""


class _CutOff(ValueError):
    """The file ends in the middle of a value, after these records."""

    records: Records


def _decoded(text: str, start: int, name: str, place: str) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"{place}: nested deeper than the limit of {MAX_DEPTH}") from None
    except json.JSONDecodeError as error:
        where = f"{name}, line {error.lineno}, column {error.colno}"
        if (error.pos > start and _IS_LAST_TOKEN(text, error.pos)) or error.msg.startswith(
            "Unterminated"
        ):
            raise _CutOff(f"{where}: the JSON is cut off") from None
        kind = ValueError if text[: error.pos].strip() else _NotRecords
        raise kind(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
    except ValueError:
        raise ValueError(f"{place}: holds a number with too many digits") from None


def _values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """One JSON value, or several in a row as in JSON Lines. A lone list is its elements."""
    start, end, line = 0, 0, 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        is_first, start, place = not end, gap.end(), f"{name}, line {line}"
        value, end = _decoded(text, start, name, place)
        if is_first and isinstance(value, list) and _GAP.fullmatch(text, end):
            yield from ((f"{name}, entry {i}", entry) for i, entry in enumerate(value))
        else:
            yield place, value


def _name(path: FilePath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def _record(place: str, value: Any) -> Any:
    if not (value and isinstance(value, (dict, list))):
        raise _NotRecords(f"{place}: expected an object with fields, found {value!r:.40}")
    if _too_deep(value):
        raise ValueError(f"{place}: nested deeper than the limit of {MAX_DEPTH}")
    return value


def read_records(path: FilePath) -> Records:
    name, records = _name(path), Records()
    text = _read_text(path, name)
    brackets = text.count("[") + text.count("{")
    if brackets > max(2**20, len(text) / _BYTES_PER_BRACKET):
        raise _NotRecords(f"{name}: has {brackets:,} lists and objects, and hardly any text")
    try:
        for place, value in _values(text, name):
            records.append((place, _record(place, value)))
    except _CutOff as error:
        error.records = records
        raise
    if not records:
        raise ValueError(f"{name}: is empty")
    return records


def _field(place: str, record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"{place}: expected an object with {key!r}, found {record!r:.40}")
    if not isinstance(record.get(key), kind):
        what: dict[type, str] = {
            str: "a string",
            list: "a list",
            dict: "an object",
            int: "a number",
        }
        raise ValueError(
            f"{place}: {key!r} " + (f"must be {what[kind]}" if key in record else "is missing")
        )
    return record[key]


def _optional(place: str, record: Any, key: str, kind: type) -> Any:
    """A field that may be absent or null, and is then empty."""
    is_absent = isinstance(record, dict) and record.get(key) is None
    return kind() if is_absent else _field(place, record, key, kind)


def _lower_keys(record: Any) -> Any:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else record


# ---- LoCoMo ------------------------------------------------------------------------------------

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE = re.compile(r"(\d{1,2}):(\d\d) ?([ap])m on (\d{1,2}) ([a-z]{3})[a-z]*,? (\d{4})")


def _locomo_time(place: str, text: Any) -> str | None:
    """Turn "1:56 pm on 8 May, 2023" into ISO 8601, whatever the locale."""
    if text is None:
        return None
    if match := _DATE.fullmatch(str(text).strip().lower()):
        hour, minute, half, day, month, year = match.groups()
        try:
            date = (int(year), _MONTHS.index(month) + 1, int(day))
            return datetime(
                *date, int(hour) % 12 + (12 if half == "p" else 0), int(minute)
            ).isoformat()
        except ValueError:
            pass
    raise ValueError(f"{place}: {text!r:.60} is not a date like '1:56 pm on 8 May, 2023'")


def _evidence(labels: list[Any], ids: list[str]) -> Iterator[str]:
    """Labels may hold several ids ("D8:6; D9:17"), a slip ("D:11:26", "D30:05") or a range."""
    for found in re.finditer(r"D:?0*(\d+):0*(\d+)(?:-(?:D:?0*(\d+):)?0*(\d+))?", str(labels)):
        first = f"D{found[1]}:{found[2]}"
        last = f"D{found[3] or found[1]}:{found[4] or found[2]}"
        if first in ids:
            yield from ids[ids.index(first) : ids.index(last if last in ids else first) + 1]


def _conversation(place: str, sample: Any, number: int) -> Conversation:
    parts, turns = _field(place, sample, "conversation", dict), {}
    sittings = [key for key in parts if re.fullmatch(r"session_\d{1,9}", key)]
    for key in sorted(sittings, key=lambda key: int(key.partition("_")[2])):
        time = _locomo_time(f"{place}, {key}", parts.get(f"{key}_date_time"))
        for i, turn in enumerate(_field(place, parts, key, list)):
            where = f"{place}, {key}, turn {i}"
            turn_id, speaker, text = (
                _field(where, turn, k, str) for k in ("dia_id", "speaker", "text")
            )
            turns[turn_id] = ConversationTurn(speaker, text, time)
    questions, ids = [], list(turns)
    for i, entry in enumerate(_field(place, sample, "qa", list)):
        where = f"{place}, question {i}"
        if evidence := frozenset(_evidence(_field(where, entry, "evidence", list), ids)):
            questions.append(Question(_field(where, entry, "question", str), evidence))
    if not questions:
        raise ValueError(f"{place}: no question cites a turn of this conversation")
    return Conversation(str(sample.get("sample_id", f"conversation {number}")), turns, questions)


def _conversations(records: Records) -> list[Conversation]:
    return [_conversation(place, sample, i) for i, (place, sample) in enumerate(records, 1)]


def _is_locomo(records: Records) -> bool:
    return isinstance(records[0][1], dict) and "qa" in records[0][1]


def load_locomo(path: FilePath) -> list[Conversation]:
    """Read LoCoMo as published. Questions that cite no existing turn are left out."""
    return _conversations(read_records(path))


def load_locomo_dataset(path: FilePath, split: str = "all") -> list[LabelledTurn]:
    """Label each turn by whether a question cites it.

    Splits are by conversation, in file order: the first 70% are "train", the next 10% "val" and
    the rest "test".
    """
    shares = {"all": (0, 10), "train": (0, 7), "val": (7, 8), "test": (8, 10)}
    if split not in shares:
        raise ValueError(f"split must be one of {', '.join(shares)}, not {split!r}")
    talks = load_locomo(path)
    start, stop = (tenths * len(talks) // 10 for tenths in shares[split])
    return [row for talk in talks[start:stop] for row in talk.labelled()]


# ---- Labelled turns ----------------------------------------------------------------------------

_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _labelled(place: str, record: Any) -> LabelledTurn:
    text = _field(place, record, "text", str)
    label = _LABELS.get(str(record.get("label")).strip().lower().removesuffix(".0"))
    if label is None:
        raise ValueError(f"{place}: 'label' must be true or false, not {record.get('label')!r:.40}")
    group = record.get("conversation")
    if not isinstance(group, (str, int)) or not str(group).strip():
        raise ValueError(f"{place}: 'conversation' must be a name or a number, to group the folds")
    turn = ConversationTurn(str(record.get("speaker") or ""), text)
    return LabelledTurn(str(group).strip(), turn, label)


def load_labelled(path: FilePath) -> list[LabelledTurn]:
    """Read LoCoMo, or lines of {"conversation": ..., "text": ..., "label": true}, in order."""
    records = read_records(path)
    if _is_locomo(records):
        return [row for talk in _conversations(records) for row in talk.labelled()]
    return [_labelled(place, _lower_keys(record)) for place, record in records]


# ---- Chat logs: messages as they are sent ------------------------------------------------------

_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_BODY_KEYS = ("input", "messages", "contents")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systeminstruction")


def tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else dump(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _langchain_fields(place: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """A message's fields, if it comes from `dumpd`, `messages_to_dict` or `model_dump`."""
    if "lc" in record:
        named = str((_field(place, record, "id", list) or [""])[-1]).removesuffix("Chunk")
        return {**_field(place, record, "kwargs", dict), "type": named.removesuffix("Message")}
    kind = str(record.get("type")).removesuffix("MessageChunk").lower()
    if kind not in _LANGCHAIN_TYPES or ("role" in record and kind != "chat"):
        return None
    fields = record["data"] if isinstance(record.get("data"), dict) else record
    return fields | {"type": kind} if "content" in fields else None


def _langchain_message(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    kinds = {"tool_calls": list, "invalid_tool_calls": list, "additional_kwargs": dict}
    checked = {key: _optional(place, fields, key, kind) for key, kind in kinds.items()}
    for call in checked["tool_calls"] + checked["invalid_tool_calls"]:
        _optional(place, call, "name", str)
    raw = from_langchain(SimpleNamespace(**{"content": "", **fields, **checked}))
    calls = [tool_call(call["id"], *call["function"].values()) for call in raw.pop("tool_calls")]
    message = {key: value for key, value in raw.items() if value is not None}
    return message | {"tool_calls": calls} if calls else message


def _message(place: str, record: Any) -> dict[str, Any]:
    message = _lower_keys(record)
    if isinstance(message, dict):
        if fields := _langchain_fields(place, message):
            return _langchain_message(place, fields)
        if "role" not in message and not message.keys().isdisjoint(("type", "parts")):
            return message
    role = _field(place, message, "role", str)
    return {**message, "role": role.strip().lower()}


def _system(prompt: Any) -> History:
    """A prompt that was sent apart, as the message that opens a history."""
    if isinstance(prompt, dict):  # as Gemini and Codex have it
        prompt = prompt.get("parts") or prompt.get("text")
    return [{"role": "system", "content": prompt}] if prompt else []


def _request(record: Any) -> Any:
    """A request's fields, out of a batch's envelope and with those of Gemini's config."""
    fields = _lower_keys(record)
    for key in ("body", "request", "config"):
        if isinstance(fields, dict) and isinstance(fields.get(key), dict):
            fields = _lower_keys(fields[key]) | fields
    return fields


def _messages_in(request: Any) -> Any:
    if isinstance(request, list):
        return request
    return next((request[key] for key in _BODY_KEYS if isinstance(request.get(key), list)), None)


def _body(place: str, record: Any) -> History:
    """A list of messages, or a request that holds one."""
    request = _request(record)
    if not (entries := _messages_in(request)):
        raise ValueError(f"{place}: expected a list of messages, found {record!r:.40}")
    system = isinstance(request, dict) and next(filter(None, map(request.get, _SYSTEM_KEYS)), None)
    return _system(system) + [_message(f"{place}, message {i}", m) for i, m in enumerate(entries)]


def _is_body(record: Any) -> bool:
    if isinstance(request := _request(record), list):
        return isinstance(request[0], dict)
    return _messages_in(request) is not None and request.keys().isdisjoint(("role", "call_id"))


def _is_message(record: Any) -> bool:
    try:
        return not read(_message("", record)).is_unknown
    except ValueError:
        return isinstance(record, dict) and record.get("role") in ("user", "assistant")


# ---- Claude Code -------------------------------------------------------------------------------


class _Line(NamedTuple):
    """A line of a session, with its message's content as blocks."""

    record: dict[str, Any]
    session: str
    step: str  # the id that all lines of one response share
    blocks: list[dict[str, Any]]

    @property
    def is_spoken(self) -> bool:
        """A command such as /clear or /exit is to the terminal, and starts no model call."""
        if not self.blocks or self.record.get("isMeta") or self.record.get("isApiErrorMessage"):
            return False
        return not str(self.blocks[0].get("text")).startswith(("<command-name>", "<local-command-"))


def _session_line(place: str, record: dict[str, Any], session: str) -> _Line:
    message: dict[str, Any] = {"content": []}
    attached = _optional(place, record, "attachment", dict)
    record = record | {"type": str(record.get("type")).lower()}
    if record["type"] in ("user", "assistant"):
        message = _field(place, record, "message", dict)
        if "parts" in message:
            raise _NotRecords(
                f"{place}: has Gemini's parts in a chain of lines, as Qwen Code writes"
            )
    elif attached.get("type") == "queued_command":  # typed while the model was at work
        message = {"content": attached.get("prompt") or []}
    is_text = isinstance(text := message.get("content"), str)
    blocks = (
        [{"type": "text", "text": text}] if is_text else _field(place, message, "content", list)
    )
    for block in blocks:
        _field(place, block, "type", str)
    return _Line(record, session, _optional(place, message, "id", str) or record["uuid"], blocks)


def _live_chain(lines: dict[str, _Line]) -> list[_Line]:
    """From the first line to the last that was spoken, past every compaction."""
    before = dict(zip(list(lines)[1:], lines))  # in the file, for a link that leads nowhere
    chain: dict[str, _Line] = {}
    uuid = next((key for key in reversed(lines) if lines[key].is_spoken), None)
    while uuid is not None and uuid not in chain:
        record = (line := lines[uuid]).record
        chain[uuid] = line
        parent = str(record.get("parentUuid") or record.get("logicalParentUuid"))
        is_root = record.get("parentUuid", "") is None and parent not in lines
        if is_root and record.get("subtype") != "compact_boundary":
            break
        # The line for a retried error is written late, and its parent skips the steps since.
        is_linked = parent in lines and parent not in chain and record.get("subtype") != "api_error"
        uuid = parent if is_linked else before.get(uuid)
    spoken = [line for line in reversed(chain.values()) if line.is_spoken]
    return spoken[:1] + [line for line in spoken[1:] if not line.record.get("isCompactSummary")]


def _claude_code(records: Records) -> list[History]:
    """Each session in the file, of the main agent or else of the subagent whose file it is."""
    main, aside = dict[str, _Line](), dict[str, _Line]()
    session = ""
    for place, record in records:
        if isinstance(record, dict) and isinstance(record.get("uuid"), str):
            session = str(record.get("sessionId") or session)
            is_aside = record.get("isSidechain") or record.get("parent_tool_use_id")
            (aside if is_aside else main)[record["uuid"]] = _session_line(place, record, session)
    lines = main if any(line.is_spoken for line in main.values()) else aside
    histories = []
    while chain := _live_chain(lines):
        histories.append(_session(lines, chain))
        done = {line.session for line in chain}
        lines = {uuid: line for uuid, line in lines.items() if line.session not in done}
    return list(reversed(histories))


def _session(lines: dict[str, _Line], chain: list[_Line]) -> History:
    """Parallel calls fork the chain, so a response and its results are gathered by their ids."""
    steps, results = defaultdict[str, list[Any]](list), dict[str, Any]()
    for line in lines.values():
        steps[line.step] += line.blocks
    for line in (*lines.values(), *chain):  # the chain's own come last, and win
        results |= {str(b.get("tool_use_id")): b for b in line.blocks if b["type"] == "tool_result"}
    history: History = []
    for line in chain:
        if line.record.get("type") != "assistant":
            if said := [block for block in line.blocks if block["type"] != "tool_result"]:
                is_text = len(said) == 1 and said[0]["type"] == "text"
                history.append(
                    {"role": "user", "content": said[0].get("text") if is_text else said}
                )
        elif blocks := steps.pop(line.step, None):
            history.append({"role": "assistant", "content": blocks})
            ids = (str(block.get("id")) for block in blocks if block["type"] == "tool_use")
            if answers := [results[call_id] for call_id in ids if call_id in results]:
                history.append({"role": "user", "content": answers})
    return history


# ---- Codex -------------------------------------------------------------------------------------

_IS_CODEX_CONTEXT = re.compile(  # which it sends with the user's role
    r"\s*(?:<(?:environment_context|user_instructions|turn_aborted|user_shell_command|skill"
    r"|subagent_notification|recommended_plugins)>|# AGENTS\.md)"
).match


def _is_codex_turn(item: dict[str, Any]) -> bool:
    return item.get("role") == "user" and not _IS_CODEX_CONTEXT(read(item).text("said"))


def _codex(records: Records) -> list[History]:
    """Each session in the file. Its opening context stands, as its instructions do."""
    sessions: list[Records] = [[]]
    for place, record in records:
        if _optional(place, record, "type", str).lower() == "session_meta":
            sessions.append([])
        sessions[-1].append((place, record))
    histories = []
    for session in sessions:
        system, items = _codex_session(session)
        first = next((k for k, item in enumerate(items) if _is_codex_turn(item)), 0)
        context = [
            m | {"role": "developer"} if m.get("role") == "user" else m for m in items[:first]
        ]
        histories.append(system + context + items[first:] if items else [])
    return histories


def _codex_session(records: Records) -> tuple[History, History]:
    """Its events repeat the items. A compaction counts only if what it replaced is missing."""
    system, history = History(), History()
    for place, record in records:
        kind: str | None = _optional(place, record, "type", str).lower()
        payload = _optional(place, record, "payload", dict)
        if "payload" not in record:  # an early file: a header, then bare items
            kind, payload = "response_item" if kind else None, record
        if kind == "session_meta":
            system = _system(payload.get("base_instructions"))
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            history.append(_readable(place, payload))
        elif kind == "compacted" and not history:
            summary = [{"role": "user", "content": _optional(place, payload, "message", str)}]
            items = _optional(place, payload, "replacement_history", list) or summary
            history = [_readable(place, item) for item in items]
        elif payload.get("type") == "thread_rolled_back":
            turns = [k for k, item in enumerate(history) if _is_codex_turn(item)]
            if turns and (undone := _optional(place, payload, "num_turns", int)) > 0:
                del history[turns[-undone:][0] :]
    return system, history


def _readable(place: str, item: Any) -> dict[str, Any]:
    message = _message(place, item)
    if isinstance(message.get("type"), str):
        message["type"] = message["type"].strip().lower()
    try:
        read(message)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return message


# ---- A ChatGPT export, and ShareGPT ------------------------------------------------------------

_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")


class _Transcript:
    """Builds OpenAI Chat messages from a layout whose calls have no ids."""

    def __init__(self, system: Any = None) -> None:
        self.messages, self.waiting, self._ids = _system(system), list[str](), count()

    def call(self, calls: Sequence[tuple[str, Any]]) -> None:
        made = [tool_call(f"call_{next(self._ids)}", *call) for call in calls]
        if self.waiting and self.messages[-1]["role"] == "assistant":  # they are made together
            self.messages[-1]["tool_calls"] += made
        else:
            self.messages.append({"role": "assistant", "content": None, "tool_calls": made})
            self.waiting = []
        self.waiting += [call["id"] for call in made]

    def say(self, role: str, content: Any) -> None:
        message = {"role": role, "content": content}
        if role != "tool":
            self.waiting = []
        elif self.waiting:
            message["tool_call_id"] = self.waiting.pop(0)
        self.messages.append(message)


def _json_in(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _chatgpt_branch(place: str, talk: Any) -> list[dict[str, Any]]:
    """The messages that lead to the one on the screen. Other branches were edited or redone."""
    nodes = _field(place, talk, "mapping", dict)
    key, branch = _optional(place, talk, "current_node", str) or next(reversed(nodes), ""), {}
    while key and key not in branch:
        node = _field(place, nodes, key, dict)
        branch[key] = _optional(place, node, "message", dict)
        key = _optional(place, node, "parent", str)
    return [message for message in reversed(branch.values()) if message]


def _chatgpt_content(place: str, content: dict[str, Any]) -> str | list[dict[str, Any]]:
    """A message's text, with its images if it has any. Reasoning has none of these fields."""
    parts = _optional(place, content, "parts", list) or [
        content.get("text") or content.get("result")
    ]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    text = "\n".join(text for text in texts if text and isinstance(text, str))
    urls = (part.get("asset_pointer") for part in parts if isinstance(part, dict))
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls if url]
    if not images:
        return text
    return [{"type": "text", "text": text}, *images] if text else images


def _chatgpt(place: str, talk: Any) -> History:
    log = _Transcript()
    for message in _chatgpt_branch(place, talk):
        role = _field(place, _field(place, message, "author", dict), "role", str).strip().lower()
        content = _chatgpt_content(place, _optional(place, message, "content", dict))
        tool = _optional(place, message, "recipient", str) or "all"
        marks = _optional(place, message, "metadata", dict)
        if role == "tool" and log.waiting:
            log.say(role, content)
        elif marks.get("is_visually_hidden_from_conversation") or not content:
            continue
        elif role == "assistant" and tool != "all":
            is_object = isinstance(content, str) and isinstance(_json_in(content), dict)
            log.call([(tool, content if is_object else {"input": content})])
        else:
            log.say(role, content)
    return log.messages


def _sharegpt(place: str, talk: Any) -> History:
    log = _Transcript(_optional(place, talk, "system", str))
    for i, turn in enumerate(_field(place, talk, "conversations", list)):
        where = f"{place}, turn {i}"
        keys = ("role", "content") if _optional(where, turn, "role", str) else ("from", "value")
        role, text = (_field(where, turn, key, str) for key in keys)
        role = _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower())
        if role == "function_call":
            calls = given if isinstance(given := _json_in(text) or text, list) else [given]
            log.call([(_field(where, c, "name", str), c.get("arguments", {})) for c in calls])
        elif role == "tool" and len(log.waiting) > 1:  # one observation answers them all
            each = _json_in(text)
            if not (isinstance(each, list) and len(each) == len(log.waiting)):
                each = [text] + [""] * (len(log.waiting) - 1)
            for result in each:
                log.say(role, result if isinstance(result, str) else dump(result))
        else:
            log.say(role, text)
    return log.messages


# ---- Telling the layouts apart -----------------------------------------------------------------

_KNOWN_LAYOUTS = (
    "The known ones are Claude Code, Codex, a ChatGPT export, ShareGPT, LangChain's dumps, "
    "and a provider's messages or requests"
)
_SAMPLE = 20  # records that decide the layout


class Log(NamedTuple):
    layout: str
    conversations: list[History] | list[Conversation]


def _checked(place: str, history: History, places: Sequence[str] = ()) -> History:
    """Have `fit` read the history, and say where in the file any message that it refuses stands."""
    try:
        if history:
            MemoryContext(sys.maxsize, count_tokens=len).fit(history)
    except MessageError as error:
        where = places[error.index] if places else f"{place}, message {error.index}"
        raise ValueError(f"{where}: {error.cause}") from None
    return history


def _has(records: Records, *keys: str) -> bool:
    return any(isinstance(record, dict) and record.keys() >= {*keys} for _, record in records)


def _session_layout(records: Records) -> str:
    """The name of the coding agent that wrote these, or nothing."""
    if _has(records, "uuid", "parentUuid") or _has(records, "uuid", "session_id", "message"):
        return "Claude Code"
    is_early = _has(records, "record_type") or _has(records[:1], "id", "timestamp", "instructions")
    has_items = _has(records, "payload", "type") or is_early
    return "Codex" if has_items and not _has(records[:1], "role") else ""


def _export(records: Records, convert: Callable[[str, Any], History]) -> list[History]:
    """An export's conversations. One that is damaged does not keep the others from being read."""
    histories, errors = [], []
    for place, record in records:
        try:
            histories.append(_checked(place, convert(place, record)))
        except ValueError as error:
            errors.append(error)
    if errors and not any(histories):
        raise errors[0]
    if errors:
        _LOG.warning("warning: left out %d conversation(s); the first: %s", len(errors), errors[0])
    return histories


def _histories(name: str, records: Records) -> tuple[str, list[History]]:
    if layout := _session_layout(records):
        sessions = _codex(records) if layout == "Codex" else _claude_code(records)
        return layout, [_checked(name, history) for history in sessions]
    if _has(records, "mapping"):
        return "ChatGPT export", _export(records, _chatgpt)
    if _has(records, "conversations") and not _has(records, "messages"):
        return "ShareGPT", _export(records, _sharegpt)
    if _is_body(records[0][1]):
        return "lists of messages", [_checked(at, _body(at, record)) for at, record in records]
    if 2 * sum(_is_message(record) for _, record in records[:_SAMPLE]) < len(records[:_SAMPLE]):
        raise _NotRecords(f"{name}: holds no list of messages")
    messages = [_message(*record) for record in records]
    return "messages", [_checked(name, messages, [place for place, _ in records])]


def _whole_records(path: FilePath) -> Records:
    """A session that is still running, or was killed, may end in the middle of a line."""
    try:
        return read_records(path)
    except _CutOff as error:
        if not _session_layout(error.records):
            raise
        _LOG.warning("warning: %s; that last line is left out", error)
        return error.records


def read_log(path: FilePath) -> Log:
    """Read a log in whichever layout it has. Conversations with no message are left out."""
    try:
        records = _whole_records(path)
        if _is_locomo([(records[0][0], _lower_keys(records[0][1]))]):
            return Log("LoCoMo", _conversations([(at, _lower_keys(r)) for at, r in records]))
        layout, histories = _histories(_name(path), records)
    except _NotRecords as error:
        raise ValueError(f"{error}, so it is in no known layout. {_KNOWN_LAYOUTS}") from None
    if not any(histories):
        raise ValueError(f"{_name(path)}: has the layout of {layout}, but holds no messages")
    return Log(layout, [history for history in histories if history])


def load_log(path: FilePath) -> list[History] | list[Conversation]:
    """Read chat histories, or LoCoMo's conversations if that is what the file holds."""
    return read_log(path).conversations


def load_histories(path: FilePath) -> list[History]:
    histories = [history for history in load_log(path) if isinstance(history, list)]
    if not histories:
        raise ValueError(f"{_name(path)}: holds LoCoMo's conversations, not an agent's log")
    return histories
