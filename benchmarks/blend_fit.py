"""Fits blend's constants by maximum likelihood, and prints them in the form of `VoteWeights`.

    pip download --no-deps --no-binary llamafactory llamafactory==0.9.5
    tar xzf llamafactory-0.9.5.tar.gz
    python benchmarks/blend_fit.py llamafactory-0.9.5/data/kto_en_demo.json

The file may be any log of conversations. Each fit starts from neutral values, and holds out every fifth
conversation. A log has no logits, so a model then answers some of its prompts, to fit the recycled tokens.
"""

import argparse
import functools
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int
from scipy.optimize import minimize

from specbench import Blend, History, Outcome, Request, Sampling, Setup, load_hf, load_trace, run_decode
from specbench.ngram.journal import LONGEST_MATCH
from specbench.proposers.blend_evidence import Evidence
from specbench.proposers.blend_weights import VoteWeights, probabilities, votes
from specbench.struct import Struct

NEUTRAL = jax.tree.map(lambda _: 0.0, VoteWeights()).replace(sharpness=1.0)  # every vote counts once
RECYCLED = ("recycled", "recycled_prob")
BY_JUDGEMENT = ("repeat_beaten", "outmatched")
RIDGE = 1e-5  # keeps terms that the data cannot tell apart from cancelling each other
CHUNK = 128
LONGEST_LIVE_PROMPT = 256


class Examples(Struct):
    """Each token of a response is an example."""

    evidence: Evidence  # before the token
    token: Int[np.ndarray, " examples"]
    held_out: Bool[np.ndarray, " examples"]


def collect(requests: list[Request]) -> Examples:
    """Reads the responses in order, from an empty cross-request cache."""
    texts = [np.concatenate([request.prompt_ids, request.response_ids]) for request in requests]
    capacity, blend = max(map(len, texts)) + 1, Blend()
    memory = blend.load_memory(Setup(1, capacity, 1, 1, has_logits=False))

    @jax.jit
    def gather(memory: Any, history: History, lengths: Int[Array, " chunk"]) -> Evidence:
        def at(length: Int[Array, ""]) -> Evidence:
            row = History(history.tokens[0], length, history.prompt_length[0])
            tail = history.replace(length=length[None]).tail(LONGEST_MATCH)[0]
            root, evidence, _ = blend.sources_at(memory, row, tail, 0, 1)
            return evidence(root)

        return jax.lax.map(at, lengths)

    finish, found = jax.jit(blend.finish, donate_argnums=0), []
    for request, text in zip(requests, texts, strict=True):
        start, padded = len(request.prompt_ids), np.pad(text, (0, capacity - len(text)))
        history = History(padded[None], np.int32([len(text)]), np.int32([start]))
        for first in range(start, len(text), CHUNK):
            chunk = gather(memory, history, np.arange(first, first + CHUNK, dtype=np.int32))
            found.append(jax.tree.map(operator.itemgetter(slice(len(text) - first)), jax.device_get(chunk)))
        memory = finish(memory, history, np.ones(1, bool))
    responses = [request.response_ids for request in requests]
    conversations = np.unique([request.id for request in requests], return_inverse=True)[1]
    held_out = np.repeat(conversations % 5 == 4, list(map(len, responses)))
    return Examples(joined(found), np.concatenate(responses), held_out)


