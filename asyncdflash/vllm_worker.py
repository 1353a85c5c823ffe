"""The extension of vLLM's workers by which `asyncdflash push` replaces a drafter's weights.

It runs inside vLLM, given `--worker-extension-cls asyncdflash.vllm_worker.PushExtension`, and is
called through `POST /collective_rpc`. It reads only JSON and safetensors, and unpickles nothing.
It imports nothing of asyncdflash, so a copy of this file serves where that is not installed.

A push has two calls. `stage` reads and checks the files on a thread, while decoding goes on.
`swap` copies them in between two engine steps, so no request sees half a drafter.
"""

import json
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor

# Raised with each change to the calls or their answers.
PROTOCOL = 2
_START_TICKET = "start"
# A drafter's file may have these, though they are never trained. vLLM may share the first two
# with the target, so loading them would overwrite the target's own.
_FROZEN_NAMES = ("embed_tokens", "lm_head", "d2t", "t2d")
# vLLM's stacked parameters, and the checkpoint's tensors that each is made of.
_STACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_UNQUANTISED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Two tensors are compared at about this many places.
_SAMPLE_SIZE = 4096


class _Weights(NamedTuple):
    """A whole drafter in host memory. Of its frozen tensors, only samples are kept."""

    folder: str
    tensors: dict[str, Tensor]
    frozen_samples: dict[str, Tensor]


class PushExtension:
    """The methods that vLLM adds to its worker. Their names must differ from the worker's own.

    They report a failure under "error", since an exception reaches the client as a bare 500.
    """

    def init_worker_extension(self) -> None:
        """Read the drafter that vLLM is about to load, as its folder may change later."""
        worker: Any = self
        speculative_config = worker.vllm_config.speculative_config
        has_drafter = speculative_config and speculative_config.method in ("dflash", "dspark")
        self._asyncdflash_slots = _Slots(worker) if has_drafter else None

    def asyncdflash_call(self, action: str, **arguments: str) -> dict[str, Any]:
        """Do `action`, which is "stage", "swap" or "status", and return the worker's status."""
        worker: Any = self
        slots = self._asyncdflash_slots
        # With pipeline parallelism, only the last stage has the drafter.
        if slots is None or worker.get_draft_model() is None:
            return {"protocol": PROTOCOL}
        answer: dict[str, Any] = {"protocol": PROTOCOL}
        try:
            if action == "stage":
                slots.stage(**arguments)
            elif action == "swap":
                answer["pause_seconds"] = slots.swap(**arguments)
        except Exception as error:
            answer["error"] = f"{type(error).__name__}: {error}"
        return answer | slots.status()

    def asyncdflash_load(self, tensors: dict[str, Tensor]) -> None:
        """Load the drafter's tensors in place, as vLLM's own update of a drafter does.

        vLLM shards and stacks them, and refills what it derives from them, such as the fused K/V
        weights. All keep their addresses, which CUDA graphs have captured.
        """
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.quantization.online import lm_head
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        worker: Any = self
        model = worker.get_draft_model()
        speculative_config = worker.vllm_config.speculative_config
        if speculative_config.prefill_context_kv_only:
            raise ValueError("prefill_context_kv_only has freed the drafter's weights")
        with set_current_vllm_config(worker.vllm_config), torch.no_grad():
            lm_head.share_source_lm_heads(model)
            try:
                start_reload(model)
                model.load_weights(tensors.items())
                finish_reload(model, speculative_config.draft_model_config, worker.device)
            finally:
                lm_head.restore_quantized_lm_heads(model, refresh=False)


