"""The check: all that can be found wrong without the target's weights."""

from pathlib import Path

from asyncdflash.data.corpus import Corpus, prepare
from asyncdflash.events import Checked, Progress
from asyncdflash.model.config import DrafterConfig
from asyncdflash.model.design import check_fit, design_drafter, grown
from asyncdflash.runtime.devices import capacity
from asyncdflash.stages.job import Job
from asyncdflash.training.export import read_config
from asyncdflash.training.memory import check_memory, plan_memory
from asyncdflash.training.plan import check_replicas


def drafter_config(job: Job) -> DrafterConfig:
    """The shape of `drafter.model`, or else of a new drafter."""
    settings = job.settings.drafter
    if settings.model is None:
        return design_drafter(job.spec, settings)
    config = read_config(settings.model)
    check_fit(config, job.spec, settings)
    return grown(config, settings.variant)


async def read_corpus(job: Job, folder: Path, frozen: bool = False) -> Corpus:
    """Read all data into `folder`. If `frozen`, what is there already is the data."""
    arguments = (job.settings, job.spec.tokenizer, job.vocabulary, folder)
    with job.stage("check"):
        if job.world.leads:
            await job.data.drive(
                prepare(*arguments, frozen=frozen),
                lambda count: job.emit(Progress(stage="check", done=count, unit="records")),
            )
        await job.world.meet("checked")
        return await job.data.run(Corpus, *arguments)


def describe(job: Job, corpus: Corpus, config: DrafterConfig) -> Checked:
    return Checked(census=corpus.census, example=corpus.example(), memory=_memory(job, config))


def check_room(job: Job, config: DrafterConfig) -> None:
    """Refuse a job that its devices cannot hold, or cannot share."""
    check_memory(_memory(job, config), job.placement, job.world.size, capacity)
    tokens, length = job.settings.train.batch_tokens, job.settings.data.max_length
    if tokens and length:  # Otherwise a step's rows follow from the replies.
        drafters = len(job.settings.drafter.devices or [None]) * job.world.size
        check_replicas(tokens // length, length, drafters)


def _memory(job: Job, config: DrafterConfig) -> dict[str, float]:
    return plan_memory(job.settings, job.spec, config, job.target_dtype, job.drafter_dtype)
