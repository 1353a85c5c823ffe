"""Images on a GPU, compiled, captured and in bf16, against transformers in fp32."""

import numpy as np
import pytest
import torch

from asyncdflash import Evaluated
from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import make_excerpt_rows, make_row
from asyncdflash.data.store.tree import Tokens
from asyncdflash.engine.request import Request
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.vision.probe import probe_images
from asyncdflash.train.hidden_states import TargetRunner
from tests import tiny
from tests.data.kit import write
from tests.decoding import finish, make_engine
from tests.forward import probed
from tests.images import asking, png
from tests.vision_models import Reference, load_vision_target, save_vision_target, sequence

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]
DEVICE = "cuda:0"
TAPS = (0, 1, 3)
LAYOUT = RowLayout(length=384, context_length=512, window=256, block_size=4)
WIDE, TALL = png(0, 48, 16), png(1, 24, 56)


def compilations():
    return torch._dynamo.utils.counters["frames"]["total"]


def errors(found, wanted):
    """Return the relative error of the tokens at 50% and at 90%."""
    by_token = (found.float().cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)
    return by_token.quantile(torch.tensor([0.5, 0.9]))


@torch.no_grad()
def compare(folder, mode="auto"):
    target = load_vision_target(folder, DEVICE, torch.bfloat16)
    loaded = LoadedTarget(target, probed(target))
    probe_images(*loaded)
    reference = Reference(folder, target.spec.images)
    sequences = [sequence(target, 3, WIDE, 4, TALL, 30), sequence(target, 21, TALL, 40)]
    samples = [Tokens(ids, np.arange(len(ids)) >= len(ids) - 9) for ids in sequences]
    wanted = [reference.states(ids, TAPS) for ids in sequences]
    rng = np.random.default_rng(0)

    runner = TargetRunner.from_loaded(loaded, TAPS, mode, True, LAYOUT.context_length)
    runner.warm_up(torch.from_numpy(make_row([], LAYOUT.length, 1, rng).tokens))
    runner.try_memory(LAYOUT.length)
    engine = make_engine(target, length=256, mode=mode)
    assert runner.graphs.mode == engine.graphs.mode == mode.replace("auto", "manual")
    warm = compilations()

    found = {}
    # The graph is replayed with the images in other places.
    for name, order in (("backwards", -1), ("packed", 1)):
        row = make_row(samples[::order], LAYOUT.length, 1, rng)
        states = runner.hidden_states(torch.from_numpy(row.tokens))[: row.used_tokens]
        found[name] = errors(states, torch.cat(wanted[::order]))
    excerpted = make_excerpt_rows(samples[0], LAYOUT, 1, rng).excerpted
    (states,) = runner.rows_of(excerpted, LAYOUT.length)
    found["chunked"] = errors(states[: len(wanted[0])], wanted[0])

    missed = []
    for request in finish(engine, [Request(ids.tolist(), 20) for ids in sequences]):
        inputs = reference.inputs(np.array(request.prompt + request.reply))
        logits = reference.model(**inputs, use_cache=False).logits[0, -21:-1]
        logits[:, target.spec.images.token_id] = logits.mean()
        missed.append((logits.amax(1) - logits[range(20), request.reply]) / logits.std(1))
    assert compilations() == warm

    reference.model.bfloat16()
    rounding = errors(torch.cat([reference.states(x, TAPS) for x in sequences]), torch.cat(wanted))
    print(f"errors {found}; of bf16 itself {rounding}; below the best {torch.cat(missed).mean()}")
    assert all((error < 2 * rounding).all() for error in found.values())
    # A token chosen at random would be some 2.5 deviations below the best.
    assert torch.cat(missed).mean() < 0.05


# Between them they have M-RoPE, a deepstack, two-way attention and per-layer inputs.
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
async def test_rows_chunks_and_replies_with_images_are_transformers(family, tmp_path):
    async with start_executor("target", DEVICE) as executor:
        await executor.run(compare, save_vision_target(tmp_path, family))


async def test_a_job_with_images_learns(tmp_path):
    folder = save_vision_target(tmp_path / "target", "smolvlm")
    records = ({"messages": [asking(f"{n}?", png(n, 24 + n % 3 * 16))]} for n in range(64))
    data = write(tmp_path / "data.jsonl", records)
    role = {"devices": [DEVICE], "precision": "bf16"}
    train = {"steps": 15, "lr": 0.015}
    settings = tiny.settings(folder, data, tmp_path / "run", target=role, drafter=role, train=train)
    losses = tiny.losses(events := await tiny.run(settings))
    assert losses[-1] < 0.95 * losses[0]
    assert tiny.of(Evaluated, events)
