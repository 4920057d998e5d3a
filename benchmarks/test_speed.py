"""`pytest benchmarks`: fastml's times, by pytest-benchmark. Pick cases with `-k`."""

from typing import Any

import pytest

from benchmarks.cases import CASES, Data


@pytest.fixture(scope="module", params=CASES)
def fitted(request: pytest.FixtureRequest) -> tuple[Any, Data]:
    case = CASES[request.param]
    data = case.data()
    case.warm_up(data)
    return case.model(data).fit(data.X, data.y), data


@pytest.mark.benchmark(group="fit", min_rounds=3)
def test_fit(benchmark: Any, fitted: tuple[Any, Data]) -> None:
    model, data = fitted
    benchmark(model.fit, data.X, data.y)
    benchmark.extra_info["score"] = score = model.score(data.X_test, data.y_test)
    assert score > (1.3 / model.n_classes_ if hasattr(model, "n_classes_") else 0.3)  # Well above chance.


@pytest.mark.parametrize("n_rows", [1, None], ids=["one row", "batch"])
def test_predict(benchmark: Any, fitted: tuple[Any, Data], n_rows: int | None) -> None:
    model, data = fitted
    X, benchmark.group = data.X_test[:n_rows], "predict one row" if n_rows else "predict"
    assert len(benchmark(model.predict, X)) == X.shape[0]
