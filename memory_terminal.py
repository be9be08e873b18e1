"""What every command does at the terminal: arguments, progress, and errors in one line."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from memory_report import printable

__all__: list[str] = []  # for the library's own use

_LOG = logging.getLogger(__name__)
_QUIET_SECONDS = 5

T = TypeVar("T")


def make_parser(doc: str | None) -> argparse.ArgumentParser:
    """An argument parser whose help is the script's docstring, laid out as written."""
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def why_no_file(path: Path) -> str:
    """What keeps a file from standing there, or nothing."""
    if path.is_dir():
        return "it is a folder"
    return "" if path.parent.is_dir() else "its folder does not exist"


def check_writable(*paths: str | None, inputs: Sequence[str | None] = ()) -> None:
    """Refuse an output path that cannot work now, and not after the long run."""
    for path in map(Path, filter(None, paths)):
        if cause := why_no_file(path):
            raise ValueError(f"cannot write {path}: {cause}")
        if path.resolve() in (Path(name).resolve() for name in inputs if name):
            raise ValueError(f"cannot write {path}: it is the input")


def progress(items: Sequence[T], label: str) -> Generator[T, None, None]:
    """Yield the items, counting them off on standard error if that is a terminal."""
    from multiprocessing import parent_process  # too slow for the hook's start

    if not sys.stderr.isatty() or parent_process():
        yield from _logged(items, label)
        return
    try:
        for done, item in enumerate(items):
            print(f"\r{label}: {done}/{len(items)}\x1b[K", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _logged(items: Sequence[T], label: str) -> Generator[T, None, None]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= _QUIET_SECONDS:
            _LOG.info("%s: %d/%d", label, done, len(items))
            last = time.monotonic()
        yield item


def complain(cause: str) -> None:
    print(f"error: {printable(' '.join(cause.splitlines()))}", file=sys.stderr)


def run(main: Callable[[], int | None], on_error: int = 1) -> NoReturn:
    """Run a script's `main` and exit with its status, without a traceback for the user's slips."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has seen enough; keep the exit from flushing to it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        status = on_error
    except ValueError as error:
        complain(str(error))
        status = on_error
    sys.exit(status)
