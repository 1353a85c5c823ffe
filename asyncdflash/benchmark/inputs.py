"""What `bench` takes from its settings: which servers, which drafter, prompts and target."""

from pathlib import Path

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.config.settings import BenchSettings, Settings
from asyncdflash.errors import InputError
from asyncdflash.remote.model_list import ServingCommandTarget, WantedModel
from asyncdflash.serve.support import TARGET_GGUF
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.spec import TargetSpec


def check_servers_given(bench: BenchSettings) -> None:
    """Raise InputError unless the settings name either running servers or a runtime to launch."""
    if bench.launch and (bench.server or bench.baseline):
        raise InputError(
            "it starts its own servers; leave out bench.server and bench.baseline",
            setting="bench.launch",
            cause=BenchCause.LAUNCH_WITH_SERVER,
        )
    if not bench.launch and not bench.server:
        raise InputError(
            "give its base URL, such as http://localhost:8000/v1, or have bench.launch start vllm, "
            "sglang or llama.cpp",
            setting="bench.server",
            cause=BenchCause.NO_SERVER_GIVEN,
        )


def served_drafter(settings: Settings) -> str | None:
    """Return the drafter to measure: the export of the run in `output`, or else `drafter.model`.

    A `drafter.model` that equals the run's saved one does not count. That is the drafter that the
    run began with, and not the one that it made.
    """
    named = settings.drafter.model
    run = RunDir(settings.output)
    if run.settings.is_file() and named in (None, Settings.of_run(run.root).drafter.model):
        return str(run.drafter)
    return named


def prompt_files(eval_path: list[str], drafter: str | None) -> list[str]:
    """Return `eval_path` or, if that is empty, the held-out prompts of the drafter's run.

    That file needs none of the run's data, which may be on another machine.
    """
    if eval_path or not drafter:
        return eval_path
    held_out = RunDir(Path(drafter).resolve().parent).held_out
    return [str(held_out)] if held_out.is_file() else []


def wanted_model(settings: Settings, spec: TargetSpec) -> WantedModel:
    """Return what identifies the target in a server's list of models."""
    own_command = ServingCommandTarget(
        gguf=str(settings.serve.gguf or TARGET_GGUF),
        vocab_size=spec.vocab_size,
        hidden_size=spec.config_value("hidden_size"),
    )
    return WantedModel(
        model=settings.target.model,
        adapter=settings.target.adapter,
        served_name=settings.bench.model,
        own_command=own_command,
    )
