"""Measure the policies against each other and against simple rivals.

With no options it runs on generated sessions, in under half a minute. The options add real data;
docs/results.md says where to get it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import bench_sessions
from bench_conversations import conversation_blocks
from bench_speed import speed_tables
from console import check_writable, make_parser, positive, progress, run
from data_loader import load_histories, load_locomo
from log_replay import TRIMMERS, History, Trimmer, measure, system_size
from report import Block, Cell, Chart, Table, as_html, as_svg, as_text, write

__all__ = ["log_table"]


def log_table(
    logs: list[History], budgets: Sequence[int], trimmers: Mapping[str, Trimmer]
) -> Table:
    rows: list[list[Cell]] = []
    for budget, name in progress([(b, name) for b in budgets for name in trimmers], "replays"):
        figures = measure(((log, budget + system_size(log)) for log in logs), trimmers[name])
        rows.append([budget, name, *figures.values()])
    note = (
        "The budget is beyond the system prompt. The share shown of the user's newest words "
        "(said), the newest changes (acted), the text that the next edit replaces (quoted) and "
        "the values that the next call needs (kept; intact if in an unaltered message). bill: "
        "input cost with prompt caching, against sending everything. prefix: tokens that a "
        "provider can cache. These measure what is in the prompt, not task success."
    )
    return Table(
        f"Agent logs: {len(logs)} conversation(s)", ["budget", "trimmer", *figures], rows, note
    )


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add(
        "--seeds",
        type=positive,
        help="for every table; default: 50 for the headline, fewer elsewhere",
    )
    add("--locomo", metavar="PATH", help="add admission, retention and search on LoCoMo")
    add("--held-out", action="store_true", help="with --locomo: refit without each conversation")
    add("--logs", metavar="PATH", help="add a replay of agent logs through fit and its rivals")
    add(
        "--budget",
        type=positive,
        nargs="+",
        default=[2000],
        metavar="N",
        help="for --logs; default: 2000",
    )
    add("--speed", action="store_true", help="add time and memory")
    add("--no-sessions", action="store_true", help="leave out the generated sessions")
    add("--json", action="store_true", help="print the tables as JSON")
    add("--html", metavar="FILE", help="also write a page with the tables and charts")
    add("--svg", metavar="FILE", help="also write the last chart of quality against budget")
    args = parser.parse_args()
    if args.held_out and not args.locomo:
        parser.error("--held-out needs --locomo")
    if args.no_sessions and not (args.locomo or (not args.svg and (args.logs or args.speed))):
        parser.error("--no-sessions leaves nothing to " + ("draw" if args.svg else "run"))
    check_writable(args.html, args.svg, inputs=[args.locomo, args.logs])
    talks = load_locomo(args.locomo) if args.locomo else None
    logs = load_histories(args.logs) if args.logs else None

    blocks: list[Block] = []
    if not args.no_sessions:
        blocks += [
            bench_sessions.headline(args.seeds or 50),
            bench_sessions.noise_table(args.seeds or 2),
            bench_sessions.sweep(args.seeds or 10),
            bench_sessions.failure_case(args.seeds or 10),
            bench_sessions.scenario_table(args.seeds or 3),
        ]
        if args.html or args.svg:
            blocks += [*bench_sessions.pictures(), bench_sessions.budget_chart()]
    blocks += conversation_blocks(talks, args.held_out) if talks else []
    blocks += [log_table(logs, args.budget, TRIMMERS)] if logs else []
    blocks += speed_tables() if args.speed else []

    if args.html:
        write(args.html, as_html("fading-memory benchmark", blocks))
    if args.svg:
        write(args.svg, as_svg([block for block in blocks if isinstance(block, Chart)][-1]))
    if args.json:
        tables = (block for block in blocks if isinstance(block, Table))
        rows = {
            t.title: {"rows": [dict(zip(t.columns, r)) for r in t.rows], "note": t.note}
            for t in tables
        }
        print(json.dumps(rows, indent=1, allow_nan=False))
    else:
        print(as_text(blocks))


if __name__ == "__main__":
    run(main)
