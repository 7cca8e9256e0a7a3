"""The contract of a proposer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from specbench.decode.contracts.cache import CacheView
from specbench.decode.contracts.common import Arrivals, Chunk, Component, Scores, Setup, State
from specbench.decode.contracts.target import Target
from specbench.decode.draft import Draft, pick
from specbench.decode.history import History
from specbench.decode.requests import Request
from specbench.errors import InputError, require_int, require_number
from specbench.sampling.controls import Controls
from specbench.struct import Struct, static

Memory = Any  # the cross-request cache: the part of a proposer's state that outlives requests


class Context(Struct):
    """A proposer drafts from this context."""

    history: History
    key: Key[Array, " rows"]
    sampling: Controls
    limit: Int[Array, " rows"]  # the most tokens to draft; 0 for an idle batch slot
    draft_len: int = static()  # the widest draft allowed
    prefix: Draft | None = None  # a provisional chain to continue: context to read, never to record
    # Whatever follows a less confident token will be cut, so a costly drafter may stop there.
    min_confidence: Float[Array, ""] | float | None = None
    cache: CacheView | None = None  # the target's keys and values, if the proposer `reads_cache`
    full_length: bool = static(default=False)  # no wrapper has asked for fewer than `draft_len` tokens

    def replace(self, **changes: Any) -> Self:
        """A new `limit` or `min_confidence` ends `full_length`, so that no wrapper has to remember it."""
        if "limit" in changes or changes.get("min_confidence") is not None:
            changes.setdefault("full_length", False)
        return super().replace(**changes)

    def tail(self, width: int) -> Int[Array, "rows width"]:
        """Gives the last `width` tokens before the draft, the prefix included, padded on the left with -1."""
        committed = self.history.tail(width)
        if self.prefix is None:
            return committed
        text = jnp.concatenate([committed, self.prefix.tokens], axis=1)
        return pick(text, self.prefix.count[:, None] + jnp.arange(width))


class Proposer(Component):
    """A proposer drafts tokens. Only `propose` must be written.

    The other members come in groups, each of which can be learned alone:

    - more about its drafts: `default_draft_len`, `estimates_confidence`, `sources` and the like
    - state within a request: `prepare`, `init`, `start`, `observe`
    - a cross-request cache: `load_memory`, `memory_in`, `finish`, `save_memory`, `learns_mid_request`
    - the target's hidden states and KV cache: `attach`, `taps`, `read_prompt`, `reads_cache`
    - cost and provenance: `drafting`, `origin`
    """

    def propose(self, state: State, context: Context) -> tuple[Draft, State]:
        """Gives a draft of at most `context.draft_len` tokens. The loop cuts it to `context.limit`."""
        raise NotImplementedError

    # More about its drafts.

    @property
    def default_draft_len(self) -> int:
        """A run drafts up to this many tokens unless it sets `draft_len`."""
        return 4

    @property
    def longest_draft(self) -> int | None:
        """This is the largest `draft_len` that it takes. A wrapper keeps its own default within it."""
        return None

    @property
    def estimates_confidence(self) -> bool:
        """This is true if its drafts carry a real `confidence`."""
        return False

    @property
    def sources(self) -> tuple[str, ...]:
        """`Draft.source` indexes these names."""
        return (self.name,)

    @property
    def least_vocab_size(self) -> int:
        """This is the size of its own vocabulary, if it has logits. A trace may use fewer ids."""
        return 0

    @property
    def couples_rows(self) -> bool:
        """This is true if it decides for the batch as a whole. No batch slot is then left idle."""
        return False

    @property
    def reads_answers(self) -> bool:
        """This is true if it only simulates a drafter. It then finds the answers in `Arrivals.recorded`."""
        return False

    def for_requests(self, requests: Sequence[Request]) -> Self:
        """If it `reads_answers`, takes what else it needs of a trace. It may run again for other requests."""
        return self

    def with_default_tree(self, width: int, depth: int) -> Self:
        """Gives a copy that drafts such a tree, if it can draft one and was given no shape of its own."""
        return self

    # State within a request.

    def prepare(self, setup: Setup) -> Self:
        """Refuses a target that it cannot serve, and reads fixed files. It runs once, on the host."""
        return self

    def init(self, setup: Setup, memory: Memory) -> State:
        """Gives empty state for `setup.rows` requests, which holds the cross-request cache too."""
        return None

    def start(self, state: State, arrivals: Arrivals) -> State:
        """Resets the fresh batch slots, and reads their prompts."""
        return state

    def observe(self, state: State, outcome: "Outcome") -> State:
        """Learns how a round went. It runs after every round, even when another proposer drafted."""
        return state

    # A cross-request cache.

    def load_memory(self, setup: Setup) -> Memory:
        """Gives the cache that a run starts from, or None if it keeps none. It runs on the host."""
        return None

    def memory_in(self, state: State) -> Memory:
        """Finds the cache inside `state`."""
        return None

    def finish(self, state: State, history: History, finished: Bool[Array, " rows"]) -> State:
        """Adds the finished answers to the cache. It runs once for each request, if there is a cache."""
        return state

    def save_memory(self, memory: Memory, setup: Setup) -> None:
        """Stores the cache, if a file was named. It runs on the host, after the run."""

    @property
    def learns_mid_request(self) -> bool:
        """This is true if `observe` writes to the cache. An interrupted batch then starts again."""
        return False

    # The target's hidden states and KV cache.

    def attach(self, target: Target) -> Self:
        """Takes what it needs of `target.internals()`. It runs on the host, before `taps` and `prepare`."""
        return self

    @property
    def taps(self) -> tuple[int, ...]:
        """Tap `b` asks for the residual stream after `b` blocks, with no norm; 0 is the embeddings.

        A tap is such an auxiliary hidden state. Taps reach `read_prompt`, and `observe` in
        `outcome.scores.taps`.
        """
        return ()

    def read_prompt(self, state: State, chunk: Chunk) -> State:
        """Reads a prompt's taps in order, after `start`. The first round brings those of its last token."""
        return state

    @property
    def reads_cache(self) -> bool:
        """This is true if it reads the target's keys and values, which it then finds in `Context.cache`."""
        return False

    # Cost and provenance.

    def drafting(self, draft_len: int) -> "Drafting | None":
        """Declares the passes that a draft takes, on the host. With None, it is priced as a lookup."""
        return None

    @property
    def origin(self) -> dict[str, Any] | None:
        """This says where its weights came from, for the provenance: their `name`, `revision` and more."""
        return None


