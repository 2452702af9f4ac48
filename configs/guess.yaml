# Episodes: a 135M model looks for a number, and hears whether each guess is too low or too high.
seed_everything: 0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  objective: GRPO
  optimizer:
    learning_rate: 3.0e-4
data:
  train: guess
  validation: [guess]  # ranges that training never sees
  environment: melrl.environments.Guess
  max_turns: 4
  problems_per_step: 8
  group_size: 8
  max_new_tokens: 8
  prompt:
    system: Play the game.  # the template's own is longer than a whole game
  evaluation:
    samples: 0
trainer:
  max_steps: 30
  val_check_interval: 10
