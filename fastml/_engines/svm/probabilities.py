"""From the scores of pairs of classes to votes and probabilities. A positive score is for a pair's first class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fastml._core.memory import Floats

_LEAST = 1e-7  # No pair is surer than this, which keeps their coupling well posed.
_COUPLED_CELLS = 1 << 18


def _by_class(firsts: NDArray[Any], seconds: NDArray[Any], n_classes: int) -> Floats:
    """Add up what each pair gives its first class and its second. The result has a row per class."""
    totals, start, firsts, seconds = np.zeros((n_classes, len(firsts))), 0, firsts.T, seconds.T
    for first in range(n_classes - 1):
        pairs = slice(start, start := start + n_classes - 1 - first)
        totals[first] += firsts[pairs].sum(axis=0)
        totals[first + 1 :] += seconds[pairs]
    return totals


def votes(scores: Floats, n_classes: int) -> Floats:
    return _by_class(scores > 0, scores <= 0, n_classes).T


def class_scores(scores: Floats, n_classes: int) -> Floats:
    """Return each class's votes, moved by under a third as its scores say, so that they settle only ties."""
    sums = _by_class(scores, -scores, n_classes).T
    return votes(scores, n_classes) + sums / (3 * (np.abs(sums) + 1))


def fit_sigmoid(scores: Floats, is_first: NDArray[np.bool_], weights: Floats) -> tuple[float, float]:
    """Return A and B for `1 / (1 + exp(A * score + B))`, by maximum likelihood on Platt's (1999) softened labels."""
    n_first, n_second = np.count_nonzero(is_first), np.count_nonzero(~is_first)
    targets, weights = np.where(is_first, (n_first + 1) / (n_first + 2), 1 / (n_second + 2)), weights / weights.sum()
    centre = weights @ scores
    unit = np.sqrt(weights @ np.square(scores - centre)) + 1e-6
    design = np.stack([(scores - centre) / unit, np.ones(len(scores))])

    def loss(point: Floats) -> float:
        return weights @ (np.logaddexp(0, point @ design) - targets * (point @ design))

    point = np.zeros(2)
    for _ in range(100):
        shares = expit(point @ design)
        gradient = design @ (weights * (shares - targets))
        hessian = design * (weights * shares * (1 - shares)) @ design.T
        step, value = -np.linalg.solve(hessian + 1e-12 * np.eye(2), gradient), loss(point)
        while -step @ gradient > 1e-14 and loss(point + step) > value:
            step /= 2
        if not -step @ gradient > 1e-14:
            break
        point += step
    if (
        point[0] <= 0
    ):  # Folds of a few rows can suggest that scores point the wrong way. They are then taken as they are.
        return -1.0, float(centre - np.log((weights @ targets) / (1 - weights @ targets)))
    return float(-point[0] / unit), float(point[0] * centre / unit - point[1])


def couple(scores: Floats, slopes: Floats, offsets: Floats, n_classes: int) -> Floats:
    """Return the probabilities that agree best with the pairs': the second method of Wu, Lin and Weng (2004)."""
    shares = expit(-(scores * slopes + offsets)).clip(_LEAST, 1 - _LEAST)
    if n_classes == 2:
        return np.hstack([shares, 1 - shares])
    (firsts, seconds), diagonal, parts = np.triu_indices(n_classes, 1), np.arange(n_classes), []
    for some in np.array_split(shares, len(shares) * n_classes**2 // _COUPLED_CELLS + 1):
        # Adding 1 throughout makes the matrix definite, and only rescales the solution.
        matrices = np.empty((len(some), n_classes, n_classes))
        matrices[:, firsts, seconds] = matrices[:, seconds, firsts] = 1 - some * (1 - some)
        matrices[:, diagonal, diagonal] = 1 + _by_class(np.square(1 - some), np.square(some), n_classes).T
        parts.append(np.linalg.solve(matrices, np.ones(n_classes)).clip(_LEAST**2))
    found = np.concatenate(parts)
    return found / found.sum(axis=1, keepdims=True)


def favour(probabilities: Floats, winners: NDArray[np.intp]) -> Floats:
    """Where a row's winner isn't its likeliest class, give it just enough of the others' shares."""
    rows = np.flatnonzero(probabilities.argmax(axis=1) != winners)
    own, top = probabilities[rows, winners[rows]], probabilities[rows].max(axis=1)
    extra = top - own + 1e-6 * (1 + own / top)  # The margin keeps such rows in their order.
    probabilities[rows, winners[rows]] += extra
    probabilities[rows] /= 1 + extra[:, None]
    return probabilities
