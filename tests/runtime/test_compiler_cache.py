"""The compiler's disk cache keeps our backward passes, and never serves an outdated one."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from asyncdflash.runtime import graphs
from asyncdflash.runtime.graphs import Graphs


@torch.library.custom_op("asyncdflash_tests::copy", mutates_args=())
def copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


copy.register_fake(torch.empty_like)


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.fixture
def compile_anew(monkeypatch):
    """Compile as a new process would, with the operator's gradient and source of some version.

    It returns the gradient, and whether the compiled code came from the cache.
    """

    def run(slope):
        copy.register_autograd(lambda _, grad: copy(grad) if slope == 1 else grad * slope)
        monkeypatch.setattr(graphs, "_ops_digest", lambda: f"the version with a slope of {slope}")
        torch._dynamo.reset()
        counters.clear()
        compiler = Graphs("off", torch.device("cpu"))
        layer = compiler.compile(lambda tensor: copy(Identity.apply(tensor)))
        inputs = torch.ones(1, requires_grad=True)
        compiler.warm_up(lambda: layer(inputs).backward(), calls=1)
        return inputs.grad.item(), counters["aot_autograd"]["autograd_cache_hit"] == 1

    with fresh_cache():
        yield run


def test_a_backward_pass_is_cached_until_an_upgrade_changes_an_operator(compile_anew):
    assert [compile_anew(slope) for slope in (1, 1, 3)] == [(1, False), (1, True), (3, False)]


def test_the_digest_is_of_every_file_that_defines_an_operator():
    sources = graphs._OPS_FOLDER.parent.rglob("*.py")
    folders = {file.parent for file in sources if "custom_op(" in file.read_text()}
    assert folders == {graphs._OPS_FOLDER}
