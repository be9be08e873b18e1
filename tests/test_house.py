"""The layout that docs/code.md describes."""

import ast
import unittest
from graphlib import TopologicalSorter

from tests.support import ROOT

MODULES = {path.stem: ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("*.py")}
MAY_IMPORT = {
    "engine": "",
    "search": "",
    "formats": "",
    "store": "engine",
    "excerpts": "formats",
    "planner": "engine search formats excerpts",
    "context": "engine search formats excerpts planner",
    "frameworks": "context",
}


def imports(tree):
    """(module, name) for all that it takes from our other modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in MODULES)


class TestHouse(unittest.TestCase):
    def test_who_imports_whom(self):
        graph = {name: {other for other, _ in imports(tree)} for name, tree in MODULES.items()}
        self.assertLessEqual(len(list(TopologicalSorter(graph).static_order())), 20)
        for name in (name for name in graph if name.startswith("memory_")):
            allowed = MAY_IMPORT[name.removeprefix("memory_")].split()
            self.assertLessEqual(graph[name], {f"memory_{other}" for other in allowed}, name)

    def test_no_private_name_is_imported(self):
        taken = [pair for tree in MODULES.values() for pair in imports(tree)]
        self.assertGreater(len(taken), 100)
        self.assertEqual([pair for pair in taken if pair[1].startswith("_")], [])
