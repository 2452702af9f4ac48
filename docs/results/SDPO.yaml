# SDPO for study.yaml. Its teacher reads the right solution as one more example, so that it keeps to the format.
model:
  objective:
    class_path: SDPO
    init_args:
      prompt: |-
        {prompt}<|im_end|>
        <|im_start|>assistant
        {solution}<|im_end|>
        <|im_start|>user
        {prompt}
