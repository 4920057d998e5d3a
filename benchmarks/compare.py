"""Time fastml beside its peers: `python -m benchmarks.compare [PATTERN ...]`.

Each library runs in a process of its own, on the same cores, in turn. Times are the best of the
rounds; a ratio is the fastest peer's time over fastml's.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import fnmatch
import functools
import gc
import importlib.util
import multiprocessing
import pickle
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd

from benchmarks.cases import (
    CASES,
    FOREST_CLASSIFIER,
    FOREST_REGRESSOR,
    IMPUTER,
    ISOLATION,
    SKLEARN,
    boosted,
    clustering,
    network,
    search,
)
from benchmarks.datasets import standardised
from benchmarks.kinds import AnomalyCase, Case, ClusterCase, Data, FillingCase, LinearCase, SearchCase
from benchmarks.linear_cases import LINEAR_MODELS, linear
from benchmarks.pairwise_cases import EmbeddingCase, PairwiseCase, embedding, linear_machine, linkage, machine
from benchmarks.peers import PACKAGES, fastest_predictor

_OUT_OF_THE_RUNNING = 2.0  # A peer this many times slower than another sits out the later rounds.
_SINGLE_ROWS = 100
_EQUAL_QUALITY = 1.05
_MODELS = ("forest", "boosting", "id3", "c45", "isolation", "imputer", "neighbours", "kmeans", *LINEAR_MODELS)
_MODELS += "mlp", "svm", "linearsvc", "tsne", "ward", "single", "complete", "average"
_BesideFastest = SearchCase | ClusterCase | LinearCase | PairwiseCase


class Result(NamedTuple):
    fit: float
    predict: float
    one_row: float
    score: float
    peak_bytes: float
    pickle_bytes: float
    agreement: float = np.nan


_data: Data


def _prepare(case: Case, library: str) -> None:
    global _data
    joblib.parallel_config("threading")  # Processes would be slower for trees, and outlive this one by minutes.
    _data = case.data(library)
    case.warm_up(_data, library)


def _run_round(case: Case, library: str) -> Result:
    model, times = case.model(_data, library), []
    peak = peak_bytes(lambda: times.append(timeit.timeit(lambda: model.fit(_data.X, _data.y), number=1)))
    [fit] = times
    if fit < 0.2:
        fit = _best_time(lambda: model.fit(_data.X, _data.y))
    if not case.predicts:
        agreement = case.agreement(model, _data) if isinstance(case, EmbeddingCase) else np.nan
        return Result(fit, np.nan, np.nan, case.quality(model, _data), peak, np.nan, agreement)
    predictor = fastest_predictor(library, model, _data.X_test)
    predict = _best_time(lambda: case.predict(predictor, _data.X_test))
    if "n_jobs" in model.get_params() and library != "fastml":  # Threads only slow their single rows down.
        model.set_params(n_jobs=1)
    rows = iter([_data.X_test[i : i + 1] for i in range(_SINGLE_ROWS)])
    one_row = statistics.median(timeit.repeat(lambda: case.predict(model, next(rows)), number=1, repeat=_SINGLE_ROWS))
    return Result(fit, predict, one_row, case.quality(model, _data), peak, len(pickle.dumps(model)))


def _best_time(work: Callable[[], Any]) -> float:
    first = timeit.timeit(work, number=1)
    return min([first, *timeit.repeat(work, number=1, repeat=min(20, int(0.5 / first)))])


def peak_bytes(work: Callable[[], Any]) -> int:
    """Return how much the process grows during some work. It needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would get memory that is already counted.
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the count of the peak.
    resident = _memory("VmRSS")
    work()
    return _memory("VmHWM") - resident


def _memory(field: str) -> int:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


def compare(case: Case, n_rounds: int, skipped: list[str]) -> dict[str, Result]:
    """Return each library's best times, with the memory of its first round."""
    peers = [peer for peer in case.peers if peer not in skipped and importlib.util.find_spec(PACKAGES[peer])]
    best: dict[str, Result] = {}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ["fastml", *peers]}
        for library, process in processes.items():
            process.submit(_prepare, case, library).result()
        for _ in range(n_rounds):
            for library, process in processes.items():
                if library in peers and library in best and _is_far_behind(case, best, library):
                    continue
                result = process.submit(_run_round, case, library).result()
                first = best.setdefault(library, result)
                best[library] = first._replace(
                    **{n: min(getattr(first, n), getattr(result, n)) for n in Result._fields[:3]}
                )
    return best


