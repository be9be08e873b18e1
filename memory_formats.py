"""Read each provider's messages into one neutral form, and write a plan back in the caller's own.

`read` turns a raw message into parts that know where they came from, and `regroup` binds
the messages that must stay or go together. An `Entry` is one message of a plan, and `write` makes
it a raw message again. A provider's rules stay in this file.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

__all__: list[str] = []  # for the library's own use

MESSAGE_TOKENS = 4
MAX_DEPTH = 100
_ENCRYPTED_CHARS_PER_TOKEN = 6  # base64 of text of about 4.5 bytes a token

Path = tuple[str | int, ...]
Edits = Mapping[Path, Any]  # what to put at each path of a message; None removes what is there


class MessageError(ValueError):
    """A message cannot be read."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"message {self.index}: {self.cause}"


# ---- The neutral form --------------------------------------------------------------------------


class Part(NamedTuple):
    """Something in a message that costs tokens.

    said        the words of whoever sent the message
    result      a tool's output, a document, or a harness's text in a user's message
    arguments   of a call, as text
    reasoning   free text, which may be cut
    sealed      reasoning that goes back whole or not at all
    thinking    the same, and valid only while nothing before it changes
    media       an image, a sound or a file
    fixed       anything else: it is charged for and never changed
    """

    kind: str
    text: str
    path: Path = ()
    link: int = -1  # which of the message's calls or results it belongs to
    stand_in: Any = None  # what replaces a part that cannot stay
    hidden_tokens: int = 0  # an estimate for what is encrypted


class Call(NamedTuple):
    id: Any
    name: str
    type: str = ""  # of a Responses item
    waits: bool = True  # false if the conversation may go on before its result


class Result(NamedTuple):
    id: Any
    failed: bool | None = None  # None if the format has no flag, or the sender set none
    running: bool = False  # more results follow


@dataclass
class Message:
    """All that matters about a message. It leaves out cache markers, which callers move."""

    format: Format
    label: str  # its role or type, as the caller wrote it
    role: str = "tool"  # or system, user or model
    speaker: str | None = None
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    reasons: bool = False  # the model's next items depend on this one
    free_place: int | None = None  # where a text block may go, if the content is a list
    stays: bool = False  # the provider needs it back, whatever else goes
    pinned: bool = False  # for that reason, or the caller's
    observed: bool | None = None  # a user-role message that no person wrote; None if unjudged
    tokens: int = field(default=0, compare=False)

    def text(self, *kinds: str) -> str:
        return "\n".join([part.text for part in self.parts if part.kind in kinds])


class Entry(NamedTuple):
    """One message of a plan: a message of the history, perhaps edited, or one of ours."""

    source: int | None  # its index in the history; None if we wrote it
    message: Message
    parts: Sequence[Part]  # as shown
    tokens: int
    edits: Edits = MappingProxyType({})
    raw: Any = None  # if we wrote it
    cut: bool = False


class Insert(NamedTuple):
    """An edit that adds blocks to a list."""

    blocks: list[Any]


