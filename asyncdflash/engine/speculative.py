"""Speculative decoding of many sequences at once, in the target's decoding engine."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import Drafting, GraphMode
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, Noise, no_noise
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.engine import rejection
from asyncdflash.engine.engine import NO_TOKEN, Engine
from asyncdflash.engine.model_runner import ForwardBatch
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.survey import AttentionShape

# A probabilistic draft's scores may cover the whole vocabulary, and are kept until it is verified,
# so only this many sequences decode at once.
_PROBABILISTIC_MAX_NUM_SEQS = 64
# Sampling and verifying such a draft take this many times the usual memory for each logit.
_PROBABILISTIC_MEMORY_FACTOR = 4


class SpeculativeEngine(Engine):
    """An engine whose decode step drafts a block of tokens, and verifies it in one target pass.

    A step's query is the anchor, which is the last accepted token, and then the draft tokens. It
    starts at the drafter's full length; with a query length of 1, the engine decodes plainly.

    The drafter's layers keep their KV cache in the target's pages. What was written past a
    sequence's last accepted token is simply overwritten later, and a hybrid model's recurrent
    states take only the accepted tokens.
    """

    def __init__(
        self,
        loaded: LoadedTarget,
        drafter: DFlash,
        sampling: SamplingParams,
        demand: Demand,
        mode: GraphMode,
        drafting: Drafting | None = None,
    ) -> None:
        """Size the engine for both models' caches. `drafting` overrides the variant's default."""
        config = drafter.config
        target = loaded.target
        drafter_layers = [AttentionShape(*shape, target.device) for shape in drafter.cache_shapes()]
        query_len = config.num_verified_tokens
        self._is_probabilistic = rejection.uses_rejection_sampling(drafter, sampling, drafting)
        if self._is_probabilistic:
            max_num_seqs = min(demand.max_num_seqs, _PROBABILISTIC_MAX_NUM_SEQS)
            score_bytes = max_num_seqs * query_len * config.vocab_size * torch.float32.itemsize
            demand = demand._replace(
                max_num_seqs=max_num_seqs, reserved_bytes=demand.reserved_bytes + score_bytes
            )
        super().__init__(loaded, sampling, demand, mode, query_len, config.taps, drafter_layers)
        self._drafter = drafter
        self._drafter_head = FrozenHead.from_target(target, config, target.device, target.dtype)
        drafter.attach_frozen_head(self._drafter_head)
        for layer in drafter.layers:
            layer.forward = self.graphs.compile_dynamic(layer.forward)

    def _decode(self, query_len: int, chunks: Tensor, block_table: Tensor) -> Tensor:
        """Draft `query_len - 1` tokens for each sequence in `chunks` [4, seqs], and verify them.

        Returns [seqs, query_len]: the accepted draft tokens, then the target's own bonus or
        recovered token, then `NO_TOKEN`. This is captured as a CUDA graph, so it reads nothing on
        the host.
        """
        if query_len == 1:
            return super()._decode(query_len, chunks, block_table)
        seq_indices, anchor_positions, *_ = chunks
        token_ids = self._sampler.token_ids
        batch = self._decode_batch(chunks, block_table, query_len)
        positions = batch.paged.positions

        token_parts = []
        drafts = []
        for whole_block in self._propose(seq_indices, anchor_positions, block_table):
            draft = whole_block.truncate(query_len - 1)
            token_parts.append(draft.tokens)
            if self._is_probabilistic:  # Only then are the scores worth their memory.
                drafts.append(draft)
        draft_tokens = torch.cat(token_parts)
        token_ids[seq_indices[:, None], positions[:, 1:]] = draft_tokens

        hidden_states = self._run_target(batch)
        # As in the serving runtimes, no draft is accepted for a reply's first token.
        may_accept = anchor_positions >= self._sampler.prompt_lengths[seq_indices]
        if self._is_probabilistic:
            num_accepted, bonus_tokens = self._rejection_sample(
                drafts, hidden_states, seq_indices, positions, may_accept
            )
            new_tokens = F.pad(draft_tokens, (0, 1)).scatter(
                1, num_accepted[:, None], bonus_tokens[:, None]
            )
        else:
            # For a greedy draft, matching the target's own samples is exact rejection sampling.
            new_tokens = self._sample(hidden_states, seq_indices, positions)
            matches = (draft_tokens == new_tokens[:, :-1]) & may_accept[:, None]
            num_accepted = matches.cumprod(1).sum(1)
        token_ids[seq_indices[:, None], positions + 1] = new_tokens
        # The anchor and the accepted tokens enter the recurrent states. Index 0 is padding.
        batch.recurrent.commit_accepted((1 + num_accepted) * (seq_indices > 0))
        is_valid = positions <= (anchor_positions + num_accepted)[:, None]
        return torch.where(is_valid, new_tokens, NO_TOKEN)

    def _propose(
        self, seq_indices: Tensor, anchor_positions: Tensor, block_table: Tensor
    ) -> Iterator[Draft]:
        """Run the drafter on a block at each sequence's `anchor_positions` [seqs].

        `seq_indices` is [seqs], and `block_table` [seqs, max_pages]. Yields the drafts of a few
        sequences at a time, to bound the logits' memory.
        """
        drafter = self._drafter
        head = self._drafter_head
        anchor_ids = self._sampler.token_ids[seq_indices, anchor_positions]
        batch = self._paged_batch(anchor_positions, block_table, drafter.config.block_size)
        hidden_states = drafter.forward_cached(
            head.embed_blocks(anchor_ids), batch, self._drafter_kv_cache
        )
        anchor_inputs = drafter.cached_anchor_inputs(anchor_ids, batch, self._drafter_kv_cache)

        draft_len = hidden_states.shape[1]
        memory_factor = _PROBABILISTIC_MEMORY_FACTOR if self._is_probabilistic else 1
        seqs_per_part = max(1, self.shape.max_logit_tokens // (memory_factor * draft_len))
        for part_states, part_anchor_inputs, part_seqs, part_positions in zip(
            hidden_states.split(seqs_per_part),
            anchor_inputs.split(seqs_per_part),
            seq_indices.split(seqs_per_part),
            anchor_positions.split(seqs_per_part),
            strict=True,
        ):
            # Left in 3D, this view would take a batched matmul, with a copy of the LM head each.
            logits = head.logits(part_states.flatten(0, 1)).unflatten(0, part_states.shape[:2])
            noise: Noise = no_noise
            if self._is_probabilistic:
                noise = rejection.draft_noise(self._sampler, part_seqs, part_positions)
            yield drafter.propose(part_states, logits, part_anchor_inputs, noise)

    def _rejection_sample(
        self,
        drafts: list[Draft],
        hidden_states: Tensor,
        seq_indices: Tensor,
        positions: Tensor,
        may_accept: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return how many draft tokens each sequence accepts [seqs], and the token after them.

        Each of `drafts` covers a few consecutive sequences, and their logits are computed part by
        part from the target's final `hidden_states` [1, seqs * query_len, hidden_size].
        `positions` is [seqs, query_len]. Where `may_accept` [seqs] is False, nothing is accepted.
        """
        seqs_per_part = len(drafts[0].tokens)
        accepted_parts = []
        bonus_parts = []
        for draft, part_states, part_seqs, part_positions, part_may_accept in zip(
            drafts,
            hidden_states.view(*positions.shape, -1).split(seqs_per_part),
            seq_indices.split(seqs_per_part),
            positions.split(seqs_per_part),
            may_accept.split(seqs_per_part),
            strict=True,
        ):
            num_accepted, bonus_tokens = rejection.rejection_sample(
                self._sampler,
                draft,
                self._compute_logits(part_states.flatten(0, 1)),
                part_seqs,
                part_positions,
                part_may_accept,
            )
            accepted_parts.append(num_accepted)
            bonus_parts.append(bonus_tokens)
        return torch.cat(accepted_parts), torch.cat(bonus_parts)

    def _run_target(self, batch: ForwardBatch) -> Tensor:
        """Run the target, and add its tapped layers' hidden states to the drafter's KV cache.

        Returns the target's final hidden states [1, tokens, hidden_size].
        """
        # A target that is split over several GPUs leaves its hidden states on each of them.
        *tapped_states, final_states = (
            states.to(self._device) for states in self._model_runner(self._sampler.token_ids, batch)
        )
        self._drafter.cache_context(
            torch.cat(tapped_states, -1)[0], batch.paged, self._drafter_kv_cache
        )
        return final_states

    def _prefill(self, batch: ForwardBatch) -> None:
        """Run one prefill pass, to fill both models' caches."""
        self._run_target(batch)

    def _dummy_run(self, chunks: Tensor, block_table: Tensor) -> None:
        """Run the target and the drafter on a batch of padding, so that their layers compile."""
        super()._dummy_run(chunks, block_table)
        seq_indices, first_positions, *_ = chunks
        next(self._propose(seq_indices, first_positions, block_table))
