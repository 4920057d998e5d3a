"""Where the steps of a long fit go: to the bar of `verbose`, and to scikit-learn's callbacks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from fastml._base.estimator import Cache, Estimator, shallow_copy
from fastml._core.reports import Loss, Report
from fastml._sklearn_callbacks import FitTasks, WithCallbacks, undone_on_error

if TYPE_CHECKING:
    from fastml._base.bar import Bar

type Keep = Callable[[Any, Any], object]  # Makes a shallow copy of the draft a fitted model, from a step's state.


class Progress:
    """One fit's listeners. Leaving the context closes the bar."""

    def __init__(self, draft: Any = None, *, shows_bar: bool = False, tasks: FitTasks | None = None) -> None:
        self._draft, self._shows_bar, self._tasks = draft, shows_bar, tasks
        self._bar: Bar | None = None
        self.n_done, self._counts_steps, self.is_stopped = 0, True, False

    def start(self, n_steps: int, step_name: str, keep: Keep | None = None, loss_name: str = "loss") -> Report | None:
        """Announce the most steps that there can be, and return what hears of them.

        Without `keep` there is no model before the end, so callbacks get none and cannot stop the fit.
        """
        if not (self._shows_bar or self._tasks):
            return None
        self._n_steps, self._keep = n_steps, keep
        if self._tasks:
            self._tasks.begin(n_steps, step_name)
        if self._shows_bar and sys.stderr:
            from fastml._base.bar import Bar

            self._bar = Bar(type(self._draft).__name__, n_steps, loss_name)
        return self._report

    def _report(
        self,
        *,
        is_step: bool = True,
        is_last: bool = False,
        share: float | None = None,
        loss: Loss = None,
        state: Any = None,
    ) -> bool:
        if is_step:
            self.n_done += 1
        self._counts_steps &= share is None
        if self._bar:
            self._bar.show(self.n_done, self.n_done / (self._n_steps or 1) if self._counts_steps else share or 0, loss)
        if is_step and self._tasks:
            model = self._keep and functools.partial(self._model_at, self._keep, state)
            self.is_stopped |= self._tasks.end_step(model) and model is not None
            if not (is_last or self.is_stopped or self.n_done == self._n_steps):
                self._tasks.begin_step(model)
        return self.is_stopped

    def _model_at(self, keep: Keep, state: Any) -> Any:
        model = shallow_copy(self._draft, _cache=Cache())
        keep(model, state() if callable(state) else state)
        return model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._bar:
            self._bar.close(is_complete=error_type is None)


UNWATCHED = Progress()


class Reporting(WithCallbacks, Estimator):
    """An estimator whose fit can be long. It has `verbose` and `set_callbacks`."""

    verbose: int

    @contextlib.contextmanager
    def _refitting_in_steps(self, X: Any, y: Any = None, **metadata: Any) -> Iterator[tuple[Self, Progress]]:
        """As `_refitting`, and also yield the fit's progress. Callbacks get the arguments."""
        if not self._has_callbacks():
            with self._refitting() as draft, Progress(draft, shows_bar=bool(self.verbose)) as progress:
                yield draft, progress
            return
        with (
            undone_on_error(self),
            FitTasks(self, X, y, metadata).running() as tasks,
            self._refitting() as draft,
            Progress(draft, shows_bar=bool(self.verbose), tasks=tasks) as progress,
        ):
            yield draft, progress

    def get_metadata_routing(self) -> Any:
        """Return the metadata that this estimator requests, and how it passes that on."""
        return self._with_routes_to_callbacks(self._own_routing())

    def _own_routing(self) -> Any:
        return Estimator.get_metadata_routing(self)

    def _plain_state(self) -> dict[str, Any]:
        return self._with_plain_callbacks(super()._plain_state())

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._restore_callbacks()

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Some of these estimators had no `verbose` at first."""
        return super()._migrate(state, version) | {"verbose": state.get("verbose", 0)}
