import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from specbench import Blend, HeuristicLength, InputError, Request, Trace
from specbench.cli import provenance
from specbench.decode import progress
from specbench.ngram.native import xla_only
from specbench.proposers.recycling import Recycling
from specbench.report.kinds.decode import KIND
from specbench.results.folder import RunFolder
from specbench.results.run_files import write_run
from specbench.run import plan_decode
from specbench.tasks.decode import _can_resume
from tests.command import SHORT, decode, run_cli
from tests.mocks import cycle
from tests.ngram.test_native import needs_compiler

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a command that saves after every request, and presses Ctrl-C after some saves."""
    monkeypatch.setattr(progress, "LEAST_PAUSE_S", 0)
    monkeypatch.setattr(progress, "SHARE_AT_RISK", 0)
    monkeypatch.setattr(progress, "MOST_OVERHEAD", math.inf)
    complete_part = progress.Progress.complete_part

    def run(saves, *overrides):
        left = iter(range(saves, 0, -1))

        def save_then_stop(self):
            before = self.parts
            complete_part(self)
            if self.parts > before and next(left) == 1:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(progress.Progress, "complete_part", save_then_stop)
            assert run_cli(*overrides, "output_dir=run").status == 130

    return run


def assert_same_results(ours, theirs):
    assert ours[1] == theirs[1]
    pd.testing.assert_frame_equal(ours[2].drop(columns="batch_step"), theirs[2].drop(columns="batch_step"))
    assert ours[0]["tokens_per_round_ci"] == theirs[0]["tokens_per_round_ci"]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_run_goes_on_from_its_finished_requests(tmp_path, interrupt, batch_size):
    settings = (*SHORT, f"batch_size={batch_size}")
    interrupt(1, *settings)
    interrupt(1, *settings)
    assert not RunFolder(tmp_path / "run", KIND.files).is_finished
    resumed, whole = decode(tmp_path / "run", *settings), decode(tmp_path / "whole", *settings)
    assert_same_results(resumed, whole)
    assert (resumed[0]["resumed"] >= 2, whole[0]["resumed"]) == (True, 0)
    assert (tmp_path / "run/samples.json").read_text() == (tmp_path / "whole/samples.json").read_text()
    seconds = pd.read_parquet(tmp_path / "run/timing.parquet").decode_s
    assert (seconds > 0).all() and seconds.sum() == pytest.approx(resumed[0]["decode_s"])
    assert resumed[2].groupby("batch_step").size().max() <= batch_size
    assert not (tmp_path / "run/.progress").exists()


def test_the_baseline_goes_on_from_the_same_requests(tmp_path, interrupt):
    settings = (*SHORT, "sampling.temperature=0", "baseline=true")
    interrupt(2, *settings)
    summary = decode(tmp_path / "run", *settings)[0]
    assert (summary["resumed"], summary["baseline"]["resumed"]) == (2, 2)
    assert summary["baseline"]["equal_outputs"] == 4
    seconds = pd.read_parquet(tmp_path / "run/timing.parquet").plain_decode_s
    assert (seconds > 0).all() and seconds.sum() == pytest.approx(summary["baseline"]["decode_s"])


def test_the_memory_is_restored_and_no_repeat_reads_another(tmp_path, interrupt):
    answers = [range(100, 120), range(100, 120), range(200, 220)]
    rows = ({"prompt_ids": [1 + n], "response_ids": list(answer)} for n, answer in enumerate(answers))
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    replay = ("target=trace", "workload.path=trace.jsonl", "workload.repeats=2", "proposer=ngram_cache")
    settings = (*replay, "proposer.memory_capacity=1024", "proposer.memory=memory.ngrams")
    whole, memory = decode(tmp_path / "whole", *settings), tmp_path / "memory.ngrams"
    learned = memory.read_bytes()
    assert (whole[2].groupby("request").accepted.sum() > 0).tolist() == [0, 0, 1, 1, 0, 0]
    for saves in (1, 3, 4):
        memory.unlink()
        interrupt(saves, *settings)
        assert_same_results(decode(tmp_path / "run", *settings), whole)
        assert memory.read_bytes() == learned
        shutil.rmtree(tmp_path / "run")


def test_a_run_records_the_form_of_its_ngram_kernels_and_goes_on_in_no_other(tmp_path, interrupt):
    needs_compiler()
    rows = ({"prompt_ids": [n], "response_ids": [1, 2, 3]} for n in range(3))
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "target=trace", "workload.path=trace.jsonl", "proposer=blend", "proposer.memory_capacity=64"
    interrupt(1, *settings)
    with xla_only(True):
        assert "kernels has changed from native to xla" in run_cli(*settings, "output_dir=run").err
    assert decode(tmp_path / "run", *settings)[0]["provenance"]["ngram_kernels"] == "native"


def test_progress_is_never_mixed_with_other_work_or_thrown_away(tmp_path, interrupt, monkeypatch):
    interrupt(2, *SHORT)
    assert "unfinished run with a different config" in run_cli(*SHORT, "seed=1", "output_dir=run").err
    with monkeypatch.context() as patch:
        patch.setattr(provenance, "_processor", lambda: "another")
        patch.setattr(provenance, "_version", lambda package: "0")
        assert "cannot go on" in run_cli(*SHORT, "output_dir=run").err
    part = tmp_path / "run/.progress/speculative/requests-1.npz"
    whole = part.read_bytes()
    part.write_bytes(whole[:200])
    assert "is damaged" in run_cli(*SHORT, "output_dir=run").err
    part.write_bytes(whole)
    assert decode(tmp_path / "run", *SHORT)[0]["resumed"] == 2


def fill_disk_after(writes, monkeypatch):
    left = iter(range(writes, -1, -1))

    def fsync(_):
        if not next(left):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(progress, "LEAST_PAUSE_S", math.inf)
    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_leaves_nothing_that_looks_finished(tmp_path, monkeypatch):
    def fail_at_each_write(folder, *results):
        for writes in range(10):
            fill_disk_after(writes, monkeypatch)
            with pytest.raises(InputError, match="No space left"):
                write_run(folder, *results)
            assert not folder.is_finished and not list(folder.path.glob("*.partial"))
        fill_disk_after(0, monkeypatch)
        write_run(folder, *results)

    monkeypatch.setattr(progress, "LEAST_PAUSE_S", math.inf)
    monkeypatch.setattr("specbench.tasks.decode.write_run", fail_at_each_write)
    result = run_cli(*SHORT, "output_dir=run")
    assert result.status == 1 and "No space left" in result.err
    assert not RunFolder(tmp_path / "run", KIND.files).is_finished


def test_a_full_disk_leaves_an_earlier_run_whole(tmp_path, monkeypatch):
    decode(tmp_path / "run", *SHORT)
    before = {path: path.read_bytes() for path in tmp_path.glob("run/*")}
    fill_disk_after(1, monkeypatch)
    assert "No space left" in run_cli(*SHORT, "output_dir=run").err
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*")} == before


def test_a_draining_batch_is_saved_only_when_it_is_empty(tmp_path, interrupt):
    rows = ({"prompt_ids": [1], "response_ids": list(range(length))} for length in (2, 200, 400))
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ("target=trace", "workload.path=trace.jsonl", "batch_size=3")
    interrupt(1, *settings)
    assert decode(tmp_path / "run", *settings)[0]["resumed"] == 3


def test_a_batch_that_recycles_tokens_is_not_resumed():
    plans = (plan_decode(cycle(9), [[0]], Recycling(), batch_size=rows) for rows in (1, 2))
    assert [_can_resume(plan) for plan in plans] == [True, False]
    wrapped, requests = HeuristicLength(Blend(memory_capacity=64)), [Request([0], response_ids=[1])]
    plans = (
        plan_decode(target, requests, wrapped, batch_size=2) for target in (cycle(9), Trace.of(requests))
    )
    assert [_can_resume(plan) for plan in plans] == [False, True]


@pytest.mark.slow
def test_a_killed_run_keeps_others_out_while_it_lives_and_then_goes_on(tmp_path):
    settings = ("max_new_tokens=12", "workload.limit=4", "workload.repeats=100")
    # Slowed down, so that it cannot finish before it is killed.
    program = (
        "import sys, time; from specbench.decode.batch import Batch; from specbench.__main__ import main;"
        "Batch.finish = lambda *_: time.sleep(0.5); main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", program, *settings, "output_dir=run"]) as process:
        while process.poll() is None and not list(tmp_path.glob("run/.progress/*/requests-0.npz")):
            time.sleep(0.05)
        second = run_cli(*settings, "output_dir=run")
        process.kill()
    assert process.returncode == -signal.SIGKILL and "Another run is writing" in second.err
    resumed = decode(tmp_path / "run", *settings)
    assert resumed[0]["resumed"] > 0
    assert_same_results(resumed, decode(tmp_path / "whole", *settings))
