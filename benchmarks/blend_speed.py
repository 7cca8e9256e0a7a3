"""Times `blend`'s replay beside Arctic Inference's suffix cache, with trees of 32 and one request at a time.

    python benchmarks/blend_speed.py TRACE.jsonl
    python benchmarks/blend_speed.py TRACE.jsonl --forms

It needs `arctic-inference` (Apache-2.0), but none of that package's dependencies.
"""

import argparse
import functools
import time

import numpy as np
from arctic_inference.suffix_decoding import SuffixDecodingCache
from simulation_speed import spread
from suffix_decoding_parity import Paths, our_rounds

from specbench import Blend, Request, Trace, load_trace
from specbench.cli.runtime import use_compilation_cache
from specbench.ngram.native import xla_only
from specbench.run import Plan, plan_decode
from specbench.system.terminal import show_table

NODES = 32
DEPTHS = (24, 64)  # of Arctic's trees: vLLM's default, and the package's own


def replay_blend(plan: Plan) -> tuple[int, int]:
    """Gives the number of rounds and of drafted tokens."""
    drafted = plan.execute().steps["drafted"]
    return len(drafted), int(drafted.sum())


def replay_arctic(texts: list[tuple[list[int], int]], depth: int) -> tuple[int, int]:
    """Only the size of the tree limits a draft. The loop keeps no records, and reads each draft once."""
    cache, rounds, drafted = SuffixDecodingCache(depth), 0, 0
    for number, (text, length) in enumerate(texts):
        cache.start_request(number, text[:length])
        while length < len(text):
            draft = cache.speculate(number, text[max(length - depth, 0) : length], NODES, NODES, 0, 0, True)
            node, end, wanted = -1, length, text[length]
            for place, token in enumerate(draft.token_ids):  # parents come before their children
                if token == wanted and draft.parents[place] == node and end + 1 < len(text):
                    node, end, wanted = place, end + 1, text[end + 1]
            cache.add_active_response(number, text[length : end + 1])
            length, rounds, drafted = end + 1, rounds + 1, drafted + len(draft.token_ids)
        cache.stop_request(number)
    return rounds, drafted


def compare_speeds(requests: list[Request], runs: int) -> None:
    """The sides take turns, after a first run each that compiles. Each run starts from an empty cache."""
    texts = [
        ([*each.prompt_ids.tolist(), *each.response_ids.tolist()], len(each.prompt_ids)) for each in requests
    ]
    tokens = sum(len(each.response_ids) for each in requests)
    plan = plan_decode(Trace.of(requests), requests, Blend(), draft_len=NODES)
    sides = {"blend": functools.partial(replay_blend, plan)}
    sides |= {f"Arctic, depth {depth}": functools.partial(replay_arctic, texts, depth) for depth in DEPTHS}
    counts, speeds = {name: replay() for name, replay in sides.items()}, {name: [] for name in sides}
    for _ in range(runs):
        for name, replay in sides.items():
            began = time.perf_counter()
            replay()
            speeds[name].append(tokens / (time.perf_counter() - began))
    rows = []
    for name, (rounds, drafted) in counts.items():
        ratios = spread(list(np.divide(speeds["blend"], speeds[name])), ".2f")
        rows.append([name, f"{tokens / rounds:.3f}", f"{drafted / rounds:.1f}", spread(speeds[name]), ratios])
    show_table(["median (range)", "acceptance length", "drafted per round", "tokens/s", "blend / that"], rows)


def drafts_by_place(requests: list[Request]) -> dict[int, Paths]:
    """Gives each of `blend`'s drafts under the number of tokens written before it."""
    drafts, _, emitted = zip(*our_rounds(requests, Blend(), NODES), strict=True)
    return dict(zip(np.cumsum([0, *emitted[:-1]]).tolist(), drafts, strict=True))


def compare_forms(requests: list[Request]) -> None:
    native = drafts_by_place(requests)
    with xla_only(True):
        xla = drafts_by_place(requests)
    equal = sum(draft == xla.get(place) for place, draft in native.items())
    show_table(["rounds in C++", "rounds in XLA", "equal drafts"], [[len(native), len(xla), equal]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--forms", action="store_true", help="compares blend's drafts in C++ and in XLA")
    arguments = parser.parse_args()
    use_compilation_cache()
    trace = load_trace(arguments.trace)
    compare_forms(trace) if arguments.forms else compare_speeds(trace, arguments.runs)
