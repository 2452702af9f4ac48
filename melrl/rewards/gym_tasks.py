"""reasoning-gym's generators and scorers, as a grading worker runs them.

Some use the global random numbers or the order of a set, and the worker fixes both.
"""

import ast
import json
import random
import sys
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from reasoning_gym import factory

SYMPY_PARSER = "sympy.parsing.sympy_parser"
_NUMBERS = ("Integer", "Float", "Rational", "Symbol")  # how sympy's parser writes numbers and names
_FUNCTIONS = ("sqrt", "exp", "log", "ln", "Abs", "sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan")
_DATA = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)


def serve(request: str, reply: str) -> str:
    """As JSON: a task's number of levels, one of its problems, or a reply's score. Or else the `error`."""
    kind, task, settings, level, seed = json.loads(request)
    try:
        if kind == "levels":
            return json.dumps({"levels": _level_count(task)})
        settings = json.dumps(settings)
        dataset, entry = _scorer(task, settings, level), _entry(task, settings, level, seed)
        if kind == "problem":
            return json.dumps(_checked(dataset, entry))
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})
    return json.dumps(_scored(dataset, entry, reply))


def only_arithmetic(source: Any, *namespaces: Any) -> Any:
    """`eval` for the scorers: of literals and arithmetic, with no attribute and no call but of mathematics."""
    for node in ast.walk(ast.parse(source.strip(), mode="eval")):
        is_math = isinstance(node, ast.Call) and getattr(node.func, "id", None) in _NUMBERS + _FUNCTIONS
        if not (is_math or isinstance(node, _DATA + _ARITHMETIC)):
            raise ValueError(f"{type(node).__name__} is not arithmetic")
    return eval(source, *(namespaces or [{"__builtins__": {}}]))


def restrict_eval() -> None:
    """Several scorers hand a reply to `eval`, or to sympy's parser, which ends in it."""
    import_module(SYMPY_PARSER)
    for name, module in list(sys.modules.items()):
        if name.startswith("reasoning_gym.") or name == SYMPY_PARSER:
            vars(module)["eval"] = only_arithmetic


def _scored(dataset: Any, entry: dict[str, Any], answer: str) -> dict[str, Any]:
    """Some scorers raise on text that they cannot read. One that raises on all fails `_checked`."""
    try:
        return {"score": float(dataset.score_answer(answer, entry))}
    except MemoryError:
        raise
    except Exception as error:
        return {"score": 0.0, "feedback": f"The answer could not be read: {type(error).__name__}."}


def _checked(dataset: Any, entry: dict[str, Any]) -> dict[str, str]:
    if entry["answer"] is None:
        return {"error": "it gives no answer to check its scorer with"}
    answer = str(entry["answer"]).strip()
    if [_scored(dataset, entry, each)["score"] == 1 for each in (answer, "", "pass")] != [True, False, False]:
        return {"error": "its scorer does not tell its own answer from an empty or a meaningless one"}
    return {"question": entry["question"].strip(), "answer": answer}


def _level_count(task: str) -> int:
    if task not in factory.DATASETS:
        raise LookupError(f"there is no such task. There are {', '.join(sorted(factory.DATASETS))}")
    attributes = factory.create_curriculum(task).attributes if factory.has_curriculum(task) else {}
    return max((len(each.levels) for each in attributes.values()), default=1)


def _dataset(task: str, settings: str, level: int, seed: int) -> Any:
    """A dataset of one problem. Some make all of theirs at once, so an index cannot serve as the seed."""
    kind, make_config = factory.DATASETS[task]
    config = make_config()
    if factory.has_curriculum(task):
        curriculum = factory.create_curriculum(task)
        for name, attribute in curriculum.attributes.items():
            curriculum.set_attr_level(name, min(level, len(attribute.levels) - 1))
        config = curriculum.generate_configuration()
    random.seed(seed)
    np.random.seed(seed)
    return kind(replace(config, **json.loads(settings), seed=seed, size=1))


@lru_cache(maxsize=128)
def _scorer(task: str, settings: str, level: int) -> Any:
    """One for all of a level's problems, since a dataset may hold megabytes of words."""
    return _dataset(task, settings, level, 0)


@lru_cache(maxsize=4096)
def _entry(task: str, settings: str, level: int, seed: int) -> dict[str, Any]:
    return _dataset(task, settings, level, seed)[0]
