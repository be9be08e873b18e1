"""Keep a history valid: every call has a result, and the roles stay in their order."""

from __future__ import annotations

from collections.abc import Container

from memory_messages import Call, Entry, Format, Part, inserted
from memory_messages_groups import Group
from memory_messages_meter import Meter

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
