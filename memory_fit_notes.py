"""What `fit` writes in place of messages: excerpts, and notes for those that are missing."""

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

from memory_fit_calls import FENCE, Kind, command_in, json_flag
from memory_fit_recall import RECALL_TOOL, shorter_page
from memory_messages import MESSAGE_TOKENS, Entry, Number, Part, Path, dump, parsed, size
from memory_messages_groups import (
    FOLDER,
    Group,
    Meter,
    NoteWriter,
    between_turns,
    repaired,
    reseated,
)
from memory_secrets import one_line
from memory_text import Span, clip, end_before, start_after

__all__: list[str] = []  # for the library's own use

Focus = Callable[[str], Sequence[Span]]  # the passages of a text to keep first, best first
Spot = tuple[int, Path]  # a part, by its entry's place in the group and its own in the message


class Settings(NamedTuple):
    """What the caller chose, as far as it bears on one group."""

    meter: Meter
    tool_kinds: Mapping[str, Kind] = MappingProxyType({})
    keeps_thinking: bool = False
    can_recall: bool = False  # whether the model has the recall tool


# ---- An excerpt of one text ----------------------------------------------------------------------

MARK_CHARS = 36
_FIELD_CHARS, _FIELD_CHARS_PER_RECORD = 200, 60  # what a text inside JSON may take
_WHOLE_FIELDS, _WHOLE_ITEMS = 12, 3  # an object or an inner list of no more is never thinned


def _mark(text: str, start: int, end: int, ref: int) -> str:
    is_lines = text[start : start + 1] == "\n" or start == 0
    if is_lines and (lines := text.count("\n", start + 1, end)) > 1:
        return f"\n[… {lines:,} lines of #{ref} omitted …]\n"
    edge = "\n" if text[start : start + 1] == "\n" else " "
    return f"{edge}[… {end - start:,} characters of #{ref} omitted …]{edge}"


