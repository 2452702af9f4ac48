import numpy as np
import pytest

from melrl.problems import load_problems
from melrl.problems.cells import answer_text, question_text


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("So it is 1,200.\n#### 1,200", "1200"),
        ("#### 5,15", "5,15"),
        ("5,150", "5,150"),
        ("#### Step 1\nAdd: $\\boxed{\\frac{1}{2}}$", r"\frac{1}{2}"),
        ("\boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        (["$69$", "$84$"], "$69$, $84$"),
        ([[1, 2], [3, 4]], "(1, 2), (3, 4)"),
        (np.array(["7"]), "7"),
        ("[1, 2]", "[1, 2]"),
        (0, "0"),
        (100.0, "100"),
        (1e23, "1" + "0" * 23),
        (float("nan"), ""),
        ("nan", "nan"),
    ],
)
def test_the_final_answer_is_taken_from_a_cell(cell, answer):
    assert answer_text(cell) == answer


def test_dapos_instruction_is_removed_and_its_escapes_are_mended():
    prompt = (
        "Solve the following math problem step by step. The last line has this form, the answer to the problem.\n\n"
        "The \ffirst is $\frac{1}{2} \times \beta$.\tFind it.\n\n"
        'Remember to put your answer on its own line after "Answer:".'
    )
    assert question_text(prompt) == "The first is $\\frac{1}{2} \\times \\beta$.\tFind it."


@pytest.mark.parametrize(
    ("question", "solution", "reason"),
    [
        ("b", "We add them and get 4", "has no"),
        ("b", r"It is \boxed{}", "no answer"),
        ("b", {"value": 4}, "a record"),
        ("b \ud83d", "4", "Unicode"),
        (None, "4", "no question"),
        ([{"role": "user", "content": [{"type": "image"}]}], "4", "not all text"),
    ],
    ids=range(6),
)
def test_an_unusable_row_is_dropped_with_its_reason(question, solution, reason):
    problems = load_problems([{"prompt": "a", "solution": "1"}, {"prompt": question, "solution": solution}])
    (dropped,) = problems.dropped
    assert (len(problems), dropped.rows) == (1, (2,))
    assert reason in dropped.reason
