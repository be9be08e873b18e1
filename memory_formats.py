"""Read each provider's messages into one neutral form, and write a plan back in the caller's own.

`read` turns a raw message into parts that know where they came from, and `regroup` binds
the messages that must stay or go together. An `Entry` is one message of a plan, and `write` makes
it a raw message again. A provider's rules stay in this file.
"""

from __future__ import annotations

import base64
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

__all__: list[str] = []  # for the library's own use

MESSAGE_TOKENS = 4
MAX_DEPTH = 100
_ENCRYPTED_CHARS_PER_TOKEN = 6  # base64 of text of about 4.5 bytes a token

KNOWN_FORMATS = (
    "OpenAI Chat, OpenAI Responses, Anthropic, Gemini, Bedrock Converse, Strands, Ollama, "
    "pydantic-ai and LangChain"
)

Path = tuple[Any, ...]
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
    standing    what holds for the rest of the conversation, so that its message must stay
    fixed       anything else: it is charged for and never changed
    """

    kind: str
    text: str
    path: Path = ()
    link: int = -1  # which of the message's calls or results it belongs to
    stand_in: Any = None  # empty arguments, or a block whose last field takes a text in its place
    hidden_tokens: int = 0  # an estimate for what is encrypted or encoded
    pages: int = 0  # how many times it costs `media_tokens`
    is_signed: bool = False  # it has a signature or citations, so our words stay out of it


class Call(NamedTuple):
    id: Any
    name: str
    type: str = ""  # how the format spells it, where it has several ways
    waits: bool = True  # false if the conversation may go on before its result
    is_hosted: bool = False  # the provider runs it, and its result is in the model's message


class Result(NamedTuple):
    id: Any
    failed: bool | None = None  # None if the format has no flag, or the sender set none
    running: bool = False  # more results follow
    name: str | None = None
    is_hosted: bool = False
    is_refusal: bool = False  # the user would not have the call made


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
    has_blocks: bool = False  # its content is a list
    pinned: bool = False  # all of its parts stand, or the caller says so
    observed: bool | None = None  # a user-role message that no person wrote; None if unjudged
    is_aside: bool = False  # a reminder, which goes with the message before it
    is_unknown: bool = False  # an item of a type that we do not know
    passing: str | None = None  # its text, if the model sees that only until the user's next turn
    has_reasoning_content: bool = False  # DeepSeek then wants some on every message of the model's
    instructions: str | None = field(default=None, compare=False)  # only the newest are sent
    tokens: int = field(default=0, compare=False)

    def text(self, *kinds: str) -> str:
        return "\n".join([part.text for part in self.parts if part.kind in kinds])

    @property
    def standing(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "standing"]

    @property
    def is_output(self) -> bool:
        return bool(self.results) and self.role != "model"

    @property
    def who(self) -> str:
        """Its sender, in the same words for every format."""
        return "tool" if self.is_output else "assistant" if self.role == "model" else self.role


class Entry(NamedTuple):
    """One message of a plan: a message of the history, perhaps edited, or one of ours."""

    source: int | None  # its index in the history; None if we wrote it
    message: Message
    parts: Sequence[Part]  # as shown
    tokens: int
    edits: Edits = MappingProxyType({})
    raw: Any = None  # if we wrote it
    cut: bool = False


def arguments_parts(entry: Entry, link: int) -> list[Part]:
    """The parts that hold the arguments of one of its calls."""
    return [p for p in entry.parts if p.link == link and p.path and p.kind != "result"]


class Insert(NamedTuple):
    """An edit that adds blocks to a list. Its path ends between two places, as 1.5 does."""

    blocks: list[Any]


def _inserted(edits: Edits, key: str, place: float, blocks: list[Any]) -> Edits:
    """The edits, and one that puts blocks before this place of a message's list."""
    path = (key, place - 0.5)
    return {**edits, path: Insert([*edits.get(path, Insert([])).blocks, *blocks])}


def _holding(stand_in: Any, text: str) -> Any:
    return {**stand_in, next(reversed(stand_in)): text} if isinstance(stand_in, dict) else text


@dataclass(frozen=True)
class Meter:
    """Prices text and messages."""

    count: Callable[[str], int]
    media_tokens: int
    adds_reasoning_content: bool = False  # to the model's messages that we write

    def price(self, parts: Sequence[Part]) -> int:
        tokens = MESSAGE_TOKENS + self.count("".join([part.text for part in parts]))
        for part in parts:
            tokens += part.hidden_tokens + part.pages * self.media_tokens
        return tokens

    def weigh(self, message: Message) -> int:
        """What a message costs for as long as it is sent."""
        return self.price(message.parts) if message.passing is None else 0

    def own(self, raw: Any) -> Entry:
        """The entry for a message that we wrote."""
        if self.adds_reasoning_content and raw.get("role") == "assistant":
            raw = raw | {"reasoning_content": " "}
        message = read(raw)
        return Entry(None, message, message.parts, self.price(message.parts), raw=raw)

    def changed(self, entry: Entry, changes: Mapping[Path, tuple[str, Any]]) -> Entry:
        """Give parts a new text, and a new raw value. A value of None removes the part."""
        parts, edits = [], dict(entry.edits)
        for part in entry.parts:
            if part.path not in changes:
                parts.append(part)
                continue
            text, value = changes[part.path]
            if value is not None and part.kind in ("result", "media"):
                value = _holding(part.stand_in, text)
            edits[part.path] = value
            if value is not None:
                is_media = part.kind == "media"
                parts.append(Part("fixed", text) if is_media else part._replace(text=text))
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)

    def with_text(self, entry: Entry, text: str, first: bool) -> Entry:
        """Add a paragraph at the start or the end of what a message says."""
        form = entry.message.format
        own = [part for part in entry.parts if part.path[:1] == (form.key,)]
        said = [part for part in own if part.kind == "said"]
        if said and not (part := said[0] if first else said[-1]).is_signed:
            joined = "\n\n".join(filter(None, (text, part.text) if first else (part.text, text)))
            return self.changed(entry, {part.path: (joined, joined)})
        if said:
            text = f"{text}\n\n" if first else f"\n\n{text}"
        if entry.message.has_blocks:
            after = (p.path[1] for p in own if p.kind not in ("thinking", "reasoning", "standing"))
            place = next(after, math.inf) if first else math.inf
            edits = _inserted(entry.edits, form.key, place, [form.text_block(text)])
        else:
            edits = {**entry.edits, (form.key,): text}
        ahead = sum(part.kind == "thinking" for part in own) if first else len(entry.parts)
        parts = [*entry.parts[:ahead], Part("fixed", text), *entry.parts[ahead:]]
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)


_tokens_of = attrgetter("tokens")


def size(entries: Iterable[Entry | Message]) -> int:
    return sum(map(_tokens_of, entries))


# ---- Copies and edits --------------------------------------------------------------------------

_CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def _is_gemini_object(value: Any) -> bool:
    return type(value).__module__.startswith("google.genai")


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _fields_of(value: Any, is_data: bool = False) -> Any:
    """An SDK's object as a dict, with the keys that its client would send. Data keeps them all."""
    if _is_record(value):
        found = {f.name: getattr(value, f.name, None) for f in fields(value)}
        if type(value).__module__.startswith("pydantic_ai."):
            found.pop("metadata", None)  # it is the application's own, and may hold anything
        return found
    if not hasattr(value, "model_dump"):
        return value
    by_alias, exclude = not _is_gemini_object(value), getattr(value, "__api_exclude__", None)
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
    if type(value) not in (dict, list):  # a model within a dataclass is what a tool returned
        value, is_data = _fields_of(value, is_data), is_data or _is_record(value)
    if isinstance(value, (dict, Mapping)):
        return {key: plain(inner, depth + 1, is_data) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner, depth + 1, is_data) for inner in value]
    return value


