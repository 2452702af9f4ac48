import random
import re
from fractions import Fraction

import numpy as np
import pytest

from melrl.errors import MelrlError
from melrl.records import Completion, Problem
from melrl.rewards import CountdownReward


def status(text, nums=(2, 3, 4), target=10, answer_format="answer_tags", **completion):
    problem = Problem("p1", "", "", {"nums": nums, "target": target})
    (verdict,) = CountdownReward(answer_format).grade([problem], [Completion(text, **completion)])
    assert verdict.reward == verdict.correct
    return verdict.status


RIGHT = ["2*3+4", "4 + (3 * 2) = 10", "10 = 2×3+4", r"\left(2 \cdot 3\right) + 4", "2 x 3 + 4 = 6 + 4 = 10", "[2*3]+4"]
WRONG = [
    *("2*(3+4)", "2*3+4 = 11", "2*3+4 ≠ 10", "2*4+2", "2*3+4+0", "3*4-2*1", "6+4", "2(3)+4", "2*3+4)", "2*3++4"),
    *("2*3+4.5", "1.2*3+4", "2*3+4^2", "2**3+4", "-2*3+4", "4/(3-3)+2", "9**9**9**9", "2*3+4 " + "+0" * 300),
    *("sqrt(2)*3+4", "√4+2*3", "n + 2*3+4", "2*3+4n", "1,002*3+4"),
]


@pytest.mark.parametrize(
    ("answer_format", "frame"),
    [("answer_tags", "<answer>\n{}</answer>"), ("boxed", "\\boxed{{{}}}"), ("last_expression", "So **{}**. It is 10.")],
)
def test_an_answer_must_use_each_number_once_and_make_the_target(answer_format, frame):
    found = {text: status(frame.format(text), answer_format=answer_format) for text in RIGHT + WRONG}
    assert found == dict.fromkeys(RIGHT, "right") | dict.fromkeys(WRONG, "wrong")
    assert status("I give up: 10.", answer_format=answer_format) == "no_answer"
    assert status(frame.format("2*3+4") + frame.format("2+3+4"), answer_format=answer_format) == "wrong"
    assert status(f"<think>{frame.format('2*3+4')}</think>", answer_format=answer_format) == "no_answer"
    assert status(frame.format("2*3+4"), answer_format=answer_format, finished=False) == "no_answer"
    assert status(frame.format("2*3+4"), answer_format=answer_format, opened_think=True) == "no_answer"


def test_fractions_are_exact():
    assert status("<answer>8/(3-8/3)</answer>", [3, 3, 8, 8], 24) == "right"  # 23.99999999999999 in floats
    assert status(r"\boxed{\frac{8+4}{2}}", [2, 4, 8], 6, "boxed") == "right"
    assert status("<answer>7/2</answer>", [2, 7], 3) == "wrong"


def test_the_checker_agrees_with_python_on_random_expressions():
    draw, solved = random.Random(0), 0
    for _ in range(500):
        nums = [draw.randint(0, 6) for _ in range(draw.randint(2, 5))]
        terms = list(map(str, nums))
        while len(terms) > 1:
            terms.append(draw.choice(["({})", "{}"]).format(terms.pop(0) + draw.choice("+-*/") + terms.pop()))
        try:
            value = eval(re.sub(r"\d", r"Fraction(\g<0>)", terms[0]), {"Fraction": Fraction})
        except ZeroDivisionError:
            value = Fraction(1, 2)
        solved += value.denominator == 1
        for target in (int(value), int(value) + 1):
            assert (status(f"<answer>{terms[0]}</answer>", nums, target) == "right") == (value == target)
    assert 200 < solved < 500


@pytest.mark.parametrize("piece", ["(", "9", "1+", "1 ", "1)", "1+(", r"\frac{", "<answer>", "²*", "٣+", "1=", "*"])
def test_a_long_degenerate_text_is_graded(piece):
    text = piece * 50_000
    assert status(text, answer_format="last_expression") != "right"
    assert status(f"<answer>{text}</answer>") != "right"


@pytest.mark.parametrize(
    ("nums", "target"), [("[2, 3, 4]", "10"), ("2 3 4", 10.0), (np.array([2, 3, 4]), np.int64(10))]
)
def test_the_columns_may_come_from_any_kind_of_file(nums, target):
    assert status("<answer>2*3+4</answer>", nums, target) == "right"


def test_a_target_that_was_read_as_the_answer_serves():
    problem = Problem("p1", "", "10", {"nums": [2, 3, 4]})
    assert CountdownReward("last_expression").grade([problem], [Completion("2*3+4")])[0].correct


@pytest.mark.parametrize(("nums", "target"), [(None, 10), ([2, 3], None), ([2.5, 4], 10), ([10], 10), ([-1, 2], 1)])
def test_a_problem_that_is_no_puzzle_stops_the_run(nums, target):
    with pytest.raises(MelrlError, match=r"[Pp]roblem p1.*nums"):
        status("", nums, target, finished=False)


def test_any_solution_is_a_leak_and_the_target_is_none():
    states = CountdownReward().states_answer
    assert states("Note that 3 × 4 - 2 = 10, then check.", "(3 * 2) + 4")
    assert not states("Make 10 from 2, 3 and 4.", "(3 * 2) + 4")
    assert not states("5 + 5 = 10, but 2 + 3 + 4 = 10 is false.", "(3 * 2) + 4")
    assert states("Try 3 * 4 - 2.", "10") and not states("Make 10 from 2, 3 and 4, unlike 2 + 3 = 10.", "10")


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("3 + 4 + 10", "makes 17, not 22"),
        ("3 * 4 + 11", "uses 3, 4, 11"),
        ("3 ^ 4 + 10", "whole numbers with"),
        ("3 * 4 + 10 = 23", "not equal"),
        ("No idea.", "no expression"),
    ],
)
def test_feedback_says_what_is_wrong_and_gives_no_solution(reply, said):
    reward, problem = CountdownReward("last_expression"), Problem("p", "", "3*4+10", {"nums": [3, 4, 10], "target": 22})
    wrong, right = reward.grade([problem] * 2, [Completion(reply), Completion("10 + 4 * 3")])
    assert said in wrong.feedback and not reward.states_answer(wrong.feedback, problem.answer)
    assert right.correct and not right.feedback
