"""A replay's arguments. They stand apart, so that a parser can be built without loading `fit`."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from memory_terminal import check_writable, positive

__all__: list[str] = []  # for the library's own use


def add_arguments(parser: ArgumentParser, about_log: str, default_budget: str) -> None:
    add = parser.add_argument
    add("log", nargs="?", metavar="LOG", help=about_log)
    add("--max-tokens", type=positive, metavar="N", help=f"default: {default_budget}")
    add("--conversation", type=positive, metavar="K", help="which one to show in detail, from 1")
    add("--call", type=positive, metavar="K", help="print the prompt of this model call, from 1")
    add(
        "--json",
        action="store_true",
        default=SUPPRESS,
        help="print that prompt, or the last, as fit returns it",
    )
    add("--exact", action="store_true", help="replay every call of a long log, not a sample")
    add("--all", action="store_true", help="list every message of a long log")
    add("--html", metavar="FILE", help="also write a page with pictures")


def check_page(args: Namespace) -> None:
    """Someone who takes `--html` for a switch names their log after it."""
    check_writable(args.html, inputs=[args.log])
    if args.html and Path(args.html).is_file():
        with open(args.html, "rb") as file:
            if not b"<".startswith(file.read(1)):
                raise ValueError(f"--html would write over {args.html}, which is not a page")
