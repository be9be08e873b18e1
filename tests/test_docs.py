"""The manual's code runs, and its links and names exist."""

import importlib
import re
import tempfile
import unittest
from unittest.mock import Mock

from data_loader import load_log
from memory_context import MemoryContext
from memory_fit_choice import STABILITY
from tests.histories import TASK, assistant, user
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class TestDocs(unittest.TestCase):
    def test_each_pages_code_runs_in_order(self):
        ran = 0
        for page in PAGES:
            blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
            with self.subTest(page.name), tempfile.TemporaryDirectory() as folder:
                env = {"PYTHONPATH": str(ROOT)}
                result = python("-c", "\n".join(blocks), cwd=folder, env=env)
                self.assertEqual((result.returncode, result.stderr), (0, ""))
            ran += len(blocks)
        self.assertGreater(ran, 5)

    def test_the_retry_recipe_sends_less_and_drops_stale_thinking(self):
        page = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8")
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
        history = [TASK, assistant([thought, {"type": "text", "text": "Done."}]), user("Go on.")]
        context = MemoryContext(800)
        scope = {"context": context, "history": history}
        exec(re.search(r"def complete\(.*?(?=```)", page, re.DOTALL)[0], scope)
        send = Mock(side_effect=[OverflowError, "answer"])
        self.assertEqual(scope["complete"](send, OverflowError), "answer")
        self.assertEqual(context.max_tokens, 600)
        self.assertEqual(["SIGNED" in str(call) for call in send.call_args_list], [True, False])

    def test_the_readmes_note_is_what_fit_writes(self):
        (log,) = load_log(ROOT / "examples" / "support_log.json")
        note = MemoryContext(600).fit(log)[2]["content"]
        self.assertIn(f"```text\n{note}\n```", PAGES[0].read_text(encoding="utf-8"))

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")

    def test_every_public_name_is_in_the_api_page(self):
        api = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
        sections = dict(section.split("\n", 1) for section in api.split("\n## ")[1:])
        for title in (title for title in sections if title.startswith("memory_")):
            module, code = importlib.import_module(title), re.findall("`([^`]*)`", sections[title])
            documented = {re.match(r"\.?(\w*)", text)[1] for text in code}
            for name in module.__all__:
                thing = getattr(module, name)
                members = vars(thing) if isinstance(thing, type) else ()
                public = {name, *(key for key in members if key[0] != "_")}
                given = re.findall(r"(\w+)=", "".join(c for c in code if c.startswith(f"{name}(")))
                self.assertEqual(public - documented - set(given), set(), f"{title}.{name}")
        exporting = [
            p.stem for p in ROOT.glob("memory_*.py") if importlib.import_module(p.stem).__all__
        ]
        self.assertLessEqual(set(exporting), set(sections))

    def test_the_table_of_stabilities_is_the_codes(self):
        page = (ROOT / "docs" / "fit.md").read_text(encoding="utf-8")
        listed = re.findall(r"^\| `(\w+)` \|.*\| ([\d,]+) \|$", page, re.MULTILINE)
        self.assertEqual(listed, [(name, f"{k.stability:,}") for name, k in STABILITY.items()])
