"""Saving and loading a large forest, beside scikit-learn's through joblib: `python -m benchmarks.files`."""

import functools
import tempfile
import timeit
from pathlib import Path

import joblib
import sklearn.ensemble

import fastml.ensemble
import fastml.io
from benchmarks.cases import CASES

_CASES = "forest-binary-100k", "forest-regression-100k", "forest-7-classes-10k"


def main() -> None:
    print("Times are with the file in the page cache. Sizes are fastml's / scikit-learn's.\n")
    print("| Case | Load s | Load | Save | MB |\n|---|---|---|---|---|")
    for name in _CASES:
        data, kind = CASES[name].data(), CASES[name].estimator.rpartition(".")[2]
        ours, theirs = (
            getattr(each, kind)(n_jobs=-1).fit(data.X, data.y) for each in (fastml.ensemble, sklearn.ensemble)
        )
        with tempfile.TemporaryDirectory() as folder:
            own, other = Path(folder, "ours"), Path(folder, "theirs")
            steps = [
                (fastml.io.save, ours, own),
                (joblib.dump, theirs, other),
                (fastml.io.load, own),
                (joblib.load, other),
            ]
            rounds = [[timeit.timeit(functools.partial(*step), number=1) for step in steps] for _ in range(4)]
            save, their_save, load, their_load = map(min, zip(*rounds, strict=True))
            sizes = " / ".join(f"{each.stat().st_size / 1e6:.0f}" for each in (own, other))
        print(f"| {name} | {load:.3g} | {their_load / load:.1f} | {their_save / save:.1f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
