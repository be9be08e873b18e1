"""Build each module as a package, since only a package can declare its types (PEP 561)."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MAIN = "from memory_cli import main\n\nmain()\n"


class BuildPackages(build_py):
    def get_module_outfile(self, build_dir: str, package: object, module: str) -> str:
        return str(Path(build_dir, module, "__init__.py"))

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            for module in self.py_modules:
                Path(self.build_lib, module, "py.typed").touch()
            Path(self.build_lib, "memory_cli", "__main__.py").write_text(MAIN, encoding="utf-8")


setup(
    py_modules=["fading_memory", *sorted(path.stem for path in Path().glob("memory_*.py"))],
    cmdclass={"build_py": BuildPackages},
)
