"""An actor whose replies you write, with no model behind it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.prompt_format import PromptFormat
from melrl.records import Completion, Problem, Tokens
from melrl.rewards import MathReward, Reward
from melrl.rewards.base import NoReward
from melrl.sampling.base import Request, Sampler, Sampling, Tick

END = 0


class ScriptedSampler(Sampler):
    """Stands in for the model. A reply ends at its first stop string, at the length cap, or with an end token."""

    def __init__(self, reply: Callable[[str], str], prompter: Any, context_length: int = sys.maxsize) -> None:
        self.reply, self.prompter, self.context_length = reply, prompter, context_length
        self.prompts: list[str] = []

    def sample(self, requests: Sequence[Request], sampling: Sampling, tick: Tick) -> list[Completion]:
        return [self._scored(self._complete(request, sampling), sampling.temperature) for request in requests]

    def _scored(self, completion: Completion, temperature: float) -> Completion:
        return replace(completion, logprobs=(-1.0,) * len(completion.tokens), entropy=1.0)

    def _complete(self, request: Request, sampling: Sampling) -> Completion:
        prompt, cap = request.prompt, min(sampling.max_new_tokens, request.room)
        self.prompts.append(self.prompter.decode(prompt))
        text = self.reply(self.prompts[-1])
        start, stop = min(((text.index(stop), stop) for stop in sampling.stop if stop in text), default=(None, ""))
        text = text[:start]
        tokens = self.prompter.tokenize(text + stop) + (() if stop else (min(self.prompter.stop_ids),))
        if len(tokens) <= cap:
            return Completion(text, True, prompt, tokens)
        tokens = tokens[:cap]
        return Completion(self.prompter.decode(tokens), False, prompt, tokens)


class _Characters:
    """One token for each character, and no template: an environment's text follows the end token as it is."""

    format = PromptFormat(template="{prompt}")
    stop_strings = ()

    stop_ids = frozenset([END])
    thinking_marks = template = None
    tokenizer = SimpleNamespace(eos_token_id=END)

    def tokenize(self, text: str) -> Tokens:
        return tuple(map(ord, text))

    def encode(self, prompt: Any, problem: Problem | None = None) -> Tokens:
        return self.tokenize(prompt if isinstance(prompt, str) else "\n".join(each["content"] for each in prompt))

    def escaped(self, value: Any) -> Any:
        return value

    escaped_observation = escaped

    def joined(self, pieces: Sequence[str]) -> Tokens:
        return self.tokenize("".join(pieces))

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(chr, tokens))


class ScriptedActor(PolicyActor):
    """An `Actor` for unit tests. Each character is one token, and every token has the log-prob -1.

    Args:
        replies: A function from a prompt's text to its reply, or replies to give in turn, round and round.
        reward: Grades the attempts. By default, on their last number.
        problems: What `draw` hands out, round and round.
        group_size: Attempts at a problem, by default.
        max_new_tokens: The length cap.
        context_length: The most tokens in a prompt and its reply.
        seed: For `random`.
        environment: Plays the attempts, for up to `max_turns` replies. With it there is no default reward.
    """

    def __init__(
        self,
        replies: Callable[[str], str] | Iterable[str],
        *,
        reward: Reward | None = None,
        problems: Sequence[Problem] = (),
        group_size: int = 4,
        max_new_tokens: int = 256,
        context_length: int = 100_000,
        seed: int = 0,
        environment: Callable[[], Any] | None = None,
        max_turns: int | None = None,
    ) -> None:
        turns = None if callable(replies) else cycle(replies)
        reply = replies if callable(replies) else lambda _: next(cast(Any, turns))
        self._script = ScriptedSampler(reply, _Characters(), context_length)
        default = NoReward() if environment else MathReward("last_number")
        prompt = PromptFormat(instruction=None if reward else "")
        task = Task.of(reward or default, prompt, environment=environment, max_turns=max_turns)
        super().__init__(
            policy=cast(Any, self._script),
            sampler=self._script,
            tasks={"": task},
            seed=(seed,),
            step=1,
            group_size=group_size,
            max_new_tokens=max_new_tokens,
            temperature=1.0,
            spare_problems=cycle(problems),
        )

    @property
    def prompts(self) -> list[str]:
        """The prompt of each completion so far."""
        return self._script.prompts

    def logprobs(self, completions: Sequence[Completion], *, reference: bool = False) -> list[Tensor]:
        return [-torch.tensor(completion.mask, dtype=torch.float32) for completion in completions]
