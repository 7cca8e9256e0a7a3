"""Suffix trees of bounded depth, which grow a token at a time inside the compiled loop.

A node is an n-gram, and its number says where that first ended and how long it is, so none is ever
allocated. A node keeps its eldest child. Younger children are in a hash table, and a node that has any keeps
a list of leading children too. A tree has at most one leaf for each token, which bounds both.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specbench.decode.control_flow import bounded_while, strided_while
from specbench.ngram import native
from specbench.ngram.table import WAYS, hash_tokens
from specbench.struct import Struct, static
from specbench.system.devices import platform

NO_NODE, ROOT = 0, 1  # all that is stored of NO_NODE is zero
MAX_NODES = 2**30
UNROLLED = 4
_NOWHERE = 2**31 - 1  # a write to this index is dropped

Nodes = Int[Array, "*nodes"]
Writes = dict[str, tuple[Array, ...]]  # by field: indices along each axis after the first, then values


class Trees(Struct):
    """Each array has an entry for each tree. Places in a tree's text count from 1."""

    tokens: Int[Array, "trees places"]
    visits: Int[Array, "trees nodes 2"]  # its count, and the place where it last ended
    links: Int[Array, "trees nodes 2"]  # its eldest child, and its row of `leaders`
    leaders: Int[Array, "trees forks leaders"]
    edges: Int[Array, "trees buckets ways 3"]  # a parent, a token and the child
    used: Int[Array, "trees 1 2"]  # the last place, and the last row of `leaders`


