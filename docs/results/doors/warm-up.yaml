seed_everything: 0
model:
  dtype: float32
  lora: null
  objective: SFT
  optimizer: {learning_rate: 3.0e-3, warmup_steps: 50, schedule: cosine}
data:
  problems_per_step: 32
  max_new_tokens: 16
trainer:
  max_steps: 600
  checkpoints: {every: 200, keep_last: 1}
