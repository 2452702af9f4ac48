"""The `Actor` that objectives get in training: each call is seeded, shared out over the ranks, and gathered."""

import inspect
import logging
import math
import random
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from melrl import limits
from melrl.awaiting import in_parallel, in_waiting_thread, wait_for
from melrl.engine.demonstrations import demonstration
from melrl.engine.episodes import Episode, Opening, Stage
from melrl.engine.monitor import Monitor
from melrl.engine.tasks import Task
from melrl.environments.base import STEP_CONCURRENCY, STEP_TIMEOUT
from melrl.environments.calls import Caller
from melrl.errors import MelrlError, naming_failures, require
from melrl.objectives.base import Prompt
from melrl.policy.backend import PADDING, Continuation
from melrl.policy.memory import naming_the_budget
from melrl.policy.policy import Policy
from melrl.ranks import Ranks
from melrl.records import Completion, Group, Problem, Tokens, Verdict
from melrl.rewards.base import checked_grades, name_of
from melrl.rewards.function import CONCURRENCY
from melrl.sampling.base import Sampler, Sampling
from melrl.sampling.thinking import OpenThinking

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")
Episodes = tuple[Completion, ...]  # those of one prompt
Play = Callable[[Sequence[int]], list[Episodes]]  # of the prompts with these indices
logger = logging.getLogger("melrl")


