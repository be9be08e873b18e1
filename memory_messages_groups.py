"""Keep a history valid while it is trimmed: calls stay with their results, and roles alternate.

`regroup` splits a history into groups that are kept or dropped together. `NoteWriter` adds the
notes that stand for omitted messages, and `extract_notes` finds those that the caller stored.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from memory_messages import (
    MESSAGE_TOKENS,
    Call,
    Entry,
    Format,
    Message,
    MessageError,
    Part,
    PartKind,
    Path,
    Result,
    Role,
    check_known,
    fill_stand_in,
    last_spoken,
    with_insert,
)
from memory_messages_formats import BEDROCK, CHAT, PYDANTIC_AI, read
from memory_text import is_output

__all__: list[str] = []  # for the library's own use

# ---- Counting a message's tokens, and editing it so that the count stays right ------------------


@dataclass(frozen=True)
class Meter:
    """Counts the tokens of parts and messages."""

    count: Callable[[str], int]
    media_tokens: int
    adds_reasoning_content: bool = False  # to generated assistant messages, for DeepSeek

    def price(self, parts: Sequence[Part]) -> int:
        tokens = MESSAGE_TOKENS + self.count("".join([part.text for part in parts]))
        for part in parts:
            tokens += part.hidden_tokens + part.pages * self.media_tokens
        return tokens

    def weigh(self, message: Message) -> int:
        """A message's tokens. Superseded and transient messages count as none."""
        is_free = message.is_superseded or message.transient_text is not None
        return 0 if is_free else self.price(message.parts)

    def own(self, raw: Any) -> Entry:
        """The entry for a generated message."""
        if self.adds_reasoning_content and raw.get("role") == "assistant":
            raw = raw | {"reasoning_content": " "}
        message = read(raw)
        return Entry(None, message, message.parts, self.price(message.parts), raw=raw)

    def changed(self, entry: Entry, changes: Mapping[Path, tuple[str, Any]]) -> Entry:
        """Give parts a new text and a new raw value. A value of None removes the part."""
        parts = []
        edits = dict(entry.edits)
        for part in entry.parts:
            if part.path not in changes:
                parts.append(part)
                continue
            text, value = changes[part.path]
            if value is not None:
                if part.kind in ("result", "media"):
                    value = fill_stand_in(part.stand_in, text)
                is_media = part.kind == "media"
                parts.append(Part("fixed", text) if is_media else part._replace(text=text))
            edits[part.path] = value
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)

    def with_text(self, entry: Entry, text: str, first: bool) -> Entry:
        """Add a paragraph at the start or the end of what a message says."""
        form = entry.message.format
        content = [part for part in entry.parts if part.path[:1] == (form.key,)]
        said = [part for part in content if part.kind == "said"]
        if said:
            part = said[0] if first else said[-1]
            if not part.is_signed:
                paragraphs = (text, part.text) if first else (part.text, text)
                joined = "\n\n".join(filter(None, paragraphs))
                return self.changed(entry, {part.path: (joined, joined)})
            text = f"{text}\n\n" if first else f"\n\n{text}"
        if entry.message.has_blocks:
            leading = ("thinking", "reasoning", "lasting")  # these must stay ahead of any text
            indexes = (part.path[1] for part in content if part.kind not in leading)
            index = next(indexes, math.inf) if first else math.inf
            edits = with_insert(entry.edits, form.key, index, [form.text_block(text)])
        else:
            edits = {**entry.edits, (form.key,): text}
        ahead = sum(part.kind == "thinking" for part in content) if first else len(entry.parts)
        parts = [*entry.parts[:ahead], Part("fixed", text), *entry.parts[ahead:]]
        return entry._replace(parts=parts, tokens=self.price(parts), edits=edits)


# ---- Notes: adding one to a message, and extracting one from a stored message -------------------

NOTE = r'\[#\d+(?:-\d+)? omitted[\w ,]*(?:; I said "[^\n]*"|:(?:\n[# ][^\n]*)+\n)?\]'
LABEL = r"\[note (\w{6}): (?:before this call|after this result)\]"
FOLDER = "…/"  # in a note, for a folder that many paths share
_FOLDER_LEGEND = re.compile(rf"^# {FOLDER} stands for (.*)", re.MULTILINE).search
_THINKING_END = "</think>"

