"""Audits every lossless verifier with every proposer, under top-k, top-p, min-p, a bias and a mask.

    python experiments/audit_matrix.py [--samples N] [PROPOSER ...]

It also checks that each proposer, under coupled sampling, writes what plain decoding writes.
"""

import argparse

from specbench import (
    Blend,
    Block,
    Cascade,
    DraftModel,
    LlamaCache,
    Match,
    NgramCacheProposer,
    PromptLookup,
    Proposer,
    Recycling,
    Rejection,
    Sampling,
    Suffix,
    SuffixDecoding,
    Traversal,
    markov,
    markov_draft,
    run_audit,
    run_decode,
)

VERIFIERS = (Rejection(), Block(), Match(), Traversal())
CONTROLS = Sampling(
    temperature=1.2, top_k=4, top_p=0.9, min_p=0.2, logit_bias={1: 0.7, 3: -0.5}, allowed_token_ids=range(5)
)
TARGET = markov(6, sharpness=1.25)
CHAINS = {  # each with its draft length; None is the proposer's own
    "prompt_lookup": (PromptLookup(), None),
    "suffix": (Suffix(), None),
    "suffix_decoding": (SuffixDecoding(), None),
    "ngram_cache": (NgramCacheProposer(), None),
    "llama_cache": (LlamaCache(), None),
    "draft_model": (DraftModel(markov_draft(TARGET)), None),
    "cascade": (Cascade(Suffix(), NgramCacheProposer()), None),
    "blend_chain": (Blend(tree=False), 4),
}
TREES = {
    "draft_tree": (DraftModel(markov_draft(TARGET), branching=(3, 2, 1)), None),
    "suffix_decoding_tree": (SuffixDecoding(tree=True, max_spec_factor=4.0), 8),
    "blend": (Blend(), 8),
    "recycling": (Recycling(), 8),
}


def coupled_equals_plain(proposer: Proposer, draft_len: int | None) -> bool:
    prompts = [[first, 1, 2, 3, first, 1, 2] for first in range(6)]
    options = {"sampling": Sampling(1.0, coupled=True), "max_new_tokens": 48, "batch_size": 6, "repeats": 4}
    drafted = run_decode(TARGET, prompts, proposer, draft_len=draft_len, **options)
    plain = run_decode(TARGET, prompts, **options)
    return drafted.summary["accepted"] > 0 and drafted.responses == plain.responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("proposers", nargs="*", default=[*CHAINS, *TREES])
    parser.add_argument("--samples", type=int, default=20_000)
    args = parser.parse_args()

    for verifier in VERIFIERS:
        audit = run_audit(verifier=verifier, samples=args.samples)
        print(f"{verifier.name}: exact total variation {audit.exact_tv:.2g}")
    for name in args.proposers:
        (proposer, draft_len), cells = (CHAINS | TREES)[name], []
        for verifier in VERIFIERS:
            if name in CHAINS or verifier.handles_trees:
                options = {"draft_len": draft_len, "samples": args.samples}
                audit = run_audit(TARGET, proposer, verifier, CONTROLS, exact=False, **options)
                cells.append(f"{verifier.name} {audit.verdict} (p {audit.p_value:.2g})")
        print(
            f"{name}: {', '.join(cells)}; detectable {audit.detectable_tv or 0:.2g}; "
            f"coupled equals plain: {coupled_equals_plain(proposer, draft_len)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
