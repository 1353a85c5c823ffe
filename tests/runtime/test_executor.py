import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
import torch
from torch._inductor import cudagraph_trees

from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.tasks import task_group
from asyncdflash.runtime.torch_private import has_graph_state

pytestmark = pytest.mark.anyio
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def on_a_plain_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def use_trees(device):
    """Real CUDAGraph Trees on a GPU; on a CPU, the look-up that they begin with."""
    if device == "cpu":
        return cudagraph_trees.get_container(0).device_index == 0
    function = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
    x = torch.arange(8.0, device=device)
    right = all(torch.allclose(function(x), x.sin() * 2) for _ in range(4))
    return right and bool(cudagraph_trees.get_manager(0).roots)


@pytest.mark.parametrize("device", DEVICES)
def test_trees_assert_on_a_plain_thread_before_torch_2_13(device):
    if torch.__version__ >= "2.13":
        assert on_a_plain_thread(lambda: use_trees(device))
        return
    with pytest.raises(AssertionError) as raised:
        on_a_plain_thread(lambda: use_trees(device))
    assert "_is_key_in_tls" in str(raised.traceback[-1].statement)


@pytest.mark.parametrize("device", DEVICES)
async def test_a_factory_thread_has_the_state_that_a_plain_one_lacks(device):
    assert not on_a_plain_thread(has_graph_state)
    async with start_executor("worker", device) as executor:
        assert await executor.run(has_graph_state)
        assert await executor.run(use_trees, device)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a process's threads")
async def test_a_thread_is_gone_from_the_system_when_its_block_is_left():
    def linger():
        """A destructor in C that runs after Python has let go of the thread."""
        libc, key = ctypes.CDLL(None), ctypes.c_uint()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)
        libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
        return threading.get_native_id()

    async with start_executor("worker") as executor:
        thread = await executor.run(linger)
    assert not Path(f"/proc/self/task/{thread}").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_200_factory_threads_come_and_go(device):
    """In a process of its own, which imports torch on a thread that ends. The fault is a crash."""
    program = f"""
import gc, threading, anyio
importer = threading.Thread(target=__import__, args=["asyncdflash.runtime.executor"])
importer.start(), importer.join()
import torch
from torch._inductor import cudagraph_trees
from asyncdflash.runtime.executor import start_executor

def work():
    cudagraph_trees.get_container(0)
    litter = [{{index: [index]}} for index in range(1000)]
    return int(torch.ones(2, device="{device}").sum()) + len(litter)

async def main():
    total = 0
    for _ in range(200):
        async with start_executor("worker", "{device}") as executor:
            total += await executor.run(work)
    gc.collect()
    print(total, work())

anyio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "200400 1002\n"), done.stderr


@pytest.mark.gpu
async def test_each_executor_has_a_stream_of_its_own():
    async with start_executor("a", "cuda:0") as a, start_executor("b", "cuda:0") as b:
        streams = [await each.run(torch.cuda.current_stream) for each in (a, b)]
    assert len({*streams, torch.cuda.current_stream()}) == 3


async def test_backward_stays_on_the_executor_and_the_callers_state_is_untouched():
    async with start_executor("worker") as executor:
        assert not await executor.run(torch.is_grad_enabled)
        assert not await executor.run(torch.autograd.is_multithreading_enabled)
    assert torch.is_grad_enabled()
    assert torch.autograd.is_multithreading_enabled()


async def test_an_error_arrives_as_itself_and_names_its_executor():
    async with start_executor("drafter-2") as executor:
        with pytest.raises(ZeroDivisionError) as raised:
            async with task_group() as tasks:
                tasks.start_soon(executor.run, lambda: 1 / 0)
                await anyio.sleep_forever()
    assert raised.value.__notes__ == ["in drafter-2 on cpu"]


async def test_cancelling_closes_the_work_and_joins_the_thread():
    closed_on = []

    def endless():
        try:
            while True:
                yield
        finally:
            closed_on.append(threading.current_thread())

    with anyio.CancelScope() as scope:
        async with start_executor("worker") as executor:
            await executor.iterate(endless(), lambda _: scope.cancel())
    assert closed_on[0].name.startswith("worker")
    assert not closed_on[0].is_alive()