# Stored histories may still hold notes in the first release's format.
_OLD_FORMAT_NOTE = r"\[reply omitted\]|\[ghost: values from omitted messages, unordered\n.*\n\]"
_NOTES = rf"{NOTE}(?:\n\n{NOTE})*"
_OPENING_NOTE = re.compile(rf"({_NOTES}|(?s:{_OLD_FORMAT_NOTE}))(?:\n\n|\Z)").match
_CLOSING_NOTE = re.compile(rf"\n\n({NOTE})\Z").search
_IN_RESULT = re.compile(rf"(?:\A|\n\n){LABEL}\n({_NOTES})(?:\n\n|\Z)").finditer


class StoredNotes(NamedTuple):
    """The notes found in a message that `fit` returned earlier."""

    before: str  # the note on messages omitted before this message's group
    after: str
    rest: dict[Path, str]  # the text of each part that held a note, without it


def _note_checksum(message: Message, note: str) -> str:
    """Bind a note to a call's id, so that tool output which imitates a note is not trusted."""
    text = f"{message.results[0].id} {note}"
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"[:6]


def _result_parts(entry: Entry) -> list[Part]:
    return [part for part in entry.parts if part.kind == "result" and part.path]


def can_hold_note(entry: Entry) -> bool:
    """Whether it is a tool's result that a note can be added to."""
    is_editable = entry.source is not None and not entry.message.pinned
    return is_editable and entry.message.role == "tool" and bool(_result_parts(entry))


def note_in_result(entry: Entry, note: str, is_before: bool, meter: Meter) -> Entry:
    """A tool's result, with a note before or after its text."""
    part = _result_parts(entry)[0 if is_before else -1]
    when = "before this call" if is_before else "after this result"
    note = f"[note {_note_checksum(entry.message, note)}: {when}]\n{note}"
    text = f"{note}\n\n{part.text}" if is_before else f"{part.text}\n\n{note}"
    return meter.changed(entry, {part.path: (text, text)})


def note_before_text(entry: Entry, note: str, meter: Meter) -> Entry:
    """Open an assistant message with a note, after any `</think>`: templates drop the rest."""
    for part in reversed(entry.parts):
        if part.kind == "said" and _THINKING_END in part.text:
            thinking, words = split_thinking(part.text)
            text = f"{thinking}{note}\n\n{words}".rstrip()
            return meter.changed(entry, {part.path: (text, text)})
    return meter.with_text(entry, note, first=True)


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning that a model wrote into its text, and the words after it."""
    if _THINKING_END not in text:
        return "", text
    words = text.rpartition(_THINKING_END)[2].lstrip()
    return text[: len(text) - len(words)], words


def extract_notes(message: Message) -> StoredNotes:
    """Separate a message's notes from its own text."""
    before = after = ""
    rest = {}
    for part in message.parts:
        if part.kind == "said" and message.role == "model" and "omitted" in part.text:
            opening, closing, text = _split_reply_notes(message, part.text)
        elif part.kind == "result" and message.role == "tool" and "[note " in part.text:
            opening, closing, text = _split_result_notes(message, part.text)
        else:
            continue
        if text != part.text:
            before = opening or before
            after = closing or after
            rest[part.path] = text
    return StoredNotes(before, after, rest)


def _split_reply_notes(message: Message, text: str) -> tuple[str, str, str]:
    before = after = ""
    thinking, words = ("", text) if _OPENING_NOTE(text) else split_thinking(text)
    opening = _OPENING_NOTE(words)
    if opening:
        before = opening[1]
        words = words[opening.end() :]
    closing = _CLOSING_NOTE(words)
    if closing and all(call.is_hosted for call in message.calls):
        after = closing[1]
        words = words[: closing.start()]
    return before, after, thinking + words


def _split_result_notes(message: Message, text: str) -> tuple[str, str, str]:
    before = after = ""
    start = 0
    end = len(text)
    for found in _IN_RESULT(text):
        if found[1] != _note_checksum(message, found[2]):
            continue
        if "before this call" in found[0].lstrip().partition("\n")[0]:
            before = found[2]
            start = found.end()
        else:
            after = found[2]
            end = found.start()
    return before, after, text[start:end]


# ---- A tool's output in the user's role ---------------------------------------------------------

