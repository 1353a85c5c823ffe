"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Callable, Iterator
from pathlib import Path

from asyncdflash.data.dialogue import Prompt
from asyncdflash.errors import InputError
from asyncdflash.events import Evaluated, Progress
from asyncdflash.model import figures
from asyncdflash.model.design import check_fit
from asyncdflash.model.drafter import Drafter
from asyncdflash.model.measure import Decoded, measure
from asyncdflash.model.sampling import Sampling
from asyncdflash.runtime.devices import describe
from asyncdflash.stages.job import Job
from asyncdflash.training.export import read_config, read_weights


async def evaluation_stage(job: Job, name: str, prompts: list[Prompt]) -> tuple[Evaluated, Decoded]:
    """As `evaluate_drafter`, for a run that does nothing else meanwhile."""
    shown: set[int] = set()

    def show(done: int) -> None:
        if done not in shown:
            shown.add(done)
            job.emit(Progress(stage="evaluate", done=done, total=len(prompts), unit="prompts"))

    with job.stage("evaluate"):
        evaluated, drafted = await evaluate_drafter(job, name, prompts, show)
    if not evaluated.local_speedup:
        raise InputError(
            "eval.path: every reply ended with its first token, so nothing was drafted"
        )
    return evaluated, drafted


async def evaluate_drafter(
    job: Job, name: str, prompts: list[Prompt], show: Callable[[int], None] = lambda done: None
) -> tuple[Evaluated, Decoded]:
    """Measure the drafter in a folder or on the Hub, beside plain decoding; and what it wrote."""
    plain, drafted = Decoded(), Decoded()
    size = await _decode(job, name, prompts, drafted, plain, show)
    return await job.data.run(_sum_up, job, name, size, prompts, drafted, plain), drafted


def _sum_up(
    job: Job, name: str, size: int, prompts: list[Prompt], drafted: Decoded, plain: Decoded
) -> Evaluated:
    same = sum(a == b for a, b in zip(plain.replies, drafted.replies, strict=True))
    return Evaluated(
        target=job.settings.target.model,
        drafter=Path(name),
        block_size=size,
        prompts=len(prompts),
        acceptance_length=drafted.acceptance_length,
        acceptance_by_position=tuple(drafted.reached(slot) for slot in range(1, size)),
        acceptance=figures.overall(drafted),
        acceptance_by_context=figures.by_context(drafted, [len(each.ids) for each in prompts]),
        acceptance_by_source=figures.by_source(drafted, [each.source for each in prompts]),
        best_block_size=figures.best_block_size(drafted),
        local_speedup=plain.rate and drafted.rate / plain.rate,
        identical=None if job.settings.eval.temperature else same / len(prompts),
        device=describe(job.placement.targets[0][0]),
    )


async def acceptance_of(job: Job, name: str, prompts: list[Prompt]) -> float:
    """The acceptance length alone, which needs no plain decoding."""
    await _decode(job, name, prompts, drafted := Decoded(), None, lambda done: None)
    return drafted.acceptance_length


async def _decode(
    job: Job,
    name: str,
    prompts: list[Prompt],
    drafted: Decoded,
    plain: Decoded | None,
    show: Callable[[int], None],
) -> int:
    """On the first target executor, between its other jobs. Returns the block size."""
    settings = job.settings.eval
    config = await job.data.run(read_config, name)
    check_fit(config, job.spec, job.settings.drafter)
    weights = await job.data.run(read_weights, name)
    executor, (target, _) = (await job.targets()).members[0]

    def work() -> Iterator[int]:
        placed = {key: weight.to(target.device, target.dtype) for key, weight in weights.items()}
        drafter = Drafter(config).adopt(placed)
        sampling = Sampling.of(job.spec.generation, settings.temperature)
        ids = [prompt.ids for prompt in prompts]
        yield from measure(target, drafter, ids, settings.max_new_tokens, sampling, drafted, plain)

    await executor.drive(work(), show)
    return config.block_size
