# @package _global_
# The same for the draft model. It has no memory, so a batch changes its rounds only by rounding.
defaults:
  - override /target: trace
  - override /proposer: draft_model
  - override /draft: hf

draft:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
draft_len: 4
batch_size: 16
workload:
  path: results/leaderboard/generate/generations.jsonl
output_dir: results/leaderboard/replay/draft_model