def _is_far_behind(case: Case, results: dict[str, Result], library: str) -> bool:
    result, peers = results[library], _rivals(case, results).values()
    if not isinstance(case, _BesideFastest):
        return any(result.fit > _OUT_OF_THE_RUNNING * peer.fit and result.predict > peer.predict for peer in peers)
    return any(_work(case, result) > _OUT_OF_THE_RUNNING * _work(case, peer) for peer in peers)


def _work(case: Case, result: Result) -> float:
    return result.fit + result.predict if isinstance(case, SearchCase) else result.fit


def _rivals(case: Case, results: dict[str, Result]) -> dict[str, Result]:
    """Return the peers, less those whose clusters or objectives are clearly worse."""
    worst = _EQUAL_QUALITY * results["fastml"].score + 1e-6 if isinstance(case, ClusterCase | LinearCase) else np.inf
    peers = {library: result for library, result in results.items() if library != "fastml"}
    return {library: result for library, result in peers.items() if result.score <= worst} or peers


def _row_beside_fastest(name: str, case: Case, results: dict[str, Result]) -> dict[str, Any]:
    ours, peers = results["fastml"], _rivals(case, results) or {"none": Result(*[np.nan] * 6)}
    results = results | peers
    times = {library: _work(case, result) for library, result in results.items()}
    fastest = min(peers, key=times.__getitem__)
    quality = f"{ours.score:.6g} / {peers[fastest].score:.6g}"
    if isinstance(case, EmbeddingCase):
        quality = " / ".join(f"{result.score:.3f}, {result.agreement:.3f}" for result in results.values())
    return {
        "case": name,
        "s": f"{times['fastml']:.3g}",
        "fit": times[fastest] / times["fastml"],
        "fastest": fastest,
        "fit/sk": times.get("scikit-learn", np.nan) / times["fastml"],
        "predict": min(peer.predict for peer in peers.values()) / ours.predict,
        "row": min(peer.one_row for peer in peers.values()) / ours.one_row,
        "memory": f"{ours.peak_bytes / 1e6:.0f} / {peers[fastest].peak_bytes / 1e6:.0f}",
        "quality": quality,
    }


def _row(name: str, case: Case, results: dict[str, Result]) -> dict[str, Any]:
    if isinstance(case, _BesideFastest):
        return _row_beside_fastest(name, case, results)
    ours, peers = results["fastml"], [result for library, result in results.items() if library != "fastml"]
    sklearn = results.get("scikit-learn", Result(*[np.nan] * 6))
    return {
        "case": name,
        "fit s": f"{ours.fit:.3g}",
        "fit": min((peer.fit for peer in peers), default=np.nan) / ours.fit,
        "fit/sk": sklearn.fit / ours.fit,
        "predict": min((peer.predict for peer in peers), default=np.nan) / ours.predict,
        "row/sk": sklearn.one_row / ours.one_row,
        "memory": f"{ours.peak_bytes / 1e6:.0f} / {sklearn.peak_bytes / 1e6:.0f}",
        "pickle": f"{ours.pickle_bytes / sklearn.pickle_bytes:.2f}",
        "quality": " / ".join(f"{result.score:.4f}" for result in results.values()),
    }


def _read_table(path: Path, target: str) -> tuple[Any, Any]:
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    X, y = table.drop(columns=target), table[target].to_numpy()
    return X.astype(
        dict.fromkeys(X.select_dtypes(exclude="number"), "category")
    ), y if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]


def _read_points(path: Path, target: str) -> tuple[Any, Any]:
    """Return the complete numeric columns, as an array: most peers for distances take nothing else."""
    X, y = _read_table(path, target)
    return np.ascontiguousarray(X.select_dtypes("number").dropna(axis=1), np.float64), y


