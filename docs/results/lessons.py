"""Would perfect lessons help? The whole experiment, from the repository's root:

    python -m docs.results.lessons runs/lessons

The model, the problems and MEL's prompts are those of study.yaml. The plan was fixed before its runs were scored:

- Four methods train for 10 steps: GRPO, and MEL on its own lessons, on true ones, and on the true ones of other
  problems. The seeds are 0 to 5, and paired. All are reported.
- All have the rate that study.yaml's sweep chose for each of its methods, on held-out problems.
- The primary test is true lessons - GRPO, on greedy Pass@1 averaged over steps 5 and 10. The rest is secondary.
- The lessons count as good if more replays are right with the true ones than with other problems'.
"""

import re
import sys
from pathlib import Path
from random import Random

import melrl
from docs.results import stories

HERE = Path(__file__).with_suffix("")
# For each operation: its stories, why it is the right one, and what tells each story apart.
OPERATIONS = {
    "add": (
        stories.SUMS["whole"],
        "Two parts are given, and their total is asked for.",
        (
            "someone has some and finds more",
            "two tins hold some and all are asked for",
            "some were lost and the number before is asked for",
            "one person has some more than another",
            "some were sold on each of two days",
            "some were given away and the rest kept",
        ),
    ),
    "subtract": (
        stories.SUMS["a"],
        "A total and one part are given, and the other part is asked for.",
        (
            "some are lost and those left are asked for",
            "someone has some and needs more",
            "it asks how many more one person has",
            "some are old and the others are asked for",
            "some were bought and the number before is asked for",
            "one person has some fewer than another",
        ),
    ),
    "multiply": (
        stories.PRODUCTS["whole"],
        "Equal groups are given, and their total is asked for.",
        (
            "there are bags with the same number in each",
            "someone finds the same number every day",
            "one person has several times as many",
            "several things are bought at one price each",
            "things are laid out in equal rows",
            "friends each get the same number",
        ),
    ),
    "divide": (
        stories.PRODUCTS["a"],
        "A total is given, and it is split into equal groups.",
        (
            "friends share a total equally",
            "a total is packed into equal bags",
            "a total is paid and the cost of one is asked for",
            "some are used each day and the days are asked for",
            "a total is split into equal piles",
            "a total is laid in rows and the rows are asked for",
        ),
    ),
}
LESSONS = {
    re.sub(r"\\{\w+\\}", r"\\w+", re.escape(story)): (
        f"Bifurcation point: The wrong attempt does not {operation} correctly.\n\n"
        f"Critique: {reason}\n\nHeuristic: When {cue}, {operation} the two numbers."
    )
    for operation, (wordings, reason, cues) in OPERATIONS.items()
    for story, cue in zip(wordings, cues, strict=True)
}


def true_lesson(problem, wrong, right):
    (lesson,) = (text for pattern, text in LESSONS.items() if re.fullmatch(pattern, problem.question))
    return lesson


def other_lesson(problem, wrong, right):
    """The true lesson of another wording."""
    own = true_lesson(problem, wrong, right)
    return Random(problem.question + wrong).choice([text for text in LESSONS.values() if text != own])


if __name__ == "__main__":
    out = Path(sys.argv[1])
    stories.write(out / "stories")
    settings = {
        "data.train": out / "stories",
        "data.validation": [out / "stories"],
        "model.optimizer.learning_rate": 3e-4,
        "trainer.max_steps": 10,
        "trainer.val_check_interval": 5,
    }
    methods = ["GRPO", "MEL", str(HERE / "true.yaml"), str(HERE / "other.yaml")]
    plan = {"methods": methods, "seeds": range(6), "primary": "pass@1:curve", "overrides": settings, "jobs": 2}
    melrl.study(HERE.parent / "study.yaml", out, **plan)
    arms = {"MEL": "Own lessons", "true": "True lessons", "other": "Other problems' lessons"}
    names = {str(out / f"{arm}-seed0"): name for arm, name in arms.items()}
    print(melrl.compare(sorted(out.glob("*-seed?")), out / "report", primary=plan["primary"], names=names).text())
