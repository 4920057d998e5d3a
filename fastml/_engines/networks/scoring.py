"""The scores of new rows."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fastml._core.blas import one_blas_thread
from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Routine, Struct, invoke
from fastml._core.precision import Values, as_values
from fastml._core.threads import batches, count_parts, part_between, run_parallel
from fastml._core.tile import widths_for
from fastml._engines.distances.points import Matrix, as_points
from fastml._engines.networks.layers import BLOCK, Layout, Network
from fastml._engines.networks.passes import PASSES

_PRODUCTS_WORTH_A_THREAD, _PRODUCTS_PER_CALL = 1 << 18, 1 << 31
_FEW_ROWS = {"identity": 128, "relu": 128, "logistic": 32, "tanh": 32}  # NumPy is slow at the last two.
_layout_for = functools.lru_cache(Layout)  # Making one takes as long as scoring some hundred rows.
_IN_NUMPY: dict[str, Any] = {"identity": np.positive, "logistic": expit, "tanh": np.tanh, "relu": lambda x: x.clip(0)}


class _Scoring(Struct):
    network: Network
    forward: Routine
    write: Routine
    scores: Float64s
    start: int
    stop: int
    n_parts: int


@kernel
def _score(job: _Scoring, part: int) -> None:
    network, (start, stop) = job.network, part_between(job.start, job.stop, part, job.n_parts)
    n_scores = len(job.scores) // len(network.rows)
    for first in range(start, stop, BLOCK):
        invoke(job.forward, network, part * 2 * BLOCK, min(BLOCK, stop - first), first)
        invoke(job.write, network, part * 2 * BLOCK, min(BLOCK, stop - first), job.scores[first * n_scores :])


def _scores_of_few(values: Matrix, activation: str, parameters: Any) -> NDArray[np.float64]:
    """Packing the parameters would take longer than using them."""
    with one_blas_thread(), np.errstate(all="ignore"):
        for index, (coef, intercept) in enumerate(zip(*parameters, strict=True)):
            values = (_IN_NUMPY[activation](values) if index else values) @ coef + intercept
    return np.ascontiguousarray(values, np.float64)


def _new_network(
    X: Matrix, sizes: list[int], activation: str, parameters: Any, is_single: bool, n_rows: int
) -> Network:
    is_sparse, is_packed = not isinstance(X, np.ndarray), isinstance(parameters, Values)
    # Sparse rows may use few of the first layer's coefficients, and gain nothing from panels.
    packs_first = is_packed or not is_sparse or sizes[1] < widths_for(is_single)[1]
    layout = _layout_for(tuple(sizes), is_single, n_rows, is_sparse=is_sparse, packs_first=packs_first)
    network = layout.new_network(activation, parameters if is_packed else layout.pack(*parameters))
    if not packs_first:
        network.first_coef, network.first_intercept = (as_values(each[0], is_single) for each in parameters)
    return network


def scores_of(
    X: Matrix, sizes: list[int], activation: str, parameters: Any, is_single: bool, n_threads: int
) -> NDArray[np.float64]:
    """Return the last layer's sums. The parameters are the coefficients and the intercepts, or already packed."""
    if X.shape[0] <= _FEW_ROWS[activation] and not isinstance(parameters, Values):
        return _scores_of_few(X.astype(np.float32 if is_single else np.float64), activation, parameters)
    n_rows, passes = X.shape[0], PASSES[is_single]
    n_products = X.size * sizes[1] // n_rows + sum(map(math.prod, itertools.pairwise(sizes[1:]))) + 100
    n_parts = count_parts(n_threads, n_rows // BLOCK, n_rows * n_products // _PRODUCTS_WORTH_A_THREAD)
    network = _new_network(X, sizes, activation, parameters, is_single, (2 * n_parts - 1) * BLOCK)
    network.points, network.rows = as_points(X), np.arange(n_rows, dtype=np.int32)
    job = _Scoring(network=network, forward=passes.forward, write=passes.write, n_parts=n_parts)
    job.scores = np.empty((n_rows, sizes[-1]))
    for job.start, job.stop in batches(0, n_rows, n_parts * max(_PRODUCTS_PER_CALL // n_products, BLOCK)):
        run_parallel(_score, job, n_parts)
    return job.scores
