"""Fit a chat history into a token budget. Needs `memory_engine.py` and `memory_search.py`.

    >>> context = MemoryContext(max_tokens=120)
    >>> history = [{"role": "user", "content": "Plan my trip. Never book a night flight."}]
    >>> for day in range(1, 30):
    ...     history.append({"role": "assistant", "content": f"Day {day} is planned."})
    ...     history.append({"role": "user", "content": "Go on."})
    >>> sent = context.fit(history)
    >>> sent[0] == history[0] and sent[-1] == history[-1] and len(sent) < 15
    True

`fit` replays the history as if it had been called before every model call. What it shows only
grows until the budget is full or the user asks about something out of sight, and then it is
compacted, with room to spare. So prompt caches hit, and the answer depends on the history alone.

The file goes from reading messages, through traces and shortening, to choosing what to show.
"""

from __future__ import annotations

import json
import math
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from memory_engine import (
    _SENTENCE,
    EbbinghausMemoryEngine,
    MemoryEngine,
    MemoryItem,
    TypePriorExtractor,
    WeightedAdmissionEngine,
    _asks,
    _function,
    _integer,
    estimate_tokens,
)
from memory_search import SearchIndex, _terms

__all__ = ["MemoryContext"]

# ---- Reading messages, in any of the four formats ----------------------------------------------

_NOTE = "[ghost: values from omitted messages, unordered\n{}\n]"
_GAP = "[reply omitted]"
_CUT = "[…]"
_MESSAGE_TOKENS = 4
_MAX_DEPTH = 100
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}
_MEDIA = ("image", "audio", "file", "document", "video", "screenshot")
_THINKING = ("thinking", "redacted_thinking")
_FREE_TEXT = ("text", "content", "output", "stdout", "stderr", "logs", "diff", "code")
_UNCHARGED = ("type", "id", "status", "signature", "cache_control", "prompt_cache_breakpoint")

_Path = tuple[str | int, ...]
_Edits = dict[_Path, Any]  # what to put at each path of a message; None removes what is there


class _Part(NamedTuple):
    """Something in a message that costs tokens."""

    kind: str  # said, result, arguments (JSON text), input (an object), thinking, media or fixed
    text: str
    path: _Path = ()
    link: int = -1  # which of the message's calls or results it belongs to
    stand_in: Any = None  # what replaces a media part that cannot stay


@dataclass
class _Message:
    """All that matters about a message. It leaves out cache markers, which callers move."""

    role: str = "tool"  # or system, user or model
    speaker: str | None = None
    parts: list[_Part] = field(default_factory=list)
    calls: list[tuple[Any, str]] = field(default_factory=list)  # id, if any, and tool name
    results: list[tuple[Any, bool]] = field(default_factory=list)  # id, and whether more follow
    reasons: bool = False  # the model's next items depend on this one
    lists_calls: bool = False  # in `tool_calls`, as Chat and Ollama do
    pinned: bool = False
    tokens: int = field(default=0, compare=False)

    def text(self, *kinds: str) -> str:
        return "\n".join(part.text for part in self.parts if part.kind in kinds)

    @property
    def is_ours(self) -> bool:
        """Whether this is a note from an earlier `fit`, whose output has been fed back."""
        if self.role != "model" or len(self.parts) != 1:
            return False
        return self.parts[0].text == _GAP or self.parts[0].text.startswith(_NOTE.partition("{")[0])


