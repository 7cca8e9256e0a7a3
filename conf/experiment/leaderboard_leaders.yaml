# @package _global_
# As leaderboard_speed, for a few methods on ten questions of each task.
defaults:
  - leaderboard_speed

workload:
  limit: 60
output_dir: results/leaderboard/leaders

hydra:
  sweeper:
    params:
      proposer: draft_model,blend,suffix_decoding
