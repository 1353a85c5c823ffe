"""Long and branched samples on a GPU, compiled and in bf16, against transformers in fp32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from asyncdflash import Planned
from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import make_excerpt_rows
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.train.hidden_states import TargetRunner
from tests import tiny
from tests.conversations import random_ids, random_tree, states_alone
from tests.families import CONFIGS
from tests.test_gpu import GPU, after_warm_up, counted  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]
TAPS = (0, 2, 4)
LAYOUT = RowLayout(length=256, context_length=1024, window=64, block_size=4)
SYSTEM_PROMPT = random_ids(300, np.random.default_rng(0))


def wide_qwen3():
    """Its heads are of a size that the prefill kernel takes."""
    return tiny.qwen3(hidden_size=128, head_dim=128)


def compilations():
    return torch._dynamo.utils.counters["frames"]["total"]


@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_kernel_gives_causal_attention_from_any_position(head_dim):
    from asyncdflash.ops.triton import prefill_attention

    generator = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(shape, generator=generator).to("cuda:0", torch.bfloat16)
        for shape in ((700, 8, head_dim), (2, 2048, head_dim), (2, 2048, head_dim))
    )
    if not prefill_attention.supports(query, values):
        pytest.skip("the kernel is for Hopper")
    for tokens, position in [(1, 0), (1, 127), (128, 128), (700, 0), (300, 77), (700, 1348)]:
        found = prefill_attention.attend(query[:tokens], keys, values, position, head_dim**-0.5)
        visible = torch.arange(2048) <= position + torch.arange(tokens)[:, None]
        inputs = (x.double().cpu()[None] for x in (query[:tokens].transpose(0, 1), keys, values))
        wanted = F.scaled_dot_product_attention(*inputs, visible, enable_gqa=True)
        torch.testing.assert_close(
            found.double().cpu(), wanted[0].transpose(0, 1), atol=0.02, rtol=0.02
        )


def state_errors(folder, precision):
    """Return the errors of our states and of transformers' in bf16, at the 50% and 90% tokens."""
    reference = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    target = tiny.load_target(folder, "cuda:0", torch.bfloat16)
    loaded = LoadedTarget(target, probe(target))
    runner = TargetRunner.from_loaded(
        loaded, TAPS, "auto", True, LAYOUT.context_length, fp8=precision == "fp8"
    )
    assert runner.graphs.triton
    runner.prefill.warm_up()
    warm = compilations()

    sample = random_tree(1, segments=5, scale=2, system_prompt=SYSTEM_PROMPT)
    rng = np.random.default_rng(0)
    excerpted = make_excerpt_rows(sample, LAYOUT, 16, rng, len(SYSTEM_PROMPT)).excerpted
    runner.prefill.tokens_read = 0  # The warm-up has read some.
    rows = list(runner.rows_of(excerpted, LAYOUT.length))
    tokens_read = runner.prefill.tokens_read
    with_cached_prompt = list(runner.rows_of(excerpted, LAYOUT.length))
    assert runner.prefill.tokens_read == 2 * tokens_read - len(SYSTEM_PROMPT)
    assert torch.equal(torch.cat(rows), torch.cat(with_cached_prompt))
    assert compilations() == warm

    def alone(model):
        paths = [states_alone(model, record, TAPS) for record in sample.sequences()]
        excerpts = [x for row in excerpted.excerpts_by_row for x in row]
        return torch.cat([paths[x.segment][x.start : x.stop] for x in excerpts])

    wanted = alone(reference)
    used = [len(indexes) for indexes in excerpted.indexes_by_row()]
    ours = torch.cat([row[:length] for row, length in zip(rows, used, strict=True)])
    return [
        ((found.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)).quantile(torch.tensor([0.5, 0.9]))
        for found in (ours, alone(reference.bfloat16()))
    ]


@pytest.mark.parametrize(
    "family, precision",
    [
        ("wide", "bf16"),
        ("wide", "fp8"),
        ("gemma2", "bf16"),
        ("gpt-oss", "bf16"),
        ("qwen3.5", "bf16"),
        ("nemotron-h", "bf16"),
    ],
)
async def test_a_tree_gives_the_states_of_its_records_alone(
    family, precision, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.train.prefill.CHUNK_TOKENS", 256)
    folder = tiny.save_target(tmp_path, (CONFIGS | {"wide": wide_qwen3})[family]())
    async with start_executor("target", "cuda:0") as executor:
        ours, rounding = await executor.run(state_errors, folder, precision)
    print(f"errors {ours}; of bf16 itself {rounding}")
    if precision == "fp8":  # It rounds a matmul's inputs and weights to 3 bits, where bf16 has 7.
        assert ours[0] < 16 * rounding[0]
    else:
        assert ours[0] < 1.5 * rounding[0]
        # Rounding sends a few tokens of a MoE to other experts.
        assert ours[1] < 3 * rounding[1]


@pytest.mark.parametrize("mode", ["manual", "trees"])
async def test_a_run_on_long_samples_gives_eagers_curve_and_compiles_only_in_warm_up(
    mode,
    make_settings,
    counted,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr("asyncdflash.config.settings.DEFAULT_MAX_SAMPLE_TOKENS", 256)
    monkeypatch.setattr("asyncdflash.train.row_layout._LONG_ROW_TOKENS", 256)
    file = tiny.save_tokens(tmp_path / "long.jsonl", count=24, longest=900)
    folder = tiny.save_target(tmp_path / "wide", wide_qwen3())

    async def train(graphs):
        settings = make_settings(
            output=tmp_path / graphs,
            target=GPU | {"model": str(folder)},
            drafter=GPU | {"sliding_window": 64},
            data={"path": [str(file)], "max_length": None},
            train={"steps": 20, "batch_tokens": 512, "anchors": 64, "lr": 0.005, "distill": False},
            runtime={"graphs": graphs},
        )
        return await tiny.run(settings)

    eager = tiny.losses(await train("eager"))
    events = await train(mode)
    warm, trained = counted
    assert (tiny.of(Planned, events)[0].row_length, tiny.of(Planned, events)[0].cut) == (256, 0)
    assert eager[-1] < 0.8 * eager[0]
    assert tiny.losses(events) == pytest.approx(eager, abs=0.03 * eager[0])
    assert (trained["compiled"], trained["capture_begin"]) == (
        warm["compiled"],
        warm["capture_begin"],
    )
