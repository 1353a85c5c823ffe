"""The Slurm script, with stand-ins for Slurm's commands."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/train.sbatch"
COMMANDS = {
    "scontrol": '[ "$1" = show ] && printf "n1\\nn2\\n" || echo "$@" >>calls',
    "scancel": 'kill -"$2" "$(cat pid)"',
    "srun": """
        trap 'sleep 0.3; echo saved >>calls; exit 143' TERM
        echo $$ >pid; echo "$@"
        while [ ! -e finished ]; do sleep 0.02; done
    """,
}


@pytest.mark.parametrize("ending, status", [("finished", 0), ("time limit", 143), ("evicted", 143)])
def test_it_waits_for_the_save_and_queues_again_only_at_the_time_limit(ending, status, tmp_path):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    slurm = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_JOB_ID": "7"}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **slurm}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([SCRIPT, "--data", "a.jsonl"], start_new_session=True, **options) as job:
        line = job.stdout.readline()
        if ending == "finished":
            (tmp_path / "finished").touch()
        elif ending == "time limit":
            job.send_signal(signal.SIGUSR1)
        else:
            os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(timeout=20) == status
    assert "n1:29400 --rdzv-id 7 -m asyncdflash run --data a.jsonl" in line
    calls = {"finished": "", "time limit": "saved\nrequeue 7\n", "evicted": "saved\n"}
    assert (tmp_path / "calls").read_text() == calls[ending]
