"""Speculative decoding of many sequences at once, in the target's decoding engine."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import Drafting, GraphMode
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, no_noise
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.engine import rejection
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.kv_cache import Demand
from asyncdflash.engine.model_runner import Batch
from asyncdflash.engine.sampler import Sampling
from asyncdflash.target.pool import Loaded
from asyncdflash.target.survey import LayerShape

# A probabilistic draft's scores, which may cover the vocabulary, are kept until it is verified. So
# few sequences decode at once. Drawing and verifying take so many times a logit's usual memory.
_PROBABILISTIC_SEQUENCES, _PROBABILISTIC_MEMORY = 64, 4


class SpeculativeEngine(Engine):
    """A step verifies `width` tokens: at first a whole block's. A width of 1 is plain decoding.

    The drafter's layers keep their context in the target's pages. What was written past a
    sequence's last kept token is simply written over; a hybrid's states take only the kept ones.
    """

    def __init__(
        self,
        loaded: Loaded,
        drafter: DFlash,
        sampling: Sampling,
        demand: Demand,
        mode: GraphMode,
        drafting: Drafting | None = None,
    ) -> None:
        config, target = drafter.config, loaded.target
        layers = [LayerShape(*shape, target.device) for shape in drafter.cache_shapes()]
        width = config.verified
        self._probabilistic = rejection.applies(drafter, sampling, drafting)
        if self._probabilistic:
            sequences = min(demand.sequences, _PROBABILISTIC_SEQUENCES)
            scores = sequences * width * config.vocab_size * torch.float32.itemsize
            demand = demand._replace(sequences=sequences, spared=demand.spared + scores)
        super().__init__(loaded, sampling, demand, mode, width, config.taps, layers)
        self._drafter = drafter
        self._head = FrozenHead.of(target, config, target.device, target.dtype)
        drafter.borrow(self._head)
        for each in drafter.layers:
            each.forward = self.graphs.compile_dynamic(each.forward)

    def _decode(self, width: int, chunks: Tensor, table: Tensor) -> Tensor:
        """Keep the proposals up to the first that the target rejects, and add one of its own."""
        if width == 1:
            return super()._decode(width, chunks, table)
        (rows, anchors, *_), tokens = chunks, self._sampler.tokens
        batch = self._step_batch(chunks, table, width)
        positions, proposals, drafts = batch.paged.positions, [], []
        for whole in self._propose(rows, anchors, table):
            draft = Draft(*(x[:, : width - 1] for x in whole))
            proposals.append(draft.tokens)
            drafts += [draft] * self._probabilistic
        tokens[rows[:, None], positions[:, 1:]] = proposed = torch.cat(proposals)
        # As in the runtimes, a reply's first token comes from the prompt alone.
        states, in_reply = self._read(batch), anchors >= self._sampler.prompt_lengths[rows]
        if self._probabilistic:
            kept, own = self._verify(drafts, states, rows, positions, in_reply)
            chosen = F.pad(proposed, (0, 1)).scatter(1, kept[:, None], own[:, None])
        else:  # For proposals that were made with certainty, this too is rejection sampling.
            chosen = self._choose(states, rows, positions)
            kept = ((proposed == chosen[:, :-1]) & in_reply[:, None]).cumprod(1).sum(1)
        tokens[rows[:, None], positions + 1] = chosen
        batch.recurrent.keep((1 + kept) * (rows > 0))
        return torch.where(positions <= (anchors + kept)[:, None], chosen, -1)

    def _propose(self, rows: Tensor, anchors: Tensor, table: Tensor) -> Iterator[Draft]:
        """What is to follow the positions `anchors`, for a few sequences at a time."""
        drafter, ids = self._drafter, self._sampler.tokens[rows, anchors]
        batch = self._paged(anchors, table, drafter.config.block_size)
        states = drafter.draft(self._head.embed(ids), batch, self._more_cache)
        ids = drafter.cached_anchor_inputs(ids, batch, self._more_cache)
        memory = _PROBABILISTIC_MEMORY if self._probabilistic else 1
        size = max(1, self.shape.logits // (memory * states.shape[1]))
        parts = (x.split(size) for x in (states, ids, rows, anchors))
        for part, own, *places in zip(*parts, strict=True):
            # Unflattened, this view would be multiplied block by block, with copies of the head.
            logits = self._head.logits(part.flatten(0, 1)).unflatten(0, part.shape[:2])
            noise = (
                rejection.draft_noise(self._sampler, *places) if self._probabilistic else no_noise
            )
            yield drafter.propose(part, logits, own, noise)

    def _verify(
        self, drafts: list[Draft], states: Tensor, rows: Tensor, positions: Tensor, drafted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `rejection.verify`, from the target's final states."""
        size, states = len(drafts[0].tokens), states.view(*positions.shape, -1)
        parts = (x.split(size) for x in (states, rows, positions, drafted))
        results = [
            rejection.verify(self._sampler, draft, self._logits(part.flatten(0, 1)), *others)
            for draft, part, *others in zip(drafts, *parts, strict=True)
        ]
        kept, own = map(torch.cat, zip(*results, strict=True))
        return kept, own

    def _read(self, batch: Batch) -> Tensor:
        """The target's final states. Its taps become the drafter's context."""
        *taps, states = (x.to(self._device) for x in self._run(self._sampler.tokens, batch))
        self._drafter.cache_context(torch.cat(taps, -1)[0], batch.paged, self._more_cache)
        return states

    def _prefill(self, chunks: Tensor, table: Tensor) -> None:
        self._read(self._prefill_batch(chunks, table))

    def _compile(self, chunks: Tensor, table: Tensor) -> None:
        super()._compile(chunks, table)
        next(self._propose(chunks[0], chunks[1], table))
