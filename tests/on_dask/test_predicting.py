"""Every estimator is lazy on Dask, or refuses without computing."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier, is_regressor

from fastml._dask.predicting import BY_BLOCK
from fastml.cluster import KMeans
from fastml.decomposition import PCA
from fastml.ensemble import RandomForestClassifier
from fastml.impute import ProximityImputer
from fastml.linear_model import LinearRegression, LogisticRegression, Ridge, lasso_path
from fastml.metrics import pairwise_distances
from fastml.model_selection import BayesSearchCV, bias_variance
from fastml.neighbors import kneighbors_graph
from fastml.tree import split_scores
from tests.on_dask.support import awkward, sorted_rows
from tests.support import (
    BY_PAIRS,
    BY_PASSES,
    CLUSTERERS,
    ESTIMATORS,
    MULTIWAY,
    NEIGHBORS,
    NETWORKS,
    UNSUPERVISED_FORESTS,
    run_python,
    small,
    table,
)

KINDS = ESTIMATORS + MULTIWAY + UNSUPERVISED_FORESTS + NEIGHBORS + CLUSTERERS + BY_PASSES + BY_PAIRS + NETWORKS
TRAINING = "LinearRegression Ridge Lasso ElasticNet LogisticRegression PCA KMeans IsolationForest"


def never_computing():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("Something was computed."))


def new(kind):
    extras = {"novelty": True, "max_iter": 250} if kind.__name__ in ("TSNE", "LocalOutlierFactor") else {}
    return small(kind, **{name: extras[name] for name in extras.keys() & kind().get_params().keys()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_results_are_lazy_and_those_from_memory(kind, as_frame):
    X, y, weights = sorted_rows(model := new(kind), 120)
    X = pd.DataFrame(X).add_prefix("x") if as_frame else X
    lazy_X = dd.from_pandas(X, npartitions=3) if as_frame else awkward(X)
    model.fit(X, y)
    for name in (each for each in BY_BLOCK - {"inverse_transform"} if hasattr(model, each)):
        extra = [[0.1, 0.9]] * (name == "predict_quantiles")
        with never_computing():
            lazy = getattr(model, name)(lazy_X, *extra)
        wanted = getattr(model, name)(X, *extra)
        for one, other in zip(lazy, wanted, strict=True) if name == "kneighbors" else [(lazy, wanted)]:
            assert dask.is_dask_collection(one)
            assert_allclose(one.compute(), other, atol=1e-6, strict=True, err_msg=name)
    if hasattr(model, "score"):
        options = {"sample_weight": weights} if is_classifier(model) or is_regressor(model) else {}
        assert model.score(lazy_X, y, **options) == pytest.approx(model.score(X, y, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_refuse_to_train(kind):
    name = kind.__name__
    if name in TRAINING.split() or name.endswith("NB") or name.startswith(("RandomForest", "ExtraTrees", "Hist")):
        return
    X, y, _ = sorted_rows(model := new(kind), 120)
    for method in {"fit", "partial_fit", "fit_predict", "fit_transform"}.intersection(dir(model)):
        with never_computing(), pytest.raises(TypeError, match=f"{name}.* does not take Dask collections"):
            getattr(model, method)(awkward(X), awkward(y))


def test_nothing_else_computes_either():
    X, y, _ = sorted_rows(model := RandomForestClassifier(3), 120)
    model.fit(X, y)
    lazy = awkward(X)
    for call in [
        lambda: model.proximity(lazy),
        lambda: model.decision_path(lazy),
        lambda: model.fit(X, awkward(y)),
        lambda: pairwise_distances(lazy),
        lambda: pairwise_distances(X, lazy),
        lambda: lasso_path(lazy, y),
        lambda: lasso_path(X, awkward(y)),
        lambda: kneighbors_graph(lazy, 3),
        lambda: KMeans(3, init=lazy[:3]).fit(lazy),
        lambda: split_scores(lazy, y),
        lambda: model.estimators_[0].prune(lazy, y),
        lambda: BayesSearchCV(Ridge(), {"alpha": [1, 2]}, n_iter=2, scoring="neg_max_error").fit(X, y).score(lazy, y),
        lambda: BayesSearchCV(KMeans(), {"n_clusters": [2, 3]}, n_iter=2).fit(X).score(lazy),
        lambda: bias_variance(Ridge(), lazy, y, X, y),
        lambda: BayesSearchCV(Ridge(), {"alpha": [1, 2]}).fit(lazy, y),
    ]:
        with never_computing(), pytest.raises(TypeError, match="Dask"):
            call()


def test_a_later_fit_does_not_change_a_lazy_result():
    X, y, _ = sorted_rows(model := Ridge())
    wanted, lazy = model.fit(X, y).predict(X), model.predict(awkward(X))
    model.fit(X, -y)
    assert_allclose(lazy.compute(), wanted)


def test_bad_weights_give_no_score():
    X, y, _ = sorted_rows(model := Ridge())
    with pytest.raises(ValueError, match="sample_weight contains NaN"):
        model.fit(X, y).score(awkward(X), y, np.full(len(y), np.nan))


def test_wrong_columns_are_refused_at_once():
    X, y, _ = sorted_rows(model := Ridge())
    with never_computing(), pytest.raises(ValueError, match="features"):
        model.fit(X, y).predict(awkward(X[:, :3]))


def test_labels_of_text_several_outputs_and_sparse_rows():
    X, y, _ = sorted_rows(model := LogisticRegression(), 300)
    model.fit(X, np.array(["a", "bb", "ccc"])[y])
    assert_array_equal(model.predict(awkward(X).map_blocks(scipy.sparse.csr_array)).compute(), model.predict(X))
    forest = RandomForestClassifier(3).fit(X, np.c_[y, y > 0])
    for one, other in zip(forest.predict_proba(da.from_array(X, (70, 4))), forest.predict_proba(X), strict=True):
        assert_array_equal(one.compute(), other)


def test_transformers_that_give_frames():
    X = pd.DataFrame(sorted_rows(PCA(), 300)[0]).add_prefix("x")
    model, lazy = PCA(2).set_output(transform="pandas"), dd.from_pandas(X, npartitions=3)
    pd.testing.assert_frame_equal(model.fit_transform(lazy).compute(), model.transform(X))
    assert_allclose(
        model.inverse_transform(model.transform(lazy)).compute(), model.inverse_transform(model.transform(X))
    )
    X = X.mask(X > 25).assign(word=pd.Series(["a", "b", None] * 100))
    model = ProximityImputer(random_state=0).fit(X)
    found = model.transform(dd.from_pandas(X, npartitions=3)).compute()
    assert_array_equal(np.asarray(found), np.asarray(model.transform(X)))


def test_nothing_imports_dask():
    code = """
        import sys, fastml
        for name in fastml.__all__:
            getattr(fastml, name)
        fastml.linear_model.Ridge().fit([[0], [1]], [0, 1]).predict([[2]])
        print([name for name in sys.modules if "dask" in name or name == "distributed"])
    """
    assert run_python(code).strip() == "[]"


@pytest.mark.parametrize("n_files", [1, 2, 5])
def test_parquet_files_that_dask_may_read_in_one_task(n_files, tmp_path):
    X, signal = table(100)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=signal)
    dd.from_pandas(frame, n_files).to_parquet(tmp_path)
    for names in (["x0"], list(frame.columns[:-1])):
        model, lazy = LinearRegression().fit(frame[names], signal), dd.read_parquet(tmp_path)
        assert_allclose(model.predict(lazy[names]).compute(), model.predict(frame[names]))
        assert model.score(lazy[names], lazy["y"]) == pytest.approx(model.score(frame[names], signal))
        assert_allclose(LinearRegression().fit(lazy[names], lazy["y"]).coef_, model.coef_)
