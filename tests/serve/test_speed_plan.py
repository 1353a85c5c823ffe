"""The plan by concurrency, and the vLLM command that follows from it."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import transformers

from asyncdflash import ExpectedSpeedup, Settings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.planning.gpus import find_gpu
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.planning.serving import serving_commands
from asyncdflash.serve.plan import break_even, expected_speedup, plan_by_concurrency
from asyncdflash.serve.step_time import RequestLengths
from asyncdflash.serve.vllm import draft_schedule
from asyncdflash.target.spec import TargetSpec
from tests import tiny

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "dtype": "bfloat16",
}
SMOLLM2_1_7B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "vocab_size": 49152,
    "dtype": "bfloat16",
}
ACCEPTANCE_BY_POSITION = [
    0.62,
    0.385,
    0.25,
    0.165,
    0.11,
    0.078,
    0.056,
    0.04,
    0.03,
    0.022,
    0.016,
    0.012,
]
REQUEST = RequestLengths(prompt=72, reply=192)
ACCEPTANCE = (1 + np.cumsum(ACCEPTANCE_BY_POSITION)).tolist()


def save_target(folder, tokenizer_folder, config):
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    config.save_pretrained(folder)
    return Settings(target={"model": str(folder)})


@pytest.fixture(scope="module")
def dense(target_folder, tmp_path_factory):
    """Settings, the spec and a drafter of five layers for a target of Qwen3-8B's dimensions."""
    folder = tmp_path_factory.mktemp("dense")
    settings = save_target(folder, target_folder, transformers.Qwen3Config(**QWEN3_8B))
    spec = TargetSpec(settings.target)
    config = design_drafter(spec, settings.drafter)
    return settings, spec, replace(config, layers=5, sliding_window=1024)


@pytest.fixture(scope="module")
def step(dense):
    settings, spec, config = dense
    return SpeedPlanner(settings, spec, find_gpu("h200")).step_time(config, REQUEST)


@pytest.fixture(scope="module")
def drafter_folder(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    (folder / "config.json").write_text(json.dumps(dense[2].to_json()))
    return str(folder)


def rows_of(draft_tokens):
    return [ExpectedSpeedup(concurrency=n, draft_tokens=k, speedup=1.5) for n, k in draft_tokens]


def printed(settings, drafter, rows, runtime="vLLM", block_size=16):
    """A runtime's server command, as its flags with their values."""
    commands = serving_commands(settings, drafter, rows, block_size)
    command = next(text for title, text in commands.items() if title.startswith(runtime))
    words = shlex.split(command.splitlines()[-1])
    return dict(zip(words, [*words[1:], None], strict=True))


# Milliseconds of a step in vLLM 0.36 on an H200, with 7 draft tokens configured and with
# vLLM's default CUDA graph mode.
@pytest.mark.parametrize(
    "requests, verified, measured",
    [(1, None, 5.05), (64, None, 8.39), (1, 7, 6.59), (16, 7, 8.0), (64, 3, 14.4), (128, 2, 21.7)],
)
def test_a_steps_time_is_near_that_of_a_real_server(step, requests, verified, measured):
    step = replace(step, has_piecewise_prefill=True)
    if verified is None:
        seconds = step.without_drafter(requests)
    else:
        seconds = step.seconds(requests, 7, verified, ACCEPTANCE[verified - 1])
    assert 1000 * seconds == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    "gpu, config, is_piecewise",
    [
        ("h100-pcie", transformers.Qwen3Config(**QWEN3_8B), False),
        ("a100", transformers.Qwen3Config(**QWEN3_8B), True),
        ("h200", transformers.Qwen3NextConfig(), True),
        ("h200", transformers.DeepseekV3Config(), True),
    ],
)
def test_only_flash_attention_3_is_expected_to_graph_a_step_with_a_prefill(
    gpu, config, is_piecewise, dense, target_folder, tmp_path
):
    settings = save_target(tmp_path, target_folder, config)
    planner = SpeedPlanner(settings, TargetSpec(settings.target), find_gpu(gpu))
    assert planner.step_time(dense[2], REQUEST).has_piecewise_prefill == is_piecewise


# Speed-ups in vLLM 0.36 on an H200 with full CUDA graphs, to which the model is not fitted.
@pytest.mark.parametrize(
    "requests, drafted, verified, measured",
    [(1, 6, 6, 1.93), (16, 6, 6, 1.71), (64, 6, 3, 1.04), (256, 2, 2, 0.84)],
)
def test_the_expected_speedup_is_near_that_of_a_real_server(
    step, requests, drafted, verified, measured
):
    expected = expected_speedup(step, requests, drafted, verified, ACCEPTANCE[verified - 1])
    assert expected == pytest.approx(measured, rel=0.12)


# Speed-ups in vLLM 0.36 on an H200 with a slow host, for SmolLM2-1.7B and a drafter of 3 layers.
@pytest.mark.parametrize(
    "requests, verified, acceptance, measured",
    [(1, 7, 2.67, 1.77), (16, 7, 2.67, 1.65), (64, 5, 2.56, 1.57), (128, 4, 2.46, 1.79)],
)
def test_the_expected_speedup_of_a_small_target_allows_for_a_slow_host(
    requests, verified, acceptance, measured, target_folder, tmp_path
):
    settings = save_target(tmp_path, target_folder, transformers.LlamaConfig(**SMOLLM2_1_7B))
    settings.drafter.layers = 3
    settings.drafter.intermediate_size = 6144
    spec = TargetSpec(settings.target)
    config = design_drafter(spec, settings.drafter)
    step = SpeedPlanner(settings, spec, find_gpu("h200")).step_time(config, REQUEST)
    expected = expected_speedup(step, requests, 7, verified, acceptance)
    assert expected == pytest.approx(measured, rel=0.15)


