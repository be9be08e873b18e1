"""Show a person what their coding agent's memory holds and says: `status` and `shown`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from memory_cli_commands import answer, counted, counted_memories, folder_view, line_of, opened
from memory_cli_options import search_command, store_exists, store_name
from memory_hooks_recall import at_start
from memory_repository import OFF_SWITCH, checkout_at, is_switched_off
from memory_setup import agents_set_up
from memory_text import clip
from memory_user import memories, read_tables
from memory_user_records import SHORT_MESSAGE, utc_now

__all__: list[str] = []  # the command is the interface


def status(args: Namespace) -> None:
    folder = args.project or "."
    checkout = checkout_at(folder)
    agents = agents_set_up()
    is_off = is_switched_off(folder)
    with opened(args) as memory, read_tables(folder_view(memory, folder)) as tables:
        project = tables.project
        totals = tables.totals()
        start = at_start(tables, lambda _: True, checkout.branch, utc_now(), search_command(args))
    own, sessions = totals.pop(project, (0, 0))
    unlabelled, _ = totals.pop(None, (0, 0))
    elsewhere = sum(count for count, _ in totals.values())
    records = [] if is_off else list(start.records)

    branch = f", on branch {checkout.branch}" if checkout.branch else ""
    is_made = store_exists(args)
    lines = [
        f"{'Repository' if checkout.git else 'Folder'}: {checkout.folder}{branch}",
        f"Store: {store_name(args)}{'' if is_made else ' (not made yet)'}, user {args.user!r}",
        f"Set up for: {', '.join(agents) or 'no agent; see fading-memory setup --help'}",
        f"Held: {counted_memories(own)} here, from {counted(sessions, 'session')}; "
        f"{unlabelled:,} for everywhere; {elsewhere:,} of other repositories",
    ]
    if is_off:
        lines.append(f"It is switched off here, by a file named {OFF_SWITCH}.")
    elif records:
        lines += ["", "A session would start with:"]
        lines += [clip(line_of(record, project), SHORT_MESSAGE) for record in records]
    else:
        lines.append("A session would start with no pin, rule or earlier session.")
    data = {
        "repository": str(checkout.folder),
        "project": project,
        "branch": checkout.branch,
        "store": store_name(args),
        "agents": agents,
        "off": is_off,
        "held": {"here": own, "everywhere": unlabelled, "elsewhere": elsewhere},
        "start": list(map(asdict, memories(records))),
    }
    answer(args, data, "\n".join(lines))


def shown(args: Namespace) -> None:
    with opened(args) as memory, read_tables(memory) as tables:
        text = tables.last_shown()
    why = "The hook has added nothing in the latest session."
    if is_switched_off(args.project or "."):
        why = f"The hook is switched off here, by a file named {OFF_SWITCH}."
    answer(args, {"shown": text}, text or why)
