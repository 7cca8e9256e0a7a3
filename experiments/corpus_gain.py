"""Replays a trace's even-numbered questions, with and without a corpus of the odd ones' responses.

python experiments/corpus_gain.py TRACE.jsonl
"""

import sys
import tempfile
from pathlib import Path

from specbench import (
    Blend,
    LlamaCache,
    NgramCache,
    NgramCacheProposer,
    Request,
    Trace,
    load_trace,
    run_decode,
)


def is_odd(request: Request) -> bool:
    """A question's turns, with ids such as 81.1 and 81.2, fall on one side."""
    return int(str(request.id).partition(".")[0]) % 2 == 1


def main(trace: str) -> None:
    requests, cache = load_trace(trace), NgramCache()
    for request in filter(is_odd, requests):
        cache.add(request.response_ids)
    judged = [request for request in requests if not is_odd(request)]
    with tempfile.TemporaryDirectory() as folder:
        cache.save(corpus := Path(folder, "corpus.ngrams"))
        for kind, draft_len in ((NgramCacheProposer, 4), (LlamaCache, 10), (Blend, 16)):
            runs = [
                run_decode(Trace.of(judged), judged, kind(corpus=path), draft_len=draft_len)
                for path in (None, corpus)
            ]
            without, with_it = (run.summary["tokens_per_round"] for run in runs)
            print(f"{kind().name}, {draft_len} drafted: {without:.3f} -> {with_it:.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
