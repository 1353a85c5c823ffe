"""Start real servers on the CPU with the commands that `eval` prints, and `bench` them.

    python scripts/verify/served.py --path VENV/bin:LLAMA_CPP/build/bin --llama-cpp LLAMA_CPP \
        --recipe runs/MODEL/settings.toml --drafter.model runs/MODEL/drafter

The other flags are those of `asyncdflash eval` and `bench`. The commands run in an empty folder,
with `--path` before the PATH. They gain only an address on loopback, and what a CPU needs. The
baseline is the same command without its drafter. llama.cpp serves `--serve.gguf`, or else a
conversion of the target. The last line is JSON.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio
from rich.console import Console
from servers import VLLM_ENVIRONMENT, serving, vllm_on_cpu, without_flags

import asyncdflash
from asyncdflash.cli import flags
from asyncdflash.cli.bench_summary import render_benchmark
from asyncdflash.serve.llama_cpp import target_conversion_commands
from asyncdflash.serve.support import ServingSetup

RUNTIMES = ["vLLM", "llama.cpp"]
# Without these flags and their values, a printed command serves the target alone.
DRAFTER_FLAGS = (
    "--speculative-config",
    "-md",
    "--spec-type",
    "--spec-draft-n-max",
    "--spec-draft-sampling",
)


def target_conversion_lines(settings: asyncdflash.Settings) -> list[str]:
    """Return the shell lines that write the target's GGUF, which the printed command assumes."""
    if settings.serve.gguf:
        return []
    lines = target_conversion_commands(
        settings.target.model, ServingSetup(revision=settings.target.revision)
    )
    return [shlex.join(line) for line in lines]


def prepare_server(runtime: str, command: str, popen_options: dict[str, Any]) -> list[str]:
    """Run all lines of a printed command but the last, which starts the server.

    Returns that last line's words, adapted to a CPU and to loopback, with the port yet to be added.
    """
    *preparations, server_line = command.splitlines()
    for line in preparations:
        subprocess.run(line, shell=True, check=True, **popen_options)
    if runtime == "vLLM":
        words = ["python", *vllm_on_cpu(shlex.split(server_line))]
    else:
        words = [*shlex.split(server_line), "--threads", "1"]
    return [*words, "--host", "127.0.0.1", "--port"]


def bench_server(
    words: list[str], with_baseline: bool, given: dict[str, Any], popen_options: dict[str, Any]
) -> asyncdflash.Benched:
    """Start a server, and perhaps one without its drafter, and `bench` with these settings."""
    with ExitStack() as stack:
        urls = {"bench.server": stack.enter_context(serving(words, **popen_options))}
        if with_baseline:
            baseline_words = without_flags(words, *DRAFTER_FLAGS)
            urls["bench.baseline"] = stack.enter_context(serving(baseline_words, **popen_options))
        return anyio.run(asyncdflash.bench, asyncdflash.Settings(**given, **urls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--path", required=True, help="where vllm, llama-server and python are")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's sources")
    parser.add_argument("--only", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--outtype", default="q8_0", help="with f32, it writes eval's own replies")
    args, setting_flags = parser.parse_known_args()
    llama_cpp = args.llama_cpp.resolve()
    environment = VLLM_ENVIRONMENT | os.environ
    environment["PATH"] = f"{args.path}:{os.environ['PATH']}"
    environment["PYTHONPATH"] = str(llama_cpp / "gguf-py")

    with tempfile.TemporaryDirectory() as folder:
        given = flags.parse_settings(setting_flags) | {"output": Path(folder, "eval")}
        settings = asyncdflash.Settings(**given)
        evaluated = anyio.run(asyncdflash.evaluate, settings)
        figures = {"prompts": evaluated.prompts, "eval": evaluated.acceptance_length}
        # The printed commands expect llama.cpp's converters in the working directory.
        for converter in llama_cpp.glob("convert_*.py"):
            Path(folder, converter.name).symlink_to(converter)
        popen_options = {"cwd": folder, "env": environment, "stdout": sys.stderr}

        for title, command in evaluated.serving.items():
            runtime = title.split()[0]
            if runtime not in args.only:
                continue
            if runtime == "llama.cpp":
                command = "\n".join([*target_conversion_lines(settings), command])
                command = command.replace("--outtype q8_0", f"--outtype {args.outtype}")
            print(command, flush=True)
            words = prepare_server(runtime, command, popen_options)
            result = bench_server(words, not args.no_baseline, given, popen_options)
            Console().print(render_benchmark(result))
            figures[runtime] = {"server": result.acceptance_length, "ours": result.evaluated_length}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
