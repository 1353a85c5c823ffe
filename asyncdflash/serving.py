"""The commands that serve an exported drafter."""

import json
import shlex
from pathlib import Path

# Some older versions load a drafter without complaint, and then draft badly.
LEAST_VERSIONS = {"vLLM": "0.29", "SGLang": "0.5.19 (1.0.1 for Gemma 4)", "llama.cpp": "b10809"}


def serving_commands(target: str, drafter: str, block_size: int) -> dict[str, str]:
    """Shell commands by runtime, one a line, for a target's Hub id or folder and its drafter."""
    proposals = block_size - 1
    config = {"method": "dflash", "model": drafter, "num_speculative_tokens": proposals}
    speculation = shlex.quote(json.dumps(config, ensure_ascii=False))
    model, draft = shlex.quote(target), shlex.quote(drafter)
    # llama.cpp's converter reads only folders.
    folder, download = model, ""
    if not Path(target).is_dir():
        folder, download = "target", f"hf download {model} --local-dir target\n"
    convert = "python convert_hf_to_gguf.py"
    return {
        "vLLM": f"vllm serve {model} --speculative-config {speculation}",
        "SGLang": (
            f"python -m sglang.launch_server --model-path {model} --speculative-algorithm DFLASH"
            f" --speculative-draft-model-path {draft} --speculative-num-draft-tokens {block_size}"
        ),
        "llama.cpp": (
            f"{download}{convert} {folder} --outtype bf16 --outfile target.gguf\n"
            f"{convert} {draft} --target-model-dir {folder} --outtype bf16 --outfile drafter.gguf\n"
            "llama-server -m target.gguf -md drafter.gguf --spec-type draft-dflash"
            f" --spec-draft-n-max {proposals} -fa on --jinja"
        ),
    }
