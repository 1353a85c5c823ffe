"""What is settled about a run's rows before any reply is regenerated.

`check` and the run both start from this, so that they plan the same rows and the same memory.
"""

from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.target.modes import reads_paths_whole
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.plan import row_shape

# Reading a common prefix once takes a KV cache, and a second compiling of the target. That is
# worth it only if it saves at least this share of the tokens that the target would read.
MIN_SAVED_SHARE = 1 / 4
# Reading through the KV cache has no CUDA graph, so the host takes over 1 ms to launch each layer.
# With fewer active parameters in a layer than this, a GPU takes less for a packed row's whole step.
_MIN_LAYER_PARAMETERS_TO_SHARE = 45e6


class Foresight(NamedTuple):
    """The samples as they would be if each unwritten reply reached regeneration's first limit."""

    longest: int
    trained_share: float
    # Whether each branch of a short sample is packed as a sequence of its own.
    splits_branches: bool
    # Whether the target can keep a system prompt in its KV cache from one sample to the next.
    keeps_system_prompt: bool
    # Whether the GPU would wait for the host if the target read each row through the KV cache.
    is_launch_bound: bool

    def usual_row(
        self, settings: Settings, packs: bool, depths: np.ndarray | None = None
    ) -> tuple[int, int]:
        """Return a row's (tokens, anchors), as if no sample were long. It holds the `depths`."""
        longest = 0 if depths is None else longest_regular(settings, depths)
        return row_shape(settings, max(self.longest, longest), self.trained_share, packs)


def known_depths(corpus: Corpus) -> np.ndarray:
    """Return the least depth of each sample: a kept one's own, or its tokens outside replies."""
    _, prompt_lengths, _ = corpus.known_lengths()
    return np.append(corpus.kept_samples().depths, prompt_lengths)


def foresee(
    settings: Settings, spec: TargetSpec, corpus: Corpus, target_device: torch.device
) -> Foresight:
    """Look at the samples whose replies are kept, and at the prompts of the others.

    How regenerated replies will branch is not known, so they never make a run share prefixes.
    """
    longest, trained_share = corpus.length_bounds(settings.generate.max_new_tokens)
    kept = corpus.kept_samples()
    depths = known_depths(corpus)
    prompt_lengths = depths[len(kept) :]
    regular = longest_regular(settings, depths)
    is_regular = kept.depths <= regular
    trees = (kept[index] for index in np.flatnonzero(kept.is_branched & is_regular).tolist())
    repeated_tokens = sum(segment.fork for tree in trees for segment in tree.segments)
    unique_tokens = kept.lengths[is_regular].sum() + prompt_lengths[prompt_lengths <= regular].sum()
    saved_share = float(repeated_tokens / max(1, unique_tokens + repeated_tokens))
    splits_branches = saved_share < MIN_SAVED_SHARE
    if splits_branches:  # The repeated tokens take room in the rows, and are not trained.
        trained_share *= 1 - saved_share
    keeps_system_prompt = not (settings.target.server or reads_paths_whole(spec))
    is_launch_bound = _is_launch_bound(spec, target_device)
    return Foresight(longest, trained_share, splits_branches, keeps_system_prompt, is_launch_bound)


def _is_launch_bound(spec: TargetSpec, device: torch.device) -> bool:
    """Return whether the device would wait for the host while this target reads short chunks."""
    layer_parameters = (spec.active_parameters - spec.embedding_parameters) / spec.num_layers
    return device.type == "cuda" and layer_parameters < _MIN_LAYER_PARAMETERS_TO_SHARE