@dataclass(frozen=True)
class Meter:
    """Prices text and messages."""

    count: Callable[[str], int]
    media_tokens: int

    def price(self, parts: Sequence[Part]) -> int:
        tokens = MESSAGE_TOKENS + self.count("".join([part.text for part in parts]))
        for part in parts:
            tokens += self.media_tokens if part.kind == "media" else part.hidden_tokens
        return tokens

    def own(self, raw: Any) -> Entry:
        """The entry for a message that we wrote."""
        message = read(raw)
        return Entry(None, message, message.parts, self.price(message.parts), raw=raw)

    def changed(self, entry: Entry, changes: Mapping[Path, tuple[str, Any]]) -> Entry:
        """Give parts a new text, and a new raw value. A value of None removes the part."""
        parts, edits = [], dict(entry.edits)
        for part in entry.parts:
            if part.path not in changes:
                parts.append(part)
                continue
            text, edits[part.path] = changes[part.path]
            if edits[part.path] is not None:
                parts.append(part._replace(text=text, kind=part.kind.replace("media", "fixed")))
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)

    def with_text(self, entry: Entry, text: str, first: bool) -> Entry:
        """Add a paragraph at the start or the end of what a message says."""
        said = [part for part in entry.parts if part.kind == "said" and part.path[0] == "content"]
        if said:
            part = said[0] if first else said[-1]
            joined = "\n\n".join(filter(None, (text, part.text) if first else (part.text, text)))
            return self.changed(entry, {part.path: (joined, joined)})
        edit: Edits = {("content",): text}
        if (place := entry.message.free_place) is not None:
            path, block = ("content", place), {"type": "text", "text": text}
            was_note = entry.edits.get(path, "") is None
            edit = {path: block if was_note else Insert([block])}
        ahead = sum(p.path[:1] == ("content",) and p.kind == "thinking" for p in entry.parts)
        parts = [*entry.parts[:ahead], Part("fixed", text), *entry.parts[ahead:]]
        return entry._replace(parts=parts, tokens=self.price(parts), edits={**entry.edits, **edit})


_tokens_of = attrgetter("tokens")


def size(entries: Iterable[Entry | Message]) -> int:
    return sum(map(_tokens_of, entries))


def plain(value: Any, depth: int = 0) -> Any:
    """Copy a message deeply, turning an SDK's model objects into dicts."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    if type(value) is not dict and hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if isinstance(value, (dict, Mapping)):
        return {key: plain(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner, depth + 1) for inner in value]
    return value


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def edited(raw: Any, edits: Edits) -> Any:
    """A copy of a message with the edits made. Later paths go first, so earlier ones hold."""
    copy = plain(raw)
    for path in sorted(edits, key=lambda path: [(type(k) is str, k) for k in path], reverse=True):
        holder, value = copy, edits[path]
        for key in path[:-1]:
            holder = holder[key]
        if value is None:
            del holder[path[-1]]
        elif isinstance(value, Insert):
            holder[path[-1] : path[-1]] = plain(value.blocks)
        else:
            holder[path[-1]] = plain(value)
    return copy


def write(entry: Entry, history: Sequence[Any]) -> Any:
    """The raw message for an entry. One that is shown as it was is the caller's own object."""
    if entry.source is None:
        return plain(entry.raw)
    return edited(history[entry.source], entry.edits) if entry.edits else history[entry.source]


# ---- The formats -------------------------------------------------------------------------------

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}
_MEDIA = ("image", "audio", "file", "document", "video", "screenshot")
_THINKING = ("thinking", "redacted_thinking")
_FREE_TEXT = ("text", "content", "output", "stdout", "stderr", "logs")
_UNCHARGED = ("type", "id", "status", "signature", "cache_control", "prompt_cache_breakpoint")
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_REASONING_LISTS = {"thinking_blocks": "thinking", "reasoning_details": "sealed"}
_STANDING_ITEMS = ("compaction", "compaction_trigger", "configuration_update", "additional_tools")
_NO_RESULT = "[no result: this call was interrupted, and may not have run]"


def _need(holder: Any, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"has {holder!r:.40} where an object with {key!r} belongs")
    value = holder.get(key)
    if value is None:
        value = default
    if not isinstance(value, kind):
        problem = "is missing" if value is None else f"cannot be {type(value).__name__}"
        raise ValueError(f"{key!r} {problem}")
    return value


def _failed(result: dict[str, Any]) -> bool | None:
    """What a result's own flag or status says. "completed" means only that it has arrived."""
    if result.get("status") in ("error", "failed", "incomplete"):
        return True
    flag = result.get("is_error")
    return flag if isinstance(flag, bool) else None


def _reasoning(kind: str, block: Any, path: Path) -> Part:
    """One part for a block of reasoning, however its text is laid out."""
    if not isinstance(block, dict):
        return Part(kind, block if isinstance(block, str) else "", path)
    found = Message(CHAT, "")
    _read_opaque(found, {key: block[key] for key in block if key not in ("data", "format")}, path)
    hidden = len(str(block.get("data") or "")) // _ENCRYPTED_CHARS_PER_TOKEN
    hidden += sum(part.hidden_tokens for part in found.parts)
    return Part(kind, "".join(part.text for part in found.parts), path, hidden_tokens=hidden)


