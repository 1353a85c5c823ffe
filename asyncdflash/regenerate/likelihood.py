"""Whether replies look like the target's own."""

from collections.abc import Iterable

import numpy as np
import torch

from asyncdflash.data.store import SampleStore
from asyncdflash.target.model import Target

_TOKENS = 256
# In nats a token, over so many samples. Sampling at a temperature of 1 stays well under it.
_FOREIGN, _JUDGED = 0.3, 8


def judge_kept(target: Target, store: SampleStore, kept: int) -> str | None:
    """A warning, if another model or a person seems to have written the first `kept` samples."""
    excess = excess_cross_entropy(target, (store[i] for i in range(0, kept, -(-kept // _JUDGED))))
    if not excess > _FOREIGN:
        return None
    return (
        f"the target finds the kept replies unlikely, by {excess:.1f} nats a token beyond its "
        "own; the drafter will do better with data.replies=regenerate"
    )


def excess_cross_entropy(target: Target, samples: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """The mean cross-entropy of the replies' first tokens, less the target's entropy there.

    In nats. It is about 0 for replies that the target sampled, and below that for greedy ones.
    """
    excess = []
    for ids, mask in samples:
        first = 1 + int(mask[1:].argmax())
        tokens = torch.from_numpy(ids[: first + _TOKENS]).long().to(target.device)
        logits = target.logits(tokens[None, :-1], target.new_cache(), len(tokens) - first)[0]
        probabilities = logits.float().softmax(-1)
        cross_entropy = -probabilities.gather(-1, tokens[first:, None])[:, 0].clamp(min=1e-30).log()
        beyond = cross_entropy - torch.special.entr(probabilities).sum(-1)
        excess.append(beyond.cpu().numpy()[mask[first : len(tokens)]])
    return float(np.concatenate(excess).mean())