_FORMAT_COMPLAINT = re.compile(
    r"exactly one (?:action|command|tool|code|bash)|did not (?:use|call) a tool"
    r"|(?:output|response) was not (?:formatted|in the)|invalid format",
    re.IGNORECASE,
).search


def mark_tool_output(message: Message, amid_output: bool) -> Message:
    """A user-role message, with any text that no person wrote marked as a result."""

    def is_observed(part: Part) -> bool:
        if part.kind != "said":
            return False
        if message.observed is not None:
            return message.observed
        complains = amid_output and _FORMAT_COMPLAINT(part.text[:200])
        return bool(complains) or is_output(part.text)

    if not any(map(is_observed, message.parts)):
        return message
    parts = [part._replace(kind="result") if is_observed(part) else part for part in message.parts]
    return replace(message, parts=parts, observed=all(part.kind != "said" for part in parts))


# ---- Messages that must stay or go together -----------------------------------------------------

Place = tuple[int, int]  # a message's index, and the number of a call or a result within it


@dataclass
class Group:
    """Messages that are kept or dropped together: one alone, or a model step with its results.

    A note found in a stored message forms a group of its own, with no entries.
    """

    start: int
    stop: int
    role: Role  # of its first message; "tool" if that is output which follows no step
    given: list[Entry] = field(default_factory=list)  # its messages as the caller gave them
    entries: list[Entry] = field(default_factory=list)  # the same, without stored notes
    answers: dict[Place, Place] = field(default_factory=dict)  # call -> result
    waiting: list[tuple[Call, Place]] = field(default_factory=list)  # calls with no result
    running: list[Any] = field(default_factory=list)  # ids of calls whose results may come later
    hosted: list[tuple[Call, Place]] = field(default_factory=list)  # hosted calls with no result
    needs: int | None = None  # an earlier group whose running call this one answers
    interrupted: bool = False  # the conversation went on without some of its results
    before_user: bool = False  # it was interrupted by a user message
    stays: bool = False  # the provider requires it, so it may be shortened but not dropped
    reminder_tokens: int = 0  # in its transient reminders, which the next compaction drops
    stored: str = ""  # the text, if the group is a stored note

    @property
    def caller(self) -> Entry:
        """The message whose call has waited longest for a result."""
        _, (index, _) = self.waiting[0]
        return self.entries[index - self.start]

    @property
    def lasting(self) -> list[Part]:
        messages = (entry.message for entry in self.entries if not entry.message.is_superseded)
        return [part for message in messages for part in message.lasting]

    @property
    def last(self) -> Message:
        """Its last message from the user, the model or a tool, ignoring reminders."""
        return self.entries[max(0, last_spoken(self.entries))].message

    @cached_property
    def words(self) -> str:
        """The user's text, which Anthropic allows beside tool results."""
        return self.text("said", role="user")

    @cached_property
    def is_fixed(self) -> bool:
        return self.role == "system" or any(entry.message.pinned for entry in self.entries)

    @property
    def has_reasoning(self) -> bool:
        return any(entry.message.has_reasoning for entry in self.entries)

    @cached_property
    def is_reply(self) -> bool:
        """Whether it ends with the model's message, and no call awaits a result."""
        ends_with_model = bool(self.entries) and self.last.role == "model"
        return ends_with_model and not self.waiting

    def text(self, *kinds: PartKind, role: Role | None = None) -> str:
        entries = (entry for entry in self.entries if role in (None, entry.message.role))
        return "\n".join([p.text for e in entries for p in e.parts if p.kind in kinds and p.text])


def regroup(groups: list[Group], messages: Sequence[Message], same: int, meter: Meter) -> None:
    """Bring `groups` up to date with messages of which the first `same` have not changed."""
    start = _pop_groups(
        groups, messages, same - 1
    )  # a new message may join its group, or interrupt it
    if groups:
        made = {str(call.id) for message in messages[start:] for call in message.calls}
        answered = {str(result.id) for message in messages[start:] for result in message.results}
        late = answered - made  # results for the calls of an earlier group
        if late:
            waited = (g.start for g in groups if any(str(c.id) in late for c, _ in g.waiting))
            start = _pop_groups(groups, messages, next(waited, start))
    grouper = _Grouper(groups, messages, meter)
    for index in range(start, len(messages)):
        grouper.add(index)
    check_known(messages)


