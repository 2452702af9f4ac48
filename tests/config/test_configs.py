import dataclasses
import re

import pytest
import yaml

import melrl
from melrl import objectives
from melrl.cli import main
from melrl.config.cli import parse
from melrl.config.packaged import packaged_configs
from tests.support import slow

OVERLAYS = [name for name in packaged_configs() if name.startswith("mel-")]
WHOLE = [name for name in packaged_configs() if name not in (*OVERLAYS, "vllm", "sdpo-feedback")]
HERE = ["--trainer.devices=1", "--trainer.accelerator=cpu"]


def cases(names):
    """The quick tier takes one config of each family."""
    return [name if name in ("quickstart", "paper-8b", "reproduce-8b") else slow(name) for name in names]


def settings(*arguments):
    cli = parse("fit", [*arguments, *HERE])
    return cli.trainer.config_of(cli.model, cli.datamodule)


@dataclasses.dataclass
class WideGRPO(objectives.GRPO):
    clip: float = 0.5


class NeedsAnArgument(objectives.RFT):
    def __init__(self, size: int):
        self.kept_under_another_name = size


def test_a_required_argument_can_follow_its_class_and_reaches_the_saved_config():
    config = settings("--config=quickstart", "--model.objective=NeedsAnArgument", "--model.objective.size=3")
    assert config["model"]["objective"]["init_args"] == {"size": 3}


def test_print_config_waits_for_the_configs_after_it(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--print_config", "--config", "svamp", "--model.objective=GRPO"])
    assert yaml.safe_load(capsys.readouterr().out)["data"]["train"] == "svamp"


def test_the_promised_configs_are_packaged():
    sized = {f"{kind}-{size}b" for kind in ("paper", "reproduce") for size in (4, 8, 14)}
    assert {"quickstart", "svamp", "one-gpu", "mel-strict", *sized} <= {*WHOLE, *OVERLAYS}


@pytest.mark.parametrize("name", cases(name for name in WHOLE if name not in ("calculator", "countdown", "guess")))
def test_one_flag_gives_mels_base_and_changes_nothing_else(name, tmp_path):
    mel = settings("--config", name)
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(mel))
    assert settings("--config", "saved.yaml") == mel
    assert mel["model"]["objective"]["class_path"] == "melrl.objectives.MEL"
    mel["model"]["objective"] = mel["model"]["objective"]["init_args"]["base"]
    assert settings("--config", name, "--model.objective=GRPO") == mel


def test_the_few_shot_examples_are_graded_as_their_own_answers():
    data = parse("fit", ["--config=gsm8k-5shot"]).datamodule
    examples = re.findall(r"assistant\n(.*?)<\|im_end", data.prompt.template, re.S)
    problems = [melrl.Problem(answer, "", answer) for answer in ("48", "3", "14", "18", "68")]
    assert [v.correct for v in data.reward.grade(problems, [*map(melrl.Completion, examples)])] == [True] * 5


def test_the_countdown_config_pays_its_own_problems_solutions():
    data = parse("fit", ["--config=countdown"]).datamodule
    data.setup("fit")
    problems = list(data.training_sets[0].problems)
    assert len(problems) == len(melrl.load_problems(data.train))  # none is lost as overlap
    assert all(v.correct for v in data.reward.grade(problems, [melrl.Completion(p.answer) for p in problems]))


def test_a_tuned_base_keeps_its_settings_both_ways():
    tuned = ["--model.name=x", "--model.objective.base.kl_weight=0.1", "--model.objective", "GRPO"]
    assert parse("fit", tuned).model.objective == objectives.GRPO(kl_weight=0.1)
    assert parse("fit", [*tuned, "--model.objective=MEL"]).model.objective.base == objectives.GRPO(kl_weight=0.1)


