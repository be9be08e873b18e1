"""A provider-neutral model of a message, and the helpers that each provider's format uses.

`memory_messages_formats` parses a caller's raw message into a `Message`, whose `Part`s each hold a
path back into the raw one. Changes are collected as `Edits` by path and applied to a copy.
"""

from __future__ import annotations

import base64
import inspect
import json
import math
import operator
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import chain, compress, count, islice
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

__all__: list[str] = []  # for the library's own use


# ---- The neutral form ---------------------------------------------------------------------------

MESSAGE_TOKENS = 4  # the overhead of each message

Role = Literal["system", "user", "model", "tool"]
PartKind = Literal[
    "said", "result", "arguments", "reasoning", "sealed", "thinking", "media", "lasting", "fixed"
]
Path = tuple[Any, ...]  # keys and indexes into a raw message
Edits = Mapping[Path, Any]  # the new value at each path of a raw message; None deletes it


class MessageError(ValueError):
    """A message cannot be read."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause

    def __str__(self) -> str:
        return f"message {self.index}: {self.cause}"


class Part(NamedTuple):
    """Something in a message that costs tokens.

    said        the sender's own text
    result      a tool's output, a document, or text that a harness put in a user message
    arguments   a tool call's arguments, as text
    reasoning   plain-text reasoning, which may be shortened
    sealed      reasoning that must be sent whole or dropped
    thinking    Claude's signed reasoning: sealed, and invalid once an earlier message changes
    media       an image, a sound or a file
    lasting     applies to the rest of the conversation, so its message must be kept
    fixed       anything else: counted, and never edited
    """

    kind: PartKind
    text: str
    path: Path = ()
    link: int = -1  # the index of the call or result that it belongs to, or -1
    stand_in: Any = None  # its replacement: empty arguments, or a block whose last field takes text
    hidden_tokens: int = 0  # an estimate for what is encrypted or encoded
    pages: int = 0  # how many times it costs `media_tokens`
    is_signed: bool = False  # it has a signature or citations, so no note may be added to it


class Call(NamedTuple):
    id: Any
    name: str
    type: str = ""  # the format's name for this kind of call, if it has several
    is_blocking: bool = True  # false if the conversation may continue before its result
    is_hosted: bool = False  # the provider runs it, and its result is in the model's message


class Result(NamedTuple):
    id: Any
    failed: bool | None = None  # None if the format has no flag, or the sender set none
    running: bool = False  # more results follow
    name: str | None = None
    is_hosted: bool = False
    is_refusal: bool = False  # the user denied the call


@dataclass(slots=True)
class Message:
    """A parsed message. It omits cache markers, since callers move them between requests."""

    format: Format
    label: str  # its role or type, as the caller wrote it
    role: Role = "tool"
    speaker: str | None = None
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    has_reasoning: bool = False  # the model's next items depend on this one
    has_blocks: bool = False  # its content is a list
    pinned: bool = False  # it is never dropped or edited
    observed: bool | None = None  # it is tool output in the user's role; None if not yet decided
    is_aside: bool = False  # a reminder, grouped with the message before it
    is_unknown: bool = False  # an item of a type that we do not know
    transient_text: str | None = None  # text that the model sees only until the next user turn
    has_reasoning_content: bool = False  # DeepSeek then requires it on every assistant message
    model: str = ""  # the name of the model that wrote it, if a framework recorded it
    run: object = None  # pydantic-ai's run: a prompt among one run's results came from a tool
    is_anthropic: bool = False  # it has a block that only Claude's API has
    supersedes: bool = False  # it has Claude's compaction block, which replaces earlier messages
    is_superseded: bool = False  # it precedes such a block, so it is sent as is and costs nothing
    instructions: str | None = field(default=None, compare=False)  # only the newest are sent
    tokens: int = field(default=0, compare=False)

    def text(self, *kinds: PartKind) -> str:
        return "\n".join([part.text for part in self.parts if part.kind in kinds])

    @property
    def lasting(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "lasting"]

    @property
    def is_output(self) -> bool:
        return bool(self.results) and self.role != "model"

    @property
    def who(self) -> str:
        """The sender, under OpenAI Chat's name for the role."""
        if self.is_output:
            return "tool"
        return "assistant" if self.role == "model" else self.role


