"""Continuous batching: which requests run, and which pages of the KV cache each one holds."""

import math
from collections import deque

import numpy as np

from asyncdflash.engine.request import Request

# The share of the pages that new requests leave free, for the running ones to grow into.
_WATERMARK = 0.04
# When the cache is nearly full, new requests wait until they number this share of the running
# ones, because the prefill of a single prompt costs as much as a whole decode step.
_MIN_PREFILL_GROUP = 1 / 16


class Scheduler:
    """A first-come-first-served scheduler that also allocates the KV cache's pages.

    When pages run out, the newest request is preempted: it gives up its pages, and is later
    prefilled again from its first token.

    There are two pools of pages. The *window pages*, numbered 1 to `num_window_pages`, exist in all
    layers. The others exist only in the full-attention layers. A sliding-window layer reuses the
    first `ring_pages` pages of a sequence as a ring buffer, so those must be window pages.
    """

    def __init__(
        self,
        max_num_seqs: int,
        max_model_len: int,
        num_pages: int,
        page_size: int,
        ring_pages: int,
        num_window_pages: int,
    ) -> None:
        self._num_pages = num_pages
        self._page_size = page_size
        self._ring_pages = ring_pages
        self._num_window_pages = num_window_pages

        self.waiting: deque[Request] = deque()
        self.running: dict[Request, int] = {}  # Each request's sequence index, oldest first.
        self.num_preemptions = 0

        # These arrays are indexed by sequence. Index 0 and page 0 are kept for a batch's padding.
        max_pages_per_seq = math.ceil(max_model_len / page_size)
        self.block_table = np.zeros((1 + max_num_seqs, max_pages_per_seq), np.int32)
        # The tokens in the KV cache, which is also the position of the next input token.
        self.num_computed_tokens = np.zeros(1 + max_num_seqs, np.int64)
        self._num_held_pages = np.zeros(1 + max_num_seqs, np.int64)

        self._free_seq_indices = list(range(max_num_seqs, 0, -1))
        self._free_window_pages = list(range(num_window_pages, 0, -1))
        self._free_full_only_pages = list(range(num_pages, num_window_pages, -1))

    def schedule(self, query_len: int, max_num_batched_tokens: int) -> list[Request]:
        """Allocate pages for a step of `query_len` tokens a sequence, and admit waiting requests.

        Returns the newly admitted requests, which the caller must prefill.
        """
        preemptions_before = self.num_preemptions
        seq_indices = self.running_seq_indices()
        capacities = self._num_held_pages[seq_indices] * self._page_size
        needs_pages = self.num_computed_tokens[seq_indices] + query_len > capacities
        for seq_index in seq_indices[needs_pages].tolist():
            # A sequence that holds no page has itself been preempted.
            while self._num_held_pages[seq_index] and not self._try_allocate(seq_index, query_len):
                self._preempt_newest()
        if self.num_preemptions > preemptions_before:
            return []

        num_admitted = self._count_admissible(query_len, max_num_batched_tokens)
        admitted = [self.waiting.popleft() for _ in range(num_admitted)]
        for request in admitted:
            seq_index = self._free_seq_indices.pop()
            self.running[request] = seq_index
            # Prefill stops before the last token, which is the first decode step's input.
            self.num_computed_tokens[seq_index] = len(request) - 1
            self._try_allocate(seq_index, query_len)
        return admitted

    def running_seq_indices(self) -> np.ndarray:
        """Return the sequence indices of the running requests, oldest first."""
        return np.fromiter(self.running.values(), np.int64, len(self.running))

    def remove(self, request: Request) -> None:
        """Drop a running or waiting request, and free what it holds."""
        if request in self.running:
            self._free_sequence(self.running.pop(request))
        else:
            self.waiting.remove(request)

    def _preempt_newest(self) -> None:
        """Free the newest running request's pages, and put it at the front of the waiting queue."""
        request, seq_index = self.running.popitem()
        self._free_sequence(seq_index)
        self.waiting.appendleft(request)
        self.num_preemptions += 1

    def _count_admissible(self, query_len: int, max_num_batched_tokens: int) -> int:
        """Count the requests at the front of the waiting queue that should start in this step.

        Each needs a sequence index, and pages for its prompt and one step of `query_len` tokens.
        The first is admitted even if it alone exceeds `max_num_batched_tokens`.
        """
        window_pages_left = len(self._free_window_pages)
        pages_left = self._num_free_pages
        if self.running:
            window_pages_left -= int(_WATERMARK * self._num_window_pages)
            pages_left -= int(_WATERMARK * self._num_pages)
        token_budget = max_num_batched_tokens

        count = 0
        for request in self.waiting:
            pages_needed = math.ceil((len(request) - 1 + query_len) / self._page_size)
            window_pages_left -= min(pages_needed, self._ring_pages)
            pages_left -= pages_needed
            is_full = min(window_pages_left, pages_left) < 0 or count == len(self._free_seq_indices)
            if is_full:
                is_worth_a_prefill = count >= _MIN_PREFILL_GROUP * len(self.running)
                return count if is_worth_a_prefill else 0
            token_budget -= len(request)
            if token_budget < 0 and count > 0:
                break
            count += 1
        return count

    @property
    def _num_free_pages(self) -> int:
        return len(self._free_window_pages) + len(self._free_full_only_pages)

    def _try_allocate(self, seq_index: int, num_new_tokens: int) -> bool:
        """Extend a sequence's block table to hold more tokens, or return False if pages are short.

        A sequence's first pages are the sliding-window layers' ring buffer, so they come from the
        pool that all layers have. Later ones come from the pool that only full-attention layers
        have, while that lasts.
        """
        num_held = self._num_held_pages[seq_index]
        num_needed = math.ceil(
            (self.num_computed_tokens[seq_index] + num_new_tokens) / self._page_size
        )
        num_new_ring_pages = min(num_needed, self._ring_pages) - num_held
        if num_new_ring_pages > len(self._free_window_pages):
            return False
        if num_needed - num_held > self._num_free_pages:
            return False
        for index in range(num_held, num_needed):
            if index >= self._ring_pages and self._free_full_only_pages:
                page = self._free_full_only_pages.pop()
            else:
                page = self._free_window_pages.pop()
            self.block_table[seq_index, index] = page
        self._num_held_pages[seq_index] = num_needed
        return True

    def _free_sequence(self, seq_index: int) -> None:
        """Return each of a sequence's pages to the pool that it came from, and free its index."""
        pages = self.block_table[seq_index, : self._num_held_pages[seq_index]]
        is_window_page = pages <= self._num_window_pages
        self._free_window_pages += pages[is_window_page].tolist()
        self._free_full_only_pages += pages[~is_window_page].tolist()
        self._free_seq_indices.append(seq_index)
        self.block_table[seq_index] = 0
        self._num_held_pages[seq_index] = 0
