"""LoCoMo's conversations: two people, over dated sittings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from memory_logs_files import (
    Chat,
    Dated,
    lower_keys,
    required,
)

__all__: list[str] = []  # for the library's own use

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE = re.compile(r"(\d{1,2}):(\d\d) ?([ap])m on (\d{1,2}) ([a-z]{3})[a-z]*,? (\d{4})")


class Utterance(NamedTuple):
    turn_id: str
    speaker: str
    text: str
    time: str | None


def is_locomo(record: Any) -> bool:
    return isinstance(record, dict) and "qa" in record


def utterances(place: str, sample: Any) -> Iterator[Utterance]:
    parts = required(place, sample, "conversation", dict)
    sittings = [key for key in parts if re.fullmatch(r"session_\d{1,9}", key)]
    for key in sorted(sittings, key=lambda key: int(key.partition("_")[2])):
        time = _time(f"{place}, {key}", parts.get(f"{key}_date_time"))
        for i, turn in enumerate(required(place, parts, key, list)):
            where = f"{place}, {key}, turn {i}"
            turn_id, speaker, text = (
                required(where, turn, k, str) for k in ("dia_id", "speaker", "text")
            )
            yield Utterance(turn_id, speaker, text, time)


def locomo_chat(place: str, sample: Any) -> Chat:
    """Whoever speaks first is the user, and the other the assistant."""
    said = list(utterances(place, lower_keys(sample)))
    roles = {first.speaker: "user" for first in said[:1]}
    return [
        Dated({"role": roles.get(name, "assistant"), "name": name, "content": text}, time)
        for _, name, text, time in said
    ]


def _time(place: str, text: Any) -> str | None:
    """Turn "1:56 pm on 8 May, 2023" into ISO 8601, whatever the locale."""
    if text is None:
        return None
    if match := _DATE.fullmatch(str(text).strip().lower()):
        hour, minute, half, day, month, year = match.groups()
        try:
            date = (int(year), _MONTHS.index(month) + 1, int(day))
            return datetime(
                *date, int(hour) % 12 + (12 if half == "p" else 0), int(minute)
            ).isoformat()
        except ValueError:
            pass
    raise ValueError(f"{place}: {text!r:.60} is not a date like '1:56 pm on 8 May, 2023'")
