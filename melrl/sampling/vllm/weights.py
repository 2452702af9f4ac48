"""Keeping the servers on the trainer's weights. One rank does this for each server."""

import logging
import platform
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from torch import Tensor

from melrl.errors import MelrlError, require
from melrl.policy.saving import save_gathered, save_weights
from melrl.runs.layout import naming_the_disk
from melrl.sampling.base import SamplerError
from melrl.sampling.vllm import protocol
from melrl.sampling.vllm.client import Call, Refused
from melrl.sampling.vllm.probe import Probe
from melrl.sampling.vllm.protocol import ServerInfo, Version

logger = logging.getLogger("melrl")

PARTS = ("weights", "kv_cache")  # of a sleeping server
Run = Callable[[Sequence[Call]], list[Any]]


class Publisher(ABC):
    def __init__(self, probe: Probe, servers: Sequence[ServerInfo], folder: Path, run: Run, sleeps: bool) -> None:
        self.policy, self.probe, self.servers, self.folder, self.run = probe.policy, probe, servers, folder, run
        self.engines = protocol.engines_of(servers)
        self.asleep = set(PARTS if sleeps else ())  # a killed run may have left them so

    def check_disk(self) -> None:
        """Refuse a folder with no room for one version. On another node, that is a temporary folder by default."""
        size = 4 if not self.policy.trains_all_weights else self.policy.dtype.itemsize
        needed = size * sum(weight.numel() for weight in self.policy.parameters.values())
        shutil.rmtree(self.folder, ignore_errors=True)  # what a killed start left
        place = next(parent for parent in self.folder.parents if parent.exists())
        free = shutil.disk_usage(place).free
        require(
            free >= needed,
            f"The weights for vLLM take {needed / 1e9:.3g} GB, and {place} on {platform.node()} has "
            f"{free / 1e9:.3g} GB free. Set model.sampler.folder to a place with room, such as /dev/shm.",
        )

    def check_servers(self) -> None:
        name = self.policy.settings.name
        for server in self.servers:
            # A folder may hold any model, and there the probe decides. Two hub names are two models.
            same = server.model.lower() == name.lower() or not (_is_hub_name(server.model) and _is_hub_name(name))
            require(same, f"The vLLM server at {server.url} serves {server.model}. It must serve {name}.")
        self.wake()
        self._take_over()
        for engine, scores in zip(self.engines, self._score(Version(new_version(), is_adapter=False)), strict=True):
            self.probe.check_base(engine, scores)

    def publish(self, weights: dict[str, Tensor]) -> Version:
        """Send the weights that the probe has just scored. `weights` are the gathered ones, where all are trained."""
        version = Version(new_version(), is_adapter=not self.policy.trains_all_weights)
        self._send(version.name, weights)
        self.wake()
        self.probe.check_arrival(self.engines, self._score(version))
        return version

    @abstractmethod
    def _take_over(self) -> None:
        """Afterwards, the servers hold the bare base."""

    @abstractmethod
    def _send(self, version: str, weights: dict[str, Tensor]) -> None: ...

    @abstractmethod
    def _withdraw(self, run: Run, patient_run: Run) -> None: ...

    @abstractmethod
    def sleep(self) -> None: ...

    def wake(self, parts: Sequence[str] = PARTS, run: Run | None = None) -> None:
        """Part by part, since a part that is awake already is then left alone."""
        for part in (part for part in parts if part in self.asleep):
            (run or self.run)([Call(f"{server.url}/wake_up?tags={part}", dict) for server in self.servers])
            self.asleep.remove(part)

    def _sleep(self, level: int) -> None:
        self.asleep = set(PARTS)
        self._post(f"/sleep?level={level}")

    def leave(self, run: Run, patient_run: Run) -> None:
        """Leave servers that outlive the run as they were found. `run` gives up soon, in case they hang."""
        try:
            self.wake(run=run)
            self._withdraw(run, patient_run)
        except MelrlError as error:
            logger.warning("The run's weights may still be loaded. %s", error)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _post(self, route: str, **body: Any) -> None:
        self.run([Call(server.url + route, lambda: body) for server in self.servers])

    def _labels(self, run: Run) -> list[str]:
        return run([Call(f"{server.url}/weight_info", None, itemgetter("weight_version")) for server in self.servers])

    def _score(self, version: Version) -> list[Any]:
        tokens = self.probe.tokens
        read, calls = partial(protocol.read_scores, tokens), []
        for server, rank in self.engines:
            body = partial(protocol.scoring_body, version.address(server), tokens)
            calls.append(Call(f"{server.url}/v1/completions", body, read, engine=rank))
        return self.run(calls)

    def _unseen(self, error: SamplerError) -> SamplerError:
        return SamplerError(f"{error}\nThe server must see {self.folder}: set model.sampler.folder.")


