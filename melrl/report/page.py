"""`report.html`: one file with no scripts and no links, in which all text from runs is escaped."""

import base64
import random
from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2

from melrl.report.methods import OBJECTIVE, Method
from melrl.report.scores import CurvePoint
from melrl.report.tables import NAME_COLUMNS

EXAMPLES = 3
FIELDS = {"problem_id", "question", "answer", "wrong", "right", "text", "replays", "leak", "outcome", "kept"}


def render(images: Mapping[str, bytes], **content: Any) -> str:
    """`images` maps a description to an SVG."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    encoded = {name: base64.b64encode(svg).decode() for name, svg in images.items()}
    return template.render(images=encoded, name_columns=NAME_COLUMNS, **content)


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
                row["leak"] = {True: "leaking", False: "clean"}.get(row["leak"], "undecided")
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
