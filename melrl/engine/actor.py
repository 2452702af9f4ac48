"""The `Actor` that objectives get in training: each call is seeded, shared out over the ranks, and gathered."""

import random
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from melrl import limits
from melrl.engine.monitor import Monitor
from melrl.engine.tasks import Task
from melrl.errors import naming_failures, require
from melrl.objectives.base import Prompt
from melrl.policy.backend import PADDING, Continuation
from melrl.policy.memory import naming_the_budget
from melrl.policy.policy import Policy, require_fit
from melrl.ranks import Ranks
from melrl.records import Completion, Group, Problem, Tokens, Verdict
from melrl.rewards import Reward
from melrl.rewards.base import checked_grades
from melrl.sampling.base import Request, Sampler, Sampling
from melrl.sampling.thinking import mark_open_thinking

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class PolicyActor:
    """See `melrl.objectives.Actor` for the methods."""

    policy: Policy
    sampler: Sampler
    reward: Reward
    instruction: str
    seed: tuple[int, ...]
    step: int
    group_size: int
    max_new_tokens: int
    temperature: float
    spare_problems: Iterator[Problem] = field(default_factory=lambda: iter(()))
    ranks: Ranks = field(default_factory=Ranks)
    monitor: Monitor = field(default_factory=Monitor)
    tasks: Mapping[str, Task] = field(default_factory=dict)  # by source. Any other gets `reward` and `instruction`

    def __post_init__(self) -> None:
        self.random = random.Random(str([*map(int, self.seed), self.step]))
        self.generated_tokens = 0
        self._calls = 0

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
        prompts = [self.prompt(problem) for problem in problems] if prompts is None else prompts
        count = self.group_size if count is None else count
        require(len(prompts) == len(problems), "actor.attempt needs one prompt for each problem.")
        limits.require_within("actor.attempt's count", count, 1, limits.SAMPLES)
        completions = self._generate(prompts, count, Sampling(self.max_new_tokens, self.temperature), problems)
        return list(map(Group, problems, completions))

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

    def draw(self, count: int) -> list[Problem]:
        return list(islice(self.spare_problems, count))

    def prompt(self, problem: Problem) -> str:
        return self._task(problem).message(problem)

    def encode(self, prompt: str, problem: Problem | None = None) -> Tokens:
        problem = problem or getattr(prompt, "problem", None)
        if problem is None:
            return self.policy.prompter.encode(prompt)
        return self._task(problem).encode(self.policy.prompter, problem, prompt)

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
        return [by_item[item] for item in items]

    def logprob_gap(self, completions: Sequence[Completion]) -> float:
        """The mean distance of a token's log-prob under the sampler from that under the policy."""
        sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
        return (torch.cat(self.logprobs(completions)) - sampled).abs().mean().item()

    def states_answer(self, text: str, answer: str, problem: Problem | None = None) -> bool:
        # One rank decides: a time-out on some ranks only would give them different plans.
        reward = self._task(problem).reward
        ask = naming_failures(f"{type(reward).__name__}.states_answer")(reward.states_answer)
        return self.ranks.from_first(lambda: ask(text, answer))

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.monitor.phase(name)

    def _task(self, problem: Problem | None) -> Task:
        return self.tasks.get(problem.source if problem else "") or Task(self.reward, self.instruction)

    def _tokens(self, prompt: Prompt, problem: Problem | None = None) -> Tokens:
        return self.encode(prompt, problem) if isinstance(prompt, str) else tuple(prompt)

    def _generate(
        self,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        problems: Sequence[Problem] | None,
        seeds: Sequence[tuple[int, ...]] = (),
    ) -> list[tuple[Completion, ...]]:
        """Sample `count` completions of each prompt, and grade them if there are `problems`. Every rank gets all.

        Training, validation and objectives all generate through here, so this is the place for a new kind of rollout.
        """
        self._calls += 1
        seeds = seeds or [(*self.seed, self.step, self._calls, index) for index in range(len(prompts))]

        def sample(stops: tuple[str, ...], requests: list[Request]) -> list[Completion]:
            return self.sampler.sample(requests, replace(sampling, stop=sampling.stop + stops), self.monitor.tick)

        def work(indices: Sequence[int]) -> list[tuple[Completion, ...]]:
            problem_of = {i: problems[i] if problems else getattr(prompts[i], "problem", None) for i in indices}
            encoded = {i: self._tokens(prompts[i], problem_of[i]) for i in indices}
            if encoded:
                require_fit(max(encoded.values(), key=len), sampling.max_new_tokens, self.sampler.context_length)
            requests = [Request(encoded[i], (*seeds[i], sample)) for i in indices for sample in range(count)]
            stops = [self._task(problem_of[i]).stops(self.policy.prompter) for i in indices for _ in range(count)]
            completions = _by_key(stops, requests, sample)
            completions = mark_open_thinking(self.policy.prompter, completions)
            if problems is not None and completions:
                completions = self._grade([problems[i] for i in indices for _ in range(count)], completions)
            return [tuple(completions[start : start + count]) for start in range(0, len(completions), count)]

        groups = self.ranks.map(work, range(len(prompts)))
        self.generated_tokens += sum(len(completion.tokens) for group in groups for completion in group)
        return groups

    def _grade(self, problems: list[Problem], completions: list[Completion]) -> list[Completion]:
        rewards = [self._task(problem).reward for problem in problems]
        by_identity = {id(reward): reward for reward in rewards}  # a user's dataclass has no hash

        def grade(key: int, rows: list[int]) -> list[Verdict]:
            return checked_grades(by_identity[key], [problems[row] for row in rows], [completions[row] for row in rows])

        with self.monitor.phase("grading"):
            verdicts = _by_key([*map(id, rewards)], range(len(problems)), grade)
        return [completion.graded(verdict) for completion, verdict in zip(completions, verdicts, strict=True)]


def _by_key(
    keys: Sequence[Key], items: Sequence[Item], call: Callable[[Key, list[Item]], list[Result]]
) -> list[Result]:
    """One call for the items of each key. The results are in the items' order."""
    batches: dict[Key, list[Item]] = {}
    for key, item in zip(keys, items, strict=True):
        batches.setdefault(key, []).append(item)
    results = {key: iter(call(key, batch)) for key, batch in batches.items()}
    return [next(results[key]) for key in keys]
