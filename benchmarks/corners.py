"""Look for slow corners in every estimator: `python -m benchmarks.corners SEARCH [NAME ...]`.

- `beside` times each method on each form of input beside scikit-learn's.
- `settings` does so for one parameter at a time that is not at its default.
- `memory` sets the peak of a fit beside scikit-learn's, both with the input.
- `forms` sets each form beside fastml's own time on a float64 array, which is quick enough for large tables.
- `growth` makes the rows, and then the columns, ten times as many.
- `start` times a new process's first fit and prediction, with an empty cache and with a filled one.

The worst come last. To judge a corner beside all peers, make it a case for `benchmarks.compare`.
"""

import argparse
import contextlib
import fnmatch
import functools
import importlib
import itertools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

import fastml
from benchmarks.compare import peak_bytes
from benchmarks.peers import new_model

KINDS = {
    name: f"{module}.{name}"
    for module in set(fastml.__all__) - {"model_selection"}
    for name, kind in vars(getattr(fastml, module)).items()
    if getattr(kind, "__module__", "") == f"fastml.{module}" and hasattr(kind, "fit")
}
_METHODS = "predict", "predict_proba", "decision_function", "transform", "score_samples", "kneighbors", "apply"
_SETTINGS = {
    "MLP*": {"max_iter": 10},
    "Consistency*": {"max_iter": 10},
    "TSNE": {"max_iter": 250},
    "Lasso": {"alpha": 0.01},
    "ElasticNet": {"alpha": 0.01},
    "RadiusNeighborsClassifier": {"outlier_label": "most_frequent"},
}
_QUADRATIC = "SVC", "SVR", "TSNE", "AgglomerativeClustering", "ProximityImputer"  # These get a tenth of the rows,
_LEAST_ROWS = 1000  # but no fewer than so many.
_MANY_ROWS = 1_000_000  # From here on, ensembles get two members, and all but the neighbours' methods get all rows.
_FORMS: dict[str, Callable[[Any], Any]] = {
    "float64": np.asarray,
    "float32": np.float32,
    "integers": lambda X: (4 * X).astype(np.int64),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.c_[X, X][:, ::2],
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x").astype({"x0": np.float32, "x1": np.int64}),
    "polars": pl.DataFrame,
    "sparse": lambda X: scipy.sparse.csr_matrix(X * (X > 1.6)),
    "gaps": lambda X: np.where(X * 1e4 % 1 < 0.1, np.nan, X),
    "weights": np.asarray,
    "20 classes": np.asarray,
    "text labels": np.asarray,
}
_NUMBERS = {  # Words and flags come from each estimator's own constraints.
    "max_depth": [3],
    "max_leaf_nodes": [200],
    "min_samples_leaf": [50],
    "max_features": [0.5],
    "max_samples": [0.3],
    "ccp_alpha": [1e-3],
    "subsample": [0.5],
    "max_bins": [16],
    "n_iter_no_change": [3],
    "n_neighbors": [50],
    "p": [1, 3],
    "n_clusters": [100],
    "n_init": [5],
    "n_components": [3],
    "C": [100],
    "l1_ratio": [0.9],
    "batch_size": [32],
}
_UNTRIED = "verbose", "warm_start", "copy", "copy_X", "copy_x", "metric", "scoring", "algorithm"
Finding = tuple[float, str]


def _problem(name: str, form: str, n_rows: int, n_columns: int) -> tuple[Any, Any, dict[str, Any]] | None:
    """Return X, y and `fit`'s options, unless the estimator doesn't take this form."""
    model, random = _new("fastml", name), np.random.default_rng(12)
    tags, has_classes = get_tags(model).input_tags, is_classifier(model)
    suits = {"sparse": tags.sparse, "gaps": tags.allow_nan, "weights": has_fit_parameter(model, "sample_weight")}
    if not (suits | dict.fromkeys(["20 classes", "text labels"], has_classes)).get(form, True):
        return None
    n_rows = max(n_rows // 10, _LEAST_ROWS) if name in _QUADRATIC else n_rows
    X = random.gamma(3, 0.3, (n_rows, n_columns)) + random.random((n_rows, 1))
    y = np.cos(2 * X[:, 0]) + X[:, 1] * (X[:, 2] > 1.4) - X[:, -1] + random.normal(0, 0.4, n_rows)
    if has_classes:
        y = y.argsort().argsort() * (20 if form == "20 classes" else 2) // n_rows
        y = np.array(["no", "yes"], object)[y] if form == "text labels" else y
    return _FORMS[form](X), y, {"sample_weight": random.exponential(size=n_rows)} if form == "weights" else {}


def _new(library: str, name: str) -> Any:
    settings = next((each for pattern, each in _SETTINGS.items() if fnmatch.fnmatch(name, pattern)), {})
    model = new_model(library, KINDS[name], settings, [])
    return model.set_params(n_jobs=None) if library != "fastml" and "Linear" in name and "SVC" not in name else model


def _best(work: Callable[[], Any], *, compiles: bool) -> float:
    first = timeit.timeit(work, number=1)
    return min([first, *timeit.repeat(work, number=1, repeat=max(min(int(0.1 / first), 10), compiles))])


def _times(
    library: str, name: str, X: Any, y: Any, options: dict[str, Any], setting: dict[str, Any] | None = None
) -> dict[str, float]:
    model, compiles = _new(library, name).set_params(**setting or {}), library == "fastml"
    queries = X[:20_000]
    if X.shape[0] >= _MANY_ROWS:
        if "n_estimators" in model.get_params():
            model.set_params(n_estimators=2)
        queries = X[:2000] if "Neighbors" in name else X
    times = {"fit": _best(lambda: model.fit(X, y, **options), compiles=compiles)}
    for method in (each for each in _METHODS if hasattr(model, each)):
        times[method] = _best(functools.partial(getattr(model, method), queries), compiles=compiles)
    return times


def _has_namesake(name: str) -> bool:
    return hasattr(importlib.import_module(f"sklearn.{KINDS[name].split('.')[0]}"), name)


def _compare(name: str, problems: dict[str, Any]) -> Iterator[Finding]:
    time.sleep(0.3)  # Until the threads of scikit-learn's BLAS have stopped spinning.
    times: dict[str, dict[str, Any]] = {"fastml": {}, "scikit-learn": {}}
    for library, label in itertools.product(times, problems if _has_namesake(name) else ()):
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):  # It lacks this form or setting.
            times[library][label] = _times(library, name, *problems[label])
    for label, theirs in times["scikit-learn"].items():
        if (ours := times["fastml"].get(label)) is None:
            yield math.inf, f"refused, {label}"
            continue
        for method in ours.keys() & theirs.keys():
            yield ours[method] / theirs[method], f"{method}, {label}: {ours[method] * 1e3:.3g} ms"


