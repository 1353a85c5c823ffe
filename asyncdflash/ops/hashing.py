"""Random bits as a hash of a counter: the same on every device, and with no state to keep."""

from torch import Tensor

# This is the multiplier of Knuth's 64-bit linear congruential generator (MMIX).
_MULTIPLIER = 0x5851F42D4C957F2D
_ROUNDS = 3
_LOW_32_BITS = 0xFFFFFFFF


def hash_int64(bits: Tensor) -> Tensor:
    """Hash each int64 of a tensor to pseudo-random bits, by rounds of xorshift and multiply.

    The highest bits of the result are the best mixed.
    """
    for _ in range(_ROUNDS):
        # PyTorch's shift copies the sign bit in, and the mask clears those copies.
        bits = (bits ^ ((bits >> 32) & _LOW_32_BITS)) * _MULTIPLIER
    return bits
