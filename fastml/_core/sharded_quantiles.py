"""Exact quantiles of values that stay on their hosts, found a few bits at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.quantiles import SLACK
from fastml._core.shards import Partition, Shards

_DIGIT_BITS = 11
_SHIFTS = 53, 42, 31, 20, 9, 0
_SIGN = np.uint64(1 << 63)

type Groups = Callable[[Partition], Iterable[tuple[NDArray[np.float64], NDArray[np.float64] | None]]]


def sharded_quantiles(shards: Shards, groups: Groups, share: float, interpolates: bool) -> NDArray[np.float64]:
    """Do as `select_quantile` for each group. `groups` yields a partition's values and weights for each in turn."""
    found = None
    for known, shift in zip((64, *_SHIFTS), _SHIFTS, strict=False):
        sums = shards.map(_weigh_digits, groups, found, known, shift).cumsum(axis=1)
        if found is None:
            found, positions = np.zeros(len(sums), np.uint64), share * (sums[:, -1] - 1)
            wanted = np.floor(positions) + 1 if interpolates else share * sums[:, -1] * SLACK
        digits = (sums < np.minimum(wanted, sums[:, -1])[:, None]).sum(axis=1)
        wanted = wanted - np.where(digits > 0, sums[np.arange(len(sums)), digits - 1], 0)
        found = found | digits.astype(np.uint64) << np.uint64(shift)
    values = np.where(found & _SIGN, found ^ _SIGN, ~found).view(np.float64)  # type: ignore[operator]
    if not interpolates:
        return values
    n_up_to, following = shards.map(_look_above, groups, values, merge=_merge_above)
    is_between = n_up_to <= np.floor(positions) + 1
    return values + np.where(is_between & (positions % 1 > 0), following - values, 0) * (positions % 1)


def _weigh_digits(partition: Partition, groups: Groups, found: Any, known: int, shift: int) -> Any:
    """Among the values whose bits down to `known` are those found, add up the weight of each next digit."""
    sums = []
    for index, (values, weights) in enumerate(groups(partition)):
        keys = values.view(np.uint64) ^ ((values.view(np.int64) >> 63).view(np.uint64) | _SIGN)  # In the floats' order.
        if found is not None:
            keys ^= found[index]
            rows = np.flatnonzero(keys < np.uint64(1 << known))
            keys, weights = keys[rows], None if weights is None else weights[rows]
        sums.append(np.bincount((keys >> np.uint64(shift)).view(np.int64), weights, 1 << _DIGIT_BITS))
    return np.array(sums, np.float64) if sums else None


def _look_above(partition: Partition, groups: Groups, limits: NDArray[np.float64]) -> Any:
    found = [
        (np.count_nonzero(values <= limit), values[values > limit].min(initial=np.inf))
        for limit, (values, _) in zip(limits, groups(partition), strict=False)
    ]
    return np.array(found).T if found else None


def _merge_above(one: Any, other: Any) -> Any:
    return one[0] + other[0], np.minimum(one[1], other[1])
