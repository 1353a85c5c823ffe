"""Random bits as a hash of a counter: the same on every device, and with no state to keep."""

from torch import Tensor

_MIXER = 0x5851F42D4C957F2D


def mix(bits: Tensor) -> Tensor:
    """Of int64 values. The highest bits are the best mixed."""
    for _ in range(3):
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * _MIXER
    return bits
