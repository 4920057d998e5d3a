"""scikit-learn's private names and structures. Only `_sklearn_search` knows more."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import sklearn.tree._tree
from numpy.typing import NDArray
from sklearn.base import _fit_context
from sklearn.callback import CallbackSupportMixin
from sklearn.callback._callback_support import callback_management_context
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.neighbors._base import KNeighborsMixin, RadiusNeighborsMixin
from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._available_if import _AvailableIfDescriptor, available_if
from sklearn.utils._param_validation import HasMethods, Interval, Options, RealNotInt, StrOptions
from sklearn.utils._set_output import _get_output_config
from sklearn.utils._sparse import _align_api_if_sparse as as_configured_sparse
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from sklearn.utils.metadata_routing import _raise_for_params as refuse_unrouted
from sklearn.utils.metadata_routing import _routing_enabled as is_routing_enabled
from sklearn.utils.metadata_routing import _RoutingNotSupportedMixin as WithoutRouting
from sklearn.utils.validation import _check_categorical_features as resolve_categorical_features
from sklearn.utils.validation import _check_method_params as take_parameter_rows
from sklearn.utils.validation import _check_monotonic_cst as check_monotonic_constraints
from sklearn.utils.validation import _check_sample_weight as check_sample_weight

from fastml._engines.trees.statistics import family, node_depths, node_table
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT, Tree, float32_thresholds

__all__ = [
    "HasMethods",
    "Interval",
    "KNeighborsMixin",
    "Options",
    "RadiusNeighborsMixin",
    "RealNotInt",
    "StrOptions",
    "WithoutRouting",
    "as_configured_sparse",
    "check_monotonic_constraints",
    "check_sample_weight",
    "is_routing_enabled",
    "refuse_unrouted",
    "resolve_categorical_features",
    "take_parameter_rows",
    "take_rows",
]

validates_parameters = _fit_context(prefer_skip_nested_validation=True)
validates_own_parameters = _fit_context(prefer_skip_nested_validation=False)  # Inner estimators then check theirs.

_CATEGORICAL_SPLITS = (
    "cannot express this tree's categorical splits, so tools that read it would "
    "show or explain another model. Encode the columns as numbers to use those tools."
)
_NODE_DTYPE = sklearn.tree._tree.NODE_DTYPE


class _LacksFormatError(ValueError, AttributeError):
    """`dir`, and so a notebook's display, tries every property of a model, and forgives only an AttributeError."""


def _read_only(name: str) -> property:
    def get(self: TreeCopy) -> NDArray[Any]:
        array = getattr(super(TreeCopy, self), name)
        array.flags.writeable = False
        return array

    return property(get)


def _numeric_only(name: str, getter: property | None = None) -> property:
    def get(self: TreeCopy) -> Any:
        if self.has_categorical_splits:
            raise ValueError(f"tree_.{name} {_CATEGORICAL_SPLITS}")
        if self.needs_float64:
            warnings.warn(
                "This tree splits between values that float32 cannot tell apart. Its thresholds are right, but "
                "tools that cast X to float32 (shap, tree_.apply) will misroute such rows. Subtracting an "
                "offset from columns far from zero avoids this.",
                stacklevel=2,
            )
        return getter.__get__(self) if getter else getattr(super(TreeCopy, self), name)

    return property(get)


class TreeCopy(sklearn.tree._tree.Tree):
    """A fastml tree in scikit-learn's structure. It is read-only, as edits would not reach the model."""

    has_categorical_splits = needs_float64 = False

    children_left = _read_only("children_left")
    children_right = _read_only("children_right")
    feature = _read_only("feature")
    value = _read_only("value")
    missing_go_to_left = _read_only("missing_go_to_left")
    threshold = _numeric_only("threshold", _read_only("threshold"))
    apply = _numeric_only("apply")
    predict = _numeric_only("predict")
    decision_path = _numeric_only("decision_path")


