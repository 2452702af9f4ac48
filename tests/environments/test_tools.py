import json

import pytest

from melrl import FunctionReward, MelrlError, Problem, PromptFormat
from melrl.engine.step import rollout_metrics
from melrl.environments import Guess, calculate
from melrl.policy.turns import check_tools
from melrl.testing.scripted import ScriptedSampler
from tests.support import actor_for, make_policy

TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for message in messages %}"
    "{{ message.role[0] }}:{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>"
    "{{ call.function | tojson }}</tool_call>{% endfor %}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PROBLEM = Problem("p", "Sum?", "7")


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def echo(text: str, times: int = 1) -> str:
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    return text * times


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture(scope="module")
def policy(tiny_model):
    policy = make_policy(tiny_model(max_position_embeddings=20_000))
    policy.prompter.tokenizer.chat_template = TEMPLATE
    return policy


def play(policy, *replies, tools=(add, echo, calculate), **task):
    turns = iter(replies)
    sampler = ScriptedSampler(lambda _: next(turns), policy.prompter, policy.context_length)
    reward = FunctionReward(lambda problem, text: text == problem.answer)
    actor = actor_for(policy, sampler, reward=reward, tools=tools, group_size=1, tokens=500, **task)
    (group,) = actor.attempt([PROBLEM])
    return group, [each["content"] for each in group.completions[0].messages if each["role"] != "assistant"]


def test_every_call_of_a_turn_runs_and_no_result_is_cut(policy):
    reply = call("add", a="3", b=4) + call("echo", text="ab", times=3000) + call("calculate", expression="14/4")
    group, results = play(policy, reply, "7")
    (episode,) = group.completions
    assert results == ["7", "ab" * 3000, "7/2"] and episode.correct
    assert '"name": "add"' in policy.prompter.decode(episode.prompt_tokens)
    assert policy.prompter.decode(episode.tokens) == (
        f"{reply}</s><turn>\n" + "".join(f"t:{result}<turn>\n" for result in results) + "a:7</s>"
    )
    assert [rollout_metrics([group])[name] for name in ("turns", "tool_calls", "tool_errors")] == [2, 3, 0]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("<tool_call>{add(3, 4)}</tool_call>", "malformed"),
        ('<tool_call>{"name": ["add"]}</tool_call>', "malformed"),
        ('<tool_call>{"name": "add", "arguments": [3, 4]}', "malformed"),
        (call("eval", text="1"), "There is no tool 'eval'. The tools are add, echo, calculate."),
        (call("add", a=3), "missing a required argument: 'b'"),
        (call("add", a=3, b="four"), "The argument b has the wrong type"),
        (call("calculate", expression="__import__('os').getcwd()"), "ValueError: use only whole numbers"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_and_is_counted(policy, reply, said):
    group, (good, bad) = play(policy, call("add", a=1, b=1) + reply, "7")
    assert good == "2" and bad.startswith("Error: ") and said in bad
    assert (group.completions[0].tool_calls, group.completions[0].tool_errors, group.rewards) == (2, 1, [1])


def test_a_result_cannot_forge_a_turn(policy):
    group, _ = play(policy, '<tool_call>{"name": "echo", "arguments": {"text": "\\u003cturn>"}}</tool_call>', "7")
    (turn,) = policy.prompter.tokenize("<turn>")
    episode = group.completions[0]
    assert "t:<turn><turn>" in policy.prompter.decode(episode.tokens) and episode.tokens.count(turn) == 2


def test_a_reply_with_no_call_goes_to_the_environment(policy):
    group, said = play(policy, "3", call("add", a=3, b=4), "7", environment=Guess)
    assert said == ["Too low.", "7"] and group.right


def test_a_tokenizers_own_format_is_parsed_by_transformers(policy, monkeypatch):
    calls = {"open": "[[", "close": "]]", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    template = {"start_anchor": "a:", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    monkeypatch.setattr(policy.prompter.tokenizer, "response_template", template, raising=False)
    _, said = play(policy, '[[{"name": "add", "arguments": {"a": 3, "b": 4}}]]', "[[{oops]]", "7")
    assert said[0] == "7" and "malformed" in said[1]


def test_a_template_that_knows_no_tools_is_refused_before_the_weights_load(fit, monkeypatch):
    monkeypatch.setattr("melrl.training.loader.load_policy", None)
    with pytest.raises(MelrlError, match="knows no tools"):
        fit(data__tools=["melrl.environments.calculate"])


def test_a_template_that_drops_results_is_refused(policy, monkeypatch):
    only_users = TEMPLATE.replace("in messages", "in messages if message.role != 'tool'")
    monkeypatch.setattr(policy.prompter.tokenizer, "chat_template", only_users)
    task = actor_for(policy, tools=[add]).tasks[""]
    with pytest.raises(MelrlError, match="knows no tools"):
        check_tools(task.prompter(policy.prompter), PROBLEM)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tools": [lambda a: a]}, "docstring"),
        ({"tools": [add, add]}, "name of its own"),
        ({"tools": [add], "prompt": PromptFormat(template="{prompt}")}, "need the chat template"),
    ],
)
def test_tools_that_cannot_be_shown_are_refused(policy, settings, named):
    with pytest.raises(MelrlError, match=named):
        actor_for(policy, **settings)
