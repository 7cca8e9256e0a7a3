"""The rules that a round's values must keep. A batch slot that breaks one stops, and the host says why.

The device keeps two numbers for each slot: which rule broke at which node, and the value that broke it.
"""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from specbench.decode.contracts import Scores
from specbench.decode.control_flow import choose
from specbench.decode.draft import Draft, pick
from specbench.decode.history import NO_TOKEN
from specbench.sampling.controls import Controls
from specbench.struct import Struct, static

SUM_TOLERANCE = 1e-3
NAN_TOKEN = -2  # A network drafts this when its logits hold NaN, which must not pass for an empty draft.
_NODES = 2**16  # more than any draft has


class Rule(enum.IntEnum):
    """A later rule's breach can cause an earlier one's, so the last that broke is the one reported."""

    EXTRA_SUM = enum.auto()
    EXTRA_SIGN = enum.auto()
    STOP_SUM = enum.auto()
    STOP_ON_PADDING = enum.auto()
    STOP_SIGN = enum.auto()
    NO_TOKEN_LEFT = enum.auto()
    LOGITS = enum.auto()
    PROBS_SUM = enum.auto()
    PROBS_SIGN = enum.auto()
    PARENT = enum.auto()
    TOKEN = enum.auto()


_MESSAGES = {
    Rule.EXTRA_SUM: "verifier {verifier} gave node {node} a row of `extra` that sums to {value:.6g}. "
    "Wherever the round can stop, the row must sum to 1.",
    Rule.EXTRA_SIGN: "verifier {verifier} gave node {node} a row of `extra` that holds {value:.6g}. "
    "No probability may be negative.",
    Rule.STOP_SUM: "verifier {verifier} gave a `stop` that sums to {value:.6g} over the nodes. "
    "It must sum to 1.",
    Rule.STOP_ON_PADDING: "verifier {verifier} gave node {node} a `stop` of {value:.6g}, but that node is "
    "padding. Past node `draft.count`, `stop` must be 0.",
    Rule.STOP_SIGN: "verifier {verifier} gave node {node} a `stop` of {value:.6g}. It must be a probability.",
    Rule.NO_TOKEN_LEFT: "no token is left to write after node {node}. Loosen sampling.allowed_token_ids, "
    "bad_words_ids or min_new_tokens.",
    Rule.LOGITS: "the target's logits hold NaN or infinity at node {node}. Check its weights, or try "
    "target.dtype=float32.",
    Rule.PROBS_SUM: "proposer {proposer} gave node {node} a row `probs[{index}]` that sums to {value:.6g}. "
    "It must sum to 1.",
    Rule.PROBS_SIGN: "proposer {proposer} gave node {node} a row `probs[{index}]` that holds {value:.6g}. "
    "No probability may be negative.",
    Rule.PARENT: "proposer {proposer} gave node {node} the parent {value}, in `parents[{index}]`. A parent "
    "must be an earlier node, where node 0 is the text so far and `tokens[i]` is node i + 1.",
    Rule.TOKEN: "proposer {proposer} drafted the token {value} at node {node}, in `tokens[{index}]`. {why}",
}
_SPECIAL_TOKENS = {
    NO_TOKEN: "`History.read` and `tail` pad with -1 outside the text, and padding is no token. Leave it out "
    "with `count`, or with `draft.prune(draft.tokens >= 0)`.",
    NAN_TOKEN: "From draft_model or a learned head, that means that the draft's logits hold NaN. Check its "
    "weights, or try draft.dtype=float32 (target.dtype for a head).",
}


class Breach(Struct):
    """A breach marks the nodes at which one rule broke. A single column speaks of the whole round."""

    rule: Rule = static()
    broken: Bool[Array, "rows _"]
    value: Shaped[Array, "rows _"]


