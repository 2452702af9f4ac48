import random
from dataclasses import replace

import pandas as pd
import pytest
from scipy.stats import binom

from melrl import Completion, Group, MelrlError, Problem, Status
from melrl.objectives import (
    MEL,
    FreeAnalyst,
    GivenAnalyst,
    GuidedAnalyst,
    LeakDetector,
    MELWithReplays,
    MetaExperience,
    NoReplay,
    Replay,
    ShuffledReplay,
    StrictReplay,
)
from melrl.testing import ScriptedActor
from tests.support import random_groups

ANALYSIS = "Bifurcation point: The carry.\nCritique: It was dropped.\nHeuristic: When adding, carry."
ONE_PAIR = random_groups([[1, 0]])
HEADINGS = ("A:", "B:", "C: When")


def script(analysis=ANALYSIS, replay="70", fresh="1", **options):
    def reply(prompt):
        text = analysis if "Wrong attempt:" in prompt else replay if "noted:" in prompt else fresh
        return text(prompt) if callable(text) else text

    return ScriptedActor(reply, **options)


def outcomes(plan):
    return [row["outcome"] for row in plan.records["experiences"]]


def trained(plan):
    return [sample for samples in plan.terms[-1].samples for sample in samples]


@pytest.mark.parametrize(("pairs", "expected"), [(2, 2 + 1), (5, 5 + 1), ("all", 6 + 1)])
def test_only_mixed_groups_give_pairs_and_they_are_distinct(pairs, expected):
    groups = random_groups([[1, 1, 0, 0, 0], [0, 0], [1, 1], [0, 1]])
    rows = MEL(pairs=pairs).plan(groups, script()).records["experiences"]
    assert len({(row["wrong"], row["right"]) for row in rows}) == len(rows) == expected


def test_pairs_follow_correctness_and_not_a_shaped_reward():
    right, wrong = ONE_PAIR[0].completions
    group = Group(ONE_PAIR[0].problem, (replace(right, reward=-1), replace(wrong, reward=5)))
    (row,) = MEL().plan([group], script()).records["experiences"]
    assert (row["right"], row["wrong"]) == (right.text, wrong.text)


def test_the_analyst_reads_the_pair_and_the_replay_reads_only_the_analysis():
    completions = Completion("RIGHT {wrong}", status=Status.RIGHT), Completion("WRONG {x", status=Status.WRONG)
    completions = tuple(replace(c, prompt_tokens=(1,)) for c in completions)
    actor = script()
    plan = MEL().plan([Group(Problem("1", "QUESTION {right}", "70"), completions)], actor)
    analysis, replay = actor.prompts
    assert analysis.index("QUESTION {right}") < analysis.index("WRONG {x") < analysis.index("RIGHT {wrong}")
    assert ANALYSIS in replay
    assert "QUESTION" in replay
    assert "WRONG" not in replay
    assert "RIGHT" not in replay
    (sample,) = trained(plan)
    assert (actor.decode(sample.prompt), actor.decode(sample.target)) == (analysis, ANALYSIS + "\0")


@pytest.mark.parametrize(("analyst", "calls"), [(FreeAnalyst(), 2), (GuidedAnalyst(), 4)])
def test_a_steps_analyses_and_replays_are_batched(analyst, calls):
    actor = script(analysis="Fine.")
    plan = MEL(analyst=analyst).plan(random_groups([[1, 0, 0]] * 5), actor)
    assert plan.metrics["mel/kept"] == 10
    assert actor._calls == calls


@pytest.mark.parametrize(
    "text",
    [
        ANALYSIS,
        "So\n\n## Bifurcation Point\nThe carry.\n\n## Critique\nIt was dropped.\n\n## Heuristic\nWhen adding, carry.",
        "1. **Bifurcation point:** The carry.\n2. **Critique**: It was dropped.\n3. **Heuristic:** When adding, carry.",
    ],
)
def test_the_three_parts_are_found_under_the_usual_spellings(text):
    (row,) = MEL().plan(ONE_PAIR, script(text)).records["experiences"]
    assert [row["bifurcation"], row["critique"], row["heuristic"]] == [
        "The carry.",
        "It was dropped.",
        "When adding, carry.",
    ]


