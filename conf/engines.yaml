# The constants of each `cost.engine`, whose meanings are in specbench/cost/engine.py, and the errors that
# set a prediction's range. benchmarks/engines/fit.py writes the rest.
engines:
  vllm: {step_s: 0.000336, row_s: 1.47e-05, sublayer_s: 6.08e-06, router_s: 5.77e-06,
    latent_s: 1.76e-05, activation_reads: 15.3, prompt_launch_s: 0.000194, idle_rows: 0.0,
    matrix_scale: 1.02, experts_read_scale: 1.21, experts_compute_scale: 2.82, attention_scale: 1.26,
    exchange_scale: 0.823, quantise_scale: 0.74, spread: 0.912, verify_s: 0.000265,
    verify_row_s: 6.03e-06, token_s: 2.09e-06, level_s: 0.000341, draft_token_s: 1.19e-06,
    draft_launch_s: 2.11e-05, lookup_s: 3.5e-05}
  sglang: {step_s: 0.000381, row_s: 2.74e-05, sublayer_s: 7.29e-06, router_s: 1.15e-05,
    latent_s: 2.22e-05, activation_reads: 16.4, prompt_launch_s: 0.000138, idle_rows: 0.0,
    matrix_scale: 1.02, experts_read_scale: 1.09, experts_compute_scale: 4.8, attention_scale: 1.32,
    exchange_scale: 0.775, quantise_scale: 0.481, spread: 0.881, verify_s: 0.00145,
    verify_row_s: 6.93e-05, token_s: 2.35e-06, level_s: 0.000365, draft_token_s: 1.42e-06,
    draft_launch_s: 1.82e-05, lookup_s: 3.5e-05}
  trtllm: {step_s: 0.000377, row_s: 1.39e-05, sublayer_s: 6.3e-06, router_s: 6.67e-06,
    latent_s: 1.5e-05, activation_reads: 18.5, prompt_launch_s: 0.000171, idle_rows: 0.0,
    matrix_scale: 1.03, experts_read_scale: 1.1, experts_compute_scale: 2.48, attention_scale: 1.18,
    exchange_scale: 0.715, quantise_scale: 0.483, spread: 0.891, verify_s: 0.000605,
    verify_row_s: 2.13e-05, token_s: 2.19e-06, level_s: 0.000347, draft_token_s: 1.32e-06,
    draft_launch_s: 1.96e-05, lookup_s: 3.5e-05}
errors:
  speedup:
    held_out: 0.162
    added: {device: 0.0738, family: 0.145, engine: 0.302}
    measured:
      device: [a100, b200, h100, h200, l40s, rtx_pro_6000]
      family: [llama, qwen3, qwen3_moe]
      engine: [sglang, vllm]
  time:
    held_out: 0.348
    added: {device: 0.187, family: 0.107, engine: 0.0931}
    measured:
      device: [a100, b200, h100, h200, l40s, rtx_pro_6000]
      family: [deepseek_v3, glm_moe_dsa, gpt_oss, kimi_k2, llama, minimax_m2, qwen3,
        qwen3_5_moe_text, qwen3_moe]
      engine: [sglang, trtllm, vllm]
