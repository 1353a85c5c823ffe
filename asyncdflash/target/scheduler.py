"""Writing many replies at once. Each function yields the replies that a piece of work finished."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from asyncdflash.target.kv_cache import KVCache
from asyncdflash.target.model import Target

Choose = Callable[[Tensor], Tensor]

_PREFILL_TOKENS = 16384


@dataclass
class Request:
    prompt: list[int]
    limit: int
    end_ids: tuple[int, ...]
    reply: list[int] = field(default_factory=list)

    @property
    def done(self) -> bool:
        ended = bool(self.reply) and self.reply[-1] in self.end_ids
        return ended or len(self.reply) >= self.limit

    def take(self, tokens: list[int]) -> None:
        self.reply += cut_reply(tokens, self.limit - len(self.reply), self.end_ids)


def write_batched(
    cache: KVCache,
    step: Callable[[Tensor, Tensor], Tensor],
    requests: list[Request],
    choose: Choose,
    device: torch.device,
) -> Iterator[int]:
    """Continuous batching: a finished reply gives its entry to a waiting prompt.

    `step` is the cache's own, or a graph of it. On a GPU it runs on all entries, several times
    between two looks at the tokens. On a CPU each entry costs, so it runs on the busy ones alone.
    """
    gpu = device.type == "cuda"
    waiting = sorted((r for r in requests if not r.done), key=lambda r: len(r.prompt))
    busy: dict[int, Request] = {}
    while waiting or busy:
        # Prompts are read in groups, since one alone would cost as much as a step.
        if waiting and len(busy) <= cache.size * 7 // 8:
            _admit(cache, waiting, busy, device)
        while not gpu and (last := max(busy)) >= len(busy):
            hole = min(set(range(last)) - busy.keys())
            cache.move(last, hole)
            busy[hole] = busy.pop(last)

        state = [(0, 0, 0)] * (cache.size if gpu else len(busy))
        for entry, request in busy.items():
            length = len(request.prompt) + len(request.reply)
            state[entry] = ((request.reply or request.prompt)[-1], length - 1, 1)
        ids, positions, moving = torch.tensor(state, device=device).unbind(1)
        chosen = []
        for _ in range(8 if gpu else 1):
            ids = choose(step(ids, positions))
            positions = (positions + moving).clamp(max=cache.length - 1)
            chosen.append(ids)
        tokens = torch.stack(chosen, 1).tolist()
        for entry, request in busy.items():
            request.take(tokens[entry])
        before, busy = len(busy), {entry: r for entry, r in busy.items() if not r.done}
        yield before - len(busy)


def _admit(
    cache: KVCache, waiting: list[Request], busy: dict[int, Request], device: torch.device
) -> None:
    """Give every free entry a prompt, longest first. A prompt's last token is left to the step."""
    free = [entry for entry in range(cache.size) if entry not in busy][: len(waiting)]
    while free:
        width = len(waiting[-1].prompt)
        count = max(1, _PREFILL_TOKENS // width)
        entries, free = free[:count], free[count:]
        busy.update((entry, waiting.pop()) for entry in entries)
        ids = [busy[entry].prompt + [0] * (width - len(busy[entry].prompt)) for entry in entries]
        cache.fill(torch.tensor(entries, device=device), torch.tensor(ids, device=device))


def write_padded(
    target: Target, size: int, requests: list[Request], choose: Choose
) -> Iterator[int]:
    """For a target that does not pack: batches padded on the left, on its own cache."""
    waiting = sorted((r for r in requests if not r.done), key=lambda r: -len(r.prompt))
    for first in range(0, len(waiting), size):
        batch = waiting[first : first + size]
        gaps = [len(batch[0].prompt) - len(request.prompt) for request in batch]
        rows = [[0] * gap + request.prompt for gap, request in zip(gaps, batch, strict=True)]
        ids = torch.tensor(rows, device=target.device)
        positions = torch.arange(ids.shape[1]) - torch.tensor(gaps)[:, None]
        positions, seen = positions.clamp(min=0).to(ids.device), (positions >= 0).to(ids.device)
        cache = target.new_cache()
        while busy := [(row, request) for row, request in enumerate(batch) if not request.done]:
            ids = choose(target.logits(ids, cache, attention_mask=seen, position_ids=positions))
            positions = positions[:, -1:] + 1
            seen = torch.nn.functional.pad(seen, (0, 1), value=True)
            tokens = ids.tolist()
            for row, request in busy:
                request.take(tokens[row])
            yield sum(request.done for _, request in busy)


def cut_reply(tokens: list[int], limit: int, end_ids: tuple[int, ...]) -> list[int]:
    ends = (index + 1 for index, token in enumerate(tokens) if token in end_ids)
    return tokens[: min(limit, next(ends, limit))]
