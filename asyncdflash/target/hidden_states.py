"""The part of the target that training runs: its layers up to the last that is needed."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from asyncdflash.ops import fp8
from asyncdflash.target.hooks import record_outputs
from asyncdflash.target.model import Target
from asyncdflash.target.patches.attention import PackedAttention
from asyncdflash.target.patches.decoder import copy_decoder, patched_decoder
from asyncdflash.target.probe import Capabilities
from asyncdflash.target.spec import decoder_layers
from asyncdflash.target.vision.feeder import ImageFeeder
from asyncdflash.target.vision.inputs import ImageInputs


class TapModel:
    """A copy of the target's decoder that returns the hidden states of the layers at `taps`.

    The copy shares the target's weights. For a target that cannot pack samples, a row must hold one
    sample, and runs on transformers' own attention.
    """

    def __init__(
        self,
        target: Target,
        capabilities: Capabilities,
        taps: tuple[int, ...],
        flex: bool,
        final: bool = False,
        in_fp8: bool = False,
    ) -> None:
        """Copy the target's decoder, drop the layers after the last tap, and hook the tapped ones.

        Args:
            taps: The indices of the layers whose hidden states the drafter reads, ascending.
            flex: Use FlexAttention and the Triton kernels, which need compiled code on a GPU.
            final: Keep all layers, and also return the hidden states that the LM head takes.
            in_fp8: Keep an FP8 copy of the layers' large matrices, and multiply by that.
        """
        self._capabilities = capabilities
        self._flex = flex
        self._with_final_states = final
        if capabilities.packs:
            self._decoder = patched_decoder(target.decoder, flex)
        else:
            self._decoder = copy_decoder(target.decoder)
        self.layers = decoder_layers(self._decoder, target.spec.num_layers)
        if not final:
            del self.layers[taps[-1] + 1 :]
            # Some families zip the layers with their types, strictly. The config is the copy's own.
            del (vars(self._decoder.config).get("layer_types") or [])[taps[-1] + 1 :]
            # Some families, such as ZAYA, read the dtype of the final norm's weight.
            norm_weight = getattr(getattr(self._decoder, "norm", None), "weight", None)
            self._decoder.norm = torch.nn.Identity()
            self._decoder.norm.weight = norm_weight
        if in_fp8:
            fp8.convert_linears(self.layers, fp8.FrozenLinear)
        self._feeder = ImageFeeder.of(target, self._decoder, self.layers)
        self._recorded: list[Tensor] = []
        for index in taps:
            record_outputs(self.layers[index], self._recorded, target.spec.hidden_size)

    def twin(self) -> Self:
        """Return a copy that shares all weights, FP8 ones too, but can be compiled another way."""
        twin = copy.copy(self)
        twin._decoder = copy_decoder(self._decoder)
        twin.layers = decoder_layers(twin._decoder, len(self.layers))
        return twin

    def hidden_states(
        self, tokens: Tensor, attention: Any = None, images: ImageInputs | None = None
    ) -> Tensor:
        """Run a packed row through the decoder, and concatenate the tapped layers' outputs.

        Args:
            tokens: [2, row length], the token ids and each token's position in its sample.
            attention: For a target that packs, what its layers call in place of packed attention.
            images: The row's images, if the target has kept its vision tower.

        Returns:
            [row length, taps * hidden], on the last tapped layer's device. The final hidden
            states, if they were asked for, are appended as `hidden` more columns.
        """
        input_ids = tokens[:1]
        positions = tokens[1:]
        windows = self._capabilities.windows
        if self._feeder is not None and images is not None:
            if attention is None:
                lookahead = images.lookahead(self._feeder.traits)
                attention = PackedAttention(positions, windows, self._flex, lookahead)
            output = self._feeder.run(self._decoder, input_ids, positions, attention, images)
        elif self._capabilities.packs:
            if attention is None:
                attention = PackedAttention(positions, windows, self._flex)
            output = self._decoder(
                input_ids, use_cache=False, position_ids=positions, attention=attention
            )
        else:
            output = self._decoder(input_ids, use_cache=False)
        if self._with_final_states:
            self._recorded.append(output.last_hidden_state)
        device = self._recorded[-1].device
        hidden_states = torch.cat([states.to(device) for states in self._recorded], dim=-1)[0]
        self._recorded.clear()
        return hidden_states
