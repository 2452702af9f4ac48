"""What is said to a vLLM server, and how its answers are read."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from melrl.errors import require
from melrl.policy.prompts import Prompter
from melrl.records import Completion, Tokens
from melrl.sampling.base import Request, SamplerError, Sampling, text_of

LOWEST_TEMPERATURE = 0.01  # vLLM samples at this in place of any lower one but 0
VERSION_PREFIX = "melrl-"

# Each is stated, so that no default of the server or of the model's folder applies.
_PLAIN = {
    "n": 1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # the end tokens are melrl's `stop_token_ids` alone
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "logprobs": 0,
    "return_token_ids": True,
    "return_weight_versions": True,
}


class ServerInfo(NamedTuple):
    """A server's settings, from /server_info, and the name that it answers to."""

    url: str
    model: str
    served_name: str
    dtype: str
    quantized: bool
    context_length: int
    max_rank: int
    max_stops: int
    engines: int

    @classmethod
    def read(cls, url: str, served_name: str, sleeps: bool, all_weights: bool, info: Any) -> "ServerInfo":
        model, lora, variables = (
            info["vllm_config"]["model_config"],
            info["vllm_config"]["lora_config"],
            info["vllm_env"],
        )
        parallel = info["vllm_config"]["parallel_config"]
        only_local = parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]
        needs = {
            "--enable-lora": lora is not None or all_weights,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] or all_weights,
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            "--generation-config vllm": model["generation_config"] == "vllm",
            "--enable-sleep-mode": model["enable_sleep_mode"] or not sleeps,
        }
        missing = ", ".join(flag for flag, present in needs.items() if not present)
        require(not missing, f"The vLLM server at {url} must be started with {missing}.")
        return cls(
            url,
            model["model"],
            served_name,
            model["dtype"].removeprefix("torch."),
            model["quantization"] is not None,
            model["max_model_len"],
            0 if lora is None else lora["max_lora_rank"],
            variables["VLLM_MAX_STOP_STRINGS"],
            parallel["data_parallel_size_local" if only_local else "data_parallel_size"],
        )


class Engine(NamedTuple):
    """One of a server's data-parallel engines. Each has its own copy of the weights, and its own prefix cache."""

    server: ServerInfo
    rank: int

    def __str__(self) -> str:
        return self.server.url + f" (engine {self.rank})" * (self.server.engines > 1)


def engines_of(servers: Sequence[ServerInfo]) -> list[Engine]:
    return [Engine(server, rank) for server in servers for rank in range(server.engines)]


def read_served_name(listing: Any) -> str:
    """From /v1/models, base first. Under HF_HUB_OFFLINE, /server_info gives a folder that no request may name."""
    return str(listing["data"][0]["id"])


class Version(NamedTuple):
    """One state of the trainer's weights on the servers. Its name is also the salt of its cached prefixes."""

    name: str
    is_adapter: bool

    def address(self, server: ServerInfo) -> dict[str, str]:
        return {"model": self.name if self.is_adapter else server.served_name, "cache_salt": self.name}

    def require_label(self, label: str) -> None:
        """A run that trains all weights labels the server's own with their version, which other runs then see."""
        if label.startswith(VERSION_PREFIX) if self.is_adapter else label != self.name:
            raise SamplerError(
                f"Another run has replaced the weights of the vLLM server, which are now {label}. A run that trains "
                "all weights needs a server to itself. If that run was killed, restart the server."
            )


def completion_body(
    version: Version, server: ServerInfo, request: Request, sampling: Sampling, prompter: Prompter
) -> Any:
    """One row a request, since vLLM would give a request's `n` rows consecutive seeds."""
    return {
        **_PLAIN,
        **version.address(server),
        "prompt": request.prompt,
        "seed": int(np.random.SeedSequence(request.seed).generate_state(1, np.uint64)[0]) >> 1,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "max_tokens": sampling.max_new_tokens,
        "stop_token_ids": sorted(prompter.stop_ids),
        "stop": (prompter.stop_strings + sampling.stop)[
            : server.max_stops
        ],  # they only save work: `read_completion` cuts
    }


class _LogProbs(msgspec.Struct):
    token_logprobs: tuple[float, ...]


class _Span(msgspec.Struct):
    version: str


class _Choice(msgspec.Struct):
    token_ids: Tokens
    logprobs: _LogProbs
    finish_reason: str | None
    weight_versions: list[_Span]
    stop_reason: int | str | None = None


class Generated(msgspec.Struct):
    """The fields that are read. Skipping the others, which hold several objects a token, makes parsing much faster."""

    choices: list[_Choice]


def read_completion(
    version: Version, request: Request, sampling: Sampling, prompter: Prompter, answer: Generated
) -> Completion:
    """The text is decoded here, and ended by the built-in sampler's rule. The entropy is unknown."""
    if len(answer.choices) != 1:
        raise ValueError(f"{len(answer.choices)} completions came back in place of 1")
    (choice,) = answer.choices
    for span in choice.weight_versions:
        version.require_label(span.version)
    tokens, logprobs = choice.token_ids, choice.logprobs.token_logprobs
    if not 0 < len(tokens) == len(logprobs) <= sampling.max_new_tokens:
        raise ValueError(f"{len(tokens)} tokens came back, with {len(logprobs)} log-probs")
    stops = prompter.stop_strings + sampling.stop
    text, finished = text_of(prompter, tokens, stops)
    if finished and (length := _up_to_the_first_stop(prompter, tokens, stops)) < len(tokens):
        tokens, logprobs = tokens[:length], logprobs[:length]
        text, _ = text_of(prompter, tokens, stops)
    finished = finished or choice.stop_reason in stops  # the server decodes with the prompt, and may see a space more
    if not finished and len(tokens) < sampling.max_new_tokens:
        raise ValueError(f"a completion broke off after {len(tokens)} tokens, for the reason {choice.finish_reason!r}")
    return Completion(text, finished, request.prompt, tokens, logprobs, math.nan)


def _up_to_the_first_stop(prompter: Prompter, tokens: Tokens, stops: Sequence[str]) -> int:
    def has_stop(length: int) -> bool:
        text = prompter.decode(tokens[:length])
        return any(stop in text for stop in stops)

    if not stops or not has_stop(len(tokens) - 1):
        return len(tokens)
    return bisect_left(range(len(tokens)), True, key=has_stop)


def scoring_body(address: dict[str, str], tokens: Tokens) -> Any:
    return {**address, "prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}


def read_scores(tokens: Tokens, answer: Any) -> list[float]:
    """The log-prob of each token but the first, at temperature 1."""
    scored = answer["choices"][0]["prompt_logprobs"]
    return [options[str(token)]["logprob"] for token, options in zip(tokens[1:], scored[1:], strict=True)]
