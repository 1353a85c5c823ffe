"""Turning the results of editing.py's stages into its figures."""

from collections import Counter
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from editing_task import CONTEXT, TURNS, Turn

from asyncdflash.eval import statistics
from asyncdflash.eval.measure import Decoded

Figures = dict[str, Any]
# For each reply, the tokens that each of the target's passes added.
Pieces = list[list[list[int]]]

# How far back the edited file lies.
DISTANCES = {
    "under_2048": range(2048),
    "under_4096": range(2048, 4096),
    "further": range(4096, CONTEXT),
}


def variant_figures(
    results: dict[str, Figures], default: dict[str, Figures], held_out: list[list[Turn]]
) -> Figures:
    """Return a variant's figures, from its `results` and the `default` variant's, both by stage.

    An unfinished stage's result is empty. Acceptance is of later turns, unless it is by distance.
    """
    turns = [turn for conversation in held_out for turn in conversation]
    figures = dict(results["train"])
    if pieces := results["decode"].get("pieces"):
        figures |= _decoded_figures(pieces, turns)
        if results is not default and default["decode"]:
            figures |= _against_default(pieces, default["decode"]["pieces"][: len(pieces)], turns)
    if results["serve"]:
        figures |= _served_figures(results["serve"])
        if pieces:
            ratio = figures["vllm_acceptance"] / _later_turns(pieces).acceptance_length
            figures["vllm_over_ours"] = round(ratio, 4)
    return figures


def _decoded_figures(pieces: Pieces, turns: list[Turn]) -> Figures:
    """Return the acceptance, and by distance also how like the right replies the target's are."""
    replies = Decoded(pieces).replies
    copied = {}
    for name, distances in DISTANCES.items():
        shares = [
            SequenceMatcher(None, turn.reply, reply, autojunk=False).ratio()
            for turn, reply in zip(turns, replies, strict=False)
            if turn.distance in distances
        ]
        if shares:
            copied[name] = {"replies": len(shares), "similarity": round(fmean(shares), 3)}
    return {
        "acceptance": round(_later_turns(pieces).acceptance_length, 3),
        "by_distance": _by_distance(pieces, turns),
        "copied": copied,
    }


def _against_default(pieces: Pieces, default_pieces: Pieces, turns: list[Turn]) -> Figures:
    """Compare with the default variant's replies to the same prompts."""
    default = _later_turns(default_pieces)
    gaps = statistics.difference(_later_turns(pieces), default)
    ratio, *interval = (
        None if gap is None else round(1 + gap / default.acceptance_length, 4) for gap in gaps
    )
    return {
        "over_default": ratio,
        "over_default_interval": interval,
        "default_by_distance": _by_distance(default_pieces, turns),
    }


def _served_figures(served: Figures) -> Figures:
    """Return vLLM's figures. Its speed is from the conversations that all variants have."""
    counters = Counter(served["counters"]) + Counter(served.get("others", {}).get("counters"))
    accepted = counters["spec_decode_num_accepted_tokens"] / counters["spec_decode_num_drafts"]
    cached = counters["prefix_cache_hits"] / counters["prefix_cache_queries"]
    return {
        "vllm_acceptance": round(1 + accepted, 3),
        "prefix_cache_hits": round(cached, 3),
        "preemptions": counters["num_preemptions"],
        "kv_cache_share": round(served["kv_cache_share"], 3),
        "step_ms": round(1000 * served["step_seconds"], 2),
        "tokens_s": round(served["counters"]["generation_tokens"] / served["seconds"]),
    }


def _by_distance(pieces: Pieces, turns: list[Turn]) -> dict[str, float]:
    """Return the acceptance length in each range of distances that has a reply."""
    lengths = {}
    for name, distances in DISTANCES.items():
        replies = zip(pieces, turns, strict=False)
        if within := [reply for reply, turn in replies if turn.distance in distances]:
            lengths[name] = round(Decoded(within).acceptance_length, 2)
    return lengths


def _later_turns(pieces: Pieces) -> Decoded:
    """Return the replies to all turns but each conversation's first."""
    later = [reply for index, reply in enumerate(pieces) if index % TURNS]
    continuing = frozenset(index for index in range(len(later)) if index % (TURNS - 1))
    return Decoded(later, later_turns=continuing)
