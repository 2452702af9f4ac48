"""What a run keeps of its rollouts."""

import pytest

from melrl.objectives import GRPO, standardized
from tests.support import ONE_STEP


class Swapping(GRPO):
    """Samples two more batches, and trains on the wrong rollouts of the last."""

    def select(self, groups, actor):
        actor.attempt(actor.draw(1))
        return [type(group)(group.problem, tuple(group.wrong)) for group in actor.attempt(actor.draw(2))]


def test_every_rollout_is_kept_with_its_advantage_and_exact_prompt(fit):
    run = fit(**ONE_STEP, data__prompt__system="b")
    rows = run.records("rollouts")
    assert len(rows) == 18 and not rows["dropped"].any() and rows["advantage"].abs().sum() > 0
    for _, group in rows.groupby("group"):
        assert list(group["advantage"]) == pytest.approx(standardized(list(group["reward"])))
    assert all(row.prompt.endswith(f"b<turn><unk><unk>{row.question}<turn>a<unk>") for row in rows.itertuples())
    assert run.metrics()["train/selected/right"][1] == run.metrics()["train/right"][1]


@pytest.mark.parametrize("keeps_all", [True, False])
def test_what_select_drops_is_marked_and_what_it_keeps_is_logged_too(fit, keeps_all):
    run = fit(**ONE_STEP | {"model__objective": f"{__name__}.Swapping"}, trainer__save_all_rollouts=keeps_all)
    rows, logged = run.records("rollouts"), run.metrics().loc[1]
    trained = rows[~rows["dropped"]]
    assert len(rows) == (36 if keeps_all else 12) and trained["group"].nunique() == 2 and not trained["correct"].any()
    assert rows["advantage"].isna().equals(rows["dropped"])
    assert logged["train/selected/right"] == 0 < logged["train/right"]
    assert logged["train/dropped"] == pytest.approx(1 - len(trained) / 36)
