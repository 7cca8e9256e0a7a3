"""Where a round's time goes, stage by stage, from a JAX profiler trace of the real loop on a CPU.

    python benchmarks/round_profile.py [--model NAME]

The target's share is the time inside the `score` stage over the wall time of the scan.
"""

import argparse
import dataclasses

import jax

from benchmarks.gpu.stages import STAGES, profile
from specbench import (
    Blend,
    Cascade,
    LlamaCache,
    NgramCacheProposer,
    PromptLookup,
    Recycling,
    Suffix,
    SuffixDecoding,
    load_hf,
    load_prompts,
)
from specbench.cli.runtime import use_compilation_cache
from specbench.decode.batch import Batch
from specbench.run import Plan, plan_decode
from specbench.system.terminal import show_table

ROUNDS, CAPACITY, DRAFT_LEN = 16, 1024, 4


def stage_shares(plan: Plan) -> tuple[float, list[float]]:
    """Gives the milliseconds of a round, and each stage's share of them."""
    batch = Batch(plan.method, dataclasses.replace(plan.setup, capacity=CAPACITY), plan.memory, ROUNDS)
    prompt, intake = plan.requests[0].prompt_ids, batch.empty_intake()
    intake.fresh[0], intake.text[0, : len(prompt)] = True, prompt
    intake.prompt_length[0], intake.stop_length[0] = len(prompt), CAPACITY - DRAFT_LEN - 1
    batch.admit(intake)
    batch.advance()
    found = profile(batch)
    return found["round_ms"], list(found["stages"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    use_compilation_cache()
    target = load_hf(parser.parse_args().model)
    requests = load_prompts(target)
    counting = NgramCacheProposer()
    rows = []
    for proposer in (
        PromptLookup(),
        Suffix(),
        SuffixDecoding(),
        counting,
        LlamaCache(),
        Cascade(Suffix(), counting),
        Recycling(),
        Blend(),
    ):
        round_ms, shares = stage_shares(
            plan_decode(target, requests, proposer, draft_len=DRAFT_LEN, eos_ids=[])
        )
        rows.append([proposer.name, f"{round_ms:.1f}", *(f"{share:.3f}" for share in shares)])
    show_table([f"JAX {jax.__version__}", "ms a round", *STAGES, "between stages"], rows)


if __name__ == "__main__":
    main()
