"""SuffixDecoding (arXiv 2411.04975): grow a draft from every match in two suffix trees, and keep the best."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specbench.decode.contracts import Arrivals, Context, Setup
from specbench.decode.control_flow import choose
from specbench.decode.draft import Draft
from specbench.decode.history import History
from specbench.errors import InputError, require_flag, require_int, require_number
from specbench.ngram import native
from specbench.ngram.branches import best_branches
from specbench.ngram.forest import MAX_NODES, Forest
from specbench.ngram.learning import fold_finished
from specbench.ngram.responses import Responses
from specbench.proposers.counting import DEFAULT_MEMORY_CAPACITY, Counting, Learned, load_cache
from specbench.struct import Struct, static

MAX_TREE_DEPTH = 256


class Cached(Struct):
    """This cross-request cache is the finished responses, and their counts if a file is to be saved."""

    responses: Responses
    counted: Learned | None


class Shared(Struct):
    """The global tree holds the corpus, the cached responses, and those that are being written."""

    forest: Forest
    cached: Cached
    running: Bool[Array, " rows"]
    stale: Bool[Array, ""]  # it is yet to be built, or holds responses that have left the cache


class Forests(Struct):
    own: Forest  # of each request's prompt and output
    shared: Shared | None


class SuffixDecoding(Counting):
    """This proposer follows Arctic Inference's SuffixDecoding, with vLLM's defaults.

    A match of n tokens earns `max_spec_factor * n + max_spec_offset` nodes, none of them less likely than
    `min_token_prob`. The match and a path below it have at most `max_tree_depth` tokens. It drafts from the
    last `max_cached_requests` responses too, up to `memory_capacity` tokens; `memory` names a file that keeps
    them, and `corpus` such a file that stays fixed.
    """

    longest_counted = 4  # for the other proposers that may read its file

    max_tree_depth: int = static(default=24)
    max_spec_factor: float = 1.0
    max_spec_offset: float = 0.0
    min_token_prob: float = 0.1
    max_cached_requests: int = static(default=10_000)
    tree: bool = static(default=False)
    corpus_text: Int[Array, " tokens"] | None = dataclasses.field(init=False)  # set by `prepare`

    def check_settings(self) -> None:
        require_int("proposer.max_tree_depth", self.max_tree_depth, 2, MAX_TREE_DEPTH)
        require_int("proposer.max_cached_requests", self.max_cached_requests, 0, 2**30)
        require_flag("proposer.tree", self.tree)
        ranges = {"max_spec_factor": (0, 1e6), "max_spec_offset": (-1e6, 1e6), "min_token_prob": (0, 1)}
        for key, bounds in ranges.items():
            object.__setattr__(self, key, require_number(f"proposer.{key}", getattr(self, key), *bounds))
        object.__setattr__(self, "corpus_text", None)
        if (self.memory or self.corpus) and not self.max_cached_requests:
            raise InputError(
                "proposer.max_cached_requests=0 turns the global tree off, so proposer.memory and "
                "proposer.corpus would go unread. Raise it, or name no file."
            )

    @property
    def default_draft_len(self) -> int:
        return self.max_tree_depth

    @property
    def ngram_kernels(self) -> native.Form:
        return native.form()

    def prepare(self, setup: Setup) -> Self:
        ready = super(SuffixDecoding, self.replace(corpus=None)).prepare(setup)
        if self.corpus is None:
            return ready
        if not len(text := load_cache(self.corpus, "proposer.corpus", setup).recent_text):
            raise _no_text("proposer.corpus", self.corpus)
        return ready.replace(corpus=self.corpus, corpus_text=jax.device_put(text))

    def load_memory(self, setup: Setup) -> Any:
        if not self.max_cached_requests:
            return None
        counted, text, room = super().load_memory(setup), np.zeros(0, np.int32), self.memory_capacity
        if counted is not None:
            text, room = np.array(counted.text), counted.capacity
            if counted.format != "native" or (counted.table.clock and not len(text)):
                raise _no_text("proposer.memory", self.memory)
        responses = Responses.of(text, room or DEFAULT_MEMORY_CAPACITY)
        return Cached(responses, counted and counted.replace(text=None))

    def save_memory(self, memory: Any, setup: Setup) -> None:
        if self.memory is not None:
            super().save_memory(memory.counted.replace(text=memory.responses.text()), setup)

    def init(self, setup: Setup, memory: Any) -> Forests:
        def forest(trees: int, room: int) -> Forest:
            if room * self.max_tree_depth > MAX_NODES:
                raise InputError(
                    f"A suffix tree cannot hold {room:,} tokens to a depth of {self.max_tree_depth}. Lower "
                    "proposer.max_tree_depth, proposer.memory_capacity or batch_size."
                )
            leaders = max(setup.draft_len, 1) if self.tree else 1  # with one, a branch is a chain
            return Forest.empty(trees, setup.rows, room, self.max_tree_depth, leaders)

        own = forest(setup.rows, setup.capacity)
        if memory is None:
            return Forests(own, None)
        shared = forest(1, len(self._stored(memory)) + setup.rows * setup.capacity)
        return Forests(own, Shared(shared, memory, jnp.zeros(setup.rows, bool), jnp.array(True)))

    def memory_in(self, state: Forests) -> Any:
        return state.shared and state.shared.cached

    def start(self, state: Forests, arrivals: Arrivals) -> Forests:
        history, fresh, shared = arrivals.history, arrivals.fresh, state.shared
        own = state.own.cleared(fresh).restarted(fresh).extended(history.tokens, history.length)
        if shared is None:
            return Forests(own, None)
        running, cached = shared.running | fresh, shared.cached
        # The limit counts the running requests too.
        kept = cached.responses.within(jnp.maximum(self.max_cached_requests - running.sum(), 0), 2**30)
        stale = shared.stale | (kept.count < cached.responses.count) | (shared.running & fresh).any()
        cached = cached.replace(responses=kept)

        stored, forest = self._stored(cached), shared.forest.cleared(stale[None])
        end = jnp.where(stale, len(stored) - len(kept.tokens) + kept.length, 0)
        reader = forest.replace(tips=forest.tips[:1], added=forest.added[:1]).restarted(jnp.ones(1, bool))
        forest = forest.replace(trees=reader.extended(stored[None], end[None]).trees)
        forest = forest.restarted(fresh | stale & running, history.prompt_length)
        return Forests(own, Shared(forest, cached, running, jnp.array(False)))

    def finish(self, state: Forests, history: History, finished: Bool[Array, " rows"]) -> Forests:
        if (shared := state.shared) is None:
            return state
        before = shared.cached.responses
        responses = fold_finished(Responses.append, before, history, finished)
        sizes = jnp.where(finished, history.length - history.prompt_length + 1, 0)
        return state.replace(
            shared=Shared(
                shared.forest.extended(history.tokens, history.length),
                Cached(responses, super().finish(shared.cached.counted, history, finished)),
                shared.running & ~finished,
                shared.stale | (responses.length < before.length + sizes.sum()),
            )
        )

    def _stored(self, cached: Cached) -> Array:
        recent = cached.responses.tokens
        return recent if self.corpus_text is None else jnp.concatenate([self.corpus_text, recent])

    def propose(self, state: Forests, context: Context) -> tuple[Draft, Forests]:
        history, shared, depth = context.history, state.shared, self.max_tree_depth
        own = state.own.extended(history.tokens, history.length)
        shared = shared and shared.replace(forest=shared.forest.extended(history.tokens, history.length))

        lengths = jnp.arange(1, depth, dtype=jnp.float32)
        earned = jnp.floor(self.max_spec_factor * lengths + self.max_spec_offset + 1e-6)
        tails, budgets = context.tail(depth), jnp.minimum(earned, context.limit[:, None])
        pending = jnp.zeros_like(context.limit) if context.prefix is None else context.prefix.count
        best = best_branches(own, tails, pending, budgets, self.min_token_prob, context.draft_len)
        if shared is not None:
            # The tips in the global tree know nothing of the prompt, which a match may reach back into.
            unseen = jnp.where(history.length - history.prompt_length < depth, depth, pending)
            rival = best_branches(
                shared.forest, tails, unseen, budgets, self.min_token_prob, context.draft_len
            )
            best = jax.vmap(choose)(rival.score > best.score, rival, best)
        parents = best.parents if self.tree else None
        draft = Draft.of(best.tokens, best.count, parents=parents, confidence=best.shares)
        return draft, Forests(own, shared)


def _no_text(key: str, path: str | None) -> InputError:
    return InputError(
        f"{key}: {Path(path or '')} can give only counts, and suffix_decoding needs text. Name a .ngrams "
        "file that suffix_decoding or blend has saved as proposer.memory, or for a memory, a new one."
    )
