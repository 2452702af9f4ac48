import json

import pytest

from melrl.errors import MelrlError
from melrl.problems import Source, load_problems

TEXTS = ["red", "1, 2", "29", r"$\pi$"]
LETTERED = dict(zip("ABCD", TEXTS, strict=True))
POSED = "A. red\nB. 1, 2\nC. 29\nD. $\\pi$"


def answers(rows):
    return [problem.answer for problem in load_problems(rows)]


@pytest.mark.parametrize(
    "options",
    [
        {"choices": TEXTS},
        {"Options": [f"({letter}){text}" for letter, text in LETTERED.items()]},
        {"options": {letter.lower(): text for letter, text in reversed(LETTERED.items())} | {"e": None}},
        {"choices": {"text": TEXTS, "label": list("ABCD")}},
        {"choices": [{"label": letter, "text": text} for letter, text in LETTERED.items()]},
        {"options": r"a ) red , b ) 1, 2 , c ) 29 , d ) $\pi$"},
        {"options": POSED},
        {"options": " | ".join(TEXTS)},
        {"choices": json.dumps(LETTERED)},
        {"choices": f"[{' '.join(map(repr, TEXTS))}]"},
        {"options": [{"letter": letter, "content": text} for letter, text in LETTERED.items()]},
        {"options": [{letter: text} for letter, text in LETTERED.items()]},
        {"options": list(LETTERED.items())},
        {"options": {f"option_{letter}": text for letter, text in LETTERED.items()}},
        {"extra_info": {"options": TEXTS}},
        {f"choices_{letter}": text for letter, text in LETTERED.items()},
        LETTERED | {"E": ""},
        {f"Option {letter}": text for letter, text in LETTERED.items()},
    ],
)
@pytest.mark.parametrize(
    "key",
    [
        {"answer": ["C", "a", "(D)"]},
        {"correct": ["C) 29", r"\boxed{A}", "Option D"], "solution": ["Try each one in turn."] * 3},
        {"answer": [29, "Red", r"\pi"]},
        {"label": [2, 0, 3]},
        {"answer_index": ["3", "1", "4"]},
    ],
)
def test_options_in_any_form_join_the_question_and_the_answer_is_a_letter(options, key):
    rows = [{"question": f"Q{i}?", **options, **{name: cells[i] for name, cells in key.items()}} for i in range(3)]
    expected = [(f"Q{i}?\n{POSED}", letter) for i, letter in enumerate("CAD")]
    assert [(problem.question, problem.answer) for problem in load_problems(rows)] == expected


@pytest.mark.parametrize(
    "row",
    [
        {"answers": ["(1, 2)", "|x|"], "correct": 2},
        {"answers": {"a": "(1, 2)", "b": "|x|"}, "correct_answer": "|x|"},
        {"possible_answers": ["(1, 2)", "|x|"], "answer": "B"},
        {"option_list": ["(1, 2)", "|x|"], "answer": "B"},
        {"options": "(1, 2)\n|x|", "answer": "B"},
    ],
)
def test_options_under_another_name_are_known_by_their_answers(row):
    (problem,) = load_problems([{"question": "Which?", **row}])
    assert (problem.question, problem.answer) == ("Which?\nA. (1, 2)\nB. |x|", "B")


def test_answers_beside_a_verdict_are_no_options():
    assert answers([{"question": "Roots?", "answers": [5, 6], "correct": cell} for cell in (True, "TRUE")]) == ["5, 6"]
    assert answers([{"question": "Sum?", "candidates": [5, 6], "correct": True, "solution": 11}]) == ["11"]


@pytest.mark.parametrize(("cell", "second"), [("(1, 2), [3, 4)", "[3, 4)"), ("|x|; |y|", "|y|"), ("f(a; b);c", "c")])
def test_a_string_of_options_is_not_cut_inside_brackets_or_bars(cell, second):
    assert load_problems([{"question": "Q", "options": cell, "answer": "B"}])[0].question.endswith(f"\nB. {second}")


@pytest.mark.parametrize(
    ("row", "warned"),
    [
        ({"question": "Which?", "picks": TEXTS, "answer": "C"}, True),
        ({"question": "Which?", "Correct Answer": "x", "Incorrect Answer 1": "y"}, True),
        ({"question": "Which? (A) x (B) y", "answer": "A"}, False),
        ({"question": "Which?", "answer": "x"}, False),
    ],
)
def test_a_question_that_is_left_without_its_options_is_reported(row, warned, caplog):
    load_problems([row])
    assert ("shown no options" in caplog.text) == warned


def test_one_question_with_other_options_is_another_problem():
    assert answers([{"question": "Which?", "choices": [f"x{n}", "y"], "answer": n} for n in (0, 1)]) == ["A", "B"]


def test_numbered_options_are_named_by_their_numbers():
    assert answers([{"question": "Which?", "option1": "x", "option2": "y", "answer": "1"}]) == ["A"]


def test_options_that_the_question_lists_are_not_added_again():
    row = {"question": r"Which? \textbf{(A) } 7 \textbf{(B) } 9", "options": [7, 9], "answer": "B"}
    assert load_problems([row])[0].question == row["question"]


def test_odd_rows_are_kept_plain_or_reported():
    cells = [(["x", "y", "z"], "A"), (["x", "y", "z"], "CA"), (None, "12"), (["x", "y"], "E"), (["x", "", "z"], "A")]
    problems = load_problems([{"question": f"Q{i}", "options": o, "answer": a} for i, (o, a) in enumerate(cells)])
    assert [problem.answer for problem in problems] == ["A", "A, C", "12"]
    assert [each.rows for each in problems.dropped] == [(4,), (5,)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": [1, 2, 3], "answer": 2}, "text or a position"),
        (LETTERED | {"answer": 2}, "from 0 or .* from 1"),
        ({"choices": TEXTS, "answer": 1}, "from 0 or .* from 1"),
    ],
)
def test_a_number_that_could_name_two_options_is_refused(row, message):
    with pytest.raises(MelrlError, match=message):
        load_problems([{"question": "Which?", **row}])


def test_an_unused_column_is_reported(caplog):
    assert answers([{"question": "Which?", "choices": TEXTS, "answer": "blue"}]) == ["blue"]
    assert "not shown" in caplog.messages[0]


@pytest.mark.parametrize(
    "other",
    [{"a": 1, "b": 2}, {"options": {"seed": 1, "top": 2}}, {"answer_1": 2, "answer_2": 3}, {"candidates": [2, 3]}],
)
def test_columns_that_only_look_like_options_are_left_alone(other):
    (problem,) = load_problems([{"question": "Which is larger?", "answer": 2, **other}])
    assert (problem.question, problem.answer) == ("Which is larger?", "2")


def test_options_named_as_part_of_the_question_stay_as_written(save):
    path = save("a.csv", "question,options,answer\nWhich?,A) x B) y,B\n")
    assert load_problems(Source(path, question="question+options"))[0].question == "Which? A) x B) y"