@pytest.mark.parametrize(
    ("mel", "actor", "outcome"),
    [
        (MEL(analyst=FreeAnalyst(max_tokens=10)), script(), "cut_off"),
        (MEL(analyst=GuidedAnalyst(part_tokens=10)), script("no sentence ends in time."), "cut_off"),
        (MEL(analyst=GuidedAnalyst()), script("no sentence, then Critique"), "cut_off"),
        (MEL(), script(context_length=1500), "too_long"),
        (MEL(analyst=GuidedAnalyst()), script(context_length=1000), "too_long"),
        (MEL(analyst=FreeAnalyst(max_tokens=100)), script(context_length=2000, max_new_tokens=1900), "too_long"),
        (MEL(), script(" "), "empty"),
        (MEL(analyst=GuidedAnalyst()), script(""), "empty"),
    ],
)
def test_what_cannot_be_used_is_counted_and_never_trained_on(mel, actor, outcome):
    plan = mel.plan(ONE_PAIR, actor)
    assert outcomes(plan) == [outcome]
    assert plan.metrics[f"mel/{outcome}"] == 1
    assert not trained(plan)


@pytest.mark.parametrize(
    ("reply", "part", "end"),
    [
        (" it ends", " it ends", "\0"),
        (" one. Two is 3.5 and it runs on and on", " one.", ""),
        (" one! Two.\n2. and it runs on and on and on", " one! Two.", ""),
        (" one. And so it comes to be 12.5", " one.", ""),
    ],
)
def test_a_guided_part_that_runs_on_ends_at_its_last_sentence_and_gets_no_end_token(reply, part, end):
    actor = script(reply)
    (sample,) = trained(MEL(analyst=GuidedAnalyst(part_tokens=31, headings=HEADINGS)).plan(ONE_PAIR, actor))
    assert actor.decode(sample.target) == f"A:{part}\n\nB:{part}\n\nC: When{part}{end}"
    assert actor.decode([t for t, trains in zip(sample.target, sample.mask, strict=True) if trains]) == part * 3 + end


def test_a_guided_part_stops_where_the_model_starts_a_later_heading():
    replies = iter([" x.\n\n## Critique: early", " y.", " z."])
    (row,) = MEL(analyst=GuidedAnalyst()).plan(ONE_PAIR, script(lambda _: next(replies))).records["experiences"]
    assert row["bifurcation"] == "The wrong attempt goes astray when x."
    assert row["heuristic"] == "When z."


@pytest.mark.parametrize(
    ("hint", "question", "answer", "expected"),
    [
        ("So it is 12.0 in all.", "How many?", "12", True),
        ("There are twelve.", "How many?", "12", True),
        ("About 0.5 of it.", "How much?", r"\frac{1}{2}", True),
        ("Take 112, then 1.12.", "How many?", "12", False),
        ("Step 2: add.\n2. Check.", "How many?", "2", False),
        ("It is 12.", "What is 24 - 12?", "12", None),
    ],
)
def test_the_leak_detector(hint, question, answer, expected):
    actor = script()
    assert LeakDetector().leaks(hint, Problem("1", question, answer), actor) is expected
    actor.tasks[""].reward.close()


def test_retention_is_logged_apart_for_leaking_and_clean_analyses():
    analyses = iter(["It is 70.", "Surely 70.", "Say 70!", "Add well."])
    actor = script(lambda _: next(analyses), replay=lambda prompt: "70" if "70." in prompt else "1")
    metrics = MEL(unaided_attempts=4).plan(random_groups([[1, 0]] * 4), actor).metrics
    assert metrics["mel/retention"] == 0.5
    assert metrics["mel/leak_rate"] == 0.75
    assert metrics["mel/retention_leaking"] == pytest.approx(2 / 3)
    assert metrics["mel/retention_clean"] == metrics["mel/unaided"] == 0


def test_with_no_pair_the_rates_are_undefined_and_not_zero():
    metrics = MEL().plan(random_groups([[0, 0]]), script()).metrics
    assert (metrics["mel/pairs"], metrics["mel/retention"], metrics["mel/leak_rate"]) == (0, None, None)


@pytest.mark.parametrize(
    ("analysis", "fresh", "outcome"),
    [
        (ANALYSIS, "1", "kept"),
        (ANALYSIS, "70", "rejected"),
        (ANALYSIS.replace("dropped", "70"), "1", "kept"),
        (ANALYSIS.replace("carry.", "say seventy."), "1", "leaked"),
        ("No headings.", "1", "no_hint"),
    ],
)
def test_the_strict_validator_replays_the_heuristic_alone_against_fresh_attempts(analysis, fresh, outcome):
    actor = script(analysis, fresh=fresh)
    assert outcomes(MEL(validator=StrictReplay()).plan(ONE_PAIR, actor)) == [outcome]
    replays = [prompt for prompt in actor.prompts if "noted:" in prompt]
    assert len(replays) == (8 if outcome in ("kept", "rejected") else 0)
    assert all("When adding, carry." in prompt and "Critique" not in prompt for prompt in replays)


