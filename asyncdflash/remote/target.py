"""A target that runs on the vLLM servers of `target.server`."""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn, TypeVar

import anyio
import torch
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import InputError, RunError
from asyncdflash.remote.failover import Failover
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.http import HttpClient, retry
from asyncdflash.remote.notices import DistinctNotices
from asyncdflash.remote.probe import PROBE_REPLY_TOKENS, MismatchCause, ServerMismatch, ServerProbe
from asyncdflash.remote.server import RequestRefused, TargetServer
from asyncdflash.remote.server_command import (
    ServerGpus,
    launch_commands,
    layer_ids_in_folder_name,
    vllm_layer_ids,
)
from asyncdflash.remote.states_file import StatesFile
from asyncdflash.remote.states_requests import StatesRequests
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import BackgroundTasks
from asyncdflash.target.model_names import names_same_model
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.shards import FrozenParts, ShardReader

T = TypeVar("T")

# The shares of runtime.stall_minutes that a server has to answer, and then to recover. They sum
# to less than 1, so that this process gives up before another takes it for stalled.
_ANSWER_SHARE = 0.2
_RECOVERY_SHARE = 0.75
# At the start, a server gets three tries in a row to pass verification.
_STARTUP_PAUSES = (0, 0)
# A server at work is checked this often for still having the same weights.
_CONFIRM_INTERVAL_SECONDS = 10


class WeightsSwapped(RunError):
    """A change of a server's weights at an unknown time. Its latest answers must not be kept."""