def snapshot(raw: Any) -> Any:
    """A plain copy of a message, for `read`."""
    return plain(from_langchain(raw) if _is_langchain(raw) else raw)


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def dump(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # a key that JSON cannot have, in what a tool returned
        return str(value)


def _with_edit(holder: Any, path: Path, value: Any) -> Any:
    """A copy with one edit made. Whatever is off the path is shared."""
    key = path[0]
    if _is_record(holder) or _is_gemini_object(holder):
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
    """A copy of a message with the edits made. Later paths go first, so earlier ones hold."""
    for path in sorted(edits, key=lambda path: [(type(k) is str, k) for k in path], reverse=True):
        value = edits[path]
        if isinstance(value, Insert):
            value = Insert([make_block(block) for block in value.blocks])
        else:
            value = make_block(value) if len(path) == 2 and type(value) is dict else plain(value)
        raw = _with_edit(raw, path, value)
    return raw


def write(entry: Entry, history: Sequence[Any]) -> Any:
    """The raw message for an entry. One that is shown as it was is the caller's own object."""
    if entry.source is None:
        if _is_langchain(history[0]):
            return sys.modules["langchain_core.messages"].convert_to_messages([plain(entry.raw)])[0]
        return entry.message.format.like(history[0], plain(entry.raw))
    raw = history[entry.source]
    if not entry.edits:
        return raw
    if _is_langchain(raw):
        return _to_langchain(raw, edited(snapshot(raw), entry.edits))
    return entry.message.format.edited(raw, entry.edits)


# ---- What the formats share --------------------------------------------------------------------

_FREE_TEXT = ("text", "content", "output", "stdout", "stderr", "logs", "result")
_UNCHARGED = frozenset(
    """type id status signature fingerprint cache_control prompt_cache_breakpoint kind part_kind
    timestamp provider_name""".split()
)
_NO_RESULT = "[no result: this call was interrupted, and may not have run]"
_IS_TEXT_FILE = re.compile(r"(?:data:)?(?:text/|application/json)|(?:txt|md|csv|html)$").match
_PDF_PAGES = re.compile(rb"/Type\s*/Page\b").findall
_PACKED_PAGE_BYTES = 100_000  # a guess, for a PDF whose list of pages is compressed


def _unknown_format(why: str) -> ValueError:
    return ValueError(f"is in an unknown format: {why}. The known ones are {KNOWN_FORMATS}")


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


def _encrypted_tokens(data: Any) -> int:
    chars = len(data) * 4 // 3 if isinstance(data, bytes) else len(str(data or ""))
    return chars // _ENCRYPTED_CHARS_PER_TOKEN


def _leaves(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, (str, bytes)):
        yield value
    elif isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)


def _pages(data: str | bytes) -> int:
    """How many pages a PDF has. Anything else counts as one."""
    if isinstance(data, str) and (at := data.find("JVBER", 0, 60)) >= 0:  # "%PDF" in base64
        try:
            data = base64.urlsafe_b64decode(data[at:] + "==")
        except ValueError:
            return 1
    if not isinstance(data, bytes) or not data.startswith(b"%PDF"):
        return 1
    return len(_PDF_PAGES(data)) or max(1, len(data) // _PACKED_PAGE_BYTES)


def _media(block: Any, path: Path = (), stand_in: Any = None) -> Part:
    """The part for an image, a sound or a file. A document costs more, the more it holds."""
    leaves = list(_leaves(block))
    data = max(leaves, key=len, default="")
    is_text = len(data) > 4000 and any(_IS_TEXT_FILE(x[:40]) for x in leaves if type(x) is str)
    tokens = _encrypted_tokens(data) if is_text else 0
    return Part("media", "", path, stand_in=stand_in, hidden_tokens=tokens, pages=_pages(data))


def _opaque(value: Any, path: Path, result: int = -1, call: int = -1) -> Iterator[Part]:
    """Charge for an unknown structure. Only free text may be cut, and in a call only code."""
    if isinstance(value, (str, bytes)):
        yield _opaque_text(value, path, result, call)
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            yield from _opaque(inner, (*path, i), result, call)
    elif isinstance(value, dict):
        if any(word in str(value.get("type")) for word in ("image", "screenshot", "base64")):
            yield _media(value)
            return
        for key, inner in value.items():
            if key == "data" and value.get("type") == "text" and isinstance(inner, str):
                yield Part("result", inner, (*path, key), result)  # a page that was fetched
            elif key not in _UNCHARGED and not str(key).endswith("_id"):
                yield from _opaque(inner, (*path, key), result, call)


def _opaque_text(text: str | bytes, path: Path, result: int, call: int) -> Part:
    if isinstance(text, bytes) or "encrypted" in str(path[-1]):
        return Part("fixed", "", hidden_tokens=_encrypted_tokens(text))
    if call >= 0 and path[-1] in ("diff", "code"):
        return Part("arguments", text, path, call, stand_in="")
    if call < 0 and path[-1] in _FREE_TEXT:
        return Part("result", text, path, result)
    return Part("fixed", text, path, call)


def _whole(kind: str, block: Any, path: Path) -> Part:
    """One part for a block that is never cut, however its text is laid out."""
    if not isinstance(block, dict):
        return Part(kind, block if isinstance(block, str) else "", path)
    data = block.get("data") if isinstance(block.get("data"), str) else ""
    found = list(_opaque({k: v for k, v in block.items() if v != data and k != "format"}, path))
    hidden = _encrypted_tokens(data) + sum(part.hidden_tokens for part in found)
    return Part(kind, "".join(part.text for part in found), path, hidden_tokens=hidden)


def _add_standing(message: Message, block: Any, path: Path) -> None:
    message.parts.append(_whole("standing", block, path))


def _add_thinking(message: Message, block: Any, path: Path) -> None:
    message.reasons = True
    message.parts.append(_whole("thinking", block, path))


def _add_call(message: Message, call: Call, given: Any, path: Path, empty: str = "{}") -> None:
    """Add a call and its arguments. Those of a hosted call are the provider's, and stay."""
    link = len(message.calls)
    message.calls.append(call)
    message.parts.append(Part("fixed", call.name))
    text = given if isinstance(given, str) else "" if given is None else dump(given)
    kind = "arguments" if isinstance(given, (str, dict)) and not call.is_hosted else "fixed"
    message.parts.append(Part(kind, text, path, link, {} if isinstance(given, dict) else empty))


def _add_result(message: Message, result: Result) -> int:
    """Add a result, and return the link for its parts."""
    if message.role == "model":
        result = result._replace(is_hosted=True)
    message.results.append(result)
    return len(message.results) - 1


def _data_part(value: Any, path: Path, link: int, stand_in: Any = None) -> Part:
    """A result that may be any JSON value. An excerpt of it is a text."""
    return Part("result", value if isinstance(value, str) else dump(value), path, link, stand_in)


# ---- OpenAI Chat, Ollama, Anthropic and Bedrock: a role and its content ------------------------

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}
_MEDIA = ("image", "audio", "file", "document", "video", "screenshot")
_THINKING = ("thinking", "redacted_thinking")
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_REASONING_LISTS = {"thinking_blocks": "thinking", "reasoning_details": "sealed"}
_OLLAMA_FIELDS = {
    "role",
    "content",
    "thinking",
    "images",
    "tool_calls",
    "tool_name",
    "tool_call_id",
}


