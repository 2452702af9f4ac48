import random

import pytest

from melrl.problems import find_overlap, load_problems, overlap
from melrl.records import Problem

LONG = "A train covers 120 km in 90 minutes, and then 30 km more. Find its speed $v$"
WRAPPERS = [
    "{} Antworte in einer Box.",
    "You are a careful student.\n\n**Task:** {}\n\nReply in French",
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant",
    "[INST] {} [/INST]",
    "请回答：{}请把答案写在最后。",
    'Example: What is 1 + 1? It is 2. Now answer "{}" in one line.',
]


def listed(*questions):
    return load_problems([Problem(str(index), question, "1") for index, question in enumerate(questions)])


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (r"Find $\dfrac{1}{2} + \left(x\right)$.", r"find \(\frac12+(x)\)", True),
        ("A *good* number: 5 − 3", "A good number: $5-3$", True),
        ("What is 5 + 3?", "What is 5 - 3?", False),
        ("What is 12 * 3?", "What is 12 / 3?", False),
        ("Round 1.25.", "Round 12.5.", False),
        ("What is 5 + 30?", "What is 5 + 3?", False),
        ("What is 5 + 3.5?", "What is 5 + 3?", False),
        ("What is 5 + 3 times 2?", "What is 5 + 3?", False),
        ("Solve 3x = 6.", "x = 6", False),
        ("If y = 2, find x.", "Find x.", False),
        (LONG + "$^2$.", LONG, False),
        (LONG + " and box it.", LONG, True),
        ("!?", "!?", True),
        ("?!", "!?", False),
        ("求 3 的平方", "求 3 的立方", False),
    ],
)
def test_overlap_ignores_markup_but_not_meaning(one, other, same):
    train = listed("Unrelated.", one)
    assert find_overlap(train, listed(other)) == [train[1].id] * same


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_question_is_found_whatever_surrounds_it_and_a_changed_one_is_not(wrapper):
    numbers = random.Random(0).sample(range(1, 200), 60)
    forms = ["What is 7 + {}?", r"Simplify $\sqrt{{{}}}$.", LONG + " after {} hours.", "求 {} 的平方。"]
    questions = [forms[index % 4].format(number) for index, number in enumerate(numbers)]
    wrapped, expected = [wrapper.format(question) for question in questions], list(map(str, range(20)))
    assert find_overlap(listed(*wrapped), listed(*questions[:20])) == expected
    assert find_overlap(listed(*questions), listed(*wrapped[:20])) == expected


def test_a_story_that_a_few_questions_share_is_no_instruction():
    benchmark = listed("Al has 4. How many are left?", "Al has 4. How many are red?")
    assert find_overlap(listed("Bo has 9. How many are left?"), benchmark) == []


def test_a_training_set_is_normalised_once(monkeypatch):
    train, seen, wording = listed("First?", "Second?", "Third?"), [], overlap._wording
    monkeypatch.setattr(overlap, "_wording", lambda question: seen.append(question) or wording(question))
    for question in ["first", "second"]:
        train = train.without(find_overlap(train, listed(question)), "also in validation")
    assert ([problem.question for problem in train], seen.count("Third?")) == (["Third?"], 1)


@pytest.mark.parametrize("after", [" (5 points)", " /no_think", "Be brief", " 2. What is 1 + 1?"])
def test_a_question_that_ends_in_a_formula_is_found_whatever_follows(after):
    question = "Find the sum of all the real roots of the equation $x^2 - 5x = 6$"
    train = load_problems([{"question": question + after, "answer": 5}])
    assert find_overlap(train, load_problems([{"question": question, "answer": 5}])) == [train[0].id]


def test_a_set_and_its_subset_each_get_their_own_overlap_in_either_order():
    rows = [{"question": f"What is {number} + 1?", "answer": number + 1} for number in range(3)]
    for subset_first in (True, False):
        whole, benchmark = load_problems(rows), load_problems(rows[:2])
        assert subset_first or find_overlap(whole, benchmark)
        assert find_overlap(whole.without([whole[0].id], "gone"), benchmark) == [whole[1].id]
        assert find_overlap(whole, benchmark) == [whole[0].id, whole[1].id]


def chats(*conversations):
    rows = [
        [{"role": role, "content": text} for turn in each for role, text in (("assistant", "So."), ("user", turn))][1:]
        for each in conversations
    ]
    return load_problems([{"messages": messages} for messages in rows], verbatim=True)


def test_a_question_is_found_in_any_turn_and_a_stock_follow_up_is_no_question():
    train = chats(*([f"What is {n} + 1?", "Are you sure?"] for n in range(50)), [LONG, "Are you sure?"])
    for benchmark in (
        listed(LONG),
        chats([LONG, "Are you sure?"]),
        chats([LONG, "Are you sure?"], ["Why?", "Are you sure?"]),
    ):
        assert find_overlap(train, benchmark) == [train[50].id]


def test_a_benchmarks_shared_examples_are_not_its_questions():
    benchmark = chats(*(["What is 1 + 1?", f"What is {n} + 2?"] for n in (3, 4)))
    train = chats(["What is 1 + 1?", "What is 9 + 2?"], ["What is 4 + 2?"])
    assert find_overlap(train, benchmark) == [train[1].id]
