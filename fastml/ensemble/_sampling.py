"""The rows that members draw, and scoring the rows that they don't.

A *sampling* is a plain dict that is saved with the model. With a member's seed it reproduces the draw.
"""

from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._base.targets import Weights
from fastml._base.warning import warn
from fastml._engines.trees.sampling import MAX_DRAWS, Bootstrap

Sampling = dict[str, Any]
OOB_ATTRIBUTES = ("oob_score_", "oob_prediction_", "oob_decision_function_")


def count_draws(max_samples: float | None, n_rows: int, weights: Weights) -> int:
    if max_samples is None:
        return n_rows
    n_draws = max_samples
    if not isinstance(max_samples, Integral):
        total = n_rows if weights is None else weights.sum()
        n_draws = max(max_samples * total, 1)
        if n_draws < max(10, n_rows ** (1 / 3)):
            warn(
                f"max_samples={max_samples} of a total weight of {total} is a low number of draws ({int(n_draws)}). "
                "Pass max_samples as an integer instead."
            )
    if n_draws > MAX_DRAWS:
        raise ValueError(f"max_samples={max_samples} asks for {n_draws:.3g} draws each; the most is {MAX_DRAWS}.")
    return int(n_draws)


def bootstrap_of(sampling: Sampling) -> Bootstrap | None:
    if sampling["n_draws"] is None:
        return None
    return Bootstrap.over(sampling["n_rows"], sampling["n_draws"], sampling["weights"])


def row_drawer(sampling: Sampling) -> Callable[[int], NDArray[np.int32]]:
    """Return what tells from a seed how often each row is drawn, up to the last row of positive weight."""
    n_rows, weights, kept_rows = sampling["n_rows"], sampling["weights"], sampling["kept_rows"]
    bootstrap = bootstrap_of(sampling)

    def draw(seed: int) -> NDArray[np.int32]:
        if sampling.get("n_distinct", n_rows) != n_rows:
            odds = None if weights is None else weights / weights.sum()
            rows = np.random.RandomState(seed).choice(n_rows, sampling["n_distinct"], False, odds)
            counts = np.bincount(rows, minlength=n_rows).astype(np.int32)
        else:
            counts = bootstrap.counts(seed) if bootstrap else np.ones(n_rows, np.int32)
        return counts if kept_rows is None else np.bincount(kept_rows, counts).astype(np.int32)

    return draw


def row_chooser(n_rows: int, weights: Weights, replaces: bool) -> Callable[[np.random.Generator, int], NDArray[Any]]:
    """Return what draws a few rows with odds by weight. NumPy's `choice` would read all weights each time."""
    if weights is None:
        return lambda random, size: random.choice(n_rows, size, replaces, shuffle=False)
    ends = weights.cumsum()
    ends /= ends[-1]

    def choose(random: np.random.Generator, size: int) -> NDArray[Any]:
        rows = ends.searchsorted(random.random(size if replaces else 2 * size), "right")
        if not replaces:  # Skipping repeats is the same as never offering a row again.
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])][:size]
        if len(rows) == size:
            return rows
        odds = weights.copy()
        odds[rows] = 0
        return np.append(rows, random.choice(n_rows, size - len(rows), False, odds / odds.sum()))

    return choose


def draw_counts(draws: Iterable[tuple[Sampling, int]]) -> Iterator[NDArray[np.int32]]:
    """Yield the counts for each sampling and seed."""
    current = None
    for sampling, seed in draws:
        if sampling is not current:
            current, draw = sampling, row_drawer(sampling)
        yield draw(seed)


def rows_drawn(counts: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.arange(len(counts), dtype=np.int32).repeat(counts)


def rows_not_drawn(sampling: Sampling | None, seed: int, n_rows: int) -> NDArray[np.intp]:
    """Return those of positive weight, out of a table that must be the fit's."""
    if sampling is None or sampling["n_draws"] is None:
        raise ValueError("Out of bag estimation needs trees that a forest grew with bootstrap=True.")
    kept_rows = sampling["kept_rows"]
    if n_rows != sampling.get("n_given", n_rows) or n_rows < (
        sampling["n_rows"] if kept_rows is None else kept_rows[-1] + 1
    ):
        raise ValueError(f"X must hold the rows that the forest was fitted on, but has another number: {n_rows}.")
    rows = np.flatnonzero(row_drawer(sampling | {"kept_rows": None})(seed) == 0)
    return rows if kept_rows is None else kept_rows[rows]


def rows_to_score(means: NDArray[np.float64], sample_weight: Weights) -> NDArray[np.bool_]:
    """Mark the rows of positive weight that have an out-of-bag prediction."""
    is_scored = ~np.isnan(means[:, 0])
    if not is_scored.all():
        warn(
            "Some inputs do not have OOB scores. This probably means too few estimators were used to compute any "
            "reliable oob estimates. Those rows are left out of oob_score_."
        )
    return is_scored if sample_weight is None else is_scored & (sample_weight > 0)
