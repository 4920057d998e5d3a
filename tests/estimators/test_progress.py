"""The bar of `verbose`, and scikit-learn's callbacks."""

import io
import itertools
import pickle
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.callback import AutoPropagatedCallbackMixin, FitCallback, ProgressBar, ScoringMonitor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_callback_support

from fastml import cluster, ensemble, impute, linear_model, manifold, neural_network, semi_supervised, svm
from fastml._base import bar
from fastml._core.reports import Convergence, divided
from fastml.model_selection import BayesSearchCV
from tests.support import run_python, table, target_for

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:Some inputs do not")

X, SIGNAL = table(300)
# Each with the parameter that limits its steps.
STOPPABLE = {
    "forest": (ensemble.RandomForestClassifier(7, voting="weighted"), "n_estimators"),
    "extra trees": (ensemble.ExtraTreesRegressor(7), "n_estimators"),
    "isolation": (ensemble.IsolationForest(n_estimators=7, contamination=0.1), "n_estimators"),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=7), "max_iter"),
    "histograms, scored": (ensemble.HistGradientBoostingRegressor(early_stopping=True, scoring="r2"), "max_iter"),
    "boosting": (ensemble.GradientBoostingRegressor(n_estimators=7, subsample=0.5), "n_estimators"),
    "adaboost": (ensemble.AdaBoostClassifier(n_estimators=7), "n_estimators"),
    "adaboost, values": (ensemble.AdaBoostRegressor(n_estimators=7), "n_estimators"),
    "bagging": (ensemble.BaggingClassifier(n_estimators=7, max_features=0.5), "n_estimators"),
    "bagging, others": (ensemble.BaggingRegressor(linear_model.Ridge(), 7), "n_estimators"),
    "imputer": (impute.ProximityImputer(3, skip_complete=True), "max_iter"),
    "k-means": (cluster.KMeans(5), "max_iter"),
    "mini-batches": (cluster.MiniBatchKMeans(5, max_iter=7), "max_iter"),
    "logistic": (linear_model.LogisticRegression(tol=1e-9), "max_iter"),
    "logistic, L1": (linear_model.LogisticRegression(l1_ratio=1), "max_iter"),
    "huber": (linear_model.HuberRegressor(tol=1e-9), "max_iter"),
    "descent": (linear_model.SGDClassifier(), "max_iter"),
    "descent, averaged": (linear_model.SGDRegressor(average=True), "max_iter"),
    "perceptron": (neural_network.MLPClassifier(5, max_iter=7), "max_iter"),
    "perceptron, L-BFGS": (neural_network.MLPRegressor(hidden_layer_sizes=5, solver="lbfgs", max_iter=7), "max_iter"),
}
OTHERS = {
    "perceptron, held out": neural_network.MLPClassifier(5, early_stopping=True),
    "consistency": semi_supervised.ConsistencyClassifier(5, max_iter=7),
    "t-SNE": manifold.TSNE(perplexity=5, max_iter=260),
    "lasso": linear_model.LassoCV(),
    "elastic net": linear_model.ElasticNetCV(l1_ratio=[0.5, 1]),
    "SVC": svm.SVC(probability=True),
    "SVR": svm.SVR(),
    "LinearSVC": svm.LinearSVC(penalty="l1"),
    "Crammer and Singer": svm.LinearSVC(multi_class="crammer_singer", max_iter=5),
}
MODELS = {name: model for name, (model, _) in STOPPABLE.items()} | OTHERS
every_model = pytest.mark.parametrize("name", MODELS)


class Watcher(FitCallback):
    """Keeps each step's model. At one step it can ask to stop, or raise."""

    def __init__(self, last=None, error=None):
        self.last, self.error, self.models, self.threads, self.n_teardowns = last, error, [], set(), 0

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.threads.add(threading.get_ident())
        self.models.append(fitted_estimator)
        if len(self.models) == self.last and self.error:
            raise self.error
        return len(self.models) == self.last

    def teardown(self, estimator, context):
        self.n_teardowns += 1


