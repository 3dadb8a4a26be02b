"""The vLLM engine. Only the leader talks to the servers, and every host gets the results."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jgrpo.config.sections.rollout import VllmConfig
from jgrpo.engines.protocol import Request, Result
from jgrpo.engines.sampling import Sampling
from jgrpo.engines.vllm.completions import Completer
from jgrpo.engines.vllm.fleet import Fleet
from jgrpo.engines.vllm.launch import launched
from jgrpo.engines.vllm.logprob_check import LogprobCheck
from jgrpo.engines.vllm.requirements import Requirements
from jgrpo.engines.vllm.server import Server
from jgrpo.engines.vllm.sync_folder import SyncFolder
from jgrpo.models.decoder import Params
from jgrpo.models.hf.experts import for_vllm
from jgrpo.models.hf.export import stored_dtype
from jgrpo.models.hf.names import file_naming
from jgrpo.models.lora import merged
from jgrpo.system import RunError, hosts, os_errors_as

_FILE_BYTES = 2**30  # The host holds about this much of the weights at once, or else a layer.


def _run_id(folder: Path) -> str:
    """Returns an id that survives restarts on any host, and that no other run or copy shares."""
    with os_errors_as(RunError, f"cannot write to {folder}"):
        if not (path := folder / "id").exists():
            folder.mkdir(exist_ok=True)
            path.write_text(secrets.token_hex(8))
        return hashlib.sha256(path.read_bytes() + bytes(folder.resolve())).hexdigest()[:12]


@dataclasses.dataclass(kw_only=True)
class VllmEngine:
    """Samples on vLLM servers. It connects at the first weights, so a finished run needs none."""

    config: VllmConfig
    drains: bool  # Whether running responses finish before new weights are loaded.
    required: Requirements
    workdir: Path
    lora_scale: float
    stop: Sequence[str]
    logprob_check: LogprobCheck
    resources: contextlib.ExitStack
    tokens: int = 0  # Prompt and response tokens since the last `take_metrics`.
    _times: dict[str, float] = dataclasses.field(default_factory=dict)
    _totals: tuple[int, float] = (0, 0.0)  # Retries and busy seconds, at the last `take_metrics`.
    _is_verified: bool = False

    @functools.cached_property
    def fleet(self) -> Fleet:
        config, enter = self.config, self.resources.enter_context
        folder = self.workdir / "vllm"
        sync_folder = (
            SyncFolder(Path(config.sync_dir), _run_id(folder))
            if config.sync_dir
            else SyncFolder(folder, "weights")
        )
        enter(sync_folder.opened())
        servers = [Server(url, config.timeout) for url in config.urls]
        servers = servers or enter(launched(config, self.required, folder))
        return enter(
            Fleet(config, servers, self.required, sync_folder, drains=self.drains).connected()
        )

    def set_weights(self, params: Params, version: int) -> None:
        dtype = hosts.from_leader(lambda: self.fleet.dtype)
        started = time.perf_counter()
        self._write(params, version, dtype)
        written = time.perf_counter()
        loading = hosts.from_leader(lambda: self._send(version))
        if self._is_verified:
            self._times = {
                "time/sync": written - started + loading,
                "time/drain": max(0.0, time.perf_counter() - written - loading),
            }
            return
        for sample in hosts.from_leader(lambda: self.logprob_check.sample(self.fleet)):
            self.logprob_check.judge(params, sample)
        self._is_verified = True
        self.take_metrics()  # Keeps the logprob check out of the first step's metrics.

    def sampler(self, sampling: Sampling, seed: int) -> "VllmSampler":
        settings = sampling.distribution, sampling.max_new_tokens, self.stop, seed
        return VllmSampler(self, lambda: Completer(self.fleet, *settings, sampling.records_experts))

    def take_metrics(self) -> dict[str, float]:
        def measure() -> dict[str, float]:
            fleet, (retries, seconds) = self.fleet, self._totals
            tokens, self.tokens, self._totals = self.tokens, 0, (fleet.retries, fleet.busy_seconds)
            return {
                "vllm/servers": sum(not member.fault for member in fleet.members),
                "vllm/retries": self._totals[0] - retries,
                "time/tokens_per_second": tokens / ((self._totals[1] - seconds) or np.inf),
            }

        times, self._times = self._times, {}
        return times | hosts.from_leader(measure)

    def _write(self, params: Params, version: int, dtype: np.dtype) -> None:
        leaves: dict[tuple[str, ...], Any] = {}
        size, naming = 0, file_naming(self.required.architecture.has_vision_tower)

        def save() -> None:
            tensors = {naming.of(path): x for path, x in for_vllm(leaves, dtype)}
            self.fleet.sync_folder.add(version, tensors, dtype)

        # A layer stays in one file, since some of its experts' tensors may have to be joined.
        for _, layer in itertools.groupby(merged(params, self.lora_scale), lambda at: at[0][0]):
            if size >= _FILE_BYTES:
                hosts.from_leader(save)
                leaves, size = {}, 0
            for path, x in layer:
                leaves[path] = hosts.to_leader(x.astype(stored_dtype(path[-1], dtype)))
                size += x.size * dtype.itemsize
        hosts.from_leader(save)

    def _send(self, version: int) -> float:
        self.fleet.send(version)
        return max((m.load_seconds for m in self.fleet.members if m.is_ready), default=0.0)


class VllmSampler:
    """A sampler that keeps its requests at a pause, so that sampling goes on during the update."""

    def __init__(self, engine: VllmEngine, completer: Callable[[], Completer]) -> None:
        self._engine, self._completer = engine, functools.cache(completer)
        self._futures: set[concurrent.futures.Future[Result]] = set()

    def submit(self, request: Request) -> None:
        def count(future: concurrent.futures.Future[Result]) -> None:
            if not future.exception():
                lengths = (len(response.tokens) for response in future.result().responses)
                self._engine.tokens += len(request.prompt) + sum(lengths)

        if hosts.is_leader():
            self._futures.add(future := self._completer().submit(request))
            future.add_done_callback(count)

    def step(self) -> list[Result]:
        def wait() -> list[Result]:
            if not (results := self._ended(0.1)):
                self._engine.fleet.check()
            return results

        return hosts.from_leader(wait)

    def pause(self, *, finish: bool) -> list[Result]:
        """Returns the results so far. `VllmEngine.drains` does the job of `finish`, at the sync."""
        return hosts.from_leader(lambda: self._ended(0))

    def _ended(self, seconds: float) -> list[Result]:
        first = concurrent.futures.FIRST_COMPLETED
        ended, self._futures = concurrent.futures.wait(self._futures, seconds, first)
        return [future.result() for future in ended]
