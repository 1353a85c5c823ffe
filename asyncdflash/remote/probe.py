"""Whether a server runs this target, and gives these taps. Its files do not say which they are."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.remote.server import Completion
from asyncdflash.target.quant.formats import has_4_bit_inputs
from asyncdflash.target.shards import FrozenParts, Shards
from asyncdflash.target.spec import layers_of

_PROMPT_TOKENS, REPLY_TOKENS = 24, 16
# Parameters in the layers that are run here once, on the CPU: to reach the first tap, and others.
_TO_FIRST, _TO_OTHERS = 6e9, 1e9
# Between two engines, one of which may round its activations to 8 bits. Two layers differ by more.
_STATE_ERROR = 0.1
# With 4 bits they need not, so the layer after a tap is run too, and the tap must be the nearest.
_4_BIT_ERROR = 0.3
# Of the largest logit, which bf16 rounds by 0.4%.
_LOGIT_ERROR = 0.02


class Mismatch(InputError):
    """A server was started otherwise than this run needs."""


class ServerProbe:
    """Judges the states of `prompt` and of a greedy reply to it.

    The last layer's must give that reply, through our norm and head. The first taps must be what
    the target's first layers give here, as far as those are small and on this machine; `unverified`
    says why the others are not. And all servers must agree, now and after any restart.
    """

    def __init__(self, shards: Shards, parts: FrozenParts, taps: Sequence[int]) -> None:
        spec, generator = shards.spec, torch.Generator().manual_seed(0)
        self._parts, self._taps = parts, taps
        known = min(spec.vocab_size, len(spec.tokenizer))
        self.prompt: list[int] = torch.randint(
            known, [_PROMPT_TOKENS], generator=generator
        ).tolist()
        layers = layers_of(spec.outline.get_decoder(), spec.depth)
        sizes = list(accumulate(sum(x.numel() for x in layer.parameters()) for layer in layers))
        coarse = has_4_bit_inputs(spec.scheme)
        self._tolerance = _4_BIT_ERROR if coarse else _STATE_ERROR
        counts = {tap: min(tap + 1 + coarse, spec.depth) for tap in taps}
        near = [
            x for x in taps if sizes[counts[x] - 1] <= (_TO_FIRST if x == taps[0] else _TO_OTHERS)
        ]
        self._outputs: list[Tensor] = []
        self._first: Tensor | None = None
        cause = "that would load too much of the target"
        try:
            if near:
                self._outputs = shards.first_layers(self.prompt, counts[near[-1]], parts.dtype)
        except Exception as error:  # Such as a quantisation that only a server can run.
            cause = str(error).removeprefix("target.model: ").partition("\n")[0]
        self._checked = [tap for tap in taps if counts[tap] <= len(self._outputs)]
        left = ", ".join(str(tap + 1) for tap in taps if tap not in self._checked)
        self.unverified = left and f"its layer ids {left} are taken on trust, as {cause}"

    def judge(self, completion: Completion, states: Tensor) -> None:
        """`states` is [tokens, layers, width]. Raises a Mismatch."""
        _, layers, width = states.shape
        if width != self._parts.head.shape[1]:
            raise Mismatch(f"its states are {width} wide, so it runs another model")
        if self._taps and layers != len(self._taps) + 1:
            raise Mismatch(f"it gives {layers} layers, and {len(self._taps) + 1} are needed")
        own = states[:_PROMPT_TOKENS].cpu()
        for place, tap in enumerate(self._checked):
            errors = [_error(own[:, place], output) for output in self._outputs]
            if not min(errors) == errors[tap] < self._tolerance:
                nearest = f"id {errors.index(min(errors)) + 1}"
                found = nearest if min(errors) < self._tolerance else "another id, or other weights"
                raise Mismatch(f"in the place of layer id {tap + 1} it gives {found}")
        if not self._gives(completion, states[_PROMPT_TOKENS - 1 :, -1]):
            raise Mismatch(
                "its last states do not give its own reply through the target's head, so it runs "
                f"another model, or its last layer id is not {self._parts.spec.depth}"
            )
        first = self._first = own if self._first is None else self._first
        # Without taps, servers may give any layers before the last.
        compared = slice(None) if self._taps else slice(-1, None)
        if not self.agree(own[:, compared], first[:, compared]):
            raise Mismatch("its states are not those that a server gave at the start")

    def agree(self, states: Tensor, earlier: Tensor) -> bool:
        """Whether two answers [tokens, layers, width] to `prompt` are the same but for rounding."""
        if states.shape[1:] != earlier.shape[1:]:
            return False
        layers = zip(
            states[:_PROMPT_TOKENS].unbind(1), earlier[:_PROMPT_TOKENS].unbind(1), strict=True
        )
        return all(_error(*layer) < self._tolerance for layer in layers)

    def _gives(self, completion: Completion, states: Tensor) -> bool:
        if max(completion.tokens) >= len(self._parts.head):
            return False
        logits = self._parts.logits(states).cpu()
        chosen = logits.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        errors = logits.amax(1) - chosen
        if len(completion.logprobs) == len(chosen):
            errors += (chosen - logits.logsumexp(1) - torch.tensor(completion.logprobs)).abs()
        # A few may be off: a server bans some tokens, such as the end of a reply that must go on.
        return bool((errors / logits.abs().amax(1)).quantile(0.8) < _LOGIT_ERROR)


def _error(found: Tensor, expected: Tensor) -> float:
    """The median token's, because rounding can send a single one to other experts."""
    found, expected = found.float(), expected.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nanmedian())
