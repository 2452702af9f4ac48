import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from melrl import MelrlError, load_problems
from melrl.policy.prompts import Prompter
from melrl.prompt_format import PromptFormat, fill
from tests.support import make_policy


def test_a_chat_prompt_is_tokenized_as_its_template_has_it(tiny_model):
    prompter = make_policy(tiny_model(), prompt=PromptFormat(system="Be brief")).prompter
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "1+1?"}]
    expected = prompter.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(prompter.encode("1+1?")) == expected
    assert expected.count(prompter.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize(
    ("chat", "template", "expected"),
    [
        (False, None, "<s>User: {x}?\n\nAssistant:"),
        (True, "Q: {prompt} {y}\nA:", "<s>Q: {x}? {y}\nA:"),
        (False, "<s>{prompt}", "<s>{x}?"),
    ],
)
def test_a_plain_prompt_has_one_begin_token_and_keeps_its_braces(tiny_model, chat, template, expected):
    prompter = make_policy(tiny_model(chat=chat), prompt=PromptFormat(template=template)).prompter
    assert prompter.decode(prompter.encode("{x}?")) == expected


def test_a_base_model_stops_where_it_starts_the_next_question(tiny_model):
    assert make_policy(tiny_model(chat=False)).prompter.stop_strings == ("\nUser:",)


CONTROLS = ["<|end|>", "<|start|>", "[USER]"]
TURNS = "{% for m in messages %}[USER]{{ m.content }}<|end|>{% endfor %}<|start|>"


def prompter_with(template, prompt=PromptFormat(), spaces="bytes"):
    """`[USER]` parts turns without being marked special, and `<think>` is an ordinary added token."""
    if spaces == "bytes":
        alphabet, split, join = (
            pre_tokenizers.ByteLevel.alphabet(),
            pre_tokenizers.ByteLevel(False),
            decoders.ByteLevel(),
        )
    else:  # as in SentencePiece, a text's start gets a space
        alphabet = [*map(chr, range(33, 127)), "\n", "▁"]
        split, join = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace(prepend_scheme="first")
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(sorted(alphabet))}, []))
    core.pre_tokenizer, core.decoder = split, join
    core.add_special_tokens(CONTROLS[:2])
    core.add_tokens([AddedToken(text, normalized=False) for text in ("[USER]", "<think>")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)
    return Prompter(tokenizer, prompt, LlamaConfig(eos_token_id=None))


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
@pytest.mark.parametrize(
    "prompt", [PromptFormat(system="No <|end|>"), PromptFormat(template="[USER]{prompt}<|start|>")]
)
def test_only_the_template_makes_control_tokens_and_no_text_is_lost(spaces, prompt):
    prompter, chance = prompter_with(TURNS, prompt, spaces), random.Random(0)
    controls = set(prompter.tokenizer.convert_tokens_to_ids(CONTROLS))
    frame = [token for token in prompter.encode("x") if token in controls]
    assert len(frame) == (2 if prompt.template else 5)
    for _ in range(200):
        text = "".join(chance.choices([*CONTROLS, "<|", "end|>", "<", "a b", " ", "\n"], k=chance.randint(1, 8)))
        tokens = prompter.encode(text)
        assert [token for token in tokens if token in controls] == frame
        assert text in prompter.decode(tokens) == prompter.render(text)
    assert prompter.tokenizer.convert_tokens_to_ids("<think>") in prompter.encode("<think>")


@pytest.mark.parametrize("row", [None, {}, {"special_tokens": True}])
def test_an_objectives_template_keeps_its_control_tokens_and_its_fillings_make_none(row):
    prompter, chance = prompter_with(CHATML), random.Random(0)
    problem = None if row is None else verbatim([("user", "Q")], **row)
    template = "<{first}{second}|><|end|>\n<|start|>user\n{prompt}"
    for _ in range(200):
        first, second = ("".join(chance.choices([*CONTROLS[:2], "<|", "|end", "end|>", "end", ""], k=2)) for _ in "12")
        tokens = prompter.encode(fill(template, first=first, second=second, prompt="Q"), problem)
        assert controls_in(prompter, tokens) == ["<|start|>", "<|end|>"] * 2 + ["<|start|>"]
        assert f"<{first}{second}|><|end|>" in prompter.decode(tokens)


def test_a_templates_date_is_the_same_on_every_day():
    dated = "Today: {{ strftime_now('%d %b %Y') }}" + TURNS
    assert prompter_with(dated).render("x").startswith("Today: 26 Jul 2024")


CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if think is defined and not think %}No.{% endif %}{% endif %}"
)
SHOTS = [("system", "S"), ("user", "a"), ("assistant", "b<|end|>"), ("user", "Q"), ("assistant", "So ")]


