"""The distance engine: its measure against NumPy, and each search against the measure of all pairs."""

import numpy as np
import pytest
import scipy.sparse
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._base.metrics import native_metric
from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s, Records
from fastml._core.rows import round_up
from fastml._core.simd import lane_of, padded
from fastml._engines.distances import codes, matrix, searching
from fastml._engines.distances.codes import WIDTH, Format, Frame, Note
from fastml._engines.distances.matrix import all_distances
from fastml._engines.distances.points import as_points
from fastml._engines.distances.searching import Searcher
from fastml._engines.distances.tile import OPERATIONS, new_tile
from tests.naive import distances as naive

METRICS = [("euclidean", 2), ("manhattan", 2), ("chebyshev", 2), ("sqeuclidean", 2), ("cosine", 2)]
METRICS += [("minkowski", 3), ("minkowski", 1.5), ("minkowski", 0.5)]
every_metric = pytest.mark.parametrize(("metric", "p"), METRICS)
seeds, tables, dtypes = st.integers(0, 10**6), st.sampled_from(naive.TABLES), st.sampled_from(["f4", "f8"])
widths = st.sampled_from([1, 2, 3, 5, 8, 9, 15, 16, 17, 24, 45, 101, 259])


def kind_of(metric, p):
    return native_metric(metric, {"p": p} if metric == "minkowski" else {})


def thinned(X, seed):
    return X * (np.random.default_rng(seed).random(X.shape) < 0.4)


@every_metric
@given(seed=seeds, name=tables, width=widths, dtype=dtypes, n_queries=st.integers(1, 40), is_sparse=st.booleans())
def test_distances_equal_direct_differences(metric, p, seed, name, width, dtype, n_queries, is_sparse):
    X = naive.hard_table(name, 43, width, seed, dtype)
    X = thinned(X, seed) if is_sparse and seed % 2 else X
    given = scipy.sparse.csr_array(X) if is_sparse else X
    found = all_distances(given[:n_queries], given, *kind_of(metric, p), np.float64, 2)
    expected = naive.distances(X[:n_queries], X, metric, p)
    assert_allclose(found, expected, rtol=1e-12, atol=2e-15 * (metric == "cosine"))
    assert_array_equal(found.diagonal(), expected.diagonal())


@every_metric
@given(seed=seeds, name=tables, width=st.sampled_from([32, 45, 259]), dtype=dtypes, n_rows=st.integers(1, 700))
def test_a_table_mirrored_against_itself_equals_measuring_both_ways(metric, p, seed, name, width, dtype, n_rows):
    X, kind = naive.hard_table(name, n_rows + 30, width, seed, dtype)[:n_rows], kind_of(metric, p)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "_CELLS_PER_CALL", 1 << seed % 28)
        mirrored = all_distances(X, X, *kind, dtype, 1 + seed % 3)
    assert_array_equal(mirrored, all_distances(X.copy(), X, *kind, dtype, 1), strict=True)


@every_metric
@pytest.mark.parametrize("index", ["tree", "blocks", "floats", "sparse"])
@given(seed=seeds, name=tables, width=widths, dtype=dtypes, n_rows=st.integers(2, 700), data=st.data())
def test_searches_equal_measuring_all_pairs(metric, p, index, seed, name, width, dtype, n_rows, data):
    whole, kind = naive.hard_table(name, n_rows + 30, width, seed, dtype), kind_of(metric, p)
    whole = scipy.sparse.csr_array(thinned(whole, seed) * 0.1) if index == "sparse" else whole
    X, queries = whole[:n_rows], data.draw(st.sampled_from([None, whole[-31:], whole[-1:], whole[-9:] * 50]))
    k = min(data.draw(st.sampled_from([1, 2, 7, 8, 9, 17, 70, 200, 700])), n_rows - 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searching, "BLOCK_ROWS", 128)
        if index == "floats":
            patch.setattr(searching, "coarsest_precision", lambda *_: codes.FLOATS)
        searcher = Searcher(X, *kind, 2, prefers_tree=index == "tree")
    every = all_distances(X if queries is None else queries, X, *kind, np.float64, 2)
    if index == "sparse" and metric in ("euclidean", "manhattan", "sqeuclidean"):  # Terms are added in order.
        gaps = (np.abs(X.toarray().astype(float) - query) for query in (X if queries is None else queries).toarray())
        every = np.array([(each if metric == "manhattan" else each * each).cumsum(axis=1)[:, -1] for each in gaps])
        every = np.sqrt(every) if metric == "euclidean" else every
    if queries is None:
        np.fill_diagonal(every, np.inf)
    distances, rows = searcher.nearest(queries, k, 2)
    assert_array_equal(rows, every.argsort(axis=1, kind="stable")[:, :k])
    assert_array_equal(distances, np.take_along_axis(every, rows, axis=1))

    radii, sorts = distances[:, -1].copy(), data.draw(st.booleans())
    found, (owners, rows) = searcher.within(queries, radii, sorts, 2), np.nonzero(every <= radii[:, None])
    order = np.lexsort((every[owners, rows] * sorts, owners))
    assert_array_equal(np.diff(found.starts), np.bincount(owners))
    assert_array_equal(found.rows, rows[order])
    assert_array_equal(found.distances, every[owners, rows][order])


def key_finder(precision, norm):
    tile = new_tile(precision, norm)

    def find_key(form: Format, row: Int32s, panel: Int32s) -> int:
        return lane_of(tile((row, row, row, row, row, row), panel, WIDTH, form.n_words, 0)[5], 8)

    find_key.__name__ = find_key.__qualname__ = f"find_key_{precision}_{norm}"
    return kernel(find_key)