class Entry(NamedTuple):
    """One message to send: a message of the history, perhaps edited, or a generated one."""

    source: int | None  # its index in the history; None if it is generated
    message: Message
    parts: Sequence[Part]  # after the edits
    tokens: int
    edits: Edits = MappingProxyType({})
    raw: Any = None  # the raw message, if it is generated
    cut: bool = False


def arguments_parts(entry: Entry, link: int) -> list[Part]:
    """The parts that hold the arguments of the entry's call number `link`."""
    return [p for p in entry.parts if p.link == link and p.path and p.kind != "result"]


class Insert(NamedTuple):
    """An edit that inserts blocks into a list. Its path ends between two indexes, as 1.5 does."""

    blocks: list[Any]


def with_insert(edits: Edits, key: str, index: float, blocks: list[Any]) -> Edits:
    """The edits, plus one that inserts blocks before `index` in the message's list `key`."""
    path = (key, index - 0.5)
    earlier = edits.get(path, Insert([]))
    return {**edits, path: Insert([*earlier.blocks, *blocks])}


def fill_stand_in(stand_in: Any, text: str) -> Any:
    """The raw value that replaces a part: the text, wrapped in a block if the part needs one."""
    if not isinstance(stand_in, dict):
        return text
    last_field = next(reversed(stand_in))
    return {**stand_in, last_field: text}


_tokens_of = attrgetter("tokens")


def size(entries: Iterable[Entry | Message]) -> int:
    return sum(map(_tokens_of, entries))


def last_spoken(entries: Sequence[Entry]) -> int:
    """The index of the last message from the user, the model or a tool, or -1."""
    for k in range(len(entries) - 1, -1, -1):
        message = entries[k].message
        if not (message.role == "system" or message.is_aside or message.is_unknown):
            return k
    return -1


class Format(ABC):
    """Parses and writes one provider's messages. Provider rules belong in the subclasses."""

    key = "content"  # where a message has its text or its blocks
    is_flat = False  # whether each call and each result is an item of its own
    has_chunks = False  # whether one reply may be split anywhere, over parts and messages
    has_result_blocks = False  # whether the results of one step are blocks of one message
    notes_go_in_results = False  # whether a template may hide the text beside a call
    holds_notes = True  # whether a note can be added to an assistant message

    @abstractmethod
    def read(self, raw: Any) -> Message:
        """Parse a plain copy of a message. Raises `ValueError` if it is malformed."""

    @abstractmethod
    def may_lack_call(self, result: Result) -> bool:
        """Whether the provider accepts this result with no call before it."""

    @abstractmethod
    def edited(self, raw: Any, edits: Edits) -> Any:
        """A copy of the caller's message, with the edits made."""

    @abstractmethod
    def text_block(self, text: str) -> Any:
        """A content block that holds this text."""

    @abstractmethod
    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        """A new raw message, for the role "user" or "model"."""

    @abstractmethod
    def interrupted_results(self, calls: list[Call]) -> list[Any]:
        """New raw messages that answer these calls as interrupted."""

    def to_sdk_object(self, sample: Any, raw: Any) -> Any:
        """Convert a generated message to an SDK object, if the caller's `sample` is one."""
        return raw


def common_length(old: Sequence[object], new: Sequence[object]) -> int:
    """The length of the common prefix, comparing by identity."""
    differences = compress(count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))


# ---- Copies of a caller's messages, which may be an SDK's objects -------------------------------

MAX_DEPTH = 100

_CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def is_gemini_object(value: Any) -> bool:
    return type(value).__module__.startswith("google.genai")


def is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _fields_of(value: Any, is_data: bool = False) -> Any:
    """An SDK object as the dict that its client would send. `is_data` keeps null fields."""
    if is_dataclass_instance(value):
        found = {f.name: getattr(value, f.name, None) for f in fields(value)}
        if type(value).__module__.startswith("pydantic_ai."):
            found.pop("metadata", None)  # it is the application's own, and may hold anything
        return found
    if not hasattr(value, "model_dump"):
        return value
    by_alias = not is_gemini_object(value)
    exclude = getattr(value, "__api_exclude__", None)
    try:
        return value.model_dump(exclude_none=not is_data, by_alias=by_alias, exclude=exclude)
    except TypeError:  # not pydantic's method
        return value.model_dump(exclude_none=True)


