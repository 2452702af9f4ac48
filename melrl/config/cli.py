"""`fit` and `validate` from configs and overrides, through LightningCLI."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger

from melrl.config import values
from melrl.config.arguments import SECTIONS, Arguments, Flag
from melrl.config.merging import ApplyOverrides
from melrl.config.packaged import packaged_configs
from melrl.config.parser import Parser
from melrl.credentials import holds_hidden
from melrl.errors import MelrlError, require
from melrl.report.scores import flatten
from melrl.runs import Run
from melrl.runs.layout import is_run
from melrl.training import logs
from melrl.training.checkpoints import find_checkpoint
from melrl.training.describe import describe
from melrl.training.rebuild import MissingSecret, create, instantiate
from melrl.training.trainer import Trainer

Configs = str | Path | Sequence[str | Path]

_DESCRIPTIONS = {
    "fit": "Train a model. Later configs and flags override earlier ones.",
    "validate": "Score a base model, an adapter (--model.adapter) or a checkpoint (--ckpt_path) on data.validation.",
    "probe": "Measure whether a model's lessons help it.",
    "plan": "Estimate a run's memory and disk.",
}

# Named, so that a flag such as --model.objective.base.clip has a class to apply to.
_DEFAULT_CLASSES = {
    "model.objective": "{class_path: melrl.MEL, init_args: {base: GRPO, analyst: FreeAnalyst, validator: Replay}}",
    "data.reward": "melrl.MathReward",
}


def fit(config: Configs = (), overrides: Mapping[str, Any] | None = None, ckpt_path: str | Path | None = None) -> Run:
    """What `melrl fit` does.

    Args:
        config: A packaged config's name or a path, or several, of which later ones override earlier ones.
        overrides: Values by dotted key, such as `{"trainer.max_steps": 20, "model.objective": "GRPO"}`.
        ckpt_path: "last" to resume, or a checkpoint to branch off from.
    """
    return run_command("fit", to_arguments(config, overrides, ckpt_path))


def validate(
    config: Configs = (), overrides: Mapping[str, Any] | None = None, ckpt_path: str | Path | None = None
) -> Run:
    """What `melrl validate` does. The arguments are `fit`'s, and `ckpt_path` may also be "best"."""
    return run_command("validate", to_arguments(config, overrides, ckpt_path))


def to_arguments(config: Configs, overrides: Mapping[str, Any] | None, ckpt_path: str | Path | None) -> list[str]:
    arguments = [f"--config={each}" for each in ([config] if isinstance(config, str | Path) else config)]
    for key, value in {**(overrides or {}), **({"ckpt_path": ckpt_path} if ckpt_path else {})}.items():
        arguments.append(f"--{key}={as_typed(value)}")
    return arguments


def as_typed(value: Any) -> str:
    """A value as it would be typed on the command line."""
    plain = value if isinstance(value, str) else describe(value, reveal=True)
    return plain if isinstance(plain, str) else json.dumps(plain)


def run_command(command: str, arguments: Sequence[str]) -> Run:
    cli = parse(command, arguments)
    run = getattr(cli.trainer, command)(cli.model, cli.datamodule, ckpt_path=cli.config.ckpt_path)
    for logger in cli.trainer.loggers:
        if isinstance(logger, WandbLogger):  # or the next run of this process would write into this one
            logger.experiment.finish()
    return run


def parse(command: str, arguments: Sequence[str]) -> "CommandLine":
    """Builds the trainer, the module and the DataModule, and loads nothing."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that my_file.MyObjective is found, but shadows no installed package
    with logs.quiet_libraries():
        return CommandLine(command, arguments)


class CommandLine(LightningCLI):
    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        self._command, self._arguments = command, Arguments(arguments)
        self._classes = self._arguments.classes()
        self.run_folder = next(filter(is_run, (file.parent for file in reversed(self._arguments.files))), None)
        super().__init__(
            self._classes["model"],
            self._classes["data"],
            seed_everything_default=0,
            trainer_class=Trainer,
            save_config_callback=None,
            parser_kwargs={
                "prog": f"melrl {command}",
                "usage": f"melrl {command} --config NAME_OR_PATH [--config OVERLAY] [--section.key=value ...]",
                "description": f"{_DESCRIPTIONS[command]} --model=my_file.MyModule and --data=my_file.MyData choose "
                f"a subclass. Packaged configs: {', '.join(packaged_configs())}.",
            },
            args=list(arguments),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = Parser(**kwargs, parser_mode=values.MODE)
        self._apply_overrides = parser.add_argument(
            "-c", "--config", action=ApplyOverrides, help="A packaged config's name, or a path."
        )
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="last: resume the run folder, or start it if it has no checkpoint yet. Also best, or a path.",
        )
        for section, kind in self._classes.items():
            if kind is not SECTIONS[section]:  # for --print_config
                parser.add_argument(f"--{section}.class_path", default=describe(kind), help="The chosen subclass.")
            parser.add_class_arguments(kind, section, fail_untyped=False)
        parser.add_class_arguments(Trainer, "trainer", skip={"seed"})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        given = parser.get_defaults()  # a subclass may have a default of its own, or no such argument
        defaults = [Flag(f"--{key}", spec) for key, spec in _DEFAULT_CLASSES.items() if given.get(key, ...) is None]
        self._apply_overrides.defaults, self._apply_overrides.overrides = defaults, self._arguments.overrides
        self.config = config = parser.parse_args(["--config=all", *self._arguments.print_config])
        require(0 <= config.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")
        require(config.get("model.objective", ...) is not None, "model.objective cannot be null.")
        for section in self._classes:
            config.pop(f"{section}.class_path", None)
        # A checkpoint is looked for in the run folder where the config now lies.
        folder = self.run_folder
        if folder is None or config.ckpt_path is None:
            return
        if self._command in ("validate", "probe") and config.ckpt_path in ("last", "best"):
            config.ckpt_path = str(find_checkpoint(folder, config.ckpt_path))
        elif config.trainer.default_root_dir is None:
            config.trainer.default_root_dir = str(folder)

    def instantiate_classes(self) -> None:
        seed = int(self.config.seed_everything)

        def build(kind: type, *args: Any, **kwargs: Any) -> Any:
            if kind is Trainer and self._command == "plan":  # its devices need not be here
                return SimpleNamespace(**kwargs)
            try:
                return create(kind, *args, **kwargs, **({"seed": seed} if kind is Trainer else {}))
            except MissingSecret as error:
                raise MelrlError(f"{error} {_how_to_give_secrets(self.config.as_dict())}") from error
            except Exception as error:
                if not kind.__module__.startswith("lightning."):  # a user's own class needs its traceback
                    raise
                raise MelrlError(f"Cannot create {kind.__name__}: {' '.join(str(error).split())}") from error

        built = instantiate(self.parser, self.config, build)
        self.model, self.datamodule, self.trainer = built.model, built.data, built.trainer


def _how_to_give_secrets(config: Mapping[str, Any]) -> str:
    """Advice that names a flag for each hidden secret, or a config for one in a list, which no flag reaches."""
    lacking = {key: value for key, value in flatten(config).items() if holds_hidden(value)}
    flags = [
        f"a --config that sets {key}" if isinstance(value, list) else f"--{key}=..." for key, value in lacking.items()
    ]
    return f"Add {' and '.join(flags)}, or set the environment variable that the class reads."
