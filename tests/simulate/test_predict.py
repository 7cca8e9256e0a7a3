import json
import math
from typing import ClassVar

import numpy as np
import pytest

from specbench.cost import theory
from specbench.cost.drafting import ran_network
from specbench.cost.source import ratio_cost
from specbench.proposers.cascade import Cascade
from specbench.proposers.draft_model import DraftModel
from specbench.proposers.prompt_lookup import PromptLookup
from specbench.run import run_decode
from specbench.simulate.fixed_batch import bill, seat
from specbench.simulate.predict import predict_speedup
from specbench.simulate.rounds import Rounds
from specbench.targets.trace import Trace
from tests.command import run_cli
from tests.cost.helpers import PROFILE, copying, in_batches_of, looked_up, three_whole_drafts
from tests.mocks import cycle


class Eager(Trace):
    """Scheduled as a model is."""

    is_model: ClassVar[bool] = True


def test_a_replay_is_seated_as_a_model_run_is():
    lazy = looked_up(copying(40))
    eager = run_decode(Eager(512), copying(40), PromptLookup(), draft_len=6, batch_size=16)
    assert not np.array_equal(lazy.steps["batch_step"], eager.steps["batch_step"])
    assert np.array_equal(seat(Rounds.of(lazy), 16), eager.steps["batch_step"])
    result = predict_speedup(in_batches_of(lazy, 6), PROFILE)
    assert math.prod(result["predicted_factors"].values()) == pytest.approx(
        result["predicted_speedup_with_prefill"]
    )
    assert result["predicted_factors"]["acceptance"] == pytest.approx(lazy.summary["tokens_per_round"])
    low, high = result["predicted_speedup_ci"]
    assert low < result["predicted_speedup"] < high


def test_the_widest_row_sets_a_pass_and_a_later_turn_keeps_its_row():
    columns = [10, 10, 10], [False, True, False], [1, 2, 1], [0, 1, 0, 3], [1, 2, 1, 4], [0, 1, 0, 3], [1] * 4
    rounds = Rounds(PromptLookup(), 3, *map(np.array, columns))
    assert seat(rounds, 2).tolist() == [0, 1, 2, 0]
    paid = bill(PROFILE, rounds, 9)  # two conversations fill two rows
    assert paid.target_s == pytest.approx(0.081 + 0.061 + 0.050) and paid.occupancy == pytest.approx(4 / 6)
    assert bill(PROFILE, rounds, 2, kept_full=True).decode_s == pytest.approx(2 * 0.081)


def test_a_draft_model_pays_for_catching_up_and_for_each_later_level():
    run = three_whole_drafts()
    result = predict_speedup(run, PROFILE)
    # Three rounds. The drafter is one token behind in the first, and two after a whole draft is accepted.
    assert result["predicted_decode_s"] == pytest.approx(3 * 0.056 + (0.010 + 2 * 0.012) + 3 * 2 * 0.010)
    assert result["predicted_plain_decode_s"] == pytest.approx(12 * 0.040)
    assert result["predicted_prefill_s"] == pytest.approx(0.2 + 0.05)
    assert predict_speedup(run, ratio_cost(0.25))["predicted_speedup"] == pytest.approx(
        theory.speedup(1, 3, 0.25)
    )


def test_a_cascade_pays_for_levels_only_where_its_model_may_have_drafted():
    parts, source = (PromptLookup(), DraftModel(cycle(3))), np.array([0, 1, -1])
    assert ran_network(Cascade(*parts), 4, source).tolist() == [False, True, False]
    assert ran_network(Cascade(*parts, "extend"), 4, source).all()


def test_closed_forms():
    assert (theory.operations(0.8, 5), theory.speedup(0.8, 5)) == pytest.approx((1.63, 3.69), abs=0.005)
    assert theory.tokens_per_round([0.9, 0.5], 3) == pytest.approx(1 + 0.9 + 0.45 + 0.225)
    assert theory.tokens_per_round(1, 4) == 5 and theory.operations(0, 1, c=0.5) == 2.5
    assert [theory.best_draft_len(0.8, 0.05), theory.best_draft_len(0.3, 0.3)] == [8, 0]


def test_the_mock_pair_accepts_at_its_rate_by_position(tmp_path):
    """Over 25,000 rounds, each bound is 4.5 deviations or more: a false alarm under 1e-4."""
    pair = ["target=coin", "proposer=draft_model", "draft=alpha", "draft.alpha=[0.9,0.3,0.6]"]
    sizes = ["draft_len=3", "batch_size=16", "max_new_tokens=4096"]
    result = run_cli(*pair, *sizes, "cost.c=0.1", f"output_dir={tmp_path}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["acceptance_by_position"] == pytest.approx([0.9, 0.27, 0.162], abs=0.013)
    steady = summary["predicted_speedup"] / summary["predicted_factors"]["idle_rows"]
    assert steady == pytest.approx(theory.speedup([0.9, 0.3, 0.6], 3, 0.1), rel=0.012)
    assert steady != pytest.approx(theory.speedup(0.9, 3, 0.1), rel=0.012)
    assert "Predicted speedup" in result.out and "idle batch slots" in result.out
    assert "would change the rate" in run_cli(*pair, "sampling.temperature=0").err
    assert "target=coin" in run_cli(*pair[1:]).err
