"""How strongly each row is drawn to each of its neighbours."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Struct
from fastml._core.rows import load_floats, narrow, store_some
from fastml._core.simd import LANES, Vector, floats, lane_numbers, sum_of, where
from fastml._core.threads import part_bounds, run_parallel
from fastml._core.vector_math import new_decay

_MOST_STEPS, _TOLERANCE = 100, 1e-6
_FAINTEST = 60.0  # Bits below the nearest. Fainter ones count as 0, as their products would be slow denormals.
_decay = new_decay(False)


class _Job(Struct):
    distances: Float64s
    shares: Float32s
    width: int
    entropy: float  # In bits.
    n_parts: int


def conditional(distances: NDArray[np.float64], perplexity: float, n_threads: int) -> NDArray[np.float32]:
    """Return Gaussian weights that add up to 1 in each row, with its width set by the perplexity. Spoils the input."""
    shares = np.empty(distances.shape, np.float32)
    job = _Job(distances=distances, shares=shares, width=shares.shape[1], entropy=math.log2(perplexity))
    job.n_parts = n_threads if shares.size > 1 << 12 else 1
    run_parallel(_fit_widths, job, job.n_parts)
    return shares


def as_graph(shares: NDArray[np.float32], neighbours: NDArray[Any], n_columns: int) -> Any:
    starts = np.arange(len(shares) + 1) * shares.shape[1]
    index_type = scipy.sparse.get_index_dtype(maxval=2 * shares.size)
    parts = shares.ravel(), neighbours.astype(index_type).ravel(), starts.astype(index_type)
    return scipy.sparse.csr_array(parts, (len(shares), n_columns))


def joint(shares: NDArray[np.float32], neighbours: NDArray[Any]) -> Any:
    """Return the mean of both directions, as a CSR array whose rows add up to 1 on average."""
    graph = as_graph(shares / np.float32(2), neighbours, len(shares))
    return graph + graph.T


@helper
def _weights(gaps: Float64s, index: int, rate: float) -> tuple[Vector, Vector]:
    """Return some weights, and minus their logarithms."""
    bits = load_floats(gaps, index, len(gaps) - index) * rate
    is_felt = (lane_numbers() < len(gaps) - index) & (bits < _FAINTEST)
    return where(is_felt, _decay(0.0 - bits), 0.0), where(is_felt, bits, 0.0)


@kernel
def _fit_widths(job: _Job, part: int) -> None:
    n_rows, width = len(job.distances) // job.width, job.width
    for row in range(*part_bounds(n_rows, part, job.n_parts)):
        gaps = job.distances[row * width : (row + 1) * width]
        _to_squared_gaps(gaps)
        rate, total = _rate_for(gaps, job.entropy)
        for i in range(0, width, LANES):
            store_some(job.shares, row * width + i, narrow(_weights(gaps, i, rate)[0] * (1 / total)), width - i)


@helper
def _to_squared_gaps(distances: Float64s) -> None:
    """Leave each square's excess over the least, in units of the largest: then neither origin nor unit matters."""
    least, most = math.inf, 0.0
    for i in range(len(distances)):
        least, most = min(least, distances[i]), max(most, distances[i])
    scale = 1 / most if most > 1e-300 else 0.0
    for i in range(len(distances)):
        distances[i] = (distances[i] - least) * scale * (distances[i] * scale + least * scale)


@helper
def _rate_for(gaps: Float64s, entropy: float) -> tuple[float, float]:
    """Return the rate of decay and the weights' sum. Newton's method on the rate's logarithm, kept to a bracket."""
    low, high, guess, rate, total = -30.0, 600.0, 2.0, 0.0, 0.0
    for _ in range(_MOST_STEPS):
        rate, sums, firsts, seconds = math.exp(guess), floats(0.0), floats(0.0), floats(0.0)
        for i in range(0, len(gaps), LANES):
            weights, bits = _weights(gaps, i, rate)
            sums, firsts, seconds = sums + weights, firsts + weights * bits, seconds + weights * bits * bits
        total = sum_of(sums)
        mean = sum_of(firsts) / total
        excess, slope = math.log2(total) + mean - entropy, math.log(2) * (sum_of(seconds) / total - mean * mean)
        low, high = (guess, high) if excess > 0 else (low, guess)
        if abs(excess) < _TOLERANCE or high - low < _TOLERANCE:
            break
        guess += min(max(excess / slope, -3.0), 3.0) if slope > 1e-3 else math.inf
        guess = guess if low < guess < high else (low + high) / 2
    return rate, total
