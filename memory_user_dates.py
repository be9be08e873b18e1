"""The days that a request names. They only change the order of what is shown."""

from __future__ import annotations

import re
from calendar import monthrange
from contextlib import suppress
from datetime import date, timedelta

__all__: list[str] = []  # for the library's own use

Period = tuple[date, date]  # its first day and its last

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
_COUNTS = "a two three four five six seven eight nine ten".split()
_DAYS_IN = {"day": 1, "week": 7, "weekend": 7, "month": 30, "year": 365}
_MONTH = rf"(?P<month>{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS.split())})\b\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r"(?:,? (?P<year>\d{4}))?"
_DATES = [
    re.compile(pattern).search
    for pattern in (
        r"\b(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)",
        rf"\b{_DAY} (?:of )?{_MONTH}{_YEAR}",
        rf"\b{_MONTH} (?:the )?{_DAY}{_YEAR}",
        rf"\b(?:in|during|last) {_MONTH}{_YEAR}",
    )
]
_AGO = re.compile(rf"\b(\d{{1,3}}|one|{'|'.join(_COUNTS)}) (day|week|month|year)s? ago\b").search
_LAST = re.compile(rf"\b(?:last|past) (weekend|week|month|{'|'.join(_WEEKDAYS)})\b").search


def period_in(request: str, today: date) -> Period | None:
    """The days that an English request names."""
    text = request.lower()
    with suppress(ValueError, OverflowError):  # such as 31 June
        for found in filter(None, (search(text) for search in _DATES)):
            return _named(found.groupdict(), today)
        if days := _days_ago(text, today):
            return today - timedelta(days[0]), today - timedelta(days[1])
    return None


def _named(found: dict[str, str], today: date) -> Period:
    """With no year, the last such day or month that has begun."""
    name, day = found["month"], int(found.get("day") or 1)
    month = int(name) if name.isdigit() else [m[:3] for m in _MONTHS.split()].index(name[:3]) + 1
    year = int(found["year"] or today.year - ((month, day) > (today.month, today.day)))
    last = day if "day" in found else monthrange(year, month)[1]
    return date(year, month, day), date(year, month, last)


def _days_ago(text: str, today: date) -> tuple[int, int] | None:
    """At most and at least. People round, so "two weeks ago" is some days either way."""
    if ago := _AGO(text):
        count = int(ago[1]) if ago[1].isdigit() else _COUNTS.index(ago[1].replace("one", "a")) + 1
        unit = _DAYS_IN[ago[2]]
        return count * unit + unit // 2, count * unit - unit // 2
    if (last := _LAST(text)) and last[1] in _WEEKDAYS:
        days = (today.weekday() - _WEEKDAYS.index(last[1]) - 1) % 7 + 1
        return days, days
    if last:
        return _DAYS_IN[last[1]] + (today.day if last[1] == "month" else today.weekday()), 0
    return (1, 1) if "yesterday" in text else None
