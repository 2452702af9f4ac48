import pytest

from melrl import Completion, Problem
from melrl.rewards.extraction import EXTRACTORS


def final_answer(text, answer_format):
    return EXTRACTORS[answer_format](Completion(text).reply)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"First \boxed{1}, then \boxed{\frac{2}{3}}.", r"\frac{2}{3}"),
        (r"\boxed {\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{\left\{ x \right.} and more", r"\left\{ x \right."),
        (r"so $\boxed 9$.", "9"),
        (r"\fbox{7}", "7"),
        (r"It is $\boxed{1}$ or $\boxed{2}$.", "1 or 2"),
        (r"\boxed{0} fails. \[\boxed{1}, \quad \boxed{2} \text{ and } \boxed{3}\]", "1 , 2 and 3"),
        (r"\boxed{1}, \boxed{1}", "1"),
        ("The answer is 5.", None),
        ("", None),
        (r"Write the final answer inside \boxed{}.", None),
        (r"\boxed{5}, or rather \boxed{6", None),
        (r"<think>\boxed{1}</think> \boxed{2}", "2"),
        (r"\boxed{1}</think> I give up.", None),
        (r"<think>\boxed{1}", None),
    ],
)
def test_boxed_reads_the_last_box_after_any_thinking(text, answer):
    assert final_answer(text, "boxed") == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Answer: 1\nNo.\nAnswer: 2\nHope that helps with all 3.", "2"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("**Final Answer:** $x = 3$", "$x = 3$"),
        ("**Answer**: **3**", "3"),
        ("#### Answer:\n\n\\[\n\\frac12\n\\]", r"\frac12"),
        ("Answer: 4\n\n#### Check\nIt holds.", "4"),
        ("#### Step 1\nAdd 2 and 2.", None),
        ("It is 4.", None),
        ("Answer:", None),
    ],
)
def test_answer_line_reads_what_follows_the_last_mark(text, answer):
    assert final_answer(text, "answer_line") == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3 + 4 = 7.", "7"),
        ("It costs $1,200.50 in all", "1,200.50"),
        ("So x = -5", "-5"),
        ("He is left with -$5", "-$5"),
        ("10-5", "5"),
        ("1,2,3", "3"),
        ("About .5 of it", ".5"),
        ("Done.5", "5"),
        ("It is 3/4.", "3/4"),
        (r"It is $\frac{3}{4}$.", r"\frac{3}{4}"),
        ("The area is 12 cm^2.", "12"),
        ("No idea.", None),
    ],
)
def test_last_number_reads_a_whole_number_with_its_sign(text, answer):
    assert final_answer(text, "last_number") == answer


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<|channel>thought\n", "<channel|>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<seed:think>", "</seed:think>"),
    ],
)
def test_other_models_drafts_are_no_answers(reward, opening, closing):
    texts = [
        rf"{opening}\boxed{{3}}",
        rf"{opening}\boxed{{3}}{closing}No.",
        rf"{opening}\boxed{{4}}{closing}\boxed{{3}}",
    ]
    verdicts = reward.grade([Problem("p", "q", "3")] * 3, [Completion(text) for text in texts])
    assert [each.correct for each in verdicts] == [False, False, True]
