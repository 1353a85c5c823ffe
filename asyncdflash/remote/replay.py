"""Evaluation without a local target: speculative decoding, replayed on a server's own replies.

Verification keeps only what the target would have written anyway. So the target's reply, with the
hidden states of each token, tells how many draft tokens each verification would have accepted.
It says nothing of speed.
"""

from collections.abc import Callable, Iterator
from functools import partial

import anyio
import torch
from torch import Tensor

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, Noise, no_noise
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine import rejection
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import InputError
from asyncdflash.eval.decoder import DecodeResult, DecodeTask, OnProgress
from asyncdflash.eval.measure import Decoded
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.tasks import task_group
from asyncdflash.target.shards import FrozenParts

# The most replies whose hidden states are being fetched, or are held in host memory.
_MAX_REPLIES_IN_FLIGHT = 32
# Added to a token's logit as noise, this forces the drafter to propose that token.
_FORCING_NOISE = 1e9
_PAGE_SIZE = 64
# Pads the end of a reply to a whole block. It equals no draft token.
_NO_TOKEN = -1

# Drafts one block, with the given noise added to the logits.
Propose = Callable[[Noise], Draft]
# Takes `propose`, the anchor's position and the reply's next tokens [1, draft tokens]. Returns
# whether each of those tokens would have been an accepted draft token, in the same shape.
AcceptanceRule = Callable[[Propose, int, Tensor], Tensor]


def greedy_rule(propose: Propose, anchor: int, next_tokens: Tensor) -> Tensor:
    """Apply greedy drafting's `AcceptanceRule`: a draft token must equal the reply's token.

    `next_tokens` and the result are [1, draft tokens].
    """
    return propose(no_noise).tokens == next_tokens


def rejection_sampling_rule(
    parts: FrozenParts, sampling: SamplingParams, request: Request, last_layer_states: Tensor
) -> AcceptanceRule:
    """Return the `AcceptanceRule` of rejection sampling, for a reply that was already sampled.

    With draft probability q and target probability p, a token of the reply came from an accepted
    draft with probability min(1, q / p).
    `last_layer_states` [tokens - 1, hidden] is the output of the target's last layer.
    """
    # A sampler for 1 sequence, which has the index 0.
    sampler = Sampler(sampling, 1, len(request), parts.device)
    sampler.add_requests([0], [request])

    def was_accepted(propose: Propose, anchor: int, next_tokens: Tensor) -> Tensor:
        # A slot's q depends on the draft tokens before it, so the drafter must follow the reply.
        draft = propose(lambda candidates: _FORCING_NOISE * (candidates == next_tokens[..., None]))
        draft_probs = rejection.draft_distribution(draft, sampling.temperature)
        target_logits = parts.logits(last_layer_states[anchor : anchor + next_tokens.shape[1]])
        count = len(target_logits)
        positions = anchor + torch.arange(count, device=parts.device)
        rows = torch.zeros_like(positions)
        target_probs = sampler.probabilities(target_logits, rows, positions)
        p = target_probs.gather(1, next_tokens.T[:count]).T
        q = rejection.draft_probability_of(next_tokens, draft, draft_probs)[:, :count]
        uniform = rejection.acceptance_uniforms(sampler, rows, positions)
        return uniform * p < q

    return was_accepted


