model:
  objective:
    class_path: ERL
    init_args:
      max_tokens: 16
      reflection_prompt: "Reflect|{memory}|{question}|{attempt}"
      retry_prompt: "{reflection}|{prompt}"