def _read_opaque(message: Message, value: Any, path: Path) -> None:
    """Charge for the text in an unknown structure. Only fields of free text may be cut."""
    if isinstance(value, str):
        message.parts.append(_opaque_part(message, value, path))
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            _read_opaque(message, inner, (*path, i))
    elif isinstance(value, dict):
        if any(word in str(value.get("type")) for word in ("image", "screenshot", "base64")):
            message.parts.append(Part("media", ""))
            return
        for key, inner in value.items():
            if key not in _UNCHARGED and not str(key).endswith("_id"):
                _read_opaque(message, inner, (*path, key))


def _opaque_part(message: Message, text: str, path: Path) -> Part:
    if str(path[-1]).endswith("encrypted_content"):
        return Part("fixed", "", hidden_tokens=len(text) // _ENCRYPTED_CHARS_PER_TOKEN)
    if path[-1] in ("diff", "code") and message.role == "model":
        return Part("arguments", text, path, len(message.calls) - 1, stand_in="")
    if path[-1] in _FREE_TEXT and not message.reasons:
        return Part("result", text, path, len(message.results) - 1)
    return Part("fixed", text, path, len(message.calls) - 1)


def _read_call(message: Message, call: Call, holder: Any, path: Path) -> None:
    link = len(message.calls)
    message.calls.append(call)
    message.parts.append(Part("fixed", call.name))
    key = "input" if "input" in holder else "arguments"
    given = _need(holder, key, (str, dict), "")
    empty: Any = {} if isinstance(given, dict) else "{}" if key == "arguments" else ""
    text = given if isinstance(given, str) else dump(given)
    message.parts.append(Part("arguments", text, (*path, key), link, stand_in=empty))


def _read_content(message: Message, holder: dict[str, Any], path: Path, kind: str) -> None:
    content = _need(holder, str(path[-1]), (str, list))
    link = len(message.results) - 1 if kind == "result" else -1
    if isinstance(content, str):
        message.parts.append(Part(kind, content, path, link))
        return
    for i, block in enumerate(content):
        if isinstance(block, str):
            message.parts.append(Part(kind, block, (*path, i), link))
        elif (name := _need(block, "type", str)) in ("text", "input_text", "output_text"):
            message.parts.append(Part(kind, _need(block, "text", str), (*path, i, "text"), link))
        elif not (name in ("tool_use", "tool_call", "function_call") and holder.get("tool_calls")):
            _read_block(message, block, (*path, i), link)  # LangChain lists its calls twice


def _read_block(message: Message, block: dict[str, Any], path: Path, link: int) -> None:
    name = block["type"]
    if name in _THINKING:
        message.reasons = True
        message.parts.append(_reasoning("thinking", block, path))
    elif name == "tool_use":
        message.format = ANTHROPIC
        _read_call(message, Call(_need(block, "id", str), _need(block, "name", str)), block, path)
    elif name == "tool_result":
        running = block.get("status") == "running"
        message.results.append(Result(_need(block, "tool_use_id", str), _failed(block), running))
        if block.get("content") is not None:
            _read_content(message, block, (*path, "content"), "result")
    elif name == "document" and _need(block, "source", dict, {}).get("type") == "text":
        text = _need(block["source"], "data", str)
        message.parts.append(Part("result", text, (*path, "source", "data"), link))
    elif any(word in name for word in _MEDIA):
        text_type = "input_text" if name in ("input_image", "input_file") else "text"
        message.parts.append(Part("media", "", path, stand_in={"type": text_type}))
    else:
        message.stays |= name == "compaction"  # it stands for all that the server took out
        _read_opaque(message, block, path)


class Format:
    """OpenAI Chat and Ollama, and the roles and content blocks that the other formats share."""

    holds_notes = True  # whether our text can be added to a message of the model's
    results_follow_at_once = True

    def read(self, raw: dict[str, Any]) -> Message:
        label = _need(raw, "role", str)
        message = Message(self, label)
        if label in ("tool", "function"):
            message.results.append(Result(raw.get("tool_call_id"), _failed(raw)))
        elif label in _ROLES:
            message.role, message.speaker = _ROLES[label], _need(raw, "name", str, "") or None
        else:
            raise ValueError(f"has the unknown role {label!r:.40}")
        may_be_empty = (
            label in ("function", "assistant") or raw.get("images") or raw.get("output_config")
        )
        if raw.get("content") is not None or not may_be_empty:
            _read_content(message, raw, ("content",), "result" if message.results else "said")
        if isinstance(raw.get("content"), list):
            message.free_place = sum(part.kind == "thinking" for part in message.parts)
        if len(raw) > 2 or "content" not in raw:
            self._read_fields(message, raw)
            self._read_calls(message, raw)
        if message.calls and message.role != "model":
            raise ValueError(f"makes a tool call, but its role is {label!r}")
        if message.results and label not in ("user", "tool", "function"):
            raise ValueError(f"holds a tool result, but its role is {label!r}")
        return message

    def _read_fields(self, message: Message, raw: dict[str, Any]) -> None:
        if text := _need(raw, "refusal", str, ""):
            message.parts.append(Part("said", text, ("refusal",)))
        for key in filter(raw.get, _REASONING_FIELDS):
            kind = "reasoning" if isinstance(raw[key], str) else "sealed"
            message.parts.append(_reasoning(kind, raw[key], (key,)))
        for key in filter(raw.get, _REASONING_LISTS):
            blocks = [_reasoning("", block, (key,)) for block in _need(raw, key, list)]
            text, hidden = "".join(b.text for b in blocks), sum(b.hidden_tokens for b in blocks)
            message.parts.append(Part(_REASONING_LISTS[key], text, (key,), hidden_tokens=hidden))
        for i, _ in enumerate(_need(raw, "images", list, [])):
            message.parts.append(Part("media", "", ("images", i)))
        if raw.get("audio"):
            message.parts.append(Part("media", ""))

    def _read_calls(self, message: Message, raw: dict[str, Any]) -> None:
        for i, entry in enumerate(_need(raw, "tool_calls", list, [])):
            key = "custom" if _need(entry, "type", str, "") == "custom" else "function"
            call = Call(entry.get("id"), _need(_need(entry, key, dict), "name", str))
            _read_call(message, call, entry[key], ("tool_calls", i, key))
        if legacy := raw.get("function_call"):
            call = Call(None, _need(legacy, "name", str), "function")
            _read_call(message, call, legacy, ("function_call",))

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        """A message of ours, for the role "user" or "model"."""
        raw = {"role": "user" if role == "user" else "assistant", "content": text}
        return raw | {"name": speaker} if speaker else raw

    def repair(self, entries: list[Entry], calls: list[Call], meter: Meter) -> list[Entry]:
        """Give a group the results that these calls never got."""
        results = filter(None, map(self._no_result, calls))
        return [*entries, *map(meter.own, results)]

    def _no_result(self, call: Call) -> Any:
        if call.type == "function":
            return {"role": "function", "name": call.name, "content": _NO_RESULT}
        pairing = {"tool_name": call.name} if call.id is None else {"tool_call_id": call.id}
        return {"role": "tool", **pairing, "content": _NO_RESULT}


class Anthropic(Format):
    """Calls and results are content blocks, and results open the user's turn."""

    results_follow_at_once = False

    def repair(self, entries: list[Entry], calls: list[Call], meter: Meter) -> list[Entry]:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": _NO_RESULT, "is_error": True}
            for call in calls
        ]
        ours = meter.own({"role": "user", "content": blocks})
        for k, entry in enumerate(entries):
            if entry.message.results:
                parts = [*(Part("fixed", part.text) for part in ours.parts), *entry.parts]
                edits = {**entry.edits, ("content", 0): Insert(blocks)}
                mended = entry._replace(parts=parts, tokens=meter.price(parts), edits=edits)
                return [*entries[:k], mended, *entries[k + 1 :]]
        return [*entries, ours]


