"""The images of an engine's requests: preprocessed while they wait, and encoded in prefill."""

from collections.abc import Mapping, Sequence
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from asyncdflash.engine.request import Request
from asyncdflash.engine.scheduler import Scheduler
from asyncdflash.engine.sizing import PREFILL_CHUNK_LEN
from asyncdflash.runtime.streams import upload
from asyncdflash.target.image_ids import ImageSpan, image_spans
from asyncdflash.target.vision.encoder import ImageEncoder
from asyncdflash.target.vision.inputs import ImageInputBuilder, ImageInputs, Stretch


class RunningImages:
    """The images of each of an engine's sequences, by the sequence's index.

    An image in the part of a prompt that is already in the KV cache is not encoded again.
    """

    def __init__(self, encoder: ImageEncoder, num_seqs: int) -> None:
        self.traits = encoder.traits
        self._builder = ImageInputBuilder(encoder)
        self._by_sequence: dict[int, list[ImageSpan]] = {}
        self._by_request: WeakKeyDictionary[Request, list[ImageSpan]] = WeakKeyDictionary()
        # [seqs]: the M-RoPE offset of each sequence's reply. CUDA graphs read it.
        self._shifts = torch.zeros(num_seqs, dtype=torch.long, device=encoder.device)

    def admit(self, starts: Mapping[Request, int], scheduler: Scheduler) -> None:
        """Take in requests that are about to be prefilled, each from its start.

        Preprocessing begins for their images, and then for those of the first waiting requests.
        """
        for request in starts:
            self._by_sequence[scheduler.running[request]] = self._images_of(request)
        next_requests = islice(scheduler.waiting, self._builder.queue.images_ahead)
        next_starts = {request: scheduler.num_reused_tokens(request) for request in next_requests}
        for request, start in {**starts, **next_starts}.items():
            unread = Stretch(self._images_of(request), start, len(request), at=0)
            self._builder.expect(unread.image_keys())

    def last_cut(self, seq_index: int, stop: int) -> int:
        """Return the last position up to `stop` at which a sequence's prefill may pause."""
        return self._builder.last_cut(self._by_sequence[seq_index], stop)

    def prefill_inputs(
        self, chunks: Sequence[tuple[int, int, int, int]], padded_size: int
    ) -> ImageInputs:
        """Encode the images of a prefill pass of `padded_size` chunks.

        Each of `chunks` has its sequence, its first position, and the positions [start, stop) that
        the pass has of that sequence.
        """
        stretches = [
            Stretch(self._by_sequence[seq_index], start, stop, number * PREFILL_CHUNK_LEN)
            for number, (seq_index, first_position, start, stop) in enumerate(chunks)
            if first_position == start
        ]
        return self._builder.inputs(stretches, padded_size * PREFILL_CHUNK_LEN)

    def begin_decoding(self, seq_indices: Sequence[int]) -> None:
        """Note where the M-RoPE positions of these prefilled sequences go on."""
        shifts = [self._builder.shift(self._by_sequence[index]) for index in seq_indices]
        indices, values = upload(np.array([seq_indices, shifts], np.int64), self._shifts.device)
        self._shifts[indices] = values

    def decode_inputs(self, seq_indices: Tensor, query_len: int) -> ImageInputs:
        """Return the inputs of a decode step of `seq_indices` [seqs], with no read on the host."""
        shifts = self._shifts[seq_indices][None, :, None]
        return ImageInputs(shifts.expand(self.traits.axes, -1, query_len).flatten(1))

    def _images_of(self, request: Request) -> list[ImageSpan]:
        if request not in self._by_request:
            self._by_request[request] = image_spans(request.prompt)
        return self._by_request[request]
