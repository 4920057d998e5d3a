import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._engines.embedding.affinities import conditional
from fastml._engines.embedding.forces import Forces, TreeForces, with_stride
from tests.naive import pairwise


@given(st.integers(4, 40), st.floats(1.5, 3.5), st.sampled_from([1e-150, 1.0, 1e150]), st.integers(0, 99))
def test_affinities_have_the_perplexity_in_any_unit(width, perplexity, unit, seed):
    distances = np.random.default_rng(seed).lognormal(size=(5, width))
    expected = pairwise.conditional_affinities(distances, perplexity)
    assert_allclose(conditional(distances * unit, perplexity, 1), expected, atol=1e-5)


def test_ties_beyond_the_perplexity_share_evenly():
    assert_allclose(conditional(np.array([[0.0, 0, 0, 0, 1], [2, 2, 2, 2, 2]]), 2, 1), [[0.25] * 4 + [0], [0.2] * 5])


def found_and_expected(n_rows, n_components, is_own, angle, n_threads=1, spread=10):
    random = np.random.default_rng(n_rows)
    fixed = with_stride(spread * random.normal(size=(n_rows, n_components)))
    moving = fixed if is_own else with_stride(spread * random.normal(size=(37, n_components)))
    shares = scipy.sparse.random_array((len(moving), n_rows), density=0.2, rng=0, dtype="f4", format="csr")
    arguments = shares, moving, fixed, n_components, n_threads
    forces = TreeForces(*arguments, angle=angle) if n_components <= 3 else Forces(*arguments)
    forces.update()
    return (forces.pulls, forces.pushes, forces.sums), pairwise.forces(shares.toarray(), moving, fixed, forces.freedom)


@given(st.integers(2, 500), st.integers(1, 4), st.booleans())
def test_without_an_angle_the_forces_are_exact(n_rows, n_components, is_own):
    for found, expected in zip(*found_and_expected(n_rows, n_components, is_own, 0.0), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("n_components", [1, 2, 3])
@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("spread", [1e-4, 1, 30])
def test_cells_stand_in_well_on_any_number_of_threads(n_components, is_own, spread):
    found, expected = found_and_expected(1500, n_components, is_own, 0.5, 1, spread)
    for own, exact, threaded in zip(
        found, expected, found_and_expected(1500, n_components, is_own, 0.5, 3, spread)[0], strict=True
    ):
        assert np.linalg.norm(own - exact) < 0.03 * np.linalg.norm(exact)
        assert_array_equal(own, threaded)


def forces_after_mixing(n_threads):
    random = np.random.default_rng(0)
    places, shares = with_stride(10 * random.normal(size=(20_000, 2))), scipy.sparse.eye_array(20_000, dtype="f4")
    places[0] = 1e6  # Its leaf must not hide the growth of the others.
    forces = TreeForces(shares.tocsr(), places, places, 2, n_threads, angle=0.5)
    forces.update()
    random.shuffle(places[1:])
    forces.update()
    return forces


def test_points_that_mix_in_one_step_still_get_short_lists():
    alone, shared = forces_after_mixing(1), forces_after_mixing(3)
    assert 0 < alone._job.lists["count"][0] < 2000
    assert_array_equal(shared.pushes, alone.pushes)