def _plain(value: Any, depth: int = 0) -> Any:
    """Copy a message deeply, turning an SDK's model objects into dicts."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"is nested deeper than {_MAX_DEPTH} levels")
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _plain(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(inner, depth + 1) for inner in value]
    return value


def _need(holder: Any, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"has {holder!r:.40} where an object with {key!r} belongs")
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        problem = "is missing" if value is None else f"cannot be {type(value).__name__}"
        raise ValueError(f"{key!r} {problem}")
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _read(raw: Any) -> _Message:
    if not isinstance(raw, dict):
        raise ValueError(f"must be a dict, not {type(raw).__name__}")
    message = _Message()
    if "role" not in raw and _need(raw, "type", str, "message") != "message":
        _read_item(message, raw)
        return message
    role = _need(raw, "role", str)
    if role in ("tool", "function"):
        message.results.append((raw.get("tool_call_id"), False))
    elif role in _ROLES:
        message.role, message.speaker = _ROLES[role], _need(raw, "name", str, "") or None
    else:
        raise ValueError(f"has the unknown role {role!r:.40}")
    others = ("tool_calls", "function_call", "refusal", "audio", "thinking", "images")
    if raw.get("content") is not None or not (role == "function" or any(map(raw.get, others))):
        _read_content(message, raw, ("content",), "result" if message.results else "said")
    for key in ("refusal", "thinking", "reasoning_content"):
        if text := _need(raw, key, str, ""):
            message.parts.append(_Part("said", text, (key,)))
    for i, _ in enumerate(_need(raw, "images", list, [])):
        message.parts.append(_Part("media", "", ("images", i)))
    if raw.get("audio"):
        message.parts.append(_Part("media", ""))
    for i, call in enumerate(_need(raw, "tool_calls", list, [])):
        message.lists_calls = True
        key = "custom" if _need(call, "type", str, "") == "custom" else "function"
        _read_call(message, call.get("id"), _need(call, key, dict), ("tool_calls", i, key))
    if raw.get("function_call"):
        _read_call(message, None, raw["function_call"], ("function_call",))
    if message.calls and message.role != "model":
        raise ValueError(f"makes a tool call, but its role is {role!r}")
    if message.results and role not in ("user", "tool", "function"):
        raise ValueError(f"holds a tool result, but its role is {role!r}")
    return message


def _read_content(message: _Message, holder: dict[str, Any], path: _Path, kind: str) -> None:
    content = _need(holder, str(path[-1]), (str, list))
    link = len(message.results) - 1 if kind == "result" else -1
    if isinstance(content, str):
        message.parts.append(_Part(kind, content, path, link))
        return
    for i, block in enumerate(content):
        here = (*path, i)
        if isinstance(block, str):
            message.parts.append(_Part(kind, block, here, link))
            continue
        name = _need(block, "type", str)
        if name in ("text", "input_text", "output_text"):
            message.parts.append(_Part(kind, _need(block, "text", str), (*here, "text"), link))
        elif name in _THINKING:
            message.reasons = True
            message.parts.append(_Part("thinking", _need(block, "thinking", str, ""), here))
        elif name in ("tool_use", "tool_call", "function_call") and holder.get("tool_calls"):
            continue  # LangChain lists its calls twice
        elif name == "tool_use":
            _read_call(message, _need(block, "id", str), block, here)
        elif name == "tool_result":
            running = block.get("status") == "running"
            message.results.append((_need(block, "tool_use_id", str), running))
            if block.get("content") is not None:
                _read_content(message, block, (*here, "content"), "result")
        elif name == "document" and _need(block, "source", dict, {}).get("type") == "text":
            text = _need(block["source"], "data", str)
            message.parts.append(_Part("result", text, (*here, "source", "data"), link))
        elif any(word in name for word in _MEDIA):
            responses = name in ("input_image", "input_file")
            mark = {"type": "input_text" if responses else "text", "text": "[media omitted]"}
            message.parts.append(_Part("media", "", here, stand_in=mark))
        else:
            _read_opaque(message, block, here)


def _read_call(message: _Message, call_id: Any, call: Any, path: _Path) -> None:
    link, name = len(message.calls), _need(call, "name", str)
    message.calls.append((call_id, name))
    message.parts.append(_Part("fixed", name))
    key = "input" if "input" in call else "arguments"
    given = _need(call, key, (str, dict), "")
    kind, text = ("arguments", given) if isinstance(given, str) else ("input", _dump(given))
    message.parts.append(_Part(kind, text, (*path, key), link))


def _read_item(message: _Message, item: dict[str, Any]) -> None:
    """An OpenAI Responses item that is not a message."""
    name = item["type"]
    if name.endswith("_output") or name == "mcp_approval_response":
        message.results.append((item.get("call_id") or item.get("approval_request_id"), False))
        output = item.get("output")
        if isinstance(output, str) or (output and name.startswith(("function", "custom"))):
            _read_content(message, item, ("output",), "result")
        else:
            _read_opaque(message, output, ("output",))
        return
    message.role, message.reasons = "model", name == "reasoning"
    if name in ("function_call", "custom_tool_call"):
        _read_call(message, _need(item, "call_id", str), item, ())
    elif name == "image_generation_call":
        message.parts.append(_Part("media", ""))
    else:
        if item.get("call_id") or name == "mcp_approval_request":
            message.calls.append((item.get("call_id") or item.get("id"), name))
        _read_opaque(message, item, ())


def _read_opaque(message: _Message, value: Any, path: _Path) -> None:
    """Charge for the text in an unknown structure. Only fields of free text may be cut."""
    if isinstance(value, str):
        free = path[-1] in _FREE_TEXT and not message.reasons
        message.parts.append(_Part("result", value, path, 0) if free else _Part("fixed", value))
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            _read_opaque(message, inner, (*path, i))
    elif isinstance(value, dict):
        if any(word in str(value.get("type")) for word in ("image", "screenshot", "base64")):
            message.parts.append(_Part("media", ""))
            return
        for key, inner in value.items():
            if key not in _UNCHARGED and not str(key).endswith(("_id", "encrypted_content")):
                _read_opaque(message, inner, (*path, key))


@dataclass
class _Unit:
    """Messages that stay or go together: one alone, or reasoning, calls and their results."""

    start: int
    messages: list[_Message] = field(default_factory=list)
    answers: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)  # result -> call
    running: list[Any] = field(default_factory=list)  # ids of calls with more results to come
    needs: int | None = None  # an earlier unit whose running call this one answers
    briefs: dict[int, list[_Shown]] = field(default_factory=dict, compare=False)  # a cache

    @property
    def role(self) -> str:
        return self.messages[0].role

    @property
    def stop(self) -> int:
        return self.start + len(self.messages)

    @property
    def prompts(self) -> bool:
        """Whether a model call would follow it."""
        return self.messages[-1].role in ("user", "tool")

    @property
    def is_request(self) -> bool:
        """Whether the user speaks in it, which Anthropic allows beside tool results."""
        return any(m.role == "user" and (not m.results or m.text("said")) for m in self.messages)

    def text(self, *kinds: str, role: str | None = None) -> str:
        texts = (m.text(*kinds) for m in self.messages if role in (None, m.role))
        return "\n".join(filter(None, texts))


def _group(messages: list[_Message], units: list[_Unit]) -> None:
    """Extend `units` over the remaining messages, pairing results with calls by position."""
    waiting: list[tuple[Any, tuple[int, int]]] = []
    bound = False
    for i in range(units[-1].stop if units else 0, len(messages)):
        message = messages[i]
        if not waiting and not (bound and message.role == "model" and not message.is_ours):
            units.append(_Unit(i))
            bound = False
        unit = units[-1]
        # Only Anthropic and Responses let the model go on between a call and its result.
        goes_on = message.role == "model" and not any(m.lists_calls for m in unit.messages)
        if waiting and not message.results and not goes_on:
            raise ValueError(f"message {waiting[0][1][0]}: a tool call has no result")
        for link, (call_id, running) in enumerate(message.results):
            call = next((c for c in waiting if call_id is None or c[0] in (None, call_id)), None)
            if call is not None:
                waiting.remove(call)
                unit.answers[i, link] = call[1]
                unit.running += [call_id] * running
            elif earlier := [k for k, other in enumerate(units) if call_id in other.running]:
                unit.needs = earlier[-1] if units[earlier[-1]] is not unit else unit.needs
            else:
                raise ValueError(f"message {i}: a tool result has no call before it")
        waiting += [(call_id, (i, link)) for link, (call_id, _) in enumerate(message.calls)]
        bound = message.role == "model" and (bound or message.reasons)
        unit.messages.append(message)


def _edited(raw: Any, edits: _Edits) -> Any:
    """A copy of a message with the edits made. Later paths go first, so earlier ones hold."""
    copy = _plain(raw)
    for path in sorted(edits, key=lambda path: [(isinstance(k, str), k) for k in path])[::-1]:
        holder = copy
        for key in path[:-1]:
            holder = holder[key]
        if edits[path] is None:
            del holder[path[-1]]
        else:
            holder[path[-1]] = _plain(edits[path])
    return copy


# ---- Traces: the values that outlive their text ------------------------------------------------

_MAX_VALUES = 200  # from one text
_SCAN_LIMIT = 40_000  # characters of one text that are searched for values and indexed
_WORD = re.compile(
    r"(?<![\w/,.À-ɏ-])-?(?:\d{1,3}(?:,\d{3})+|\d{3,4}(?: \d{3,4}){2,4})(?:\.\d+)?(?![\w-])"  # 1,299
    r"|(?<![^\s(=:$])-\d[\d.]{0,20}\d(?![\w-])"  # a negative number
    r"|(?<![\w/À-ɏ])(?![A-Z]?[a-z]{1,30}(?![./@:-]{0,9}[\wÀ-ɏ]))"  # or anything but a plain word
    r"[\w/À-ɏ][\w./@:À-ɏ-]{1,118}[\wÀ-ɏ]",
    re.ASCII,
)
_TELLING = re.compile(r"[\d_/.@]|[a-z][A-Z]|^[A-Z]{3,6}$").search
_LOG_FURNITURE = re.compile(r"\d\d:\d\d:\d\d\S*|TRACE|DEBUG|INFO|WARN|ERROR").fullmatch
_LABEL = re.compile(r"(?:(\w+) )?([^\W\d]\w*)[*\"']*(?: is| was| of)?[ *\"'`:=#$(]+$").search
_SLIGHT = re.compile(r"^..?$|\d:\d\d").search  # tiny values and clock times are seldom needed
_NOT_A_LABEL = frozenset("a an and the my your our is it s to of on in for with at or from".split())

_Values = dict[str, str]  # value -> its key


def _scan(text: str, found: _Values, key: str = "") -> None:
    """Find identifiers, paths and numbers in prose or code, keyed by the words before each."""
    for match in _WORD.finditer(text, 0, _SCAN_LIMIT):
        value = match[0]
        if value in found or not _TELLING(value) or _LOG_FURNITURE(value):
            continue
        if len(found) >= _MAX_VALUES:
            return
        start = match.start()
        if text[match.end() : match.end() + 1] == "=":  # a key, which its value will bring along
            continue
        if "/" in value and not value[0].isdigit():
            found[value] = "path"
        elif (text[start - 1 : start] == "=" or re.search(r"\d", value)) and (
            label := _LABEL(text[max(0, start - 40) : start])
        ):
            words = [word for word in label.groups() if word and word.lower() not in _NOT_A_LABEL]
            found[value] = "_".join(words).lower() or key or "value"
        else:
            found[value] = key or ("value" if value[0].isdigit() else "name")


def _walk(data: Any, found: _Values, key: str, depth: int = 0) -> None:
    if len(found) >= _MAX_VALUES or depth > _MAX_DEPTH or data is None:
        return
    if isinstance(data, dict):
        for name, inner in data.items():
            _walk(inner, found, re.sub(r"\W", "_", name[:40]), depth + 1)
            if re.fullmatch(r"[\w.-]{,40}\d{3}[\w.-]{,20}", name):  # an id used as a key
                found.setdefault(name, key)
    elif isinstance(data, list):
        for inner in data:
            _walk(inner, found, key, depth + 1)
    elif not isinstance(data, bool):
        text = str(data).strip()
        short = len(text) <= (40 if " " in text else 120) and text.count(" ") <= 2
        if short and text and not re.search(r"[\n\r|\[\]]|, ", text):
            found.setdefault(text, key)
        else:
            _scan(text, found)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None


def _values(text: str) -> _Values:
    found: _Values = {}
    if (data := _parsed(text)) is not None:
        _walk(data, found, "value")
    else:
        _scan(text, found)
    return found


def _trace(values: _Values) -> str:
    """`reservation_id=ZFA04Y, flight=HAT084|HAT175`"""
    by_key: dict[str, list[str]] = {}
    for value, key in values.items():
        by_key.setdefault(key, []).append(value)
    return ", ".join(f"{key}={'|'.join(group)}" for key, group in by_key.items())


def _read_note(note: str) -> Iterator[tuple[str, _Values]]:
    """Yield the source and the values of each line."""
    for line in note.splitlines()[1:-1]:
        source, _, trace = line.partition(": ")
        pairs = (entry.partition("=") for entry in trace.split(", "))
        yield source, {value: key for key, _, group in pairs for value in group.split("|") if value}


def _subject(arguments: _Values) -> str:
    """What a call is about, if that is plain: its only argument, or the file it names first."""
    first = next(iter(arguments), "")
    plain = len(arguments) == 1 or re.search(r"/.*\.\w+$", first)
    return first.rpartition("/")[2] if plain and re.fullmatch(r"[\w./@-]+", first) else ""


def _shorten(text: str, chars: int, values: _Values) -> str:
    """Keep the start and the end, and between them a mark with the values that were cut."""
    if len(text) <= max(chars, len(_CUT)):
        return text
    ends = text[: chars // 4] + " " + text[len(text) - chars // 8 :]
    lost, spent, keys = {}, 0, set()
    for value, key in values.items():
        cost = len(value) + 1 + (key not in keys) * (len(key) + 2)
        if value not in ends and spent + cost <= chars * 5 // 8 - 12:
            lost[value], spent = key, spent + cost
            keys.add(key)
    mark = f"[… cut: {_trace(lost)} …]" if lost else _CUT
    left = max(0, chars - len(mark))
    head, tail = text[: left * 2 // 3], text[len(text) - left // 3 :]
    # Half an identifier would read as a whole, wrong one.
    head = head[: len(head) - _stub(head[:-42:-1])]
    return head + mark + tail[_stub(tail[:41]) :]


def _stub(text: str) -> int:
    """The length of the word fragment that opens `text`, unless it runs to the end."""
    match = re.match(r"[\w./@-]*(?=[^\w./@-])", text, re.ASCII)
    return match.end() if match else 0


def _shorten_json(data: Any, chars: int, depth: int = 0) -> Any:
    if isinstance(data, str):
        return _shorten(data, chars, _values(data)) if len(data) > chars else data
    if depth > _MAX_DEPTH:
        return _CUT
    if isinstance(data, list):
        kept = [_shorten_json(inner, chars, depth + 1) for inner in data[: max(3, chars // 10)]]
        return kept + [_CUT] * (len(kept) < len(data))
    if isinstance(data, dict):
        return {key: _shorten_json(inner, chars, depth + 1) for key, inner in data.items()}
    return data


def _shorten_part(part: _Part, chars: int) -> tuple[str, Any]:
    """Return the part's text at about this length, and what to put in the message."""
    data = _parsed(part.text) if part.kind in ("arguments", "input") else None
    if data is None:
        text = _shorten(part.text, chars, _values(part.text))
        return text, text
    limit = chars
    while len(_dump(short := _shorten_json(data, max(40, limit)))) > chars and limit > 40:
        limit = limit * 3 // 4
    if len(_dump(short)) > max(chars, 2):  # arguments must stay a JSON object
        short = {"cut": _shorten(part.text, chars - 12, {})} if chars > 20 else {}
    return _dump(short), _dump(short) if part.kind == "arguments" else short


