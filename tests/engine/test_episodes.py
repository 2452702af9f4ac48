"""Playing episodes: their tokens, how they end, and what an environment may do wrong."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from melrl import Environment, FunctionReward, MelrlError, Problem, Status, Verdict
from melrl.environments import Guess
from melrl.objectives import GRPO, MEL, SDPO, FreeAnalyst, NLLLoss, Objective, Plan, Sample, Term
from melrl.objectives.base import make_plan
from melrl.policy.fast import decoder
from melrl.testing import ScriptedActor, check_objective
from tests.support import TOY_CHARACTERS, ToyGame, actor_for, literal_logprobs, make_policy

PROBLEMS = [Problem(str(n), "ab " * n, "7") for n in (1, 2, 5)]
SEVEN = Problem("7", "Guess.", "7")


class Says(Environment):
    def __init__(self, *answers):
        self.answers = list(answers)

    def step(self, reply):
        return self.answers.pop(0)


class Endless(Environment):
    def step(self, reply):
        return "b" * (1 + len(reply))


def play(environment, replies="x", count=1, **settings):
    (group,) = ScriptedActor(list(replies), environment=environment, **settings).attempt([SEVEN], count=count)
    return group.completions if count > 1 else group.completions[0]


def episodes(actor, problems=PROBLEMS):
    return [completion for group in actor.attempt(problems) for completion in group.completions]


@pytest.fixture(scope="module")
def policy(tiny_model):
    return make_policy(tiny_model(characters=TOY_CHARACTERS))


@pytest.mark.parametrize(
    ("architecture", "compute"), [("llama", {}), ("llama", {"kv_cache_gb": 1e-4}), ("gpt2", {"fast_path": False})]
)
def test_the_trainer_scores_every_turn_as_the_sampler_did(tiny_model, architecture, compute):
    policy = make_policy(tiny_model(architecture, characters=TOY_CHARACTERS), **compute)
    actor = actor_for(policy, environment=Endless, max_turns=4, tokens=30)
    played = episodes(actor)
    assert max(each.turns for each in played) == 4
    for each, scored in zip(played, actor.logprobs(played), strict=True):
        mask, sampled = torch.tensor(each.mask), torch.tensor(each.logprobs)
        literal = literal_logprobs(policy.model, each.prompt_tokens, each.tokens).cpu()
        assert torch.allclose(literal[mask], sampled[mask], atol=1e-4) and torch.allclose(scored, sampled, atol=1e-4)
    assert actor.generated_tokens == sum(sum(each.mask) for each in played) < sum(len(each.tokens) for each in played)


def test_a_later_turn_reads_only_what_was_added(policy, monkeypatch):
    read, prefill = [], decoder.prefill

    def counting(stack, block, prompts, budget):
        read.append(max(len(each.tokens) - each.start for each in prompts))
        return prefill(stack, block, prompts, budget)

    monkeypatch.setattr(decoder, "prefill", counting)
    episodes(actor_for(policy, environment=partial(Says, *"bbbb"), max_turns=4, tokens=60))
    assert len(read) == 4 and max(read[1:]) == len(["<turn>", "<turn>", *"u:b", "<turn>", *"a:"])


def test_episodes_depend_neither_on_the_batch_nor_on_who_answers_first(policy):
    class Dawdling(ToyGame):
        async def step(self, reply):
            await asyncio.sleep(random.random() / 200)
            return super().step(reply)

    plain, dawdling = (episodes(actor_for(policy, environment=kind, max_turns=3)) for kind in (ToyGame, Dawdling))
    alone = episodes(actor_for(policy, environment=ToyGame, max_turns=3), PROBLEMS[:1])
    assert plain == dawdling and [each.tokens for each in alone] == [each.tokens for each in plain[:4]]


def test_each_turn_has_random_numbers_of_its_own_and_the_first_those_of_a_single_reply(policy):
    single = episodes(actor_for(policy, tokens=60))
    played = episodes(actor_for(policy, environment=Endless, max_turns=2, tokens=60))
    assert [each.text for each in single] == [each.messages[0]["content"] for each in played]
    assert sum(each.messages[0] == each.messages[-1] for each in played) < 3


def test_an_episode_has_its_messages_mask_and_feedback():
    won = play(Guess, ["3", "9", "7"])
    assert [(each["role"][0], each["content"]) for each in won.messages] == list(
        zip("auaua", ["3", "Too low.", "9", "Too high.", "7"], strict=True)
    )
    assert (won.status, won.reward, won.text, won.length, won.turns) == (Status.RIGHT, 1, "7", 6, 3)
    assert (
        "".join(chr(token) for token, own in zip(won.tokens, won.mask, strict=True) if not own) == "Too low.Too high."
    )
    lost = play(Guess, "3", max_turns=2)
    assert (lost.status, lost.finished, lost.turns, lost.feedback) == (Status.WRONG, True, 2, "Too low.")
    assert lost.transcript == "Assistant: 3\nUser: Too low.\nAssistant: 3\nFeedback: Too low."


def test_a_single_reply_keeps_its_mask_and_messages_in_step_when_it_is_changed():
    (reply,) = ScriptedActor(["abc"]).complete(["?"])
    shorter = replace(reply, tokens=reply.tokens[:2], text="ab")
    assert reply.mask == (True,) * 4 and shorter.mask == (True, True) and shorter.messages[0]["content"] == "ab"


def test_the_reward_grades_the_last_reply_after_none_or_the_last_turn():
    reward = FunctionReward(lambda problem, text: text == "b")
    assert play(partial(Says, "On.", None), "ab", reward=reward).correct
    assert play(Endless, "ab", reward=reward, max_turns=2).correct
    assert not play(partial(Says, Verdict(Status.WRONG, 0)), "b", reward=reward).correct
    with pytest.raises(MelrlError, match=r"Says\.step returned None"):
        play(partial(Says, None))


def test_a_cut_off_reply_or_a_full_context_leaves_the_episode_unfinished():
    cut = play(Guess, ["3", "7 " * 9], max_new_tokens=4)
    assert (cut.finished, cut.status, cut.turns) == (False, Status.NO_ANSWER, 2)
    for context in range(10, 32):
        full = play(Guess, ["333"], max_new_tokens=4, context_length=context)
        assert not full.finished and full.mask[-1] and len(full.prompt_tokens + full.tokens) <= context
    assert not play(partial(Says, "x" * 10**7), context_length=1000).finished


def test_an_episode_gains_nothing_by_not_finishing():
    penalty = partial(Says, Verdict(Status.WRONG, -1.0))
    assert [each.reward for each in play(penalty, ["a", "a" * 9], count=2, max_new_tokens=4)] == [-1, -1]


def test_a_guess_made_while_thinking_does_not_count():
    assert play(Guess, ["<think>7</think>"], max_turns=1).feedback == "Reply with a number."


class Opens(Guess):
    def reset(self, problem):
        super().reset(problem)
        return "Find it."


def test_an_opening_replaces_the_question_also_inside_an_objectives_prompt():
    actor = ScriptedActor(["7"], environment=Opens)
    hinted = f"Hint. {actor.prompt(SEVEN)} Go."
    for prompt in (None, [hinted], [actor.encode(hinted, SEVEN)], ["Hint."]):
        assert actor.attempt([SEVEN], prompts=prompt, count=1)[0].completions[0].opening == "Find it."
    assert actor.prompts == ["Find it.", "Hint. Find it. Go.", "Hint. Find it. Go.", "Hint.\n\nFind it."]
    with pytest.raises(MelrlError, match="not tokens"):
        actor.attempt([SEVEN], prompts=[(1, 2)])


def test_mel_reads_both_transcripts_and_replays_a_fresh_episode():
    first = iter(["3", "3", "7", "3"])
    actor = ScriptedActor(lambda prompt: next(first, "7"), environment=Opens, group_size=2, max_turns=2)
    _, plan = make_plan(MEL(analyst=FreeAnalyst()), actor.attempt([SEVEN]), actor)
    analysis, replay = actor.prompts[-2:]
    assert "User: Find it.\nAssistant: 3\nUser: Too low.\nAssistant: 3\nFeedback: Too low." in analysis
    assert "User: Too low.\nAssistant: 7" in analysis and replay.endswith("Find it.") and plan.metrics["mel/kept"] == 1


def test_sdpos_teacher_can_read_feedback_where_no_attempt_is_right():
    actor = ScriptedActor(["3"], environment=Guess, group_size=2, max_turns=1)
    groups = actor.attempt([SEVEN])
    assert SDPO().plan(groups, actor).metrics["sdpo/taught"] == 0
    (samples,) = SDPO(feedback=True).plan(groups, actor).terms[0].samples
    assert ["Too low." in actor.decode(each.teacher_prompt) for each in samples] == [True, True]


class Forgetful(Objective):
    def plan(self, groups, actor):
        return Plan([Term([[Sample(c.prompt_tokens, c.tokens) for c in g.completions] for g in groups], NLLLoss())])


def test_the_check_plays_a_users_problems_and_finds_a_forgotten_mask():
    rows = [{"question": "Guess.", "answer": secret} for secret in range(4)]
    check_objective(GRPO(), rows, environment=Guess)
    check_objective(Forgetful(), rows)
    with pytest.raises(MelrlError, match="would train on the environment's text"):
        check_objective(Forgetful(), rows, environment=Guess, replies=["1", "none"])


def recording(fault, is_async):
    """An environment whose second episode runs `fault` in its step, and the list of what happens to each."""
    events = []

    class Faulty(Environment):
        def reset(self, problem):
            events.append("reset")
            self.faulty = len(events) == 2

        def step(self, reply):
            return fault() if self.faulty else "On."

        def close(self):
            events.append("close")

    class AsyncFaulty(Faulty):
        async def step(self, reply):
            result = super().step(reply)
            return await result if asyncio.iscoroutine(result) else result

        async def close(self):
            await asyncio.sleep(0)
            super().close()

    return AsyncFaulty if is_async else Faulty, events


def stubborn():
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("fault", "is_async", "named"),
    [
        (lambda: 1 / 0, False, r"Faulty\.step raised ZeroDivisionError \(.*test_episodes.py, line"),
        (lambda: 1 / 0, True, r"Faulty\.step raised ZeroDivisionError"),
        (lambda: exit(0), False, "raised SystemExit"),
        (lambda: 0.5, False, "returned 0.5"),
        (lambda: [{"role": "assistant", "content": "7"}], False, "other than assistant"),
        (lambda: Verdict(Status.RIGHT, float("nan")), False, "finite"),
        (stubborn, False, "gave no answer for 0.3 s"),
        (lambda: asyncio.sleep(60), True, "gave no answer for 0.3 s"),
    ],
)
def test_a_failure_stops_the_run_with_its_cause_and_every_environment_is_closed(fault, is_async, named):
    environment, events = recording(fault, is_async)
    actor = ScriptedActor("x", environment=environment)
    actor.step_timeout = 0.3
    with pytest.raises(MelrlError, match=named):
        actor.attempt([SEVEN])
    assert events == ["reset"] * 4 + ["close"] * 4


def test_the_time_limit_holds_outside_the_main_thread():
    release = threading.Event()
    actor = ScriptedActor("x", environment=recording(release.wait, False)[0])
    actor.step_timeout = 0.2
    with ThreadPoolExecutor() as pool, pytest.raises(MelrlError, match="gave no answer"):
        try:
            pool.submit(actor.attempt, [SEVEN]).result(60)
        finally:
            release.set()


def test_a_failing_close_is_reported_after_the_others_have_run():
    closed = []

    class Leaky(Guess):
        def close(self):
            closed.append(self)
            raise OSError("busy")

    with pytest.raises(MelrlError, match=r"Leaky\.close raised OSError"):
        play(Leaky, "7", count=3)
    assert len(set(closed)) == 3


@pytest.mark.parametrize(("limit", "most"), [(64, 4), (2, 2)])
def test_async_steps_wait_together_up_to_the_limit_and_plain_ones_run_in_the_main_thread(limit, most):
    busy, seen, threads = set(), [], set()

    class Waiting(Environment):
        def reset(self, problem):
            threads.add(threading.current_thread())

        async def step(self, reply):
            busy.add(self)
            await asyncio.sleep(0.02)
            seen.append(len(busy))
            busy.remove(self)
            return Verdict(Status.WRONG, 0.0)

    actor = ScriptedActor("x", environment=Waiting)
    actor.step_concurrency = limit
    actor.attempt([SEVEN])
    assert max(seen) == most and threads == {threading.main_thread()}
