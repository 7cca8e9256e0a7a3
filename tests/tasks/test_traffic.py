import json
import shutil
from pathlib import Path

import pytest

from specbench import load_results, traffic_table
from specbench.report.kinds.traffic import KIND
from specbench.report.load import search
from tests.command import run_cli
from tests.cost.helpers import PROFILE_V1, copying, write_trace
from tests.report.figures.helpers import legend

STORED = Path(__file__).parents[1] / "fixtures" / "traffic_v1"


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / "logs.jsonl", copying(8))


def test_a_stored_simulation_runs_again_to_the_same_figures_with_its_report():
    result = run_cli(f"--config-path={STORED}", "output_dir=again")
    assert result.status == 0, result.err
    stored, again = (json.loads((each / "traffic.json").read_text()) for each in (STORED, Path("again")))
    assert stored.keys() <= again.keys() and [row["method"] for row in again["rows"]][::2] == ["plain"] * 2
    for old, new in zip(stored["rows"], again["rows"], strict=True):
        assert old.keys() <= new.keys() and all("predicted" in key for key in new.keys() - {"rate", "method"})
        assert new["predicted_mean_latency_s"] == pytest.approx(old["predicted_mean_latency_s"], rel=0.1)
    assert "cannot be sustained" in result.out and "The server sustains" in result.out
    assert Path("again/report-latency_by_rate.png").exists()


def test_a_report_shows_a_stored_simulation_and_names_a_damaged_one():
    for name in ("whole", "damaged"):
        shutil.copytree(STORED, f"runs/{name}")
    Path("runs/damaged/traffic.json").write_text('{"format_version": 1}')
    assert run_cli("task=report", "report.runs=runs").status == 0
    page = Path("runs/report.html").read_text()
    assert "1 traffic simulation." in page and "The server sustains" in page and "priced as free" in page
    assert "traffic.json is damaged (method is missing)" in page and "Latency by rate" in page


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([], "cost.profile=FILE"),
        (["cost.c=0", "traffic.rates=[1,0]"], "traffic.rates is 0"),
        (["cost.c=0", "traffic.rates=[]"], "traffic.rates is []"),
        (["cost.c=0", "traffic.max_batch=0"], "traffic.max_batch"),
        (["cost.c=0", "batch_size=8"], "set traffic.max_batch"),
        (["cost.c=0", "length=cost", "traffic.draft_len_by_batch=[[1,4,2]]"], "keep one"),
        (["cost.c=0", "traffic.draft_len_by_batch=[1,4,2]"], "such as [[1,16,4]"),
        (["cost.c=0", "traffic.draft_len_by_batch=[[1,4,2],[4,8,1]]"], "no two overlap"),
        (["cost.c=0", "traffic.concurrency=4", "traffic.rates=1"], "keep one"),
        (["cost.c=0", "traffic.token_budget=512"], "reads prompts whole"),
        (["cost.c=0", "traffic.arrivals=log", "workload.path=timed.jsonl"], "are seconds"),
        (["cost=h100", "cost.model=llama-3-8b", "traffic.arrivals=log"], "no row has a time"),
        (["cost=h100", "cost.model=llama-3-70b"], "weights do not fit"),
        ([f"cost.profile={PROFILE_V1}", "traffic.max_batch=64"], "too far outside"),
    ],
)
def test_bad_input_stops_before_any_work(overrides, message):
    Path("timed.jsonl").write_text('{"prompt_ids": [1], "response_ids": [2], "timestamp": 1700000000}')
    result = run_cli("task=traffic", "workload.path=logs.jsonl", *overrides, "output_dir=run")
    assert result.status == 1 and message in result.err and not Path("run").exists()


def test_a_load_test_with_a_table_of_lengths_plays_each_length_as_a_fixed_one_would():
    def served(name, *keys):
        common = "task=traffic", "workload.path=logs.jsonl", "cost=h100", "cost.model=llama-3-8b"
        sizes = "traffic.concurrency=[1,8]", "traffic.max_batch=8", "traffic.requests=200"
        result = run_cli(*common, *sizes, *keys, f"output_dir={name}")
        assert result.status == 0, result.err
        rows = json.loads(Path(name, "traffic.json").read_text())["rows"]
        return [row["predicted_mean_latency_s"] for row in rows], result.out

    by_table, out = served(
        "table", "traffic.draft_len_by_batch=[[1,1,4],[2,8,1]]", "traffic.target_tpot_ms=9"
    )
    by_cost, fixed = served("cost", "length=cost", "draft_len=4")[0], served("fixed", "draft_len=1")[0]
    assert by_table[3] == pytest.approx(fixed[3], 0.01) and by_table[1] < 0.8 * fixed[1]
    assert by_cost[1] == pytest.approx(by_table[1], 0.01) and by_cost[3] < 0.8 * fixed[3]
    assert all(words in out for words in ("4 at batch 1 to 1", "p99 TPOT within 9 ms", "concurrency of 1, 8"))
    assert Path("table/report-latency_by_concurrency.png").exists()


