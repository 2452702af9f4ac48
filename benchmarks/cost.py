"""Estimates what the `reproduce-*` configs would cost on 8 H100s. Nothing here is measured: see docs/results.md."""

from dataclasses import dataclass

GPUS, STEPS, VALIDATIONS, CHECKPOINTS, SEEDS = 8, 140, 15, 14, 3
FLOPS, BANDWIDTH, LAUNCH_SECONDS, DISK = 400e12, 2e12, 0.002, 2e9
ROOM = 68e9  # of a GPU's 80 GB, as `melrl plan` has it
ROLLOUTS, MIXED_SHARE, ANALYSES, KEPT_SHARE, BENCHMARK_PROBLEMS = 1024, 0.5, 128, 0.5, 1275
PROMPT, SOLUTION, SOLUTION_CAP, ANALYSIS, ANALYSIS_CAP = 200, 1500, 4096, 500, 1024


@dataclass
class Model:
    name: str
    weights: float
    layers: int

    def generate(self, rows: int, prompt: int, length: int, cap: int) -> float:
        """Seconds. A decode step reads the bf16 weights and the cache of every live row."""
        token_bytes = self.layers * 8 * 128 * 2 * 2  # KV heads, head size, key and value, bf16
        cache = ROOM - self.weights * (2 + 12 / GPUS)  # beside vLLM's copy, and the shards of weights and Adam's state
        own, slots = rows / GPUS, cache / ((prompt + length) * token_bytes)
        steps = max(own - slots, 0) * length / slots + cap
        read = steps * 2 * self.weights + own * length * (prompt + length / 2) * token_bytes
        return read / BANDWIDTH + steps * LAUNCH_SECONDS + own * prompt * 2 * self.weights / FLOPS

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
    for model in (Model("Qwen3-4B", 4.02e9, 36), Model("Qwen3-8B", 8.19e9, 36), Model("Qwen3-14B", 14.8e9, 40)):
        print(model.row())
