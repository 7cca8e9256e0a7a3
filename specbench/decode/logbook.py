"""Gathers each scan's records by request, and hands over those of finished requests for safe keeping."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped

from specbench.decode.batch import Clock
from specbench.decode.requests import Tokens
from specbench.decode.round import Record

Steps = dict[str, np.ndarray]
Lines = Int[np.ndarray, " rows"]  # which request sits in each row, or -1
_RECORDED = ("drafted", "accepted", "emitted", "expected_accepted", "source", "depth")
_COLUMNS = ("request", *_RECORDED, "batch_step")
_PHASES = ("prefill_s", "decode_s")


@dataclasses.dataclass(frozen=True, eq=False)
class Details:
    decode_s: Float[np.ndarray, " requests"]  # each pass's time is split evenly among the rows at work
    rejected: dict[int, list[list[int]]]  # for the sampled requests: each round's rejected tokens
    resumed: int  # requests that an earlier process had finished


class Logbook:
    def __init__(self, requests: int, sampled: Collection[int]) -> None:
        self.clock, self.passes, self.resumed = Clock(), 0, 0
        self.responses: dict[int, Tokens] = {}
        self._seconds = {phase: np.zeros(requests) for phase in _PHASES}
        self._charged = dict.fromkeys(_PHASES, 0.0)
        self._rejected: dict[int, list[list[int]]] = {line: [] for line in sorted(sampled)}
        empty = {name: np.zeros(0, np.float32 if "expected" in name else np.int32) for name in _COLUMNS}
        self._exported: list[Steps] = []
        self._recent: list[Steps] = [empty]
        self.unexported: list[int] = []  # finished requests

    def add(self, records: Record, lines: Lines) -> None:
        played = np.asarray(records.emitted) > 0
        steps, rows = np.nonzero(played)
        self._recent.append(
            {"request": lines[rows].astype(np.int32), "batch_step": (self.passes + steps).astype(np.int32)}
            | {name: getattr(records, name)[played] for name in _RECORDED}
        )
        at_work = played.sum(axis=1)
        self.passes += int(np.count_nonzero(at_work))
        self.charge("decode_s", lines, np.bincount(rows, 1 / at_work[steps], len(lines)))
        for line, rounds in self._rejected.items():
            for row in np.flatnonzero(lines == line).tolist():
                rounds += (_rejected_branch(records, step, row) for step in steps[rows == row].tolist())

    def charge(self, phase: str, lines: Lines, shares: Shaped[np.ndarray, " rows"]) -> None:
        """Splits among the rows the time that the phase has taken since it was last charged."""
        now, paying = getattr(self.clock, phase), shares > 0
        self._seconds[phase][lines[paying]] += (now - self._charged[phase]) * shares[paying] / shares.sum()
        self._charged[phase] = now

    def finish(self, line: int, response: Tokens) -> None:
        if line not in self.responses:
            self.responses[line] = response
            self.unexported.append(line)

    def table(self) -> Steps:
        """Sorted by request, then round. `source` indexes the proposer's sources, and is -1 for none."""
        columns = _joined(self._exported + self._recent)
        order = np.argsort(columns["request"], kind="stable")
        request = columns.pop("request")[order]
        rounds = (np.arange(len(request)) - np.searchsorted(request, request)).astype(np.int32)
        return {"request": request, "round": rounds} | {name: columns[name][order] for name in columns}

    def details(self) -> Details:
        return Details(self._seconds["decode_s"], self._rejected, self.resumed)

    def export(self) -> dict[str, np.ndarray]:
        """All that is known of the requests that have finished since the last export, as flat arrays."""
        lines, self.unexported = np.array(self.unexported, np.int64), []
        recent = _joined(self._recent)
        finished = np.isin(recent["request"], lines)
        self._exported.append({name: column[finished] for name, column in recent.items()})
        self._recent = [{name: column[~finished] for name, column in recent.items()}]
        responses = [self.responses[line] for line in lines.tolist()]
        rejected = [
            (line, number, token)
            for line in self._rejected.keys() & lines.tolist()
            for number, tokens in enumerate(self._rejected[line])
            for token in tokens
        ]
        return {
            "lines": lines,
            "lengths": np.array([len(response) for response in responses]),
            "responses": np.concatenate(responses),
            "rejected": np.array(rejected, np.int64).reshape(-1, 3),
            **{phase: self._seconds[phase][lines] for phase in _PHASES},
            **self._exported[-1],
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Takes back an export. The time spent on requests that never finished is left out."""
        lines, steps = saved["lines"], {name: saved[name] for name in _COLUMNS}
        if self.responses.keys() & lines.tolist():
            raise ValueError("it holds a request twice")
        responses = np.split(saved["responses"], saved["lengths"].cumsum()[:-1])
        self.responses |= dict(zip(lines.tolist(), responses, strict=True))
        self.resumed += len(lines)
        self._exported.append(steps)
        self.passes = max(self.passes, int(steps["batch_step"].max(initial=-1)) + 1)
        for phase in _PHASES:
            self._seconds[phase][lines] = saved[phase]
            self._charged[phase] += float(saved[phase].sum())
            setattr(self.clock, phase, self._charged[phase])
        rejected = collections.defaultdict(list)
        for line, number, token in saved["rejected"].tolist():
            rejected[line, number].append(token)
        for line in self._rejected.keys() & lines.tolist():
            rounds = np.count_nonzero(steps["request"] == line)
            self._rejected[line] = [rejected[line, number] for number in range(rounds)]


def _joined(parts: Sequence[Steps]) -> Steps:
    return {name: np.concatenate([part[name] for part in parts]) for name in _COLUMNS}


def _rejected_branch(records: Record, step: int, row: int) -> list[int]:
    """What was drafted below the node where the round ended: in a tree, each node's first child."""
    if records.tokens is None or records.parents is None or records.end is None:
        return []
    node, branch = int(records.end[step, row]), []
    for index in range(records.drafted[step, row]):
        if records.parents[step, row, index] == node:
            branch.append(int(records.tokens[step, row, index]))
            node = index + 1
    return branch
