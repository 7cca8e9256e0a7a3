"""The boards of every method that can replay a trace: acceptance lengths, and predicted speedups."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import specbench
from boards.runs import HEADS, TARGET, command, folder_name, run, write_provenance

SHORT, LONG = 4, 16  # Every entry has these draft lengths, so nothing is chosen on the judged text.
BATCH_SIZES = (1, 32)
BASELINE = "prompt_lookup"
PRICED_AS = ("cost=h100", "cost.model=llama-3-8b")
IN_FIGURE = ("draft_model", "blend", "suffix_decoding", BASELINE, "eagle3")


class Entry(NamedTuple):
    keys: Sequence[str]
    draft_lens: Sequence[int] = (SHORT, LONG)


def lookups(empty_cache: Path) -> dict[str, Entry]:
    """Each preset as it is, and the variants that show what a tree and a cross-request cache add."""
    rules = ("", "_transformers", "_vllm", "_vllm_0_35")
    caches = ("ngram_cache", "llama_cache")
    presets = (*(BASELINE + rule for rule in rules), "suffix", "suffix_decoding", *caches, "cascade", "blend")
    keys = {name: [f"proposer={name}"] for name in presets}
    keys |= {f"{name} with memory": [*keys[name], f"++proposer.memory={empty_cache}"] for name in caches}
    keys["blend without memory"] = [*keys["blend"], "++proposer.use_responses=false"]
    keys["blend as a chain"] = [*keys["blend"], "++proposer.tree=false"]
    tree = ["++proposer.tree=true", "++proposer.max_spec_factor=4"]
    keys["suffix_decoding as a tree"] = [*keys["suffix_decoding"], *tree]
    return {name: Entry(each) for name, each in keys.items()}


def recorded(column: str, priced_as: str) -> Entry:
    """Read as a bare list, a drafter is priced at the size that it would have beside the priced target."""
    keys = ["proposer=recorded", f"++proposer.column={column}", f"cost.draft_model={priced_as}"]
    return Entry(keys, [SHORT])


def with_head(trace: Path, head: str, args: Namespace) -> Path:
    """Gives a copy of the trace that also holds this head's acceptance. A sweep skips a finished one."""
    folder = args.runs / "recorded" / head
    model = [f"target.name={TARGET}", "sampling.temperature=0", f"workload.path={trace}"]
    drafter = [f"proposer={head}", f"proposer.checkpoint={args.heads / head / 'drafter'}"]
    stored = [f"draft_len={SHORT}", f"acceptance.column={head}", f"output_dir={folder}"]
    command("-m", "task=acceptance", *model, *drafter, *stored)
    recording, *others = folder.rglob("generations.jsonl")
    if others:
        sys.exit(f"{folder} also holds a recording of another head or text; move it away.")
    return recording


def with_draft_model(trace: Path, answers: Path, args: Namespace) -> Path:
    """Adds the draft model's rounds on `answers` as a list, so that it need not run at each batch size."""
    folder, path = args.runs / "recorded" / "draft_model", args.runs / "recorded" / "all.jsonl"
    run("leaderboard_replay_draft", [f"workload.path={answers}", f"draft_len={SHORT}"], folder)
    rounds = specbench.load_rounds(folder).groupby("request").emitted
    rows = [json.loads(line) for line in trace.read_bytes().splitlines()]
    for row, (_, emitted) in zip(rows, rounds, strict=True):
        # A replay at this draft length reads only the first entry of each round.
        row["draft_model"] = [left for count in emitted.tolist() for left in range(count, 0, -1)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def publish_spec_bench(args: Namespace) -> None:
    """Every head that has been trained takes part."""
    trace = answers = args.runs / "generate" / "generations.jsonl"
    if not answers.exists():
        sys.exit(f"{answers} is missing; run +experiment=leaderboard_generate first.")
    entries = {"draft_model": recorded("draft_model", "llama-3.2-1b")}
    for head in (head for head in HEADS if (args.heads / head / "drafter").exists()):
        trace, entries[head] = with_head(trace, head, args), recorded(f"{head}.acc_len", head)
    frame = publish("spec_bench", with_draft_model(trace, answers, args), entries, args)
    shown = frame[(frame.draft_len == SHORT) & frame.label.isin(IN_FIGURE)]
    ax = specbench.plot_by_task(
        shown.replace({"label": {"eagle3": "eagle3, barely trained"}}), "tokens_per_round"
    )
    # The usual note would explain the pricing, which this figure does not show.
    ax.get_legend().set_title(f"{SHORT} drafted tokens. Error bars are 95% intervals.")
    specbench.save_figure(ax, args.output / "spec_bench_by_task")


def publish(board: str, trace: Path, networks: dict[str, Entry], args: Namespace) -> pd.DataFrame:
    """Gives the runs at the first batch size, best first."""
    runs = []
    for name, (keys, lengths) in (networks | lookups(args.runs / "empty.ngrams")).items():
        swept = {"draft_len": lengths, "batch_size": BATCH_SIZES}
        sweep = [f"{key}={','.join(map(str, values))}" for key, values in swept.items()]
        overrides = [f"workload.path={trace}", *PRICED_AS, *keys, *sweep]
        folder, jobs = args.runs / board / folder_name(name), len(lengths) * len(BATCH_SIZES)
        runs.append(run("leaderboard_replay", overrides, folder, jobs).assign(label=name))
    frame = pd.concat(runs, ignore_index=True)
    alone = frame[frame.batch_size == BATCH_SIZES[0]]
    alone = alone.sort_values(["draft_len", "tokens_per_round"], ascending=[True, False])
    specbench.write_table(ranking(alone, frame), args.output / board)
    named = alone.assign(label=alone.label + ", " + alone.draft_len.astype(str))
    specbench.write_table(specbench.category_table(named), args.output / f"{board}_by_task")
    write_provenance(named, args.output / f"{board}_provenance.json")
    return alone


def ranking(alone: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """The paired ratio over the next row says whether a place in the ranking is settled."""
    rows = []
    for length, ranked in alone.groupby("draft_len"):
        baseline = ranked.path[ranked.label == BASELINE].item()
        for each, below in zip(ranked.itertuples(), [*ranked.path[1:], None], strict=True):
            row = {"method": each.label, "draft_len": length}
            row |= cells("tokens_per_round", each.tokens_per_round, *each.tokens_per_round_ci)
            row |= cells(f"Over {BASELINE}", *paired(each.path, baseline))
            row |= cells("Over the next row", *paired(each.path, below))
            batches = frame[(frame.label == each.label) & (frame.draft_len == length)]
            for priced in batches.itertuples():
                column = f"Predicted speedup at batch {priced.batch_size}"
                row |= cells(column, priced.predicted_speedup, *priced.predicted_speedup_range, kind="range")
            rows.append(row | {"caveats": list(dict.fromkeys(batches.caveats.sum())) or None})
    return pd.DataFrame(rows)


def paired(folder: str, other: str | None) -> list[float]:
    """Gives the ratio of two runs' acceptance lengths, and the ends of its interval."""
    if other in (None, folder):
        return [math.nan] * 3
    compared = specbench.compare_runs(other, folder)
    return compared.loc["tokens_per_round", ["ratio", "ratio_ci_low", "ratio_ci_high"]].tolist()


def cells(column: str, value: float, low: float, high: float, kind: str = "ci") -> dict[str, Any]:
    return {column: value, f"{column}_{kind}_low": low, f"{column}_{kind}_high": high}
