"""Adds text to a table inside the compiled loop, in place, reusing pages once they are all taken."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specbench.decode.control_flow import Carry, choose, loops_stall, strided_while
from specbench.decode.history import History
from specbench.ngram import native
from specbench.ngram.table import (
    ABSENT,
    CELLS,
    COUNTS,
    DISTINCT,
    KEY,
    MAX_TOTAL,
    PAGES_AT_ONCE,
    STAMP,
    TOKENS,
    TOTAL,
    CountTable,
    hash_tokens,
)
from specbench.struct import Struct

SAMPLED = 8  # a full table evicts the least useful of this many pages
PAGES_ON_GPU = 128  # searched in one turn


class Writes(Struct):
    """These are changes to a table. One that is out of bounds is left out."""

    rows: Int[Array, " writes"]
    pages: Int[Array, "writes columns"]
    buckets: Int[Array, " entries"]
    ways: Int[Array, " entries"]
    entries: Int[Array, " entries"]
    hand: Int[Array, ""]
    clock: Int[Array, ""]

    def apply(self, table: CountTable) -> CountTable:
        return table.replace(
            pages=table.pages.at[self.rows].set(self.pages, mode="drop"),
            index=table.index.at[self.buckets, self.ways].set(self.entries, mode="drop"),
            hand=self.hand,
            clock=self.clock,
        )


class Search(Struct):
    """A search for a token among its contexts' followers has got this far."""

    page: Int[Array, ""]  # the next to read
    place: Int[Array, " lengths"]  # its rank among each context's cells; if it is new, the first free one

    @property
    def going(self) -> Bool[Array, ""]:
        return jnp.any(self.place > self.page * CELLS)


def least_room(max_ngram: int) -> int:
    """Gives a number of pages so large that the writes of one token sample different ones."""
    return 4 * max_ngram * SAMPLED


def fold_finished(
    step: Callable[[Carry, Array, Array, Array], Carry], carry: Carry, history: History, finished: Array
) -> Carry:
    """Gives `step` each finished request's tokens and its response's start and end, lowest slot first."""
    rows = jnp.nonzero(finished, size=len(finished))[0]

    def one(place: Array, carry: Carry) -> Carry:
        row = rows[place]
        return step(carry, history.tokens[row], history.prompt_length[row], history.length[row])

    return jax.lax.fori_loop(0, finished.sum(), one, carry)


def learn(table: CountTable, text: Int[Array, " capacity"], start: Array, end: Array) -> CountTable:
    """Counts `text[start:end]` as one sequence, as `NgramCache.add` does."""
    if kernel := native.kernel("learn"):
        state = table.pages, table.index, table.hand, table.clock
        pages, index, hand, clock = native.update(
            kernel, state, text, start, end, evicts_least_recent=table.evicts_least_recent
        )
        return table.replace(pages=pages, index=index, hand=hand, clock=clock)
    width = table.max_ngram
    padded, lengths = jnp.pad(text, (width, 0)), jnp.arange(1, width + 1)

    begun = Search(jnp.int32(1), jnp.full(width, MAX_TOTAL, jnp.int32))
    count_token = jax.jit(functools.partial(_count_token), inline=True)  # one trace serves both calls
    shapes = jax.eval_shape(count_token, table, padded[:width], padded[0], lengths, lengths > 0, begun)[0]
    nowhere = jax.tree.map(lambda leaf: jnp.full(leaf.shape, MAX_TOTAL, leaf.dtype), shapes)

    def nothing(table: CountTable) -> Writes:
        return nowhere.replace(hand=table.hand, clock=table.clock)

    # Each step stores what the one before planned. Were a write to follow a read, XLA would copy the table.
    def one(carry: tuple[Array, Search, CountTable, Writes]) -> tuple[Array, Search, CountTable, Writes]:
        position, search, table, planned = carry
        table, gram = planned.apply(table), jax.lax.dynamic_slice(padded, (position,), (width + 1,))
        writes, search = count_token(table, gram[:-1], gram[-1], lengths, lengths <= position - start, search)
        if not loops_stall():
            return position + 1, begun, table, writes
        # In place of an inner loop, a token whose search is not over takes another turn.
        counted = ~search.going & (position < end)
        return (
            position + counted,
            choose(counted, begun, search),
            table,
            choose(counted, writes, nothing(table)),
        )

    *_, table, last = strided_while(
        lambda carry: carry[0] < end, one, (start + 1, begun, table, nothing(table))
    )
    return last.apply(table)


