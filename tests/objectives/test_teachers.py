"""Teachers, entropy and the objectives on them, through the real update, against whole logits from transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from melrl import MelrlError
from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.objectives import SDPO, Distillation, DistillationLoss, LogProbs, Loss, Sample, Teacher, Term
from melrl.policy import backend
from melrl.policy.settings import Lora
from melrl.sampling.builtin import LocalSampler
from melrl.testing import ScriptedActor, check_objective
from tests.support import (
    DEVICE,
    assert_same_direction_and_size,
    loss_and_gradient,
    make_policy,
    nudge,
    random_groups,
    take_gradient,
)

TEMPERATURE = 0.7
GROUPS = random_groups([[1, 0, 0], [0, 0, 0], [0, 1, 1]])
COMPLETIONS = [completion for group in GROUPS for completion in group.completions]
# For each rollout of SDPO, the one that its teacher reads.
SHOWN = {1: "0.0", 2: "0.0", 6: "2.1", 7: "2.2", 8: "2.1"}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(backend, "CPU_LOGITS_CHUNK", 1)


def logits(model, prompt, target):
    ids = torch.tensor([prompt + target], device=DEVICE)
    return model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].double() / TEMPERATURE


def literal_losses(student, teacher, target, top_k, alpha):
    s, t = student.softmax(-1), teacher.detach().softmax(-1)
    if not top_k:
        s, t = (p[range(len(target)), list(target)].log() for p in (s, t))
        return (s - t).detach() * s
    ids = s.topk(min(top_k, s.shape[1] - 1)).indices
    s, t = (torch.cat([p.gather(1, ids), 1 - p.gather(1, ids).sum(1, keepdim=True)], 1) for p in (s, t))
    m = {0: s, 1: t}.get(alpha, (1 - alpha) * s + alpha * t)
    of_s, of_t = {0: (0, 1), 1: (1, 0)}.get(alpha, (1 - alpha, alpha))
    return (of_s * s * (s / m).log() + of_t * t * (t / m).log()).sum(1)


def ours(policy, objective, teachers):
    actor = PolicyActor(policy, LocalSampler(policy), {"": Task(None, "")}, (0,), 1, 3, 10, TEMPERATURE)
    update = Update(policy, TEMPERATURE, teachers=teachers)
    loss = update.backward(update.micro_batches(objective.plan(GROUPS, actor).terms, range(len(GROUPS))))
    return loss, take_gradient(policy)


def assert_equal(policy, actual, expected):
    expected.backward()
    assert actual[0] == pytest.approx(expected.item(), rel=1e-3)
    assert_same_direction_and_size(actual[1], take_gradient(policy), 1e-3)


def sdpo_logits(policy, teacher):
    for row, shown in SHOWN.items():
        own = COMPLETIONS[row]
        context = policy.prompter.encode(f"{shown}|{GROUPS[row // 3].problem.question}")
        yield logits(policy.model, own.prompt_tokens, own.tokens), logits(teacher, context, own.tokens), own.tokens


@pytest.mark.parametrize(
    ("teacher", "top_k", "alpha", "options"),
    [
        ("average", 10, 0.5, {}),
        ("average", 10, 0.25, {"lora": None, "micro_batch_tokens": 20}),
        ("policy", 5, 0, {"fast_path": False}),
        ("reference", 1000, 1, {"micro_batch_tokens": 20}),
        ("reference", 3, 0.5, {"lora": None, "fast_path": False}),
        ("average", 0, 1, {}),
    ],
)
def test_sdpo_equals_its_formula(tiny_model, teacher, top_k, alpha, options):
    policy = make_policy(tiny_model(), **options)
    objective, teachers = SDPO(teacher, top_k=top_k, alpha=alpha, prompt="{solution}|{prompt}"), Teachers(policy)
    twin = make_policy(tiny_model(), trained=0 if teacher == "reference" else 0.05, **options)
    teachers.prepare([Teacher(teacher)])
    nudge(policy, 0.05, seed=1)
    teachers.follow_the_policy()
    nudge(twin, {"average": 0.05 * 0.05, "policy": 0.05, "reference": 0}[teacher], seed=1)
    before = policy.checksum()
    actual = ours(policy, objective, teachers)
    assert policy.checksum() == before
    expected = torch.cat([literal_losses(*each, top_k, alpha) for each in sdpo_logits(policy, twin.model)])
    assert_equal(policy, actual, expected.mean())


@pytest.mark.parametrize(("top_k", "alpha"), [(10, 0.5), (10, 0), (10, 1), (0, 1)])
def test_sdpo_equals_trls(tiny_model, top_k, alpha):
    sdpo = pytest.importorskip("trl.experimental.sdpo")
    policy = make_policy(tiny_model())
    objective = SDPO("policy", top_k=top_k, alpha=alpha, per="problem", prompt="{solution}|{prompt}")
    actual, rows = ours(policy, objective, None), list(sdpo_logits(policy, policy.model))

    def padded(parts):
        untaught = [parts[0][:0]] * (len(COMPLETIONS) - len(SHOWN))
        return torch.nn.utils.rnn.pad_sequence([*parts, *untaught], batch_first=True)

    ids = padded([torch.tensor(target, device=DEVICE) for *_, target in rows])
    student, teacher = (padded([row[side] for row in rows]) for side in (0, 1))
    theirs = SimpleNamespace(
        args=SimpleNamespace(
            distillation_mode="topk_logits" if top_k else "sampled_token",
            distillation_topk=top_k,
            distillation_alpha=alpha,
            distillation_add_tail=True,
            distillation_is_clip=None,
        ),
        accelerator=SimpleNamespace(reduce=lambda value, reduction: value),
        _log_self_distillation_metric=lambda *_: None,
    )
    given = SimpleNamespace(
        completion_ids=ids, loss_mask=ids > 0, student_logits=student, teacher_logits=teacher.detach()
    )
    assert_equal(policy, actual, sdpo.SDPOTrainer._compute_self_distillation_loss(theirs, policy.model, {}, given))


def test_a_distillation_loss_is_weighted_by_the_capped_ratio():
    new = torch.tensor([-1.0, -1.0, -1.0], requires_grad=True)
    logprobs = LogProbs(new, new.detach() - torch.tensor([0.5, 1, 4]).log(), teacher=torch.full([3], -2))
    DistillationLoss(ratio_cap=2)(logprobs, torch.ones(3)).sum().backward()
    assert new.grad.tolist() == pytest.approx([0.5, 1, 2])


@pytest.mark.parametrize(("top_k", "alpha", "lora"), [(0, 1, Lora()), (8, 0, None), (1000, 0.3, Lora())])
def test_distillation_equals_its_formula_and_trls(tiny_model, top_k, alpha, lora):
    policy, name = make_policy(tiny_model(), lora=lora), tiny_model("qwen3", seed=1, hidden_size=32)
    teacher, actual = (
        AutoModelForCausalLM.from_pretrained(name).to(DEVICE),
        ours(policy, Distillation(name, top_k, alpha), None),
    )

    def both():
        return [torch.cat([logits(m, c.prompt_tokens, c.tokens) for c in COMPLETIONS]) for m in (policy.model, teacher)]

    assert_equal(policy, actual, literal_losses(*both(), sum((c.tokens for c in COMPLETIONS), ()), top_k, alpha).mean())
    if top_k == 1000:  # the whole vocabulary
        gkd = pytest.importorskip("trl.experimental.gkd")
        assert_equal(policy, actual, gkd.GKDTrainer.generalized_jsd_loss(*both(), beta=alpha))


def test_a_teacher_may_pad_its_vocabulary_but_not_have_another(tiny_model):
    policy = make_policy(tiny_model())
    assert ours(policy, Distillation(tiny_model(vocab_size=128), top_k=5), None)[0] > 0
    with pytest.raises(MelrlError, match="has another tokenizer"):
        ours(policy, Distillation(tiny_model(characters="abc")), None)


def test_the_logits_of_a_batch_are_never_whole(tiny_model):
    policy = make_policy(tiny_model(vocab_size=5000), micro_batch_tokens=1000)
    samples = [[Sample((4, 5), tuple(range(10, 90)) * 4)]]
    with profile(record_shapes=True) as seen:
        loss_and_gradient(policy, [Term(samples, DistillationLoss(0.5), teacher=Teacher("reference", 10))])
    shapes = {tuple(shape) for event in seen.events() for shape in event.input_shapes if 5000 in shape}
    assert (64, 5000) in shapes
    assert max(min(shape) for shape in shapes if len(shape) == 2) == 64


class EntropyBonus(Loss):
    uses_entropy = True

    def __call__(self, logprobs, advantage):
        _new, _old, _reference = logprobs
        return -logprobs.entropy


@pytest.mark.parametrize("options", [{}, {"fast_path": False}, {"lora": None}])
def test_entropy_has_its_gradient_and_follows_the_mask(tiny_model, options):
    policy = make_policy(tiny_model(), **options)
    samples = [[replace(Sample.of(c), mask=[t % 2 == 0 for t in range(len(c.tokens))]) for c in COMPLETIONS]]
    actual = loss_and_gradient(policy, [Term(samples, EntropyBonus(), per="token")], TEMPERATURE)
    every = torch.cat([logits(policy.model, c.prompt_tokens, c.tokens)[::2] for c in COMPLETIONS])
    assert_equal(policy, actual, -torch.distributions.Categorical(logits=every).entropy().mean())


def test_logprobs_unpack_as_three_and_have_the_others_by_name():
    new, old, reference = logprobs = LogProbs(1, 2, 3, entropy=4)
    assert (new, old, reference, logprobs.entropy, logprobs.teacher) == (1, 2, 3, 4, None)


def test_a_demonstration_that_leaves_no_room_teaches_nothing():
    plan = SDPO(prompt="{solution}{prompt}").plan(GROUPS, ScriptedActor([], context_length=12))
    assert plan.metrics["sdpo/taught"] == 0


@pytest.mark.parametrize("objective", [SDPO(), SDPO(top_k=0, alpha=1), Distillation("any/model", top_k=4)])
def test_each_passes_the_check(objective):
    assert check_objective(objective) is None


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: SDPO(top_k=0), "alpha must be 1"),
        (lambda: SDPO(teacher="policy", rate=0.5), "Only the teacher 'average' has a rate"),
        (lambda: Distillation("policy"), "nothing to teach"),
        (lambda: Term([[]], DistillationLoss()), "needs a Term with a teacher"),
    ],
)
def test_a_setting_with_no_effect_is_refused(build, cause):
    with pytest.raises(MelrlError, match=cause):
        build()
