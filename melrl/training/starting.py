"""Starting from another run's last weights. They are exported into that run, so any engine can load them."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from melrl.policy.loading import fingerprint
from melrl.policy.policy import lora_of
from melrl.policy.settings import Lora, Quantization
from melrl.problems.problem_set import digest
from melrl.runs import Run, layout
from melrl.training.checkpoints import policy_state
from melrl.training.handover import export, saved_checkpoint

logger = logging.getLogger("melrl")


class RunToStartFrom(NamedTuple):
    """`name`, `adapter` and `quantization` are the module's settings that give those weights, once exported."""

    run: Path
    step: int
    base: str
    lora: Lora | None
    name: str
    adapter: str | None = None
    quantization: Quantization | None = None

    @classmethod
    def at(cls, name: str, lora: Lora | None) -> "RunToStartFrom | None":
        """None if `name` is no run. An adapter goes on as it is, or is merged if `lora` asks for another shape."""
        run = Path(name).expanduser().absolute()
        if not layout.is_run(run):
            return None
        checkpoint = saved_checkpoint(Run(run), "last")
        state, step = policy_state(checkpoint), checkpoint["counters"]["step"]
        # In the name, so that the export of a step that was trained again is never taken for the new one's.
        content = checkpoint["shards"]["sums"] if "shards" in checkpoint else fingerprint(state["weights"].items())
        folder = layout.step_file(run / layout.EXPORTS, step, f"-{digest(json.dumps(content))[:8]}")
        if (own := lora_of(state)) is not None and lora in (own, Lora()):
            return cls(
                run, step, state["name"], own, state["name"], f"{folder}-adapter", state["shape"]["quantization"]
            )
        return cls(run, step, state["name"], lora, str(folder))

    def export(self) -> None:
        folder = Path(self.adapter or self.name)
        if folder.is_dir():
            return
        with layout.naming_the_disk(folder.parent):
            folder.parent.mkdir(exist_ok=True)
            with FileLock(folder.parent / layout.LOCK):  # every rank comes here, and so may other runs
                if not folder.is_dir():
                    logger.info("Exporting step %d of %s, to start from", self.step, self.run)
                    layout.remove(partial := layout.partial_of(folder))
                    export(self.run, partial, merge=self.adapter is None, step=self.step)
                    partial.rename(folder)
