"""One vLLM server of `target.server`: its requests, and what is known of its health."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self

import anyio
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.http import (
    FAILED_FINISH_REASONS,
    KEY_REFUSED,
    TRY_AGAIN,
    HttpClient,
    Response,
    root_url,
)
from asyncdflash.remote.model_list import ListedModel, parse_model_list


class RequestRefused(InputError):
    """A refusal that no retry will change. The message does not say which server gave it."""


class Completion(NamedTuple):
    """A server's answer: the generated `tokens`, and the `path` of the request's hidden states.

    `logprobs` has one for each token if they were asked for and given, and is otherwise empty.
    """

    tokens: list[int]
    logprobs: list[float]
    path: Path


class Outage(NamedTuple):
    """Why a server is out of service. The error itself is not kept, as its frames hold tensors."""

    description: str
    cause: Enum | None

    @classmethod
    def from_error(cls, error: Fault | InputError) -> Self:
        return cls(str(error), error.cause)


@dataclass(eq=False)
class TargetServer:
    """One URL of `target.server`.

    Attributes:
        model: The name that requests ask for.
        outage: Set from a failure until it has been verified again. It gets no work meanwhile.
        open_requests: The number of requests that are in flight.
        last_answer_time: When it last delivered hidden states, by the event loop's clock.
        verified_states: Its hidden states of the probe's prompt, from when it was last verified.
        answer_count: The number of answers that it has given, not counting those to the probe.
        confirmed_count: How many of those answers are known to come from the verified weights.
        confirmation_lock: Held while its weights are being confirmed.
    """

    url: str
    model: str
    client: HttpClient = field(repr=False)
    outage: Outage | None = None
    open_requests: int = 0
    last_answer_time: float = 0
    verified_states: Tensor | None = field(default=None, repr=False)
    answer_count: int = 0
    confirmed_count: int = 0
    confirmation_lock: anyio.Lock = field(default_factory=anyio.Lock, repr=False)
    _waits: set[anyio.CancelScope] = field(default_factory=set, init=False, repr=False)

    def __str__(self) -> str:
        return f"target.server {self.url}"

    async def identify(self) -> ListedModel | None:
        """Set `model` to a name that the server lists, and return that entry, if it has a list.

        Any name will do, because the probe judges the weights themselves.
        """
        response = await self._send("models")
        listed = {entry.id: entry for entry in parse_model_list(response.text)}
        if listed and self.model not in listed:
            self.model = next(iter(listed))
        return listed.get(self.model)

    async def complete(
        self, request_id: str, prompt_ids: list[int], fields: dict[str, Any]
    ) -> Completion:
        """Request a completion of `prompt_ids`, with these further `fields` in the body.

        Raises a Fault if another try may succeed, and RequestRefused if not.
        """
        body = {
            "model": self.model,
            "prompt": prompt_ids,
            "request_id": request_id,
            "return_token_ids": True,
            **fields,
        }
        response = await self._send("completions", body)
        if response.is_server_error:
            raise _status_fault(response)
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise RequestRefused(
                f"it answers {response.status}: {self.client.quote(response.text)}",
                cause=FaultCause.ERROR_STATUS,
            )
        return _parse_completion(response.text)

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Cancel the enclosed wait with a Fault after `seconds`, or at `abandon_waits`."""
        start_time = anyio.current_time()
        with anyio.move_on_after(seconds) as wait:
            self._waits.add(wait)
            try:
                yield
            finally:
                self._waits.remove(wait)
        if wait.cancelled_caught:
            waited = min(seconds, anyio.current_time() - start_time)
            raise Fault(FaultCause.TIMEOUT, f"it has not answered within {waited:.3g} seconds")

    def abandon_waits(self) -> None:
        """Make every `time_limit` block that waits for this server time out at once."""
        for wait in self._waits:
            wait.cancel()

    async def _send(self, endpoint: str, body: dict[str, Any] | None = None) -> Response:
        """Send a request to /v1/`endpoint`, and raise if the key is refused or the server is busy.

        Other error statuses are returned: a server without /v1/models may still give completions.
        """
        response = await self.client.fetch(f"{root_url(self.url)}/v1/{endpoint}", body)
        if response.status in KEY_REFUSED:
            raise RequestRefused(
                f"it answers {response.status}; set its key in ASYNCDFLASH_TARGET__API_KEY",
                cause=FaultCause.ERROR_STATUS,
            )
        if response.status in TRY_AGAIN:
            raise _status_fault(response)
        return response


def _status_fault(response: Response) -> Fault:
    """Return the Fault for an error status. Retry-After is ignored, as other servers take over."""
    return Fault(FaultCause.ERROR_STATUS, f"it answers {response.status}", status=response.status)


def _parse_completion(text: str) -> Completion:
    """Read the body of vLLM's /v1/completions. Raises a Fault if it has no tokens or no file."""
    try:
        answer = json.loads(text)
        choice = answer["choices"][0]
        tokens = [int(token) for token in choice.get("token_ids") or ()]
        token_logprobs = (choice.get("logprobs") or {}).get("token_logprobs", ())
        logprobs = [float(logprob) for logprob in token_logprobs]
        kv_transfer_params = answer.get("kv_transfer_params") or {}
        path = Path(kv_transfer_params.get("hidden_states_path") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Fault(FaultCause.NOT_A_COMPLETION) from None
    if choice.get("finish_reason") in FAILED_FINISH_REASONS:
        raise Fault(FaultCause.ABORTED)
    if path.suffix != ".safetensors":
        raise Fault(FaultCause.NO_FILE_NAMED)
    if not tokens:
        raise Fault(FaultCause.NO_TOKEN_IDS)
    return Completion(tokens, logprobs, path)
