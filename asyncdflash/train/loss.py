"""The loss and its gradient, taken together chunk by chunk: a row's logits never exist at once."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash, Distribution
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.ops.logits import TiledLogits, probability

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
        # What the slot adds to the expected acceptance: the smoothed probabilities of reaching it
        # and each slot after it.
        reached = ((1 + torch.exp(-entropy)) / 2).cumprod(-1) * valid
        return reached.flip(-1).cumsum(-1).flip(-1)
    size = valid.shape[-1] + 1
    length = _DECAY.get(size, size * 7 / 16)
    return torch.exp(-torch.arange(size - 1, device=valid.device) / length) * valid


class Loss:
    """The weighted cross-entropy, summed over slots, and the variant's own terms.

    The frozen head needs no gradient. `metrics` names what it reports. Unless it is `exact`, a
    large vocabulary's part in the gradient is sampled.
    """

    def __init__(
        self,
        drafter: DFlash,
        head: FrozenHead,
        weighting: Weighting,
        compile: Callable[[Any], Any] = lambda function: function,
        exact: bool = False,
    ) -> None:
        self._exact = exact or len(head.weight) <= EXACT_VOCABULARY
        self.metrics = ("loss", "acceptance", *drafter.metrics)
        self._drafter, self._head, self._weighting = drafter, head, weighting
        self._run_chunk, self._run_finish = compile(self._chunk), compile(self._finish)

    def __call__(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        valid: Tensor,
        wanted: Distribution | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A scalar that has the loss's gradient, though not its value, and what `MetricSums` adds.

        `states` is [anchors, block, width], and `anchors` are tokens. If a distribution is
        `wanted`, the `labels` give only the slots' weights and the metrics.
        """
        if wanted is None:
            wanted = Distribution(labels[..., None], torch.ones_like(labels[..., None]).float())
        logits = labels.numel() * len(self._head.weight)
        size = math.ceil(len(labels) / math.ceil(logits / CHUNK_LOGITS[states.device.type]))
        with torch.no_grad():
            parts = (x.split(size) for x in (states.detach(), labels, valid, *wanted))
            chunks = [self._run_chunk(*chunk) for chunk in zip(*parts, strict=True)]
            found = [torch.cat(each) for each in zip(*chunks, strict=True)]
        return self._run_finish(states, anchors, labels, valid, wanted, *found)  # type: ignore[no-any-return]

    def _chunk(
        self, states: Tensor, labels: Tensor, valid: Tensor, tokens: Tensor, shares: Tensor
    ) -> tuple[Tensor, ...]:
        """For each label: the gradient, cross-entropy and weight, and what the variant keeps."""
        shape, tokens, shares = labels.shape, tokens.flatten(0, 1), shares.flatten(0, 1)
        logits = self._head.logits(states[:, self._drafter.first_slot :].flatten(0, 1))
        tiles, own = TiledLogits.of(logits), logits.gather(-1, labels.reshape(-1, 1))
        tile_totals = tiles.logsumexps()
        total = tile_totals.logsumexp(-1, keepdim=True)
        entropy = (total - own).view(shape)
        weights = slot_weights(self._weighting, entropy, valid)
        kept = self._drafter.reduce_logits(tiles, own[:, 0])

        # The gradient is the head's rows averaged by our probabilities, less those by the wanted.
        head, gradient = self._head.weight, logits.new_zeros(())
        if self._exact:
            grad_logits = (probability(logits, total) * self._slope(logits)).to(head.dtype)
            gradient, shares = (grad_logits @ head).float(), -shares
        else:  # The likeliest token's part is exact, and some tokens are drawn for the rest.
            best = probability(logits.gather(-1, tokens[:, :1]), total)
            drawn = tiles.draw(probability(tile_totals, total), tokens[:, :1], best, _DRAWS)
            tokens = torch.cat([drawn.clamp(max=len(head) - 1), tokens], 1)
            each = ((1 - best) / _DRAWS).expand_as(drawn)
            shares = torch.cat([each, best - shares[:, :1], -shares[:, 1:]], 1)
        shares = shares * self._slope(logits.gather(-1, tokens))
        # As a sum of terms it compiles to a far faster kernel than as a sum over a dimension.
        for term in range(tokens.shape[1]):
            gradient = gradient + head[tokens[:, term]] * shares[:, term, None]
        gradient = (gradient * weights.view(-1, 1)).to(states.dtype)
        return gradient.view(*shape, -1), entropy, weights, *(x.unflatten(0, shape) for x in kept)

    def _slope(self, logits: Tensor) -> Tensor:
        """Of these logits against the head's raw output. It broadcasts to their shape."""
        config = self._head.config
        if config.logit_softcap is None:
            return logits.new_full((1, 1), config.logit_multiplier)
        return config.logit_multiplier * (1 - (logits / config.logit_softcap) ** 2)

    def _finish(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        valid: Tensor,
        wanted: Distribution,
        *found: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        gradient, entropy, weights, *kept = found
        states = states[:, self._drafter.first_slot :]
        objective = (states * gradient).sum(dtype=torch.float32)
        terms = self._drafter.loss_terms(states, anchors, labels, wanted, weights, *kept)
        blocks, leading = valid[:, 0].float().sum(), (terms.correct & valid).float().cumprod(-1)
        metrics = terms.metrics | {
            "loss": ((weights * entropy).sum(), weights.sum()),
            "acceptance": (blocks + leading.sum(), blocks),
        }
        sums = {name: torch.stack(pair).detach() for name, pair in metrics.items()}
        return objective + terms.loss, sums | {"anchors": blocks}
