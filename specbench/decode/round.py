"""One round: propose, score, shape, verify, commit."""

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from specbench.decode import checks
from specbench.decode.contracts import Context, Outcome, Proposer, Scores, State, Target, Verifier
from specbench.decode.control_flow import choose
from specbench.decode.draft import Draft, Tree, pick
from specbench.decode.faults import (
    Breach,
    Faults,
    draft_faults,
    highest_logit,
    law_breaches,
    logit_breaches,
)
from specbench.decode.history import NO_TOKEN, History
from specbench.errors import InputError
from specbench.sampling.controls import Controls
from specbench.sampling.draws import draw_token, fold_in, invert_cdf, uniforms
from specbench.sampling.peaks import block_peaks, top_token
from specbench.struct import Struct, static


class Purpose(enum.IntEnum):
    """Each key has one purpose, so no two draws share one."""

    PROPOSE = 0
    VERIFY = 1
    COUPLE = 2


class Pair(Struct):
    """Only these two have state, so methods that share them share every program but the rounds."""

    target: Target
    proposer: Proposer


class Method(Pair):
    """A method holds all that stays fixed through a run."""

    verifier: Verifier
    sampling: Controls
    eos_ids: Int[Array, " eos"]
    draft_len: int = static()
    records_drafts: bool = static(default=False)

    @property
    def name(self) -> str:
        return f"{self.proposer.name} + {self.verifier.name}"

    @property
    def pair(self) -> Pair:
        return Pair(self.target, self.proposer)


class Rows(Struct):
    """This is all that changes in a run, with a row for each batch slot."""

    history: History
    active: Bool[Array, " rows"]
    stop_length: Int[Array, " rows"]  # the length of text at which a request is cut off
    keys: Key[Array, " rows"]  # each request's own
    rounds: Int[Array, " rows"]  # played by the request so far
    faults: Faults
    target: State
    proposer: State


class Record(Struct):
    """A record holds one round of each batch slot. An idle slot has emitted nothing."""

    drafted: Int[Array, " rows"]
    depth: Int[Array, " rows"]
    accepted: Int[Array, " rows"]
    emitted: Int[Array, " rows"]
    expected_accepted: Float[Array, " rows"]
    source: Int[Array, " rows"]  # of the first drafted token, or -1
    # If the method records drafts: the tokens, their parents, and the node where the round ended.
    tokens: Int[Array, "rows draft_len"] | None = None
    parents: Int[Array, "rows draft_len"] | None = None
    end: Int[Array, " rows"] | None = None
    experts_read: Float[Array, " rows"] | None = None

    def with_draft(self, draft: Tree, end: Int[Array, " rows"], draft_len: int) -> "Record":
        padding = ((0, 0), (0, draft_len - draft.width))
        return self.replace(
            tokens=jnp.pad(draft.tokens, padding), parents=jnp.pad(draft.parents, padding), end=end
        )


class Verdict(Struct):
    node: Int[Array, " rows"]  # where the round ends
    extra: Int[Array, " rows"]
    expected_accepted: Float[Array, " rows"]
    breaches: tuple[Breach, ...] = ()


def play_round(method: Method, rows: Rows) -> tuple[Rows, Record]:
    history, sampling, proposer = rows.history, method.sampling, method.proposer
    if sampling.coupled:
        sampling = sampling.replace(noise_keys=fold_in(rows.keys, Purpose.COUPLE.value))

    def keys_for(purpose: Purpose) -> Key[Array, " rows"]:
        return fold_in(rows.keys, rows.rounds * len(Purpose) + purpose.value)

    with jax.named_scope("propose"):
        context = drafting_context(method, rows, keys_for(Purpose.PROPOSE), sampling)
        draft, proposer_state = checks.checked_proposal(proposer, rows.proposer, context, method.verifier)
        draft = draft.cut(context.limit)

    with jax.named_scope("score"):
        tree = draft.under(history.tail(1)[:, 0].clip(0))
        tree = tree.replace(count=jnp.where(rows.active, tree.count, 0))
        held = history.replace(length=jnp.maximum(history.length - 1, 0))
        scores, target_state = method.target.score(rows.target, held, tree, 0, tree.width)

    verdict = verify(method.verifier, sampling, history, draft, scores, keys_for(Purpose.VERIFY))

    with jax.named_scope("commit"):
        outcome, ended = commit(method, rows, draft, scores, verdict)
        # The target keeps the old last token and the accepted ones; the new last token waits a round.
        kept = jnp.pad(outcome.path + 1, ((0, 0), (1, 0)))
        target_state = method.target.keep(target_state, kept, outcome.emitted)
        faults = draft_faults(draft, sampling, scores).worse(Faults.of(verdict.breaches))
        faults = choose(rows.active, faults, rows.faults)

    with jax.named_scope("observe"):
        proposer_state = checks.checked_state(
            proposer.observe(proposer_state, outcome), rows.proposer, proposer
        )

    source = jnp.where(draft.count > 0, draft.source[:, 0], -1) if draft.width else draft.count - 1
    record = Record(
        draft.count, draft.height(), outcome.accepted, outcome.emitted, verdict.expected_accepted, source
    ).replace(experts_read=scores.experts_read)
    if method.records_drafts:
        record = record.with_draft(draft, verdict.node, method.draft_len)
    return rows.replace(
        history=outcome.history,
        active=rows.active & ~ended & (faults.code == 0),
        rounds=rows.rounds + rows.active,
        faults=faults,
        target=target_state,
        proposer=proposer_state,
    ), record


