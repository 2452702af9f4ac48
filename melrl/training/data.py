"""The DataModule: problems in, graded groups of rollouts out."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule

from melrl import limits
from melrl.engine.actor import PolicyActor
from melrl.engine.rollouts import Attempts, RolloutEngine, RolloutSettings
from melrl.engine.settings import Evaluation
from melrl.engine.step import StepResult
from melrl.environments.base import STEP_CONCURRENCY, STEP_TIMEOUT, MakeEnvironment, Tools, check_settings
from melrl.errors import require, require_at_least
from melrl.policy.prompts import Prompter
from melrl.problems import Curriculum, ProblemSet, Source
from melrl.prompt_format import PromptFormat
from melrl.records import Group, Problem
from melrl.rewards import MathReward
from melrl.rewards.kinds import is_math
from melrl.rewards.trl import TrainerState, trainer_state
from melrl.rewards.weighted import RewardLike, as_reward
from melrl.training.describe import describe, is_mixture
from melrl.training.mixture import Mixture, check_mixture, summary_of
from melrl.training.sources import Shared, TaskSet, report_unused, settings_of
from melrl.training.tracked_state import TrackedState
from melrl.training.typed import Trainer

logger = logging.getLogger("melrl")


class _Batch:
    size: int  # problems

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Yield one tensor of the batch's size, since `self.log` takes the size from the first that it finds."""
        yield torch.empty(self.size)


class Rollouts(_Batch):
    """A training batch: one step's graded groups, and the actor that made them."""

    result: StepResult  # from `training_step`, for the callbacks. A subclass's override may return something else

    def __init__(self, groups: list[Group], actor: PolicyActor) -> None:
        self.groups, self.actor, self.size = groups, actor, len(groups)


class Benchmarks(_Batch):
    """The one validation batch. It holds every benchmark, so that no limit on batches leaves one out of the average."""

    def __init__(self, problems: dict[str, list[Problem]]) -> None:
        self.problems, self.size = problems, sum(map(len, problems.values()))


