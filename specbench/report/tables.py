"""Makes a paper's tables from a frame of `load_results`. Each is a frame whose numbers are still numbers."""

from collections.abc import Sequence

import pandas as pd

from specbench.errors import require_choice
from specbench.report.cells import (
    CAVEATS,
    ENDS,
    HIGH,
    LOW,
    RANGE_HIGH,
    RANGE_LOW,
    Grid,
    priced_for,
    range_note,
)
from specbench.report.frames import RunRow, has_several_tasks, is_real, rows_of, sentences, spread
from specbench.system.terminal import say

_NEEDED = ("label", "lossy", "is_model", "requests", "acceptance_rate", "verdict", "provenance")
CATEGORY_METRICS = ("tokens_per_round", "speedup", "acceptance_rate")
SIMULATED = "Mocks and replays run no model, so they have no tokens/s and no measured speedup."
LOSSY = "A lossy verifier changes the target's distribution; task=audit says by how much."


def comparison_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives a row for each decode. It has speeds only where a model ran, and no empty columns."""
    rows = []
    for run in _decodes(frame):
        timed, baseline = run if is_real(run) else {}, run.get("baseline") or {}
        equal = baseline.get("equal_outputs")
        rows.append(
            {
                "method": marked_label(run),
                "requests": int(run["requests"]),
                **estimate_cells("tokens_per_round", run),
                "acceptance_rate": run["acceptance_rate"],
                "decode_tokens_per_s": timed.get("decode_tokens_per_s"),
                "plain_tokens_per_s": baseline.get("decode_tokens_per_s") if timed else None,
                **estimate_cells("speedup", timed),
                **_prediction_cells(run),
                "same_as_plain": None if equal is None else f"{equal} of {int(run['requests'])}",
                **caveats_cell(run),
            }
        )
    return table_of(rows)


def category_table(frame: pd.DataFrame, metric: str = "tokens_per_round") -> pd.DataFrame:
    """Gives a row for each decode with categories, and a column for each category or Spec-Bench task.

    `metric` is `tokens_per_round`, `speedup` (measured, of a model) or `acceptance_rate`.
    """
    require_choice("metric", metric, CATEGORY_METRICS)
    runs = _decodes(frame)
    key = "by_task" if has_several_tasks(runs) else "by_category"
    parted = [
        (run, groups)
        for run in runs
        if (groups := run.get(key) or run.get("by_category"))
        and is_real(run, metric)
        and any(group.get(metric) is not None for group in groups.values())
    ]
    columns: dict[str, str] = {}
    taken = {"method", "overall", CAVEATS}
    for name in dict.fromkeys(name for _, groups in parted for name in groups):
        column = name
        while column in taken or column.endswith(ENDS):
            column += " (category)"
        columns[name] = column
        taken.add(column)
    rows = []
    for run, groups in parted:
        rows.append({"method": marked_label(run)})
        for name, column in columns.items():
            rows[-1] |= estimate_cells(metric, groups.get(name, {}), column)
        rows[-1] |= estimate_cells(metric, run, "overall") | caveats_cell(run)
    return table_of(rows)


def audit_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives a row for each audit, with its verdict, the exact total variation and the tests' p-value."""
    keys = ("verdict", "exact_tv", "p_value", "detectable_tv")
    audits = rows_of(frame, "audit", _NEEDED)
    return table_of(
        [
            {"method": marked_label(run)} | {key: run[key] for key in keys} | caveats_cell(run)
            for run in audits
        ]
    )


def show_comparison(frame: pd.DataFrame) -> None:
    """Prints a table of the decodes, and one of the audits."""
    for table in (comparison_table(frame), audit_table(frame)):
        if not table.empty:
            Grid.of(table).show()
    for note in comparison_notes(frame):
        say(note)