def plain(value: Any, depth: int = 0, is_data: bool = False) -> Any:
    """Copy a value deeply, turning an SDK's objects into dicts."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    if type(value) not in (dict, list):
        in_dataclass = is_dataclass_instance(value)
        value = _fields_of(value, is_data)
        is_data |= in_dataclass  # a pydantic model inside a dataclass is a tool's return value
    if isinstance(value, (dict, Mapping)):
        return {key: plain(inner, depth + 1, is_data) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner, depth + 1, is_data) for inner in value]
    return value


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def dump(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # a key that JSON cannot have, in what a tool returned
        return str(value)


def json_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else dump(value)


def _with_edit(holder: Any, path: Path, value: Any) -> Any:
    """A copy with one edit applied. Values off the path are shared with the original."""
    key = path[0]
    if is_dataclass_instance(holder) or is_gemini_object(holder):
        holder = copy(holder)
        inner = _with_edit(getattr(holder, key), path[1:], value) if path[1:] else value
        object.__setattr__(holder, key, inner)
        return holder
    holder = list(holder) if isinstance(holder, (list, tuple)) else dict(_fields_of(holder))
    if path[1:]:
        holder[key] = _with_edit(holder[key], path[1:], value)
    elif value is None:
        del holder[key]
    elif isinstance(value, Insert):
        place = math.ceil(min(key, len(holder)))
        holder[place:place] = value.blocks
    elif isinstance(key, int) and isinstance(holder[key], dict) and isinstance(value, dict):
        holder[key] = value | {k: v for k, v in holder[key].items() if k in _CACHE_MARKERS}
    else:
        holder[key] = value
    return holder


def edited(raw: Any, edits: Edits, make_block: Callable[[Any], Any] = plain) -> Any:
    """A copy of a message with the edits applied, last path first so that indexes stay valid."""
    for path in sorted(edits, key=lambda path: [(type(k) is str, k) for k in path], reverse=True):
        value = edits[path]
        if isinstance(value, Insert):
            value = Insert([make_block(block) for block in value.blocks])
        elif len(path) == 2 and type(value) is dict:  # it replaces a whole block
            value = make_block(value)
        else:
            value = plain(value)
        raw = _with_edit(raw, path, value)
    return raw


# ---- JSON, with its numbers as they were written -----------------------------------------------

_MAX_JSON_CHARS = 300_000  # parsing takes ten times a text's size


class Number(str):
    """A JSON number kept as text, so that 19.90 does not become 19.9."""


_decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number).decode


def parse_json(text: str, limit: float = _MAX_JSON_CHARS) -> Any:
    """Parse a JSON object or list. None for other text, or if it is too long or too deep."""
    if len(text) > limit or text[:40].lstrip()[:1] not in ("{", "["):
        return None
    try:
        data = _decode(text)
    except (ValueError, RecursionError):
        return None
    may_be_deep = text.count("{") + text.count("[") > MAX_DEPTH
    return None if may_be_deep and is_deeper_than(data, MAX_DEPTH) else data


def is_deeper_than(data: Any, depth: int) -> bool:
    """Whether any value lies inside more than `depth` nested lists and objects."""
    level = [data]
    for _ in range(depth + 1):
        containers = (value for value in level if isinstance(value, (dict, list)))
        level = list(chain.from_iterable(map(children_of, containers)))
        if not level:
            return False
    return True


def children_of(container: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


# ---- Checked fields, and the parts for calls, results and media ---------------------------------

_ENCRYPTED_CHARS_PER_TOKEN = 6  # base64 of text of about 4.5 bytes a token

KNOWN_FORMATS = (
    "OpenAI Chat, OpenAI Responses, Anthropic, Gemini's steps and contents, Bedrock Converse, "
    "Strands, Ollama, pydantic-ai and LangChain"
)

FREE_TEXT_KEYS = ("text", "content", "output", "stdout", "stderr", "logs", "result")
_UNCOUNTED_KEYS = frozenset(
    """type id status signature fingerprint cache_control prompt_cache_breakpoint kind part_kind
    timestamp provider_name""".split()
)
NO_RESULT = "[no result: this call was interrupted, and may not have run]"
_IS_TEXT_FILE = re.compile(r"(?:data:)?(?:text/|application/json)|(?:txt|md|csv|html)$").match
_PDF_PAGES = re.compile(rb"/Type\s*/Page\b").findall
_OBJECT_STREAMS = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL).finditer
_MAX_PDF_STREAMS = 2000
_PDF_STREAM_BYTES = 2**18
_MAX_DECOMPRESSED_BYTES = 2**25
_ENCRYPTED_PAGE_BYTES = 100_000  # a guess, for a PDF whose pages cannot be counted


def unknown_format(why: str) -> ValueError:
    return ValueError(f"is in an unknown format: {why}. The known ones are {KNOWN_FORMATS}")


def check_known(messages: Sequence[Message]) -> None:
    if messages and all(message.is_unknown for message in messages):
        cause = unknown_format(f"no provider has items of the type {messages[0].label!r:.40}")
        raise MessageError(0, str(cause))


def typed_field(holder: Any, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
    """A field of the given type, or the default if it is null. Raises `ValueError` otherwise."""
    if not isinstance(holder, dict):
        raise ValueError(f"has {holder!r:.40} where an object with {key!r} belongs")
    value = holder.get(key)
    if value is None:
        value = default
    if not isinstance(value, kind):
        problem = "is missing" if value is None else f"cannot be {type(value).__name__}"
        raise ValueError(f"{key!r} {problem}")
    return value


def failure_flag(result: dict[str, Any]) -> bool | None:
    """Whether a result is flagged as failed, or None. "completed" says only that it arrived."""
    if result.get("status") in ("error", "failed", "incomplete"):
        return True
    flag = result.get("is_error")
    return flag if isinstance(flag, bool) else None


def _encrypted_tokens(data: Any) -> int:
    chars = len(data) * 4 // 3 if isinstance(data, bytes) else len(str(data or ""))
    return chars // _ENCRYPTED_CHARS_PER_TOKEN


def _string_leaves(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, (str, bytes)):
        yield value
    elif isinstance(value, (dict, list)):
        for inner in children_of(value):
            yield from _string_leaves(inner)


def _pdf_page_count(data: str | bytes) -> int:
    """How many pages a PDF has. Anything else counts as one."""
    if isinstance(data, str) and "JVBER" in data[:60]:  # "%PDF" in base64
        try:
            data = base64.urlsafe_b64decode(data[data.index("JVBER") :] + "==")
        except ValueError:
            return 1
    if not isinstance(data, bytes) or not data.startswith(b"%PDF"):
        return 1
    pages = len(_PDF_PAGES(data)) + sum(
        len(_PDF_PAGES(objects)) for objects in _object_streams(data)
    )
    return pages or max(1, len(data) // _ENCRYPTED_PAGE_BYTES)


def _object_streams(pdf: bytes) -> Iterator[bytes]:
    """A PDF's decompressed object streams, up to a limit on their total size."""
    left = _MAX_DECOMPRESSED_BYTES
    for found in islice(_OBJECT_STREAMS(pdf), _MAX_PDF_STREAMS):
        with suppress(zlib.error):
            compressed = pdf[found.end() : found.end() + _PDF_STREAM_BYTES]
            objects = zlib.decompressobj().decompress(compressed, left)
            yield objects
            left -= len(objects)
        if left <= 0:
            return


