"""What a job should say about its longest samples, before any reply is regenerated."""

from dataclasses import replace

import numpy as np

from asyncdflash.config.settings import MAX_PACKED_ROW_TOKENS
from asyncdflash.data.chat.limits import MAX_CUT_SHARE
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.planning.fit import MemoryJudge
from asyncdflash.train.foresight import known_depths
from asyncdflash.train.plan import Plan, anchors_per_row
from asyncdflash.train.row_layout import context_window, long_row_length


def cut_notice(judge: MemoryJudge, corpus: Corpus, plan: Plan) -> str | None:
    """Say which samples are cut although the user set no limit, and how to train them whole."""
    depths = known_depths(corpus)
    limit = plan.max_depth
    count = np.count_nonzero(depths > limit)
    if judge.settings.data.max_length or not count:
        return None
    advice = f"set data.max_length over {max(depths.max(), MAX_PACKED_ROW_TOKENS):,}"
    if context_window(judge.config) is None:
        advice += ", and set drafter.sliding_window"
    return (
        f"{count:,} of {len(depths):,} samples are cut at {limit:,} tokens, so that they do not "
        f"set the whole job's memory; the longest has {depths.max():,}. To train them whole, "
        f"in more memory, {advice}"
    )


def long_replies_notice(judge: MemoryJudge, corpus: Corpus, plan: Plan) -> str | None:
    """Warn if the foreseen `plan`, which fits, could outgrow the memory through long replies."""
    settings = judge.settings
    if settings.data.row_length or judge.machine.gpu is None:
        return None
    _, prompt_lengths, turn_counts = corpus.known_lengths()
    limits = corpus.raised_limits(settings)
    bounds = np.minimum(prompt_lengths + turn_counts * limits.reply, limits.sample)
    usual_length = settings.data.max_sample_tokens
    if (bounds > usual_length).sum() <= MAX_CUT_SHARE * len(bounds):
        return None
    longest = int(max(bounds.max(), plan.context_length))
    if context_window(judge.config) is None:
        row_length, context_length = min(longest, MAX_PACKED_ROW_TOKENS), plan.context_length
    else:
        row_length, context_length = long_row_length(judge.config, usual_length, longest), longest
    largest = replace(
        plan,
        row_length=row_length,
        anchors=anchors_per_row(settings, row_length, trained_share=1),
        context_length=context_length,
        packed_limit=usual_length,
    )
    misfit = judge.misfit(largest)
    if misfit is None:
        return None
    return (
        f"if the target's replies make many samples longer than {usual_length:,} tokens, training "
        f"needs up to {misfit.needed:.1f} GiB of {misfit.device}'s {misfit.capacity:.1f}, and the "
        f"run stops after regeneration, with its replies kept. To rule that out, {misfit.advice}"
    )