def to_sklearn_tree(tree: Tree, n_classes: list[int], n_categories: NDArray[np.intp]) -> TreeCopy:
    """Copy a tree. `n_classes` is 1 for each regression output; `n_categories` is -1 for numbers."""
    table, (inner, left, right) = node_table(tree), family(tree)
    tests = tree.nodes["test"][inner]
    is_categorical = tests & IS_CATEGORICAL != 0
    nodes = np.zeros(len(tree.nodes), _NODE_DTYPE)
    for field, at_leaves, at_splits in (
        ("left_child", sklearn.tree._tree.TREE_LEAF, left),
        ("right_child", sklearn.tree._tree.TREE_LEAF, right),
        ("feature", sklearn.tree._tree.TREE_UNDEFINED, tests & FEATURE_MASK),
        ("threshold", sklearn.tree._tree.TREE_UNDEFINED, float32_thresholds(tree)[inner]),
        ("missing_go_to_left", False, tests & MISSING_GOES_LEFT != 0),
        ("split_kind", -1, is_categorical),
    ):
        nodes[field] = at_leaves
        nodes[field][inner] = at_splits
    nodes["impurity"], nodes["n_node_samples"] = table.impurities, table.counts
    nodes["weighted_n_node_samples"] = table.weights
    values = np.zeros((len(nodes), len(n_classes), max(n_classes)))
    values[:, np.arange(max(n_classes)) < np.c_[n_classes]] = table.values

    copy = TreeCopy(len(n_categories), np.array(n_classes, np.intp), len(n_classes), n_categories)
    copy.__setstate__(
        {"max_depth": node_depths(tree).max(), "node_count": len(nodes), "nodes": nodes, "values": values}
    )
    copy.has_categorical_splits, copy.needs_float64 = bool(is_categorical.any()), tree.needs_float64
    return copy


def to_histogram_predictor(tree: Tree) -> SimpleNamespace:
    """Copy a tree as `nodes` with the leading fields of scikit-learn's, which shap reads by position."""
    table, nodes, indices = node_table(tree), tree.nodes, np.arange(len(tree.nodes))
    if (nodes["test"] & IS_CATEGORICAL).any():
        raise _LacksFormatError(f"scikit-learn's node format {_CATEGORICAL_SPLITS}")
    is_split, weighted = ~tree.is_leaf, table.impurities * table.weights
    left, right = is_split * (indices + 1), is_split * (indices + nodes["skip"])
    fields = {
        "value": table.values[:, 0],
        "count": table.counts,
        "feature_idx": nodes["test"] & FEATURE_MASK,
        "num_threshold": np.where(is_split, nodes["threshold"], 0),
        "missing_go_to_left": nodes["test"] & MISSING_GOES_LEFT != 0,
        "left": left,
        "right": right,
        "gain": np.where(is_split, weighted - weighted[left] - weighted[right], -1),
        "depth": node_depths(tree),
        "is_leaf": ~is_split,
    }
    dtype = [(name, field.dtype) for name, field in fields.items()]
    copy = np.asarray(np.rec.fromarrays(list(fields.values()), dtype))
    return SimpleNamespace(nodes=copy, get_max_depth=copy["depth"].max, get_n_leaf_nodes=copy["is_leaf"].sum)


def constant_regressor(value: float, quantile: float | None) -> DummyRegressor:
    """Dress up a mean or a quantile as the estimator that shap expects of `init_`."""
    dummy = DummyRegressor(strategy="mean" if quantile is None else "quantile", quantile=quantile)
    vars(dummy).update(constant_=np.array([[value]]), n_outputs_=1)
    return dummy


def constant_classifier(shares: NDArray[np.float64]) -> DummyClassifier:
    dummy, classes = DummyClassifier(strategy="prior"), np.arange(len(shares), dtype=np.float64)
    vars(dummy).update(class_prior_=shares, classes_=classes, n_classes_=len(shares), n_outputs_=1)
    vars(dummy).update(sparse_output_=False, _strategy="prior")
    return dummy


def function_of_method(method: Any) -> Callable[..., Any] | None:
    """Take a class's own attribute, which may be under `available_if`."""
    return method.fn if isinstance(method, _AvailableIfDescriptor) else method if inspect.isfunction(method) else None


def method_like(method: Any, function: Callable[..., Any]) -> Any:
    """Return the function, available whenever that method is."""
    return available_if(method.check)(function) if isinstance(method, _AvailableIfDescriptor) else function


