"""Boosting over shards. The usual kernels grow each tree in one place, but their steps over rows become *orders*.

Each partition has a booster of its own, which carries those out. Orders wait until a result is needed, so a split
and its child's histogram take one round trip. The sums are integers, so it doesn't matter where rows lie.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Callback
from fastml._core.memory import Struct, as_records
from fastml._core.sharded_quantiles import sharded_quantiles
from fastml._core.shards import Host, Partition, Shards
from fastml._core.team import run_step
from fastml._engines.boosting import leaves
from fastml._engines.boosting.columns import Rows
from fastml._engines.boosting.fitting import Boosting
from fastml._engines.boosting.layout import lay_out
from fastml._engines.boosting.state import Booster, Node, Rules, Scales
from fastml._engines.boosting.summaries import SharedColumns
from fastml._engines.boosting.workspace import Task, add_tree_space, new_booster, new_desks

_ROWS_WORTH_THREADS = 1 << 12
_TOTALS = ["gradient_size", "gradient_square", "hessian", "loss", "left_out_loss", "left_out_weight"]
_PER_ROW = {
    "bins": ("by_row", "keys", "float32s", "float64s"),
    "scores": ("targets", "weights", "raw", "normalisers", "pairs"),
}


class Totals(NamedTuple):
    """Of all partitions' weights."""

    training: float
    validation: float
    lightest: float  # Among the training rows, as is the next.
    heaviest: float


class _Order(NamedTuple):
    step: str
    fields: dict[str, Any]  # Of the booster.
    first_node: int
    nodes: bytes
    share: float = 1.0  # Of the rows that it concerns.


class ShardedBoosting(Boosting):
    """Each partition must first `join`. Only the task's settings count, and whether it has weights.

    Use it from a thread other than the main one, where Ctrl-C could be raised outside a callback's guard.
    """

    def __init__(self, shards: Shards, task: Task, columns: SharedColumns, rules: Rules, totals: Totals) -> None:
        # One shard to train on and one to validate on stand for all.
        rows = Rows(np.full((3, len(task.is_categorical)), np.nan), None, 2)
        weights = None if task.weights is None else np.array([totals.lightest, totals.heaviest, 1.0])
        task = dataclasses.replace(task, rows=rows, targets=np.zeros(3), weights=weights)
        bins = lay_out(columns.for_rows(rows, 1), task.directions, rules, 1)
        self._booster = booster = new_booster(task, bins, rules, 1, columns.n_counted)
        bins.n_rows, booster.is_sharded = columns.n_counted, True
        add_tree_space(booster)
        booster.desks = new_desks(booster, 1, 3)
        self._shards, self._loss = shards, task.loss
        self._training_weight, self._validation_weight = totals[:2]
        self._orders: list[_Order] = []
        self._error: BaseException | None = None
        self._has_weights = weights is not None
        for name in ("plant", "divide", "add_rows", "update", "measure_leaves"):
            if name in vars(booster):
                setattr(booster, name, Callback(functools.partial(self._guarded, getattr(self, f"_{name}"))))
        shards.on_hosts(_share_desks)

    def _guarded(self, step: Callable[[], None]) -> None:
        """Kernels cannot pass on an exception, so after one they wind up the tree without further splits."""
        try:
            if self._error is None:
                step()
        except BaseException as error:
            self._error, self._booster.heap.size, self._booster.rules.max_depth = error, 0, 0

    def _check_scores(self) -> None:
        if self._error:
            raise self._error
        super()._check_scores()

    def _order(self, step: str, nodes: slice = slice(0, 0), share: float = 1.0, **fields: Any) -> None:
        self._orders.append(_Order(step, fields, nodes.start, self._booster.nodes[nodes].tobytes(), share))

    def _send(self) -> Any:
        orders, self._orders = self._orders, []
        return self._shards.on_hosts(_carry_out, orders, merge=operator.iadd)

    def _share_of_current(self) -> float:
        return self._booster.nodes["count"].item(self._booster.current) / self._booster.bins.n_rows

    def _plant(self) -> None:
        booster = self._booster
        self._order("plant", seed=booster.seed, scales=fields_of(booster.scales))
        booster.shards["gradient"][0], booster.shards["packed"][0] = self._send()

    def _divide(self) -> None:
        node, goes_left = self._booster.current, self._booster.goes_left.copy()
        self._order("divide", slice(node, node + 1), self._share_of_current(), current=node, goes_left=goes_left)

    def _add_rows(self) -> None:
        self._order("add_rows", share=self._share_of_current(), current=self._booster.current)
        histogram = self._send()
        self._booster.desks.originals[0].partial[: len(histogram)] = histogram

    def _order_tree(self, step: str, **fields: Any) -> None:
        booster = self._booster
        self._order(step, slice(0, booster.n_nodes), n_leaves=booster.n_leaves, leaves=booster.leaves.copy(), **fields)

    def _update(self) -> None:
        self._order_tree("update", column=self._booster.scores.column)
        *totals, self._booster.shards["loss"][1] = self._send()
        for name, total in zip(_TOTALS, totals, strict=True):
            self._booster.shards[name][0] = total

    def _measure_leaves(self) -> None:
        booster = self._booster
        self._order_tree("add_up_leaves")
        booster.leaf_sums = np.array(self._send())
        leaves.settle_leaves(booster)
        if not self._loss.is_smooth:
            values = sharded_quantiles(self._shards, _residuals_by_leaf, booster.quantile, not self._has_weights)
            booster.nodes["value"][booster.leaves[: booster.n_leaves]] = values


