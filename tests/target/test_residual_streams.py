"""Targets with several residual streams, against transformers and the runtimes' mean of them."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from asyncdflash import Evaluated
from asyncdflash.config.settings import TargetSettings
from asyncdflash.engine.request import Request
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.shards import FrozenParts, ShardReader
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.decoding import finish, make_engine
from tests.families import MULTI_STREAM, loader_of, save_family
from tests.forward import pack, probed
from tests.refusals import refused

STREAMS = 4
SAMPLE = tiny.random_sample(40, 5, seed=0)
IDS = torch.from_numpy(SAMPLE.ids)[None].long()


@pytest.fixture(scope="module", params=MULTI_STREAM)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return save_family(family, tmp_path_factory.mktemp("streams"))


@pytest.fixture(scope="module")
def reference(family, folder):
    return loader_of(family).from_pretrained(folder).requires_grad_(False)


def mean_of_streams(states):
    """As vLLM takes it, from the streams [tokens, streams, hidden]."""
    return states.reshape(IDS.shape[1], STREAMS, -1).mean(dim=1)


def test_taps_are_the_mean_of_the_streams_and_replies_are_transformers(folder, reference):
    target = tiny.load_target(folder)
    layers = reference(IDS, output_hidden_states=True, use_cache=False).hidden_states[1:]
    expected = torch.cat([mean_of_streams(layers[0]), mean_of_streams(layers[2])], 1)
    tapped = TapModel(target, probed(target), (0, 2), flex=False).hidden_states(pack([SAMPLE])[0])
    torch.testing.assert_close(tapped[:40], expected, atol=2e-4, rtol=2e-4)

    prompts = [IDS[0, :21].tolist(), IDS[0, 30:].tolist()]
    for request in finish(make_engine(target), [Request(ids, 6, (0,)) for ids in prompts]):
        generated = reference.generate(torch.tensor([request.prompt]), max_new_tokens=6)
        assert request.prompt + request.reply == generated[0].tolist()


def test_each_input_of_a_split_targets_layer_is_moved_to_its_device(folder):
    """Such targets are too large for one GPU. The meta device stands in for the second."""
    target, devices = tiny.load_target(folder, "cpu,cpu"), set()

    def record_devices(layer, args, kwargs):
        devices.update(x.device.type for x in tree_leaves((args, kwargs)) if torch.is_tensor(x))
        raise InterruptedError

    target.layers[-1].to("meta").register_forward_pre_hook(record_devices, with_kwargs=True)
    with pytest.raises(InterruptedError):
        target.model(IDS, use_cache=False)
    assert devices == {"meta"}


@pytest.mark.anyio
async def test_the_whole_job_runs(folder, make_settings):
    settings = make_settings(
        target={"model": str(folder)},
        generate={"max_new_tokens": 6},
        train={"steps": 2},
        eval={"limit": 1, "max_new_tokens": 6},
    )
    assert tiny.of(Evaluated, await tiny.run(settings))[0].identical == 1


def test_a_server_is_refused_unless_the_streams_mean_gives_the_logits(family, folder, reference):
    settings = TargetSettings(model=str(folder), server=["http://127.0.0.1:1"])
    if family != "glm5-next":
        with refused("target.server", LoadFault.UNSUPPORTED_ARCHITECTURE):
            TargetSpec(settings)
        return
    shards = ShardReader(TargetSpec(settings))
    last_layer = shards.run_first_layers(IDS[0].tolist(), 4, torch.float32)[-1]
    logits = FrozenParts(shards, torch.device("cpu"), torch.float32).logits(last_layer)
    torch.testing.assert_close(logits, reference(IDS).logits[0], atol=2e-4, rtol=2e-4)
