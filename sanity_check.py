"""Check that the engines and the measures do what they say. Prints a line for each check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from memory_engine import (
    EbbinghausMemoryEngine,
    MemoryEngine,
    PalimpsestMemoryEngine,
    RecencyOnlyBaseline,
    WeightedAdmissionEngine,
    recommended_engine,
)
from memory_report import make_parser, run
from metrics import frr, survival_times
from scenarios import PUBLISHED
from session_generator import generate_session
from simulate import RunTrace, run_simulation

RULE = "We only use Python 3.11."


def _run(engine: MemoryEngine, seed: int = 7) -> RunTrace:
    return run_simulation(engine, generate_session(replace(PUBLISHED, seed=seed)))


def _eviction_turn(engine: MemoryEngine, recalls: range = range(0), end: int = 500) -> int | None:
    """Register an item on turn 1, recall it on these turns, and say when it leaves."""
    engine.register("item", RULE, 1)
    for turn in range(1, end):
        if turn in recalls:
            engine.recall("item", turn)
        if "item" in engine.step(turn):
            return turn
    return None


def same_seed() -> bool:
    """the same seed gives the same evictions"""
    first, again, other = (_run(EbbinghausMemoryEngine(), seed).evicted for seed in (7, 7, 8))
    return first == again != other


def recall_prolongs() -> bool:
    """a recalled item outlives an unrecalled one, by more than the wait for its recall"""
    plain, recalled = (_eviction_turn(EbbinghausMemoryEngine(), r) for r in (range(0), range(5, 6)))
    return plain is not None and recalled is not None and recalled - 5 > plain - 1


def window_is_exact() -> bool:
    """the window evicts at exactly its length, whatever the recall count"""
    lasts = (1, 2, 9)
    return all(_eviction_turn(RecencyOnlyBaseline(15), range(2, n + 1)) == n + 16 for n in lasts)


def constant_recall_keeps() -> bool:
    """an item recalled every turn is never evicted"""
    engines = (EbbinghausMemoryEngine(), RecencyOnlyBaseline())
    return all(_eviction_turn(engine, range(2000), 2000) is None for engine in engines)


def frr_is_a_share() -> bool:
    """FRR lies in [0, 1] and is 1 on turn 1"""
    traces = (_run(EbbinghausMemoryEngine()), _run(RecencyOnlyBaseline()))
    curves = [[frr(trace, turn) for turn in range(1, 151)] for trace in traces]
    return all(curve[0] == 1 and 0 <= min(curve) <= max(curve) <= 1 for curve in curves)


def survivors_have_no_time() -> bool:
    """survivors get no survival time, and everything evicted gets one"""
    engine = EbbinghausMemoryEngine()
    trace = _run(engine)
    gone = {mem_id for mem_id in trace.registered if not engine.is_present(mem_id)}
    return bool(gone) and survival_times(trace).keys() == gone


def writes_fade_layers() -> bool:
    """each palimpsest write fades the older layers, down to a ghost and then to nothing"""
    page = PalimpsestMemoryEngine(decay_factor=0.5, min_opacity=0.2)
    for text in "abcd":
        page.write(text)
    return page.prune() == 1 and page.composite() == "[ghost: b] / c / d"


def recall_lifts_a_layer() -> bool:
    """a palimpsest recall lifts its layer to the top and ages no other"""
    page = PalimpsestMemoryEngine(decay_factor=0.5)
    for text in "abc":
        page.register(text, text, 1)
    page.recall("a", 2)
    return page.read_top() == "a" and page.drill_down(1) == ["c", "a"]


def admission_chooses() -> bool:
    """admission takes a rule, and turns away a log line, small talk and a repeat"""
    engine = WeightedAdmissionEngine()
    texts = (RULE, "DEBUG worker 7 idle for 250 ms", "Thanks, sounds good!", RULE)
    return [engine.register(str(i), text, 1) for i, text in enumerate(texts)] == [True] + [
        False
    ] * 3


def said_once_stays() -> bool:
    """admission and the recommended engine keep a rule that is never recalled"""
    engines = (WeightedAdmissionEngine(), recommended_engine(100))
    return all(_eviction_turn(engine) is None for engine in engines)


def budget_holds() -> bool:
    """every policy is within its budget after every step"""
    kinds: list[Callable[..., MemoryEngine]] = [EbbinghausMemoryEngine, RecencyOnlyBaseline]
    kinds += [PalimpsestMemoryEngine, WeightedAdmissionEngine, recommended_engine]
    return all(0 < max(_run(kind(token_budget=80)).tokens) <= 80 for kind in kinds)


def noise_yields_to_use() -> bool:
    """over budget, fresh noise pushes out neither a much-recalled rule nor a pin"""
    engine = EbbinghausMemoryEngine(token_budget=40)
    engine.register("pin", "Reply in French.", 1, pinned=True)
    _eviction_turn(engine, range(2, 12), 12)
    for turn in range(12, 100):
        engine.register(f"noise{turn}", f"heartbeat {turn} acknowledged", turn)
        engine.step(turn)
    return engine.is_present("item") and engine.is_present("pin")


CHECKS = (
    same_seed,
    recall_prolongs,
    window_is_exact,
    constant_recall_keeps,
    frr_is_a_share,
    survivors_have_no_time,
    writes_fade_layers,
    recall_lifts_a_layer,
    admission_chooses,
    said_once_stays,
    budget_holds,
    noise_yields_to_use,
)


def main() -> int:
    make_parser(__doc__).parse_args()
    failures = 0
    for check in CHECKS:
        try:
            passed, detail = check(), ""
        except Exception as error:
            passed, detail = False, f" ({error!r})"
        failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'}  {check.__doc__ or check.__name__}{detail}")
    return int(failures > 0)


if __name__ == "__main__":
    run(main)
