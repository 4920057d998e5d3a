"""Fits from Parquet on a local cluster of one-thread workers: `python -m benchmarks.on_dask {speed,memory,traffic}`.

`speed` sets them beside one process with as many threads, and beside xgboost.dask and dask-ml on the same cluster.
`memory` takes data several times the workers' memory limits. Each contestant gets a new process and a new cluster.
`traffic` counts the round trips on one link between workers, and their pickled bytes.
"""

import argparse
import contextlib
import functools
import multiprocessing
import pickle
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import psutil

from benchmarks import datasets
from fastml import cluster, ensemble, linear_model
from fastml._core.shards import Shards
from fastml._core.threads import most_threads

_ROWS_PER_FILE, _TEST_ROWS = 250_000, 100_000
_N_CLUSTERS, _LLOYD_ROUNDS, _N_TREES = 16, 30, 16
_NO_FIGURES = dict.fromkeys(["quality", "client", "worker"], np.nan)
MODELS = ("boosting", "least squares", "k-means")
_TABLES = {name: functools.cache(getattr(datasets, name)) for name in ("mixed", "factors", "gaussian")}


def _table(given: argparse.Namespace, n_rows: int, seed: int) -> pd.DataFrame:
    """The rows of one long table, shuffled and jittered, so that all files follow one law and none repeats."""
    X, signal = _TABLES[given.table](_ROWS_PER_FILE, given.columns)
    random = np.random.default_rng(seed)
    rows = random.integers(len(X), size=n_rows)
    X = X[rows] + 0.01 * random.normal(size=(n_rows, given.columns)) * (X[:100] % 1).any(axis=0)
    return pd.DataFrame(X, dtype=np.float64).add_prefix("x").assign(y=signal[rows] + random.normal(0, 0.3, n_rows))