def replay(
    drafter: DFlash,
    head: FrozenHead,
    request: Request,
    hidden_states: Tensor,
    acceptance_rule: AcceptanceRule,
) -> Iterator[list[int]]:
    """Yield the tokens that each forward pass of the target would have added to a known reply.

    `hidden_states` [tokens - 1, taps * hidden] covers the prompt and the reply.
    """
    block_size = drafter.config.block_size
    device = head.weight.device
    tokens = request.prompt + request.reply
    hidden_states = hidden_states.to(head.weight)
    num_pages = -(-(len(tokens) + block_size) // _PAGE_SIZE)
    page_table = torch.arange(num_pages, device=device)[None]
    kv_cache = [
        LayerPages(
            hidden_states.new_zeros(kv_heads, num_pages, _PAGE_SIZE, key_dim),
            hidden_states.new_zeros(kv_heads, num_pages, _PAGE_SIZE, value_dim),
        )
        for kv_heads, key_dim, value_dim in drafter.cache_shapes()
    ]
    drafter.attach_frozen_head(head)

    def positions(start: int, stop: int) -> PagedBatch:
        """Return the attention metadata of these positions, without the Triton kernels."""
        indices = torch.arange(start, stop, device=device)[None]
        return PagedBatch(page_table, indices, _PAGE_SIZE, False)

    yield request.reply[:1]  # The prefill writes the first token.
    num_cached = 0
    anchor = len(request.prompt)
    while remaining := tokens[anchor + 1 :]:
        context = hidden_states[num_cached:anchor]
        drafter.cache_context(context, positions(num_cached, anchor), kv_cache)
        num_cached = anchor

        anchor_ids = torch.tensor([tokens[anchor]], device=device)
        block = positions(anchor, anchor + block_size)
        block_states = drafter.forward_cached(head.embed_blocks(anchor_ids), block, kv_cache)
        anchor_inputs = drafter.cached_anchor_inputs(anchor_ids, block, kv_cache)
        propose = partial(drafter.propose, block_states, head.logits(block_states), anchor_inputs)

        num_draft_tokens = block_states.shape[1]
        padded = remaining[:num_draft_tokens] + [_NO_TOKEN] * (num_draft_tokens - len(remaining))
        is_accepted = acceptance_rule(propose, anchor, torch.tensor([padded], device=device))
        num_accepted = int(is_accepted.cumprod(1).sum())
        piece = remaining[: num_accepted + 1]
        yield piece
        anchor += len(piece)


class ReplayDecoder:
    """The `Decoder` for `target.server`, which writes the replies that are then replayed."""

    method = "replayed on the server's own replies and hidden states"

    def __init__(self, target: RemoteTarget) -> None:
        self._target = target

    def check_comparable(self, config: DrafterConfig, name: str, other: DrafterConfig) -> None:
        """Refuse the baseline `name` if its config, `other`, taps other layers than the server."""
        if other.taps != config.taps:
            raise InputError(
                f"{name} taps the layers {list(other.taps)}, and target.server gives "
                f"only {list(config.taps)}; measure it apart, on a server that gives its own",
                setting="eval.compare",
            )

    async def decode(self, task: DecodeTask, on_progress: OnProgress) -> DecodeResult:
        """Have the servers answer the prompts, and replay each reply with the drafter."""
        target = self._target
        await target.connect(task.config.taps)
        parts = target.parts
        executor = task.executor or target.executor
        sampling = SamplingParams.from_generation_config(
            target.spec.generation, task.settings.temperature
        )
        drafted = Decoded([[] for _ in task.prompts])
        in_flight = anyio.Semaphore(_MAX_REPLIES_IN_FLIGHT)
        # Only the reply that is being replayed has its hidden states on the device.
        replaying = anyio.Lock()
        finished = 0

        def load_drafter() -> tuple[DFlash, FrozenHead]:
            weights = {
                name: weight.to(parts.device, parts.dtype) for name, weight in task.weights.items()
            }
            head = FrozenHead.from_target(parts, task.config, parts.device, parts.dtype)
            return make_drafter(task.config).assign_weights(weights), head

        async def replay_prompt(index: int, prompt: EvalPrompt) -> None:
            nonlocal finished
            request = Request(prompt.ids, task.settings.max_new_tokens, target.spec.end_ids, index)
            async with in_flight:
                # [tokens - 1, taps + 1, hidden]: the taps, and then the last layer.
                states = await target.generate_reply(request, sampling, return_hidden_states=True)
                assert states is not None
                async with replaying:
                    hidden_states = await executor.run(states[:, :-1].flatten, 1)
                    rule: AcceptanceRule = greedy_rule
                    if rejection.uses_rejection_sampling(drafter, sampling, task.settings.drafting):
                        rule = await executor.run(
                            rejection_sampling_rule, parts, sampling, request, states[:, -1]
                        )
                    pieces = replay(drafter, head, request, hidden_states, rule)
                    await executor.iterate(pieces, drafted.pieces[index].append)
            finished += 1
            on_progress(finished)

        drafter, head = await executor.run(load_drafter)
        async with task_group() as tasks:
            for index, prompt in enumerate(task.prompts):
                tasks.start_soon(replay_prompt, index, prompt)
        return DecodeResult(drafted, plain=Decoded())
