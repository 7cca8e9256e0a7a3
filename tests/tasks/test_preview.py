import json

from tests.command import run_cli
from tests.targets.transformer.tiny import CONFIGS
from tests.workloads.helpers import jsonl, save, tiny_tokenizer

ROWS = [{"prompt": "x", "response": "y", "finish_reason": "stop"}, {"prompt": "z" * 30, "response": "y"}]


def test_a_traces_first_requests_are_shown_with_their_special_tokens(tmp_path, in_an_empty_folder):
    tiny_tokenizer(tmp_path / "tokenizer")
    keys = f"workload.path={save(tmp_path, jsonl(*ROWS))}", "workload.tokenizer=tokenizer"
    result = run_cli("task=preview", "target=trace", "preview.requests=1", *keys)
    assert result.status == 0, result.err
    assert "<s>Q: x A:" in result.out and "y<end>" in result.out and "zzz" not in result.out
    assert (
        "2 requests" in result.out and "45 prompt tokens" in result.out and "5 response tokens" in result.out
    )
    assert not (tmp_path / "results").exists()


def test_a_model_gives_its_tokenizer_and_context_without_its_weights(tmp_path, in_an_empty_folder):
    tiny_tokenizer(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIGS["llama"] | {"vocab_size": 99}))
    keys = f"workload.path={save(tmp_path, jsonl(*ROWS))}", "target.max_context=20", "workload.too_long=skip"
    result = run_cli("task=preview", "target=hf", "target.name=model", *keys)
    assert result.status == 0, result.err
    assert "<s>Q: x A:" in result.out and "<end>" not in result.out and "1 over-long" in result.out


def test_ids_with_no_tokenizer_are_shown_as_ids(tmp_path):
    result = run_cli("task=preview", f"workload.path={save(tmp_path, jsonl({'prompt_ids': [3, 1]}))}")
    assert "[3, 1]" in result.out and "workload.tokenizer" in result.out
    assert "16 requests" in run_cli("task=preview").out
