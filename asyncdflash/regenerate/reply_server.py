"""Finishing dialogues on a server, through a client that the caller provides."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import anyio

from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.events import Emit
from asyncdflash.regenerate.work import Failure, Work
from asyncdflash.runtime.executor import Executor


class ReplyFailed(Exception):
    """A server gave one conversation no reply, and this run gives it up. The others go on."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class ReplyServer(Protocol):
    """A client of a server that writes replies.

    `last_complaint` has the server's own words on its last refusal, which may quote a prompt.
    """

    last_complaint: str

    async def answer(self, dialogue: Dialogue, request: Request, sampling: SamplingParams) -> None:
        """Add the reply to `request` to the dialogue, or raise ReplyFailed."""


ConnectServer = Callable[[], AbstractAsyncContextManager[ReplyServer]]


async def finish_on_server(
    work: Work,
    indices: Iterator[int],
    server: ReplyServer,
    sampling: SamplingParams,
    data: Executor,
    emit: Emit,
) -> None:
    """Have the server finish the dialogues with these `indices` one by one, and save each.

    Several tasks may share the iterator. A dialogue that fails is counted in `work.failures`.
    """
    for index in indices:
        dialogue = await data.run(work.make_dialogue, index)
        try:
            while dialogue.prompt:
                await server.answer(dialogue, work.next_request(index, dialogue), sampling)
        except ReplyFailed as error:
            work.failures[error.failure] += 1
        else:
            with anyio.CancelScope(shield=True):  # A cancelled run keeps what has been written.
                await data.run(work.save, {index: dialogue})
        emit(work.advance(1))
