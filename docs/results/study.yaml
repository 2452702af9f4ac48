# The study of MEL against GRPO in docs/results.md. Its plan was fixed before any test problem was scored:
#
#   python docs/results/stories.py runs/stories
#   melrl study --config docs/results/study.yaml --methods GRPO MEL docs/results/SDPO.yaml --equal_tokens \
#       --grid model.optimizer.learning_rate=1e-4,3e-4,1e-3 --holdout 150 --sweep_seeds 100 \
#       --seeds 0 1 2 3 4 5 6 7 --primary pass@1:curve --jobs 2 --out runs/study
#
# The primary test is MEL - GRPO, with paired seeds, on greedy Pass@1 averaged over steps 8 and 16. Every other
# difference is secondary. All eight seeds are run and reported, whatever the first ones show.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  objective:
    class_path: MEL
    init_args:
      base: GRPO
      pairs: 1
      analyst:
        class_path: GuidedAnalyst
        init_args:
          part_tokens: 32
          prompt: |-
            Compare a wrong and a right answer, and say briefly what to learn from them.
            Problem: {question}
            Wrong attempt: {wrong}
            Right attempt: {right}
      validator:
        class_path: Replay
        init_args:
          # Straight after its notes, a small model answers in prose and is cut off. An example restores the format.
          prompt: |-
            Your notes:
            {experience}<|im_end|>
            <|im_start|>user
            A farm has 8 goats and 7 sheep. How many animals has it?<|im_end|>
            <|im_start|>assistant
            8 + 7 = 15<|im_end|>
            <|im_start|>user
            {prompt}
  compute:
    micro_batch_tokens: 2048  # a whole step, so that the examples are computed once
data:
  train: runs/stories
  validation: [runs/stories]
  problems_per_step: 12
  group_size: 8
  max_new_tokens: 14
  temperature: 0.8
  reward:
    class_path: MathReward
    init_args:
      answer_format: last_number
  prompt:
    instruction: ""
    stop: ["\n"]
    # Four examples show the format, so that the untrained model already finishes its answers.
    template: |
      <|im_start|>user
      A bus has 12 riders and 5 get off. How many stay on?<|im_end|>
      <|im_start|>assistant
      12 - 5 = 7<|im_end|>
      <|im_start|>user
      A car has 4 wheels. How many wheels have 6 cars?<|im_end|>
      <|im_start|>assistant
      4 * 6 = 24<|im_end|>
      <|im_start|>user
      A rope of 18 feet is cut into 3 equal parts. How long is each?<|im_end|>
      <|im_start|>assistant
      18 / 3 = 6<|im_end|>
      <|im_start|>user
      A farm has 8 goats and 7 sheep. How many animals has it?<|im_end|>
      <|im_start|>assistant
      8 + 7 = 15<|im_end|>
      <|im_start|>user
      {prompt}<|im_end|>
      <|im_start|>assistant
  evaluation:
    samples: 0
trainer:
  max_steps: 16
  val_check_interval: 8
  checkpoints:
    every: 4
    keep_last: 1
