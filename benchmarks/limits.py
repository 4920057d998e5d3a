"""How far the cases that only multiply are from the machine's limit: `python -m benchmarks.limits`.

The limit is their products at the speed of BLAS on a large square matrix, plus any factorisation by LAPACK.
Where it takes longer, the limit is one pass of BLAS over as many bytes.
"""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from benchmarks.cases import CASES

_SIDE = 2048
_FACTORISATIONS: dict[str, Callable[[Any], Any]] = {
    **{f"linear-ols-{shape}": scipy.linalg.cholesky for shape in ("square", "single", "onehot")},
    **{f"linear-{name}": scipy.linalg.cholesky for name in ("ridge-images", "ridge-single", "logistic-wide")},
    "linear-ridgecv-wide": np.linalg.eigh,
    "linear-pca-single": np.linalg.eigh,
    "linear-pca50-images": lambda gram: scipy.linalg.eigh(gram, subset_by_index=(len(gram) - 50, len(gram) - 1)),
}
_PREDICTIONS = (
    "linear-ols-tall linear-ols-onehot linear-ridge-single "
    "linear-pca-wide linear-pca-single linear-pca50-images svc-784d-20k svc-single-100d-20k svr-300d-10k "
    "mlp-784d-20k mlp-single-784d-20k mlp-deep-10k"
)


def _best(work: Callable[[], Any]) -> float:
    time.sleep(0.3)  # Until the threads of what ran before have stopped spinning.
    return min(timeit.repeat(work, number=1, repeat=4))


@functools.cache
def _seconds_per_product(dtype: Any) -> float:
    square = np.ones((_SIDE, _SIDE), dtype)
    return _best(functools.partial(np.matmul, square, square.copy())) / _SIDE**3


def _seconds_to_read(X: Any) -> float:
    values = np.ones((X.nbytes // (8 * _SIDE), _SIDE))
    return _best(functools.partial(np.matmul, values, np.ones(_SIDE)))


def _precision(X: Any) -> Any:
    return np.float32 if X.dtype == np.float32 else np.float64


def _fit(name: str) -> tuple[float, float]:
    case = CASES[name]
    model, (X, y, *_) = case.model(data := case.data()), data
    side = min(X.shape)
    factorise = functools.partial(_FACTORISATIONS[name], np.cov(np.random.default_rng(0).random((side, 2 * side))))
    limit = X.size * side / 2 * _seconds_per_product(_precision(X)) + _best(factorise)
    return _best(lambda: model.fit(X, y)), limit


def _prediction(name: str) -> tuple[float, float]:
    case = CASES[name]
    model = case.model(data := case.data()).fit(data.X, data.y)
    factors = getattr(model, "coefs_", None) or [
        next(getattr(model, name) for name in ("components_", "support_vectors_", "coef_") if hasattr(model, name))
    ]
    dtype = np.float32 if name.startswith("svc") else _precision(data.X)  # Labels are found in float32.
    limit = len(data.X_test) * sum(each.size for each in factors) * _seconds_per_product(dtype)
    return _best(lambda: case.predict(model, data.X_test)), max(limit, _seconds_to_read(data.X_test))


def main() -> None:
    print("| Case | Step | s | Times the limit |\n|---|---|---|---|")
    for step, measure, names in (("fit", _fit, _FACTORISATIONS), ("predict", _prediction, _PREDICTIONS.split())):
        for name in names:
            seconds, limit = measure(name)
            print(f"| {name} | {step} | {seconds:.3g} | {seconds / limit:.2f} |", flush=True)


if __name__ == "__main__":
    main()