@pytest.mark.parametrize("switch", ["--model.objective=MEL", "--config=mel-strict"])
def test_turning_mel_on_keeps_the_objective_as_its_base(switch):
    tuned = ["--model.name=x", "--model.objective=DAPO", "--model.objective.kl_weight=0.1"]
    assert parse("fit", [*tuned, switch]).model.objective.base == objectives.DAPO(kl_weight=0.1)
    assert parse("fit", [*tuned, "--config=quickstart"]).model.objective.base == objectives.GRPO()


def test_the_documented_ddp_timeout_reaches_the_saved_config(tmp_path):
    strategy = '--trainer.strategy={class_path: DDPStrategy, init_args: {timeout: "3:00:00"}}'
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(settings("--model.name=x", strategy)))
    assert parse("fit", ["--config=saved.yaml"]).trainer.strategy._timeout.seconds == 3 * 3600


@pytest.mark.parametrize("start", [["--model.name=x"], ["--config=quickstart"]])
def test_one_classes_default_never_becomes_anothers_setting(start):
    assert parse("fit", [*start, "--model.objective.base=WideGRPO"]).model.objective.base.clip == 0.5
    assert parse("fit", [*start, "--model.objective=GRPO", "--model.objective=WideGRPO"]).model.objective.clip == 0.5


def test_instances_do_not_share_their_default_parts():
    melrl.MEL().analyst.max_tokens = 7
    melrl.PolicyModule("x").objective.base.clip = 7
    objective = melrl.PolicyModule("x").objective
    assert (objective.analyst.max_tokens, objective.base.clip) == (1024, 0.2)


def test_the_feedback_overlay_changes_the_objective_alone():
    flags = ["--model.objective=SDPO", "--model.objective.feedback=true"]
    assert settings("--config=guess", "--config=sdpo-feedback") == settings("--config=guess", *flags)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_changes_one_part_of_mel_and_keeps_the_rest(overlay):
    under = ["--config=quickstart", "--model.objective.base=DAPO"]
    before, after = settings(*under), settings(*under, "--config", overlay)
    old, new = (config["model"].pop("objective")["init_args"] for config in (before, after))
    assert before == after
    assert len([key for key in old if old[key] != new[key]]) == 1
    assert new["validator"]["init_args"].get("prompt") in (None, old["validator"]["init_args"]["prompt"])


