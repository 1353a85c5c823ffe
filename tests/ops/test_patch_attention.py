"""The Triton kernel for a vision tower's attention, against PyTorch's attention in fp32."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from asyncdflash.target.vision.speedups import _PACKED_ATTENTION

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("head_dim", [72, 80])
def test_a_compiled_tower_attends_to_all_patches_of_any_number(head_dim):
    attend = torch.compile(AttentionInterface()[_PACKED_ATTENTION], dynamic=True, fullgraph=True)
    generator = torch.Generator().manual_seed(0)
    # Less than a tile, whole tiles, and a part of a last tile.
    for patches in (12, 256, 1004):
        inputs = 2 * torch.randn(3, 1, patches, 4, head_dim, generator=generator)
        query, key, value = inputs.to("cuda", torch.bfloat16).transpose(2, 3)
        bounds = torch.tensor([0, patches], device="cuda")

        found, _ = attend(None, query, key, value, None, bounds, scaling=0.1)

        wanted = F.scaled_dot_product_attention(
            query.float(), key.float(), value.float(), scale=0.1
        )
        torch.testing.assert_close(found.float(), wanted.transpose(1, 2), atol=0.03, rtol=0.01)
