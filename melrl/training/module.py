"""The LightningModule: a policy, an objective, and the update between them."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule

from melrl.engine.overlap import Ahead
from melrl.engine.rollouts import Attempts, RolloutEngine
from melrl.engine.settings import Optimization
from melrl.engine.step import Counters, step_result
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.errors import require
from melrl.objectives import MEL, Objective
from melrl.objectives.base import make_plan, teachers_of, with_parts
from melrl.policy.policy import Policy
from melrl.policy.published import load_prompter
from melrl.policy.settings import Compute, Dtype, Lora, PolicySettings, Quantization, check_combination, check_sampler
from melrl.policy.sharding import local
from melrl.problems.problem_set import digest
from melrl.prompt_format import PromptFormat
from melrl.records import Group
from melrl.sampling import VLLM
from melrl.sampling.base import Sampler, SamplerContext
from melrl.sampling.builtin import LocalSampler
from melrl.training import checkpoints, flags, optimization
from melrl.training.callbacks.resuming import Resuming
from melrl.training.callbacks.sampler import SamplerStop
from melrl.training.callbacks.signals import Signals
from melrl.training.callbacks.validation import Validation
from melrl.training.callbacks.warning import Warnings
from melrl.training.checkpoints import shards
from melrl.training.data import Benchmarks, RolloutDataModule, Rollouts
from melrl.training.describe import arguments_of, describe, global_seed, run_config
from melrl.training.loader import Origin, PolicyLoader, State, Target, as_module
from melrl.training.logs import as_float64_tensors
from melrl.training.processes import EndWithParent, ranks_of
from melrl.training.rebuild import rebuild
from melrl.training.starting import RunToStartFrom
from melrl.training.strategy import mesh_of
from melrl.training.tracked_state import TrackedState
from melrl.training.typed import Trainer

logger = logging.getLogger("melrl")


class RunStart(NamedTuple):
    """What `melrl.Trainer` knows of its next call, and Lightning does not tell `setup`."""

    config: dict[str, Any]
    policy: State | None = None  # of the checkpoint that Lightning will load, after `setup`
    run_folder: Callable[[], Path | None] = lambda: None


class PolicyModule(LightningModule):
    trainer: Trainer  # type: ignore[override]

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
            name: A causal language model's hub name or folder. Or a run folder, to start from its last weights.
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
        self.start_run = RunToStartFrom.at(name, lora)
        if self.start_run is not None:
            require(adapter is None, f"{name} is a run, whose weights model.adapter would replace. Give only one.")
            name, adapter, quantization = (
                self.start_run.name,
                self.start_run.adapter,
                quantization or self.start_run.quantization,
            )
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
        self.counters = Counters()
        self.engine = RolloutEngine(LocalSampler())  # a new one for each call of a Trainer
        self.loader = PolicyLoader()
        self._tracked_objective: TrackedState | None = None
        self._next_start: RunStart | None = None
        self._logged_names: list[str] = []
        self._curricula: dict[str, Any] | None = None  # their state after the last whole step, if there was one

    @property
    def policy(self) -> Policy:
        assert self.loader.policy is not None, "The policy is loaded when a Trainer starts."
        return self.loader.policy

    @property
    def teachers(self) -> Teachers:
        assert self.loader.teachers is not None, "The teachers are loaded with the policy."
        return self.loader.teachers

    @property
    def hparams_initial(self) -> Any:
        """What Lightning logs of a subclass's `save_hyperparameters`: plain values, with no secrets."""
        return describe(dict(super().hparams_initial))

    @property
    def _objective_state(self) -> TrackedState:
        """That of `self.objective`, which a user may replace between two runs."""
        if self._tracked_objective is None or self._tracked_objective.owner is not self.objective:
            self._tracked_objective = TrackedState(self.objective)
        return self._tracked_objective

    @property
    def _gpus(self) -> list[int]:
        return self.trainer.device_ids if self.trainer.strategy.root_device.type == "cuda" else []

    # One step

    def training_step(self, batch: Rollouts, batch_idx: int = 0) -> dict[str, Any]:
        """Plan, update the policy, and log. `RolloutDataModule.on_after_batch_transfer` has sampled the batch."""
        actor, learning_rate = batch.actor, self.trainer.optimizers[0].param_groups[0]["lr"]
        data, overlap = self.trainer.datamodule, self.engine.sampler.overlap
        update = Update.from_rollouts(batch.groups, actor, self.teachers, partial(optimization.backward, self))
        update.wait = self.engine.collect
        with self._objective_state.one_step():
            with actor.phase("plan"):
                groups, plan = make_plan(self.objective, batch.groups, actor)
                of_sources = data.mixture.metrics(batch.groups)
                data.mixture.observe(actor.rollouts)
                curricula = data.mixture.saved()  # before the next draw, which a resume makes again
                if overlap:
                    data.submit(actor.step + 1)
            self.engine.pause()
            with actor.phase("update"):
                metrics = update.run(plan.terms, len(groups), self.optimizer, partial(optimization.step, self))
        self.counters = self.counters.after_step(actor.generated_tokens, update.trained_tokens)
        self._curricula = curricula

        times = self.engine.monitor.take_times()
        metrics |= {**times, "time/step": sum(times.values())}
        metrics |= {"train/groups": len(groups), "train/learning_rate": learning_rate}
        metrics |= of_sources | ({"train/policy_lag": actor.lag} if overlap else {})
        metrics |= self.counters.metrics()
        batch.result = step_result(batch.groups, actor.rollouts, groups, plan, metrics, self._logged_names)
        self._logged_names = list(batch.result.metrics)
        values = as_float64_tensors(batch.result.metrics, self.device)
        headline = "train/reward" if "train/reward" in values else "train/loss"
        self.log(headline, values[headline], prog_bar=True)
        self.log_dict({name: value for name, value in values.items() if name != headline})
        optimization.step_schedulers(self)
        return {"loss": values["train/loss"]}

    def validation_step(self, batch: Benchmarks, batch_idx: int = 0) -> dict[str, Attempts]:
        """Each benchmark's graded groups, which the Validation callback scores."""
        # What sampling caches is used again in training, where a tensor from inference mode is an error.
        with torch.inference_mode(False), torch.no_grad():
            return self.trainer.datamodule.attempt(batch, self.counters.step)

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

    def prepare(self, start: RunStart, afresh: bool) -> None:
        """Hear from `melrl.Trainer` of its next call. `afresh` drops what an earlier one trained."""
        self._next_start = start
        if afresh:
            self.loader.forget()
            self.counters = Counters()
            self._objective_state.reset()

    def export_start(self) -> None:
        """If `name` was a run, write out its weights, to which `name` or `adapter` now points."""
        if self.start_run is not None:
            self.start_run.export()

    def configure_callbacks(self) -> list[Callback]:
        """Bring the callbacks that any Trainer needs. They use the engine in their `setup`, which precedes ours."""
        flags.check_trainer(self.trainer)
        require(
            isinstance(self.trainer.datamodule, RolloutDataModule),
            "A PolicyModule needs datamodule=RolloutDataModule(...).",
        )
        self.trainer.datamodule.needs_rollouts = self.objective.needs_rollouts or self.trainer.predicting
        ahead, self.engine = self.engine.ahead, RolloutEngine(self.sampler or LocalSampler())
        self.engine.ahead = ahead  # for a Trainer that goes on with its own fit
        present = set(map(type, self.trainer.callbacks))  # melrl.Trainer has these two already, ahead of its recorder
        early = [kind() for kind in (Signals, optimization.Schedulers) if kind not in present]
        return [*early, EndWithParent(), Resuming(), Validation(), Warnings(), SamplerStop()]

    def setup(self, stage: str) -> None:
        """Load the policy and start sampling. A module goes on from its weights, unless a checkpoint replaces them."""
        trainer, engine, data = self.trainer, self.engine, self.trainer.datamodule
        start, self._next_start = self._next_start or RunStart(run_config(self, data, global_seed())), None
        engine.seed, engine.ranks = start.config["seed_everything"], ranks_of(trainer)
        self.run_folder, self._logged_names = start.run_folder, []
        self._check_settings(stage)
        checkpoints.install_io(trainer, engine.ranks)
        if stage == "fit":
            trainer.optimizers = []  # an earlier fit's would hold their memory until the new ones are built
            if not 0 < trainer.global_step == self.counters.step:  # unless this Trainer goes on with its own fit
                self.counters, self._curricula, engine.ahead = Counters(), None, None
        settings = self._policy_settings(data.prompt, max(data.max_new_tokens, data.validation_tokens))
        strategy = trainer.strategy
        self.loader.target = Target(settings, strategy.root_device, stage, mesh_of(strategy), engine.seed)
        self.export_start()
        state = start.policy or self.loader.current_state()
        data.check_formats(load_prompter(self.name, self.adapter, data.prompt, state and state.get("tokenizer", {})))
        self._load_policy(state)
        self._start_sampling()
        # Not save_hyperparameters, which would log objects and deep-copy the problems.
        for each in trainer.loggers if trainer.enable_autolog_hparams else ():
            each.log_hyperparams(start.config)

    def configure_model(self) -> None:
        """Do nothing. ShardedStrategy wants this hook, but `setup` has sharded the model while loading it."""

    def teardown(self, stage: str) -> None:
        """Move the trained weights back to the policy's device, since Lightning leaves them on the CPU."""
        self.to(self.policy.device)

    def _check_settings(self, stage: str) -> None:
        """Refuse what can be refused before the model is loaded."""
        require(
            any(isinstance(callback, Validation) for callback in self.trainer.callbacks),
            f"{type(self).__name__}.configure_callbacks must also return those of super().configure_callbacks().",
        )
        for part in with_parts(cast(Objective, self._objective_state.owner)) if stage == "fit" else ():
            require(
                self.trainer.datamodule.group_size >= part.min_group_size,
                f"data.group_size must be at least {part.min_group_size}, the min_group_size of {type(part).__name__}, "
                "which compares a problem's attempts.",
            )
            for each in self.trainer.datamodule.training_sets:
                part.check(each.problems)
        sampler = self.engine.sampler
        check_sampler(self.quantization, sampler.remote)
        self.engine.ranks.gather(partial(sampler.check, self.lora is None, self._gpus))
        unused = sampler.overlap and stage == "fit" and not self.objective.needs_rollouts
        require(not unused, "model.sampler.overlap has no effect, since the objective samples nothing.")
        if sampler.remote and self.compute.kv_cache_gb:
            logger.warning("model.compute.kv_cache_gb is the built-in sampler's, and is unused.")

    def _policy_settings(self, prompt: PromptFormat, new_tokens: int) -> PolicySettings:
        model = (self.name, self.adapter, self.quantization, self.base_dtype, self.lora, self.compute)
        return PolicySettings(*model, prompt, new_tokens)

    def _load_policy(self, state: State | None) -> None:
        if self.loader.restore(state):
            return
        self.engine.stop()
        replaces_one = hasattr(self, "trainable")
        self.trainable = torch.nn.Module()
        # Lightning sees only what is trained, so it never casts, copies, broadcasts or saves a frozen weight.
        self.trainable = as_module(self.loader.load(state, replaces_one).parameters)

    def _start_sampling(self) -> None:
        trainer, engine = self.trainer, self.engine
        if self.loader.target.stage == "fit":  # before a sampler takes the memory that is left
            self.teachers.prepare(teachers_of(self.objective))
        reserved = self._bytes_to_come() if self.loader.target.stage == "fit" else 0
        context = SamplerContext(
            engine.ranks, trainer.node_rank, self._gpus, self.run_folder, engine.monitor.tick, reserved
        )
        engine.start(self.policy, context)
        self._connect_data()

    def _connect_data(self) -> None:
        self.trainer.datamodule.connect(self.engine)
        self.trainer.datamodule.mixture.load(self._curricula)

    def _bytes_to_come(self) -> int:
        """Bytes that training will still allocate: optimiser state, gradient buckets and the reference."""
        policy = self.policy
        copies = 2.0 + (self.engine.ranks.count > 1 and not policy.sharded)
        if policy.trains_all_weights and self.objective.needs_reference():
            copies += policy.dtype.itemsize / 4
        return int(copies * sum(local(weight).nbytes for weight in policy.parameters.values()))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = self.trainer.datamodule
        checkpoint.pop(data.CHECKPOINT_HYPER_PARAMS_KEY, None)  # objects, which weights_only=True would refuse
        checkpoint |= checkpoints.own_entries(self.policy.describe(), self.counters)
        checkpoint["seed"] = self.engine.seed
        checkpoint["objective"] = self._objective_state.saved()
        checkpoint["curricula"] = self._curricula
        checkpoint["ahead"] = self.engine.ahead and self.engine.ahead.to_bytes()
        checkpoint[shards.AVERAGES] = self.teachers.averages
        checkpoint["teachers"] = self.teachers.fingerprints
        checkpoint["hyper_parameters"] = arguments_of(self)
        checkpoint["prompt"] = describe(data.trained_format)
        checkpoint["only_questions"] = data.only_questions
        checkpoint["max_new_tokens"] = data.validation_tokens

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stage, seed = self.loader.target.stage, self.engine.seed
        self._load_policy(checkpoints.policy_state(checkpoint))
        self._curricula = checkpoint.get("curricula", {})
        ahead = checkpoint.get("ahead") if stage == "fit" else None
        self.engine.ahead = Ahead.from_bytes(ahead) if ahead else None
        if stage is not None:
            read_again = self.trainer.datamodule.read_as(checkpoint.get("only_questions", True), stage)
            if self.engine.policy is None:  # the checkpoint needed another policy than `setup`'s
                self._start_sampling()
            elif read_again:
                self._connect_data()
            else:
                self.trainer.datamodule.mixture.load(self._curricula)
        if "shards" in checkpoint:
            shards.fill_in(checkpoint, self.policy.parameters, optimizers=stage == "fit")
        if stage == "fit":
            self.teachers.restore(checkpoint.pop(shards.AVERAGES, {}), checkpoint.get("teachers", {}))
        self._objective_state.load(checkpoint.get("objective"), trains=stage == "fit")
        self.counters = Counters(**checkpoint["counters"])
        if stage is not None and (saved := checkpoint.get("seed", seed)) != seed:
            logger.warning("The checkpoint was trained with seed_everything(%d), and the seed is %d.", saved, seed)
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
        if isinstance(map_location, Mapping):
            map_location = next(iter(map_location.values()))
        device = torch.device(map_location or ("cuda:0" if torch.cuda.is_available() else "cpu"))
        settings = module._policy_settings(PromptFormat(**checkpoint["prompt"]), checkpoint["max_new_tokens"])
        module.loader.target = Target(settings, device)
        on_disk = checkpoints.policy_state(checkpoint) if "shards" in checkpoint else None  # too large to keep a copy
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=options.get("strict") is not False)
        policy = module.policy
        policy.refresh()
        module.loader.origin = Origin(on_disk or policy.state(), str(path.resolve()), digest(str(policy.checksum())))
        return module
