"""Greedy speculative decoding of many prompts at once, for an acceptance length with little noise.

It drafts, verifies and accepts as `asyncdflash eval` does, which takes one prompt at a time so that
it can time it. The target must have full attention in all its layers, as a stand-in has.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.ops.attention import changing_shapes
from asyncdflash.target.attention import AttentionCall, with_our_attention
from asyncdflash.target.model import Target, tapping
from asyncdflash.target.scheduler import cut_reply
from asyncdflash.target.spec import layers_of
from asyncdflash.train.blocks import lay_out_blocks


class Verifiers:
    """The target's side. `taps` is [sequences, length, taps · width]."""

    def __init__(self, target: Target, drafter: DFlash, count: int, length: int) -> None:
        self.taps = drafter.fc.weight.new_zeros(count, length, drafter.fc.in_features)
        self._target, self._twin, self._tapped = (
            target,
            with_our_attention(target),
            drafter.config.taps,
        )
        self._stored: dict[object, Tensor] = {}

    def read(self, rows: Tensor, ids: Tensor, first: Tensor) -> Tensor:
        """Put `ids` into these sequences from the positions `first`; return their successors."""
        places = first[:, None] + torch.arange(ids.shape[1], device=ids.device)
        seen = torch.arange(self.taps.shape[1], device=ids.device) <= places[:, None, :, None]

        def attention(call: AttentionCall) -> Tensor:
            new = torch.stack([call.key, call.value], 1).permute(0, 3, 1, 2, 4)
            if call.module not in self._stored:
                self._stored[call.module] = new.new_zeros(*self.taps.shape[:2], *new.shape[2:])
            self._stored[call.module][rows[:, None], places] = new
            keys, values = self._stored[call.module][rows].permute(2, 0, 3, 1, 4)
            # The heads that share keys go in as one head's queries.
            query = call.query.reshape(*keys.shape[:2], -1, keys.shape[3])
            mask = seen.repeat(1, 1, query.shape[2] // ids.shape[1], 1)
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=call.scale)
            return output.reshape(call.query.shape)

        with tapping(layers_of(self._twin, self._target.spec.depth), self._tapped) as taps:
            output = self._twin(ids, position_ids=places, use_cache=False, attention=attention)
        self.taps[rows[:, None], places] = torch.cat(taps, -1).to(self.taps.dtype)
        return F.linear(output.last_hidden_state, self._target.head).argmax(-1)


def propose(drafter: DFlash, head: FrozenHead, taps: Tensor, ids: Tensor, at: Tensor) -> Tensor:
    """The blocks [sequences, block] that begin with the anchors `ids` at the positions `at`."""
    count, length, _ = taps.shape
    index = torch.arange(count * length, device=ids.device)
    anchors = index[::length] + at
    blocks = lay_out_blocks(drafter.config, index % length, anchors, flex=False)
    states = drafter(taps.flatten(0, 1), head.embed(ids), *blocks)[:, 1:]
    return torch.cat([ids[:, None], drafter.propose(states, head.logits(states), ids)], 1)


@torch.no_grad()
@changing_shapes()
def decode_many(
    target: Target, drafter: DFlash, prompts: list[list[int]], limit: int
) -> list[list[list[int]]]:
    """Each reply as its first token, and then what each verification gained."""
    head = FrozenHead.of(target, drafter.config, target.device, drafter.fc.weight.dtype)
    width, ends = max(map(len, prompts)), target.spec.end_ids
    verifiers = Verifiers(target, drafter, len(prompts), width + limit + drafter.config.block_size)

    def tensor(values: object) -> Tensor:
        return torch.tensor(values, device=target.device)

    rows = tensor(range(len(prompts)))
    chosen = verifiers.read(rows, tensor([x + [0] * (width - len(x)) for x in prompts]), 0 * rows)
    replies = [[[row[len(x) - 1]]] for row, x in zip(chosen.tolist(), prompts, strict=True)]
    left = [limit - 1] * len(prompts)
    while live := [i for i, x in enumerate(replies) if left[i] and x[-1][-1] not in ends]:
        state = [(i, replies[i][-1][-1], len(prompts[i]) + limit - left[i] - 1) for i in live]
        rows, anchors, at = tensor(state).unbind(1)
        blocks = propose(drafter, head, verifiers.taps[rows], anchors, at)
        chosen = verifiers.read(rows, blocks, at)
        kept = 1 + (blocks[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1)
        for i, tokens, count in zip(live, chosen.tolist(), kept.tolist(), strict=True):
            replies[i].append(cut_reply(tokens[:count], left[i], ends))
            left[i] -= len(replies[i][-1])
    return replies