@pytest.mark.parametrize(
    "base", ["RFT", "DynamicSampling", *map(slow, ["ReinforcePlusPlus", "DrGRPO", "RLOO", "GSPO", "DAPO"])]
)
def test_mel_takes_every_base_from_yaml(base, tmp_path):
    (tmp_path / "base.yaml").write_text(f"model: {{objective: {{class_path: MEL, init_args: {{base: {base}}}}}}}")
    parsed = parse("fit", ["--config=quickstart", "--config=base.yaml"]).model.objective.base
    expected = getattr(objectives, base)()
    assert (type(parsed), vars(parsed)) == (type(expected), vars(expected))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model.name=./no/such/model", "Cannot load the model './no/such/model'"),
        ("--model.adapter=./no/such/adapter", "Cannot load the adapter"),
        ("--model.objective=GRPOO", "there is no class GRPOO. The objectives are CISPO, DAPO, "),
        ("--model.objective=my_fiel.Mine", "No module named 'my_fiel'"),
        ("--model.objective.analyst.prompt=Think", "must contain {question}"),
        ("--model.lora.targets=[q_proj,v_porj]", "names 'v_porj'"),
        ("--seed_everything=-1", "seed_everything must be"),
        ("--model.objective.base.clip=0", "clip must be positive"),
        ("--config=quikstart", "neither a file nor one of"),
        ("--data.train=missing.jsonl", "missing.jsonl"),
        ("--data.tempreature=1", "Did you mean data.temperature?"),
        ("--data.group_size=1", "data.group_size must be at least 2"),
        ("--data.group_size=eight", "data.group_size: Parser key \"data.group_size\": Expected a <class 'int'>"),
        ("--data.temperature=-1", "data.temperature must be positive"),
        ("--data.max_new_tokens=5000", "context of 4096"),
        ("--data.evaluation.max_new_tokens=5000", "context of 4096"),
        ("--data.evaluation.max_new_tokens=1000000000", "data.evaluation.max_new_tokens must be at most"),
        ("--data.evaluation.samples=1000000", "data.evaluation.samples must be at most"),
        ("--data.group_size=1000000", "data.group_size must be at most"),
        ("--data.problems_per_step=1000000000", "data.problems_per_step must be at most"),
        ("--model.lora.rank=100000000", "model.lora.rank must be at most"),
        ("--model.objective.analyst.max_tokens=1000000000", "max_tokens must be at most"),
        ("--trainer.devices=100000", "trainer.devices must be at most"),
        pytest.param("--trainer.max_steps=" + "9" * 5000, "a number of over 100 digits", id="long-number"),
        pytest.param("--data.validation=" + "[" * 5000 + "]" * 5000, "nested more than", id="deep"),
        ("--data.prompt={system: a, system: b}", "gives `system` twice"),
        ("--trainer.accelerator=tpu", "do not fit this machine"),
        ("--trainer.strategy=deepspeed", "fsdp"),
        ("--trainer.precision=16-mixed", "loss scaler"),
        ("--trainer.precision=bf16-mixed", "but model.dtype is float32"),
        ("--trainer.max_stps=1", "Did you mean trainer.max_steps?"),
        ("--max_steps=3", "Did you mean trainer.max_steps?"),
        ("--model=HuggingFaceTB/SmolLM2-135M", "goes in model.name"),
        ("--trainer.max_epochs=1000", "Use trainer.max_steps"),
        ("--trainer.limit_val_batches=1", "Give a validation source a `limit`"),
        ("--trainer.accumulate_grad_batches=2", "Raise data.problems_per_step"),
        ("--model.objective.base.klweight=1", "base.klweight: there is no setting klweight. Did you mean kl_weight?"),
        ("--model.lora.rnk=1", "Did you mean rank?"),
        ("--model.optimizer.schedule=square", "'constant', 'linear', 'cosine'"),
        ("--data.validation=[{path: x, limt: 1}]", "--data.validation: there is no setting limt. Did you mean limit?"),
        ("--data.validation=[{path: x, limit: many}]", '--data.validation: Parser key "limit": Expected a'),
        ("--model=my_fiel.Mine", "No module named 'my_fiel'"),
        ("--model.sampler=VLM", "import path string: VLM"),
        ("--model.sampler.command=/no/vllm", "There is no program '/no/vllm'"),
        ("--model.sampler.url=127.0.0.1:8000", "is written as http://"),
        ("--model.sampler.url=http://me:secret@127.0.0.1", "Set VLLM_API_KEY"),
        ("--model.sampler.arguments=--host 0.0.0.0", "cannot hold --host"),
        ("--model.sampler.arguments=[--api_key=secret]", "cannot hold --api-key"),
        ("--model.sampler.ratio_cap=0.5", "ratio_cap must be at least 1"),
        ("--model.objective=null", "cannot be null"),
        ("--trainer.gradient_clip_val=1", "Use model.optimizer.max_grad_norm"),
        ("--trainer.checkpoints.best_by=accuracy", "val/toy/pass@1"),
        ("--trainer.logger=CometLogger", "Cannot create CometLogger: "),
        ("--trainer.callbacks=[{class_path: Timer, init_args: {interval: daily}}]", "Cannot create Timer: "),
        ("--trainer.max_step=1", "Did you mean trainer.max_steps?"),
        ("--trainer.max_steps", "expected one argument"),
        ("quickstart", "quickstart follows no flag"),
        ("--data.prompt=prompt.yaml", "A file goes after --config"),
        ("--data.prompt=3", "data.prompt takes settings"),
        ("--ckpt_path=last", "needs a run folder"),
        ("--ckpt_path=missing.ckpt", "does not exist"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(toy, capsys, tmp_path, flag, cause):
    assert main(["fit", f"--config={toy}", flag]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines()[-1].startswith("melrl: error: ")
    assert cause in err.splitlines()[-1]
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data: {tempreature: 1}", "Did you mean data.temperature?"),
        ("trainer: {max_stps: 1}", "Did you mean trainer.max_steps?"),
        ("trainer: {max_steps: many}", 'mine.yaml: Parser key "trainer.max_steps": Expected a'),
        ("model: {objective: GRPOO}", "model.objective: there is no class GRPOO. The objectives are"),
        ("modle: {name: x}", "mine.yaml: there is no setting modle.name"),
        ("data: {group_size: 4}\nmodel: {}\ndata: {temperature: 1}", "mine.yaml gives `data` twice, on lines 1 and 3"),
        ('data:\n  prompt:\n    instruction: "Use \\boxed{}."', "mine.yaml, line 3: in double quotes"),
        ('data: {prompt: {system: "Let \\epsilon be small."}}', "mine.yaml, line 1: in double quotes"),
        ("data:\n  prompt:\n    system: a\n    system: b", "mine.yaml gives `system` twice"),
        ("data: &loop {prompt: *loop}", "alias inside the value"),
        pytest.param('{"data": ' * 5000 + "1" + "}" * 5000, "mine.yaml is nested more than", id="deep"),
        pytest.param("seed_everything: " + "1" * 5000, "mine.yaml, line 1 has a number of over", id="long-number"),
        pytest.param(
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "more than the 10000 allowed",
            id="aliases",
        ),
    ],
)
def test_a_mistake_in_a_config_file_is_named_as_in_a_flag(toy, capsys, tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    assert main(["fit", f"--config={toy}", "--config=mine.yaml"]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_opens_as_an_editor_saved_it(tmp_path, encoding):
    system = "Réponds en français, s'il te plaît: 5 € × 2."
    (tmp_path / "mine.yaml").write_text(f'data:\n  prompt:\n    system: "{system}"\n', encoding, newline="\r\n")
    assert settings("--config=quickstart", "--config=mine.yaml")["data"]["prompt"]["system"] == system


@pytest.mark.parametrize("start", ["--model.name=x", "--config=quickstart"])
@pytest.mark.parametrize("setting", ["--data.reward.threshold=0.5", "--config=more.yaml"])
def test_a_setting_can_follow_a_short_form(tmp_path, start, setting):
    (tmp_path / "more.yaml").write_text("data: {reward: {init_args: {threshold: 0.5}}}")
    flags = ["--data.reward=tests.support.toy_reward", setting, "--data.train=svamp", "--data.train.limit=7"]
    data = parse("fit", [start, *flags]).datamodule
    assert (data.reward.function.__name__, data.reward.threshold) == ("toy_reward", 0.5)
    assert data.train == melrl.Source("svamp", limit=7)


def test_benchmarks_need_no_brackets_and_can_be_added_to():
    data = parse(
        "fit", ["--model.name=x", "--data.validation", "math500,aime24", "--data.validation+=amc23"]
    ).datamodule
    assert data.validation == ["math500", "aime24", "amc23"]


@pytest.mark.parametrize("name", cases(name for name in WHOLE if not name.startswith("reproduce-")))
def test_the_vllm_overlay_changes_the_sampler_alone(name, tmp_path):
    before, after = settings("--config", name), settings("--config", name, "--config=vllm")
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(after))
    assert settings("--config=saved.yaml") == after
    assert settings("--config=saved.yaml", "--model.sampler=null") == before
    assert after["model"]["sampler"]["class_path"] == "melrl.sampling.VLLM"
    assert after | {"model": after["model"] | {"sampler": None}} == before


TEXTS = ["Reply so: a number", "007", "[INST]", '{"a":1}']
TEXTS += map(slow, ["- be brief", "{a} [b]", "2026-01-01", "yes", "# A tutor", "~"])


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_as_it_is_typed_at_any_depth_and_through_the_saved_config(text, tmp_path):
    flags = ["--model.name=x", "--data.reward=tests.support.toy_reward", "--data.train=x", "--data.train.prompt={}"]
    keys = ["data.prompt.system", "data.reward.instruction", "data.train.prompt.system"]
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(settings(*flags, *(f"--{key}={text}" for key in keys))))
    data = parse("fit", ["--config=saved.yaml"]).datamodule
    assert data.prompt.system == data.reward.instruction == data.train.prompt.system == text


