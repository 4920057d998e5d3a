import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.model_selection
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform, norm, randint, rv_discrete, uniform, zipf
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastml import model_selection
from fastml.ensemble import AdaBoostClassifier, BaggingClassifier, BaggingRegressor, GradientBoostingRegressor
from fastml.linear_model import Ridge
from fastml.model_selection import BayesSearchCV, GroupKFold, RandomizedSearchCV, ShuffleSplit, bias_variance
from fastml.svm import SVC, SVR
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tests.support import run_python, table

X, SIGNAL = table(600)
ONE_SPLIT = [([0], [1])]


class Hill(BaseEstimator):
    """Scores best at rate 0.01, depth 7, shift 0.5 and kind "b". Fails above its limit."""

    def __init__(self, rate=0.01, depth=7, shift=0.5, kind="b", limit=np.inf):
        self.rate, self.depth, self.shift, self.kind, self.limit = rate, depth, shift, kind, limit

    def fit(self, X, y=None):
        if self.rate > self.limit:
            raise ValueError("Too fast.")
        return self

    def score(self, X, y=None):
        return (
            -((np.log10(self.rate) + 2) ** 2)
            - (self.depth - 7) ** 2 / 20
            - (self.shift - 0.5) ** 2
            - (self.kind != "b")
        )


SPACE = {"rate": loguniform(1e-6, 10), "depth": randint(1, 30), "shift": norm(), "kind": ["a", "b", None]}


def test_scikit_learns_tools_are_here():
    assert all(
        getattr(model_selection, name) is getattr(sklearn.model_selection, name)
        for name in sklearn.model_selection.__all__
        if not name.startswith("Halving")  # Experimental: they join the list once anything has enabled them.
    )


def test_half_the_candidates_beat_random_search():
    ours, theirs = (
        np.mean(
            [kind(Hill(), SPACE, n_iter=count, cv=ONE_SPLIT, random_state=seed).fit(X).best_score_ for seed in range(3)]
        )
        for kind, count in ((BayesSearchCV, 25), (RandomizedSearchCV, 50))
    )
    assert ours > theirs / 2


@pytest.mark.parametrize(
    "scoring", [{}, {"scoring": ["r2", "neg_max_error"], "refit": "r2", "return_train_score": True}]
)
def test_results_are_laid_out_as_random_searchs(scoring):
    model, space = make_pipeline(StandardScaler(), SVR()), {"svr__C": loguniform(0.1, 10), "svr__degree": randint(1, 4)}
    ours, theirs = (
        kind(model, space, n_iter=8, cv=GroupKFold(3), random_state=0, **scoring).fit(
            X, SIGNAL, groups=np.arange(600) % 5
        )
        for kind in (BayesSearchCV, RandomizedSearchCV)
    )
    assert pd.DataFrame(ours.cv_results_).dtypes.to_dict() == pd.DataFrame(theirs.cv_results_).dtypes.to_dict()
    assert ours.get_params().keys() == theirs.get_params().keys()
    assert ours.best_params_ == ours.cv_results_["params"][ours.best_index_]
    assert_array_equal(
        pickle.loads(pickle.dumps(ours)).predict(X), model.set_params(**ours.best_params_).fit(X, SIGNAL).predict(X)
    )


def test_candidates_follow_the_seed_and_not_the_workers():
    def tried(**options):
        return BayesSearchCV(Hill(), SPACE, n_iter=9, cv=2, **options).fit(X).cv_results_["params"]

    assert tried(random_state=0) == tried(random_state=0, n_jobs=2) != tried(random_state=1)


def test_all_candidates_get_the_same_splits():
    search = BayesSearchCV(Ridge(), {"tol": uniform(0, 1e-9)}, n_iter=4, cv=ShuffleSplit(2)).fit(X, SIGNAL)
    assert np.ptp(search.cv_results_["mean_test_score"]) < 1e-12


@pytest.mark.filterwarnings("ignore:One or more of the")
@pytest.mark.parametrize("error_score", [np.nan, -99])
@pytest.mark.parametrize("scoring", [{}, {"scoring": {"a": Hill.score, "b": lambda *_: 0.0}, "refit": "a"}])
def test_failures_are_recorded_and_avoided(error_score, scoring):
    search = BayesSearchCV(
        Hill(limit=0.03), {"rate": loguniform(1e-4, 1e4)}, n_iter=20, cv=2, random_state=0, **scoring
    )
    with pytest.warns(FitFailedWarning, match="Too fast"):
        results = search.set_params(error_score=error_score).fit(X).cv_results_
    has_failed = results["param_rate"] > 0.03
    assert (len(has_failed), has_failed[10:].sum() <= 4, has_failed.any()) == (20, True, True)
    assert_array_equal(results["mean_test_a" if scoring else "mean_test_score"][has_failed], error_score)
    assert search.best_params_["rate"] == pytest.approx(0.01, rel=0.3)


def test_a_search_that_fails_changes_nothing():
    search = BayesSearchCV(Hill(), {"rate": uniform(1, 1)}, n_iter=3, cv=2).fit(X)
    before = search.best_params_
    for options, message in (
        ({"estimator__limit": 0}, "All the 6 fits failed"),
        ({"error_score": "raise"}, "^Too fast"),
    ):
        with pytest.raises(ValueError, match=message):
            search.set_params(**options).fit(X)
    with pytest.raises(ValueError, match="Domain error"):
        search.set_params(param_distributions={"rate": loguniform(0, 1)}).fit(X)
    with pytest.raises(TypeError, match="'rate' needs a distribution"):
        search.set_params(param_distributions={"rate": 1}).fit(X)
    assert (search.best_params_, len(search.cv_results_["params"])) == (before, 3)


