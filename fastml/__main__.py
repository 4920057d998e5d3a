"""The command line."""

import argparse
import importlib

import fastml
from fastml._core import cache
from fastml._core.jit import KERNELS
from fastml._demo import run_demo


def warm_up() -> None:
    """Compile every kernel into the cache."""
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
    demo = commands.add_parser("demo", help="time the core estimators beside scikit-learn's")
    demo.add_argument("--rows", type=int, default=100_000, help="training rows (default: %(default)s)")
    commands.add_parser("warmup", help="compile everything now, for example in a container build")
    arguments = parser.parse_args()
    if arguments.command == "warmup":
        warm_up()
    elif arguments.rows < 10:
        demo.error("--rows must be at least 10")
    else:
        run_demo(arguments.rows)


if __name__ == "__main__":
    main()
