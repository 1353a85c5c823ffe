"""The drafter's block convolution, against a loop over its slots."""

from itertools import product

import pytest
import torch

from asyncdflash.ops.convolution import convolve


def slot_by_slot(values, base, added, block):
    rows, group = [0] * len(values), values.shape[1] // added.shape[2]
    for slot, back in product(range(len(values)), range(len(base))):
        if slot % block >= back:
            kernel = base[back] + added[slot, back].repeat_interleave(group)
            rows[slot] = rows[slot] + kernel * values[slot - back]
    return torch.stack(rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width, groups, size, block", [(576, 36, 2, 8), (72, 6, 3, 2)])
def test_the_convolution_and_its_gradients_match_the_definition(width, groups, size, block, device):
    generator, slots = torch.Generator().manual_seed(0), 5 * block
    shapes = [(slots, width), (size, width), (slots, size, groups), (slots, width)]
    *inputs, grad = (torch.randn(x, generator=generator).to(device) for x in shapes)
    inputs = [x.requires_grad_() for x in inputs]
    ours = torch.compile(convolve, dynamic=False) if device == "cuda" else convolve
    outputs = [each(*inputs, block) for each in (ours, slot_by_slot)]
    found, wanted = ([x, *torch.autograd.grad(x, inputs, grad)] for x in outputs)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