@pytest.mark.parametrize("naming", ["config: inner/a.yaml", "config: [inner/a.yaml]"])
def test_a_config_that_another_names_gets_the_same_checks(tmp_path, naming):
    (tmp_path / "inner").mkdir()
    (tmp_path / "mine.yaml").write_text(naming)
    (tmp_path / "inner/a.yaml").write_text("config: b.yaml")
    (tmp_path / "inner/b.yaml").write_text("data: {prompt: {system: '#'}}")
    assert parse("fit", ["--model.name=x", "--config=mine.yaml"]).datamodule.prompt.system == "#"
    (tmp_path / "inner/b.yaml").write_text("data: {}\ndata: {}")
    with pytest.raises(melrl.MelrlError, match=r"inner/b\.yaml gives `data` twice"):
        parse("fit", ["--config=mine.yaml"])


def test_a_new_class_keeps_the_settings_that_it_shares_with_the_last(tmp_path):
    (tmp_path / "base.yaml").write_text("model: {objective: {init_args: {base: GSPO}}}")
    flags = ["--model.name=x", "--model.objective.base.kl_weight=0.1", "--model.objective.base=DAPO"]
    assert parse("fit", [*flags, "--config=base.yaml"]).model.objective.base == objectives.GSPO(kl_weight=0.1)