class Names(AutoPropagatedCallbackMixin, FitCallback):
    def __init__(self, stops_at=None):
        self.max_propagation_depth, self.stops_at, self.ended = None, stops_at, []

    def on_fit_task_end(self, estimator, context):
        self.ended.append(context.task_name)
        return (context.task_name, context.task_id) == self.stops_at


def new(name, *callbacks, **parameters):
    model = clone(MODELS[name])
    seed = {"random_state": 0} if "random_state" in model.get_params() else {}
    return model.set_params(**seed, **parameters).set_callbacks(*callbacks)


def rows_for(model):
    return table(300, missing=0.2)[0] if isinstance(model, impute.ProximityImputer) else X


def fit(model):
    return model.fit(rows_for(model), target_for(model, SIGNAL))


def answers(model):
    methods = "predict_proba", "decision_function", "transform", "predict"
    return next(getattr(model, each) for each in methods if hasattr(model, each))(rows_for(model)[:50] * 1.01)


def search(**options):
    return BayesSearchCV(new("forest"), {"max_depth": list(range(1, 9))}, n_iter=3, cv=2, random_state=0, **options)


def frames(text):
    return [each for each in re.split("[\r\n]", text) if "%|" in each]


@every_model
def test_watching_changes_nothing(name, capsys):
    plain = fit(new(name))
    assert capsys.readouterr() == ("", "")
    watched = fit(new(name, watcher := Watcher(), verbose=1))
    out, err = capsys.readouterr()
    assert (out, err[-1]) == ("", "\n")
    assert frames(err)[-1].startswith(f"{type(plain).__name__}: 100%")
    assert watcher.threads == {threading.get_ident()}
    assert_array_equal(answers(watcher.models[-1]), answers(plain))
    assert vars(watched).keys() - vars(plain).keys() == {"_skl_callbacks"}
    assert joblib.hash(watched.set_callbacks().set_params(verbose=plain.verbose)) == joblib.hash(plain)


@every_model
def test_scikit_learns_check_of_callbacks(name):
    check_callback_support(name, new(name))


@pytest.mark.parametrize("name", STOPPABLE)
def test_a_steps_model_and_a_stopped_one_are_those_of_a_shorter_fit(name):
    expected = answers(fit(new(name, **{STOPPABLE[name][1]: 2})))
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        assert_array_equal(answers(fit(new(name, Watcher(last=2)))), expected)
    fit(fit(new(name)).set_callbacks(watcher := Watcher()))
    assert_array_equal(answers(watcher.models[1]), expected)
    assert not np.array_equal(answers(watcher.models[0]), expected)


@pytest.mark.parametrize(("name", "n_iter"), [("consistency", 2), ("t-SNE", 1)])
def test_a_schedule_can_be_cut_short(name, n_iter):
    model = fit(new(name, watcher := Watcher(last=2)))
    assert model.n_iter_ == watcher.models[1].n_iter_ == n_iter


def test_machines_cannot_be_left_out():
    assert_array_equal(answers(fit(new("SVC", watcher := Watcher(last=1)))), answers(fit(new("SVC"))))
    assert watcher.models[:-1] == [None] * 3 * 6


def test_a_stop_ends_all_starts_and_all_threads():
    assert fit(new("k-means", watcher := Watcher(last=2), n_init=4)).n_iter_ == 2
    assert len(watcher.models) == 3
    rows, signal = table(5000)
    for kind in (ensemble.RandomForestRegressor, ensemble.BaggingRegressor):
        stopped = (
            kind(n_estimators=200, oob_score=True, random_state=0).set_callbacks(Watcher(last=3)).fit(rows, signal)
        )
        assert stopped.oob_score_ == kind(n_estimators=3, oob_score=True, random_state=0).fit(rows, signal).oob_score_


def test_a_stop_under_joblib_is_quiet():
    with warnings.catch_warnings(action="error"), joblib.parallel_config("threading"):
        assert len(fit(new("bagging, others", Watcher(last=2), n_jobs=2))) == 2


