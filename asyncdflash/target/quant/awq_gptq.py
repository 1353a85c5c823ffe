"""The tensors of AWQ and GPTQ, rearranged as compressed-tensors stores such integers.

Both formats hold a matrix transposed, with several integers packed into each 32-bit word:

| Tensor | AWQ | GPTQ |
|---|---|---|
| `qweight` | [in features, words of outputs] | [words of inputs, out features] |
| `qzeros` | [groups, words of outputs] | The same |
| `scales` | [groups, out features] | The same |
| `g_idx` | None | [in features], each input's group |
"""

import torch
from torch import Tensor

WORD_BITS = 32
# AWQ interleaves a word's eight outputs. These are their places in it, from the low bits up.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def from_awq(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a matrix of 4-bit AWQ, from its tensors by name to tensors by the key's suffix."""
    shifts = 4 * torch.tensor(_AWQ_PLACES, dtype=torch.int32, device=stored["qweight"].device)
    codes = _unpack(stored["qweight"], shifts, bits=4).T
    code_pairs = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {
        "_packed": code_pairs.contiguous().view(torch.int32),
        "_scale": stored["scales"].T,
        "_zero_point": _signed(_unpack(stored["qzeros"], shifts, bits=4).T, bits=4),
    }


def from_gptq(stored: dict[str, Tensor], bits: int, zeros_less_one: bool) -> dict[str, Tensor]:
    """Convert a matrix of GPTQ, from its tensors by name to tensors by the key's suffix.

    `zeros_less_one` is for GPTQ's first format, which stores each zero point less 1.
    """
    zero_words = stored["qzeros"]
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=zero_words.device)
    if zeros_less_one:
        # GPTQModel subtracts from whole words, where a zero point of 0 borrows from the next.
        zero_words = zero_words + sum(1 << shift for shift in range(0, WORD_BITS, bits))
    out_features = stored["scales"].shape[1]
    converted = {
        "_packed": stored["qweight"].T.contiguous(),
        "_scale": stored["scales"].T,
        "_zero_point": _signed(_unpack(zero_words, shifts, bits).T[:out_features], bits),
    }
    if "g_idx" in stored:
        converted["_g_idx"] = stored["g_idx"]
    return converted


def _unpack(words: Tensor, shifts: Tensor, bits: int) -> Tensor:
    """Split words [rows, words] into the integers [rows, words * shifts] at those bit offsets."""
    mask: int = 2**bits - 1
    return ((words[..., None] >> shifts) & mask).flatten(-2)


def _signed(zero_points: Tensor, bits: int) -> Tensor:
    """Return unsigned zero points as int8, less the offset by which the codes are unsigned too."""
    offset: int = 2 ** (bits - 1)
    return (zero_points - offset).to(torch.int8).contiguous()
