"""Lays out a table for people, with headings, rounded numbers, and each interval beside its estimate."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import pandas as pd

from specbench.report.frames import is_missing, is_number, sentences
from specbench.system.terminal import printable, say, show_table

NamedColumns = list[tuple[str, list[Any]]]
LOW, HIGH = "_ci_low", "_ci_high"  # columns with these endings are the interval of the one without
RANGE_LOW, RANGE_HIGH = "_range_low", "_range_high"  # where a row has these, they are shown instead
ENDS = (LOW, HIGH, RANGE_LOW, RANGE_HIGH)
GAP = "-"
CAVEATS = "caveats"  # a column of this name becomes numbered notes under the table
_OWN_FORMS = {"detectable_tv": "{:.2g}".format}  # the digits of the audit's verdict
HEADINGS = {
    "method": "Method",
    "requests": "Requests",
    "tokens_per_round": "Acceptance length",
    "acceptance_rate": "Acceptance rate",
    "decode_tokens_per_s": "Tokens/s",
    "plain_tokens_per_s": "Plain tokens/s",
    "speedup": "Speedup",
    "predicted_speedup": "Predicted speedup",
    "predicted_for": "Predicted for",
    "predicted_plain_capacity": "Plain capacity",
    "predicted_capacity": "Capacity",
    "predicted_stops_paying_at": "Stops paying at",
    "predicted_plain_rate": "Plain rate within target",
    "predicted_rate": "Rate within target",
    "same_as_plain": "Same as plain",
    "First token, ms": "TTFT, ms",
    "Each token, ms": "TPOT, ms",
    "overall": "Overall",
    "verdict": "Verdict",
    "exact_tv": "Exact TV",
    "p_value": "p-value",
    "detectable_tv": "Detectable TV",
    CAVEATS: "Caveats",
}


@dataclasses.dataclass(frozen=True)
class Cell:
    text: str
    is_number: bool = False
    interval: tuple[str, str] | None = None
    margins: tuple[str, str] | None = None  # the same, as distances below and above the estimate

    def __str__(self) -> str:
        return self.text + (" [{}, {}]".format(*self.interval) if self.interval else "")


@dataclasses.dataclass(frozen=True)
class Grid:
    headings: list[str]
    numeric: list[bool]  # of each column
    rows: list[list[Cell]]
    notes: list[str]  # each starts with its number

    @staticmethod
    def of(table: pd.DataFrame) -> "Grid":
        columns, notes = _with_numbered_caveats(columns_of(table))
        named = dict(columns)
        bounds = {name: found for name in named if (found := _bounds(named, name))}
        ends = {name + end for name in bounds for end in ENDS}
        shown = [(name, values) for name, values in columns if name not in ends]
        cells = [_cells(name, values, *bounds.get(name, ())) for name, values in shown]
        return Grid(
            [HEADINGS.get(name) or one_line(name) for name, _ in shown],
            [any(cell.is_number for cell in column) for column in cells],
            [list(row) for row in zip(*cells, strict=True)],
            notes,
        )

    def show(self) -> None:
        show_table(self.headings, [[str(cell) for cell in row] for row in self.rows])
        for note in self.notes:
            say(f"Caveat {note}")


def _bounds(columns: dict[str, list[Any]], name: str) -> list[list[Any]]:
    """Gives the low and the high ends of a column's brackets, if it has any."""
    found: list[list[Any]] = []
    for low, high in ((LOW, HIGH), (RANGE_LOW, RANGE_HIGH)):
        if name + low in columns and name + high in columns:
            own = [columns[name + low], columns[name + high]]
            found = [
                [new if is_number(new) else old for new, old in zip(*pair, strict=True)]
                for pair in zip(own, found or own, strict=True)
            ]
    return found


def priced_for(cost: Mapping[str, Any]) -> str:
    """Names a cost model in a few words: by its model, device and engine, if it has them."""
    if not cost.get("engine"):
        return str(cost.get("label"))
    engine = "a bound at peak rates" if cost.get("bound") else cost["engine"]
    return f"{cost.get('model')} on {cost.get('device')}, {engine}"


