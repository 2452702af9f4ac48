"""Rendering pages, in which all text from runs is escaped, and the lessons that a comparison shows."""

import base64
import json
import random
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from melrl.report.methods import OBJECTIVE, Method
from melrl.report.scores import CurvePoint
from melrl.report.tables import NAME_COLUMNS

EXAMPLES = 3
FIELDS = {"problem_id", "question", "answer", "wrong", "right", "text", "replays", "leak", "outcome", "kept"}
LEAKS = {True: "leaking", False: "clean"}  # and otherwise undecided


def render(template: str, **content: Any) -> str:
    return environment().get_template(f"{template}.html").render(**content)


@cache
def environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("melrl.report")
    made = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    made.globals["name_columns"] = NAME_COLUMNS
    made.filters["base64"] = lambda content: base64.b64encode(content).decode()
    made.filters["as_text"] = lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return made


def meta_experiences(reported: Mapping[Method, CurvePoint]) -> dict[str, dict[str, Any]]:
    """For each method that wrote any up to its reported step: counts over all of them, and a seeded sample."""
    found = {}
    for method, point in reported.items():
        outcomes: Counter[str] = Counter()
        leaks: Counter[str] = Counter()
        examples: list[dict[str, Any]] = []
        draw = random.Random(0)
        for trial, step in point.readings if OBJECTIVE in method.settings else ():
            records = trial.run.records("experiences")
            if not set(records) >= FIELDS:  # none were written, or a user's objective gives the name another meaning
                continue
            rows = records[records["step"] <= step].to_dict("records")
            outcomes.update(row["outcome"] for row in rows)
            for row in rows:
                row["leak"] = LEAKS.get(row["leak"], "undecided")
                leaks.update([row["leak"]] + [f"{row['leak']}_kept"] * row["kept"])
            for outcome in ("kept", "rejected"):
                alike = [row | {"seed": trial.seed} for row in rows if row["outcome"] == outcome]
                examples += draw.sample(alike, min(EXAMPLES, len(alike)))
        draw.shuffle(examples)
        if outcomes:
            found[method.name] = {
                "counts": {
                    "pairs": outcomes.total(),
                    "outcomes": dict(outcomes),
                    **{key: leaks[key] for key in ("leaking", "leaking_kept", "clean", "clean_kept")},
                },
                "examples": [
                    row for kept in (True, False) for row in [one for one in examples if one["kept"] == kept][:EXAMPLES]
                ],
            }
    return found
