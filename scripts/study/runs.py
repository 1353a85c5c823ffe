"""The study's data, and its runs: each trains through the product, and its export then decodes."""

import json
import os
import random
import shlex
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import torch

import asyncdflash
from asyncdflash import Coordinator, Settings
from asyncdflash.cli import flags
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.kv_cache import Demand
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.eval.measure import Measurement
from asyncdflash.eval.statistics import reply_totals
from asyncdflash.runtime.devices import describe, release_memory, visible_devices
from asyncdflash.runtime.executor import start_executor
from asyncdflash.storage.files import write_text
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.target.model import Target
from asyncdflash.target.pool import Loaded
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec

Result = dict[str, Any]
KINDS = ("maths", "chat")
# Written by a model other than the target, for this study.
CHAT_PROMPTS = Path(__file__).with_name("chat-prompts.txt")
LONGEST_TRAINED = 1024


class Study:
    """Results are kept in `folder`, one file each. Once it has replies, processes may share it."""

    def __init__(self, recipe: Path, questions: Path, folder: Path) -> None:
        self._recipe, self._folder = recipe, folder
        self.base, self.device = Settings(recipe=recipe), torch.device(visible_devices()[0])
        self.spec, count = TargetSpec(self.base.target), self.base.eval.limit
        self._questions = [json.loads(x)["question"] for x in questions.read_bytes().splitlines()]
        random.Random(0).shuffle(self._questions)
        chat = CHAT_PROMPTS.read_text().splitlines()
        self._held_out = {"maths": self._questions[:count], "chat": chat[:count]}
        self._conditions = [self.base.to_toml(), len(self._questions), describe(self.device)]

    async def write_replies(self) -> None:
        """Unless they are there. A sample that is too long for the study is left out of it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        count = self.base.eval.limit
        files = {"questions": self._questions[count:], "maths": self._questions[:count]}
        for name, prompts in files.items():
            if not (file := self._folder / f"{name}.jsonl").exists():
                write_text(file, "".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
        if (kept := self._folder / "replies.jsonl").exists():
            return
        data, held_out = ({"path": [self._folder / f"{x}.jsonl"]} for x in ("questions", "maths"))
        settings = Settings(
            recipe=self._recipe, output=self._folder / "writing", data=data, eval=held_out
        )
        written = (await asyncdflash.generate(settings)).replies.read_text().split("\n")[:-1]
        short = sorted(x for x in written if _tokens(json.loads(x)) <= LONGEST_TRAINED)
        print(f"{len(short)} of {len(written)} replies are short enough", flush=True)
        random.Random(0).shuffle(short)
        write_text(kept, "\n".join(short) + "\n")

    async def run(
        self,
        changes: str,
        replies: int | None = None,
        context: int = 0,
        checkout: Path | None = None,
    ) -> Result:
        """With these flags of `asyncdflash run`, on so many of the replies, by a `checkout`'s code.

        For each kind of prompt, the result has every reply's tokens gained and passes. With a
        `context`, it has them after so many tokens of other conversations too.
        """
        if found := self._kept(key := [changes, replies, context, checkout and checkout.name]):
            return found
        with tempfile.TemporaryDirectory() as scratch:
            result = await self._train(changes, replies, checkout, Path(scratch, "run"))
            folder = str(Path(scratch, "run/drafter"))
            async with start_executor("eval", self.device) as executor:
                result |= await executor.run(self._decode, folder, 0)
                if context:
                    result["long"] = await executor.run(self._decode, folder, context)
        shown = {x: round(acceptance(result[x]), 3) for x in KINDS}
        print(key, shown, f"{result['steps']} steps in {result['seconds']:.1f} s", flush=True)
        return self.once(key, lambda: result)

    def once(self, key: Any, work: Callable[[], Result]) -> Result:
        if not (found := self._kept(key)):
            write_text(self._file(key), json.dumps(found := {"key": key} | work()))
        return found

    def _file(self, key: Any) -> Path:
        name = short_hash(json.dumps([key, self._conditions]).encode())
        return self._folder / f"result-{name:016x}.json"

    def _kept(self, key: Any) -> Result | None:
        return json.loads(self._file(key).read_text()) if self._file(key).exists() else None

    async def _train(
        self, changes: str, replies: int | None, checkout: Path | None, output: Path
    ) -> Result:
        shared = {
            "recipe": self._recipe,
            "output": output,
            "data.path": self._folder / "replies.jsonl",
            "data.self-prompts": 0,
            "data.replies": "keep",
            "data.limit": replies,
            "eval.path": self._folder / "maths.jsonl",
            "eval.limit": 1,
            "eval.max-new-tokens": 2,
        }
        words = [f"--{name}={value}" for name, value in shared.items() if value is not None]
        words += shlex.split(changes)
        release_memory()
        if checkout:
            command = [sys.executable, "-P", "-m", "asyncdflash", "run", *words]
            path = {"PYTHONPATH": os.pathsep.join([str(checkout), *sys.path])}
            ended = await anyio.run_process(command, env=os.environ | path, check=False)
            if ended.returncode:
                raise SystemExit(f"{checkout}: {ended.stderr.decode()}")
        else:
            given = flags.parse(["run", *words])
            del given["command"]
            async with Coordinator(Settings(**given)) as run:
                async for _ in run:
                    pass
        events = MetricsFile(output).read()
        (plan,), steps = ([x for x in events if x["event"] == k] for k in ("planned", "stepped"))
        return {
            "tokens": plan["rows_per_step"] * plan["row_length"],
            "anchors": plan["rows_per_step"] * plan["anchors"],
            "steps": len(steps),
            "seconds": sum(step["seconds"] for step in steps),
        }

    def _decode(self, folder: str, context: int) -> Result:
        """In fp32, every drafter is measured on the same text. Long contexts need more speed."""
        dtype, mode = (torch.bfloat16, "auto") if context else (torch.float32, "eager")
        target = Target(self.spec, [self.device], dtype)
        weights = {x: y.to(self.device, dtype) for x, y in read_weights(folder).items()}
        drafter = make_drafter(read_config(folder)).adopt(weights)
        prompts, limit = self._prompts(context), self.base.eval.max_new_tokens
        every = [ids for kind in KINDS for ids in prompts[kind]]
        demand = Demand(len(every), max(map(len, every)) + limit)
        engine = SpeculativeEngine(Loaded(target, probe(target)), drafter, Sampling(), demand, mode)
        measurement = Measurement(engine, every, limit)
        list(measurement.draft())
        totals = reply_totals(measurement.drafted).tolist()
        maths = len(prompts["maths"])
        repeated = float(np.mean([repetition(x) for x in measurement.drafted.replies]))
        return {"maths": totals[:maths], "chat": totals[maths:], "repetition": round(repeated, 3)}

    def _prompts(self, context: int) -> dict[str, list[list[int]]]:
        """Each follows its own earlier turns, which are replies to the target's own prompts."""
        questions, tokenizer = set(self._questions), self.spec.tokenizer
        with (self._folder / "replies.jsonl").open() as lines:
            every = (json.loads(line)["messages"] for line in lines)
            others = cycle(x for x in every if x[0]["content"] not in questions)

            def ids(prompt: str) -> list[int]:
                messages, length = [], 0
                while length < context:
                    messages += (turns := next(others))
                    length += sum(len(tokenizer(x["content"])["input_ids"]) for x in turns)
                messages.append({"role": "user", "content": prompt})
                return tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                    "input_ids"
                ]

            return {kind: [ids(x) for x in self._held_out[kind]] for kind in KINDS}


def _tokens(record: Result) -> int:
    return max(len(sample["input_ids"]) for sample in record["samples"])


def acceptance(totals: Any) -> float:
    tokens, passes = np.sum(totals, 0)
    return float(tokens / passes)


def repetition(reply: list[int]) -> float:
    """The share of its runs of four tokens that it has had before."""
    runs = [tuple(reply[start : start + 4]) for start in range(len(reply) - 3)]
    return 1 - len(set(runs)) / len(runs) if runs else 0