def test_a_warning_gets_a_line_of_its_own(capsys):
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        fit(new("logistic", max_iter=1, verbose=1))
    assert "\rLogisticRegression failed to converge" in capsys.readouterr().err


def test_a_wide_tables_steps_have_all_coefficients():
    rows, signal = table(20, 60)
    model = new("logistic", watcher := Watcher()).fit(rows, signal > 0)
    assert len(watcher.models) == model.n_iter_[0] + 1
    assert_array_equal(watcher.models[-2].coef_, model.coef_)


@pytest.mark.parametrize(
    ("name", "steps", "loss"),
    [
        ("histograms, scored", lambda model: model.n_iter_, None),
        ("boosting", len, lambda model: model.train_score_[-1]),
        ("k-means", lambda model: model.n_iter_, lambda model: model.inertia_),
        ("descent", lambda model: model.n_iter_, lambda model: model.loss_curve_[-1]),
        ("perceptron", lambda model: model.n_iter_, lambda model: model.loss_),
        ("t-SNE", lambda model: model.n_iter_ + 1, lambda model: model.kl_divergence_),
        ("logistic", lambda model: model.n_iter_[0], None),
    ],
)
def test_the_bar_and_the_callbacks_count_the_models_steps(name, steps, loss, capsys):
    model = fit(new(name, watcher := Watcher(), verbose=1))
    count, shown = re.search(r"\| (\d+)/\d+ .*=(.*)]", frames(capsys.readouterr().err)[-1]).groups()
    assert int(count) == steps(model) == len(watcher.models) - 1
    assert loss is None or shown == f"{loss(model):.4g}"


def test_the_bar_shows_the_objective(capsys):
    def shown():
        return float(re.search("loss=(.*)]", frames(capsys.readouterr().err)[-1])[1])

    model = fit(new("histograms", verbose=1))
    assert_allclose(shown(), -model.predict_log_proba(X)[range(300), target_for(model, SIGNAL)].mean(), rtol=1e-3)
    model = fit(new("huber", verbose=1))
    sizes, limit = np.abs(model.predict(X) - SIGNAL) / model.scale_, model.epsilon
    losses = np.where(sizes < limit, sizes**2, 2 * limit * sizes - limit**2)
    assert_allclose(shown(), model.scale_ * (1 + losses.mean()), rtol=1e-3)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("last", [2, 8], ids=["midway", "at the end"])
def test_a_failed_fit_closes_the_bar_and_changes_nothing(error, last, capsys):
    model, show_warning = fit(new("forest")), warnings.showwarning
    before = dict(vars(model.set_params(verbose=1).set_callbacks(watcher := Watcher(last, error))))
    with pytest.raises(error):
        model.fit(X[:, :3], SIGNAL > 0)
    assert vars(model).keys() == before.keys()
    assert all(getattr(model, name) is value for name, value in before.items())
    assert (watcher.n_teardowns, warnings.showwarning) == (1, show_warning)
    assert re.search(r" 29%.* 2/7 .*\n$" if last == 2 else r"100%.*\n$", capsys.readouterr().err)


