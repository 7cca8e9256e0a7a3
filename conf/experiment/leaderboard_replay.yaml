# @package _global_
# The acceptance length of the proposers that need no model, on the text of leaderboard_generate.
defaults:
  - override /target: trace

workload:
  path: results/leaderboard/generate/generations.jsonl
output_dir: results/leaderboard/replay

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      proposer: prompt_lookup,suffix,suffix_decoding,ngram_cache,llama_cache,cascade,blend
      draft_len: 4,16
