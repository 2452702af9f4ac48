"""Whether the sampler draws from the policy that is trained. A model that melrl misruns shows itself here."""

from collections.abc import Sequence
from dataclasses import replace

from melrl.engine.actor import PolicyActor
from melrl.records import Completion
from melrl.sampling.base import SamplerError

PROMPTS = ("1", "What is 12 + 30?")  # of unequal length, so that one is padded
NEW_TOKENS = 8
MOST_ROWS = 16


def check_before_sampling(actor: PolicyActor) -> None:
    """Sample a few tokens and check them, so that no score comes from a sampler that is wrong."""
    context = actor.sampler.context_length
    prompts = [actor.encode(text)[: context // 2] for text in PROMPTS]
    trial = replace(actor, temperature=1.0)
    check_rollouts(trial, trial.complete(prompts, max_new_tokens=min(NEW_TOKENS, context // 2)))


def check_rollouts(actor: PolicyActor, completions: Sequence[Completion]) -> None:
    """Stop if the policy scores these, its latest samples, unlike the sampler. A fault shows most in the longest."""
    longest = sorted(completions, key=lambda each: -len(each.prompt_tokens) - len(each.tokens))[:MOST_ROWS]
    gap, allowed, policy = actor.logprob_gap(longest), actor.sampler.largest_gap, actor.policy

    def stop() -> None:
        cause = "vLLM computes" if actor.sampler.remote else "with padding and a cache, transformers computes"
        remedy = " Try --model.compute.fast_path=false." * (policy.path == "fast")
        raise SamplerError(
            f"The sampler's log-probs are {gap:.2g} from the trainer's, and rounding explains {allowed:g}: {cause} "
            f"this {policy.base.config.model_type} model in another way than the update does, so it would learn from "
            f"another policy's samples.{remedy}"
        )

    if gap > allowed:
        actor.ranks.gather(stop)  # so that all ranks know that they stop together
