"""Keep a history valid: every call has a result, and the roles stay in their order."""

from __future__ import annotations

from collections.abc import Container, Sequence

from memory_messages import Call, Entry, Format, Part, inserted, last_spoken
from memory_messages_groups import Group
from memory_messages_meter import Meter
from memory_messages_notes import before_words, can_carry, in_result

__all__: list[str] = []  # for the library's own use


def repaired(group: Group, entries: list[Entry], meter: Meter) -> list[Entry]:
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
    ours = [meter.own(raw) for raw in form.no_results(calls)]
    for k, entry in reversed([*enumerate(entries)]):
        if entry.message.role == "model" or not form.has_result_blocks:
            break
        if entry.message.is_output:
            parts = [*entry.parts, *(Part("fixed", part.text) for part in ours[0].parts)]
            blocks = ours[0].raw[form.key]
            edits = inserted(entry.edits, form.key, len(entry.message.results), blocks)
            mended = entry._replace(parts=parts, tokens=meter.price(parts), edits=edits)
            return [*entries[:k], mended, *entries[k + 1 :]]
    return [*entries, *ours]


def between_turns(groups: Sequence[Group]) -> set[int]:
    """The system messages that follow the user's turn and lead to the model's, by index."""
    found, run, follows_user = set[int](), list[int](), False
    for group in groups:
        if group.role != "system":
            found.update(run if group.role == "model" else ())
            run = []
        elif group.last.label == "system" and (run or follows_user):
            run.append(group.start)
        follows_user = bool(group.entries) and group.last.role == "user"
    return found.union(run)


def reseated(entries: list[Entry], movable: Container[int | None]) -> list[Entry]:
    """Put each of these system messages after a user's turn and before the model's, as it was.

    Anthropic allows one nowhere else. Where its own place is gone, it takes the next. A reminder
    that has expired is left out.
    """
    seated, waiting = list[Entry](), list[Entry]()
    newest = max((k for k, entry in enumerate(entries) if entry.message.role == "user"), default=0)
    for entry in (e for k, e in enumerate(entries) if k > newest or e.message.passing is None):
        if entry.source in movable:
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


class Page:
    """Puts notes among messages, where the model sees them and the roles keep their order.

    Before the user speaks, a note closes the model's last reply or stands as the reply. Before the
    model speaks, it opens that message. Many chat templates hide the text beside a call, so in
    their formats it goes into the nearest result. Where it can do none of these, it waits.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.entries: list[Entry] = []
        self._notes: list[str] = []
        self._last = -1  # the place of the last message that is not a system message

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
        if (spoken := last_spoken(entries)) >= 0:
            self._last = len(self.entries) + spoken
        self.entries += entries

    def settle_notes(self) -> None:
        """Place the waiting notes as the model's last words."""
        if not (self._notes and self.has_begun):
            return
        last = self.entries[self._last]
        if last.message.role != "model" or not last.message.format.holds_notes:
            self.entries.append(self._meter.own(last.message.format.say("model", self._take())))
        elif not last.message.pinned:
            self.entries[self._last] = self._meter.with_text(last, self._take(), first=False)

    def _with_notes(self, step: list[Entry]) -> list[Entry]:
        first, *rest = step
        if first.message.calls and first.message.format.notes_go_in_results:
            if self.entries and can_carry(self.entries[-1]):
                self.entries[-1] = in_result(self.entries[-1], self._take(), False, self._meter)
                return step
            if rest and can_carry(rest[0]):
                return [first, in_result(rest[0], self._take(), True, self._meter), *rest[1:]]
        if first.message.pinned:
            return step
        return [before_words(first, self._take(), self._meter), *rest]

    def _take(self) -> str:
        text, self._notes = "\n\n".join(self._notes), []
        return text
