"""The C++ forms of the suffix trees leave the very arrays, and grow the very branches, that XLA's do."""

import jax
import numpy as np
import pytest

from specbench.ngram import native
from specbench.ngram.branches import best_branches
from specbench.ngram.forest import Forest
from tests.ngram.test_native import needs_compiler, scrambled

ROWS, CAPACITY, WIDTH = 3, 120, 5


@pytest.fixture(autouse=True)
def compiler():
    needs_compiler()


def texts_of(rng):
    """One text has few tokens, one has many, and one long runs. A negative token parts two sequences."""
    few, many = rng.integers(3, size=CAPACITY), rng.zipf(1.3, CAPACITY) % 50
    texts = np.int32([few, many, np.arange(CAPACITY) // 9 % 2])
    return np.where(rng.random(texts.shape) < 0.03, -1, texts)


def round_of(rng, texts, ends, depth):
    unseen = rng.choice(np.int32([0, 0, 1, 2, depth]), ROWS)
    tails = np.take_along_axis(texts, ((ends + unseen)[:, None] + np.arange(-depth, 0)) % CAPACITY, 1)
    budgets = np.float32(rng.integers(-1, 3 * WIDTH, (ROWS, depth - 1)).clip(max=WIDTH))
    return texts, ends, tails, unseen, budgets, rng.choice(np.float32([0, 0.1, 0.25, 0.5]))


@jax.jit
def played(forest, texts, ends, *asked):
    forest = forest.extended(texts, ends)
    return forest, best_branches(forest, *asked, WIDTH)


@pytest.mark.parametrize(
    ("trees", "depth", "leaders", "by_count"),
    [
        (1, 6, WIDTH, True),
        pytest.param(ROWS, 24, 1, True, marks=pytest.mark.slow),
        pytest.param(ROWS, 2, 3, False, marks=pytest.mark.slow),
    ],
)
def test_both_forms_agree_in_every_round_and_after_a_clearing(trees, depth, leaders, by_count):
    rng, drafted = np.random.default_rng(0), 0
    forest = Forest.empty(trees, ROWS, ROWS * CAPACITY // trees, depth, leaders, by_count)
    for _ in range(4):
        texts = texts_of(rng)
        for ends in np.sort(rng.integers(CAPACITY + 1, size=(30, ROWS), dtype=np.int32), axis=0):
            arguments = forest, *round_of(rng, texts, ends, depth)
            forest, branches = played(*arguments)
            with native.xla_only(True):
                jax.tree.map(np.testing.assert_array_equal, (forest, branches), played(*arguments))
            drafted += np.sum(branches.count)
        forest = jax.jit(lambda old: old.cleared(np.ones(trees, bool)).restarted(np.ones(ROWS, bool)))(forest)
    assert drafted > 150
    assert str(played.trace(*arguments).jaxpr).count("ffi_call") == 2
    with native.xla_only(True):
        assert "ffi_call" not in str(played.trace(*arguments).jaxpr)


def test_a_corrupt_or_overfull_forest_is_survived_and_a_wrong_shape_is_refused():
    rng = np.random.default_rng(0)
    asked = round_of(rng, texts_of(rng), np.full(ROWS, CAPACITY, np.int32), 6)
    for room in (ROWS * CAPACITY, 2):
        sound = played(Forest.empty(1, ROWS, room, 6, WIDTH), *asked)[0].restarted(np.ones(ROWS, bool))
        for seed in range(100):
            _, branches = played(*scrambled((sound, *asked), seed))
            assert set(branches.count.tolist()) <= set(range(WIDTH + 1))
    with pytest.raises(Exception, match="empty array"):
        jax.block_until_ready(played(Forest.empty(1, ROWS, 2, 6, leaders=0), *asked))
