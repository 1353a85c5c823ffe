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

from asyncdflash.ops.logits import cap
from asyncdflash.target.hub import WEIGHTS_FILE, find_file, loading, read_index
from asyncdflash.target.model import tapping
from asyncdflash.target.quant.formats import UnknownLayout, check_scheme
from asyncdflash.target.quant.hf_quantizer import expand_matrices
from asyncdflash.target.spec import TargetSpec, layers_of


class Shards:
    """A checkpoint's tensors, by the names that transformers gives them when it loads."""

    def __init__(self, spec: TargetSpec) -> None:
        self.spec, model = spec, spec.outline
        name, revision = spec.settings.model, spec.settings.revision
        with loading("target.model", name):
            if index := read_index(name, revision):
                self._files: dict[str, str] = index["weight_map"]
            else:
                with safe_open(find_file(name, WEIGHTS_FILE, revision), "pt") as file:
                    self._files = dict.fromkeys(file.keys(), WEIGHTS_FILE)
        rules, known = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        arguments = (renamings, converters, model.base_model_prefix, known)
        self._names = {
            key: key if key in known else rename_source_key(key, *arguments)[0]
            for key in self._files
        }
        self._paths = {module: path for path, module in model.named_modules()}

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """Of a module of the outline, by its own names."""
        start = len(self._paths[module]) + 1
        return {self._names[key][start:]: x for key, x in self._read([module], True).items()}

    def first_layers(self, ids: list[int], count: int, dtype: torch.dtype) -> list[Tensor]:
        """The outputs [tokens, width] of so many layers, on the CPU, from shards that are here."""
        spec, decoder = self.spec, self.spec.outline.get_decoder()
        layers = layers_of(decoder, spec.depth)
        modules = [*(x for x in decoder.children() if x is not layers), *layers[:count]]
        kept, whole = tuple(f"{self._paths[x]}." for x in modules), type(spec.outline)

        def build(model: Any, config: Any) -> None:
            """Transformers would fill all that it is not given with random weights."""
            whole.__init__(model, config)
            model.all_tied_weights_keys = {}
            model._keys_to_ignore_on_load_unexpected = {"_scale$"}  # Those of activations.
            for path in list(self._paths.values())[:0:-1]:
                if not any(x.startswith(f"{path}.") or path.startswith(x) for x in kept):
                    model.set_submodule(path, nn.Identity())
            del layers_of(model.get_decoder(), spec.depth)[count:]

        # It finds a family's conversions by the class's name.
        part: Any = type(
            whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__}
        )
        config = copy.deepcopy(spec.outline.config)
        with spec.loading():
            tensors = self._read(modules, download=False)
            try:
                if spec.scheme:
                    check_scheme(spec.scheme)
                    tensors = expand_matrices(spec.outline, tensors, dtype)
                    vars(config).pop("quantization_config", None)
            except UnknownLayout as cause:
                spec.leave_to_transformers(cause)
            model, outcome = part.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                device_map="cpu",
                attn_implementation="eager",
                use_kernels=False,
                output_loading_info=True,
            )
            if missing := sorted(outcome["missing_keys"]):
                raise ValueError(f"it lacks {missing[0]}")
        with tapping(layers_of(model.get_decoder(), count), range(count)) as seen:
            model.get_decoder()(torch.tensor([ids]), use_cache=False)
        return [each[0] for each in seen]

    def _read(self, modules: Sequence[nn.Module], download: bool) -> dict[str, Tensor]:
        """By their stored names."""
        prefixes = tuple(f"{self._paths[module]}." for module in modules)
        settings, keys, tensors = self.spec.settings, defaultdict(list), dict[str, Tensor]()
        for key, name in self._names.items():
            if name.startswith(prefixes):
                keys[self._files[key]].append(key)
        for shard in keys:
            source = {"revision": settings.revision, "local_files_only": not download}
            try:
                with safe_open(str(cached_file(settings.model, shard, **source)), "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in keys[shard]}
            except (OSError, SafetensorError) as error:
                raise OSError(f"its shard {shard} is missing or damaged") from error
        return tensors


class FrozenParts:
    """The embedding, the final norm and the head: all of a target that runs on a server."""

    def __init__(self, shards: Shards, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec = shards.spec
        self.device, self.dtype = device, dtype
        model, width = spec.outline, spec.value("hidden_size")
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

        def matrix(*modules: nn.Module) -> Tensor:
            weight = next((x["weight"] for x in map(shards.weights, modules) if x), None)
            if weight is None:
                raise ValueError("it lacks its embedding or its head")
            if not weight.dtype.is_floating_point or weight.itemsize == 1:
                raise ValueError("it has a quantised embedding or head, and a drafter shares both")
            return weight.to(device, dtype)

        with loading("target.model", spec.settings.model):
            tied = head.weight is embedding.weight
            self.embedding = matrix(embedding, head) if tied else matrix(embedding)
            self.head = self.embedding if tied else matrix(head)
            norms = [
                child
                for child in model.get_decoder().children()
                if "Norm" in type(child).__name__
                and all(x.shape == (width,) for x in child.parameters())
            ]
            if not norms:
                raise ValueError("found no final norm in it")
            self.norm: nn.Module = copy.deepcopy(norms[-1])
            if self.norm.load_state_dict(shards.weights(norms[-1]), False, True).missing_keys:
                raise ValueError("it lacks its final norm")
            self.norm.to(device, dtype).requires_grad_(False)

    def norm_on(self, device: torch.device) -> nn.Module:
        return copy.deepcopy(self.norm).to(device, torch.float32)

    def logits(self, states: Tensor) -> Tensor:
        """From the last layer's output [..., width], in fp32."""
        raw = F.linear(self.norm(states.to(self.device, self.dtype)), self.head).float()
        return cap(raw, self.spec.logit_multiplier, self.spec.logit_softcap)
