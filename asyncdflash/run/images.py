"""Deciding whether a job's target is loaded with its vision tower."""

import copy
from dataclasses import replace

from asyncdflash.errors import InputError
from asyncdflash.run.job import Job
from asyncdflash.run.rehearsal import rehearse_images


async def use_images_if_any(job: Job) -> None:
    """If the data that has been read has images, have the target loaded with its tower.

    A target whose images cannot be used is refused here, without its weights.
    """
    images = job.vocabulary.images
    if images is not None and images.is_used and job.spec.images is None:
        await job.data.run(job.spec.use_images, images)
        await job.log.with_notices(lambda warn: rehearse_images(job.spec, warn))


async def allow_live_images(job: Job) -> Job:
    """Return the job of a live run, whose target has its tower if images can come.

    Many streams have none, so a target whose images cannot be used only gives a notice.
    """
    images = job.vocabulary.images
    if images is None or job.settings.target.server or not job.settings.data.images:
        return job
    try:
        spec = copy.copy(job.spec)
        await job.data.run(spec.use_images, images)
        await job.log.with_notices(lambda warn: rehearse_images(spec, warn))
    except InputError as error:
        job.log.notice(f"samples with images are skipped: {error}")
        return replace(job, vocabulary=replace(job.vocabulary, images=None))
    await job.data.run(job.spec.use_images, images)
    return job
