from dataclasses import replace

import pytest

from melrl import MelrlError
from melrl.objectives import ERL
from melrl.testing import ScriptedActor, check_objective
from tests.support import random_groups


def script(reflection="Carry the one.", retry="70", **options):
    return ScriptedActor(lambda prompt: retry if "and noted" in prompt else reflection, **options)


def test_it_passes_the_checks():
    assert check_objective(ERL(kl_weight=0.1)) is None


def test_each_wrong_attempt_is_retried_with_its_feedback_and_no_right_solution():
    (group,), actor = random_groups([[1, 0.25]]), script()
    right, wrong = group.completions
    told = replace(group, completions=(right, replace(wrong, feedback="Too {low}.")))
    plan = ERL().plan([told, *random_groups([[1, 1]])], actor)
    reflection, retry = actor.prompts
    assert reflection.endswith(f"0.25:\n{wrong.text}\nFeedback: Too {{low}}.") and right.text not in reflection
    assert "Carry the one." in retry and wrong.text not in retry
    (taught,), none = plan.terms[-1].samples
    assert (actor.decode(taught.prompt), actor.decode(taught.target)) == (actor.prompt(group.problem), "70\0")
    assert not none and not taught.sampler_logprobs and plan.metrics["erl/retry_pass"] == 1


def test_the_memory_is_the_latest_reflection_that_led_to_a_right_attempt():
    erl, groups = ERL(), random_groups([[0, 0]])
    for reflection, retry in (("First.", "70"), ("Second.", "70"), ("Useless.", "1"), ("<think>Hm", "70")):
        erl.plan(groups, script(reflection, retry))
    resumed, actor = ERL(), script()
    resumed.load_state_dict(erl.state_dict())
    resumed.plan(groups, actor)
    assert erl.memory == "Second." and all("Second." in prompt for prompt in actor.prompts[:2])


@pytest.mark.parametrize("settings", [{"max_tokens": 1000}, {"retry_prompt": "{reflection}{prompt}" + "." * 1000}])
def test_what_does_not_fit_the_context_is_counted(settings):
    metrics = ERL(**settings).plan(random_groups([[0, 0]]), script(context_length=1000)).metrics
    assert (metrics["erl/too_long"], metrics["erl/retries"], metrics["erl/retry_pass"]) == (2, 0, None)


@pytest.mark.parametrize("settings", [{"weight": -1}, {"max_tokens": 0}, {"retry_prompt": "{prompt}"}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(MelrlError, match=next(iter(settings)).replace("_prompt", " prompt")):
        ERL(**settings)
