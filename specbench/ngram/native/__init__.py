"""C++ forms of the n-gram code, for a CPU. XLA's forms are the reference, and run everywhere else."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specbench.system import library
from specbench.system.devices import platform

Form = Literal["native", "xla"]
# With this flag, integers wrap as XLA's do.
SOURCES = library.Sources(Path(__file__).parent, ("learn", "append", "extend", "branch"), ("-fwrapv",))
# Inside `with xla_only(True)`, programs take XLA's form. Compiled ones are kept apart by it.
xla_only = jax.make_user_context(False)


def kernel(name: str, sources: library.Sources = SOURCES) -> str | None:
    """Gives XLA's name for a kernel, or None where XLA's own form has to run."""
    return _built(sources).get(name) if platform() == "cpu" and not xla_only.value else None


def form(sources: library.Sources = SOURCES) -> Form:
    return "native" if kernel(sources.kernels[0], sources) else "xla"


@functools.cache  # so that a build fails only once
def _built(sources: library.Sources) -> dict[str, str]:
    try:
        return library.register(sources, "avx2" if "avx2" in library.instruction_sets() else "portable")
    except library.BuildError as error:
        remedy = "Install g++ or clang++ (CXX names another compiler)"
        warnings.warn(f"N-gram proposers run on XLA, which is slower: {error}. {remedy}.", stacklevel=1)
        return {}


def update(name: str, state: Sequence[Array], *passage: Array, **flags: bool) -> Sequence[Array]:
    """Runs a kernel that adds a passage of text to `state`, in place."""
    call = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(each.shape, jnp.int32) for each in state],
        input_output_aliases={place: place for place in range(len(state))},
        vmap_method="sequential",
    )
    return call(*(jnp.asarray(each, jnp.int32) for each in (*state, *passage)), **flags)
