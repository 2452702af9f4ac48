import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from melrl.errors import MelrlError
from melrl.problems import Source, load_problems

PAIRS = [
    ("What is 5 × 5, in three digits?", "025"),
    ('Zoë’s café sells half a "cake"; what is left?', "1/2"),
    ("Name sodium.\nUse {capitals}.", "NA"),
    ("Write the long number.", "12345678901234567890123"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TURNS = [[{"from": "human", "value": q}, {"from": "assistant", "ground_truth": {"value": a}}] for q, a in PAIRS]


def table(delimiter=",", header=("question", "answer"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def pairs(source):
    return [(problem.question, problem.answer) for problem in load_problems(source)]


FORMS = {
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel_hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Questions, week 3\n\n,\n" + table(),
    "blank_rows.csv": table(rows=[("", ""), *PAIRS[:2], (), *PAIRS[2:]]) + "\n\n",
    "names.CSV": table(header=(" Problem ", " Final Answer ")),
    "header_again.csv": table(rows=[*PAIRS[:2], ("question", "answer"), *PAIRS[2:]]),
    "index.csv": table(header=("", "question", "answer"), rows=[(i, *pair) for i, pair in enumerate(PAIRS)]),
    "plain.jsonl": LINES,
    "blank_lines.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "plural.csv": table(header=("Questions", "Answers:")),
    "comma_after_every_row.csv": table(header=("question", "answer", "notes"), rows=[(*p, "", "") for p in PAIRS]),
    "notes_left_out.csv": table(header=("question", "answer", "notes")),
    "totals.csv": table(header=("no", "question", "answer"), rows=[*((1, *p) for p in PAIRS), ("", "Total:", "1,204")]),
    "numbered_totals.csv": table(
        header=("no", "question", "answer"), rows=[*((1, *p) for p in PAIRS), (5, "Total number of questions", 4)]
    ),
    "markdown.csv": table("|", rows=[("---", ":---:"), *PAIRS]),
    "columns.json": json.dumps({"version": 1} | {f"{name}s": [row[name] for row in ROWS] for name in ROWS[0]}),
    "inner_columns.json": json.dumps({"data": {name: [row[name] for row in ROWS] for name in ROWS[0]}}),
    "under_questions.json": json.dumps({"title": "Week 3", "questions": ROWS}),
    "by_id.json": json.dumps({f"q{i}": row for i, row in enumerate(ROWS)}),
    "split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1, 2, 3], "data": PAIRS}),
    "turns.json": json.dumps(TURNS),
    "turns.jsonl": "".join(json.dumps(turns) + "\n" for turns in TURNS),
    "turns_in_columns.jsonl": "".join(json.dumps(dict(enumerate(turns))) + "\n" for turns in TURNS),
    "decomposed.jsonl": LINES.replace("ë", "e\\u0308"),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_give_the_same_problems(name, save):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]:
        for newline in ["\n", "\r\n", "\r"]:
            path = save(name, FORMS[name].replace("\n", newline), encoding)
            assert pairs(path) == PAIRS, (encoding, newline)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.text('ab ,;|"{}\\$\n', min_size=1).map(str.strip).filter(bool), st.sampled_from(",;\t"))
def test_any_quoted_text_survives_any_delimiter(tmp_path_factory, text, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_text(table(delimiter, rows=[(text, text)]), newline="")
    assert pairs(path) == [(text, text)]


def test_numbers_and_strings_mix_in_a_json_column(save):
    written = ['"025"', "7", "27.0", "1e-7", "12345678901234567890123", "12345678901234567890123.5"]
    path = save("a.jsonl", "".join(f'{{"question": "q{i}", "answer": {cell}}}\n' for i, cell in enumerate(written)))
    assert [answer for _, answer in pairs(path)] == ["025", "7", "27", "0.0000001", *written[-2:]]


def test_an_integer_of_any_length_keeps_its_digits(save):
    assert pairs(save("a.jsonl", '{"question": "a", "answer": ' + "7" * 5000 + "}")) == [("a", "7" * 5000)]
    assert pairs([{"question": "a", "answer": 10**5000}]) == [("a", "1" + "0" * 5000)]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_a_compressed_file_gives_what_it_holds(save, suffix, module):
    for name in ["semicolons.csv", "array.json"]:
        path = save(f"{name}.{suffix}", module.compress(FORMS[name].encode("utf-16")))
        assert (pairs(path), load_problems(path).name) == (PAIRS, name.partition(".")[0])


def test_a_file_that_unpacks_past_the_limit_is_refused(save):
    with pytest.raises(MelrlError, match="unpacks to more than 16 MiB"):
        load_problems(save("a.jsonl.gz", gzip.compress(b" " * 2**20) * 10_000))


def test_a_row_of_totals_is_reported_but_a_topic_called_sum_is_kept(save):
    problems = load_problems(save("a.csv", "topic,question,answer\nSum,2+2,4\nGrand Total,1,4\n,Average,4.0\n"))
    assert problems.summary() == "a: 1 problems from 3 rows; dropped 2 with the sheet's totals (rows 3, 4)"


def test_commas_that_only_look_stray_are_delimiters(save):
    text = 'body,question,answer,notes\nAl has 4,how many?, 4, ok?\n,Solve x < 1,"(0, 1]",see (a)\n,Add 1,1,000a\n'
    assert [answer for _, answer in pairs(save("a.csv", text))] == ["4", "(0, 1]", "1"]


def test_a_line_break_is_taken_for_latex_only_in_json(save):
    line = r'{"prompt": [{"role": "user", "content": "Is x \neq \tan y?"}], "answer": "\nu", "note": "\nu"}'
    (problem,) = load_problems(save("a.jsonl", line))
    assert (problem.question, problem.answer, problem.extra) == (
        r"Is x \neq \tan y?",
        r"\nu",
        {"answer": r"\nu", "note": "\nu"},
    )
    assert pairs(save("a.csv", table(rows=[("x \neq y", "1")]))) == [("x \neq y", "1")]


def test_a_break_that_may_be_latex_is_reported_with_its_row(save, caplog):
    path = save("a.jsonl", r'{"question": "Solve\nu + 1 = 3", "answer": 2}')
    assert pairs(path)[-1] == ("Solve\nu + 1 = 3", "2")
    assert r"row 1: \nu is read as a line break" in caplog.text


def test_a_tab_that_may_be_latex_is_reported_but_indented_code_is_not(save, caplog):
    lines = [r'{"question": "def f():\n\treturn 1", "answer": 1}', r'{"question": "$\tiny x$", "answer": 1}']
    load_problems(save("a.jsonl", "\n".join(lines)))
    assert r"row 2: \tiny is read as a tab" in caplog.text


def test_a_huge_hexadecimal_number_in_a_cell_stays_text():
    cell = f"['a', 0x{'7' * 9000}]"
    assert pairs([{"question": "a", "options": f"{{0x{'7' * 9000}: 1}}", "answer": cell}]) == [("a", cell)]


def test_a_single_precision_answer_keeps_its_digits(tmp_path):
    columns = {"question": ["a", "b"], "answer": pa.array([0.1, None], pa.float32())}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [("a", "0.1")]


def test_joined_files_and_padding_nuls_are_read(save):
    assert pairs(save("a.jsonl", '{"input": "a", "target": 1}\n\ufeff{"input": "b", "target": 2}')) == [
        ("a", "1"),
        ("b", "2"),
    ]
    assert pairs(save("a.csv", "question,answer\nZoë?\0,1\n")) == [("Zoë?", "1")]


@pytest.mark.parametrize(("encoding", "question"), [("cp1251", "Сколько будет пять?"), ("gbk", "三加二等于几")])
def test_another_code_page_is_never_guessed_in_silence(save, caplog, encoding, question):
    path = save("a.csv", f"question,answer\n{question},5\n", encoding)
    assert pairs(Source(path, encoding=encoding)) == [(question, "5")]
    try:
        load_problems(path)
        said = caplog.text
    except MelrlError as error:
        said = str(error)
    assert "`encoding`" in said


def test_a_comma_in_a_number_is_kept_with_a_warning(save, caplog):
    assert pairs(save("a.csv", "question;answer\na;1\nb;5,15\n")) == [("a", "1"), ("b", "5,15")]
    assert "line 3" in caplog.text


def test_row_numbers_are_the_lines_that_an_editor_shows(save):
    assert load_problems(save("a.csv", 'Title\nquestion,answer\n"a\nb",1\n\nc,\n')).dropped[0].rows == (6,)
    assert load_problems(save("a.jsonl", LINES + '\n{"question": "c"}')).dropped[0].rows == (6,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": "cut', r"a\.jsonl, line 5"),
        ("a.jsonl", '{"question": "cut\n' + LINES, r"a\.jsonl, line 1"),
        ("a.jsonl", LINES + r'{"question": "\sqrt 2"}', r"line 5.*Invalid \\escape.*backslash"),
        ("a.jsonl", "```json\n" + LINES, "line 1.*```json.*fences"),
        ("a.json", '[{"question": "a"},\n]', r"line \d is not JSON.*trailing commas"),
        ("a.jsonl", LINES + "[1, 2]", "row 5 is not a record"),
        ("a.json", '[\n{"question": "a"},\noops]', r"a\.json, line 3.*oops"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "train, test"),
        ("a.csv", "question,answer\na,1\nWhat is 1,000 + 1?,1001\n", "line 3 has 3 cells"),
        ("a.csv", "question,answer,\nWhat is 1,000 + 1?,1001\n", "line 2 has 3 cells"),
        ("a.csv", 'question,answer\n"a,1\nb,2\n', "line 2 has a double quote"),
        ("a.csv", "question,answer,answer\na,1,2\n", "several columns are called answer"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.jsonl", "", "no rows"),
        ("a.parquet", b"PAR1 cut short", "not a whole Parquet file"),
        ("a.xls", b"old", r"Save it as one of \.jsonl"),
        ("a.xlsx", b"PK", r"not a whole \.xlsx file"),
        ("a.csv.gz", gzip.compress(table().encode())[:-9], r"not a whole \.gz file"),
        ("a.csv.gz", gzip.compress(b"")[:10] + b"\xff" * 20, r"not a whole \.gz file"),
        ("a.csv.xz", table(), r"not a whole \.xz file"),
        ("a.csv.bz2", table(), r"not a whole \.bz2 file"),
        ("a.csv", "question,answer,notes\nAdd 1,2,3,\nb,4,easy\n", "line 2 has 4 cells"),
        ("a.csv", "question,answer,notes\nb,4,\nAdd 1,2,3,\n", "line 3 has 4 cells"),
        ("a.csv", "question,answer,notes\nIf y = 4, what is 2y?,8\n", "line 2: 'If y = 4, what is 2y.' is read as two"),
        ("a.csv", "question,answer,notes\nWhat is 1,250 + 1?,1251\n", "line 2: .*two cells"),
        ("a.csv", "question,answer,notes\nAdd 1, 2 and 3.,6\n", "line 2: .*two cells"),
        ("a.csv", "question,answer," + "c," * 50_000 + "\na,1", "line 1 is taken for the header.*limit"),
        ("a.json", json.dumps({"question": ["a"] * 5000, **dict.fromkeys(range(5000), 1)}), "20,000,000 cells"),
        ("a.csv", "question,answer,notes\nWhere?,(1, 2)\n", "line 2: .*two cells"),
        ("a.csv", "question,answer,notes\nHow many?,12,000\n", "line 2: .*two cells"),
        ("a.json", '{"question": ["a", "b"], "answer": [1]}', "`question` has 2, `answer` has 1"),
        ("a.jsonl", LINES + '{"question": "a", "answer": 1, "answer": 2}', 'line 5 gives "answer" two values'),
        ("a.jsonl", LINES + '{"question": "a", "answer": 1e999999999}', "line 5.*limit for an exponent"),
        ("a.jsonl", LINES + '{"question": "a", "answer": ' + "[" * 300 + "]" * 300 + "}", "line 5 is nested more"),
        ("a.json", "[" * 100_000, "nested more than 100 deep"),
        ("a.csv", "question,answer\n" + "?" * 1_000_001 + ",1", "row 2: the question has 1,000,001 characters"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_broken_file_is_named_with_its_line(save, name, content, message):
    with pytest.raises(MelrlError, match=message):
        load_problems(save(name, content))
