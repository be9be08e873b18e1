"""The benchmark's tables for `UserMemory`: what its prompts hold, and what it costs.

A file of users has one JSON object a line:

sessions    [{"time": ISO 8601 or null, "messages": [...]}]
questions   [{"question", "answer", "time", "evidence": [[session, message]], "stale": the same}]
"""

from __future__ import annotations

import random
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import fmean, median
from typing import Any

from memory_engine import estimate_tokens, sentences
from memory_logs_files import read_records
from memory_report import Cell, Table, progress
from memory_search import SearchIndex, terms_of
from memory_user import UserMemory
from memory_user_tables import Embed

Prompter = Callable[[dict[str, Any]], str]
Learner = Callable[[list[Any]], Prompter]  # from a user's sessions
_BUDGET = 2000


def _ours(embed: Embed | None, sessions: list[Any]) -> Prompter:
    memory = UserMemory("user", embed=embed)
    for session in sessions:
        memory.add(session["messages"], time=session["time"])
    return lambda asked: memory.prompt(asked["question"], _BUDGET, time=asked["time"])


def _search(sessions: list[Any]) -> Prompter:
    """The best whole messages that fit."""
    index, texts = SearchIndex(), [m["content"] for s in sessions for m in s["messages"]]
    for number, text in enumerate(texts):
        index.add(str(number), text)

    def prompt(asked: dict[str, Any]) -> str:
        chosen, left = [], _BUDGET
        for number, _ in index.search(asked["question"], 200):
            if (tokens := estimate_tokens(texts[int(number)])) <= left:
                chosen.append(texts[int(number)])
                left -= tokens
        return "\n".join(chosen)

    return prompt


def _is_shown(text: str, asked: dict[str, Any], prompt: str) -> bool:
    """Whether the sentence of a message that shares the most with the answer is there."""
    wanted = terms_of(f"{asked['answer']} {asked['answer']} {asked['question']}")
    said = (text[slice(*span)] for span in sentences(text))
    telling = max(said, key=lambda s: sum(wanted[term] for term in terms_of(s)), default=text)
    return re.sub(r"\s", "", telling) in prompt


def _judged(user: Any, learn: Learner) -> Iterator[list[list[bool]]]:
    """For each question, which of its evidence is shown, and which of what that outdated."""
    sessions, prompter = user["sessions"], learn(user["sessions"])
    for asked in (asked for asked in user["questions"] if asked["evidence"]):
        prompt = re.sub(r"\s", "", prompter(asked))
        yield [
            [_is_shown(sessions[s]["messages"][m]["content"], asked, prompt) for s, m in places]
            for places in (asked["evidence"], asked.get("stale", []))
        ]


def users_table(path: str, embed: Embed | None) -> Table:
    users, rows = read_records(path), list[list[Cell]]()
    methods: dict[str, Learner] = {"search of every message": _search}
    methods["UserMemory"] = partial(_ours, None)
    methods |= {"UserMemory with embed": partial(_ours, embed)} if embed else {}
    for name, learn in methods.items():
        results: list[list[list[bool]]] = []
        for place, user in progress(users, name):
            try:
                results += _judged(user, learn)
            except (LookupError, TypeError) as error:
                raise ValueError(f"{place}: is no user; see user_benchmark.py: {error!r}") from None
        outdated = [any(old) and not any(new) for new, old in results if old]
        found = fmean(fmean(new) for new, _ in results) if results else None
        rows.append([name, found, fmean(outdated) if outdated else None])
    note = (
        f"found: evidence whose telling sentence is in a prompt of {_BUDGET:,} tokens. outdated: "
        "questions whose answer has changed, and that are shown only an old one."
    )
    return Table(
        f"Long-term memory: {len(users)} user(s)", ["method", "found", "outdated"], rows, note
    )


# ---- Time, memory and disk ---------------------------------------------------------------------


class _Talk:
    """Invented sessions of about LongMemEval's size, from 20,000 words with Zipf's frequencies."""

    def __init__(self) -> None:
        self._rng = rng = random.Random(0)
        self._words = [
            "".join(rng.choices("abdeiklmnoprstu", k=rng.randint(3, 9))) for _ in range(20_000)
        ]
        self._weights = list(accumulate(1 / rank for rank in range(20, 20_020)))

    def sentence(self) -> str:
        words = self._rng.choices(self._words, cum_weights=self._weights, k=7)
        return "I have the {} {} with my {} and a {} {} for that {} {}.".format(*words)

    def session(self) -> list[dict[str, str]]:
        sizes = (("user", 3), ("assistant", 20)) * 5
        return [
            {"role": role, "content": " ".join(self.sentence() for _ in range(size))}
            for role, size in sizes
        ]


def _ms(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def _costs(path: Path, talk: _Talk) -> list[Cell]:
    """Of a stateless worker, which opens the database for each call."""

    def add() -> None:
        UserMemory("ana", path).add(talk.session())

    def prompt() -> None:
        UserMemory("ana", path).prompt(talk.sentence())

    times = [median(_ms(action) for _ in range(9)) for action in (add, prompt)]
    tracemalloc.start()
    add()
    prompt()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with UserMemory("ana", path) as memory:
        forgetting = _ms(partial(memory.forget, memory.add(talk.sentence())[0].mem_id))
    return [*times, forgetting, peak / 2**20, path.stat().st_size / 2**20]


def user_speed_table(shrink: int = 1) -> Table:
    sessions, users = 500 // shrink, 1000 // shrink
    talk, rows = _Talk(), list[list[Cell]]()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "users.db")
        for n in progress(range(sessions), "one user's sessions"):
            UserMemory("ana", path).add(talk.session(), time=date(2025, 1, 1) + timedelta(n))
            if n + 1 in (sessions // 10, sessions):
                rows.append([f"one user, {n + 1} sessions", *_costs(path, talk)])
        for n in progress(range(users - 1), "other users"):
            UserMemory(f"user {n}", path).add(talk.session())
        rows.append([f"the same, among {users:,} users", *_costs(path, talk)])
    columns = ["database", "ms an add", "ms a prompt", "ms a forget", "peak MiB", "MiB on disk"]
    note = (
        "An add is a session of 10 messages and 9 KB. Each other user has one. Peak: Python's own."
    )
    return Table("UserMemory in SQLite", columns, rows, note)
