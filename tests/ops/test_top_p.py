"""Top-p's cutoff, by sorting and by the Triton kernel, against transformers' filter."""

import pytest
import torch
from transformers import TopPLogitsWarper

from asyncdflash.ops.top_p import top_p_cutoff

FP32_SUM_ERROR = 1e-5


def lowest_kept(logits, top_p):
    kept = TopPLogitsWarper(top_p)(None, logits.double())
    return kept.nan_to_num(neginf=torch.inf).amin(1, keepdim=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("top_p", [0.01, 0.9, 0.999])
@pytest.mark.parametrize("vocab_size", [150, 20_001])
def test_the_cutoff_is_the_lowest_logit_that_transformers_keeps(device, top_p, vocab_size):
    logits = 5 * torch.randn(70, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0] = logits[0].round()  # Ties.
    logits[1] = 0
    logits[2, 3:] = -torch.inf
    logits[3, 7] = 500
    logits[4] -= 100
    find = top_p_cutoff
    if device == "cuda":  # Only compiled code runs the kernel.
        torch.compiler.reset()
        find = torch.compile(top_p_cutoff, backend="eager", fullgraph=True)
    found = find(logits.to(device), top_p).cpu()
    assert (found == logits).any(1).all()
    assert (found <= lowest_kept(logits, top_p - FP32_SUM_ERROR)).all()
    assert (found >= lowest_kept(logits, top_p + FP32_SUM_ERROR)).all()
