"""The command line. Each command imports what it needs, as a script must be free to configure NumPy and Numba."""

import argparse
import importlib
import sys
from pathlib import Path

import fastml


def warm_up() -> None:
    """Compile every kernel into the cache."""
    from fastml._core import cache
    from fastml._core.jit import KERNELS

    for module in fastml.__all__:
        importlib.import_module(f"fastml.{module}")
    for kernel in KERNELS:
        kernel.load()
    if not all(cache.load(kernel.name) for kernel in KERNELS):
        raise SystemExit(
            f"fastml: could not keep the kernels in {cache.folder()}. "
            "Set NUMBA_CACHE_DIR to a folder with free space that you can write to."
        )
    print(f"{len(KERNELS)} kernels are ready in {cache.folder()}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastml", description=fastml.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a scikit-learn script with fastml's estimators in place")
    run.add_argument("script", help="a Python file")
    run.add_argument("args", nargs="*", help="passed on to the script")
    demo = commands.add_parser("demo", help="time the core estimators beside scikit-learn's")
    demo.add_argument("--rows", type=int, default=100_000, help="training rows (default: %(default)s)")
    commands.add_parser("warmup", help="compile everything now, for example in a container build")
    # What follows a script's name is the script's to parse, even `--help` and `--`.
    arguments = parser.parse_args(sys.argv[1:3] if sys.argv[1:2] == ["run"] else sys.argv[1:])
    if arguments.command == "run":
        from fastml._script import run_script

        try:
            source = Path(arguments.script).read_bytes()
        except OSError as error:
            run.error(f"can't open file {arguments.script!r}: {error.strerror}")
        run_script(arguments.script, source, sys.argv[3:])
    elif arguments.command == "warmup":
        warm_up()
    elif arguments.rows < 10:
        demo.error("--rows must be at least 10")
    else:
        from fastml._demo import run_demo

        run_demo(arguments.rows)


if __name__ == "__main__":
    main()
