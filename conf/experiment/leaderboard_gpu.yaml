# @package _global_
# Speedup measured on a trace, while Llama-3-8B's shape runs with random weights; `none` is a control.
defaults:
  - override /target: timed_trace

target:
  shape: llama-3-8b
workload:
  path: vicuna-7b-mt-bench.jsonl
output_dir: results/leaderboard/gpu

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      proposer: prompt_lookup,suffix,suffix_decoding,ngram_cache,llama_cache,cascade,blend,none
