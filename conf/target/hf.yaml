# A Hugging Face checkpoint, of one of the families in docs/reference/families.md.
_target_: specbench.targets.transformer.load.load_hf
name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
dtype: auto  # float32, bfloat16, or auto: bfloat16 unless the checkpoint is in float32
revision: null  # a branch, tag or commit on the hub
max_context: null  # the longest text, prompt included; by default the model's own
kernels: auto  # native (C++, on a CPU), gpu, cudnn, xla, or auto: native on a CPU, gpu on an accelerator
mesh:
  data: 1  # data parallelism: devices that share out the batch
  tensor: 1  # devices that share out each layer
