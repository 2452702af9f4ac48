"""What tests in several folders share: policies, slow and literal log-probs, and a toy run."""

import gc
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from melrl.engine.actor import PolicyActor
from melrl.engine.settings import Optimization
from melrl.engine.tasks import Task
from melrl.engine.update import Update
from melrl.environments import Environment
from melrl.policy.kinds import load_policy
from melrl.policy.policy import PolicySettings
from melrl.policy.settings import Compute, Lora
from melrl.problems import Curriculum
from melrl.prompt_format import PromptFormat
from melrl.records import Completion, Group, Problem, Status, Verdict
from melrl.rewards.base import NoReward
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler
from melrl.training.checkpoints import find_checkpoint, policy_state, read_checkpoint, shards

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOY_CHARACTERS = "ab .\n"
TOY_REPLAY = "{experience}" + "b." * 24 + "{prompt}"  # after an analysis alone, the toy model is hardly ever right
TOY_ERL = {
    "reflection_prompt": "{memory}.{question}.{attempt}",
    "retry_prompt": TOY_REPLAY.replace("experience", "reflection"),
    "max_tokens": 8,
}
SELF_TAUGHT = {"class_path": "SDPO", "init_args": {"prompt": "{solution}.{prompt}", "top_k": 4}}
# Overrides for the `fit` fixture. The first costs about half of a toy run, and the second a quarter.
SHORT = {"model__objective": "GRPO", "data__evaluation__samples": 0}
EPISODES = {"data__environment": "tests.support.ToyGame", "data__max_turns": 3, "data__reward": None}
ONE_STEP = {"model__objective": "GRPO", "data__validation": [], "trainer__max_steps": 1}


def slow(*values, **options):
    """A case of a parametrised test that runs in the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def make_policy(
    name, *, trained=0.05, dtype="float32", prompt=None, adapter=None, quantization=None, lora=Lora(), **compute
):
    """A policy whose weights have moved by about `trained` from their start."""
    settings = PolicySettings(name, adapter, quantization, dtype, lora, Compute(**compute), prompt or PromptFormat())
    policy = load_policy(settings, DEVICE)
    nudge(policy, trained)
    return policy


@torch.no_grad()
def nudge(policy, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in policy.parameters.items():
        if "lora_A" not in name:
            weight += size * torch.randn(weight.shape, generator=generator).to(weight.device)
    policy.refresh()


def sample(policy, texts=("1+1?", "What is 12 + 30?", "x"), count=3, tokens=12, temperature=1.0, stop=()):
    prompts = [policy.prompter.encode(text) for text in texts]
    requests = [Request(prompt, (i, j)) for i, prompt in enumerate(prompts) for j in range(count)]
    return LocalSampler(policy).sample(requests, Sampling(tokens, temperature, stop))


def actor_for(policy, sampler=None, *, reward=None, prompt=PromptFormat(), group_size=4, tokens=12, seed=0, **task):
    """An actor whose problems all have this task: an `environment`, `tools` and `max_turns`."""
    limits = {name: task.pop(name) for name in ("step_timeout", "step_concurrency") if name in task}
    task = Task.of(reward or NoReward(), prompt, **task)
    sampler = sampler or LocalSampler(policy)
    return PolicyActor(policy, sampler, {"": task}, (seed,), 1, group_size, tokens, 1.0, **limits)


def literal_logprobs(model, prompt, target, temperature=1.0):
    """One unpadded sequence through the model's ordinary forward, with all its logits."""
    ids = torch.tensor([prompt + target], device=DEVICE)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1)[range(len(target)), list(target)]


def take_gradient(policy):
    weights = policy.parameters.values()
    gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    for weight in weights:
        weight.grad = None
    return gradient


def loss_and_gradient(policy, terms, temperature=1.0):
    update = Update(policy, temperature)
    loss = update.backward(update.micro_batches(terms, range(len(terms[0].samples))))
    return loss, take_gradient(policy)


