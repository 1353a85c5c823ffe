"""Starting the drafter's data-parallel replicas, one on each of its executors."""

import torch

from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.run.job import Job
from asyncdflash.run.start import StartingPoint
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.data_parallel import DataParallel, OptimizerShard
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.plan import Plan, check_replicas
from asyncdflash.train.replica import Replica


async def start_replicas(
    job: Job, start: StartingPoint, plan: Plan, distillation: Distillation | None
) -> DataParallel:
    """Build a replica on each drafter device, and load the starting weights into all of them."""
    settings = job.settings
    world = job.world
    devices = _usable_devices(job, plan)
    await world.connect(devices)
    num_replicas = len(devices) * world.size
    check_replicas(plan.rows_per_step, plan.row_length, num_replicas)
    targets = await job.backend.frozen_parts()
    # train.tuned scales the target's hidden states to a common RMS; the paper's recipe does not.
    tap_scales = await job.backend.tap_scales(start.config.taps) if plan.tuned else None
    head_class = Float8Head if job.fp8.drafter else FrozenHead

    def build(index: int) -> OptimizerShard:
        device = devices[index]
        # A target on the same device shares its embedding and LM head without a copy.
        target = next((copy for copy in targets if copy.device == device), targets[0])
        head = head_class.from_target(target, start.config, device, job.drafter_dtype)
        graphs = Graphs(settings.runtime.graphs, device)
        replica = Replica(head, plan, graphs, tap_scales, num_replicas > 1, distillation)
        shard = OptimizerShard(replica, plan, world, index, len(devices))
        shard.load(start.checkpoint or start.weights)
        return shard

    executors = await job.executors.start("drafter", devices)
    shards = await Workers(executors, range(len(devices))).run_on_all(build)
    replicas = DataParallel(executors, shards, world)
    await world.barrier("built")
    with job.timer.time_limit_of("train"):
        await replicas.all_gather()
        # The warm-up overwrites weights, so no other replica may still be fetching them.
        await replicas.synchronize()
    return replicas


def _usable_devices(job: Job, plan: Plan) -> list[torch.device]:
    """Return the drafter's devices: no more than a step has rows for, unless the user set them."""
    devices = job.placement.drafters
    rows_per_process = max(1, plan.rows_per_step // job.world.size)
    if len(devices) <= rows_per_process or job.settings.drafter.devices:
        return devices
    needed_batch_tokens = len(devices) * job.world.size * plan.row_length
    job.log.notice(
        f"a step has rows for {rows_per_process} of the {len(devices)} GPUs meant for drafters; "
        f"to use all, set train.batch_tokens to {needed_batch_tokens}"
    )
    return devices[:rows_per_process]
