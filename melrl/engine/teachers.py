"""The weights behind each `Teacher`: moving averages of the policy, and other models."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from melrl.errors import require
from melrl.objectives import Teacher
from melrl.policy import loading, sharding
from melrl.policy.backend import Continuation
from melrl.policy.kinds.full import FrozenPolicy
from melrl.policy.policy import Policy
from melrl.policy.readout import Readout

logger = logging.getLogger("melrl")

Score = Callable[[Sequence[Continuation], Readout | None], list[Tensor]]
Averages = dict[str, dict[str, Tensor]]  # by their rate, and then by the weight's name


class Teachers:
    """A policy's teachers. Each is made at its first use, and is sharded as the policy is."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.averages: Averages = {}
        self.fingerprints: dict[str, str] = {}  # of the other models that have taught this run, by name
        self._models: dict[str, Policy] = {}

    def prepare(self, teachers: Iterable[Teacher]) -> None:
        for teacher in teachers:
            if teacher.model == "average" and _key(teacher) not in self.averages:
                self.averages[_key(teacher)] = self._first_average()
            elif teacher.is_another_model and teacher.model not in self._models:
                self._models[teacher.model] = self._load(os.path.expanduser(teacher.model))
                self._require_unchanged(teacher.model, self._models[teacher.model].base_fingerprint)

    def require_readable(self, teacher: Teacher, item: Continuation) -> None:
        model = self._model_of(teacher)
        require(
            model.fits(item.prompt, len(item.target)), f"A Sample exceeds the context of the teacher {teacher.model}."
        )
        token = max(item.prompt + item.target)
        require(token < _vocabulary(model), f"The teacher {teacher.model} has no token {token}, which a Sample holds.")

    @property
    def shared_vocabulary(self) -> int:
        """The smallest vocabulary, since models of one family pad their embeddings to different sizes."""
        return min(map(_vocabulary, [self.policy, *self._models.values()]))

    @contextmanager
    def scoring(self, teacher: Teacher) -> Iterator[Score]:
        """The teacher's scoring function. An average takes the place of the policy's own weights meanwhile."""
        if teacher.model != "average":
            yield self.policy.reference_logprobs if teacher.model == "reference" else self._model_of(teacher).logprobs
            return
        self._swap(self.averages[_key(teacher)])
        try:
            yield self.policy.logprobs
        finally:
            self._swap(self.averages[_key(teacher)])

    @torch.no_grad()
    def follow_the_policy(self) -> None:
        for rate, average in self.averages.items():
            for name, weight in self.policy.parameters.items():
                sharding.local(average[name]).lerp_(sharding.local(weight), float(rate))

    def restore(self, saved: Mapping[str, Mapping[str, Tensor]], fingerprints: Mapping[str, str]) -> None:
        """Load a checkpoint's averages. One that was not saved starts from the policy as it is now."""
        for name, fingerprint in fingerprints.items():
            self._require_unchanged(name, fingerprint)
        for rate in {**self.averages, **saved}:
            self.prepare([Teacher("average", rate=float(rate))])
            for name, weight in saved.get(rate, self.policy.parameters).items():
                sharding.copy_into(self.averages[rate][name], weight)

    def _require_unchanged(self, name: str, fingerprint: str) -> None:
        require(
            self.fingerprints.setdefault(name, fingerprint) == fingerprint,
            f"The teacher {name} has other weights than when it taught this run. Put the old ones back, or give the "
            "new ones another path.",
        )

    def _model_of(self, teacher: Teacher) -> Policy:
        return self._models.get(teacher.model, self.policy)

    @torch.no_grad()
    def _swap(self, average: Mapping[str, Tensor]) -> None:
        for name, weight in self.policy.parameters.items():
            ours, theirs = sharding.local(weight), sharding.local(average[name])
            kept = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(kept)
        self.policy.refresh()

    def _first_average(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.policy.parameters.items()}

    def _load(self, name: str) -> Policy:
        logger.info("Loading the teacher %s", name)
        policy = self.policy
        require(
            loading.load_tokenizer(name).get_vocab() == policy.prompter.tokenizer.get_vocab(),
            f"The teacher {name} has another tokenizer than {policy.settings.name}, so it cannot score its tokens.",
        )
        compute = replace(policy.settings.compute, compile_decoder=False, gradient_checkpointing=False)
        settings = replace(policy.settings, name=name, adapter=None, quantization=None, lora=None, compute=compute)
        return FrozenPolicy(settings, policy.device, mesh=policy.mesh)


def _key(teacher: Teacher) -> str:
    return str(float(teacher.rate))


def _vocabulary(policy: Policy) -> int:
    return int(policy.base.config.get_text_config().vocab_size)
