"""Playing one episode. A single reply is an episode of one turn, with no environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from melrl.engine.tasks import Task
from melrl.environments.calls import Caller, Named
from melrl.environments.tools import Toolbox, tagged_calls
from melrl.errors import MelrlError, require
from melrl.policy import turns
from melrl.policy.policy import require_fit
from melrl.policy.prompts import Prompter
from melrl.prompt_format import swapped
from melrl.records import Completion, Problem, Tokens, Verdict
from melrl.rewards.base import NoReward, checked_verdict
from melrl.sampling.base import Generate, Request
from melrl.sampling.thinking import OpenThinking

LONGEST_TOKEN = 256  # characters. A message of more than that for each token of room is not worth tokenizing
Observation = list[Mapping[str, Any]]


class Opening(NamedTuple):
    """What the episodes of a group start from. `message` is unknown for a prompt that was given as tokens."""

    task: Task
    problem: Problem | None
    message: str | None
    tokens: Tokens


class Stage(NamedTuple):
    """What all episodes of one generation share."""

    prompter: Prompter
    thinking: OpenThinking
    caller: Caller
    max_new_tokens: int
    context_length: int


@dataclass
class Episode:
    stage: Stage
    opening: Opening
    seed: tuple[int, ...]

    def __post_init__(self) -> None:
        self._task = self.opening.task
        self._environment: Any = None
        self._question: str | None = None  # the one that `reset` gave
        self._toolbox = Toolbox(self._task.tools, self.stage.caller)

    async def play(self, generate: Generate) -> Completion:
        """The episode, graded if its environment has given a verdict."""
        stage = self.stage
        if self._task.environment is not None:
            await self._reset()
        context = added = self.opening.tokens
        require_fit(context, stage.max_new_tokens, stage.context_length)
        replies: list[Completion] = []
        observations: list[Observation] = []
        while True:
            turn = len(replies)
            request = Request(context, self.seed + (turn,) * bool(turn), turn, stage.context_length - len(context))
            replies.append(reply := stage.thinking.mark(await generate(request), added))
            if not self._task.is_episodic:
                return reply
            answer = await self._answer(reply) if reply.finished else None
            if not isinstance(answer, list):
                episode = self._joined(replies, observations)
                return episode if answer is None else episode.graded(answer)
            if len(replies) == self._task.max_turns:  # no reply follows the last message, so it is feedback
                return replace(self._joined(replies, observations), feedback="\n".join(m["content"] for m in answer))
            added = self._encoded(reply, answer)
            context += reply.tokens + added
            if len(context) >= stage.context_length:
                return replace(self._joined(replies, observations), finished=False)
            observations.append(answer)

    def closing(self) -> list[Named]:
        """The call that closes its environment, if it has come to make one."""
        return [(self._name("close"), self._environment.close)] if hasattr(self._environment, "close") else []

    async def _reset(self) -> None:
        task, problem, message, _ = self.opening
        assert problem is not None

        def make() -> None:
            assert task.environment is not None
            self._environment = task.environment()

        await self.stage.caller("Making an environment", make)
        require(hasattr(self._environment, "step"), f"The environment {self._environment!r:.80} has no step method.")
        reset = getattr(self._environment, "reset", None)
        name = self._name("reset")
        self._question = await self.stage.caller(name, partial(reset, problem)) if reset else None
        if self._question is None:
            require(bool(problem.question), f"{name} must return the opening message, since the row has no question.")
            return
        require(isinstance(self._question, str), f"{name} returned {self._question!r:.80}. Return text, or None.")
        require(message is not None, f"{name} gives the opening, so give actor.attempt a message, and not tokens.")
        # An objective's prompt holds the problem's message, as a replay's does after its lesson.
        message = swapped(message or "", task.message(problem), task.message(problem, self._question))
        self.opening = Opening(task, problem, message, task.encode(self.stage.prompter, problem, message))

    async def _answer(self, reply: Completion) -> Observation | Verdict | None:
        """The tools' results if the reply calls any, and otherwise what the environment says."""
        problem = self.opening.problem
        assert problem is not None
        if self._task.tools:
            calls = turns.parsed_calls(self._task.prompter(self.stage.prompter), reply.prompt_tokens, reply.tokens)
            if calls := tagged_calls(reply.reply) if calls is None else calls:
                return list(await self._toolbox.step(calls))
        if self._environment is None:
            return None
        name = self._name("step")
        answer = await self.stage.caller(name, partial(self._environment.step, reply.reply))
        if isinstance(answer, Verdict):
            return checked_verdict(answer, name, problem)
        if answer is None:
            ungraded = isinstance(self._task.reward, NoReward)
            require(not ungraded, f"{name} returned None, which leaves the grade to a reward. Give one, or a Verdict.")
            return None
        messages = [{"role": "user", "content": answer}] if isinstance(answer, str) else answer
        if not (isinstance(messages, list | tuple) and messages and all(map(_is_observation, messages))):
            raise MelrlError(
                f"{name} returned {answer!r:.200}. Return text, a Verdict, None, or a list of messages, each with a "
                "`content` and a `role` other than assistant."
            )
        return [{key: each[key] for key in ("role", "name", "content") if key in each} for each in messages]

    def _encoded(self, reply: Completion, messages: Observation) -> Tokens:
        stage, problem = self.stage, self.opening.problem
        assert problem is not None
        if sum(len(each["content"]) for each in messages) > LONGEST_TOKEN * stage.context_length:
            return (0,) * stage.context_length  # fills the context, which ends the episode
        return turns.after_reply(self._task.prompter(stage.prompter), problem, reply.tokens, messages)

    def _joined(self, replies: Sequence[Completion], observations: Sequence[Observation]) -> Completion:
        """One sequence. What lies between two replies is the end of the second one's prompt."""
        prompt, last = replies[0].prompt_tokens, replies[-1]
        mask: list[bool] = []
        logprobs: list[float] = []
        messages: list[Mapping[str, Any]] = []
        for reply, before in zip(replies, [[], *observations], strict=True):
            between = len(reply.prompt_tokens) - len(prompt) - len(mask)
            mask += [False] * between + [True] * len(reply.tokens)
            logprobs += [0.0] * between + list(reply.logprobs)
            messages += [*before, *reply.messages]
        problem = self.opening.problem
        assert problem is not None
        return replace(
            last,
            prompt_tokens=prompt,
            tokens=last.prompt_tokens[len(prompt) :] + last.tokens,
            logprobs=tuple(logprobs),
            entropy=fmean([each.entropy for each in replies], [len(each.tokens) for each in replies]),
            mask=tuple(mask),
            messages=tuple(messages),
            opening=str(self._task.message(problem, self._question)),
            tool_calls=self._toolbox.calls if self._task.tools else None,
            tool_errors=self._toolbox.errors,
        )

    def _name(self, method: str) -> str:
        return f"{type(self._environment).__name__}.{method}"


def _is_observation(message: Any) -> bool:
    texts = isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
    return texts and message["role"] != "assistant"
