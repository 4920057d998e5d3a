"""Fitting a bagged ensemble, and averaging its members."""

import collections
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, is_classifier
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object, process_routing
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from fastml._base.progress import Progress
from fastml._base.targets import read_weights, rows_with_weight
from fastml._base.tree_backed import count_drawn_features
from fastml._base.warning import warn
from fastml._core.reports import Report, collect
from fastml._engines.forests.out_of_bag import out_of_bag_means
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Matrix
from fastml._sklearn_bridge import (
    HasMethods,
    Interval,
    is_routing_enabled,
    refuse_unrouted,
    take_parameter_rows,
    validates_own_parameters,
)
from fastml.ensemble._members import COUNT_OR_SHARE, GrowingEnsemble
from fastml.ensemble._meta import MetaEnsemble, TreeMaker, tree_over_all_columns
from fastml.ensemble._sampling import (
    OOB_ATTRIBUTES,
    Sampling,
    count_draws,
    draw_counts,
    row_drawer,
    rows_drawn,
    rows_to_score,
)

Ask = Callable[[Any, Matrix], NDArray[np.float64]]  # From a member and its columns of X to its output.


class BaseBagging(GrowingEnsemble, MetaEnsemble):
    """Base of the bagged ensembles."""

    _parameter_constraints: ClassVar = {
        "estimator": [HasMethods(["fit", "predict"]), None],
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "max_samples": [None, *COUNT_OR_SHARE],
        "max_features": COUNT_OR_SHARE,
        **{name: ["boolean"] for name in ("bootstrap", "bootstrap_features", "oob_score", "warm_start")},
        "n_jobs": [None, Integral],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }
    max_samples: float | None
    max_features: float
    bootstrap: bool
    bootstrap_features: bool
    oob_score: bool
    n_jobs: int | None
    estimators_features_: list[NDArray[np.intp]]
    _draws: list[tuple[Sampling, int]]

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool = True,
        bootstrap_features: bool = False,
        oob_score: bool = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    @abstractmethod
    def _learn_targets(self, y: Any, n_rows: int, continues: bool) -> NDArray[Any]:
        """Return y as members get it."""

    @abstractmethod
    def _output_of(self, member: Any, X: Matrix, **parameters: Any) -> NDArray[np.float64]:
        """Return what is averaged: probabilities of all classes, or predictions, with a column per output."""

    @abstractmethod
    def _score_out_of_bag(self, means: NDArray[np.float64], y: NDArray[Any], is_scored: NDArray[np.bool_]) -> None: ...

    @validates_own_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit each member on its own draw of rows and features.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            For regression also (n_samples, n_outputs).
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative: the rows' odds of being drawn.
        **fit_params : dict
            For the members' `fit`, if metadata routing is enabled.

        Returns
        -------
        self
        """
        refuse_unrouted(fit_params, self, "fit")
        if self.oob_score and not self.bootstrap:
            raise ValueError("Out of bag estimation only available if bootstrap=True")
        if self.oob_score and self.warm_start:
            raise ValueError("Out of bag estimate only available if warm_start=False")
        n_kept = self._count_kept_members()
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._forget(*OOB_ATTRIBUTES)
            routed = process_routing(self, "fit", **fit_params).estimator.fit if is_routing_enabled() else {}
            X = draft._read_for_members(X, self._categories if n_kept else None)
            y, weights = draft._learn_targets(y, X.shape[0], n_kept > 0), read_weights(sample_weight, X)
            if n_kept and not is_classifier(self) and draft._output_width(X) != y.size // len(y):
                raise ValueError("warm_start needs y to have the same outputs as in the earlier fit.")
            draft._add_members(n_kept, X, y, draft._sampling_for(len(y), weights), routed, progress)
            if self.oob_score:
                means = draft._out_of_bag_means(X)
                draft._score_out_of_bag(means, y, rows_to_score(means, weights))
        return self

    def _sampling_for(self, n_rows: int, weights: Any) -> Sampling:
        kept_rows = rows_with_weight(weights)
        if weights is not None:
            weights = weights.copy() if kept_rows is None else weights[kept_rows]
            n_rows = len(weights)
        n_draws = count_draws(self.max_samples, n_rows, weights)
        sampling = {"n_rows": n_rows, "n_draws": n_draws, "weights": weights, "kept_rows": kept_rows}
        if self.bootstrap:
            return sampling
        if weights is not None:
            message = f"When fitting {type(self).__name__} with sample_weight it is recommended to use bootstrap=True"
            warn(f"{message}, got False.")
        if n_draws > n_rows:
            raise ValueError(
                f"Effective max_samples={n_draws} must be <= n_samples={n_rows} "
                "to be able to sample without replacement."
            )
        return sampling | {"n_draws": None, "n_distinct": n_draws}

    def _add_members(
        self, n_kept: int, X: Matrix, y: NDArray[Any], sampling: Sampling, routed: dict[str, Any], progress: Progress
    ) -> None:
        n_features = count_drawn_features(self.max_features, self.n_features_in_)
        if not (seeds := self._new_seeds(n_kept)):
            return
        draw, uses_all = row_drawer(sampling), n_features == self.n_features_in_ and not self.bootstrap_features
        subsets = [None if uses_all else self._draw_features(seed, n_features) for seed in seeds]
        tasks, every_feature = list(zip(seeds, subsets, strict=True)), np.arange(n_features)

        def keep(model: Self, members: list[Any]) -> None:
            model._extend_members(
                n_kept,
                estimators_=members,
                estimators_features_=[every_feature if each is None else each for each in subsets[: len(members)]],
                _draws=[(sampling, seed) for seed in seeds[: len(members)]],
            )

        report = progress.start(len(seeds), "member", keep)
        if self._has_trees:
            factors = read_weights(routed.get("sample_weight"), X)
            if (kept_rows := sampling["kept_rows"]) is not None:
                factors = np.bincount(kept_rows, None if factors is None else factors[kept_rows], len(y)).astype(float)
            maker = TreeMaker(self, X, y, n_features, is_exact=False, factors=factors)
            members = maker.nursery.map(lambda task: maker.make(task[0], draw(task[0]), task[1]), tasks, report)
        else:
            fit = delayed(_fit_member)
            jobs = (fit(self._new_member(seed), X, y, draw(seed), features, routed) for seed, features in tasks)
            n_jobs = min(effective_n_jobs(self.n_jobs), len(seeds))
            members = _collect_jobs(jobs, n_jobs, report) if report else Parallel(n_jobs)(jobs)
        keep(self, members)

    def _draw_features(self, seed: int, count: int) -> NDArray[np.intp]:
        return np.sort(np.random.RandomState([seed, 1]).choice(self.n_features_in_, count, self.bootstrap_features))

    @property
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The rows that each member drew."""
        return list(map(rows_drawn, draw_counts(self._draws[: len(self.estimators_)])))

    def _output_width(self, X: Matrix) -> int:
        return self._output_of(self.estimators_[0], X[:1][:, self.estimators_features_[0]]).shape[1]

    def _out_of_bag_means(self, X: Matrix) -> NDArray[np.float64]:
        draws = draw_counts(self._draws)
        if self._has_trees:
            return out_of_bag_means(self._predictor().trees, draws, X, self._category_counts(), self._n_threads())
        sums, n_votes = np.zeros((X.shape[0], self._output_width(X))), np.zeros((X.shape[0], 1))
        for member, features, counts in zip(self.estimators_, self.estimators_features_, draws, strict=True):
            if len(rows := np.delete(np.arange(len(sums)), np.flatnonzero(counts))):
                sums[rows] += self._output_of(member, X[rows][:, features])
                n_votes[rows] += 1
        with np.errstate(invalid="ignore"):
            return sums / n_votes

    def _routed(self, caller: str, callee: str, parameters: dict[str, Any]) -> dict[str, Any]:
        refuse_unrouted(parameters, self, caller)
        return process_routing(self, caller, **parameters).estimator[callee] if is_routing_enabled() else {}

    def _ask_members(self, X: Matrix, ask: Ask) -> Iterator[NDArray[np.float64]]:
        """Yield the members' outputs in order, so that sums don't depend on `n_jobs`."""

        def answer(member: Any, features: NDArray[np.intp]) -> NDArray[np.float64]:
            return ask(member, X[:, features])

        jobs = map(delayed(answer), self.estimators_, self._members_columns())
        return Parallel(self.n_jobs, prefer="threads", return_as="generator")(jobs)

    def _mean_outputs(self, X: Any, caller: str, parameters: dict[str, Any]) -> NDArray[np.float64]:
        X, has_missing = self._read_for_prediction(X)
        if self._has_trees and not parameters:
            sums = self._predictor().sum_values(X, has_missing, self._n_threads())
        else:
            routed = self._routed(caller, self._callee("predict_proba"), parameters)
            sums = np.asarray(sum(self._ask_members(X, lambda member, part: self._output_of(member, part, **routed))))
        return sums / len(self.estimators_)

    def _members_columns(self) -> list[Any]:
        if len(self.estimators_features_) < len(self.estimators_):
            raise ValueError("estimators_features_ is shorter than estimators_.")
        return self.estimators_features_[: len(self.estimators_)]

    def _predictor_source(self) -> Any:
        return self._fitted_trees(), [np.asarray(columns).tobytes() for columns in self._members_columns()]

    def _new_predictor(self) -> Predictor:
        columns, classes = self._members_columns(), [self.n_classes_] if hasattr(self, "n_classes_") else []
        self._check_members(self.estimators_, self.estimators_[0].n_outputs_, classes, columns)
        return Predictor(list(map(tree_over_all_columns, self._fitted_trees(), columns)), self._category_counts())

    def _callee(self, caller: str) -> str:
        """Return the members' method that stands for one of ours."""
        if caller == "predict_log_proba" and hasattr(self._template(), caller):
            return caller
        has_probabilities = isinstance(self, ClassifierMixin) and hasattr(self._template(), "predict_proba")
        return "predict_proba" if has_probabilities else "predict"

    def _own_routing(self) -> MetadataRouter:
        """Return how metadata is passed on to the members."""
        mapping = MethodMapping().add(caller="fit", callee="fit")
        mapping.add(caller="decision_function", callee="decision_function")
        for caller in ("predict", "predict_proba", "predict_log_proba"):
            mapping.add(caller=caller, callee=self._callee(caller))
        return MetadataRouter(owner=self).add_self_request(self).add(estimator=self._template(), method_mapping=mapping)


def _collect_jobs(jobs: Iterator[Any], n_jobs: int, report: Report) -> list[Any]:
    """After a stop, the jobs that were handed out run to their end. To drop them, joblib would kill its workers."""
    wanted = itertools.takewhile(lambda _: not report(is_step=False), jobs)
    fitted = Parallel(n_jobs, return_as="generator")(wanted)
    members = collect(fitted, report)
    collections.deque(fitted, maxlen=0)
    return members


def _fit_member(member: Any, X: Matrix, y: NDArray[Any], counts: Any, features: Any, routed: dict[str, Any]) -> Any:
    """Give the member its draw as weights if it takes them, and otherwise as repeated rows."""
    X = X if features is None else X[:, features]
    if is_routing_enabled():
        takes_weights = get_routing_for_object(member).consumes("fit", ("sample_weight",))
    else:
        takes_weights = has_fit_parameter(member, "sample_weight")
    if takes_weights:
        weights = np.pad(counts, (0, len(y) - len(counts))) * np.asarray(routed.get("sample_weight", 1))
        member.fit(X, y, **routed | {"sample_weight": weights})
    else:
        rows = rows_drawn(counts)
        member.fit(X[rows], y[rows], **take_parameter_rows(X, routed, rows))
    return member
