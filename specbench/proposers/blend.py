"""Blend every source into one next-token estimate, and grow the draft best first by path probability."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specbench.decode.contracts import Context, Outcome, Proposer, Setup, Target
from specbench.decode.control_flow import bounded_while
from specbench.decode.draft import Draft
from specbench.decode.history import History
from specbench.errors import InputError, require_flag, require_number
from specbench.ngram import native
from specbench.ngram.journal import LONGEST_MATCH, Journal
from specbench.ngram.learning import fold_finished
from specbench.ngram.scan import for_each_row, put, slots_for
from specbench.proposers import blend_native
from specbench.proposers.blend_evidence import (
    PATTERN,
    Evidence,
    Repeats,
    Window,
    earlier_repeats,
    own_repeats,
)
from specbench.proposers.blend_guided import Guided, mixed, step_along
from specbench.proposers.blend_weights import COUNTED, Offer, VoteWeights, estimate
from specbench.proposers.counting import Counting, Learned
from specbench.proposers.recycled import Recycled
from specbench.struct import Struct, static

MAX_JOURNAL_TOKENS = 2**22
SWITCHES = ("use_request", "use_responses", "use_repeats", "use_recycled")


class BlendMemory(Struct):
    """The cross-request cache is the whole state: `blend` reads each request from the history."""

    learned: Learned | None  # its `text` is a Journal
    recycled: tuple[Recycled, ...]


class Node(Struct):
    """A node holds what is needed to look below it."""

    tail: Int[Array, " pattern"]
    depth: Int[Array, ""]
    matched: tuple[Int[Array, " repeats"] | None, ...]  # the length of each repeat that its path follows
    guided: Int[Array, ""] | None = None  # its node in the drafter's tree, or -1


class Blend(Counting):
    """This proposer pools the votes of every n-gram source, and drafts the likeliest tree or chain.

    The `use_*` arguments switch sources off, and `drafter` adds a network as one more. `corpus` names a fixed
    n-gram cache; `memory` names one that finished responses are added to, up to `memory_capacity` contexts.
    """

    longest_counted = COUNTED

    tree: bool = static(default=True)
    min_probability: float = 0.0  # no node is drafted whose whole path is less likely than this
    use_request: bool = static(default=True)
    use_responses: bool = static(default=True)
    use_repeats: bool = static(default=True)
    use_recycled: bool = static(default=True)
    drafter: Proposer | None = dataclasses.field(default=None, kw_only=True)  # one more source
    weights: VoteWeights = dataclasses.field(init=False, default_factory=VoteWeights)

    def check_settings(self) -> None:
        for key in ("tree", *SWITCHES):
            require_flag(f"proposer.{key}", getattr(self, key))
        least = require_number("proposer.min_probability", self.min_probability, 0, 1)
        object.__setattr__(self, "min_probability", least)
        if isinstance(self.drafter, str):
            raise InputError(
                f"A drafter is chosen as a preset: write proposer@proposer.drafter={self.drafter}."
            )
        if self.memory is not None and not self.use_responses:
            raise InputError(
                "proposer.memory needs proposer.use_responses=true; set that, or name no memory."
            )

    @property
    def default_draft_len(self) -> int:
        return 16 if self.tree else 10

    @property
    def learns(self) -> bool:
        return self.use_responses

    @property
    def learns_mid_request(self) -> bool:
        return self.use_recycled

    @property
    def ngram_kernels(self) -> native.Form:
        """The C++ form knows nothing of a subclass's own evidence."""
        return native.form(blend_native.SOURCES) if type(self).sources_at is Blend.sources_at else "xla"

    def attach(self, target: Target) -> Any:
        if self.drafter is None:
            return self
        return Guided.of(self.replace(drafter=None), self.drafter, target)

    def prepare(self, setup: Setup) -> Self:
        recycles = self.use_recycled and setup.has_logits
        if not (self.use_request or self.use_responses or self.corpus or recycles):
            raise InputError(
                "Proposer blend has no source left; set proposer.use_request=true, or name a corpus."
            )
        # As arrays, the constants are a few arguments of the compiled loop instead of dozens.
        arrays = {name: np.asarray(value, np.float32) for name, value in vars(self.weights).items()}
        return super().prepare(setup).replace(weights=self.weights.replace(**arrays), use_recycled=recycles)

    def load_memory(self, setup: Setup) -> Any:
        learned, lengths = super().load_memory(setup), (1, 2) if self.use_recycled else ()
        if learned is not None:
            room = min(learned.capacity // 2, MAX_JOURNAL_TOKENS)
            learned = learned.replace(text=Journal.of(np.array(learned.text), room))
        if learned is None and not lengths:
            return None
        return BlendMemory(learned, tuple(Recycled.empty(setup.vocab_size, length) for length in lengths))

    def save_memory(self, memory: Any, setup: Setup) -> None:
        if self.memory is not None:
            super().save_memory(memory.learned.replace(text=memory.learned.text.text()), setup)

    def observe(self, state: BlendMemory | None, outcome: Outcome) -> BlendMemory | None:
        if state is None or not state.recycled:
            return state
        return state.replace(recycled=tuple(table.update(outcome) for table in state.recycled))

    def finish(self, state: BlendMemory | None, history: History, finished: Bool[Array, " rows"]) -> Any:
        if state is None or state.learned is None:
            return state
        journal = fold_finished(Journal.append, state.learned.text, history, finished)
        return state.replace(learned=super().finish(state.learned, history, finished).replace(text=journal))

    def propose(self, state: BlendMemory | None, context: Context) -> tuple[Draft, BlendMemory | None]:
        return self.draft(state, context), state

    def draft(self, state: BlendMemory | None, context: Context, guide: Draft | None = None) -> Draft:
        """Grows the draft. `guide` is the drafter's own."""
        pending = jnp.zeros_like(context.limit) if context.prefix is None else context.prefix.count
        rows = context.history, context.tail(LONGEST_MATCH), pending, context.limit, guide
        grow = self._grow_natively if self.ngram_kernels == "native" else self._grow_in_xla
        tokens, parents, confidence, source, count = grow(state, rows, context.draft_len)
        draft = Draft.of(tokens, count, parents=parents if self.tree else None, confidence=confidence)
        return draft.replace(source=source)

    def _grow_natively(
        self, memory: BlendMemory | None, rows: blend_native.Rows, width: int
    ) -> Sequence[Array]:
        learned, recycled = (memory.learned, memory.recycled) if memory else (None, ())
        return blend_native.grow(
            rows,
            width,
            self.weights,
            self.min_probability,
            learned.text if self.use_repeats and learned else None,
            self.tables(learned),
            recycled,
            tree=self.tree,
            echoes=self.use_request,
            own_repeats=self.use_repeats and self.use_request,
        )

    def _grow_in_xla(
        self, memory: BlendMemory | None, rows: blend_native.Rows, width: int
    ) -> Sequence[Array]:
        """This form defines the method, and runs where the C++ one cannot."""

        def draft_row(
            history: History, tail: Array, pending: Array, limit: Array, guide: Draft | None
        ) -> Any:
            root, evidence, child = self.sources_at(memory, history, tail, pending, width)

            def candidates(node: Node) -> Offer:
                counted = estimate(self.weights, evidence(node))
                return counted if guide is None else mixed(counted, guide, node.guided)

            def below(node: Node, token: Array) -> Node:
                return child(node, token).replace(guided=guide and step_along(guide, node.guided, token))

            return self._grow(root.replace(guided=guide and jnp.int32(0)), candidates, below, limit, width)

        return for_each_row(draft_row, *rows)

    def sources_at(
        self, memory: BlendMemory | None, row: History, tail: Array, pending: Array, width: int
    ) -> tuple[Node, Callable[[Node], Evidence], Callable[[Node, Array], Node]]:
        """Gives three things for one request: the root, a node's evidence, and a node's child by a token."""
        learned, recycled = (memory.learned, memory.recycled) if memory else (None, ())
        window = Window.of(row.tokens, row.length, row.prompt_length)
        tables = self.tables(learned)
        uses_own = self.use_repeats and self.use_request
        repeats = (
            own_repeats(row.tokens, row.length, tail, pending, width) if uses_own else None,
            earlier_repeats(learned.text, tail, width) if self.use_repeats and learned else None,
        )

        def following(node: Node) -> list[Any]:
            return [
                found and Repeats(found.tokens.at[node.depth].get(mode="clip"), length)  # type: ignore[arg-type]
                for found, length in zip(repeats, node.matched, strict=True)
            ]

        def evidence(node: Node) -> Evidence:
            own, earlier = following(node)
            tops = [table.after(node.tail) for table in recycled]
            return Evidence(
                echoes=window.echoes(node.tail, node.depth + pending) if self.use_request else None,
                own_repeats=own,
                earlier_repeats=earlier,
                counts=tuple(table.leaders(node.tail, jnp.arange(1, COUNTED + 1)) for table in tables),
                recycled=jax.tree.map(lambda *rows: jnp.stack(rows), *tops) if tops else None,
            )

        def child(node: Node, token: Array) -> Node:
            matched = tuple(
                found and jnp.where((found.length > 0) & (found.tokens == token), found.length + 1, 0)
                for found in following(node)
            )
            return Node(jnp.append(node.tail[1:], token), node.depth + 1, matched)

        matched = tuple(found.length if found else None for found in repeats)
        return Node(tail[-PATTERN:], jnp.int32(0), matched), evidence, child

    def _grow(
        self,
        root: Node,
        guess: Callable[[Node], Offer],
        child: Callable[[Node, Array], Node],
        limit: Array,
        width: int,
    ) -> tuple[Array, ...]:
        """Each step looks below the newest node, and then drafts the likeliest candidate of any node."""
        guess = jax.jit(guess, inline=True)  # so that finding its shapes does not trace it a second time
        candidates = jax.eval_shape(guess, root)[0].shape[0]

        def step(growth: _Growth) -> _Growth:
            newest = growth.count
            below, probs = guess(growth.newest)
            nodes, offered = put(growth.nodes, newest, growth.newest), put(growth.offered, newest, below)
            chances = put(growth.chances, newest, probs)
            best = put(growth.best, newest, growth.reach[newest] * probs.max())
            parent = best.argmax().astype(jnp.int32) if self.tree else newest
            reach, choice = best[parent], chances[parent].argmax()
            token, confidence = offered[parent, choice], chances[parent, choice]
            others = jnp.where(jnp.arange(candidates) == choice, 0, chances[parent])
            worthwhile = (confidence > 0) & (reach >= self.min_probability)
            node = child(jax.tree.map(lambda values: values[parent], nodes), token)
            source = jnp.int32(node.guided is not None and node.guided >= 0)
            return _Growth(
                count=newest + worthwhile,
                going=worthwhile,
                newest=node,
                nodes=nodes,
                reach=put(growth.reach, newest + 1, reach),
                offered=offered,
                chances=put(chances, parent, others),
                best=put(best, parent, growth.reach[parent] * others.max()),
                drafted=put(growth.drafted, newest, (token, parent, confidence, source)),
            )

        whole, real = jnp.zeros(width, jnp.int32), jnp.zeros(width, jnp.float32)
        begun = _Growth(
            count=jnp.int32(0),
            going=jnp.array(True),
            newest=root,
            nodes=slots_for(root, width),
            reach=jnp.ones(width + 1, jnp.float32),
            offered=jnp.zeros((width, candidates), jnp.int32),
            chances=jnp.zeros((width, candidates), jnp.float32),
            best=real,
            drafted=(whole, whole, real, whole),
        )
        grown = bounded_while(
            lambda growth: growth.going & (growth.count < jnp.minimum(limit, width)), step, begun, width
        )
        return *grown.drafted, grown.count


class _Growth(Struct):
    count: Int[Array, ""]
    going: Bool[Array, ""]
    newest: Node
    nodes: Node  # stacked
    reach: Float[Array, " nodes"]  # each node's path probability
    offered: Int[Array, "width candidates"]
    chances: Float[Array, "width candidates"]  # given the node; 0 once drafted
    best: Float[Array, " width"]  # the path probability of each node's best candidate
    drafted: tuple[Array, Array, Array, Array]  # tokens, parents, confidences and sources
