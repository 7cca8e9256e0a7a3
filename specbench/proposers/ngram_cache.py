"""Predict the most frequent follower of the longest context seen, and feed each prediction back."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specbench.decode.contracts import Context, Setup
from specbench.decode.control_flow import choose, loops_stall
from specbench.decode.draft import Draft
from specbench.decode.history import NO_TOKEN
from specbench.errors import require_flag, require_int
from specbench.ngram.forest import Forest, Tree
from specbench.ngram.records import MAX_NGRAM
from specbench.ngram.scan import Text, chance, feed_back, for_each_row
from specbench.ngram.table import CELLS, CountTable
from specbench.proposers.copying import check_ngram_range
from specbench.proposers.counting import Counting, Learned
from specbench.proposers.indexing import Indexing, index_for, slots
from specbench.sampling.draws import invert_cdf, uniforms
from specbench.struct import Struct, static


class FollowerTally(Struct):
    length: Int[Array, ""]  # of the context; 0 if none was seen
    tokens: Int[Array, " followers"]
    counts: Int[Array, " followers"]
    top: Int[Array, ""]  # an index into both

    @staticmethod
    def of(length: Array, tokens: Array, counts: Array, last_seen: Array) -> "FollowerTally":
        """Of equal counts, the one whose last occurrence is the earliest got there first."""
        top = jnp.where(counts == counts.max(), last_seen, jnp.iinfo(jnp.int32).max).argmin()
        return FollowerTally(length, tokens, counts, top.astype(jnp.int32))


class NgramCacheProposer(Indexing, Counting):
    """This proposer drafts the commonest follower of the longest context that it has seen.

    Contexts have `min_ngram` to `max_ngram` tokens. Each keeps `max_followers` followers, and with `sample`
    it draws among them. `corpus` names a fixed n-gram cache; `memory` names one that finished responses are
    added to, up to `memory_capacity` contexts.
    """

    name = "ngram_cache"

    max_ngram: int = static(default=2)
    min_ngram: int = static(default=1)
    max_followers: int = static(default=8)
    sample: bool = static(default=False)

    def check_settings(self) -> None:
        check_ngram_range(self.min_ngram, self.max_ngram, MAX_NGRAM)
        require_int("proposer.max_followers", self.max_followers, 1, 4096)
        require_flag("proposer.sample", self.sample)

    @property
    def longest_counted(self) -> int:
        return self.max_ngram

    @property
    def corpus_lengths(self) -> range:
        return range(self.min_ngram, self.max_ngram + 1)

    def prepare(self, setup: Setup) -> Self:
        """A trace is a deterministic target, against which a deterministic draft is best."""
        return super().prepare(setup).replace(sample=self.sample and setup.has_logits)

    def empty_index(self, setup: Setup) -> Forest | None:
        return index_for(setup, self.max_ngram + 1, leaders=self.max_followers, by_count=False)

    def draft(self, state: Learned | None, index: Forest | None, context: Context) -> Draft:
        tables = self.tables(state)
        sampled, width = self.sample and not context.sampling.deterministic, context.draft_len

        def draft_row(own: Any, tail: Array, limit: Array, draws: Array) -> Any:
            source: Any = Text.of(own[0], own[1], self.max_ngram) if index is None else index.tree_of(own)

            def predict(tail: Array, depth: Array) -> tuple[Array, Array, Any]:
                tally = (self._own if index is None else self._indexed)(source, tail)
                for table in tables:
                    stored = self._stored(table, tail)
                    tally = choose(stored.length > tally.length, stored, tally)
                total = tally.counts.sum()
                shares = (tally.counts / jnp.maximum(total, 1)).astype(jnp.float32)
                choice = invert_cdf(shares, draws[depth]) if sampled else tally.top
                token = jnp.where(tally.length > 0, tally.tokens[choice], NO_TOKEN)
                confidence = chance(tally.counts[choice], total, tally.length)
                return token, confidence, (tally.tokens, shares) if sampled else None

            return feed_back(predict, tail, limit, width)

        history, draws = context.history, uniforms(context.key, width) if sampled else None
        own = (history.tokens, history.length) if index is None else slots(context)
        tokens, count, confidence, drawn_from = for_each_row(
            draft_row, own, context.tail(self.max_ngram), context.limit, draws
        )

        def spread(followers: Array, shares: Array) -> Array:
            return jnp.zeros(context.sampling.vocab_size, jnp.float32).at[followers].add(shares)

        probs = jax.vmap(jax.vmap(spread))(*drawn_from) if sampled else None
        return Draft.of(tokens, count, probs=probs, confidence=confidence)

    def _own(self, text: Text, tail: Array) -> FollowerTally:
        """Gives the first `max_followers` distinct followers of this request's longest known context."""
        lengths = text.match_lengths(tail)
        longest = jnp.where(lengths >= self.min_ngram, lengths, 0).max()

        def add_follower(carry: Any) -> Any:
            left, found, cells = carry
            *follower, left = text.next_follower(left)
            return left, found + 1, cells.at[found].set(jnp.stack(follower))

        matches, most = (lengths == longest) & (longest > 0), self.max_followers
        if loops_stall():
            tokens, counts, last_seen = (jnp.pad(each, (0, most))[:most] for each in text.followers(matches))
        else:
            begun = matches, 0, jnp.zeros((most, 3), jnp.int32)
            ended = jax.lax.while_loop(lambda carry: carry[0].any() & (carry[1] < most), add_follower, begun)
            tokens, counts, last_seen = ended[2].T
        return FollowerTally.of(longest, tokens, counts, last_seen)

    def _indexed(self, tree: Tree, tail: Array) -> FollowerTally:
        """Gives what `_own` does, from an index."""
        nodes, lengths = tree.suffixes(tail, len(tail))[:-1], jnp.arange(self.max_ngram + 1, dtype=jnp.int32)
        longest = jnp.where((tree.followed(nodes) > 0) & (lengths >= self.min_ngram), lengths, 0).max()
        eldest = tree.leaders(nodes[longest]) * (longest > 0)
        return FollowerTally.of(longest, tree.token(eldest), tree.count(eldest), tree.last_end(eldest))

    def _stored(self, table: CountTable, tail: Array) -> FollowerTally:
        """A table knows no order of arrival, so it offers its most frequent followers."""
        lengths = jnp.arange(self.max_ngram, self.min_ngram - 1, -1, dtype=jnp.int32)
        leaders = table.leaders(tail, lengths)
        longest = jnp.argmax(leaders.total > 0)
        tokens, counts = (
            jnp.pad(cells[longest], (0, max(self.max_followers - CELLS, 0)))[: self.max_followers]
            for cells in (leaders.tokens, leaders.counts)
        )
        return FollowerTally(jnp.where(counts[0] > 0, lengths[longest], 0), tokens, counts, jnp.int32(0))