def _read_content(
    message: Message, holder: dict[str, Any], path: Path, kind: str, link: int = -1
) -> None:
    content = _need(holder, path[-1], (str, list))
    if isinstance(content, str):
        message.parts.append(Part(kind, content, path, link))
        return
    for i, block in enumerate(content):
        if isinstance(block, str):
            message.parts.append(Part(kind, block, (*path, i), link))
        elif isinstance(block, dict) and block and "type" not in block:
            BEDROCK.read_block(message, block, (*path, i), kind, link)
        elif (name := _need(block, "type", str)) in ("text", "input_text", "output_text"):
            text, cites = _need(block, "text", str), bool(block.get("citations"))
            message.parts.append(Part(kind, text, (*path, i, "text"), link, is_signed=cites))
            if name != "text":
                message.format = RESPONSES
        elif not (name in ("tool_use", "tool_call", "function_call") and holder.get("tool_calls")):
            ANTHROPIC.read_block(message, block, (*path, i), link)  # LangChain lists calls twice


class Format:
    """OpenAI Chat and Ollama. The other formats say where they differ."""

    key = "content"  # where a message has its text or its blocks
    has_chunks = False  # whether one reply may be split anywhere, over parts and messages
    holds_notes = True  # whether our text can be added to a message of the model's

    def read(self, raw: dict[str, Any]) -> Message:
        label = _need(raw, "role", str)
        message = Message(self, label, has_blocks=isinstance(raw.get("content"), list))
        if label in ("tool", "function"):
            name = _need(raw, "tool_name", str, "") or None
            message.results.append(Result(raw.get("tool_call_id"), _failed(raw), name=name))
        elif label in _ROLES:
            message.role, message.speaker = _ROLES[label], _need(raw, "name", str, "") or None
        else:
            raise _unknown_format(f"it has the unknown role {label!r:.40}")
        if raw.get("content") is not None:
            kind = "result" if message.results else "said"
            _read_content(message, raw, ("content",), kind, len(message.results) - 1)
        elif not self._may_be_empty(raw):
            raise _unknown_format("'content' is missing")
        if len(raw) > 2 or "content" not in raw:
            self._read_fields(message, raw)
            self._read_calls(message, raw)
        return message

    def _may_be_empty(self, raw: dict[str, Any]) -> bool:
        if raw["role"] == "function" or raw.get("output_config"):
            return True
        if raw["role"] == "assistant":
            return "content" in raw or not any(
                isinstance(raw.get(k), str) for k in ("text", "message")
            )
        return raw.keys() <= _OLLAMA_FIELDS and raw.keys() != {"role", "content"}

    def _read_fields(self, message: Message, raw: dict[str, Any]) -> None:
        if text := _need(raw, "refusal", str, ""):
            message.parts.append(Part("said", text, ("refusal",)))
        message.has_reasoning_content = isinstance(raw.get("reasoning_content"), str)
        for key in filter(raw.get, _REASONING_FIELDS):
            kind = "reasoning" if isinstance(raw[key], str) else "sealed"
            message.parts.append(_whole(kind, raw[key], (key,)))
        for key in filter(raw.get, _REASONING_LISTS):
            blocks = [_whole("", block, (key,)) for block in _need(raw, key, list)]
            text, hidden = "".join(b.text for b in blocks), sum(b.hidden_tokens for b in blocks)
            message.parts.append(Part(_REASONING_LISTS[key], text, (key,), hidden_tokens=hidden))
        for i, _ in enumerate(_need(raw, "images", list, [])):
            message.parts.append(_media(None, ("images", i)))
        if raw.get("audio"):
            message.parts.append(_media(None))
        is_all_text = all(part.kind == "said" for part in message.parts)
        if raw.get("clear_at") == "next_user_message" and message.role == "system" and is_all_text:
            message.passing, message.parts, message.is_aside = message.text("said"), [], True

    def _read_calls(self, message: Message, raw: dict[str, Any]) -> None:
        for i, entry in enumerate(_need(raw, "tool_calls", list, [])):
            key = "custom" if _need(entry, "type", str, "") == "custom" else "function"
            call = Call(entry.get("id"), _need(_need(entry, key, dict), "name", str))
            self._read_call(message, call, entry[key], ("tool_calls", i, key))
        if legacy := raw.get("function_call"):
            call = Call(None, _need(legacy, "name", str), "function")
            self._read_call(message, call, legacy, ("function_call",))

    def _read_call(self, message: Message, call: Call, holder: Any, path: Path) -> None:
        key, empty = ("input", "") if "input" in holder else ("arguments", "{}")
        _add_call(message, call, _need(holder, key, (str, dict), ""), (*path, key), empty)

    def may_lack_call(self, result: Result) -> bool:
        """Whether the provider takes this result with no call before it."""
        return result.id is None

    # Writing.

    def edited(self, raw: Any, edits: Edits) -> Any:
        return edited(plain(raw), edits)

    def like(self, sample: Any, raw: Any) -> Any:
        """A message of ours as an SDK's object, if the format wants that and the sample is one."""
        return raw

    def text_block(self, text: str) -> Any:
        return {"type": "text", "text": text}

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


class _BlockFormat(Format):
    """Calls and results are blocks, and the results open the user's turn."""

    def may_lack_call(self, result: Result) -> bool:
        return False

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        return self._turn(role, [self.text_block(text)])

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"role": "user" if role == "user" else "assistant", "content": blocks}

    def repair(self, entries: list[Entry], calls: list[Call], meter: Meter) -> list[Entry]:
        blocks = [self._no_result(call) for call in calls]
        ours = meter.own(self._turn("user", blocks))
        for k, entry in reversed([*enumerate(entries)]):
            if entry.message.role == "model":
                break
            if entry.message.is_output:
                parts = [*entry.parts, *(Part("fixed", part.text) for part in ours.parts)]
                edits = _inserted(entry.edits, self.key, len(entry.message.results), blocks)
                mended = entry._replace(parts=parts, tokens=meter.price(parts), edits=edits)
                return [*entries[:k], mended, *entries[k + 1 :]]
        return [*entries, ours]


