"""What a search of one candidate at a time needs of scikit-learn's private search class."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import check_cv
from sklearn.model_selection._search import BaseSearchCV

from fastml._sklearn_callbacks import undone_on_error


class StepwiseSearch(BaseSearchCV):
    """Subclasses define `_search`, of up to `n_iter` candidates. A failed fit leaves the search as it was."""

    n_iter: int
    verbose: int
    cv_results_: dict[str, Any]
    _table: dict[str, Any]  # It becomes `cv_results_` only at the end, as workers get copies of the running search.

    def _search(self, trials: Trials) -> None:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Run the search. `params` go to the estimator, the scorer and the splitter as in `RandomizedSearchCV`."""
        with undone_on_error(self):
            BaseSearchCV.fit(self, X, y, **params)
            del self._splits, self._outcomes, self._table
        return self

    def _check_input_parameters(self, X: Any, y: Any, split_params: dict[str, Any]) -> None:
        """A splitter may shuffle anew each time that it is asked."""
        self._splits = check_cv(list(self._checked_cv_orig.split(X, y, **split_params)))

    def _format_results(self, _candidates: Any, _n_splits: int, out: list[Any], _more: Any = None) -> dict[str, Any]:
        """Leave the table empty until the end, so that failures are in it and are warned of once."""
        self._outcomes, self._table = out, {}
        return self._table

    def _run_search(self, evaluate_candidates: Callable[..., Any], *, callback_ctx: Any) -> None:
        task = callback_ctx.subcontext("search", max_subtasks=self.n_iter).call_on_fit_task_begin(estimator=self)
        trials = Trials(self, evaluate_candidates, task)
        self._search(trials)
        task.call_on_fit_task_end(estimator=self)
        outcomes = trials.outcomes()
        self._table.update(BaseSearchCV._format_results(self, trials.candidates, self.n_splits_, outcomes))


class Trials:
    """The candidates so far. scikit-learn raises if all fits of one call fail, which here is just one candidate."""

    def __init__(self, search: StepwiseSearch, evaluate: Callable[..., Any], task: Any) -> None:
        self._search, self._evaluate, self._task = search, evaluate, task
        self.is_stopped = False  # By a callback.
        self.candidates: list[dict[str, Any]] = []
        self._outcomes: list[Any] = []
        self._error: ValueError | None = None

    def score(self, parameters: dict[str, Any]) -> float:
        """Return the mean score, or NaN if any fit fails."""
        search = self._search
        task = self._task.subcontext("candidate", max_subtasks=search.n_splits_, sequential_subtasks=False)
        task.call_on_fit_task_begin(estimator=search)
        verbose, search.verbose = search.verbose, 0  # scikit-learn would announce each candidate as a whole search.
        score = self._score(parameters, task)
        search.verbose = verbose
        self.is_stopped = task.call_on_fit_task_end(estimator=search)
        return score

    def _score(self, parameters: dict[str, Any], task: Any) -> float:
        search, n_splits = self._search, self._search.n_splits_
        self.candidates.append(parameters)
        try:
            self._evaluate([parameters], cv=search._splits, callback_ctx=task)
        except ValueError as error:
            if search.error_score == "raise" or f"All the {n_splits} fits failed" not in str(error):
                raise
            self._error, self._outcomes = error, self._outcomes + [None] * n_splits
            return np.nan
        self._outcomes += (outcomes := search._outcomes[-n_splits:])
        scores = [each["test_scores"] for each in outcomes]
        if isinstance(scores[0], dict):
            scores = [each.get(search.refit, next(iter(each.values()))) for each in scores]
        return np.nan if any(each["fit_error"] for each in outcomes) else float(np.mean(scores))

    def outcomes(self) -> list[Any]:
        """Return one per candidate and split. Those that scikit-learn never saw are made like the others."""
        if self._error is None:
            return self._outcomes
        if not any(self._outcomes):
            raise ValueError(f"All the {len(self._outcomes)} fits failed. For the last candidate:\n{self._error}")
        n_failed, score = self._outcomes.count(None), self._search.error_score
        message = f"{n_failed} fits failed out of a total of {len(self._outcomes)}, and get the score {score}."
        warnings.warn(f"{message} For the last such candidate:\n{self._error}", FitFailedWarning, stacklevel=7)
        failure = next(filter(None, self._outcomes)) | {"fit_time": 0.0, "score_time": 0.0}
        for name in failure.keys() & {"test_scores", "train_scores"}:
            failure[name] = dict.fromkeys(failure[name], score) if isinstance(failure[name], dict) else score
        return [each or failure for each in self._outcomes]
