"""The commands that read and change one user's memory."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from functools import cache
from typing import Any

from memory_cli_options import (
    check_extra,
    data_folder,
    store_exists,
    store_name,
    store_of,
)
from memory_report import printable
from memory_repository import checkout_at, project_of, register
from memory_user import (
    STATEMENT_CHARS,
    UserMemory,
    embed_missing,
    list_records,
    memories,
    parse_add_arguments,
    project_view,
    read_tables,
    search_records,
    store_turns,
    users,
    write_tables,
)
from memory_user_prompt import label_of
from memory_user_records import PINNED, Record, on_one_line

__all__: list[str] = []  # for the library's own use

FILTERS = ("conversation", "about", "since", "until")
_MODEL = "Xenova/all-MiniLM-L6-v2"

# ---- Opening the memory ------------------------------------------------------------------------


@cache
def _model() -> Any:
    data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # before fastembed makes it
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf=_MODEL)
    file = "onnx/model.onnx"
    TextEmbedding.add_custom_model(_MODEL, PoolingType.MEAN, True, source, 384, model_file=file)
    return TextEmbedding(_MODEL, cache_dir=str(data_folder() / "models"))


def _embed(texts: list[str]) -> list[list[float]]:
    return [vector.tolist() for vector in _model().embed(texts)]


@contextmanager
def opened(args: Namespace, creates: bool = False, searches: bool = False) -> Iterator[UserMemory]:
    """Open the memory that the options name. With `--embed`, `searches` first fills in vectors."""
    if args.embed:
        check_extra("fastembed", "embed", "--embed")
    embed = _embed if args.embed else None
    with store_of(args, creates) as store, UserMemory(args.user, store, embed=embed) as memory:
        if embed and searches:
            embed_missing(memory)
        yield memory if args.project is None else folder_view(memory, args.project)


def folder_view(memory: UserMemory, folder: str) -> UserMemory:
    """The memories of a folder's repository, and those that have no project."""
    checkout = checkout_at(folder)
    with read_tables(memory) as tables:
        return project_view(memory, project_of(tables, checkout), checkout.branch)


# ---- What is printed ---------------------------------------------------------------------------


def _nothing(args: Namespace, what: str) -> str:
    """A message that nothing was found, which names where we looked."""
    if not store_exists(args):
        return f"{what} and {store_name(args)} does not exist"
    where = "" if args.project is None else f" in {checkout_at(args.project).folder}"
    return f"{what}{where} for the user {args.user!r} in {store_name(args)}"


def answer(args: Namespace, data: object, text: str) -> None:
    """Print a command's result: the data with `--json`, or else the text."""
    if args.json:
        print(json.dumps(data, indent=1, default=datetime.isoformat))
    elif text:
        print(printable(text))


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def line_of(record: Record, project: str | None = None) -> str:
    """One line of a listing. It names the record's project, unless that is `project`."""
    parts = [label_of(record)]
    if record.rule_strength == PINNED:
        parts.append("(pinned)")
    if record.expires:
        parts.append(f"(until {record.expires[:10]})")
    if record.project and record.project != project:
        parts.append(f"(in {on_one_line(record.project)})")
    if record.branch:
        parts.append(f"(on branch {on_one_line(record.branch)})")
    return f"{record.mem_id}  {record.day}  {' '.join(parts)}: {on_one_line(record.text)}"


def _lines(args: Namespace, records: list[Record]) -> list[str]:
    return [line_of(r, None if args.project is None else r.project) for r in records]


def _show(args: Namespace, records: list[Record], if_none: str = "") -> None:
    answer(args, list(map(asdict, memories(records))), "\n".join(_lines(args, records)))
    if if_none and not records:
        _remark(args, if_none)


def _remark(args: Namespace, what: str) -> None:
    """Say that nothing was found, since silence would hide a wrong `--user` or `--store`."""
    if not args.json:
        print(printable(_nothing(args, what)), file=sys.stderr)