def range_note(cost: Mapping[str, Any], has_interval: bool) -> str:
    """Says what the brackets of a prediction hold."""
    if not is_number(error := cost.get("error")) or not error:
        return "A prediction's brackets hold only a 95% interval: this cost model has no measured error."
    wider = " and ".join(sentences(cost.get("unmeasured")))
    opening = (
        "A prediction's brackets hold its range: the 95% interval, widened by"
        if has_interval
        else "With too few questions for an interval, a prediction's brackets hold only"
    )
    ending = f", which is larger since no measurement covers {wider}." if wider else "."
    return f"{opening} the cost model's measured error of {math.expm1(error):.0%}{ending}"


def with_interval(
    value: float | None, interval: Sequence[float | None] | None, form: str, unit: str = ""
) -> str:
    """Gives a text such as `1.50x [1.25, 1.80]`, for the form `.2f` and the unit `x`."""
    if value is None:
        return "-"
    low, high = interval or (None, None)
    return f"{value:{form}}{unit}" + ("" if low is None else f" [{low:{form}}, {high:{form}}]")


def show_caveats(caveats: Iterable[str]) -> None:
    for caveat in caveats:
        say(f"Caveat: {caveat}")


def _with_numbered_caveats(columns: NamedColumns) -> tuple[NamedColumns, list[str]]:
    numbers: dict[str, int] = {}

    def marks(caveats: Any) -> str | None:
        own = {numbers.setdefault(one_line(each), len(numbers) + 1) for each in sentences(caveats)}
        return ", ".join(map(str, sorted(own))) or None

    marked = [(name, list(map(marks, values)) if name == CAVEATS else values) for name, values in columns]
    return marked, [f"{number}. {caveat}" for caveat, number in numbers.items()]


def columns_of(table: pd.DataFrame) -> NamedColumns:
    """Gives the named columns. An index that says something, as a pivot table's does, comes first."""
    index = table.index
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    telling = [(each.name, each) for each in levels if each.name is not None or each.dtype.kind != "i"]
    return [(_column_name(name), values.tolist()) for name, values in [*telling, *table.items()]]


def _column_name(name: Any) -> str:
    return " ".join(str(part) for part in (name if isinstance(name, tuple) else [name]) if part is not None)


def one_line(text: object) -> str:
    return printable(" ".join(str(text).splitlines()).replace("\t", " "))


def _cells(
    name: str, values: Sequence[Any], lows: Sequence[Any] = (), highs: Sequence[Any] = ()
) -> list[Cell]:
    numbers = [value for value in values if is_number(value)]
    form = _OWN_FORMS.get(name) or _number_form(numbers, any(map(is_number, lows)))

    def cell(value: Any, low: Any, high: Any) -> Cell:
        if not is_number(value):
            return Cell(GAP if is_missing(value) else one_line(value))
        if not (is_number(low) and is_number(high)):
            return Cell(form(value), True)
        # Taken between the rounded numbers, so that every form of the table states the same interval.
        ends = form(low), form(high)
        below, middle, above = (float(text.replace(",", "")) for text in (ends[0], form(value), ends[1]))
        margins = (form(middle - below), form(above - middle)) if below <= middle <= above else None
        return Cell(form(value), True, ends, margins)

    return [cell(*each) for each in itertools.zip_longest(values, lows, highs)]


def _number_form(numbers: Sequence[Any], has_intervals: bool) -> Callable[[Any], str]:
    """A whole column gets one form, so that its digits line up. Nothing but zero is ever shown as zero."""
    if all(isinstance(number, Integral) for number in numbers):
        return "{:,}".format
    sizes = [abs(number) for number in numbers if number and math.isfinite(number)] or [1]
    if min(sizes) < 0.001:
        return "{:.3g}".format
    is_share = max(sizes) <= 1 and not has_intervals
    decimals = 3 if is_share or min(sizes) < 0.1 else 2 if min(sizes) < 10 else 1
    return f"{{:,.{decimals}f}}".format