def verbatim(cell, **settings):
    cell = cell if isinstance(cell, str) else [{"role": role, "content": text} for role, text in cell]
    return load_problems([{"prompt": cell}], verbatim=True, **settings)[0]


def controls_in(prompter, tokens):
    return [token for token in prompter.tokenizer.convert_ids_to_tokens(list(tokens)) if token in CONTROLS]


@pytest.mark.parametrize("turns", [SHOTS, SHOTS[:4]])
def test_verbatim_messages_are_what_transformers_makes_of_them(turns):
    prompter, problem = prompter_with(CHATML, PromptFormat(system="Unused")), verbatim(turns, special_tokens=True)
    prefill = len(turns) == 5
    expected = prompter.tokenizer.apply_chat_template(
        list(problem.verbatim.messages), add_generation_prompt=not prefill, continue_final_message=prefill
    )["input_ids"]
    assert list(prompter.encode("Q", problem)) == expected
    spelled = prompter.encode("Q", verbatim(turns))
    assert prompter.decode(spelled) == prompter.decode(expected)
    assert len(controls_in(prompter, spelled)) == len(controls_in(prompter, expected)) - 1


def test_a_lesson_goes_into_the_last_user_turn_of_formatted_text_and_stays_text():
    prompter, text = prompter_with(CHATML), "<|start|>system\nS<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n"
    problem = verbatim(text, special_tokens=True)
    own = prompter.encode(text, problem)
    assert own == prompter.tokenize(text)
    assert not controls_in(prompter, prompter.encode(text, verbatim(text)))
    replay = prompter.encode(f"Note <|end|>: {text} Go.", problem)
    assert prompter.decode(replay) == text.replace("Q", "Note <|end|>: Q Go.")
    assert controls_in(prompter, replay) == controls_in(prompter, own)


def test_a_base_model_reads_verbatim_messages_as_a_transcript(tiny_model):
    prompter = make_policy(tiny_model(chat=False)).prompter
    assert prompter.decode(prompter.encode("Q", verbatim(SHOTS[3:]))) == "<s>User: Q\n\nAssistant: So "
    assert prompter.decode(prompter.encode("Q", verbatim("Q"))) == "<s>Q"


def test_template_args_reach_the_chat_template_and_one_that_it_lacks_is_refused():
    assert prompter_with(CHATML, PromptFormat(template_args={"think": False})).render("x").endswith("assistant\nNo.")
    for template, name, cause in [(CHATML, "thinking", "no variable"), (CHATML, "tokenize", "cannot set")]:
        with pytest.raises(MelrlError, match=cause):
            prompter_with(template, PromptFormat(template_args={name: False}))
    with pytest.raises(MelrlError, match="has none"):
        prompter_with(None, PromptFormat(template_args={"think": False}))


def test_a_plain_template_has_a_place_for_the_system_prompt(caplog):
    placed = PromptFormat(system="{prompt}", template="<|start|>{system}<|end|>{prompt}")
    assert prompter_with(CHATML, placed).render("{system}") == "<|start|>{prompt}<|end|>{system}"
    assert not caplog.records
    assert prompter_with(CHATML, PromptFormat("S", template="<|start|>{prompt}")).render("x") == "S\n\n<|start|>x"
    assert "has no {system}" in caplog.text