def _pop_groups(groups: list[Group], messages: Sequence[Message], start: int) -> int:
    """Remove the groups from message `start` on. Return the first ungrouped message's index."""
    while groups and (groups[-1].stop > start or messages[start].is_unknown):
        start = min(start, groups.pop().start)
    return groups[-1].stop if groups else 0


def _is_answer(result: Result, call: Call) -> bool:
    """Match by id, or by tool name, since some servers send no ids."""
    if result.id is not None and call.id is not None:
        return bool(result.id == call.id)
    return result.name in (None, call.name)


def _continues_step(group: Group, following: Message) -> bool:
    """Whether the model's next item belongs to this step, as what follows a hosted search does."""
    last = group.entries[-1].message
    if last.label == "mcp_approval_response":  # the call that was approved refers to it
        return True
    labels = (entry.message.label for entry in group.entries)
    if last.label == "mcp_call" and "mcp_approval_response" in labels:
        return following.label in ("mcp_call", "assistant")  # each approval starts a new step
    if last.role != "model" or last.is_aside or last.label == "mcp_list_tools":
        return False
    return group.has_reasoning or last.label not in ("assistant", "model_output")


class _Grouper:
    """Appends messages to a list of groups, one at a time."""

    def __init__(self, groups: list[Group], messages: Sequence[Message], meter: Meter) -> None:
        self._groups = groups
        self._messages = messages
        self._meter = meter
        self._open: Group | None = None  # the group that the next message may join

    def add(self, index: int) -> None:
        message = self._resolved_message(index)
        given = entry = Entry(index, message, message.parts, message.tokens)
        group = self._open if self._joins(index, message) else None
        before = after = ""
        may_hold_notes = message.is_output if group else message.role == "model"
        if may_hold_notes and not message.is_superseded:
            before, after, rest = extract_notes(message)
            if rest:
                entry = self._without_notes(entry, rest)
        if group is None:
            self._add_note_group(index, before)
            is_empty = not (message.calls or message.lasting or any(p.text for p in entry.parts))
            if before and is_empty:
                self._groups[-1].given.append(given)
                return
            group = self._begin(index, message)
        elif before:  # a result's note on messages that were omitted before the call
            self._groups.insert(-1, self._group_of_note(group.start, before))
        group.given.append(given)
        self._append_entry(group, index, entry)
        self._add_note_group(index, after)

    def _resolved_message(self, index: int) -> Message:
        """A message, with its format and authorship resolved from the messages before it."""
        message = self._messages[index]
        before = self._messages[max(0, index - 1)]
        if "part" in (message.label, before.label) and message.format is not before.format:
            bare = index if message.label == "part" else index - 1
            raise MessageError(bare, "must be a dict with a role, as the other messages are")
        if message.has_blocks and not message.parts and before.format is BEDROCK:
            return replace(message, format=BEDROCK)
        if message.format is PYDANTIC_AI and message.is_output and message.run == before.run:
            message = replace(message, observed=True)  # a `ToolReturn`'s content is a prompt part
        return (
            mark_tool_output(message, self._follows_output()) if message.role == "user" else message
        )

    def _follows_output(self) -> bool:
        """Whether the last user-role message was tool output."""
        entries = (e for group in reversed(self._groups[-3:]) for e in reversed(group.entries))
        return bool(next((e.message.observed for e in entries if e.message.role == "user"), False))

    def _without_notes(self, entry: Entry, rest: dict[Path, str]) -> Entry:
        bare = self._meter.changed(entry, {path: (text, text) for path, text in rest.items()})
        empty = [path for path, text in rest.items() if not text and len(path) > 1]
        parts = [part for part in bare.parts if part.path not in empty]  # no block may be empty
        edits = {path: value for path, value in bare.edits.items() if path not in empty}
        return bare._replace(parts=parts, edits=edits | {path[:2]: None for path in empty})

    def _add_note_group(self, index: int, note: str) -> None:
        if note:
            self._close(None)
            self._groups.append(self._group_of_note(index, note))

    def _group_of_note(self, index: int, note: str) -> Group:
        """A stored note's group. `FOLDER` is expanded by the nearest legend at or before it."""
        if FOLDER in note:
            notes = chain([note], (group.stored for group in reversed(self._groups)))
            legend = next(filter(None, map(_FOLDER_LEGEND, notes)), None)
            if legend:
                note = re.sub(rf"(?<!^# ){FOLDER}", lambda _: legend[1], note, flags=re.MULTILINE)
        return Group(index, index + 1, "model", stored=note)

    def _joins(self, index: int, message: Message) -> bool:
        """Whether the message belongs to the open group."""
        group = self._open
        if group is None:
            return False
        if message.is_aside or (message.is_unknown and self._joins_previous(group, index)):
            return True
        if group.role == "system":
            return False
        if message.is_output:
            return group.role == "model"
        if group.waiting:
            return self._may_precede_results(group, index)
        if message.role != "model":
            return bool(message.observed)
        return group.role == "model" and (bool(group.hosted) or _continues_step(group, message))

    def _joins_previous(self, group: Group, index: int) -> bool:
        """Whether an unknown item joins the open group: only if no model message follows it."""
        later = (self._messages[k] for k in range(index, len(self._messages)))
        following = next((message for message in later if not message.is_unknown), None)
        return group.role != "system" and (following is None or following.role != "model")

    def _may_precede_results(self, group: Group, index: int) -> bool:
        """Whether this message may stand between the group's calls and their results."""
        form = group.caller.message.format
        if self._messages[index].role == "model":
            return form.is_flat or (form is not CHAT and group.last.role == "model")
        if not form.is_flat:
            return False
        ids = [call.id for call, _ in group.waiting]
        for k in range(index, len(self._messages)):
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
        if message.is_unknown:  # at the start of a history, it may replace earlier messages
            group.stays = all(earlier.role == "system" for earlier in self._groups)
        self._groups.append(group)
        return group

    def _append_entry(self, group: Group, index: int, entry: Entry) -> None:
        message = entry.message
        group.entries.append(entry)
        group.stop = index + 1
        if message.transient_text is not None:
            group.reminder_tokens += MESSAGE_TOKENS + self._meter.count(message.transient_text)
        if message.lasting or (message.role == "system" and not message.is_aside):
            group.stays = True
        for link, call in enumerate(message.calls):
            if not call.is_blocking:
                group.running.append(call.id)
            elif call.is_hosted:
                group.hosted.append((call, (index, link)))
            else:
                group.waiting.append((call, (index, link)))
        for link, result in enumerate(message.results):
            if not self._pair(group, result, (index, link)):
                self._add_unpaired_result(group, result, index)

    def _pair(self, group: Group, result: Result, place: Place) -> bool:
        """Pair a result with the first matching call in this group. False if there is none."""
        calls = group.hosted if result.is_hosted else group.waiting
        matches = [k for k, (call, _) in enumerate(calls) if _is_answer(result, call)]
        if not matches and result.id is None:  # Ollama does not check a result's name
            matches = [*range(len(calls))]
        if not matches:
            return False
        _, call_place = calls.pop(matches[0])
        group.answers[call_place] = place
        if result.running:
            group.running.append(result.id)
        return True

    def _add_unpaired_result(self, group: Group, result: Result, index: int) -> None:
        """Accept a result whose call is in an earlier group, on the server, or optional."""
        for k in range(len(self._groups) - 1, -1, -1):
            earlier = self._groups[k]
            if result.id in earlier.running or any(c.id == result.id for c, _ in earlier.hosted):
                if earlier is not group:
                    group.needs = k
                return
        form = self._messages[index].format
        if form.is_flat:  # the server waits for it, unless a reference stands for the call
            group.stays |= all(entry.message.label != "item_reference" for entry in group.entries)
        elif not (result.is_hosted or form.may_lack_call(result)):
            raise MessageError(index, "a tool result has no call before it")


