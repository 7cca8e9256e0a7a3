"""The fitted cost model against published measurements, and how its constants are chosen and overridden."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from benchmarks.engines.settings import series_of
from specbench import Drafting, InputError, PromptLookup, roofline_cost
from specbench.cli.cost_source import load_cost
from specbench.config import CONF_DIR, read_yaml
from specbench.cost.device import Kernel, Kernels
from specbench.cost.engine import Engine
from specbench.cost.presets import device_presets
from specbench.cost.roofline import Step
from specbench.cost.round import RoundCost, Work
from specbench.cost.source import predicted_range
from specbench.migration import migrate
from specbench.simulate.fixed_batch import bill
from specbench.simulate.rounds import Rounds
from specbench.targets.alpha import Acceptance
from tests.cost.helpers import LLAMA_7B, PROFILE
from tests.cost.test_drafting import Declaring

ROOT = CONF_DIR.parent
# These published models have a named shape, so they are priced with no download.
SHAPES = {"Qwen3-32B": "qwen3-32b", "Llama-3.1-70B": "llama-3-70b", "gpt-oss-120b": "gpt-oss-120b"}
PLAIN = Step(rows=1, tokens=1, context=500)


def preset(name="h100", model="qwen3-8b", **keys):
    cost = read_yaml(CONF_DIR / "cost/none.yaml") | device_presets().get(name, {}) | {"model": model} | keys
    cost.pop("defaults", None)
    return load_cost({"cost": cost, "target": {}, "draft": {}})


@pytest.fixture(scope="module")
def published():
    return pd.read_csv(ROOT / "results/published/engine_settings.csv").fillna({"drafter": ""})


@pytest.fixture(scope="module")
def priced(published):
    table = published[published.model.isin(SHAPES) | published.model.str.islower()].reset_index()
    table = table.assign(checkpoint=table.model.replace(SHAPES), now=np.nan, error=np.nan)
    for each in series_of(table):
        table.loc[each.index, "now"] = np.divide(*each.times(each.cost))
        table.loc[each.index, "error"] = each.cost.error
    return table.assign(off=(table.now / table.measured - 1).abs())


def test_the_published_predictions_are_today_s(priced):
    assert len(priced) > 130 and priced.now.to_numpy() == pytest.approx(priced.predicted, rel=0.01)


def test_plain_steps_are_within_their_errors(priced):
    assert priced[priced.kind == "step"].off.median() < 0.04
    assert priced[priced.kind == "served"].off.median() < 0.15


def test_speedups_are_within_their_errors_and_on_the_right_side_of_one(priced):
    rows = priced[priced.kind == "speedup"]
    assert rows.off.median() < 0.04 and rows.off.max() < 0.25
    assert (rows.now[rows.measured > 1.05] > 1).all() and (rows.now[rows.measured < 0.95] < 1).all()
    ends = np.array([predicted_range(row.now, None, row.error) for row in rows.itertuples()])
    assert rows.measured.between(*ends.T).mean() > 0.9


@pytest.mark.parametrize(
    "kind, left_out, median",
    [("step", "model", 0.04), ("speedup", "task", 0.08), ("speedup", "drafter", 0.08)],
)
def test_the_held_out_errors_that_the_fit_wrote(published, kind, left_out, median):
    rows = published[published.kind == kind]
    assert (rows[f"without_{left_out}"] / rows.measured - 1).abs().median() < median


@pytest.mark.parametrize("name", device_presets())
def test_no_engine_beats_the_bound(name):
    tokens = np.array([1, 8, 512, 8192])
    steps = Step(tokens, tokens, 500), Step(chunks=1, prompt_tokens=tokens, prompt_context=tokens / 2)
    bound, real = preset(name, engine="ideal"), preset(name)
    assert all((bound.target.step_s(step) < real.target.step_s(step)).all() for step in steps)
    assert "bound" in bound.label and "vllm" in real.label and bound.lookup_s == 0 < real.lookup_s


def test_a_prompt_s_chunk_costs_less_beside_decoding_requests_than_alone():
    step_s, chunk = preset().target.step_s, {"chunks": 1, "prompt_tokens": 2048, "prompt_context": 1024}
    decoding, alone, mixed = step_s(Step(8, 8, 500)), step_s(Step(**chunk)), step_s(Step(8, 8, 500, **chunk))
    assert alone < mixed < alone + decoding / 2
    assert step_s(Step(**chunk | {"prompt_context": 30_000})) > 1.5 * alone


@pytest.mark.parametrize("cost, pads", [(preset(), False), (PROFILE, True)], ids=["engine", "our loop"])
def test_only_our_own_loop_pays_for_the_widest_draft_and_for_idle_slots(cost, pads):
    def seconds(*drafted):
        drafted, ones = np.array(drafted), np.ones(len(drafted), int)
        work = Work(drafted, drafted, ones, 200 * ones)
        return sum(RoundCost(cost, PromptLookup(), 4).price(work, 0 * ones, 4, 256)).item()

    assert (seconds(4, 0, 0, 0) == seconds(4, 4, 4, 4)) == (seconds(4) == seconds(4, 4, 4, 4)) == pads
    assert (seconds(4, 0, 0, 0) == seconds(1, 1, 1, 1)) != pads


def assumed_rounds(requests, prompt, answer, length):
    """Drafts 3 tokens a round, at the one rate that gives this acceptance length."""
    rate, random = Acceptance(length=length).at(3).rates[0], np.random.default_rng(0)
    ends = np.minimum(random.geometric(1 - rate, (requests, answer)), 4).cumsum(1).clip(max=answer)
    emitted = np.diff(ends, prepend=0)
    counts, emitted = (emitted > 0).sum(1), emitted[emitted > 0]
    drafted, proposer = np.full(len(emitted), 3), Declaring(declares=Drafting((1, 1, 1)))
    prompts, follows = np.full(requests, prompt), np.zeros(requests, bool)
    return Rounds(proposer, 3, prompts, follows, counts, drafted, emitted, drafted, np.roll(emitted, 1))


def test_an_engine_reads_the_prompts_of_one_step_in_one_pass():
    cost, rounds = preset(), assumed_rounds(64, 51, 10, 2).plain()
    apart = bill(cost, rounds, 1).prefill_s
    assert apart == pytest.approx(64 * cost.target.prefill_s(np.array(50)))
    assert bill(cost, rounds, 64).prefill_s < apart / 5


def test_prompts_that_refill_a_slot_join_the_running_pass():
    """Equal answers end together when decoded plainly, and apart when drafted, so more passes read a prompt.

    If each such pass were one of its own, the speedup would be 0.94. arXiv 2601.11580 measured 1.22.
    """
    cost, rounds = preset(model="llama-3-8b", draft_model="eagle3"), assumed_rounds(512, 94, 166, 2.38)
    ours, plain = bill(cost, rounds, 128), bill(cost, rounds.plain(), 128)
    speedup = (plain.decode_s + plain.prefill_s) / (ours.decode_s + ours.prefill_s)
    assert 1.05 < speedup < plain.decode_s / ours.decode_s


def test_a_narrow_product_is_faster_only_on_a_device_that_has_its_format():
    def gain(name):
        fp8 = LLAMA_7B | {"quantization_config": {"quant_method": "fp8"}}
        return np.divide(*(preset(name, model).target.prefill_s(np.array(4096)) for model in (LLAMA_7B, fp8)))

    assert gain("a100") < 1.05 < 1.15 < gain("h100")


def test_what_was_not_measured_borrows_constants_and_widens_the_range():
    h100, by_rates = preset(), roofline_cost("qwen3-8b", 3.3e12, 1e15)
    assert by_rates.target.device.kernels == h100.target.device.kernels and not h100.unmeasured
    assert preset("rtx5090").target.device.kernels == preset("rtx_pro_6000").target.device.kernels
    others = by_rates, preset("tpu_v6e"), preset(flops=5e14), preset(engine="trtllm"), preset(model="gpt2")
    assert all(each.error > h100.error and len(each.unmeasured) == 1 for each in others)


def test_an_unmeasured_engine_s_range_holds_the_errors_of_fits_that_never_saw_the_engine(published):
    speedups = published[published.kind == "speedup"]
    off = np.abs(np.log(speedups.without_device / speedups.measured))
    assert 0.88 <= np.mean(off <= preset(engine="trtllm").error) <= 0.92


def test_a_device_borrows_only_the_constants_that_it_lacks():
    card, lender = preset("rtx4090"), preset("rtx_pro_6000").target.device.kernels
    own = card.target.device.kernels
    assert own.matrix != lender.matrix and own.attention == lender.attention
    assert card.unmeasured == ("this device",)


def test_the_label_names_the_drafter():
    assert preset(draft_model="eagle3").label == "estimate for vllm: qwen3-8b on h100, draft_model=eagle3"


def test_a_given_value_wins():
    usual, kernels = preset().target, device_presets()["h100"]["kernels"]
    assert preset(lookup_s=0).lookup_s == 0
    assert preset(overhead_s=0.01).target.step_s(PLAIN) == pytest.approx(
        usual.step_s(PLAIN) - usual.engine.step_s + 0.01
    )
    assert preset(bandwidth=1e12).target.step_s(PLAIN) > 2 * usual.step_s(PLAIN)
    assert preset(kernels=kernels | {"hop_s": 1.0}).target.device.kernels.hop_s == 1
    assert preset(kernels="a100").target.device.kernels == preset("a100").target.device.kernels


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"engine": "tgi"}, "cost.engine.*vllm, sglang, trtllm, ideal"),
        ({"kernels": "tpu_v5e"}, "cost.kernels.*h100"),
        ({"kernels": {"hop_s": 1}}, "needs exactly the keys"),
        ({"kernels": device_presets()["h100"]["kernels"] | {"link_share": 0}}, "cost.kernels.link_share"),
        ({"kernels": "a100", "engine": "ideal"}, "cost.kernels would be ignored"),
        ({"formats": "fp8"}, "give a list"),
        ({"formats": ["int3"]}, "cost.formats"),
    ],
)
def test_a_bad_constant_is_refused_by_its_key(keys, message):
    with pytest.raises(InputError, match=message):
        preset(**keys)


def test_a_stored_config_is_still_priced_at_the_peaks():
    stored = read_yaml(ROOT / "tests/fixtures/traffic_v1/config.yaml")
    assert load_cost(migrate(stored)).is_bound


def test_the_manual_explains_every_constant():
    page = (ROOT / "docs/reference/cost-models.md").read_text()
    names = [field.name for record in (Kernel, Kernels, Engine) for field in dataclasses.fields(record)]
    assert [name for name in names if f"`{name}`" not in page] == []
