"""Read real conversations, labelled turns and chat logs, as people save them.

Any file may be UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends and with blank
lines. A path of "-" is standard input. A bad file raises ValueError with the cause and the place.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from memory_context import MemoryContext
from memory_engine import ConversationTurn
from memory_formats import MessageError
from session_generator import Event, Session

__all__ = [
    "Conversation",
    "LabelledTurn",
    "Question",
    "load_histories",
    "load_labelled",
    "load_locomo",
    "load_locomo_dataset",
    "load_log",
]

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100

FilePath = str | os.PathLike[str]
History = list[dict[str, Any]]
Records = list[tuple[str, Any]]  # each JSON value, after the place where it stands


@dataclass(frozen=True)
class LabelledTurn:
    conversation: str
    turn: ConversationTurn
    label: bool  # whether it was needed later


@dataclass(frozen=True)
class Question:
    text: str
    evidence: frozenset[str]  # ids of the turns that answer it


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: dict[str, ConversationTurn]
    questions: list[Question]

    def cited(self) -> set[str]:
        return {turn_id for question in self.questions for turn_id in question.evidence}

    def labelled(self) -> list[LabelledTurn]:
        cited = self.cited()
        return [LabelledTurn(self.name, turn, key in cited) for key, turn in self.turns.items()]

    def session(self) -> Session:
        """A turn for each utterance and no recalls: the questions are never shown."""
        cited, end = self.cited(), len(self.turns) + 1
        return Session(
            [[Event(key, turn.text)] for key, turn in self.turns.items()],
            {key: range(at, end) for at, key in enumerate(self.turns, 1) if key in cited},
        )


# ---- Files -------------------------------------------------------------------------------------


def _read_text(path: FilePath, name: str) -> str:
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
        data = b"" if too_big else file.read(MAX_BYTES + 1)
    if too_big or len(data) > MAX_BYTES:
        raise ValueError(f"{name}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not {encoding} text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        boxes = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, (dict, list))
        )
        if not (level := [inner for box in boxes for inner in box]):
            return False
    return True


_GAP = re.compile(r"[\s\ufeff]*")  # files joined with cat have a BOM in the middle


def _read_records(path: FilePath) -> Records:
    """Read one JSON value, or several in a row as in JSON Lines. A lone list is its elements."""
    name = "standard input" if path == "-" else os.fspath(path)
    text, decoder = _read_text(path, name), json.JSONDecoder()
    records: Records = []
    start, end, line = 0, 0, 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start, place = gap.end(), f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            if _too_deep(value):
                raise RecursionError
        except RecursionError:
            raise ValueError(f"{place}: nested deeper than the limit of {MAX_DEPTH}") from None
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            cause = (
                "the JSON is cut off"
                if cut
                else f"not valid JSON ({error.msg.removesuffix(' at')})"
            )
            raise ValueError(
                f"{name}, line {error.lineno}, column {error.colno}: {cause}"
            ) from None
        except ValueError:
            raise ValueError(f"{place}: holds a number with too many digits") from None
        records.append((place, value))
    if len(records) == 1 and isinstance(records[0][1], list):
        records = [(f"{name}, entry {i}", value) for i, value in enumerate(records[0][1])]
    if not records:
        raise ValueError(f"{name}: is empty")
    return records


def _field(place: str, record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"{place}: expected an object with {key!r}, found {record!r:.40}")
    if not isinstance(record.get(key), kind):
        what: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
        raise ValueError(
            f"{place}: {key!r} " + (f"must be {what[kind]}" if key in record else "is missing")
        )
    return record[key]


def _lower_keys(record: Any) -> Any:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else record


# ---- LoCoMo ------------------------------------------------------------------------------------

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE = re.compile(r"(\d{1,2}):(\d\d) ?([ap])m on (\d{1,2}) ([a-z]{3})[a-z]*,? (\d{4})")


def _locomo_time(place: str, text: Any) -> str | None:
    """Turn "1:56 pm on 8 May, 2023" into ISO 8601, whatever the locale."""
    if text is None:
        return None
    if match := _DATE.fullmatch(str(text).strip().lower()):
        hour, minute, half, day, month, year = match.groups()
        try:
            date = (int(year), _MONTHS.index(month) + 1, int(day))
            return datetime(*date, int(hour) % 12 + 12 * (half == "p"), int(minute)).isoformat()
        except ValueError:
            pass
    raise ValueError(f"{place}: {text!r:.60} is not a date like '1:56 pm on 8 May, 2023'")


def _evidence(labels: list[Any], ids: list[str]) -> Iterator[str]:
    """Labels may hold several ids ("D8:6; D9:17"), a slip ("D:11:26", "D30:05") or a range."""
    for found in re.finditer(r"D:?0*(\d+):0*(\d+)(?:-(?:D:?0*(\d+):)?0*(\d+))?", str(labels)):
        first = f"D{found[1]}:{found[2]}"
        last = f"D{found[3] or found[1]}:{found[4] or found[2]}"
        if first in ids:
            yield from ids[ids.index(first) : ids.index(last if last in ids else first) + 1]


def _conversation(place: str, sample: Any, number: int) -> Conversation:
    parts, turns = _field(place, sample, "conversation", dict), {}
    sittings = [key for key in parts if re.fullmatch(r"session_\d{1,9}", key)]
    for key in sorted(sittings, key=lambda key: int(key.partition("_")[2])):
        time = _locomo_time(f"{place}, {key}", parts.get(f"{key}_date_time"))
        for i, turn in enumerate(_field(place, parts, key, list)):
            where = f"{place}, {key}, turn {i}"
            turn_id, speaker, text = (
                _field(where, turn, k, str) for k in ("dia_id", "speaker", "text")
            )
            turns[turn_id] = ConversationTurn(speaker, text, time)
    questions, ids = [], list(turns)
    for i, entry in enumerate(_field(place, sample, "qa", list)):
        where = f"{place}, question {i}"
        if evidence := frozenset(_evidence(_field(where, entry, "evidence", list), ids)):
            questions.append(Question(_field(where, entry, "question", str), evidence))
    if not questions:
        raise ValueError(f"{place}: no question cites a turn of this conversation")
    return Conversation(str(sample.get("sample_id", f"conversation {number}")), turns, questions)


def _conversations(records: Records) -> list[Conversation]:
    return [_conversation(place, sample, i) for i, (place, sample) in enumerate(records, 1)]


def _is_locomo(records: Records) -> bool:
    return isinstance(records[0][1], dict) and "qa" in records[0][1]


def load_locomo(path: FilePath) -> list[Conversation]:
    """Read LoCoMo as published. Questions that cite no existing turn are left out."""
    return _conversations(_read_records(path))


def load_locomo_dataset(path: FilePath, split: str = "all") -> list[LabelledTurn]:
    """Label each turn by whether a question cites it.

    Splits are by conversation, in file order: the first 70% are "train", the next 10% "val" and
    the rest "test".
    """
    shares = {"all": (0, 10), "train": (0, 7), "val": (7, 8), "test": (8, 10)}
    if split not in shares:
        raise ValueError(f"split must be one of {', '.join(shares)}, not {split!r}")
    talks = load_locomo(path)
    start, stop = (tenths * len(talks) // 10 for tenths in shares[split])
    return [row for talk in talks[start:stop] for row in talk.labelled()]


# ---- Labelled turns ----------------------------------------------------------------------------

_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _labelled(place: str, record: Any) -> LabelledTurn:
    text = _field(place, record, "text", str)
    label = _LABELS.get(str(record.get("label")).strip().lower().removesuffix(".0"))
    if label is None:
        raise ValueError(f"{place}: 'label' must be true or false, not {record.get('label')!r:.40}")
    group = record.get("conversation")
    if not isinstance(group, (str, int)) or not str(group).strip():
        raise ValueError(f"{place}: 'conversation' must be a name or a number, to group the folds")
    turn = ConversationTurn(str(record.get("speaker") or ""), text)
    return LabelledTurn(str(group).strip(), turn, label)


def load_labelled(path: FilePath) -> list[LabelledTurn]:
    """Read LoCoMo, or lines of {"conversation": ..., "text": ..., "label": true}, in order."""
    records = _read_records(path)
    if _is_locomo(records):
        return [row for talk in _conversations(records) for row in talk.labelled()]
    return [_labelled(place, _lower_keys(record)) for place, record in records]


# ---- Chat logs ---------------------------------------------------------------------------------


def _message(place: str, record: Any) -> dict[str, Any]:
    message = _lower_keys(record)
    if isinstance(message, dict) and "type" in message and "role" not in message:
        return message
    role = _field(place, message, "role", str)
    return {**message, "role": role.strip().lower()}


def _history(place: str, record: Any) -> History:
    """A list of messages, or a request body that holds one, with its system prompt if apart."""
    system = None
    if isinstance(record, dict):
        system = record.get("system") or record.get("instructions")
        record = _field(place, record, "input" if "input" in record else "messages", list)
    if not isinstance(record, list) or not record:
        raise ValueError(f"{place}: expected a list of messages, found {record!r:.40}")
    messages = [_message(f"{place}, message {i}", entry) for i, entry in enumerate(record)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def _histories(records: Records) -> list[History]:
    first = records[0][1]
    keys = first.keys() if isinstance(first, dict) else set()
    if isinstance(first, list) or (keys & {"messages", "input"} and not keys & {"role", "call_id"}):
        return [_checked(place, _history(place, record)) for place, record in records]
    name = records[0][0].rpartition(", ")[0]
    return [_checked(name, [_message(*record) for record in records], [p for p, _ in records])]


def _checked(place: str, history: History, places: Sequence[str] = ()) -> History:
    """Have `fit` read the history, and say where in the file any message that it refuses stands."""
    try:
        MemoryContext(sys.maxsize, count_tokens=len).fit(history)
    except MessageError as error:
        where = places[error.index] if places else f"{place}, message {error.index}"
        raise ValueError(f"{where}: {error.cause}") from None
    return history


def _lowered_records(path: FilePath) -> Records:
    return [(place, _lower_keys(record)) for place, record in _read_records(path)]


def load_log(path: FilePath) -> list[History] | list[Conversation]:
    """Read chat histories, or LoCoMo's conversations if that is what the file holds."""
    records = _lowered_records(path)
    return _conversations(records) if _is_locomo(records) else _histories(records)


def load_histories(path: FilePath) -> list[History]:
    return _histories(_lowered_records(path))