def comparison_notes(frame: pd.DataFrame) -> list[str]:
    """Explains the tables' marks and gaps."""
    runs = rows_of(frame, "decode", _NEEDED)
    priced = [run for run in runs if run["predicted_speedup"] and run.get("cost")]
    costs = dict.fromkeys(str(run["cost"].get("label")) for run in priced)
    notes = {
        SIMULATED: not all(map(is_real, runs)),
        LOSSY: any(run["lossy"] for run in runs),
        f"Predicted speedups are not measured; they come from: {'; '.join(costs)}.": bool(costs),
        **{
            range_note(run["cost"], bool(run.get("predicted_speedup_ci"))): True
            for run in priced
            if run["cost"].get("error")
        },
    }
    return [note for note, applies in notes.items() if applies]


def _decodes(frame: pd.DataFrame) -> list[RunRow]:
    return with_shared_caveats(rows_of(frame, "decode", _NEEDED))


def with_shared_caveats(runs: Sequence[RunRow]) -> list[RunRow]:
    """Adds to each run the caveats of comparing it with the others."""
    shared = _differences(runs)
    return [run | {CAVEATS: [*sentences(run.get(CAVEATS)), *shared]} for run in runs]


def _differences(runs: Sequence[RunRow]) -> list[str]:
    workloads = {str((run["provenance"].get("workload") or {}).get("sha256")) for run in runs}
    timed = [run["provenance"] for run in runs if is_real(run)]
    machines = {str(each.get("device")) for each in timed}
    jax_versions = {str((each.get("versions") or {}).get("jax")) for each in timed}
    kernels = {(each.get("target") or {}).get("kernels") or "xla" for each in timed}
    ngram_kernels = {each.get("ngram_kernels") for each in timed} - {None}
    code = {str([run["provenance"].get(key) for key in ("commit", "code_sha256")]) for run in runs}
    models = [run["provenance"].get(role) or {} for run in runs for role in ("target", "draft")]
    revisions = {(str(model.get("name")), str(model.get("revision"))) for model in models}
    found = {
        "These runs did not all read the same workload.": len(workloads) > 1,
        "These runs were not all timed on the same kind of machine.": len(machines) > 1,
        "These runs were not all timed with the same version of JAX.": len(jax_versions) > 1,
        "These runs were not all timed with the same kernels.": len(kernels) > 1 or len(ngram_kernels) > 1,
        "These runs did not all use the same revision of a model.": len(revisions) > len(dict(revisions)),
        "These runs were not all made by the same commit and code of specbench.": len(code) > 1,
    }
    return [caveat for caveat, applies in found.items() if applies]


def marked_label(run: RunRow) -> str:
    return f"{run['label']} (lossy)" if run["lossy"] else str(run["label"])


def caveats_cell(run: RunRow) -> RunRow:
    return {CAVEATS: sentences(run.get(CAVEATS)) or None}


def estimate_cells(key: str, source: RunRow, column: str | None = None) -> RunRow:
    column = key if column is None else column
    low, high = source.get(f"{key}_ci") or (None, None)
    return {column: source.get(key), column + LOW: low, column + HIGH: high}


def _prediction_cells(run: RunRow) -> RunRow:
    cost = run.get("cost") if run["predicted_speedup"] else None
    low, high = (run.get("predicted_speedup_range") and spread(run, "predicted_speedup")) or (None, None)
    return estimate_cells("predicted_speedup", run) | {
        f"predicted_speedup{RANGE_LOW}": low,
        f"predicted_speedup{RANGE_HIGH}": high,
        "predicted_for": priced_for(cost) if cost and cost.get("kind") != "ratio" else None,
    }


def table_of(rows: Sequence[RunRow]) -> pd.DataFrame:
    columns = {}
    for key in rows[0] if rows else ():
        values = [row[key] for row in rows]
        if any(value is not None for value in values):
            text = any(isinstance(value, str | list) for value in values)
            # A category may hold half a surrogate pair, which pandas' own type of text cannot.
            name = key.encode(errors="backslashreplace").decode()
            columns[name] = pd.Series(values, dtype=object if text else None)
    return pd.DataFrame(columns)