def assert_same_direction_and_size(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def random_groups(rewards, seed=0, longest=9):
    """Groups of random tokens, of uneven lengths, with these rewards."""
    chance = random.Random(seed)

    def tokens():
        return tuple(chance.randrange(4, 60) for _ in range(chance.randint(1, longest)))

    def group(index, values):
        prompt = tokens()
        completions = (
            Completion(
                f"{index}.{i}", True, prompt, tokens(), status=Status.RIGHT if r >= 1 else Status.WRONG, reward=r
            )
            for i, r in enumerate(values)
        )
        return Group(Problem(str(index), f"Question {'?' * index}", "70"), tuple(completions))

    return [group(index, values) for index, values in enumerate(rewards)]


def as_released(run):
    """Overrides that read a stored toy run's problems as its release did, which cleaned them up under any reward."""
    data = run.config["data"]
    return {"data.train.clean_up": True, "data.validation": [each | {"clean_up": True} for each in data["validation"]]}


def toy_reward(problem, text):
    """A random model over a few characters does this about a quarter of the time."""
    return text.count("a") > text.count("b")


class ToyGame(Environment):
    """Won by a reply with two a's. What it says depends on the reply, so that episodes differ in length."""

    def step(self, reply):
        return Verdict(Status.RIGHT, 1.0, feedback="a.") if reply.count("a") > 1 else "b " * (1 + len(reply) % 3)


class Lengths(Curriculum):
    """Questions that grow with the right answers so far. It leaves the saving of that count to melrl."""

    def __init__(self, longest: int = 40):
        self.longest, self.right = longest, 0

    def draw(self, count, random):
        texts = ["".join(random.choices("ab", k=min(self.longest, 3 + self.right // 2))) for _ in range(count)]
        return [Problem(text, text, "a") for text in texts]

    def observe(self, groups):
        assert all(group.problem.id == group.problem.question for group in groups)
        self.right += sum(len(group.right) for group in groups)

    def metrics(self):
        return {"right": self.right}


def toy_config(folder, model, **overrides):
    """A MEL run of well under a second a step. Five problems make epochs end in mid-step."""
    problems = folder / "problems.jsonl"
    problems.write_text("".join(f'{{"question": "{"ab" * n}", "answer": "a"}}\n' for n in range(1, 9)))
    analyst = {"prompt": "{question}.{wrong}.{right}", "max_tokens": 16}
    config = {
        "model": {
            "name": model,
            "dtype": "float32",
            "objective": {
                "class_path": "MEL",
                "init_args": {
                    "base": "GRPO",
                    "analyst": {"class_path": "FreeAnalyst", "init_args": analyst},
                    "validator": {"class_path": "Replay", "init_args": {"prompt": TOY_REPLAY}},
                    "pairs": 4,
                },
            },
            "lora": {"rank": 2, "alpha": 4},
            "optimizer": {"learning_rate": 0.003, "warmup_steps": 2},
        },
        "data": {
            "train": {"path": str(problems), "limit": 5},
            "validation": [{"path": str(problems), "skip": 5, "name": "toy"}],
            "problems_per_step": 3,
            "group_size": 6,
            "max_new_tokens": 8,
            "reward": "tests.support.toy_reward",
            "evaluation": {"samples": 4},
        },
        "trainer": {"max_steps": 4, "val_check_interval": 3, "checkpoints": {"every": 2}, **overrides},
    }
    path = folder / "toy.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def run_update(policy, terms, optimizer, temperature=1.0, ratio_cap=None, **settings):
    def apply(last):
        optimizer.step()
        optimizer.zero_grad()

    update = Update(policy, temperature, ratio_cap=ratio_cap)
    return update.run(terms, len(terms[0].samples), Optimization(**settings), apply)


def last_adapter(folder):
    return last_checkpoint(folder)["state_dict"]


def last_checkpoint(folder):
    """With all its tensors, also where they lie in shards."""
    checkpoint = read_checkpoint(find_checkpoint(folder, "last"))
    if "shards" in checkpoint:
        weights = {name: torch.empty(each.shape) for name, each in policy_state(checkpoint)["weights"].items()}
        shards.read_weights(checkpoint["shards"], weights)
        shards.fill_in(checkpoint, weights, optimizers=True)
    return checkpoint


def first_moments(folder):
    """AdamW's first moment is a running mean of the gradients themselves."""
    return torch.cat(
        [each["exp_avg"].flatten() for each in last_checkpoint(folder)["optimizer_states"][0]["state"].values()]
    )


def fit_on_ranks(count, config, jobs):
    """Each job is `fit`'s overrides, and may name a ckpt_path or config. One launch does all: it takes seconds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={count}",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    jobs = [
        {"trainer.devices": count, "trainer.accelerator": "cpu", "trainer.enable_progress_bar": False} | job
        for job in jobs
    ]
    done = subprocess.run(
        [sys.executable, *launcher, "-m", "tests.support", str(config), json.dumps(jobs, default=str)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not done.returncode, done.stderr.partition("torch/distributed/elastic")[0][-4000:]
    return done.stderr


def assert_all_exit(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def assert_same_run(first, second):
    """Bit for bit, timings aside."""
    from melrl import Run

    weights, other = (last_adapter(folder) for folder in (first, second))
    assert all(torch.equal(weights[name], other[name]) for name in weights)
    metrics, again = (Run(folder).metrics().filter(regex="^(?!time/)") for folder in (first, second))
    assert metrics.to_csv() == again.to_csv()
    files, others = ({p.relative_to(f): p.read_text() for p in f.rglob("*.jsonl")} for f in (first, second))
    assert files == others


if __name__ == "__main__":
    from melrl import fit

    gc.freeze()
    for job in json.loads(sys.argv[2]):
        fit(job.pop("config", sys.argv[1]), job, job.pop("ckpt_path", None))
