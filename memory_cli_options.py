"""The options that choose a user and a store, and how to open that store or pass it on."""

from __future__ import annotations

import os
import re
import shlex
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memory_report import why_no_file
from memory_user_records import on_one_line

__all__: list[str] = []  # for the library's own use

DEFAULT_USER = "me"


def memory_options(parser: ArgumentParser, is_main: bool = False) -> ArgumentParser:
    """Only the main parser has the defaults, so that an option works before a command or after."""
    add = parser.add_argument
    add("--user", default=SUPPRESS, metavar="ID", help=f"whose memory; default: {DEFAULT_USER}")
    add(
        "--store",
        default=SUPPRESS,
        metavar="FILE",
        help="a SQLite file, or a postgresql:// URL; default: $FADING_MEMORY_STORE, or a file in "
        "your data folder",
    )
    add(
        "--embed",
        default=SUPPRESS,
        action="store_true",
        help="search by meaning too, with a small local model; or set FADING_MEMORY_EMBED=1",
    )
    add(
        "--project",
        default=SUPPRESS,
        metavar="FOLDER",
        help="only that repository's memories, and those of none",
    )
    add("--json", default=SUPPRESS, action="store_true", help="print JSON")
    if is_main:
        parser.set_defaults(
            user=DEFAULT_USER,
            store=os.environ.get("FADING_MEMORY_STORE") or None,
            embed=os.environ.get("FADING_MEMORY_EMBED", "") not in ("", "0"),
            project=None,
            json=False,
        )
    return parser


def data_folder() -> Path:
    given, usual = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_DATA_HOME", "~/Library/Application Support"),
    }.get(sys.platform, ("XDG_DATA_HOME", "~/.local/share"))
    return Path(os.environ.get(given) or os.path.expanduser(usual), "fading-memory")


def is_url(args: Namespace) -> bool:
    return str(args.store).startswith(("postgresql://", "postgres://"))


def store_name(args: Namespace) -> str:
    """A URL may hold a password, so it is never repeated."""
    return "PostgreSQL" if is_url(args) else str(store_path(args))


def store_path(args: Namespace) -> Path:
    if args.store is None:
        return data_folder() / "memory.db"
    if not args.store or "://" in args.store:
        raise ValueError("--store takes the path of a SQLite file, or a postgresql:// URL")
    path = Path(os.path.expanduser(args.store))  # no shell reads an MCP client's configuration
    cause = why_no_file(path)
    if cause:
        raise ValueError(f"cannot use {path} as the store: {cause}")
    return path.absolute()  # so that SQLite takes no name for a special one, such as :memory:


def store_exists(args: Namespace) -> bool:
    return is_url(args) or store_path(args).exists()


def check_extra(package: str, extra: str, user: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"{user} needs {package}; install the extra fading-memory[{extra}]")


def _connection(url: str) -> Any:
    check_extra("psycopg", "postgres", "a PostgreSQL store")
    import psycopg

    try:
        return psycopg.connect(url, autocommit=True)
    except psycopg.OperationalError as error:
        raise ValueError(f"PostgreSQL: {on_one_line(str(error))}") from None
    except psycopg.Error:  # its message would repeat the URL
        raise ValueError("--store is not a valid postgresql:// URL") from None


@contextmanager
def store_of(args: Namespace, creates: bool) -> Iterator[Any]:
    """Open the store. If its file is missing and `creates` is false, yield None."""
    if is_url(args):
        with closing(_connection(args.store)) as connection:
            yield connection
    elif store_exists(args) or creates:
        path = store_path(args)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield path
    else:
        yield None


def own_command(args: Namespace, *words: str) -> list[str]:
    """A command line that runs this program on the same memory, whatever an agent's PATH is."""
    program = Path(sys.argv[0]).absolute()
    script = Path(__file__).absolute().with_name("memory_cli.py")
    if program.stem == "fading-memory" and program.exists():
        command = [str(program), *words]
    elif script.exists():
        command = [sys.executable, str(script), *words]
    else:
        command = [sys.executable, "-m", "memory_cli", *words]
    if args.user != DEFAULT_USER:
        command += ["--user", args.user]
    store = store_option(args)
    return [*command, "--store", store] if store else command


def store_option(args: Namespace) -> str | None:
    """The `--store` for another process. None for the default, or a URL with a password."""
    if not is_url(args):
        return args.store and store_name(args)
    return None if re.search(r"://[^/@]*:[^/]*@|password=", args.store) else str(args.store)


def search_command(args: Namespace) -> str:
    """The command that searches this repository, for a model that has a shell but not our tools."""
    return shlex.join(own_command(args, "search", "WORDS", "--project", "."))