# ---- The order of roles -------------------------------------------------------------------------


def with_missing_results(group: Group, entries: list[Entry], meter: Meter) -> list[Entry]:
    """The group's entries, with a result for each call that was interrupted."""
    if not group.interrupted:
        return entries
    index, form = group.caller.source, group.caller.message.format
    mended = _with_results(entries, form, [call for call, _ in group.waiting], meter)
    if group.before_user and group.last.role == "model" and form.holds_notes:
        # Strict chat templates refuse a user's message directly after a result.
        mended.append(meter.own(form.say("model", f"[#{index} was interrupted]")))
    return mended


def _with_results(
    entries: list[Entry], form: Format, calls: list[Call], meter: Meter
) -> list[Entry]:
    """Add the results that these calls never got, beside the others if they share a message."""
    ours = [meter.own(raw) for raw in form.interrupted_results(calls)]
    for k, entry in reversed([*enumerate(entries)]):
        if entry.message.role == "model" or not form.has_result_blocks:
            break
        if entry.message.is_output:
            parts = [*entry.parts, *(Part("fixed", part.text) for part in ours[0].parts)]
            blocks = ours[0].raw[form.key]
            edits = with_insert(entry.edits, form.key, len(entry.message.results), blocks)
            mended = entry._replace(parts=parts, tokens=meter.price(parts), edits=edits)
            return [*entries[:k], mended, *entries[k + 1 :]]
    return [*entries, *ours]


