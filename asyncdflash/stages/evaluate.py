"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Iterator
from pathlib import Path

from asyncdflash.errors import InputError
from asyncdflash.events import Evaluated, Progress
from asyncdflash.model.design import check_fit
from asyncdflash.model.drafter import Drafter
from asyncdflash.model.measure import Decoded, measure
from asyncdflash.model.sampling import Sampling
from asyncdflash.runtime.devices import describe
from asyncdflash.stages.job import Job
from asyncdflash.training.export import read_config, read_weights


async def evaluate_drafter(job: Job, name: str, prompts: list[list[int]]) -> Evaluated:
    """Measure the drafter in a folder or on the Hub, on the first target executor."""
    settings = job.settings.eval
    config = await job.data.run(read_config, name)
    check_fit(config, job.spec, job.settings.drafter)
    weights = await job.data.run(read_weights, name, config)
    executor, (target, _) = (await job.targets()).members[0]
    plain, drafted = Decoded(), Decoded()

    def work() -> Iterator[int]:
        placed = {key: weight.to(target.device, target.dtype) for key, weight in weights.items()}
        drafter = Drafter(config).adopt(placed)
        sampling = Sampling.of(job.spec.generation, settings.temperature)
        yield from measure(
            target, drafter, prompts, settings.max_new_tokens, sampling, (plain, drafted)
        )

    def show(done: int) -> None:
        if done not in shown:
            shown.add(done)
            job.emit(Progress(stage="evaluate", done=done, total=len(prompts), unit="prompts"))

    shown: set[int] = set()
    with job.stage("evaluate"):
        await executor.drive(work(), show)
    gains = drafted.gains
    if not (gains and plain.gains):
        raise InputError(
            "eval.path: every reply ended with its first token, so nothing was drafted"
        )
    same = sum(a == b for a, b in zip(plain.replies, drafted.replies, strict=True))
    return Evaluated(
        target=job.settings.target.model,
        drafter=Path(name),
        block_size=config.block_size,
        prompts=len(prompts),
        acceptance_length=sum(gains) / len(gains),
        acceptance_by_position=tuple(
            sum(gain > slot for gain in gains) / len(gains) for slot in range(1, config.block_size)
        ),
        local_speedup=drafted.rate / plain.rate,
        identical=None if settings.temperature else same / len(prompts),
        device=describe(target.device),
    )
