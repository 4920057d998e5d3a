"""Time fastml on more and more threads: `python -m benchmarks.scaling PATTERN ...`."""

import argparse
import fnmatch
import multiprocessing
import os
import timeit
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import joblib

from benchmarks.cases import CASES
from benchmarks.kinds import Data, SearchCase


def _measure(name: str, data: Data, n_rounds: int) -> tuple[float, float, str]:
    """Return the best times to fit and to predict, and a hash of the answers."""
    case = CASES[name]
    model: Any = case.model(data)
    case.warm_up(data)
    fit = min(timeit.repeat(lambda: model.fit(data.X, data.y), number=1, repeat=n_rounds))
    if not case.predicts:
        return fit, float("nan"), joblib.hash(model)
    predict = min(timeit.repeat(lambda: case.predict(model, data.X_test), number=1, repeat=n_rounds + 1))
    return (
        fit + predict if isinstance(case, SearchCase) else fit,
        predict,
        joblib.hash(case.predict(model, data.X_test)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    counts, pools = [count for count in arguments.threads if count <= joblib.cpu_count()], []
    for count in counts:
        os.environ["NUMBA_NUM_THREADS"] = str(count)
        pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        pools[-1].submit(int).result()  # Starts the process while the variable is set.
    print(f"Speed-ups over {counts[0]} thread(s), as fit / predict.\n")
    print("| case | s | " + " | ".join(map(str, counts[1:])) + " | same answers |\n" + "|---" * (len(counts) + 2) + "|")
    for name in (name for name in CASES if any(fnmatch.fnmatch(name, each) for each in arguments.patterns)):
        data = CASES[name].data()
        (fit, predict, answers), *rest = (
            pool.submit(_measure, name, data, arguments.rounds).result() for pool in pools
        )
        gains = [f"{fit / each[0]:.1f} / {predict / each[1]:.1f}" for each in rest]
        print(f"| {name} | {fit:.3g} | {' | '.join(gains)} | {all(each[2] == answers for each in rest)} |", flush=True)


if __name__ == "__main__":
    main()
