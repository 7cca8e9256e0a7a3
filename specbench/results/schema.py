"""What readers rely on in a run's files. Keys that are not listed here may hold anything."""

import dataclasses
import sys
from typing import Any

# A shape is a type, a set of allowed values, a dict of fields, a one-item list, or one of the classes below.
Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Maybe:
    """Null or absent, or else this shape."""

    shape: Any


@dataclasses.dataclass(frozen=True)
class ByName:
    """An object with any keys, whose values have this shape."""

    shape: Any


class Interval:
    """Two numbers."""


_TOTALS: Fields = {
    **dict.fromkeys(("requests", "rounds", "tokens", "drafted", "accepted"), int),
    **dict.fromkeys(("tokens_per_round", "acceptance_rate", "speedup"), Maybe(float)),
    **dict.fromkeys(("tokens_per_round_ci", "speedup_ci"), Maybe(Interval)),
}
_PROVENANCE: Fields = {
    **dict.fromkeys(("versions", "device", "target", "draft", "workload", "choices"), Maybe(dict)),
    "input_sha256": Maybe(dict),
}
SUMMARY: Fields = {
    **_TOTALS,
    "method": str,
    "lossy": bool,
    "is_model": Maybe(bool),
    **dict.fromkeys(("decode_s", "decode_tokens_per_s", "predicted_speedup"), Maybe(float)),
    "predicted_speedup_ci": Maybe(Interval),
    **dict.fromkeys(("skipped", "truncated", "retokenized"), Maybe(int)),
    "acceptance_by_position": [float],
    **dict.fromkeys(("drafted_by_position", "accepted_by_position"), Maybe([int])),
    **dict.fromkeys(("by_category", "by_task"), Maybe(ByName(_TOTALS))),
    "baseline": Maybe({"equal_outputs": Maybe(int), "decode_tokens_per_s": Maybe(float)}),
    "cost": Maybe(dict),
    "provenance": _PROVENANCE,
}
AUDIT: Fields = {
    "verdict": {"lossless", "biased", "inconclusive"},
    "subject": str,
    "lossy": bool,
    "p_value": float,
    **dict.fromkeys(("exact_tv", "detectable_tv"), Maybe(float)),
    "explanation": Maybe(str),
    "provenance": _PROVENANCE,
}
CONFIG: Fields = {
    "task": str,
    **dict.fromkeys(("target", "draft", "proposer", "verifier", "length"), {"_target_": str}),  # noqa: RUF024
    "sampling": dict,
    "workload": dict,
    "draft_len": Maybe(int),
    "batch_size": int,
    "seed": int,
}
REQUEST: Fields = {
    "category": Maybe(str),
    "turn": Maybe(int),
    "repeat": Maybe(int),
    "prompt_ids": list,
    "response_ids": list,
}
_ROUND: Fields = {
    "accepted": [str],
    "token": Maybe(str),
    "kind": Maybe({"correction", "extra"}),
    "rejected": [str],
}
SAMPLE: Fields = {"prompt": str, "rounds": [_ROUND], "rounds_left_out": Maybe(int)}
STEP_COLUMNS = ("request", "round", "drafted", "depth", "accepted", "emitted")


def check(value: Any, shape: Any, where: str = "") -> None:
    """Raises a `ValueError` that names the first key at fault."""
    if isinstance(shape, Maybe):
        if value is not None:
            check(value, shape.shape, where)
    elif isinstance(shape, dict | ByName):
        check(value, dict, where)
        fields = shape if isinstance(shape, dict) else dict.fromkeys(value, shape.shape)
        for key, inner in fields.items():
            check(value.get(key), inner, f"{where}.{key}" if where else key)
    elif isinstance(shape, list):
        check(value, list, where)
        for item in value:
            check(item, shape[0], where)
    elif not _fits(value, shape):
        raise ValueError(f"{where or 'the content'} is {'missing' if value is None else repr(value)[:40]}")


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if shape is Interval:
        return isinstance(value, list) and len(value) == 2 and all(_fits(end, float) for end in value)
    if shape is int:
        return type(value) is int and value >= 0
    if shape is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    return isinstance(value, shape)
