import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specbench.decode.contracts import Outcome, Scores
from specbench.decode.draft import Draft
from specbench.errors import InputError
from specbench.proposers.recycled import Recycled
from specbench.proposers.recycling import RANK_CHANCES, Recycling, best_tree
from specbench.run import run_decode
from specbench.sampling.settings import Sampling
from specbench.targets.markov import markov
from tests.proposers.catalog import history_of
from tests.proposers.test_counting import replay


def test_the_tree_holds_the_likeliest_paths_of_ranks():
    parents, ranks, _ = best_tree(12, 8)
    reach = [1.0]
    for parent, rank in zip(parents, ranks, strict=True):
        reach.append(reach[parent] * RANK_CHANCES[rank])
    every = [
        np.prod(path)
        for depth in range(1, 7)
        for path in itertools.product(RANK_CHANCES[: 9 - depth], repeat=depth)
    ]
    np.testing.assert_allclose(reach[1:], sorted(every, reverse=True)[:12])


def test_the_rounds_are_those_of_the_rule_in_plain_python():
    target, prompts, width, length = (
        markov(vocab_size=30, order=2, sharpness=1),
        [[1, 2], [3, 4, 5], [1, 2]],
        20,
        40,
    )
    options = {"draft_len": width, "max_new_tokens": length, "leaks": "allow"}
    run = run_decode(target, prompts, Recycling(), None, Sampling(temperature=0), **options)
    top, table, rounds = np.argsort(-np.array(target.logits))[..., :8], {}, []
    for prompt in prompts:
        text = list(prompt)
        while len(text) < len(prompt) + length:
            nodes = [tuple(text)]
            for parent, rank in zip(*best_tree(width, 8)[:2], strict=True):
                above = nodes[parent]
                nodes.append((*above, table[above[-1]][rank]) if above and above[-1] in table else None)
            accepted = [nodes[0]]
            while (longer := (*accepted[-1], top[accepted[-1][-2:]][0])) in nodes:
                accepted.append(longer)
            room = len(prompt) + length - len(text)
            for node in [*filter(None, nodes), *accepted[: room + 1]]:
                table[node[-1]] = top[node[-2:]]
            rounds.append((sum(map(bool, nodes)) - 1, min(len(accepted), room)))
            text = list(longer)
    assert list(zip(run.steps["drafted"], run.steps["emitted"], strict=True)) == rounds


@pytest.mark.parametrize("vocab_size", [6, 7])  # with as many nodes as slots, and with fewer
def test_rows_write_in_a_fixed_order_and_idle_rows_not_at_all(vocab_size):
    draft = Draft.of(jnp.array([[2], [2], [3]]))
    outcome = Outcome(
        history_of([[1, 0]] * 3, 4),
        draft,
        Scores(jnp.eye(6, vocab_size).reshape(3, 2, -1)),
        jnp.zeros((3, 1), int),
        jnp.zeros(3, int),
        jnp.zeros((3, 2), int),
        jnp.array([1, 1, 0]),
    )
    table = jax.jit(Recycled.update)(Recycled.empty(vocab_size), outcome)
    assert table.tokens[:4, 0].tolist() == [-1, 2, 3, -1]


def test_a_trace_is_refused_by_name():
    with pytest.raises(InputError, match="recycling needs the target's logits"):
        replay(Recycling(), [([1], [2])])
