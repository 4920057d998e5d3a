"""An estimator's declared state."""

from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator

from fastml.io._rules import Rule, Sizes, array, labels, of_type, record, require, size

INPUT = {"n_features_in_": size("features"), "feature_names_in_?": array("features", "OU")}
CLASSES = {"classes_": labels("classes")}
ESTIMATOR = of_type(BaseEstimator)


def fitted_estimator(names: tuple[str, ...] | None) -> Rule:
    """For one of the classes named, or of any. It has passed its own schema already."""

    def check(value: Any, sizes: Sizes) -> None:
        ESTIMATOR(value, sizes)
        require(names is None or type(value).__name__ in names, "is the wrong kind of estimator")
        require(any(name.endswith("_") for name in vars(value)), "is not fitted")

    return check


class Schema:
    """`fields` are checked before the estimator is made. `relations` then check it as a whole."""

    def __init__(
        self, fields: dict[str, Rule], *relations: Callable[[Any], Any], checks_parameters: bool = True
    ) -> None:
        self.attributes = {name.rstrip("?") for name in fields}
        self._rule, self._relations, self._checks_parameters = record(fields), relations, checks_parameters

    def check(self, fitted: dict[str, Any], passed: set[Any]) -> None:
        """`passed` is for `once`."""
        self._rule(fitted, {"passed": passed})

    def check_model(self, model: Any) -> None:
        if self._checks_parameters:
            model._validate_params()
        for relation in self._relations:
            relation(model)
