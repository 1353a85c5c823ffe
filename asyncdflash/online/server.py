"""The client of `vllm_worker.py`: asking a running vLLM for its drafter, and replacing that."""

import json
import uuid
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Pushed
from asyncdflash.online.causes import PushFault
from asyncdflash.remote.faults import Fault
from asyncdflash.remote.http import NO_SUCH_ENDPOINT, HttpClient, Response, root_url
from asyncdflash.serve.pushes import accepting_pushes
from asyncdflash.serve.runtimes import LLAMA_CPP, MIN_VERSIONS, SGLANG, VLLM

# Those of `vllm_worker.py`, which cannot be imported without torch.
_PROTOCOL = 2
_START_TICKET = "start"
_CALL_SECONDS = 60
_STAGING_SECONDS = 600
_POLL_SECONDS = 0.05
# By `owned_by` in /v1/models: the runtimes that take no push, and why.
_REFUSED_RUNTIMES = {
    "sglang": f"{SGLANG}, which would keep a stale copy of the drafter's K/V weights",
    "llamacpp": f"{LLAMA_CPP}, which has no route that replaces weights",
}


class ServedDrafter(NamedTuple):
    """What a server drafts with.

    Attributes:
        instance: An id that changes when the server restarts.
        started_with: The folder of the drafter on its command line.
        config: The config.json of that drafter.
        folder: Where its weights were read from.
        ticket: The name by which `swap` brings these weights back after one push.
    """

    instance: str
    started_with: Path
    config: dict[str, Any]
    folder: Path
    ticket: str

    @property
    def is_pushed(self) -> bool:
        """Whether these weights came by a push, and not by the server's command line."""
        return self.ticket != _START_TICKET


class DrafterServer:
    """A running vLLM at `url`, which the setting named `setting` gave."""

    def __init__(self, client: HttpClient, url: str, setting: str) -> None:
        self.url = root_url(url)
        self._client = client
        self._setting = setting

    async def drafter(self) -> ServedDrafter:
        """Return what the server drafts with, or raise an InputError if it takes no pushes."""
        status = (await self._call("status"))[0]
        return ServedDrafter(
            instance=status["instance"],
            started_with=Path(status["started_with"]),
            config=status["config"],
            folder=Path(status["folder"]),
            ticket=status["ticket"],
        )

    async def stage(self, folder: Path) -> str:
        """Have every worker read and check a drafter while it decodes. Return a ticket for it.

        `folder` is absolute, since the server has a working directory of its own.
        """
        ticket = uuid.uuid4().hex
        statuses = await self._call("stage", ticket=ticket, folder=str(folder))
        deadline = anyio.current_time() + _STAGING_SECONDS
        while not all(status["spare_is_read"] for status in statuses):
            if anyio.current_time() > deadline:
                raise self._unreachable(f"has not read {folder} in {_STAGING_SECONDS} seconds")
            await anyio.sleep(_POLL_SECONDS)
            statuses = await self._call("status")
        for status in statuses:
            if status["spare_error"] and status["spare_ticket"] == ticket:
                raise InputError(
                    f"the server refuses {folder}, and keeps its drafter: {status['spare_error']}",
                    setting="drafter.model",
                    cause=PushFault.WEIGHTS_REFUSED,
                )
        return ticket

    async def swap(self, ticket: str) -> Pushed:
        """Have every worker serve the staged drafter, or the one from before the last swap.

        If any worker fails, all go back to the drafter that they had.
        """
        before = await self.drafter()
        await self._check_awake()
        # Being cancelled between the two calls would leave the workers with different drafters.
        with anyio.CancelScope(shield=True):
            statuses = await self._call("swap", ticket=ticket)
            errors = [status["error"] for status in statuses if "error" in status]
            if errors:
                await self._call("swap", ticket=before.ticket)
                raise RunError(
                    f"{self.url} could not load the drafter, and keeps {before.folder}: "
                    f"{errors[0]}",
                    cause=PushFault.SWAP_FAILED,
                )
        return Pushed(
            drafter=Path(statuses[0]["folder"]),
            url=self.url,
            pause_seconds=max(status["pause_seconds"] for status in statuses),
        )

    async def fetch(self, route: str, body: dict[str, Any] | None = None) -> Response:
        """POST `body` to a route, or GET it. Raise a RunError if no answer comes."""
        try:
            with anyio.fail_after(_CALL_SECONDS):
                return await self._client.fetch(self.url + route, body)
        except Fault as fault:
            raise self._unreachable(f"does not answer: {fault.details}") from None
        except TimeoutError:
            raise self._unreachable(f"has not answered in {_CALL_SECONDS} seconds") from None

    async def _check_awake(self) -> None:
        """Raise a RunError if the server is asleep or paused, which vLLM reports as one state.

        Asleep, it has unmapped its weights, and vLLM would let a swap write to that memory.
        Paused, it may be half-way through an update of the layers that the drafter shares.
        """
        response = await self.fetch("/is_sleeping")
        if response.is_server_error:
            raise self._unreachable(f"answers {response.status}")
        if response.is_success and json.loads(response.text)["is_sleeping"]:
            raise RunError(
                f"{self.url} is asleep or paused, and keeps its drafter; push once it runs again",
                cause=PushFault.ASLEEP,
            )

    async def _call(self, action: str, **arguments: str) -> list[dict[str, Any]]:
        """Have every worker do `action`, and return the status of each that has a drafter."""
        body = {"method": "asyncdflash_call", "args": [action], "kwargs": arguments}
        response = await self.fetch("/collective_rpc", body)
        if response.status in NO_SUCH_ENDPOINT:
            await self._refuse_other_runtimes()
        if response.status > HTTPStatus.NOT_IMPLEMENTED:  # A gateway's answer, or a dying server's.
            raise self._unreachable(f"answers {response.status}")
        try:
            statuses = json.loads(response.text)["results"]
            protocols = {status["protocol"] for status in statuses}
        except (ValueError, LookupError, TypeError):
            command = " ".join(accepting_pushes(["vllm", "serve", "..."]))
            raise self._refusal(
                f"accepts no pushes (it answers {response.status}). Install asyncdflash beside "
                f"{VLLM} {MIN_VERSIONS[VLLM]} or newer, and start that as: {command}",
                PushFault.NOT_STARTED_FOR_PUSHES,
            ) from None
        if protocols != {_PROTOCOL}:
            raise self._refusal(
                "runs another version of asyncdflash; install the same one on both sides",
                PushFault.OTHER_VERSION,
            )
        with_drafter = [status for status in statuses if "ticket" in status]
        if not with_drafter:
            raise self._refusal(
                "was started without a DFlash or DSpark drafter, and a push can only replace one",
                PushFault.NO_DRAFTER,
            )
        return with_drafter

    async def _refuse_other_runtimes(self) -> None:
        """Raise an InputError that names the server's runtime, if that is known to take no push."""
        response = await self.fetch("/v1/models")
        runtime = None
        with suppress(ValueError, LookupError, TypeError):
            runtime = _REFUSED_RUNTIMES[json.loads(response.text)["data"][0]["owned_by"]]
        if runtime:
            raise self._refusal(
                f"is {runtime}; restart it with the new drafter. Only {VLLM} takes a push",
                PushFault.UNSUPPORTED_RUNTIME,
            )

    def _refusal(self, problem: str, cause: PushFault) -> InputError:
        return InputError(f"{self.url} {problem}", setting=self._setting, cause=cause)

    def _unreachable(self, problem: str) -> RunError:
        return RunError(f"{self.url} {problem}", cause=PushFault.UNREACHABLE)
