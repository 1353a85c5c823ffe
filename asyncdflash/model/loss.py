"""The loss and its gradient, taken together chunk by chunk: a row's logits never exist at once."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from asyncdflash.model.dflash2 import Selector
from asyncdflash.model.head import Borrowed
from asyncdflash.model.logits import Stretches, chance

Weighting = Literal["dpace", "decay"]

# Logits in a chunk. A GPU wants large products, and a CPU wants them to stay in its cache.
CHUNK_LOGITS = {"cuda": 300_000_000, "cpu": 6_000_000}
# Past this many tokens, a few rows of the head that are drawn cost less than the product with all.
# They add at most 1 / _DRAWS to the variance that the labels give the gradient.
EXACT_VOCABULARY = 16_384
_DRAWS = 32
# The paper's decay lengths, by block size.
_DECAY = {16: 7.0, 10: 5.0, 8: 4.0}


def slot_weights(weighting: Weighting, entropy: Tensor, valid: Tensor) -> Tensor:
    """Each slot's weight, from its cross-entropy. All are [anchors, block - 1]."""
    if weighting == "dpace":
        # What the slot adds to the expected acceptance: the smoothed chances of reaching it and
        # each slot after it.
        reached = ((1 + torch.exp(-entropy)) / 2).cumprod(-1) * valid
        return reached.flip(-1).cumsum(-1).flip(-1)
    size = valid.shape[-1] + 1
    length = _DECAY.get(size, size * 7 / 16)
    return torch.exp(-torch.arange(size - 1, device=valid.device) / length) * valid


class Loss:
    """The weighted cross-entropy, summed over slots. The frozen head needs no gradient.

    A selector adds its own cross-entropy among a slot's candidates, given the true token before,
    wherever the label is one of them.
    """

    def __init__(
        self,
        borrowed: Borrowed,
        weighting: Weighting,
        selector: Selector | None = None,
        compile: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._borrowed = borrowed
        self._weighting = weighting
        self._selector = selector
        self._run_chunk, self._run_finish = compile(self._chunk), compile(self._finish)

    def __call__(
        self, states: Tensor, anchors: Tensor, labels: Tensor, valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A scalar that has the loss's gradient, though not its value, and four sums.

        `states` is [anchors, block, width]. The sums are of the head's loss, the weights, the
        leading slots that are right, and the anchors.
        """
        logits = labels.numel() * len(self._borrowed.head)
        size = math.ceil(len(labels) / math.ceil(logits / CHUNK_LOGITS[states.device.type]))
        with torch.no_grad():
            parts = (x.split(size) for x in (states.detach(), labels, valid))
            chunks = [self._run_chunk(*chunk) for chunk in zip(*parts, strict=True)]
            found = [torch.cat(each) for each in zip(*chunks, strict=True)]
        return self._run_finish(states, anchors, labels, valid, *found)  # type: ignore[no-any-return]

    def _chunk(self, states: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
        """For each slot but the first: the gradient, cross-entropy, weight and best logits.

        Then the tokens of those logits or, with no selector to choose among them, the label's own.
        """
        shape, flat = labels.shape, labels.reshape(-1, 1)
        logits = self._borrowed.logits(states[:, 1:].flatten(0, 1))
        stretches, own = Stretches.of(logits), logits.gather(-1, flat)
        masses = stretches.masses()
        total = masses.logsumexp(-1, keepdim=True)
        entropy = (total - own).view(shape)
        weights = slot_weights(self._weighting, entropy, valid)
        selector = self._selector
        best = stretches.best(selector.top_k) if selector else (stretches.peaks.amax(-1), own[:, 0])

        # The gradient is the head's rows averaged by their chances, less the label's row.
        head, right = self._borrowed.head, chance(own, total)
        if len(head) <= EXACT_VOCABULARY:
            pulls = (chance(logits, total) * self._slope(logits)).to(head.dtype)
            gradient = (pulls @ head).float() - head[flat[:, 0]] * self._slope(own)
        else:
            drawn = stretches.draw(chance(masses, total), flat, right, _DRAWS).clamp(
                max=len(head) - 1
            )
            slopes = self._slope(logits.gather(-1, drawn)).expand_as(drawn) / _DRAWS
            # As a sum of terms it compiles to a far faster kernel than as a mean over a dimension.
            others = sum(head[drawn[:, each]] * slopes[:, each, None] for each in range(_DRAWS))
            gradient = (others - head[flat[:, 0]] * self._slope(own)) * (1 - right)
        gradient = (gradient * weights.view(-1, 1)).to(states.dtype)
        return gradient.view(*shape, -1), entropy, weights, *(x.unflatten(0, shape) for x in best)

    def _slope(self, logits: Tensor) -> Tensor:
        """Of these logits against the head's raw output. It broadcasts to their shape."""
        config = self._borrowed.config
        if config.logit_softcap is None:
            return logits.new_full((1, 1), config.logit_multiplier)
        return config.logit_multiplier * (1 - (logits / config.logit_softcap) ** 2)

    def _finish(
        self, states: Tensor, anchors: Tensor, labels: Tensor, valid: Tensor, *found: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient, entropy, weights, best, which = found
        objective = (states[:, 1:] * gradient).sum(dtype=torch.float32)
        if self._selector is None:
            right = which >= best
        else:
            previous = torch.cat([anchors[:, None], labels[:, :-1]], 1)
            scores = best + self._selector(states[:, 1:], previous, which)
            wanted = which == labels[..., None]
            objective = objective - (scores.log_softmax(-1) * wanted * weights[..., None]).sum()
            right = wanted.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        leading = (right & valid).float().cumprod(-1)
        sums = [weights * entropy, weights, leading, valid[:, 0].float()]
        return objective, torch.stack([part.sum() for part in sums])
