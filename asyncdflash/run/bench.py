"""`bench`: the speed of real servers, on held-out prompts. It loads no weights itself."""

from dataclasses import replace

from asyncdflash.benchmark.candidates import Launch, concurrency_levels, plan_launches
from asyncdflash.benchmark.experiment import Experiment
from asyncdflash.benchmark.inputs import (
    check_servers_given,
    prompt_files,
    served_drafter,
    wanted_model,
)
from asyncdflash.benchmark.prompts import conversations_to_send
from asyncdflash.benchmark.report import EvalReport, add_to_report, find_report
from asyncdflash.benchmark.result import summarise
from asyncdflash.config.settings import Settings
from asyncdflash.data.split.history import History
from asyncdflash.data.store.earlier_runs import drafter_history
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import RunError
from asyncdflash.events import Benched, Emit, Notice
from asyncdflash.planning.machine import without_gpus
from asyncdflash.remote.http import HttpClient
from asyncdflash.run.folder import locked
from asyncdflash.run.inputs import read_eval_prompts, warn_of_leak
from asyncdflash.run.job import open_job
from asyncdflash.runtime.executor import start_executor


async def bench(settings: Settings, emit: Emit) -> Benched:
    """Measure running or launched servers on held-out prompts, and add the result to the report."""
    check_servers_given(settings.bench)
    job_settings = without_gpus(settings)
    async with start_executor("data") as data:
        drafter = await data.run(served_drafter, settings)
        job_settings.eval.path = await data.run(prompt_files, settings.eval.path, drafter)

    # The job only reads the tokenizer, the prompts and the report, and ends before any request.
    async with open_job(job_settings, emit, trains=False, shared=False) as job:
        history = await job.data.run(drafter_history, drafter, settings) if drafter else History()
        prompts = await read_eval_prompts(job, history)
        if history.count_trained(prompts):
            warn_of_leak(job.log, history, prompts)
        conversations = await job.data.run(
            conversations_to_send, settings, prompts, job.vocabulary.images
        )
        report = await job.data.run(find_report, settings.output, drafter, settings.eval, prompts)
        figures = None
        if report:
            figures = report.served_figures(drafter_was_named=drafter == settings.drafter.model)
        # The servers need the job's resolved revision, but target.split as the user set it.
        target = job.settings.target.model_copy(update={"split": settings.target.split})
        settings = settings.model_copy(update={"target": target})
        launches: list[Launch] = []
        if settings.bench.launch:
            launches = await job.data.run(plan_launches, settings, drafter, figures)
        wanted = wanted_model(settings, job.spec)
        sampling = SamplingParams.from_generation_config(
            job.spec.generation, settings.eval.temperature
        )

    async with HttpClient(settings.bench.api_key) as client:
        experiment = Experiment(
            settings=settings.bench,
            client=client,
            target=wanted,
            conversations=conversations,
            max_tokens=settings.eval.max_new_tokens,
            sampling=sampling,
            levels=concurrency_levels(settings),
            emit=emit,
        )
        if launches:
            measurements = await experiment.launch_and_measure(launches)
        else:
            measurements = await experiment.measure_running_servers()

    result = summarise(
        measurements,
        launches=launches,
        launch_failures=experiment.failures,
        report=report,
        figures=figures,
        prompt_count=len(prompts),
        serve_concurrency=settings.serve.concurrency,
    )
    for message in result.notices:
        emit(Notice(message=message))
    return await _save_to_report(result, report, emit) if report else result


async def _save_to_report(result: Benched, report: EvalReport, emit: Emit) -> Benched:
    """Add `result` to the report's files, and return it with the path of the page.

    A folder that is read-only or in use gives only a notice, so that the measurement is not lost.
    """
    try:
        async with start_executor("data") as data, locked(report.folder.root, data):
            await data.run(add_to_report, report, result)
    except (OSError, ValueError, RunError) as error:
        message = f"these figures are not in the report in {report.folder.root}: {error}"
        emit(Notice(message=message))
        return replace(result, notices=(*result.notices, message))
    return replace(result, report=report.folder.report_html)