def _write(folder: Path, n_rows: int, given: argparse.Namespace) -> None:
    size = min(_ROWS_PER_FILE, n_rows // given.workers)
    for index in range(n_rows // size):
        if not (path := folder / f"{index:04}.parquet").exists():
            _table(given, size, index + 1).to_parquet(path, use_dictionary=False)


def _fit_fastml(name: str, X: Any, y: Any, start: Any) -> Callable[[Any], Any]:
    if name == "k-means":
        return cluster.KMeans(_N_CLUSTERS, init=start, max_iter=_LLOYD_ROUNDS, tol=0).fit(X).cluster_centers_
    if name == "forest":
        return ensemble.RandomForestRegressor(_N_TREES, random_state=0).fit(X, y).predict
    if name == "least squares":
        return linear_model.LinearRegression().fit(X, y).predict
    return ensemble.HistGradientBoostingClassifier(early_stopping=False).fit(X, y > 0).decision_function


def _fit_peer(name: str, X: Any, y: Any, start: Any) -> Any:
    if name == "boosting":
        import xgboost.dask

        growth = {"max_leaves": 31, "max_depth": 0, "grow_policy": "lossguide", "learning_rate": 0.1}
        model = xgboost.dask.DaskXGBClassifier(n_estimators=100, **growth).fit(X, (y > 0).astype(int))
        return lambda rows: model.get_booster().inplace_predict(rows, predict_type="margin")
    import dask_ml.cluster
    import dask_ml.linear_model

    X, y = dask.persist(X.to_dask_array(lengths=True), y.to_dask_array(lengths=True))
    if name == "k-means":
        return dask_ml.cluster.KMeans(_N_CLUSTERS, init=start, max_iter=_LLOYD_ROUNDS, tol=0).fit(X).cluster_centers_
    model = dask_ml.linear_model.LinearRegression(solver="newton", C=1e12).fit(X, y)  # Its fastest solver here.
    return lambda rows: rows.to_numpy() @ model.coef_ + model.intercept_


def _quality(name: str, fitted: Any, test: pd.DataFrame) -> float:
    """Return log-loss, root mean squared error, or root mean squared distance."""
    X, y = test.drop(columns="y"), test["y"].to_numpy()
    if name == "k-means":
        return np.sqrt(np.min([np.square(X.to_numpy() - centre).sum(axis=1) for centre in fitted], axis=0).mean())
    if name in ("least squares", "forest"):
        return np.sqrt(np.square(fitted(X) - y).mean())
    return np.logaddexp(0, np.where(y > 0, -1, 1) * fitted(X)).mean()


@contextlib.contextmanager
def _watching_memory() -> Iterator[dict[str, float]]:
    """Yield the most MB that this process has gained, and that any child has had."""
    own, is_done = psutil.Process(), threading.Event()
    start, children, peaks = own.memory_info().rss, own.children(recursive=True), {"client": 0.0, "worker": 0.0}

    def watch() -> None:
        while not is_done.wait(0.1):
            peaks["client"] = max(peaks["client"], (own.memory_info().rss - start) / 1e6)
            peaks["worker"] = max([peaks["worker"], *(each.memory_info().rss / 1e6 for each in children)])

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    is_done.set()


def _run(contestant: str, folder: Path, given: argparse.Namespace) -> dict[tuple[str, str], dict[str, float]]:
    """Return each model's figures, by where the rows start."""
    test, fit = _table(given, _TEST_ROWS, 0), _fit_peer if contestant == "peer" else _fit_fastml
    start, results = test.drop(columns="y").to_numpy()[:_N_CLUSTERS].copy(), {}
    with contextlib.ExitStack() as stack:
        read, warm = functools.partial(pd.read_parquet, folder), test
        if contestant != "process":
            options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1", "silence_logs": 40}
            client = stack.enter_context(
                distributed.Client(n_workers=given.workers, memory_limit=given.limit, **options)
            )
            read = functools.partial(dd.read_parquet, folder)
            warm = dd.from_pandas(test[:40_000], npartitions=4 * given.workers)
        else:
            stack.enter_context(most_threads.set(given.workers))
        for name in given.models:
            fit(name, warm.drop(columns="y"), warm["y"], start)
        for place in ("Parquet", "memory")[: 2 if given.what == "speed" and contestant != "peer" else 1]:
            began, loaded = time.perf_counter(), read() if place == "memory" else None
            if loaded is not None and contestant != "process":
                distributed.wait(loaded := client.persist(loaded))
            if loaded is not None:
                results["only reading", "Parquet"] = {"seconds": time.perf_counter() - began, **_NO_FIGURES}
            for name in given.models:
                with _watching_memory() as peaks:
                    began, frame = time.perf_counter(), read() if loaded is None else loaded
                    if contestant == "peer":  # Or Dask would cut y otherwise than X, which they refuse.
                        frame = frame.persist()
                    fitted = fit(name, frame.drop(columns="y"), frame["y"], start)
                    seconds = time.perf_counter() - began
                results[name, place] = {"seconds": seconds, "quality": _quality(name, fitted, test), **peaks}
                del frame
                print(contestant, name, place, results[name, place], file=sys.stderr)
    return results


def _in_new_process(*arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, *arguments).result()


def _traffic(model: Any, frame: Any) -> Any:
    """Return a fit's round trips, and the kB that go down and up. One host stands for those below a link."""
    totals, on_hosts = np.zeros(3), Shards.on_hosts

    def count(*request: Any, **options: Any) -> Any:
        reply = on_hosts(*request, **options)
        totals[:] += 1, len(pickle.dumps((request[1:], options))) / 1e3, len(pickle.dumps(reply)) / 1e3
        return reply

    with mock.patch.object(Shards, "on_hosts", count), warnings.catch_warnings(action="ignore"):
        model.fit(frame.drop(columns="y"), frame["y"] > 0)
    return totals


def _show_traffic(given: argparse.Namespace) -> None:
    frame = dd.from_pandas(_table(given, 1_000_000, 1), npartitions=4)
    print("| Work | Round trips | kB down | kB up |\n|---|---|---|---|")
    for model in (linear_model.LinearRegression(), linear_model.LogisticRegression()):
        print("| {}, the whole fit | {:.0f} | {:.1f} | {:.1f} |".format(type(model).__name__, *_traffic(model, frame)))
    for model in (cluster.KMeans(_N_CLUSTERS, tol=0, random_state=0), ensemble.HistGradientBoostingClassifier()):
        first, more = (_traffic(model.set_params(max_iter=count), frame) for count in (1, 6))
        for name, totals in (("set-up", first - (more - first) / 5), ("an iteration", (more - first) / 5)):
            print("| {}, {} | {:.0f} | {:.1f} | {:.1f} |".format(type(model).__name__, name, *totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "traffic"])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "forest"], help="forest has no peer")
    parser.add_argument("--rows", type=int, help="default: 5 million for speed, and 36 million for memory")
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--table", default="mixed", choices=list(_TABLES))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--limit", help="per worker (default: 8GB for speed, and 1GB for memory)")
    parser.add_argument("--folder", help="an empty folder to keep the files in, for runs of the same size")
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    if given.what == "traffic":
        return _show_traffic(given)
    is_speed = given.what == "speed"
    n_rows = given.rows or (5_000_000 if is_speed else 36_000_000)
    given.limit = limit = given.limit or ("8GB" if is_speed else "1GB")
    with contextlib.nullcontext(given.folder) if given.folder else tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), n_rows, given)
        print(
            f"{n_rows * (given.columns + 1) * 8 / 1e9:.1f} GB of float64, on {given.workers} workers of {limit} each.\n"
        )
        print(
            "| Model | Rows start in | Contestant | s | Quality | Client's gain, MB | Largest worker, MB |\n"
            + "|---" * 7
            + "|"
        )
        contestants = ["dask", "process", "peer"][: 3 - given.no_peers if is_speed else 1]
        rounds = [
            {each: _in_new_process(each, Path(folder), given) for each in contestants} for _ in range(given.rounds)
        ]
    for case, contestant in sorted((case, each) for each in contestants for case in rounds[0][each]):
        best = min((results[contestant][case] for results in rounds), key=lambda result: result["seconds"])
        figures = "{seconds:.3g} | {quality:.5g} | {client:.0f} | {worker:.0f}".format(**best)
        print(f"| {case[0]} | {case[1]} | {contestant} | {figures} |")


if __name__ == "__main__":
    main()
