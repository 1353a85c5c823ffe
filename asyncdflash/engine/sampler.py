"""Sampling the next token, on the device.

A draw depends only on its request's seed and its position, and not on the rest of the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.ops.hashing import hash_int64
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.streams import upload
from asyncdflash.target.image_ids import plain_ids


class Sampler:
    """A sampler that keeps each running sequence's tokens, prompt length and seed on the device.

    In a job with images, their tokens are kept as `image_token_id`, which is never sampled.
    With `graphs`, a random draw is compiled. The penalties before it are not.
    """

    def __init__(
        self,
        sampling: SamplingParams,
        num_seqs: int,
        max_model_len: int,
        device: torch.device,
        image_token_id: int | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        self._sample_at = sampling.sample_at
        self._temperature: float | Tensor = sampling.temperature
        if graphs:
            self._sample_at = graphs.compile_dynamic(sampling.sample_at)
            self._temperature = torch.tensor(float(sampling.temperature), device=device)
        self._image_token_id = image_token_id
        self.sampling = sampling
        self.token_ids = torch.zeros(num_seqs, max_model_len, dtype=torch.long, device=device)
        self.prompt_lengths = torch.zeros(num_seqs, dtype=torch.long, device=device)
        self._seeds = torch.zeros(num_seqs, dtype=torch.long, device=device)

    def add_requests(self, seq_indices: Sequence[int], requests: Sequence[Request]) -> None:
        """Copy the requests' tokens, prompt lengths and seeds to the device, in one transfer."""
        header_len = 3  # Each row opens with the sequence index, the prompt's length and the seed.
        max_len = max(len(request) for request in requests)
        packed = np.zeros((len(seq_indices), header_len + max_len), np.int64)
        for row, seq_index, request in zip(packed, seq_indices, requests, strict=True):
            header = [seq_index, len(request.prompt), request.seed]
            row[: header_len + len(request)] = [*header, *request.prompt, *request.reply]
        if self._image_token_id is not None:
            packed[:, header_len:] = plain_ids(packed[:, header_len:], self._image_token_id)
        on_device = upload(packed, self.token_ids.device)
        indices, prompt_lengths, seeds = on_device[:, :header_len].unbind(1)
        self.prompt_lengths[indices] = prompt_lengths
        self._seeds[indices] = hash_int64(seeds)
        self.token_ids[indices, :max_len] = on_device[:, header_len:]

    def sample(self, logits: Tensor, seq_indices: Tensor, positions: Tensor) -> Tensor:
        """Sample the tokens [n] that follow `positions` [n] of the sequences `seq_indices` [n].

        `logits` [n, vocab] are the model's at those positions.
        """
        logits = self._apply_penalties(logits, seq_indices, positions)
        if self.sampling.temperature == 0:
            return logits.argmax(-1)
        return self._sample_at(logits, self.noise_keys(seq_indices, positions), self._temperature)

    def probabilities(self, logits: Tensor, seq_indices: Tensor, positions: Tensor) -> Tensor:
        """Return the distribution [n, vocab] that `sample` draws from, given the same arguments."""
        return self.sampling.probabilities(self._apply_penalties(logits, seq_indices, positions))

    def noise_keys(self, seq_indices: Tensor, positions: Tensor, stream: int = 0) -> Tensor:
        """Hash each sequence's seed and a position into an int64 key for random numbers.

        The two tensors broadcast. Each `stream` gives independent keys for the same position.
        """
        return hash_int64(self._seeds[seq_indices] + positions + (stream << 32))

    def _apply_penalties(self, logits: Tensor, seq_indices: Tensor, positions: Tensor) -> Tensor:
        """Penalise `logits` [n, vocab] for each sequence's tokens up to its position, inclusive.

        An image's token is ruled out, in place.
        """
        if self._image_token_id is not None:
            logits[:, self._image_token_id].fill_(-torch.inf)
        if not self.sampling.has_penalties:
            return logits
        all_positions = torch.arange(self.token_ids.shape[1], device=seq_indices.device)
        context_mask = all_positions <= positions[:, None]
        reply_mask = context_mask & (all_positions >= self.prompt_lengths[seq_indices, None])
        return self.sampling.apply_penalties(
            logits, self.token_ids[seq_indices], context_mask, reply_mask
        )
