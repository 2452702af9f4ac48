# An overlay: SDPO whose teacher reads the feedback on a failure, for tasks where wins are rare and feedback is telling.
model:
  objective:
    class_path: SDPO
    init_args:
      feedback: true
