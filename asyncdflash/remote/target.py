"""A target that runs on servers. A request outlives a server's restart, stall or bad answer."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import anyio
import torch
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.errors import InputError, RunError, ServersLost
from asyncdflash.events import Notice
from asyncdflash.remote.http import make_client
from asyncdflash.remote.model_names import names_same_model
from asyncdflash.remote.probe import REPLY_TOKENS, Mismatch, ServerProbe
from asyncdflash.remote.server import (
    Completion,
    Server,
    ServerGpus,
    Unreachable,
    declared_ids,
    launch_commands,
    layer_ids,
)
from asyncdflash.remote.states_file import Fault, StatesFile, Storage
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import Background
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.shards import FrozenParts, Shards

T = TypeVar("T")

_TRIES = 5
# Of runtime.stall_minutes: for a sample's states, and then for a server to recover. Together they
# end before another process takes this one for stalled.
_TO_ANSWER, _TO_RECOVER = 0.2, 0.75
_SWEEP_EVERY = 64
# A server that has had nothing to do for so many seconds may have been started anew.
IDLE_SECONDS = 20
# A run that is to stop waits no longer for a silent server: whoever stops it may soon kill it.
STOP_SECONDS = 15
# A server at work is asked this often whether it still has the same weights.
CONFIRM_SECONDS = 10
_WITH_REPLY: dict[str, Any] = {"kv_transfer_params": {"include_output_tokens": True}}


class WeightsSwapped(RunError):
    """A server's weights have changed at an unknown time, so its latest states must not be kept."""


