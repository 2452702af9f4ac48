import csv
import json
import random

import pytest

from melrl import MelrlError, PromptFormat
from melrl.problems import Source, load_problems

CODE = "  def f(n):\n\tan = n\nu = 1 \x0crac\nPlease reason step by step, and put your final answer within \\boxed{}. "
CHAT = [
    {"role": "system", "content": "Write code."},
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "a + b"},
    {"role": "user", "content": CODE},
    {"role": "assistant", "content": "def "},
]


def saved(rows, suffix=".jsonl"):
    path = f"rows{suffix}"
    if suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    with open(path, "w", newline="") as file:
        if suffix == ".csv":
            writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_verbatim_text_and_messages_keep_every_character_and_need_no_answer(suffix, caplog):
    (text,) = load_problems(saved([{"prompt": CODE, "tests": "f(1)"}], suffix), verbatim=True)
    assert (text.question, text.answer, text.extra, text.verbatim.messages) == (CODE, "", {"tests": "f(1)"}, ())
    (chat,) = load_problems(saved([{"question": "Q", "messages": CHAT, "answer": "#### 5"}], suffix), verbatim=True)
    assert (chat.question, chat.answer, chat.extra) == (CODE, "5", {"question": "Q", "answer": "#### 5"})
    assert list(chat.verbatim.messages) == CHAT
    assert not caplog.records


def test_random_text_comes_through_unchanged():
    rng = random.Random(0)
    pieces = ["\t", "\n", "\f", "\b", "an", "eq", "rac", "\\", "$", " ", "e\u0301", "{x}", "[1]", "####", "'", '"', ","]
    texts = list({"x" + "".join(rng.choices(pieces, k=12)): None for _ in range(200)})
    for suffix in (".jsonl", ".csv"):
        path = saved([{"text": text} for text in texts], suffix)
        assert [p.question for p in load_problems(path, verbatim=True)] == texts
        assert [p.question for p in load_problems(path, template="{text}")] == texts


def test_a_prompt_may_be_the_only_column_of_a_csv(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt\nAdd 1; then 2\n"a, b"\n')
    assert [p.question for p in load_problems("rows.csv", verbatim=True)] == ["Add 1; then 2", "a, b"]


def test_one_prompt_with_other_tests_is_another_problem_and_another_fingerprint():
    rows = [{"prompt": "P", "tests": tests} for tests in ("a", "b", "a")]
    problems = load_problems(rows, verbatim=True)
    assert [p.extra["tests"] for p in problems] == ["a", "b"]
    others = [
        load_problems([rows[0], {"prompt": "P", "tests": "c"}], verbatim=True),
        load_problems(rows, verbatim=True, special_tokens=True),
        load_problems(rows, template="{prompt}"),
    ]
    assert len({each.fingerprint for each in [problems, *others]}) == 4


def test_other_spellings_of_a_chat_are_read_and_unusable_ones_are_counted():
    rows = [
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": ""}]},
        {"conversations": [{"role": "system", "content": "S"}]},
        {"conversations": [{"role": "user", "content": [{"type": "image"}]}]},
    ]
    problems = load_problems(rows, verbatim=True)
    assert problems[0].verbatim.messages == ({"role": "user", "content": "Q"},)
    assert [each.rows for each in problems.dropped] == [(2,), (3,)]


def test_a_template_fills_each_slot_once_and_keeps_other_braces():
    row = {"Nums": [1, 2], "target": 3, "note": {"why": "{target}"}}
    problems = load_problems([row, {"Nums": [4]}], template=r"{nums} to {target}, {note.why} \boxed{} \frac{{a}}{2}")
    assert problems[0].question == r"[1, 2] to 3, {target} \boxed{} \frac{a}{2}"
    assert (problems[0].extra, problems[0].verbatim) == (row, None)
    assert "1 with no `target`" in problems.summary()


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"prompt": "P", "tests": "t"}, {}, "of its own needs none"),
        ({"x": 1}, {"template": "{y}"}, "has no column `y`.*write {{y}}"),
        ({"x": 1}, {"template": "plain"}, "names no column"),
        ({"x": 1}, {"template": "{x}", "question": "x"}, "`question` has no effect"),
        ({"prompt": "P"}, {"special_tokens": True}, "needs `verbatim: true`"),
        ({"prompt": "P"}, {"verbatim": True, "prompt": PromptFormat(system="S")}, "prompt.system has no effect"),
        ({"instruction": "I", "input": "x"}, {"verbatim": True}, "could be in any of"),
        ({"body": "B", "question": "Q"}, {"verbatim": True}, "template: .{body} {question}"),
        ({"prompt": "P"}, {"weight": 0}, "must be positive"),
    ],
)
def test_what_cannot_be_meant_is_refused(row, settings, cause):
    with pytest.raises(MelrlError, match=cause):
        load_problems(Source(saved([row]), **settings))


@pytest.mark.parametrize(("cell", "change"), [(CHAT, "is taken out"), ("Find\n\tan 1", "control character")])
def test_the_default_reading_says_once_what_it_changed(cell, change, caplog):
    load_problems([{"prompt": each, "answer": 1} for each in ("Plain?", cell, cell)])
    (warning,) = caplog.messages
    assert "row 2" in warning and change in warning and "clean_up: false" in warning