class Anthropic(_BlockFormat):
    """Blocks tagged by `type`. Chat, Responses and LangChain have their media in such blocks."""

    def read_block(self, message: Message, block: dict[str, Any], path: Path, link: int) -> None:
        name = block["type"]
        if self._is_thinking(block):
            _add_thinking(message, block, path)
        elif name == "reasoning" and isinstance(block.get(name), str) and not block.get("id"):
            message.parts.append(Part("reasoning", block[name], (*path, name)))
        elif name in ("tool_use", "server_tool_use", "mcp_tool_use", "server_tool_call"):
            self._read_use(message, block, path)
        elif name.endswith("tool_result"):
            self._read_result(message, block, path)
        elif name == "compaction":  # it stands for all that the server took out
            _add_standing(message, block, path)
        elif name == "document" and _need(block, "source", dict, {}).get("type") in _FREE_TEXT:
            key = "data" if "data" in block["source"] else "content"
            _read_content(message, block["source"], (*path, "source", key), "result", link)
            message.parts += _opaque([block.get("title"), block.get("context")], path)
        elif any(word in name for word in _MEDIA):
            is_responses = message.format is RESPONSES or name in ("input_image", "input_file")
            stand_in = {"type": "input_text" if is_responses else "text", "text": ""}
            message.parts.append(_media(block, path, stand_in))
        else:
            message.parts += _opaque(block, path, link)

    def _is_thinking(self, block: dict[str, Any]) -> bool:
        """Whether it is Claude's, as it came or as LangChain wraps it."""
        inner = block.get("value") or block.get("reasoning_content") or block.get("extras")
        inner = inner if isinstance(inner, dict) else {}
        if block["type"] in ("reasoning", "reasoning_content"):
            return bool(inner.get("signature"))
        return (inner if block["type"] == "non_standard" else block).get("type") in _THINKING

    def _read_use(self, message: Message, block: dict[str, Any], path: Path) -> None:
        is_hosted = block["type"] != "tool_use"
        call = Call(_need(block, "id", str), _need(block, "name", str), is_hosted=is_hosted)
        key = "args" if "args" in block else "input"
        _add_call(message, call, block.get(key), (*path, key), "")
        if not is_hosted:
            message.format = self

    def _read_result(self, message: Message, block: dict[str, Any], path: Path) -> None:
        if block["type"] == "tool_result":
            if message.role == "model":
                raise ValueError(f"holds a tool result, but its role is {message.label!r}")
            running = block.get("status") == "running"
            result = Result(_need(block, "tool_use_id", str), _failed(block), running)
            link = _add_result(message, result)
            if block.get("content") is not None:
                _read_content(message, block, (*path, "content"), "result", link)
            return
        outcome = block["content"] if isinstance(block.get("content"), dict) else {}
        has_failed = str(outcome.get("type")).endswith("_error") or outcome.get("return_code")
        call_id = block.get("tool_use_id") or block.get("tool_call_id")
        result = Result(call_id, True if has_failed else _failed(block), is_hosted=True)
        message.parts += _opaque(block, path, _add_result(message, result))

    def _no_result(self, call: Call) -> Any:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": _NO_RESULT}
        return block | {"is_error": True}


class Bedrock(_BlockFormat):
    """Bedrock Converse and Strands: a block has no type, and its one key says what it is."""

    def read_block(
        self, message: Message, block: dict[str, Any], path: Path, kind: str, link: int
    ) -> None:
        name = "text" if "text" in block else next(iter(block))
        inner, at = block[name], (*path, name)
        if name == "text":
            message.parts.append(Part(kind, _need(block, name, str), at, link))
        elif name == "json":
            message.parts.append(_data_part(inner, path, link, {"text": ""}))
        elif name in ("toolUse", "toolResult", "reasoningContent"):
            self._read_step(message, name, _need(block, name, dict), at)
        elif name in ("guardContent", "citationsContent"):  # somebody's words, with a wrapper
            quoted = {key: v for key, v in _need(block, name, dict).items() if key != "citations"}
            for part in _opaque(quoted, at):
                is_words = part.kind == "result"
                message.parts.append(part._replace(kind=kind, is_signed=True) if is_words else part)
        elif name in ("summary", "toolAddition", "toolRemoval"):
            _add_standing(message, inner, path)
        elif name in _MEDIA and not self._is_text(inner):
            message.parts.append(_media(inner, path, {"text": ""}))
        elif name != "cachePoint":
            message.parts += _opaque(inner, at, link)

    def _is_text(self, document: Any) -> bool:
        return not _need(document, "source", dict, {}).keys().isdisjoint(_FREE_TEXT)

    def _read_step(self, message: Message, name: str, inner: dict[str, Any], path: Path) -> None:
        if name == "toolUse":
            is_hosted = inner.get("type") == "server_tool_use"
            call_id, tool = _need(inner, "toolUseId", str), _need(inner, "name", str)
            call = Call(call_id, tool, is_hosted=is_hosted)
            _add_call(message, call, inner.get("input"), (*path, "input"))
            message.parts += _signature(inner.get("reasoningSignature"))
        elif name == "toolResult":
            link = _add_result(message, Result(_need(inner, "toolUseId", str), _failed(inner)))
            _read_content(message, inner, (*path, "content"), "result", link)
        elif inner.keys() == {"reasoningText"} and not _need(
            inner["reasoningText"], "signature", str, ""
        ):
            text = _need(inner["reasoningText"], "text", str, "")
            message.parts.append(Part("reasoning", text, (*path, "reasoningText", "text")))
        else:
            _add_thinking(message, inner, path[:-1])

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _no_result(self, call: Call) -> Any:
        result = {"toolUseId": call.id, "content": [{"text": _NO_RESULT}], "status": "error"}
        return {"toolResult": result}


def _signature(data: Any) -> list[Part]:
    """What a Gemini signature costs: it is the model's reasoning, encrypted."""
    return [Part("fixed", "", hidden_tokens=_encrypted_tokens(data))] if data else []


# ---- OpenAI Responses --------------------------------------------------------------------------

_STANDING_ITEMS = ("configuration_update", "additional_tools")
_REMINDER_ITEMS = ("current_time_reminder", "reasoning_deadline")
_MODEL_ITEMS = ("reasoning", "item_reference", "mcp_list_tools")


class Responses(Format):
    """A flat list of items, which the server may know by their ids."""

    holds_notes = False

    def read(self, raw: dict[str, Any]) -> Message:
        name = _need(raw, "type", str, "item_reference")
        if name == "message":
            return super().read(raw)
        message = Message(self, name, "model")
        is_hosted = raw.get("execution") == "server"  # its result is part of the model's step
        if name in _STANDING_ITEMS or "compaction" in name:
            message.role = "system"
            _add_standing(message, raw, ())
        elif name.endswith("_output") or name == "mcp_approval_response":
            message.role = "model" if is_hosted else "tool"
            self._read_output(message, raw)
        elif name in ("function_call", "custom_tool_call"):
            call_id, tool = _need(raw, "call_id", str), _need(raw, "name", str)
            self._read_call(message, Call(call_id, tool, name, not raw.get("async")), raw, ())
        elif name.endswith("_call") or raw.get("call_id") or name == "mcp_approval_request":
            self._read_other_call(message, raw, is_hosted)
        elif name == "reasoning":
            message.reasons = True
            message.parts.append(_whole("fixed", raw, ()))
        else:
            message.is_aside = name in _REMINDER_ITEMS
            message.is_unknown = not message.is_aside and name not in _MODEL_ITEMS
            message.parts += _opaque(raw, ())
        return message

    def _read_other_call(self, message: Message, item: dict[str, Any], is_hosted: bool) -> None:
        name = item["type"]
        is_whole = not (is_hosted or item.get("call_id") or name == "mcp_approval_request")
        tool = _need(item, "name", str, name.removesuffix("_call"))
        call_id = item.get("call_id") or (None if is_hosted else item.get("id"))
        message.calls.append(Call(call_id, tool, name, is_hosted=is_hosted or is_whole))
        given = {key: value for key, value in item.items() if key not in ("name", "server_label")}
        if is_whole:  # a search, say, which holds its own result
            failed = True if item.get("error") else _failed(item)
            link = _add_result(message, Result(call_id, failed))
            for key in [k for k in given if k.startswith(("output", "result", "error"))]:
                found = given.pop(key)
                is_image = name == "image_generation_call" and key == "result"
                message.parts += [_media(None)] if is_image else _opaque(found, (key,), link)
        message.parts += [Part("fixed", _need(item, "name", str, "")), *_opaque(given, (), call=0)]

    def _read_output(self, message: Message, item: dict[str, Any]) -> None:
        output, is_refusal = item.get("output"), item.get("approve") is False
        failed = is_refusal or _failed(item)
        for run in output if isinstance(output, list) else ():
            if isinstance(run, dict) and isinstance(outcome := run.get("outcome"), dict):
                failed = failed or outcome.get("exit_code") != 0
        call_id = item.get("call_id") or item.get("approval_request_id")
        link = _add_result(message, Result(call_id, failed, is_refusal=is_refusal))
        if isinstance(output, list) and item["type"].startswith(("function", "custom")):
            _read_content(message, item, ("output",), "result", link)
        elif isinstance(item.get("reason"), str):
            message.parts.append(Part("result", item["reason"], ("reason",), link))
        else:
            message.parts += _opaque({k: v for k, v in item.items() if k != "name"}, (), link)

    def _no_result(self, call: Call) -> Any:
        item = {"type": f"{call.type}_output", "call_id": call.id}
        run = {"stdout": "", "stderr": _NO_RESULT, "outcome": {"type": "timeout"}}
        refusal = {"approval_request_id": call.id, "approve": False}
        return {  # any other, such as a computer's screenshot, is more than we can make up
            "function_call": item | {"output": _NO_RESULT},
            "custom_tool_call": item | {"output": _NO_RESULT},
            "local_shell_call": item | {"id": call.id, "output": _NO_RESULT},
            "apply_patch_call": item | {"output": _NO_RESULT, "status": "failed"},
            "shell_call": item | {"output": [run]},
            "tool_search_call": item | {"type": "tool_search_output", "tools": []},
            "mcp_approval_request": {"type": "mcp_approval_response", **refusal},
        }.get(call.type)


