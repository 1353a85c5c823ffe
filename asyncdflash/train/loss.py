"""The loss and its gradient, taken together chunk by chunk: a row's logits never exist at once.

In the shapes, `blocks` counts a micro-batch's anchors, `labels` the slots of a block that predict a
token, `slots` all of those in a chunk, and `k` the teacher's tokens for a slot.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.loss_terms import DraftPredictions, TeacherDistribution
from asyncdflash.ops.logits import TiledLogits, probability

Weighting = Literal["dpace", "decay"]

# The logits in a chunk. A GPU wants large matmuls, and a CPU wants them to stay in its cache.
CHUNK_LOGITS = {"cuda": 300_000_000, "cpu": 6_000_000}
# The largest vocabulary whose gradient is exact by default. Above it, a few sampled rows of the LM
# head cost less than a matmul with them all.
EXACT_VOCABULARY = 16_384


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The constants of the loss.

    Attributes:
        max_exact_vocabulary: Above this size, the gradient through the LM head is sampled.
        gradient_samples: The tokens that are sampled for each slot. They add at most
            1 / gradient_samples to the variance that the labels give the gradient.
        decay_lengths: For the "decay" weighting, the DFlash paper's decay length by block size.
        decay_length_per_slot: The decay length of any other block, as a share of its size.
        teacher_top_k: In distillation, the target's likeliest tokens that share a label's mass.
    """

    max_exact_vocabulary: int = field(default_factory=lambda: EXACT_VOCABULARY)
    gradient_samples: int = 32
    decay_lengths: dict[int, float] = field(default_factory=lambda: {16: 7.0, 10: 5.0, 8: 4.0})
    decay_length_per_slot: float = 7 / 16
    teacher_top_k: int = 8


_DEFAULT_CONFIG = LossConfig()


def slot_weights(
    weighting: Weighting, nll: Tensor, valid: Tensor, config: LossConfig = _DEFAULT_CONFIG
) -> Tensor:
    """Return each slot's weight in the loss, given its label's negative log-likelihood.

    With "dpace" (D-PACE), a slot weighs what it adds to the expected acceptance length. With
    "decay" (the DFlash paper), the weight falls exponentially with the distance from the anchor.
    All tensors are [blocks, labels], and a slot that is not `valid` weighs nothing.
    """
    if weighting == "dpace":
        # The chance that a slot and all before it are accepted, each smoothed to (1 + p) / 2.
        accepted_up_to = ((1 + torch.exp(-nll)) / 2).cumprod(-1) * valid
        # A slot counts for itself and for every slot after it.
        return accepted_up_to.flip(-1).cumsum(-1).flip(-1)
    block_size = valid.shape[-1] + 1
    decay_length = config.decay_lengths.get(block_size, block_size * config.decay_length_per_slot)
    return torch.exp(-torch.arange(block_size - 1, device=valid.device) / decay_length) * valid


