"""How a server that melrl starts divides its GPUs into engines. `melrl plan` counts by the same rule."""

import argparse
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from melrl.errors import MelrlError, require

_SIZES = {"tensor": "-tp", "pipeline": "-pp", "prefill-context": "-pcp", "data": "-dp"}


class Engines(NamedTuple):
    """Each holds one copy of the weights."""

    number: int
    gpus_each: int

    @classmethod
    def on(cls, gpus: int, arguments: Sequence[str]) -> "Engines":
        """As many as the GPUs hold. Left to itself, vLLM would start one, and leave the other GPUs idle."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for kind, short in _SIZES.items():
            flag = f"{kind}-parallel-size"
            parser.add_argument(short, f"--{flag}", f"--{flag.replace('-', '_')}", dest=kind, type=int)
        try:
            given = {
                kind: size for kind, size in vars(parser.parse_known_args(arguments)[0]).items() if size is not None
            }
        except argparse.ArgumentError as error:
            raise MelrlError(f"In model.sampler.arguments, {error}.") from error
        require(min(given.values(), default=1) >= 1, "In model.sampler.arguments, a parallel size must be at least 1.")
        each = prod(size for kind, size in given.items() if kind != "data")
        number = given.get("data", max(1, gpus // each))
        require(
            gpus in (0, number * each),
            f"vLLM has {gpus} GPUs, and model.sampler.arguments would use {number} x {each}. Change the parallel sizes "
            "there, or choose its GPUs with model.sampler.devices.",
        )
        return cls(number, each)

    @property
    def processes(self) -> int:
        """The busy ones, which need a processor each: a worker for each GPU, and each engine's loop and front end."""
        return self.number * (self.gpus_each + 2)
