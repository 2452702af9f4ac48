"""A checkpoint of all weights: a folder in which `torch.distributed.checkpoint` holds them and the optimiser's state.

Beside those, one file holds Lightning's checkpoint in outline: each of these tensors is there as its shape alone.
"""

import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from melrl.errors import MelrlError, require
from melrl.policy.sharding import bit_sums
from melrl.ranks import Ranks
from melrl.runs import layout
from melrl.training.checkpoints import files

TRAINED = "trainable."  # the start of the trained weights' keys in the module's state_dict
AVERAGES = "averages"  # of the weights, for teachers
OUTLINE, INDEX = "meta.pt", ".metadata"
_INDEX_TYPES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    *("_MEM_FORMAT_ENCODING", "_StorageInfo", "_get_layout", "Size", "PosixPath"),
}


def is_checkpoint(folder: Path) -> bool:
    return folder.suffix == layout.CHECKPOINT_SUFFIX or (folder / OUTLINE).is_file()


def write(path: Path, checkpoint: Mapping[str, Any], ranks: Ranks) -> None:
    """Every rank calls this if the weights are sharded, and otherwise only the first."""
    tensors: dict[str, Tensor] = {}

    def take(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outline = {**checkpoint, **_with_each_tensor(checkpoint, take)}
    outline["shards"] = {"sums": _sums(tensors)}
    ranks = ranks if _any_sharded(tensors) else Ranks()
    with _assembling(path, outline, ranks) as partial, _alone():
        try:
            dcp.save(tensors, checkpoint_id=partial, no_dist=ranks.count == 1)
        except dcp.CheckpointException as error:
            raise MelrlError(
                f"Cannot write to {path.parent}: {_cause(error)}. What was saved before is whole."
            ) from error


def copy(path: Path, outline: Mapping[str, Any]) -> None:
    stored = {**outline, "shards": {"sums": outline["shards"]["sums"]}}
    with _assembling(path, stored, Ranks()) as partial:
        shutil.copytree(outline["shards"]["folder"], partial)


@contextmanager
def _assembling(path: Path, outline: Mapping[str, Any], ranks: Ranks) -> Iterator[Path]:
    """Yield a folder for the shards, which gets its outline, and then its name, only when all ranks have written."""
    partial = layout.partial_of(path)

    @layout.naming_the_disk(path.parent)
    def finish() -> None:
        files.write(partial / OUTLINE, outline)
        layout.replace_folder(partial, path)

    ranks.from_first(lambda: layout.remove(partial))
    try:
        yield partial
        ranks.from_first(finish)
    finally:
        if ranks.rank == 0:
            layout.remove(partial)


def read_outline(path: Path) -> dict[str, Any]:
    require((path / OUTLINE).is_file(), files.damaged(path))
    outline = files.read(path / OUTLINE)
    require(isinstance(outline, dict) and "shards" in outline, f"{path} is not a melrl checkpoint.")
    return {**outline, "shards": {**outline["shards"], "folder": str(path.resolve())}}


@torch.no_grad()
def read_weights(shards: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Fill these in. Each rank reads only its own part, however many ranks wrote them."""
    exact = {n: w.detach() if w.dtype == torch.float32 else torch.empty(w.shape) for n, w in weights.items()}
    _read(shards, {TRAINED + name: tensor for name, tensor in exact.items()})
    for name, weight in weights.items():
        weight.copy_(exact[name])


def fill_in(checkpoint: dict[str, Any], weights: Mapping[str, Tensor], optimizers: bool) -> None:
    """Turn an outline into what Lightning loads. `weights` are read already, and their state is sharded as they are."""
    alike = {weight.shape: weight for weight in weights.values()}
    unread: dict[str, Tensor] = {}

    def real(name: str, outline: Tensor) -> Tensor:
        if name.startswith(TRAINED):
            return weights[name.removeprefix(TRAINED)].detach()
        like = alike.get(outline.shape)
        unread[name] = (
            torch.empty_like(outline, device="cpu") if like is None else torch.empty_like(like, dtype=outline.dtype)
        )
        return unread[name]

    if not optimizers:
        checkpoint.pop("optimizer_states", None)
        checkpoint.pop(AVERAGES, None)
    checkpoint |= _with_each_tensor(checkpoint, real)
    shards = checkpoint.pop("shards")
    if unread:
        _read(shards, unread)


def _read(shards: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    folder = Path(shards["folder"])
    require(folder.is_dir(), f"Every rank reads {folder}, and this one cannot see it. Use a shared file system.")
    try:
        with (folder / INDEX).open("rb") as index:
            _IndexUnpickler(index).load()
        with _alone():
            dcp.load(tensors, checkpoint_id=folder, no_dist=not _any_sharded(tensors))
    except (dcp.CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
        raise MelrlError(f"{files.damaged(folder)} ({_cause(error)})") from error
    require(_sums(tensors).items() <= shards["sums"].items(), files.damaged(folder))


class _IndexUnpickler(pickle.Unpickler):
    """torch unpickles the index with no restriction, so one that would run code is refused first."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.partition(".")[0] in ("torch", "pathlib") and name in _INDEX_TYPES:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index names {module}.{name}")


def _with_each_tensor(checkpoint: Mapping[str, Any], change: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    """New entries, with the weights, their averages and the optimisers' tensors changed. The old ones are live."""

    def of_weight(name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        return {k: change(f"{name}.{k}", v) if isinstance(v, Tensor) and v.ndim else v for k, v in state.items()}

    weights = checkpoint["state_dict"].items()
    entries: dict[str, Any] = {"state_dict": {k: change(k, v) if k.startswith(TRAINED) else v for k, v in weights}}
    if "optimizer_states" in checkpoint:
        entries["optimizer_states"] = [
            {**each, "state": {i: of_weight(f"optimizer_{number}.{i}", state) for i, state in each["state"].items()}}
            for number, each in enumerate(checkpoint["optimizer_states"])
        ]
    averages = checkpoint.get(AVERAGES, {}).items()
    return entries | {AVERAGES: {rate: of_weight(f"average_{rate}", each) for rate, each in averages}}


def _sums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """torch reads a shard without checking it."""
    device = max((tensor.device for tensor in tensors.values()), key=lambda each: each.type != "cpu")
    return dict(zip(tensors, bit_sums(tensors.values(), device), strict=True))


def _any_sharded(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors.values())


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return " ".join(str(error).split())


@contextmanager
def _alone() -> Iterator[None]:
    """torch warns of a single process even when it is asked for one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
