"""GRPO and Meta-Experience Learning for language models. docs/api.md lists the public names.

They are imported on first use, so that `import melrl` and the commands that need no model stay clear of torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "errors": ["MelrlError"],
    "records": ["Completion", "Group", "Problem", "Status", "Verdict"],
    "runs": ["Run"],
    "rewards": ["CountdownReward", "FunctionReward", "MathReward", "MathVerifyReward", "Reward", "WeightedReward"],
    "rewards.trl": ["TRLReward"],
    "environments": ["Environment"],
    "problems": ["Curriculum", "ReasoningGym", "Source", "load_problems"],
    "policy.settings": ["Compute", "Lora"],
    "prompt_format": ["PromptFormat"],
    "sampling": ["VLLM"],
    "objectives": ["GRPO", "MEL"],
    "report": ["compare", "plot_run", "view"],
    "engine.settings": ["Evaluation", "Optimization"],
    "training.callbacks.saving": ["Checkpoints"],
    "training.module": ["PolicyModule"],
    "training.data": ["RolloutDataModule"],
    "training.strategy": ["ShardedStrategy"],
    "training.trainer": ["Trainer"],
    "config.cli": ["fit", "validate"],
    "training.handover": ["export", "load"],
    "workflows.probe": ["probe"],
    "workflows.study": ["study"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("environments", "objectives", "problems", "report", "rewards", "testing"):
        return import_module(f"melrl.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'melrl' has no attribute {name!r}")
    return getattr(import_module(f"melrl.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
