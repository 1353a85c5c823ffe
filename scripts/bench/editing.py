"""Train drafters on conversations that edit files, and measure them here and in vLLM.

    python scripts/bench/editing.py SmolLM2-1.7B-Instruct RUN/drafter runs/editing
    python scripts/bench/editing.py ... --stages train decode --variants default alone

The conversations have five turns and up to 8,192 tokens, and are logged again at every turn. Their
replies are written by editing_task.py; `copied` says how close the target's own come to those.
Every variant goes on from the given drafter, with the same seed, steps and anchors:

  default  the default window, with each conversation read once
  alone    the same, but each record has a row of its own, and is read alone
  shorter  the published drafters' window, of 2,048 tokens
  full     that shorter window, but the last layer attends to everything

Stages:

  train    trains the variant
  decode   decodes held-out conversations as `asyncdflash eval` does, but a few at a time
  serve    replays them to vLLM, which must be on the PATH; its times need an otherwise idle GPU

Finished stages are kept in the folder, which processes may share. The last line is JSON, of all
that is finished. An interval is the 95% one from resampling conversations, and leaves out the seed.
"""

import argparse
import json
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import torch
import uvloop
from agent_logs import write_records
from editing_figures import Figures, Pieces, variant_figures
from editing_server import CLIENTS, replay, warm_up
from editing_task import CONTEXT, TURNS, EditingTask, Turn
from vllm_servers import started

import asyncdflash
from asyncdflash import Coordinator, Notice, Planned, Settings, Stepped
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import MAX_DEFAULT_WINDOW
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.eval.measure import Measurement
from asyncdflash.planning.serving import read_serving_setup
from asyncdflash.planning.sizes import drafter_size, target_size
from asyncdflash.runtime.devices import device_name, release_memory, visible_devices
from asyncdflash.runtime.executor import start_executor
from asyncdflash.serve.vllm import speculative_command
from asyncdflash.storage.files import remove, write_text
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.lr_schedule import peak_learning_rate

VARIANTS = ("default", "alone", "shorter", "full")
STAGES = ("train", "decode", "serve")
SHORTER_WINDOW = 2048
MAX_NEW_TOKENS = 384
# A held-out conversation is this much shorter than the context, so that its last reply may run on.
SPARE_TOKENS = 224
STEP_ANCHORS = 480
# The windows differ by far more than `default` and `alone`, and take this share of the held-out.
WINDOW_SHARE = 1 / 3
# The KV cache has this much more than the clients' conversations need.
KV_CACHE_SLACK = 1.1
LEARNING_CURVE_POINTS = 5


