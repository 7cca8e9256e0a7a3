"""A prediction's range includes the cost model's error, and no verdict goes beyond it."""

import dataclasses
import functools
import math

import pytest

from specbench.cost.profile import profile_cost
from specbench.cost.source import Flat, ratio_cost
from specbench.proposers.none import NoDraft
from specbench.proposers.prompt_lookup import PromptLookup
from specbench.report.figures.estimates import describe, estimate
from specbench.report.kinds.decode import show_summary
from specbench.report.kinds.tune import is_too_close
from specbench.run import plan_decode
from specbench.simulate.fixed_batch import bill
from specbench.simulate.predict import compared, predict_speedup
from specbench.simulate.rounds import Rounds
from specbench.simulate.traffic import TrafficSettings, predict_traffic
from specbench.simulate.tuning import Candidate, Tuner, verdict
from specbench.targets.trace import Trace
from tests.cost.helpers import PROFILE, PROFILE_V1, copying, in_batches_of, looked_up, misleading

EXACT = ratio_cost(0.05)


@pytest.fixture(scope="module")
def run():
    return looked_up(copying(16))


def test_the_range_is_the_interval_widened_by_the_error(run):
    exact = predict_speedup(run, EXACT)
    assert exact["predicted_speedup_range"] == pytest.approx(exact["predicted_speedup_ci"])
    found = predict_speedup(in_batches_of(run, 4), PROFILE)
    speedup = found["predicted_speedup"]
    for end, wide in zip(found["predicted_speedup_ci"], found["predicted_speedup_range"], strict=True):
        assert math.log(wide / speedup) ** 2 == pytest.approx(math.log(end / speedup) ** 2 + PROFILE.error**2)
    low, high = found["predicted_speedup_with_prefill_range"]
    assert PROFILE.error > 0 and low < found["predicted_speedup_with_prefill"] < high


def test_plain_decoding_is_not_in_doubt(run):
    plain = Rounds.of(run).plain()
    assert isinstance(plain.proposer, NoDraft)
    own = bill(PROFILE, plain, 1)
    assert compared(PROFILE, own, own, None)["predicted_speedup_range"] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("interval", "ends", "expected", "too_close"),
    [
        ([1.19, 1.21], [1.08, 1.33], "pays", False),
        ([1.04, 1.06], [0.95, 1.16], "undecided", True),
        ([1.03, 1.07], [0.95, 1.07], "undecided", True),
        ([0.95, 0.97], [0.87, 1.06], "undecided", True),
        ([0.8, 1.4], [0.79, 1.42], "undecided", False),
        (None, [1.08, 1.33], "undecided", False),
        ([0.84, 0.86], [0.77, 0.94], "no_gain", False),
        ([0.95, 0.97], [0.87, 1.01], "no_gain", False),
    ],
)
def test_a_verdict_follows_the_range(interval, ends, expected, too_close):
    speedup = math.sqrt(math.prod(interval or ends))
    leader = {
        "predicted_picking_speedup": speedup,
        "predicted_speedup": speedup,
        "predicted_speedup_ci": interval,
        "predicted_speedup_range": ends,
    }
    assert verdict([leader]) == expected
    assert is_too_close({"verdict": expected, "ranked": [leader]}) == too_close


def test_the_tuner_s_range_ends_at_the_acceptance_length():
    """Drafts that are free and always wrong cannot gain, whatever the cost model's error."""
    doubtful = dataclasses.replace(ratio_cost(1e-6), error=0.2)
    tuner = Tuner(functools.partial(plan_decode, Trace(512), misleading(16)), doubtful, 0)
    judged = tuner.judge(*tuner.trials(Candidate((), PromptLookup()), [6], [1]))
    assert judged["predicted_speedup_range"] == pytest.approx([math.exp(-0.2), 1], abs=0.01)
    assert verdict([judged]) == "no_gain"


def test_a_latency_s_range_reaches_that_of_a_slower_server(run):
    def rows(cost, rates):
        settings = TrafficSettings(rates, max_batch=1, requests=200)
        return predict_traffic("ours", Rounds.of(run), run.generations, cost, settings, seed=0)["rows"]

    busy = 1 / (Rounds.of(run).tokens.mean() + 1)  # This many requests a second would leave no idle time.
    doubtful = dataclasses.replace(EXACT, error=0.1, time_error=math.log(1.25))
    plain, ours, nearly_full, _ = rows(doubtful, [0.6 * busy, 0.9 * busy])
    (slower, _) = rows(dataclasses.replace(EXACT, target=Flat(1.25)), 0.6 * busy)
    latency, high = plain["predicted_mean_latency_s"], plain["predicted_mean_latency_s_range"][1]
    reaches = (slower["predicted_mean_latency_s"], plain["predicted_mean_latency_s_ci"][1])
    assert math.log(high / latency) == pytest.approx(math.hypot(*(math.log(n / latency) for n in reaches)))
    assert reaches[0] > 1.4 * latency  # The queue magnifies the error.
    assert nearly_full["predicted_mean_latency_s_range"][1] is None
    (low, high), noise = ours["predicted_latency_speedup_range"], ours["predicted_latency_speedup_ci"]
    assert low < noise[0] < noise[1] < high


def test_a_time_with_speculation_is_no_surer_than_the_speedup(run):
    """A calibration with speculation off knows plain steps well, and speculative ones no better for it."""
    calibrated = dataclasses.replace(EXACT, kind="roofline", error=0.2, time_error=0.01)
    settings = TrafficSettings(1e-4, max_batch=1, requests=200, target_latency_ms=500_000)
    found = predict_traffic("ours", Rounds.of(run), run.generations, calibrated, settings, seed=0)

    def reach(figures, key):
        return math.log(figures[key] / figures[f"{key}_range"][0])

    assert reach(found, "predicted_plain_capacity") == pytest.approx(0.01)
    assert reach(found, "predicted_capacity") == pytest.approx(0.2)
    assert reach(found["target"], "predicted_plain_rate") < 0.1 < reach(found["target"], "predicted_rate")
    plain, ours = (reach(row, "predicted_mean_latency_s") for row in found["rows"])
    assert plain < 0.1 and ours >= 0.2


def test_brackets_are_not_called_an_interval_when_there_is_none(run, capsys):
    for each, has_interval in ((run, True), (looked_up(copying(3)), False)):
        predicted = predict_speedup(in_batches_of(each, 1), PROFILE)
        show_summary(each.summary | {"method": "ours", "baseline": None, "by_task": None} | predicted)
        assert ("the 95% interval, widened" in capsys.readouterr().out) == has_interval
        (note,) = describe([estimate(predicted, "predicted_speedup")])
        assert ("95% intervals" in note) == has_interval


def test_a_lookup_is_not_free_under_a_profile(run):
    found = predict_speedup(in_batches_of(run, 1), profile_cost(PROFILE_V1))
    assert found["predicted_factors"]["drafting"] < 1
