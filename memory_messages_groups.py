"""Bind the messages that must stay or go together, such as a call and its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from memory_messages import (
    MESSAGE_TOKENS,
    Call,
    Entry,
    Message,
    MessageError,
    Part,
    PartKind,
    Path,
    Result,
    Role,
    last_spoken,
)
from memory_messages_chat import BEDROCK, CHAT, RESPONSES
from memory_messages_harness import judged
from memory_messages_meter import Meter
from memory_messages_notes import stored_in
from memory_messages_parts import unknown_format

__all__: list[str] = []  # for the library's own use

Place = tuple[int, int]  # a message's index, and the number of a call or a result within it


@dataclass
class Group:
    """Messages that stay or go together: one alone, or the model's step with all that answers it.

    A note that the caller stored is a group of its own, with no entries.
    """

    start: int
    stop: int
    role: Role  # of its first message; "tool" if that is output which follows no step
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
    def lasting(self) -> list[Part]:
        return [part for entry in self.entries for part in entry.message.lasting]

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
    def has_reasoning(self) -> bool:
        return any(entry.message.has_reasoning for entry in self.entries)

    @cached_property
    def is_reply(self) -> bool:
        """Whether the model has the last word in it."""
        ends_with_model = bool(self.entries) and self.last.role == "model"
        return ends_with_model and not self.waiting

    def text(self, *kinds: PartKind, role: Role | None = None) -> str:
        entries = (entry for entry in self.entries if role in (None, entry.message.role))
        return "\n".join([p.text for e in entries for p in e.parts if p.kind in kinds and p.text])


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
        cause = unknown_format(f"no provider has items of the type {messages[0].label!r:.40}")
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
    return group.has_reasoning or last.label != "assistant"


class _Grouper:
    def __init__(self, groups: list[Group], messages: Sequence[Message], meter: Meter) -> None:
        self._groups, self._messages, self._meter = groups, messages, meter
        self._open: Group | None = None  # the group that the next message may join

    def add(self, index: int) -> None:
        message = self._in_context(index)
        given = entry = Entry(index, message, message.parts, message.tokens)
        group = self._open if self._joins(index, message) else None
        before, after, rest = "", "", dict[Path, str]()
        if (message.role == "model" and group is None) or (message.is_output and group):
            before, after, rest = stored_in(message)
            entry = self._without_notes(entry, rest) if rest else entry
        if group is None:
            self._store(index, before)
            is_empty = not (message.calls or message.lasting or any(p.text for p in entry.parts))
            if before and is_empty:
                self._groups[-1].given.append(given)
                return
            group = self._begin(index, message)
        elif before:  # it tells of what came before the call
            self._groups.insert(-1, Group(group.start, group.start + 1, "model", stored=before))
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
        return judged(message, self._is_amid_output()) if message.role == "user" else message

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
        if message.lasting or (message.role == "system" and not message.is_aside):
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
