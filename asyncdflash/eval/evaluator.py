"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Protocol

import numpy as np
import torch

from asyncdflash.config.settings import DrafterSettings, EvalSettings, GraphMode
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation
from asyncdflash.data.shared_prefixes import shared_prefix_lengths
from asyncdflash.data.split.history import History
from asyncdflash.drafter.compatibility import check_compatible
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import variant_of
from asyncdflash.errors import InputError
from asyncdflash.eval import statistics
from asyncdflash.eval.baselines import Baseline
from asyncdflash.eval.decoder import Decoder, DecodeResult, DecodeTask, OnProgress
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Comparison, Emit, Evaluated, Notice, Progress
from asyncdflash.runtime.devices import device_name
from asyncdflash.runtime.executor import Executor
from asyncdflash.serve.plan import SpeedupPlan
from asyncdflash.serve.step_time import RequestLengths
from asyncdflash.target.spec import TargetSpec


class ServedSpeedEstimator(Protocol):
    def by_concurrency(
        self,
        config: DrafterConfig,
        acceptance: Sequence[float],
        request: RequestLengths,
    ) -> tuple[SpeedupPlan, str]:
        """Return a server's expected speed-up at each load, and a sentence on what that assumes.

        `acceptance[k - 1]` is the acceptance length with k draft tokens.
        """


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Measures drafters against one target. A drafter is named by its folder or its Hub id."""

    settings: EvalSettings
    spec: TargetSpec
    decoder: Decoder
    speed_estimator: ServedSpeedEstimator
    # The executor that reads files.
    data: Executor
    # The device that the report names.
    device: torch.device
    # It must be "eager" while other threads use PyTorch, since compiling affects them all.
    graph_mode: GraphMode
    # The executor to decode on while the target's own is busy with training.
    executor: Executor | None = None
    # What the measured drafter was trained on. Results count the prompts that are among it.
    history: History = field(default_factory=History)

    def check(self, config: DrafterConfig) -> None:
        """Refuse an eval.block_size or an eval.compare that does not suit a drafter's `config`."""
        self._with_eval_block_size(config)
        for name in self.settings.compare:
            other = self._read_config(name, setting="eval.compare")
            self.decoder.check_comparable(config, name, other)

    async def evaluate(
        self,
        name: str,
        prompts: list[EvalPrompt],
        emit: Emit = lambda event: None,
        baselines: Sequence[Baseline] = (),
    ) -> tuple[Evaluated, Decoded]:
        """Measure the drafter `name`, a folder or a Hub id, beside plain decoding and baselines.

        Returns the result, and the replies that were decoded with the drafter.
        """
        total = len(prompts) * (1 + len(baselines))
        reported: set[int] = set()

        def report_progress(drafters_done: int, prompts_done: int) -> None:
            """Emit the progress over all drafters, once for each new count of prompts."""
            done = drafters_done * len(prompts) + prompts_done
            if done not in reported:
                reported.add(done)
                emit(Progress(stage="evaluate", done=done, total=total, unit="prompts"))

        # During training, timings mean nothing, and plain decoding would only delay the export.
        is_alone = self.executor is None
        ours = await self._decode(
            name, prompts, partial(report_progress, 0), compare_with_plain=is_alone
        )
        if loops := ours.drafted.loops:
            message = (
                f"the target loops in {loops} of its {len(prompts)} replies; those are measured "
                "only up to where they repeat, so a server's own count of accepted tokens is higher"
            )
            emit(Notice(message=message))
        others = []
        for number, baseline in enumerate(baselines, start=1):
            theirs = await self._decode(baseline.folder, prompts, partial(report_progress, number))
            others.append((baseline, theirs.drafted))
        return await self.data.run(self._summarise, name, prompts, ours, others), ours.drafted

    async def acceptance_length(self, name: str, prompts: list[EvalPrompt]) -> float:
        """Measure only a drafter's acceptance length, which needs no plain decoding."""
        result = await self._decode(name, prompts, on_progress=lambda done: None)
        return result.drafted.acceptance_length

    async def _decode(
        self,
        name: str,
        prompts: list[EvalPrompt],
        on_progress: OnProgress,
        compare_with_plain: bool = False,
    ) -> DecodeResult:
        """Load the drafter `name`, and decode the prompts with it."""
        task = DecodeTask(
            config=await self.data.run(self._read_config, name),
            weights=await self.data.run(read_weights, name),
            prompts=prompts,
            settings=self.settings,
            graph_mode=self.graph_mode,
            executor=self.executor,
            compare_with_plain=compare_with_plain,
        )
        result = await self.decoder.decode(task, on_progress)
        # Any drafter predicts a loop, which would flatter the acceptance.
        drafted, plain = (decoded.without_loops(self.spec.end_ids) for decoded in result)
        return DecodeResult(replace(drafted, later_turns=task.later_turns), plain)

    def _summarise(
        self,
        name: str,
        prompts: list[EvalPrompt],
        ours: DecodeResult,
        others: list[tuple[Baseline, Decoded]],
    ) -> Evaluated:
        """Turn the replies of the drafter `name`, and of each baseline, into the result."""
        drafted, plain = ours
        config = self._read_config(name)
        block_size = config.num_verified_tokens
        acceptance = statistics.overall(drafted)

        speedup = speedup_range = best_block_size = None
        if drafted.seconds:  # Step times by block size, where 1 is plain decoding.
            speedup, speedup_range = statistics.speedup(
                acceptance, drafted.seconds[1], drafted.seconds[block_size]
            )
            best_block_size = statistics.best_block_size(drafted)
        identical = None
        if plain.pieces:
            pairs = zip(plain.replies, drafted.replies, strict=True)
            identical = fmean(expected == actual for expected, actual in pairs)
        drafting = None
        if self.settings.temperature:
            drafting = self.settings.drafting or variant_of(config).drafting
        method = self.decoder.method
        if drafted.loops:
            method += f", leaving out loops in {drafted.loops} of {len(prompts)} replies"

        by_draft_tokens = statistics.by_draft_tokens(drafted, block_size)
        by_concurrency, basis = self._served_speed(config, by_draft_tokens, prompts, drafted)
        prompt_lengths = [len(prompt.ids) for prompt in prompts]
        sources = [prompt.source for prompt in prompts]
        return Evaluated(
            target=self.spec.settings.model,
            drafter=Path(name),
            block_size=block_size,
            prompts=len(prompts),
            acceptance_length=drafted.acceptance_length,
            acceptance_by_position=tuple(
                drafted.acceptance_rate_at(slot) for slot in range(1, block_size)
            ),
            acceptance=acceptance,
            acceptance_by_context=statistics.by_context(drafted, prompt_lengths),
            acceptance_by_source=statistics.by_source(drafted, sources),
            acceptance_by_turn=statistics.by_turn(drafted, [prompt.turn for prompt in prompts]),
            conversations=len(by_conversation(prompts)),
            best_block_size=best_block_size,
            local_speedup=speedup,
            local_speedup_range=speedup_range,
            identical=identical,
            device=device_name(self.device),
            method=method,
            drafting=drafting,
            trained_on=self.history.count_trained(prompts),
            comparisons=tuple(
                self._compare(prompts, drafted, baseline, theirs) for baseline, theirs in others
            ),
            by_prompt=statistics.by_prompt(prompts, drafted, [theirs for _, theirs in others]),
            acceptance_by_draft_tokens=by_draft_tokens,
            by_concurrency=by_concurrency,
            by_concurrency_basis=basis,
        )

    def _compare(
        self, prompts: list[EvalPrompt], ours: Decoded, baseline: Baseline, theirs: Decoded
    ) -> Comparison:
        """Compare the measured drafter's replies with a baseline's, on the same prompts."""
        difference, low, high = statistics.difference(ours, theirs)
        config = self._read_config(baseline.folder)
        by_draft_tokens = statistics.by_draft_tokens(theirs, config.num_verified_tokens)
        by_concurrency, _ = self._served_speed(config, by_draft_tokens, prompts, theirs)
        return Comparison(
            drafter=baseline.name,
            folder=baseline.folder,
            role=baseline.role.value,
            block_size=config.num_verified_tokens,
            acceptance=statistics.overall(theirs),
            difference=difference,
            low=low,
            high=high,
            trained_on=baseline.history.count_trained(prompts),
            acceptance_by_draft_tokens=by_draft_tokens,
            by_concurrency=by_concurrency,
        )

    def _served_speed(
        self,
        config: DrafterConfig,
        acceptance_by_draft_tokens: Sequence[float],
        prompts: list[EvalPrompt],
        drafted: Decoded,
    ) -> tuple[SpeedupPlan, str]:
        """Estimate a server's speed-up by load, for requests as long as the measured ones."""
        conversations = by_conversation(prompts)
        shared_by_conversation = shared_prefix_lengths(
            lambda index: np.array(conversations[index][0].ids), len(conversations)
        )
        shared = np.repeat(shared_by_conversation, list(map(len, conversations)))
        request = RequestLengths.mean(
            RequestLengths.of_turn(len(prompt.ids), len(reply), prompt.turn, shared_tokens)
            for prompt, reply, shared_tokens in zip(prompts, drafted.replies, shared, strict=True)
        )
        return self.speed_estimator.by_concurrency(config, acceptance_by_draft_tokens, request)

    def _read_config(self, name: str, setting: str = "drafter.model") -> DrafterConfig:
        """Read a drafter's config, check it against the target, and apply eval.block_size.

        An error blames `setting`, the one that named the drafter.
        """
        config = read_config(name, setting=setting)
        check_compatible(config, self.spec, DrafterSettings(), setting=setting)
        return self._with_eval_block_size(config)

    def _with_eval_block_size(self, config: DrafterConfig) -> DrafterConfig:
        """Shrink the block to eval.block_size.

        As in the runtimes, the drafter then runs on the smaller block. It does not draft its whole
        block and drop the end.
        """
        block_size = self.settings.block_size or config.block_size
        if block_size > config.block_size:
            raise InputError(
                f"{block_size} is more than a drafter's own block, {config.block_size}; lower it",
                setting="eval.block_size",
            )
        return replace(config, block_size=block_size)