# ---- Gemini ------------------------------------------------------------------------------------

_GEMINI_ROLES = {"user": "user", "function": "user", "tool": "user", "model": "model"}
_GEMINI_KEYS = {  # in either spelling
    spelling: name
    for name in """text function_call function_response inline_data file_data file_uri uri
    executable_code code_execution_result tool_call tool_response""".split()
    for spelling in (name, re.sub("_(.)", lambda match: match[1].upper(), name))
}
_RESPONSE_KEYS = ("output", "error", "result", "content")


class Gemini(_BlockFormat):
    """A turn has parts, whose key says what each is. A part may also stand for a turn."""

    key = "parts"
    has_chunks = True

    def is_bare(self, raw: Any) -> bool:
        """Whether it is a text, a part, a file, an image or a list of those."""
        if isinstance(raw, dict):
            return raw.keys().isdisjoint(("role", "type", "parts")) and not raw.keys().isdisjoint(
                _GEMINI_KEYS
            )
        if isinstance(raw, list):
            return bool(raw) and all(not isinstance(x, list) and self.is_bare(x) for x in raw)
        return isinstance(raw, str) or type(raw).__module__.startswith("PIL.")

    def read(self, raw: Any) -> Message:
        if self.is_bare(raw):
            calls = isinstance(raw, dict) and (raw.get("function_call") or raw.get("functionCall"))
            message = Message(self, "part", "model" if calls else "user")
            raw = {"parts": raw if isinstance(raw, list) else [raw]}
        elif (label := _need(raw, "role", str, "user")) in _GEMINI_ROLES:
            message = Message(self, label, _GEMINI_ROLES[label])
        else:
            raise _unknown_format(f"it has 'parts' and the role {label!r:.40}")
        message.has_blocks = True
        for i, part in enumerate(_need(raw, "parts", list, [])):
            if isinstance(part, str):
                message.parts.append(Part("said", part, ("parts", i)))
            elif isinstance(part, dict):
                self._read_part(message, part, ("parts", i))
            elif self.is_bare(part):
                message.parts.append(_media(None, ("parts", i), {"text": ""}))
            else:
                raise ValueError(f"has {part!r:.40} where a part belongs")
        return message

    def _read_part(self, message: Message, part: dict[str, Any], path: Path) -> None:
        if "type" in part:
            raise _unknown_format("it has 'parts' that are tagged by 'type'")
        signature = part.get("thought_signature") or part.get("thoughtSignature")
        key = next((key for key in part if key in _GEMINI_KEYS and part[key] is not None), "")
        name = _GEMINI_KEYS.get(key)
        if name == "text":
            kind = "said" if not part.get("thought") else "fixed" if signature else "reasoning"
            text = _need(part, key, str)
            message.parts.append(Part(kind, text, (*path, key), is_signed=bool(signature)))
        elif name in ("function_call", "tool_call", "executable_code"):
            self._read_request(message, key, _need(part, key, dict), (*path, key))
        elif name in ("function_response", "tool_response", "code_execution_result"):
            self._read_response(message, name, _need(part, key, dict), (*path, key))
        elif name:
            message.parts.append(_media(part, () if signature else path, {"text": ""}))
        else:
            message.parts += _opaque({k: v for k, v in part.items() if v != signature}, path)
        message.parts += _signature(signature)

    def _read_request(self, message: Message, key: str, call: dict[str, Any], path: Path) -> None:
        if _GEMINI_KEYS[key] == "function_call":
            made = Call(call.get("id"), _need(call, "name", str), key)
            _add_call(message, made, call.get("args"), (*path, "args"))
            return
        kind = call.get("tool_type") or call.get("toolType") or "code_execution"
        name = str(getattr(kind, "value", kind)).lower()
        given = "code" if "code" in call else "args"
        _add_call(
            message, Call(call.get("id"), name, is_hosted=True), call.get(given), (*path, given)
        )

    def _read_response(self, message: Message, name: str, found: dict[str, Any], at: Path) -> None:
        response, outcome = _need(found, "response", dict, {}), found.get("outcome")
        only = next((key for key in _RESPONSE_KEYS if response.keys() == {key}), None)
        failed = outcome != "OUTCOME_OK" if outcome else None
        if only == "error" and response[only]:
            failed = True
        running = bool(found.get("will_continue") or found.get("willContinue"))
        tool, is_hosted = _need(found, "name", str, "") or None, name != "function_response"
        link = _add_result(message, Result(found.get("id"), failed, running, tool, is_hosted))
        if is_hosted:
            message.parts += _opaque({k: found.get(k) for k in ("output", "response")}, at, link)
        elif only:
            message.parts.append(_data_part(response[only], (*at, "response", only), link))
        else:  # a response has to stay an object
            message.parts.append(_data_part(response, (*at, "response"), link, {"output": ""}))
        for i, file in enumerate(_need(found, "parts", list, [])):
            is_cited = '"$ref"' in dump(response)
            message.parts.append(_media(file, () if is_cited else (*at, "parts", i)))

    def edited(self, raw: Any, edits: Edits) -> Any:
        if not self.is_bare(plain(raw)):
            is_object = _is_gemini_object(raw)
            return edited(raw, edits, self._types().Part.model_validate if is_object else plain)
        if isinstance(raw, (list, tuple)):
            return edited({"parts": raw}, edits)["parts"]
        parts = edited({"parts": [raw]}, edits)["parts"]
        if len(parts) == 1:
            return parts[0]
        return self._as_content(self._turn("model", parts))  # a call and our note

    def like(self, sample: Any, raw: Any) -> Any:
        return self._as_content(raw) if _is_gemini_object(sample) or self.is_bare(sample) else raw

    def _as_content(self, turn: Any) -> Any:
        """The SDK would put a dict ahead of the bare parts that stand before it."""
        return self._types().Content.model_validate(turn) if self._types() else turn

    def _types(self) -> Any:
        return sys.modules.get("google.genai.types")

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"role": role, "parts": blocks}

    def _no_result(self, call: Call) -> Any:
        key = "functionResponse" if call.type == "functionCall" else "function_response"
        response = {"name": call.name, "response": {"error": _NO_RESULT}}
        return {key: response | {"id": call.id} if call.id else response}


