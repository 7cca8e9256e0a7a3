# @package _global_
task: report

report:
  runs: null  # a run's folder, or one that holds runs at any depth; the report goes there, or into output_dir
