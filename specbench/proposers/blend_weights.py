"""How `blend` turns evidence into one estimate of the next token.

A CPU runs blend_native/votes.h instead, with these constants. Change a formula in both.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specbench.ngram.table import Followers
from specbench.proposers.blend_evidence import PATTERN, REDUCED, Echoes, Evidence, Repeats
from specbench.struct import Struct

Terms = tuple[float, ...]
Votes = tuple[Int[Array, " votes"], Float[Array, " votes"]]  # tokens, and the logarithms of their weights
Offer = tuple[Int[Array, " votes"], Float[Array, " votes"]]  # tokens, and their probabilities
COUNTED = 4  # the longest context looked up in a table


class VoteWeights(Struct):
    """These are the terms of a vote's log weight. benchmarks/blend_fit.py fits them by maximum likelihood."""

    # An echo, by whether 0, 1, or more of the latest tokens agree.
    echo: Terms = (-0.73, 0.93, 1.24)
    echo_run: float = 0.62  # times the log of how many do
    echo_resumes: Terms = (0.57, 0.38, -0.03)  # agreement resumes after one different token
    echo_others: Terms = (0.48, 0.54, 0.39)  # times the log of 1 + the other tokens that agree
    echo_distance: Terms = (-0.07, -0.09, -0.09)  # times the log of how far back it is
    echo_crowd: Terms = (-0.31, -0.44, -0.43)  # times the log of how many echoes are at least as long
    echo_in_response: float = 0.31
    # A repeat, in this request or in an earlier response.
    repeat: Terms = (-2.29, -2.42)
    repeat_length: float = 1.84  # times the log of its length
    repeat_crowd: float = -0.6  # times the log of how many are at least as long
    # Two terms let a long match overrule many short ones. Not fitted: chat has too few such forks.
    repeat_beaten: float = 2.0  # times the log of its length over the longest one's
    outmatched: float = -1.5  # for shorter echoes and counts: times the log of the longest over PATTERN
    # A counted follower, by the length of its context. No term grows with the size of the table.
    counted: Terms = (1.44, 1.92, 1.93, 3.64)
    counted_share: Terms = (0.47, 0.47, 0.09, -0.01)  # times the log of count / total
    counted_seen: Terms = (0.56, 0.65, 1.2, 1.45)  # times the log of count / (count + 4)
    counted_settled: Terms = (0.29, 0.76, 1.04, 2.44)  # times the log of 1 - distinct / (total + 1)
    # A recycled token, after one token of context or two.
    recycled: Terms = (1.58, 1.87)
    recycled_prob: Terms = (0.43, 0.49)  # times the log of the target's probability
    # A token's votes add up, and the sum is raised to `sharpness`; `unseen` stands for all other tokens.
    sharpness: float = 1.62
    unseen: Terms = (-0.52, 1.02)  # a constant, and a power of the sum of all votes


def votes(weights: VoteWeights, evidence: Evidence) -> tuple[Int[Array, " votes"], Float[Array, " votes"]]:
    """Gives tokens and their weights. A token may have many votes, and NO_TOKEN has weight 0."""
    repeats = [evidence.own_repeats, evidence.earlier_repeats]
    lengths = [part.length for part in repeats if part is not None]
    longest = _log(jnp.concatenate([jnp.ones(1, jnp.int32), *lengths]).max())
    outmatched = weights.outmatched * jnp.maximum(longest - math.log(PATTERN), 0)

    parts = [
        _repeat_votes(weights, part, kind, longest) for kind, part in enumerate(repeats) if part is not None
    ]
    parts += [_counted_votes(weights, followers, outmatched) for followers in evidence.counts]
    if evidence.echoes is not None:
        parts.append(_echo_votes(weights, evidence.echoes, outmatched))
    if evidence.recycled is not None:
        tokens, probs = evidence.recycled
        terms = _column(weights.recycled) + _column(weights.recycled_prob) * jnp.log(probs + 1e-9)
        parts.append((tokens.ravel(), terms.ravel()))
    amounts = [jnp.where(tokens >= 0, jnp.exp(terms), 0).astype(jnp.float32) for tokens, terms in parts]
    return _joined([tokens for tokens, _ in parts]), _joined(amounts)


