"""Holds components to their contracts' shapes, while tracing. `faults.py` has the rules for values."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from specbench.decode.contracts import Context, Law, Proposer, State, Verifier
from specbench.decode.draft import Draft
from specbench.errors import InputError


def proposal_of(proposer: Proposer, state: State, context: Context) -> tuple[Draft, State]:
    """Calls `propose`. A combinator calls its parts through this too, so that the error names the part."""
    rows, proposal = context.limit.shape[0], proposer.propose(state, context)
    draft, state = proposal if isinstance(proposal, tuple | list) and len(proposal) == 2 else (None, None)
    if not isinstance(draft, Draft) or draft.tokens.ndim != 2 or draft.tokens.shape[0] != rows:
        raise InputError(f"Proposer {proposer.name} must return (Draft, state), with tokens [{rows}, width].")
    return draft, state


def checked_proposal(
    proposer: Proposer, state: State, context: Context, verifier: Verifier
) -> tuple[Draft, State]:
    draft, state = proposal_of(proposer, state, context)
    if draft.width > context.draft_len:
        raise InputError(
            f"Proposer {proposer.name} drafted {draft.width} tokens with draft_len={context.draft_len}; "
            "size its draft by context.draft_len."
        )
    wanted = (*draft.tokens.shape, context.sampling.vocab_size)
    if draft.probs is not None and draft.probs.shape != wanted:
        raise InputError(
            f"Proposer {proposer.name} gave probs of shape {draft.probs.shape}; make it {wanted}."
        )
    if not draft.is_chain and not verifier.handles_trees:
        raise InputError(
            f"Proposer {proposer.name} drafts trees, and verifier {verifier.name} takes chains only. "
            "Use verifier=traversal, which is block verification for trees, or draft a chain."
        )
    return draft, state


def checked_state(state: State, before: State, proposer: Proposer) -> State:
    """The compiled loop carries the state from round to round, so its form cannot change."""
    found, wanted = _shapes(state), _shapes(before)
    if found != wanted:
        changed = next(name for name in wanted | found if found.get(name) != wanted.get(name))
        raise InputError(
            f"Proposer {proposer.name} changed `{changed}` within a round, from "
            f"{wanted.get(changed, 'nothing')} to {found.get(changed, 'nothing')}. Make the whole state in "
            "`init`, and keep its shapes in `propose` and `observe`."
        )
    return state


def _shapes(state: State) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(state)
    return {f"state{jax.tree_util.keystr(path)}": f"the shape {np.shape(leaf)}" for path, leaf in leaves}


def require_chosen(draft: Draft) -> None:
    if draft.probs is not None:
        raise InputError(
            "A trace does not hold the probabilities by which a sampled draft is accepted, so its measured "
            "speedup would be too low. Draft greedily, with proposer.select=argmax."
        )


def require_claim(verifier: Verifier) -> None:
    if not isinstance(verifier.lossless, bool):
        raise InputError(f"Verifier {verifier.name} must state its claim: set `lossless` to True or False.")


def checked_law(law: Any, target_probs: Float[Array, "rows nodes vocab"], verifier: Verifier) -> Law:
    shape = target_probs.shape
    if not isinstance(law, Law) or law.stop.shape != shape[:2] or law.extra.shape != shape:
        raise InputError(
            f"Verifier {verifier.name} must return a Law with stop [{shape[1]}] and extra {list(shape[1:])}: "
            "a row for the root and one for each token of the draft."
        )
    return law