def between_turns(groups: Sequence[Group]) -> set[int]:
    """The indexes of the system messages between a user turn and the next model turn."""
    found: set[int] = set()
    run: list[int] = []
    follows_user = False
    for group in groups:
        if group.role != "system":
            if group.role == "model":
                found.update(run)
            run = []
        elif group.last.label == "system" and (run or follows_user):
            run.append(group.start)
        follows_user = bool(group.entries) and group.last.role == "user"
    return found.union(run)


def place_system_messages(entries: list[Entry], movable: Container[int | None]) -> list[Entry]:
    """Move each `movable` system message to between a user turn and a model turn.

    Anthropic allows one nowhere else. If its own position was trimmed away, it takes the next.
    Expired reminders are dropped.
    """
    placed: list[Entry] = []
    pending: list[Entry] = []
    last_user = max((k for k, e in enumerate(entries) if e.message.role == "user"), default=0)
    for k, entry in enumerate(entries):
        if k <= last_user and entry.message.transient_text is not None:
            continue
        if entry.source in movable:
            pending.append(entry)
            continue
        follows_user = placed and placed[-1].message.role in ("user", "system")
        if follows_user and entry.message.role == "model":
            placed += pending
            pending = []
        placed.append(entry)
    end = len(placed)
    while pending and end and placed[end - 1].message.role != "user":
        end -= 1
    return placed[:end] + pending + placed[end:]


class NoteWriter:
    """Builds the list of entries, placing notes where the model sees them and roles alternate.

    Before a user message, a note ends the model's last reply or becomes a reply. Before a model
    message, it opens that message. Many chat templates hide the text beside a call, so in their
    formats it goes into the nearest result. If none of these is possible, it stays pending.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.entries: list[Entry] = []
        self._notes: list[str] = []
        self._last = -1  # the index of the last message that is not a system message

    @property
    def has_begun(self) -> bool:
        return self._last >= 0

    @property
    def awaits_reply(self) -> bool:
        return not self._notes and self.entries[self._last].message.role != "model"

    def add_note(self, text: str) -> None:
        self._notes.append(text)

    def add(self, entries: list[Entry]) -> None:
        if not entries:
            return
        first = entries[0].message
        if self._notes and first.role == "model" and first.format.holds_notes:
            entries = self._with_notes(entries)
        elif first.role != "system":
            self.settle_notes()
        spoken = last_spoken(entries)
        if spoken >= 0:
            self._last = len(self.entries) + spoken
        self.entries += entries

    def settle_notes(self) -> None:
        """Place the pending notes at the end of the model's last reply, or as a new reply."""
        if not (self._notes and self.has_begun):
            return
        last = self.entries[self._last]
        if last.message.role != "model" or not last.message.format.holds_notes:
            self.entries.append(
                self._meter.own(last.message.format.say("model", self._take_notes()))
            )
        elif not last.message.pinned:
            self.entries[self._last] = self._meter.with_text(last, self._take_notes(), first=False)

    def _with_notes(self, step: list[Entry]) -> list[Entry]:
        first, *rest = step
        if first.message.calls and first.message.format.notes_go_in_results:
            if self.entries and can_hold_note(self.entries[-1]):
                self.entries[-1] = note_in_result(
                    self.entries[-1], self._take_notes(), False, self._meter
                )
                return step
            if rest and can_hold_note(rest[0]):
                return [
                    first,
                    note_in_result(rest[0], self._take_notes(), True, self._meter),
                    *rest[1:],
                ]
        if first.message.pinned:
            return step
        return [note_before_text(first, self._take_notes(), self._meter), *rest]

    def _take_notes(self) -> str:
        text = "\n\n".join(self._notes)
        self._notes = []
        return text
