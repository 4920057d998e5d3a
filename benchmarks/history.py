"""What `asv run` tracks across commits: time, peak memory, quality and start-up."""

from typing import ClassVar

from asv_runner.benchmarks.mark import skip_for_params

from benchmarks.cases import CASES, QUICK_CASES

_WITHOUT_PREDICTIONS = [(name,) for name, case in CASES.items() if not case.predicts]


class _OnEachCase:
    params: ClassVar = list(CASES)
    param_names: ClassVar = ["case"]
    timeout, rounds, repeat = 600, 1, (1, 5, 10.0)

    def setup(self, name: str) -> None:
        self.data = CASES[name].data()
        self.model = CASES[name].model(self.data)
        CASES[name].warm_up(self.data)


class Fit(_OnEachCase):
    warmup_time, number = 0, 1

    def time_fit(self, name: str) -> None:
        self.model.fit(self.data.X, self.data.y)

    def peakmem_fit(self, name: str) -> None:
        self.model.fit(self.data.X, self.data.y)


class Fitted(_OnEachCase):
    def setup(self, name: str) -> None:
        if not hasattr(self, "model"):  # asv sets up again for every repeat.
            super().setup(name)
            self.model.fit(self.data.X, self.data.y)
            self.row = self.data.X_test[:1]

    @skip_for_params(_WITHOUT_PREDICTIONS)
    def time_predict(self, name: str) -> None:
        CASES[name].predict(self.model, self.data.X_test)

    @skip_for_params(_WITHOUT_PREDICTIONS)
    def time_predict_one_row(self, name: str) -> None:
        CASES[name].predict(self.model, self.row)

    def track_quality(self, name: str) -> float:
        return CASES[name].quality(self.model, self.data)


class Start:
    """A new process imports an estimator, fits it and predicts, with an empty or a filled cache."""

    params: ClassVar = [sorted({CASES[name].estimator for name in QUICK_CASES}), ["cold", "warm"]]
    param_names: ClassVar = ["estimator", "cache"]
    timeout, rounds, repeat = 600, 1, 3

    def timeraw_first_fit(self, estimator: str, cache: str) -> tuple[str, str]:
        module, name = estimator.split(".")
        uses = {"neighbors": "kneighbors(X)"} | dict.fromkeys(["impute", "decomposition", "manifold"], "transform(X)")
        use = "labels_" if name.startswith("Agglomerative") else uses.get(module, "predict(X)")
        work = (
            f"from fastml.{module} import {name}; import numpy as np; X = np.random.default_rng(0).random((3000, 5)); "
            f"{name}().fit(X, X[:, 0] > 0.5).{use}"
        )
        setup = "import os, subprocess, sys, tempfile; folder = tempfile.TemporaryDirectory()\n"
        if cache == "cold":
            return work, setup + "os.environ['NUMBA_CACHE_DIR'] = folder.name"
        return work, setup + f"subprocess.run([sys.executable, '-c', {work!r}], check=True)"
