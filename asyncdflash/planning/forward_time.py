"""The time of one forward pass: the model behind the time estimate and the split of the GPUs.

A pass takes the time of its matmuls plus that of its memory traffic, at the shares of the data
sheet's peaks that the roofline gives.
"""

from dataclasses import dataclass, replace

from asyncdflash.serve.roofline import ModelSize, Roofline
from asyncdflash.target.spec import TargetSpec
from asyncdflash.target.vision.tower import TowerShape, tower_layers

# A backward pass has twice the work of a forward pass.
FORWARD_AND_BACKWARD = 3

# Fitted to training steps on an H100 and an H200: the memory traffic that stands for all the work
# outside matmuls, for each number that a layer's matmuls output, and for each logit.
_ACTIVATION_BYTES = 6
_LOGIT_BYTES = 30
# The speed of a matmul, relative to bf16. FP8's is measured, and fp32's is from the data sheets.
_MATMUL_SPEED = {"fp8": 1.8, "fp32": 1 / 14}


@dataclass(frozen=True)
class ForwardTime:
    """A model of the GPU seconds that the parts of a transformer's forward pass take.

    `precision` is a value of the setting `target.precision` or `drafter.precision`.
    """

    roofline: Roofline
    hidden_size: int
    vocab_size: int
    precision: str

    def decoder_layers(self, model: ModelSize, tokens: float, context: float = 0) -> float:
        """Return the seconds of a batch of tokens, each of which attends to `context` others."""
        matmul_outputs = tokens * model.active_parameters / self.hidden_size
        traffic = model.weight_bytes_read(tokens) + _ACTIVATION_BYTES * matmul_outputs
        # Attention has two matmuls, with the keys and with the values, and never runs in FP8.
        attention_weights = 2 * model.layers * context * self.hidden_size
        return (
            self.matmul(model.active_parameters, tokens)
            + self.without_fp8().matmul(attention_weights, tokens)
            + self.roofline.memory_seconds(traffic)
        )

    def vision_tower(self, spec: TargetSpec, image_tokens: float, tokens_per_image: float) -> float:
        """Return the seconds to encode images that have this many tokens in all."""
        if not image_tokens or spec.images is None:
            return 0
        shape = TowerShape.from_config(spec.config)
        time = replace(self.without_fp8(), hidden_size=shape.width)
        layers = tower_layers(spec.meta_model)
        parameters = sum(weight.numel() for layer in layers for weight in layer.parameters())
        size = ModelSize(layers=len(layers), weight_bytes=0, active_parameters=parameters)
        context = shape.tile_patches or tokens_per_image * shape.patches_per_token
        by_patch = time.decoder_layers(size, image_tokens * shape.patches_per_token, context)
        # The rest of a tower mostly merges patches into tokens.
        return by_patch + time.matmul(spec.tower_parameters - parameters, image_tokens)

    def lm_head(self, tokens: float) -> float:
        """Return the seconds to compute the tokens' logits, and to sample or take their loss."""
        matmul = self.matmul(self.vocab_size * self.hidden_size, tokens)
        return matmul + self.roofline.memory_seconds(_LOGIT_BYTES * tokens * self.vocab_size)

    def matmul(self, parameters: float, tokens: float) -> float:
        """Return the seconds of arithmetic to multiply the tokens with this many weights."""
        bf16_seconds = self.roofline.compute_seconds(2 * parameters * tokens)
        return bf16_seconds / _MATMUL_SPEED.get(self.precision, 1)

    def without_fp8(self) -> "ForwardTime":
        """Return the model for the work that stays in bf16 when the precision is FP8."""
        return replace(self, precision="bf16") if self.precision == "fp8" else self
