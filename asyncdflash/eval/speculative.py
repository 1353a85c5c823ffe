"""Speculative decoding of many sequences at once, in the target's decoding engine."""

import torch
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.settings import GraphMode
from asyncdflash.target.engine import Engine
from asyncdflash.target.kv_cache import Demand
from asyncdflash.target.model_runner import Batch
from asyncdflash.target.pool import Loaded
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.survey import LayerShape


class SpeculativeEngine(Engine):
    """A step verifies `width` tokens: at first a whole block's. A width of 1 is plain decoding.

    The drafter's layers keep their context in the target's pages. What was written past a
    sequence's last kept token is simply written over; a hybrid's states take only the kept ones.
    """

    def __init__(
        self, loaded: Loaded, drafter: DFlash, sampling: Sampling, demand: Demand, mode: GraphMode
    ) -> None:
        config, target = drafter.config, loaded.target
        layers = [LayerShape(*shape, target.device) for shape in drafter.cache_shapes()]
        width = 1 + config.block_size - drafter.first_slot
        super().__init__(loaded, sampling, demand, mode, width, config.taps, layers)
        self._drafter = drafter
        self._head = FrozenHead.of(target, config, target.device, target.dtype)
        drafter.borrow(self._head)
        for each in drafter.layers:
            each.forward = self.graphs.compile_dynamic(each.forward)

    def _decode(self, width: int, chunks: Tensor, table: Tensor) -> Tensor:
        """Keep the proposals that the target would have chosen itself, and add one of its own.

        When it samples, this is rejection sampling for proposals that were made with certainty.
        """
        if width == 1:
            return super()._decode(width, chunks, table)
        (rows, anchors, *_), tokens = chunks, self._sampler.tokens
        batch = self._step_batch(chunks, table, width)
        positions, proposals = batch.paged.positions, self._propose(rows, anchors, table)
        tokens[rows[:, None], positions[:, 1:]] = proposals = proposals[:, : width - 1]
        chosen = self._choose(self._read(batch), rows, positions)
        tokens[rows[:, None], positions + 1] = chosen
        # As in the runtimes, a reply's first token comes from the prompt alone.
        in_reply = anchors >= self._sampler.prompt_lengths[rows]
        agreed = (proposals == chosen[:, :-1]) & in_reply[:, None]
        kept = torch.nn.functional.pad(agreed, (1, 0), value=True).cumprod(1)
        batch.recurrent.keep(kept.sum(1) * (rows > 0))
        return torch.where(kept > 0, chosen, -1)

    def _propose(self, rows: Tensor, anchors: Tensor, table: Tensor) -> Tensor:
        """The tokens [sequences, proposals] to follow those at the positions `anchors`."""
        drafter, ids = self._drafter, self._sampler.tokens[rows, anchors]
        batch = self._paged(anchors, table, drafter.config.block_size)
        states = drafter.draft(self._head.embed(ids), batch, self._more_cache)
        ids = drafter.cached_anchor_inputs(ids, batch, self._more_cache)
        size = max(1, self.shape.logits // states.shape[1])
        proposals = []
        for part, own in zip(states.split(size), ids.split(size), strict=True):
            # Unflattened, this view would be multiplied block by block, with copies of the head.
            logits = self._head.logits(part.flatten(0, 1)).unflatten(0, part.shape[:2])
            proposals.append(drafter.propose(part, logits, own).tokens)
        return torch.cat(proposals)

    def _read(self, batch: Batch) -> Tensor:
        """The target's final states. Its taps become the drafter's context."""
        *taps, states = (x.to(self._device) for x in self._run(self._sampler.tokens, batch))
        self._drafter.cache_context(torch.cat(taps, -1)[0], batch.paged, self._more_cache)
        return states

    def _prefill(self, chunks: Tensor, table: Tensor) -> None:
        self._read(self._prefill_batch(chunks, table))

    def _compile(self, chunks: Tensor, table: Tensor) -> None:
        super()._compile(chunks, table)
        self._propose(chunks[0], chunks[1], table)
