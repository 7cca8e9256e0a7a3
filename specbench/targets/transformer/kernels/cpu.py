"""XLA on a CPU. The sizes and operand orders come from timing whole steps on 2 cores of an AMD EPYC."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specbench.targets.transformer.kernels.xla import Kernels, contract, of_layer
from specbench.targets.transformer.weights import Layer, Linear

MANY_TOKENS = 11  # from here on, bfloat16 multiplies fastest with the matrix on the left, as float32 does


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    prefill_chunk: int = 32  # small, so that a prompt has little padding
    # Each query length takes seconds to compile, and a profile records one set for all batch sizes.
    narrow_widths: tuple[int, ...] = (1, 2, 4, 8, 16)
    attention_block: int | None = 128  # so that a short text costs little in a large cache

    devices: ClassVar[str] = "CPUs"

    @classmethod
    def serves(cls, platform: str, on_mesh: bool) -> bool:
        return platform == "cpu"

    def storage(self, dtype: Any) -> np.dtype:
        """Keeps bfloat16 as its bits, because XLA would widen a whole array of it to update or slice it."""
        return jnp.dtype(jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 else dtype)

    def multiply(self, x: Float[Array, "tokens inputs"], weights: Linear, layer: Layer) -> Array:
        x = x.astype(weights.dtype)
        if weights.dtype == jnp.float32 or len(x) >= MANY_TOKENS:
            return of_layer(_matrix_on_left, weights, layer, x).T
        # A single token in bfloat16 runs ten times slower than two.
        return super().multiply(jnp.pad(x, ((0, max(0, 2 - len(x))), (0, 0))), weights, layer)

    def one_expert(self, weights: Linear, layer: Layer, expert: Array, experts: int) -> tuple[Linear, Layer]:
        one, layer = super().one_expert(weights, layer, expert, experts)
        if one.dtype == jnp.uint16:
            one = one.replace(matrices=(jax.lax.bitcast_convert_type(one.matrices[0], jnp.bfloat16),))
        return one, layer


@jax.jit  # so that it is traced once for all layers
def _matrix_on_left(matrix: Array, x: Array) -> Array:
    return contract("oi,ri->or", matrix, x)
