"""A target and its drafter as a server must run them, and which runtimes can do that."""

import re
from dataclasses import dataclass, field
from typing import Any

from asyncdflash.serve.adapters import unsupported_adapter_feature
from asyncdflash.serve.drafters import (
    is_dflash2,
    keys_hidden_from_vllm,
    speculative_method,
    unsupported_drafter_feature,
)
from asyncdflash.serve.runtimes import (
    DSPARK_ONLY_IN_SGLANG,
    FAMILY_FAULTS,
    LLAMA_CPP,
    MIN_VERSIONS,
    MIN_VERSIONS_BY_FAMILY,
    RECENT_LLAMA_CPP,
    RECENT_SGLANG,
    RUNTIMES,
    RUNTIMES_BY_FAMILY,
    SGLANG,
    VLLM,
)

# The model name by which a request asks for the target with its LoRA adapter.
ADAPTER_MODEL_NAME = "adapter"
# The file in which llama.cpp's command looks for the target, if serve.gguf is not set.
TARGET_GGUF = "target.gguf"

# vLLM's `num_speculative_tokens_per_batch_size`: rows of (min batch, max batch, draft tokens).
DraftSchedule = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True, kw_only=True)
class ServingSetup:
    """What a server must be told in order to run the target as it ran in training."""

    # The model_type and the dtype that the target's config.json names.
    model_type: str = "llama"
    dtype: str = "bfloat16"
    target_has_only_full_attention: bool = True
    # GPTQ's desc_act, or compressed-tensors' `actorder: group`.
    groups_in_activation_order: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    # The drafter's config.json.
    drafter_config: dict[str, Any] = field(default_factory=dict)
    # The folder or Hub id of the target's LoRA adapter, its revision, highest rank and config.
    adapter: str | None = None
    adapter_revision: str | None = None
    adapter_rank: int = 0
    adapter_config: dict[str, Any] = field(default_factory=dict)
    # The file of a chat template that replaces the target's own.
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    # The setting data.image_args, for which llama.cpp has no flag.
    image_args: dict[str, Any] = field(default_factory=dict)
    tensor_parallel_size: int = 1
    # Whether the drafter samples when the target does, in each runtime that can.
    samples_drafts: bool = False
    # The number of draft tokens by batch size, which only vLLM takes.
    schedule: DraftSchedule = ()
    # The settings serve.concurrency and serve.gguf.
    concurrency: int | None = None
    gguf: str | None = None

    def unsupported_reason(self, runtime: str) -> str | None:
        """Say why the runtime would refuse the models, or run them otherwise than in training.

        Return None if no such reason is known.
        """
        if fault := FAMILY_FAULTS.get(runtime, {}).get(self.family):
            return fault
        is_dspark = speculative_method(self.drafter_config).is_dspark
        if runtime == SGLANG and self.family in DSPARK_ONLY_IN_SGLANG and not is_dspark:
            return f"it taps a {self.family} target only if drafter.variant is dspark"
        if runtime == VLLM and self.groups_in_activation_order:
            return "it no longer loads a target whose quantised groups are in activation order"
        if runtime not in RUNTIMES_BY_FAMILY.get(self.family, RUNTIMES):
            return f"it cannot tap a {self.family} target"
        if feature := unsupported_drafter_feature(self.drafter_config, runtime):
            return f"this drafter has {feature}, which it does not honour"
        if feature := unsupported_adapter_feature(self.adapter_config, runtime):
            return (
                f"the adapter has {feature}, which it does not honour; "
                "merge the adapter into the target's weights"
            )
        return None

    def usable_runtimes(self) -> list[str]:
        """List the runtimes that may serve the models: all against which nothing is known."""
        return [runtime for runtime in RUNTIMES if self.unsupported_reason(runtime) is None]

    def min_version(self, runtime: str) -> str:
        """Return the oldest release of the runtime that has everything these models need."""
        needed = [
            MIN_VERSIONS[runtime],
            speculative_method(self.drafter_config).min_versions.get(runtime),
            MIN_VERSIONS_BY_FAMILY.get(self.family, {}).get(runtime),
        ]
        if runtime == SGLANG and (self.adapter or self.template_args):
            needed.append(RECENT_SGLANG)
        if runtime == LLAMA_CPP and self.samples_drafts_in_llama_cpp:
            needed.append(RECENT_LLAMA_CPP)
        return max((version for version in needed if version), key=_version_numbers)

    def describe_support(self, runtime: str) -> str:
        """Tell the user whether the runtime can serve the drafter, and from which version on."""
        if reason := self.unsupported_reason(runtime):
            return f"no: {reason}"
        if self.family not in RUNTIMES_BY_FAMILY:
            return f"unknown: look in its code for a hook that taps a {self.family} target"
        answer = f"yes, from {self.min_version(runtime)}"
        if config_edit := self._needed_config_edit(runtime):
            return f"{answer}, {config_edit}"
        return answer

    def command_title(self, runtime: str) -> str:
        """Return the runtime's name and version, and what the user must do besides the command.

        The title is the command's key in report.json, and always opens with the runtime's name.
        """
        parts = [f"{runtime} {self.min_version(runtime)} or newer"]
        if self.family not in RUNTIMES_BY_FAMILY:
            parts.append(f"if it can tap a {self.family} target")
        if config_edit := self._needed_config_edit(runtime):
            parts.append(config_edit)
        if runtime == LLAMA_CPP and not self.gguf:
            parts.append(f"with your GGUF of the target as {TARGET_GGUF}")
        if self.adapter and runtime == VLLM:
            parts.append(f"asking for the model {ADAPTER_MODEL_NAME}")
        if self.adapter and runtime == SGLANG:
            parts.append(f"asking for the model base:{ADAPTER_MODEL_NAME}")
        return ", ".join(parts)

    @property
    def family(self) -> str:
        """The target's model_type, without the suffix that a multimodal model's text part has."""
        return self.model_type.removesuffix("_text")

    @property
    def samples_drafts_in_llama_cpp(self) -> bool:
        """Whether llama.cpp would sample the draft tokens, which it can only for DFlash2."""
        return self.samples_drafts and is_dflash2(self.drafter_config)

    def _needed_config_edit(self, runtime: str) -> str | None:
        """Describe an edit that the drafter's config.json needs before the runtime can load it."""
        hidden_keys = ", ".join(keys_hidden_from_vllm(self.drafter_config))
        if runtime == VLLM and hidden_keys:
            return f"once the top level of the drafter's config.json also has {hidden_keys}"
        return None


def _version_numbers(version: str) -> list[int]:
    """Return a sort key for versions such as "0.5.19" or "b12651"."""
    return [int(number) for number in re.findall(r"\d+", version)]