def fields_of(struct: Struct) -> dict[str, Any]:
    """Return what rebuilds, in another process, a struct of scalars and arrays."""
    return {name: getattr(struct, name) for name in struct.fields if hasattr(struct, name)}


def join(partition: Partition, task: Task, columns: SharedColumns, rules: Rules, scores: NDArray[np.float64]) -> None:
    """Bin a partition's rows, which start from these scores."""
    n_threads = partition.resources.n_threads
    bins = lay_out(columns.for_rows(task.rows, n_threads), task.directions, rules, n_threads)
    partition.state["booster"] = booster = new_booster(task, bins, rules, 1, columns.n_counted)
    booster.scores.raw[:, : len(task.rows)].T[:] = scores
    bands = vars(bins)["bands"].originals if "bands" in vars(bins) else []
    places = [(getattr(booster, part), name) for part, names in _PER_ROW.items() for name in names]
    places += [(booster, "rows"), *((band, name) for band in bands for name in ("row_starts", "words"))]
    places = [(struct, name) for struct, name in places if name in vars(struct)]
    for (struct, name), held in zip(places, partition.hold([getattr(*place) for place in places]), strict=True):
        setattr(struct, name, held)
    if bands:
        bins.bands = as_records(bands)


def _boosters(host: Host) -> Iterator[Booster]:
    return (partition.state["booster"] for partition in host if "booster" in partition.state)


def _share_desks(host: Host) -> None:
    """A host's partitions take turns, so they add up into the same histograms."""
    if boosters := list(_boosters(host)):
        largest = max(boosters, key=lambda booster: booster.bins.n_rows)
        shard_size = max(int((each.shards["stop"] - each.shards["start"]).max()) for each in boosters)
        host.state["desks"] = desks = new_desks(largest, host.resources.n_threads, shard_size)
        host.state["histogram"] = desks.originals[0].partial.copy()  # type: ignore[attr-defined]
        for booster in boosters:
            booster.desks = desks
            if "residuals" in vars(largest):
                booster.residuals, booster.residual_weights = largest.residuals, largest.residual_weights


def _carry_out(host: Host, orders: list[_Order]) -> Any:
    """Return the last order's result."""
    if "desks" not in host.state:
        return None
    desks, total, n_used = host.state["desks"].originals, 0, 1
    for booster in _boosters(host):
        for order in orders:
            _brief(booster, order)
            n_rows = order.share * booster.bins.n_rows
            n_tasks = min(len(desks), booster.n_training_shards) if n_rows >= _ROWS_WORTH_THREADS else 1
            if order.step != "add_up_leaves":
                run_step(getattr(booster, order.step), booster, n_tasks)
        n_used = max(n_used, n_tasks)
        if order.step != "add_rows":
            total = total + _result_of(booster, order.step)
    if order.step == "add_rows":
        total = host.state["histogram"]  # The last one has been used by the time that this order comes.
        total.fill(0)
        for desk in desks[:n_used]:
            total += desk.partial
            desk.partial.fill(0)
    return total


def _brief(booster: Booster, order: _Order) -> None:
    if order.nodes:
        start = order.first_node * Node.dtype().itemsize
        booster.nodes.view(np.uint8).data[start : start + len(order.nodes)] = order.nodes
    for name, value in order.fields.items():
        setattr(booster.scores if name == "column" else booster, name, Scales(**value) if name == "scales" else value)


def _result_of(booster: Booster, step: str) -> NDArray[Any]:
    training, validation = booster.shards[: booster.n_training_shards], booster.shards[booster.n_training_shards :]
    if step == "plant":
        return np.array([training["gradient"].sum(), training["packed"].sum()])
    if step == "update":
        return np.array([*(training[name].sum() for name in _TOTALS), validation["loss"].sum()])
    booster.leaf_sums = np.empty((booster.n_leaves, leaves.N_SUMS))
    leaves.add_up_leaves(booster)
    return booster.leaf_sums


def _residuals_by_leaf(partition: Partition) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    booster: Any = partition.state.get("booster")
    for leaf in booster.leaves[: booster.n_leaves].tolist() if booster else ():
        count = leaves.list_residuals(booster, leaf)
        yield booster.residuals[:count], booster.residual_weights[:count]
