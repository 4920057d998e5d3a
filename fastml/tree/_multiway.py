"""Quinlan's trees, and the scores by which they choose."""

import math
from abc import abstractmethod
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import Bunch, Tags, column_or_1d

from fastml._base.tables import read_table
from fastml._base.tree_docs import with_tree_docs
from fastml._base.tree_models import TREE_CONSTRAINTS, Training, TreeClassifier
from fastml._engines.multiway.growing import grow_tree, score_table
from fastml._engines.multiway.pruning import prune_with_gaps
from fastml._engines.multiway.sharing import Sharer
from fastml._engines.multiway.state import Policy
from fastml._engines.trees.error_pruning import prune_pessimistically
from fastml._engines.trees.problem import Matrix, Problem
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, StrOptions, validates_parameters
from fastml.tree._single import SingleTree

_CONSTRAINTS = {name: TREE_CONSTRAINTS[name] for name in ("max_depth", "categorical_features")} | {
    "min_gain": [Interval(Real, 0, None, closed="left")],
    "class_weight": [dict, StrOptions({"balanced"}), None],
}
_PARAMETERS = {
    "min_gain": ("float", "The least information gain, in bits per row of the node, that a split needs."),
    "min_samples_split": ("int", "The fewest rows that a node needs to be split."),
    "min_weight_fraction_leaf": ("float", "The share of the total weight that two branches of a split must reach."),
    "min_samples_leaf": (
        "float",
        "The weight that at least two branches of a split must reach. Weights count as rows, after\n"
        "being scaled up to a mean of 1 if theirs is less. If X has gaps, it is at least half their mean.",
    ),
    "confidence": (
        "float or None",
        "Pruning expects each leaf to err at the rate under which as few training errors as it has would have\n"
        "this probability. Lower values prune more, and None doesn't prune.",
    ),
    "threshold_penalty": (
        "bool",
        "Take log2(the number of possible thresholds) / (the node's weight) off a numeric column's gain, and\n"
        "keep thresholds away from the ends, as C4.5's last release does. Without it, numbers\n"
        "beat categories by chance.",
    ),
    "class_weight": (
        'dict, "balanced" or None',
        'Factors on the weights, as `{label: factor}`. "balanced" gives all classes the same weight.',
    ),
    "categorical_features": (
        'array-like of int, str or bool, "from_dtype" or None',
        "Numeric columns to treat as categories, by index, name or mask. Text that isn't all numbers, and\n"
        "a data frame's category and boolean columns, always are.",
    ),
}
_ROWS_FOR_WHOLE_FRAGMENTS, _LARGEST_FRAGMENT = 2**18, 0.25
_MANY_CATEGORIES = 0.3  # Of the rows.


