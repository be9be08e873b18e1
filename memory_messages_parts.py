"""What the formats share: checked fields, and the parts for calls, results and media."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from memory_messages import Call, Message, Part, PartKind, Path, Result
from memory_messages_copies import dump

__all__: list[str] = []  # for the library's own use

_ENCRYPTED_CHARS_PER_TOKEN = 6  # base64 of text of about 4.5 bytes a token

KNOWN_FORMATS = (
    "OpenAI Chat, OpenAI Responses, Anthropic, Gemini, Bedrock Converse, Strands, Ollama, "
    "pydantic-ai and LangChain"
)

FREE_TEXT = ("text", "content", "output", "stdout", "stderr", "logs", "result")
_UNCHARGED = frozenset(
    """type id status signature fingerprint cache_control prompt_cache_breakpoint kind part_kind
    timestamp provider_name""".split()
)
NO_RESULT = "[no result: this call was interrupted, and may not have run]"
_IS_TEXT_FILE = re.compile(r"(?:data:)?(?:text/|application/json)|(?:txt|md|csv|html)$").match
_PDF_PAGES = re.compile(rb"/Type\s*/Page\b").findall
_OBJECT_STREAMS = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL).finditer
_MOST_STREAMS, _STREAM_BYTES, _MOST_UNPACKED_BYTES = 2000, 2**18, 2**25
_ENCRYPTED_PAGE_BYTES = 100_000  # a guess, for a PDF whose pages cannot be counted


def unknown_format(why: str) -> ValueError:
    return ValueError(f"is in an unknown format: {why}. The known ones are {KNOWN_FORMATS}")


def need(holder: Any, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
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
    pages = len(_PDF_PAGES(data)) + sum(len(_PDF_PAGES(objects)) for objects in _unpacked(data))
    return pages or max(1, len(data) // _ENCRYPTED_PAGE_BYTES)


def _unpacked(pdf: bytes) -> Iterator[bytes]:
    """The streams in which a PDF compresses its objects, as far as a bound on their size."""
    left = _MOST_UNPACKED_BYTES
    for found in islice(_OBJECT_STREAMS(pdf), _MOST_STREAMS):
        with suppress(zlib.error):
            packed = pdf[found.end() : found.end() + _STREAM_BYTES]
            yield (objects := zlib.decompressobj().decompress(packed, left))
            left -= len(objects)
        if left <= 0:
            return


def media_part(block: Any, path: Path = (), stand_in: Any = None) -> Part:
    """The part for an image, a sound or a file. A document costs more, the more it holds."""
    leaves = list(_leaves(block))
    data = max(leaves, key=len, default="")
    is_text = len(data) > 4000 and any(_IS_TEXT_FILE(x[:40]) for x in leaves if type(x) is str)
    tokens = _encrypted_tokens(data) if is_text else 0
    return Part("media", "", path, stand_in=stand_in, hidden_tokens=tokens, pages=_pages(data))


def opaque_parts(value: Any, path: Path, result: int = -1, call: int = -1) -> Iterator[Part]:
    """Charge for an unknown structure. Only free text may be cut, and in a call only code."""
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
            elif key not in _UNCHARGED and not str(key).endswith("_id"):
                yield from opaque_parts(inner, (*path, key), result, call)


def _opaque_text(text: str | bytes, path: Path, result: int, call: int) -> Part:
    if isinstance(text, bytes) or "encrypted" in str(path[-1]):
        return Part("fixed", "", hidden_tokens=_encrypted_tokens(text))
    if call >= 0 and path[-1] in ("diff", "code"):
        return Part("arguments", text, path, call, stand_in="")
    if call < 0 and path[-1] in FREE_TEXT:
        return Part("result", text, path, result)
    return Part("fixed", text, path, call)


def whole_part(kind: PartKind, block: Any, path: Path) -> Part:
    """One part for a block that is never cut, however its text is laid out."""
    if not isinstance(block, dict):
        return Part(kind, block if isinstance(block, str) else "", path)
    data = block.get("data") if isinstance(block.get("data"), str) else ""
    found = list(
        opaque_parts({k: v for k, v in block.items() if v != data and k != "format"}, path)
    )
    hidden = _encrypted_tokens(data) + sum(part.hidden_tokens for part in found)
    return Part(kind, "".join(part.text for part in found), path, hidden_tokens=hidden)


def add_lasting(message: Message, block: Any, path: Path) -> None:
    message.parts.append(whole_part("lasting", block, path))


def add_thinking(message: Message, block: Any, path: Path) -> None:
    message.has_reasoning = True
    message.parts.append(whole_part("thinking", block, path))


def add_call(message: Message, call: Call, given: Any, path: Path, empty: str = "{}") -> None:
    """Add a call and its arguments. Those of a hosted call are the provider's, and stay."""
    link = len(message.calls)
    message.calls.append(call)
    message.parts.append(Part("fixed", call.name))
    text = given if isinstance(given, str) else "" if given is None else dump(given)
    kind: PartKind = (
        "arguments" if isinstance(given, (str, dict)) and not call.is_hosted else "fixed"
    )
    message.parts.append(Part(kind, text, path, link, {} if isinstance(given, dict) else empty))


def add_result(message: Message, result: Result) -> int:
    """Add a result, and return the link for its parts."""
    if message.role == "model":
        result = result._replace(is_hosted=True)
    message.results.append(result)
    return len(message.results) - 1


def data_part(value: Any, path: Path, link: int, stand_in: Any = None) -> Part:
    """A result that may be any JSON value. An excerpt of it is a text."""
    return Part("result", value if isinstance(value, str) else dump(value), path, link, stand_in)


def signature_parts(data: Any) -> list[Part]:
    """What a Gemini signature costs: it is the model's reasoning, encrypted."""
    return [Part("fixed", "", hidden_tokens=_encrypted_tokens(data))] if data else []
