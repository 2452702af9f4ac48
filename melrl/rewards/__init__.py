"""Rewards: the interface, the graders of math and of Countdown, and wrappers for your own functions."""

from melrl.rewards.base import Reward
from melrl.rewards.countdown import CountdownReward
from melrl.rewards.files import grade_file
from melrl.rewards.function import FunctionReward
from melrl.rewards.math_reward import MathReward
from melrl.rewards.published import MathVerifyReward
from melrl.rewards.trl import TRLReward
from melrl.rewards.weighted import WeightedReward

__all__ = [
    "CountdownReward",
    "FunctionReward",
    "MathReward",
    "MathVerifyReward",
    "Reward",
    "TRLReward",
    "WeightedReward",
    "grade_file",
]