KEY_FINDERS = {form: key_finder(*form) for form in OPERATIONS}


@kernel
def find_bounds(
    form: Format, key: int, distance: float, note: Note, lane_notes: Records[Note], bounds: Float64s
) -> None:
    bounds[0] = codes.last_key_within(form, distance, note, codes.lane_error_of(form, lane_notes[0]))
    bounds[1] = codes.distance_of(form, key, note)


@pytest.mark.parametrize(("precision", "norm"), OPERATIONS)
@given(seed=seeds, width=widths | st.just(3000), offset=st.sampled_from([0, 1e9]), data=st.data())
def test_the_error_bounds_hold_where_all_roundings_pull_one_way(precision, norm, seed, width, offset, data):
    random, is_whole = np.random.default_rng(seed), precision != codes.FLOATS
    limit = codes.whole_limit(precision, norm, width) if is_whole else 2.0**45
    size = data.draw(st.sampled_from([0, 3, limit // 2, limit, 3 * limit]))
    base = np.round(size * (random.choice([-1, 1], width) if seed % 2 else random.uniform(-1, 1, width)))
    other = data.draw(st.sampled_from([base, -base, base + 1, base + random.integers(-3, 4, width)]))
    # Just short of half a step, toward each other or apart.
    steps = np.ones(width) if is_whole else np.spacing(np.abs(base).astype("f4")).astype(float)
    pull = data.draw(st.sampled_from([-0.4999, 0.4999, 0.5001])) * steps * np.where(other >= base, 1, -1)
    frame = Frame(centre=padded(round_up(width), "f8"), scale=data.draw(st.sampled_from([1.0, 1 / 3, 1e-7])))
    frame.centre[:width] = offset
    X = np.array([base + pull, other - pull]) / frame.scale + offset
    distance = np.linalg.norm((X[0].astype(np.longdouble) - X[1]) * frame.scale, [2, 1, np.inf][norm])

    form, note, bounds = codes.new_format(precision, norm, width, limit), Note(), np.empty(2)
    words, panel = padded(form.pitch, "i4"), padded(WIDTH * (form.n_words + 1), "i4")
    (workshop,) = codes.new_workshops(form, 1).originals
    codes.ROW_ENCODERS[precision, norm](form, frame, as_points(X), 0, words, note)
    codes.code_lanes(workshop, frame, as_points(X), np.int32([1]), panel, 8)
    key, lane_error = KEY_FINDERS[precision, norm](form, words, panel), workshop.notes["error"][0]
    find_bounds(form, key, float(distance), note, workshop.notes, bounds)
    assert key <= bounds[0]
    if size <= limit // 2:
        most = np.hypot(bounds[1], is_whole) if norm == 0 else bounds[1] + is_whole
        assert distance <= (most + note.error + is_whole * lane_error) * form.leeway


@pytest.mark.parametrize("name", ["normal", "tails", "groups", "duplicates"])
@pytest.mark.parametrize("width", [3, 20])
def test_large_searches_in_batches_on_any_threads(name, width, monkeypatch):
    monkeypatch.setattr(searching, "_FIRST_BATCH_CELLS", 1)
    X = naive.hard_table(name, 20_300, width, 0, "f4")
    every = all_distances(X[:300], X[300:], 0, 2.0, np.float64, 2)
    for n_threads in (1, 2, 3):
        searcher = Searcher(X[300:], 0, 2.0, n_threads)
        assert_array_equal(searcher.nearest(X[:300], 4, n_threads)[1], every.argsort(axis=1, kind="stable")[:, :4])
        radius = np.quantile(every, 0.1)  # More than the first room for what is found.
        assert_array_equal(
            searcher.within(X[:300], np.full(300, radius), False, n_threads).rows, np.nonzero(every <= radius)[1]
        )


@pytest.mark.parametrize("size", [1e-170, 1e-140, 1e140, 1e170, 1e307])
@pytest.mark.parametrize("width", [2, 20])
@every_metric
def test_extreme_sizes(size, width, metric, p):
    X, kind = np.clip(naive.hard_table("normal", 300, width, 0), -9, 9), kind_of(metric, p)
    every = all_distances(X * size, X * size, *kind, np.float64, 2)
    assert_array_equal(
        Searcher(X * size, *kind, 2).nearest(X * size, 3, 2)[1], every.argsort(axis=1, kind="stable")[:, :3]
    )
    if metric in ("cosine", "minkowski") and size < 1e300:  # These rescale what would overflow.
        assert_allclose(every / (1 if metric == "cosine" else size), naive.distances(X, X, metric, p), 1e-9, 1e-15)


@pytest.mark.parametrize(
    ("name", "width", "is_tree"), [("normal", 3, True), ("normal", 12, False), ("timestamps", 12, True)]
)
def test_a_tree_is_chosen_where_the_rows_fill_few_dimensions(name, width, is_tree):
    index = Searcher(naive.hard_table(name, 9000, width, 0), 0, 2.0, 1)._index
    assert isinstance(index, searching.TreeIndex) == is_tree


def test_more_leaves_than_a_thread_keeps():
    X = naive.hard_table("normal", 40_000, 2, 0)
    rows = Searcher(X, 0, 2.0, 2).nearest(None, 3, 2)[1]
    assert_array_equal(rows, scipy.spatial.KDTree(X).query(X, 4)[1][:, 1:])