def refuse_faults(method: Method, rows: Rows, doing: Callable[[int], str]) -> None:
    """Raises a batch slot's fault, on the host. `doing(slot)` names its work, as "decoding request 3"."""
    if (row := rows.faults.first_row()) is not None:
        vocab_size = method.sampling.vocab_size if method.target.has_logits else None
        fault = rows.faults.explain(row, method.verifier.name, method.proposer.name, vocab_size)
        with_nan = rows.faults.rows_with_nan()
        if method.target.pass_sizes.packs_prompts and row in with_nan and len(with_nan) > 1:
            fault += (
                f" It is one of {len(with_nan)} requests with NaN, which spreads among prompts that share a "
                "pass; batch_size=1 finds its source."
            )
        raise InputError(f"While {doing(row)}, in round {np.array(rows.rounds)[row]}, {fault}")


def drafting_context(method: Method, rows: Rows, keys: Key[Array, " rows"], sampling: Controls) -> Context:
    limit, cache = jnp.where(rows.active, method.draft_len, 0), None
    if method.proposer.reads_cache:
        cache = method.target.cache_view(rows.target, jnp.where(rows.active, rows.history.length - 1, 0))
    return Context(rows.history, keys, sampling, limit, method.draft_len, cache=cache, full_length=True)


def verify(
    verifier: Verifier, sampling: Controls, history: History, draft: Draft, scores: Scores, keys: Array
) -> Verdict:
    """Applies the sampling controls, and draws where the round ends and its bonus token."""
    if scores.logits is None:
        assert scores.tokens is not None
        verdict = _match_tokens(draft, scores.tokens)
        if scores.timed_logits is None:
            return verdict
        checks.require_chosen(draft)
        own = verify(verifier, sampling, history, draft, Scores(logits=scores.timed_logits), keys)
        # No token past a trace's end is emitted. The compiler cannot know that, and keeps the model's work.
        extra = jnp.where(verdict.extra == NO_TOKEN, own.extra, verdict.extra)
        return verdict.replace(extra=extra, breaches=own.breaches)

    with jax.named_scope("shape"):
        shaped = sampling.shape(scores.logits, history, draft)
        peaks = block_peaks(shaped)
        highest = highest_logit(peaks)
    with jax.named_scope("verify"):
        if sampling.deterministic and (verifier.lossless or verifier.matches_when_greedy):
            verdict = _match_tokens(draft, top_token(shaped, peaks))
        else:
            if sampling.deterministic:
                target_probs = jax.nn.one_hot(shaped.argmax(-1), shaped.shape[-1], dtype=shaped.dtype)
            else:
                # A row that the masks emptied is a fault only if reached; until then it must be harmless.
                target_probs = jax.nn.softmax(jnp.where(jnp.isfinite(highest)[..., None], shaped, 0))
            verdict = _draw_from_law(verifier, draft, target_probs, keys)
        on_path = pick(draft.ancestry(), verdict.node[:, None])[:, 0]
    return verdict.replace(breaches=verdict.breaches + logit_breaches(highest, on_path))


def _match_tokens(draft: Draft, wanted: Int[Array, "rows nodes"]) -> Verdict:
    node = draft.longest_path(draft.tokens == pick(wanted, draft.parents))
    accepted = pick(draft.depths(), node[:, None])[:, 0]
    extra = pick(wanted, node[:, None])[:, 0]
    return Verdict(node, extra, accepted.astype(jnp.float32))


def _draw_from_law(
    verifier: Verifier, draft: Draft, target_probs: Float[Array, "rows nodes vocab"], keys: Array
) -> Verdict:
    if draft.width == 0:
        stop, extras = jnp.ones_like(target_probs[..., 0]), target_probs
    else:
        law = checks.checked_law(jax.vmap(verifier.law)(draft, target_probs), target_probs, verifier)
        stop, extras = law.stop, law.extra
    draws = uniforms(keys, 3)
    node = invert_cdf(stop, draws[:, 0])
    extra_probs = pick(extras, node[:, None])[:, 0]
    expected = jnp.sum(stop * draft.depths(), axis=1, dtype=jnp.float32)
    breaches = law_breaches(draft, stop, extra_probs[:, None], node[:, None] == jnp.arange(draft.width + 1))
    return Verdict(node, draw_token(extra_probs, draws[:, 1:]), expected, breaches)


def commit(
    method: Method, rows: Rows, draft: Draft, scores: Scores, verdict: Verdict
) -> tuple[Outcome, Bool[Array, " rows"]]:
    """Appends the accepted path and the bonus token, up to an EOS or the limit; says which requests ended."""
    path = draft.path_to(verdict.node)
    depth = pick(draft.depths(), verdict.node[:, None])
    places = jnp.arange(draft.width + 1, dtype=jnp.int32)
    along_path = jnp.pad(draft.tokens if draft.is_chain else pick(draft.tokens, path), ((0, 0), (0, 1)))
    tokens = jnp.where(places < depth, along_path, verdict.extra[:, None])

    room = rows.stop_length - rows.history.length
    is_last = jnp.any(tokens[..., None] == method.eos_ids, axis=-1) | (places + 1 >= room[:, None])
    until_end = jnp.min(jnp.where(is_last, places + 1, draft.width + 2), axis=1)
    emitted = jnp.where(rows.active, jnp.minimum(depth[:, 0] + 1, until_end), 0)
    accepted = jnp.minimum(depth[:, 0], emitted)
    history = rows.history.append(tokens, emitted)
    return Outcome(history, draft, scores, path, accepted, tokens, emitted), emitted == until_end
