"""The sets that a run trains and validates on, each with its task."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from melrl.credentials import without_secrets
from melrl.engine.tasks import Task
from melrl.environments.base import Tools
from melrl.errors import require
from melrl.policy.prompts import Prompter
from melrl.policy.turns import check_tools
from melrl.problems import Curriculum, ProblemSet, Source, find_overlap
from melrl.problems.loading import for_math, read_problems
from melrl.problems.overlap import find_same_episodes
from melrl.problems.problem_set import digest
from melrl.problems.reading import Needs
from melrl.prompt_format import PromptFormat
from melrl.records import Verbatim
from melrl.rewards import MathReward, Reward, TRLReward, WeightedReward
from melrl.rewards.base import NoReward
from melrl.rewards.kinds import MATH_REWARDS, is_math, parts_of
from melrl.rewards.weighted import as_reward
from melrl.training.curricula import PREVIEW, TEST_SIZE, first_problems
from melrl.training.describe import choices_in, describe
from melrl.training.fingerprints import of_code, of_columns
from melrl.training.tracked_state import TrackedState

logger = logging.getLogger("melrl")


class Shared(NamedTuple):
    """The data's settings, which a source takes unless it has its own. `reward` is None where none was given."""

    reward: Reward | None
    prompt: PromptFormat = PromptFormat()
    environment: Any = None
    tools: Tools | None = None
    max_turns: int | None = None
    only_questions: bool = False
    holdout: int = 0
    track: Callable[[Curriculum], TrackedState] = TrackedState

    def task(self, source: Source | None = None) -> Task:
        own = {name: getattr(source, name, None) for name in ("reward", "environment", "tools", "max_turns")}
        reward, environment, tools, max_turns = (
            getattr(self, name) if own[name] is None else own[name] for name in own
        )
        if reward is None:
            reward = MathReward() if environment is None else NoReward()
        return Task.of(as_reward(reward), self.prompt, source.prompt if source else None, environment, tools, max_turns)


@dataclass(frozen=True)
class TaskSet:
    """A source's problems, with the task that poses and grades them.

    Attributes:
        curriculum: If training draws from one, its state. `problems` are then only its first few.
        recipe: That curriculum's class and arguments, before its state could change any.
        kept_out: The benchmarks whose problems it must not hand out.
    """

    problems: ProblemSet
    task: Task
    source: Source
    curriculum: TrackedState | None = None
    recipe: Any = None
    kept_out: tuple["TaskSet", ...] = ()

    @classmethod
    def load(cls, given: Any, split: str, shared: Shared, graded: bool = True) -> "TaskSet":
        """Read a source as its task needs it. One that is not `graded` only shows replies, and needs no answers."""
        own = settings_of(given)
        task = shared.task(own)
        require(
            task.is_episodic or not (own and own.max_turns),
            f"{own and own.path}: max_turns has no effect without an environment or tools.",
        )
        if own and isinstance(own.path, Curriculum):
            return cls._of_curriculum(shared.track(own.path), own, task, split, shared.holdout)
        reward, episodes = task.reward, task.environment is not None
        needs = Needs(is_math(reward) and graded, episodes, shared.only_questions and not task.is_episodic)
        problems = read_problems(given, split, needs).as_written()
        source, decider = problems.source, reward
        while isinstance(decider, WeightedReward):
            decider = decider.rewards[decider.correct_by]
        if is_math(reward) or needs.only_questions or source.clean_up:
            problems = for_math(problems, decider.answer_format if graded and isinstance(decider, MathReward) else None)
        if _is_trls_text(problems, task, shared.prompt):
            problems = problems.with_problems(
                replace(each, verbatim=Verbatim(special_tokens=True)) for each in problems
            )
        if needs.math and (unanswered := [problem.id for problem in problems if not problem.answer]):
            require(
                len(unanswered) < len(problems),
                f"{problems.origin} has no answers for {type(reward).__name__} to compare with. Name their column with "
                "`answer`, or give the task a reward of its own.",
            )
            problems = problems.without(unanswered, "with no answer")
        return cls(problems, task, source)

    @classmethod
    def _of_curriculum(cls, state: TrackedState, source: Source, task: Task, split: str, holdout: int) -> "TaskSet":
        with state.as_at_first():
            if split == "test":
                return cls(first_problems(state, source, source.limit or TEST_SIZE, test=True), task, source)
            require(source.limit is None, f"{source.path} has no end in training, so `limit` has no effect.")
            recipe = describe(source.path)
            return cls(first_problems(state, source, PREVIEW + holdout, test=False), task, source, state, recipe)

    @property
    def name(self) -> str:
        return self.problems.name

    @property
    def _own_code(self) -> dict[str, Any]:
        source = self.source
        return {"reward": source.reward and self.task.reward, "environment": source.environment, "tools": source.tools}

    def summary(self, reveal: bool = False) -> dict[str, Any]:
        """Name, size, and a hash of the problems and the source's settings. Format 2 hashed `reveal`ed secrets."""
        own = describe(self._own_code | {"prompt": self.source.prompt, "max_turns": self.source.max_turns}, reveal)
        own["curriculum"] = self.recipe
        own = choices_in(own if reveal else without_secrets(own))
        fingerprint = digest(self.problems.fingerprint + json.dumps(own)) if own else self.problems.fingerprint
        return {
            "name": self.name,
            "problems": None if self.curriculum else len(self.problems),
            "fingerprint": fingerprint,
        }

    def fingerprints(self, key: str) -> dict[str, str]:
        """Hashes of its own code and, unless the task is known to read none, of the other columns."""
        code = of_code(self._own_code | {"curriculum": self.curriculum and self.curriculum.owner}, key)
        reads_none = not self.task.environment and all(
            type(each) in MATH_REWARDS for each in parts_of(self.task.reward)
        )
        covered = self.source.exact or reads_none
        return code if covered else code | {f"{key}.columns": of_columns(self.problems)}

    def hold_out(self, count: int) -> tuple["TaskSet", "TaskSet"]:
        """The rest, and `count` problems as a set of their own. They are the same whatever the seed."""
        size, name = len(self.problems), f"{self.name}-holdout"
        require(count < size, f"Holding out {count:,} problems leaves none of the {size:,} of {self.name} to train on.")
        ids = sorted((problem.id for problem in self.problems), key=digest)
        held = self.problems.without(ids[count:], "left for training")
        held = replace(held, name=name, _problems=tuple(replace(problem, source=name) for problem in held))
        rest = replace(self, problems=self.problems.without(ids[:count], "held out"))
        return rest, TaskSet(held, self.task, self.source)

    def overlap(self, benchmark: "TaskSet") -> list[str]:
        has_secrets = self.task.environment or benchmark.task.environment
        return (find_same_episodes if has_secrets else find_overlap)(self.problems, benchmark.problems)

    def check_format(self, prompter: Prompter) -> None:
        """Refuse or warn of a prompt format that does not suit the model."""
        first = self.problems[0]
        if self.task.tools:
            check_tools(self.task.prompter(prompter), first)
        self.task.encode(prompter, first)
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
        if self.curriculum:  # whose problems are checked as they are drawn
            logger.info("Training on %s, a curriculum", self.name)
            return self
        problems = self.problems.without(too_long, "too long for the model")
        logger.log(logging.WARNING if too_long else logging.INFO, "Training on %s", problems.summary())
        return replace(self, problems=problems)