class AdapterPublisher(Publisher):
    """Each version is an adapter of its own name, so runs can share a server."""

    def sleep(self) -> None:
        self._sleep(level=1)  # each engine's base waits in host memory

    def _take_over(self) -> None:
        rank = self.policy.adapter_rank
        for server, label in zip(self.servers, self._labels(self.run), strict=True):
            needs = f"The vLLM server at {server.url} needs a --max-lora-rank of {rank} or more."
            require(server.max_rank >= rank, needs)
            Version("", is_adapter=True).require_label(label)

    def _send(self, version: str, weights: dict[str, Tensor]) -> None:
        self.wake()
        self._withdraw(self.run, self.run)
        shutil.rmtree(self.folder, ignore_errors=True)
        path = self.folder / version
        with naming_the_disk(self.folder):
            save_weights(self.policy, path)
        try:  # in place, in case a retry follows an attempt that did load it
            self._post("/v1/load_lora_adapter", lora_name=version, lora_path=str(path), load_inplace=True)
        except Refused as error:
            raise self._unseen(error) from error

    def _withdraw(self, run: Run, patient_run: Run) -> None:
        """Unload every adapter in this run's folder, also one that a killed start of it left."""
        listed = run([Call(f"{server.url}/v1/models", None, itemgetter("data")) for server in self.servers])
        run(
            [
                Call(f"{server.url}/v1/unload_lora_adapter", partial(dict, lora_name=model["id"]))
                for server, models in zip(self.servers, listed, strict=True)
                for model in models
                if Path(model["root"]).parent == self.folder
            ]
        )


class FullPublisher(Publisher):
    """Each version replaces the servers' own weights, which are labelled with it first."""

    _label: str | None = None

    def sleep(self) -> None:
        self._relabel(new_version())  # so that whoever finds them empty loads the base again
        self._sleep(level=2)  # it drops the weights, which the update is about to outdate

    def _relabel(self, version: str) -> None:
        self._label = version
        self._post("/update_weight_version", new_version=version)

    def _take_over(self) -> None:
        """A killed run leaves its weights behind."""
        labels = zip(self.servers, self._labels(self.run), strict=True)
        self._restore([server for server, label in labels if label.startswith(protocol.VERSION_PREFIX)], self.run)

    def _send(self, version: str, weights: dict[str, Tensor]) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with naming_the_disk(self.folder):
            save_gathered(self.policy, weights, self.folder / version)
        self._relabel(version)
        self.wake(["weights"])  # the cache follows, and so leaves room for the loading
        try:
            self.run([_reload(server, str(self.folder / version)) for server in self.servers])
        except SamplerError as error:
            raise self._unseen(error) from error
        shutil.rmtree(self.folder, ignore_errors=True)

    def _withdraw(self, run: Run, patient_run: Run) -> None:
        labels = zip(self.servers, self._labels(run), strict=True)
        self._restore([server for server, label in labels if label == self._label], patient_run)

    @staticmethod
    def _restore(servers: Sequence[ServerInfo], run: Run) -> None:
        run([_reload(server, server.model) for server in servers])
        run([Call(f"{each.url}/update_weight_version", partial(dict, new_version="default")) for each in servers])


def _reload(server: ServerInfo, path: str) -> Call:
    return Call(f"{server.url}/collective_rpc", partial(dict, method="reload_weights", kwargs={"weights_path": path}))


def new_version() -> str:
    """Random, so that no resume or other run on the same server can repeat it."""
    return protocol.VERSION_PREFIX + secrets.token_hex(8)


def _is_hub_name(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith((".", "/")) and not Path(name).exists()