class Study:
    """The variants' stages, whose results are files in `folder`."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._folder: Path = args.folder.resolve()
        self._start = str(args.drafter)
        self._steps: int = args.steps
        self._seed: int = args.seed
        self._settings = Settings(target={"model": args.target})
        self._spec = TargetSpec(self._settings.target)
        self.device = torch.device(visible_devices()[0])
        self._folder.mkdir(parents=True, exist_ok=True)

        wanted = [args.target, args.steps, args.seed, args.held_out]
        data = self.kept("data", lambda: self._write_data(args.held_out) | {"for": wanted})
        if data["for"] != wanted:
            raise SystemExit(f"{self._folder} is for {data['for']}; choose another folder")
        self.held_out = [[Turn(*turn) for turn in turns] for turns in data["held_out"]]
        self.few = max(1, round(WINDOW_SHARE * len(self.held_out)))

    def kept(self, name: str, compute: Callable[[], Figures] | None = None) -> Figures:
        """Return a stage's result. If there is none yet, `compute` and keep it, or return {}."""
        file = self._folder / f"{name}.json"
        if compute and not file.exists():
            write_text(file, json.dumps(compute()))
        return json.loads(file.read_text()) if file.exists() else {}

    def train(self, variant: str) -> Figures:
        """Train a variant, and leave its drafter in the folder."""
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            scratch = Path(name)
            config = _with_attention(read_config(self._start), variant)
            export_drafter(scratch / "start", config, read_weights(self._start), self._dtype, "")
            settings = self._training_settings(variant, config, scratch)
            planned, steps = anyio.run(_train, settings)
            exported = anyio.run(asyncdflash.export, settings)
            remove(self._drafter(variant))
            exported.drafter.rename(self._drafter(variant))
        return {
            "anchors": round(planned.rows_per_step * planned.group_rows * planned.anchors),
            "tokens": sum(step.tokens for step in steps),
            "seconds": round(sum(step.seconds for step in steps), 1),
            "learning_curve": [
                round(float(part.mean()), 2)
                for part in np.array_split(
                    [step.acceptance for step in steps], min(len(steps), LEARNING_CURVE_POINTS)
                )
            ],
        }

    def decode(self, variant: str) -> Figures:
        """Decode the held-out conversations greedily, and return each reply's verifications."""

        async def decode_on_executor() -> Figures:
            async with start_executor("eval", self.device) as executor:
                return {"pieces": await executor.run(self._decode, variant)}

        return anyio.run(decode_on_executor)

    def serve(self, variant: str) -> Figures:
        """Serve a variant by the printed command with whole blocks, and replay the held-out."""
        drafter = str(self._drafter(variant))
        config = read_config(drafter)
        setup = read_serving_setup(self._settings, config.to_json())
        target = self._settings.target.model
        command = speculative_command(target, drafter, config.num_verified_tokens, setup)
        # Graphs for larger batches would only take time and memory.
        command[command.index("--max-num-seqs") + 1] = str(CLIENTS)
        print(shlex.join(command), flush=True)
        target_bytes = target_size(self._spec, self._dtype).kv_bytes
        drafter_bytes = drafter_size(make_drafter(config), self._dtype).kv_bytes
        kv_bytes = int(KV_CACHE_SLACK * CLIENTS * CONTEXT * (target_bytes + drafter_bytes))
        with started(command, kv_bytes, self._folder / f"vllm-{variant}.log") as server:
            server.wait()
            uvloop.run(warm_up(server.url, self.held_out))
            result = uvloop.run(replay(server.url, self.held_out[: self.few], MAX_NEW_TOKENS))
            if others := self.conversations(variant)[self.few :]:
                result["others"] = uvloop.run(replay(server.url, others, MAX_NEW_TOKENS))
            result["kv_cache_share"] = server.kv_cache_tokens() * target_bytes / kv_bytes
        return result

    def figures(self) -> Figures:
        """Return each variant's figures, as far as its stages are finished."""
        results = {
            variant: {stage: self.kept(f"{stage}-{variant}") for stage in STAGES}
            for variant in VARIANTS
        }
        return {
            variant: variant_figures(results[variant], results["default"], self.held_out)
            for variant in VARIANTS
        }

    def conversations(self, variant: str) -> list[list[Turn]]:
        """Return the held-out conversations on which a variant is measured."""
        return self.held_out if variant in ("default", "alone") else self.held_out[: self.few]

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def _drafter(self, variant: str) -> Path:
        return self._folder / f"drafter-{variant}"

    def _write_data(self, held_out: int) -> Figures:
        """Write the logs, with a conversation for each step, and return the held-out ones."""
        task = EditingTask(self._spec.tokenizer)
        turns = [turn for seed in range(self._steps) for turn in task.conversation(seed, CONTEXT)]
        # A record that begins with a number of its own is joined with no other.
        numbered = [
            turn._replace(prompt=task.with_request_number(turn.prompt, number))
            for number, turn in enumerate(turns)
        ]
        write_text(self._folder / "log.jsonl", "".join(_log_lines(turns)))
        # Every row gets equally many anchors. If short records shared rows, the first turns would
        # get half of their share, and the last turns nearly twice theirs.
        padded_lines = _log_lines(numbered, padded_length=CONTEXT)
        write_text(self._folder / "log-alone.jsonl", "".join(padded_lines))
        length = CONTEXT - SPARE_TOKENS
        return {"held_out": [task.conversation(seed, length, True) for seed in range(held_out)]}

    def _training_settings(self, variant: str, config: DrafterConfig, scratch: Path) -> Settings:
        rows = TURNS if variant == "alone" else 1
        data = {"path": [self._folder / "log.jsonl"], "replies": "keep"}
        if variant == "alone":
            # With this limit, a row has 8,192 tokens and every record lies in one whole.
            data |= {"path": [self._folder / "log-alone.jsonl"], "max_length": CONTEXT}
        return Settings(
            output=scratch / "run",
            target={"model": self._settings.target.model, "devices": [str(self.device)]},
            drafter={"model": str(scratch / "start"), "devices": [str(self.device)]},
            data=data,
            train={
                "steps": self._steps,
                "seed": self._seed,
                "batch_tokens": rows * CONTEXT,
                "anchors": STEP_ANCHORS // rows,
                # That of a new drafter: this one has a new task to learn, and nothing to keep.
                "lr": peak_learning_rate(self._settings, config.hidden_size, self._steps),
            },
            eval={
                "path": [write_records(scratch / "unused.jsonl", [{"prompt": "Say hello."}])],
                "max_new_tokens": 2,
            },
        )

    def _decode(self, variant: str) -> Pieces:
        folder = str(self._drafter(variant))
        target = Target(self._spec, [self.device], self._dtype)
        weights = {
            name: weight.to(self.device, self._dtype)
            for name, weight in read_weights(folder).items()
        }
        drafter = make_drafter(read_config(folder)).assign_weights(weights)
        loaded = LoadedTarget(target, probe(target))
        demand = Demand(CLIENTS, CONTEXT)
        engine = SpeculativeEngine(loaded, drafter, SamplingParams(), demand, "auto")
        prompts = [turn.prompt for turns in self.conversations(variant) for turn in turns]
        later_turns = frozenset(index for index in range(len(prompts)) if index % TURNS)
        measurement = Measurement(engine, prompts, MAX_NEW_TOKENS, later_turns)
        list(measurement.decode_with_drafter())
        return measurement.drafted.pieces


