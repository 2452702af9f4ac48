model:
  objective:
    init_args:
      analyst:
        class_path: GivenAnalyst
        init_args:
          lesson: docs.results.lessons.true_lesson