def wants_pandas(transformer: Any) -> bool:
    return _get_output_config("transform", transformer)["dense"] == "pandas"


_CALLBACKS, _PARENT_TASK = "_skl_callbacks", "_parent_callback_ctx"
_WHILE_FITTING = "_callback_fit_ctx", "_skl_callbacks_to_teardown"
CALLBACK_ATTRIBUTES = _CALLBACKS, _PARENT_TASK, *_WHILE_FITTING


@contextlib.contextmanager
def undone_on_error(estimator: Any) -> Iterator[None]:
    """Callbacks must get the estimator itself, and not a draft, so under them a failed fit is taken back."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


class WithCallbacks(CallbackSupportMixin):
    """scikit-learn's `set_callbacks`, and what an estimator needs to know of how that stores them."""

    def _has_callbacks(self) -> bool:
        return _CALLBACKS in vars(self)

    def _with_routes_to_callbacks(self, routing: Any) -> Any:
        if not self._has_callbacks():
            return routing
        is_router = isinstance(routing, MetadataRouter)
        return self._add_callback_routing(routing if is_router else MetadataRouter(self).add_self_request(routing))

    def _callback_metadata(self, metadata: dict[str, Any]) -> Any:
        """Return each hook's part of the arguments of `fit`. With routing, those that nobody takes are refused."""
        if not is_routing_enabled():
            return self._get_manual_callback_params(metadata.get("sample_weight"))
        given = {name: value for name, value in metadata.items() if value is not None}
        return process_routing(CallbackSupportMixin.get_metadata_routing(self), "fit", **given)["callback"]

    def _with_plain_callbacks(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the state with the callbacks as a list, and without the tasks of a fit that is running."""
        for name in (_PARENT_TASK, *_WHILE_FITTING):
            state.pop(name, None)
        return state | {_CALLBACKS: list(state[_CALLBACKS])} if _CALLBACKS in state else state

    def _restore_callbacks(self) -> None:
        self._set_callbacks(vars(self).get(_CALLBACKS))


class FitTasks:
    """A fit as callbacks see it: one task, with a subtask for each step. A `model` is made only if a hook takes it."""

    def __init__(self, estimator: Any, X: Any, y: Any, metadata: dict[str, Any]) -> None:
        self._estimator, self._arguments = estimator, {"estimator": estimator, "X": X, "y": y}
        self._metadata = estimator._callback_metadata(metadata)
        self._fit: Any = None
        self._step: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """The estimator may take over a draft's attributes inside this."""
        with callback_management_context(self._estimator):
            yield self
            if self._fit is None:
                self.begin(0, "")
            vars(self._estimator).update(self._while_fitting)
            if self._step is not None:  # It was begun, but had no result.
                self._step.call_on_fit_task_end(estimator=self._estimator)
            self._call(self._fit, "on_fit_task_end", {})

    def begin(self, n_steps: int, step_name: str) -> None:
        self._fit, self._step_name = self._estimator._init_callback_context(max_subtasks=n_steps), step_name
        self._while_fitting = {name: getattr(self._estimator, name) for name in _WHILE_FITTING}
        self._call(self._fit, "on_fit_task_begin", None)
        if n_steps:
            self.begin_step(None)

    def begin_step(self, model: Callable[[], Any] | None) -> None:
        self._step = self._fit.subcontext(self._step_name)
        self._call(self._step, "on_fit_task_begin", _attributes_of(model))

    def end_step(self, model: Callable[[], Any] | None) -> bool:
        """Return whether a callback asks to stop."""
        if self._step is None:
            self.begin_step(None)
        step, self._step = self._step, None
        return self._call(step, "on_fit_task_end", _attributes_of(model))

    def _call(self, task: Any, hook: str, attributes: Any) -> Any:
        call = getattr(task, f"call_{hook}")
        return call(**self._arguments, metadata=self._metadata[hook], reconstruction_attributes=attributes)


def _attributes_of(model: Callable[[], Any] | None) -> Any:
    """scikit-learn sets these on a copy of the estimator. Replacing all leaves nothing of an earlier fit."""
    return model and (lambda: {"__dict__": vars(model())})
