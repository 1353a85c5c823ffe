"""Decoding prompts with a drafter: the interface, and real speculative decoding on this machine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from asyncdflash.config.settings import EvalSettings, GraphMode
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.eval.measure import Decoded, Measurement, longest_reply
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.target.pool import TargetPool

# Called with the number of prompts that are done.
OnProgress = Callable[[int], None]


@dataclass(frozen=True, kw_only=True)
class DecodeTask:
    """One drafter, the prompts to decode with it, and how."""

    config: DrafterConfig
    weights: dict[str, Tensor]
    prompts: list[EvalPrompt]
    settings: EvalSettings
    graph_mode: GraphMode
    # The executor to decode on. If None, it is the target's own.
    executor: Executor | None
    # Whether to decode without the drafter too, and to time both ways.
    compare_with_plain: bool

    @property
    def later_turns(self) -> frozenset[int]:
        """Return the indexes of the prompts that are of one conversation with the one before."""
        return frozenset(index for index, prompt in enumerate(self.prompts) if prompt.continues)


class DecodeResult(NamedTuple):
    """The replies with the drafter, and without it. `plain` is empty if it was not decoded."""

    drafted: Decoded
    plain: Decoded


class Decoder(Protocol):
    """A way of finding out how many draft tokens the target accepts."""

    # How it does that, in words for the report.
    method: str

    def check_comparable(self, config: DrafterConfig, name: str, other: DrafterConfig) -> None:
        """Refuse the drafter `name` of eval.compare if it cannot be measured beside ours.

        `other` is its config, and `config` is that of the drafter under evaluation.
        """

    async def decode(self, task: DecodeTask, on_progress: OnProgress) -> DecodeResult: ...


class EngineDecoder:
    """The `Decoder` that runs speculative decoding on the first copy of the target."""

    method = "speculative decoding"

    def __init__(self, targets: TargetPool, data: Executor) -> None:
        self._targets = targets
        self._data = data

    def check_comparable(self, config: DrafterConfig, name: str, other: DrafterConfig) -> None:
        """Accept any drafter: a loaded target can give the hidden states of any layers."""

    async def decode(self, task: DecodeTask, on_progress: OnProgress) -> DecodeResult:
        """Decode the task's prompts on a new engine, and release its GPU memory afterwards."""
        target_executor, loaded = (await self._targets.copies()).members[0]
        prompt_ids = [prompt.ids for prompt in task.prompts]
        max_new_tokens = task.settings.max_new_tokens
        max_reply = longest_reply(max_new_tokens, task.config.block_size)
        conversation_count = len(prompt_ids) - len(task.later_turns)
        demand = Demand(conversation_count, max(map(len, prompt_ids)) + max_reply)
        results: list[DecodeResult] = []

        def run_engine() -> Iterator[int]:
            """Decode, and yield the number of finished prompts after every engine step."""
            target = loaded.target
            weights = {
                name: weight.to(target.device, target.dtype)
                for name, weight in task.weights.items()
            }
            sampling = SamplingParams.from_generation_config(
                target.spec.generation, task.settings.temperature
            )
            drafter = make_drafter(task.config).assign_weights(weights)
            engine = SpeculativeEngine(
                loaded, drafter, sampling, demand, task.graph_mode, task.settings.drafting
            )
            measurement = Measurement(engine, prompt_ids, max_new_tokens, task.later_turns)
            # Progress stays short of complete until plain decoding and the timing have run too.
            almost_all = len(prompt_ids) - 1
            for finished in measurement.decode_with_drafter():
                yield min(finished, almost_all)
            if task.compare_with_plain:
                if not sampling.temperature:  # Sampled replies could not be compared by token.
                    yield from (almost_all for _ in measurement.decode_plainly())
                yield from (almost_all for _ in measurement.time_steps())
            results.append(DecodeResult(measurement.drafted, measurement.plain))
            yield len(prompt_ids)

        if task.executor is None:
            await self._data.run(release_memory)
        try:
            await (task.executor or target_executor).iterate(run_engine(), on_progress)
        finally:
            self._data.submit(release_memory)
        return results[0]
