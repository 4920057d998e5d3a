"""`python -m fastml run`."""

import pickle
import subprocess
import sys
import textwrap

import pytest
from sklearn.naive_bayes import GaussianNB

from tests.support import python_command

NOTHING_USED = "fastml replaced: none\nfastml did not replace: none\n"


@pytest.fixture
def python(tmp_path):
    """Write files, run Python beside them, and see that it leaves no temporary file of fastml's."""

    def run(*arguments, **files):
        for name, code in files.items():
            (tmp_path / "project" / f"{name}.py").write_text(textwrap.dedent(code))
        command = python_command("", TMPDIR=tmp_path) | {"args": [sys.executable, *arguments]}
        result = subprocess.run(**command, cwd=tmp_path, capture_output=True, timeout=300)
        assert not list(tmp_path.glob("fastml-*"))
        return result

    (tmp_path / "project").mkdir()
    return run


AS_IN_PYTHON = {
    "surroundings": """
        'The docstring.'
        print(sorted(set(globals()) - {"__cached__"}), __name__, __file__, __doc__, __spec__, __package__, __builtins__)
        import sys, __main__, helper
        print(sys.argv, sys.path, vars(__main__) is globals(), __loader__.path, "numpy" in sys.modules)
    """,
    "late pickles": """
        import atexit, pickle, threading
        class Mine: pass
        def round_trip(): print(type(pickle.loads(pickle.dumps(Mine()))) is Mine)
        atexit.register(round_trip)
        threading.Timer(0.05, round_trip).start()
    """,
    "classes without a constructor": """
        import inspect
        from sklearn.base import BaseEstimator
        class Bare(BaseEstimator): pass
        class Pair(BaseEstimator, tuple): pass
        print(inspect.signature(Bare), *Pair("ab"))
        try: Bare(1)
        except TypeError as error: print(error)
    """,
    "a fork": "import os; os.fork() and os.wait()",
    "a status": "import sys; print('so far'); sys.exit(3)",
    "a message": "raise SystemExit('gave up')",
    "an exception": "def fail(): raise KeyError('why')\nfail()",
    "a hook of its own": "import sys; sys.excepthook = lambda *error: print(error[2].tb_lineno); 1 / 0",
    "an interrupt": "raise KeyboardInterrupt",
    "bad syntax": "print(",
    "closed output": "import sys; sys.stdout.close()",
    "another folder": """
        import os, tempfile
        os.chdir("project")
        os.environ["TMPDIR"] = "."
        print(tempfile.gettempdir())
    """,
}


@pytest.mark.parametrize("case", AS_IN_PYTHON)
def test_a_script_runs_as_in_python_and_then_comes_the_report(python, case):
    arguments = ["./project/script.py", "--", "--help", "-x", "two words"]
    expected = python(*arguments, script=AS_IN_PYTHON[case], helper="")
    found = python("-m", "fastml", "run", *arguments)
    assert (found.returncode, found.stdout) == (expected.returncode, expected.stdout)
    assert found.stderr == expected.stderr + NOTHING_USED


def test_a_missing_script_is_refused(python):
    result = python("-m", "fastml", "run", "absent.py")
    assert result.returncode == 2
    assert result.stderr.endswith("can't open file 'absent.py': No such file or directory\n")


def test_the_report_names_what_the_script_and_its_joblib_workers_made(python, tmp_path):
    (tmp_path / "theirs.pickle").write_bytes(pickle.dumps(GaussianNB()))
    script = """
        import joblib
        import helper
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.datasets import load_iris
        from sklearn.ensemble import RandomForestClassifier, VotingClassifier
        from sklearn.model_selection import GridSearchCV
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        class Forest(RandomForestClassifier):
            pass

        class Nothing(TransformerMixin, BaseEstimator):
            def fit(self, X, y): return self
            def transform(self, X): return X

        model = make_pipeline(Nothing(), StandardScaler(), Forest(5, random_state=0))
        search = GridSearchCV(model, {"forest__max_depth": [3]}, cv=2, n_jobs=2).fit(*load_iris(return_X_y=True))
        print(search.best_score_ > 0.9, *joblib.Parallel(2)(joblib.delayed(helper.make)() for _ in range(1)))
        print(type(joblib.load("theirs.pickle")))
        raise ValueError("at the end")
    """
    helper = """
        from sklearn.tree import ExtraTreeRegressor
        from sklearn.dummy import DummyRegressor
        def make(): return DummyRegressor() and type(ExtraTreeRegressor())
    """
    result = python("-m", "fastml", "run", "project/script.py", script=script, helper=helper)
    assert result.stderr.splitlines()[-4:] == [
        "ValueError: at the end",
        "fastml replaced: ExtraTreeRegressor, RandomForestClassifier",
        "fastml did not replace: DummyRegressor, GaussianNB, GridSearchCV, StandardScaler",
        "  fastml has these, but they came from a pickle, a library or an indirect import: GaussianNB",
    ]
    assert result.stdout.splitlines() == [
        "True <class 'fastml.tree.ExtraTreeRegressor'>",
        "<class 'sklearn.naive_bayes.GaussianNB'>",
    ]
    assert result.returncode == 1


def test_new_processes_are_patched_before_they_import_the_script(python):
    script = """
        import multiprocessing
        from sklearn.naive_bayes import BernoulliNB, GaussianNB, MultinomialNB

        class Mine(MultinomialNB):
            pass

        def make(method):
            return {"fork": BernoulliNB, "forkserver": GaussianNB, "spawn": Mine}[method]()

        if __name__ == "__main__":
            for method in "fork", "forkserver", "spawn":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(type(model := pool.apply(make, [method])), "_format" in model.__getstate__())
    """
    result = python("-m", "fastml", "run", "project/script.py", script=script)
    assert result.stderr.endswith("replaced: BernoulliNB, GaussianNB, MultinomialNB\nfastml did not replace: none\n")
    assert result.stdout.splitlines() == [
        "<class 'fastml.naive_bayes.BernoulliNB'> True",
        "<class 'fastml.naive_bayes.GaussianNB'> True",
        "<class '__main__.Mine'> True",
    ]
