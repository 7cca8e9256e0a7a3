"""How fast mocks and replays run, beside plain loops that do the same work. Compilation is left out.

    python benchmarks/simulation_speed.py --trace trace.jsonl [--peer-python PYTHON]
    python benchmarks/simulation_speed.py --trace trace.jsonl --long prompt_lookup suffix

The trace holds `prompt_ids` and `response_ids`. The comparison with transformers needs the `peers` extra.
"""

import argparse
import dataclasses
import itertools
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from specbench import (
    Blend,
    Cascade,
    DraftModel,
    LlamaCache,
    NgramCacheProposer,
    PromptLookup,
    Request,
    Suffix,
    SuffixDecoding,
    Trace,
    load_trace,
    markov,
    markov_draft,
)
from specbench.cli.runtime import use_compilation_cache
from specbench.run import plan_decode
from specbench.system.terminal import show_table

DRAFT_LEN = 4
LOOKUPS = {
    "prompt_lookup": PromptLookup,
    "suffix": Suffix,
    "ngram_cache": NgramCacheProposer,
    "llama_cache": LlamaCache,
    "suffix_decoding": SuffixDecoding,
    "blend": Blend,
}
TRANSFORMERS_REPLAY = """
import json, sys, time, torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator
rows, rounds = [json.loads(line) for line in open(sys.argv[1])], 0
lookup = PromptLookupCandidateGenerator(torch.tensor([-1]), 10, 3, max_length=10**9)
began = time.perf_counter()
for row in rows:
    text = row["prompt_ids"] + row["response_ids"]
    ids, length = torch.tensor([text]), len(row["prompt_ids"])
    while length < len(text):
        for token in lookup.get_candidates(ids[:, :length])[0][0, length:].tolist():
            if length == len(text) or token != text[length]:
                break
            length += 1
        length, rounds = length + 1, rounds + 1
print(rounds, time.perf_counter() - began)
"""


def draw_by_cdf(rng: np.random.Generator, weights: np.ndarray) -> int:
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], "right"))


def draw_by_choice(rng: np.random.Generator, weights: np.ndarray) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def numpy_rounds_per_s(target_probs: np.ndarray, draft_probs: np.ndarray, draw: Callable) -> float:
    """Times speculative sampling in NumPy, one round at a time, with a record of each round."""
    rng, last, records = np.random.default_rng(0), 0, []
    began = time.perf_counter()
    for _ in range(5000):
        path, accepted = [last], 0
        for _ in range(DRAFT_LEN):
            path.append(draw(rng, draft_probs[path[-1]]))
        for above, token in itertools.pairwise(path):
            if rng.random() * draft_probs[above, token] >= target_probs[above, token]:
                last = draw(rng, np.maximum(target_probs[above] - draft_probs[above], 0))
                break
            accepted += 1
        else:
            last = draw(rng, target_probs[path[-1]])
        records.append((accepted, last))
    return len(records) / (time.perf_counter() - began)


def timed(execute: Callable) -> tuple[float, int]:
    """Gives the seconds of a whole run, its work on the host included, and its number of rounds."""
    began = time.perf_counter()
    run = execute()
    return time.perf_counter() - began - run.clock.compile_s, len(run.steps["round"])


def spread(values: list[float], form: str = ",.0f") -> str:
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def mock_speed(pairs: int) -> None:
    target = markov()
    draft = markov_draft(target)
    options = {"draft_len": DRAFT_LEN, "max_new_tokens": 500, "batch_size": 1024, "repeats": 4096}
    plan = plan_decode(target, [[0]], DraftModel(draft), **options)
    tables = [np.exp(np.asarray(table.logits, float)) for table in (target, draft)]
    ours, plain = [], {draw_by_choice: [], draw_by_cdf: []}
    for _ in range(pairs):
        seconds, rounds = timed(plan.execute)
        ours.append(rounds / seconds)
        for draw, speeds in plain.items():
            speeds.append(numpy_rounds_per_s(*tables, draw))
    rows = [
        [f"NumPy, {draw.__name__}", spread(speeds), spread(list(np.divide(ours, speeds)), ".1f")]
        for draw, speeds in plain.items()
    ]
    show_table(["mock: median (range)", "rounds/s", "ours / that"], [["specbench", spread(ours), ""], *rows])


