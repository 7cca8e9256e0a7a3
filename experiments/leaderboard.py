"""Runs the leaderboard's experiments, and publishes tables and figures, which hold no prompt or output.

    python experiments/leaderboard.py [replay] [leaders] [greedy] [sampled] [large]
    python experiments/leaderboard.py [vicuna] [gpu] --trace vicuna-7b-mt-bench.jsonl

The boards are in docs/measurements/leaderboard.md. A run that is finished is not made again.
"""

import argparse
from pathlib import Path

from boards import replays, timed

ON_TRACE = ("vicuna", "gpu")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("boards", nargs="+", choices=("replay", *timed.EXPERIMENTS, *ON_TRACE))
    parser.add_argument("--trace", type=Path, help="for the vicuna and gpu boards")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the gpu board")
    parser.add_argument("--questions", help="Spec-Bench's question.jsonl, if it cannot be fetched")
    parser.add_argument("--heads", type=Path, default=Path("results/leaderboard/heads"))
    parser.add_argument("--runs", type=Path, default=Path("results/leaderboard"))
    parser.add_argument("--output", type=Path, default=Path("results/published/leaderboard"))
    args = parser.parse_args()
    if not args.trace and {*args.boards} & {*ON_TRACE}:
        parser.error("the vicuna and gpu boards need --trace")
    for board in args.boards:
        if board == "replay":
            replays.publish_spec_bench(args)
        elif board == "vicuna":
            replays.publish(board, args.trace, {}, args)
        elif board == "gpu":
            timed.publish_gpu(args)
        else:
            timed.publish_live(board, args)
