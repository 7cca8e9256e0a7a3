"""`blend`'s C++ form drafts what XLA's does. The weights are jittered, so that no two are equal."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specbench.decode.contracts import Context, Setup
from specbench.decode.draft import Draft
from specbench.ngram import native
from specbench.proposers import blend_native
from specbench.proposers.blend import SWITCHES, Blend
from specbench.sampling.settings import Sampling
from specbench.system import library
from tests.ngram.reference import skewed_texts
from tests.ngram.test_cache import cache_of
from tests.ngram.test_native import needs_compiler, scrambled
from tests.proposers.catalog import history_of

VOCAB, WIDTH = 40, 12
EARLIER = skewed_texts(2, 12, 300, VOCAB)
TEXTS = [
    *skewed_texts(0, 24, 600, VOCAB),
    *([*text, *text[:-9]] for text in skewed_texts(3, 6, 200, VOCAB) if len(text) > 9),
    *(text[:-20] for text in EARLIER[:6] if len(text) > 20),
    np.concatenate(skewed_texts(4, 40, 300, VOCAB))[:4500].tolist(),  # longer than the window
    [token << 14 for token in EARLIER[0]] * 2,  # these share the low bits by which votes are added up
    *([], [3], [5, 6, 7] * 60, [1] * 300),
]
ROWS = len(TEXTS)
ON_A_MESH = """
from specbench import Blend, Sampling, load_random, run_decode
for mesh in (None, {"data": 2, "tensor": 2}):
    target, prompts = load_random("tiny", "float32", kernels="xla", mesh=mesh), [[1, 2, 3] * 4, [4], [5, 6]]
    blend, sizes = Blend(memory_capacity=2**10), {"draft_len": 4, "max_new_tokens": 12, "batch_size": 2}
    run = run_decode(target, prompts, blend, None, Sampling(0), **sizes)
    print(run.steps["accepted"].tolist(), run.memory.learned.table.clock)