def _is_trls_text(problems: ProblemSet, task: Task, shared: PromptFormat) -> bool:
    """Whether it has TRL's `prompt` of text, which is all that the model reads, and nothing asks for more."""
    whole = task.own_format or shared
    is_text = problems.question_column == "prompt" and not problems.source.exact and not problems[0].messages
    is_bare = not (
        task.instruction or whole.system or whole.template or whole.template_args or problems.source.clean_up
    )
    return is_text and is_bare and any(isinstance(part, TRLReward) for part in parts_of(task.reward))


def settings_of(given: Any) -> Source | None:
    """The settings that a source brings, which a name or plain rows do not."""
    if isinstance(given, ProblemSet):
        return given.source
    source = Source(given) if isinstance(given, Curriculum) else given
    if not isinstance(source, Source):
        return None
    if isinstance(source.path, Curriculum) and source.reward is None:
        return replace(source, reward=source.path.default_reward)
    return source


def report_unused(train: Sequence[TaskSet], validation: Sequence[TaskSet], shared: Shared) -> None:
    """Warn of settings that reach no problem, and of a benchmark that is not posed as its training set is."""
    sets, prompt = [*train, *validation], shared.prompt
    for name in ("system", "instruction", "template"):
        takers = [each for each in sets if not each.source.verbatim and getattr(each.source.prompt, name, None) is None]
        if getattr(prompt, name) and not takers:
            logger.warning("data.prompt.%s reaches no problem: every source is verbatim, or sets its own.", name)
    for name in ("reward", "environment", "tools", "max_turns"):
        given = getattr(shared, name)
        if given and type(given) is not MathReward and all(getattr(each.source, name) is not None for each in sets):
            logger.warning("data.%s reaches no problem: every source has its own.", name)
    for benchmark in validation:
        alike = [each.source for each in train if each.source.path == benchmark.source.path]
        for name in ("reward", "prompt", "verbatim", "template", "environment", "tools"):
            if alike and all(getattr(each, name) for each in alike) and not getattr(benchmark.source, name):
                logger.warning("%s has `%s` set for training, and not for validation.", benchmark.source.path, name)