class Loss:
    """The weighted loss of the LM head's predictions, summed over slots, plus the variant's terms.

    The LM head is frozen, so only its input needs a gradient, and that is worked out by hand.
    Unless `exact` is set, it is sampled for a large vocabulary. `metrics` names what the loss
    reports, of which "loss" is always the cross-entropy. `compile` wraps the parts to compile.
    """

    def __init__(
        self,
        drafter: DFlash,
        head: FrozenHead,
        weighting: Weighting,
        compile: Callable[[Any], Any] = lambda function: function,
        exact: bool = False,
        config: LossConfig | None = None,
    ) -> None:
        self.metrics = ("loss", "acceptance", *drafter.metrics)
        self._drafter = drafter
        self._head = head
        self._weighting = weighting
        self._config = config or LossConfig()
        self._exact = exact or len(head.weight) <= self._config.max_exact_vocabulary
        self._run_chunk = compile(self._chunk)
        self._run_finish = compile(self._finish)

    def __call__(
        self,
        states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        valid: Tensor,
        teacher: TeacherDistribution | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a scalar to call backward on, and the metrics' sums for `MetricSums.add`.

        The scalar has the loss's gradient, but not its value.

        Args:
            states: The drafter's final hidden states [blocks, block_size, hidden].
            anchor_inputs: What the drafter's `anchor_inputs` returned [blocks, ...].
            labels: The samples' own next tokens [blocks, labels].
            valid: Which of the labels are trained [blocks, labels].
            teacher: The distribution to learn. With one, `labels` give only the slots' weights
                and the metrics.
        """
        if teacher is None:
            teacher = TeacherDistribution(
                labels[..., None], torch.ones_like(labels[..., None]).float()
            )
        logit_count = labels.numel() * len(self._head.weight)
        chunk_count = math.ceil(logit_count / CHUNK_LOGITS[states.device.type])
        chunk_blocks = math.ceil(len(labels) / chunk_count)

        # These are split into chunks of blocks, in the order of `_chunk`'s parameters.
        per_block = [states.detach(), labels, valid, teacher.tokens, teacher.probabilities]
        bias_table = None
        grad_bias_table = None
        with torch.no_grad():
            if bias_factors := self._drafter.logit_bias(anchor_inputs, labels):
                bias_inputs, bias_table = bias_factors
                per_block.append(bias_inputs)
                grad_bias_table = torch.zeros_like(bias_table, dtype=torch.float32)
            chunks = zip(*(tensor.split(chunk_blocks) for tensor in per_block), strict=True)
            results = [self._run_chunk(bias_table, grad_bias_table, *chunk) for chunk in chunks]
            joined = [torch.cat(pieces) for pieces in zip(*results, strict=True)]
        gradient, nll, weights, *reduced_logits = joined
        return self._run_finish(  # type: ignore[no-any-return]
            states,
            anchor_inputs,
            labels,
            valid,
            teacher,
            grad_bias_table,
            gradient,
            nll,
            weights,
            *reduced_logits,
        )

    def _chunk(
        self,
        bias_table: Tensor | None,
        grad_bias_table: Tensor | None,
        states: Tensor,
        labels: Tensor,
        valid: Tensor,
        teacher_tokens: Tensor,
        teacher_probs: Tensor,
        bias_inputs: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Compute the logits of a chunk of blocks, and return all that is needed of them.

        `states` is [blocks, block_size, hidden], `labels` and `valid` are [blocks, labels], and
        the teacher's tensors [blocks, labels, k]. A variant may add `bias_inputs` [blocks, labels,
        rank] @ `bias_table.T` [rank, vocabulary] to the logits. The table's gradient is then added
        to `grad_bias_table`.

        Returns:
            The gradient [blocks, labels, hidden + rank] of the predicting slots' states and of
            `bias_inputs`; the labels' negative log-likelihoods and the slots' weights [blocks,
            labels]; and each tensor of the variant's `reduce_logits` [blocks, labels, ...].
        """
        shape = labels.shape
        teacher_tokens = teacher_tokens.flatten(0, 1)
        teacher_probs = teacher_probs.flatten(0, 1)
        logits = self._head.logits(states[:, self._drafter.first_draft_slot :].flatten(0, 1))
        if bias_table is not None and bias_inputs is not None:
            bias_inputs = bias_inputs.flatten(0, 1)
            logits = logits + F.linear(bias_inputs, bias_table)
        tiles = TiledLogits.of(logits)
        label_logits = logits.gather(-1, labels.reshape(-1, 1))
        tile_logsumexps = tiles.logsumexps()
        logsumexp = tile_logsumexps.logsumexp(-1, keepdim=True)
        nll = (logsumexp - label_logits).view(shape)
        draft_probs = probability(logits.gather(-1, teacher_tokens), logsumexp)
        weights = slot_weights(self._weighting, nll, valid, self._config)
        predicted = DraftPredictions(tiles, logsumexp, label_logits[:, 0], draft_probs)
        reduced_logits = self._drafter.reduce_logits(predicted)

        # Any loss of the teacher tokens' probabilities has the gradient of a cross-entropy with
        # some soft labels, times a scale for each slot.
        soft_labels = self._drafter.label_weights(teacher_probs, draft_probs)
        mass = soft_labels.sum(-1, keepdim=True)
        soft_labels = soft_labels / mass
        scale = weights.view(-1, 1) * mass
        gradient = self._cross_entropy_gradient(
            logits, tiles, tile_logsumexps, logsumexp, teacher_tokens, soft_labels
        )
        if bias_table is not None and bias_inputs is not None and grad_bias_table is not None:
            # The bias has a low rank, so its matmuls with the whole vocabulary are cheap.
            dtype = bias_table.dtype
            grad_logits = probability(logits, logsumexp).to(dtype)
            grad_logits.scatter_(-1, teacher_tokens, (draft_probs - soft_labels).to(dtype))
            grad_bias_table += grad_logits.T @ (bias_inputs * scale).to(dtype)
            gradient = torch.cat([gradient, grad_logits @ bias_table], -1)
        gradient = (gradient * scale).to(states.dtype)
        reduced_by_block = (reduced.unflatten(0, shape) for reduced in reduced_logits)
        return gradient.view(*shape, -1), nll, weights, *reduced_by_block

    def _cross_entropy_gradient(
        self,
        logits: Tensor,
        tiles: TiledLogits,
        tile_logsumexps: Tensor,
        logsumexp: Tensor,
        tokens: Tensor,
        soft_labels: Tensor,
    ) -> Tensor:
        """Return the cross-entropy's gradient [slots, hidden] with respect to the LM head's input.

        It is the mean of the LM head's rows under the draft distribution, minus their mean under
        the `soft_labels` [slots, k] of `tokens` [slots, k]. Unless the loss is exact, the first
        mean is estimated from a sample of tokens. `logits` is [slots, vocabulary], `tiles` holds
        the same in tiles, `tile_logsumexps` is [slots, tiles] and `logsumexp` [slots, 1].
        """
        lm_head = self._head.weight
        gradient = logits.new_zeros(())
        if self._exact:
            grad_logits = (probability(logits, logsumexp) * self._cap_derivative(logits)).to(
                lm_head.dtype
            )
            gradient = (grad_logits @ lm_head).float()
            coefficients = -soft_labels
        else:
            # The term of the teacher's likeliest token is exact. Samples estimate all the others.
            count = self._config.gradient_samples
            top_token = tokens[:, :1]
            top_prob = probability(logits.gather(-1, top_token), logsumexp)
            tile_probs = probability(tile_logsumexps, logsumexp)
            sampled = tiles.systematic_sample(tile_probs, top_token, top_prob, count)
            tokens = torch.cat([sampled.clamp(max=len(lm_head) - 1), tokens], 1)
            sampled_probs = ((1 - top_prob) / count).expand_as(sampled)
            coefficients = torch.cat(
                [sampled_probs, top_prob - soft_labels[:, :1], -soft_labels[:, 1:]], 1
            )
        coefficients = coefficients * self._cap_derivative(logits.gather(-1, tokens))
        # As a sum of terms it compiles to a far faster kernel than as a sum over a dimension.
        for term in range(tokens.shape[1]):
            gradient = gradient + lm_head[tokens[:, term]] * coefficients[:, term, None]
        return gradient

    def _cap_derivative(self, logits: Tensor) -> Tensor:
        """Return the derivative of scaled and soft-capped `logits` by the LM head's raw output.

        The result broadcasts to the shape of `logits`.
        """
        config = self._head.config
        if config.logit_softcap is None:
            return logits.new_full((1, 1), config.logit_multiplier)
        return config.logit_multiplier * (1 - (logits / config.logit_softcap) ** 2)

    def _finish(
        self,
        states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        valid: Tensor,
        teacher: TeacherDistribution,
        grad_bias_table: Tensor | None,
        gradient: Tensor,
        nll: Tensor,
        weights: Tensor,
        *reduced_logits: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Turn the chunks' joined results into a scalar for autograd, and the metrics' sums.

        The scalar is sum(input * gradient) over the inputs whose gradient was worked out by hand,
        so backward hands each exactly that gradient. The variant's own loss terms are added to it.
        The arguments up to `teacher` are those of `__call__`. `grad_bias_table` [vocabulary, rank]
        was summed by `_chunk`, and the rest are its results, each [blocks, labels, ...].
        """
        states = states[:, self._drafter.first_draft_slot :]
        inputs = states
        objective = gradient.new_zeros((), dtype=torch.float32)
        bias_factors = self._drafter.logit_bias(anchor_inputs, labels)
        if bias_factors and grad_bias_table is not None:
            bias_inputs, bias_table = bias_factors
            inputs = torch.cat([states, bias_inputs], -1)
            objective = (bias_table * grad_bias_table).sum()
        objective = objective + (inputs * gradient).sum(dtype=torch.float32)
        terms = self._drafter.loss_terms(
            states, anchor_inputs, labels, teacher, weights, *reduced_logits
        )

        used_blocks = valid[:, 0].float().sum()
        accepted = (terms.correct & valid).float().cumprod(-1)
        # Each metric is a sum and a count. The acceptance length includes each block's bonus token.
        metrics = terms.metrics | {
            "loss": ((weights * nll).sum(), weights.sum()),
            "acceptance": (used_blocks + accepted.sum(), used_blocks),
        }
        sums = {name: torch.stack(pair).detach() for name, pair in metrics.items()}
        return objective + terms.loss, sums | {"anchors": used_blocks}
