"""Measuring each server of `bench` at each concurrency: the user's, or those that it starts."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from asyncdflash.benchmark.candidates import NO_DRAFTER, PRINTED, Launch, measuring_flags, runnable
from asyncdflash.benchmark.client import LiveServer
from asyncdflash.benchmark.launch import launched, run_step
from asyncdflash.benchmark.load import Measured, measure_load
from asyncdflash.benchmark.model_list import Wanted, find_model
from asyncdflash.config.settings import BenchSettings
from asyncdflash.engine.sampler import Sampling
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Notice, Progress

DRAFTER = "drafter"
BASELINE = "baseline"


@dataclass(kw_only=True)
class Experiment:
    """The requests that every server gets. `failures` has a line for each candidate left out."""

    settings: BenchSettings
    session: aiohttp.ClientSession
    wanted: Wanted
    prompts: list[list[int]]
    max_tokens: int
    sampling: Sampling
    levels: list[int]
    emit: Emit
    failures: list[str] = field(default_factory=list)

    async def on_running(self) -> dict[str, list[Measured]]:
        """In turns, never at once: two servers may share a machine."""
        settings = self.settings
        assert settings.server
        servers = {DRAFTER: await self._connect(settings.server, setting="bench.server")}
        if settings.baseline:
            servers[BASELINE] = await self._connect(settings.baseline, setting="bench.baseline")
        return await self._measure(servers, stage="bench")

    async def on_launched(
        self, runtime: str, launches: Sequence[Launch]
    ) -> dict[str, list[Measured]]:
        """One at a time, since a server takes the whole GPU. The logs are kept after a failure."""
        steps = {tuple(step): runnable(step) for launch in launches for step in launch.steps}
        servers = {x.name: runnable([*x.server, *measuring_flags(runtime)]) for x in launches}
        results: dict[str, list[Measured]] = {}
        logs = Path(tempfile.mkdtemp(prefix="asyncdflash-bench-logs-"))
        try:
            with tempfile.TemporaryDirectory(prefix="asyncdflash-bench-") as converted:
                folder = Path(converted) if steps else None
                for done, step in enumerate(steps.values()):
                    self.emit(Progress(stage="convert", done=done, total=len(steps), unit="steps"))
                    await run_step(step, folder, logs / f"step-{done + 1}.log")
                for name, words in servers.items():
                    results |= await self._try_candidate(name, words, folder, logs)
        except (InputError, RunError) as error:
            self.failures.append(str(error))
            raise
        finally:
            if not self.failures:
                shutil.rmtree(logs)
        return results

    async def _try_candidate(
        self, name: str, words: list[str], folder: Path | None, logs: Path
    ) -> dict[str, list[Measured]]:
        """The experiment goes on without a candidate that fails, unless it is an essential one."""
        log = logs / f"{name.replace(' ', '-')}.log"
        title = f"bench.launch ({name})"
        self.emit(Progress(stage=f"start: {name}"))
        try:
            async with launched(title, words, folder, log, self.settings.start_timeout) as url:
                server = await self._connect(
                    url, setting="bench.launch", candidate=name, cache_prompt=True
                )
                return await self._measure({name: server}, stage=f"bench: {name}")
        except (InputError, RunError) as error:
            if name in (NO_DRAFTER, PRINTED):
                raise
            self.emit(Notice(message=str(error)))
            self.failures.append(f"the server for {name} failed, and is left out; see {log}")
            return {}

    async def _connect(self, url: str, **own: Any) -> LiveServer:
        server = LiveServer(
            session=self.session,
            url=url,
            model=self.wanted.model,
            max_tokens=self.max_tokens,
            sampling=self.sampling,
            timeout=self.settings.timeout,
            api_key=self.settings.api_key,
            **own,
        )
        server.model = await find_model(server, self.wanted)
        return server

    async def _measure(
        self, servers: dict[str, LiveServer], stage: str
    ) -> dict[str, list[Measured]]:
        results: dict[str, list[Measured]] = {name: [] for name in servers}
        turns = [(level, name) for level in self.levels for name in servers]
        self.emit(Progress(stage=stage, total=len(turns), unit="loads"))
        for done, (level, name) in enumerate(turns, start=1):
            measured = await measure_load(servers[name], self.prompts, level, self.settings.seconds)
            results[name].append(measured)
            self.emit(measured.load)
            self.emit(Progress(stage=stage, done=done, total=len(turns), unit="loads"))
        return results