def test_a_late_turn_prefills_only_what_the_prefix_cache_lacks(step):
    turns = [RequestLengths.of_turn(500 * turn, 100, turn) for turn in range(1, 20)]
    request = RequestLengths.mean(turns)
    assert request == pytest.approx((5000, 100, 4500))

    def speedup_at_16(request):
        return plan_by_concurrency(replace(step, request=request), ACCEPTANCE, 16)[4].speedup

    assert speedup_at_16(request) > 1.2 * speedup_at_16(request._replace(cached=0))


def test_a_busier_server_verifies_fewer_tokens(step):
    rows = plan_by_concurrency(step, ACCEPTANCE)
    assert [row.concurrency for row in rows] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
    counts = [row.draft_tokens for row in rows]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1]
    assert rows[0].speedup > 1.8 > 1.3 > rows[-1].speedup


@pytest.mark.parametrize("concurrency", [1, 48, 100])
def test_a_given_concurrency_gets_the_best_of_all_fixed_settings(step, concurrency):
    rows = plan_by_concurrency(step, ACCEPTANCE, concurrency)
    (row,) = [row for row in rows if row.concurrency == concurrency]
    fixed = [
        expected_speedup(step, concurrency, count, count, length)
        for count, length in enumerate(ACCEPTANCE, 1)
    ]
    assert row.speedup == pytest.approx(max(fixed), rel=0.02)


def test_a_weak_drafter_is_not_used_on_a_busy_server(step):
    rows = plan_by_concurrency(step, [1.3, 1.4, 1.45])
    assert rows[0].draft_tokens and rows[0].speedup > 1
    assert rows[-1] == ExpectedSpeedup(concurrency=256, draft_tokens=0, speedup=1)


def test_a_drafter_that_is_never_right_pays_at_no_load(step):
    rows = plan_by_concurrency(step, [1.0] * 15)
    assert {(row.draft_tokens, row.speedup) for row in rows} == {(0, 1)}


def test_at_the_break_even_acceptance_the_speed_is_that_without_a_drafter(step):
    rows = break_even(step, max_draft_tokens=5)
    assert {row.draft_tokens for row in rows} == {3, 5}
    for row in rows:
        count = row.draft_tokens
        speedup = expected_speedup(step, row.concurrency, count, count, row.acceptance_length)
        assert speedup == pytest.approx(1, abs=0.01)


def test_the_schedule_covers_every_batch_size_once():
    rows = rows_of([(1, 7), (16, 7), (32, 4), (64, 3), (128, 0), (256, 0)])
    assert draft_schedule(rows) == ((1, 22, 7), (23, 45, 4), (46, 90, 3), (91, 256, 0))


def test_the_commands_follow_the_plan(dense, drafter_folder):
    rows = rows_of([(1, 7), (64, 3), (256, 0)])
    flags = printed(dense[0], drafter_folder, rows)
    config = json.loads(flags["--speculative-config"])
    assert config["num_speculative_tokens"] == 7
    assert config["num_speculative_tokens_per_batch_size"] == [
        [1, 8, 7],
        [9, 128, 3],
        [129, 256, 0],
    ]
    assert "--disable-hybrid-kv-cache-manager" in flags
    assert (
        printed(dense[0], drafter_folder, rows, "SGLang")["--speculative-num-draft-tokens"] == "4"
    )
    assert printed(dense[0], drafter_folder, rows, "llama.cpp", 4)["--spec-draft-n-max"] == "3"


def test_an_unmeasured_drafter_is_served_with_few_draft_tokens(dense, drafter_folder):
    config = json.loads(printed(dense[0], drafter_folder, rows=())["--speculative-config"])
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 90, 3], [91, 128, 0]]


@pytest.mark.parametrize("concurrency", [None, 1000])
def test_a_full_batch_fits_the_token_budget_and_each_size_compiles_apart(
    dense, drafter_folder, concurrency
):
    settings = Settings(target=dense[0].target, serve={"concurrency": concurrency})
    compilation_configs = set()
    for count in range(1, 16):
        flags = printed(settings, drafter_folder, rows_of([(1, count)]))
        requests = int(flags["--max-num-seqs"])
        assert requests >= (concurrency or 256)
        # The lowest of vLLM's defaults.
        assert requests * (count + 1) <= int(flags.get("--max-num-batched-tokens", 2048))
        compilation_configs.add(flags["--compilation-config"])
    assert len(compilation_configs) == 15


@pytest.mark.parametrize(
    "config",
    [transformers.GptOssConfig(), transformers.Qwen3NextConfig(), transformers.MistralConfig()],
    ids=lambda config: config.model_type,
)
def test_a_target_with_other_layers_keeps_the_hybrid_kv_cache_manager(
    config, drafter_folder, target_folder, tmp_path
):
    settings = save_target(tmp_path, target_folder, config)
    flags = printed(settings, drafter_folder, rows_of([(1, 3)]))
    assert "--disable-hybrid-kv-cache-manager" not in flags


@pytest.mark.parametrize("heads, kv_heads, expected", [(32, 32, 8), (32, 4, 4), (12, 12, 4)])
def test_a_drafter_has_few_kv_heads(heads, kv_heads, expected, target_folder, tmp_path):
    config = tiny.qwen3(num_attention_heads=heads, num_key_value_heads=kv_heads)
    settings = save_target(tmp_path, target_folder, config)
    assert design_drafter(TargetSpec(settings.target), settings.drafter).kv_heads == expected