class Outcome(Struct):
    """An outcome says how a round went. An idle batch slot has emitted nothing."""

    history: History  # with the new tokens
    draft: Draft  # as scored, whoever proposed it
    scores: Scores  # for each node, the root included, before the sampling controls
    path: Int[Array, "rows width"]  # its first `accepted` entries index the accepted tokens in the draft
    accepted: Int[Array, " rows"]
    tokens: Int[Array, "rows nodes"]  # its first `emitted` entries are the new tokens
    emitted: Int[Array, " rows"]

    def kept(self, by_node: Shaped[Array, "rows nodes *rest"]) -> Shaped[Array, "rows nodes *rest"]:
        """Picks the entries of the root and then of the accepted nodes. The first `emitted` are real."""
        return pick(by_node, jnp.pad(self.path + 1, ((0, 0), (1, 0))))


@dataclasses.dataclass(frozen=True, eq=False)
class Drafting:
    """A proposer declares what it runs in a round, so that it can be priced. No passes mean a lookup."""

    # The query length of each pass of its network. The first pass also reads what the last round wrote.
    passes: tuple[int, ...] = ()
    weights: int | None = None  # how many a pass multiplies by; None is the cost model's draft model
    prompt_weights: int | None = None  # the weights for a token of the prompt, if that takes fewer
    model: Target | None = None  # the network, if `task=profile` can time it
    nodes: int | None = None  # the size of its drafts, if they are smaller than `draft_len`
    pass_per_level: bool = True  # a draft of depth n took the first n passes; otherwise every draft takes all
    keeps_accepted: bool = False  # it need not read again those of its own tokens that were accepted
    reads_text: bool = True  # if false, it has no prefill, and no pass reads what the last round wrote

    def __post_init__(self) -> None:
        if not isinstance(self.passes, tuple | list):
            raise InputError(f"Drafting.passes is {self.passes!r}; give the tokens of each pass, as (1, 1).")
        for tokens in self.passes:
            require_int("An entry of Drafting.passes", tokens, 1)
        for key, count in (("weights", self.weights), ("prompt_weights", self.prompt_weights)):
            if count is not None:
                require_number(f"Drafting.{key}", count, 1)
        if not self.passes and (self.weights or self.model):
            raise InputError("A Drafting with no passes is priced as a lookup; give its network's `passes`.")
