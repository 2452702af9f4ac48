seed_everything: 0
model:
  name: model
  objective:
    class_path: melrl.objectives.MEL
    init_args:
      base:
        class_path: melrl.objectives.GRPO
        init_args:
          clip: 0.2
          kl_weight: 0.0
      analyst:
        class_path: melrl.objectives.FreeAnalyst
        init_args:
          prompt: '{question}.{wrong}.{right}'
          max_tokens: 16
      validator:
        class_path: melrl.objectives.Replay
        init_args:
          prompt: '{experience} {prompt}'
      leak_detector:
        class_path: melrl.objectives.LeakDetector
        init_args: {}
      pairs: 2
      weight: 1.0
      unaided_attempts: 0
  adapter: null
  quantization: null
  dtype: float32
  lora:
    rank: 2
    alpha: 4.0
    targets: null
  optimizer:
    learning_rate: 0.003
    warmup_steps: 2
    weight_decay: 0.0
    betas:
    - 0.9
    - 0.999
    max_grad_norm: 1.0
    minibatches: 1
    passes: 1
    schedule: constant
  compute:
    micro_batch_tokens: null
    kv_cache_gb: null
    gradient_checkpointing: false
    fast_path: true
    compile_decoder: false
  sampler: null
data:
  train:
    path: problems.jsonl
    split: null
    config: null
    question: null
    answer: null
    name: null
    limit: 5
    skip: 0
    encoding: null
    verbatim: false
    template: null
    special_tokens: false
    reward: null
    prompt: null
    weight: null
  validation:
  - path: problems.jsonl
    split: null
    config: null
    question: null
    answer: null
    name: toy
    limit: null
    skip: 5
    encoding: null
    verbatim: false
    template: null
    special_tokens: false
    reward: null
    prompt: null
    weight: null
  problems_per_step: 3
  group_size: 6
  max_new_tokens: 8
  temperature: 1.0
  reward:
    class_path: melrl.rewards.FunctionReward
    init_args:
      function: tests.support.toy_reward
      instruction: ''
      require_finished: true
      threshold: 1.0
      batched: false
      concurrency: null
  prompt:
    system: null
    instruction: null
    template: null
    stop: []
    template_args: null
  evaluation:
    samples: 4
    temperature: 0.6
    max_new_tokens: null
    pass_at: []
    top_p: 1.0
    top_k: null
  keep_overlap: false
  holdout: 0
trainer:
  max_steps: 2
  val_check_interval: 2
  default_root_dir: null
  max_generated_tokens: null
  checkpoints:
    every: 2
    keep_last: 1
    best_by: null
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: null
  logger: false
  callbacks: null
  enable_progress_bar: true
  enable_checkpointing: true
  max_time: null
  deterministic: null
  save_all_rollouts: false
