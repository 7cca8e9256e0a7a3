"""A tuning leaves its ranked settings, for each batch size, in `tuning.json`."""

import math
import re
import shlex
from typing import Any

from specbench.report.cells import range_note, show_caveats, with_interval
from specbench.report.frames import spread
from specbench.results.kind import Kind
from specbench.results.saved import Schema
from specbench.system.terminal import say, show_table

HEADERS = ("setting", "batch", "rank", "picking half", "held-out half (range)", "acceptance length")
ADVICE = {
    "pays": "{}",
    "no_gain": "nothing beats plain decoding.",
    "undecided": "too few conversations to tell. The leader so far: {}",
}
TOO_CLOSE = "too close to tell within the cost model's error, so measure it. The leader: {}"
_NO_MODEL = {"proposer=none", "proposer=recorded", "draft=alpha"}  # These have no drafter to measure.
Entry = dict[str, Any]


class TuningFile(Schema):
    by_batch_size: list[dict]


def _speedup(result: Entry) -> str:
    return with_interval(result["predicted_speedup"], spread(result, "predicted_speedup"), ".2f", "x")


def _held_out(result: Entry) -> str:
    return _speedup(result) + ", extrapolated" * result["extrapolated"]


def _name(result: Entry) -> str:
    """A head that is known by its acceptance goes by what it is priced as."""
    words = " ".join(result["overrides"]).removeprefix("proposer=").replace("proposer.", "")
    return re.sub(r"^draft_model draft=alpha draft\.(\S+) cost\.draft_model=(\S+)", r"\2 \1", words)


def is_too_close(entry: Entry) -> bool:
    """Says whether it is the cost model's error that leaves an entry undecided, as no longer trace would."""
    best = entry["ranked"][0]
    if entry["verdict"] != "undecided" or not (interval := best["predicted_speedup_ci"]):
        return False
    # The two add in quadrature, on a log scale. The high end may have been cut at the acceptance length.
    lows = interval[0], best["predicted_speedup_range"][0]
    sampling, whole = (math.log(best["predicted_speedup"] / low) for low in lows)
    return whole**2 > 2 * sampling**2


def _advice(entry: Entry, setting: str) -> str:
    return (TOO_CLOSE if is_too_close(entry) else ADVICE[entry["verdict"]]).format(setting)


def show_tuning(result: Entry) -> None:
    entries = result["by_batch_size"]
    say(f"Predicted speedup of {result['settings']} settings, in full batches ({result['cost']['label']})")
    show_table(
        HEADERS,
        [
            [
                _name(row),
                entry["batch_size"],
                rank,
                f"{row['predicted_picking_speedup']:.2f}x",
                _held_out(row),
                f"{row['tokens_per_round']:.3f}",
            ]
            for entry in entries
            for rank, row in enumerate(entry["ranked"], 1)
        ],
    )
    has_interval = bool(entries[0]["ranked"][0]["predicted_speedup_ci"])
    say(range_note(result["cost"], has_interval))
    if has_interval:
        say("No range passes the acceptance length's interval, and a gain under 2% counts as none.")
    said: set[str] = set()
    for entry in entries:
        say(f"Batch {entry['batch_size']}: {_advice(entry, entry['command'])}")
        above, leader = None, entry["ranked"][0]
        if played := leader["with_seen"]:
            say(
                f"  With answers seen before ({leader['seen_share']:.1%}), its speedup is {_speedup(played)}."
            )
        for name, own in entry["by_engine"].items():
            best = own["ranked"][0]
            advice = _advice(own, best["setting"])
            say(f"  {name} {best['version']} (its best: rank {best['rank']}, {_held_out(best)}): {advice}")
            if own["verdict"] != "no_gain":
                if best["overrides"] != above:
                    say(f"    Here, as for task=traffic: {shlex.join(above := best['overrides'])}")
                _say_once(best["departure"], said)
    say(_conclusion(entries, result["stops_paying_at"]))
    if any(_NO_MODEL.isdisjoint(shlex.split(entry["command"])) for entry in entries):
        say("A command replays its setting. To measure it, put target=hf target.name=MODEL for target=trace.")
    if result["by_load"]:
        _show_by_load(result["by_load"], said)
    show_caveats(result["caveats"])


def _say_once(departure: str | None, said: set[str]) -> None:
    if departure and departure not in said:
        said.add(departure)
        say(f"    {departure}")


def _show_by_load(table: Entry, said: set[str]) -> None:
    doubt = "" if table["pays"] else ", though it is sure to pay at no batch size"
    say(f"Draft length by load, for vLLM {table['version']}{doubt}:")
    show_table(
        ("batch", "draft length", "held-out half (range)"),
        [
            [row["batch_size"], row["draft_len"], _held_out(row) if row["draft_len"] else "no draft"]
            for row in table["tried"]
        ],
    )
    say(f"  {table['setting']}")
    _say_once(table["departure"], said)
    say(f"  To simulate that server: {table['command']}")


def _conclusion(entries: list[Entry], stop: int | None) -> str:
    if all(entry["verdict"] == "no_gain" for entry in entries):
        return "Nothing beats plain decoding at any batch size tried."
    if entries[-1]["pays"]:
        return f"Speculation still pays at batch {entries[-1]['batch_size']}, the largest tried."
    close = all(is_too_close(entry) for entry in entries if entry["verdict"] == "undecided")
    if not any(entry["pays"] for entry in entries):
        if close:
            return "The cost model's error is too large to tell whether speculation pays. Measure it."
        return "Too few conversations to tell whether speculation pays. Give a longer trace."
    last = max(entry["batch_size"] for entry in entries if entry["pays"])
    if stop == next(entry["batch_size"] for entry in entries if entry["batch_size"] > last):
        return f"Speculation stops paying at batch {stop}."
    doubt = "The cost model's error is too large" if close else "Too few conversations"
    return f"Speculation pays at batch {last}. {doubt} to tell where it stops."


KIND = Kind("tune", "tuning.json", TuningFile, tracked=("by_batch_size",))
