model:
  objective:
    class_path: SDPO
    init_args:
      feedback: true
      prompt: "{solution}|{prompt}"
      feedback_prompt: "{feedback}|{prompt}"
