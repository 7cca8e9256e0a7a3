# Spec-Bench's 480 questions (Xia et al. 2024, Apache-2.0). With no network, add workload.path=question.jsonl.
defaults:
  - default
  - _self_

url: https://raw.githubusercontent.com/hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl
sha256: 4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04
