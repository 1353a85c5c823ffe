"""The loss and its gradient, taken together chunk by chunk: a row's logits never exist at once."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash, Distribution, Predicted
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
    """The head's loss, weighted and summed over slots, and the variant's own terms.

    The frozen head needs no gradient. `metrics` names what it reports, where `loss` is always the
    cross-entropy. Unless it is `exact`, a large vocabulary's part in the gradient is sampled.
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

        `states` is [anchors, block, width], and `anchors` are the variant's `anchor_inputs`. If a
        distribution is `wanted`, the `labels` give only the slots' weights and the metrics.
        """
        if wanted is None:
            wanted = Distribution(labels[..., None], torch.ones_like(labels[..., None]).float())
        logits = labels.numel() * len(self._head.weight)
        size = math.ceil(len(labels) / math.ceil(logits / CHUNK_LOGITS[states.device.type]))
        by_block, chunks, grad_biases = [states.detach(), labels, valid, *wanted[:2]], [], None
        with torch.no_grad():
            if bias := self._drafter.logit_bias(anchors, labels):
                by_block.append(bias[0])
                grad_biases = torch.zeros_like(bias[1], dtype=torch.float32)
            for chunk in zip(*(x.split(size) for x in by_block), strict=True):
                chunks.append(self._run_chunk(bias and bias[1], grad_biases, *chunk))
            found = [torch.cat(each) for each in zip(*chunks, strict=True)]
        return self._run_finish(states, anchors, labels, valid, wanted, grad_biases, *found)  # type: ignore[no-any-return]

    def _chunk(
        self,
        biases: Tensor | None,
        grad_biases: Tensor | None,
        states: Tensor,
        labels: Tensor,
        valid: Tensor,
        tokens: Tensor,
        shares: Tensor,
        *bias_inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        """For each label: the gradient, cross-entropy and weight, and what the variant keeps.

        `bias_inputs` and `biases` are the factors of a variant's `logit_bias`. The former's
        gradient follows the states', and the latter's is added to `grad_biases`.
        """
        shape, tokens, shares = labels.shape, tokens.flatten(0, 1), shares.flatten(0, 1)
        logits = self._head.logits(states[:, self._drafter.first_slot :].flatten(0, 1))
        if biases is not None:
            inputs = bias_inputs[0].flatten(0, 1)
            logits = logits + F.linear(inputs, biases)
        tiles, own = TiledLogits.of(logits), logits.gather(-1, labels.reshape(-1, 1))
        tile_totals = tiles.logsumexps()
        total = tile_totals.logsumexp(-1, keepdim=True)
        entropy, ours = (total - own).view(shape), probability(logits.gather(-1, tokens), total)
        weights = slot_weights(self._weighting, entropy, valid)
        kept = self._drafter.reduce_logits(Predicted(tiles, total, own[:, 0], ours))

        # Any loss of the wanted tokens' probabilities has the gradient of a scaled cross-entropy.
        shares = self._drafter.label_weights(shares, ours)
        mass = shares.sum(-1, keepdim=True)
        shares, scale = shares / mass, weights.view(-1, 1) * mass
        gradient = self._head_gradient(logits, tiles, tile_totals, total, tokens, shares)
        if biases is not None and grad_biases is not None:
            # Its rank is low, so the products with the whole vocabulary are cheap.
            grad_logits = probability(logits, total).to(biases.dtype)
            grad_logits.scatter_(-1, tokens, (ours - shares).to(biases.dtype))
            grad_biases += grad_logits.T @ (inputs * scale).to(biases.dtype)
            gradient = torch.cat([gradient, grad_logits @ biases], -1)
        gradient = (gradient * scale).to(states.dtype)
        return gradient.view(*shape, -1), entropy, weights, *(x.unflatten(0, shape) for x in kept)

    def _head_gradient(
        self,
        logits: Tensor,
        tiles: TiledLogits,
        tile_totals: Tensor,
        total: Tensor,
        tokens: Tensor,
        shares: Tensor,
    ) -> Tensor:
        """The head's rows averaged by our probabilities, less the `tokens`' by their `shares`."""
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
        return gradient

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
        grad_biases: Tensor | None,
        *found: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        gradient, entropy, weights, *kept = found
        states = states[:, self._drafter.first_slot :]
        inputs, objective = states, gradient.new_zeros((), dtype=torch.float32)
        if (bias := self._drafter.logit_bias(anchors, labels)) and grad_biases is not None:
            inputs, objective = torch.cat([states, bias[0]], -1), (bias[1] * grad_biases).sum()
        objective = objective + (inputs * gradient).sum(dtype=torch.float32)
        terms = self._drafter.loss_terms(states, anchors, labels, wanted, weights, *kept)
        blocks, leading = valid[:, 0].float().sum(), (terms.correct & valid).float().cumprod(-1)
        metrics = terms.metrics | {
            "loss": ((weights * entropy).sum(), weights.sum()),
            "acceptance": (blocks + leading.sum(), blocks),
        }
        sums = {name: torch.stack(pair).detach() for name, pair in metrics.items()}
        return objective + terms.loss, sums | {"anchors": blocks}
