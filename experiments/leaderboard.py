"""Turns the leaderboard's runs into its published tables and figures, which hold no prompt or output.

python experiments/leaderboard.py [results/leaderboard] [results/published/leaderboard]
"""

import json
import sys
from pathlib import Path

import pandas as pd

import specbench

KEPT_PROVENANCE = ("time", "versions", "device", "commit", "dirty", "target", "draft")


def publish(runs: Path, output: Path) -> None:
    written, replays, timed = (
        specbench.load_results(runs / part) for part in ("generate", "replay", "speed")
    )
    replays["label"] = replays.proposer + ", " + replays.draft_len.astype(str)
    timed["label"] = timed.proposer.replace("none", "none (control)")
    replays = replays.sort_values(["draft_len", "tokens_per_round"], ascending=[True, False])
    timed = timed.sort_values("speedup", ascending=False)
    alike = replays[replays.draft_len == timed.draft_len.iloc[0]]

    tables = {
        "headline": headline(timed, alike),
        "speed": specbench.comparison_table(timed),
        "speedup_by_task": specbench.category_table(timed, "speedup"),
        "tokens_per_round_by_task": specbench.category_table(replays),
    }
    for name, table in tables.items():
        specbench.write_table(table, output / name)
    specbench.save_figure(specbench.plot_by_task(timed, "speedup"), output / "speedup_by_task")
    # The draft model's replay ran in a batch, which changes none of its rounds.
    figure = specbench.plot_by_task(alike.assign(batch_size=1), "tokens_per_round")
    specbench.save_figure(figure, output / "tokens_per_round_by_task")
    provenance = {
        part: {row.label: described(row) for row in frame.itertuples()}
        for part, frame in {"generate": written, "replay": replays, "speed": timed}.items()
    }
    (output / "provenance.json").write_text(json.dumps(provenance, indent=1) + "\n")


def headline(timed: pd.DataFrame, replays: pd.DataFrame) -> pd.DataFrame:
    def columns(frame: pd.DataFrame, key: str) -> pd.DataFrame:
        table = specbench.comparison_table(frame.assign(label=frame.proposer))
        return table[["method", key, f"{key}_ci_low", f"{key}_ci_high"]]

    speedups = columns(timed, "speedup")
    table = columns(replays, "tokens_per_round").merge(speedups, on="method", how="outer")
    return table.sort_values("speedup", ascending=False).replace({"method": {"none": "none (control)"}})


def described(run: tuple) -> dict[str, object]:
    """Without the workload's path, which is the publisher's own."""
    found = run.provenance
    kept = {key: found[key] for key in KEPT_PROVENANCE if key in found}
    return kept | {"workload_sha256": found["workload"]["sha256"], "tokens": run.tokens}


if __name__ == "__main__":
    given = sys.argv[1:]
    publish(*map(Path, given + ["results/leaderboard", "results/published/leaderboard"][len(given) :]))
