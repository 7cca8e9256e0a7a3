"""A draft is a tree of tokens that knows how each token was drawn.

Node 0, the root, is the text so far; token `i` is node `i + 1`. Methods work on one row or on a batch.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from specbench.errors import InputError
from specbench.struct import Struct, static

WORD = 32


def pick(values: Array, indices: Int[Array, "*rows picks"]) -> Array:
    """Gives `values[row, indices[row]]` for each row, whatever axes follow. Indices are clipped."""
    spread = indices.reshape(indices.shape + (1,) * (values.ndim - indices.ndim))
    return jnp.take_along_axis(values, spread, axis=indices.ndim - 1, mode="clip")


def _prepend(first: Any, rest: Array) -> Array:
    column = jnp.broadcast_to(jnp.asarray(first, rest.dtype), rest.shape[:-1])
    return jnp.concatenate([column[..., None], rest], axis=-1)


def _chain_parents(tokens: Array) -> Array:
    return jnp.broadcast_to(jnp.arange(tokens.shape[-1], dtype=jnp.int32), tokens.shape)


def _spread(name: str, values: Array, shape: tuple[int, ...], each: str) -> Array:
    try:
        return jnp.broadcast_to(values, shape)
    except ValueError:
        raise InputError(
            f"Draft.of got `{name}` of shape {jnp.shape(values)}; make it {shape}, with one for each {each}."
        ) from None


class Tree(Struct):
    """A tree holds tokens that hang below the text so far, which is node 0.

    The first `count` tokens are real. Parents come before children, and siblings in the order drawn.
    """

    tokens: Int[Array, "*rows width"]
    parents: Int[Array, "*rows width"]  # node numbers, so a chain's are 0, 1, 2, ...
    count: Int[Array, "*rows"]
    is_chain: bool = static()

    @staticmethod
    def line(tokens: Int[Array, "*rows width"], count: Int[Array, "*rows"]) -> "Tree":
        """Builds a chain."""
        return Tree(tokens, _chain_parents(tokens), count, True)

    @property
    def width(self) -> int:
        return self.tokens.shape[-1]

    @property
    def real(self) -> Bool[Array, "*rows width"]:
        """Marks the tokens that are not padding."""
        return jnp.arange(self.width) < self.count[..., None]

    @property
    def misplaced(self) -> Bool[Array, "*rows width"]:
        """Marks the tokens whose parent is no earlier node."""
        return (self.parents < 0) | (self.parents > jnp.arange(self.width))

    def ancestry(self) -> Bool[Array, "*rows nodes nodes"]:
        """Entry `[a, b]` says whether node `b` is node `a` or lies above it."""
        nodes = self.width + 1
        shape = (*self.count.shape, nodes, nodes)
        if self.is_chain:
            return jnp.broadcast_to(jnp.tri(nodes, dtype=bool), shape)
        words = self._ancestry_bits()[..., None]
        bits = words >> jax.lax.broadcasted_iota(jnp.uint32, (*words.shape[:-1], WORD), words.ndim - 1)
        return jax.lax.slice_in_dim(jax.lax.collapse(bits & 1, -2), 0, nodes, axis=-1) == 1

    def _ancestry_bits(self) -> UInt32[Array, "*rows nodes words"]:
        """Gives `ancestry` with 32 nodes in each word, so that there is little to gather."""
        nodes = np.arange(self.width + 1)
        own = np.zeros((len(nodes), self.width // WORD + 1), np.uint32)
        own[nodes, nodes // WORD] = 1 << nodes % WORD
        above, jump = jnp.broadcast_to(own, (*self.count.shape, *own.shape)), _prepend(0, self.parents)
        for _ in range(self.width.bit_length()):  # each pass doubles the reach
            above, jump = above | pick(above, jump), pick(jump, jump)
        return above

    def depths(self) -> Int[Array, "*rows nodes"]:
        """Counts the tokens that lead to each node, which is 0 for the root."""
        if self.is_chain:
            return _prepend(0, _chain_parents(self.tokens) + 1)
        return jax.lax.population_count(self._ancestry_bits()).sum(-1, dtype=jnp.int32) - 1

    def height(self) -> Int[Array, "*rows"]:
        """Gives the depth of the deepest real token."""
        if self.is_chain:
            return self.count
        return jnp.max(jnp.where(self.real, self.depths()[..., 1:], 0), axis=-1, initial=0)

    def path_to(self, node: Int[Array, "*rows"]) -> Int[Array, "*rows width"]:
        """Gives the indices of the tokens that lead to `node`, from the top, and then filler."""
        indices = _chain_parents(self.tokens)
        if self.is_chain:
            return indices
        on_path = pick(self.ancestry(), node[..., None])[..., 1:]
        at_depth = self.depths()[..., None, 1:] == indices[..., None] + 1
        return jnp.sum(jnp.where(on_path & at_depth, indices[..., None, :], 0), axis=-1, dtype=jnp.int32)

    def reached(self, passes: Bool[Array, "*rows width"]) -> Bool[Array, "*rows nodes"]:
        """Marks the nodes whose path holds only real tokens that pass."""
        fails = _prepend(False, ~(passes & self.real))
        return ~jnp.any(self.ancestry() & fails[..., None, :], axis=-1)

    def longest_path(self, passes: Bool[Array, "*rows width"]) -> Int[Array, "*rows"]:
        """Finds the deepest node reached through passing tokens; ties go to the lowest node."""
        if self.is_chain:
            stops = jnp.where(passes & self.real, self.width, _chain_parents(self.tokens))
            return jnp.min(stops, axis=-1, initial=self.width)
        return jnp.argmax(jnp.where(self.reached(passes), self.depths(), -1), axis=-1).astype(jnp.int32)

    def tails(self, before: Int[Array, "*rows n"]) -> Int[Array, "*rows nodes n"]:
        """Gives the last `n` tokens at each node, oldest first, from the `n` tokens `before` the tree."""
        n = before.shape[-1]
        text = jnp.concatenate([before, self.tokens], axis=-1)  # node k's own token is at n - 1 + k
        if n == 0:
            return jnp.zeros((*self.count.shape, self.width + 1, 0), jnp.int32)
        earlier = jnp.concatenate([_chain_parents(before) - 1, self.parents + n - 1], axis=-1)
        places = [_prepend(0, _chain_parents(self.tokens) + 1) + n - 1]
        for _ in range(n - 1):
            places.append(pick(earlier, places[-1]))
        return jnp.stack([pick(text, place) for place in reversed(places)], axis=-1)

    def under(self, token: Int[Array, "*rows"]) -> "Tree":
        """Hangs this tree below `token`, so that its node `k` is the new tree's token `k`."""
        return Tree(
            _prepend(token, self.tokens), _prepend(0, self.parents + 1), self.count + 1, self.is_chain
        )


