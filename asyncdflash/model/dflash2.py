"""What DFlash2 adds to a drafter, so that a slot can follow from the slot before it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.model.config import Additions, DrafterConfig
from asyncdflash.model.logits import Stretches


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on the way into a sublayer and out.

    A kernel is a learnt base for each channel, plus the input's projection for each group of them.
    """

    def __init__(self, config: DrafterConfig, additions: Additions) -> None:
        super().__init__()
        width, size = config.hidden_size, additions.conv_kernel_size
        self._block, self._groups = config.block_size, width // additions.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, size, width))
        self.kernel_projection = nn.Linear(width, 2 * size * self._groups, bias=False)

    def forward(self, sublayer: Callable[[Tensor], Tensor], slots: Tensor) -> Tensor:
        """`slots` is [blocks · block, width]."""
        block, groups = self._block, self._groups
        bases = self.base_kernel.unflatten(-1, (groups, -1))
        added = self.kernel_projection(slots).view(-1, block, *bases.shape[:3], 1)

        def mix(side: int, values: Tensor) -> Tensor:
            grouped = values.view(-1, block, *bases.shape[2:])
            mixed = (bases[side, 0] + added[:, :, side, 0]) * grouped
            for back in range(1, bases.shape[1]):
                earlier = F.pad(grouped[:, :-back], (0, 0, 0, 0, min(back, block), 0))
                mixed = mixed + (bases[side, back] + added[:, :, side, back]) * earlier
            return mixed.view_as(values)  # type: ignore[no-any-return]

        return mix(1, sublayer(mix(0, slots)))


class Selector(nn.Module):
    """Chooses among a slot's likeliest tokens by how well each follows the token before."""

    def __init__(self, config: DrafterConfig, additions: Additions) -> None:
        super().__init__()
        rank, self.top_k = additions.selector_rank, additions.selector_top_k
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))

    def forward(self, states: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of `candidates` [..., k], after the tokens `previous` [...]."""
        query: Tensor = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(
            states
        )
        successors = F.embedding(candidates, self.successor_codebook)
        return (query[..., None, :].float() * successors.float()).sum(-1)

    def walk(self, states: Tensor, logits: Tensor, anchor: Tensor) -> Tensor:
        """One block's proposals [block - 1], each the best after the one before."""
        scores, candidates = Stretches.of(logits).best(self.top_k)
        # Every pair of neighbours is scored at once, which leaves only look-ups to the walk.
        before = torch.cat([anchor.expand(1, self.top_k), candidates[:-1]])
        after = (scores[:, None] + self(states[:, None], before, candidates[:, None])).argmax(-1)
        path = [0]
        for choices in after.tolist():
            path.append(choices[path[-1]])
        return candidates[torch.arange(len(candidates)), path[1:]]
