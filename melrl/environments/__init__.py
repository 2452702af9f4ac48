"""What answers a model's replies: the interface, tools, and an example of each."""

from melrl.environments.base import Environment
from melrl.environments.examples import Guess, calculate

__all__ = ["Environment", "Guess", "calculate"]