@pytest.mark.parametrize(("is_terminal", "n_frames"), [(True, range(3600, 3603)), (False, range(20, 30))])
def test_an_hours_frames_tell_the_time_left_and_are_few_in_a_log(is_terminal, n_frames, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(bar, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    shown = bar.Bar("Model", 3600, "loss")
    for second in range(3600):
        shown.show(second, second / 3600, None)
    shown.close(is_complete=True)
    drawn = frames(stream.getvalue())
    assert len(drawn) in n_frames
    done, minutes, seconds = map(int, re.search(r"(\d+)/3600 .*<(\d+):(\d+)", drawn[len(drawn) // 2]).groups())
    assert abs(done + 60 * minutes + seconds - 3600) <= 1


def test_shares_of_parts_and_of_digits():
    heard = []
    light, heavy = divided(lambda share: heard.append(share), [1, 3])
    for part, share in [(heavy, 0.5), (light, 1.0), (heavy, 0.25), (heavy, 1.0)]:
        part(share=share)
    assert heard == [0.375, 0.625, 0.625, 1.0]
    convergence = Convergence()
    assert_allclose([convergence.share(each, 1e-3) for each in (1, 10, 0.1, np.nan, 1e-4)], [0, 0, 0.5, 0, 1])


def test_a_warm_start_counts_only_its_own_steps():
    model = fit(new("forest", warm_start=True)).set_params(n_estimators=9).set_callbacks(watcher := Watcher())
    fit(model)
    with pytest.warns(UserWarning, match="does not fit new trees"):
        fit(model)
    assert list(map(len, watcher.models)) == [8, 9, 9, 9]


def test_scoring_monitor_heeds_the_weights():
    weights, monitor = np.linspace(0, 2, 300), ScoringMonitor(scoring_train="r2")
    model = new("boosting", monitor).fit(X, SIGNAL, weights)
    scores = [sklearn.metrics.r2_score(SIGNAL, each, sample_weight=weights) for each in model.staged_predict(X)]
    assert_allclose([row["r2"] for row in monitor.get_logs().train_scores[1:]], scores)


@pytest.mark.parametrize("name", ["logistic", "histograms"])
def test_validation_rows_are_routed_to_callbacks(name):
    y = SIGNAL > 0
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="accuracy").set_on_fit_task_end_request(X_val=True, y_val=True)
        pipeline = make_pipeline(new(name, monitor)).fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:])
    assert monitor.get_logs().val_scores[0]["accuracy"] == pipeline.score(X[200:], y[200:])


def test_arguments_that_no_callback_takes_are_refused():
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        new("logistic").fit(X, SIGNAL > 0, X_val=X)
    with sklearn.config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="X_val"):
        new("logistic").fit(X, SIGNAL > 0, X_val=X)


def test_callbacks_come_down_from_pipelines_and_searches(capsys):
    grid = GridSearchCV(make_pipeline(StandardScaler(), new("forest")), {"standardscaler__with_mean": [True]}, cv=2)
    fit(grid.set_callbacks(names := Names(), ProgressBar(None)))
    assert names.ended.count("tree") == 3 * 7
    assert "RandomForestClassifier - fit" in " ".join(capsys.readouterr().out.split())
    assert vars(grid.best_estimator_[-1]).keys() == vars(fit(new("forest"))).keys()


def test_a_bayesian_search_reports_its_candidates(capsys):
    model = fit(search(verbose=1).set_callbacks(names := Names()))
    out, err = capsys.readouterr()
    assert (out, names.ended.count("candidate"), names.ended.count("tree")) == ("", 3, 7 * 7)
    assert re.search(rf"100%.* 3/3 .*best={model.best_score_:.4g}]", err)
    assert len(fit(search().set_callbacks(Names(("candidate", 1)))).cv_results_["params"]) == 2
    check_callback_support("search", search())


def test_callbacks_are_cloned_and_pickled():
    model = fit(new("histograms", Names()))
    saved = pickle.dumps(model)
    assert b"sklearn.callback" not in saved
    for other in (clone(model), pickle.loads(saved)):
        (names,) = other._skl_callbacks
        names.ended.clear()
        fit(other)
        assert names.ended == ["round"] * 7 + ["fit"]


def test_a_quiet_fit_loads_no_bar_and_a_verbose_one_leaves_nothing_running():
    code = """
        import multiprocessing, sys, threading
        from fastml.cluster import KMeans
        KMeans(1).fit([[0.0]])
        print("tqdm" in sys.modules)
        KMeans(1, verbose=1).fit([[0.0]])
        print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
    """
    assert run_python(code).split() == ["False", "1", "None"]


def test_overlapping_bars_of_threads_leave_the_warnings_hook_alone():
    before = warnings.showwarning
    with ThreadPoolExecutor(1) as pool:
        for each in [pool.submit(bar.Bar, "fit", 1, "loss").result() for _ in range(2)]:
            each.close(is_complete=True)
    assert warnings.showwarning is before
