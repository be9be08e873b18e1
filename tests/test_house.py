"""The layout that docs/code.md describes."""

import ast
import unittest
from graphlib import TopologicalSorter

from tests.support import ROOT

MODULES = {path.stem: ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("*.py")}
LIBRARY = [name for name in MODULES if name.startswith("memory_")]
MAY_IMPORT = {  # by family
    "engine": "",
    "search": "",
    "text": "engine",
    "secrets": "",
    "report": "",
    "store": "engine",
    "messages": "text messages",
    "ranking": "engine search text",
    "fit": "secrets engine search text ranking messages fit",
    "context": "engine messages fit",
    "user": "secrets engine search text ranking store messages user",
    "frameworks": "engine text messages fit context user frameworks",
    "logs": "text messages context logs",
    "replay": "engine messages fit context logs report replay",
    "repository": "user",
    "mcp": "engine store user repository hooks",
    "hooks": "secrets engine search text store messages fit user logs repository cli hooks",
    "setup": "repository mcp cli",
    "cli": "secrets engine text store logs report replay user repository mcp hooks setup cli",
}


def family(module):
    return module.split("_")[1] if module in LIBRARY else "lab"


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
        TopologicalSorter(graph).prepare()  # raises on a cycle
        for name in LIBRARY:
            allowed = set(MAY_IMPORT[family(name)].split())
            self.assertLessEqual(set(map(family, graph[name])), allowed, name)

    def test_no_private_name_is_imported(self):
        taken = [pair for tree in MODULES.values() for pair in imports(tree)]
        self.assertGreater(len(taken), 100)
        private = [pair for pair in taken if pair[1].startswith("_") and pair[1] != "__version__"]
        self.assertEqual(private, [])
