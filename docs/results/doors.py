"""Does feedback help where GRPO starves? The whole experiment, from the repository's root:

    python -m docs.results.doors runs/doors

A corridor has three doors, each of which opens to one of five keys. The model tries a key a turn. A wrong one ends the
episode, with feedback that names the right key of that door. A door has the same key in every corridor.

The model is tiny, and starts from random weights. SFT first teaches it to play, to write down the keys that attempts
reveal, and to use such notes. There every example has keys of its own, so the model learns none of the real ones.

The task and the budget were settled in trials on held-out training corridors, and then this plan was fixed:

- GRPO, MEL, MEL with its replays, ERL and SDPO with feedback each train until they have generated 40,000 tokens.
- Each method's rate is the best of four on 100 held-out corridors, with seed 100.
- The seeds are 0 to 5, and paired. All are reported.
- The score is greedy Pass@1 on 200 test corridors at the end. The four differences from GRPO are the tests.
"""

import json
import sys
from itertools import permutations
from pathlib import Path
from random import Random

from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer

import melrl
from melrl.testing import write_tiny_model

HERE = Path(__file__).with_suffix("")
DOORS = ["ash", "bay", "elm", "fig", "fir", "ivy", "oak", "yew", "tin", "red"]
KEYS = "12345"
LOCKS = dict(zip(DOORS, Random(0).sample(KEYS * 2, 10), strict=True))
WORDS = [
    *DOORS,
    *map("{}=".format, DOORS),
    *KEYS,
    *"au:| \n",
    "Assistant: ",
    "User: ",
    "Feedback: ",
    "Reflect",
    "Compare",
]


class Corridor(melrl.Environment):
    def reset(self, problem):
        self.ahead = problem.question.split()

    def step(self, reply):
        door = self.ahead.pop(0)
        if reply != (right := f"{door}={LOCKS[door]}"):
            return melrl.Verdict(melrl.Status.WRONG, 0.0, feedback=right)
        return self.ahead[0] if self.ahead else melrl.Verdict(melrl.Status.RIGHT, 1.0)


def example(random):
    """A chat under one of the prompts of the methods in doors/, about doors with random keys."""
    locks, doors = {door: random.choice(KEYS) for door in DOORS}, random.sample(DOORS, 3)
    question, facts = " ".join(doors), [f"{door}={locks[door]}" for door in doors]

    def turns(replies):
        pairs = zip(replies, [*doors[1:], ""], strict=False)
        return [each for reply, door in pairs for each in (("assistant", reply), ("user", door))][:-1]

    def transcript(replies, feedback=""):
        lines = [f"{role.capitalize()}: {text}" for role, text in turns(replies)]
        return "\n".join(lines + [f"Feedback: {feedback}"] * bool(feedback))

    at = random.randrange(3)  # the door at which an attempt fails
    slip = f"{doors[at]}={random.choice(KEYS.replace(locks[doors[at]], ''))}"
    wrong, right, notes = transcript([*facts[:at], slip], facts[at]), transcript(facts), " ".join(facts[: at + 1])
    earlier = random.sample(DOORS, random.randrange(4))
    memory = " ".join(f"{door}={locks[door]}" for door in earlier)
    recalled = " ".join(facts[n] for n, door in enumerate(doors) if n <= at or door in earlier)
    told = wrong if at else facts[0]  # SDPO's teacher reads the feedback alone after a single turn
    prompts = [question, *(f"{hint}|{question}" for hint in (notes, recalled, right, told, f"{told}|{right}"))]
    chats = [[("user", prompt), *turns(facts)] for prompt in prompts]
    chats += [[("user", f"Reflect|{memory}|{question}|{wrong}"), ("assistant", recalled)]] * 2
    chats += [[("user", f"Compare|{question}|{wrong}|{right}"), ("assistant", " ".join(facts))]]
    return {"messages": [{"role": role, "content": text} for role, text in random.choice(chats)]}


def prepare(out):
    """Write the corridors, and warm up the model. Returns the settings that name them."""
    random = Random(0)
    corridors = [{"question": " ".join(each)} for each in random.sample([*permutations(DOORS, 3)], 720)]
    sets = {"test": corridors[:200], "train": corridors[200:], "chats": [example(random) for _ in range(20_000)]}
    shape = {"hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 256, "num_key_value_heads": 4}
    if not (out / "random").exists():
        name = write_tiny_model(out / "random", characters=WORDS, head_dim=24, initializer_range=0.05, **shape)
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Z]\w+: |\w+=?|[\s\S]"), "isolated")
        tokenizer.save_pretrained(name)
    for split, rows in sets.items():
        (out / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    start = {"model.name": out / "random", "data.train": out / "chats.jsonl", "trainer.default_root_dir": out / "warm"}
    melrl.fit(HERE / "warm-up.yaml", start, "last")
    return {"model.name": out / "warm", "data.train": out / "train.jsonl", "data.validation": [out / "test.jsonl"]}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    methods = ["GRPO", *(str(HERE / f"{name}.yaml") for name in ("MEL", "MELWithReplays", "ERL", "SDPO"))]
    rates = [3e-4, 1e-3, 3e-3, 1e-2]
    sweep = {"grid": {"model.optimizer.learning_rate": rates}, "holdout": 100, "sweep_seeds": [100]}
    plan = {"methods": methods, "seeds": range(6), "overrides": prepare(out), "jobs": 2}
    print(melrl.study(HERE / "study.yaml", out / "study", **sweep, **plan).text())
