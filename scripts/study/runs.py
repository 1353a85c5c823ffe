"""The study's data and its runs. Each run trains through the product, and its export decodes."""

import json
import random
import shlex
import tempfile
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

import asyncdflash
from asyncdflash import Coordinator, Planned, Settings, Stepped
from asyncdflash.cli import flags
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.eval.measure import Measurement
from asyncdflash.eval.statistics import conversation_totals
from asyncdflash.runtime.devices import device_name, release_memory, visible_devices
from asyncdflash.runtime.executor import start_executor
from asyncdflash.storage.files import write_text
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec

Result = dict[str, Any]
PROMPT_KINDS = ("maths", "chat")
# Written by a model other than the target, for this study.
CHAT_PROMPTS = Path(__file__).with_name("chat-prompts.txt")
MAX_TRAINED_TOKENS = 1024
REPETITION_NGRAM = 4


class Study:
    """Training runs on shared replies, with each result cached as a file in `folder`.

    Once the replies are written, several processes may share the folder.
    """

    def __init__(self, recipe: Path, questions_file: Path, folder: Path) -> None:
        """`questions_file` is GSM8K's train.jsonl, and `recipe` has what all runs share."""
        self._recipe = recipe
        self._folder = folder
        self._replies_file = folder / "replies.jsonl"
        self._held_out_file = folder / "maths.jsonl"
        self.settings = Settings(recipe=recipe)
        self.device = torch.device(visible_devices()[0])
        self.spec = TargetSpec(self.settings.target)

        lines = questions_file.read_bytes().splitlines()
        self._questions = [json.loads(line)["question"] for line in lines]
        random.Random(0).shuffle(self._questions)
        num_held_out = self.settings.eval.limit
        self._held_out = {
            "maths": self._questions[:num_held_out],
            "chat": CHAT_PROMPTS.read_text().splitlines()[:num_held_out],
        }
        # A cached result is reused only under the same conditions.
        self._conditions = [self.settings.to_toml(), len(self._questions), device_name(self.device)]

    async def write_replies(self) -> None:
        """Have the target write the replies that all runs train on, unless they exist already.

        Samples that are too long for the study are left out, and the rest are shuffled.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        training_file = self._folder / "questions.jsonl"
        _write_prompts_once(training_file, self._questions[self.settings.eval.limit :])
        _write_prompts_once(self._held_out_file, self._held_out["maths"])
        if self._replies_file.exists():
            return
        settings = Settings(
            recipe=self._recipe,
            output=self._folder / "writing",
            data={"path": [training_file]},
            eval={"path": [self._held_out_file]},
        )
        generated = await asyncdflash.generate(settings)
        lines = generated.replies.read_text().split("\n")[:-1]
        kept = sorted(line for line in lines if _longest_sample(line) <= MAX_TRAINED_TOKENS)
        print(f"{len(kept)} of {len(lines)} replies are short enough", flush=True)
        random.Random(0).shuffle(kept)
        write_text(self._replies_file, "\n".join(kept) + "\n")

    def count_tokens(self) -> int:
        """Return the tokens of an epoch over all the replies, with their prompts."""
        with self._replies_file.open() as lines:
            return sum(_longest_sample(line) for line in lines)

    async def run(self, run_flags: str, replies: int | None = None, context: int = 0) -> Result:
        """Train with these flags of `asyncdflash run` on `replies` replies (or all), and decode.

        For each kind of prompt, the result has every reply's (tokens gained, verifications). With
        a `context`, its "long" entry has the same after that many tokens of other conversations.
        """
        key = [run_flags, replies, context]
        if cached := self._read_cached(key):
            return cached
        with tempfile.TemporaryDirectory() as scratch:
            run_dir = RunDir(Path(scratch, "run"))
            result = await self._train(run_flags, replies, run_dir.root)
            async with start_executor("eval", self.device) as executor:
                result |= await executor.run(self._decode, str(run_dir.drafter), 0)
                if context:
                    result["long"] = await executor.run(self._decode, str(run_dir.drafter), context)
        lengths = {kind: round(acceptance_length(result[kind]), 3) for kind in PROMPT_KINDS}
        print(key, lengths, f"{result['steps']} steps in {result['seconds']:.1f} s", flush=True)
        return self.cached(key, lambda: result)

    def cached(self, key: Any, compute: Callable[[], Result]) -> Result:
        """Return the result that is cached under `key`, after computing and saving it if needed."""
        result = self._read_cached(key)
        if not result:
            result = {"key": key} | compute()
            write_text(self._cache_file(key), json.dumps(result))
        return result

    def _cache_file(self, key: Any) -> Path:
        digest = short_hash(json.dumps([key, self._conditions]).encode())
        return self._folder / f"result-{digest:016x}.json"

    def _read_cached(self, key: Any) -> Result | None:
        file = self._cache_file(key)
        return json.loads(file.read_text()) if file.exists() else None

    async def _train(self, run_flags: str, replies: int | None, output: Path) -> Result:
        """Train a drafter into `output`. Return the plan's figures, and the steps' seconds."""
        common_flags = {
            "recipe": self._recipe,
            "output": output,
            "data.path": self._replies_file,
            "data.self-prompts": 0,
            "data.replies": "keep",
            "data.limit": replies,
            # The study decodes for itself, so the run's own evaluation is as short as can be.
            "eval.path": self._held_out_file,
            "eval.limit": 1,
            "eval.max-new-tokens": 2,
        }
        words = [f"--{name}={value}" for name, value in common_flags.items() if value is not None]
        settings = Settings(**flags.parse_settings([*words, *shlex.split(run_flags)]))
        release_memory()
        async with Coordinator(settings) as run:
            events = [event async for event in run]
        (plan,) = (event for event in events if isinstance(event, Planned))
        steps = [event for event in events if isinstance(event, Stepped)]
        return {
            "tokens": plan.rows_per_step * plan.row_length,
            "anchors": plan.rows_per_step * plan.anchors,
            "lr": plan.lr,
            "steps": len(steps),
            "seconds": sum(step.seconds for step in steps),
        }

    def _decode(self, drafter_folder: str, context: int) -> Result:
        """Decode the held-out prompts greedily, each after `context` tokens of earlier turns.

        Returns each reply's (tokens gained, verifications) by kind of prompt, and how much the
        replies repeat themselves.
        """
        # In fp32 every drafter is measured on the same text. Long contexts need bf16's speed.
        dtype = torch.bfloat16 if context else torch.float32
        graph_mode = "auto" if context else "eager"
        target = Target(self.spec, [self.device], dtype)
        weights = {
            name: weight.to(self.device, dtype)
            for name, weight in read_weights(drafter_folder).items()
        }
        drafter = make_drafter(read_config(drafter_folder)).assign_weights(weights)

        prompts_by_kind = self._tokenised_prompts(context)
        prompts = [ids for kind in PROMPT_KINDS for ids in prompts_by_kind[kind]]
        max_new_tokens = self.settings.eval.max_new_tokens
        demand = Demand(len(prompts), max(len(ids) for ids in prompts) + max_new_tokens)
        loaded = LoadedTarget(target, probe(target))
        engine = SpeculativeEngine(loaded, drafter, SamplingParams(), demand, graph_mode)
        measurement = Measurement(engine, prompts, max_new_tokens)
        list(measurement.decode_with_drafter())

        totals = conversation_totals(measurement.drafted).tolist()
        num_maths = len(prompts_by_kind["maths"])
        repeated = np.mean([repetition(reply) for reply in measurement.drafted.replies])
        return {
            "maths": totals[:num_maths],
            "chat": totals[num_maths:],
            "repetition": round(float(repeated), 3),
        }

    def _tokenised_prompts(self, context: int) -> dict[str, list[list[int]]]:
        """Return the held-out prompts' token ids by kind, each after `context` tokens of history.

        The history is made of conversations on prompts that the target wrote itself.
        """
        questions = set(self._questions)
        with self._replies_file.open() as lines:
            conversations = (json.loads(line)["messages"] for line in lines)
            fillers = cycle(
                turns for turns in conversations if turns[0]["content"] not in questions
            )
            return {
                kind: [self._tokenise(prompt, fillers, context) for prompt in self._held_out[kind]]
                for kind in PROMPT_KINDS
            }

    def _tokenise(self, prompt: str, fillers: Iterator[list[Any]], context: int) -> list[int]:
        """Apply the chat template to `prompt`, after at least `context` tokens from `fillers`."""
        tokenizer = self.spec.tokenizer
        messages = []
        history_tokens = 0
        while history_tokens < context:
            turns = next(fillers)
            messages += turns
            history_tokens += sum(len(tokenizer(turn["content"])["input_ids"]) for turn in turns)
        messages.append({"role": "user", "content": prompt})
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def _write_prompts_once(file: Path, prompts: list[str]) -> None:
    """Write the prompts as JSON Lines, unless the file exists."""
    if not file.exists():
        write_text(file, "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def _longest_sample(reply_line: str) -> int:
    """Return the number of tokens in the longest sample of a line of replies.jsonl."""
    return max(len(sample["input_ids"]) for sample in json.loads(reply_line)["samples"])


def acceptance_length(totals: Any) -> float:
    """Return the tokens per verification, from each reply's (tokens gained, verifications)."""
    tokens, verifications = np.sum(totals, axis=0)
    return float(tokens / verifications)


def repetition(reply: list[int]) -> float:
    """Return the fraction of a reply's n-grams of tokens that repeat an earlier one."""
    starts = range(len(reply) - REPETITION_NGRAM + 1)
    ngrams = [tuple(reply[start : start + REPETITION_NGRAM]) for start in starts]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0
