"""The split criteria, each as the kernels that a `Grower` calls."""

from typing import NamedTuple

from fastml._core.jit import Kernel
from fastml._engines.trees import absolute_error, groups, histogram, summaries
from fastml._engines.trees.state import Grower


class Criterion(NamedTuple):
    name: str
    target_power: int  # Impurities grow as this power of the target's unit.
    summarize: Kernel
    find_cut: Kernel
    find_group_cut: Kernel | None


def _from_sums(name: str, target_power: int, summarize: Kernel, *, has_classes: bool, uses_log: bool) -> Criterion:
    def find_cut(grower: Grower) -> None:
        histogram.find_cut(grower, has_classes, uses_log)

    def find_group_cut(grower: Grower) -> None:
        groups.find_group_cut(grower, has_classes, uses_log)

    return Criterion(
        name, target_power, summarize, Kernel(find_cut, variant=name), Kernel(find_group_cut, variant=name)
    )


CRITERIA = {
    criterion.name: criterion
    for criterion in (
        _from_sums("gini", 0, summaries.summarize_gini, has_classes=True, uses_log=False),
        _from_sums("entropy", 0, summaries.summarize_entropy, has_classes=True, uses_log=True),
        _from_sums("squared_error", 2, summaries.summarize_squared_error, has_classes=False, uses_log=False),
        _from_sums("poisson", 1, summaries.summarize_poisson, has_classes=False, uses_log=True),
        Criterion(
            "absolute_error", 1, absolute_error.summarize_absolute_error, absolute_error.find_absolute_error_cut, None
        ),
    )
}
