"""The command that serves a drafter with SGLang."""

from asyncdflash.serve.arguments import Command, as_json, shared_target_flags
from asyncdflash.serve.downloads import adapter_folder
from asyncdflash.serve.drafters import LILICORR, has_only_sliding_layers, speculative_method
from asyncdflash.serve.support import ADAPTER_MODEL_NAME, ServingSetup

# With a drafter, SGLang by default runs 48 requests at a time and queues the rest. Each one
# takes memory, so the command asks only for this many, or for serve.concurrency.
_MAX_RUNNING_REQUESTS = 64


def speculative_command(target: str, drafter: str, block_size: int, setup: ServingSetup) -> Command:
    """Build the SGLang command for a target with a drafter of `block_size - 1` draft tokens."""
    config = setup.drafter_config
    method = speculative_method(config)
    # SGLang's size counts the target's own token too, except for DSpark.
    size = block_size - 1 if method.is_dspark else block_size
    max_running_requests = max(setup.concurrency or 0, _MAX_RUNNING_REQUESTS)

    command = baseline_command(target, setup)
    command += ["--speculative-algorithm", method.name.upper()]
    command += ["--speculative-draft-model-path", drafter]
    command += [method.sglang_size_flag, str(size)]
    command += ["--max-running-requests", str(max_running_requests)]
    drafter_dtype = config.get("dtype") or config.get("torch_dtype")
    if drafter_dtype != "bfloat16" and "--dtype" not in command:
        # SGLang would run this drafter in float16, and fail beside a bfloat16 target.
        command += ["--dtype", "bfloat16"]

    environment = []
    if has_only_sliding_layers(config):
        # SGLang's ring buffer keeps no drafter KV for a cached prefix, so the drafter misses it.
        environment.append("SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0")
    if setup.samples_drafts and method is LILICORR:
        # SGLang has no such switch for the other variants.
        environment.append("SGLANG_ENABLE_LILICORR_SAMPLING=1")
    return ["env", *environment, *command] if environment else command


def baseline_command(target: str, setup: ServingSetup) -> Command:
    """Build the SGLang command that serves the target without a drafter."""
    command = ["sglang", "serve", "--model-path", target, "--enable-metrics"]
    command += shared_target_flags(setup)
    if setup.image_args:
        command += ["--mm-process-config", as_json({"image": setup.image_args})]
    if setup.adapter:
        adapter_path = adapter_folder(setup).path
        command += ["--enable-lora", "--lora-paths", f"{ADAPTER_MODEL_NAME}={adapter_path}"]
    return command
