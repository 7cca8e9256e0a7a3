"""Frames with chosen numbers, and what a figure shows of them."""

import pandas as pd
from matplotlib.collections import LineCollection


def decode(tokens=2.0, settings=None, **columns):
    """A row as `load_results` gives it: 100 rounds, each with a full chain accepted at a rate of 1/2."""
    draft_len = columns.get("draft_len", 2)
    accepted = [100 >> depth for depth in range(1, draft_len + 1)]
    row = {
        **{"task": "decode", "run": "r", "path": "/nowhere", "proposer": "draft_model", "draft": "markov"},
        **{"verifier": "rejection", "target": "hf", "length": "fixed", "lossy": False, "is_model": True},
        **{"draft_len": draft_len, "batch_size": 1, "seed": 0, "sampling.temperature": 1.0},
        **{"rounds": 100, "drafted": 100 * draft_len, "drafted_by_position": [100] * draft_len},
        **{"accepted_by_position": accepted, "acceptance_by_position": [n / 100 for n in accepted]},
        **{"tokens_per_round": tokens, "tokens_per_round_ci": [tokens - 0.125, tokens + 0.25]},
    }
    return row | columns | (settings or {})


def audit(exact_tv, settings=None, **columns):
    row = {"task": "audit", "run": f"audit {exact_tv}", "proposer": "draft_model", "verifier": "lenient"}
    return row | {"lossy": True, "is_model": False, "exact_tv": exact_tv} | columns | (settings or {})


def frame(*rows):
    return pd.DataFrame(rows)


def legend(ax):
    return [" ".join(text.get_text().split()) for text in ax.get_legend().get_texts()]


def note(ax):
    return " ".join(ax.get_legend().get_title().get_text().split())


def line(ax, label):
    (found,) = [each for each in ax.lines if each.get_label() == label]
    return found


def points(ax, label):
    return [tuple(point) for point in line(ax, label).get_xydata().tolist()]


def heights(ax, label):
    (bars,) = [each for each in ax.containers if each.get_label() == label]
    return [bar.get_height() for bar in bars]


def intervals(ax):
    bars = [each for each in ax.collections if isinstance(each, LineCollection)]
    return [tuple(segment[:, 1]) for each in bars for segment in each.get_segments()]


def ticks(ax):
    return [" ".join(label.get_text().split()) for label in ax.get_xticklabels()]
