"""K-means on shards."""

import copy
from typing import Any

from sklearn.utils import check_random_state

from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress
from fastml._core.shards import Shards
from fastml._dask.reading import check_weights
from fastml._engines.kmeans.sharded import ShardedClusters, Spread

_SEEDING_ROWS, _SEEDING_ROWS_PER_CLUSTER = 1 << 15, 64


def fit(model: Any, shards: Shards, dtype: type) -> None:
    check_weights(shards)
    spread, random = Spread(shards), check_random_state(model.random_state)
    model._check_row_count(spread.n_rows)
    size = max(_SEEDING_ROWS, _SEEDING_ROWS_PER_CLUSTER * model.n_clusters)
    # Drawn by a copy, so that where the sample is all rows, a seed gives the start that it does in memory.
    seed = int(copy.deepcopy(random).randint(MAX_SEED))
    is_given = model._has_given_start()
    sample: Any = None if is_given else spread.sample(size, seed, favours_far_rows=model.init == "k-means++")

    def new_clusters() -> ShardedClusters:
        return ShardedClusters(shards, model._start_from(sample, random))

    with Progress(model, shows_bar=bool(model.verbose)) as progress:
        model._run_starts(new_clusters, model.tol * spread.mean_variance, dtype, progress, None)
