"""Predicted against measured speedup: python benchmarks/cost_validation.py, on a quiet machine.

It takes a profile first, and then only measures: nothing is fitted to the runs. Each is the same greedy
decode of built-in prompts, in turns with plain decoding. The results are saved after every setting.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from specbench import (
    DraftModel,
    NgramCacheProposer,
    PromptLookup,
    Request,
    Target,
    load_hf,
    load_prompts,
    predict_speedup,
    profile_cost,
    run_decode,
)
from specbench.cli.provenance import environment
from specbench.cli.runtime import use_compilation_cache
from specbench.cost.profile import profile_json
from specbench.report.figures.canvas import INK, Canvas, save_figure
from specbench.report.figures.palette import looks_of
from specbench.report.formats import write_csv
from specbench.simulate.measure import Bench, ProfileGrid, measure
from specbench.system.files import atomic_write

GRID = ProfileGrid(batch_sizes=[1, 8], widths=[1, 2, 3, 4, 8], contexts=[128, 256], repeats=7)
# Length 4 lies between the measured widths.
SETTINGS = [
    ("prompt_lookup", 2),
    ("ngram_cache", 3),
    ("draft_model", 1),
    ("prompt_lookup", 7),
    ("ngram_cache", 1),
    ("draft_model", 4),
]
# By batch size: the prompts, counted from the shortest, and the new tokens of each.
WORK = {1: (4, 64), 8: (8, 64)}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--output", type=Path, default=Path("results/published"))
    parser.add_argument("--profile", type=Path, help="use this profile instead of taking one")
    return parser.parse_args()


def shortest_prompts(target: Target) -> list[Request]:
    """Prefill is not what is compared, so it should take little of the time."""
    return sorted(load_prompts(target), key=lambda request: len(request.prompt_ids))


def draw(rows: list[dict[str, Any]], path: Path, title: str) -> None:
    table, canvas = pd.DataFrame(rows), Canvas(None, "measured speedup", "predicted speedup", height=3.1)
    values = table[["speedup", "predicted_speedup"]].to_numpy()
    span = np.array([0.85 * values.min(), 1.1 * values.max()])
    band = canvas.ax.fill_between(span, 0.9 * span, 1.1 * span, color="0.9", linewidth=0)
    canvas.ax.plot(span, span, color=INK, linewidth=0.6)
    proposers = table.proposer.unique()
    looks = dict(zip(proposers, looks_of([(each, False) for each in proposers]), strict=True))
    for (proposer, batch_size), own in table.groupby(["proposer", "batch_size"], sort=False):
        look = dataclasses.replace(looks[proposer], marker="o" if batch_size == 1 else "^")
        (dots,) = canvas.ax.plot(own.speedup, own.predicted_speedup, **look.dots)
        canvas.name(dots, f"{proposer}, batch {batch_size}")
    canvas.name(band, "within 10%")
    canvas.ax.set(xlim=span, ylim=span)
    save_figure(canvas.finish([title]), path)


def main() -> None:
    options, began = arguments(), time.perf_counter()

    def report(text: str) -> None:
        print(f"{time.perf_counter() - began:4.0f} s  {text}", flush=True)

    use_compilation_cache()
    target, draft = (load_hf(name, kernels=options.kernels) for name in (options.target, options.draft))
    path = options.profile or options.output / "cost_profile.json"
    if options.profile is None:
        tables = measure([Bench(target, GRID), Bench(draft, GRID)], GRID.repeats, report)
        content = profile_json(*tables, environment() | {"target": {"kernels": target.kernels}})
        with atomic_write(path) as file:
            file.write(json.dumps(content).encode() + b"\n")
    cost, prompts = profile_cost(path), shortest_prompts(target)
    proposers = {
        "prompt_lookup": PromptLookup(),
        "ngram_cache": NgramCacheProposer(),
        "draft_model": DraftModel(draft),
    }

    rows: list[dict[str, Any]] = []
    for batch_size, (count, tokens) in WORK.items():
        for name, draft_len in SETTINGS:
            sizes = {"draft_len": draft_len, "max_new_tokens": tokens, "batch_size": batch_size}
            run = run_decode(target, prompts[:count], proposers[name], baseline=True, **sizes)
            speedup = run.summary["speedup"]
            prediction = predict_speedup(run, cost)
            rows.append(
                {
                    "proposer": name,
                    "draft_len": draft_len,
                    "batch_size": batch_size,
                    "tokens_per_round": run.summary["tokens_per_round"],
                    "speedup": speedup,
                    "predicted_speedup": prediction["predicted_speedup"],
                    "error": prediction["predicted_speedup"] / speedup - 1,
                    "decode_s": run.summary["decode_s"],
                    "predicted_decode_s": prediction["predicted_decode_s"],
                    "plain_decode_s": run.summary["baseline"]["decode_s"],
                    "predicted_plain_decode_s": prediction["predicted_plain_decode_s"],
                }
            )
            median = np.median([abs(row["error"]) for row in rows])
            title = f"{target.name.rpartition('/')[2]}: median error {median:.1%} over {len(rows)} settings"
            write_csv(options.output / "cost_validation.csv", rows)
            draw(rows, options.output / "cost_validation.png", title)
            form = (
                "{proposer} {draft_len}, batch {batch_size}: {speedup:.3f}, predicted {predicted_speedup:.3f}"
            )
            report(form.format(**rows[-1]))
    report(f"{title}, with JAX {jax.__version__}")


if __name__ == "__main__":
    main()
