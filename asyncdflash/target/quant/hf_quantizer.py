"""Our quantizer, registered with transformers.

Transformers loads all that is not quantised, and says where each of the other matrices belongs. We
read those, and leave them as small as they are stored.

A stem is the key that a matrix would have in an unquantised checkpoint.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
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
from asyncdflash.target.quant.formats import (
    Scheme,
    UnknownLayout,
    convert_matrix,
    find_quantised_matrices,
    read_scheme,
)

_QUANT_METHOD = "asyncdflash"
# These are safetensors' names for the dtypes of one byte.
_BYTE_DTYPES = ("F8_E4M3", "F8_E5M2", "I8", "U8")
# The keys of quantised matrices' parts that do not begin with a stem, and of activations' scales.
# AutoGPTQ also saves a bias of zeros for a projection that has none.
_OTHER_PARTS = r"(scales?|qweight|qzeros|g_idx|proj\.bias)$"
# Of transformers' weight conversions, we can only stack experts and concatenate projections.
_SUPPORTED_CONVERSIONS = {"MergeModulelist", "Concatenate"}


@register_quantization_config(_QUANT_METHOD)
class _QuantizationConfig(QuantizationConfigMixin):
    """The `quantization_config` that selects our quantizer."""

    def __init__(self, scheme: Scheme, **_: Any) -> None:
        self.quant_method: Any = _QUANT_METHOD
        self.scheme = scheme


def our_quant_config(quant_config: dict[str, Any]) -> dict[str, Any]:
    """Return the `quantization_config` with which our quantizer reads such a checkpoint."""
    return {"quant_method": _QUANT_METHOD, "scheme": read_scheme(quant_config)}


@register_quantizer(_QUANT_METHOD)
class _Quantizer(HfQuantizer):
    """The hooks by which `from_pretrained` leaves a checkpoint's quantised matrices to us."""

    quantization_config: Any

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Take the quantised parameters out of the model, so that transformers skips them."""
        self._device_map: dict[str, torch.device] = kwargs["device_map"]
        self._file_of_key, byte_keys = _list_tensors(kwargs["checkpoint_files"])
        self._keys_of_stem = find_quantised_matrices(self._file_of_key, byte_keys)
        stems = sorted(self._keys_of_stem, key=dot_natural_key)
        self._stems_of_parameter = _group_stems_by_parameter(model, stems)
        if not self._stems_of_parameter:
            raise UnknownLayout("none of its tensors has scales beside it")
        self._meta_parameters = {
            name: model.get_parameter(name) for name in self._stems_of_parameter
        }
        for name, meta_parameter in self._meta_parameters.items():
            _remove_parameter(model, name, meta_parameter)

        # The loading report would list all that we read, and activations' scales, as unexpected.
        our_names = (*self._stems_of_parameter, *self._keys_of_stem)
        our_patterns = {re.sub(r"\d+", r"\\d+", name) for name in our_names}
        already_ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*already_ignored, *our_patterns, _OTHER_PARTS}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """Read each quantised parameter that transformers skipped, and put it into the model."""
        with ExitStack() as stack:
            open_files = {
                file: stack.enter_context(safe_open(file, "pt"))
                for file in set(self._file_of_key.values())
            }
            for name, meta_parameter in self._meta_parameters.items():
                module_path, attribute = _split_name(name)
                module = model.get_submodule(module_path)
                shape = tuple(meta_parameter.shape)
                if _is_transposed(module):
                    num_experts, in_features, out_features = shape
                    shape = (num_experts, out_features, in_features)
                weight = self._read_parameter(open_files, name, shape[-1], meta_parameter.dtype)
                if weight.shape != shape:
                    raise UnknownLayout(f"{name} is stored as {weight.shape}, and not as {shape}")
                if is_experts(module) or isinstance(module, QuantisedLinear):
                    setattr(module, attribute, weight)
                else:  # A router needs a plain tensor, and so does the LM head for the drafter.
                    setattr(module, attribute, nn.Parameter(weight.dequantise()))
        _enable_quantised_experts(model)

    def _read_parameter(
        self, open_files: dict[str, Any], name: str, in_features: int, dtype: torch.dtype
    ) -> QuantisedWeight:
        """Assemble the model's parameter `name` from its quantised matrices in the checkpoint.

        The experts' matrices are stacked, and fused projections, such as gate and up, are
        concatenated along their outputs.
        """
        device = self._device_of(name)
        scheme = Scheme(*self.quantization_config.scheme)
        if dtype != torch.bfloat16:
            scheme = scheme._replace(fp8_inputs=False)
        projections: list[dict[str, Tensor]] = []
        for stems in self._stems_of_parameter[name]:
            experts = []
            for stem in stems:
                stored = self._read_stored(open_files, stem, device)
                codebook, tensors = convert_matrix(stored, in_features, scheme)
                experts.append(tensors)
            projections.append(_join(experts, torch.stack) if len(experts) > 1 else experts[0])
        return QuantisedWeight(codebook, dtype, **_join(projections, partial(torch.cat, dim=-2)))

    def _read_stored(
        self, open_files: dict[str, Any], stem: str, device: torch.device
    ) -> dict[str, Tensor]:
        """Copy one matrix's tensors, such as codes and scales, to `device`, by part.

        `stem` is the key that the matrix would have in an unquantised checkpoint.
        """
        stored = {}
        for part, key in self._keys_of_stem[stem].items():
            stored[part] = open_files[self._file_of_key[key]].get_tensor(key).to(device, copy=True)
        return stored

    def _device_of(self, name: str) -> torch.device:
        """Look a parameter up in the device map, in which the empty path is the whole model."""
        return next(
            device
            for path, device in self._device_map.items()
            if not path or f"{name}.".startswith(f"{path}.")
        )


def dequantise_checkpoint(
    meta_model: Any, quant_config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Dequantise a part of a checkpoint, to the keys and the layout of an unquantised one."""
    byte_keys = {key for key, tensor in tensors.items() if tensor.itemsize == 1}
    keys_of_stem = find_quantised_matrices(tensors, byte_keys)
    scheme = read_scheme(quant_config)._replace(fp8_inputs=False)
    result = dict(tensors)
    for name, projections in _group_stems_by_parameter(meta_model, list(keys_of_stem)).items():
        module_path, _ = _split_name(name)
        transposed = _is_transposed(meta_model.get_submodule(module_path))
        in_features = meta_model.get_parameter(name).shape[-2 if transposed else -1]
        for stem in chain.from_iterable(projections):
            stored = {part: result.pop(key) for part, key in keys_of_stem[stem].items()}
            codebook, converted = convert_matrix(stored, in_features, scheme)
            matrix = QuantisedWeight(codebook, dtype, **converted).dequantise()
            result[stem] = matrix.mT if transposed else matrix
    return result


