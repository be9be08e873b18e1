"""Run the tests on every core: `python3 -m tests [tests.test_user ...]`."""

import gc
import io
import os
import subprocess
import sys
import tempfile
import threading
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

SHARE = "FADING_MEMORY_SHARE"  # which of the workers this process is
WORKERS = min(8, os.cpu_count() or 1)
MARK = "@tests "  # opens each line in which a worker tells of its progress


def flat(suite):
    for test in suite:
        yield from flat(test) if isinstance(test, unittest.TestSuite) else [test]


def tell(event, detail=""):
    print(f"\n{MARK}{event} {detail}", file=sys.__stdout__, flush=True)


class Result(unittest.TextTestResult):
    def stopTest(self, test):
        super().stopTest(test)
        tell("done")


def run_share(share):
    gc.set_threshold(50_000)  # the tests make many objects and little garbage
    loader = unittest.defaultTestLoader
    found = loader.loadTestsFromNames(sys.argv[1:]) if sys.argv[1:] else loader.discover(".")
    tests = list(flat(found))
    tell("total", len(tests))
    report = io.StringIO()
    runner = unittest.TextTestRunner(report, verbosity=0, resultclass=Result)
    result = runner.run(unittest.TestSuite(tests[share::WORKERS]))
    for _, reason in result.skipped:
        tell("skipped", reason)
    print(report.getvalue())
    return not result.wasSuccessful()


class Progress:
    """One line that counts up on a terminal. Elsewhere, a line for each tenth."""

    def __init__(self):
        self.done = 0
        self.total = 0
        self.skipped = Counter()
        self.lock = threading.Lock()

    def take(self, line):
        event, _, detail = line.removeprefix(MARK).strip().partition(" ")
        with self.lock:
            if event == "total":
                self.total = int(detail)
            elif event == "skipped":
                self.skipped[detail] += 1
            else:
                self.done += 1
                self.show()

    def show(self):
        text = f"{self.done} of {self.total} tests"
        if sys.stderr.isatty():
            print(f"\r{text}", end="\n" if self.done == self.total else "", file=sys.stderr)
        elif 10 * self.done // self.total > 10 * (self.done - 1) // self.total:
            print(text, file=sys.stderr)


def run_worker(share, env, progress):
    """Return whether it failed. Only then is its output shown."""
    command = [sys.executable, "-m", "tests", *sys.argv[1:]]
    env = env | {SHARE: str(share)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = []
    with subprocess.Popen(
        command, env=env, encoding="utf-8", errors="replace", **streams
    ) as worker:
        for line in worker.stdout:
            if line.startswith(MARK):
                progress.take(line)
            elif line.strip():
                output.append(line)
    if worker.returncode:
        print("".join(["\n", *output]), file=sys.stderr)
    return bool(worker.returncode)


def run_all():
    progress = Progress()
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(WORKERS) as pool:
        # Many tests start Python, which would otherwise compile the library each time.
        env = {"PYTHONPYCACHEPREFIX": cache} if sys.dont_write_bytecode else {}
        env = os.environ | env | {"PYTHONDONTWRITEBYTECODE": ""}
        failures = list(pool.map(lambda share: run_worker(share, env, progress), range(WORKERS)))
    if progress.skipped:
        reasons = "; ".join(f"{reason} ({n})" for reason, n in progress.skipped.most_common())
        print(f"skipped {progress.skipped.total()}: {reasons}", file=sys.stderr)
    print("FAILED" if any(failures) else "all passed", file=sys.stderr)
    return any(failures)


sys.exit(run_share(int(os.environ.pop(SHARE))) if SHARE in os.environ else run_all())
