"""The two kinds of policy: one trains an adapter, and the other all weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from melrl.policy.kinds.adapter import AdapterPolicy
from melrl.policy.kinds.full import FrozenPolicy, FullPolicy
from melrl.policy.policy import Policy, PolicySettings


def load_policy(
    settings: PolicySettings,
    device: torch.device,
    seed: int = 0,
    state: Mapping[str, Any] | None = None,
    mesh: DeviceMesh | None = None,
    trains: bool = True,
) -> Policy:
    """Load the kind of `Policy` that the settings ask for. One that never `trains` may keep its weights rounded."""
    full = FullPolicy if trains or mesh is not None else FrozenPolicy
    return (full if settings.lora is None else AdapterPolicy)(settings, device, seed, state, mesh)
