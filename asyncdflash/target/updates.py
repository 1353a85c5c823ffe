"""New weights for a loaded target: reading them, checking them, and copying them in place."""

import copy
from collections.abc import Container, Mapping
from enum import Enum, auto
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.target.digests import weight_files
from asyncdflash.target.hub import INDEX_FILE, WEIGHTS_FILE, read_json
from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec

# Keys of a config that fine-tuning or saving may change, and that leave the hidden states alone.
_FREE_CONFIG_KEYS = frozenset(
    ["architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "use_cache"]
)
# What transformers and RL trainers call the head of a critic or a reward model.
_SCORING_HEADS = frozenset(["score", "classifier", "v_head", "value_head", "reward_head"])
_CASTABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class UpdateFault(Enum):
    """Why new weights for the target are refused."""

    UNSUPPORTED_TARGET = auto()
    INCOMPLETE = auto()
    OTHER_CONFIG = auto()
    OTHER_HEAD = auto()
    OTHER_TENSORS = auto()
    NOT_FINITE = auto()


def check_folder(spec: TargetSpec, folder: Path) -> None:
    """Refuse a folder that is not wholly written, or holds another model. It reads no tensor."""
    files = weight_files(folder, [WEIGHTS_FILE, INDEX_FILE])
    if not files:
        raise _refusal(f"{folder} has no {WEIGHTS_FILE} or whole index", UpdateFault.INCOMPLETE)
    tensor_names = []
    try:
        config_json = read_json(str(folder), "config.json")
        for file in files:
            # Opening compares the file's size with its header.
            with safe_open(file, framework="pt") as tensors:
                tensor_names += tensors.keys()
    except (OSError, SafetensorError, InputError) as error:
        raise _refusal(f"{folder} is not whole: {error}", UpdateFault.INCOMPLETE) from error

    ours = spec.config.to_dict()
    if head := _other_head(ours, config_json, tensor_names):
        raise _refusal(
            f"{folder} has another head ({head}), as a critic or a reward model does",
            UpdateFault.OTHER_HEAD,
        )
    if config_json.get("model_type") != ours["model_type"]:
        differing = ["model_type"]
    else:
        try:
            # The config class fills in defaults, and renames the keys of older versions.
            theirs = type(spec.config).from_dict(config_json).to_dict()
        except Exception as error:  # Each family checks its config in its own way.
            problem = f"the config.json in {folder} is invalid: {error}"
            raise _refusal(problem, UpdateFault.OTHER_CONFIG) from error
        differing = _differing_keys(ours, theirs)
    if differing:
        raise _refusal(
            f"the config.json in {folder} differs from the target's in {', '.join(differing)}",
            UpdateFault.OTHER_CONFIG,
        )


def read_folder(target: Target, folder: Path) -> dict[str, Tensor]:
    """Load a folder's weights onto the host, under the names that they have in memory.

    They go through the target's own loader, which renames, stacks or repacks some tensors.
    """
    spec = copy.copy(target.spec)
    spec.settings = spec.settings.model_copy(
        update={"model": str(folder), "revision": None, "adapter": None}
    )
    try:
        tensors: dict[str, Tensor] = Target(
            spec, [torch.device("cpu")], target.dtype
        ).model.state_dict()
    except InputError as error:
        raise _refusal(error.problem, UpdateFault.OTHER_TENSORS) from error
    except Exception as error:  # Whatever transformers makes of bad files, the run goes on.
        raise _refusal(f"cannot load {folder}: {error}", UpdateFault.OTHER_TENSORS) from error
    return tensors


def check_tensors(target: Target, tensors: Mapping[str, Any]) -> None:
    """Refuse tensors unless they are finite, and replace all parameters of the target."""
    if target.quant_fallback_reason:
        raise _refusal(
            f"transformers' quantizer holds its weights ({target.quant_fallback_reason})",
            UpdateFault.UNSUPPORTED_TARGET,
        )
    own = _base_tensors(target)
    tensors = _by_own_names(target, own, tensors)
    for name, new in tensors.items():
        if name not in own:
            raise _refusal(f"it has no tensor {name}", UpdateFault.OTHER_TENSORS)
        if type(new) not in (Tensor, torch.nn.Parameter) or new.is_meta:
            raise _refusal(f"{name} is not a whole tensor with values", UpdateFault.OTHER_TENSORS)
        old = own[name]
        is_castable = new.dtype in _CASTABLE_DTYPES and old.dtype in _CASTABLE_DTYPES
        if new.shape != old.shape or not (is_castable or new.dtype == old.dtype):
            raise _refusal(
                f"{name} is {list(new.shape)} in {new.dtype}, and should be "
                f"{list(old.shape)} in {old.dtype}",
                UpdateFault.OTHER_TENSORS,
            )
    # The caller may have queued its last writes on any stream.
    for device in {new.device for new in tensors.values() if new.is_cuda}:
        torch.cuda.synchronize(device)

    # Tied parameters are one object under several names, of which one is enough.
    given: dict[int, Tensor] = {}
    for name, new in tensors.items():
        is_parameter = isinstance(own[name], torch.nn.Parameter)
        if is_parameter and not _is_finite(new):
            raise _refusal(f"{name} has values that are not finite", UpdateFault.NOT_FINITE)
        twin = given.setdefault(id(own[name]), new)
        if twin.data_ptr() != new.data_ptr() and not torch.equal(twin.to(new), new):
            raise _refusal(
                f"{name} differs from the tensor that it is tied to", UpdateFault.OTHER_TENSORS
            )
    # A vision tower is often frozen, so it may be left out, but only as a whole.
    for_images = _image_parameters(target)
    known = given.keys() | (for_images if for_images.isdisjoint(given) else ())
    missing = [
        name
        for name, old in own.items()
        if isinstance(old, torch.nn.Parameter) and id(old) not in known
    ]
    if missing:
        raise _refusal(
            f"{len(missing)} tensors are missing, such as {missing[0]}", UpdateFault.INCOMPLETE
        )


def copy_into(target: Target, tensors: Mapping[str, Tensor]) -> None:
    """Overwrite the target's weights with checked `tensors`, and wait until that is done.

    Every address stays, so compiled code and CUDA graphs remain valid.
    """
    own = _base_tensors(target)
    tensors = _by_own_names(target, own, tensors)
    for name, new in tensors.items():
        own[name].copy_(new)
    if target.image_encoder:
        target.image_encoder.forget()
    for device in {*target.devices, *(new.device for new in tensors.values())}:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def _by_own_names(
    target: Target, own: Container[str], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """Give the tensors the target's `own` names, and leave out those of its dropped towers.

    A trainer may hold a multimodal target's language model alone, as `AutoModelForCausalLM` does.
    """
    dropped = {name.replace(".base_layer.", ".") for name in target.dropped_names}
    path = next(path for path, module in target.model.named_modules() if module is target.decoder)
    renamed = {}
    for name, tensor in tensors.items():
        in_decoder = path + name.removeprefix("model")
        if name not in dropped:
            renamed[in_decoder if name not in own and in_decoder in own else name] = tensor
    return renamed


def _image_parameters(target: Target) -> set[int]:
    """Return the ids of the parameters outside the language model and its head."""
    if not target.spec.takes_images:
        return set()
    for_text = chain(target.decoder.parameters(), target.model.get_output_embeddings().parameters())
    return set(map(id, target.model.parameters())) - set(map(id, for_text))


def _base_tensors(target: Target) -> dict[str, Tensor]:
    """Return the target's parameters and buffers, by their names without an adapter."""
    tensors = target.model.state_dict(keep_vars=True)
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in tensors.items()
        if ".lora_" not in name
    }


def _is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN or infinity, without making a mask of its size."""
    if tensor.dtype not in _CASTABLE_DTYPES or not tensor.numel():
        return True
    return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def _other_head(
    ours: dict[str, Any], theirs: dict[str, Any], tensor_names: list[str]
) -> str | None:
    """Return the class or the tensor that shows a checkpoint to be for another task, if any.

    With tied embeddings, such a checkpoint has all of the target's tensors, and would load.
    """
    # Only the ends of the names count, since wrappers add a prefix, as in FSDPQwen3ForCausalLM.
    our_tasks = [name.rpartition("For")[2] for name in ours.get("architectures") or ()]
    their_classes = theirs.get("architectures")
    if our_tasks and isinstance(their_classes, list):
        for name in map(str, their_classes):
            if not name.endswith(("CausalLM", *our_tasks)):
                return name
    return next((name for name in tensor_names if name.split(".")[0] in _SCORING_HEADS), None)


def _differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """List the keys in which two configs describe different models.

    Trainers add keys of their own, so one that only one side has counts only for quantisation.
    """
    differing = []
    for key in sorted((ours.keys() & theirs.keys()) | {"quantization_config"}):
        if key in _FREE_CONFIG_KEYS or key.startswith("_") or key.endswith("_token_id"):
            continue
        our_value = ours.get(key)
        their_value = theirs.get(key)
        if (
            isinstance(our_value, dict)
            and isinstance(their_value, dict)
            and "model_type" in our_value
        ):
            differing += [f"{key}.{inner}" for inner in _differing_keys(our_value, their_value)]
        elif our_value != their_value:
            differing.append(key)
    return differing


def _refusal(problem: str, cause: UpdateFault) -> InputError:
    return InputError(f"the target keeps its weights: {problem}", cause=cause)
