"""Held-out accuracy from few labels: `python -m benchmarks.few_labels [FILE TARGET N_LABELS]`."""

import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_moons
from sklearn.preprocessing import scale

from fastml.model_selection import train_test_split
from fastml.neural_network import MLPClassifier
from fastml.semi_supervised import ConsistencyClassifier, SelfTrainingClassifier

_N_SEEDS = 6


def accuracies(X: Any, y: Any, n_labels: int, seed: int) -> list[float]:
    """Return those of a network on the labels alone, of self-training with it, and of consistency."""
    X, X_test, y, y_test = train_test_split(X, y, random_state=seed, stratify=y)
    few, network = np.where(np.arange(len(y)) < n_labels, y, -1), MLPClassifier(max_iter=2000, random_state=seed)
    models = [
        SelfTrainingClassifier(network, threshold=0.95, max_iter=3).fit(X, few),
        ConsistencyClassifier(random_state=seed).fit(X, few),
    ]
    return [model.score(X_test, y_test) for model in (network.fit(X[:n_labels], y[:n_labels]), *models)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (rows, labels), count = make_moons(1500, noise=0.1, random_state=0), 10
    if sys.argv[1:]:
        table, count = pd.read_csv(sys.argv[1]).sample(frac=1, random_state=0)[:12_000], int(sys.argv[3])
        labels, rows = table.pop(sys.argv[2]).factorize()[0], scale(table.select_dtypes("number").to_numpy(float))
    found = np.array([accuracies(rows, labels, count, seed) for seed in range(_N_SEEDS)])
    print("Labels alone, self-training, consistency; the mean over seeds, and the worst:")
    print(" | ".join(f"{each.mean():.3f} ({each.min():.3f})" for each in found.T))
