"""The Triton top-k kernel, against `torch.topk`."""

import pytest
import torch

from asyncdflash.ops import kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length, count", [(5, 5), (768, 16), (2374, 8)])
def test_our_topk_is_torchs_with_ties_and_excluded_values(length, count, dtype):
    values = torch.randn(3, 7, length, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    values[0, :, 2:], values[1] = -torch.inf, values[1].round()
    best, places = kernels.topk(values, count)
    assert best.equal(values.topk(count).values)
    assert best.equal(values.gather(-1, places))
    assert places.sort().values.diff().all()
