"""What ensembles of estimators have in common."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from sklearn.utils import check_random_state

from fastml._base.estimator import MAX_SEED
from fastml._base.tree_backed import trees_of
from fastml._base.warning import warn
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, RealNotInt

COUNT_OR_SHARE = [Interval(Integral, 1, None, closed="left"), Interval(RealNotInt, 0, 1, closed="right")]


class MemberSequence:
    """Lets an ensemble be indexed like its `estimators_`."""

    estimators_: Any

    def __len__(self) -> int:
        return len(self.estimators_)

    def __getitem__(self, index: Any) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def _fitted_trees(self) -> list[Tree]:
        return trees_of(self.estimators_)


class GrowingEnsemble(MemberSequence):
    """Independent members, each from a seed, to which a warm start adds."""

    n_estimators: int
    warm_start: bool
    random_state: Any

    def _count_kept_members(self) -> int:
        n_kept = len(getattr(self, "estimators_", ())) if self.warm_start else 0
        if self.n_estimators < n_kept:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"len(estimators_)={n_kept} when warm_start==True"
            )
        return n_kept

    def _new_seeds(self, n_kept: int) -> list[int]:
        """Each member gets the seed that it would have had without a warm start."""
        seeds = check_random_state(self.random_state).randint(MAX_SEED, size=self.n_estimators)[n_kept:].tolist()
        if not seeds:
            warn("Warm-start fitting without increasing n_estimators does not fit new trees.")
        return seeds

    def _extend_members(self, n_kept: int, **lists: list[Any]) -> None:
        """Make new lists, as the fitted model must keep its own until the fit has succeeded."""
        for name, added in lists.items():
            setattr(self, name, [*getattr(self, name, [])[:n_kept], *added])
