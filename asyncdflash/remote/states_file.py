"""Reading the safetensors file in which vLLM hands over one request's hidden states."""

import json
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncdflash.remote.faults import Fault, FaultCause

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CHUNK_BYTES = 2**24
# A safetensors file opens with the length of its JSON header, in this many bytes.
_HEADER_LENGTH_BYTES = 8


class StatesFile:
    """An open file with the hidden states of `token_ids`, of the `shape` [tokens, layers, hidden].

    It stays readable after its path is deleted, and closing it then frees its space. The states
    are read and not mapped: safetensors' own reader would fault in every page, and then copy it.
    """

    def __init__(self, path: Path, token_ids: list[int]) -> None:
        """Open the file. Raises a Fault if it is damaged, or is of other tokens."""
        self.folder = path.parent
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)  # A request can be cancelled at any point.
        try:
            stored_ids = self._read_header(path)
            self._check_tokens(stored_ids, token_ids)
        except BaseException:
            self.close()
            raise

    def chunks(
        self, device: torch.device, start: int = 0, stop: int | None = None
    ) -> Iterator[Tensor]:
        """Yield the tokens [start, stop) on `device`, in chunks [some tokens, layers, hidden].

        For a GPU they go through pinned memory, so that one is copied while the next is read.
        """
        token_count, layer_count, hidden_size = self.shape
        stop = token_count if stop is None else min(stop, token_count)
        bytes_per_token = layer_count * hidden_size * self.dtype.itemsize
        tokens_per_chunk = max(1, _CHUNK_BYTES // bytes_per_token)
        to_gpu = device.type == "cuda"
        for first_token in range(start, stop, tokens_per_chunk):
            chunk_bytes = min(tokens_per_chunk, stop - first_token) * bytes_per_token
            raw = torch.empty(chunk_bytes, dtype=torch.uint8, pin_memory=to_gpu)
            offset = self._data_offset + first_token * bytes_per_token
            bytes_read = os.preadv(self._file.fileno(), [raw.numpy().data], offset)
            if bytes_read < chunk_bytes:
                raise Fault(FaultCause.FILE_TRUNCATED)
            yield (
                raw.to(device, non_blocking=to_gpu)
                .view(self.dtype)
                .view(-1, layer_count, hidden_size)
            )

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the tokens [start, stop) as [tokens, layers, hidden] on the CPU, if all finite."""
        states = torch.cat(list(self.chunks(torch.device("cpu"), start, stop)))
        if not torch.stack(states.aminmax()).isfinite().all():
            raise Fault(FaultCause.NOT_FINITE)
        return states

    def close(self) -> None:
        self._file.close()

    def _read_header(self, path: Path) -> np.ndarray:
        """Note the hidden states' dtype, shape and offset, and return the file's token ids."""
        try:
            with safe_open(path, "np") as file:  # This checks the header against the file's size.
                stored_ids: np.ndarray = file.get_tensor("token_ids")
            header_length = int.from_bytes(self._file.read(_HEADER_LENGTH_BYTES), "little")
            entry = json.loads(self._file.read(header_length))["hidden_states"]
            self.dtype = _DTYPES[entry["dtype"]]
            self._data_offset = _HEADER_LENGTH_BYTES + header_length + entry["data_offsets"][0]
            token_count, layer_count, hidden_size = entry["shape"]
        except (SafetensorError, ValueError, KeyError, TypeError):
            raise Fault(FaultCause.FILE_DAMAGED) from None
        if layer_count == 0 or hidden_size == 0:
            raise Fault(FaultCause.FILE_DAMAGED)
        self.shape: tuple[int, int, int] = (token_count, layer_count, hidden_size)
        return stored_ids

    def _check_tokens(self, stored_ids: np.ndarray, expected_ids: list[int]) -> None:
        """Raise a Fault unless the file has hidden states for exactly the expected tokens."""
        token_count = self.shape[0]
        if token_count != len(expected_ids):
            raise Fault(
                FaultCause.WRONG_TOKENS,
                f"it gave the states of {token_count:,} tokens for {len(expected_ids):,}",
            )
        if not np.array_equal(stored_ids, expected_ids):
            raise Fault(FaultCause.WRONG_TOKENS)
