"""Decoding and the update on a random-weight model of Qwen3-4B's shape, beside `generate` and a padded PEFT step."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from melrl import VLLM, Compute
from melrl.engine.update import Update
from melrl.objectives import NLLLoss, Sample, Term
from melrl.policy.backend import memory_costs
from melrl.policy.kinds import load_policy
from melrl.policy.policy import PolicySettings
from melrl.ranks import Ranks
from melrl.sampling.base import Request, SamplerContext, Sampling
from melrl.sampling.builtin import LocalSampler
from melrl.testing import write_tiny_model

QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}
PROBLEMS, GROUP, PROMPT_TOKENS = 8, 8, 128


def timed(work: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Seconds and peak GB of a second call. The first warms the kernels up."""
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work()
    if device.type != "cuda":
        return time.perf_counter() - start, float("nan")
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e9


def ours(settings: PolicySettings, ids: torch.Tensor) -> tuple[tuple[float, float], tuple[float, float], float]:
    policy, new_tokens = load_policy(settings, ids.device), ids.shape[1] - PROMPT_TOKENS
    policy.prompter.stop_ids = frozenset()
    samples = [Sample(tuple(row[:PROMPT_TOKENS]), tuple(row[PROMPT_TOKENS:])) for row in ids.tolist()]
    requests = [Request(sample.prompt, (index,)) for index, sample in enumerate(samples)]
    decoding = timed(lambda: LocalSampler(policy).sample(requests, Sampling(new_tokens, 1.0)), ids.device)
    update = Update(policy, 1.0)
    training = timed(lambda: update.backward(update.micro_batches([Term([samples], NLLLoss())], [0])), ids.device)
    cache_bytes = memory_costs(policy.model)[0] * (PROBLEMS * PROMPT_TOKENS + len(ids) * new_tokens / 2)
    return decoding, training, new_tokens * (sum(weight.nbytes for weight in policy.model.parameters()) + cache_bytes)


def on_vllm(settings: PolicySettings, ids: torch.Tensor, program: str) -> tuple[float, float]:
    """Seconds to decode the same rows on a server that shares the device, and to send it a changed adapter."""
    policy, sampler = load_policy(settings, ids.device), VLLM(command=program)
    policy.prompter.stop_ids = frozenset()
    requests = [Request(tuple(row[:PROMPT_TOKENS]), (index,)) for index, row in enumerate(ids.tolist())]
    sampling = Sampling(ids.shape[1] - PROMPT_TOKENS, 1.0)

    def sync() -> None:
        sampler.pause()
        for weight in policy.parameters.values():
            weight.data += 1e-5
        sampler.sync()

    sampler.check()
    try:
        sampler.start(policy, SamplerContext(Ranks(), gpus=[0] if ids.is_cuda else []))
        sampler.sync()
        decoding = timed(lambda: sampler.sample(requests, sampling, lambda _: None), ids.device)
        return decoding[0], timed(sync, ids.device)[0]
    finally:
        sampler.stop()


def theirs(settings: PolicySettings, ids: torch.Tensor) -> tuple[tuple[float, float], tuple[float, float]]:
    model = load_policy(replace(settings, compute=Compute(fast_path=False)), ids.device).model
    prompts, new_tokens = ids[:, :PROMPT_TOKENS], ids.shape[1] - PROMPT_TOKENS
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def step() -> None:
        for rows in ids.split(GROUP):
            logits = model(input_ids=rows[:, :-1], use_cache=False, logits_to_keep=new_tokens).logits
            torch.nn.functional.cross_entropy(
                logits.float().flatten(0, 1), rows[:, PROMPT_TOKENS:].flatten()
            ).backward()

    mask = torch.ones_like(prompts)
    return timed(lambda: model.generate(input_ids=prompts, attention_mask=mask, **sampling), ids.device), timed(
        step, ids.device
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new_tokens", type=int, default=256)
    parser.add_argument("--tiny", action="store_true", help="a two-layer model, to try the script without a GPU")
    parser.add_argument("--vllm", metavar="PROGRAM", help="also time decoding on a server of this vllm program")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    prompts = torch.randint(4, 90, (PROBLEMS, PROMPT_TOKENS)).repeat_interleave(GROUP, 0)
    ids = torch.cat([prompts, torch.randint(4, 90, (len(prompts), options.new_tokens))], 1).to(device)
    with tempfile.TemporaryDirectory() as folder:
        name = write_tiny_model(folder, "qwen3", **({"head_dim": 32} if options.tiny else QWEN3_4B))
        settings = PolicySettings(
            name, compute=Compute(micro_batch_tokens=PROMPT_TOKENS + GROUP * (options.new_tokens + 8))
        )
        decoding, training, bytes_read = ours(settings, ids)
        generating, padded = theirs(settings, ids)
        served = options.vllm and on_vllm(settings, ids, options.vllm)
    block = torch.empty(2**28, dtype=torch.uint8, device=device)
    bandwidth = 2 * 20 * block.nbytes / timed(lambda: [block.clone().numel() for _ in range(20)], device)[0]
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU")
    for label, (seconds, peak), (peer, peer_peak) in (("decoding", decoding, generating), ("update", training, padded)):
        print(
            f"{label}: {seconds:.2f} s, {peak:.1f} GB against {peer:.2f} s, {peer_peak:.1f} GB: {peer / seconds:.2f}x"
        )
    print(f"Decoding is at {bytes_read / bandwidth / decoding[0]:.0%} of what {bandwidth / 1e9:.0f} GB/s allows")
    if served:
        print(f"decoding on vLLM: {served[0]:.2f} s, {decoding[0] / served[0]:.2f}x the built-in sampler")
        print(f"a sync, with sleeping and waking on a GPU: {served[1]:.2f} s")
