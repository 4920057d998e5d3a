"""Forests that classify, and the ways in which their trees vote."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import accuracy_score

from fastml._base.targets import Weights, number_labels
from fastml._base.tree_models import CLASSIFIER_CRITERIA, Training, TreeClassifier
from fastml._engines.forests.out_of_bag import out_of_bag_means
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import by_row
from fastml._engines.trees.sampling import balancing_weights
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import StrOptions
from fastml.ensemble._forest_base import FOREST_CONSTRAINTS, BaseForest

_VOTING = ("soft", "hard", "weighted", "veto")


class ForestClassifier(TreeClassifier, BaseForest):
    """Base of the forests that classify."""

    _parameter_constraints: ClassVar = FOREST_CONSTRAINTS | {
        "criterion": CLASSIFIER_CRITERIA,
        "class_weight": [StrOptions({"balanced_subsample", "balanced"}), dict, list, None],
        "voting": [StrOptions(set(_VOTING))],
    }
    _default_metric = staticmethod(accuracy_score)
    voting: str

    def _set_classes(self, classes: list[NDArray[Any]]) -> None:
        if self.oob_score and len(classes) > 1 and {len(each) for each in classes} != {2}:
            raise ValueError(
                "The type of target cannot be used to compute OOB estimates: several outputs need two classes each."
            )
        if self.voting == "weighted" and not self.bootstrap:
            raise ValueError('voting="weighted" needs bootstrap=True, as it goes by out-of-bag accuracy.')
        super()._set_classes(classes)
        self._check_voting()

    def _check_voting(self) -> None:
        if self.voting not in _VOTING:
            raise ValueError(f"voting must be one of {_VOTING}, got {self.voting!r}.")
        if self.voting == "veto" and set(self._class_counts()) != {2}:
            raise ValueError(f'voting="veto" needs two classes, but y has {self.n_classes_}.')

    def _has_targets_of(self, other: Any) -> bool:
        return super()._has_targets_of(other) and all(map(np.array_equal, self._class_lists(), other._class_lists()))

    def _balances_samples(self) -> bool:
        return self.bootstrap and self.class_weight == "balanced_subsample"

    def _balancing_weights(self, labels: NDArray[Any], weights: Weights) -> NDArray[np.float64]:
        return np.ones(len(labels)) if self._balances_samples() else balancing_weights(labels, weights)

    def _member_template(self, training: Training) -> Any:
        template = super()._member_template(training)
        # As in scikit-learn, members predict class numbers.
        template._set_classes([np.arange(count, dtype=np.float64) for count in self._class_counts()])
        return template

    def _keep_out_of_bag(self, means: NDArray[np.float64]) -> None:
        if self.voting == "weighted":  # Each row's trees have a weight of their own.
            with np.errstate(invalid="ignore"):
                means /= means.sum(axis=1, keepdims=True) / self.n_outputs_
        self.oob_decision_function_ = means if self.n_outputs_ == 1 else np.stack(self._by_output(means), axis=-1)

    def _winners(self, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        return (shares[:, 0] == 0).astype(np.intp) if self.voting == "veto" else super()._winners(shares)

    def _columns_by_output(self, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        return [values] if self.n_outputs_ == 1 else self._by_output(values)

    def _decide(self, means: NDArray[np.float64]) -> NDArray[Any]:
        return np.column_stack(list(map(self._winners, self._columns_by_output(means))))

    def _decide_alone(self, values: NDArray[np.float64]) -> NDArray[Any]:
        return np.column_stack([shares.argmax(axis=1) for shares in self._columns_by_output(values)])

    def _in_members_terms(self, y: NDArray[Any]) -> NDArray[Any]:
        return np.column_stack(list(map(number_labels, y.T, self._class_lists())))

    def _learn_from_members(self, n_kept: int, training: Training) -> None:
        if self.voting != "weighted":
            return
        X, members = by_row(training.X), []
        for member, counts in zip(self.estimators_, self._draw_counts(), strict=True):
            if not hasattr(member, "_oob_accuracy"):
                tree = member._tree.with_values(self._decide_alone(member._tree.values))
                votes = out_of_bag_means([tree], iter([counts]), X, self._category_counts(), self._n_threads())
                weights = ~np.isnan(votes[:, 0]) * (1.0 if training.sample_weight is None else training.sample_weight)
                accuracy = np.average((votes == training.y).mean(axis=1), weights=weights) if weights.any() else 0.0
                member = member._with_tree(member._tree, _oob_accuracy=float(accuracy))
            members.append(member)
        self.estimators_ = members

    @property
    def estimator_weights_(self) -> NDArray[np.float64]:
        """Each tree's out-of-bag accuracy."""
        if not all(hasattr(member, "_oob_accuracy") for member in self.estimators_):
            raise AttributeError('Only a forest that was fitted with voting="weighted" has estimator_weights_.')
        return np.array([member._oob_accuracy for member in self.estimators_])

    def _predictor_source(self) -> Any:
        return self._fitted_trees(), self.voting

    def _new_predictor(self) -> Predictor:
        self._check_voting()
        predictor = super()._new_predictor()
        if self.voting == "soft":
            return predictor
        weights = np.ones(len(predictor.trees))
        if self.voting == "weighted":
            if not hasattr(self, "estimator_weights_"):
                raise ValueError('voting="weighted" needs trees that were fitted with it. Fit again.')
            weights = self.estimator_weights_ if self.estimator_weights_.any() else weights
        return Predictor(list(map(self._ballot, predictor.trees, weights / weights.mean())), self._category_counts())

    def _ballot(self, tree: Tree, weight: float) -> Tree:
        """Return the tree with all its weight on each leaf's own winner."""
        votes = np.zeros_like(tree.values)
        np.put_along_axis(
            votes, self._decide_alone(tree.values) + np.cumsum([0, *self._class_counts()[:-1]]), weight, 1
        )
        return tree.with_values(votes)

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return state | {"voting": "soft"} if version < 2 else state
