"""Threads, forks, joblib and Ctrl-C, each in a new process."""

import signal
import subprocess
import textwrap
import time

import numba
import pytest

from fastml._core.threads import map_tasks, thread_count
from tests.support import python_command, run_python

layers = pytest.mark.parametrize("layer", ["omp", "workqueue"])

FITTED = """
import numpy as np
from fastml.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from tests.support import table

X, y = table(5000)
def fit_and_predict(_=None):
    models = RandomForestRegressor(8, random_state=0), HistGradientBoostingRegressor(max_iter=8)
    return [model.fit(X, y).predict(X) for model in models]
expected = fit_and_predict()
"""


def run_fitted(code, layer):
    return run_python(FITTED + textwrap.dedent(code), NUMBA_THREADING_LAYER=layer)


@layers
def test_many_python_threads(layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        print(all(np.array_equal(each, expected) for each in ThreadPoolExecutor(8).map(fit_and_predict, range(32))))
    """
    assert run_fitted(code, layer) == "True"


@layers
def test_fork_while_other_threads_work(layer):
    code = """
        import multiprocessing, threading
        def keep_busy():
            while not done.is_set():
                fit_and_predict()
        done = threading.Event()
        threading.Thread(target=keep_busy).start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(all(np.array_equal(each, expected) for each in pool.map(fit_and_predict, range(4))))
        done.set()
    """
    assert run_fitted(code, layer) == "True"


def test_first_import_in_a_child_whose_parent_ran_openmp():
    code = """
        import os, numba, numpy as np
        numba.njit(parallel=True)(lambda x: x.sum())(np.ones(9))
        if os.fork() == 0:
            from fastml.tree import DecisionTreeRegressor
            X = np.arange(9000.0)[:, None]
            os._exit(int(DecisionTreeRegressor().fit(X, X[:, 0]).score(X, X[:, 0]) != 1))
        print(os.wait()[1])
    """
    assert run_python(code, NUMBA_THREADING_LAYER="omp") == "0"


@layers
def test_joblib(layer):
    code = """
        import multiprocessing
        from joblib import Parallel, delayed
        for backend in ("loky", "threading", multiprocessing.get_context("fork")):
            results = Parallel(2, backend=backend)(delayed(fit_and_predict)() for _ in range(2))
            print(all(np.array_equal(each, expected) for each in results), end=" ")
    """
    assert run_fitted(code, layer) == "True True True"


@layers
def test_numba_thread_setting_is_restored(layer):
    code = """
        import numba
        before = numba.get_num_threads()
        RandomForestRegressor(8, n_jobs=2).fit(X, y).predict(X)
        print(numba.get_num_threads() == before)
    """
    assert run_python(FITTED + textwrap.dedent(code), NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=4) == "True"


@pytest.mark.parametrize(
    "endless",
    [
        "model.set_params(n_estimators=10**6, n_jobs=1).fit(X, y)",
        "model.set_params(n_estimators=2, criterion='absolute_error').fit(np.tile(X, (40, 200)), np.tile(y, 40))",
        "model.estimators_ *= 10**4; model.predict(np.tile(X, (100, 1)))",
        "HistGradientBoostingRegressor(max_iter=10**8, learning_rate=1e-9).fit(X, y)",
    ],
    ids=["many trees", "slow trees", "predict", "boosting"],
)
def test_ctrl_c_stops_work_that_would_outlast_the_test(endless):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        RandomForestRegressor(1, criterion="absolute_error", max_depth=1).fit(X, y)
        model = RandomForestRegressor(8, random_state=0).fit(X, y)
        try:
            print("working", flush=True)
            {endless}
        except KeyboardInterrupt:
            model.estimators_ = model.estimators_[:8]
            print(np.array_equal(model.predict(X), expected[0]))
    """
    with subprocess.Popen(**python_command(FITTED + textwrap.dedent(code)), stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == "working\n"
            time.sleep(3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "True\n"
        finally:
            child.kill()


def test_thread_counts():
    cores = thread_count(None)
    assert 1 <= cores <= numba.config.NUMBA_NUM_THREADS
    assert [thread_count(n) for n in (-1, 1, 10**6, -(10**6))] == [cores, 1, cores, 1]
    with pytest.raises(ValueError, match="n_jobs"):
        thread_count(0)


def test_a_task_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_tasks(lambda number: 1 / number, range(5), 2)
