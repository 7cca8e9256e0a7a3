"""The contract of a verifier."""

from typing import ClassVar

from jaxtyping import Array, Float

from specbench.decode.contracts.common import Component
from specbench.decode.draft import Draft
from specbench.struct import Struct


class Law(Struct):
    """A law gives the chance that a round ends at each node, and the bonus token's distribution there.

    `stop` sums to 1 over the real nodes, and so does each row of `extra` that is in use.
    """

    stop: Float[Array, " nodes"]
    extra: Float[Array, "nodes vocab"]


class Verifier(Component):
    """A verifier is a rule for accepting drafts. It states a `Law`, and draws nothing itself."""

    lossless: ClassVar[bool | None] = None  # must be set; the audit checks the claim
    handles_trees: ClassVar[bool] = False
    # Whether a lossy rule is token matching when the target is one-hot, as every lossless rule is.
    matches_when_greedy: ClassVar[bool] = False

    def law(self, draft: Draft, target_probs: Float[Array, "nodes vocab"]) -> Law:
        """Gives the law for one request. `target_probs[k]` is what follows node `k`; keep its dtype."""
        raise NotImplementedError
