"""No cross-request cache gains from a long answer that an earlier request gave."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from specbench import compare_runs
from specbench.decode.contracts import Proposer
from specbench.decode.copies import find_copies
from specbench.decode.draft import Draft
from specbench.decode.requests import Request
from specbench.proposers.blend import Blend
from specbench.run import run_decode
from specbench.targets.trace import Trace
from tests.command import run_cli
from tests.cost.helpers import write_trace

RANDOM = np.random.default_rng(0)
TEXT, OTHER, PROMPT = np.split(RANDOM.permutation(500)[:130], [60, 120])
ROWS = [Request(ids[:4], n, response_ids=ids[4:]) for n, ids in enumerate(np.arange(400).reshape(8, 50))]


class Followers(Proposer):
    """Drafts what last followed the last token, in any request, and declares no cache."""

    def init(self, setup, memory):
        return jnp.full(512, 511, jnp.int32)

    def propose(self, state, context):
        return Draft.of(state[context.tail(1)]), state

    def observe(self, state, outcome):
        pairs = outcome.history.tail(2)
        return state.at[jnp.where(outcome.emitted > 0, pairs[:, 0], 511)].set(pairs[:, 1])


def with_ids(rows, times):
    """Each copy has one prompt token changed, as a request id would."""
    return [
        dataclasses.replace(row, id=f"{row.id}/{n}", prompt_ids=np.r_[500 + n, row.prompt_ids[1:]])
        for n in range(times)
        for row in rows
    ]


def changed(ids, step):
    return np.where(np.arange(len(ids)) % step == 2, 501, ids)


@pytest.mark.parametrize(
    ("prompt", "answer", "paired"),
    [
        (PROMPT, TEXT, 60),
        (PROMPT, changed(TEXT, 7), 60),
        (PROMPT, np.r_[501, 502, TEXT[:30], 503, TEXT[30:]], 60),
        (PROMPT, TEXT[:25], 25),
        (PROMPT, TEXT[30:], 30),
        (PROMPT, np.r_[OTHER, TEXT], 60),
        (np.r_[TEXT[20:], PROMPT], TEXT, 20),
        (PROMPT, TEXT[:15], 0),
        (PROMPT, np.r_[TEXT[:25], OTHER], 0),
        (np.r_[TEXT, PROMPT], TEXT, 0),
        (np.r_[TEXT, PROMPT], changed(TEXT, 7), 0),
    ],
)
def test_which_tokens_are_a_copy(prompt, answer, paired):
    copies = list(find_copies([PROMPT, prompt], [TEXT, answer]))
    assert sum(len(copy.places) for copy in copies) == paired and len(copies) == bool(paired)


@pytest.mark.parametrize("chances", [[0.5, 0.5], [0.95, 0.05], [0.4, 0.3, 0.2, 0.1]])
def test_a_tiny_vocabulary_makes_no_copies(chances):
    answers = np.random.default_rng(0).choice(len(chances), (40, 128), p=chances)
    assert not list(find_copies(answers[:, :1], answers))


def test_a_real_trace_has_none(data_file):
    rows = [json.loads(line) for line in data_file("vicuna-7b-mt-bench.jsonl").read_text().splitlines()]
    assert not list(
        find_copies(*([np.array(row[key]) for row in rows] for key in ("prompt_ids", "response_ids")))
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_users_cache_gains_nothing_from_copies(batch_size):
    run, allowed = (
        run_decode(Trace(512), with_ids(ROWS, 3), Followers(), batch_size=batch_size, leaks=leaks)
        for leaks in ("refuse", "allow")
    )
    summary = run.summary
    assert (summary["tokens_per_round"], summary["seen_share"], summary["questions"]) == (1, 2 / 3, 8)
    assert summary["with_seen"]["tokens_per_round"] == allowed.summary["tokens_per_round"] > 1.4
    assert run.responses == allowed.responses and run.steps["recounted"].mean() == 2 / 3
    assert summary["decode_s"] == pytest.approx(3 * run.with_seen.details.decode_s[:8].sum())
    assert (
        "leaks=allow counts it" in summary["caveats"][0]
        and "With leaks=allow" in allowed.summary["caveats"][0]
    )


@pytest.mark.slow
def test_the_prediction_the_tuner_and_the_server_gain_nothing_either(tmp_path):
    keys = [
        "target=trace",
        f"workload.path={write_trace(tmp_path / 'log.jsonl', with_ids(ROWS, 3))}",
        "cost.c=0.1",
    ]
    method = f"proposer=none proposer._target_={__name__}.Followers"

    def result(name, *more):
        done = run_cli(*keys, *more, f"output_dir={tmp_path / name}")
        assert done.status == 0, done.err
        return json.loads((tmp_path / name / f"{name}.json").read_text()), done.out

    summary, shown = result("summary", *method.split(), "draft_len=4")
    assert summary["predicted_speedup"] <= 1 < summary["with_seen"]["predicted_speedup"]
    assert "with answers seen before (66.7%)" in shown
    assert compare_runs(tmp_path / "summary", tmp_path / "summary")["questions"].tolist() == [8]
    traffic, _ = result(
        "traffic",
        "task=traffic",
        *method.split(),
        "draft_len=4",
        "traffic.max_batch=1",
        "traffic.requests=50",
    )
    assert traffic["tokens_per_round"] == 1
    sizes = "tune.batch_sizes=[1]", "tune.draft_lens=[4]"
    tuning, _ = result("tuning", "task=tune", f"tune.settings=['{method}']", *sizes)
    assert tuning["by_batch_size"][0]["ranked"][0]["tokens_per_round"] == 1
    assert len({line % 8 for line in tuning["held_out_requests"]}) == 4  # copies stay in one half


@pytest.mark.slow
def test_twenty_real_answers_several_times_over(data_file):
    rows = [json.loads(line) for line in data_file("vicuna-7b-mt-bench.jsonl").read_text().splitlines()[::8]]
    rows = [
        Request(np.array(row["prompt_ids"]), row["id"], None, np.array(row["response_ids"][:64]))
        for row in rows
    ]
    runs = [run_decode(Trace(32000), with_ids(rows, n), Blend(), draft_len=4) for n in (1, 3)]
    once, thrice = (run.summary for run in runs)
    long = [len(row.response_ids) > 16 for row in rows]
    first, copies = (np.bincount(run.steps["request"]).reshape(-1, len(rows))[:, long] for run in runs)
    assert (copies == first).all()
    assert [once["tokens_per_round"], thrice["tokens_per_round"]] == pytest.approx([1.405, 1.411], abs=0.002)
    assert thrice["tokens_per_round_ci"] == pytest.approx(once["tokens_per_round_ci"], abs=0.01)
    assert (once["seen_share"], thrice["seen_share"]) == (0, 38 / 60)  # one answer is short
    assert thrice["with_seen"]["tokens_per_round"] == pytest.approx(2.573, abs=0.005)
