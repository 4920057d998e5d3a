"""`pytest benchmarks`: fastml's times, by pytest-benchmark. Pick cases with `-k`."""

from typing import Any

import numpy as np
import pytest
from scipy.cluster.hierarchy import is_valid_linkage

from benchmarks.cases import CASES
from benchmarks.kinds import AnomalyCase, Case, ClusterCase, Data, FillingCase, LinearCase, SearchCase
from benchmarks.pairwise_cases import EmbeddingCase, LinkageCase


@pytest.fixture(scope="module", params=CASES)
def fitted(request: pytest.FixtureRequest) -> tuple[Case, Any, Data]:
    case = CASES[request.param]
    data = case.data()
    case.warm_up(data)
    return case, case.model(data).fit(data.X, data.y), data


@pytest.mark.benchmark(group="fit", min_rounds=3)
def test_fit(benchmark: Any, fitted: tuple[Case, Any, Data]) -> None:
    case, model, data = fitted
    benchmark(model.fit, data.X, data.y)
    benchmark.extra_info["quality"] = quality = case.quality(model, data)
    if isinstance(case, SearchCase):
        assert quality == 1
    elif isinstance(case, ClusterCase):
        assert model.score(data.X) == pytest.approx(-model.inertia_)
    elif isinstance(case, EmbeddingCase):
        assert quality == pytest.approx(model.kl_divergence_, abs=0.05)
    elif case.estimator.startswith("neural"):
        assert model.solver == "lbfgs" or model.loss_curve_[-1] < model.loss_curve_[0]
    elif isinstance(case, LinkageCase):
        assert is_valid_linkage(model.linkage_matrix_)
    elif isinstance(case, LinearCase):  # Better than a model that has learnt nothing.
        assert quality < (
            case.n_classes or 1
            if case.estimator.endswith(("PCA", "NB", "Classifier", "SVC"))
            else max(np.log(case.n_classes or 1), 2 * np.std(data.y), np.var(data.y))
        )
    elif isinstance(case, AnomalyCase | FillingCase):
        assert quality > 0.6 if isinstance(case, AnomalyCase) else quality < 0.8
    else:  # Well above chance.
        assert model.score(data.X_test, data.y_test) > (1.3 / model.n_classes_ if hasattr(model, "n_classes_") else 0.3)


@pytest.mark.parametrize("n_rows", [1, None], ids=["one row", "batch"])
def test_predict(benchmark: Any, fitted: tuple[Case, Any, Data], n_rows: int | None) -> None:
    case, model, data = fitted
    if not case.predicts:
        pytest.skip("It only fits.")
    X, benchmark.group = data.X_test[:n_rows], "predict one row" if n_rows else "predict"
    assert len(benchmark(case.predict, model, X)) == X.shape[0]
