"""Loading a module's policy, and keeping it from one call of a Trainer to the next."""

import gc
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from melrl.engine.teachers import Teachers
from melrl.policy.kinds import load_policy
from melrl.policy.kinds.full import FrozenPolicy
from melrl.policy.policy import Policy
from melrl.policy.settings import PolicySettings

logger = logging.getLogger("melrl")

State = Mapping[str, Any]  # what `Policy.restore` takes


class Target(NamedTuple):
    """What to load, and where. `stage` is the Trainer's, or None under `load_from_checkpoint`."""

    settings: PolicySettings
    device: torch.device
    stage: str | None = None
    mesh: DeviceMesh | None = None
    seed: int = 0


class Origin(NamedTuple):
    """The checkpoint that `load_from_checkpoint` read, from which a new run starts."""

    state: State | None = None
    path: str | None = None
    fingerprint: str = ""


class PolicyLoader:
    """Holds the policy and its teachers."""

    target: Target

    def __init__(self) -> None:
        self.policy: Policy | None = None
        self.teachers: Teachers | None = None
        self.origin = Origin()
        self._exact_state: State | None = None  # of a policy that was loaded only to be scored, and so is rounded

    def current_state(self) -> State | None:
        """The weights that a Trainer's next call goes on from, unless it has a checkpoint."""
        if self.policy is None:
            return self.origin.state
        return self._exact_state if isinstance(self.policy, FrozenPolicy) else self.policy.state()

    def restore(self, state: State | None) -> bool:
        """Put `state` into the policy that is loaded. False if that cannot take it, and `load` is needed."""
        target, policy = self.target, self.policy
        if policy is None or not state or not policy.can_restore(target.settings, target.device, state, target.mesh):
            return False
        if isinstance(policy, FrozenPolicy):
            if self._needs_fp32(state):
                return False
            self._exact_state = state
        policy.restore(state)
        return True

    def load(self, state: State | None, replaces_one: bool) -> Policy:
        target = self.target
        logger.info("Loading %s", target.settings.name)
        if replaces_one:  # so that two models never share the peak
            self.forget()
            gc.collect()
        policy = load_policy(target.settings, target.device, target.seed, state, target.mesh, self._needs_fp32(state))
        self.policy, self.teachers = policy, Teachers(policy)
        self._exact_state = state if isinstance(policy, FrozenPolicy) else None
        return policy

    def forget(self) -> None:
        self.policy = self.teachers = None

    def _needs_fp32(self, state: State | None) -> bool:
        """Weights that are only scored need no fp32 copy, as long as their files can give them to a later fit."""
        return self.target.stage in ("fit", None) or bool(state and state.get("weights") and "read" not in state)


def as_module(parameters: Mapping[str, torch.nn.Parameter]) -> torch.nn.Module:
    """A module that holds these very parameters, under their dotted names."""
    root = torch.nn.Module()
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, torch.nn.Module())
            holder = holder.get_submodule(part)
        holder.register_parameter(leaf, parameter)
    return root
