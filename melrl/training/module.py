"""The LightningModule: a policy, an objective, and the update between them."""

import gc
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import Callback, LightningModule

from melrl.engine.agreement import check_rollouts
from melrl.engine.micro_batch import LOGPROB_GAP
from melrl.engine.monitor import Monitor
from melrl.engine.ranks import Ranks
from melrl.engine.settings import Optimization
from melrl.engine.step import Counters, StepResult, step_result
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.errors import require
from melrl.objectives import MEL, Objective
from melrl.objectives.base import make_plan, teachers_of, with_parts
from melrl.policy.kinds import load_policy
from melrl.policy.kinds.full import FrozenPolicy
from melrl.policy.policy import Policy, PolicySettings
from melrl.policy.settings import Compute, Dtype, Lora, Quantization, check_combination, check_sampler
from melrl.policy.sharding import local
from melrl.problems.problem_set import digest
from melrl.prompt_format import PromptFormat
from melrl.records import Group
from melrl.sampling import VLLM
from melrl.sampling.base import Sampler, Site
from melrl.sampling.builtin import LocalSampler
from melrl.training import checkpoints, flags, optimization
from melrl.training.callbacks.sampler import SamplerStop
from melrl.training.callbacks.signals import Signals
from melrl.training.callbacks.stalled import StallWarning
from melrl.training.callbacks.validation import Validation
from melrl.training.checkpoints import shards
from melrl.training.data import Attempts, Benchmarks, RolloutDataModule, Rollouts
from melrl.training.describe import arguments_of, describe, global_seed, run_config, uses_reference
from melrl.training.logs import exactly
from melrl.training.objective_state import ObjectiveState
from melrl.training.rebuild import rebuild
from melrl.training.strategy import mesh_of

logger = logging.getLogger("melrl")


class Start(NamedTuple):
    config: dict[str, Any]
    policy: Mapping[str, Any] | None = None  # of the checkpoint that Lightning will load, after `setup`
    run_folder: Callable[[], Path | None] = lambda: None


