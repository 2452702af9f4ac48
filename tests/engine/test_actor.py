from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.objectives import SDPO, FreeAnalyst, MetaExperience, Replay
from melrl.records import Problem
from melrl.rewards import MathReward
from melrl.testing.scripted import ScriptedSampler
from tests.support import make_policy


def test_each_objectives_prompt_may_open_a_turn_and_a_models_text_may_not(tiny_model):
    policy, problem = make_policy(tiny_model()), Problem("p", "2+2?", "4")
    sampler = ScriptedSampler(lambda _: "<turn>4", policy.prompter)
    actor = PolicyActor(policy, sampler, {"": Task(MathReward("last_number"), "")}, (0,), 1, 2, 16, 1.0)
    pair = MetaExperience(problem, "<turn>5", "<turn>4", hint="<turn>Add.")
    sent, sample = [], sampler.sample
    sampler.sample = lambda requests, *rest: sent.append(requests[0].prompt) or sample(requests, *rest)

    groups = actor.attempt([problem])
    Replay("{experience}<turn>{prompt}").replay([pair], actor, 1)
    analysis = FreeAnalyst("{question}{wrong}<turn>{right}").context(pair, actor)
    taught = SDPO(prompt="{solution}<turn>{prompt}").plan(groups, actor).terms[0].samples[0][0].teacher_prompt

    (turn,) = actor.tokenize("<turn>")
    usual, *others = (tokens.count(turn) for tokens in (*sent, analysis, taught))
    assert others == [usual + 1] * 3
