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

import anyio
from rich.console import Console
from servers import VLLM, serving, vllm_on_cpu, without

import asyncdflash
from asyncdflash.cli import flags
from asyncdflash.cli.bench_summary import render_benchmark
from asyncdflash.serve.llama_cpp import target_conversion
from asyncdflash.serve.support import Served

RUNTIMES = ["vLLM", "llama.cpp"]
DRAFTING = (
    "--speculative-config",
    "-md",
    "--spec-type",
    "--spec-draft-n-max",
    "--spec-draft-sampling",
)


def convert_target(settings: asyncdflash.Settings) -> list[str]:
    """The shell lines that write the target's GGUF, which the printed command leaves to users."""
    if settings.serve.gguf:
        return []
    lines = target_conversion(settings.target.model, Served(revision=settings.target.revision))
    return [shlex.join(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--path", required=True, help="where vllm, llama-server and python are")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its sources")
    parser.add_argument("--only", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--outtype", default="q8_0", help="with f32, it writes eval's own replies")
    given, rest = parser.parse_known_args()
    values = flags.parse(["bench", *rest])
    del values["command"]
    variables = VLLM | os.environ | {"PATH": f"{given.path}:{os.environ['PATH']}"}
    variables["PYTHONPATH"] = str(given.llama_cpp.resolve() / "gguf-py")
    with tempfile.TemporaryDirectory() as folder:
        values["output"] = Path(folder, "eval")
        settings = asyncdflash.Settings(**values)
        evaluated = anyio.run(asyncdflash.evaluate, settings)
        found = {"prompts": evaluated.prompts, "eval": evaluated.acceptance_length}
        for converter in given.llama_cpp.resolve().glob("convert_*.py"):
            Path(folder, converter.name).symlink_to(converter)
        where = {"cwd": folder, "env": variables, "stdout": sys.stderr}
        for title, command in evaluated.serving.items():
            runtime = title.split()[0]
            if runtime not in given.only:
                continue
            if runtime == "llama.cpp":
                command = "\n".join([*convert_target(settings), command])
                command = command.replace("--outtype q8_0", f"--outtype {given.outtype}")
            print(command, flush=True)
            *steps, last = command.splitlines()
            for step in steps:
                subprocess.run(step, shell=True, check=True, **where)
            if runtime == "vLLM":
                words = ["python", *vllm_on_cpu(shlex.split(last))]
            else:
                words = [*shlex.split(last), "--threads", "1"]
            words += ["--host", "127.0.0.1", "--port"]
            plain = without(words, *DRAFTING)
            with ExitStack() as stack:
                urls = {"bench.server": stack.enter_context(serving(words, **where))}
                if not given.no_baseline:
                    urls["bench.baseline"] = stack.enter_context(serving(plain, **where))
                result = anyio.run(asyncdflash.bench, asyncdflash.Settings(**values | urls))
            Console().print(render_benchmark(result))
            found[runtime] = {"server": result.acceptance_length, "ours": result.evaluated_length}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
