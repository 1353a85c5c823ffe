"""The rows and the target's reading in a job's epoch, found by laying out some of its samples."""

import math
from dataclasses import dataclass, replace

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.excerpts import opening
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.packing import RandomSubset, Samples
from asyncdflash.data.shared_prefixes import shared_prefix_lengths
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import default_window
from asyncdflash.planning.lengths import SAMPLE_SIZE, SampleLengths
from asyncdflash.serve.step_time import RequestLengths
from asyncdflash.train.foresight import Foresight
from asyncdflash.train.lr_schedule import is_warm_start
from asyncdflash.train.plan import Plan
from asyncdflash.train.row_layout import layout_of, plan_rows

# The default window is estimated from this many samples.
_SAMPLES_FOR_WINDOW = 256


@dataclass(frozen=True, kw_only=True)
class StepWork:
    """What an average training step asks of the target, beside the drafter's rows in its plan.

    A context is the mean number of tokens that come before a token on its path.

    Attributes:
        packed_rows: The rows of whole samples.
        prefill_tokens: The tokens of the samples that are read in chunks.
        image_tokens: The tokens that the vision tower fills. An image counts once in an epoch.
    """

    packed_rows: float
    packed_context: float
    prefill_tokens: float
    prefill_context: float
    image_tokens: float = 0
    tokens_per_image: float = 0


@dataclass(frozen=True, kw_only=True)
class EpochEstimate:
    """The plan that a run would make, its average step, and the tokens that it need not read."""

    # The drafter, with the window that the run would fit to its samples.
    config: DrafterConfig
    plan: Plan
    step: StepWork
    # Those of the system prompts that stay in the KV cache from one sample to the next.
    shared_tokens: int
    # The tokens of common prefixes that it reads again, because branches are packed one by one.
    repeated_tokens: int
    # The mean tokens of a reply's prompt, with all of its history, and of the reply.
    mean_request: RequestLengths


class _ForeseenSamples:
    """A job's samples: the kept ones, and then a prompt and a reply for each to be written."""

    def __init__(
        self, kept: Samples, lengths: SampleLengths, depths: np.ndarray, is_branched: np.ndarray
    ) -> None:
        self._kept = kept
        self._unwritten = lengths
        self.lengths = lengths.samples.astype(int)
        self.depths = depths
        self.is_branched = is_branched

    def __getitem__(self, index: int) -> Tokens:
        if index < len(self._kept.lengths):
            return self._kept[index]
        number = index - len(self._kept.lengths)
        is_reply = np.arange(self.lengths[index]) >= self._unwritten.prompts[number]
        # After its shared opening, its ids differ from all other samples'.
        ids = np.full(len(is_reply), -1 - index, np.int32)
        shared_ids = self._unwritten.shared_opening(number)
        ids[: len(shared_ids)] = shared_ids
        return Tokens(ids, is_reply)


def estimate_epoch(
    settings: Settings,
    config: DrafterConfig,
    corpus: Corpus,
    foresight: Foresight,
    lengths: SampleLengths,
    packs: bool,
) -> EpochEstimate:
    """Plan the rows and the steps as the run would, for samples of the estimated `lengths`."""
    kept = corpus.kept_samples()
    limit = corpus.raised_limits(settings).sample
    written = np.minimum(lengths.prompts + lengths.replies, limit)
    depths = np.concatenate([kept.depths, written])
    is_branched = np.concatenate([kept.is_branched, np.zeros(len(written), bool)])
    subset = RandomSubset(_ForeseenSamples(kept, lengths, depths, is_branched), SAMPLE_SIZE)
    has_window = settings.drafter.sliding_window is not None or config.sliding_window
    if not has_window and not is_warm_start(settings):
        positions = _trained_positions(subset, longest_regular(settings, depths))
        config = replace(config, sliding_window=default_window(positions, config.block_size))
    plan, rows = plan_rows(
        settings,
        config,
        subset,
        depths=depths,
        is_branched=is_branched,
        usual_row=foresight.usual_row(settings, packs, depths),
        foresight=foresight,
        seed=settings.train.seed,
        packs=packs,
    )
    scale = len(depths) / max(1, len(subset.lengths))

    layout = layout_of(plan, config)
    is_excerpted = layout.needs_excerpts(depths, is_branched)
    whole_lengths = np.minimum(depths[~is_excerpted], layout.length)
    long_lengths = lengths.samples[is_excerpted]
    shared_tokens = 0
    if foresight.keeps_system_prompt and rows.shared_tokens:
        # Scaled by the number of samples, a subset of longer ones could skip more than all tokens.
        subset_tokens = int(subset.lengths[is_excerpted[subset.indexes]].sum())
        shared_tokens = int(long_lengths.sum()) * rows.shared_tokens // subset_tokens
    step_share = plan.rows_per_step / max(1, math.ceil(scale * len(rows)))
    packed_share = (rows.row_count - rows.excerpt_row_count) / max(1, len(rows))
    step = StepWork(
        packed_rows=plan.rows_per_step * packed_share,
        packed_context=_mean_context(whole_lengths, whole_lengths),
        prefill_tokens=step_share * (long_lengths.sum() - shared_tokens),
        prefill_context=_mean_context(long_lengths, depths[is_excerpted]),
        image_tokens=step_share * corpus.census.image_tokens,
        tokens_per_image=corpus.census.image_tokens / max(1, corpus.census.images),
    )
    return EpochEstimate(
        config=config,
        plan=plan,
        step=step,
        shared_tokens=shared_tokens,
        repeated_tokens=int(scale * rows.repeated_tokens),
        mean_request=_mean_request(subset),
    )


def _trained_positions(samples: Samples, max_depth: int) -> np.ndarray:
    """Return the first samples' `trained_positions`, after a 0 that keeps them from being empty."""
    indexes = range(min(len(samples.lengths), _SAMPLES_FOR_WINDOW))
    positions = [samples[index].trained_positions(max_depth) for index in indexes]
    return np.concatenate([np.zeros(1, int), *positions])


def _mean_request(samples: Samples) -> RequestLengths:
    """Return the mean tokens of a prompt and of its reply, over all turns of the samples."""
    requests = []
    shared_lengths = shared_prefix_lengths(lambda i: opening(samples[i]), len(samples.lengths))
    for index, shared in enumerate(shared_lengths):
        sample = samples[index]
        positions = sample.positions
        for turn, (start, end) in enumerate(sample.replies.tolist(), 1):
            requests.append(
                RequestLengths.of_turn(int(positions[start]), end - start, turn, shared)
            )
    return RequestLengths.mean(requests)


def _mean_context(lengths: np.ndarray, depths: np.ndarray) -> float:
    """Return how many tokens precede the average one: half of its sample's longest path."""
    return float((lengths * depths.astype(float)).sum() / max(1, 2 * lengths.sum()))
