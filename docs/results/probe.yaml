# The probes of docs/results.md: one task and one set of prompts for every size of model. Set `model.name` for each.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  objective:
    class_path: MEL
    init_args:
      pairs: 1
      analyst:
        class_path: GuidedAnalyst
        init_args:
          part_tokens: 48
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
            Write an equation that makes 50 from the numbers 36 and 14. Use each number once.<|im_end|>
            <|im_start|>assistant
            36 + 14<|im_end|>
            <|im_start|>user
            {prompt}
  compute:
    kv_cache_gb: 8
    micro_batch_tokens: 2048
data:
  train: {path: countdown, config: 2-of-30}
  problems_per_step: 64
  group_size: 8
  max_new_tokens: 14
  temperature: 0.8
  reward:
    class_path: CountdownReward
    init_args:
      answer_format: last_expression
  prompt:
    instruction: ""
    stop: ["\n"]
    template: |
      <|im_start|>user
      Write an equation that makes 35 from the numbers 42 and 7. Use each number once.<|im_end|>
      <|im_start|>assistant
      42 - 7<|im_end|>
      <|im_start|>user
      Write an equation that makes 99 from the numbers 3 and 33. Use each number once.<|im_end|>
      <|im_start|>assistant
      3 * 33<|im_end|>
      <|im_start|>user
      Write an equation that makes 8 from the numbers 5 and 40. Use each number once.<|im_end|>
      <|im_start|>assistant
      40 / 5<|im_end|>
      <|im_start|>user
      Write an equation that makes 50 from the numbers 36 and 14. Use each number once.<|im_end|>
      <|im_start|>assistant
      36 + 14<|im_end|>
      <|im_start|>user
      {prompt}<|im_end|>
      <|im_start|>assistant
