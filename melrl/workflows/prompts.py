"""The prompts that a config's model will get, from its tokenizer alone."""

from collections.abc import Iterator, Sequence
from functools import partial

from melrl.config.cli import parse, to_arguments
from melrl.errors import require
from melrl.policy.published import load_prompter
from melrl.problems import ProblemSet, Source
from melrl.training.sources import TaskSet


def prompts_of(configs: Sequence[str], source: Source | None) -> Iterator[tuple[ProblemSet, Iterator[tuple[str, int]]]]:
    """The problems of each source of the configs, or of `source`, with each prompt's text and number of tokens."""
    parsed = parse("plan", to_arguments(configs, None, None))
    data, model = parsed.datamodule, parsed.model
    data.needs_rollouts = model.objective.needs_rollouts
    model.export_start()
    own = [*((each, "train") for each in data.training_sources), *((each, "test") for each in data.validation)]
    require(bool(own or source), "The config has no data.train or data.validation. Give a SOURCE.")
    prompter = load_prompter(model.name, model.adapter, data.prompt, None)
    for each, split in [(source, "train")] if source else own:
        task_set = data.load_for_training(each) if split == "train" else TaskSet.load(each, split, data.shared)
        task_set.check_format(prompter)
        prompts = map(partial(task_set.task.encode, prompter), task_set.problems)
        yield task_set.problems, ((prompter.decode(tokens), len(tokens)) for tokens in prompts)
