"""`melrl data`: show how a problem set is read."""

import argparse
import json
import sys
import textwrap

from melrl.problems import ProblemSet, Source, load_problems
from melrl.problems.catalog import NAMES
from melrl.records import Problem


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="melrl data",
        description="Show how a problem set is read: its columns, its counts, what is dropped, and a few problems.",
        epilog=f"Catalog names: {', '.join(NAMES)}. A name is looked up in the folder MELRL_DATA_DIR before the hub.",
    )
    parser.add_argument(
        "path",
        metavar="SOURCE",
        nargs="?",
        help="a catalog name, a Hugging Face id, a folder, or a JSONL, JSON, CSV, TSV, Parquet or .xlsx file",
    )
    parser.add_argument("--split", help="the split or sheet to read (default: train, or the only one)")
    parser.add_argument("--config", help="the configuration of a Hugging Face dataset")
    parser.add_argument("--question", metavar="COLUMN", help="the question's column; a.b is nested, a+b joins two")
    parser.add_argument("--answer", metavar="COLUMN", help="the answer's column")
    parser.add_argument("--limit", type=int, metavar="N", help="take N problems of a fixed shuffled order")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="first pass over N problems of that order")
    parser.add_argument("--encoding", help="a text file's encoding, such as gbk or cp1251")
    parser.add_argument("--verbatim", action="store_true", help="keep each row's messages or text exactly")
    parser.add_argument("--special_tokens", action="store_true", help="let special tokens in verbatim rows count")
    parser.add_argument("--template", metavar="TEXT", help="the question, with {column} for each cell that goes in")
    parser.add_argument(
        "--prompt",
        metavar="CONFIG",
        action="append",
        help="show the exact prompt that this config's model gets, for SOURCE or else for each of its own sources",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--jsonl", action="store_true", help="print only a line of id, question and answer for each")
    output.add_argument("--dropped", action="store_true", help="print only the number and reason of each dropped row")
    settings = vars(parser.parse_args(arguments))
    jsonl, dropped, configs = map(settings.pop, ("jsonl", "dropped", "prompt"))
    if settings["path"] is None and (not configs or any(settings.values())):
        parser.error("give a SOURCE, or only --prompt CONFIG")
    if configs:
        if dropped:
            parser.error("--dropped cannot go with --prompt")
        _show_prompts(configs, settings["path"] and Source(**settings), jsonl)
        return
    problems = load_problems(Source(**settings))
    if jsonl:
        if problems.dropped:
            print(problems.summary(), file=sys.stderr)
        for problem in problems if problems.source.exact else problems.as_written():
            print(json.dumps(_record(problem)))
    elif dropped:
        for row, reason in sorted((row, each.reason) for each in problems.dropped for row in each.rows):
            print(f"{row}\t{reason}")
    else:
        _print(_description(problems))


def _record(problem: Problem) -> dict[str, str]:
    return {"id": problem.id, "question": problem.question, "answer": problem.answer}


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a Windows pipe cannot take every character of a problem
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _show_prompts(configs: list[str], source: Source | None, jsonl: bool) -> None:
    from melrl.workflows.prompts import prompts_of  # it needs torch

    for problems, prompts in prompts_of(configs, source):
        if jsonl:
            for problem, (text, _) in zip(problems, prompts, strict=True):
                print(json.dumps({**_record(problem), "prompt": text}))
        else:
            text, tokens = next(prompts)
            _print(f"{problems.summary()}\nThe first prompt, of {tokens} tokens:\n\n{text}[REPLY]\n")


def _description(problems: ProblemSet) -> str:
    facts = [
        ("name", problems.name),
        ("read from", problems.origin),
        ("question column", problems.question_column),
        ("answer column", problems.answer_column or "none"),
        ("other columns", ", ".join(map(str, problems[0].extra)) or "none"),
        ("rows", f"{problems.rows_read:,}"),
        *(("dropped", str(each)) for each in problems.dropped or ["none"]),
        ("problems", f"{len(problems):,}"),
        ("fingerprint", problems.fingerprint),
    ]
    lines = [f"{label:<17}{value}" for label, value in facts]
    for problem in problems[:3]:
        question = problem.question if len(problem.question) <= 600 else f"{problem.question[:600]} [...]"
        lines += ["", f"Q: {textwrap.indent(question, '   ').removeprefix('   ')}"]
        if len(problem.messages) > 1:
            lines += [f"   (among the messages of: {', '.join(each['role'] for each in problem.messages)})"]
        lines += [f"A: {problem.answer}"] if problem.answer else []
    return "\n".join(lines)
