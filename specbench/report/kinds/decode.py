"""A decode leaves its summary in `summary.json`, beside the records of its requests and rounds."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic import FiniteFloat, NonNegativeInt

from specbench.decode.caveats import SLACK, of_figures
from specbench.report.cells import range_note, show_caveats, with_interval
from specbench.report.frames import has_several_tasks, is_real, rows_of, spread
from specbench.report.tables import category_table, comparison_notes, comparison_table
from specbench.results import records
from specbench.results.folder import TRACE_FILE
from specbench.results.frame import Found
from specbench.results.kind import Curve, Figures, Kind, Remark, Result, Section, Tables
from specbench.results.labels import RANDOM_WEIGHTS
from specbench.results.saved import Interval, Provenance, Schema
from specbench.system.terminal import say, show_table

HEADERS = ("method", "acceptance length (95%)", "acceptance rate", "tokens/s", "speedup", "same as plain")
SHOWN_DIVERGENCES = 5
_FEW_FOR_A_BOOTSTRAP = 20  # questions


class TotalFigures(Schema):
    requests: NonNegativeInt
    rounds: NonNegativeInt
    tokens: NonNegativeInt
    drafted: NonNegativeInt
    accepted: NonNegativeInt
    tokens_per_round: FiniteFloat | None = None
    tokens_per_round_ci: Interval | None = None
    acceptance_rate: FiniteFloat | None = None
    speedup: FiniteFloat | None = None
    speedup_ci: Interval | None = None


class BaselineFigures(Schema):
    tokens: NonNegativeInt | None = None
    passes: NonNegativeInt | None = None
    equal_outputs: NonNegativeInt | None = None
    decode_tokens_per_s: FiniteFloat | None = None


class FiguresWithSeen(Schema):
    tokens_per_round: FiniteFloat | None = None
    speedup: FiniteFloat | None = None
    predicted_speedup: FiniteFloat | None = None


class SummaryFile(TotalFigures):
    method: str
    lossy: bool
    is_model: bool | None = None
    timed_trace: bool | None = None
    passes: NonNegativeInt | None = None
    decode_s: FiniteFloat | None = None
    decode_tokens_per_s: FiniteFloat | None = None
    predicted_speedup: FiniteFloat | None = None
    predicted_speedup_ci: Interval | None = None
    predicted_speedup_range: Interval | None = None
    skipped: NonNegativeInt | None = None
    truncated: NonNegativeInt | None = None
    retokenized: NonNegativeInt | None = None
    acceptance_by_position: list[FiniteFloat]
    drafted_by_position: list[NonNegativeInt] | None = None
    accepted_by_position: list[NonNegativeInt] | None = None
    by_category: dict[str, TotalFigures] | None = None
    by_task: dict[str, TotalFigures] | None = None
    baseline: BaselineFigures | None = None
    leaks: str | None = None
    seen_share: FiniteFloat | None = None
    with_seen: FiguresWithSeen | None = None
    cost: dict | None = None
    predicted_factors: dict[str, FiniteFloat] | None = None
    caveats: list[str] | None = None
    provenance: Provenance


def show_summary(summary: dict[str, Any]) -> None:
    rows, baseline = [_row(summary)], summary["baseline"]
    if baseline:
        per_round = _number(baseline["tokens"] / baseline["rounds"] if baseline["rounds"] else None, "{:.3f}")
        rows.insert(
            0, ["plain", per_round, "-", _number(baseline["decode_tokens_per_s"], "{:,.1f}"), "-", "-"]
        )
    if played := summary.get("with_seen"):
        name = f"  with answers seen before ({summary['seen_share']:.1%})"
        rows.append([name, *_row(summary | played)[1:-1], "-"])
    show_table(HEADERS, rows)
    if summary["by_task"]:
        group = "task" if has_several_tasks([summary]) else "category"
        show_table(
            (group, *HEADERS[1:3], "speedup"),
            [[name, *_gains(part), _speedup(part)] for name, part in summary[f"by_{group}"].items()],
        )
    if not is_real(summary):
        say("No model ran: tokens/s is the speed of the simulation.")
    if summary.get("predicted_speedup"):
        _show_prediction(summary)
    if summary["lossy"]:
        say("This verifier is lossy: it changes the target's distribution. task=audit says by how much.")
    if baseline and baseline["equal_outputs"] is None and not summary.get("timed_trace"):
        say("Independent samples are not compared. Use sampling.coupled=true for that, or task=audit.")
    parted = (baseline and baseline["divergences"]) or []
    for place in parted[:SHOWN_DIVERGENCES]:
        gap = "" if place["logit_gap"] is None else f", where the logit gap is {abs(place['logit_gap']):.3g}"
        say(f"Request {place['request']} diverges from plain decoding at token {place['position']}{gap}.")
    if len(parted) > SHOWN_DIVERGENCES:
        say(f"summary.json lists {len(parted) - SHOWN_DIVERGENCES} more such places.")
    show_caveats(summary["caveats"])


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _gains(totals: dict[str, Any]) -> list[str]:
    return [
        with_interval(totals["tokens_per_round"], totals["tokens_per_round_ci"], ".3f"),
        _number(totals["acceptance_rate"], "{:.1%}"),
    ]


def _speedup(totals: dict[str, Any]) -> str:
    return with_interval(totals["speedup"], totals["speedup_ci"], ".2f", "x")


def _row(summary: dict[str, Any]) -> list[str]:
    equal = (summary["baseline"] or {}).get("equal_outputs")
    return [
        summary["method"] + " (LOSSY)" * summary["lossy"] + RANDOM_WEIGHTS * bool(summary.get("timed_trace")),
        *_gains(summary),
        _number(summary["decode_tokens_per_s"], "{:,.1f}"),
        _speedup(summary),
        "-" if equal is None else f"{equal}/{summary['requests']}",
    ]


def _show_prediction(summary: dict[str, Any]) -> None:
    factors, cost = summary["predicted_factors"], summary["cost"]
    decode, with_prefill = (
        with_interval(summary[key], spread(summary, key), ".2f", "x")
        for key in ("predicted_speedup", "predicted_speedup_with_prefill")
    )
    labels = {"wider_pass": "wider pass", "idle_rows": "idle batch slots"}
    phase = " x ".join(
        f"{value:.3f} {labels.get(name, name)}" for name, value in factors.items() if name != "prefill"
    )
    say(f"Predicted speedup: {decode}, or {with_prefill} with prefill ({cost['label']})")
    say(f"  = {phase}")
    if cost["error"]:
        say(f"  {range_note(cost, bool(summary['predicted_speedup_ci']))}")
    if played := summary.get("with_seen"):
        seen = with_interval(played["predicted_speedup"], spread(played, "predicted_speedup"), ".2f", "x")
        say(f"  With answers seen before: {seen}")


def _complete(run: Result) -> Result:
    """A decode that was saved without caveats gets those that follow from its summary."""
    records.check_sizes(run)
    summary, repeats = run.content, run.config["workload"].get("repeats")
    if summary.get("caveats") is not None:
        return run
    most = summary["requests"] // (repeats if type(repeats) is int and repeats > 0 else 1)
    found = list(of_figures(summary | {"questions": most}))
    if summary.get("tokens_per_round_ci") and most < _FEW_FOR_A_BOOTSTRAP:
        found.append("An earlier release computed the intervals, which are too narrow for so few questions.")
    if (summary.get("predicted_factors") or {}).get("wider_pass", 1) > SLACK:
        found.append("An earlier release priced a wide pass as quicker than a plain one. Predict it again.")
    if summary.get("speedup") and summary.get("is_model"):
        found.append(
            "An earlier release timed this run and plain decoding one after the other, so the speedup's "
            "interval leaves out any change in the machine's speed."
        )
        if summary.get("resumed") or (summary.get("baseline") or {}).get("resumed"):
            found.append("It or its baseline was resumed, so its times come from several processes.")
    return dataclasses.replace(run, content=summary | {"caveats": found})


def _tables(found: Found) -> Tables:
    frame = found.frame
    group = "task" if has_several_tasks(rows_of(frame, "decode")) else "category"
    return {
        "comparison": ("Comparison", comparison_table(frame)),
        f"tokens_per_round_by_{group}": (f"Acceptance length by {group}", category_table(frame)),
        f"speedup_by_{group}": (f"Measured speedup by {group}", category_table(frame, "speedup")),
    }


def frame_figures(found: Found) -> Figures:
    """Decodes and audits share their figures, since one of those sets speed against bias."""
    from specbench.report.figures import figures_for  # only now, so that a decode loads no matplotlib

    return figures_for(found.frame)


def _curves(run: Result) -> Iterator[Curve]:
    rounds = records.steps(run).groupby("round")
    by_round = rounds[["drafted", "accepted", "expected_accepted", "emitted"]].mean()
    yield Curve("by_round", "round", by_round.assign(requests=rounds.size()).to_dict("index").items())
    columns = ("acceptance", "drafted", "accepted")
    rows = zip(*(run.content[f"{name}_by_position"] for name in columns), strict=True)
    yield Curve(
        "by_position", "position", enumerate((dict(zip(columns, row, strict=True)) for row in rows), 1)
    )


KIND = Kind(
    "decode",
    "summary.json",
    SummaryFile,
    Section(
        "Comparison",
        "decode",
        "The acceptance length counts the target's own token, so plain decoding has 1. The acceptance rate "
        "is accepted over drafted tokens. Brackets hold 95% intervals.",
        _tables,
        frame_figures,
        lambda found: map(Remark, comparison_notes(found.frame)),
    ),
    other_files=(TRACE_FILE, "steps.parquet", "timing.parquet", "samples.json"),
    complete=_complete,
    in_frame=True,
    tracked=("method", "baseline", "conventions", "by_category", "by_task"),
    curves=_curves,
)
