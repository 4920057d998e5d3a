"""Imputation by forest proximities."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastml._base.columns import is_frame
from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress, Reporting
from fastml._base.tables import count_categories, read_table, read_training_table
from fastml._base.targets import encode_labels, read_targets
from fastml._base.tree_backed import count_features
from fastml._base.tree_models import TREE_CONSTRAINTS
from fastml._core.threads import thread_count
from fastml._engines.forests.filling import ROWS_WORTH_A_THREAD, Grove, Growth, Guide, grow_grove
from fastml._sklearn_bridge import Interval, StrOptions, validates_parameters, wants_pandas
from fastml.impute._writing import NUMBERS, columns_in, kind_of, with_gaps_filled

_SMALLEST_LEAF, _MOST_LEAVES = 2, 20_000
_LEAST_PROGRESS = 0.8  # A change that shrinks less than this is the trees' own noise.
_FEWEST_PASSES = 3  # Of new rows, which may have more gaps than the fit saw.
_GUIDING_CLASSES = 4


class ProximityImputer(OneToOneFeatureMixin, TransformerMixin, Reporting):
    """Fill gaps with proximity-weighted means and votes of the rows that have a value (Breiman, 2003).

    Gaps start as medians and modes. Each round then grows a forest on the table as it is, and fills them again
    from the rows that share leaves with them, averaged with the round before. Each column has trees of its own, which
    don't see it: otherwise a row would meet only rows that are like its own last guess.

    A data frame comes back as one, with its column types. Integers and times are rounded to fit those.

    Parameters
    ----------
    n_estimators : int, default=16
        Trees per column and round.
    max_iter : int, default=4
        The most rounds.
    tol : float, default=1e-3
        Stop once a round changes the gaps by no more than this, or nearly as much as the round before. The
        change is a mean of squares in units of each column's variance, in which another category counts 1.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        How many of the other columns each node tries.
    min_samples_leaf : int or "auto", default="auto"
        "auto" is 2, or one in 20,000 rows if that is more.
    skip_complete : bool, default=False
        Grow no trees for columns without gaps. Gaps that new rows have there get the median or the mode.
    categorical_features : array-like of int, str or bool, default=None
        Numeric columns to treat as categories, by index, name or mask. Text that isn't all numbers, and
        a data frame's category and boolean columns, always are.
    n_jobs : int, default=None
        The most threads to use. None means all cores. Results don't depend on it.
    random_state : int, RandomState or None, default=None
    verbose : int, default=0
        Whether to show a progress bar.

    Attributes
    ----------
    n_iter_ : int
        The number of rounds. `transform` takes new rows through the same ones.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from fastml.impute import ProximityImputer
    >>> X = [[0, 10]] * 5 + [[1, 20]] * 5
    >>> ProximityImputer(random_state=0).fit(X).transform([[1, None], [None, 10]]).tolist()
    [[1.0, 20.0], [0.0, 10.0]]
    """

    _parameter_constraints: ClassVar = {
        **{name: TREE_CONSTRAINTS[name] for name in ("max_features", "categorical_features", "random_state")},
        **{name: [Interval(Integral, 1, None, closed="left")] for name in ("n_estimators", "max_iter")},
        "tol": [Interval(Real, 0, None, closed="left")],
        "min_samples_leaf": [Interval(Integral, 1, None, closed="left"), StrOptions({"auto"})],
        "skip_complete": ["boolean"],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
    }
    _takes_infinities, _finds_all_categories = False, True
    n_estimators: int
    max_iter: int
    tol: float
    min_samples_leaf: Any
    n_jobs: int | None
    _kinds: list[str]
    _groves: dict[int, list[Grove]]  # Per column and round.

    def __init__(
        self,
        n_estimators: int = 16,
        *,
        max_iter: int = 4,
        tol: float = 1e-3,
        max_features: float | str | None = 1.0,
        min_samples_leaf: int | str = "auto",
        skip_complete: bool = False,
        categorical_features: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Grow the forest.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            NaN, None and null are missing values. A column of nothing else gets zeros, or if it is
            of text or categories stays empty.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Labels or numbers, of which the first output is used. The trees then separate those too, so
            that rows are near in what matters for y. No row's own y enters its values, so none leaks
            into a pipeline's next step.

        Returns
        -------
        self
        """
        _refuse_sparse(X)
        with self._refitting_in_steps(X, y) as (draft, progress):
            table, draft._categories = read_training_table(draft, X, draft.categorical_features)
            table, draft._kinds = np.array(table, np.float64, order="F"), list(map(kind_of, columns_in(X)))
            guide = None if y is None else _guide_from(read_targets(self, y, len(table), numeric=False))
            draft._iterate(table, guide, progress)
        return self

    def _iterate(self: Any, table: NDArray[np.float64], guide: Guide | None, progress: Progress) -> None:
        n_categories, n_threads, is_missing = count_categories(self), thread_count(self.n_jobs), np.isnan(table)
        known = [values[~gaps] for values, gaps in zip(table.T, is_missing.T, strict=True)]
        self._starts = np.array(list(map(_start_of, known, n_categories >= 0, self._kinds)))
        np.copyto(table, np.nan_to_num(self._starts), where=is_missing)
        n_gaps, auto_leaf = is_missing.sum(axis=0), max(_SMALLEST_LEAF, len(table) // _MOST_LEAVES)
        varying = [
            j
            for j in np.argsort(n_gaps, kind="stable").tolist()
            if len(known) > 1 and len(known[j]) and np.ptp(known[j] / 2)
        ]
        random = check_random_state(self.random_state)
        growth = Growth(
            n_categories,
            max_features=count_features(self.max_features, max(len(known) - 1, 1)),
            min_samples_leaf=auto_leaf if self.min_samples_leaf == "auto" else self.min_samples_leaf,
            n_threads=n_threads,
        )

        incomplete, last = [j for j in varying if n_gaps[j]], np.inf
        complete = [j for j in varying if not (n_gaps[j] or self.skip_complete)]
        report = progress.start(self.max_iter, "round", ProximityImputer._own_groves, "change")
        n_grown, n_groves = 0, self.max_iter * len(incomplete) + len(complete)

        def grow(column: int) -> Grove:
            nonlocal n_grown
            if report:
                report(is_step=False, share=n_grown / n_groves)
            n_grown, rows = n_grown + 1, np.flatnonzero(~is_missing[:, column])
            own_guide = guide and Guide(guide.numbers[rows], guide.classes[rows])
            seeds = random.randint(MAX_SEED, size=self.n_estimators).tolist()
            return grow_grove(table.T.take(rows, axis=1).T, column, own_guide, seeds, growth)

        self._groves, estimates = {column: [] for column in incomplete}, dict.fromkeys(incomplete)
        for self.n_iter_ in range(1, self.max_iter + 1):  # noqa: B020
            change = 0.0
            for column in incomplete:
                grove, rows = grow(column), np.flatnonzero(is_missing[:, column])
                n_parts = min(n_threads, len(rows) // ROWS_WORTH_A_THREAD + 1)
                estimates[column], values = grove.refill(table[rows], estimates[column], n_parts)
                change += _change_in(values, table[rows, column], known[column], n_categories[column] >= 0)
                table[rows, column] = values
                self._groves[column].append(grove)
            change /= max(n_gaps[incomplete].sum(), 1)
            is_done = change <= self.tol or change > _LEAST_PROGRESS * last
            if report:
                is_done |= report(is_last=is_done, share=n_grown / (n_groves or 1), loss=change)
            if is_done:
                break
            last = change
        n_groves = n_grown + len(complete)
        self._groves |= {column: [grow(column)] for column in complete}

    def _own_groves(self, _state: None) -> None:
        """Part a shallow copy from the lists that the fit goes on filling."""
        self._groves = {column: list(groves) for column, groves in self._groves.items()}

    def transform(self, X: Any) -> Any:
        """Return a copy of X with its gaps filled. Categories that the fit never saw stay as they are."""
        check_is_fitted(self, "_groves")
        _refuse_sparse(X)
        table, n_threads = np.array(read_table(self, X, self._categories)[0], np.float64), thread_count(self.n_jobs)
        is_missing = np.isnan(table)
        gaps = [np.flatnonzero(column) for column in (is_missing & ~np.isnan(self._starts)).T]
        np.copyto(table, np.nan_to_num(self._starts), where=is_missing)
        estimates = dict.fromkeys(column for column in self._groves if len(gaps[column]))
        for done in range(max(self.n_iter_, _FEWEST_PASSES)):
            for column, earlier in estimates.items():
                grove, rows = self._groves[column][min(done, len(self._groves[column]) - 1)], gaps[column]
                estimates[column], table[rows, column] = grove.refill(table[rows], earlier, n_threads)
        filled = with_gaps_filled(X, table, gaps, self._categories, self._kinds)
        # scikit-learn would turn another library's frame into one of objects.
        return nw.from_native(filled).to_pandas() if is_frame(X) and wants_pandas(self) else filled

    def _plain_state(self) -> dict[str, Any]:
        state = super()._plain_state()
        if "_groves" in state:
            state["_groves"] = {j: [grove.packed() for grove in groves] for j, groves in self._groves.items()}
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if "_groves" in state:
            counts, saved = count_categories(self), state["_groves"]
            self._groves = {j: [Grove.unpacked(packed, counts) for packed in groves] for j, groves in saved.items()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags


def _refuse_sparse(X: Any) -> None:
    if scipy.sparse.issparse(X):
        raise TypeError("Sparse input is not supported: pass X.toarray().")


def _start_of(known: NDArray[np.float64], is_categorical: bool, kind: str) -> float:
    if not len(known):
        return 0.0 if kind in NUMBERS else np.nan
    return float(np.bincount(known.astype(np.intp)).argmax() if is_categorical else 2 * np.median(known / 2))


def _change_in(new: NDArray[Any], old: NDArray[Any], known: NDArray[Any], is_categorical: bool) -> float:
    if is_categorical:
        return float(np.count_nonzero(new != old))
    unit = np.abs(known).max()
    return float(np.square(new / unit - old / unit).sum() / (known / unit).var())


def _guide_from(y: NDArray[Any]) -> Guide | None:
    """Numbers count by their ranks, and only the commonest classes are told apart."""
    y = y.reshape(len(y), -1)[:, :1]
    if y.dtype.kind == "O" and not isinstance(y[0, 0], str):
        y = y.astype(np.float64)
    labels = np.unique(y[:, 0], return_inverse=True)[1] if y.dtype.kind in "iuf" else encode_labels(y)[0][:, 0]
    if len(counts := np.bincount(labels)) == 1:
        return None
    if y.dtype.kind in "iuf" and (len(counts) <= 2 or len(counts) > 20):
        shares = (counts.cumsum() - counts / 2)[labels] / len(y)
        numbers, classes = shares[:, None], (shares * _GUIDING_CLASSES).astype(np.intp)
    else:
        classes = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), _GUIDING_CLASSES - 1)[labels]
        numbers = np.eye(_GUIDING_CLASSES)[classes, : len(counts) - (len(counts) == 2)]
    numbers = numbers - numbers.mean(axis=0)
    return Guide(numbers / np.sqrt(numbers.var(axis=0).sum()), classes)
