"""Counter-based random numbers: each is a hash of an int64 key, so no generator keeps a state."""

from torch import Tensor

from asyncdflash.ops.hashing import hash_int64


def uniform_noise(keys: Tensor) -> Tensor:
    """Hash each int64 key to a uniform fp32 number strictly between 0 and 1."""
    # The hash's top 23 bits are a signed integer. Half a unit more keeps it off both ends.
    return ((hash_int64(keys) >> 41) + (2**22 + 0.5)) / 2**23


def gumbel_noise(keys: Tensor) -> Tensor:
    """Hash each int64 key to a sample of the standard Gumbel distribution."""
    return -(-uniform_noise(keys).log()).log()


def gumbel_argmax(logits: Tensor, keys: Tensor, ids: Tensor) -> Tensor:
    """Sample a column [n, 1] from each row's softmax of `logits` [n, k], by the Gumbel-max trick.

    A column's noise is a hash of its row's key in `keys` [n] and its own id in `ids` [n, k] or [k].
    Unlike a draw from a cumulative sum, the result changes with rounding in the logits only where
    the two best all but tie.
    """
    return (logits + gumbel_noise(keys[:, None] + ids)).argmax(-1, keepdim=True)
