"""Benchmarks of cost: how time and memory grow with what is held."""

from __future__ import annotations

import itertools
import sqlite3
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

from console import progress
from memory_engine import (
    EbbinghausMemoryEngine,
    MemoryEngine,
    WeightedAdmissionEngine,
    recommended_engine,
)
from memory_store import MemoryStore
from report import Cell, Table
from session_generator import SessionConfig, generate_session

__all__ = ["speed_tables"]


def _ms(action: Callable[[], object], times: int = 1, rounds: int = 7) -> float:
    """The median over rounds of the mean wall time."""
    means = []
    for _ in range(rounds):
        started = time.perf_counter()
        for _ in range(times):
            action()
        means.append(1000 * (time.perf_counter() - started) / times)
    return median(means)


def _turns(engine: MemoryEngine, warm_up: int) -> Callable[[], None]:
    """A function that plays the next turn: three registrations, a recall and a step."""
    clock = itertools.count()

    def turn() -> None:
        now = next(clock)
        for key in ("a", "b", "c"):
            engine.register(f"{key}{now}", f"Order {key}{now} went to depot {now % 97}.", now)
        engine.recall("a0", now)
        engine.step(now)

    for _ in range(warm_up):
        turn()
    return turn


def _decision_ms(held: int) -> float:
    config = SessionConfig(session_length=held + 700, noise_per_turn=1)
    texts = iter(
        [
            e.content
            for turn in generate_session(config, alike=True).turns
            for e in turn
            if e.content
        ]
    )
    engine = WeightedAdmissionEngine()
    for i in range(held):
        engine.register(str(i), next(texts), 0, pinned=True)
    return _ms(lambda: engine.register("new", next(texts), 0) and engine.forget("new"), 100)


def _store_ms(folder: Path, held: int) -> list[Cell]:
    """A turn's save, a bare commit of as many rows, and a load."""
    engine = EbbinghausMemoryEngine(0.2, held / 3 / 1.61)
    turn = _turns(engine, held // 3)
    with (
        MemoryStore(folder / f"{held}.db") as store,
        closing(sqlite3.connect(folder / f"bare{held}.db")) as bare,
    ):
        store.save("session", engine)
        bare.execute("CREATE TABLE rows (n INTEGER PRIMARY KEY, text TEXT)")

        def save() -> None:
            turn()
            store.save("session", engine)

        def commit() -> None:
            with bare:  # 4 items written, 3 deleted and archived, and the session's own row
                bare.executemany("INSERT INTO rows (text) VALUES (?)", [("x" * 120,)] * 11)

        return [
            _ms(save, 20),
            _ms(commit, 20),
            _ms(lambda: store.load("session", engine), rounds=3),
        ]


def _kilobytes(engine: MemoryEngine, marks: list[int]) -> list[Cell]:
    turn, sizes = _turns(engine, 0), list[Cell]()
    tracemalloc.start()
    for done, mark in zip([0, *marks], marks):
        for _ in range(mark - done):
            turn()
        sizes.append(tracemalloc.get_traced_memory()[0] // 1024)
    tracemalloc.stop()
    return sizes


def speed_tables() -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        rows: list[list[Cell]] = [
            [
                held,
                _ms(_turns(EbbinghausMemoryEngine(0.2, held / 3 / 1.61), held // 3), 2000) * 1000,
                _decision_ms(held) if held <= 10_000 else None,
                *_store_ms(Path(folder), held),
            ]
            for held in progress((100, 10_000, 100_000), "time")
        ]
    columns = [
        "items held",
        "us a turn",
        "ms a decision",
        "ms a save",
        "ms a bare commit",
        "ms a load",
    ]
    cases = [
        ("ebbinghaus", EbbinghausMemoryEngine(), 10**6),
        ("recommended", recommended_engine(600), 10**4),
    ]
    memory: list[list[Cell]] = [
        [name, turns, *_kilobytes(engine, [turns // 10, turns // 2, turns])]
        for name, engine, turns in progress(cases, "memory")
    ]
    return [
        Table(
            "Time by items held", columns, rows, "A turn is 3 registrations, a recall and a step."
        ),
        Table(
            "KiB in use", ["policy", "turns", "after a tenth", "after half", "at the end"], memory
        ),
    ]
