"""Two proposers: the second stands in for the first, or carries its draft on. Nest it for more."""

from pathlib import Path

import jax
import jax.numpy as jnp

from specbench.decode.checks import proposal_of
from specbench.decode.combinator import Combinator, States, drafters_in
from specbench.decode.contracts import Context, Proposer
from specbench.decode.draft import Draft
from specbench.errors import InputError, require_choice
from specbench.proposers.counting import Counting
from specbench.sampling.draws import fold_in
from specbench.struct import static


class Cascade(Combinator):
    """A cascade is a proposer made of two others.

    With `mode="fallback"`, `second` drafts where `first` found nothing. With `"extend"`, it carries on from
    the end of the chain of `first`.
    """

    part_names = ("first", "second")
    first: Proposer
    second: Proposer
    mode: str = static(default="fallback")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("proposer.mode", self.mode, ("fallback", "extend"))
        counters = (part for part in drafters_in(self) if isinstance(part, Counting))
        files = [Path(part.memory).resolve() for part in counters if part.memory]
        if len(set(files)) < len(files):
            raise InputError("Two parts of the cascade would save to one memory file; give each its own.")

    @property
    def joins_drafts(self) -> bool:
        return self.mode == "extend"

    def propose(self, state: States, context: Context) -> tuple[Draft, States]:
        head, first_state = proposal_of(
            self.first, state["first"], context.replace(key=fold_in(context.key, 0))
        )
        head = head.cut(context.limit)
        if self.mode == "fallback":
            rest = context.replace(limit=jnp.where(head.count > 0, 0, context.limit))
        elif head.is_chain:
            prefix = head if context.prefix is None else _join(context.prefix, head, context)
            rest = context.replace(limit=context.limit - head.count, prefix=prefix)
        else:
            raise InputError(
                f"proposer.mode=extend continues a chain, but {self.first.name} drafts a tree; "
                "make it draft a chain, or set proposer.mode=fallback."
            )
        tail, second_state = proposal_of(
            self.second, state["second"], rest.replace(key=fold_in(context.key, 1))
        )
        tail = tail.cut(rest.limit).replace(source=tail.source + len(self.first.sources))
        return _join(head, tail, context), {"first": first_state, "second": second_state}


def _join(head: Draft, tail: Draft, context: Context) -> Draft:
    """Hangs `tail` below the last real token of `head`."""
    count = head.count + tail.count
    offset, is_chain = head.count[:, None], head.is_chain and tail.is_chain
    parts = [head, tail.replace(parents=tail.parents + offset)]
    if head.probs is not None or tail.probs is not None:
        parts = [part.replace(probs=part.distributions(context.sampling.vocab_size)) for part in parts]
    parts = [part.replace(count=None, is_chain=is_chain) for part in parts]
    both = jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), *parts)
    slots = jnp.arange(min(both.width, context.draft_len), dtype=jnp.int32) + jnp.zeros_like(offset)
    joined = both.gather(jnp.where(slots < offset, slots, slots - offset + head.width))
    return joined.replace(count=count, parents=slots if is_chain else joined.parents).cut(count)
