"""Answers in the forms in which people publish them: what is read, and what it then pays."""

import pytest

import melrl
from melrl import Completion, MathReward, MelrlError, load_problems
from melrl.training.sources import Shared, TaskSet


@pytest.fixture(scope="module")
def paid():
    """Which guesses are paid for a row. The tests share one worker, which takes a second to start."""
    reward = MathReward(workers=1)

    def paid(row, *guesses):
        replies = [Completion(rf"\boxed{{{guess}}}") for guess in guesses]
        return [verdict.correct for verdict in reward.grade([load_problems([row])[0]] * len(replies), replies)]

    yield paid
    reward.close()


@pytest.mark.parametrize("column", ["answer", "solution", "output"])
def test_a_list_keeps_its_repeats_and_truth_values_their_order(paid, column):
    row = {"question": "Who lies?", column: [False, False, True]}
    assert paid(row, "False, False, True", "False, True", "True, False, False") == [True, False, False]
    assert load_problems([{"question": "Roots?", column: [2, 2]}])[0].answer == "2, 2"


def test_spellings_of_one_value_pay_that_value(paid):
    assert paid({"question": "Half?", "answer": [r"\frac{1}{2}", "0.5"]}, "1/2", "2") == [True, False]
    assert paid({"question": "Roots?", "answer": ["1", "2"]}, "1", "2, 1") == [False, True]


@pytest.mark.parametrize(
    "options",
    ["A. 3 B. 12 C. 5", "\n(A) 3\n(B) 12\n(C) 5", r"$\textbf{(A) }3\qquad\textbf{(B) }12\qquad\textbf{(C) }5$"],
)
def test_an_option_in_the_question_is_paid_by_its_letter_or_its_text(paid, options):
    row = {"question": f"What is 3*4? {options}", "answer": "12"}
    assert paid(row, "B", "12", "(B) 12", "A", "3", "(A) 12") == [True] * 3 + [False] * 3
    assert load_problems([row]).as_written()[0].answer == "12"


def test_a_reward_of_ones_own_gets_the_answer_as_it_is_written():
    problems = load_problems([{"question": "Which? A. 3 B. 12", "answer": "12"}])
    posed = TaskSet.load(problems, "train", Shared(lambda problem, text: 0))
    assert posed.problems[0].answer == "12" and posed.problems.fingerprint == problems.fingerprint


def test_the_one_other_column_of_text_is_the_question():
    rows = [{"uid": f"r{n}", "split": "train", "body": f"Double {n}.", "answer": 2 * n} for n in range(3)]
    assert load_problems(rows)[1].question == "Double 1."
    with pytest.raises(MelrlError, match="question"):
        load_problems([row | {"lead": f"Think of {row['answer']}."} for row in rows])


@pytest.mark.parametrize("others", ["", "What is 2+2?,4,easy,\n", "What is 2+2?,4,easy\n"])
def test_a_row_with_more_cells_than_its_header_is_refused(save, others):
    with pytest.raises(MelrlError, match="has 4 cells, and the header has 3"):
        load_problems(save("a.csv", f"question,answer,notes\nWhat is 900*3?,2,700,\n{others}"))


def test_a_reference_that_no_reply_can_match_is_reported(caplog):
    rows = [{"question": "One?", "answer": "1"}, {"question": "Set?", "answer": r"\frac{1}{2"}]
    assert len(load_problems(rows)) == 2
    assert "no reply can match" in caplog.text and "row 2" in caplog.text
    caplog.clear()
    words = load_problems([{"question": "Shape?", "answer": "circle"}, {"question": "Far?", "answer": "3.5 km"}])
    TaskSet.load(words, "train", Shared(MathReward("last_number")))
    assert "1 " in caplog.text and "'circle'" in caplog.text and "last_number" in caplog.text


def test_countdown_finds_its_numbers_under_any_name():
    problem = load_problems([{"input": "3, 4, 10", "output": "22"}], template="Reach {output} with {input}.")[0]
    replies = [Completion("3*4+10"), Completion("3+4+10")]
    verdicts = melrl.CountdownReward("last_expression").grade([problem] * 2, replies)
    assert [each.correct for each in verdicts] == [True, False]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [("5", "5 apples", "5 fails"), ("1", r"\cos 0", r"\tanh 1000"), ("512 (GB)", "512", "512 MB")],
)
def test_near_misses(paid, answer, right, wrong):
    assert paid({"question": "What?", "answer": answer}, right, wrong) == [True, False]
