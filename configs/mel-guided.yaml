# An overlay: MEL for a model too small to follow a format, with short prompts and one pair a group.
model:
  objective:
    class_path: MEL
    init_args:
      pairs: 1
      analyst:
        class_path: GuidedAnalyst
        init_args:
          part_tokens: 40
          prompt: |-
            Compare a wrong and a right attempt, and say briefly what to learn from them.
            Problem: {question}
            Wrong attempt:
            {wrong}
            Right attempt:
            {right}
      validator:
        class_path: Replay
        init_args:
          prompt: |-
            Your notes:
            {experience}

            {prompt}
