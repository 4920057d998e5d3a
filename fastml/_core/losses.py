"""The losses, as functions of a raw score.

Each has `terms(y, raw, parameter)`, which takes vectors and returns the loss with its first and second
derivatives by the score. Losses without curvature give 1 for the second. Values follow scikit-learn's
"half" losses, so that reported scores agree with its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from fastml._core.jit import helper
from fastml._core.simd import Vector, absolute, floats, maximum, minimum, where
from fastml._core.vector_math import exp, log

Terms = tuple[Vector, Vector, Vector]
Transform = Callable[[NDArray[np.float64]], NDArray[np.float64]]


@helper
def _squared_error(y: Vector, raw: Vector, _: float) -> Terms:
    error = raw - y
    return 0.5 * error * error, error, floats(1.0)


@helper
def _absolute_error(y: Vector, raw: Vector, _: float) -> Terms:
    return absolute(raw - y), where(raw > y, floats(1.0), -1.0), floats(1.0)


@helper
def _quantile(y: Vector, raw: Vector, share: float) -> Terms:
    slope = where(raw > y, floats(1 - share), -share)
    return slope * (raw - y), slope, floats(1.0)


@helper
def _huber(y: Vector, raw: Vector, delta: float) -> Terms:
    slope = minimum(maximum(raw - y, floats(-delta)), floats(delta))
    return slope * (raw - y - 0.5 * slope), slope, floats(1.0)


@helper
def _poisson(y: Vector, raw: Vector, _: float) -> Terms:
    mean = exp(raw)
    return mean - y * raw, mean - y, mean


@helper
def _gamma(y: Vector, raw: Vector, _: float) -> Terms:
    ratio = y * exp(0.0 - raw)
    return raw + ratio, 1.0 - ratio, ratio


@helper
def _binomial(y: Vector, raw: Vector, _: float) -> Terms:
    sign = 1.0 - 2.0 * y
    against = sign * raw  # The log-odds of the wrong class.
    odds = exp(0.0 - absolute(raw))
    likelier = 1.0 / (1.0 + odds)
    wrong = where(against > 0.0, likelier, odds * likelier)
    return log(1.0 + odds) + maximum(against, floats(0.0)), sign * wrong, odds * likelier * likelier


@helper
def _exponential(y: Vector, raw: Vector, _: float) -> Terms:
    sign = 1.0 - 2.0 * y
    loss = exp(sign * raw)
    return loss, sign * loss, loss


@helper
def _multinomial(is_true: Vector, log_probability: Vector, _: float) -> Terms:
    """One class's part, given scores already normalised over the classes."""
    probability = exp(log_probability)
    return 0.0 - is_true * log_probability, probability - is_true, probability * (1.0 - probability)


@helper
def _shortfall(y: Vector, raw: Vector, margin: float) -> Terms:
    """Return by how much a score misses the margin on its class's side, and the derivative of that."""
    sign = 1.0 - 2.0 * y
    gap = sign * raw + margin
    return maximum(gap, floats(0.0)), where(gap >= 0.0, sign, 0.0), floats(1.0)


@helper
def _hinge(y: Vector, raw: Vector, _: float) -> Terms:
    return _shortfall(y, raw, 1.0)


@helper
def _perceptron(y: Vector, raw: Vector, _: float) -> Terms:
    return _shortfall(y, raw, 0.0)


@helper
def _squared(terms: Terms) -> Terms:
    return terms[0] * terms[0], 2.0 * terms[0] * terms[1], where(terms[0] > 0.0, floats(2.0), 0.0)


@helper
def _squared_hinge(y: Vector, raw: Vector, _: float) -> Terms:
    return _squared(_shortfall(y, raw, 1.0))


@helper
def _modified_huber(y: Vector, raw: Vector, _: float) -> Terms:
    gap, sign, ones = _shortfall(y, raw, 1.0)
    capped = minimum(gap, floats(2.0))
    return capped * (2.0 * gap - capped), 2.0 * capped * sign, ones


@helper
def _epsilon_insensitive(y: Vector, raw: Vector, epsilon: float) -> Terms:
    gap = absolute(raw - y) - epsilon
    return maximum(gap, floats(0.0)), where(gap > 0.0, where(raw > y, floats(1.0), -1.0), 0.0), floats(1.0)


@helper
def _squared_epsilon_insensitive(y: Vector, raw: Vector, epsilon: float) -> Terms:
    return _squared(_epsilon_insensitive(y, raw, epsilon))


def _same(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values


def _centred_log(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    logs = np.log(probabilities)
    return logs - logs.mean(axis=-1, keepdims=True)


class Loss(NamedTuple):
    name: str
    terms: Callable[[Vector, Vector, float], Terms]
    link: Transform = _same  # From predictions to scores, both with a column per score.
    inverse_link: Transform = _same  # Only for numbers. Classes' probabilities come from kernels.
    is_smooth: bool = True  # Otherwise the best constant comes from a quantile, and not from a Newton step.
    odds_factor: float = 1.0  # For classes: their log-odds are this times the scores.

    @property
    def has_curvature(self) -> bool:
        """Whether the second derivative differs between rows."""
        return self.is_smooth and self.name != "squared_error"


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("squared_error", _squared_error),
        Loss("absolute_error", _absolute_error, is_smooth=False),
        Loss("quantile", _quantile, is_smooth=False),
        Loss("huber", _huber, is_smooth=False),
        Loss("poisson", _poisson, np.log, np.exp),
        Loss("gamma", _gamma, np.log, np.exp),
        Loss("binomial", _binomial, logit),
        Loss("exponential", _exponential, lambda share: logit(share) / 2, odds_factor=2.0),
        Loss("multinomial", _multinomial, _centred_log),
    )
}
LINEAR_LOSSES = {name: LOSSES[name] for name in ("squared_error", "absolute_error", "huber", "binomial")} | {
    terms.__name__[1:]: Loss(terms.__name__[1:], terms, is_smooth=terms.__name__.startswith("_squared"))
    for terms in (
        _hinge,
        _perceptron,
        _squared_hinge,
        _modified_huber,
        _epsilon_insensitive,
        _squared_epsilon_insensitive,
    )
}


def probabilities_to_scores(loss: Loss, probabilities: NDArray[Any]) -> NDArray[np.float64]:
    """Take a column per class. Two classes get one score, for the second."""
    tiny = np.finfo(np.float64).eps
    clipped = np.clip(probabilities, tiny, 1 - tiny, dtype=np.float64)
    return loss.link(clipped if loss.name == "multinomial" else clipped[..., 1:])
