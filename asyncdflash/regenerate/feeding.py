"""Finishing dialogues on a `ReplyWriter`, which must never wait for tokenising or for the disk."""

from collections.abc import Iterator
from itertools import islice

import anyio

from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.engine.request import Request
from asyncdflash.events import Emit
from asyncdflash.regenerate.work import Work
from asyncdflash.regenerate.writers import ReplyWriter
from asyncdflash.runtime.executor import Executor

# A writer's queue holds half as many requests as it runs, plus this many.
_MIN_QUEUED = 64
# The queue is capped because, near the end, an idle writer cannot take what another has queued.
_MAX_QUEUED = 512
# A request reaches the writer this many rounds after the one that it replaces has finished.
_ROUNDS_OF_DELAY = 2


async def finish_on_writer(
    work: Work, indices: Iterator[int], writer: ReplyWriter, data: Executor, emit: Emit
) -> None:
    """Have the writer finish the dialogues with these `indices`, and save each.

    A round is one call of `writer.advance`: a few decoding steps. During each, the `data` executor
    saves the results of the round before and prepares the requests of the next. Several writers may
    share the iterator.
    """
    feeder = _Feeder(work, indices)
    new_requests: list[Request] = []
    answered: list[Request] = []
    running_count = 0
    while True:
        wait_for_round = writer.advance(new_requests)
        with anyio.CancelScope(shield=True):  # A cancelled run keeps what has been written.
            new_requests, saved_count = await data.run(feeder.exchange, answered, running_count)
        if saved_count:
            emit(work.advance(saved_count))
        answered, running_count = await wait_for_round()
        if not feeder.in_flight and not saved_count:
            return


class _Feeder:
    """The dialogues that one writer is working on.

    `in_flight` maps each request that awaits its reply to its dialogue, and that dialogue's index.
    """

    def __init__(self, work: Work, indices: Iterator[int]) -> None:
        self.in_flight: dict[Request, tuple[int, Dialogue]] = {}
        self._work = work
        self._indices = indices

    def exchange(self, answered: list[Request], running_count: int) -> tuple[list[Request], int]:
        """Take in a writer's `answered` requests, and return its next ones and the number saved.

        A dialogue that has no turn left is saved to the journal, and any other asks for its next
        turn. New dialogues are begun, to keep a queue behind the `running_count` being decoded.
        """
        dialogues: dict[int, Dialogue] = {}
        last_turns: dict[int, Request] = {}
        for request in answered:
            index, dialogue = self.in_flight.pop(request)
            dialogue.answer(request.reply)
            dialogues[index] = dialogue
            last_turns[index] = request

        queue_size = min(running_count // 2 + _MIN_QUEUED, _MAX_QUEUED)
        # Without this, replies that last only a round or two would never fill the batch.
        queue_size += _ROUNDS_OF_DELAY * len(answered)
        shortfall = running_count + queue_size - len(self.in_flight)
        for index in islice(self._indices, max(shortfall, 0)):
            dialogues[index] = self._work.make_dialogue(index)

        finished: dict[int, Dialogue] = {}
        new_requests = []
        for index, dialogue in dialogues.items():
            if dialogue.prompt:
                request = self._work.next_request(index, dialogue)
                request.follows = last_turns.get(index)
                self.in_flight[request] = (index, dialogue)
                new_requests.append(request)
            else:
                finished[index] = dialogue
        if finished:
            self._work.save(finished)
        return new_requests, len(finished)
