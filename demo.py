"""See what each policy keeps.

    python3 demo.py                                  a generated session of 150 turns
    python3 demo.py LOG --max-tokens N               your chat log, through MemoryContext
    python3 demo.py locomo10.json --max-tokens N     a real conversation, through each policy

LOG is a Claude Code or Codex session, a ChatGPT export, ShareGPT, LangChain's dumps, or any
provider's messages as JSON or JSON Lines. Use - for standard input. To try one:

    python3 demo.py examples/support_log.json --max-tokens 600
    python3 demo.py examples/support_log.json --max-tokens 600 --call 9
"""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from baselines import LRU, POLICIES, Factory
from data_loader import Conversation, conversations_in
from memory_cli import replay_arguments
from memory_engine import recommended_engine
from memory_logs import LOCOMO
from memory_replay_report import check_page, opened, show, usual_room
from metrics import evidence_held, frr
from report import (
    Block,
    Cell,
    Table,
    as_html,
    as_text,
    clip,
    forgetting_curves,
    item_timeline,
    make_parser,
    progress,
    run,
    write,
)
from scenarios import BUDGET, PUBLISHED
from session_generator import generate_session
from simulate import RunTrace, run_simulation


def _story(name: str, trace: RunTrace) -> Table:
    """Everything that happened to the facts, and the first of each thing that happened to noise."""
    texts = trace.session.texts()
    facts = {mem_id: f"fact {i}" for i, mem_id in enumerate(trace.session.facts, 1)}
    events = [
        (turn, "recalled" if held else "needed, but gone", facts[k])
        for turn, k, held in trace.recalls
    ]
    for fate, turns in (("rejected", trace.rejected), ("faded", trace.evicted)):
        noise = [key for key in turns if key not in facts]
        events += [(turns[key], fate, f"noise: {clip(texts[key], 60)}") for key in noise[:1]]
        events += [(turns[key], f"LOST ({fate})", facts[key]) for key in facts if key in turns]
    grouped: dict[tuple[int, str], list[str]] = {}
    for turn, event, what in sorted(events):
        grouped.setdefault((turn, event), []).append(what)
    rows: list[list[Cell]] = [[*key, ", ".join(whats)] for key, whats in grouped.items()]
    return Table(name, ["turn", "event", "what"], rows)


def session_blocks(seed: int, budget: int | None) -> list[Block]:
    session = generate_session(replace(PUBLISHED, seed=seed))
    engines = {name: make(token_budget=budget) for name, make in POLICIES.items()}
    engines["recommended"] = recommended_engine(budget or BUDGET)
    traces = {
        name: run_simulation(engine, session, curves=True) for name, engine in engines.items()
    }
    texts = session.texts()
    facts: list[list[Cell]] = [[f"fact {i}", texts[key]] for i, key in enumerate(session.facts, 1)]
    ending: list[list[Cell]] = [
        [
            name,
            f"{len(t.facts_held[-1])} of {len(facts)}",
            frr(t),
            t.sizes[-1],
            t.tokens[-1],
            len(t.evicted),
            len(t.rejected),
        ]
        for name, t in traces.items()
    ]
    about = "Each is recalled four times early on. Three noise items arrive on each of 150 turns."
    columns = ["policy", "facts held", "FRR", "items", "tokens", "evicted", "rejected"]
    return [
        Table("Said on turn 1", ["fact", "text"], facts, about),
        *(_story(name, trace) for name, trace in traces.items()),
        Table(
            "After turn 150",
            columns,
            ending,
            f"The recommended engine has {budget or BUDGET} tokens.",
        ),
        forgetting_curves(traces, next(iter(session.facts)), "How fact 1 fades"),
        *(item_timeline(traces[name], f"What {name} holds") for name in ("ebbinghaus", "window")),
    ]


def conversation_blocks(talk: Conversation, budget: int) -> list[Block]:
    session, rows = talk.session(), list[list[Cell]]()
    samples: list[list[Cell]] = []
    policies: dict[str, Factory] = {
        "recommended": recommended_engine,
        **POLICIES,
        "newest that fit": LRU,
    }
    for name in progress([*policies], "policies"):
        engine = policies[name](token_budget=budget)
        trace = run_simulation(engine, session, curves=name == "recommended")
        share = fmean(evidence_held(q.evidence, trace.facts_held[-1]) for q in talk.questions)
        rows.append([name, share, trace.sizes[-1], trace.tokens[-1], len(trace.rejected)])
        items = engine.items()
        for item in items[:: len(items) // 3 + 1]:
            needed = "yes" if item.mem_id in session.facts else "no"
            samples.append([name, item.registered_turn, needed, clip(item.content, 70)])
        if name == "recommended":
            timeline = item_timeline(trace, "What the recommended engine holds")
    sizes = f"{len(talk.turns)} turns, {trace.offered_tokens:,} tokens"
    title = f"{clip(talk.name, 40)}: {sizes}, kept in {budget:,}"
    note = (
        f"Evidence is what {len(talk.questions)} later questions need. No policy sees them, and "
        "nothing is recalled. Admission was fitted on LoCoMo; docs/results.md has held-out figures."
    )
    return [
        Table(title, ["policy", "evidence held", "turns held", "tokens", "rejected"], rows, note),
        Table("Some of what each kept", ["policy", "turn", "needed later", "text"], samples),
        timeline,
    ]


def _show(blocks: list[Block], page: str | None) -> None:
    if page:
        pictures_first = sorted(blocks[1:], key=lambda block: isinstance(block, Table))
        write(page, as_html("fading-memory demo", [blocks[0], *pictures_first]))
    print(as_text(blocks))


def main() -> None:
    parser = make_parser(__doc__)
    replay_arguments(parser, "a chat log, or a LoCoMo file", "2000 beyond the system prompt")
    parser.add_argument("--seed", type=int, default=0, help="for the generated session")
    parser.set_defaults(json=False)
    args = parser.parse_args()
    check_page(args)
    log = opened(args.log) if args.log else None
    if log and (args.conversation or 1) > len(log.chats):
        parser.error(f"--conversation is {args.conversation}, and the file has {len(log.chats)}")
    if log and log.layout != LOCOMO:
        show(log.layout, log.histories(), args, usual_room)
    elif args.call or args.json:
        parser.error("--call and --json need an agent's log")
    elif log:
        talk = conversations_in(log.samples)[(args.conversation or 1) - 1]
        _show(conversation_blocks(talk, args.max_tokens or 2000), args.html)
    else:
        _show(session_blocks(args.seed, args.max_tokens), args.html)


if __name__ == "__main__":
    run(main)
