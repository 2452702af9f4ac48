"""Estimates what the `reproduce-*` configs would cost on 8 H100s. Nothing here is measured: see docs/results.md."""

import tempfile

from transformers import Qwen3Config

from melrl.workflows.plan import plan

GPUS, STEPS, VALIDATIONS, CHECKPOINTS, SEEDS = 8, 140, 15, 14, 3
FLOPS, BANDWIDTH, LAUNCH_SECONDS, DISK = 400e12, 2e12, 0.002, 2e9
ROLLOUTS, MIXED_SHARE, ANALYSES, KEPT_SHARE, BENCHMARK_PROBLEMS = 1024, 0.5, 128, 0.5, 1275
PROMPT, SOLUTION, SOLUTION_CAP, ANALYSIS, ANALYSIS_CAP = 200, 1500, 4096, 500, 1024
SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {4: (2560, 9728, 36, 32, True), 8: (4096, 12288, 36, 32, False), 14: (5120, 17408, 40, 40, False)}


class Model:
    """vLLM's engines and their caches are those that `melrl plan` finds for the config."""

    def __init__(self, size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            shape = dict(zip(SHAPE, QWEN3[size], strict=True))
            Qwen3Config(vocab_size=151936, num_key_value_heads=8, head_dim=128, **shape).save_pretrained(folder)
            self.job = plan([f"--config=reproduce-{size}b", f"--model.name={folder}"], 80, 512).job
        self.name = f"Qwen3-{size}B, {self.job.engines} engines of {self.job.cached_rows()} rows"
        self.weights = self.job.model.weights

    def generate(self, rows: int, prompt: int, length: int, cap: int) -> float:
        """Seconds. In a decode step, an engine's GPUs read its bf16 weights and the cache of every live row."""
        job, token_bytes = self.job, 2 * self.job.model.cached
        own, slots = (
            rows / job.engines,
            job.server_gpus * job.parts()["cache"].sampling / ((prompt + length) * token_bytes),
        )
        steps = max(own - slots, 0) * length / slots + cap
        read = steps * 2 * self.weights + own * length * (prompt + length / 2) * token_bytes
        return (read / BANDWIDTH + own * prompt * 2 * self.weights / FLOPS) / job.server_gpus + steps * LAUNCH_SECONDS

    def update(self, tokens: float) -> float:
        return tokens * 8 * self.weights / FLOPS / GPUS  # forward, again under checkpointing, and backward

    def solve(self, rows: int, prompt: int = PROMPT) -> float:
        return self.generate(rows, prompt, SOLUTION, SOLUTION_CAP)

    def row(self) -> str:
        sync = 2 * (2 * self.weights) / DISK  # written, then read
        grpo = self.solve(ROLLOUTS) + self.update(ROLLOUTS * MIXED_SHARE * SOLUTION) + sync
        pair = 2 * (PROMPT + SOLUTION)
        mel = grpo + self.generate(ANALYSES, pair, ANALYSIS, ANALYSIS_CAP) + self.solve(ANALYSES, PROMPT + ANALYSIS)
        mel += self.update(ANALYSES * KEPT_SHARE * (pair + ANALYSIS))
        validation = VALIDATIONS * (self.solve(BENCHMARK_PROBLEMS) + self.solve(8 * BENCHMARK_PROBLEMS))
        saving = CHECKPOINTS * 12 * self.weights / DISK
        hours = [(STEPS * step + validation + saving) / 3600 for step in (grpo, mel)]
        return (
            f"| {self.name} | {grpo:.0f}, {mel:.0f} | {validation / 3600:.1f} | {hours[0]:.1f}, {hours[1]:.1f} "
            f"| {round(SEEDS * GPUS * sum(hours), -1):,.0f} |"
        )


if __name__ == "__main__":
    print(
        f"| Model | Step (s): GRPO, MEL | Validation (h) | Run (h): GRPO, MEL | GPU-hours for {SEEDS} seeds of both |"
    )
    for model in map(Model, QWEN3):
        print(model.row())
