"""A simulation of a server leaves its predicted latencies, at each load, in `traffic.json`."""

import dataclasses
import datetime
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import pandas as pd
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from specbench.report.cells import (
    CAVEATS,
    HIGH,
    LOW,
    RANGE_HIGH,
    RANGE_LOW,
    Grid,
    priced_for,
    show_caveats,
)
from specbench.report.figures.canvas import INK, PAGE, Canvas
from specbench.report.figures.palette import looks_of
from specbench.report.figures.text import caveat_notes
from specbench.report.traffic_table import NOTE, traffic_table
from specbench.results.frame import Found
from specbench.results.kind import Figures, Kind, Remark, Result, Section, Tables
from specbench.results.names import USUAL_VERIFIER
from specbench.results.saved import Content, Interval, Provenance, Schema
from specbench.system.terminal import say, three_digits

MOST_FIGURES = 12  # each run's own folder has its figure too
_TIMES = {"TTFT": "time_to_first_token", "TPOT": "time_per_token", "ITL": "itl"}
_TARGETS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "latency": "latency"}
_UNITS = (
    "Rates are requests a second. TTFT, TPOT and ITL are median / p90 / p99. Speedup is of the mean latency"
)
_BRACKETS = (
    "Brackets hold ranges: the simulation's noise, widened by the cost model's measured error if it has one. "
    "A latency of inf is a rate that may not be sustained."
)


class TrafficRow(Schema):
    rate: FiniteFloat | None
    concurrency: PositiveInt | None = None
    method: str
    predicted_sustained: bool
    predicted_mean_latency_s: FiniteFloat
    predicted_p99_latency_s: FiniteFloat
    predicted_median_time_to_first_token_s: FiniteFloat
    predicted_p90_time_to_first_token_s: FiniteFloat
    predicted_p99_time_to_first_token_s: FiniteFloat
    predicted_median_time_per_token_s: FiniteFloat | None
    predicted_p90_time_per_token_s: FiniteFloat | None
    predicted_p99_time_per_token_s: FiniteFloat | None
    predicted_median_itl_s: FiniteFloat | None = None
    predicted_p90_itl_s: FiniteFloat | None = None
    predicted_p99_itl_s: FiniteFloat | None = None
    predicted_tokens_per_s: FiniteFloat
    predicted_mean_batch: FiniteFloat
    predicted_latency_speedup: FiniteFloat | None = None
    predicted_latency_speedup_ci: Interval | None = None
    predicted_latency_speedup_range: Interval | None = None
    predicted_mean_latency_s_range: (
        Annotated[list[FiniteFloat | None], Field(min_length=2, max_length=2)] | None
    ) = None

    @model_validator(mode="after")
    def _has_a_load(self) -> Self:
        if self.rate is None and self.concurrency is None:
            raise ValueError("a row has neither a rate nor a concurrency")
        return self


class Target(Schema):
    seconds: dict[Literal["ttft", "tpot", "itl", "latency"], FiniteFloat]
    percentile: FiniteFloat
    predicted_plain_rate: FiniteFloat
    predicted_rate: FiniteFloat
    predicted_plain_rate_range: Interval
    predicted_rate_range: Interval


class CostModel(Schema):
    label: str
    error: FiniteFloat | None = None


class Log(Schema):
    column: str | None
    span_s: Annotated[float, Field(gt=0, lt=1e12)]
    rate: FiniteFloat


class WithSeen(Schema):
    predicted_capacity: FiniteFloat
    predicted_capacity_range: Interval
    rows: list[TrafficRow]


class TrafficFile(Schema):
    method: str
    max_batch: NonNegativeInt
    cost: CostModel
    predicted_plain_capacity: FiniteFloat
    predicted_capacity: FiniteFloat
    predicted_plain_capacity_range: Interval | None = None
    predicted_capacity_range: Interval | None = None
    predicted_stops_paying_at: FiniteFloat | None
    target: Target | None = None
    log: Log | None = None
    seen_share: FiniteFloat = 0.0
    with_seen: WithSeen | None = None
    rows: Annotated[list[TrafficRow], Field(min_length=1)]
    tokens_per_round: FiniteFloat
    caveats: list[str]
    provenance: Provenance


def show_traffic(traffic: Content) -> None:
    budget = f" and steps of up to {tokens:,} tokens" if (tokens := traffic["token_budget"]) else ""
    say(f"Predicted for batches of up to {traffic['max_batch']}{budget} ({traffic['cost']['label']})")
    Grid.of(_table([traffic | {"caveats": []}]).drop(columns="predicted_for")).show()
    say(f"{_UNITS}. {_BRACKETS}")
    if table := traffic["draft_len_by_batch"]:
        say(
            "Draft lengths: " + ", ".join(f"{k} at batch {first} to {last}" for first, last, k in table) + "."
        )
    for finding in _findings(traffic):
        say(finding)
    show_caveats(traffic["caveats"])