# ---- Sizes -------------------------------------------------------------------------------------


class _Shown(NamedTuple):
    """One message of the result: a message of the history, perhaps edited, or a note of ours."""

    source: int | str
    tokens: int
    edits: _Edits
    why: str
    parts: Sequence[_Part] = ()  # as shown, if it was shortened


def _size(shown: Iterable[_Shown]) -> int:
    return sum(entry.tokens for entry in shown)


@dataclass(frozen=True)
class _Meter:
    """Prices messages, and cuts them to a price."""

    count_tokens: Callable[[str], int]
    media_tokens: int
    strip_thinking: bool

    def count(self, text: str) -> int:
        return _integer("count_tokens' result", self.count_tokens(text), 0)

    def price(self, parts: Sequence[_Part]) -> int:
        media = self.media_tokens * sum(part.kind == "media" for part in parts)
        return _MESSAGE_TOKENS + media + self.count("".join(part.text for part in parts))

    def note(self, text: str) -> _Shown:
        return _Shown(text, _MESSAGE_TOKENS + self.count(text), {}, "")

    def show(self, unit: _Unit, cuts: Mapping[tuple[int, _Path], tuple[str, Any]]) -> list[_Shown]:
        """The unit as a trimmed history shows it, with each part in `cuts` replaced."""
        shown = []
        for i, message in enumerate(unit.messages, unit.start):
            parts: list[_Part] = []
            edits: _Edits = {}
            for part in message.parts:
                if part.kind == "thinking" and self.strip_thinking:
                    edits[part.path] = None
                elif cut := cuts.get((i, part.path)):
                    parts.append(
                        part._replace(kind=part.kind.replace("media", "fixed"), text=cut[0])
                    )
                    edits[part.path] = cut[1]
                else:
                    parts.append(part)
            if parts or not edits:  # a message of thinking alone goes with it
                was_cut = any((i, path) in cuts for path in edits)
                tokens = self.price(parts) if edits else message.tokens
                shown.append(_Shown(i, tokens, edits, "", parts if was_cut else ()))
        return shown

    def squeeze(self, units: list[_Unit], tokens: int) -> list[list[_Shown]]:
        """Cut the longest parts until the units fit in `tokens`, or as far as they can be cut."""
        parts = [(i, p) for u in units for i, m in enumerate(u.messages, u.start) for p in m.parts]
        texts = [
            (i, p, self.count(p.text))
            for i, p in parts
            if p.path and p.text and p.kind != "thinking"
        ]
        media = [(i, p) for i, p in parts if p.path and p.kind == "media"]
        sizes = sorted(size for *_, size in texts)
        cuts: dict[tuple[int, _Path], tuple[str, Any]] = {}
        shown = [self.show(unit, cuts) for unit in units]
        allowance = tokens - sum(map(_size, shown)) + sum(sizes)
        while media and allowance < min(sum(sizes), 20 * len(sizes)):  # oldest first
            i, part = media.pop(0)
            cuts[i, part.path] = (part.stand_in["text"] if part.stand_in else "", part.stand_in)
            allowance += self.media_tokens - self.count(cuts[i, part.path][0])
        for attempt in range(sum(sizes) + 1):
            cap = _water_level(sizes, allowance)
            for i, part, size in texts:
                if size > cap:
                    cuts[i, part.path] = _shorten_part(part, len(part.text) * cap // size)
            shown = [self.show(unit, cuts) for unit in units]
            excess = sum(map(_size, shown)) - tokens
            if excess <= 0 or cap == 0:
                break
            allowance -= max(min(excess, allowance // 2), 2**attempt)
        return shown


def _water_level(sizes: list[int], total: int) -> int:
    """The highest cap under which the sorted sizes sum to at most `total`."""
    for i, size in enumerate(sizes):
        if size * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= size
    return max(sizes, default=0)


# ---- Remembering: what the engines make of the history -----------------------------------------

# Stabilities, in units of the history. A value lasts longest if the user or a call gave it.
_UNIT_STABILITY, _MAX_UNIT_STABILITY = 4.0, 30.0  # for a 30-token unit in 1,000 tokens of room
_GIVEN, _RETURNED, _MENTIONED, _MAX_VALUE_STABILITY = 30.0, 11.0, 8.0, 110.0


class _Attention(EbbinghausMemoryEngine):
    """Ranks things by Ebbinghaus deadline. They leave only for want of room."""

    def __init__(self, tokens: int, max_stability: float) -> None:
        super().__init__(0.2, 1, max_stability=max_stability, token_budget=tokens, count_tokens=int)
        self._offered = 1.0

    def offer(self, key: str, tokens: int, turn: int, stability: float) -> None:
        """Register or refresh a thing of this size, with at least this stability."""
        self._offered = stability
        if held := self._items.get(key):
            held.stability = max(held.stability, stability)
        self.register(key, str(tokens), turn)

    def admit(self, item: MemoryItem) -> bool:
        item.stability = self._offered
        return True

    def lifetime(self, item: MemoryItem) -> None:
        return None

    def priority(self, item: MemoryItem) -> float:
        return item.last_turn + (super().lifetime(item) or 0)


class _Standing(WeightedAdmissionEngine):
    """What the user has said that still stands. Rules and details go ahead of other statements."""

    def admit(self, item: MemoryItem) -> bool:
        return super().admit(item) or _stands(item.content)

    def priority(self, item: MemoryItem) -> float:
        return _stands(item.content) + super().priority(item)


_REVISES = re.compile(  # rules, and changes to them, that the type prior does not know
    r"\b(?:scratch that|forget (?:that|what)|no longer|any ?more|changed my mind|from here on"
    r"|(?:fine|ok|okay|allowed) now)\b|^(?:please )?stop \w+ing|^no \w+,? please"
    r"|不要|必须|禁止|永远|始终|务必|只能",
    re.IGNORECASE,
).search
_SEEKS = re.compile(
    r"^\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search


def _stands(sentence: str) -> bool:
    return TypePriorExtractor().score(sentence) >= 0.9 or bool(_REVISES(sentence[:1000]))


def _questions(said: str) -> str:
    return " ".join(s for s in _SENTENCE.split(said[-2000:]) if _asks(s) or _SEEKS(s))


def _has_substance(unit: _Unit) -> bool:
    """Whether a request is more than a greeting or a "go on"."""
    return len(_terms(unit.text("said")[:400])) >= 4


def _strongest(engine: MemoryEngine) -> list[str]:
    ranked = sorted(engine._items.values(), key=attrgetter("_priority", "_touch"), reverse=True)
    return [item.mem_id for item in ranked]


class _Ghost(NamedTuple):
    key: str
    source: str  # who said it, the tool that was given it, or the thing that a result was about
    tokens: int


class _Memory:
    """The engines' view of the units observed so far. A unit's number is its turn."""

    def __init__(self, max_tokens: int, meter: _Meter) -> None:
        self.max_tokens, self.meter = max_tokens, meter
        self.room = max_tokens  # what the system and pinned messages leave
        self.total = 0
        self.units: list[_Unit] = []
        self.whole: list[list[_Shown]] = []
        self.values: list[set[str]] = []
        self.fixed: list[int] = []  # system and pinned units
        self.requests: list[int] = []  # units in which the user speaks
        self.openers: list[int] = []  # of those, the ones with nothing else in them
        self.task: int | None = None
        self.latest_task: int | None = None
        self.attention = _Attention(2 * max_tokens, _MAX_UNIT_STABILITY)
        self.value_attention = _Attention(max_tokens, _MAX_VALUE_STABILITY)
        self.ghosts: dict[str, _Ghost] = {}  # for each value that `value_attention` holds
        self.standing = _Standing(token_budget=max_tokens, count_tokens=meter.count)
        self.excerpts: dict[int, list[_Shown]] = {}  # for each unit that `standing` holds
        self._index = SearchIndex()
        self._stability: dict[int, float] = {}
        self._requested: set[str] = set()
        self._stated: dict[str, int] = {}  # a rule's wording -> the unit that last had it
        self._scalars: dict[tuple[str, str], str] = {}  # (subject, key) -> its latest value

    def observe(self, unit: _Unit, whole: list[_Shown], asked: Sequence[int]) -> None:
        turn = len(self.units)
        self.units.append(unit)
        self.whole.append(whole)
        self.values.append(set())
        self.total += _size(whole)
        if unit.role == "system" or any(message.pinned for message in unit.messages):
            self.fixed.append(turn)
            self.room = max(1, self.room - _size(whole))
        if unit.messages[0].is_ours:  # its values carry on, but it is no sign of use
            self.total += int(_size(whole) / _NOTE_PER_OMITTED_TOKEN)  # what it stood for
            for source, values in reversed([*_read_note(unit.text("said"))]):  # strongest last
                self._see(dict(reversed(values.items())), source, _RETURNED)
        elif unit.role == "system":
            self.values[turn].update(_values(unit.text("said")))
        else:
            self._see_values(unit)
            self._attend(unit, asked)
            if unit.is_request:
                self._hear(unit)
        self.attention.step(turn)
        for value in self.value_attention.step(turn):
            del self.ghosts[value]
        for key in self.standing.step(turn):
            del self.excerpts[int(key)]

    def asked_about(self, unit: _Unit) -> list[int]:
        """The earlier units that a user's message asks about, best first.

        A long message shares some words with almost anything, and each false alarm costs a
        prompt cache miss. So the longer it is, the more of it an earlier message has to match.
        """
        said = unit.text("said", role="user")[-2000:]
        questions = _questions(said)
        terms = _terms(said)
        routine = said in self._requested or (len(terms) < 2 and not _values(said))
        if routine and not questions:  # "continue", or "run the tests" once more
            return []
        least = (0.0 if questions else 0.45) + sum(1 if t.isascii() else 0.3 for t in terms) / 50
        tries = [(said, least)] if least <= 0.9 else []
        if len(questions) < len(said) and 1 < len(_terms(questions)) < 20:
            tries.append((questions, 0.65))
        for query, needed in tries:
            hits = self._index.search(query, limit=40)
            if any(self._index._coverage(query, key) >= needed for key, _ in hits[:3]):
                return [int(key) for key, score in hits if score >= 0.2 * hits[0][1]]
        return []

    def brief(self, unit: _Unit, whole: list[_Shown], tokens: int) -> list[_Shown]:
        """A user's message in about `tokens`: whole, or its start, its end and its rules."""
        if (size := _size(whole)) <= tokens:
            return whole
        if tokens not in unit.briefs:
            said = unit.text("said")
            chars, rules = len(said) * (tokens - _MESSAGE_TOKENS) * 4 // (5 * size), _rules(said)
            ends = _shorten(said, max(chars // 2, chars - sum(map(len, rules))), _values(said))
            text = f" {_CUT} ".join([ends, *(rule for rule in rules if rule not in ends)])
            shown = self._reworded(unit, text)
            if not rules or _size(shown) > max(tokens, _STANDING_SHARE * self.room + tokens / 2):
                shown = self.meter.squeeze([unit], tokens)[0]
            unit.briefs[tokens] = shown
        return unit.briefs[tokens]

    def _reworded(self, unit: _Unit, text: str) -> list[_Shown]:
        paths = [part.path for part in unit.messages[0].parts if part.kind == "said"]
        texts = chain([text], repeat(_CUT))
        return self.meter.show(unit, {(unit.start, path): (t, t) for path, t in zip(paths, texts)})

    def _attend(self, unit: _Unit, asked: Sequence[int]) -> None:
        """Recall the units that this one asked about or drew on, then take it in."""
        turn, said = len(self.units) - 1, unit.text("said")
        reply = unit.text("said", "arguments", "input", role="model")[:_SCAN_LIMIT]
        for k in [*asked[:3], *map(int, self._index.used_by(reply)[:3])]:
            self.attention.offer(str(k), _size(self.whole[k]), turn, self._stability[k])
            self.attention.recall(str(k), turn)
        text = unit.text("said", "arguments", "input", "result")[:_SCAN_LIMIT]
        self._index.add(str(turn), text, unit.messages[0].speaker)
        size = _size(self.whole[turn])
        worth = 1 + (self.standing.scorer.score(said) if said and not unit.answers else 0)
        if not self.values[turn] and len(_terms(text[:200])) < 2:  # "Go on." is small, and no use
            worth /= 4
        scale = (self.room / 1000) ** 0.7 * (50 / (size + 20)) ** 0.6
        self._stability[turn] = _UNIT_STABILITY * worth * scale
        self.attention.offer(str(turn), size, turn, self._stability[turn])

    def _hear(self, unit: _Unit) -> None:
        turn, said = len(self.units) - 1, unit.text("said", role="user")
        rules, shown = " ".join(_rules(said)), self.whole[turn]
        self.requests.append(turn)
        self._requested.add(said)
        if unit.role == "user":
            self.openers.append(turn)
            if _has_substance(unit):
                self.latest_task = turn
                self.task = turn if self.task is None and len(self.openers) <= 3 else self.task
        if rules and _size(shown) > (tokens := 2 * self.meter.count(rules) + 40):
            if unit.role == "user":
                shown = self._reworded(unit, f"{_CUT} {rules} {_CUT}")
            else:  # said beside tool results, which have to come along
                shown = self.meter.squeeze([unit], tokens)[0]
        if (rules or _size(shown) <= 60) and self.standing.register(str(turn), rules or said, turn):
            self.excerpts[turn] = shown
            # A rule said again may undo one in between, so it is the later copy that stays.
            if self.standing.forget(str(earlier := self._stated.get(rules or said, -1))):
                del self.excerpts[earlier]
            self._stated[rules or said] = turn

    def _see_values(self, unit: _Unit) -> None:
        subjects: dict[tuple[int, int] | None, str] = {}
        for i, message in enumerate(unit.messages, unit.start):
            for part in message.parts:
                if part.kind == "said" and message.role == "user":
                    self._see(_values(part.text), "user", _GIVEN)
                elif part.kind == "said":
                    self._see(_values(part.text), "assistant", _MENTIONED)
                elif part.kind == "result":
                    source = subjects.get(unit.answers.get((i, part.link)), "tool")
                    values = _values(part.text)
                    if source not in (name for m in unit.messages for _, name in m.calls):
                        self._supersede(values, source)
                    self._see(values, source, _RETURNED)
                elif part.kind in ("arguments", "input"):
                    values = _values(part.text)
                    tool = re.sub(r"[^\w.-]", "_", message.calls[part.link][1])
                    subjects[i, part.link] = _subject(values) or tool
                    self._see(values, tool, _GIVEN, used=True)

    def _supersede(self, values: _Values, subject: str) -> None:
        """A result that gives one value for a key replaces the last one for the same subject."""
        counts = Counter(values.values())
        for value, key in values.items():
            if counts[key] == 1 and key not in ("name", "path", "value"):
                stale, self._scalars[subject, key] = self._scalars.get((subject, key), ""), value
                if stale not in values and self.ghosts.get(stale, ())[:2] == (key, subject):
                    self.value_attention.forget(stale)
                    del self.ghosts[stale]

    def _see(self, values: _Values, source: str, stability: float, used: bool = False) -> None:
        turn = len(self.units) - 1
        self.values[turn].update(values)
        for value, key in values.items():
            old = self.ghosts.get(value)
            tokens = old.tokens if old else max(1, self.meter.count(value + "|"))
            if tokens <= self.max_tokens:
                self.ghosts[value] = _Ghost(key, source, tokens)
                self.value_attention.offer(
                    value, tokens, turn, stability / (5 if _SLIGHT(value) else 1)
                )
                if old and used:
                    self.value_attention.recall(value, turn)


def _rules(said: str) -> list[str]:
    return [
        sentence.strip() for sentence in _SENTENCE.split(said[:_SCAN_LIMIT]) if _stands(sentence)
    ]


# ---- Choosing what to show ---------------------------------------------------------------------

# Shares of the room that the system and pinned messages leave.
_TASK_SHARE = _STANDING_SHARE = 0.15
_ASKED_SHARE = 0.6
_NOTE_SHARE = 0.44  # at most, and less in a room of over 2,000 tokens
_NOTE_RESERVE = 0.3  # what a huge tool result must leave for the note
_NOTE_PER_OMITTED_TOKEN = 0.12


def _headroom(room: int) -> float:
    """The share left free by a compaction: 15% up to 1,000 tokens, rising to 42% at 8,000.

    Providers do not cache short prompts, so a small room is better spent on content.
    """
    return 0.15 + 0.27 * min(1.0, math.log(max(1.0, room / 1000), 8))


class _NoRoom(ValueError):
    """What has to stay does not fit."""


_Newest = tuple[_Unit, list[_Shown]]  # a user's message that the memory has not observed yet


class _Compaction:
    """One choice of what to show. It reads the memory and changes none of its decisions."""

    def __init__(self, memory: _Memory, newest: _Newest | None) -> None:
        self._memory, self._meter, self._max_tokens = memory, memory.meter, memory.max_tokens
        self._newest = newest
        self._last = len(memory.units) - (not newest)
        self._request = self._last if newest else next(reversed(memory.requests), -1)
        self._kept: dict[int, list[_Shown]] = {}
        self._gap: _Shown | None = self._meter.note(_GAP)
        self._used = 0

    def choose(self, asked: Sequence[int]) -> list[_Shown]:
        memory, room = self._memory, self._memory.room
        self._keep_fixed()
        self._keep_essentials()
        ceiling = min(self._max_tokens, self._used + _ASKED_SHARE * room)
        for rank, k in enumerate(asked):
            self._try(k, memory.whole[k], "asked about", ceiling if rank else self._max_tokens)
        target = self._max_tokens - room * _headroom(room)
        values = _strongest(memory.value_attention)
        share = _NOTE_SHARE * min(room, math.sqrt(2000 * room))
        share = min(share, 60 + _NOTE_PER_OMITTED_TOKEN * (memory.total - target))
        note_room = min(share, self._pick(values, share)[1])
        for k in map(int, _strongest(memory.attention)):
            # A request whose reply is gone is little use, unless it gave a value.
            alone = memory.units[k].role == "user" and not memory.values[k] and k + 1 < self._last
            for j in (k + 1, k) if alone and not self._unit(k + 1)[0].messages[0].is_ours else (k,):
                self._try(j, memory.whole[j], "recent or reused", target - note_room)
                if j not in self._kept:
                    break
        note_room = min(self._max_tokens - self._used, max(note_room + 1, target - self._used))
        return self._lay_out(self._note(values, note_room))

    def _unit(self, k: int) -> _Newest:
        if self._newest and k == self._last:
            return self._newest
        return self._memory.units[k], self._memory.whole[k]

    def _mark(self, k: int) -> list[_Shown]:
        """An old request with its reply missing would read as the current one, so mark the gap."""
        if self._gap and k in self._kept and k + 1 not in self._kept and k < self._request:
            return [self._gap] if self._unit(k)[0].role == "user" else []
        return []

    def _put(self, k: int, shown: list[_Shown] | None, why: str = "") -> None:
        self._used -= _size(self._mark(k - 1) + self._mark(k) + self._kept.pop(k, []))
        if shown is not None:
            self._kept[k] = [entry._replace(why=why) for entry in shown] if why else shown
        self._used += _size(self._mark(k - 1) + self._mark(k) + (shown or []))

    def _try(self, k: int, shown: list[_Shown], why: str, ceiling: float) -> None:
        before, needs = self._kept.get(k), self._unit(k)[0].needs
        growth = _size(shown) - _size(before or ())
        if (before and growth <= 0) or self._used + growth - _size(self._mark(k - 1)) > ceiling:
            return
        if needs is None or needs in self._kept:
            self._put(k, shown, why)
            if self._used > ceiling:
                self._put(k, before)

    def _keep_fixed(self) -> None:
        memory = self._memory
        system = [k for k in memory.fixed if memory.units[k].role == "system"]
        for what, why, chosen in (
            ("the system messages", "system message", system),
            ("the system and pinned messages", "pinned", memory.fixed),
        ):
            for k in (j for i in chosen for j in (memory.units[i].needs, i)):
                if k is not None and k not in self._kept:
                    self._put(k, memory.whole[k], why)
            if (need := sum(map(_size, self._kept.values()))) > self._max_tokens:
                raise _NoRoom(f"{what} need {need} tokens, and max_tokens is {self._max_tokens}")

    def _required(self) -> dict[int, str]:
        memory, last = self._memory, self._last
        opener = last if self._newest else next(reversed(memory.openers), -1)
        firsts = ((k, self._unit(k)[0].messages[0]) for k in range(last, -1, -1))
        exchange = next((k for k, m in firsts if m.role == "model" and not m.is_ours), -1)
        required = {last: "newest message", exchange: "newest exchange"}
        required |= dict.fromkeys((opener, self._request), "newest request")
        if not self._meter.strip_thinking and opener < last:
            turn = (k for k in range(opener + 1, last + 1) if memory.units[k].messages[0].reasons)
            required.setdefault(next(turn, -1), "opens the tool turn with its thinking")
        for k in list(required):
            if k >= 0 and (needs := self._unit(k)[0].needs) is not None:
                required.setdefault(needs, "its tool is still running")
        return {k: why for k, why in sorted(required.items()) if k >= 0 and k not in self._kept}

    def _keep_essentials(self) -> None:
        """The newest messages, the task and standing rules, shortened or shed until they fit."""
        memory, room, required = self._memory, self._memory.room, self._required()
        for k, why in required.items():
            self._put(k, self._unit(k)[1], why)
        tasks = self._keep_tasks()
        ceiling = self._used + max(_STANDING_SHARE * room, min(80, room / 3))
        rules = [k for k in map(int, _strongest(memory.standing)) if k not in self._kept]
        for k in rules:
            self._try(k, memory.excerpts[k], "standing rule or detail", ceiling)
        results = any(self._unit(k)[0].answers for k in required) and len(self._kept) <= self._last
        reserve = int(min(_NOTE_RESERVE * room, _NOTE_PER_OMITTED_TOKEN * memory.total) * results)
        others = self._spare_request(required, reserve)
        for chosen, free in ((others, reserve), (others, 0), (required, 0)):
            if self._squeeze(chosen, free, room // 4):
                return
        for k in rules:
            self._put(k, None)
        if self._squeeze(required | tasks):
            return
        self._gap, self._used = None, sum(map(_size, self._kept.values()))
        if self._squeeze(required | tasks):
            return
        for k in [k for k in required | tasks if k < self._request and k not in memory.openers[:1]]:
            self._put(k, None)  # the last resort: whatever came before the request
        if not self._squeeze({k: why for k, why in (required | tasks).items() if k in self._kept}):
            raise _NoRoom(
                f"the messages that must stay need {self._used} tokens even when shortened, "
                f"and max_tokens is {self._max_tokens}"
            )

    def _keep_tasks(self) -> dict[int, str]:
        memory, room = self._memory, self._memory.room
        # The first request stays even if it is only a greeting, since a history must open with one.
        wanted = dict.fromkeys((*memory.openers[:1], memory.task), "original task")
        if not (self._newest and _has_substance(self._newest[0])):
            wanted.setdefault(memory.latest_task, "latest task")
        tasks = {k: why for k, why in wanted.items() if k is not None and k not in self._kept}
        for k, why in tasks.items():
            ample = _size(memory.whole[k]) <= (self._max_tokens - self._used) / 2
            tokens = max(_TASK_SHARE * room, 16, ample * room / 3)
            self._put(k, memory.brief(*self._unit(k), int(tokens)), why)
        return tasks

    def _spare_request(self, required: dict[int, str], reserve: int) -> dict[int, str]:
        """Return what to cut before the request. If that is oversized, cut it around its rules."""
        others = {k: why for k, why in required.items() if self._unit(k)[0].role != "user"}
        excess, room = self._used + reserve - self._max_tokens, self._memory.room
        for k in required.keys() - others.keys() if excess > 0 else ():
            unit, whole = self._unit(k)
            if unit.is_request and _size(whole) > room / 2:
                # Once the work on it is under way, it has to leave room for that work.
                spare = max(0, sum(_size(self._kept[j]) for j in others) - room // 4)
                tokens = _size(whole) - excess + spare if k == self._last else room * 2 // 5
                self._put(k, self._memory.brief(unit, whole, max(tokens, 16)), required[k])
        return others

    def _squeeze(self, chosen: dict[int, str], reserve: int = 0, least: float = -math.inf) -> bool:
        """Shorten these units, but not below `least`, to leave `reserve`. Say whether all fits."""
        if self._used + reserve <= self._max_tokens:
            return True
        tokens = self._max_tokens - reserve - self._used + sum(_size(self._kept[k]) for k in chosen)
        if tokens < least:
            return False
        squeezed = self._meter.squeeze([self._unit(k)[0] for k in chosen], tokens)
        for (k, why), shown in zip(chosen.items(), squeezed):
            self._put(k, shown, why)
        return self._used <= self._max_tokens

    def _visible(self) -> set[str]:
        visible: set[str] = set()
        for k, shown in self._kept.items():
            values = self._memory.values[k] if k < len(self._memory.values) else set()
            if cut := "\n".join(part.text for entry in shown for part in entry.parts):
                values = {value for value in values if value in cut}
            visible |= values
        return visible

    def _pick(self, ranked: list[str], tokens: float) -> tuple[list[str], float]:
        """The strongest values out of sight that fill about `tokens`, and their estimated cost."""
        picked: list[str] = []
        labels: set[str | tuple[str, str]] = set()
        spent: float = self._meter.note(_NOTE).tokens
        ghosts = self._memory.ghosts
        for value in filterfalse(self._visible().__contains__, ranked):
            key, source, cost = ghosts[value]
            if (source, key) not in labels:
                cost += len(key) // 4 + 1 + (source not in labels) * (len(source) // 4 + 1)
                labels.update((source, (source, key)))
            spent += 0.9 * cost  # counted one by one, values come out dearer than in a line
            if spent > tokens:
                break
            picked.append(value)
        return picked, spent if picked else 0

    def _note(self, ranked: list[str], tokens: float) -> _Shown | None:
        """A line of values for each source."""
        picked = self._pick(ranked, tokens)[0]
        tokens = min(self._max_tokens - self._used, 1.05 * tokens + 16)  # the pick is an estimate
        while picked:
            lines: dict[str, _Values] = {}
            for value in picked:
                key, source, _ = self._memory.ghosts[value]
                lines.setdefault(source, {})[value] = key
            body = "\n".join(f"{source}: {_trace(line)}" for source, line in lines.items())
            note = self._meter.note(_NOTE.format(body))
            if note.tokens <= tokens:
                return note
            del picked[max(0, int(0.98 * len(picked) * tokens / note.tokens)) :]
        return None

    def _lay_out(self, note: _Shown | None) -> list[_Shown]:
        """The kept units in order, with the note at the first gap after the user's opening."""
        view: list[_Shown] = []
        opening = min(self._memory.openers[:1], default=self._last if self._newest else -1)
        for k in sorted(self._kept):
            view += self._kept[k]
            if note and opening <= k < self._last and k + 1 not in self._kept:
                view.append(note)
                note = None
            else:
                view += self._mark(k)
        return view


class _Replay:
    """Goes through a history once, settling what is shown at each point where a model is called."""

    def __init__(self, max_tokens: int, meter: _Meter) -> None:
        self.memory = _Memory(max_tokens, meter)
        self._view: list[_Shown] = []
        self._total = 0

    def advance(self, units: list[_Unit]) -> list[_Shown]:
        """Return the view after the last unit.

        A user's message is observed only once something follows it, so that asking something else
        in its place costs no replay.
        """
        memory = self.memory
        for unit in units[len(memory.units) :]:
            whole = memory.meter.show(unit, {})
            view, total = self._view + whole, self._total + sum(m.tokens for m in unit.messages)
            asked = memory.asked_about(unit) if unit.is_request else []
            plain = unit.role == "user" and not (
                unit.messages[0].pinned or unit.messages[0].results
            )
            newest = (unit, whole) if plain else None
            if newest and unit is units[-1]:
                return self._settle(view, asked, newest)
            if not newest:
                memory.observe(unit, whole, asked)
            if unit.prompts and total > memory.max_tokens:
                with suppress(_NoRoom):  # a later point may have room again
                    view = self._settle(view, asked, newest)
            if newest:
                memory.observe(unit, whole, asked)
            self._view, self._total = view, total
        return self._settle(self._view, [], None)

    def _settle(self, view: list[_Shown], asked: list[int], newest: _Newest | None) -> list[_Shown]:
        """Leave the view alone if it fits and shows what was most asked for, or else compact."""
        memory = self.memory
        late = not newest and memory.units[-1].needs is not None  # its call may be out of view
        if _size(view) <= memory.max_tokens and not late:
            intact = {entry.source for entry in view if not entry.parts} if asked else set()
            best = asked[: 3 if newest and _questions(newest[0].text("said")) else 1]
            wanted = (memory.whole[k] for k in best if _size(memory.whole[k]) < memory.room)
            if all(entry.source in intact for whole in wanted for entry in whole):
                return view
        return _Compaction(memory, newest).choose(asked)


class MemoryContext:
    """Fits chat histories into `max_tokens`, system messages included.

    A message costs 4 tokens, plus `count_tokens` of its text, tool names and arguments, plus
    `media_tokens` for each image, sound or file. Messages for which `pin` returns true stay whole.

    Newer Anthropic models reject a thinking block once anything before it has changed, so by
    default a trimmed history has none. With `thinking="keep"` they stay with their messages.
    """

    def __init__(
        self,
        max_tokens: int,
        *,
        count_tokens: Callable[[str], int] = estimate_tokens,
        media_tokens: int = 1000,
        pin: Callable[[Any], object] | None = None,
        thinking: str = "strip",
    ) -> None:
        if thinking not in ("strip", "keep"):
            raise ValueError(f"thinking must be 'strip' or 'keep', not {thinking!r}")
        self._max_tokens = _integer("max_tokens", max_tokens, 1)
        self._pin = _function("pin", pin)
        counter = _function("count_tokens", count_tokens) or estimate_tokens
        media = _integer("media_tokens", media_tokens, 0)
        self._meter = _Meter(counter, media, thinking == "strip")
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._copies: list[Any] = []
        self._messages: list[_Message] = []
        self._units: list[_Unit] = []
        self._replay: _Replay | None = None
        self._view: list[_Shown] = []

    def __getstate__(self) -> dict[str, Any]:
        """The settings alone: all else is a cache."""
        return {name: vars(self)[name] for name in ("_max_tokens", "_pin", "_meter")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        self._reset()

    def fit(self, messages: Sequence[Any]) -> list[Any]:
        """Return the history to send: valid, within the budget, and in the format given.

        The input is never changed. Messages that stay whole are the same objects.
        """
        result = []
        for source, _, edits, *_ in self._plan(messages, messages):
            if isinstance(source, str):
                result.append({"role": "assistant", "content": source})
            else:
                result.append(_edited(messages[source], edits) if edits else messages[source])
        return result

    def explain(self) -> list[dict[str, Any]]:
        """Say of each message in the last `fit` whether it was kept, shortened, ghosted or dropped.

        Each entry has `index`, `role`, `action`, `reason`, `tokens` and `tokens_sent`.
        """
        with self._lock:
            shown = {entry.source: entry for entry in self._view}
            notes = (source for source in shown if isinstance(source, str))
            traced = {v for note in notes for _, values in _read_note(note) for v in values}
            report = []
            for i, message in enumerate(self._messages if self._view else ()):
                if entry := shown.get(i):
                    action = "shortened" if entry.edits else "kept"
                    reason = entry.why or ("recent" if self._replay else "fits")
                    if entry.edits:
                        reason += ", cut to fit" if entry.parts else ", without its thinking"
                elif any(not traced.isdisjoint(_values(part.text)) for part in message.parts):
                    action, reason = "ghosted", "faded; values in the note"
                else:
                    action, reason = "dropped", "faded; not reused lately"
                report.append(
                    {
                        "index": i,
                        "role": self._copies[i].get("role") or self._copies[i]["type"],
                        "action": action,
                        "reason": reason,
                        "tokens": message.tokens,
                        "tokens_sent": entry.tokens if entry else 0,
                    }
                )
            return report

    def apply(self, messages: list[Any], *, count_tokens: object = None) -> None:
        """Fit LangChain messages in place: `ContextEditingMiddleware(edits=[context])`.

        LangChain's counter takes whole messages, so this context's own is used instead.
        """
        plain = [_from_langchain(message) for message in messages]
        result = []
        for source, _, edits, *_ in self._plan(plain, messages):
            if isinstance(source, str):
                result.append(sys.modules["langchain_core.messages"].AIMessage(source))
            elif edits:
                result.append(_to_langchain(messages[source], _edited(plain[source], edits)))
            else:
                result.append(messages[source])
        messages[:] = result

    def input_filter(self, data: Any) -> Any:
        """Fit an OpenAI Agents call: `RunConfig(call_model_input_filter=context.input_filter)`."""
        instructions = data.model_data.instructions
        system = [{"role": "system", "content": instructions}] if instructions else []
        fitted = self.fit([*system, *data.model_data.input])
        return replace(data.model_data, input=fitted[len(system) :])

    def _plan(self, messages: Sequence[Any], originals: Sequence[Any]) -> list[_Shown]:
        if isinstance(messages, (str, bytes)) or not isinstance(messages, Sequence):
            raise TypeError(f"messages must be a list, not {type(messages).__name__}")
        if not messages:
            raise ValueError("messages is empty")
        with self._lock:
            try:
                self._catch_up(messages, originals)
                if sum(message.tokens for message in self._messages) <= self._max_tokens:
                    self._replay = None
                    self._view = [_Shown(i, m.tokens, {}, "") for i, m in enumerate(self._messages)]
                else:
                    self._replay = self._replay or _Replay(self._max_tokens, self._meter)
                    self._view = self._replay.advance(self._units)
            except BaseException:
                self._reset()  # the cache may be half updated
                raise
            return self._view

    def _catch_up(self, messages: Sequence[Any], originals: Sequence[Any]) -> None:
        """Read what is new or changed, and forget what was worked out from the changed part."""
        same = min(len(messages), len(self._messages))
        for i, raw in enumerate(messages):
            pinned = bool(self._pin and self._pin(originals[i]))
            if i < same and raw == self._copies[i] and pinned == self._messages[i].pinned:
                continue
            try:
                copy = _plain(raw)
                message = _read(copy)
            except ValueError as error:
                raise ValueError(f"message {i}: {error}") from None
            message.pinned = pinned
            if i >= same or message != self._messages[i]:
                same = min(same, i)
                self._messages[i : i + 1] = [message]
                message.tokens = self._meter.price(message.parts)
            self._copies[i : i + 1] = [copy]
        del self._copies[len(messages) :], self._messages[len(messages) :]
        while self._units and self._units[-1].stop > same:
            self._units.pop()
        del self._units[-1:]  # new messages may belong to it
        settled = len(self._units)
        _group(self._messages, self._units)
        if self._replay:
            seen = self._replay.memory.units
            if seen[settled:] != self._units[settled : len(seen)]:
                self._replay = None


def _from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = [
        {"id": call.get("id"), "function": {"name": call["name"] or "", "arguments": call["args"]}}
        for call in (
            *getattr(message, "tool_calls", ()),
            *getattr(message, "invalid_tool_calls", ()),
        )
    ]
    plain = {"role": role, "content": message.content, "name": message.name, "tool_calls": calls}
    return plain | {"tool_call_id": getattr(message, "tool_call_id", None)}


def _to_langchain(original: Any, plain: dict[str, Any]) -> Any:
    """Write the edits back, to every place where LangChain keeps a call's arguments."""
    update, calls = {"content": plain["content"]}, iter(plain["tool_calls"])
    for name in ("tool_calls", "invalid_tool_calls"):
        if listed := getattr(original, name, None):
            update[name] = [old | {"args": next(calls)["function"]["arguments"]} for old in listed]
    arguments = {call["id"]: call["function"]["arguments"] for call in plain["tool_calls"]}
    for block in (b for b in plain["content"] if isinstance(b, dict)):
        if (given := arguments.get(block.get("call_id") or block.get("id"))) is not None:
            for key in block.keys() & {"input", "args", "arguments"}:
                block[key] = (
                    _dump(given) if key == "arguments" and isinstance(given, dict) else given
                )
    return original.model_copy(update=update)
