"""The one owner of the sampler. Every token that a run generates comes from an actor that is made here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from melrl.engine.actor import PolicyActor
from melrl.engine.agreement import check_before_sampling
from melrl.engine.monitor import Monitor
from melrl.engine.overlap import Ahead, InFlight, key_of
from melrl.engine.settings import Evaluation
from melrl.engine.streams import Stream
from melrl.engine.tasks import Task
from melrl.policy.policy import Policy
from melrl.ranks import Ranks
from melrl.records import Completion, Group, Problem, Status
from melrl.sampling.base import Sampler, SamplerContext

UNATTEMPTED = Completion("", finished=False, status=Status.NO_ANSWER)


@dataclass(frozen=True)
class RolloutSettings:
    """How problems are posed, sampled and graded. `tasks` are by source, and under "" for any other problem."""

    tasks: Mapping[str, Task]
    group_size: int
    max_new_tokens: int
    temperature: float
    step_timeout: float
    step_concurrency: int


class Attempts(NamedTuple):
    """A benchmark's graded groups, one of each kind for a problem."""

    greedy: list[Group]
    sampled: list[Group]

    def to_records(self) -> list[dict[str, Any]]:
        greedy = [{**row, "sample": None} for group in self.greedy for row in group.to_records()]
        return greedy + [row for group in self.sampled for row in group.to_records()]


class RolloutEngine:
    """Starts the sampler, syncs it with the policy before each use, pauses it for the update, and stops it.

    Attributes:
        policy: The one that is sampled from, between `start` and `stop`.
        monitor: Times the phases of a step, and carries a request to stop.
        ahead: The next step's episodes, if the last whole step has sampled them.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.monitor, self.ranks, self.seed = Monitor(), Ranks(), 0
        self.policy: Policy | None = None
        self._version: list[list[int]] | None = None  # each rank's checksum of the weights that the sampler has
        self._checked = self._awake = False
        self.ahead: Ahead | None = None
        self._in_flight: InFlight | None = None

    def start(self, policy: Policy, context: SamplerContext) -> None:
        self.policy, self._version, self._checked = policy, None, False
        with self.monitor.phase("starting the sampler"):
            self.sampler.start(policy, context)
            self._awake = True
            if self.sampler.remote and not policy.trains_all_weights:
                self._sync()  # so that a server's refusal shows at once. All weights are too slow to send twice
        self.monitor.take_times()  # they belong to no step

    def roll_out(
        self, problems: Sequence[Problem], spare: Iterator[Problem], settings: RolloutSettings, step: int, sample: bool
    ) -> tuple[list[Group], PolicyActor]:
        """A training step's graded groups, and the actor with which its objective can sample more, or draw `spare`."""
        actor = self._actor(settings, Stream.TRAINING, step)
        actor.spare_problems = spare
        if not sample:
            return [Group(problem, ()) for problem in problems], actor
        with self.monitor.phase("rollout"):
            if self.ahead and self.sampler.overlap and self.ahead.key == key_of(actor, problems):
                return actor.adopt(problems, self.ahead.episodes), actor
            return actor.attempt(problems), actor

    def submit(self, problems: Sequence[Problem], settings: RolloutSettings, step: int) -> None:
        """Start on the next step's episodes, with the weights as they are before this step's update."""
        self._in_flight = InFlight(self._actor(settings, Stream.TRAINING, step), problems)

    def collect(self) -> None:
        """Wait for what was submitted. A step does so before its last update, so a failure here loses no weights."""
        if self._in_flight is not None:
            with self.monitor.phase("rollout"):
                self.ahead = self._in_flight.collect()
            self._land()

    def evaluate(
        self, benchmarks: Mapping[str, Sequence[Problem]], settings: RolloutSettings, evaluation: Evaluation, step: int
    ) -> dict[str, Attempts]:
        """Attempt all benchmarks together, so that the device waits only once for the longest row."""
        samples = evaluation.samples
        with self.monitor.phase("validation"):
            actor = self._actor(settings, Stream.VALIDATION, step)
            fitting = {name: [p for p in each if actor.fits(actor.prompt(p))] for name, each in benchmarks.items()}
            greedy, sampled = replace(actor, temperature=0.0).attempt_sets(fitting, 1), {}
            if samples:
                sampled = actor.attempt_sets(fitting, samples, evaluation.top_p, evaluation.top_k)
        return {
            name: Attempts(_of_all(each, greedy[name], 1), _of_all(each, sampled[name], samples) if samples else [])
            for name, each in benchmarks.items()
        }

    def pause(self) -> None:
        """Leave the device to the update. With the waking that follows, this counts as `time/sync`."""
        with self.monitor.phase("sync"):
            if self._awake:
                self.sampler.pause()
            self._awake = False

    def stop(self) -> None:
        self._land()
        if self.policy is not None:
            self.policy = None
            self.sampler.stop()

    def _land(self) -> None:
        if self._in_flight is not None:
            self._in_flight.close()
            self._in_flight = None

    def _sync(self) -> None:
        """Bring the sampler to the policy's weights. A checksum also notices a change that a callback made."""
        assert self.policy is not None
        has_a_copy = self.sampler.remote or self.policy.sharded
        version = self.ranks.gather(self.policy.checksum) if has_a_copy else None
        self.sampler.sync(changed=version is None or version != self._version)
        self._version, self._awake = version, True

    def _actor(self, settings: RolloutSettings, stream: Stream, step: int) -> PolicyActor:
        """An actor that syncs the sampler before it first samples. The first to do so tries out the plain path."""
        assert self.policy is not None
        policy, synced = self.policy, False

        def wake() -> None:
            nonlocal synced
            if synced:
                return
            synced = True
            with self.monitor.phase("sync"):
                self._sync()
                if not self._checked and policy.path == "plain" and not self.sampler.remote:
                    self._checked = True
                    check_before_sampling(actor)

        policy.refresh()  # a callback may have changed the weights
        actor = PolicyActor(
            policy=policy,
            sampler=self.sampler,
            seed=(self.seed, stream),
            step=step,
            ranks=self.ranks,
            monitor=self.monitor,
            wake=wake,
            **vars(settings),
        )
        return actor


def _of_all(problems: Sequence[Problem], attempted: Sequence[Group], count: int) -> list[Group]:
    """A group for every problem. One that was too long to attempt is scored wrong."""
    by_id = {group.problem.id: group for group in attempted}
    return [by_id.get(problem.id) or Group(problem, (UNATTEMPTED,) * count) for problem in problems]
