"""Drive any engine through a session, and write down what happened."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

from memory_engine import MemoryEngine, MemoryItem, estimate_tokens
from session_generator import Session

__all__ = ["RunTrace", "count_once", "run_simulation"]

count_once = lru_cache(1 << 14)(estimate_tokens)  # for runs that give many engines the same texts


@dataclass
class RunTrace:
    """Lists have an entry for each turn, taken after its step. Turn 1 comes first."""

    session: Session
    registered: dict[str, int] = field(default_factory=dict)  # id -> the turn it got in
    rejected: dict[str, int] = field(default_factory=dict)
    evicted: dict[str, int] = field(default_factory=dict)
    recalls: list[tuple[int, str, bool]] = field(default_factory=list)  # turn, id, was it held
    facts_held: list[set[str]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    offered_tokens: int = 0
    strengths: dict[str, dict[int, float]] = field(default_factory=dict)  # id -> turn -> strength


def run_simulation(engine: MemoryEngine, session: Session, *, curves: bool = False) -> RunTrace:
    """Apply each turn's events, then step once. The engine sees ids and texts, never labels.

    With `curves`, the trace also records each held item's strength on each turn.
    """
    trace, held = RunTrace(session), dict[str, int]()  # the size of each held item
    for turn, events in enumerate(session.turns, 1):
        for event in events:
            if event.content is None:
                trace.recalls.append((turn, event.mem_id, engine.recall(event.mem_id, turn)))
                continue
            tokens = engine.tokens(MemoryItem("", event.content, turn, turn))
            trace.offered_tokens += tokens
            if engine.register(event.mem_id, event.content, turn):
                held[event.mem_id] = tokens
                trace.evicted.pop(event.mem_id, None)
                trace.registered.setdefault(event.mem_id, turn)
            else:
                trace.rejected[event.mem_id] = turn
        for mem_id in engine.step(turn):
            trace.evicted[mem_id] = turn
            held.pop(mem_id, None)
        trace.facts_held.append(set(filter(engine.is_present, held.keys() & session.facts.keys())))
        trace.sizes.append(engine.working_set_size())
        trace.tokens.append(sum(held.values()))
        if curves:
            for item in engine.items():
                trace.strengths.setdefault(item.mem_id, {})[turn] = engine.strength(item, turn)
    return trace