def _joined(parts: list[Array]) -> Array:
    """Stands in for `concatenate`, which on a CPU keeps the parts' code from being vectorised."""
    whole, start = jnp.resize(parts[0][:1], (sum(map(len, parts)),)), 0
    for part in parts:
        whole, start = jax.lax.dynamic_update_slice(whole, part, (start,)), start + len(part)
    return whole


def probabilities(weights: VoteWeights, sums: Float[Array, " votes"]) -> Float[Array, " votes"]:
    """Turns the summed weight of each distinct token into a probability; other entries are 0."""
    masses = jnp.where(sums > 0, jnp.exp(weights.sharpness * jnp.log(sums + 1e-20)), 0)
    unseen = jnp.exp(weights.unseen[0] + weights.unseen[1] * jnp.log1p(sums.sum()))
    return (masses / (masses.sum() + unseen)).astype(jnp.float32)


def estimate(weights: VoteWeights, evidence: Evidence) -> Offer:
    """Gives candidates, and the probability of each at its first mention."""
    tokens, amounts = votes(weights, evidence)
    places = jnp.arange(len(tokens), dtype=jnp.int32)
    sums, is_first = jnp.zeros_like(amounts), jnp.ones(len(tokens), bool)
    for start in range(0, len(tokens), REDUCED):
        block = (slice(start, start + REDUCED), None)
        same = tokens[block] == tokens
        sums += jnp.where(same, amounts[block], 0).sum(axis=0)
        is_first &= jnp.where(same, places[block], len(tokens)).min(axis=0) >= places
    return tokens, probabilities(weights, jnp.where(is_first, sums, 0))


def _echo_votes(weights: VoteWeights, echoes: Echoes, outmatched: Array) -> Votes:
    run = _run_length(echoes)

    def by_run(values: Terms) -> Array:
        return jnp.where(run == 0, values[0], jnp.where(run == 1, values[1], values[2]))

    runs = jnp.where(echoes.tokens >= 0, run, -1).reshape(-1, REDUCED, 1)
    crowd = sum(((part >= run).sum(axis=0, dtype=jnp.int32) for part in runs), jnp.int32(0))
    resumes = (echoes.pattern << (run + 1) >> (PATTERN - 1)) & 1
    terms = (
        by_run(weights.echo)
        + weights.echo_run * _log(run)
        + by_run(weights.echo_resumes) * resumes
        + by_run(weights.echo_others) * _log(1 + jax.lax.population_count(echoes.pattern) - run)
        + by_run(weights.echo_distance) * _log(echoes.distance)
        # Echoes that agree throughout are also repeats, so together they count as one.
        + jnp.where(run == PATTERN, -_log(crowd), by_run(weights.echo_crowd) * _log(crowd) + outmatched)
        + weights.echo_in_response * echoes.in_response
    )
    return echoes.tokens, terms


def _repeat_votes(weights: VoteWeights, repeats: Repeats, kind: int, longest: Array) -> Votes:
    length = _log(repeats.length)
    terms = (
        weights.repeat[kind]
        + weights.repeat_length * length
        + weights.repeat_beaten * (length - longest)
        + weights.repeat_crowd * _log((repeats.length[:, None] >= repeats.length).sum(axis=0))
    )
    return jnp.where(repeats.length > 0, repeats.tokens, -1), terms


def _counted_votes(weights: VoteWeights, followers: Followers, outmatched: Array) -> Votes:
    count, total = _log(followers.counts), _log(followers.total)[:, None]
    settled = _log(followers.total + 1 - followers.distinct) - _log(followers.total + 1)
    terms = (
        _column(weights.counted)
        + _column(weights.counted_share) * (count - total)
        + _column(weights.counted_seen) * (count - _log(followers.counts + 4))
        + _column(weights.counted_settled) * settled[:, None]
        + outmatched
    )
    return jnp.where(followers.counts > 0, followers.tokens, -1).ravel(), terms.ravel()


def _run_length(echoes: Echoes) -> Int[Array, " lanes"]:
    """Counts the latest tokens that agree without a gap."""
    return jax.lax.clz(~(echoes.pattern << (32 - PATTERN)))


def _log(count: Array) -> Array:
    return jnp.log(jnp.maximum(count, 1).astype(jnp.float32))


def _column(values: Terms) -> Array:
    return jnp.array(values, jnp.float32)[:, None]