def test_help_on_a_class_lists_its_settings(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--model.objective.help=DAPO"])
    assert "kl_weight" in capsys.readouterr().out


def test_null_in_a_flag_unsets_a_setting():
    cli = parse(
        "fit", ["--config=quickstart", "--data.prompt.instruction=null", "--model.optimizer.max_grad_norm=null"]
    )
    assert cli.datamodule.prompt.instruction is cli.model.optimizer.max_grad_norm is None


class Noted(melrl.PolicyModule):
    def __init__(self, note: str = "", **kwargs):
        super().__init__(**kwargs)
        self.note = note


def test_the_last_class_that_is_named_counts_and_print_config_keeps_it(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["fit", "--model.note=a: b", "--config=quickstart", "--model", f"{__name__}.Noted", "--print_config"])
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert parse("fit", ["--config=printed.yaml"]).model.note == "a: b"
    (tmp_path / "script.yaml").write_text("model: {class_path: __main__.Gone, init_args: {name: x}}")
    with pytest.raises(melrl.MelrlError, match="or --model=PolicyModule"):
        parse("fit", ["--config=script.yaml"])
    assert parse("fit", ["--config=script.yaml", "--model=PolicyModule"]).model.name == "x"


class Unbuildable(objectives.GRPO):
    def __init__(self):
        raise ValueError("a bug of my own")


def test_an_error_in_a_users_constructor_keeps_its_traceback(toy):
    with pytest.raises(ValueError, match=r"^a bug of my own$") as caught:
        parse("fit", [f"--config={toy}", f"--model.objective.base={__name__}.Unbuildable"])
    assert caught.traceback[-1].name == "__init__"


def test_a_gpu_that_is_not_there_is_named(toy, capsys):
    assert main(["fit", f"--config={toy}", "--trainer.accelerator=gpu", "--trainer.devices=[99]"]) == 1
    assert "gpu" in capsys.readouterr().err.lower()


def test_help_lists_the_configs_and_documents_the_settings(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert all(part in text for part in ("quickstart", "--data.group_size", "Rollouts for each problem", "--ckpt_path"))
