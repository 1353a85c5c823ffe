"""Parts of a target, read from the shards that hold them. The rest is not even downloaded."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import cached_file

from asyncdflash.errors import InputError
from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.target.hooks import recording_outputs
from asyncdflash.target.hub import WEIGHTS_FILE, find_file, read_index
from asyncdflash.target.loading import FileUnavailable, LoadFault, loading
from asyncdflash.target.quant.formats import UnknownLayout, check_quant_config, is_quantised
from asyncdflash.target.quant.hf_quantizer import dequantise_checkpoint
from asyncdflash.target.spec import TargetSpec, decoder_layers


class ShardReader:
    """A reader of single modules' tensors from the target's safetensors checkpoint.

    A tensor's key is its name in the checkpoint. Its parameter name, in transformers' model, may
    differ from that.
    """

    def __init__(self, spec: TargetSpec) -> None:
        """Find the shard and the parameter of each key in the checkpoint, and read no tensor."""
        self.spec = spec
        self._shard_of_key = _read_weight_map(spec.settings.model, spec.settings.revision)
        self._parameter_of_key = _parameter_names(spec.meta_model, list(self._shard_of_key))
        self._path_of_module = {module: path for path, module in spec.meta_model.named_modules()}

    def read_state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the state dict of a module of the meta model, downloading shards as needed."""
        prefix = f"{self._path_of_module[module]}."
        tensors = self._read_tensors([module], download=True)
        return {
            self._parameter_of_key[key].removeprefix(prefix): tensor
            for key, tensor in tensors.items()
        }

    def run_first_layers(self, ids: list[int], count: int, dtype: torch.dtype) -> list[Tensor]:
        """Run the target's first `count` layers on the CPU, and return their outputs.

        Each output is [tokens, hidden], and serves to check a server's hidden states. No shard is
        downloaded.
        """
        decoder = self._load_first_layers(count, dtype).get_decoder()
        layers = decoder_layers(decoder, count)
        with recording_outputs(layers, range(count), self.spec.hidden_size) as layer_outputs:
            decoder(torch.tensor([ids]), use_cache=False)
        return [output[0] for output in layer_outputs]

    def _load_first_layers(self, count: int, dtype: torch.dtype) -> Any:
        """Load the target on the CPU, with only its decoder and the first `count` of its layers."""
        spec = self.spec
        decoder = spec.meta_model.get_decoder()
        layers = decoder_layers(decoder, spec.num_layers)
        kept_modules = [child for child in decoder.children() if child is not layers]
        kept_modules += layers[:count]
        truncated_class = self._truncated_model_class(kept_modules, count)
        config = copy.deepcopy(spec.meta_model.config)
        with spec.loading():
            tensors = self._read_tensors(kept_modules, download=False)
            if spec.quant_config:
                try:
                    check_quant_config(spec.quant_config)
                    tensors = dequantise_checkpoint(
                        spec.meta_model, spec.quant_config, tensors, dtype
                    )
                    vars(config).pop("quantization_config", None)
                except UnknownLayout as reason:
                    spec.check_quant_fallback(reason)
            model, loading_info = truncated_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                device_map="cpu",
                attn_implementation="eager",
                use_kernels=False,
                output_loading_info=True,
            )
            if missing := sorted(loading_info["missing_keys"]):
                raise InputError(f"it lacks {missing[0]}", cause=LoadFault.MISSING_TENSORS)
        return model

    def _truncated_model_class(self, kept_modules: Sequence[nn.Module], layer_count: int) -> Any:
        """Return a subclass of the target's model class that has only these of its modules.

        `from_pretrained` would otherwise fill every other module with random weights.
        """
        full_class = type(self.spec.meta_model)
        kept_prefixes = [f"{self._path_of_module[module]}." for module in kept_modules]
        submodule_paths = [path for path in self._path_of_module.values() if path]

        def init_truncated(model: Any, config: Any) -> None:
            """Build the full model, and then drop each module that is not to be kept."""
            full_class.__init__(model, config)
            model.all_tied_weights_keys = {}
            # A quantised checkpoint has scales for its activations, which are not used here.
            model._keys_to_ignore_on_load_unexpected = {"_scale$"}
            for path in reversed(submodule_paths):  # Children come before their parents.
                holds_kept = any(prefix.startswith(f"{path}.") for prefix in kept_prefixes)
                is_inside_kept = any(path.startswith(prefix) for prefix in kept_prefixes)
                if not holds_kept and not is_inside_kept:
                    model.set_submodule(path, nn.Identity())
            del decoder_layers(model.get_decoder(), self.spec.num_layers)[layer_count:]

        # Transformers finds a family's weight conversions by the class's name.
        attributes = {"__init__": init_truncated, "__module__": full_class.__module__}
        return type(full_class.__name__, (full_class,), attributes)

    def _read_tensors(self, modules: Sequence[nn.Module], download: bool) -> dict[str, Tensor]:
        """Read the tensors of these modules of the meta model, by their keys in the checkpoint."""
        prefixes = tuple(f"{self._path_of_module[module]}." for module in modules)
        keys_by_shard = defaultdict(list)
        for key, parameter_name in self._parameter_of_key.items():
            if parameter_name.startswith(prefixes):
                keys_by_shard[self._shard_of_key[key]].append(key)

        settings = self.spec.settings
        tensors: dict[str, Tensor] = {}
        for shard, keys in keys_by_shard.items():
            try:
                path = cached_file(
                    settings.model, shard, revision=settings.revision, local_files_only=not download
                )
                with safe_open(str(path), "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in keys}
            except (OSError, SafetensorError) as error:
                raise FileUnavailable(
                    f"its shard {shard} is missing or damaged", LoadFault.DAMAGED_WEIGHTS
                ) from error
        return tensors


def _read_weight_map(name: str, revision: str | None) -> dict[str, str]:
    """Return the name of the safetensors file that holds each tensor of the model `name`."""
    with loading("target.model", name):
        if index := read_index(name, revision):
            weight_map: dict[str, str] = index["weight_map"]
            return weight_map
        with safe_open(find_file(name, WEIGHTS_FILE, revision), "pt") as file:
            return dict.fromkeys(file.keys(), WEIGHTS_FILE)


def _parameter_names(meta_model: Any, keys: list[str]) -> dict[str, str]:
    """Map each key of a checkpoint to the parameter into which transformers would load it."""
    rules = get_model_conversion_mapping(meta_model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state_dict = meta_model.state_dict()
    names = {}
    for key in keys:
        if key in state_dict:
            names[key] = key
        else:
            names[key], _ = rename_source_key(
                key, renamings, converters, meta_model.base_model_prefix, state_dict
            )
    return names


class FrozenParts:
    """The embedding, final norm and LM head: all that is loaded of a target on a server.

    The embedding and the LM head are weights [vocabulary, hidden].
    """

    def __init__(self, shards: ShardReader, device: torch.device, dtype: torch.dtype) -> None:
        """Read the target's embedding, LM head and final norm from its checkpoint to `device`."""
        self.spec = shards.spec
        self.device = device
        self.dtype = dtype
        meta_embedding = self.spec.meta_model.get_input_embeddings()
        meta_head = self.spec.meta_model.get_output_embeddings()
        with loading("target.model", self.spec.settings.model):
            if meta_head.weight is meta_embedding.weight:
                # A checkpoint stores tied weights once, under either name.
                self.embedding = self._read_weight(shards, [meta_embedding, meta_head])
                self.lm_head = self.embedding
            else:
                self.embedding = self._read_weight(shards, [meta_embedding])
                self.lm_head = self._read_weight(shards, [meta_head])
            self.norm = self._read_final_norm(shards)

    def _read_weight(self, shards: ShardReader, candidates: Sequence[nn.Module]) -> Tensor:
        """Read the weight [vocabulary, hidden] of the first candidate that the checkpoint has."""
        for module in candidates:
            if state_dict := shards.read_state_dict(module):
                weight = state_dict["weight"]
                if is_quantised(weight):
                    raise InputError(
                        "it has a quantised embedding or LM head, and a drafter shares both; "
                        "use a checkpoint that leaves them in 16 bits",
                        cause=LoadFault.UNSUPPORTED_QUANTISATION,
                    )
                return weight.to(self.device, self.dtype)
        raise InputError("it lacks its embedding or its LM head", cause=LoadFault.MISSING_TENSORS)

    def _read_final_norm(self, shards: ShardReader) -> nn.Module:
        """Load the decoder's final norm, which is its last child norm of the hidden size."""
        hidden_size = self.spec.hidden_size
        meta_norms = [
            child
            for child in self.spec.meta_model.get_decoder().children()
            if "Norm" in type(child).__name__
            and all(parameter.shape == (hidden_size,) for parameter in child.parameters())
        ]
        if not meta_norms:
            raise InputError("found no final norm in it", cause=LoadFault.UNSUPPORTED_ARCHITECTURE)
        norm: nn.Module = copy.deepcopy(meta_norms[-1])
        state_dict = shards.read_state_dict(meta_norms[-1])
        if norm.load_state_dict(state_dict, strict=False, assign=True).missing_keys:
            raise InputError("it lacks its final norm", cause=LoadFault.MISSING_TENSORS)
        return norm.to(self.device, self.dtype).requires_grad_(False)

    def norm_on(self, device: torch.device) -> nn.Module:
        """Return an fp32 copy of the target's final norm on `device`.

        A server sends the last layer's output before this norm, and the LM head takes it after.
        """
        return copy.deepcopy(self.norm).to(device, torch.float32)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return the fp32 logits [..., vocabulary] for the last layer's output [..., hidden]."""
        normed = self.norm(hidden_states.to(self.device, self.dtype))
        raw_logits = F.linear(normed, self.lm_head).float()
        return scale_and_softcap(raw_logits, self.spec.logit_multiplier, self.spec.logit_softcap)
