"""A Triton kernel for all three gradients of a block's convolution, in one pass over its input."""

import triton
import triton.language as tl
from torch import Tensor

# The channels of a program, which may lie in several blocks.
_CHANNELS = 1024


def backward(tensors: list[Tensor], gradients: list[Tensor], block: int) -> None:
    """`tensors` are the values, the base, what is added to it, and the output's gradient.

    All are contiguous. The base's gradient is one for each block, yet to be summed.
    """
    (slots, width), (_, size, groups) = tensors[0].shape, tensors[2].shape
    count, padded = slots // block * groups, triton.next_power_of_2(width // groups)
    own = max(1, _CHANNELS // padded)
    _backward[(triton.cdiv(count, own),)](
        *tensors, *gradients, count, block, size, groups, width // groups, own, padded
    )


@triton.jit
def _backward(
    values, base, added, grad, grad_values, grad_base, grad_added, count,
    BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    OWN: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """A tile's row is one group of channels in one block, whose slots are visited in turn."""
    WIDTH: tl.constexpr = GROUPS * GROUP
    item, inner = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.arange(0, PADDED)[None, :]
    block, group, exists = (item // GROUPS).to(tl.int64), item % GROUPS, item < count
    channel, inside = group[:, None] * GROUP + inner, exists[:, None] & (inner < GROUP)
    at, extra = block[:, None] * (BLOCK * WIDTH) + channel, block * (BLOCK * SIZE * GROUPS) + group
    bases, sums = (), ()
    for back in tl.static_range(SIZE):
        bases += (tl.load(base + back * WIDTH + channel, inside, 0).to(tl.float32),)  # type: ignore[assignment]
        sums += (tl.zeros([OWN, PADDED], tl.float32),)  # type: ignore[assignment]
    for slot in tl.range(BLOCK, num_stages=3):
        own = tl.load(values + at + slot * WIDTH, inside, 0).to(tl.float32)
        total, new = tl.zeros_like(own), ()
        for back in tl.static_range(SIZE):  # A slot reaches the one that is so much later.
            reaches = slot + back < BLOCK
            theirs = tl.load(grad + at + (slot + back) * WIDTH, inside & reaches, 0).to(tl.float32)
            # The last slots reach none, and write the zeros of the first, which none reaches.
            place = extra + ((slot + back) % BLOCK * SIZE + back) * GROUPS
            total += (bases[back] + tl.load(added + place, exists, 0)[:, None]) * theirs
            tl.store(grad_added + place, tl.sum(own * theirs, 1), exists)
            new += (sums[back] + own * theirs,)  # type: ignore[assignment]
        sums = new
        tl.store(grad_values + at + slot * WIDTH, total, inside)
    for back in tl.static_range(SIZE):
        tl.store(grad_base + (block[:, None] * SIZE + back) * WIDTH + channel, sums[back], inside)
