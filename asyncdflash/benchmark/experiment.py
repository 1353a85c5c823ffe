"""Measuring each server of `bench` at each concurrency: the user's, or those that it starts."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asyncdflash.benchmark.candidates import NO_DRAFTER, PRINTED_COMMAND, Launch
from asyncdflash.benchmark.client import ServerUnderTest
from asyncdflash.benchmark.launch import launch_server, run_step, with_absolute_programs
from asyncdflash.benchmark.load import Conversation, Measured, measure_load
from asyncdflash.config.settings import BenchSettings
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Notice, Progress
from asyncdflash.remote.http import HttpClient
from asyncdflash.remote.model_list import WantedModel

# The names that results give to bench.server and bench.baseline.
DRAFTER = "drafter"
BASELINE = "baseline"

# For each server by name, its measurement at each concurrency.
Measurements = dict[str, list[Measured]]


@dataclass(kw_only=True)
class Experiment:
    """The workload that every server gets: the same `conversations` at each of the `levels`.

    `failures` gains a message for each launched server that fails.
    """

    settings: BenchSettings
    client: HttpClient
    target: WantedModel
    conversations: list[Conversation]
    max_tokens: int
    sampling: SamplingParams
    levels: list[int]
    emit: Emit
    failures: list[str] = field(default_factory=list)

    async def measure_running_servers(self) -> Measurements:
        """Measure `bench.server` and any `bench.baseline`, once both are found to be up."""
        settings = self.settings
        assert settings.server
        servers = {DRAFTER: await self._connect(settings.server, "bench.server")}
        if settings.baseline:
            servers[BASELINE] = await self._connect(settings.baseline, "bench.baseline")
        return await self._measure(servers, stage="bench")

    async def launch_and_measure(self, launches: Sequence[Launch]) -> Measurements:
        """Start, measure and stop each candidate in turn, since a server takes the whole GPU.

        Downloads and GGUF conversions run first, each only once, in a temporary folder. The
        servers' logs are deleted unless something fails.
        """
        # All programs are looked up first, so that a missing one is found before any long work.
        steps = {
            tuple(step): with_absolute_programs(step)
            for launch in launches
            for step in launch.steps
        }
        server_commands = {
            launch.name: with_absolute_programs([*launch.server, *launch.measuring_flags])
            for launch in launches
        }
        measurements: Measurements = {}
        log_folder = Path(tempfile.mkdtemp(prefix="asyncdflash-bench-logs-"))
        try:
            with tempfile.TemporaryDirectory(prefix="asyncdflash-bench-") as converted_folder:
                cwd = Path(converted_folder) if steps else None
                for done, step in enumerate(steps.values()):
                    self.emit(Progress(stage="convert", done=done, total=len(steps), unit="steps"))
                    await run_step(step, cwd, log_folder / f"step-{done + 1}.log")
                for name, command in server_commands.items():
                    measurements |= await self._measure_candidate(name, command, cwd, log_folder)
        except (InputError, RunError) as error:
            self.failures.append(str(error))
            raise
        finally:
            if not self.failures:
                shutil.rmtree(log_folder)
        return measurements

    async def _measure_candidate(
        self, name: str, command: list[str], cwd: Path | None, log_folder: Path
    ) -> Measurements:
        """Start one candidate's server, measure it and stop it.

        If it fails, the result is empty and a notice says why. The error is raised only for the
        two candidates that every speed-up needs: no drafter, and the printed command.
        """
        log = log_folder / f"{name.replace(' ', '-')}.log"
        title = f"bench.launch ({name})"
        self.emit(Progress(stage=f"starting the server ({name})"))
        try:
            async with launch_server(title, command, cwd, log, self.settings.start_timeout) as url:
                server = await self._connect(url, "bench.launch", candidate=name)
                return await self._measure({name: server}, stage=f"measuring the server ({name})")
        except (InputError, RunError) as error:
            if name in (NO_DRAFTER, PRINTED_COMMAND):
                raise
            self.emit(Notice(message=str(error)))
            self.failures.append(f"the server for {name} failed, and is left out; see {log}")
            return {}

    async def _connect(
        self, url: str, setting: str, candidate: str | None = None
    ) -> ServerUnderTest:
        """Return the server at `url`, or raise InputError if it is down or lacks the target.

        `setting` is the one that errors blame. `candidate` names a server of `bench.launch`.
        """
        server = ServerUnderTest(
            client=self.client,
            url=url,
            model=self.target.model,
            max_tokens=self.max_tokens,
            sampling=self.sampling,
            setting=setting,
            candidate=candidate,
            timeout=self.settings.timeout,
        )
        server.model = await server.find_model_name(self.target)
        return server

    async def _measure(self, servers: dict[str, ServerUnderTest], stage: str) -> Measurements:
        """Measure each server at each concurrency. They take turns, as they may share a machine."""
        measurements: Measurements = {name: [] for name in servers}
        turns = [(level, name) for level in self.levels for name in servers]
        self.emit(Progress(stage=stage, total=len(turns), unit="loads"))
        for done, (level, name) in enumerate(turns, start=1):
            measured = await measure_load(
                servers[name], self.conversations, level, self.settings.seconds
            )
            measurements[name].append(measured)
            self.emit(measured.load)
            self.emit(Progress(stage=stage, done=done, total=len(turns), unit="loads"))
        return measurements