def agrees(question: str) -> bool:
    print(printable(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    reply = sys.stdin.readline()
    if not reply:
        raise ValueError("no answer; give --yes to erase without being asked")
    return reply.strip().lower() in ("y", "yes")


# ---- The commands ------------------------------------------------------------------------------


def remember(args: Namespace) -> None:
    """Store a text as one memory. A long one is split, unless it has a pin or a key."""
    text = sys.stdin.read() if args.text == ["-"] else " ".join(args.text)
    if not text.strip():
        raise ValueError("the text is empty")
    turns, options = parse_add_arguments(text, args.time, None, args.key, args.pin, args.expires)
    is_single = len(text) <= STATEMENT_CHARS or args.pin or args.key is not None
    with opened(args, creates=True) as memory:
        if args.project is not None:
            with write_tables(memory) as tables:
                memory = project_view(memory, register(tables, checkout_at(args.project)))
        _show(args, store_turns(memory, turns, options._replace(is_single=is_single)))


def search(args: Namespace) -> None:
    with opened(args, searches=True) as memory:
        found = search_records(memory, " ".join(args.query), args.limit)
    _show(args, found, "nothing matches")


def _filters(args: Namespace) -> list[str | None]:
    return [getattr(args, name) for name in FILTERS]


def list_all(args: Namespace) -> None:
    with opened(args, searches=args.about is not None) as memory:
        found = list_records(memory, *_filters(args))
        with read_tables(memory) as tables:
            is_empty = not tables.user.passages
    _show(args, found, "nothing is stored" if is_empty else "nothing matches")


def prompt(args: Namespace) -> None:
    """Print a prompt for this repository. It feeds a model, so it has no other's memories."""
    with opened(args, searches=True) as memory:
        view = folder_view(memory, args.project or ".")
        text = view.prompt(" ".join(args.request), args.max_tokens)
    answer(args, {"prompt": text}, text)
    if not text:
        _remark(args, f"nothing to show in {args.max_tokens:,} tokens")


def _check_ids(args: Namespace, memory: UserMemory, ids: list[str]) -> None:
    for mem_id in ids:
        if not memory.history(mem_id):
            raise ValueError(_nothing(args, f"there is no memory {mem_id!r:.40}"))


def show(args: Namespace) -> None:
    with opened(args) as memory:
        _check_ids(args, memory, [args.id])
        layers = memory.history(args.id)
        text = memory.around(args.id, args.max_tokens)
    (own,) = (layer for layer in layers if layer.mem_id == args.id)
    lines = [f"In the conversation {own.conversation!r}:"] if own.conversation else []
    lines.append(text or f"It does not fit in {args.max_tokens:,} tokens.")
    if len(layers) > 1:
        lines += ["", "Its layers, oldest first:"]
        lines += [
            f"{layer.mem_id}  {layer.time.date()}  {on_one_line(layer.text)}" for layer in layers
        ]
    data = {"memory": asdict(own), "around": text, "layers": list(map(asdict, layers))}
    answer(args, data, "\n".join(lines))


def set_pin(args: Namespace, is_pinned: bool) -> None:
    with opened(args) as memory:
        _check_ids(args, memory, [args.id])
        change = memory.pin if is_pinned else memory.unpin
        change(args.id)
    done = "pinned" if is_pinned else "unpinned"
    answer(args, {done: args.id}, f"{done.capitalize()} {args.id}.")


def forget(args: Namespace) -> int:
    ids = list(dict.fromkeys(args.ids))
    has_filter = any(given is not None for given in _filters(args))
    has_both = ids and has_filter
    has_neither = not ids and not has_filter and args.project is None
    if has_both or has_neither:
        raise ValueError(
            "give either ids, or --conversation, --about, --since, --until or --project"
        )
    with opened(args, searches=args.about is not None) as memory:
        _check_ids(args, memory, ids)
        if not ids:
            found = list_records(memory, *_filters(args))
            found = [record for record in found if record.project or args.project is None]
            ids = [record.mem_id for record in found]
            question = "\n".join([*_lines(args, found), f"Forget {counted_memories(len(ids))}?"])
            if ids and not args.yes and not agrees(question):
                answer(args, {"forgotten": []}, "Nothing was forgotten.")
                return 1
        if ids:
            memory.forget(*ids)
    answer(args, {"forgotten": ids}, f"Forgot {counted_memories(len(ids))}.")
    return 0


def counted_memories(number: int) -> str:
    return counted(number, "memory", "memories")


def erase(args: Namespace) -> int:
    if args.project is not None:
        raise ValueError("erase takes the whole user; for one project, use forget --project")
    with opened(args) as memory:
        held = len(memory.all())
        what = f"{counted_memories(held)} of the user {args.user!r}"
        if held and not args.yes and not agrees(f"Erase {what} in {store_name(args)}?"):
            answer(args, {"erased": 0}, "Nothing was erased.")
            return 1
        memory.erase()
    answer(args, {"erased": held}, f"Erased {what}.")
    return 0


def export(args: Namespace) -> None:
    if args.project:
        raise ValueError("an export holds every repository; for one, use list --project --json")
    with opened(args) as memory:
        data = memory.export()
    print(json.dumps(data, indent=1, allow_nan=False))
    if not data["memories"]:
        _remark(args, "nothing is stored")


def list_users(args: Namespace) -> None:
    with store_of(args, creates=False) as store:
        found = users(store)
    answer(args, found, "\n".join(map(on_one_line, found)))
    if not (found or args.json):
        print(printable(f"nobody has a memory in {store_name(args)}"), file=sys.stderr)
