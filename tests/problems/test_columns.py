import pytest

from melrl.errors import MelrlError
from melrl.problems import Source, load_problems

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q?"}]


@pytest.mark.parametrize(
    "row",
    [
        {"PROBLEM": "Q?", "Answer": 4},
        {"input": "Q?", "target": "4"},
        {"problem": "Q?", "question": "Q?", "answer": 4.0, "solution": r"It is \boxed{5}."},
        {"problem": "Q?", "prompt": "Think hard. Q? Box it.", "answer": "4"},
        {"question": "Q?", "context": None, "final_answer": ["4"], "solution": ["Long words."]},
        {"question": "Q?", "answer": None, "solution": "4"},
        {"question": "Q?", "answer": "2 + 2 = 4\n#### 4", "final_answer": "04"},
        {"prompt": CHAT, "reward_model": {"ground_truth": r"\boxed{4}", "style": "rule"}},
        {"prompt": str(CHAT), "reward_model.ground_truth": "['4']"},
        {"messages": [*CHAT, {"role": "assistant", "content": "5"}], "ground_truth": "4"},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q?"}]}], "label": "4"},
        {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "5"}], "answer": "4"},
        {"prompt": str(CHAT).replace("}, {", "}\n {"), "answer": "4"},
        {"Problems": "Q?", "Targets": "4"},
        {"question": "Q?", "inputs": "other", "answer": "4", "solutions": "5", "correct": True},
        {"problem": "Q?", "solution": r"First \boxed{3}, then $\boxed{4}$."},
    ],
)
def test_the_usual_layouts_are_recognised(row):
    (problem,) = load_problems([row])
    assert (problem.question, problem.answer) == ("Q?", "4")


@pytest.mark.parametrize("question", ["How many?", "Al has 4. How many?"])
def test_a_body_comes_once_before_its_question(question):
    (problem,) = load_problems([{"Question": question, "Body": "Al has 4.", "Answer": 4}])
    assert problem.question == "Al has 4. How many?"


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"question": "a", "problem": "b", "answer": 1}, "`question`, `problem`"),
        ({"instruction": "Add.", "input": "1 2", "output": 3}, "`input`, `instruction`"),
        ({"question": "a", "answer": 1, "target": 2}, "`answer`, `target`"),
        ({"question": "a", "solution": "1", "label": True}, "`solution`, `label`"),
        ({"frage": "a", "antwort": 1}, "`frage`, `antwort`"),
    ],
)
def test_an_ambiguous_layout_names_the_candidates(row, named):
    with pytest.raises(MelrlError, match=named):
        load_problems([row])


def test_a_body_without_its_question_is_dropped():
    problems = load_problems([{"body": "Al has 4.", "question": asked, "answer": 4} for asked in ["How many?", ""]])
    assert [str(each) for each in problems.dropped] == ["1 with no question (row 2)"]


def test_named_columns_override(save):
    path = save("a.jsonl", [{"question": "no", "a": "Add.", "b": "1 2", "answer": 0, "meta": {"sum": 3}}])
    (problem,) = load_problems(Source(path, question="A+b", answer="meta.sum"))
    assert (problem.question, problem.answer) == ("Add. 1 2", "3")
    with pytest.raises(MelrlError, match=r"no column `total`.*`meta\.sum`"):
        load_problems(Source(path, answer="total"))


def test_named_columns_find_a_header_below_a_title(save):
    path = save("a.csv", "Blatt 1;Mai\nFrage;Antwort\nWas?;1\n")
    assert load_problems(Source(path, question="frage", answer="antwort"))[0].answer == "1"


def test_other_columns_reach_the_problem():
    (problem,) = load_problems([{"prompt": CHAT, "answer": 1, "level": 3, "tests": ["x"]}])
    assert problem.extra == {"answer": 1, "level": 3, "tests": ["x"]}
