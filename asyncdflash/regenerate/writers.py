"""The interface through which regeneration has the target write, locally or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import numpy as np

from asyncdflash.data.chat.encoder import MIN_REPLY_TOKENS
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.store.tree import Tokens
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.target.spec import TargetSpec

# Call and await this for the requests that have finished, and the number that are still running.
PendingProgress = Callable[[], Awaitable[tuple[list[Request], int]]]


class ReplyWriter(Protocol):
    """A decoding engine on one device, or a set of servers, that completes requests."""

    def advance(self, requests: list[Request]) -> PendingProgress:
        """Add `requests`, and start a short stretch of decoding without waiting for it."""


class WriterPool(ABC):
    """The source of one target's `ReplyWriter`s: local decoding engines, or servers."""

    def __init__(self, spec: TargetSpec) -> None:
        self.spec = spec

    @abstractmethod
    def open(
        self,
        sequences: int,
        length: int,
        temperature: float | None,
        everywhere: bool = True,
        mean_length: int = 0,
    ) -> AbstractAsyncContextManager[list[ReplyWriter]]:
        """Start writers for at most `sequences` requests, each of at most `length` tokens in all.

        There is one for each usable device, or a single one if not `everywhere`. A `temperature` of
        None means the target's default. `mean_length` is that of a running request, if it is known.
        """

    def sampling(self, temperature: float | None) -> SamplingParams:
        """Return the target's default sampling parameters, at `temperature` if it is given."""
        return SamplingParams.from_generation_config(self.spec.generation, temperature)

    async def generate_samples(
        self,
        prompts: list[EvalPrompt],
        max_new_tokens: int,
        max_length: int,
        temperature: float | None,
    ) -> list[Tokens]:
        """Reply to a few prompts, and return each prompt with its reply as a training sample.

        A sample has at most `max_length` tokens. One with nothing to draft is left out.
        """
        requests = []
        for seed, prompt in enumerate(prompts):
            room = max_length - len(prompt.ids)
            if room >= MIN_REPLY_TOKENS:
                limit = min(max_new_tokens, room)
                requests.append(Request(prompt.ids, limit, self.spec.end_ids, seed))
        if not requests:
            return []

        async with self.open(len(requests), max_length, temperature, everywhere=False) as (writer,):
            await writer.advance(requests)()
            while not all(request.done for request in requests):
                await writer.advance([])()

        samples = []
        for request in requests:
            if len(request.reply) >= MIN_REPLY_TOKENS:
                ids = np.array(request.prompt + request.reply)
                is_reply = np.arange(len(ids)) >= len(request.prompt)
                samples.append(Tokens(ids, is_reply))
        return samples
