import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from fastml._engines.trees.ranking import MAX_KEY, rank_columns, rank_values, spread_by_value

columns = arrays(float, st.tuples(st.integers(1, 4), st.integers(1, 60)), elements=st.floats(allow_infinity=False))


@given(columns)
def test_ranks_match_numpy(block):
    ranks, distinct, starts = rank_columns(block)
    for index, column in enumerate(block):
        values, expected = np.unique(column, return_inverse=True)
        assert_array_equal(ranks[index], expected)
        assert_array_equal(rank_values(column).ranks[0], expected)
        assert_array_equal(distinct[starts[index] : starts[index + 1]], values)


@pytest.mark.parametrize("n_distinct", [4096, 4097, 20_000])
def test_values_that_differ_only_in_their_last_bits(n_distinct):
    values = 1 + np.random.default_rng(0).permutation(30_000) % (n_distinct - 1) * 2.0**-52
    values[np.flatnonzero(values == 1)[0]] = -1e300
    assert_array_equal(rank_values(values).ranks[0], np.unique(values, return_inverse=True)[1])


@given(columns)
def test_spread_keys_keep_distinct_values_apart(block):
    _, distinct, starts = rank_columns(block)
    for keys in np.split(spread_by_value(distinct, starts), starts[1:-1]):
        assert (np.diff(keys) > 0).all()
        assert 0 <= keys[0] <= keys[-1] <= MAX_KEY
