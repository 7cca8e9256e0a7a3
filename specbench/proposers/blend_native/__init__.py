"""`blend`'s draft as one call to C++, for a CPU. Its headers mirror the Python modules, which define it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specbench.decode.draft import Draft
from specbench.decode.history import History
from specbench.ngram import native
from specbench.ngram.journal import Journal
from specbench.ngram.table import CountTable
from specbench.proposers.blend_weights import VoteWeights
from specbench.proposers.recycled import Recycled

SOURCES = dataclasses.replace(
    native.SOURCES, folder=Path(__file__).parent, kernels=("blend",), includes=(native.SOURCES.folder,)
)
# Each request's text, its tail, how much of that is not committed, its limit, and the drafter's draft.
Rows = tuple[History, Int[Array, "rows longest"], Int[Array, " rows"], Int[Array, " rows"], Draft | None]


def grow(
    rows: Rows,
    width: int,
    weights: VoteWeights,
    min_probability: float,
    journal: Journal | None,
    tables: Sequence[CountTable],
    recycled: Sequence[Recycled],
    **switches: bool,
) -> Sequence[Array]:
    """Gives the drafts' tokens, parents, confidences, sources and counts."""
    history, tail, pending, limit, guide = rows
    arrays = [
        jnp.hstack(jax.tree.leaves((weights, min_probability))),
        *([journal.tokens, journal.index] if journal else []),
        *(array for table in tables for array in (table.pages, table.index)),
        *(array for table in recycled for array in (table.contexts, table.tokens, table.probs)),
        *(history.tokens, history.length, history.prompt_length, tail, pending, limit),
        *([guide.tokens, guide.parents, guide.confidence, guide.count] if guide else []),
    ]
    whole, real = (jax.ShapeDtypeStruct((len(limit), width), kind) for kind in (jnp.int32, jnp.float32))
    name = native.kernel("blend", SOURCES)
    assert name is not None
    results = whole, whole, real, whole, jax.ShapeDtypeStruct(limit.shape, jnp.int32)
    return jax.ffi.ffi_call(name, results, vmap_method="sequential")(
        *(
            each.astype(jnp.int32 if jnp.issubdtype(each.dtype, jnp.integer) else jnp.float32)
            for each in arrays
        ),
        **switches,
        journal=journal is not None,
        guided=guide is not None,
        tables=np.int32(len(tables)),
        recycled=np.int32(len(recycled)),
    )