def test_a_small_space_is_tried_once_through():
    spaces = [{"kind": ["a", "b"], "depth": randint(5, 8)}, {"shift": [3, 1, 2]}]
    with pytest.warns(UserWarning, match="Only 9 different"):
        search = BayesSearchCV(Hill(), spaces, n_iter=12, cv=ONE_SPLIT, random_state=0).fit(X)
    assert len(set(map(str, search.cv_results_["params"]))) == 9
    assert search.best_params_ == {"kind": "b", "depth": 7}


@pytest.mark.filterwarnings("ignore:Only .* different")
@pytest.mark.parametrize(
    ("given", "best"),
    [
        (randint(7, 5000), 7),
        (zipf(1.5), 7),
        (rv_discrete(values=([0.5, 7.0], [0.9999, 0.0001])), 7.0),
        (uniform(3, 0), 3.0),
        ([1, 1, 7, 7, 7.5], 7),
    ],
)
def test_any_distribution_gives_its_own_values_once(given, best):
    search = BayesSearchCV(Hill(), [{"depth": given}] * 2, n_iter=20, cv=ONE_SPLIT, random_state=0).fit(X)
    found, tried = search.best_params_["depth"], search.cv_results_["param_depth"].tolist()
    assert (found, isinstance(found, float), len(set(tried))) == (
        pytest.approx(best, abs=1),
        isinstance(best, float),
        len(tried),
    )


def test_workers_share_the_cores_and_compile_nothing():
    code = """
        import joblib
        from fastml._core import jit, threads
        from fastml.ensemble import RandomForestRegressor
        from fastml.model_selection import GridSearchCV
        from tests.support import table

        def report(model, X, y):
            model.predict(X)
            return {"threads": threads.thread_count(None), "compiled": jit._explain_the_wait.cache_info().misses}

        search = GridSearchCV(RandomForestRegressor(8), {"max_depth": [3, 9]}, scoring=report, refit=False)
        search.fit(*table(2000))
        results = search.set_params(n_jobs=2).fit(*table(2000)).cv_results_
        n_threads, n_compiled = results["mean_test_threads"].max(), results["mean_test_compiled"].max()
        print(n_threads == max(joblib.cpu_count() // 2, 1), n_compiled)
    """
    assert run_python(code) == "True 0.0"


def decomposed(model, y, **options):
    return bias_variance(model, X[:300], y[:300], X[300:], y[300:], **{"n_rounds": 30, "random_state": 0} | options)


def test_the_parts_are_those_of_a_mean():
    loss, bias, variance = decomposed(DummyRegressor(), SIGNAL, n_rounds=1500)
    assert bias == pytest.approx(np.square(SIGNAL[300:] - SIGNAL[:300].mean()).mean(), rel=0.002)
    assert variance == pytest.approx(SIGNAL[:300].var() / 300, rel=0.1)
    assert loss == bias + variance


def test_the_parts_are_those_of_a_random_guess():
    y = np.where(np.arange(600) % 5, "common", "rare")
    assert_allclose(decomposed(DummyClassifier(strategy="stratified"), y, n_rounds=100), [0.32, 0.2, 0.2], atol=0.01)
    assert decomposed(DummyClassifier(), y == "rare", loss="squared") == pytest.approx((0.2, 0.2, 0))


@pytest.mark.parametrize(
    ("tree", "bagging", "boosting", "y"),
    [
        (DecisionTreeRegressor, BaggingRegressor(n_estimators=30), GradientBoostingRegressor(max_depth=1), SIGNAL),
        (DecisionTreeClassifier, BaggingClassifier(n_estimators=30), AdaBoostClassifier(), SIGNAL > 0.5),
    ],
)
def test_bagging_lowers_variance_and_boosting_bias(tree, bagging, boosting, y):
    assert decomposed(bagging, y).variance < 0.75 * decomposed(tree(), y).variance
    assert decomposed(boosting, y).bias < 0.75 * decomposed(tree(max_depth=1), y).bias


def test_frames_kernels_and_workers_change_nothing():
    y, frame, products = SIGNAL > 0.5, pd.DataFrame(X, index=np.arange(600)[::-1]), X @ X[:300].T
    expected, options = decomposed(SVC(kernel="linear", tol=1e-8), y, n_rounds=4), {"n_rounds": 4, "random_state": 0}
    assert (
        bias_variance(
            SVC(kernel="linear", tol=1e-8), frame[:300], pd.Series(y[:300]), frame[300:], y[300:], n_jobs=2, **options
        )
        == expected
    )
    assert (
        bias_variance(SVC(kernel="precomputed", tol=1e-8), products[:300], y[:300], products[300:], y[300:], **options)
        == expected
    )
    with pytest.raises(ValueError, match="loss must be"):
        decomposed(SVC(), y, loss="hinge")
    with pytest.raises(ValueError, match="Mix of label"):
        bias_variance(SVC(), X, y.astype(str), X, y * 1)
