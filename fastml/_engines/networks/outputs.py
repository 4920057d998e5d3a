"""From a block's scores to its losses and their derivatives."""

from fastml._core.jit import Kernel, helper
from fastml._core.losses import LOSSES
from fastml._core.memory import Float64s, Int32s, Struct
from fastml._core.rows import load_floats, store_some
from fastml._core.simd import LANES, Vector, floats, lane_numbers, sum_of, where
from fastml._engines.linear.deciding import normalise_rows


class Targets(Struct):
    n_scores: int
    labels: Int32s  # For a softmax. Without them,
    values: Float64s  # there is a row of these, which for classes may be shares.
    weights: Float64s  # Empty for ones.


@helper
def _wanted(targets: Targets, row: int, index: int) -> Vector:
    if len(targets.labels):
        return where(lane_numbers() == targets.labels[row] - index, floats(1.0), 0.0)
    return load_floats(targets.values, row * targets.n_scores + index, targets.n_scores - index)


def _deriver(name: str) -> Kernel:
    terms, is_softmax, is_binomial = LOSSES[name].terms, name == "multinomial", name == "binomial"

    def derive(targets: Targets, rows: Int32s, scores: Float64s, losses: Float64s) -> None:
        """Replace the scores by the weighted derivatives."""
        size = targets.n_scores
        for first in range(0, len(rows) if is_softmax else 0, LANES):
            normalise_rows(scores[first * size :], (min(LANES, len(rows) - first), size, size), True)
        for i in range(len(rows)):
            own, weight = scores[i * size :], targets.weights[rows[i]] if len(targets.weights) else 1.0
            total = floats(0.0)
            for index in range(0, size, LANES):
                wanted, raw = _wanted(targets, rows[i], index), load_floats(own, index, size - index)
                values, slopes, _ = terms(floats(1.0) if is_binomial else wanted, raw, 0.0)
                if is_binomial:  # For a share, it is that for the positive class plus a linear term.
                    values, slopes = values + (1.0 - wanted) * raw, slopes + (1.0 - wanted)
                total += where(lane_numbers() < size - index, values, 0.0)
                store_some(own, index, slopes * weight, size - index)
            losses[i] = sum_of(total) * weight

    return Kernel(derive, variant=name)


DERIVERS = {name: _deriver(name) for name in ("squared_error", "poisson", "binomial", "multinomial")}
