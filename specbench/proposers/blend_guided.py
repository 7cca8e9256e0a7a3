"""`blend` with a network as one more source: it drafts first, and its tree joins the counts' evidence.

The final tree counts as a deterministic draft, however the network came by it, so the result is lossless.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specbench.decode.checks import proposal_of
from specbench.decode.combinator import Combinator, States
from specbench.decode.contracts import Context, Drafting, Proposer, Target
from specbench.decode.draft import Draft
from specbench.errors import InputError
from specbench.proposers.blend_weights import Offer

DEFAULT_TREE = (4, 4)  # the width and depth of a drafter that was given no shape


class Guided(Combinator):
    part_names = ("counts", "drafter")
    joins_drafts = True
    counts: Any  # a `Blend`
    drafter: Proposer

    @staticmethod
    def of(counts: Any, drafter: Proposer, target: Target) -> "Guided":
        if not target.has_logits and drafter.attach(target).reads_answers:
            raise InputError(
                "An assumed or recorded acceptance does not say which wrong tokens are drafted, so blend "
                "cannot take draft=alpha on a trace, or proposer=recorded; use a real draft model."
            )
        both = Guided(counts, drafter.with_default_tree(*DEFAULT_TREE)).attach(target)
        if not both.drafter.estimates_confidence:
            raise InputError(
                f"blend weighs its drafter's confidence, and {both.drafter.name} estimates none; choose "
                "a learned drafter or draft_model."
            )
        return both

    @property
    def name(self) -> str:
        return f"{self.counts.name} with {self.drafter.name}"

    @property
    def default_draft_len(self) -> int:
        return self.counts.default_draft_len

    def priced(self, part: Drafting) -> Drafting:
        """The final draft tells neither how deep the drafter went, nor which of its tokens were accepted."""
        return dataclasses.replace(part, pass_per_level=False, keeps_accepted=False)

    def propose(self, state: States, context: Context) -> tuple[Draft, States]:
        guide, inner = proposal_of(self.drafter, state["drafter"], context.replace(min_confidence=None))
        guide = guide.cut(context.limit).replace(probs=None)
        return self.counts.draft(state["counts"], context, guide), state | {"drafter": inner}


def mixed(counted: Offer, guide: Draft, node: Int[Array, ""] | None) -> Offer:
    """Mixes one request's offers. Each side has half the say, and what the other leaves unclaimed."""
    (tokens, probs), guessed = counted, jnp.where(_children(guide, node), guide.confidence, 0)
    guessed /= jnp.maximum(guessed.sum(), 1)
    ours, theirs = probs * (1 - guessed.sum() / 2), guessed * (1 - probs.sum() / 2)
    shared = (tokens[:, None] == guide.tokens[None]) & (guessed > 0)[None]
    theirs += jnp.where(shared, ours[:, None], 0).sum(axis=0)
    return jnp.concatenate([tokens, guide.tokens]), jnp.concatenate(
        [jnp.where(shared.any(axis=1), 0, ours), theirs]
    )


def step_along(guide: Draft, node: Int[Array, ""] | None, token: Int[Array, ""]) -> Int[Array, ""]:
    """Finds the child of `node` that holds `token`, or -1."""
    found = _children(guide, node) & (guide.tokens == token)
    return jnp.where(found.any(), found.argmax() + 1, -1).astype(jnp.int32)


def _children(guide: Draft, node: Int[Array, ""] | None) -> Bool[Array, " width"]:
    return guide.real & (guide.parents == node)
