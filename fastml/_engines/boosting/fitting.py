"""The boosting loop's engine: a table of bins, the scores so far, and one more round on request."""

import math

import numpy as np

from fastml._core.quantiles import quantile_of
from fastml._core.team import run_team
from fastml._engines.boosting import growing
from fastml._engines.boosting.columns import Columns
from fastml._engines.boosting.gradients import refresh
from fastml._engines.boosting.layout import lay_out
from fastml._engines.boosting.state import (
    Output,
    Rules,
)
from fastml._engines.boosting.workspace import Task, add_tree_space, new_booster, new_desks
from fastml._engines.trees.store import Tree, joined_nodes


class Boosting:
    """A fit in progress. Fill `raw`, which has a row per score, then call `start`, then `add_round` repeatedly."""

    def __init__(self, task: Task, rules: Rules, n_threads: int) -> None:
        columns = Columns(task.rows, task.is_categorical, task.max_bins, rules.min_samples_leaf, rules.is_classic)
        columns.bin(n_threads)
        bins, self._n_training = lay_out(columns, task.directions, rules, n_threads), task.rows.n_training
        self._loss, self._quantile = task.loss, task.quantile
        self._booster = booster = new_booster(task, bins, rules, n_threads, task.rows.n_training)
        add_tree_space(booster)
        booster.desks = new_desks(
            booster, booster.team.size, int(np.max(booster.shards["stop"] - booster.shards["start"]))
        )
        self.raw = booster.scores.raw[:, : len(task.rows)]
        weights = np.broadcast_to(1.0, len(task.rows)) if task.weights is None else task.weights
        self._training_weight, self._validation_weight = (each.sum() for each in np.split(weights, [self._n_training]))

    def start(self) -> None:
        if self._loss.name == "huber":
            scores, n_rows = self._booster.scores, self._n_training
            errors = np.abs(scores.targets[:n_rows] - self.raw[0, :n_rows])
            weights = scores.weights[:n_rows] if len(scores.weights) else None
            scores.parameter = quantile_of(errors, weights, self._quantile, interpolates=False)
        run_team(self._booster.team, refresh, self._booster)

    def add_round(self, seed: int) -> list[Tree]:
        """Grow a tree for each score."""
        booster, trees = self._booster, []
        booster.seed = seed
        if self._loss.name == "huber":
            self.start()
        for _ in range(booster.scores.n_columns):
            self._check_scores()
            run_team(booster.team, growing.grow_tree, booster)
            while booster.n_nodes:
                run_team(booster.team, growing.grow_tree, booster)
            trees.append(_copy_tree(booster.output))
        self._check_scores()
        return trees

    def _check_scores(self) -> None:
        total = self._booster.scores.total
        if not math.isfinite(total.gradient_size + total.hessian):
            raise ValueError("The gradients overflowed. Lower learning_rate, or scale down y or sample_weight.")

    def training_loss(self) -> float:
        """Return the mean loss on the rows that the last round drew, or before the first on all."""
        total = self._booster.scores.total
        return (total.loss - total.left_out_loss) / (self._training_weight - total.left_out_weight)

    def left_out_loss(self) -> float:
        total = self._booster.scores.total
        return total.left_out_loss / total.left_out_weight if total.left_out_weight else math.nan

    def validation_loss(self) -> float:
        return self._booster.scores.validation_loss / self._validation_weight


def _copy_tree(output: Output) -> Tree:
    n_nodes = output.n_nodes
    return Tree(
        nodes=joined_nodes(output.nodes[:n_nodes]),
        values=output.values[:n_nodes].copy(),
        counts=output.counts[:n_nodes].copy(),
        weights=output.weights[:n_nodes].copy(),
        impurities=output.impurities[:n_nodes].copy(),
        categories=output.categories[: output.n_category_words].copy(),
        criterion="squared_error",
        n_outputs=1,
        needs_float64=output.needs_float64,
    )