# ---- pydantic-ai -------------------------------------------------------------------------------

_PYDANTIC_MEDIA = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
_PYDANTIC_CLASSES = {  # of what we write
    "request": "ModelRequest",
    "response": "ModelResponse",
    "text": "TextPart",
    "user-prompt": "UserPromptPart",
    "tool-return": "ToolReturnPart",
}


class PydanticAI(_BlockFormat):
    """Requests and responses, as dataclasses or as their JSON. A request may mix every role."""

    key = "parts"

    def read(self, raw: dict[str, Any]) -> Message:
        role = "model" if raw["kind"] == "response" else "user"
        message = Message(self, raw["kind"], role, has_blocks=True)
        message.instructions = _need(raw, "instructions", str, "") or None
        for i, part in enumerate(_need(raw, "parts", list)):
            self._read_part(message, part, ("parts", i))
        kinds = {part.kind for part in message.parts}
        if role == "user" and not message.results:
            if kinds == {"standing"}:
                message.role = "system"
            elif kinds.isdisjoint(("said", "media")):
                message.observed = True
        return message

    def _read_part(self, message: Message, part: Any, path: Path) -> None:
        name, content = _need(part, "part_kind", str), (*path, "content")
        if name == "text":
            is_signed = any(map(part.get, ("id", "provider_details", "citations")))
            text = _need(part, "content", str)
            message.parts.append(Part("said", text, content, is_signed=is_signed))
        elif name == "user-prompt":
            self._read_items(message, _need(part, "content", (str, list)), content, "said")
        elif name == "thinking":
            self._read_thinking(message, part, path)
        elif name.endswith(("tool-call", "tool-return")) or part.get("tool_name"):
            self._read_step(message, part, path)
        elif name.startswith("retry-"):
            message.parts.append(_data_part(part.get("content"), content, -1))
        elif name == "file":
            message.parts.append(_media(part.get("content"), path, self.text_block("")))
        elif name == "speech":
            text, at = _need(part, "transcript", str, ""), (*path, "transcript")
            message.parts.append(Part("said", text, at, is_signed=True) if text else _media(None))
        elif self._stands(part):
            _add_standing(message, {k: part.get(k) for k in ("content", "encrypted_content")}, path)
        else:
            message.parts += _opaque(part, path)

    def _stands(self, part: dict[str, Any]) -> bool:
        name, voice = part["part_kind"], _need(part, "rendering", dict, {}).get("voice")
        is_setting = name.endswith(("-delta", "-baseline")) or voice == "instruction"
        lasts = part.get("scope") != "request"
        return lasts and (is_setting or name in ("system-prompt", "compaction"))

    def _read_thinking(self, message: Message, part: dict[str, Any], path: Path) -> None:
        text, signature = _need(part, "content", str, ""), part.get("signature")
        if signature and part.get("provider_name") in ("anthropic", "bedrock"):
            _add_thinking(message, text or {"data": signature}, path)
        elif signature or str(part.get("id")).startswith(
            "rs_"
        ):  # OpenAI wants it back just before what it led to
            message.parts += [Part("fixed", text, path), *_signature(signature)]
        else:
            message.parts.append(Part("reasoning", text, (*path, "content")))

    def _read_step(self, message: Message, part: dict[str, Any], path: Path) -> None:
        name, call_id = part["part_kind"], part.get("tool_call_id")
        if name.endswith("-call"):
            call = Call(call_id, _need(part, "tool_name", str), is_hosted=name != "tool-call")
            _add_call(message, call, part.get("args"), (*path, "args"))
        else:
            outcome = part.get("outcome") or ("retried" if name == "retry-prompt" else "success")
            result = Result(call_id, outcome != "success" or None, is_refusal=outcome == "denied")
            link = _add_result(message, result)
            if name.startswith("builtin-") or part.get("tool_kind"):  # these have a shape to keep
                message.parts += _opaque(part.get("content"), (*path, "content"), link)
            else:
                self._read_items(message, part.get("content"), (*path, "content"), "result", link)

    def _read_items(
        self, message: Message, content: Any, path: Path, kind: str, link: int = -1
    ) -> None:
        """A user's content, or a tool's, which is one value unless it lists media."""
        items = [(path, content)]
        if isinstance(content, list) and (kind == "said" or any(map(self._is_media, content))):
            items = [((*path, i), item) for i, item in enumerate(content)]
        for at, item in items:
            if self._is_media(item):
                message.parts.append(_media(item, at, ""))
            elif kind == "result" or isinstance(item, str):
                message.parts.append(_data_part(item, at, link)._replace(kind=kind))
            elif text := _need(item, "content", str, ""):  # a cache point has none
                message.parts.append(Part(kind, text, (*at, "content")))

    def _is_media(self, item: Any) -> bool:
        return isinstance(item, dict) and item.get("kind") in _PYDANTIC_MEDIA

    def edited(self, raw: Any, edits: Edits) -> Any:
        return edited(raw, edits, self._as_object if _is_record(raw) else plain)

    def like(self, sample: Any, raw: Any) -> Any:
        if not _is_record(sample):
            return raw
        return self._as_object(raw | {"parts": [self._as_object(part) for part in raw["parts"]]})

    def _as_object(self, raw: dict[str, Any]) -> Any:
        name = _PYDANTIC_CLASSES[raw.get("part_kind") or raw["kind"]]
        return getattr(sys.modules["pydantic_ai.messages"], name)(**raw)

    def text_block(self, text: str) -> Any:
        return {"part_kind": "text", "content": text}

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        kind = "user-prompt" if role == "user" else "text"
        return self._turn(role, [{"part_kind": kind, "content": text}])

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"kind": "request" if role == "user" else "response", "parts": blocks}

    def _no_result(self, call: Call) -> Any:
        part = {"part_kind": "tool-return", "tool_name": call.name, "tool_call_id": call.id}
        return part | {"content": _NO_RESULT, "outcome": "interrupted"}


# ---- LangChain, whose messages are read as OpenAI Chat's ---------------------------------------


def _is_langchain(raw: Any) -> bool:
    return type(raw) is not dict and isinstance(getattr(raw, "additional_kwargs", None), dict)


def from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = [
        {
            "id": call.get("id"),
            "function": {"name": call.get("name") or "", "arguments": call.get("args")},
        }
        for call in (
            *getattr(message, "tool_calls", ()),
            *getattr(message, "invalid_tool_calls", ()),
        )
    ]
    raw = {"role": role, "content": message.content, "tool_calls": calls}
    raw["reasoning_content"] = getattr(message, "additional_kwargs", {}).get("reasoning_content")
    return raw | {key: getattr(message, key, None) for key in ("name", "tool_call_id", "status")}


def _to_langchain(original: Any, raw: dict[str, Any]) -> Any:
    """Write the edits back, to every place where LangChain keeps a call's arguments."""
    update, calls = {"content": raw["content"]}, iter(raw["tool_calls"])
    for name in ("tool_calls", "invalid_tool_calls"):
        if listed := getattr(original, name, None):
            update[name] = [old | {"args": next(calls)["function"]["arguments"]} for old in listed]
    if reasoning := raw.get("reasoning_content"):
        update["additional_kwargs"] = original.additional_kwargs | {"reasoning_content": reasoning}
    arguments = {call["id"]: call["function"]["arguments"] for call in raw["tool_calls"]}
    for block in (b for b in raw["content"] if isinstance(b, dict)):
        if (given := arguments.get(block.get("call_id") or block.get("id"))) is not None:
            for key in block.keys() & {"input", "args", "arguments"}:
                block[key] = (
                    dump(given) if key == "arguments" and isinstance(given, dict) else given
                )
    return original.model_copy(update=update)