def _list_tensors(checkpoint_files: list[str]) -> tuple[dict[str, str], set[str]]:
    """Return the file of each key in a checkpoint, and the keys whose dtype has one byte."""
    file_of_key = {}
    byte_keys = set()
    for path in checkpoint_files:
        if not path.endswith(".safetensors"):
            raise UnknownLayout("it is not in safetensors")
        with safe_open(path, "pt") as file:
            keys = file.keys()
            for key in keys:
                file_of_key[key] = path
                if file.get_slice(key).get_dtype() in _BYTE_DTYPES:
                    byte_keys.add(key)
    return file_of_key, byte_keys


def _remove_parameter(model: Any, name: str, meta_parameter: Tensor) -> None:
    """Unregister a quantised parameter, so that `from_pretrained` neither loads nor allocates it.

    An `nn.Linear` other than the LM head is replaced by a `QuantisedLinear` that has no weight yet.
    """
    module_path, attribute = _split_name(name)
    module = model.get_submodule(module_path)
    if type(module) is nn.Linear and module is not model.get_output_embeddings():
        module = QuantisedLinear(module)
        model.set_submodule(module_path, module)
    else:
        delattr(module, attribute)
    # Some families' layers initialise their projections' weights, and need a tensor to do it on.
    vars(module)[attribute] = meta_parameter.detach()
    module._is_hf_initialized = True


def _enable_quantised_experts(model: nn.Module) -> None:
    """Switch all MoE layers to our forward function if any holds quantised weights."""
    moe_modules = [module for module in model.modules() if is_experts(module)]
    children = chain.from_iterable(module.children() for module in moe_modules)
    if any(isinstance(child, QuantisedWeight) for child in children):
        for module in moe_modules:
            use_our_experts(module, triton=False)


def _split_name(parameter_name: str) -> tuple[str, str]:
    """Split a parameter's dotted name into its module's path and its attribute."""
    module_path, _, attribute = parameter_name.rpartition(".")
    return module_path, attribute


def _is_transposed(module: Any) -> bool:
    """Return whether the module holds MoE weights as [experts, in features, out features]."""
    return is_experts(module) and module.is_transposed


def _join(
    matrices: list[dict[str, Tensor]], join: Callable[[list[Tensor]], Tensor]
) -> dict[str, Tensor]:
    """Stack or concatenate quantised matrices of one layout: their codes, scales and so on."""
    layouts = {
        tuple((name, tensor.shape, tensor.dtype) for name, tensor in matrix.items())
        for matrix in matrices
    }
    if len(layouts) > 1:
        raise UnknownLayout("the experts of one layer are stored in different ways")
    return {name: join([matrix[name] for matrix in matrices]) for name in matrices[0]}


def _group_stems_by_parameter(model: Any, stems: list[str]) -> dict[str, list[list[str]]]:
    """Map each of the model's quantised parameters to the checkpoint's matrices that make it up.

    `stems` are the matrices' keys. A parameter gets one list for each projection that is fused in
    it, with one matrix for each expert: `gate_up_proj` gets `[all the gates, all the ups]`.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state_dict = model.state_dict()
    grouped: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stem in stems:
        name, pattern = rename_source_key(
            stem, renamings, converters, model.base_model_prefix, state_dict
        )
        if name not in state_dict and stem in state_dict:
            name = stem
            pattern = None
        if name not in state_dict:  # This is a part that we do not load, such as a vision tower.
            continue
        projection_index = 0
        if pattern:
            converter = converter_of[pattern]
            conversions = {type(operation).__name__ for operation in converter.operations}
            if not conversions <= _SUPPORTED_CONVERSIONS:
                raise UnknownLayout(f"transformers rearranges {stem}")
            projection_index = converter.source_patterns.index(pattern)
        grouped[name][projection_index].append(stem)
    return {
        name: [projections[index] for index in sorted(projections)]
        for name, projections in grouped.items()
    }