class Forest(Struct):
    """A forest counts the n-grams of a batch's texts, in a tree for each or in one tree for all."""

    trees: Trees
    tips: Int[Array, "texts lengths"]  # the nodes of the last 0 to `depth` tokens added from each text
    added: Int[Array, " texts"]  # the position in each text up to which it has been added
    # Leaders are the commonest children, and of equals the one that got there first; or else the eldest.
    by_count: bool = static()

    @staticmethod
    def empty(
        trees: int, texts: int, room: int, depth: int, leaders: int = 1, by_count: bool = True
    ) -> "Forest":
        """Each tree has room for `room` tokens, and counts n-grams of up to `depth`, which is at least 2."""
        places = room + 1
        nodes, buckets = places * depth, -(-places // 2)
        shapes = (places,), (nodes, 2), (nodes, 2), (places, leaders), (buckets, WAYS, 3), (1, 2)
        arrays = (jnp.zeros((trees, *shape), jnp.int32) for shape in shapes)
        tips = jnp.zeros((texts, depth + 1), jnp.int32).at[:, 0].set(ROOT)
        return Forest(Trees(*arrays), tips, jnp.zeros(texts, jnp.int32), by_count)

    @property
    def depth(self) -> int:
        return self.tips.shape[1] - 1

    def tree_of(self, text: Array) -> "Tree":
        return Tree(self, text % len(self.trees.used), self.tips[text])

    def cleared(self, which: Bool[Array, " trees"]) -> Self:
        """Empties some trees. Their texts must then be restarted."""
        chosen = jnp.nonzero(which, size=len(which))[0]

        def clear(turn: Array, trees: Trees) -> Trees:
            tree = chosen[turn]
            return trees.replace(
                links=trees.links.at[tree, ROOT].set(0),
                edges=trees.edges.at[tree].set(0),
                used=trees.used.at[tree].set(0),
            )

        return self.replace(trees=jax.lax.fori_loop(0, which.sum(), clear, self.trees))

    def restarted(self, which: Bool[Array, " texts"], start: Int[Array, " texts"] | int = 0) -> Self:
        """Begins some texts anew, at `start`. No n-gram reaches back before it."""
        forgotten = which[:, None] & (jnp.arange(self.depth + 1) > 0)
        return self.replace(
            tips=jnp.where(forgotten, NO_NODE, self.tips), added=jnp.where(which, start, self.added)
        )

    def extended(self, texts: Int[Array, "texts capacity"], ends: Int[Array, " texts"]) -> "Forest":
        """Adds what is new of each text, lowest first. A negative token parts two sequences."""
        if name := native.kernel("extend"):
            *trees, tips, added = native.update(
                name, jax.tree.leaves(self), texts, ends, by_count=self.by_count
            )
            return Forest(Trees(*trees), tips, added, self.by_count)

        def plan(forest: Forest) -> tuple[Array, Writes, Array]:
            waiting = forest.added < ends
            text = waiting.argmax().astype(jnp.int32)
            token = jnp.where(waiting[text], texts[text, forest.added[text]], -1)
            return jnp.where(waiting[text], text, _NOWHERE), *forest.tree_of(text).writes_for(token)

        # Each step stores what the one before planned. Were a write to follow a read, XLA would copy it all.
        def step(carry: tuple[Forest, Any]) -> tuple[Forest, Any]:
            forest = carry[0]._written(*carry[1])
            return forest, plan(forest)

        def going(carry: tuple[Forest, Any]) -> Array:
            return carry[1][0] != _NOWHERE

        plan = jax.jit(plan, inline=True)  # so that finding its shapes does not trace it a second time
        _, writes, tips = jax.tree.map(lambda leaf: jnp.full_like(leaf, _NOWHERE), jax.eval_shape(plan, self))
        no_text = jnp.where((self.added < ends).any(), _NOWHERE - 1, _NOWHERE)
        return strided_while(going, step, (self, (no_text, writes, tips)))[0]

    def _written(self, text: Array, writes: Writes, tips: Array) -> Self:
        tree = jnp.where(text < len(self.added), text % len(self.trees.used), _NOWHERE)
        arrays = {
            name: getattr(self.trees, name).at[tree, *indices].set(values, mode="drop")
            for name, (*indices, values) in writes.items()
        }
        return self.replace(
            trees=Trees(**arrays),
            tips=self.tips.at[text].set(tips, mode="drop"),
            added=self.added.at[text].add(1, mode="drop"),
        )


class Tree(Struct):
    """This is the tree of one text. Its methods take nodes of any shape, and give zeros for NO_NODE."""

    forest: Forest
    number: Int[Array, ""]
    tips: Int[Array, " lengths"]

    def first_end(self, nodes: Nodes) -> Nodes:
        return nodes // self.forest.depth

    def last_end(self, nodes: Nodes) -> Nodes:
        return self._read("visits", nodes)[..., 1]

    def count(self, nodes: Nodes) -> Nodes:
        """Counts occurrences, including one at the end of a text, which nothing follows."""
        return self._read("visits", nodes)[..., 0]

    def token(self, nodes: Nodes) -> Nodes:
        return self._read("tokens", self.first_end(nodes))

    def leaders(self, nodes: Nodes) -> Int[Array, "*nodes leaders"]:
        eldest, fork = jnp.unstack(self._read("links", nodes), axis=-1)
        listed = self._read("leaders", fork)
        is_only_child = (fork == 0)[..., None] & (jnp.arange(listed.shape[-1]) == 0)
        return jnp.where(is_only_child, eldest[..., None], listed)

    def followed(self, nodes: Nodes) -> Nodes:
        """Counts the occurrences that a token follows, in a tree of one text."""
        return self.count(nodes) - ((nodes[..., None] == self.tips).any(-1) & (nodes != NO_NODE))

    def child(self, nodes: Nodes, token: Int[Array, ""]) -> Nodes:
        eldest = self._read("links", nodes)[..., 0]
        parents, tokens, children = jnp.unstack(self._bucket(nodes, token)[1], axis=-1)
        younger = jnp.where((parents == nodes[..., None]) & (tokens == token), children, NO_NODE).max(-1)
        return jnp.where(self.token(eldest) == token, eldest, younger)

    def suffixes(self, tail: Int[Array, " width"], new: Int[Array, ""] | int) -> Int[Array, " lengths"]:
        """Gives the nodes of the last 0 to `depth` tokens of `tail`, of which `new` come after the tips."""

        def follow(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            left, tips = carry
            return left - 1, jnp.append(tips[:1], self.child(tips[:-1], tail[len(tail) - left]))

        begun = jnp.minimum(jnp.int32(new), len(tail)), self.tips
        return bounded_while(lambda carry: carry[0] > 0, follow, begun, len(tail))[1]

    def writes_for(self, token: Int[Array, ""]) -> tuple[Writes, Int[Array, " lengths"]]:
        """Gives the writes that count `token` after each of the tips, and the new tips."""
        depth, parents = self.forest.depth, jnp.where(token >= 0, self.tips[:-1], NO_NODE)
        last_place, last_fork = self.forest.trees.used[self.number, 0]
        place, real, found = last_place + (token >= 0), parents != NO_NODE, self.child(parents, token)
        is_new = real & (found == NO_NODE)
        children = jnp.where(is_new, place * depth + jnp.arange(depth, dtype=jnp.int32), found)
        counts = self.count(found) + 1

        eldest, fork = jnp.unstack(self._read("links", parents), axis=-1)
        is_younger, earlier = is_new & (eldest != NO_NODE), jnp.tri(depth, k=-1, dtype=bool)
        forks = is_younger & (fork == 0)
        fork = jnp.where(forks, last_fork + 1 + (earlier & forks).sum(1, dtype=jnp.int32), fork)
        links = jnp.stack([jnp.where(eldest == NO_NODE, children, eldest), fork], axis=1)

        # New edges with one bucket take its free ways in turn. One in 10^10 buckets overflows.
        home, bucket = self._bucket(parents, token)
        taken = (bucket[..., 0] != NO_NODE).sum(1, dtype=jnp.int32)
        way = taken + (earlier & is_younger & (home[:, None] == home)).sum(1, dtype=jnp.int32)

        def only(wanted: Array, indices: Array) -> Array:
            return jnp.where(wanted, indices, _NOWHERE)

        return {
            "tokens": (only(token >= 0, place), token),
            "visits": (only(real, children), jnp.stack([counts, jnp.full(depth, place)], axis=1)),
            "links": (
                only(jnp.tile(is_new, 2), jnp.concatenate([parents, children])),
                jnp.concatenate([links, jnp.zeros_like(links)]),
            ),
            "leaders": (only(fork > 0, fork), self._promoted(parents, children, counts)),
            "edges": (
                only(is_younger, home),
                way,
                jnp.stack([parents, jnp.full(depth, token), children], axis=1),
            ),
            "used": (jnp.int32(0), jnp.stack([place, last_fork + forks.sum(dtype=jnp.int32)])),
        }, jnp.append(self.tips[:1], children)

    def _promoted(self, parents: Array, children: Array, counts: Array) -> Int[Array, "parents leaders"]:
        """Gives each parent's leaders, once one of its children has a new count."""
        leaders = self.leaders(parents)
        ranks, is_child = jnp.arange(leaders.shape[1]), leaders == children[:, None]
        yields = self.count(leaders) < counts[:, None] if self.forest.by_count else leaders == NO_NODE
        new, old = (
            jnp.where(at, ranks, len(ranks)).min(1, keepdims=True) for at in (yields | is_child, is_child)
        )
        moved_down = jnp.where((ranks > new) & (ranks <= old), jnp.roll(leaders, 1, axis=1), leaders)
        return jnp.where(ranks == new, children[:, None], moved_down)

    def _bucket(self, parents: Nodes, token: Array) -> tuple[Nodes, Int[Array, "*nodes ways 3"]]:
        """Gives each edge's bucket, and what it holds."""
        keys = jnp.stack([parents, jnp.broadcast_to(token, parents.shape)], axis=-1)
        home = hash_tokens(keys, 2**30) % self.forest.trees.edges.shape[1]
        return home, self._read("edges", home)

    def _read(self, name: str, indices: Array) -> Array:
        array = getattr(self.forest.trees, name)
        if platform() != "cpu":
            return array.at[self.number, indices].get(mode="promise_in_bounds")
        return _one_at_a_time(array, self.number, indices)


@jax.jit
def _one_at_a_time(array: Array, tree: Array, indices: Array) -> Array:
    """On a CPU, XLA shares a gather from a large table between threads, which costs more than it does."""

    def entry(index: Array) -> Array:
        start = tree, index, *[jnp.int32(0)] * (array.ndim - 2)
        return jax.lax.dynamic_slice(array, start, (1, 1, *array.shape[2:]), allow_negative_indices=False)

    entries = jax.lax.scan(
        lambda _, index: (None, entry(index)), None, indices.ravel(), unroll=indices.size <= UNROLLED
    )[1]
    return entries.reshape(indices.shape + array.shape[2:])
