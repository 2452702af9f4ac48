"""The `melrl` command. A subcommand's module is imported only when it is called."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata

from melrl.credentials import hide
from melrl.errors import MelrlError

COMMANDS = {
    "fit": "train a model with GRPO, MEL or your own objective",
    "validate": "score a base model, an adapter or a checkpoint",
    "plan": "estimate the memory and disk that a run will need",
    "doctor": "check that this machine runs melrl correctly",
    "data": "show how a problem set is read",
    "grade": "grade a file of responses",
    "view": "write pages for reading a run: curves, rollouts, problems and lessons",
    "compare": "compare runs: charts, a table and error bars",
    "study": "run methods x settings x seeds from one config, then compare them",
    "probe": "measure, with no training, whether a model's lessons help it",
    "export": "write a run's model as a PEFT adapter or a plain model",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(
        prog="melrl",
        description="Reinforcement learning of language models on verifiable rewards.",
        epilog="Start with: melrl fit --config quickstart. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("melrl"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    sys.excepthook = lambda *error: sys.stderr.write(hide("".join(traceback.format_exception(*error))))
    try:
        if command in ("fit", "validate"):
            import_module("melrl.config.cli").run_command(command, arguments[1:])
        else:
            import_module(f"melrl.cli.{command}").run(arguments[1:])
        sys.stdout.flush()
    except MelrlError as error:
        print(f"melrl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `melrl data ... | head`; Python would flush the closed pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
