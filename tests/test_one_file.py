"""The library as `tools/one_file.py` joins it.

`python3 -m tests.test_one_file tests.test_user ...` runs other tests against that file.
"""

import importlib
import re
import shutil
import sys
import tempfile
import unittest
from pathlib import Path
from subprocess import run

ROOT = Path(__file__).resolve().parent.parent  # tests.support would import the modules themselves
PUBLIC = [f"memory_{name}" for name in "engine search store context user frameworks".split()]
USE = """
import sys
from app.vendor import fading_memory as ours
memory = ours.UserMemory("ana", "ana.db")
memory.add([{"role": "user", "content": "I keep bees."}])
history = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}."} for n in range(99)]
assert "I keep bees." in memory.prompt() and len(ours.MemoryContext(99).fit(history)) < 20
assert not [name for name in sys.modules if name.startswith("memory_")]
print(*ours.__all__)
"""


def build(root=ROOT):
    return run([sys.executable, root / "tools/one_file.py"], capture_output=True, check=False)


class TestFrontDoor(unittest.TestCase):
    def printed(self, code):
        done = run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
        return done.stdout.decode().split()

    def test_it_has_every_public_name(self):
        public = sorted(name for each in PUBLIC for name in importlib.import_module(each).__all__)
        code = "import fading_memory as f; from fading_memory import *; print(*dir(f))"
        self.assertEqual(self.printed(code), public)

    def test_it_loads_only_what_is_asked_for(self):
        loaded = "; import sys; print(*(name for name in sys.modules if name[:7] == 'memory_'))"
        self.assertEqual(self.printed(f"import fading_memory{loaded}"), [])
        asked = "from fading_memory import recommended_engine"
        self.assertEqual(self.printed(asked + loaded), ["memory_engine"])

    def test_it_has_the_version(self):
        version = importlib.import_module("memory_engine").__version__
        self.assertEqual(self.printed("import fading_memory as f; print(f.__version__)"), [version])

    def test_an_unknown_name_is_an_attribute_error(self):
        self.assertEqual(
            self.printed("import fading_memory as f; print(hasattr(f, 'x'))"), ["False"]
        )


class TestOneFile(unittest.TestCase):
    def test_it_works_alone_inside_a_package(self):
        with tempfile.TemporaryDirectory() as folder:
            (vendor := Path(folder, "app", "vendor")).mkdir(parents=True)
            (vendor / "fading_memory.py").write_bytes(build().stdout)
            command = [sys.executable, "-E", "-c", USE]
            done = run(command, cwd=folder, capture_output=True, text=True, check=False)
        public = sorted(name for each in PUBLIC for name in importlib.import_module(each).__all__)
        self.assertEqual((done.stderr, done.stdout.split()), ("", public))

    def test_a_name_that_two_modules_define_is_refused(self):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(ROOT / "tools", Path(folder, "tools"))
            for path in ROOT.glob("memory_*.py"):
                shutil.copy(path, folder)
            with Path(folder, "memory_user.py").open("a") as file:
                file.write("rarity = 1\n")
            done = build(Path(folder))
        self.assertEqual((done.returncode, done.stdout), (1, b""))
        self.assertIn(b"rarity is defined by both memory_search and memory_user", done.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        Path(place, "fading_memory.py").write_bytes(text := build().stdout)
        sys.path.insert(0, place)
        parts = re.findall(r"(?m)^# ==== (\w+)", text.decode())
        sys.modules.update(dict.fromkeys(parts, importlib.import_module("fading_memory")))
        unittest.main(module=None)
