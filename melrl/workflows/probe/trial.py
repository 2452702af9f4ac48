"""One batch of a probe: MEL's lessons, each tried against no lesson and against another problem's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from melrl.engine.actor import PolicyActor
from melrl.objectives import MEL, MetaExperience, Replay, ShuffledReplay
from melrl.records import Group

ProblemHint = tuple[str, str]  # a problem's id, and the hint of one of its lessons


def try_lessons(
    mel: MEL, groups: Sequence[Group], actor: PolicyActor, attempts: int, earlier: Sequence[ProblemHint]
) -> dict[str, Any]:
    """The batch's record. The attempts with no lesson are fresh, since a group was picked for being mixed."""
    validator = mel.validator if isinstance(mel.validator, Replay) else Replay()
    if isinstance(validator, ShuffledReplay):
        validator = Replay(validator.prompt)
    rollout_tokens = actor.generated_tokens
    with actor.phase("analysis"):
        analysed = mel.analyst.analyse([pair for group in groups for pair in mel.pairs_of(group, actor)], actor)
    analysis_tokens = actor.generated_tokens - rollout_tokens

    hinted = mel.with_hints([each for each in analysed if each.outcome is None], validator, actor)
    with actor.phase("replay with the own lesson"):
        replayed = validator.replay(hinted, actor, attempts)
    replay_tokens = actor.generated_tokens - rollout_tokens - analysis_tokens
    lessons = [each for each in replayed if each.replays]

    pool = [*earlier, *((each.problem.id, each.hint) for each in lessons)]
    with actor.phase("replay with another lesson"):
        swapped = validator.replay([_with_another_hint(each, pool, actor) for each in lessons], actor, attempts)
    with actor.phase("replay with no lesson"):
        problems = list({each.problem.id: each.problem for each in lessons}.values())
        unaided = {group.problem.id: group for group in actor.attempt(problems, count=attempts)}
    return {
        "problems": len(groups),
        "mixed": sum(group.mixed for group in groups),
        "rollouts": sum(len(group.completions) for group in groups),
        "right": sum(len(group.right) for group in groups),
        "tokens": {"rollouts": rollout_tokens, "analyses": analysis_tokens, "replays": replay_tokens / attempts},
        "unusable": [each.outcome for each in (*analysed, *replayed) if each.outcome],
        "lessons": [
            {
                **own.problem.to_record(),
                **{name: getattr(own, name) for name in ("wrong", "right", "text", "hint", "leak")},
                "other_hint": other.hint,
                "own": list(own.replays),
                "other": list(other.replays),
                "none": [
                    {"text": each.transcript, "correct": each.correct} for each in unaided[own.problem.id].completions
                ],
            }
            for own, other in zip(lessons, swapped, strict=True)
        ],
    }


def _with_another_hint(lesson: MetaExperience, pool: Sequence[ProblemHint], actor: PolicyActor) -> MetaExperience:
    hints = [hint for problem, hint in pool if problem != lesson.problem.id]
    return replace(lesson, hint=actor.random.choice(hints) if hints else "", replays=())
