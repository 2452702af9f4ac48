"""`melrl study`."""

import argparse

import yaml

from melrl.cli.settings import overrides_in


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="melrl study",
        description="Train methods x seeds from one config, and compare them. The same command resumes a study.",
        epilog="Any --section.key=value of `melrl fit` applies to every run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", action="append", required=True, help="a packaged name or a path; may be repeated")
    add("--out", required=True, help="the folder for the runs and the report")
    add("--methods", nargs="+", default=["GRPO", "MEL"], help="objectives, or overlay configs")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--equal_tokens", action="store_true", help="train the other methods again, with the costliest one's tokens")
    add("--primary", default="pass@1", metavar="[BENCHMARK/]METRIC[:curve]", help="the score that gets the verdict")
    add("--grid", action="append", default=[], type=_axis, metavar="KEY=A,B", help="values to try; may be repeated")
    add("--holdout", type=int, default=0, metavar="N", help="choose each method's setting on N training problems")
    add("--sweep_seeds", nargs="+", type=int, metavar="SEED", help="the seeds for that choice (default: --seeds)")
    add("--jobs", type=int, metavar="N", help="runs side by side (default: 1, or as many as --devices hold)")
    add("--devices", nargs="+", type=int, default=[], metavar="GPU", help="the GPUs to share out (default: all)")
    options, rest = parser.parse_known_args(arguments)
    if len(dict(options.grid)) < len(options.grid):
        parser.error("give each key of the grid once, with all its values")
    overrides, options.grid = overrides_in(rest, parser), dict(options.grid)

    from melrl.workflows.study import study

    print(study(**vars(options), overrides=overrides).text())


def _axis(text: str) -> tuple[str, list[str]]:
    """Split KEY=A,B into its key and values. A comma inside brackets or quotes belongs to its value."""
    key, _, values = text.partition("=")
    listed = f"[{values}]"
    try:
        nodes = getattr(yaml.compose(listed, yaml.SafeLoader), "value", [])
    except (yaml.YAMLError, RecursionError):
        nodes = []
    if not nodes:
        raise argparse.ArgumentTypeError(
            f"write it as KEY=A,B, such as model.optimizer.learning_rate=1e-5,1e-4: {text}"
        )
    return key.strip().removeprefix("--"), [
        node.value if isinstance(node, yaml.ScalarNode) else listed[node.start_mark.index : node.end_mark.index]
        for node in nodes
    ]
