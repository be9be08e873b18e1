"""Show a person what their coding agent's memory holds and says: `status` and `shown`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from memory_cli_commands import answer, counted, counted_memories, enter, line_of, opened
from memory_cli_options import is_url, search_command, store_name, store_path
from memory_hooks_recall import at_start
from memory_repository import OFF_SWITCH, checkout_at, is_switched_off
from memory_setup import agents_set_up
from memory_text import clip
from memory_user import account_of, memories
from memory_user_records import SHORT_MESSAGE, read_time

__all__: list[str] = []  # the command is the interface


def status(args: Namespace) -> None:
    folder = args.project or "."
    checkout, agents, is_off = checkout_at(folder), agents_set_up(), is_switched_off(folder)
    with opened(args) as memory:
        enter(memory, folder)
        account = account_of(memory)
        with account.reading() as tables:
            totals = tables.totals()
            now = read_time("time", None)
            start = at_start(tables, lambda _: True, checkout.branch, now, search_command(args))
    own, sessions = next((rest for label, *rest in totals if label == account.project), (0, 0))
    unlabelled = sum(many for label, many, _ in totals if label is None)
    elsewhere = sum(many for _, many, _ in totals) - own - unlabelled
    records = [] if is_off else list(start.records)

    branch = f", on branch {checkout.branch}" if checkout.branch else ""
    is_made = is_url(args) or store_path(args).exists()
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
        lines += [clip(line_of(record, account.project), SHORT_MESSAGE) for record in records]
    else:
        lines.append("A session would start with no pin, rule or earlier session.")
    data = {
        "repository": str(checkout.folder),
        "project": account.project,
        "branch": checkout.branch,
        "store": store_name(args),
        "agents": agents,
        "off": is_off,
        "held": {"here": own, "everywhere": unlabelled, "elsewhere": elsewhere},
        "start": list(map(asdict, memories(records))),
    }
    answer(args, data, "\n".join(lines))


def shown(args: Namespace) -> None:
    with opened(args) as memory, account_of(memory).reading() as tables:
        text = tables.last_shown()
    why = "The hook has added nothing in the latest session."
    if is_switched_off(args.project or "."):
        why = f"The hook is switched off here, by a file named {OFF_SWITCH}."
    answer(args, {"shown": text}, text or why)
