"""A LoRA adapter on a target. The adapter is not merged into the weights, just as in a server."""

from typing import Any

from asyncdflash.errors import InputError
from asyncdflash.target.hub import find_file
from asyncdflash.target.loading import LoadFault, loading

# PyTorch's error lists every tensor of the wrong shape, so only its start is quoted.
_MAX_QUOTED_CHARACTERS = 300


def read_adapter(name: str, revision: str | None = None) -> Any:
    """Return the `LoraConfig` of the adapter `name`, a folder or a Hub id. Refuse all but LoRA."""
    with loading("target.adapter", name):
        try:
            # peft imports bitsandbytes, which fetches a Hub kernel unless `loading` prevents it.
            import peft
        except ImportError as error:
            raise InputError(
                "target.adapter needs the package peft: pip install peft",
                cause=LoadFault.MISSING_PACKAGE,
            ) from error
        folder = find_file(name, "adapter_config.json", revision).parent
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.peft_type != peft.PeftType.LORA:
            raise InputError(
                f"it is {peft.PeftType(config.peft_type).value}, and not LoRA; "
                "merge it into the model, and give that as target.model",
                cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
            )
    return config


def apply_adapter(model: Any, name: str, revision: str | None) -> None:
    """Add the LoRA adapter `name` to the model, in place.

    An adapter with a missing, unexpected or misshapen tensor is refused.
    """
    config = read_adapter(name, revision)
    import peft

    with loading("target.adapter", name):
        try:
            adapted = peft.PeftModel(model, config, low_cpu_mem_usage=True)
            load_result = adapted.load_adapter(
                name,
                adapter_name="default",
                revision=revision,
                autocast_adapter_dtype=False,
                low_cpu_mem_usage=True,
            )
        except RuntimeError as error:
            details = " ".join(str(error).split())[:_MAX_QUOTED_CHARACTERS]
            raise InputError(
                f"it does not fit the target: {details}", cause=LoadFault.ADAPTER_MISMATCH
            ) from error
        unmatched = sorted([*load_result.missing_keys, *load_result.unexpected_keys])
        if unmatched:
            raise InputError(
                f"{len(unmatched)} tensors do not fit the target, such as {unmatched[0]}",
                cause=LoadFault.ADAPTER_MISMATCH,
            )
