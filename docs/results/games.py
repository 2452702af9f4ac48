"""`python docs/results/games.py FILE` writes games of `guess`, played at random within what the hints allow."""

import json
import random
import sys
from pathlib import Path

import melrl
from melrl.environments import Guess

TURNS = 4


def game(problem, chance):
    environment, messages = Guess(), [{"role": "user", "content": problem.question}]
    environment.reset(problem)
    low = int(problem.answer) // 10 * 10
    high = low + 9
    for _ in range(TURNS):
        guess = chance.randint(low, high)
        messages.append({"role": "assistant", "content": str(guess)})
        if not isinstance(hint := environment.step(str(guess)), str):
            break
        messages.append({"role": "user", "content": hint})
        low, high = (guess + 1, high) if hint == "Too low." else (low, guess - 1)
    return {"messages": messages, "answer": problem.answer}


if __name__ == "__main__":
    chance = random.Random(0)
    Path(sys.argv[1]).write_text(
        "".join(json.dumps(game(each, chance)) + "\n" for each in melrl.load_problems("guess"))
    )
