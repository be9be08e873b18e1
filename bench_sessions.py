"""Benchmarks on generated sessions: the published result, and the scenarios that can be lost."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import fmean

from baselines import POLICIES, RIVALS, contenders
from console import parallel
from memory_engine import EbbinghausMemoryEngine, MemoryEngine, RecencyOnlyBaseline
from metrics import (
    footprint_reduction,
    frr,
    interval,
    noise_resistance,
    survival_times,
    terminal_survival_rate,
)
from report import Block, Cell, Chart, Series, Table, forgetting_curves, item_timeline
from scenarios import SCENARIOS, varied
from session_generator import Session
from simulate import RunTrace, count_once, run_simulation

__all__ = [
    "budget_chart",
    "curves",
    "failure_case",
    "headline",
    "noise_table",
    "pictures",
    "scenario_table",
    "sweep",
]

BUDGET = 600  # tokens: about 40 of the generated items
_CASES = [(name, alike) for name in SCENARIOS for alike in (False, True)]


def _sessions(seeds: int, **changes: int) -> list[Session]:
    return [varied(**changes)(seed, False) for seed in range(seeds)]


def _run(make: Callable[..., MemoryEngine], session: Session) -> RunTrace:
    return run_simulation(make(count_tokens=count_once), session)


def _runs(make: Callable[..., MemoryEngine], sessions: list[Session]) -> list[RunTrace]:
    return parallel(partial(_run, make), sessions, "sessions")


def headline(seeds: int) -> Table:
    rows: list[list[Cell]] = []
    sessions = _sessions(seeds)
    for name, make in POLICIES.items():
        runs = _runs(make, sessions)
        times = [turns for run in runs for turns in survival_times(run).values()]
        rows.append(
            [
                name,
                fmean(map(frr, runs)),
                fmean(len(run.evicted.keys() & run.session.facts) for run in runs),
                fmean(times) if times else None,
                fmean(map(terminal_survival_rate, runs)),
                fmean(len(run.rejected) for run in runs),
                fmean(map(footprint_reduction, runs)),
                fmean(footprint_reduction(run, by_tokens=True) for run in runs),
            ]
        )
    columns = ["policy", "terminal FRR", "facts evicted", "ST", "survival rate", "rejected"]
    note = (
        f"{seeds} seeds, 150 turns, 3 facts with 4 recalls each, 3 noise items a turn, no budget. "
        "FRR: share of facts still held. ST: mean turns to eviction."
    )
    return Table(
        "The published session", [*columns, "footprint reduction", "by tokens"], rows, note
    )


def noise_table(seeds: int) -> Table:
    levels = {noise: _sessions(seeds, noise_per_turn=noise) for noise in (1, 5, 10, 20)}
    rows: list[list[Cell]] = []
    for name, make in POLICIES.items():
        runs = {noise: _runs(make, sessions) for noise, sessions in levels.items()}
        rows.append([name, *noise_resistance(runs).values()])
    note = (
        f"{seeds} seeds. With no budget, noise can only hurt the palimpsest, which ages by writes."
    )
    return Table(
        "NR: terminal FRR by noise items a turn", ["policy", *map(str, levels)], rows, note
    )


def sweep(seeds: int) -> Table:
    sessions = _sessions(seeds)

    def terminal(make: Callable[..., MemoryEngine]) -> float:
        return fmean(map(frr, _runs(make, sessions)))

    windows = {size: terminal(partial(RecencyOnlyBaseline, size)) for size in (10, 15, 20, 30, 50)}
    decay = {cut: terminal(partial(EbbinghausMemoryEngine, cut)) for cut in (0.1, 0.2, 0.3)}
    rows: list[list[Cell]] = [[f"{cut}", ours, *windows.values()] for cut, ours in decay.items()]
    wins = [ours > theirs for ours in decay.values() for theirs in windows.values()]
    columns = ["threshold", "ebbinghaus", *(f"window {size}" for size in windows)]
    note = f"{seeds} seeds. Ebbinghaus is ahead in {sum(wins)} of {len(wins)} settings."
    return Table("Terminal FRR by threshold and window", columns, rows, note)


def failure_case(seeds: int) -> Table:
    sessions = _sessions(seeds, num_foundational=1, recalls_per_foundational=0)
    rows: list[list[Cell]] = [
        [n, fmean(map(frr, _runs(make, sessions)))] for n, make in POLICIES.items()
    ]
    note = f"{seeds} seeds. No decay curve saves a fact that is never recalled."
    return Table("A fact that is never recalled", ["policy", "terminal FRR"], rows, note)


def _contest(entry: tuple[str, bool, int, int]) -> dict[str, float]:
    """Each contender's terminal FRR for one scenario, kind of text, seed and budget."""
    name, alike, seed, budget = entry
    session = SCENARIOS[name](seed, alike)
    needed_until = {mem_id: span.stop for mem_id, span in session.facts.items()}
    return {
        who: frr(run_simulation(e, session)) for who, e in contenders(budget, needed_until).items()
    }


def _by_contender(results: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: [result[name] for result in results] for name in results[0]}


def scenario_table(seeds: int) -> Table:
    results = parallel(
        _contest, [(*case, s, BUDGET) for case in _CASES for s in range(seeds)], "scenarios"
    )
    rows: list[list[Cell]] = []
    behind = []
    for i, (name, alike) in enumerate(_CASES):
        scores = _by_contender(results[i * seeds : (i + 1) * seeds])
        means: list[Cell] = [interval(row) if seeds > 1 else row[0] for row in scores.values()]
        rows.append([name, "alike" if alike else "telling", *means])
        best = max([*POLICIES, *RIVALS], key=lambda rival: fmean(scores[rival]))
        if (gap := fmean(scores[best]) - fmean(scores["recommended"])) > 0.005:
            behind.append(f"{name}, {rows[-1][1]} ({gap:.2f} behind {best})")
    note = (
        f"Mean and 95% interval over {seeds} seeds. Where the text is alike, only use tells facts "
        f"from noise. The recommended engine loses on: {'; '.join(behind) or 'none of these'}."
    )
    return Table(f"Terminal FRR in {BUDGET} tokens", ["scenario", "text", *scores], rows, note)


def curves(scores: dict[float, dict[str, float]]) -> list[Series]:
    """From each budget's scores to a line for each policy, with a rival, a floor and a ceiling."""
    names = {name: name for name in ("recommended", *POLICIES, "lru")}
    frame = {"clairvoyant": "ceiling: clairvoyant", "random": "floor: random"}
    return [
        Series(label, [(x, row[name]) for x, row in scores.items()], reference=name in frame)
        for name, label in (names | frame).items()
    ]


def pictures() -> list[Block]:
    session = _sessions(1)[0]
    traces = {name: run_simulation(make(), session, curves=True) for name, make in POLICIES.items()}
    return [
        forgetting_curves(traces, next(iter(session.facts)), "How a fact fades"),
        item_timeline(traces["ebbinghaus"], "What ebbinghaus holds"),
    ]


def budget_chart() -> Chart:
    scores = {}
    for budget in (150, 300, 600, 1200):
        results = parallel(_contest, [(*case, 0, budget) for case in _CASES], f"{budget} tokens")
        scores[float(budget)] = {name: fmean(row) for name, row in _by_contender(results).items()}
    note = "Mean over every scenario, with both kinds of text and one seed."
    return Chart("Facts held against budget", "token budget", "terminal FRR", curves(scores), note)