def _count_token(
    table: CountTable, tail: Array, token: Array, lengths: Array, wanted: Array, search: Search
) -> tuple[Writes, Search]:
    """Gives the writes that add 1 to `token` under each wanted length of context, once the search is over."""
    first_keys = table.keys(tail, lengths, 0)
    first_rows = table.find(first_keys)
    first = table.read(first_rows)
    distinct, total = first[:, DISTINCT], first[:, TOTAL]
    wanted &= total < MAX_TOTAL
    search = _searched(table, first, tail, token, lengths, search)
    place, page, is_new = search.place, search.place // CELLS, search.place == distinct

    spill_keys = table.keys(tail, lengths, page)
    spill_rows = table.find(spill_keys)
    # A page that is only now opened may be left from before its context was evicted.
    spill = table.read(jnp.where(page * CELLS < distinct, spill_rows, ABSENT))
    tokens = jnp.concatenate([first[:, TOKENS], spill[:, TOKENS]], axis=1)
    counts = jnp.concatenate([first[:, COUNTS], spill[:, COUNTS]], axis=1)

    # The token changes places with the first leader that it now beats, which keeps the leaders in order.
    cells = jnp.arange(2 * CELLS)
    source = jnp.where(page > 0, CELLS + place % CELLS, place)[:, None]
    count = jnp.take_along_axis(counts, source, axis=1) + 1
    target = jnp.where((counts < count) & (cells < CELLS), cells, source).min(axis=1, keepdims=True)

    def swapped(values: Array, new: Array) -> Array:
        displaced = jnp.take_along_axis(values, target, axis=1)
        values = jnp.where(cells == target, new, jnp.where(cells == source, displaced, values))
        return jnp.concatenate([values[:, :CELLS], values[:, CELLS:]])

    summary = jnp.stack([total + 1, distinct + is_new, jnp.broadcast_to(table.clock, total.shape)], axis=1)
    keys = jnp.concatenate([first_keys, spill_keys])
    pages = jnp.hstack([swapped(tokens, token), swapped(counts, count), jnp.tile(summary, (2, 1)), keys])
    rows, writes = jnp.concatenate([first_rows, spill_rows]), jnp.concatenate([wanted, wanted & (page > 0)])
    return _placed(table, pages.astype(jnp.int32), rows, writes), search


def _searched(
    table: CountTable, first: Array, tail: Array, token: Array, lengths: Array, search: Search
) -> Search:
    """Takes the search to its end; on a GPU, it goes on by one batch of pages."""
    at_once = PAGES_ON_GPU if loops_stall() else PAGES_AT_ONCE

    def earliest(pages: Array, numbers: Array, place: Array) -> Array:
        places = numbers[:, None] * CELLS + jnp.arange(CELLS)
        # A cell left empty by an eviction is as good as the token's own: export adds up any duplicate.
        usable = (pages[..., TOKENS] == token) | (pages[..., COUNTS] == 0)
        return jnp.minimum(place, jnp.where(usable, places, MAX_TOTAL).min(axis=(1, 2)))

    def further(search: Search) -> Search:
        numbers = search.page + jnp.arange(at_once, dtype=jnp.int32)
        pages = table.read(table.find(table.keys(tail, lengths[:, None], numbers)))
        return Search(search.page + at_once, earliest(pages, numbers, search.place))

    known = jnp.minimum(search.place, first[:, DISTINCT])
    search = search.replace(place=earliest(first[:, None], jnp.zeros(1, jnp.int32), known))
    return further(search) if loops_stall() else jax.lax.while_loop(lambda each: each.going, further, search)


def _placed(
    table: CountTable, pages: Array, rows: Int[Array, " writes"], writes: Bool[Array, " writes"]
) -> Writes:
    """Pages go back to their rows; one that has none takes a free row, or evicts."""
    size, (buckets, ways) = len(table.pages), table.index.shape
    needs_row = writes & (rows == ABSENT)
    earlier = jnp.tri(len(rows), k=-1, dtype=bool) & needs_row
    offsets = table.hand + earlier.sum(axis=1, dtype=jnp.int32)
    sampled = (offsets[:, None] + jnp.arange(SAMPLED, dtype=jnp.int32) * (size // SAMPLED)) % size
    totals = table.pages[sampled, TOTAL]
    worth = table.pages[sampled, STAMP] - table.clock if table.evicts_least_recent else totals
    in_use = jnp.any(sampled[..., None] == rows, axis=-1)
    worth = jnp.where(in_use, MAX_TOTAL + 1, jnp.where(totals == 0, jnp.iinfo(jnp.int32).min, worth))
    victims = jnp.take_along_axis(sampled, worth.argmin(axis=1)[:, None], axis=1)[:, 0]

    old_homes, homes = hash_tokens(table.pages[victims, KEY], buckets), hash_tokens(pages[:, KEY], buckets)
    holds_victim = table.index[old_homes] == victims[:, None]
    cleared = jnp.where(needs_row & holds_victim.any(axis=1), old_homes, buckets)
    # New pages with one home take its free ways in turn.
    turn = (earlier & (homes[:, None] == homes)).sum(axis=1, keepdims=True)
    free_before = (table.index[homes] == ABSENT)[:, None] & jnp.tri(ways, dtype=bool)
    way = jnp.minimum((free_before.sum(axis=-1) <= turn).sum(axis=1), ways - 1)
    return Writes(
        rows=jnp.where(needs_row, victims, jnp.where(writes, rows, size)),
        pages=pages,
        buckets=jnp.concatenate([cleared, jnp.where(needs_row, homes, buckets)]),
        ways=jnp.concatenate([holds_victim.argmax(axis=1), way]),
        entries=jnp.concatenate([jnp.full_like(victims, ABSENT), victims]),
        hand=(table.hand + needs_row.sum(dtype=jnp.int32)) % size,
        clock=table.clock + 1,
    )
