"""What training and decoding need of a large vocabulary's logits, from one pass over them.

The vocabulary is cut into tiles. Top-k and sampling first choose tiles by their maximum or their
probability, and then read only those.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.ops import kernels

# The compiler reads a longer tile twice, at a third of the speed.
_TILE_SIZE = 64
# Smaller probabilities add nothing, and as denormal numbers they slow a CPU down.
_MIN_LOG_PROB = -60.0
# Fibonacci hashing: the multiplier is the range over the golden ratio, so its multiples spread out.
_HASH_RANGE = 2**16
_HASH_MULTIPLIER = 40_503
# Our top-k kernel's time grows with k, so PyTorch's is used above this.
_MAX_TRITON_K = 32


def scale_and_softcap(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    """Scale and soft-cap an LM head's raw output [..., vocabulary], as Granite and Gemma do."""
    if multiplier != 1:
        logits = logits * multiplier
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def probability(logits: Tensor, logsumexp: Tensor) -> Tensor:
    """Return the softmax probabilities of `logits` [..., n], given the `logsumexp` [..., 1]."""
    return (logits - logsumexp).clamp_(min=_MIN_LOG_PROB).exp_()


def _topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest of `values` [..., n] and their indices, by our kernel if k is small."""
    use_triton = kernels.is_compiling_for_gpu(values) and k <= _MAX_TRITON_K
    top_values, top_indices = kernels.topk(values, k) if use_triton else values.topk(k)
    return top_values, top_indices


class TiledLogits(NamedTuple):
    """Logits cut into tiles of consecutive tokens, with the maximum of each tile."""

    logits: Tensor  # [..., tiles, tile size]
    maxima: Tensor  # [..., tiles]

    @classmethod
    def of(cls, logits: Tensor) -> "TiledLogits":
        """Cut logits [..., vocabulary] into tiles, padding the last tile with minus infinity."""
        padding = -logits.shape[-1] % _TILE_SIZE
        if padding:
            logits = F.pad(logits, (0, padding), value=-torch.inf)
        logits = logits.unflatten(-1, (-1, _TILE_SIZE))
        return cls(logits, logits.amax(-1))

    def logsumexps(self) -> Tensor:
        """Return the logsumexp [..., tiles] of each tile's logits."""
        return probability(self.logits, self.maxima[..., None]).sum(-1).log() + self.maxima

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the k largest logits [..., k] and their token ids, as `torch.topk` does.

        Only the k tiles with the largest maxima are searched, since the best tokens lie in them.
        """
        num_tiles = self.maxima.shape[-1]
        _, top_tiles = _topk(self.maxima, min(k, num_tiles))
        token_ids, logits = self.gather_tiles(top_tiles)
        top_logits, top_indices = _topk(logits.flatten(-2), k)
        return top_logits, token_ids.flatten(-2).gather(-1, top_indices)

    def systematic_sample(
        self, tile_probs: Tensor, excluded: Tensor, excluded_prob: Tensor, count: int
    ) -> Tensor:
        """Draw `count` tokens from each row's softmax, leaving one token out.

        This is systematic sampling: evenly spaced points on the cumulative distribution. Each
        point first finds its tile, and then its token within that tile.

        Args:
            tile_probs: [rows, tiles], the total probability of each tile.
            excluded: [rows, 1], the token that is never drawn.
            excluded_prob: [rows, 1], that token's probability.

        Returns:
            The token ids [rows, count].
        """
        tile_index = torch.arange(tile_probs.shape[-1], device=tile_probs.device)
        holds_excluded = tile_index == excluded // _TILE_SIZE
        tile_probs = (tile_probs - excluded_prob * holds_excluded).clamp(min=0)

        # The points' offset in (0, 1) is a hash of the row, so no generator has a state to keep.
        row_index = torch.arange(len(excluded), device=excluded.device)[:, None]
        offset = ((excluded + row_index) * _HASH_MULTIPLIER % _HASH_RANGE + 0.5) / _HASH_RANGE
        tile_cdf = tile_probs.cumsum(-1)
        points = (torch.arange(count, device=excluded.device) + offset) / count * tile_cdf[:, -1:]
        tiles = torch.searchsorted(tile_cdf, points).clamp(max=tile_cdf.shape[-1] - 1)
        mass_after_point = tile_cdf.gather(-1, tiles) - points
        fraction_after_point = mass_after_point / tile_probs.gather(-1, tiles).clamp(min=1e-30)

        token_ids, logits = self.gather_tiles(tiles)
        token_weights = probability(logits, self.maxima.gather(-1, tiles)[..., None])
        token_cdf = (token_weights * (token_ids != excluded[..., None])).cumsum(-1)
        point_in_tile = (1 - fraction_after_point[..., None]).clamp(max=1) * token_cdf[..., -1:]
        is_before_point = token_cdf < point_in_tile
        return tiles * _TILE_SIZE + is_before_point.sum(-1)

    def gather_tiles(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the token ids and the logits [..., n, tile size] of the tiles [..., n]."""
        token_ids = tiles[..., None] * _TILE_SIZE + torch.arange(_TILE_SIZE, device=tiles.device)
        return token_ids, self.logits.gather(-2, tiles[..., None].expand_as(token_ids))
