"""Price messages, and change an entry's text so that its price stays right."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memory_messages import MESSAGE_TOKENS, Entry, Message, Part, Path, holding, inserted
from memory_messages_formats import read

__all__: list[str] = []  # for the library's own use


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
                value = holding(part.stand_in, text)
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
            after = (p.path[1] for p in own if p.kind not in ("thinking", "reasoning", "lasting"))
            place = next(after, math.inf) if first else math.inf
            edits = inserted(entry.edits, form.key, place, [form.text_block(text)])
        else:
            edits = {**entry.edits, (form.key,): text}
        ahead = sum(part.kind == "thinking" for part in own) if first else len(entry.parts)
        parts = [*entry.parts[:ahead], Part("fixed", text), *entry.parts[ahead:]]
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)
