model:
  objective:
    class_path: MEL
    init_args:
      analyst:
        class_path: FreeAnalyst
        init_args: {prompt: "Compare|{question}|{wrong}|{right}", max_tokens: 16}
      validator:
        class_path: Replay
        init_args: {prompt: "{experience}|{prompt}"}
