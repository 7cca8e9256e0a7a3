"""Replays a trace with blend at several sizes, and with each source turned off.

python experiments/blend_ablation.py TRACE.jsonl [--nodes 16] [--tokenizer NAME] [--corpus FILE]
"""

import argparse
import time

from specbench import Blend, Request, Trace, load_trace, run_decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--tokenizer", help="for a trace given as text")
    parser.add_argument("--corpus")
    arguments = parser.parse_args()
    requests = load_trace(arguments.trace, tokenizer=arguments.tokenizer)
    target, nodes = Trace.of(requests), arguments.nodes

    variants = [("tree", nodes, {}), ("tree", 2 * nodes, {}), ("chain", 10, {"tree": False})]
    variants += [
        (f"{key}=false", nodes, {key: False}) for key in ("use_repeats", "use_responses", "use_request")
    ]
    variants.append(("min_probability=0.02", nodes, {"min_probability": 0.02}))
    if arguments.corpus:
        variants.append(("with the corpus", nodes, {"corpus": arguments.corpus}))
    print("| Variant | Nodes | Acceptance length | Drafted a round | CPU seconds |")
    print("|---|---|---|---|---|")
    for label, draft_len, keys in variants:
        steps, seconds = timed(target, requests, Blend(**keys), draft_len)
        emitted, drafted = steps["emitted"].mean(), steps["drafted"].mean()
        print(f"| {label} | {draft_len} | {emitted:.3f} | {drafted:.1f} | {seconds:.1f} |", flush=True)


def timed(target: Trace, requests: list[Request], blend: Blend, draft_len: int) -> tuple[dict, float]:
    """Counts CPU time from the first report of progress, which comes after compilation."""
    marks = []

    def mark(requests: int, tokens: int) -> None:
        marks.append(time.process_time())

    run = run_decode(target, requests, blend, draft_len=draft_len, on_progress=mark)
    return run.steps, marks[-1] - marks[0]


if __name__ == "__main__":
    main()
