import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraModel, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import melrl
from melrl import MelrlError
from melrl.cli import main
from melrl.config.cli import parse
from melrl.policy.backend import Continuation
from melrl.policy.loading import load_base
from melrl.policy.settings import PolicySettings
from tests.support import DEVICE, ONE_STEP, TOY_CHARACTERS, literal_logprobs, slow

pytestmark = pytest.mark.usefixtures("no_curves")

ITEM = Continuation((1, 4, 5, 6), (4, 4, 5, 2))
UNTRAINED = ONE_STEP | {"trainer__max_steps": 0}


def train(toy, *flags):
    """The run, and the log-probs that its policy gave in training."""
    short = ["--model.objective=GRPO", "--data.validation=[]"]
    cli = parse("fit", [f"--config={toy}", "--model.optimizer.learning_rate=0.02", *short, *flags])
    run = cli.trainer.fit(cli.model, cli.datamodule)
    (trained,), (untrained,) = cli.model.policy.logprobs([ITEM]), cli.model.policy.reference_logprobs([ITEM])
    assert (trained - untrained).abs().max() > 0.2
    return run, trained


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 1e-4), ("4bit", 1e-4), slow("8bit", 0.1)])
def test_exports_give_the_logprobs_of_training(toy, capsys, quantization, tolerance):
    run, trained = train(toy, f"--model.quantization={quantization or 'null'}")
    assert main(["export", str(run.path), "adapter"]) == main(["export", str(run.path), "merged", "--merge"]) == 0
    assert "logits are within" in capsys.readouterr().out
    if quantization is None:
        adapted = AutoPeftModelForCausalLM.from_pretrained("adapter").to(DEVICE)
    else:
        adapted = PeftModel.from_pretrained(
            load_base(PolicySettings(run.config["model"]["name"], None, quantization, "float32"), DEVICE), "adapter"
        )
    merged = AutoModelForCausalLM.from_pretrained("merged").to(DEVICE)
    assert {weight.dtype for weight in merged.parameters()} == {torch.float32}
    for model in (adapted, merged):
        torch.testing.assert_close(literal_logprobs(model, *ITEM), trained, atol=tolerance, rtol=0)
    assert (
        AutoTokenizer.from_pretrained("adapter").chat_template == AutoTokenizer.from_pretrained("merged").chat_template
    )


def test_a_bf16_run_is_merged_in_fp32_and_its_card_gives_the_prompt_format(fit, tmp_path):
    run = fit(**ONE_STEP, model__dtype="bfloat16", data__prompt={"system": "Be brief", "instruction": "Say a."})
    assert 0 < melrl.export(run, "merged", merge=True) < 0.2
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.float32
    assert "<s>s:Be brief<turn>u:QUESTION\nSay a.<turn>a:" in (tmp_path / "merged" / "README.md").read_text()


def test_a_loaded_run_answers_as_it_did_in_validation(finished):
    model, rows = melrl.load(finished), finished.validation()
    greedy = rows[rows["sample"].isna()]
    assert [model.ask(question) for question in greedy["question"]] == list(greedy["text"])


def test_an_export_overwrites_nothing_and_names_the_steps_that_exist(finished):
    with pytest.raises(MelrlError, match="not an empty folder"):
        melrl.export(finished, finished.path)
    with pytest.raises(MelrlError, match=r"steps \[2, 4\]"):
        melrl.export(finished, "out", step=3)


@pytest.mark.filterwarnings("ignore:.*`tie_word_embeddings=True`")  # PEFT's advice on the very case under test
@pytest.mark.parametrize("end", ["lm_head", slow("embed_tokens")])
def test_a_merge_unties_an_adapted_head_from_the_embeddings(toy, tiny_model, end):
    tied = tiny_model(characters=TOY_CHARACTERS, tie_word_embeddings=True)
    run, trained = train(toy, f"--model.name={tied}", f"--model.lora.targets=[q_proj,v_proj,{end}]")
    assert melrl.export(run, "merged", merge=True) < 1e-4
    merged = AutoModelForCausalLM.from_pretrained("merged").to(DEVICE)
    torch.testing.assert_close(literal_logprobs(merged, *ITEM), trained, atol=1e-4, rtol=0)


def test_a_merge_that_fails_its_check_writes_nothing(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(LoraModel, "merge_and_unload", LoraModel.unload)
    with pytest.raises(MelrlError, match="nothing was written"):
        melrl.export(finished, "merged", merge=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("quantization", "tolerance"), [("4bit", 1e-4), slow("8bit", 0.1)])
def test_a_merge_expands_a_base_that_is_stored_quantised(toy, tiny_model, quantization, tolerance):
    source = tiny_model(characters=TOY_CHARACTERS)
    load_base(PolicySettings(source, None, quantization, "float32"), DEVICE).save_pretrained("stored")
    AutoTokenizer.from_pretrained(source).save_pretrained("stored")
    run, trained = train(toy, "--model.name=stored")
    melrl.export(run, "merged", merge=True)
    merged = AutoModelForCausalLM.from_pretrained("merged").to(DEVICE)
    torch.testing.assert_close(literal_logprobs(merged, *ITEM), trained, atol=tolerance, rtol=0)


def test_a_card_holds_no_training_data_and_its_prompt_stays_in_its_fence(fit, tmp_path):
    chats = [[{"role": "system", "content": f"private {n}"}, {"role": "user", "content": "b"}] for n in range(2)]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    for limit in (1, 2):
        source = {"path": "chats.json", "verbatim": True, "limit": limit}
        run = fit(str(limit), data__train=source, **UNTRAINED)
        melrl.export(run, f"rows{limit}")
        assert "private" not in (tmp_path / f"rows{limit}/README.md").read_text()
    assert melrl.load(run)._policy.settings.prompt.system is None  # no one row's message is the run's format
    melrl.export(fit(data__prompt__system="a\n`````\n# b", **UNTRAINED), "own")
    before, inside, _ = (tmp_path / "own/README.md").read_text().split("`" * 9)
    assert "`````\n# b" in inside and "# b" not in before