def beside_long_prompts() -> None:
    """Measures what nine short requests add to a replay, whether long prompts are the fewer or the more."""
    random, rows = np.random.default_rng(0), []

    def request(prompt: int, response: int) -> Request:
        return Request(random.integers(50, size=prompt), response_ids=random.integers(50, size=response))

    short = [request(50, 400) for _ in range(9)]
    for count in (8, 10):
        requests = short + [request(100_000, 4) for _ in range(count)]
        plan = plan_decode(Trace(50), requests, PromptLookup(), draft_len=10, batch_size=32)
        rows.append([count, spread([timed(plan.execute)[0] for _ in range(3)], ".3f")])
    show_table(["prompts of 100,000 tokens, beside nine short requests", "seconds"], rows)


def one_long_request(path: str, names: list[str], runs: int) -> None:
    """Replays one answer of 10,000 tokens and one of 100,000, made of the trace's answers in turn.

    Each time that those run out, the ids are shuffled, so that the long answer is no easier to draft.
    """
    requests, random = load_trace(path), np.random.default_rng(0)
    target, answers = Trace.of(requests), np.concatenate([each.response_ids for each in requests])
    laps = -(-100_000 // len(answers))
    text = np.concatenate([random.permutation(target.vocab_size)[answers] for _ in range(laps)])
    rows = []
    for name in names:
        both = (dataclasses.replace(requests[0], response_ids=text[:size]) for size in (10_000, 100_000))
        plans = [plan_decode(target, [request], LOOKUPS[name](), draft_len=10) for request in both]
        short, long = np.transpose([[timed(plan.execute)[0] for plan in plans] for _ in range(runs)])
        rows.append([name, spread(short, ".3f"), spread(long, ".2f"), spread(long / short, ".1f")])
    show_table(["one answer, seconds: median (range)", "10,000 tokens", "100,000", "ratio"], rows)


def replay_speed(path: str, peer_python: str, pairs: int) -> None:
    requests = load_trace(path)
    long_one = Request(np.resize(requests[0].prompt_ids, 100_000), response_ids=requests[0].response_ids[:16])
    cases = {
        "prompt_lookup, 10": (PromptLookup(), 10, requests),
        "  ten times the trace": (PromptLookup(), 10, requests * 10),
        "  plus a prompt of 100,000 tokens": (PromptLookup(), 10, [long_one, *requests]),
        "suffix, 10": (Suffix(), 10, requests),
        "suffix_decoding, 24": (SuffixDecoding(), 24, requests),
        "ngram_cache, 4": (NgramCacheProposer(), 4, requests),
        "llama_cache, 10": (LlamaCache(), 10, requests),
        "cascade, 10": (Cascade(Suffix(), NgramCacheProposer()), 10, requests),
        "blend, tree of 32": (Blend(), 32, requests),
    }
    rows = []
    for name, (proposer, draft_len, replayed) in cases.items():
        tokens, row = sum(len(request.response_ids) for request in replayed), [name]
        for batch_size in (1, 32):
            plan = plan_decode(
                Trace.of(replayed), replayed, proposer, draft_len=draft_len, batch_size=batch_size
            )
            row.append(spread([tokens / timed(plan.execute)[0] for _ in range(pairs)]))
        rows.append(row)
    peer = subprocess.run([peer_python, "-c", TRANSFORMERS_REPLAY, path], capture_output=True, text=True)
    if peer.returncode:
        rows.append(["transformers' prompt lookup", "not run: " + peer.stderr.strip().splitlines()[-1], ""])
    else:
        rounds, seconds = map(float, peer.stdout.split())
        tokens = sum(len(request.response_ids) for request in requests)
        rows.append(
            [f"transformers' prompt lookup, 10 ({rounds:,.0f} rounds)", f"{tokens / seconds:,.0f}", ""]
        )
    show_table(["replay, tokens/s: median (range)", "batch 1", "batch 32"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trace", help="without it, only made-up text is timed")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--long", nargs="+", choices=LOOKUPS, help="times only one long request, with these")
    parser.add_argument("--runs", type=int, default=3, help="of that request")
    arguments = parser.parse_args()
    if arguments.long and not arguments.trace:
        parser.error("--long needs --trace")
    use_compilation_cache()
    if arguments.long:
        one_long_request(arguments.trace, arguments.long, arguments.runs)
        sys.exit()
    mock_speed(pairs=10)
    beside_long_prompts()
    if arguments.trace:
        replay_speed(arguments.trace, arguments.peer_python, pairs=3)
        one_long_request(arguments.trace, ["prompt_lookup"], arguments.runs)
