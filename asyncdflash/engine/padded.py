"""Static batching on transformers' own cache, for a target without packed sequences."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F

from asyncdflash.engine.request import Request
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.target.model import Target

_BATCH_SIZE = 32


class PaddedEngine:
    """An engine with `Engine`'s interface that decodes left-padded batches, one after another.

    A batch runs until its longest reply ends.
    """

    def __init__(self, target: Target, sampling: SamplingParams) -> None:
        self._target = target
        self._sampling = sampling
        self._waiting: list[Request] = []
        self._batch: list[Request] = []

    @property
    def num_running(self) -> int:
        """The number of requests in the current batch, finished ones included."""
        return len(self._batch)

    @property
    def idle(self) -> bool:
        """Whether every request that was added is finished."""
        return not self._waiting and all(request.done for request in self._batch)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting += requests

    def step(self) -> list[Request]:
        """Decode one token for the current batch, and return the requests that this finished."""
        if all(request.done for request in self._batch):
            self._start_next_batch()
        finished = []
        for request, token in zip(self._batch, next(self._token_stream), strict=True):
            if not request.done and request.append_tokens([token]):
                finished.append(request)
        return finished

    def _start_next_batch(self) -> None:
        """Batch the longest waiting prompts, longest first, so that little padding is needed."""
        self._waiting.sort(key=len)
        batch_size = min(_BATCH_SIZE, len(self._waiting))
        self._batch = [self._waiting.pop() for _ in range(batch_size)]
        self._token_stream = self._generate(self._batch)

    def _generate(self, batch: list[Request]) -> Iterator[list[int]]:
        """Yield the next token of every request, without end. `batch[0]` must be the longest."""
        target = self._target
        device = target.device
        max_prompt_len = len(batch[0])
        max_model_len = max_prompt_len + max(request.max_tokens for request in batch)
        sampler = Sampler(self._sampling, len(batch), max_model_len, device)
        sampler.add_requests(range(len(batch)), batch)
        seq_indices = torch.arange(len(batch), device=device)
        cache = target.new_cache()

        # [seqs, max_prompt_len]. The left padding has negative positions.
        positions = torch.arange(-max_prompt_len, 0, device=device)
        positions = positions + sampler.prompt_lengths[:, None]
        attention_mask = positions >= 0
        positions = positions.clamp(min=0)
        while True:
            input_ids = sampler.token_ids.gather(1, positions)
            logits = target.logits(
                input_ids, cache, attention_mask=attention_mask, position_ids=positions
            )
            next_tokens = sampler.sample(logits[:, 0], seq_indices, positions[:, -1])
            positions = positions[:, -1:] + 1
            attention_mask = F.pad(attention_mask, (0, 1), value=True)
            sampler.token_ids.scatter_(1, positions, next_tokens[:, None])
            yield next_tokens.tolist()
