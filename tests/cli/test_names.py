"""A method has one name, wherever it is shown."""

import functools
import json
import re
from pathlib import Path

import jax
import pytest

from specbench import PromptLookup, Rejection, load_results, plot_accepted_lengths, static
from specbench.cli.job import Job
from specbench.results.names import folder_stem, renamed
from tests.command import SHORT, run_cli
from tests.report.figures.helpers import legend

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "without_figures")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SWEEP = ("-m", *SHORT, "output_dir=sweep")
OWN = ("proposer=none", f"proposer._target_={__name__}.MyLookup")


class MyLookup(PromptLookup):
    pass


class Titled(PromptLookup):
    name: str = static(default="../Ours (v2)")


class Careful(Rejection):
    pass


def stems():
    return sorted(path.parent.name[:-9] for path in Path("sweep").glob("*/config.yaml"))


@pytest.mark.parametrize(
    ("keys", "method", "stem"),
    [
        (OWN, "my_lookup + rejection", "my_lookup"),
        slow(["proposer=prompt_lookup_vllm", OWN[1]], "my_lookup + rejection", "my_lookup"),
        slow([f"proposer._target_={__name__}.Titled"], "../Ours (v2) + rejection", "Ours-v2"),
        (["proposer=prompt_lookup_transformers"], "prompt_lookup_transformers + rejection", None),
        slow([f"verifier._target_={__name__}.Careful"], "prompt_lookup + careful", "prompt_lookup-careful"),
        slow(["-cd", "conf", "proposer=ours", "verifier=wary"], "ours + wary", "ours-wary"),
    ],
    ids=["class", "class over a preset", "its own name", "variant", "verifier", "user's presets"],
)
def test_the_folder_the_log_the_table_and_the_legend_agree(keys, method, stem):
    for preset, own in (("proposer/ours", "Titled"), ("verifier/wary", "Careful")):
        Path("conf", preset).parent.mkdir(parents=True)
        Path("conf", f"{preset}.yaml").write_text(f"_target_: {__name__}.{own}")
    result, label = run_cli(*SWEEP, *keys), method.removesuffix(" + rejection")
    assert result.status == 0 and method in result.out and result.err.startswith(method[:20])
    assert stems() == [stem or label]
    runs = load_results("sweep")
    assert json.loads(Path(runs["path"][0], "summary.json").read_text())["method"] == method
    assert runs["method"][0] == f"{runs['proposer'][0]} + {runs['verifier'][0]}" == method
    assert [*runs["label"]] == legend(plot_accepted_lengths(runs.drop(columns="label"))) == [label]
    assert "0 run, 1 skipped" in run_cli(*SWEEP, *keys).out


def test_a_single_runs_new_folder_has_the_time_and_then_the_name():
    assert run_cli(*SHORT, *OWN).status == 0
    assert re.fullmatch(r"[\d-]{10}_[\d-]{8}-my_lookup", load_results("results")["run"].item())


@pytest.mark.slow
def test_an_audit_has_its_methods_name():
    audit = ("task=audit", "target=markov_small", "audit.exact=false", "audit.samples=2000")
    assert run_cli("-m", *audit, *OWN, "output_dir=sweep").status == 0
    assert stems() == [*load_results("sweep")["label"]] == ["my_lookup"]


@pytest.mark.slow
def test_two_presets_with_the_same_keys_are_two_jobs():
    keys = ("proposer=prompt_lookup_transformers,prompt_lookup", "proposer.max_ngram=2")
    assert "2 run, 0 skipped" in run_cli(*SWEEP, *keys).out
    assert stems() == ["prompt_lookup", "prompt_lookup_transformers"]


@pytest.mark.parametrize(
    ("keys", "stem"), [(OWN, "none"), (["proposer=prompt_lookup_transformers"], "prompt_lookup_transformers")]
)
def test_a_job_under_an_earlier_releases_name_is_still_skipped(monkeypatch, keys, stem):
    with monkeypatch.context() as earlier:  # It named a folder by Hydra's choice, and hashed no preset.
        earlier.setattr(Job, "preset_name", lambda job, group: None)
        earlier.setattr("specbench.cli.launch.folder_stem", lambda name: stem)
        assert run_cli(*SWEEP, *keys).status == 0
    assert "0 run, 1 skipped" in run_cli(*SWEEP, *keys).out and stems() == [stem]


def test_any_name_makes_one_visible_folder():
    names = ["blend with eagle3 + block", "a/../b", "-rf *", "..", "提案", "x" * 300]
    assert [*map(folder_stem, names)] == [
        "blend-with-eagle3-block",
        "a-b",
        "rf",
        "method",
        "method",
        "x" * 60,
    ]


def test_a_presets_name_survives_jax_and_shares_programs():
    one, other = (renamed(PromptLookup(max_ngram=2), "short") for _ in range(2))
    assert jax.tree.map(lambda leaf: leaf, one).name == "short" and one.max_ngram == 2
    assert jax.tree.structure(one) == jax.tree.structure(other)
