"""What `served.py` measures: a real drafter on its prompts, or a default one with dummy weights."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import anyio
import numpy as np
import torch
from random_target import WORKLOADS, model_config, word_tokenizer

import asyncdflash
from asyncdflash.cli import flags
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.loader import read_config
from asyncdflash.planning.machine import serving_gpu, without_gpus
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.planning.serving import read_serving_setup, serving_commands
from asyncdflash.run.inputs import read_eval_prompts
from asyncdflash.run.job import open_job
from asyncdflash.serve.plan import SpeedupPlan
from asyncdflash.serve.runtimes import VLLM
from asyncdflash.serve.step_time import RequestLengths, StepTime
from asyncdflash.serve.support import ADAPTER_MODEL_NAME, ServingSetup
from asyncdflash.target.spec import TargetSpec

SPECULATIVE_CONFIG = "--speculative-config"
# The share of verifications that accept each position, for an acceptance length of 2.8 in all.
# That is about what SmolLM2-1.7B's drafter gets on maths and chat prompts in turn.
SYNTHETIC_RATES = (
    *(0.62, 0.385, 0.25, 0.165, 0.11, 0.078, 0.056, 0.04),
    *(0.03, 0.022, 0.016, 0.012, 0.009, 0.007, 0.005),
)
SYNTHETIC_PROMPT_TOKENS = 72
SYNTHETIC_REPLY_TOKENS = 192
# A synthetic target's context and its drafter's window. vLLM states its KV cache for this length.
SYNTHETIC_CONTEXT = 1024
# Qwen3's tokenizer has this many tokens, which leaves a spare row for the mask token.
SYNTHETIC_WORDS = 151_643


@dataclass
class Subject:
    """A target and its drafter, with the command and the plan that asyncdflash gives for them."""

    target: str
    drafter: str
    served: ServingSetup
    printed: list[str]
    rows: SpeedupPlan
    # Entry k - 1 is the acceptance length that asyncdflash expects with k draft tokens.
    acceptance: Sequence[float]
    step: StepTime
    requests: list[dict[str, Any]]
    context_tokens: int
    is_synthetic: bool = False

    def expected_speedup(self, clients: int) -> float:
        return next(row.speedup for row in self.rows if row.concurrency == clients)

    def plain_requests_per_second(self, clients: int) -> float:
        """Estimate how many requests a second a server without a drafter finishes."""
        return clients / self.step.without_drafter(clients) / self.step.request.reply

    def kv_cache_bytes(self, requests: float) -> int:
        """Size a KV cache for this many half-answered requests, and at least one whole context."""
        step = self.step
        tokens = requests * (step.request.prompt + step.request.reply / 2)
        per_token = step.target.kv_bytes + step.drafter.kv_bytes
        return int(max(tokens, 1.1 * self.context_tokens) * per_token)

    def runnable(self, command: list[str]) -> list[str]:
        """Return the command, with dummy weights and a synthetic acceptance if those apply."""
        if not self.is_synthetic:
            return list(command)
        if config := speculative_config(command):
            rates = SYNTHETIC_RATES[: config["num_speculative_tokens"]]
            keys = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
            command = with_keys(command, SPECULATIVE_CONFIG, keys)
        return [*command, "--load-format", "dummy"]


def speculative_config(command: list[str]) -> dict[str, Any]:
    """Parse a vLLM command's --speculative-config, which is empty without a drafter."""
    return json.loads(dict(pairwise(command)).get(SPECULATIVE_CONFIG, "{}"))


def load_with_most_draft_tokens(command: list[str], max_clients: int) -> tuple[int, int]:
    """Return a number of clients at which a vLLM command verifies the most, and its draft tokens.

    Within one range of the schedule, every request has the same number of draft tokens.
    """
    config = speculative_config(command)
    unscheduled = [(1, max_clients, config["num_speculative_tokens"])]
    schedule = config.get("num_speculative_tokens_per_batch_size", unscheduled)
    lowest, highest, draft_tokens = max(schedule, key=lambda row: row[2])
    return max(lowest, min(highest, max_clients)), draft_tokens


def with_keys(command: list[str], flag: str, keys: dict[str, Any]) -> list[str]:
    """Return a vLLM command with these keys merged into the JSON that follows `flag`."""
    words = list(command)
    index = words.index(flag) + 1
    words[index] = json.dumps(json.loads(words[index]) | keys)
    return words


