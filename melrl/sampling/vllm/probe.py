"""Whether a server computes what the trainer does. vLLM reports success for weights that it partly ignores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from melrl.errors import require
from melrl.policy.backend import Continuation
from melrl.policy.policy import Policy
from melrl.sampling.base import SamplerError, rounding_gap
from melrl.sampling.vllm.protocol import Engine

TEXT = (
    "A baker has 7 trays of 12 rolls. She sells 59 rolls before noon, and bakes a third as many as she has left. "
    "How many has she now? There are 7 * 12 = 84 rolls at first, and 84 - 59 = 25 at noon. But 25 is not a multiple "
    "of 3, so she cannot bake a third of them. Let us read it again: if she sells 60, then 24 are left, and "
    "24 + 24 / 3 = 32. The answer is 32."
)
TOKENS = 128


class Probe:
    """One fixed text, scored by both sides. The gap on the bare base tells how much of any later gap is rounding."""

    def __init__(self, policy: Policy, context_length: int) -> None:
        self.policy = policy
        self.tokens = policy.prompter.encode(TEXT)[: min(TOKENS, context_length - 1)]
        self._item = [Continuation(self.tokens[:1], self.tokens[1:])]
        self._base = policy.base_logprobs(self._item)[0].cpu()
        self._rounding: dict[Engine, float] = {}
        # What a server would compute if it ignored new weights: the base under an adapter, or else its last weights.
        self._before, self._now = self._base, self._base
        self._served_before: dict[Engine, Tensor] = {}

    @torch.no_grad()
    def score(self) -> None:
        """Every rank calls this when the weights have changed, since they may be sharded."""
        self._before = self._now if self.policy.trains_all_weights else self._base
        self._now = self.policy.logprobs(self._item)[0].cpu()

    def check_base(self, engine: Engine, served: Sequence[float]) -> None:
        settings, server = self.policy.settings, engine.server
        switch = self.policy.rope_switch
        require(
            switch is None or (server.context_length > switch) == settings.long_rope,
            f"vLLM picks LongRoPE's factors by its --max-model-len. For this run, that of the server at {server.url} "
            f"must be {'over' if settings.long_rope else 'at most'} {switch}.",
        )
        stored_quantized = getattr(self.policy.base.config, "quantization_config", None) is not None
        require(
            stored_quantized or not server.quantized,
            f"The vLLM server at {server.url} is quantised and {settings.name} is not, so it would sample from another "
            "policy than the one that is trained. Start it without quantisation.",
        )
        self._served_before[engine] = torch.tensor(served)
        self._rounding[engine] = gap = _gap(self._served_before[engine], self._base)
        require(
            gap <= rounding_gap(self.policy, server.dtype),
            f"The vLLM server at {engine} serves {server.model}, whose log-probs are {gap:.3g} from those of "
            f"{settings.name}. It must serve the same base model.",
        )

    def check_arrival(self, engines: Sequence[Engine], scores: Sequence[Sequence[float]]) -> None:
        effect, all_weights = _gap(self._now, self._before), self.policy.trains_all_weights
        for engine, served in zip(engines, map(torch.tensor, scores), strict=True):
            before = self._served_before[engine]
            gap, allowed = _gap(served, self._now), 3e-4 + 4 * self._rounding[engine] + 0.05 * effect
            # Rounding can hide a small effect, but it never cancels one in every last digit.
            ignored = effect > 1e-3 and torch.equal(served, before)
            if ignored or not gap <= allowed:
                cause, layers = ("update", "the layers") if all_weights else ("adapter", "model.lora.targets")
                raise SamplerError(
                    f"The weights did not arrive at {engine}: its log-probs are {gap:.3g} from the trainer's. The "
                    f"{cause} moves them by {effect:.3g} here, and by {_gap(served, before):.3g} there. vLLM "
                    f"ignores layers that it does not know: see whether it supports {layers} of this model."
                )
            if all_weights:
                self._served_before[engine] = served


def _gap(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().mean().item()