class MultiwayTree(TreeClassifier, SingleTree):
    """Base of the trees that give each category a branch."""

    criterion, monotonic_cst, _finds_all_categories = "entropy", None, True
    min_gain: float

    @abstractmethod
    def _policy(self, problem: Problem, mean_weight: float) -> Policy:
        """`mean_weight` is in rows."""

    def _finish(self, case_weight: float) -> None:
        pass

    @validates_parameters
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Grow the tree.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers and text. NaN, None and null are missing values.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative. Rows of weight zero have no effect.
        X_val, y_val, sample_weight_val : like the first three, default=None
            Validation rows. A split is then kept only if it lowers the number of mistakes there, or
            the squared error of the probabilities.

        Returns
        -------
        self
        """
        with self._refitting() as draft:
            training = draft._read_dense_training(X, y, sample_weight)
            problem, validation = training.problem, draft._read_any_validation(X_val, y_val, sample_weight_val)
            mean_weight = 1.0 if training.weights is None else training.weights.mean()
            case_weight = min(mean_weight, 1.0)
            policy = draft._policy(problem, mean_weight / case_weight)
            policy.max_depth = min(draft.max_depth or problem.n_rows, problem.n_rows)
            policy.min_gain, policy.case_weight = self.min_gain * math.log(2), case_weight / problem.weight_unit
            policy.min_weight *= policy.case_weight
            policy.least_fragment *= policy.case_weight
            draft._keep_tree(grow_tree(problem, policy, self._n_threads()), validation)
            draft._finish(case_weight)
        return self

    def _read_dense_training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        if scipy.sparse.issparse(X):
            raise TypeError("Sparse input is not supported: pass the categories themselves, or X.toarray().")
        return self._read_training(X, y, sample_weight)

    @property
    def tree_(self) -> Any:
        raise AttributeError("tree_ cannot express a multiway tree. Use fastml.tree's export_text or plot_tree.")

    def _accept_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return super()._accept_targets(y if y.ndim == 1 else column_or_1d(y, warn=True))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = tags.classifier_tags.multi_label = False
        return tags


@with_tree_docs("", _PARAMETERS)
class ID3Classifier(MultiwayTree):
    """ID3 (Quinlan, 1986): split on the column of highest information gain, with a branch per category.

    A categorical column is used at most once on a path. A numeric column is cut in two at the threshold of
    highest gain, and can be cut again below. Missing values get a branch of their own, which categories that
    the node never saw also take. Without such a branch, these categories get the node's own prediction,
    and a missing number goes to the heavier side. Of equally good columns, the first wins.

    Examples
    --------
    >>> from fastml.tree import ID3Classifier
    >>> model = ID3Classifier().fit([["red"], ["green"], ["blue"], ["blue"]], ["stop", "go", "look", "look"])
    >>> model.get_depth(), model.get_n_leaves()
    (1, 3)
    """

    _parameter_constraints: ClassVar = _CONSTRAINTS | {
        "min_samples_split": [Interval(Integral, 2, None, closed="left")],
        "min_weight_fraction_leaf": TREE_CONSTRAINTS["min_weight_fraction_leaf"],
    }

    def __init__(
        self,
        *,
        min_gain: float = 0.0,
        max_depth: int | None = None,
        min_samples_split: int = 2,
        min_weight_fraction_leaf: float = 0.0,
        class_weight: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _policy(self, problem: Problem, mean_weight: float) -> Policy:
        min_weight = self.min_weight_fraction_leaf * problem.n_rows * mean_weight
        return Policy(min_samples_split=min(self.min_samples_split, problem.n_rows + 1), min_weight=min_weight)


@with_tree_docs("", _PARAMETERS)
class C45Classifier(MultiwayTree):
    """C4.5 (Quinlan, 1993): split on the highest gain ratio among splits of at least average gain, then prune.

    Categories get a branch each, and numbers a threshold. A row whose value is missing, or is a category that
    the fit never saw, goes down all branches in proportion to their weights, both in `fit` and in `predict`.
    A category that only this node never saw gets the node's own prediction. Pruning replaces subtrees
    by leaves, and doesn't raise them. Of equally good columns, the first wins.

    Examples
    --------
    >>> from fastml.tree import C45Classifier
    >>> model = C45Classifier().fit([["red"]] * 6 + [["green"]] * 2, ["stop"] * 6 + ["go"] * 2)
    >>> model.predict_proba([["green"], [None]]).tolist()
    [[1.0, 0.0], [0.25, 0.75]]
    """

    _parameter_constraints: ClassVar = _CONSTRAINTS | {
        "confidence": [Interval(Real, 0, 1, closed="right"), None],
        "min_samples_leaf": [Interval(Real, 0, None, closed="neither")],
        "threshold_penalty": ["boolean"],
    }
    confidence: float | None
    min_samples_leaf: float
    threshold_penalty: bool

    def __init__(
        self,
        *,
        confidence: float | None = 0.25,
        min_samples_leaf: float = 2,
        min_gain: float = 0.0,
        max_depth: int | None = None,
        threshold_penalty: bool = True,
        class_weight: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _policy(self, problem: Problem, mean_weight: float) -> Policy:
        n_rows, least = problem.n_rows, self.min_samples_leaf
        if least < mean_weight / 2 and np.isnan(problem.X).any():
            least = mean_weight / 2  # Or shares of heavy rows alone would grow far more leaves than there are rows.
        return Policy(
            uses_ratio=True,
            shares_missing=True,
            charges_thresholds=bool(self.threshold_penalty),
            min_weight=least,
            least_fragment=mean_weight * min((n_rows / _ROWS_FOR_WHOLE_FRAGMENTS) ** 2, _LARGEST_FRAGMENT),
            many_categories=int(min(max(_MANY_CATEGORIES * n_rows * mean_weight, 10), n_rows)),
        )

    def _finish(self, case_weight: float) -> None:
        if self.confidence is not None:
            self._replace_tree(prune_pessimistically(self._tree, self.confidence, case_weight))

    def _sharer(self) -> Sharer:
        if "sharer" not in self._cache:
            self._cache["sharer"] = Sharer(self._tree)
        return self._cache["sharer"]

    def _mean_values(self, X: Any) -> NDArray[np.float64]:
        predictor, (X, has_missing) = self._predictor(), read_table(self, X, self._categories)
        # The sharer gives whole rows the same values, but slowly. Where they are few, that beats picking them out.
        if has_missing and _has_gap(_dense(X)[:: X.shape[0] // 256 + 1]).mean() > 0.25:
            return self._sharer().mean_values(X, self._n_threads())
        means = predictor.sum_values(X, has_missing, self._n_threads())
        if has_missing:
            rows = np.flatnonzero(_has_gap(X))
            means[rows] = self._sharer().mean_values(X[rows], self._n_threads())
        return means

    def _pruned(self, X: Matrix, has_missing: bool, y: NDArray[Any], weights: NDArray[Any]) -> Tree:
        if not has_missing:
            return super()._pruned(X, has_missing, y, weights)
        return prune_with_gaps(self._sharer(), _dense(X), y, weights, self._n_threads())

    def _tally(self, X: Matrix, has_missing: bool, labels: NDArray[Any], weights: NDArray[Any]) -> NDArray[np.float64]:
        if not has_missing:
            return super()._tally(X, has_missing, labels, weights)
        tallies = np.zeros((len(self._tree.nodes), self.n_classes_))
        self._sharer().tally(_dense(X), labels, weights, tallies)
        return tallies


def _has_gap(X: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isnan(X).any(axis=1)


def _dense(X: Matrix) -> NDArray[Any]:
    if scipy.sparse.issparse(X):
        raise TypeError("Sparse input with missing values is not supported.")
    return X


def split_scores(X: Any, y: Any, sample_weight: Any = None, *, categorical_features: Any = None) -> Bunch:
    """Return how well a split on each column alone would separate the classes.

    Columns are read as `ID3Classifier` reads them. Each category is a branch, and a numeric column is cut at its
    best threshold. As in C4.5, only rows that have a value add to a gain, and the others count as a branch in
    the split's own entropy.

    Parameters
    ----------
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
        Class labels.
    sample_weight : array-like of shape (n_samples,), default=None
    categorical_features : array-like of int, str or bool, default=None
        Numeric columns to treat as categories, by index, name or mask.

    Returns
    -------
    Bunch of arrays of shape (n_features,)
        information_gain
            The fall in entropy, in bits.
        gain_ratio
            That over the entropy of the branches' sizes, or 0 for a constant column.
        gini
            The Gini impurity that is left, as a weighted mean over the branches. Lower is better.
        feature_names
            The columns' names, or x0, x1 and so on.

    Examples
    --------
    >>> from fastml.tree import split_scores
    >>> split_scores([["a", 1], ["a", 2], ["b", 1], ["b", 2]], [0, 0, 1, 1]).information_gain.round(9).tolist()
    [1.0, 0.0]
    """
    reader = ID3Classifier(categorical_features=categorical_features)
    reader._validate_params()
    problem = reader._read_dense_training(X, y, sample_weight).problem
    (gains, sizes, _), (gini_gains, _, gini) = score_table(problem, reader._n_threads())
    return Bunch(
        information_gain=gains / math.log(2),
        gain_ratio=np.divide(gains, sizes, out=np.zeros_like(gains), where=sizes > 0),
        gini=np.maximum(gini - gini_gains, 0),
        feature_names=getattr(reader, "feature_names_in_", np.array([f"x{i}" for i in range(len(gains))], object)),
    )
