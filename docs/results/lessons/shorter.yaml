model:
  dtype: bfloat16
trainer:
  max_steps: 12
  val_check_interval: 6
