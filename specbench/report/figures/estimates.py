"""Chooses, pools and draws the numbers that figures show, with their 95% intervals."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.artist import Artist
from matplotlib.markers import CARETUP
from matplotlib.patheffects import withStroke

from specbench.report.cells import priced_for
from specbench.report.figures.canvas import Canvas
from specbench.report.figures.lanes import Lane, lanes_for
from specbench.report.figures.series import NothingToDraw, Series
from specbench.report.figures.text import shorten
from specbench.report.frames import RunRow, is_number, is_real, is_timed, spread

Place = TypeVar("Place", bound=Hashable)
AXIS_LABELS = {
    "speedup": "measured speedup",
    "predicted_speedup": "predicted speedup",
    "tokens_per_round": "acceptance length",
    "acceptance_rate": "acceptance rate",
    "decode_tokens_per_s": "measured tokens a second",
}
HEADLINES = ("speedup", "predicted_speedup", "tokens_per_round")  # 1 is plain decoding
_REMEDIES = {
    "speedup": "decode a model with baseline=true, or choose metric='tokens_per_round'",
    "predicted_speedup": "decode with a cost model, such as cost.c=0.1, or choose another metric",
}
_BAR_GROUP = 0.84  # of the distance between two groups
_LONGEST_NOTE = 300  # characters
_LONGEST_REACH = 2  # of an error bar that is shown whole, over the tallest bar


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    interval: Sequence[float] | None = None
    runs: int = 1
    is_range: bool = False  # the runs have no interval of their own, so it only spans their values
    is_widened: bool = False  # the interval includes a cost model's error
    is_error_alone: bool = False  # it is nothing but that error, since the run has too few questions


Points = Iterable[tuple[float, Estimate]]


def estimate(totals: Mapping[str, Any], metric: str) -> Estimate:
    ends, cost = spread(totals, metric), totals.get("cost")
    if not (isinstance(ends, list | tuple | np.ndarray) and len(ends) == 2):
        return Estimate(float(totals[metric]))
    widened = ends is totals.get(f"{metric}_range") and isinstance(cost, dict) and bool(cost.get("error"))
    alone = widened and not isinstance(totals.get(f"{metric}_ci"), list | tuple)
    interval = float(ends[0]), float(ends[1])
    return Estimate(float(totals[metric]), interval, is_widened=widened, is_error_alone=alone)


def pooled(points: Iterable[tuple[Place, Estimate]]) -> dict[Place, Estimate]:
    """Gives the mean at each place. Seeds share their prompts, so more of them never narrow an interval."""
    alike: dict[Place, list[Estimate]] = {}
    for place, each in points:
        alike.setdefault(place, []).append(each)
    means = {}
    for place, group in alike.items():
        values, interval = [each.value for each in group], None
        if intervals := [each.interval for each in group if each.interval]:
            low, high = np.mean(intervals, axis=0)
            interval = float(min(low, *values)), float(max(high, *values))
        if is_range := not intervals and len(group) > 1:
            interval = min(values), max(values)
        widened = all(each.is_widened for each in group)
        alone = any(each.is_error_alone for each in group)
        means[place] = Estimate(float(np.mean(values)), interval, len(group), is_range, widened, alone)
    return means


def describe(
    estimates: Iterable[Estimate], intervals: str = "Error bars are", ranges: str = "Dotted bars are"
) -> list[str]:
    shown = list(estimates)
    covering = [each for each in shown if each.interval and not (each.is_range or each.is_error_alone)]
    widened = [each.is_widened for each in covering]
    known = "" if all(widened) else ", where that is known"
    error = f", widened by the cost model's measured error{known}" * any(widened)
    notes = [f"{intervals} 95% intervals{error}."] * bool(widened)
    if any(each.is_error_alone for each in shown):
        notes.append(f"{intervals} only the cost model's error where a run has too few questions.")
    notes += [f"{ranges} only the range of the runs."] * any(each.is_range for each in shown)
    fewest, most = (end(each.runs for each in shown) for end in (min, max))
    if most > 1:
        notes.append(f"Means of {'up to ' * (fewest < most)}{most} seeds or reruns.")
    return notes


@dataclasses.dataclass(frozen=True)
class Metric:
    """Names a column of the frame, and the runs that have it."""

    key: str
    runs: list[RunRow]
    notes: list[str]

    @staticmethod
    def choose(key: str | None, runs: list[RunRow], among: Sequence[str] = HEADLINES) -> "Metric":
        """The default is the first that any run has. A mock's speedup, the simulation's, is passed over."""

        def having(key: str) -> list[RunRow]:
            return [run for run in runs if is_number(run.get(key)) and math.isfinite(run[key])]

        if key is None:
            key = next((key for key in among if any(is_real(run, key) for run in having(key))), among[-1])
        if not isinstance(key, str) or not (kept := having(key)):
            remedy = _REMEDIES.get(str(key), "name a column of numbers, such as tokens_per_round")
            raise NothingToDraw(f"No run in the frame has a number for {key}; {remedy}.")
        notes = []
        if left_out := len(runs) - len(kept):
            notes.append(f"Left out: {left_out} of {len(runs)} runs, with no {AXIS_LABELS.get(key, key)}.")
        if not all(is_real(run, key) for run in kept):
            notes.append("The times of a mock or a replay are the simulation's.")
        if key.startswith("predicted"):
            costs = (run["cost"] for run in kept if isinstance(run.get("cost"), dict))
            names = dict.fromkeys(priced_for(cost) for cost in costs if cost.get("kind") != "ratio")
            notes += [f"Predicted for {shorten('; '.join(names), _LONGEST_NOTE)}."] * bool(names)
        return Metric(key, kept, notes)

    @property
    def label(self) -> str:
        return AXIS_LABELS.get(self.key, self.key)

    @property
    def timed(self) -> bool:
        return is_timed(self.key)


def draw_lines(canvas: Canvas, lines: Sequence[tuple[Series, Mapping[int, Estimate]]]) -> None:
    lanes = lanes_for(canvas, [points for _, points in lines])
    for (series, points), lane in zip(lines, lanes, strict=True):
        draw_line(canvas, series, points.items(), lane)


def draw_line(canvas: Canvas, series: Series, points: Points, lane: Lane, joined: bool = True) -> None:
    points = sorted(points, key=lambda point: (point[0], point[1].value))
    style = series.look.line if joined else series.look.dots
    (line,) = canvas.ax.plot(*np.array([(x, each.value) for x, each in points]).T, zorder=3, **style)
    canvas.name(line, series.label)
    lane.take(canvas, [line, *_draw_intervals(canvas, points, series.look.colour, lane.width, [])])


def draw_bars(canvas: Canvas, bars: Sequence[tuple[Series, Mapping[int, Estimate]]]) -> None:
    """Draws a group at each whole number, with a bar for each series."""
    halo = withStroke(linewidth=1.3, foreground="white", alpha=0.55)  # so that it shows on a dark bar
    width = min(_BAR_GROUP / len(bars), 0.6)
    groups = len({place for _, points in bars for place in points})
    drawn: list[tuple[float, Estimate]] = []
    for rank, (series, points) in enumerate(bars):
        moved = {place + (rank - (len(bars) - 1) / 2) * width: each for place, each in points.items()}
        heights = [each.value for each in moved.values()]
        canvas.name(canvas.ax.bar(list(moved), heights, width, **series.look.bar), series.label)
        drawn += moved.items()
    _draw_intervals(canvas, drawn, "black", 72 * canvas.room * width / groups, [halo])
    _cut_long_intervals(canvas, drawn)


def _cut_long_intervals(canvas: Canvas, points: Sequence[tuple[float, Estimate]]) -> None:
    """The interval of a few questions can be so long that it would flatten every bar."""
    tallest = max(1, *(each.value for _, each in points))  # 1 is plain decoding, which must stay in view
    top = _LONGEST_REACH * tallest
    if cut := {place: each.interval[1] for place, each in points if each.interval and each.interval[1] > top}:
        canvas.ax.plot([*cut], [top] * len(cut), "k", ls="", marker=CARETUP, markersize=4, clip_on=False)
        canvas.ax.set_ylim(top=top)
        canvas.notes.append(f"Arrowheads mark cut error bars, which reach up to {max(cut.values()):,.1f}.")


def _draw_intervals(
    canvas: Canvas, points: Points, colour: str, room: float, effects: list[Any]
) -> list[Artist]:
    """Each bar, with its caps, stays within `room` points."""
    kinds: dict[bool, list[tuple[float, ...]]] = {}
    for place, each in points:
        if each.interval:
            kinds.setdefault(each.is_range, []).append((place, *each.interval))
    drawn, thickness = [], min(0.6, 0.6 * room)
    for is_range, known in kinds.items():
        places, low, high = np.array(known).T
        style = {"zorder": 2.5, "path_effects": effects}
        if is_range:
            drawn += [canvas.ax.vlines(places, low, high, colour, "dotted", lw=1.5 * thickness, **style)]
        else:
            style |= {"ecolor": colour, "elinewidth": thickness, "capthick": 0.6}
            style |= {"capsize": min(1.5, 0.35 * room), "fmt": "none"}
            drawn += canvas.ax.errorbar(places, (low + high) / 2, (high - low) / 2, **style).get_children()
    return drawn
