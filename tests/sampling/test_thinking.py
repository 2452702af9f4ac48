"""The actor marks completions after any sampler has made them, so a scripted one stands for all."""

import pytest

from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.prompt_format import PromptFormat
from melrl.records import Problem, Status
from melrl.rewards import FunctionReward, MathReward
from melrl.testing.scripted import ScriptedSampler
from tests.support import make_policy

DRAFT, CLOSED = r"Maybe \boxed{4}", r"Hm.</think> \boxed{4}"


def status(policy, reply, reward=None, question="2+2?", prefill=""):
    sampler = ScriptedSampler(lambda _: reply, policy.prompter)
    actor = PolicyActor(policy, sampler, {"": Task(reward or MathReward(), "")}, (0,), 1, 1, 64, 1.0)
    prompt = actor.encode(question) + actor.tokenize(prefill)
    return actor.attempt([Problem("p", question, "4")], prompts=[prompt])[0].completions[0].status


@pytest.mark.parametrize(
    ("template", "opened"),
    [
        ("Q: {prompt}\nA: <think>\n", True),
        ("Q: {prompt}\nA: <think>Okay, ", True),
        ("Use <think> </think>. Q: {prompt}\nA: <think>", True),
        ("Q: {prompt}\nA: <think>\n\n</think>\n\n", False),
        ("Start with <think>. Q: {prompt}\nA:", False),
    ],
)
def test_a_draft_in_the_templates_think_is_not_paid(tiny_model, template, opened):
    policy = make_policy(tiny_model(), prompt=PromptFormat(template=template))
    for reward in (MathReward(), FunctionReward(lambda problem, text: problem.answer in text)):
        assert status(policy, DRAFT, reward) is (Status.NO_ANSWER if opened else Status.RIGHT)
        assert status(policy, CLOSED, reward) is Status.RIGHT


def test_a_chat_template_or_a_prefilled_reply_opens_thinking_and_a_question_does_not(tiny_model):
    policy = make_policy(tiny_model())
    assert status(policy, DRAFT, question="2+2? Do not write <think>") is Status.RIGHT
    assert status(policy, DRAFT, prefill="<think>Let me see.") is Status.NO_ANSWER
    tokenizer = policy.prompter.tokenizer
    tokenizer.chat_template = tokenizer.chat_template.replace("a:{% endif", "a:<think>\n{% endif")
    assert status(policy, DRAFT) is Status.NO_ANSWER
    assert status(policy, DRAFT, prefill="Easy.</think>") is Status.RIGHT