class _Slots:
    """The drafter that one worker serves, and a spare: the next one, or else the one before.

    A client names each by a ticket of its own choice.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        draft_config = worker.vllm_config.speculative_config.draft_model_config
        folder = Path(draft_config.model)
        if not folder.is_dir():
            patterns = ["*.json", "*.safetensors"]
            snapshot = snapshot_download(
                draft_config.model, revision=draft_config.revision, allow_patterns=patterns
            )
            folder = Path(snapshot)
        self._config = json.loads((folder / "config.json").read_bytes())
        # By this a client notices that the server has restarted.
        self._instance = uuid.uuid4().hex
        self._reader = ThreadPoolExecutor(1, "asyncdflash")
        self._served = _read(str(folder.absolute()))
        self._served_ticket = _START_TICKET
        self._started_with = self._served.folder
        self._frozen_samples = self._served.frozen_samples
        self._spare: Future[_Weights] | None = None
        self._spare_ticket: str | None = None

    def status(self) -> dict[str, Any]:
        """Describe the served drafter, and how far the spare is."""
        is_read = self._spare is not None and self._spare.done()
        error = self._spare.exception() if self._spare and is_read else None
        return {
            "instance": self._instance,
            "config": self._config,
            "started_with": self._started_with,
            "folder": self._served.folder,
            "ticket": self._served_ticket,
            "spare_ticket": self._spare_ticket,
            "spare_is_read": is_read,
            "spare_error": f"{type(error).__name__}: {error}" if error else None,
        }

    def stage(self, ticket: str, folder: str) -> None:
        """Begin to read the drafter in `folder` as the spare, and return at once."""
        self._spare_ticket = ticket
        self._spare = self._reader.submit(self._read_and_check, folder)

    def swap(self, ticket: str) -> float:
        """Serve the spare, keep the served drafter as the spare, and return the seconds taken.

        If that fails, the served drafter is loaded again. Repeating a call changes nothing.
        """
        if ticket == self._served_ticket:
            return 0
        if self._spare is None or ticket != self._spare_ticket:
            raise ValueError("another push has come in between")
        began = time.perf_counter()
        new = self._spare.result()
        try:
            self._load(new)
        except Exception:
            self._load(self._served)
            raise
        self._spare = Future()
        self._spare.set_result(self._served)
        self._spare_ticket = self._served_ticket
        self._served = new
        self._served_ticket = ticket
        return time.perf_counter() - began

    def _read_and_check(self, folder: str) -> _Weights:
        """Read a drafter, and refuse one that cannot take the served one's place."""
        new = _read(folder)
        served = self._served.tensors
        for name in sorted(new.tensors.keys() | served.keys()):
            found = list(new.tensors[name].shape) if name in new.tensors else "absent"
            expected = list(served[name].shape) if name in served else "absent"
            if found != expected:
                raise ValueError(f"its tensor {name} is {found}, and the server's is {expected}")
            if not new.tensors[name].isfinite().all():
                raise ValueError(f"its tensor {name} has values that are not finite")
        for name in new.frozen_samples.keys() & self._frozen_samples.keys():
            if not torch.equal(new.frozen_samples[name], self._frozen_samples[name]):
                raise ValueError(f"its tensor {name} differs, and only a restart replaces that")
        return new

    def _load(self, weights: _Weights) -> None:
        """Load a drafter into the model, and check that the model then holds it."""
        if self._worker.device.type != "cpu":
            torch.accelerator.synchronize()  # With async scheduling, a step may still be running.
        self._worker.asyncdflash_load(weights.tensors)
        _check_loaded(self._worker.get_draft_model(), weights.tensors)


def _read(folder: str) -> _Weights:
    """Read a drafter's safetensors into memory of their own, which no later write can touch."""
    files = sorted(Path(folder).glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"the server finds no model.safetensors in {folder}")
    weights = _Weights(folder, tensors={}, frozen_samples={})
    for file in files:
        for name, tensor in load_file(file).items():
            if any(frozen in name for frozen in _FROZEN_NAMES):
                weights.frozen_samples[name] = _sample(tensor).double()
            else:
                weights.tensors[name] = tensor.clone()
    return weights


def _check_loaded(model: torch.nn.Module, tensors: dict[str, Tensor]) -> None:
    """Raise unless the model's parameters equal `tensors`, in the checkpoint's names.

    Sharded, repacked and quantised parameters cannot be compared. The norms never are such.
    """
    num_compared = 0
    for full_name, parameter in model.named_parameters():
        name = full_name.removeprefix("model.")
        part_names = [name]
        for stacked, unstacked in _STACKED.items():
            if stacked in name:
                part_names = [name.replace(stacked, part) for part in unstacked]
        parts = [tensors[part] for part in part_names if part in tensors]
        if not parts or parameter.dtype not in _UNQUANTISED_DTYPES or not parameter.dim():
            continue
        rows = [len(part) for part in parts]
        if parameter.shape != (sum(rows), *parts[0].shape[1:]):
            continue
        for loaded, part in zip(parameter.data.split(rows), parts, strict=True):
            if not torch.equal(_sample(loaded), _sample(part).to(loaded.dtype)):
                raise RuntimeError(f"after loading, {name} does not have the new values")
            num_compared += 1
    if not num_compared:
        raise RuntimeError("none of the model's parameters has a name of the checkpoint")


def _sample(tensor: Tensor) -> Tensor:
    """Return a copy on the host of evenly spaced elements."""
    stride = (tensor.numel() // _SAMPLE_SIZE) | 1  # An odd stride does not stay in a few columns.
    return tensor.flatten()[::stride].to("cpu", copy=True)