@dataclass
class PolicyActor:
    """See `melrl.objectives.Actor` for the methods."""

    policy: Policy
    sampler: Sampler
    tasks: Mapping[str, Task]  # by source, and under "" for any other problem
    seed: tuple[int, ...]
    step: int
    group_size: int
    max_new_tokens: int
    temperature: float
    spare_problems: Iterator[Problem] = field(default_factory=lambda: iter(()))
    ranks: Ranks = field(default_factory=Ranks)
    monitor: Monitor = field(default_factory=Monitor)
    step_timeout: float = STEP_TIMEOUT
    step_concurrency: int = STEP_CONCURRENCY
    wake: Callable[[], None] = lambda: None  # gets the sampler ready, if it is not

    def __post_init__(self) -> None:
        self.random = random.Random(str([*map(int, self.seed), self.step]))
        self.generated_tokens = 0
        self.rollouts: list[Group] = []  # every whole group under its usual prompt, an objective's refills too
        self.lag = 0  # steps by which the weights that sampled its first rollouts are behind
        self._calls = 0
        self._messages: dict[Tokens, str] = {}  # of the prompts for episodes that `encode` has given out

    def complete(
        self, prompts: Sequence[Prompt], *, max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> list[Completion]:
        require(not isinstance(prompts, str), "actor.complete takes a list of prompts, not one string.")
        cap = self.max_new_tokens if max_new_tokens is None else max_new_tokens
        limits.require_within("max_new_tokens", cap, 1, limits.NEW_TOKENS)
        sampling = Sampling(cap, self.temperature, (stop,) if isinstance(stop, str) else tuple(stop))
        return [completion for (completion,) in self._generate(prompts, 1, sampling, problems=None)]

    def attempt(
        self, problems: Sequence[Problem], *, prompts: Sequence[Prompt] | None = None, count: int | None = None
    ) -> list[Group]:
        are_rollouts = prompts is None and count is None
        prompts = [self.prompt(problem) for problem in problems] if prompts is None else prompts
        count = self.group_size if count is None else count
        require(len(prompts) == len(problems), "actor.attempt needs one prompt for each problem.")
        limits.require_within("actor.attempt's count", count, 1, limits.SAMPLES)
        completions = self._generate(prompts, count, Sampling(self.max_new_tokens, self.temperature), problems)
        groups = list(map(Group, problems, completions))
        self.rollouts += groups if are_rollouts else []
        return groups

    def rollout_player(self, problems: Sequence[Problem]) -> Play:
        """What plays `attempt`'s episodes, with no grading and no call to another rank, so that any thread can."""
        sampling = Sampling(self.max_new_tokens, self.temperature)
        return self._player([*map(self.prompt, problems)], self.group_size, sampling, problems)

    def adopt(self, problems: Sequence[Problem], played: Sequence[Episodes]) -> list[Group]:
        """In place of the first `attempt`: grade what a `rollout_player` played during the step before."""
        self.lag, self._calls = 1, self._calls + 1
        completions = self._gather(lambda indices: [played[index] for index in indices], len(played), problems)
        self.rollouts += (groups := list(map(Group, problems, completions)))
        return groups

    def attempt_sets(
        self, sets: Mapping[str, Sequence[Problem]], count: int, top_p: float = 1.0, top_k: int | None = None
    ) -> dict[str, list[Group]]:
        """Attempt several sets in one generation. A set's random numbers do not depend on the others."""
        problems = [problem for members in sets.values() for problem in members]
        seeds = [
            (*self.seed, zlib.crc32(name.encode()), self.step, 1, index)
            for name, members in sets.items()
            for index in range(len(members))
        ]
        sampling = Sampling(self.max_new_tokens, self.temperature, top_p=top_p, top_k=top_k)
        groups = map(Group, problems, self._generate([*map(self.prompt, problems)], count, sampling, problems, seeds))
        return {name: list(islice(groups, len(members))) for name, members in sets.items()}

    def demonstrate(self, problem: Problem, reply: str | Sequence[Mapping[str, Any]]) -> Completion:
        return demonstration(self._task(problem), self.policy.prompter, problem, reply)

    def draw(self, count: int) -> list[Problem]:
        return list(islice(self.spare_problems, count))

    def prompt(self, problem: Problem) -> str:
        return self._task(problem).message(problem)

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], problem: Problem | None = None) -> Tokens:
        problem = problem or getattr(prompt, "problem", None)
        if problem is None:
            return self.policy.prompter.encode(prompt)
        tokens = self._task(problem).encode(self.policy.prompter, problem, prompt)
        if isinstance(prompt, str) and self._task(problem).environment:  # whose `reset` may replace the question
            self._messages[tokens] = prompt
        return tokens

    def tokenize(self, text: str) -> Tokens:
        return self.policy.prompter.tokenize(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.policy.prompter.decode(tokens)

    def fits(self, prompt: Prompt, new_tokens: int | None = None) -> bool:
        new_tokens = self.max_new_tokens if new_tokens is None else new_tokens
        return len(self._tokens(prompt)) + new_tokens <= self.sampler.context_length

    @torch.no_grad()
    def logprobs(self, completions: Sequence[Completion], *, reference: bool = False) -> list[Tensor]:
        score = self.policy.reference_logprobs if reference else self.policy.logprobs
        items = [Continuation(c.prompt_tokens, c.tokens, self.temperature) for c in completions]

        def work(batch: list[Continuation] | None) -> dict[Continuation, Tensor]:
            batch = batch or PADDING
            with naming_the_budget("scoring", "lower model.compute.micro_batch_tokens"):
                return {item: values.cpu() for item, values in zip(batch, score(batch), strict=True)}

        batches = self.policy.micro_batches(list(dict.fromkeys(items)))
        scored = self.ranks.each(work, batches, self.monitor.tick, self.policy.sharded)
        by_item = {item: values for batch in scored for item, values in batch.items()}
        masks = (torch.tensor(completion.mask, dtype=torch.bool) for completion in completions)
        return [by_item[item].where(mask, 0.0) for item, mask in zip(items, masks, strict=True)]

    def logprob_gap(self, completions: Sequence[Completion]) -> float:
        """The mean distance of a token's log-prob under the sampler from that under the policy."""
        sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
        written = torch.tensor([flag for completion in completions for flag in completion.mask])
        return (torch.cat(self.logprobs(completions)) - sampled)[written].abs().mean().item()

    def states_answer(self, text: str, answer: str, problem: Problem | None = None) -> bool:
        # One rank decides: a time-out on some ranks only would give them different plans.
        reward = self._task(problem).reward
        ask = naming_failures(f"{type(reward).__name__}.states_answer")(reward.states_answer)
        return self.ranks.from_first(lambda: ask(text, answer))

    def call(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        async def one(given: tuple[Any, ...]) -> Any:
            with naming_failures(name_of(function)):
                result = await in_waiting_thread(partial(function, *given))
                return await result if inspect.isawaitable(result) else result

        def share(mine: Sequence[tuple[Any, ...]]) -> list[Any]:
            jobs = [partial(one, given) for given in mine]
            return wait_for(in_parallel(jobs, CONCURRENCY), lambda: self.monitor.tick(0.0))

        return self.ranks.map(share, arguments)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.monitor.phase(name)

    def _task(self, problem: Problem | None) -> Task:
        return self.tasks.get(problem.source if problem else "") or self.tasks[""]

    def _tokens(self, prompt: Prompt, problem: Problem | None = None) -> Tokens:
        if isinstance(prompt, str) or any(isinstance(each, Mapping) for each in prompt[:1]):
            return self.encode(cast(Any, prompt), problem)
        return cast(Tokens, tuple(prompt))

    def _generate(
        self,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        problems: Sequence[Problem] | None,
        seeds: Sequence[tuple[int, ...]] = (),
    ) -> list[Episodes]:
        """Play `count` episodes from each prompt, and grade them. With no `problems`, each is one ungraded reply.

        Training, validation and objectives all generate through here, and every rank gets all the episodes.
        """
        return self._gather(self._player(prompts, count, sampling, problems, seeds), len(prompts), problems)

    def _player(
        self,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        problems: Sequence[Problem] | None,
        seeds: Sequence[tuple[int, ...]] = (),
    ) -> Play:
        self.wake()
        self._calls += 1
        seeds = seeds or [(*self.seed, self.step, self._calls, index) for index in range(len(prompts))]

        def play(indices: Sequence[int]) -> list[Episodes]:
            if not indices:
                return []
            prompter, caller = self.policy.prompter, Caller(self.step_timeout, self.step_concurrency)
            stage = Stage(
                prompter, OpenThinking(prompter), caller, sampling.max_new_tokens, self.sampler.context_length
            )
            openings = {
                index: self._opening(prompts[index], problems[index] if problems else None) for index in indices
            }
            episodes = [Episode(stage, openings[i], (*seeds[i], sample)) for i in indices for sample in range(count)]
            return _in_groups(self._play(episodes, sampling, caller), count)

        return play

    def _gather(self, play: Play, size: int, problems: Sequence[Problem] | None) -> list[Episodes]:
        """Have each rank play and grade its share of `size` prompts."""

        def work(indices: Sequence[int]) -> list[Episodes]:
            played = play(indices)
            if problems is None or not played:
                return played
            count, completions = len(played[0]), [completion for group in played for completion in group]
            return _in_groups(
                self._grade([problems[i] for i in indices for _ in range(count)], completions, count), count
            )

        groups = self.ranks.map(work, range(size))
        self.generated_tokens += sum(completion.length for group in groups for completion in group)
        return groups

    def _opening(self, prompt: Prompt, attempted: Problem | None) -> Opening:
        problem = attempted or getattr(prompt, "problem", None)
        task, tokens = self._task(problem), self._tokens(prompt, problem)
        if attempted is None:
            task = replace(task, environment=None, tools=())
        return Opening(task, problem, prompt if isinstance(prompt, str) else self._messages.get(tokens), tokens)

    def _play(self, episodes: list[Episode], sampling: Sampling, caller: Caller) -> list[Completion]:
        def tick(done: float) -> None:
            self.monitor.tick(done)
            caller.check_time()

        def play(stops: tuple[str, ...], alike: list[Episode]) -> list[Completion]:
            return self.sampler.play([each.play for each in alike], replace(sampling, stop=sampling.stop + stops), tick)

        def close() -> None:
            caller.call_all(call for episode in episodes for call in episode.closing())

        try:
            played = _by_key([each.opening.task.stops(self.policy.prompter) for each in episodes], episodes, play)
        except BaseException:
            try:
                close()
            except MelrlError as error:  # the first failure is the cause
                logger.warning("%s", error)
            raise
        close()
        return played

    def _grade(self, problems: list[Problem], completions: list[Completion], count: int) -> list[Completion]:
        """Grade those that no environment has. Each `count` in a row are one group."""
        ungraded = [row for row, each in enumerate(completions) if each.status is None]
        rewards = [self._task(problems[row]).reward for row in ungraded]
        by_identity = {id(reward): reward for reward in rewards}  # a user's dataclass has no hash

        def grade(key: int, rows: list[int]) -> list[Verdict]:
            return checked_grades(by_identity[key], [problems[row] for row in rows], [completions[row] for row in rows])

        with self.monitor.phase("grading"):
            verdicts = _by_key([*map(id, rewards)], ungraded, grade)
        worst: dict[int, float] = {}  # of the environment's grades, by group
        for row in set(range(len(completions))).difference(ungraded):
            worst[row // count] = min(worst.get(row // count, math.inf), completions[row].reward)
        graded = list(completions)
        for row, verdict in zip(ungraded, verdicts, strict=True):
            require(verdict.applies, f"No reward applies to problem {problems[row].id}: each gave it a score of None.")
            if not completions[row].finished:  # or it would pay to run into the cap, and so dodge a penalty
                verdict = replace(verdict, reward=min(verdict.reward, worst.get(row // count, math.inf)))
            graded[row] = completions[row].graded(verdict)
        return graded


def _in_groups(completions: Sequence[Completion], count: int) -> list[Episodes]:
    return [tuple(completions[start : start + count]) for start in range(0, len(completions), count)]


def _by_key(
    keys: Sequence[Key], items: Sequence[Item], call: Callable[[Key, list[Item]], list[Result]]
) -> list[Result]:
    """One call for the items of each key. The results are in the items' order."""
    batches: dict[Key, list[Item]] = {}
    for key, item in zip(keys, items, strict=True):
        batches.setdefault(key, []).append(item)
    results = {key: iter(call(key, batch)) for key, batch in batches.items()}
    return [next(results[key]) for key in keys]