class PolicyModule(LightningModule):
    def __init__(
        self,
        name: str,
        objective: Objective | None = None,
        adapter: str | None = None,
        quantization: Quantization | None = None,
        dtype: Dtype = "auto",
        lora: Lora | None = Lora(),
        optimizer: Optimization = Optimization(),
        compute: Compute = Compute(),
        sampler: VLLM | Sampler | None = None,
    ) -> None:
        """The model, and how it learns.

        Args:
            name: A causal language model's hub name or folder.
            objective: MEL (the default), GRPO, another shipped objective, or your own, as my_file.MyObjective.
            adapter: A PEFT LoRA adapter to start from. It keeps its own shape, and is also the reference.
            quantization: Load the base through bitsandbytes.
            dtype: The float type of the products; trained weights are fp32. auto is bfloat16 where the hardware has it.
            lora: The shape of a new adapter. Null trains all weights.
            optimizer: The update.
            compute: Memory budgets.
            sampler: VLLM, to generate on a vLLM server. By default, the built-in sampler.
        """
        super().__init__()
        objective = objective or MEL()
        require(isinstance(objective, Objective), f"objective must be an instance, such as GRPO(), not {objective!r}.")
        require(isinstance(sampler, Sampler | None), f"sampler must be an instance, such as VLLM(), not {sampler!r}.")
        check_combination(lora, adapter, quantization, sharded=False)
        self.automatic_optimization = False
        self.name = os.path.expanduser(name)
        self.objective = objective
        self.adapter = None if adapter is None else os.path.expanduser(adapter)
        self.quantization = quantization
        self.base_dtype = dtype  # Lightning owns `dtype`
        self.lora = lora
        self.optimizer = optimizer
        self.compute = compute
        self.sampler = sampler
        self.active_sampler: Sampler = LocalSampler()  # `sampler` or the built-in one, during a Trainer's call
        self.seed, self.ranks, self.monitor = 0, Ranks(), Monitor()
        self.counters, self.last_step = Counters(), StepResult({}, {})
        self._policy: Policy | None = None
        self._teachers: Teachers | None = None
        self._state_keeper: ObjectiveState | None = None
        self._loaded: Mapping[str, Any] | None = None  # the policy that `load_from_checkpoint` read
        self.loaded_from: str | None = None
        self._loaded_fingerprint = ""
        self._next_start: Start | None = None
        self._site: Site | None = None  # None until a Trainer has the module
        self._mesh: Any = None
        self._fitting = True

    @property
    def policy(self) -> Policy:
        assert self._policy is not None, "The policy is loaded when a Trainer starts."
        return self._policy

    @property
    def hparams_initial(self) -> Any:
        """What Lightning logs of a subclass's `save_hyperparameters`: plain values, with no secrets."""
        return describe(dict(super().hparams_initial))

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the weights that settings name, apart from the base's."""
        found = {f"model.objective.teachers.{name}": each for name, each in self._teacher_fingerprints.items()}
        found |= {"model.adapter": self.policy.adapter_fingerprint, "model.loaded_from": self._loaded_fingerprint}
        return {key: each for key, each in found.items() if each}

    @property
    def _teacher_fingerprints(self) -> dict[str, str]:
        return self._teachers.fingerprints if self._teachers else {}

    @property
    def _objective_state(self) -> ObjectiveState:
        if self._state_keeper is None or self._state_keeper.objective is not self.objective:
            self._state_keeper = ObjectiveState(self.objective)
        return self._state_keeper

    # One step

    def training_step(self, batch: Rollouts, batch_idx: int = 0) -> dict[str, Any]:
        actor, sampler, rate = batch.actor, self.active_sampler, self.trainer.optimizers[0].param_groups[0]["lr"]
        backward = partial(optimization.backward, self)

        def check_gap(gap: float) -> None:
            """An objective may learn from older samples on purpose, so the step's own rollouts decide."""
            if gap > sampler.largest_gap:
                check_rollouts(actor, [each for group in batch.groups for each in group.completions])

        update = Update(
            self.policy,
            actor.temperature,
            self.ranks,
            self.monitor,
            backward,
            sampler.ratio_cap,
            self._teachers,
            check_gap,
        )
        with self._objective_state.one_step():
            with actor.phase("plan"):
                groups, plan = make_plan(self.objective, batch.groups, actor)
            with actor.phase("sync"):
                sampler.pause()
            with actor.phase("update"):
                # The update measures this on whatever it learns from, which may be none of the rollouts.
                gap = actor.logprob_gap(batch.groups[0].completions[:2]) if sampler.remote else None
                check_gap(gap or 0.0)
                metrics = update.run(plan.terms, len(groups), self.optimizer, partial(optimization.step, self))
        if metrics[LOGPROB_GAP] is None:
            metrics[LOGPROB_GAP] = gap

        self.counters = replace(
            self.counters,
            step=actor.step,
            generated_tokens=self.counters.generated_tokens + actor.generated_tokens,
            trained_tokens=self.counters.trained_tokens + update.trained_tokens,
        )
        times = self.monitor.take_times()
        metrics |= {**times, "time/step": sum(times.values()), "train/groups": len(groups), "train/learning_rate": rate}
        metrics |= self._data.mixture.metrics(batch.groups)
        result = step_result(batch.groups, plan, metrics | self.counters.metrics())
        # Lightning repeats a name's last value at a step that does not log it, so such a name is logged as undefined.
        self.last_step = result._replace(metrics={**dict.fromkeys(self.last_step.metrics), **result.metrics})
        values = exactly(self.last_step.metrics, self.device)
        self.log("train/reward", values.pop("train/reward"), prog_bar=True)
        self.log_dict(values)
        optimization.step_schedulers(self)
        return {"loss": values["train/loss"]}

    def validation_step(self, batch: Benchmarks, batch_idx: int = 0) -> dict[str, Attempts]:
        """Each benchmark's graded groups, which the Validation callback scores."""
        # What sampling caches is used again in training, where a tensor from inference mode is an error.
        with torch.inference_mode(False), torch.no_grad():
            return self._data.attempt(batch.problems)

    def predict_step(self, batch: Rollouts, batch_idx: int = 0) -> list[Group]:
        return batch.groups

    def configure_optimizers(self) -> Any:
        settings = self.optimizer
        optimizer = torch.optim.AdamW(
            self.parameters(),
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=self.lora is None or None,  # the default on a GPU makes a temporary copy of all that it steps
        )
        schedule = optimization.Schedule(optimizer, settings, self.trainer.max_steps, self.counters.step)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    # Starting and ending

    def configure_callbacks(self) -> list[Callback]:
        """Lightning's first hook, which comes before it connects the ranks."""
        flags.check_trainer(self.trainer)
        self.monitor = Monitor()
        signals = [] if any(isinstance(each, Signals) for each in flags.callbacks_of(self.trainer)) else [Signals()]
        return [optimization.Schedulers(), Validation(), StallWarning(), SamplerStop(), *signals]

    def prepare(self, start: Start, afresh: bool) -> None:
        """For a Trainer that knows more of its next call than Lightning tells `setup`."""
        self._next_start = start
        if afresh:
            self._policy, self._teachers, self.counters = None, None, Counters()
            self._objective_state.reset()

    def setup(self, stage: str) -> None:
        """A module goes on from the weights that it has, unless a checkpoint then replaces them."""
        trainer = self.trainer
        require(
            any(isinstance(callback, Validation) for callback in flags.callbacks_of(trainer)),
            f"{type(self).__name__}.configure_callbacks must also return those of super().configure_callbacks().",
        )
        start, self._next_start = self._next_start or Start(run_config(self, self._data, global_seed())), None
        self.seed, self.last_step = start.config["seed_everything"], StepResult({}, {})
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self._prompt, self._root_device = self._data.prompt, trainer.strategy.root_device
        self._new_tokens = max(self._data.max_new_tokens, self._data.validation_tokens)
        self._mesh, self._fitting = mesh_of(trainer.strategy), stage == "fit"
        if stage == "fit" and not 0 < trainer.global_step == self.counters.step:
            self.counters = Counters()
        for part in with_parts(self._objective_state.objective) if self._fitting else ():
            require(
                self._data.group_size >= part.min_group_size,
                f"data.group_size must be at least {part.min_group_size}, the min_group_size of {type(part).__name__}, "
                "which compares a problem's attempts.",
            )
        checkpoints.install_io(trainer, self.ranks)
        self.active_sampler = self.sampler or LocalSampler()
        check_sampler(self.quantization, self.active_sampler.remote)
        self.ranks.gather(partial(self.active_sampler.check, self.lora is None))
        if self.active_sampler.remote and self.compute.kv_cache_gb:
            logger.warning("model.compute.kv_cache_gb is the built-in sampler's, and is unused.")
        gpus = trainer.device_ids if self._root_device.type == "cuda" else []
        self._site = Site(self.ranks, trainer.node_rank, gpus, start.run_folder, self.monitor.tick, self._still_needed)
        if self._fitting:
            trainer.optimizers = []  # an earlier fit's would hold their memory until the new ones are built
        self._load_policy(start.policy or self._current_state())
        # Not save_hyperparameters, which would log objects and deep-copy the problems.
        for each in trainer.loggers if trainer.enable_autolog_hparams else ():
            each.log_hyperparams(start.config)

    def configure_model(self) -> None:
        """ShardedStrategy wants this hook. `setup` has sharded the model already, while it was being loaded."""

    def teardown(self, stage: str) -> None:
        """Lightning has moved the trained weights to the CPU, away from the rest of the model."""
        self.to(self.policy.device)

    def _current_state(self) -> Mapping[str, Any] | None:
        if isinstance(self._policy, FrozenPolicy):  # its own weights are rounded
            return self._frozen_from
        return self._loaded if self._policy is None else self._policy.state()

    def _still_needed(self, policy: Policy) -> int:
        """Adam's two moments, DDP's buckets, and a reference of all weights, which is loaded at its first use."""
        copies = 2.0 + (self.ranks.count > 1 and not policy.sharded)
        if policy.trains_all_weights and uses_reference(self.objective):
            copies += policy.dtype.itemsize / 4
        return int(self._fitting * copies * sum(local(weight).nbytes for weight in policy.parameters.values()))

    def _load_policy(self, state: Mapping[str, Any] | None) -> None:
        settings = PolicySettings(
            self.name,
            self.adapter,
            self.quantization,
            self.base_dtype,
            self.lora,
            self.compute,
            self._prompt,
            self._new_tokens,
        )
        # Weights that are only scored need no fp32 copy, as long as their files can give them to a later fit.
        trains = self._fitting or bool(state and state.get("weights") and "read" not in state)
        if (
            self._policy is not None
            and state
            and self._policy.can_restore(settings, self._root_device, state, self._mesh)
            and not (trains and isinstance(self._policy, FrozenPolicy))
        ):
            self._policy.restore(state)
        else:
            logger.info("Loading %s", self.name)
            self.active_sampler.stop()
            if "trainable" in dict(self.named_children()):  # so that two models never share the peak
                del self.trainable
                self._policy = self._teachers = None
                gc.collect()
            self._policy = load_policy(settings, self._root_device, self.seed, state, self._mesh, trains)
            # Lightning sees only what is trained, so it never casts, copies, broadcasts or saves a frozen weight.
            self.trainable: torch.nn.Module = _module_of(self._policy.parameters)
        self._frozen_from = state if isinstance(self._policy, FrozenPolicy) else None
        self._teachers = self._teachers or Teachers(self._policy)
        if self._site is not None and self._fitting:  # before a sampler takes the memory that is left
            self._teachers.prepare(teachers_of(self.objective))
        if self._site is not None and not self.active_sampler.started:
            with self.monitor.phase("starting the sampler"):
                self.active_sampler.start(self._policy, self._site)
            self.monitor.take_times()  # they belong to no step
            self._data.drop_too_long(self._policy)

    @property
    def _data(self) -> RolloutDataModule:
        data = getattr(self.trainer, "datamodule", None)
        require(isinstance(data, RolloutDataModule), "A PolicyModule needs datamodule=RolloutDataModule(...).")
        return data  # type: ignore[return-value]

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = self._data
        checkpoint.pop(data.CHECKPOINT_HYPER_PARAMS_KEY, None)  # objects, which weights_only=True would refuse
        checkpoint |= checkpoints.own_entries(self.policy.describe(), self.counters)
        checkpoint["seed"] = self.seed
        checkpoint["objective"] = self._objective_state.saved()
        checkpoint[shards.AVERAGES] = self._teachers.averages if self._teachers else {}
        checkpoint["teachers"] = self._teacher_fingerprints
        checkpoint["hyper_parameters"] = arguments_of(self)
        checkpoint["prompt"] = describe(data.trained_format)
        checkpoint["max_new_tokens"] = data.validation_tokens

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._load_policy(checkpoints.policy_state(checkpoint))
        trains = self._site is not None and self._fitting
        if "shards" in checkpoint:
            shards.fill_in(checkpoint, self.policy.parameters, optimizers=trains)
        if trains and self._teachers is not None:
            self._teachers.restore(checkpoint.pop(shards.AVERAGES, {}), checkpoint.get("teachers", {}))
        self._objective_state.load(checkpoint.get("objective"), trains)
        self.counters = Counters(**checkpoint["counters"])
        if self._site is not None and (seed := checkpoint.get("seed", self.seed)) != self.seed:
            logger.warning("The checkpoint was trained with seed_everything(%d), and the seed is %d.", seed, self.seed)
        checkpoint.pop("loops", None)  # they follow from the step: see `internals.place_loops`

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **arguments: Any
    ) -> Self:
        """The module that saved this checkpoint, on the device `map_location`. `arguments` replace the saved ones.

        It imports nothing: a class of your own must be imported first.
        """
        path = Path(checkpoint_path).expanduser()
        checkpoint = checkpoints.read_checkpoint(path)
        options = {name: arguments.pop(name) for name in ("strict", "weights_only") if name in arguments}
        module = rebuild(cls, checkpoint["hyper_parameters"], arguments)
        module._prompt, module._new_tokens = PromptFormat(**checkpoint["prompt"]), checkpoint["max_new_tokens"]
        if isinstance(map_location, Mapping):
            map_location = next(iter(map_location.values()))
        module._root_device = torch.device(map_location or ("cuda:0" if torch.cuda.is_available() else "cpu"))
        stored = checkpoints.policy_state(checkpoint) if "shards" in checkpoint else None  # too large to keep a copy of
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=options.get("strict") is not False)
        module.policy.refresh()
        module._loaded, module.loaded_from = stored or module.policy.state(), str(path.resolve())
        module._loaded_fingerprint = digest(str(module.policy.checksum()))
        return module


def _module_of(parameters: Mapping[str, torch.nn.Parameter]) -> torch.nn.Module:
    """Holds these very parameters, under their dotted names."""
    root = torch.nn.Module()
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, torch.nn.Module())
            holder = holder.get_submodule(part)
        holder.register_parameter(leaf, parameter)
    return root
