"""Join the library into one module, to copy into your own project.

python3 tools/one_file.py > ../my-project/fading_memory.py

It has every public name of the engines, `fit`, `UserMemory`, the store and the adapters. The
command is not in it.
"""

from __future__ import annotations

import ast
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PUBLIC = ("engine", "search", "store", "context", "user", "frameworks")
HEAD = '''"""fading-memory in one file: it decides what an agent keeps, word for word.

    from fading_memory import MemoryContext, UserMemory, recommended_engine

It was joined from the project's modules by tools/one_file.py, and each part below has the name of
its module. To upgrade, make it anew and replace this file.

{licence}"""

from __future__ import annotations
'''


class Module:
    def __init__(self, name: str) -> None:
        self.name, self.text = name, (ROOT / f"{name}.py").read_text(encoding="utf-8")
        self.tree = ast.parse(self.text)
        self.imports = [n for n in self.tree.body if isinstance(n, (ast.Import, ast.ImportFrom))]
        self.public = next(node for node in self.tree.body if "__all__" in names_of(node))

    def body(self) -> str:
        """Its code under its docstring, which becomes a comment."""
        first = max(node.end_lineno or 0 for node in (*self.imports, self.public))
        about = textwrap.indent(ast.get_docstring(self.tree) or "", "# ", lambda _: True)
        title = f"# ==== {self.name} ".ljust(100, "=")
        lines = [title, *map(str.rstrip, about.split("\n")), *self.text.split("\n")[first:]]
        return "\n".join(lines)


def names_of(node: ast.stmt) -> list[str]:
    """Those that a statement defines."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    found = (inner for target in targets if target for inner in ast.walk(target))
    return [inner.id for inner in found if isinstance(inner, ast.Name)]


def in_order(name: str, done: dict[str, Module]) -> None:
    """Add a module to those that are done, after all that it imports."""
    if name not in done:
        module = Module(name)
        for node in module.imports:
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("memory_"):
                in_order(str(node.module), done)
        done[name] = module


def standard_imports(modules: list[Module]) -> Iterator[str]:
    taken = defaultdict[str, set[str]](set)
    for node in (node for module in modules for node in module.imports):
        taken[getattr(node, "module", "")].update(map(ast.unparse, node.names))
    yield from (f"import {name}" for name in sorted(taken.pop("")))
    for source, names in sorted(taken.items()):
        if not source.startswith(("memory_", "__future__")):
            yield f"from {source} import {', '.join(sorted(names))}"


def check_names(modules: list[Module], imports: str) -> None:
    """In one file, a second definition would quietly take the place of the first."""
    aliases = (alias for node in ast.parse(imports).body for alias in getattr(node, "names", ()))
    defined = [("an import", alias.asname or alias.name) for alias in aliases]
    defined += [(m.name, name) for m in modules for node in m.tree.body for name in names_of(node)]
    homes: dict[str, str] = {}
    for home, name in defined:
        if name != "__all__" and homes.setdefault(name, home) != home:
            sys.exit(f"error: {name} is defined by both {homes[name]} and {home}; rename one")


def joined() -> str:
    done: dict[str, Module] = {}
    for name in PUBLIC:
        in_order(f"memory_{name}", done)
    modules = list(done.values())
    check_names(modules, imports := "\n".join(standard_imports(modules)))
    public = (n for m in modules for n in ast.walk(m.public) if isinstance(n, ast.Constant))
    names = "".join(f'    "{name}",\n' for name in sorted(str(node.value) for node in public))
    head = HEAD.format(licence=(ROOT / "LICENSE").read_text(encoding="utf-8"))
    return "\n".join([head, imports, f"\n__all__ = [\n{names}]\n", *map(Module.body, modules)])


if __name__ == "__main__":
    sys.stdout.buffer.write(joined().encode())
