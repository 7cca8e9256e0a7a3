"""The latest responses as text, with an index that finds long repeats, which counts cannot tell apart."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specbench.decode.control_flow import strided_while
from specbench.ngram import native
from specbench.ngram.records import SEPARATOR
from specbench.ngram.table import multipliers, scramble
from specbench.struct import Struct

LONGEST_MATCH = 128
INDEXED_LENGTHS = (3, 6, 12, 24, 48, 96)
WAYS = 4  # the latest occurrences kept in each bucket


class Journal(Struct):
    """A journal is a ring buffer. Its index only suggests places, which are then compared with the text."""

    tokens: Int[Array, " size"]
    index: Int[Array, "lengths buckets ways"]
    end: Int[Array, ""]

    @staticmethod
    def of(text: Int[np.ndarray, " tokens"], room: int) -> "Journal":
        """Builds a journal on the host. It holds the end of `text`, with room for at least `room` tokens."""
        size = 1 << (max(room, 2 * LONGEST_MATCH) - 1).bit_length()
        index = np.zeros((len(INDEXED_LENGTHS), size // 2, WAYS), np.int32)
        empty: Journal = jax.device_put(Journal(np.full(size, SEPARATOR, np.int32), index, np.int32(0)))  # type: ignore[arg-type]
        kept = text[-size:]
        kept = kept[:-1] if len(kept) and kept[-1] == SEPARATOR else kept
        return _append(empty, np.resize(kept, size), 0, len(kept)) if len(kept) else empty

    def text(self) -> Int[np.ndarray, " tokens"]:
        """Gives the text on the host, oldest first, with a separator after each response."""
        ring = np.roll(np.array(self.tokens), -int(self.end))
        written = np.flatnonzero(ring != SEPARATOR)
        return ring[written[0] if len(written) else len(ring) :]

    def read(self, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return self.tokens.at[positions & (len(self.tokens) - 1)].get(mode="promise_in_bounds")

    def append(self, text: Int[Array, " capacity"], start: Array, end: Array) -> "Journal":
        """Adds `text[start:end]` and a separator, over the oldest text."""
        if kernel := native.kernel("append"):
            return Journal(*native.update(kernel, (self.tokens, self.index, self.end), text, start, end))
        size, lengths = len(self.tokens), jnp.arange(len(INDEXED_LENGTHS))
        offsets = jnp.arange(len(text), dtype=jnp.int32) - start
        start_offset, count = jnp.maximum(end - start + 1 - size, 0), end - start
        slots = jnp.where((offsets >= start_offset) & (offsets < count), (self.end + offsets) % size, size)
        tokens = self.tokens.at[slots].set(text, mode="drop").at[(self.end + count) % size].set(SEPARATOR)
        written = self.replace(tokens=tokens, end=(self.end + count + 1) % size)

        def remember(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            offset, index = carry
            position = (self.end + offset) % size
            buckets = written._buckets(written.read(position + jnp.arange(-INDEXED_LENGTHS[-1], 0)))
            newest = jnp.full((len(lengths), 1), position, jnp.int32)
            ways = jnp.hstack([newest, index[lengths, buckets, :-1]])
            return offset + 1, index.at[lengths, jnp.where(offset < count, buckets, size)].set(
                ways, mode="drop"
            )

        _, index = strided_while(lambda carry: carry[0] < count, remember, (start_offset, self.index))
        return written.replace(index=index)

    def matches(self, tail: Int[Array, " longest"]) -> tuple[Int[Array, " places"], Int[Array, " places"]]:
        """Finds distinct places that may follow the end of `tail`, and the length of each match."""
        buckets = self._buckets(tail[-INDEXED_LENGTHS[-1] :])
        places = self.index[jnp.arange(len(INDEXED_LENGTHS)), buckets].ravel()
        back = jnp.arange(len(tail), 0, -1, dtype=jnp.int32)
        agrees = (self.read(places[:, None] - back) == tail) & (tail >= 0)
        lengths = jnp.where(agrees, len(tail), back - 1).min(axis=1)
        repeated = jnp.any((places[:, None] == places) & jnp.tri(len(places), k=-1, dtype=bool), axis=1)
        return places, jnp.where(repeated | (lengths < INDEXED_LENGTHS[0]), 0, lengths)

    def _buckets(self, before: Int[Array, " indexed"]) -> Int[Array, " lengths"]:
        within = np.arange(len(before), 0, -1) <= np.array(INDEXED_LENGTHS)[:, None]
        weighted = before.astype(jnp.uint32)[None] * (multipliers(len(before)) * within)
        return scramble(weighted.sum(1, dtype=jnp.uint32), self.index.shape[1])


_append = jax.jit(Journal.append)
