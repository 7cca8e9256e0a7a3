"""The boards of measured speedups. They need a quiet machine."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

import specbench
from boards.runs import HEADS, folder_name, run, write_provenance

MODEL_FREE = ("prompt_lookup", "suffix", "suffix_decoding", "ngram_cache", "llama_cache", "cascade", "blend")
CONTROL = "none (control)"
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
BEST_FEW = 3
EXPERIMENTS = {
    "leaders": "leaderboard_leaders",
    "greedy": "leaderboard_speed",
    "sampled": "leaderboard_sampled",
    "large": "leaderboard_large",
}
LEADERS = ("draft_model", "blend", "suffix_decoding")  # These lead the replay, as built-in presets.
LARGE = "target.name=HuggingFaceTB/SmolLM2-1.7B-Instruct"
ON_LARGE = ("blend + draft_model", "draft_model", "blend")  # A head fits only its own target.


def entries(heads: Path) -> dict[str, list[str]]:
    """Gives each entry's overrides."""
    found = {name: [f"proposer={name}"] for name in (*MODEL_FREE, "recycling", "draft_model", *HEADS)}
    for name in HEADS:
        found[name].append(f"proposer.checkpoint={heads / name / 'drafter'}")
    for name in ("eagle3", "draft_model"):
        keys = [*found[name][1:], "proposer.tree_width=2", "proposer.tree_depth=3"]
        found[f"blend + {name}"] = [
            "proposer=blend",
            f"proposer@proposer.drafter={name}",
            *(key.replace("proposer.", "proposer.drafter.", 1) for key in keys),
        ]
    return found


def fastest_length(overrides: list[str], folder: Path) -> int:
    """Longer drafts are tried until two in a row are no faster, since one may be by chance."""
    speeds: list[float] = []
    while len(speeds) < len(LENGTHS) and max(speeds[-2:], default=0) == max(speeds, default=0):
        length = LENGTHS[len(speeds)]
        trial = run("leaderboard_choose", [*overrides, f"draft_len={length}"], folder / str(length))
        speeds.append(trial.decode_tokens_per_s.item())
    return LENGTHS[speeds.index(max(speeds))]


def draft_lengths(board: str, args: Namespace) -> dict[str, int]:
    """Gives each entry's length. The sampled board takes the best few of the greedy one, as they are."""
    if board == "sampled":
        best = pd.read_csv(args.output / "greedy.csv").nlargest(BEST_FEW, "speedup")
        return dict(zip(best.method, best.draft_len, strict=True))
    overrides = entries(args.heads)
    names = {"leaders": LEADERS, "large": ON_LARGE}.get(board, overrides)
    model, trials = ([LARGE], "choose_large") if board == "large" else ([], "choose_greedy")
    return {
        name: fastest_length([*overrides[name], *model], args.runs / trials / folder_name(name))
        for name in names
    }


def publish_live(board: str, args: Namespace) -> None:
    questions = [f"workload.path={args.questions}"] if args.questions else []
    runs = []
    for name, length in draft_lengths(board, args).items():
        keys = [*entries(args.heads)[name], f"draft_len={length}", *questions]
        keys += [f"cost.draft_model={head}" for head in HEADS if name.endswith(head)]  # at the 8B's size
        folder = args.runs / board / folder_name(name, length)
        runs.append(run(EXPERIMENTS[board], keys, folder).assign(label=name))
    if board == "greedy":
        control = run(EXPERIMENTS[board], ["proposer=none", *questions], args.runs / board / "control")
        runs.append(control.assign(label=CONTROL))
    publish(board, pd.concat(runs, ignore_index=True), args.output)


def publish_gpu(args: Namespace) -> None:
    """Every method has its default draft length, so nothing is chosen on the trace that is timed."""
    runs = []
    for name in (*MODEL_FREE, "none"):
        keys = [f"proposer={name}", f"workload.path={args.trace}", *args.set]
        runs.append(run("leaderboard_gpu", keys, args.runs / "gpu" / name))
        runs[-1]["label"] = CONTROL if name == "none" else name
    frame = pd.concat(runs, ignore_index=True)
    # The files are named by the device that was really used.
    publish(f"timed_trace_{frame.provenance[0]['device']['platform']}", frame, args.output)


def publish(board: str, frame: pd.DataFrame, output: Path) -> None:
    frame = frame.sort_values("speedup", ascending=False)
    table = specbench.comparison_table(frame)
    table.insert(1, "draft_len", frame.draft_len.to_numpy())
    specbench.write_table(table, output / board)
    specbench.write_table(specbench.category_table(frame, "speedup"), output / f"{board}_by_task")
    write_provenance(frame, output / f"{board}_provenance.json")
