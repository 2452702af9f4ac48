"""What kind a reward is, which decides how its problems are read."""

from melrl.rewards.base import Reward
from melrl.rewards.math_reward import MathReward
from melrl.rewards.published import MathVerifyReward
from melrl.rewards.weighted import WeightedReward

MATH_REWARDS = (MathReward, MathVerifyReward)


def parts_of(reward: Reward) -> list[Reward]:
    if isinstance(reward, WeightedReward):
        return [part for each in reward.rewards.values() for part in parts_of(each)]
    return [reward]


def is_math(reward: Reward) -> bool:
    return any(isinstance(part, MATH_REWARDS) for part in parts_of(reward))