@pytest.mark.slow
def test_a_sweep_at_the_log_s_own_times_gets_one_report():
    rows = [
        json.loads(line) | {"timestamp": 1.7e9 + 2 * n}
        for n, line in enumerate(Path("logs.jsonl").read_text().splitlines())
    ]
    Path("logs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = ["cost=h100", "cost.model=llama-3-8b", "traffic.arrivals=log", "traffic.max_batch=4", "seed=0,1"]
    result = run_cli("-m", "task=traffic", "workload.path=logs.jsonl", *keys, "output_dir=runs")
    assert result.status == 0 and "2 traffic simulations" in Path("runs/report.html").read_text()
    saved = json.loads(next(Path("runs").glob("*/traffic.json")).read_text())
    assert [row["rate"] for row in saved["rows"]] == [0.5, 0.5] and saved["requests"] == 8
    assert "8 requests arrive in 14 seconds, or 0.5 a second" in Path("runs/report.html").read_text()


@pytest.mark.slow
def test_a_sweep_loads_and_ends_with_a_table_of_its_settings(without_figures):
    keys = ["cost=h100", "cost.model=llama-3-8b", "traffic.requests=100", "traffic.max_batch=4"]
    keys += ["traffic.concurrency=[1,2,3,4,8]", "traffic.target_tpot_ms=50", "draft_len=4,1"]
    result = run_cli("-m", "task=traffic", "workload.path=logs.jsonl", *keys, "output_dir=runs")
    runs, labels = load_results("runs"), ["prompt_lookup, draft_len=1", "prompt_lookup, draft_len=4"]
    assert result.status == 0 and [*runs["label"]] == labels and [*runs["target"]] == ["trace"] * 2
    ending = result.out[result.out.rindex("Plain capacity") :]
    assert all(label in ending for label in labels) and Path("runs/report-traffic_comparison.csv").exists()
    table = traffic_table(runs)
    assert [name[-1] for name in table if name.startswith("Speedup") and "_" not in name] == [*"1248"]
    for row, folder in zip(table.to_dict("records"), runs["path"], strict=True):
        saved = json.loads(Path(folder, "traffic.json").read_text())
        assert row["predicted_capacity"] == saved["predicted_capacity"] > row["predicted_plain_capacity"]
        assert row["predicted_rate"] == saved["target"]["predicted_rate"]
        assert row["Speedup at concurrency 8"] == saved["rows"][-1]["predicted_latency_speedup"]


def test_a_stored_simulation_loads_beside_a_decode():
    shutil.copytree(STORED, "runs/served")
    shutil.copytree(STORED.parent / "runs_v1/decode", "runs/decoded")
    runs = load_results("runs")
    assert [*runs["task"]] == ["decode", "traffic"] and runs["label"][1] == "traffic of prompt_lookup"
    (row,), saved = traffic_table(runs).to_dict("records"), json.loads((STORED / "traffic.json").read_text())
    assert row["predicted_capacity"] == saved["predicted_capacity"] and traffic_table(runs[:1]).empty


def test_the_table_has_no_caveat_about_a_rate_beyond_it_and_the_legend_has_its_label():
    runs = load_results(STORED)
    assert "A rate of 1e+03" in str(traffic_table(runs)["caveats"][0])
    lighter = runs.assign(rows=[[row for row in runs["rows"][0] if row["rate"] < 1000]])
    (kept,) = traffic_table(lighter)["caveats"]
    assert kept and kept == [each for each in runs["caveats"][0] if not each.startswith("A rate of 1e+03")]
    ((_, figure),) = KIND.section.figures(search(STORED))
    assert f"{runs['label'][0]}, mean" in legend(figure.axes[0])


def test_answers_seen_before_are_left_out_and_their_gain_stands_beside_the_headline():
    write_trace(Path("logs.jsonl"), copying(8) * 2)
    keys = "task=traffic", "workload.path=logs.jsonl", "cost.c=0.1", "proposer=ngram_cache"
    keys += (
        "proposer.memory=new.ngrams",
        "traffic.requests=200",
        "traffic.max_batch=4",
        "traffic.rates=[0.01]",
    )
    outs = [run_cli(*keys, f"leaks={each}", f"output_dir={each}").out for each in ("refuse", "allow")]
    counted, allowed = (json.loads(Path(each, "traffic.json").read_text()) for each in ("refuse", "allow"))
    assert counted["seen_share"] == allowed["seen_share"] > 0 and allowed["with_seen"] is None
    assert counted["with_seen"].items() <= allowed.items()
    assert counted["predicted_capacity"] < allowed["predicted_capacity"]
    assert all(
        "With answers seen before" in text for text in (outs[0], Path("refuse/report.html").read_text())
    )


def test_rows_known_only_by_their_lengths_serve_no_drafter_that_needs_text():
    Path("lengths.csv").write_text("prompt_tokens,output_tokens\n30,12\n50,20.0\n")
    keys = "task=traffic", "workload.path=lengths.csv", "cost.c=0.1", "traffic.max_batch=2", "output_dir=run"
    result = run_cli(*keys)
    assert result.status == 1 and "line 2 is known only by its lengths" in result.err
    Path("lengths.csv").write_text("prompt_tokens,output_tokens\n30,-1\n")
    assert "`output_tokens`" in run_cli(*keys, "proposer=none").err and not Path("run").exists()


@pytest.mark.slow
def test_rows_known_only_by_their_lengths_serve_plain_decoding_and_assumed_acceptance():
    Path("lengths.csv").write_text("prompt_tokens,output_tokens\n30,13\n50,21\n")
    keys = "task=traffic", "workload.path=lengths.csv", "cost.c=0.1", "traffic.concurrency=1"
    assumed = "proposer=draft_model", "draft=alpha", "draft.alpha=1", "draft_len=3"
    for name, own, passes in (("plain", ["proposer=none"], 18), ("assumed", assumed, 7.3)):
        result = run_cli(*keys, *own, "traffic.max_batch=2", "traffic.requests=50", f"output_dir={name}")
        assert result.status == 0, result.err
        plain, ours = json.loads(Path(name, "traffic.json").read_text())["rows"]
        assert plain["predicted_mean_latency_s"] == pytest.approx(18)  # one pass for the prompt
        assert ours["predicted_mean_latency_s"] == pytest.approx(passes, 0.1)
