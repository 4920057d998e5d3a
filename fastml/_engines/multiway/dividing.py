"""Dealing a node's rows out to its branches.

C4.5 gives every branch a *fragment* of each row whose value is missing, so their number can grow exponentially
with depth. Where a class's fragments would be lighter than `Policy.least_fragment`, a branch therefore gets
evenly spaced ones, which together weigh what all would have.
"""

from fastml._core.jit import helper
from fastml._core.memory import invoke
from fastml._core.ordering import Sorter
from fastml._core.random import random_bits, random_fraction
from fastml._core.simd import where
from fastml._engines.multiway.state import Fork, Job, Shoot
from fastml._engines.trees.state import PAST_ALL_KEYS


@helper
def divide(job: Job, shoot: Shoot, fork: Fork, spent: int) -> bool:
    """Replace the top shoot by its branches. Without room for them, change nothing and return False."""
    sorter, sample = job.grower.sorter, job.grower.sample
    n_known, low = _sort_by_branch(job, fork)
    n_own = n_known if job.policy.shares_missing else sorter.size
    known_weight = _weight_of(job, 0, n_known) if n_own < sorter.size else 1.0
    start, depth, seed = shoot.start, shoot.depth + 1, shoot.seed
    n_classes = _list_missing_classes(job, n_own)
    for writes in range(2):
        first, top, n_branches = 0, start, 0
        while first < n_own:
            stop, bottom = _end_of_run(sorter, first), top
            for i in range(first, stop if writes else first):
                _pile(job, top + i - first, sorter.items[i], sample.weights[sorter.items[i]])
            top, own_seed = top + stop - first, random_bits(seed, n_branches)
            if n_classes:
                top = _add_fragments(job, top, n_classes, _weight_of(job, first, stop) / known_weight, own_seed, writes)
            if writes:
                branch = job.shoots[job.n_shoots - 1 + n_branches]
                branch.start, branch.stop, branch.seed, branch.spent, branch.depth = bottom, top, own_seed, spent, depth
                branch.parent, branch.place, branch.category = job.n_forks, n_branches, sorter.keys[first] + low
            first, n_branches = stop, n_branches + 1
        if top > len(job.rows) or job.n_shoots + n_branches > len(job.shoots):
            job.needed_rows, job.needed_shoots = top, job.n_shoots + n_branches
            return False
    fork.n_branches, fork.has_missing_branch = n_branches, n_known < n_own
    job.n_shoots += n_branches - 1
    return True


@helper
def _sort_by_branch(job: Job, fork: Fork) -> tuple[int, int]:
    """Missing rows go last, by class if they will be shared. Return the number of others, and the lowest key."""
    grower, entries, sorter = job.grower, job.grower.entries, job.grower.sorter
    entries.feature, column = fork.feature, grower.table.columns[fork.feature]
    invoke(grower.load_keys, grower)
    cut, low, n_known = job.scores[fork.feature].last_left_key, entries.low, 0
    first_missing = entries.high - low + 1 if column.is_categorical else 2
    right_key, low_place, high_place = PAST_ALL_KEYS, 0, 0
    for i in range(entries.size):
        key = entries.keys[i]
        is_known, label = key != column.missing_key, int(grower.sample.targets[i]) * job.policy.shares_missing
        sorter.keys[i] = where(is_known, key - low if column.is_categorical else int(key > cut), first_missing + label)
        sorter.items[i], n_known, is_nearer = i, n_known + is_known, (key > cut) & (key < right_key)
        low_place, high_place = where(key == cut, i, low_place), where(is_nearer, i, high_place)
        right_key = where(is_nearer, key, right_key)
    fork.low_row, fork.high_row = grower.sample.rows[low_place], grower.sample.rows[high_place]
    sorter.size, sorter.largest_key = entries.size, first_missing + len(grower.node.values)
    invoke(grower.sort, sorter)
    return n_known, low


@helper
def _end_of_run(sorter: Sorter, first: int) -> int:
    stop = first + 1
    while stop < sorter.size and sorter.keys[stop] == sorter.keys[first]:
        stop += 1
    return stop


@helper
def _weight_of(job: Job, first: int, stop: int) -> float:
    total = 0.0
    for i in range(first, stop):
        total += job.grower.sample.weights[job.grower.sorter.items[i]]
    return total


@helper
def _list_missing_classes(job: Job, first: int) -> int:
    """Note each class's weight among the rows to share, and where it starts; return how many there are."""
    starts, count = job.grower.entries.spare, 0
    while first < job.grower.sorter.size:
        starts[count], first = first, _end_of_run(job.grower.sorter, first)
        job.missing[count], count = _weight_of(job, starts[count], first), count + 1
    starts[count] = first
    return count


@helper
def _add_fragments(job: Job, top: int, n_classes: int, share: float, seed: int, writes: int) -> int:
    """Return the pile's new top."""
    starts, items, weights = job.grower.entries.spare, job.grower.sorter.items, job.grower.sample.weights
    for each in range(n_classes):
        size, wanted = starts[each + 1] - starts[each], job.missing[each] * share
        count = int(min(wanted / job.policy.least_fragment + 1, size))
        offset, total = int(random_fraction(seed, -1 - each) * size), 0.0
        for i in range(count if writes else 0):
            item = items[starts[each] + (i if count == size else (i * size + offset) // count)]
            _pile(job, top + i, item, weights[item])
            total += weights[item]
        for i in range(top, top + count if writes else top):
            job.weights[i] = max(job.weights[i] * (wanted / total), 1e-100)
        top += count
    return top


@helper
def _pile(job: Job, place: int, item: int, weight: float) -> None:
    sample = job.grower.sample
    job.rows[place], job.labels[place], job.weights[place] = sample.rows[item], int(sample.targets[item]), weight
