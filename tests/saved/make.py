"""Write the pickles of a new format version: `python -m tests.saved.make`. Never rewrite an old one."""

import gzip
import pickle
from pathlib import Path

import numpy as np
from sklearn.base import is_classifier

from fastml._base.estimator import STATE_VERSION
from tests.support import FORESTS, TREES, members, output, small, table, target_for

FOLDER = Path(__file__).parent


def describe(model, X):
    """Return all that a loaded model must reproduce."""
    facts = {"output": output(model, X), "labels": model.predict(X), "leaves": model.apply(X)}
    facts["importances"] = model.feature_importances_
    for name in ("value", "impurity", "n_node_samples", "weighted_n_node_samples"):
        facts[name] = getattr(members(model)[0].tree_, name)
    if hasattr(model, "oob_score_"):
        facts.update(oob_score=model.oob_score_, samples=np.array(model.estimators_samples_))
    return facts


def examples():
    X, signal = table(120, missing=0.05)
    X[:, 4] = np.arange(120) * 7 % 100
    for kind in TREES + FORESTS:
        y = np.array(["lo", "mid", "hi"])[target_for(kind(), signal)] if is_classifier(kind()) else signal
        options = {"n_estimators": 2, "bootstrap": True, "oob_score": True} if kind in FORESTS else {}
        variant = {"criterion": "entropy" if is_classifier(kind()) else "absolute_error", "max_depth": 3}
        for more in ({"categorical_features": [1, 4]}, variant):
            yield small(kind, **options, **more).fit(X, y, np.arange(120) % 4), X


if __name__ == "__main__":
    with gzip.open(FOLDER / f"version_{STATE_VERSION}.pickle.gz", "xb") as file:
        pickle.dump([(model, X, describe(model, X)) for model, X in examples()], file)
