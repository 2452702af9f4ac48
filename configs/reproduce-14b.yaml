# The recipe of the MEL paper (arXiv 2602.10224) for Qwen3-14B-Base: all weights, on 8 GPUs of 80 GB. Never run there.
# vLLM shares those GPUs, and sleeps during each update.
seed_everything: 0
model:
  name: Qwen/Qwen3-14B-Base
  objective:
    class_path: MEL
    init_args:
      base: GRPO
      analyst:
        class_path: FreeAnalyst
        init_args:
          max_tokens: 1024
  lora: null
  dtype: bfloat16
  sampler:
    class_path: VLLM
    init_args:
      arguments: --tensor-parallel-size 2  # 4 engines: 8 whole copies would leave too little KV cache
  optimizer:
    learning_rate: 1.0e-6
  compute:
    micro_batch_tokens: 16384
    gradient_checkpointing: true
data:
  train: dapo-math-17k
  validation: [aime24, aime25, amc23, math500, olympiadbench]
  problems_per_step: 128
  group_size: 8
  max_new_tokens: 4096
  temperature: 1.0
  evaluation:
    samples: 8
    temperature: 0.6
trainer:
  max_steps: 140
  val_check_interval: 10
  accelerator: gpu
  devices: 8
  strategy: fsdp
  checkpoints:
    every: 10
    keep_last: 1
