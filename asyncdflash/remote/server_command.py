"""The vLLM command that starts a `target.server`, with hidden states written to a RAM disk."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from asyncdflash.config.settings import TargetSettings

# The command names the hidden states' folder after its layer ids, which vLLM does not report.
_FOLDER_PREFIX = "asyncdflash-layers-"
_FOLDER_NAME = re.compile(rf"{_FOLDER_PREFIX}(?P<ids>\d+(?:-\d+)*)")
# vLLM logs its address as 0.0.0.0, and users copy that.
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_DEFAULT_HTTP_PORT = 80


class ServerGpus(NamedTuple):
    """The GPUs that the servers on this machine are to have."""

    # The GPUs, as CUDA_VISIBLE_DEVICES names them.
    names: Sequence[str] = ()
    # The fraction of a GPU's memory that a server takes, if a drafter is on that GPU too.
    memory_share: float | None = None
    # Whether the target's weights are expected to fit.
    fits: bool = True


def vllm_layer_ids(taps: Sequence[int], depth: int) -> list[int]:
    """Return vLLM's ids for the tapped layers and for the last of the target's `depth` layers.

    vLLM counts the embedding as 0. The last layer's output shows which model a server runs.
    """
    return [tap + 1 for tap in taps] + [depth]


def layer_ids_in_folder_name(folder: Path) -> list[int] | None:
    """Return the layer ids that our command put in the name of a server's folder, or None."""
    match = _FOLDER_NAME.fullmatch(folder.name)
    if match is None:
        return None
    return [int(layer_id) for layer_id in match["ids"].split("-")]


def is_local(url: str) -> bool:
    """Return whether the URL names this machine in one of the usual ways, without a DNS lookup."""
    return urlsplit(url).hostname in _LOCAL_HOSTS


def launch_commands(
    target: TargetSettings, scheme: dict[str, Any], ids: list[int], gpus: ServerGpus
) -> list[str]:
    """Return a shell command for each URL of `target.server`, with an equal part of the `gpus`.

    `scheme` is the checkpoint's quantisation config, and `ids` are the layer ids to extract.
    """
    gpus_per_server = len(gpus.names) // max(len(target.server), 1)
    commands = []
    for index, url in enumerate(target.server):
        gpu_names = gpus.names[index * gpus_per_server : (index + 1) * gpus_per_server]
        words = ["vllm", "serve", target.model, "--no-enable-prefix-caching"]
        if target.trust_remote_code:
            words.append("--trust-remote-code")
        words += _address_flags(url)
        words += _weight_flags(target, scheme)
        if len(gpu_names) > 1:
            words += ["--tensor-parallel-size", str(len(gpu_names))]
        if gpus.memory_share:
            words += ["--gpu-memory-utilization", str(gpus.memory_share)]
        words += _extraction_flags(ids)
        command = shlex.join(words)
        if gpu_names:
            command = f"CUDA_VISIBLE_DEVICES={shlex.quote(','.join(gpu_names))} {command}"
        commands.append(command)
    return commands


def _address_flags(url: str) -> list[str]:
    """Return the flags that make vLLM listen at `url`. Another machine gets only the port."""
    address = urlsplit(url)
    if is_local(url):
        return ["--host", str(address.hostname), "--port", str(address.port or _DEFAULT_HTTP_PORT)]
    return ["--port", str(address.port)] if address.port else []


def _weight_flags(target: TargetSettings, scheme: dict[str, Any]) -> list[str]:
    """Return vLLM's flags for the target's revision and precision.

    `scheme` is the checkpoint's quantisation config, and is empty if it is not quantised.
    """
    flags = []
    if target.revision:
        flags += ["--revision", target.revision]
    if target.precision == "fp32":
        flags += ["--dtype", "float32"]
    if target.precision == "fp8" and not scheme:
        flags += ["--quantization", "fp8"]
    # The hidden states pass through the KV cache, and vLLM refuses to put them in a quantised one.
    if scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme"):
        flags += ["--kv-cache-dtype", "bfloat16"]
    return flags


def _extraction_flags(ids: list[int]) -> list[str]:
    """Return the flags that make vLLM write these layers' hidden states to a file per request."""
    speculative_config = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
    }
    folder_name = _FOLDER_PREFIX + "-".join(str(layer_id) for layer_id in ids)
    kv_transfer_config = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": f"/dev/shm/{folder_name}"},
    }
    return [
        "--speculative-config",
        json.dumps(speculative_config),
        "--kv-transfer-config",
        json.dumps(kv_transfer_config),
    ]
