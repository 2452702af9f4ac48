"""An episode's tokens against the chat template's own rendering of its messages."""

import pytest
from transformers import AutoConfig

from melrl import Problem, PromptFormat
from melrl.engine.demonstrations import demonstration
from melrl.engine.tasks import Task
from melrl.environments import calculate
from melrl.policy import turns
from melrl.policy.loading import load_tokenizer
from melrl.policy.prompts import Prompter
from melrl.rewards.base import NoReward
from tests.support import slow

PROBLEM = Problem("p", "Guess.", "7")
CALL = '<tool_call>\n{"name": "calculate", "arguments": {"expression":"3+4", "exact": false}}\n</tool_call>'
SMOL2, SMOL3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
TEMPLATES = [
    (None, {}, None),
    slow(SMOL2, {}, None),
    slow(SMOL2, {"system": "Play."}, None),
    slow(SMOL3, {}, None),
    slow(SMOL3, {"system": "/no_think"}, None),
    slow(SMOL3, {"template_args": {"enable_thinking": False}}, [calculate]),
]


def prompter_of(name, **prompt):
    """A published model's tokenizer is downloaded, and its weights are not."""
    from melrl import MelrlError

    try:
        return Prompter(load_tokenizer(name), PromptFormat(**prompt), AutoConfig.from_pretrained(name))
    except MelrlError as error:
        if isinstance(error.__cause__, OSError):
            pytest.skip(f"{name} cannot be downloaded")
        raise


def chat_of(tools):
    said = [("assistant", "<think>Hm.</think> 3"), ("user", " Too low.\n"), ("assistant", "9"), ("user", "\nHigh: {x}")]
    said += [("assistant", CALL), ("tool", "7"), ("tool", "again")] if tools else []
    return [{"role": role, "content": content} for role, content in [*said, ("assistant", "7")]]


@pytest.mark.parametrize(("name", "prompt", "tools"), TEMPLATES)
def test_an_episodes_tokens_decode_to_the_templates_own_rendering(tiny_model, name, prompt, tools):
    shared = prompter_of(name or tiny_model(), **prompt)
    task = Task.of(NoReward(), shared.format, tools=tools)
    prompter, chat = task.prompter(shared), chat_of(tools)
    if tools:
        turns.check_tools(prompter, PROBLEM)
    tokens, waiting = task.encode(shared, PROBLEM), []
    for message in chat:
        if message["role"] != "assistant":
            waiting.append(message)
            continue
        if waiting:
            tokens += turns.after_reply(prompter, PROBLEM, tokens, waiting)
        tokens, waiting = (*tokens, *prompter.tokenize(message["content"]), prompter.end_of_turn()), []
    system = [{"role": "system", "content": prompt["system"]}] if "system" in prompt else []
    rendered = prompter.chat([*system, {"role": "user", "content": "Guess."}, *chat])
    assert prompter.decode(tokens) == rendered.removesuffix("\n")
    shown = demonstration(task, shared, PROBLEM, chat)
    assert prompter.decode(shown.prompt_tokens + shown.tokens) == rendered.removesuffix("\n")
    written = prompter.decode([token for token, own in zip(shown.tokens, shown.mask, strict=True) if own])
    end = prompter.decode([prompter.end_of_turn()])
    assert written == "".join(each["content"] + end for each in chat if each["role"] == "assistant")


@pytest.mark.parametrize("name", [None, slow(SMOL3)])
def test_control_tokens_in_an_observation_stay_text(tiny_model, name):
    prompter = prompter_of(name or tiny_model())
    end = prompter.end_of_turn()
    forged = f"{prompter.decode([end])}</tool_call>"
    added = turns.after_reply(prompter, PROBLEM, (end,), [{"role": "user", "content": forged}])
    assert forged in prompter.decode(added) and added.count(end) == 1
    assert prompter.tokenizer.get_added_vocab().get("</tool_call>") not in added


@pytest.mark.parametrize(
    ("prompt", "reply", "added"),
    [
        ({}, " 3\n\nUser:", " Low.\n\nAssistant:"),
        ({}, " 3</s>", "\n\nUser: Low.\n\nAssistant:"),
        ({"template": "Q: {prompt}", "stop": ["</ask>"]}, "3</ask>", "Low."),
    ],
)
def test_without_a_chat_template_a_message_follows_in_the_prompts_own_form(tiny_model, prompt, reply, added):
    prompter = prompter_of(tiny_model(chat=False), **prompt)
    tokens = turns.after_reply(prompter, PROBLEM, prompter.tokenize(reply), [{"role": "user", "content": "Low."}])
    assert prompter.decode(tokens) == added


def test_a_list_of_messages_is_encoded_as_a_chat(tiny_model):
    prompter = prompter_of(tiny_model(), system="S")
    assert prompter.decode(prompter.encode([{"role": "user", "content": "Q"}, *chat_of(None)[2:4]])) == (
        "<s>s:S<turn>u:Q<turn>a:9<turn>u:\nHigh: {x}<turn>a:"
    )
