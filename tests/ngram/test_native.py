"""The C++ forms of learning leave the very arrays that XLA's do."""

import shutil
import warnings

import jax
import numpy as np
import pytest

from specbench.ngram import native
from specbench.ngram.cache import NgramCache
from specbench.ngram.journal import Journal
from specbench.ngram.learning import learn, least_room
from specbench.ngram.table import COUNTS, WAYS, CountTable, hash_tokens
from tests.ngram.reference import skewed_texts

WIDE = [token for follower in range(150) for token in (0, follower)]  # one context spills onto many pages
TEXT = np.int32([*WIDE, *np.concatenate(skewed_texts(1, 6, 300, 150)), *WIDE[::-1]])


def needs_compiler():
    if jax.default_backend() != "cpu" or not shutil.which(native.library._command()[0]):
        pytest.skip("there is no CPU with a C++ compiler")
    assert native.kernel("learn"), "the sources do not compile"


def scrambled(arrays, seed):
    """Half of all numbers are changed, to small ones, extreme ones or any bits at all."""
    rng = np.random.default_rng(seed)

    def scramble(array):
        bits = np.asarray(array).view(np.int32)
        wrong = [
            rng.integers(-3, 300, bits.shape),
            rng.integers(-(2**31), 2**31, bits.shape),
            -(2**31),
            2**31 - 1,
        ]
        mixed = np.choose(rng.integers(8, size=bits.shape), [bits] * 4 + wrong)
        return np.asarray(mixed, np.int32).view(array.dtype)

    return jax.tree.map(scramble, arrays)


@jax.jit
def taught(table, journal, start, end):
    return learn(table, TEXT, start, end), journal.append(TEXT, start, end)


@pytest.mark.parametrize(
    ("max_ngram", "room", "by_recency"),
    [
        (4, least_room(4), False),
        pytest.param(2, 200, True, marks=pytest.mark.slow),
        pytest.param(7, 2**14, False, marks=pytest.mark.slow),
    ],
)
def test_both_forms_learn_the_same_through_spills_evictions_and_a_full_ring(max_ngram, room, by_recency):
    needs_compiler()
    ours = theirs = CountTable.of(NgramCache(max_ngram).records, room, by_recency), Journal.of(TEXT[:0], 512)
    for span in [(0, 1), (5, 5), (0, 40), (2, len(TEXT)), (280, 500), (100, 700)]:
        ours = taught(*ours, *span)
        with native.xla_only(True):
            theirs = taught(*theirs, *span)
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert ours[0].pages[:, COUNTS].sum() > 100
    assert "ffi_call" in str(taught.trace(*ours, 0, 1).jaxpr)
    with native.xla_only(True):
        assert "ffi_call" not in str(taught.trace(*ours, 0, 1).jaxpr)


def test_both_forms_learn_the_same_in_an_index_that_a_crowded_bucket_has_widened():
    needs_compiler()
    keys = np.int32([[token, 0] for token in range(1000)])
    crowd = np.flatnonzero(hash_tokens(keys, 32) == 0)[: WAYS + 3]
    cache = NgramCache(1)
    for token in crowd[:-1]:
        cache.add([token, 1])
    table, text = CountTable.of(cache.records, 64), np.int32(crowd[::-1])
    assert table.index.shape == (32, WAYS + 2)
    before = jax.tree.map(np.array, table)
    ours = learn(table, text, 0, len(text))
    jax.tree.map(np.testing.assert_array_equal, table, before)  # in place, but never in the caller's arrays
    with native.xla_only(True):
        jax.tree.map(np.testing.assert_array_equal, ours, jax.jit(learn)(table, text, 0, len(text)))


def test_a_corrupt_table_or_span_is_survived_and_a_wrong_shape_is_refused():
    needs_compiler()
    sound = taught(CountTable.of(NgramCache(4).records, least_room(4)), Journal.of(TEXT[:0], 512), 0, 900)
    for seed in range(20):
        _, journal = taught(*scrambled(sound, seed), -5, 2**31 - 1)
        assert 0 <= journal.end < 512
    with pytest.raises(Exception, match="wrong size"):
        jax.block_until_ready(taught(sound[0].replace(index=sound[0].index[:3]), sound[1], 0, 9))


def test_with_no_compiler_it_warns_once_and_xla_runs(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-c++")
    unbuilt = native.library.Sources(native.SOURCES.folder, ("learn",))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [native.kernel("learn", unbuilt) for _ in range(2)] == [None, None]
    assert ["run on XLA" in str(each.message) for each in said] == [True]
