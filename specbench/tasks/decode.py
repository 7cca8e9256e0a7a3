"""`task=decode`: one method over one workload, beside plain decoding if asked."""

import functools
import warnings
from typing import Any

import jax

from specbench.builder import Job
from specbench.config import named_files
from specbench.cost.predict import check_plan, predict
from specbench.decode.batch import holds_anything
from specbench.errors import InputError, require_flag
from specbench.provenance import circumstances, provenance
from specbench.results.baseline import Baseline, compare_with_plain, speedup_of
from specbench.results.display import show_summary
from specbench.results.metrics import Totals, groups
from specbench.results.progress import Progress
from specbench.results.run_files import write_run
from specbench.results.samples import SAMPLES
from specbench.run import DEFAULT_MAX_NEW_TOKENS, Plan, Run, default_temperature, plan_decode
from specbench.terminal import progress_bar, say
from specbench.workloads.selection import spec_bench_task


def run(job: Job) -> int:
    config = job.config
    if config["baseline"] is not None:
        require_flag("baseline", config["baseline"])
    if config["baseline"] and job.replays:
        raise InputError("A replay runs no model, so there is no speedup to measure; leave baseline unset.")
    cost = job.cost
    verifier, proposer, requests, target = job.verifier, job.proposer, job.requests, job.target
    _fill_defaults(job)
    _warn_of_unused(job)
    options = {key: config[key] for key in ("max_new_tokens", "eos_ids", "batch_size", "seed")}
    plan = functools.partial(
        plan_decode, target, requests, sampling=job.sampling, repeats=config["workload"]["repeats"], **options
    )
    speculative = plan(proposer=proposer, verifier=verifier, draft_len=config["draft_len"])
    if cost:
        check_plan(cost, speculative)
    folder = job.folder if jax.process_index() == 0 else None
    method = f"{speculative.method.proposer.name} + {verifier.name}"
    result, plain = _execute(job, speculative, method, "speculative", SAMPLES), None
    summary = {"method": method, "is_model": target.is_model, **result.summary, "baseline": None}
    summary |= predict(result, cost) if cost else {"predicted_speedup": None}
    if config["baseline"]:
        plain, shared = job.shared.baseline(
            config | job.input_hashes | {"logit_bias": job.sampling.logit_bias},
            lambda: Baseline.of(_execute(job, plan(), "plain", "plain")),
        )
        summary |= compare_with_plain(result, plain)
        summary["baseline"]["shared"] = shared
    summary |= _by_group(result, plain, job.workload.is_spec_bench) | {
        "skipped": job.workload.skipped,
        "truncated": job.workload.truncated,
        "retokenized": job.workload.retokenized if job.replays else 0,
        "resumed": result.details.resumed,
        "provenance": provenance(job),
    }
    if folder:
        write_run(folder, result, plain, summary, job.tokenizer)
        try:
            if not job.in_sweep:
                result.save_memory()
        finally:
            show_summary(summary, target.is_model)
            say(f"Results: {folder.path}")
    return 0


def _execute(job: Job, plan: Plan, label: str, part: str, samples: int = 0) -> Run:
    # Several hosts must all play the same rounds, and only the first has the folder.
    progress = Progress(job.folder.progress / part, circumstances(job)) if jax.process_count() == 1 else None
    with progress_bar(label, plan.repeats * sum(request.turns for request in plan.requests)) as on_progress:
        result = plan.execute(on_progress, progress, samples)
    if result.details.resumed:
        say(f"Went on from {result.details.resumed} requests that were finished before.")
        if plan.setup.rows > 1 and plan.setup.has_logits and holds_anything(plan.memory):
            warnings.warn(
                f"A memory that learns during a request may have seen the start of up to "
                f"{plan.setup.rows - 1} interrupted answers, which flatters it a little.",
                stacklevel=1,
            )
    return result


def _by_group(run: Run, plain: Baseline | None, is_spec_bench: bool) -> dict[str, Any]:
    categories = [generation.request.category for generation in run.generations]
    totals = Totals(run.generations, run.steps, run.method)

    def table(names: list[str | None]) -> dict[str, Any]:
        return {
            name: totals.of(chosen) | (speedup_of(run, plain, chosen) if plain else {})
            for name, chosen in groups(names).items()
        }

    return {
        "by_category": table(categories) if plain else run.summary["by_category"],
        "by_task": table([spec_bench_task(category) for category in categories]) if is_spec_bench else None,
    }


def _warn_of_unused(job: Job) -> None:
    if "draft" not in vars(job) and job.has_draft:
        warnings.warn(f"{job.proposer.name} does not use the draft; proposer=draft_model does.", stacklevel=1)
    if job.in_sweep and any(key.endswith(".memory") for key, _ in named_files(job.config)):
        warnings.warn("In a sweep, the memory file is only read, so that all jobs start alike.", stacklevel=1)


def _fill_defaults(job: Job) -> None:
    """Writes out the defaults that depend on the components, so that the saved config states them."""
    target, config = job.target, job.config
    defaults = {
        "draft_len": job.proposer.default_draft_len,
        "max_new_tokens": DEFAULT_MAX_NEW_TOKENS if target.has_logits else None,
        "eos_ids": list(target.eos_ids),
        "baseline": target.is_model,
    }
    config |= {key: value for key, value in defaults.items() if config[key] is None}
    if config["sampling"]["temperature"] is None:
        config["sampling"]["temperature"] = default_temperature(target)
