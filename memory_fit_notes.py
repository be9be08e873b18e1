"""The text that `fit` writes: excerpts of long messages, and notes for omitted ones."""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import groupby
from types import MappingProxyType
from typing import Any, NamedTuple

from memory_fit_calls import FENCE, Kind, command_in, json_failed
from memory_fit_recall import RECALL_TOOL, shorter_page
from memory_messages import MESSAGE_TOKENS, Entry, Number, Part, Path, dump, parse_json, size
from memory_messages_groups import (
    FOLDER,
    Group,
    Meter,
    NoteWriter,
    between_turns,
    place_system_messages,
    with_missing_results,
)
from memory_secrets import one_line
from memory_text import Span, clip, end_before, start_after

__all__: list[str] = []  # for the library's own use

Focus = Callable[[str], Sequence[Span]]  # gives the spans of a text to keep first, best first
PartId = tuple[int, Path]  # an entry's position in its group, and a part's path in that entry


class Settings(NamedTuple):
    """The caller's options that affect how a group is shown."""

    meter: Meter
    tool_kinds: Mapping[str, Kind] = MappingProxyType({})
    keeps_thinking: bool = False
    can_recall: bool = False  # whether the model has the recall tool


# ---- Shortening one text -----------------------------------------------------------------------
#
# An omission mark such as "[… 12 lines of #7 omitted …]" replaces what is cut. `ref` is that 7.

MARK_CHARS = 36  # the usual length of a mark
# In pruned JSON, a string may take _FIELD_CHARS, plus a share for each item that a list keeps.
_FIELD_CHARS = 200
_FIELD_CHARS_PER_ITEM = 60
_MIN_FIELDS = 12  # the fewest that a pruned object keeps
_MIN_ITEMS = 3  # the fewest that a pruned inner list keeps


def _omission_mark(text: str, start: int, end: int, ref: int) -> str:
    at_line_end = text.startswith("\n", start)
    lines = text.count("\n", start + 1, end)
    if lines > 1 and (at_line_end or start == 0):
        return f"\n[… {lines:,} lines of #{ref} omitted …]\n"
    edge = "\n" if at_line_end else " "
    return f"{edge}[… {end - start:,} characters of #{ref} omitted …]{edge}"


