"""Continuous batching: which requests run, and which pages of the KV cache each one holds."""

import math
from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from asyncdflash.engine.prefix_cache import PrefixCache
from asyncdflash.engine.request import Request
from asyncdflash.engine.sizing import PREFILL_CHUNK_LEN

# The share of the pages that new requests leave free, for the running ones to grow into.
_WATERMARK = 0.04
# When the cache is nearly full, new requests wait until they number this share of the running
# ones, because the prefill of a single prompt costs as much as a whole decode step.
_MIN_PREFILL_GROUP = 1 / 16

_by_arrival = attrgetter("arrival")


class Scheduler:
    """A first-come-first-served scheduler that also allocates the KV cache's pages.

    When pages run out, the request of the newest conversation is preempted: it gives up its pages,
    and is later prefilled again.

    With `shares_prefixes`, a new sequence begins with the pages that others hold for the same first
    tokens. The caller must then prefill the admitted requests in their order.

    Between two turns, a conversation is *parked*: its sequence keeps its pages and does not run.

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
        shares_prefixes: bool = False,
    ) -> None:
        self._num_pages = num_pages
        self._page_size = page_size
        self._ring_pages = ring_pages
        self._num_window_pages = num_window_pages
        self._prefix_cache = PrefixCache(page_size, shares_prefixes)

        self.waiting: deque[Request] = deque()
        # Each request's sequence index. A parked request is finished, or is waiting.
        self.running: dict[Request, int] = {}
        self.parked: dict[Request, int] = {}
        self.num_preemptions = 0
        self._num_arrivals = 0

        # These arrays are indexed by sequence. Index 0 and page 0 are kept for a batch's padding.
        max_pages_per_seq = math.ceil(max_model_len / page_size)
        self.block_table = np.zeros((1 + max_num_seqs, max_pages_per_seq), np.int32)
        # The tokens in the KV cache, which is also the position of the next input token.
        self.num_computed_tokens = np.zeros(1 + max_num_seqs, np.int64)
        self._num_held_pages = np.zeros(1 + max_num_seqs, np.int64)

        # By page: the number of sequences that hold it.
        self._ref_counts = np.zeros(1 + num_pages, np.int64)
        self._free_seq_indices = list(range(max_num_seqs, 0, -1))
        self._free_window_pages = list(range(num_window_pages, 0, -1))
        self._free_full_only_pages = list(range(num_pages, num_window_pages, -1))

    def add(self, request: Request, num_reused_tokens: int = 0) -> None:
        """Queue a request, which reuses that many tokens of the parked one that it `follows`."""
        previous = request.follows
        request.follows = None  # A chain of turns would keep all their prompts in memory.
        self._num_arrivals += 1
        request.arrival = previous.arrival if previous else self._num_arrivals
        insort_right(self.waiting, request, key=_by_arrival)
        if previous in self.parked:
            seq_index = self.parked.pop(previous)
            self._rewind(seq_index, num_reused_tokens)
            if self.num_computed_tokens[seq_index]:
                self.parked[request] = seq_index
            else:
                self._free_sequence(seq_index)

    def schedule(self, query_len: int, max_num_batched_tokens: int) -> dict[Request, int]:
        """Allocate pages for a step of `query_len` tokens a sequence, and admit waiting requests.

        Returns the newly admitted requests, each with the position from which the caller must
        prefill it.
        """
        for request in [request for request in self.parked if request.done]:
            if not request.keeps_cache:
                self._free_sequence(self.parked.pop(request))
        preemptions_before = self.num_preemptions
        seq_indices = self.running_seq_indices()
        capacities = self._num_held_pages[seq_indices] * self._page_size
        needs_pages = self.num_computed_tokens[seq_indices] + query_len > capacities
        for seq_index in seq_indices[needs_pages].tolist():
            # A sequence that holds no page has itself been preempted.
            while self._num_held_pages[seq_index] and not self._try_allocate(seq_index, query_len):
                self._preempt_newest()
        if self.num_preemptions > preemptions_before:
            return {}

        self._make_room_for_oldest(query_len)
        admitted = {}
        for _ in range(self._count_admissible(query_len, max_num_batched_tokens)):
            request = self.waiting.popleft()
            admitted[request] = self.num_reused_tokens(request)
            seq_index = self.parked.pop(request, None) or self._start_sequence(request)
            self.running[request] = seq_index
            # Prefill stops before the last token, which is the first decode step's input.
            self.num_computed_tokens[seq_index] = len(request) - 1
            self._try_allocate(seq_index, query_len)
            self._prefix_cache.add(request, self._pages_of(seq_index).tolist())
        return admitted

    def running_seq_indices(self) -> np.ndarray:
        """Return the sequence indices of the running requests, in the order of their admission."""
        return np.fromiter(self.running.values(), np.int64, len(self.running))

    def ring_pages_of(self, seq_index: int) -> list[int]:
        """Return the pages that a sequence holds in the sliding-window layers."""
        pages: list[int] = self._pages_of(seq_index)[: self._ring_pages].tolist()
        return pages

    def finish(self, request: Request) -> None:
        """Park a finished request if it `keeps_cache`, and otherwise remove it."""
        if request.keeps_cache and request in self.running:
            self.parked[request] = self.running.pop(request)
        else:
            self.remove(request)

    def remove(self, request: Request) -> None:
        """Drop a running or waiting request, and free what it holds."""
        if request not in self.running:
            self.waiting.remove(request)
        if seq_index := self.running.pop(request, 0) or self.parked.pop(request, 0):
            self._free_sequence(seq_index)

    def _preempt_newest(self) -> None:
        """Free the pages of the newest conversation. If it was running, it waits again."""
        request = max([*self.parked, *reversed(self.running)], key=_by_arrival)
        if request in self.running:
            insort_left(self.waiting, request, key=_by_arrival)
        self._free_sequence(self.running.pop(request, 0) or self.parked.pop(request))
        self.num_preemptions += 1

    def _make_room_for_oldest(self, query_len: int) -> None:
        """Free newer parked conversations until the first waiting request fits.

        Conversations grow with each turn. If all took turns in a cache that is too small for them,
        none would find its tokens there.
        """
        while self.waiting and self.parked and not next(self._fit_waiting(query_len)):
            newest = max(self.parked, key=_by_arrival)
            if newest.arrival <= self.waiting[0].arrival:
                return
            self._free_sequence(self.parked.pop(newest))
            self.num_preemptions += 1

    def _count_admissible(self, query_len: int, max_num_batched_tokens: int) -> int:
        """Count the requests at the front of the waiting queue that should start in this step.

        Their prompts fill one prefill pass, with the padding of their last chunks: a second pass
        for a few tokens would read all weights again.
        The first is admitted even if it alone exceeds `max_num_batched_tokens`.
        """
        chunks_left = max_num_batched_tokens // PREFILL_CHUNK_LEN
        count = 0
        for request, fits in zip(self.waiting, self._fit_waiting(query_len), strict=True):
            if not fits:
                is_worth_a_prefill = count >= _MIN_PREFILL_GROUP * len(self.running)
                return count if is_worth_a_prefill else 0
            num_prefill_tokens = len(request) - 1 - self.num_reused_tokens(request)
            chunks_left -= math.ceil(num_prefill_tokens / PREFILL_CHUNK_LEN)
            if chunks_left < 0 and count > 0:
                break
            count += 1
        return count

    def _fit_waiting(self, query_len: int) -> Iterator[bool]:
        """Yield whether each waiting request fits in the cache, along with those before it.

        Each needs a sequence index, and pages for its prompt and one step of `query_len` tokens.
        """
        window_pages_left = len(self._free_window_pages)
        pages_left = self._num_free_pages
        indices_left = len(self._free_seq_indices)
        if self.running:
            window_pages_left -= int(_WATERMARK * self._num_window_pages)
            pages_left -= int(_WATERMARK * self._num_pages)
        for request in self.waiting:
            if request in self.parked:
                num_held = self._num_held_pages[self.parked[request]]
            else:
                num_held = len(self._prefix_cache.find(request))
            num_needed = math.ceil((len(request) - 1 + query_len) / self._page_size)
            window_pages_left -= max(0, min(num_needed, self._ring_pages) - num_held)
            pages_left -= max(0, num_needed - num_held)
            indices_left -= request not in self.parked
            yield min(window_pages_left, pages_left, indices_left) >= 0

    def num_reused_tokens(self, request: Request) -> int:
        """Return how many first tokens of a waiting request are in the cache."""
        if request in self.parked:
            return int(self.num_computed_tokens[self.parked[request]])
        return len(self._prefix_cache.find(request)) * self._page_size

    @property
    def _num_free_pages(self) -> int:
        return len(self._free_window_pages) + len(self._free_full_only_pages)

    def _pages_of(self, seq_index: int) -> np.ndarray:
        return self.block_table[seq_index, : self._num_held_pages[seq_index]]

    def _start_sequence(self, request: Request) -> int:
        """Return a free sequence index, which now holds the cached pages of the prompt."""
        seq_index = self._free_seq_indices.pop()
        if pages := self._prefix_cache.find(request):
            self.block_table[seq_index, : len(pages)] = pages
            self._num_held_pages[seq_index] = len(pages)
            self._ref_counts[pages] += 1
        return seq_index

    def _rewind(self, seq_index: int, num_tokens: int) -> None:
        """Go back to where a sequence had `num_tokens`, so that it overwrites the later ones.

        If that would change a shared page, the sequence goes further back, to the start of a page.
        It then gives up all pages from there on.
        """
        num_intact_pages = num_tokens // self._page_size
        overwritten = self._pages_of(seq_index)[num_intact_pages:]
        if (self._ref_counts[overwritten] > 1).any():
            self._release_pages(seq_index, keep=num_intact_pages)
            num_tokens = num_intact_pages * self._page_size
        else:
            self._prefix_cache.forget(overwritten.tolist())
        self.num_computed_tokens[seq_index] = num_tokens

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
            self._ref_counts[page] = 1
        self._num_held_pages[seq_index] = max(num_held, num_needed)
        return True

    def _free_sequence(self, seq_index: int) -> None:
        self._release_pages(seq_index, keep=0)
        self._free_seq_indices.append(seq_index)

    def _release_pages(self, seq_index: int, keep: int) -> None:
        """Take all but the first `keep` pages from a sequence.

        Each that no other sequence holds returns to the pool that it came from.
        """
        pages = self._pages_of(seq_index)[keep:]
        self._ref_counts[pages] -= 1
        freed = pages[self._ref_counts[pages] == 0]
        self._prefix_cache.forget(freed.tolist())
        is_window_page = freed <= self._num_window_pages
        self._free_window_pages += freed[is_window_page].tolist()
        self._free_full_only_pages += freed[~is_window_page].tolist()
        self.block_table[seq_index, keep:] = 0
        self._num_held_pages[seq_index] = keep