def _table(traffics: Sequence[Content]) -> pd.DataFrame:
    """Gives a row for each rate and method. Latencies mean nothing where a rate is not sustained."""
    rows = []
    for traffic in traffics:
        for row in traffic["rows"]:
            steady = row if row["predicted_sustained"] else {}
            low, high = row.get("predicted_latency_speedup_ci") or (None, None)
            cells = {"Setting": traffic["label"], "Folder": traffic["folder"]} if len(traffics) > 1 else {}
            cells |= {"method": row["method"]}
            cells |= {"Concurrency": row.get("concurrency"), "Rate": row["rate"] and float(row["rate"])}
            cells |= {"Sustained": row["rate"] and ("yes" if steady else "no")}
            cells |= {"Mean latency, s": steady.get("predicted_mean_latency_s")}
            cells |= _range_cells("Mean latency, s", steady.get("predicted_mean_latency_s_range"))
            cells |= {
                "speedup": row.get("predicted_latency_speedup"),
                f"speedup{LOW}": low,
                f"speedup{HIGH}": high,
                **_range_cells("speedup", row.get("predicted_latency_speedup_range")),
            }
            for heading, key in _TIMES.items():
                times = (steady.get(f"predicted_{word}_{key}_s") for word in ("median", "p90", "p99"))
                cells[f"{heading}, ms"] = " / ".join(_ms(each) for each in times if each is not None) or None
            cells |= {"decode_tokens_per_s": row["predicted_tokens_per_s"]}
            cells |= {"Mean batch": row["predicted_mean_batch"], "predicted_for": priced_for(traffic["cost"])}
            rows.append(cells | {CAVEATS: traffic["caveats"] or None})
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def _range_cells(column: str, ends: Sequence[float | None] | None) -> Content:
    low, high = ends if ends and ends[0] != ends[1] else (None, None)
    return {column + RANGE_LOW: low, column + RANGE_HIGH: high if low is None else high or math.inf}


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.1f}"


def _findings(traffic: Content) -> Iterator[str]:
    if log := traffic.get("log"):
        span = log["span_s"]
        length = f"{span:,.6g} seconds" + f" ({datetime.timedelta(seconds=round(span))})" * (span >= 600)
        count = round(log["rate"] * span) + 1
        yield f"By `{log['column']}`, {count:,} requests arrive in {length}, or {log['rate']:.4g} a second."
    yield _conclusion(traffic)
    if played := traffic.get("with_seen"):
        speedups = ", ".join(
            f"{speedup:.2f} at {row.get('concurrency') or three_digits(row['rate'])}"
            for row in played["rows"]
            if (speedup := row.get("predicted_latency_speedup"))
        )
        yield (
            f"With answers seen before ({traffic.get('seen_share', 0):.1%}), it sustains "
            f"{_with_range(played, 'predicted_capacity')} requests a second"
            + (f", and the speedup is {speedups}." if speedups else ".")
        )


def _conclusion(traffic: Content) -> str:
    plain, ours = (_with_range(traffic, f"predicted_{key}") for key in ("plain_capacity", "capacity"))
    speculates, target = traffic.get("draft_len") != 0, traffic.get("target")
    if speculates:
        verdict = _by_concurrency(traffic) if traffic["rows"][0]["rate"] is None else _by_rate(traffic)
        text = f"{verdict} The server sustains {plain} requests a second without it, and {ours} with it."
    else:
        text = f"The server sustains {plain} requests a second."
    if not target:
        return text
    wanted = " and ".join(f"{_TARGETS[key]} within {1000 * s:g} ms" for key, s in target["seconds"].items())
    plain, ours = (_with_range(target, f"predicted_{key}") for key in ("plain_rate", "rate"))
    text += f" The highest rate with p{target['percentile']:g} {wanted} is {plain}"
    text += f" without speculation, and {ours} with it." if speculates else "."
    is_missed = not (target["predicted_plain_rate"] and target["predicted_rate"])
    return text + " At 0, even an idle server misses the target." * is_missed


def _by_concurrency(traffic: Content) -> str:
    verdicts: dict[str, list[str]] = {"pays": [], "does not pay": [], "is too close to tell": []}
    for row in traffic["rows"]:
        if ends := row.get("predicted_latency_speedup_range"):
            words = "pays" if ends[0] > 1 else "does not pay" if ends[1] <= 1 else "is too close to tell"
            verdicts[words].append(str(row["concurrency"]))
    parts = (f"{words} at a concurrency of {', '.join(at)}" for words, at in verdicts.items() if at)
    return f"Speculation {', and '.join(parts)}."


