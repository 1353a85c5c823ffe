"""Filling the compiler's cache for the drafter in helper processes, while the run goes on.

A thread cannot do it: compiling changes state that the whole process shares.
"""

import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import product
from tempfile import TemporaryFile
from typing import NamedTuple

import anyio
import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.events import Emit, Notice
from asyncdflash.runtime.child import module_process
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.data_parallel import OptimizerShard
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.micro_batches import empty_rows, split_row
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica


class StepToCompile(NamedTuple):
    """All that the compiled code of a replica's training step depends on.

    It is for number `replica` of the `replicas` in this process. `share` selects the shapes to
    compile, from those of `plan.anchor_counts`.
    """

    config: DrafterConfig
    plan: Plan
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    replicas: int
    rank: int
    processes: int
    distillation: Distillation | None = None
    share: slice = slice(None)
    replica: int = 0


Wait = Callable[[], Awaitable[None]]


@asynccontextmanager
async def precompiling(
    steps: Sequence[StepToCompile], helpers: int, emit: Emit
) -> AsyncIterator[Wait]:
    """Start `helpers` processes for each of these training steps, and yield a wait for their end.

    They divide their step's block sizes among them. A helper's failure is only a notice. Leaving
    the block kills them.
    """
    async with AsyncExitStack() as stack:
        waits = []
        for step, index in product(steps, range(helpers)):
            own_step = step._replace(share=slice(index, None, helpers))
            helper = helper_process(partial(compile_step, own_step), step.device)
            waits.append(await stack.enter_async_context(helper))

        async def wait_for_all() -> None:
            """Wait for the helpers, and give a notice for each distinct failure."""
            for failure in {await wait() for wait in waits}:
                if failure:
                    message = f"compiling ahead failed, which only costs time: {failure}"
                    emit(Notice(message=message))

        yield wait_for_all


@asynccontextmanager
async def helper_process(
    work: Callable[[], None], device: torch.device
) -> AsyncIterator[Callable[[], Awaitable[str | None]]]:
    """Start a process that does `work` on `device`, and yield a wait for it.

    `work` is pickled. Leaving the block kills the process.
    """
    with TemporaryFile() as stdin, TemporaryFile() as stderr:
        pickle.dump((work, device), stdin)
        stdin.seek(0)
        async with module_process(
            __name__, stdin=stdin, stdout=subprocess.DEVNULL, stderr=stderr
        ) as process:

            async def wait() -> str | None:
                """Wait for the process. If it failed, return its last error line or its status."""
                status = await process.wait()
                if status == 0:
                    return None
                stderr.seek(0)
                last_line = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                return last_line or f"status {status}"

            yield wait


def compile_step(step: StepToCompile) -> None:
    """Warm up a replica of zero weights on empty rows, which fills the compiler's disk cache."""
    config = step.config
    plan = step.plan
    zeros = torch.zeros(config.vocab_size, config.hidden_size, dtype=step.dtype, device=step.device)
    head_class = Float8Head if step.fp8 else FrozenHead
    head = head_class(config, zeros, zeros)  # The embedding and the LM head.
    # The rank and the world's size decide the size of the optimizer's shard.
    world = World()
    world.rank = step.rank
    world.size = step.processes
    # The mode "off" compiles, and only leaves out the CUDA graphs.
    replica = Replica(head, plan, Graphs("off", step.device), distillation=step.distillation)
    shard = OptimizerShard(replica, plan, world, index=step.replica, local_replicas=step.replicas)

    micro_batches = [
        (torch.from_numpy(tokens), torch.from_numpy(anchors))
        for row in empty_rows(plan)[step.share]
        for tokens, anchors, _ in split_row(row, config, plan.micro_batches)
    ]
    shard.warm_up(micro_batches, replica.make_buffer(plan.row_length))


async def _main() -> None:
    """Run a helper process: do the work that is pickled on its standard input."""
    work, device = pickle.load(sys.stdin.buffer)
    async with start_executor("drafter", device) as executor:
        try:
            await executor.run(work)
        except Exception as error:
            # The run quotes the last line of the standard error in its notice.
            sys.exit(f"{type(error).__name__}: {error}".partition("\n")[0])


if __name__ == "__main__":
    anyio.run(_main)