def media_part(block: Any, path: Path = (), stand_in: Any = None) -> Part:
    """The part for an image, a sound or a file. A document's cost grows with its size."""
    leaves = list(_string_leaves(block))
    data = max(leaves, key=len, default="")
    is_text = len(data) > 4000 and any(_IS_TEXT_FILE(x[:40]) for x in leaves if type(x) is str)
    tokens = _encrypted_tokens(data) if is_text else 0
    return Part(
        "media", "", path, stand_in=stand_in, hidden_tokens=tokens, pages=_pdf_page_count(data)
    )


def opaque_parts(value: Any, path: Path, result: int = -1, call: int = -1) -> Iterator[Part]:
    """Parts for a structure that we do not know. Only free text, or a call's code, is editable.

    `result` or `call` is the index of the result or call that the structure belongs to.
    """
    if isinstance(value, (str, bytes)):
        yield _opaque_text(value, path, result, call)
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            yield from opaque_parts(inner, (*path, i), result, call)
    elif isinstance(value, dict):
        is_media = any(word in str(value.get("type")) for word in ("image", "screenshot", "base64"))
        if is_media or "image_url" in value:  # a video's frame has no type
            yield media_part(value)
            return
        for key, inner in value.items():
            if key == "data" and value.get("type") == "text" and isinstance(inner, str):
                yield Part("result", inner, (*path, key), result)  # a page that was fetched
            elif key not in _UNCOUNTED_KEYS and not str(key).endswith("_id"):
                yield from opaque_parts(inner, (*path, key), result, call)