def _beside(name: str, given: argparse.Namespace) -> Iterator[Finding]:
    problems = {form: _problem(name, form, given.rows, given.columns) for form in given.forms}
    return _compare(name, {form: problem for form, problem in problems.items() if problem})


def _settings(name: str, given: argparse.Namespace) -> Iterator[Finding]:
    model, problem, problems = _new("fastml", name), _problem(name, "float64", given.rows, given.columns), {}
    for parameter, default in model.get_params(deep=False).items():
        rules = [] if parameter in _UNTRIED else model._parameter_constraints.get(parameter, [])
        values = [word for rule in rules for word in getattr(rule, "options", ())] + [not default] * (
            "boolean" in rules
        )
        for value in {*values, *_NUMBERS.get(parameter, ())} - {repr(default), str(default)}:
            problems[f"{parameter}={value}"] = *problem, {parameter: value}
    return _compare(name, problems)


def _memory(name: str, given: argparse.Namespace) -> Iterator[Finding]:
    for form in given.forms if _has_namesake(name) else ():
        if (problem := _problem(name, form, given.rows, given.columns)) is None:
            continue
        (X, y, options), peaks = problem, []
        _new("fastml", name).fit(X, y, **options)  # Compiling takes memory too.
        with contextlib.suppress(ValueError, TypeError):
            for library in ("fastml", "scikit-learn"):
                peaks.append(peak_bytes(functools.partial(_new(library, name).fit, X, y, **options)) / 1e6)
            size = len(pickle.dumps(X)) / 1e6
            yield (peaks[0] + size) / (peaks[1] + size), f"{form}: {peaks[0]:.0f} / {peaks[1]:.0f} MB beside {size:.0f}"


def _forms(name: str, given: argparse.Namespace) -> Iterator[Finding]:
    problems = {form: _problem(name, form, given.rows, given.columns) for form in ["float64", *given.forms]}
    times = {form: _times("fastml", name, *problem) for form, problem in problems.items() if problem}
    for form, each in times.items():
        for method, seconds in each.items():
            yield seconds / times["float64"][method], f"{method}, {form}: {seconds * 1e3:.3g} ms"


def _growth(name: str, given: argparse.Namespace) -> Iterator[Finding]:
    def measure(n_rows: int, n_columns: int) -> dict[str, float]:
        X, y, _ = _problem(name, "float64", n_rows, n_columns)
        times = _times("fastml", name, X, y, {})
        tracemalloc.start()
        _new("fastml", name).fit(X, y)
        times["peak bytes"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return times

    base = measure(given.rows, given.columns)
    for axis, shape in {"rows": (10 * given.rows, given.columns), "columns": (given.rows, 10 * given.columns)}.items():
        for what, amount in measure(*shape).items():
            yield amount / base[what], f"{what}, by {axis}: {amount:.3g}"


def first_use(name: str) -> None:
    """Print how long it takes."""
    (X, y, _), began = _problem(name, "float64", 3000, 20), time.perf_counter()
    model = _new("fastml", name).fit(X, y)
    if methods := [each for each in _METHODS if hasattr(model, each)]:
        getattr(model, methods[0])(X)
    print(time.perf_counter() - began)


def _start(name: str, _given: argparse.Namespace) -> Iterator[Finding]:
    command = [sys.executable, "-Wignore", "-c", f"from benchmarks.corners import first_use; first_use({name!r})"]
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            yield float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": folder})), cache


def main() -> None:
    searches = {each.__name__[1:]: each for each in (_beside, _settings, _memory, _forms, _growth, _start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("search", choices=list(searches))
    parser.add_argument("patterns", nargs="*", default=["*"], help="estimators, such as 'Hist*'")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--columns", type=int, default=13)
    parser.add_argument("--forms", nargs="+", default=list(_FORMS), choices=list(_FORMS))
    given, findings = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in sorted(name for name in KINDS if any(fnmatch.fnmatch(name, each) for each in given.patterns)):
        found = [(figure, f"{name}: {text}") for figure, text in searches[given.search](name, given)]
        print("{:.2f}  {}".format(*max(found, default=(0, name))), file=sys.stderr)
        findings += found
    for figure, text in sorted(findings):
        print(f"{figure:7.2f}  {text}")


if __name__ == "__main__":
    main()