# ---- Telling the formats apart -----------------------------------------------------------------

CHAT, ANTHROPIC, BEDROCK, RESPONSES = Format(), Anthropic(), Bedrock(), Responses()
GEMINI, PYDANTIC_AI = Gemini(), PydanticAI()


def _format_of(raw: Any) -> Format:
    if GEMINI.is_bare(raw):
        return GEMINI
    if not isinstance(raw, dict):
        raise _unknown_format(f"it must be a dict, not {type(raw).__name__}")
    if "content" not in raw and ("parts" in raw or raw.get("role") == "model"):
        return PYDANTIC_AI if raw.get("kind") in ("request", "response") else GEMINI
    if "role" in raw and raw.get("type") not in ("message", *_STANDING_ITEMS):
        content = raw.get("content")
        blocks = content if isinstance(content, list) and "tool_calls" not in raw else None
        is_untyped = blocks and all(isinstance(b, dict) and "type" not in b for b in blocks)
        return BEDROCK if is_untyped else CHAT
    if raw.get("type") or ("id" in raw and raw.keys() <= {"id", "type"}):
        return RESPONSES
    raise _unknown_format("'role' is missing")


def read(raw: Any) -> Message:
    """Read a snapshot of a message. Each is judged alone, so formats may be mixed."""
    message = _format_of(raw).read(raw)
    if message.calls and message.role != "model":
        raise ValueError(f"makes a tool call, but its role is {message.label!r}")
    if message.results and message.role == "system":
        raise ValueError(f"holds a tool result, but its role is {message.label!r}")
    return message


# ---- What is sent apart ------------------------------------------------------------------------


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


def system_text(system: Any) -> str:
    """The text of a system prompt that is sent apart: a string, or a list of blocks."""
    if not isinstance(system, (str, list, tuple, Mapping)) and not hasattr(system, "model_dump"):
        raise TypeError(f"system must be a string or a list, not {type(system).__name__}")
    return "\n".join(part.text for part in _opaque(plain(system), ("system",)))


def _described(tool: Any) -> Any:
    """A tool's declaration. Of a function or a framework's tool, about what its client sends."""
    if inspect.isroutine(tool):
        schema = {name: str(kind) for name, kind in inspect.signature(tool).parameters.items()}
        return declared("ollama", tool.__name__, inspect.getdoc(tool) or "", schema)
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return declared("ollama", tool.__name__, "", tool.model_json_schema())
    for key in ("params_json_schema", "parameters_json_schema", "args"):  # of the frameworks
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

NOTE = r'\[#\d+(?:-\d+)? omitted[\w ,]*(?:; I said "[^\n]*"|:(?:\n[# ][^\n]*)+\n)?\]'
_FIRST_RELEASE_NOTE = r"\[reply omitted\]|\[ghost: values from omitted messages, unordered\n.*\n\]"
_OPENING_NOTE = re.compile(rf"(?:{NOTE}|(?s:{_FIRST_RELEASE_NOTE}))(?:\n\n|\Z)").match
_CLOSING_NOTE = re.compile(rf"\n\n{NOTE}\Z").search


def _split_notes(message: Message) -> tuple[str, dict[Path, str], str]:
    """The note that opens a model's message, its parts without notes, and the closing note."""
    before, rest, after = "", {}, ""
    for part in message.parts:
        if part.kind == "said" and "omitted" in (text := part.text):
            if opening := _OPENING_NOTE(text):
                before, text = opening[0].strip(), text[opening.end() :]
            if all(c.is_hosted for c in message.calls) and (closing := _CLOSING_NOTE(text)):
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
    hosted: list[tuple[Call, Place]] = field(default_factory=list)  # the provider's, unanswered
    needs: int | None = None  # an earlier group whose running call this one answers
    interrupted: bool = False  # the conversation went on without some of its results
    before_user: bool = False  # and it went on with a user's message
    stays: bool = False  # the provider needs it back, though it may be cut
    passing_tokens: int = 0  # of its reminders, which the next compaction clears away
    stored: str = ""

    @property
    def caller(self) -> Entry:
        """The message whose call has waited longest for a result."""
        _, (index, _) = self.waiting[0]
        return self.entries[index - self.start]

    @property
    def standing(self) -> list[Part]:
        return [part for entry in self.entries for part in entry.message.standing]

    @property
    def last(self) -> Message:
        """Its last message that somebody sent, and that is no mere aside."""
        return self.entries[max(0, last_spoken(self.entries))].message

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
        ends_with_model = bool(self.entries) and self.last.role == "model"
        return ends_with_model and not self.waiting

    def text(self, *kinds: str, role: str | None = None) -> str:
        entries = (entry for entry in self.entries if role in (None, entry.message.role))
        return "\n".join([p.text for e in entries for p in e.parts if p.kind in kinds and p.text])


def last_spoken(entries: Sequence[Entry]) -> int:
    """The place of the last message from the user, the model or a tool, or -1."""
    for k in range(len(entries) - 1, -1, -1):
        message = entries[k].message
        if not (message.role == "system" or message.is_aside or message.is_unknown):
            return k
    return -1


def repaired(group: Group, entries: list[Entry], meter: Meter) -> list[Entry]:
    """The group's entries, with a result for each call that was interrupted."""
    if not group.interrupted:
        return entries
    index, form = group.caller.source, group.caller.message.format
    mended = form.repair(entries, [call for call, _ in group.waiting], meter)
    if group.before_user and group.last.role == "model" and form.holds_notes:
        # Strict chat templates refuse a user's message directly after a result.
        mended.append(meter.own(form.say("model", f"[#{index} was interrupted]")))
    return mended


def reseated(entries: list[Entry], between_turns: Container[int | None]) -> list[Entry]:
    """Put each of these system messages after a user's turn and before the model's, as it was.

    Anthropic allows one nowhere else. Where its own place is gone, it takes the next. A reminder
    that has expired is left out.
    """
    seated, waiting = list[Entry](), list[Entry]()
    newest = max((k for k, entry in enumerate(entries) if entry.message.role == "user"), default=0)
    for entry in (e for k, e in enumerate(entries) if k > newest or e.message.passing is None):
        if entry.source in between_turns:
            waiting.append(entry)
            continue
        role = entry.message.role
        if waiting and role == "model" and seated and seated[-1].message.role in ("user", "system"):
            seated, waiting = seated + waiting, []
        seated.append(entry)
    place = len(seated)
    while waiting and place and seated[place - 1].message.role != "user":
        place -= 1
    return seated[:place] + waiting + seated[place:]


def regroup(groups: list[Group], messages: Sequence[Message], same: int, meter: Meter) -> None:
    """Bring `groups` up to date with messages of which the first `same` have not changed."""
    start = _reopen(groups, messages, same - 1)  # a new message may join its group, or interrupt it
    if groups:
        made = {str(call.id) for message in messages[start:] for call in message.calls}
        if late := {str(result.id) for m in messages[start:] for result in m.results} - made:
            waited = (g.start for g in groups if any(str(c.id) in late for c, _ in g.waiting))
            start = _reopen(groups, messages, next(waited, start))
    grouper = _Grouper(groups, messages, meter)
    for index in range(start, len(messages)):
        grouper.add(index)
    if messages and all(message.is_unknown for message in messages):
        cause = _unknown_format(f"no provider has items of the type {messages[0].label!r:.40}")
        raise MessageError(0, str(cause))


