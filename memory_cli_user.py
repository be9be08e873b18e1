"""The commands that read and change one user's memory."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from memory_report import printable
from memory_terminal import why_no_file
from memory_user import Memory, UserMemory, add_statement
from memory_user_prompt import flat

__all__: list[str] = []  # for the library's own use

DEFAULT = "me"  # the user


def _data_folder() -> Path:
    given, usual = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_DATA_HOME", "~/Library/Application Support"),
    }.get(sys.platform, ("XDG_DATA_HOME", "~/.local/share"))
    return Path(os.environ.get(given) or os.path.expanduser(usual), "fading-memory")


def store_path(args: Namespace) -> Path:
    if args.store is None:
        return _data_folder() / "memory.db"
    if not args.store or "://" in args.store:  # a URL may hold a password, so it is not repeated
        raise ValueError("--store takes the path of a SQLite file")
    path = Path(os.path.expanduser(args.store))  # no shell reads an MCP client's configuration
    if cause := why_no_file(path):
        raise ValueError(f"cannot use {path} as the store: {cause}")
    return path.absolute()  # so that no name is one of SQLite's own, as :memory: is


def opened(args: Namespace) -> UserMemory:
    path = store_path(args)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return UserMemory(args.user, path)


def _existing(args: Namespace) -> UserMemory:
    """For a command that adds nothing, and so leaves no new file behind."""
    if (path := store_path(args)).exists():
        return UserMemory(args.user, path)
    return UserMemory(args.user)


def _nothing(args: Namespace, what: str) -> str:
    path = store_path(args)
    where = (
        f"for the user {args.user!r} in {path}" if path.exists() else f"and {path} does not exist"
    )
    return f"{what} {where}"


def answer(args: Namespace, data: object, text: str) -> None:
    if args.json:
        print(json.dumps(data, indent=1, default=datetime.isoformat))
    elif text:
        print(printable(text))


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _line(memory: Memory) -> str:
    marks = ["pinned"] if memory.pinned else []
    marks += [f"until {memory.expires.date()}"] if memory.expires else []
    speaker = " ".join([memory.speaker, *(f"({mark})" for mark in marks)])
    return f"{memory.mem_id}  {memory.time.date()}  {flat(f'{speaker}: {memory.text}')}"


def _show(args: Namespace, memories: list[Memory]) -> None:
    answer(args, [asdict(memory) for memory in memories], "\n".join(map(_line, memories)))


def _remark(args: Namespace, what: str) -> None:
    """Silence would hide a wrong `--user` or `--store`."""
    if not args.json:
        print(printable(_nothing(args, what)), file=sys.stderr)


def remember(args: Namespace) -> None:
    text = sys.stdin.read() if args.text == ["-"] else " ".join(args.text)
    if not text.strip():
        raise ValueError("the text is empty")
    with opened(args) as memory:
        _show(args, add_statement(memory, text, args.time, args.key, args.pin, args.expires))


def search(args: Namespace) -> None:
    with _existing(args) as memory:
        found = memory.search(" ".join(args.query), args.limit)
    _show(args, found)
    if not found:
        _remark(args, "nothing matches")


def list_all(args: Namespace) -> None:
    with _existing(args) as memory:
        found = memory.all()
    _show(args, found)
    if not found:
        _remark(args, "nothing is stored")


def prompt(args: Namespace) -> None:
    with _existing(args) as memory:
        text = memory.prompt(" ".join(args.request), args.max_tokens)
    answer(args, {"prompt": text}, text)
    if not text:
        _remark(args, f"nothing to show in {args.max_tokens:,} tokens")


def forget(args: Namespace) -> None:
    ids = list(dict.fromkeys(args.ids))
    with _existing(args) as memory:
        if unknown := [mem_id for mem_id in ids if not memory.history(mem_id)]:
            raise ValueError(_nothing(args, f"there is no memory {unknown[0]!r:.40}"))
        for mem_id in ids:
            memory.forget(mem_id)
    answer(args, {"forgotten": ids}, f"Forgot {counted(len(ids), 'memory', 'memories')}.")


def erase(args: Namespace) -> int:
    with _existing(args) as memory:
        held = len(memory.all())
        what = f"{counted(held, 'memory', 'memories')} of the user {args.user!r}"
        if held and not args.yes and not _agrees(f"Erase {what} in {store_path(args)}?"):
            answer(args, {"erased": 0}, "Nothing was erased.")
            return 1
        memory.erase()
    answer(args, {"erased": held}, f"Erased {what}.")
    return 0


def _agrees(question: str) -> bool:
    print(printable(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    if not (reply := sys.stdin.readline()):
        raise ValueError("no answer; give --yes to erase without being asked")
    return reply.strip().lower() in ("y", "yes")
