"""Writes the study's problems: one-step word problems, in which the difficulty is to choose the operation.

python docs/results/stories.py FOLDER
"""

import hashlib
import json
import sys
from itertools import product
from pathlib import Path

TEST_SIZE = 200
THINGS = ("beads", "stamps", "shells", "cards", "nuts", "coins", "pegs", "figs")
# A sum is {whole} = {a} + {b}, and a product is {whole} = {a} * {b}. Each story leaves out one of them, its answer.
SUMS = {
    "whole": (
        "Ana has {a} {things} and finds {b} more. How many has she now?",
        "One tin holds {a} {things} and another holds {b}. How many are there in all?",
        "After losing {b} {things}, Ben has {a}. How many did he have before?",
        "Eva has {a} {things}. Max has {b} more than Eva. How many has Max?",
        "Sam sold {a} {things} on Monday and {b} on Friday. How many did he sell?",
        "Mia gave away {a} {things} and kept {b}. How many did she start with?",
    ),
    "a": (
        "Ana has {whole} {things} and loses {b}. How many are left?",
        "Ben has {b} {things} and needs {whole}. How many more must he get?",
        "Eva has {whole} {things} and Max has {b}. How many more has Eva?",
        "Of {whole} {things}, {b} are old. How many are not old?",
        "After buying {b} {things}, Sam has {whole}. How many did he have before?",
        "Mia has {whole} {things}. Leo has {b} fewer. How many has Leo?",
    ),
}
PRODUCTS = {
    "whole": (
        "There are {a} bags with {b} {things} in each. How many {things} are there?",
        "Ana finds {a} {things} every day. How many does she find in {b} days?",
        "Ben has {a} {things}. Eva has {b} times as many. How many has Eva?",
        "Max buys {a} {things} at {b} cents each. How many cents does he pay?",
        "Sam lays out {a} rows of {b} {things}. How many does he use?",
        "{a} friends each get {b} {things}. How many is that in all?",
    ),
    "a": (
        "{b} friends share {whole} {things} equally. How many does each get?",
        "Ana packs {whole} {things}, {b} to a bag. How many bags does she fill?",
        "Ben pays {whole} cents for {b} {things}. How many cents does one cost?",
        "Eva uses {b} {things} a day. For how many days do {whole} last?",
        "Max splits {whole} {things} into {b} equal piles. How many are in a pile?",
        "Mia lays {whole} {things} in rows of {b}. How many rows are there?",
    ),
}


def problems() -> list[dict[str, str]]:
    """In an order that a hash decides, so that no seed or library version changes the split."""
    rows = []
    for things, a, b in product(THINGS, range(2, 10), range(2, 10)):
        for stories, whole in ((SUMS, a + b), (PRODUCTS, a * b)):
            numbers = {"a": a, "b": b, "whole": whole}
            for unknown, wordings in stories.items():
                for story in wordings:
                    key = hashlib.sha256(f"{story} {a} {b}".encode()).digest()
                    if THINGS[key[0] % len(THINGS)] == things:  # so no two problems differ only in their things
                        row = {"question": story.format(things=things, **numbers), "answer": str(numbers[unknown])}
                        rows.append((key[1:], row))
    return [row for _, row in sorted(rows, key=lambda each: each[0])]


def write(folder: Path) -> None:
    rows = problems()
    folder.mkdir(parents=True, exist_ok=True)
    for split, part in (("test", rows[:TEST_SIZE]), ("train", rows[TEST_SIZE:])):
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in part))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
