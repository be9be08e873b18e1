"""The `fading-memory` command. From a clone or from copied files, run `python3 -m memory_cli`."""

import sys

__all__: list[str] = []  # the command is the interface


def main() -> None:
    try:  # loading the library is most of a short command's time, so Ctrl-C may come now
        from memory_cli_commands import run_command
    except KeyboardInterrupt:
        sys.exit(130)
    run_command()


if __name__ == "__main__":
    main()
