"""What `blend` knows about the token after a node, from each of its sources, before any weighing.

A CPU runs blend_native/evidence.h instead. Make any change in both.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specbench.decode.control_flow import bounded_while, loops_stall
from specbench.decode.history import NO_TOKEN
from specbench.ngram.journal import LONGEST_MATCH, Journal
from specbench.ngram.table import Followers
from specbench.struct import Struct

PATTERN = 12  # tokens of context compared at each node
LANES = 64  # echoes at each node
REDUCED = 32  # on a CPU, XLA takes a slow path for any longer reduction
BLOCK = 256  # positions searched at a time, so that a short text costs little
WINDOW = 4096  # the latest positions searched at each node; long repeats are searched for everywhere
REPEATS = 8  # followed from each of the request and the journal
LEAST_REPEAT = 3
STRIDE = 8


class Echoes(Struct):
    """Echoes are the places in this request whose context looks most like the node's."""

    tokens: Int[Array, " lanes"]
    pattern: Int[Array, " lanes"]  # a bit for each token of context that agrees; the latest is the highest
    distance: Int[Array, " lanes"]
    in_response: Bool[Array, " lanes"]


class Repeats(Struct):
    """Repeats are long exact matches. One that has ended has the length 0."""

    tokens: Int[Array, " repeats"]
    length: Int[Array, " repeats"]


class Evidence(Struct):
    """Evidence holds what each source says. A source that is off is None."""

    echoes: Echoes | None
    own_repeats: Repeats | None
    earlier_repeats: Repeats | None
    counts: tuple[Followers, ...]  # of the cross-request cache and the corpus, by length of context
    recycled: tuple[Int[Array, "lengths top"], Float[Array, "lengths top"]] | None


class Window(Struct):
    """A window is the end of one request's text, with the context of its first position before it."""

    padded: Int[Array, " pattern_and_size"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]

    @staticmethod
    def of(tokens: Int[Array, " capacity"], length: Array, prompt_length: Array) -> "Window":
        size = min(-(-len(tokens) // BLOCK) * BLOCK, WINDOW)
        start = jnp.maximum(length - size, 0)
        padded = jnp.pad(tokens, (PATTERN, BLOCK), constant_values=NO_TOKEN - 1)
        end = jax.lax.dynamic_slice(padded, (start,), (PATTERN + size,))
        return Window(end, length - start, prompt_length - start)

    def echoes(self, tail: Int[Array, " pattern"], depth: Array) -> Echoes:
        def patterns(start: Array) -> Any:
            return sum(
                jnp.where(_block(self.padded, start + bit) == tail[bit], 1 << bit, 0)
                for bit in range(PATTERN)
            )

        places, pattern = _best_in_lanes(patterns, self.length, WINDOW, LANES)
        found = self.padded.at[places + PATTERN].get(mode="promise_in_bounds")
        tokens = jnp.where(pattern >= 0, found, NO_TOKEN)
        return Echoes(tokens, pattern.clip(0), self.length + depth - places, places >= self.prompt_length)


def _block(text: Array, start: Array) -> Int[Array, " block"]:
    return jax.lax.dynamic_slice(text, (start,), (BLOCK,), allow_negative_indices=False)


def _best_in_lanes(
    scores_from: Callable[[Array], Array], length: Array, capacity: int, lanes: int
) -> tuple[Array, Array]:
    """Stands in for top-k in one pass: gives each remainder's best place under `length`, and its score.

    Among equals the latest wins. An empty lane has a negative score.
    """
    bits = (capacity - 1).bit_length()

    def search(block: Array, best: Array) -> Array:
        places = block * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        scores = jnp.minimum(scores_from(block * BLOCK), 2 ** (31 - bits) - 1)
        ranks = jnp.where(places < length, scores << bits | places, -1 << bits)
        return jnp.maximum(best, ranks.reshape(-1, lanes).max(axis=0))

    empty = jnp.full(lanes, -1 << bits, jnp.int32)
    if loops_stall():
        blocks = jnp.arange(-(-capacity // BLOCK), dtype=jnp.int32)
        best = jax.vmap(search, (0, None))(blocks, empty).max(axis=0)
    else:
        best = jax.lax.fori_loop(jnp.int32(0), -(-length // BLOCK), search, empty)
    return best & ((1 << bits) - 1), best >> bits


def own_repeats(tokens: Array, length: Array, tail: Array, pending: Array, width: int) -> Repeats:
    """Finds the longest matches in this request, each with the `width` tokens that continue it.

    `pending` is how many tokens of `tail` are not yet committed.
    """
    padded = jnp.pad(tokens, (LONGEST_MATCH, BLOCK), constant_values=NO_TOKEN - 1)

    def match_lengths(start: Array) -> Array:
        def reach_back(carry: Any) -> Any:
            reached, lengths = carry
            first, run = LONGEST_MATCH - reached - STRIDE, jnp.zeros_like(lengths)
            for offset in range(STRIDE):
                run = jnp.where(_block(padded, start + first + offset) == tail[first + offset], run + 1, 0)
            return reached + STRIDE, jnp.where(lengths == reached, lengths + run, lengths)

        def may_grow(carry: Any) -> Array:
            reached, lengths = carry
            return (reached < LONGEST_MATCH) & (lengths.reshape(-1, REDUCED).max(0).max() == reached)

        unmatched = jnp.where(start + jnp.arange(BLOCK) < length, jnp.int32(0), -1)
        return bounded_while(may_grow, reach_back, (jnp.int32(0), unmatched), LONGEST_MATCH // STRIDE)[1]

    places, lengths = _longest(*_best_in_lanes(match_lengths, length, len(tokens), REDUCED))
    # A match that runs into the end of the text goes on with its own copy.
    period = jnp.maximum(length + pending - places, 1)
    positions = places + jnp.arange(width, dtype=jnp.int32)[:, None] % period
    return Repeats(jnp.where(positions < length, tokens.at[positions].get(mode="clip"), NO_TOKEN), lengths)


def earlier_repeats(journal: Journal, tail: Array, width: int) -> Repeats:
    """Finds the longest matches in earlier responses, each with the tokens that continue it."""
    places, lengths = _longest(*journal.matches(tail))
    return Repeats(journal.read(places + jnp.arange(width, dtype=jnp.int32)[:, None]), lengths)


def _longest(places: Array, lengths: Array) -> tuple[Array, Array]:
    """Sorts by counting, which for so few is quicker than a call to top-k."""
    keys = lengths * len(lengths) - jnp.arange(len(lengths))
    chosen = (keys > keys[:, None]).sum(axis=1) == jnp.arange(REPEATS)[:, None]
    places, lengths = (
        jnp.where(chosen, values, 0).sum(axis=1, dtype=jnp.int32) for values in (places, lengths)
    )
    return places, jnp.where(lengths >= LEAST_REPEAT, lengths, 0)
