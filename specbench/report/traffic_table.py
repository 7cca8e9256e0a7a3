"""Compares the settings of a sweep of traffic simulations, in a row each."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from specbench.report.cells import RANGE_HIGH, RANGE_LOW, priced_for
from specbench.report.frames import RunRow, rows_of, sentences, spread
from specbench.report.tables import caveats_cell, table_of, with_shared_caveats

MOST_LOADS = 4
_OF_A_RATE = re.compile(r"A rate of (\d[\d.,e+-]*) ")  # how a caveat about one load begins
NOTE = (
    "Capacities and rates are predicted requests a second. A speedup is of the mean latency, over the same "
    "server without speculation, and has a gap where either does not sustain the rate. A method with no rate "
    "at which it stops paying pays up to its capacity."
)


def traffic_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives a row for each traffic simulation: its capacity, and its speedup at loads that all share.

    `frame` is from `load_results`. Of more than four shared loads, four are shown, from lowest to highest.
    """
    runs = with_shared_caveats(rows_of(frame, "traffic", ("label", "is_model", "provenance")))
    speedups = [_by_load(run) for run in runs]
    shared = sorted(set.intersection(*map(set, speedups))) if runs else []
    shown = np.unique(np.linspace(0, len(shared) - 1, min(len(shared), MOST_LOADS)).round().astype(int))
    highest = max((load for _, load in shared), default=0)
    rows = []
    for run, by_load in zip(runs, speedups, strict=True):
        row = {"method": run["label"], "tokens_per_round": run["tokens_per_round"]}
        row |= _cells(run, "predicted_plain_capacity") | _cells(run, "predicted_capacity")
        row |= {"predicted_stops_paying_at": run["predicted_stops_paying_at"]}
        target = run.get("latency_target") or {}
        row |= _cells(target, "predicted_plain_rate") | _cells(target, "predicted_rate")
        for kind, load in (shared[place] for place in shown):
            row |= _cells(by_load[kind, load], "predicted_latency_speedup", f"Speedup at {kind} {load:g}")
        caveats = [each for each in sentences(run["caveats"]) if _rate_in(each) <= highest]
        rows.append(row | {"predicted_for": priced_for(run["cost"])} | caveats_cell({"caveats": caveats}))
    return table_of(rows)


def _rate_in(caveat: str) -> float:
    """A caveat about a rate beyond the table's is left to the run's own report."""
    return float(found[1].replace(",", "")) if (found := _OF_A_RATE.match(caveat)) else 0


def _by_load(run: RunRow) -> dict[tuple[str, float], RunRow]:
    """Each load has plain decoding's row and then the method's, which is the one that stays."""
    return {
        ("concurrency", row["concurrency"]) if row["rate"] is None else ("rate", row["rate"]): row
        for row in run["rows"]
    }


def _cells(source: RunRow, key: str, column: str | None = None) -> RunRow:
    ends: Sequence[float | None] = spread(source, key) or (None, None)
    column = column or key
    return {column: source.get(key), column + RANGE_LOW: ends[0], column + RANGE_HIGH: ends[1]}
