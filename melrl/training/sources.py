"""The sets that a run trains and validates on, each with its task, and the mixture that training draws from."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from melrl.credentials import without_secrets
from melrl.engine.step import rollout_metrics
from melrl.engine.streams import index_at, spare_indices, step_indices, turns
from melrl.engine.tasks import Task
from melrl.errors import require
from melrl.policy.prompts import Prompter
from melrl.problems import ProblemSet, Source
from melrl.problems.loading import for_math, read_problems
from melrl.problems.problem_set import digest
from melrl.prompt_format import PromptFormat
from melrl.records import Group, Problem
from melrl.rewards import MathReward, MathVerifyReward, Reward, WeightedReward
from melrl.rewards.function import as_reward
from melrl.training.describe import choices_in, describe
from melrl.training.fingerprints import of_code, of_columns

logger = logging.getLogger("melrl")

_BY_SOURCE = ("reward", "right", "finished", "length", "mixed_groups")
_MATH_REWARDS = (MathReward, MathVerifyReward)


@dataclass(frozen=True)
class TaskSet:
    """A source's problems, with the task that poses and grades them."""

    problems: ProblemSet
    task: Task
    source: Source

    @classmethod
    def load(cls, source: Any, split: str, reward: Reward, prompt: PromptFormat) -> "TaskSet":
        problems = read_problems(source, split).as_written()
        source = problems.source
        if source.reward is not None:
            reward = as_reward(source.reward)
        unanswered = [problem.id for problem in problems if not problem.answer]
        if unanswered and any(isinstance(each, _MATH_REWARDS) for each in _parts(reward)):
            require(
                len(unanswered) < len(problems),
                f"{problems.origin} has no answers for {type(reward).__name__} to compare with. Name their column with "
                "`answer`, or give the task a reward of its own.",
            )
            problems = problems.without(unanswered, "with no answer")
        decider = reward
        while isinstance(decider, WeightedReward):
            decider = decider.rewards[decider.correct_by]
        problems = for_math(problems, decider.answer_format) if isinstance(decider, MathReward) else problems
        return cls(problems, Task.of(reward, prompt, source.prompt), source)

    @property
    def name(self) -> str:
        return self.problems.name

    def summary(self, reveal: bool = False) -> dict[str, Any]:
        """Name, size, and a hash of the problems and the source's settings. Format 2 hashed `reveal`ed secrets."""
        own = describe({"reward": self.source.reward and self.task.reward, "prompt": self.source.prompt}, reveal)
        own = choices_in(own if reveal else without_secrets(own))
        fingerprint = digest(self.problems.fingerprint + json.dumps(own)) if own else self.problems.fingerprint
        return {"name": self.name, "problems": len(self.problems), "fingerprint": fingerprint}

    def fingerprints(self, key: str) -> dict[str, str]:
        """Hashes of its own reward's code and, unless the reward is known to read none, of the other columns."""
        code = of_code(self.source.reward and self.task.reward, f"{key}.reward")
        covered = self.source.exact or all(type(each) in _MATH_REWARDS for each in _parts(self.task.reward))
        return code if covered else code | {f"{key}.columns": of_columns(self.problems)}

    def hold_out(self, count: int) -> tuple["TaskSet", "TaskSet"]:
        """The rest, and `count` problems as a set of their own. They are the same whatever the seed."""
        size, name = len(self.problems), f"{self.name}-holdout"
        require(count < size, f"Holding out {count:,} problems leaves none of the {size:,} of {self.name} to train on.")
        ids = sorted((problem.id for problem in self.problems), key=digest)
        held = self.problems.without(ids[count:], "left for training")
        held = replace(held, name=name, _problems=tuple(replace(problem, source=name) for problem in held))
        return replace(self, problems=self.problems.without(ids[:count], "held out")), replace(self, problems=held)

    def check_format(self, prompter: Prompter) -> None:
        """Refuse or warn of a prompt format that does not suit the model."""
        self.task.encode(prompter, first := self.problems[0])
        is_text = first.verbatim and not (first.verbatim.messages or first.verbatim.special_tokens)
        if is_text and prompter.tokenizer.chat_template:
            logger.warning(
                '%s is verbatim text, so it gets no chat template. For a user\'s message, set `template: "{%s}"` in '
                "place of `verbatim`. If it is in the model's chat format already, set `special_tokens: true`.",
                *(self.name, self.problems.question_column),
            )

    def longer_than(self, tokens: int, prompter: Prompter) -> list[str]:
        """The ids of the problems with such prompts."""
        return [problem.id for problem in self.problems if len(self.task.encode(prompter, problem)) > tokens]

    def fitting(self, prompter: Prompter, context_length: int, new_tokens: int) -> "TaskSet":
        """Without the problems whose prompts leave no room for a rollout."""
        too_long = self.longer_than(context_length - new_tokens, prompter)
        require(
            len(too_long) < len(self.problems),
            f"No training prompt leaves room for data.max_new_tokens={new_tokens} in the model's context of "
            f"{context_length} tokens ({self.name}).",
        )
        problems = self.problems.without(too_long, "too long for the model")
        logger.log(logging.WARNING if too_long else logging.INFO, "Training on %s", problems.summary())
        return replace(self, problems=problems)


