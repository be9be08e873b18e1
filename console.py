"""What every script does at a terminal: errors in one line, progress, pipes and Ctrl-C."""

from __future__ import annotations

import argparse
import io
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

__all__ = ["check_writable", "make_parser", "parallel", "positive", "progress", "run"]

T = TypeVar("T")
R = TypeVar("R")


def make_parser(doc: str | None) -> argparse.ArgumentParser:
    """An argument parser whose help is the script's docstring, laid out as written."""
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def check_writable(*paths: str | None, inputs: Sequence[str | None] = ()) -> None:
    """Refuse an output path that cannot work now, and not after the long run."""
    for path in map(Path, filter(None, paths)):
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise ValueError(f"cannot write {path}: {cause}")
        if path.resolve() in (Path(name).resolve() for name in inputs if name):
            raise ValueError(f"cannot write {path}: it is the input")


def progress(items: Sequence[T], label: str) -> Generator[T, None, None]:
    """Yield the items, counting them off on standard error if that is a terminal."""
    if not sys.stderr.isatty() or multiprocessing.parent_process():
        yield from items
        return
    try:
        for done, item in enumerate(items):
            print(f"\r{label}: {done}/{len(items)}\x1b[K", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def parallel(work: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """Map over the items on every core. Ctrl-C reaches this process alone, which ends the rest."""
    workers = max(1, min(len(items), os.cpu_count() or 1))
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask and mask(signal.SIG_BLOCK, [signal.SIGINT])  # until the workers ignore it
    try:
        pool = multiprocessing.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)
    with pool:
        results = pool.imap(work, items)
        return [next(results) for _ in progress(items, label)]


def run(main: Callable[[], int | None]) -> NoReturn:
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
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except ValueError as error:
        sys.exit(f"error: {error}")
    sys.exit(status)
