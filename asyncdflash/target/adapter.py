"""A LoRA adapter on a target. It stays apart from the weights, as it does in a server."""

from typing import Any

from asyncdflash.errors import InputError
from asyncdflash.target.hub import find_file, loading


def read_adapter(name: str, revision: str | None = None) -> Any:
    """Its configuration, from a folder or the Hub."""
    with loading("target.adapter", name):
        try:
            import peft  # In here, because it imports bitsandbytes, which fetches a Hub kernel.
        except ImportError as error:
            raise InputError("target.adapter needs the package peft: pip install peft") from error
        folder = find_file(name, "adapter_config.json", revision).parent
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.peft_type != peft.PeftType.LORA:
            raise ValueError(f"it is {peft.PeftType(config.peft_type).value}, and not LoRA")
    return config


def apply_adapter(model: Any, name: str, revision: str | None) -> None:
    """Put it into the model. One whose tensors do not all find their place is refused."""
    config = read_adapter(name, revision)
    import peft

    with loading("target.adapter", name):
        try:
            outcome = peft.PeftModel(model, config, low_cpu_mem_usage=True).load_adapter(
                name,
                "default",
                revision=revision,
                autocast_adapter_dtype=False,
                low_cpu_mem_usage=True,
            )
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(f"it does not fit the target: {cause}") from error
        if strays := sorted([*outcome.missing_keys, *outcome.unexpected_keys]):
            raise ValueError(f"{len(strays)} tensors do not fit the target, such as {strays[0]}")
