"""What to learn from: one objective a file, with no models, padding or ranks."""

from melrl.objectives.advantages import centered, standardized
from melrl.objectives.base import Actor, Objective, Plan, unaided
from melrl.objectives.cispo import CISPO
from melrl.objectives.dapo import DAPO
from melrl.objectives.distillation import Distillation
from melrl.objectives.dr_grpo import DrGRPO
from melrl.objectives.dynamic_sampling import DynamicSampling
from melrl.objectives.erl import ERL
from melrl.objectives.grpo import GRPO
from melrl.objectives.gspo import GSPO
from melrl.objectives.losses import ClippedLoss, DistillationLoss, KLLoss, NLLLoss
from melrl.objectives.mel.analysts import Analyst, FreeAnalyst, GuidedAnalyst
from melrl.objectives.mel.experience import MetaExperience
from melrl.objectives.mel.given import GivenAnalyst
from melrl.objectives.mel.leaks import LeakDetector
from melrl.objectives.mel.objective import MEL
from melrl.objectives.mel.validators import NoReplay, Replay, ShuffledReplay, StrictReplay, Validator
from melrl.objectives.mel.with_replays import MELWithReplays
from melrl.objectives.reinforce_plus_plus import ReinforcePlusPlus
from melrl.objectives.rft import RFT
from melrl.objectives.rloo import RLOO
from melrl.objectives.sdpo import SDPO
from melrl.objectives.sft import SFT
from melrl.objectives.teacher import Teacher
from melrl.objectives.terms import LogProbs, Loss, Sample, Term

__all__ = [
    "CISPO",
    "DAPO",
    "ERL",
    "GRPO",
    "GSPO",
    "MEL",
    "RFT",
    "RLOO",
    "SDPO",
    "SFT",
    "Actor",
    "Analyst",
    "ClippedLoss",
    "Distillation",
    "DistillationLoss",
    "DrGRPO",
    "DynamicSampling",
    "FreeAnalyst",
    "GivenAnalyst",
    "GuidedAnalyst",
    "KLLoss",
    "LeakDetector",
    "LogProbs",
    "Loss",
    "MELWithReplays",
    "MetaExperience",
    "NLLLoss",
    "NoReplay",
    "Objective",
    "Plan",
    "ReinforcePlusPlus",
    "Replay",
    "Sample",
    "ShuffledReplay",
    "StrictReplay",
    "Teacher",
    "Term",
    "Validator",
    "centered",
    "standardized",
    "unaided",
]