def _with_attention(config: DrafterConfig, variant: str) -> DrafterConfig:
    return replace(
        config,
        sliding_window=SHORTER_WINDOW if variant in ("shorter", "full") else MAX_DEFAULT_WINDOW,
        full_layers=(config.layers - 1,) if variant == "full" else (),
    )


def _log_lines(turns: list[Turn], padded_length: int = 0) -> Iterator[str]:
    """Yield a record for each turn: all of its tokens, of which its own reply is trained.

    Untrained tokens after the reply bring a record up to `padded_length`. No anchor sees them.
    """
    for prompt, reply, _ in turns:
        padding = [0] * (padded_length - len(prompt) - len(reply))
        mask = [0] * len(prompt) + [1] * len(reply) + padding
        yield json.dumps({"input_ids": prompt + reply + padding, "loss_mask": mask}) + "\n"


async def _train(settings: Settings) -> tuple[Planned, list[Stepped]]:
    """Run up to the last checkpoint, and return the plan and the steps."""
    steps = []
    async with Coordinator(settings) as run:
        async for event in run:
            if isinstance(event, Notice):
                print(event.message, flush=True)
            elif isinstance(event, Planned):
                print(event, flush=True)
                planned = event
                _check_plan(planned, is_alone=settings.data.max_length is not None)
            elif isinstance(event, Stepped):
                assert event.applied, "the gradient is not finite"
                steps.append(event)
                if event.step == planned.steps:
                    run.stop()
    return planned, steps


def _check_plan(planned: Planned, is_alone: bool) -> None:
    """Refuse a run that would not be the comparison that it is meant to be."""
    if is_alone:
        assert planned.samples == planned.steps * planned.rows_per_step
    else:  # Two conversations that happen to begin alike are one sample.
        assert 0.95 * planned.steps <= planned.samples <= planned.steps
    assert not (is_alone and planned.context_length), "records share a KV cache"
    # Such a sample takes two rows in its step.
    anchors = planned.rows_per_step * planned.group_rows * planned.anchors
    assert STEP_ANCHORS <= anchors <= 1.03 * STEP_ANCHORS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("drafter", type=Path, help="the drafter that all variants start from")
    parser.add_argument("folder", type=Path, help="where the data and the results are kept")
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0, help="of training; the data is the same")
    parser.add_argument("--held-out", type=int, default=48, help="conversations to measure on")
    args = parser.parse_args()
    study = Study(args)
    for stage in args.stages:
        for variant in args.variants:
            if (stage, variant) != ("serve", "alone"):  # It costs a server what `default` does.
                study.kept(f"{stage}-{variant}", partial(getattr(study, stage), variant))
                release_memory()
                print(stage, variant, json.dumps(study.figures()[variant]), flush=True)
    print(json.dumps(study.figures() | {"device": device_name(study.device)}), flush=True)


if __name__ == "__main__":
    main()
