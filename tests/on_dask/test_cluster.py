"""Fits on worker processes, of which some die."""

import gc
import signal
import threading
import time
import uuid

import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from fastml._core.shards import Partition
from fastml._dask.cluster import _new_partition, train
from fastml._dask.partitions import aligned_pieces
from fastml.cluster import KMeans
from fastml.decomposition import PCA
from fastml.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from fastml.linear_model import Lasso, LinearRegression, LogisticRegression
from fastml.naive_bayes import GaussianNB
from tests.on_dask.support import awkward, sorted_rows


def new_client(n_workers, **options):
    options |= {"dashboard_address": None, "silence_logs": 50}
    options |= {} if options.get("protocol") == "inproc://" else {"host": "127.0.0.1"}
    return distributed.Client(n_workers=n_workers, **{"threads_per_worker": 1, "memory_limit": "4GB"} | options)


@pytest.fixture(scope="module")
def _cluster():
    with new_client(2, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(_cluster):
    _cluster.wait_for_workers(2, 60)
    with distributed.Client(_cluster.scheduler.address) as client:
        yield client


def spread_over(client, values):
    """Deal awkward partitions to the workers in turn."""
    workers, blocks = list(client.nthreads()), awkward(values).map_blocks(np.copy, name=uuid.uuid4().hex).blocks
    dealt = [client.persist(each, workers=[workers[i % 2]], allow_other_workers=True) for i, each in enumerate(blocks)]
    distributed.wait(dealt)
    return da.concatenate(dealt)


def assert_all_is_freed(client):
    def count_partitions():
        gc.collect()
        return sum(issubclass(type(each), Partition) for each in gc.get_objects())

    deadline = time.monotonic() + 30
    while any(client.run(count_partitions).values()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert not any(client.processing().values())


def assert_same_as_in_memory(client, model, is_weighted):
    X, y, weights = sorted_rows(model)
    options = {"sample_weight": weights} if is_weighted and not isinstance(model, PCA) else {}
    lazy, eager = clone(model).fit(spread_over(client, X), y, **options), clone(model).fit(X, y, **options)
    name = next(each for each in ("predict_proba", "transform", "score_samples", "predict") if hasattr(model, each))
    assert_allclose(getattr(lazy, name)(awkward(X)).compute(), getattr(eager, name)(X), atol=1e-6)


MODELS = [
    LinearRegression(),
    Lasso(0.05),
    LogisticRegression(tol=1e-8),
    LogisticRegression(l1_ratio=1, C=0.1, tol=1e-8),
    PCA(),
    GaussianNB(),
    KMeans(random_state=0),
    HistGradientBoostingClassifier(max_iter=5, categorical_features=[4]),
    HistGradientBoostingRegressor(max_iter=5, loss="absolute_error"),
    RandomForestClassifier(9, random_state=0),
    RandomForestRegressor(9, random_state=0),
    IsolationForest(random_state=0),
]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_the_model_is_that_from_memory(client, model, is_weighted):
    assert_same_as_in_memory(client, model, is_weighted)


def test_a_tree_of_workers_with_several_threads():
    with new_client(7, processes=False, threads_per_worker=2, protocol="tcp://") as client:
        X, y, _ = sorted_rows(model := HistGradientBoostingRegressor(max_iter=3, early_stopping=False), 140_000)
        workers, blocks = client.nthreads(), da.from_array(X, (20_000, -1)).blocks
        lazy = da.concatenate([client.persist(each, workers=[at]) for at, each in zip(workers, blocks, strict=True)])
        assert_allclose(clone(model).fit(lazy, y).predict(X), model.fit(X, y).predict(X), atol=1e-9)


def test_workers_link_up_over_tls():
    X, y, _ = sorted_rows(model := LogisticRegression(tol=1e-8))
    with new_client(2, processes=False, protocol="tls://", security=True) as client:
        assert all(address.startswith("tls://") for address in client.nthreads())
        assert_allclose(clone(model).fit(spread_over(client, X), y).coef_, model.fit(X, y).coef_, atol=1e-6)


def test_errors_and_warnings_come_back(client):
    X, y, _ = sorted_rows(LogisticRegression())
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(max_iter=1).fit(spread_over(client, X), y)
    for row in (200, 1000):  # On either worker.
        with pytest.raises(ValueError, match="contains NaN"):
            LogisticRegression().fit(spread_over(client, np.where(np.arange(3000)[:, None] == row, np.nan, X)), y)
    assert_all_is_freed(client)


def fit_for_ever_but(client, act):
    """Call `act` once the workers are growing trees."""
    X, y, _ = sorted_rows(model := HistGradientBoostingRegressor(max_iter=5000))

    def is_growing(dask_worker):
        return any(each and "desks" in each.host.state for each in dask_worker.state.actors.values())

    def wait_and_act():
        while not all(client.run(is_growing).values()):
            time.sleep(0.05)
        act()

    threading.Thread(target=wait_and_act, daemon=True).start()
    try:
        model.fit(spread_over(client, X), y)
    finally:
        assert "_trees" not in vars(model)


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_a_death_while_training_is_an_error(client, victim):
    address, process = sorted(client.run(lambda: psutil.Process().pid).items())[victim]
    with pytest.raises(RuntimeError, match="worker was lost"):
        fit_for_ever_but(client, psutil.Process(process).kill)
    while len(client.nthreads()) < 2 or address in client.nthreads():  # Until its nanny has replaced it.
        time.sleep(0.1)
    assert_all_is_freed(client)
    assert_same_as_in_memory(client, LinearRegression(), False)


def test_a_death_while_reading_loses_no_rows(client, tmp_path):
    def die_once(block, block_id):
        if block_id[0] == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
        return block

    X, y, _ = sorted_rows(LinearRegression())
    model = LinearRegression().fit(da.from_array(X, (300, -1)).map_blocks(die_once, meta=X[:0]), y)
    assert (tmp_path / "died").exists()
    assert_allclose(model.coef_, LinearRegression().fit(X, y).coef_)


def test_an_interrupted_fit_frees_the_workers(client, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background would ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        fit_for_ever_but(client, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    assert_all_is_freed(client)


def test_a_time_out_while_reading_is_raised(client):
    def fail(_block):
        raise TimeoutError("The disk is slow.")

    with pytest.raises(TimeoutError, match="disk"):
        PCA().fit(da.ones((9, 2), chunks=3).map_blocks(fail, meta=np.empty((0, 2))))


def test_partitions_that_dask_has_spilled_come_back_under_the_workers_limit(client):
    def spill_and_load(dask_worker):
        keys = [key for key in dask_worker.data if str(key).startswith("partition")]
        while dask_worker.data.fast:
            dask_worker.data.evict()
        assert set(keys) <= set(dask_worker.data.slow)
        return [dask_worker.data[key].resources.memory_limit for key in keys]

    pieces = [(np.ones((9, 2)), None, None)] * 4
    futures = client.map(_new_partition, range(4), [lambda *piece: piece] * 4, pieces, key="partition")
    distributed.wait(futures)
    assert [limit for each in client.run(spill_and_load).values() for limit in each] == [4e9] * 4


def test_an_idle_worker_gets_its_share_of_a_long_fit(client):
    X, y, _ = sorted_rows(model := HistGradientBoostingRegressor(max_iter=3))
    lazy = client.persist(da.from_array(X, (300, -1)) + 0, workers=[min(client.nthreads())])
    assert_allclose(clone(model).fit(lazy, y).predict(X), model.fit(X, y).predict(X), atol=1e-9)
    pieces = aligned_pieces(lazy, None, None)

    def count_rows(shards):
        return shards.on_hosts(lambda host: [sum(each.n_rows for each in host)])

    assert train(count_rows, lambda *piece: piece, pieces, balances=True) == [1500, 1500]
    assert_all_is_freed(client)


@pytest.mark.parametrize("protocol", ["tcp://", "inproc://"])
def test_large_messages(protocol):
    X = np.random.default_rng(0).normal(size=(3000, 121)).round(1)
    y = X[:, 0] * X[:, 1]
    with new_client(2, processes=False, protocol=protocol) as client:
        for model in (
            LinearRegression(),
            HistGradientBoostingRegressor(max_iter=3),
            RandomForestRegressor(4, random_state=0),
        ):
            assert_allclose(
                clone(model).fit(spread_over(client, X), y).predict(X), model.fit(X, y).predict(X), atol=1e-9
            )
