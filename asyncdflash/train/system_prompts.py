"""Whether samples that fit a row are read in chunks all the same, to skip their system prompt."""

from dataclasses import replace

from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import PackedRows, RandomSubset, Samples
from asyncdflash.train.foresight import MIN_SAVED_SHARE

# The saving is judged on this many samples.
_TRIAL_SAMPLES = 256


def skipping_system_prompts(layout: RowLayout, samples: Samples) -> RowLayout | None:
    """Return a layout in which all samples are read in chunks, or None if that skips too little.

    A packed row has each of its samples whole, so the target reads a system prompt again for each.
    Read in chunks, the prompt stays in the KV cache.
    """
    chunked = replace(layout, packed_limit=0, context_length=layout.max_depth)
    if chunked == layout:
        return None
    trial = RandomSubset(samples, _TRIAL_SAMPLES)

    def skipped_tokens(candidate: RowLayout) -> int:
        return PackedRows(trial, candidate, seed=0, pack=True).shared_tokens

    saved_tokens = skipped_tokens(chunked) - skipped_tokens(layout)
    return chunked if saved_tokens > MIN_SAVED_SHARE * trial.lengths.sum() else None