def test_a_useless_heuristic_passes_the_strict_validator_as_often_as_the_docs_say():
    def chance(rate):
        return sum(binom.pmf(fresh, 8, rate) * binom.sf(fresh + 2, 8, rate) for fresh in range(9))

    assert [round(100 * chance(rate), 1) for rate in (0.1, 0.25, 0.5)] == [1.8, 7.2, 10.5]
    coin = random.Random(0)

    def flip(_):
        return coin.choice(["70", "1"])

    groups = [replace(ONE_PAIR[0], problem=Problem(str(index), "Sum?", "70")) for index in range(600)]
    plan = MEL(validator=StrictReplay()).plan(groups, script(replay=flip, fresh=flip))
    assert plan.metrics["mel/retention"] == pytest.approx(chance(0.5), abs=0.035)


def test_no_replay_keeps_everything_and_generates_nothing_more():
    actor = script(replay="1")
    assert outcomes(MEL(validator=NoReplay()).plan(ONE_PAIR, actor)) == ["kept"]
    assert len(actor.prompts) == 1


def test_the_control_replays_with_another_problems_analysis_and_trains_on_its_own():
    analyses = iter(["First.", "Second."])
    actor = script(lambda _: next(analyses))
    plan = MEL(validator=ShuffledReplay()).plan(random_groups([[1, 0]] * 2), actor)
    assert [(row["text"], row["hint"]) for row in plan.records["experiences"]] == [
        ("First.", "Second."),
        ("Second.", "First."),
    ]
    assert [actor.decode(sample.target) for sample in trained(plan)] == ["First.\0", "Second.\0"]
    assert outcomes(MEL(validator=ShuffledReplay()).plan(ONE_PAIR, script())) == ["no_hint"]


def test_prompts_can_be_replaced():
    actor = ScriptedActor(["note", "70"])
    MEL(analyst=FreeAnalyst("{right}|{wrong}|{question}"), validator=Replay("{prompt}<{experience}>")).plan(
        ONE_PAIR, actor
    )
    assert actor.prompts == ["0.0|0.1|Question ", "Question <note>"]


def test_displays_escape_model_text_and_survive_a_data_frame():
    attack = "<script>alert(1)</script>"
    groups = [*ONE_PAIR, *random_groups([[1, 0]], seed=1)]
    replies = iter([attack, ""])
    rows = MEL().plan(groups, script(lambda _: next(replies), replay=attack)).records["experiences"]
    shown = [MetaExperience.from_record(row) for _, row in pd.DataFrame(rows).iterrows()]
    assert [experience.to_record() for experience in shown] == rows
    for html in (shown[0]._repr_html_(), Group(Problem("", attack, attack), (Completion(attack),))._repr_html_()):
        assert "<script>" not in html
        assert "&lt;script&gt;" in html


def test_pairs_are_chosen_without_listing_them_all():
    (group,) = random_groups([[0, 1] * 8000], longest=1)
    actor = script()
    assert len(MEL().pairs_of(group, actor)) == 2
    actor.random.sample = lambda population, count: [population[-1]] if isinstance(population, range) else None
    (last,) = MEL(pairs=1).pairs_of(group, actor)
    assert (last.wrong, last.right) == ("0.15998", "0.15999")


async def awaited_lesson(problem, wrong, right):
    return ANALYSIS


@pytest.mark.parametrize("lesson", [lambda *_: ANALYSIS, awaited_lesson])
def test_a_given_lesson_is_replayed_and_taught_as_if_it_had_been_written(lesson):
    actor = script(analysis="Never asked for.")
    given, written = MEL(analyst=GivenAnalyst(lesson)).plan(ONE_PAIR, actor), MEL().plan(ONE_PAIR, script())
    assert given.records == written.records and len(actor.prompts) == 1
    assert trained(given) == [replace(each, sampler_logprobs=()) for each in trained(written)]


def test_a_given_lesson_may_be_missing_or_too_long_and_a_failure_is_named():
    def plan(lesson):
        return MEL(analyst=GivenAnalyst(lesson), pairs="all").plan(random_groups([[1, 0, 0]]), actor)

    actor = script(context_length=2000)
    assert outcomes(plan(lambda _, wrong, right: {"0.1": None, "0.2": right * 1000}[wrong])) == ["empty", "too_long"]
    with pytest.raises(MelrlError, match="returned 7"):
        plan(lambda *_: 7)
    with pytest.raises(MelrlError, match="ZeroDivisionError"):
        plan(lambda *_: 1 / 0)


def test_replays_cannot_be_learned_from_where_there_are_none():
    with pytest.raises(MelrlError, match="no replays"):
        MELWithReplays(validator=NoReplay())