def _excerpt_text(text: str, chars: int, ref: int, wanted: Sequence[Span]) -> str:
    """The wanted passages in up to two thirds of the room, then the start and the end."""
    spans: list[Span] = []
    left = chars - MARK_CHARS
    for start, end in wanted:
        if left - (cost := end - start + MARK_CHARS) >= chars // (3 if spans else 20):
            spans.append((start, end))
            left -= cost
    left = max(0, left)
    head = end_before(text, 0, min(len(text), left * 2 // 3))
    tail = start_after(text, max(head, len(text) - (left - head)), len(text))
    if text.rfind("[… ", 0, head) > text.rfind(" …]", 0, head):  # an earlier excerpt's mark
        head = text.rfind("[… ", 0, head)
    if (closing := text.find("…]", tail)) >= 0 and text.find("[… ", tail, closing) < 0:
        tail = closing + 2
    return _with_marks(text, [(0, head), *spans, (tail, len(text))], ref)


def _with_marks(text: str, spans: Sequence[Span], ref: int) -> str:
    """These passages of a text, with a mark for each stretch that is left out."""
    if not spans:
        return f"[… #{ref} omitted …]"
    pieces, at = [], 0
    for start, end in [*sorted(spans), (len(text), len(text))]:
        if start - at > MARK_CHARS or (start > at and not text[at:start].isspace()):
            pieces.append(_mark(text, at, start, ref))
            at = start
        pieces.append(text[at:end])
        at = max(at, end)
    return "".join(pieces).strip()


def _written(data: Any) -> str:
    if isinstance(data, dict):
        fields = (f"{dump(key)}: {_written(inner)}" for key, inner in data.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(data, list):
        return f"[{', '.join(map(_written, data))}]"
    return data if isinstance(data, Number) else dump(data)


class _Pruner:
    """Thins JSON to at most so many records in each list, and cuts its long texts to match."""

    def __init__(self, ref: int, focus: Focus) -> None:
        self._ref, self._focus = ref, focus
        self._orders: dict[int, list[Any]] = {}  # by the id of a list or an object

    def pruned(self, data: Any, width: int, depth: int = 0) -> Any:
        chars = _FIELD_CHARS + _FIELD_CHARS_PER_RECORD * width
        if isinstance(data, str) and len(data) > chars:
            return _excerpt_text(data, chars, self._ref, self._focus(data))
        if not isinstance(data, (dict, list)):
            return data
        is_object = isinstance(data, dict)
        keys: Iterable[Any] = data if is_object else range(len(data))
        limit = max(width, _WHOLE_FIELDS if is_object else _WHOLE_ITEMS if depth > 1 else 0)
        if len(data) > limit + 1:
            kept = set(self._order(data)[:limit])
            keys = [key for key in keys if key in kept]
        shown = {key: self.pruned(data[key], width, depth + 1) for key in keys}
        if missing := len(data) - len(shown):
            shown["…"] = f"[… {missing:,} of {len(data):,} entries of #{self._ref} omitted …]"
        return shown if is_object else list(shown.values())

    def _order(self, data: Any) -> list[Any]:
        """Its keys or places, with those that should stay first."""
        if id(data) not in self._orders:
            keys = data if isinstance(data, dict) else range(len(data))
            self._orders[id(data)] = sorted(keys, key=lambda key: self._rank(key, data[key]))
        return self._orders[id(data)]

    def _rank(self, key: Any, value: Any) -> int:
        """Failures and what is asked for, then an object's plain fields, such as a total."""
        is_in_focus = not isinstance(value, Number) and self._focus(_written(value))
        if is_in_focus or json_flag(value):
            return 0
        return 1 if isinstance(key, str) and not isinstance(value, (dict, list)) else 2


def _excerpt(text: str, chars: int, ref: int, focus: Focus) -> str:
    """A text's own records, lines or sentences, in about so many characters."""
    if len(text) <= max(chars, MARK_CHARS):
        return text
    if chars < MARK_CHARS:
        return _with_marks(text, [], ref)
    if (data := parsed(text)) is None:
        return _excerpt_text(text, chars, ref, focus(text))
    best, low, high, pruner = "", 1, chars // 8, _Pruner(ref, focus)
    while low <= high:  # the most records that fit
        width = (low + high) // 2
        if len(shown := _written(pruner.pruned(data, width))) <= chars:
            best, low = shown, width + 1
        else:
            high = width - 1
    return best or _excerpt_text(text, chars, ref, [])  # its opening, which has the paths


# ---- An excerpt of one group ---------------------------------------------------------------------

_CUTTABLE = ("said", "result", "arguments", "reasoning", "sealed")
_LEAST_TOKENS = 20  # of a part, before media and the user's words give way

_Cuts = dict[int, dict[Path, tuple[str, Any]]]  # by an entry's place in its group


class _Sized(NamedTuple):
    place: int  # of its entry in the group
    part: Part
    tokens: int


def water_level(sizes: Sequence[int], total: int) -> int:
    """The highest cap under which the sizes sum to at most `total`."""
    for i, tokens in enumerate(sorted(sizes)):
        if tokens * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= tokens
    return max(sizes, default=0)


def _longest_arguments(part: Part, chars: int) -> list[str]:
    """The arguments to leave out of a call, so that it has about this length."""
    if not isinstance(data := parsed(part.text, math.inf), dict):
        return ["input"]
    lengths = {key: len(_written({key: value})) for key, value in data.items()}
    dropped, total = [], sum(lengths.values())
    for key in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if total > chars and (lengths[key] > 2 * MARK_CHARS or not chars):
            dropped.append(key)
        total -= lengths[key]
    return dropped


def _without_arguments(part: Part, names: Sequence[str]) -> tuple[str, Any]:
    """A call's text and raw value, with the other arguments exactly as they were."""
    if not isinstance(data := parsed(part.text, math.inf), dict):
        return part.stand_in, part.stand_in
    if not names:
        return part.text, part.text
    dropped = set(names)
    text = _written({key: value for key, value in data.items() if key not in dropped})
    return text, json.loads(text) if isinstance(part.stand_in, dict) else text


class Cutter:
    """Gives a group's entries, valid for the provider, at any size."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self._group, self._settings, self._meter = group, settings, settings.meter

    def finished(self, entries: list[Entry], fresh: bool = False) -> list[Entry]:
        """Unless `fresh`, without thinking: a change before it has made that invalid."""
        if not (fresh or self._settings.keeps_thinking):
            entries = [bare for bare in map(self._without_thinking, entries) if bare]
        return repaired(self._group, entries, self._meter)

    def _without_thinking(self, entry: Entry) -> Entry | None:
        thoughts = {part.path: ("", None) for part in entry.parts if part.kind == "thinking"}
        if not thoughts or entry.message.is_superseded:
            return entry
        bare = self._meter.changed(entry, thoughts)
        if bare.parts:
            return bare
        others = sum(other.message.role == "model" for other in self._group.entries) > 1
        if others or not entry.message.format.holds_notes:
            return None
        # With no mark, two of the user's turns would meet.
        return self._meter.with_text(bare, f"[… reasoning of #{entry.source} omitted …]", True)

    @cached_property
    def parts(self) -> list[_Sized]:
        """Those that can be cut."""
        return [
            _Sized(place, part, self._tokens_of(part, entry))
            for place, entry in enumerate(self._group.entries)
            for part in entry.parts
            if part.path and part.kind in _CUTTABLE
        ]

    def _tokens_of(self, part: Part, entry: Entry) -> int:
        if len(entry.parts) == 1:
            return entry.tokens - MESSAGE_TOKENS
        return self._meter.count(part.text) + part.hidden_tokens

    def capped(self, cap: int) -> int:
        """The group's size, if no part of it takes more than this."""
        whole = size(self.finished(self._group.entries, fresh=True))
        return whole - sum(max(0, part.tokens - cap) for part in self.parts)

    def cuts_arguments(self, tokens: int) -> bool:
        """Whether a call may lose an argument, if the group is cut to so many tokens."""
        cap = water_level([part.tokens for part in self.parts], tokens - self.capped(0))
        return any(sized.part.kind == "arguments" and sized.tokens > cap for sized in self.parts)

    def only(self, spans: Mapping[Spot, list[Span]], lines: list[tuple[int, str]]) -> list[Entry]:
        """The calls as they were, but of results and a person's words only these passages.

        A result with none of them gets the lines that are given for its message.
        """
        cuts, _ = self._drop_media(-sys.maxsize, 0)
        omitted = self._omitted_media(cuts)
        for sized in self.parts:
            place, part, ref = sized.place, sized.part, self._group.start + sized.place
            if len(part.text) > MARK_CHARS and (part.kind == "result" or self._is_persons(sized)):
                text = _with_marks(part.text, spans.get((place, part.path), []), ref)
                if (place, part.path) not in spans and part.kind == "result":
                    text = "\n".join([text, *(line for at, line in lines if at == ref)])
                    lines = [(at, line) for at, line in lines if at != ref]
                if text != part.text.strip():
                    cuts.setdefault(place, {})[part.path] = (text, text)
        return self.finished(self._edited(cuts, omitted))

    def within(self, tokens: int, focus: Focus, fresh: bool) -> list[Entry]:
        """Cut the longest parts first. Media and a person's words give way only when they must."""
        parts, focus = self.parts, cache(focus)
        uncuttable = size(self.finished(self._group.entries, fresh)) - sum(p.tokens for p in parts)
        least = sum(min(part.tokens, _LEAST_TOKENS) for part in parts)
        media, allowance = self._drop_media(tokens - uncuttable, least)
        spoken = sum(part.tokens for part in parts if self._is_persons(part))
        if allowance - spoken >= least:
            parts = [part for part in parts if not self._is_persons(part)]
            allowance -= spoken
        step = 1
        while True:
            cap = water_level([part.tokens for part in parts], allowance)
            entries = self.finished(self._cut(parts, cap, focus, media), fresh)
            if (excess := size(entries) - tokens) <= 0 or cap == 0:
                return entries
            allowance -= max(min(excess, allowance // 2), step)
            step *= 2

    def _is_persons(self, sized: _Sized) -> bool:
        role = self._group.entries[sized.place].message.role
        return sized.part.kind == "said" and role == "user"

    def _drop_media(self, allowance: int, least: int) -> tuple[_Cuts, int]:
        cuts: _Cuts = {}
        for place, entry in enumerate(self._group.entries):
            for part in entry.parts:
                if part.kind == "media" and part.path and allowance < least:
                    mark = f"[… media of #{entry.source} omitted …]"
                    change = ("", None) if part.stand_in is None else (mark, mark)
                    cuts.setdefault(place, {})[part.path] = change
                    freed = self._meter.price([part]) - self._meter.price([])
                    allowance += freed - self._meter.count(mark)
        return cuts, allowance

    def _omitted_media(self, media: _Cuts) -> list[str]:
        """Those that leave no mark of their own."""
        removed = (place for place, changes in media.items() if ("", None) in changes.values())
        return [f"media of #{self._group.start + place}" for place in removed]

    def _cut(self, parts: Sequence[_Sized], cap: int, focus: Focus, media: _Cuts) -> list[Entry]:
        cuts = {place: dict(changes) for place, changes in media.items()}
        omitted = self._omitted_media(media)
        for place, part, tokens in (part for part in parts if part.tokens > cap):
            chars = len(part.text) * cap // tokens
            if part.kind == "arguments":
                names = _longest_arguments(part, chars)
                text, value = _without_arguments(part, names)
                omitted += [self._arguments_phrase(names, place)] if names and cap else []
            elif part.kind == "sealed":
                text, value = "", None
            else:
                text = value = self._excerpt(place, part, chars, focus)
            if text != part.text or value is None:
                cuts.setdefault(place, {})[part.path] = (text, value)
        return self._edited(cuts, omitted)

    def _arguments_phrase(self, names: Sequence[str], place: int) -> str:
        listed = clip(one_line(", ".join(names)), 60)
        return f"the {listed} argument of #{self._group.start + place}"

    def _excerpt(self, place: int, part: Part, chars: int, focus: Focus) -> str:
        ref = self._group.start + place
        if part.kind == "result" and (page := shorter_page(part.text, chars)):
            return page
        text = part.text
        if part.kind == "said" and command_in(self._group, place):  # a mark in it would get copied
            text = FENCE.sub(f"[… code of #{ref} omitted …]", text)
        hint = f"\n[{RECALL_TOOL} gives all of #{ref}]"
        if not self._settings.can_recall or chars <= 3 * len(hint):
            hint = ""
        return _excerpt(text, chars - len(hint), ref, focus) + hint

    def _edited(self, cuts: _Cuts, omitted: list[str]) -> list[Entry]:
        entries = list(self._group.entries)
        for place, changes in cuts.items():
            entries[place] = self._meter.changed(entries[place], changes)._replace(cut=True)
        if not omitted:
            return entries
        return self._marked(entries, f"[… {' and '.join(omitted)} omitted …]")

    def _marked(self, entries: list[Entry], mark: str) -> list[Entry]:
        """Say what was left out, in the result or the user's words: a call would get copied."""
        for kind, roles in (("result", ("user", "tool", "model")), ("said", ("user",))):
            for place in reversed(range(len(entries))):
                entry = entries[place]
                parts = [part for part in entry.parts if part.kind == kind]
                if parts and entry.message.role in roles:
                    text = f"{parts[-1].text}\n{mark}".strip()
                    entries[place] = self._meter.changed(entry, {parts[-1].path: (text, text)})
                    return entries
        return entries


# ---- Notes ---------------------------------------------------------------------------------------

SUMMARY = "summary of earlier messages:"
LEFT_OUT = "[…]"
_INDENT = "\n  "  # every further line is indented, so that no text can close a note or forge a line


class Row(NamedTuple):
    """A line of a note."""

    ref: int
    text: str
    call: object = None  # what it was given, which tells one call made twice from two alike


class Form(NamedTuple):
    """How a group appears in the prompt: as messages, or as lines of a note, or not at all."""

    group: Group
    entries: list[Entry]
    rows: Sequence[Row] = ()
    requests: int = 0  # how many messages of the user's are missing with it
    changes: int = 0  # and how many changes have no line
    legend: str = ""  # a line that its note opens with


def indented(text: str) -> str:
    return _INDENT.join(line.rstrip() for line in text.splitlines() if line.strip())


def _numbers(first: int, last: int) -> str:
    return f"#{first}-{last}" if last > first else f"#{first}"


def _label(rows: Sequence[Row]) -> str:
    """For lines that read alike. Only calls that were the same count as made so many times."""
    if len(rows) > 1 and all(row.call == rows[0].call for row in rows):
        return f"{_numbers(rows[0].ref, rows[-1].ref)} {len(rows)} times"
    return " ".join(f"#{row.ref}" for row in rows)


_ABSOLUTE_PATH = re.compile(r"(?<![\w/:.~…])(?:/[\w.@+-]+){2,20}/")
_LEAST_SAVED_CHARS = 100


def _shared_folder(rows: Iterable[Row]) -> str:
    """The folder that saves the most when it is written once, or nothing if that is little."""
    paths = Counter(path for row in rows if row.call for path in _ABSOLUTE_PATH.findall(row.text))
    saved = Counter[str]()
    for path, times in paths.items():
        for slash in re.finditer("/", path):
            saved[path[: slash.end()]] += times * (slash.end() - len(FOLDER))
    folder = max(saved, key=saved.__getitem__, default="")
    return folder if saved[folder] - len(folder) >= _LEAST_SAVED_CHARS else ""


def _with_folder_once(forms: Sequence[Form]) -> Sequence[Form]:
    """The same, with a sign for the shared folder. A line explains it where it first stands."""
    folder = _shared_folder(row for form in forms for row in form.rows)
    if not folder:
        return forms
    at_start = re.compile(rf"(?<![\w/:.~…]){re.escape(folder)}")
    legend = f"# {FOLDER} stands for {folder}"
    shortened = []
    for form in forms:
        if any(row.call and at_start.search(row.text) for row in form.rows):
            rows = [
                r._replace(text=at_start.sub(FOLDER, r.text)) if r.call else r for r in form.rows
            ]
            form = form._replace(rows=rows, legend=legend)
            legend = ""
        shortened.append(form)
    return shortened


def _note(gap: Sequence[Form], remark: str = "", summary: str = "") -> str:
    """What stands for some groups that are not shown."""
    counts = {
        "user message": sum(form.requests for form in gap),
        "unlisted change": sum(form.changes for form in gap),
    }
    missing = " and ".join(f"{n} {what}{'s' * (n > 1)}" for what, n in counts.items() if n)
    last = gap[-1].group.stop - 1
    lines = [form.legend for form in gap if form.legend]
    for text, run in groupby((row for form in gap for row in form.rows), lambda row: row.text):
        lines.append(f"{_label(list(run))} {indented(text)}")
    if summary:
        lines.append(indented(f"#{last} {SUMMARY}\n{summary}"))
    numbers = _numbers(gap[0].group.start, last)
    opening = f"[{numbers} omitted{missing and ', with '}{missing}{remark}"
    return "\n".join([f"{opening}:", *lines, "]"]) if lines else f"{opening}]"


def in_place(forms: Sequence[Form], settings: Settings, summary: str = "") -> list[Entry]:
    """The groups that are shown, with a note for each gap. The last note takes the summary."""
    forms = _with_folder_once(forms)
    page, gap = NoteWriter(settings.meter), list[Form]()
    last_missing = next((form for form in reversed(forms) if not form.entries), None)
    remark = f", but {RECALL_TOOL} fetches any omitted message by number or by query"
    remark = remark if settings.can_recall else ""
    for form in forms:
        if not form.entries:
            gap.append(form)
            continue
        if gap and form.group.role != "system":  # one note covers both sides of a system message
            told = summary if gap[-1] is last_missing else ""
            if page.has_begun or told or any(missing.rows for missing in gap):
                page.add_note(_note(gap, remark, told))
                remark = ""
            gap = []
        page.add(form.entries)
    groups = [form.group for form in forms]
    is_amid = any(group.role == "system" for group in groups[1:])
    return reseated(page.entries, between_turns(groups) if is_amid else set())


def repeated(turns: Iterable[tuple[Sequence[Form], bool]], meter: Meter) -> list[Entry]:
    """Earlier turns out of their place, each with whether something has been changed since."""
    page = NoteWriter(meter)
    for (request, *rest), is_outdated in turns:
        caveat = "; things have been changed since" if is_outdated else ""
        words = "\n".join(part.text for entry in request.entries for part in entry.parts)
        text = f"[#{request.group.start}, from earlier, repeated here{caveat}]\n{words}"
        message = request.group.entries[0].message
        page.add([meter.own(message.format.say("user", text, message.speaker))])
        for is_shown, run in groupby(rest, lambda form: bool(form.entries)):
            if is_shown:
                page.add([entry for form in run for entry in form.entries])
            else:
                page.add_note(_note(list(run)))
        if page.awaits_reply:
            page.add_note(f"[#{request.group.stop} omitted]")
    if page.entries:
        page.add_note("[end of what is repeated from earlier]")
        page.settle_notes()
    return page.entries


# ---- Notes that a caller stored, of this release or an earlier one -------------------------------

_LINE = re.compile(r"^((?:#\d+(?:-\d+)? )+)(?:(\d{1,4}) times )?(.*(?:\n .*)*)", re.MULTILINE)


def stored_lines(note: str) -> Iterator[str]:
    """A note's lines, without their numbers. The next summary takes the place of its summary."""
    if note.startswith("[ghost:"):  # the first release's, whose sources had no sure meaning
        for line in reversed(note.splitlines()[1:-1]):
            source, _, trace = line.partition(": ")
            pairs = (pair.partition("=") for pair in trace.split(", "))
            fields = (f"{key}={value}" for key, _, values in pairs for value in values.split("|"))
            yield f"{source} mentioned {', '.join(fields)}"
    note = re.sub(r'(?m)^\[#[^\n;]*; (I said ".*")\]', r"#0 \1", note)
    for refs, times, line in _LINE.findall(note):
        line = re.sub(r'(?s)\AI said "(.*)"\Z', r"I said: \1", line).replace(_INDENT, "\n")
        if not line.startswith(SUMMARY):
            yield from [line] * int(times or len(refs.split()))


def stored_count(note: str, what: str) -> int:
    """How many user messages, or unlisted changes, a stored note says that it stands for."""
    return sum(map(int, re.findall(rf"^\[#[^\n;:]*?(\d+) {what}", note, re.MULTILINE)))
