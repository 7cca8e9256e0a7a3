"""The base of every component, and what targets and proposers are both given."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specbench.decode.history import History
from specbench.decode.vocabulary import Vocabulary
from specbench.struct import Struct

State = Any  # a pytree of arrays whose shapes and types never change
DEFAULT_MAX_NEW_TOKENS, MAX_DRAFT_LEN = 128, 256


class Component(Struct):
    @property
    def name(self) -> str:
        """Tables and messages call it by this name, which by default is its class's, in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def caveats(self) -> tuple[str, ...]:
        """These sentences say what a reader must know before quoting a run that used it."""
        return ()


@dataclasses.dataclass(frozen=True)
class Setup:
    """A setup gives the sizes of a batch, and what components may know of the target."""

    rows: int  # the batch size
    capacity: int  # tokens of history for each request: the longest text, and `draft_len + 1` to spare
    draft_len: int
    vocab_size: int  # the width of the logits; for a trace with no tokenizer, only a lower bound
    has_logits: bool = True
    vocabulary: Vocabulary | None = None
    features: int | None = None  # the target's hidden size, if the proposer asks for hidden states
    # For long texts, the positions that a search in every round reads per token. An index may then pay.
    scanned: int = 0


class Scores(Struct):
    """Scores say what follows each scored token: a model gives `logits`, and a trace its `tokens`."""

    logits: Float[Array, "rows scored vocab"] | None = None
    tokens: Int[Array, "rows scored"] | None = None
    hidden: Float[Array, "rows scored features"] | None = None  # after the final norm
    taps: dict[int, Float[Array, "rows scored features"]] | None = None  # by block; see `Proposer.taps`
    experts_read: Float[Array, " rows"] | None = None  # by the whole pass, as a mean over layers with experts
    # Beside `tokens`, these decide nothing. They are sampled from only for the time that it takes.
    timed_logits: Float[Array, "rows scored vocab"] | None = None


class Arrivals(Struct):
    """New requests enter the `fresh` batch slots. The others are in mid-request and must not change."""

    history: History  # a fresh slot holds its whole prompt
    fresh: Bool[Array, " rows"]
    # The prompt and the response, which only a trace and a proposer that `reads_answers` are given.
    recorded: Int[Array, "rows capacity"] | None = None
    scores: Scores | None = None  # what the target's prefill returned; given to proposers only
    place: Int[Array, " rows"] | None = None  # with `recorded`: an index into what `for_requests` was given


class Chunk(Struct):
    """The target has just read this stretch of one prompt. Its first `count` tokens are real."""

    history: History  # of the whole batch
    row: Int[Array, ""]
    positions: Int[Array, " width"]
    count: Int[Array, ""]
    taps: dict[int, Float[Array, "width features"]]

    @property
    def real(self) -> Bool[Array, " width"]:
        return jnp.arange(len(self.positions)) < self.count