def _reopen(groups: list[Group], messages: Sequence[Message], start: int) -> int:
    """Take back the groups from this message on. Return the first message that has none."""
    while groups and (groups[-1].stop > start or messages[start].is_unknown):
        start = min(start, groups.pop().start)
    return groups[-1].stop if groups else 0


def _is_answer(result: Result, call: Call) -> bool:
    """Some servers reuse ids and some send none, so the first call that matches is the one."""
    if result.id is not None and call.id is not None:
        return bool(result.id == call.id)
    return result.name in (None, call.name)


def _leads_on(group: Group, following: Message) -> bool:
    """Whether the model's next item belongs to this step, as what follows a hosted search does."""
    last = group.entries[-1].message
    if last.label == "mcp_approval_response":  # the call that was approved refers to it
        return True
    labels = (entry.message.label for entry in group.entries)
    if last.label == "mcp_call" and "mcp_approval_response" in labels:
        return following.label in ("mcp_call", "assistant")  # a run of approvals is no one step
    if last.role != "model" or last.is_aside or last.label == "mcp_list_tools":
        return False
    return group.reasons or last.label != "assistant"


class _Grouper:
    def __init__(self, groups: list[Group], messages: Sequence[Message], meter: Meter) -> None:
        self._groups, self._messages, self._meter = groups, messages, meter
        self._open: Group | None = None  # the group that the next message may join

    def add(self, index: int) -> None:
        message = self._in_context(index)
        given = entry = Entry(index, message, message.parts, message.tokens)
        group, after = self._open if self._joins(index, message) else None, ""
        if message.role == "model" and group is None:
            before, rest, after = _split_notes(message)
            self._store(index, before)
            entry = self._without_notes(entry, rest) if rest else entry
            if before and not (
                message.calls or message.standing or any(part.text for part in entry.parts)
            ):
                self._groups[-1].given.append(given)
                return
        group = group or self._begin(index, message)
        group.given.append(given)
        self._enter(group, index, entry)
        self._store(index, after)

    def _in_context(self, index: int) -> Message:
        """A message, with what only those beside it can tell."""
        message, before = self._messages[index], self._messages[max(0, index - 1)]
        if "part" in (message.label, before.label) and message.format is not before.format:
            bare = index if message.label == "part" else index - 1
            raise MessageError(bare, "must be a dict with a role, as the other messages are")
        if message.has_blocks and not message.parts and before.format is BEDROCK:
            return replace(message, format=BEDROCK)
        return _judged(message, self._is_amid_output()) if message.role == "user" else message

    def _is_amid_output(self) -> bool:
        """Whether the last message with the user's role was output."""
        entries = (e for group in reversed(self._groups[-3:]) for e in reversed(group.entries))
        return bool(next((e.message.observed for e in entries if e.message.role == "user"), False))

    def _without_notes(self, entry: Entry, rest: dict[Path, str]) -> Entry:
        bare = self._meter.changed(entry, {path: (text, text) for path, text in rest.items()})
        empty = [path for path, text in rest.items() if not text and len(path) > 1]
        parts = [part for part in bare.parts if part.path not in empty]  # no block may be empty
        edits = {path: value for path, value in bare.edits.items() if path not in empty}
        return bare._replace(parts=parts, edits=edits | {path[:2]: None for path in empty})

    def _store(self, index: int, note: str) -> None:
        if note:
            self._close(None)
            self._groups.append(Group(index, index + 1, "model", stored=note))

    def _joins(self, index: int, message: Message) -> bool:
        group = self._open
        if group is None:
            return False
        if message.is_aside or (message.is_unknown and self._goes_back(group, index)):
            return True
        if group.role == "system":
            return False
        if message.is_output:
            return group.role == "model"
        if group.waiting:
            return self._goes_on_waiting(group, index)
        if message.role != "model":
            return bool(message.observed)
        return group.role == "model" and (bool(group.hosted) or _leads_on(group, message))

    def _goes_back(self, group: Group, index: int) -> bool:
        """An unknown item goes with the model's next message, or else with the one before it."""
        later = (self._messages[k] for k in range(index, len(self._messages)))
        following = next((message for message in later if not message.is_unknown), None)
        return group.role != "system" and (following is None or following.role != "model")

    def _goes_on_waiting(self, group: Group, index: int) -> bool:
        """Whether this message may stand between the group's calls and their results."""
        form = group.caller.message.format
        if self._messages[index].role == "model":
            return form is RESPONSES or (form is not CHAT and group.last.role == "model")
        ids = [call.id for call, _ in group.waiting]
        for k in range(index, len(self._messages)) if form is RESPONSES else ():
            if any(call.id in ids for call in self._messages[k].calls):
                return False
            if any(result.id in ids for result in self._messages[k].results):
                return True
        return False

    def _close(self, following: Message | None) -> None:
        if self._open and self._open.waiting:
            self._open.interrupted = True
            self._open.before_user = following is not None and following.role == "user"
        self._open = None

    def _begin(self, index: int, message: Message) -> Group:
        self._close(message)
        is_output = message.is_output or message.observed
        group = self._open = Group(index, index, "tool" if is_output else message.role)
        if message.is_unknown:  # at the very start it may stand for all that came before
            group.stays = all(earlier.role == "system" for earlier in self._groups)
        self._groups.append(group)
        return group

    def _enter(self, group: Group, index: int, entry: Entry) -> None:
        message = entry.message
        group.entries.append(entry)
        group.stop = index + 1
        if message.passing is not None:
            group.passing_tokens += MESSAGE_TOKENS + self._meter.count(message.passing)
        if message.standing or (message.role == "system" and not message.is_aside):
            group.stays = True
        for link, call in enumerate(message.calls):
            if call.waits:
                (group.hosted if call.is_hosted else group.waiting).append((call, (index, link)))
            else:
                group.running.append(call.id)
        for link, result in enumerate(message.results):
            if not self._pair(group, result, (index, link)):
                self._adopt(group, result, index)

    def _pair(self, group: Group, result: Result, place: Place) -> bool:
        """Bind a result to its call in this group, and say whether there is one."""
        calls = group.hosted if result.is_hosted else group.waiting
        matches = [k for k, (call, _) in enumerate(calls) if _is_answer(result, call)]
        if not matches and result.id is None:  # Ollama does not check a result's name
            matches = [*range(len(calls))]
        if not matches:
            return False
        group.answers[calls.pop(matches[0])[1]] = place
        if result.running:
            group.running.append(result.id)
        return True

    def _adopt(self, group: Group, result: Result, index: int) -> None:
        """Take a result whose call is running, is held by the server, or is not needed."""
        for k in range(len(self._groups) - 1, -1, -1):
            earlier = self._groups[k]
            if result.id in earlier.running or any(c.id == result.id for c, _ in earlier.hosted):
                if earlier is not group:
                    group.needs = k
                return
        form = self._messages[index].format
        if form is RESPONSES:  # the server waits for it, unless a reference stands for the call
            group.stays |= all(entry.message.label != "item_reference" for entry in group.entries)
        elif not (result.is_hosted or form.may_lack_call(result)):
            raise MessageError(index, "a tool result has no call before it")