class RemoteTarget:
    """A target whose layers run on servers. A request outlives a restart, a stall or a bad answer.

    Attributes:
        servers: One for each URL, once connected.
        taps: The layers whose hidden states the servers were verified to give.
        parts: The embedding, the final norm and the LM head, which are all that is loaded here.
        executor: The executor that owns `parts`.
    """

    def __init__(self, settings: Settings, pool: TargetPool, gpus: ServerGpus) -> None:
        """Set up without connecting.

        `pool` loads no model, and only gives the executors, and the device and dtype of `parts`.
        `gpus` go into the command that an error suggests for a server on this machine.
        """
        self.spec = pool.spec
        self.servers: list[TargetServer] = []
        self.taps: tuple[int, ...] = ()
        self._settings = settings.target
        self._pool = pool
        self._gpus = gpus
        stall_seconds = 60 * settings.runtime.stall_minutes
        self._answer_seconds = _ANSWER_SHARE * stall_seconds
        self._recovery_seconds = _RECOVERY_SHARE * stall_seconds
        self._reply_seconds = settings.generate.timeout
        self._background = BackgroundTasks()
        self._notices = DistinctNotices(pool.emit)
        self._weights_swapped: WeightsSwapped | None = None

    async def connect(self, taps: tuple[int, ...] = ()) -> None:
        """Load `parts` and verify every server, unless that has been done for these `taps`.

        Without taps, a server may give any layers, as long as the last is the target's last.
        """
        if self.servers and taps in ((), self.taps):
            return
        with self._pool.timer.stage("load"):
            if not self.servers:
                await self._open()
            self.taps = taps
            self._probe = await self.executor.run(ServerProbe, self._shards, self.parts, taps)
            for server in self.servers:
                try:
                    await retry(partial(self._verify, server), _STARTUP_PAUSES)
                except (Fault, ServerMismatch, RequestRefused) as error:
                    raise self._startup_error(server, error) from None
        if self._probe.unverified:
            self._notices.emit(f"target.server runs the target, and {self._probe.unverified}")

    async def read(
        self, token_ids: list[int], consume: Callable[[StatesFile], T], executor: Executor
    ) -> T:
        """Fetch the hidden states of `token_ids`, and return `consume(file)`, run on `executor`.

        If `consume` raises a Fault, the states are fetched again and it is called again.
        """

        async def read_from(server: TargetServer) -> T:
            file = await self._requests.prefill(server, token_ids, self._answer_seconds)
            server.answer_count += 1
            return await executor.run(self._consume_and_close, file, consume)

        return await self._on_any_server(read_from)

    async def fetch_hidden_states(self, token_ids: list[int]) -> Tensor:
        """Return the hidden states of the taps and then of the last layer, on the CPU.

        The shape is [tokens, taps + 1, hidden].
        """
        return await self.read(token_ids, StatesFile.read, self._file_executor)

    async def generate_reply(
        self, request: Request, sampling: SamplingParams, return_hidden_states: bool
    ) -> Tensor | None:
        """Have a server generate the whole reply to `request`, and store it in the request.

        If asked, return the hidden states [prompt + reply - 1, taps + 1, hidden] on the CPU.
        """
        fields = sampling.request_fields(request.seed)
        fields |= {"max_tokens": request.max_tokens, "stop_token_ids": list(request.end_ids)}
        consume = StatesFile.read if return_hidden_states else lambda _: None

        async def generate_on(server: TargetServer) -> tuple[list[int], Tensor | None]:
            completion, file = await self._requests.generate(
                server,
                request.prompt,
                fields,
                self._reply_seconds,
                with_reply_states=return_hidden_states,
            )
            server.answer_count += 1
            hidden_states = await self._file_executor.run(self._consume_and_close, file, consume)
            await self._confirm_weights_of(server)  # The caller stores the reply at once.
            return completion.tokens, hidden_states

        reply_ids, hidden_states = await self._on_any_server(generate_on)
        request.append_tokens(reply_ids)
        request.done = True
        return hidden_states

    async def confirm_weights(self) -> None:
        """Raise WeightsSwapped unless all hidden states so far came from the target's weights.

        A server that has failed is taken to have kept its weights until then.
        """
        for server in self.servers:
            if server.outage is None:
                try:
                    await self._confirm_weights_of(server)
                except (Fault, InputError) as fault:
                    self._failover.take_out_of_service(server, fault)
        self._raise_if_weights_swapped()

    async def stop_waiting(self) -> NoReturn:
        """From now until this is cancelled, wait for no server that is silent or has to recover."""
        await self._failover.stop_waiting()

    async def _open(self) -> None:
        """Start the executors and the HTTP client, and load `parts`, until the pool is closed."""
        pool = self._pool
        device = pool.devices[0][0]
        cpu = torch.device("cpu")
        (self.executor,) = await pool.executors.start("target", [device], own_device_only=True)
        (self._file_executor,) = await pool.executors.start("files", [cpu], own_device_only=True)
        self._requests = StatesRequests(self._file_executor)
        client = HttpClient(self._settings.api_key)
        pool.executors.push_async_callback(self._close, client)
        self._shards = await self.executor.run(ShardReader, self.spec)
        self.parts = await self.executor.run(FrozenParts, self._shards, device, pool.dtype)
        model = self._settings.model
        self.servers = [TargetServer(url, model, client) for url in self._settings.server]
        self._failover = Failover(
            self.servers, self._verify, self._recovery_seconds, self._background, self._notices
        )
        self._background.submit(self._confirm_periodically())

    async def _close(self, client: HttpClient) -> None:
        """End the background tasks, delete our files of hidden states, and free `parts`."""
        with anyio.CancelScope(shield=True):
            await self._background.cancel()
            await client.close()
        self._requests.close()
        with suppress(AttributeError):  # Loading may have failed before they were set.
            del self.parts, self._probe

    async def _on_any_server(self, request: Callable[[TargetServer], Awaitable[T]]) -> T:
        """Run `request` with failover. No try begins once a server's weights have changed."""

        async def unless_swapped(server: TargetServer) -> T:
            self._raise_if_weights_swapped()
            return await request(server)

        return await self._failover.run(unless_swapped)

    async def _verify(self, server: TargetServer) -> None:
        """Send the server the probe's prompt, and refuse it if it has other weights or layers."""
        with server.time_limit(self._answer_seconds):
            listed = await server.identify()
        greedy_fields = SamplingParams().request_fields(seed=0)
        # A `logprobs` of 0 asks for only the chosen token's log-probability.
        fields = greedy_fields | {"max_tokens": PROBE_REPLY_TOKENS, "logprobs": 0}
        completion, file = await self._requests.generate(
            server, self._probe.prompt, fields, self._answer_seconds, with_reply_states=True
        )
        with closing(file):
            states = await self._file_executor.run(file.read)
        declared_ids = layer_ids_in_folder_name(file.folder)
        if self.taps and declared_ids not in (
            None,
            vllm_layer_ids(self.taps, self.spec.num_layers),
        ):
            raise ServerMismatch(
                f"by the name of its folder, its layer ids are {declared_ids}",
                cause=MismatchCause.DECLARED_LAYERS,
            )
        await self.executor.run(self._probe.check_answer, completion, states)
        server.verified_states = states
        target_name = self.spec.settings.model
        if listed and listed.root and not names_same_model(listed.root, target_name):
            self._notices.emit(
                f"{server} has loaded {listed.root}, which is taken to be {target_name}"
            )
        await self._requests.delete_leftovers()

    async def _confirm_weights_of(self, server: TargetServer) -> None:
        """Raise WeightsSwapped if the server's hidden states of the probe's prompt have changed.

        Nothing is sent if a check that began after the server's latest answer has passed.
        """
        answers_to_confirm = server.answer_count
        async with server.confirmation_lock:
            if server.confirmed_count < answers_to_confirm and not self._weights_swapped:
                answers_covered = server.answer_count
                prompt = self._probe.prompt
                file = await self._requests.prefill(server, prompt, self._answer_seconds)
                with closing(file):
                    states = await self._file_executor.run(file.read)
                assert server.verified_states is not None
                if await self._file_executor.run(self._probe.agree, states, server.verified_states):
                    server.confirmed_count = answers_covered
                else:
                    self._weights_swapped = WeightsSwapped(
                        f"{server} has changed its weights or its layers during the run, and "
                        "nothing that it gave since is kept. Serve the target there again, and "
                        "the same command goes on from the last checkpoint"
                    )
        self._raise_if_weights_swapped()

    async def _confirm_periodically(self) -> None:
        """Keep checking the servers' weights. A change ends this task, and fails later requests."""
        while True:
            await anyio.sleep(_CONFIRM_INTERVAL_SECONDS)
            await self.confirm_weights()

    def _raise_if_weights_swapped(self) -> None:
        if self._weights_swapped:
            raise self._weights_swapped

    def _consume_and_close(self, file: StatesFile, consume: Callable[[StatesFile], T]) -> T:
        """Return `consume(file)`, after checking the file's layer count and hidden size."""
        with closing(file):
            hidden_size = self.parts.lm_head.shape[1]
            if self.taps and file.shape[1:] != (len(self.taps) + 1, hidden_size):
                raise Fault(
                    FaultCause.WRONG_SHAPE, f"it gave states of the shape {list(file.shape)}"
                )
            return consume(file)

    def _startup_error(self, server: TargetServer, error: Fault | InputError) -> InputError:
        """Return the error for a server that failed verification, with the command to start it."""
        problem = f"{server.url}: {error}"
        if not isinstance(error, RequestRefused):  # A restart cures no wrong key or bad request.
            action = "Start it" if error.cause is FaultCause.UNREACHABLE else "Restart it"
            if self.taps:
                ids = vllm_layer_ids(self.taps, self.spec.num_layers)
                commands = launch_commands(self._settings, self.spec.quant_config, ids, self._gpus)
                command = commands[self.servers.index(server)]
                problem += f". {action}, with vLLM 0.24 or newer, by\n  {command}"
            else:
                problem += f". {action} as `asyncdflash check` says"
        return InputError(problem, setting="target.server", cause=error.cause)
