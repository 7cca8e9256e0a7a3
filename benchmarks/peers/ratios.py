"""The benchmark's tables. `python benchmarks/peers/ratios.py FILE` prints them again from saved timings."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specbench.decode.intervals import product_interval
from specbench.report.cells import with_interval
from specbench.system.terminal import say, show_table

FORMAT_VERSION = 2
LLAMA = "llama.cpp"
Timing = Sequence[float]  # seconds, and the tokens or rounds that they were for
Timings = Sequence[Timing]  # one for each pair


def read_results(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_bytes())
    if results.get("format_version") != FORMAT_VERSION:
        sys.exit(f"{path} is from another version of this benchmark; name another file.")
    return results


def seconds_each(timings: Timings | np.ndarray) -> Any:
    """Gives the seconds of a token or a round, over all pairs."""
    seconds, count = np.moveaxis(np.sum(timings, axis=-2), -1, 0)
    return seconds / count


def time_ratio(above: Timings, below: Timings) -> str:
    """Gives the ratio of the total times, with a 95% interval whose unit is a pair."""
    interval = product_interval(np.hstack([above, below]).T, [1, -1, -1, 1])
    return with_interval(seconds_each(above) / seconds_each(below), interval, ".2f")


def timed_modes(name: str, tuned: dict[str, Any]) -> dict[str, list[str]]:
    """We keep the mode that tuning found fastest. llama.cpp gets its fastest on the timed questions."""
    chosen = tuned["chosen"]
    if name == LLAMA:
        return chosen
    speculative = [mode for mode in chosen if mode != "plain"]
    best = max(speculative, key=lambda mode: tuned["tokens_per_s"][" ".join(chosen[mode])])
    return {mode: chosen[mode] for mode in ("plain", best)}


def show_columns(title: str, columns: dict[str, dict[str, Any]]) -> None:
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    show_table(
        [title, *columns], [[row, *(each.get(row, "") for each in columns.values())] for row in labels]
    )


def show_passes(stage: dict[str, Any]) -> None:
    timings = stage["timings"]
    llama, first = timings.get(LLAMA), next(iter(timings.values()))

    def ratios(own: dict[str, Timings]) -> dict[str, str]:
        pairs = {
            "our time for 1 token / 5 tokens": (own["score 1"], own["score 5"]),
            "a step after 1,000 tokens / after 30": (own.get("long"), own["short"]),
        }
        if own is not first:
            pairs["plain decoding / the first column's"] = first["short"], own["short"]
            pairs["that after 1,000 tokens"] = first["long"], own.get("long")
            pairs["prefill / the first column's"] = first["prefill"], own.get("prefill")
        if llama:
            pairs |= {
                "plain decoding / llama.cpp's, short": (llama["short"], own["short"]),
                "the same after 1,000 tokens": (llama["long"], own.get("long")),
                "llama.cpp's time for 5 tokens / ours": (llama["score 5"], own["score 5"]),
                "prefill / llama.cpp's": (llama["prefill"], own.get("prefill")),
            }
        return {label: time_ratio(*pair) for label, pair in pairs.items() if all(pair)}

    milliseconds = {
        name: {measure: f"{1000 * seconds_each(each):.2f}" for measure, each in own.items()}
        for name, own in timings.items()
    }
    show_columns("ms a round or token", milliseconds)
    show_columns("ratio", {name: ratios(own) for name, own in timings.items() if name != LLAMA})


def show_speculation(stage: dict[str, Any], tuned: dict[str, Any]) -> None:
    timings, tasks = stage["timings"], np.array([task for _, task, _ in stage["questions"]])
    rows = [
        [
            f"{name}: {' '.join(tuned[name]['chosen'][mode])}",
            f"{1 / seconds_each(each):.1f}",
            f"{np.equal(stage['outputs'][name][mode], stage['outputs'][name]['plain']).sum()} of {len(each)}",
        ]
        for name, modes in timings.items()
        for mode, each in modes.items()
    ]
    show_table(["engine and setting", "tokens/s", "same as its plain output"], rows)

    def by_task(above: Timings, below: Timings) -> dict[str, str]:
        both = {task: seconds_each(np.array([above, below])[:, tasks == task]) for task in tasks.tolist()}
        return {"all": time_ratio(above, below)} | {task: f"{a / b:.2f}" for task, (a, b) in both.items()}

    for name in [name for name in timings if name != LLAMA]:
        _, mode = timed_modes(name, tuned[name])
        others = {"/ our plain decoding": timings[name]["plain"]}
        if LLAMA in timings:
            others["/ llama.cpp's best"] = min(timings[LLAMA].values(), key=seconds_each)
        columns = {label: by_task(other, timings[name][mode]) for label, other in others.items()}
        show_columns(f"{name}: {mode}", columns)


def report(results: dict[str, Any]) -> None:
    for model, saved in results["models"].items():
        say(model)
        for name, tuned in saved["tune"].items():
            if "tuned_as" not in tuned:
                show_table([f"tuning {name}", "tokens/s"], list(tuned["tokens_per_s"].items()))
        if "passes" in saved:
            show_passes(saved["passes"])
        if "speculation" in saved:
            show_speculation(saved["speculation"], saved["tune"])


if __name__ == "__main__":
    report(read_results(Path(sys.argv[1])))
