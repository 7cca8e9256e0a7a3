"""Grows a branch below each match in a suffix tree, likeliest node first, and keeps the best."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specbench.decode.control_flow import bounded_while
from specbench.decode.draft import pick
from specbench.ngram import native
from specbench.ngram.forest import NO_NODE, Forest, Tree
from specbench.ngram.scan import for_each_row
from specbench.struct import Struct


class Branch(Struct):
    """Node 0 is the match itself, and is left out. All is zero past `count`."""

    count: Int[Array, "*texts"]
    score: Float[Array, "*texts"]  # the expected number of accepted tokens
    tokens: Int[Array, "*texts width"]
    parents: Int[Array, "*texts width"]
    shares: Float[Array, "*texts width"]  # of the parent's count


def best_branches(
    forest: Forest,
    tails: Int[Array, "texts depth"],
    unseen: Int[Array, " texts"],
    budgets: Float[Array, "texts matches"],
    min_prob: Float[Array, ""] | float,
    width: int,
) -> Branch:
    """Gives each text's branch with the highest score, and of equals the one below the longest match.

    The last `unseen` tokens of a tail are not in the forest. A match of n tokens has `budgets[:, n - 1]`
    nodes at most, and no path is less likely than `min_prob`.
    """
    texts = jnp.arange(len(tails), dtype=jnp.int32)
    if name := native.kernel("branch"):
        whole, real = (jax.ShapeDtypeStruct((len(texts), width), kind) for kind in (jnp.int32, jnp.float32))
        results = texts, jax.ShapeDtypeStruct(texts.shape, jnp.float32), whole, whole, real
        ints = (each.astype(jnp.int32) for each in (*jax.tree.leaves(forest), tails, unseen))
        call = jax.ffi.ffi_call(name, results, vmap_method="sequential")
        return Branch(*call(*ints, jnp.float32(budgets), jnp.float32(min_prob)))

    def of_text(text: Array, tail: Array, unseen: Array, budgets: Array) -> Branch:
        tree = forest.tree_of(text)
        grown = _grown(tree, tree.suffixes(tail, unseen)[1:-1], budgets, min_prob, width)
        best = jax.tree.map(lambda each: each[len(budgets) - 1 - grown.score[::-1].argmax()], grown)
        return Branch(best.count, best.score, best.tokens[1:], best.parents[1:], best.shares[1:])

    branches: Branch = for_each_row(of_text, texts, tails, unseen, budgets)
    return branches


class _Growth(Struct):
    """These are the branches below all matches. Node 0 is the match itself."""

    count: Int[Array, "*matches"]
    score: Float[Array, "*matches"]
    nodes: Int[Array, "*matches nodes"]  # in the suffix tree
    tokens: Int[Array, "*matches nodes"]
    parents: Int[Array, "*matches nodes"]
    shares: Float[Array, "*matches nodes"]
    reach: Float[Array, "*matches nodes"]  # the path's probability
    children: Int[Array, "*matches nodes"]  # drafted so far
    offers: Float[Array, "*matches nodes"]  # the next child's path probability, or 0 if it is too low


def _grown(tree: Tree, matches: Array, budgets: Array, min_prob: Array | float, width: int) -> _Growth:
    places, may_fork = jnp.arange(width + 1, dtype=jnp.int32), tree.forest.trees.leaders.shape[-1] > 1

    def offer(nodes: Array, rank: Array | int, reach: Array) -> tuple[Array, Array, Array]:
        """Gives each node's child of that rank, its share, and its path's probability."""
        leaders = tree.leaders(nodes)
        ranked = jnp.arange(leaders.shape[1]) == jnp.reshape(rank, (-1, 1))
        child = jnp.where(ranked, leaders, NO_NODE).max(1)
        share = tree.count(child).astype(jnp.float32) / jnp.maximum(tree.count(nodes), 1)
        return child, share, jnp.where(reach * share >= min_prob, reach * share, 0)

    def can_grow(growth: _Growth) -> Array:
        return (growth.count < budgets) & (growth.offers.max(1) > 0)

    def step(growth: _Growth) -> _Growth:
        grows, parent = can_grow(growth), growth.offers.argmax(1).astype(jnp.int32)
        above, rank, reach = (
            pick(each, parent[:, None])[:, 0] for each in (growth.nodes, growth.children, growth.reach)
        )
        node, share, chance = offer(above, rank, reach)
        is_parent = grows[:, None] & (places == parent[:, None])
        is_new = grows[:, None] & (places == growth.count[:, None] + 1)

        def with_new(old: Array, new: Array) -> Array:
            return jnp.where(is_new, new[:, None], old)

        sibling = offer(above, rank + 1, reach)[2][:, None] if may_fork else 0
        return _Growth(
            count=growth.count + grows,
            score=growth.score + jnp.where(grows, chance, 0),
            nodes=with_new(growth.nodes, node),
            tokens=with_new(growth.tokens, tree.token(node)),
            parents=with_new(growth.parents, parent),
            shares=with_new(growth.shares, share),
            reach=with_new(growth.reach, chance),
            children=growth.children + is_parent,
            offers=with_new(jnp.where(is_parent, sibling, growth.offers), offer(node, 0, chance)[2]),
        )

    def at_root(values: Array) -> Array:
        return jnp.where(places == 0, values[:, None], 0)

    none, sure = jnp.zeros_like(matches), jnp.ones(len(matches), jnp.float32)
    roots = matches, none, none, sure, sure, none, offer(matches, 0, sure)[2]
    begun = _Growth(none, 0 * sure, *map(at_root, roots))
    return bounded_while(lambda growth: can_grow(growth).any(), step, begun, width)