def _by_rate(traffic: Content) -> str:
    stop, rows = traffic["predicted_stops_paying_at"], traffic["rows"]
    if stop is None:
        verdict = "Speculation pays up to the highest rate that it sustains."
    elif stop:
        verdict = f"Speculation stops paying at {three_digits(stop)} requests a second."
    else:
        verdict = "Speculation pays at no rate."
    end = traffic["predicted_capacity"] if stop is None else stop
    if lost := [row["rate"] for row in rows if row.get("predicted_pays") is False and row["rate"] < end]:
        verdict += f" But it does not pay at {', '.join(map(three_digits, lost))}."
    ranges = {row["rate"]: ends for row in rows if (ends := row.get("predicted_latency_speedup_range"))}
    close = [three_digits(rate) for rate, (low, high) in ranges.items() if low < 1 < high]
    if close and len(close) == len(ranges):
        verdict = "The speedup's range holds 1 at each rate that both sustain, so it is too close to tell."
    elif close:
        verdict = (
            f"{verdict} That is the best estimate: the speedup's range holds 1 at {', '.join(close)} "
            "requests a second, where it is too close to tell."
        )
    return verdict


def _with_range(traffic: Content, key: str) -> str:
    low, high = map(three_digits, traffic.get(f"{key}_range") or (0, 0))
    return three_digits(traffic[key]) + f" [{low}, {high}]" * (low != high)


def _complete(run: Result) -> Result:
    """In a frame, the column `target` names what is decoded."""
    return dataclasses.replace(run, content=run.content | {"latency_target": run.content.get("target")})


def _traffics(found: Found) -> list[Content]:
    """Gives the simulations with the frame's labels, in its order."""
    own = {each["label"]: each for each in found.of(KIND)}
    named = zip(found.frame["run"], found.frame["label"], strict=True)
    return [own[folder] | {"label": label, "folder": folder} for folder, label in named if folder in own]


def _tables(found: Found) -> Tables:
    compared = {"traffic_comparison": ("Comparison of settings", traffic_table(found.frame))}
    traffics = _traffics(found)
    return (compared if len(traffics) > 1 else {}) | {"traffic": ("Traffic", _table(traffics))}


def _show(found: Found) -> None:
    Grid.of(traffic_table(found.frame)).show()
    say(NOTE)


def _remarks(found: Found) -> Iterator[Remark]:
    traffics = _traffics(found)
    yield from [Remark(NOTE)] * (len(traffics) > 1)
    for each in traffics:
        yield Remark(f"{each['label']} ({each['cost']['label']}): {' '.join(_findings(each))}")


def _figures(found: Found) -> Figures:
    traffics = _traffics(found)
    for number, traffic in enumerate(traffics[:MOST_FIGURES], 1):
        load = "concurrency" if traffic["rows"][0]["rate"] is None else "rate"
        yield f"latency_by_{load}" + f"_{number}" * (len(traffics) > 1), _latency(traffic, load)


def _latency(traffic: Content, load: str) -> Any:
    is_open = load == "rate"
    canvas = Canvas(
        None, "requests a second" if is_open else "concurrency", "predicted latency, s", PAGE, 2.6
    )
    ax, notes = canvas.ax, []
    plain, ours = looks_of([("none", False), (traffic["method"].partition(" + ")[0], False)])
    for method, look, capacity in (
        ("plain", plain, traffic["predicted_plain_capacity"]),
        (traffic["method"], ours, traffic["predicted_capacity"]),
    ):
        rows = [row for row in traffic["rows"] if row["method"] == method and row["predicted_sustained"]]
        name = method.removesuffix(USUAL_VERIFIER)
        for word, style in (("mean", {"linestyle": "-"}), ("p99", {"linestyle": "--", "markersize": 2})):
            latencies = [row[f"predicted_{word}_latency_s"] for row in rows]
            (line,) = ax.plot([row[load] for row in rows], latencies, **look.line | style)
            canvas.name(line, f"{name}, {word}")
        bands = [(row[load], *ends) for row in rows if (ends := row.get("predicted_mean_latency_s_range"))]
        if bands := [band for band in bands if None not in band]:
            ax.fill_between(*zip(*bands, strict=True), color=look.colour, alpha=0.15, linewidth=0)
            notes = [
                "Bands are the mean's range, with the cost model's error, as far as all of it is sustained."
            ]
        if is_open:
            line = ax.axvline(capacity, color=look.colour, linewidth=0.9, linestyle=":")
            canvas.name(line, f"{name}, capacity {three_digits(capacity)}")
    right = ax.get_xlim()[1]
    if is_open and (stop := traffic["predicted_stops_paying_at"]):
        lost = ax.axvspan(stop, right, color=INK, alpha=0.07, linewidth=0)
        canvas.name(lost, f"speculation loses, from {three_digits(stop)}")
    ax.set_xlim(0, right)
    if any(row["predicted_sustained"] for row in traffic["rows"]):
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    source = f"{traffic['label']}: {traffic['cost']['label']}; batches of up to {traffic['max_batch']}."
    return canvas.finish(
        [source, *["Rates that are not sustained have no point."] * is_open, *notes, *caveat_notes([traffic])]
    ).figure


KIND: Kind = Kind(
    "traffic",
    "traffic.json",
    TrafficFile,
    Section(
        "Traffic",
        "traffic simulation",
        f"Every figure here is predicted, not measured. {_UNITS}. {_BRACKETS}",
        _tables,
        _figures,
        _remarks,
        _show,
    ),
    complete=_complete,
    in_frame=True,
    tracked=("method", "rows"),
)
