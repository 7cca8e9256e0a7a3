"""Teacher forcing: a proposer drafts at every position of recorded answers, whatever it gets right."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specbench.decode import checks, loop
from specbench.decode.batch import holds_anything
from specbench.decode.contracts import Memory, Scores, Setup
from specbench.decode.control_flow import choose
from specbench.decode.draft import Draft, Tree, pick
from specbench.decode.faults import Faults, draft_faults, highest_logit, logit_breaches
from specbench.decode.footprint import require_batch_room
from specbench.decode.history import NO_TOKEN
from specbench.decode.requests import Request
from specbench.decode.round import Method, Rows, Verdict, commit, drafting_context, refuse_faults
from specbench.decode.schedule import length_bounds, round_up
from specbench.sampling.draws import fold_in
from specbench.struct import Struct, static

REPLAYED_STRETCH = 64  # A model scores `draft_len + 1` tokens at a time, for which its state has room.
_LEAST_LOG_PROB = -100.0


class Fit(Struct):
    """A fit says how likely the target finds each recorded token, in nats."""

    regret: Float[Array, "*places"]  # against its likeliest token
    excess: Float[Array, "*places"]  # against its entropy, so 0 on average for its own samples
    variance: Float[Array, "*places"]  # of `excess`, for its own samples


class Findings(Struct):
    """Findings have an entry for each position of an answer: the round after so many of its tokens."""

    accepted: Int[Array, "*places"]
    confidence: Float[Array, "*places draft_len"]  # NaN after the end of a draft
    is_chain: bool = static()
    fit: Fit | None = None  # A trace has no opinion.


def force(
    method: Method, setup: Setup, memory: Memory, requests: Sequence[Request], temperature: float = 1.0
) -> Iterator[tuple[int, Findings]]:
    """Yields each request's index and findings. A cross-request cache takes the requests singly, in order.

    `temperature` is that at which a model is asked how likely the answers are.
    """
    method, has_memory = method.replace(eos_ids=jnp.zeros(0, jnp.int32)), holds_anything(memory)
    texts = [np.concatenate([each.prompt_ids, each.response_ids]) for each in requests]  # type: ignore[list-item]
    bounds = [max(map(len, texts), default=0)] if has_memory else length_bounds(map(len, texts))
    for number, bound in enumerate(bounds):
        group = [index for index, text in enumerate(texts) if bisect.bisect_left(bounds, len(text)) == number]
        if not has_memory:  # A batch lasts as long as its longest answer.
            group.sort(key=lambda index: len(texts[index]) - len(requests[index].prompt_ids))
        size = 1 if has_memory else min(setup.rows, len(group))
        sized = dataclasses.replace(setup, rows=size, capacity=round_up(bound + setup.draft_len + 1))
        require_batch_room(method, sized, memory, 1)
        rows = loop.allocate(method.pair, memory, sized)
        for first in range(0, len(group), size):
            seated = group[first : first + size]
            intake = _intake(sized, [(requests[index], texts[index]) for index in seated])
            rows, found = _force_batch(method, loop.admit(method.pair, rows, intake), intake, temperature)
            refuse_faults(method, rows, [f"reading {requests[index].label}" for index in seated].__getitem__)
            for row, index in enumerate(seated):
                own = np.s_[: len(texts[index]) - len(requests[index].prompt_ids), row]
                yield index, jax.tree.map(lambda values, own=own: values[own].copy(), found)
            if has_memory:
                rows = loop.finish(method.pair, rows, intake.fresh)
        del rows  # This frees its cache before the next one is allocated.


def _intake(setup: Setup, seated: Sequence[tuple[Request, np.ndarray]]) -> loop.Intake:
    text = np.full((setup.rows, setup.capacity), NO_TOKEN, np.int32)
    prompt_length, stop_length, place = np.zeros((3, setup.rows), np.int32)
    for row, (request, ids) in enumerate(seated):
        text[row, : len(ids)] = ids
        prompt_length[row], stop_length[row], place[row] = len(request.prompt_ids), len(ids), request.place
    keys = np.stack([place, place], axis=1).astype(np.uint32)
    return loop.Intake(stop_length > prompt_length, text, prompt_length, stop_length, keys, place)  # type: ignore[arg-type]


def _force_batch(
    method: Method, rows: Rows, intake: loop.Intake, temperature: float
) -> tuple[Rows, Findings]:
    text, stretches = jax.device_put(intake.text), []
    width = method.draft_len + 1 if method.target.has_logits else REPLAYED_STRETCH
    longest = int((intake.stop_length - intake.prompt_length).max())
    for _ in range(0, max(longest, 1), width):
        rows, found = _force_stretch(method, rows, text, np.float32(temperature), width)
        stretches.append(found)
    return rows, jax.tree.map(lambda *parts: np.concatenate(parts), *stretches)


@functools.partial(jax.jit, static_argnames="width", donate_argnames="rows")
def _force_stretch(
    method: Method, rows: Rows, text: Int[Array, "rows capacity"], temperature: Float[Array, ""], width: int
) -> tuple[Rows, Findings]:
    """The target scores the next `width` positions in one pass, and the proposer then takes them in turn."""
    history, count = rows.history, jnp.clip(rows.stop_length - rows.history.length, 0, width) * rows.active
    ahead = pick(text, history.length[:, None] + jnp.arange(width)[None]).clip(0)
    chain = Tree.line(ahead[:, :-1], jnp.maximum(count - 1, 0))
    tree = chain.under(history.tail(1)[:, 0].clip(0)).replace(count=count)
    held = history.replace(length=jnp.maximum(history.length - 1, 0))
    scores, state = method.target.score(rows.target, held, tree, 0, width)
    rows, fit = rows.replace(target=method.target.keep(state, tree.parents, count)), None
    highest = jnp.zeros(tree.tokens.shape, jnp.float32)
    if scores.logits is not None:
        logits = method.sampling.adjust(scores.logits, history, chain)
        highest = highest_logit(logits)
        fit = jax.tree.map(jnp.transpose, _fit(logits / temperature, ahead))

    def step(rows: Rows, place: Int[Array, ""]) -> tuple[Rows, Findings]:
        own = jax.tree.map(
            lambda each: jax.lax.dynamic_slice_in_dim(each, place, 1, axis=1),
            (scores.replace(experts_read=None), highest),
        )
        return _force_token(method, rows, text, *own)

    rows, found = jax.lax.scan(step, rows, jnp.arange(width))
    return rows, found.replace(fit=fit)


def _force_token(
    method: Method,
    rows: Rows,
    text: Int[Array, "rows capacity"],
    scores: Scores,
    highest: Float[Array, "rows 1"],
) -> tuple[Rows, Findings]:
    """Judges a draft against the recorded text, and then commits one token, as if nothing was drafted."""
    context = drafting_context(method, rows, fold_in(rows.keys, rows.rounds), method.sampling)
    history, limit = rows.history, context.limit
    draft, state = checks.checked_proposal(method.proposer, rows.proposer, context, method.verifier)
    draft = draft.cut(limit)
    depths = draft.depths()
    node = draft.longest_path(draft.tokens == pick(text, history.length[:, None] + depths[:, 1:] - 1))
    confidence = jnp.where(draft.real, jnp.nan_to_num(draft.confidence).clip(0, 1), jnp.nan)
    padding = ((0, 0), (0, method.draft_len - draft.width))
    confidence = jnp.pad(confidence.astype(jnp.float32), padding, constant_values=jnp.nan)

    zeros = jnp.zeros_like(limit)
    verdict = Verdict(zeros, pick(text, history.length[:, None])[:, 0].clip(0), zeros.astype(jnp.float32))
    outcome, ended = commit(method, rows, Draft.of(zeros[:, None][:, :0]), scores, verdict)
    of_target = Faults.of(logit_breaches(highest, rows.active[:, None]))
    faults = choose(rows.active, draft_faults(draft, method.sampling, scores).worse(of_target), rows.faults)
    return rows.replace(
        history=outcome.history,
        active=rows.active & ~ended & (faults.code == 0),
        rounds=rows.rounds + rows.active,
        faults=faults,
        proposer=checks.checked_state(
            method.proposer.observe(state, outcome), rows.proposer, method.proposer
        ),
    ), Findings(pick(depths, node[:, None])[:, 0], confidence, draft.is_chain)


def _fit(logits: Float[Array, "rows width vocab"], tokens: Int[Array, "rows width"]) -> Fit:
    surprise = -jnp.maximum(jax.nn.log_softmax(logits), _LEAST_LOG_PROB)
    probs, own = jnp.exp(-surprise), jnp.take_along_axis(surprise, tokens[..., None], axis=-1)[..., 0]
    entropy = jnp.sum(probs * surprise, axis=-1)
    variance = jnp.sum(probs * (surprise - entropy[..., None]) ** 2, axis=-1)
    return Fit(own - surprise.min(axis=-1), own - entropy, variance)
