"""A fit as scikit-learn's callbacks see it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from sklearn.callback import CallbackSupportMixin
from sklearn.callback._callback_support import callback_management_context
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from sklearn.utils.metadata_routing import _routing_enabled as is_routing_enabled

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
