"""Prepares the answers that a head learns from: generates any that are missing, checks and splits them."""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from specbench.decode.progress import Progress
from specbench.decode.questions import questions_of
from specbench.decode.requests import Request
from specbench.errors import InputError
from specbench.proposers.heads.trained_on import prompt_hash
from specbench.run import Plan
from specbench.system.files import atomic_write
from specbench.system.store import PROGRESS, has_progress
from specbench.system.terminal import progress_bar
from specbench.train.batches import Batches, size_of
from specbench.train.features import FeatureStore
from specbench.workloads.load import load_workload
from specbench.workloads.rows import trace_line
from specbench.workloads.settings import WorkloadSettings

ANSWERS_FILE = "answers.jsonl"
MOST_HELD_OUT = 256  # questions
UNLIKELY = 0.15  # nats a token; see docs/guides/training.md
_JUDGED_BATCHES, _JUDGED_PROMPTS = 8, 16


def generated(plan: Plan, folder: Path | None, circumstances: dict[str, object]) -> list[Request]:
    """Generates answers into `folder`, or reads those of an earlier start. Several hosts start again."""
    resumes, tokenizer = jax.process_count() == 1, plan.method.target.tokenizer
    if folder and resumes and has_progress(folder) and (folder / ANSWERS_FILE).exists():
        saved = WorkloadSettings(str(folder / ANSWERS_FILE))
        return load_workload(saved, tokenizer=None, vocab_size=plan.setup.vocab_size, replay=True).requests
    progress = Progress(folder / PROGRESS / "answers", circumstances) if folder and resumes else None
    with progress_bar("Answering", plan.repeats * sum(each.turns for each in plan.requests)) as on_progress:
        generations = plan.execute(on_progress, progress).generations
    if folder:
        with atomic_write(folder / ANSWERS_FILE) as file:
            file.writelines(trace_line(each, tokenizer) for each in generations)
    return [
        dataclasses.replace(each.request, response_ids=each.response_ids, later=None) for each in generations
    ]


def is_usable(request: Request, length: int) -> bool:
    return min(size_of(request), length) - len(request.prompt_ids) >= 2


def usable(requests: Sequence[Request], length: int) -> tuple[list[Request], list[str]]:
    """Returns the requests with two tokens of answer within `length`, and caveats."""
    kept = [each for each in requests if is_usable(each, length)]
    cut = [each for each in requests if size_of(each) > length]
    if not kept:
        remedy = f"raise train.row_tokens from {length}" if cut else "give longer answers, or prompts alone"
        raise InputError(f"No answer has two tokens to learn from; {remedy}.")
    lost = sum(size_of(each) - max(length, len(each.prompt_ids)) for each in cut)
    caveat = f"train.row_tokens cut {len(cut)} of the conversations, and {lost} tokens of answers were lost."
    return kept, [caveat] * bool(cut)


def require_questions(requests: Sequence[Request]) -> None:
    if questions_of(requests).max() == 0:
        raise InputError(
            "Training needs two different prompts at the least, since one is held out; give more."
        )


def split(
    requests: Sequence[Request], share: float, seed: int, seen: Container[str] = ()
) -> tuple[list[Request], list[Request]]:
    """Shuffles requests into a training and a held-out set. A question's turns and copies stay together.

    A question with a prompt whose hash is among the `seen` is held out only if there is no other.
    """
    require_questions(requests)
    questions, random = questions_of(requests), np.random.default_rng(seed)
    by_rank = np.argsort(random.permutation(questions.max() + 1))
    known = questions[[prompt_hash(each.prompt_ids) in seen for each in requests]]
    count, unseen = np.clip(round(share * len(by_rank)), 1, MOST_HELD_OUT), by_rank[~np.isin(by_rank, known)]
    is_held = np.isin(questions, (unseen if len(unseen) else by_rank)[:count])
    order = random.permutation(len(requests))
    training, held_out = ([requests[n] for n in order if is_held[n] == side] for side in (False, True))
    return training, held_out


def foreignness(store: FeatureStore, batches: Batches) -> str | None:
    """Says by how much the answers surprise the target, if they do. Its own do so by 0 on average."""
    found = []
    for index in range(min(len(batches), _JUDGED_BATCHES)):
        batch, features = store.get(batches, index)
        surprise = multihost_utils.process_allgather(features.surprise, tiled=True)
        found.append(surprise[np.roll(batch.following, -1, axis=1) >= 0])
    surprises = np.concatenate(found)
    if surprises.mean() <= UNLIKELY + 2 * surprises.std() / len(surprises) ** 0.5:
        return None
    tokenizer, prompts = store.target.tokenizer, (each.prompt_ids for each in batches.requests)
    if tokenizer and not any(map(tokenizer.could_have_written, itertools.islice(prompts, _JUDGED_PROMPTS))):
        raise InputError(
            f"The trace's token ids come from another tokenizer: that of {tokenizer.name} would not write "
            "them, and the target cannot predict them. Give the prompts as text, so that the target answers "
            "them."
        )
    excess = surprises.mean()
    return f"The target finds the given answers unlikely, by {excess:.2f} nats a token more than its own"