class Draft(Tree):
    """A draft is what a proposer offers. Build one with `Draft.of`."""

    source: Int[Array, "*rows width"]  # an index into the proposer's `sources`
    confidence: Float[Array, "*rows width"]  # the proposer's estimate of a token's chance, given its parent
    # What each token was really drawn from: one-hot if it is deterministic, and without its earlier siblings
    # if they were drawn without replacement. None if the whole draft is deterministic.
    probs: Float[Array, "*rows width vocab"] | None

    @staticmethod
    def of(
        tokens: Int[ArrayLike, "*rows width"],
        count: Int[ArrayLike, "*#rows"] | None = None,
        *,
        parents: Int[ArrayLike, "*#rows width"] | None = None,
        probs: Float[Array, "*rows width vocab"] | None = None,
        confidence: Float[Array, "*rows width"] | None = None,
    ) -> "Draft":
        """Builds a chain, unless given `parents`. By default every token is real and deterministic."""
        tokens = jnp.asarray(tokens, jnp.int32)
        real = jnp.asarray(tokens.shape[-1] if count is None else count, jnp.int32)
        links = _chain_parents(tokens) if parents is None else jnp.asarray(parents, jnp.int32)
        chances = jnp.ones(tokens.shape, jnp.float32) if confidence is None else confidence
        return Draft(
            tokens=tokens,
            parents=_spread("parents", links, tokens.shape, "token"),
            count=_spread("count", real, tokens.shape[:-1], "batch slot"),
            is_chain=parents is None,
            source=jnp.zeros_like(tokens),
            confidence=_spread("confidence", chances, tokens.shape, "token"),
            probs=probs,
        )

    def distributions(self, vocab_size: int, dtype: Any = jnp.float32) -> Float[Array, "*rows width vocab"]:
        """Gives `probs`, with one-hot rows for deterministic tokens and for padding."""
        one_hot = jax.nn.one_hot(self.tokens, vocab_size, dtype=dtype)
        if self.probs is None:
            return one_hot
        return jnp.where(self.real[..., None], self.probs.astype(dtype), one_hot)

    def cut(self, limit: Int[Array, "*rows"]) -> Self:
        """Keeps the first `limit` tokens at most, with harmless padding after them."""
        short = self.replace(count=jnp.clip(self.count, 0, jnp.minimum(limit, self.width)))
        parents = self.parents if self.is_chain else jnp.where(short.real, self.parents, 0)
        return short.replace(tokens=jnp.where(short.real, self.tokens, 0), parents=parents)

    def prune(self, keep: Bool[Array, "*rows width"]) -> Self:
        """Drops the tokens not kept, and all below them.

        Whether a sampled token is kept must not depend on that token: that would bias the output.
        """
        if self.is_chain:
            return self.cut(self.longest_path(keep))
        kept = self.reached(keep)
        new_node = jnp.cumsum(kept, axis=-1, dtype=jnp.int32) - 1
        order = jnp.argsort(~kept[..., 1:], axis=-1, stable=True)
        # An invalid parent stays as it is, so that the error quotes what the proposer gave.
        parents = jnp.where(self.misplaced, self.parents, pick(new_node, self.parents))
        packed = self.gather(order).replace(parents=pick(parents, order))
        return packed.cut(new_node[..., -1])

    def gather(self, order: Int[Array, "*rows new_width"]) -> Self:
        """Rearranges what is known of each token. The caller sets `parents` and `count` to fit."""
        names = ("tokens", "parents", "source", "confidence", "probs")
        fields = {name: getattr(self, name) for name in names}
        return self.replace(**jax.tree.map(lambda values: pick(values, order), fields))
