import csv

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from specbench import InputError, category_table, comparison_table, load_results, write_table
from specbench.report.tables import audit_table, show_comparison
from tests.results.saved_runs import MODEL, request, save_audit, save_run, totals

TIMED = {
    "speedup": 1.5,
    "speedup_ci": [1.25, 1.75],
    "baseline": {"equal_outputs": 1, "decode_tokens_per_s": 2.0},
}


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    by_task = {"mt_bench": totals([request(0, [3])]) | {"speedup": 1.25}, "rag": totals([request(1, [1])])}
    save_run(folder / "model", summary=TIMED | {"by_task": by_task}, target=MODEL)
    save_run(folder / "mock", summary=TIMED | {"lossy": True, "predicted_speedup": 1.8})
    save_audit(folder / "audit")
    return load_results(folder).assign(label=lambda runs: runs["run"])


def written(table, folder):
    return {path.suffix: path.read_text() for path in write_table(table, folder / "table")}


def test_only_a_model_has_a_speed_and_lossy_runs_are_marked(frame):
    table = comparison_table(frame).set_index("method")
    assert table.loc["model", ["decode_tokens_per_s", "speedup", "speedup_ci_low"]].tolist() == [3, 1.5, 1.25]
    assert table.loc["mock (lossy)", ["decode_tokens_per_s", "plain_tokens_per_s", "speedup"]].isna().all()
    assert table.loc["mock (lossy)", "predicted_speedup"] == 1.8
    assert "speedup" not in comparison_table(frame[frame["run"] == "mock"])


@pytest.mark.parametrize(
    ("provenance", "summary", "told"),
    [
        ({"versions": {"jax": "2"}}, {}, "version of JAX"),
        ({"versions": {"jax": "2"}}, {"is_model": False}, None),
        ({"target": {"name": "m", "revision": "2"}}, {}, "revision of a model"),
        ({"draft": {"name": "m", "revision": "2"}}, {}, "revision of a model"),
        ({"target": {"name": "other", "revision": "2"}}, {}, None),
        ({"target": {"name": "m", "revision": "1", "kernels": "native avx2"}}, {}, "same kernels"),
        ({"ngram_kernels": "xla"}, {}, "same kernels"),
        ({"ngram_kernels": None}, {}, None),
        ({"commit": "2"}, {}, "commit and code"),
        ({"code_sha256": "2"}, {}, "commit and code"),
    ],
)
def test_a_caveat_says_what_makes_runs_hard_to_compare(tmp_path, provenance, summary, told):
    usual = {"versions": {"jax": "1"}, "target": {"name": "m", "revision": "1"}, "commit": "1"}
    usual["ngram_kernels"] = "native"
    save_run(tmp_path / "a", summary={"provenance": usual, "caveats": []}, target=MODEL)
    save_run(
        tmp_path / "b", summary={"provenance": usual | provenance, "caveats": []} | summary, target=MODEL
    )
    table = comparison_table(load_results(tmp_path))
    assert (
        [told in caveat for (caveat,) in table["caveats"]] == [True] * 2 if told else "caveats" not in table
    )


def test_tasks_take_the_place_of_categories(frame):
    table = category_table(frame).set_index("method")[["mt_bench", "a", "b", "overall"]]
    assert table.fillna(0).to_numpy().tolist() == [[3, 0, 0, 2], [0, 2, 2, 2]]
    assert category_table(frame, "speedup")[["method", "mt_bench"]].to_numpy().tolist() == [["model", 1.25]]


def test_a_category_cannot_take_the_place_of_another_column(tmp_path):
    names = ["overall", "method", "x", "x_ci_low"]
    save_run(tmp_path / "run", [request(n, [n + 1], category=name) for n, name in enumerate(names)])
    row = category_table(load_results(tmp_path)).iloc[0]
    assert row[["overall (category)", "method (category)", "x_ci_low (category)"]].tolist() == [1, 2, 4]
    assert row[["method", "overall", "x_ci_low"]].tolist() == ["prompt_lookup", 2.5, 2.75]


def test_the_terminal_shows_decodes_and_audits(frame, capsys):
    show_comparison(frame)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "model 2 2.00 [1.75, 2.50] 0.250 3.00 2.00 1.50 [1.25, 1.75] - 1 of 2 1, 2, 3" in lines
    assert "audit (lossy) biased 0.125 3e-12" in lines


def test_the_three_forms(frame, tmp_path):
    table = pd.DataFrame({"method": ["a_b", "c"], "speedup": [1.2345, None], "n": [1200, 3]})
    texts = written(table.assign(speedup_ci_low=1.1, speedup_ci_high=1.5), tmp_path)
    assert texts[".csv"].splitlines()[1] == '"a_b",1.2345,1200,1.1,1.5'
    assert texts[".md"].splitlines() == [
        "| Method | Speedup | n |",
        "| --- | ---: | ---: |",
        "| a_b | 1.23 [1.10, 1.50] | 1,200 |",
        "| c | - | 3 |",
    ]
    assert texts[".tex"].splitlines()[1:] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"Method & Speedup & n \\",
        r"\midrule",
        r"a\_b & ${1.23}^{+0.27}_{-0.13}$ & $1{,}200$ \\ \addlinespace[2pt]",
        r"c & -- & $3$ \\ \addlinespace[2pt]",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert r"$3\times10^{-12}$" in written(audit_table(frame), tmp_path)[".tex"]


def test_a_pivot_table_keeps_its_index(tmp_path):
    pivot = pd.DataFrame({"k": [2, 4], "v": ["x", "x"], "y": [-1.5, 2.0]}).pivot(index="k", columns="v")
    assert written(pivot, tmp_path)[".csv"] == '"k","y x"\n2,-1.5\n4,2.0\n'


def test_any_text_survives_markdown_and_is_no_formula(tmp_path):
    texts = ["*a* _b_ `c` ~~d~~", r"\| [e](f) <b>&amp;", "=1+1", " @x", "-2+3", "+A1", "-5"]
    files = written(pd.DataFrame({"=name": texts}), tmp_path)
    parsed = MarkdownIt("js-default", {"html": True}).parse(files[".md"])
    cells = [[(part.type, part.content) for part in each.children] for each in parsed if each.children]
    assert cells == [[("text", text.strip())] for text in ["=name", *texts]]
    fields = [row[0] for row in csv.reader(files[".csv"].splitlines())]
    assert fields == ["'=name", *texts[:2], "'=1+1", "' @x", "'-2+3", "'+A1", "-5"]


def test_mistakes_are_named(frame, tmp_path):
    with pytest.raises(InputError, match="load_results"):
        comparison_table(frame[["label"]])
    with pytest.raises(InputError, match="choose from tokens_per_round"):
        category_table(frame, "speed")
    with pytest.raises(InputError, match="empty"):
        write_table(audit_table(frame[frame["task"] == "decode"]), tmp_path / "table")