class Responses(Format):
    """OpenAI Responses: a flat list of items, which the server may know by their ids."""

    holds_notes = False
    results_follow_at_once = False

    def read(self, raw: dict[str, Any]) -> Message:
        name = _need(raw, "type", str, "item_reference")
        if name == "message":
            return super().read(raw)
        message = Message(self, name)
        if name in _STANDING_ITEMS:
            message.role = "system"
            _read_opaque(message, raw, ())
            return message
        is_hosted = raw.get("execution") == "server"  # its result is part of the model's step
        if (name.endswith("_output") and not is_hosted) or name == "mcp_approval_response":
            self._read_output(message, raw)
            return message
        message.role, message.reasons = "model", name == "reasoning"
        if name in ("function_call", "custom_tool_call"):
            call_id, tool = _need(raw, "call_id", str), _need(raw, "name", str)
            _read_call(message, Call(call_id, tool, name, not raw.get("async")), raw, ())
        elif name == "image_generation_call":
            message.parts.append(Part("media", ""))
        else:
            if (raw.get("call_id") and not is_hosted) or name == "mcp_approval_request":
                tool = name.removesuffix("_call")
                message.calls.append(Call(raw.get("call_id") or raw.get("id"), tool, name))
            _read_opaque(message, raw, ())
        return message

    def _read_output(self, message: Message, item: dict[str, Any]) -> None:
        output, failed = item.get("output"), item.get("approve") is False or _failed(item)
        for run in output if isinstance(output, list) else ():
            if isinstance(run, dict) and isinstance(outcome := run.get("outcome"), dict):
                failed = failed or outcome.get("exit_code") != 0
        call_id = item.get("call_id") or item.get("approval_request_id")
        message.results.append(Result(call_id, failed))
        if isinstance(output, str) or (output and item["type"].startswith(("function", "custom"))):
            _read_content(message, item, ("output",), "result")
        else:
            key = "reason" if "reason" in item else "output"
            _read_opaque(message, item.get(key), (key,))

    def _no_result(self, call: Call) -> Any:
        item = {"type": f"{call.type}_output", "call_id": call.id, "output": _NO_RESULT}
        if call.type == "shell_call":
            run = {"stdout": "", "stderr": _NO_RESULT, "outcome": {"type": "timeout"}}
            return item | {"output": [run]}
        if call.type == "apply_patch_call":
            return item | {"status": "failed"}
        if call.type == "mcp_approval_request":
            return {
                "type": "mcp_approval_response",
                "approval_request_id": call.id,
                "approve": False,
            }
        return None if call.type == "computer_call" else item  # that one needs a screenshot