class RemoteTarget:
    """`pool` would hold the target's copies, and gives the device and the dtype of its `parts`."""

    def __init__(self, settings: Settings, pool: TargetPool, gpus: ServerGpus) -> None:
        """`gpus` are those that the servers on this machine are meant to have."""
        self.spec, self._settings, self._pool, self._gpus = pool.spec, settings, pool, gpus
        self.taps: tuple[int, ...] = ()
        self.servers: list[Server] = []
        self._stopping, self._waits = False, dict[anyio.CancelScope, Server]()
        self._to_answer = _TO_ANSWER * 60 * settings.runtime.stall_minutes
        self._to_recover = _TO_RECOVER * 60 * settings.runtime.stall_minutes
        self._storage, self._wanted, self._asked = Storage(), set[str](), 0
        self._recovering = Background()
        self._swapped: WeightsSwapped | None = None
        self._told: set[str] = set()

    async def connect(self, taps: tuple[int, ...] = ()) -> None:
        """Load the parts and verify every server, unless that has been done for these taps."""
        if self.servers and taps in ((), self.taps):
            return
        with self._pool.timer.stage("load"):
            if not self.servers:
                await self._open()
            self.taps = taps
            self._probe = await self.executor.run(ServerProbe, self._shards, self.parts, taps)
            for server in self.servers:
                try:
                    await self._verify(server, tries=3)
                except (Fault, Mismatch) as error:
                    raise self._refusal(server, error) from None
        if self._probe.unverified:
            self._tell(f"target.server runs the target, and {self._probe.unverified}")

    async def read(self, ids: list[int], use: Callable[[StatesFile], T], on: Executor) -> T:
        """What `use` makes of these tokens' states. After a Fault they are asked for anew."""

        async def attempt(server: Server) -> T:
            _, file = await self._ask(server, ids, self._to_answer, max_tokens=1)
            server.answers += 1
            return await on.run(self._using, file, use)

        return await self._persist(attempt)

    async def states(self, ids: list[int]) -> Tensor:
        """[tokens, taps + 1, width], on the CPU. The last of each token is the last layer's."""
        return await self.read(ids, StatesFile.read, self._files)

    async def write(self, request: Request, sampling: Sampling, states: bool) -> Tensor | None:
        """Finish the request. If asked, return the `states` of all but its last token."""
        options = sampling.request_fields(request.seed) | (_WITH_REPLY if states else {})
        options |= {"max_tokens": request.limit, "stop_token_ids": list(request.end_ids)}

        async def attempt(server: Server) -> tuple[list[int], Tensor | None]:
            seconds = self._settings.generate.timeout
            completion, file = await self._ask(server, request.prompt, seconds, **options)
            use = StatesFile.read if states else lambda _: None
            server.answers += 1
            found = await self._files.run(self._using, file, use)
            await self._confirm(server)  # The caller stores the reply at once.
            return completion.tokens, found

        tokens, found = await self._persist(attempt)
        request.take(tokens)
        request.done = True
        return found

    async def confirm(self) -> None:
        """Raise WeightsSwapped unless all states that were read so far are the target's.

        A server that has failed is taken to have kept its weights until then.
        """
        for server in self.servers:
            if not server.fault:
                try:
                    await self._confirm(server)
                except (Fault, InputError) as fault:
                    self._set_aside(server, fault)
        if self._swapped:
            raise self._swapped

    async def _confirm(self, server: Server) -> None:
        """Repeat the probe's prompt, unless that was done after the server's latest answer."""
        answers = server.answers
        async with server.confirming:
            if server.confirmed < answers and not self._swapped:
                answers = server.answers
                _, file = await self._ask(server, self._probe.prompt, self._to_answer, max_tokens=1)
                with closing(file):
                    states = await self._files.run(file.read)
                assert server.baseline is not None
                if await self._files.run(self._probe.agree, states, server.baseline):
                    server.confirmed = answers
                else:
                    self._swapped = WeightsSwapped(
                        f"{server} has changed its weights or its layers during the run, and "
                        "nothing that it gave since is kept. Serve the target there again, and "
                        "the same command goes on from the last checkpoint"
                    )
        if self._swapped:
            raise self._swapped

    async def _keep_confirming(self) -> None:
        """Ends with WeightsSwapped, which the next request then raises."""
        while True:
            await anyio.sleep(CONFIRM_SECONDS)
            await self.confirm()

    async def hurry(self) -> NoReturn:
        """From now on, wait for no server that is silent or has to recover."""
        self._stopping = True
        while True:
            for waiting, server in self._waits.items():
                if anyio.current_time() > server.heard_at + STOP_SECONDS:
                    waiting.cancel()
            await anyio.sleep(0.1)

    async def _open(self) -> None:
        pool, target = self._pool, self._settings.target
        (self.executor,) = await pool.executors.start("target", pool.devices[0][:1], confined=True)
        (self._files,) = await pool.executors.start("files", [torch.device("cpu")], confined=True)
        client = await self._files.run(make_client, target.api_key)
        pool.executors.push_async_callback(self._close, client.aclose)
        servers = [Server(url, target.model, client) for url in target.server]
        self._shards = await self.executor.run(Shards, self.spec)
        self.parts = await self.executor.run(
            FrozenParts, self._shards, pool.devices[0][0], pool.dtype
        )
        self.servers = servers
        self._recovering.submit(self._keep_confirming())

    async def _close(self, close_client: Callable[[], Awaitable[None]]) -> None:
        with anyio.CancelScope(shield=True):
            await self._recovering.cancel()
            await close_client()
        self._files.submit(self._storage.close)  # The executor's own end waits for it.
        with suppress(AttributeError):
            del self.parts, self._probe

    async def _persist(self, attempt: Callable[[Server], Awaitable[T]]) -> T:
        """Each try goes to the sound server that has failed it least, and has the least to do."""
        failed: list[Server] = []
        while True:
            sound = await self._sound_servers()
            if self._swapped:
                raise self._swapped
            server = min(sound, key=lambda each: (failed.count(each), each.open))
            server.open += 1
            try:
                return await attempt(server)
            except InputError as refusal:
                raise ServersLost(str(refusal)) from None
            except Fault as fault:
                failed.append(server)
                if len(failed) == _TRIES:
                    raise ServersLost(
                        f"{server} has failed one sample, in the last of {_TRIES} tries: {fault}"
                    ) from None
                self._set_aside(server, fault)
            finally:
                server.open -= 1

    def _set_aside(self, server: Server, fault: Exception) -> None:
        """Give it no work until it has been verified again."""
        if not server.fault:
            server.fault = str(fault)
            self._tell(f"{server}: {fault}; trying again")
            self._recovering.submit(self._recover(server, pause=0.05))

    async def _sound_servers(self) -> list[Server]:
        deadline = (now := anyio.current_time()) + self._to_recover
        for server in self.servers:
            if not (server.fault or server.open) and now > server.heard_at + IDLE_SECONDS:
                server.fault = "it has not answered"
                self._recovering.submit(self._recover(server, pause=0))
        while not (sound := [server for server in self.servers if not server.fault]):
            if self._stopping or anyio.current_time() > deadline:
                causes = "; ".join(f"{x} has not recovered: {x.fault}" for x in self.servers)
                raise ServersLost(f"{causes}. The same command goes on from the last checkpoint")
            await anyio.sleep(0.02)
        return sound

    async def _recover(self, server: Server, pause: float) -> None:
        """It may come back as another server, so it gets no work before it has been verified."""
        while server.fault:
            await anyio.sleep(pause)
            pause = min(2 * pause + 0.05, 5)
            try:
                await self._verify(server)
                server.fault = None
            except Fault as fault:
                server.fault = str(fault)
            except InputError as error:
                server.fault = str(error).removeprefix(f"{server} ")
                self._tell(f"{server} is back, and is not used: {server.fault}")

    async def _verify(self, server: Server, tries: int = 1) -> None:
        for _ in range(tries - 1):
            with suppress(Fault):
                return await self._verify(server)
        options = Sampling().request_fields(seed=0) | _WITH_REPLY
        options |= {"max_tokens": REPLY_TOKENS, "logprobs": 0}
        with self._within(server, self._to_answer):
            card = await server.identify()
        completion, file = await self._ask(server, self._probe.prompt, self._to_answer, **options)
        with closing(file):
            states = await self._files.run(file.read)
        needed, declared = layer_ids(self.taps, self.spec.depth), declared_ids(file.folder)
        if self.taps and declared not in (None, needed):
            raise Mismatch(f"by the name of its folder, its layer ids are {declared}")
        await self.executor.run(self._probe.judge, completion, states)
        server.baseline = states
        served, name = str(card.get("root") or ""), self.spec.settings.model
        if served and not names_same_model(served, name):
            self._tell(f"{server} has loaded {served}, which is taken to be {name}")
        await self._files.run(self._storage.sweep, self._wanted)

    async def _ask(
        self, server: Server, ids: list[int], seconds: float, **options: Any
    ) -> tuple[Completion, StatesFile]:
        self._wanted.add(request := self._storage.new_id())
        try:
            with self._within(server, seconds):
                completion, pause = await server.complete(request, ids, **options), 0.001
                while not await self._files.run(self._storage.is_written, completion.path):
                    pause = min(2 * pause, 0.02)
                    await anyio.sleep(pause)
            ids = ids + completion.tokens[:-1] * ("kv_transfer_params" in options)
            file = await self._files.run(self._storage.take, completion.path, request, ids)
            server.heard_at = anyio.current_time()
            return completion, file
        finally:
            self._wanted.discard(request)
            self._asked += 1
            if not self._asked % _SWEEP_EVERY:  # A request that was given up may be written late.
                self._files.submit(self._storage.sweep, self._wanted)

    @contextmanager
    def _within(self, server: Server, seconds: float) -> Iterator[None]:
        began = anyio.current_time()
        with anyio.move_on_after(seconds) as waiting:
            self._waits[waiting] = server
            try:
                yield
            finally:
                del self._waits[waiting]
        if waiting.cancelled_caught:
            waited = min(seconds, anyio.current_time() - began)
            raise Fault(f"it has not answered within {waited:.3g} seconds")

    def _using(self, file: StatesFile, use: Callable[[StatesFile], T]) -> T:
        with closing(file):
            if self.taps and file.shape[1:] != (len(self.taps) + 1, self.parts.head.shape[1]):
                raise Fault(f"it gave states of the shape {list(file.shape)}")
            return use(file)

    def _refusal(self, server: Server, error: Exception) -> InputError:
        verb = "Start it" if isinstance(error, Unreachable) else "Start it anew"
        ids, scheme = layer_ids(self.taps, self.spec.depth), self.spec.scheme
        lines = launch_commands(self._settings.target, scheme, ids, self._gpus) if self.taps else []
        how = f", from vLLM 0.24, with\n  {lines[self.servers.index(server)]}" if lines else ""
        return InputError(f"{server}: {error}. {verb}{how or ' as `asyncdflash check` says'}")

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._pool.emit(Notice(message=message))
