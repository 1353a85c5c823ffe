"""Both kinds of mask against attention written out in fp64."""

import pytest
import torch

from asyncdflash.ops.attention import attend, make_mask, without_cudnn_attention

QUERIES, KEYS = 300, 700


def spans(device):
    """Two spans for each query; the first is sometimes empty, and often covers whole tiles."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randint(100, (2, QUERIES), generator=generator)
    stop = (torch.arange(QUERIES) * 2 - 100).clamp(max=400).maximum(start)
    own = (400 + torch.arange(QUERIES) // 4 * 4).expand(2, -1)
    return torch.stack([start, own]).to(device), torch.stack([stop, own + 4]).to(device)


def visible(start, stop, keys=KEYS):
    index = torch.arange(keys, device=start.device)
    return ((index >= start[..., None]) & (index < stop[..., None])).any(0)


def written_out(query, key, value, seen, softcap, sinks):
    key, value = (x.double().repeat_interleave(2, 1) for x in (key, value))
    scores = query.double() @ key.mT * 0.2
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    shares = scores.exp() * seen[:, None]
    extra = 0 if sinks is None else sinks.exp()[..., None]
    return (shares / (shares.sum(-1, keepdim=True) + extra) @ value).float()


@pytest.mark.parametrize("flex", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("softcap, sunk", [(None, False), (2.0, True)])
def test_attention_and_its_gradients(flex, softcap, sunk):
    device, generator = "cuda" if flex else "cpu", torch.Generator().manual_seed(0)
    shapes = [(2, 4, QUERIES, 32), (2, 2, KEYS, 32), (2, 2, KEYS, 32), (2, 4, QUERIES, 32), (4, 1)]
    *inputs, direction, sinks = (torch.randn(s, generator=generator).to(device) for s in shapes)
    inputs, sinks = [x.requires_grad_() for x in inputs], sinks if sunk else None
    start, stop = spans(device)
    ours = torch.compile(attend, dynamic=False) if flex else attend
    outputs = [
        ours(*inputs, make_mask(start, stop, KEYS, flex), 0.2, softcap, sinks),
        written_out(*inputs, visible(start, stop), softcap, sinks),
    ]
    results = [(output, *torch.autograd.grad(output, inputs, direction)) for output in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("compiled", [False, True])
def test_our_kernel_and_its_gradients(dim, compiled):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("our attention kernel is used only on Hopper GPUs")
    generator, queries = torch.Generator().manual_seed(0), torch.arange(512, device="cuda")
    shapes = [(1, 4, 512, dim), (1, 2, 1024, dim), (1, 2, 1024, dim), (1, 4, 512, dim)]
    *inputs, direction = (torch.randn(s, generator=generator).cuda().bfloat16() for s in shapes)
    inputs = [x.requires_grad_() for x in inputs]
    # Some first spans are empty, and the last queries see whole tiles on both sides of a gap.
    own = torch.where(queries < 384, 640 + queries // 16 * 16, 768)
    start = torch.stack([queries // 256 * 70, own])[:, None]
    stop = torch.stack([(queries - 9) * 1.3, own + torch.where(queries < 384, 16, 256)])[:, None]
    stop = stop.long().maximum(start)
    ours = torch.compile(attend, dynamic=False, fullgraph=True) if compiled else attend
    outputs = [
        ours(*inputs, make_mask(start, stop, 1024, flex=True), 0.2),
        written_out(*inputs, visible(start, stop, 1024), None, None).bfloat16(),
    ]
    results = [(output, *torch.autograd.grad(output, inputs, direction)) for output in outputs]
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dim, small_gpu", [(128, True), (256, True), (256, False)])
def test_flex_attentions_tiles_in_bf16_and_its_gradients(dim, small_gpu, request):
    if small_gpu:
        request.getfixturevalue("as_rtx_4090")
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 256, dim), (1, 2, 768, dim), (1, 2, 768, dim), (1, 4, 256, dim)]
    *inputs, direction = (torch.randn(s, generator=generator).cuda().bfloat16() for s in shapes)
    inputs = [x.requires_grad_() for x in inputs]
    start, stop = (bounds[:, :1, :256] for bounds in spans("cuda"))
    outputs = [
        torch.compile(attend, dynamic=False, fullgraph=True)(
            *inputs, make_mask(start, stop, 768, flex=True), 0.2
        ),
        written_out(*inputs, visible(start, stop, 768), None, None).bfloat16(),
    ]
    results = [(output, *torch.autograd.grad(output, inputs, direction)) for output in outputs]
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_flex_tiles_are_those_that_torch_finds():
    from torch.nn.attention.flex_attention import create_block_mask

    start, stop = spans("cpu")
    seen = visible(start, stop)[:, :256]
    theirs = create_block_mask(lambda b, h, q, k: seen[b, q, k], 2, None, 256, KEYS, device="cpu")
    ours = make_mask(start[..., :256], stop[..., :256], KEYS, flex=True).tiles
    for tile, expected in zip(ours, theirs.as_tuple()[2:10], strict=True):
        assert tile.tolist() == expected.tolist()


def test_cudnns_switch_is_put_back_by_the_last_thread_to_leave():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert torch.backends.cuda.cudnn_sdp_enabled()
