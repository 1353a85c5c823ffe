"""One vLLM server that gives hidden states, and the command that starts it."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import httpx
from torch import Tensor

from asyncdflash.config.settings import TargetSettings
from asyncdflash.errors import InputError, hide
from asyncdflash.remote.http import root_url
from asyncdflash.remote.states_file import Fault

# The command names the folder after its layer ids, which nothing else that a server says has.
_FOLDER = re.compile(r"asyncdflash-layers((?:-\d+)+)")


class Unreachable(Fault):
    """Nothing listens there."""


class Completion(NamedTuple):
    """`logprobs` are those of the `tokens`, if they were asked for and given."""

    tokens: list[int]
    logprobs: list[float]
    path: Path


class ServerGpus(NamedTuple):
    """The GPUs of this machine's servers, as CUDA_VISIBLE_DEVICES names them.

    Where a drafter is on them too, a server takes only `share` of their memory.
    """

    names: Sequence[str] = ()
    share: float | None = None
    fits: bool = True


@dataclass(eq=False)
class Server:
    """`fault` is what it last failed with, until it is verified again. `open` counts requests.

    `baseline` has its states of the probe's prompt when it was verified. Of the `answers` that it
    has given, the first `confirmed` are known to come from the same weights.
    """

    url: str
    model: str
    client: httpx.AsyncClient = field(repr=False)
    fault: str | None = None
    open: int = 0
    heard_at: float = 0
    baseline: Tensor | None = field(default=None, repr=False)
    answers: int = 0
    confirmed: int = 0
    confirming: anyio.Lock = field(default_factory=anyio.Lock, repr=False)

    def __str__(self) -> str:
        return f"target.server {self.url}"

    async def identify(self) -> dict[str, Any]:
        """Learn the name under which it serves. Returns its card, if it shows one."""
        response = await self._send("GET", "models")
        with suppress(ValueError, LookupError, TypeError, StopIteration):
            cards = {card["id"]: card for card in response.json()["data"]}
            self.model = self.model if self.model in cards else next(iter(cards))
            return dict(cards[self.model])
        return {}

    async def complete(self, request_id: str, ids: list[int], **options: Any) -> Completion:
        body = {"model": self.model, "prompt": ids, "request_id": request_id, **options}
        response = await self._send("POST", "completions", body | {"return_token_ids": True})
        if response.is_error:
            key = self.client.headers.get("Authorization", "").removeprefix("Bearer ")
            said = " ".join(hide(key, response.text).split())
            raise InputError(f"{self} answers {response.status_code}: {said[:300]}")
        try:
            answer = response.json()
            choice, transfer = answer["choices"][0], answer.get("kv_transfer_params") or {}
            tokens = [int(token) for token in choice.get("token_ids") or ()]
            logprobs = [float(x) for x in (choice.get("logprobs") or {}).get("token_logprobs", ())]
            failed = choice.get("finish_reason") in ("abort", "error")
            path = Path(transfer.get("hidden_states_path") or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Fault("its answer is no completion") from None
        if failed:
            raise Fault("it gave up on the request")
        if path.suffix != ".safetensors":
            raise Fault("it names no file of hidden states")
        if not tokens:
            raise Fault("it gives no token ids")
        return Completion(tokens, logprobs, path)

    async def _send(self, method: str, path: str, body: object = None) -> httpx.Response:
        url = f"{root_url(self.url)}/v1/{path}"
        try:
            response = await self.client.request(method, url, json=body)
        except httpx.ConnectError:
            raise Unreachable("nothing answers there") from None
        except httpx.RequestError:
            raise Fault("the connection was lost") from None
        if response.status_code in (401, 403):
            raise InputError(
                f"{self} answers {response.status_code}; set its key in ASYNCDFLASH_TARGET__API_KEY"
            )
        # Where there is no list of models, completions may still be served.
        if response.status_code in (408, 409, 429) or (response.is_server_error and body):
            raise Fault(f"it answers {response.status_code}")
        return response


def layer_ids(taps: Sequence[int], depth: int) -> list[int]:
    """vLLM counts the embedding as 0. The last layer's output shows which model it runs."""
    return [tap + 1 for tap in taps] + [depth]


def declared_ids(folder: Path) -> list[int] | None:
    """Those of the command that named this folder."""
    found = _FOLDER.fullmatch(folder.name)
    return [int(each) for each in found[1].split("-")[1:]] if found else None


def is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")  # As vLLM logs.


def launch_commands(
    target: TargetSettings, scheme: dict[str, Any], ids: list[int], gpus: ServerGpus
) -> list[str]:
    """One for each server. They divide the `gpus` among them. `scheme` is the checkpoint's."""
    each = len(gpus.names) // max(len(target.server), 1)
    return [
        _command(target, scheme, url, ids, gpus._replace(names=gpus.names[index * each :][:each]))
        for index, url in enumerate(target.server)
    ]


def _command(
    target: TargetSettings, scheme: dict[str, Any], url: str, ids: list[int], own: ServerGpus
) -> str:
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
    }
    folder = f"/dev/shm/asyncdflash-layers-{'-'.join(map(str, ids))}"
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    address, gpus = urlsplit(url), own.names
    # The states lie in the KV cache, and vLLM refuses to put them in a quantised one.
    small_cache = scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")
    flags = {
        "--host": is_local(url) and address.hostname,
        "--port": address.port or (is_local(url) and 80),
        "--revision": target.revision,
        "--dtype": target.precision == "fp32" and "float32",
        "--quantization": target.precision == "fp8" and not scheme and "fp8",
        "--kv-cache-dtype": small_cache and "bfloat16",
        "--tensor-parallel-size": len(gpus) > 1 and len(gpus),
        "--gpu-memory-utilization": own.share,
        "--speculative-config": json.dumps(speculation),
        "--kv-transfer-config": json.dumps(transfer),
    }
    words = ["vllm", "serve", target.model, "--no-enable-prefix-caching"]
    words += ["--trust-remote-code"] * target.trust_remote_code
    words += [str(word) for flag in flags.items() if flag[1] for word in flag]
    return f"CUDA_VISIBLE_DEVICES={shlex.quote(','.join(gpus))} " * bool(gpus) + shlex.join(words)
