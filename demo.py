"""See what each policy keeps.

    python3 demo.py                                  a generated session of 150 turns
    python3 demo.py LOG --max-tokens N               your chat log, through MemoryContext
    python3 demo.py locomo10.json --max-tokens N     a real conversation, through each policy

LOG is a JSON list of messages, {"messages": [...]}, or JSON Lines of either, in OpenAI Chat,
OpenAI Responses, Anthropic or Ollama form. Use - for standard input. To try one:

    python3 demo.py examples/support_log.json --max-tokens 600
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from baselines import LRU, POLICIES, Factory
from bench_sessions import BUDGET
from console import check_writable, make_parser, positive, progress, run
from data_loader import Conversation, load_log
from log_replay import TRIMMERS, History, measure, model_calls, size, system_size, text_of
from memory_context import MemoryContext
from memory_engine import recommended_engine
from memory_formats import find_notes
from metrics import evidence_held, frr
from report import (
    Block,
    Cell,
    Table,
    Timeline,
    as_html,
    as_text,
    clip,
    forgetting_curves,
    item_timeline,
    write,
)
from scenarios import PUBLISHED
from session_generator import generate_session
from simulate import RunTrace, run_simulation

_MOST_ROWS = 40  # of one log's messages, unless --all is given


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


def _message_timeline(log: History, max_tokens: int, labels: list[str]) -> Timeline:
    shades = {"kept": 1.0, "shortened": 0.6, "ghosted": 0.2}
    context, rows = (
        MemoryContext(max_tokens),
        {i: dict[int, float]() for i in range(0, len(log), len(log) // 60 + 1)},
    )
    stops = [call.at for call in model_calls(log)]
    for number, stop in enumerate(progress(stops, "timeline"), 1):
        with suppress(ValueError):  # reported by the tables, if it matters
            context.fit(log[:stop])
        for entry in context.explain():
            if entry["index"] in rows and entry["action"] in shades:
                rows[entry["index"]][number] = shades[entry["action"]]
    note = "Solid: kept whole. Medium: shortened. Pale: a line in a note. Blank: dropped."
    return Timeline(
        "Each message as it fades", "model call", [(labels[i], rows[i]) for i in rows], note
    )


def _last_call(log: History, max_tokens: int, everything: bool, pictures: bool) -> list[Block]:
    context = MemoryContext(max_tokens)
    sent, report = context.fit(log), context.explain()
    in_window = set(map(id, TRIMMERS["window"](max_tokens)(log)))
    texts = [text_of(raw, tool_names=True) for raw in log]
    rows: list[list[Cell]] = [
        [
            i,
            clip(e["role"], 20),
            e["action"],
            "kept" if id(log[i]) in in_window else "dropped",
            e["reason"],
            clip(texts[i], 44),
        ]
        for i, e in enumerate(report)
    ]
    note = ", ".join(
        f"{count} {action}" for action, count in Counter(e["action"] for e in report).items()
    )
    note += f". {size(log):,} tokens became {size(sent):,}."
    if len(rows) > _MOST_ROWS and not everything:
        rows = [*rows[: _MOST_ROWS // 4], [None, *["..."] * 5], *rows[-_MOST_ROWS * 3 // 4 :]]
        note += " Add --all to list every message."
    blocks: list[Block] = [
        Table("At the end of the log", ["#", "role", "fit", "window", "why", "text"], rows, note)
    ]
    given = set(map(id, log))
    notes = (note for raw in sent if id(raw) not in given for note in find_notes(text_of(raw)))
    if lines := [[clip(line, 110)] for note in notes for line in note.splitlines() if line != "]"]:
        more = "" if everything or len(lines) <= _MOST_ROWS else "Add --all to list every line."
        title = "What the model is told of the messages left out"
        blocks.append(Table(title, ["note"], lines[-_MOST_ROWS:] if more else lines, more))
    labels = [f"{e['index']} {e['role']}: {text}" for e, text in zip(report, texts)]
    return [*blocks, _message_timeline(log, max_tokens, labels)] if pictures else blocks


def log_blocks(
    logs: list[History], chosen: History, max_tokens: int, everything: bool, pictures: bool
) -> list[Block]:
    rows: list[list[Cell]] = []
    for name in ("fit", "window", "stepped"):
        found = measure(((log, max_tokens) for log in progress(logs, name)), TRIMMERS[name])
        kept = f"{round((found['kept'] or 0) * (found['needed'] or 0))} of {found['needed']}"
        shares = [found[key] for key in ("said", "acted", "quoted")]
        rows.append([name, *shares, kept, found["saved"], found["bill"], found["faults"]])
    note = (
        f"Over the {found['calls']} model call(s) whose history exceeds {max_tokens:,} tokens. "
        "The share shown of the user's newest words (said), of the newest changes (acted), and of "
        "the text that the next edit replaces (quoted). A needed value is an argument of the next "
        "tool call that stood earlier in the log. The bill is the input cost with prompt caching, "
        "against sending everything. A faulty call is invalid, or has no user message left. The "
        "stepped window keeps the first request, and cuts the rest to 60% when it is full."
    )
    if not found["calls"]:
        note = f"No model call's history exceeds {max_tokens:,} tokens. Try a smaller --max-tokens."
    columns = [
        "trimmer",
        "said",
        "acted",
        "quoted",
        "needed values kept",
        "tokens saved",
        "bill",
        "faulty calls",
    ]
    summary = Table(f"{len(logs)} conversation(s) in {max_tokens:,} tokens", columns, rows, note)
    return [summary, *_last_call(chosen, max_tokens, everything, pictures)]


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("log", nargs="?", metavar="LOG", help="a chat log, or a LoCoMo file")
    add("--max-tokens", type=positive, metavar="N", help="default: 2000 beyond the system prompt")
    add("--conversation", type=positive, metavar="K", help="which one to show in detail, from 1")
    add("--all", action="store_true", help="list every message of a long log")
    add("--seed", type=int, default=0, help="for the generated session")
    add("--html", metavar="FILE", help="also write a page with pictures")
    args = parser.parse_args()
    check_writable(args.html, inputs=[args.log])
    if args.log is None:
        blocks = session_blocks(args.seed, args.max_tokens)
    else:
        loaded = load_log(args.log)
        if (args.conversation or 1) > len(loaded):
            parser.error(f"--conversation is {args.conversation}, and the file has {len(loaded)}")
        chosen = loaded[(args.conversation or 1) - 1]
        if isinstance(chosen, Conversation):
            blocks = conversation_blocks(chosen, args.max_tokens or 2000)
        else:
            logs = [log for log in loaded if isinstance(log, list)]
            max_tokens = args.max_tokens or 2000 + max(map(system_size, logs))
            chosen = chosen if args.conversation else max(logs, key=len)
            blocks = log_blocks(logs, chosen, max_tokens, args.all, bool(args.html))
    if args.html:
        pictures_first = sorted(blocks[1:], key=lambda block: isinstance(block, Table))
        write(args.html, as_html("fading-memory demo", [blocks[0], *pictures_first]))
    print(as_text(blocks))


if __name__ == "__main__":
    run(main)