def _excerpt_text(text: str, chars: int, ref: int, wanted: Sequence[Span]) -> str:
    """Keep the wanted spans in up to two thirds of `chars`, then the text's head and tail."""
    spans: list[Span] = []
    remaining = chars - MARK_CHARS
    for start, end in wanted:
        cost = end - start + MARK_CHARS
        reserved = chars // 3 if spans else chars // 20  # the best span may take nearly all
        if remaining - cost >= reserved:
            spans.append((start, end))
            remaining -= cost
    remaining = max(0, remaining)
    head = end_before(text, 0, min(len(text), remaining * 2 // 3))
    tail = start_after(text, max(head, len(text) - (remaining - head)), len(text))
    # Do not cut through a mark from an earlier excerpt.
    opening = text.rfind("[… ", 0, head)
    if opening > text.rfind(" …]", 0, head):
        head = opening
    closing = text.find("…]", tail)
    if closing >= 0 and text.find("[… ", tail, closing) < 0:
        tail = closing + 2
    return _with_marks(text, [(0, head), *spans, (tail, len(text))], ref)


def _with_marks(text: str, spans: Sequence[Span], ref: int) -> str:
    """These spans of a text, with an omission mark for each gap."""
    if not spans:
        return f"[… #{ref} omitted …]"
    pieces = []
    at = 0
    for start, end in [*sorted(spans), (len(text), len(text))]:
        if start - at > MARK_CHARS or text[at:start].strip():
            pieces.append(_omission_mark(text, at, start, ref))
            at = start
        pieces.append(text[at:end])
        at = max(at, end)
    return "".join(pieces).strip()


def _to_json(data: Any) -> str:
    """Serialise parsed JSON, with each number exactly as the source wrote it."""
    if isinstance(data, dict):
        fields = (f"{dump(key)}: {_to_json(value)}" for key, value in data.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(data, list):
        return f"[{', '.join(map(_to_json, data))}]"
    return data if isinstance(data, Number) else dump(data)


class _Pruner:
    """Shortens JSON to about `width` items per container, and cuts long strings in proportion."""

    def __init__(self, ref: int, focus: Focus) -> None:
        self._ref = ref
        self._focus = focus
        self._ranked: dict[int, list[Any]] = {}  # a container's id() -> its keys, best first

    def pruned(self, data: Any, width: int, depth: int = 0) -> Any:
        chars = _FIELD_CHARS + _FIELD_CHARS_PER_ITEM * width
        if isinstance(data, str) and len(data) > chars:
            return _excerpt_text(data, chars, self._ref, self._focus(data))
        keys: Iterable[Any]
        if isinstance(data, dict):
            keys = data
            limit = max(width, _MIN_FIELDS)
        elif isinstance(data, list):
            keys = range(len(data))
            limit = max(width, _MIN_ITEMS) if depth > 1 else width
        else:
            return data
        if len(data) > limit + 1:  # a mark in place of one item would save nothing
            if id(data) not in self._ranked:
                self._ranked[id(data)] = sorted(keys, key=lambda key: self._rank(key, data[key]))
            kept = set(self._ranked[id(data)][:limit])
            keys = [key for key in keys if key in kept]
        shown = {key: self.pruned(data[key], width, depth + 1) for key in keys}
        missing = len(data) - len(shown)
        if missing:
            shown["…"] = f"[… {missing:,} of {len(data):,} entries of #{self._ref} omitted …]"
        return shown if isinstance(data, dict) else list(shown.values())

    def _rank(self, key: Any, value: Any) -> int:
        """Failures and values in focus come first, then scalar fields such as a total."""
        is_in_focus = not isinstance(value, Number) and self._focus(_to_json(value))
        if is_in_focus or json_failed(value):
            return 0
        return 1 if isinstance(key, str) and not isinstance(value, (dict, list)) else 2


def _excerpt(text: str, chars: int, ref: int, focus: Focus) -> str:
    """Shorten a text to about `chars`, in whole JSON items, lines or sentences."""
    if len(text) <= max(chars, MARK_CHARS):
        return text
    if chars < MARK_CHARS:
        return _with_marks(text, [], ref)
    data = parse_json(text)
    if data is None:
        return _excerpt_text(text, chars, ref, focus(text))
    pruner = _Pruner(ref, focus)
    best = ""
    low = 1
    high = chars // 8
    while low <= high:  # binary search for the greatest width that fits
        width = (low + high) // 2
        shown = _to_json(pruner.pruned(data, width))
        if len(shown) <= chars:
            best = shown
            low = width + 1
        else:
            high = width - 1
    return best or _excerpt_text(text, chars, ref, [])  # the head at least has the outer keys


# ---- Shortening one group ----------------------------------------------------------------------

_CUTTABLE = ("said", "result", "arguments", "reasoning", "sealed")
_MIN_PART_TOKENS = 20  # media and the user's words are cut only to leave each part this much

_Cuts = dict[int, dict[Path, tuple[str, Any]]]  # entry position -> path -> new (text, raw value)


class _SizedPart(NamedTuple):
    position: int  # of its entry in the group
    part: Part
    tokens: int
    is_users: bool  # whether it is the user's words


def water_level(sizes: Sequence[int], total: int) -> int:
    """Water-filling: the highest cap under which the capped sizes sum to at most `total`."""
    for i, tokens in enumerate(sorted(sizes)):
        if tokens * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= tokens
    return max(sizes, default=0)


def _shorter_arguments(part: Part, chars: int) -> tuple[str, Any, list[str]]:
    """Drop a call's longest arguments until it has about `chars`. The rest stay as written.

    Returns the new text, the new raw value, and the names of the dropped arguments.
    """
    data = parse_json(part.text, math.inf)
    if not isinstance(data, dict):
        return part.stand_in, part.stand_in, ["input"]
    lengths = {key: len(_to_json({key: value})) for key, value in data.items()}
    total = sum(lengths.values())
    dropped = []
    for key in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if total > chars and (lengths[key] > 2 * MARK_CHARS or not chars):
            dropped.append(key)
            del data[key]
        total -= lengths[key]
    if not dropped:
        return part.text, part.text, []
    text = _to_json(data)
    value = json.loads(text) if isinstance(part.stand_in, dict) else text
    return text, value, dropped


class Cutter:
    """Shortens a group's messages to a given size, and keeps them valid for the provider."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self._group = group
        self._settings = settings
        self._meter = settings.meter

    def finalized(self, entries: list[Entry], fresh: bool = False) -> list[Entry]:
        """Make entries ready to send.

        `fresh` means that nothing before them has changed, so their thinking is still valid.
        """
        if not (fresh or self._settings.keeps_thinking):
            entries = list(filter(None, map(self._without_thinking, entries)))
        return with_missing_results(self._group, entries, self._meter)

    def _without_thinking(self, entry: Entry) -> Entry | None:
        removals = {part.path: ("", None) for part in entry.parts if part.kind == "thinking"}
        if not removals or entry.message.is_superseded:
            return entry
        stripped = self._meter.changed(entry, removals)
        if stripped.parts:
            return stripped
        model_messages = sum(other.message.role == "model" for other in self._group.entries)
        if model_messages > 1 or not entry.message.format.holds_notes:
            return None
        # If the message went, two user messages would be adjacent.
        return self._meter.with_text(stripped, f"[… reasoning of #{entry.source} omitted …]", True)

    @cached_property
    def _parts(self) -> list[_SizedPart]:
        """The parts that can be cut."""
        parts = []
        for position, entry in enumerate(self._group.entries):
            for part in entry.parts:
                if not (part.path and part.kind in _CUTTABLE):
                    continue
                if len(entry.parts) == 1:  # already counted
                    tokens = entry.tokens - MESSAGE_TOKENS
                else:
                    tokens = self._meter.count(part.text) + part.hidden_tokens
                is_users = part.kind == "said" and entry.message.role == "user"
                parts.append(_SizedPart(position, part, tokens, is_users))
        return parts

    def capped_size(self, cap: int) -> int:
        """The group's size if each cuttable part takes at most `cap` tokens."""
        whole = size(self.finalized(self._group.entries, fresh=True))
        return whole - sum(max(0, sized.tokens - cap) for sized in self._parts)

    def cuts_arguments(self, tokens: int) -> bool:
        """Whether a call may lose an argument if the group is cut to `tokens`."""
        cap = water_level([sized.tokens for sized in self._parts], tokens - self.capped_size(0))
        return any(sized.part.kind == "arguments" and sized.tokens > cap for sized in self._parts)

    def only(self, spans: Mapping[PartId, list[Span]], rows: list[Row]) -> list[Entry]:
        """Keep the calls whole, but only these spans of the results and the user's words.

        A result with no spans shows the rows of its message instead.
        """
        cuts, _ = self._drop_media(-sys.maxsize, 0)
        omitted = self._unmarked_media(cuts)
        for position, part, _, is_users in self._parts:
            if len(part.text) <= MARK_CHARS or not (part.kind == "result" or is_users):
                continue
            ref = self._group.start + position
            kept = spans.get((position, part.path), [])
            text = _with_marks(part.text, kept, ref)
            if part.kind == "result" and not kept:
                text += "".join(f"\n{row.text}" for row in rows if row.ref == ref)
                rows = [row for row in rows if row.ref != ref]
            if text != part.text.strip():
                cuts.setdefault(position, {})[part.path] = (text, text)
        return self.finalized(self._edited(cuts, omitted))

    def within(self, tokens: int, focus: Focus, fresh: bool) -> list[Entry]:
        """Cut to `tokens`, longest parts first. Media and the user's words are cut last."""
        parts = self._parts
        focus = cache(focus)
        whole = size(self.finalized(self._group.entries, fresh))
        uncuttable = whole - sum(sized.tokens for sized in parts)
        minimum = sum(min(sized.tokens, _MIN_PART_TOKENS) for sized in parts)
        media_cuts, allowance = self._drop_media(tokens - uncuttable, minimum)
        user_tokens = sum(sized.tokens for sized in parts if sized.is_users)
        if allowance - user_tokens >= minimum:
            parts = [sized for sized in parts if not sized.is_users]
            allowance -= user_tokens
        backoff = 1
        while True:  # parts are cut by characters, so a try may overshoot in tokens
            cap = water_level([sized.tokens for sized in parts], allowance)
            entries = self.finalized(self._cut(parts, cap, focus, media_cuts), fresh)
            excess = size(entries) - tokens
            if excess <= 0 or cap == 0:
                return entries
            allowance -= max(min(excess, allowance // 2), backoff)
            backoff *= 2

    def _drop_media(self, allowance: int, minimum: int) -> tuple[_Cuts, int]:
        """Drop media until the allowance for text reaches `minimum`. Also returns the allowance."""
        cuts: _Cuts = {}
        for position, entry in enumerate(self._group.entries):
            for part in entry.parts:
                if part.kind == "media" and part.path and allowance < minimum:
                    mark = f"[… media of #{entry.source} omitted …]"
                    change = ("", None) if part.stand_in is None else (mark, mark)
                    cuts.setdefault(position, {})[part.path] = change
                    freed = self._meter.price([part]) - self._meter.price([])
                    allowance += freed - self._meter.count(mark)
        return cuts, allowance

    def _unmarked_media(self, cuts: _Cuts) -> list[str]:
        """Descriptions of the dropped media that could not be replaced by a mark."""
        return [
            f"media of #{self._group.start + position}"
            for position, changes in cuts.items()
            if ("", None) in changes.values()
        ]

    def _cut(
        self, parts: Sequence[_SizedPart], cap: int, focus: Focus, media_cuts: _Cuts
    ) -> list[Entry]:
        cuts = {position: dict(changes) for position, changes in media_cuts.items()}
        omitted = self._unmarked_media(media_cuts)
        for position, part, tokens, _ in parts:
            if tokens <= cap:
                continue
            chars = len(part.text) * cap // tokens
            if part.kind == "arguments":
                text, value, dropped = _shorter_arguments(part, chars)
                if dropped and cap:
                    names = clip(one_line(", ".join(dropped)), 60)
                    omitted.append(f"the {names} argument of #{self._group.start + position}")
            elif part.kind == "sealed":
                text = ""
                value = None
            else:
                text = value = self._part_excerpt(position, part, chars, focus)
            if text != part.text or value is None:
                cuts.setdefault(position, {})[part.path] = (text, value)
        return self._edited(cuts, omitted)

    def _part_excerpt(self, position: int, part: Part, chars: int, focus: Focus) -> str:
        ref = self._group.start + position
        text = part.text
        if part.kind == "result":
            page = shorter_page(text, chars)
            if page:
                return page
        if part.kind == "said" and command_in(self._group, position):
            # The command goes whole: the model would copy a mark inside it into its next one.
            text = FENCE.sub(f"[… code of #{ref} omitted …]", text)
        hint = f"\n[{RECALL_TOOL} gives all of #{ref}]"
        if not self._settings.can_recall or chars <= 3 * len(hint):
            hint = ""
        return _excerpt(text, chars - len(hint), ref, focus) + hint

    def _edited(self, cuts: _Cuts, omitted: list[str]) -> list[Entry]:
        entries = list(self._group.entries)
        for position, changes in cuts.items():
            entries[position] = self._meter.changed(entries[position], changes)._replace(cut=True)
        if omitted:
            self._append_mark(entries, f"[… {' and '.join(omitted)} omitted …]")
        return entries

    def _append_mark(self, entries: list[Entry], mark: str) -> None:
        """Add a mark to the last result or user text. In a call, the model would imitate it."""
        for kind, roles in (("result", ("user", "tool", "model")), ("said", ("user",))):
            for position in reversed(range(len(entries))):
                entry = entries[position]
                parts = [part for part in entry.parts if part.kind == kind]
                if parts and entry.message.role in roles:
                    text = f"{parts[-1].text}\n{mark}".strip()
                    entries[position] = self._meter.changed(entry, {parts[-1].path: (text, text)})
                    return


# ---- Notes -------------------------------------------------------------------------------------

SUMMARY = "summary of earlier messages:"
LEFT_OUT = "[…]"
_INDENT = "\n  "  # continuation lines are indented, so that no text can close a note or forge a row


class Row(NamedTuple):
    """A line of a note."""

    ref: int  # the index of the message that it comes from
    text: str
    call: object = None  # a call's arguments, to tell a repeated call from one that reads alike


class Form(NamedTuple):
    """How a group appears in the prompt: as messages, as rows of a note, or not at all."""

    group: Group
    entries: list[Entry]
    rows: Sequence[Row] = ()
    omitted_requests: int = 0  # user messages
    unlisted_changes: int = 0  # changes that have no row
    legend: str = ""  # a line for the top of its note


def indented(text: str) -> str:
    return _INDENT.join(line.rstrip() for line in text.splitlines() if line.strip())


def _ref_range(first: int, last: int) -> str:
    return f"#{first}-{last}" if last > first else f"#{first}"


def _row_label(rows: Sequence[Row]) -> str:
    """The message numbers of rows with the same text. Only identical calls get "3 times"."""
    if len(rows) > 1 and all(row.call == rows[0].call for row in rows):
        return f"{_ref_range(rows[0].ref, rows[-1].ref)} {len(rows)} times"
    return " ".join(f"#{row.ref}" for row in rows)


_PATH_START = r"(?<![\w/:.~…])"
_ABSOLUTE_PATH = re.compile(_PATH_START + r"(?:/[\w.@+-]+){2,20}/")
_MIN_SAVED_CHARS = 100


def _shared_folder(rows: Iterable[Row]) -> str:
    """The folder whose abbreviation saves the most characters. Empty if it saves few."""
    paths = Counter(path for row in rows if row.call for path in _ABSOLUTE_PATH.findall(row.text))
    saved = Counter[str]()
    for path, times in paths.items():
        for slash in re.finditer("/", path):
            saved[path[: slash.end()]] += times * (slash.end() - len(FOLDER))
    folder = max(saved, key=saved.__getitem__, default="")
    return folder if saved[folder] - len(folder) >= _MIN_SAVED_CHARS else ""


def _abbreviate_folder(forms: Sequence[Form]) -> Sequence[Form]:
    """Abbreviate the folder that the calls share. The first note that does so gets a legend."""
    folder = _shared_folder(row for form in forms for row in form.rows)
    if not folder:
        return forms
    pattern = re.compile(_PATH_START + re.escape(folder))
    legend = f"# {FOLDER} stands for {folder}"

    def abbreviated(row: Row) -> Row:
        return row._replace(text=pattern.sub(FOLDER, row.text)) if row.call else row

    result = []
    for form in forms:
        if any(row.call and pattern.search(row.text) for row in form.rows):
            form = form._replace(rows=list(map(abbreviated, form.rows)), legend=legend)
            legend = ""
        result.append(form)
    return result


def _note(gap: Sequence[Form], hint: str = "", summary: str = "") -> str:
    """The note for a run of omitted groups."""
    last = gap[-1].group.stop - 1
    heading = f"[{_ref_range(gap[0].group.start, last)} omitted"
    counts = {
        "user message": sum(form.omitted_requests for form in gap),
        "unlisted change": sum(form.unlisted_changes for form in gap),
    }
    missing = [f"{n} {noun}{'s' if n > 1 else ''}" for noun, n in counts.items() if n]
    if missing:
        heading += ", with " + " and ".join(missing)
    heading += hint
    lines = [form.legend for form in gap if form.legend]
    rows = (row for form in gap for row in form.rows)
    for text, alike in groupby(rows, lambda row: row.text):
        lines.append(f"{_row_label(list(alike))} {indented(text)}")
    if summary:
        lines.append(indented(f"#{last} {SUMMARY}\n{summary}"))
    return "\n".join([f"{heading}:", *lines, "]"]) if lines else f"{heading}]"


def render_history(forms: Sequence[Form], settings: Settings, summary: str) -> list[Entry]:
    """The groups that are shown, with a note for each gap. The last note gets the summary."""
    forms = _abbreviate_folder(forms)
    writer = NoteWriter(settings.meter)
    last_omitted = next((form for form in reversed(forms) if not form.entries), None)
    hint = ""  # only the first note has it
    if settings.can_recall:
        hint = f", but {RECALL_TOOL} fetches any omitted message by number or by query"
    gap: list[Form] = []
    for form in forms:
        if not form.entries:
            gap.append(form)
            continue
        if gap and form.group.role != "system":  # one note covers both sides of a system message
            gap_summary = summary if gap[-1] is last_omitted else ""
            if writer.has_begun or gap_summary or any(omitted.rows for omitted in gap):
                writer.add_note(_note(gap, hint, gap_summary))
                hint = ""
            gap = []
        writer.add(form.entries)
    groups = [form.group for form in forms]
    has_later_system = any(group.role == "system" for group in groups[1:])
    return place_system_messages(
        writer.entries, between_turns(groups) if has_later_system else set()
    )


def render_repeats(turns: Iterable[tuple[Sequence[Form], bool]], meter: Meter) -> list[Entry]:
    """Earlier turns, labelled as repeats. Each comes with whether a change has followed it."""
    writer = NoteWriter(meter)
    for (request, *rest), is_outdated in turns:
        caveat = "; things have been changed since" if is_outdated else ""
        words = "\n".join(part.text for entry in request.entries for part in entry.parts)
        text = f"[#{request.group.start}, from earlier, repeated here{caveat}]\n{words}"
        message = request.group.entries[0].message
        writer.add([meter.own(message.format.say("user", text, message.speaker))])
        for is_shown, run in groupby(rest, lambda form: bool(form.entries)):
            if is_shown:
                writer.add([entry for form in run for entry in form.entries])
            else:
                writer.add_note(_note(list(run)))
        if writer.awaits_reply:
            writer.add_note(f"[#{request.group.stop} omitted]")
    if writer.entries:
        writer.add_note("[end of what is repeated from earlier]")
        writer.settle_notes()
    return writer.entries


# ---- Parsing the notes in a history that the caller stored after `fit` --------------------------

_LINE = re.compile(r"^((?:#\d+(?:-\d+)? )+)(?:(\d{1,4}) times )?(.*(?:\n .*)*)", re.MULTILINE)


def stored_lines(note: str) -> Iterator[str]:
    """A note's rows without their numbers. Its summary is skipped: the next one replaces it."""
    if note.startswith("[ghost:"):  # release 0.1's form. Its sources are ambiguous
        for line in reversed(note.splitlines()[1:-1]):
            source, _, trace = line.partition(": ")
            pairs = (pair.partition("=") for pair in trace.split(", "))
            fields = (f"{key}={value}" for key, _, values in pairs for value in values.split("|"))
            yield f"{source} mentioned {', '.join(fields)}"
    # Earlier releases put the model's words in quotation marks, and some in the heading.
    note = re.sub(r'(?m)^\[#[^\n;]*; (I said ".*")\]', r"#0 \1", note)
    for refs, times, line in _LINE.findall(note):
        line = re.sub(r'(?s)\AI said "(.*)"\Z', r"I said: \1", line).replace(_INDENT, "\n")
        if not line.startswith(SUMMARY):
            yield from [line] * int(times or len(refs.split()))


def stored_count(note: str, what: str) -> int:
    """The count of "user message" or "unlisted change" in a stored note's heading."""
    return sum(map(int, re.findall(rf"^\[#[^\n;:]*?(\d+) {what}", note, re.MULTILINE)))
