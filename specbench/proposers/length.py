"""Length policies: wrappers that decide how much of `draft_len` a round uses."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specbench.decode.checks import proposal_of
from specbench.decode.combinator import Combinator, States
from specbench.decode.contracts import Arrivals, Context, Memory, Outcome, Proposer, Setup
from specbench.decode.draft import Draft, pick
from specbench.errors import InputError, require_int, require_number


def fixed(proposer: Proposer) -> Proposer:
    """Every round may use all of `draft_len`."""
    return proposer


class LengthPolicy(Combinator):
    part_names = ("proposer",)
    proposer: Proposer

    @property
    def name(self) -> str:
        return f"{self.proposer.name}, {super().name.removesuffix('_length')} length"

    def _draft(self, state: States, context: Context) -> tuple[Draft, States]:
        draft, inner = proposal_of(self.proposer, state["proposer"], context)
        return draft.cut(context.limit), state | {"proposer": inner}


class Capped(LengthPolicy):
    """This policy's draft length is a leaf, so that many lengths share one compiled program."""

    most: Int[Array, ""] | int

    def propose(self, state: States, context: Context) -> tuple[Draft, States]:
        return self._draft(state, context.replace(limit=jnp.minimum(context.limit, self.most)))


class HeuristicLength(LengthPolicy):
    """Wraps `proposer`, and adapts the length of its drafts, between 1 and `draft_len`.

    The length starts at `initial`. It grows by `increase` after a draft that was accepted to its full depth,
    and shrinks by `decrease` after any other.
    """

    initial: Int[Array, ""] | int = 5
    increase: Int[Array, ""] | int = 2
    decrease: Int[Array, ""] | int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("length.initial", self.initial, 1, 2**16)
        require_int("length.increase", self.increase, 0, 2**16)
        require_int("length.decrease", self.decrease, 0, 2**16)

    def init(self, setup: Setup, memory: Memory) -> States:
        return super().init(setup, memory) | {"length": jnp.zeros(setup.rows, jnp.int32)}

    def start(self, state: States, arrivals: Arrivals) -> States:
        length = jnp.where(arrivals.fresh, self.initial, state["length"])
        return super().start(state, arrivals) | {"length": length}

    def propose(self, state: States, context: Context) -> tuple[Draft, States]:
        length = state["length"].clip(1, context.draft_len)
        shorter = context.replace(limit=jnp.minimum(context.limit, length))
        return self._draft(state | {"length": length}, shorter)

    def observe(self, state: States, outcome: Outcome) -> States:
        step = jnp.where(outcome.accepted == outcome.draft.height(), self.increase, -self.decrease)
        length = state["length"] + jnp.where(outcome.draft.count > 0, step, 0)
        return super().observe(state, outcome) | {"length": length}


class ConfidenceLength(LengthPolicy):
    """Wraps `proposer`, and stops its draft after a token whose confidence is under `threshold`.

    That token stays, since dropping it would bias a sampled draft.
    """

    threshold: Float[Array, ""] | float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "threshold", require_number("length.threshold", self.threshold, 0, 1))
        self._require_confidence()

    def prepare(self, setup: Setup) -> Self:
        self._require_confidence()  # Only now does a recorded proposer know whether its trace holds any.
        return super().prepare(setup)

    def _require_confidence(self) -> None:
        if not self.proposer.estimates_confidence:
            raise InputError(
                f"length=confidence needs an estimate of each token's chance, which {self.proposer.name} "
                "does not make. Use length=heuristic, or a proposer like draft_model, ngram_cache or blend."
            )

    def propose(self, state: States, context: Context) -> tuple[Draft, States]:
        draft, state = self._draft(state, context.replace(min_confidence=self.threshold))
        confident = jnp.pad(draft.confidence >= self.threshold, ((0, 0), (1, 0)), constant_values=True)
        return draft.prune(pick(confident, draft.parents)), state
