model:
  dtype: float32
  objective: GRPO
data:
  environment: docs.results.doors.Corridor
  max_turns: 3
  problems_per_step: 8
  group_size: 8
  max_new_tokens: 6
  evaluation: {samples: 0}
trainer:
  max_generated_tokens: 40000
  max_steps: 1000
  val_check_interval: 10
  checkpoints: {every: 100, keep_last: 1}
