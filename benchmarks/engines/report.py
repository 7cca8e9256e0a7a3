"""Turns the held-out predictions of engines into the published tables and figure."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from specbench.cost.source import predicted_range
from specbench.report.figures.canvas import INK, PAGE, Canvas, save_figure
from specbench.report.figures.palette import numbered
from specbench.report.formats import write_csv

COVERED = 0.9  # A range is meant to hold this share of the measurements.
RANGED_BY = ("task", "drafter")  # A speedup's range is set by the fits that left these out.
SETTING = [
    *("source", "kind", "model", "precision", "device", "devices", "engine", "task", "batch"),
    *("prompt_tokens", "output_tokens", "drafter", "levels", "level_width", "drafted", "acceptance_length"),
]
FIGURES = ["measured", "predicted", *(f"without_{key}" for key in ("model", "device", "task", "drafter"))]


def range_of(rows: pd.DataFrame, left_out: tuple[str, ...]) -> float:
    """Gives the logarithm of the factor within which most held-out predictions lie."""
    return float(
        np.quantile([np.abs(np.log(rows[f"without_{k}"] / rows.measured)) for k in left_out], COVERED)
    )


def coverage(speedups: pd.DataFrame, key: str) -> float:
    """Counts the speedups in their range, where neither prediction nor range saw their task or drafter."""
    inside = []
    for value, own in speedups.groupby(key):
        error = range_of(speedups[speedups[key] != value], RANGED_BY)
        for measured, predicted in zip(own.measured, own[f"without_{key}"], strict=True):
            low, high = predicted_range(predicted, None, error)
            inside.append(low <= measured <= high)
    return float(np.mean(inside))


def groups(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    is_light = table.kind.eq("served") & (table.batch <= 8)
    is_step = table.fitted & table.kind.eq("step") | is_light
    return {
        "step, dense on one device": table[is_step & table.plain],
        "step, experts, quantised or split": table[is_light & ~table.plain],
        "bare step against TPOT": table[~table.fitted & table.kind.eq("step")],
        "step, 9 to 64 clients": table[table.kind.eq("served") & ~is_light],
        "first token": table[table.kind == "first_token"],
        "speedup": table[table.kind == "speedup"],
    }


def errors(table: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for name, rows in groups(table).items():
        is_speedup = name == "speedup"
        for key in ("nothing", "model", "device", *(RANGED_BY if is_speedup else ("kernels",))):
            predicted = rows.predicted if key == "nothing" else rows[f"without_{key}"]
            off = (predicted / rows.measured - 1).abs()
            row = {"of": name, "left_out": key, "settings": len(rows)}
            row |= {"median": round(off.median(), 3), "largest": round(off.max(), 3)}
            wrong = (rows.measured > 1.05) & (predicted < 1) | (rows.measured < 0.95) & (predicted > 1)
            row["wrong_side"] = int(wrong.sum()) if is_speedup else None
            row["in_range"] = round(coverage(rows, key), 3) if key in RANGED_BY else None
            yield row


def draw(table: pd.DataFrame, path: Path) -> None:
    figure, found = Figure((PAGE, 3.8), layout="constrained"), groups(table)
    steps = {name.removeprefix("step, "): found[name] for name in reversed(list(found)[:2])}
    speedups = {
        f"{drafter} in {engine}": own
        for (drafter, engine), own in found["speedup"].groupby(["drafter", "engine"])
    }
    panels = (
        ("step (ms)", "model", steps, [2, 5, 10, 20, 60]),
        ("speedup", "task", speedups, [0.5, 1, 2, 3, 5]),
    )
    for ax, (name, key, series, ticks) in zip(figure.subplots(1, 2), panels, strict=True):
        canvas, span = (
            Canvas(ax, f"measured {name}", f"predicted without its {key}"),
            np.array(ticks)[[0, -1]] * [0.9, 1.3],
        )
        canvas.name(ax.fill_between(span, 0.9 * span, 1.1 * span, color="0.9", linewidth=0), "within 10%")
        ax.plot(span, span, color=INK, linewidth=0.6)
        for number, (label, own) in enumerate(series.items()):
            look = numbered(number).dots | {"markersize": 3, "alpha": 0.7}
            canvas.name(ax.plot(own.measured, own[f"without_{key}"], **look)[0], label)
        ax.set(xscale="log", yscale="log", xlim=span, ylim=span)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.minorticks_off()
        canvas.finish()
    save_figure(figure, path)


def publish(table: pd.DataFrame, folder: Path) -> None:
    """Writes every setting of the papers, and of the load tests the first of each setup with few clients."""
    light = table[table.kind.eq("served") & (table.batch <= 8)].sort_values(
        ["prompt_tokens", "batch"], kind="stable"
    )
    sample = (
        light.groupby(["model", "precision", "device", "devices", "engine"])
        .nth(0)
        .sort_values("model", kind="stable")
    )
    shown = pd.concat([table[table.source != "aiconfigurator"], sample])[SETTING + FIGURES].round(3)
    write_csv(folder / "engine_settings.csv", shown.to_dict("records"))
    write_csv(folder / "engine_errors.csv", summary := list(errors(table)))
    draw(table, folder / "engine_predictions")
    print(pd.DataFrame(summary).to_string(index=False))
