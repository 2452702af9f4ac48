"""A meta-experience, from its pair to its verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from melrl.objectives.terms import Sample
from melrl.records import Completion, Problem, html_panels


@dataclass(frozen=True)
class MetaExperience:
    """A wrong and a right solution with their analysis. The analyst fills in the text, the validator the verdict.

    Attributes:
        problem: The problem of the pair.
        wrong: The pair's wrong solution.
        right: The pair's right solution.
        text: The whole analysis.
        bifurcation: Where the wrong solution leaves the right path. Like the next two, empty if it was not found.
        critique: Why it does.
        heuristic: The rule to take away.
        hint: The text that a replay is given.
        leak: Whether the hint states the answer. None if that is undecidable, or there is no hint.
        replays: The `text` of each replay, and whether it is `correct`.
        unaided: The pass rate of fresh attempts with no hint, where they were made.
        outcome: "kept", or why not. None while it is on its way.
        sample: The analysis prompt and the tokens to train on.
        completions: The replays themselves.
    """

    problem: Problem
    wrong: str
    right: str
    text: str = ""
    bifurcation: str = ""
    critique: str = ""
    heuristic: str = ""
    hint: str = ""
    leak: bool | None = None
    replays: tuple[Mapping[str, Any], ...] = ()
    unaided: float | None = None
    outcome: str | None = None
    sample: Sample | None = field(default=None, repr=False)
    completions: tuple[Completion, ...] = field(default=(), repr=False, compare=False)

    @property
    def kept(self) -> bool:
        return self.outcome == "kept"

    def to_record(self) -> dict[str, Any]:
        return {**self.problem.to_record(), **{name: getattr(self, name) for name in _RECORDED}, "kept": self.kept}

    @classmethod
    def from_record(cls, row: Mapping[str, Any]) -> "MetaExperience":
        """From a row of `experiences.jsonl`, or of its data frame, where a missing value is NaN."""
        values = {name: row[name] for name in _RECORDED if row[name] == row[name]}
        values["replays"] = tuple(values["replays"])
        return cls(Problem(row["problem_id"], row["question"], row["answer"]), **values)

    def _repr_html_(self) -> str:
        parts = [("Bifurcation point", self.bifurcation), ("Critique", self.critique), ("Heuristic", self.heuristic)]
        leak = {True: "yes", False: "no", None: "undecided"}[self.leak]
        return html_panels(
            [
                [("Problem", self.problem.question), ("Answer", self.problem.answer)],
                [("Wrong solution", self.wrong), ("Right solution", self.right)],
                parts if all(text for _, text in parts) else [("Analysis", self.text)],
                *([(f"Replay: {'right' if r['correct'] else 'wrong'}", r["text"])] for r in self.replays),
                [("Verdict", str(self.outcome)), ("The hint states the answer", leak)],
            ]
        )


_RECORDED = [item.name for item in fields(MetaExperience) if item.name not in ("problem", "sample", "completions")]
