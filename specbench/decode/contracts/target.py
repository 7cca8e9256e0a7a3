"""The contract of a target."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jaxtyping import Array, Float, Int

from specbench.decode.contracts.cache import CachedLayer, CacheView
from specbench.decode.contracts.common import (
    DEFAULT_MAX_NEW_TOKENS,
    Arrivals,
    Chunk,
    Component,
    Scores,
    Setup,
    State,
)
from specbench.decode.draft import Tree
from specbench.decode.history import History
from specbench.decode.requests import Request, Tokens
from specbench.decode.vocabulary import Vocabulary
from specbench.errors import InputError
from specbench.struct import Struct, static


class Internals(Struct):
    """Internals give a model's sizes, embedding and output head. They copy none of its weights."""

    name: str = static()
    layers: int = static()
    features: int = static()
    vocab_size: int = static()

    def embed(self, tokens: Int[Array, "rows tokens"]) -> Float[Array, "rows tokens features"]:
        """Looks tokens up in the embedding table."""
        raise NotImplementedError

    def final_norm(
        self, hidden: Float[Array, "rows tokens features"]
    ) -> Float[Array, "rows tokens features"]:
        raise NotImplementedError

    def head(self, hidden: Float[Array, "rows tokens features"]) -> Float[Array, "rows tokens vocab"]:
        """Multiplies by the output matrix alone, with no norm before it."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class PassSizes:
    """A model rounds its passes up to these sizes, so a profile times them and a cost model rounds alike."""

    prefill_chunk: int = 1  # tokens of a prompt in one pass
    narrow_widths: tuple[int, ...] = ()  # query lengths that a pass shrinks to if the rest is padding
    attention_block: int | None = None  # the KV cache is read in such blocks as far as it is used, or whole
    packs_prompts: ClassVar[bool] = False  # a chunk of prefill goes on from one prompt into the next
    doubles_blocks: ClassVar[bool] = False  # the number of blocks that it reads is rounded up to a power of 2
    reads_own_text: ClassVar[bool] = False  # or else every request pays for the batch's longest context


class Target(Component):
    """A target is the model whose output is wanted, or what stands in for it.

    It holds some text for each request, and says what follows tokens hung below that text. `score` and
    `vocab_size` make a target. The other members are optional, and each group can be learned alone:

    - a KV cache or other state: `init`, `start`, `keep`
    - text and its limits: `tokenizer`, `vocabulary`, `eos_ids`, `max_context`
    - a model, a mock or a trace: `is_model`, `has_logits` and the defaults that follow from them
    - hidden states: `internals`, `with_taps`, `start_in_chunks`
    - showing its KV cache: `cached_layers`, `cache_view`
    - provenance and cost: `revision`, `kernels`, `identity`, `pass_sizes`, `has_experts`
    """

    def score(
        self, state: State, held: History, tree: Tree, first: Int[Array, ""] | int, width: int
    ) -> tuple[Scores, State]:
        """Says what follows each of the tree's tokens `first` to `first + width`, in one pass.

        The tree hangs below `held`, the text that the target holds. Its tokens before `first` were scored
        since the last `keep`. The scores of padding, and of tokens past the context, need only be finite.
        """
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        raise NotImplementedError

    # A KV cache or other state.

    def init(self, setup: Setup) -> State:
        """Gives empty state, with spare room for a tree of `setup.draft_len + 1` tokens."""
        return None

    def start(self, state: State, arrivals: Arrivals) -> tuple[Scores, State]:
        """Prefills each fresh prompt but for its last token, which the first round scores."""
        return Scores(), state

    def keep(self, state: State, path: Int[Array, "rows width"], count: Int[Array, " rows"]) -> State:
        """Adds the scored tokens `path[:count]` to the text held, and forgets the rest of the tree."""
        return state

    # Text and its limits.

    @property
    def tokenizer(self) -> Any:
        """A model may bring a tokenizer, with `encode`, `encode_chat`, `decode` and `vocabulary`."""
        return None

    @property
    def vocabulary(self) -> Vocabulary | None:
        return None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return ()

    @property
    def max_context(self) -> int | None:
        """The prompt and the output together may have this many tokens."""
        return None

    # A model, a mock or a trace.

    is_model: ClassVar[bool] = False  # if true, it is timed, and no batch slot is left idle
    has_logits: ClassVar[bool] = True

    @property
    def default_temperature(self) -> float:
        """This is 1 for a mock, and 0 for a model or a trace."""
        return float(self.has_logits and not self.is_model)

    @property
    def default_max_new_tokens(self) -> int | None:
        """This is 128, or None for a trace, which runs to its end."""
        return DEFAULT_MAX_NEW_TOKENS if self.has_logits else None

    def replayed_response(self, request: Request) -> Tokens | None:
        """Gives the answer to replay, on the host. A target with logits writes its own instead."""
        return None if self.has_logits else request.response_ids

    # Hidden states.

    def internals(self) -> Internals:
        """Gives a proposer the model's sizes, embedding and head, on the host."""
        raise InputError(
            f"The proposer needs the target's hidden states or weights, and the target ({self.name}) has "
            "none. Run it on a model, with target=hf or target=random, or choose another proposer."
        )

    def with_taps(self, taps: tuple[int, ...]) -> Self:
        """Gives a copy of this target that fills in `Scores.taps`. It runs on the host."""
        raise NotImplementedError

    def start_in_chunks(
        self, state: State, arrivals: Arrivals, read: Callable[[State, Chunk], State], reader: State
    ) -> tuple[State, State]:
        """Prefills as `start` does, and passes `reader` through `read` for each chunk. Gives both states."""
        raise NotImplementedError

    # Showing its KV cache.

    @property
    def cached_layers(self) -> dict[int, CachedLayer]:
        """A proposer may read the keys and values of these layers, which are counted from 0."""
        return {}

    def cache_view(self, state: State, length: Int[Array, " rows"]) -> CacheView:
        """Shows the first `length` tokens of each text that it holds."""
        raise NotImplementedError

    # Provenance and cost.

    @property
    def revision(self) -> str | None:
        """A run records the hub's commit of the weights."""
        return None

    @property
    def kernels(self) -> str | None:
        """A run records the name of the kernels that computed it."""
        return None

    @property
    def identity(self) -> dict[str, Any]:
        """A profile fits the models that agree in these values, as a model and its fine-tune do."""
        return {"vocab_size": self.vocab_size, "name": self.name}

    @property
    def pass_sizes(self) -> PassSizes:
        return PassSizes()

    @property
    def has_experts(self) -> bool:
        """A target with experts gives `experts_read` in its scores."""
        return False
