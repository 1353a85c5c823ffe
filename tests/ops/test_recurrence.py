"""Linear attention, packed and carried on from states, against a loop over each sample's tokens."""

import pytest
import torch
import torch.nn.functional as F

from asyncdflash.ops.recurrence import Recurrence, convolve_packed, recur_packed
from asyncdflash.ops.recurrent_state import RecurrentBatch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HEADS, KEY_DIM, VALUE_DIM = 4, 32, 48


def random_inputs(tokens, delta, device):
    torch.manual_seed(tokens)
    query, key = F.normalize(torch.randn(2, tokens, HEADS // 2, KEY_DIM), dim=-1).to(device)
    decay, beta = torch.rand(2, tokens, HEADS).to(device)
    value = torch.randn(tokens, HEADS, VALUE_DIM).to(device)
    return Recurrence(query, key, value, -0.1 * decay, beta if delta else None)


def part(inputs, index):
    return Recurrence(*(x if x is None else x[index] for x in inputs))


def by_token(inputs):
    state, outputs = inputs.decay.new_zeros(HEADS, KEY_DIM, VALUE_DIM), []
    for token in range(len(inputs.key)):
        query, key, value, decay, beta = part(inputs, token)
        query, key = (x.repeat_interleave(2, 0)[..., None] for x in (query, key))
        state = state * decay.exp()[:, None, None]
        if beta is not None:
            value = beta[:, None] * (value - (state * key).sum(1))
        state = state + key * value[:, None]
        outputs.append((state * query).sum(1))
    return torch.stack(outputs)


def convolved(inputs, weight):
    return F.conv1d(F.pad(inputs.T, (3, 0)), weight[:, None], groups=len(weight)).T


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_a_packed_sample_owes_nothing_to_the_one_before(device, dtype, delta):
    inputs, places = random_inputs(256, delta, device), torch.arange(256).split([70, 1, 2, 183])
    positions = torch.cat([x - x[0] for x in places]).to(device)
    rounded = Recurrence(*(x.to(dtype) for x in inputs[:3]), *inputs[3:])
    found = recur_packed(rounded, positions, triton=device == "cuda").float()
    wanted = torch.cat([by_token(part(inputs, x)) for x in places])
    torch.testing.assert_close(found, wanted, atol=2e-4 if dtype == torch.float32 else 0.06, rtol=0)
    rows, weight = inputs.value[:, 0], torch.randn(VALUE_DIM, 4).to(device)
    wanted = torch.cat([convolved(rows[x].cpu(), weight.cpu()) for x in places])
    torch.testing.assert_close(convolve_packed(rows, weight, positions).cpu(), wanted)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_prefill_steps_and_rejected_tokens_leave_the_right_states(device, delta):
    both = random_inputs(80, delta, device)  # The second half stands for rejected tokens.
    real = part(both, slice(40))
    weight = torch.randn(VALUE_DIM, 4).to(device)
    wanted = by_token(real), convolved(real.value[:, 0].cpu(), weight.cpu()).to(device)
    # What another request has left behind.
    states = torch.randn(3, HEADS, KEY_DIM, VALUE_DIM).to(device)
    ring = torch.randn(3, 3 + 4, VALUE_DIM).to(device)

    def read(start, stop, width, kept=None):
        """Read positions [start, stop) of sequence 2, in a batch that opens with padding."""
        firsts = torch.tensor([0, *range(start, stop, width)], device=device)
        own, positions = torch.arange(len(firsts)).to(device) > 0, firsts[:, None]
        positions = positions + torch.arange(width, device=device)
        batch = RecurrentBatch(2 * own, positions, start * own, stop * own, True, bool(kept))
        stop, at = start + kept if kept else stop, positions.flatten()
        mixed = part(both, at + 40 * (at >= stop))
        found = batch.recur(states, mixed), batch.convolve(ring, mixed.value[:, 0], weight)
        batch.commit_accepted((kept or 0) * own)
        for ours, right in zip(found, wanted, strict=True):
            torch.testing.assert_close(
                ours[width:][: stop - start], right[start:stop], atol=2e-4, rtol=0
            )

    read(0, 16, 8)
    read(16, 27, 8)
    read(27, 28, 1)
    read(28, 32, 4, kept=1)
    read(29, 33, 4, kept=4)
    read(33, 37, 4, kept=2)
    read(35, 36, 1)
