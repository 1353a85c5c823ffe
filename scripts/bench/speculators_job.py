"""speculators' whole pipeline on one GPU, by its own commands, as an expert would run it.

Its steps are those of its tutorial: `regenerate-responses` on a vLLM server, `prepare-data`,
`generate-offline-data` on a second server that extracts hidden states, and `train`.

    Choice          What it gets                           Why
    Servers         Both start at once                     The second one's start-up is hidden
    Replies         1,024 at a time, 4 API processes,      Its default of 64 leaves the GPU idle
                    nearly all the memory as KV cache
    Hidden states   On a RAM disk, as many as fit, and     Its docs advise storing them when GPUs
                    the rest from the server in training   are few. 5M tokens take 114 GiB at 1.7B.
    Extraction      While the trainer starts and compiles  The GPU would be idle then
    Drafter         DFlash2, 5 layers, the full vocabulary Its issue 979 on best practices, and its
    Loss            Cross-entropy with D-PACE              ablation of DFlash2's losses
    Optimizer       Muon                                   Its default
    Taps            The DFlash paper's five                Its default is three
    Mask token      The unused one that ours takes         It would fall back on the end token
    Validation      1% of the samples                      Its default of 10% is not trained on
    Logging         Every 50 steps                         By default it synchronises every step
    Training        All the time that is left              See speculators_train.py

The server for hidden states has the flags of its script launch_vllm.py, which is not in its
package, less those for rendering conversations. Every compile cache starts empty, as ours does.
"""

import json
import resource
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peers import papers_taps
from vllm_servers import Server, process_group, started

from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.target.spec import TargetSpec

GIB = 2**30
BF16_BYTES = 2
TEMPERATURE = 0.7
MAX_REPLY_TOKENS = 512
CONCURRENT_REPLIES = 1024
CONCURRENT_EXTRACTIONS = 64
EXTRACTION_KV_CACHE_GIB = 6
# The data loader's batches pass through /dev/shm too.
SPARE_RAM_DISK_GIB = 10
RECIPE = (
    "--speculator-type dflash2 --num-layers 5 --loss-fn ce --per-position-loss-weight dpace "
    "--optimizer muon --lr 1e-3 --total-seq-len 8192 --max-anchors 1024 "
    "--train-data-ratio 0.99 --log-freq 50 --prefetch-factor 2"
)


@dataclass(frozen=True)
class Setup:
    """What a job of speculators is given.

    Attributes:
        python: The interpreter of the environment in which speculators is installed.
        kv_cache_gib: The KV cache of the server that writes the replies.
        ram_disk: A folder for the hidden states, which may fill it.
    """

    python: str
    target: str
    spec: TargetSpec
    block_size: int
    kv_cache_gib: float
    ram_disk: Path


