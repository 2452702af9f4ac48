# The SVAMP study of docs/results.md: the `svamp` config with one-line solutions, so that its runs fit two CPU cores.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  dtype: float32
  objective:
    class_path: MEL
    init_args:
      base: GRPO
      pairs: 1
      analyst:
        class_path: GuidedAnalyst
        init_args:
          part_tokens: 40
      validator:
        class_path: Replay
        init_args:
          # Straight after its notes, the model answers in prose and is cut off. One more example restores the format.
          prompt: |-
            Your notes:
            {experience}<|im_end|>
            <|im_start|>user
            Tom has 9 kites and buys 2 more. How many kites does he have?<|im_end|>
            <|im_start|>assistant
            9 + 2 = 11<|im_end|>
            <|im_start|>user
            {prompt}
  optimizer:
    learning_rate: 2.0e-4
data:
  train: svamp
  validation: [svamp]
  problems_per_step: 8
  group_size: 8
  max_new_tokens: 24
  temperature: 0.8
  reward:
    class_path: MathReward
    init_args:
      answer_format: last_number
  prompt:
    instruction: ""
    stop: ["\n"]
    # Four made-up examples show the format, so that the untrained model already finishes most answers.
    template: |
      <|im_start|>user
      Lena had 12 pencils. She gave 5 of them to a friend. How many pencils does she have now?<|im_end|>
      <|im_start|>assistant
      12 - 5 = 7<|im_end|>
      <|im_start|>user
      There are 4 shelves with 6 jars on each. How many jars are there?<|im_end|>
      <|im_start|>assistant
      4 * 6 = 24<|im_end|>
      <|im_start|>user
      A farm has 23 goats, 8 hens and 15 sheep. How many goats and sheep does it have?<|im_end|>
      <|im_start|>assistant
      23 + 15 = 38<|im_end|>
      <|im_start|>user
      18 plums are shared equally among 3 children. How many does each child get?<|im_end|>
      <|im_start|>assistant
      18 / 3 = 6<|im_end|>
      <|im_start|>user
      {prompt}<|im_end|>
      <|im_start|>assistant
  evaluation:
    samples: 0
trainer:
  max_steps: 24
  val_check_interval: 12
  checkpoints:
    every: 1
