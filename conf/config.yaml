defaults:
  - _self_
  - target: markov
  - draft: markov
  - proposer: prompt_lookup
  - length: fixed
  - verifier: rejection
  - workload: default
  - cost: none
  - task: decode

draft_len: null       # the most tokens drafted in a round; null is the proposer's own default, mostly 4
max_new_tokens: null  # null is 128, or for a trace its end
eos_ids: null         # null is the model's own; mocks and traces have none
batch_size: 1
seed: 0
baseline: null        # also time plain decoding, for the speedup; null is true for a model
leaks: refuse         # or allow, to count what a proposer gains from answers that it has seen
output_dir: null      # null is a new folder under results/

sampling:
  temperature: null   # 0 is greedy; null is 1 for mocks and 0 for models and traces
  top_k: null
  top_p: null
  min_p: null
  logit_bias: null    # {1:5.0,3:-2.5}, or the path of a JSON file
  allowed_token_ids: null
  bad_words_ids: null
  repetition_penalty: null
  frequency_penalty: null
  presence_penalty: null
  min_new_tokens: null
  coupled: false      # share noise, so that every proposer gives the same tokens
  engine: transformers  # or vllm, llama_cpp: follow its order of controls and its penalty window

wandb:
  mode: disabled      # offline or online also sends each run's numbers and figures to Weights & Biases
  project: null       # null is WANDB_PROJECT, or specbench
  entity: null
  group: null         # null is the sweep's name
  tags: null

compilation_cache: true  # keep compiled programs on disk
profiler_dir: null       # write a JAX profiler trace there

distributed:
  enabled: false      # enough on Cloud TPU, and under Slurm with a task for each GPU
  coordinator: null   # host:port of process 0
  processes: null
  process_id: null

hydra:
  help:
    app_name: specbench
    template: |
      specbench: is a speculative decoding method lossless, and is it faster here?

      Usage: python -m specbench [-m] [group=choice ...] [key=value ...]

      Tasks:
        decode   (the default) run a method on prompts, and measure it
          python -m specbench                                   a mock pair, offline
          python -m specbench +experiment=quickstart            a real model, plain and speculative
          python -m specbench target=trace workload.path=logs.jsonl proposer=blend
          python -m specbench target=timed_trace target.shape=llama-3-8b workload.path=logs.jsonl proposer=blend
          python -m specbench -m proposer=suffix,blend draft_len=4,8          a sweep
        preview  show the first requests as text, and the counts, with no model
          python -m specbench task=preview target=hf workload=gsm8k
        audit    test whether a method keeps the target's distribution
          python -m specbench task=audit verifier=block
        record   send prompts to a running vLLM, llama-server or the like, and keep its answers as a trace
          python -m specbench task=record server.url=http://127.0.0.1:8080 workload.path=prompts.jsonl
        cache    build an n-gram cache from text or logs
          python -m specbench task=cache 'cache.inputs=[logs.jsonl]' cache.output=corpus.ngrams
        profile  time a model's passes on this device
          python -m specbench task=profile target.name=HuggingFaceTB/SmolLM2-360M-Instruct
        acceptance  record a draft head on a trace, so that proposer=recorded can replay it with no model
          python -m specbench task=acceptance target.name=... proposer=eagle3 proposer.checkpoint=... workload.path=logs.jsonl
        bounds   find what is left to gain, with an oracle for the draft length or for a cascade's part
          python -m specbench task=bounds workload.path=logs.jsonl proposer=suffix cost=h100 cost.model=llama-3-8b
        calibrate  time a running server, and fit the cost model to it
          python -m specbench task=calibrate server.url=http://127.0.0.1:8080 cost=h100 cost.model=qwen3-8b
        tune     find the best n-gram drafter or head for a trace and a device, and each engine's flags
          python -m specbench task=tune workload.path=logs.jsonl cost=h100 cost.model=llama-3-8b
        traffic  predict a server's TTFT, TPOT and latency at each rate of requests, or each concurrency
          python -m specbench task=traffic workload.path=logs.jsonl cost=h100 cost.model=llama-3-8b
        train    train a drafter on the target's own answers
          python -m specbench task=train target.name=... proposer=eagle3 workload.path=prompts.jsonl
        report   make tables, figures and a page from a folder of runs
          python -m specbench task=report report.runs=results

      Groups:
        target      what is decoded: a model (hf), a mock, or a recorded trace, which timed_trace also times
        proposer    what drafts tokens; draft is the model that proposer=draft_model uses
        length      how many tokens to draft in each round
        verifier    the rule that accepts them
        workload    the prompts; workload.path takes your own file
        cost        a device, for a predicted speedup
        experiment  a ready setup, added as +experiment=NAME

      Their choices:

      $APP_CONFIG_GROUPS
      Keys, for the choices made so far (--cfg job prints them alone):

      $CONFIG
