# Tools: a model that may call a calculator on word problems. Its template must know tools, which SmolLM2's does not.
seed_everything: 0
model:
  name: HuggingFaceTB/SmolLM3-3B
  objective: GRPO
  optimizer:
    learning_rate: 2.0e-5
data:
  train: gsm8k
  validation:
    - {path: gsm8k, limit: 200}
  tools: [melrl.environments.calculate]
  max_turns: 6
  problems_per_step: 8
  group_size: 8
  max_new_tokens: 320
  prompt:
    template_args: {enable_thinking: false}
  evaluation:
    samples: 0
trainer:
  max_steps: 50
  val_check_interval: 10