"""


@pytest.fixture(autouse=True)
def compiler():
    needs_compiler()


def prepared(folder, texts=TEXTS, width=WIDTH, guided=False, **settings):
    """Gives the arguments of `drafted`, with every source filled, and with provisional prefixes."""
    rng, rows = np.random.default_rng(0), len(texts)
    cache_of(*skewed_texts(1, 20, 300, VOCAB), max_ngram=3).save(folder / "corpus")
    setup = Setup(rows, max(map(len, texts)) + width + 1, width, VOCAB)
    blend = Blend(corpus=folder / "corpus", memory_capacity=2**13, **settings).prepare(setup)
    weights = jax.tree.map(lambda terms: np.float32(terms + rng.normal(0, 0.1, terms.shape)), blend.weights)
    memory = blend.load_memory(setup)
    earlier = history_of(EARLIER, 300).replace(prompt_length=jnp.zeros(len(EARLIER), jnp.int32))
    memory = jax.jit(Blend.finish)(blend, memory, earlier, np.ones(len(EARLIER), bool))
    memory = memory.replace(recycled=tuple(filled(table, rng) for table in memory.recycled))

    history = history_of(texts, setup.capacity)
    history = history.replace(prompt_length=np.int32(history.length * rng.random(rows)))
    prefix = Draft.of(rng.integers(4, size=(rows, 3)), rng.integers(-4, 4, rows).clip(0))
    limit = jnp.int32(rng.integers(0, 4 * width, rows).clip(0, width))
    keys = jax.random.split(jax.random.key(0), rows)
    context = Context(history, keys, Sampling(0).bind(VOCAB), limit, width, prefix).replace(
        key=None, sampling=None
    )
    guide = Draft.of(
        rng.permuted(np.tile(np.arange(7), (rows, 1)), axis=1),
        rng.integers(8, size=rows),
        parents=np.int32([0, 0, 1, 1, 2, 3, 0]),
        confidence=jnp.float32(rng.random((rows, 7))),
    )
    return blend.replace(weights=weights), memory, context, guide if guided else None


def filled(table, rng):
    contexts = np.int32(rng.integers(VOCAB // 2, size=(300, table.contexts.shape[1])))
    slots, table = np.array(table._slot(contexts)), jax.tree.map(np.array, table)
    table.contexts[slots], table.tokens[slots] = contexts, rng.integers(-1, VOCAB, (300, 8))
    table.probs[slots] = rng.dirichlet(np.full(8, 0.3), 300)
    return table


@jax.jit
def drafted(blend, memory, context, guide):
    return blend.draft(memory, context, guide)


def real_parts(draft):
    draft = jax.device_get(draft)
    real = np.arange(draft.width) < draft.count[:, None]
    return draft.count, *(
        part[real] for part in (draft.tokens, draft.parents, draft.source, draft.confidence)
    )


def assert_equal(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


@pytest.mark.parametrize(
    "settings",
    [
        {"guided": True, "min_probability": 0.02},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({}, {"tree": False}, *({switch: False} for switch in SWITCHES))
        ),
    ],
    ids=str,
)
def test_both_forms_draft_the_same(tmp_path, settings):
    arguments = prepared(tmp_path, **settings)
    *ours, confidence = real_parts(drafted(*arguments))
    with native.xla_only(True):
        *theirs, wanted = real_parts(drafted(*arguments))
        assert "ffi_call" not in str(drafted.trace(*arguments).jaxpr)
    assert_equal(ours, theirs)
    np.testing.assert_allclose(confidence, wanted, rtol=1e-4)
    assert ours[0].sum() > 4 * ROWS


def test_a_subclass_with_its_own_evidence_is_heeded():
    class Deaf(Blend):
        def sources_at(self, memory, row, tail, pending, width):
            return super().sources_at(memory, row.replace(length=jnp.int32(0)), tail, pending, width)

    keys, sampling = jax.random.split(jax.random.key(0), 1), Sampling(0).bind(VOCAB)
    context = Context(history_of([[5, 6, 7] * 3], 16), keys, sampling, jnp.int32([2]), 2)
    assert [drafted(kind(), None, context, None).count[0] for kind in (Blend, Deaf)] == [2, 0]


def test_a_draft_is_the_same_alone_among_its_twins_and_under_vmap(tmp_path):
    blend, memory, context, _ = prepared(tmp_path, [[1, 2, 3, *TEXTS[0] * 9][:200]] * 64)
    tokens = np.array(context.history.tokens)
    tokens[1::2, 0] = 9  # out of the tail's sight
    prefix = context.prefix.replace(tokens=jnp.zeros_like(context.prefix.tokens))
    history = context.history.replace(tokens=tokens, prompt_length=context.history.prompt_length // 100 * 100)
    context = context.replace(history=history, prefix=prefix)
    alone = jax.vmap(functools.partial(drafted, blend, memory, guide=None))(
        jax.tree.map(lambda leaf: leaf[:, None], context)
    )
    assert_equal(drafted(blend, memory, context, None), jax.tree.map(lambda leaf: leaf[:, 0], alone))


@pytest.mark.parametrize("width", [0, 1, 300])
def test_corrupt_arguments_give_a_wrong_draft_at_worst(tmp_path, width):
    arguments = list(prepared(tmp_path, guided=True))
    arguments[0] = arguments[0].replace(min_probability=np.float32(0))
    arguments[2] = arguments[2].replace(draft_len=width, limit=np.full(ROWS, 2**31 - 1, np.int32))
    for seed in range(8):
        broken = [scrambled(each, seed) if seed % 4 == at else each for at, each in enumerate(arguments)]
        draft = jax.device_get(drafted(*broken))
        assert np.all((draft.count >= 0) & (draft.count <= width))
        assert np.all((draft.parents >= 0) & (draft.parents <= np.arange(width)))


@pytest.mark.slow
def test_64_bit_mode_changes_nothing(tmp_path):
    usual = drafted(*prepared(tmp_path, guided=True))
    with jax.enable_x64(True):
        assert_equal(drafted(*prepared(tmp_path, guided=True)), usual)


@pytest.mark.slow
def test_the_portable_build_gives_the_same_bits(tmp_path, monkeypatch):
    arguments = prepared(tmp_path, guided=True)
    fastest = drafted(*arguments)
    monkeypatch.setattr(
        native, "kernel", lambda name, _: library.register(blend_native.SOURCES, "portable")[name]
    )
    assert_equal(jax.jit(lambda *each: Blend.draft(*each))(*arguments), fastest)


@pytest.mark.slow
def test_a_mesh_drafts_and_learns_what_one_device_does():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run([sys.executable, "-c", ON_A_MESH], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    one, four = done.stdout.splitlines()
    assert one == four
