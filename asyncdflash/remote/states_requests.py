"""One request for hidden states, from sending it to holding its open file."""

from typing import Any

import anyio

from asyncdflash.remote.server import Completion, TargetServer
from asyncdflash.remote.states_file import StatesFile
from asyncdflash.remote.states_folders import StatesFolders, is_fully_written
from asyncdflash.runtime.executor import Executor

_REQUESTS_PER_SWEEP = 64
_FIRST_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.02


class StatesRequests:
    """The requests of one client. All work on their files runs on `file_executor`."""

    def __init__(self, file_executor: Executor) -> None:
        self._file_executor = file_executor
        self._folders = StatesFolders()
        self._open_request_ids: set[str] = set()
        self._ended_count = 0

    async def prefill(
        self, server: TargetServer, token_ids: list[int], seconds: float
    ) -> StatesFile:
        """Return the open file with the hidden states of `token_ids`. The caller closes it.

        Raises a Fault if it takes over `seconds`.
        """
        _, file = await self.generate(server, token_ids, {"max_tokens": 1}, seconds)
        return file

    async def generate(
        self,
        server: TargetServer,
        prompt_ids: list[int],
        fields: dict[str, Any],
        seconds: float,
        *,
        with_reply_states: bool = False,
    ) -> tuple[Completion, StatesFile]:
        """Return a completion, and the open file of its hidden states. The caller closes it.

        The file covers the prompt and, `with_reply_states`, all of the reply but its last token.
        `fields` go into the request's body. Raises a Fault if it takes over `seconds`.
        """
        if with_reply_states:
            fields = fields | {"kv_transfer_params": {"include_output_tokens": True}}
        request_id = self._folders.new_request_id()
        self._open_request_ids.add(request_id)
        try:
            with server.time_limit(seconds):
                completion = await server.complete(request_id, prompt_ids, fields)
                await self._wait_until_written(completion)
            token_ids = prompt_ids + completion.tokens[:-1] if with_reply_states else prompt_ids
            file = await self._file_executor.run(
                self._folders.take, completion.path, request_id, token_ids
            )
            server.last_answer_time = anyio.current_time()
            return completion, file
        finally:
            self._open_request_ids.discard(request_id)
            self._ended_count += 1
            # A server may still write the file of a request that was given up.
            if self._ended_count % _REQUESTS_PER_SWEEP == 0:
                self._file_executor.submit(self._folders.sweep, self._open_request_ids)

    async def delete_leftovers(self) -> None:
        """Delete the files of hidden states that no open request of any client waits for."""
        await self._file_executor.run(self._folders.sweep, self._open_request_ids)

    def close(self) -> None:
        """Queue the deletion of all of this client's files. The executor's end waits for it."""
        self._file_executor.submit(self._folders.close)

    async def _wait_until_written(self, completion: Completion) -> None:
        """Poll until the completion's file is whole, as vLLM answers before it has written it."""
        pause = _FIRST_POLL_SECONDS
        while not await self._file_executor.run(is_fully_written, completion.path):
            await anyio.sleep(pause)
            pause = min(2 * pause, _MAX_POLL_SECONDS)
