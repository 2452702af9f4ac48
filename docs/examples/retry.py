from dataclasses import dataclass

from melrl.objectives import GRPO, NLLLoss, Objective, Plan, Term, unaided


@dataclass
class Retry(Objective):
    """GRPO, plus a second look at a failure. A retry that succeeds is taught as if it were a first attempt."""

    weight: float = 0.5

    def plan(self, groups, actor):
        prompts = {}
        for index, group in enumerate(groups):
            if group.wrong:
                failure = actor.random.choice(group.wrong).text
                prompt = f"This attempt was wrong: {failure}\n\nTry again. {actor.prompt(group.problem)}"
                if actor.fits(actor.encode(prompt, group.problem)):
                    prompts[index] = prompt
        with actor.phase("retry"):
            retries = actor.attempt([groups[i].problem for i in prompts], prompts=[*prompts.values()], count=2)

        lessons = [[] for _ in groups]
        for index, retry in zip(prompts, retries, strict=True):
            lessons[index] = [unaided(success, retry.problem, actor) for success in retry.right]

        term = Term(lessons, NLLLoss(), weight=self.weight, metric="retry/nll")
        return GRPO().plan(groups, actor) + Plan([term], metrics={"retry/rescued": sum(map(bool, lessons))})
