"""The C++ kernels as a kernel set. C++ trusts the shapes that it is given, so each is checked or made here.

A token's logits do not depend on the query length of its pass, because every sum runs in one fixed order.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specbench.struct import static
from specbench.system import library
from specbench.targets.transformer.cache import Entries, View
from specbench.targets.transformer.kernels.cpu import CpuKernels
from specbench.targets.transformer.kernels.xla import Kernels, Queries, UnavailableError
from specbench.targets.transformer.weights import Layer, Linear, Matrices

SOURCES = library.Sources(Path(__file__).parent, ("linear", "attend", "norm", "rotate", "gated_silu"))
TILE = 32  # kTile in kernels.cc
ALIGNMENT = 64  # JAX takes over a NumPy array that starts at a multiple of this, and copies any other
NO_WINDOW = 2**31 - 1
_CACHE_TYPES = ("float32", "bfloat16", "uint16")
_XLA = Kernels()
Tiles = Float[Array, "layers tiles depth tile terms"]  # `depth` times `terms` inputs


class TiledLinear(Linear):
    """`matrices` holds one array of `Tiles` for all layers and experts, which a kernel reads in place."""

    inputs: int = static()


@dataclasses.dataclass(frozen=True)
class NativeKernels(CpuKernels):
    instructions: str = "portable"  # one of `library.instruction_sets()`
    expert_tiles: tuple[int, ...] = (1, 2, 4, 6, 8, 12)

    reads_own_text: ClassVar[bool] = True
    experts_caveat: ClassVar[str | None] = None
    settings: ClassVar[tuple[str, ...]] = ("native", *library.INSTRUCTION_SETS)
    devices: ClassVar[str] = "one CPU device"

    @classmethod
    def serves(cls, platform: str, on_mesh: bool) -> bool:
        return platform == "cpu" and not on_mesh

    @classmethod
    def build(cls, setting: str) -> Self:
        try:
            known = library.instruction_sets()
            instructions = setting if setting in library.INSTRUCTION_SETS else known[0]
            if instructions not in known:
                raise UnavailableError(f"this CPU or its compiler lacks it; choose from {', '.join(known)}")
            library.register(SOURCES, instructions)
        except library.BuildError as error:
            raise UnavailableError(
                f"the native kernels cannot be built ({error}). "
                "Install g++ or clang++ (CXX names another compiler)"
            ) from error
        return cls(instructions=instructions)

    def tuned(self, dtype: str) -> Self:
        if self.instructions == "amx_bf16" and dtype == "bfloat16":  # 32 tokens would wait for their weights
            return dataclasses.replace(self, prefill_chunk=64, expert_tiles=())
        return self

    @property
    def name(self) -> str:
        return f"native {self.instructions}"

    def lay_out(self, matrices: Matrices, bias: Array | None) -> Linear:
        """Stores each tile's weights in the order in which they are read."""
        (count, outputs, inputs), dtype = matrices.shape, jnp.dtype(matrices.dtype)
        terms = 2 if dtype == jnp.bfloat16 else 1
        tiles, depth, word = -(-outputs // TILE), -(-inputs // terms), np.dtype(f"u{terms * dtype.itemsize}")
        size = count * tiles * depth * TILE * word.itemsize
        memory = np.empty(size + ALIGNMENT, np.uint8)
        stack = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(word).reshape(count, tiles, depth, TILE)
        for place, matrix in zip(stack, matrices.on_host, strict=True):
            if matrix.shape != (tiles * TILE, depth * terms):
                matrix = np.pad(matrix, ((0, -outputs % TILE), (0, -inputs % terms)))
            words = np.ascontiguousarray(matrix, dtype).view(word)
            place[...] = words.reshape(tiles, TILE, depth).swapaxes(1, 2)
        laid_out = jax.device_put(stack.view(dtype).reshape(*stack.shape, terms))
        return TiledLinear((laid_out,), bias, outputs, inputs)

    def lookup(self, table: Linear, ids: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
        assert isinstance(table, TiledLinear)
        ids = ids.clip(0, table.outputs - 1)
        found = table.matrices[0][0, ids // TILE, :, ids % TILE]
        return found.reshape(*ids.shape, -1)[..., : table.inputs].astype(jnp.float32)

    def multiply(self, x: Float[Array, "tokens inputs"], weights: Linear, layer: Layer) -> Array:
        _, tiles, depth, _, terms = weights.matrices[0].shape
        if -(-x.shape[1] // terms) != depth:
            raise TypeError(f"a matrix of {depth * terms} inputs cannot multiply an array of shape {x.shape}")

        def native(x: Array, stack: Tiles, layer: Layer) -> Array:
            call = self._call("linear", (len(x), tiles * TILE))
            return call(x.astype(jnp.float32), stack, jnp.int32(layer))

        def untiled(x: Array, stack: Tiles, layer: Layer) -> Array:
            matrix = stack[layer].swapaxes(1, 2).reshape(-1, depth * terms)[:, : x.shape[1]]
            return _XLA.multiply(x, Linear((matrix,), None, len(matrix)), 0)

        return _with_gradients_of(untiled, native)(x, weights.matrices[0], layer)

    def one_expert(self, weights: Linear, layer: Layer, expert: Array, experts: int) -> tuple[Linear, Layer]:
        return weights, layer * experts + expert

    def norm(self, x: Array, scale: Array, layer: Layer, epsilon: float, centred: bool) -> Array:
        def native(x: Array, scale: Array, layer: Layer) -> Array:
            scale = jnp.broadcast_to(scale, (len(scale), x.shape[-1])).astype(jnp.float32)
            arrays = x.astype(jnp.float32), scale, jnp.int32(layer)
            return self._call("norm", x.shape)(*arrays, epsilon=np.float32(epsilon), centred=centred)

        xla = functools.partial(_XLA.norm, epsilon=epsilon, centred=centred)
        return _with_gradients_of(xla, native)(x, scale, layer)

    def rotate(self, x: Float[Array, "rows tokens heads head_size"], cos: Array, sin: Array) -> Array:
        def native(x: Array, *turn: Array) -> Array:
            cos, sin = (jnp.broadcast_to(each, (*x.shape[:2], 1, x.shape[3] // 2)) for each in turn)
            return self._call("rotate", x.shape)(*(each.astype(jnp.float32) for each in (x, cos, sin)))

        return _with_gradients_of(_XLA.rotate, native)(x, cos, sin)

    def gate(self, x: Float[Array, "*batch gates_then_ups"], activation: str) -> Float[Array, "*batch inner"]:
        def native(x: Array) -> Array:
            return self._call("gated_silu", (*x.shape[:-1], x.shape[-1] // 2))(x.astype(jnp.float32))

        xla = functools.partial(_XLA.gate, activation=activation)
        return _with_gradients_of(xla, native)(x) if activation == "silu" else xla(x)

    def attend(
        self, queries: Queries, new: Array, entries: Entries, view: View, layer: Layer, window: Array | None
    ) -> Queries:
        (rows, tokens, kv_heads, _, size), keys, slots = queries.shape, entries.keys, entries.slots
        fits = new.shape == (rows, tokens, 2, kv_heads, size) and keys.shape[3:5] == (kv_heads, size)
        if not fits or rows > len(keys) or new.dtype != keys.dtype or keys.dtype.name not in _CACHE_TYPES:
            raise TypeError(f"queries {queries.shape} and {jax.typeof(new)} do not fit {jax.typeof(keys)}")

        def native(
            queries: Queries, new: Array, entries: Entries, view: View, layer: Layer, window: Array | None
        ) -> Queries:
            reach = NO_WINDOW if window is None else window
            return self._call("attend", queries.shape)(
                queries.astype(jnp.float32),
                new,
                entries.keys,
                entries.values,
                jnp.broadcast_to(view.among, (rows, tokens, tokens)).astype(bool),
                jnp.broadcast_to(view.cached, (rows, tokens, slots)).astype(bool),
                jnp.broadcast_to(view.positions, (rows, tokens)).astype(jnp.int32),
                jnp.broadcast_to(view.slot_positions, (rows, slots)).astype(jnp.int32),
                jnp.array([view.first_row, layer, view.filled, reach], jnp.int32),
            )

        return _with_gradients_of(_XLA.attend, native)(queries, new, entries, view, layer, window)

    def _call(self, kernel: str, shape: tuple[int, ...]) -> Callable[..., Any]:
        name = library.register(SOURCES, self.instructions)[kernel]
        return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(shape, jnp.float32), vmap_method="sequential")


def _with_gradients_of(xla: Callable[..., Array], native: Callable[..., Array]) -> Callable[..., Array]:
    kernel = jax.custom_jvp(native)
    kernel.defjvp(lambda values, tangents: jax.jvp(xla, values, tangents))
    return kernel