CHAT, ANTHROPIC, RESPONSES = Format(), Anthropic(), Responses()


def read(raw: Any) -> Message:
    """Read a plain copy of a message. Each is judged alone, so formats may be mixed."""
    if not isinstance(raw, dict):
        raise ValueError(f"must be a dict, not {type(raw).__name__}")
    is_typed = raw.get("type") and (
        "role" not in raw or raw["type"] in ("message", *_STANDING_ITEMS)
    )
    is_item = is_typed or ("id" in raw and raw.keys() <= {"id", "type"})
    return (RESPONSES if is_item else CHAT).read(raw)


def declared(format: str, name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's declaration, as a provider wants it."""
    named = {"name": name, "description": description}
    chat = {"type": "function", "function": named | {"parameters": schema}}
    declarations: dict[str, dict[str, Any]] = {
        "openai-chat": chat,
        "openai-responses": {"type": "function", **named, "parameters": schema, "strict": False},
        "anthropic": named | {"input_schema": schema},
        "ollama": chat,
        "gemini": {"function_declarations": [named | {"parameters_json_schema": schema}]},
        "bedrock": {"toolSpec": named | {"inputSchema": {"json": schema}}},
    }
    if not isinstance(format, str) or format not in declarations:
        raise ValueError(f"format must be one of {', '.join(declarations)}, not {format!r}")
    return declarations[format]


def system_parts(system: Any) -> list[Part]:
    """The parts of a system prompt that is sent apart: a text, or a list of blocks."""
    if not isinstance(system, (str, list, tuple, Mapping)) and not hasattr(system, "model_dump"):
        raise TypeError(f"system must be a string or a list, not {type(system).__name__}")
    message = Message(CHAT, "system", "system")
    _read_opaque(message, plain(system), ("system",))
    return message.parts


def _described(tool: Any) -> Any:
    """A tool's declaration. Of a function or a framework's tool, about what its client sends."""
    if inspect.isroutine(tool):
        schema = {name: str(kind) for name, kind in inspect.signature(tool).parameters.items()}
        return declared("ollama", tool.__name__, inspect.getdoc(tool) or "", schema)
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return declared("ollama", tool.__name__, "", tool.model_json_schema())
    for key in ("params_json_schema", "args"):  # OpenAI Agents, LangChain
        if isinstance(getattr(tool, key, None), dict):
            return declared("ollama", tool.name, tool.description, getattr(tool, key))
    declaration = plain(tool.to_dict() if hasattr(tool, "to_dict") else tool)
    if not isinstance(declaration, dict):
        raise TypeError(f"tools must hold declarations, not {type(tool).__name__}")
    return declaration


def tools_text(tools: Any) -> str:
    """Tool declarations as they go on the wire."""

    if isinstance(tools, Mapping):  # as Bedrock's toolConfig is
        return dump(plain(tools))
    if isinstance(tools, (str, bytes)) or not isinstance(tools, Sequence):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    return dump([_described(tool) for tool in tools]) if tools else ""


# ---- Text that has the user's role, and that no person wrote -----------------------------------

_HARNESS_TAG = re.compile(
    r"\s*<((?:[a-z]+[_-])*(?:reminder|notice|notification|warning|error|environment|system|tool"
    r"|observation|output|result|response|returncode|stdout|stderr)s?"
    r"(?:[_-](?:details|context|message|info|instructions?))?|exit_?code)[\s>]"
).match
_OUTPUT_OPENING = re.compile(
    r"\s*(?:observation\b[ \d]*:|execution result\b|exit ?code: ?-?\d|<returncode>|code output:"
    r"|(?:tool|function)(?: \S+)? (?:output|result|response|returned)s?:"
    r"|\[[^\]\n]{1,200}\] result:"
    r"|\[(?:system|reminder|tool)(?: (?:message|note|notice|reminder|output|result))?[\]:])",
    re.IGNORECASE,
).match
_SHELL_PROMPT = re.compile(r"\n(?:bash-\$|\[Command finished with exit code -?\d+\])\s*$").search
_FORMAT_COMPLAINT = re.compile(
    r"exactly one (?:action|command|tool|code|bash)|did not (?:use|call) a tool"
    r"|(?:output|response) was not (?:formatted|in the)|invalid format",
    re.IGNORECASE,
).search


def _is_harness_text(text: str) -> bool:
    """Whether it opens as tool output does, or is nothing but a harness's tagged blocks."""
    if _OUTPUT_OPENING(text) or _SHELL_PROMPT(text[-60:]):
        return True
    at = 0
    while tag := _HARNESS_TAG(text, at):
        closing = f"</{tag[1]}>"
        if (end := text.find(closing, tag.end())) < 0:
            return False
        at = end + len(closing)
    return at > 0 and not text[at:].strip()


def _judged(message: Message, amid_output: bool) -> Message:
    """A user-role message, with any text that no person wrote marked as a result."""

    def is_observed(part: Part) -> bool:
        if part.kind != "said" or message.observed is not None:
            return part.kind == "said" and bool(message.observed)
        complains = amid_output and _FORMAT_COMPLAINT(part.text[:200])
        return bool(complains) or _is_harness_text(part.text)

    if not any(map(is_observed, message.parts)):
        return message
    parts = [part._replace(kind="result") if is_observed(part) else part for part in message.parts]
    return replace(message, parts=parts, observed=all(part.kind != "said" for part in parts))


# ---- Notes that a caller stored with the history -----------------------------------------------

_NOTE = r'\[#\d+(?:-\d+)? omitted[\w ,]*(?:; I said "[^\n]*"|:(?:\n[# ][^\n]*)+\n)?\]'
_FIRST_RELEASE_NOTE = r"\[reply omitted\]|\[ghost: values from omitted messages, unordered\n.*\n\]"
find_notes = re.compile(_NOTE).findall
_OPENING_NOTE = re.compile(rf"(?:{_NOTE}|(?s:{_FIRST_RELEASE_NOTE}))(?:\n\n|\Z)").match
_CLOSING_NOTE = re.compile(rf"\n\n{_NOTE}\Z").search


def _split_notes(message: Message) -> tuple[str, dict[Path, str], str]:
    """The note that opens a model's message, its parts without notes, and the closing note."""
    before, rest, after = "", {}, ""
    for part in message.parts:
        if part.kind == "said" and "omitted" in (text := part.text):
            if opening := _OPENING_NOTE(text):
                before, text = opening[0].strip(), text[opening.end() :]
            if not message.calls and (closing := _CLOSING_NOTE(text)):
                after, text = closing[0].strip(), text[: closing.start()]
            if text != part.text:
                rest[part.path] = text
    return before, rest, after


# ---- Groups ------------------------------------------------------------------------------------

Place = tuple[int, int]  # a message's index, and the number of a call or a result within it


@dataclass
class Group:
    """Messages that stay or go together: one alone, or the model's step with all that answers it.

    A note that the caller stored is a group of its own, with no entries.
    """

    start: int
    stop: int
    role: str  # of its first message; "tool" if that is output which follows no step
    given: list[Entry] = field(default_factory=list)  # its messages as they are
    entries: list[Entry] = field(default_factory=list)  # and without any notes stored in them
    answers: dict[Place, Place] = field(default_factory=dict)  # call -> result
    waiting: list[tuple[Call, Place]] = field(default_factory=list)  # calls with no result
    running: list[Any] = field(default_factory=list)  # ids of calls whose results may come later
    needs: int | None = None  # an earlier group whose running call this one answers
    interrupted: bool = False  # the conversation went on without some of its results
    before_user: bool = False  # and it went on with a user's message
    stored: str = ""

    @cached_property
    def words(self) -> str:
        """What a person says in it, which Anthropic allows beside tool results."""
        return self.text("said", role="user")

    @cached_property
    def is_fixed(self) -> bool:
        return self.role == "system" or any(entry.message.pinned for entry in self.entries)

    @property
    def reasons(self) -> bool:
        return any(entry.message.reasons for entry in self.entries)

    @cached_property
    def is_reply(self) -> bool:
        """Whether the model has the last word in it."""
        ends_with_model = bool(self.entries) and self.entries[-1].message.role == "model"
        return ends_with_model and not self.waiting

    def text(self, *kinds: str, role: str | None = None) -> str:
        entries = (entry for entry in self.entries if role in (None, entry.message.role))
        return "\n".join([p.text for e in entries for p in e.parts if p.kind in kinds and p.text])


def repaired(group: Group, entries: list[Entry], meter: Meter) -> list[Entry]:
    """The group's entries, with a result for each call that was interrupted."""
    if not group.interrupted:
        return entries
    index = group.waiting[0][1][0]
    form = group.entries[index - group.start].message.format
    mended = form.repair(entries, [call for call, _ in group.waiting], meter)
    if group.before_user and entries[-1].message.role == "model" and form.holds_notes:
        # Strict chat templates refuse a user's message directly after a result.
        mended.append(meter.own(form.say("model", f"[#{index} was interrupted]")))
    return mended


def regroup(groups: list[Group], messages: Sequence[Message], same: int, meter: Meter) -> None:
    """Bring `groups` up to date with messages of which the first `same` have not changed."""
    start = same - 1  # a new message may belong to the group before it, or interrupt it
    while groups and groups[-1].stop > start:
        start = min(start, groups.pop().start)
    grouper = _Grouper(groups, meter)
    for index in range(groups[-1].stop if groups else 0, len(messages)):
        grouper.add(index, messages[index])


class _Grouper:
    def __init__(self, groups: list[Group], meter: Meter) -> None:
        self._groups, self._meter = groups, meter
        self._open: Group | None = None  # the group that the next message may join

    def add(self, index: int, message: Message) -> None:
        if message.role == "user":
            message = _judged(message, self._is_amid_output())
        given = entry = Entry(index, message, message.parts, message.tokens)
        group, after = self._open if self._joins(message) else None, ""
        if message.role == "model" and group is None:
            before, rest, after = _split_notes(message)
            self._store(index, before)
            entry = self._without_notes(entry, rest) if rest else entry
            if before and not (message.calls or any(part.text for part in entry.parts)):
                self._groups[-1].given.append(given)
                return
        group = group or self._begin(index, message)
        group.given.append(given)
        self._enter(group, index, entry)
        self._store(index, after)

    def _is_amid_output(self) -> bool:
        """Whether the last message with the user's role was output."""
        entries = (entry for group in self._groups[:-4:-1] for entry in reversed(group.entries))
        return bool(next((e.message.observed for e in entries if e.message.role == "user"), False))

    def _without_notes(self, entry: Entry, rest: dict[Path, str]) -> Entry:
        bare = self._meter.changed(entry, {path: (text, text) for path, text in rest.items()})
        empty = [path for path, text in rest.items() if not text and path[-1] == "text"]
        parts = [part for part in bare.parts if part.path not in empty]  # no block may be empty
        edits = {path: value for path, value in bare.edits.items() if path not in empty}
        return bare._replace(parts=parts, edits=edits | {path[:-1]: None for path in empty})

    def _store(self, index: int, note: str) -> None:
        if note:
            self._close(None)
            self._groups.append(Group(index, index + 1, "model", stored=note))

    def _joins(self, message: Message) -> bool:
        group = self._open
        if group is None or "system" in (group.role, message.role):
            return False
        if message.results:
            return group.role == "model"
        if message.role == "user":
            return bool(message.observed) and not group.waiting
        if group.waiting:  # only some formats let the model go on between a call and its result
            caller = group.entries[group.waiting[0][1][0] - group.start].message
            return not caller.format.results_follow_at_once
        last = group.entries[-1].message  # an item such as a hosted search leads to what follows
        return last.role == "model" and (group.reasons or last.label != "assistant")

    def _close(self, following: Message | None) -> None:
        if self._open and self._open.waiting:
            self._open.interrupted = True
            self._open.before_user = following is not None and following.role == "user"
        self._open = None

    def _begin(self, index: int, message: Message) -> Group:
        self._close(message)
        is_output = message.results or message.observed
        self._open = Group(index, index, "tool" if is_output else message.role)
        self._groups.append(self._open)
        return self._open

    def _enter(self, group: Group, index: int, entry: Entry) -> None:
        group.entries.append(entry)
        group.stop = index + 1
        for link, result in enumerate(entry.message.results):
            self._pair(group, result, (index, link))
        for link, call in enumerate(entry.message.calls):
            if call.waits:
                group.waiting.append((call, (index, link)))
            else:
                group.running.append(call.id)

    def _pair(self, group: Group, result: Result, place: Place) -> None:
        """Pair by position, since some servers reuse ids and some send none."""
        for k, (call, call_place) in enumerate(group.waiting):
            if result.id is None or call.id in (None, result.id):
                del group.waiting[k]
                group.answers[call_place] = place
                if result.running:
                    group.running.append(result.id)
                return
        for k in range(len(self._groups) - 1, -1, -1):
            if result.id in self._groups[k].running:
                if self._groups[k] is not group:
                    group.needs = k
                return
        if all(entry.message.label != "item_reference" for entry in group.entries):  # or a call's
            raise MessageError(place[0], "a tool result has no call before it")
