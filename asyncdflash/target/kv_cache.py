"""A KV cache with one fixed entry for each reply that is being written."""

import torch
from torch import Tensor, nn

from asyncdflash.ops.attention import attend, make_mask
from asyncdflash.ops.logits import cap
from asyncdflash.target.attention import AttentionCall, PackedAttention, with_our_attention
from asyncdflash.target.model import Target
from asyncdflash.target.probe import Capabilities


def bytes_per_token(target: Target, capabilities: Capabilities) -> int:
    values = sum(heads * (key + value) for heads, key, value in capabilities.heads)
    return values * target.dtype.itemsize


class KVCache:
    """Runs a target that packs. Its `step` has one shape, so a GPU can replay it as a graph."""

    def __init__(
        self, target: Target, capabilities: Capabilities, size: int, length: int, flex: bool
    ) -> None:
        self.size = size
        self.length = length
        self.attend = attend
        self._target = target
        self._windows = capabilities.windows
        self._flex = flex
        self._decoder = with_our_attention(target)
        self._scaling = (target.spec.logit_multiplier, target.spec.logit_softcap)
        weights = [next(layer.parameters()) for layer in target.layers]
        # For each layer, its keys and its values: [entries, kv heads, length, dim].
        self._layers = [
            [
                torch.zeros(size, heads, length, dim, dtype=target.dtype, device=weight.device)
                for dim in dims
            ]
            for (heads, *dims), weight in zip(capabilities.heads, weights, strict=True)
        ]

    def fill(self, entries: Tensor, ids: Tensor) -> None:
        """Read prompts [count, tokens], padded on the right, into `entries` [count]."""
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        causal, layers = PackedAttention(positions, self._windows, flex=False), iter(self._layers)
        local = {device: (entries.to(device), causal.to(device)) for device in self._target.devices}

        def attention(call: AttentionCall) -> Tensor:
            entries, causal = local[call.query.device]
            for stored, new in zip(next(layers), (call.key, call.value), strict=True):
                stored[entries, :, : ids.shape[1]] = new
            return causal(call)

        self._decoder(ids, position_ids=positions, use_cache=False, attention=attention)

    def step(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Append a token to each of the first entries; [count] twice to [count, vocabulary]."""
        count, layers = len(ids), iter(self._layers)
        local = {d: (torch.arange(count, device=d), positions.to(d)) for d in self._target.devices}
        masks = {}

        def attention(call: AttentionCall) -> Tensor:
            entries, positions = local[call.query.device]
            keys, values = (stored[:count] for stored in next(layers))
            keys[entries, :, positions] = call.key[:, :, 0]
            values[entries, :, positions] = call.value[:, :, 0]
            # The heads that share keys go in as one head's queries, so the cache is read once.
            query = call.query.reshape(count, keys.shape[1], -1, keys.shape[3])
            sinks = None if call.sinks is None else call.sinks.view(keys.shape[1], -1)
            kind = (call.window, query.shape[2], query.device)
            if kind not in masks:
                stops = (positions[None, :, None] + 1).expand(1, count, query.shape[2])
                starts = (stops - (call.window or self.length)).clamp(min=0)
                masks[kind] = make_mask(starts, stops, self.length, self._flex)
            output = self.attend(query, keys, values, masks[kind], call.scale, call.softcap, sinks)
            return output.reshape(count, -1, 1, values.shape[3])

        output = self._decoder(
            ids[:, None], position_ids=positions[:, None], use_cache=False, attention=attention
        )
        logits = nn.functional.linear(output.last_hidden_state[:, 0], self._target.head)
        return cap(logits, *self._scaling)

    def move(self, source: int, entry: int) -> None:
        for layer in self._layers:
            for stored in layer:
                stored[entry] = stored[source]
