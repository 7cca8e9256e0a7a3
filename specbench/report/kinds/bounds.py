"""`task=bounds` leaves the speedups of fixed draft lengths and of oracles in `bounds.json`."""

from collections.abc import Iterator
from typing import Literal

from pydantic import FiniteFloat, PositiveInt

from specbench.report.cells import RANGE_HIGH, RANGE_LOW, priced_for, range_note, show_caveats, with_interval
from specbench.report.frames import spread
from specbench.report.tables import caveats_cell, table_of
from specbench.results.frame import Found
from specbench.results.kind import Kind, Remark, Section, Tables
from specbench.results.saved import Content, Interval, Schema
from specbench.system.terminal import say, show_table

HEADERS = ("proposer", "draft length", "acceptance length", "predicted speedup (range)")
_POLICIES = {
    "fixed": "best fixed: {}",
    "oracle_length": "oracle, up to {} (upper bound)",
    "oracle_choice": "oracle, up to {}, and its choice of proposer (upper bound)",
}


class BoundsRow(Schema):
    proposer: str
    policy: Literal["fixed", "oracle_length", "oracle_choice"]
    is_bound: bool
    draft_len: PositiveInt
    tokens_per_round: FiniteFloat
    predicted_speedup: FiniteFloat
    predicted_speedup_ci: Interval | None
    predicted_speedup_range: Interval


class BoundsFile(Schema):
    batch_size: PositiveInt
    rows: list[BoundsRow]
    cost: dict
    caveats: list[str]


def show_bounds(result: Content) -> None:
    say(f"What is left to gain at batch size {result['batch_size']} ({result['cost']['label']})")
    show_table(HEADERS, [_cells(row) for row in _shown(result)])
    say(_range_note(result))
    show_caveats(result["caveats"])


def _range_note(result: Content) -> str:
    return range_note(result["cost"], any(row["predicted_speedup_ci"] for row in result["rows"]))


def _shown(result: Content) -> Iterator[Content]:
    """Yields each bound, after the best of the fixed lengths that come just before it."""
    fixed = list[Content]()
    for row in result["rows"]:
        if row["is_bound"]:
            yield from (*sorted(fixed, key=lambda each: -each["predicted_speedup"])[:1], row)
        fixed = [] if row["is_bound"] else [*fixed, row]


def _length(row: Content) -> str:
    return _POLICIES[row["policy"]].format(row["draft_len"])


def _cells(row: Content) -> list[str]:
    speedup = with_interval(row["predicted_speedup"], spread(row, "predicted_speedup"), ".2f", "x")
    return [row["proposer"], _length(row), f"{row['tokens_per_round']:.3f}", speedup]


def _tables(found: Found) -> Tables:
    rows = []
    for each in found.of(KIND):
        for row in _shown(each):
            low, high = spread(row, "predicted_speedup") or (None, None)
            rows.append(
                {"method": row["proposer"], "Folder": each["label"], "Batch size": each["batch_size"]}
                | {"Draft length": _length(row), "tokens_per_round": row["tokens_per_round"]}
                | {"predicted_speedup": row["predicted_speedup"]}
                | {f"predicted_speedup{RANGE_LOW}": low, f"predicted_speedup{RANGE_HIGH}": high}
                | {"predicted_for": priced_for(each["cost"]), **caveats_cell(each)}
            )
    return {"upper_bounds": ("Upper bounds", table_of(rows))}


KIND: Kind = Kind(
    "bounds",
    "bounds.json",
    BoundsFile,
    Section(
        "Upper bounds",
        "upper bound",
        "Every speedup here is predicted, not measured, and is of the decode phase.",
        _tables,
        remarks=lambda found: map(Remark, dict.fromkeys(map(_range_note, found.of(KIND)))),
    ),
    tracked=("rows",),
)
