"""A search that chooses each candidate by the scores so far."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import check_random_state

from fastml._base.estimator import STATE_VERSION, split_version
from fastml._base.progress import Progress
from fastml._base.warning import warn
from fastml._sklearn_bridge import Interval
from fastml._sklearn_search import StepwiseSearch, Trials
from fastml._sklearn_settings import without_splits
from fastml.model_selection._proposing import Proposer
from fastml.model_selection._spaces import Space


class BayesSearchCV(StepwiseSearch):
    """Bayesian optimisation, with the interface and the results of `RandomizedSearchCV`.

    After a few evenly spread candidates, each is the one that a Gaussian process expects to improve most on the best
    score. While the best stands still, every third goes instead where least is known. None is tried twice, and all get
    the same splits. One that fails counts as very bad.

    Parameters
    ----------
    estimator : estimator
    param_distributions : dict or list of dicts
        For each parameter's name, a SciPy distribution or a list. Use ``loguniform`` where ratios are what matters.
    n_iter : int, default=30
        The candidates to try.
    scoring : str, callable, list or dict, default=None
        Of several, the one that `refit` names is searched for, or else the first.
    n_jobs : int, default=None
        A candidate's splits run at once. It doesn't change which candidates are tried.
    random_state : int, RandomState or None, default=None
    verbose : int, default=0
        1 shows a progress bar with the best score. More prints a line per fit instead, as in `RandomizedSearchCV`.
    refit, cv, pre_dispatch, error_score, return_train_score
        As in `RandomizedSearchCV`.

    Attributes
    ----------
    cv_results_ : dict
        With the candidates in the order in which they were tried.
    best_estimator_, best_params_, best_score_, best_index_, scorer_, n_splits_, refit_time_, multimetric_
        As in `RandomizedSearchCV`.
    """

    _parameter_constraints: ClassVar = {
        **StepwiseSearch._parameter_constraints,
        "param_distributions": [dict, list],
        "n_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_iter: int = 30,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        random_state: Any = None,
        error_score: Any = np.nan,
        return_train_score: bool = False,
    ) -> None:
        self.__dict__.update((name, value) for name, value in locals().items() if name != "self")

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return state

    def __getstate__(self) -> dict[str, Any]:
        """Scorers that have a name are made anew, since their classes are private to scikit-learn."""
        state = without_splits(self.__dict__) | {"_format": STATE_VERSION}
        if state.get("_scorer_names"):
            state.pop("scorer_", None)
        return state

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.__dict__.update(self._migrate(*split_version({"_format": 2} | without_splits(saved))))
        if saved.get("_scorer_names") and "multimetric_" in saved:
            scorers = {key: check_scoring(self.estimator, name) for key, name in self._scorer_names.items()}
            self.scorer_ = scorers if self.multimetric_ else scorers["score"]

    def _search(self, trials: Trials) -> None:
        self._scorer_names: Any = _names_in(self.scoring)
        random = check_random_state(self.random_state)
        space = Space(self.param_distributions, random)
        proposer = Proposer(space, self.n_iter, random)
        with Progress(self, shows_bar=self.verbose == 1) as progress:
            report, best = progress.start(self.n_iter, "candidate", loss_name="best"), np.nan
            for count in range(self.n_iter):
                if (point := proposer.propose()) is None:
                    message = f"Only {count} different candidates were found, for n_iter={self.n_iter}."
                    warn(message)
                    return
                proposer.record(point, score := trials.score(space.parameters(point)))
                if report:
                    report(loss=(best := np.fmax(best, score)))
                if trials.is_stopped:
                    return


def _names_in(scoring: Any) -> dict[str, str | None] | None:
    """Return the scorers' names by their keys in the results, or None if any is a function."""
    if isinstance(scoring, list | tuple | set):
        return {name: name for name in scoring}
    named = scoring if isinstance(scoring, dict) else {"score": scoring}
    return None if any(map(callable, named.values())) else named
