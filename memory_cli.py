"""The `fading-memory` command. From a clone or from copied files, run `python3 -m memory_cli`.

Loading the library is most of a short command's time, so it waits until Ctrl-C can be handled.
"""

from __future__ import annotations

import gc
import logging
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NoReturn

from memory_report import fraction, positive, print_error, run

__all__: list[str] = []  # the command is the interface

_TAKE_A_VALUE = ("--user", "--store", "--project")
_BAD_INPUT = 2  # the exit code
_EXAMPLES = """examples:
  fading-memory replay session.jsonl --max-tokens 32000
  fading-memory remember "I moved to Berlin in May."
  fading-memory prompt "Where do I live?"
  fading-memory import conversations.json"""
_YOUR_OWN = """That was an invented session. To see one of your own: fading-memory replay LOG
Claude Code keeps its logs in ~/.claude/projects, and Codex in ~/.codex/sessions."""
_ID = "as search and list print it"
_TIME = "ISO 8601, such as 2026-05-20"

Command = Callable[[Namespace], int | None]


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message}; see {self.prog} --help")
        self.exit(_BAD_INPUT)


# These two load what they need when they run: `fit` and asyncio would slow every command's start.


def _replay(args: Namespace) -> None:
    from memory_replay import example
    from memory_replay_report import check_html_path, default_budget, open_log, show

    check_html_path(args)
    if args.log is None:
        layout = "the example, an invented coding session"
        histories = [example()]
    else:
        log = open_log(args.log)
        layout = log.layout
        histories = log.histories()
    show(layout, histories, args, default_budget)
    if args.log is None and not args.json:
        print(f"\n{_YOUR_OWN}")


def _serve(args: Namespace) -> None:
    from memory_cli_commands import opened
    from memory_mcp import serve

    serve(lambda: opened(args, creates=True, searches=True), args.project)


def replay_arguments(parser: ArgumentParser, about_log: str, default_budget: str) -> None:
    add = parser.add_argument
    add("log", nargs="?", metavar="LOG", help=about_log)
    add("--max-tokens", type=positive, metavar="N", help=f"default: {default_budget}")
    add("--model", metavar="NAME", help="count tokens as this model does; default: by the log")
    add(
        "--cached-price",
        type=fraction,
        metavar="P",
        help="the price of a cached token, as a share of the input price; default: 0.05",
    )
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


def _filter_options(parser: ArgumentParser) -> ArgumentParser:
    add = parser.add_argument
    add("--conversation", metavar="ID", help="only those of this conversation, as show names it")
    add("--about", metavar="WORDS", help="the whole of each exchange that has these words")
    add("--since", metavar="TIME", help=f"from this time on, in {_TIME}")
    add("--until", metavar="TIME", help="up to this time")
    return parser


def _parser() -> ArgumentParser:
    import memory_cli_commands as user
    from memory_cli_import import import_logs
    from memory_cli_options import memory_options
    from memory_cli_status import shown, status
    from memory_engine import __version__
    from memory_setup import AGENTS, setup

    parser = _Parser(
        prog="fading-memory",
        description="Keep a conversation within its budget, and remember a user, with no model.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=lambda _: parser.print_help())
    memory_options(parser, is_main=True)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, does: Command, about: str) -> ArgumentParser:
        own = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        own.set_defaults(command=does)
        return own if does is _replay else memory_options(own)

    replay_arguments(
        command("replay", _replay, "show what fit would cost, lose and send on a log"),
        "from Claude Code, Codex, ChatGPT or a provider's API, or - for stdin; default: an example",
        "about a quarter of the largest prompt",
    )

    add = command("remember", user.remember, "store a text, word for word").add_argument
    add("text", nargs="+", metavar="TEXT", help="or - for stdin")
    add("--key", help="a name for what it is about; it replaces the last text with that key")
    add("--pin", action="store_true", help="put it in every prompt")
    add("--time", help=f"when it was said, in {_TIME}; default: now")
    add("--expires", metavar="TIME", help="when it stops being true")

    add = command("search", user.search, "list the memories that match, best first").add_argument
    add("query", nargs="+", metavar="QUERY")
    add("--limit", type=positive, default=10, metavar="N", help="default: %(default)s")

    add = command("prompt", user.prompt, "print the text for a system prompt").add_argument
    add("request", nargs="*", metavar="REQUEST", help="what the user asks now")
    add("--max-tokens", type=positive, default=1000, metavar="N", help="default: %(default)s")

    _filter_options(command("list", user.list_all, "list the memories, oldest first"))

    add = command("show", user.show, "print a memory with what was said around it").add_argument
    add("id", metavar="ID", help=_ID)
    add("--max-tokens", type=positive, default=1000, metavar="N", help="default: %(default)s")

    for name, about in (("pin", "put a memory in every prompt"), ("unpin", "undo a pin")):
        own = command(name, partial(user.set_pin, is_pinned=name == "pin"), about)
        own.add_argument("id", metavar="ID", help=_ID)

    add = _filter_options(command("forget", user.forget, "erase memories for good")).add_argument
    add("ids", nargs="*", metavar="ID", help=_ID)
    add("--yes", action="store_true", help="do not show what would go, and ask first")

    command("users", user.list_users, "list those who have a memory in the store")
    command("export", user.export, "print all that is stored of the user, as JSON for import")

    add = command("erase", user.erase, "erase all that is stored of the user").add_argument
    add("--yes", action="store_true", help="do not ask first")

    add = command(
        "import", import_logs, "store a log's conversations, with their dates"
    ).add_argument
    add(
        "logs",
        nargs="+",
        metavar="LOG",
        help="an unzipped ChatGPT or Claude.ai export, any log, or what export printed",
    )
    add("--time", help=f"for conversations that have no date, in {_TIME}; default: the file's")

    command("mcp", _serve, "serve the memory to an MCP client, over stdio")

    add = command("setup", setup, "have a coding agent remember each repository").add_argument
    add("agent", choices=AGENTS)
    add("--remove", action="store_true", help="take our hooks and server out again")
    command("hook", lambda _: None, "what a coding agent runs at its events, as setup has it do")
    command("status", status, "show what is set up and stored for this repository")
    command("shown", shown, "print what the hook added in the latest session")
    return parser


def _dispatch() -> int | None:
    from memory_engine import ScoringError
    from memory_store import StoreError

    args = _parser().parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("memory_report").setLevel(logging.INFO)  # progress, when not at a terminal
    command: Command = args.command
    try:
        return command(args)
    except (StoreError, ScoringError) as error:
        raise ValueError(error) from None


def main() -> NoReturn:
    gc.set_threshold(100_000)  # modules and logs are many objects, and little garbage
    words = [word for before, word in pairwise(["", *sys.argv[1:]]) if before not in _TAKE_A_VALUE]
    command = next((word for word in words if not word.startswith("-")), None)
    if command == "hook" and "--help" not in words:
        from memory_hooks import hook

        hook(sys.argv[1:])  # without the parser, whose exit code of 2 would block a prompt
        gc.freeze()  # collecting at the exit would be a seventh of its time
        sys.exit(0)
    run(_dispatch, on_error=_BAD_INPUT)


if __name__ == "__main__":
    main()
