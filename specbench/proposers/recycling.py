"""Token Recycling (arXiv 2408.08696): draft a fixed tree from the target's earlier top tokens."""

import functools
import heapq
from typing import Self

import jax.numpy as jnp
import numpy as np

from specbench.decode.contracts import Context, Outcome, Proposer, Setup
from specbench.decode.draft import Draft
from specbench.decode.history import NO_TOKEN
from specbench.errors import InputError
from specbench.proposers.recycled import Recycled

# How often the token of each rank in a row is the one that comes next. Assumed, not measured.
RANK_CHANCES = (0.42, 0.10, 0.05, 0.032, 0.023, 0.017, 0.013, 0.01)


@functools.cache
def best_tree(nodes: int, ranks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the parents, ranks and depths of the likeliest paths, the likeliest first."""
    frontier = [(-chance, 0, rank, 1) for rank, chance in enumerate(RANK_CHANCES[:ranks])]
    chosen = []
    for node in range(1, nodes + 1):
        negated, parent, rank, depth = heapq.heappop(frontier)
        chosen.append((parent, rank, depth))
        for child_rank, chance in enumerate(RANK_CHANCES[:ranks]):
            heapq.heappush(frontier, (negated * chance, node, child_rank, depth + 1))
    parents, chosen_ranks, depths = np.array(chosen, np.int32).reshape(-1, 3).T
    return parents, chosen_ranks, depths


class Recycling(Proposer):
    """Token Recycling drafts a tree of the tokens that the target ranked highest before.

    It takes no arguments. Its table outlives requests, and is not saved.
    """

    default_draft_len = 16
    estimates_confidence = True
    learns_mid_request = True

    def prepare(self, setup: Setup) -> Self:
        if not setup.has_logits:
            raise InputError(
                "Proposer recycling needs the target's logits, and a trace has none. "
                "Run it on a model or a mock, or replay with proposer=blend."
            )
        return self

    def load_memory(self, setup: Setup) -> Recycled:
        return Recycled.empty(setup.vocab_size)

    def init(self, setup: Setup, memory: Recycled) -> Recycled:
        return memory

    def memory_in(self, state: Recycled) -> Recycled:
        return state

    def propose(self, state: Recycled, context: Context) -> tuple[Draft, Recycled]:
        parents, ranks, depths = best_tree(context.draft_len, state.tokens.shape[1])
        tokens = jnp.pad(context.tail(1), ((0, 0), (0, context.draft_len)))
        for depth in range(1, int(depths.max(initial=0)) + 1):
            level = np.flatnonzero(depths == depth)
            above = tokens[:, parents[level]]
            found = jnp.where(above >= 0, state.tokens[above, ranks[level][None]], NO_TOKEN)
            tokens = tokens.at[:, level + 1].set(found)
        confidence = jnp.broadcast_to(jnp.array(RANK_CHANCES, jnp.float32)[ranks], tokens[:, 1:].shape)
        draft = Draft.of(tokens[:, 1:], parents=jnp.asarray(parents), confidence=confidence)
        return draft.prune(draft.tokens != NO_TOKEN).cut(context.limit), state

    def observe(self, state: Recycled, outcome: Outcome) -> Recycled:
        return state.update(outcome)