def collect_live(model: str, prompts: list[Request], weights: VoteWeights) -> Examples:
    """Decodes with the default tree, since rejected nodes fill the tables of recycled tokens too."""
    found = []

    def keep(tops: Any, emitted: int) -> None:
        found.append(jax.tree.map(lambda values: np.array(values)[: int(emitted)], tops))

    class Watched(Blend):
        def observe(self, state: Any, outcome: Outcome) -> Any:
            before = outcome.history.read(outcome.history.length - outcome.emitted - 2, 2)
            tails = outcome.draft.tails(before)[0, jnp.pad(outcome.path[0] + 1, (1, 0))]
            tops = jax.tree.map(lambda *rows: jnp.stack(rows, 1), *(t.after(tails) for t in state.recycled))
            jax.debug.callback(keep, tops, outcome.emitted[0], ordered=True)
            return super().observe(state, outcome)

    blend, sampling = Watched().replace(weights=weights), Sampling(temperature=0.7)
    run = run_decode(load_hf(model), prompts, blend, sampling=sampling, max_new_tokens=160)
    jax.effects_barrier()
    examples = collect(
        [Request(one.request.prompt_ids, one.request.id, None, one.response_ids) for one in run.generations]
    )
    # Any rounds that only warmed up came first.
    recycled = jax.tree.map(lambda values: values[-len(examples.token) :], joined(found))
    return examples.replace(evidence=examples.evidence.replace(recycled=recycled))


def joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def surprise(weights: VoteWeights, example: Examples) -> Float[Array, ""]:
    """Gives the surprise at the token, or at its not being a candidate."""
    tokens, amounts = votes(weights, example.evidence)
    first_mention, right = (tokens[:, None] == tokens).argmax(axis=0), tokens == example.token
    probs = probabilities(weights, jax.ops.segment_sum(amounts, first_mention, len(tokens)))
    return -jnp.log(jnp.where(right.any(), jnp.where(right, probs, 0).sum(), 1 - probs.sum()) + 1e-6)


def fit(examples: Examples, others: VoteWeights, names: Collection[str]) -> VoteWeights:
    """Fits the fields in `names`. The outer product of the examples' gradients stands in for the Hessian."""
    neutral, unravel = ravel_pytree({name: getattr(NEUTRAL, name) for name in names})
    train, test = (
        jax.device_put(jax.tree.map(operator.itemgetter(examples.held_out == side), examples))
        for side in (False, True)
    )

    @jax.jit
    def each(moved: Float[Array, " terms"], part: Examples) -> tuple[Array, Array]:
        one = jax.value_and_grad(lambda at, example: surprise(others.replace(**unravel(at)), example))
        return jax.lax.map(functools.partial(one, neutral + moved), part, batch_size=CHUNK)

    @functools.lru_cache(1)
    def objective(*moved: float) -> tuple[float, np.ndarray, np.ndarray]:
        step = np.array(moved)
        losses, slopes = (np.asarray(values, np.float64) for values in each(np.float32(step), train))
        curvature = slopes.T @ slopes / len(slopes) + 2 * RIDGE * np.eye(len(step))
        return losses.mean() + RIDGE * step @ step, slopes.mean(0) + 2 * RIDGE * step, curvature

    start = np.zeros(len(neutral))
    result = minimize(
        lambda moved: objective(*moved)[:2],
        start,
        method="trust-exact",
        jac=True,
        hess=lambda moved: objective(*moved)[2],
        options={"gtol": 3e-4, "maxiter": 40},
    )
    before, after = (each(np.float32(moved), test)[0].mean() for moved in (start, result.x))
    print(f"# {len(train.token):,} tokens, {result.nit} steps. {result.message}")
    print(f"# Surprise at {len(test.token):,} held-out tokens: {before:.4f} -> {after:.4f}")
    fitted = jax.tree.map(lambda value: round(float(value), 2), unravel(neutral + result.x))
    for name in names:
        print(f"{name} = {fitted[name]}", flush=True)
    return others.replace(**fitted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--live-prompts", type=int, default=30)
    arguments = parser.parse_args()
    requests = load_trace(arguments.conversations, tokenizer=arguments.model, every_turn=True)
    start = NEUTRAL.replace(**{name: getattr(VoteWeights(), name) for name in BY_JUDGEMENT})
    weights = fit(
        collect(requests), start, [name for name in vars(start) if name not in RECYCLED + BY_JUDGEMENT]
    )
    short = [
        Request(one.prompt_ids, one.id) for one in requests if len(one.prompt_ids) <= LONGEST_LIVE_PROMPT
    ]
    fit(collect_live(arguments.model, short[: arguments.live_prompts], weights), weights, RECYCLED)


if __name__ == "__main__":
    main()
