import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specbench.decode.draft import Draft


def path_of(parents, node):
    return [*path_of(parents, parents[node - 1]), node - 1] if node else []


@pytest.mark.parametrize(("width", "is_chain"), [(1, False), (8, False), (32, False), (6, True)])
def test_tree_methods_agree_with_walking_the_parents(width, is_chain):
    rng, rows = np.random.default_rng(width), 60
    parents = np.maximum(np.arange(width) - rng.geometric(0.6, (rows, width)) + 1, 0)
    parents[0] = np.arange(width)  # the deepest tree
    counts, passes = rng.integers(0, width + 1, rows), rng.random((rows, width)) < 0.8
    draft = Draft.of(
        np.tile(np.arange(width) + 100, (rows, 1)), counts, parents=None if is_chain else parents
    )

    @jax.jit
    def measure(draft):
        node = draft.longest_path(passes)
        tails = draft.tails(jnp.tile(jnp.array([7, 8, 9]), (rows, 1)))
        return draft.depths(), draft.height(), node, draft.path_to(node), tails, draft.prune(passes)

    depths, height, node, path, tails, pruned = jax.tree.map(np.asarray, measure(draft))
    for row in range(rows):
        paths = [path_of(np.asarray(draft.parents)[row], k) for k in range(width + 1)]
        reached = [k for k in range(counts[row] + 1) if passes[row, paths[k]].all()]
        assert depths[row].tolist() == list(map(len, paths))
        assert height[row] == max(map(len, paths[: counts[row] + 1]))
        assert node[row] == max(reached, key=lambda k: len(paths[k]))
        assert path[row, : depths[row, node[row]]].tolist() == paths[node[row]]
        assert tails[row].tolist() == [[7, 8, 9, *(100 + i for i in each)][-3:] for each in paths]
        kept = [
            pruned.tokens[row, path_of(pruned.parents[row], k)] - 100 for k in range(pruned.count[row] + 1)
        ]
        assert [each.tolist() for each in kept] == [paths[k] for k in reached]
