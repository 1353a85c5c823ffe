"""The stage in which the target writes: its own prompts, if it is asked to, and the replies."""

from functools import partial

from asyncdflash.data.store.corpus import Corpus
from asyncdflash.events import Generated
from asyncdflash.regenerate.replies import regenerate, write_self_prompts
from asyncdflash.regenerate.reply_server import ConnectServer
from asyncdflash.regenerate.runner import WorkRunner
from asyncdflash.regenerate.writers import WriterPool
from asyncdflash.remote.generate_server import connect_generate_server
from asyncdflash.run.job import Job


async def write_prompts(job: Job, corpus: Corpus) -> None:
    """Have the target write the prompts of `data.self_prompts`, and load them into the corpus."""
    runner = WorkRunner.from_settings(
        job.settings, job.backend.writers(), _server_of(job), job.data, job.log.emit, job.world
    )
    with job.timer.stage("generate"):
        await write_self_prompts(job.settings, corpus, runner)


async def regenerate_replies(job: Job, corpus: Corpus, writers: WriterPool) -> Generated:
    """Have the target write the replies that the run's folder still lacks."""
    with job.timer.stage("generate"):
        return await regenerate(
            job.settings,
            corpus,
            job.data,
            writers,
            job.log.emit,
            job.world,
            connect_server=_server_of(job),
        )


def _server_of(job: Job) -> ConnectServer | None:
    """Return the function that connects to `generate.server`, if that is set."""
    if not job.settings.generate.server:
        return None
    return partial(connect_generate_server, job.settings, job.data, job.log.emit)