class Faults(Struct):
    """Faults say what stopped each batch slot."""

    code: Int[Array, " _rows"]  # a rule and a node; 0 if nothing broke
    value: Int[Array, " _rows"]  # a token or a parent, or else the bits of a float32

    @staticmethod
    def of(breaches: Sequence[Breach], first_node: int = 0) -> "Faults":
        """Keeps each slot's last broken rule, at the first node that broke it."""
        rules = values = jnp.zeros((1, 1), jnp.int32)
        for breach in sorted(breaches, key=lambda breach: breach.rule):
            value = breach.value
            if jnp.issubdtype(value.dtype, jnp.floating):
                value = jax.lax.bitcast_convert_type(value.astype(jnp.float32), jnp.int32)
            rules = jnp.where(breach.broken, breach.rule.value, rules)
            values = jnp.where(breach.broken, value.astype(jnp.int32), values)
        if not (breaches and rules.size):
            return Faults(*jnp.zeros((2, 1), jnp.int32))
        columns = jnp.arange(rules.shape[1], dtype=jnp.int32)[None]
        code = jnp.where(rules > 0, rules * _NODES - columns - first_node, 0).max(axis=1)
        column = -(code + first_node) & (_NODES - 1)
        return Faults(code, pick(values, column[:, None])[:, 0])

    def worse(self, other: "Faults") -> "Faults":
        return choose(self.code > other.code, self, other)

    def first_row(self) -> int | None:
        """Finds a slot that has a fault, on the host."""
        # A copy: a view would keep the device's buffer from being donated.
        return next(iter(np.flatnonzero(np.array(self.code)).tolist()), None)

    def rows_with_nan(self) -> list[int]:
        """Lists the slots that the target's or a drafter's logits stopped, on the host."""
        rule, value = -(-np.array(self.code) // _NODES), np.array(self.value)
        return np.flatnonzero((rule == Rule.LOGITS) | ((rule == Rule.TOKEN) & (value == NAN_TOKEN))).tolist()

    def explain(self, row: int, verifier: str, proposer: str = "", vocab_size: int | None = None) -> str:
        """Words a slot's fault, on the host. A trace has no `vocab_size`."""
        code, bits = int(np.array(self.code)[row]), np.array(self.value)[row]
        rule, node = Rule(-(-code // _NODES)), -code % _NODES
        value = int(bits) if rule in (Rule.TOKEN, Rule.PARENT) else float(bits.view(np.float32))
        bound = f"from 0 to {vocab_size - 1}, as the vocabulary's are" if vocab_size else "of 0 or more"
        why = _SPECIAL_TOKENS.get(int(bits), f"A token must be an id {bound}.")
        names = {"verifier": verifier, "proposer": proposer}
        return _MESSAGES[rule].format(node=node, index=node - 1, value=value, why=why, **names)


def draft_faults(draft: Draft, sampling: Controls, scores: Scores) -> Faults:
    outside = draft.tokens < 0
    if scores.logits is not None:
        outside |= draft.tokens >= sampling.vocab_size
    by_token = Breach(Rule.TOKEN, outside, draft.tokens), Breach(Rule.PARENT, draft.misplaced, draft.parents)
    by_row: tuple[Breach, ...] = ()
    if scores.logits is not None and draft.probs is not None and not sampling.deterministic:
        by_row = _of_distributions(draft.probs, Rule.PROBS_SUM, Rule.PROBS_SIGN)
    return Faults.of(
        [each.replace(broken=each.broken & draft.real) for each in by_token + by_row], first_node=1
    )


def highest_logit(shaped: Float[Array, "rows nodes vocab"]) -> Float[Array, "rows nodes"]:
    """NaN counts as infinity, since a vectorised maximum may skip it."""
    return jnp.where(jnp.isnan(shaped), jnp.inf, shaped).max(-1)


def logit_breaches(
    highest: Float[Array, "rows nodes"], reached: Bool[Array, "rows nodes"]
) -> tuple[Breach, ...]:
    return (
        Breach(Rule.LOGITS, reached & (highest == jnp.inf), highest),
        Breach(Rule.NO_TOKEN_LEFT, reached & (highest == -jnp.inf), highest),
    )


def law_breaches(
    draft: Draft,
    stop: Float[Array, "rows nodes"],
    extra: Float[Array, "rows _ vocab"],
    used: Bool[Array, "rows nodes"],
) -> tuple[Breach, ...]:
    """`extra` has a row for each node, or one for all. Only those that are `used` must be distributions."""
    total, is_padding = stop.sum(1, keepdims=True), jnp.arange(stop.shape[1]) > draft.count[:, None]
    of_extra = _of_distributions(extra, Rule.EXTRA_SUM, Rule.EXTRA_SIGN)
    return (
        Breach(Rule.STOP_SIGN, ~(stop > -SUM_TOLERANCE), stop),
        Breach(Rule.STOP_ON_PADDING, is_padding & (stop > 0), stop),
        Breach(Rule.STOP_SUM, _is_not_one(total), total),
        *(each.replace(broken=each.broken & used) for each in of_extra),
    )


def _of_distributions(probs: Float[Array, "rows many vocab"], sums: Rule, signs: Rule) -> tuple[Breach, ...]:
    total, least = probs.sum(-1), probs.min(-1)
    return Breach(sums, _is_not_one(total), total), Breach(signs, least <= -SUM_TOLERANCE, least)


def _is_not_one(total: Array) -> Array:
    return ~(jnp.abs(total - 1) < SUM_TOLERANCE)  # true of NaN too
