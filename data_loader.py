"""Read real conversations, labelled turns and chat logs, as people save them.

Any file may be UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends and with blank
lines. A path of "-" is standard input. A bad file raises ValueError with the cause and the place.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import memory_logs
from memory_engine import ConversationTurn
from memory_logs import is_locomo, utterances
from memory_logs_files import (
    FilePath,
    History,
    Records,
    lower_keys,
    name_of,
    read_records,
    required,
)
from session_generator import Event, Session

__all__ = [
    "Conversation",
    "LabelledTurn",
    "Log",
    "Question",
    "load_histories",
    "load_labelled",
    "load_locomo",
    "load_locomo_dataset",
    "load_log",
    "read_log",
]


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


# ---- LoCoMo ------------------------------------------------------------------------------------


def _evidence(labels: list[Any], ids: list[str]) -> Iterator[str]:
    """Labels may hold several ids ("D8:6; D9:17"), a slip ("D:11:26", "D30:05") or a range."""
    for found in re.finditer(r"D:?0*(\d+):0*(\d+)(?:-(?:D:?0*(\d+):)?0*(\d+))?", str(labels)):
        first = f"D{found[1]}:{found[2]}"
        last = f"D{found[3] or found[1]}:{found[4] or found[2]}"
        if first in ids:
            yield from ids[ids.index(first) : ids.index(last if last in ids else first) + 1]


def _conversation(place: str, sample: Any, number: int) -> Conversation:
    turns = {
        u.turn_id: ConversationTurn(u.speaker, u.text, u.time) for u in utterances(place, sample)
    }
    questions, ids = [], list(turns)
    for i, entry in enumerate(required(place, sample, "qa", list)):
        where = f"{place}, question {i}"
        if evidence := frozenset(_evidence(required(where, entry, "evidence", list), ids)):
            questions.append(Question(required(where, entry, "question", str), evidence))
    if not questions:
        raise ValueError(f"{place}: no question cites a turn of this conversation")
    return Conversation(str(sample.get("sample_id", f"conversation {number}")), turns, questions)


def conversations_in(records: Records) -> list[Conversation]:
    return [_conversation(at, lower_keys(sample), i) for i, (at, sample) in enumerate(records, 1)]


def load_locomo(path: FilePath) -> list[Conversation]:
    """Read LoCoMo as published. Questions that cite no existing turn are left out."""
    return conversations_in(read_records(path))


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
    text = required(place, record, "text", str)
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
    records = read_records(path)
    if is_locomo(records[0][1]):
        return [row for talk in conversations_in(records) for row in talk.labelled()]
    return [_labelled(place, lower_keys(record)) for place, record in records]


# ---- Chat logs -----------------------------------------------------------------------------------


class Log(NamedTuple):
    layout: str
    conversations: list[History] | list[Conversation]


def read_log(path: FilePath) -> Log:
    """Read a log in whichever layout it has. Conversations with no message are left out."""
    log = memory_logs.read_log(path)
    is_labelled = log.layout == memory_logs.LOCOMO
    return Log(log.layout, conversations_in(log.samples) if is_labelled else log.histories())


def load_log(path: FilePath) -> list[History] | list[Conversation]:
    """Read chat histories, or LoCoMo's conversations if that is what the file holds."""
    return read_log(path).conversations


def load_histories(path: FilePath) -> list[History]:
    histories = [history for history in load_log(path) if isinstance(history, list)]
    if not histories:
        raise ValueError(f"{name_of(path)}: holds LoCoMo's conversations, not an agent's log")
    return histories