@dataclass
class Job:
    """One pass through the pipeline. `folder` gets its data, logs and checkpoints.

    Attributes:
        stage_ends: The Unix time at which each stage ended, in their order.
        figures: The amounts of data.
    """

    setup: Setup
    folder: Path
    stage_ends: dict[str, float] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def with_data(self, prompts: Path, wait_for_states: bool) -> Iterator[None]:
        """Write replies to the prompts, and provide their hidden states to `train` in the block."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        # Each reply in flight takes a socket.
        _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
        with ExitStack() as stack:
            self._states = Path(stack.enter_context(TemporaryDirectory(dir=self.setup.ram_disk)))
            self._caches = Path(stack.enter_context(TemporaryDirectory()))
            self._extractor = stack.enter_context(self._extraction_server())
            with self._reply_server() as server:
                server.wait()
                self.stage_ends["start vLLM"] = time.time()
                self._regenerate(server, prompts)
                self.stage_ends["regenerate"] = time.time()
            self._prepare()
            self._extractor.wait()
            self.stage_ends["prepare"] = time.time()
            with self._running("extract", self._extraction_command(), wait_for_states):
                yield

    def train(self, name: str, flags: Sequence[str]) -> dict[str, Any]:
        """Train with these flags of speculators_train.py after `RECIPE`, and return its result."""
        setup = self.setup
        result = self.folder / f"{name}.json"
        mask_token_id = design_drafter(setup.spec, DrafterSettings()).mask_token_id
        command = [Path(__file__).with_name("speculators_train.py"), "--result", result]
        command += ["--verifier-name-or-path", setup.target, "--data-path", self.folder / "data"]
        command += ["--save-path", self.folder / name, "--log-dir", self.folder]
        command += ["--hidden-states-path", self._states, "--on-missing", "generate"]
        command += ["--vllm-endpoint", f"{self._extractor.url}/v1"]
        command += ["--target-layer-ids", *self._layer_ids[:-1], "--mask-token-id", mask_token_id]
        command += ["--block-size", setup.block_size, *RECIPE.split(), *flags]
        self._run(name, command)
        return json.loads(result.read_text())

    @property
    def _layer_ids(self) -> list[int]:
        """vLLM's ids of the tapped layers and of the last one. It counts the embedding as 0."""
        depth = self.setup.spec.num_layers
        return [*(tap + 1 for tap in papers_taps(depth)), depth]

    def _reply_server(self) -> AbstractContextManager[Server]:
        flags = ["--max-num-seqs", CONCURRENT_REPLIES, "--api-server-count", 4]
        # A step has a token of each reply, and a few new prompts.
        flags += ["--max-cudagraph-capture-size", CONCURRENT_REPLIES * 3 // 2]
        return self._vllm("vllm-replies", flags, self.setup.kv_cache_gib)

    def _extraction_server(self) -> AbstractContextManager[Server]:
        speculative_config = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {
                "hf_config": {"eagle_aux_hidden_state_layer_ids": self._layer_ids}
            },
        }
        kv_transfer_config = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(self._states / "new")},
        }
        flags = ["--speculative-config", json.dumps(speculative_config)]
        flags += ["--kv-transfer-config", json.dumps(kv_transfer_config)]
        flags += ["--max-num-seqs", 2 * CONCURRENT_EXTRACTIONS]
        kv_cache_gib = min(EXTRACTION_KV_CACHE_GIB, self.setup.kv_cache_gib)
        return self._vllm("vllm-states", flags, kv_cache_gib)

    def _vllm(
        self, name: str, flags: list[Any], kv_cache_gib: float
    ) -> AbstractContextManager[Server]:
        variables = empty_caches(self._caches / name)
        command = [*variables, "vllm", "serve", self.setup.target, "--disable-uvicorn-access-log"]
        command += map(str, flags)
        return started(command, int(kv_cache_gib * GIB), self.folder / f"{name}.log")

    def _regenerate(self, server: Server, prompts: Path) -> None:
        command = ["-m", "speculators", "regenerate-responses", "--dataset", prompts]
        command += ["--endpoint", f"{server.url}/v1/chat/completions"]
        command += ["--concurrency", CONCURRENT_REPLIES, "--max-tokens", MAX_REPLY_TOKENS]
        command += ["--sampling-params", json.dumps({"temperature": TEMPERATURE})]
        self._run("regenerate", [*command, "--outfile", self.folder / "replies.jsonl"])

    def _prepare(self) -> None:
        command = ["-m", "speculators", "prepare-data", "--model", self.setup.target]
        command += ["--data", self.folder / "replies.jsonl", "--output", self.folder / "data"]
        self._run("prepare", command)

    def _extraction_command(self) -> list[Any]:
        """Return the command that stores as many samples' hidden states as the RAM disk holds."""
        lines = (self.folder / "replies.jsonl").read_bytes().splitlines()
        loss_masks = [json.loads(line)["loss_mask"] for line in lines]
        hidden_size = self.setup.spec.config_value("hidden_size")
        token_bytes = len(self._layer_ids) * hidden_size * BF16_BYTES
        sample_bytes = token_bytes * sum(map(len, loss_masks)) / len(loss_masks)
        room = shutil.disk_usage(self._states).free - SPARE_RAM_DISK_GIB * GIB
        stored_samples = max(1, min(len(loss_masks), int(room / sample_bytes)))
        self.figures |= {
            "replies": len(loss_masks),
            "reply_tokens": sum(map(sum, loss_masks)),
            "stored_samples": stored_samples,
        }
        command = ["-m", "speculators", "generate-offline-data", "--max-samples", stored_samples]
        command += ["--endpoint", f"{self._extractor.url}/v1", "--output", self._states]
        command += ["--preprocessed-data", self.folder / "data"]
        return [*command, "--concurrency", CONCURRENT_EXTRACTIONS]

    def _run(self, name: str, arguments: Sequence[Any]) -> None:
        with self._running(name, arguments, wait=True):
            pass

    @contextmanager
    def _running(self, name: str, arguments: Sequence[Any], wait: bool) -> Iterator[None]:
        """Run speculators' Python until the block ends or, with `wait`, before the block begins."""
        command = [self.setup.python, "-P", *map(str, arguments)]
        print(shlex.join(command), flush=True)
        log = self.folder / f"{name}.log"
        with (
            log.open("wb") as output,
            process_group(
                [*empty_caches(self._caches), *command], stdout=output, stderr=subprocess.STDOUT
            ) as process,
        ):
            if not (wait and process.wait()):
                yield
            if process.poll():
                raise RuntimeError(f"{name} has failed:\n{log.read_text()[-4000:]}")


def empty_caches(folder: Path) -> list[str]:
    """Return the start of a command that keeps all of its caches under `folder`."""
    names = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE")
    return ["env", *(f"{name}={folder / name}" for name in names)]


def run_job(
    setup: Setup, prompts: Path, folder: Path, seconds: float, flags: Sequence[str]
) -> dict[str, Any]:
    """Run a whole job of `seconds`, and return its figures. Saving the drafter is not counted."""
    job = Job(setup, folder)
    start = time.time()
    with job.with_data(prompts, wait_for_states=False):
        result = job.train("train", [*flags, "--save", "--until", str(start + seconds)])
    ends = job.stage_ends | {"load, compile": result.pop("began"), "train": result.pop("ended")}
    starts = [start, *ends.values()]
    return {
        "seconds": round(ends["train"] - start, 1),
        "stages": {
            stage: round(end - began, 1)
            for (stage, end), began in zip(ends.items(), starts, strict=False)
        },
        **job.figures,
        **result,
        "flags": shlex.join([*RECIPE.split(), *flags]),
        "drafter": str(folder / "train" / "0"),
    }