def _opaque_text(text: str | bytes, path: Path, result: int, call: int) -> Part:
    if isinstance(text, bytes) or "encrypted" in str(path[-1]):
        return Part("fixed", "", hidden_tokens=_encrypted_tokens(text))
    if call >= 0 and path[-1] in ("diff", "code"):
        return Part("arguments", text, path, call, stand_in="")
    if call < 0 and path[-1] in FREE_TEXT_KEYS:
        return Part("result", text, path, result)
    return Part("fixed", text, path, call)


def whole_part(kind: PartKind, block: Any, path: Path) -> Part:
    """One part for a block that is never shortened, whatever its structure."""
    if not isinstance(block, dict):
        return Part(kind, block if isinstance(block, str) else "", path)
    data = block.get("data") if isinstance(block.get("data"), str) else ""
    readable = {key: value for key, value in block.items() if value != data and key != "format"}
    found = list(opaque_parts(readable, path))
    hidden = _encrypted_tokens(data) + sum(part.hidden_tokens for part in found)
    return Part(kind, "".join(part.text for part in found), path, hidden_tokens=hidden)


def add_lasting(message: Message, block: Any, path: Path) -> None:
    message.parts.append(whole_part("lasting", block, path))


def add_thinking(message: Message, block: Any, path: Path) -> None:
    message.has_reasoning = message.is_anthropic = True
    message.parts.append(whole_part("thinking", block, path))


def add_call(message: Message, call: Call, arguments: Any, path: Path, empty: str = "{}") -> None:
    """Add a call and its arguments. A hosted call's arguments are not editable."""
    link = len(message.calls)
    message.calls.append(call)
    message.parts.append(Part("fixed", call.name))
    text = "" if arguments is None else json_text(arguments)
    is_editable = isinstance(arguments, (str, dict)) and not call.is_hosted
    stand_in = {} if isinstance(arguments, dict) else empty
    message.parts.append(Part("arguments" if is_editable else "fixed", text, path, link, stand_in))


def add_result(message: Message, result: Result) -> int:
    """Add a result, and return the link for its parts."""
    if message.role == "model":
        result = result._replace(is_hosted=True)
    message.results.append(result)
    return len(message.results) - 1


def data_part(value: Any, path: Path, link: int, stand_in: Any = None) -> Part:
    """The part for a result that may be any JSON value. Shortening turns it into a string."""
    return Part("result", json_text(value), path, link, stand_in)


def signature_parts(data: Any) -> list[Part]:
    """The cost of a signature that holds the model's encrypted reasoning, as Gemini's does."""
    return [Part("fixed", "", hidden_tokens=_encrypted_tokens(data))] if data else []


# ---- Sent outside the history: the system prompt and the tool declarations ----------------------


def tool_declaration(
    format: str, name: str, description: str, schema: dict[str, Any], strict: bool = False
) -> dict[str, Any]:
    """A tool's declaration in a provider's format."""
    named: dict[str, Any] = {"name": name, "description": description}
    if strict:
        if format not in ("openai-chat", "openai-responses"):
            raise ValueError(f"strict is for openai-chat and openai-responses, not {format!r}")
        named["strict"] = True
        schema = _strict_schema(schema)
    chat = {"type": "function", "function": named | {"parameters": schema}}
    declarations: dict[str, dict[str, Any]] = {
        "openai-chat": chat,
        "openai-responses": {
            "type": "function",
            **named,
            "parameters": schema,
            "strict": bool(strict),
        },
        "anthropic": named | {"input_schema": schema},
        "ollama": chat,
        "gemini": {"function_declarations": [named | {"parameters_json_schema": schema}]},
        "gemini-interactions": {"type": "function", **named, "parameters": schema},
        "bedrock": {"toolSpec": named | {"inputSchema": {"json": schema}}},
    }
    if not isinstance(format, str) or format not in declarations:
        raise ValueError(f"format must be one of {', '.join(declarations)}, not {format!r}")
    return declarations[format]


def _strict_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema for OpenAI's strict mode: all arguments required, optional ones nullable."""
    fields = {
        key: field if key in schema["required"] else field | {"type": [field["type"], "null"]}
        for key, field in schema["properties"].items()
    }
    return schema | {"properties": fields, "required": list(fields), "additionalProperties": False}


