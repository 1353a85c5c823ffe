"""MoEs, hybrids and quantised targets on a GPU's tuned path, against transformers in fp32."""

import pytest
import torch
import transformers as hf

from asyncdflash import Evaluated
from asyncdflash.engine.request import Request
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.train.hidden_states import TargetRunner
from tests import tiny
from tests.decoding import finish, make_engine
from tests.families import CONFIGS, save_family
from tests.forward import pack
from tests.quantised import save_quantised

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]
FAMILIES = [
    "qwen3-moe",
    "gpt-oss",
    "glm4-moe",
    "deepseek-v3",
    "qwen3.5",
    "qwen3-next",
    "nemotron-h",
]
FORMATS = [
    ("qwen3", "fp8"),
    ("qwen3-moe", "fp8"),
    ("qwen3", "compressed:FP8_DYNAMIC"),
    ("qwen3-moe", "compressed:W4A16_ASYM"),
    ("qwen3", "compressed:NVFP4"),
    ("gpt-oss", "mxfp4"),
    ("qwen3", "awq"),
    ("qwen3-moe", "gptq:desc_act"),
]


def logit_errors(stored, plain):
    """How far the logits are from the reference's: ours, packed and decoding, and its own in bf16.

    Each is a median over tokens, since rounding sends a few to other experts.
    """
    reference = hf.AutoModelForCausalLM.from_pretrained(plain)
    target = tiny.load_target(stored, "cuda:0", torch.bfloat16)
    loaded = LoadedTarget(target, probe(target))
    assert (loaded.capabilities.unpacked_reason, loaded.capabilities.uncompiled_reason) == (
        None,
        None,
    )
    samples = [tiny.random_sample(length, 5, length) for length in (90, 37, 101)]
    ids = [torch.from_numpy(sample.ids)[None].long() for sample in samples]
    wanted = [reference(x).logits[0] for x in ids]

    runner, tokens = (
        TargetRunner.from_loaded(loaded, (target.spec.num_layers - 1,), "auto"),
        pack(samples, 256)[0],
    )
    runner.warm_up(tokens)
    norm = getattr(target.decoder, "norm", None) or target.decoder.norm_f
    packed = norm(runner.hidden_states(tokens)[:228]) @ target.lm_head.T
    assert runner.graphs.mode == "manual"

    engine = make_engine(target, length=160)
    assert engine.graphs.mode == "manual"
    missed = []
    for request in finish(engine, [Request(x[0].tolist(), 30) for x in ids]):
        logits = reference(torch.tensor([request.prompt + request.reply])).logits[0, -31:-1]
        missed.append((logits.amax(1) - logits[range(30), request.reply]) / logits.std(1))

    def distance(found):
        right = torch.cat(wanted)
        return float(((found.cpu() - right).norm(dim=1) / right.norm(dim=1)).median())

    own = torch.cat([reference.bfloat16()(x).logits[0] for x in ids])
    return distance(packed), distance(own), float(torch.cat(missed).mean())


async def check(stored, plain, fp8=False):
    async with start_executor("target", "cuda:0") as executor:
        ours, rounding, missed = await executor.run(logit_errors, stored, plain)
    print(f"error {ours:.4f}; of bf16 itself {rounding:.4f}; below the best token {missed:.4f}")
    # FP8 rounds a matmul's inputs to 3 bits, where bf16 has 7.
    assert ours < (0.12 if fp8 else 1.5 * rounding)
    # A token chosen at random would be some 2.5 deviations below the best.
    assert missed < 0.05


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_gives_transformers_logits(family, tmp_path):
    await check(folder := save_family(family, tmp_path), folder)


@pytest.mark.parametrize("family, name", FORMATS)
async def test_a_format_gives_the_logits_of_its_expanded_weights(family, name, tmp_path):
    if name.startswith("compressed"):
        pytest.importorskip("compressed_tensors")
    await check(*save_quantised(family, name, tmp_path), fp8="fp8" in name.lower())


async def test_heads_of_512_are_compiled(tmp_path):
    config = CONFIGS["gemma4"](global_head_dim=512, final_logit_softcapping=None)
    await check(folder := tiny.save_target(tmp_path, config), folder)


async def test_a_job_with_heads_of_256_learns_on_a_small_gpus_paths(
    as_rtx_4090, make_settings, tokens_file, tmp_path
):
    folder = tiny.save_target(tmp_path / "target", tiny.qwen3(head_dim=256))
    role = {"devices": ["cuda:0"], "precision": "bf16"}
    settings = make_settings(
        target=role | {"model": str(folder)},
        drafter=role,
        data={"path": [tokens_file]},
        train={"steps": 15, "lr": 0.015, "batch_tokens": 96},
    )
    losses = tiny.losses(events := await tiny.run(settings))
    assert losses[-1] < 0.95 * losses[0]
    assert tiny.of(Evaluated, events)
