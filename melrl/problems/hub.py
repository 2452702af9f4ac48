"""Reading through the `datasets` library: Hugging Face ids, copies of their folders, and `Dataset` objects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from melrl.errors import MelrlError
from melrl.problems.columns import Rows

REACH_SECONDS = 5
BATCH_ROWS = 2048


def dataset_rows(dataset: Any) -> Rows:
    from melrl.problems.files.arrow import arrow_rows

    return arrow_rows(dataset.with_format("arrow").iter(BATCH_ROWS))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def has_card(folder: Path) -> bool:
    """Whether the folder's README says which files make up each split, as in a clone of a hub dataset."""
    card = folder / "README.md"
    return card.is_file() and re.match(rb"\s*---(?s:.*?)\nconfigs:", card.read_bytes()) is not None


def card_files(folder: Path, config: str | None) -> tuple[dict[str, list[Path]], bool]:
    """The files of each split as the card lists them, and whether it has other configurations too."""
    import datasets
    import yaml

    try:
        with _offline(True):
            builder = datasets.load_dataset_builder(str(folder.resolve()), config)
    except (OSError, ValueError, TypeError, yaml.YAMLError, datasets.exceptions.DatasetsError) as error:
        raise MelrlError(f"Cannot load {folder}: {error}\nName one of its files instead.") from error
    files = {str(split): list(map(Path, paths)) for split, paths in builder.config.data_files.items()}
    return files, len(builder.builder_configs) > 1


def load_splits(path: str, config: str | None, advice: str) -> dict[str, Any]:
    """The splits of a hub id or a folder. Where the hub is out of reach, a copy in the cache still serves."""
    import datasets

    folder = Path(path)
    if is_saved_dataset(folder):
        try:
            saved = datasets.load_from_disk(path)
        except (OSError, ValueError, KeyError) as error:
            raise MelrlError(f"{path} is not a whole saved dataset; copy it again. ({error})") from error
        return dict(saved) if isinstance(saved, dict) else {"train": saved}
    obstacle = None if folder.is_dir() else _obstacle(path)
    try:
        with _offline(folder.is_dir() or obstacle is not None):
            splits = dict(datasets.load_dataset(path, config))
            first = next(iter(splits.values()))
            if first.info.builder_name == "csv":  # again as text, now that the columns are known: 007 is not 7
                text = datasets.Features({name: datasets.Value("string") for name in first.column_names})
                splits = dict(datasets.load_dataset(path, config, features=text, na_filter=False))
            return splits
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if obstacle:
            raise MelrlError(f"Cannot download {path}: {obstacle}, and no copy is cached. {advice}") from error
        cause = f" ({error.__cause__})" if isinstance(error, datasets.exceptions.DatasetGenerationError) else ""
        raise MelrlError(f"Cannot load {path}: {error}{cause}\n{advice}") from error


def _obstacle(hub_id: str) -> str | None:
    """Why the hub cannot be used, if so. One short request finds out; `datasets` would retry for minutes."""
    import datasets
    from huggingface_hub import constants, get_session

    if datasets.config.HF_HUB_OFFLINE:
        return "offline mode is on (HF_HUB_OFFLINE or HF_DATASETS_OFFLINE)"
    try:
        status = get_session().head(f"{constants.ENDPOINT}/api/datasets/{hub_id}", timeout=REACH_SECONDS).status_code
    except Exception as error:  # the HTTP library, and so the type, differs between releases of huggingface_hub
        return f"{constants.ENDPOINT} is out of reach ({error})"
    return f"{constants.ENDPOINT} answers with status {status}" if status >= 500 else None


@contextmanager
def _offline(offline: bool) -> Iterator[None]:
    import datasets
    from huggingface_hub import constants

    before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if offline:
        datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
