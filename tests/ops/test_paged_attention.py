"""Attention over pages against attention written out in fp64."""

import pytest
import torch

from asyncdflash.ops.paged_attention import LayerPages, PagedBatch, paged_attention

CASES = {
    "decoding": {},
    "a chunk": {"width": 16},
    "a draft": {"width": 5, "causal": False, "window": 70},
    "a window, a cap and sinks": {"width": 3, "window": 9, "softcap": 2.0, "sinks": True},
    "one split": {"max_splits": 1},
    "one split and sinks": {"max_splits": 1, "sinks": True},
    "odd sizes": {"width": 16, "heads": (14, 2), "dims": (48, 24)},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "device, dtype, triton",
    [
        ("cpu", torch.float32, False),
        pytest.param("cuda", torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, True, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, True, marks=pytest.mark.gpu),
    ],
)
def test_paged_attention_is_plain_attention(case, device, dtype, triton, monkeypatch):
    if triton and "max_splits" in case:
        kernels = "asyncdflash.ops.triton.paged_attention"
        monkeypatch.setattr(f"{kernels}._MAX_SPLITS", case["max_splits"])
    width, window, causal = case.get("width", 1), case.get("window"), case.get("causal", True)
    (heads, kv_heads), dims = case.get("heads", (8, 2)), case.get("dims", (128, 128))
    generator, firsts, size = torch.Generator().manual_seed(0), [0, 61, 700, 129], 64

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    layer = LayerPages(*(draw(kv_heads, 48, size, dim) for dim in dims))
    table = torch.randperm(48, generator=generator).view(4, 12).to(device, torch.int32)
    query = draw(4 * width, heads, dims[0])
    new = [draw(4 * width, kv_heads, dim) for dim in dims]
    sinks = draw(heads) if case.get("sinks") else None
    before = [pages[:, table].flatten(2, 3).double() for pages in layer[:2]]
    positions = (torch.tensor(firsts)[:, None] + torch.arange(width)).to(device)
    with PagedBatch(table, positions, size, triton).using_kv_caches([layer]):
        found = paged_attention(query, *new, window, causal, None, case.get("softcap"), sinks)

    for chunk, first in enumerate(firsts):
        own = slice(chunk * width, (chunk + 1) * width)
        keys, values = (
            torch.cat([old[:, chunk, :first], x[own].transpose(0, 1)], 1)
            for old, x in zip(before, new, strict=True)
        )
        keys, values = (x.repeat_interleave(heads // kv_heads, 0) for x in (keys, values))
        scores = query[own].transpose(0, 1).double() @ keys.mT / dims[0] ** 0.5
        scores = 2 * torch.tanh(scores / 2) if case.get("softcap") else scores
        back = positions[chunk, :, None] - torch.arange(first + width, device=device)
        weights = scores.exp() * (back < (window or 10**6)) * ((back >= 0) | (not causal))
        total = weights.sum(-1, keepdim=True) + (
            0 if sinks is None else sinks.double().exp()[:, None, None]
        )
        wanted = (weights / total @ values).transpose(0, 1)
        assert (found[own] - wanted).norm() / wanted.norm() < (
            1e-5 if dtype.itemsize == 4 else 1e-2
        )
