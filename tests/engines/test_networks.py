import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax

from fastml._engines.networks.layers import ACTIVATIONS
from fastml._engines.networks.outputs import DERIVERS
from fastml._engines.networks.scoring import scores_of
from fastml._engines.networks.training import Recipe, Trainer

FUNCTIONS = {"identity": np.positive, "logistic": expit, "tanh": np.tanh, "relu": lambda sums: np.maximum(sums, 0)}
LOSSES = {
    "squared_error": lambda y, scores: np.square(scores - y) / 2,
    "poisson": lambda y, scores: np.exp(scores) - y * scores,
    "binomial": lambda y, scores: np.logaddexp(0, scores) - y * scores,
    "multinomial": lambda y, scores: -y * log_softmax(scores, axis=1),
}
layer_sizes = st.lists(st.sampled_from([1, 3, 8, 17, 50]), min_size=2, max_size=4)


def drawn(sizes, random, dtype="f8"):
    coefs = [random.normal(0, shape[0] ** -0.5, shape).astype(dtype) for shape in itertools.pairwise(sizes)]
    return coefs, [random.normal(0, 0.3, size).astype(dtype) for size in sizes[1:]]


def forward(X, parameters, activation):
    for index, (coef, intercept) in enumerate(zip(*parameters, strict=True)):
        X = (FUNCTIONS[activation](X) if index else X) @ coef + intercept
    return X


def trainer_for(sizes, n_rows, recipe, is_sparse=False, dtype="f8", n_threads=1):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, sizes[0])) * (random.random((n_rows, sizes[0])) < 0.5)
    y = softmax(random.normal(size=(n_rows, sizes[-1])), axis=1)
    weights = random.random(n_rows) + 0.1
    start = drawn(sizes, random, dtype)
    trainer, given_X = Trainer(start, recipe, is_sparse, n_threads), scipy.sparse.csr_array(X) if is_sparse else X
    trainer.set_rows(given_X, y, weights)
    return trainer, given_X, X, y, weights, start


@given(
    layer_sizes,
    st.integers(1, 70),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from(list(DERIVERS)),
    st.booleans(),
    st.sampled_from(["f8", "f4"]),
)
def test_scores_and_losses_are_numpys(sizes, n_rows, activation, loss, is_sparse, dtype):
    recipe, tolerance = Recipe(activation, loss, "gradient", 0, 31), 1e-12 if dtype == "f8" else 2e-5
    trainer, given_X, X, y, weights, start = trainer_for(sizes, n_rows, recipe, is_sparse, dtype)
    scores = forward(X, start, activation)
    assert_allclose(trainer.scores(given_X), scores, atol=tolerance)
    found = trainer.gradient(start, np.arange(n_rows, dtype=np.int32))[0]
    assert_allclose(found, weights @ LOSSES[loss](y, scores).sum(axis=1), rtol=tolerance, atol=100 * tolerance)


@given(
    layer_sizes,
    st.integers(1, 70),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from(list(DERIVERS)),
    st.booleans(),
    st.booleans(),
)
def test_gradients_are_the_numerical_ones(sizes, n_rows, activation, loss, is_sparse, is_disturbed):
    recipe = Recipe(activation, loss, "gradient", 0, 31, dropout=0.3 * is_disturbed, input_noise=0.2 * is_disturbed)
    trainer, *_, start = trainer_for(sizes, n_rows, recipe, is_sparse)

    def at(parameters):
        trainer.draw(5, n_rows)
        return trainer.gradient(parameters, np.arange(n_rows, dtype=np.int32))

    slopes, random = at(start)[1], np.random.default_rng(1)
    for kind, layer in itertools.product(range(2), range(len(sizes) - 1)):
        direction, ends = random.normal(size=start[kind][layer].shape), []
        for sign in (1, -1):
            moved = [list(each) for each in start]
            moved[kind][layer] = start[kind][layer] + sign * 1e-7 * direction
            ends.append(at(moved)[0])
        assert (ends[0] - ends[1]) / 2e-7 == pytest.approx(np.vdot(slopes[kind][layer], direction), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(("is_sparse", "noise"), [(False, 0.1), (True, 0.0)])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_threads_change_nothing(is_sparse, noise, dtype):
    recipe, results = Recipe("relu", "multinomial", "adam", 0.1, 101, dropout=0.2, input_noise=noise), []
    for n_threads in (1, 3):
        trainer = trainer_for([130, 70, 33, 4], 450, recipe, is_sparse, dtype, n_threads)[0]
        trainer.job.rate = 0.01
        trainer.draw(0, 450)
        results.append([*trainer.run(np.arange(450, dtype=np.int32)), *trainer.parameters()[0]])
    assert trainer.job.team.size == 3
    for one, other in zip(*results, strict=True):
        assert_array_equal(one, other)


@given(layer_sizes, *map(st.sampled_from, ([1, 128, 129, 300], ACTIVATIONS, ["f8", "f4"], "CF")), st.booleans())
def test_scores_from_plain_arrays_are_numpys(sizes, n_rows, activation, dtype, order, is_sparse):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, sizes[0])) * (random.random((n_rows, sizes[0])) < 0.5)
    parameters = [[np.asarray(each, order=order) for each in part] for part in drawn(sizes, random, dtype)]
    for each in itertools.chain(*parameters):
        each.flags.writeable = False
    found = scores_of(scipy.sparse.csr_array(X) if is_sparse else X, sizes, activation, parameters, dtype == "f4", 3)
    assert_allclose(found, forward(X, parameters, activation), atol=1e-12 if dtype == "f8" else 2e-5)