def _parts(reward: Reward) -> list[Reward]:
    if isinstance(reward, WeightedReward):
        return [part for each in reward.rewards.values() for part in _parts(each)]
    return [reward]


def check_mixture(sets: Sequence[TaskSet]) -> None:
    names, weighted = [each.name for each in sets], {each.source.weight is not None for each in sets}
    require(
        len(set(names)) == len(names),
        f"The training sources are called {', '.join(names)}. Give each a `name` of its own.",
    )
    require(len(weighted) == 1, "Give every training source a `weight`, or none, to mix them by size.")


class Mixture:
    """The training sets. Which problems a step gets depends on the seed and the step alone."""

    def __init__(self, sets: Sequence[TaskSet]) -> None:
        self.sets, self.names = sets, [each.name for each in sets]
        self.weights = [each.source.weight or len(each.problems) for each in sets]

    def step(self, count: int, seed: int, step: int) -> tuple[list[Problem], Iterator[Problem]]:
        """A step's problems, and spare ones without end."""
        sizes, start = [len(each.problems) for each in self.sets], (step - 1) * count
        if len(sizes) == 1:
            problems, indices = self.sets[0].problems, step_indices(sizes[0], count, seed, step)
            spare = (problems[index] for index in spare_indices(sizes[0], indices, seed, step))
            return [problems[index] for index in indices], spare
        order = turns(self.weights, start)
        chosen = [(at, index_at(sizes[at], drawn, seed, at)) for at, drawn in islice(order, count)]
        spares = [
            spare_indices(size, [index for of, index in chosen if of == at], seed, step, at)
            for at, size in enumerate(sizes)
        ]
        return [self._problem(*each) for each in chosen], (self._problem(at, next(spares[at])) for at, _ in order)

    def _problem(self, at: int, index: int) -> Problem:
        problem = self.sets[at].problems[index]
        return replace(problem, id=f"{self.names[at]}/{problem.id}")  # two sources may pose one question differently

    def summary(self, reveal: bool = False) -> dict[str, Any]:
        if len(self.sets) == 1:
            return self.sets[0].summary(reveal)
        shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
        return {
            "name": "+".join(self.names),
            "problems": sum(len(each.problems) for each in self.sets),
            "fingerprint": digest(json.dumps([shares, [each.summary(reveal)["fingerprint"] for each in self.sets]])),
        }

    def metrics(self, groups: Sequence[Group]) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        for name in self.names if len(self.sets) > 1 else ():
            own = [group for group in groups if group.problem.source == name]
            values = rollout_metrics(own) if own else {}
            metrics[f"train/source/{name}/problems"] = len(own)
            metrics |= {f"train/source/{name}/{key}": values.get(key) for key in _BY_SOURCE}
        return metrics


def report_unused(
    train: Sequence[TaskSet], validation: Sequence[TaskSet], reward: Reward, prompt: PromptFormat
) -> None:
    """Warn of settings that reach no problem, and of a benchmark that is not posed as its training set is."""
    sets = [*train, *validation]
    for name in ("system", "instruction", "template"):
        takers = [each for each in sets if not each.source.verbatim and getattr(each.source.prompt, name, None) is None]
        if getattr(prompt, name) and not takers:
            logger.warning("data.prompt.%s reaches no problem: every source is verbatim, or sets its own.", name)
    if type(reward) is not MathReward and all(each.source.reward is not None for each in sets):
        logger.warning("data.reward grades no problem: every source has a reward of its own.")
    for benchmark in validation:
        alike = [each.source for each in train if each.source.path == benchmark.source.path]
        for name in ("reward", "prompt", "verbatim", "template"):
            if alike and all(getattr(each, name) for each in alike) and not getattr(benchmark.source, name):
                logger.warning("%s has `%s` set for training, and not for validation.", benchmark.source.path, name)
