"""How many helper processes should compile the training step while replies are being written.

Each takes GPU memory from the KV cache for the whole of regeneration. So they pay in a short job,
but not where the smaller cache costs more time than they save.
"""

from collections.abc import Callable
from typing import NamedTuple

from asyncdflash.planning.memory import precompile_memory_bytes
from asyncdflash.planning.sizes import GIB

# The host's seconds with an empty compile cache, fitted to whole jobs: to import PyTorch in a
# helper, and to compile the drafter's step for one block size.
_IMPORT_SECONDS = 18
_BLOCK_SIZE_SECONDS = 22
# The helpers take at most this share of the memory that is left for a KV cache.
_MAX_MEMORY_SHARE = 1 / 3
# A helper gets this multiple of its tensors' memory, because the allocator caches some more.
_MEMORY_MARGIN = 1.25
# The replies' lengths are a guess, so only this share of their estimated time is relied on.
_RELIABLE_SHARE = 1 / 2


class CompilePlan(NamedTuple):
    """Who compiles the drafter's step for its `block_sizes`, of which a curriculum has two.

    Without `helpers` the run does, after regeneration. Each takes `helper_bytes` of GPU memory.
    """

    block_sizes: int
    helpers: int = 0
    helper_bytes: int = 0

    @property
    def reserved_bytes(self) -> int:
        """The GPU memory that the KV cache must leave free."""
        return self.helpers * self.helper_bytes

    def within(self, free_bytes: float) -> "CompilePlan":
        """Return the plan with no more helpers than may share this much free memory."""
        fitting = max(0, int(_MAX_MEMORY_SHARE * free_bytes / max(1, self.helper_bytes)))
        return self._replace(helpers=min(self.helpers, fitting))

    def seconds_after(self, regeneration_seconds: float) -> float:
        """Return how long the run waits for the compiler after a regeneration of this length."""
        work = self.block_sizes * _BLOCK_SIZE_SECONDS
        if not self.helpers:
            return work
        return max(0, _IMPORT_SECONDS + work / self.helpers - regeneration_seconds)


def helper_bytes(memory_plan: dict[str, float]) -> int:
    """Return the GPU memory to set aside for one helper."""
    return int(_MEMORY_MARGIN * precompile_memory_bytes(memory_plan))


def spare_bytes(available_bytes: float, memory_plan: dict[str, float]) -> float:
    """Return what all of training leaves of `available_bytes`. Helpers may run until it begins."""
    return available_bytes - GIB * sum(memory_plan.values())


def plan_compilation(
    block_sizes: int,
    helper_bytes: int,
    cache_bytes: float,
    regeneration_seconds: Callable[[float], float],
) -> CompilePlan:
    """Choose the number of helpers with which the first training step comes soonest.

    `cache_bytes` is the KV cache's memory without helpers. `regeneration_seconds` gives the time to
    write the replies with a cache of so many bytes.
    """

    def seconds_until_training(plan: CompilePlan) -> float:
        writing = regeneration_seconds(cache_bytes - plan.reserved_bytes)
        return writing + plan.seconds_after(_RELIABLE_SHARE * writing)

    plans = [CompilePlan(block_sizes, helpers, helper_bytes) for helpers in range(block_sizes + 1)]
    return min((plan.within(cache_bytes) for plan in plans), key=seconds_until_training)
