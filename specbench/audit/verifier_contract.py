"""Holds a verifier to its contract: in float32 on awkward rounds, and exactly in float64."""

from collections.abc import Iterator

import jax
import numpy as np

from specbench.audit.exact import TOLERANCE, VOCAB_SIZE, described, exact_test, valid_laws
from specbench.decode.checks import require_claim
from specbench.decode.contracts import Law, Verifier
from specbench.decode.draft import Draft
from specbench.decode.foreign import adopt
from specbench.errors import InputError
from specbench.verifiers.match import Match

ROUNDS, WIDTH = 512, 4
WEIGHTS = (0, 0, 1e-12, 1, 1, 2, 7)  # so that rows have zeros, ties and chances that rounding loses
FLOAT32_ERROR = 1e-5


def check_verifier(verifier: Verifier) -> None:
    """Raises an `InputError` if a verifier breaks its contract. A lossy one is not failed for its bias.

    Its law must be valid, and keep its input's dtype, on every kind of draft that it takes. Its claims
    `lossless` and `matches_when_greedy` must be true.
    """
    verifier = adopt(verifier, Verifier)
    require_claim(verifier)
    for drafts, target_probs in awkward_rounds(verifier.handles_trees):
        law = valid_laws(verifier, drafts, target_probs)
        if wrong := {part.dtype.name for part in (law.stop, law.extra)} - {"float32"}:
            raise InputError(
                f"Verifier {verifier.name} gave a law in {min(wrong)} for float32 probabilities. "
                "Compute in `target_probs.dtype`."
            )
        if verifier.matches_when_greedy and drafts.is_chain and drafts.probs is None:
            _check_greedy(verifier, drafts, np.eye(VOCAB_SIZE, dtype=np.float32)[target_probs.argmax(-1)])
    worst = max(exact_test(verifier), key=lambda case: case.tv)
    if verifier.lossless and worst.tv > TOLERANCE:
        remedy = "Compute in `target_probs.dtype`" if worst.tv < FLOAT32_ERROR else "Mend its law"
        raise InputError(
            f"Verifier {verifier.name} claims to be lossless, but its output is a total variation of "
            f'{worst.tv:.3g} from the target\'s, on the pair "{worst.pair}" with the draft "{worst.draft}". '
            f"{remedy}, or set `lossless = False`."
        )


def awkward_rounds(trees: bool) -> Iterator[tuple[Draft, np.ndarray]]:
    """Yields sampled and deterministic drafts, with the target's rows. In half of the rounds p = q."""
    rng = np.random.default_rng(0)

    def distributions(nodes: int) -> np.ndarray:
        weights = rng.choice(WEIGHTS, (ROUNDS, nodes, VOCAB_SIZE))
        weights[~weights.any(-1)] = 1
        return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)

    for is_chain in (True, False)[: 1 + trees]:
        target_probs, index = distributions(WIDTH + 1), np.tile(np.arange(WIDTH), (ROUNDS, 1))
        parents = index if is_chain else rng.integers(index + 1)
        agrees = rng.random((ROUNDS, 1, 1)) < 0.5
        probs = np.where(
            agrees, np.take_along_axis(target_probs, parents[..., None], 1), distributions(WIDTH)
        )
        tokens = (rng.random(probs.shape) * (probs > 0)).argmax(-1)  # the rarest as often as any
        count = rng.integers(WIDTH + 1, size=ROUNDS, dtype=np.int32)
        draft = Draft.of(tokens, count, parents=None if is_chain else parents, probs=probs)  # type: ignore[arg-type]
        draft = jax.device_get(_as_the_loop_pads(draft))
        yield draft, target_probs
        yield draft.replace(probs=None), target_probs


@jax.jit
def _as_the_loop_pads(draft: Draft) -> Draft:
    return draft.cut(draft.count)


def _check_greedy(verifier: Verifier, drafts: Draft, one_hot: np.ndarray) -> None:
    def endings(law: Law) -> np.ndarray:
        stop = np.asarray(law.stop)[..., None]
        return np.where(stop > 0, stop * np.asarray(law.extra), 0)

    own, matched = (endings(valid_laws(each, drafts, one_hot)) for each in (verifier, Match()))
    if len(rows := np.flatnonzero(np.abs(own - matched).max((1, 2)) > FLOAT32_ERROR)):
        raise InputError(
            f"Verifier {verifier.name} sets `matches_when_greedy`, but does not match tokens on "
            f"{described(drafts, one_hot, rows[0])}. Unset it, or a greedy run would skip its law."
        )
