"""A helper's compiling is of use only if it gives the compiler the very graphs of an engine."""

from functools import partial

import pytest
import torch

from asyncdflash.engine.precompile import compile_drafting
from asyncdflash.runtime.graphs import Graphs
from tests import tiny
from tests.decoding import make_engine


@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
@torch.no_grad()
def test_the_helper_compiles_the_graphs_that_an_engine_asks_for(
    variant, target_folder, monkeypatch
):
    graphs = []

    def record(graph, inputs):
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        examples = [node.meta["example_value"] for node in nodes]
        layouts = [(x.shape, x.stride(), x.dtype) for x in examples if torch.is_tensor(x)]
        graphs.append((graph.code, str(layouts)))
        return graph.forward

    target = tiny.load_target(target_folder)
    drafter, _ = tiny.random_drafter(target, variant=variant)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record))
    torch.compiler.reset()
    compile_drafting(drafter.config, target.device, target.dtype)
    (ahead,) = graphs

    torch.compiler.reset()
    compiling = Graphs("off", target.device)
    monkeypatch.setattr("asyncdflash.engine.engine.decoding_graphs", lambda *_: compiling)
    monkeypatch.setattr(
        "asyncdflash.engine.speculative.SpeculativeEngine._prefill", lambda *_: None
    )
    make_engine(target, drafter)
    torch.compiler.reset()
    assert graphs == [ahead, ahead]
