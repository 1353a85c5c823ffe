import json
import threading

import anyio
import pytest
import torch
import torch.distributed as dist

from asyncdflash import RunError
from asyncdflash.runtime import distributed
from asyncdflash.runtime.distributed import DistributedWorld, WorldFault, join_world
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.watchdog import Watchdog
from tests.processes import launched
from tests.refusals import refused

pytestmark = pytest.mark.anyio
CPU = torch.device("cpu")


async def test_the_store_answers_while_pytorch_blocks_on_it(monkeypatch):
    """As NCCL does, until its peers come. The heartbeat would stop, and the rank look dead."""
    launched(monkeypatch)
    async with join_world(Watchdog()) as world, start_executor("nccl") as nccl:
        theirs = dist.distributed_c10d._get_default_store()
        other = await nccl.run(theirs.clone)
        blocked = nccl.submit(theirs.wait, ["peer"])
        await anyio.sleep(0.05)
        with anyio.move_on_after(5) as waiting:
            await world.barrier("meanwhile")
        other.set("peer", "")
        await blocked()
    assert not waiting.cancelled_caught


async def test_a_group_that_never_connects_is_given_up(monkeypatch):
    launched(monkeypatch)
    async with join_world(Watchdog()) as world:
        monkeypatch.setattr(distributed, "_CONNECT_SECONDS", 0.1)
        monkeypatch.setattr(dist, "new_group", lambda **_: never.wait() and 1 / 0)
        never = threading.Event()
        with pytest.raises(RunError, match=r"0\.1 seconds.*GLOO_SOCKET_IFNAME") as raised:
            await world.connect([CPU])
        never.set()
    assert raised.value.cause is WorldFault.CANNOT_CONNECT


@pytest.mark.parametrize(("interface", "name"), [(None, "localhost"), ("lo", "here")])
async def test_the_loopback_is_refused_between_machines(monkeypatch, interface, name):
    monkeypatch.setattr("socket.gethostname", lambda: name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface or "")
    (store := dist.HashStore()).set("hosts/1/1", json.dumps(["there", False]))
    async with start_executor("store") as thread:
        with refused(cause=WorldFault.LOOPBACK, naming=[f" {name},", "GLOO_SOCKET_IFNAME"]):
            await DistributedWorld(store, 0, 2, thread, thread)._start_gloo()


async def test_processes_with_other_drafters_are_refused():
    (store := dist.HashStore()).set("devices/1/1", json.dumps(["cuda", "cuda"]))
    async with start_executor("store") as thread:
        named = ["rank 0 has cpu", "rank 1 has cuda, cuda"]
        with refused("drafter.devices", WorldFault.DIFFERENT_DEVICES, naming=named):
            await DistributedWorld(store, 0, 2, thread, thread).connect([CPU])
