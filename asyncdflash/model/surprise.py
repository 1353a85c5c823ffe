"""Whether replies look like the target's own."""

from collections.abc import Iterable

import numpy as np
import torch

from asyncdflash.model.target import Target

_TOKENS = 256


def excess_surprise(target: Target, samples: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """The mean cross-entropy of the replies' first tokens, less the target's entropy there.

    In nats. It is about 0 for replies that the target sampled, and below that for greedy ones.
    """
    excess = []
    for ids, mask in samples:
        first = 1 + int(mask[1:].argmax())
        tokens = torch.from_numpy(ids[: first + _TOKENS]).long().to(target.device)
        logits = target.logits(tokens[None, :-1], target.new_cache(), len(tokens) - first)[0]
        chances = logits.float().softmax(-1)
        surprise = -chances.gather(-1, tokens[first:, None])[:, 0].clamp(min=1e-30).log()
        beyond = surprise - torch.special.entr(chances).sum(-1)
        excess.append(beyond.cpu().numpy()[mask[first : len(tokens)]])
    return float(np.concatenate(excess).mean())
