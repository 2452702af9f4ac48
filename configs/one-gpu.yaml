# QLoRA on Qwen3-4B-Base for one GPU of 24 GB or more. Its sizes are estimates, and it has not been run on one:
#   4-bit layers and a bf16 embedding                                    2.7 GiB
#   the adapter, its gradient and AdamW's moments (33M x 16 bytes)       0.5 GiB
#   while sampling: the KV cache (144 KiB a token, about 45 rows)       15   GiB
#   while updating: 8,192 checkpointed tokens, one layer, the logits     5   GiB
seed_everything: 0
model:
  name: Qwen/Qwen3-4B-Base
  quantization: 4bit
  objective:
    class_path: MEL
    init_args:
      base: GRPO
      analyst:
        class_path: GuidedAnalyst  # a base model follows no format
        init_args:
          part_tokens: 192
  optimizer:
    learning_rate: 1.0e-5
    warmup_steps: 5
  compute:
    micro_batch_tokens: 8192
    kv_cache_gb: .inf  # 80% of the memory that is free
    gradient_checkpointing: true
data:
  train: dapo-math-17k
  validation: [math500, aime24, amc23]
  problems_per_step: 16
  group_size: 8
  max_new_tokens: 2048
  temperature: 1.0
  evaluation:
    samples: 0  # greedy only: each sample of 570 problems takes as long as four steps' rollouts
trainer:
  max_steps: 200
  val_check_interval: 25
