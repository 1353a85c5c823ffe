"""The doctor: a few real steps of a tiny drafter, on each device and in each graph mode."""

import time

import numpy as np
import torch

from asyncdflash.data.packing import make_row
from asyncdflash.data.store import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.events import Emit, Finding, Progress
from asyncdflash.run.job import alone
from asyncdflash.runtime.devices import choose_dtype, describe, find_devices, visible_devices
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.streams import SideStream
from asyncdflash.runtime.torch_private import has_graph_state
from asyncdflash.settings import GraphMode
from asyncdflash.train.data_parallel import Shard
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica

_MODES: dict[str, tuple[GraphMode, ...]] = {
    "cpu": ("eager", "off"),
    "cuda": ("eager", "off", "manual", "trees"),
}
_STEPS = 4
_PLAN = Plan(
    steps=_STEPS,
    row_length=256,
    rows_per_step=1,
    anchors=32,
    lr=5e-3,
    optimizer="muon",
    loss="dpace",
    seed=0,
)
_CONFIG = DrafterConfig(
    hidden_size=128,
    vocab_size=512,
    target_layers=4,
    layers=1,
    intermediate_size=256,
    heads=2,
    kv_heads=1,
    head_dim=64,
    norm_eps=1e-6,
    rope={"rope_type": "default", "rope_theta": 10000.0},
    max_positions=1024,
    block_size=8,
    mask_token_id=0,
    taps=(1,),
)
_TOLERANCE = 0.02


async def examine(names: list[str] | None, emit: Emit) -> list[Finding]:
    """Try the named devices; by default every GPU, or the CPU where there is none."""
    with alone():
        async with start_executor("data") as data:
            present = await data.run(visible_devices)
            devices = await data.run(find_devices, "--devices", names or present[:-1] or present)
        findings: list[Finding] = []
        total = sum(1 + len(_MODES[device.type]) for device in devices)
        for device in devices:
            eager: list[float] = []
            for mode in (None, *_MODES[device.type]):
                emit(Progress(stage="doctor", done=len(findings), total=total, unit="trials"))
                works, detail = await _attempt(device, mode, eager)
                trial = f"graphs: {mode}" if mode else "executor thread"
                finding = Finding(device=str(device), trial=trial, works=works, detail=detail)
                findings.append(finding)
        return findings


async def _attempt(
    device: torch.device, mode: GraphMode | None, eager: list[float]
) -> tuple[bool, str]:
    """One trial on a new executor. The first to train leaves its losses in `eager`."""
    began = time.monotonic()
    try:
        async with start_executor("doctor", device) as executor:
            if mode is None:
                name = await executor.run(describe, device)
                return await executor.run(has_graph_state), f"{name}, torch {torch.__version__}"
            losses = await executor.run(_losses, device, mode)
    except Exception as error:
        return False, f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    eager += [] if eager else losses
    works = losses[-1] < losses[0] and np.allclose(losses, eager, rtol=_TOLERANCE)
    return works, f"loss {losses[0]:.3f} to {losses[-1]:.3f}, in {time.monotonic() - began:.0f} s"


def _losses(device: torch.device, mode: GraphMode) -> list[float]:
    rng, dtype = np.random.default_rng(0), choose_dtype("auto", device)

    def matrix(rows: int) -> torch.Tensor:
        return torch.from_numpy(rng.normal(0, 0.1, (rows, _CONFIG.hidden_size))).to(device, dtype)

    sample = Tokens(rng.integers(_CONFIG.vocab_size, size=100, dtype=np.int32), np.ones(100, bool))
    row = make_row([sample, sample], _PLAN.row_length, _PLAN.anchors, rng)
    tokens, anchors = torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)
    head = matrix(_CONFIG.vocab_size)
    replica = Replica(FrozenHead(_CONFIG, head, head), _PLAN.loss, Graphs(mode, device))
    shard = Shard(replica, _PLAN, World(), index=0, count=1)
    shard.load(None)
    buffer = replica.make_buffer(_PLAN.row_length)
    buffer.fill(matrix(_PLAN.row_length), SideStream(device))
    shard.warm_up(tokens, torch.zeros_like(anchors), buffer)
    losses = []
    for _ in range(_STEPS):
        replica.forward_backward(tokens, anchors, buffer)
        shard.take_norm()
        losses.append(shard.update([shard], _PLAN.lr).read()["loss"])
        shard.gather([shard])
    return losses