def measured_subject(folder: Path, eval_flags: list[str]) -> Subject:
    """Run `asyncdflash eval`, and take its prompts, its plan and its vLLM command."""
    settings = _settings([*eval_flags, "--output", str(folder / "eval")])
    if settings.target.adapter and not Path(settings.target.adapter).is_dir():
        raise SystemExit("--target.adapter must be a folder here. Download the adapter first.")
    result = anyio.run(asyncdflash.evaluate, settings)
    prompts = anyio.run(_prompts, settings)
    reply_tokens = fmean(row.reply_tokens for row in result.by_prompt)
    prompt_tokens = fmean(row.prompt_tokens for row in result.by_prompt)
    drafter = settings.drafter.model
    spec = TargetSpec(settings.target)
    lengths = RequestLengths(prompt_tokens, reply_tokens)
    step = _planner(settings, spec).step_time(read_config(drafter), lengths)
    request = {"max_tokens": settings.eval.max_new_tokens, "temperature": settings.eval.temperature}
    if settings.target.adapter:
        request["model"] = ADAPTER_MODEL_NAME
    return Subject(
        target=settings.target.model,
        drafter=drafter,
        served=read_serving_setup(settings, json.loads(Path(drafter, "config.json").read_text())),
        printed=vllm_words(result.serving),
        rows=result.by_concurrency,
        acceptance=result.acceptance_by_draft_tokens,
        step=step,
        requests=[request | {"prompt": prompt.ids} for prompt in _interleaved(prompts)],
        context_tokens=spec.config_value("max_position_embeddings"),
    )


def synthetic_subject(workload: str, folder: Path, eval_flags: list[str]) -> Subject:
    """Write the configs of a workload's target and of its default drafter, and plan for them."""
    target = folder / "target"
    config = model_config(WORKLOADS[workload])
    config.architectures = ["Qwen3ForCausalLM"]
    config.dtype = torch.bfloat16
    config.max_position_embeddings = SYNTHETIC_CONTEXT
    config.save_pretrained(target)
    word_tokenizer(SYNTHETIC_WORDS).save_pretrained(target)

    settings = _settings([*eval_flags, "--target", str(target)])
    spec = TargetSpec(settings.target)
    shape = replace(design_drafter(spec, settings.drafter), sliding_window=SYNTHETIC_CONTEXT)
    stored = shape.to_json() | {"dtype": "bfloat16"}
    drafter = folder / "drafter"
    drafter.mkdir()
    (drafter / "config.json").write_text(json.dumps(stored))

    planner = _planner(settings, spec)
    lengths = RequestLengths(SYNTHETIC_PROMPT_TOKENS, SYNTHETIC_REPLY_TOKENS)
    acceptance = (1 + np.cumsum(SYNTHETIC_RATES[: shape.num_verified_tokens - 1])).tolist()
    rows, _ = planner.by_concurrency(shape, acceptance, lengths)
    prompts = np.random.default_rng(0).integers(1, SYNTHETIC_WORDS, (512, SYNTHETIC_PROMPT_TOKENS))
    reply = {"max_tokens": SYNTHETIC_REPLY_TOKENS, "ignore_eos": True}
    return Subject(
        target=str(target),
        drafter=str(drafter),
        served=read_serving_setup(settings, stored),
        printed=vllm_words(
            serving_commands(settings, str(drafter), rows, shape.num_verified_tokens)
        ),
        rows=rows,
        acceptance=acceptance,
        step=planner.step_time(shape, lengths),
        # With a seed, the synthetic acceptance is the same in every run.
        requests=[
            reply | {"prompt": ids, "seed": seed} for seed, ids in enumerate(prompts.tolist())
        ],
        context_tokens=SYNTHETIC_CONTEXT,
        is_synthetic=True,
    )


def vllm_words(commands: dict[str, str]) -> list[str]:
    """Pick vLLM's command from the printed ones, which are keyed by title, and split it."""
    return next(shlex.split(line) for title, line in commands.items() if title.startswith(VLLM))


def _settings(eval_flags: list[str]) -> asyncdflash.Settings:
    return asyncdflash.Settings(**flags.parse_settings(eval_flags))


def _planner(settings: asyncdflash.Settings, spec: TargetSpec) -> SpeedPlanner:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    return SpeedPlanner(settings, spec, serving_gpu(settings, device))


async def _prompts(settings: asyncdflash.Settings) -> list[EvalPrompt]:
    async with open_job(without_gpus(settings), lambda _: None, trains=False, shared=False) as job:
        return await read_eval_prompts(job)


def _interleaved(prompts: list[EvalPrompt]) -> list[EvalPrompt]:
    """Interleave the prompts of different files, so that any stretch has the same mix."""
    sources = dict.fromkeys(prompt.source for prompt in prompts)
    by_source = [[prompt for prompt in prompts if prompt.source == name] for name in sources]
    return [prompt for prompt in chain(*zip_longest(*by_source)) if prompt]