def system_text(system: Any) -> str:
    """The text of a separate system prompt: a string, or a list of blocks."""
    if not isinstance(system, (str, list, tuple, Mapping)) and not hasattr(system, "model_dump"):
        raise TypeError(f"system must be a string or a list, not {type(system).__name__}")
    return "\n".join(part.text for part in opaque_parts(plain(system), ("system",)))


def _declaration_of(tool: Any) -> Any:
    """A tool's declaration, approximated for a function or a framework's tool object."""
    if inspect.isroutine(tool):
        schema = {name: str(kind) for name, kind in inspect.signature(tool).parameters.items()}
        return tool_declaration("ollama", tool.__name__, inspect.getdoc(tool) or "", schema)
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return tool_declaration("ollama", tool.__name__, "", tool.model_json_schema())
    for key in ("params_json_schema", "parameters_json_schema", "args"):  # of the frameworks
        if isinstance(getattr(tool, key, None), dict):
            return tool_declaration("ollama", tool.name, tool.description, getattr(tool, key))
    declaration = plain(tool.to_dict() if hasattr(tool, "to_dict") else tool)
    if not isinstance(declaration, dict):
        raise TypeError(f"tools must hold declarations, not {type(tool).__name__}")
    return declaration


def tools_text(tools: Any, history: Sequence[Message]) -> str:
    """Tool declarations as the model gets them. A deferred tool is only a name until loaded."""
    if isinstance(tools, Mapping):  # as Bedrock's toolConfig is
        return dump(plain(tools))
    if isinstance(tools, (str, bytes)) or not isinstance(tools, Sequence):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    declarations = [_declaration_of(tool) for tool in tools]
    if any(tool.get("defer_loading") for tool in declarations):
        loaded = {
            part.text for message in history for part in message.parts if part.kind == "fixed"
        }
        for i, tool in enumerate(declarations):
            if tool.get("defer_loading") and tool.get("name") not in loaded:
                declarations[i] = tool.get("name")
    return dump(declarations) if declarations else ""


# ---- Token counts and thinking rules, by model name ---------------------------------------------


class ModelTraits(NamedTuple):
    token_factor: float = 1.0  # the model's token count divided by `estimate_tokens`
    keeps_thinking: bool = False  # it requires a tool turn's thinking, even after a compaction

    def scaled(self, estimate: int) -> int:
        return math.ceil(self.token_factor * estimate)

    def keeps_thinking_with(self, option: str | None) -> bool:
        """`keeps_thinking`, unless the caller's `thinking` option overrides it."""
        return option == "keep" if option else self.keeps_thinking


# The factors cover what Claude reported for large results in published Claude Code sessions.
_NEWEST_CLAUDE = ModelTraits(1.6)
_EARLIER_CLAUDES = {  # each holds for the versions below its key
    (4, 7): ModelTraits(1.3, keeps_thinking=True),
    (5, 1): ModelTraits(1.6, keeps_thinking=True),
}

_IS_CLAUDE = re.compile(r"claude|anthropic|opus|sonnet|haiku|fable", re.IGNORECASE).search
_VERSION = re.compile(r"[-_ ](\d)(?:[-_.](\d{1,2}))?(?!\d)").search  # a date is no minor version


def traits_of(name: str) -> ModelTraits:
    """A name may have a provider's prefix and a date, as in `us.anthropic.claude-opus-4-6-v1`."""
    family = _IS_CLAUDE(name)
    if not family:
        return ModelTraits()
    version = _VERSION(name, family.end())
    if not version:
        return _NEWEST_CLAUDE
    number = (int(version[1]), int(version[2] or 0))
    earlier = (traits for below, traits in _EARLIER_CLAUDES.items() if number < below)
    return next(earlier, _NEWEST_CLAUDE)


def traits_for(name: str | None, history: Sequence[Message], tools: str = "") -> ModelTraits:
    """Traits by the given name, else the newest name in the history, else its format."""
    name = name or next(filter(None, map(attrgetter("model"), reversed(history))), "")
    is_opaque = name.startswith("arn:") and not _IS_CLAUDE(name)  # a profile on Bedrock
    if name and not is_opaque:
        return traits_of(name)
    is_anthropic = '"input_schema"' in tools or any(map(attrgetter("is_anthropic"), history))
    return _NEWEST_CLAUDE if is_anthropic else ModelTraits()
