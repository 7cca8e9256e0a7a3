"""The target's top tokens after each short context, kept from every node that it has scored."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specbench.decode.contracts import Outcome
from specbench.decode.history import NO_TOKEN
from specbench.ngram.table import hash_tokens
from specbench.sampling.peaks import top_k
from specbench.struct import Struct

TOP = 8
MOST_HASHED_ROWS = 2**17


class Recycled(Struct):
    """The table has a row for each token or, for longer contexts, for each hash and its latest context."""

    contexts: Int[Array, "slots length"]
    tokens: Int[Array, "slots top"]  # NO_TOKEN where nothing is known
    probs: Float[Array, "slots top"]

    @staticmethod
    def empty(vocab_size: int, length: int = 1) -> "Recycled":
        hashed = min(1 << (4 * vocab_size**length).bit_length(), MOST_HASHED_ROWS)
        slots = vocab_size if length == 1 else hashed
        shape = (slots, min(TOP, vocab_size))
        contexts = jnp.full((slots, length), NO_TOKEN, jnp.int32)
        return Recycled(contexts, jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape, jnp.float32))

    def after(
        self, tail: Int[Array, "*shape n"]
    ) -> tuple[Int[Array, "*shape top"], Float[Array, "*shape top"]]:
        context = tail[..., -self.contexts.shape[1] :]
        slot = self._slot(context)
        known = jnp.all(self.contexts[slot] == context, axis=-1, keepdims=True)
        return jnp.where(known, self.tokens[slot], NO_TOKEN), jnp.where(known, self.probs[slot], 0)

    def update(self, outcome: Outcome) -> "Recycled":
        """Where nodes share a slot, an accepted one wins, and then the last by row and node."""
        draft, history, (slots, length) = outcome.draft, outcome.history, self.contexts.shape
        before = history.read(history.length - outcome.emitted - length, length)
        contexts = draft.tails(before).reshape(-1, length)
        nodes = jnp.arange(draft.width + 1)
        scored = ((nodes <= draft.count[:, None]) & (outcome.emitted[:, None] > 0)).ravel()
        on_path = jnp.where(nodes[:-1] < outcome.accepted[:, None], outcome.path + 1, 0)
        accepted = (jnp.any(on_path[:, None] == nodes[:, None], axis=-1) | (nodes == 0)).ravel()
        assert outcome.scores.logits is not None
        logits = jax.lax.collapse(outcome.scores.logits, 0, 2)

        places, count = jnp.where(scored, self._slot(contexts), slots), len(contexts)
        if slots <= count:  # a large batch on a small vocabulary: only the winners' logits are read
            ranks = jnp.arange(count, dtype=jnp.int32) + jnp.where(accepted, count, 0)
            best = jnp.full(slots, -1, jnp.int32).at[places].max(ranks, mode="drop")
            new = Recycled(contexts[best % count], *top_tokens(logits[best % count]))
            return jax.tree.map(lambda table, rows: jnp.where(best[:, None] < 0, table, rows), self, new)
        # A scatter leaves the order of equal indices open, so only each slot's winner writes.
        places, _, order = jax.lax.sort((places, accepted, jnp.arange(count)), num_keys=3)
        places = jnp.where(places == jnp.append(places[1:], slots), slots, places)
        new = Recycled(contexts, *top_tokens(logits))  # XLA computes these once for all tables
        return jax.tree.map(lambda table, rows: table.at[places].set(rows[order], mode="drop"), self, new)

    def _slot(self, context: Int[Array, "*shape length"]) -> Int[Array, "*shape"]:
        return context[..., 0].clip(0) if context.shape[-1] == 1 else hash_tokens(context, len(self.contexts))


def top_tokens(
    logits: Float[Array, "nodes vocab"],
) -> tuple[Int[Array, "nodes top"], Float[Array, "nodes top"]]:
    """Gives the target's top tokens after each node, before the sampling controls, but no impossible one."""
    logits = logits.astype(jnp.float32)
    top, tokens = top_k(logits, min(TOP, logits.shape[-1]))
    possible, peak = jnp.isfinite(top), top.max(-1, keepdims=True)  # a slice would make XLA sort whole rows
    probs = jnp.where(possible, jnp.exp(top - peak) / jnp.exp(logits - peak).sum(-1, keepdims=True), 0)
    return jnp.where(possible, tokens, NO_TOKEN), jnp.nan_to_num(probs)