def _case_from_file(path: Path, target: str, model: str, most_rows: int | None, n_test_rows: int | None) -> Case:
    table = functools.partial(_read_table if model in _MODELS[:4] else _read_points, path, target)
    X, y = table()
    n_used, has_classes = len(X[:most_rows]), y.dtype.kind != "f"
    if n_test_rows and n_test_rows >= n_used:
        raise SystemExit(f"--test-rows leaves none of the {n_used} rows for training.")
    n_rows = n_used - n_test_rows if n_test_rows else n_used * 3 // 4
    work = functools.partial(_first_rows, table, most_rows), n_rows, X.shape[1]
    if model == "neighbours":
        return search(*work, n_used - n_rows, 5)
    if model in LINEAR_MODELS:
        n_classes = len(set(y)) if model.startswith(("logistic", "sgdc", "gaussian", "multi", "bern", "cat")) else 0
        return dataclasses.replace(linear(model, *work, n_classes), n_classes=0)
    if model in ("mlp", "svm", "linearsvc"):
        scaled, n_classes = functools.partial(_standardised, work[0]), len(set(y)) * has_classes
        new_case = {"mlp": network, "svm": machine, "linearsvc": linear_machine}[model]
        return dataclasses.replace(new_case(scaled, *work[1:], n_classes), n_classes=0)
    if model in _MODELS[-5:]:
        return embedding(*work) if model == "tsne" else linkage(*work, model)
    if model == "kmeans":
        return clustering(*work, 20)
    if model in ("isolation", "imputer"):
        return (
            AnomalyCase(ISOLATION, *work, peers=SKLEARN)
            if model == "isolation"
            else FillingCase(IMPUTER, *work, peers=SKLEARN)
        )
    if model in ("id3", "c45"):
        return Case(f"tree.{model.upper()}Classifier", *work, peers=SKLEARN)
    if model == "boosting":
        return dataclasses.replace(boosted(*work, n_classes=has_classes), n_classes=0)
    return Case(FOREST_CLASSIFIER if has_classes else FOREST_REGRESSOR, *work)


def _first_rows(table: Callable[[], tuple[Any, Any]], count: int | None, *_shape: int) -> tuple[Any, Any]:
    X, y = table()
    return X[:count], y[:count]


def _standardised(table: Callable[..., tuple[Any, Any]], *shape: int) -> tuple[Any, Any]:
    X, y = standardised(table, *shape)
    return X, y / y.std() if y.dtype.kind == "f" else y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run, such as 'forest-*-100k'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", action="append", default=[], choices=list(PACKAGES)[1:], help="leave a peer out")
    parser.add_argument("--csv", nargs=2, metavar=("FILE", "TARGET"), help="run on this table instead")
    parser.add_argument("--model", default="forest", choices=_MODELS, help="with --csv: what to run")
    parser.add_argument("--rows", type=int, help="with --csv: use only so many")
    parser.add_argument("--test-rows", type=int, help="with --csv: hold out so many, in place of a quarter")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios of the fits, as SVG or PNG")
    arguments = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if any(fnmatch.fnmatch(name, p) for p in arguments.patterns)}
    if arguments.csv:
        path, target = Path(arguments.csv[0]), arguments.csv[1]
        cases = {path.name: _case_from_file(path, target, arguments.model, arguments.rows, arguments.test_rows)}
    if not cases:
        parser.error(f"no case matches; there are: {', '.join(CASES)}")

    print("Ratios are over the fastest peer, or over scikit-learn (/sk). Memory is peak MB, fastml / scikit-learn.")
    print("Pickle is the size relative to scikit-learn's. Quality is for fastml, then for the case's peers in turn.")
    print("For neighbours, fit includes the queries. From there on, fastml stands beside the fastest peer.\n")
    rows = []
    for name, case in cases.items():
        rows.append(_row(name, case, compare(case, arguments.rounds, arguments.skip)))
        if len(rows) == 1 or rows[-1].keys() != rows[-2].keys():
            print("| " + " | ".join(rows[-1]) + " |\n" + "|---" * len(rows[-1]) + "|")
        cells = (f"{value:.1f}" if isinstance(value, float) else value for value in rows[-1].values())
        print("| " + " | ".join(cells) + " |", flush=True)
    means = {column: np.exp(pd.Series(np.log([row[column] for row in rows])).mean()) for column in ("fit", "predict")}
    print(f"\nGeometric means: fit {means['fit']:.1f}, predict {means['predict']:.1f}")
    if arguments.chart:
        from benchmarks.chart import draw_chart  # Each contestant's process would otherwise import matplotlib.

        draw_chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
