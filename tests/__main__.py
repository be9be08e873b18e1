"""Run the tests on every core: `python3 -m tests [tests.test_user ...]`."""

import gc
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

SHARE = "FADING_MEMORY_SHARE"  # which of the workers this process is
WORKERS = min(8, os.cpu_count() or 1)


def flat(suite):
    for test in suite:
        yield from flat(test) if isinstance(test, unittest.TestSuite) else [test]


def run_share(share):
    gc.set_threshold(50_000)  # the tests make many objects and little garbage
    loader = unittest.defaultTestLoader
    found = loader.loadTestsFromNames(sys.argv[1:]) if sys.argv[1:] else loader.discover(".")
    suite = unittest.TestSuite([*flat(found)][share::WORKERS])
    return not unittest.TextTestRunner().run(suite).wasSuccessful()


def run_all():
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(WORKERS) as pool:
        # Many tests start Python, which would otherwise compile the library each time.
        env = {"PYTHONPYCACHEPREFIX": cache} if sys.dont_write_bytecode else {}
        env = os.environ | env | {"PYTHONDONTWRITEBYTECODE": ""}

        def worker(share):
            command = [sys.executable, "-m", "tests", *sys.argv[1:]]
            own = env | {SHARE: str(share)}
            result = subprocess.run(command, env=own, stderr=subprocess.PIPE, check=False)
            sys.stderr.buffer.write(result.stderr)
            sys.stderr.flush()
            return result.returncode

        print(f"running in {WORKERS} processes; each reports when it is done", file=sys.stderr)
        failed = any([*pool.map(worker, range(WORKERS))])
    print("\nFAILED" if failed else "\nall passed", file=sys.stderr)
    return failed


sys.exit(run_share(int(os.environ.pop(SHARE))) if SHARE in os.environ else run_all())
