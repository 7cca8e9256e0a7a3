"""Sorts a frame's runs into series. Runs share one only if nothing but their seed and the x axis differs."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pandas as pd
import yaml

from specbench.config import COMPONENTS, CONF_DIR
from specbench.errors import InputError
from specbench.report.figures.palette import USUAL_RUNGS, Look, looks_of
from specbench.report.figures.text import caveat_notes, distinct, shorten
from specbench.report.frames import RunRow, rows_of
from specbench.results.labels import NO_EFFECT, labels

FlatConfig = dict[str, Any]
MOST_SERIES = 24
_LONGEST_LABEL = 100
_VERIFIERS = ("rejection", "block", "match", "traversal", "lenient", "typical", "top_k")
_OF_THE_METHOD = re.compile(r"(proposer|verifier|length|draft)(\..*)?|draft_len|eos_ids|target\._target_")


class NothingToDraw(InputError):
    """The frame does not suit this figure."""


class TooMuchToDraw(InputError):
    """The figure applies, but cannot hold all of these runs."""


@dataclasses.dataclass(frozen=True)
class Series:
    label: str
    look: Look
    runs: list[RunRow]


def decodes(frame: pd.DataFrame) -> list[RunRow]:
    if rows := rows_of(frame, "decode"):
        return rows
    raise NothingToDraw("The frame holds no decode; load a folder with one, or filter it less.")


@functools.cache
def _top_level_keys() -> set[str]:
    return {*yaml.safe_load((CONF_DIR / "config.yaml").read_bytes()), *COMPONENTS, "task"}


def settings_of(run: RunRow) -> FlatConfig:
    """Gives the keys that shape a result. pandas turns 3 into 3.0 in a column with gaps; this undoes it."""
    found = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in run.items()
        if ("." in key or key in _top_level_keys()) and key != "seed" and not NO_EFFECT.fullmatch(key)
        if run.get("draft") or not key.startswith("draft.")
    }
    return {"target": None, "draft": None, "length": None} | found


def unstated_settings(run: RunRow, timed: bool) -> FlatConfig:
    """Gives what shapes a result though no config key states it."""
    known = run.get("provenance") if isinstance(run.get("provenance"), dict) else {}

    def part(name: str) -> dict[str, Any]:
        return known.get(name) or {}  # type: ignore[union-attr]

    found = {f"{role}.revision": part(role).get("revision") for role in ("target", "draft")}
    found["proposer.revision"] = [head.get("revision") for head in known.get("heads") or ()] or None  # type: ignore[union-attr]
    found["workload.path"] = part("workload").get("sha256")
    found = {f"the content of {key}": value for key, value in (found | part("input_sha256")).items()}
    if timed:
        found |= {"device": sorted(part("device").items()), "JAX version": part("versions").get("jax")}
        found["target.kernels"] = part("target").get("kernels") or "xla"  # what `auto` came to
    return found


def varying(settings: Sequence[FlatConfig]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def grouped(runs: Iterable[RunRow], along: Collection[str] = (), timed: bool = False) -> list[list[RunRow]]:
    groups: dict[str, list[RunRow]] = {}
    for run in runs:
        shaping = settings_of(run) | unstated_settings(run, timed)
        key = sorted((key, repr(value)) for key, value in shaping.items() if key not in along)
        groups.setdefault(repr(key), []).append(run)
    return list(groups.values())


def series_of(
    runs: Sequence[RunRow], along: Collection[str] = (), timed: bool = False
) -> tuple[list[Series], list[str]]:
    """Sorts the runs into series, and gives the notes that a reader of those needs."""
    groups = sorted(grouped(runs, along, timed), key=lambda group: _rank(group[0]))
    if len(groups) > MOST_SERIES:
        raise TooMuchToDraw(
            f"These runs make {len(groups)} series, and a figure holds {MOST_SERIES}; "
            "choose fewer rows, such as frame[frame.proposer == 'blend']."
        )
    firsts = [group[0] for group in groups]
    settings = [{key: value for key, value in settings_of(run).items() if key not in along} for run in firsts]
    methods = [method_of(run) for run in firsts]
    names = _own_labels(groups) or labels(settings, methods, [str(run.get("run")) for run in firsts])
    notes = _untold(settings, [unstated_settings(run, timed) for run in firsts], " ".join(names))
    names = distinct([shorten(name, _LONGEST_LABEL) for name in names])
    looks = looks_of([(_drafter(run), bool(run["lossy"])) for run in firsts])
    return [
        Series(name + " (lossy)" * look.lossy, look, group)
        for name, look, group in zip(names, looks, groups, strict=True)
    ], [*notes, *caveat_notes(runs)]


def method_of(run: RunRow) -> str:
    return str(run.get("method") or f"{run['proposer']} + {run['verifier']}")


def _rank(run: RunRow) -> tuple[int, ...]:
    """Plain decoding comes first, and users' own methods last."""
    proposer, verifier = _drafter(run), run["verifier"]
    return (*USUAL_RUNGS, proposer).index(proposer), (*_VERIFIERS, verifier).index(verifier)


def _drafter(run: RunRow) -> str:
    """A recorded head has the look and the place of its kind."""
    recorded = re.match(r"recorded (\w+)", method_of(run))
    return recorded[1] if recorded and recorded[1] in USUAL_RUNGS else run["proposer"]


def _own_labels(groups: list[list[RunRow]]) -> list[str] | None:
    """Gives the frame's labels, if each series has one of its own. This is how users rename them."""
    names = [{run.get("label") for run in group} for group in groups]
    everything = [name for each in names for name in each]
    usable = None not in everything and len(set(everything)) == len(everything) == len(groups)
    return [str(name) for name in everything] if usable else None


def _untold(settings: list[FlatConfig], unstated: list[FlatConfig], told: str) -> list[str]:
    """Names what differs between series besides their methods, if their labels do not."""
    differing = varying(settings)
    keys = [
        key
        for key in differing
        if not _OF_THE_METHOD.fullmatch(key) and not any(f"{part}=" in told for part in key.split("."))
        if not (key.startswith("target.") and "target" in differing)
    ]
    changed = {key.partition(".")[0] for key in differing} | {"draft"}
    keys += [key for key in varying(unstated) if key.split()[-1].partition(".")[0] not in changed]
    listed = ", ".join(keys[:4]) + " and more" * (len(keys) > 4)
    return [f"The series also differ in {listed}."] if keys else []
