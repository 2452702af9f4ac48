"""The sampler that hands generation to vLLM."""

import hashlib
import logging
import os
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from melrl.errors import MelrlError, require, require_at_least
from melrl.policy.policy import Policy
from melrl.policy.saving import gather_weights
from melrl.records import Completion, Tokens
from melrl.runs import layout
from melrl.sampling.base import (
    Generate,
    Player,
    Request,
    Sampler,
    SamplerContext,
    SamplerError,
    Sampling,
    Tick,
    rounding_gap,
)
from melrl.sampling.vllm import protocol, server
from melrl.sampling.vllm.client import Call, Client, Refused, Send
from melrl.sampling.vllm.parallel import Engines
from melrl.sampling.vllm.probe import Probe
from melrl.sampling.vllm.protocol import Engine, ServerInfo
from melrl.sampling.vllm.weights import AdapterPublisher, FullPublisher

logger = logging.getLogger("melrl")

LEAVING_SECONDS = 10


class VLLM(Sampler):
    remote = True

    def __init__(
        self,
        url: list[str] | str | None = None,
        command: str = "vllm",
        devices: list[int] | None = None,
        arguments: list[str] | str = "",
        sleep: bool | None = None,
        ratio_cap: float | None = 2.0,
        concurrency: int = 512,
        timeout: float = 1200.0,
        folder: str | None = None,
        overlap: bool = False,
    ) -> None:
        """Samples on a vLLM server that it starts for the run, or on servers that are running.

        Args:
            url: One or several running servers. Without it, one is started on each machine.
            command: The `vllm` program to start, which may be in another environment.
            devices: The GPUs of the server that is started. By default, the trainer's.
            arguments: Further arguments of `vllm serve`, such as "--tensor-parallel-size 2".
            sleep: Free the server's GPU memory for each update. By default, if it is started on a GPU of the trainer.
            ratio_cap: Weight each token by its ratio of trainer to sampler, truncated here. Null turns that off.
            concurrency: The most requests that one rank has in flight.
            timeout: Seconds to wait for the server to start, or for its next answer.
            folder: Where weights are written for the servers to read. By default, in the run folder.
            overlap: Sample the next step during the update, from weights that are then one step old.
        """
        self.url, self.command, self.devices, self.arguments = url, str(command), devices, arguments
        self.sleep, self.ratio_cap, self.concurrency, self.timeout = sleep, ratio_cap, concurrency, timeout
        self.folder, self.overlap = folder, overlap
        uncorrected = overlap and ratio_cap is None
        require(not uncorrected, "model.sampler.overlap needs a ratio_cap, which corrects for the older weights.")
        require(ratio_cap is None or ratio_cap >= 1, f"model.sampler.ratio_cap must be at least 1, not {ratio_cap}.")
        require(timeout > 0, f"model.sampler.timeout must be positive, not {timeout}.")
        require_at_least("model.sampler.concurrency", concurrency, 1)
        require(devices is None or min(devices, default=-1) >= 0, "model.sampler.devices lists GPUs, as in [6,7].")
        self._urls, self._arguments = _urls(url), _words(arguments)
        server.check_arguments(self._arguments)
        self.sleeps_beside(())
        self._closing = ExitStack()
        self._server: server.Server | None = None
        self._log: Path | None = None

    def engines_on(self, gpus: int) -> Engines:
        return Engines.on(gpus, self._arguments)

    def sleeps_beside(self, gpus: Sequence[int]) -> bool:
        """Whether the server sleeps during the updates of a trainer on these GPUs, which rules out `overlap`."""
        shared = not self._urls and not set(gpus).isdisjoint(self.devices or gpus)
        sleeps = shared if self.sleep is None else self.sleep
        require(
            not (sleeps and self.overlap),
            "model.sampler.overlap needs a server that does not sleep. Give it GPUs of its own, with "
            "model.sampler.devices or url, and leave model.sampler.sleep out.",
        )
        return sleeps

    @property
    def largest_gap(self) -> float:
        return max(rounding_gap(self.policy, each.dtype) for each in self._servers)

    def check(self, all_weights: bool = False, gpus: Sequence[int] = ()) -> None:
        self._all_weights, self._sleeps = all_weights, self.sleeps_beside(gpus)
        self._client = Client(os.environ.get(server.API_KEY), self.concurrency, self.timeout)
        if not self._urls:
            self._program = server.find_program(self.command)
            return
        if (self.command, self.devices, self._arguments) != ("vllm", None, []):
            logger.warning("With model.sampler.url no server is started: command, devices and arguments are unused.")
        self._servers = [self._describe(url, self._sleeps) for url in self._urls]

    def start(self, policy: Policy, context: SamplerContext) -> None:
        super().start(policy, context)
        nodes = context.ranks.gather(lambda: 0 if self._urls else context.node)
        self._peers = [rank for rank, node in enumerate(nodes) if node == nodes[context.ranks.rank]]
        self._leader, self._emptied = self._peers[0], False  # the first of the ranks that use the same servers
        # Now, since it may load the base for a moment, and a server would leave no room.
        self._probe = Probe(policy, policy.context_length)
        if not self._urls:
            gpus = context.gpus if self.devices is None else self.devices
            shared = not set(gpus).isdisjoint(context.gpus)
            context.ranks.gather(torch.cuda.empty_cache)
            self._servers, socket, self._log = self._from_leader(lambda: self._launch(gpus, shared))
            self._client = replace(self._client, socket=socket)
        self.context_length = min(policy.context_length, *(each.context_length for each in self._servers))
        if self.context_length < policy.context_length:
            logger.warning("vLLM's --max-model-len or its memory limits the context to %d tokens", self.context_length)
            if len(self._probe.tokens) >= self.context_length:
                self._probe = Probe(policy, self.context_length)
        self._from_leader(self._take_servers)

    def sync(self, changed: bool = True) -> None:
        ranks, weights, changed = self._context.ranks, {}, changed or self._emptied
        if changed:
            self._probe.score()
            if self.policy.trains_all_weights:
                weights = gather_weights(self.policy, keep=ranks.rank == self._leader)
        if self._sleeps:  # every rank first gives back what it has used
            ranks.gather(torch.cuda.empty_cache)
        if changed:
            self._served_name = self._from_leader(lambda: self._publisher.publish(weights))
        elif self._sleeps:
            self._from_leader(lambda: self._publisher.wake())
        self._emptied = False

    def sample(self, requests: Sequence[Request], sampling: Sampling, tick: Tick) -> list[Completion]:
        return self.play([partial(_one_reply, request) for request in requests], sampling, tick)

    def play(self, players: Sequence[Player], sampling: Sampling, tick: Tick) -> list[Completion]:
        """Each episode goes on as soon as its own reply is there."""
        require(
            not 0 < sampling.temperature < protocol.LOWEST_TEMPERATURE,
            f"vLLM takes no temperature below {protocol.LOWEST_TEMPERATURE}, and {sampling.temperature} was asked for.",
        )
        prompter, engines = self.policy.prompter, protocol.engines_of(self._servers)
        # The ranks take the engines in turn, a prompt each.
        turns = count(self._peers.index(self._context.ranks.rank), len(self._peers))
        engine_of: dict[Tokens, Engine] = defaultdict(lambda: engines[next(turns) % len(engines)])

        async def play(player: Player, send: Send) -> Completion:
            engine = None

            async def generate(request: Request) -> Completion:
                nonlocal engine
                # All turns of the episodes with one prompt go to one engine, which has their start in its cache.
                chosen, rank = engine = engine or engine_of[request.prompt]
                own = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, request.room))
                body = partial(protocol.completion_body, self._served_name, chosen, request, own, prompter)
                read = partial(protocol.read_completion, self._served_name, request, own, prompter)
                return await send(Call(f"{chosen.url}/v1/completions", body, read, protocol.Generated, rank))

            return await player(generate)

        with self._with_the_log():
            return self._client.serve([partial(play, player) for player in players], partial(self._watch, tick))

    def pause(self) -> None:
        if self._sleeps:
            self._emptied = self.policy.trains_all_weights
            self._from_leader(lambda: self._publisher.sleep())

    def stop(self) -> None:
        self._closing.close()
        self._server = self._log = None
        for holder in ("_publisher", "_probe"):  # of the policy
            vars(self).pop(holder, None)
        super().stop()

    def _from_leader(self, work: Callable[[], Any]) -> Any:
        def as_leader() -> Any:
            with self._with_the_log():
                return work() if self._context.ranks.rank == self._leader else None

        return self._context.ranks.gather(as_leader)[self._leader]

    def _launch(self, gpus: Sequence[int], shared: bool) -> tuple[list[ServerInfo], str, Path]:
        sleep_mode = self._sleeps and bool(gpus)  # a server on a CPU refuses the mode, and sleeps without it
        share = server.free_share(self.policy.device, self._context.bytes_reserved) if shared else None
        arguments = server.serve_arguments(self.policy, len(gpus), sleep_mode, share, self._arguments)
        if gpus and (lack := server.lack_of_processors(self.engines_on(len(gpus)))):
            logger.warning("%s", lack)
        self._log = log = (self._context.run_folder() or Path(tempfile.mkdtemp(prefix="melrl-"))) / layout.SERVER_LOG
        logger.info("Starting vLLM, which logs to %s", log)
        self._server = started = server.Server(self._program, arguments, gpus, log)
        self._closing.callback(started.stop)
        self._client, deadline = replace(self._client, socket=started.socket), time.monotonic() + self.timeout
        while not self._is_up(started.url):
            if time.monotonic() > deadline:
                raise SamplerError(f"vLLM did not start in {self.timeout:g} s. Raise model.sampler.timeout.")
            started.require_alive()
            time.sleep(0.5)
        return [self._describe(started.url, sleep_mode)], started.socket, log

    def _is_up(self, url: str) -> bool:
        with suppress(SamplerError):
            return bool(self._client.run([Call(f"{url}/health")], self._context.tick, retries=()))
        return False

    def _describe(self, url: str, sleep_mode: bool) -> ServerInfo:
        try:
            (name,) = self._run([Call(f"{url}/v1/models", None, protocol.read_served_name)], lambda _: None)
            read = partial(ServerInfo.read, url, name, sleep_mode, self._all_weights)
            return self._run([Call(f"{url}/server_info?config_format=json", None, read)], lambda _: None)[0]
        except Refused as error:
            remedies = {401: f"Set {server.API_KEY}.", 404: "Start vLLM with VLLM_SERVER_DEV_MODE=1."}
            raise MelrlError(f"{error} {remedies.get(error.status, '')}") from error

    def _take_servers(self) -> None:
        # Named after the run, so that a resume finds what a killed start left behind.
        run = self._context.run_folder()
        name = hashlib.sha256(bytes(run.resolve())).hexdigest()[:16] if run else os.urandom(8).hex()
        temporary = self._server.folder if self._server else tempfile.gettempdir()
        folder = Path(self.folder or run or temporary).expanduser().resolve() / f".melrl-weights-{name}"
        kind = FullPublisher if self.policy.trains_all_weights else AdapterPublisher
        calling = partial(self._run, tick=self._context.tick)
        self._publisher = kind(self._probe, self._servers, folder, calling, self._sleeps)
        self._publisher.check_disk()
        if self._urls:
            briefly = partial(replace(self._client, timeout=LEAVING_SECONDS).run, tick=lambda _: None, retries=())
            self._closing.callback(self._publisher.leave, briefly, partial(self._client.run, tick=lambda _: None))
        else:
            self._closing.callback(shutil.rmtree, folder, ignore_errors=True)
        self._publisher.check_servers()

    def _run(self, calls: Sequence[Call], tick: Tick) -> list[Any]:
        return self._client.run(calls, partial(self._watch, tick))

    def _watch(self, tick: Tick, done: float) -> None:
        tick(done)
        if self._server is not None:
            self._server.require_alive()

    @contextmanager
    def _with_the_log(self) -> Iterator[None]:
        try:
            yield
        except SamplerError as error:
            where = "See the server's log." if self._log is None else server.log_tail(self._log)
            raise SamplerError(f"{error}\n{where}") from error


def _one_reply(request: Request, generate: Generate) -> Awaitable[Completion]:
    return generate(request)


def _urls(given: list[str] | str | None) -> list[str]:
    typed = given.split(",") if isinstance(given, str) else given or []
    urls = [url.strip().rstrip("/").removesuffix("/v1") for url in typed]
    for parts in map(urlsplit, urls):
        require("@" not in parts.netloc, f"model.sampler.url would write its password down. Set {server.API_KEY}.")
        whole = parts.scheme in ("http", "https") and bool(parts.netloc) and not parts.query
        require(whole, f"model.sampler.url is written as http://127.0.0.1:8000, not {parts.geturl()!r}.")
    require(len(set(urls)) == len(urls), "model.sampler.url names a server twice.")
    return urls


def _words(arguments: list[str] | str) -> list[str]:
    try:
        return shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    except ValueError as error:
        raise MelrlError(f"model.sampler.arguments cannot be split into words: {error}.") from error
