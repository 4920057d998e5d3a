"""Searches over parameters: `python -m benchmarks.searching workers`, or `... tuning [PROBLEM ...]`."""

import argparse
import functools
import importlib
import timeit
import warnings
from typing import Any

import numpy as np
from scipy.stats import loguniform, randint, uniform
from sklearn.datasets import load_digits, make_friedman1

from benchmarks import datasets
from fastml.ensemble import HistGradientBoostingRegressor
from fastml.model_selection import BayesSearchCV, GridSearchCV, RandomizedSearchCV, cross_val_score
from fastml.neural_network import MLPClassifier
from fastml.svm import SVC, SVR

_N_CANDIDATES, _N_SEEDS, _N_FOLDS = 60, 10, 3
_GRIDS = {
    "ensemble.RandomForestClassifier": (20_000, {"min_samples_leaf": [1, 5], "n_estimators": [20]}),
    "ensemble.HistGradientBoostingClassifier": (50_000, {"max_leaf_nodes": [15, 31], "early_stopping": [False]}),
    "svm.SVC": (6_000, {"C": [0.3, 3]}),
    "linear_model.LogisticRegression": (300_000, {"alpha": [0.1, 10]}),
}


def time_workers() -> None:
    """Time the same grid search over both libraries' estimators, with workers that have run it before."""
    print("| estimator | n_jobs=None | 2 | 4 |\n|---|---|---|---|")
    for path, (n_rows, grid) in _GRIDS.items():
        (module, name), (X, signal), cells = path.split("."), datasets.standardised(datasets.mixed, n_rows, 30), []
        for n_jobs in (None, 2, 4):
            times = []
            for library in ("fastml", "sklearn"):
                model = getattr(importlib.import_module(f"{library}.{module}"), name)()
                search = GridSearchCV(model, grid, cv=4, n_jobs=n_jobs, refit=False)
                work = functools.partial(search.fit, X, signal > np.median(signal))
                times.append(min(timeit.repeat(work, number=1, repeat=2)))
            cells.append(f"{times[0]:.2f} s, {times[1] / times[0]:.1f}x")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _problems() -> dict[str, tuple[Any, dict[str, Any], Any, Any]]:
    (pixels, digits), curve = load_digits(return_X_y=True), make_friedman1(600, noise=1, random_state=0)
    machine = {"C": loguniform(1e-3, 1e3), "gamma": loguniform(1e-6, 1)}
    trees = {
        "learning_rate": loguniform(0.003, 1),
        "max_leaf_nodes": randint(2, 64),
        "min_samples_leaf": randint(1, 200),
    }
    network = {"learning_rate_init": loguniform(1e-5, 1), "alpha": loguniform(1e-6, 100), "dropout": uniform(0, 0.9)}
    return {
        "svc": (SVC(), machine, *_noisy_classes()),
        "digits": (SVC(), machine, pixels[digits > 6], digits[digits > 6]),
        "svr": (SVR(), machine | {"gamma": loguniform(1e-3, 100), "epsilon": loguniform(0.01, 10)}, *curve),
        "boosting": (
            HistGradientBoostingRegressor(max_iter=40),
            trees | {"l2_regularization": [0, 1, 10, 100]},
            *curve,
        ),
        "mlp": (
            MLPClassifier(32, max_iter=20, random_state=0),
            network | {"activation": ["relu", "tanh", "logistic"]},
            pixels,
            digits,
        ),
    }


def _noisy_classes() -> tuple[Any, Any]:
    X, signal = datasets.gaussian(1500, 6)
    return X, signal > 0


def _by_optuna(model: Any, space: dict[str, Any], X: Any, y: Any, seed: int) -> list[float]:
    """Its default sampler, on the same quantiles."""
    optuna = importlib.import_module("optuna")

    def draw(trial: Any, name: str, given: Any) -> Any:
        if isinstance(given, list):
            return trial.suggest_categorical(name, given)
        value = given.ppf(trial.suggest_float(name, 1e-9, 1))
        return int(value) if given.dist.name == "randint" else value

    def score(trial: Any) -> float:
        return cross_val_score(
            model.set_params(**{name: draw(trial, name, space[name]) for name in space}), X, y, cv=_N_FOLDS
        ).mean()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(score, _N_CANDIDATES)
    return [trial.value for trial in study.trials]


def compare_tuners(names: list[str]) -> None:
    """Count the candidates until a tuner's best score, as a mean over the seeds, is that of all of random search's."""
    print(
        "| problem | random's best | BayesSearchCV | its best at half | Optuna | its best at half |\n"
        + "|---" * 6
        + "|"
    )
    for name, (model, space, X, y) in _problems().items():
        if names and name not in names:
            continue
        options, curves = {"n_iter": _N_CANDIDATES, "cv": _N_FOLDS, "refit": False}, []
        for seed in range(_N_SEEDS):
            searches = (
                kind(model, space, random_state=seed, **options) for kind in (RandomizedSearchCV, BayesSearchCV)
            )
            curves.append(
                [
                    *(each.fit(X, y).cv_results_["mean_test_score"] for each in searches),
                    _by_optuna(model, space, X, y, seed),
                ]
            )
        random, *others = np.fmax.accumulate(np.array(curves, np.float64), axis=2).mean(axis=0)
        counts = [int((each < random[-1]).sum()) + 1 for each in others]
        cells = [
            f"{count if count <= _N_CANDIDATES else 'never'} | {each[_N_CANDIDATES // 2 - 1]:.4f}"
            for count, each in zip(counts, others, strict=True)
        ]
        print(f"| {name} | {random[-1]:.4f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["workers", "tuning"])
    parser.add_argument("problems", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    time_workers() if arguments.what == "workers" else compare_tuners(arguments.problems)
