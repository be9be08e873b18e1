"""The `fading-memory` command. From a clone or from copied files, run `python3 -m memory_cli`."""

import sys
from itertools import pairwise

__all__: list[str] = []  # the command is the interface

_TAKE_A_VALUE = ("--user", "--store", "--project")


def main() -> None:
    words = [word for before, word in pairwise(["", *sys.argv[1:]]) if before not in _TAKE_A_VALUE]
    if [word for word in words if word[:1] != "-"][:1] == ["hook"] and "--help" not in words:
        from memory_hooks import hook

        hook(sys.argv[1:])
        sys.exit(0)
    try:  # loading the library is most of a short command's time, so Ctrl-C may come now
        from memory_cli_commands import run_command
    except KeyboardInterrupt:
        sys.exit(130)
    run_command()


if __name__ == "__main__":
    main()