class RolloutDataModule(LightningDataModule):
    trainer: Trainer

    def __init__(
        self,
        train: str | Source | Curriculum | list[str | Source | Curriculum] | None = None,
        validation: Sequence[str | Source | Curriculum] = (),
        problems_per_step: int = 8,
        group_size: int = 8,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        reward: RewardLike | list[RewardLike] | None = None,
        prompt: PromptFormat = PromptFormat(),
        evaluation: Evaluation = Evaluation(),
        keep_overlap: bool = False,
        holdout: int = 0,
        environment: MakeEnvironment | None = None,
        tools: Tools | None = None,
        max_turns: int | None = None,
        step_timeout: float = STEP_TIMEOUT,
        step_concurrency: int = STEP_CONCURRENCY,
        revisit: float = 0.0,
    ) -> None:
        """The problems, and how rollouts are sampled and graded.

        Args:
            train: A catalog name, hub id, file or `Curriculum`, or a list of them to mix. In Python, also a
                `datasets.Dataset` or a list of problems.
            validation: The benchmarks, each given like a source of `train`.
            problems_per_step: The batch size, over all ranks together.
            group_size: Rollouts for each problem.
            max_new_tokens: The length cap of each reply.
            temperature: For rollouts, analyses and replays.
            reward: A `Reward`, a `function(problem, text)` that returns a score, a function of TRL's, or a list of
                these to sum. By default MathReward, or none with an environment.
            prompt: How a question becomes a prompt.
            evaluation: How validation samples.
            keep_overlap: Train also on problems that stand in a validation set.
            holdout: Keep this many problems of each training source out of training, and validate on them in place of
                the benchmarks. For choosing settings.
            environment: An `Environment` class, or any callable that makes one. It answers each reply of an episode.
            tools: Functions with type hints and docstrings, which the model may call.
            max_turns: The most replies in an episode. By default 10.
            step_timeout: Seconds for one call of an environment or a tool.
            step_concurrency: The most such calls that a rank has in progress.
            revisit: The largest share of a step for problems that come back since their rewards differed.
        """
        super().__init__()
        limits.require_within("data.problems_per_step", problems_per_step, 1, limits.PROBLEMS_PER_STEP)
        limits.require_within("data.max_new_tokens", max_new_tokens, 1, limits.NEW_TOKENS)
        limits.require_within("data.group_size", group_size, 1, limits.SAMPLES)
        rollouts = problems_per_step * group_size
        limits.require_within("data.problems_per_step x data.group_size", rollouts, 1, limits.ROLLOUTS_PER_STEP)
        require(0 < temperature < math.inf, f"data.temperature must be positive, not {temperature}.")
        require(type(validation) in (list, tuple), "data.validation is a list of sources, even for one benchmark.")
        require_at_least("data.holdout", holdout, 0)
        check_settings("data.", environment, tools, max_turns)
        require(0 < step_timeout <= threading.TIMEOUT_MAX, f"data.step_timeout must be positive, not {step_timeout}.")
        limits.require_within("data.step_concurrency", step_concurrency, 1, limits.ROLLOUTS_PER_STEP)
        require(0 <= revisit < 1, f"data.revisit is a share of a step, from 0 to below 1, and not {revisit}.")
        require(not revisit or group_size > 1, "data.revisit needs a data.group_size of 2 or more.")
        self.revisit = revisit
        self.train = train
        self.validation = validation
        self.problems_per_step = problems_per_step
        self.group_size = group_size
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.prompt = prompt
        self.evaluation = evaluation
        self.keep_overlap = keep_overlap
        self.holdout = holdout
        self.environment, self.tools, self.max_turns = environment, tools, max_turns
        self.step_timeout, self.step_concurrency = step_timeout, step_concurrency
        settings = [self, *map(settings_of, (*self.training_sources, *validation))]
        has_environment = any(each and each.environment for each in settings)
        self.reward = as_reward(reward) if reward is not None else None if has_environment else MathReward()
        chosen = (max_turns, step_timeout, step_concurrency) != (None, STEP_TIMEOUT, STEP_CONCURRENCY)
        require(
            not chosen or has_environment or any(each and each.tools for each in settings),
            "data.max_turns, step_timeout and step_concurrency have no effect without data.environment or data.tools.",
        )
        self.needs_rollouts = True  # the module sets it, from its objective
        self.only_questions = False  # a checkpoint of format 1 or 2 sets it: see `problems.reading.Needs`
        self.steps_to_probe: Callable[[], range] | None = None
        self.training_sets: list[TaskSet] = []
        self.validation_sets: dict[str, TaskSet] = {}
        self._curricula: dict[int, TrackedState] = {}  # by identity, each with the state in which it first came
        self._drawn: dict[int, tuple[list[Problem], Iterator[Problem]]] = {}  # a step's problems, ahead of that step

    @property
    def hparams_initial(self) -> Any:
        """What Lightning logs of a subclass's `save_hyperparameters`: plain values, with no secrets."""
        return describe(dict(super().hparams_initial))

    @property
    def training_sources(self) -> list[Any]:
        return [*cast(Any, self.train)] if is_mixture(self.train) else [] if self.train is None else [self.train]

    @property
    def benchmarks(self) -> dict[str, ProblemSet]:
        return {name: each.problems for name, each in self.validation_sets.items()}

    @property
    def shared(self) -> Shared:
        task = self.reward, self.prompt, self.environment, self.tools, self.max_turns
        return Shared(*task, self.only_questions, self.holdout, self._track)

    def _track(self, curriculum: Curriculum) -> TrackedState:
        if id(curriculum) not in self._curricula:
            self._curricula[id(curriculum)] = TrackedState(curriculum)
        return self._curricula[id(curriculum)]

    @property
    def instruction(self) -> str:
        return self.shared.task().instruction

    @property
    def trained_format(self) -> PromptFormat:
        """How to ask the trained model: as its first source did."""
        if not self.training_sets:
            return replace(self.prompt, instruction=self.instruction)
        first = self.training_sets[0]
        whole = replace(first.task.own_format or self.prompt, instruction=first.task.instruction)
        problem = first.problems[0]
        if problem.verbatim and not problem.messages:
            return PromptFormat(instruction="", template="{prompt}", stop=whole.stop)
        whole = replace(whole, instruction="", system=None) if problem.verbatim else whole
        system = [each for each in problem.messages[:1] if each["role"] == "system"]
        shared = system and all([*each.messages[:1]] == system for each in first.problems)
        return replace(whole, system=system[0]["content"]) if shared else whole

    @property
    def validation_tokens(self) -> int:
        return self.evaluation.max_new_tokens or self.max_new_tokens

    def summary(self, reveal: bool = False) -> dict[str, Any]:
        """The sets' names, sizes and fingerprints, for run.json."""
        validation = {name: each.summary(reveal) for name, each in self.validation_sets.items()}
        return {
            "train": summary_of(self.training_sets, reveal) if self.training_sets else None,
            "validation": validation,
        }

    def setup(self, stage: str) -> None:
        """Reads the problems before the model is loaded, so that a mistake in them shows at once."""
        self.training_sets, self.validation_sets = [], {}
        for source in self.validation:
            benchmark = TaskSet.load(source, "test", self.shared)
            require(
                benchmark.name not in (*self.benchmarks, "average"),
                f"The benchmark name {benchmark.name!r} is taken. Give the source another `name`.",
            )
            require(benchmark.source.weight is None, f"{benchmark.name}: a `weight` is for a list of training sources.")
            self.validation_sets[benchmark.name] = benchmark
        require(stage != "predict" or bool(self.steps_to_probe), "There is no predict loop. Use melrl.load(run).ask.")
        if stage in ("fit", "predict") or self.holdout:
            self._load_training_sets()
        else:
            require(bool(self.benchmarks), "There is nothing to validate on: set data.validation.")
        for problems in self.benchmarks.values() if stage != "predict" else ():
            logger.info("Validating on %s", problems.summary())
        if self.benchmarks and self.trainer is not None:
            # Otherwise, EarlyStopping and ModelCheckpoint may wait for the end of an epoch that has none.
            self.trainer.check_val_every_n_epoch = None
        report_unused(self.training_sets, [*self.validation_sets.values()], self.shared)

    def read_as(self, only_questions: bool, stage: str) -> bool:
        """Read the problems as a checkpoint's run did, if `setup` has not. Returns whether they were read again."""
        if only_questions == self.only_questions:
            return False
        self.only_questions = only_questions
        self.setup(stage)
        return True

    def load_for_training(self, source: Any) -> TaskSet:
        loaded = TaskSet.load(source, "train", self.shared, graded=self.needs_rollouts)
        is_asked_so = loaded.problems.answer_column and (self.validation or self.holdout)
        if self.needs_rollouts or is_asked_so or not is_math(loaded.task.reward):
            return loaded
        # Given replies may be about anything, so the maths instruction is only for those that validation resembles.
        instruction = (loaded.task.own_format or self.prompt).instruction or ""
        return replace(loaded, task=replace(loaded.task, instruction=instruction))

    def _load_training_sets(self) -> None:
        require(self.train is not None, "There is nothing to train on: set data.train.")
        if not self.needs_rollouts and (self.group_size, self.temperature) != (8, 1):
            logger.warning("The objective samples nothing, so data.group_size and data.temperature are unused.")
        sets = [*map(self.load_for_training, self.training_sources)]
        require(is_mixture(self.train) or not sets[0].source.weight, "A `weight` is for a list of training sources.")
        check_mixture(sets)
        can_revisit = self.needs_rollouts and not all(each.curriculum for each in sets)
        require(can_revisit or not self.revisit, "data.revisit has no effect without rollouts of a fixed set.")
        sets = [*map(self._without_overlap, sets)]
        if self.holdout:  # after the benchmarks have taken their problems out, so that none of those is held out
            sets, held_out = map(list, zip(*(each.hold_out(self.holdout) for each in sets), strict=True))
            self.validation_sets = {each.name: each for each in held_out}
            sets = [*map(self._without_overlap, sets)]
        self.training_sets = sets

    def _without_overlap(self, train: TaskSet) -> TaskSet:
        if train.curriculum and not self.keep_overlap:
            train = replace(train, kept_out=(*train.kept_out, *self.validation_sets.values()))
        for name, benchmark in self.validation_sets.items() if self.holdout or not train.curriculum else ():
            if overlap := train.overlap(benchmark):
                fate = "kept, so its scores are inflated" if self.keep_overlap else "left out of training"
                logger.warning("%d training problems also stand in %s, and are %s.", len(overlap), name, fate)
                if not self.keep_overlap:
                    train = replace(train, problems=train.problems.without(overlap, f"also in {name}"))
        left = train.problems
        require(len(left) > 0, f"No training problem is left without data.keep_overlap. {left.summary()}")
        return train

    def teardown(self, stage: str) -> None:
        rewards = [self.reward, *(each.task.reward for each in (*self.training_sets, *self.validation_sets.values()))]
        for reward in {id(reward): reward for reward in rewards if reward is not None}.values():
            reward.close()

    def on_exception(self, exception: BaseException) -> None:
        RolloutDataModule.teardown(self, "")  # not a subclass's, which Lightning calls only after a whole stage

    def check_formats(self, prompter: Prompter) -> None:
        """Refuse or warn of a set that does not suit the model's template, before its weights are loaded."""
        for each in (*self.training_sets, *self.validation_sets.values()):
            each.check_format(prompter)

    def connect(self, engine: RolloutEngine) -> None:
        """Take the started engine that will make the rollouts, and check the problems against its model."""
        assert engine.policy is not None
        self._engine, prompter = engine, engine.policy.prompter
        context = engine.sampler.context_length
        self.evaluation.check_vocabulary(len(prompter.tokenizer))
        require(
            not self.benchmarks or self.evaluation.max_new_tokens is None or self.validation_tokens < context,
            f"data.evaluation.max_new_tokens={self.validation_tokens} leaves no room for a prompt in the model's "
            f"context of {context} tokens.",
        )
        room = self.max_new_tokens if self.needs_rollouts else 1
        self.training_sets = [each.fitting(prompter, context, room) for each in self.training_sets]
        too_long_of = partial(TaskSet.longer_than, tokens=context - room, prompter=prompter)
        self.mixture = Mixture(self.training_sets, engine.seed, engine.ranks, self.revisit, too_long_of)
        self._drawn = {}
        for name, each in self.validation_sets.items() if not self.trainer.predicting else ():
            if too_long := each.longer_than(context - self.validation_tokens, prompter):
                rows = each.problems.rows_of(too_long, "too long")
                logger.warning("%s: %s for the model's context. They are scored wrong.", name, rows)

    def train_dataloader(self) -> Iterable[int]:
        """Yields placeholders. Lightning prefetches, so rollouts made in here would come from stale weights."""
        return itertools.count()

    def val_dataloader(self) -> Iterable[Benchmarks]:
        """Every rank gets the whole batch, which the actor shares out with no padding."""
        limit = self.problems_per_step if self.trainer.fast_dev_run else None
        batch = Benchmarks({name: list(problems)[:limit] for name, problems in self.benchmarks.items()})
        return {batch} if self.benchmarks else set()  # Lightning would take a list for several loaders

    def predict_dataloader(self) -> Iterable[int]:
        """For `melrl probe`, which takes the rollouts of the steps to come and learns nothing from them."""
        assert self.steps_to_probe is not None
        return self.steps_to_probe()

    def on_after_batch_transfer(self, batch: int | Benchmarks, dataloader_idx: int) -> Rollouts | Benchmarks:
        """Turns a placeholder into the next step's rollouts. The probe's placeholder is that step's number."""
        if isinstance(batch, Benchmarks):
            return batch
        step = batch if self.trainer.predicting else self.trainer.global_step + 1
        with self._engine.monitor.phase("plan"):  # so that a curriculum's failure saves the step before
            problems, spare = self._drawn.pop(step) if self._drawn else self.mixture.step(self.problems_per_step, step)
        settings = self._settings(self.training_sets, self.max_new_tokens, self.temperature)
        return Rollouts(*self._engine.roll_out(problems, spare, settings, step, self.needs_rollouts))

    def submit(self, step: int) -> None:
        """Have the sampler start on this step's rollouts, during the update before it."""
        problems, _ = self._drawn[step] = self.mixture.step(self.problems_per_step, step)
        self._engine.submit(problems, self._settings(self.training_sets, self.max_new_tokens, self.temperature), step)

    def attempt(self, batch: Benchmarks, step: int) -> dict[str, Attempts]:
        """Each benchmark's graded groups."""
        settings = self._settings(self.validation_sets.values(), self.validation_tokens, self.evaluation.temperature)
        return self._engine.evaluate(batch.problems, settings, self.evaluation, step)

    def _settings(self, sets: Iterable[TaskSet], max_new_tokens: int, temperature: float) -> RolloutSettings:
        trainer_state.set(TrainerState(self.trainer.global_step, self.trainer.max_steps))
        tasks = {"": self.shared.task()} | {each.name: each.task for each in sets}
        sampling = self.group_size, max_new_tokens, temperature
        return RolloutSettings(tasks, *sampling, self.step_timeout, self.step_concurrency)
