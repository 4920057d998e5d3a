"""Generated tables. Each function takes a shape, and returns X and a real signal."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.signal
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import scale

from fastml._demo import make_table

Table = tuple[Any, Any]


def mixed(n_rows: int, n_columns: int) -> Table:
    """Flags, counts, codes, skewed amounts and measurements."""
    return make_table(n_rows, n_columns)


def gaussian(n_rows: int, n_columns: int) -> Table:
    """All values distinct, and a smooth signal."""
    random = np.random.default_rng(1)
    X = random.normal(size=(n_rows, n_columns))
    first = X.take(range(4), axis=1, mode="wrap").T
    signal = np.sin(2 * first[0]) + first[1] * first[2] + first[3] + 0.3 * random.normal(size=n_rows)
    return X, signal


def images(n_rows: int, n_columns: int) -> Table:
    """Byte pixels, four in five of them zero, from ten noisy patterns. The signal is the pattern."""
    random = np.random.default_rng(2)
    side = int(n_columns**0.5)
    grid = np.indices((side, side)).reshape(2, -1).T
    strokes = np.exp(-np.square(grid - random.uniform(4, side - 4, (60, 1, 2))).sum(axis=2) / 8).astype(np.float32)
    labels = random.integers(10, size=n_rows)
    ink = (random.random((10, 60)) < 0.2)[labels] * random.random((n_rows, 60)) + random.normal(0, 0.25, (n_rows, 60))
    pixels = np.clip(400 * (ink.astype(np.float32) @ strokes) - 130, 0, 255).round()
    return pixels, labels + random.random(n_rows)


def gaps(n_rows: int, n_columns: int) -> Table:
    """`mixed`, with a tenth of the values missing."""
    X, signal = make_table(n_rows, n_columns)
    X[np.random.default_rng(3).random(X.shape) < 0.1] = np.nan
    return X, signal


def frame(n_rows: int, n_columns: int) -> Table:
    """`mixed` as a pandas frame, with its codes as categories of strings and its flags as booleans."""
    X, signal = make_table(n_rows, n_columns)
    table = pd.DataFrame(X).add_prefix("column ")
    for name, column in table.items():
        if column.isin([0, 1]).all():
            table[name] = column.astype(bool)
    for name in table.columns[2::5]:
        table[name] = table[name].astype(int).astype(str).astype("category")
    return table, signal


def answers(n_rows: int, n_columns: int, missing: float = 0.0) -> Table:
    """A frame of nothing but categories, five each. The signal is one of three classes, a tenth of them at random."""
    random = np.random.default_rng(8)
    codes = random.integers(5, size=(n_columns, n_rows))
    labels = np.where(
        random.random(n_rows) < 0.1, random.integers(3, size=n_rows), (codes[0] + codes[1] * codes[2]) % 3
    )
    codes[random.random(codes.shape) < missing] = -1
    return pd.DataFrame(
        {f"q{i}": pd.Categorical.from_codes(each, list("abcde")) for i, each in enumerate(codes)}
    ), labels


def words(n_rows: int, n_columns: int) -> Table:
    """Sparse counts of about fifty Zipf-distributed words per row."""
    random = np.random.default_rng(4)
    drawn = (n_columns ** random.random(50 * n_rows)).astype(np.int32) - 1
    rows = np.arange(n_rows, dtype=np.int32).repeat(50)
    X = scipy.sparse.csr_matrix((np.ones(len(drawn), np.float32), (rows, drawn)), (n_rows, n_columns))
    return X, X @ (random.normal(size=n_columns) * (np.arange(n_columns) < 200))


def clumps(n_rows: int, n_columns: int) -> Table:
    """Like embeddings: overlapping groups of uneven size, whose variance falls off along rotated axes."""
    random = np.random.default_rng(5)
    labels = (60 * random.random(n_rows) ** 2).astype(int)
    X = random.normal(size=(60, n_columns))[labels] + random.normal(size=(n_rows, n_columns))
    rotation = np.linalg.qr(random.normal(size=(n_columns, n_columns)))[0]
    return X @ (rotation / np.sqrt(np.arange(1, n_columns + 1))[:, None]), labels


def factors(n_rows: int, n_columns: int) -> Table:
    """Noisy mixtures of four hidden factors, of which some are skewed or rounded."""
    random = np.random.default_rng(7)
    X = random.normal(size=(n_rows, 4)) @ random.normal(size=(4, n_columns)) + random.normal(
        0, 0.3, (n_rows, n_columns)
    )
    X[:, 1::3], X[:, 2::3] = np.exp(X[:, 1::3] / 3), X[:, 2::3].round()
    return X, X[:, 0]


def correlated(n_rows: int, n_columns: int) -> Table:
    """Of variance 1, each column correlated 0.6 with the last. The noisy signal is linear in up to fifty of them."""
    random = np.random.default_rng(9)
    X = scipy.signal.lfilter([0.8], [1, -0.6], random.normal(size=(n_rows, n_columns)))
    coef = random.normal(size=n_columns) * (random.permutation(n_columns) < 50)
    return X, X @ (coef / np.linalg.norm(coef)) + 0.4 * random.standard_t(4, n_rows)


def one_hot(n_rows: int, n_columns: int) -> Table:
    """Groups of ten flags of which one is set, so the columns are collinear. The signal is linear in all."""
    random = np.random.default_rng(10)
    codes = (10 * random.random((n_rows, n_columns // 10, 1)) ** 2).astype(int)
    X = (codes == np.arange(10)).reshape(n_rows, -1).astype(np.float64)
    return X, X @ random.normal(size=X.shape[1]) + random.normal(size=n_rows)


def topics(n_rows: int, n_columns: int) -> Table:
    """`words`, as TF-IDF rows of length 1. The noisy signal is linear in all columns."""
    X = TfidfTransformer().fit_transform(words(n_rows, n_columns)[0].astype(np.float64))
    random = np.random.default_rng(11)
    return X, X @ (random.normal(size=n_columns) * random.random(n_columns) ** 4 * 3) + random.normal(0, 0.3, n_rows)


def codes(n_rows: int, n_columns: int) -> Table:
    """`correlated`, cut into whole numbers from 0 to 9."""
    X, signal = correlated(n_rows, n_columns)
    return (2 * X + 5).clip(0, 9).astype(np.int64), signal


def as_frame(table: Any, n_rows: int, n_columns: int) -> Table:
    X, signal = table(n_rows, n_columns)
    return pd.DataFrame(X).add_prefix("column "), signal


def outliers(n_rows: int, n_columns: int) -> Table:
    """`gaussian`, with one row in a thousand a million times as large."""
    X, signal = gaussian(n_rows, n_columns)
    X[::1000] *= 1e6
    return X, signal


def tails(n_rows: int, n_columns: int) -> Table:
    """Cauchy distributed."""
    X = np.random.default_rng(6).standard_cauchy((n_rows, n_columns))
    return X, X[:, 0]


def far_groups(n_rows: int, n_columns: int) -> Table:
    """`gaussian`, in five groups a million apart."""
    X, signal = gaussian(n_rows, n_columns)
    return X + 1e6 * (np.arange(n_rows) % 5)[:, None], signal


def drifting(n_rows: int, n_columns: int) -> Table:
    """`gaussian`, sorted by a first column that is ten times as wide."""
    X, signal = gaussian(n_rows, n_columns)
    X[:, 0] = 10 * np.sort(X[:, 0])
    return X, signal


def standardised(table: Any, n_rows: int, n_columns: int) -> Table:
    X, signal = table(n_rows, n_columns)
    return scale(X.astype(np.float64)), signal


def as_float32(table: Any, n_rows: int, n_columns: int) -> Table:
    X, signal = table(n_rows, n_columns)
    return X.astype(np.float32), signal
