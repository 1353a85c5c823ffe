"""Continuous batching: which requests run, and which pages of the KV cache each one holds."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

# The share of the pages that is left for the running sequences to grow into.
_WATERMARK = 0.04
# Prompts are read in groups of this share of the running ones: one alone costs as much as a step.
_GROUP = 1 / 16


@dataclass(eq=False)
class Request:
    """`gains` has the number of tokens that each pass added to the reply."""

    prompt: list[int]
    limit: int
    end_ids: tuple[int, ...] = ()
    seed: int = 0
    reply: list[int] = field(default_factory=list)
    gains: list[int] = field(default_factory=list)
    done: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)

    def take(self, tokens: list[int]) -> bool:
        """Append them, up to an end token or the limit. Returns whether that was reached."""
        before = len(self.reply)
        for token in tokens:
            self.reply.append(token)
            if token in self.end_ids or len(self.reply) >= self.limit:
                self.done = True
                break
        self.gains.append(len(self.reply) - before)
        return self.done


class Scheduler:
    """A running request has a row, in which `table` lists its pages and `positions` has the place
    of its next input token. Row 0 and page 0 are never given out: they take a batch's padding.

    When pages run out, the newest request gives up its own, and is later read again from its start.
    A row's first `ring` pages are among the first `window_pages`, which sliding layers have too.
    """

    def __init__(
        self, rows: int, length: int, pages: int, page_size: int, ring: int, window_pages: int
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, int] = {}
        self.table = np.zeros((1 + rows, -(-length // page_size)), np.int32)
        self.positions = np.zeros(1 + rows, np.int64)
        self.evictions = 0
        self._held = np.zeros(1 + rows, np.int64)
        self._page_size, self._ring, self._sizes = page_size, ring, np.array([window_pages, pages])
        self._free_rows, self._free_window = (
            list(range(rows, 0, -1)),
            list(range(window_pages, 0, -1)),
        )
        self._free_others = list(range(pages, window_pages, -1))

    def schedule(self, width: int, prefill_tokens: int) -> list[Request]:
        """Make room for each running request's next `width` tokens, and return the new ones."""
        evictions, rows = self.evictions, self.rows()
        short = rows[self.positions[rows] + width > self._held[rows] * self._page_size]
        for row in short.tolist():
            while self._held[row] and not self._grow(row, width):
                self.waiting.appendleft(newest := next(reversed(self.running)))
                self._free(self.running.pop(newest))
                self.evictions += 1
        count = self._admissible(width, prefill_tokens) if evictions == self.evictions else 0
        admitted = [self.waiting.popleft() for _ in range(count)]
        for request in admitted:
            self.running[request] = row = self._free_rows.pop()
            self.positions[row] = len(request) - 1
            self._grow(row, width)
        return admitted

    def rows(self) -> np.ndarray:
        """Those of the running requests, oldest first."""
        return np.fromiter(self.running.values(), np.int64, len(self.running))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._free(self.running.pop(request))
        else:
            self.waiting.remove(request)

    def _admissible(self, width: int, tokens: int) -> int:
        spare = (_WATERMARK * self._sizes).astype(int) * bool(self.running)
        in_window, pages = (self._room() - spare).tolist()
        count = 0
        for request in self.waiting:
            needed = -(-(len(request) - 1 + width) // self._page_size)
            in_window, pages = in_window - min(needed, self._ring), pages - needed
            if min(in_window, pages) < 0 or count == len(self._free_rows):
                return count if count >= _GROUP * len(self.running) else 0
            if (tokens := tokens - len(request)) < 0 and count:
                break
            count += 1
        return count

    def _room(self) -> tuple[int, int]:
        """The free pages that a ring can use, and all that are free."""
        return len(self._free_window), len(self._free_window) + len(self._free_others)

    def _grow(self, row: int, width: int) -> bool:
        held, needed = self._held[row], -(-(self.positions[row] + width) // self._page_size)
        in_window, pages = self._room()
        if min(needed, self._ring) - held > in_window or needed - held > pages:
            return False
        for index in range(held, needed):
            others = index >= self._ring and self._free_others
            self.table[row, index] = (others or self._free_window).pop()
        self._held[row] = needed
        return True

    def _free(self, row: int) -> None:
        pages = self.table[row, : self._held[row]]
        self._free_window += pages[pages <= self._sizes[0]].tolist()
        self._free_others += pages[pages > self._sizes[0]].tolist()
        self._free_rows.append(row)
        self.table[row] = self._held[row] = 0
