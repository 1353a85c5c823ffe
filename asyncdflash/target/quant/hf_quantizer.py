"""Our quantizer, registered with transformers.

Transformers loads all that is not quantised, and says where each of the other matrices belongs. We
read those, and leave them as small as they are stored.
"""

import re
from collections import defaultdict
from collections.abc import Container
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from asyncdflash.ops.quantised_weight import QuantisedLinear, QuantisedWeight
from asyncdflash.target.patches.experts import is_experts, use_our_experts
from asyncdflash.target.quant.formats import UnknownLayout, find_matrices, read_matrix

METHOD = "asyncdflash"
_CODED = ("F8_E4M3", "F8_E5M2", "I8", "U8")


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, fp8_inputs: bool = False, **_: Any) -> None:
        self.quant_method: Any = METHOD
        self.fp8_inputs = fp8_inputs


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        """Take the quantised matrices out of the model, so that transformers passes them by."""
        self._devices: dict[str, torch.device] = given["device_map"]
        self._files: dict[str, str] = {}
        coded: list[str] = []
        for file in given["checkpoint_files"]:
            if not file.endswith(".safetensors"):
                raise UnknownLayout("it is not in safetensors")
            with safe_open(file, "pt") as tensors:
                self._files |= dict.fromkeys(names := tensors.keys(), file)
                coded += [x for x in names if tensors.get_slice(x).get_dtype() in _CODED]
        self._endings = find_matrices(self._files)
        _require_scales(coded, self._endings)
        self._sources = _find_places(model, sorted(self._endings, key=dot_natural_key))
        self._outlines = {name: model.get_parameter(name) for name in self._sources}
        if not self._sources:
            raise UnknownLayout("none of its tensors has scales beside it")
        for name in self._sources:
            path, _, own = name.rpartition(".")
            module = model.get_submodule(path)
            if type(module) is nn.Linear and module is not model.get_output_embeddings():
                model.set_submodule(path, module := QuantisedLinear(module))
            else:
                delattr(module, own)
            # No longer a parameter. Some families' layers still initialise their projections'.
            vars(module)[own] = self._outlines[name].detach()
            module._is_hf_initialized = True
        # Its report would list as unexpected all that we read, and the scales of activations.
        ours = {re.sub(r"\d+", r"\\d+", name) for name in (*self._sources, *self._endings)}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours, "_scale$"}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        with ExitStack() as stack:
            opened = {x: stack.enter_context(safe_open(x, "pt")) for x in {*self._files.values()}}
            for name, outline in self._outlines.items():
                path, _dot, own = name.rpartition(".")
                module, shape = model.get_submodule(path), tuple(outline.shape)
                if _is_transposed(module):
                    shape = (shape[0], shape[2], shape[1])
                weight = self._read(opened, name, shape[-1], outline.dtype)
                if weight.shape != shape:
                    raise UnknownLayout(f"{name} is stored as {weight.shape}, and not as {shape}")
                # Such as a router's, or the head that the drafter shares.
                expanded = not (is_experts(module) or isinstance(module, QuantisedLinear))
                setattr(module, own, nn.Parameter(weight.expand()) if expanded else weight)
        stacks = [module for module in model.modules() if is_experts(module)]
        if any(isinstance(x, QuantisedWeight) for each in stacks for x in each.children()):
            for each in stacks:
                use_our_experts(each, triton=False)

    def _read(
        self, opened: dict[str, Any], name: str, inputs: int, dtype: torch.dtype
    ) -> QuantisedWeight:
        places = self._devices.items()
        device = next(x for at, x in places if not at or f"{name}.".startswith(f"{at}."))
        fp8_inputs = self.quantization_config.fp8_inputs and dtype == torch.bfloat16
        sides: list[dict[str, torch.Tensor]] = []
        for stems in self._sources[name]:
            matrices = []
            for stem in stems:
                names = {end: stem + end for end in self._endings[stem]}
                parts = {end: opened[self._files[x]].get_tensor(x) for end, x in names.items()}
                parts = {end: part.to(device, copy=True) for end, part in parts.items()}
                coding, tensors = read_matrix(parts, inputs, fp8_inputs)
                matrices.append(tensors)
            sides.append(_joined(matrices, torch.stack) if len(stems) > 1 else tensors)
        return QuantisedWeight(coding, dtype, **_joined(sides, lambda x: torch.cat(x, -2)))


def expand_matrices(
    outline: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Some of a checkpoint's tensors, as they would be stored without quantisation."""
    endings = find_matrices(tensors)
    _require_scales([name for name, x in tensors.items() if x.itemsize == 1], endings)
    plain = dict(tensors)
    for name, sides in _find_places(outline, list(endings)).items():
        transposed = _is_transposed(outline.get_submodule(name.rpartition(".")[0]))
        inputs = outline.get_parameter(name).shape[-2 if transposed else -1]
        for stem in chain(*sides):
            parts = {end: plain.pop(stem + end) for end in endings[stem]}
            coding, held = read_matrix(parts, inputs, fp8_inputs=False)
            matrix = QuantisedWeight(coding, dtype, **held).expand()
            plain[stem] = matrix.mT if transposed else matrix
    return plain


def _is_transposed(module: Any) -> bool:
    return is_experts(module) and module.is_transposed


def _require_scales(coded: list[str], matrices: Container[str]) -> None:
    """Transformers would take such codes for the weights themselves."""
    if bare := [name for name in coded if name.endswith(".weight") and name not in matrices]:
        raise UnknownLayout(f"it has no scales for {bare[0]}")


def _joined(matrices: list[dict[str, torch.Tensor]], join: Any) -> dict[str, torch.Tensor]:
    kinds = {tuple((name, x.shape, x.dtype) for name, x in each.items()) for each in matrices}
    if len(kinds) > 1:
        raise UnknownLayout("the experts of one layer are stored in different ways")
    return {name: join([each[name] for each in matrices]) for name in matrices[0]}


def _find_places(model: Any, stems: list[str]) -> dict[str, list[list[str]]]:
    """For each parameter, its stored matrices: every expert's gate, say, then every expert's up."""
    transforms, known = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    places: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stem in stems:
        name, pattern = rename_source_key(
            stem, renamings, converters, model.base_model_prefix, known
        )
        if name not in known and stem in known:
            name, pattern = stem, None
        if name not in known:  # A part that we do not load, such as a vision tower.
            continue
        converter = by_pattern[pattern] if pattern else None
        steps = {type(x).__name__ for x in converter.operations} if converter else set()
        if steps - {"MergeModulelist", "Concatenate"}:
            raise UnknownLayout(f"transformers rearranges {stem}")
        side = converter.source_patterns.index(pattern) if converter and pattern else 0
        places[name][side].append(stem)
    return {name: [sides[x] for x in sorted(sides)] for name, sides in places.items()}
